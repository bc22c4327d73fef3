//! Finds the position of each partition that lacks one, and checks it against a new leader's log.
//!
//! The work follows from the partitions' state alone, so a second rebalance or a seek cannot make any get lost.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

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

/// An offset that was copied from another cluster, or from a topic's former life, has an epoch that never comes.
const EPOCH_WAIT: Duration = Duration::from_secs(30);

/// The wait for metadata that has caught up with the position's leader epoch. Afterwards the leader that the metadata
/// names is asked for the offset after all, but is not believed if it says that the offset is out of range.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum EpochWait {
    NotBegun,
    Until(Instant),
    Over,
}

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
        if wanted && partition.is_ahead_of_metadata() {
            wait_for_epoch(cx, partition);
        }
        if !wanted || partition.busy || partition.halted.is_some() || !partition.retry.is_due(cx) {
            continue;
        }
        if partition.start == Start::Committed && cx.options.group_id.is_none() {
            partition.start = Start::Reset {
                from: None,
                recreated: false,
            };
        }
        if let Start::Reset { from, recreated } = partition.start {
            let is_new = from.is_none() && (recreated || topics.is_new(name, partition.topic_id));
            apply_reset_policy(cx, name, partition, from, is_new);
        }
        match (partition.start, partition.leader) {
            (Start::Committed, _) if coordinator.node(cx).is_some() => {
                partition.busy = true;
                committed.insert(name.clone(), partition.tag);
            }
            // The end comes first. Asked for afterwards, it would lie past records that the time did not find yet.
            (
                Start::Time {
                    time: 0..,
                    end: None,
                    ..
                },
                Some(leader),
            ) => {
                ask(&mut times, leader, name, partition, LATEST);
            }
            (Start::Time { time, .. }, Some(leader)) => {
                ask(&mut times, leader, name, partition, time)
            }
            (
                Start::At(Position {
                    epoch: Some(epoch), ..
                }),
                Some(leader),
            ) if partition.needs_validation() => {
                ask(&mut epochs, leader, name, partition, epoch);
            }
            (_, None) => cx.needs_metadata = true,
            _ => {}
        }
    }
    if let Some(node) = (!committed.is_empty())
        .then(|| coordinator.node(cx))
        .flatten()
    {
        cx.act(Action::ReadCommitted {
            node,
            tags: committed,
        });
    }
    times
        .into_iter()
        .for_each(|(node, (tags, times))| cx.act(Action::ListOffsets { node, tags, times }));
    epochs
        .into_iter()
        .for_each(|(node, (tags, epochs))| cx.act(Action::EpochEnds { node, tags, epochs }));
}

fn wait_for_epoch(cx: &mut Context, partition: &mut Partition) {
    cx.needs_metadata = true;
    if partition.epoch_wait == EpochWait::NotBegun {
        partition.epoch_wait = EpochWait::Until(cx.now + EPOCH_WAIT);
    }
    if matches!(partition.epoch_wait, EpochWait::Until(end) if cx.due(end)) {
        partition.epoch_wait = EpochWait::Over;
    }
}

fn ask<T>(
    requests: &mut ByLeader<T>,
    leader: i32,
    name: &TopicPartition,
    partition: &mut Partition,
    question: T,
) {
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
            let error = Error::new(
                ErrorKind::NoOffset,
                format_args!("{fault}, and auto.offset.reset is none"),
            )
            .advice("The partition is paused until you seek in it");
            return cx
                .errors
                .push_back(partition.halt(name, from.into_iter().fold(error, Error::with_offset)));
        }
    };
    partition.start = Start::Time {
        time,
        reset_from: Some(from),
        end: None,
    };
    partition.has_unsaved_start = cx.options.commits_starts;
}

pub(super) fn take_committed(
    cx: &mut Context,
    partitions: &mut Partitions,
    tags: Tags,
    reply: Result<PerPartition<Option<OffsetAndMetadata>>>,
) {
    let reply = reply.unwrap_or_else(|error| {
        tags.keys()
            .map(|name| (name.clone(), Err(error.clone())))
            .collect()
    });
    take(
        cx,
        partitions,
        tags,
        reply,
        |cx, _, partition, committed| match committed {
            Some(committed) => {
                partition.jump(Start::At(Position::from(&committed)));
                partition.stored_commit = Some((Position::from(&committed), cx.now));
            }
            None => {
                partition.start = Start::Reset {
                    from: None,
                    recreated: false,
                }
            }
        },
    );
}

pub(super) fn take_offsets(
    cx: &mut Context,
    partitions: &mut Partitions,
    tags: Tags,
    reply: PerPartition<Option<OffsetAndTimestamp>>,
) {
    cx.needs_metadata |= reply.values().any(Result::is_err);
    take(cx, partitions, tags, reply, |cx, name, partition, found| {
        let Start::Time {
            time,
            reset_from,
            end,
        } = partition.start
        else {
            return;
        };
        let found = found.map(|found| Position {
            offset: found.offset,
            epoch: found.leader_epoch,
        });
        let Some(position) = found.or(end) else {
            return partition.retry.back_off(cx);
        };
        if time >= 0 && end.is_none() {
            partition.start = Start::Time {
                time,
                reset_from,
                end: Some(position),
            };
            return;
        }
        partition.jump(Start::At(position));
        if let Some(from) = reset_from {
            cx.meter.add(Metric::OffsetResets, 1);
            cx.emit(ConsumerEvent::OffsetReset {
                partition: name.clone(),
                from,
                to: position.offset,
            });
        } else if let Some(ledger) = &partition.ledger {
            ledger.seek(position.offset);
        }
    });
}

pub(super) fn take_epoch_ends(
    cx: &mut Context,
    partitions: &mut Partitions,
    tags: Tags,
    reply: PerPartition<Option<(i32, i64)>>,
) {
    cx.needs_metadata |= reply.values().any(Result::is_err);
    take(cx, partitions, tags, reply, |cx, name, partition, end| {
        let Some(Position { offset: from, .. }) = partition.position() else {
            return;
        };
        // A leader that does not know the epoch proves no loss. If the offset is gone, the fetch will say so.
        if let Some((epoch, to)) = end.filter(|&(_, end)| end < from) {
            partition.jump(Start::At(Position {
                offset: to,
                epoch: Some(epoch),
            }));
            cx.emit(ConsumerEvent::LogTruncated {
                partition: name.clone(),
                from,
                to,
            });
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
        let Some(partition) = tags
            .get(&name)
            .and_then(|&tag| partitions.answered(&name, tag))
        else {
            continue;
        };
        match outcome {
            Ok(answer) => {
                partition.retry = Retry::default();
                apply(cx, &name, partition, answer);
            }
            Err(error) => {
                partition.retry.fail(cx, &error);
                failures.insert(error.code().map(|code| code.number()), error);
            }
        }
    }
    failures.into_values().for_each(|error| cx.failed(error));
}
