//! Applications that write: they send in bursts, and note what they are told of each record.

use std::time::Duration;

use support::history::Event;
use tokio::task::spawn_local;

use super::{
    INPUT,
    dice::Dice,
    world::{API_TIMEOUT, Process, Stage, World},
};
use crate::{
    error::{Error, ErrorKind, Recovery, Result},
    metrics::Metric,
    producer::{Producer, Record, Transaction},
    record::Compression,
    runtime,
    testing::Release,
};

const MAX_BLOCK: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Writer {
    Idempotent,
    /// Without idempotence.
    Plain,
    Transactional,
}

impl Writer {
    pub fn choose(dice: &Dice) -> Self {
        dice.pick(&[Self::Idempotent, Self::Idempotent, Self::Plain, Self::Transactional, Self::Transactional])
    }
}

pub(super) fn all(world: &World) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
    world.plan.writers.iter().enumerate().map(|(index, &kind)| {
        let (world, name) = (world.clone(), format!("writer-{index}"));
        async move {
            let life = async |process: &Process| Writing::start(&world, process, kind, &name).await?.run().await;
            world.supervise(&name, Stage::LastWrites, life).await;
        }
    })
}

struct Writing<'a> {
    world: &'a World,
    process: &'a Process,
    kind: Writer,
    producer: Producer,
    delivery_timeout: Duration,
    buffer_memory: u64,
}

impl<'a> Writing<'a> {
    async fn start(world: &'a World, process: &'a Process, kind: Writer, name: &str) -> Result<Self> {
        let dice = &world.dice;
        let (delivery_timeout, buffer_memory) =
            (Duration::from_millis(dice.pick(&[1200, 3000, 20_000])), dice.pick(&[8 << 10, 1 << 20]));
        let codecs = Compression::ALL.into_iter().filter(|&codec| crate::record::Compressor::new(codec, None).is_ok());
        let mut builder = Producer::builder(&process.config)
            .delivery_timeout(delivery_timeout)
            .max_block(MAX_BLOCK)
            .buffer_memory(buffer_memory as usize)
            .batch_size(dice.pick(&[0, 200, 2000]))
            .linger(Duration::from_millis(dice.pick(&[0, 5, 100])))
            .compression(if dice.one_in(4) { dice.pick(&Vec::from_iter(codecs)) } else { Compression::None })
            .set("max.in.flight.requests.per.connection", dice.pick(&[1, 2, 5, 5]))
            .set("enable.idempotence", kind != Writer::Plain);
        if kind == Writer::Transactional {
            builder = builder.transactional_id(name).transaction_timeout(world.transaction_timeout());
        }
        let producer = if dice.one_in(2) { builder.connect().await? } else { builder.build()? };
        Ok(Self { world, process, kind, producer, delivery_timeout, buffer_memory })
    }

    async fn run(self) -> Result<()> {
        let (world, dice) = (self.world, &self.world.dice);
        while !self.process.must_stop(Stage::LastWrites) {
            if world.stage() == Stage::Storm {
                let some_partition = || dice.one_in(3).then(|| dice.pick(&world.partitions(INPUT)).partition());
                self.burst(Vec::from_iter((0..dice.roll(1..10)).map(|_| some_partition())), dice.one_in(4)).await?;
            }
            runtime::sleep(dice.millis(0..dice.pick(&[20, 700]))).await;
        }
        let everywhere = || Vec::from_iter(world.partitions(INPUT).iter().map(|partition| Some(partition.partition())));
        while world.stage() == Stage::LastWrites && !self.burst(everywhere(), true).await? {
            runtime::sleep(Duration::from_millis(500)).await;
        }
        let limit = Duration::from_millis(dice.pick(&[0, 100, 5000]));
        world.within(limit, "closing a producer", self.producer.close_within(limit)).await;
        Ok(())
    }

    /// Sends a record to each of the partitions, or by key. With `confirm`, it says whether all are surely written.
    async fn burst(&self, partitions: Vec<Option<i32>>, confirm: bool) -> Result<bool> {
        let (world, id) = (self.world, self.world.next_id());
        let transaction = match self.kind {
            Writer::Transactional => match self.step("begin", self.producer.begin_transaction()).await? {
                Some(Ok(transaction)) => Some(transaction),
                _ => return Ok(false),
            },
            _ => None,
        };
        let mut outcomes = Vec::new();
        for partition in partitions {
            outcomes.push(self.send(partition, transaction.as_ref().map(|transaction| (id, transaction))).await?);
            if world.dice.one_in(3) {
                runtime::sleep(world.dice.millis(0..10)).await;
            }
        }
        let mut all_written = outcomes.iter().all(Option::is_some);
        if let Some(transaction) = transaction {
            return Ok(self.end(id, transaction).await? && all_written);
        }
        if confirm {
            self.step("flush", self.producer.flush()).await?;
            for outcome in outcomes.into_iter().flatten() {
                all_written &= outcome.await.unwrap();
            }
        }
        Ok(all_written)
    }

