//! Reading, changing, resetting and deleting a group's committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Admin, Outcomes,
    call::{AdminCall, check_change, final_if_unknown},
    partitions::{boundary, negative_offset},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{CoordinatorKind, EARLIEST, LATEST, Lane},
    protocol::messages::{
        OffsetDeleteRequest,
        offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic},
    },
    types::{
        GroupMetadata, IsolationLevel::ReadUncommitted, OffsetAndMetadata, TopicPartition, by_topic,
    },
};

/// Where a reset puts a group. An offset outside the log becomes the log's start or end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResetTo {
    /// The start of the log.
    Earliest,
    /// The end of the log.
    Latest,
    /// This offset.
    Offset(i64),
    /// The first record at or after this time, in milliseconds since the Unix epoch, or else the
    /// end.
    Timestamp(i64),
    /// This far from the committed offset; back if it is negative. With none committed it is an
    /// error, `NoOffset`.
    ShiftBy(i64),
}

impl Admin {
    /// Every offset that `group` has committed. A group that does not exist has none.
    ///
    /// # Errors
    /// A failure to ask the group's coordinator.
    #[doc(alias = "listConsumerGroupOffsets")]
    pub async fn list_group_offsets(
        &self,
        group: &str,
    ) -> Result<Outcomes<TopicPartition, OffsetAndMetadata>> {
        AdminCall::new(self).group_offsets(group).await
    }

    /// Commits offsets for a group that has no members, and creates the group if need be.
    ///
    /// With members the code is `UNKNOWN_MEMBER_ID`. A negative offset is `InvalidUse`.
    #[doc(alias = "alterConsumerGroupOffsets")]
    pub async fn alter_group_offsets(
        &self,
        group: &str,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Outcomes<TopicPartition, ()> {
        let offsets = offsets
            .into_iter()
            .map(|(partition, offset)| (partition, offset.into()))
            .collect();
        AdminCall::new(self).commit(group, offsets).await
    }

    /// The offsets that [`reset_group_offsets`](Self::reset_group_offsets) would commit now. It
    /// changes nothing.
    pub async fn plan_reset<'a>(
        &self,
        group: &str,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        to: ResetTo,
    ) -> Outcomes<TopicPartition, i64> {
        AdminCall::new(self)
            .plan_reset(group, partitions.into_iter().cloned().collect(), to)
            .await
    }

    /// Moves a group that has no members, and gives its new offsets.
    /// The errors are those of [`alter_group_offsets`](Self::alter_group_offsets).
    pub async fn reset_group_offsets<'a>(
        &self,
        group: &str,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        to: ResetTo,
    ) -> Outcomes<TopicPartition, i64> {
        let call = AdminCall::new(self);
        let plan = call
            .plan_reset(group, partitions.into_iter().cloned().collect(), to)
            .await;
        let offsets = plan
            .values()
            .map(|(partition, &offset)| (partition.clone(), offset.into()))
            .collect();
        let committed = call.commit(group, offsets).await;
        plan.try_map(|partition, offset| committed.0[partition].clone().map(|()| offset))
    }

    /// Makes `group` forget its offsets for some partitions. It needs Kafka 2.4.
    ///
    /// While a member subscribes to the topic the code is `GROUP_SUBSCRIBED_TO_TOPIC`.
    #[doc(alias = "deleteConsumerGroupOffsets")]
    pub async fn delete_group_offsets<'a>(
        &self,
        group: &str,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Outcomes<TopicPartition, ()> {
        let call = &AdminCall::new(self);
        let delete = |coordinator, partitions: Vec<TopicPartition>| async move {
            let row = |key: &TopicPartition| OffsetDeleteRequestPartition {
                partition_index: key.partition,
            };
            let topics = by_topic(partitions.iter().map(|key| (key, row(key)))).into_iter();
            let topics = topics.map(|(name, partitions)| OffsetDeleteRequestTopic {
                name: name.into(),
                partitions,
            });
            let request = OffsetDeleteRequest {
                group_id: group.into(),
                topics: topics.collect(),
            };
            let reply = call.ask(coordinator, &request).await?;
            check_change(
                reply.error_code,
                None,
                format_args!("cannot delete offsets of group {group}"),
            )?;
            let mut results = Vec::new();
            for topic in reply.topics {
                for row in topic.partitions {
                    let partition = TopicPartition::new(&*topic.name, row.partition_index);
                    let action =
                        format_args!("cannot delete the offset of group {group} for {partition}");
                    let result = check_change(row.error_code, None, action);
                    results.push((partition, result));
                }
            }
            Ok(results)
        };
        call.at_coordinator(group, partitions.into_iter().cloned().collect(), delete)
            .await
    }
}

