//! Applications that write: they send in bursts, in every way there is, and note what they are told
//! of each record.

use std::{cell::RefCell, time::Duration};

use futures_util::future::join_all;
use support::history::Event;
use tokio::task::{JoinHandle, spawn_local};

use super::{
    INPUT, SICK,
    dice::Dice,
    faults::Fault,
    ordeals::Ordeal,
    process::{Process, supervise},
    transactions::{self, Checkpoint},
    world::{API_TIMEOUT, RunStage, World},
};
use crate::{
    error::{Error, Recovery, Result},
    metrics::Metric,
    producer::{Delivery, Producer, Record, Transaction},
    record::Compression,
    runtime,
};

const MAX_BLOCK: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WriterKind {
    Idempotent,
    /// Without idempotence.
    Plain,
    Transactional,
    /// Commits through a prepared transaction's token.
    TwoPhase,
}

impl WriterKind {
    pub fn choose(dice: &Dice) -> Self {
        use WriterKind::*;

        dice.pick(&[
            Idempotent,
            Idempotent,
            Idempotent,
            Plain,
            Transactional,
            Transactional,
            TwoPhase,
        ])
    }

    pub fn is_transactional(self) -> bool {
        matches!(self, Self::Transactional | Self::TwoPhase)
    }
}

pub(super) fn name(index: usize) -> String {
    format!("writer-{index}")
}

pub(super) fn all(world: &World) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
    world.plan.writers.iter().enumerate().map(|(index, &kind)| {
        let world = world.clone();
        async move {
            let checkpoint = RefCell::default();
            let life = async |process: &Process| {
                Writing::start(&world, process, kind, &checkpoint)
                    .await?
                    .run()
                    .await
            };
            supervise(&world, &name(index), RunStage::LastWrites, life).await;
        }
    })
}

pub(super) struct Writing<'a> {
    pub world: &'a World,
    pub process: &'a Process,
    pub kind: WriterKind,
    pub producer: Producer,
    pub checkpoint: &'a Checkpoint,
    delivery_timeout: Duration,
    buffer_memory: u64,
}

/// A record, before it is sent.
struct Draft {
    value: u64,
    bytes: Vec<u8>,
    key: Option<[u8; 1]>,
    partition: Option<i32>,
}

/// The task that waits to hear whether a record was written. `None` if the producer did not take
/// the record.
type Outcome = Option<JoinHandle<bool>>;

impl<'a> Writing<'a> {
    async fn start(
        world: &'a World,
        process: &'a Process,
        kind: WriterKind,
        checkpoint: &'a Checkpoint,
    ) -> Result<Self> {
        let dice = &world.dice;
        let delivery_timeout = Duration::from_millis(dice.pick(&[1200, 3000, 20_000]));
        // The quarter that is kept for healthy partitions must outlast one batch of each sick one.
        let buffer_memory = dice.pick(&[
            if world.plan.has_sick_topic() {
                16 << 10
            } else {
                8 << 10
            },
            1 << 20,
        ]);
        let codecs = Compression::ALL
            .into_iter()
            .filter(|&codec| crate::record::Compressor::new(codec, None).is_ok());
        let mut builder = Producer::builder(&process.config)
            .delivery_timeout(delivery_timeout)
            .max_block(MAX_BLOCK)
            .buffer_memory(buffer_memory as usize)
            .batch_size(dice.pick(&[0, 200, 2000]))
            .linger(Duration::from_millis(dice.pick(&[0, 5, 100])))
            .linger_only_while_busy(dice.pick(&[false, false, true]))
            .compression(if dice.one_in(4) {
                dice.pick(&Vec::from_iter(codecs))
            } else {
                Compression::None
            })
            .set(
                "max.in.flight.requests.per.connection",
                dice.pick(&[1, 2, 5, 5]),
            )
            .set("client.rack", "east")
            .set("partitioner.rack.aware", kind == WriterKind::Plain)
            .set("enable.idempotence", kind != WriterKind::Plain);
        match world.plan.ordeal {
            Some(Ordeal::QuietSpell) => {
                builder = builder.set("metadata.max.idle.ms", dice.pick(&[10_000, 300_000]))
            }
            // The default, so that only failures make it ask.
            Some(Ordeal::CutOffBroker | Ordeal::StaleBroker) => {
                builder = builder.set("metadata.max.age.ms", 300_000)
            }
            _ => {}
        }
        if kind.is_transactional() {
            builder = builder
                .transactional_id(&process.client.name)
                .transaction_timeout(world.transaction_timeout());
        }
        // To connect is to abort what an earlier life has prepared.
        let connects = checkpoint.borrow().is_none() && dice.one_in(2);
        let producer = if connects {
            builder.connect().await?
        } else {
            builder.build()?
        };
        Ok(Self {
            world,
            process,
            kind,
            producer,
            checkpoint,
            delivery_timeout,
            buffer_memory,
        })
    }

