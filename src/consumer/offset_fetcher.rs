//! Finds the position of each partition that lacks one, from the group's offset, the reset policy
//! or a time. It also checks positions against a new leader's log (KIP-320).
//!
//! The work follows from the partitions' state alone, so no rebalance or seek can make any get
//! lost.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ConsumerEvent,
    action::ConsumerAction,
    context::ConsumerContext,
    coordinator::ConsumerCoordinator,
    partitions::{
        AssignedPartitions, PartitionStage, PartitionState, PartitionTags, StartPoint,
        TimeLookupCause,
    },
};
use crate::{
    error::{Error, ErrorKind, Result},
    fetch::FetchPosition,
    metrics::Metric,
    network::{EARLIEST, LATEST, PerPartition, RetryState},
    types::{OffsetAndMetadata, OffsetAndTimestamp, OffsetReset, TopicPartition},
};

/// One request for each leader, with a question of type `T` about each partition.
struct LeaderQuestions<T>(BTreeMap<i32, (PartitionTags, BTreeMap<TopicPartition, T>)>);

/// Part of a full scan.
pub(super) fn send_lookups(
    cx: &mut ConsumerContext,
    partitions: &mut AssignedPartitions,
    coordinator: &mut ConsumerCoordinator,
) {
    let mut committed = PartitionTags::new();
    let mut times = LeaderQuestions(BTreeMap::new());
    let mut epochs = LeaderQuestions(BTreeMap::new());
    let mut leaders_to_fetch_from = BTreeSet::new();
    for (name, partition) in partitions.edit_all() {
        if partition.stage() != PartitionStage::Active && !partition.position.is_awaited() {
            continue;
        }
        if partition.is_ahead_of_metadata() {
            cx.refresh_metadata();
            partition.position.wait_for_epoch(&mut cx.clock);
        }
        if partition.is_busy()
            || partition.halted_at().is_some()
            || !cx.clock.poll_retry(&partition.retry)
        {
            continue;
        }
        if partition.position.start() == StartPoint::Committed && cx.options.group_id.is_none() {
            partition.position.fall_back_to_reset();
        }
        if let StartPoint::Reset { from, is_recreated } = partition.position.start() {
            let is_new = is_recreated
                || coordinator
                    .subscription()
                    .is_new(name, partition.source.topic_id());
            apply_reset_policy(cx, name, partition, from, is_new && from.is_none());
        }

        if partition.position.get().is_none() && partition.is_flowing() {
            leaders_to_fetch_from.extend(partition.source.leader());
        }

        let start = partition.position.start();
        if start == StartPoint::Committed && coordinator.node(cx).is_some() {
            committed.insert(name.clone(), partition.start_request());
            continue;
        }
        let Some(leader) = partition.source.leader() else {
            cx.refresh_metadata();
            continue;
        };
        if let StartPoint::Time { time, log_end, .. } = start {
            // The log's end is asked for first. Asked for afterwards, it would lie past records
            // that arrived after the time had found nothing.
            let needs_log_end = time >= 0 && log_end.is_none();
            times.ask(
                leader,
                name,
                partition,
                if needs_log_end { LATEST } else { time },
            );
        } else if let Some(epoch) = partition
            .position
            .epoch_to_validate(partition.source.leader_epoch())
        {
            epochs.ask(leader, name, partition, epoch);
        }
    }

    if !committed.is_empty()
        && let Some(node) = coordinator.node(cx)
    {
        cx.act(ConsumerAction::OffsetFetch {
            node,
            tags: committed,
        });
    }
    for (node, (tags, times)) in times.0 {
        cx.act(ConsumerAction::ListOffsets { node, tags, times });
    }
    for (node, (tags, epochs)) in epochs.0 {
        cx.act(ConsumerAction::OffsetForLeaderEpoch { node, tags, epochs });
    }
    // TCP, TLS and a login take several round trips, which can pass during the look-ups.
    for node in leaders_to_fetch_from {
        cx.act(ConsumerAction::Connect { node });
    }
}

impl<T> LeaderQuestions<T> {
    fn ask(
        &mut self,
        leader: i32,
        name: &TopicPartition,
        partition: &mut PartitionState,
        question: T,
    ) {
        let (tags, questions) = self.0.entry(leader).or_default();
        tags.insert(name.clone(), partition.start_request());
        questions.insert(name.clone(), question);
    }
}

/// `auto.offset.reset`. `from` is the offset that was out of range. A partition `is_new` if it came
/// into being after the consumer had subscribed.
fn apply_reset_policy(
    cx: &mut ConsumerContext,
    name: &TopicPartition,
    partition: &mut PartitionState,
    from: Option<i64>,
    is_new: bool,
) {
    let time = match cx.options.offset_reset {
        _ if is_new && cx.options.new_partitions_from_start => EARLIEST,
        _ if cx.options.retry_topics.contains_key(name.topic()) => EARLIEST,
        OffsetReset::Earliest => EARLIEST,
        OffsetReset::Latest => LATEST,
        OffsetReset::ByDuration(age) => (cx.clock.wall_clock_ms() - age.as_millis() as i64).max(0),
        OffsetReset::None => {
            cx.errors.push(partition.halt(name, no_offset(name, from)));
            return;
        }
    };
    partition
        .position
        .reset_to(time, from, cx.options.commits_starts);
}

