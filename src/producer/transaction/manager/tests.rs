//! The [`TransactionManager`], stepped by hand: no runtime, no broker, and a clock that only the
//! test moves.

use super::{
    TransactionGoal::{Abort, Commit, Prepare},
    *,
};
use crate::{
    metrics::MetricsDetail,
    producer::transaction::request::{
        TransactionVersion::{V1, V2},
        TxnOperation, TxnRequest, TxnResponse,
    },
    runtime,
    types::{GroupMetadata, Role},
};

const SECOND: Duration = Duration::from_secs(1);
const NO_JITTER: u64 = 200;

/// A request, by the name of its operation.
#[derive(Debug, PartialEq)]
enum Asked {
    InitProducerId,
    CheckOwnership,
    AddPartitions(Vec<PartitionSlot>),
    CommitOffsets,
    EndTxnCommit,
    EndTxnAbort,
    Nothing,
}
use Asked::*;

struct SteppedManager {
    manager: TransactionManager,
    /// The session as the coordinator has it.
    session: TransactionSession,
    now: Instant,
    /// Every batch has its result.
    flushed: bool,
    in_flight: Option<TxnRequest>,
    /// The latest transaction.
    serial: TransactionSerial,
    end: Arc<OnceLock<TransactionEnd>>,
}

impl SteppedManager {
    fn new(protocol: TransactionVersion) -> Self {
        let backoff = Backoff {
            first: SECOND / 10,
            ceiling: SECOND,
        };
        let meter = Meter::new(Role::Producer, "stepped", MetricsDetail::Partition);
        Self {
            manager: TransactionManager::new("ledger", 60 * SECOND, backoff, meter),
            session: TransactionSession {
                producer: ProducerIdAndEpoch { id: 7, epoch: 0 },
                protocol,
                can_bump: true,
                can_describe: true,
            },
            now: runtime::now(),
            flushed: true,
            in_flight: None,
            serial: TransactionSerial(0),
            end: Arc::default(),
        }
    }

    fn initialized(protocol: TransactionVersion) -> Self {
        let mut stepped = Self::new(protocol);
        stepped.manager.want_session();
        while stepped.next() == InitProducerId {
            stepped.succeed();
        }
        stepped
    }

    /// With an open transaction that has written to partition 0.
    fn with_written_batch(protocol: TransactionVersion) -> Self {
        let mut stepped = Self::initialized(protocol);
        assert!(stepped.begin());
        stepped.open_batch(0);
        if protocol == V1 {
            assert_eq!(stepped.next(), AddPartitions(vec![0]));
            stepped.succeed();
        }
        stepped.flushed = true;
        stepped
    }

    /// Whether a transaction could begin at once.
    fn begin(&mut self) -> bool {
        self.manager.want_session();
        let Some((serial, end)) = self.manager.begin().unwrap() else {
            return false;
        };
        self.serial = serial;
        self.end = end;
        true
    }

    fn open_batch(&mut self, slot: PartitionSlot) {
        let partition = TopicPartition::new("orders", slot as i32);
        self.manager.add_partition(slot, &partition, self.now);
        self.flushed = false;
    }

    fn send_offsets(&mut self) -> Arc<PendingTxnOffsets> {
        let pending = Arc::new(PendingTxnOffsets {
            group: GroupMetadata::new("billing"),
            offsets: [(TopicPartition::new("input", 0), 5.into())].into(),
            outcome: OnceLock::new(),
        });
        self.manager
            .add_offsets(self.serial, pending.clone(), self.now)
            .unwrap();
        pending
    }

    /// Returns whether the transaction is bound to commit.
    fn set_goal(&mut self, goal: TransactionGoal) -> bool {
        self.manager.set_goal(self.serial, goal)
    }

    fn may_send(&self, slot: PartitionSlot) -> bool {
        let permit = self.manager.permit();
        permit.refusal.is_none() && permit.covers(slot)
    }

    fn epoch(&self) -> i16 {
        self.manager.permit().producer.unwrap().epoch
    }

    fn next(&mut self) -> Asked {
        let Some(request) = self.manager.next_request(self.now, self.flushed) else {
            return Nothing;
        };
        match &self.in_flight.insert(request).operation {
            TxnOperation::InitProducerId => InitProducerId,
            TxnOperation::CheckOwnership => CheckOwnership,
            TxnOperation::AddPartitions(added) => AddPartitions(added.keys().copied().collect()),
            TxnOperation::CommitOffsets(_) => CommitOffsets,
            TxnOperation::EndTxn { commit: true } => EndTxnCommit,
            TxnOperation::EndTxn { commit: false } => EndTxnAbort,
        }
    }

    // These end the request in flight.

    fn succeed(&mut self) {
        let request = self.in_flight.as_ref().unwrap();
        let bumps_epoch = match request.operation {
            TxnOperation::InitProducerId => request.session.is_some(),
            TxnOperation::EndTxn { .. } => self.session.protocol == V2,
            _ => false,
        };
        if bumps_epoch {
            self.session.producer.epoch += 1;
        }
        self.respond(Ok(self.session));
    }

