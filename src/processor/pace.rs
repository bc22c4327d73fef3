//! How long the handler has taken of late.

use std::time::Duration;

/// About what it costs to pass the pool's state to another core.
const QUICK_NANOS: u64 = 1000;

/// The average is over about this many calls, so that one interrupt does not tip it.
const CALLS: u64 = 64;

pub(super) struct Pace {
    average_nanos: u64,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            average_nanos: 2 * QUICK_NANOS,
        }
    }
}

impl Pace {
    pub(super) fn add(&mut self, call: Duration) {
        let nanos = call.min(Duration::from_secs(1)).as_nanos() as u64;
        self.average_nanos = (self.average_nanos * (CALLS - 1) + nanos) / CALLS;
    }

    pub(super) fn is_quick(&self) -> bool {
        self.average_nanos < QUICK_NANOS
    }
}
