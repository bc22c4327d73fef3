//! Writes and reads a record in Avro, on a cluster and a schema registry inside the process.
//!
//! `cargo run --features avro --example avro`

use ottla::{
    Consumer, OffsetReset, Producer, ProducerRecord,
    registry::{Registry, Schema},
    testing::Cluster,
};
use serde::{Deserialize, Serialize};

const SCHEMA: &str = r#"{
  "type": "record", "name": "Order", "namespace": "shop",
  "fields": [
    {"name": "id", "type": "long"},
    {"name": "city", "type": "string"},
    {"name": "note", "type": ["null", "string"], "default": null}
  ]
}"#;

#[derive(Debug, Deserialize, Serialize)]
struct Order {
    id: i64,
    city: String,
    /// Records that were written before this field was added lack it.
    #[serde(default)]
    note: Option<String>,
}

#[tokio::main]
async fn main() -> ottla::Result<()> {
    let cluster = Cluster::start(1).await?;
    let embedded = cluster.start_registry()?;
    // A service would read its file, which has `schema.registry.url`.
    let config = embedded.config();
    let registry = Registry::new(&config)?;

    let encoder = registry.encoder(Schema::avro(SCHEMA));
    let order = Order {
        id: 7,
        city: "Oslo".into(),
        note: None,
    };
    let record = ProducerRecord::new(encoder.encode("orders", &order).await?).with_key(order.id);
    let producer = Producer::builder(&config).connect().await?;
    producer.send_record("orders", &record).await?;
    producer.close().await?;

    let builder = Consumer::builder(&config).group("billing");
    let mut consumer = builder
        .offset_reset(OffsetReset::Earliest)
        .connect()
        .await?;
    consumer.subscribe(["orders"])?;
    let record = consumer.recv().await?;
    let order: Option<Order> = registry.decode_value(&record).await?;
    println!("{order:?}");
    consumer.close().await
}