impl AdminCall<'_> {
    /// Offsets that an open transaction may yet change are given as they stand, since it may stay
    /// open for minutes.
    pub(super) async fn group_offsets(
        &self,
        group: &str,
    ) -> Result<Outcomes<TopicPartition, OffsetAndMetadata>> {
        let read = |node| self.network.committed_offsets(node, group, None, false);
        let fetch = || {
            self.network
                .at_coordinator(&self.coordinators, CoordinatorKind::Group, group, read)
        };
        let offsets = self.retry("cannot read the group's offsets", fetch).await?;
        Ok(Outcomes(
            offsets
                .into_iter()
                .filter_map(|(key, offset)| Some((key, offset.transpose()?)))
                .collect(),
        ))
    }

    async fn commit(
        &self,
        group: &str,
        offsets: BTreeMap<TopicPartition, OffsetAndMetadata>,
    ) -> Outcomes<TopicPartition, ()> {
        let (offsets, negative): (BTreeMap<_, _>, BTreeMap<_, _>) = offsets
            .into_iter()
            .partition(|(_, offset)| offset.offset >= 0);
        let offsets = &offsets;
        // Without a member id and a generation, a coordinator takes a commit only for an empty
        // group.
        let outsider = &GroupMetadata::new(group);
        let commit = |coordinator, partitions: Vec<TopicPartition>| async move {
            let offsets = partitions
                .into_iter()
                .map(|key| (key.clone(), offsets[&key].clone()))
                .collect();
            let connection = self.network.connection(coordinator, Lane::Control);
            let answers = self
                .within(
                    "the commit",
                    self.network.commit_offsets(&connection, outsider, &offsets),
                )
                .await?;
            Ok(answers
                .into_iter()
                .map(|(partition, answer)| (partition, answer.map_err(explain_refusal)))
                .collect())
        };
        let mut outcomes = self
            .at_coordinator(group, offsets.keys().cloned().collect(), commit)
            .await;
        for (partition, offset) in negative {
            let error = negative_offset(&partition, offset.offset);
            outcomes.0.insert(partition, Err(error));
        }
        outcomes
    }

    pub(super) async fn plan_reset(
        &self,
        group: &str,
        partitions: BTreeSet<TopicPartition>,
        to: ResetTo,
    ) -> Outcomes<TopicPartition, i64> {
        let at = |time| {
            self.offsets(
                partitions.iter().map(|key| (key.clone(), time)).collect(),
                ReadUncommitted,
            )
        };
        let wanted = match to {
            ResetTo::Earliest => return at(EARLIEST).await.try_map(boundary),
            ResetTo::Latest => return at(LATEST).await.try_map(boundary),
            ResetTo::Offset(offset) => Outcomes(
                partitions
                    .iter()
                    .map(|key| (key.clone(), Ok(offset)))
                    .collect(),
            ),
            ResetTo::Timestamp(time) => {
                // The end comes first. Asked for afterwards, it would lie past records that the
                // time did not find yet.
                let ends = at(LATEST).await.try_map(boundary);
                return at(time.max(0)).await.try_map(|key, found| match found {
                    Some(found) => Ok(found.offset),
                    None => ends.0[key].clone(),
                });
            }
            ResetTo::ShiftBy(shift) => {
                let committed = self.group_offsets(group).await;
                let shifted =
                    |key: &TopicPartition| match committed.as_ref().map_err(Error::clone)?.get(key)
                    {
                        Some(offset) => offset
                            .clone()
                            .map(|offset| offset.offset.saturating_add(shift)),
                        None => {
                            let message =
                                format_args!("group {group} has no offset for {key} to shift");
                            Err(Error::new(ErrorKind::NoOffset, message).with_partition(key))
                        }
                    };
                Outcomes(
                    partitions
                        .iter()
                        .map(|key| (key.clone(), shifted(key)))
                        .collect(),
                )
            }
        };
        self.within_logs(wanted).await
    }

    /// Moves each offset that lies outside its log to the log's start or end.
    pub(super) async fn within_logs(
        &self,
        wanted: Outcomes<TopicPartition, i64>,
    ) -> Outcomes<TopicPartition, i64> {
        let at = |time| {
            let times = wanted.iter().map(|(key, _)| (key.clone(), time));
            self.offsets(times.collect(), ReadUncommitted)
        };
        let starts = at(EARLIEST).await.try_map(boundary);
        let ends = at(LATEST).await.try_map(boundary);
        wanted.try_map(|key, offset| {
            let start = starts.0[key].clone()?;
            let end = ends.0[key].clone()?;
            Ok(offset.max(start).min(end))
        })
    }
}

fn explain_refusal(error: Error) -> Error {
    match error.code() {
        Some(ErrorCode::UNKNOWN_MEMBER_ID | ErrorCode::REBALANCE_IN_PROGRESS) => {
            error.advice("The group has members; stop them first")
        }
        _ => final_if_unknown(error),
    }
}
