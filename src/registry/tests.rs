//! Against the embedded registry, on a paused clock.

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

#[tokio::test(start_paused = true)]
async fn every_format_reads_back_and_a_cached_schema_needs_no_waiting() {
    let bench = Bench::new();
    let order = Order {
        id: 1 << 60,
        note: Some("é".into()),
    };
    for schema in schemas() {
        let record = bench.written(schema, &order).await;
        let decode = || bench.registry.decode_value::<Order>(&record);
        assert_eq!(decode().await.unwrap().as_ref(), Some(&order));
        assert_eq!(
            decode().now_or_never().unwrap().unwrap().as_ref(),
            Some(&order)
        );
        let name = bench
            .registry
            .decode_value_with(&record, |it| it.type_name().map(String::from).ok_or("none"));
        assert_eq!(name.await.unwrap().unwrap(), "shop.Purchase");
    }
    let tombstone = bench.through_kafka(Record::tombstone("key")).await;
    assert_eq!(
        bench
            .registry
            .decode_value::<Order>(&tombstone)
            .await
            .unwrap(),
        None
    );
    let encoded = bench
        .registry
        .latest_encoder()
        .encode_nullable::<Order>(TOPIC, None)
        .await;
    assert_eq!(encoded.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn an_older_or_newer_writer_is_read_into_the_readers_type() {
    let bench = Bench::new();
    let newer = r#"{"name": "tags", "type": {"type": "array", "items": "string"}}, {"name": "note", "type": "string"}, {"name": "id", "type": "long"}"#;
    for (fields, value, note) in [
        (r#"{"name": "id", "type": "int"}"#, json!({"id": 7}), None),
        (
            newer,
            json!({"id": 7, "note": "n", "tags": ["a"]}),
            Some("n".into()),
        ),
    ] {
        let record = bench.written(avro(fields), &value).await;
        assert_eq!(
            bench.registry.decode_value(&record).await.unwrap(),
            Some(Order { id: 7, note })
        );
    }
}

#[tokio::test(start_paused = true)]
async fn avro_is_written_as_the_specification_says() {
    let bench = Bench::new();
    let money = r#"{"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}"#;
    let fixed =
        r#"{"type": "fixed", "name": "F", "size": 2, "logicalType": "decimal", "precision": 4}"#;
    let suit = r#"{"type": "enum", "name": "Suit", "symbols": ["A", "B"]}"#;
    let pets = r#"[{"type": "record", "name": "Cat", "fields": [{"name": "lives", "type": "int"}]},
        {"type": "record", "name": "Dog", "fields": [{"name": "good", "type": "boolean"}]}]"#;
    let defaults = r#"{"type": "record", "name": "D", "fields": [{"name": "a", "type": "int", "default": 3},
        {"name": "b", "type": "bytes", "default": "\u00ff"}, {"name": "c", "type": ["int", "null"]}]}"#;
    for (schema, value, expected) in [
        (money, json!(500), Some(&[6, 0, 0xc3, 0x50][..])),
        (money, json!("-1.28"), Some(&[2, 0x80])),
        (money, json!(1.005), None),
        (money, json!("12345678.00"), None),
        (fixed, json!(-1), Some(&[0xff, 0xff])),
        (suit, json!("B"), Some(&[2])),
        (suit, json!(7), None),
        (r#""int""#, json!(1u64 << 31), None),
        (r#""double""#, json!(2), Some(&[0, 0, 0, 0, 0, 0, 0, 0x40])),
        (r#"["double", "long"]"#, json!(-64), Some(&[2, 0x7f])),
        (
            r#"["null", "string"]"#,
            json!({"string": "a"}),
            Some(&[2, 2, b'a']),
        ),
        (pets, json!({"good": true}), Some(&[2, 1])),
        (pets, json!({"good": true, "lives": 9}), None),
        (defaults, json!({}), Some(&[6, 2, 0xff, 2])),
        (
            r#"{"type": "map", "values": "int"}"#,
            json!({"a": 1}),
            Some(&[2, 2, b'a', 2, 0]),
        ),
        (r#""bytes""#, json!([1, 2]), Some(&[1, 2])),
    ] {
        let written = bench
            .registry
            .encoder(Schema::avro(schema))
            .encode(TOPIC, &value)
            .await;
        assert_eq!(
            written.as_ref().ok().map(|bytes| &bytes[5..]),
            expected,
            "{value} as {schema}: {written:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn ordinary_rust_types_read_back_from_avro_with_references() {
    #[derive(Debug, Deserialize, PartialEq, Serialize)]
    struct Id(i64);
    #[derive(Debug, Deserialize, PartialEq, Serialize)]
    enum Status {
        Paid,
        #[serde(other)]
        Other,
    }
    #[derive(Debug, Deserialize, PartialEq, Serialize)]
    enum Place {
        Country { code: String },
        Long(Id),
    }
    #[derive(Debug, Deserialize, PartialEq, Serialize)]
    struct Parcel {
        id: Id,
        photo: Vec<u8>,
        hash: [u8; 2],
        status: Status,
        places: Vec<Place>,
        price: String,
    }

    let geo = r#"[{"type": "record", "name": "Address", "namespace": "geo", "fields": [
        {"name": "in", "type": {"type": "record", "name": "Country", "fields": [{"name": "code", "type": "string"}]}}]},
        {"type": "fixed", "name": "Hash", "size": 2}]"#;
    let schema = avro(
        r#"{"name": "id", "type": "long"}, {"name": "photo", "type": "bytes"}, {"name": "hash", "type": ".Hash"},
        {"name": "status", "type": ["null", {"type": "enum", "name": "Status", "symbols": ["Paid"]}]},
        {"name": "places", "type": {"type": "array", "items": ["long", "geo.Country"]}},
        {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}}"#,
    );
    let parcel = Parcel {
        id: Id(7),
        photo: vec![0, 255],
        hash: [1, 2],
        status: Status::Paid,
        places: vec![Place::Country { code: "NO".into() }, Place::Long(Id(47))],
        price: "500.25".into(),
    };
    let bench = Bench::new();
    let record = bench
        .written(schema.with_reference("geo", Schema::avro(geo)), &parcel)
        .await;
    assert_eq!(
        bench.registry.decode_value(&record).await.unwrap(),
        Some(parcel)
    );
    assert!(
        bench
            .refusal(Schema::avro(r#""int""#), &[0, 0])
            .await
            .contains("left over")
    );
}

#[tokio::test(start_paused = true)]
async fn a_protobuf_path_passes_over_maps_and_infinity_is_not_zero() {
    #[derive(Serialize)]
    struct Line {
        price: f64,
    }
    let text = "syntax = 'proto3'; message Order { map<string, string> tags = 1; message Line { double price = 1; } }";
    let encoder = Bench::new()
        .registry
        .encoder(Schema::protobuf(text))
        .message("Line");
    let bytes = encoder
        .encode(
            TOPIC,
            &Line {
                price: f64::INFINITY,
            },
        )
        .await
        .unwrap();
    assert_eq!(
        bytes[5..],
        [&[4, 0, 0, 9][..], &f64::INFINITY.to_le_bytes()].concat()
    );
}

#[tokio::test(start_paused = true)]
async fn a_schema_that_reaches_the_registry_a_second_late_is_found() {
    let bench = Bench::new();
    let record = bench.through_kafka(Record::new(&[0, 0, 0, 0, 1, 14])).await;
    let late = async {
        runtime::sleep(SECOND).await;
        bench
            .registry
            .register("late", &Schema::avro(r#""int""#))
            .await
    };
    let (value, _) = tokio::join!(biased; bench.registry.decode_value(&record), late);
    assert_eq!(value.unwrap(), Some(7));
}

#[tokio::test(start_paused = true)]
async fn a_header_names_the_schema_by_its_guid() {
    let bench = Bench::new();
    for (schema, path) in schemas().into_iter().zip([&[][..], &[0], &[]]) {
        let framed = bench
            .registry
            .encoder(schema)
            .for_keys()
            .encode(TOPIC, &Order::default())
            .await
            .unwrap();
        let header = [&[1][..], &[0; 12], &framed[1..5], path].concat();
        let record =
            Record::tombstone(&framed[5 + path.len()..]).header("__key_schema_id", &header);
        let record = bench.through_kafka(record).await;
        let forwarded = ProducerRecord::from(&record);
        let headers = [
            forwarded.clone().with_key(None),
            ProducerRecord::new(None).with_headers(record.headers()),
            forwarded,
        ];
        assert_eq!(headers.map(|it| it.headers().len()), [0, 0, 1]);
        assert_eq!(
            bench.registry.decode_key(&record).await.unwrap(),
            Some(Order::default())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_strategy_has_its_subject() {
    let bench = Bench::new();
    for schema in schemas() {
        let encoder = bench.registry.encoder(schema.clone());
        let by_setting = bench.config().set(
            "value.subject.name.strategy",
            "io.confluent.kafka.serializers.subject.RecordNameStrategy",
        );
        for (encoder, subject) in [
            (encoder.clone(), "orders-value"),
            (encoder.clone().for_keys(), "orders-key"),
            (
                encoder.clone().strategy(SubjectStrategy::TopicRecordName),
                "orders-shop.Purchase",
            ),
            (encoder.subject("a/b c"), "a/b c"),
            (
                Registry::new(&by_setting).unwrap().encoder(schema.clone()),
                "shop.Purchase",
            ),
        ] {
            encoder.encode(TOPIC, &Order::default()).await.unwrap();
            assert_eq!(
                bench
                    .registry
                    .latest(subject)
                    .await
                    .unwrap()
                    .schema()
                    .text(),
                schema.text()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_registering_the_subject_decides_and_the_latest_outlasts_an_outage() {
    let bench = Bench::new();
    let config = bench
        .config()
        .set("auto.register.schemas", false)
        .set("latest.cache.ttl.sec", 60);
    let registry = Registry::new(&config).unwrap();
    let (old, [new, ..]) = (avro(r#"{"name": "id", "type": "long"}"#), schemas());
    let exact = registry.encoder(old.clone());
    let latest = exact.clone().use_latest(true);
    let id = async |encoder: &Encoder| {
        encoder
            .encode(TOPIC, &json!({"id": 7}))
            .await
            .map(|bytes| bytes[4])
    };
    let error = id(&exact).await.unwrap_err();
    assert!(
        !error.is_outage() && error.to_string().contains("under orders-value"),
        "{error}"
    );

    registry.register("orders-value", &old).await.unwrap();
    assert_eq!(id(&latest).await.unwrap(), 1);
    registry.register("orders-value", &new).await.unwrap();
    bench.embedded.stop();
    runtime::sleep(61 * SECOND).await;
    assert_eq!(id(&latest).await.unwrap(), 1);
    bench.embedded.restart();
    runtime::sleep(61 * SECOND).await;
    assert_eq!(
        (id(&latest).await.unwrap(), id(&exact).await.unwrap()),
        (2, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_value_that_does_not_fit_its_schema_is_refused() {
    let bench = Bench::new();
    for schema in schemas() {
        let error = bench
            .registry
            .encoder(schema)
            .encode(TOPIC, &json!({"id": "seven"}))
            .await
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Serialization
                && error.to_string().contains("for orders with schema"),
            "{error}"
        );
    }
    let before = bench.embedded.requests();
    for schema in [
        Schema::avro("{"),
        avro(r#"{"name": "a", "type": "Missing"}"#),
        Schema::protobuf("message {"),
        Schema::json_schema("{"),
    ] {
        let error = bench
            .registry
            .encoder(schema)
            .encode(TOPIC, &0)
            .await
            .unwrap_err();
        assert!(error.to_string().contains("schema is not valid"), "{error}");
    }
    assert_eq!(bench.embedded.requests(), before);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_tasks_make_one_request_even_if_the_first_gives_up() {
    let bench = Bench::new();
    let [schema, ..] = schemas();
    let record = bench.written(schema, &Order::default()).await;
    let before = bench.embedded.requests();
    assert!(
        bench
            .registry
            .decode_value::<Order>(&record)
            .now_or_never()
            .is_none()
    );
    let tasks = (0..1000).map(|_| {
        let (registry, record) = (bench.registry.clone(), record.clone());
        Runtime::system()
            .unwrap()
            .spawn(async move { registry.decode_value::<Order>(&record).await })
    });
    assert!(
        join_all(tasks)
            .await
            .into_iter()
            .all(|outcome| outcome.unwrap().is_ok())
    );
    assert_eq!(bench.embedded.requests(), before + 1);
}

#[tokio::test(start_paused = true)]
async fn the_cache_is_bounded_and_unknown_ids_push_no_schema_out() {
    let bench = Bench::new();
    let registry = Registry::new(&bench.config().set("max.schemas.per.subject", 3)).unwrap();
    for number in 0..4 {
        registry
            .register(
                "many",
                &avro(&format!(r#"{{"name": "f{number}", "type": "int"}}"#)),
            )
            .await
            .unwrap();
    }
    let requests_for = async |ids: &[i32]| {
        let before = bench.embedded.requests();
        for &id in ids {
            runtime::sleep(SECOND).await;
            _ = registry.catalog.by_id(framing::SchemaId::Number(id)).await;
        }
        bench.embedded.requests() - before
    };
    assert_eq!(requests_for(&[1, 2, 100, 101, 102, 1, 2]).await, 2 + 3 * 4);
    assert_eq!(requests_for(&[3, 4, 2, 1]).await, 3);
}

#[tokio::test(start_paused = true)]
async fn hostile_lengths_and_nesting_are_refused() {
    let bench = Bench::new();
    let huge = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x3f];
    for kind in [
        r#""string""#,
        // Alone, bytes have no length.
        r#"{"type": "record", "name": "A", "fields": [{"name": "a", "type": "bytes"}]}"#,
        r#"{"type": "array", "items": "int"}"#,
        r#"{"type": "map", "values": "null"}"#,
    ] {
        bench.refusal(Schema::avro(kind), &huge).await;
    }
    let nulls = Schema::avro(
        r#"{"type": "array", "items": {"type": "record", "name": "A", "fields": []}}"#,
    );
    assert!(bench.refusal(nulls, &huge).await.contains("take no bytes"));
    let list = avro(r#"{"name": "next", "type": ["null", "Purchase"]}"#);
    assert!(
        bench
            .refusal(list, &[2; 100_000])
            .await
            .contains("recursivity limit")
    );
    assert!(
        bench
            .refusal(Schema::json_schema("{}"), &[b'['; 100_000])
            .await
            .contains("recursion")
    );

    let tree = || Schema::protobuf("syntax = 'proto3'; message Tree { Tree child = 1; }");
    let mut nested = Vec::new();
    for _ in 0..200 {
        nested = [
            &[0x0a, nested.len() as u8 | 0x80, (nested.len() >> 7) as u8][..],
            &nested,
        ]
        .concat();
    }
    assert!(
        bench
            .refusal(tree(), &[&[0][..], &nested].concat())
            .await
            .contains("recursion")
    );
    bench
        .refusal(tree(), &[&[0, 0x0a][..], &huge].concat())
        .await;
    assert!(
        bench
            .refusal(tree(), &[2, 2])
            .await
            .contains("a message that the schema does not have")
    );

    let any = "syntax = 'proto3'; import 'google/protobuf/any.proto'; message A { google.protobuf.Any a = 1; }";
    let sized = |tag, bytes: &[u8]| {
        [
            &[tag, bytes.len() as u8 | 0x80, (bytes.len() >> 7) as u8][..],
            bytes,
        ]
        .concat()
    };
    let mut nested = Vec::new();
    for _ in 0..400 {
        nested = [sized(0x0a, b"x/google.protobuf.Any"), sized(0x12, &nested)].concat();
    }
    assert!(
        bench
            .refusal(
                Schema::protobuf(any),
                &[vec![0], sized(0x0a, &nested)].concat()
            )
            .await
            .contains("recursion")
    );
    let mut doubling = r#""int""#.to_owned();
    for level in 0..40 {
        let again = if level == 0 {
            "int".into()
        } else {
            format!("R{}", level - 1)
        };
        doubling = format!(
            r#"{{"type": "record", "name": "R{level}", "fields": [{{"name": "a", "type": {doubling}}}, {{"name": "b", "type": "{again}"}}]}}"#
        );
    }
    assert!(
        bench
            .refusal(Schema::avro(doubling), &[0])
            .await
            .contains("records inside it")
    );

    let plain = bench.through_kafka(Record::new("{}")).await;
    let error = bench
        .registry
        .decode_value::<Value>(&plain)
        .await
        .unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("so it was not written with a schema registry"),
        "{error}"
    );
}

/// Two good records with a bad one between them, and a registry that is down for an hour.
async fn an_outage_makes_no_dead_letter<F: Future<Output = Result<()>> + Send + 'static>(
    run: impl FnOnce(Config, Registry, Arc<AtomicUsize>) -> F,
) {
    let bench = Bench::new();
    let [schema, ..] = schemas();
    bench.cluster.create_topic("dead", 1).unwrap();
    bench.written(schema.clone(), &Order::default()).await;
    bench.through_kafka(Record::new(&[0, 0, 0, 0, 99])).await;
    bench.written(schema, &Order::default()).await;
    bench.embedded.stop();
    let handled = Arc::new(AtomicUsize::new(0));
    let task = Runtime::system().unwrap().spawn(run(
        bench.config(),
        bench.registry.clone(),
        handled.clone(),
    ));
    let dead_letters = async || {
        let mut consumer =
            Consumer::builder(&bench.config().set("isolation.level", "read_committed"))
                .connect()
                .await
                .unwrap();
        consumer.assign([TopicPartition::new("dead", 0)]).unwrap();
        consumer.poll(SECOND).await.unwrap().len()
    };
    // Longer than any timeout at its default.
    runtime::sleep(900 * SECOND).await;
    assert_eq!((handled.load(SeqCst), dead_letters().await), (0, 0));
    bench.embedded.restart();
    runtime::sleep(300 * SECOND).await;
    assert!(!task.is_finished(), "{:?}", task.await);
    assert!(handled.load(SeqCst) >= 2);
    assert_eq!(dead_letters().await, 1);
}

#[tokio::test(start_paused = true)]
async fn the_processor_waits_for_the_registry_whatever_wraps_its_error() {
    for wrap in [
        |error| anyhow::Error::new(error),
        |error| anyhow::Error::new(error).context("in billing"),
    ] {
        an_outage_makes_no_dead_letter(|config, registry, handled| {
            let handler = move |record: OwnedRecord| {
                let (registry, handled) = (registry.clone(), handled.clone());
                async move {
                    registry
                        .decode_value::<Order>(&record)
                        .await
                        .map_err(wrap)?;
                    handled.fetch_add(1, SeqCst);
                    Ok(())
                }
            };
            let processor = Processor::new(&config, "billing", [TOPIC]).retry_if(|_| false);
            processor
                .on_failure(OnFailure::DeadLetter("dead".into()))
                .run(handler, std::future::pending::<()>())
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_exactly_once_loop_waits_for_the_registry() {
    an_outage_makes_no_dead_letter(|config, registry, handled| {
        let handler = async move |records: &crate::Records, output: &crate::Output| {
            for record in records {
                let order: Option<Order> = registry.decode_value(&record).await?;
                let copy = ProducerRecord::from(&record).with_value(order.map(crate::Json));
                output.send_record("copies", &copy).await?;
                handled.fetch_add(1, SeqCst);
            }
            Ok(())
        };
        let config = config.set("transactional.id", "copier-1");
        let copier = ExactlyOnce::new(&config, "copier", [TOPIC])
            .on_failure(OnFailure::DeadLetter("dead".into()));
        copier.run_borrowing(handler, std::future::pending::<()>())
    })
    .await;
}
