//! The retry policy: when a failed request is repeated, and what is reported when time runs out.
//!
//! [`RetryState`] is the policy as a value without a clock, which state machines hold.
//! [`NetworkClient::retry_each`] is the one async loop on top of it.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use super::NetworkClient;
use crate::{
    error::{Error, ErrorKind, Result},
    runtime,
    types::Backoff,
};

/// The results of one attempt, by item. Of two results for one item the later counts.
pub(crate) type ItemResults<K, V> = Vec<(K, Result<V>)>;

/// A run of failures of one request, with exponential backoff (KIP-580). The default value has seen
/// no failure, so assigning it ends the run.
#[derive(Clone, Debug, Default)]
pub(crate) struct RetryState {
    failures: u32,
    next_attempt: Option<Instant>,
    cause: Option<Error>,
}

impl RetryState {
    /// Backs off, and keeps `cause` to explain a timeout or a stall with.
    pub(crate) fn fail(&mut self, cause: Error, backoff: Backoff, now: Instant, random: u64) {
        self.back_off(backoff, now, random);
        self.cause = Some(cause);
    }

    /// Counts a failure, and sets the time of the next attempt. `random` gives the jitter.
    pub(crate) fn back_off(&mut self, backoff: Backoff, now: Instant, random: u64) {
        self.next_attempt = Some(now + backoff.wait(self.failures, random));
        self.failures = self.failures.saturating_add(1);
    }

    /// `None` before the first failure.
    pub(crate) fn next_attempt(&self) -> Option<Instant> {
        self.next_attempt
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.next_attempt.is_none_or(|time| time <= now)
    }

    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    /// The error that was last given to [`fail`](Self::fail).
    pub(crate) fn cause(&self) -> Option<&Error> {
        self.cause.as_ref()
    }
}

