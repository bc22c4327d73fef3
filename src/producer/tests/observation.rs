//! Metrics, health and the log.

use tracing::Level;

use super::*;
use crate::metrics::Timing;

fn is_about(time: Option<Duration>, millis: f64) -> bool {
    (time.unwrap().as_secs_f64() * 1000.0 / millis - 1.0).abs() < 0.1
}

#[tokio::test(start_paused = true)]
async fn a_slow_broker_and_a_failing_topic_show_apart_from_the_others() {
    let cluster = cluster(2, 2);
    cluster.create_topic("other", 1).unwrap();
    let producer = Producer::builder(&cluster.config())
        .linger(SECOND / 10)
        .connect()
        .await
        .unwrap();
    let write = async |topic, number| {
        let record = Record::new("x").partition(number);
        producer.send(topic, record).await.unwrap().await
    };
    write(TOPIC, 0).await.unwrap();
    write(TOPIC, 1).await.unwrap();
    let before = producer.metrics();
    cluster.delay_replies(2, SECOND).unwrap();
    for number in [0, 0, 0, 1] {
        write(TOPIC, number).await.unwrap();
    }
    let after = producer.metrics();
    let period = |timing| after.histogram(timing).since(before.histogram(timing));
    let (delivery, queue) = (period(Timing::Delivery), period(Timing::Queue));
    assert_eq!(delivery.count(), 4);
    assert!(is_about(delivery.quantile(0.5), 100.0), "{delivery:?}");
    assert!(is_about(delivery.quantile(1.0), 1100.0), "{delivery:?}");
    assert!(is_about(queue.quantile(1.0), 100.0), "{queue:?}");
    let [fast, slow] = after.brokers() else {
        panic!("{:?}", after.brokers());
    };
    assert_eq!((fast.id(), fast.request("Produce").count()), (1, 4));
    assert!(fast.request("Produce").quantile(1.0) < Some(SECOND / 100));
    assert!(is_about(slow.request("Produce").quantile(1.0), 1000.0));
    assert!(slow.get(Metric::BytesSent) > 0);

    cluster.delay_replies(2, Duration::ZERO).unwrap();
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::INVALID_RECORD));
    write("other", 0).await.unwrap_err();
    cluster.throttle(3 * SECOND);
    write(TOPIC, 0).await.unwrap();
    let metrics = producer.metrics();
    let counts = Vec::from_iter(metrics.topics().iter().map(|topic| {
        let counters = [
            Metric::RecordsWritten,
            Metric::RecordsFailed,
            Metric::BatchErrors,
        ];
        (topic.topic(), counters.map(|counter| topic.get(counter)))
    }));
    assert_eq!(counts, [(TOPIC, [7, 0, 0]), ("other", [0, 1, 2])]);
    assert!(metrics.brokers()[0].get(Metric::ThrottleMicros) >= 3_000_000);
    assert!(is_about(metrics.histogram(Timing::Throttle).mean(), 3000.0));
    assert_eq!(metrics.get(Metric::Brokers), 2);
}

#[tokio::test(start_paused = true)]
async fn the_lowest_detail_keeps_only_totals() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster).set("metrics.detail", "client");
    let producer = producer.build().unwrap();
    send(&producer, "x").await.await.unwrap();
    let metrics = producer.metrics();
    assert!(metrics.brokers().is_empty() && metrics.topics().is_empty());
    assert_eq!(metrics.get(Metric::RecordsWritten), 1);
    let requests = metrics.histogram(Timing::Request).count();
    assert_eq!(requests, metrics.get(Metric::Requests));
}

