//! Logs that a real broker has written in message formats 0 and 1, compared with what Java's
//! consumer reads.

use std::{io::Write, time::Duration};

use ottla::{Compression, Consumer, IsolationLevel, OwnedRecord, Producer, Record, TopicPartition};
use support::{Bed, Process, Result, java, wait_until};

use crate::{HOUR, now};

support::apache!(
    every_codec_reads_as_in_java,
    a_log_of_three_formats_reads_as_in_java,
    lag_is_measured_on_topics_of_old_formats,
    full_compacted_wrappers_read_as_in_java,
);

const FORMAT: &str = "message.format.version";
const FORMAT_0: &str = "0.9.0";
const FORMAT_1: &str = "0.10.2";
const FORMAT_2: &str = "0.11.0";

/// The test harness cannot skip at run time, and hides what `eprintln!` prints.
fn is_skipped(test: &str) -> bool {
    let skipped = support::kafka_at_least(3, 0);
    if skipped {
        let release = support::kafka_version();
        let reason = format!(
            "Kafka {release} writes only message format 2 (KIP-724). Set OTTLA_TEST_KAFKA=2.6.0"
        );
        _ = writeln!(std::io::stderr(), "SKIPPED old_formats::{test}: {reason}");
    }
    skipped
}

struct Java(Process);

impl Java {
    fn start(bed: &Bed) -> Self {
        Self(Process::spawn(
            java("tests/admin/OldFormats.java").arg(bed.bootstrap_servers()),
        ))
    }

    async fn ask(&mut self, command: String) -> Vec<String> {
        self.0.write_line(command);
        let mut lines = Vec::new();
        loop {
            match self.0.next_line().await {
                Some(line) if line == "done" => return lines,
                Some(line) => lines.push(line),
                None => panic!("{}", self.0.stderr()),
            }
        }
    }

    async fn assert_reads_the_same(
        &mut self,
        bed: &Bed,
        topic: &str,
        from: i64,
    ) -> Result<Vec<OwnedRecord>> {
        let records = read(bed, topic, from).await?;
        let ours = Vec::from_iter(records.iter().map(line));
        assert_eq!(
            ours,
            self.ask(format!("read {topic} {from}")).await,
            "{topic} from offset {from}"
        );
        Ok(records)
    }
}

/// As the Java program prints a record.
fn line(record: &OwnedRecord) -> String {
    let [key, value] =
        [record.key(), record.value()].map(|part| String::from_utf8_lossy(part.unwrap_or(b"null")));
    let (time, is_brokers, epoch) = (
        record.timestamp(),
        record.has_log_append_time(),
        record.leader_epoch(),
    );
    format!(
        "{} {time} {is_brokers} {} {key} {value}",
        record.offset(),
        epoch.unwrap_or(-1)
    )
}

/// Fetches are so small that the broker cuts their last message off.
async fn read(bed: &Bed, topic: &str, from: i64) -> Result<Vec<OwnedRecord>> {
    let builder = Consumer::builder(&bed.config())
        .isolation_level(IsolationLevel::ReadCommitted)
        .max_poll_records(7);
    let mut consumer = builder
        .set("max.partition.fetch.bytes", 700)
        .connect()
        .await?;
    let (partition, mut records) = (TopicPartition::new(topic, 0), Vec::new());
    consumer.assign([partition.clone()])?;
    consumer.seek(&partition, from)?;
    let end = consumer.end_offsets([&partition]).await?[&partition];
    while consumer.position(&partition).await? < end {
        records.extend(consumer.poll(Duration::from_millis(100)).await?);
    }
    Ok(records)
}

async fn topic(bed: &Bed, format: &str, codec: &str, more: &[(&str, &str)]) -> String {
    let topic = bed.unique(&format!("format-{format}-{codec}"));
    bed.create_topic(
        &topic,
        1,
        &[&[(FORMAT, format), ("compression.type", codec)], more].concat(),
    )
    .await;
    topic
}

/// The old formats have no producer ids. The broker converts each batch to the topic's format and
/// codec.
async fn producer(bed: &Bed) -> Result<Producer> {
    let builder = Producer::builder(&bed.config())
        .set("enable.idempotence", false)
        .compression(Compression::Gzip);
    Ok(builder.linger(Duration::from_secs(10)).connect().await?)
}

/// One batch of ten records, of which the Nth is 10 - N hours old. Gives the offset of the last.
async fn write(
    producer: &Producer,
    topic: &str,
    key_of: impl Fn(i64) -> Option<String>,
) -> Result<i64> {
    let mut last = None;
    for number in 0..10 {
        let (key, value) = (
            key_of(number),
            format!("value-{number}").repeat(number as usize),
        );
        let value = if number == 4 {
            None
        } else {
            Some(value.as_bytes())
        };
        let record = Record::from_parts(key.as_deref().map(str::as_bytes), value);
        last = Some(
            producer
                .send(topic, record.timestamp(now() - (10 - number) * HOUR))
                .await?,
        );
    }
    producer.flush().await?;
    Ok(last.unwrap().await?.offset().unwrap())
}

fn some_keys(number: i64) -> Option<String> {
    (number % 3 > 0).then(|| "k".repeat(number as usize - 1))
}

