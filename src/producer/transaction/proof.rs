//! Asks the coordinator whose a transactional id is, in ways that cannot hurt another owner.
//!
//! InitProducerId aborts the id's open transaction before it looks at the epoch. So every attempt
//! at a new epoch follows a proof, or a replaced producer would abort its successor's transaction.

use super::{
    coordinator::LocatedCoordinator,
    ownership::OwnershipClaim,
    request::{TransactionSession, TransactionVersion},
};
use crate::{
    error::{Error, ErrorCode, Result},
    producer::identity::ProducerIdAndEpoch,
    runtime,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OwnershipStatus {
    Owner,
    /// The id has expired under this producer, which may take it again.
    Expired,
}

impl LocatedCoordinator<'_> {
    /// One attempt. A producer that is not the owner, or cannot know that it was the last one, gets
    /// PRODUCER_FENCED, INVALID_PRODUCER_EPOCH or INVALID_PRODUCER_ID_MAPPING.
    pub(super) async fn prove_ownership(
        self,
        session: TransactionSession,
        claim: OwnershipClaim,
    ) -> Result<OwnershipStatus> {
        let status = if session.can_describe {
            self.ask_by_describing(session.producer, claim).await?
        } else {
            self.ask_by_aborting(session.producer, claim).await?
        };
        if status == OwnershipStatus::Expired
            && claim
                .renewable_until
                .is_none_or(|until| runtime::now() > until)
        {
            return Err(ownership_error(
                ErrorCode::INVALID_PRODUCER_ID_MAPPING,
                self.key,
            ));
        }
        Ok(status)
    }

    /// With DescribeTransactions (KIP-664), which changes nothing.
    async fn ask_by_describing(
        self,
        ours: ProducerIdAndEpoch,
        claim: OwnershipClaim,
    ) -> Result<OwnershipStatus> {
        let state = match self.describe().await {
            Ok(Some(state)) => state,
            Ok(None) => {
                return Err(ownership_error(
                    ErrorCode::COORDINATOR_NOT_AVAILABLE,
                    self.key,
                ));
            }
            Err(error) if error.code() == Some(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND) => {
                return Ok(OwnershipStatus::Expired);
            }
            Err(error) => return Err(error.without_doubt()),
        };
        let theirs = ProducerIdAndEpoch {
            id: state.producer_id,
            epoch: state.producer_epoch,
        };
        let is_next = theirs.id != ours.id || Some(theirs.epoch) == ours.epoch.checked_add(1);
        let code = match &*state.transaction_state {
            _ if theirs == ours => return Ok(OwnershipStatus::Owner),
            // A former coordinator that has not heard of its successor.
            _ if theirs.id == ours.id && theirs.epoch < ours.epoch => ErrorCode::NOT_COORDINATOR,
            // When the epochs run out, the old producer id shows until the markers are written.
            "PrepareCommit" | "PrepareAbort" => ErrorCode::CONCURRENT_TRANSACTIONS,
            "Ongoing" => ErrorCode::PRODUCER_FENCED,
            // No transaction is open, and InitProducerId recognises a retry.
            _ if is_next && claim.epoch_in_doubt => return Ok(OwnershipStatus::Owner),
            _ => ErrorCode::PRODUCER_FENCED,
        };
        Err(ownership_error(code, self.key))
    }

    /// For brokers before 3.0. EndTxn checks the epoch first, and this producer has no transaction
    /// to lose.
    async fn ask_by_aborting(
        self,
        ours: ProducerIdAndEpoch,
        claim: OwnershipClaim,
    ) -> Result<OwnershipStatus> {
        let is_fenced = |error: &Error| {
            matches!(
                error.code(),
                Some(ErrorCode::PRODUCER_FENCED | ErrorCode::INVALID_PRODUCER_EPOCH)
            )
        };
        let mut outcome = self.end_txn(ours, TransactionVersion::V1, false).await;
        if claim.epoch_in_doubt && outcome.as_ref().is_err_and(is_fenced) {
            // A successor leaves this epoch unused: see `TransactionSession::spare_epochs`.
            let next = ProducerIdAndEpoch {
                epoch: ours.epoch.saturating_add(1),
                ..ours
            };
            outcome = self.end_txn(next, TransactionVersion::V1, false).await;
        }
        let Err(error) = outcome else {
            return Ok(OwnershipStatus::Owner);
        };
        match error.code() {
            Some(ErrorCode::INVALID_TXN_STATE) => Ok(OwnershipStatus::Owner),
            // The id has expired, or has another producer id by now. In that case InitProducerId
            // refuses this one, and aborts nothing.
            Some(ErrorCode::INVALID_PRODUCER_ID_MAPPING) => Ok(OwnershipStatus::Expired),
            _ => Err(error),
        }
    }
}

pub(super) fn ownership_error(code: ErrorCode, id: &str) -> Error {
    Error::from_code(
        code,
        format_args!("cannot confirm that this producer owns {id:?}"),
    )
}
