//! OffsetFetch and OffsetCommit, which the consumer and the admin client share. Each call is one
//! attempt.

use std::collections::BTreeMap;

use super::{Connection, Lane, NetworkClient, SendOptions};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    protocol::messages::{
        offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic},
        offset_fetch_request::{
            OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
        },
        *,
    },
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition, by_topic},
};

/// An outcome for every partition that was asked about.
pub(crate) type PerPartition<T> = BTreeMap<TopicPartition, Result<T>>;

impl NetworkClient {
    /// The group's committed offsets: of `partitions`, or with `None` all of them. Where nothing is committed the
    /// outcome is `Ok(None)`. With `stable`, an offset that an open transaction may change is a retriable error.
    pub(crate) async fn committed_offsets(
        &self,
        coordinator: i32,
        group: &str,
        partitions: Option<&[TopicPartition]>,
        stable: bool,
    ) -> Result<PerPartition<Option<OffsetAndMetadata>>> {
        let connection = self.connection(coordinator, Lane::Control);
        // Before version 7 (KIP-447, Kafka 2.5) a broker cannot wait for open transactions. As in Java,
        // the last committed offset then has to do.
        let offers_stable = connection.ready().await?.best::<OffsetFetchRequest>() >= Some(7);
        let asked =
            partitions.map(|partitions| by_topic(partitions.iter().map(|it| (it, it.partition))));
        macro_rules! topics {
            ($topic:ident) => {
                asked.clone().map(|asked| {
                    let topic = |(name, partition_indexes): (&str, _)| $topic {
                        name: name.into(),
                        partition_indexes,
                    };
                    asked.into_iter().map(topic).collect()
                })
            };
        }
        let request = OffsetFetchRequest {
            group_id: group.into(),
            topics: topics!(OffsetFetchRequestTopic),
            groups: vec![OffsetFetchRequestGroup {
                group_id: group.into(),
                topics: topics!(OffsetFetchRequestTopics),
                ..Default::default()
            }],
            require_stable: stable && offers_stable,
        };
        let mut reply = connection.send(&request, SendOptions::default()).await?;

        let action = format!("cannot read the offsets of group {group:?}");
        let mut outcomes = PerPartition::new();
        // From version 8 on the same fields stand in other structs.
        macro_rules! take_in {
            ($reply:expr) => {{
                $reply.error_code.check(&action)?;
                for topic in $reply.topics {
                    let name: std::sync::Arc<str> = topic.name.into();
                    for row in topic.partitions {
                        let partition = TopicPartition::new(name.clone(), row.partition_index);
                        let offset = OffsetAndMetadata::new(row.committed_offset)
                            .with_leader_epoch(row.committed_leader_epoch)
                            .with_metadata(row.metadata.unwrap_or_default());
                        let outcome = checked(row.error_code, &action, &partition);
                        outcomes.insert(
                            partition,
                            outcome.map(|()| (offset.offset >= 0).then_some(offset)),
                        );
                    }
                }
            }};
        }
        match reply.groups.pop() {
            Some(group) => take_in!(group),
            None => take_in!(reply),
        }
        Ok(match partitions {
            Some(partitions) => only(partitions, outcomes),
            None => outcomes,
        })
    }

    /// Commits as `member`, on a connection to the group's coordinator.
    pub(crate) async fn commit_offsets(
        &self,
        connection: &Connection,
        member: &GroupMetadata,
        offsets: &BTreeMap<TopicPartition, OffsetAndMetadata>,
    ) -> Result<PerPartition<()>> {
        let metadata = self.metadata();
        let rows = offsets.iter().map(|(partition, offset)| {
            let row = OffsetCommitRequestPartition {
                partition_index: partition.partition,
                committed_offset: offset.offset,
                committed_leader_epoch: offset.leader_epoch.unwrap_or(-1),
                committed_metadata: Some(offset.metadata.clone()),
            };
            (partition, row)
        });
        let topics =
            by_topic(rows)
                .into_iter()
                .map(|(name, partitions)| OffsetCommitRequestTopic {
                    name: name.into(),
                    topic_id: metadata.topic_id(name),
                    partitions,
                });
        let request = OffsetCommitRequest {
            group_id: member.group_id.clone(),
            generation_id_or_member_epoch: member.generation,
            member_id: member.member_id.clone(),
            group_instance_id: member.instance_id.clone(),
            topics: topics.collect(),
            ..Default::default()
        };
        let newest = if request.topics.iter().any(|topic| topic.topic_id.is_zero()) {
            9
        } else {
            i16::MAX
        };
        let reply = connection
            .call(&request, SendOptions::versions(0..=newest))
            .await?;

        let names: BTreeMap<_, _> = request
            .topics
            .iter()
            .map(|topic| (topic.topic_id, &topic.name))
            .collect();
        let action = format!("cannot commit for group {:?}", member.group_id);
        let mut outcomes = PerPartition::new();
        for topic in &reply.topics {
            let name = names
                .get(&topic.topic_id)
                .filter(|_| topic.name.is_empty())
                .map_or(&topic.name, |name| name);
            for row in &topic.partitions {
                let partition = TopicPartition::new(name.as_str(), row.partition_index);
                outcomes.insert(
                    partition.clone(),
                    checked(row.error_code, &action, &partition),
                );
            }
        }
        let outcomes = only(offsets.keys(), outcomes).into_iter();
        Ok(outcomes
            .map(|(partition, outcome)| (partition, outcome.map_err(Error::of_change)))
            .collect())
    }
}

pub(super) fn checked(code: ErrorCode, action: &str, partition: &TopicPartition) -> Result<()> {
    code.check(format_args!("{action} on {partition}"))
        .map_err(|error| error.with_partition(partition))
}

/// Exactly the partitions that were asked about. Silence about one is an error, never an answer.
pub(super) fn only<'a, T>(
    asked: impl IntoIterator<Item = &'a TopicPartition>,
    mut outcomes: PerPartition<T>,
) -> PerPartition<T> {
    let mut kept = PerPartition::new();
    for partition in asked {
        kept.entry(partition.clone()).or_insert_with(|| {
            outcomes.remove(partition).unwrap_or_else(|| {
                let cause = format_args!("the broker's reply leaves {partition} out");
                Err(Error::new(ErrorKind::Protocol, cause).with_partition(partition))
            })
        });
    }
    kept
}
