//! The reader, and the consumer's ends, against the embedded cluster on a paused clock.

use std::time::Duration;

use super::*;
use crate::{
    consumer::ConsumerEvent,
    error::{ErrorCode, ErrorKind},
    protocol::messages::{FetchRequest, FetchResponse, ListOffsetsRequest, ListOffsetsResponse},
    testing::{Action, Cluster, Gate},
    types::OffsetReset,
};

const TOPIC: &str = "orders";
const MINUTE: Duration = Duration::from_secs(60);

/// Each partition holds `batches` batches of five records.
fn cluster(brokers: usize, partitions: i32, batches: usize) -> Cluster {
    let cluster = Cluster::in_memory(brokers);
    cluster.create_topic(TOPIC, partitions).unwrap();
    for number in 0..partitions {
        append(&cluster, number, batches);
    }
    cluster
}

fn append(cluster: &Cluster, number: i32, batches: usize) {
    for _ in 0..batches {
        cluster.append(&partition(number), ["x"; 5]);
    }
}

fn partition(number: i32) -> TopicPartition {
    TopicPartition::new(TOPIC, number)
}

/// It fetches one batch at a time, and only two ahead.
fn slow_reader(cluster: &Cluster) -> TopicReaderBuilder {
    let builder = TopicReader::builder(&cluster.config()).topics([TOPIC]);
    builder
        .set("max.partition.fetch.bytes", 1)
        .set("max.poll.records", 5)
}

/// As the cleaner does: the log's end stays.
fn clean_from(cluster: &Cluster, number: i32, offset: i64) {
    cluster.clean(&partition(number), |log| {
        log.retain(|batch| batch.base_offset() < offset)
    });
}

async fn next_offsets(reader: &mut TopicReader) -> Result<Option<Vec<i64>>> {
    let next = runtime::timeout_at(runtime::now() + 5 * MINUTE, reader.next_records()).await;
    let records = next.expect("the reader hangs")?;
    Ok(records.map(|records| records.iter().map(|record| record.offset()).collect()))
}

async fn rest(reader: &mut TopicReader) -> Vec<i64> {
    let mut offsets = Vec::new();
    while let Some(more) = next_offsets(reader).await.unwrap() {
        offsets.extend(more);
    }
    assert_eq!(reader.remaining(), Some(0));
    offsets
}

