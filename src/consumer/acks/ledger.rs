//! Which records of one partition are unfinished.
//!
//! A ledger has a lock of its own, so a task that finishes an ack never takes the consumer's. Where
//! both are held, the consumer's is taken first.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use super::AckWindow;
use crate::{
    fetch::{FetchPosition, RecordRun, Room},
    record::split_record,
    runtime::lock,
};

/// The records handed out under one assignment of one partition, from the first unfinished one on.
pub(crate) struct AckLedger {
    window: Arc<AckWindow>,
    is_revoked: AtomicBool,
    book: Mutex<LedgerBook>,
}

/// The duty to settle some consecutive entries of a ledger. Dropping it settles them as dropped.
pub(crate) struct AckClaim {
    ledger: Arc<AckLedger>,
    entries: Range<u64>,
}

#[derive(Default)]
struct LedgerBook {
    entries: VecDeque<LedgerEntry>,
    /// The number of the entry at the front.
    first_entry: u64,
    live_acks: usize,
    /// The lowest offset that was dropped since the last `AckDropped` event.
    new_drop: Option<i64>,
    /// The assignment is over. Live acks still count against the cap, since they may fill a queue.
    is_retired: bool,
}

struct LedgerEntry {
    position: FetchPosition,
    /// Zero once the entry has left the window.
    bytes: u32,
    status: AckStatus,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AckStatus {
    Open,
    /// The ack lives, but a seek will bring the record again.
    Superseded,
    Done,
    Released,
    Dropped,
    /// Dropped or released, and `poll` has returned the error for it.
    Reported,
}

impl AckLedger {
    pub(crate) fn new(window: &Arc<AckWindow>) -> Arc<Self> {
        Arc::new(Self {
            window: window.clone(),
            is_revoked: false.into(),
            book: Mutex::default(),
        })
    }

    pub(crate) fn enter(self: &Arc<Self>, run: &RecordRun) -> AckClaim {
        let mut book = lock(&self.book);
        let first = book.first_entry + book.entries.len() as u64;
        let mut rest = &run.bytes[..];
        let mut bytes_left = rest.len();
        while let Some(record) = split_record(&mut rest) {
            book.entries.push_back(LedgerEntry {
                position: FetchPosition {
                    offset: run.origin.offset_of(&record),
                    epoch: run.origin.leader_epoch,
                },
                bytes: (bytes_left - rest.len()) as u32,
                status: AckStatus::Open,
            });
            bytes_left = rest.len();
        }
        book.live_acks += run.count;
        self.window.occupy(Room {
            records: run.count,
            bytes: run.bytes.len(),
        });
        AckClaim {
            ledger: self.clone(),
            entries: first..first + run.count as u64,
        }
    }

    fn settle(&self, entries: Range<u64>, status: AckStatus) {
        let needs_driver = self.change_book(|book, freed| {
            let indexes = (entries.start - book.first_entry) as usize
                ..(entries.end - book.first_entry) as usize;
            book.live_acks -= indexes.len();
            let ends_drain = book.live_acks == 0 && self.is_revoked.load(SeqCst);
            let mut has_new_drop = false;
            for entry in book.entries.range_mut(indexes) {
                if book.is_retired {
                    entry.status = AckStatus::Done;
                    entry.leave_window(freed);
                } else if entry.status != AckStatus::Open {
                    entry.status = AckStatus::Done;
                } else {
                    entry.status = status;
                }
                if entry.status == AckStatus::Dropped {
                    let offset = entry.position.offset;
                    book.new_drop = Some(offset.min(book.new_drop.unwrap_or(offset)));
                    has_new_drop = true;
                }
            }
            if has_new_drop {
                self.window.signal_drop();
            }
            ends_drain || has_new_drop
        });
        if needs_driver {
            self.window.wake_driver();
        }
    }

    /// The lowest, not the first entry: after a seek or a truncation the offsets start over.
    pub(crate) fn first_unfinished(&self) -> Option<FetchPosition> {
        let book = lock(&self.book);
        let unfinished = book
            .entries
            .iter()
            .filter(|entry| !matches!(entry.status, AckStatus::Done | AckStatus::Superseded));
        unfinished
            .map(|entry| entry.position)
            .min_by_key(|position| position.offset)
    }

