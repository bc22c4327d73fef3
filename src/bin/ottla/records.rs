//! The records of the offsets topic in words, and the members of groups.

use ottla::admin::{Member, OffsetsRecord};
use serde_json::{Value, json};

use crate::{output::json_text, time::shown_time};

/// What a record of the offsets topic says, as named fields in the order to show them.
pub struct OffsetsRecordFields(Vec<(&'static str, Value)>);

macro_rules! fields {
    ($type:literal $(, $name:ident = $value:expr)* $(,)?) => {
        OffsetsRecordFields(vec![("type", json!($type)), $((stringify!($name), json!($value))),*])
    };
}

impl OffsetsRecordFields {
    pub fn new(key: Option<&[u8]>, value: Option<&[u8]>) -> Self {
        match OffsetsRecord::decode(key, value) {
            Ok(OffsetsRecord::Commit {
                group,
                partition,
                offset,
                commit_timestamp,
                ..
            }) => fields!(
                "commit",
                group = group,
                topic = partition.topic(),
                partition = partition.partition(),
                offset = offset.offset(),
                leader_epoch = offset.leader_epoch(),
                metadata = offset.metadata(),
                commit_time = shown_time(commit_timestamp),
                commit_timestamp = commit_timestamp,
            ),
            Ok(OffsetsRecord::CommitDeleted {
                group, partition, ..
            }) => {
                fields!(
                    "commit_deleted",
                    group = group,
                    topic = partition.topic(),
                    partition = partition.partition()
                )
            }
            Ok(OffsetsRecord::Group {
                group,
                protocol_type,
                generation,
                assignor,
                leader,
                members,
                ..
            }) => fields!(
                "group",
                group = group,
                protocol_type = protocol_type,
                generation = generation,
                assignor = assignor,
                leader = leader,
                members = Vec::from_iter(members.iter().map(member)),
            ),
            Ok(OffsetsRecord::GroupDeleted { group, .. }) => {
                fields!("group_deleted", group = group)
            }
            Ok(OffsetsRecord::Other {
                record_type,
                name,
                group,
                deleted,
                ..
            }) => {
                fields!(
                    "other",
                    name = name,
                    record_type = record_type,
                    group = group,
                    deleted = deleted
                )
            }
            Ok(_) => fields!("other"),
            Err(error) => fields!("malformed", error = error.to_string()),
        }
    }

    pub fn into_json(self) -> Value {
        Value::from_iter(self.0)
    }

    /// `name=value` pairs. A text is quoted unless it is one plain word, so that no name can pose
    /// as another field.
    pub fn into_line(self) -> String {
        let is_word = |text: &&str| {
            !text.is_empty()
                && text
                    .chars()
                    .all(|c| c.is_alphanumeric() || "-_.:".contains(c))
        };
        let pairs = self
            .0
            .iter()
            .map(|(name, value)| match value.as_str().filter(is_word) {
                Some(word) => format!("{name}={word}"),
                None => format!("{name}={}", json_text(value)),
            });
        pairs.collect::<Vec<_>>().join(" ")
    }
}

pub fn member(member: &Member) -> Value {
    let partitions = member
        .assignment()
        .iter()
        .map(|it| json!({ "topic": it.topic(), "partition": it.partition() }));
    json!({
        "consumer_id": member.member_id(),
        "instance_id": member.instance_id(),
        "client_id": member.client_id(),
        "host": member.host(),
        "partitions": Vec::from_iter(partitions),
    })
}
