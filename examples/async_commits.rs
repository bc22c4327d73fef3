//! Commits after each poll without waiting, and on Ctrl-C makes one last commit that it waits for.

use std::time::Duration;

use ottla::{BoxError, Config, Consumer, OffsetReset};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, group] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: async_commits SERVERS TOPIC GROUP".into());
    };
    let mut interrupt = signal(SignalKind::interrupt())?;
    let builder = Consumer::builder(&Config::new(servers))
        .group(group)
        .auto_commit(false);
    let mut consumer = builder
        .offset_reset(OffsetReset::Earliest)
        .connect()
        .await?;
    consumer.subscribe([topic])?;
    loop {
        // A poll that loses the race has taken no records.
        let records = tokio::select! {
            records = consumer.poll(Duration::from_secs(1)) => records?,
            _ = interrupt.recv() => break,
        };
        for record in &records {
            println!("stored {} at {}", record.topic_partition(), record.offset());
        }
        consumer.commit_async();
    }
    consumer.commit_sync().await?;
    Ok(consumer.close().await?)
}
