//! The processor's poll loop, and what it does when partitions are revoked or lost.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::join_all;

use super::{
    OnFailure, Processor, handler::RetryingHandler, health::HealthState, pool::WorkerPool,
};
use crate::{
    config::{Config, Settings, keys},
    consumer::{
        Consumer, ConsumerBuilder, ConsumerEvent, Events, OwnedRecord, Rebalance, RebalanceListener,
    },
    error::{BoxError, Error, ErrorKind, Result},
    producer::Producer,
    runtime::{self, Runtime},
    types::{Role, TopicPartition},
};

/// What the broker allows beyond the drain: time to hear of the rebalance, to cancel, and to
/// commit.
const REBALANCE_MARGIN: Duration = Duration::from_secs(30);

/// A cancelled handler stops at its next await. One that blocks its thread is not waited for longer
/// than this.
const CANCEL_WAIT: Duration = Duration::from_secs(1);

impl Processor {
    pub(super) async fn run_with<H, F>(self, handler: H, shutdown: impl Future) -> Result<()>
    where
        H: Fn(&[OwnedRecord]) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        let _stop = StopOnDrop(self.probe.0.clone());
        let mut shutdown = pin!(shutdown);
        let running = tokio::select! {
            biased;
            running = self.start(handler) => running?,
            _ = &mut shutdown => return Ok(()),
        };
        running.run(shutdown).await
    }

    async fn start<H, F>(self, handler: H) -> Result<ProcessorLoop>
    where
        H: Fn(&[OwnedRecord]) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        let builder = self.consumer_builder()?;
        let Self {
            config,
            group,
            policy,
            probe,
            ..
        } = self;
        let producer = match &policy.on_failure {
            OnFailure::DeadLetter(topic) => Some(dead_letter_producer(&config, topic).await?),
            _ => None,
        };
        let runtime = Runtime::from_config(&config)?;
        let health_state = probe.0;
        let handler = RetryingHandler {
            handler,
            policy,
            group,
            producer,
            health_state: health_state.clone(),
            runtime: runtime.clone(),
        };
        let pool = WorkerPool::new(self.options, runtime.clone(), handler);
        let mut consumer = builder
            .listener(CancelOnRevoke(Arc::downgrade(&health_state)))
            .connect()
            .await?;
        let observer = EventObserver {
            events: consumer.events(),
            pool: pool.clone(),
            on_event: self.on_event,
        };
        consumer.subscribe(self.topics)?;
        health_state
            .started
            .get_or_init(|| (consumer.handle(), Arc::downgrade(&pool), self.stall_after));
        Ok(ProcessorLoop {
            consumer,
            pool,
            observer,
            health_state,
        })
    }

    fn consumer_builder(&self) -> Result<ConsumerBuilder> {
        let busy = self
            .options
            .concurrency
            .saturating_mul(self.options.batch_records);
        if busy == 0 {
            return Err(Error::new(
                ErrorKind::Config,
                "a processor's concurrency and batch size must be at least 1",
            ));
        }
        let settings = Settings::check(&self.config, Role::Consumer)?;
        let drain =
            settings.get(keys::ACK_DRAIN_TIMEOUT_MS) + settings.get(keys::HEARTBEAT_INTERVAL_MS);
        let rebalance_timeout = settings
            .get(keys::REBALANCE_TIMEOUT_MS)
            .max(drain + REBALANCE_MARGIN);
        let mut cap = settings.get(keys::ACK_MAX_UNFINISHED_RECORDS);
        if !settings.is_set(keys::ACK_MAX_UNFINISHED_RECORDS) {
            cap = cap.max(busy.saturating_mul(2)).min(i32::MAX as usize);
        }
        let mut builder = Consumer::builder(&self.config)
            .group(&self.group)
            .manual_acks()
            .commit_starts();
        // The cap bounds the work in hand, and smaller polls would only wake the workers more
        // often.
        if !settings.is_set(keys::MAX_POLL_RECORDS) {
            builder = builder.max_poll_records(cap);
        }
        Ok(builder
            .max_unfinished_records(cap)
            .rebalance_timeout(rebalance_timeout))
    }
}

