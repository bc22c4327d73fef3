//! Outages, the handle, retry topics, and a Kafka that is down at the start.

use std::{
    future::ready,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use super::*;
use crate::{Rebalance, Records};

const AGAIN: &str = "again";

#[derive(Debug, thiserror::Error)]
#[error("the database is down")]
struct Down;

#[tokio::test(start_paused = true)]
async fn an_hour_of_outage_gets_one_probe_at_a_time_and_then_a_ramp() {
    let (cluster, calls) = (cluster(1), Log::new());
    write(&cluster, 0, &"a".repeat(2000)).await;
    let (is_up, log) = (Arc::new(AtomicBool::new(false)), calls.clone());
    let database = is_up.clone();
    let handler = move |_| {
        let (is_up, log) = (database.load(SeqCst), log.clone());
        async move {
            log.add(runtime::now());
            sleep(SECOND / 10).await;
            is_up.then_some(()).ok_or(Down)
        }
    };
    let processor = processor(&cluster).order(Order::Unordered);
    let probe = processor.health_probe();
    let _instance =
        Instance::start(|stop| processor.run_classified(handler, |_| Verdict::Outage, stop));
    until(|| probe.health().outage().is_some()).await;
    let members = cluster.members(GROUP);
    sleep(3600 * SECOND).await;
    let probes = calls.all().split_off(64);
    assert!(probes.windows(2).all(|it| it[1] - it[0] > SECOND / 10));
    let health = probe.health();
    assert!(probes.len() < 1000 && health.stalled().is_empty() && health.retries() == 0);
    assert_eq!(cluster.members(GROUP), members);

    is_up.store(true, SeqCst);
    until(|| probe.health().outage().is_none()).await;
    assert!(probe.health().running() <= 2);
    sleep(2 * SECOND).await;
    assert_eq!(probe.health().running(), 64);
    until(|| committed(&cluster, 0) == 2000).await;
}

#[tokio::test(start_paused = true)]
async fn one_bad_record_does_not_open_the_breaker() {
    let cluster = cluster(1);
    write(&cluster, 0, "a").await;
    let processor = processor(&cluster).circuit_breaker(2);
    let handler = |_| ready(Err("bad".into()));
    let error = processor.run(handler, sleep(600 * SECOND)).await;
    assert_eq!(error.unwrap_err().offset(), Some(0));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_for_no_outage() {
    let cluster = cluster(1);
    write(&cluster, 0, "abc").await;
    let processor = processor(&cluster).order(Order::Key);
    let (probe, handler) = (processor.health_probe(), |_| ready(Err(Down)));
    let instance =
        Instance::start(|stop| processor.run_classified(handler, |_| Verdict::Outage, stop));
    until(|| probe.health().outage().is_some()).await;
    let asked = runtime::now();
    instance.stop().await.unwrap();
    assert!(runtime::now() - asked < SECOND);
    assert_eq!(committed(&cluster, 0), 0);
}

#[tokio::test(start_paused = true)]
async fn the_handle_pauses_and_changes_the_concurrency_and_the_rate() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, &"a".repeat(3000)).await;
    let processor = processor(&cluster).order(Order::Unordered).concurrency(4);
    let handle = processor.handle();
    let instance = Instance::taking(processor, &done, by_key);
    let rate = async || {
        sleep(2 * SECOND).await;
        let before = done.len();
        sleep(10 * SECOND).await;
        (done.len() - before + 5) / 10
    };
    until(|| done.len() > 0).await;
    assert_eq!(rate().await, 4);
    handle.set_concurrency(50).unwrap();
    assert_eq!(rate().await, 50);
    handle.set_rate_limit(600, 60 * SECOND).unwrap();
    assert_eq!(rate().await, 10);
    handle.pause();
    assert_eq!(rate().await, 0);
    sleep(1000 * SECOND).await;
    assert_eq!(
        handle.health().to_string(),
        "ready: Joined, 0 running, paused"
    );
    handle.remove_rate_limit();
    handle.set_concurrency(2).unwrap();
    handle.resume();
    assert_eq!(rate().await, 2);
    assert!(handle.set_concurrency(0).is_err() && handle.set_rate_limit(0, SECOND).is_err());

    handle.pause();
    instance.stop().await.unwrap();
    assert_eq!(committed(&cluster, 0), done.len() as i64);
}

#[tokio::test(start_paused = true)]
async fn a_record_waits_out_its_delay_across_a_restart_and_holds_no_call_and_no_shutdown() {
    let (cluster, calls) = (cluster(1), Log::new());
    cluster.create_topic(AGAIN, 1).unwrap();
    write(&cluster, 0, "xa").await;
    let start = || {
        let log = calls.clone();
        let handler = move |record: OwnedRecord| {
            log.add((record.topic().to_owned(), runtime::now()));
            let fails = record.topic() == TOPIC && record.key() == Some(b"x");
            ready(if fails { Err(Down.into()) } else { Ok(()) })
        };
        let processor = processor(&cluster).concurrency(1).retries(0);
        let processor = processor.retry_topics([(AGAIN, 500 * SECOND)]);
        Instance::start(|stop| processor.run(handler, stop))
    };
    let first = start();
    until(|| committed(&cluster, 0) == 2).await;
    sleep(100 * SECOND).await;
    let asked = runtime::now();
    first.stop().await.unwrap();
    assert!(runtime::now() - asked < SECOND);

    let _second = start();
    until(|| calls.len() == 3).await;
    let calls = calls.all();
    assert_eq!(
        (calls[2].0.as_str(), (calls[2].1 - calls[0].1).as_secs()),
        (AGAIN, 500)
    );
}

