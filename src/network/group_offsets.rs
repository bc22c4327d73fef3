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

/// The last version of OffsetCommit with topic names. Later ones need topic ids.
const LAST_COMMIT_BY_NAME: i16 = 9;

/// A result for every partition that was asked about.
pub(crate) type PerPartition<T> = BTreeMap<TopicPartition, Result<T>>;

impl NetworkClient {
    /// The group's committed offsets: of `partitions`, or with `None` all of them. Where nothing is
    /// committed the result is `Ok(None)`. With `stable`, an offset that an open transaction may
    /// change is the retriable error UNSTABLE_OFFSET_COMMIT (KIP-447).
    pub(crate) async fn committed_offsets(
        &self,
        coordinator: i32,
        group: &str,
        partitions: Option<&[TopicPartition]>,
        stable: bool,
    ) -> Result<PerPartition<Option<OffsetAndMetadata>>> {
        let connection = self.connection(coordinator, Lane::Control);
        // Before version 7 (KIP-447, Kafka 2.5) a broker cannot wait for open transactions. As in
        // Java, the last committed offset then has to do.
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
        let mut results = PerPartition::new();
        // From version 8 on (KIP-709) the same fields stand in other structs, once for each group.
        macro_rules! read_offsets {
            ($reply:expr) => {{
                $reply.error_code.check(&action)?;
                for topic in $reply.topics {
                    let name: std::sync::Arc<str> = topic.name.into();
                    for row in topic.partitions {
                        let partition = TopicPartition::new(name.clone(), row.partition_index);
                        let offset = OffsetAndMetadata::new(row.committed_offset)
                            .with_leader_epoch(row.committed_leader_epoch)
                            .with_metadata(row.metadata.unwrap_or_default());
                        let result = check_partition(row.error_code, &action, &partition);
                        results.insert(
                            partition,
                            result.map(|()| (offset.offset >= 0).then_some(offset)),
                        );
                    }
                }
            }};
        }
        match reply.groups.pop() {
            Some(group) => read_offsets!(group),
            None => read_offsets!(reply),
        }
        Ok(match partitions {
            Some(partitions) => results_for(partitions, results),
            None => results,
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
        let lacks_id = request.topics.iter().any(|topic| topic.topic_id.is_zero());
        let newest = if lacks_id {
            LAST_COMMIT_BY_NAME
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
        let mut results = PerPartition::new();
        for topic in &reply.topics {
            let name = match names.get(&topic.topic_id) {
                Some(&name) if topic.name.is_empty() => name,
                _ => &topic.name,
            };
            for row in &topic.partitions {
                let partition = TopicPartition::new(name.as_str(), row.partition_index);
                let result = check_partition(row.error_code, &action, &partition);
                results.insert(partition, result);
            }
        }
        let results = results_for(offsets.keys(), results).into_iter();
        Ok(results
            .map(|(partition, result)| (partition, result.map_err(Error::of_change)))
            .collect())
    }
}

pub(super) fn check_partition(
    code: ErrorCode,
    action: &str,
    partition: &TopicPartition,
) -> Result<()> {
    code.check(format_args!("{action} on {partition}"))
        .map_err(|error| error.with_partition(partition))
}

/// The results of exactly the partitions that were asked about. One that the reply leaves out gets
/// a `Protocol` error.
pub(super) fn results_for<'a, T>(
    asked: impl IntoIterator<Item = &'a TopicPartition>,
    mut results: PerPartition<T>,
) -> PerPartition<T> {
    let mut kept = PerPartition::new();
    for partition in asked {
        kept.entry(partition.clone()).or_insert_with(|| {
            results.remove(partition).unwrap_or_else(|| {
                let cause = format_args!("the broker's reply leaves {partition} out");
                Err(Error::new(ErrorKind::Protocol, cause).with_partition(partition))
            })
        });
    }
    kept
}
