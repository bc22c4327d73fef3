//! What the handles and the sender task share: [`ProducerState`], its lock, and the two signals.

use std::{
    hint,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use tokio::sync::Notify;

use super::{
    Partitioner,
    accumulator::RecordAccumulator,
    flush::FlushFailures,
    interceptor::ProducerInterceptors,
    options::ProducerOptions,
    send::YieldPace,
    stalls::StalledTopics,
    timeout::TimeoutContext,
    transaction::{TransactionManager, TransactionSerial, TxnCoordinatorClient},
};
use crate::{
    error::{Error, ErrorKind, Result},
    log,
    metrics::Meter,
    network::NetworkClient,
    runtime::lock,
};

/// About two microseconds on x86-64.
const SPINS_AFTER_COLLISION: u32 = 100;

pub(super) struct ProducerShared {
    pub(super) options: ProducerOptions,
    pub(super) network: NetworkClient,
    pub(super) coordinators: TxnCoordinatorClient,
    pub(super) partitioner: Option<Arc<dyn Partitioner>>,
    pub(super) interceptors: Option<Arc<ProducerInterceptors>>,
    state: Mutex<ProducerState>,
    /// Tells the sender task that the state holds work for it.
    pub(super) wake_sender: Notify,
    /// Tells the calls that wait that the state has changed.
    pub(super) changed: Notify,
    /// Held by the first of the sends that wait for room. Tokio's mutex is fair.
    pub(super) line_for_room: tokio::sync::Mutex<()>,
}

/// Everything under the producer's lock. It does no I/O and reads no clock.
pub(super) struct ProducerState {
    pub(super) accumulator: RecordAccumulator,
    /// `None` without a `transactional.id`.
    pub(super) transactions: Option<TransactionManager>,
    pub(super) failures: FlushFailures,
    pub(super) stalls: StalledTopics,
    /// What holds up the oldest batch, as of the sender's last step.
    pub(super) bottleneck: Option<TimeoutContext>,
    /// Set by `close`: when the sender gives up on the batches that remain.
    pub(super) close_by: Option<Instant>,
    /// Set as the sender task ends: `Ok` after a close.
    pub(super) ended: Option<Result<()>>,
    pub(super) pace: YieldPace,
}

impl ProducerState {
    pub(super) fn new(options: &ProducerOptions, meter: &Meter, seed: u64) -> Self {
        let transactions = options.transactional_id.as_deref().map(|id| {
            let timeout = options.transaction_timeout;
            TransactionManager::new(id, timeout, options.retry_backoff, meter.clone())
        });
        Self {
            accumulator: RecordAccumulator::new(options, seed),
            transactions,
            failures: FlushFailures::default(),
            stalls: StalledTopics::default(),
            bottleneck: None,
            close_by: None,
            ended: None,
            pace: YieldPace::default(),
        }
    }

    #[inline]
    pub(super) fn accepts_work(&self, transaction: Option<TransactionSerial>) -> bool {
        if self.close_by.is_some() {
            return false;
        }
        match &self.transactions {
            Some(manager) => manager.accepts_work(transaction),
            None => true,
        }
    }

    /// [`accepts_work`](Self::accepts_work), with the reason for a refusal.
    pub(super) fn check_accepts_work(&self, transaction: Option<TransactionSerial>) -> Result<()> {
        self.check_open()?;
        match &self.transactions {
            Some(manager) => manager.check_accepts_work(transaction),
            None => Ok(()),
        }
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if let Some(Err(cause)) = &self.ended {
            return Err(cause.clone());
        }
        if self.close_by.is_some() {
            return Err(closed());
        }
        Ok(())
    }
}

impl ProducerShared {
    pub(super) fn new(
        options: ProducerOptions,
        network: NetworkClient,
        partitioner: Option<Arc<dyn Partitioner>>,
        interceptors: Option<Arc<ProducerInterceptors>>,
    ) -> Self {
        let state = ProducerState::new(&options, network.meter(), network.runtime().random());
        Self {
            coordinators: TxnCoordinatorClient::new(network.clone()),
            options,
            network,
            partitioner,
            interceptors,
            state: Mutex::new(state),
            wake_sender: Notify::new(),
            changed: Notify::new(),
            line_for_room: tokio::sync::Mutex::new(()),
        }
    }

    #[inline]
    pub(super) fn state(&self) -> MutexGuard<'_, ProducerState> {
        if let Ok(state) = self.state.try_lock() {
            return state;
        }
        self.wait_for_state()
    }

    /// Threads that take turns record by record spend their time moving the state between their
    /// caches. One that stays away for a moment lets the other append a run of records.
    #[cold]
    fn wait_for_state(&self) -> MutexGuard<'_, ProducerState> {
        for _ in 0..SPINS_AFTER_COLLISION {
            hint::spin_loop();
        }
        lock(&self.state)
    }

    /// Releases the lock, and then wakes the sender task if an append has made work for it.
    #[inline]
    pub(super) fn unlock_after_append(&self, mut state: MutexGuard<'_, ProducerState>) {
        if state.accumulator.is_sender_needed() {
            state.accumulator.note_sender_woken();
            drop(state);
            self.wake_sender.notify_one();
        }
    }

    /// Changes the state, and has the sender task and every waiting call look at it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut ProducerState) -> T) -> T {
        let result = change(&mut self.state());
        self.wake_sender.notify_one();
        self.changed.notify_waiters();
        result
    }

    /// Waits until `test` gives `Some`.
    pub(super) async fn wait_for<T>(
        &self,
        mut test: impl FnMut(&mut ProducerState) -> Option<T>,
    ) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(answer) = test(&mut self.state()) {
                return answer;
            }
            changed.await;
        }
    }

    /// [`wait_for`](Self::wait_for), and then until the interceptors have heard of each outcome
    /// that `test` has seen.
    pub(super) async fn wait_for_outcomes<T>(
        &self,
        test: impl FnMut(&mut ProducerState) -> Option<T>,
    ) -> T {
        let answer = self.wait_for(test).await;
        drop(self.lock_reporting());
        answer
    }

    pub(super) fn lock_reporting(&self) -> Option<MutexGuard<'_, ()>> {
        Some(self.interceptors.as_ref()?.lock_reporting())
    }

    /// Aborts `transaction` if it is still open, and returns `error` as the application should see
    /// it.
    pub(super) fn fail_transaction(
        &self,
        transaction: Option<TransactionSerial>,
        error: Error,
    ) -> Error {
        if transaction.is_none() {
            return error;
        }
        self.update(|state| match &mut state.transactions {
            Some(manager) if manager.accepts_work(transaction) => manager.fail(error),
            _ => error,
        })
    }

    /// Notes that the topic's records are stuck, and warns outside the lock if that has lasted.
    /// Returns the cause that it has warned of.
    pub(super) fn note_stall(
        &self,
        topic: &str,
        now: Instant,
        explain: impl FnOnce() -> Error,
    ) -> Option<Error> {
        if !self.state().stalls.note(topic, now) {
            return None;
        }
        let cause = explain();
        let client = self.network.runtime().client();
        client.during(|| log::warn!(topic, %cause, "records are stuck"));
        Some(cause)
    }
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the producer is closed")
}
