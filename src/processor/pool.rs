//! The records in hand, and the tasks that work through them.
//!
//! A worker is a task that takes one record or batch after another until none is ready. So a busy
//! pool spawns nothing and wakes nobody, and a record costs one turn of the lock.
//!
//! That one lock guards all backlogs and workers. The handler never runs under it. Acks are settled
//! under it, so it comes before the consumer's locks.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{sync::Notify, task::JoinHandle};

use super::{
    Order,
    backlog::{Backlog, Job},
    health::StalledRecord,
};
use crate::{
    consumer::{Ack, AckedRecords, OwnedRecord},
    error::{Error, Result},
    runtime::{self, Runtime, lock},
    types::TopicPartition,
};

#[derive(Clone, Copy, Debug)]
pub(super) struct WorkerPoolOptions {
    pub(super) concurrency: usize,
    pub(super) order: Order,
    pub(super) batch_records: usize,
    pub(super) batch_wait: Duration,
}

/// What a worker does with the records that it took. An error stops the processor.
pub(super) trait RecordHandler: Send + Sync + 'static {
    fn run(&self, records: &[OwnedRecord]) -> impl Future<Output = Result<()>> + Send;
}

type WorkerSpawner = Box<dyn Fn(Arc<WorkerPool>, u64) -> JoinHandle<()> + Send + Sync>;

pub(super) struct WorkerPool {
    options: WorkerPoolOptions,
    key_hasher: RandomState,
    spawner: WorkerSpawner,
    state: Mutex<WorkerPoolState>,
    failed: Notify,
}

#[derive(Default)]
struct WorkerPoolState {
    partitions: BTreeMap<TopicPartition, PartitionWork>,
    /// The partitions that may have a record ready, in the order in which they are served.
    ready: VecDeque<TopicPartition>,
    workers: BTreeMap<u64, Worker>,
    last_worker_id: u64,
    /// Whether the newest worker has yet to run. Workers are spawned one at a time, which keeps
    /// quick handlers on few tasks.
    is_worker_starting: bool,
    /// Scratch space for `Backlog::take`, kept to avoid an allocation for each record.
    taken: Vec<Job<RecordWithAck>>,
    failure: Option<Error>,
}

type RecordWithAck = (OwnedRecord, Ack);

struct PartitionWork {
    backlog: Backlog<AckedRecords>,
    /// When records stop waiting for their batch to fill.
    linger_until: Option<Instant>,
    /// Whether the partition is in `WorkerPoolState::ready`.
    is_ready: bool,
}

/// The acks stay here and not in the task, so that cancelling it settles them at once, whatever the
/// handler does.
struct Worker {
    task: JoinHandle<()>,
    running: Option<(TopicPartition, Instant)>,
    acks: Vec<Job<Ack>>,
}

impl WorkerPool {
    pub(super) fn new(
        options: WorkerPoolOptions,
        runtime: Runtime,
        handler: impl RecordHandler,
    ) -> Arc<Self> {
        let handler = Arc::new(handler);
        let spawner = Box::new(move |pool: Arc<Self>, id| {
            runtime.spawn(pool.run_worker(id, handler.clone()))
        });
        Arc::new(Self {
            options,
            key_hasher: RandomState::new(),
            spawner,
            state: Mutex::default(),
            failed: Notify::new(),
        })
    }

    /// Takes in one poll's records, and gives the time at which to call again even if there are
    /// none.
    pub(super) fn add(self: &Arc<Self>, records: AckedRecords) -> Option<Instant> {
        let parts = records.into_partitions();
        let now = runtime::now();
        let state = &mut *lock(&self.state);
        for (name, records) in parts {
            let partition = state
                .partitions
                .entry(name.clone())
                .or_insert_with(PartitionWork::new);
            partition.push(records, &self.options);
            partition.mark_ready(&name, &mut state.ready);
        }
        let mut next_call: Option<Instant> = None;
        if self.options.batch_records > 1 {
            for (name, partition) in &mut state.partitions {
                let Some(linger_until) = partition.linger_until else {
                    continue;
                };
                if linger_until <= now {
                    partition.admit(partition.backlog.lingering());
                    partition.mark_ready(name, &mut state.ready);
                } else if next_call.is_none_or(|next_call| linger_until < next_call) {
                    next_call = Some(linger_until);
                }
            }
        }
        self.spawn_worker_if_needed(state);
        next_call
    }

