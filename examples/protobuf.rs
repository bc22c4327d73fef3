//! Writes and reads a record in Protobuf, on a cluster and a schema registry inside the process.
//!
//! `cargo run --features protobuf --example protobuf`

use ottla::{
    Consumer, OffsetReset, Producer, ProducerRecord,
    registry::{Registry, Schema},
    testing::Cluster,
};
use prost::Message;

const SCHEMA: &str = r#"
syntax = "proto3";
package shop;

message Order {
  int64 id = 1;
  string city = 2;
}
"#;

/// `prost-build` would generate this from the schema.
#[derive(Message)]
struct Order {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(string, tag = "2")]
    city: String,
}

#[tokio::main]
async fn main() -> ottla::Result<()> {
    let cluster = Cluster::start(1).await?;
    let embedded = cluster.start_registry()?;
    // A service would read its file, which has `schema.registry.url`.
    let config = embedded.config();
    let registry = Registry::new(&config)?;

    let encoder = registry.encoder(Schema::protobuf(SCHEMA));
    let order = Order {
        id: 7,
        city: "Oslo".into(),
    };
    let record = ProducerRecord::new(encoder.frame("orders", &order.encode_to_vec()).await?)
        .with_key(order.id);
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
    let order: Option<Order> = registry
        .decode_value_with(&record, |payload| Order::decode(payload.bytes()))
        .await?;
    println!("{order:?}");
    consumer.close().await
}
