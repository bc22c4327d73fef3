//! The processor and the exactly-once loop against the embedded cluster, on a paused clock.

mod bad_days;
mod exactly_once;
mod failures;
mod handovers;
mod load;
mod observation;
mod share;
mod workers;

use std::sync::{Arc, Mutex};

use tokio::{sync::oneshot, task::JoinHandle};

use super::*;
use crate::{
    consumer::{Consumer, MemberState},
    error::{ErrorCode, ErrorKind},
    metrics::Metric,
    producer::{Producer, Record},
    protocol::messages::*,
    runtime::{self, Runtime, lock, sleep},
    testing::{Action, Cluster, Gate},
    types::TopicPartition,
};

const SECOND: Duration = Duration::from_secs(1);
const GROUP: &str = "billing";
const TOPIC: &str = "orders";

fn cluster(partitions: i32) -> Cluster {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic(TOPIC, partitions).unwrap();
    cluster
}

fn config(cluster: &Cluster) -> Config {
    cluster
        .config()
        .set("auto.offset.reset", "earliest")
        .set("auto.commit.interval.ms", 100)
}

fn processor(cluster: &Cluster) -> Processor {
    Processor::new(&config(cluster), GROUP, [TOPIC])
}

/// Writes one record for each character, which is its key and its value.
async fn write(cluster: &Cluster, partition: i32, keys: &str) {
    let producer = Producer::builder(&cluster.config())
        .connect()
        .await
        .unwrap();
    for key in keys.as_bytes().chunks(1) {
        drop(
            producer
                .send(
                    TOPIC,
                    Record::new(key)
                        .key(key)
                        .header("trace", "7")
                        .partition(partition),
                )
                .await
                .unwrap(),
        );
    }
    producer.close().await.unwrap();
}

fn committed(cluster: &Cluster, partition: i32) -> i64 {
    cluster
        .committed(GROUP, &TopicPartition::new(TOPIC, partition))
        .map_or(0, |next| next.offset())
}

async fn commit(cluster: &Cluster, partition: i32, offset: impl Into<crate::OffsetAndMetadata>) {
    let consumer = Consumer::builder(&cluster.config())
        .group(GROUP)
        .build()
        .unwrap();
    consumer
        .commit_offsets_sync([(TopicPartition::new(TOPIC, partition), offset)])
        .await
        .unwrap();
}

async fn until(condition: impl Fn() -> bool) {
    let deadline = runtime::now() + 600 * SECOND;
    while !condition() {
        assert!(runtime::now() < deadline, "the condition never held");
        sleep(SECOND / 50).await;
    }
}

/// A list that handlers add to.
#[derive(Clone)]
struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    fn new() -> Self {
        Self(Arc::default())
    }

    fn add(&self, entry: T) {
        lock(&self.0).push(entry);
    }

    fn all(&self) -> Vec<T> {
        lock(&self.0).clone()
    }

    fn len(&self) -> usize {
        lock(&self.0).len()
    }
}

/// A loop on a task of its own.
struct Instance {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<Result<()>>,
}

impl Instance {
    fn start<F: Future<Output = Result<()>> + Send + 'static>(
        run: impl FnOnce(oneshot::Receiver<()>) -> F,
    ) -> Self {
        let (shutdown, signal) = oneshot::channel();
        Self {
            shutdown,
            task: Runtime::system().unwrap().spawn(run(signal)),
        }
    }

    /// Runs a handler that takes as long as `time` says, and then logs the partition and the
    /// offset.
    fn taking(
        processor: Processor,
        done: &Log<(i32, i64)>,
        time: fn(&OwnedRecord) -> Duration,
    ) -> Self {
        let done = done.clone();
        let handler = move |record: OwnedRecord| {
            let done = done.clone();
            async move {
                sleep(time(&record)).await;
                done.add((record.partition(), record.offset()));
                Ok(())
            }
        };
        Self::start(|shutdown| processor.run(handler, shutdown))
    }

    async fn stop(self) -> Result<()> {
        drop(self.shutdown);
        self.task.await.unwrap()
    }
}

/// Key `s` takes a minute, key `x` for ever, and others a second.
fn by_key(record: &OwnedRecord) -> Duration {
    match record.key() {
        Some(b"s") => 60 * SECOND,
        Some(b"x") => Duration::MAX,
        _ => SECOND,
    }
}

fn offsets(done: &Log<(i32, i64)>) -> Vec<i64> {
    done.all().into_iter().map(|(_, offset)| offset).collect()
}

