//! The records in hand, and the tasks that work through them.
//!
//! A worker is a task that takes one record or batch after another until none is ready. So a busy pool spawns nothing
//! and wakes nobody, and a record costs one turn of the lock.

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


/// How records are let through.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) concurrency: usize,
    pub(super) order: Order,
    pub(super) batch_records: usize,
    pub(super) batch_wait: Duration,
}

/// What a worker does with the records that it took. An error stops the processor.
pub(super) trait Work: Send + Sync + 'static {
    fn run(&self, records: &[OwnedRecord]) -> impl Future<Output = Result<()>> + Send;
}

type Spawner = Box<dyn Fn(Arc<Pool>, u64) -> JoinHandle<()> + Send + Sync>;

pub(super) struct Pool {
    shape: Shape,
    key_hasher: RandomState,
    spawn_worker: Spawner,
    state: Mutex<State>,
    failed: Notify,
}

#[derive(Default)]
struct State {
    partitions: BTreeMap<TopicPartition, Partition>,
    /// The partitions that may have a record ready, in the order in which they are served.
    turns: VecDeque<TopicPartition>,
    workers: BTreeMap<u64, Worker>,
    hired: u64,
    /// Whether the newest worker has yet to run. Hiring one at a time keeps quick handlers on few tasks.
    hiring: bool,
    taken: Vec<Job<Item>>,
    failure: Option<Error>,
}

type Item = (OwnedRecord, Ack);

struct Partition {
    backlog: Backlog<AckedRecords>,
    /// When records stop waiting for their batch to fill.
    gather_until: Option<Instant>,
    has_turn: bool,
}

/// The acks stay here and not in the task, so that cancelling it settles them at once, whatever the handler does.
struct Worker {
    task: JoinHandle<()>,
    running: Option<(TopicPartition, Instant)>,
    acks: Vec<Job<Ack>>,
}

impl Pool {
    pub(super) fn new(shape: Shape, runtime: Runtime, work: impl Work) -> Arc<Self> {
        let work = Arc::new(work);
        let spawn_worker =
            Box::new(move |pool: Arc<Self>, id| runtime.spawn(pool.work(id, work.clone())));
        Arc::new(Self {
            shape,
            key_hasher: RandomState::new(),
            spawn_worker,
            state: Mutex::default(),
            failed: Notify::new(),
        })
    }

    /// Takes in one poll's records, and gives the time at which to call again even if there are none.
    pub(super) fn add(self: &Arc<Self>, records: AckedRecords) -> Option<Instant> {
        let parts = records.into_partitions();
        let (now, state) = (runtime::now(), &mut *lock(&self.state));
        for (name, records) in parts {
            let partition = state
                .partitions
                .entry(name.clone())
                .or_insert_with(Partition::new);
            partition.gather(records, &self.shape);
            partition.queue_up(&name, &mut state.turns);
        }
        let mut next_call = None;
        for (name, partition) in state
            .partitions
            .iter_mut()
            .filter(|_| self.shape.batch_records > 1)
        {
            if partition.gather_until.is_some_and(|until| until <= now) {
                partition.admit(partition.backlog.gathered());
                partition.queue_up(name, &mut state.turns);
            }
            next_call = next_call.into_iter().chain(partition.gather_until).min();
        }
        self.hire(state);
        next_call
    }

    /// In each partition that is being revoked, hands back what need not run and lets the rest go first.
    pub(super) fn drain_revoked(&self) {
        let state = &mut *lock(&self.state);
        for partition in state.partitions.values_mut() {
            let backlog = &partition.backlog;
            if backlog.polls().any(AckedRecords::is_draining)
                || backlog.parked().any(|(_, ack)| ack.is_draining())
            {
                partition.cut(Backlog::cut_unstarted);
            }
        }
        let partitions = &state.partitions;
        state
            .turns
            .make_contiguous()
            .sort_by_key(|name| partitions.get(name).is_some_and(|p| !p.backlog.is_cut()));
    }