    fn refuse(&mut self, code: ErrorCode) {
        self.respond(Err(refusal(code)));
    }

    fn lose_response(&mut self) {
        let reset = Error::new(ErrorKind::Network, "connection reset");
        self.respond(Err(reset.maybe_written(true)));
    }

    fn respond(&mut self, outcome: Result<TransactionSession>) {
        let operation = self.in_flight.take().unwrap().operation;
        self.manager
            .handle_response(TxnResponse { operation, outcome }, self.now, NO_JITTER);
    }

    fn is_committed(&self) -> bool {
        matches!(self.end.get(), Some(TransactionEnd::Committed))
    }

    /// The code of the failure for which the transaction was aborted.
    fn aborted_for(&self) -> Option<ErrorCode> {
        match self.end.get() {
            Some(TransactionEnd::Aborted(failure)) => failure.as_ref()?.code(),
            other => panic!("not aborted: {other:?}"),
        }
    }

    fn fatal_end(&self) -> &Error {
        match self.end.get() {
            Some(TransactionEnd::Failed(error)) => error,
            other => panic!("not failed: {other:?}"),
        }
    }
}

fn refusal(code: ErrorCode) -> Error {
    Error::from_code(code, "refused")
}

#[test]
fn the_id_is_not_taken_over_until_a_call_wants_it() {
    let mut txn = SteppedManager::new(V2);
    assert_eq!(txn.next(), Nothing);
    assert!(!txn.begin());
    assert_eq!(txn.next(), InitProducerId);
    assert_eq!(txn.next(), Nothing, "one request is in flight at a time");
    txn.succeed();
    assert!(txn.begin());
}

#[test]
fn version_1_leaves_the_epoch_after_a_predecessor_unused() {
    assert_eq!(SteppedManager::initialized(V1).epoch(), 1);
    assert_eq!(SteppedManager::initialized(V2).epoch(), 0);
}

#[test]
fn version_1_adds_each_partition_once_and_before_its_batches_go() {
    let mut txn = SteppedManager::initialized(V1);
    txn.begin();
    txn.open_batch(0);
    assert_eq!(txn.next(), AddPartitions(vec![0]));
    txn.open_batch(1);
    assert!(!txn.may_send(0));
    txn.succeed();
    assert!(txn.may_send(0) && !txn.may_send(1));

    txn.open_batch(0);
    assert_eq!(txn.next(), AddPartitions(vec![1]));
}

#[test]
fn version_2_adds_no_partitions_and_has_an_epoch_for_each_transaction() {
    let mut txn = SteppedManager::with_written_batch(V2);
    assert!(txn.may_send(0));
    assert_eq!(txn.next(), Nothing);
    txn.set_goal(Commit);
    assert_eq!(txn.next(), EndTxnCommit);
    txn.succeed();
    assert_eq!(txn.epoch(), 1);
    assert!(txn.begin());
}

#[test]
fn a_commit_takes_no_more_work_and_waits_for_offsets_and_batches() {
    let mut txn = SteppedManager::with_written_batch(V2);
    txn.open_batch(0);
    let offsets = txn.send_offsets();
    txn.set_goal(Commit);
    assert!(!txn.manager.accepts_work(Some(txn.serial)));

    assert_eq!(txn.next(), CommitOffsets);
    txn.succeed();
    assert!(matches!(offsets.outcome.get(), Some(Ok(()))));
    assert_eq!(txn.next(), Nothing);

    txn.flushed = true;
    assert_eq!(txn.next(), EndTxnCommit);
    assert!(!txn.is_committed() && !txn.begin());
    txn.succeed();
    assert!(txn.is_committed());
}

#[test]
fn an_empty_transaction_ends_without_a_request() {
    let mut txn = SteppedManager::initialized(V1);
    txn.begin();
    txn.set_goal(Commit);
    assert_eq!(txn.next(), Nothing);
    assert!(txn.is_committed());
}

#[test]
fn a_commit_cannot_be_turned_into_an_abort() {
    let mut txn = SteppedManager::with_written_batch(V2);
    txn.set_goal(Commit);
    assert!(txn.set_goal(Abort));
    txn.manager.close();
    assert_eq!(txn.next(), EndTxnCommit);
}

#[test]
fn a_busy_coordinator_is_asked_again_soon_and_then_ever_later() {
    let mut txn = SteppedManager::initialized(V1);
    txn.begin();
    txn.open_batch(0);
    assert_eq!(txn.next(), AddPartitions(vec![0]));
    for millis in [5, 10, 20, 40, 80, 160, 320, 640, 1000, 1000] {
        txn.refuse(ErrorCode::CONCURRENT_TRANSACTIONS);
        assert_eq!(txn.next(), AddPartitions(vec![0]));
        let not_before = txn.in_flight.as_ref().unwrap().not_before;
        assert_eq!(not_before, Some(txn.now + Duration::from_millis(millis)));
    }
    txn.succeed();
    txn.open_batch(1);
    txn.next();
    assert_eq!(txn.in_flight.unwrap().not_before, None);
}

