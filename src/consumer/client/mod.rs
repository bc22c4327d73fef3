//! The consumer as its owner sees it: subscribing and closing. `polling` has the rest.

mod polling;

use std::{
    collections::BTreeSet,
    fmt,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use regex::Regex;

use self::polling::YIELD_EVERY;
use super::{
    ConsumerBuilder, ConsumerHandle, Events,
    collector::FetchCollector,
    listener,
    shared::{SharedConsumer, not_negative},
    state::ConsumerState,
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    fetch::{BatchCursor, BatchDecoder},
    group::SubscriptionType,
    health::ClientProbe,
    metrics::Metrics,
    network::NetworkClient,
    runtime::{self, AbortOnDrop, Runtime},
    trace::Tracer,
    types::{GroupMetadata, TopicPartition},
};

/// What `close` allows on top of the drain.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a dropped consumer goes on trying to commit before it just leaves.
const AFTER_DROP: Duration = Duration::from_secs(5);

/// Reads records from Kafka, alone or as a member of a group.
///
/// A background task heartbeats and fetches ahead. It needs a thread to run on, so on a
/// current-thread runtime a handler must not block.
///
/// ```
/// use std::time::Duration;
/// use ottla::{Consumer, OffsetReset, Producer, Record};
///
/// # #[tokio::main] async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::start(1).await?;
/// # let config = cluster.config();
/// # Producer::builder(&config).connect().await?.send("orders", Record::new("paid")).await?.await?;
/// let mut consumer = Consumer::builder(&config).group("billing").offset_reset(OffsetReset::Earliest).connect().await?;
/// consumer.subscribe(["orders"])?;
///
/// let records = consumer.poll(Duration::from_secs(30)).await?;
/// for record in &records {
///     println!("{}: {}", record.offset(), record.value_as::<&str>()?);
/// }
/// # assert_eq!(records.len(), 1);
/// consumer.commit_sync().await?;
/// consumer.close().await
/// # }
/// ```
#[doc(
    alias = "KafkaConsumer",
    alias = "StreamConsumer",
    alias = "BaseConsumer"
)]
pub struct Consumer {
    pub(super) shared: Arc<SharedConsumer>,
    collector: FetchCollector,
    /// The task of the last callback. It outlives a poll that is dropped, but not the consumer.
    callback: Option<AbortOnDrop<()>>,
    /// `None` while a poll makes way, and so after one was dropped there.
    next_yield: Option<Instant>,
    /// Where `recv` goes on, and until when.
    cursor: Option<(BatchCursor, Instant)>,
    /// One for each batch that the last poll opened. Without acks, the next poll finishes those.
    polled_timestamps: Vec<i64>,
}

/// While this lives, the application counts as present, and `max.poll.interval.ms` does not run.
struct Presence<'a>(&'a SharedConsumer);

impl Consumer {
    /// Starts from the settings in `config`.
    pub fn builder(config: &Config) -> ConsumerBuilder {
        ConsumerBuilder::new(config)
    }

    pub(super) fn new(shared: Arc<SharedConsumer>) -> Self {
        let decoder = BatchDecoder::new(
            shared.options.check_crcs,
            shared.options.max_decompressed_bytes,
        );
        Self {
            shared,
            collector: FetchCollector::new(decoder),
            callback: None,
            cursor: None,
            polled_timestamps: Vec::new(),
            next_yield: Some(runtime::now() + YIELD_EVERY),
        }
    }

    /// The application is at work on the last poll's records, and `max.poll.interval.ms` starts
    /// again.
    pub(crate) fn renew_poll_interval(&self) {
        drop(Presence::enter(&self.shared, false));
    }

    /// Waits for the cluster's first answer.
    pub(crate) fn reach_cluster(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let shared = self.shared.clone();
        async move { shared.network.connect().await }
    }

