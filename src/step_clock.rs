//! Time and chance, as a state machine is given them for one step.
//!
//! A machine reads no clock. It asks this one about each deadline that it cares for, and the driver
//! sleeps until the earliest that has not come. So the test for a timer also sets it, and no timer
//! can be forgotten.

use std::time::{Duration, Instant};

use crate::{error::Error, network::RetryState, types::Backoff};

/// A request counts as overdue this long after the broker should have answered it.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct StepClock {
    now: Instant,
    wall_clock_ms: i64,
    /// The jitter of this step's backoffs.
    random: u64,
    backoff: Backoff,
    next_wake: Option<Instant>,
}

impl StepClock {
    pub(crate) fn new(now: Instant, backoff: Backoff) -> Self {
        Self {
            now,
            wall_clock_ms: 0,
            random: 0,
            backoff,
            next_wake: None,
        }
    }

    pub(crate) fn now(&self) -> Instant {
        self.now
    }

    pub(crate) fn wall_clock_ms(&self) -> i64 {
        self.wall_clock_ms
    }

    /// Never goes back: two threads may read the time in one order and take the lock in the other.
    pub(crate) fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    pub(crate) fn set_wall_clock_and_jitter(&mut self, wall_clock_ms: i64, random: u64) {
        self.wall_clock_ms = wall_clock_ms;
        self.random = random;
    }

    /// Whether `deadline` has come. If not, there will be a step when it does.
    pub(crate) fn poll_deadline(&mut self, deadline: Instant) -> bool {
        self.wake_at(deadline);
        deadline <= self.now
    }

    /// Asks for a step at `deadline`, unless that has come.
    pub(crate) fn wake_at(&mut self, deadline: Instant) {
        if deadline > self.now && self.next_wake.is_none_or(|next| deadline < next) {
            self.next_wake = Some(deadline);
        }
    }

    /// The earliest deadline that was asked for since the last call.
    pub(crate) fn take_next_wake(&mut self) -> Option<Instant> {
        self.next_wake.take()
    }

    /// Whether a reply that was `expected_at` is late enough to be named as the cause of a stall.
    pub(crate) fn is_overdue(&self, expected_at: Instant) -> bool {
        expected_at + OVERDUE_AFTER <= self.now
    }

    /// Whether the next attempt may go out. If not, there will be a step when it may.
    pub(crate) fn poll_retry(&mut self, retry: &RetryState) -> bool {
        retry.next_attempt().is_none_or(|at| self.poll_deadline(at))
    }

    pub(crate) fn back_off(&self, retry: &mut RetryState) {
        retry.back_off(self.backoff, self.now, self.random);
    }

    /// Backs off, and keeps the `cause` to explain a stall with.
    pub(crate) fn back_off_after(&self, retry: &mut RetryState, cause: &Error) {
        retry.fail(cause.clone(), self.backoff, self.now, self.random);
    }
}
