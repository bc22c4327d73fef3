//! The records in hand, and the tasks that work through them.
//!
//! A worker is a task that takes one record or batch after another until none is ready. So a busy
//! pool spawns nothing and wakes nobody, and a record costs one turn of the lock.
//!
//! That one lock guards all backlogs and workers. The handler never runs under it. Acks are settled
//! under it, so it comes before the consumer's locks.

mod backlog;
mod partition;
mod state;

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{sync::Notify, task::JoinHandle};

use self::{
    backlog::Job,
    partition::PartitionWork,
    state::{Worker, WorkerCall, WorkerPoolState},
};
use super::{
    Drain, Order,
    health::StalledRecord,
    throttle::{CallPermit, Throttle},
};
use crate::{
    consumer::{AckedRecords, OwnedRecord},
    error::Error,
    runtime::{self, Runtime, lock},
    types::TopicPartition,
};

#[derive(Clone, Debug)]
pub(super) struct WorkerPoolOptions {
    pub(super) order: Order,
    pub(super) drain: Drain,
    pub(super) batch_records: usize,
    pub(super) batch_wait: Duration,
    /// Of each retry topic.
    pub(super) delays: BTreeMap<String, Duration>,
}

/// What a worker does with the records that it took.
pub(super) trait RecordHandler: Send + Sync + 'static {
    fn run(
        &self,
        records: &[OwnedRecord],
        seat: &mut WorkerSeat<'_>,
    ) -> impl Future<Output = Result<(), Interruption>> + Send;
}

/// Why a worker leaves records undone.
pub(super) enum Interruption {
    /// It stops the processor.
    Failed(Error),
    /// Their partition is being handed over, and they would have to wait at the throttle.
    Abandoned,
}

/// A worker's way to the throttle.
pub(super) struct WorkerSeat<'a> {
    pool: &'a WorkerPool,
    id: u64,
    /// How many of its records are done, if it works through them one by one.
    pub(super) done: usize,
}

type WorkerSpawner = Box<dyn Fn(Arc<WorkerPool>, u64) -> JoinHandle<()> + Send + Sync>;

pub(super) struct WorkerPool {
    options: WorkerPoolOptions,
    throttle: Arc<Throttle>,
    runtime: Runtime,
    key_hasher: RandomState,
    spawner: WorkerSpawner,
    state: Mutex<WorkerPoolState>,
    failed: Notify,
}

impl WorkerPool {
    pub(super) fn new(
        options: WorkerPoolOptions,
        throttle: Arc<Throttle>,
        runtime: Runtime,
        handler: impl RecordHandler,
    ) -> Arc<Self> {
        let handler = Arc::new(handler);
        let spawner = Box::new(move |pool: Arc<Self>, id| {
            let runtime = &pool.runtime;
            runtime.spawn(pool.clone().run_worker(id, handler.clone()))
        });
        Arc::new(Self {
            options,
            throttle,
            runtime,
            key_hasher: RandomState::new(),
            spawner,
            state: Mutex::default(),
            failed: Notify::new(),
        })
    }

    /// Lets these partitions count when the calls are shared out.
    pub(super) fn assign(&self, names: &[TopicPartition]) {
        let state = &mut *lock(&self.state);
        for name in names {
            self.partition(state, name);
        }
    }

