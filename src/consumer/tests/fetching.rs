use bytes::Bytes;

use super::*;
use crate::{
    protocol::messages::fetch_response::PartitionData,
    record::{BatchBuilder, BufferPool, Compression, Compressor, RecordBatch, RecordParts, Stamp},
    types::IsolationLevel,
};

fn batch(values: &[&[u8]], compression: Compression, stamp: Stamp) -> RecordBatch {
    let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
    values.iter().for_each(|value| {
        builder.append(&RecordParts {
            value: Some(value),
            ..Default::default()
        })
    });
    let mut sealed = builder.seal();
    sealed
        .compress(&mut Compressor::new(compression, None).unwrap())
        .unwrap();
    sealed.finish(stamp)
}

/// A batch at `base` that was written with `written` records, of which compaction has left the
/// first `left`.
fn compacted(base: i64, written: i32, left: usize) -> Bytes {
    let mut bytes = batch(&vec![&b"x"[..]; left], Compression::None, Stamp::NONE)
        .placed(base, 0, None)
        .bytes()
        .to_vec();
    bytes[23..27].copy_from_slice(&(written - 1).to_be_bytes());
    RecordBatch::split_from(&mut bytes.into())
        .unwrap()
        .unwrap()
        .restamped(Stamp::NONE)
        .bytes()
        .clone()
}

fn edit_first(change: impl FnOnce(&mut PartitionData) + Send + 'static) -> Action<FetchRequest> {
    Action::edit(|reply: &mut FetchResponse| change(&mut reply.responses[0].partitions[0]))
}

#[tokio::test(start_paused = true)]
async fn compaction_gaps_and_emptied_batches_are_passed() {
    let cluster = cluster(1, 1, 0);
    cluster.append_raw(
        &partition(0),
        [
            compacted(0, 10, 3),
            compacted(10, 5, 0),
            compacted(40, 9, 2),
        ]
        .concat(),
    );
    let mut consumer = assigned(builder(&cluster), 1);
    assert_eq!(offsets(&mut consumer).await, [0, 1, 2, 40, 41]);
    assert_eq!(consumer.position(&partition(0)).await.unwrap(), 49);
    for (from, rest) in [(2, &[2, 40, 41][..]), (5, &[40, 41]), (41, &[41])] {
        consumer.seek(&partition(0), from).unwrap();
        assert_eq!(offsets(&mut consumer).await, rest);
    }
    consumer.seek(&partition(0), 45).unwrap();
    assert_eq!(read_for(&mut consumer, 5 * SECOND).await, []);
    assert_eq!(consumer.position(&partition(0)).await.unwrap(), 49);
}

#[tokio::test(start_paused = true)]
async fn a_last_batch_that_is_cut_at_any_byte_is_fetched_again() {
    let cluster = cluster(1, 1, 2);
    append(&cluster, 0, 2);
    for missing in 1..cluster.batches(&partition(0))[1].bytes().len() {
        let mut consumer = assigned(builder(&cluster), 1);
        cluster.on_next(edit_first(move |data| {
            data.records = data.records.take().map(|it| it.slice(..it.len() - missing))
        }));
        assert_eq!(
            read_for(&mut consumer, SECOND).await,
            [(0, 0), (0, 1), (0, 2), (0, 3)]
        );
        consumer.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_corrupt_batch_is_one_error_and_pauses_only_its_partition() {
    let cluster = cluster(1, 2, 2);
    let mut damaged = compacted(2, 3, 3).to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    cluster.append_raw(&partition(0), damaged);
    append(&cluster, 0, 1);
    let mut consumer = assigned(builder(&cluster), 2);
    let mut good = 0;
    let error = loop {
        match consumer.poll(MINUTE).await {
            Ok(records) => {
                good += records
                    .iter()
                    .filter(|record| record.partition() == 0)
                    .count()
            }
            Err(error) => break error,
        }
    };
    assert_eq!(
        (good, error.kind(), error.offset()),
        (2, ErrorKind::Corrupt, Some(2))
    );
    assert_says(
        &error,
        &["orders-0", "checksum", "next batch starts at offset 5"],
    );
    assert_eq!(
        (
            consumer.paused(),
            consumer.position(&partition(0)).await.unwrap()
        ),
        (vec![partition(0)], 2)
    );

    append(&cluster, 1, 1);
    assert_eq!(read_for(&mut consumer, MINUTE).await.last(), Some(&(1, 2)));
    consumer.resume([&partition(0)]).unwrap();
    assert_eq!(consumer.poll(MINUTE).await.unwrap_err().offset(), Some(2));
    consumer.seek(&partition(0), 5).unwrap();
    assert_eq!(offsets(&mut consumer).await, [5]);
}

#[tokio::test(start_paused = true)]
async fn bytes_without_a_whole_batch_are_an_error_and_not_a_loop() {
    let cluster = cluster(1, 1, 2);
    cluster.on_next(edit_first(|data| {
        data.records = data.records.take().map(|it| it.slice(..30))
    }));
    let error = assigned(builder(&cluster), 1)
        .poll(MINUTE)
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.offset()),
        (ErrorKind::Corrupt, Some(0))
    );
}

