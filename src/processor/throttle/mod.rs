//! The gate that each attempt of a handler passes.
//!
//! While nothing limits calls, passing it is one atomic load. Otherwise they wait in a fair line,
//! so each probe of an outage is made with another record where there is one.

mod state;

use std::{
    pin::pin,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::sync::{Notify, futures::Notified};

pub(super) use self::state::CallFinding;
use self::state::{Admission, ThrottleState};
use crate::{
    error::Error,
    log::{self, ClientName},
    metrics::{Meter, Metric},
    runtime::{self, Runtime, lock},
};

const NOT_FREE: u64 = u64::MAX;

pub(super) struct Throttle {
    state: Mutex<ThrottleState>,
    /// Copies of the state's, to be read without the lock.
    free_era: AtomicU64,
    concurrency: AtomicUsize,
    outages: AtomicU64,
    /// Only the call at the head of the line waits for a change or a timer.
    line: tokio::sync::Mutex<()>,
    changed: Notify,
    /// Set once the consumer is built.
    observer: OnceLock<(Meter, ClientName)>,
}

/// Lets one attempt run. Dropping it makes room for the next.
pub(super) struct CallPermit<'a> {
    throttle: &'a Throttle,
    era: u64,
    is_counted: bool,
}

impl Throttle {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            state: Mutex::new(ThrottleState::new(concurrency)),
            free_era: 0.into(),
            concurrency: concurrency.into(),
            outages: 0.into(),
            line: tokio::sync::Mutex::default(),
            changed: Notify::new(),
            observer: OnceLock::new(),
        }
    }

    pub(super) fn report_to(&self, meter: Meter, client: ClientName) {
        self.observer.get_or_init(|| (meter, client));
    }

    /// A permit for a call with this many records, if it need not wait.
    pub(super) fn try_acquire(&self, records: usize) -> Option<CallPermit<'_>> {
        let era = self.free_era.load(SeqCst);
        if era != NOT_FREE {
            return Some(self.permit(era, false));
        }
        let _head_of_line = self.line.try_lock().ok()?;
        match lock(&self.state).admit(records, runtime::now()) {
            Admission::Start { era } => Some(self.permit(era, true)),
            _ => None,
        }
    }

    /// Cancel-safe.
    pub(super) async fn acquire(&self, records: usize) -> CallPermit<'_> {
        let _head_of_line = self.line.lock().await;
        loop {
            let changed = pin!(self.changed.notified());
            let admission = lock(&self.state).admit(records, runtime::now());
            match admission {
                Admission::Start { era } => return self.permit(era, true),
                Admission::WaitUntil(due) => _ = runtime::timeout_at(due, changed).await,
                Admission::WaitForChange => changed.await,
            }
        }
    }

    fn permit(&self, era: u64, is_counted: bool) -> CallPermit<'_> {
        CallPermit {
            throttle: self,
            era,
            is_counted,
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut ThrottleState) -> T) -> T {
        let mut state = lock(&self.state);
        let was_down = state.outage().is_some();
        let result = change(&mut state);
        self.free_era
            .store(state.free_era().unwrap_or(NOT_FREE), SeqCst);
        self.concurrency.store(state.concurrency, SeqCst);
        self.outages.store(state.outages(), SeqCst);
        let outage = state.outage().cloned();
        drop(state);
        self.changed.notify_waiters();
        if outage.is_some() != was_down {
            self.report_turn(outage);
        }
        result
    }

    /// An outage has begun, or has ended. A handle can end it from any task.
    fn report_turn(&self, outage: Option<Error>) {
        let Some((meter, client)) = self.observer.get() else {
            return;
        };
        client.during(|| match outage {
            Some(cause) => {
                meter.add(Metric::Outages, 1);
                log::warn!(
                    cause = %format_args!("{cause:#}"),
                    "the handler's dependency is down; work waits until a probe succeeds"
                );
            }
            None => log::info!("the outage has ended, and work ramps up"),
        });
    }

    /// See [`ThrottleState::capacity`].
    pub(super) fn capacity(&self) -> (usize, Option<usize>) {
        lock(&self.state).capacity()
    }

    /// Ends at the first change after this call, even if it is awaited later.
    pub(super) fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub(super) fn concurrency(&self) -> usize {
        self.concurrency.load(SeqCst)
    }

    pub(super) fn set_concurrency(&self, calls: usize) {
        self.change(|state| state.concurrency = calls);
    }

    pub(super) fn set_breaker(&self, failed_records: u32) {
        self.change(|state| state.breaker = Some(failed_records.max(1)));
    }

    pub(super) fn has_breaker(&self) -> bool {
        lock(&self.state).breaker.is_some()
    }

    /// There is at least one record.
    pub(super) fn set_rate(&self, rate: Option<(u32, Duration)>) {
        self.change(|state| state.set_rate(rate));
    }

    pub(super) fn pause(&self) {
        self.change(|state| state.is_paused = true);
    }

    pub(super) fn resume(&self) {
        self.change(|state| {
            state.is_paused = false;
            state.end_outage(runtime::now());
        });
    }

    pub(super) fn is_paused(&self) -> bool {
        lock(&self.state).is_paused
    }

    pub(super) fn outage(&self) -> Option<Error> {
        lock(&self.state).outage().cloned()
    }

    /// How many outages have begun.
    pub(super) fn outages(&self) -> u64 {
        self.outages.load(SeqCst)
    }
}

impl CallPermit<'_> {
    /// Returns whether a failure is put down to an outage, and so is not the record's.
    pub(super) fn report(self, finding: CallFinding<'_>, runtime: &Runtime) -> bool {
        let is_free = self.throttle.free_era.load(SeqCst) != NOT_FREE;
        if is_free && matches!(finding, CallFinding::Success | CallFinding::Nothing) {
            return false;
        }
        let (now, random) = (runtime::now(), runtime.random());
        self.throttle
            .change(|state| state.report(self.era, finding, now, random))
    }
}

impl Drop for CallPermit<'_> {
    fn drop(&mut self) {
        if self.is_counted {
            self.throttle.change(|state| state.leave(self.era));
        }
    }
}