#[test]
fn a_failed_batch_aborts_even_a_commit_and_under_version_1_takes_a_new_epoch() {
    for (protocol, afterwards) in [(V1, InitProducerId), (V2, Nothing)] {
        let mut txn = SteppedManager::with_written_batch(protocol);
        txn.open_batch(0);
        txn.set_goal(Commit);
        let error = txn
            .manager
            .handle_failed_batch(refusal(ErrorCode::INVALID_RECORD), true);
        assert_eq!(error.recovery(), Recovery::AbortTransaction);
        assert!(!txn.may_send(0));
        assert_eq!(txn.next(), Nothing, "other batches are still in flight");

        txn.flushed = true;
        assert_eq!(txn.next(), EndTxnAbort);
        txn.succeed();
        assert_eq!(txn.aborted_for(), Some(ErrorCode::INVALID_RECORD));
        assert_eq!(txn.next(), afterwards);
    }
}

#[test]
fn refused_offsets_abort_the_transaction_at_the_coordinator() {
    let mut txn = SteppedManager::initialized(V1);
    txn.begin();
    let offsets = txn.send_offsets();
    assert_eq!(txn.next(), CommitOffsets);
    txn.refuse(ErrorCode::ILLEGAL_GENERATION);
    assert!(matches!(offsets.outcome.get(), Some(Err(_))));
    assert_eq!(txn.next(), EndTxnAbort);
}

#[test]
fn under_version_1_a_new_epoch_fences_an_end_txn_that_got_no_response() {
    let mut txn = SteppedManager::with_written_batch(V1);
    txn.set_goal(Commit);
    assert_eq!(txn.next(), EndTxnCommit);
    txn.lose_response();
    assert_eq!(txn.next(), EndTxnCommit);
    txn.succeed();
    assert!(txn.is_committed());

    assert!(!txn.begin());
    assert_eq!(txn.next(), InitProducerId);
    txn.succeed();
    assert!(txn.begin());
}

#[test]
fn invalid_txn_state_proves_an_abort_only_if_no_earlier_commit_is_in_doubt() {
    let mut sure = SteppedManager::with_written_batch(V1);
    sure.set_goal(Commit);
    sure.next();
    sure.refuse(ErrorCode::INVALID_TXN_STATE);
    assert_eq!(sure.next(), EndTxnAbort);
    sure.succeed();
    assert_eq!(sure.aborted_for(), Some(ErrorCode::INVALID_TXN_STATE));

    let mut in_doubt = SteppedManager::with_written_batch(V1);
    in_doubt.set_goal(Commit);
    in_doubt.next();
    in_doubt.lose_response();
    in_doubt.next();
    in_doubt.refuse(ErrorCode::INVALID_TXN_STATE);
    assert!(in_doubt.fatal_end().may_have_been_written());
}

#[test]
fn a_fenced_producer_never_takes_its_id_back() {
    let mut txn = SteppedManager::with_written_batch(V2);
    txn.set_goal(Commit);
    txn.next();
    txn.refuse(ErrorCode::PRODUCER_FENCED);
    assert_eq!(txn.fatal_end().kind(), ErrorKind::Fenced);
    assert!(!txn.fatal_end().may_have_been_written());

    txn.manager.want_session();
    txn.now += 3600 * SECOND;
    assert_eq!(txn.next(), Nothing);
    assert_eq!(txn.manager.begin().unwrap_err().kind(), ErrorKind::Fenced);
}

#[test]
fn after_an_idle_spell_nothing_is_sent_until_the_id_is_checked_and_if_expired_renewed() {
    let mut txn = SteppedManager::initialized(V2);
    txn.now += 2 * SECOND;
    txn.begin();
    txn.open_batch(0);
    assert_eq!(txn.next(), CheckOwnership);
    assert!(!txn.may_send(0));
    txn.refuse(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND);
    assert_eq!(txn.next(), InitProducerId);
    assert!(!txn.may_send(0));
    txn.succeed();
    assert!(txn.may_send(0));
}

#[test]
fn an_idle_producer_that_was_replaced_fails_only_at_its_next_use() {
    let mut txn = SteppedManager::initialized(V2);
    txn.now = txn.manager.deadline().unwrap();
    assert_eq!(txn.next(), CheckOwnership);
    txn.refuse(ErrorCode::PRODUCER_FENCED);
    assert!(txn.manager.take_failure().is_ok());

    txn.manager.want_session();
    assert_eq!(txn.manager.begin().unwrap_err().kind(), ErrorKind::Fenced);
}

#[test]
fn a_close_aborts_an_open_transaction_and_leaves_a_prepared_one() {
    let mut open = SteppedManager::with_written_batch(V2);
    open.manager.close();
    assert!(!open.manager.is_at_rest());
    assert_eq!(open.next(), EndTxnAbort);

    let mut prepared = SteppedManager::with_written_batch(V2);
    prepared.set_goal(Prepare);
    assert!(
        prepared
            .manager
            .token_if_prepared(prepared.serial, false)
            .is_none()
    );
    assert!(
        prepared
            .manager
            .token_if_prepared(prepared.serial, true)
            .is_some()
    );
    prepared.manager.close();
    assert!(prepared.manager.is_at_rest());
    assert_eq!(prepared.next(), Nothing);
}
