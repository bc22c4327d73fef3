//! Typed records and the schema registry: through a cluster, in the command, and beside Confluent's
//! serializers on a real registry.

mod beside_confluent;
mod command;
mod examples;
mod logins;
#[path = "../security/web.rs"]
mod web;

use ottla::registry::Schema;

const FORMATS: [&str; 3] = ["avsc", "proto", "json"];

fn path(file: &str) -> String {
    format!(
        "{}/tests/registry/schemas/{file}",
        env!("CARGO_MANIFEST_DIR")
    )
}

/// `version` is `order` or `order_v2`. Each refers to an address.
fn schema(version: &str, extension: &str) -> Schema {
    let text = |stem: &str| std::fs::read_to_string(path(&format!("{stem}.{extension}"))).unwrap();
    let (make, name): (fn(String) -> Schema, _) = match extension {
        "avsc" => (Schema::avro, "geo.Address"),
        "proto" => (Schema::protobuf, "address.proto"),
        _ => (Schema::json_schema, "address.json"),
    };
    make(text(version)).with_reference(name, make(text("address")))
}
