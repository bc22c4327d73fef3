//! What the manager and the sender's batches need to know of each other.

use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc, time::Instant};

use super::{TransactionGoal, TransactionManager, aborted};
use crate::{
    error::Error,
    producer::{
        batch::PartitionSlot, identity::ProducerIdAndEpoch,
        transaction::request::TransactionVersion,
    },
    types::TopicPartition,
};

/// What the sender may do with the batches that it has. It is a copy, for use outside the lock. The
/// default allows everything, as for a producer without transactions.
#[derive(Default)]
pub(in crate::producer) struct ProducePermit {
    pub(in crate::producer) producer: Option<ProducerIdAndEpoch>,
    protocol: Option<TransactionVersion>,
    added: Arc<BTreeSet<PartitionSlot>>,
    /// The id must be checked or renewed first.
    is_withheld: bool,
    /// The error with which batches that are not in flight are to fail.
    pub(in crate::producer) refusal: Option<Error>,
    pub(in crate::producer) last_failure: Option<Error>,
}

impl ProducePermit {
    /// Under version 1 a partition is written to only after AddPartitionsToTxn has succeeded.
    pub(in crate::producer) fn covers(&self, slot: PartitionSlot) -> bool {
        !self.is_withheld
            && (self.protocol != Some(TransactionVersion::V1) || self.added.contains(&slot))
    }

    /// The version of Produce tells the broker which transaction version is meant.
    pub(in crate::producer) fn produce_versions(&self) -> RangeInclusive<i16> {
        self.protocol
            .map_or(0..=i16::MAX, TransactionVersion::produce_versions)
    }
}

impl TransactionManager {
    pub(in crate::producer) fn permit(&self) -> ProducePermit {
        let refusal = match (&self.fatal, &self.open) {
            (Some(fatal), _) => Some(fatal.clone()),
            (None, Some(open)) if open.goal == Some(TransactionGoal::Abort) => {
                Some(aborted(open.failure.as_ref()))
            }
            _ => None,
        };
        ProducePermit {
            producer: self.session.map(|session| session.producer),
            protocol: self.session.map(|session| session.protocol),
            added: match &self.open {
                Some(open) => open.added.clone(),
                None => Arc::default(),
            },
            is_withheld: self.ownership.due.is_some(),
            refusal,
            last_failure: self.last_failure(),
        }
    }

    /// Notes that the transaction has a batch for this partition.
    pub(in crate::producer) fn add_partition(
        &mut self,
        slot: PartitionSlot,
        partition: &TopicPartition,
        now: Instant,
    ) {
        self.note_work(now);
        let (Some(open), Some(session)) = (&mut self.open, self.session) else {
            return;
        };
        if session.protocol == TransactionVersion::V2 {
            // The leader adds the partition when it gets the batch (KIP-890).
            open.started = true;
        } else if !open.added.contains(&slot) {
            open.to_add.insert(slot, partition.clone());
        }
    }

    /// Aborts the transaction, and returns the batch's error as the application should see it.
    pub(in crate::producer) fn handle_failed_batch(
        &mut self,
        error: Error,
        had_sequence: bool,
    ) -> Error {
        // The gap in the partition's sequences takes a new epoch (KIP-360). Version 2 starts every
        // transaction in one anyway.
        if had_sequence
            && self
                .session
                .is_some_and(|session| session.protocol == TransactionVersion::V1)
        {
            self.bumps_due = 1;
        }
        if self.fatal.is_some() {
            error
        } else {
            self.fail(error)
        }
    }

    /// Whether a partition's sequences can be forgotten now. If so, the next transaction is in a
    /// new epoch.
    pub(in crate::producer) fn release_sequences(&mut self) -> bool {
        let Some(session) = self.session else {
            return true;
        };
        if self.open.is_some() || !session.can_bump {
            return false;
        }
        if session.protocol == TransactionVersion::V1 {
            self.bumps_due = self.bumps_due.max(1);
        }
        true
    }
}