    /// In each partition that is being revoked, hands back what need not run and lets the rest go
    /// first.
    pub(super) fn drain_revoked(&self) {
        let state = &mut *lock(&self.state);
        for partition in state.partitions.values_mut() {
            let backlog = &partition.backlog;
            if backlog.polls().any(AckedRecords::is_draining)
                || backlog.parked().any(|(_, ack)| ack.is_draining())
            {
                partition.close_at(partition.backlog.started_end());
            }
        }
        let partitions = &state.partitions;
        state
            .ready
            .make_contiguous()
            .sort_by_key(|name| partitions.get(name).is_some_and(|p| !p.backlog.is_closed()));
    }

    /// Hands back all records of the partitions that are `gone`, and gives the aborted tasks that
    /// were running some.
    pub(super) fn cancel(
        self: &Arc<Self>,
        gone: impl Fn(&TopicPartition) -> bool,
    ) -> Vec<JoinHandle<()>> {
        let state = &mut *lock(&self.state);
        for (name, partition) in &mut state.partitions {
            if gone(name) {
                partition.close_at(0);
            }
        }
        state.partitions.retain(|name, _| !gone(name));
        state.ready.retain(|name| !gone(name));
        let mut tasks = Vec::new();
        for (id, worker) in std::mem::take(&mut state.workers) {
            if !worker.running.as_ref().is_some_and(|(name, _)| gone(name)) {
                state.workers.insert(id, worker);
                continue;
            }
            worker.task.abort();
            for job in worker.acks {
                job.item.release();
            }
            tasks.push(worker.task);
        }
        self.spawn_worker_if_needed(state);
        tasks
    }

    /// Ends when a record has failed for good.
    pub(super) async fn failed(&self) {
        self.failed.notified().await;
    }

    pub(super) fn failure(&self) -> Option<Error> {
        lock(&self.state).failure.clone()
    }

    pub(super) fn running(&self) -> Vec<StalledRecord> {
        let now = runtime::now();
        let state = lock(&self.state);
        let stalled = |worker: &Worker| {
            let (partition, since) = worker.running.clone()?;
            Some(StalledRecord {
                partition,
                offset: worker.acks.first()?.item.offset()?,
                time: now - since,
            })
        };
        state.workers.values().filter_map(stalled).collect()
    }

    fn order_key_of(&self, record: &OwnedRecord) -> Option<u64> {
        match self.options.order {
            Order::Partition => Some(0),
            // Two keys with one hash only wait for each other.
            Order::Key => record.key().map(|key| self.key_hasher.hash_one(key)),
            Order::Unordered => None,
        }
    }

    fn spawn_worker_if_needed(self: &Arc<Self>, state: &mut WorkerPoolState) {
        let is_full = state.workers.len() >= self.options.concurrency;
        if is_full || state.is_worker_starting || state.ready.is_empty() {
            return;
        }
        state.is_worker_starting = true;
        state.last_worker_id += 1;
        let worker = Worker {
            task: (self.spawner)(self.clone(), state.last_worker_id),
            running: None,
            acks: Vec::new(),
        };
        state.workers.insert(state.last_worker_id, worker);
    }

