//! What the targets in `fuzz/` call. It exists only under `cargo fuzz` and in tests. No input may make any of it panic.

use std::hint::black_box;

use bytes::Bytes;

use crate::{
    admin::OffsetsRecord,
    config::{Config, Settings, jaas},
    consumer::assignor::Assignors,
    protocol::{Message, Request, frame, messages::*},
    record::{BATCH_HEADER_LEN, Batch, BatchBuilder, BufferPool, Compression, Compressor, Decompressor, RecordParts},
    record::{Stamp, split_record},
    security::tls::store::{Purpose, Store},
    types::Role,
};

const DECOMPRESSED_LIMIT: usize = 1 << 20;

/// Two bytes choose the API and its version, and the rest is the reply.
pub fn replies(input: &[u8]) {
    fn decode<R: Request>(version: u8, body: Bytes) {
        let (oldest, newest) = R::Response::VERSIONS.into_inner();
        black_box(frame::read_response::<R>(body, oldest + i16::from(version) % (newest - oldest + 1)).is_ok());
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
    };
    if let [api, version, body @ ..] = input {
        decoders[usize::from(*api) % decoders.len()](*version, Bytes::copy_from_slice(body));
    }
}

/// The input as a log; and then a sound batch of it, in some codec, with one byte changed.
pub fn batches(input: &[u8]) {
    read_log(Bytes::copy_from_slice(input));
    let [codec, high, low, flip, value @ ..] = input else { return };
    let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
    value.chunks(40).for_each(|part| builder.append(&RecordParts { value: Some(part), ..Default::default() }));
    let mut sealed = builder.seal();
    if let Ok(mut compressor) = Compressor::new(Compression::ALL[usize::from(*codec) % 5], None) {
        sealed.compress(&mut compressor).unwrap();
    }
    let mut log = sealed.finish(Stamp::NONE).bytes().to_vec();
    let at = (BATCH_HEADER_LEN + usize::from(u16::from_be_bytes([*high, *low]))) % log.len();
    log[at] ^= flip;
    let records = read_log(log.into());
    assert!(*flip != 0 || records == value.chunks(40).len(), "a sound batch lost records");
}

/// Reads on past a wrong checksum, as with `check.crcs=false`. Gives the number of records.
fn read_log(mut log: Bytes) -> usize {
    let (mut decompressor, mut count) = (Decompressor::default(), 0);
    while let Ok(Some(batch)) = Batch::split_from(&mut log) {
        black_box((batch.check_crc().is_ok(), batch.control_type().is_ok(), batch.last_offset()));
        let plain = decompressor.records(&batch, DECOMPRESSED_LIMIT).unwrap_or_default();
        let mut rest = &plain[..];
        while let Some(record) = split_record(&mut rest) {
            record.headers.for_each(|header| _ = black_box((header.key(), header.value())));
            count += 1;
        }
    }
    count
}

/// Subscriptions, separated by a comma, for each assignor to lead; and the whole as an assignment.
pub fn groups(input: &[u8]) {
    let member = |(number, metadata): (usize, &[u8])| join_group_response::JoinGroupResponseMember {
        member_id: number.to_string(),
        metadata: Bytes::copy_from_slice(metadata),
        ..Default::default()
    };
    let members = Vec::from_iter(input.split(|byte| *byte == b',').enumerate().map(member));
    let topics = Assignors::subscribed_topics(&members).unwrap_or_default();
    let counts = topics.into_iter().zip([3, 0, 7, 1].into_iter().cycle()).collect();
    for name in ["range", "roundrobin", "sticky", "cooperative-sticky"] {
        let mut assignors = Assignors::new(&[name.into()], Vec::new()).unwrap();
        black_box(assignors.accept(name, Bytes::copy_from_slice(input), 1).is_ok());
        for share in assignors.assign(name, &members, &counts).unwrap_or_default().0 {
            assignors.accept(name, share.assignment, 1).unwrap();
        }
    }
}

/// One byte gives the key's length, and the value follows the key.
pub fn offsets_topic(input: &[u8]) {
    if let Some((key, value)) = input.split_first().and_then(|(length, rest)| rest.split_at_checked((*length).into())) {
        black_box(OffsetsRecord::decode(Some(key), Some(value).filter(|value| !value.is_empty())).is_ok());
    }
}

/// The input as a JAAS line, and as a whole properties file.
pub fn settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    black_box(jaas::options(&text).is_ok());
    black_box(Config::from_properties(&text).and_then(|config| Settings::check(&config, Role::Consumer)).is_ok());
}

/// JKS and PEM. There is no store password, since JKS would refuse everything by its checksum.
pub fn key_stores(input: &[u8]) {
    for purpose in [Purpose::Trust, Purpose::Identity { key_password: Some("x") }] {
        black_box(Store::open(input, purpose, None).is_ok());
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
        [replies, batches, groups, offsets_topic, settings, key_stores].iter().for_each(|target| target(&input));
    }
}
