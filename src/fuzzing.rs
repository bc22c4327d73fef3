//! What the targets in `fuzz/` call. It exists only under `cargo fuzz` and in tests. No input may
//! make any of it panic.

use std::hint::black_box;

use bytes::Bytes;

use crate::{
    admin::OffsetsRecord,
    config::{Config, Settings, jaas},
    group::assignor::Assignors,
    protocol::{Message, Request, frame, messages::*},
    record::{
        BATCH_HEADER_LEN, BatchBuilder, BufferPool, Compression, Compressor, Decompressor,
        RecordBatch, RecordParts,
    },
    record::{ForgedMessage, LogEntry, MessageSet, Stamp, split_record},
    security::tls::store::{Purpose, Store},
    types::Role,
};

const DECOMPRESSED_LIMIT: usize = 1 << 20;

/// Two bytes choose the API and its version, and the rest is the reply.
pub fn replies(input: &[u8]) {
    fn decode<R: Request>(version: u8, body: Bytes) {
        let (oldest, newest) = R::Response::VERSIONS.into_inner();
        black_box(
            frame::read_response::<R>(body, oldest + i16::from(version) % (newest - oldest + 1))
                .is_ok(),
        );
    }
    macro_rules! decoders {
        ($($request:ident)*) => { [$(decode::<$request>),*] };
    }
    let decoders = decoders! {
        ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
        FindCoordinatorRequest JoinGroupRequest HeartbeatRequest LeaveGroupRequest SyncGroupRequest
        DescribeGroupsRequest ListGroupsRequest SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest
        DeleteTopicsRequest DeleteRecordsRequest InitProducerIdRequest OffsetForLeaderEpochRequest
        AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest TxnOffsetCommitRequest DescribeConfigsRequest
        SaslAuthenticateRequest CreatePartitionsRequest DeleteGroupsRequest OffsetDeleteRequest
        DescribeTransactionsRequest ConsumerGroupHeartbeatRequest ConsumerGroupDescribeRequest
        ShareGroupHeartbeatRequest ShareFetchRequest ShareAcknowledgeRequest
    };
    if let [api, version, body @ ..] = input {
        decoders[usize::from(*api) % decoders.len()](*version, Bytes::copy_from_slice(body));
    }
}

/// The input as a log; and then a sound batch of it, in some codec, with one byte changed.
pub fn batches(input: &[u8]) {
    read_log(Bytes::copy_from_slice(input));
    let [codec, high, low, flip, value @ ..] = input else {
        return;
    };
    let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
    value.chunks(40).for_each(|part| {
        builder.append(&RecordParts {
            value: Some(part),
            ..Default::default()
        })
    });
    let mut sealed = builder.seal();
    if let Ok(mut compressor) = Compressor::new(Compression::ALL[usize::from(*codec) % 5], None) {
        sealed.compress(&mut compressor).unwrap();
    }
    let mut log = sealed.finish(Stamp::NONE).bytes().to_vec();
    let at = (BATCH_HEADER_LEN + usize::from(u16::from_be_bytes([*high, *low]))) % log.len();
    log[at] ^= flip;
    let records = read_log(log.into());
    assert!(
        *flip != 0 || records == value.chunks(40).len(),
        "a sound batch lost records"
    );
}

/// Formats 0 and 1. One byte chooses the format, the codec and the wrapper's flags, and one the
/// wrapper's offset.
///
/// The rest is a log; then a wrapper's compressed bytes; then its plain bytes; then, cut at each
/// 0xff, the offsets and bodies of messages that get right lengths and checksums; and last the
/// values of a sound log.
pub fn old_formats(input: &[u8]) {
    let [choice, offset, rest @ ..] = input else {
        return;
    };
    let (magic, compression) = (choice & 1, Compression::ALL[usize::from(choice >> 1 & 3)]);
    let wrap =
        |offset, inner: Vec<u8>| match ForgedMessage::wrapper(magic, offset, compression, &inner) {
            Some(wrapper) => ForgedMessage {
                attributes: wrapper.attributes | choice & 0xf8,
                ..wrapper
            }
            .bytes(),
            None => inner,
        };
    let offset = any_offset(*offset);
    let packed = ForgedMessage {
        offset,
        magic,
        attributes: choice >> 1,
        value: Some(rest.into()),
        ..Default::default()
    };
    let frame = |piece: &[u8]| {
        piece
            .split_first()
            .map(|(offset, body)| ForgedMessage::frame(any_offset(*offset), body))
    };
    let framed = rest
        .split(|byte| *byte == 0xff)
        .filter_map(frame)
        .flatten()
        .collect();
    for log in [
        rest.to_vec(),
        packed.bytes(),
        wrap(offset, rest.to_vec()),
        wrap(offset, framed),
    ] {
        read_log(log.into());
    }

    let values = &rest[..rest.len().min(DECOMPRESSED_LIMIT / 4)];
    let message = |(value, offset): (&[u8], i64)| {
        ForgedMessage {
            offset,
            magic,
            timestamp: offset,
            value: Some(value.into()),
            ..Default::default()
        }
        .bytes()
    };
    let count = values.chunks(40).len();
    let sound = wrap(
        count as i64 - 1,
        values.chunks(40).zip(0..).flat_map(message).collect(),
    );
    assert_eq!(read_log(sound.into()), count, "sound messages were lost");
}

