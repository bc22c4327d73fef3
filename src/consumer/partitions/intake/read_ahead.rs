//! One partition's records that are copied and not handed out, and how much to fetch behind them.

use std::{collections::VecDeque, mem, ops::Range, sync::Arc, time::Instant};

use super::copy::{CopiedRun, CopiedTurn};
use crate::{
    consumer::{
        Records,
        acks::{AckLedger, FinishedOffsets},
        partitions::buffer::FetchBuffer,
    },
    error::Error,
    fetch::{FetchPosition, Room},
    protocol::Uuid,
};

/// Finished offsets from before this many changes of the leader are not noted.
const EPOCHS_KEPT: usize = 64;

#[derive(Default)]
pub(crate) struct ReadAhead {
    runs: VecDeque<CopiedRun>,
    bytes: usize,
    last_run_number: u64,
    /// Why the batch after the runs cannot be read.
    fault: Option<Error>,
    /// The first offset of each leader epoch that was read, in order.
    epochs: VecDeque<FetchPosition>,
    /// Where the last of them ends. A seek can go further, even past the end of the log.
    read_up_to: i64,
    /// What the group's commit said was finished, until the position jumps.
    inherited: Option<Arc<FinishedOffsets>>,
    pace: FetchPace,

    /// What the caps count for the partition.
    pub(super) counted: Room,
    /// The records that a crash would repeat, if more than those that are not done.
    pub(super) would_repeat: usize,
    /// Whether the partition is in the intake's `turns`, and in its `blocked`.
    pub(super) has_turn: bool,
    pub(super) is_blocked: bool,
}

/// A fetch grows while the application is faster than the fetches, and shrinks when part of it had
/// to be dropped.
#[derive(Default)]
struct FetchPace {
    asked_bytes: usize,
    next_bytes: Option<usize>,
    lacks_room: bool,
    /// The last full scan left the partition out of its broker's fetch.
    is_held_back: bool,
    filled_at: Option<Instant>,
}

impl ReadAhead {
    pub(crate) fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.fault.is_none()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where reading goes on, if that is past the partition's position.
    pub(crate) fn end(&self) -> Option<FetchPosition> {
        Some(self.runs.back()?.run.next)
    }

    pub(crate) fn first_timestamp(&self) -> Option<i64> {
        self.runs.front()?.run.first_timestamp()
    }

    pub(super) fn due_fault(&self) -> Option<&Error> {
        if self.runs.is_empty() {
            self.fault.as_ref()
        } else {
            None
        }
    }

    pub(crate) fn clear(&mut self) {
        self.runs = VecDeque::new();
        self.bytes = 0;
        self.fault = None;
    }

    pub(super) fn fill(&mut self, turn: &mut CopiedTurn, now: Instant) {
        self.pace.adapt(turn, self.runs.is_empty(), now);
        for start in turn.epochs.drain(..) {
            self.note_epoch(start);
        }
        self.read_up_to = turn.loan.position.offset;
        for mut copied in turn.runs.drain(..) {
            self.last_run_number += 1;
            copied.label.number = self.last_run_number;
            self.bytes += copied.label.bytes;
            self.runs.push_back(copied);
        }
        // Markers, aborted records and finished ones are passed with the last record before them.
        if let Some(last) = self.runs.back_mut() {
            last.run.next = turn.loan.position;
        }
        self.fault = turn.fault.take();
    }

    fn note_epoch(&mut self, start: FetchPosition) {
        self.epochs.retain(|earlier| earlier.offset < start.offset);
        if self
            .epochs
            .back()
            .is_none_or(|last| last.epoch != start.epoch)
        {
            self.epochs.push_back(start);
        }
        if self.epochs.len() > EPOCHS_KEPT {
            self.epochs.pop_front();
        }
    }

    /// Adds up to `most` records to `records`. Returns the position after them, if there were any.
    pub(crate) fn hand_out(
        &mut self,
        ledger: &Arc<AckLedger>,
        most: usize,
        room: &mut Room,
        records: &mut Records,
    ) -> Option<FetchPosition> {
        let mut left = most.min(room.records);
        let mut position = None;
        while left > 0
            && room.is_left()
            && let Some(first) = self.runs.front_mut()
        {
            let label = first.label;
            let (run, bits) = if first.run.count > left {
                first.split_off_first(left)
            } else {
                self.bytes -= label.bytes;
                let whole = self.runs.pop_front()?;
                (whole.run, whole.records)
            };
            left -= run.count;
            room.records -= run.count;
            room.bytes = room.bytes.saturating_sub(run.bytes.len());
            position = Some(run.next);
            records.push(run, Some(ledger.enter(label, bits)));
        }
        // No cap counts the memory of an empty queue.
        if self.runs.len() < self.runs.capacity() / 4 {
            self.runs.shrink_to(self.runs.len() * 2);
        }
        position
    }

