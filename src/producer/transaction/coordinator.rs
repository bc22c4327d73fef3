//! The requests to coordinators. Each call is one attempt.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use super::{
    ownership::OwnershipClaim,
    proof::{OwnershipStatus, refusal},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{Connection, CoordinatorKind, Lane, NetworkClient, NodeApiVersions, SendOptions},
    producer::{batch::PartitionSlot, identity::ProducerIdAndEpoch},
    protocol::{
        self,
        messages::{
            add_partitions_to_txn_request::AddPartitionsToTxnTopic,
            describe_transactions_response::TransactionState,
            txn_offset_commit_request::{
                TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
            },
            *,
        },
    },
    runtime::{self, lock},
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition, by_topic},
};

/// A coordinator that stays busy may have been replaced without hearing of it.
const FAILURES_BETWEEN_LOOK_UPS: u32 = 8;

/// Protocol 2 (KIP-890) gives every transaction its own epoch, and adds partitions as they are written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TransactionVersion {
    V1 = 1,
    V2 = 2,
}

impl TransactionVersion {
    pub(super) fn produce_versions(self) -> RangeInclusive<i16> {
        self.versions(12)
    }

    /// Brokers tell the protocols apart by the versions of requests.
    fn versions(self, first_of_protocol_two: i16) -> RangeInclusive<i16> {
        match self {
            Self::V1 => 0..=first_of_protocol_two - 1,
            Self::V2 => first_of_protocol_two..=i16::MAX,
        }
    }
}

/// What InitProducerId gave, and what the cluster could do at that time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TransactionSession {
    pub(super) producer: ProducerIdAndEpoch,
    pub(super) protocol: TransactionVersion,
    pub(super) can_bump: bool,
    pub(super) can_describe: bool,
}

impl TransactionSession {
    fn new(producer: ProducerIdAndEpoch, versions: &NodeApiVersions) -> Self {
        let two = versions.feature_level("transaction.version") >= 2
            && versions.best::<ProduceRequest>() >= Some(12)
            && versions.best::<EndTxnRequest>() >= Some(5)
            && versions.best::<TxnOffsetCommitRequest>() >= Some(5);
        Self {
            producer,
            protocol: if two {
                TransactionVersion::V2
            } else {
                TransactionVersion::V1
            },
            can_bump: versions.best::<InitProducerIdRequest>() >= Some(3),
            can_describe: versions.best::<DescribeTransactionsRequest>().is_some(),
        }
    }

    /// Under protocol 1 the epoch after a token's, or after a predecessor's, is left unused. An abort in that epoch can
    /// then only be the coordinator's abort of the token's transaction, and can hurt no successor.
    pub(super) fn spare_epochs(self) -> u8 {
        u8::from(self.protocol == TransactionVersion::V1 && self.can_bump)
    }
}

pub(in crate::producer) struct TxnRequest {
    pub(super) id: Arc<str>,
    pub(super) timeout: Duration,
    pub(super) session: Option<TransactionSession>,
    pub(super) step: TxnOperation,
    pub(super) claim: OwnershipClaim,
    /// If this is a retry, the failures before the last.
    pub(super) failures: Option<u32>,
}

#[derive(Debug)]
pub(super) enum TxnOperation {
    InitProducerId,
    /// Whether the id is still this producer's. TRANSACTIONAL_ID_NOT_FOUND says that it may take the id again.
    CheckOwnership,
    AddPartitions(BTreeMap<PartitionSlot, TopicPartition>),
    CommitOffsets(Arc<PendingTxnOffsets>),
    EndTxn {
        commit: bool,
    },
}

#[derive(Debug)]
pub(super) struct PendingTxnOffsets {
    pub(super) group: GroupMetadata,
    pub(super) offsets: BTreeMap<TopicPartition, OffsetAndMetadata>,
    pub(super) outcome: OnceLock<Result<()>>,
}

pub(in crate::producer) struct TxnResponse {
    pub(super) step: TxnOperation,
    /// The session as it is after the step.
    pub(super) outcome: Result<TransactionSession>,
}

#[derive(Clone)]
pub(in crate::producer) struct TxnCoordinatorClient {
    network: NetworkClient,
    /// For each kind of coordinator, the key that was last asked about and its broker.
    known: Arc<Mutex<[Option<Found>; 2]>>,
}