/// Small offsets, and those at which arithmetic overflows.
fn any_offset(byte: u8) -> i64 {
    let edges = [
        i64::MIN,
        -1,
        i64::from(i32::MAX),
        1 << 31,
        1 << 40,
        i64::MAX - 1,
        i64::MAX,
    ];
    edges
        .get(usize::from(byte.wrapping_sub(0xf0)))
        .copied()
        .unwrap_or(byte.into())
}

/// Reads on past a wrong checksum, as with `check.crcs=false`. Gives the number of records.
fn read_log(mut log: Bytes) -> usize {
    let (mut decompressor, mut count) = (Decompressor::default(), 0);
    while let Ok(Some(entry)) = LogEntry::split_from(&mut log) {
        black_box(entry.last_offset());
        match entry {
            LogEntry::Batch(batch) => count += read_batch(&batch, &mut decompressor),
            LogEntry::Legacy(set) => {
                let checked = read_messages(&set, &mut decompressor, true);
                let unchecked = read_messages(&set, &mut decompressor, false);
                assert!(checked <= unchecked, "checksums added records");
                count += unchecked;
            }
        }
    }
    count
}

fn read_messages(set: &MessageSet, decompressor: &mut Decompressor, check_crcs: bool) -> usize {
    let Ok(mut messages) = set.open(0, decompressor, DECOMPRESSED_LIMIT) else {
        return 0;
    };
    let (mut position, mut count) = (0, 0);
    while !messages.is_done()
        && let Ok(batch) = messages.next_batch(position, check_crcs)
    {
        let records = read_batch(&batch, decompressor);
        assert_eq!(
            records,
            batch.count() as usize,
            "a converted batch is malformed"
        );
        assert!(
            records == 0 || batch.base_offset() >= position,
            "a record came twice"
        );
        position = position.max(batch.last_offset().saturating_add(1));
        count += records;
    }
    count
}

fn read_batch(batch: &RecordBatch, decompressor: &mut Decompressor) -> usize {
    black_box((batch.check_crc().is_ok(), batch.control_type().is_ok()));
    let plain = decompressor
        .records(batch, DECOMPRESSED_LIMIT)
        .unwrap_or_default();
    let (mut rest, mut count) = (&plain[..], 0);
    while let Some(record) = split_record(&mut rest) {
        record
            .headers
            .for_each(|header| _ = black_box((header.key(), header.value())));
        count += 1;
    }
    count
}

/// Subscriptions, separated by a comma, for each assignor to lead; and the whole as an assignment.
pub fn groups(input: &[u8]) {
    let member =
        |(number, metadata): (usize, &[u8])| join_group_response::JoinGroupResponseMember {
            member_id: number.to_string(),
            metadata: Bytes::copy_from_slice(metadata),
            ..Default::default()
        };
    let members = Vec::from_iter(input.split(|byte| *byte == b',').enumerate().map(member));
    let topics = Assignors::subscribed_topics(&members).unwrap_or_default();
    let racks = topics.iter().flat_map(|topic| {
        let in_rack = |(number, rack): (i32, &str)| {
            let partition = crate::types::TopicPartition::new(topic.as_str(), number);
            (partition, [rack.to_owned()].into())
        };
        (0..).zip(["a", "b", "a"]).map(in_rack)
    });
    let racks = crate::group::assignor::ReplicaRacks::from_iter(racks);
    let counts = topics
        .into_iter()
        .zip([3, 0, 7, 1].into_iter().cycle())
        .collect();
    for name in ["range", "roundrobin", "sticky", "cooperative-sticky"] {
        let mut assignors = Assignors::new(&[name.into()], Vec::new()).unwrap();
        black_box(
            assignors
                .accept(name, Bytes::copy_from_slice(input), 1)
                .is_ok(),
        );
        for share in assignors
            .assign(name, &members, &counts, racks.clone())
            .unwrap_or_default()
            .0
        {
            assignors.accept(name, share.assignment, 1).unwrap();
        }
    }
}

