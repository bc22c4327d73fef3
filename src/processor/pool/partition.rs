//! One partition's records in the pool: when they are admitted, and its place in the line for a
//! worker.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    WorkerPoolOptions,
    backlog::{Backlog, Job},
};
use crate::{
    consumer::{Ack, AckedRecords},
    runtime::{self, Runtime},
    types::FOR_EVER,
};

pub(super) struct PartitionWork {
    pub(super) backlog: Backlog<AckedRecords>,
    /// How many workers have its records.
    pub(super) running: usize,
    pub(super) is_draining: bool,
    wait: RecordWait,
    /// Its keys in the pool's line and timers.
    pub(super) rank: Option<PartitionRank>,
    pub(super) timer: Option<Instant>,
}

/// What the records that are not admitted wait for.
enum RecordWait {
    /// For their batch to fill, or this time.
    Batch { until: Option<Instant> },
    /// In a retry topic, each for its own time.
    Delay {
        delay: Duration,
        due: VecDeque<Instant>,
    },
}

/// The lowest gets the next worker. Were partitions only to take turns, a slow one would gather all
/// workers, as it keeps each for longer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PartitionRank {
    /// A drain has a deadline, and the group is waiting for it.
    pub(super) is_open: bool,
    pub(super) running: usize,
    pub(super) turn: u64,
}

impl PartitionWork {
    /// A retry topic has a `delay`.
    pub(super) fn new(delay: Option<Duration>) -> Self {
        Self {
            backlog: Backlog::new(),
            running: 0,
            is_draining: false,
            wait: match delay {
                Some(delay) => RecordWait::Delay {
                    delay: delay.min(FOR_EVER),
                    due: VecDeque::new(),
                },
                None => RecordWait::Batch { until: None },
            },
            rank: None,
            timer: None,
        }
    }

    /// Records of a retry topic have failed alone, and go alone.
    pub(super) fn batch_records(&self, options: &WorkerPoolOptions) -> usize {
        match self.wait {
            RecordWait::Batch { .. } => options.batch_records,
            RecordWait::Delay { .. } => 1,
        }
    }

    pub(super) fn push(
        &mut self,
        records: AckedRecords,
        options: &WorkerPoolOptions,
        runtime: &Runtime,
    ) {
        if let RecordWait::Delay { delay, due } = &mut self.wait
            && !self.backlog.is_closed()
        {
            let (now, wall_clock_ms) = (runtime::now(), runtime.wall_clock_ms());
            for timestamp in records.timestamps() {
                // A writer whose clock is ahead cannot make the wait longer than the delay.
                let age = wall_clock_ms.saturating_sub(timestamp).max(0);
                due.push_back(now + delay.saturating_sub(Duration::from_millis(age as u64)));
            }
        }
        if let Some(refused) = self.backlog.push(records) {
            for (_, ack) in refused {
                ack.release();
            }
        }
        if let RecordWait::Batch { until } = &mut self.wait {
            // What is left over after whole batches came with this poll, so its wait starts now.
            let whole = self.backlog.lingering() / options.batch_records * options.batch_records;
            if whole > 0 {
                self.backlog.admit(whole);
                *until = None;
            }
            if self.backlog.lingering() > 0 {
                until.get_or_insert_with(|| runtime::deadline_after(options.batch_wait));
            }
        }
    }

    /// Admits the records whose wait is over. Returns when the next one's is.
    pub(super) fn admit_due(&mut self, now: Instant) -> Option<Instant> {
        if self.backlog.is_closed() {
            return None;
        }
        match &mut self.wait {
            RecordWait::Batch { until } => {
                if until.take_if(|until| *until <= now).is_some() {
                    self.backlog.admit(self.backlog.lingering());
                }
                *until
            }
            RecordWait::Delay { due, .. } => {
                while due.front().is_some_and(|&due| due <= now) {
                    due.pop_front();
                    self.backlog.admit(1);
                }
                due.front().copied()
            }
        }
    }

    /// Whether the acks of any waiting record say that the partition is being handed over.
    pub(super) fn has_revoked_records(&self) -> bool {
        self.backlog.polls().any(AckedRecords::is_draining)
            || self.backlog.parked().any(|(_, ack)| ack.is_draining())
    }

    /// Ends a call of which the first `done` records are done. The others will be read again, so
    /// nothing behind them may run.
    pub(super) fn settle(&mut self, acks: &mut Vec<Job<Ack>>, done: usize) {
        self.running -= 1;
        if let Some(first_undone) = acks.get(done) {
            self.close_at(first_undone.arrival);
        }
        let is_whole = done == acks.len();
        for (index, job) in acks.drain(..).enumerate() {
            if index < done {
                job.item.done();
            } else {
                job.item.release();
            }
            if is_whole && let Some(order_key) = job.order_key {
                self.backlog.finish_key(order_key);
            }
        }
    }

    /// Takes no more records, and releases those from `end` on, which will be read again.
    pub(super) fn close_at(&mut self, end: u64) {
        for (_, ack) in self.backlog.close_at(end) {
            ack.release();
        }
    }
}
