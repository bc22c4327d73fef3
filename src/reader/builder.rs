//! Sets a reader up.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    REFRESH_TOPICS_EVERY, ReadFrom, ReadUntil, SeenTopic, SeenTopics, TopicReader,
    bounds::{ReadRange, look_up_offsets},
};
use crate::{
    config::{Config, keys},
    consumer::{Consumer, check_topic_name, not_negative},
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    runtime,
    types::{IsolationLevel, OffsetAndMetadata, OffsetReset, TopicPartition},
};

/// What a [`TopicReader`] is to read, from [`TopicReader::builder`]. By default that is everything up
/// to now. Each setter overrides the [`Config`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TopicReaderBuilder {
    config: Config,
    topics: BTreeSet<Arc<str>>,
    /// With the range of each that has its own.
    partitions: BTreeMap<TopicPartition, Option<ReadRange>>,
    range: ReadRange,
    progress_group: Option<String>,
}

impl TopicReaderBuilder {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            topics: BTreeSet::new(),
            partitions: BTreeMap::new(),
            range: ReadRange::default(),
            progress_group: None,
        }
    }

    /// Adds every partition of these topics. A read [without an end](ReadUntil::Forever) also takes
    /// up partitions that are added later, from their beginning.
    pub fn topics(mut self, topics: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names = topics.into_iter().map(|topic| Arc::from(topic.as_ref()));
        self.topics.extend(names);
        self
    }

    /// Adds these partitions.
    pub fn partitions(mut self, partitions: impl IntoIterator<Item = TopicPartition>) -> Self {
        for partition in partitions {
            self.partitions.entry(partition).or_default();
        }
        self
    }

    /// Adds a partition with a start and an end of its own.
    pub fn range(mut self, partition: TopicPartition, from: ReadFrom, until: ReadUntil) -> Self {
        self.partitions
            .insert(partition, Some(ReadRange { from, until }));
        self
    }

    /// Where each partition starts, unless it has a [range](Self::range) of its own.
    pub fn from(mut self, start: ReadFrom) -> Self {
        self.range.from = start;
        self
    }

    /// Where each partition ends, unless it has a [range](Self::range) of its own.
    pub fn until(mut self, end: ReadUntil) -> Self {
        self.range.until = end;
        self
    }

    /// Sets any property of a consumer by its name.
    pub fn set(mut self, key: impl AsRef<str>, value: impl ToString) -> Self {
        self.config = self.config.set(key, value);
        self
    }

    /// `isolation.level`.
    pub fn isolation_level(self, level: IsolationLevel) -> Self {
        self.set(keys::ISOLATION_LEVEL.name(), level.setting())
    }

    /// Starts at this group's offsets, or else at the beginning. The caller commits.
    pub(crate) fn progress_group(mut self, group: &str) -> Self {
        self.progress_group = Some(group.into());
        self
    }

    /// Finds the partitions, and the offsets at which each starts and ends. No topic is created.
    ///
    /// # Errors
    ///
    /// Those of [`ConsumerBuilder::connect`](crate::ConsumerBuilder::connect). `InvalidUse` with
    /// nothing to read, or for a negative number. The code `UNKNOWN_TOPIC_OR_PARTITION` for what does
    /// not exist. `Timeout` if a partition has no leader for `default.api.timeout.ms`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing behind.
    pub async fn connect(self) -> Result<TopicReader> {
        self.check()?;
        let mut consumer = Consumer::builder(&self.config)
            .group(self.progress_group.as_deref().unwrap_or_default())
            .auto_commit(false)
            .offset_reset(OffsetReset::Earliest)
            .set(keys::ALLOW_AUTO_CREATE_TOPICS.name(), false)
            .watch_ends()
            .connect()
            .await?;
        let mut topics = self.look_up_topics(&consumer).await?;
        let offsets = look_up_offsets(&consumer, &self.ranges(&topics)?).await?;

        consumer.assign(offsets.keys().cloned())?;
        let mut bounded = BTreeSet::new();
        for (name, range) in &offsets {
            if let Some(stop) = range.stop {
                consumer.stop_at(name, stop);
                bounded.insert(name.clone());
            }
            if let Some(start) = range.start
                && self.progress_group.is_none()
            {
                let start = OffsetAndMetadata::new(start.offset).with_leader_epoch(start.epoch);
                consumer.seek(name, start)?;
            }
            if range.start.is_some() {
                consumer.bind_to_topic(name, topics[name.topic()].id);
            }
        }
        let follows = self.range.until == ReadUntil::Forever;
        topics.retain(|topic, _| follows && self.topics.contains(topic));
        Ok(TopicReader {
            shows_eofs: consumer.has_partition_eof(),
            consumer,
            is_endless: bounded.len() < offsets.len() || !topics.is_empty(),
            unfinished: bounded.clone(),
            bounded,
            followed_topics: topics,
            next_refresh: runtime::now() + REFRESH_TOPICS_EVERY,
            standstill: None,
        })
    }

    fn check(&self) -> Result<()> {
        if self.topics.is_empty() && self.partitions.is_empty() {
            let message = "a reader needs a topic or a partition";
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        for topic in &self.topics {
            check_topic_name(topic)?;
        }
        for (name, range) in &self.partitions {
            check_topic_name(name.topic())?;
            not_negative("partition", name.partition.into())?;
            range.unwrap_or_default().check()?;
        }
        self.range.check()
    }

    async fn look_up_topics(&self, consumer: &Consumer) -> Result<SeenTopics> {
        let mut names = self.topics.clone();
        names.extend(self.partitions.keys().map(|name| name.topic.clone()));
        let mut topics = SeenTopics::new();
        for name in names {
            let found = consumer.look_up_topic(&name).await?;
            let (id, partitions) = (found.id, found.partitions.len());
            topics.insert(name, SeenTopic { id, partitions });
        }
        Ok(topics)
    }

    fn ranges(&self, topics: &SeenTopics) -> Result<BTreeMap<TopicPartition, ReadRange>> {
        let mut ranges = BTreeMap::new();
        for topic in &self.topics {
            for number in 0..topics[topic].partitions {
                ranges.insert(
                    TopicPartition::new(topic.clone(), number as i32),
                    self.range,
                );
            }
        }
        for (name, range) in &self.partitions {
            let count = topics[name.topic()].partitions;
            if name.partition as usize >= count {
                let action = format_args!("cannot read {name}: its topic has {count} partitions");
                return Err(
                    Error::from_code(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, action)
                        .with_recovery(Recovery::GiveUp)
                        .with_partition(name),
                );
            }
            ranges.insert(name.clone(), range.unwrap_or(self.range));
        }
        Ok(ranges)
    }
}
