//! The consumer's calls on positions and offsets.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Commit, Consumer, LogPosition,
    shared::{not_negative, present},
};
use crate::{
    error::{ErrorCode, Recovery, Result},
    fetch::FetchPosition,
    network::{EARLIEST, LATEST, TopicMetadata},
    protocol::Uuid,
    types::{OffsetAndMetadata, OffsetAndTimestamp, PartitionInfo, TopicPartition},
};

impl Consumer {
    /// Commits every record that `poll` has returned, and waits until the broker has stored that.
    /// With acks on, it commits up to the first unfinished record instead.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> ottla::Result<()> {
    /// # use std::time::Duration;
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # let producer = ottla::Producer::builder(&cluster.config()).connect().await?;
    /// # for value in ["placed", "paid"] { producer.send("orders", ottla::Record::new(value)).await?.await?; }
    /// # let builder = ottla::Consumer::builder(&cluster.config()).offset_reset(ottla::OffsetReset::Earliest);
    /// # let (mut consumer, partition) = (builder.group("billing").build()?, ottla::TopicPartition::new("orders", 0));
    /// # consumer.assign([partition.clone()])?;
    /// let records = consumer.poll(Duration::from_secs(1)).await?;
    /// consumer.commit_sync().await?;
    /// assert_eq!(consumer.committed([&partition]).await?[&partition].offset(), records.len() as i64);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotAssigned` if the partitions were lost, with the reason; their last records will be read
    /// again. `Timeout` after `default.api.timeout.ms` of retries. `InvalidUse` without a
    /// `group.id`.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the commit goes on without it.
    #[doc(alias = "commitSync", alias = "commit_consumer_state")]
    pub async fn commit_sync(&mut self) -> Result<()> {
        self.commit_async().await
    }

    /// Starts the commit of [`commit_sync`](Self::commit_sync) and returns at once.
    ///
    /// Commits are stored in the order of the calls, retries included. Await the result or drop it:
    /// a failure that nobody awaits becomes a [`CommitFailed`](crate::ConsumerEvent::CommitFailed)
    /// event and a warning.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> ottla::Result<()> {
    /// # use std::time::Duration;
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # let producer = ottla::Producer::builder(&cluster.config()).connect().await?;
    /// # for value in ["placed", "paid"] { producer.send("orders", ottla::Record::new(value)).await?.await?; }
    /// # let builder = ottla::Consumer::builder(&cluster.config()).offset_reset(ottla::OffsetReset::Earliest);
    /// # let (mut consumer, partition) = (builder.group("billing").build()?, ottla::TopicPartition::new("orders", 0));
    /// # consumer.assign([partition.clone()])?;
    /// while !consumer.poll(Duration::from_secs(1)).await?.is_empty() {
    ///     consumer.commit_async();
    /// }
    /// consumer.commit_async().await?;
    /// assert_eq!(consumer.committed([&partition]).await?[&partition].offset(), 2);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "commitAsync")]
    pub fn commit_async(&mut self) -> Commit {
        self.shared.commit_positions()
    }

