//! The locks that one session holds in one partition, and the acks and renewals on their way.
//!
//! | A range is | Until |
//! |---|---|
//! | Open | The application settles it. The ledger renews its lock meanwhile. |
//! | Queued | The session's next request takes it. |
//! | Sent | The reply confirms it, fails it, or voids it, which queues it again. |
//!
//! A broker refuses all of a partition's acks in a request for one bad range. So nothing is sent
//! for a lock that may have run out, and after a refusal each range goes alone.

use std::{
    mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::Shared};
use tokio::sync::oneshot;

use super::{
    context::ShareContext,
    locks::{Acquisition, LockTerm, LockedRange, LockedRanges, Renewal, length, overlap},
};
use crate::{
    consumer::ConsumerEvent,
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    metrics::Metric,
    types::TopicPartition,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AcknowledgeType {
    /// The offset has no record for the application.
    Gap = 0,
    Accept = 1,
    Release = 2,
    Reject = 3,
    /// KIP-1222.
    Renew = 4,
}

/// How one range's ack ended. The acks of neighbouring records share one.
pub(super) type AckReceipt = Shared<oneshot::Receiver<Result<()>>>;

/// The ranges of one partition in one request, in ascending order.
pub(super) type AckBatches = Vec<(Range<i64>, AcknowledgeType)>;

struct PendingAck {
    range: LockedRange,
    kind: AcknowledgeType,
    result: oneshot::Sender<Result<()>>,
    receipt: AckReceipt,
}

/// What a reply says about the locks that its request acquired or renewed.
#[derive(Clone, Copy)]
pub(super) struct LockGrant {
    pub(super) sent_at: Instant,
    pub(super) duration: Duration,
    pub(super) can_renew: bool,
}

pub(super) struct LockLedger {
    partition: TopicPartition,
    open: LockedRanges,
    queued: Vec<PendingAck>,
    sent: Vec<PendingAck>,
    sent_renewals: usize,
    grant: LockGrant,
    /// No lock runs out or is due for renewal before this.
    next_review: Option<Instant>,
    /// An open range may want a renewal.
    wants_renewal: bool,
}

impl AcknowledgeType {
    /// Whether the record is never delivered again. If any other ack fails, nothing is repeated
    /// that would not have been.
    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::Accept | Self::Reject)
    }
}

impl LockLedger {
    pub(super) fn new(partition: TopicPartition, grant: LockGrant) -> Self {
        Self {
            partition,
            open: LockedRanges::default(),
            queued: Vec::new(),
            sent: Vec::new(),
            sent_renewals: 0,
            grant,
            next_review: None,
            wants_renewal: false,
        }
    }

    pub(super) fn acquire(
        &mut self,
        cx: &mut ShareContext,
        acquisition: &Arc<Acquisition>,
        offsets: Range<i64>,
        grant: LockGrant,
    ) {
        let earlier = Vec::from_iter(std::iter::from_fn(|| self.open.cut(&offsets, |_| true)));
        let overlaps = |ack: &mut PendingAck| !overlap(&ack.range.offsets, &offsets).is_empty();
        let earlier_acks = Vec::from_iter(self.queued.extract_if(.., overlaps));
        lose(cx, earlier, earlier_acks, || {
            Error::new(
                ErrorKind::NotAssigned,
                "the broker has delivered them again",
            )
        });
        self.grant = grant;
        self.open.insert(LockedRange {
            offsets,
            acquisition: acquisition.clone(),
            term: LockTerm {
                expires_at: grant.sent_at + grant.duration,
                renewal: Renewal::NotDue,
                is_proven: true,
                is_suspect: false,
            },
        });
        self.review_by(grant.sent_at + grant.duration / 2);
    }

    /// Queues an ack for what is still held of `offsets`, and returns how many records that is.
    pub(super) fn settle(
        &mut self,
        acquisition: &Arc<Acquisition>,
        offsets: &Range<i64>,
        kind: AcknowledgeType,
        mut take_receipt: impl FnMut(&AckReceipt),
    ) -> usize {
        let (mut rest, mut records) = (offsets.clone(), 0);
        while !rest.is_empty()
            && let Some(range) = self.open.cut(&rest, |range| range.is_of(acquisition))
        {
            rest.start = range.offsets.end;
            records += length(&range.offsets);
            take_receipt(self.queue(range, kind));
        }
        records
    }

