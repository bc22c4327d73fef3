//! The processor on a share group.

use super::*;
use crate::{Provenance, ShareConsumer, testing::CapturedLog};

/// Locks last two seconds.
fn queue(partitions: i32) -> Cluster {
    let cluster = cluster(partitions);
    for (key, value) in [
        ("share.auto.offset.reset", "earliest"),
        ("share.record.lock.duration.ms", "2000"),
    ] {
        cluster.set_group_config(GROUP, key, value).unwrap();
    }
    cluster
}

fn workers(cluster: &Cluster) -> Processor {
    Processor::new(&cluster.config(), GROUP, [TOPIC]).share_group()
}

fn figure(probe: &HealthProbe, metric: Metric) -> u64 {
    probe.health().metrics().map_or(0, |it| it.get(metric))
}

/// What the group still has to deliver, each offset with its next delivery count.
async fn left_over(cluster: &Cluster) -> Vec<(i64, u32)> {
    let builder = ShareConsumer::builder(&cluster.config()).group(GROUP);
    let mut consumer = builder.build().unwrap();
    consumer.subscribe([TOPIC]).unwrap();
    let records = consumer.poll(SECOND).await.unwrap();
    Vec::from_iter(records.iter().map(|it| (it.offset(), it.delivery_count())))
}

/// Key `b` is a bad record, `f` always fails, and `o` fails once.
fn failing(processor: Processor, calls: &Log<u8>) -> Instance {
    let calls = calls.clone();
    let handler = move |record: OwnedRecord| {
        let key = record.key().unwrap()[0];
        let is_first = !calls.all().contains(&key);
        calls.add(key);
        std::future::ready(match key {
            b'b' => Err("bad"),
            b'f' => Err("failed"),
            b'o' if is_first => Err("failed"),
            _ => Ok(()),
        })
    };
    let classify = |error: &&str| match *error {
        "bad" => Verdict::BadRecord,
        _ => Verdict::Retry,
    };
    Instance::start(|stop| processor.run_classified(handler, classify, stop))
}

#[tokio::test(start_paused = true)]
async fn it_takes_only_what_it_can_start_and_keeps_the_locks() {
    let (cluster, done) = (queue(1), Log::new());
    write(&cluster, 0, &"s".repeat(25)).await;
    let processor = workers(&cluster).concurrency(4).stall_after(30 * SECOND);
    let (probe, handle) = (processor.health_probe(), processor.handle());
    let instance = Instance::taking(processor, &done, by_key);
    sleep(20 * SECOND).await;
    assert_eq!(figure(&probe, Metric::LockedRecords), 4);
    assert!(probe.health().is_ready() && probe.health().running() == 4);
    handle.set_concurrency(6).unwrap();
    sleep(20 * SECOND).await;
    assert_eq!(figure(&probe, Metric::LockedRecords), 6);
    assert_eq!(probe.health().stalled().len(), 4);

    let second = Instance::taking(workers(&cluster), &done, by_key);
    until(|| done.len() == 25).await;
    instance.stop().await.unwrap();
    second.stop().await.unwrap();
    let mut offsets = offsets(&done);
    offsets.sort();
    assert_eq!(offsets, Vec::from_iter(0..25));
    assert_eq!(left_over(&cluster).await, []);
    assert!(!probe.health().is_live());
}

#[tokio::test(start_paused = true)]
async fn a_test_can_stop_it_once_the_group_has_caught_up() {
    let cluster = queue(2);
    write(&cluster, 0, "abc").await;
    write(&cluster, 1, "de").await;
    let handler = async |_: OwnedRecord| {
        sleep(SECOND).await;
        Ok(())
    };
    let processor = workers(&cluster).concurrency(1);
    let run = processor.run(handler, cluster.caught_up(GROUP, [TOPIC]));
    let ended = tokio::time::timeout(60 * SECOND, run).await;
    ended.unwrap().unwrap();
    assert_eq!(left_over(&cluster).await, []);
}

