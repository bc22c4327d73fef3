//! A read of topics or partitions between two places, outside any group.
//!
//! `bounds` turns the places into offsets when the reader connects. The consumer then enforces each
//! partition's stop, and reports it as an end.

mod bounds;
mod builder;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{Stream, TryStreamExt, stream};

pub use self::{
    bounds::{ReadFrom, ReadUntil},
    builder::TopicReaderBuilder,
};
use crate::{
    config::Config,
    consumer::{Consumer, Events, OwnedRecord, Records},
    error::{Error, ErrorCode, Recovery, Result},
    health::ClientProbe,
    log::PartitionList,
    metrics::Metrics,
    protocol::Uuid,
    runtime,
    types::{OffsetAndMetadata, TopicPartition},
};

/// How often a reader that gets no records looks at its progress and at the metadata.
pub(crate) const IDLE_POLL: Duration = Duration::from_secs(1);

/// How often a reader that follows topics asks whether they have new partitions.
const REFRESH_TOPICS_EVERY: Duration = Duration::from_secs(10);

/// Reads topics or partitions from one place to another, and then ends. It joins no group and commits
/// nothing.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # let config = cluster.config();
/// # let producer = ottla::Producer::builder(&config).connect().await?;
/// # for value in ["placed", "paid"] { producer.send("orders", ottla::Record::new(value)).await?.await?; }
/// let mut reader = ottla::TopicReader::builder(&config).topics(["orders"]).connect().await?;
/// let mut count = 0;
/// while let Some(records) = reader.next_records().await? {
///     count += records.len();
/// }
/// assert_eq!(count, 2);
/// reader.close().await
/// # }
/// ```
pub struct TopicReader {
    consumer: Consumer,
    /// The partitions that have a stop, and those of them that have not reached it.
    bounded: BTreeSet<TopicPartition>,
    unfinished: BTreeSet<TopicPartition>,
    /// Whether any partition has no stop.
    is_endless: bool,
    /// The topics whose new partitions are read too.
    followed_topics: SeenTopics,
    next_refresh: Instant,
    /// `enable.partition.eof`.
    shows_eofs: bool,
    /// The offsets that were left when the reader last got further without records, and when it
    /// gives up unless they become fewer.
    standstill: Option<(u64, Instant)>,
}

type SeenTopics = BTreeMap<Arc<str>, SeenTopic>;

/// A topic as the metadata last showed it.
struct SeenTopic {
    id: Uuid,
    partitions: usize,
}

impl TopicReader {
    /// Starts from the consumer's settings in `config`. Those of groups and commits have no effect.
    pub fn builder(config: &Config) -> TopicReaderBuilder {
        TopicReaderBuilder::new(config)
    }

