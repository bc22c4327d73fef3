//! Troubles that last. After the storm one thing stays broken, and all that does not depend on it
//! must go on.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    GROUP, INPUT, SICK,
    consumers::{self, Protocol, Readers},
    dice::Dice,
    hindrances::Reach,
    plan::{Plan, Start},
    process::{Process, supervise},
    producers,
    world::{RunStage, World},
};
use crate::{
    Consumer, MemberState, TopicPartition, runtime,
    testing::{Release, broker::stale::Staleness},
};

/// By then whatever is stuck has said so.
const MINUTE: Duration = Duration::from_secs(60);
/// How long a healthy partition may go without a write or a commit. It covers the restart of a
/// process.
const STALL: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ordeal {
    /// One of the group's two topics is deleted for good, and sends to it go on.
    DeletedTopic,
    /// One of them is recreated and then changes hands, among members that seldom refresh their
    /// metadata.
    RecreatedTopic,
    /// One of them has no leaders.
    LeaderlessTopic,
    /// One of them is on a broker that takes connections and never answers.
    SilentBroker,
    /// Clients reach a broker that the controller and its followers do not.
    CutOffBroker,
    /// One broker's metadata stands still, and another dies.
    StaleBroker,
    /// A member with a far longer `max.poll.interval.ms` than the others stays away from `poll` in
    /// a rebalance.
    AbsentMember,
    /// Nothing is sent for so long that connections, metadata, producer ids and transactional ids
    /// expire.
    QuietSpell,
}

impl Ordeal {
    pub fn choose(dice: &Dice, plan: &Plan) -> Option<Self> {
        use Ordeal::*;

        let of_topics = [DeletedTopic, RecreatedTopic, LeaderlessTopic, SilentBroker];
        let ordeal = dice.pick(
            &[
                of_topics,
                [CutOffBroker, StaleBroker, AbsentMember, QuietSpell],
            ]
            .concat(),
        );
        // Only leader epochs tell a stale broker from a current one, and Kafka 2.1's cannot be
        // trusted.
        let has_epochs = plan.release > Release::V2_1;
        let is_possible = match ordeal {
            RecreatedTopic => {
                plan.release == Release::V4_4 && plan.start == Start::Earliest && !plan.patterns
            }
            SilentBroker => plan.nodes > 1,
            CutOffBroker => plan.nodes > 1 && has_epochs,
            StaleBroker => plan.nodes > 2 && has_epochs,
            AbsentMember => matches!(plan.protocol, Protocol::Classic(_)),
            DeletedTopic | LeaderlessTopic | QuietSpell => true,
        };
        (is_possible && dice.one_in(3)).then_some(ordeal)
    }

    pub fn strikes_one_topic(self) -> bool {
        matches!(
            self,
            Self::DeletedTopic | Self::RecreatedTopic | Self::LeaderlessTopic | Self::SilentBroker
        )
    }