    /// Shares these topics with the group, in place of any earlier subscription. The member joins
    /// at the next poll.
    ///
    /// # Errors
    ///
    /// `InvalidUse` without a `group.id`, after [`assign`](Self::assign), or if the list or a name
    /// is empty.
    pub fn subscribe(&mut self, topics: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let topics: BTreeSet<String> = topics
            .into_iter()
            .map(|topic| topic.as_ref().into())
            .collect();
        if topics.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidUse,
                "subscribe needs a topic; to have none, use unsubscribe",
            ));
        }
        for topic in &topics {
            check_topic_name(topic)?;
        }
        self.shared
            .with(|state| state.subscribe(SubscriptionType::Topics(topics)))
    }

    /// Subscribes to every topic whose whole name matches `pattern`, those created later too.
    ///
    /// In a classic group the client matches, and sees a new topic within `metadata.max.age.ms`.
    /// Under KIP-848 the broker does, with RE2's syntax, which is very nearly that of the `regex`
    /// crate.
    ///
    /// # Errors
    ///
    /// `InvalidUse` for a bad pattern, without a `group.id`, or after [`assign`](Self::assign).
    pub fn subscribe_pattern(&mut self, pattern: &str) -> Result<()> {
        let whole_name = whole_name_regex(pattern)?;
        self.shared.with(|state| {
            state.subscribe(SubscriptionType::Pattern {
                source: pattern.into(),
                whole_name,
            })
        })
    }

    /// Reads exactly these partitions, without joining a group. Those that were assigned before
    /// keep their positions.
    ///
    /// With a `group.id`, reading starts at that group's offsets, and commits go to it.
    ///
    /// # Errors
    ///
    /// `InvalidUse` after [`subscribe`](Self::subscribe), or for an empty name or a negative
    /// number.
    pub fn assign(&mut self, partitions: impl IntoIterator<Item = TopicPartition>) -> Result<()> {
        let partitions = BTreeSet::from_iter(partitions);
        for partition in &partitions {
            check_topic_name(partition.topic())?;
            not_negative("partition", partition.partition.into())?;
        }
        self.shared.with(|state| state.assign(partitions))
    }

    /// Gives every partition up as [`close`](Self::close) does, and leaves the group. The consumer
    /// can then be used again, with `subscribe` or `assign`.
    ///
    /// # Errors
    ///
    /// The listener's error, or that of the last commit. The partitions are given up all the same.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, later polls carry the work on. Call it again to complete it.
    pub async fn unsubscribe(&mut self) -> Result<()> {
        let deadline =
            self.shared.network.api_deadline() + self.shared.options.drain_timeout + CLOSE_TIMEOUT;
        self.hand_everything_over(
            deadline,
            ConsumerState::start_unsubscribing,
            "cannot unsubscribe",
        )
        .await
    }

    /// Revokes every partition, commits, and leaves the group, within 30 seconds more than the
    /// drain of acks may take.
    ///
    /// Auto-commit does not cover the records of the last poll, since nothing says that they were
    /// finished. If they were, call [`commit_sync`](Self::commit_sync) first. Otherwise a warning
    /// names the partitions that will repeat some.
    ///
    /// # Errors
    ///
    /// The listener's error, that of the last commit, or `Timeout`. The consumer is closed all the
    /// same.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is like dropping the consumer: it commits and leaves in the background,
    /// without the listener.
    pub async fn close(self) -> Result<()> {
        let timeout = self.shared.options.drain_timeout + CLOSE_TIMEOUT;
        self.close_within(timeout).await
    }

    /// [`close`](Self::close) with a deadline of your own. A drain is cut short so that the commit
    /// still fits.
    #[doc(alias = "CloseOptions")]
    pub async fn close_within(mut self, timeout: Duration) -> Result<()> {
        let deadline = runtime::deadline_after(timeout);
        // This much is kept for the last commit, and as much again for leaving the group.
        let reserve = (timeout / 4).min(Duration::from_secs(5));
        let network = &self.shared.network;
        network.finish_telemetry(runtime::now() + reserve).await;
        let close = |state: &mut ConsumerState| {
            state.start_closing(deadline - 2 * reserve, deadline - reserve)
        };
        self.hand_everything_over(deadline, close, "cannot close the consumer")
            .await
    }

    async fn hand_everything_over(
        &mut self,
        deadline: Instant,
        start: impl FnOnce(&mut ConsumerState),
        action: &str,
    ) -> Result<()> {
        let shared = &self.shared;
        let _presence = Presence::enter(shared, false);
        shared.with(start);
        loop {
            let changed = pin!(shared.signals.state_changed.notified());
            if let Some(call) = shared.with(ConsumerState::start_callback) {
                self.callback = listener::start(shared, call);
            } else if let Some(result) = shared.with(ConsumerState::finish_unsubscribing) {
                return result.map_err(|error| match error.kind() {
                    ErrorKind::Timeout => shared.network.explain(error),
                    _ => error,
                });
            } else if runtime::timeout_at(deadline, changed).await.is_none() {
                let last = shared.with(|state| state.last_retried_failure());
                return Err(shared.network.timed_out(action, last));
            }
        }
    }

    /// The partitions that the consumer holds, in order.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.shared.with(|state| state.assignment())
    }

    /// The topics subscribed to, or those that the pattern matches now.
    pub fn subscription(&self) -> Vec<String> {
        self.shared.with(|state| state.subscription())
    }

    /// The member's place in its group, for sending offsets in a transaction. `None` without a
    /// `group.id`.
    #[doc(alias = "groupMetadata")]
    pub fn group_metadata(&self) -> Option<GroupMetadata> {
        self.shared.options.group_id.as_ref()?;
        Some(self.shared.with(|state| state.group_metadata()))
    }

    /// A handle for other tasks.
    pub fn handle(&self) -> ConsumerHandle {
        ConsumerHandle(self.shared.clone())
    }

    /// What the consumer does and heals by itself, from now on.
    pub fn events(&self) -> Events {
        self.handle().events()
    }

    /// The consumer's figures at this moment.
    pub fn metrics(&self) -> Metrics {
        self.handle().metrics()
    }

    /// Tells any task whether the consumer is live and ready.
    ///
    /// From this call on, a consumer that has heard nothing for a third of `request.timeout.ms`
    /// sends a small request, so that an outage shows while it is idle too.
    pub fn health_probe(&self) -> ClientProbe {
        self.handle().health_probe()
    }

    /// A span in which to handle `record`, as a [`Processor`](crate::Processor) makes one. With a
    /// [`TracePropagator`](crate::TracePropagator) it is a child of the record's send. While spans
    /// are off it is disabled.
    #[cfg(feature = "traces")]
    pub fn process_span<'a>(&self, record: impl Into<super::ConsumerRecord<'a>>) -> tracing::Span {
        self.handle().process_span(record)
    }

    pub(crate) fn tracer(&self) -> Option<Tracer> {
        self.shared.tracer.clone()
    }

    pub(crate) fn network(&self) -> &NetworkClient {
        &self.shared.network
    }

    pub(crate) fn has_partition_eof(&self) -> bool {
        self.shared.options.partition_eof
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        self.shared.network.runtime()
    }
}

