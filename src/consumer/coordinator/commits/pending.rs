//! One commit in the queue, and how its caller hears of the result.

use std::{fmt, time::Instant};

use tokio::sync::oneshot;

use crate::{
    consumer::{ConsumerEvent, action::Offsets, context::ConsumerContext},
    error::{Error, ErrorKind, Recovery, Result},
    metrics::{Metric, Timing},
};

pub(crate) type CommitWaiter = oneshot::Sender<Result<()>>;

pub(super) struct PendingCommit {
    pub(super) number: u64,
    pub(super) source: CommitSource,
    /// The offsets that are neither stored nor refused yet. One that names an assignment is sent
    /// only while that assignment lasts.
    pub(super) offsets: Offsets,
    pub(super) queued_at: Instant,
    pub(super) deadline: Instant,
    pub(super) waiter: Option<CommitWaiter>,
    /// The first reason for which an offset will not be stored.
    pub(super) refusal: Option<Error>,
    pub(super) attempts: CommitAttempts,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CommitSource {
    /// The application has named the offsets, so it must hear of each that is not stored.
    Application,
    /// The position of every partition, which a later commit of this kind makes needless.
    AllPositions,
    /// The positions of partitions that start or are released.
    SomePositions,
}

/// What the requests so far have shown.
#[derive(Default)]
pub(super) struct CommitAttempts {
    pub(super) was_sent: bool,
    /// Whether any offset is stored, or may be by a request that has ended.
    pub(super) may_be_stored: bool,
    pub(super) last_failure: Option<Error>,
    /// When the coordinator first said that it does not know one of the topics.
    pub(super) unknown_topic_since: Option<Instant>,
}

impl PendingCommit {
    pub(super) fn is_awaited(&self) -> bool {
        self.waiter
            .as_ref()
            .is_some_and(|waiter| !waiter.is_closed())
    }

    /// Stops trying. A request in flight may still store the offsets.
    pub(super) fn time_out(&mut self, what: fmt::Arguments<'_>) {
        let error = match self.attempts.last_failure.take() {
            Some(last) => last.context(format_args!("{what}; last failure")),
            None => Error::new(ErrorKind::Timeout, what),
        };
        self.refusal.get_or_insert(
            error
                .with_kind(ErrorKind::Timeout)
                .with_recovery(Recovery::Retry),
        );
        self.attempts.note_abandoned();
        self.offsets.clear();
    }

    /// A failure that nobody awaits becomes an event.
    pub(super) fn report(self, cx: &mut ConsumerContext) {
        let result = match self.refusal {
            Some(error) => {
                cx.meter.add(Metric::CommitFailures, 1);
                Err(error.maybe_written(self.attempts.may_be_stored))
            }
            None => {
                cx.meter.add(Metric::Commits, 1);
                cx.meter.record(Timing::Commit, cx.now() - self.queued_at);
                Ok(())
            }
        };
        let unheard = match self.waiter {
            Some(waiter) => waiter.send(result).err(),
            None => Some(result),
        };
        if let Some(Err(error)) = unheard {
            cx.errors.keep_for_close(error.clone());
            cx.emit(ConsumerEvent::CommitFailed { error });
        }
    }
}

impl CommitAttempts {
    /// Some offsets will not hear of their request's reply.
    pub(super) fn note_abandoned(&mut self) {
        if self.was_sent {
            self.may_be_stored = true;
        }
    }
}
