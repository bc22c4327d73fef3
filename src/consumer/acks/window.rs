//! `ack.max.unfinished.records` and `ack.max.unfinished.bytes`: one cap over all partitions.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use crate::{consumer::signals::ConsumerSignals, fetch::Room};

/// Counts what a crash would repeat: in each partition, everything from the first unfinished record
/// on.
pub(crate) struct AckWindow {
    cap: Room,
    records: AtomicUsize,
    bytes: AtomicUsize,
    /// A ledger may have a dropped ack that `poll` has not reported.
    may_have_drops: AtomicBool,
    signals: Arc<ConsumerSignals>,
}

impl AckWindow {
    pub(crate) fn new(cap: Room, signals: Arc<ConsumerSignals>) -> Self {
        Self {
            cap,
            records: 0.into(),
            bytes: 0.into(),
            may_have_drops: false.into(),
            signals,
        }
    }

    /// What the cap leaves of `room`.
    pub(crate) fn narrow(&self, room: Room) -> Room {
        let records = self.cap.records.saturating_sub(self.records.load(SeqCst));
        let bytes = self.cap.bytes.saturating_sub(self.bytes.load(SeqCst));
        Room {
            records: room.records.min(records),
            bytes: room.bytes.min(bytes),
        }
    }

    pub(super) fn occupy(&self, taken: Room) {
        self.records.fetch_add(taken.records, SeqCst);
        self.bytes.fetch_add(taken.bytes, SeqCst);
    }

    /// Wakes a poll that may be waiting at the cap.
    pub(super) fn free(&self, freed: Room) {
        if freed.records == 0 {
            return;
        }
        let records = self.records.fetch_sub(freed.records, SeqCst);
        let bytes = self.bytes.fetch_sub(freed.bytes, SeqCst);
        if records >= self.cap.records || bytes >= self.cap.bytes {
            self.signals.poll_loop.wake();
        }
    }

    pub(super) fn signal_drop(&self) {
        self.may_have_drops.store(true, SeqCst);
    }

    pub(crate) fn take_drop_signal(&self) -> bool {
        self.may_have_drops.swap(false, SeqCst)
    }

    pub(super) fn wake_driver(&self) {
        self.signals.driver.notify_one();
    }
}
