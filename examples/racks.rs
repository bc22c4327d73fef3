//! Keeps a service's traffic inside its zone: it writes to leaders in its rack, and is assigned
//! partitions that have a replica there.

use std::time::Duration;

use ottla::{BoxError, Config, Consumer, OffsetReset, Producer, Record};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, group, rack] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: racks SERVERS TOPIC GROUP RACK".into());
    };
    let config = Config::new(servers).set("client.rack", rack);

    let producer = Producer::builder(&config)
        .set("partitioner.rack.aware", true)
        .connect()
        .await?;
    // A key would decide the partition, wherever its leader is.
    let written = producer.send(topic, Record::new("click")).await?.await?;
    println!("wrote to partition {}", written.partition());
    producer.close().await?;

    let mut consumer = Consumer::builder(&config)
        .group(group)
        .offset_reset(OffsetReset::Earliest)
        .connect()
        .await?;
    consumer.subscribe([topic])?;
    let records = consumer.poll(Duration::from_secs(30)).await?;
    println!("read {} from {:?}", records.len(), consumer.assignment());
    consumer.commit_sync().await?;
    Ok(consumer.close().await?)
}