    /// Hands back all records of the partitions that are `gone`, and gives the aborted tasks that were running some.
    pub(super) fn cancel(
        self: &Arc<Self>,
        gone: impl Fn(&TopicPartition) -> bool,
    ) -> Vec<JoinHandle<()>> {
        let state = &mut *lock(&self.state);
        state
            .partitions
            .iter_mut()
            .filter(|(name, _)| gone(name))
            .for_each(|(_, p)| p.cut(|backlog| backlog.cut(0)));
        state.partitions.retain(|name, _| !gone(name));
        state.turns.retain(|name| !gone(name));
        let busy = state
            .workers
            .iter()
            .filter(|(_, worker)| worker.running.as_ref().is_some_and(|run| gone(&run.0)));
        let ids = Vec::from_iter(busy.map(|(&id, _)| id));
        let tasks = Vec::from_iter(ids.iter().filter_map(|id| state.workers.remove(id)).map(
            |worker| {
                worker.task.abort();
                worker.acks.into_iter().for_each(|job| job.item.release());
                worker.task
            },
        ));
        self.hire(state);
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
        let (now, state) = (runtime::now(), lock(&self.state));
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

    fn lane_of(&self, record: &OwnedRecord) -> Option<u64> {
        match self.shape.order {
            Order::Partition => Some(0),
            // Two keys with one hash only wait for each other.
            Order::Key => record.key().map(|key| self.key_hasher.hash_one(key)),
            Order::Unordered => None,
        }
    }

    fn hire(self: &Arc<Self>, state: &mut State) {
        let wanted = !state.hiring && !state.turns.is_empty();
        if wanted && state.workers.len() < self.shape.concurrency {
            (state.hiring, state.hired) = (true, state.hired + 1);
            let task = (self.spawn_worker)(self.clone(), state.hired);
            state.workers.insert(
                state.hired,
                Worker {
                    task,
                    running: None,
                    acks: Vec::new(),
                },
            );
        }
    }

    async fn work(self: Arc<Self>, id: u64, work: Arc<impl Work>) {
        let mut records = Vec::new();
        let mut outcome = None;
        while self.exchange(id, outcome, &mut records) {
            outcome = Some(work.run(&records).await);
            records.clear();
            // A handler that never waits must not keep heartbeats off this thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Settles what worker `id` was running, and fills `records` with its next work. Returns `false`, and lets the worker go, if there is none.
    fn exchange(
        self: &Arc<Self>,
        id: u64,
        outcome: Option<Result<()>>,
        records: &mut Vec<OwnedRecord>,
    ) -> bool {
        let now = runtime::now();
        let state = &mut *lock(&self.state);
        let Some(worker) = state.workers.get_mut(&id) else {
            return false;
        };
        state.hiring &= id != state.hired;
        if let Some(((name, _), outcome)) = worker.running.take().zip(outcome)
            && let Some(partition) = state.partitions.get_mut(&name)
        {
            match outcome {
                Ok(()) => partition.finish(&mut worker.acks),
                Err(error) => {
                    partition.halt(&mut worker.acks);
                    state.failure.get_or_insert(error);
                    self.failed.notify_one();
                }
            }
            partition.queue_up(&name, &mut state.turns);
        }
        while let Some(name) = state.turns.pop_front() {
            let Some(partition) = state.partitions.get_mut(&name) else {
                continue;
            };
            partition.has_turn = false;
            partition.backlog.take(
                self.shape.batch_records,
                |(record, _)| self.lane_of(record),
                &mut state.taken,
            );
            partition.queue_up(&name, &mut state.turns);
            for Job {
                place,
                lane,
                item: (record, ack),
            } in state.taken.drain(..)
            {
                records.push(record);
                worker.acks.push(Job {
                    place,
                    lane,
                    item: ack,
                });
            }
            if !records.is_empty() {
                worker.running = Some((name, now));
                self.hire(state);
                return true;
            }
        }
        state.workers.remove(&id);
        false
    }
}

impl Partition {
    fn new() -> Self {
        Self {
            backlog: Backlog::new(),
            gather_until: None,
            has_turn: false,
        }
    }

    fn gather(&mut self, records: AckedRecords, shape: &Shape) {
        self.backlog
            .push(records)
            .into_iter()
            .flatten()
            .for_each(|(_, ack)| ack.release());
        // What is left over after whole batches came with this poll, so its wait starts now.
        let whole = self.backlog.gathered() / shape.batch_records * shape.batch_records;
        if whole > 0 {
            self.admit(whole);
        }
        if self.backlog.gathered() > 0 {
            self.gather_until
                .get_or_insert_with(|| runtime::deadline_after(shape.batch_wait));
        }
    }

    fn admit(&mut self, count: usize) {
        self.gather_until = None;
        self.backlog.admit(count);
    }

    fn queue_up(&mut self, name: &TopicPartition, turns: &mut VecDeque<TopicPartition>) {
        if !self.has_turn && self.backlog.may_have_ready() {
            self.has_turn = true;
            // A drain has a deadline, and the group is waiting for it.
            if self.backlog.is_cut() {
                turns.push_front(name.clone())
            } else {
                turns.push_back(name.clone())
            }
        }
    }

    fn finish(&mut self, acks: &mut Vec<Job<Ack>>) {
        for job in acks.drain(..) {
            job.item.done();
            if let Some(lane) = job.lane {
                self.backlog.reopen(lane);
            }
        }
    }

    /// The commit cannot pass a record that failed, so whatever ran after it would only repeat.
    fn halt(&mut self, acks: &mut Vec<Job<Ack>>) {
        let failed = acks.first().map_or(0, |job| job.place);
        self.cut(|backlog| backlog.cut(failed));
        acks.drain(..).for_each(|job| job.item.release());
    }

    fn cut(&mut self, cut: impl FnOnce(&mut Backlog<AckedRecords>) -> Vec<Item>) {
        self.gather_until = None;
        cut(&mut self.backlog)
            .into_iter()
            .for_each(|(_, ack)| ack.release());
    }
}
