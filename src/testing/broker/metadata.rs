//! Look-ups: where partitions and coordinators are, and which offsets a log has.

use super::{
    Checked, ClusterState, RequestContext, code_of, each, log::PartitionLog, topics::is_legal_name,
};
use crate::{
    error::ErrorCode,
    protocol::messages::{
        find_coordinator_response::Coordinator, list_offsets_response::*,
        metadata_request::MetadataRequestTopic, metadata_response::*,
        offset_for_leader_epoch_response::*, *,
    },
};

impl ClusterState {
    pub fn metadata(
        &mut self,
        call: &RequestContext,
        request: MetadataRequest,
    ) -> MetadataResponse {
        if let Some(error_code @ ErrorCode::REBOOTSTRAP_REQUIRED) = call.refusal {
            return MetadataResponse {
                error_code,
                ..Default::default()
            };
        }
        let asked = request
            .topics
            .filter(|topics| call.version > 0 || !topics.is_empty())
            .unwrap_or_else(|| {
                each(&self.topics.names, |(&topic_id, name)| {
                    MetadataRequestTopic {
                        topic_id,
                        name: Some(name.clone()),
                    }
                })
            });
        // As in Apache's broker, a request that names any topic by id alone is answered for ids
        // only.
        let by_id = |topic: &MetadataRequestTopic| {
            topic.name.as_deref().is_none_or(str::is_empty) && !topic.topic_id.is_zero()
        };
        let ids_only = asked.iter().any(by_id);
        let topics = each(
            asked.into_iter().filter(|topic| !ids_only || by_id(topic)),
            |topic| {
                let name = if ids_only {
                    self.topics.names.get(&topic.topic_id).cloned()
                } else {
                    topic.name
                };
                let described =
                    self.describe_topic(call, name.as_deref(), request.allow_auto_topic_creation);
                let failed = |error_code| MetadataResponseTopic {
                    error_code,
                    topic_id: topic.topic_id,
                    ..Default::default()
                };
                MetadataResponseTopic {
                    name,
                    ..described.unwrap_or_else(failed)
                }
            },
        );
        MetadataResponse {
            brokers: each(self.live_nodes(), |(node_id, node)| {
                MetadataResponseBroker {
                    node_id,
                    host: node.host.clone(),
                    port: node.port(),
                    rack: node.rack.clone(),
                }
            }),
            cluster_id: Some(self.cluster_id.clone()),
            controller_id: self.live_nodes().next().map_or(-1, |(id, _)| id),
            topics,
            ..Default::default()
        }
    }

    fn describe_topic(
        &mut self,
        call: &RequestContext,
        name: Option<&str>,
        may_create: bool,
    ) -> Checked<MetadataResponseTopic> {
        call.admit()?;
        let name = name.ok_or(ErrorCode::UNKNOWN_TOPIC_ID)?;
        require!(is_legal_name(name), INVALID_TOPIC_EXCEPTION);
        if may_create && self.settings.auto_create_topics {
            // The request that creates a topic does not see it yet.
            require!(
                self.create_topic(name, 1, self.nodes.len()).is_err(),
                UNKNOWN_TOPIC_OR_PARTITION
            );
        }
        let topic = self.topics.named(name)?;
        let partitions = each(
            (0..).zip(&topic.partitions),
            |(partition_index, partition)| {
                let (isr_nodes, offline_replicas) = partition
                    .replicas
                    .iter()
                    .partition(|id| self.nodes[id].is_up);
                MetadataResponsePartition {
                    error_code: code_of(partition.leader.ok_or(ErrorCode::LEADER_NOT_AVAILABLE)),
                    partition_index,
                    leader_id: partition.leader.unwrap_or(-1),
                    leader_epoch: partition.log.epoch(),
                    replica_nodes: partition.replicas.clone(),
                    isr_nodes,
                    offline_replicas,
                }
            },
        );
        Ok(MetadataResponseTopic {
            topic_id: topic.id,
            partitions,
            ..Default::default()
        })
    }

