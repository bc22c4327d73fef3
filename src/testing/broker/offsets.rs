//! Committed offsets, plain and transactional.

use super::{
    Checked, ClusterState, RequestContext,
    classic_group::ClassicGroupState,
    code_of, each,
    groups::{Members, StoredGroup},
    transactions::{Participant, TxnProducer},
};
use crate::{
    error::ErrorCode,
    protocol::messages::{
        offset_commit_response::*, offset_fetch_request::*, offset_fetch_response::*, *,
    },
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition, by_topic},
};

const MAX_METADATA_BYTES: usize = 4096;

/// Is given the group, the partition and the offset.
#[cfg(test)]
pub(crate) type CommitObserver = Box<dyn Fn(&str, &TopicPartition, &OffsetAndMetadata) + Send>;

#[derive(Clone)]
pub(crate) struct StoredOffset {
    pub offset: OffsetAndMetadata,
    /// Of two commits the one written later counts, even if the other's transaction ends later
    /// still.
    order: i64,
}

impl ClusterState {
    pub fn offset_commit(
        &mut self,
        call: &RequestContext,
        request: OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        let member = GroupMetadata {
            group_id: request.group_id,
            generation: request.generation_id_or_member_epoch,
            member_id: request.member_id,
            instance_id: request.group_instance_id,
        };
        let mut commit = CheckedOffsets::default();
        for topic in &request.topics {
            for p in &topic.partitions {
                let partition = self
                    .topics
                    .find(&topic.name, topic.topic_id, p.partition_index);
                commit.add(
                    partition,
                    p.committed_offset,
                    p.committed_leader_epoch,
                    &p.committed_metadata,
                );
            }
        }
        let outcome = self
            .check_group(call, &member.group_id)
            .and_then(|()| self.store(call, &member, &commit, None));
        let mut codes = commit.codes(match outcome {
            Err(ErrorCode::GROUP_ID_NOT_FOUND) if call.version < 9 => {
                Err(ErrorCode::ILLEGAL_GENERATION)
            }
            other => other,
        });
        let topics = request
            .topics
            .into_iter()
            .map(|topic| OffsetCommitResponseTopic {
                partitions: (topic.partitions.iter().zip(&mut codes))
                    .map(|(p, error_code)| OffsetCommitResponsePartition {
                        partition_index: p.partition_index,
                        error_code,
                    })
                    .collect(),
                name: topic.name,
                topic_id: topic.topic_id,
            });
        OffsetCommitResponse {
            topics: topics.collect(),
            ..Default::default()
        }
    }

    pub fn txn_offset_commit(
        &mut self,
        call: &RequestContext,
        request: TxnOffsetCommitRequest,
    ) -> TxnOffsetCommitResponse {
        use txn_offset_commit_response::*;

        let member = GroupMetadata {
            group_id: request.group_id,
            generation: request.generation_id_or_member_epoch,
            member_id: request.member_id,
            instance_id: request.group_instance_id,
        };
        let mut commit = CheckedOffsets::default();
        for topic in &request.topics {
            for p in &topic.partitions {
                let partition = self
                    .topics
                    .find(&topic.name, topic.topic_id, p.partition_index);
                commit.add(
                    partition,
                    p.committed_offset,
                    p.committed_leader_epoch,
                    &p.committed_metadata,
                );
            }
        }
        let producer = TxnProducer {
            id: request.producer_id,
            epoch: request.producer_epoch,
        };
        let outcome = self.check_group(call, &member.group_id).and_then(|()| {
            let group = Participant::Group(member.group_id.clone());
            self.check_write(
                call,
                &request.transactional_id,
                producer,
                group,
                call.version - 4,
            )?;
            self.store(call, &member, &commit, Some(producer.id))
        });
        let mut codes = commit.codes(match outcome {
            Err(ErrorCode::GROUP_ID_NOT_FOUND | ErrorCode::STALE_MEMBER_EPOCH)
                if call.version < 6 =>
            {
                Err(ErrorCode::ILLEGAL_GENERATION)
            }
            other => other,
        });
        let topics = request
            .topics
            .into_iter()
            .map(|topic| TxnOffsetCommitResponseTopic {
                partitions: (topic.partitions.iter().zip(&mut codes))
                    .map(|(p, error_code)| TxnOffsetCommitResponsePartition {
                        partition_index: p.partition_index,
                        error_code,
                    })
                    .collect(),
                name: topic.name,
                topic_id: topic.topic_id,
            });
        TxnOffsetCommitResponse {
            topics: topics.collect(),
            ..Default::default()
        }
    }

