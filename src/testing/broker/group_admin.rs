//! The admin requests about groups.

use super::{
    Checked, ClusterState, RequestContext,
    classic_group::ClassicGroupState,
    code_of,
    consumer_group::{PartitionById, by_topic_id},
    each,
    groups::{Members, StoredGroup},
};
use crate::{
    error::ErrorCode,
    protocol::{
        Uuid, decode,
        messages::{
            delete_groups_response::*, list_groups_response::*, offset_delete_response::*, *,
        },
    },
    types::TopicPartition,
};

const CLIENT_HOST: &str = "/127.0.0.1";

impl ClusterState {
    pub fn list_groups(
        &mut self,
        call: &RequestContext,
        request: ListGroupsRequest,
    ) -> ListGroupsResponse {
        let passes = |filter: &[String], value: &str| {
            filter.is_empty() || filter.iter().any(|f| f.eq_ignore_ascii_case(value))
        };
        let own = self
            .groups
            .iter()
            .filter(|(id, _)| self.check_coordinator(call, id).is_ok());
        let mut groups = each(own, |(id, group)| {
            let (protocol_type, state, kind) = match &group.members {
                Members::Classic(group) => {
                    (group.protocol_type.as_str(), group.state_name(), "classic")
                }
                Members::Consumer(group) => ("consumer", group.state_name(), "consumer"),
            };
            let [group_id, protocol_type, group_state, group_type] =
                [id, protocol_type, state, kind].map(str::to_owned);
            ListedGroup {
                group_id,
                protocol_type,
                group_state,
                group_type,
            }
        });
        groups.retain(|g| {
            passes(&request.states_filter, &g.group_state)
                && passes(&request.types_filter, &g.group_type)
        });
        ListGroupsResponse {
            error_code: code_of(call.admit()),
            groups,
            ..Default::default()
        }
    }

    pub fn describe_groups(
        &mut self,
        call: &RequestContext,
        request: DescribeGroupsRequest,
    ) -> DescribeGroupsResponse {
        use describe_groups_response::*;

        let describe = |id: &str| {
            self.check_coordinator(call, id)?;
            let Some(Members::Classic(group)) = self.groups.get(id).map(|group| &group.members)
            else {
                require!(call.version < 6, GROUP_ID_NOT_FOUND);
                return Ok(DescribedGroup {
                    group_state: "Dead".into(),
                    ..Default::default()
                });
            };
            let is_stable = group.phase == ClassicGroupState::Stable;
            let members = each(&group.members, |member| DescribedGroupMember {
                member_id: member.id.clone(),
                group_instance_id: member.instance_id.clone(),
                client_id: member.client_id.clone(),
                client_host: CLIENT_HOST.into(),
                member_metadata: match member.metadata(&group.protocol) {
                    Some(metadata) if is_stable => metadata.clone(),
                    _ => Default::default(),
                },
                member_assignment: if is_stable {
                    member.assignment.clone()
                } else {
                    Default::default()
                },
            });
            Ok(DescribedGroup {
                group_state: group.state_name().into(),
                protocol_type: group.protocol_type.clone(),
                protocol_data: if is_stable {
                    group.protocol.clone()
                } else {
                    String::new()
                },
                members,
                ..Default::default()
            })
        };
        let groups = each(request.groups, |group_id| {
            let group = describe(&group_id).unwrap_or_else(|error_code| DescribedGroup {
                error_code,
                ..Default::default()
            });
            DescribedGroup { group_id, ..group }
        });
        DescribeGroupsResponse {
            groups,
            ..Default::default()
        }
    }

