//! Listing, describing and deleting groups of both protocols.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change, names},
    report::report,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{ItemResults, SendOptions},
    protocol::{
        consumer_protocol::decode_assignment,
        messages::{
            ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest,
            LeaveGroupRequest, ListGroupsRequest, consumer_group_describe_response as consumer,
            describe_groups_response as classic, leave_group_request::MemberIdentity,
        },
    },
    types::TopicPartition,
};

const CONSUMER: &str = "consumer";
const CLASSIC: &str = "classic";

report! {
    /// A group in a listing.
    #[doc(alias = "ConsumerGroupListing")]
    GroupListing {
        /// Its id.
        id: String => &str,
        /// The rebalance protocol: `classic`, `consumer` (KIP-848), `share` or `streams`.
        group_type: String => &str,
        /// What its members are: `consumer`, `connect`, or empty if it has only ever stored
        /// offsets.
        protocol_type: String => &str,
        /// Its state, such as `Stable` or `Empty`. Brokers before Kafka 2.6 leave it out.
        state: Option<String> => Option<&str>,
    }

    /// A group and its members.
    #[doc(alias("ConsumerGroupDescription", "GroupInfo"))]
    GroupDescription {
        /// Its id.
        id: String => &str,
        /// The rebalance protocol: `classic` or `consumer` (KIP-848).
        group_type: &'static str => &str,
        /// What its members are: `consumer`, `connect`, or empty if it has only ever stored
        /// offsets.
        protocol_type: String => &str,
        /// Its state, such as `Stable`, `Empty`, `PreparingRebalance` or `Reconciling`.
        state: String => &str,
        /// The assignor in use; empty if there is none now.
        assignor: String => &str,
        /// The id of the broker that coordinates it.
        coordinator: i32 => i32,
        /// Its members, by id.
        members: Vec<Member> => &[Member],
    }

    /// A member of a group.
    #[doc(alias("MemberDescription", "GroupMemberInfo"))]
    Member {
        /// Its id in the group.
        member_id: String => &str,
        /// Its `group.instance.id`, if it is static.
        instance_id: Option<String> => Option<&str>,
        /// Its `client.id`.
        client_id: String => &str,
        /// Where it connects from, as the broker writes that: `/10.0.0.7`.
        host: String => &str,
        /// The partitions that it owns, in order. Empty while a classic group rebalances, and if it
        /// is no consumer.
        assignment: Vec<TopicPartition> => &[TopicPartition],
    }
}

impl Admin {
    /// The groups that each broker coordinates, by broker id. A broker that is down hides only its
    /// own.
    ///
    /// # Errors
    /// Only if no broker tells which brokers there are.
    #[doc(alias("listGroups", "listConsumerGroups", "fetch_group_list"))]
    pub async fn list_groups(&self) -> Result<Outcomes<i32, Vec<GroupListing>>> {
        let call = &AdminCall::new(self);
        let list = |broker| async move {
            let reply = call.ask(broker, &ListGroupsRequest::default()).await?;
            check(
                reply.error_code,
                None,
                format_args!("cannot list the groups of broker {broker}"),
            )?;
            let groups = reply.groups.into_iter().map(|group| GroupListing {
                id: group.group_id,
                group_type: if group.group_type.is_empty() {
                    CLASSIC.into()
                } else {
                    group.group_type.to_lowercase()
                },
                protocol_type: group.protocol_type,
                state: Some(group.group_state).filter(|state| !state.is_empty()),
            });
            Ok(groups.collect())
        };
        call.at_every_broker(list).await
    }

    /// Describes classic and KIP-848 groups. One that does not exist has the code
    /// `GROUP_ID_NOT_FOUND`.
    #[doc(alias("describeConsumerGroups", "describeClassicGroups"))]
    pub async fn describe_groups(
        &self,
        groups: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, GroupDescription> {
        AdminCall::new(self).describe_groups(names(groups)).await
    }

    /// Deletes groups with their offsets. One that has members has the code `NON_EMPTY_GROUP`.
    #[doc(alias = "deleteConsumerGroups")]
    pub async fn delete_groups(
        &self,
        groups: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::new(self);
        let delete = |coordinator, groups_names| async move {
            let reply = call
                .ask(coordinator, &DeleteGroupsRequest { groups_names })
                .await?;
            let answers = reply.results.into_iter().map(|group| {
                let action = format_args!("cannot delete group {}", group.group_id);
                (
                    group.group_id.clone(),
                    check_change(group.error_code, group.error_message, action),
                )
            });
            Ok(answers.collect())
        };
        call.at_coordinators(names(groups), delete).await
    }

    /// Removes static members by their `group.instance.id`, so that the group shares out their
    /// partitions at once and not after their session. One that still runs joins again. It needs
    /// Kafka 2.4.
    ///
    /// An instance that is no member has the code `UNKNOWN_MEMBER_ID`.
    #[doc(alias = "removeMembersFromConsumerGroup")]
    pub async fn remove_static_members(
        &self,
        group: &str,
        instance_ids: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::new(self);
        let remove = |coordinator, instance_ids: Vec<String>| async move {
            let members = instance_ids.into_iter().map(|id| MemberIdentity {
                member_id: String::new(),
                group_instance_id: Some(id),
                reason: Some("removed by an administrator".into()),
            });
            let request = LeaveGroupRequest {
                group_id: group.into(),
                member_id: String::new(),
                members: members.collect(),
            };
            // Version 3 added the list of members (KIP-345).
            let options = SendOptions::versions(3..=i16::MAX);
            let reply = call.ask_with(coordinator, &request, options).await?;
            let action = format_args!("cannot remove members of group {group}");
            check_change(reply.error_code, None, action)?;
            let answers = reply.members.into_iter().map(|member| {
                let id = member.group_instance_id.unwrap_or_default();
                let action = format!("cannot remove instance {id} from group {group}");
                (id, check_change(member.error_code, None, action))
            });
            Ok(answers.collect())
        };
        call.at_coordinator(group, names(instance_ids), remove)
            .await
    }
}

impl AdminCall<'_> {
    pub(super) async fn describe_groups(
        &self,
        groups: BTreeSet<String>,
    ) -> Outcomes<String, GroupDescription> {
        self.at_coordinators(groups, |coordinator, groups| {
            self.describe_at(coordinator, groups)
        })
        .await
    }

