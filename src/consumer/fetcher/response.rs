//! What a fetch reply means for each partition in it.

use std::{mem, sync::Arc};

use super::{is_fetchable, session::FetchSession};
use crate::{
    consumer::{
        action::ConsumerAction,
        context::ConsumerContext,
        partitions::{AssignedPartitions, PartitionState, StartPoint},
    },
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    fetch::{FetchBudget, ReplyLease},
    metrics::Metric,
    network::RetryState,
    protocol::messages::{FetchResponse, fetch_response::PartitionData},
    types::{IsolationLevel, TopicPartition},
};

/// Returns the indexes, in the session, of the partitions that gave data.
pub(super) fn handle_reply(
    cx: &mut ConsumerContext,
    partitions: &mut AssignedPartitions,
    session: &mut FetchSession,
    budget: &mut FetchBudget,
    node: i32,
    reply: FetchResponse,
) -> Result<Vec<usize>> {
    reply
        .error_code
        .check(format_args!("cannot fetch from broker {node}"))?;
    // A broker throttles a fetch by answering at once with nothing (KIP-219).
    let is_throttled = reply.responses.is_empty() && reply.throttle_time_ms > 0;
    let asked = session.partitions();
    let lease = ReplyLease::default();
    let mut reply_bytes = 0;
    let mut is_answered = vec![false; asked.len()];
    let mut served = Vec::new();
    let mut passed_over = None;
    let mut hints = Vec::new();
    for topic in reply.responses {
        let topic_name: Arc<str> = match session.topic_name(topic.topic_id) {
            Some(name) if topic.topic.is_empty() => name.clone(),
            _ => topic.topic.into(),
        };
        let bytes_before = reply_bytes;
        let mut errors = 0;
        for data in topic.partitions {
            let name = TopicPartition::new(topic_name.clone(), data.partition_index);
            let bytes = data.records.as_ref().map_or(0, |records| records.len());
            reply_bytes += bytes;
            errors += usize::from(data.error_code != ErrorCode::NONE);
            let Ok(index) = asked.binary_search_by(|(other, _)| other.cmp(&name)) else {
                continue;
            };
            let is_repeat = mem::replace(&mut is_answered[index], true);
            let Some(partition) = partitions.get_mut(&name) else {
                continue;
            };
            if is_repeat || partition.tag() != asked[index].1.tag {
                continue;
            }
            let leader = &data.current_leader;
            if leader.leader_id >= 0 {
                hints.push((name.clone(), leader.leader_id, leader.leader_epoch));
            }
            let stays_on_node =
                data.error_code == ErrorCode::NONE && data.preferred_read_replica < 0;
            handle_partition(cx, &name, partition, node, data, &lease);
            let is_passed_over = stays_on_node && bytes == 0 && partition.has_more_in_log();
            let stays_in_fetch = stays_on_node
                && is_fetchable(partition)
                && partition.wants_fetch()
                && cx.clock.poll_retry(&partition.retry);
            if cx.options.watches_ends {
                let poll_loop = partition.progress.poll_loop().clone();
                if partitions.check_end(&name) {
                    cx.wake(&poll_loop);
                }
            }
            if !stays_in_fetch {
                partitions.mark_dirty();
            }
            if is_passed_over {
                passed_over.get_or_insert(index);
            }
            if bytes > 0 {
                served.push(index);
                partitions.mark_ready(name);
            }
        }
        let amounts = [
            (Metric::FetchedBytes, reply_bytes - bytes_before),
            (Metric::FetchErrors, errors),
        ];
        cx.meter.add_for_topic(&topic_name, &amounts);
    }
    budget.add_reply(node, &lease, reply_bytes);
    if !hints.is_empty() {
        cx.act(ConsumerAction::ApplyLeaderHints {
            endpoints: reply.node_endpoints,
            hints,
        });
    }
    if let Some(index) = passed_over {
        session.note_passed_over(index);
    } else if let Some(&index) = served.last() {
        session.note_served_last(index);
    }

    match is_answered.iter().position(|is_answered| !is_answered) {
        Some(_) if session.is_full() && is_throttled => {}
        Some(index) if session.is_full() => {
            let name = &session.partitions()[index].0;
            let fault =
                format_args!("the reply of broker {node} to a full fetch leaves {name} out");
            return Err(Error::new(ErrorKind::Protocol, fault)
                .with_broker(node)
                .with_partition(name));
        }
        _ => session.handle_reply(reply.session_id),
    }
    Ok(served)
}

