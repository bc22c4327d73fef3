//! The consumer against the embedded cluster, on a paused clock.

mod acks;
mod commits;
mod fetching;
mod lifecycle;
mod locking;
mod membership;
mod observation;
mod old_formats;
mod positions;
mod racks;
mod recv;
mod stalls;
mod streams;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::task::JoinHandle;

use super::*;
use crate::{
    error::{BoxError, Error, ErrorCode, ErrorKind, Recovery},
    metrics::Metric,
    protocol::messages::*,
    runtime::{self, lock},
    testing::{Action, CapturedLog, Cluster, Gate, Release},
    types::{OffsetReset, TopicPartition},
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const TOPIC: &str = "orders";
const GROUP: &str = "billing";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Eager,
    Cooperative,
    Kip848,
}

const KINDS: [Kind; 3] = [Kind::Eager, Kind::Cooperative, Kind::Kip848];

/// Partition `p` is led by broker `p % brokers + 1`, and holds one batch of `records` records.
fn cluster(brokers: usize, partitions: i32, records: usize) -> Cluster {
    let cluster = Cluster::in_memory(brokers);
    cluster.create_topic(TOPIC, partitions).unwrap();
    (0..partitions)
        .filter(|_| records > 0)
        .for_each(|number| append(&cluster, number, records));
    cluster
}

fn append(cluster: &Cluster, number: i32, records: usize) {
    cluster.append(&partition(number), vec!["x"; records]);
}

fn partition(number: i32) -> TopicPartition {
    TopicPartition::new(TOPIC, number)
}

fn builder(cluster: &Cluster) -> ConsumerBuilder {
    Consumer::builder(&cluster.config())
        .offset_reset(OffsetReset::Earliest)
        .auto_commit(false)
}

fn member(cluster: &Cluster, kind: Kind) -> ConsumerBuilder {
    let builder = builder(cluster).group(GROUP);
    match kind {
        Kind::Eager => builder.set("partition.assignment.strategy", "range"),
        Kind::Cooperative => builder.set("partition.assignment.strategy", "cooperative-sticky"),
        Kind::Kip848 => builder.group_protocol(GroupProtocol::Consumer),
    }
}

fn subscribed(builder: ConsumerBuilder) -> Consumer {
    let mut consumer = builder.build().unwrap();
    consumer.subscribe([TOPIC]).unwrap();
    consumer
}

fn assigned(builder: ConsumerBuilder, partitions: i32) -> Consumer {
    let mut consumer = builder.build().unwrap();
    consumer.assign((0..partitions).map(partition)).unwrap();
    consumer
}

/// The offsets of the next poll that has any.
async fn offsets(consumer: &mut Consumer) -> Vec<i64> {
    consumer
        .poll(2 * MINUTE)
        .await
        .unwrap()
        .iter()
        .map(|record| record.offset())
        .collect()
}

/// Polls for this long, and gives the partition and offset of every record.
async fn read_for(consumer: &mut Consumer, time: Duration) -> Vec<(i32, i64)> {
    let (end, mut seen) = (runtime::now() + time, Vec::new());
    while runtime::now() < end {
        let records = consumer.poll(end - runtime::now()).await.unwrap();
        seen.extend(
            records
                .iter()
                .map(|record| (record.partition(), record.offset())),
        );
    }
    seen
}

/// Keeps a member polling for this long.
fn in_background(
    mut consumer: Consumer,
    time: Duration,
) -> JoinHandle<(Consumer, Vec<(i32, i64)>)> {
    tokio::runtime::Handle::current().spawn(async move {
        let seen = read_for(&mut consumer, time).await;
        (consumer, seen)
    })
}

fn committed(cluster: &Cluster, number: i32) -> Option<i64> {
    cluster
        .committed(GROUP, &partition(number))
        .map(|next| next.offset())
}

/// What has happened so far, without retries, stalls and first positions.
fn news(events: &mut Events) -> Vec<ConsumerEvent> {
    let routine = |event: &_| {
        matches!(
            event,
            ConsumerEvent::Retrying { .. }
                | ConsumerEvent::Stalled { .. }
                | ConsumerEvent::OffsetReset { from: None, .. }
        )
    };
    std::iter::from_fn(|| events.try_recv())
        .filter(|event| !routine(event))
        .collect()
}

#[track_caller]
fn assert_says(error: &Error, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
}

/// A listener that notes its calls, as in `revoked [0, 1]`, and may take time and commit on a
/// revoke.
#[derive(Clone, Default)]
struct Diary {
    lines: Arc<Mutex<Vec<String>>>,
    commits_after: Option<Duration>,
}

impl Diary {
    fn committing_after(time: Duration) -> Self {
        Self {
            commits_after: Some(time),
            ..Self::default()
        }
    }

    fn note(&self, call: &str, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        let numbers = Vec::from_iter(partitions.iter().map(TopicPartition::partition));
        lock(&self.lines).extend((!numbers.is_empty()).then(|| format!("{call} {numbers:?}")));
        Ok(())
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.lines))
    }
}

impl RebalanceListener for Diary {
    async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        self.note("assigned", rebalance.partitions())
    }

    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        if let Some(time) = self.commits_after {
            runtime::sleep(time).await;
            rebalance.commit_sync().await?;
        }
        self.note("revoked", rebalance.partitions())
    }

    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.note("lost", partitions)
    }
}