#[tokio::test(start_paused = true)]
async fn topics_that_would_make_a_loop_are_refused() {
    let cluster = cluster(1);
    let dead = || OnFailure::DeadLetter("orders-dead".into());
    let matching = |pattern| Processor::matching(&config(&cluster), GROUP, pattern);
    let cases = [
        (matching("orders.*").on_failure(dead()), "matches the dead"),
        (matching("a)|(b"), "bad topic pattern"),
        (
            processor(&cluster).retry_topics([(TOPIC, SECOND)]),
            "also an input",
        ),
        (processor(&cluster).rate_limit(0, SECOND), "rate limit"),
    ];
    for (processor, expected) in cases {
        let run = processor.run(async |_| Ok(()), sleep(600 * SECOND));
        let error = run.await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_waits_for_kafka_only_if_asked_and_says_why() {
    let (cluster, done) = (cluster(2), Log::new());
    write(&cluster, 0, "a").await;
    cluster.stop_broker(1).unwrap();
    let hasty = processor(&cluster).run(async |_| Ok(()), sleep(600 * SECOND));
    assert_eq!(hasty.await.unwrap_err().kind(), ErrorKind::Timeout);

    let patient = processor(&cluster).wait_for_kafka();
    let copier = ExactlyOnce::new(&config(&cluster), "copiers", [TOPIC]);
    let copier = copier.transactional_id("one").wait_for_kafka();
    let probes = [patient.health_probe(), copier.health_probe()];
    let _patient = Instance::taking(patient, &done, by_key);
    let _copier = Instance::start(|stop| copier.run(async |_: &Records, _: &Output| Ok(()), stop));
    sleep(1000 * SECOND).await;
    for health in probes.iter().map(HealthProbe::health) {
        assert!(health.to_string().contains("cannot connect"), "{health}");
    }
    cluster.start_broker(1).unwrap();
    until(|| done.len() == 1 && probes.iter().all(|it| it.health().is_ready())).await;
}

#[tokio::test(start_paused = true)]
async fn a_listener_hears_of_a_partition_before_its_first_call_and_after_its_last() {
    struct Listener(Log<(i32, i64)>);

    impl RebalanceListener for Listener {
        async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
            self.0.add((0, -1));
            Ok(rebalance.seek(&rebalance.partitions()[0], 1)?)
        }

        async fn on_partitions_revoked(&mut self, _: &Rebalance) -> Result<(), BoxError> {
            self.0.add((0, -2));
            Ok(())
        }
    }

    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, "abs").await;
    let processor = processor(&cluster).drain_timeout(100 * SECOND);
    let instance = Instance::taking(processor.listener(Listener(done.clone())), &done, by_key);
    until(|| done.len() == 2).await;
    instance.stop().await.unwrap();
    assert_eq!(offsets(&done), [-1, 1, 2, -2]);
}

#[tokio::test(start_paused = true)]
async fn a_dependency_that_is_back_for_one_call_opens_the_breaker_again() {
    let (cluster, start) = (cluster(1), runtime::now());
    write(&cluster, 0, &"a".repeat(50)).await;
    let has_flickered = AtomicBool::new(false);
    let handler = move |_| {
        let age = runtime::now() - start;
        let is_up = age > 200 * SECOND || (age > 100 * SECOND && !has_flickered.swap(true, SeqCst));
        ready(if is_up { Ok(()) } else { Err(Down.into()) })
    };
    let processor = processor(&cluster).order(Order::Unordered);
    let processor = processor.circuit_breaker(5).on_failure(OnFailure::Skip);
    let probe = processor.health_probe();
    let _instance = Instance::start(|stop| processor.run(handler, stop));
    until(|| committed(&cluster, 0) == 50).await;
    assert_eq!(probe.health().skipped(), 0);
}

#[tokio::test(start_paused = true)]
async fn calls_that_waited_out_a_pause_keep_to_a_lowered_concurrency() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, &"a".repeat(100)).await;
    let processor = processor(&cluster).order(Order::Unordered);
    let handle = processor.handle();
    handle.pause();
    let _instance = Instance::taking(processor, &done, by_key);
    sleep(100 * SECOND).await;
    handle.set_concurrency(2).unwrap();
    handle.resume();
    while done.len() < 100 {
        assert!(handle.health().running() <= 2);
        sleep(SECOND / 3).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_handover_does_not_wait_for_calls_that_a_pause_holds() {
    let (cluster, done) = (cluster(4), Log::new());
    let config = config(&cluster).set("group.protocol", "consumer");
    let member = || Processor::new(&config, GROUP, [TOPIC]).drain_timeout(500 * SECOND);
    let first = member().order(Order::Key);
    let handle = first.handle();
    for partition in 0..4 {
        write(&cluster, partition, "ssa").await;
    }
    let _first = Instance::taking(first, &done, by_key);
    until(|| done.len() == 4).await;
    // One call is left, and each partition has a record behind one that is done.
    handle.pause();
    handle.set_concurrency(1).unwrap();
    until(|| done.len() == 8).await;
    let asked = runtime::now();
    let _second = Instance::taking(member(), &done, |_| SECOND);
    until(|| done.len() == 10).await;
    assert!(runtime::now() - asked < 100 * SECOND);
}
