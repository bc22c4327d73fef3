//! The producer through its public calls, and beside Apache's Java client.

mod beside_java;
mod full_with_a_strict_broker;

use std::time::Duration;

use ottla::{
    Acks, ErrorKind, Metric, Partitioning, Producer, ProducerRecord, Record, TransactionOutcome,
    admin::NewTopic,
};
use support::{Bed, Kafka, Process, Result, Signal, example, kafka_at_least, output, wait_until};

support::behaviour!(
    every_acks_setting_writes_in_order,
    a_batch_past_the_topics_limit_is_split,
    partitions_are_chosen_as_asked,
    a_newer_producer_fences_the_older,
    each_of_two_flushes_reports_the_refusal,
    first_sends_to_more_topics_cost_no_more_metadata_each,
    a_send_that_may_not_wait_does_not_blame_the_broker,
    an_owned_record_goes_through_every_way_of_sending,
    the_examples_run,
);
support::apache!(transactions_under_the_clusters_protocol);

async fn values(bed: &Bed, topic: &str) -> Vec<String> {
    bed.read_all(topic, "read_committed")
        .await
        .iter()
        .map(|record| record.value_as().unwrap())
        .collect()
}

async fn an_owned_record_goes_through_every_way_of_sending(bed: Bed) -> Result {
    let (first, copies) = (bed.topic("owned", 2).await, bed.topic("copies", 1).await);
    let time = std::time::SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as i64 - 5000;
    let build = move || {
        ProducerRecord::new("paid".to_owned())
            .with_key(7_i64)
            .with_header("trace", 7.to_string())
            .with_headers([ottla::Header::null("empty")])
            .with_timestamp(time)
            .with_partition(1)
    };
    let record = tokio::spawn(async move { build() }).await?;
    assert_eq!(
        (record.key(), record.header("trace"), record.partition()),
        (&7, Some(&b"7"[..]), Some(1))
    );
    let producer = Producer::builder(&bed.config()).connect().await?;
    producer.send_record(&first, &record).await?.await?;
    let read = bed.read_all(&first, "read_committed").await.remove(0);
    assert_eq!(read.partition(), 1);

    let copy = ProducerRecord::from(&read);
    producer.send(&copies, Record::from(&read)).await?.await?;
    producer
        .try_send(&copies, copy.encode()?.as_record())?
        .await?;
    let transactional = Producer::builder(&bed.config())
        .transactional_id(&copies)
        .connect()
        .await?;
    let transaction = transactional.begin_transaction().await?;
    transaction.send_record(&copies, &copy).await?;
    transaction.commit().await?;

    let all = bed.read_all(&copies, "read_uncommitted").await;
    assert_eq!(all.len(), 3);
    for record in &all {
        assert_eq!(
            (record.key_as()?, record.value_as()?, record.timestamp()),
            (7_i64, "paid", time)
        );
        assert_eq!(
            Vec::from_iter(record.headers()),
            Vec::from_iter(build().headers())
        );
    }
    Ok(())
}

async fn every_acks_setting_writes_in_order(bed: Bed) -> Result {
    let expected = Vec::from_iter((0..2000).map(|number| number.to_string()));
    for acks in [Acks::None, Acks::Leader, Acks::All] {
        let topic = bed.topic("acks", 1).await;
        let producer = Producer::builder(&bed.config())
            .acks(acks)
            .batch_size(500)
            .connect()
            .await?;
        let mut deliveries = Vec::new();
        producer
            .send_all(
                &topic,
                &Vec::from_iter(expected.iter().map(Record::new)),
                &mut deliveries,
            )
            .await?;
        producer.flush().await?;
        assert_eq!(
            deliveries.pop().unwrap().await?.offset(),
            (acks != Acks::None).then_some(1999)
        );
        wait_until("the records", async || {
            values(&bed, &topic).await == expected
        })
        .await;
    }
    Ok(())
}

async fn a_batch_past_the_topics_limit_is_split(bed: Bed) -> Result {
    let topic = bed.unique("small");
    bed.create_topic(&topic, 1, &[("max.message.bytes", "1000")])
        .await;
    let producer = Producer::builder(&bed.config())
        .linger(Duration::from_secs(10))
        .connect()
        .await?;
    let mut expected = Vec::from_iter((0..40).map(|number| format!("{number:100}")));
    expected[17] = "x".repeat(2000);
    let mut deliveries = Vec::new();
    producer
        .send_all(
            &topic,
            &Vec::from_iter(expected.iter().map(Record::new)),
            &mut deliveries,
        )
        .await?;
    assert!(
        producer
            .flush()
            .await
            .unwrap_err()
            .to_string()
            .contains("1 of the records")
    );
    let refusal = deliveries.remove(17).await.unwrap_err();
    assert_eq!(
        (refusal.kind(), refusal.may_have_been_written()),
        (ErrorKind::TooLarge, false)
    );
    expected.remove(17);
    assert_eq!(values(&bed, &topic).await, expected);
    Ok(())
}

