//! Describing share groups (KIP-932), and reading, resetting and deleting their offsets.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Admin, Member, Outcomes, ResetTo,
    call::{AdminCall, check, check_change, names},
    groups::{by_id, partitions_of},
    partitions::negative_offset,
    report::report,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{CoordinatorKind, ItemResults},
    protocol::messages::{
        AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest,
        DescribeShareGroupOffsetsRequest, ShareGroupDescribeRequest,
        alter_share_group_offsets_request::{
            AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
        },
        delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic,
        describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup,
        share_group_describe_response::DescribedGroup,
    },
    types::{TopicPartition, by_topic},
};

report! {
    /// A share group and its members.
    ShareGroupDescription {
        /// Its id.
        id: String => &str,
        /// Its state: `Stable` or `Empty`.
        state: String => &str,
        /// The broker's assignor.
        assignor: String => &str,
        /// The id of the broker that coordinates it.
        coordinator: i32 => i32,
        /// Its members, by id. Several may have the same partition.
        members: Vec<Member> => &[Member],
    }

    /// How far a share group has come in one partition.
    #[doc(alias = "SharePartitionOffsetInfo")]
    SharePartitionOffset {
        /// An offset before which every record is finished. Brokers store it only now and then, so
        /// it may stay behind while the lag is 0. There is none until a member first fetches from
        /// the partition.
        start_offset: Option<i64> => Option<i64>,
        /// How many offsets from there to the log's end are not finished. Brokers before Kafka 4.2
        /// do not say (KIP-1226).
        lag: Option<i64> => Option<i64>,
    }
}

/// Share groups need Kafka 4.1. [`list_groups`](Self::list_groups) and
/// [`delete_groups`](Self::delete_groups) cover them too.
impl Admin {
    /// Describes share groups. One that does not exist, or is another kind of group, has the code
    /// `GROUP_ID_NOT_FOUND`.
    #[doc(alias = "describeShareGroups")]
    pub async fn describe_share_groups(
        &self,
        groups: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, ShareGroupDescription> {
        let call = &AdminCall::new(self);
        let describe = |coordinator, group_ids| async move {
            let request = ShareGroupDescribeRequest {
                group_ids,
                ..Default::default()
            };
            let groups = call.ask(coordinator, &request).await?.groups.into_iter();
            Ok(Vec::from_iter(groups.map(|group| {
                (group.group_id.clone(), described(coordinator, group))
            })))
        };
        call.at_coordinators(names(groups), describe).await
    }

    /// The start offset and the lag of each partition that a share group has read. A group that
    /// does not exist has none.
    ///
    /// # Errors
    /// A failure to ask the group's coordinator.
    #[doc(alias = "listShareGroupOffsets")]
    pub async fn list_share_group_offsets(
        &self,
        group: &str,
    ) -> Result<Outcomes<TopicPartition, SharePartitionOffset>> {
        AdminCall::new(self).share_offsets(group).await
    }

    /// Sets the start offsets of a share group that has no members, and creates the group if need
    /// be. Every record from there on is delivered again, with a fresh delivery count.
    ///
    /// With members the code is `NON_EMPTY_GROUP`. A negative offset is `InvalidUse`.
    #[doc(alias = "alterShareGroupOffsets")]
    pub async fn alter_share_group_offsets(
        &self,
        group: &str,
        offsets: impl IntoIterator<Item = (TopicPartition, i64)>,
    ) -> Outcomes<TopicPartition, ()> {
        let offsets = offsets.into_iter().collect();
        AdminCall::new(self)
            .alter_share_offsets(group, offsets)
            .await
    }

    /// The offsets that [`reset_share_group_offsets`](Self::reset_share_group_offsets) would set
    /// now. It changes nothing.
    pub async fn plan_share_group_reset<'a>(
        &self,
        group: &str,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        to: ResetTo,
    ) -> Outcomes<TopicPartition, i64> {
        let partitions = partitions.into_iter().cloned().collect();
        AdminCall::new(self)
            .plan_share_reset(group, partitions, to)
            .await
    }

