//! Ranges of offsets that a broker has locked for this member.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use crate::{error::Error, protocol::Uuid, types::TopicPartition};

/// A topic's id and a partition's number, as share requests name a partition.
pub(super) type SharePartitionId = (Uuid, i32);

/// What one reply acquired in one partition. An offset that is acquired twice has two of these, so
/// the ack of its first delivery cannot settle the second.
pub(super) struct Acquisition {
    pub(super) node: i32,
    pub(super) id: SharePartitionId,
    pub(super) partition: TopicPartition,
    /// The consumer renews its locks until they reach past this.
    pub(super) renew_until: Instant,
    /// Why the first of its locks that was lost was lost.
    pub(super) loss: OnceLock<Error>,
    pub(super) memory: HeldBytes,
}

/// The memory that an acquisition's records keep alive. It counts in a total until it is dropped.
pub(super) struct HeldBytes {
    own: AtomicUsize,
    total: Arc<AtomicUsize>,
}

#[derive(Clone)]
pub(super) struct LockedRange {
    pub(super) offsets: Range<i64>,
    pub(super) acquisition: Arc<Acquisition>,
    pub(super) term: LockTerm,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct LockTerm {
    /// Counted from when the request was sent, so the broker's own timer ends no earlier.
    pub(super) expires_at: Instant,
    pub(super) renewal: Renewal,
    /// Every renewal was confirmed before the lock's end. A broker also confirms what is asked of
    /// records that another member has finished, so a later confirmation proves nothing.
    pub(super) is_proven: bool,
    /// It was in a request that one bad range has voided, so it is sent alone.
    pub(super) is_suspect: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Renewal {
    NotDue,
    Wanted,
    Sent,
}

/// Disjoint ranges of one partition.
#[derive(Default)]
pub(super) struct LockedRanges {
    /// By their ends, so that records that are settled in order change no key.
    by_end: BTreeMap<i64, LockedRange>,
    records: usize,
}

impl HeldBytes {
    pub(super) fn new(total: &Arc<AtomicUsize>) -> Self {
        Self {
            own: 0.into(),
            total: total.clone(),
        }
    }

    pub(super) fn set(&self, bytes: usize) {
        self.total.fetch_add(bytes, Relaxed);
        self.total.fetch_sub(self.own.swap(bytes, Relaxed), Relaxed);
    }
}

impl Drop for HeldBytes {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl LockedRange {
    pub(super) fn is_of(&self, acquisition: &Arc<Acquisition>) -> bool {
        Arc::ptr_eq(&self.acquisition, acquisition)
    }
}

impl LockedRanges {
    pub(super) fn records(&self) -> usize {
        self.records
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_end.is_empty()
    }

    /// It must overlap no other.
    pub(super) fn insert(&mut self, range: LockedRange) {
        self.records = self.records.saturating_add(length(&range.offsets));
        self.by_end.insert(range.offsets.end, range);
    }

    pub(super) fn overlapping(&self, offsets: &Range<i64>) -> impl Iterator<Item = &LockedRange> {
        let end = offsets.end;
        let later = self.by_end.range(offsets.start.saturating_add(1)..);
        later
            .map(|(_, range)| range)
            .take_while(move |range| range.offsets.start < end)
    }

    /// Takes out the first stretch within `offsets` of a range that `is_wanted`.
    pub(super) fn cut(
        &mut self,
        offsets: &Range<i64>,
        is_wanted: impl Fn(&LockedRange) -> bool,
    ) -> Option<LockedRange> {
        let (&end, range) = self
            .by_end
            .range_mut(offsets.start.saturating_add(1)..)
            .take_while(|(_, range)| range.offsets.start < offsets.end)
            .find(|(_, range)| is_wanted(range))?;
        let before = range.offsets.start..offsets.start;
        let taken = LockedRange {
            offsets: range.offsets.start.max(offsets.start)..end.min(offsets.end),
            ..range.clone()
        };
        if taken.offsets.end < end {
            range.offsets.start = taken.offsets.end;
        } else {
            self.by_end.remove(&end);
        }
        if !before.is_empty() {
            let range = LockedRange {
                offsets: before,
                ..taken.clone()
            };
            self.by_end.insert(range.offsets.end, range);
        }
        self.records = self.records.saturating_sub(length(&taken.offsets));
        Some(taken)
    }

    pub(super) fn remove_where(&mut self, test: impl Fn(&LockTerm) -> bool) -> Vec<LockedRange> {
        let mut removed = Vec::new();
        self.by_end.retain(|_, range| {
            let is_removed = test(&range.term);
            if is_removed {
                self.records = self.records.saturating_sub(length(&range.offsets));
                removed.push(range.clone());
            }
            !is_removed
        });
        removed
    }

    /// The caller leaves the offsets as they are.
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut LockedRange> {
        self.by_end.values_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &LockedRange> {
        self.by_end.values()
    }
}

pub(super) fn length(offsets: &Range<i64>) -> usize {
    usize::try_from(offsets.end - offsets.start).unwrap_or(usize::MAX)
}

pub(super) fn overlap(one: &Range<i64>, other: &Range<i64>) -> Range<i64> {
    one.start.max(other.start)..one.end.min(other.end)
}
