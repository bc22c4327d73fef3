//! Steers a running processor from another task.

use std::{fmt, sync::Arc, time::Duration};

use super::{Health, HealthProbe, health::HealthState};
use crate::error::{Error, ErrorKind, Result};

/// Pauses a [`Processor`](super::Processor) or changes its limits, from any task.
///
/// ```
/// # let config = ottla::Config::new("localhost:9092");
/// let processor = ottla::Processor::new(&config, "billing", ["orders"]);
/// let handle = processor.handle();
/// handle.pause();
/// assert!(handle.health().is_paused());
/// ```
#[derive(Clone)]
pub struct ProcessorHandle(pub(super) Arc<HealthState>);

impl ProcessorHandle {
    /// Starts no more calls or retries. Those under way go on to their end. The member stays in
    /// its group, and neither a handover nor a shutdown waits for the pause.
    pub fn pause(&self) {
        self.0.throttle.pause();
    }

    /// Undoes [`pause`](Self::pause). It also ends an [outage](Health::outage) without waiting for
    /// the next probe.
    pub fn resume(&self) {
        self.0.throttle.resume();
    }

    /// Changes [`concurrency`](super::Processor::concurrency). Calls past a lower limit run to
    /// their end. The cap on records in hand stays as it was at the start.
    ///
    /// # Errors
    ///
    /// `InvalidUse` for zero.
    pub fn set_concurrency(&self, calls: usize) -> Result<()> {
        if calls == 0 {
            return Err(zero("concurrency"));
        }
        self.0.throttle.set_concurrency(calls);
        if let Some(pool) = self.0.pool() {
            pool.use_free_calls();
        }
        Ok(())
    }

    /// Changes [`rate_limit`](super::Processor::rate_limit).
    ///
    /// # Errors
    ///
    /// `InvalidUse` for zero records.
    pub fn set_rate_limit(&self, records: u32, period: Duration) -> Result<()> {
        if records == 0 {
            return Err(zero("rate limit"));
        }
        self.0.throttle.set_rate(Some((records, period)));
        Ok(())
    }

    /// Lets records start as fast as calls come free.
    pub fn remove_rate_limit(&self) {
        self.0.throttle.set_rate(None);
    }

    /// The processor as it is now.
    pub fn health(&self) -> Health {
        HealthProbe(self.0.clone()).health()
    }
}

fn zero(limit: &str) -> Error {
    let message = format_args!("a processor's {limit} must be at least 1");
    Error::new(ErrorKind::InvalidUse, message).advice("To stop its work, pause it")
}

impl fmt::Debug for ProcessorHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessorHandle").finish_non_exhaustive()
    }
}
