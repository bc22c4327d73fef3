//! Bad records, bad days, retry topics, and the way back from the dead-letter topic.

use std::{
    future::{pending, ready},
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::Context;
use ottla::{
    OnFailure, Order, OwnedRecord, Processor, Producer, Provenance, Record, Redrive,
    RedriveOutcome, Verdict,
};
use support::{Bed, Result, wait_until};

use crate::instance::{Done, Instance, backlog, config, processor, wait_for_commits, write};

support::behaviour!(
    an_outage_makes_no_dead_letter_and_shows_in_health,
    a_breaker_does_the_same_for_a_handler_that_does_not_classify,
    a_record_too_large_for_a_dead_letter_leaves_one_that_points_at_it,
    a_record_keeps_its_origin_through_retry_topics_and_a_redrive,
    a_redrive_is_bounded_filtered_and_resumable,
    a_pattern_takes_in_its_topics_and_the_retry_topic,
);

const MOMENT: Duration = Duration::from_millis(1);

/// A database that is down at first, and then refuses offset 13.
#[derive(Clone, Default)]
struct Database {
    is_up: Arc<AtomicBool>,
    refused: Arc<AtomicUsize>,
    saved: Done,
}

impl Database {
    async fn save(self, record: OwnedRecord) -> anyhow::Result<()> {
        let fault = if !self.is_up.load(SeqCst) {
            self.refused.fetch_add(1, SeqCst);
            io::Error::new(io::ErrorKind::ConnectionRefused, "nobody listens")
        } else if record.offset() == 13 {
            io::Error::new(io::ErrorKind::InvalidData, "a negative amount")
        } else {
            self.saved.add(&record);
            return Ok(());
        };
        Err(fault).context("cannot save the order")
    }
}

fn classify(error: &anyhow::Error) -> Verdict {
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::ConnectionRefused) => Verdict::Outage,
        Some(io::ErrorKind::InvalidData) => Verdict::BadRecord,
        _ => Verdict::Retry,
    }
}

async fn an_outage_makes_no_dead_letter_and_shows_in_health(bed: Bed) -> Result {
    through_an_outage(&bed, |processor, database| {
        let save = move |record| database.clone().save(record);
        Instance::start(|stop| processor.run_classified(save, classify, stop))
    })
    .await
}

async fn a_breaker_does_the_same_for_a_handler_that_does_not_classify(bed: Bed) -> Result {
    through_an_outage(&bed, |processor, database| {
        let save = move |record| {
            let saved = database.clone().save(record);
            async { Ok(saved.await?) }
        };
        Instance::start(|stop| processor.circuit_breaker(5).run(save, stop))
    })
    .await
}

async fn through_an_outage(bed: &Bed, start: impl Fn(Processor, Database) -> Instance) -> Result {
    let (topic, dead) = (bed.topic("orders", 1).await, bed.topic("dead", 1).await);
    write(bed, &topic, backlog(1, 200)).await?;
    let processor = processor(bed, &topic)
        .concurrency(200)
        .order(Order::Key)
        .on_failure(OnFailure::DeadLetter(dead.clone()));
    let (probe, database) = (processor.health_probe(), Database::default());
    let instance = start(processor, database.clone());
    wait_until("the outage", async || probe.health().outage().is_some()).await;
    // The retries alone would be over by then.
    let refused = database.refused.load(SeqCst);
    wait_until("some probes", async || {
        database.refused.load(SeqCst) >= refused + 5
    })
    .await;
    let health = probe.health();
    assert!(!health.is_ready() && health.running() <= 1, "{health}");
    assert!(health.to_string().contains("cannot save"), "{health}");

    database.is_up.store(true, SeqCst);
    wait_for_commits(bed, &topic, 200).await;
    assert!(probe.health().is_ready());
    instance.stop().await?;
    assert_eq!((database.saved.count(), database.saved.repeats()), (199, 0));
    let [letter] = &origins(bed, &dead).await[..] else {
        panic!("good records became dead letters")
    };
    assert_eq!(letter.offset(), 13);
    let error = letter.error().unwrap();
    assert!(
        error.ends_with("cannot save the order: a negative amount"),
        "{error}"
    );
    Ok(())
}

async fn origins(bed: &Bed, topic: &str) -> Vec<Provenance> {
    let letters = bed.read_all(topic, "read_committed").await;
    let origin = |letter: &OwnedRecord| Provenance::of(letter).unwrap();
    letters.iter().map(origin).collect()
}

fn failing(processor: Processor) -> Instance {
    let fail = |record: OwnedRecord| ready(Err(format!("no {:?}", record.key_as::<&str>()).into()));
    Instance::start(|stop| processor.retries(0).run(fail, stop))
}

/// Once our own limit refuses it, and once the topic's.
async fn a_record_too_large_for_a_dead_letter_leaves_one_that_points_at_it(bed: Bed) -> Result {
    let (topic, dead) = (bed.topic("large", 1).await, bed.unique("dead"));
    bed.create_topic(&dead, 1, &[("max.message.bytes", "100000")])
        .await;
    let sizes = [(1 << 20) - 200, 200_000, 10];
    let records = sizes.map(|size| (0, "k".to_owned(), vec![b'v'; size]));
    write(&bed, &topic, records).await?;
    let instance = failing(processor(&bed, &topic).on_failure(OnFailure::DeadLetter(dead.clone())));
    wait_for_commits(&bed, &topic, 3).await;
    instance.stop().await?;
    let letters = origins(&bed, &dead).await;
    let letters = letters.iter().map(|it| (it.offset(), it.is_pointer()));
    assert_eq!(Vec::from_iter(letters), [(0, true), (1, true), (2, false)]);

    let report = Redrive::new(&bed.config(), &dead)
        .run(pending::<()>())
        .await?;
    let counts = [RedriveOutcome::Sent, RedriveOutcome::TooLarge].map(|it| report.count(it));
    assert_eq!(counts, [1, 2]);
    Ok(())
}