#[tokio::test(start_paused = true)]
async fn a_read_ends_without_waiting_for_a_fetch() {
    for batches in [0, 3] {
        let cluster = cluster(3, 4, batches);
        let start = runtime::now();
        let mut reader = slow_reader(&cluster).connect().await.unwrap();
        assert_eq!(reader.remaining(), Some(batches as u64 * 20));
        assert_eq!(rest(&mut reader).await.len(), batches * 20);
        reader.close().await.unwrap();
        assert!(runtime::now() - start < Duration::from_millis(200));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tail_that_the_cleaner_removed_is_passed() {
    let cluster = cluster(1, 3, 3);
    clean_from(&cluster, 0, 5);
    clean_from(&cluster, 2, 0);
    let mut reader = slow_reader(&cluster).connect().await.unwrap();
    assert_eq!(rest(&mut reader).await.len(), 5 + 15);
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_waits_for_its_turn_is_not_taken_for_empty() {
    let cluster = cluster(1, 4, 6);
    let mut reader = slow_reader(&cluster).connect().await.unwrap();
    let mut count = 0;
    while let Some(offsets) = next_offsets(&mut reader).await.unwrap() {
        count += offsets.len();
        runtime::sleep(Duration::from_secs(5)).await;
    }
    assert_eq!(count, 120);
    let is_probe = |request: &FetchRequest| request.session_epoch < 0 && !request.topics.is_empty();
    assert!(cluster.seen().iter().any(|seen| is_probe(&seen.request)));
}

#[tokio::test(start_paused = true)]
async fn slow_tiered_storage_is_not_taken_for_an_empty_tail() {
    let cluster = cluster(1, 1, 2);
    let mut reader = slow_reader(&cluster).connect().await.unwrap();
    cluster.intercept::<ListOffsetsRequest>(|seen| {
        if seen.request.topics[0].partitions[0].timestamp != crate::network::EARLIEST_LOCAL {
            return Action::Pass;
        }
        Action::edit(|reply: &mut ListOffsetsResponse| reply.topics[0].partitions[0].offset = 10)
    });
    let batches = cluster.batches(&partition(0));
    clean_from(&cluster, 0, 0);
    let error = next_offsets(&mut reader).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);

    cluster.clean(&partition(0), |log| *log = batches);
    assert_eq!(rest(&mut reader).await, Vec::from_iter(0..10));
}

#[tokio::test(start_paused = true)]
async fn a_log_that_was_truncated_below_the_stop_ends_there() {
    let cluster = cluster(1, 1, 10);
    let mut reader = slow_reader(&cluster).connect().await.unwrap();
    cluster.truncate(&partition(0), 30);
    assert_eq!(rest(&mut reader).await, Vec::from_iter(0..30));
}

#[tokio::test(start_paused = true)]
async fn a_high_watermark_that_lags_does_not_end_the_read() {
    let cluster = cluster(1, 1, 2);
    let mut reader = slow_reader(&cluster).connect().await.unwrap();
    let lagging = cluster.intercept::<FetchRequest>(|_| {
        Action::edit(|reply: &mut FetchResponse| {
            for data in reply.responses.iter_mut().flat_map(|it| &mut it.partitions) {
                data.records = None;
                data.high_watermark = 0;
            }
        })
    });
    // The broker answers at once, since it has records.
    cluster
        .delay_replies(1, Duration::from_millis(100))
        .unwrap();
    let early = runtime::timeout_at(runtime::now() + MINUTE / 2, reader.next_records()).await;
    assert!(early.is_none());
    lagging.remove();
    assert_eq!(rest(&mut reader).await, Vec::from_iter(0..10));
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_is_a_timeout_and_a_recreated_one_ends_the_read() {
    let cluster = cluster(1, 1, 10);
    let mut reader = slow_reader(&cluster).connect().await.unwrap();
    next_offsets(&mut reader).await.unwrap();
    cluster.delete_topic(TOPIC);
    let error = loop {
        if let Err(error) = next_offsets(&mut reader).await {
            break error;
        }
    };
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.to_string().contains("does not exist"), "{error}");

    cluster.create_topic(TOPIC, 1).unwrap();
    append(&cluster, 0, 20);
    assert_eq!(rest(&mut reader).await, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_offsets_of_a_topic_that_is_recreated_during_connect_are_not_used_for_the_new_one() {
    for (from, until, expected) in [
        (ReadFrom::Beginning, ReadUntil::Now, None),
        (
            ReadFrom::End,
            ReadUntil::Forever,
            Some(Vec::from_iter(0..5)),
        ),
    ] {
        let (cluster, gate) = (cluster(1, 1, 1), Gate::new());
        cluster.set_leader(&partition(0), Some(1));
        cluster.on_next::<ListOffsetsRequest>(Action::HoldReply(gate.clone()));
        let recreate = async {
            gate.reached().await;
            cluster.delete_topic(TOPIC);
            cluster.create_topic(TOPIC, 1).unwrap();
            append(&cluster, 0, 2);
            gate.release();
        };
        let connect = slow_reader(&cluster).from(from).until(until).connect();
        let (reader, ()) = tokio::join!(connect, recreate);
        assert_eq!(next_offsets(&mut reader.unwrap()).await.unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_follower_outlasts_quiet_and_a_leaderless_partition_and_takes_up_new_ones() {
    let cluster = cluster(2, 2, 1);
    cluster.set_leader(&partition(1), None);
    let builder = slow_reader(&cluster).until(ReadUntil::Forever);
    let mut reader = builder.connect().await.unwrap();
    assert_eq!(next_offsets(&mut reader).await.unwrap().unwrap().len(), 5);
    let quiet = runtime::timeout_at(runtime::now() + 20 * MINUTE, reader.next_records()).await;
    assert!(quiet.is_none() && reader.remaining().is_none());
    assert!(!reader.health_probe().health().is_ready());

    cluster.add_partitions(TOPIC, 3).unwrap();
    append(&cluster, 2, 1);
    let start = runtime::now();
    assert_eq!(
        next_offsets(&mut reader).await.unwrap().unwrap(),
        [0, 1, 2, 3, 4]
    );
    assert!(runtime::now() - start < Duration::from_secs(15));
}

#[tokio::test(start_paused = true)]
async fn a_seek_reads_a_finished_partition_again_up_to_the_same_end() {
    let cluster = cluster(1, 1, 2);
    let builder = slow_reader(&cluster).until(ReadUntil::Offset(8));
    let mut reader = builder.connect().await.unwrap();
    assert_eq!(rest(&mut reader).await, Vec::from_iter(0..8));
    reader.seek(&partition(0), 6).unwrap();
    assert_eq!(rest(&mut reader).await, [6, 7]);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_read_fails_at_connect() {
    let cluster = cluster(1, 1, 0);
    let builder = || TopicReader::builder(&cluster.config());
    for bad in [
        builder(),
        builder().topics([""]),
        builder().partitions([partition(-1)]),
        builder().topics([TOPIC]).from(ReadFrom::Offset(-1)),
        builder().range(partition(0), ReadFrom::End, ReadUntil::Timestamp(-2)),
    ] {
        assert_eq!(
            bad.connect().await.unwrap_err().kind(),
            ErrorKind::InvalidUse
        );
    }
    for missing in [
        builder().topics(["other"]),
        builder().partitions([partition(1)]),
    ] {
        let error = missing.connect().await.unwrap_err();
        assert_eq!(error.code(), Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    }
}

#[tokio::test(start_paused = true)]
async fn a_consumer_reports_each_end_once_and_after_its_records() {
    for has_acks in [false, true] {
        let cluster = cluster(1, 1, 2);
        let mut builder = Consumer::builder(&cluster.config()).partition_eof(true);
        if has_acks {
            builder = builder.manual_acks();
        }
        let builder = builder
            .offset_reset(OffsetReset::Earliest)
            .max_poll_records(6);
        let mut consumer = builder.build().unwrap();
        let mut events = consumer.events();
        consumer.assign([partition(0)]).unwrap();
        let poll = async |consumer: &mut Consumer| {
            let mut records = consumer.poll(MINUTE).await.unwrap();
            if has_acks {
                records.take_ack().unwrap().done();
            }
            let ends = records.partition_eofs().iter().map(|eof| eof.offset());
            (records.len(), Vec::from_iter(ends))
        };
        assert_eq!(poll(&mut consumer).await, (6, vec![]));
        assert_eq!(poll(&mut consumer).await, (4, vec![10]));
        assert_eq!(poll(&mut consumer).await, (0, vec![]));
        append(&cluster, 0, 1);
        assert_eq!(poll(&mut consumer).await, (5, vec![15]));

        // The end that was last seen is out of date, and so is no reason to report the new position.
        consumer.pause([&partition(0)]).unwrap();
        runtime::sleep(MINUTE).await;
        append(&cluster, 0, 1);
        consumer.seek(&partition(0), 17).unwrap();
        consumer.resume([&partition(0)]).unwrap();
        assert_eq!(poll(&mut consumer).await, (3, vec![20]));

        let offsets = std::iter::from_fn(|| events.try_recv()).filter_map(|event| match event {
            ConsumerEvent::PartitionEof { offset, .. } => Some(offset),
            _ => None,
        });
        assert_eq!(Vec::from_iter(offsets), [10, 15, 20]);
    }
}
