//! Which records of one partition are unfinished.
//!
//! An entry is a run: records within 64 offsets that share one buffer, with a bit for each. It goes
//! when its last record is done, so a stuck record costs its own run and not all that follow it.
//!
//! A ledger has a lock of its own, so a task that finishes an ack never takes the consumer's. Where
//! both are held, the consumer's is taken first.

use std::{
    collections::BTreeMap,
    mem,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use super::AckWindow;
use crate::{
    fetch::{FetchPosition, Room},
    runtime::lock,
    types::TopicPartition,
};

/// The records handed out under one assignment of one partition that are not done.
pub(crate) struct AckLedger {
    name: TopicPartition,
    window: Arc<AckWindow>,
    is_revoked: AtomicBool,
    book: Mutex<LedgerBook>,
}

/// The duty to settle some records of one run. Dropping it settles them as dropped.
pub(crate) struct AckClaim {
    ledger: Arc<AckLedger>,
    run: u64,
    records: u64,
}

/// Names a run's buffer. Its records may be handed out in several parts, in order.
#[derive(Clone, Copy)]
pub(crate) struct RunLabel {
    /// Grows from run to run.
    pub(crate) number: u64,
    /// The offset that the lowest bit stands for, and the leader epoch of its batch.
    pub(crate) first: FetchPosition,
    /// The memory that any one of its records keeps alive.
    pub(crate) bytes: usize,
    /// Of its first record.
    pub(crate) timestamp: Option<i64>,
}

/// What a partition has in the application's hands.
#[derive(Clone, Copy, Default)]
pub(crate) struct LedgerUsage {
    /// The records that are not done, and the memory of their runs.
    pub(crate) undone: Room,
    /// The records from the first that is not done on.
    pub(crate) span: usize,
    /// At least as many as there are stretches of records that are not done.
    pub(crate) stretches: usize,
}

#[derive(Default)]
struct LedgerBook {
    runs: BTreeMap<u64, LedgerRun>,
    /// How many records have ever been entered.
    entered: u64,
    undone: Room,
    stretches: usize,
    live_acks: usize,
    last_entered: Option<i64>,
    /// After a seek or a truncation the offsets start over, so the oldest run need not be lowest.
    has_gone_back: bool,
    last_done: Option<i64>,
    /// The lowest offset that was dropped since the last `AckDropped` event.
    new_drop: Option<i64>,
    /// The window knows that the usage has changed since it was last read.
    is_listed: bool,
    /// The assignment is over. Live acks still count against the cap, since they may fill a queue.
    is_retired: bool,
}

/// A record that is in none of the five sets is done.
struct LedgerRun {
    label: RunLabel,
    entered: u64,
    /// The book's count when the last of them was entered.
    entered_end: u64,
    open: u64,
    /// The ack lives, but a seek will bring the record again.
    superseded: u64,
    released: u64,
    dropped: u64,
    /// Dropped or released, and `poll` has returned the error for it.
    reported: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AckStatus {
    Done,
    Released,
    Dropped,
}

impl AckLedger {
    pub(crate) fn new(name: &TopicPartition, window: &Arc<AckWindow>) -> Arc<Self> {
        Arc::new(Self {
            name: name.clone(),
            window: window.clone(),
            is_revoked: false.into(),
            book: Mutex::default(),
        })
    }

    /// `records` has a bit for each record that is handed out now, and is not zero.
    pub(crate) fn enter(self: &Arc<Self>, label: RunLabel, records: u64) -> AckClaim {
        let mut book = lock(&self.book);
        let count = records.count_ones();
        book.entered += u64::from(count);
        book.live_acks += count as usize;
        let entered_end = book.entered;
        book.runs
            .entry(label.number)
            .or_insert_with(|| LedgerRun::new(label));
        book.edit_run(label.number, |run| {
            run.entered |= records;
            run.entered_end = entered_end;
            run.open |= records;
        });
        if label.lowest(records) <= book.last_entered {
            book.has_gone_back = true;
        }
        book.last_entered = label.highest(records);
        AckClaim {
            ledger: self.clone(),
            run: label.number,
            records,
        }
    }

    fn settle(&self, number: u64, records: u64, status: AckStatus) {
        let mut finished_run_timestamp = None;
        let needs_driver = self.change_book(|book| {
            book.live_acks -= records.count_ones() as usize;
            let is_retired = book.is_retired;
            let mut last_done = None;
            let mut new_drop = None;
            book.edit_run(number, |run| {
                let open = if is_retired { 0 } else { run.open & records };
                run.open &= !records;
                run.superseded &= !records;
                match status {
                    AckStatus::Done => {
                        last_done = run.label.highest(open);
                        if run.undone() == 0 {
                            finished_run_timestamp = run.label.timestamp;
                        }
                    }
                    AckStatus::Released => run.released |= open,
                    AckStatus::Dropped => {
                        run.dropped |= open;
                        new_drop = run.label.lowest(open);
                    }
                }
            });
            book.last_done = book.last_done.max(last_done);
            if let Some(offset) = new_drop {
                book.new_drop = Some(offset.min(book.new_drop.unwrap_or(offset)));
                self.window.signal_drop();
            }
            let ends_drain = book.live_acks == 0 && self.is_revoked.load(SeqCst);
            ends_drain || new_drop.is_some()
        });
        if needs_driver {
            self.window.wake_driver();
        }
        if let Some(timestamp) = finished_run_timestamp {
            self.window.record_age(timestamp);
        }
    }

    /// Also has the window told of the next change.
    pub(crate) fn take_usage(&self) -> LedgerUsage {
        let mut book = lock(&self.book);
        book.is_listed = false;
        let span = book.runs.values().next().map_or(0, |oldest| {
            let own = oldest.entered >> oldest.undone().trailing_zeros();
            (book.entered - oldest.entered_end) as usize + own.count_ones() as usize
        });
        LedgerUsage {
            undone: book.undone,
            span,
            stretches: book.stretches,
        }
    }

    /// Has the next poll look at the partition again.
    pub(crate) fn note_change(&self) {
        self.change_book(|_| ());
    }

    pub(crate) fn first_unfinished(&self) -> Option<FetchPosition> {
        let book = lock(&self.book);
        let mut firsts = book.runs.values().filter_map(|run| {
            Some(FetchPosition {
                offset: run.label.lowest(run.unfinished())?,
                epoch: run.label.first.epoch,
            })
        });
        if book.has_gone_back {
            firsts.min_by_key(|position| position.offset)
        } else {
            firsts.next()
        }
    }

    /// The timestamp of the first record in the oldest run that has an unfinished one.
    pub(crate) fn first_unfinished_timestamp(&self) -> Option<i64> {
        let book = lock(&self.book);
        let oldest = book.runs.values().find(|run| run.unfinished() != 0)?;
        oldest.label.timestamp
    }

    /// The stretches of unfinished offsets, sorted by their starts. They may touch or overlap.
    pub(crate) fn unfinished(&self) -> Vec<Range<i64>> {
        let mut stretches = Vec::new();
        for run in lock(&self.book).runs.values() {
            let mut bits = run.unfinished();
            while let Some(start) = run.label.lowest(bits) {
                let lowest_stretch = bits & !bits.wrapping_add(1 << bits.trailing_zeros());
                stretches.push(start..start.saturating_add(lowest_stretch.count_ones().into()));
                bits &= !lowest_stretch;
            }
        }
        stretches.sort_unstable_by_key(|stretch| stretch.start);
        stretches
    }

    /// From the first unfinished record to the last one on which work may have begun.
    pub(crate) fn may_repeat(&self) -> Option<Range<i64>> {
        let first = self.first_unfinished()?.offset;
        let book = lock(&self.book);
        let begun = book
            .runs
            .values()
            .map(|run| run.label.highest(run.undone() & !run.released));
        let last = begun.max()?.max(book.last_done)?;
        Some(first..last.max(first).saturating_add(1))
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
        let drops = book.runs.values().map(|run| run.label.lowest(run.dropped));
        let dropped = drops.flatten().min()?;
        let mut lowest = dropped;
        for run in book.runs.values_mut() {
            run.reported |= mem::take(&mut run.released) | mem::take(&mut run.dropped);
            lowest = lowest.min(run.label.lowest(run.reported).unwrap_or(lowest));
        }
        Some((dropped, lowest))
    }

    /// A seek settles what it brings again, and what `poll` has reported. Another task may have
    /// given up a lower record of which the caller knows nothing, and that record holds the commit
    /// back until it is reported too.
    pub(crate) fn seek(&self, to: i64) {
        self.change_book(|book| {
            book.last_done = book.last_done.min(Some(to - 1));
            book.edit_all(|run| {
                let comes_again = run.label.bits_from(to);
                run.superseded |= run.open & comes_again;
                run.open &= !comes_again;
                run.dropped = (run.dropped | mem::take(&mut run.released)) & !comes_again;
                run.reported = 0;
            });
        });
        self.window.signal_drop();
    }

    pub(crate) fn revoke(&self) {
        self.is_revoked.store(true, SeqCst);
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.is_revoked.load(SeqCst)
    }

    pub(crate) fn retire(&self) {
        self.revoke();
        let mut book = lock(&self.book);
        book.is_retired = true;
        book.edit_all(|run| {
            run.released = 0;
            run.dropped = 0;
            run.reported = 0;
        });
        self.window.change_retired(Room::default(), book.undone);
    }

    fn change_book<T>(&self, change: impl FnOnce(&mut LedgerBook) -> T) -> T {
        let mut book = lock(&self.book);
        let before = book.undone;
        let result = change(&mut book);
        if book.is_retired {
            self.window.change_retired(before, book.undone);
        } else if !mem::replace(&mut book.is_listed, true) {
            drop(book);
            self.window.list_as_changed(&self.name);
        }
        result
    }
}

impl LedgerBook {
    /// Keeps the sums right, and removes the run if all of it is done.
    fn edit_run(&mut self, number: u64, change: impl FnOnce(&mut LedgerRun)) {
        let Some(run) = self.runs.get_mut(&number) else {
            return;
        };
        let before = run.undone();
        change(run);
        let after = run.undone();
        self.undone.records += after.count_ones() as usize;
        self.undone.records -= before.count_ones() as usize;
        self.stretches += count_stretches(after);
        self.stretches -= count_stretches(before);
        if before == 0 {
            self.undone.bytes += run.label.bytes;
        }
        if after == 0 {
            self.undone.bytes -= run.label.bytes;
            self.runs.remove(&number);
        }
        if self.runs.is_empty() {
            self.has_gone_back = false;
            self.last_entered = None;
        }
    }

    fn edit_all(&mut self, change: impl Fn(&mut LedgerRun)) {
        for number in Vec::from_iter(self.runs.keys().copied()) {
            self.edit_run(number, &change);
        }
    }
}

fn count_stretches(bits: u64) -> usize {
    (bits & !(bits << 1)).count_ones() as usize
}

impl LedgerRun {
    fn new(label: RunLabel) -> Self {
        Self {
            label,
            entered: 0,
            entered_end: 0,
            open: 0,
            superseded: 0,
            released: 0,
            dropped: 0,
            reported: 0,
        }
    }

    /// The records that no commit may pass.
    fn unfinished(&self) -> u64 {
        self.open | self.released | self.dropped | self.reported
    }

    fn undone(&self) -> u64 {
        self.unfinished() | self.superseded
    }
}

impl RunLabel {
    /// The most offsets that a run spans.
    pub(crate) const OFFSETS: i64 = u64::BITS as i64;

    pub(crate) fn lowest(&self, bits: u64) -> Option<i64> {
        (bits != 0).then(|| self.first.offset + i64::from(bits.trailing_zeros()))
    }

    pub(crate) fn highest(&self, bits: u64) -> Option<i64> {
        Some(self.first.offset + i64::from(bits.checked_ilog2()?))
    }

    fn bits_from(&self, offset: i64) -> u64 {
        let lower = offset
            .saturating_sub(self.first.offset)
            .clamp(0, Self::OFFSETS);
        u64::MAX.checked_shl(lower as u32).unwrap_or(0)
    }
}

impl AckClaim {
    pub(super) fn is_revoked(&self) -> bool {
        self.ledger.is_revoked()
    }

    /// Whether its partition is being handed over. A recreated topic's is revoked with no handover.
    pub(crate) fn is_draining(&self) -> bool {
        self.is_revoked() && !lock(&self.ledger.book).is_retired
    }

    pub(crate) fn split_first(&mut self) -> Self {
        let first = self.records & self.records.wrapping_neg();
        self.records &= !first;
        Self {
            ledger: self.ledger.clone(),
            run: self.run,
            records: first,
        }
    }

    pub(super) fn settle(&mut self, status: AckStatus) {
        if self.records != 0 {
            self.ledger
                .settle(self.run, mem::take(&mut self.records), status);
        }
    }
}

impl Drop for AckClaim {
    fn drop(&mut self) {
        self.settle(AckStatus::Dropped);
    }
}
