//! What each format writes, and what it reads back.

use super::*;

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