async fn partitions_are_chosen_as_asked(bed: Bed) -> Result {
    let topic = bed.topic("spread", 4).await;
    let chosen = async |partitioning, record: Record<'_>| -> Result<Vec<i32>> {
        let producer = Producer::builder(&bed.config())
            .partitioning(partitioning)
            .connect()
            .await?;
        let mut partitions = Vec::new();
        for _ in 0..4 {
            partitions.push(
                producer
                    .send(&topic, record.clone())
                    .await?
                    .await?
                    .partition(),
            );
        }
        Ok(partitions)
    };
    // The CRC32 of this key is 0xcbf43926.
    let keyed = Record::new("x").key("123456789");
    assert_eq!(chosen(Partitioning::Crc32, keyed.clone()).await?, [2; 4]);
    assert_eq!(
        chosen(Partitioning::RoundRobin, keyed.clone()).await?,
        [0, 1, 2, 3]
    );
    assert_eq!(
        chosen(Partitioning::Murmur2, keyed.partition(3)).await?,
        [3; 4]
    );
    Ok(())
}

async fn a_newer_producer_fences_the_older(bed: Bed) -> Result {
    let topic = bed.topic("fenced", 1).await;
    let start = || {
        Producer::builder(&bed.config())
            .transactional_id(&topic)
            .connect()
    };
    let older = start().await?.begin_transaction().await?;
    older.send(&topic, Record::new("old")).await?.await?;
    let newer = start().await?.begin_transaction().await?;
    newer.send(&topic, Record::new("new")).await?;
    newer.commit().await?;
    assert_eq!(older.commit().await.unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(values(&bed, &topic).await, ["new"]);
    Ok(())
}

async fn each_of_two_flushes_reports_the_refusal(bed: Bed) -> Result {
    let (small, roomy) = (bed.unique("small"), bed.topic("roomy", 1).await);
    bed.create_topic(&small, 1, &[("max.message.bytes", "1000")])
        .await;
    let producer = Producer::builder(&bed.config()).connect().await?;
    let send_and_flush = |topic: &String| {
        let (producer, topic) = (producer.clone(), topic.clone());
        tokio::spawn(async move {
            producer
                .send(&topic, Record::new(&[0; 2000]))
                .await
                .unwrap();
            producer.flush().await
        })
    };
    for _ in 0..200 {
        let (_, refused) = tokio::try_join!(send_and_flush(&roomy), send_and_flush(&small))?;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::TooLarge);
    }
    Ok(())
}

async fn first_sends_to_more_topics_cost_no_more_metadata_each(bed: Bed) -> Result {
    let (admin, topics) = (
        bed.admin().await,
        Vec::from_iter((0..40).map(|_| bed.unique("many"))),
    );
    admin
        .create_topics(
            topics
                .iter()
                .map(|it| NewTopic::new(it).partitions(1).replication_factor(1)),
        )
        .await
        .all()?;
    let producer = Producer::builder(&bed.config()).connect().await?;
    let mut costs = Vec::new();
    for topic in &topics {
        let before = producer.metrics().get(Metric::BytesReceived);
        producer.send(topic, Record::new("x")).await?.await?;
        costs.push(producer.metrics().get(Metric::BytesReceived) - before);
    }
    // Any one send may have needed a retry or a connection, so the cheapest of each half are
    // compared.
    let (earlier, later) = costs.split_at(20);
    assert!(
        *later.iter().min().unwrap() < 2 * earlier.iter().min().unwrap(),
        "{costs:?}"
    );
    admin.delete_topics(&topics).await.all()?;
    Ok(())
}

async fn a_send_that_may_not_wait_does_not_blame_the_broker(bed: Bed) -> Result {
    let topic = bed.topic("hurried", 1).await;
    // The answer may beat the timer's first tick.
    let error = support::wait_for("a send that finds no metadata", async || {
        let producer = Producer::builder(&bed.config())
            .max_block(Duration::ZERO)
            .build()
            .unwrap();
        producer.send(&topic, Record::new("x")).await.err()
    })
    .await;
    assert!(error.to_string().contains("Nothing has failed"), "{error}");
    Ok(())
}

