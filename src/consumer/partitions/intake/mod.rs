//! With acks on, how records get from the fetched replies to the application, fairly and within the
//! caps.
//!
//! Partitions share a reply's buffer, so one that is slow would hold the fetch budget of all. Hence
//! `poll` first moves every reply into its partitions' [`ReadAhead`]s, as far as each has room under
//! the cap on bytes, and drops the rest, to be fetched again. It then hands records out, in turns,
//! as far as each has room under the cap on records. A partition is fetched only when it runs low.

mod copy;
mod read_ahead;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use self::{
    copy::{CopiedTurn, CopyOrder},
    read_ahead::ReadAhead,
};
use super::{AssignedPartitions, PartitionState};
use crate::{
    consumer::{
        Records,
        acks::{AckWindow, RunLabel, SharedCap},
    },
    error::Result,
    fetch::Room,
    types::TopicPartition,
};

/// About as many stretches of unfinished records as a commit's metadata can tell apart.
const MOST_STRETCHES: usize = 1200;

/// What a run takes besides its bytes: in a queue, in the ledger and in the allocator.
const RUN_OVERHEAD: usize = 256;

/// One stuck record keeps its run alive.
const LARGEST_RUN: usize = 64 * 1024;

/// How long all work stands still before it counts as [collecting](AckLimits::may_collect).
const STANDSTILL: Duration = Duration::from_secs(1);

type HeldPartitions = BTreeMap<TopicPartition, PartitionState>;

#[derive(Clone, Copy)]
pub(crate) struct AckLimits {
    pub(crate) cap: Room,
    /// Whether done records behind an unfinished one count against the cap.
    pub(crate) counts_done: bool,
    /// `ack.commit.finished.offsets`.
    pub(crate) notes_finished: bool,
    /// The application may be collecting as much as its caps before it finishes any record. So after
    /// a standstill, a cap that it has left at the default [stretches](SharedCap::stretch). One on
    /// records that it has set is a promise, so the shares are waived instead, until a partition is
    /// left without room.
    pub(crate) may_collect: bool,
    pub(crate) is_record_cap_set: bool,
    pub(crate) is_byte_cap_set: bool,
}

pub(crate) struct AckIntake {
    window: Arc<AckWindow>,
    limits: AckLimits,
    records: SharedCap,
    bytes: SharedCap,
    /// What the live acks of former assignments hold.
    retired: Room,
    /// Partitions have come or gone, which changes every share.
    needs_recount: bool,
    /// The partitions that have records to hand out and room of their own, in the order of their
    /// turns.
    turns: VecDeque<TopicPartition>,
    /// The partitions that have used up their room.
    blocked: BTreeSet<TopicPartition>,
    freed_since_review: Room,
    /// Since when records have waited for their shares, with none handed out or finished.
    still_since: Option<Instant>,
    waives_shares: bool,
    /// The brokers that have a partition that was held back, and now wants a fetch.
    nodes_to_fetch: BTreeSet<i32>,
    /// Kept for its memory.
    changed: Vec<TopicPartition>,
}

impl AckIntake {
    pub(crate) fn new(window: AckWindow, limits: AckLimits) -> Self {
        Self {
            window: Arc::new(window),
            limits,
            records: SharedCap::new(limits.cap.records, 0),
            bytes: SharedCap::new(limits.cap.bytes, 0),
            retired: Room::default(),
            needs_recount: false,
            turns: VecDeque::new(),
            blocked: BTreeSet::new(),
            freed_since_review: Room::default(),
            still_since: None,
            waives_shares: false,
            nodes_to_fetch: BTreeSet::new(),
            changed: Vec::new(),
        }
    }

    pub(super) fn window(&self) -> &Arc<AckWindow> {
        &self.window
    }

    pub(super) fn note_new_assignment(&mut self) {
        self.needs_recount = true;
    }

    /// What the caps leave to all partitions together.
    fn left(&self) -> Room {
        Room {
            records: self.records.left().saturating_sub(self.retired.records),
            bytes: self.bytes.left().saturating_sub(self.retired.bytes),
        }
    }

    /// Takes in what acks have finished since the last poll.
    fn catch_up(&mut self, held: &mut HeldPartitions) {
        let mut names = mem::take(&mut self.changed);
        self.retired = self.window.take_changes(&mut names);
        if mem::take(&mut self.needs_recount) {
            self.recount(held);
        }
        self.refresh_each(held, names.drain(..));
        self.changed = names;

        // What one partition frees, another may borrow. Looking at all of them is worth it only
        // now and then.
        let freed = self.freed_since_review;
        if freed.records > self.records.held() / 16 || freed.bytes > self.bytes.held() / 16 {
            self.freed_since_review = Room::default();
            let blocked = Vec::from_iter(self.blocked.iter().cloned());
            self.refresh_each(held, blocked);
        }
    }