    /// Breaks the thing, watches the clients, and mends it.
    pub async fn undergo(self, world: &World) {
        let (cluster, node) = (
            &world.cluster,
            world.dice.roll(1..world.plan.nodes + 1) as i32,
        );
        let next_node = node % world.plan.nodes as i32 + 1;
        let sick = world.partitions(SICK);
        if self.strikes_one_topic() {
            // Some of these are being fetched, worked on or committed when it strikes.
            sick.iter().for_each(|partition| world.append(partition, 3));
            runtime::sleep(world.dice.millis(0..world.dice.pick(&[30, 600]))).await;
        }
        tracing::info!(ordeal = ?self, node);
        world.enter(RunStage::Ordeal);
        match self {
            Self::DeletedTopic => {
                world.delete_topic(SICK);
                watch_sick_topic(world).await;
            }
            Self::RecreatedTopic => {
                // Members that hold none of it have no fetch to fail, and so learn nothing.
                world.delete_topic(SICK);
                // A transaction's offsets go by the topic's name, so the broker would take one that
                // is on its way for the new topic's.
                if world.plan.readers == Readers::ExactlyOnce {
                    runtime::sleep(Duration::from_secs(3)).await;
                }
                cluster.create_topic(SICK, 1).unwrap();
                world.append(&TopicPartition::new(SICK, 0), 3);
                restart_members_in_turn(world).await;
            }
            Self::LeaderlessTopic => {
                sick.iter()
                    .for_each(|partition| cluster.set_leader(partition, None));
                watch_sick_topic(world).await;
                sick.iter()
                    .for_each(|partition| cluster.set_leader(partition, Some(node)));
            }
            Self::SilentBroker => {
                evacuate(world, node, next_node);
                sick.iter()
                    .for_each(|partition| cluster.set_leader(partition, Some(node)));
                cluster.delay_replies(node, 60 * MINUTE).unwrap();
                // Clients lose the requests that they send there before they notice.
                world.hinder(None, Reach::Group, Duration::ZERO);
                watch_sick_topic(world).await;
                cluster.delay_replies(node, Duration::ZERO).unwrap();
                cluster.disconnect(node);
            }
            Self::CutOffBroker => {
                // A leader sends readers only to replicas that are in sync.
                world
                    .partitions(INPUT)
                    .iter()
                    .for_each(|partition| cluster.prefer_replica(partition, None));
                cluster.make_stale(node, Staleness::CutOff);
                watch_progress(world, 2 * STALL).await;
                // A newcomer that asks this broker finds commits past the ends of its logs.
                restart_members_in_turn(world).await;
                cluster.end_staleness();
            }
            Self::StaleBroker => {
                cluster.make_stale(node, Staleness::Metadata);
                evacuate(world, next_node, next_node % 3 + 1);
                cluster.stop_broker(next_node).unwrap();
                watch_progress(world, 2 * STALL).await;
                cluster.end_staleness();
                cluster.start_broker(next_node).unwrap();
            }
            Self::AbsentMember => hold_up_a_rebalance(world).await,
            Self::QuietSpell => keep_quiet(world).await,
        }
    }
}

/// Moves the healthy topics' leaders and every coordinator from one broker to another.
fn evacuate(world: &World, from: i32, to: i32) {
    let cluster = &world.cluster;
    for partition in [world.partitions(INPUT), world.output_partitions()].concat() {
        cluster.prefer_replica(&partition, None);
        if cluster.leader(&partition) == Some(from) {
            cluster.set_leader(&partition, Some(to));
        }
    }
    for key in client_names(world)
        .iter()
        .map(String::as_str)
        .chain([GROUP])
    {
        if cluster.coordinator(key) == from {
            cluster.move_coordinator(key, to);
        }
    }
}

fn client_names(world: &World) -> Vec<String> {
    let writers = (0..world.plan.writers.len()).map(producers::name);
    (0..world.plan.members)
        .map(consumers::name)
        .chain(writers)
        .collect()
}

fn restart_a_client(world: &World) {
    restart(world, &world.dice.pick(&client_names(world)));
}

async fn restart_members_in_turn(world: &World) {
    for name in (0..world.plan.members).map(consumers::name) {
        runtime::sleep(Duration::from_secs(2)).await;
        restart(world, &name);
        runtime::sleep(Duration::from_secs(3)).await;
    }
}

fn restart(world: &World, name: &str) {
    world.client(name, |notes| {
        // `STALL` covers one restart, so its clock starts again at a second.
        if notes.restarted_process != 0 {
            notes.last_full_write = Some(runtime::now());
        }
        notes.restarted_process = notes.process;
    });
}

async fn watch_sick_topic(world: &World) {
    let start = runtime::now();
    watch_progress(world, 2 * STALL).await;
    // A pattern just ceases to match a deleted topic.
    if world.plan.patterns && world.plan.ordeal == Some(Ordeal::DeletedTopic) {
        return;
    }
    // Only a process that lives for the whole minute owes a warning.
    let is_told = || {
        world
            .warnings
            .since(start)
            .iter()
            .any(|it| it.starts_with("ottla::consumer") && it.contains(SICK))
    };
    let deadline = runtime::now() + MINUTE;
    while !is_told() {
        if runtime::now() > deadline {
            return world.complain(format_args!("silent stall: no member has warned of {SICK}"));
        }
        runtime::sleep(Duration::from_secs(1)).await;
    }
}

