//! Asking leaders for the offset at a time, at the start or end of a log, or at the end of an epoch.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Instant,
};

use futures_util::future::{BoxFuture, join_all};

use super::{
    Lane, Metadata, NetworkClient, PerPartition,
    coordinator::{checked, only},
};
use crate::{
    error::{Error, ErrorCode, Result},
    protocol::messages::{
        ListOffsetsRequest, OffsetForLeaderEpochRequest,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
        offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic},
    },
    runtime::lock,
    types::{IsolationLevel, OffsetAndTimestamp, TopicPartition, by_topic, known_epoch},
};

/// In place of a time: the end of the log, or under `read_committed` the last stable offset.
pub(crate) const LATEST: i64 = -1;
/// In place of a time: the start of the log.
pub(crate) const EARLIEST: i64 = -2;

const ACTION: &str = "cannot look up offsets";

impl NetworkClient {
    /// The first offset at or after each time; `None` if no record is that late. It takes one request per leader,
    /// and retries each partition until the deadline. A topic that does not exist fails at once.
    pub(crate) async fn list_offsets(
        &self,
        times: &BTreeMap<TopicPartition, i64>,
        isolation: IsolationLevel,
        deadline: Instant,
    ) -> PerPartition<Option<OffsetAndTimestamp>> {
        let metadata = match self
            .retry(deadline, ACTION, || self.look_up_topics_of(times.keys()))
            .await
        {
            Ok(metadata) => metadata,
            Err(failure) => {
                let failed = |partition: &TopicPartition| {
                    (
                        partition.clone(),
                        Err(failure.clone().with_partition(partition)),
                    )
                };
                return times.keys().map(failed).collect();
            }
        };
        // Each leader's partitions are retried apart, so that a silent broker holds up only its own.
        let mut shares = BTreeMap::<Option<i32>, BTreeMap<_, _>>::new();
        for (partition, &time) in times {
            shares
                .entry(metadata.leader(partition).ok())
                .or_default()
                .insert(partition.clone(), time);
        }
        let look_ups = shares
            .values()
            .map(|share| self.list_offsets_of_share(share, &metadata, isolation, deadline));
        join_all(Vec::from_iter(look_ups))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    fn look_up_topics_of<'a>(
        &self,
        partitions: impl Iterator<Item = &'a TopicPartition>,
    ) -> BoxFuture<'_, Result<Metadata>> {
        let topics: BTreeSet<Arc<str>> = partitions
            .map(|partition| partition.topic.clone())
            .collect();
        Box::pin(async move { self.look_up_topics(Some(&Vec::from_iter(topics))).await })
    }

    /// The first attempt goes by `first_metadata`, and each later one looks the leaders up again.
    async fn list_offsets_of_share(
        &self,
        times: &BTreeMap<TopicPartition, i64>,
        first_metadata: &Metadata,
        isolation: IsolationLevel,
        deadline: Instant,
    ) -> PerPartition<Option<OffsetAndTimestamp>> {
        let (settled, unused_metadata) = (
            Mutex::new(PerPartition::new()),
            Mutex::new(Some(first_metadata)),
        );
        let open = || {
            times
                .iter()
                .filter(|(partition, _)| !lock(&settled).contains_key(partition))
        };
        let attempt = || async {
            let unused = lock(&unused_metadata).take();
            let metadata = match unused {
                Some(metadata) => metadata,
                None => {
                    &self
                        .look_up_topics_of(open().map(|(partition, _)| partition))
                        .await?
                }
            };
            let mut by_leader = BTreeMap::<i32, BTreeMap<_, _>>::new();
            let mut last = Ok(());
            for (partition, &time) in open() {
                match metadata.leader(partition) {
                    Ok(leader) => {
                        _ = by_leader
                            .entry(leader)
                            .or_default()
                            .insert(partition.clone(), time)
                    }
                    Err(code) => match checked(code, ACTION, partition) {
                        Err(error)
                            if !error.is_retriable()
                                || code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION =>
                        {
                            lock(&settled).insert(partition.clone(), Err(error));
                        }
                        passing => last = passing,
                    },
                }
            }
            let ask = async |(&leader, times)| {
                let outcomes = self
                    .list_offsets_at(leader, metadata, times, isolation)
                    .await;
                let retry = |outcome: &Result<_>| outcome.as_ref().is_err_and(Error::is_retriable);
                let (passing, done): (Vec<_>, _) = outcomes
                    .into_iter()
                    .partition(|(_, outcome)| retry(outcome));
                lock(&settled).extend(done);
                passing
                    .into_iter()
                    .try_for_each(|(_, outcome)| outcome.map(drop))
            };
            let asked: Vec<_> = by_leader.iter().map(ask).collect();
            join_all(asked).await.into_iter().fold(last, Result::and)
        };
        let failure = self.retry(deadline, ACTION, attempt).await.err();
        let mut settled = std::mem::take(&mut *lock(&settled));
        for (partition, failure) in times
            .keys()
            .filter_map(|partition| Some((partition, failure.as_ref()?)))
        {
            settled
                .entry(partition.clone())
                .or_insert_with(|| Err(failure.clone().with_partition(partition)));
        }
        settled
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
            let current_leader_epoch = current_epoch(metadata, partition);
            (
                partition,
                ListOffsetsPartition {
                    partition_index: partition.partition,
                    current_leader_epoch,
                    timestamp,
                },
            )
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
        let reply = self
            .call(leader, Lane::Control, &request)
            .await
            .map(|reply| {
                reply.topics.into_iter().flat_map(|topic| {
                    topic.partitions.into_iter().map(move |row| {
                        let leader_epoch = known_epoch(row.leader_epoch);
                        let found = OffsetAndTimestamp {
                            offset: row.offset,
                            timestamp: row.timestamp,
                            leader_epoch,
                        };
                        let partition =
                            TopicPartition::new(topic.name.as_str(), row.partition_index);
                        (
                            partition,
                            row.error_code,
                            (row.offset >= 0).then_some(found),
                        )
                    })
                })
            });
        per_partition(times, reply)
    }

    /// One attempt to learn, for each epoch, the last epoch up to it in the leader's log and the offset at which that
    /// one ends. `None` if the leader cannot tell.
    pub(crate) async fn epoch_ends_at(
        &self,
        leader: i32,
        metadata: &Metadata,
        epochs: &BTreeMap<TopicPartition, i32>,
    ) -> PerPartition<Option<(i32, i64)>> {
        let rows = epochs.iter().map(|(partition, &leader_epoch)| {
            let current_leader_epoch = current_epoch(metadata, partition);
            (
                partition,
                OffsetForLeaderPartition {
                    partition: partition.partition,
                    current_leader_epoch,
                    leader_epoch,
                },
            )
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
        let reply = self
            .call(leader, Lane::Control, &request)
            .await
            .map(|reply| {
                reply.topics.into_iter().flat_map(|topic| {
                    topic.partitions.into_iter().map(move |row| {
                        let end = (row.leader_epoch >= 0 && row.end_offset >= 0)
                            .then_some((row.leader_epoch, row.end_offset));
                        (
                            TopicPartition::new(topic.topic.as_str(), row.partition),
                            row.error_code,
                            end,
                        )
                    })
                })
            });
        per_partition(epochs, reply)
    }
}

fn current_epoch(metadata: &Metadata, partition: &TopicPartition) -> i32 {
    metadata
        .partition(partition)
        .and_then(|info| info.leader_epoch)
        .unwrap_or(-1)
}

fn per_partition<Q, T>(
    asked: &BTreeMap<TopicPartition, Q>,
    reply: Result<impl Iterator<Item = (TopicPartition, ErrorCode, T)>>,
) -> PerPartition<T> {
    match reply {
        Ok(rows) => {
            let outcomes = rows.map(|(partition, code, value)| {
                let outcome = checked(code, ACTION, &partition).map(|()| value);
                (partition, outcome)
            });
            only(asked.keys(), outcomes.collect())
        }
        Err(error) => asked
            .keys()
            .map(|partition| (partition.clone(), Err(error.clone())))
            .collect(),
    }
}
