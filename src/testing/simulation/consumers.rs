//! Applications that read: poll loops of each style, the processor, and the exactly-once loop.

use std::time::Duration;

use support::history::Event;

use super::{
    GROUP, INPUT, OUTPUT,
    dice::Dice,
    faults::Fault,
    world::{API_TIMEOUT, Process, SESSION_TIMEOUT, Stage, World, plain, value_of},
};
use crate::{
    BoxError, Config, Consumer, ErrorKind, ExactlyOnce, Order, Output, OwnedRecord, Processor, Rebalance,
    RebalanceListener, Record, Records, Result, TopicPartition, runtime, testing::Release,
};

const MAX_POLL_INTERVAL: Duration = Duration::from_secs(4);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

/// What the members of the group are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Readers {
    AutoCommit,
    CommitSync,
    CommitAsync,
    Processor,
    ExactlyOnce,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Protocol {
    Classic(&'static str),
    Consumer(&'static str),
}

impl Readers {
    pub fn choose(dice: &Dice, release: Release) -> Self {
        let all = [Self::AutoCommit, Self::CommitSync, Self::CommitAsync, Self::Processor, Self::ExactlyOnce];
        dice.pick(&all[..if release == Release::V2_1 { 4 } else { 5 }])
    }
}

impl Protocol {
    pub fn choose(dice: &Dice, release: Release) -> Self {
        match dice.one_in(2) {
            true if release == Release::V4_4 => Self::Consumer(dice.pick(&["uniform", "range"])),
            _ if dice.one_in(2) => Self::Classic("cooperative-sticky"),
            _ => Self::Classic(dice.pick(&["range", "roundrobin", "sticky"])),
        }
    }
}

pub(super) fn all(world: &World) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
    (0..world.dice.roll(1..4)).map(|index| {
        let (world, name) = (world.clone(), format!("member-{index}"));
        async move {
            let life = async |process: &Process| {
                let config = settings(&world, process, &name);
                match world.plan.readers {
                    Readers::Processor => process_records(&world, process, &config).await,
                    Readers::ExactlyOnce => copy_records(&world, process, &config, &name).await,
                    _ => poll_records(&world, process, &config).await,
                }
            };
            world.supervise(&name, Stage::Over, life).await;
        }
    })
}

/// Whether no transaction is open, and the group has committed past the last record of every partition.
pub(super) fn have_caught_up(world: &World) -> bool {
    let cluster = &world.cluster;
    let is_read = |partition: &TopicPartition| {
        let last = cluster.committed_records(partition).last().map(|record| record.offset);
        last.is_none() || cluster.committed(GROUP, partition).map(|next| next.offset) > last
    };
    cluster.with(|state| state.transactions.values().all(|transaction| transaction.deadline().is_none()))
        && world.partitions(INPUT).iter().all(is_read)
}

fn settings(world: &World, process: &Process, name: &str) -> Config {
    let dice = &world.dice;
    let config = (process.config.clone().set("auto.offset.reset", "earliest"))
        .set("isolation.level", "read_committed")
        .set("group.instance.id", if world.plan.static_members { name } else { "" })
        .set("client.rack", dice.pick(&["", "east"]))
        .set("max.poll.interval.ms", MAX_POLL_INTERVAL.as_millis())
        .set("auto.commit.interval.ms", dice.pick(&[100, 1500]))
        .set("max.poll.records", dice.pick(&[1, 3, 500]))
        .set("max.partition.fetch.bytes", dice.pick(&[100, 700, 1 << 20]))
        .set("fetch.buffer.bytes", dice.pick(&[2000, 1 << 20]));
    match world.plan.protocol {
        Protocol::Consumer(assignor) => config.set("group.protocol", "consumer").set("group.remote.assignor", assignor),
        Protocol::Classic(assignor) => (config.set("partition.assignment.strategy", assignor))
            .set("session.timeout.ms", SESSION_TIMEOUT.as_millis())
            .set("heartbeat.interval.ms", SESSION_TIMEOUT.as_millis() / 6),
    }
}

async fn work(world: &World) {
    let is_slow = world.strikes(Fault::SlowHandlers, 25);
    let time =
        if is_slow { world.dice.millis(0..2 * MAX_POLL_INTERVAL.as_millis() as u64) } else { world.dice.millis(0..8) };
    runtime::sleep(time).await;
}

fn note_finished(world: &World, value: Option<&[u8]>) {
    world.note(Event::Finished { group: GROUP.into(), value: value_of(value) });
}

async fn poll_records(world: &World, process: &Process, config: &Config) -> Result<()> {
    let (dice, style, id) = (&world.dice, world.plan.readers, process.id);
    let listener = Witness { world: world.clone(), consumer: id };
    let builder = Consumer::builder(config).group(GROUP).auto_commit(style == Readers::AutoCommit).listener(listener);
    let mut consumer = if dice.one_in(2) { builder.connect().await? } else { builder.build()? };
    if dice.one_in(4) {
        consumer.subscribe_pattern("i.")?
    } else {
        consumer.subscribe([INPUT])?
    };

    while !process.must_stop(Stage::Over) {
        let wait = dice.millis(0..600);
        let Some(records) = world.call(wait, "poll", consumer.poll(wait)).await else { continue };
        let records = match records {
            // The listener's commit.
            Err(error)
                if matches!(error.kind(), ErrorKind::NotAssigned | ErrorKind::Timeout) && !world.is_orderly() =>
            {
                continue;
            }
            records => records?,
        };
        for record in &records {
            let (partition, offset) = (plain(record.topic_partition()), record.offset());
            world.note(Event::Polled { consumer: id, partition, offset, value: value_of(record.value()) });
        }
        if let Some(first) = records.iter().next().filter(|_| world.strikes(Fault::Seeks, 5)) {
            let offset = first.offset() - dice.roll(0..first.offset() as u64 + 1).min(5) as i64;
            if consumer.seek(first.topic_partition(), offset).is_ok() {
                world.note(Event::Sought { consumer: id, partition: plain(first.topic_partition()), to: Some(offset) });
            }
        }
        if !records.is_empty() {
            work(world).await;
        }
        records.iter().for_each(|record| note_finished(world, record.value()));
        let held = consumer.assignment();
        _ = if world.strikes(Fault::Pauses, 4) { consumer.pause(held.first()) } else { consumer.resume(&held) };
        match style {
            Readers::CommitSync => _ = world.call(API_TIMEOUT, "commit", consumer.commit_sync()).await,
            Readers::CommitAsync => drop(consumer.commit_async()),
            _ => {}
        }
    }
    // Auto-commit leaves the last poll's records out.
    drop(consumer.commit_async());
    let closed = world.within(CLOSE_TIMEOUT, "closing a consumer", consumer.close_within(CLOSE_TIMEOUT)).await;
    closed.unwrap_or(Ok(()))
}

/// Notes who owns what, and commits before it lets go.
struct Witness {
    world: World,
    consumer: u64,
}

impl Witness {
    fn note_released(&self, partitions: &[TopicPartition]) {
        for partition in partitions.iter().map(plain) {
            self.world.note(Event::Released { group: GROUP.into(), consumer: self.consumer, partition });
        }
    }
}

impl RebalanceListener for Witness {
    async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        for partition in rebalance.partitions().iter().map(plain) {
            self.world.note(Event::Assigned { group: GROUP.into(), consumer: self.consumer, partition });
        }
        runtime::sleep(self.world.dice.millis(0..20)).await;
        Ok(())
    }

    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        runtime::sleep(self.world.dice.millis(0..100)).await;
        if self.world.plan.readers != Readers::AutoCommit
            && let Err(error) = rebalance.commit_sync().await
            && self.world.is_orderly()
        {
            self.world.complain(format_args!("the commit on revoke failed: {error}"));
        }
        self.note_released(rebalance.partitions());
        Ok(())
    }

    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.note_released(partitions);
        Ok(())
    }
}