#[tokio::test(start_paused = true)]
async fn an_idle_producer_sees_an_outage_within_the_request_timeout_and_stays_live() {
    for is_frozen in [false, true] {
        let cluster = cluster(3, 1);
        let set_down = |id, is_down| match (is_frozen, is_down) {
            (true, true) => cluster.delay_replies(id, HOUR).unwrap(),
            (true, false) => cluster.delay_replies(id, Duration::ZERO).unwrap(),
            (false, true) => cluster.stop_broker(id).unwrap(),
            (false, false) => cluster.start_broker(id).unwrap(),
        };
        let producer = Producer::builder(&cluster.config())
            .connect()
            .await
            .unwrap();
        runtime::sleep(HOUR).await;
        let probe = producer.health_probe();
        set_down(1, true);
        for _ in 0..600 {
            assert_eq!(probe.health().to_string(), "ready");
            runtime::sleep(SECOND).await;
        }

        set_down(2, true);
        set_down(3, true);
        runtime::sleep(30 * SECOND).await;
        let health = probe.health();
        assert!(health.is_live() && !health.is_ready());
        let text = health.to_string();
        assert!(
            text.starts_with("not ready: no broker has answered for"),
            "{text}"
        );

        set_down(3, false);
        runtime::sleep(90 * SECOND).await;
        assert_eq!(probe.health().to_string(), "ready");
        producer.close().await.unwrap();
        assert_eq!(
            probe.health().to_string(),
            "not live: the producer is closed"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_producer_starts_while_kafka_is_down_and_logs_the_recovery() {
    let (cluster, logged) = (cluster(1, 1), CapturedLog::up_to(Level::INFO));
    cluster.stop_broker(1).unwrap();
    let config = cluster.config().set("client.id", "shop");
    let producer = Producer::builder(&config).build().unwrap();
    let probe = producer.health_probe();
    runtime::sleep(60 * SECOND).await;
    assert!(probe.health().is_live() && !probe.health().is_ready());
    cluster.start_broker(1).unwrap();
    runtime::sleep(5 * SECOND).await;
    assert!(probe.health().is_ready());
    assert_eq!(logged.count(&["connection is restored"]), 1);
    assert_eq!(
        logged.count(&["client=\"shop/producer-"]),
        logged.count(&["ottla::"])
    );

    logged.clear();
    for _ in 0..20 {
        send(&producer, "x").await.await.unwrap();
        runtime::sleep(HOUR / 10).await;
    }
    assert_eq!(logged.count(&[]), 0);
}

#[tokio::test(start_paused = true)]
async fn stuck_records_end_readiness_until_they_move() {
    let (cluster, logged) = (cluster(1, 1), CapturedLog::up_to(Level::INFO));
    let producer = Producer::builder(&cluster.config())
        .connect()
        .await
        .unwrap();
    let probe = producer.health_probe();
    send(&producer, "0").await.await.unwrap();
    cluster.set_leader(&partition(0), None);
    let delivery = send(&producer, "1").await;
    runtime::sleep(30 * SECOND).await;
    let health = probe.health();
    assert!(
        health.is_live() && health.to_string().contains("orders-0"),
        "{health}"
    );

    cluster.set_leader(&partition(0), Some(1));
    delivery.await.unwrap();
    runtime::sleep(10 * SECOND).await;
    assert!(probe.health().is_ready());
    assert_eq!(logged.count(&["a stall has ended", TOPIC]), 1);

    cluster.set_leader(&partition(0), None);
    send(&producer, "2").await.await.unwrap_err();
    runtime::sleep(60 * SECOND).await;
    assert_eq!(logged.count(&["a stall has ended", TOPIC]), 1);

    cluster.auto_create_topics(false);
    let mistyped = producer.send("ordres", Record::new("3"));
    let (sent, health) = tokio::join!(mistyped, async {
        runtime::sleep(50 * SECOND).await;
        probe.health()
    });
    assert!(sent.is_err() && health.is_ready(), "{health}");
}

#[tokio::test(start_paused = true)]
async fn a_fenced_producer_is_not_live() {
    let cluster = cluster(1, 1);
    let build = || impatient(&cluster).transactional_id("t").build().unwrap();
    let (first, second) = (build(), build());
    let probe = first.health_probe();
    let transaction = first.begin_transaction().await.unwrap();
    second.init_transactions().await.unwrap();
    _ = transaction.send(TOPIC, Record::new("x")).await;
    transaction.commit().await.unwrap_err();
    assert!(!probe.health().is_live());
    assert_eq!(probe.health().problems()[0].kind(), ErrorKind::Fenced);
}
