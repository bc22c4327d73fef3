//! What the parts of one run share: its plan, the cluster, the history, and the life of a client process.

use std::{
    collections::BTreeMap,
    fmt,
    future::poll_fn,
    ops::Deref,
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
    time::{Duration, Instant},
};

use support::history::{Event, Partition};

use super::{
    INPUT, OUTPUT,
    consumers::{Protocol, Readers},
    dice::Dice,
    faults::Fault,
    network::Link,
    producers::Writer,
};
use crate::{
    config::Config,
    error::{Error, ErrorCode, ErrorKind, Result},
    runtime::{self, Runtime, lock},
    testing::{Cluster, Release},
    types::TopicPartition,
};

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const API_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const SESSION_TIMEOUT: Duration = Duration::from_secs(3);
/// By how much a call may overrun its deadline.
pub(super) const GRACE: Duration = Duration::from_millis(50);

/// The choices that hold for a whole run. Each process makes further ones.
#[derive(Debug)]
pub(super) struct Plan {
    pub release: Release,
    pub nodes: u64,
    pub writers: Vec<Writer>,
    pub readers: Readers,
    pub protocol: Protocol,
    pub static_members: bool,
    /// The topic refuses all but small batches.
    pub splits: bool,
    /// Only faults that leave a client no excuse for repeating work.
    pub orderly: bool,
    /// A run with few kinds of fault gets further into each than one with all.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(super) enum Stage {
    #[default]
    Storm,
    Calm,
    /// Each producer writes to every partition, and closes.
    LastWrites,
    Over,
}

#[derive(Clone)]
pub(super) struct World(Arc<Shared>);

pub(super) struct Shared {
    pub plan: Plan,
    pub dice: Dice,
    pub cluster: Cluster,
    start: Instant,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    stage: Stage,
    events: Vec<Event>,
    complaints: Vec<String>,
    trace: u32,
    last_id: u64,
    /// Since when each of these clients has been in a join that will get no reply.
    cut_joins: BTreeMap<String, Instant>,
    has_cut_a_long_join: bool,
}

/// One life of a client.
pub(super) struct Process {
    pub id: u64,
    pub config: Config,
    world: World,
    /// When it is to shut down in good order, if that comes before the end of the storm.
    stops_at: Instant,
}

fn is_long_ago(since: &Instant) -> bool {
    runtime::now() - *since >= SESSION_TIMEOUT * 2 / 3
}

impl Plan {
    fn new(dice: &Dice) -> Self {
        let release =
            dice.pick(&[Release::V2_1, Release::V2_6, Release::V3_9, Release::V4_4, Release::V4_4, Release::V4_4]);
        let mut plan = Self {
            release,
            nodes: dice.pick(&[1, 2, 3, 3]),
            writers: (0..dice.roll(1..3)).map(|_| Writer::choose(dice)).collect(),
            readers: Readers::choose(dice, release),
            protocol: Protocol::choose(dice, release),
            static_members: release > Release::V2_1 && dice.one_in(4),
            splits: dice.one_in(2),
            orderly: dice.one_in(4),
            faults: Vec::new(),
        };
        plan.faults = Fault::choose(dice, &plan);
        plan
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let dice = Dice::new(seed);
        let plan = Plan::new(&dice);
        let cluster = Cluster::seeded(plan.nodes as usize, seed);
        cluster.act_as(plan.release);
        cluster.configure(|settings| {
            settings.transaction_version = settings.transaction_version.min(dice.pick(&[1, 2, 2]));
            settings.auto_create_topics = false;
            settings.accepts_older_member_epochs = dice.one_in(2);
            (settings.heartbeat_interval, settings.session_timeout) = (SESSION_TIMEOUT / 6, SESSION_TIMEOUT);
            settings.marker_delay = Duration::from_millis(dice.pick(&[0, 5, 150]));
            settings.first_producer_epoch = dice.pick(&[0, 0, 0, i16::MAX - 3]);
        });
        cluster.create_topic(INPUT, dice.roll(1..5) as i32).unwrap();
        cluster.create_topic(OUTPUT, 2).unwrap();
        cluster.set_topic_config(INPUT, "max.message.bytes", if plan.splits { 400 } else { 1 << 20 });
        tracing::info!(?plan);
        Self(Arc::new(Shared { plan, dice, cluster, start: runtime::now(), notes: Mutex::default() }))
    }

