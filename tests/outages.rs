//! Three Apache brokers that are killed and frozen under clients.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::try_join_all;
use ottla::{
    Compression, Consumer, ConsumerRecord, Error, ErrorKind, Header, OffsetReset, Producer,
    ProducerBuilder, Record, TimeoutCause, Wait, admin::NewTopic,
};
use support::{Bed, Kafka, Result, full, output, tool, wait_for, wait_until};
use tokio::sync::Barrier;

const PARTITIONS: i32 = 6;
const CODECS: [Compression; 5] = [
    Compression::None,
    Compression::Gzip,
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd,
];

#[test]
#[ignore = "needs Apache Kafka: cargo xtask test"]
fn records_survive_an_outage_and_timeouts_explain_themselves() -> Result {
    let kafka = Kafka::builder()
        .brokers(3)
        .set("auto.create.topics.enable", false)
        .set("min.insync.replicas", 2);
    support::run(async {
        let bed = Bed::start(kafka).await;
        every_codec_reaches_a_group_of_three_while_a_broker_restarts(&bed).await?;
        five_timeouts_read_differently(&bed).await
    })
}

async fn every_codec_reaches_a_group_of_three_while_a_broker_restarts(bed: &Bed) -> Result {
    let (count, thirds) = (
        if full() { 1_000_000 } else { 30_000 },
        Barrier::new(CODECS.len() + 1),
    );
    let flows = CODECS.map(|codec| flow(bed, codec, count, &thirds));
    let outage = async {
        thirds.wait().await;
        bed.kafka().kill(2);
        thirds.wait().await;
        bed.restart(2).await;
        Ok(())
    };
    tokio::try_join!(try_join_all(flows), outage).map(drop)
}

/// Writes the numbers below `count`. Nothing is flushed where it waits for the outage, so that hits
/// batches in flight.
async fn flow(bed: &Bed, codec: Compression, count: i64, thirds: &Barrier) -> Result {
    let topic = bed.topic("flow", PARTITIONS).await;
    let log = Arc::new(Mutex::new(BTreeMap::new()));
    let members =
        [(); 3].map(|()| tokio::spawn(read(bed.clone(), topic.clone(), log.clone(), count)));
    let admin = bed.admin().await;
    wait_until("three members", async || {
        let group = admin.describe_groups([&topic]).await.only();
        group.is_ok_and(|group| {
            group
                .members()
                .iter()
                .filter(|member| member.assignment().len() == 2)
                .count()
                == 3
        })
    })
    .await;

    let producer = Producer::builder(&bed.config())
        .compression(codec)
        .buffer_memory(4 << 20)
        .connect()
        .await?;
    for number in 0..count {
        if number == count / 3 || number == count / 3 * 2 {
            thirds.wait().await;
        }
        let (id, (key, value)) = (number.to_be_bytes(), contents(number));
        let headers = [Header::new("id", &id), Header::null("null")];
        producer
            .send(
                &topic,
                Record::from_parts(key.as_deref(), value.as_deref()).headers(&headers),
            )
            .await?;
    }
    producer.close().await?;
    // None leaves until all have committed: the rebalance would refuse a late commit, and its
    // records would repeat.
    let members = try_join_all(members.map(|member| async { member.await? })).await?;
    try_join_all(members.into_iter().map(Consumer::close)).await?;
    assert_eq!(bed.committed(&topic).await, count, "{codec}: not committed");

    let mut numbers: Vec<i64> = log.lock().unwrap().values().flatten().copied().collect();
    assert!(
        log.lock()
            .unwrap()
            .values()
            .all(|partition| partition.is_sorted()),
        "{codec}: out of order"
    );
    numbers.sort_unstable();
    assert!(
        numbers.into_iter().eq(0..count),
        "{codec}: lost or repeated"
    );
    Ok(())
}

fn contents(number: i64) -> (Option<Vec<u8>>, Option<Vec<u8>>) {
    let null_empty_or = |choice, text: String| {
        (choice > 0).then(|| if choice == 1 { Vec::new() } else { text.into() })
    };
    (
        null_empty_or(number % 11, format!("key-{}", number % 1000)),
        null_empty_or(number % 7, format!("value {number}")),
    )
}

/// Each partition's numbers, by offset.
type Log = Arc<Mutex<BTreeMap<i32, Vec<i64>>>>;

async fn read(bed: Bed, topic: String, log: Log, count: i64) -> Result<Consumer> {
    let builder = Consumer::builder(&bed.config())
        .group(&topic)
        .offset_reset(OffsetReset::Earliest);
    let mut consumer = builder.set("heartbeat.interval.ms", 500).connect().await?;
    consumer.subscribe([&topic])?;
    while log.lock().unwrap().values().map(Vec::len).sum::<usize>() < count as usize {
        let records = consumer.poll(Duration::from_millis(200)).await?;
        let mut log = log.lock().unwrap();
        for record in &records {
            let partition = log.entry(record.partition()).or_default();
            assert_eq!(
                record.offset(),
                partition.len() as i64,
                "a member skipped or repeated"
            );
            partition.push(checked_number(&record));
        }
    }
    // Auto-commit never covers the last poll, not even in `close`.
    consumer.commit_sync().await?;
    Ok(consumer)
}

