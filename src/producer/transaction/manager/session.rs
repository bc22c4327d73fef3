//! Getting a session, checking that it is still this producer's, and renewing it.

use std::{mem, time::Instant};

use super::{
    TransactionGoal, TransactionManager,
    responses::{TxnProgress, is_unanswered, is_worth_retrying},
};
use crate::{
    error::{Error, ErrorCode},
    log,
    producer::transaction::{
        ownership::OwnershipAction,
        request::{TransactionSession, TxnOperation},
    },
};

impl TransactionManager {
    /// Brokers before Kafka 2.5 (KIP-360) cannot tell an id's last owner from anyone else, so there
    /// an expired id stays lost.
    pub(super) fn next_idle_check(&self) -> Option<Instant> {
        let is_idle = self.in_flight_since.is_none() && self.fatal.is_none() && !self.has_work();
        if is_idle && self.session?.can_bump {
            self.ownership.next_check()
        } else {
            None
        }
    }

    /// The check or renewal of the id that comes before anything else.
    pub(super) fn ownership_operation(&mut self) -> Option<TxnOperation> {
        let due = self.ownership.due?;
        if let Some(lost) = self.ownership.lost.take() {
            self.fail_fatally(lost);
            return None;
        }
        match &mut self.open {
            // The transaction has sent nothing, so it ends without the coordinator.
            Some(open) if open.goal == Some(TransactionGoal::Abort) => {
                open.started = false;
                None
            }
            _ if due == OwnershipAction::Renewal => Some(TxnOperation::InitProducerId),
            Some(_) => Some(TxnOperation::CheckOwnership),
            None => {
                self.ownership.due = None;
                None
            }
        }
    }

    /// Whether a transaction or a call waits for the session, which is otherwise only being
    /// watched.
    pub(super) fn is_session_awaited(&self) -> bool {
        self.has_work() || (self.session_wanted && self.bumps_due > 0)
    }

    pub(super) fn handle_ownership_check(
        &mut self,
        failure: Option<Error>,
        asked_at: Instant,
    ) -> TxnProgress {
        self.ownership.note_check(asked_at, failure.is_none());
        let Some(error) = failure else {
            self.ownership.clear_due_check();
            return TxnProgress::Settled;
        };
        match error.code() {
            Some(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND) => {
                log::info!(
                    id = &*self.id,
                    "the transactional id has expired while idle, and is taken again"
                );
                self.ownership.due = Some(OwnershipAction::Renewal);
            }
            Some(
                ErrorCode::PRODUCER_FENCED
                | ErrorCode::INVALID_PRODUCER_EPOCH
                | ErrorCode::INVALID_PRODUCER_ID_MAPPING,
            ) => self.lose_ownership(error),
            // Before Kafka 3.0 the check is an EndTxn, which could still arrive in the middle of
            // the next transaction.
            _ if is_unanswered(&error) => {
                if self.open.is_some() {
                    self.ownership.due = Some(OwnershipAction::Renewal);
                } else {
                    self.bumps_due = self.bumps_due.max(1);
                }
            }
            _ if self.is_idle_check => {}
            _ if error.is_retriable() => return TxnProgress::Retry(error),
            // The coordinator will not say. It still refuses the transaction of a producer that is
            // not the owner.
            _ => self.ownership.clear_due_check(),
        }
        TxnProgress::Settled
    }

    pub(super) fn handle_init_failure(&mut self, error: Error) -> TxnProgress {
        if self.session.is_some() && error.may_have_been_written() {
            self.ownership.epoch_in_doubt = true;
        }
        if is_worth_retrying(&error) {
            return TxnProgress::Retry(error);
        }
        if self.session.is_some() {
            self.lose_ownership(error);
        } else {
            self.fail_fatally(error);
        }
        TxnProgress::Settled
    }

    /// An idle producer hears of the loss only at its next use, so that it can still close cleanly.
    fn lose_ownership(&mut self, error: Error) {
        self.ownership.due = None;
        if self.is_session_awaited() {
            self.fail_fatally(error);
        } else {
            self.ownership.lost = Some(error);
        }
    }

    pub(super) fn handle_new_session(&mut self, mut session: TransactionSession) {
        let was_in_doubt = mem::take(&mut self.ownership.epoch_in_doubt);
        match self.session {
            None => self.bumps_due = session.spare_epochs(),
            // The proof sent an EndTxn under what is now the current epoch, and a copy of it could
            // still arrive.
            Some(former) if was_in_doubt && !former.can_describe => {}
            Some(_) => {
                self.bumps_due = self.bumps_due.saturating_sub(1);
                self.ownership.due = None;
            }
        }
        // An open transaction keeps the version that it began under.
        if let Some(former) = self.session
            && self.open.is_some()
        {
            session.protocol = former.protocol;
        }
        self.session = Some(session);
    }
}