    pub fn consumer_group_describe(
        &mut self,
        call: &RequestContext,
        request: ConsumerGroupDescribeRequest,
    ) -> ConsumerGroupDescribeResponse {
        use consumer_group_describe_response::*;

        let assignment = |slots: Vec<&PartitionById>| {
            let named = |(topic_id, partitions): (Uuid, _)| {
                Some(TopicPartitions {
                    topic_id,
                    topic_name: self.topics.names.get(&topic_id)?.clone(),
                    partitions,
                })
            };
            Assignment {
                topic_partitions: by_topic_id(slots).filter_map(named).collect(),
            }
        };
        let describe = |id: &str| {
            let Members::Consumer(group) = &self.existing_group(call, id)?.members else {
                return Err(ErrorCode::GROUP_ID_NOT_FOUND);
            };
            let members = each(&group.members, |member| Member {
                member_id: member.id.clone(),
                instance_id: member.instance_id.clone(),
                rack_id: None,
                member_epoch: member.epoch,
                client_id: member.client_id.clone(),
                client_host: CLIENT_HOST.into(),
                subscribed_topic_names: member.names.clone(),
                subscribed_topic_regex: Some(member.pattern.clone()),
                assignment: assignment(member.assigned.keys().collect()),
                target_assignment: assignment(member.target.iter().collect()),
                member_type: 1,
            });
            Ok(DescribedGroup {
                group_state: group.state_name().into(),
                group_epoch: group.epoch,
                assignment_epoch: group.epoch,
                assignor_name: group.assignor().into(),
                members,
                ..Default::default()
            })
        };
        let groups = each(request.group_ids, |group_id| {
            let group = describe(&group_id).unwrap_or_else(|error_code| DescribedGroup {
                error_code,
                ..Default::default()
            });
            DescribedGroup { group_id, ..group }
        });
        ConsumerGroupDescribeResponse {
            groups,
            ..Default::default()
        }
    }

    pub fn delete_groups(
        &mut self,
        call: &RequestContext,
        request: DeleteGroupsRequest,
    ) -> DeleteGroupsResponse {
        let mut delete = |id: &str| {
            require!(
                self.existing_group(call, id)?.members.is_empty(),
                NON_EMPTY_GROUP
            );
            Ok(self.groups.remove(id))
        };
        let results = each(request.groups_names, |group_id| DeletableGroupResult {
            error_code: code_of(delete(&group_id)),
            group_id,
            ..Default::default()
        });
        DeleteGroupsResponse {
            results,
            ..Default::default()
        }
    }

    pub fn offset_delete(
        &mut self,
        call: &RequestContext,
        request: OffsetDeleteRequest,
    ) -> OffsetDeleteResponse {
        if let Err(error_code) = self.existing_group(call, &request.group_id) {
            return OffsetDeleteResponse {
                error_code,
                ..Default::default()
            };
        }
        let mut delete = |partition: TopicPartition| {
            self.topics.get(&partition)?;
            let id = self.topics.named(partition.topic())?.id;
            let group = self
                .groups
                .get_mut(&request.group_id)
                .ok_or(ErrorCode::GROUP_ID_NOT_FOUND)?;
            require!(
                !group.members.subscribe_to(partition.topic(), id),
                GROUP_SUBSCRIBED_TO_TOPIC
            );
            Ok(group.offsets.remove(&partition))
        };
        let topics = each(request.topics, |topic| OffsetDeleteResponseTopic {
            partitions: each(topic.partitions, |asked| OffsetDeleteResponsePartition {
                partition_index: asked.partition_index,
                error_code: code_of(delete(TopicPartition::new(
                    &*topic.name,
                    asked.partition_index,
                ))),
            }),
            name: topic.name,
        });
        OffsetDeleteResponse {
            topics,
            ..Default::default()
        }
    }

    fn existing_group(&self, call: &RequestContext, id: &str) -> Checked<&StoredGroup> {
        self.check_group(call, id)?;
        self.groups.get(id).ok_or(ErrorCode::GROUP_ID_NOT_FOUND)
    }
}

impl Members {
    fn subscribe_to(&self, name: &str, id: Uuid) -> bool {
        match self {
            Self::Consumer(group) => group
                .members
                .iter()
                .any(|member| member.topics.contains_key(&id)),
            // Until a protocol is chosen, a member may be reading any topic.
            Self::Classic(group) => group.members.iter().any(|member| {
                let bytes = member
                    .metadata(&group.protocol)
                    .filter(|bytes| bytes.len() >= 2);
                let subscription = bytes.and_then(|bytes| {
                    decode::<ConsumerProtocolSubscription>(bytes.slice(2..), 0).ok()
                });
                subscription.is_none_or(|subscription| {
                    subscription.topics.iter().any(|topic| topic == name)
                })
            }),
        }
    }
}
