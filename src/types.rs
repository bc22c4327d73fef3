//! Plain values that the producer, the consumer and the admin client share.

use std::{cmp::Ordering, collections::BTreeMap, fmt, sync::Arc, time::Duration};

/// One partition of a topic. It is cheap to clone, and sorts by topic, then by number.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TopicPartition {
    pub(crate) topic: Arc<str>,
    pub(crate) partition: i32,
}

impl TopicPartition {
    /// Names a partition. Numbers start at 0.
    pub fn new(topic: impl Into<Arc<str>>, partition: i32) -> Self {
        Self {
            topic: topic.into(),
            partition,
        }
    }

    /// The topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The partition's number.
    pub fn partition(&self) -> i32 {
        self.partition
    }
}

impl Ord for TopicPartition {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        // The partitions of one topic mostly share its name.
        let topics = if Arc::ptr_eq(&self.topic, &other.topic) {
            Ordering::Equal
        } else {
            self.topic.cmp(&other.topic)
        };
        topics.then(self.partition.cmp(&other.partition))
    }
}

impl PartialOrd for TopicPartition {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic.escape_debug(), self.partition)
    }
}

impl fmt::Debug for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Sorts per-partition items into the per-topic lists that requests are made of.
pub(crate) fn by_topic<'a, T>(
    items: impl IntoIterator<Item = (&'a TopicPartition, T)>,
) -> BTreeMap<&'a str, Vec<T>> {
    let mut topics = BTreeMap::<_, Vec<T>>::new();
    for (partition, item) in items {
        topics.entry(partition.topic()).or_default().push(item);
    }
    topics
}

/// An offset as a group commits it: that of the **next** record to read.
#[derive(Clone, Debug, Eq)]
pub struct OffsetAndMetadata {
    pub(crate) offset: i64,
    pub(crate) leader_epoch: Option<i32>,
    pub(crate) metadata: String,
    /// The assignment that a consumer read this offset under, so that it can refuse to commit it
    /// under a later one.
    pub(crate) assignment: Option<u64>,
}

impl OffsetAndMetadata {
    /// The offset of the next record to read, which is one past the last one done.
    pub fn new(offset: i64) -> Self {
        Self {
            offset,
            leader_epoch: None,
            metadata: String::new(),
            assignment: None,
        }
    }

    /// Adds the leader epoch of the last record done, which lets the next reader notice a truncated
    /// log.
    #[must_use]
    pub fn with_leader_epoch(self, leader_epoch: impl Into<Option<i32>>) -> Self {
        Self {
            leader_epoch: leader_epoch.into().and_then(known_epoch),
            ..self
        }
    }

    /// Adds a note that the broker stores with the offset.
    #[must_use]
    pub fn with_metadata(self, metadata: impl Into<String>) -> Self {
        Self {
            metadata: metadata.into(),
            ..self
        }
    }

    /// The offset of the next record to read.
    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// The leader epoch of the record before that.
    pub fn leader_epoch(&self) -> Option<i32> {
        self.leader_epoch
    }

    /// The note stored with the offset; empty if there is none.
    pub fn metadata(&self) -> &str {
        &self.metadata
    }
}

impl PartialEq for OffsetAndMetadata {
    /// Compares what a broker stores.
    fn eq(&self, other: &Self) -> bool {
        (self.offset, self.leader_epoch, &self.metadata)
            == (other.offset, other.leader_epoch, &other.metadata)
    }
}

impl From<i64> for OffsetAndMetadata {
    fn from(offset: i64) -> Self {
        Self::new(offset)
    }
}

/// The wire writes an absent epoch as -1.
pub(crate) fn known_epoch(epoch: i32) -> Option<i32> {
    (epoch >= 0).then_some(epoch)
}

/// The first record at or after some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetAndTimestamp {
    pub(crate) offset: i64,
    pub(crate) timestamp: i64,
    pub(crate) leader_epoch: Option<i32>,
}

impl OffsetAndTimestamp {
    /// The record's offset.
    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// The record's time, in milliseconds since the Unix epoch.
    pub fn timestamp(&self) -> i64 {
        self.timestamp
    }

    /// The epoch of the leader that wrote the record.
    pub fn leader_epoch(&self) -> Option<i32> {
        self.leader_epoch
    }
}

/// Which records of transactions a reader sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsolationLevel {
    /// All of them, aborted ones too.
    ReadUncommitted = 0,
    /// Those of committed transactions only.
    ReadCommitted = 1,
}