    /// If the producer takes the record, this gives the task that waits to hear whether it was written.
    async fn send(
        &self,
        partition: Option<i32>,
        to: Option<(u64, &Transaction)>,
    ) -> Result<Option<tokio::task::JoinHandle<bool>>> {
        let (world, value) = (self.world.clone(), self.world.next_id());
        let (bytes, key) = (value.to_be_bytes().repeat(world.dice.roll(1..16) as usize), [world.dice.roll(0..8) as u8]);
        let record = Record::from_parts(world.dice.one_in(2).then_some(&key[..]), Some(&bytes));
        let record = if let Some(partition) = partition { record.partition(partition) } else { record };
        let sent = match to {
            Some((_, transaction)) => world.call(MAX_BLOCK, "send", transaction.send(INPUT, record)).await,
            None => world.call(MAX_BLOCK, "send", self.producer.send(INPUT, record)).await,
        };
        let used = self.producer.metrics().get(Metric::BufferBytes);
        // Each half of a batch that was split has a header and bookkeeping of its own.
        if used > self.buffer_memory + if world.plan.splits { 4096 } else { 0 } {
            world.complain(format_args!("a producer holds {used} bytes, and may hold {}", self.buffer_memory));
        }
        let Some(Ok(delivery)) = self.survive(sent)? else {
            world.note(Event::NotWritten { value });
            return Ok(None);
        };
        let (producer, idempotent, limit) = (self.process.id, self.kind != Writer::Plain, self.delivery_timeout);
        world.note(Event::Sent { producer, value, idempotent, transaction: to.map(|(id, _)| id) });
        Ok(Some(spawn_local(async move {
            let outcome = world.within(limit, &format!("the delivery of {value}"), delivery).await;
            match &outcome {
                Some(Ok(at)) => {
                    world.note(Event::Written { value, partition: (INPUT.into(), at.partition()), offset: at.offset() })
                }
                Some(Err(error)) => {
                    tracing::info!(value, ?error, doubt = error.may_have_been_written());
                    if !error.may_have_been_written() {
                        world.note(Event::NotWritten { value });
                    }
                }
                None => {}
            }
            outcome.is_some_and(|outcome| outcome.is_ok())
        })))
    }

    /// Commits, aborts or drops the transaction, and says whether it committed.
    async fn end(&self, id: u64, transaction: Transaction) -> Result<bool> {
        let world = self.world;
        if world.stage() != Stage::Storm || !world.dice.one_in(4) {
            world.note(Event::Committing { transaction: id });
            loop {
                match self.step("commit", transaction.commit()).await? {
                    Some(Ok(())) => {
                        world.note(Event::Committed { transaction: id });
                        return Ok(true);
                    }
                    Some(Err(error)) if error.recovery() == Recovery::AbortTransaction => break,
                    Some(Err(error)) if error.recovery() != Recovery::Retry => return Err(error),
                    _ => runtime::sleep(Duration::from_millis(20)).await,
                }
            }
        }
        world.note(Event::Aborted { transaction: id });
        if !world.dice.one_in(4) {
            self.step("abort", transaction.abort()).await?;
        }
        Ok(false)
    }

    /// A call that may have to wait for records and then for a coordinator. `None` if it was dropped.
    async fn step<T>(&self, what: &str, call: impl Future<Output = Result<T>>) -> Result<Option<Result<T>>> {
        self.survive(self.world.call(self.delivery_timeout + API_TIMEOUT, what, call).await)
    }

    /// Only a fatal error ends the process.
    fn survive<T>(&self, outcome: Option<Result<T>>) -> Result<Option<Result<T>>> {
        match outcome {
            Some(Err(error)) if error.recovery() == Recovery::Fatal => Err(excused(self.world, error)),
            Some(Err(error)) => {
                tracing::info!(?error, recovery = ?error.recovery());
                Ok(Some(Err(error)))
            }
            outcome => Ok(outcome),
        }
    }
}

/// Before Kafka 2.5 a transactional producer cannot bump its epoch, so after any doubt only a new one is safe.
fn excused(world: &World, error: Error) -> Error {
    if world.plan.release == Release::V2_1 && error.kind() == ErrorKind::Unsupported {
        error.with_kind(ErrorKind::Timeout)
    } else {
        error
    }
}
