use ottla::{ErrorKind, TopicPartition, admin::OffsetsRecord};
use proptest::{collection::vec, prelude::*};
use support::{Result, java, output};

const COMMIT_KEY: &[u8] = b"\0\x01\0\x01g\0\x01t\0\0\0\x07";
const COMMIT_V3: &[u8] = b"\0\x03\0\0\0\0\0\0\0\x2a\0\0\0\x05\0\x01m\0\0\0\0\0\0\x03\xe8";
const GROUP_KEY: &[u8] = b"\0\x02\0\x01g";

#[tokio::test]
#[ignore = "needs Apache's jars: cargo xtask test"]
async fn every_type_and_version_that_apache_writes_is_decoded() -> Result {
    let unhex = |hex: &str| {
        Vec::from_iter(
            (0..hex.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()),
        )
    };
    let printed = output(&mut java("tests/admin/StoredRecords.java")).await;
    assert!(printed.lines().count() >= 29, "{printed}");
    for line in printed.lines() {
        let [kind, number, key, value] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let number: i16 = number.parse()?;
        match (
            kind,
            OffsetsRecord::decode(Some(&unhex(key)), Some(&unhex(value)))?,
        ) {
            (
                "commit",
                OffsetsRecord::Commit {
                    group,
                    partition,
                    offset,
                    commit_timestamp,
                    expire_timestamp,
                    ..
                },
            ) => {
                assert_eq!(
                    (&*group, partition, commit_timestamp),
                    ("g", TopicPartition::new("t", 7), 1000)
                );
                assert_eq!((offset.offset(), offset.metadata()), (42, "m"));
                assert_eq!(offset.leader_epoch(), (number >= 3).then_some(5));
                assert_eq!(expire_timestamp, (number == 1).then_some(2000));
            }
            (
                "group",
                OffsetsRecord::Group {
                    group,
                    generation,
                    assignor,
                    leader,
                    state_timestamp,
                    members,
                    ..
                },
            ) => {
                assert_eq!(
                    (&*group, generation, assignor, leader),
                    ("g", 3, Some("range".into()), Some("m-1".into()))
                );
                assert_eq!(state_timestamp, (number >= 2).then_some(1000));
                let [member] = &members[..] else {
                    panic!("{members:?}")
                };
                assert_eq!(
                    (member.member_id(), member.client_id(), member.host()),
                    ("m-1", "c", "/h")
                );
                assert_eq!(member.instance_id(), (number >= 3).then_some("i"));
                assert_eq!(member.assignment(), [TopicPartition::new("t", 7)]);
            }
            (
                _,
                OffsetsRecord::Other {
                    record_type,
                    name,
                    group,
                    deleted,
                    ..
                },
            ) => {
                assert_eq!(
                    (record_type, name, group.as_deref(), deleted),
                    (number, kind, Some(""), false)
                );
            }
            (_, other) => panic!("{line} gives {other:?}"),
        }
    }
    Ok(())
}

#[test]
fn tombstones_say_what_was_deleted() {
    let decode = |key| OffsetsRecord::decode(Some(key), None).unwrap();
    assert!(
        matches!(decode(COMMIT_KEY), OffsetsRecord::CommitDeleted { partition, .. } if partition.partition() == 7)
    );
    assert!(matches!(decode(GROUP_KEY), OffsetsRecord::GroupDeleted { group, .. } if group == "g"));
    assert!(matches!(
        decode(b"\0\x03\0\x01g"),
        OffsetsRecord::Other {
            name: "ConsumerGroupMetadata",
            deleted: true,
            ..
        }
    ));
}

#[test]
fn what_is_newer_than_this_crate_is_named_and_no_error() {
    let cases: [(&[u8], &[u8], _); 5] = [
        (b"\x7f\x00whatever", b"", "Unknown"),
        (b"\xff\xff", b"x", "Unknown"),
        (b"\0\x05", b"", "ConsumerGroupMemberMetadata"),
        (COMMIT_KEY, b"\0\x09another layout", "OffsetCommit"),
        (GROUP_KEY, b"\0\x09another layout", "GroupMetadata"),
    ];
    for (key, value, expected) in cases {
        let record = OffsetsRecord::decode(Some(key), Some(value)).unwrap();
        assert!(
            matches!(record, OffsetsRecord::Other { name, .. } if name == expected),
            "{record:?}"
        );
    }
}

#[test]
fn a_commit_cut_off_at_any_byte_is_corrupt() {
    assert!(matches!(
        OffsetsRecord::decode(Some(COMMIT_KEY), Some(COMMIT_V3)),
        Ok(OffsetsRecord::Commit { .. })
    ));
    let keys = (0..COMMIT_KEY.len()).map(|length| (Some(&COMMIT_KEY[..length]), COMMIT_V3));
    let values = (0..COMMIT_V3.len()).map(|length| (Some(COMMIT_KEY), &COMMIT_V3[..length]));
    for (key, value) in keys.chain(values).chain([(None, COMMIT_V3)]) {
        assert_eq!(
            OffsetsRecord::decode(key, Some(value)).unwrap_err().kind(),
            ErrorKind::Corrupt
        );
    }
}

proptest! {
    #[test]
    fn any_value_is_decoded_or_corrupt(group: bool, version in 0..5u8, body in vec(prop_oneof![0..3u8, any::<u8>()], 0..80)) {
        let key = if group { GROUP_KEY } else { COMMIT_KEY };
        let outcome = OffsetsRecord::decode(Some(key), Some(&[&[0, version], &body[..]].concat()));
        prop_assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Corrupt));
    }
}
