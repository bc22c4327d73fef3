//! The producer against the embedded cluster, on a paused clock.

mod batching;
mod interceptors;
mod isolation;
mod lifecycle;
mod observation;
mod ownership;
mod racks;
mod sequences;
mod timeouts;
mod transactions;
mod warnings;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::*;
use crate::{
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    metrics::Metric,
    protocol::messages::*,
    runtime,
    testing::{Action, CapturedLog, Cluster, Gate, Release},
    types::TopicPartition,
};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const TOPIC: &str = "orders";

/// Partition `p` is led by broker `p % brokers + 1`.
fn cluster(brokers: usize, partitions: i32) -> Cluster {
    let cluster = Cluster::in_memory(brokers as _);
    cluster.create_topic(TOPIC, partitions as _).unwrap();
    cluster
}

fn partition(number: i32) -> TopicPartition {
    TopicPartition::new(TOPIC, number)
}

/// Requests time out after 2 seconds, and deliveries after 10.
fn impatient(cluster: &Cluster) -> ProducerBuilder {
    Producer::builder(&cluster.config())
        .request_timeout(2 * SECOND)
        .delivery_timeout(10 * SECOND)
}

/// A producer that puts each record in a batch of its own, and has written "0" to partition 0.
async fn warmed_up(cluster: &Cluster) -> Producer {
    let producer = impatient(cluster).batch_size(0).connect().await.unwrap();
    send(&producer, "0").await.await.unwrap();
    producer
}

async fn send(producer: &Producer, value: &str) -> Delivery {
    producer
        .send(TOPIC, Record::new(value).partition(0))
        .await
        .unwrap()
}

async fn send_each(
    producer: &Producer,
    values: impl IntoIterator<Item = impl ToString>,
) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    for value in values {
        deliveries.push(send(producer, &value.to_string()).await);
    }
    deliveries
}

async fn offsets(deliveries: Vec<Delivery>) -> Vec<i64> {
    let outcomes = futures_util::future::join_all(deliveries).await;
    outcomes
        .into_iter()
        .map(|outcome| outcome.unwrap().offset().unwrap())
        .collect()
}

/// The values in partition 0 that a `read_committed` consumer would get.
fn log(cluster: &Cluster) -> Vec<String> {
    let records = cluster.committed_records(&partition(0));
    records
        .into_iter()
        .map(|record| String::from_utf8(record.value.unwrap().to_vec()).unwrap())
        .collect()
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// The epoch and first sequence of each batch in partition 0.
fn stamps(cluster: &Cluster) -> Vec<(i16, i32)> {
    let batches = cluster.batches(&partition(0));
    batches
        .iter()
        .map(|batch| (batch.stamp().producer_epoch, batch.stamp().base_sequence))
        .collect()
}