    /// Commits these offsets, each that of the next record to read, and waits until they are
    /// stored.
    ///
    /// A group's member can commit only partitions that it holds. An offset from
    /// [`next_offset`](crate::ConsumerRecord::next_offset) is also refused if its partition has
    /// been away since the record was read. Errors and cancel safety are otherwise those of
    /// [`commit_sync`](Self::commit_sync).
    #[doc(alias = "commit", alias = "commit_message")]
    pub async fn commit_offsets_sync(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Result<()> {
        self.commit_offsets_async(offsets).await
    }

    /// Starts the commit of [`commit_offsets_sync`](Self::commit_offsets_sync) and returns at once.
    pub fn commit_offsets_async(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Commit {
        self.shared.commit_offsets(offsets)
    }

    /// Makes `offset` the partition's next record. Nothing that was fetched before is handed out
    /// after this.
    ///
    /// A partition that stopped at an error goes on from here.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> ottla::Result<()> {
    /// # use std::time::Duration;
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # let producer = ottla::Producer::builder(&cluster.config()).connect().await?;
    /// # for value in ["placed", "paid"] { producer.send("orders", ottla::Record::new(value)).await?.await?; }
    /// # let builder = ottla::Consumer::builder(&cluster.config()).offset_reset(ottla::OffsetReset::Earliest);
    /// # let (mut consumer, partition) = (builder.group("billing").build()?, ottla::TopicPartition::new("orders", 0));
    /// # consumer.assign([partition.clone()])?;
    /// consumer.seek(&partition, 1)?;
    /// assert_eq!(consumer.recv().await?.value_as::<&str>()?, "paid");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotAssigned`, or `InvalidUse` for a negative offset. A group's member holds no partition
    /// before the first rebalance, so it seeks from
    /// [`on_partitions_assigned`](crate::RebalanceListener::on_partitions_assigned).
    pub fn seek(
        &mut self,
        partition: &TopicPartition,
        offset: impl Into<OffsetAndMetadata>,
    ) -> Result<()> {
        self.shared.seek(partition, offset.into())
    }

    /// Seeks to the oldest record. The offset is looked up in the background;
    /// [`position`](Self::position) waits for it.
    #[doc(alias = "seekToBeginning")]
    pub fn seek_to_beginning<'a>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.seek_by_time(partitions, EARLIEST)
    }

    /// Seeks past the newest record, as it is when the offset is looked up;
    /// [`position`](Self::position) waits for that.
    #[doc(alias = "seekToEnd")]
    pub fn seek_to_end<'a>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.seek_by_time(partitions, LATEST)
    }

