//! What the parts of one run share: its plan, the cluster, the history, and the hindrances.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    future::poll_fn,
    ops::Deref,
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
    time::{Duration, Instant},
};

use support::history::{Event, Log, Partition};

use super::{
    DEAD_LETTERS, GROUP, INPUT, OUTPUT, RETRIES, SICK,
    commits::Commits,
    consumers::Readers,
    dice::Dice,
    faults::Fault,
    hindrances::{ClientId, Hindrances, Reach},
    ordeals::Ordeal,
    plan::Plan,
    processors::HandlerNotes,
    story::Warnings,
};
use crate::{
    runtime::{self, lock},
    testing::Cluster,
    types::TopicPartition,
};

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const API_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const SESSION_TIMEOUT: Duration = Duration::from_secs(3);
/// By how much a call may overrun its deadline.
const GRACE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(super) enum RunStage {
    /// Clients start. Nothing is written, and nothing fails.
    #[default]
    Prelude,
    Storm,
    Calm,
    /// One thing stays broken, and producers write steadily.
    Ordeal,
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
    pub warnings: Warnings,
    pub hindrances: Mutex<Hindrances>,
    pub commits: Mutex<Commits>,
    pub handlers: Mutex<HandlerNotes>,
    /// By the name of the client.
    pub clients: Mutex<BTreeMap<String, ClientNotes>>,
    start: Instant,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    stage: RunStage,
    events: Vec<(Duration, Event)>,
    complaints: Vec<String>,
    trace: u32,
    last_id: u64,
    lost_values: BTreeSet<u64>,
    last_losses: BTreeMap<TopicPartition, Duration>,
    /// Offsets and values.
    finished_records: BTreeSet<(i64, u64)>,
}

/// What outlives the processes of one name.
#[derive(Default)]
pub(super) struct ClientNotes {
    /// The process that runs, or ran last.
    pub process: u64,
    /// The process that is asked to shut down, so that another can start.
    pub restarted_process: u64,
    /// The last process that began a transaction, and so holds the transactional id.
    pub transaction_owner: u64,
    /// When it last wrote to every healthy partition.
    pub last_full_write: Option<Instant>,
}

impl World {
    pub fn new(seed: u64, choose_plan: fn(&Dice) -> Plan, warnings: Warnings) -> Self {
        let dice = Dice::new(seed);
        let plan = choose_plan(&dice);
        let cluster = Cluster::seeded(plan.nodes as usize, seed);
        cluster.act_as(plan.release);
        cluster.set_racks(["east", "west"].into_iter().cycle());
        cluster.configure(|settings| {
            settings.transaction_version = settings.transaction_version.min(dice.pick(&[1, 2, 2]));
            settings.auto_create_topics = false;
            settings.accepts_older_member_epochs = dice.one_in(2);
            (settings.heartbeat_interval, settings.session_timeout) =
                (SESSION_TIMEOUT / 6, SESSION_TIMEOUT);
            settings.marker_delay = Duration::from_millis(dice.pick(&[0, 5, 150]));
            settings.first_producer_epoch = dice.pick(&[0, 0, 0, i16::MAX - 3]);
        });
        for topic in plan.inputs() {
            let is_single = *topic == SICK && plan.ordeal == Some(Ordeal::RecreatedTopic);
            cluster
                .create_topic(topic, if is_single { 1 } else { dice.roll(1..5) as i32 })
                .unwrap();
        }
        cluster.create_topic(OUTPUT, 2).unwrap();
        if plan.gives_up {
            cluster.create_topic(RETRIES, 2).unwrap();
            cluster.create_topic(DEAD_LETTERS, 1).unwrap();
        }
        cluster.set_topic_config(
            INPUT,
            "max.message.bytes",
            if plan.splits { 400 } else { 1 << 20 },
        );
        tracing::info!(?plan);
        Self(Arc::new(Shared {
            plan,
            dice,
            cluster,
            warnings,
            hindrances: Mutex::default(),
            commits: Mutex::default(),
            handlers: Mutex::default(),
            clients: Mutex::default(),
            start: runtime::now(),
            notes: Mutex::default(),
        }))
    }

    pub fn age(&self) -> Duration {
        runtime::now() - self.start
    }

    pub fn stage(&self) -> RunStage {
        lock(&self.notes).stage
    }

    pub fn enter(&self, stage: RunStage) {
        tracing::info!(?stage);
        lock(&self.notes).stage = stage;
    }

    /// Whether a fault of the plan strikes now, which it does once in so many times.
    pub fn strikes(&self, fault: Fault, one_in: u64) -> bool {
        self.stage() == RunStage::Storm
            && self.plan.faults.contains(&fault)
            && self.dice.one_in(one_in)
    }

    /// Notes that a fault holds up one client, or all, from now for `length`.
    pub fn hinder(&self, client: Option<&ClientId>, reach: Reach, length: Duration) {
        lock(&self.hindrances).add(client, reach, self.age(), length);
    }

    pub fn is_hindered(&self, client: &ClientId) -> bool {
        let is_meant = |hindered: &ClientId| {
            hindered == client || (self.plan.static_members && hindered.name == client.name)
        };
        lock(&self.hindrances).any(self.age()..self.age(), is_meant)
    }

    pub fn client<T>(&self, name: &str, change: impl FnOnce(&mut ClientNotes) -> T) -> T {
        change(lock(&self.clients).entry(name.into()).or_default())
    }

    /// A short one runs out behind a hindrance.
    pub fn transaction_timeout(&self) -> Duration {
        let may_be_short =
            !self.plan.mild && self.stage() == RunStage::Storm && self.plan.ordeal.is_none();
        Duration::from_secs(if may_be_short {
            self.dice.pick(&[4, 20])
        } else {
            20
        })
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
        lock(&self.notes).events.push((self.age(), event));
    }

