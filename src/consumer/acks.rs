//! Acks: which records of each partition are unfinished, and the cap on them over all partitions.

use std::{
    collections::VecDeque,
    fmt,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use super::{records::Segment, shared::Signals, state::Position};
use crate::{record::split_record, runtime::lock};

/// Stands for unfinished work on a record, or on a batch of them. Any task may complete it, in any order.
///
/// A partition is committed up to its first record that is not [`done`](Self::done). Dropping an ack is not success:
/// the next `poll` fails with the offset to go back to, and its partition pauses until you seek. A seek passes only
/// the drops that `poll` has reported. An ack from an earlier assignment of the partition changes no offset.
///
/// ```
/// use std::time::Duration;
/// use ottla::{Ack, Consumer, OffsetReset, OwnedRecord};
///
/// # #[tokio::main] async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::start(1).await?;
/// # let config = cluster.config().set("auto.offset.reset", "earliest");
/// # ottla::Producer::builder(&config).connect().await?.send("orders", ottla::Record::new("paid")).await?.await?;
/// let mut consumer = Consumer::builder(&config).group("billing").manual_acks().max_unfinished_records(1000).connect().await?;
/// consumer.subscribe(["orders"])?;
///
/// // As large as the cap, so the loop never waits for it.
/// let (queue, mut work) = tokio::sync::mpsc::channel::<(OwnedRecord, Ack)>(1000);
/// tokio::spawn(async move {
///     while let Some((record, ack)) = work.recv().await {
///         println!("storing {record:?}");
///         ack.done();
///     }
/// });
///
/// for job in consumer.poll(Duration::from_secs(30)).await?.with_acks()? {
///     queue.send(job).await.expect("the worker runs");
/// }
/// consumer.close().await // Waits for the open acks, and commits.
/// # }
/// ```
#[must_use = "no commit passes a record until its ack is done"]
pub struct Ack {
    /// The first stands apart, so that the ack of one record allocates nothing.
    first: Option<Claim>,
    others: Vec<Claim>,
}

impl Ack {
    /// The work is finished, and need never be repeated.
    pub fn done(self) {
        self.settle(Mark::Done);
    }

    /// Hands the work back undone, without the error that a drop causes. A drain then does not wait for it.
    ///
    /// It is for work not yet started when [`is_revoked`](Self::is_revoked). No commit passes the record, so on a
    /// partition that stays, seek back to it. After a seek past it, it counts as dropped.
    pub fn release(self) {
        self.settle(Mark::Released);
    }

    /// Whether the partition, or one of a batch's partitions, is on its way to another owner or has gone.
    pub fn is_revoked(&self) -> bool {
        self.first
            .iter()
            .chain(&self.others)
            .any(|claim| claim.ledger.revoked.load(SeqCst))
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.first.as_ref().is_some_and(Claim::is_draining)
    }

    /// That of its first record.
    pub(crate) fn offset(&self) -> Option<i64> {
        let Claim { ledger, entries } = self.first.as_ref()?;
        let book = lock(&ledger.book);
        Some(
            book.entries
                .get(entries.start.checked_sub(book.first_entry)? as usize)?
                .position
                .offset,
        )
    }

    pub(super) fn of(claims: impl IntoIterator<Item = Claim>) -> Self {
        let mut claims = claims.into_iter();
        Self {
            first: claims.next(),
            others: claims.collect(),
        }
    }

    fn settle(self, mark: Mark) {
        self.first
            .into_iter()
            .chain(self.others)
            .for_each(|mut claim| claim.settle(mark));
    }
}

impl fmt::Debug for Ack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ack")
            .field("is_revoked", &self.is_revoked())
            .finish_non_exhaustive()
    }
}

/// The duty to settle some consecutive entries of a ledger.
pub(super) struct Claim {
    ledger: Arc<Ledger>,
    entries: Range<u64>,
}

impl Claim {
    /// Whether its partition is being handed over. One of a topic that was recreated is revoked with no handover.
    pub(super) fn is_draining(&self) -> bool {
        self.ledger.revoked.load(SeqCst) && !lock(&self.ledger.book).retired
    }

    pub(super) fn split_first(&mut self) -> Self {
        let first = self.entries.next().map_or(0..0, |first| first..first + 1);
        Self {
            ledger: self.ledger.clone(),
            entries: first,
        }
    }

