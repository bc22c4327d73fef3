//! Two ready-made consumer loops: a pool of handlers, and exactly-once from topic to topic.
//!
//! [`Processor`] has one poll loop (`run`), which hands each poll to the workers (`pool`). Each
//! partition's `backlog` keeps the order, and `handler` applies the time limit, the retries and the
//! dead letters. Commits follow from the consumer's acks. [`ExactlyOnce`] is one loop without
//! tasks.

mod backlog;
mod exactly_once;
mod handler;
mod health;
mod pool;
mod run;

use std::{fmt, time::Duration};

pub use self::{
    exactly_once::{ExactlyOnce, Output},
    health::{Health, HealthProbe, StalledRecord},
};
use self::{handler::FailurePolicy, pool::WorkerPoolOptions};
use crate::{
    config::{Config, keys},
    consumer::{ConsumerEvent, OwnedRecord},
    error::{BoxError, Result},
    types::Backoff,
};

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
    topics: Vec<String>,
    options: WorkerPoolOptions,
    policy: FailurePolicy,
    stall_after: Duration,
    on_event: Box<dyn FnMut(ConsumerEvent) + Send>,
    probe: HealthProbe,
}

/// Which records must not overtake each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Those of one partition.
    Partition,
    /// Those with the same key in one partition. Records without a key keep no order.
    Key,
    /// None.
    Unordered,
}

/// What becomes of a record whose retries are used up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// The processor drains, commits up to that record, and returns the error.
    Stop,
    /// The error is logged, and the record counts as done.
    Skip,
    /// It is written to this topic, with its origin and the error in headers, and only then counts
    /// as done. If it cannot be written, the processor stops.
    DeadLetter(String),
}

impl Processor {
    /// A member of `group` that reads `topics`, with the consumer settings in `config`.
    pub fn new(
        config: &Config,
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            config: config.clone(),
            group: group.into(),
            topics: topics.into_iter().map(Into::into).collect(),
            options: WorkerPoolOptions {
                concurrency: 64,
                order: Order::Partition,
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
            stall_after: Duration::from_secs(60),
            on_event: Box::new(drop),
            probe: HealthProbe(Default::default()),
        }
    }

    /// The most calls of the handler that run at once. The default is 64.
    pub fn concurrency(mut self, calls: usize) -> Self {
        self.options.concurrency = calls;
        self
    }

    /// Which records wait for each other. The default is [`Order::Partition`].
    pub fn order(mut self, order: Order) -> Self {
        self.options.order = order;
        self
    }

    /// How often a failed call is tried again. The default is 3.
    pub fn retries(mut self, retries: u32) -> Self {
        self.policy.retries = retries;
        self
    }

    /// Retries only the handler's errors for which `worth_it` holds. Panics and timeouts are always
    /// retried.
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

    /// Cancels a call that runs for longer, which counts as a failure. By default there is no
    /// limit.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.policy.time_limit = Some(limit);
        self
    }

    /// What follows the last retry. The default is [`OnFailure::Stop`].
    pub fn on_failure(mut self, action: OnFailure) -> Self {
        self.policy.on_failure = action;
        self
    }

    /// `ack.max.unfinished.records`: the most records in hand, counted in each partition from the
    /// first unfinished one. It bounds what repeats after a crash. The default is 10,000, or more
    /// if that would not keep every call busy.
    pub fn max_unfinished_records(mut self, records: usize) -> Self {
        self.config = self
            .config
            .set(keys::ACK_MAX_UNFINISHED_RECORDS.name(), records);
        self
    }

    /// `ack.max.unfinished.bytes`: the same cap in bytes. The default is 64 MiB.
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
        self.probe.clone()
    }

    /// Calls `handler` for each record until `shutdown` ends, then drains, commits and leaves the
    /// group.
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
        self.run_with(
            move |records: &[OwnedRecord]| handler(records[0].clone()),
            shutdown,
        )
        .await
    }

    /// Like [`run`](Self::run), for bulk writes: `handler` gets up to `max_records` records of one
    /// partition, in order. A batch that is not full goes after `max_wait`.
    ///
    /// A batch is retried as a whole. Before any of it is skipped or becomes a dead letter, each
    /// record is tried alone.
    pub async fn run_batches<H, F>(
        mut self,
        max_records: usize,
        max_wait: Duration,
        handler: H,
        shutdown: impl Future,
    ) -> Result<()>
    where
        H: Fn(Vec<OwnedRecord>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        self.options.batch_records = max_records;
        self.options.batch_wait = max_wait;
        self.run_with(
            move |records: &[OwnedRecord]| handler(records.to_vec()),
            shutdown,
        )
        .await
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Processor")
            .field("group", &self.group)
            .field("topics", &self.topics)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
