//! `ottla produce` and `ottla consume` with a registry.

use std::process::Command;

use ottla::{
    registry::Registry,
    testing::{Cluster, EmbeddedRegistry},
};
use serde_json::{Value, json};
use support::{Process, Result};

use crate::{FORMATS, path, schema};

async fn run(registry: &EmbeddedRegistry, words: &str, input: &str) -> (bool, Process) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ottla"));
    command.args(["-b", registry.config().get("bootstrap.servers").unwrap()]);
    command.args(["-X", &format!("schema.registry.url={}", registry.url())]);
    let mut process = Process::spawn(command.args(words.split(' ')));
    process.write(input);
    process.close_stdin();
    (process.wait().await.success(), process)
}

#[tokio::test(flavor = "multi_thread")]
async fn json_lines_go_in_and_come_out_in_every_format() -> Result {
    let cluster = Cluster::start(1).await?;
    let registry = cluster.start_registry()?;
    let order = json!({"id": 7, "to": {"city": "Z\u{1b}[2Jrich"}});
    for format in FORMATS {
        Registry::new(&registry.config())?
            .register(format, &schema("order", format))
            .await?;
        let words = format!(
            "produce -t {format} --subject {format} --message-type Order --key-separator ="
        );
        let (is_ok, produce) = run(
            &registry,
            &words,
            &format!("\u{feff}a={order}\r\n\nb=null\n"),
        )
        .await;
        assert!(is_ok, "{}", produce.stderr());

        let words = format!("consume -t {format} --from-beginning --exit-at-end --decode registry");
        assert_eq!(
            run(&registry, &words, "").await.1.lines(),
            [order.to_string(), "null".into()]
        );
        let line: Value =
            serde_json::from_str(&run(&registry, &(words + " --json"), "").await.1.lines()[0])?;
        assert_eq!((&line["key"], &line["value"]), (&json!("a"), &order));
    }

    let words = format!(
        "produce -t files --schema-file {} --message-type Order",
        path("order.proto")
    );
    let (is_ok, produce) = run(&registry, &words, &format!("{order}\n{{\"idd\": 1}}\n")).await;
    assert!(
        !is_ok
            && produce
                .stderr()
                .contains("line 2: cannot encode a value for files"),
        "{}",
        produce.stderr()
    );
    let words = "consume -t files --from-beginning --exit-at-end --decode registry";
    assert_eq!(
        run(&registry, words, "").await.1.lines(),
        [order.to_string()]
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_does_not_decode_stops_the_command_and_is_not_committed() -> Result {
    let cluster = Cluster::start(1).await?;
    let registry = cluster.start_registry()?;
    let file = path("address.avsc");
    assert!(
        run(
            &registry,
            &format!("produce -t mixed --schema-file {file}"),
            r#"{"city": "Oslo"}"#
        )
        .await
        .0
    );
    assert!(run(&registry, "produce -t mixed", "plain\nmore").await.0);

    let words = "consume -t mixed -g readers --from-beginning --exit-at-end";
    let (is_ok, consume) = run(&registry, &format!("{words} --decode registry"), "").await;
    assert!(
        !is_ok && consume.stderr().contains("offset 1 of mixed-0"),
        "{}",
        consume.stderr()
    );
    assert_eq!(consume.lines(), [r#"{"city":"Oslo"}"#]);
    assert_eq!(run(&registry, words, "").await.1.lines(), ["plain", "more"]);
    Ok(())
}