    fn store(
        &mut self,
        call: &RequestContext,
        member: &GroupMetadata,
        commit: &CheckedOffsets,
        producer: Option<i64>,
    ) -> Checked {
        require!(
            member.generation < 0 || self.groups.contains_key(&member.group_id),
            GROUP_ID_NOT_FOUND
        );
        let order = self.next_id();
        let group = self.groups.entry(member.group_id.clone()).or_default();
        let anonymous =
            member.generation < 0 && member.member_id.is_empty() && member.instance_id.is_none();
        match &mut group.members {
            members
                if member.generation < 0 && members.is_empty()
                    || anonymous && producer.is_some() => {}
            Members::Classic(group) => {
                group.hear(
                    call,
                    &member.member_id,
                    member.instance_id.as_deref(),
                    member.generation,
                )?;
                require!(
                    group.phase != ClassicGroupState::Syncing || producer.is_some(),
                    REBALANCE_IN_PROGRESS
                );
            }
            Members::Consumer(group) => {
                let known = group.member(&member.member_id)?;
                require!(call.version >= 9 || producer.is_some(), UNSUPPORTED_VERSION);
                let held_since_then = commit.valid().all(|(partition, _)| {
                    let slot = (
                        self.topics.by_name[partition.topic()].id,
                        partition.partition,
                    );
                    known
                        .held_since(&slot)
                        .is_some_and(|since| (since..known.epoch).contains(&member.generation))
                });
                let forgiven = self.settings.accepts_older_member_epochs && held_since_then;
                require!(
                    member.generation == known.epoch || forgiven,
                    STALE_MEMBER_EPOCH
                );
            }
        }
        let offsets = producer.map_or(&mut group.offsets, |producer| {
            group.pending.entry(producer).or_default()
        });
        offsets.extend(
            commit
                .valid()
                .cloned()
                .map(|(partition, offset)| (partition, StoredOffset { offset, order })),
        );
        #[cfg(test)]
        if let (Some(observe), None) = (&self.on_commit, producer) {
            for (partition, offset) in commit.valid() {
                observe(&member.group_id, partition, offset);
            }
        }
        Ok(())
    }

    pub fn offset_fetch(
        &mut self,
        call: &RequestContext,
        request: OffsetFetchRequest,
    ) -> OffsetFetchResponse {
        let fetch = |asked: OffsetFetchRequestGroup| {
            let topics = self.offsets_of(call, &asked, request.require_stable);
            let error_code = code_of(topics.as_ref().map_err(|&code| code));
            OffsetFetchResponseGroup {
                group_id: asked.group_id,
                error_code,
                topics: topics.unwrap_or_default(),
            }
        };
        if call.version >= 8 {
            return OffsetFetchResponse {
                groups: request.groups.into_iter().map(fetch).collect(),
                ..Default::default()
            };
        }
        // Before version 8 the same fields, for one group, stand at the top level.
        let topics = request.topics.map(|topics| {
            each(
                topics,
                |OffsetFetchRequestTopic {
                     name,
                     partition_indexes,
                 }| OffsetFetchRequestTopics {
                    name,
                    partition_indexes,
                },
            )
        });
        let group = fetch(OffsetFetchRequestGroup {
            group_id: request.group_id,
            topics,
            ..Default::default()
        });
        let topics = each(group.topics, |topic| OffsetFetchResponseTopic {
            name: topic.name,
            partitions: each(topic.partitions, |p| OffsetFetchResponsePartition {
                partition_index: p.partition_index,
                committed_offset: p.committed_offset,
                committed_leader_epoch: p.committed_leader_epoch,
                metadata: p.metadata,
                error_code: p.error_code,
            }),
        });
        OffsetFetchResponse {
            topics,
            error_code: group.error_code,
            ..Default::default()
        }
    }

