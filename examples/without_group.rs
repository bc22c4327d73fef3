//! Reads every partition of a topic from its start to its present end, with no group and no
//! commits.

use std::time::Duration;

use ottla::{BoxError, Config, Consumer, TopicPartition};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: without_group SERVERS TOPIC".into());
    };
    let mut consumer = Consumer::builder(&Config::new(servers)).connect().await?;
    let layout = consumer.partitions_for(topic).await?;
    let partitions = Vec::from_iter(
        layout
            .iter()
            .map(|info| TopicPartition::new(topic.as_str(), info.partition())),
    );
    consumer.assign(partitions.clone())?;
    consumer.seek_to_beginning(&partitions)?;

    for (partition, end) in consumer.end_offsets(&partitions).await? {
        while consumer.position(&partition).await? < end {
            for record in &consumer.poll(Duration::from_millis(100)).await? {
                println!("read {} at {}", record.topic_partition(), record.offset());
            }
        }
    }
    Ok(consumer.close().await?)
}
