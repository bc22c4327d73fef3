//! Drains, at a rebalance and at the end.

use super::*;

const EAGER: (&str, &str) = ("partition.assignment.strategy", "range");
const COOPERATIVE: (&str, &str) = ("partition.assignment.strategy", "cooperative-sticky");
const CONSUMER: (&str, &str) = ("group.protocol", "consumer");

fn member(cluster: &Cluster, (key, value): (&str, &str)) -> Processor {
    let config = config(cluster)
        .set(key, value)
        .set("max.poll.interval.ms", 5000);
    Processor::new(&config, GROUP, [TOPIC])
        .order(Order::Key)
        .drain_timeout(200 * SECOND)
}

fn sorted(done: &Log<(i32, i64)>) -> Vec<(i32, i64)> {
    let mut done = done.all();
    done.sort_unstable();
    done
}

#[tokio::test(start_paused = true)]
async fn a_drain_finishes_all_up_to_the_newest_started_and_starts_nothing_newer() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, "ssass").await;
    let instance = Instance::taking(member(&cluster, EAGER), &done, by_key);
    until(|| done.len() == 1).await;
    instance.stop().await.unwrap();
    assert_eq!((offsets(&done), committed(&cluster, 0)), (vec![2, 0, 1], 3));
}

#[tokio::test(start_paused = true)]
async fn a_handover_waits_for_slow_handlers_and_repeats_nothing() {
    for protocol in [EAGER, COOPERATIVE, CONSUMER] {
        let (cluster, done) = (cluster(2), Log::new());
        for partition in 0..2 {
            write(&cluster, partition, "sasbss").await;
        }
        let probe = |member: Processor| {
            (
                member.health_probe(),
                Instance::taking(member, &done, by_key),
            )
        };
        let (first, _running) = probe(member(&cluster, protocol));
        until(|| done.len() == 4).await;
        let (second, _running) = probe(member(&cluster, protocol));
        until(|| committed(&cluster, 0) + committed(&cluster, 1) == 12).await;

        assert_eq!(
            sorted(&done),
            Vec::from_iter((0..12).map(|n| (n / 6, i64::from(n % 6)))),
            "{protocol:?}"
        );
        for health in [first.health(), second.health()] {
            let figures = [
                Metric::AssignedPartitions,
                Metric::PartitionsLost,
                Metric::CommitFailures,
            ];
            assert_eq!(
                figures.map(|metric| health.metrics().unwrap().get(metric)),
                [1, 0, 0],
                "{protocol:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn partitions_that_stay_keep_working_during_a_drain_and_past_its_deadline_the_rest_is_reported()
 {
    for protocol in [COOPERATIVE, CONSUMER] {
        let (cluster, done, events) = (cluster(2), Log::new(), Log::new());
        for partition in 0..2 {
            write(&cluster, partition, "axbx").await;
        }
        let log = events.clone();
        let first = member(&cluster, protocol).on_event(move |event| log.add(event));
        let (probe, _first) = (first.health_probe(), Instance::taking(first, &done, by_key));
        until(|| done.len() == 4).await;
        let _second = Instance::taking(member(&cluster, protocol), &done, |_| SECOND);
        let going = || {
            events.all().into_iter().find_map(|event| match event {
                ConsumerEvent::RevocationPending { partitions } => Some(partitions[0].partition()),
                _ => None,
            })
        };
        until(|| going().is_some()).await;
        let (going, staying) = (going().unwrap(), 1 - going().unwrap());

        write(&cluster, staying, "c").await;
        sleep(100 * SECOND).await;
        assert_eq!(done.all()[4..], [(staying, 4)], "{protocol:?}");

        until(|| committed(&cluster, going) == 4).await;
        let reported = events.all().into_iter().filter_map(|event| match event {
            ConsumerEvent::DrainTimedOut { partition, offsets } => {
                Some((partition.partition(), offsets))
            }
            _ => None,
        });
        assert_eq!(Vec::from_iter(reported), [(going, 1..3)], "{protocol:?}");
        assert_eq!(
            done.all()
                .iter()
                .filter(|&&record| record == (going, 2))
                .count(),
            1,
            "{protocol:?}"
        );
        let health = probe.health();
        assert_eq!(
            (
                health.running(),
                health.metrics().unwrap().get(Metric::PartitionsLost)
            ),
            (1, 0),
            "{protocol:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn lost_partitions_cancel_their_handlers_and_are_read_again() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, "as").await;
    let _instance = Instance::taking(member(&cluster, COOPERATIVE), &done, by_key);
    until(|| committed(&cluster, 0) == 1).await;
    cluster.evict_member(GROUP, &cluster.members(GROUP)[0]);
    until(|| committed(&cluster, 0) == 2).await;
    assert_eq!(offsets(&done), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_fenced_processor_stops_and_says_so() {
    let (cluster, done) = (cluster(1), Log::new());
    let twin = || member(&cluster, ("group.instance.id", "pod-1"));
    let first = twin();
    let (probe, first) = (first.health_probe(), Instance::taking(first, &done, by_key));
    until(|| probe.health().is_ready()).await;
    let _second = Instance::taking(twin(), &done, by_key);
    assert_eq!(
        first.task.await.unwrap().unwrap_err().kind(),
        ErrorKind::Fenced
    );
    assert_eq!(
        (probe.health().state(), probe.health().is_ready()),
        (MemberState::Fenced, false)
    );
}

#[tokio::test(start_paused = true)]
async fn records_of_a_deleted_topic_do_not_make_a_partition_that_stays_drain() {
    let (cluster, done) = (cluster(2), Log::new());
    cluster.configure(|settings| settings.auto_create_topics = false);
    let start = || Instance::taking(member(&cluster, COOPERATIVE), &done, |_| 10 * SECOND);
    for partition in 0..2 {
        write(&cluster, partition, "aaaaaaaa").await;
    }
    let _first = start();
    until(|| done.len() == 2).await;
    let admin = crate::admin::Admin::builder(&cluster.config())
        .build()
        .unwrap();
    admin.delete_topics([TOPIC]).await.all().unwrap();
    cluster.create_topic(TOPIC, 2).unwrap();
    until(|| done.len() == 4).await;

    let _second = start();
    until(|| done.len() >= 8).await;
    for partition in 0..2 {
        write(&cluster, partition, "b").await;
    }
    until(|| [0, 1].map(|partition| committed(&cluster, partition)) == [1, 1]).await;
}
