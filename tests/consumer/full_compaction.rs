//! Tables and reads of topics that Apache's cleaner works on, and a table of ten million records.

use std::{collections::BTreeMap, time::Duration};

use ottla::{
    IsolationLevel, Producer, Record, Table, TopicPartition, TopicReader,
    admin::{ConfigChange, ConfigResource},
};
use support::{Bed, Kafka, Process, Result, java, wait_until};

type Texts = Table<String, String>;

/// A topic whose segments are closed and cleaned as soon as can be.
const RESTLESS: [(&str, &str); 2] = [("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0.01")];

async fn eager_cleaner(version: &str) -> Bed {
    let builder = Kafka::builder().version(version);
    Bed::start(builder.set("log.cleaner.backoff.ms", 50)).await
}

/// As Java prints a map.
fn shown(entries: impl IntoIterator<Item = (String, impl std::fmt::Display)>) -> String {
    let entries = entries
        .into_iter()
        .map(|(key, value)| format!("{key}={value}"));
    format!("{{{}}}", Vec::from_iter(entries).join(", "))
}

#[test]
#[ignore = "needs a broker of its own: cargo xtask test --full"]
fn a_table_agrees_with_java_while_its_topic_is_written_and_cleaned() -> Result {
    support::run(async {
        let (bed, topic) = (eager_cleaner(&support::kafka_version()).await, "table");
        let settings = [&RESTLESS[..], &[("cleanup.policy", "compact")]].concat();
        bed.create_topic(topic, 3, &settings).await;
        let mut peer = java("tests/consumer/TableReader.java");
        let mut peer = Process::spawn(peer.args([bed.bootstrap_servers(), topic]));
        let builder = Producer::builder(&bed.config()).set("transactional.id", topic);
        let producer = builder.connect().await?;

        let (mut expected, mut tables) = (BTreeMap::new(), Vec::<Texts>::new());
        let (mut number, mut rounds_after_cleaning) = (0_u64, 0);
        while rounds_after_cleaning < 8 {
            assert!(tables.len() < 100, "the cleaner does not run");
            for index in 0..20 {
                // This one loads while the rest of the round is written.
                if index == 5 {
                    let builder = Texts::builder(&bed.config(), topic);
                    tables.push(
                        builder
                            .set("max.partition.fetch.bytes", 500)
                            .connect()
                            .await?,
                    );
                }
                let transaction = producer.begin_transaction().await?;
                let mut after = expected.clone();
                for _ in 0..100 {
                    number += 1;
                    let key = (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 55).to_string();
                    if number % 7 == 0 {
                        transaction.send(topic, Record::tombstone(&key)).await?;
                        after.remove(&key);
                    } else {
                        transaction
                            .send(topic, Record::new(&number.to_string()).key(&key))
                            .await?;
                        after.insert(key, number);
                    }
                }
                if index % 4 == 3 {
                    producer.flush().await?;
                    transaction.abort().await?;
                } else {
                    transaction.commit().await?;
                    expected = after;
                }
            }

            let expected = shown(expected.clone());
            for table in &tables {
                table.catch_up().await?;
                let entries = table.entries().into_iter();
                assert_eq!(
                    shown(entries.map(|(key, value)| (key, value.unwrap()))),
                    expected
                );
            }
            peer.write_line("print");
            let mut counts = Vec::new();
            for _ in ["follower", "newcomer"] {
                let line = peer.wait_for_line(" records: ").await;
                let (count, map) = line.split_once(" records: ").unwrap();
                assert_eq!(map, expected);
                counts.push(count.parse::<u64>()?);
            }
            println!("{number} written; Java's follower and newcomer read {counts:?}");
            rounds_after_cleaning += u32::from(counts[1] < counts[0] / 2);
        }
        Ok(())
    })
}

