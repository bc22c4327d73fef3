//! What is done about a batch whose attempt has failed.

use crate::{
    error::{Error, ErrorCode, ErrorKind},
    producer::{batch::ProducerBatch, options::ProducerOptions},
};

/// A broker's refusal of a batch, or the failure of its request.
pub(super) struct BatchError {
    pub(super) error: Error,
    /// How many of the records the broker blames (KIP-467); 0 if it names none.
    pub(super) blamed_records: usize,
}

pub(super) enum BatchRemedy {
    /// The batch only came too early, as the one before it is unresolved. It goes again in its
    /// turn.
    AwaitPredecessor,
    /// Halving finds the records that are at fault, so that the others are not lost with them.
    Split,
    Retry {
        in_new_epoch: bool,
    },
    Fail,
}

/// `is_first` says that every earlier batch of the partition has its result.
pub(super) fn choose_remedy(
    batch: &ProducerBatch,
    is_first: bool,
    failure: &BatchError,
    options: &ProducerOptions,
) -> BatchRemedy {
    let error = &failure.error;
    let count = batch.count as usize;
    let is_transactional = batch.stamp.is_some_and(|stamp| stamp.transactional);
    let is_out_of_sequence = batch.stamp.is_some()
        && match error.code() {
            Some(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER | ErrorCode::UNKNOWN_PRODUCER_ID) => true,
            // In a transaction this code means that the coordinator has ended the epoch (KIP-588).
            Some(ErrorCode::INVALID_PRODUCER_EPOCH) => !is_transactional,
            _ => false,
        };
    if is_out_of_sequence && !is_first {
        return BatchRemedy::AwaitPredecessor;
    }
    if error.kind() == ErrorKind::TooLarge && count > 1 {
        return BatchRemedy::Split;
    }
    // One bad record aborts a transaction, so there the good ones are not worth saving.
    let has_good_records = (1..count).contains(&failure.blamed_records);
    if has_good_records && !is_transactional && !error.is_retriable() {
        return BatchRemedy::Split;
    }
    // Only a new epoch mends a gap. A batch in doubt could be written twice in it, and a
    // transaction cannot change its epoch.
    if is_out_of_sequence && (batch.history.in_doubt || is_transactional) {
        return BatchRemedy::Fail;
    }
    let has_retries_left = batch.history.attempts <= options.retries;
    if has_retries_left && (is_out_of_sequence || error.is_retriable()) {
        return BatchRemedy::Retry {
            in_new_epoch: is_out_of_sequence,
        };
    }
    BatchRemedy::Fail
}