    /// Seeks to the first record at or after `timestamp`, in milliseconds since the Unix epoch, or
    /// else to the end.
    pub fn seek_to_timestamp<'a>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        timestamp: i64,
    ) -> Result<()> {
        self.shared
            .seek_by_time(partitions, not_negative("timestamp", timestamp)?)
    }

    /// Hands out no more records of these partitions until they are resumed or assigned anew.
    /// Positions stay.
    ///
    /// # Errors
    ///
    /// `NotAssigned` if one of them is not held. None is then paused.
    pub fn pause<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.set_paused(partitions, true)
    }

    /// Undoes [`pause`](Self::pause), and lets a partition that stopped at an error try again.
    pub fn resume<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.set_paused(partitions, false)
    }

    /// The partitions that are paused, or have stopped at an error.
    pub fn paused(&self) -> Vec<TopicPartition> {
        self.shared.with(|state| state.paused())
    }

    /// The offset from which `poll` goes on, waiting for it to be looked up if need be.
    /// Cancel-safe.
    ///
    /// # Errors
    ///
    /// `NotAssigned`, `NoOffset`, or `Timeout` after `default.api.timeout.ms`.
    pub async fn position(&self, partition: &TopicPartition) -> Result<i64> {
        self.shared.position(partition).await
    }

    /// How many offsets lie between the position and the end that was last seen; `None` until
    /// both are known. Under `read_committed` the end is the last stable offset.
    #[doc(alias = "currentLag")]
    pub fn current_lag(&self, partition: &TopicPartition) -> Option<i64> {
        self.shared.with(|state| state.lag(partition))
    }

    /// Asks for the group's offsets. A partition without one is left out. It waits out an open
    /// transaction on an offset, and fails with `Timeout` after `default.api.timeout.ms`.
    /// Cancel-safe.
    #[doc(alias = "committed_offsets")]
    pub async fn committed<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, OffsetAndMetadata>> {
        self.shared
            .committed(partitions.into_iter().cloned().collect())
            .await
    }

    /// Asks for the offset of each partition's oldest record. The partitions need not be assigned.
    /// Cancel-safe.
    #[doc(alias = "beginningOffsets")]
    pub async fn beginning_offsets<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, i64>> {
        self.edge_offsets(
            partitions
                .into_iter()
                .map(|partition| (partition.clone(), EARLIEST))
                .collect(),
        )
        .await
    }

    /// Asks for the offset after each partition's newest record, or under `read_committed` the last
    /// stable offset. Cancel-safe.
    #[doc(alias = "endOffsets", alias = "fetch_watermarks")]
    pub async fn end_offsets<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, i64>> {
        self.edge_offsets(
            partitions
                .into_iter()
                .map(|partition| (partition.clone(), LATEST))
                .collect(),
        )
        .await
    }

    /// Asks for the first record at or after each time, in milliseconds since the Unix epoch. A
    /// partition without such a record is left out. Cancel-safe.
    #[doc(alias = "offsetsForTimes", alias = "offsets_for_timestamp")]
    pub async fn offsets_for_times(
        &self,
        timestamps: impl IntoIterator<Item = (TopicPartition, i64)>,
    ) -> Result<BTreeMap<TopicPartition, OffsetAndTimestamp>> {
        let times = timestamps
            .into_iter()
            .map(|(partition, time)| Ok((partition, not_negative("timestamp", time)?)));
        let times = times.collect::<Result<_>>()?;
        self.list_offsets(&times).await
    }

    async fn edge_offsets(
        &self,
        edges: BTreeMap<TopicPartition, i64>,
    ) -> Result<BTreeMap<TopicPartition, i64>> {
        Ok(self
            .list_offsets(&edges)
            .await?
            .into_iter()
            .map(|(partition, found)| (partition, found.offset))
            .collect())
    }

    /// Leaves out a partition with no record as late as its time.
    pub(crate) async fn list_offsets(
        &self,
        times: &BTreeMap<TopicPartition, i64>,
    ) -> Result<BTreeMap<TopicPartition, OffsetAndTimestamp>> {
        let network = &self.shared.network;
        present(
            network
                .list_offsets(times, self.shared.options.isolation, network.api_deadline())
                .await,
        )
    }

    /// Hands out no record of the partition from `stop` on. Once there, the partition is reported as
    /// at its end, and paused. The consumer must [watch ends](super::ConsumerBuilder::watch_ends),
    /// and have no acks.
    pub(crate) fn stop_at(&mut self, partition: &TopicPartition, stop: FetchPosition) {
        self.shared.with(|state| state.set_stop(partition, stop));
    }

    /// Says which life of its topic the partition's position and stop are from. ListOffsets names no
    /// topic id, and the consumer's first metadata may already be that of the next life.
    pub(crate) fn bind_to_topic(&mut self, partition: &TopicPartition, topic_id: Uuid) {
        self.shared
            .with(|state| state.bind_to_topic(partition, topic_id));
    }

    /// `None` unless the position is known to be in the present leader's log.
    pub(crate) fn log_position(&self, partition: &TopicPartition) -> Option<LogPosition> {
        self.shared
            .with_same_time(|state| state.log_position(partition))
    }

    /// From this position on, each record that the cleaner removed before it could be read has been
    /// made up for by a later one of its key.
    pub(crate) fn gaps_filled_at(&self, partition: &TopicPartition) -> i64 {
        self.shared
            .with_same_time(|state| state.gaps_filled_at(partition))
    }

    pub(crate) fn offsets_before_stops(&self) -> u64 {
        self.shared.with(|state| state.offsets_before_stops())
    }

    /// Asks for a topic's partitions, without creating it. Cancel-safe.
    ///
    /// # Errors
    ///
    /// The code `UNKNOWN_TOPIC_OR_PARTITION` if there is no such topic, `Authorization`, or
    /// `Timeout`.
    #[doc(alias = "partitionsFor", alias = "fetch_metadata")]
    pub async fn partitions_for(&self, topic: &str) -> Result<Vec<PartitionInfo>> {
        Ok(self.look_up_topic(topic).await?.partitions)
    }

    pub(crate) async fn look_up_topic(&self, topic: &str) -> Result<TopicMetadata> {
        let (network, names) = (&self.shared.network, [Arc::from(topic)]);
        let action = format!("cannot look up topic {topic:?}");
        let attempt = || async {
            let metadata = network.look_up_topics(Some(&names)).await?;
            let found = metadata.topic(topic).cloned().unwrap_or_default();
            let is_missing = found.error == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
            found.error.check(&action).map_err(|error| {
                if is_missing {
                    error.with_recovery(Recovery::GiveUp)
                } else {
                    error
                }
            })?;
            Ok(found)
        };
        network
            .retry(network.api_deadline(), &action, attempt)
            .await
    }
}
