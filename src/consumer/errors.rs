//! Errors that wait for a call of the application to return them.

use std::collections::VecDeque;

use crate::{
    error::{Error, Result},
    types::TopicPartition,
};

/// A lasting fault repeats for each partition and each attempt, and `poll` needs only a few of
/// those.
const MAX_REPEATED_ERRORS: usize = 16;

#[derive(Default)]
pub(crate) struct PendingErrors {
    /// What the next calls of `poll` return.
    for_poll: VecDeque<Error>,
    /// The first failure of a callback or of an unawaited commit, which `close` returns.
    for_close: Option<Error>,
    /// What every later call returns.
    fatal: Option<Error>,
    /// The last failure that is being retried, to explain a timeout with.
    last_retried: Option<Error>,
}

impl PendingErrors {
    pub(super) fn push(&mut self, error: Error) {
        self.for_poll.push_back(error);
    }

    pub(super) fn push_unless_repeated(&mut self, error: Error) {
        let text = error.to_string();
        if self.for_poll.len() < MAX_REPEATED_ERRORS
            && self
                .for_poll
                .iter()
                .all(|waiting| waiting.to_string() != text)
        {
            self.push(error);
        }
    }

    /// The listener's error comes first, out of the poll that started the callback.
    pub(super) fn push_from_listener(&mut self, error: Error) {
        self.keep_for_close(error.clone());
        self.for_poll.push_front(error);
    }

    pub(super) fn has_any_for_poll(&self) -> bool {
        !self.for_poll.is_empty() || self.fatal.is_some()
    }

    pub(super) fn pop(&mut self) -> Option<Error> {
        self.for_poll.pop_front()
    }

    /// A seek has dealt with these partitions' errors.
    pub(super) fn forget_partitions(&mut self, names: &[&TopicPartition]) {
        self.for_poll
            .retain(|error| !error.partition().is_some_and(|name| names.contains(&name)));
    }

    pub(super) fn keep_for_close(&mut self, error: Error) {
        self.for_close.get_or_insert(error);
    }

    /// `close` and `unsubscribe` answer only for what happens from their start on.
    pub(super) fn start_closing(&mut self, has_stopped: bool) {
        self.for_close = if has_stopped {
            self.fatal.clone()
        } else {
            None
        };
    }

    pub(super) fn finish_closing(&mut self) -> Result<()> {
        self.for_poll.clear();
        self.for_close.take().map_or(Ok(()), Err)
    }

    /// The first fatal error stays, and is returned.
    pub(super) fn set_fatal(&mut self, error: Error) -> &Error {
        self.fatal.get_or_insert(error)
    }

    pub(super) fn check_not_fatal(&self) -> Result<()> {
        self.fatal.clone().map_or(Ok(()), Err)
    }

    pub(super) fn fatal(&self) -> Option<&Error> {
        self.fatal.as_ref()
    }

    pub(super) fn set_last_retried(&mut self, error: Error) {
        self.last_retried = Some(error);
    }

    pub(super) fn last_retried(&self) -> Option<&Error> {
        self.last_retried.as_ref()
    }
}
