//! Reads that end, and the ends of partitions.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use ottla::{
    ErrorKind, IsolationLevel, OffsetAndMetadata, Producer, ReadFrom, ReadUntil, Record,
    TopicPartition, TopicReader, TopicReaderBuilder,
};
use support::{Bed, PATIENCE, Result, wait_until};

use crate::{fill, has_release, reader};

support::behaviour!(
    a_read_covers_exactly_its_range,
    a_read_ends_on_markers_aborted_records_and_an_open_transaction,
    a_read_ends_when_retention_takes_the_rest,
    a_member_learns_of_each_partitions_end,
);
support::apache!(a_seek_past_the_end_of_its_leader_epoch_goes_on_where_the_logs_part);

/// The partition and offset of each record, sorted.
async fn read(builder: TopicReaderBuilder) -> Result<Vec<(i32, i64)>> {
    read_on(builder.connect().await?).await
}

async fn read_on(reader: TopicReader) -> Result<Vec<(i32, i64)>> {
    let places = reader
        .into_stream()
        .map_ok(|it| (it.partition(), it.offset()));
    let mut places: Vec<_> = places.try_collect().await?;
    places.sort_by_key(|&(partition, _)| partition);
    Ok(places)
}

fn in_both(offsets: std::ops::Range<i64>) -> Vec<(i32, i64)> {
    let of = |partition| offsets.clone().map(move |offset| (partition, offset));
    of(0).chain(of(1)).collect()
}

async fn a_read_covers_exactly_its_range(bed: Bed) -> Result {
    use {ReadFrom as From, ReadUntil as Until};

    // The third partition stays empty.
    let topic = bed.topic("ranges", 3).await;
    let start = fill(&bed, &topic, 2, 10).await?;
    let minute = |index: i64| start + index * 60_000;
    let whole = TopicReader::builder(&bed.config()).topics([&topic]);
    for (from, until, expected) in [
        (From::Beginning, Until::Now, 0..10),
        (From::Offset(3), Until::Offset(7), 3..7),
        (From::BeforeEnd(4), Until::Offset(99), 6..10),
        (From::BeforeEnd(u64::MAX), Until::Timestamp(minute(2)), 0..2),
        (
            From::Timestamp(minute(4) + 1),
            Until::Timestamp(i64::MAX),
            5..10,
        ),
        (From::Timestamp(i64::MAX), Until::Now, 0..0),
        (From::Offset(99), Until::Now, 0..0),
        (From::Offset(7), Until::Offset(3), 0..0),
        (From::End, Until::Now, 0..0),
    ] {
        let places = read(whole.clone().from(from).until(until)).await?;
        assert_eq!(places, in_both(expected), "{from:?} to {until:?}");
    }
    let chosen = TopicReader::builder(&bed.config())
        .partitions([TopicPartition::new(&*topic, 0)])
        .from(From::BeforeEnd(1))
        .range(
            TopicPartition::new(&*topic, 1),
            From::Offset(2),
            Until::Offset(4),
        );
    assert_eq!(read(chosen).await?, [(0, 9), (1, 2), (1, 3)]);

    let up_to_now = whole.clone().connect().await?;
    let mut follower = whole
        .from(From::End)
        .until(Until::Forever)
        .connect()
        .await?;
    fill(&bed, &topic, 1, 1).await?;
    assert_eq!(read_on(up_to_now).await?, in_both(0..10));
    let records = follower.next_records().await?.unwrap();
    assert_eq!(Vec::from_iter(records.iter().map(|it| it.offset())), [10]);
    Ok(follower.close().await?)
}

/// Leaves two committed records and a marker in partition 0, and then an aborted record and its
/// marker in partitions 0 and 1.
async fn write_transactions(bed: &Bed, topic: &str) -> Result<Producer> {
    let builder = Producer::builder(&bed.config()).set("transactional.id", bed.unique("writer"));
    let producer = builder.connect().await?;
    for (partitions, commits) in [([0, 0], true), ([0, 1], false)] {
        let transaction = producer.begin_transaction().await?;
        for partition in partitions {
            transaction
                .send(topic, Record::new("x").partition(partition))
                .await?
                .await?;
        }
        if commits {
            transaction.commit().await?;
        } else {
            transaction.abort().await?;
        }
    }
    let (admin, both) = (
        bed.admin().await,
        [0, 1].map(|it| TopicPartition::new(topic, it)),
    );
    wait_until("the markers", async || {
        let ends = admin
            .end_offsets(&both, IsolationLevel::ReadCommitted)
            .await;
        ends.all().is_ok_and(|ends| ends.into_values().eq([5, 2]))
    })
    .await;
    Ok(producer)
}

