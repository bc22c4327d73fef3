//! The requests to coordinators. Each call is one attempt.
//!
//! The caller retries: the [`TransactionManager`](super::TransactionManager) with a `RetryState`,
//! and two-phase commit with [`NetworkClient::retry`]. Coordinators are kept in a
//! [`CoordinatorCache`], which hears of an attempt as a whole. Otherwise a proof of ownership that
//! succeeds would hide that the InitProducerId after it is refused every time.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use super::{
    proof::{OwnershipStatus, ownership_error},
    request::{
        PendingTxnOffsets, TransactionSession, TransactionVersion, TxnOperation, TxnRequest,
        TxnResponse,
    },
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{
        CoordinatorCache, CoordinatorKind, Lane, NetworkClient, NodeApiVersions, SendOptions,
    },
    producer::{batch::PartitionSlot, identity::ProducerIdAndEpoch},
    protocol::{
        Request,
        messages::{
            add_partitions_to_txn_request::AddPartitionsToTxnTopic,
            describe_transactions_response::TransactionState,
            txn_offset_commit_request::{
                TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
            },
            *,
        },
    },
    runtime,
    types::{TopicPartition, by_topic},
};

const ANY_VERSION: RangeInclusive<i16> = 0..=i16::MAX;

/// The first version of InitProducerId that carries the present epoch (KIP-360).
const INIT_WITH_EPOCH_FROM: i16 = 3;

/// The first version of TxnOffsetCommit that names the member, by which zombies are refused
/// (KIP-447).
const OFFSETS_WITH_MEMBER_FROM: i16 = 3;

/// The last version of TxnOffsetCommit that needs no topic ids.
const OFFSETS_WITH_NAMES_UNTIL: i16 = 5;

#[derive(Clone)]
pub(in crate::producer) struct TxnCoordinatorClient {
    network: NetworkClient,
    cache: Arc<CoordinatorCache>,
}

/// The broker that is taken for the coordinator of `key` during one attempt.
#[derive(Clone, Copy)]
pub(super) struct LocatedCoordinator<'a> {
    network: &'a NetworkClient,
    node: i32,
    /// A transactional id, or a group id for TxnOffsetCommit.
    pub(super) key: &'a str,
}

impl TxnCoordinatorClient {
    pub(in crate::producer) fn new(network: NetworkClient) -> Self {
        Self {
            network,
            cache: Arc::default(),
        }
    }

    /// A producer id for idempotence alone, which any broker gives.
    pub(in crate::producer) async fn init_idempotent_producer(&self) -> Result<ProducerIdAndEpoch> {
        let request = InitProducerIdRequest {
            transactional_id: None,
            ..Default::default()
        };
        // Whatever became of this request, it wrote no record.
        let reply = self
            .network
            .call_any(&request)
            .await
            .map_err(Error::without_doubt)?;
        if let Err(mut error) = reply.error_code.check("cannot get a producer id") {
            if error.kind() == ErrorKind::Authorization {
                error = error.advice(
                    "Grant Write on a topic (before Kafka 2.8, IdempotentWrite), or set \
                     enable.idempotence=false.",
                );
            }
            return Err(error);
        }
        checked_producer_id(reply.producer_id, reply.producer_epoch)
    }

    pub(in crate::producer) async fn perform(&self, request: TxnRequest) -> TxnResponse {
        if let Some(not_before) = request.not_before {
            runtime::sleep_until(not_before).await;
        }
        let outcome = self.perform_operation(&request).await;
        TxnResponse {
            operation: request.operation,
            outcome,
        }
    }

