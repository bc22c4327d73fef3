//! The consumer through its public calls, on the embedded cluster and on Apache Kafka.

#[cfg(feature = "blocking")]
mod blocking;
#[cfg(feature = "cli")]
mod command;
mod examples;
mod full_compaction;
mod groups;
mod peers;
mod progress;
mod reading;
mod share;
mod streams;
mod table;
mod test_tools;

use std::time::{Duration, UNIX_EPOCH};

use futures_util::TryStreamExt;
use ottla::{
    Consumer, ConsumerBuilder, ConsumerEvent, ErrorKind, IsolationLevel, OffsetAndMetadata,
    OffsetReset, Producer, Record, TopicPartition,
};
use support::{Bed, PATIENCE, Result, kafka_at_least, wait_until};

support::behaviour!(
    seeks_and_lookups_agree_with_the_log,
    committed_offsets_keep_their_metadata_and_start_the_next_reader,
    an_open_transaction_holds_back_a_reader_of_committed_records,
    a_recreated_topic_is_read_from_its_start,
);

const GLANCE: Duration = Duration::from_millis(50);

fn reader(bed: &Bed) -> ConsumerBuilder {
    Consumer::builder(&bed.config()).offset_reset(OffsetReset::Earliest)
}

fn has_release(bed: &Bed, major: u32, minor: u32) -> bool {
    !bed.is_apache() || kafka_at_least(major, minor)
}

/// Writes `count` records to each partition, a minute apart, and gives the time of the first.
async fn fill(bed: &Bed, topic: &str, partitions: i32, count: i64) -> Result<i64> {
    let start = UNIX_EPOCH.elapsed()?.as_millis() as i64 - count * 60_000;
    let producer = Producer::builder(&bed.config()).connect().await?;
    for (partition, index) in
        (0..partitions).flat_map(|partition| (0..count).map(move |index| (partition, index)))
    {
        let record = Record::new("x")
            .partition(partition)
            .timestamp(start + index * 60_000);
        producer.send(topic, record).await?;
    }
    producer.close().await?;
    Ok(start)
}

async fn next_offset(consumer: &mut Consumer) -> Result<i64> {
    Ok(consumer.stream().try_next().await?.unwrap().offset())
}

async fn seeks_and_lookups_agree_with_the_log(bed: Bed) -> Result {
    let topic = bed.topic("seeks", 1).await;
    let (start, it) = (
        fill(&bed, &topic, 1, 10).await?,
        TopicPartition::new(&*topic, 0),
    );
    let mut consumer = reader(&bed)
        .offset_reset(OffsetReset::ByDuration(Duration::from_secs(230)))
        .connect()
        .await?;
    consumer.assign([it.clone()])?;
    assert_eq!(next_offset(&mut consumer).await?, 7);
    assert_eq!(
        (consumer.position(&it).await?, consumer.current_lag(&it)),
        (8, Some(2))
    );

    consumer.seek(&it, 3)?;
    assert_eq!(next_offset(&mut consumer).await?, 3);
    consumer.seek_to_beginning([&it])?;
    assert_eq!(next_offset(&mut consumer).await?, 0);
    consumer.seek_to_timestamp([&it], start + 4 * 60_000 + 1)?;
    assert_eq!(next_offset(&mut consumer).await?, 5);
    consumer.seek_to_timestamp([&it], i64::MAX)?;
    assert_eq!(consumer.position(&it).await?, 10);
    consumer.seek_to_end([&it])?;
    assert_eq!(consumer.position(&it).await?, 10);

    assert_eq!(
        (
            consumer.beginning_offsets([&it]).await?[&it],
            consumer.end_offsets([&it]).await?[&it]
        ),
        (0, 10)
    );
    let found = consumer
        .offsets_for_times([(it.clone(), start + 1)])
        .await?[&it];
    assert_eq!((found.offset(), found.timestamp()), (1, start + 60_000));
    assert_eq!(consumer.partitions_for(&topic).await?.len(), 1);
    assert_eq!(
        consumer
            .seek(&TopicPartition::new(&*topic, 1), 0)
            .unwrap_err()
            .kind(),
        ErrorKind::NotAssigned
    );
    Ok(consumer.close().await?)
}