impl IsolationLevel {
    /// As a value of `isolation.level`.
    pub(crate) fn setting(self) -> &'static str {
        match self {
            Self::ReadUncommitted => "read_uncommitted",
            Self::ReadCommitted => "read_committed",
        }
    }
}

/// Where a consumer starts in a partition that has no valid offset; the values of
/// `auto.offset.reset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "OffsetResetStrategy")]
pub enum OffsetReset {
    /// At the oldest record.
    Earliest,
    /// After the newest record.
    Latest,
    /// Nowhere: `poll` fails with `NoOffset`, and the partition waits for a seek.
    None,
    /// At the first record that is younger than this.
    ByDuration(Duration),
}

/// A consumer's place in its group. A transaction sends it with offsets, so that the broker can
/// refuse a zombie's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "ConsumerGroupMetadata")]
pub struct GroupMetadata {
    pub(crate) group_id: String,
    pub(crate) generation: i32,
    pub(crate) member_id: String,
    pub(crate) instance_id: Option<String>,
}

impl GroupMetadata {
    /// Names a group without being a member, as a consumer with `assign` does.
    pub fn new(group_id: impl Into<String>) -> Self {
        Self {
            group_id: group_id.into(),
            generation: -1,
            member_id: String::new(),
            instance_id: None,
        }
    }

    /// The group's id.
    pub fn group_id(&self) -> &str {
        &self.group_id
    }

    /// The classic group's generation or the member's epoch; -1 outside a group.
    #[doc(alias = "generationId")]
    pub fn generation(&self) -> i32 {
        self.generation
    }

    /// The member's id; empty outside a group.
    pub fn member_id(&self) -> &str {
        &self.member_id
    }

    /// The `group.instance.id` of a static member.
    #[doc(alias = "groupInstanceId")]
    pub fn instance_id(&self) -> Option<&str> {
        self.instance_id.as_deref()
    }
}

/// Where a partition lives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias("TopicPartitionInfo", "MetadataPartition"))]
pub struct PartitionInfo {
    pub(crate) partition: i32,
    pub(crate) leader: Option<i32>,
    pub(crate) leader_epoch: Option<i32>,
    pub(crate) replicas: Vec<i32>,
    pub(crate) in_sync_replicas: Vec<i32>,
}

impl PartitionInfo {
    /// The partition's number.
    pub fn partition(&self) -> i32 {
        self.partition
    }

    /// The id of the broker that leads it, if one does.
    pub fn leader(&self) -> Option<i32> {
        self.leader
    }

    /// The ids of the brokers that hold a copy.
    pub fn replicas(&self) -> &[i32] {
        &self.replicas
    }

    /// The replicas that have caught up with the leader.
    #[doc(alias("inSyncReplicas", "isr"))]
    pub fn in_sync_replicas(&self) -> &[i32] {
        &self.in_sync_replicas
    }
}

/// The kinds of client. Each reads its own settings and keeps its own metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Producer,
    Consumer,
    ShareConsumer,
    Admin,
}

impl Role {
    /// In logs, and as a label of metrics.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Producer => "producer",
            Self::Consumer => "consumer",
            Self::ShareConsumer => "share-consumer",
            Self::Admin => "admin",
        }
    }
}

/// Stands for any longer time, such as `Duration::MAX`. A few of these can be added to an `Instant`
/// without overflow.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A wait that doubles with each failure up to a ceiling, and is then spread by a fifth either way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) first: Duration,
    pub(crate) ceiling: Duration,
}

impl Backoff {
    /// The wait after `earlier_failures` + 1 failures in a row. Any `random` number will do.
    pub(crate) fn wait(self, earlier_failures: u32, random: u64) -> Duration {
        let doubled = self.first.saturating_mul(1 << earlier_failures.min(20));
        doubled
            .min(self.ceiling.max(self.first))
            .min(FOR_EVER)
            .mul_f64(0.8 + (random % 401) as f64 / 1000.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_backoff_lasts_years_and_can_be_added_to_the_clock() {
        let (backoff, year) = (
            Backoff {
                first: Duration::MAX,
                ceiling: Duration::MAX,
            },
            Duration::from_secs(365 * 86_400),
        );
        for random in 0..=400 {
            let wait = backoff.wait(u32::MAX, random);
            assert!(wait > year && crate::runtime::now().checked_add(wait).is_some());
        }
    }
}