    fn offsets_of(
        &self,
        call: &RequestContext,
        asked: &OffsetFetchRequestGroup,
        require_stable: bool,
    ) -> Checked<Vec<OffsetFetchResponseTopics>> {
        // This code belongs to a partition; any other that a test asks for refuses the whole group.
        let unstable = call.refusal == Some(ErrorCode::UNSTABLE_OFFSET_COMMIT);
        if !unstable {
            self.check_coordinator(call, &asked.group_id)?;
        }
        let empty = StoredGroup::default();
        let group = self.groups.get(&asked.group_id).unwrap_or(&empty);
        if let Members::Consumer(group) = &group.members
            && (asked.member_id.is_some() || asked.member_epoch >= 0)
        {
            let member = group.member(asked.member_id.as_deref().unwrap_or_default())?;
            require!(member.epoch == asked.member_epoch, STALE_MEMBER_EPOCH);
        }

        let everything = || {
            each(
                by_topic(group.offsets.keys().map(|p| (p, p.partition))),
                |(name, partition_indexes)| OffsetFetchRequestTopics {
                    name: name.to_owned(),
                    partition_indexes,
                },
            )
        };
        let look_up = |name: &str, index| {
            let partition = TopicPartition::new(name, index);
            let pending = group
                .pending
                .values()
                .any(|offsets| offsets.contains_key(&partition));
            require!(
                !(unstable || require_stable && pending),
                UNSTABLE_OFFSET_COMMIT
            );
            Ok(group.offsets.get(&partition).map(|commit| &commit.offset))
        };
        Ok(each(
            asked.topics.clone().unwrap_or_else(everything),
            |topic| OffsetFetchResponseTopics {
                partitions: each(topic.partition_indexes, |partition_index| {
                    let found = look_up(&topic.name, partition_index);
                    let offset = found.unwrap_or_default();
                    OffsetFetchResponsePartitions {
                        partition_index,
                        committed_offset: offset.map_or(-1, |offset| offset.offset),
                        committed_leader_epoch: offset
                            .and_then(|offset| offset.leader_epoch)
                            .unwrap_or(-1),
                        metadata: Some(
                            offset
                                .map(|offset| offset.metadata.clone())
                                .unwrap_or_default(),
                        ),
                        error_code: code_of(found),
                    }
                }),
                name: topic.name,
            },
        ))
    }
}

impl StoredGroup {
    pub fn end_transaction(&mut self, producer: i64, committed: bool) {
        let pending = self.pending.remove(&producer).unwrap_or_default();
        if !committed {
            return;
        }
        for (partition, commit) in pending {
            if self
                .offsets
                .get(&partition)
                .is_none_or(|current| current.order < commit.order)
            {
                self.offsets.insert(partition, commit);
            }
        }
    }

    pub fn forget_topic(&mut self, name: &str) {
        for offsets in self.pending.values_mut().chain([&mut self.offsets]) {
            offsets.retain(|partition, _| partition.topic() != name);
        }
    }
}

/// The offsets of one request, in its order, each valid or refused.
#[derive(Default)]
struct CheckedOffsets(Vec<Checked<(TopicPartition, OffsetAndMetadata)>>);

impl CheckedOffsets {
    fn add(
        &mut self,
        partition: Checked<TopicPartition>,
        offset: i64,
        epoch: i32,
        metadata: &Option<String>,
    ) {
        let metadata = metadata.clone().unwrap_or_default();
        self.0.push(partition.and_then(|partition| {
            require!(
                metadata.len() <= MAX_METADATA_BYTES,
                OFFSET_METADATA_TOO_LARGE
            );
            Ok((
                partition,
                OffsetAndMetadata::new(offset)
                    .with_leader_epoch(epoch)
                    .with_metadata(metadata),
            ))
        }));
    }

    fn valid(&self) -> impl Iterator<Item = &(TopicPartition, OffsetAndMetadata)> {
        self.0.iter().flatten()
    }

    fn codes(self, outcome: Checked) -> impl Iterator<Item = ErrorCode> {
        self.0
            .into_iter()
            .map(move |entry| code_of(entry.and(outcome)))
    }
}
