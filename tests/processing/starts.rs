//! What the loops commit besides the offsets of handled records, and what they say when they cannot
//! start.

use std::future::pending;

use ottla::{ErrorKind, ExactlyOnce, Output, Processor, Producer, Record, Records};
use support::{Bed, Result, kafka_at_least, wait_until};

support::behaviour!(
    exactly_once_at_latest_skips_nothing_after_a_run_that_committed_no_record,
    exactly_once_commits_past_markers_and_aborted_records,
    a_processor_at_latest_has_committed_every_start_when_it_is_ready,
    a_processor_with_a_misspelt_topic_is_not_ready_and_says_why,
);

fn has_exactly_once(bed: &Bed) -> bool {
    !bed.is_apache() || kafka_at_least(2, 5)
}

async fn write(bed: &Bed, topic: &str, partition: i32, count: usize) -> Result {
    let producer = Producer::builder(&bed.config()).connect().await?;
    for _ in 0..count {
        producer
            .send(topic, Record::new("x").partition(partition))
            .await?;
    }
    Ok(producer.close().await?)
}

async fn wait_for_starts(bed: &Bed, group: &str, partitions: usize) {
    let admin = bed.admin().await;
    let count = async || {
        admin
            .list_group_offsets(group)
            .await
            .unwrap()
            .all()
            .unwrap()
            .len()
    };
    wait_until("the starts to be committed", async || {
        count().await == partitions
    })
    .await;
}

async fn exactly_once_at_latest_skips_nothing_after_a_run_that_committed_no_record(
    bed: Bed,
) -> Result {
    if !has_exactly_once(&bed) {
        return Ok(());
    }
    let (input, copies) = (bed.topic("input", 2).await, bed.topic("copies", 1).await);
    let copier = || ExactlyOnce::new(&bed.config(), &input, [&input]).transactional_id(&input);
    write(&bed, &input, 0, 3).await?;
    let fail = async |_: &Records, _: &Output| Err("no database".into());
    let feed = async {
        wait_for_starts(&bed, &input, 2).await;
        write(&bed, &input, 0, 10).await
    };
    let (ended, fed) = tokio::join!(copier().retries(0).run(fail, pending::<()>()), feed);
    fed?;
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Application);

    // This partition has been quiet so far.
    write(&bed, &input, 1, 10).await?;
    let copy = async |records: &Records, output: &Output| {
        for record in records {
            output
                .send(&copies, Record::from_parts(None, record.value()))
                .await?;
        }
        Ok(())
    };
    copier()
        .run(
            copy,
            wait_until("all input", async || bed.committed(&input).await == 23),
        )
        .await?;
    assert_eq!(bed.read_all(&copies, "read_committed").await.len(), 20);
    Ok(())
}

async fn exactly_once_commits_past_markers_and_aborted_records(bed: Bed) -> Result {
    if !has_exactly_once(&bed) {
        return Ok(());
    }
    let input = bed.topic("aborted", 1).await;
    let producer = Producer::builder(&bed.config())
        .transactional_id(bed.unique("writer"))
        .connect()
        .await?;
    let transaction = producer.begin_transaction().await?;
    transaction.send(&input, Record::new("x")).await?.await?;
    transaction.abort().await?;

    let config = bed.config().set("auto.offset.reset", "earliest");
    let handler =
        async |records: &Records, _: &Output| Err(format!("called with {records:?}").into());
    let passed = wait_until("the marker to be passed", async || {
        bed.committed(&input).await == 2
    });
    Ok(ExactlyOnce::new(&config, &input, [&input])
        .transactional_id(&input)
        .retries(0)
        .run(handler, passed)
        .await?)
}

async fn a_processor_at_latest_has_committed_every_start_when_it_is_ready(bed: Bed) -> Result {
    let topic = bed.topic("latest", 2).await;
    write(&bed, &topic, 0, 3).await?;
    let processor = Processor::new(
        &bed.config().set("auto.commit.interval.ms", 3_600_000),
        &topic,
        [&topic],
    );
    let probe = processor.health_probe();
    // It looks while the run goes on, since its end would commit, and a process that is killed does
    // not.
    let check = async {
        wait_until("the processor to be ready", async || {
            probe.health().is_ready()
        })
        .await;
        let starts = bed
            .admin()
            .await
            .list_group_offsets(&topic)
            .await
            .unwrap()
            .all()
            .unwrap();
        assert_eq!(
            Vec::from_iter(starts.values().map(|start| start.offset())),
            [3, 0]
        );
    };
    Ok(processor.run(async |_| Ok(()), check).await?)
}

async fn a_processor_with_a_misspelt_topic_is_not_ready_and_says_why(bed: Bed) -> Result {
    let (config, topic) = (
        bed.config().set("allow.auto.create.topics", false),
        bed.unique("odrers"),
    );
    let processor = Processor::new(&config, bed.unique("billing"), [&topic]);
    let probe = processor.health_probe();
    let told = wait_until("the cause", async || {
        let health = probe.health();
        assert!(!health.is_ready());
        health
            .to_string()
            .contains(&format!("topic {topic:?} does not exist"))
    });
    Ok(processor.run(async |_| Ok(()), told).await?)
}
