//! Whether commits get through. One that fails or is replaced leaves the queue, so the queue cannot
//! tell.

use std::time::{Duration, Instant};

use crate::{consumer::stalls::ConsumerObstacle, error::Error, step_clock::StepClock};

/// Failures that are further apart than this do not add up to a stall.
const FAILURE_LINGERS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct CommitHealth {
    /// Since when commits have been queued with no request succeeding.
    waiting_since: Option<Instant>,
    last_failure: Option<(Error, Instant)>,
    /// Whether the request before the last failure failed too.
    keeps_failing: bool,
}

impl CommitHealth {
    pub(super) fn note_queued(&mut self, now: Instant) {
        self.waiting_since.get_or_insert(now);
    }

    pub(super) fn note_queue_empty(&mut self) {
        self.waiting_since = None;
    }

    /// A request has succeeded, or what was failing is no longer this consumer's to commit.
    pub(super) fn start_afresh(&mut self, now: Instant) {
        *self = Self {
            waiting_since: Some(now),
            ..Self::default()
        };
    }

    pub(super) fn note_failure(&mut self, now: Instant, error: &Error) {
        self.keeps_failing = self.recent_failure(now).is_some();
        self.last_failure = Some((error.clone(), now));
    }

    pub(super) fn obstacle(&self, clock: &StepClock) -> Option<ConsumerObstacle<'_>> {
        let is_overdue = self
            .waiting_since
            .is_some_and(|since| clock.is_overdue(since));
        let failure = self.recent_failure(clock.now());
        let is_obstructed = is_overdue || (self.keeps_failing && failure.is_some());
        is_obstructed.then(|| ConsumerObstacle::NoAnswer.unless_failure(failure))
    }

    fn recent_failure(&self, now: Instant) -> Option<&Error> {
        let (error, failed_at) = self.last_failure.as_ref()?;
        (now < *failed_at + FAILURE_LINGERS).then_some(error)
    }
}
