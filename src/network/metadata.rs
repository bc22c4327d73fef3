//! An immutable snapshot of the cluster, Java's `MetadataSnapshot`, and how a reply updates it. No
//! I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use super::TopicMetadata;
use crate::{
    error::{Error, ErrorCode},
    protocol::{
        Uuid,
        messages::{MetadataResponse, metadata_response::MetadataResponseTopic},
    },
    types::{PartitionInfo, TopicPartition, known_epoch},
};

/// Before this version a broker may report a stale leader epoch during a reassignment.
const RELIABLE_EPOCHS_FROM: i16 = 9;

/// What Redpanda calls its cluster until it has chosen an id.
const PLACEHOLDER_CLUSTER_ID: &str = "redpanda.initializing";

#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    /// Grows with each snapshot.
    pub(crate) version: u64,
    /// The newest request for a refresh that this snapshot answers.
    pub(crate) ticket: u64,
    /// Why the last refresh failed, if it did. The rest is then as it was before.
    pub(crate) failure: Option<Error>,
    pub(crate) cluster_id: Option<String>,
    pub(crate) controller: Option<i32>,
    pub(crate) brokers: BTreeMap<i32, BrokerMetadata>,
    pub(crate) topics: BTreeMap<Arc<str>, Arc<TopicMetadata>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Address {
    pub(crate) host: String,
    pub(crate) port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BrokerMetadata {
    pub(crate) address: Address,
    pub(crate) rack: Option<String>,
}

impl Metadata {
    pub(crate) fn topic(&self, name: &str) -> Option<&TopicMetadata> {
        self.topics.get(name).map(|topic| &**topic)
    }

    pub(crate) fn partition(&self, partition: &TopicPartition) -> Option<&PartitionInfo> {
        self.topic(partition.topic())?
            .partitions
            .get(usize::try_from(partition.partition).ok()?)
    }

    /// The leader, or the error that says why there is none.
    pub(crate) fn leader(&self, partition: &TopicPartition) -> Result<i32, ErrorCode> {
        if let Some(topic) = self.topic(partition.topic())
            && topic.error != ErrorCode::NONE
        {
            return Err(topic.error);
        }
        match self.partition(partition) {
            Some(info) => info.leader.ok_or(ErrorCode::LEADER_NOT_AVAILABLE),
            None => Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        }
    }

    /// Zero if it is not known.
    pub(crate) fn topic_id(&self, name: &str) -> Uuid {
        self.topic(name)
            .map_or_else(Uuid::default, |topic| topic.id)
    }

    /// The next snapshot, in which broker 1 leads every partition of this topic.
    #[cfg(test)]
    pub(crate) fn with_topic(mut self, name: &str, id: Uuid, partitions: i32) -> Self {
        let partitions = (0..partitions).map(|partition| PartitionInfo {
            partition,
            leader: Some(1),
            leader_epoch: Some(0),
            replicas: vec![1],
            in_sync_replicas: vec![1],
        });
        let mut topic = TopicMetadata::default();
        topic.id = id;
        topic.partitions.extend(partitions);
        self.topics.insert(name.into(), Arc::new(topic));
        self.version += 1;
        self
    }

    /// The snapshot after `reply`. It holds the topics that were `asked` for, and any others in the
    /// reply.
    pub(super) fn updated(
        &self,
        reply: MetadataResponse,
        version: i16,
        asked: &[Arc<str>],
    ) -> Self {
        let cluster_id = cluster_id(&reply)
            .map(String::from)
            .or_else(|| self.cluster_id.clone());
        let missing = MetadataResponseTopic {
            error_code: ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
            ..Default::default()
        };
        let mut reported: BTreeMap<_, _> = asked
            .iter()
            .map(|name| (name.clone(), missing.clone()))
            .collect();
        for mut report in reply.topics {
            if let Some(name) = report.name.take() {
                reported.insert(name.into(), report);
            }
        }
        let mut topics = BTreeMap::new();
        for (name, report) in reported {
            let known = self.topics.get(&name).cloned().unwrap_or_default();
            let topic = known.updated(report, version >= RELIABLE_EPOCHS_FROM);
            // An unchanged topic keeps its `Arc`, so that readers can compare by pointer.
            let topic = if topic == *known {
                known
            } else {
                Arc::new(topic)
            };
            topics.insert(name, topic);
        }
        let mut brokers = BTreeMap::new();
        for broker in reply.brokers {
            if broker.node_id >= 0 {
                let address = Address::new(broker.host, broker.port);
                let rack = broker.rack;
                brokers.insert(broker.node_id, BrokerMetadata { address, rack });
            }
        }
        Self {
            topics,
            brokers,
            cluster_id,
            controller: (reply.controller_id >= 0).then_some(reply.controller_id),
            failure: None,
            ..*self
        }
    }

    /// Whether `reply` says what a broker with a stale view would: that a topic is gone or back, or
    /// has an older leader.
    pub(super) fn is_contradicted_by(
        &self,
        reply: &MetadataResponse,
        version: i16,
        asked: &[Arc<str>],
    ) -> bool {
        let exists = |name: &str| {
            self.topic(name)
                .is_some_and(|known| known.error == ErrorCode::NONE)
        };
        if missing_topics(reply, asked).any(exists) {
            return true;
        }
        for report in &reply.topics {
            if report.error_code == ErrorCode::NONE
                && let Some(name) = &report.name
                && let Some(known) = self.topic(name)
                && known.is_contradicted_by(report, version >= RELIABLE_EPOCHS_FROM)
            {
                return true;
            }
        }
        false
    }

    /// Whether a reply about all topics has other topics than those that are known to exist.
    pub(super) fn has_other_topics_than(&self, reply: &MetadataResponse) -> bool {
        let known = self
            .topics
            .iter()
            .filter(|(_, topic)| topic.error == ErrorCode::NONE)
            .map(|(name, _)| &**name);
        let reports = reply
            .topics
            .iter()
            .filter(|report| report.error_code == ErrorCode::NONE);
        !known.eq(BTreeSet::from_iter(
            reports.filter_map(|report| report.name.as_deref()),
        ))
    }

    /// Whether this has anything for a client to act on that `before` had not.
    pub(super) fn has_changes_since(&self, before: &Self) -> bool {
        let is_known = |(name, topic): (&Arc<str>, &Arc<TopicMetadata>)| {
            before.topics.get(name).is_some_and(|old| {
                Arc::ptr_eq(old, topic)
                    || (old.id == topic.id
                        && old.error == topic.error
                        && old.partitions == topic.partitions)
            })
        };
        self.brokers != before.brokers || !self.topics.iter().all(is_known)
    }

    /// Takes the leader that a Produce or Fetch reply names (KIP-951), if its epoch is newer.
    /// Returns whether it was.
    pub(super) fn apply_hint(
        &mut self,
        partition: &TopicPartition,
        leader: i32,
        epoch: i32,
    ) -> bool {
        let is_newer = self
            .partition(partition)
            .is_some_and(|known| leader >= 0 && known_epoch(epoch) > known.leader_epoch);
        if is_newer && let Some(topic) = self.topics.get_mut(partition.topic()) {
            Arc::make_mut(topic).set_hinted_leader(partition.partition, leader, epoch);
        }
        is_newer
    }
}

/// The id in a reply, unless the cluster has none yet.
pub(super) fn cluster_id(reply: &MetadataResponse) -> Option<&str> {
    reply
        .cluster_id
        .as_deref()
        .filter(|id| !id.is_empty() && *id != PLACEHOLDER_CLUSTER_ID)
}

/// The topics that were `asked` for, and that `reply` calls unknown or leaves out.
pub(super) fn missing_topics<'a>(
    reply: &'a MetadataResponse,
    asked: &'a [Arc<str>],
) -> impl Iterator<Item = &'a str> {
    let reports = reply
        .topics
        .iter()
        .filter(|report| report.error_code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    let found: BTreeSet<_> = reports
        .filter_map(|report| report.name.as_deref())
        .collect();
    asked
        .iter()
        .map(|name| &**name)
        .filter(move |name| !found.contains(name))
}

