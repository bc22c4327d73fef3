//! Values that do not fit their schema, and bytes that do not decode.

use super::*;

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