    pub fn note_started(&self, consumer: u64, partition: &TopicPartition, offset: i64) {
        self.note(Event::Started {
            group: GROUP.into(),
            consumer,
            partition: plain(partition),
            offset,
        });
    }

    pub fn note_finished(&self, partition: &TopicPartition, offset: i64, value: Option<&[u8]>) {
        let value = value_of(value);
        lock(&self.notes).finished_records.insert((offset, value));
        self.note(Event::Finished {
            group: GROUP.into(),
            partition: plain(partition),
            offset,
            value,
        });
    }

    /// The exactly-once loop has finished a record when its copy is committed.
    pub fn is_finished(&self, offset: i64, value: u64) -> bool {
        if self.plan.readers == Readers::ExactlyOnce {
            let has_copy = |partition| self.log(partition).values().any(|&copy| copy == value);
            return self.partitions(OUTPUT).iter().any(has_copy);
        }
        lock(&self.notes)
            .finished_records
            .contains(&(offset, value))
    }

    /// Notes that the cluster has lost `log` from an offset on.
    pub fn note_loss(&self, partition: &TopicPartition, log: &Log, from: i64) {
        let records = Vec::from_iter(log.range(from..).map(|(&offset, &value)| (offset, value)));
        lock(&self.notes)
            .lost_values
            .extend(records.iter().map(|&(_, value)| value));
        lock(&self.notes)
            .last_losses
            .insert(partition.clone(), self.age());
        self.note(Event::RecordsLost {
            partition: plain(partition),
            from,
            records,
        });
    }

    /// How long ago the partition last lost records, if ever.
    pub fn time_since_loss(&self, partition: &TopicPartition) -> Option<Duration> {
        lock(&self.notes)
            .last_losses
            .get(partition)
            .map(|&at| self.age() - at)
    }

    pub fn is_lost(&self, value: u64) -> bool {
        lock(&self.notes).lost_values.contains(&value)
    }

    /// Adds to the trace.
    pub fn witness(&self, bytes: &[u8]) {
        let time = self.age().as_millis().to_be_bytes();
        let trace = &mut lock(&self.notes).trace;
        *trace = crc32c::crc32c_append(crc32c::crc32c_append(*trace, &time), bytes);
    }

    /// A complaint starts with the name of the rule that was broken.
    pub fn complain(&self, complaint: impl fmt::Display) {
        tracing::error!(%complaint);
        lock(&self.notes)
            .complaints
            .push(format!("{complaint} (at {:.3?})", self.age()));
    }

    pub fn trace(&self) -> u32 {
        lock(&self.notes).trace
    }

    pub fn take_events(&self) -> Vec<(Duration, Event)> {
        std::mem::take(&mut lock(&self.notes).events)
    }

    pub fn take_complaints(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.notes).complaints)
    }

    /// A deleted topic has none.
    pub fn partitions(&self, topic: &str) -> Vec<TopicPartition> {
        let count = self.cluster.with(|state| {
            state
                .topics
                .named(topic)
                .map_or(0, |topic| topic.partitions.len())
        });
        (0..count as i32)
            .map(|index| TopicPartition::new(topic, index))
            .collect()
    }

    pub fn input_partitions(&self) -> Vec<TopicPartition> {
        self.plan
            .inputs()
            .iter()
            .flat_map(|topic| self.partitions(topic))
            .collect()
    }

    /// Those that members write to.
    pub fn output_partitions(&self) -> Vec<TopicPartition> {
        let topics = [OUTPUT, RETRIES, DEAD_LETTERS];
        topics.map(|topic| self.partitions(topic)).concat()
    }

    /// A deleted topic's are empty.
    pub fn log(&self, partition: &TopicPartition) -> Log {
        if self
            .cluster
            .with(|state| state.topics.get(partition).is_err())
        {
            return Log::new();
        }
        let records = self.cluster.committed_records(partition).into_iter();
        records
            .map(|record| (record.offset, value_of(record.value.as_deref())))
            .collect()
    }

    /// Writes records past the clients.
    pub fn append(&self, partition: &TopicPartition, count: u64) {
        self.cluster
            .append(partition, (0..count).map(|_| self.next_id().to_be_bytes()));
    }

    pub fn delete_topic(&self, topic: &str) {
        for partition in self.partitions(topic) {
            self.note_loss(&partition, &self.log(&partition), 0);
        }
        self.cluster.delete_topic(topic);
    }

    /// Complains if `work` takes longer than it may.
    pub async fn within<T>(
        &self,
        limit: Duration,
        what: &str,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let outcome = runtime::timeout_at(runtime::now() + limit + GRACE, work).await;
        if outcome.is_none() {
            self.complain(format_args!("missed deadline: {what} took over {limit:?}"));
        }
        outcome
    }

    /// As [`within`](Self::within), but the future may be dropped at one of its awaits, as in a
    /// `select!`.
    pub async fn call<T>(
        &self,
        limit: Duration,
        what: &str,
        work: impl Future<Output = T>,
    ) -> Option<T> {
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
        runtime::timeout_at(runtime::now() + self.dice.millis(0..30), cut_short)
            .await
            .flatten()
    }
}

impl Deref for World {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

pub(super) fn plain(partition: &TopicPartition) -> Partition {
    (partition.topic().to_owned(), partition.partition())
}

/// A record's value starts with its number.
pub(super) fn value_of(bytes: Option<&[u8]>) -> u64 {
    u64::from_be_bytes(
        *bytes
            .and_then(<[u8]>::first_chunk)
            .expect("a value has at least eight bytes"),
    )
}