    /// From the first unfinished record to the last one on which work may have begun.
    pub(crate) fn may_repeat(&self) -> Option<Range<i64>> {
        let first = self.first_unfinished()?.offset;
        let book = lock(&self.book);
        let begun = book
            .entries
            .iter()
            .filter(|entry| entry.status != AckStatus::Released);
        let last = begun.map(|entry| entry.position.offset).max()?;
        Some(first..last.saturating_add(1))
    }

    pub(crate) fn has_live_acks(&self) -> bool {
        lock(&self.book).live_acks > 0
    }

    pub(crate) fn take_new_drop(&self) -> Option<i64> {
        lock(&self.book).new_drop.take()
    }

    /// If `poll` has a drop to report: the lowest dropped offset, and the lowest of all offsets
    /// that were given up.
    pub(crate) fn report_drops(&self) -> Option<(i64, i64)> {
        let mut book = lock(&self.book);
        let drops = book
            .entries
            .iter()
            .filter(|entry| entry.status == AckStatus::Dropped);
        let dropped = drops.map(|entry| entry.position.offset).min()?;
        let mut lowest = dropped;
        for entry in &mut book.entries {
            if matches!(
                entry.status,
                AckStatus::Released | AckStatus::Dropped | AckStatus::Reported
            ) {
                entry.status = AckStatus::Reported;
                lowest = lowest.min(entry.position.offset);
            }
        }
        Some((dropped, lowest))
    }

    /// A seek settles what it brings again, and what `poll` has reported. Another task may have
    /// given up a lower record of which the caller knows nothing, and that record holds the commit
    /// back until it is reported too.
    pub(crate) fn seek(&self, to: i64) {
        self.change_book(|book, _| {
            for entry in &mut book.entries {
                let comes_again = entry.position.offset >= to;
                entry.status = match entry.status {
                    AckStatus::Open if comes_again => AckStatus::Superseded,
                    AckStatus::Released | AckStatus::Dropped if comes_again => AckStatus::Done,
                    AckStatus::Released | AckStatus::Dropped => AckStatus::Dropped,
                    AckStatus::Reported => AckStatus::Done,
                    other => other,
                };
            }
        });
        self.window.signal_drop();
    }

    pub(crate) fn revoke(&self) {
        self.is_revoked.store(true, SeqCst);
    }

    pub(crate) fn retire(&self) {
        self.revoke();
        self.change_book(|book, freed| {
            book.is_retired = true;
            for entry in &mut book.entries {
                if !matches!(entry.status, AckStatus::Open | AckStatus::Superseded) {
                    entry.leave_window(freed);
                }
            }
        });
    }

    /// Afterwards the finished entries at the front go, and the window gets their room back.
    fn change_book<T>(&self, change: impl FnOnce(&mut LedgerBook, &mut Room) -> T) -> T {
        let mut book = lock(&self.book);
        let mut freed = Room::default();
        let result = change(&mut book, &mut freed);
        while let Some(entry) = book.entries.front_mut()
            && entry.status == AckStatus::Done
        {
            entry.leave_window(&mut freed);
            book.entries.pop_front();
            book.first_entry += 1;
        }
        drop(book);
        self.window.free(freed);
        result
    }
}

impl LedgerEntry {
    fn leave_window(&mut self, freed: &mut Room) {
        if self.bytes > 0 {
            freed.records += 1;
            freed.bytes += mem::take(&mut self.bytes) as usize;
        }
    }
}

impl AckClaim {
    pub(super) fn is_revoked(&self) -> bool {
        self.ledger.is_revoked.load(SeqCst)
    }

    /// Whether its partition is being handed over. A recreated topic's is revoked with no handover.
    pub(crate) fn is_draining(&self) -> bool {
        self.is_revoked() && !lock(&self.ledger.book).is_retired
    }

    pub(super) fn first_offset(&self) -> Option<i64> {
        let book = lock(&self.ledger.book);
        let index = self.entries.start.checked_sub(book.first_entry)?;
        Some(book.entries.get(index as usize)?.position.offset)
    }

    pub(crate) fn split_first(&mut self) -> Self {
        let entries = self.entries.next().map_or(0..0, |first| first..first + 1);
        Self {
            ledger: self.ledger.clone(),
            entries,
        }
    }

    pub(super) fn settle(&mut self, status: AckStatus) {
        if !self.entries.is_empty() {
            self.ledger.settle(mem::take(&mut self.entries), status);
        }
    }
}

impl Drop for AckClaim {
    fn drop(&mut self) {
        self.settle(AckStatus::Dropped);
    }
}