    async fn perform_operation(&self, request: &TxnRequest) -> Result<TransactionSession> {
        let TxnRequest { timeout, claim, .. } = *request;
        let id = &*request.id;
        let Some(session) = request.session else {
            return self
                .attempt(CoordinatorKind::Transaction, id, |coordinator| {
                    coordinator.init_producer_id(timeout, None)
                })
                .await;
        };
        match &request.operation {
            TxnOperation::InitProducerId => {
                self.attempt(CoordinatorKind::Transaction, id, |coordinator| async move {
                    let proof = coordinator.prove_ownership(session, claim).await;
                    proof.map_err(Error::without_doubt)?;
                    coordinator
                        .init_producer_id(timeout, Some(session.producer))
                        .await
                })
                .await
            }
            TxnOperation::CheckOwnership => {
                let status = self.attempt(CoordinatorKind::Transaction, id, |coordinator| {
                    coordinator.prove_ownership(session, claim)
                });
                match status.await? {
                    OwnershipStatus::Owner => Ok(session),
                    OwnershipStatus::Expired => {
                        Err(ownership_error(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND, id))
                    }
                }
            }
            TxnOperation::AddPartitions(partitions) => {
                self.attempt(CoordinatorKind::Transaction, id, |coordinator| {
                    coordinator.add_partitions(session.producer, partitions)
                })
                .await?;
                Ok(session)
            }
            TxnOperation::CommitOffsets(offsets) => {
                let group_id = &*offsets.group.group_id;
                if session.protocol == TransactionVersion::V1 {
                    self.attempt(CoordinatorKind::Transaction, id, |coordinator| {
                        coordinator.add_offsets(session.producer, group_id)
                    })
                    .await?;
                }
                self.attempt(CoordinatorKind::Group, group_id, |coordinator| {
                    coordinator.commit_offsets(id, session, offsets)
                })
                .await?;
                Ok(session)
            }
            TxnOperation::EndTxn { commit } => {
                let next = self
                    .end_txn(id, session.producer, session.protocol, *commit)
                    .await?;
                Ok(TransactionSession {
                    producer: next.unwrap_or(session.producer),
                    ..session
                })
            }
        }
    }

    /// See [`LocatedCoordinator::end_txn`].
    pub(super) async fn end_txn(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        protocol: TransactionVersion,
        commit: bool,
    ) -> Result<Option<ProducerIdAndEpoch>> {
        self.attempt(CoordinatorKind::Transaction, id, |coordinator| {
            coordinator.end_txn(producer, protocol, commit)
        })
        .await
    }

    pub(super) async fn describe(&self, id: &str) -> Result<Option<TransactionState>> {
        self.attempt(
            CoordinatorKind::Transaction,
            id,
            LocatedCoordinator::describe,
        )
        .await
    }

    /// Runs `requests` against the coordinator of `key`, and tells the cache how they ended.
    async fn attempt<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        kind: CoordinatorKind,
        key: &'a str,
        requests: impl FnOnce(LocatedCoordinator<'a>) -> F,
    ) -> Result<T> {
        let network = &self.network;
        let at_node = |node| requests(LocatedCoordinator { network, node, key });
        network
            .at_coordinator(&self.cache, kind, key, at_node)
            .await
    }
}

