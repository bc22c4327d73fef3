//! Asks of the membership, the commits, and each topic and partition what stands in their way.

use super::obstacle::{ConsumerObstacle, StallSubject};
use crate::{
    consumer::{
        context::ConsumerContext,
        coordinator::ConsumerCoordinator,
        fetcher::Fetcher,
        partitions::{AssignedPartitions, PartitionStage, PartitionState, StartPoint},
    },
    error::ErrorCode,
    group::SubscriptionType,
    types::TopicPartition,
};

pub(super) fn find_obstacles<'a>(
    cx: &'a ConsumerContext,
    partitions: &'a AssignedPartitions,
    coordinator: &'a ConsumerCoordinator,
    fetcher: &'a Fetcher,
) -> Vec<(StallSubject, ConsumerObstacle<'a>)> {
    let mut found = Vec::new();
    if cx.errors.fatal().is_some() {
        return found;
    }
    if let Some(obstacle) = coordinator.membership_obstacle(cx) {
        found.push((StallSubject::Membership, obstacle));
    }
    // A member that keeps its partitions through a rebalance loses nothing by a long one.
    if coordinator.is_joining() && partitions.is_empty() {
        found.push((StallSubject::Rebalance, ConsumerObstacle::Rebalance));
    }
    if let Some(obstacle) = coordinator.commit_obstacle(cx) {
        found.push((StallSubject::Commits, obstacle));
    }

    let subscription = coordinator.subscription();
    if subscription.is_ending() || matches!(subscription.kind(), SubscriptionType::None) {
        return found;
    }
    for topic in subscription.topics() {
        if let Some(obstacle) = topic_obstacle(cx, topic) {
            found.push((StallSubject::Topic(topic.as_str().into()), obstacle));
        }
    }
    for (name, partition) in partitions.iter() {
        let waits_for_records = partition.stage() == PartitionStage::Active
            && !partition.is_paused()
            && !partition.has_unread_data();
        if waits_for_records
            && let Some(obstacle) = partition_obstacle(cx, coordinator, fetcher, name, partition)
            && topic_obstacle(cx, name.topic()).is_none()
        {
            found.push((StallSubject::Partition(name.clone()), obstacle));
        }
    }
    found
}

fn topic_obstacle<'a>(cx: &'a ConsumerContext, name: &str) -> Option<ConsumerObstacle<'a>> {
    match cx.metadata.topic(name) {
        Some(topic) if topic.error == ErrorCode::NONE => None,
        Some(topic) => Some(ConsumerObstacle::TopicError(topic.error)),
        None => Some(ConsumerObstacle::NoAnswer.unless_failure(cx.metadata.failure.as_ref())),
    }
}

/// The first thing that the partition lacks on its way to records.
fn partition_obstacle<'a>(
    cx: &ConsumerContext,
    coordinator: &'a ConsumerCoordinator,
    fetcher: &'a Fetcher,
    name: &TopicPartition,
    partition: &'a PartitionState,
) -> Option<ConsumerObstacle<'a>> {
    if let Some(error) = partition.halted_at() {
        return Some(ConsumerObstacle::Failure(error));
    }
    let Some(leader) = partition.source.leader() else {
        if cx.metadata.partition(name).is_some() {
            return Some(ConsumerObstacle::NoLeader);
        }
        let count = cx
            .metadata
            .topic(name.topic())
            .map_or(0, |topic| topic.partitions.len());
        return Some(ConsumerObstacle::NoSuchPartition(count));
    };
    if partition.is_ahead_of_metadata()
        && (!partition.has_valid_position() || partition.retry.failures() > 0)
    {
        return partition
            .position
            .epoch()
            .map(ConsumerObstacle::MetadataBehind);
    }
    if partition.position.start() == StartPoint::Committed {
        let failure = coordinator.search_failure().or(partition.retry.cause());
        return Some(ConsumerObstacle::NoAnswer.unless_failure(failure));
    }
    if !partition.has_valid_position() {
        return Some(ConsumerObstacle::Silence(leader).unless_failure(partition.retry.cause()));
    }
    if partition.position.has_uncommitted_start() {
        return Some(ConsumerObstacle::UncommittedStart);
    }
    fetcher.obstacle(cx, partition)
}
