//! What the pool's lock guards: the partitions, their line for a worker, and the workers.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use tokio::task::JoinHandle;

use super::{
    backlog::Job,
    partition::{PartitionRank, PartitionWork},
};
use crate::{
    consumer::{Ack, OwnedRecord},
    error::Error,
    types::TopicPartition,
};

/// One call in this many is kept for partitions that run less than their share, so that calls that
/// hang in one partition do not stop the others.
const CALLS_PER_RESERVED_CALL: usize = 16;

#[derive(Default)]
pub(super) struct WorkerPoolState {
    pub(super) partitions: BTreeMap<TopicPartition, PartitionWork>,
    pub(super) line: PartitionLine,
    /// When records of a partition are next admitted.
    pub(super) timers: BTreeSet<(Instant, TopicPartition)>,
    pub(super) workers: BTreeMap<u64, Worker>,
    /// How many workers have records.
    pub(super) running: usize,
    pub(super) last_worker_id: u64,
    /// Whether the newest worker has yet to run. Workers are spawned one at a time, which keeps
    /// quick handlers on few tasks.
    pub(super) is_worker_starting: bool,
    /// Scratch space for `Backlog::take`, kept to avoid an allocation for each record.
    pub(super) taken: Vec<Job<(OwnedRecord, Ack)>>,
    pub(super) failure: Option<Error>,
}

/// The partitions that may have a record ready.
#[derive(Default)]
pub(super) struct PartitionLine {
    ranks: BTreeMap<PartitionRank, TopicPartition>,
    last_turn: u64,
}

/// The acks stay here and not in the task, so that cancelling it settles them at once, whatever the
/// handler does.
pub(super) struct Worker {
    pub(super) task: JoinHandle<()>,
    pub(super) call: Option<WorkerCall>,
    pub(super) acks: Vec<Job<Ack>>,
}

pub(super) struct WorkerCall {
    pub(super) partition: TopicPartition,
    pub(super) offset: i64,
    /// Moved on by the time spent at the throttle.
    pub(super) since: Instant,
    /// While it waits at the throttle: since when.
    pub(super) held_since: Option<Instant>,
    /// How many of its records were done when it last came to the throttle.
    pub(super) done: usize,
}

impl WorkerPoolState {
    /// The partition that a free worker would serve.
    pub(super) fn next_partition(&self, concurrency: usize) -> Option<&TopicPartition> {
        let (rank, name) = self.line.ranks.first_key_value()?;
        let is_reserved = self.running >= concurrency - concurrency / CALLS_PER_RESERVED_CALL;
        // With the margin, a few partitions that need little leave no call idle.
        let share = concurrency.div_ceil(self.partitions.len().max(1));
        let has_its_share = rank.running >= share + share / 4;
        if self.running >= concurrency || (is_reserved && has_its_share && rank.is_open) {
            return None;
        }
        Some(name)
    }

    /// Admits the partition's records whose wait is over, and sets its timer for the next.
    pub(super) fn admit_due(&mut self, name: &TopicPartition, now: Instant) {
        let Some(partition) = self.partitions.get_mut(name) else {
            return;
        };
        let timer = partition.admit_due(now);
        if timer != partition.timer {
            if let Some(former) = partition.timer {
                self.timers.remove(&(former, name.clone()));
            }
            self.timers.extend(timer.map(|due| (due, name.clone())));
            partition.timer = timer;
        }
        self.line.update(name, partition);
    }

    /// Ends the call of a worker that has done the first `done` of its records.
    pub(super) fn settle(&mut self, id: u64, done: usize) {
        if let Some(worker) = self.workers.get_mut(&id)
            && let Some(call) = worker.call.take()
            && let Some(partition) = self.partitions.get_mut(&call.partition)
        {
            self.running -= 1;
            partition.settle(&mut worker.acks, done);
            self.line.update(&call.partition, partition);
        }
    }

    /// Ends the workers whose call is `doomed`, and gives their aborted tasks. Their partitions run
    /// nothing more.
    pub(super) fn abort(&mut self, doomed: impl Fn(&WorkerCall) -> bool) -> Vec<JoinHandle<()>> {
        let mut calls = Vec::new();
        for (&id, worker) in &self.workers {
            if let Some(call) = &worker.call
                && doomed(call)
            {
                calls.push((id, call.partition.clone(), call.done));
            }
        }
        let mut tasks = Vec::new();
        for (id, name, done) in calls {
            self.close(&name, 0);
            self.settle(id, done);
            if let Some(worker) = self.workers.remove(&id) {
                worker.task.abort();
                tasks.push(worker.task);
            }
        }
        tasks
    }

    /// Hands back the records of a drain that wait for a worker. Workers that wait at the throttle
    /// may never come free.
    pub(super) fn abandon_drains(&mut self) {
        let draining = self.line.ranks.iter().take_while(|(rank, _)| !rank.is_open);
        for name in Vec::from_iter(draining.map(|(_, name)| name.clone())) {
            self.close(&name, 0);
        }
    }

    /// See [`PartitionWork::close_at`].
    pub(super) fn close(&mut self, name: &TopicPartition, end: u64) {
        if let Some(partition) = self.partitions.get_mut(name) {
            partition.close_at(end);
            if let Some(due) = partition.timer.take() {
                self.timers.remove(&(due, name.clone()));
            }
            self.line.update(name, partition);
        }
    }
}

impl PartitionLine {
    /// Call it after any change of the partition. It keeps its turn unless its rank has changed.
    pub(super) fn update(&mut self, name: &TopicPartition, partition: &mut PartitionWork) {
        let is_open = !partition.backlog.is_closed();
        let is_ready = partition.backlog.may_have_ready();
        if let Some(rank) = partition.rank {
            if is_ready && rank.is_open == is_open && rank.running == partition.running {
                return;
            }
            self.ranks.remove(&rank);
            partition.rank = None;
        }
        if is_ready {
            self.last_turn += 1;
            let rank = PartitionRank {
                is_open,
                running: partition.running,
                turn: self.last_turn,
            };
            self.ranks.insert(rank, name.clone());
            partition.rank = Some(rank);
        }
    }
}
