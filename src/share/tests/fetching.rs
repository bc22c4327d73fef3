//! What is fetched and when, odd replies, and brokers that fail.

use bytes::Bytes;

use super::*;
use crate::{
    protocol::messages::share_fetch_response::{AcquiredRecords, PartitionData},
    record::{RecordBatch, Stamp},
};

fn edit_first(
    change: impl FnOnce(&mut PartitionData) + Send + 'static,
) -> Action<ShareFetchRequest> {
    Action::edit(|reply: &mut ShareFetchResponse| change(&mut reply.responses[0].partitions[0]))
}

/// The bytes of a batch of `records` records at offset `base`, before `change` and a new checksum.
fn forged(base: i64, records: usize, change: impl FnOnce(&mut [u8])) -> Bytes {
    let scratch = cluster(1, 1);
    append(&scratch, 0, records);
    let batch = scratch.batches(&partition(0))[0].placed(base, 0, None);
    let mut bytes = batch.bytes().to_vec();
    change(&mut bytes);
    let batch = RecordBatch::split_from(&mut bytes.into()).unwrap().unwrap();
    batch.restamped(Stamp::NONE).bytes().clone()
}

#[tokio::test(start_paused = true)]
async fn a_broker_without_share_groups_names_what_is_needed() {
    let old = cluster(1, 1);
    old.act_as(Release::V3_9);
    let turned_off = cluster(1, 1);
    turned_off.on_next::<ShareGroupHeartbeatRequest>(Action::Fail(ErrorCode::UNSUPPORTED_VERSION));
    for cluster in [old, turned_off] {
        let mut consumer = subscribed(builder(&cluster));
        let error = consumer.poll(MINUTE).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(
            error
                .to_string()
                .contains("Kafka 4.2 or later, or 4.1 with the feature share.version=1")
        );
        consumer.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn misuse_is_refused() {
    let cluster = cluster(1, 1);
    let no_group = ShareConsumer::builder(&cluster.config()).build();
    assert_eq!(no_group.unwrap_err().kind(), ErrorKind::Config);
    let mut consumer = builder(&cluster).build().unwrap();
    assert!(consumer.subscribe([""]).is_err() && consumer.subscribe([""; 0]).is_err());
    let error = consumer.poll(MINUTE).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidUse);
}

#[tokio::test(start_paused = true)]
async fn offsets_that_compaction_has_emptied_are_acknowledged_as_gaps() {
    for limit in [1, 2, 500] {
        let cluster = cluster(1, 1);
        // Ten offsets, of which 0, 1 and 4 are left. Each record takes eight bytes.
        let compacted = forged(0, 3, |bytes| {
            bytes[23..27].copy_from_slice(&9_i32.to_be_bytes());
            bytes[61 + 2 * 8 + 3] = 2 * 4;
        });
        cluster.append_raw(&partition(0), compacted);
        append(&cluster, 0, 1);
        let mut consumer = subscribed(builder(&cluster).record_limit().max_poll_records(limit));
        assert_eq!(
            drain(&mut consumer).await,
            [(0, 1), (1, 1), (4, 1), (10, 1)]
        );
        let metrics = consumer.metrics();
        let counts = [
            Metric::LockedRecords,
            Metric::RecordsReleased,
            Metric::LocksLost,
        ];
        assert_eq!(counts.map(|it| metrics.get(it)), [0; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_corrupt_batch_is_released_and_takes_no_other_record_with_it() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 1);
    let mut damaged = forged(1, 2, |_| {}).to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    cluster.append_raw(&partition(0), damaged);
    append(&cluster, 0, 1);
    let implicit = builder(&cluster).set("share.acknowledgement.mode", "implicit");
    let mut consumer = subscribed(implicit);
    let (mut deliveries, mut errors) = (Vec::new(), Vec::new());
    loop {
        match consumer.poll(MINUTE).await {
            Ok(records) if records.is_empty() => break,
            Ok(records) => {
                deliveries.extend(records.iter().map(|it| (it.offset(), it.delivery_count())));
            }
            Err(error) => errors.push((error.kind(), error.offset())),
        }
    }
    assert_eq!(deliveries, [(0, 1), (3, 1)]);
    assert_eq!(errors, [(ErrorKind::Corrupt, Some(1)); 5]);
}

#[tokio::test(start_paused = true)]
async fn acquired_offsets_that_the_reply_lacks_are_released_and_wild_ranges_do_no_harm() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 2);
    append(&cluster, 0, 2);
    cluster.on_next(edit_first(|row| {
        row.records.truncate(row.records.len() - 1)
    }));
    let mut consumer = subscribed(builder(&cluster));
    assert_eq!(drain(&mut consumer).await, [(0, 1), (1, 1), (2, 2), (3, 2)]);
    consumer.close().await.unwrap();

    append(&cluster, 0, 1);
    cluster.on_next(edit_first(|row| {
        let ranges = [(9, 2), (i64::MIN, i64::MAX), (4, 4), (i64::MAX, i64::MAX)];
        row.acquired_records =
            Vec::from(ranges.map(|(first_offset, last_offset)| AcquiredRecords {
                first_offset,
                last_offset,
                delivery_count: -1,
            }));
    }));
    assert_eq!(drain(&mut subscribed(builder(&cluster))).await, [(4, 1)]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_acquired_past_the_caps() {
    let by_records = |it: ShareConsumerBuilder| it.max_unfinished_records(30);
    let by_bytes = |it: ShareConsumerBuilder| it.max_unfinished_bytes(25_000);
    for cap in [by_records, by_bytes] {
        let cluster = cluster(1, 1);
        for _ in 0..20 {
            cluster.append(&partition(0), [[0; 1000]; 10]);
        }
        let mut consumer = subscribed(cap(builder(&cluster).max_poll_records(10)));
        let mut held = Vec::new();
        for _ in 0..5 {
            held.extend(jobs(&mut consumer).await);
        }
        assert_eq!(held.len(), 30);
        assert_eq!(consumer.metrics().get(Metric::LockedRecords), 30);
        for (_, ack) in held {
            ack.accept();
        }
        assert_eq!(drain(&mut consumer).await.len(), 170);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_loop_is_not_fetched_for_ahead() {
    let cluster = cluster(1, 1);
    for _ in 0..5 {
        append(&cluster, 0, 10);
    }
    let mut consumer = subscribed(builder(&cluster).max_poll_records(10));
    for _ in 0..5 {
        let ack = consumer.poll(MINUTE).await.unwrap().take_ack().unwrap();
        runtime::sleep(SECOND).await;
        assert_eq!(consumer.metrics().get(Metric::LockedRecords), 10);
        ack.accept().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn polls_that_do_not_wait_get_records() {
    let cluster = cluster(3, 3);
    append(&cluster, 2, 1);
    for builder in [builder(&cluster), builder(&cluster).record_limit()] {
        let mut consumer = subscribed(builder);
        let mut records = 0;
        for _ in 0..5 {
            records += consumer.poll(Duration::ZERO).await.unwrap().len();
            runtime::sleep(SECOND).await;
        }
        assert!(records > 0);
        consumer.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_one_record_is_kept_over_three_brokers_and_idle_ones_cost_little() {
    let cluster = cluster(3, 3);
    append(&cluster, 1, 100);
    let mut consumer = subscribed(builder(&cluster).record_limit().max_poll_records(1));
    let start = runtime::now();
    for index in 0..101 {
        if index == 50 {
            append(&cluster, 2, 1);
        }
        let [ack] = acks(&mut consumer).await;
        runtime::sleep(SECOND / 100).await;
        assert_eq!(consumer.metrics().get(Metric::LockedRecords), 1);
        ack.accept();
    }
    assert!(runtime::now() - start < 2 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_silent_broker_is_a_stall_and_holds_up_no_other() {
    let cluster = cluster(3, 3);
    let silent = cluster.coordinator(GROUP) % 3 + 1;
    let healthy = silent % 3;
    let mut consumer = subscribed(builder(&cluster).record_limit().max_poll_records(4));
    let (probe, mut events) = (consumer.health_probe(), consumer.events());
    append(&cluster, silent - 1, 1);
    drain(&mut consumer).await;
    let rule = cluster.intercept::<ShareFetchRequest>(move |seen| match seen.node == silent {
        true => Action::DropRequest,
        false => Action::Pass,
    });
    append(&cluster, healthy, 40);
    let start = runtime::now();
    let mut records = 0;
    while records < 40 {
        let mut polled = consumer.poll(MINUTE).await.unwrap();
        records += polled.len();
        polled.take_ack().unwrap().accept();
    }
    assert!(runtime::now() - start < 3 * SECOND);
    drain(&mut consumer).await;
    assert!(!probe.health().is_ready());
    let mut events = std::iter::from_fn(|| events.try_recv());
    assert!(events.any(|it| matches!(it, ConsumerEvent::Stalled { topic: Some(_), .. })));
    rule.remove();
    drain(&mut consumer).await;
    assert!(probe.health().is_ready());
}

#[tokio::test(start_paused = true)]
async fn a_late_topic_a_new_partition_and_a_quiet_spell_are_no_obstacle() {
    let cluster = cluster(2, 1);
    cluster.configure(|settings| settings.heartbeat_interval = 5 * SECOND);
    cluster.delete_topic(TOPIC);
    cluster.auto_create_topics(false);
    let mut consumer = subscribed(builder(&cluster));
    assert_eq!(drain(&mut consumer).await, []);
    assert!(!consumer.health_probe().health().is_ready());
    cluster.create_topic(TOPIC, 1).unwrap();
    append(&cluster, 0, 1);
    assert_eq!(drain(&mut consumer).await, [(0, 1)]);

    let before = cluster.seen::<ShareFetchRequest>().len();
    assert!(consumer.poll(10 * MINUTE).await.unwrap().is_empty());
    assert!(cluster.seen::<ShareFetchRequest>().len() - before <= 2 * 10 * 60 + 1);
    cluster.add_partitions(TOPIC, 2).unwrap();
    append(&cluster, 1, 1);
    assert_eq!(drain(&mut consumer).await, [(0, 1)]);
}