async fn the_examples_run(bed: Bed) {
    let topic = bed.topic("example", 3).await;
    let routed = output(example("partitioner").args([bed.bootstrap_servers(), &topic])).await;
    assert!(routed.contains("urgent went to partition 0"), "{routed}");
    output(example("transaction").args([bed.bootstrap_servers(), &topic])).await;
    assert_eq!(
        values(&bed, &topic)
            .await
            .iter()
            .filter(|value| value.ends_with("100"))
            .count(),
        2
    );
    let quickstart =
        output(example("quickstart").env("BOOTSTRAP_SERVERS", bed.bootstrap_servers())).await;
    assert!(quickstart.contains("read order-1 paid"), "{quickstart}");
}

async fn transactions_under_the_clusters_protocol(bed: Bed) -> Result {
    beside_java::each_side_sees_exactly_the_others_commits(&bed).await?;
    a_sink_that_is_killed_after_prepare_is_completed_from_its_token(&bed).await?;
    a_replaced_producer_that_begins_spares_its_successors_transaction(&bed).await?;
    a_token_says_when_its_records_are_lost(&bed).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn transactions_under_protocol_1() -> Result {
    let kafka = Kafka::builder()
        .format_args(["--feature", "transaction.version=1"])
        .steady();
    transactions_under_the_clusters_protocol(Bed::start(kafka).await).await
}

async fn a_sink_that_is_killed_after_prepare_is_completed_from_its_token(bed: &Bed) -> Result {
    let (topic, folder) = (bed.topic("sink", 1).await, tempfile::tempdir()?);
    let sink = |checkpoint_ms: &str| {
        let mut command = example("two_phase_sink");
        command
            .args([bed.bootstrap_servers(), &topic])
            .arg(folder.path().join("checkpoint"))
            .arg(checkpoint_ms);
        command
    };
    let mut first = Process::spawn(&mut sink("600000"));
    first.wait_for_line("prepared up to 200").await;
    first.signal(Signal::Kill);
    first.wait().await;
    // An old broker lets a producer prepare only once, so there each run gets a little further.
    loop {
        let mut next = Process::spawn(&mut sink("0"));
        next.wait_for_line("recovered: committed").await;
        if next.wait().await.success() {
            break;
        }
        assert!(
            !kafka_at_least(2, 5) && next.stderr().contains("from Kafka 2.5 on"),
            "{}",
            next.stderr()
        );
    }
    assert_eq!(
        values(bed, &topic).await,
        Vec::from_iter((0..1000).map(|number| number.to_string()))
    );
    Ok(())
}

async fn a_replaced_producer_that_begins_spares_its_successors_transaction(bed: &Bed) -> Result {
    let topic = bed.topic("replaced", 1).await;
    let prepare = async |value| -> Result<_> {
        let producer = Producer::builder(&bed.config())
            .transactional_id(&topic)
            .connect()
            .await?;
        let transaction = producer.begin_transaction().await?;
        transaction.send(&topic, Record::new(value)).await?;
        Ok((producer, transaction.prepare().await?))
    };
    let (replaced, token) = prepare("old").await?;
    assert_eq!(
        replaced.commit_prepared(&token).await?,
        TransactionOutcome::Committed
    );
    let (successor, token) = prepare("new").await?;
    let zombie = async {
        let transaction = replaced.begin_transaction().await?;
        transaction.send(&topic, Record::new("zombie")).await?;
        transaction.commit().await
    };
    let expected = if kafka_at_least(2, 5) {
        ErrorKind::Fenced
    } else {
        ErrorKind::Unsupported
    };
    assert_eq!(zombie.await.unwrap_err().kind(), expected);
    assert_eq!(
        successor.commit_prepared(&token).await?,
        TransactionOutcome::Committed
    );
    assert_eq!(values(bed, &topic).await, ["old", "new"]);
    Ok(())
}

async fn a_token_says_when_its_records_are_lost(bed: &Bed) -> Result {
    let topic = bed.topic("lost", 1).await;
    let builder = Producer::builder(&bed.config()).transactional_id(&topic);
    let transaction = builder
        .transaction_timeout(Duration::from_secs(8))
        .build()?
        .begin_transaction()
        .await?;
    transaction.send(&topic, Record::new("x")).await?;
    let token = transaction.prepare().await?;
    // This waits for the broker to abort it.
    assert_eq!(values(bed, &topic).await, [""; 0]);
    let outcome = Producer::builder(&bed.config())
        .build()?
        .commit_prepared(&token)
        .await?;
    assert_eq!(
        outcome,
        if kafka_at_least(3, 0) {
            TransactionOutcome::Aborted
        } else {
            TransactionOutcome::Unknown
        }
    );
    Ok(())
}