    /// Moves a share group that has no members, and gives its new start offsets. The errors are
    /// those of [`alter_share_group_offsets`](Self::alter_share_group_offsets).
    ///
    /// [`ResetTo::ShiftBy`] counts from the [start offset](SharePartitionOffset::start_offset), which
    /// may lie well before the first unfinished record.
    pub async fn reset_share_group_offsets<'a>(
        &self,
        group: &str,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        to: ResetTo,
    ) -> Outcomes<TopicPartition, i64> {
        let call = AdminCall::new(self);
        let partitions = partitions.into_iter().cloned().collect();
        let plan = call.plan_share_reset(group, partitions, to).await;
        let offsets = plan
            .values()
            .map(|(key, &offset)| (key.clone(), offset))
            .collect();
        let altered = call.alter_share_offsets(group, offsets).await;
        plan.try_map(|partition, offset| altered.0[partition].clone().map(|()| offset))
    }

    /// Makes a share group that has no members forget these topics. Its next member starts in them
    /// where the group's `share.auto.offset.reset` says.
    ///
    /// With members the code is `NON_EMPTY_GROUP`.
    #[doc(alias = "deleteShareGroupOffsets")]
    pub async fn delete_share_group_offsets(
        &self,
        group: &str,
        topics: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::new(self);
        let delete = |coordinator, topics: Vec<String>| async move {
            let row = |topic_name| DeleteShareGroupOffsetsRequestTopic { topic_name };
            let request = DeleteShareGroupOffsetsRequest {
                group_id: group.into(),
                topics: topics.into_iter().map(row).collect(),
            };
            let reply = call.ask(coordinator, &request).await?;
            let action = format_args!("cannot delete offsets of share group {group}");
            check_empty(reply.error_code, reply.error_message, action)?;
            Ok(Vec::from_iter(reply.responses.into_iter().map(|topic| {
                let name = topic.topic_name;
                let action =
                    format_args!("cannot delete the offsets of share group {group} for {name}");
                let result = check_change(topic.error_code, topic.error_message, action);
                (name, result)
            })))
        };
        call.at_coordinator(group, names(topics), delete).await
    }
}