impl NetworkClient {
    /// Repeats `attempt` while it fails retriably, and fails with `Timeout` at the deadline.
    /// `action` says what failed, as in "cannot list groups".
    pub(crate) async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        deadline: Instant,
        action: impl fmt::Display,
        attempt: impl FnMut() -> F,
    ) -> Result<T> {
        match self.retry_one(deadline, action, attempt).await {
            Err(timeout) if timeout.is_retriable() => {
                runtime::sleep_until(deadline).await;
                Err(timeout.maybe_written(true))
            }
            result => result,
        }
    }

    /// [`retry_each`](Self::retry_each) for one item, whose attempts the deadline cuts short.
    pub(super) async fn retry_one<T, F: Future<Output = Result<T>>>(
        &self,
        deadline: Instant,
        action: impl fmt::Display,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        let attempt_item = |_| {
            let request = within(deadline, "the request", attempt());
            async move { Ok(vec![((), request.await)]) }
        };
        let mut results = self.retry_each(deadline, action, [()], attempt_item).await;
        results.remove(&()).unwrap_or_else(|| Err(left_out()))
    }

    /// Repeats `attempt` on the items that have failed retriably, and gives a result for each item.
    /// An `Err` from `attempt` is the result of every item in that attempt.
    ///
    /// An item fails with `Timeout` as soon as its next attempt would start after the deadline,
    /// which leaves a call of several steps the time to go on with its other items.
    ///
    /// `attempt` must bound each of its requests with [`within`]. A bound on the whole attempt
    /// would let one silent broker discard the answers of the others.
    pub(crate) async fn retry_each<K: Ord + Clone, V, F>(
        &self,
        deadline: Instant,
        action: impl fmt::Display,
        items: impl IntoIterator<Item = K>,
        mut attempt: impl FnMut(Vec<K>) -> F,
    ) -> BTreeMap<K, Result<V>>
    where
        F: Future<Output = Result<ItemResults<K, V>>>,
    {
        let mut finished = BTreeMap::new();
        let mut pending: BTreeMap<K, RetryState> = items
            .into_iter()
            .map(|item| (item, RetryState::default()))
            .collect();
        while !pending.is_empty() {
            let (mut results, fallback) = match attempt(pending.keys().cloned().collect()).await {
                Ok(results) => (BTreeMap::from_iter(results), left_out()),
                Err(error) => (BTreeMap::new(), error),
            };
            // The items share one time and one jitter, so that they are retried in one request.
            let now = runtime::now();
            let random = self.runtime().random();
            let mut next_attempt = None;
            for (item, mut retry) in std::mem::take(&mut pending) {
                let earlier = retry.cause().cloned();
                // An earlier attempt may have taken effect, whatever this one says.
                let in_doubt = earlier.as_ref().is_some_and(Error::may_have_been_written);
                let result = results
                    .remove(&item)
                    .unwrap_or_else(|| Err(fallback.clone()))
                    .map_err(|error| error.maybe_written(in_doubt));
                let error = match result {
                    Err(error) if error.is_retriable() => error,
                    result => {
                        finished.insert(item, result);
                        continue;
                    }
                };
                retry.fail(error.clone(), self.retry_backoff(), now, random);
                if retry.is_due(deadline) && now < deadline {
                    next_attempt = retry.next_attempt();
                    pending.insert(item, retry);
                    continue;
                }
                // An attempt that the deadline cut short says less than the attempt before it.
                let in_doubt = error.may_have_been_written();
                let cause = match earlier {
                    Some(earlier) if now >= deadline => earlier,
                    _ => error,
                };
                let timeout = self.timed_out(&action, Some(cause));
                finished.insert(item, Err(timeout.maybe_written(in_doubt)));
            }
            if let Some(next_attempt) = next_attempt {
                self.distrust_last_lookup_broker();
                runtime::sleep_until(next_attempt).await;
            }
        }
        finished
    }

    /// The error for a missed deadline, with the last failure and the state of the connections.
    pub(crate) fn timed_out(&self, action: impl fmt::Display, last: Option<Error>) -> Error {
        let error = match last {
            Some(last) => last
                .with_kind(ErrorKind::Timeout)
                .context(format_args!("{action} in time; last failure")),
            None => Error::new(ErrorKind::Timeout, format_args!("{action} in time")),
        };
        self.explain(error)
    }

    /// `retry.backoff.ms` and `retry.backoff.max.ms`.
    pub(crate) fn retry_backoff(&self) -> Backoff {
        self.context.retry_backoff
    }

    /// The pause before a retry that follows `earlier_failures` + 1 failures.
    pub(crate) fn retry_wait(&self, earlier_failures: u32) -> Duration {
        self.retry_backoff()
            .wait(earlier_failures, self.runtime().random())
    }
}

/// Cuts `request` short at the deadline, by when it may have reached its broker. `what` names it.
pub(crate) async fn within<T>(
    deadline: Instant,
    what: &str,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    match runtime::timeout_at(deadline, request).await {
        Some(result) => result,
        None => {
            let error = Error::new(ErrorKind::Timeout, format_args!("{what} got no answer"));
            Err(error.maybe_written(true))
        }
    }
}

fn left_out() -> Error {
    let message = "the broker's reply leaves this item out";
    Error::new(ErrorKind::Protocol, message).maybe_written(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_failure_doubles_the_wait_up_to_the_ceiling() {
        const NO_JITTER: u64 = 200;
        let backoff = Backoff {
            first: Duration::from_secs(1),
            ceiling: Duration::from_secs(5),
        };
        let now = runtime::now();
        let mut retry = RetryState::default();
        assert!(retry.is_due(now));
        for seconds in [1, 2, 4, 5, 5] {
            retry.fail(left_out(), backoff, now, NO_JITTER);
            let due = now + Duration::from_secs(seconds);
            assert_eq!(retry.next_attempt(), Some(due));
            assert!(retry.is_due(due) && !retry.is_due(now));
        }
        assert_eq!(retry.failures(), 5);
        assert_eq!(retry.cause().unwrap().kind(), ErrorKind::Protocol);
    }
}
