//! Decodes the records of `__consumer_offsets`.

use bytes::Bytes;

use super::groups::Member;
use crate::{
    error::{Error, ErrorKind, Result},
    protocol::{
        self, Message,
        messages::{GroupMetadataKey, GroupMetadataValue, OffsetCommitKey, OffsetCommitValue},
    },
    types::{OffsetAndMetadata, TopicPartition},
};

/// The topic in which brokers keep the offsets and members of groups.
#[doc(alias("GROUP_METADATA_TOPIC_NAME", "__consumer_offsets"))]
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// By the number that starts the key. Every one of these keys goes on with the group's id.
const RECORD_TYPES: [&str; 24] = [
    "LegacyOffsetCommit",
    "OffsetCommit",
    "GroupMetadata",
    "ConsumerGroupMetadata",
    "ConsumerGroupPartitionMetadata",
    "ConsumerGroupMemberMetadata",
    "ConsumerGroupTargetAssignmentMetadata",
    "ConsumerGroupTargetAssignmentMember",
    "ConsumerGroupCurrentMemberAssignment",
    "",
    "ShareGroupMemberMetadata",
    "ShareGroupMetadata",
    "ShareGroupTargetAssignmentMetadata",
    "ShareGroupTargetAssignmentMember",
    "ShareGroupCurrentMemberAssignment",
    "ShareGroupStatePartitionMetadata",
    "ConsumerGroupRegularExpression",
    "StreamsGroupMetadata",
    "",
    "StreamsGroupMemberMetadata",
    "StreamsGroupTargetAssignmentMetadata",
    "StreamsGroupTargetAssignmentMember",
    "StreamsGroupCurrentMemberAssignment",
    "StreamsGroupTopology",
];

/// What one record of [`OFFSETS_TOPIC`] says. Times are milliseconds since the Unix epoch.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias("OffsetsMessageFormatter", "GroupMetadataMessageFormatter"))]
pub enum OffsetsRecord {
    /// A group committed an offset. One from a transaction counts only if the transaction commits.
    #[non_exhaustive]
    Commit {
        /// The group's id.
        group: String,
        /// The partition that the group reads.
        partition: TopicPartition,
        /// The offset, with its leader epoch and note.
        offset: OffsetAndMetadata,
        /// When the broker took the commit.
        commit_timestamp: i64,
        /// When it lapses, if an old client asked for a time of its own.
        expire_timestamp: Option<i64>,
    },
    /// A committed offset expired or was deleted.
    #[non_exhaustive]
    CommitDeleted {
        /// The group's id.
        group: String,
        /// The partition that the group read.
        partition: TopicPartition,
    },
    /// A classic group finished a rebalance, or became empty.
    #[non_exhaustive]
    Group {
        /// The group's id.
        group: String,
        /// `consumer` for consumers, `connect` for Kafka Connect.
        protocol_type: String,
        /// The number of the rebalance.
        generation: i32,
        /// The assignor that the members chose.
        assignor: Option<String>,
        /// The id of the member that ran it.
        leader: Option<String>,
        /// When the group entered this state, if the broker wrote that down.
        state_timestamp: Option<i64>,
        /// The members, with their partitions.
        members: Vec<Member>,
    },
    /// A classic group expired or was deleted.
    #[non_exhaustive]
    GroupDeleted {
        /// The group's id.
        group: String,
    },
    /// A record that is not decoded: the state of a KIP-848, share or streams group, or something
    /// newer than this crate.
    #[non_exhaustive]
    Other {
        /// The number that starts the key.
        record_type: i16,
        /// Apache's name for that type, such as `ConsumerGroupMemberMetadata`, or `Unknown`.
        name: &'static str,
        /// The group's id, if the type is known.
        group: Option<String>,
        /// Whether the record is a tombstone.
        deleted: bool,
    },
}

