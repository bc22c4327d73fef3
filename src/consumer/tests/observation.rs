//! Metrics, health, interceptors and the log.

use std::collections::BTreeMap;

use tracing::Level;

use super::*;
use crate::{OffsetAndMetadata, Producer, Record, metrics::Timing};

/// A record whose timestamp is now, in a batch of its own.
async fn write(cluster: &Cluster, number: i32) {
    let producer = Producer::builder(&cluster.config()).build().unwrap();
    let record = Record::new("x").partition(number);
    producer.send(TOPIC, record).await.unwrap().await.unwrap();
}

/// Each partition's lag in records and in whole minutes.
fn lags(consumer: &Consumer) -> Vec<(i64, u64)> {
    let metrics = consumer.metrics();
    let rows = metrics.partitions().iter();
    rows.map(|row| (row.lag().unwrap(), row.lag_time().unwrap().as_secs() / 60))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn the_lag_counts_from_the_first_open_ack() {
    let cluster = cluster(1, 2, 0);
    for _ in 0..3 {
        write(&cluster, 0).await;
        runtime::sleep(10 * MINUTE).await;
    }
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative).manual_acks());
    let records = consumer.poll(MINUTE).await.unwrap().with_acks().unwrap();
    let [first, second, third] = Vec::from_iter(records).try_into().unwrap();
    read_for(&mut consumer, SECOND).await;
    assert_eq!(lags(&consumer), [(3, 30), (0, 0)]);
    third.1.done();
    assert_eq!(lags(&consumer), [(3, 30), (0, 0)]);
    first.1.done();
    assert_eq!(lags(&consumer), [(2, 20), (0, 0)]);
    assert_eq!(consumer.metrics().get(Metric::LagSeconds) / 60, 20);
    second.1.done();
    assert_eq!(lags(&consumer), [(0, 0), (0, 0)]);
    let ages = consumer.metrics().histogram(Timing::RecordAge).clone();
    assert_eq!((ages.count(), ages.mean().unwrap().as_secs() / 60), (3, 20));
}

#[tokio::test(start_paused = true)]
async fn the_lag_of_a_paused_partition_grows_though_nothing_is_fetched() {
    let cluster = cluster(2, 1, 0);
    write(&cluster, 0).await;
    let mut consumer = assigned(builder(&cluster), 1);
    assert_eq!(offsets(&mut consumer).await, [0]);
    read_for(&mut consumer, 60 * MINUTE).await;
    assert_eq!(lags(&consumer), [(0, 0)]);
    assert_eq!(consumer.metrics().histogram(Timing::RecordAge).count(), 1);

    consumer.pause([&partition(0)]).unwrap();
    read_for(&mut consumer, SECOND).await;
    let fetches = cluster.seen::<FetchRequest>().len();
    write(&cluster, 0).await;
    write(&cluster, 0).await;
    read_for(&mut consumer, 5 * MINUTE).await;
    assert_eq!(cluster.seen::<FetchRequest>().len(), fetches);
    // The quiet hour before is no lag.
    assert_eq!(lags(&consumer), [(2, 5)]);

    cluster.move_leader(&partition(0), 2).unwrap();
    write(&cluster, 0).await;
    read_for(&mut consumer, 20 * SECOND).await;
    assert_eq!(lags(&consumer), [(3, 5)]);
    // Nothing is known of the time at the new position.
    consumer.seek(&partition(0), 0).unwrap();
    read_for(&mut consumer, 2 * MINUTE + 10 * SECOND).await;
    assert_eq!(lags(&consumer), [(4, 2)]);
}