impl LocatedCoordinator<'_> {
    /// With `present`, bumps that epoch. Without, takes the id from whichever producer has it.
    async fn init_producer_id(
        self,
        timeout: Duration,
        present: Option<ProducerIdAndEpoch>,
    ) -> Result<TransactionSession> {
        let request = InitProducerIdRequest {
            transactional_id: Some(self.key.into()),
            transaction_timeout_ms: timeout.as_millis().try_into().unwrap_or(i32::MAX),
            producer_id: present.map_or(-1, |producer| producer.id),
            producer_epoch: present.map_or(-1, |producer| producer.epoch),
        };
        // Without the present epoch, a bump would take the id back from a successor.
        let versions = match present {
            Some(_) => INIT_WITH_EPOCH_FROM..=i16::MAX,
            None => ANY_VERSION,
        };
        let (reply, offered) = self.call(&request, versions).await?;
        self.check(reply.error_code, "cannot initialize")?;
        Ok(TransactionSession {
            producer: checked_producer_id(reply.producer_id, reply.producer_epoch)?,
            protocol: transaction_version(&offered),
            can_bump: offered.best::<InitProducerIdRequest>() >= Some(INIT_WITH_EPOCH_FROM),
            can_describe: offered.best::<DescribeTransactionsRequest>().is_some(),
        })
    }

    async fn add_partitions(
        self,
        producer: ProducerIdAndEpoch,
        partitions: &BTreeMap<PartitionSlot, TopicPartition>,
    ) -> Result<()> {
        let mut request = AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: self.key.into(),
            v3_and_below_producer_id: producer.id,
            v3_and_below_producer_epoch: producer.epoch,
            v3_and_below_topics: Vec::new(),
        };
        for (name, partitions) in by_topic(
            partitions
                .values()
                .map(|partition| (partition, partition.partition)),
        ) {
            request.v3_and_below_topics.push(AddPartitionsToTxnTopic {
                name: name.into(),
                partitions,
            });
        }
        let (reply, _) = self.call(&request, ANY_VERSION).await?;
        let mut codes = BTreeMap::new();
        for topic in &reply.results_by_topic_v3_and_below {
            for row in &topic.results_by_partition {
                codes.insert(
                    (&*topic.name, row.partition_index),
                    row.partition_error_code,
                );
            }
        }
        let code = gravest_code(partitions.values(), &codes)?;
        self.check(code, "cannot add partitions to the transaction of")
    }

    async fn add_offsets(self, producer: ProducerIdAndEpoch, group_id: &str) -> Result<()> {
        let request = AddOffsetsToTxnRequest {
            transactional_id: self.key.into(),
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            group_id: group_id.into(),
        };
        let (reply, _) = self.call(&request, ANY_VERSION).await?;
        self.check(reply.error_code, "cannot add offsets to the transaction of")
    }

    /// The one request that goes to the group's coordinator.
    async fn commit_offsets(
        self,
        transactional_id: &str,
        session: TransactionSession,
        pending: &PendingTxnOffsets,
    ) -> Result<()> {
        let PendingTxnOffsets { group, offsets, .. } = pending;
        let mut request = TxnOffsetCommitRequest {
            transactional_id: transactional_id.into(),
            group_id: group.group_id.clone(),
            producer_id: session.producer.id,
            producer_epoch: session.producer.epoch,
            generation_id_or_member_epoch: group.generation,
            member_id: group.member_id.clone(),
            group_instance_id: group.instance_id.clone(),
            topics: Vec::new(),
        };
        let rows = offsets.iter().map(|(partition, offset)| {
            let row = TxnOffsetCommitRequestPartition {
                partition_index: partition.partition,
                committed_offset: offset.offset,
                committed_leader_epoch: offset.leader_epoch.unwrap_or(-1),
                committed_metadata: Some(offset.metadata.clone()),
            };
            (partition, row)
        });
        for (name, partitions) in by_topic(rows) {
            request.topics.push(TxnOffsetCommitRequestTopic {
                name: name.into(),
                partitions,
                ..Default::default()
            });
        }
        let (mut oldest, newest) = session.protocol.coordinator_versions().into_inner();
        // A member that is joining has an id, and no generation yet.
        if group.generation >= 0 || !group.member_id.is_empty() || group.instance_id.is_some() {
            oldest = oldest.max(OFFSETS_WITH_MEMBER_FROM);
        }
        let versions = oldest..=newest.min(OFFSETS_WITH_NAMES_UNTIL);
        let (reply, _) = self.call(&request, versions).await?;
        let mut codes = BTreeMap::new();
        for topic in &reply.topics {
            for row in &topic.partitions {
                codes.insert((&*topic.name, row.partition_index), row.error_code);
            }
        }
        let code = gravest_code(offsets.keys(), &codes)?;
        self.check(code, "cannot send offsets in a transaction for group")
    }

    /// Under version 2, returns the producer id and epoch for the next transaction (KIP-890).
    pub(super) async fn end_txn(
        self,
        producer: ProducerIdAndEpoch,
        protocol: TransactionVersion,
        commit: bool,
    ) -> Result<Option<ProducerIdAndEpoch>> {
        let request = EndTxnRequest {
            transactional_id: self.key.into(),
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            committed: commit,
        };
        let action = if commit {
            "cannot commit the transaction of"
        } else {
            "cannot abort the transaction of"
        };
        let (reply, _) = self.call(&request, protocol.coordinator_versions()).await?;
        // The coordinator checks for a pending transition once more after its write, so
        // CONCURRENT_TRANSACTIONS does not prove that the request had no effect.
        let is_busy = reply.error_code == ErrorCode::CONCURRENT_TRANSACTIONS;
        self.check(reply.error_code, action)
            .map_err(|error| error.maybe_written(is_busy))?;
        if protocol == TransactionVersion::V1 {
            return Ok(None);
        }
        match checked_producer_id(reply.producer_id, reply.producer_epoch) {
            Ok(next) => Ok(Some(next)),
            Err(error) => Err(error.maybe_written(true)),
        }
    }

    /// `None` if the reply leaves the id out.
    pub(super) async fn describe(self) -> Result<Option<TransactionState>> {
        let request = DescribeTransactionsRequest {
            transactional_ids: vec![self.key.into()],
        };
        let (reply, _) = self.call(&request, ANY_VERSION).await?;
        if let Some(state) = reply.transaction_states.first() {
            self.check(state.error_code, "cannot describe")?;
        }
        let mut states = reply.transaction_states.into_iter();
        Ok(states.find(|state| state.transactional_id == self.key))
    }

    /// The reply, and the versions that the broker offers.
    async fn call<R: Request>(
        self,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<(R::Response, Arc<NodeApiVersions>)> {
        let connection = self.network.connection(self.node, Lane::Coordinator);
        let offered = connection.ready().await.map_err(Error::without_doubt)?;
        let reply = connection
            .send(request, SendOptions::versions(versions))
            .await?;
        Ok((reply, offered))
    }

    /// `action` says what failed, and is followed by the key.
    fn check(self, code: ErrorCode, action: &str) -> Result<()> {
        code.check_change(format_args!("{action} {:?}", self.key))
    }
}