    async fn run(self) -> Result<()> {
        let world = self.world;
        self.commit_checkpoint().await?;
        let is_replaced = tokio::select! {
            biased;
            is_replaced = self.write() => is_replaced?,
            error = self.flood_sick_topic() => return Err(error),
        };
        if is_replaced {
            spawn_local(transactions::wake_up_later(
                world.clone(),
                self.process.client.clone(),
                self.producer,
            ));
            return Ok(());
        }
        let limit = Duration::from_millis(world.dice.pick(&[0, 100, 5000]));
        world
            .within(
                limit,
                "closing a producer",
                self.producer.close_within(limit),
            )
            .await;
        Ok(())
    }

    /// Says whether it ended because the process seems dead, and is replaced.
    async fn write(&self) -> Result<bool> {
        let (world, dice) = (self.world, &self.world.dice);
        let is_quiet = world.plan.ordeal == Some(Ordeal::QuietSpell);
        let mut was_idle = false;
        while !self.process.must_stop(RunStage::LastWrites) {
            match world.stage() {
                RunStage::Storm => {
                    let some_partition = || {
                        dice.one_in(3)
                            .then(|| dice.pick(&world.partitions(INPUT)).partition())
                    };
                    let partitions =
                        Vec::from_iter((0..dice.roll(1..10)).map(|_| some_partition()));
                    let is_written = self.burst(partitions, dice.one_in(4)).await?;
                    if is_written
                        && self.kind.is_transactional()
                        && world.strikes(Fault::Zombies, 4)
                    {
                        return Ok(true);
                    }
                }
                RunStage::Ordeal if is_quiet && !was_idle => {
                    self.producer.partitions_for(INPUT).await?;
                    was_idle = true;
                }
                RunStage::Ordeal if !is_quiet && self.write_everywhere().await? => {
                    world.client(&self.process.client.name, |notes| {
                        notes.last_full_write = Some(runtime::now())
                    });
                    runtime::sleep(Duration::from_secs(2)).await;
                }
                _ => runtime::sleep(Duration::from_millis(300)).await,
            }
            runtime::sleep(dice.millis(1..dice.pick(&[20, 700]))).await;
        }
        while world.stage() == RunStage::LastWrites && !self.write_everywhere().await? {
            // A transaction that finds its id expired has to be aborted once.
            if std::mem::take(&mut was_idle) && !self.kind.is_transactional() {
                world.complain("needless failure: a send failed after a quiet spell");
            }
            runtime::sleep(Duration::from_millis(500)).await;
        }
        Ok(false)
    }

    /// Sends to the sick topic for as long as it is sick, enough to fill a small buffer. It ends
    /// only with an error.
    async fn flood_sick_topic(&self) -> Error {
        let world = self.world;
        if !world.plan.has_sick_topic() || self.kind.is_transactional() {
            return std::future::pending().await;
        }
        loop {
            let count = if world.stage() == RunStage::Ordeal {
                3
            } else {
                u64::from(world.dice.one_in(4))
            };
            if (RunStage::Storm..=RunStage::Ordeal).contains(&world.stage())
                && let Err(error) = self
                    .send(SICK, (0..count).map(|_| None).collect(), None)
                    .await
            {
                return error;
            }
            runtime::sleep(world.dice.millis(100..900)).await;
        }
    }

    async fn write_everywhere(&self) -> Result<bool> {
        self.burst(
            self.world
                .partitions(INPUT)
                .iter()
                .map(|partition| Some(partition.partition()))
                .collect(),
            true,
        )
        .await
    }

    /// Sends a record to each of the partitions, or by key. It says whether all are surely written.
    async fn burst(&self, partitions: Vec<Option<i32>>, waits: bool) -> Result<bool> {
        if self.kind.is_transactional() {
            return self.transact(partitions).await;
        }
        let outcomes = self.send(INPUT, partitions, None).await?;
        if !waits {
            return Ok(false);
        }
        // A flush waits for the sick topic too.
        if !self.world.plan.has_sick_topic() {
            self.step("a flush", self.producer.flush()).await?;
        }
        let is_written = async |outcome: Outcome| match outcome {
            Some(task) => task.await.unwrap(),
            None => false,
        };
        Ok(join_all(outcomes.into_iter().map(is_written))
            .await
            .into_iter()
            .all(|is_written| is_written))
    }