async fn a_record_keeps_its_origin_through_retry_topics_and_a_redrive(bed: Bed) -> Result {
    let (topic, dead) = (bed.topic("orders", 2).await, bed.topic("dead", 1).await);
    let hops = [bed.topic("soon", 1).await, bed.topic("later", 1).await];
    let keys = ["good", "bad", "good"];
    write(&bed, &topic, keys.map(|key| (1, key.to_owned(), "v"))).await?;
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    let handler = move |record: OwnedRecord| {
        if record.key() == Some(b"good") {
            return ready(Ok(()));
        }
        seen.lock().unwrap().push(record.topic().to_owned());
        ready(Err("not today".into()))
    };
    let processor = processor(&bed, &topic)
        .retries(0)
        .retry_topics([(&hops[0], 100 * MOMENT), (&hops[1], 300 * MOMENT)])
        .on_failure(OnFailure::DeadLetter(dead.clone()));
    let probe = processor.health_probe();
    let instance = Instance::start(|stop| processor.run(handler, stop));
    let mut outcomes = Vec::new();
    for round in 1..=2 {
        wait_until("a dead letter", async || {
            probe.health().dead_letters() == round
        })
        .await;
        let redrive = Redrive::new(&bed.config(), &dead).max_redrives(1);
        let report = redrive.run(pending::<()>()).await?;
        let kinds = [RedriveOutcome::Sent, RedriveOutcome::RedrivenTooOften];
        outcomes.push(kinds.map(|kind| report.count(kind)));
    }
    instance.stop().await?;

    assert_eq!(outcomes, [[1, 0], [0, 1]]);
    let way = [topic.as_str(), &hops[0], &hops[1]];
    assert_eq!(*calls.lock().unwrap(), [way, way].concat());
    for (redrives, letter) in origins(&bed, &dead).await.iter().enumerate() {
        let home = letter.topic_partition();
        assert_eq!(
            (home.topic(), home.partition(), letter.offset()),
            (topic.as_str(), 1, 1)
        );
        assert_eq!(letter.redrives() as usize, redrives);
    }
    Ok(())
}

async fn a_redrive_is_bounded_filtered_and_resumable(bed: Bed) -> Result {
    let (topic, dead) = (bed.topic("orders", 2).await, bed.topic("dead", 1).await);
    let producer = Producer::builder(&bed.config()).connect().await?;
    // As release 0.1.0 writes them.
    for (value, error) in [("a", "timeout"), ("b", "bad"), ("c", "timeout")] {
        let letter = Record::new(value)
            .header("ottla.dead-letter.version", "1")
            .header("ottla.dead-letter.topic", &topic)
            .header("ottla.dead-letter.partition", "1")
            .header("ottla.dead-letter.offset", "7")
            .header("ottla.dead-letter.timestamp", "1772366400000")
            .header("ottla.dead-letter.group", "billing")
            .header("ottla.dead-letter.error", error);
        producer.send(&dead, letter).await?.await?;
    }
    let (partition, offset) = (1_i32.to_be_bytes(), 9_i64.to_be_bytes());
    let springs = Record::new("d")
        .header("kafka_dlt-original-topic", &topic)
        .header("kafka_dlt-original-partition", &partition)
        .header("kafka_dlt-original-offset", &offset)
        .header("kafka_dlt-exception-message", "Listener failed; timeout");
    producer.send(&dead, springs).await?.await?;
    producer.send(&dead, Record::new("stray")).await?.await?;

    let redrive = || Redrive::new(&bed.config(), &dead).error_containing("timeout");
    let mut reports = Vec::new();
    for redrive in [
        redrive().dry_run(),
        redrive().limit(2),
        redrive(),
        redrive(),
    ] {
        let report = redrive.run(pending::<()>()).await?;
        let sent = report.count(RedriveOutcome::Sent);
        let strays = report.count(RedriveOutcome::NoOrigin);
        reports.push((sent, strays, report.is_complete()));
    }
    assert_eq!(
        reports,
        [(3, 1, true), (2, 0, false), (1, 1, true), (0, 0, true)]
    );
    let back = bed.read_all(&topic, "read_committed").await;
    let back = back.iter().map(|it| (it.partition(), it.value().unwrap()));
    assert_eq!(Vec::from_iter(back), [(1, &b"a"[..]), (1, b"c"), (1, b"d")]);
    Ok(())
}

async fn a_pattern_takes_in_its_topics_and_the_retry_topic(bed: Bed) -> Result {
    let (prefix, again) = (bed.unique("sales"), bed.topic("again.1", 1).await);
    for region in ["east", "west"] {
        let topic = format!("{prefix}-{region}");
        bed.create_topic(&topic, 1, &[]).await;
        write(&bed, &topic, backlog(1, 5)).await?;
    }
    let done = Done::default();
    let (retried, retry_topic) = (done.clone(), again.clone());
    let handler = move |record: OwnedRecord| {
        if record.topic() != retry_topic {
            return ready(Err("not at once".into()));
        }
        retried.add(&record);
        ready(Ok(()))
    };
    let config = config(&bed).set("metadata.max.age.ms", 1000);
    let processor = Processor::matching(&config, &prefix, format!("{prefix}-.*"))
        .retries(0)
        .retry_topics([(&again, MOMENT)]);
    let instance = Instance::start(|stop| processor.run(handler, stop));
    done.reaches(10).await;
    instance.stop().await?;
    assert_eq!(bed.committed(&prefix).await, 20);
    Ok(())
}