    pub(super) fn release_all(&mut self) {
        for range in self.open.remove_where(|_| true) {
            self.queue(range, AcknowledgeType::Release);
        }
    }

    fn queue(&mut self, range: LockedRange, kind: AcknowledgeType) -> &AckReceipt {
        match self.queued.last_mut() {
            Some(last)
                if last.range.offsets.end == range.offsets.start
                    && last.kind == kind
                    && last.range.term == range.term
                    && last.range.is_of(&range.acquisition) =>
            {
                last.range.offsets.end = range.offsets.end;
            }
            _ => {
                let (result, receiver) = oneshot::channel();
                self.queued.push(PendingAck {
                    range,
                    kind,
                    result,
                    receipt: receiver.shared(),
                });
            }
        }
        &self.queued[self.queued.len() - 1].receipt
    }

    pub(super) fn request_renewal(&mut self, acquisition: &Arc<Acquisition>, offsets: &Range<i64>) {
        let is_idle =
            |range: &LockedRange| range.is_of(acquisition) && range.term.renewal == Renewal::NotDue;
        while let Some(mut range) = self.open.cut(offsets, is_idle) {
            range.term.renewal = Renewal::Wanted;
            self.open.insert(range);
            self.wants_renewal = true;
        }
    }

    /// The terms of the locks on `offsets`. `None` unless all of them are open.
    pub(super) fn terms(
        &self,
        acquisition: &Arc<Acquisition>,
        offsets: &Range<i64>,
    ) -> Option<Vec<LockTerm>> {
        let (mut terms, mut records) = (Vec::new(), 0);
        for range in self.open.overlapping(offsets) {
            if range.is_of(acquisition) {
                records += length(&overlap(&range.offsets, offsets));
                terms.push(range.term);
            }
        }
        (records == length(offsets)).then_some(terms)
    }

    /// Drops the locks that have run out, and marks those whose time is half gone for renewal.
    pub(super) fn review(&mut self, cx: &mut ShareContext) {
        if !self
            .next_review
            .is_some_and(|at| cx.clock.poll_deadline(at))
        {
            return;
        }
        let (now, duration) = (cx.now(), self.grant.duration);
        // The reply to a renewal decides on its ranges, and asks for the next review.
        let has_run_out = |term: &LockTerm| term.renewal != Renewal::Sent && term.expires_at <= now;
        let ranges = self.open.remove_where(has_run_out);
        let acks = self.queued.extract_if(.., |it| has_run_out(&it.range.term));
        let can_renew = self.grant.can_renew;
        lose(cx, ranges, acks.collect(), || {
            let cause = format!("the {} ms of their lock have passed", duration.as_millis());
            Error::new(ErrorKind::NotAssigned, cause).advice(if can_renew {
                "If the work takes that long, raise share.renew.max.ms"
            } else {
                "Kafka 4.1 cannot renew a lock, so raise the group's share.record.lock.duration.ms"
            })
        });

        let mut times = Vec::from_iter(self.queued.iter().map(|ack| ack.range.term.expires_at));
        for range in self.open.iter_mut() {
            let term = &mut range.term;
            let mut next = term.expires_at;
            if term.renewal == Renewal::NotDue
                && can_renew
                && term.expires_at < range.acquisition.renew_until
            {
                // Those that are nearly due go along, so that one request serves many.
                if term.expires_at <= now + duration * 2 / 3 {
                    term.renewal = Renewal::Wanted;
                    self.wants_renewal = true;
                } else {
                    next -= duration / 2;
                }
            }
            times.push(next);
        }
        self.next_review = times.into_iter().filter(|&at| at > now).min();
        if let Some(at) = self.next_review {
            cx.clock.wake_at(at);
        }
    }

    fn review_by(&mut self, at: Instant) {
        self.next_review = Some(self.next_review.map_or(at, |next| next.min(at)));
    }

