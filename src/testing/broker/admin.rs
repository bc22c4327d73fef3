//! The admin requests about topics.

use super::{Checked, ClusterState, RequestContext, code_of, each};
use crate::{
    error::ErrorCode,
    protocol::messages::{
        create_partitions_response::*, create_topics_request::CreatableTopic,
        create_topics_response::*, delete_records_response::*, delete_topics_response::*, *,
    },
    types::TopicPartition,
};

impl ClusterState {
    pub fn create_topics(
        &mut self,
        call: &RequestContext,
        request: CreateTopicsRequest,
    ) -> CreateTopicsResponse {
        let topics = each(request.topics, |topic| {
            let created = call
                .admit()
                .and_then(|()| self.create(&topic, request.validate_only));
            let failed = |error_code| CreatableTopicResult {
                error_code,
                ..Default::default()
            };
            CreatableTopicResult {
                name: topic.name,
                error_message: None,
                ..created.unwrap_or_else(failed)
            }
        });
        CreateTopicsResponse {
            topics,
            ..Default::default()
        }
    }

    fn create(
        &mut self,
        asked: &CreatableTopic,
        validate_only: bool,
    ) -> Checked<CreatableTopicResult> {
        require!(asked.assignments.is_empty(), INVALID_REPLICA_ASSIGNMENT);
        let num_partitions = if asked.num_partitions == -1 {
            1
        } else {
            asked.num_partitions
        };
        let replicas = if asked.replication_factor == -1 {
            self.nodes.len()
        } else {
            asked.replication_factor as usize
        };
        self.check_new_topic(&asked.name, num_partitions, replicas)?;
        let mut result = CreatableTopicResult {
            num_partitions,
            replication_factor: replicas as i16,
            ..Default::default()
        };
        if !validate_only {
            let topic = self.create_topic(&asked.name, num_partitions, replicas)?;
            topic.configs.extend(
                asked
                    .configs
                    .iter()
                    .filter_map(|config| Some((config.name.clone(), config.value.clone()?))),
            );
            result.topic_id = topic.id;
        }
        Ok(result)
    }

    pub fn delete_topics(
        &mut self,
        call: &RequestContext,
        request: DeleteTopicsRequest,
    ) -> DeleteTopicsResponse {
        let responses = each(request.topic_names, |name| {
            let error_code = code_of(call.admit().and_then(|()| self.delete_topic(&name)));
            DeletableTopicResult {
                name,
                error_code,
                ..Default::default()
            }
        });
        DeleteTopicsResponse {
            responses,
            ..Default::default()
        }
    }

    pub fn create_partitions(
        &mut self,
        call: &RequestContext,
        request: CreatePartitionsRequest,
    ) -> CreatePartitionsResponse {
        let results = each(request.topics, |topic| {
            let outcome = call.admit().and_then(|()| {
                if request.validate_only {
                    self.check_growth(&topic.name, topic.count).map(drop)
                } else {
                    self.grow_topic(&topic.name, topic.count)
                }
            });
            CreatePartitionsTopicResult {
                name: topic.name,
                error_code: code_of(outcome),
                error_message: None,
            }
        });
        CreatePartitionsResponse {
            results,
            ..Default::default()
        }
    }

    pub fn delete_records(
        &mut self,
        call: &RequestContext,
        request: DeleteRecordsRequest,
    ) -> DeleteRecordsResponse {
        let mut delete = |name: &str, index, offset| {
            let end = self.topics.led_by(call, name, index, -1)?.end;
            require!((-1..=end).contains(&offset), OFFSET_OUT_OF_RANGE);
            let log = &mut self.topics.get_mut(&TopicPartition::new(name, index))?.log;
            log.delete_before(if offset == -1 { end } else { offset });
            Ok(log.start)
        };
        let topics = each(request.topics, |topic| DeleteRecordsTopicResult {
            partitions: each(topic.partitions, |asked| {
                let start = delete(&topic.name, asked.partition_index, asked.offset);
                let (partition_index, low_watermark) = (asked.partition_index, start.unwrap_or(-1));
                DeleteRecordsPartitionResult {
                    partition_index,
                    low_watermark,
                    error_code: code_of(start),
                }
            }),
            name: topic.name,
        });
        DeleteRecordsResponse {
            topics,
            ..Default::default()
        }
    }
}