async fn every_codec_reads_as_in_java(bed: Bed) -> Result {
    if is_skipped("every_codec_reads_as_in_java") {
        return Ok(());
    }
    let (mut java, producer) = (Java::start(&bed), producer(&bed).await?);
    for (format, time) in [
        (FORMAT_0, "CreateTime"),
        (FORMAT_1, "CreateTime"),
        (FORMAT_1, "LogAppendTime"),
    ] {
        for codec in ["uncompressed", "gzip", "snappy", "lz4"] {
            let topic = topic(&bed, format, codec, &[("message.timestamp.type", time)]).await;
            for _ in 0..3 {
                write(&producer, &topic, some_keys).await?;
            }
            let records = java.assert_reads_the_same(&bed, &topic, 0).await?;
            assert_eq!((records.len(), records[29].leader_epoch()), (30, None));
            assert_eq!(records[29].timestamp() == -1, format == FORMAT_0);
            assert_eq!(records[29].has_log_append_time(), time == "LogAppendTime");
            assert_eq!(
                java.assert_reads_the_same(&bed, &topic, 13).await?.len(),
                17
            );
        }
    }
    Ok(())
}

async fn a_log_of_three_formats_reads_as_in_java(bed: Bed) -> Result {
    const TEST: &str = "a_log_of_three_formats_reads_as_in_java";
    if !support::kafka_at_least(2, 3) {
        let reason = "Java's client changes a topic's format only from Kafka 2.3 on (KIP-339)";
        _ = writeln!(std::io::stderr(), "SKIPPED old_formats::{TEST}: {reason}");
        return Ok(());
    }
    if is_skipped(TEST) {
        return Ok(());
    }
    let (mut java, producer) = (Java::start(&bed), producer(&bed).await?);
    let mixed = topic(&bed, FORMAT_0, "lz4", &[]).await;
    for (format, has_time, has_epoch) in [
        (FORMAT_0, false, false),
        (FORMAT_1, true, false),
        (FORMAT_2, true, true),
    ] {
        java.ask(format!("set {mixed} {FORMAT} {format}")).await;
        wait_until("the leader to write the new format", async || {
            let last = write(&producer, &mixed, some_keys).await.unwrap();
            let record = &read(&bed, &mixed, last).await.unwrap()[0];
            (record.timestamp() >= 0, record.leader_epoch().is_some()) == (has_time, has_epoch)
        })
        .await;
    }
    assert!(java.assert_reads_the_same(&bed, &mixed, 5).await?.len() >= 25);
    Ok(())
}

async fn lag_is_measured_on_topics_of_old_formats(bed: Bed) -> Result {
    if is_skipped("lag_is_measured_on_topics_of_old_formats") {
        return Ok(());
    }
    let (admin, producer, group) = (bed.admin().await, producer(&bed).await?, bed.unique("g"));
    for (format, codec, hours) in [
        (FORMAT_1, "gzip", Some(7)),
        (FORMAT_1, "uncompressed", Some(7)),
        (FORMAT_0, "lz4", None),
    ] {
        let partition = TopicPartition::new(topic(&bed, format, codec, &[]).await, 0);
        write(&producer, partition.topic(), some_keys).await?;
        admin
            .alter_group_offsets(&group, [(partition.clone(), 3)])
            .await
            .all()?;
        let lag = admin.lag(&group).await?;
        let row = lag
            .partitions()
            .iter()
            .find(|row| *row.partition() == partition)
            .unwrap();
        assert!(row.error().is_none(), "{row:?}");
        assert_eq!(
            (
                row.lag(),
                row.lag_time().map(|age| age.as_millis() as i64 / HOUR)
            ),
            (Some(7), hours)
        );
    }
    #[cfg(feature = "cli")]
    {
        let mut describe = std::process::Command::new(env!("CARGO_BIN_EXE_ottla"));
        describe.args(["-b", bed.bootstrap_servers(), "groups", "describe", &group]);
        let table = support::output(&mut describe).await;
        assert_eq!(table.matches("format-0.").count(), 3, "{table}");
    }
    Ok(())
}

/// The log cleaner looks for work every 15 seconds.
async fn full_compacted_wrappers_read_as_in_java(bed: Bed) -> Result {
    if is_skipped("full_compacted_wrappers_read_as_in_java") {
        return Ok(());
    }
    let (mut java, producer, mut topics) = (Java::start(&bed), producer(&bed).await?, Vec::new());
    let compacted = [
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0"),
        ("segment.bytes", "1000"),
    ];
    for format in [FORMAT_0, FORMAT_1] {
        for codec in ["uncompressed", "gzip", "snappy", "lz4"] {
            let topic = topic(&bed, format, codec, &compacted).await;
            for round in 0..12 {
                // The first and the last record of each wrapper go, and some between them.
                let key_of = |number| {
                    Some(if number % 3 == 0 {
                        "again".into()
                    } else {
                        format!("{round}-{number}")
                    })
                };
                write(&producer, &topic, key_of).await?;
            }
            topics.push(topic);
        }
    }
    for topic in topics {
        // Only the old segments are compared, as the cleaner may still be at work on others.
        wait_until("the cleaner", async || {
            read(&bed, &topic, 0).await.unwrap()[0].offset() > 0
        })
        .await;
        for from in [0, 3, 9] {
            let ours = Vec::from_iter(read(&bed, &topic, from).await?.iter().map(line));
            assert_eq!(
                ours[..5],
                java.ask(format!("read {topic} {from}")).await[..5],
                "{topic} from offset {from}"
            );
        }
    }
    Ok(())
}
