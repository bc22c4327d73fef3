//! Handlers while the registry is down.

use super::*;

/// Two good records with a bad one between them, and a registry that is down for an hour.
async fn an_outage_makes_no_dead_letter<F: Future<Output = Result<()>> + Send + 'static>(
    run: impl FnOnce(Config, Registry, Arc<AtomicUsize>) -> F,
) {
    let bench = Bench::new();
    let [schema, ..] = schemas();
    bench.cluster.create_topic("dead", 1).unwrap();
    bench.written(schema.clone(), &Order::default()).await;
    bench.through_kafka(Record::new(&[0, 0, 0, 0, 99])).await;
    bench.written(schema, &Order::default()).await;
    bench.embedded.stop();
    let handled = Arc::new(AtomicUsize::new(0));
    let task = Runtime::system().unwrap().spawn(run(
        bench.config(),
        bench.registry.clone(),
        handled.clone(),
    ));
    let dead_letters = async || {
        let mut consumer =
            Consumer::builder(&bench.config().set("isolation.level", "read_committed"))
                .connect()
                .await
                .unwrap();
        consumer.assign([TopicPartition::new("dead", 0)]).unwrap();
        consumer.poll(SECOND).await.unwrap().len()
    };
    runtime::sleep(3600 * SECOND).await;
    assert_eq!((handled.load(SeqCst), dead_letters().await), (0, 0));
    bench.embedded.restart();
    runtime::sleep(300 * SECOND).await;
    assert!(!task.is_finished(), "{:?}", task.await);
    assert!(handled.load(SeqCst) >= 2);
    assert_eq!(dead_letters().await, 1);
}

#[tokio::test(start_paused = true)]
async fn the_processor_waits_for_the_registry_whatever_wraps_its_error() {
    for wrap in [
        |error| anyhow::Error::new(error),
        |error| anyhow::Error::new(error).context("in billing"),
    ] {
        an_outage_makes_no_dead_letter(|config, registry, handled| {
            let handler = move |record: OwnedRecord| {
                let (registry, handled) = (registry.clone(), handled.clone());
                async move {
                    registry
                        .decode_value::<Order>(&record)
                        .await
                        .map_err(wrap)?;
                    handled.fetch_add(1, SeqCst);
                    Ok(())
                }
            };
            let processor = Processor::new(&config, "billing", [TOPIC]).retry_if(|_| false);
            processor
                .on_failure(OnFailure::DeadLetter("dead".into()))
                .run(handler, std::future::pending::<()>())
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_exactly_once_loop_waits_for_the_registry() {
    an_outage_makes_no_dead_letter(|config, registry, handled| {
        let handler = async move |records: &crate::Records, output: &crate::Output| {
            for record in records {
                let order: Option<Order> = registry.decode_value(&record).await?;
                let copy = ProducerRecord::from(&record).with_value(order.map(crate::Json));
                output.send_record("copies", &copy).await?;
                handled.fetch_add(1, SeqCst);
            }
            Ok(())
        };
        let config = config.set("transactional.id", "copier-1");
        let copier = ExactlyOnce::new(&config, "copier", [TOPIC])
            .on_failure(OnFailure::DeadLetter("dead".into()));
        copier.run_borrowing(handler, std::future::pending::<()>())
    })
    .await;
}