#[tokio::test(start_paused = true)]
async fn without_acks_the_last_poll_is_lag_until_the_next() {
    let cluster = cluster(1, 1, 0);
    write(&cluster, 0).await;
    let mut consumer = assigned(builder(&cluster), 1);
    assert_eq!(offsets(&mut consumer).await, [0]);
    runtime::sleep(3 * MINUTE).await;
    assert_eq!(lags(&consumer), [(1, 3)]);
    read_for(&mut consumer, SECOND).await;
    assert_eq!(lags(&consumer), [(0, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_keeps_up_looks_up_no_ends() {
    let cluster = cluster(1, 4, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative));
    read_for(&mut consumer, SECOND * 20).await;
    let lookups = cluster.seen::<ListOffsetsRequest>().len();
    read_for(&mut consumer, 10 * MINUTE).await;
    assert_eq!(cluster.seen::<ListOffsetsRequest>().len(), lookups);
}

#[tokio::test(start_paused = true)]
async fn a_deploy_is_told_in_the_log_and_a_healthy_member_is_silent() {
    for kind in KINDS {
        let (cluster, logged) = (cluster(1, 4, 1), CapturedLog::up_to(Level::INFO));
        let named = |id| {
            subscribed(
                member(&cluster, kind)
                    .auto_commit(true)
                    .set("client.id", id),
            )
        };
        let (mut old, client) = (named("old"), "client=\"old/consumer-");
        let probe = old.health_probe();
        assert!(probe.health().is_live() && !probe.health().is_ready());
        read_for(&mut old, MINUTE).await;
        let joining = "the member is joining the group";
        assert_eq!(
            logged.count(&["rebalancing", joining, client]),
            1,
            "{kind:?}"
        );
        let assigned = [
            "partitions assigned",
            "orders[0-3]",
            joining,
            "took_ms=",
            client,
        ];
        assert_eq!(logged.count(&assigned), 1, "{kind:?}");

        logged.clear();
        read_for(&mut old, 30 * MINUTE).await;
        assert_eq!(logged.count(&[]), 0, "{kind:?}");

        let new = in_background(named("new"), 2 * MINUTE);
        for _ in 0..600 {
            read_for(&mut old, SECOND / 10).await;
            assert!(probe.health().is_ready(), "{kind:?}: {}", probe.health());
        }
        let kept = crate::log::PartitionList(&old.assignment()).to_string();
        assert_eq!(
            logged.count(&["partitions assigned", &kept, "reason=", client]),
            1,
            "{kind:?}"
        );
        let metrics = old.metrics();
        assert_eq!(metrics.partitions().len(), 2);
        assert_eq!(metrics.histogram(Timing::Rebalance).count(), 2, "{kind:?}");
        assert_eq!(
            metrics.histogram(Timing::Commit).count(),
            metrics.get(Metric::Commits)
        );
        assert!(metrics.topics()[0].get(Metric::FetchedBytes) > 0);

        let handle = old.handle();
        old.close().await.unwrap();
        assert_eq!(logged.count(&["leaving the group", "closing", client]), 1);
        let (new, _) = new.await.unwrap();
        assert_eq!(new.metrics().partitions().len(), 4);
        assert!(handle.metrics().partitions().is_empty() && handle.metrics().topics().is_empty());
        assert!(!probe.health().is_live());
        assert_eq!(logged.count(&["client="]), logged.count(&[]));
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_ends_readiness_and_only_a_loop_that_is_away_ends_liveness() {
    for has_group in [true, false] {
        let cluster = cluster(1, 1, 0);
        let mut consumer = match has_group {
            true => subscribed(member(&cluster, Kind::Cooperative)),
            false => assigned(builder(&cluster), 1),
        };
        let probe = consumer.health_probe();
        let health = || (probe.health().is_live(), probe.health().is_ready());
        read_for(&mut consumer, MINUTE).await;
        assert_eq!(health(), (true, true));

        cluster.delay_replies(1, 60 * MINUTE).unwrap();
        read_for(&mut consumer, 30 * SECOND).await;
        assert_eq!(health(), (true, false));
        read_for(&mut consumer, 10 * MINUTE).await;
        assert_eq!(health(), (true, false));
        runtime::sleep(10 * MINUTE).await;
        assert_eq!(health(), (true, false));
        cluster.delay_replies(1, Duration::ZERO).unwrap();
        read_for(&mut consumer, 3 * MINUTE).await;
        assert_eq!(health(), (true, true), "{}", probe.health());

        runtime::sleep(4 * MINUTE).await;
        assert_eq!(health(), (true, true));
        runtime::sleep(2 * MINUTE).await;
        assert_eq!(health(), (false, false));
        assert_says(&probe.health().problems()[0], &["max.poll.interval.ms"]);
        read_for(&mut consumer, MINUTE).await;
        assert_eq!(health(), (true, true));
        consumer.unsubscribe().await.unwrap();
        runtime::sleep(60 * MINUTE).await;
        assert_eq!(health(), (true, true));
    }
}

/// Notes each call, and then panics.
#[derive(Clone, Default)]
struct Witness(Arc<Mutex<Vec<String>>>);

impl ConsumerInterceptor for Witness {
    fn on_consume(&self, records: &Records) {
        lock(&self.0).push(format!("polled {}", records.len()));
        panic!("no");
    }

    fn on_commit(&self, group: &str, offsets: &BTreeMap<TopicPartition, OffsetAndMetadata>) {
        let offset = offsets[&partition(0)].offset();
        lock(&self.0).push(format!("{group} committed {offset}"));
        panic!("no");
    }
}

#[tokio::test(start_paused = true)]
async fn an_interceptor_sees_polls_and_stored_offsets_and_its_panics_lose_nothing() {
    let (cluster, witness) = (cluster(1, 1, 3), Witness::default());
    let config = cluster.config().consumer_interceptor(witness.clone());
    let builder = Consumer::builder(&config).group(GROUP).auto_commit(false);
    let mut consumer = subscribed(builder.offset_reset(OffsetReset::Earliest));
    assert_eq!(consumer.recv().await.unwrap().offset(), 0);
    cluster.on_next::<OffsetCommitRequest>(Action::Fail(ErrorCode::GROUP_AUTHORIZATION_FAILED));
    consumer.commit_sync().await.unwrap_err();
    assert_eq!(read_for(&mut consumer, MINUTE).await, [(0, 1), (0, 2)]);
    consumer.commit_sync().await.unwrap();
    let commit = format!("{GROUP} committed 3");
    assert_eq!(*lock(&witness.0), ["polled 1", "polled 2", &commit]);
    assert_eq!(consumer.metrics().get(Metric::InterceptorPanics), 3);
    assert_eq!(committed(&cluster, 0), Some(3));
}
