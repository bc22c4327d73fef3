//! Writes three records, and reads them back as a member of a group.
//!
//! It uses the brokers in `BOOTSTRAP_SERVERS`, or else a cluster inside this process.

use std::{env, time::Duration};

use ottla::{BoxError, Config, Consumer, Producer, Record, testing::Cluster};

const TOPIC: &str = "quickstart";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (config, _cluster) = match env::var("BOOTSTRAP_SERVERS") {
        Ok(servers) => (Config::new(servers), None),
        Err(_) => {
            let cluster = Cluster::start(3).await?;
            (cluster.config(), Some(cluster))
        }
    };

    let producer = Producer::builder(&config).connect().await?;
    let mut unread = Vec::new();
    for (order, state) in [
        ("order-1", "placed"),
        ("order-2", "placed"),
        ("order-1", "paid"),
    ] {
        let delivery = producer.send(TOPIC, Record::new(state).key(order)).await?;
        let written = delivery.await?;
        println!("wrote {order} {state}");
        unread.push((written.partition(), written.offset()));
    }
    producer.close().await?;

    let mut consumer = Consumer::builder(&config)
        .group("quickstart")
        .set("auto.offset.reset", "earliest")
        .connect()
        .await?;
    consumer.subscribe([TOPIC])?;
    while !unread.is_empty() {
        for record in &consumer.poll(Duration::from_secs(1)).await? {
            let (order, state): (&str, &str) = (record.key_as()?, record.value_as()?);
            println!(
                "read {order} {state} from partition {} at offset {}",
                record.partition(),
                record.offset()
            );
            unread.retain(|&place| place != (record.partition(), Some(record.offset())));
        }
    }
    consumer.commit_sync().await?;
    Ok(consumer.close().await?)
}
