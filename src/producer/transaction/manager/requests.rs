//! Which request goes to a coordinator next, and when the manager must be asked again.
//!
//! The order is: the check or renewal of an idle id, AddPartitionsToTxn, offsets, EndTxn once every
//! batch has its result, and between transactions any InitProducerId that is due.

use std::time::Instant;

use super::{TransactionGoal, TransactionManager, aborted};
use crate::{
    error::{Error, ErrorKind},
    log,
    producer::{
        stalls::{REPEAT_WARNING_AFTER, WARN_AFTER},
        transaction::request::{TxnOperation, TxnRequest},
    },
};

const STUCK: &str = "transactions are stuck waiting for their coordinator";

impl TransactionManager {
    /// `flushed` says that every batch has its result. The caller must hand each request's response
    /// to [`handle_response`](Self::handle_response).
    pub(in crate::producer) fn next_request(
        &mut self,
        now: Instant,
        flushed: bool,
    ) -> Option<TxnRequest> {
        self.warn_of_timeout(now);
        let request = self.start_request(now, flushed);
        self.warn_of_stall(now);
        request
    }

    /// When time alone gives [`next_request`](Self::next_request) something to do.
    pub(in crate::producer) fn deadline(&self) -> Option<Instant> {
        let timeout_warning_at = self.open.as_ref().and_then(|open| open.warn_at);
        let times = [
            timeout_warning_at,
            self.stall_warning_at,
            self.next_idle_check(),
        ];
        times.into_iter().flatten().min()
    }

    /// Whether closing now would cut nothing short.
    pub(in crate::producer) fn is_at_rest(&self) -> bool {
        self.open
            .as_ref()
            .is_none_or(|open| open.goal == Some(TransactionGoal::Prepare))
    }

    fn start_request(&mut self, now: Instant, flushed: bool) -> Option<TxnRequest> {
        if self.in_flight_since.is_some() || self.fatal.is_some() {
            return None;
        }
        let needed = self.next_operation(flushed);
        self.is_idle_check = needed.is_none();
        let operation = match needed {
            Some(operation) => operation,
            None if self.next_idle_check()? <= now => TxnOperation::CheckOwnership,
            None => return None,
        };
        self.in_flight_since = Some(now);
        Some(TxnRequest {
            id: self.id.clone(),
            timeout: self.timeout,
            session: self.session,
            operation,
            claim: self.ownership.claim(),
            not_before: self.retry.next_attempt(),
        })
    }

    fn next_operation(&mut self, flushed: bool) -> Option<TxnOperation> {
        if let Some(operation) = self.ownership_operation() {
            return Some(operation);
        }
        let Some(open) = &mut self.open else {
            return self.operation_between_transactions();
        };
        if open.goal == Some(TransactionGoal::Abort) {
            for offsets in open.offsets.drain(..) {
                _ = offsets.outcome.set(Err(aborted(open.failure.as_ref())));
            }
        } else if !open.to_add.is_empty() {
            return Some(TxnOperation::AddPartitions(open.to_add.clone()));
        } else if let Some(offsets) = open.offsets.front() {
            return Some(TxnOperation::CommitOffsets(offsets.clone()));
        }
        // An abort waits too: under version 1, a batch that arrived after the marker would start a
        // transaction that nobody ends.
        if !flushed {
            return None;
        }
        let commit = match open.goal? {
            TransactionGoal::Commit => true,
            TransactionGoal::Abort => false,
            TransactionGoal::Prepare => return None,
        };
        if open.started {
            return Some(TxnOperation::EndTxn { commit });
        }
        // The coordinator never heard of this transaction, and would answer INVALID_TXN_STATE.
        self.complete(commit);
        self.next_operation(flushed)
    }

    fn operation_between_transactions(&mut self) -> Option<TxnOperation> {
        if !self.session_wanted || self.fatal.is_some() {
            return None;
        }
        match self.session {
            Some(_) if self.bumps_due == 0 => None,
            Some(session) if !session.can_bump => {
                let cause = "needs a new epoch before its next transaction, which brokers give \
                             from Kafka 2.5 on";
                let error = self.misuse(cause).with_kind(ErrorKind::Unsupported);
                self.fail_fatally(error.advice("Make a new producer."));
                None
            }
            _ => Some(TxnOperation::InitProducerId),
        }
    }

    fn warn_of_timeout(&mut self, now: Instant) {
        if let Some(open) = &mut self.open
            && open.warn_at.is_some_and(|at| at <= now)
        {
            open.warn_at = None;
            log::warn!(
                id = &*self.id,
                timeout_ms = self.timeout.as_millis(),
                "a transaction has used 80% of transaction.timeout.ms, when it is aborted"
            );
        }
    }

    fn warn_of_stall(&mut self, now: Instant) {
        let is_awaited = !self.is_idle_check || self.is_session_awaited();
        if self.in_flight_since.is_none() || !is_awaited {
            self.stall_warning_at = None;
            if self.stall.take().is_some() {
                log::info!(id = &*self.id, "a stall has ended");
            }
            return;
        }
        let warn_at = *self.stall_warning_at.get_or_insert(now + WARN_AFTER);
        if now < warn_at {
            return;
        }
        self.stall_warning_at = Some(now + REPEAT_WARNING_AFTER);
        let cause = match self.retry.cause() {
            Some(failure) => failure.to_string(),
            None => "it does not answer".into(),
        };
        let id = &*self.id;
        log::warn!(id, %cause, "{STUCK}");
        self.stall = Some(Error::new(
            ErrorKind::Timeout,
            format_args!("{STUCK}: {cause}"),
        ));
    }

    pub(in crate::producer) fn stall(&self) -> Option<Error> {
        self.stall.clone()
    }
}