    fn recount(&mut self, held: &mut HeldPartitions) {
        self.records.reset(held.len());
        self.bytes.reset(held.len());
        for read_ahead in held.values().filter_map(PartitionState::read_ahead) {
            self.records.change(0, read_ahead.counted.records);
            self.bytes.change(0, read_ahead.counted.bytes);
        }
        self.blocked.retain(|name| held.contains_key(name));
        for (name, partition) in held {
            self.refresh(name, partition);
        }
    }

    fn refresh_each(
        &mut self,
        held: &mut HeldPartitions,
        names: impl IntoIterator<Item = TopicPartition>,
    ) {
        for name in names {
            if let Some(partition) = held.get_mut(&name) {
                self.refresh(&name, partition);
            }
        }
    }

    /// Counts what the partition holds now, and decides what it may do next.
    fn refresh(&mut self, name: &TopicPartition, partition: &mut PartitionState) {
        let is_flowing = partition.is_flowing();
        let (Some(ledger), Some(read_ahead)) =
            (partition.progress.ledger(), &mut partition.read_ahead)
        else {
            return;
        };
        let usage = ledger.take_usage();
        let counted = Room {
            records: if self.limits.counts_done {
                usage.span
            } else {
                usage.undone.records
            },
            bytes: usage.undone.bytes + read_ahead.bytes(),
        };
        let before = mem::replace(&mut read_ahead.counted, counted);
        if before.records != counted.records {
            self.still_since = None;
        }
        self.records.change(before.records, counted.records);
        self.bytes.change(before.bytes, counted.bytes);
        self.freed_since_review.records += before.records.saturating_sub(counted.records);
        self.freed_since_review.bytes += before.bytes.saturating_sub(counted.bytes);

        // Where a commit cannot say what is done, all of that would repeat after a crash.
        let is_noted = self.limits.notes_finished && usage.stretches <= MOST_STRETCHES;
        read_ahead.would_repeat = if is_noted { 0 } else { usage.span };
        read_ahead.set_byte_room(self.bytes.room_for(counted.bytes));

        let has_record_room = self.record_room(read_ahead) > 0;
        let has_output = !read_ahead.is_empty();
        if is_flowing && has_output && counted.records == 0 && self.left().records == 0 {
            self.waives_shares = false;
        }
        if is_flowing && has_output && has_record_room && !read_ahead.has_turn {
            read_ahead.has_turn = true;
            self.turns.push_back(name.clone());
        }
        let is_blocked = (has_output && !has_record_room) || !read_ahead.has_byte_room();
        if mem::replace(&mut read_ahead.is_blocked, is_blocked) != is_blocked {
            if is_blocked {
                self.blocked.insert(name.clone());
            } else {
                self.blocked.remove(name);
            }
        }
        if read_ahead.stop_holding_back(&partition.buffer) {
            self.nodes_to_fetch.extend(partition.source.node());
        }
    }

    fn record_room(&self, read_ahead: &ReadAhead) -> usize {
        let cap = self.limits.cap.records;
        let own = if self.waives_shares {
            cap
        } else {
            self.records.room_for(read_ahead.counted.records)
        };
        own.min(cap.saturating_sub(read_ahead.would_repeat))
    }
}

impl AssignedPartitions {
    /// The next partition whose fetched data must be moved into its read-ahead. While the cap is
    /// full, replies wait in the fetch budget, in their order.
    pub(crate) fn lend_to_copy(&mut self) -> Option<CopyOrder> {
        let intake = self.intake.as_mut()?;
        intake.catch_up(&mut self.held);
        if intake.left().bytes == 0 && !self.discard_idle_read_aheads() {
            return None;
        }
        let loan = self.lend_next()?;
        let intake = self.intake.as_ref()?;
        let partition = self.held.get(&loan.name)?;
        let read_ahead = partition.read_ahead()?;
        Some(CopyOrder {
            own_room: intake.bytes.room_for(read_ahead.counted.bytes),
            cap_left: intake.left().bytes,
            largest_run: (intake.bytes.share() / 8).min(LARGEST_RUN),
            // A tiny cap bounds the number of runs by itself.
            run_overhead: (intake.limits.cap.bytes / 4096).min(RUN_OVERHEAD),
            finished: read_ahead.inherited(partition.source.topic_id()),
            loan,
        })
    }

    /// What a paused partition has read ahead is kept until another needs its room. Returns whether
    /// the cap has room now.
    fn discard_idle_read_aheads(&mut self) -> bool {
        let Some(intake) = self.intake.as_mut().filter(|_| !self.ready.is_empty()) else {
            return false;
        };
        let mut has_discarded = false;
        for (name, partition) in &mut self.held {
            if !partition.is_flowing() && partition.read_ahead().is_some_and(|it| it.bytes() > 0) {
                partition.discard_fetched();
                intake.refresh(name, partition);
                has_discarded = true;
            }
        }
        let has_room = intake.left().bytes > 0;
        if has_discarded {
            self.mark_dirty();
        }
        has_room
    }