    pub async fn send(
        &self,
        topic: &'static str,
        partitions: Vec<Option<i32>>,
        to: Option<(u64, &Transaction)>,
    ) -> Result<Vec<Outcome>> {
        let (world, transaction) = (self.world, to.map(|(id, _)| id));
        let drafts = Vec::from_iter(
            partitions
                .into_iter()
                .map(|partition| Draft::new(world, partition)),
        );
        let mut outcomes = Vec::new();
        if world.dice.one_in(4) {
            let (records, mut deliveries) =
                (Vec::from_iter(drafts.iter().map(Draft::record)), Vec::new());
            let send_all = async {
                match to {
                    Some((_, transaction)) => {
                        transaction.send_all(topic, &records, &mut deliveries).await
                    }
                    None => {
                        self.producer
                            .send_all(topic, &records, &mut deliveries)
                            .await
                    }
                }
            };
            let sent = world
                .call(MAX_BLOCK * drafts.len() as u32, "send_all", send_all)
                .await;
            let mut deliveries = deliveries.into_iter();
            outcomes.extend(
                drafts
                    .iter()
                    .map(|draft| self.follow(topic, draft.value, deliveries.next(), transaction)),
            );
            self.survive(sent)?;
            return Ok(outcomes);
        }
        for draft in drafts {
            let sent = self
                .send_one(topic, &draft, to.map(|(_, transaction)| transaction))
                .await;
            let delivery = self.survive(sent)?.and_then(Result::ok);
            outcomes.push(self.follow(topic, draft.value, delivery, transaction));
            if world.dice.one_in(3) {
                runtime::sleep(world.dice.millis(0..10)).await;
            }
        }
        Ok(outcomes)
    }

    async fn send_one(
        &self,
        topic: &str,
        draft: &Draft,
        to: Option<&Transaction>,
    ) -> Option<Result<Delivery>> {
        let (world, record) = (self.world, draft.record());
        let typed_key = draft
            .key
            .as_ref()
            .filter(|_| draft.partition.is_none() && world.dice.one_in(3));
        let send = async {
            match (to, typed_key) {
                (Some(transaction), Some(key)) => {
                    transaction.send_as(topic, &key[..], &draft.bytes[..]).await
                }
                (Some(transaction), None) => transaction.send(topic, record).await,
                (None, Some(key)) => {
                    self.producer
                        .send_as(topic, &key[..], &draft.bytes[..])
                        .await
                }
                (None, None) if world.dice.one_in(3) => self.producer.try_send(topic, record),
                (None, None) => self.producer.send(topic, record).await,
            }
        };
        world.call(MAX_BLOCK, "a send", send).await
    }

    fn follow(
        &self,
        topic: &'static str,
        value: u64,
        delivery: Option<Delivery>,
        transaction: Option<u64>,
    ) -> Outcome {
        let world = self.world.clone();
        let used = self.producer.metrics().get(Metric::BufferBytes);
        // Each half of a batch that was split has a header and bookkeeping of its own.
        if used > self.buffer_memory + if world.plan.splits { 4096 } else { 0 } {
            world.complain(format_args!(
                "over budget: a producer holds {used} bytes of {}",
                self.buffer_memory
            ));
        }
        let Some(delivery) = delivery else {
            world.note(Event::NotWritten { value });
            return None;
        };
        let (producer, idempotent, limit) = (
            self.process.id,
            self.kind != WriterKind::Plain,
            self.delivery_timeout,
        );
        world.note(Event::Sent {
            producer,
            value,
            idempotent,
            transaction,
        });
        Some(spawn_local(async move {
            let outcome = world
                .within(limit, &format!("the delivery of {value}"), delivery)
                .await;
            match &outcome {
                Some(Ok(at)) => world.note(Event::Written {
                    value,
                    partition: (topic.into(), at.partition()),
                    offset: at.offset(),
                }),
                Some(Err(error)) => {
                    tracing::info!(value, ?error, doubt = error.may_have_been_written());
                    if !error.may_have_been_written() {
                        world.note(Event::NotWritten { value });
                    }
                }
                None => {}
            }
            outcome.is_some_and(|outcome| outcome.is_ok())
        }))
    }

    /// A call that may have to wait for records and then for a coordinator. `None` if it was
    /// dropped.
    pub async fn step<T>(
        &self,
        what: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<Option<Result<T>>> {
        self.survive(
            self.world
                .call(self.delivery_timeout + API_TIMEOUT, what, call)
                .await,
        )
    }

    /// Only a fatal error ends the process.
    fn survive<T>(&self, outcome: Option<Result<T>>) -> Result<Option<Result<T>>> {
        match outcome {
            Some(Err(error)) if error.recovery() == Recovery::Fatal => Err(error),
            Some(Err(error)) => {
                tracing::info!(?error, recovery = ?error.recovery());
                Ok(Some(Err(error)))
            }
            outcome => Ok(outcome),
        }
    }
}

impl Draft {
    fn new(world: &World, partition: Option<i32>) -> Self {
        let (dice, value) = (&world.dice, world.next_id());
        let bytes = value.to_be_bytes().repeat(dice.roll(1..16) as usize);
        Self {
            value,
            bytes,
            key: dice.one_in(2).then(|| [dice.roll(0..8) as u8]),
            partition,
        }
    }

    fn record(&self) -> Record<'_> {
        let record = Record::from_parts(self.key.as_ref().map(|key| &key[..]), Some(&self.bytes));
        match self.partition {
            Some(partition) => record.partition(partition),
            None => record,
        }
    }
}
