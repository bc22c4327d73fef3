//! Metrics, liveness and spans.

use tracing::Level;

use super::*;
use crate::{metrics::Timing, testing::CapturedLog};

#[tokio::test(start_paused = true)]
async fn a_stuck_handler_shows_in_the_lag_and_in_the_longest_call() {
    let (cluster, done) = (cluster(2), Log::new());
    write(&cluster, 0, "axbc").await;
    write(&cluster, 1, "ab").await;
    let config = config(&cluster).set("ack.max.unfinished.bytes", 4096);
    let processor = Processor::new(&config, GROUP, [TOPIC]).order(Order::Partition);
    let (probe, handle) = (processor.health_probe(), processor.handle());
    assert!(probe.health().is_live() && !probe.health().is_ready());
    let instance = Instance::taking(processor, &done, by_key);
    until(|| done.len() == 3).await;
    // Far more than the cap lets it fetch.
    for _ in 0..20 {
        write(&cluster, 0, &"a".repeat(100)).await;
        sleep(30 * SECOND).await;
    }

    let health = probe.health();
    assert!(health.is_live() && !health.is_ready());
    let metrics = health.metrics().unwrap();
    let lags = metrics.partitions().iter();
    let lags = Vec::from_iter(lags.map(|row| (row.lag(), row.lag_time().unwrap().as_secs() / 60)));
    assert_eq!(lags, [(Some(2003), 10), (Some(0), 0)]);
    assert_eq!(metrics.get(Metric::LongestCallMicros) / 60_000_000, 10);
    assert_eq!(metrics.get(Metric::RunningCalls), 1);
    let calls = metrics.histogram(Timing::Handler);
    assert_eq!((calls.count(), calls.mean().unwrap().as_secs()), (3, 1));

    handle.pause();
    assert_eq!(handle.health().metrics().unwrap().get(Metric::Paused), 1);
    instance.stop().await.unwrap();
    until(|| !probe.health().is_live()).await;
}

