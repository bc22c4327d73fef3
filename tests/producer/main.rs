//! The producer through its public calls, and beside Apache's Java client.

mod beside_java;

use std::time::Duration;

use ottla::{Acks, ErrorKind, Partitioning, Producer, Record, TransactionOutcome};
use support::{Bed, Kafka, Process, Result, Signal, example, kafka_at_least, output, wait_until};

support::behaviour!(
    every_acks_setting_writes_in_order,
    a_batch_past_the_topics_limit_is_split,
    partitions_are_chosen_as_asked,
    a_newer_producer_fences_the_older,
    the_examples_run,
);
support::apache!(transactions_under_the_clusters_protocol);

async fn values(bed: &Bed, topic: &str) -> Vec<String> {
    bed.read_all(topic, "read_committed").await.iter().map(|record| record.value_as().unwrap()).collect()
}

async fn every_acks_setting_writes_in_order(bed: Bed) -> Result {
    let expected = Vec::from_iter((0..2000).map(|number| number.to_string()));
    for acks in [Acks::None, Acks::Leader, Acks::All] {
        let topic = bed.topic("acks", 1).await;
        let producer = Producer::builder(&bed.config()).acks(acks).batch_size(500).connect().await?;
        let mut deliveries = Vec::new();
        producer.send_all(&topic, &Vec::from_iter(expected.iter().map(Record::new)), &mut deliveries).await?;
        producer.flush().await?;
        assert_eq!(deliveries.pop().unwrap().await?.offset(), (acks != Acks::None).then_some(1999));
        wait_until("the records", async || values(&bed, &topic).await == expected).await;
    }
    Ok(())
}

async fn a_batch_past_the_topics_limit_is_split(bed: Bed) -> Result {
    let topic = bed.unique("small");
    bed.create_topic(&topic, 1, &[("max.message.bytes", "1000")]).await;
    let producer = Producer::builder(&bed.config()).linger(Duration::from_secs(10)).connect().await?;
    let mut expected = Vec::from_iter((0..40).map(|number| format!("{number:100}")));
    expected[17] = "x".repeat(2000);
    let mut deliveries = Vec::new();
    producer.send_all(&topic, &Vec::from_iter(expected.iter().map(Record::new)), &mut deliveries).await?;
    assert!(producer.flush().await.unwrap_err().to_string().contains("1 of the records"));
    let refusal = deliveries.remove(17).await.unwrap_err();
    assert_eq!((refusal.kind(), refusal.may_have_been_written()), (ErrorKind::TooLarge, false));
    expected.remove(17);
    assert_eq!(values(&bed, &topic).await, expected);
    Ok(())
}

async fn partitions_are_chosen_as_asked(bed: Bed) -> Result {
    let topic = bed.topic("spread", 4).await;
    let chosen = async |partitioning, record: Record<'_>| -> Result<Vec<i32>> {
        let producer = Producer::builder(&bed.config()).partitioning(partitioning).connect().await?;
        let mut partitions = Vec::new();
        for _ in 0..4 {
            partitions.push(producer.send(&topic, record.clone()).await?.await?.partition());
        }
        Ok(partitions)
    };
    // The CRC32 of this key is 0xcbf43926.
    let keyed = Record::new("x").key("123456789");
    assert_eq!(chosen(Partitioning::Crc32, keyed.clone()).await?, [2; 4]);
    assert_eq!(chosen(Partitioning::RoundRobin, keyed.clone()).await?, [0, 1, 2, 3]);
    assert_eq!(chosen(Partitioning::Murmur2, keyed.partition(3)).await?, [3; 4]);
    Ok(())
}

async fn a_newer_producer_fences_the_older(bed: Bed) -> Result {
    let topic = bed.topic("fenced", 1).await;
    let start = || Producer::builder(&bed.config()).transactional_id(&topic).connect();
    let older = start().await?.begin_transaction().await?;
    older.send(&topic, Record::new("old")).await?.await?;
    let newer = start().await?.begin_transaction().await?;
    newer.send(&topic, Record::new("new")).await?;
    newer.commit().await?;
    assert_eq!(older.commit().await.unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(values(&bed, &topic).await, ["new"]);
    Ok(())
}

async fn the_examples_run(bed: Bed) {
    let topic = bed.topic("example", 3).await;
    let routed = output(example("partitioner").args([bed.bootstrap_servers(), &topic])).await;
    assert!(routed.contains("urgent went to partition 0"), "{routed}");
    output(example("transaction").args([bed.bootstrap_servers(), &topic])).await;
    assert_eq!(values(&bed, &topic).await.iter().filter(|value| value.ends_with("100")).count(), 2);
    let quickstart = output(example("quickstart").env("BOOTSTRAP_SERVERS", bed.bootstrap_servers())).await;
    assert!(quickstart.contains("read order-1 paid"), "{quickstart}");
}

async fn transactions_under_the_clusters_protocol(bed: Bed) -> Result {
    beside_java::each_side_sees_exactly_the_others_commits(&bed).await?;
    a_sink_that_is_killed_after_prepare_is_completed_from_its_token(&bed).await?;
    a_token_says_when_its_records_are_lost(&bed).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn transactions_under_protocol_1() -> Result {
    let kafka = Kafka::builder().format_args(["--feature", "transaction.version=1"]).steady();
    transactions_under_the_clusters_protocol(Bed::start(kafka).await).await
}

async fn a_sink_that_is_killed_after_prepare_is_completed_from_its_token(bed: &Bed) -> Result {
    let (topic, folder) = (bed.topic("sink", 1).await, tempfile::tempdir()?);
    let sink = |checkpoint_ms: &str| {
        let mut command = example("two_phase_sink");
        command.args([bed.bootstrap_servers(), &topic]).arg(folder.path().join("checkpoint")).arg(checkpoint_ms);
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
        assert!(!kafka_at_least(2, 5) && next.stderr().contains("from Kafka 2.5 on"), "{}", next.stderr());
    }
    assert_eq!(values(bed, &topic).await, Vec::from_iter((0..1000).map(|number| number.to_string())));
    Ok(())
}

async fn a_token_says_when_its_records_are_lost(bed: &Bed) -> Result {
    let topic = bed.topic("lost", 1).await;
    let builder = Producer::builder(&bed.config()).transactional_id(&topic);
    let transaction = builder.transaction_timeout(Duration::from_secs(8)).build()?.begin_transaction().await?;
    transaction.send(&topic, Record::new("x")).await?;
    let token = transaction.prepare().await?;
    // This waits for the broker to abort it.
    assert_eq!(values(bed, &topic).await, [""; 0]);
    let outcome = Producer::builder(&bed.config()).build()?.commit_prepared(&token).await?;
    assert_eq!(outcome, if kafka_at_least(3, 0) { TransactionOutcome::Aborted } else { TransactionOutcome::Unknown });
    Ok(())
}