    pub fn find_coordinator(
        &mut self,
        call: &RequestContext,
        request: FindCoordinatorRequest,
    ) -> FindCoordinatorResponse {
        let find = |key: String| match call.admit().and(
            self.coordinator(&key)
                .ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE),
        ) {
            Ok(node_id) => {
                let node = &self.nodes[&node_id];
                Coordinator {
                    key,
                    node_id,
                    host: node.host.clone(),
                    port: node.port(),
                    ..Default::default()
                }
            }
            Err(error_code) => Coordinator {
                key,
                error_code,
                node_id: -1,
                port: -1,
                ..Default::default()
            },
        };
        let Coordinator {
            error_code,
            node_id,
            host,
            port,
            ..
        } = find(request.key);
        let coordinators = each(request.coordinator_keys, find);
        FindCoordinatorResponse {
            error_code,
            node_id,
            host,
            port,
            coordinators,
            ..Default::default()
        }
    }

    pub fn list_offsets(
        &mut self,
        call: &RequestContext,
        request: ListOffsetsRequest,
    ) -> ListOffsetsResponse {
        let topics = each(request.topics, |topic| ListOffsetsTopicResponse {
            partitions: each(topic.partitions, |asked| {
                let log = self.topics.led_by(
                    call,
                    &topic.name,
                    asked.partition_index,
                    asked.current_leader_epoch,
                );
                let found =
                    log.map(|log| find_offset(log, asked.timestamp, request.isolation_level));
                let (offset, timestamp, leader_epoch) =
                    found.unwrap_or_default().unwrap_or((-1, -1, -1));
                let (partition_index, error_code) = (asked.partition_index, code_of(found));
                ListOffsetsPartitionResponse {
                    partition_index,
                    error_code,
                    timestamp,
                    offset,
                    leader_epoch,
                }
            }),
            name: topic.name,
        });
        ListOffsetsResponse {
            topics,
            ..Default::default()
        }
    }

    pub fn offset_for_leader_epoch(
        &mut self,
        call: &RequestContext,
        request: OffsetForLeaderEpochRequest,
    ) -> OffsetForLeaderEpochResponse {
        let topics = each(request.topics, |topic| OffsetForLeaderTopicResult {
            partitions: each(topic.partitions, |asked| {
                let log = self.topics.led_by(
                    call,
                    &topic.topic,
                    asked.partition,
                    asked.current_leader_epoch,
                );
                let found = log
                    .ok()
                    .and_then(|log| log.end_of_epoch(asked.leader_epoch));
                let (leader_epoch, end_offset) = found.unwrap_or((-1, -1));
                EpochEndOffset {
                    error_code: code_of(log),
                    partition: asked.partition,
                    leader_epoch,
                    end_offset,
                }
            }),
            topic: topic.topic,
        });
        OffsetForLeaderEpochResponse {
            topics,
            ..Default::default()
        }
    }
}

/// The offset, time and leader epoch that a time, or one of the negative numbers that stand for a
/// place, leads to.
fn find_offset(log: &PartitionLog, time: i64, isolation_level: i8) -> Option<(i64, i64, i32)> {
    const LATEST: i64 = -1;
    const EARLIEST: i64 = -2;
    const MAX_TIMESTAMP: i64 = -3;

    let end = log.readable_end(isolation_level);
    let (offset, timestamp) = match time {
        LATEST => return Some((end, -1, log.epoch())),
        EARLIEST => return Some((log.start, -1, log.epoch_at(log.start))),
        MAX_TIMESTAMP => log.search(
            log.batches
                .iter()
                .map(|batch| batch.max_timestamp())
                .max()?,
        )?,
        _ => log.search(time)?,
    };
    (offset < end).then(|| (offset, timestamp, log.epoch_at(offset)))
}
