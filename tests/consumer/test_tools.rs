//! What `ottla::testing` offers for the tests of a service.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use ottla::{
    Config, ErrorCode, ExactlyOnce, OnFailure, Output, OwnedRecord, Processor, Producer, Record,
    Records, TopicPartition,
    testing::{self, Cluster},
};
use support::{Bed, Result, example, output};
use tokio::time::timeout;

const HOUR: Duration = Duration::from_secs(3600);

support::apache!(made_and_written_records_are_what_a_real_round_trip_gives);

fn shown(record: &OwnedRecord) -> String {
    let headers = Vec::from_iter(record.headers().map(|it| (it.key(), it.value())));
    let place = (
        record.topic_partition(),
        record.offset(),
        record.timestamp(),
    );
    format!(
        "{place:?} {:?} {:?} {headers:?}",
        record.key(),
        record.value()
    )
}

async fn made_and_written_records_are_what_a_real_round_trip_gives(bed: Bed) -> Result {
    let topic = bed.topic("made", 5).await;
    let now = std::time::UNIX_EPOCH.elapsed()?.as_millis() as i64;
    let keys = Vec::from_iter((0..20).map(|number| format!("key-{number}")));
    let mut records = Vec::from_iter(keys.iter().map(|key| Record::new("").key(key)));
    records.push(Record::tombstone("gone").header("why", "asked"));
    records.push(Record::new("named").key("key-0").partition(4));
    let records = Vec::from_iter(records.into_iter().map(|record| record.timestamp(now)));

    let producer = Producer::builder(&bed.config()).connect().await?;
    let mut made = Vec::new();
    for record in &records {
        let written = producer.send(&topic, record.clone()).await?.await?;
        let record = record.clone().partition(written.partition());
        made.push(testing::record(&topic, written.offset().unwrap(), record));
    }
    made.sort_by_key(|record| (record.partition(), record.offset()));
    let cluster = Cluster::in_memory(1);
    cluster.create_topic(&topic, 5)?;
    cluster.write_records(&topic, records)?;

    let all_shown = |records: &[OwnedRecord]| Vec::from_iter(records.iter().map(shown));
    let real = all_shown(&bed.read_all(&topic, "read_committed").await);
    assert_eq!(real.len(), 22);
    assert_eq!(all_shown(&cluster.read_records(&topic)?), real);
    assert_eq!(all_shown(&made), real);
    assert_eq!(all_shown(&Vec::from_iter(testing::records(made))), real);
    Ok(())
}

fn cluster_with(topics: &[&str]) -> (Cluster, Config) {
    let cluster = Cluster::in_memory(3);
    for topic in topics {
        cluster.create_topic(topic, 2).unwrap();
    }
    let config = cluster.config().set("auto.offset.reset", "earliest");
    (cluster, config)
}

fn values(cluster: &Cluster, topic: &str) -> Vec<String> {
    let records = cluster.read_records(topic).unwrap();
    Vec::from_iter(records.iter().map(|record| record.value_as().unwrap()))
}

#[tokio::test(start_paused = true)]
async fn a_write_is_whole_or_refused() -> Result {
    let (cluster, _) = cluster_with(&["orders"]);
    for bad in [-1, 2] {
        let records = [Record::new("a"), Record::new("b").partition(bad)];
        let error = cluster.write_records("orders", records).unwrap_err();
        assert_eq!(error.code(), Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    }
    assert!(cluster.write_records("odrers", [Record::new("a")]).is_err());
    assert!(cluster.read_records("odrers").is_err());
    for value in ["a", "b", "c"] {
        cluster.write_records("orders", [Record::new(value)])?;
    }
    assert_eq!(values(&cluster, "orders"), ["a", "c", "b"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_processor_has_caught_up_only_after_its_retries() -> Result {
    let (cluster, config) = cluster_with(&["orders", "later"]);
    cluster.write_records("orders", ["good", "flaky"].map(Record::new))?;
    let handled = Arc::new(Mutex::new(Vec::new()));
    let log = handled.clone();
    let handler = move |record: OwnedRecord| {
        let log = log.clone();
        async move {
            let value: String = record.value_as()?;
            if value == "flaky" && record.topic() == "orders" {
                return Err("not yet".into());
            }
            log.lock().unwrap().push(value);
            Ok(())
        }
    };
    Processor::new(&config, "billing", ["orders"])
        .retry_topics([("later", Duration::from_secs(60))])
        .run(handler, cluster.caught_up("billing", ["orders", "later"]))
        .await?;
    assert_eq!(*handled.lock().unwrap(), ["good", "flaky"]);
    let commits = cluster.committed_offsets("billing");
    assert_eq!(commits[&TopicPartition::new("orders", 1)].offset(), 1);
    assert!(cluster.committed_offsets("nobody").is_empty());

    for (group, topic) in [("nobody", "orders"), ("billing", "missing")] {
        let waited = timeout(Duration::from_secs(10), cluster.caught_up(group, [topic]));
        assert!(waited.await.is_err(), "{group} on {topic}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn aborted_records_and_markers_are_neither_read_nor_waited_for() -> Result {
    let (cluster, config) = cluster_with(&["orders", "copies"]);
    let builder = Producer::builder(&config).transactional_id("shop");
    let producer = builder.connect().await?;
    for value in ["kept", "aborted"] {
        let transaction = producer.begin_transaction().await?;
        let record = Record::new(value).partition(0);
        transaction.send("orders", record).await?.await?;
        match value {
            "kept" => transaction.commit().await?,
            _ => transaction.abort().await?,
        }
    }
    let copy = async |records: &Records, output: &Output| {
        for record in records {
            output.send("copies", Record::from(&record)).await?;
        }
        Ok(())
    };
    let config = config.set("transactional.id", "copier");
    let caught_up = cluster.caught_up("copier", ["orders"]);
    timeout(
        HOUR,
        ExactlyOnce::new(&config, "copier", ["orders"]).run(copy, caught_up),
    )
    .await??;
    assert_eq!(values(&cluster, "orders"), ["kept"]);
    assert_eq!(values(&cluster, "copies"), ["kept"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_missing_dead_letter_topic_shows_once_topics_are_not_created() -> Result {
    for creates_topics in [true, false] {
        let (cluster, config) = cluster_with(&["orders"]);
        cluster.auto_create_topics(creates_topics);
        cluster.write_records("orders", [Record::new("paid")])?;
        let ran = Processor::new(&config, "billing", ["orders"])
            .on_failure(OnFailure::DeadLetter("dead".into()))
            .run(async |_| Ok(()), cluster.caught_up("billing", ["orders"]))
            .await;
        assert_eq!(ran.is_ok(), creates_topics);
        assert!(
            ran.err()
                .is_none_or(|error| error.to_string().contains("dead-letter topic"))
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_examples_own_tests_pass() {
    let printed = output(&mut example("tested_service")).await;
    assert_eq!(printed.lines().count(), 3, "{printed}");
}