impl OffsetsRecord {
    /// Decodes a record from its key and value.
    ///
    /// # Errors
    /// `Corrupt` if there is no key, or if a commit or a classic group's record is cut off or
    /// malformed. A type or version that this crate does not know is [`Other`](Self::Other), never
    /// an error.
    ///
    /// ```
    /// use ottla::admin::OffsetsRecord;
    ///
    /// let key = b"\0\x01\0\x07billing\0\x06orders\0\0\0\x02";
    /// let OffsetsRecord::CommitDeleted { group, partition, .. } = OffsetsRecord::decode(Some(key), None)? else {
    ///     unreachable!("a commit's key with no value is a tombstone");
    /// };
    /// assert_eq!((group.as_str(), partition.topic(), partition.partition()), ("billing", "orders", 2));
    /// # Ok::<(), ottla::Error>(())
    /// ```
    pub fn decode(key: Option<&[u8]>, value: Option<&[u8]>) -> Result<Self> {
        let (record_type, key) = split_number(key.unwrap_or_default(), "key")?;
        let name = RECORD_TYPES
            .get(record_type as usize)
            .copied()
            .filter(|name| !name.is_empty());
        let group = || read::<GroupMetadataKey>(key, 0).map(|key| key.group);
        let other = || Self::Other {
            record_type,
            name: name.unwrap_or("Unknown"),
            group: name.and_then(|_| group().ok()),
            deleted: value.is_none(),
        };
        let versioned = || value.map(|value| split_number(value, "value")).transpose();
        Ok(match record_type {
            0 | 1 => {
                let OffsetCommitKey {
                    group,
                    topic,
                    partition,
                } = read(key, 0)?;
                let partition = TopicPartition::new(topic, partition);
                match versioned()? {
                    None => Self::CommitDeleted { group, partition },
                    Some((version, _)) if !OffsetCommitValue::VERSIONS.contains(&version) => {
                        other()
                    }
                    Some((version, value)) => Self::commit(group, partition, read(value, version)?),
                }
            }
            2 => match versioned()? {
                None => Self::GroupDeleted { group: group()? },
                Some((version, _)) if !GroupMetadataValue::VERSIONS.contains(&version) => other(),
                Some((version, value)) => Self::classic_group(group()?, read(value, version)?),
            },
            _ => other(),
        })
    }

    fn commit(group: String, partition: TopicPartition, value: OffsetCommitValue) -> Self {
        Self::Commit {
            group,
            partition,
            offset: OffsetAndMetadata::new(value.offset)
                .with_leader_epoch(value.leader_epoch)
                .with_metadata(value.metadata),
            commit_timestamp: value.commit_timestamp,
            expire_timestamp: known_time(value.expire_timestamp),
        }
    }

    fn classic_group(group: String, value: GroupMetadataValue) -> Self {
        let members = value.members.into_iter().map(|member| {
            let assignment = Member::classic_assignment(&value.protocol_type, member.assignment);
            Member::new(
                member.member_id,
                member.group_instance_id,
                member.client_id,
                member.client_host,
                assignment,
            )
        });
        Self::Group {
            group,
            members: members.collect(),
            protocol_type: value.protocol_type,
            generation: value.generation,
            assignor: value.protocol,
            leader: value.leader,
            state_timestamp: known_time(value.current_state_timestamp),
        }
    }
}

fn split_number<'a>(bytes: &'a [u8], part: &str) -> Result<(i16, &'a [u8])> {
    let (number, rest) = bytes
        .split_first_chunk()
        .ok_or_else(|| corrupt(part, "it ends too early"))?;
    Ok((i16::from_be_bytes(*number), rest))
}

fn read<M: Message>(bytes: &[u8], version: i16) -> Result<M> {
    protocol::decode(Bytes::copy_from_slice(bytes), version).map_err(|why| corrupt(M::NAME, why))
}

fn corrupt(part: &str, why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Corrupt,
        format_args!("cannot decode the {part} of a record of {OFFSETS_TOPIC}: {why}"),
    )
}

pub(super) fn known_time(timestamp: i64) -> Option<i64> {
    (timestamp >= 0).then_some(timestamp)
}
