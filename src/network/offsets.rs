//! ListOffsets and OffsetForLeaderEpoch: the offset at a time, at either end of a log, or at the
//! end of a leader epoch.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::{
    Lane, LeaderRouting, Metadata, NetworkClient, PerPartition,
    group_offsets::{check_partition, results_for},
    within,
};
use crate::{
    error::{Error, ErrorKind},
    protocol::messages::{
        ListOffsetsRequest, OffsetForLeaderEpochRequest,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
        offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic},
    },
    types::{IsolationLevel, OffsetAndTimestamp, TopicPartition, by_topic, known_epoch},
};

/// In place of a time: the end of the log, or under `read_committed` the last stable offset.
pub(crate) const LATEST: i64 = -1;
/// In place of a time: the start of the log.
pub(crate) const EARLIEST: i64 = -2;
/// In place of a time: the start of what is not only in tiered storage (KIP-405).
pub(crate) const EARLIEST_LOCAL: i64 = -4;

const ACTION: &str = "cannot look up offsets";

impl NetworkClient {
    /// The first offset at or after each time; `None` if no record is that late. It takes one
    /// request per leader, and retries each partition until the deadline. A topic that does not
    /// exist fails at once.
    pub(crate) async fn list_offsets(
        &self,
        times: &BTreeMap<TopicPartition, i64>,
        isolation: IsolationLevel,
        deadline: Instant,
    ) -> PerPartition<Option<OffsetAndTimestamp>> {
        self.list_offsets_via(&LeaderRouting::default(), times, isolation, deadline)
            .await
    }

    /// [`list_offsets`](Self::list_offsets), as one step of a call that has several.
    pub(crate) async fn list_offsets_via(
        &self,
        routing: &LeaderRouting,
        times: &BTreeMap<TopicPartition, i64>,
        isolation: IsolationLevel,
        deadline: Instant,
    ) -> PerPartition<Option<OffsetAndTimestamp>> {
        let request = |leader, partitions: Vec<TopicPartition>, metadata: Arc<Metadata>| {
            let times: BTreeMap<_, _> = partitions
                .into_iter()
                .map(|partition| (partition.clone(), times[&partition]))
                .collect();
            within(deadline, "a request for offsets", async move {
                let results = self.list_offsets_at(leader, &metadata, &times, isolation);
                Ok(Vec::from_iter(results.await))
            })
        };
        let partitions = times.keys().cloned().collect();
        self.at_leaders(routing, deadline, ACTION, partitions, request)
            .await
    }

    /// One attempt at one leader.
    pub(crate) async fn list_offsets_at(
        &self,
        leader: i32,
        metadata: &Metadata,
        times: &BTreeMap<TopicPartition, i64>,
        isolation: IsolationLevel,
    ) -> PerPartition<Option<OffsetAndTimestamp>> {
        let rows = times.iter().map(|(partition, &timestamp)| {
            let row = ListOffsetsPartition {
                partition_index: partition.partition,
                current_leader_epoch: current_epoch(metadata, partition),
                timestamp,
            };
            (partition, row)
        });
        let topics = by_topic(rows)
            .into_iter()
            .map(|(name, partitions)| ListOffsetsTopic {
                name: name.into(),
                partitions,
            });
        let request = ListOffsetsRequest {
            replica_id: -1,
            isolation_level: isolation as i8,
            topics: topics.collect(),
            timeout_ms: self.context.request_timeout.as_millis() as i32,
        };
        let reply = match self.call(leader, Lane::Control, &request).await {
            Ok(reply) => reply,
            Err(error) => return all_failed(times.keys(), &error),
        };
        let mut results = PerPartition::new();
        for topic in reply.topics {
            for row in topic.partitions {
                let partition = TopicPartition::new(topic.name.as_str(), row.partition_index);
                let found = (row.offset >= 0).then_some(OffsetAndTimestamp {
                    offset: row.offset,
                    timestamp: row.timestamp,
                    leader_epoch: known_epoch(row.leader_epoch),
                });
                let result = check_partition(row.error_code, ACTION, &partition).map(|()| found);
                results.insert(partition, result);
            }
        }
        results_for(times.keys(), results)
    }

    /// One attempt to learn, for each epoch, the last epoch up to it in the leader's log and the
    /// offset at which that one ends, which shows a truncation (KIP-320). `None` if the leader
    /// cannot tell.
    pub(crate) async fn epoch_ends_at(
        &self,
        leader: i32,
        metadata: &Metadata,
        epochs: &BTreeMap<TopicPartition, i32>,
    ) -> PerPartition<Option<(i32, i64)>> {
        let rows = epochs.iter().map(|(partition, &leader_epoch)| {
            let row = OffsetForLeaderPartition {
                partition: partition.partition,
                current_leader_epoch: current_epoch(metadata, partition),
                leader_epoch,
            };
            (partition, row)
        });
        let topics = by_topic(rows).into_iter();
        let topics = topics.map(|(name, partitions)| OffsetForLeaderTopic {
            topic: name.into(),
            partitions,
        });
        let request = OffsetForLeaderEpochRequest {
            replica_id: -1,
            topics: topics.collect(),
        };
        let reply = match self.call(leader, Lane::Control, &request).await {
            Ok(reply) => reply,
            Err(error) => return all_failed(epochs.keys(), &error),
        };
        let mut results = PerPartition::new();
        for topic in reply.topics {
            for row in topic.partitions {
                let partition = TopicPartition::new(topic.topic.as_str(), row.partition);
                let is_known = row.leader_epoch >= 0 && row.end_offset >= 0;
                let end = is_known.then_some((row.leader_epoch, row.end_offset));
                let result = check_partition(row.error_code, ACTION, &partition).map(|()| end);
                results.insert(partition, result);
            }
        }
        results_for(epochs.keys(), results)
    }
}

/// For a leader that has answered `LATEST` with no offset.
pub(crate) fn no_log_end(partition: &TopicPartition) -> Error {
    let fault = format_args!("the leader of {partition} did not say where its log ends");
    Error::new(ErrorKind::Protocol, fault).with_partition(partition)
}

/// The leader epoch by which a broker fences a request from stale metadata (KIP-320), or -1.
fn current_epoch(metadata: &Metadata, partition: &TopicPartition) -> i32 {
    metadata
        .partition(partition)
        .and_then(|info| info.leader_epoch)
        .unwrap_or(-1)
}

fn all_failed<'a, T>(
    asked: impl Iterator<Item = &'a TopicPartition>,
    error: &Error,
) -> PerPartition<T> {
    asked
        .map(|partition| (partition.clone(), Err(error.clone())))
        .collect()
}
