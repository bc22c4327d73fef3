//! Topics, their partitions, and who leads each.

use std::collections::BTreeMap;

use super::{Checked, ClusterState, RequestContext, log::PartitionLog};
use crate::{error::ErrorCode, protocol::Uuid, types::TopicPartition};

const MAX_PARTITIONS: i32 = 100_000;

/// The topic settings that are described, with their defaults. The first two are honoured.
pub(super) const CONFIGS: [(&str, &str); 8] = [
    ("max.message.bytes", "1048588"),
    ("message.timestamp.type", "CreateTime"),
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("min.insync.replicas", "1"),
    ("retention.bytes", "-1"),
    ("retention.ms", "604800000"),
    ("segment.bytes", "1073741824"),
];

#[derive(Clone, Default)]
pub(crate) struct BrokerTopics {
    pub by_name: BTreeMap<String, BrokerTopic>,
    pub names: BTreeMap<Uuid, String>,
    /// Counts the times that a topic was made, grown or deleted.
    pub changes: u64,
    /// Whether a waiting fetch may have something new to say.
    pub touched: bool,
}

#[derive(Clone)]
pub(crate) struct BrokerTopic {
    pub id: Uuid,
    pub partitions: Vec<BrokerPartition>,
    pub configs: BTreeMap<String, String>,
}

/// All replicas share the one log, so they are always in sync.
#[derive(Clone, Default)]
pub(crate) struct BrokerPartition {
    pub leader: Option<i32>,
    pub replicas: Vec<i32>,
    pub preferred_replica: Option<i32>,
    pub log: PartitionLog,
}

impl ClusterState {
    pub fn check_new_topic(&self, name: &str, partitions: i32, replicas: usize) -> Checked {
        require!(is_legal_name(name), INVALID_TOPIC_EXCEPTION);
        require!(
            !self.topics.by_name.contains_key(name),
            TOPIC_ALREADY_EXISTS
        );
        require!(
            (1..=MAX_PARTITIONS).contains(&partitions),
            INVALID_PARTITIONS
        );
        require!(
            (1..=self.nodes.len()).contains(&replicas),
            INVALID_REPLICATION_FACTOR
        );
        Ok(())
    }

    pub fn create_topic(
        &mut self,
        name: &str,
        partitions: i32,
        replicas: usize,
    ) -> Checked<&mut BrokerTopic> {
        self.check_new_topic(name, partitions, replicas)?;
        let id = Uuid(u128::from(self.runtime.random()) << 64 | self.next_id() as u128);
        let partitions = (0..partitions)
            .map(|index| self.new_partition(index, replicas))
            .collect();
        self.topics.names.insert(id, name.to_owned());
        self.topics.changes += 1;
        Ok(self
            .topics
            .by_name
            .entry(name.to_owned())
            .or_insert(BrokerTopic {
                id,
                partitions,
                configs: BTreeMap::new(),
            }))
    }

    pub fn check_growth(&self, name: &str, total: i32) -> Checked<&BrokerTopic> {
        let topic = self.topics.named(name)?;
        require!(
            (topic.partitions.len() as i32 + 1..=MAX_PARTITIONS).contains(&total),
            INVALID_PARTITIONS
        );
        Ok(topic)
    }

    pub fn grow_topic(&mut self, name: &str, total: i32) -> Checked {
        let old = &self.check_growth(name, total)?.partitions;
        let new = super::each(old.len() as i32..total, |index| {
            self.new_partition(index, old[0].replicas.len())
        });
        self.topics.named_mut(name)?.partitions.extend(new);
        self.topics.changes += 1;
        Ok(())
    }

    fn new_partition(&self, index: i32, replicas: usize) -> BrokerPartition {
        let replicas: Vec<_> = self
            .nodes
            .keys()
            .copied()
            .cycle()
            .skip(index as usize % self.nodes.len())
            .take(replicas)
            .collect();
        BrokerPartition {
            leader: replicas.iter().copied().find(|id| self.nodes[id].is_up),
            replicas,
            ..Default::default()
        }
    }

