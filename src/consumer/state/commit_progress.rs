//! Whether commits get through. One that fails or is replaced leaves the queue, so the queue cannot tell.

use std::time::{Duration, Instant};

use super::{
    context::Context,
    coordinator::Coordinator,
    stalls::{OVERDUE_AFTER, Obstacle},
};
use crate::error::Error;

/// Failures that are further apart than this do not add up to a stall.
const FAILURE_LINGERS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct CommitProgress {
    /// Since when commits have been queued with no request succeeding.
    waiting_since: Option<Instant>,
    last_failure: Option<(Error, Instant)>,
    /// Whether the request before the last failure failed too.
    keeps_failing: bool,
}

impl CommitProgress {
    pub(super) fn queued(&mut self, cx: &Context) {
        self.waiting_since.get_or_insert(cx.now);
    }

    pub(super) fn queue_emptied(&mut self) {
        self.waiting_since = None;
    }

    /// A request has succeeded, or what was failing is no longer this consumer's to commit.
    pub(super) fn start_afresh(&mut self, cx: &Context) {
        *self = Self {
            waiting_since: Some(cx.now),
            ..Self::default()
        };
    }

    pub(super) fn failed(&mut self, cx: &Context, error: &Error) {
        self.keeps_failing = self.recent_failure(cx).is_some();
        self.last_failure = Some((error.clone(), cx.now));
    }

    pub(super) fn obstacle<'a>(
        &'a self,
        cx: &Context,
        coordinator: &'a Coordinator,
    ) -> Option<Obstacle<'a>> {
        let is_overdue = self
            .waiting_since
            .is_some_and(|since| since + OVERDUE_AFTER <= cx.now);
        let failure = self.recent_failure(cx);
        if is_overdue || (self.keeps_failing && failure.is_some()) {
            return Some(
                coordinator
                    .search_failure()
                    .or(failure)
                    .map_or(Obstacle::NoAnswer, Obstacle::Failure),
            );
        }
        None
    }

    fn recent_failure(&self, cx: &Context) -> Option<&Error> {
        let (error, at) = self.last_failure.as_ref()?;
        (cx.now < *at + FAILURE_LINGERS).then_some(error)
    }
}
