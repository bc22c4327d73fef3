//! A member of a group with a task for each partition. Ctrl-C finishes the records in hand, and
//! commits.

use ottla::{BoxError, Config, Consumer, OffsetReset, PartitionStream};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, group] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: partition_streams SERVERS TOPIC GROUP".into());
    };
    let mut consumer = Consumer::builder(&Config::new(servers))
        .group(group)
        .offset_reset(OffsetReset::Earliest)
        .manual_acks()
        .connect()
        .await?;
    consumer.subscribe([topic])?;
    let mut streams = consumer.into_partition_streams()?;

    let mut tasks = JoinSet::new();
    let mut stop = std::pin::pin!(tokio::signal::ctrl_c());
    let outcome = loop {
        tokio::select! {
            biased;
            _ = &mut stop => break Ok(()),
            Some(ended) = tasks.join_next() => if let Err(error) = ended? {
                break Err(error);
            },
            next = streams.next_stream() => match next {
                Ok(Some(stream)) => _ = tasks.spawn(store(stream)),
                ended => break ended.map(drop),
            },
        }
    };
    let closed = streams.close().await;
    Ok(outcome.and(closed)?)
}

/// What belongs to one partition, such as a file or a cache, can live in this function.
async fn store(mut stream: PartitionStream) -> ottla::Result<()> {
    while let Some(records) = stream.next_records().await? {
        for record in &records {
            println!("stored {} at {}", stream.partition(), record.offset());
        }
    }
    Ok(())
}
