//! The admin client, lag, the offsets topic, the metrics export, and the `ottla` command that is
//! built on them.

#[cfg(feature = "cli")]
mod command;
mod doctor;
mod for_ever;
mod lag;
#[cfg(feature = "metrics")]
mod metrics;
mod offsets;
mod offsets_topic;
mod old_formats;
mod settings;
mod topics;

use std::time::UNIX_EPOCH;

use ottla::{Compression, Producer, Record, TopicPartition};
use support::{Bed, Result};

const HOUR: i64 = 3_600_000;

fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// Gives each partition ten records. That at offset N has the value "PARTITION-N", and is 10 - N
/// hours old.
async fn fill(
    bed: &Bed,
    topic: &str,
    partitions: i32,
    compression: Compression,
) -> Result<Vec<TopicPartition>> {
    let producer = Producer::builder(&bed.config())
        .compression(compression)
        .connect()
        .await?;
    for (partition, offset) in
        (0..partitions).flat_map(|partition| (0..10).map(move |offset| (partition, offset)))
    {
        let value = format!("{partition}-{offset}");
        let record = Record::new(&value)
            .partition(partition)
            .timestamp(now() - (10 - offset) * HOUR);
        drop(producer.send(topic, record).await?);
    }
    producer.close().await?;
    Ok((0..partitions)
        .map(|partition| TopicPartition::new(topic, partition))
        .collect())
}
