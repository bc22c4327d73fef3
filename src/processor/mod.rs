//! Two ready-made consumer loops: a pool of handlers, and exactly-once from topic to topic.
//!
//! [`Processor`] has one poll loop (`run`), which hands each poll to the workers (`pool`). Each
//! attempt of a call passes the `throttle`, and `handler` applies the time limit and the retries.
//! What still fails goes the way of `dead_letter`. Commits follow from the consumer's acks.
//! On a share group, `share` takes the place of `run` and `pool`. [`ExactlyOnce`] is one loop without tasks.

mod dead_letter;
mod exactly_once;
mod handle;
mod handler;
mod health;
mod input;
mod policy;
mod pool;
mod run;
mod share;
mod start;
mod throttle;

use std::{fmt, sync::Arc, time::Duration};

pub use self::{
    dead_letter::{Provenance, Redrive, RedriveOutcome, RedriveReport},
    exactly_once::{ExactlyOnce, Output, Transform},
    handle::ProcessorHandle,
    health::{Health, HealthProbe, StalledRecord},
    policy::{Drain, OnFailure, Order, Verdict},
};
use self::{
    handler::{Classified, FailurePolicy},
    health::HealthState,
    input::Input,
    pool::WorkerPoolOptions,
};
use crate::{
    config::{Config, keys},
    consumer::{AnyListener, ConsumerEvent, OwnedRecord, RebalanceListener},
    error::{BoxError, Result},
    types::Backoff,
};

type EventCallback = Box<dyn FnMut(ConsumerEvent) + Send>;

/// Runs an async handler on every record of some topics, many at a time, at least once each.
///
/// It polls, commits and hands partitions over by itself, so a slow handler cannot get the member
/// evicted. `docs/processing.md` says what is guaranteed.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ottla::BoxError> {
/// use ottla::{Order, OwnedRecord, Processor};
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # cluster.create_topic("orders", 1)?;
/// # let config = cluster.config().set("auto.offset.reset", "earliest");
/// # ottla::Producer::builder(&config).connect().await?.send("orders", ottla::Record::new("paid")).await?.await?;
/// # static SAVED: tokio::sync::Notify = tokio::sync::Notify::const_new();
/// # async fn save(_: Option<&[u8]>) -> std::io::Result<()> { Ok(SAVED.notify_one()) }
/// # let shutdown = SAVED.notified();
///
/// let handler = async |record: OwnedRecord| Ok(save(record.value()).await?);
/// Processor::new(&config, "billing", ["orders"]).concurrency(100).order(Order::Key).run(handler, shutdown).await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "a processor does nothing until it is run"]
pub struct Processor {
    config: Config,
    group: String,
    input: Input,
    options: WorkerPoolOptions,
    policy: FailurePolicy,
    /// In the order in which a record goes through them, each with its delay.
    retry_topics: Vec<(String, Duration)>,
    rate_limit: Option<(u32, Duration)>,
    waits_for_kafka: bool,
    stall_after: Duration,
    on_event: EventCallback,
    listener: Option<Box<dyn AnyListener>>,
    health_state: Arc<HealthState>,
    is_share_group: bool,
    /// A share group has other defaults, so it must know what the application has chosen.
    chosen_order: Option<Order>,
    has_failure_action: bool,
}

impl Processor {
    /// A member of `group` that reads `topics`, with the consumer settings in `config`.
    pub fn new(
        config: &Config,
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self::of(config, group.into(), Input::topics(topics))
    }

    /// A member of `group` that reads every topic whose whole name matches `pattern`, as
    /// [`subscribe_pattern`](crate::Consumer::subscribe_pattern) does. It must not match the
    /// dead-letter topic.
    pub fn matching(config: &Config, group: impl Into<String>, pattern: impl Into<String>) -> Self {
        Self::of(config, group.into(), Input::Pattern(pattern.into()))
    }

