//! Reads of the compacted topic that end. Each must give the records of its range, and no others.

use std::{collections::BTreeMap, ops::Range};

use super::{
    compacted::{COMPACTED, CompactedTopic},
    process::{Process, supervise},
    world::RunStage,
};
use crate::{IsolationLevel, ReadFrom, ReadUntil, Result, TopicPartition, TopicReader, runtime};

/// The numbers of the records that were read, with their offsets.
type RecordsRead = BTreeMap<TopicPartition, Vec<(i64, i64)>>;

pub(super) async fn read(topic: &CompactedTopic) {
    let world = &topic.world;
    let life = async |process: &Process| {
        loop {
            let is_last = process.must_stop(RunStage::Calm);
            match read_once(topic, process).await {
                Err(error) if topic.may_seem_missing(&error) => {}
                outcome if is_last => return outcome,
                outcome => outcome?,
            }
            runtime::sleep(world.dice.millis(0..1500)).await;
        }
    };
    supervise(world, "range-reader", RunStage::Calm, life).await;
}

async fn read_once(topic: &CompactedTopic, process: &Process) -> Result<()> {
    let (world, dice) = (&topic.world, &topic.world.dice);
    let ends = || {
        let partitions = world.partitions(COMPACTED).into_iter();
        BTreeMap::from_iter(partitions.map(|it| (it.clone(), topic.log_end(&it))))
    };
    let (first_unwritten, ends_before) = (world.next_id() as i64, ends());
    let (from, until) = (dice.roll(0..20) as i64, dice.roll(0..120) as i64);
    let (start, from) = dice.pick(&[(0, ReadFrom::Beginning), (from, ReadFrom::Offset(from))]);
    let (stop, until) = dice.pick(&[
        (i64::MAX, ReadUntil::Now),
        (until, ReadUntil::Offset(until)),
    ]);
    let mut reader = TopicReader::builder(&process.config)
        .topics([COMPACTED])
        .from(from)
        .until(until)
        .isolation_level(IsolationLevel::ReadCommitted)
        .set("client.rack", dice.pick(&["", "east"]))
        .set("max.poll.records", dice.pick(&[2, 500]))
        .set("max.partition.fetch.bytes", dice.pick(&[100, 1 << 20]))
        .connect()
        .await?;
    let ends_after = ends();

    let mut records_read = RecordsRead::new();
    loop {
        // The future is often dropped.
        let deadline = runtime::now() + dice.millis(1..3000);
        let Some(next) = runtime::timeout_at(deadline, reader.next_records()).await else {
            continue;
        };
        let Some(records) = next? else {
            break;
        };
        for record in &records {
            let read = records_read
                .entry(record.topic_partition().clone())
                .or_default();
            read.push((record.offset(), record.timestamp()));
        }
        runtime::sleep(dice.millis(0..60)).await;
    }

    for (partition, end_after) in ends_after {
        // A log that loses records may have been longer in between.
        let end_after = if topic.may_lose_records() {
            i64::MAX
        } else {
            end_after
        };
        let read = records_read.remove(&partition).unwrap_or_default();
        check_read(topic, &partition, &read, start..stop.min(end_after));
        let Some(end_before) = ends_before.get(&partition) else {
            continue;
        };
        for (offset, number) in topic.log(&partition) {
            let is_owed =
                (start..stop.min(*end_before)).contains(&offset) && number < first_unwritten;
            if is_owed && !read.contains(&(offset, number)) {
                world.complain(format_args!(
                    "short read: {from:?} to {until:?} of {partition} lacks offset {offset}"
                ));
            }
        }
    }
    reader.close().await
}

fn check_read(
    topic: &CompactedTopic,
    partition: &TopicPartition,
    read: &[(i64, i64)],
    range: Range<i64>,
) {
    let world = &topic.world;
    // After a truncation the read goes on where the logs part, which may be before its start.
    let lowest = if topic.may_lose_records() {
        0
    } else {
        range.start
    };
    for &(offset, number) in read {
        let versions = topic.versions.borrow();
        let was_written = versions
            .get(&number)
            .is_some_and(|it| it.partition == *partition && it.offset == offset);
        if !was_written || !(lowest..range.end).contains(&offset) {
            world.complain(format_args!(
                "stray record: a read of {range:?} of {partition} gave {number} at {offset}"
            ));
        }
    }
    if !read.is_sorted_by(|(_, earlier), (_, later)| earlier < later) {
        world.complain(format_args!("read order: {partition} gave {read:?}"));
    }
}
