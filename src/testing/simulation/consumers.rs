//! The members of the group: what they are, and their settings.

use std::time::Duration;

use support::history::Event;

use super::{
    dice::Dice,
    faults::Fault,
    hindrances::{ClientId, Reach},
    partition_streams,
    plan::Start,
    poll_loops,
    process::{Process, supervise},
    processors::{copy_records, process_records},
    world::{RunStage, SESSION_TIMEOUT, World, plain},
};
use crate::{
    Config, ConsumerEvent,
    runtime::{self, lock},
    testing::Release,
};

/// The shortest that a member has.
pub(super) const MAX_POLL_INTERVAL: Duration = Duration::from_secs(4);

/// What the members of the group are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Readers {
    AutoCommit,
    /// Auto-commit, and one record at a time.
    Recv,
    CommitSync,
    CommitAsync,
    CommitOffsets,
    Acks,
    PartitionStreams,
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
        use Readers::*;

        let all = [
            AutoCommit,
            Recv,
            CommitSync,
            CommitAsync,
            CommitOffsets,
            Acks,
            PartitionStreams,
            Processor,
            Processor,
        ];
        if release > Release::V2_1 && dice.one_in(5) {
            ExactlyOnce
        } else {
            dice.pick(&all)
        }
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

pub(super) fn name(index: u64) -> String {
    format!("member-{index}")
}

pub(super) fn all(world: &World) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
    (0..world.plan.members).map(|index| {
        let world = world.clone();
        async move {
            let life = async |process: &Process| {
                let config = settings(&world, process);
                if world.plan.static_members {
                    lock(&world.hindrances).add_static_member(&process.client);
                }
                match world.plan.readers {
                    Readers::Processor => process_records(&world, process, &config).await,
                    Readers::ExactlyOnce => copy_records(&world, process, &config).await,
                    Readers::PartitionStreams => {
                        partition_streams::run(&world, process, &config).await
                    }
                    _ => poll_loops::run(&world, process, &config).await,
                }
            };
            supervise(&world, &name(index), RunStage::Over, life).await;
        }
    })
}

pub(super) fn settings(world: &World, process: &Process) -> Config {
    let (dice, plan) = (&world.dice, &world.plan);
    let config = (process
        .config
        .clone()
        .set("isolation.level", "read_committed"))
    .set(
        "group.instance.id",
        if plan.static_members {
            &process.client.name
        } else {
            ""
        },
    )
    .set("client.rack", dice.pick(&["", "east"]))
    .set(
        "max.poll.interval.ms",
        (MAX_POLL_INTERVAL * dice.pick(&[1, 1, 2])).as_millis(),
    )
    .set("auto.commit.interval.ms", dice.pick(&[100, 1500]))
    .set("max.poll.records", dice.pick(&[1, 3, 500]))
    .set("max.partition.fetch.bytes", dice.pick(&[100, 700, 1 << 20]))
    .set("fetch.buffer.bytes", dice.pick(&[2000, 1 << 20]));
    let config = if plan.start == Start::Earliest {
        config.set("auto.offset.reset", "earliest")
    } else {
        config
    };
    let config = if plan.needs_routine_refreshes() {
        config
    } else {
        config.set("metadata.max.age.ms", 300_000)
    };
    match plan.protocol {
        Protocol::Consumer(assignor) => config
            .set("group.protocol", "consumer")
            .set("group.remote.assignor", assignor),
        Protocol::Classic(assignor) => (config.set("partition.assignment.strategy", assignor))
            .set(
                "session.timeout.ms",
                SESSION_TIMEOUT.as_millis() + dice.pick(&[0, 0, 1000]),
            )
            .set("heartbeat.interval.ms", SESSION_TIMEOUT.as_millis() / 6),
    }
}

/// The application's work on some records.
pub(super) async fn work(world: &World, client: &ClientId) {
    let mut time = world.dice.millis(0..8);
    if world.strikes(Fault::SlowHandlers, 25) {
        time = world
            .dice
            .millis(0..2 * MAX_POLL_INTERVAL.as_millis() as u64);
        world.hinder(Some(client), Reach::Group, time);
    }
    runtime::sleep(time).await;
}

/// Notes what a consumer admits to. The checker decides whether it had a cause.
pub(super) fn note_event(world: &World, consumer: u64, event: ConsumerEvent) {
    let forfeited = match event {
        ConsumerEvent::PartitionsLost { partitions, .. } => partitions,
        ConsumerEvent::DrainTimedOut { partition, .. } => vec![partition],
        ConsumerEvent::CommitFailed { .. } => return world.note(Event::CommitFailed { consumer }),
        _ => return,
    };
    for partition in forfeited {
        world.note(Event::Forfeited {
            consumer,
            partition: plain(&partition),
        });
    }
}