type Found = (String, i32);

impl TxnCoordinatorClient {
    pub(in crate::producer) fn new(network: NetworkClient) -> Self {
        Self {
            network,
            known: Arc::default(),
        }
    }

    /// A producer id for idempotence alone, which any broker gives.
    pub(in crate::producer) async fn new_id(
        &self,
        failures: Option<u32>,
    ) -> Result<ProducerIdAndEpoch> {
        if let Some(earlier) = failures {
            // A broker that is cut off from the controller gets no ids to hand out.
            self.network.distrust_last_lookup_broker();
            runtime::sleep(self.network.retry_wait(earlier)).await;
        }
        let request = InitProducerIdRequest {
            transactional_id: None,
            ..Default::default()
        };
        // Whatever became of this request, no record was written by it.
        let reply = self
            .network
            .call_any(&request)
            .await
            .map_err(Error::without_doubt)?;
        let advice = "Grant Write on a topic (before Kafka 2.8, IdempotentWrite), or set enable.idempotence=false.";
        reply
            .error_code
            .check("cannot get a producer id")
            .map_err(|error| match error.kind() {
                ErrorKind::Authorization => error.advice(advice),
                _ => error,
            })?;
        producer_id(reply.producer_id, reply.producer_epoch)
    }

    pub(in crate::producer) async fn perform(&self, request: TxnRequest) -> TxnResponse {
        // The commonest failure is that the last transaction's markers are still being written, which takes a moment.
        if let Some(earlier) = request.failures {
            runtime::sleep(
                self.network
                    .retry_wait(earlier)
                    .min(Duration::from_millis(5 << earlier.min(16))),
            )
            .await;
            if (earlier + 1).is_multiple_of(FAILURES_BETWEEN_LOOK_UPS) {
                *lock(&self.known) = Default::default();
            }
        }
        let id = &*request.id;
        let outcome = match (&request.step, request.session) {
            (_, None) => self.init(id, request.timeout, None).await,
            (TxnOperation::InitProducerId, Some(session)) => {
                match self.prove_ownership(id, session, request.claim).await {
                    Ok(_) => self.init(id, request.timeout, Some(session)).await,
                    Err(error) => Err(error.without_doubt()),
                }
            }
            (TxnOperation::CheckOwnership, Some(session)) => {
                match self.prove_ownership(id, session, request.claim).await {
                    Ok(OwnershipStatus::Owner) => Ok(session),
                    Ok(OwnershipStatus::Expired) => {
                        Err(refusal(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND, id))
                    }
                    Err(error) => Err(error),
                }
            }
            (TxnOperation::AddPartitions(partitions), Some(session)) => self
                .add_partitions(id, session.producer, partitions)
                .await
                .map(|()| session),
            (TxnOperation::CommitOffsets(offsets), Some(session)) => self
                .send_offsets(id, session, offsets)
                .await
                .map(|()| session),
            (TxnOperation::EndTxn { commit }, Some(session)) => {
                let next = self
                    .end(id, session.producer, session.protocol, *commit)
                    .await;
                next.map(|next| TransactionSession {
                    producer: next.unwrap_or(session.producer),
                    ..session
                })
            }
        };
        TxnResponse {
            step: request.step,
            outcome,
        }
    }

    async fn init(
        &self,
        id: &str,
        timeout: Duration,
        previous: Option<TransactionSession>,
    ) -> Result<TransactionSession> {
        let request = InitProducerIdRequest {
            transactional_id: Some(id.into()),
            transaction_timeout_ms: timeout.as_millis().try_into().unwrap_or(i32::MAX),
            producer_id: previous.map_or(-1, |session| session.producer.id),
            producer_epoch: previous.map_or(-1, |session| session.producer.epoch),
        };
        // Older versions would drop the old epoch from the request, and so take the id back from a successor.
        let versions = if previous.is_some() {
            3..=i16::MAX
        } else {
            0..=i16::MAX
        };
        let call = TxnCall {
            kind: CoordinatorKind::Transaction,
            key: id,
            action: "cannot initialize",
            versions,
        };
        let (reply, offered) = self
            .call(call, &request, |reply| Ok(reply.error_code))
            .await?;
        Ok(TransactionSession::new(
            producer_id(reply.producer_id, reply.producer_epoch)?,
            &offered,
        ))
    }