/// Looks the topic up now, so that a wrong name shows at the start and not at the first failure.
async fn dead_letter_producer(config: &Config, topic: &str) -> Result<Producer> {
    let builder = Producer::builder(config)
        .set(keys::TRANSACTIONAL_ID.name(), "")
        .set(keys::ACKS.name(), "all");
    let producer = builder.connect().await?;
    producer
        .partitions_for(topic)
        .await
        .map_err(|error| error.context("the dead-letter topic cannot be used"))?;
    Ok(producer)
}

struct ProcessorLoop {
    consumer: Consumer,
    pool: Arc<WorkerPool>,
    observer: EventObserver,
    health_state: Arc<HealthState>,
}

impl ProcessorLoop {
    async fn run(mut self, shutdown: impl Future) -> Result<()> {
        let polled = self.poll_until(shutdown).await;
        self.health_state.stopping.store(true, Relaxed);
        let mut closing = pin!(self.consumer.close());
        let closed = loop {
            tokio::select! {
                biased;
                Some(event) = self.observer.events.recv() => self.observer.on_consumer_event(event),
                closed = &mut closing => break closed,
            }
        };
        while let Some(event) = self.observer.events.try_recv() {
            self.observer.on_consumer_event(event);
        }
        match self.pool.failure() {
            Some(failure) => Err(failure),
            None => polled.and(closed),
        }
    }

    async fn poll_until(&mut self, shutdown: impl Future) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        let mut batch_due = None::<Instant>;
        loop {
            let timeout = batch_due.map_or(Duration::MAX, |due| due - runtime::now());
            tokio::select! {
                biased;
                _ = &mut shutdown => return Ok(()),
                () = self.pool.failed() => return Ok(()),
                Some(event) = self.observer.events.recv() => self.observer.on_consumer_event(event),
                records = self.consumer.poll(timeout) => {
                    batch_due = self.pool.add(records?.with_acks()?);
                }
            }
        }
    }
}

struct EventObserver {
    events: Events,
    pool: Arc<WorkerPool>,
    on_event: Box<dyn FnMut(ConsumerEvent) + Send>,
}

impl EventObserver {
    fn on_consumer_event(&mut self, event: ConsumerEvent) {
        // The acks say which partitions are going. The event's list may be out of date by the time
        // it is read.
        if matches!(event, ConsumerEvent::RevocationPending { .. }) {
            self.pool.drain_revoked();
        }
        (self.on_event)(event);
    }
}

/// The consumer's rebalance listener. The reference is weak, because `HealthState` holds the
/// consumer's handle, which holds the listener.
struct CancelOnRevoke(Weak<HealthState>);

impl CancelOnRevoke {
    fn set_in_group(&self, in_group: bool) {
        if let Some(health_state) = self.0.upgrade() {
            health_state.in_group.store(in_group, Relaxed);
        }
    }

    /// By now any drain is over, so whatever still runs has missed the deadline.
    async fn cancel(&self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        let gone = BTreeSet::from_iter(partitions);
        let pool = self
            .0
            .upgrade()
            .and_then(|health_state| health_state.pool());
        let tasks = pool
            .map(|pool| pool.cancel(|name| gone.contains(name)))
            .unwrap_or_default();
        if runtime::timeout_at(runtime::deadline_after(CANCEL_WAIT), join_all(tasks))
            .await
            .is_none()
        {
            tracing::error!(
                "a cancelled handler blocks its thread, and may overlap with its partition's next owner"
            );
        }
        Ok(())
    }
}

impl RebalanceListener for CancelOnRevoke {
    async fn on_partitions_assigned(&mut self, _: &Rebalance) -> Result<(), BoxError> {
        self.set_in_group(true);
        Ok(())
    }

    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        self.cancel(rebalance.partitions()).await
    }

    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.set_in_group(false);
        self.cancel(partitions).await
    }
}

/// However the run ends, no handler outlives it.
struct StopOnDrop(Arc<HealthState>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stopping.store(true, Relaxed);
        if let Some(pool) = self.0.pool() {
            pool.cancel(|_| true);
        }
    }
}
