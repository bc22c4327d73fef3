//! The processor's poll loop, and what it does when partitions are revoked or lost.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::{BoxFuture, join_all};

use super::{
    EventCallback, Processor, handler::ClassifiedHandler, health::HealthState, pool::WorkerPool,
};
use crate::{
    consumer::{AnyListener, Callback, Consumer, ConsumerEvent, Events, Rebalance},
    error::{BoxError, Result},
    log, runtime,
    types::TopicPartition,
};

/// A cancelled handler stops at its next await. One that blocks its thread is not waited for longer
/// than this.
const CANCEL_WAIT: Duration = Duration::from_secs(1);

impl Processor {
    pub(super) async fn run_with(
        self,
        handler: impl ClassifiedHandler,
        shutdown: impl Future,
    ) -> Result<()> {
        let _stop = StopOnDrop(self.health_state.clone());
        let mut shutdown = pin!(shutdown);
        if self.is_share_group {
            let running = tokio::select! {
                biased;
                running = self.start_on_share_group(handler) => running?,
                _ = &mut shutdown => return Ok(()),
            };
            return running.run(shutdown).await;
        }
        let running = tokio::select! {
            biased;
            running = self.start(handler) => running?,
            _ = &mut shutdown => return Ok(()),
        };
        running.run(shutdown).await
    }
}

pub(super) struct ProcessorLoop {
    pub(super) consumer: Consumer,
    pub(super) pool: Arc<WorkerPool>,
    pub(super) observer: EventObserver,
    pub(super) health_state: Arc<HealthState>,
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

pub(super) struct EventObserver {
    pub(super) events: Events,
    pub(super) pool: Arc<WorkerPool>,
    pub(super) on_event: EventCallback,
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

/// The consumer's rebalance listener.
pub(super) struct PoolListener {
    /// Weak, because it holds the consumer's handle, which holds the listener.
    pub(super) health_state: Weak<HealthState>,
    pub(super) application: Option<Box<dyn AnyListener>>,
}

impl AnyListener for PoolListener {
    fn call<'a>(
        &'a mut self,
        callback: Callback,
        rebalance: &'a Rebalance,
    ) -> BoxFuture<'a, Result<(), BoxError>> {
        Box::pin(async move {
            if let Some(health_state) = self.health_state.upgrade() {
                health_state.note_callback(callback);
                match health_state.pool() {
                    Some(pool) if callback == Callback::Assigned => {
                        pool.assign(rebalance.partitions());
                    }
                    Some(pool) => cancel_calls(&pool, rebalance.partitions()).await,
                    None => {}
                }
            }
            match &mut self.application {
                Some(listener) => listener.call(callback, rebalance).await,
                None => Ok(()),
            }
        })
    }
}

/// By now any drain is over, so whatever still runs has missed the deadline.
async fn cancel_calls(pool: &Arc<WorkerPool>, partitions: &[TopicPartition]) {
    let gone = BTreeSet::from_iter(partitions);
    let tasks = pool.cancel(|name| gone.contains(name));
    if runtime::timeout_at(runtime::deadline_after(CANCEL_WAIT), join_all(tasks))
        .await
        .is_none()
    {
        log::error!(
            "a cancelled handler blocks its thread, and may overlap with its partition's next owner"
        );
    }
}

/// However the run ends, no handler outlives it.
pub(super) struct StopOnDrop(pub(super) Arc<HealthState>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stopping.store(true, Relaxed);
        if let Some(pool) = self.0.pool() {
            pool.cancel(|_| true);
        }
    }
}