impl Drop for Consumer {
    /// Never blocks. If the runtime lives on, the consumer makes its automatic commit and leaves in
    /// the background.
    fn drop(&mut self) {
        self.shared
            .with(|state| state.detach(runtime::now() + AFTER_DROP));
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("group", &self.shared.options.group_id)
            .finish_non_exhaustive()
    }
}

impl<'a> Presence<'a> {
    fn enter(shared: &'a SharedConsumer, is_poll: bool) -> Self {
        shared.with(|state| state.note_presence(is_poll));
        Self(shared)
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.0.with(ConsumerState::note_absence);
    }
}

/// One name that the protocol cannot carry would fail the metadata of all topics.
pub(crate) fn whole_name_regex(pattern: &str) -> Result<Regex> {
    match Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$"))) {
        Ok(regex) if !pattern.is_empty() => Ok(regex),
        Ok(_) => Err(Error::new(
            ErrorKind::InvalidUse,
            "the topic pattern is empty",
        )),
        Err(fault) => Err(Error::new(
            ErrorKind::InvalidUse,
            format_args!("bad topic pattern: {fault}"),
        )),
    }
}

pub(crate) fn check_topic_name(name: &str) -> Result<()> {
    match name.len() {
        1..=249 => Ok(()),
        length => Err(Error::new(
            ErrorKind::InvalidUse,
            format_args!("a topic's name has 1 to 249 bytes, not {length}"),
        )),
    }
}