    pub fn stage(&self) -> Stage {
        lock(&self.notes).stage
    }

    pub fn enter(&self, stage: Stage) {
        tracing::info!(?stage);
        lock(&self.notes).stage = stage;
    }

    /// Whether a fault of the plan strikes now, which it does once in so many times.
    pub fn strikes(&self, fault: Fault, one_in: u64) -> bool {
        self.stage() == Stage::Storm && self.plan.faults.contains(&fault) && self.dice.one_in(one_in)
    }

    /// One that a partition without a leader can outlast is an excuse to fail.
    pub fn transaction_timeout(&self) -> Duration {
        Duration::from_secs(if self.plan.orderly { 20 } else { self.dice.pick(&[4, 20]) })
    }

    /// A join can be held for a whole session. A member that then gets no reply must take its partitions for lost.
    pub fn note_join(&self, client: &str, is_cut: bool) {
        let notes = &mut *lock(&self.notes);
        notes.has_cut_a_long_join |= notes.cut_joins.remove(client).as_ref().is_some_and(is_long_ago);
        notes.cut_joins.extend(is_cut.then(|| (client.to_owned(), runtime::now())));
    }

    pub fn is_orderly(&self) -> bool {
        let notes = lock(&self.notes);
        self.plan.orderly && !notes.has_cut_a_long_join && !notes.cut_joins.values().any(is_long_ago)
    }

    /// A number for a record, a transaction or a process.
    pub fn next_id(&self) -> u64 {
        let mut notes = lock(&self.notes);
        notes.last_id += 1;
        notes.last_id
    }

    pub fn note(&self, event: Event) {
        tracing::debug!(?event);
        self.witness(format!("{event:?}").as_bytes());
        lock(&self.notes).events.push(event);
    }

    /// Adds to the trace.
    pub fn witness(&self, bytes: &[u8]) {
        let time = (runtime::now() - self.start).as_millis().to_be_bytes();
        let trace = &mut lock(&self.notes).trace;
        *trace = crc32c::crc32c_append(crc32c::crc32c_append(*trace, &time), bytes);
    }

    pub fn complain(&self, complaint: impl fmt::Display) {
        tracing::error!(%complaint);
        lock(&self.notes).complaints.push(format!("at {:.3?}: {complaint}", runtime::now() - self.start));
    }