/// Demands that each writer keeps writing, and that the group keeps committing each healthy
/// partition.
async fn watch_progress(world: &World, length: Duration) {
    let start = runtime::now();
    let mut commits = BTreeMap::<TopicPartition, (Option<i64>, Instant)>::new();
    while runtime::now() < start + length {
        runtime::sleep(Duration::from_secs(1)).await;
        let now = runtime::now();
        if now < start + STALL && world.dice.one_in(5) {
            restart_a_client(world);
        }
        for name in (0..world.plan.writers.len()).map(producers::name) {
            let last = world
                .client(&name, |notes| notes.last_full_write)
                .unwrap_or(start)
                .max(start);
            if now - last > STALL {
                return world.complain(format_args!(
                    "stalled writes: {name} has not written for {STALL:?}"
                ));
            }
        }
        for partition in world.partitions(INPUT) {
            world.append(&partition, 1);
            let committed = world
                .cluster
                .committed(GROUP, &partition)
                .map(|next| next.offset());
            let (known, since) = commits.entry(partition.clone()).or_insert((committed, now));
            if *known != committed {
                (*known, *since) = (committed, now);
            } else if now - *since > STALL {
                return world.complain(format_args!(
                    "stalled reads: {partition} has had no commit for {STALL:?}"
                ));
            }
        }
    }
}

/// The broker holds every join for the longest rebalance timeout in the group. The others must keep
/// what they have.
async fn hold_up_a_rebalance(world: &World) {
    // A processor's rebalance timeout is 30 s longer than its drain.
    let absence = Duration::from_secs(if world.plan.readers == Readers::Processor {
        45
    } else {
        18
    });
    world.cluster.create_topic("spare", 1).unwrap();
    let join = async |process: &Process| {
        let mut config = consumers::settings(world, process).set("group.instance.id", "");
        // With an eager assignor on offer it joins again only from `poll`, even in a cooperative
        // group, as Java's classic members do.
        if let Protocol::Classic(assignor) = world.plan.protocol {
            config = config.set("partition.assignment.strategy", format!("{assignor},range"));
        }
        let mut consumer = Consumer::builder(&config)
            .group(GROUP)
            .max_poll_interval(5 * MINUTE)
            .build()?;
        consumer.subscribe(["spare"])?;
        while consumer.handle().member_state() != MemberState::Joined {
            consumer.poll(Duration::from_millis(200)).await?;
        }
        crate::Result::Ok(consumer)
    };
    let newcomer = async |process: &Process| join(process).await?.close().await;
    let absentee = async |process: &Process| {
        let mut consumer = join(process).await?;
        let stay_away = async {
            runtime::sleep(Duration::from_secs(2)).await;
            if world.dice.one_in(2) {
                restart_a_client(world);
            }
            runtime::sleep(absence).await;
            consumer.poll(Duration::ZERO).await?;
            consumer.close().await
        };
        tokio::join!(
            stay_away,
            supervise(world, "newcomer", RunStage::Ordeal, newcomer)
        )
        .0
    };
    world
        .within(
            3 * MINUTE,
            "a held rebalance",
            supervise(world, "absentee", RunStage::Ordeal, absentee),
        )
        .await;
}

async fn keep_quiet(world: &World) {
    // Past the defaults of `metadata.max.idle.ms` and `connections.max.idle.ms`, or past the short
    // ones of the run.
    let length = if world.dice.one_in(10) {
        6 * MINUTE
    } else {
        MINUTE / 2
    };
    runtime::sleep(length / 2).await;
    let start = runtime::now();
    world.cluster.with(|state| {
        state
            .transactions
            .retain(|_, transaction| transaction.deadline().is_some())
    });
    for partition in [world.partitions(INPUT), world.output_partitions()].concat() {
        world.cluster.forget_producers(&partition);
    }
    runtime::sleep(length / 2).await;
    if let Some(warning) = world.warnings.since(start).first() {
        world.complain(format_args!(
            "needless warning: an idle client logged {warning}"
        ));
    }
}