    /// Moves what the next request carries to the stage `Sent`.
    pub(super) fn take_batches(&mut self) -> AckBatches {
        let mut batches = AckBatches::new();
        if let Some(index) = self.queued.iter().position(|it| it.range.term.is_suspect) {
            self.sent.push(self.queued.remove(index));
        } else if !self.take_renewals(&mut batches) {
            mem::swap(&mut self.sent, &mut self.queued);
        }
        self.sent_renewals = batches.len();
        for ack in &self.sent {
            batches.push((ack.range.offsets.clone(), ack.kind));
        }
        batches.sort_by_key(|(offsets, _)| offsets.start);
        batches.dedup_by(|next, last| {
            let continues = last.0.end == next.0.start && last.1 == next.1;
            if continues {
                last.0.end = next.0.end;
            }
            continues
        });
        batches
    }

    /// Returns whether it took a suspect, which goes alone.
    fn take_renewals(&mut self, batches: &mut AckBatches) -> bool {
        if !self.wants_renewal {
            return false;
        }
        let is_wanted = |range: &LockedRange| range.term.renewal == Renewal::Wanted;
        let has_suspect = self
            .open
            .iter()
            .any(|range| is_wanted(range) && range.term.is_suspect);
        self.wants_renewal = has_suspect;
        for range in self.open.iter_mut() {
            if is_wanted(range) && range.term.is_suspect == has_suspect {
                range.term.renewal = Renewal::Sent;
                batches.push((range.offsets.clone(), AcknowledgeType::Renew));
                if has_suspect {
                    break;
                }
            }
        }
        has_suspect
    }

    /// The broker has taken what was sent.
    pub(super) fn confirm(&mut self, cx: &mut ShareContext, grant: LockGrant) {
        let now = cx.now();
        let is_proven =
            |ack: &PendingAck| ack.range.term.is_proven && now < ack.range.term.expires_at;
        let late = Vec::from_iter(self.sent.extract_if(.., |ack| !is_proven(ack)));
        lose(cx, Vec::new(), late, unproven);
        for ack in self.sent.drain(..) {
            let counter = match ack.kind {
                AcknowledgeType::Accept => Some(Metric::RecordsAccepted),
                AcknowledgeType::Release => Some(Metric::RecordsReleased),
                AcknowledgeType::Reject => Some(Metric::RecordsRejected),
                AcknowledgeType::Gap | AcknowledgeType::Renew => None,
            };
            if let Some(counter) = counter {
                cx.meter.add(counter, length(&ack.range.offsets));
            }
            _ = ack.result.send(Ok(()));
        }
        if self.sent_renewals > 0 {
            self.grant = grant;
            self.finish_renewals(now, |range| {
                cx.meter.add(Metric::LocksRenewed, length(&range.offsets));
                range.term = LockTerm {
                    expires_at: grant.sent_at + grant.duration,
                    renewal: Renewal::NotDue,
                    is_proven: range.term.is_proven && now < range.term.expires_at,
                    is_suspect: false,
                };
            });
        }
    }

    /// The broker has refused what was sent. Returns whether the session should back off.
    pub(super) fn refuse(&mut self, cx: &mut ShareContext, error: &Error) -> bool {
        let code = error.code().unwrap_or_default();
        let now = cx.now();
        if code == ErrorCode::INVALID_RECORD_STATE && self.sent.len() + self.sent_renewals > 1 {
            // The broker has rolled all of them back, so none is sent twice.
            for mut ack in self.sent.drain(..) {
                ack.range.term.is_suspect = true;
                self.queued.push(ack);
            }
            self.review_by(now);
            self.repeat_renewals(now, true);
        } else if code == ErrorCode::INVALID_RECORD_STATE {
            let ranges = self.open.remove_where(|it| it.renewal == Renewal::Sent);
            let mut acks = mem::take(&mut self.sent);
            let was_renewed = |ack: &mut PendingAck| ack.range.term.renewal == Renewal::Sent;
            acks.extend(self.queued.extract_if(.., was_renewed));
            self.sent_renewals = 0;
            lose(cx, ranges, acks, || error.clone());
        } else if code.means_stale_metadata() {
            self.lose_all(cx, error);
        } else {
            // The share coordinator may have stored the acks all the same.
            let acks = mem::take(&mut self.sent);
            lose(cx, Vec::new(), acks, || error.clone().maybe_written(true));
            self.repeat_renewals(now, false);
            return true;
        }
        false
    }

