use std::{collections::BTreeMap, env, path::Path, process::Command};

use support::{Bed, Result, output, wait_until};

use super::Service;

const OPENTELEMETRY: [xtask::jars::Artifact<'_>; 2] = [
    ("io.opentelemetry", "opentelemetry-sdk", "1.68.0"),
    (
        "io.opentelemetry.instrumentation",
        "opentelemetry-kafka-clients-2.6",
        "2.34.0-alpha",
    ),
];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka and OpenTelemetry for Java: cargo xtask test --full"]
async fn full_one_trace_goes_from_java_through_the_processor_to_our_producer() -> Result {
    let jars = xtask::jars::directory_of("opentelemetry-kafka-2.34.0", &OPENTELEMETRY)?.join("*");
    let source = Path::new("tests/processing/monitoring/TracedProducer.java");
    let classes = xtask::java::classes(source, Some(&jars))?;
    let kafka = xtask::jars::directory(xtask::KAFKA_VERSION)?.join("*");
    let bed = Bed::apache().await;
    let topic = bed.topic("traced", 1).await;
    let outputs = [format!("{topic}-done"), format!("{topic}-dead")];
    for name in &outputs {
        bed.create_topic(name, 1, &[]).await;
    }
    let mut service = Service::start(bed.bootstrap_servers(), &topic).await?;
    let mut java = Command::new("java");
    java.arg("-cp")
        .arg(env::join_paths([classes, kafka, jars])?);
    java.args([
        "TracedProducer",
        bed.bootstrap_servers(),
        &topic,
        "1",
        "no number",
    ]);
    let trace = output(&mut java).await.lines().last().unwrap().to_owned();
    let group = format!("{topic}-workers");
    wait_until("both commits", async || bed.committed(&group).await == 2).await;
    service.stop().await;

    // Each span as the example's exporter prints it, by its id.
    let printed = String::from_utf8(service.process.stdout())?;
    let field = |span: &str, name: &str| {
        // Its scope, above, and its events, below, have names too.
        let (own, _) = span.split_once("Attributes:")?;
        let line = own.lines().rfind(|line| line.trim().starts_with(name))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let spans = printed.split("Span #").skip(1);
    let spans = BTreeMap::from_iter(spans.map(|span| (field(span, "SpanId").unwrap(), span)));
    let sender_of = |record: &ottla::OwnedRecord| {
        let contexts = Vec::from_iter(record.headers().filter(|it| it.key() == "traceparent"));
        assert_eq!(contexts.len(), 1);
        let context = String::from_utf8(contexts[0].value().unwrap().to_vec()).unwrap();
        assert_eq!(context.split('-').nth(1), Some(&*trace));
        context.split('-').nth(2).unwrap().to_owned()
    };
    let inputs = bed.read_all(&topic, "read_committed").await;
    for (input, name) in inputs.iter().zip(&outputs) {
        let written = &bed.read_all(name, "read_committed").await[0];
        let send = spans[&sender_of(written)];
        assert_eq!(field(send, "Name"), Some(format!("send {name}")), "{send}");
        assert_eq!(field(send, "Kind").as_deref(), Some("Producer"), "{send}");
        let process = spans[&field(send, "ParentSpanId").unwrap()];
        assert_eq!(field(process, "Name"), Some(format!("process {topic}")));
        assert_eq!(field(process, "ParentSpanId"), Some(sender_of(input)));
        let has_failed = field(process, "Status").unwrap().starts_with("Error");
        assert_eq!(has_failed, name.ends_with("dead"), "{process}");
    }
    assert_eq!((inputs.len(), spans.len()), (2, 4), "{printed}");
    Ok(())
}
