//! Keeps partition 0 for urgent records, and spreads the rest over the others by key.

use ottla::{BoxError, Config, PartitionInfo, Partitioner, Producer, Record};

struct FastLane;

impl Partitioner for FastLane {
    fn partition(
        &self,
        _: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        all: &[PartitionInfo],
    ) -> Option<i32> {
        if value == Some(b"urgent") {
            return Some(0);
        }
        // With no key or only one partition, the producer decides.
        let hash = key?.iter().fold(0usize, |hash, &byte| {
            hash.wrapping_mul(31).wrapping_add(byte.into())
        });
        Some(1 + hash.checked_rem(all.len() - 1)? as i32)
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: partitioner SERVERS TOPIC".into());
    };
    let producer = Producer::builder(&Config::new(servers))
        .partitioner(FastLane)
        .connect()
        .await?;
    for (key, value) in [
        ("order-1", "routine"),
        ("order-2", "urgent"),
        ("order-3", "routine"),
    ] {
        let written = producer
            .send(topic, Record::new(value).key(key))
            .await?
            .await?;
        println!("{key} {value} went to partition {}", written.partition());
    }
    Ok(producer.close().await?)
}
