//! Finds the position of each partition that lacks one, and checks it against a new leader's log.
//!
//! The work follows from the partitions' state alone, so a second rebalance or a seek cannot make any get lost.

use std::collections::BTreeMap;

use super::{
    context::{Action, Context, Retry},
    coordinator::Coordinator,
    partitions::{Partition, Partitions, Position, Stage, Start, Tags},
    subscription::Subscription,
};
use crate::{
    consumer::events::ConsumerEvent,
    error::{Error, ErrorKind, Result},
    metrics::Metric,
    network::{EARLIEST, LATEST, PerPartition},
    types::{OffsetAndMetadata, OffsetAndTimestamp, OffsetReset, TopicPartition},
};

type ByLeader<T> = BTreeMap<i32, (Tags, BTreeMap<TopicPartition, T>)>;

pub(super) fn step(
    cx: &mut Context,
    partitions: &mut Partitions,
    coordinator: &mut Coordinator,
    topics: &Subscription,
) {
    let (mut committed, mut times, mut epochs) = (Tags::new(), ByLeader::new(), ByLeader::new());
    for (name, partition) in partitions.iter_mut() {
        let wanted = partition.stage == Stage::Active || partition.position_wanted;
        if !wanted || partition.busy || partition.halted.is_some() || !partition.retry.is_due(cx) {
            continue;
        }
        if partition.start == Start::Committed && cx.options.group_id.is_none() {
            partition.start = Start::Reset { from: None, recreated: false };
        }
        if let Start::Reset { from, recreated } = partition.start {
            apply_reset_policy(cx, name, partition, from, from.is_none() && (recreated || topics.is_new(name)));
        }
        match (partition.start, partition.leader) {
            (Start::Committed, _) if coordinator.node(cx).is_some() => {
                partition.busy = true;
                committed.insert(name.clone(), partition.tag);
            }
            (Start::Time { time, .. }, Some(leader)) => ask(&mut times, leader, name, partition, time),
            (Start::At(Position { epoch: Some(epoch), .. }), Some(leader)) if partition.needs_validation() => {
                ask(&mut epochs, leader, name, partition, epoch);
            }
            (_, None) => cx.needs_metadata = true,
            _ => {}
        }
    }
    if let Some(node) = (!committed.is_empty()).then(|| coordinator.node(cx)).flatten() {
        cx.act(Action::ReadCommitted { node, tags: committed });
    }
    times.into_iter().for_each(|(node, (tags, times))| cx.act(Action::ListOffsets { node, tags, times }));
    epochs.into_iter().for_each(|(node, (tags, epochs))| cx.act(Action::EpochEnds { node, tags, epochs }));
}

fn ask<T>(requests: &mut ByLeader<T>, leader: i32, name: &TopicPartition, partition: &mut Partition, question: T) {
    partition.busy = true;
    let (tags, questions) = requests.entry(leader).or_default();
    tags.insert(name.clone(), partition.tag);
    questions.insert(name.clone(), question);
}

fn apply_reset_policy(
    cx: &mut Context,
    name: &TopicPartition,
    partition: &mut Partition,
    from: Option<i64>,
    new: bool,
) {
    let time = match cx.options.offset_reset {
        _ if new && cx.options.new_partitions_from_start => EARLIEST,
        OffsetReset::Earliest => EARLIEST,
        OffsetReset::Latest => LATEST,
        OffsetReset::ByDuration(age) => (cx.wall_clock_ms - age.as_millis() as i64).max(0),
        OffsetReset::None => {
            let fault = match from {
                Some(offset) => format!("offset {offset} is out of range in {name}"),
                None => format!("{name} has no committed offset"),
            };
            let error = Error::new(ErrorKind::NoOffset, format_args!("{fault}, and auto.offset.reset is none"))
                .advice("The partition is paused until you seek in it");
            return cx.errors.push_back(partition.halt(name, from.into_iter().fold(error, Error::with_offset)));
        }
    };
    partition.start = Start::Time { time, reset_from: Some(from) };
}

pub(super) fn take_committed(
    cx: &mut Context,
    partitions: &mut Partitions,
    tags: Tags,
    reply: Result<PerPartition<Option<OffsetAndMetadata>>>,
) {
    let reply = reply.unwrap_or_else(|error| tags.keys().map(|name| (name.clone(), Err(error.clone()))).collect());
    take(cx, partitions, tags, reply, |cx, _, partition, committed| match committed {
        Some(committed) => {
            partition.jump(Start::At(Position { offset: committed.offset, epoch: committed.leader_epoch }));
            partition.stored_commit = Some((committed.offset, cx.now));
        }
        None => partition.start = Start::Reset { from: None, recreated: false },
    });
}

pub(super) fn take_offsets(
    cx: &mut Context,
    partitions: &mut Partitions,
    tags: Tags,
    reply: PerPartition<Option<OffsetAndTimestamp>>,
) {
    take(cx, partitions, tags, reply, |cx, name, partition, found| {
        let Start::Time { time, reset_from } = partition.start else { return };
        match found {
            Some(found) => {
                partition.jump(Start::At(Position { offset: found.offset, epoch: found.leader_epoch }));
                if let Some(from) = reset_from {
                    cx.meter.add(Metric::OffsetResets, 1);
                    cx.emit(ConsumerEvent::OffsetReset { partition: name.clone(), from, to: found.offset });
                }
            }
            None if time >= 0 => partition.start = Start::Time { time: LATEST, reset_from },
            None => partition.retry.back_off(cx),
        }
    });
}

pub(super) fn take_epoch_ends(
    cx: &mut Context,
    partitions: &mut Partitions,
    tags: Tags,
    reply: PerPartition<Option<(i32, i64)>>,
) {
    take(cx, partitions, tags, reply, |cx, name, partition, end| {
        let Some(Position { offset: from, .. }) = partition.position() else { return };
        // A leader that does not know the epoch proves no loss. If the offset is gone, the fetch will say so.
        if let Some((epoch, to)) = end.filter(|&(_, end)| end < from) {
            partition.jump(Start::At(Position { offset: to, epoch: Some(epoch) }));
            cx.emit(ConsumerEvent::LogTruncated { partition: name.clone(), from, to });
        }
        partition.validated_in = partition.leader_epoch;
    });
}

/// Applies each answer that is still current. A failure is never read as an answer: the question is asked again.
fn take<T>(
    cx: &mut Context,
    partitions: &mut Partitions,
    tags: Tags,
    reply: PerPartition<T>,
    apply: impl Fn(&mut Context, &TopicPartition, &mut Partition, T),
) {
    let mut failures = BTreeMap::new();
    for (name, outcome) in reply {
        let Some(partition) = tags.get(&name).and_then(|&tag| partitions.answered(&name, tag)) else { continue };
        match outcome {
            Ok(answer) => {
                partition.retry = Retry::default();
                apply(cx, &name, partition, answer);
            }
            Err(error) => {
                partition.retry.back_off(cx);
                failures.insert(error.code().map(|code| code.number()), error);
            }
        }
    }
    failures.into_values().for_each(|error| cx.failed(error));
}
