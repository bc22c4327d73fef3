//! What `poll` does under the lock: before it reads, and between the partitions' turns.

use std::time::Instant;

use super::ConsumerState;
use crate::{
    consumer::{
        Records,
        collector::FinishedTurn,
        coordinator::ListenerCall,
        partitions::{BufferLoan, CopiedTurn, CopyOrder},
    },
    error::{Error, ErrorKind, Result},
    fetch::{BatchCursor, Room},
    group::SubscriptionType,
    metrics::Metric,
};

/// What a poll has found to do.
pub(crate) enum PollWork {
    Read {
        loan: BufferLoan,
        room: Room,
    },
    /// With acks on: move fetched data into its partition's read-ahead.
    Copy(CopyOrder),
    CallListener(ListenerCall),
    /// There are no records if the caller must commit a start in a transaction, or if there are only
    /// ends to report.
    Return(Records),
    /// For a wake-up, or until this time.
    Wait(Option<Instant>),
}

impl ConsumerState {
    /// The application is back. By a poll it says that the records of the last poll are finished.
    pub(crate) fn note_presence(&mut self, is_poll: bool) {
        if is_poll {
            self.partitions.finish_last_poll();
        }
        self.coordinator.note_presence(&self.cx, is_poll);
    }

    pub(crate) fn note_absence(&mut self) {
        self.coordinator.note_absence(&self.cx);
    }

    /// Errors come first, then callbacks, then records, then the ends of partitions.
    pub(crate) fn poll(&mut self, max_records: usize) -> Result<PollWork> {
        if let Some(error) = self.cx.errors.pop() {
            return Err(error);
        }
        if let Some(call) = self.start_callback() {
            return Ok(PollWork::CallListener(call));
        }
        if self.coordinator.is_listener_behind() && !self.has_stopped {
            return Ok(PollWork::Wait(None));
        }
        self.cx.errors.check_not_fatal()?;
        if matches!(
            self.coordinator.subscription().kind(),
            SubscriptionType::None
        ) {
            return Err(Error::new(
                ErrorKind::InvalidUse,
                "poll needs a subscription or an assignment",
            ));
        }
        self.partitions.check_dropped_acks(&mut self.cx)?;

        let room = Room {
            records: max_records,
            bytes: self.cx.options.max_poll_bytes,
        };
        let work = self.find_records(room)?;
        if matches!(work, PollWork::Wait(_)) && self.cx.options.watches_ends {
            let mut records = Records::default();
            records.set_eofs(self.take_eofs());
            if !records.partition_eofs().is_empty() {
                return Ok(PollWork::Return(records));
            }
        }
        Ok(work)
    }

    /// A cursor on the open batch, if nothing has to come before its records.
    pub(crate) fn cursor(&mut self) -> Option<BatchCursor> {
        if self.cx.errors.has_any_for_poll()
            || self.coordinator.has_news_for_listener()
            || self.coordinator.waits_for_start_commits(&self.cx)
            || self.cx.options.watches_ends
        {
            return None;
        }
        self.partitions.cursor()
    }

    /// Counts a poll for each record that the cursor has handed out, at the time when it was made.
    pub(crate) fn follow_cursor(&mut self, count: usize) {
        self.partitions.follow_cursor(count);
        self.coordinator.note_presence(&self.cx, true);
        self.coordinator.note_absence(&self.cx);
        self.cx.meter.add(Metric::Polls, count - 1);
        self.cx.meter.add(Metric::RecordsPolled, count);
    }

    fn find_records(&mut self, room: Room) -> Result<PollWork> {
        if !self.coordinator.waits_for_start_commits(&self.cx) {
            if self.cx.options.acks {
                return self.poll_with_acks(room);
            }
            if let Some(loan) = self.partitions.lend_next() {
                return Ok(PollWork::Read { loan, room });
            }
        }
        if self.coordinator.take_start_to_commit() {
            return Ok(PollWork::Return(Records::default()));
        }
        Ok(PollWork::Wait(None))
    }

    fn poll_with_acks(&mut self, room: Room) -> Result<PollWork> {
        let work = match self.partitions.lend_to_copy() {
            Some(order) => PollWork::Copy(order),
            None => match self.partitions.hand_out(room)? {
                records if records.is_empty() => {
                    PollWork::Wait(self.partitions.watch_standstill(self.cx.now()))
                }
                records => PollWork::Return(records),
            },
        };
        for node in self.partitions.take_nodes_to_fetch() {
            self.fetcher.note_fetchable(&mut self.partitions, node);
        }
        Ok(work)
    }

    pub(crate) fn finish_copy(&mut self, turn: CopiedTurn) {
        if self.partitions.finish_copy(turn, self.cx.now()) {
            self.has_freed_reply = true;
        }
    }

    /// Adds the turn's records to `records`, unless the partition has changed since the loan.
    /// Returns the loan for the next turn. A fault waits for a poll that has no records before it.
    pub(crate) fn finish_turn(
        &mut self,
        turn: FinishedTurn<'_>,
        records: &mut Records,
        room: &mut Room,
    ) -> Result<Option<BufferLoan>> {
        let FinishedTurn {
            loan,
            runs,
            room_left,
            fault,
        } = turn;
        let lender = self
            .partitions
            .get_mut(&loan.name)
            .filter(|partition| partition.tag() == loan.tag);
        let Some(partition) = lender else {
            runs.clear();
            self.has_freed_reply = true;
            return Ok(self.partitions.lend_next());
        };

        if let Some(first) = runs.first() {
            let timestamp = first.first_timestamp();
            partition.progress.note_delivery(loan.start, timestamp);
            // This poll returns, so its caller will look for uncommitted start offsets anyway.
            self.coordinator.take_start_to_commit();
        }
        for run in runs.drain(..) {
            records.push(run, None);
        }
        records.pass_over(&loan.name, loan.position);
        *room = room_left;
        if loan.has_freed_reply {
            self.has_freed_reply = true;
        }

        match fault {
            None => {
                self.partitions.take_back(loan, false);
                Ok(if room.is_left() {
                    self.partitions.lend_next()
                } else {
                    None
                })
            }
            Some(fault) if records.is_empty() => Err(self.partitions.halt_lender(loan, fault)),
            Some(_) => {
                self.partitions.take_back(loan, true);
                Ok(None)
            }
        }
    }

    pub(crate) fn start_callback(&mut self) -> Option<ListenerCall> {
        if self.has_stopped {
            return None;
        }
        self.coordinator.start_callback(&self.cx)
    }

    pub(crate) fn finish_callback(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.cx.errors.push_from_listener(error);
        }
        self.coordinator
            .finish_callback(&mut self.cx, &mut self.partitions);
    }
}