/// Version 2 takes both the cluster's feature flag and the API versions that signal it.
fn transaction_version(offered: &NodeApiVersions) -> TransactionVersion {
    let produce = *TransactionVersion::V2.produce_versions().start();
    let coordinator = *TransactionVersion::V2.coordinator_versions().start();
    if offered.feature_level("transaction.version") >= 2
        && offered.best::<ProduceRequest>() >= Some(produce)
        && offered.best::<EndTxnRequest>() >= Some(coordinator)
        && offered.best::<TxnOffsetCommitRequest>() >= Some(coordinator)
    {
        TransactionVersion::V2
    } else {
        TransactionVersion::V1
    }
}

/// The code that decides a request about several partitions: a lasting error before a retriable
/// one.
fn gravest_code<'a>(
    asked: impl Iterator<Item = &'a TopicPartition>,
    codes: &BTreeMap<(&'a str, i32), ErrorCode>,
) -> Result<ErrorCode> {
    let gravity = |code| match code {
        ErrorCode::NONE => 0,
        ErrorCode::OPERATION_NOT_ATTEMPTED => 1,
        code if code.is_retriable() => 2,
        _ => 3,
    };
    let mut gravest = ErrorCode::NONE;
    for partition in asked {
        let Some(&code) = codes.get(&(partition.topic(), partition.partition)) else {
            let cause = "the coordinator's reply leaves a partition out";
            return Err(Error::new(ErrorKind::Protocol, cause).maybe_written(true));
        };
        if gravity(code) >= gravity(gravest) {
            gravest = code;
        }
    }
    Ok(gravest)
}

fn checked_producer_id(id: i64, epoch: i16) -> Result<ProducerIdAndEpoch> {
    if id < 0 || epoch < 0 {
        let cause =
            format_args!("the broker gave the impossible producer id {id} with epoch {epoch}");
        return Err(Error::new(ErrorKind::Protocol, cause));
    }
    Ok(ProducerIdAndEpoch { id, epoch })
}
