//! What the registry adds to a format's own library, for a schema that is cached.
//!
//! The two take turns in short rounds, and each one's fastest round counts, since a shared machine
//! only ever adds time.

use std::{hint::black_box, time::Instant};

use ottla::{
    BoxError, Consumer, OwnedRecord, Producer, Record, TopicPartition,
    registry::{Registry, Schema},
    testing::Cluster,
};
use prost::Message;
use serde::{Deserialize, Serialize};

const ROUNDS: usize = 400;
const CALLS: u32 = 2000;
const MOST_OVERHEAD: f64 = 0.10;

const AVRO: &str = r#"{"type": "record", "name": "Order", "fields": [
    {"name": "id", "type": "long"}, {"name": "customer", "type": "string"}, {"name": "status", "type": "string"},
    {"name": "total", "type": "double"}, {"name": "lines", "type": {"type": "array", "items": {"type": "record", "name": "Line",
    "fields": [{"name": "sku", "type": "string"}, {"name": "count", "type": "int"}, {"name": "price", "type": "double"}]}}}]}"#;
const PROTOBUF: &str = "syntax = 'proto3';
    message Order { int64 id = 1; string customer = 2; string status = 3; double total = 4; repeated Line lines = 5; }
    message Line { string sku = 1; int32 count = 2; double price = 3; }";

#[derive(Deserialize, Message, Serialize)]
struct Order {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(string, tag = "2")]
    customer: String,
    #[prost(string, tag = "3")]
    status: String,
    #[prost(double, tag = "4")]
    total: f64,
    #[prost(message, repeated, tag = "5")]
    lines: Vec<Line>,
}

#[derive(Deserialize, Message, Serialize)]
struct Line {
    #[prost(string, tag = "1")]
    sku: String,
    #[prost(int32, tag = "2")]
    count: i32,
    #[prost(double, tag = "3")]
    price: f64,
}

fn order(lines: i32) -> Order {
    let line = |count| Line {
        sku: format!("sku-{count:08}"),
        count,
        price: 9.5,
    };
    Order {
        id: 123_456_789,
        customer: "customer-0000004711".into(),
        status: "paid".into(),
        total: 47.5,
        lines: (1..=lines).map(line).collect(),
    }
}

/// Prints a row, and gives the overhead.
async fn compare(
    name: &str,
    record: &OwnedRecord,
    alone: impl Fn(&[u8]) -> Order,
    through_registry: impl AsyncFn(&OwnedRecord) -> ottla::Result<Option<Order>>,
) -> f64 {
    let (mut library, mut ours) = (f64::MAX, f64::MAX);
    let nanos = |start: Instant| start.elapsed().as_nanos() as f64 / f64::from(CALLS);
    for _ in 0..ROUNDS {
        let start = Instant::now();
        for _ in 0..CALLS {
            black_box(alone(black_box(record).value().unwrap()));
        }
        library = library.min(nanos(start));
        let start = Instant::now();
        for _ in 0..CALLS {
            black_box(through_registry(black_box(record)).await.unwrap().unwrap());
        }
        ours = ours.min(nanos(start));
    }
    let (bytes, overhead) = (record.value().unwrap().len(), ours / library - 1.0);
    println!(
        "| {name} | {bytes} | {library:.0} | {ours:.0} | {:+.1}% |",
        overhead * 100.0
    );
    overhead
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let cluster = Cluster::in_memory(1);
    let embedded = cluster.start_registry()?;
    let config = embedded.config().set("auto.offset.reset", "earliest");
    let (registry, producer) = (
        Registry::new(&config)?,
        Producer::builder(&config).connect().await?,
    );
    let mut consumer = Consumer::builder(&config).connect().await?;
    consumer.assign([TopicPartition::new("orders", 0)])?;
    let mut written = async |schema: Schema, order: &Order| -> ottla::Result<OwnedRecord> {
        let value = registry.encoder(schema).encode("orders", order).await?;
        producer.send("orders", Record::new(&value)).await?.await?;
        consumer.recv().await
    };
    let avro: serde_avro_fast::Schema = AVRO.parse()?;
    let by_serde = async |record: &OwnedRecord| registry.decode_value(record).await;
    let by_prost = async |record: &OwnedRecord| {
        registry
            .decode_value_with(record, |it| Order::decode(it.bytes()))
            .await
    };

    println!(
        "| Format | Bytes | Library alone, ns | Through the registry, ns | More |\n|---|---|---|---|---|"
    );
    let mut worst: f64 = 0.0;
    for order in [order(0), order(3), order(30)] {
        let record = written(Schema::avro(AVRO), &order).await?;
        let alone = |bytes: &[u8]| serde_avro_fast::from_datum_slice(&bytes[5..], &avro).unwrap();
        worst = worst.max(compare("Avro", &record, alone, by_serde).await);
        let record = written(Schema::protobuf(PROTOBUF), &order).await?;
        let alone = |bytes: &[u8]| Order::decode(&bytes[6..]).unwrap();
        worst = worst.max(compare("Protobuf", &record, alone, by_prost).await);
        let record = written(Schema::json_schema("{}"), &order).await?;
        let alone = |bytes: &[u8]| serde_json::from_slice(&bytes[5..]).unwrap();
        worst = worst.max(compare("JSON Schema", &record, alone, by_serde).await);
    }
    let verdict = if worst <= MOST_OVERHEAD {
        "met"
    } else {
        "missed"
    };
    println!(
        "\nThe aim of {:.0}% is {verdict}: the most is {:.1}%",
        MOST_OVERHEAD * 100.0,
        worst * 100.0
    );
    Ok(())
}