/// One byte gives the key's length, and the value follows the key.
pub fn offsets_topic(input: &[u8]) {
    if let Some((key, value)) = input
        .split_first()
        .and_then(|(length, rest)| rest.split_at_checked((*length).into()))
    {
        black_box(
            OffsetsRecord::decode(Some(key), Some(value).filter(|value| !value.is_empty())).is_ok(),
        );
    }
}

/// The input as a JAAS line, as a key and a value to show, and as a whole properties file.
pub fn settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    black_box(jaas::options(&text).is_ok());
    black_box(Config::from_librdkafka_properties(&text).is_ok());
    black_box(format!("{:?}", Config::new(&text).set(&text, "")));
    black_box(
        Config::from_properties(&text)
            .and_then(|config| Settings::check(&config, Role::Consumer))
            .is_ok(),
    );
}

/// JKS, PEM, and the files and messages of Kerberos. There is no store password, since JKS would refuse everything by its checksum.
pub fn key_stores(input: &[u8]) {
    for purpose in [
        Purpose::Trust,
        Purpose::Identity {
            key_password: Some("x"),
            key_password_setting: "",
        },
    ] {
        black_box(Store::open(input, purpose, None).is_ok());
    }
    #[cfg(feature = "kerberos")]
    black_box(crate::security::sasl::kerberos::read_as_anything(input));
}

/// The input as a key or a value from a schema registry, in each format.
#[cfg(feature = "registry")]
pub fn framing(input: &[u8]) {
    use std::sync::LazyLock;

    use crate::registry::{
        SchemaFormat,
        formats::{ParsedSchema, SchemaSources},
        framing::read_id,
    };

    static SCHEMAS: LazyLock<[ParsedSchema; 3]> = LazyLock::new(|| {
        let avro = r#"{"type": "record", "name": "A", "fields": [{"name": "a", "type": ["null", "A", "string", "double",
            {"type": "array", "items": "A"}, {"type": "map", "values": "null"}, {"type": "enum", "name": "E", "symbols": ["X"]},
            {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}, {"type": "fixed", "name": "F", "size": 3}]}]}"#;
        let protobuf = "syntax = 'proto3'; import 'google/protobuf/timestamp.proto';
            message A { repeated A a = 1; map<string, int32> m = 2; google.protobuf.Timestamp t = 3; message B { bytes b = 1; } }";
        [
            (SchemaFormat::Avro, avro),
            (SchemaFormat::Protobuf, protobuf),
            (SchemaFormat::JsonSchema, "{}"),
        ]
        .map(|(format, text)| {
            let sources = SchemaSources {
                text: text.into(),
                references: Vec::new(),
            };
            ParsedSchema::new(format, sources).expect("the schema is valid")
        })
    });
    for schema in &*SCHEMAS {
        if let Some((written_as, payload)) =
            read_id(input).and_then(|(_, rest)| schema.type_at(rest))
        {
            black_box(written_as.to_json(payload).is_ok());
        }
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn no_target_panics(input in proptest::collection::vec(proptest::prop_oneof![0u8..3, 0u8..=255], 0..200)) {
        [replies, batches, old_formats, groups, offsets_topic, settings, key_stores].iter().for_each(|target| target(&input));
    }

    #[test]
    #[cfg(feature = "registry")]
    fn no_framing_panics(input in proptest::collection::vec(proptest::prop_oneof![0u8..18, 0u8..=255], 0..60)) {
        framing(&[&[0; 5][..], &input].concat());
    }

    /// Random bytes seldom make a message, so these are well formed but for one byte.
    #[test]
    fn no_old_messages_panic(
        choice: u8,
        offsets in proptest::collection::vec(proptest::prop_oneof![0u8..6, 0xf0u8..0xf7], 2..8),
        place: proptest::sample::Index,
        byte: u8,
    ) {
        let message = ForgedMessage { magic: choice & 1, key: Some(vec![1]), value: Some(vec![2]), ..Default::default() };
        let mut input = vec![choice, offsets[0]];
        for offset in &offsets[1..] {
            input.extend([&[*offset][..], &message.bytes()[16..], &[0xff]].concat());
        }
        old_formats(&input);
        *place.get_mut(&mut input) = byte;
        old_formats(&input);
    }
}
