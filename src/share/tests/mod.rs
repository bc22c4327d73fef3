//! The share consumer against the embedded cluster, on a paused clock.

mod fetching;
mod locks;

use std::time::Duration;

use super::*;
use crate::{
    consumer::{ConsumerEvent, MemberState},
    error::{ErrorCode, ErrorKind},
    fetch::OwnedRecord,
    metrics::Metric,
    protocol::messages::*,
    runtime,
    testing::{Action, Cluster, Release},
    types::TopicPartition,
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const TOPIC: &str = "jobs";
const GROUP: &str = "workers";

/// Partition `p` is led by broker `p % brokers + 1`. Locks last 30 s.
fn cluster(brokers: usize, partitions: i32) -> Cluster {
    let cluster = Cluster::in_memory(brokers);
    cluster.create_topic(TOPIC, partitions).unwrap();
    let start = cluster.set_group_config(GROUP, "share.auto.offset.reset", "earliest");
    start.unwrap();
    cluster
}

fn partition(number: i32) -> TopicPartition {
    TopicPartition::new(TOPIC, number)
}

fn append(cluster: &Cluster, number: i32, records: usize) {
    cluster.append(&partition(number), vec!["x"; records]);
}

fn builder(cluster: &Cluster) -> ShareConsumerBuilder {
    ShareConsumer::builder(&cluster.config())
        .group(GROUP)
        .manual_acks()
}

fn subscribed(builder: ShareConsumerBuilder) -> ShareConsumer {
    let mut consumer = builder.build().unwrap();
    consumer.subscribe([TOPIC]).unwrap();
    consumer
}

/// What the next poll returns within a minute.
async fn jobs(consumer: &mut ShareConsumer) -> Vec<(OwnedRecord, ShareAck)> {
    let records = consumer.poll(MINUTE).await.unwrap();
    records.with_acks().unwrap().collect()
}

async fn acks<const N: usize>(consumer: &mut ShareConsumer) -> [ShareAck; N] {
    let acks = Vec::from_iter(jobs(consumer).await.into_iter().map(|job| job.1));
    acks.try_into().unwrap()
}

/// Accepts what comes until a poll is empty, and gives each offset with its delivery count.
async fn drain(consumer: &mut ShareConsumer) -> Vec<(i64, u32)> {
    let mut deliveries = Vec::new();
    loop {
        let jobs = jobs(consumer).await;
        if jobs.is_empty() {
            return deliveries;
        }
        for (record, ack) in jobs {
            deliveries.push((record.offset(), ack.delivery_count()));
            ack.accept().await.unwrap();
        }
    }
}
