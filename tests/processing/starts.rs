//! What the loops commit besides the offsets of handled records, and what they say when they cannot start.

use std::future::pending;

use ottla::{ExactlyOnce, HealthProbe, Output, Processor, Producer, Record, Records};
use support::{Bed, Result, kafka_at_least, wait_until};
use tokio::sync::Notify;

support::behaviour!(
    exactly_once_at_latest_skips_nothing_after_a_run_that_committed_no_record,
    exactly_once_commits_past_markers_and_aborted_records,
    a_processor_at_latest_has_committed_every_start_when_it_handles_a_record,
    a_processor_with_a_misspelt_topic_is_not_ready_and_says_why,
);

fn has_exactly_once(bed: &Bed) -> bool {
    !bed.is_apache() || kafka_at_least(2, 5)
}

async fn write(bed: &Bed, topic: &str, partition: i32, count: usize) -> Result {
    let producer = Producer::builder(&bed.config()).connect().await?;
    for _ in 0..count {
        producer.send(topic, Record::new("x").partition(partition)).await?;
    }
    Ok(producer.close().await?)
}

/// Nothing shows when a new group has found the end, so this writes for as long as it is polled.
async fn keep_writing(bed: &Bed, topic: &str) {
    wait_until("a record to be handled", async || write(bed, topic, 0, 1).await.map(|()| false).unwrap()).await;
}

async fn exactly_once_at_latest_skips_nothing_after_a_run_that_committed_no_record(bed: Bed) -> Result {
    if !has_exactly_once(&bed) {
        return Ok(());
    }
    let (input, copies) = (bed.topic("input", 2).await, bed.topic("copies", 1).await);
    let copier = || ExactlyOnce::new(&bed.config(), &input, [&input]).transactional_id(&input);
    let mut first_seen = None;
    let fail = async |records: &Records, _: &Output| {
        first_seen = records.iter().next().map(|record| record.offset());
        Err("no database".into())
    };
    copier().retries(0).run(fail, keep_writing(&bed, &input)).await.unwrap_err();
    let starts = bed.admin().await.list_group_offsets(&input).await?.all()?;
    assert_eq!(Vec::from_iter(starts.values().map(|start| start.offset())), [first_seen.unwrap(), 0]);

    write(&bed, &input, 1, 10).await?;
    let written = bed.read_all(&input, "read_committed").await.len() as i64;
    let copy = async |records: &Records, output: &Output| {
        for record in records {
            output.send(&copies, Record::from_parts(None, record.value())).await?;
        }
        Ok(())
    };
    copier().run(copy, wait_until("all input", async || bed.committed(&input).await >= written)).await?;
    let copied = bed.read_all(&copies, "read_committed").await.len() as i64;
    assert_eq!(copied, bed.committed(&input).await - first_seen.unwrap());
    Ok(())
}

async fn exactly_once_commits_past_markers_and_aborted_records(bed: Bed) -> Result {
    if !has_exactly_once(&bed) {
        return Ok(());
    }
    let input = bed.topic("aborted", 1).await;
    let producer = Producer::builder(&bed.config()).transactional_id(bed.unique("writer")).connect().await?;
    let transaction = producer.begin_transaction().await?;
    transaction.send(&input, Record::new("x")).await?.await?;
    transaction.abort().await?;

    let config = bed.config().set("auto.offset.reset", "earliest");
    let handler = async |records: &Records, _: &Output| Err(format!("called with {records:?}").into());
    let passed = wait_until("the marker to be passed", async || bed.committed(&input).await == 2);
    Ok(ExactlyOnce::new(&config, &input, [&input]).transactional_id(&input).retries(0).run(handler, passed).await?)
}

async fn a_processor_at_latest_has_committed_every_start_when_it_handles_a_record(bed: Bed) -> Result {
    let (topic, handled) = (bed.topic("latest", 2).await, std::sync::Arc::new(Notify::new()));
    let config = bed.config().set("auto.commit.interval.ms", 3_600_000);
    let signal = handled.clone();
    let handler = move |_| {
        signal.notify_one();
        pending()
    };
    // The run goes on, since its end would commit, and a process that is killed does not.
    let _run = tokio::spawn(Processor::new(&config, &topic, [&topic]).run(handler, pending::<()>()));
    tokio::select! {
        () = keep_writing(&bed, &topic) => {}
        () = handled.notified() => {}
    }
    assert_eq!(bed.admin().await.list_group_offsets(&topic).await?.all()?.len(), 2);
    Ok(())
}

async fn a_processor_with_a_misspelt_topic_is_not_ready_and_says_why(bed: Bed) -> Result {
    let (config, topic) = (bed.config().set("allow.auto.create.topics", false), bed.unique("odrers"));
    let processor = Processor::new(&config, bed.unique("billing"), [&topic]);
    let probe: HealthProbe = processor.health_probe();
    let told = wait_until("the cause", async || {
        let health = probe.health();
        assert!(!health.is_ready());
        health.to_string().contains(&format!("topic {topic:?} does not exist"))
    });
    Ok(processor.run(async |_| Ok(()), told).await?)
}