    /// Returns whether a reply's place in the budget may have been freed.
    pub(crate) fn finish_copy(&mut self, mut turn: CopiedTurn, now: Instant) -> bool {
        let name = turn.loan.name.clone();
        let lender = self.held.get_mut(&name);
        let Some(partition) = lender.filter(|partition| partition.tag() == turn.loan.tag) else {
            return true;
        };
        let drops_rest = turn.drops_rest;
        let has_freed_reply = drops_rest || turn.loan.has_freed_reply;
        if let Some(read_ahead) = &mut partition.read_ahead {
            read_ahead.fill(&mut turn, now);
        }
        self.take_back(turn.loan, false);
        if let Some(partition) = self.held.get_mut(&name) {
            if drops_rest {
                partition.discard_unread();
            }
            if let Some(intake) = &mut self.intake {
                intake.refresh(&name, partition);
            }
        }
        if drops_rest {
            self.mark_dirty();
        }
        has_freed_reply
    }

    /// Hands out what `room` and the caps allow. A fault waits for a poll that has no records
    /// before it.
    pub(crate) fn hand_out(&mut self, mut room: Room) -> Result<Records> {
        let mut records = Records::default();
        while room.is_left()
            && let Some(intake) = &mut self.intake
            && intake.left().records > 0
            && let Some(name) = intake.turns.pop_front()
        {
            let Some(partition) = self.held.get_mut(&name) else {
                continue;
            };
            let is_flowing = partition.is_flowing();
            let Some(read_ahead) = &mut partition.read_ahead else {
                continue;
            };
            if is_flowing && let Some(fault) = read_ahead.due_fault() {
                if !records.is_empty() {
                    intake.turns.push_front(name);
                    break;
                }
                let fault = fault.clone();
                read_ahead.has_turn = false;
                let error = partition.halt_at_fault(&name, fault);
                self.mark_dirty();
                return Err(error);
            }
            // An earlier assignment may have left its turn in the queue.
            if !mem::take(&mut read_ahead.has_turn) || !is_flowing {
                continue;
            }
            let turn = (RunLabel::OFFSETS as usize)
                .min(intake.record_room(read_ahead))
                .min(intake.left().records);
            partition.hand_out(turn, &mut room, &mut records);
            intake.refresh(&name, partition);
            self.note_move(&name);
        }
        if let Some(intake) = &self.intake
            && records.is_empty()
            && !(intake.turns.is_empty() && intake.blocked.is_empty() && self.ready.is_empty())
        {
            intake.window.wake_on_change();
        }
        Ok(records)
    }

    /// For a poll that has found nothing to hand out. Returns when it should try again, if the
    /// application may be [collecting](AckLimits::may_collect).
    pub(crate) fn watch_standstill(&mut self, now: Instant) -> Option<Instant> {
        let intake = self.intake.as_mut()?;
        let limits = intake.limits;
        if !limits.may_collect || intake.blocked.is_empty() || intake.left().records == 0 {
            return None;
        }
        let waives_shares = limits.is_record_cap_set && !intake.waives_shares;
        let stretches_records = !limits.is_record_cap_set && intake.records.can_stretch();
        let stretches_bytes = !limits.is_byte_cap_set && intake.bytes.can_stretch();
        if !(waives_shares || stretches_records || stretches_bytes) {
            return None;
        }
        let due = *intake.still_since.get_or_insert(now) + STANDSTILL;
        if due <= now {
            if waives_shares {
                intake.waives_shares = true;
            }
            if stretches_records {
                intake.records.stretch();
            }
            if stretches_bytes {
                intake.bytes.stretch();
            }
            intake.recount(&mut self.held);
        }
        Some(due)
    }

    pub(crate) fn take_nodes_to_fetch(&mut self) -> BTreeSet<i32> {
        match &mut self.intake {
            Some(intake) => mem::take(&mut intake.nodes_to_fetch),
            None => BTreeSet::new(),
        }
    }

    /// What to fetch of a partition that has given no data yet. It fits the partition's reserve
    /// unless it is compressed.
    pub(crate) fn first_fetch_bytes(&self) -> usize {
        let cap = self.intake.as_ref().map(|intake| intake.limits.cap.bytes);
        cap.unwrap_or(usize::MAX) / self.held.len().max(1) / 4
    }

    /// No partition may pass its share, however long all work stands still.
    pub(crate) fn keep_to_shares(&mut self) {
        if let Some(intake) = &mut self.intake {
            intake.limits.may_collect = false;
        }
    }

    /// For a broker that refuses the notes of finished offsets.
    pub(crate) fn stop_noting_finished(&mut self) {
        if let Some(intake) = &mut self.intake {
            intake.limits.notes_finished = false;
            intake.needs_recount = true;
        }
    }
}
