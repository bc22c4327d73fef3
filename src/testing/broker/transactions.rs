//! The transaction coordinator, under protocol 1 and protocol 2 (KIP-890).

use std::{collections::BTreeSet, time::Instant};

use super::{Checked, ClusterState, RequestContext, code_of, each, millis};
use crate::{
    error::ErrorCode,
    protocol::messages::{add_partitions_to_txn_response::*, describe_transactions_response::*, *},
    types::{TopicPartition, by_topic},
};

const MAX_TIMEOUT_MS: i32 = 900_000;
/// The last epoch is kept back for fencing.
const LAST_USABLE_EPOCH: i16 = i16::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TxnProducer {
    pub id: i64,
    pub epoch: i16,
}

/// All that the coordinator knows of one transactional id.
pub(crate) struct TransactionMetadata {
    pub producer: TxnProducer,
    /// Who the producer was before the last bump, if it may not have heard of the bump and may ask
    /// again.
    previous: Option<TxnProducer>,
    timeout_ms: i32,
    started_ms: i64,
    pub phase: TxnPhase,
    participants: BTreeSet<Participant>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TxnPhase {
    Empty,
    Ongoing {
        expires: Instant,
    },
    /// The outcome is settled; the markers, in `writer`'s name, are not yet written.
    Ending {
        commit: bool,
        writer: TxnProducer,
        due: Instant,
    },
    Ended {
        commit: bool,
    },
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Participant {
    Partition(TopicPartition),
    Group(String),
}

impl ClusterState {
    pub fn init_producer_id(
        &mut self,
        call: &RequestContext,
        request: InitProducerIdRequest,
    ) -> InitProducerIdResponse {
        let outcome = self.init(call, &request);
        let TxnProducer { id, epoch } = outcome.unwrap_or(TxnProducer::NONE);
        let error_code = fencing_code(outcome, call.version >= 4);
        InitProducerIdResponse {
            error_code,
            producer_id: id,
            producer_epoch: epoch,
            ..Default::default()
        }
    }

    fn init(
        &mut self,
        call: &RequestContext,
        request: &InitProducerIdRequest,
    ) -> Checked<TxnProducer> {
        call.admit()?;
        require!(
            (request.producer_id < 0) == (request.producer_epoch < 0),
            INVALID_REQUEST
        );
        let fresh = TxnProducer {
            id: self.next_id(),
            epoch: self.settings.first_producer_epoch,
        };
        let Some(name) = &request.transactional_id else {
            return Ok(fresh);
        };
        require!(!name.is_empty(), INVALID_REQUEST);
        require!(
            (1..=MAX_TIMEOUT_MS).contains(&request.transaction_timeout_ms),
            INVALID_TRANSACTION_TIMEOUT
        );
        self.check_coordinator(call, name)?;

        let claimed = Some(TxnProducer {
            id: request.producer_id,
            epoch: request.producer_epoch,
        })
        .filter(|p| p.id >= 0);
        let mut producer = fresh;
        if let Some(known) = self.transactions.get(name) {
            require!(!known.is_ending(), CONCURRENT_TRANSACTIONS);
            let is_retry = claimed.is_some() && claimed == known.previous;
            require!(
                is_retry || claimed.is_none_or(|claimed| claimed.id == known.producer.id),
                PRODUCER_FENCED
            );
            match known.phase {
                TxnPhase::Ongoing { .. } => {
                    self.fence(name, call.now);
                    return Err(ErrorCode::CONCURRENT_TRANSACTIONS);
                }
                _ if is_retry => producer = known.producer,
                _ if claimed.is_some_and(|claimed| claimed != known.producer) => {
                    return Err(ErrorCode::PRODUCER_FENCED);
                }
                _ if known.producer.epoch < LAST_USABLE_EPOCH => producer = known.producer.bumped(),
                _ => producer.epoch = 0,
            }
        }
        let transaction = TransactionMetadata {
            producer,
            previous: claimed,
            timeout_ms: request.transaction_timeout_ms,
            started_ms: -1,
            phase: TxnPhase::Empty,
            participants: BTreeSet::new(),
        };
        self.transactions.insert(name.clone(), transaction);
        Ok(producer)
    }

    pub fn add_partitions_to_txn(
        &mut self,
        call: &RequestContext,
        request: AddPartitionsToTxnRequest,
    ) -> AddPartitionsToTxnResponse {
        let (name, topics) = (
            &request.v3_and_below_transactional_id,
            &request.v3_and_below_topics,
        );
        let producer = TxnProducer {
            id: request.v3_and_below_producer_id,
            epoch: request.v3_and_below_producer_epoch,
        };
        let asked = topics.iter().flat_map(|t| {
            t.partitions
                .iter()
                .map(|&index| TopicPartition::new(&*t.name, index))
        });
        let outcome = self.check_coordinator(call, name).and_then(|()| {
            require!(
                asked
                    .clone()
                    .all(|partition| self.topics.get(&partition).is_ok()),
                OPERATION_NOT_ATTEMPTED
            );
            self.enlist(call, name, producer, asked.map(Participant::Partition))
        });
        let results = each(topics, |topic| AddPartitionsToTxnTopicResult {
            name: topic.name.clone(),
            results_by_partition: each(&topic.partitions, |&partition_index| {
                let exists = self
                    .topics
                    .get(&TopicPartition::new(&*topic.name, partition_index));
                let partition_error_code = fencing_code(exists.and(outcome), call.version >= 2);
                AddPartitionsToTxnPartitionResult {
                    partition_index,
                    partition_error_code,
                }
            }),
        });
        AddPartitionsToTxnResponse {
            results_by_topic_v3_and_below: results,
            ..Default::default()
        }
    }

    pub fn add_offsets_to_txn(
        &mut self,
        call: &RequestContext,
        request: AddOffsetsToTxnRequest,
    ) -> AddOffsetsToTxnResponse {
        let producer = TxnProducer {
            id: request.producer_id,
            epoch: request.producer_epoch,
        };
        let outcome = self
            .check_coordinator(call, &request.transactional_id)
            .and_then(|()| {
                self.enlist(
                    call,
                    &request.transactional_id,
                    producer,
                    [Participant::Group(request.group_id)],
                )
            });
        AddOffsetsToTxnResponse {
            error_code: fencing_code(outcome, call.version >= 2),
            ..Default::default()
        }
    }

    /// Checks a transactional write to a partition or a group. `relative_version` is the request's
    /// version, counted from the last one of protocol 1: a later one adds its target to the
    /// transaction, and an earlier one knows fewer codes.
    pub(super) fn check_write(
        &mut self,
        call: &RequestContext,
        name: &str,
        producer: TxnProducer,
        to: Participant,
        relative_version: i16,
    ) -> Checked {
        let outcome = if relative_version > 0 {
            self.enlist(call, name, producer, [to])
        } else {
            self.open_to(name, producer).and_then(|transaction| {
                require!(
                    transaction.participants.contains(&to),
                    TRANSACTION_ABORTABLE
                );
                Ok(())
            })
        };
        outcome.map_err(|code| match code {
            ErrorCode::PRODUCER_FENCED => ErrorCode::INVALID_PRODUCER_EPOCH,
            ErrorCode::TRANSACTION_ABORTABLE if relative_version < 0 => {
                ErrorCode::INVALID_TXN_STATE
            }
            code => code,
        })
    }

    fn enlist(
        &mut self,
        call: &RequestContext,
        name: &str,
        producer: TxnProducer,
        participants: impl IntoIterator<Item = Participant>,
    ) -> Checked {
        let now_ms = self.runtime.wall_clock_ms();
        let transaction = self.open_to(name, producer)?;
        if !matches!(transaction.phase, TxnPhase::Ongoing { .. }) {
            transaction.phase = TxnPhase::Ongoing {
                expires: call.now + millis(transaction.timeout_ms),
            };
            transaction.started_ms = now_ms;
        }
        transaction.participants.extend(participants);
        Ok(())
    }

    fn open_to(&mut self, name: &str, producer: TxnProducer) -> Checked<&mut TransactionMetadata> {
        let transaction = self
            .transactions
            .get_mut(name)
            .ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)?;
        require!(!transaction.is_ending(), CONCURRENT_TRANSACTIONS);
        require!(
            transaction.producer.id == producer.id,
            INVALID_PRODUCER_ID_MAPPING
        );
        require!(transaction.producer == producer, PRODUCER_FENCED);
        Ok(transaction)
    }

    pub fn end_txn(&mut self, call: &RequestContext, request: EndTxnRequest) -> EndTxnResponse {
        let outcome = self.end(call, &request);
        let TxnProducer { id, epoch } = outcome.unwrap_or(TxnProducer::NONE);
        let error_code = fencing_code(outcome, call.version >= 2);
        EndTxnResponse {
            error_code,
            producer_id: id,
            producer_epoch: epoch,
            ..Default::default()
        }
    }

    fn end(&mut self, call: &RequestContext, request: &EndTxnRequest) -> Checked<TxnProducer> {
        let (name, bumps) = (&request.transactional_id, call.version >= 5);
        self.check_coordinator(call, name)?;
        let producer = TxnProducer {
            id: request.producer_id,
            epoch: request.producer_epoch,
        };
        let known = self
            .transactions
            .get(name)
            .ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)?;
        require!(!(bumps && known.is_ending()), CONCURRENT_TRANSACTIONS);
        let rotated = bumps && known.previous == Some(producer) && producer.id != known.producer.id;
        require!(
            rotated || producer.id == known.producer.id,
            INVALID_PRODUCER_ID_MAPPING
        );
        // Under protocol 2 a repeat comes with the epoch before the current one; under protocol 1
        // with the same.
        let is_current = producer == known.producer;
        let may_repeat = if bumps {
            rotated || producer.bumped() == known.producer
        } else {
            is_current
        };
        match known.phase {
            TxnPhase::Ended { commit } if may_repeat => {
                require!(commit == request.committed, INVALID_TXN_STATE);
                return Ok(known.producer);
            }
            _ if !is_current => return Err(ErrorCode::PRODUCER_FENCED),
            TxnPhase::Ending { .. } => return Err(ErrorCode::CONCURRENT_TRANSACTIONS),
            TxnPhase::Ongoing { .. } => {}
            // Protocol 2 cannot tell the client whether a transaction began, so it may always
            // abort.
            TxnPhase::Empty | TxnPhase::Ended { .. } => {
                require!(bumps && !request.committed, INVALID_TXN_STATE)
            }
        }
        let writer = if bumps { producer.bumped() } else { producer };
        let next = if writer.epoch > LAST_USABLE_EPOCH {
            TxnProducer {
                id: self.next_id(),
                epoch: 0,
            }
        } else {
            writer
        };
        let due = call.now + self.settings.marker_delay;
        if let Some(transaction) = self.transactions.get_mut(name) {
            transaction.phase = TxnPhase::Ending {
                commit: request.committed,
                writer,
                due,
            };
            if bumps {
                transaction.previous = Some(producer);
                transaction.producer = next;
            }
        }
        Ok(next)
    }