/// Later releases keep an empty batch in the place of a tail that they remove.
#[test]
#[ignore = "needs a broker of its own: cargo xtask test --full"]
fn a_read_passes_a_tail_that_an_old_cleaner_has_removed() -> Result {
    support::run(async {
        let (bed, topic) = (eager_cleaner("2.6.0").await, "tail");
        bed.create_topic(topic, 1, &RESTLESS).await;
        // Without a producer id no batch is kept for its sequence.
        let builder = Producer::builder(&bed.config()).set("enable.idempotence", false);
        let producer = builder.connect().await?;
        let now = std::time::UNIX_EPOCH.elapsed()?.as_millis() as i64;
        for record in [Record::new("kept").key("a"), Record::new("no key")] {
            producer
                .send(topic, record.timestamp(now - 60_000))
                .await?
                .await?;
        }
        // It starts the next segment, which a reader of committed records cannot see.
        let builder = Producer::builder(&bed.config()).set("transactional.id", topic);
        let transactional = builder
            .set("transaction.timeout.ms", 600_000)
            .connect()
            .await?;
        let open = transactional.begin_transaction().await?;
        open.send(topic, Record::new("open").key("b"))
            .await?
            .await?;
        let compact = [ConfigChange::set("cleanup.policy", "compact")];
        let changes = [(ConfigResource::Topic(topic.into()), compact)];
        bed.admin().await.alter_configs(changes).await.only()?;

        let builder = TopicReader::builder(&bed.config()).topics([topic]);
        let builder = builder.isolation_level(IsolationLevel::ReadCommitted);
        wait_until("the cleaner", async || {
            let (mut reader, mut count) = (builder.clone().connect().await.unwrap(), 0);
            while let Some(records) = reader.next_records().await.unwrap() {
                count += records.len();
            }
            count == 1
        })
        .await;

        // Fetching alone does not get to the end.
        let consumer = crate::reader(&bed).isolation_level(IsolationLevel::ReadCommitted);
        let (mut consumer, partition) = (consumer.build()?, TopicPartition::new(topic, 0));
        consumer.assign([partition.clone()])?;
        consumer.recv().await?;
        assert!(consumer.poll(Duration::from_secs(2)).await?.is_empty());
        assert_eq!(consumer.current_lag(&partition), Some(1));
        Ok(open.abort().await?)
    })
}

/// Each load is a process of its own, so that its peak memory can be read.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "takes minutes: cargo xtask test --full"]
fn a_tables_memory_grows_with_its_keys_and_not_with_its_records() -> Result {
    const THIS_TEST: &str =
        "full_compaction::a_tables_memory_grows_with_its_keys_and_not_with_its_records";
    const LOAD: &str = "OTTLA_TEST_TABLE";
    const MILLION: i64 = 1_000_000;

    if let Ok(job) = std::env::var(LOAD) {
        let (servers, topic) = job.split_once(' ').unwrap();
        return support::run(load_and_report(servers, topic));
    }
    support::run(async {
        let bed = Bed::start(Kafka::builder()).await;
        let producer = Producer::builder(&bed.config()).connect().await?;
        let mut peaks = Vec::new();
        for (records, keys) in [
            (MILLION, 10_000),
            (10 * MILLION, 10_000),
            (MILLION, MILLION),
        ] {
            let topic = bed.topic("large", 4).await;
            for number in 0..records {
                let (key, value) = ((number % keys).to_be_bytes(), number.to_be_bytes());
                producer.send(&topic, Record::new(&value).key(&key)).await?;
            }
            producer.flush().await?;

            let job = format!("{} {topic}", bed.bootstrap_servers());
            let mut child = Process::spawn(support::this_test(THIS_TEST).env(LOAD, job));
            let line = child.wait_for_line("loaded ").await;
            let figures: Vec<i64> = line.split(' ').filter_map(|it| it.parse().ok()).collect();
            let sum_of_newest = (records - keys..records).sum();
            assert_eq!(figures[..2], [keys, sum_of_newest]);
            println!("{records} records of {keys} keys: {} KiB", figures[2]);
            peaks.push(figures[2]);
        }
        // Two bytes for each further record would break the first bound.
        assert!(peaks[1] < peaks[0] + 16 * 1024, "{peaks:?}");
        assert!(peaks[2] > peaks[0] + 32 * 1024, "{peaks:?}");
        Ok(())
    })
}

/// Prints the number of keys, the sum of the values, and the peak memory in KiB.
#[cfg(target_os = "linux")]
async fn load_and_report(servers: &str, topic: &str) -> Result {
    let table: Table<i64, i64> = Table::builder(&ottla::Config::new(servers), topic)
        .connect()
        .await?;
    // The parent gives up on a child that says nothing.
    while tokio::time::timeout(Duration::from_secs(10), table.ready())
        .await
        .ok()
        .transpose()?
        .is_none()
    {
        println!("still at work");
    }
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    let sum: i64 = table
        .entries()
        .into_iter()
        .map(|(_, value)| *value.unwrap())
        .sum();
    println!("loaded {} {sum} {}", table.len(), peak.trim());
    Ok(())
}