fn handle_partition(
    cx: &mut ConsumerContext,
    name: &TopicPartition,
    partition: &mut PartitionState,
    node: i32,
    data: PartitionData,
    lease: &ReplyLease,
) {
    let code = data.error_code;
    let offset = partition.buffer.fetch_offset();
    let is_from_follower = partition.source.leader() != Some(node);
    let refusal = || {
        Error::from_code(
            code,
            format_args!("cannot fetch offset {offset} of {name} from broker {node}"),
        )
        .with_broker(node)
        .with_partition(name)
        .with_offset(offset)
    };
    match code {
        ErrorCode::NONE => handle_records(cx, partition, node, data, lease),
        // Only the leader's word counts, and only once the records before the fault are handed out.
        ErrorCode::OFFSET_OUT_OF_RANGE | ErrorCode::CORRUPT_MESSAGE
            if is_from_follower || partition.has_unread_data() =>
        {
            partition.source.return_to_leader();
            cx.clock.back_off(&mut partition.retry);
        }
        // A replaced leader lacks the offsets that its successor has written (KIP-320).
        ErrorCode::OFFSET_OUT_OF_RANGE if partition.is_ahead_of_metadata() => {
            cx.clock.back_off(&mut partition.retry);
        }
        ErrorCode::OFFSET_OUT_OF_RANGE => {
            partition.jump(StartPoint::Reset {
                from: Some(offset),
                is_recreated: false,
            });
        }
        // The code is retriable for a producer, whose bytes may have been damaged on the way. For a
        // consumer it means that the log is damaged.
        ErrorCode::CORRUPT_MESSAGE => {
            let error = refusal()
                .with_kind(ErrorKind::Corrupt)
                .with_recovery(Recovery::GiveUp)
                .advice("The partition is paused until you seek or resume");
            cx.errors.push(partition.halt(name, error));
        }
        _ => {
            let error = refusal();
            partition.source.return_to_leader();
            cx.clock.back_off_after(&mut partition.retry, &error);
            // A leader that is cut off from its cluster fails without knowing that it is replaced.
            cx.refresh_metadata();
            cx.handle_failure(error);
        }
    }
}

fn handle_records(
    cx: &mut ConsumerContext,
    partition: &mut PartitionState,
    node: i32,
    data: PartitionData,
    lease: &ReplyLease,
) {
    partition
        .position
        .note_fetched(partition.source.leader_epoch());
    let (end_offset, aborted) = match cx.options.isolation {
        IsolationLevel::ReadCommitted => (
            data.last_stable_offset,
            data.aborted_transactions.unwrap_or_default(),
        ),
        IsolationLevel::ReadUncommitted => (data.high_watermark, Vec::new()),
    };
    partition.source.update_end_offset(end_offset);
    partition.end.note_answered(end_offset);
    let log = data.records.unwrap_or_default();
    let has_bytes = !log.is_empty();
    let replica = data.preferred_read_replica;
    let replica_lease = cx.options.preferred_replica_lease;
    if replica >= 0 && replica != node {
        partition
            .source
            .prefer_replica(replica, cx.now(), replica_lease);
    } else if has_bytes || end_offset <= partition.buffer.fetch_offset() {
        partition.source.note_turn(cx.now(), replica_lease);
    }

    let is_replica_unknown = replica >= 0 && !cx.metadata.brokers.contains_key(&replica);
    if partition.buffer.push(log, aborted, lease) {
        cx.wake(partition.progress.poll_loop());
        if partition.buffer.has_gaps() {
            partition.end.note_gaps(end_offset);
        }
    } else if has_bytes || is_replica_unknown {
        // A broker that answers at once, and yet gives nothing new, must not be asked in a tight
        // loop.
        cx.refresh_metadata();
        cx.clock.back_off(&mut partition.retry);
        return;
    }
    partition.retry = RetryState::default();
}