    /// DescribeGroups knows only classic groups. Those that it calls GROUP_ID_NOT_FOUND are asked
    /// for again with ConsumerGroupDescribe (KIP-848).
    async fn describe_at(
        &self,
        coordinator: i32,
        groups: Vec<String>,
    ) -> Result<ItemResults<String, GroupDescription>> {
        let reply = self
            .ask(
                coordinator,
                &DescribeGroupsRequest {
                    groups,
                    ..Default::default()
                },
            )
            .await?;
        let mut answers: Vec<_> = reply
            .groups
            .into_iter()
            .map(|group| {
                (
                    group.group_id.clone(),
                    from_classic_group(coordinator, group),
                )
            })
            .collect();
        let missing = answers
            .iter()
            .filter(|(_, answer)| answer.as_ref().is_err_and(is_not_found));
        let group_ids: Vec<_> = missing.map(|(group, _)| group.clone()).collect();
        if group_ids.is_empty() {
            return Ok(answers);
        }
        let request = ConsumerGroupDescribeRequest {
            group_ids,
            ..Default::default()
        };
        match self.ask(coordinator, &request).await {
            Ok(reply) => {
                let known = reply
                    .groups
                    .into_iter()
                    .filter(|group| group.error_code != ErrorCode::UNSUPPORTED_VERSION);
                answers.extend(known.map(|group| {
                    (
                        group.group_id.clone(),
                        from_consumer_group(coordinator, group),
                    )
                }));
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            Err(error) => return Err(error),
        }
        Ok(answers)
    }
}

pub(super) fn is_not_found(error: &Error) -> bool {
    error.code() == Some(ErrorCode::GROUP_ID_NOT_FOUND)
}

fn from_classic_group(
    coordinator: i32,
    group: classic::DescribedGroup,
) -> Result<GroupDescription> {
    // Before Kafka 4.0 (KIP-1043) a broker describes a group that does not exist as `Dead`.
    let dead = group.error_code == ErrorCode::NONE && group.group_state == "Dead";
    let code = if dead {
        ErrorCode::GROUP_ID_NOT_FOUND
    } else {
        group.error_code
    };
    check(
        code,
        group.error_message,
        format_args!("cannot describe group {}", group.group_id),
    )?;
    let members = group.members.into_iter().map(|member| {
        let assignment = Member::classic_assignment(&group.protocol_type, member.member_assignment);
        Member::new(
            member.member_id,
            member.group_instance_id,
            member.client_id,
            member.client_host,
            assignment,
        )
    });
    Ok(GroupDescription {
        id: group.group_id,
        group_type: CLASSIC,
        members: by_id(members),
        protocol_type: group.protocol_type,
        state: group.group_state,
        assignor: group.protocol_data,
        coordinator,
    })
}

fn from_consumer_group(
    coordinator: i32,
    group: consumer::DescribedGroup,
) -> Result<GroupDescription> {
    check(
        group.error_code,
        group.error_message,
        format_args!("cannot describe group {}", group.group_id),
    )?;
    let members = group.members.into_iter().map(|member| {
        let topics = member.assignment.topic_partitions.iter();
        let owned = topics.flat_map(|topic| partitions_of(&topic.topic_name, &topic.partitions));
        Member::new(
            member.member_id,
            member.instance_id,
            member.client_id,
            member.client_host,
            owned.collect(),
        )
    });
    Ok(GroupDescription {
        id: group.group_id,
        group_type: CONSUMER,
        members: by_id(members),
        protocol_type: CONSUMER.into(),
        state: group.group_state,
        assignor: group.assignor_name,
        coordinator,
    })
}

pub(super) fn by_id(members: impl Iterator<Item = Member>) -> Vec<Member> {
    let mut members: Vec<_> = members.collect();
    members.sort_by(|a, b| a.member_id.cmp(&b.member_id));
    members
}

impl Member {
    pub(super) fn new(
        member_id: String,
        instance_id: Option<String>,
        client_id: String,
        host: String,
        assignment: BTreeSet<TopicPartition>,
    ) -> Self {
        Self {
            member_id,
            instance_id,
            client_id,
            host,
            assignment: assignment.into_iter().collect(),
        }
    }

    /// The bytes are whatever the group's leader wrote. If they are no assignment, the rest is
    /// still worth showing.
    pub(super) fn classic_assignment(
        protocol_type: &str,
        bytes: Bytes,
    ) -> BTreeSet<TopicPartition> {
        if protocol_type != CONSUMER {
            return BTreeSet::new();
        }
        let decoded = decode_assignment(bytes).unwrap_or_default();
        decoded
            .assigned_partitions
            .iter()
            .flat_map(|topic| partitions_of(&topic.topic, &topic.partitions))
            .collect()
    }
}

pub(super) fn partitions_of(topic: &str, numbers: &[i32]) -> impl Iterator<Item = TopicPartition> {
    let topic = Arc::<str>::from(topic);
    numbers
        .iter()
        .map(move |&number| TopicPartition::new(topic.clone(), number))
}