impl Address {
    /// From the wire, where an impossible port becomes 0, which no dial reaches.
    pub(crate) fn new(host: String, port: i32) -> Self {
        Self {
            host,
            port: port.try_into().unwrap_or(0),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.escape_debug();
        if self.host.contains(':') {
            write!(f, "[{host}]:{}", self.port)
        } else {
            write!(f, "{host}:{}", self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::messages::metadata_response::MetadataResponsePartition;

    /// The snapshot after a reply that lists `(index, leader, epoch)` for the topic "t".
    fn after(
        before: &Metadata,
        id: u128,
        partitions: &[(i32, i32, i32)],
        version: i16,
    ) -> Metadata {
        let partitions = partitions
            .iter()
            .map(
                |&(partition_index, leader_id, leader_epoch)| MetadataResponsePartition {
                    partition_index,
                    leader_id,
                    leader_epoch,
                    ..Default::default()
                },
            );
        let topic = MetadataResponseTopic {
            name: Some("t".into()),
            topic_id: Uuid(id),
            partitions: partitions.collect(),
            ..Default::default()
        };
        before.updated(
            MetadataResponse {
                topics: vec![topic],
                ..Default::default()
            },
            version,
            &["t".into()],
        )
    }

    fn leaders(metadata: &Metadata) -> Vec<Option<i32>> {
        metadata
            .topic("t")
            .unwrap()
            .partitions
            .iter()
            .map(|info| info.leader)
            .collect()
    }

    #[test]
    fn a_lower_epoch_is_ignored_and_an_equal_or_absent_one_is_taken() {
        let known = after(
            &Metadata::default(),
            1,
            &[(0, 1, 5), (1, 1, 5), (2, 1, 5)],
            12,
        );
        let next = after(&known, 1, &[(0, 2, 4), (1, 2, 5), (2, 2, -1)], 12);
        assert_eq!(leaders(&next), [Some(1), Some(2), Some(2)]);
    }

    #[test]
    fn epochs_of_old_versions_are_not_trusted() {
        let known = after(&Metadata::default(), 0, &[(0, 1, 5)], 8);
        assert_eq!(leaders(&after(&known, 0, &[(0, 2, 4)], 8)), [Some(2)]);
    }

    #[test]
    fn a_recreated_topic_starts_afresh_and_its_former_self_is_ignored() {
        let known = after(&Metadata::default(), 1, &[(0, 1, 5), (1, 1, 5)], 12);
        let recreated = after(&known, 2, &[(0, 3, 0)], 12);
        assert_eq!(leaders(&recreated), [Some(3)]);
        assert_eq!(
            after(&recreated, 1, &[(0, 1, 5), (1, 1, 5)], 12).topic_id("t"),
            Uuid(2)
        );
    }

    #[test]
    fn a_topic_from_two_lives_ago_is_ignored_too() {
        let mut known = Metadata::default();
        for id in [1, 2, 3, 1] {
            known = after(&known, id, &[(0, 1, 0)], 12);
        }
        assert_eq!(known.topic_id("t"), Uuid(3));
    }

    #[test]
    fn without_ids_a_lower_epoch_is_believed_once_it_persists() {
        let known = after(&Metadata::default(), 0, &[(0, 1, 5)], 9);
        let history = std::iter::successors(Some(known), |before| {
            Some(after(before, 0, &[(0, 2, 0)], 9))
        });
        let seen: Vec<_> = history
            .take(6)
            .map(|metadata| leaders(&metadata)[0].unwrap())
            .collect();
        assert_eq!(seen, [1, 1, 1, 1, 1, 2]);
    }

    #[test]
    fn a_missing_topic_or_partition_keeps_its_place() {
        let known = after(&Metadata::default(), 1, &[(0, 1, 5), (1, 2, 5)], 12);
        assert_eq!(
            leaders(&after(&known, 1, &[(0, 1, 5)], 12)),
            [Some(1), Some(2)]
        );
        let missing = known.updated(MetadataResponse::default(), 12, &["t".into()]);
        assert_eq!(
            (leaders(&missing), missing.topic_id("t")),
            (vec![None, None], Uuid(1))
        );
    }

    #[test]
    fn a_wild_partition_index_is_dropped() {
        let metadata = after(
            &Metadata::default(),
            1,
            &[(0, 1, 0), (i32::MAX, 1, 0), (-1, 1, 0)],
            12,
        );
        assert_eq!(leaders(&metadata), [Some(1)]);
    }
}
