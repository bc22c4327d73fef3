//! Where a read starts and ends, and the offsets that this comes to in each partition.

use std::collections::BTreeMap;

use crate::{
    consumer::{Consumer, not_negative},
    error::Result,
    fetch::FetchPosition,
    network::{EARLIEST, LATEST, no_log_end},
    types::{OffsetAndTimestamp, TopicPartition},
};

/// Where a [`TopicReader`](crate::TopicReader) starts in a partition. A place outside the log counts
/// as the log's nearer end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadFrom {
    /// At the oldest record.
    #[default]
    Beginning,
    /// After the newest record, or under `read_committed` at the last stable offset.
    End,
    /// At this offset.
    Offset(i64),
    /// This many offsets before the end. Compaction and transactions leave offsets without a record,
    /// so there may be fewer records.
    BeforeEnd(u64),
    /// At the first record with this timestamp or a later one, in milliseconds since the Unix epoch.
    Timestamp(i64),
}

/// Where a [`TopicReader`](crate::TopicReader) ends in a partition. A read that ends waits for no
/// record: a place that the log has not reached counts as [`Now`](Self::Now).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadUntil {
    /// Where the log ends as the reader connects, or under `read_committed` at the last stable
    /// offset.
    #[default]
    Now,
    /// Before this offset.
    Offset(i64),
    /// Before the first record with this timestamp or a later one, in milliseconds since the Unix
    /// epoch.
    Timestamp(i64),
    /// Nowhere: the reader waits for new records.
    Forever,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ReadRange {
    pub(super) from: ReadFrom,
    pub(super) until: ReadUntil,
}

/// The epochs are those of the leaders that named the offsets, so that a later truncation shows
/// (KIP-320).
#[derive(Default)]
pub(super) struct OffsetRange {
    /// Without one, the consumer finds the start.
    pub(super) start: Option<FetchPosition>,
    pub(super) stop: Option<FetchPosition>,
}

type FoundOffsets = BTreeMap<TopicPartition, OffsetAndTimestamp>;

impl ReadRange {
    pub(super) fn check(self) -> Result<()> {
        match self.from {
            ReadFrom::Offset(offset) => _ = not_negative("offset", offset)?,
            ReadFrom::Timestamp(time) => _ = not_negative("timestamp", time)?,
            ReadFrom::Beginning | ReadFrom::End | ReadFrom::BeforeEnd(_) => {}
        }
        match self.until {
            ReadUntil::Offset(offset) => _ = not_negative("offset", offset)?,
            ReadUntil::Timestamp(time) => _ = not_negative("timestamp", time)?,
            ReadUntil::Now | ReadUntil::Forever => {}
        }
        Ok(())
    }

    /// A read of everything for ever needs no look-up, so a partition without a leader holds up no
    /// other.
    fn end_to_look_up(self) -> Option<i64> {
        (self.from != ReadFrom::Beginning || self.until != ReadUntil::Forever).then_some(LATEST)
    }

    fn start_to_look_up(self) -> Option<i64> {
        match self.from {
            ReadFrom::Beginning => self.end_to_look_up().and(Some(EARLIEST)),
            ReadFrom::End => None,
            ReadFrom::Offset(_) | ReadFrom::BeforeEnd(_) => Some(EARLIEST),
            ReadFrom::Timestamp(time) => Some(time),
        }
    }

    fn stop_to_look_up(self) -> Option<i64> {
        match self.until {
            ReadUntil::Timestamp(time) => Some(time),
            _ => None,
        }
    }

    /// `found_start` and `found_stop` answer the look-ups of those names.
    fn offsets(
        self,
        log_end: OffsetAndTimestamp,
        found_start: Option<i64>,
        found_stop: Option<i64>,
    ) -> OffsetRange {
        let end = log_end.offset;
        let found_start = found_start.unwrap_or(end);
        let start = match self.from {
            ReadFrom::Beginning | ReadFrom::End | ReadFrom::Timestamp(_) => found_start,
            ReadFrom::Offset(offset) => offset.min(end).max(found_start),
            ReadFrom::BeforeEnd(count) => end.saturating_sub_unsigned(count).max(found_start),
        };
        let stop = match self.until {
            ReadUntil::Now => Some(end),
            ReadUntil::Offset(offset) => Some(offset.min(end)),
            ReadUntil::Timestamp(_) => Some(found_stop.unwrap_or(end).min(end)),
            ReadUntil::Forever => None,
        };
        let position = |offset| FetchPosition {
            offset,
            epoch: log_end.leader_epoch,
        };
        OffsetRange {
            start: Some(position(start)),
            stop: stop.map(position),
        }
    }
}

pub(super) async fn look_up_offsets(
    consumer: &Consumer,
    ranges: &BTreeMap<TopicPartition, ReadRange>,
) -> Result<BTreeMap<TopicPartition, OffsetRange>> {
    // The ends come first. Asked for afterwards, they would lie past records that arrived after a
    // time had found nothing.
    let ends = look_up(consumer, ranges, ReadRange::end_to_look_up).await?;
    let starts = look_up(consumer, ranges, ReadRange::start_to_look_up).await?;
    let stops = look_up(consumer, ranges, ReadRange::stop_to_look_up).await?;

    let mut offsets = BTreeMap::new();
    for (name, range) in ranges {
        let offset_in = |found: &FoundOffsets| found.get(name).map(OffsetAndTimestamp::offset);
        let found = match ends.get(name) {
            Some(&end) => range.offsets(end, offset_in(&starts), offset_in(&stops)),
            None if range.end_to_look_up().is_none() => OffsetRange::default(),
            None => return Err(no_log_end(name)),
        };
        offsets.insert(name.clone(), found);
    }
    Ok(offsets)
}

async fn look_up(
    consumer: &Consumer,
    ranges: &BTreeMap<TopicPartition, ReadRange>,
    time_of: fn(ReadRange) -> Option<i64>,
) -> Result<FoundOffsets> {
    let mut times = BTreeMap::new();
    for (name, &range) in ranges {
        if let Some(time) = time_of(range) {
            times.insert(name.clone(), time);
        }
    }
    consumer.list_offsets(&times).await
}