#[tokio::test(start_paused = true)]
async fn a_record_that_does_not_decode_names_its_place() {
    let cluster = cluster(1, 1, 2);
    let records = assigned(builder(&cluster), 1).poll(MINUTE).await.unwrap();
    let error = records
        .iter()
        .nth(1)
        .unwrap()
        .value_as::<i64>()
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.partition(), error.offset()),
        (ErrorKind::Serialization, Some(&partition(0)), Some(1))
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_decompresses_past_the_limit_is_refused() {
    let cluster = cluster(1, 1, 0);
    cluster.append_batch(
        &partition(0),
        &batch(&[&[0; 1 << 20]], Compression::Zstd, Stamp::NONE),
    );
    let mut consumer = assigned(
        builder(&cluster).set("max.decompressed.batch.bytes", 100_000),
        1,
    );
    let error = consumer.poll(MINUTE).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    assert_says(&error, &["max.decompressed.batch.bytes"]);
}

#[tokio::test(start_paused = true)]
async fn aborted_records_and_markers_are_hidden_and_passed() {
    let cluster = cluster(1, 1, 0);
    let write = |producer_id| {
        let stamp = Stamp {
            producer_id,
            producer_epoch: 0,
            base_sequence: 0,
            transactional: true,
        };
        cluster.append_batch(&partition(0), &batch(&[b"x"], Compression::None, stamp))
    };
    let end = |producer_id, commit| {
        cluster.append_batch(
            &partition(0),
            &RecordBatch::marker(producer_id, 0, commit, 0),
        )
    };
    let (_, kept, _) = (write(1), write(2), write(3));
    let _ = (
        end(3, false),
        write(1),
        end(1, false),
        end(2, true),
        end(4, false),
    );
    let kept_too = write(1);
    let stable_end = end(1, true) + 1;
    let open = write(5);

    cluster.on_next(edit_first(|data| {
        data.aborted_transactions
            .as_mut()
            .unwrap()
            .sort_by_key(|it| -it.first_offset)
    }));
    let mut consumer = assigned(
        builder(&cluster)
            .group(GROUP)
            .isolation_level(IsolationLevel::ReadCommitted),
        1,
    );
    assert_eq!(
        read_for(&mut consumer, MINUTE).await,
        [(0, kept), (0, kept_too)]
    );
    consumer.commit_sync().await.unwrap();
    assert_eq!(
        (committed(&cluster, 0), consumer.current_lag(&partition(0))),
        (Some(stable_end), Some(0))
    );
    assert_eq!(
        offsets(&mut assigned(builder(&cluster), 1)).await,
        [0, 1, 2, 4, kept_too, open]
    );
}

