//! The consumer as its owner sees it: subscribing, polling and closing.

use std::{
    collections::BTreeSet,
    fmt,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{Stream, stream};
use regex::Regex;

use super::{
    ConsumerBuilder, ConsumerHandle, Events, OwnedRecord, Records, listener,
    shared::{Shared, not_negative},
    state::{Interest, Polled, State},
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Recovery, Result},
    metrics::Metrics,
    runtime::{self, AbortOnDrop},
    types::{GroupMetadata, TopicPartition},
};

/// What `close` allows on top of the drain.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a dropped consumer goes on trying to commit before it just leaves.
const AFTER_DROP: Duration = Duration::from_secs(5);

/// A poll that always finds records never waits, so it makes way this often for the tasks that heartbeat and fetch.
const YIELD_EVERY: Duration = Duration::from_micros(500);

/// A poll that makes way loses to any other branch of a `select!` that is ready. After one was dropped there, the
/// following polls go straight to the records for this long.
const YIELD_PAUSE_AFTER_DROP: Duration = Duration::from_millis(50);

/// Reads records from Kafka, alone or as a member of a group.
///
/// A background task heartbeats and fetches ahead. It needs a thread to run on, so on a current-thread runtime a
/// handler must not block.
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
pub struct Consumer {
    pub(super) shared: Arc<Shared>,
    /// The task of the last callback. It outlives a poll that is dropped, but not the consumer.
    callback: Option<AbortOnDrop<()>>,
    /// `None` while a poll makes way, and so after one was dropped there.
    next_yield: Option<Instant>,
}

/// While this lives, the application counts as present, and `max.poll.interval.ms` does not run.
struct Presence(Arc<Shared>);

