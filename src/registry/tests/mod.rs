//! Against the embedded registry, on a paused clock.

mod lookups;
mod outages;
mod refusals;
mod values;

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::*;
use crate::{
    Consumer, ErrorKind, ExactlyOnce, OnFailure, OwnedRecord, Processor, Producer, ProducerRecord,
    Record, TopicPartition,
    runtime::{self, Runtime},
    testing::{Cluster, EmbeddedRegistry},
};

const SECOND: Duration = Duration::from_secs(1);
const TOPIC: &str = "orders";

#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
struct Order {
    id: i64,
    #[serde(default)]
    note: Option<String>,
}

fn avro(fields: &str) -> Schema {
    Schema::avro(format!(
        r#"{{"type": "record", "name": "Purchase", "namespace": "shop", "fields": [{fields}]}}"#
    ))
}

fn schemas() -> [Schema; 3] {
    [
        avro(r#"{"name": "id", "type": "long"}, {"name": "note", "type": ["null", "string"]}"#),
        Schema::protobuf(
            "syntax = 'proto3'; package shop; message Purchase { int64 id = 1; optional string note = 2; }",
        ),
        Schema::json_schema(
            r#"{"title": "shop.Purchase", "properties": {"id": {"type": "integer"}}}"#,
        ),
    ]
}

struct Bench {
    cluster: Cluster,
    embedded: EmbeddedRegistry,
    registry: Registry,
}

impl Bench {
    fn new() -> Self {
        let cluster = Cluster::in_memory(1);
        let embedded = cluster.start_registry().unwrap();
        let registry = Registry::new(&embedded.config()).unwrap();
        Self {
            cluster,
            embedded,
            registry,
        }
    }

    fn config(&self) -> Config {
        self.embedded.config().set("auto.offset.reset", "earliest")
    }

    /// The record as a consumer gets it.
    async fn through_kafka(&self, record: Record<'_>) -> OwnedRecord {
        let producer = Producer::builder(&self.config()).connect().await.unwrap();
        let offset = producer
            .send(TOPIC, record)
            .await
            .unwrap()
            .await
            .unwrap()
            .offset()
            .unwrap();
        let mut consumer = Consumer::builder(&self.config()).connect().await.unwrap();
        let partition = TopicPartition::new(TOPIC, 0);
        consumer.assign([partition.clone()]).unwrap();
        consumer.seek(&partition, offset).unwrap();
        consumer.recv().await.unwrap()
    }

    async fn written(&self, schema: Schema, value: &impl Serialize) -> OwnedRecord {
        let bytes = self
            .registry
            .encoder(schema)
            .encode(TOPIC, value)
            .await
            .unwrap();
        self.through_kafka(Record::new(&bytes)).await
    }

    async fn refusal(&self, schema: Schema, payload: &[u8]) -> String {
        let id = self.registry.register("raw", &schema).await.unwrap().id();
        let record = self
            .through_kafka(Record::new(&[&framing::prefix(id, &[]), payload].concat()))
            .await;
        let error = self
            .registry
            .decode_value_with(&record, |it| it.to_json())
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.offset(), error.is_outage()),
            (ErrorKind::Serialization, Some(record.offset()), false)
        );
        let start = format!(
            "cannot decode the value at offset {} of orders-0 with schema {id}: ",
            record.offset()
        );
        error.to_string().strip_prefix(&start).unwrap().into()
    }
}