    /// Aborts an open transaction without its producer's consent.
    fn fence(&mut self, name: &str, now: Instant) {
        let Some(transaction) = self.transactions.get_mut(name) else {
            return;
        };
        transaction.previous =
            (self.settings.transaction_version >= 2).then_some(transaction.producer);
        transaction.producer = transaction.producer.bumped();
        let due = now + self.settings.marker_delay;
        transaction.phase = TxnPhase::Ending {
            commit: false,
            writer: transaction.producer,
            due,
        };
    }

    /// Aborts the transactions that have timed out, and writes the markers that are due.
    pub(super) fn advance_transactions(&mut self, now: Instant) {
        let is_due = |transaction: &TransactionMetadata| {
            transaction
                .deadline()
                .is_some_and(|deadline| deadline <= now)
        };
        while let Some((name, transaction)) = self
            .transactions
            .iter_mut()
            .find(|(_, transaction)| is_due(transaction))
        {
            let TxnPhase::Ending { commit, writer, .. } = transaction.phase else {
                let name = name.clone();
                self.fence(&name, now);
                continue;
            };
            transaction.phase = TxnPhase::Ended { commit };
            for participant in std::mem::take(&mut transaction.participants) {
                match participant {
                    Participant::Partition(partition) => {
                        if let Ok(partition) = self.topics.get_mut(&partition) {
                            partition.log.append_marker(
                                writer,
                                commit,
                                self.runtime.wall_clock_ms(),
                            );
                        }
                    }
                    Participant::Group(id) => {
                        if let Some(group) = self.groups.get_mut(&id) {
                            group.end_transaction(writer.id, commit);
                        }
                    }
                }
            }
        }
    }

