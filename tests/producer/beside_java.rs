use std::time::Duration;

use ottla::{Compression, Header, Producer, Record};
use support::{Bed, Process, Result, java};

support::apache!(both_write_the_same_records_to_the_same_partitions_in_every_codec);

struct Java(Process);

impl Java {
    fn start(bed: &Bed) -> Self {
        Self(Process::spawn(
            java("tests/producer/Peer.java").arg(bed.bootstrap_servers()),
        ))
    }

    async fn ask(&mut self, command: String) -> Vec<String> {
        self.0.write_line(command);
        let mut lines = Vec::new();
        loop {
            match self
                .0
                .next_line()
                .await
                .unwrap_or_else(|| panic!("{}", self.0.stderr()))
            {
                line if line == "done" => return lines,
                line => lines.push(line),
            }
        }
    }
}

/// The topic in the words of Peer.java.
async fn lines(bed: &Bed, topic: &str) -> Vec<String> {
    let text =
        |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or(b"null")).into_owned();
    let line = |record: ottla::OwnedRecord| {
        let headers: String = record
            .headers()
            .map(|it| format!(" {}={}", it.key(), text(it.value())))
            .collect();
        format!(
            "{} {} {} {}{headers}",
            record.partition(),
            record.timestamp(),
            text(record.key()),
            text(record.value())
        )
    };
    bed.read_all(topic, "read_committed")
        .await
        .into_iter()
        .map(line)
        .collect()
}

/// What Peer.java writes.
async fn write_sample(producer: Producer, topic: &str) -> Result {
    let headers = [
        Header::new("h", "1"),
        Header::null("h"),
        Header::new("", ""),
    ];
    let null_empty_or =
        |choice, text| (choice > 0).then(|| if choice == 1 { String::new() } else { text });
    for i in 0..400 {
        let key = null_empty_or(i % 10, format!("{}{i}", "k".repeat(i % 7)));
        let value = null_empty_or(
            i % 9,
            format!("v{i}").repeat(if i == 200 { 50_000 } else { i }),
        );
        let days = if i % 2 == 0 { i as i64 } else { -(i as i64) };
        let record = Record::from_parts(
            key.as_ref().map(String::as_bytes),
            value.as_ref().map(String::as_bytes),
        )
        .timestamp(1_700_000_000_000 + days * 86_400_000)
        .headers(if i % 3 == 0 { &headers[..] } else { &[] });
        producer
            .send(
                topic,
                if key.is_none() {
                    record.partition(0)
                } else {
                    record
                },
            )
            .await?;
    }
    Ok(producer.close().await?)
}

/// The records are old, and must not expire meanwhile.
async fn lasting_topic(bed: &Bed, partitions: i32) -> String {
    let topic = bed.unique("lasting");
    bed.create_topic(
        &topic,
        partitions,
        &[
            ("retention.ms", "-1"),
            ("segment.ms", &i64::MAX.to_string()),
        ],
    )
    .await;
    topic
}

async fn both_write_the_same_records_to_the_same_partitions_in_every_codec(bed: Bed) -> Result {
    let mut java = Java::start(&bed);
    for codec in [
        Compression::None,
        Compression::Gzip,
        Compression::Snappy,
        Compression::Lz4,
        Compression::Zstd,
    ] {
        let (ours, theirs) = (lasting_topic(&bed, 7).await, lasting_topic(&bed, 7).await);
        let builder = Producer::builder(&bed.config())
            .compression(codec)
            .batch_size(1 << 19);
        write_sample(
            builder.linger(Duration::from_secs(1)).connect().await?,
            &ours,
        )
        .await?;
        java.ask(format!("write {theirs} {codec}")).await;

        let read_by_us = lines(&bed, &theirs).await;
        assert_eq!(read_by_us.len(), 400);
        assert!(
            java.ask(format!("read {ours}")).await == read_by_us,
            "{codec}: the two topics differ"
        );
        assert!(
            java.ask(format!("read {theirs}")).await == read_by_us,
            "{codec}: the two readers differ"
        );
    }
    Ok(())
}

pub async fn each_side_sees_exactly_the_others_commits(bed: &Bed) -> Result {
    let (mut java, ours, theirs) = (
        Java::start(bed),
        lasting_topic(bed, 2).await,
        lasting_topic(bed, 2).await,
    );
    let producer = Producer::builder(&bed.config())
        .transactional_id(&ours)
        .connect()
        .await?;
    for value in ["first", "aborted", "dropped", "last"] {
        let transaction = producer.begin_transaction().await?;
        for partition in 0..2 {
            transaction
                .send(&ours, Record::new(value).partition(partition).timestamp(1))
                .await?
                .await?;
        }
        match value {
            "aborted" => transaction.abort().await?,
            "dropped" => drop(transaction),
            _ => transaction.commit().await?,
        }
    }
    java.ask(format!("transact {theirs}")).await;
    let expected = [
        "0 1 null first",
        "0 1 null last",
        "1 1 null first",
        "1 1 null last",
    ];
    assert_eq!(java.ask(format!("read {ours}")).await, expected);
    assert_eq!(lines(bed, &theirs).await, expected);
    assert_eq!(bed.read_all(&theirs, "read_uncommitted").await.len(), 6);
    Ok(())
}