    fn repeat_renewals(&mut self, now: Instant, is_suspect: bool) {
        if self.sent_renewals > 0 {
            self.wants_renewal = true;
            self.finish_renewals(now, |range| {
                range.term.renewal = Renewal::Wanted;
                range.term.is_suspect = is_suspect;
            });
        }
    }

    /// Part of a range may have been settled while its renewal was in flight.
    fn finish_renewals(&mut self, now: Instant, mut change: impl FnMut(&mut LockedRange)) {
        let queued = self.queued.iter_mut().map(|ack| &mut ack.range);
        for range in self.open.iter_mut().chain(queued) {
            if range.term.renewal == Renewal::Sent {
                change(range);
            }
        }
        self.sent_renewals = 0;
        self.review_by(now);
    }

    /// The session has ended, or the partition has another leader.
    pub(super) fn lose_all(&mut self, cx: &mut ShareContext, cause: &Error) {
        let sent = mem::take(&mut self.sent);
        lose(cx, Vec::new(), sent, || cause.clone().maybe_written(true));
        self.sent_renewals = 0;
        self.lose_unsent(cx, cause);
    }

    pub(super) fn lose_unsent(&mut self, cx: &mut ShareContext, cause: &Error) {
        let ranges = self.open.remove_where(|_| true);
        let queued = mem::take(&mut self.queued);
        lose(cx, ranges, queued, || cause.clone().never_sent());
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    pub(super) fn receipts_of_final_acks(&self) -> impl Iterator<Item = AckReceipt> {
        let acks = self.sent.iter().chain(&self.queued);
        acks.filter(|ack| ack.kind.is_final())
            .map(|ack| ack.receipt.clone())
    }

    pub(super) fn open_records(&self) -> usize {
        self.open.records()
    }

    pub(super) fn has_queued_acks(&self) -> bool {
        !self.queued.is_empty()
    }

    /// Whether it has something that no fetch may carry or hold up.
    pub(super) fn needs_own_request(&self) -> bool {
        self.wants_renewal || self.queued.iter().any(|ack| ack.range.term.is_suspect)
    }

    pub(super) fn awaits_reply(&self) -> bool {
        !self.sent.is_empty() || self.sent_renewals > 0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty() && self.queued.is_empty() && !self.awaits_reply()
    }

    pub(super) fn can_renew(&self) -> bool {
        self.grant.can_renew
    }
}

pub(super) fn unproven() -> Error {
    let cause = "the broker answered after their lock's end, when another member may have had them";
    Error::new(ErrorKind::NotAssigned, cause).maybe_written(true)
}

/// Fails the acks, and reports the loss once for all of these.
fn lose(
    cx: &mut ShareContext,
    ranges: Vec<LockedRange>,
    acks: Vec<PendingAck>,
    cause: impl FnOnce() -> Error,
) {
    let all = ranges.iter().chain(acks.iter().map(|ack| &ack.range));
    let Some(first) = all.clone().next() else {
        return;
    };
    let partition = first.acquisition.partition.clone();
    let cause = cause()
        .context(format_args!("the lock on records of {partition} is lost"))
        .with_kind(ErrorKind::NotAssigned)
        .with_recovery(Recovery::GiveUp)
        .with_partition(&partition);
    let mut offsets = first.offsets.clone();
    for range in all {
        offsets = offsets.start.min(range.offsets.start)..offsets.end.max(range.offsets.end);
        cx.meter.add(Metric::LocksLost, length(&range.offsets));
        range
            .acquisition
            .loss
            .get_or_init(|| cause.clone().never_sent());
    }
    for ack in acks {
        let error = cause.clone().with_offset(ack.range.offsets.start);
        if ack.kind.is_final() {
            cx.ack_failure.get_or_insert_with(|| error.clone());
        }
        _ = ack.result.send(Err(error));
    }
    cx.emit(ConsumerEvent::LocksLost {
        partition,
        offsets,
        cause,
    });
}
