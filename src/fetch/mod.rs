//! Fetched data: the memory that it may take, and the way from a reply's bytes to records. This
//! module knows no groups and no commits, and has no I/O, clock or lock.
//!
//! A [`CompletedFetch`] is one partition's part of one reply. It stays compressed until it is read,
//! and whoever reads it owns it meanwhile, so CRCs and decompression need no lock. Records are
//! never copied: a [`RecordRun`] is a slice of the reply, or of the one decompressed batch.

mod budget;
mod completed_fetch;
mod cursor;
mod open_batch;
mod record;
mod record_bytes;

use std::time::Duration;

pub use self::record::{ConsumerRecord, OwnedRecord};
pub(crate) use self::{
    budget::{FetchBudget, ReplyLease},
    completed_fetch::CompletedFetch,
    cursor::BatchCursor,
    open_batch::BatchDecoder,
    record_bytes::{BatchOrigin, RecordBytes},
};
use crate::{record::split_checked_record, types::OffsetAndMetadata};

/// The next offset to hand out, and the leader epoch of the record before it (KIP-320).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FetchPosition {
    pub(crate) offset: i64,
    pub(crate) epoch: Option<i32>,
}

impl From<&OffsetAndMetadata> for FetchPosition {
    fn from(next: &OffsetAndMetadata) -> Self {
        Self {
            offset: next.offset,
            epoch: next.leader_epoch,
        }
    }
}

/// Consecutive records of one batch, all of which have been checked.
#[derive(Clone)]
pub(crate) struct RecordRun {
    pub(crate) bytes: RecordBytes,
    pub(crate) count: usize,
    /// The partition's position after them.
    pub(crate) next: FetchPosition,
    /// It is the first that was read of its batch.
    pub(crate) opens_batch: bool,
}

impl RecordRun {
    #[inline]
    pub(crate) fn origin(&self) -> &BatchOrigin {
        self.bytes.origin()
    }

    /// The timestamp of its first record, if that has one.
    pub(crate) fn first_timestamp(&self) -> Option<i64> {
        let first = split_checked_record(&mut &self.bytes[..])?;
        let timestamp = self.origin().timestamp_of(&first);
        (timestamp >= 0).then_some(timestamp)
    }

    /// The records before `offset`, if there are any.
    pub(crate) fn before(mut self, offset: i64) -> Option<Self> {
        let mut rest = &self.bytes[..];
        let records = std::iter::from_fn(|| split_checked_record(&mut rest));
        match records
            .take_while(|record| self.origin().offset_of(record) < offset)
            .count()
        {
            0 => None,
            count if count == self.count => Some(self),
            count => Some(self.split_to(count)),
        }
    }

    /// Takes the first `count` records off. There are more than that.
    pub(crate) fn split_to(&mut self, count: usize) -> Self {
        let mut rest = &self.bytes[..];
        let last = (0..count)
            .map_while(|_| split_checked_record(&mut rest))
            .last();
        let next = FetchPosition {
            offset: last.map_or(self.origin().base_offset, |last| {
                self.origin().offset_of(&last).saturating_add(1)
            }),
            epoch: self.origin().leader_epoch,
        };
        let length = self.bytes.len() - rest.len();
        self.count -= count;
        Self {
            bytes: self.bytes.split_to(length),
            count,
            next,
            opens_batch: std::mem::take(&mut self.opens_batch),
        }
    }
}

/// An amount of records, or how many more may be handed out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    pub(crate) records: usize,
    pub(crate) bytes: usize,
}

impl Room {
    pub(crate) fn is_left(self) -> bool {
        self.records > 0 && self.bytes > 0
    }
}

/// Zero for a record from a producer whose clock is ahead.
pub(crate) fn age(timestamp: i64, wall_clock_ms: i64) -> Duration {
    Duration::from_millis(wall_clock_ms.saturating_sub(timestamp).max(0) as u64)
}