async fn committed_offsets_keep_their_metadata_and_start_the_next_reader(bed: Bed) -> Result {
    let topic = bed.topic("commits", 1).await;
    let it = TopicPartition::new(&*topic, 0);
    fill(&bed, &topic, 1, 10).await?;
    let first = reader(&bed).group(&topic).connect().await?;
    assert!(first.committed([&it]).await?.is_empty());
    first
        .commit_offsets_sync([(it.clone(), OffsetAndMetadata::new(4).with_metadata("né"))])
        .await?;
    assert_eq!(first.committed([&it]).await?[&it].metadata(), "né");

    let mut second = reader(&bed).group(&topic).connect().await?;
    second.assign([it.clone()])?;
    assert_eq!(next_offset(&mut second).await?, 4);
    second.commit_async().await?;
    assert_eq!(bed.committed(&topic).await, 5);

    bed.admin()
        .await
        .delete_records([(it.clone(), 8)])
        .await
        .all()?;
    let mut third = reader(&bed).group(&topic).connect().await?;
    let mut events = third.events();
    third.assign([it])?;
    assert_eq!(next_offset(&mut third).await?, 8);
    let mut events = std::iter::from_fn(|| events.try_recv());
    assert!(events.any(|event| matches!(
        event,
        ConsumerEvent::OffsetReset {
            from: Some(5),
            to: 8,
            ..
        }
    )));
    Ok(())
}

async fn an_open_transaction_holds_back_a_reader_of_committed_records(bed: Bed) -> Result {
    let topic = bed.topic("held", 1).await;
    let it = TopicPartition::new(&*topic, 0);
    let transaction = Producer::builder(&bed.config())
        .transactional_id(&topic)
        .build()?
        .begin_transaction()
        .await?;
    transaction.send(&topic, Record::new("x")).await?.await?;
    fill(&bed, &topic, 1, 1).await?;

    let mut consumer = reader(&bed)
        .group(&topic)
        .isolation_level(IsolationLevel::ReadCommitted)
        .connect()
        .await?;
    consumer.assign([it.clone()])?;
    wait_until("a fetch", async || {
        consumer.poll(GLANCE).await.unwrap().is_empty() && consumer.current_lag(&it) == Some(0)
    })
    .await;
    assert_eq!(consumer.end_offsets([&it]).await?[&it], 0);
    transaction.abort().await?;
    assert_eq!(next_offset(&mut consumer).await?, 1);
    wait_until("the marker to be passed", async || {
        assert!(consumer.poll(GLANCE).await.unwrap().is_empty());
        consumer.position(&it).await.unwrap() == 3
    })
    .await;
    consumer.commit_sync().await?;
    assert_eq!(bed.committed(&topic).await, 3);
    Ok(())
}

async fn a_recreated_topic_is_read_from_its_start(bed: Bed) -> Result {
    let topic = bed.topic("reborn", 1).await;
    fill(&bed, &topic, 1, 5).await?;
    let mut consumer = reader(&bed)
        .set("allow.auto.create.topics", false)
        .connect()
        .await?;
    let mut events = consumer.events();
    consumer.assign([TopicPartition::new(&*topic, 0)])?;
    assert_eq!(
        consumer
            .poll(PATIENCE)
            .await?
            .iter()
            .next()
            .unwrap()
            .offset(),
        0
    );
    wait_until("all five", async || {
        consumer.poll(GLANCE).await.unwrap().is_empty()
    })
    .await;

    bed.delete_topic(&topic).await;
    let admin = bed.admin().await;
    let again = ottla::admin::NewTopic::new(&topic)
        .partitions(1)
        .replication_factor(1);
    wait_until("the name to be free", async || {
        admin.create_topics([again.clone()]).await.all().is_ok()
    })
    .await;
    fill(&bed, &topic, 1, 2).await?;
    assert_eq!(next_offset(&mut consumer).await?, 0);
    // Without topic ids it shows only as an offset out of range.
    let is_told = std::iter::from_fn(|| events.try_recv())
        .any(|event| matches!(event, ConsumerEvent::TopicRecreated { .. }));
    assert_eq!(is_told, has_release(&bed, 2, 8));
    Ok(())
}