fn no_offset(name: &TopicPartition, out_of_range: Option<i64>) -> Error {
    let error = |fault: String| {
        Error::new(
            ErrorKind::NoOffset,
            format_args!("{fault}, and auto.offset.reset is none"),
        )
        .advice("The partition is paused until you seek in it")
    };
    match out_of_range {
        Some(offset) => {
            error(format!("offset {offset} is out of range in {name}")).with_offset(offset)
        }
        None => error(format!("{name} has no committed offset")),
    }
}

pub(super) fn handle_offset_fetch(
    cx: &mut ConsumerContext,
    partitions: &mut AssignedPartitions,
    tags: PartitionTags,
    reply: Result<PerPartition<Option<OffsetAndMetadata>>>,
) {
    let reply = reply.unwrap_or_else(|error| {
        tags.keys()
            .map(|name| (name.clone(), Err(error.clone())))
            .collect()
    });
    apply_answers(
        cx,
        partitions,
        tags,
        reply,
        |cx, name, partition, committed| match committed {
            Some(committed) => partition.start_at_committed(cx, name, &committed),
            None => partition.position.fall_back_to_reset(),
        },
    );
}

pub(super) fn handle_list_offsets(
    cx: &mut ConsumerContext,
    partitions: &mut AssignedPartitions,
    tags: PartitionTags,
    reply: PerPartition<Option<OffsetAndTimestamp>>,
) {
    if reply.values().any(Result::is_err) {
        cx.refresh_metadata();
    }
    apply_answers(cx, partitions, tags, reply, apply_listed_offset);
}

fn apply_listed_offset(
    cx: &mut ConsumerContext,
    name: &TopicPartition,
    partition: &mut PartitionState,
    found: Option<OffsetAndTimestamp>,
) {
    let StartPoint::Time {
        time,
        cause,
        log_end,
    } = partition.position.start()
    else {
        return;
    };
    let found = found.map(|found| FetchPosition {
        offset: found.offset,
        epoch: found.leader_epoch,
    });
    let Some(position) = found.or(log_end) else {
        cx.clock.back_off(&mut partition.retry);
        return;
    };
    if time >= 0 && log_end.is_none() {
        partition.position.set_log_end(position);
        return;
    }
    partition.jump(StartPoint::At(position));
    // What is gone from the log's front is a gap too. The next fetch says where the log ends.
    if time == EARLIEST && position.offset > 0 {
        partition.end.note_gaps(i64::MAX);
    }
    if let TimeLookupCause::Reset { from } = cause {
        cx.meter.add(Metric::OffsetResets, 1);
        cx.emit(ConsumerEvent::OffsetReset {
            partition: name.clone(),
            from,
            to: position.offset,
        });
    } else if let Some(ledger) = partition.progress.ledger() {
        ledger.seek(position.offset);
    }
}

pub(super) fn handle_offset_for_leader_epoch(
    cx: &mut ConsumerContext,
    partitions: &mut AssignedPartitions,
    tags: PartitionTags,
    reply: PerPartition<Option<(i32, i64)>>,
) {
    if reply.values().any(Result::is_err) {
        cx.refresh_metadata();
    }
    apply_answers(cx, partitions, tags, reply, apply_epoch_end);
}

/// A position past the end of its epoch means that the log was truncated. A leader that does not
/// know the epoch proves no loss: if the offset is gone, the fetch will say so.
fn apply_epoch_end(
    cx: &mut ConsumerContext,
    name: &TopicPartition,
    partition: &mut PartitionState,
    epoch_end: Option<(i32, i64)>,
) {
    let Some(position) = partition.position.get() else {
        return;
    };
    if let Some((epoch, end_offset)) = epoch_end
        && end_offset < position.offset
    {
        partition.jump(StartPoint::At(FetchPosition {
            offset: end_offset,
            epoch: Some(epoch),
        }));
        cx.emit(ConsumerEvent::LogTruncated {
            partition: name.clone(),
            from: position.offset,
            to: end_offset,
        });
    }
    partition
        .position
        .note_validated(partition.source.leader_epoch());
}

/// Applies each answer that is still current. A failure is never read as an answer: the question is
/// asked again.
fn apply_answers<T>(
    cx: &mut ConsumerContext,
    partitions: &mut AssignedPartitions,
    tags: PartitionTags,
    reply: PerPartition<T>,
    apply: impl Fn(&mut ConsumerContext, &TopicPartition, &mut PartitionState, T),
) {
    let mut failures_by_code = BTreeMap::new();
    for (name, result) in reply {
        let (Some(&tag), Some(partition)) = (tags.get(&name), partitions.edit(&name)) else {
            continue;
        };
        if !partition.finish_request(tag) {
            continue;
        }
        match result {
            Ok(answer) => {
                partition.retry = RetryState::default();
                apply(cx, &name, partition, answer);
            }
            Err(error) => {
                cx.clock.back_off_after(&mut partition.retry, &error);
                failures_by_code.insert(error.code().map(|code| code.number()), error);
            }
        }
    }
    for error in failures_by_code.into_values() {
        cx.handle_failure(error);
    }
}