    /// Waits for the next records, at most `max.poll.records`. `None` once every partition has
    /// reached its end.
    ///
    /// Each partition's records are in order. There is at least one, unless `enable.partition.eof`
    /// is on and there are only [ends](Records::partition_eofs) to report.
    ///
    /// # Errors
    ///
    /// Those of [`Consumer::poll`]. A read that ends also fails with `Timeout`, and the cause, when it
    /// has got no further for `default.api.timeout.ms`. No error skips a record, and unless its
    /// [`recovery`](Error::recovery) is `Fatal` the read can go on.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn next_records(&mut self) -> Result<Option<Records>> {
        while self.is_endless || !self.unfinished.is_empty() {
            let mut records = self.poll(IDLE_POLL).await?;
            if !self.shows_eofs {
                records.set_eofs(Vec::new());
            }
            if !records.is_empty() || !records.partition_eofs().is_empty() {
                return Ok(Some(records));
            }
            self.check_progress()?;
        }
        Ok(None)
    }

    /// One poll, with every end that it reports.
    pub(crate) async fn poll(&mut self, timeout: Duration) -> Result<Records> {
        self.follow_partitions()?;
        let records = self.consumer.poll(timeout).await?;
        for eof in records.partition_eofs() {
            if eof.is_stop {
                self.unfinished.remove(eof.partition());
            }
        }
        if !records.is_empty() {
            self.standstill = None;
        }
        Ok(records)
    }

    /// The records one at a time, each [shared](crate::ConsumerRecord::share). The stream ends with
    /// the read, or after a fatal error. It reads a batch ahead, so it takes the reader.
    pub fn into_stream(self) -> impl Stream<Item = Result<OwnedRecord>> + Send + Unpin + 'static {
        let batches = stream::unfold(Some(self), async |reader| {
            let mut reader = reader?;
            let next = reader.next_records().await.transpose()?;
            let is_last = matches!(&next, Err(error) if error.recovery() == Recovery::Fatal);
            Some((next, (!is_last).then_some(reader)))
        });
        let records = batches.map_ok(|records| stream::iter(records.into_iter().map(Ok)));
        Box::pin(records.try_flatten())
    }

    /// Makes `offset` the partition's next record, as to get past a corrupt batch. Its end stays.
    ///
    /// # Errors
    ///
    /// `NotAssigned` for a partition that is not read, or `InvalidUse` for a negative offset.
    pub fn seek(
        &mut self,
        partition: &TopicPartition,
        offset: impl Into<OffsetAndMetadata>,
    ) -> Result<()> {
        self.consumer.seek(partition, offset)?;
        self.consumer.resume([partition])?;
        if self.bounded.contains(partition) {
            self.unfinished.insert(partition.clone());
        }
        Ok(())
    }

    /// How many offsets are left, or `None` for a read without an end. Compaction and transactions
    /// leave offsets without a record.
    pub fn remaining(&self) -> Option<u64> {
        (!self.is_endless).then(|| self.consumer.offsets_before_stops())
    }

    /// What the reader heals by itself from now on, and its stalls.
    pub fn events(&self) -> Events {
        self.consumer.events()
    }

    /// See [`Consumer::health_probe`].
    pub fn health_probe(&self) -> ClientProbe {
        self.consumer.health_probe()
    }

    /// The figures of the reader's consumer at this moment.
    pub fn metrics(&self) -> Metrics {
        self.consumer.metrics()
    }

    /// Ends the brokers' fetch sessions, and closes the connections. Dropping the reader, or this
    /// future, does the same in the background.
    pub async fn close(self) -> Result<()> {
        self.consumer.close().await
    }

    /// Goes back to the beginning of every partition, in a read without an end.
    pub(crate) fn restart(&mut self) -> Result<()> {
        let partitions = self.consumer.assignment();
        self.consumer.seek_to_beginning(&partitions)
    }

    pub(crate) fn consumer(&self) -> &Consumer {
        &self.consumer
    }

    /// A new partition starts at its oldest record, by the reset policy.
    fn follow_partitions(&mut self) -> Result<()> {
        if self.followed_topics.is_empty() {
            return Ok(());
        }
        let network = self.consumer.network();
        let now = runtime::now();
        if now >= self.next_refresh {
            self.next_refresh = now + REFRESH_TOPICS_EVERY;
            network.refresh_metadata();
        }
        let metadata = network.metadata();
        let mut changed = BTreeMap::new();
        for (name, seen) in &mut self.followed_topics {
            let Some(topic) = metadata
                .topic(name)
                .filter(|it| it.error == ErrorCode::NONE)
            else {
                continue;
            };
            // Only a recreated topic can have fewer partitions than it had.
            let is_recreated = !seen.id.is_zero() && !topic.id.is_zero() && seen.id != topic.id;
            if !topic.id.is_zero() {
                seen.id = topic.id;
            }
            if is_recreated || topic.partitions.len() > seen.partitions {
                seen.partitions = topic.partitions.len();
                changed.insert(name.clone(), seen.partitions as i32);
            }
        }
        if changed.is_empty() {
            return Ok(());
        }
        let mut partitions = self.consumer.assignment();
        partitions.retain(|name| !changed.contains_key(name.topic()));
        for (topic, count) in changed {
            partitions.extend((0..count).map(|number| TopicPartition::new(topic.clone(), number)));
        }
        self.consumer.assign(partitions)
    }

    fn check_progress(&mut self) -> Result<()> {
        let Some(remaining @ 1..) = self.remaining() else {
            return Ok(());
        };
        let network = self.consumer.network();
        match self.standstill {
            Some((before, deadline)) if before == remaining => {
                if runtime::now() >= deadline {
                    self.standstill = None;
                    return Err(self.timed_out());
                }
            }
            _ => self.standstill = Some((remaining, network.api_deadline())),
        }
        Ok(())
    }

    fn timed_out(&self) -> Error {
        let unfinished = Vec::from_iter(self.unfinished.iter().cloned());
        let action = format!("cannot read {} to the end", PartitionList(&unfinished));
        let stall = self.consumer.handle().stalls().pop();
        self.consumer.network().timed_out(action, stall)
    }
}

impl fmt::Debug for TopicReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicReader")
            .field("remaining", &self.remaining())
            .finish_non_exhaustive()
    }
}
