//! The loop that reads, transforms and writes in transactions, fenced by the group's generation
//! (KIP-447).
//!
//! `run` polls, and decides what follows an abort. `transaction` makes one attempt. Both reach
//! the application through `calls`.

mod calls;
mod output;
mod run;
mod transaction;
mod transform;

use std::{
    convert::Infallible,
    fmt,
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use self::{
    calls::ApplicationHandle,
    run::{ExactlyOnceLoop, LoopListener},
    transaction::Transactor,
};
pub use self::{output::Output, transform::Transform};
use super::{
    EventCallback, HealthProbe, OnFailure,
    dead_letter::FailureRoute,
    health::{DEFAULT_STALL_AFTER, HealthState},
    input::Input,
    run::StopOnDrop,
    start::Startup,
};
use crate::{
    config::{Config, keys},
    consumer::{Consumer, ConsumerEvent, Records},
    error::{BoxError, Result},
};

const DEFAULT_RETRIES: u32 = 10;

/// Turns records of some topics into records of others, so that readers with `read_committed` see
/// the result of each input exactly once. It needs Kafka 2.5 or later.
///
/// Each poll is one transaction, which holds the output and the input's offsets. After an abort the
/// loop goes back and the handler sees the same records again, so its effects outside Kafka are not
/// exactly-once. What it must remember belongs in the [state](Output::state) of a partition, or in
/// a [`Transform`], which hears of each commit and abort.
///
/// Where the group has no offset, the start that `auto.offset.reset` gives is committed before any
/// record is handled.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ottla::BoxError> {
/// use ottla::{ExactlyOnce, Output, Record, Records};
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # cluster.create_topic("words", 1)?;
/// # let config = cluster.config().set("auto.offset.reset", "earliest");
/// # ottla::Producer::builder(&config).connect().await?.send("words", Record::new("hey")).await?.await?;
/// # let seen = tokio::sync::Notify::new();
/// # let shutdown = seen.notified();
///
/// let shout = async |records: &Records, output: &Output| {
///     for record in records {
///         output.send("shouts", Record::new(&record.value_as::<&str>()?.to_uppercase())).await?;
///     }
///     # seen.notify_one();
///     Ok(())
/// };
/// ExactlyOnce::new(&config, "shouters", ["words"]).transactional_id("shouter-1").run(shout, shutdown).await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "the loop does nothing until it is run"]
pub struct ExactlyOnce {
    config: Config,
    group: String,
    input: Input,
    retries: u32,
    on_failure: OnFailure,
    waits_for_kafka: bool,
    stall_after: Duration,
    /// The lock only keeps this type `Sync`.
    on_event: Mutex<EventCallback>,
    health_state: Arc<HealthState>,
}

impl ExactlyOnce {
    /// A member of `group` that reads `topics`. `config` serves the consumer and the producer; the
    /// consumer reads only committed records and commits only through transactions, whatever it
    /// says.
    pub fn new(
        config: &Config,
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self::of(config, group.into(), Input::topics(topics))
    }

    /// Like [`new`](Self::new), for every topic whose whole name matches `pattern`. It must not
    /// match an output or the dead-letter topic.
    pub fn matching(config: &Config, group: impl Into<String>, pattern: impl Into<String>) -> Self {
        Self::of(config, group.into(), Input::Pattern(pattern.into()))
    }

    fn of(config: &Config, group: String, input: Input) -> Self {
        Self {
            config: config.clone(),
            group,
            input,
            retries: DEFAULT_RETRIES,
            on_failure: OnFailure::Stop,
            waits_for_kafka: false,
            stall_after: DEFAULT_STALL_AFTER,
            on_event: Mutex::new(Box::new(drop)),
            health_state: Arc::new(HealthState::new(1)),
        }
    }

    /// Sets `transactional.id`, which is required. Each instance needs its own. One that keeps its
    /// id through a restart aborts its old transaction at once; otherwise its partitions wait for
    /// `transaction.timeout.ms`.
    pub fn transactional_id(mut self, id: impl ToString) -> Self {
        self.config = self.config.set(keys::TRANSACTIONAL_ID.name(), id);
        self
    }

    /// How many transactions in a row may abort, for whatever reason, before the loop gives up. The
    /// default is 10.
    ///
    /// Transactions that hold only offsets are counted apart, and get at least the default.
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = retries;
        self
    }

    /// What follows when the handler has used up its retries. The default is [`OnFailure::Stop`].
    ///
    /// Otherwise the poll is halved until a record fails alone. Its dead letter and its offset then
    /// go into one transaction. Aborts that Kafka caused never count against a record.
    pub fn on_failure(mut self, action: OnFailure) -> Self {
        self.on_failure = action;
        self
    }

    /// As [`Processor::wait_for_kafka`](super::Processor::wait_for_kafka).
    pub fn wait_for_kafka(mut self) -> Self {
        self.waits_for_kafka = true;
        self
    }

    /// The age from which [`Health`](super::Health) shows a transaction as stalled. The default is
    /// 60 s.
    pub fn stall_after(mut self, time: Duration) -> Self {
        self.stall_after = time;
        self
    }

    /// Shows `observer` the consumer's events, between transactions. It must not block.
    pub fn on_event(mut self, observer: impl FnMut(ConsumerEvent) + Send + 'static) -> Self {
        self.on_event = Mutex::new(Box::new(observer));
        self
    }

    /// A handle through which any task can see how the loop is doing. An open transaction counts
    /// as a running call, and an aborted one as a retry.
    pub fn health_probe(&self) -> HealthProbe {
        HealthProbe(self.health_state.clone())
    }

    /// Runs until `shutdown` ends, then finishes the open transaction and leaves the group.
    ///
    /// An error or a panic of `handler` aborts the transaction. It must return within
    /// `max.poll.interval.ms` and `transaction.timeout.ms`.
    ///
    /// # Errors
    ///
    /// Bad settings, an error of the consumer, being fenced, or the last cause once the retries are
    /// used up. Whatever the error, the next run carries on with nothing lost or repeated.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future aborts the open transaction, unless its commit has begun. The guarantee
    /// holds either way.
    pub async fn run(
        self,
        handler: impl AsyncFnMut(&Records, &Output) -> Result<(), BoxError>,
        shutdown: impl Future,
    ) -> Result<()> {
        let (application, calls) = calls::channel();
        self.run_with(application, calls.serve_closure(handler), shutdown)
            .await
    }

    /// Like [`run`](Self::run), for a closure that borrows and is part of a spawned task. The
    /// compiler refuses that of `run`, saying that an implementation "is not general enough".
    ///
    /// Each call gets a clone of `handler`, so it should own little.
    ///
    /// ```no_run
    /// use ottla::{ExactlyOnce, Output, Record, Records};
    /// # fn example(config: ottla::Config, to: String) {
    ///
    /// tokio::spawn(async move {
    ///     let copy = async |records: &Records, output: &Output| {
    ///         for record in records {
    ///             output.send(&to, Record::from_parts(record.key(), record.value())).await?;
    ///         }
    ///         Ok(())
    ///     };
    ///     ExactlyOnce::new(&config, "copiers", ["words"]).run_borrowing(copy, tokio::signal::ctrl_c()).await
    /// });
    /// # }
    /// ```
    pub async fn run_borrowing(
        self,
        handler: impl AsyncFnOnce(&Records, &Output) -> Result<(), BoxError> + Clone,
        shutdown: impl Future,
    ) -> Result<()> {
        let (application, calls) = calls::channel();
        self.run_with(application, calls.serve_clones(handler), shutdown)
            .await
    }

    /// Like [`run`](Self::run), for a handler that has hooks and an error type of its own.
    pub async fn run_transform(
        self,
        transform: impl Transform,
        shutdown: impl Future,
    ) -> Result<()> {
        let (application, calls) = calls::channel();
        self.run_with(application, calls.serve_transform(transform), shutdown)
            .await
    }

    async fn run_with(
        self,
        application: ApplicationHandle,
        serving: impl Future<Output = Infallible>,
        shutdown: impl Future,
    ) -> Result<()> {
        let _stop = StopOnDrop(self.health_state.clone());
        let mut shutdown = pin!(shutdown);
        let running = tokio::select! {
            biased;
            running = self.start(application) => running?,
            _ = &mut shutdown => return Ok(()),
        };
        tokio::select! {
            biased;
            outcome = running.run(shutdown) => outcome,
            never = serving => match never {},
        }
    }

    async fn start(self, application: ApplicationHandle) -> Result<ExactlyOnceLoop> {
        self.input.check(&self.on_failure)?;
        let producer = super::start::output_producer(&self.config).build()?;
        let listener = LoopListener {
            application: application.clone(),
            health_state: Arc::downgrade(&self.health_state),
        };
        let mut consumer = Consumer::builder(&self.config)
            .group(&self.group)
            .set(keys::ISOLATION_LEVEL.name(), "read_committed")
            .set(keys::ENABLE_AUTO_COMMIT.name(), false)
            .commit_starts()
            .any_listener(listener)
            .build()?;
        self.health_state
            .watch(&consumer, Some(&producer), self.stall_after);

        let runtime = consumer.runtime().clone();
        let startup = Startup {
            waits_for_kafka: self.waits_for_kafka,
            health_state: &self.health_state,
            client: runtime.client(),
        };
        startup.step(|| consumer.reach_cluster()).await?;
        // This settles what an earlier instance left open. The group's offsets cannot be read
        // before that.
        startup.step(|| producer.init_transactions()).await?;
        if let Some(topic) = self.on_failure.dead_letter_topic() {
            startup.look_up(&producer, "dead-letter", topic).await?;
        }

        let events = consumer.events();
        self.input.subscribe(&mut consumer, &[])?;
        let route = FailureRoute {
            group: self.group,
            retry_topics: Vec::new(),
        };
        let on_event = self.on_event.into_inner();
        let transactor = Transactor {
            producer,
            application,
            route: Arc::new(route),
            retries: self.retries,
            on_failure: self.on_failure,
            health_state: self.health_state,
            meter: consumer.handle().meter().clone(),
            tracer: consumer.tracer(),
            runtime,
        };
        Ok(ExactlyOnceLoop::new(
            consumer,
            transactor,
            events,
            on_event.unwrap_or_else(PoisonError::into_inner),
        ))
    }
}

impl fmt::Debug for ExactlyOnce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExactlyOnce")
            .field("group", &self.group)
            .field("input", &self.input)
            .finish_non_exhaustive()
    }
}