#[tokio::test(start_paused = true)]
async fn verdicts_become_accept_release_and_reject() {
    let (cluster, calls) = (queue(1), Log::new());
    write(&cluster, 0, "abfo").await;
    let processor = workers(&cluster);
    let probe = processor.health_probe();
    let instance = failing(processor, &calls);
    sleep(60 * SECOND).await;
    let mut keys = calls.all();
    keys.sort();
    assert_eq!(keys, b"abffffoo");
    let acks = [
        Metric::RecordsAccepted,
        Metric::RecordsReleased,
        Metric::RecordsRejected,
    ];
    assert_eq!(acks.map(|it| figure(&probe, it)), [2, 4, 2]);
    assert_eq!((probe.health().retries(), probe.health().skipped()), (4, 2));
    instance.stop().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failure_can_write_a_dead_letter_or_stop_the_processor() {
    let cluster = queue(1);
    cluster.create_topic("dead", 1).unwrap();
    write(&cluster, 0, "af").await;
    let action = OnFailure::DeadLetter("dead".into());
    let instance = failing(workers(&cluster).on_failure(action), &Log::new());
    let dead = TopicPartition::new("dead", 0);
    until(|| !cluster.records(&dead).is_empty()).await;
    instance.stop().await.unwrap();
    let mut reader = Consumer::builder(&config(&cluster)).build().unwrap();
    reader.assign([dead]).unwrap();
    let letter = reader.recv().await.unwrap();
    assert_eq!(Provenance::of(&letter).unwrap().offset(), 1);

    write(&cluster, 0, "b").await;
    let instance = failing(workers(&cluster).on_failure(OnFailure::Stop), &Log::new());
    assert_eq!(instance.task.await.unwrap().unwrap_err().offset(), Some(2));
    assert_eq!(left_over(&cluster).await, [(2, 2)]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_and_a_pause_use_up_no_delivery() {
    let (cluster, done) = (queue(2), Log::new());
    let limit = cluster.set_group_config(GROUP, "share.delivery.count.limit", 1);
    limit.unwrap();
    write(&cluster, 0, &"a".repeat(50)).await;
    let config = cluster.config().set("max.poll.interval.ms", 10_000);
    let processor = Processor::new(&config, GROUP, [TOPIC]);
    let processor = processor.share_group().concurrency(8);
    let (probe, handle) = (processor.health_probe(), processor.handle());
    let (back_at, log) = (runtime::now() + 120 * SECOND, done.clone());
    let handler = move |record: OwnedRecord| {
        let is_up = runtime::now() >= back_at;
        if is_up {
            log.add((record.partition(), record.offset()));
        }
        std::future::ready(if is_up { Ok(()) } else { Err("down") })
    };
    let instance =
        Instance::start(|stop| processor.run_classified(handler, |_| Verdict::Outage, stop));
    sleep(100 * SECOND).await;
    assert!(probe.health().outage().is_some() && !probe.health().is_ready());
    assert_eq!(figure(&probe, Metric::LockedRecords), 8);
    until(|| done.len() == 50).await;

    handle.pause();
    sleep(SECOND).await;
    write(&cluster, 1, "aaa").await;
    sleep(30 * SECOND).await;
    assert_eq!((done.len(), figure(&probe, Metric::LockedRecords)), (50, 0));
    assert!(probe.health().is_ready());
    handle.resume();
    until(|| done.len() == 53).await;
    assert_eq!(figure(&probe, Metric::LocksLost), 0);
    instance.stop().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_leaves_the_records_to_others() {
    let (cluster, done) = (queue(1), Log::new());
    write(&cluster, 0, &"a".repeat(40)).await;
    let processor = workers(&cluster).rate_limit(2, SECOND);
    let probe = processor.health_probe();
    let _instance = Instance::taking(processor, &done, |_| Duration::ZERO);
    for _ in 0..100 {
        sleep(SECOND / 10).await;
        assert!(figure(&probe, Metric::LockedRecords) <= 1);
    }
    assert!((20..=21).contains(&done.len()), "{}", done.len());
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_for_running_calls_up_to_the_drain_timeout() {
    let (cluster, done) = (queue(1), Log::new());
    write(&cluster, 0, "sxa").await;
    let processor = workers(&cluster).concurrency(2).drain_timeout(90 * SECOND);
    let probe = processor.health_probe();
    let instance = Instance::taking(processor, &done, by_key);
    until(|| probe.health().running() == 2).await;
    instance.stop().await.unwrap();
    assert_eq!(offsets(&done), [0]);
    assert_eq!(left_over(&cluster).await, [(1, 2), (2, 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_of_one_partition_and_its_bad_record_is_found() {
    let (cluster, batches) = (queue(2), Log::new());
    write(&cluster, 0, "aaaab").await;
    write(&cluster, 1, "cbc").await;
    let processor = Processor::matching(&cluster.config(), GROUP, "ord.*").share_group();
    let (probe, log) = (processor.health_probe(), batches.clone());
    let handler = move |records: Vec<OwnedRecord>| {
        let keys = String::from_iter(records.iter().map(|it| it.key_as::<&str>().unwrap()));
        log.add(keys.clone());
        std::future::ready(if keys.contains('b') {
            Err("bad")
        } else {
            Ok(())
        })
    };
    let _instance = Instance::start(|stop| {
        processor.run_batches_classified(4, SECOND, handler, |_| Verdict::BadRecord, stop)
    });
    until(|| figure(&probe, Metric::RecordsRejected) == 2).await;
    assert_eq!(batches.all(), ["aaaa", "b", "cbc", "c", "b", "c"]);
    assert_eq!(figure(&probe, Metric::RecordsAccepted), 6);
}

#[tokio::test(start_paused = true)]
async fn a_call_has_its_span() {
    let (cluster, _subscriber) = (queue(1), CapturedLog::up_to(tracing::Level::INFO));
    write(&cluster, 0, "b").await;
    let config = cluster.config().set("enable.spans", true);
    let processor = Processor::new(&config, GROUP, [TOPIC]).share_group();
    let names = Log::new();
    let log = names.clone();
    let handler = move |_| {
        log.add(tracing::Span::current().metadata().map(|it| it.name()));
        std::future::ready(Ok(()))
    };
    let _instance = Instance::start(|stop| processor.run(handler, stop));
    until(|| names.len() == 1).await;
    assert_eq!(names.all(), [Some("process")]);
}

#[tokio::test(start_paused = true)]
async fn what_a_share_group_cannot_do_is_refused_with_the_reason() {
    let cluster = queue(1);
    let old = super::cluster(1);
    old.act_as(crate::testing::Release::V3_9);
    for (processor, words) in [
        (
            workers(&cluster).order(Order::Key),
            "several members read one partition",
        ),
        (
            workers(&cluster).order(Order::Partition),
            "Order::Partition",
        ),
        (
            workers(&cluster).retry_topics([("r", SECOND)]),
            "no retry topics",
        ),
        (workers(&old).order(Order::Unordered), "Kafka 4.2 or later"),
    ] {
        let run = processor.run(async |_| Ok(()), sleep(60 * SECOND));
        let error = run.await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
