//! Confluent's serializers for Python read what we write, and the reverse, through Apicurio.

use std::{net::TcpListener, path::Path, process::Command};

use ottla::{Producer, Record, registry::Registry};
use serde::Deserialize;
use serde_json::{Value, json};
use support::{Bed, Process, Result};

use crate::{FORMATS, schema};

const PACKAGES: [&str; 2] = ["confluent-kafka[avro,protobuf,json]", "grpcio-tools"];

#[derive(Debug, Deserialize, PartialEq)]
struct Order {
    id: i64,
    to: Address,
    #[serde(default)]
    note: Option<String>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Address {
    city: String,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka, Apicurio and Python: cargo xtask test --full"]
async fn full_each_side_reads_the_other_in_every_format_and_version() -> Result {
    let python = xtask::packages::python_with(&PACKAGES)?;
    let server = xtask::jars::built(Path::new("tests/registry/apicurio"))?
        .join("apicurio-server-0-runner.jar");
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut java = Command::new("java");
    java.args([
        "-XX:TieredStopAtLevel=1",
        &format!("-Dquarkus.http.port={port}"),
        "-jar",
    ]);
    let mut apicurio = Process::spawn(java.arg(server));
    apicurio.wait_for_line("Listening on").await;
    let url = format!("http://127.0.0.1:{port}/apis/ccompat/v6");

    let bed = Bed::apache().await;
    let registry = Registry::new(
        &bed.config()
            .set("schema.registry.url", &url)
            .set("schema.registry.request.timeout.ms", 60_000),
    )?;
    let producer = Producer::builder(&bed.config()).connect().await?;
    let values = [
        ("order", json!({"id": 7, "to": {"city": "Zürich"}})),
        (
            "order_v2",
            json!({"id": 1u64 << 40, "to": {"city": "Oslo"}, "note": "fragile"}),
        ),
    ];
    for format in FORMATS {
        let peer = async |version: &str, arguments: [&str; 3]| {
            let mut peer = Command::new(&python);
            peer.args(["-B", "tests/registry/peer.py", &url, format, version])
                .args(arguments);
            support::output(&mut peer).await.trim().to_owned()
        };
        let (ours, theirs) = (bed.topic("ours", 1).await, bed.topic("theirs", 1).await);
        for (version, value) in &values {
            let bytes = registry
                .encoder(schema(version, format))
                .message("Order")
                .encode(&ours, value)
                .await?;
            let hex = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
            let read: Value = serde_json::from_str(&peer("order_v2", ["read", &ours, &hex]).await)?;
            assert_eq!(
                Order::deserialize(read)?,
                Order::deserialize(value)?,
                "{format} {version}"
            );

            let hex = peer(version, ["write", &theirs, &value.to_string()]).await;
            let peers = Vec::from_iter(
                (0..hex.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()),
            );
            // After the id come Protobuf's message indexes, which the peer's reader only skips.
            if format != "json" {
                assert_eq!(bytes[5..], peers[5..], "{format} {version}");
            }
            producer.send(&theirs, Record::new(&peers)).await?.await?;
        }
        assert_eq!(
            registry.latest(&format!("{ours}-value")).await?.version(),
            2
        );
        let records = bed.read_all(&theirs, "read_committed").await;
        assert_eq!(records.len(), values.len());
        for (record, (version, value)) in records.iter().zip(&values) {
            assert_eq!(
                registry.decode_value(record).await?,
                Some(Order::deserialize(value)?),
                "{format} {version}"
            );
        }
    }

    let topic = bed.topic("unknown", 1).await;
    producer
        .send(&topic, Record::new(&[0, 0, 1, 0, 0, 2]))
        .await?
        .await?;
    let record = &bed.read_all(&topic, "read_committed").await[0];
    let error = registry.decode_value::<Value>(record).await.unwrap_err();
    assert!(
        !error.is_outage() && error.to_string().contains("schema 65536"),
        "{error}"
    );
    producer.send(&topic, Record::new(&[1; 20])).await?.await?;
    let by_guid = &bed.read_all(&topic, "read_committed").await[1];
    assert!(
        !registry
            .decode_value::<Value>(by_guid)
            .await
            .unwrap_err()
            .is_outage()
    );
    let wrong_path = Registry::new(&bed.config().set(
        "schema.registry.url",
        format!("http://127.0.0.1:{port}/nowhere"),
    ))?;
    assert!(
        wrong_path
            .decode_value::<Value>(record)
            .await
            .unwrap_err()
            .is_outage()
    );
    Ok(())
}
