//! Gathers records into bulk writes, and writes and commits what it has before a partition goes to
//! another member.
//!
//! The poll loop and the listener share the gathered records through a mutex. Neither holds it
//! across `poll`.

use std::{sync::Arc, time::Duration};

use ottla::{
    BoxError, Config, Consumer, OffsetReset, OwnedRecord, Rebalance, RebalanceListener,
    TopicPartition,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Mutex,
};

const BULK: usize = 100;

#[derive(Clone, Default)]
struct Gathered(Arc<Mutex<Vec<OwnedRecord>>>);

impl Gathered {
    async fn write_out(&self) {
        for record in self.0.lock().await.drain(..) {
            println!("stored {} at {}", record.topic_partition(), record.offset());
        }
    }
}

impl RebalanceListener for Gathered {
    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        self.write_out().await;
        Ok(rebalance.commit_sync().await?)
    }

    /// Their new owner starts from the last commit, so these records are not ours to write any
    /// more.
    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.0
            .lock()
            .await
            .retain(|record| !partitions.contains(record.topic_partition()));
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, group] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: commit_on_revoke SERVERS TOPIC GROUP".into());
    };
    let (gathered, mut interrupt) = (Gathered::default(), signal(SignalKind::interrupt())?);
    let mut consumer = Consumer::builder(&Config::new(servers))
        .group(group)
        .auto_commit(false)
        .offset_reset(OffsetReset::Earliest)
        .listener(gathered.clone())
        .connect()
        .await?;
    consumer.subscribe([topic])?;
    loop {
        let records = tokio::select! {
            records = consumer.poll(Duration::from_secs(1)) => records?,
            // Closing revokes every partition, so the listener writes the rest.
            _ = interrupt.recv() => return Ok(consumer.close().await?),
        };
        let is_idle = records.is_empty();
        gathered.0.lock().await.extend(records);
        if is_idle || gathered.0.lock().await.len() >= BULK {
            gathered.write_out().await;
            consumer.commit_async();
        }
    }
}
