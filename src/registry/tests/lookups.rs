//! How a schema is found, and how it is cached.

use super::*;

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