    async fn run_worker(self: Arc<Self>, id: u64, handler: Arc<impl RecordHandler>) {
        let mut records = Vec::new();
        let mut result = None;
        while self.settle_and_take(id, result, &mut records) {
            result = Some(handler.run(&records).await);
            records.clear();
            // A handler that never waits must not keep heartbeats off this thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Settles what worker `id` was running, and fills `records` with its next work. Returns
    /// `false`, and lets the worker go, if there is none.
    fn settle_and_take(
        self: &Arc<Self>,
        id: u64,
        result: Option<Result<()>>,
        records: &mut Vec<OwnedRecord>,
    ) -> bool {
        let now = runtime::now();
        let state = &mut *lock(&self.state);
        let Some(worker) = state.workers.get_mut(&id) else {
            return false;
        };
        if id == state.last_worker_id {
            state.is_worker_starting = false;
        }
        if let Some((name, _)) = worker.running.take()
            && let Some(result) = result
            && let Some(partition) = state.partitions.get_mut(&name)
        {
            match result {
                Ok(()) => partition.finish(&mut worker.acks),
                Err(error) => {
                    partition.halt(&mut worker.acks);
                    state.failure.get_or_insert(error);
                    self.failed.notify_one();
                }
            }
            partition.mark_ready(&name, &mut state.ready);
        }
        while let Some(name) = state.ready.pop_front() {
            let Some(partition) = state.partitions.get_mut(&name) else {
                continue;
            };
            partition.is_ready = false;
            partition.backlog.take(
                self.options.batch_records,
                |(record, _)| self.order_key_of(record),
                &mut state.taken,
            );
            partition.mark_ready(&name, &mut state.ready);
            for job in state.taken.drain(..) {
                let (record, ack) = job.item;
                records.push(record);
                worker.acks.push(Job {
                    arrival: job.arrival,
                    order_key: job.order_key,
                    item: ack,
                });
            }
            if !records.is_empty() {
                worker.running = Some((name, now));
                self.spawn_worker_if_needed(state);
                return true;
            }
        }
        state.workers.remove(&id);
        false
    }
}

impl PartitionWork {
    fn new() -> Self {
        Self {
            backlog: Backlog::new(),
            linger_until: None,
            is_ready: false,
        }
    }

    fn push(&mut self, records: AckedRecords, options: &WorkerPoolOptions) {
        if let Some(refused) = self.backlog.push(records) {
            for (_, ack) in refused {
                ack.release();
            }
        }
        // What is left over after whole batches came with this poll, so its wait starts now.
        let whole = self.backlog.lingering() / options.batch_records * options.batch_records;
        if whole > 0 {
            self.admit(whole);
        }
        if self.backlog.lingering() > 0 {
            self.linger_until
                .get_or_insert_with(|| runtime::deadline_after(options.batch_wait));
        }
    }

    fn admit(&mut self, count: usize) {
        self.linger_until = None;
        self.backlog.admit(count);
    }

    fn mark_ready(&mut self, name: &TopicPartition, ready: &mut VecDeque<TopicPartition>) {
        if !self.is_ready && self.backlog.may_have_ready() {
            self.is_ready = true;
            // A drain has a deadline, and the group is waiting for it.
            if self.backlog.is_closed() {
                ready.push_front(name.clone())
            } else {
                ready.push_back(name.clone())
            }
        }
    }

    fn finish(&mut self, acks: &mut Vec<Job<Ack>>) {
        for job in acks.drain(..) {
            job.item.done();
            if let Some(order_key) = job.order_key {
                self.backlog.finish_key(order_key);
            }
        }
    }

    /// The commit cannot pass a record that failed, so whatever ran after it would only repeat.
    fn halt(&mut self, acks: &mut Vec<Job<Ack>>) {
        let failed = acks.first().map_or(0, |job| job.arrival);
        self.close_at(failed);
        for job in acks.drain(..) {
            job.item.release();
        }
    }

    /// Takes no more records, and releases those from `end` on, which will be read again.
    fn close_at(&mut self, end: u64) {
        self.linger_until = None;
        for (_, ack) in self.backlog.close_at(end) {
            ack.release();
        }
    }
}
