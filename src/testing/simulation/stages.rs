//! The course of one run, from the prelude to the history.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use support::history::{Event, History, Partition};
use tokio::task::spawn_local;

use super::{
    GROUP, OUTPUT, PRELUDE, RECOVERY, bystanders, commits, compacted,
    consumers::{self, Readers},
    faults,
    plan::Start,
    processors, producers,
    world::{RunStage, World, plain},
};
use crate::{
    runtime::{self, lock},
    types::TopicPartition,
};

const STORM: Duration = Duration::from_secs(8);

pub(super) async fn run(world: &World) -> History {
    faults::spoil_requests(world);
    commits::watch(world);
    let first_partitions = world.input_partitions();
    let mut producers = Vec::from_iter(producers::all(world).map(spawn_local));
    let mut consumers = Vec::from_iter(consumers::all(world).map(spawn_local));
    if world.plan.start == Start::LatestInQuiet {
        runtime::sleep(PRELUDE).await;
    }
    world.enter(RunStage::Storm);
    if world.dice.one_in(5) {
        consumers.push(spawn_local(bystanders::audit(world.clone())));
    }
    if world.dice.one_in(5) {
        producers.push(spawn_local(bystanders::operate(world.clone())));
    }
    let compacted = world
        .dice
        .one_in(3)
        .then(|| spawn_local(compacted::run(world.clone())));
    faults::rage(world, STORM).await;

    world.enter(RunStage::Calm);
    // Requests that were held up are still on their way.
    runtime::sleep(faults::LONGEST_DELAY).await;
    if let Some(compacted) = compacted
        && let Some(ended) = world
            .within(RECOVERY, "reading the compacted topic", compacted)
            .await
    {
        ended.unwrap();
    }
    if let Some(ordeal) = world.plan.ordeal {
        outlast_hindrances(world).await;
        catch_up(world).await;
        ordeal.undergo(world).await;
    }
    world.enter(RunStage::LastWrites);
    let written = world
        .within(RECOVERY, "the last writes", join_all(producers))
        .await;
    catch_up(world).await;
    processors::check_given_up(world).await;
    world.enter(RunStage::Over);
    let closed = world
        .within(RECOVERY, "closing the consumers", join_all(consumers))
        .await;
    [written, closed]
        .into_iter()
        .flatten()
        .flatten()
        .for_each(Result::unwrap);
    history(world, &first_partitions)
}

async fn outlast_hindrances(world: &World) {
    let deadline = world.age() + RECOVERY;
    while world.age() < deadline && lock(&world.hindrances).any(world.age()..world.age(), |_| true)
    {
        runtime::sleep(Duration::from_secs(1)).await;
    }
}

/// Waits until no transaction is open, and the group has committed past the last record of every
/// partition. Readers may be slow, but they may not stand still.
async fn catch_up(world: &World) {
    let (mut last_commits, mut last_progress) = (Vec::new(), runtime::now());
    loop {
        let partitions = world.input_partitions();
        let commits = Vec::from_iter(
            partitions
                .iter()
                .map(|partition| world.cluster.committed(GROUP, partition)),
        );
        let mut is_behind = world.cluster.with(|state| {
            state
                .transactions
                .values()
                .any(|it| it.deadline().is_some())
        });
        for (partition, commit) in partitions.iter().zip(&commits) {
            let Some((last, value)) = world.log(partition).pop_last() else {
                continue;
            };
            // A commit from before a loss of records can be past the end, so the last record must
            // be finished too.
            let is_read = commit.as_ref().is_some_and(|next| next.offset() > last)
                && (world.time_since_loss(partition).is_none() || world.is_finished(last, value));
            is_behind |= !is_read;
            // A group that started at the end has nothing to commit until it has read a record.
            if world.plan.start != Start::Earliest
                && !is_read
                && runtime::now() > last_progress + Duration::from_secs(2)
            {
                world.append(partition, 1);
            }
        }
        if !is_behind {
            return;
        }
        let offsets = Vec::from_iter(
            commits
                .iter()
                .map(|commit| commit.as_ref().map(|next| next.offset())),
        );
        if offsets != last_commits {
            (last_commits, last_progress) = (offsets, runtime::now());
        } else if runtime::now() > last_progress + RECOVERY {
            return world.complain(format_args!(
                "stalled reads: the group stands at {last_commits:?}"
            ));
        }
        runtime::sleep(Duration::from_millis(500)).await;
    }
}

fn history(world: &World, first_partitions: &[TopicPartition]) -> History {
    let events = world.take_events();
    let partitions = [world.input_partitions(), world.partitions(OUTPUT)].concat();
    let mut history = History {
        starts: starts(world, &events, first_partitions),
        events,
        skips_finished: matches!(
            world.plan.readers,
            Readers::Acks | Readers::PartitionStreams
        ),
        hindrances: lock(&world.hindrances).of_groups(),
        logs: partitions
            .iter()
            .map(|partition| (plain(partition), world.log(partition)))
            .collect(),
        ..History::default()
    };
    let inputs = world.plan.inputs().iter().map(|&topic| topic.to_owned());
    if world.plan.readers == Readers::ExactlyOnce {
        history.copies.push((inputs.collect(), OUTPUT.into()));
    } else {
        history
            .drained
            .extend(inputs.map(|topic| (GROUP.into(), topic)));
    }
    history
}

/// Under `latest` a group owes the records from its first commit on. The processor and the
/// exactly-once loop promise more: all from the first record that a handler saw, and all that was
/// written after they had settled.
fn starts(
    world: &World,
    events: &[(Duration, Event)],
    first_partitions: &[TopicPartition],
) -> BTreeMap<Partition, i64> {
    let mut starts = BTreeMap::<Partition, i64>::new();
    if world.plan.start == Start::Earliest {
        return starts;
    }
    let commits_its_start = world.plan.has_handlers();
    for partition in first_partitions.iter().chain(&world.input_partitions()) {
        let is_settled =
            world.plan.start == Start::LatestInQuiet && first_partitions.contains(partition);
        let start = if commits_its_start && is_settled {
            Some(0)
        } else {
            lock(&world.commits).first_stored(partition)
        };
        starts.insert(plain(partition), start.unwrap_or(i64::MAX));
    }
    for (_, event) in events.iter().filter(|_| commits_its_start) {
        if let Event::Started {
            partition, offset, ..
        } = event
        {
            starts
                .entry(partition.clone())
                .and_modify(|start| *start = (*start).min(*offset));
        }
    }
    starts
}