impl AdminCall<'_> {
    async fn share_offsets(
        &self,
        group: &str,
    ) -> Result<Outcomes<TopicPartition, SharePartitionOffset>> {
        let ask = || {
            let read = |coordinator| self.share_offsets_at(coordinator, group);
            self.network
                .at_coordinator(&self.coordinators, CoordinatorKind::Group, group, read)
        };
        let action = "cannot read the share group's offsets";
        let mut offsets = Outcomes(BTreeMap::from_iter(self.retry(action, ask).await?));
        // Each partition has a share coordinator and a leader of its own, which may be moving.
        let unsettled = offsets
            .iter()
            .filter(|(_, it)| it.as_ref().is_err_and(Error::is_retriable));
        let unsettled = unsettled.map(|(partition, _)| partition.clone()).collect();
        let again = |coordinator, _| self.share_offsets_at(coordinator, group);
        offsets
            .0
            .extend(self.at_coordinator(group, unsettled, again).await);
        Ok(offsets)
    }

    async fn share_offsets_at(
        &self,
        coordinator: i32,
        group: &str,
    ) -> Result<ItemResults<TopicPartition, SharePartitionOffset>> {
        let request = DescribeShareGroupOffsetsRequest {
            groups: vec![DescribeShareGroupOffsetsRequestGroup {
                group_id: group.into(),
                topics: None,
            }],
        };
        let mut results = Vec::new();
        for reply in self.ask(coordinator, &request).await?.groups {
            let action = format_args!("cannot read the offsets of share group {group}");
            check(reply.error_code, reply.error_message, action)?;
            for topic in reply.topics {
                for row in topic.partitions {
                    let partition = TopicPartition::new(&*topic.topic_name, row.partition_index);
                    let action = format_args!(
                        "cannot read the offset of share group {group} for {partition}"
                    );
                    let offset = SharePartitionOffset {
                        start_offset: (row.start_offset >= 0).then_some(row.start_offset),
                        lag: (row.lag >= 0).then_some(row.lag),
                    };
                    let result = check(row.error_code, row.error_message, action).map(|()| offset);
                    results.push((partition, result));
                }
            }
        }
        Ok(results)
    }

    async fn alter_share_offsets(
        &self,
        group: &str,
        offsets: BTreeMap<TopicPartition, i64>,
    ) -> Outcomes<TopicPartition, ()> {
        let (offsets, negative): (BTreeMap<_, _>, BTreeMap<_, _>) =
            offsets.into_iter().partition(|(_, offset)| *offset >= 0);
        let offsets = &offsets;
        let alter = |coordinator, partitions: Vec<TopicPartition>| async move {
            let row = |key: &TopicPartition| AlterShareGroupOffsetsRequestPartition {
                partition_index: key.partition,
                start_offset: offsets[key],
            };
            let topics = by_topic(partitions.iter().map(|key| (key, row(key)))).into_iter();
            let topics = topics.map(|(name, partitions)| AlterShareGroupOffsetsRequestTopic {
                topic_name: name.into(),
                partitions,
            });
            let request = AlterShareGroupOffsetsRequest {
                group_id: group.into(),
                topics: topics.collect(),
            };
            let reply = self.ask(coordinator, &request).await?;
            let action = format_args!("cannot set offsets of share group {group}");
            check_empty(reply.error_code, reply.error_message, action)?;
            let mut results = Vec::new();
            for topic in reply.responses {
                for row in topic.partitions {
                    let partition = TopicPartition::new(&*topic.topic_name, row.partition_index);
                    let action = format_args!(
                        "cannot set the offset of share group {group} for {partition}"
                    );
                    let result = check_change(row.error_code, row.error_message, action);
                    results.push((partition, result));
                }
            }
            Ok(results)
        };
        let mut outcomes = self
            .at_coordinator(group, offsets.keys().cloned().collect(), alter)
            .await;
        for (partition, offset) in negative {
            let error = negative_offset(&partition, offset);
            outcomes.0.insert(partition, Err(error));
        }
        outcomes
    }

    async fn plan_share_reset(
        &self,
        group: &str,
        partitions: BTreeSet<TopicPartition>,
        to: ResetTo,
    ) -> Outcomes<TopicPartition, i64> {
        let ResetTo::ShiftBy(shift) = to else {
            return self.plan_reset(group, partitions, to).await;
        };
        let current = self.share_offsets(group).await;
        let shifted = |key: &TopicPartition| {
            let known = current.as_ref().map_err(Error::clone)?.get(key).cloned();
            match known.transpose()?.and_then(|it| it.start_offset) {
                Some(start) => Ok(start.saturating_add(shift)),
                None => {
                    let message =
                        format_args!("share group {group} has no offset for {key} to shift");
                    Err(Error::new(ErrorKind::NoOffset, message).with_partition(key))
                }
            }
        };
        let wanted = partitions.iter().map(|key| (key.clone(), shifted(key)));
        self.within_logs(Outcomes(wanted.collect())).await
    }
}

/// As [`check_change`], for a change that only a group without members takes.
fn check_empty(
    code: ErrorCode,
    message: Option<String>,
    action: impl std::fmt::Display,
) -> Result<()> {
    match code {
        ErrorCode::NON_EMPTY_GROUP => check_change(
            code,
            Some("The group has members; stop them first".into()),
            action,
        ),
        _ => check_change(code, message, action),
    }
}

fn described(coordinator: i32, group: DescribedGroup) -> Result<ShareGroupDescription> {
    let action = format_args!("cannot describe share group {}", group.group_id);
    check(group.error_code, group.error_message, action)?;
    let members = group.members.into_iter().map(|member| {
        let topics = member.assignment.topic_partitions.iter();
        let assigned = topics.flat_map(|topic| partitions_of(&topic.topic_name, &topic.partitions));
        Member::new(
            member.member_id,
            None,
            member.client_id,
            member.client_host,
            assigned.collect(),
        )
    });
    Ok(ShareGroupDescription {
        id: group.group_id,
        state: group.group_state,
        assignor: group.assignor_name,
        coordinator,
        members: by_id(members),
    })
}