    fn of(config: &Config, group: String, input: Input) -> Self {
        Self {
            config: config.clone(),
            group,
            input,
            options: WorkerPoolOptions {
                order: Order::Partition,
                drain: Drain::UpToNewestStarted,
                delays: Default::default(),
                batch_records: 1,
                batch_wait: Duration::ZERO,
            },
            policy: FailurePolicy {
                retries: 3,
                retry_if: Box::new(|_| true),
                backoff: Backoff {
                    first: Duration::from_millis(100),
                    ceiling: Duration::from_secs(10),
                },
                time_limit: None,
                on_failure: OnFailure::Stop,
            },
            retry_topics: Vec::new(),
            rate_limit: None,
            waits_for_kafka: false,
            stall_after: health::DEFAULT_STALL_AFTER,
            on_event: Box::new(drop),
            listener: None,
            health_state: Arc::new(HealthState::new(64)),
            is_share_group: false,
            chosen_order: None,
            has_failure_action: false,
        }
    }

    /// Runs on a share group (KIP-932), so that any number of instances can share a partition.
    /// `docs/share-groups.md` says what changes. It needs Kafka 4.2 to renew locks.
    ///
    /// The processor acquires only as many records as it can start, and keeps their locks until
    /// their calls end. A success accepts the record. After [`Verdict::Retry`] it is released for
    /// another delivery, up to [`retries`](Self::retries) times. Then, and after
    /// [`Verdict::BadRecord`], it is rejected, unless [`on_failure`](Self::on_failure) is set to
    /// stop.
    ///
    /// The run fails with `Config` if an [`order`](Self::order), a retry topic or a listener is
    /// asked for.
    #[doc(alias = "queue")]
    pub fn share_group(mut self) -> Self {
        self.is_share_group = true;
        self
    }

    /// The most calls of the handler that run at once. The default is 64.
    pub fn concurrency(self, calls: usize) -> Self {
        self.health_state.throttle.set_concurrency(calls);
        self
    }

    /// Starts at most `records` records in each `period`, evenly spread, retries included. The
    /// limit is this instance's own. By default there is none.
    pub fn rate_limit(mut self, records: u32, period: Duration) -> Self {
        self.rate_limit = Some((records, period));
        self
    }

    /// Which records wait for each other. The default is [`Order::Partition`].
    pub fn order(mut self, order: Order) -> Self {
        self.options.order = order;
        self.chosen_order = Some(order);
        self
    }

    /// How often a failed call is tried again. The default is 3.
    pub fn retries(mut self, retries: u32) -> Self {
        self.policy.retries = retries;
        self
    }

    /// Retries only the handler's errors for which `worth_it` holds. Panics and timeouts are always
    /// retried.
    ///
    /// A `BoxError` hides what an `anyhow::Error` holds, so for those use
    /// [`run_classified`](Self::run_classified).
    pub fn retry_if(
        mut self,
        worth_it: impl Fn(&BoxError) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.policy.retry_if = Box::new(worth_it);
        self
    }

    /// The wait before a retry, which doubles from `first` up to `ceiling`. The defaults are 100 ms
    /// and 10 s.
    pub fn retry_backoff(mut self, first: Duration, ceiling: Duration) -> Self {
        self.policy.backoff = Backoff { first, ceiling };
        self
    }