impl Consumer {
    /// Starts from the settings in `config`.
    pub fn builder(config: &Config) -> ConsumerBuilder {
        ConsumerBuilder::new(config)
    }

    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            callback: None,
            next_yield: Some(runtime::now() + YIELD_EVERY),
        }
    }

    /// Shares these topics with the group, in place of any earlier subscription. The member joins at the next poll.
    ///
    /// # Errors
    ///
    /// `InvalidUse` without a `group.id`, after [`assign`](Self::assign), or if the list or a name is empty.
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
        topics
            .iter()
            .try_for_each(|topic| check_topic_name(topic))?;
        self.shared
            .with(|state| state.subscribe(Interest::Topics(topics)))
    }

    /// Subscribes to every topic whose whole name matches `pattern`, those created later too.
    ///
    /// In a classic group the client matches, and sees a new topic within `metadata.max.age.ms`. Under KIP-848 the
    /// broker does, with RE2's syntax, which is very nearly that of the `regex` crate.
    ///
    /// # Errors
    ///
    /// `InvalidUse` for a bad pattern, without a `group.id`, or after [`assign`](Self::assign).
    pub fn subscribe_pattern(&mut self, pattern: &str) -> Result<()> {
        let whole_name = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
        let whole_name = match whole_name {
            Ok(regex) if !pattern.is_empty() => regex,
            Ok(_) => {
                return Err(Error::new(
                    ErrorKind::InvalidUse,
                    "the topic pattern is empty",
                ));
            }
            Err(fault) => {
                return Err(Error::new(
                    ErrorKind::InvalidUse,
                    format_args!("bad topic pattern: {fault}"),
                ));
            }
        };
        self.shared.with(|state| {
            state.subscribe(Interest::Pattern {
                source: pattern.into(),
                whole_name,
            })
        })
    }

    /// Reads exactly these partitions, without joining a group. Those that were assigned before keep their positions.
    ///
    /// With a `group.id`, reading starts at that group's offsets, and commits go to it.
    ///
    /// # Errors
    ///
    /// `InvalidUse` after [`subscribe`](Self::subscribe), or for an empty name or a negative number.
    pub fn assign(&mut self, partitions: impl IntoIterator<Item = TopicPartition>) -> Result<()> {
        let partitions = BTreeSet::from_iter(partitions);
        for partition in &partitions {
            check_topic_name(partition.topic())?;
            not_negative("partition", partition.partition.into())?;
        }
        self.shared.with(|state| state.assign(partitions))
    }

    /// Gives every partition up as [`close`](Self::close) does, and leaves the group. The consumer can then be used
    /// again, with `subscribe` or `assign`.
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
        self.wind_down(deadline, |state| state.wind_down(), "cannot unsubscribe")
            .await
    }

    /// Returns the next records, at most `max.poll.records`, waiting up to `timeout` for any. The listener's
    /// callbacks start here.
    ///
    /// Calling it tells the consumer that the records of the last poll are finished, so auto-commit may cover them.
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
    /// let values: Vec<_> = records.iter().filter_map(|record| record.value()).collect();
    /// assert_eq!(values, [&b"placed"[..], b"paid"]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// What the client heals by itself is an [event](Self::events), not an error. What comes out here needs the
    /// application: the listener's error, `Authorization`, `NoOffset`, `Corrupt`, a dropped ack, `Wakeup`. No error
    /// moves a position, and unless its [`recovery`](Error::recovery) is `Fatal`, polling can go on.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing. Positions move only as it returns, and a callback runs on to its end.
    pub async fn poll(&mut self, timeout: Duration) -> Result<Records> {
        self.next_records(
            Some(runtime::deadline_after(timeout)),
            self.shared.options.max_poll_records,
        )
        .await
    }

    /// Waits for one record. It is a [`poll`](Self::poll) for a single record, without a timeout, so the position
    /// moves record by record. It has the same errors, and is as cancel-safe.
    pub async fn recv(&mut self) -> Result<OwnedRecord> {
        if self.shared.options.acks {
            return Err(Error::new(
                ErrorKind::InvalidUse,
                "with acks on, records come only from poll",
            ));
        }
        loop {
            if let Some(record) = self.next_records(None, 1).await?.into_iter().next() {
                return Ok(record);
            }
        }
    }

    /// The results of [`recv`](Self::recv) as a stream, which ends after a fatal error. Dropping it loses nothing.
    pub fn stream(&mut self) -> impl Stream<Item = Result<OwnedRecord>> + Send + Unpin + '_ {
        Box::pin(stream::unfold(Some(self), async |consumer| {
            let consumer = consumer?;
            let next = consumer.recv().await;
            let is_last = next.as_ref().is_err_and(|it| {
                it.recovery() == Recovery::Fatal || it.kind() == ErrorKind::InvalidUse
            });
            Some((next, (!is_last).then_some(consumer)))
        }))
    }

    async fn next_records(
        &mut self,
        deadline: Option<Instant>,
        max_records: usize,
    ) -> Result<Records> {
        let presence = Presence::enter(&self.shared, true);
        let shared = &presence.0;
        let now = runtime::now();
        if now > *self.next_yield.get_or_insert(now + YIELD_PAUSE_AFTER_DROP) {
            self.next_yield = None;
            tokio::task::yield_now().await;
            self.next_yield = Some(runtime::now() + YIELD_EVERY);
        }
        loop {
            let changed = pin!(shared.signals.application.notified());
            if shared.wakeup.swap(false, Relaxed) {
                return Err(Error::new(ErrorKind::Wakeup, "the poll was woken up"));
            }
            match shared.with(|state| state.poll(max_records))? {
                Some(Polled::Records(records)) => return Ok(records),
                Some(Polled::Callback(callback)) => {
                    self.callback = listener::start(shared, callback);
                    continue;
                }
                None => {}
            }
            if deadline.is_some_and(|deadline| deadline <= runtime::now()) {
                tokio::task::yield_now().await;
                return Ok(Records::default());
            }
            tokio::select! {
                biased;
                () = changed => {}
                () = runtime::sleep_until(deadline) => {}
            }
        }
    }

    /// Revokes every partition, commits, and leaves the group, within 30 seconds more than the drain of acks may take.
    ///
    /// Auto-commit does not cover the records of the last poll, since nothing says that they were finished. If they
    /// were, call [`commit_sync`](Self::commit_sync) first. Otherwise a warning names the partitions that will repeat some.
    ///
    /// # Errors
    ///
    /// The listener's error, that of the last commit, or `Timeout`. The consumer is closed all the same.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is like dropping the consumer: it commits and leaves in the background, without the listener.
    pub async fn close(self) -> Result<()> {
        let timeout = self.shared.options.drain_timeout + CLOSE_TIMEOUT;
        self.close_within(timeout).await
    }

    /// [`close`](Self::close) with a deadline of your own. A drain is cut short so that the commit still fits.
    pub async fn close_within(mut self, timeout: Duration) -> Result<()> {
        let (deadline, reserve) = (
            runtime::deadline_after(timeout),
            (timeout / 4).min(Duration::from_secs(5)),
        );
        let close = |state: &mut State| state.close(deadline - 2 * reserve, deadline - reserve);
        self.wind_down(deadline, close, "cannot close the consumer")
            .await
    }

    async fn wind_down(
        &mut self,
        deadline: Instant,
        start: impl FnOnce(&mut State),
        action: &str,
    ) -> Result<()> {
        let presence = Presence::enter(&self.shared, false);
        let shared = &presence.0;
        shared.with(start);
        loop {
            let changed = pin!(shared.signals.application.notified());
            if let Some(callback) = shared.with(State::start_callback) {
                self.callback = listener::start(shared, callback);
            } else if let Some(outcome) = shared.with(State::finish_winding_down) {
                return outcome.map_err(|error| {
                    if error.kind() == ErrorKind::Timeout {
                        shared.network.explain(error)
                    } else {
                        error
                    }
                });
            } else if runtime::timeout_at(deadline, changed).await.is_none() {
                return Err(shared.network.timed_out(
                    action,
                    shared.with(|state| state.common.cx.last_failure.clone()),
                ));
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

    /// The member's place in its group, for sending offsets in a transaction. `None` without a `group.id`.
    pub fn group_metadata(&self) -> Option<GroupMetadata> {
        self.shared.with(|state| state.group_metadata())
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
}

impl Drop for Consumer {
    /// Never blocks. If the runtime lives on, the consumer makes its automatic commit and leaves in the background.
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

impl Presence {
    fn enter(shared: &Arc<Shared>, for_records: bool) -> Self {
        shared.with(|state| state.enter(for_records));
        Self(shared.clone())
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.with(State::leave);
    }
}

/// One name that the protocol cannot carry would fail the metadata of all topics.
fn check_topic_name(name: &str) -> Result<()> {
    match name.len() {
        1..=249 => Ok(()),
        length => Err(Error::new(
            ErrorKind::InvalidUse,
            format_args!("a topic's name has 1 to 249 bytes, not {length}"),
        )),
    }
}