    async fn add_partitions(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        added: &BTreeMap<PartitionSlot, TopicPartition>,
    ) -> Result<()> {
        let topics = by_topic(
            added
                .values()
                .map(|partition| (partition, partition.partition)),
        )
        .into_iter();
        let request = AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: id.into(),
            v3_and_below_producer_id: producer.id,
            v3_and_below_producer_epoch: producer.epoch,
            v3_and_below_topics: topics
                .map(|(name, partitions)| AddPartitionsToTxnTopic {
                    name: name.into(),
                    partitions,
                })
                .collect(),
        };
        let call = TxnCall::to_transaction(id, "cannot add partitions to the transaction of");
        let code = |reply: &AddPartitionsToTxnResponse| {
            let rows = reply
                .results_by_topic_v3_and_below
                .iter()
                .flat_map(|topic| {
                    topic
                        .results_by_partition
                        .iter()
                        .map(|it| ((&*topic.name, it.partition_index), it.partition_error_code))
                });
            worst(added.values(), rows.collect())
        };
        self.call(call, &request, code).await.map(drop)
    }

    async fn send_offsets(
        &self,
        id: &str,
        session: TransactionSession,
        PendingTxnOffsets { group, offsets, .. }: &PendingTxnOffsets,
    ) -> Result<()> {
        let ProducerIdAndEpoch {
            id: producer_id,
            epoch: producer_epoch,
        } = session.producer;
        let group_id = &group.group_id;
        if session.protocol == TransactionVersion::V1 {
            let (transactional_id, group_id) = (id.into(), group_id.clone());
            let request = AddOffsetsToTxnRequest {
                transactional_id,
                producer_id,
                producer_epoch,
                group_id,
            };
            let call = TxnCall::to_transaction(id, "cannot add offsets to the transaction of");
            self.call(call, &request, |reply| Ok(reply.error_code))
                .await?;
        }
        let rows = offsets.iter().map(|(partition, offset)| {
            let row = TxnOffsetCommitRequestPartition {
                partition_index: partition.partition,
                committed_offset: offset.offset,
                committed_leader_epoch: offset.leader_epoch.unwrap_or(-1),
                committed_metadata: Some(offset.metadata.clone()),
            };
            (partition, row)
        });
        let topic = |(name, partitions): (&str, _)| TxnOffsetCommitRequestTopic {
            name: name.into(),
            partitions,
            ..Default::default()
        };
        let request = TxnOffsetCommitRequest {
            transactional_id: id.into(),
            group_id: group_id.clone(),
            producer_id,
            producer_epoch,
            generation_id_or_member_epoch: group.generation,
            member_id: group.member_id.clone(),
            group_instance_id: group.instance_id.clone(),
            topics: by_topic(rows).into_iter().map(topic).collect(),
        };
        // Version 3 brought the member, by which zombies are refused. Version 6 would need topic ids.
        let (oldest, newest) = session.protocol.versions(5).into_inner();
        let versions = oldest.max(if group.generation >= 0 { 3 } else { 0 })..=newest.min(5);
        let action = "cannot send offsets in a transaction for group";
        let code = |reply: &TxnOffsetCommitResponse| {
            let rows = reply.topics.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|row| ((&*topic.name, row.partition_index), row.error_code))
            });
            worst(offsets.keys(), rows.collect())
        };
        self.call(
            TxnCall {
                kind: CoordinatorKind::Group,
                key: group_id,
                action,
                versions,
            },
            &request,
            code,
        )
        .await
        .map(drop)
    }

    /// Returns the identity for the next transaction, under protocol 2.
    pub(super) async fn end(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        protocol: TransactionVersion,
        commit: bool,
    ) -> Result<Option<ProducerIdAndEpoch>> {
        let request = EndTxnRequest {
            transactional_id: id.into(),
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            committed: commit,
        };
        let action = if commit {
            "cannot commit the transaction of"
        } else {
            "cannot abort the transaction of"
        };
        let call = TxnCall {
            versions: protocol.versions(5),
            ..TxnCall::to_transaction(id, action)
        };
        let (reply, _) = self
            .call(call, &request, |reply| Ok(reply.error_code))
            .await
            .map_err(|error| {
                // The coordinator checks for a pending transition once more after its write.
                let is_busy = error.code() == Some(ErrorCode::CONCURRENT_TRANSACTIONS);
                error.maybe_written(is_busy)
            })?;
        let next = (protocol == TransactionVersion::V2)
            .then(|| producer_id(reply.producer_id, reply.producer_epoch));
        next.transpose().map_err(|error| error.maybe_written(true))
    }

    pub(super) async fn describe(&self, id: &str) -> Result<Option<TransactionState>> {
        let request = DescribeTransactionsRequest {
            transactional_ids: vec![id.into()],
        };
        let code = |reply: &DescribeTransactionsResponse| {
            Ok(reply
                .transaction_states
                .first()
                .map_or(ErrorCode::NONE, |state| state.error_code))
        };
        let (reply, _) = self
            .call(
                TxnCall::to_transaction(id, "cannot describe"),
                &request,
                code,
            )
            .await?;
        Ok(reply
            .transaction_states
            .into_iter()
            .find(|state| state.transactional_id == id))
    }

    /// `code` picks the error code out of the reply.
    async fn call<R: protocol::Request>(
        &self,
        TxnCall {
            kind,
            key,
            action,
            versions,
        }: TxnCall<'_>,
        request: &R,
        code: impl FnOnce(&R::Response) -> Result<ErrorCode>,
    ) -> Result<(R::Response, Arc<NodeApiVersions>)> {
        let attempt = async {
            let (connection, offered) = self
                .connect(kind, key)
                .await
                .map_err(Error::without_doubt)?;
            let reply = connection
                .send(request, SendOptions::versions(versions))
                .await?;
            code(&reply)?.check_change(format_args!("{action} {key:?}"))?;
            Ok((reply, offered))
        };
        attempt.await.inspect_err(|error: &Error| {
            let is_busy = error.code() == Some(ErrorCode::CONCURRENT_TRANSACTIONS);
            if error.code().is_none() || (error.is_retriable() && !is_busy) {
                lock(&self.known)[kind as usize] = None;
            }
        })
    }

    async fn connect(
        &self,
        kind: CoordinatorKind,
        key: &str,
    ) -> Result<(Connection, Arc<NodeApiVersions>)> {
        let known = lock(&self.known)[kind as usize]
            .clone()
            .filter(|(known, _)| known == key);
        let node = match known {
            Some((_, node)) => node,
            None => self.network.find_coordinator(kind, key).await?,
        };
        lock(&self.known)[kind as usize] = Some((key.into(), node));
        let connection = self.network.connection(node, Lane::Coordinator);
        connection
            .ready()
            .await
            .map(|offered| (connection, offered))
    }
}