    pub(crate) fn inherit(&mut self, finished: Option<FinishedOffsets>) {
        self.inherited = finished.map(Arc::new);
    }

    pub(super) fn inherited(&self, topic_id: Uuid) -> Option<Arc<FinishedOffsets>> {
        let inherited = self.inherited.as_ref()?;
        inherited.is_of_topic(topic_id).then(|| inherited.clone())
    }

    /// The offsets of `handed_out` that are not `unfinished`, and what is inherited past it.
    pub(crate) fn finished_offsets(
        &self,
        handed_out: Range<i64>,
        unfinished: &[Range<i64>],
        topic_id: Uuid,
    ) -> FinishedOffsets {
        let mut finished = FinishedOffsets::new(topic_id);
        let mut start = handed_out.start;
        for stretch in unfinished {
            self.add_by_epoch(start..stretch.start.min(handed_out.end), &mut finished);
            start = start.max(stretch.end);
        }
        self.add_by_epoch(start..handed_out.end, &mut finished);
        if let Some(inherited) = self.inherited(topic_id) {
            for range in inherited.ranges_past(handed_out.end) {
                let start = range.offsets.start.max(handed_out.end);
                finished.push(start..range.offsets.end, range.leader_epoch);
            }
        }
        finished
    }

    fn add_by_epoch(&self, offsets: Range<i64>, finished: &mut FinishedOffsets) {
        for (index, first) in self.epochs.iter().enumerate() {
            let next = self.epochs.get(index + 1);
            let end = next.map_or(self.read_up_to, |next| next.offset);
            let within = offsets.start.max(first.offset)..offsets.end.min(end);
            finished.push(within, first.epoch);
        }
    }

    /// A fetch is not worth it while most of its reply would be dropped, unless the partition is
    /// about to run dry.
    pub(super) fn set_byte_room(&mut self, room: usize) {
        let wanted = self.pace.asked_bytes.min(self.counted.bytes / 2);
        self.pace.lacks_room = room < wanted.max(1);
    }

    pub(super) fn has_byte_room(&self) -> bool {
        !self.pace.lacks_room
    }

    pub(crate) fn wants_fetch(&self, buffer: &FetchBuffer) -> bool {
        let runs_low = buffer
            .unread_bytes()
            .is_some_and(|unread| unread + self.bytes <= self.pace.asked_bytes / 2);
        runs_low && !self.pace.lacks_room && self.fault.is_none()
    }

    /// Part of a full scan: the partition is left out. Returns when it last got records.
    pub(crate) fn hold_back(&mut self) -> Option<Instant> {
        self.pace.is_held_back = true;
        self.pace.filled_at
    }

    /// Returns whether the partition was left out, and now wants a fetch.
    pub(super) fn stop_holding_back(&mut self, buffer: &FetchBuffer) -> bool {
        self.pace.is_held_back && self.wants_fetch(buffer) && mem::take(&mut self.pace.is_held_back)
    }

    /// Part of a full scan: the bytes to ask for, which are `first` until the partition gave data.
    pub(crate) fn ask(&mut self, first: usize, most: usize) -> usize {
        self.pace.is_held_back = false;
        self.pace.asked_bytes = self.pace.next_bytes.unwrap_or(first).min(most);
        self.pace.asked_bytes
    }
}

impl FetchPace {
    fn adapt(&mut self, turn: &CopiedTurn, had_run_dry: bool, now: Instant) {
        let wanted = if turn.drops_rest {
            turn.fetched_bytes
        } else if had_run_dry && turn.fetched_bytes > self.asked_bytes / 2 {
            self.asked_bytes.saturating_mul(2)
        } else {
            self.asked_bytes
        };
        // A broker passes the limit for only one partition of a reply (KIP-74). The next batch may
        // be a little larger than those seen.
        self.next_bytes = Some(wanted.max(turn.largest_batch.next_power_of_two()));
        self.filled_at = Some(now);
    }
}
