//! Getting a session, checking that it is still this producer's, and renewing it.

use std::{mem, time::Instant};

use super::{TransactionGoal, TransactionManager, is_worth_retrying};
use crate::{
    error::{Error, ErrorCode},
    producer::transaction::{
        coordinator::{TransactionSession, TxnOperation},
        ownership::OwnershipAction,
    },
};

impl TransactionManager {
    /// Brokers before 2.5 cannot tell an id's last owner from anyone else, so there an expired id stays lost.
    pub(super) fn next_idle_check(&self) -> Option<Instant> {
        let is_idle = self.busy_since.is_none() && self.fatal.is_none() && !self.has_work();
        if is_idle && self.session?.can_bump {
            self.ownership.next_check()
        } else {
            None
        }
    }

    /// The check or renewal of the id that comes before anything else.
    pub(super) fn ownership_step(&mut self) -> Option<TxnOperation> {
        let due = self.ownership.due?;
        if let Some(lost) = self.ownership.lost.take() {
            self.fail_fatally(lost);
            return None;
        }
        match &mut self.open {
            // It has sent nothing, so it ends without the coordinator.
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

    pub(super) fn ownership_checked(
        &mut self,
        failure: Option<Error>,
        asked_at: Instant,
        earlier_failures: u32,
    ) {
        self.ownership.note_check(asked_at, failure.is_none());
        let Some(error) = failure else {
            self.ownership
                .due
                .take_if(|due| *due == OwnershipAction::Check);
            return;
        };
        // Before Kafka 3.0 the check is an EndTxn, which could still arrive in the middle of the next transaction.
        let is_unanswered = error.code().is_none() && error.may_have_been_written();
        match error.code() {
            Some(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND) => {
                tracing::info!(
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
            _ if is_unanswered && self.open.is_some() => {
                self.ownership.due = Some(OwnershipAction::Renewal)
            }
            _ if is_unanswered => self.bumps_due = self.bumps_due.max(1),
            _ if self.is_idle_check => {}
            _ if error.is_retriable() => self.retrying = Some((earlier_failures, error)),
            // The coordinator will not say. It still refuses the transaction of a producer that is not the owner.
            _ => {
                _ = self
                    .ownership
                    .due
                    .take_if(|due| *due == OwnershipAction::Check)
            }
        }
    }

    pub(super) fn init_failed(&mut self, error: Error, earlier_failures: u32) {
        self.ownership.epoch_in_doubt |= self.session.is_some() && error.may_have_been_written();
        if is_worth_retrying(&error) {
            self.retrying = Some((earlier_failures, error));
        } else if self.session.is_some() {
            self.lose_ownership(error);
        } else {
            self.fail_fatally(error);
        }
    }

    fn lose_ownership(&mut self, error: Error) {
        self.ownership.due = None;
        if self.has_work() || (self.session_wanted && self.bumps_due > 0) {
            self.fail_fatally(error);
        } else {
            self.ownership.lost = Some(error);
        }
    }

    pub(super) fn initialized(&mut self, mut session: TransactionSession) {
        let was_in_doubt = mem::take(&mut self.ownership.epoch_in_doubt);
        match self.session {
            None => self.bumps_due = session.spare_epochs(),
            // The proof sent an EndTxn under what is now the current epoch, and a copy of it could still arrive.
            Some(former) if was_in_doubt && !former.can_describe => {}
            Some(_) => {
                self.bumps_due = self.bumps_due.saturating_sub(1);
                self.ownership.due = None;
            }
        }
        if let (Some(former), Some(_)) = (self.session, &self.open) {
            session.protocol = former.protocol;
        }
        self.session = Some(session);
    }
}