    pub fn delete_topic(&mut self, name: &str) -> Checked {
        let id = self.topics.named_mut(name)?.id;
        self.topics.by_name.remove(name);
        self.topics.names.remove(&id);
        self.topics.changes += 1;
        for group in self.groups.values_mut() {
            group.forget_topic(name);
        }
        Ok(())
    }
}

impl BrokerTopics {
    /// A request names a topic by its name or by its id, according to its version.
    pub fn find(&self, name: &str, id: Uuid, index: i32) -> Checked<TopicPartition> {
        let name = if name.is_empty() {
            self.names.get(&id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID)?
        } else {
            name
        };
        let partition = TopicPartition::new(name, index);
        self.get(&partition)?;
        Ok(partition)
    }

    pub fn named(&self, name: &str) -> Checked<&BrokerTopic> {
        self.by_name
            .get(name)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    pub fn named_mut(&mut self, name: &str) -> Checked<&mut BrokerTopic> {
        self.touched = true;
        self.by_name
            .get_mut(name)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    pub fn get(&self, partition: &TopicPartition) -> Checked<&BrokerPartition> {
        let partitions = &self.named(partition.topic())?.partitions;
        partitions
            .get(partition.partition as usize)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    pub fn get_mut(&mut self, partition: &TopicPartition) -> Checked<&mut BrokerPartition> {
        let partitions = &mut self.named_mut(partition.topic())?.partitions;
        partitions
            .get_mut(partition.partition as usize)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    pub fn partitions_mut(&mut self) -> impl Iterator<Item = &mut BrokerPartition> {
        self.touched = true;
        self.by_name
            .values_mut()
            .flat_map(|topic| &mut topic.partitions)
    }

    /// The log, for a request that only the leader answers.
    pub fn led_by(
        &self,
        call: &RequestContext,
        name: &str,
        index: i32,
        believed_epoch: i32,
    ) -> Checked<&PartitionLog> {
        call.admit()?;
        let partition = self.get(&TopicPartition::new(name, index))?;
        partition.check_access(call.node, believed_epoch, false)?;
        Ok(&partition.log)
    }
}

impl BrokerTopic {
    pub fn config(&self, key: &str) -> &str {
        let default = || {
            CONFIGS
                .iter()
                .find(|(name, _)| *name == key)
                .map_or("", |(_, value)| value)
        };
        self.configs.get(key).map_or_else(default, String::as_str)
    }
}

impl BrokerPartition {
    /// Starts a new leader epoch, unless there was no leader and still is none.
    pub fn elect(&mut self, leader: Option<i32>) {
        if leader.is_some() || self.leader.is_some() {
            self.log.start_epoch(self.log.epoch() + 1);
        }
        self.leader = leader;
        if let Some(leader) = leader.filter(|leader| !self.replicas.contains(leader)) {
            self.replicas[0] = leader;
        }
    }

    pub fn check_access(&self, node: i32, believed_epoch: i32, follower_will_do: bool) -> Checked {
        require!(self.replicas.contains(&node), NOT_LEADER_OR_FOLLOWER);
        require!(
            believed_epoch < 0 || believed_epoch >= self.log.epoch(),
            FENCED_LEADER_EPOCH
        );
        require!(believed_epoch <= self.log.epoch(), UNKNOWN_LEADER_EPOCH);
        require!(
            self.leader
                .is_some_and(|leader| leader == node || follower_will_do),
            NOT_LEADER_OR_FOLLOWER
        );
        Ok(())
    }

    /// The leader and its epoch, for a reply with a code that says that the client is behind
    /// (KIP-951).
    pub fn hint(&self, code: ErrorCode) -> Option<(i32, i32)> {
        let is_behind = matches!(
            code,
            ErrorCode::NOT_LEADER_OR_FOLLOWER | ErrorCode::FENCED_LEADER_EPOCH
        );
        if !is_behind {
            return None;
        }
        Some((self.leader?, self.log.epoch()))
    }
}

pub(super) fn is_legal_name(name: &str) -> bool {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=249).contains(&name.len()) && name != "." && name != ".." && name.bytes().all(legal)
}
