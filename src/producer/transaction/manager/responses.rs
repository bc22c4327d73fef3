//! What each response of a coordinator means for the transaction.

use std::{sync::Arc, time::Instant};

use super::TransactionManager;
use crate::{
    error::{Error, ErrorCode},
    network::RetryState,
    producer::transaction::request::{
        TransactionSession, TransactionVersion, TxnOperation, TxnResponse,
    },
};

/// What becomes of an operation after one attempt.
pub(super) enum TxnProgress {
    /// It has succeeded, or its failure is dealt with.
    Settled,
    /// The state still calls for it, and its next attempt backs off.
    Retry(Error),
}

impl TransactionManager {
    /// `random` gives a retry's backoff its jitter.
    pub(in crate::producer) fn handle_response(
        &mut self,
        response: TxnResponse,
        now: Instant,
        random: u64,
    ) {
        let Some(asked_at) = self.in_flight_since.take() else {
            return;
        };
        if self.fatal.is_some() {
            self.retry = RetryState::default();
            return;
        }
        let progress = match (response.operation, response.outcome) {
            (TxnOperation::CheckOwnership, outcome) => {
                self.handle_ownership_check(outcome.err(), asked_at)
            }
            (TxnOperation::InitProducerId, Err(error)) => self.handle_init_failure(error),
            (operation, Err(error)) => self.handle_failure(&operation, error),
            (operation, Ok(session)) => {
                self.ownership.note_use(asked_at);
                self.handle_success(operation, session);
                TxnProgress::Settled
            }
        };
        match progress {
            TxnProgress::Retry(cause) => self.retry.fail(cause, self.backoff, now, random),
            TxnProgress::Settled => {
                self.retry = RetryState::default();
                self.stall_warning_at = None;
            }
        }
    }

    fn handle_success(&mut self, operation: TxnOperation, session: TransactionSession) {
        if matches!(operation, TxnOperation::InitProducerId) {
            self.handle_new_session(session);
            return;
        }
        self.session = Some(session);
        let Some(open) = &mut self.open else { return };
        match operation {
            TxnOperation::AddPartitions(added) => {
                open.started = true;
                open.to_add.retain(|slot, _| !added.contains_key(slot));
                Arc::make_mut(&mut open.added).extend(added.keys());
            }
            TxnOperation::CommitOffsets(offsets) => {
                open.started = true;
                open.offsets.pop_front();
                _ = offsets.outcome.set(Ok(()));
            }
            TxnOperation::EndTxn { commit } => self.complete(commit),
            TxnOperation::InitProducerId | TxnOperation::CheckOwnership => {}
        }
    }

    /// For AddPartitionsToTxn, offsets and EndTxn.
    fn handle_failure(&mut self, operation: &TxnOperation, error: Error) -> TxnProgress {
        self.note_possible_effects(operation, &error);
        if is_worth_retrying(&error) {
            return TxnProgress::Retry(error);
        }
        let (Some(open), Some(session)) = (&self.open, self.session) else {
            self.fail_fatally(error);
            return TxnProgress::Settled;
        };
        match (operation, error.code()) {
            // The coordinator has nothing to abort.
            (TxnOperation::EndTxn { commit: false }, Some(ErrorCode::INVALID_TXN_STATE)) => {
                if session.can_bump {
                    self.bumps_due = self.bumps_due.max(1);
                }
                self.ownership.epoch_in_doubt = session.protocol == TransactionVersion::V2;
                self.complete(false);
            }
            (
                TxnOperation::EndTxn { commit: true },
                Some(ErrorCode::INVALID_TXN_STATE | ErrorCode::TRANSACTION_ABORTABLE),
            ) => {
                if open.commit_in_doubt {
                    // A late copy of an earlier InitProducerId makes the coordinator forget a
                    // commit that it has made.
                    let advice = "An earlier attempt may have committed it. Make a new producer.";
                    self.fail_fatally(error.advice(advice));
                } else {
                    let advice =
                        "The broker has aborted the transaction, as after transaction.timeout.ms.";
                    self.fail(error.advice(advice));
                }
            }
            (TxnOperation::EndTxn { .. }, _)
            | (TxnOperation::AddPartitions(_), Some(ErrorCode::INVALID_PRODUCER_EPOCH)) => {
                self.fail_fatally(error);
            }
            (TxnOperation::CommitOffsets(offsets), _) => {
                let error = self.fail(error);
                _ = offsets.outcome.set(Err(error));
            }
            _ => {
                self.fail(error);
            }
        }
        TxnProgress::Settled
    }

    /// Remembers what a failed request may have done at the coordinator, or may yet do.
    fn note_possible_effects(&mut self, operation: &TxnOperation, error: &Error) {
        let (Some(open), Some(session)) = (&mut self.open, self.session) else {
            return;
        };
        // Under version 1, a request that got no answer could still arrive, in the middle of the
        // next transaction. Only a new epoch fences it.
        if is_unanswered(error)
            && session.protocol == TransactionVersion::V1
            && (session.can_bump || matches!(operation, TxnOperation::EndTxn { .. }))
        {
            self.bumps_due = 1;
        }
        // AddOffsetsToTxn may have succeeded before TxnOffsetCommit was refused.
        if error.may_have_been_written() || matches!(operation, TxnOperation::CommitOffsets(_)) {
            open.started = true;
        }
        if error.may_have_been_written()
            && matches!(operation, TxnOperation::EndTxn { commit: true })
        {
            open.commit_in_doubt = true;
        }
    }
}

pub(super) fn is_worth_retrying(error: &Error) -> bool {
    error.is_retriable() || error.code() == Some(ErrorCode::UNKNOWN_SERVER_ERROR)
}

/// The request was sent and no response came, so the coordinator may get it at any later time.
pub(super) fn is_unanswered(error: &Error) -> bool {
    error.code().is_none() && error.may_have_been_written()
}