    pub fn describe_transactions(
        &mut self,
        call: &RequestContext,
        request: DescribeTransactionsRequest,
    ) -> DescribeTransactionsResponse {
        let describe = |name: &str| {
            self.check_coordinator(call, name)?;
            let transaction = self
                .transactions
                .get(name)
                .ok_or(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND)?;
            let partitions =
                transaction
                    .participants
                    .iter()
                    .filter_map(|participant| match participant {
                        Participant::Partition(partition) => Some((partition, partition.partition)),
                        Participant::Group(_) => None,
                    });
            Ok(TransactionState {
                transaction_state: transaction.phase.name().to_owned(),
                transaction_timeout_ms: transaction.timeout_ms,
                transaction_start_time_ms: transaction.started_ms,
                producer_id: transaction.producer.id,
                producer_epoch: transaction.producer.epoch,
                topics: each(by_topic(partitions), |(topic, partitions)| TopicData {
                    topic: topic.to_owned(),
                    partitions,
                }),
                ..Default::default()
            })
        };
        let transaction_states = each(request.transactional_ids, |transactional_id| {
            let state = describe(&transactional_id);
            let state = state.unwrap_or_else(|error_code| TransactionState {
                error_code,
                ..Default::default()
            });
            TransactionState {
                transactional_id,
                ..state
            }
        });
        DescribeTransactionsResponse {
            transaction_states,
            ..Default::default()
        }
    }
}