    /// Cancels a call that runs for longer, which counts as [`Verdict::Retry`]. By default there is
    /// no limit.
    ///
    /// While a dependency hangs, good records so use up their retries. To wait instead, time the call
    /// out in the handler and classify that as an outage, or set a
    /// [`circuit_breaker`](Self::circuit_breaker).
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.policy.time_limit = Some(limit);
        self
    }

    /// Takes it for an [outage](Verdict::Outage) when this many different records fail in a row,
    /// with no success between. It is for handlers that do not say what their errors mean. By
    /// default there is no breaker.
    ///
    /// It cannot tell so many bad records in a row from an outage: they wait, and
    /// [`Health::outage`] says so, until another record succeeds or you call
    /// [`resume`](ProcessorHandle::resume).
    pub fn circuit_breaker(self, failed_records: u32) -> Self {
        self.health_state.throttle.set_breaker(failed_records);
        self
    }

    /// Where a record goes after its last retry, in place of holding up those behind it: to the
    /// first of these topics, from which it is handled again once that topic's delay is over, then
    /// to the second, and so on. [`on_failure`](Self::on_failure) follows the last.
    ///
    /// Later records of its key overtake it. The topics must exist, and the processor reads them
    /// itself.
    pub fn retry_topics(
        mut self,
        topics: impl IntoIterator<Item = (impl Into<String>, Duration)>,
    ) -> Self {
        let topics = topics.into_iter();
        self.retry_topics = topics.map(|(name, delay)| (name.into(), delay)).collect();
        self
    }

    /// What follows the last retry. The default is [`OnFailure::Stop`], and on a
    /// [share group](Self::share_group) it is [`OnFailure::Skip`].
    pub fn on_failure(mut self, action: OnFailure) -> Self {
        self.policy.on_failure = action;
        self.has_failure_action = true;
        self
    }

    /// `ack.max.unfinished.records`: the most records in hand, which the partitions share. The
    /// default is 10,000, or more if that would not keep every call busy.
    ///
    /// Once it is set, finished records behind an unfinished one count too, so it also bounds how
    /// far work runs ahead of the committed offset.
    pub fn max_unfinished_records(mut self, records: usize) -> Self {
        self.config = self
            .config
            .set(keys::ACK_MAX_UNFINISHED_RECORDS.name(), records);
        self
    }

    /// `ack.max.unfinished.bytes`: the memory for records that are unfinished or ready to be handed
    /// out. The default is 64 MiB.
    pub fn max_unfinished_bytes(mut self, bytes: usize) -> Self {
        self.config = self
            .config
            .set(keys::ACK_MAX_UNFINISHED_BYTES.name(), bytes);
        self
    }

    /// `ack.drain.timeout.ms`: how long a handover or a shutdown waits for started work before it
    /// cancels it. The default is 30 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.config = self
            .config
            .set(keys::ACK_DRAIN_TIMEOUT_MS.name(), timeout.as_millis());
        self
    }

    /// What a handover or a shutdown waits for. The default is [`Drain::UpToNewestStarted`].
    pub fn drain(mut self, drain: Drain) -> Self {
        self.options.drain = drain;
        self
    }

    /// Makes the start wait for a Kafka that cannot be reached, for as long as it takes, where it
    /// would fail after `default.api.timeout.ms`. Bad settings and refused credentials still fail.
    pub fn wait_for_kafka(mut self) -> Self {
        self.waits_for_kafka = true;
        self
    }

    /// Calls `listener` when partitions come and go, those of retry topics too.
    ///
    /// It hears of a partition before the first call for its records. It hears of its end after
    /// the last call has ended or been cancelled, and before the last commit.
    pub fn listener(mut self, listener: impl RebalanceListener) -> Self {
        self.listener = Some(Box::new(listener));
        self
    }

    /// The running time, retries included, from which [`Health`] shows a call as stalled. The
    /// default is 60 s.
    pub fn stall_after(mut self, time: Duration) -> Self {
        self.stall_after = time;
        self
    }

    /// Shows `observer` the consumer's events. [`ConsumerEvent::DrainTimedOut`] names the records
    /// that may repeat.
    ///
    /// It runs in the poll loop, so it must not block.
    pub fn on_event(mut self, observer: impl FnMut(ConsumerEvent) + Send + 'static) -> Self {
        self.on_event = Box::new(observer);
        self
    }

    /// A handle through which any task can see how the processor is doing.
    pub fn health_probe(&self) -> HealthProbe {
        HealthProbe(self.health_state.clone())
    }

    /// A handle through which any task can pause the processor or change its limits.
    pub fn handle(&self) -> ProcessorHandle {
        ProcessorHandle(self.health_state.clone())
    }

    /// Calls `handler` for each record until `shutdown` ends, then drains, commits and leaves the
    /// group.
    ///
    /// To give the calls something to share, clone it in a plain closure, as in
    /// `move |record| save(pool.clone(), record)`. An `async` closure that captures it does not
    /// implement `Fn`.
    ///
    /// # Errors
    ///
    /// Bad settings, an error of the consumer, or a record that failed under [`OnFailure::Stop`].
    /// It has drained, committed and left as far as it could by then.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the handlers with no drain. No record is lost, but some may
    /// repeat.
    pub async fn run<H, F>(self, handler: H, shutdown: impl Future) -> Result<()>
    where
        H: Fn(OwnedRecord) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        self.run_classified(handler, |_| Verdict::Retry, shutdown)
            .await
    }

    /// Like [`run`](Self::run), for a handler with an error type of its own. `classify` says what
    /// each error means.
    ///
    /// ```no_run
    /// use std::io::ErrorKind;
    /// use ottla::{OnFailure, OwnedRecord, Processor, Verdict};
    /// # async fn save(_: OwnedRecord) -> std::io::Result<()> { Ok(()) }
    /// # async fn example(config: ottla::Config, shutdown: impl Future) -> ottla::Result<()> {
    ///
    /// let classify = |error: &std::io::Error| match error.kind() {
    ///     ErrorKind::InvalidData => Verdict::BadRecord,
    ///     ErrorKind::ConnectionRefused => Verdict::Outage,
    ///     _ => Verdict::Retry,
    /// };
    /// Processor::new(&config, "billing", ["orders"])
    ///     .on_failure(OnFailure::DeadLetter("orders-dead".into()))
    ///     .run_classified(save, classify, shutdown)
    ///     .await
    /// # }
    /// ```
    pub async fn run_classified<H, F, E>(
        self,
        handler: H,
        classify: impl Fn(&E) -> Verdict + Send + Sync + 'static,
        shutdown: impl Future,
    ) -> Result<()>
    where
        H: Fn(OwnedRecord) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send,
        E: Into<BoxError>,
    {
        let handler = move |records: &[OwnedRecord]| handler(records[0].clone());
        self.run_with(Classified(handler, classify), shutdown).await
    }

    /// Like [`run`](Self::run), for bulk writes: `handler` gets up to `max_records` records of one
    /// partition, in order. A batch that is not full goes after `max_wait`.
    ///
    /// A batch is retried as a whole. Before any of it is skipped or becomes a dead letter, each
    /// record is tried alone.
    pub async fn run_batches<H, F>(
        self,
        max_records: usize,
        max_wait: Duration,
        handler: H,
        shutdown: impl Future,
    ) -> Result<()>
    where
        H: Fn(Vec<OwnedRecord>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        self.run_batches_classified(max_records, max_wait, handler, |_| Verdict::Retry, shutdown)
            .await
    }

    /// [`run_batches`](Self::run_batches) with the errors of
    /// [`run_classified`](Self::run_classified). After [`Verdict::BadRecord`], each record of the
    /// batch is tried alone at once, unless the failure stops the processor.
    pub async fn run_batches_classified<H, F, E>(
        mut self,
        max_records: usize,
        max_wait: Duration,
        handler: H,
        classify: impl Fn(&E) -> Verdict + Send + Sync + 'static,
        shutdown: impl Future,
    ) -> Result<()>
    where
        H: Fn(Vec<OwnedRecord>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send,
        E: Into<BoxError>,
    {
        self.options.batch_records = max_records;
        self.options.batch_wait = max_wait;
        let handler = move |records: &[OwnedRecord]| handler(records.to_vec());
        self.run_with(Classified(handler, classify), shutdown).await
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Processor")
            .field("group", &self.group)
            .field("input", &self.input)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