    pub fn trace(&self) -> u32 {
        lock(&self.notes).trace
    }

    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut lock(&self.notes).events)
    }

    pub fn take_complaints(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.notes).complaints)
    }

    pub fn partitions(&self, topic: &str) -> Vec<TopicPartition> {
        let count = self.cluster.with(|state| state.topics.by_name[topic].partitions.len());
        (0..count as i32).map(|index| TopicPartition::new(topic, index)).collect()
    }

    pub fn logs(&self, topic: &str) -> impl Iterator<Item = (Partition, BTreeMap<i64, u64>)> {
        self.partitions(topic).into_iter().map(|partition| {
            let records = self.cluster.committed_records(&partition).into_iter();
            (plain(&partition), records.map(|record| (record.offset, value_of(record.value.as_deref()))).collect())
        })
    }

    /// Complains if `work` takes longer than it may.
    pub async fn within<T>(&self, limit: Duration, what: &str, work: impl Future<Output = T>) -> Option<T> {
        let outcome = runtime::timeout_at(runtime::now() + limit + GRACE, work).await;
        if outcome.is_none() {
            self.complain(format_args!("{what} took over {limit:?}"));
        }
        outcome
    }

    /// As [`within`](Self::within), but the future may be dropped at one of its awaits, as in a `select!`.
    pub async fn call<T>(&self, limit: Duration, what: &str, work: impl Future<Output = T>) -> Option<T> {
        if !self.strikes(Fault::DroppedFutures, 6) {
            return self.within(limit, what, work).await;
        }
        let (mut work, mut polls) = (pin!(work), self.dice.roll(1..4));
        let cut_short = poll_fn(|context| {
            polls -= 1;
            match work.as_mut().poll(context) {
                Poll::Pending if polls == 0 => Poll::Ready(None),
                polled => polled.map(Some),
            }
        });
        runtime::timeout_at(runtime::now() + self.dice.millis(0..30), cut_short).await.flatten()
    }

    /// Runs one process after another under the same name, until one ends at or after `last_stage`.
    pub async fn supervise(&self, name: &str, last_stage: Stage, life: impl AsyncFn(&Process) -> Result<()>) {
        loop {
            runtime::sleep(self.dice.millis(0..1000)).await;
            let link = Arc::new(Link::new(self.clone()));
            let process = Process::new(self, name, link.clone());
            tracing::info!(name, process.id, "starts");
            let outcome = tokio::select! {
                biased;
                outcome = life(&process) => Some(outcome),
                () = link.misfortune() => None,
            };
            tracing::info!(name, process.id, ?outcome, "ends");
            match outcome {
                Some(Ok(())) if self.stage() >= last_stage && process.stops_at > runtime::now() => return,
                Some(Err(error)) if !self.excuses(&error) => {
                    return self.complain(format_args!("{name} failed: {error:?}"));
                }
                _ => {}
            }
        }
    }

    /// Whether a process may end with this error, and be started again.
    fn excuses(&self, error: &Error) -> bool {
        match error.kind() {
            ErrorKind::Timeout => true,
            // A request of an earlier life can arrive late and take the id over.
            ErrorKind::Fenced | ErrorKind::NotAssigned => !self.is_orderly(),
            _ => error.code() == Some(ErrorCode::INVALID_TXN_STATE) && !self.is_orderly(),
        }
    }
}

impl Deref for World {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Process {
    fn new(world: &World, name: &str, link: Arc<Link>) -> Self {
        let id = world.next_id();
        let config = (world.cluster.config().attach(Runtime::replayable(link, world.dice.roll(0..u64::MAX)).unwrap()))
            .set("client.id", format!("{name}.{id}"))
            .set("request.timeout.ms", REQUEST_TIMEOUT.as_millis())
            .set("socket.connection.setup.timeout.ms", REQUEST_TIMEOUT.as_millis())
            .set("default.api.timeout.ms", API_TIMEOUT.as_millis())
            .set("metadata.max.age.ms", 4000)
            .set("retry.backoff.ms", world.dice.pick(&[10, 100]))
            .set("retry.backoff.max.ms", 400);
        let lifetime = if world.strikes(Fault::Restarts, 1) { world.dice.millis(0..6000) } else { Duration::MAX };
        Self { id, config, world: world.clone(), stops_at: runtime::deadline_after(lifetime) }
    }

    /// Whether it is time to shut down, at the latest at `stage`.
    pub fn must_stop(&self, stage: Stage) -> bool {
        self.world.stage() >= stage || runtime::now() >= self.stops_at
    }

    pub async fn stop_signal(&self) {
        while !self.must_stop(Stage::Over) {
            runtime::sleep(Duration::from_millis(300)).await;
        }
    }
}

pub(super) fn plain(partition: &TopicPartition) -> Partition {
    (partition.topic().to_owned(), partition.partition())
}

/// A record's value starts with its number.
pub(super) fn value_of(bytes: Option<&[u8]>) -> u64 {
    u64::from_be_bytes(*bytes.and_then(<[u8]>::first_chunk).expect("a value has at least eight bytes"))
}
