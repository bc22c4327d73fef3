//! Which broker coordinates the group, and the search for it.

use crate::{
    error::{Error, Result},
    network::{CachedCoordinator, RetryState},
    step_clock::StepClock,
};

#[derive(Default)]
pub(crate) struct GroupCoordinator {
    cached: CachedCoordinator,
    is_searching: bool,
    retry: RetryState,
}

pub(crate) enum CoordinatorLookup {
    Known(i32),
    /// The caller must have FindCoordinator sent, and its result handed to `handle_search`.
    StartSearch,
    Pending,
}

impl GroupCoordinator {
    pub(crate) fn look_up(&mut self, clock: &mut StepClock) -> CoordinatorLookup {
        if let Some(node) = self.cached.node() {
            return CoordinatorLookup::Known(node);
        }
        if self.is_searching || !clock.poll_retry(&self.retry) {
            return CoordinatorLookup::Pending;
        }
        self.is_searching = true;
        CoordinatorLookup::StartSearch
    }

    pub(crate) fn handle_search(&mut self, clock: &StepClock, found: &Result<i32>) {
        self.is_searching = false;
        match found {
            Ok(node) => {
                self.cached.set(*node);
                self.retry = RetryState::default();
            }
            Err(error) => clock.back_off_after(&mut self.retry, error),
        }
    }

    /// A request to `node` has ended. [`CachedCoordinator`] decides whether to search again.
    pub(crate) fn handle_result(&mut self, node: i32, failure: Option<&Error>) {
        match failure {
            Some(failure) => {
                self.cached.note_failure(node, failure);
            }
            None => self.cached.note_success(node),
        }
    }

    pub(crate) fn is_known(&self) -> bool {
        self.cached.node().is_some()
    }

    /// Why the search that is under way has not succeeded yet.
    pub(crate) fn search_failure(&self) -> Option<&Error> {
        self.retry.cause()
    }
}
