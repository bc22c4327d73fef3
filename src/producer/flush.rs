//! Which failed records a `flush` or a `close` reports.
//!
//! - Those that it waited for, whoever else has heard of them.
//! - Earlier ones that neither a delivery nor a flush has reported.
//! - Those that another clone's flush has reported since this clone began to send, as they may be
//!   this clone's.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{
    batch::{BatchId, ProducerBatch},
    delivery::UnseenFailures,
    shared::{ProducerShared, ProducerState},
    timeout::counted,
};
use crate::error::{Error, Result};

const NOTHING_SENT: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct FlushFailures {
    pub(super) unseen: UnseenFailures,
    flushes: BTreeMap<u64, AwaitedBatches>,
    next_flush: u64,
    /// How often unseen failures have been reported, the last report, and the number of the last
    /// one with a doubt.
    reports: u64,
    last_report: Option<Error>,
    last_doubtful_report: u64,
}

/// The batches that one call waits for, and those of them that have failed.
struct AwaitedBatches {
    below: BatchId,
    failed_records: usize,
    first_failure: Option<Error>,
}

impl FlushFailures {
    pub(super) fn note_failure(&mut self, batch: &ProducerBatch, error: &Error) {
        for flush in self
            .flushes
            .values_mut()
            .filter(|flush| batch.id < flush.below)
        {
            flush.failed_records += batch.count as usize;
            let first = flush.first_failure.take().unwrap_or_else(|| error.clone());
            flush.first_failure = Some(first.maybe_written(error.may_have_been_written()));
        }
    }

    /// The last report, if there has been one since the count of reports was `reports`.
    fn reported_since(&self, reports: u64) -> Option<Error> {
        if self.reports <= reports {
            return None;
        }
        let last = self
            .last_report
            .clone()?
            .context("as another flush has reported");
        Some(last.maybe_written(self.last_doubtful_report > reports))
    }

    fn report_unseen(&mut self) -> Option<Error> {
        let report = self.unseen.take().err()?;
        self.reports += 1;
        if report.may_have_been_written() {
            self.last_doubtful_report = self.reports;
        }
        self.last_report = Some(report.clone());
        Some(report)
    }
}

/// How many reports there had been at a clone's first send since its last flush.
pub(super) struct FirstSend(AtomicU64);

impl Default for FirstSend {
    fn default() -> Self {
        Self(NOTHING_SENT.into())
    }
}

impl FirstSend {
    #[inline]
    pub(super) fn note(&self, shared: &ProducerShared) {
        if self.0.load(Relaxed) == NOTHING_SENT {
            self.0.fetch_min(shared.state().failures.reports, Relaxed);
        }
    }
}

/// A call that waits for every record so far.
pub(super) struct PendingFlush<'a> {
    shared: &'a ProducerShared,
    serial: u64,
    pub(super) below: BatchId,
    first_send: &'a FirstSend,
    reports_at_first_send: u64,
}

impl<'a> PendingFlush<'a> {
    pub(super) fn begin(shared: &'a ProducerShared, first_send: &'a FirstSend) -> Self {
        shared.update(|state| {
            let below = state.accumulator.seal_all();
            let failures = &mut state.failures;
            let serial = failures.next_flush;
            failures.next_flush += 1;
            failures.flushes.insert(
                serial,
                AwaitedBatches {
                    below,
                    failed_records: 0,
                    first_failure: None,
                },
            );
            Self {
                shared,
                serial,
                below,
                first_send,
                reports_at_first_send: first_send.0.swap(NOTHING_SENT, Relaxed),
            }
        })
    }

    pub(super) fn outcome(&mut self, state: &mut ProducerState) -> Result<()> {
        if let Some(Err(cause)) = &state.ended {
            return Err(cause.clone());
        }
        let failures = &mut state.failures;
        let reported = failures.reported_since(self.reports_at_first_send);
        self.reports_at_first_send = NOTHING_SENT;
        let mut awaited = None;
        if let Some(flush) = failures.flushes.remove(&self.serial)
            && let Some(first) = flush.first_failure
        {
            let records = counted(flush.failed_records, "record");
            awaited =
                Some(first.context(format_args!("{records} failed during this call; the first")));
        }
        let unreported = match &mut state.transactions {
            Some(transactions) => transactions.take_failure().err(),
            None => failures.report_unseen(),
        };
        let mut errors = [unreported, awaited, reported].into_iter().flatten();
        let Some(first) = errors.next() else {
            return Ok(());
        };
        Err(first.maybe_written(errors.any(|other| other.may_have_been_written())))
    }
}

impl Drop for PendingFlush<'_> {
    /// A call that is cancelled leaves its failures for the next to report.
    fn drop(&mut self) {
        self.shared.state().failures.flushes.remove(&self.serial);
        self.first_send
            .0
            .fetch_min(self.reports_at_first_send, Relaxed);
    }
}
