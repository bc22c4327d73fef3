use std::{path::Path, time::Duration};

use ottla::{Consumer, Producer, Record};
use support::{Bed, Kafka, Result, output, tool, wait_until};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a broker with a plug-in: cargo xtask test --full"]
async fn full_a_brokers_plug_in_decodes_the_metrics_that_it_asked_for() -> Result {
    let source = Path::new("tests/processing/monitoring/PushPrinter.java");
    let builder = Kafka::builder()
        .version(xtask::KAFKA_VERSION)
        .steady()
        .class_path([xtask::java::classes(source, None)?])
        .set("metric.reporters", "PushPrinter");
    let bed = Bed::start(builder).await;
    let subscribe = async |prefixes: &str| {
        let mut command = tool("ConfigCommand");
        command.args(["--bootstrap-server", bed.bootstrap_servers(), "--alter"]);
        command.args(["--entity-type", "client-metrics", "--entity-name", "all"]);
        let settings = format!("interval.ms=1000,metrics=[{prefixes}]");
        output(command.args(["--add-config", &settings])).await;
    };
    subscribe("org.apache.kafka.consumer.,org.apache.kafka.producer.connection.").await;
    let node = bed.kafka().ids().next().unwrap();
    let pushes = |words: &[&str]| {
        let log = bed.kafka().log(node);
        let lines = log.lines().filter(|line| line.starts_with("PUSH"));
        let lines = lines.filter(|line| words.iter().all(|word| line.contains(word)));
        Vec::from_iter(lines.map(str::to_owned))
    };

    let topic = bed.topic("pushed", 3).await;
    let config = bed.config().set("client.id", "shop");
    let producer = Producer::builder(&config).connect().await?;
    let quiet = config.clone().set("client.id", "quiet");
    let _quiet = Producer::builder(&quiet.set("enable.metrics.push", false))
        .connect()
        .await?;
    let mut consumer = Consumer::builder(&config)
        .group("billing")
        .connect()
        .await?;
    consumer.subscribe([&topic])?;
    let mut work_until = async |words: &[&str]| {
        wait_until(&words.join(" "), async || {
            producer
                .send(&topic, Record::new("x"))
                .await
                .unwrap()
                .await
                .unwrap();
            consumer.poll(Duration::from_millis(50)).await.unwrap();
            consumer.commit_sync().await.unwrap();
            !pushes(words).is_empty()
        })
        .await;
    };
    work_until(&["consumer.coordinator.assigned.partitions 3.0 GAUGE group_id=billing"]).await;
    work_until(&[
        "consumer.node.request.latency.avg",
        &format!("node_id={node}"),
    ])
    .await;
    for name in [
        "producer.connection.creation.total",
        "producer.connection.creation.rate",
        "consumer.poll.idle.ratio.avg",
        "consumer.coordinator.commit.latency.max",
        "consumer.coordinator.rebalance.latency.avg",
        "consumer.coordinator.rebalance.latency.total",
        "consumer.fetch.manager.fetch.latency.avg",
        "consumer.fetch.manager.fetch.throttle.time.max 0.0",
    ] {
        work_until(&[&format!("PUSH shop more org.apache.kafka.{name} ")]).await;
    }
    assert_eq!(pushes(&["record.queue.time"]), [""; 0]);

    subscribe("*").await;
    work_until(&["producer.record.queue.time.avg"]).await;
    work_until(&["consumer.connection.creation.total 0.0 AGGREGATION_TEMPORALITY_DELTA"]).await;
    let opened = producer.metrics().get(ottla::Metric::ConnectionsOpened);
    producer.close().await?;
    consumer.close().await?;
    for role in ["producer", "consumer"] {
        let last = format!("shop last org.apache.kafka.{role}.connection.creation.total");
        wait_until(&last, async || pushes(&[&last]).len() == 1).await;
    }
    let deltas = pushes(&["PUSH shop", "producer.connection.creation.total"]);
    let value = |line: &String| line.split(' ').nth(4).unwrap().parse::<f64>().unwrap();
    assert_eq!(deltas.iter().map(value).sum::<f64>(), opened as f64);
    assert_eq!(pushes(&["unreadable"]), [""; 0]);
    assert_eq!(pushes(&["PUSH quiet"]), [""; 0]);
    Ok(())
}