async fn a_read_ends_on_markers_aborted_records_and_an_open_transaction(bed: Bed) -> Result {
    let topic = bed.topic("markers", 2).await;
    let producer = write_transactions(&bed, &topic).await?;
    let open = producer.begin_transaction().await?;
    open.send(&topic, Record::new("x").partition(1))
        .await?
        .await?;

    let all = TopicReader::builder(&bed.config()).topics([&topic]);
    let committed = all.clone().isolation_level(IsolationLevel::ReadCommitted);
    assert_eq!(read(committed).await?, [(0, 0), (0, 1)]);
    assert_eq!(read(all).await?, [(0, 0), (0, 1), (0, 3), (1, 0), (1, 2)]);
    Ok(open.abort().await?)
}

async fn a_read_ends_when_retention_takes_the_rest(bed: Bed) -> Result {
    let topic = bed.topic("retained", 1).await;
    let producer = Producer::builder(&bed.config()).connect().await?;
    for _ in 0..10 {
        producer.send(&topic, Record::new("x")).await?.await?;
    }
    // It fetches a record at a time, and two ahead.
    let builder = TopicReader::builder(&bed.config()).topics([&topic]);
    let builder = builder.set("max.partition.fetch.bytes", 1);
    let (first, second) = (builder.clone().connect().await?, builder.connect().await?);
    fill(&bed, &topic, 1, 5).await?;

    let (admin, partition) = (bed.admin().await, TopicPartition::new(&*topic, 0));
    for (reader, log_start, left) in [(first, 8, vec![(0, 8), (0, 9)]), (second, 12, vec![])] {
        admin
            .delete_records([(partition.clone(), log_start)])
            .await
            .only()?;
        let mut places = read_on(reader).await?;
        places.retain(|&(_, offset)| offset >= 2);
        assert_eq!(places, left);
    }
    Ok(())
}

async fn a_member_learns_of_each_partitions_end(bed: Bed) -> Result {
    let topic = bed.topic("ends", 3).await;
    write_transactions(&bed, &topic).await?;
    let builder = reader(&bed).group(bed.unique("g")).partition_eof(true);
    let mut consumer = builder
        .isolation_level(IsolationLevel::ReadCommitted)
        .build()?;
    consumer.subscribe([&topic])?;
    let (mut count, mut ends) = (0, BTreeMap::new());
    while ends.len() < 3 {
        let records = consumer.poll(PATIENCE).await?;
        assert!(!records.is_empty() || !records.partition_eofs().is_empty());
        count += records.len();
        for eof in records.partition_eofs() {
            assert_eq!(ends.insert(eof.partition().partition(), eof.offset()), None);
        }
    }
    assert_eq!(
        (count, Vec::from_iter(ends.into_values())),
        (2, vec![5, 2, 0])
    );
    Ok(consumer.close().await?)
}

async fn a_seek_past_the_end_of_its_leader_epoch_goes_on_where_the_logs_part(bed: Bed) -> Result {
    let topic = bed.topic("epochs", 1).await;
    let it = TopicPartition::new(&*topic, 0);
    let mut consumer = reader(&bed).group(&topic).manual_acks().connect().await?;
    fill(&bed, &topic, 1, 10).await?;
    let first = consumer.partitions_for(&topic).await?.remove(0);
    let mut followers = first.replicas().to_vec();
    followers.retain(|&broker| Some(broker) != first.leader());
    let admin = bed.admin().await;
    let moved = admin.reassign_partitions([(it.clone(), followers)]).await;
    if !has_release(&bed, 2, 4) {
        assert_eq!(moved.all().unwrap_err().kind(), ErrorKind::Unsupported);
        return Ok(());
    }
    moved.all()?;
    wait_until("a new leader", async || {
        let leader = consumer.partitions_for(&topic).await.unwrap()[0].leader();
        leader.is_some() && leader != first.leader()
    })
    .await;
    fill(&bed, &topic, 1, 5).await?;
    // As if the first leader had written three more records, which the second never got.
    let lost = OffsetAndMetadata::new(13).with_leader_epoch(0);

    let whole = TopicReader::builder(&bed.config()).topics([&topic]);
    let mut topic_reader = whole.connect().await?;
    topic_reader.seek(&it, lost.clone())?;
    let expected = Vec::from_iter((10..15).map(|offset| (0, offset)));
    assert_eq!(read_on(topic_reader).await?, expected);

    consumer.subscribe([&topic])?;
    let mut streams = consumer.into_partition_streams()?;
    let mut stream = streams.next_stream().await?.unwrap();
    stream.seek(lost)?;
    assert_eq!(stream.recv().await?.unwrap().offset(), 10);
    drop(stream);
    Ok(streams.close().await?)
}