#[tokio::test(start_paused = true)]
async fn a_stuck_transaction_is_lag() {
    let cluster = cluster(1);
    write(&cluster, 0, "ab").await;
    let config = config(&cluster).set("transaction.timeout.ms", 600_000);
    let copier = ExactlyOnce::new(&config, GROUP, [TOPIC]).transactional_id("t");
    let probe = copier.health_probe();
    let handler = async |_: &crate::Records, _: &Output| std::future::pending().await;
    let _instance = Instance::start(|stop| copier.run_borrowing(handler, stop));
    sleep(125 * SECOND).await;
    let health = probe.health();
    let figure = |metric| health.metrics().unwrap().get(metric);
    assert_eq!(
        (figure(Metric::Lag), figure(Metric::LagSeconds) / 60),
        (2, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_retrys_delay_is_no_lag_in_seconds() {
    let cluster = cluster(1);
    write(&cluster, 0, "a").await;
    let processor = processor(&cluster).retry_topics([("retry", 3600 * SECOND)]);
    let probe = processor.health_probe();
    let _instance = Instance::start(|stop| processor.run(|_| async { Err("bad".into()) }, stop));
    sleep(1800 * SECOND).await;
    let health = probe.health();
    let figure = |metric| health.metrics().unwrap().get(metric);
    assert_eq!((figure(Metric::Lag), figure(Metric::LagSeconds)), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn outages_retries_and_dead_letters_are_counted_and_logged_by_client() {
    let (cluster, logged) = (cluster(1), CapturedLog::up_to(Level::INFO));
    cluster.create_topic("dead", 1).unwrap();
    write(&cluster, 0, "ob").await;
    let processor = processor(&cluster)
        .order(Order::Partition)
        .retries(2)
        .on_failure(OnFailure::DeadLetter("dead".into()));
    let probe = processor.health_probe();
    let back_at = runtime::now() + 60 * SECOND;
    let handler = move |record: OwnedRecord| async move {
        match record.key() {
            Some(b"b") => Err("bad"),
            _ if runtime::now() < back_at => Err("down"),
            _ => Ok(()),
        }
    };
    let classify = |error: &&str| match *error {
        "down" => Verdict::Outage,
        _ => Verdict::Retry,
    };
    let _instance = Instance::start(|stop| processor.run_classified(handler, classify, stop));
    let figures = || {
        let kept = [
            Metric::InOutage,
            Metric::Outages,
            Metric::HandlerRetries,
            Metric::DeadLetters,
        ];
        kept.map(|metric| probe.health().metrics().unwrap().get(metric))
    };
    sleep(30 * SECOND).await;
    assert_eq!(figures(), [1, 1, 0, 0]);
    assert!(probe.health().is_live());
    until(|| committed(&cluster, 0) == 2).await;
    assert_eq!(figures(), [0, 1, 2, 1]);
    assert_eq!(logged.count(&["the outage has ended"]), 1);
    // Spans are off.
    assert_eq!(logged.count(&["client="]), logged.count(&[]));
}

#[tokio::test(start_paused = true)]
async fn a_handler_runs_in_a_span_with_its_records_place() {
    let (cluster, logged) = (cluster(2), CapturedLog::up_to(Level::INFO));
    write(&cluster, 1, "ab").await;
    let config = config(&cluster).set("enable.spans", true);
    let handler = |_| async {
        tracing::info!("at work");
        Ok(())
    };
    let processor = Processor::new(&config, GROUP, [TOPIC]);
    let _instance = Instance::start(|stop| processor.run(handler, stop));
    until(|| committed(&cluster, 1) == 2).await;
    let place = [
        "at work",
        "otel.name=\"process orders\"",
        "messaging.consumer.group.name=\"billing\"",
        "messaging.destination.partition.id=\"1\"",
        "messaging.kafka.offset=1",
    ];
    assert_eq!(logged.count(&place), 1);
}

#[tokio::test(start_paused = true)]
async fn an_interceptor_does_not_change_a_retry_or_a_dead_letter() {
    struct Wraps(Log<String>);
    impl crate::ProducerInterceptor for Wraps {
        fn on_send(&self, record: &mut crate::OutgoingRecord<'_>) {
            self.0.add(record.topic().into());
            record.set_value(Some([b"(", record.value().unwrap(), b")"].concat()));
        }
    }
    let (cluster, seen) = (cluster(1), Log::new());
    write(&cluster, 0, "a").await;
    let config = config(&cluster).producer_interceptor(Wraps(seen.clone()));
    let processor = Processor::new(&config, GROUP, [TOPIC])
        .retry_topics([("retry", SECOND)])
        .on_failure(OnFailure::DeadLetter("dead".into()));
    let _instance = Instance::start(|stop| processor.run(|_| async { Err("bad".into()) }, stop));
    until(|| seen.len() == 2).await;
    sleep(SECOND).await;
    assert_eq!(seen.all(), ["retry", "dead"]);
    let letters = cluster.records(&TopicPartition::new("dead", 0));
    assert_eq!(letters[0].value.as_deref(), Some(&b"a"[..]));
}

#[cfg(feature = "traces")]
mod traces {
    use tracing::Span;
    use tracing_subscriber::{Registry, registry::LookupSpan};

    use super::*;
    use crate::{TraceHeaders, TracePropagator};

    /// A span's context is the names of the spans that led to it, as in `java>process>send`.
    #[derive(Clone)]
    struct Paths {
        links: Log<String>,
    }

    struct Parent(String);

    fn with_registry<T>(span: &Span, call: impl FnOnce(&tracing::Id, &Registry) -> T) -> T {
        span.with_subscriber(|(id, dispatch)| call(id, dispatch.downcast_ref().unwrap()))
            .unwrap()
    }

    impl TracePropagator for Paths {
        fn inject(&self, span: &Span) -> Vec<(String, String)> {
            let path = with_registry(span, |id, registry| {
                let mut path = Vec::new();
                for span in registry.span(id).unwrap().scope().from_root() {
                    path.extend(span.extensions().get().map(|Parent(name)| name.clone()));
                    path.push(span.name().to_owned());
                }
                path.join(">")
            });
            vec![("traceparent".into(), path)]
        }

        fn set_parent(&self, span: &Span, headers: &TraceHeaders<'_>) {
            let parent = Parent(headers.get("TraceParent").expect("no context").into());
            with_registry(span, |id, registry| {
                registry.span(id).unwrap().extensions_mut().insert(parent)
            });
        }

        fn add_link(&self, _: &Span, headers: &TraceHeaders<'_>) {
            self.links.add(headers.get("traceparent").unwrap().into());
        }
    }

    /// Has records `a` and `b`, each from a trace of that name.
    async fn traced_cluster() -> (Cluster, Config, Paths) {
        let (cluster, paths) = (cluster(1), Paths { links: Log::new() });
        let producer = Producer::builder(&cluster.config()).build().unwrap();
        for topic in ["retry", "dead", "out"] {
            cluster.create_topic(topic, 1).unwrap();
        }
        for key in ["a", "b"] {
            let record = Record::new(key).key(key).header("traceparent", key);
            producer
                .send(TOPIC, record.header("tracestate", "old"))
                .await
                .unwrap();
        }
        producer.close().await.unwrap();
        let config = config(&cluster).trace_propagator(paths.clone());
        (cluster, config, paths)
    }

    async fn first_of(config: &Config, topic: &str) -> OwnedRecord {
        let builder = Consumer::builder(config).set("isolation.level", "read_committed");
        let mut consumer = builder.build().unwrap();
        consumer.assign([TopicPartition::new(topic, 0)]).unwrap();
        consumer.recv().await.unwrap()
    }

    async fn context_in(config: &Config, topic: &str) -> Vec<String> {
        let record = first_of(config, topic).await;
        let headers = record.headers().filter(|it| it.key().starts_with("trace"));
        Vec::from_iter(headers.map(|it| String::from_utf8_lossy(it.value().unwrap()).into_owned()))
    }

    fn fail_on_b<'a>(mut keys: impl Iterator<Item = Option<&'a [u8]>>) -> Result<(), BoxError> {
        match keys.any(|key| key == Some(b"b")) {
            true => Err("bad".into()),
            false => Ok(()),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_trace_goes_on_through_a_retry_topic_and_a_dead_letter() {
        let logged = CapturedLog::up_to(Level::INFO);
        let (_cluster, config, _) = traced_cluster().await;
        let processor = Processor::new(&config, GROUP, [TOPIC])
            .retry_topics([("retry", SECOND)])
            .on_failure(OnFailure::DeadLetter("dead".into()));
        let handler = |record: OwnedRecord| async move { fail_on_b([record.key()].into_iter()) };
        let _instance = Instance::start(|stop| processor.run(handler, stop));
        assert_eq!(context_in(&config, "retry").await, ["b>process>send"]);
        assert_eq!(
            context_in(&config, "dead").await,
            ["b>process>send>process>send"]
        );
        sleep(SECOND).await;
        assert_eq!(
            logged.count(&["close", "send dead", "messaging.kafka.offset=0}"]),
            1
        );
        assert!(logged.count(&["close", "process retry", "otel.status_code=\"error\""]) > 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_links_to_its_records_and_a_dead_letter_keeps_its_own_trace() {
        let _logged = CapturedLog::up_to(Level::INFO);
        for is_transactional in [false, true] {
            let (_cluster, config, paths) = traced_cluster().await;
            let dead = OnFailure::DeadLetter("dead".into());
            let _instance = if is_transactional {
                let handler = async |records: &crate::Records, _: &Output| {
                    assert_eq!(Span::current().metadata().unwrap().name(), "process");
                    fail_on_b(records.iter().map(|record| record.key()))
                };
                let copier = ExactlyOnce::new(&config, GROUP, [TOPIC]).transactional_id("t");
                Instance::start(|stop| copier.on_failure(dead).run_borrowing(handler, stop))
            } else {
                let handler = |records: Vec<OwnedRecord>| async move {
                    fail_on_b(records.iter().map(OwnedRecord::key))
                };
                let processor = Processor::new(&config, GROUP, [TOPIC]).on_failure(dead);
                Instance::start(|stop| processor.run_batches(2, SECOND, handler, stop))
            };
            let context: &[&str] = if is_transactional {
                &["b", "old"]
            } else {
                &["b>process>send"]
            };
            assert_eq!(context_in(&config, "dead").await, context);
            assert_eq!(first_of(&config, "dead").await.key(), Some(&b"b"[..]));
            assert_eq!(paths.links.all()[..2], ["a", "b"]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_plain_loop_stays_in_its_records_trace_and_a_panic_loses_no_record() {
        let logged = CapturedLog::up_to(Level::INFO);
        let (_cluster, config, _) = traced_cluster().await;
        let producer = Producer::builder(&config).build().unwrap();
        let record = first_of(&config, TOPIC).await;
        producer.send("out", Record::from(&record)).await.unwrap();
        assert_eq!(context_in(&config, "out").await, ["a>send"]);

        let span = Consumer::builder(&config)
            .build()
            .unwrap()
            .process_span(&record);
        let send = producer.send("retry", Record::new("x"));
        tracing::Instrument::instrument(send, span).await.unwrap();
        assert_eq!(context_in(&config, "retry").await, ["a>process>send"]);

        producer.send("dead", Record::new("x")).await.unwrap();
        assert_eq!(context_in(&config, "dead").await, ["send"]);
        assert_eq!(
            logged.count(&["the trace propagator", "no context", "producer-"]),
            1
        );
    }
}