#[tokio::test(start_paused = true)]
async fn each_order_lets_only_the_right_records_overtake() {
    let cases = [
        (Order::Partition, [0, 1, 2, 3]),
        (Order::Key, [1, 3, 0, 2]),
        (Order::Unordered, [3, 1, 2, 0]),
    ];
    for (order, expected) in cases {
        let (cluster, done) = (cluster(1), Log::new());
        write(&cluster, 0, "abab").await;
        let time = |record: &OwnedRecord| SECOND * [9, 2, 3, 1][record.offset() as usize];
        let instance = Instance::taking(processor(&cluster).order(order), &done, time);
        until(|| committed(&cluster, 0) == 4).await;
        instance.stop().await.unwrap();
        assert_eq!(offsets(&done), expected, "{order:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn concurrency_exceeds_the_partitions_and_keeps_to_its_limit() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, &"a".repeat(250)).await;
    let processor = processor(&cluster).order(Order::Unordered).concurrency(100);
    let probe = processor.health_probe();
    let _instance = Instance::taking(processor, &done, by_key);
    until(|| probe.health().running() > 0).await;
    sleep(SECOND / 2).await;
    for (running, finished) in [(100, 0), (100, 100), (50, 200), (0, 250)] {
        assert_eq!((probe.health().running(), done.len()), (running, finished));
        sleep(SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_stuck_key_holds_up_others_only_at_the_cap_and_shows_in_health_without_eviction() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, "axbcdefghijk").await;
    let processor = Processor::new(
        &config(&cluster).set("max.poll.interval.ms", 5000),
        GROUP,
        [TOPIC],
    );
    let processor = processor
        .order(Order::Key)
        .max_unfinished_records(5)
        .stall_after(10 * SECOND);
    let probe = processor.health_probe();
    assert!(!probe.health().is_ready());
    let instance = Instance::taking(processor, &done, by_key);
    until(|| probe.health().is_ready()).await;
    let members = cluster.members(GROUP);

    sleep(100 * SECOND).await;
    assert_eq!(
        (done.len(), committed(&cluster, 0), cluster.members(GROUP)),
        (5, 1, members)
    );
    assert_eq!(
        probe.health().to_string(),
        "not ready: Joined, 1 running, stalled on offset 1 of orders-0 for 100s"
    );
    instance.stop().await.unwrap();
    assert_eq!(
        (probe.health().state(), probe.health().running()),
        (MemberState::Closed, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_when_it_is_full_or_has_waited() {
    let (cluster, batches) = (cluster(1), Log::new());
    write(&cluster, 0, "abcdefg").await;
    let log = batches.clone();
    let handler = move |batch: Vec<OwnedRecord>| {
        log.add((
            Vec::from_iter(batch.iter().map(OwnedRecord::offset)),
            runtime::now(),
        ));
        async { Ok(()) }
    };
    let _instance =
        Instance::start(|stop| processor(&cluster).run_batches(3, 5 * SECOND, handler, stop));
    until(|| batches.len() == 2).await;
    write(&cluster, 0, "h").await;
    until(|| committed(&cluster, 0) == 8).await;
    let (offsets, times): (Vec<_>, Vec<_>) = batches.all().into_iter().unzip();
    assert_eq!(offsets, [vec![0, 1, 2], vec![3, 4, 5], vec![6, 7]]);
    assert_eq!((times[2] - times[0]).as_secs(), 5);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_run_cancels_its_handlers() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, "as").await;
    let instance = Instance::taking(processor(&cluster), &done, by_key);
    until(|| done.len() == 1).await;
    instance.task.abort();
    sleep(100 * SECOND).await;
    assert_eq!(
        (
            done.len(),
            committed(&cluster, 0),
            cluster.members(GROUP).len()
        ),
        (1, 1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn settings_that_cannot_work_are_refused_at_the_start() {
    let cluster = cluster(1);
    cluster.auto_create_topics(false);
    let cases = [
        (processor(&cluster).concurrency(0), "concurrency"),
        (
            processor(&cluster).max_unfinished_records(0),
            "ack.max.unfinished.records",
        ),
        (
            processor(&cluster).on_failure(OnFailure::DeadLetter("missing".into())),
            "dead-letter topic",
        ),
        (
            Processor::new(&config(&cluster), GROUP, [""; 0]),
            "needs a topic",
        ),
        (Processor::new(&config(&cluster), "", [TOPIC]), "group.id"),
    ];
    for (processor, expected) in cases {
        let error = processor
            .run(async |_| Ok(()), sleep(600 * SECOND))
            .await
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_record_is_handled_before_the_start_of_its_partition_is_committed() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, "old").await;
    let refusal =
        cluster.intercept::<OffsetCommitRequest>(|_| Action::Fail(ErrorCode::REQUEST_TIMED_OUT));
    let processor = Processor::new(&cluster.config(), GROUP, [TOPIC]);
    let probe = processor.health_probe();
    let _instance = Instance::taking(processor, &done, by_key);
    sleep(5 * SECOND).await;
    write(&cluster, 0, "ab").await;
    sleep(100 * SECOND).await;
    assert_eq!((done.len(), probe.health().is_ready()), (0, false));
    refusal.remove();
    until(|| done.len() == 1).await;
    assert!(committed(&cluster, 0) >= 3);
}

#[tokio::test(start_paused = true)]
async fn a_partition_without_a_leader_does_not_keep_the_others_from_starting() {
    let (cluster, done) = (cluster(2), Log::new());
    write(&cluster, 0, "ab").await;
    cluster.set_leader(&TopicPartition::new(TOPIC, 1), None);
    let _instance = Instance::taking(processor(&cluster), &done, by_key);
    sleep(10 * SECOND).await;
    assert_eq!(committed(&cluster, 0), 2);
}

#[tokio::test(start_paused = true)]
async fn one_missing_topic_shows_in_health_while_the_other_is_worked_on() {
    let (cluster, done) = (cluster(1), Log::new());
    cluster.auto_create_topics(false);
    write(&cluster, 0, "ab").await;
    let processor = Processor::new(&config(&cluster), GROUP, [TOPIC, "refunds"]);
    let probe = processor.health_probe();
    let _instance = Instance::taking(processor, &done, by_key);
    for _ in 0..100 {
        sleep(SECOND / 10).await;
        assert!(!probe.health().is_ready());
    }
    assert_eq!(done.len(), 2);
    assert!(
        probe
            .health()
            .to_string()
            .contains(r#"topic "refunds" does not exist"#),
        "{}",
        probe.health()
    );

    cluster.create_topic("refunds", 1).unwrap();
    until(|| probe.health().is_ready()).await;
    cluster.delete_topic("refunds");
    until(|| !probe.health().is_ready()).await;
}
