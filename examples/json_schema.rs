//! Writes and reads a record in JSON Schema, on a cluster and a schema registry inside the process.
//!
//! `cargo run --features json-schema --example json_schema`

use ottla::{
    Consumer, OffsetReset, Producer, ProducerRecord,
    registry::{Registry, Schema},
    testing::Cluster,
};
use serde::{Deserialize, Serialize};

const SCHEMA: &str = r#"{
  "title": "Order", "type": "object", "required": ["id", "city"],
  "properties": {"id": {"type": "integer", "minimum": 1}, "city": {"type": "string"}}
}"#;

#[derive(Debug, Deserialize, Serialize)]
struct Order {
    id: i64,
    city: String,
}

#[tokio::main]
async fn main() -> ottla::Result<()> {
    let cluster = Cluster::start(1).await?;
    let embedded = cluster.start_registry()?;
    // A service would read its file, which has `schema.registry.url`.
    let config = embedded.config();
    let registry = Registry::new(&config)?;

    let encoder = registry.encoder(Schema::json_schema(SCHEMA));
    let order = Order {
        id: 7,
        city: "Oslo".into(),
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
