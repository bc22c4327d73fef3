use bytes::Bytes;
use proptest::prelude::*;

use super::{messages::*, *};
use crate::error::ErrorKind;

#[test]
fn a_request_has_the_bytes_that_the_protocol_guide_describes() {
    let heartbeat = HeartbeatRequest {
        group_id: "g".into(),
        generation_id: 7,
        member_id: "m".into(),
        ..Default::default()
    };
    let framed = |version| {
        frame::request(&heartbeat, version, 9, "c")
            .unwrap()
            .concat()
    };
    assert_eq!(
        framed(2),
        b"\0\0\0\x15\0\x0c\0\x02\0\0\0\x09\0\x01c\0\x01g\0\0\0\x07\0\x01m"
    );
    assert_eq!(
        framed(4),
        b"\0\0\0\x16\0\x0c\0\x04\0\0\0\x09\0\x01c\0\x02g\0\0\0\x07\x02m\0\0"
    );
}

#[test]
fn a_value_that_the_version_cannot_carry_is_refused() {
    let heartbeat = HeartbeatRequest {
        group_instance_id: Some("static".into()),
        ..Default::default()
    };
    assert!(frame::request(&heartbeat, 3, 0, "").is_ok());
    let error = frame::request(&heartbeat, 2, 0, "").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(
        error.to_string(),
        "cannot send group_instance_id: version 2 of HeartbeatRequest has no such field"
    );

    // The schema's default counts, which here is `true`.
    let metadata = |allow_auto_topic_creation| MetadataRequest {
        allow_auto_topic_creation,
        ..Default::default()
    };
    assert!(encode(&metadata(true), 3).is_ok());
    assert!(encode(&metadata(false), 3).is_err());

    let mut tagged = FetchRequest::default();
    tagged.replica_state.replica_id = 1;
    assert!(encode(&tagged, 15).is_ok());
    assert!(encode(&tagged, 14).is_err());
}

#[test]
fn an_ignorable_field_and_the_other_spelling_of_a_field_are_left_out() {
    let join = JoinGroupRequest {
        reason: Some("ignorable".into()),
        ..Default::default()
    };
    assert!(encode(&join, 3).is_ok());
    let find = FindCoordinatorRequest {
        key: "g".into(),
        key_type: 0,
        coordinator_keys: vec!["g".into()],
    };
    for version in FindCoordinatorRequest::VERSIONS {
        assert!(encode(&find, version).is_ok());
    }
}

#[test]
fn tagged_fields_survive_only_in_versions_that_have_them() {
    let endpoint = fetch_response::NodeEndpoint {
        node_id: 3,
        host: "h".into(),
        port: 1,
        rack: None,
    };
    let reply = FetchResponse {
        node_endpoints: vec![endpoint],
        ..Default::default()
    };
    let round_trip =
        |version| decode::<FetchResponse>(encode(&reply, version).unwrap(), version).unwrap();
    assert_eq!(round_trip(16), reply);
    assert_eq!(round_trip(15), FetchResponse::default());
}

#[test]
fn a_large_batch_is_chained_and_not_copied() {
    let batch = Bytes::from(vec![1; 1 << 16]);
    let partition = produce_request::PartitionProduceData {
        index: 0,
        records: Some(batch.clone()),
    };
    let topic = produce_request::TopicProduceData {
        partition_data: vec![partition],
        ..Default::default()
    };
    let segments = frame::request(
        &ProduceRequest {
            topic_data: vec![topic],
            ..Default::default()
        },
        9,
        0,
        "",
    )
    .unwrap();
    assert!(
        segments
            .iter()
            .any(|segment| segment.as_ptr() == batch.as_ptr())
    );
}

#[test]
fn a_string_past_the_limit_is_refused() {
    let heartbeat = HeartbeatRequest {
        group_id: "g".repeat(40_000),
        ..Default::default()
    };
    assert_eq!(
        encode(&heartbeat, 4).unwrap_err().kind(),
        ErrorKind::InvalidUse
    );
}

#[test]
fn impossible_lengths_are_refused_before_any_allocation() {
    let brokers =
        |count: i32, rest: usize| Bytes::from([&count.to_be_bytes()[..], &vec![0; rest]].concat());
    let fault = |input| decode::<MetadataResponse>(input, 1).unwrap_err().0;
    assert_eq!(fault(brokers(i32::MAX, 0)), "it ends too early");
    assert_eq!(fault(brokers(-2, 0)), "a length is negative");
    assert_eq!(
        fault(brokers(8 << 20, 8 << 20)),
        "its arrays would take over 256 MiB of memory"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn whatever_decodes_encodes_to_the_same_message(
        input in prop::collection::vec(prop_oneof![4 => Just(0u8), 2 => 0u8..4, 1 => any::<u8>()], 0..200),
        version in FetchResponse::VERSIONS,
    ) {
        if let Ok(reply) = decode::<FetchResponse>(input.into(), version) {
            let again = decode::<FetchResponse>(encode(&reply, version).unwrap(), version).unwrap();
            prop_assert_eq!(again.responses, reply.responses);
        }
    }
}