    fn settle(&mut self, mark: Mark) {
        if !self.entries.is_empty() {
            self.ledger.settle(std::mem::take(&mut self.entries), mark);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.settle(Mark::Dropped);
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    pub(super) records: usize,
    pub(super) bytes: usize,
}

impl Room {
    pub(super) fn is_left(self) -> bool {
        self.records > 0 && self.bytes > 0
    }
}

/// Counts what a crash would repeat: in each partition, everything from the first unfinished record on.
pub(super) struct Window {
    cap: Room,
    records: AtomicUsize,
    bytes: AtomicUsize,
    has_drops: AtomicBool,
    signals: Arc<Signals>,
}

impl Window {
    pub(super) fn new(cap: Room, signals: Arc<Signals>) -> Self {
        Self {
            cap,
            records: 0.into(),
            bytes: 0.into(),
            has_drops: false.into(),
            signals,
        }
    }

    pub(super) fn narrow(&self, room: Room) -> Room {
        Room {
            records: room
                .records
                .min(self.cap.records.saturating_sub(self.records.load(SeqCst))),
            bytes: room
                .bytes
                .min(self.cap.bytes.saturating_sub(self.bytes.load(SeqCst))),
        }
    }

    pub(super) fn take_drop_signal(&self) -> bool {
        self.has_drops.swap(false, SeqCst)
    }

    fn free(&self, freed: Room) {
        if freed.records > 0 {
            let records = self.records.fetch_sub(freed.records, SeqCst);
            if self.bytes.fetch_sub(freed.bytes, SeqCst) >= self.cap.bytes
                || records >= self.cap.records
            {
                self.signals.application.notify_waiters();
            }
        }
    }
}

/// The records handed out under one assignment of one partition, from the first unfinished one on.
pub(super) struct Ledger {
    window: Arc<Window>,
    revoked: AtomicBool,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    entries: VecDeque<Entry>,
    first_entry: u64,
    live_acks: usize,
    /// The lowest offset that was dropped since the last `AckDropped` event.
    new_drop: Option<i64>,
    /// The assignment is over. Live acks still count against the cap, since they may still fill a queue.
    retired: bool,
}

struct Entry {
    position: Position,
    /// Zero once the entry has left the window.
    bytes: u32,
    mark: Mark,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Open,
    /// Its ack lives, but a seek will bring the record again.
    Superseded,
    Done,
    Released,
    Dropped,
    /// Dropped or released, and `poll` has returned the error for it.
    Reported,
}

impl Ledger {
    pub(super) fn new(window: &Arc<Window>) -> Arc<Self> {
        Arc::new(Self {
            window: window.clone(),
            revoked: false.into(),
            book: Mutex::default(),
        })
    }

    pub(super) fn enter(self: &Arc<Self>, segment: &Segment) -> Claim {
        let mut book = lock(&self.book);
        let first = book.first_entry + book.entries.len() as u64;
        let mut rest = &segment.bytes[..];
        let mut before = rest.len();
        while let Some(record) = split_record(&mut rest) {
            let position = Position {
                offset: segment.origin.offset_of(&record),
                epoch: segment.origin.leader_epoch,
            };
            let bytes = std::mem::replace(&mut before, rest.len()) - rest.len();
            book.entries.push_back(Entry {
                position,
                bytes: bytes as u32,
                mark: Mark::Open,
            });
        }
        book.live_acks += segment.count;
        self.window.records.fetch_add(segment.count, SeqCst);
        self.window.bytes.fetch_add(segment.bytes.len(), SeqCst);
        Claim {
            ledger: self.clone(),
            entries: first..first + segment.count as u64,
        }
    }

    fn settle(&self, entries: Range<u64>, mark: Mark) {
        let (mut guard, mut freed) = (lock(&self.book), Room::default());
        let book = &mut *guard;
        let indexes =
            (entries.start - book.first_entry) as usize..(entries.end - book.first_entry) as usize;
        book.live_acks -= indexes.len();
        let mut tell_driver = book.live_acks == 0 && self.revoked.load(SeqCst);
        for entry in book.entries.range_mut(indexes) {
            entry.mark = if entry.mark == Mark::Open && !book.retired {
                mark
            } else {
                Mark::Done
            };
            if book.retired {
                entry.leave_window(&mut freed);
            } else if entry.mark == Mark::Dropped {
                let offset = entry.position.offset;
                book.new_drop = Some(book.new_drop.map_or(offset, |earlier| earlier.min(offset)));
                self.window.has_drops.store(true, SeqCst);
                tell_driver = true;
            }
        }
        book.forget_finished(&mut freed);
        drop(guard);
        self.window.free(freed);
        if tell_driver {
            self.window.signals.driver.notify_one();
        }
    }

    /// The lowest, not the first entry: after a seek or a truncation the offsets start over.
    pub(super) fn first_unfinished(&self) -> Option<Position> {
        let book = lock(&self.book);
        let unfinished = book
            .entries
            .iter()
            .filter(|entry| !matches!(entry.mark, Mark::Done | Mark::Superseded));
        unfinished
            .map(|entry| entry.position)
            .min_by_key(|position| position.offset)
    }

    /// From the first unfinished record to the last one on which work may have begun.
    pub(super) fn may_repeat(&self) -> Option<Range<i64>> {
        let first = self.first_unfinished()?.offset;
        let book = lock(&self.book);
        let last = book
            .entries
            .iter()
            .filter(|entry| entry.mark != Mark::Released)
            .map(|it| it.position.offset)
            .max()?;
        Some(first..last.saturating_add(1))
    }

    pub(super) fn has_live_acks(&self) -> bool {
        lock(&self.book).live_acks > 0
    }

    pub(super) fn take_new_drop(&self) -> Option<i64> {
        lock(&self.book).new_drop.take()
    }

    /// If `poll` has a drop to report: the lowest such offset, and the lowest of all that were given up.
    pub(super) fn report_drops(&self) -> Option<(i64, i64)> {
        let mut book = lock(&self.book);
        let drops = book
            .entries
            .iter()
            .filter(|entry| entry.mark == Mark::Dropped);
        let dropped = drops.map(|entry| entry.position.offset).min()?;
        let mut lowest = dropped;
        for entry in &mut book.entries {
            if matches!(entry.mark, Mark::Released | Mark::Dropped | Mark::Reported) {
                entry.mark = Mark::Reported;
                lowest = lowest.min(entry.position.offset);
            }
        }
        Some((dropped, lowest))
    }

    /// A seek settles what it brings again, and what `poll` has reported. Other tasks may have given up a lower record
    /// of which the caller knows nothing, so that one holds the commit back until it is reported too.
    pub(super) fn seek(&self, to: i64) {
        self.rewrite(|book, _| {
            for entry in &mut book.entries {
                let comes_again = entry.position.offset >= to;
                entry.mark = match entry.mark {
                    Mark::Open if comes_again => Mark::Superseded,
                    Mark::Released | Mark::Dropped if comes_again => Mark::Done,
                    Mark::Released | Mark::Dropped => Mark::Dropped,
                    Mark::Reported => Mark::Done,
                    other => other,
                };
            }
        });
        self.window.has_drops.store(true, SeqCst);
    }

    pub(super) fn revoke(&self) {
        self.revoked.store(true, SeqCst);
    }

    pub(super) fn retire(&self) {
        self.revoke();
        self.rewrite(|book, freed| {
            book.retired = true;
            let settled = book
                .entries
                .iter_mut()
                .filter(|entry| !matches!(entry.mark, Mark::Open | Mark::Superseded));
            settled.for_each(|entry| entry.leave_window(freed));
        });
    }

    fn rewrite(&self, change: impl FnOnce(&mut Book, &mut Room)) {
        let (mut book, mut freed) = (lock(&self.book), Room::default());
        change(&mut book, &mut freed);
        book.forget_finished(&mut freed);
        drop(book);
        self.window.free(freed);
    }
}

impl Book {
    fn forget_finished(&mut self, freed: &mut Room) {
        while let Some(entry) = self
            .entries
            .front_mut()
            .filter(|entry| entry.mark == Mark::Done)
        {
            entry.leave_window(freed);
            self.entries.pop_front();
            self.first_entry += 1;
        }
    }
}

impl Entry {
    fn leave_window(&mut self, freed: &mut Room) {
        freed.records += usize::from(self.bytes > 0);
        freed.bytes += std::mem::take(&mut self.bytes) as usize;
    }
}
