//! What the [`TransactionManager`](super::TransactionManager) asks of coordinators, as plain data.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use super::ownership::OwnershipClaim;
use crate::{
    error::Result,
    producer::{batch::PartitionSlot, identity::ProducerIdAndEpoch},
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition},
};

/// The cluster's `transaction.version`. Version 2 (KIP-890) gives every transaction its own epoch,
/// and adds partitions as they are written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TransactionVersion {
    V1 = 1,
    V2 = 2,
}

impl TransactionVersion {
    pub(super) fn produce_versions(self) -> RangeInclusive<i16> {
        self.api_versions(12)
    }

    /// For EndTxn and TxnOffsetCommit.
    pub(super) fn coordinator_versions(self) -> RangeInclusive<i16> {
        self.api_versions(5)
    }

    /// A broker tells the transaction version from the API version of a request.
    fn api_versions(self, first_of_v2: i16) -> RangeInclusive<i16> {
        match self {
            Self::V1 => 0..=first_of_v2 - 1,
            Self::V2 => first_of_v2..=i16::MAX,
        }
    }
}

/// What InitProducerId gave, and what the coordinator could do at that time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TransactionSession {
    pub(super) producer: ProducerIdAndEpoch,
    pub(super) protocol: TransactionVersion,
    /// InitProducerId takes the present epoch, and so can bump it (KIP-360, Kafka 2.5).
    pub(super) can_bump: bool,
    /// The coordinator has DescribeTransactions (KIP-664, Kafka 3.0).
    pub(super) can_describe: bool,
}

impl TransactionSession {
    /// Under version 1 the epoch after a token's, or after a predecessor's, is left unused. An
    /// abort in that epoch can then only be the coordinator's abort of the token's transaction, and
    /// can hurt no successor.
    pub(super) fn spare_epochs(self) -> u8 {
        u8::from(self.protocol == TransactionVersion::V1 && self.can_bump)
    }
}

/// One attempt at one operation.
pub(in crate::producer) struct TxnRequest {
    pub(super) id: Arc<str>,
    /// `transaction.timeout.ms`.
    pub(super) timeout: Duration,
    /// `None` only for the first InitProducerId.
    pub(super) session: Option<TransactionSession>,
    pub(super) operation: TxnOperation,
    pub(super) claim: OwnershipClaim,
    /// For a retry, the end of its backoff.
    pub(super) not_before: Option<Instant>,
}

#[derive(Debug)]
pub(super) enum TxnOperation {
    /// Takes over the id, or bumps the epoch of the session after a proof of ownership.
    InitProducerId,
    /// Whether the id is still this producer's. TRANSACTIONAL_ID_NOT_FOUND says that it may take
    /// the id again.
    CheckOwnership,
    /// AddPartitionsToTxn, under version 1 only.
    AddPartitions(BTreeMap<PartitionSlot, TopicPartition>),
    /// TxnOffsetCommit, which under version 1 follows an AddOffsetsToTxn.
    CommitOffsets(Arc<PendingTxnOffsets>),
    EndTxn {
        commit: bool,
    },
}

/// One call of `send_offsets`.
#[derive(Debug)]
pub(super) struct PendingTxnOffsets {
    pub(super) group: GroupMetadata,
    pub(super) offsets: BTreeMap<TopicPartition, OffsetAndMetadata>,
    pub(super) outcome: OnceLock<Result<()>>,
}

pub(in crate::producer) struct TxnResponse {
    pub(super) operation: TxnOperation,
    /// The session as it is after the operation.
    pub(super) outcome: Result<TransactionSession>,
}