struct TxnCall<'a> {
    kind: CoordinatorKind,
    key: &'a str,
    /// What failed, to be followed by the key.
    action: &'a str,
    versions: RangeInclusive<i16>,
}

impl<'a> TxnCall<'a> {
    fn to_transaction(id: &'a str, action: &'a str) -> Self {
        Self {
            kind: CoordinatorKind::Transaction,
            key: id,
            action,
            versions: 0..=i16::MAX,
        }
    }
}

/// The code that decides a request about several partitions: a lasting error before a passing one.
fn worst<'a>(
    asked: impl Iterator<Item = &'a TopicPartition>,
    rows: BTreeMap<(&str, i32), ErrorCode>,
) -> Result<ErrorCode> {
    let codes: Option<Vec<_>> = asked
        .map(|it| rows.get(&(it.topic(), it.partition)).copied())
        .collect();
    let gravity = |code: &ErrorCode| match *code {
        ErrorCode::NONE => 0,
        ErrorCode::OPERATION_NOT_ATTEMPTED => 1,
        code => 2 + u8::from(!code.is_retriable()),
    };
    let incomplete = || {
        Error::new(
            ErrorKind::Protocol,
            "the coordinator's reply leaves a partition out",
        )
        .maybe_written(true)
    };
    Ok(codes
        .ok_or_else(incomplete)?
        .into_iter()
        .max_by_key(gravity)
        .unwrap_or_default())
}

fn producer_id(id: i64, epoch: i16) -> Result<ProducerIdAndEpoch> {
    if id < 0 || epoch < 0 {
        let cause =
            format_args!("the broker gave the impossible producer id {id} with epoch {epoch}");
        return Err(Error::new(ErrorKind::Protocol, cause));
    }
    Ok(ProducerIdAndEpoch { id, epoch })
}