async fn process_records(world: &World, process: &Process, config: &Config) -> Result<()> {
    let dice = &world.dice;
    let processor = Processor::new(config, GROUP, [INPUT])
        .concurrency(dice.pick(&[1, 4, 50]))
        .order(dice.pick(&[Order::Partition, Order::Key, Order::Unordered]))
        .max_unfinished_records(dice.pick(&[2, 20, 1000]))
        .drain_timeout(MAX_POLL_INTERVAL)
        .retries(u32::MAX)
        .retry_backoff(Duration::from_millis(1), Duration::from_millis(20));
    let shared = world.clone();
    let handle = move |records: Vec<OwnedRecord>| {
        let world = shared.clone();
        async move {
            work(&world).await;
            if world.strikes(Fault::FailingHandlers, 6) {
                return Err("the database is down".into());
            }
            records.iter().for_each(|record| note_finished(&world, record.value()));
            Ok(())
        }
    };
    match dice.one_in(3) {
        true => processor.run_batches(dice.pick(&[2, 10]), dice.millis(0..200), handle, process.stop_signal()).await,
        false => processor.run(move |record| handle(vec![record]), process.stop_signal()).await,
    }
}

async fn copy_records(world: &World, process: &Process, config: &Config, name: &str) -> Result<()> {
    let copy = async |records: &Records, output: &Output| {
        for record in records {
            output.send(OUTPUT, Record::from_parts(record.key(), record.value())).await?;
        }
        work(world).await;
        if world.strikes(Fault::FailingHandlers, 4) { Err("the lookup failed".into()) } else { Ok(()) }
    };
    let config = (config.clone().set("transaction.timeout.ms", world.transaction_timeout().as_millis()))
        .set("delivery.timeout.ms", 5000)
        .set("max.block.ms", 3000);
    ExactlyOnce::new(&config, GROUP, [INPUT])
        .transactional_id(name)
        .retries(1000)
        .run(copy, process.stop_signal())
        .await
}
