//! What the state tells of itself: gauges, the lag of each partition, and its health.

use std::collections::{BTreeMap, BTreeSet};

use super::ConsumerState;
use crate::{
    consumer::{MemberState, is_rebalance_wait, partitions::PartitionTags},
    error::{Error, ErrorKind},
    health::ClientHealth,
    metrics::{Metric, PartitionMetrics},
    network::{LATEST, PerPartition},
    types::{OffsetAndTimestamp, TopicPartition},
};

/// One leader's partitions whose ends are to be looked up.
#[derive(Default)]
pub(crate) struct StaleEndOffsets {
    pub(crate) times: BTreeMap<TopicPartition, i64>,
    tags: PartitionTags,
}

impl ConsumerState {
    pub(super) fn update_gauges(&self) {
        // The exactly-once loop has no acks, and is the other consumer that commits its starts.
        let counts_work = self.cx.options.acks || self.cx.options.commits_starts;
        let lags = self.partitions.iter().filter_map(|(_, partition)| {
            if counts_work {
                partition.lag_of_work()
            } else {
                partition.lag()
            }
        });
        let meter = &self.cx.meter;
        meter.set(Metric::Lag, lags.fold(0, i64::saturating_add) as u64);
        meter.set(Metric::AssignedPartitions, self.partitions.len() as u64);
        meter.set(Metric::BufferBytes, self.fetcher.bytes_in_use() as u64);
    }

    /// Brings every gauge up to date, those that are too costly for each full scan included.
    pub(crate) fn sample(&self, wall_clock_ms: i64) {
        self.update_gauges();
        let rows = Vec::from_iter(self.partitions.iter().map(|(name, partition)| {
            let lag = partition.lag_of_work();
            let age = lag.and_then(|lag| partition.lag_time(lag, wall_clock_ms));
            let delay = self.cx.options.retry_topics.get(name.topic()).copied();
            PartitionMetrics {
                partition: name.clone(),
                lag,
                lag_time: age.map(|age| age.saturating_sub(delay.unwrap_or_default())),
            }
        }));
        let meter = &self.cx.meter;
        let longest = rows.iter().filter_map(|row| row.lag_time).max();
        meter.set(Metric::LagSeconds, longest.unwrap_or_default().as_secs());
        self.forget_former_topics();
        meter.set_partitions(&self.cx.options.group.group_id, rows);
    }

    /// Not during a rebalance, in which an eager member gives up what it mostly gets back.
    fn forget_former_topics(&self) {
        if self.member_state() != MemberState::Rebalancing {
            let topics = BTreeSet::from_iter(self.partitions.names().map(TopicPartition::topic));
            self.cx.meter.retain_topics(|topic| topics.contains(topic));
        }
    }

    /// By leader, the partitions that no fetch has answered since the last call, and none is
    /// watching.
    pub(crate) fn take_stale_end_offsets(
        &mut self,
        wall_clock_ms: i64,
    ) -> BTreeMap<i32, StaleEndOffsets> {
        self.forget_former_topics();
        let mut by_leader = BTreeMap::<_, StaleEndOffsets>::new();
        for (name, partition) in self.partitions.iter_mut() {
            let was_answered = partition.source.take_was_answered();
            if was_answered || partition.is_busy() {
                partition.note_end_is_current(wall_clock_ms);
            } else if partition.position.get().is_some()
                && let Some(leader) = partition.source.leader()
            {
                let stale = by_leader.entry(leader).or_default();
                stale.times.insert(name.clone(), LATEST);
                stale.tags.insert(name.clone(), partition.tag());
            }
        }
        by_leader
    }

    /// A failure is not reported: if it lasts, the next fetch meets it too.
    pub(crate) fn note_end_offsets(
        &mut self,
        asked: &StaleEndOffsets,
        ends: PerPartition<Option<OffsetAndTimestamp>>,
        asked_at_ms: i64,
    ) {
        for (name, end) in ends {
            if let Ok(Some(end)) = end
                && let Some(partition) = self.partitions.get_mut(&name)
                && asked.tags.get(&name) == Some(&partition.tag())
            {
                partition.source.note_listed_end(end.offset);
                partition.note_end_is_current(asked_at_ms);
            }
        }
    }

    /// `unreachable` is the network's verdict on the cluster.
    pub(crate) fn health(&self, unreachable: Option<Error>) -> ClientHealth {
        if let Some(fatal) = self.cx.errors.fatal() {
            return ClientHealth::dead(fatal.clone());
        }
        // In an outage the loop may be waiting for a send or a commit, and a restart would not help.
        if unreachable.is_none()
            && let Some(cause) = self.coordinator.overdue_poll(&self.cx)
        {
            return ClientHealth::dead(cause);
        }
        let mut problems = Vec::from_iter(unreachable);
        let stalls = self.stalls().into_iter();
        problems.extend(stalls.filter(|stall| !is_rebalance_wait(stall)));
        if self.leave_by.is_some() {
            problems.push(Error::new(ErrorKind::Closed, "the consumer is closing"));
        } else if self.coordinator.lacks_place_in_group() {
            let cause = "the consumer has not joined its group yet";
            problems.push(Error::new(ErrorKind::NotAssigned, cause));
        }
        ClientHealth::live(problems)
    }
}