impl TransactionMetadata {
    fn is_ending(&self) -> bool {
        matches!(self.phase, TxnPhase::Ending { .. })
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            TxnPhase::Ongoing { expires: deadline } | TxnPhase::Ending { due: deadline, .. } => {
                Some(deadline)
            }
            TxnPhase::Empty | TxnPhase::Ended { .. } => None,
        }
    }
}

impl TxnPhase {
    fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Ongoing { .. } => "Ongoing",
            Self::Ending { commit: true, .. } => "PrepareCommit",
            Self::Ending { commit: false, .. } => "PrepareAbort",
            Self::Ended { commit: true } => "CompleteCommit",
            Self::Ended { commit: false } => "CompleteAbort",
        }
    }
}

impl TxnProducer {
    const NONE: Self = Self { id: -1, epoch: -1 };

    fn bumped(self) -> Self {
        Self {
            epoch: self.epoch.saturating_add(1),
            ..self
        }
    }
}

/// Versions from before PRODUCER_FENCED existed get the code that it replaced.
fn fencing_code<T>(outcome: Checked<T>, knows_fenced: bool) -> ErrorCode {
    match code_of(outcome) {
        ErrorCode::PRODUCER_FENCED if !knows_fenced => ErrorCode::INVALID_PRODUCER_EPOCH,
        code => code,
    }
}