fn checked_number(record: &ConsumerRecord<'_>) -> i64 {
    let headers = Vec::from_iter(record.headers());
    let number = i64::from_be_bytes(headers[0].value().unwrap().try_into().unwrap());
    let (key, value) = contents(number);
    assert_eq!(
        (record.key(), record.value(), headers[1].value()),
        (key.as_deref(), value.as_deref(), None)
    );
    number
}

async fn five_timeouts_read_differently(bed: &Bed) -> Result {
    let impatient = || {
        let builder = Producer::builder(&bed.config()).request_timeout(Duration::from_secs(2));
        builder
            .delivery_timeout(Duration::from_secs(3))
            .max_block(Duration::from_secs(3))
    };
    let (admin, lone, strict) = (bed.admin().await, "lone", "strict");
    admin
        .create_topics([NewTopic::new(lone).partitions(1).replication_factor(1)])
        .await
        .all()?;
    bed.create_topic(strict, 1, &[("min.insync.replicas", "3")])
        .await;
    bed.wait_for_replicas(strict, 3).await;
    let leader = admin.describe_topics([lone]).await.only()?.partitions()[0]
        .leader()
        .unwrap();

    let missing = wait_for("a failure", async || {
        write(&impatient().build().unwrap(), "typo").await.err()
    })
    .await;
    explains(
        &missing,
        &[TimeoutCause::UnknownTopic],
        Wait::Metadata,
        "does not exist",
    );

    let quota = "--alter --entity-type clients --entity-name greedy --add-config producer_byte_rate=1000 --bootstrap-server";
    output(
        tool("org.apache.kafka.tools.ConfigCommand")
            .args(quota.split(' '))
            .arg(bed.bootstrap_servers()),
    )
    .await;
    let greedy = warmed_up(impatient().set("client.id", "greedy"), lone).await;
    let throttled = wait_for("the quota", async || {
        greedy
            .send(lone, Record::new(&[0; 200_000]))
            .await
            .unwrap()
            .await
            .err()
    })
    .await;
    explains(&throttled, &[TimeoutCause::Quota], Wait::Throttled, "quota");

    let producer = warmed_up(impatient(), lone).await;
    bed.kafka().freeze(leader);
    let frozen = write(&producer, lone).await.unwrap_err();
    bed.kafka().thaw(leader);
    explains(
        &frozen,
        &[TimeoutCause::Unresponsive],
        Wait::InFlight,
        "may or may not have been written",
    );

    let producer = warmed_up(impatient(), lone).await;
    bed.kafka().kill(leader);
    write(&producer, lone).await.unwrap_err();
    let dead = write(&producer, lone).await.unwrap_err();
    // It is unreachable until the cluster notices, and from then on the partition has no leader.
    let spent = if dead.timeout_report().unwrap().cause() == TimeoutCause::NoLeader {
        Wait::Metadata
    } else {
        Wait::Connecting
    };
    explains(
        &dead,
        &[TimeoutCause::Unreachable, TimeoutCause::NoLeader],
        spent,
        "1 record for lone-0 not written",
    );

    bed.wait_for_replicas(strict, 2).await;
    let producer = impatient().connect().await?;
    let is_refusal = |error: &Error| error.code() == Some(ottla::ErrorCode::NOT_ENOUGH_REPLICAS);
    let too_few = wait_for("the refusal", async || {
        write(&producer, strict).await.err().filter(is_refusal)
    })
    .await;
    explains(
        &too_few,
        &[TimeoutCause::TooFewReplicas],
        Wait::Backoff,
        "min.insync.replicas",
    );
    Ok(())
}

async fn write(producer: &Producer, topic: &str) -> ottla::Result<()> {
    producer
        .send(topic, Record::new("x"))
        .await?
        .await
        .map(drop)
}

async fn warmed_up(builder: ProducerBuilder, topic: &str) -> Producer {
    let producer = builder.build().unwrap();
    wait_until("a first write", async || {
        write(&producer, topic).await.is_ok()
    })
    .await;
    producer
}

#[track_caller]
fn explains(error: &Error, causes: &[TimeoutCause], spent: Wait, words: &str) {
    println!("{error}");
    let report = error.timeout_report().unwrap();
    assert!(
        error.kind() == ErrorKind::Timeout && causes.contains(&report.cause()),
        "{error}"
    );
    assert!(
        !report.time(spent).is_zero() && error.to_string().contains(words),
        "{error}"
    );
}