#[tokio::test(start_paused = true)]
async fn a_follower_that_lacks_the_offset_sends_the_reader_back_to_the_leader() {
    let cluster = cluster(2, 1, 2);
    cluster.prefer_replica(&partition(0), Some(2));
    let mut consumer = assigned(builder(&cluster).set("client.rack", "east"), 1);
    let mut events = consumer.events();
    assert_eq!(offsets(&mut consumer).await, [0, 1]);
    assert_eq!(cluster.seen::<FetchRequest>().last().unwrap().node, 2);

    cluster.prefer_replica(&partition(0), None);
    cluster.intercept::<FetchRequest>(|seen| {
        if seen.node == 2 {
            Action::Fail(ErrorCode::OFFSET_OUT_OF_RANGE)
        } else {
            Action::Pass
        }
    });
    read_for(&mut consumer, 5 * SECOND).await;
    append(&cluster, 0, 1);
    assert_eq!(offsets(&mut consumer).await, [2]);
    assert_eq!(
        (
            cluster.seen::<FetchRequest>().last().unwrap().node,
            news(&mut events).len()
        ),
        (1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_partition_gets_its_turn_at_a_follower_with_a_backlog_and_its_lease_still_ends() {
    let cluster = cluster(2, 8, 0);
    cluster.prefer_replica(&partition(0), Some(2));
    append(&cluster, 0, 1);
    for number in [1, 3, 5, 7].repeat(20) {
        append(&cluster, number, 1);
    }
    let builder = builder(&cluster)
        .set("client.rack", "east")
        .set("fetch.max.bytes", 1);
    let mut consumer = assigned(
        builder.set("metadata.max.age.ms", 1000).max_poll_records(1),
        8,
    );
    let mut polls = 0;
    while consumer.recv().await.unwrap().partition() != 0 {
        runtime::sleep(SECOND).await;
        polls += 1;
    }
    assert!(polls < 10, "it waited for {polls} records of the others");

    cluster.prefer_replica(&partition(0), None);
    read_for(&mut consumer, 3 * SECOND).await;
    append(&cluster, 0, 1);
    assert_eq!(offsets(&mut consumer).await, [1]);
    let asks_for_it = |request: &FetchRequest| {
        request
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .any(|row| row.partition == 0)
    };
    let seen = cluster.seen::<FetchRequest>();
    assert_eq!(
        seen.iter()
            .rfind(|seen| asks_for_it(&seen.request))
            .unwrap()
            .node,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_leader_hint_is_followed_without_metadata() {
    let cluster = cluster(2, 1, 1);
    let mut consumer = assigned(builder(&cluster), 1);
    offsets(&mut consumer).await;
    cluster.intercept::<MetadataRequest>(|_| Action::DropRequest);
    cluster.move_leader(&partition(0), 2).unwrap();
    append(&cluster, 0, 1);
    assert_eq!(read_for(&mut consumer, 2 * SECOND).await, [(0, 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_session_names_only_what_changed_and_a_refused_one_costs_a_full_fetch() {
    let cluster = cluster(1, 5, 1);
    let mut consumer = assigned(builder(&cluster), 5);
    assert_eq!(read_for(&mut consumer, 5 * SECOND).await.len(), 5);
    let last = || cluster.seen::<FetchRequest>().pop().unwrap().request;
    assert!(last().session_epoch > 1 && last().topics.is_empty());

    cluster.evict_fetch_sessions();
    cluster.intercept::<FetchRequest>(|_| {
        Action::edit(|reply: &mut FetchResponse| reply.session_id = 0)
    });
    append(&cluster, 3, 1);
    assert_eq!(read_for(&mut consumer, 5 * SECOND).await, [(3, 1)]);
    assert_eq!(
        (
            last().session_id,
            last().session_epoch,
            last().topics[0].partitions.len()
        ),
        (0, 0, 5)
    );
}

#[tokio::test(start_paused = true)]
async fn a_repeated_fetch_takes_up_each_change_at_once() {
    let cluster = cluster(1, 3, 0);
    let mut consumer = assigned(builder(&cluster).set("fetch.max.wait.ms", 10), 3);
    let step = SECOND / 20;
    assert_eq!(read_for(&mut consumer, step).await, []);
    for offset in 0..3 {
        append(&cluster, 1, 1);
        assert_eq!(read_for(&mut consumer, step).await, [(1, offset)]);
    }
    let requests = || {
        cluster
            .seen::<FetchRequest>()
            .into_iter()
            .map(|seen| seen.request)
    };
    let named = requests()
        .skip(1)
        .flat_map(|request| request.topics)
        .flat_map(|topic| topic.partitions);
    assert_eq!(
        Vec::from_iter(named.map(|it| (it.partition, it.fetch_offset))),
        [(1, 1), (1, 2), (1, 3)]
    );

    consumer.pause([&partition(2)]).unwrap();
    assert_eq!(read_for(&mut consumer, step).await, []);
    let forgotten = requests()
        .flat_map(|request| request.forgotten_topics_data)
        .flat_map(|topic| topic.partitions);
    assert_eq!(Vec::from_iter(forgotten), [2]);
    append(&cluster, 2, 1);
    consumer.resume([&partition(2)]).unwrap();
    assert_eq!(read_for(&mut consumer, step).await, [(2, 0)]);
    consumer.seek(&partition(1), 2).unwrap();
    assert_eq!(read_for(&mut consumer, step).await, [(1, 2)]);
}

#[tokio::test(start_paused = true)]
async fn a_throttled_empty_fetch_is_no_error() {
    let cluster = cluster(1, 1, 1);
    cluster.throttle(SECOND);
    let mut consumer = assigned(builder(&cluster), 1);
    assert_eq!(read_for(&mut consumer, 10 * SECOND).await, []);
    assert!(
        cluster.seen::<FetchRequest>().len() <= 11
            && consumer.metrics().get(Metric::ThrottleMicros) > 0
    );
    cluster.throttle(Duration::ZERO);
    assert_eq!(offsets(&mut consumer).await, [0]);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_stays_within_the_budget_and_starves_no_partition() {
    const BUDGET: u64 = 40_000;
    let cluster = cluster(3, 30, 0);
    let hundred = batch(&[&[7; 10][..]; 100], Compression::None, Stamp::NONE);
    (0..30 * 20).for_each(|index| _ = cluster.append_batch(&partition(index % 30), &hundred));
    let mut consumer = assigned(
        builder(&cluster)
            .set("fetch.buffer.bytes", BUDGET)
            .set("max.partition.fetch.bytes", 2000),
        30,
    );
    let mut counts = [0; 30];
    while counts.iter().sum::<usize>() < 30 * 1000 {
        consumer
            .poll(MINUTE)
            .await
            .unwrap()
            .iter()
            .for_each(|record| counts[record.partition() as usize] += 1);
        runtime::sleep(SECOND).await;
        assert!(consumer.metrics().get(Metric::BufferBytes) <= BUDGET);
    }
    assert!(counts.iter().all(|&count| count >= 500), "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_poll_holds_little_of_a_compressed_backlog_and_a_batch_past_the_budget_gets_through() {
    let cluster = cluster(1, 1, 0);
    let small = batch(&[&[0; 10_000]], Compression::Lz4, Stamp::NONE);
    (0..100).for_each(|_| _ = cluster.append_batch(&partition(0), &small));
    cluster.append(&partition(0), [vec![0; 500_000]]);
    let mut consumer = assigned(builder(&cluster).set("fetch.buffer.bytes", 100_000), 1);
    assert!(offsets(&mut consumer).await.len() <= 3);
    assert_eq!(
        read_for(&mut consumer, MINUTE).await.last(),
        Some(&(0, 100))
    );
}

#[tokio::test(start_paused = true)]
async fn neither_held_records_nor_a_paused_partition_stall_the_rest() {
    let cluster = cluster(1, 2, 0);
    (0..200).for_each(|index| append(&cluster, index % 2, 100));
    let mut consumer = assigned(
        builder(&cluster)
            .set("fetch.buffer.bytes", 8000)
            .max_poll_records(50),
        2,
    );
    let mut held = vec![consumer.poll(MINUTE).await.unwrap()];
    consumer.pause([&partition(0)]).unwrap();
    while consumer.position(&partition(1)).await.unwrap() < 10_000 {
        held.push(consumer.poll(MINUTE).await.unwrap());
        assert!(!held.last().unwrap().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_that_the_broker_finds_corrupt_is_one_error_after_the_records_before_it() {
    let cluster = cluster(1, 1, 2);
    cluster.on_next::<FetchRequest>(Action::Pass);
    let corrupt = cluster.intercept::<FetchRequest>(|_| Action::Fail(ErrorCode::CORRUPT_MESSAGE));
    let mut consumer = assigned(builder(&cluster), 1);
    runtime::sleep(SECOND).await;
    assert_eq!(offsets(&mut consumer).await, [0, 1]);
    let error = consumer.poll(MINUTE).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.recovery(), error.offset()),
        (ErrorKind::Corrupt, Recovery::GiveUp, Some(2))
    );

    let fetches = cluster.seen::<FetchRequest>().len();
    assert_eq!(read_for(&mut consumer, MINUTE).await, []);
    assert_eq!(
        (cluster.seen::<FetchRequest>().len(), consumer.paused()),
        (fetches, vec![partition(0)])
    );
    corrupt.remove();
    append(&cluster, 0, 1);
    consumer.resume([&partition(0)]).unwrap();
    assert_eq!(offsets(&mut consumer).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_keeps_failing_or_is_silent_makes_the_consumer_look_for_another() {
    macro_rules! at_broker_1 {
        ($request:ty, $action:expr) => {
            |cluster| {
                _ = cluster.intercept::<$request>(|seen| {
                    if seen.node == 1 {
                        $action
                    } else {
                        Action::Pass
                    }
                })
            }
        };
    }
    let faults: [fn(&Cluster); 3] = [
        at_broker_1!(FetchRequest, Action::Fail(ErrorCode::REQUEST_TIMED_OUT)),
        at_broker_1!(
            ListOffsetsRequest,
            Action::Fail(ErrorCode::REQUEST_TIMED_OUT)
        ),
        at_broker_1!(FetchRequest, Action::DropRequest),
    ];
    for fault in faults {
        let cluster = cluster(2, 1, 1);
        fault(&cluster);
        let mut consumer = assigned(builder(&cluster), 1);
        assert_eq!(read_for(&mut consumer, 2 * SECOND).await, []);
        cluster.move_leader(&partition(0), 2).unwrap();
        assert_eq!(read_for(&mut consumer, 10 * SECOND).await, [(0, 0)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_falls_silent_after_a_huge_batch_does_not_keep_the_budget() {
    let cluster = cluster(2, 2, 0);
    cluster.append(&partition(0), [vec![0; 500_000]]);
    cluster.on_next::<FetchRequest>(Action::Pass);
    let mut consumer = assigned(builder(&cluster).set("fetch.buffer.bytes", 100_000), 2);
    cluster.intercept::<FetchRequest>(|seen| {
        let is_first = seen
            .request
            .topics
            .iter()
            .any(|topic| topic.partitions[0].fetch_offset == 0);
        if seen.node == 1 && !is_first {
            Action::DropRequest
        } else {
            Action::Pass
        }
    });
    assert_eq!(read_for(&mut consumer, 5 * SECOND).await, [(0, 0)]);
    for offset in 0..20 {
        append(&cluster, 1, 1);
        assert_eq!(read_for(&mut consumer, 5 * SECOND).await, [(1, offset)]);
    }
}
