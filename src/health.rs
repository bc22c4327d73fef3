//! How a producer or a consumer is doing, as other tasks see it.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc};

use crate::error::Error;

/// Takes snapshots of the health of a [`Producer`](crate::Producer) or a
/// [`Consumer`](crate::Consumer) from any task. It does not keep the client open.
#[derive(Clone)]
pub struct ClientProbe(Arc<AssertUnwindSafe<Box<dyn Fn() -> ClientHealth + Send + Sync>>>);

/// A producer or a consumer at one moment. Its `Display` is one line, fit for the body of a probe's
/// reply.
#[derive(Clone, Debug)]
pub struct ClientHealth {
    is_live: bool,
    problems: Arc<AssertUnwindSafe<Vec<Error>>>,
}

impl ClientProbe {
    pub(crate) fn new(health: impl Fn() -> ClientHealth + Send + Sync + 'static) -> Self {
        Self(Arc::new(AssertUnwindSafe(Box::new(health))))
    }

    /// The client as it is now. This waits for nothing.
    pub fn health(&self) -> ClientHealth {
        (self.0.0)()
    }
}

impl fmt::Debug for ClientProbe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientProbe").finish_non_exhaustive()
    }
}

impl ClientHealth {
    pub(crate) fn live(problems: Vec<Error>) -> Self {
        Self {
            is_live: true,
            problems: Arc::new(AssertUnwindSafe(problems)),
        }
    }

    pub(crate) fn dead(cause: Error) -> Self {
        Self {
            is_live: false,
            ..Self::live(vec![cause])
        }
    }

    /// Whether the client can still work, now or once Kafka is back. If not, a restart may help: it
    /// is closed or fenced, or `max.poll.interval.ms` has passed since a consumer's last poll.
    ///
    /// An outage of Kafka does not make this false, even if it keeps the loop from polling.
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    /// Whether it has no [problem](Self::problems).
    pub fn is_ready(&self) -> bool {
        self.problems.is_empty()
    }

    /// What keeps the client from working now:
    /// - the reason why it is not [live](Self::is_live);
    /// - no broker can be reached, which shows within `request.timeout.ms`;
    /// - a producer's queued records for a topic are stuck, or a consumer has a
    ///   [stall](crate::ConsumerEvent::Stalled);
    /// - a consumer that has subscribed has no place in its group yet.
    ///
    /// A rebalance is no problem, or each step of a deploy would take every instance out of
    /// service.
    pub fn problems(&self) -> &[Error] {
        &self.problems
    }
}

impl fmt::Display for ClientHealth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.problems.first() {
            None => f.write_str("ready"),
            Some(problem) if self.is_live => write!(f, "not ready: {}", first_line(problem)),
            Some(problem) => write!(f, "not live: {}", first_line(problem)),
        }
    }
}

/// A diagnosis of the network follows on further lines.
pub(crate) fn first_line(error: &Error) -> String {
    let text = error.to_string();
    text.lines().next().unwrap_or_default().to_owned()
}
