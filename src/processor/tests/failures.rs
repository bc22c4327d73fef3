//! Retries, and what follows them.

use super::*;

const DEAD: &str = "orders-dead";

/// Key `e` fails, `p` panics and `x` hangs. Each attempt is logged.
fn start(processor: Processor, attempts: &Log<i64>) -> Instance {
    let attempts = attempts.clone();
    let handler = move |record: OwnedRecord| {
        attempts.add(record.offset());
        assert_ne!(record.key(), Some(&b"p"[..]), "boom");
        async move {
            sleep(by_key(&record)).await;
            if record.key() == Some(b"e") {
                Err("the row is bad".into())
            } else {
                Ok(())
            }
        }
    };
    Instance::start(|stop| processor.run(handler, stop))
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_is_retried_with_growing_waits_until_it_succeeds() {
    let (cluster, times) = (cluster(1), Log::new());
    write(&cluster, 0, "a").await;
    let log = times.clone();
    let handler = move |_| {
        log.add(runtime::now());
        std::future::ready(if log.len() < 4 {
            Err("busy".into())
        } else {
            Ok(())
        })
    };
    let instance = Instance::start(|stop| {
        processor(&cluster)
            .retry_backoff(SECOND, 3 * SECOND)
            .run(handler, stop)
    });
    until(|| committed(&cluster, 0) == 1).await;
    instance.stop().await.unwrap();
    for (pair, seconds) in times.all().windows(2).zip([1.0, 2.0, 3.0]) {
        assert!(
            (0.79..1.21).contains(&((pair[1] - pair[0]).as_secs_f64() / seconds)),
            "{pair:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn stop_finishes_what_came_before_the_failure_and_runs_nothing_behind_it() {
    let (cluster, attempts) = (cluster(1), Log::new());
    write(&cluster, 0, "ssee").await;
    let instance = start(
        processor(&cluster)
            .order(Order::Key)
            .retries(1)
            .drain_timeout(200 * SECOND),
        &attempts,
    );
    let error = instance.task.await.unwrap().unwrap_err();
    assert_eq!(
        error.to_string(),
        "the handler of offset 2 in orders-0 failed: the row is bad"
    );
    assert_eq!(
        (error.kind(), error.offset()),
        (ErrorKind::Application, Some(2))
    );
    assert_eq!(
        (attempts.all(), committed(&cluster, 0)),
        (vec![0, 2, 2, 1], 2)
    );
}

#[tokio::test(start_paused = true)]
async fn errors_panics_and_timeouts_can_all_be_skipped() {
    let (cluster, attempts) = (cluster(1), Log::new());
    write(&cluster, 0, "epxa").await;
    let processor = processor(&cluster)
        .retries(1)
        .retry_if(|_| false)
        .time_limit(5 * SECOND)
        .on_failure(OnFailure::Skip);
    let probe = processor.health_probe();
    let _instance = start(processor, &attempts);
    until(|| committed(&cluster, 0) == 4).await;
    assert_eq!(attempts.all(), [0, 1, 1, 2, 2, 3]);
    assert_eq!((probe.health().skipped(), probe.health().retries()), (3, 2));
}

fn with_dead_letters(cluster: &Cluster) -> Processor {
    cluster.create_topic(DEAD, 1).unwrap();
    processor(cluster)
        .retries(0)
        .on_failure(OnFailure::DeadLetter(DEAD.into()))
}

#[tokio::test(start_paused = true)]
async fn the_offset_moves_only_once_the_dead_letter_is_written() {
    let (cluster, gate) = (cluster(1), Gate::new());
    write(&cluster, 0, "ae").await;
    cluster.on_next::<ProduceRequest>(Action::Hold(gate.clone()));
    let _instance = start(with_dead_letters(&cluster), &Log::new());
    gate.reached().await;
    sleep(10 * SECOND).await;
    assert_eq!(committed(&cluster, 0), 1);
    gate.release();
    until(|| committed(&cluster, 0) == 2).await;

    let mut reader = crate::Consumer::builder(&config(&cluster)).build().unwrap();
    reader.assign([TopicPartition::new(DEAD, 0)]).unwrap();
    let letter = reader.recv().await.unwrap();
    assert_eq!(
        (letter.key(), letter.value()),
        (Some(&b"e"[..]), Some(&b"e"[..]))
    );
    let headers = letter
        .headers()
        .filter(|header| !header.key().ends_with("timestamp"));
    let headers = headers.map(|header| {
        format!(
            "{}={}",
            header.key(),
            header.value().unwrap().escape_ascii()
        )
    });
    let expected = [
        "trace=7",
        "ottla.dead-letter.version=1",
        "ottla.dead-letter.topic=orders",
        "ottla.dead-letter.partition=0",
        "ottla.dead-letter.offset=1",
        "ottla.dead-letter.group=billing",
        "ottla.dead-letter.error=the handler of offset 1 in orders-0 failed: the row is bad",
    ];
    assert_eq!(Vec::from_iter(headers), expected);
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_that_cannot_be_written_stops_the_processor() {
    let cluster = cluster(1);
    write(&cluster, 0, "aea").await;
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    let instance = start(with_dead_letters(&cluster), &Log::new());
    let error = instance.task.await.unwrap().unwrap_err();
    assert!(
        error
            .to_string()
            .contains("the row is bad, and its dead letter cannot be written"),
        "{error}"
    );
    assert_eq!((error.offset(), committed(&cluster, 0)), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn only_the_bad_record_of_a_batch_becomes_a_dead_letter() {
    let (cluster, stored) = (cluster(1), Log::new());
    write(&cluster, 0, "aeb").await;
    let log = stored.clone();
    let handler = move |batch: Vec<OwnedRecord>| {
        let is_bad = batch.iter().any(|record| record.key() == Some(b"e"));
        batch
            .iter()
            .filter(|_| !is_bad)
            .for_each(|record| log.add(record.offset()));
        std::future::ready(if is_bad {
            Err("the row is bad".into())
        } else {
            Ok(())
        })
    };
    let _instance =
        Instance::start(|stop| with_dead_letters(&cluster).run_batches(3, SECOND, handler, stop));
    until(|| committed(&cluster, 0) == 3).await;
    assert_eq!(
        (
            stored.all(),
            cluster.records(&TopicPartition::new(DEAD, 0)).len()
        ),
        (vec![0, 2], 1)
    );
}