    fn partition<'a>(
        &self,
        state: &'a mut WorkerPoolState,
        name: &TopicPartition,
    ) -> &'a mut PartitionWork {
        let new = || PartitionWork::new(self.options.delays.get(name.topic()).copied());
        state.partitions.entry(name.clone()).or_insert_with(new)
    }

    /// Takes in one poll's records, and gives the time at which to call again even if there are
    /// none.
    pub(super) fn add(self: &Arc<Self>, records: AckedRecords) -> Option<Instant> {
        let parts = records.into_partitions();
        let now = runtime::now();
        let state = &mut *lock(&self.state);
        for (name, records) in parts {
            self.partition(state, &name)
                .push(records, &self.options, &self.runtime);
            state.admit_due(&name, now);
        }
        while state.timers.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, name)) = state.timers.pop_first()
        {
            state.admit_due(&name, now);
        }
        self.spawn_worker_if_needed(state);
        state.timers.first().map(|(due, _)| *due)
    }

    /// In each partition that is being revoked, hands back what need not run and lets the rest go
    /// first. A drain does not wait for the throttle, since a pause or an outage may outlast it.
    pub(super) fn drain_revoked(self: &Arc<Self>) {
        let state = &mut *lock(&self.state);
        let mut draining = BTreeMap::new();
        for (name, partition) in &state.partitions {
            if partition.has_revoked_records() {
                let end = match self.options.drain {
                    Drain::UpToNewestStarted => partition.backlog.started_end(),
                    Drain::RunningCalls => 0,
                };
                draining.insert(name.clone(), end);
            }
        }
        for (name, &end) in &draining {
            state.close(name, end);
        }
        for worker in state.workers.values_mut() {
            if let Some(call) = &mut worker.call
                && worker.acks.iter().any(|job| job.item.is_draining())
            {
                draining.insert(call.partition.clone(), 0);
            }
        }
        for name in draining.keys() {
            self.partition(state, name).is_draining = true;
        }
        state.abort(|call| call.held_since.is_some() && draining.contains_key(&call.partition));
        let mut calls = state.workers.values().flat_map(|worker| &worker.call);
        if calls.any(|call| call.held_since.is_some()) {
            state.abandon_drains();
        }
        self.spawn_worker_if_needed(state);
    }

    /// Hands back all records of the partitions that are `gone`, and gives the aborted tasks that
    /// were running some.
    pub(super) fn cancel(
        self: &Arc<Self>,
        gone: impl Fn(&TopicPartition) -> bool,
    ) -> Vec<JoinHandle<()>> {
        let state = &mut *lock(&self.state);
        let tasks = state.abort(|call| gone(&call.partition));
        let names = Vec::from_iter(state.partitions.keys().filter(|name| gone(name)).cloned());
        for name in names {
            state.close(&name, 0);
            state.partitions.remove(&name);
        }
        self.spawn_worker_if_needed(state);
        tasks
    }

    /// The concurrency may have grown.
    pub(super) fn use_free_calls(self: &Arc<Self>) {
        self.spawn_worker_if_needed(&mut lock(&self.state));
    }

    /// Ends when a record has failed for good.
    pub(super) async fn failed(&self) {
        self.failed.notified().await;
    }

    pub(super) fn failure(&self) -> Option<Error> {
        lock(&self.state).failure.clone()
    }

    /// Whether any worker has records, even if it waits at the throttle.
    pub(super) fn has_calls(&self) -> bool {
        lock(&self.state).running > 0
    }

    /// The calls that do not wait at the throttle.
    pub(super) fn running(&self) -> Vec<StalledRecord> {
        let now = runtime::now();
        let state = lock(&self.state);
        let calls = state.workers.values().flat_map(|worker| &worker.call);
        calls
            .filter(|call| call.held_since.is_none())
            .map(|call| StalledRecord {
                partition: call.partition.clone(),
                offset: call.offset,
                time: now - call.since,
            })
            .collect()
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
        if state.is_worker_starting || state.next_partition(self.throttle.concurrency()).is_none() {
            return;
        }
        state.is_worker_starting = true;
        state.last_worker_id += 1;
        let worker = Worker {
            task: (self.spawner)(self.clone(), state.last_worker_id),
            call: None,
            acks: Vec::new(),
        };
        state.workers.insert(state.last_worker_id, worker);
    }

    async fn run_worker(self: Arc<Self>, id: u64, handler: Arc<impl RecordHandler>) {
        let mut records = Vec::new();
        let mut done = 0;
        while self.settle_and_take(id, done, &mut records) {
            // A handler that never waits must not keep heartbeats off this thread. Between a call
            // and its ack, this would let a cancel repeat work that was done.
            tokio::task::coop::consume_budget().await;
            let mut seat = WorkerSeat {
                pool: &self,
                id,
                done: 0,
            };
            done = match handler.run(&records, &mut seat).await {
                Ok(()) => records.len(),
                Err(interruption) => {
                    self.interrupt(interruption, records[0].topic_partition());
                    seat.done
                }
            };
            records.clear();
        }
    }

    fn interrupt(&self, interruption: Interruption, name: &TopicPartition) {
        let state = &mut *lock(&self.state);
        match interruption {
            Interruption::Failed(error) => {
                state.failure.get_or_insert(error);
                self.failed.notify_one();
            }
            Interruption::Abandoned => state.close(name, 0),
        }
    }

    /// Settles what worker `id` was running, and fills `records` with its next work. Returns
    /// `false`, and lets the worker go, if there is none.
    fn settle_and_take(
        self: &Arc<Self>,
        id: u64,
        done: usize,
        records: &mut Vec<OwnedRecord>,
    ) -> bool {
        let now = runtime::now();
        let concurrency = self.throttle.concurrency();
        let state = &mut *lock(&self.state);
        if id == state.last_worker_id {
            state.is_worker_starting = false;
        }
        state.settle(id, done);
        while let Some(name) = state.next_partition(concurrency).cloned()
            && let Some(partition) = state.partitions.get_mut(&name)
            && let Some(worker) = state.workers.get_mut(&id)
        {
            partition.backlog.take(
                partition.batch_records(&self.options),
                |(record, _)| self.order_key_of(record),
                &mut state.taken,
            );
            for job in state.taken.drain(..) {
                let (record, ack) = job.item;
                records.push(record);
                worker.acks.push(Job {
                    arrival: job.arrival,
                    order_key: job.order_key,
                    item: ack,
                });
            }
            let Some(first) = records.first() else {
                state.line.update(&name, partition);
                continue;
            };
            partition.running += 1;
            state.running += 1;
            state.line.update(&name, partition);
            worker.call = Some(WorkerCall {
                partition: name,
                offset: first.offset(),
                since: now,
                held_since: None,
                done: 0,
            });
            self.spawn_worker_if_needed(state);
            return true;
        }
        state.workers.remove(&id);
        false
    }
}

impl<'a> WorkerSeat<'a> {
    /// Waits until an attempt with this many records may start.
    pub(super) async fn admit(&self, records: usize) -> Result<CallPermit<'a>, Interruption> {
        let throttle = &self.pool.throttle;
        if let Some(permit) = throttle.try_acquire(records) {
            return Ok(permit);
        }
        self.edit_call(|call, now| call.held_since = Some(now))?;
        lock(&self.pool.state).abandon_drains();
        // Boxed, so that the rare path does not add to the size of every worker.
        let permit = Box::pin(throttle.acquire(records)).await;
        self.edit_call(|call, now| call.since += now - call.held_since.take().unwrap_or(now))?;
        Ok(permit)
    }

    fn edit_call(&self, change: impl FnOnce(&mut WorkerCall, Instant)) -> Result<(), Interruption> {
        let now = runtime::now();
        let state = &mut *lock(&self.pool.state);
        if let Some(worker) = state.workers.get_mut(&self.id)
            && let Some(call) = &mut worker.call
            && let Some(partition) = state.partitions.get(&call.partition)
            && !partition.is_draining
        {
            call.done = self.done;
            change(call, now);
            return Ok(());
        }
        Err(Interruption::Abandoned)
    }
}
