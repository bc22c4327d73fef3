//! The life of a transactional id: its session, its one open transaction, and the next request. No I/O and no clock.
//!
//! A failure aborts the transaction at once, so that readers are not held up until the application notices.

mod session;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeInclusive,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use super::{
    PreparedTransaction,
    coordinator::{
        PendingTxnOffsets, TransactionSession, TransactionVersion, TxnOperation, TxnRequest,
        TxnResponse,
    },
    ownership::IdOwnership,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    metrics::{Meter, Metric},
    producer::{
        batch::PartitionSlot,
        identity::ProducerIdAndEpoch,
        shared::closed,
        stalls::{REPEAT_WARNING_AFTER, WARN_AFTER},
    },
    types::TopicPartition,
};

/// Tells one transaction of a producer from the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::producer) struct TransactionSerial(u64);

/// How a transaction ended. Its handle keeps this, whatever the producer does next.
#[derive(Clone, Debug)]
pub(super) enum TransactionEnd {
    Committed,
    /// With the failure that brought it about, unless the application did.
    Aborted(Option<Error>),
    /// The producer is of no more use. The error says whether the transaction may have committed.
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TransactionGoal {
    Commit,
    Abort,
    Prepare,
}

pub(in crate::producer) struct TransactionManager {
    id: Arc<str>,
    timeout: Duration,
    meter: Meter,
    session: Option<TransactionSession>,
    /// How many epoch bumps must come before the next transaction.
    bumps_due: u8,
    /// InitProducerId would abort a prepared transaction of an earlier process, so it waits until it is asked for.
    session_wanted: bool,
    ownership: IdOwnership,
    open: Option<OpenTransaction>,
    next_serial: u64,
    /// The start of the one request that is under way.
    busy_since: Option<Instant>,
    /// That request only looks at an idle id, so nobody waits for it.
    is_idle_check: bool,
    /// When to warn that the coordinator has not done what is waited for.
    stall_warning_at: Option<Instant>,
    /// How often that request has failed in a row, and why.
    retrying: Option<(u32, Error)>,
    /// A failure that no call has reported yet.
    unreported: Option<Error>,
    fatal: Option<Error>,
}

struct OpenTransaction {
    serial: TransactionSerial,
    end: Arc<OnceLock<TransactionEnd>>,
    /// Once there is one, no more work is admitted.
    goal: Option<TransactionGoal>,
    failure: Option<Error>,
    /// It has been given records or offsets.
    has_work: bool,
    /// The coordinator may know of it, so it must be ended there.
    started: bool,
    warn_at: Option<Instant>,
    /// Under protocol 1: the partitions that the coordinator has added, and those that it has yet to.
    added: Arc<BTreeSet<PartitionSlot>>,
    to_add: BTreeMap<PartitionSlot, TopicPartition>,
    offsets: VecDeque<Arc<PendingTxnOffsets>>,
    /// An EndTxn that commits may have taken effect.
    commit_in_doubt: bool,
}

/// What the sender may do with the batches that it has.
#[derive(Default)]
pub(in crate::producer) struct ProducePermit {
    pub(in crate::producer) producer: Option<ProducerIdAndEpoch>,
    protocol: Option<TransactionVersion>,
    added: Arc<BTreeSet<PartitionSlot>>,
    /// The id must be checked or renewed first.
    is_withheld: bool,
    /// With this, they are to be failed.
    pub(in crate::producer) refusal: Option<Error>,
    pub(in crate::producer) last_failure: Option<Error>,
}

impl ProducePermit {
    pub(in crate::producer) fn covers(&self, slot: PartitionSlot) -> bool {
        !self.is_withheld
            && (self.protocol != Some(TransactionVersion::V1) || self.added.contains(&slot))
    }

    /// The version tells the broker which protocol is meant.
    pub(in crate::producer) fn produce_versions(&self) -> RangeInclusive<i16> {
        self.protocol
            .map_or(0..=i16::MAX, TransactionVersion::produce_versions)
    }
}

/// The application's side.
impl TransactionManager {
    pub(in crate::producer) fn new(id: String, timeout: Duration, meter: Meter) -> Self {
        Self {
            id: id.into(),
            timeout,
            meter,
            session: None,
            bumps_due: 0,
            session_wanted: false,
            ownership: IdOwnership::default(),
            open: None,
            next_serial: 0,
            busy_since: None,
            is_idle_check: false,
            stall_warning_at: None,
            retrying: None,
            unreported: None,
            fatal: None,
        }
    }

    pub(super) fn want_session(&mut self) {
        self.session_wanted = true;
        if let Some(lost) = self.ownership.lost.take() {
            self.fail_fatally(lost);
        }
    }

    /// Whether the id has its session, whatever its transactions are doing.
    pub(super) fn is_initialized(&self) -> Result<bool> {
        self.check_alive()?;
        Ok(self.session.is_some() && (self.open.is_some() || self.bumps_due == 0))
    }

    /// `None` while the session or the end of the last transaction is awaited.
    pub(super) fn begin(
        &mut self,
    ) -> Result<Option<(TransactionSerial, Arc<OnceLock<TransactionEnd>>)>> {
        match self.open.as_ref().map(|open| open.goal) {
            _ if !self.is_initialized()? => return Ok(None),
            Some(None) => {
                return Err(self.misuse("already has an open transaction, and can have only one"));
            }
            Some(Some(TransactionGoal::Prepare)) => {
                return Err(self.misuse(
                    "has a prepared transaction; commit or abort it, or use another id meanwhile",
                ));
            }
            Some(Some(_)) => return Ok(None),
            None => {}
        }
        let (serial, end) = (
            TransactionSerial(self.next_serial),
            Arc::<OnceLock<TransactionEnd>>::default(),
        );
        self.next_serial += 1;
        self.open = Some(OpenTransaction {
            serial,
            end: end.clone(),
            goal: None,
            failure: None,
            has_work: false,
            started: false,
            warn_at: None,
            added: Arc::default(),
            to_add: BTreeMap::new(),
            offsets: VecDeque::new(),
            commit_in_doubt: false,
        });
        self.unreported = None;
        Ok(Some((serial, end)))
    }

    #[inline]
    pub(in crate::producer) fn accepts_work(&self, serial: Option<TransactionSerial>) -> bool {
        self.open
            .as_ref()
            .is_some_and(|open| Some(open.serial) == serial && open.goal.is_none())
    }

    pub(in crate::producer) fn check_accepts_work(
        &self,
        serial: Option<TransactionSerial>,
    ) -> Result<()> {
        self.check_alive()?;
        match serial {
            _ if self.accepts_work(serial) => Ok(()),
            None => Err(self.misuse("sends only within transactions; call begin_transaction")),
            Some(_) => Err(Error::new(
                ErrorKind::InvalidUse,
                "the transaction is ending or over, and takes no more work",
            )),
        }
    }

    pub(super) fn add_offsets(
        &mut self,
        serial: TransactionSerial,
        offsets: Arc<PendingTxnOffsets>,
        now: Instant,
    ) -> Result<()> {
        self.check_accepts_work(Some(serial))?;
        // A broker would answer an empty request without starting the transaction, and then refuse its commit.
        if offsets.offsets.is_empty() {
            _ = offsets.outcome.set(Ok(()));
        } else {
            self.start_clock(now);
            self.open
                .iter_mut()
                .for_each(|open| open.offsets.push_back(offsets.clone()));
        }
        Ok(())
    }

    /// Sets the goal, unless the transaction is over or has one that binds it. Returns whether it is to commit.
    pub(super) fn set_goal(&mut self, serial: TransactionSerial, goal: TransactionGoal) -> bool {
        self.unreported
            .take_if(|_| serial.0 + 1 == self.next_serial);
        let Some(open) = self.open.as_mut().filter(|open| open.serial == serial) else {
            return false;
        };
        if open.goal.is_none()
            || (open.goal, goal) == (Some(TransactionGoal::Prepare), TransactionGoal::Abort)
        {
            open.goal = Some(goal);
        }
        open.goal == Some(TransactionGoal::Commit)
    }

    /// Why the transaction is being aborted, if it is for a failure.
    pub(super) fn failure(&self, serial: TransactionSerial) -> Option<Error> {
        self.open
            .as_ref()
            .filter(|open| open.serial == serial)?
            .failure
            .clone()
    }

    pub(super) fn last_failure(&self) -> Option<Error> {
        self.retrying.as_ref().map(|(_, error)| error.clone())
    }

    /// The token, once all the transaction's work is with the brokers.
    pub(super) fn prepared(
        &mut self,
        serial: TransactionSerial,
        flushed: bool,
    ) -> Option<PreparedTransaction> {
        let open = self
            .open
            .as_ref()
            .filter(|open| open.serial == serial && open.goal == Some(TransactionGoal::Prepare))?;
        if !flushed || !open.offsets.is_empty() || (open.has_work && self.busy_since.is_some()) {
            return None;
        }
        let session = self.session?;
        let token = PreparedTransaction::new(self.id.clone(), session, !open.started);
        if token.is_empty() {
            self.open = None;
        }
        Some(token)
    }

    /// Takes note that a token was used. `next` is the identity that EndTxn handed out, or why this producer is out.
    pub(super) fn resolved(
        &mut self,
        token: &PreparedTransaction,
        committed: bool,
        next: Result<Option<ProducerIdAndEpoch>>,
        asked_at: Instant,
    ) {
        let Some(session) = self
            .session
            .filter(|session| token.belongs_to(&self.id, session.producer))
        else {
            return;
        };
        if self
            .open
            .as_ref()
            .is_none_or(|open| open.goal != Some(TransactionGoal::Prepare))
        {
            return;
        }
        match next {
            Ok(Some(producer)) => {
                self.session = Some(TransactionSession {
                    producer,
                    ..session
                })
            }
            // Left until the next transaction, so that the token can be used again till then.
            Ok(None) => {
                (self.bumps_due, self.session_wanted) = (1 + session.spare_epochs(), false);
                // Protocol 2 ended the transaction in the next epoch.
                self.ownership.epoch_in_doubt = session.protocol == TransactionVersion::V2;
            }
            Err(error) => return self.fail_fatally(error),
        }
        self.ownership.note_use(asked_at);
        self.finish(if committed {
            TransactionEnd::Committed
        } else {
            TransactionEnd::Aborted(None)
        });
    }

    /// Aborts the open transaction for `error`, and returns the error as the application should see it.
    pub(in crate::producer) fn fail(&mut self, error: Error) -> Error {
        let fatal = [
            ErrorCode::PRODUCER_FENCED,
            ErrorCode::INVALID_PRODUCER_ID_MAPPING,
            ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
        ];
        if error.code().is_some_and(|code| fatal.contains(&code))
            || error.kind() == ErrorKind::Closed
        {
            self.fail_fatally(error.clone());
            return self.explain_fatal(error);
        }
        let error = match error.code() {
            Some(ErrorCode::INVALID_PRODUCER_EPOCH) => error.advice(
                "The transaction outlived transaction.timeout.ms, or another producer has its id.",
            ),
            _ => error,
        };
        let error = error.with_recovery(Recovery::AbortTransaction);
        if let Some(open) = self
            .open
            .as_mut()
            .filter(|open| open.goal != Some(TransactionGoal::Abort))
        {
            self.unreported = open.goal.is_none().then(|| error.clone());
            (open.goal, open.failure) = (Some(TransactionGoal::Abort), Some(error.clone()));
        }
        error
    }

    pub(in crate::producer) fn take_failure(&mut self) -> Result<()> {
        self.fatal
            .clone()
            .filter(|fatal| fatal.kind() != ErrorKind::Closed)
            .or(self.unreported.take())
            .map_or(Ok(()), Err)
    }

    pub(in crate::producer) fn close(&mut self) {
        self.session_wanted = false;
        if let Some(open) = self.open.as_mut().filter(|open| open.goal.is_none()) {
            (open.goal, open.failure) = (Some(TransactionGoal::Abort), Some(closed()));
        }
    }

    fn check_alive(&self) -> Result<()> {
        self.fatal.clone().map_or(Ok(()), Err)
    }

    fn misuse(&self, what: &str) -> Error {
        Error::new(
            ErrorKind::InvalidUse,
            format_args!("the producer with transactional.id {:?} {what}", self.id),
        )
    }
}

/// The sender's side.
impl TransactionManager {
    /// Notes that the transaction has a batch for this partition.
    pub(in crate::producer) fn include(
        &mut self,
        slot: PartitionSlot,
        partition: &TopicPartition,
        now: Instant,
    ) {
        self.start_clock(now);
        let Some((open, session)) = self.open.as_mut().zip(self.session) else {
            return;
        };
        match session.protocol {
            TransactionVersion::V2 => open.started = true,
            TransactionVersion::V1 if open.added.contains(&slot) => {}
            TransactionVersion::V1 => _ = open.to_add.insert(slot, partition.clone()),
        }
    }

    fn start_clock(&mut self, now: Instant) {
        let Some(open) = self.open.as_mut().filter(|open| !open.has_work) else {
            return;
        };
        open.has_work = true;
        open.warn_at = Some(now + self.timeout.mul_f64(0.8));
        if self.session.is_some_and(|session| session.can_bump) {
            self.ownership.note_first_work(now);
        }
    }

    /// Whether a partition's sequences can be forgotten now. If so, the next transaction is in a new epoch.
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

    pub(in crate::producer) fn batch_failed(&mut self, error: Error, had_sequence: bool) -> Error {
        // Protocol 2 starts every transaction in a new epoch anyway.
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

    pub(in crate::producer) fn permit(&self) -> ProducePermit {
        let aborting = self
            .open
            .as_ref()
            .filter(|open| open.goal == Some(TransactionGoal::Abort));
        ProducePermit {
            producer: self.session.map(|session| session.producer),
            protocol: self.session.map(|session| session.protocol),
            added: self
                .open
                .as_ref()
                .map(|open| open.added.clone())
                .unwrap_or_default(),
            is_withheld: self.ownership.due.is_some(),
            refusal: self
                .fatal
                .clone()
                .or_else(|| aborting.map(|open| aborted(open.failure.as_ref()))),
            last_failure: self.last_failure(),
        }
    }

    pub(in crate::producer) fn deadline(&self) -> Option<Instant> {
        let timeout_warning_at = self.open.as_ref().and_then(|open| open.warn_at);
        [
            timeout_warning_at,
            self.stall_warning_at,
            self.next_idle_check(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn has_work(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.has_work)
    }

    /// Whether closing now would cut nothing short.
    pub(in crate::producer) fn is_at_rest(&self) -> bool {
        self.open
            .as_ref()
            .is_none_or(|open| open.goal == Some(TransactionGoal::Prepare))
    }

    /// `flushed` says that every batch has its outcome.
    pub(in crate::producer) fn next_request(
        &mut self,
        now: Instant,
        flushed: bool,
    ) -> Option<TxnRequest> {
        if self
            .open
            .as_mut()
            .and_then(|open| open.warn_at.take_if(|at| *at <= now))
            .is_some()
        {
            let (id, timeout_ms) = (&*self.id, self.timeout.as_millis());
            tracing::warn!(
                id,
                timeout_ms,
                "a transaction has used 80% of transaction.timeout.ms, when it is aborted"
            );
        }
        let request = self.start_request(now, flushed);
        self.warn_of_stall(now);
        request
    }

    fn start_request(&mut self, now: Instant, flushed: bool) -> Option<TxnRequest> {
        if self.busy_since.is_some() || self.fatal.is_some() {
            return None;
        }
        let needed = self.next_step(flushed);
        self.is_idle_check = needed.is_none();
        let step = match needed {
            Some(step) => step,
            None if self.next_idle_check()? <= now => TxnOperation::CheckOwnership,
            None => return None,
        };
        self.busy_since = Some(now);
        Some(TxnRequest {
            id: self.id.clone(),
            timeout: self.timeout,
            session: self.session,
            step,
            claim: self.ownership.claim(),
            failures: self.retrying.as_ref().map(|(earlier, _)| *earlier),
        })
    }

    fn warn_of_stall(&mut self, now: Instant) {
        let is_awaited =
            !self.is_idle_check || self.has_work() || (self.session_wanted && self.bumps_due > 0);
        if self.busy_since.is_none() || !is_awaited {
            self.stall_warning_at = None;
        } else if *self.stall_warning_at.get_or_insert(now + WARN_AFTER) <= now {
            self.stall_warning_at = Some(now + REPEAT_WARNING_AFTER);
            let cause = self
                .last_failure()
                .map_or("it does not answer".into(), |failure| failure.to_string());
            tracing::warn!(id = &*self.id, %cause, "transactions are stuck waiting for their coordinator");
        }
    }

    fn next_step(&mut self, flushed: bool) -> Option<TxnOperation> {
        if let Some(step) = self.ownership_step() {
            return Some(step);
        }
        if let Some(open) = &mut self.open {
            if open.goal == Some(TransactionGoal::Abort) {
                open.offsets
                    .drain(..)
                    .for_each(|it| _ = it.outcome.set(Err(aborted(open.failure.as_ref()))));
            } else if !open.to_add.is_empty() {
                return Some(TxnOperation::AddPartitions(open.to_add.clone()));
            } else if let Some(offsets) = open.offsets.front() {
                return Some(TxnOperation::CommitOffsets(offsets.clone()));
            }
            let commit = open
                .goal
                .filter(|goal| flushed && *goal != TransactionGoal::Prepare)?
                == TransactionGoal::Commit;
            if open.started {
                return Some(TxnOperation::EndTxn { commit });
            }
            let end = if commit {
                TransactionEnd::Committed
            } else {
                TransactionEnd::Aborted(open.failure.take())
            };
            self.finish(end);
            return self.next_step(flushed);
        }
        match self.session {
            _ if !self.session_wanted || self.fatal.is_some() => None,
            Some(_) if self.bumps_due == 0 => None,
            Some(session) if !session.can_bump => {
                let cause = "needs a new epoch before its next transaction, which brokers give from Kafka 2.5 on";
                self.fail_fatally(
                    self.misuse(cause)
                        .with_kind(ErrorKind::Unsupported)
                        .advice("Make a new producer."),
                );
                None
            }
            _ => Some(TxnOperation::InitProducerId),
        }
    }

    pub(in crate::producer) fn handle(&mut self, TxnResponse { step, outcome }: TxnResponse) {
        let Some(asked_at) = self.busy_since.take() else {
            return;
        };
        let earlier_failures = self.retrying.take().map_or(0, |(failures, _)| failures + 1);
        if self.fatal.is_some() {
            return;
        }
        match (step, outcome) {
            (TxnOperation::CheckOwnership, outcome) => {
                self.ownership_checked(outcome.err(), asked_at, earlier_failures)
            }
            (TxnOperation::InitProducerId, Err(error)) => self.init_failed(error, earlier_failures),
            (step, Err(error)) => self.step_failed(&step, error, earlier_failures),
            (step, Ok(session)) => {
                self.ownership.note_use(asked_at);
                self.step_succeeded(step, session);
            }
        }
        if self.retrying.is_none() {
            self.stall_warning_at = None;
        }
    }

    fn step_succeeded(&mut self, step: TxnOperation, session: TransactionSession) {
        if matches!(step, TxnOperation::InitProducerId) {
            return self.initialized(session);
        }
        self.session = Some(session);
        match (step, &mut self.open) {
            (TxnOperation::AddPartitions(added), Some(open)) => {
                open.started = true;
                open.to_add.retain(|slot, _| !added.contains_key(slot));
                Arc::make_mut(&mut open.added).extend(added.keys());
            }
            (TxnOperation::CommitOffsets(offsets), Some(open)) => {
                open.started = true;
                open.offsets.pop_front();
                _ = offsets.outcome.set(Ok(()));
            }
            (TxnOperation::EndTxn { commit }, Some(open)) => {
                let end = if commit {
                    TransactionEnd::Committed
                } else {
                    TransactionEnd::Aborted(open.failure.take())
                };
                self.finish(end);
            }
            _ => {}
        }
    }

    fn step_failed(&mut self, step: &TxnOperation, error: Error, earlier_failures: u32) {
        let retriable = is_worth_retrying(&error);
        let (Some(open), Some(session)) = (&mut self.open, self.session) else {
            return if retriable {
                self.retrying = Some((earlier_failures, error))
            } else {
                self.fail_fatally(error)
            };
        };
        // Under protocol 1, a request that got no answer could still arrive, in the middle of the next transaction.
        let unanswered = error.code().is_none() && error.may_have_been_written();
        if unanswered
            && session.protocol == TransactionVersion::V1
            && (session.can_bump || matches!(step, TxnOperation::EndTxn { .. }))
        {
            self.bumps_due = 1;
        }
        open.started |=
            error.may_have_been_written() || matches!(step, TxnOperation::CommitOffsets(_));
        open.commit_in_doubt |=
            matches!(step, TxnOperation::EndTxn { commit: true }) && error.may_have_been_written();
        match (step, error.code()) {
            _ if retriable => self.retrying = Some((earlier_failures, error)),
            // The coordinator has nothing to abort.
            (TxnOperation::EndTxn { commit: false }, Some(ErrorCode::INVALID_TXN_STATE)) => {
                let end = TransactionEnd::Aborted(open.failure.take());
                self.bumps_due = self.bumps_due.max(session.can_bump.into());
                self.ownership.epoch_in_doubt = session.protocol == TransactionVersion::V2;
                self.finish(end);
            }
            // A late copy of an earlier InitProducerId makes the coordinator forget a commit that it has made.
            (
                TxnOperation::EndTxn { commit: true },
                Some(ErrorCode::INVALID_TXN_STATE | ErrorCode::TRANSACTION_ABORTABLE),
            ) if open.commit_in_doubt => {
                self.fail_fatally(
                    error.advice("An earlier attempt may have committed it. Make a new producer."),
                );
            }
            (
                TxnOperation::EndTxn { commit: true },
                Some(ErrorCode::INVALID_TXN_STATE | ErrorCode::TRANSACTION_ABORTABLE),
            ) => {
                self.fail(error.advice(
                    "The broker has aborted the transaction, as after transaction.timeout.ms.",
                ));
            }
            (TxnOperation::EndTxn { .. }, _)
            | (TxnOperation::AddPartitions(_), Some(ErrorCode::INVALID_PRODUCER_EPOCH)) => {
                self.fail_fatally(error)
            }
            (TxnOperation::CommitOffsets(offsets), _) => {
                _ = offsets.outcome.set(Err(self.fail(error)))
            }
            _ => _ = self.fail(error),
        }
    }

    fn finish(&mut self, end: TransactionEnd) {
        let Some(open) = self.open.take() else { return };
        self.retrying = None;
        match &end {
            TransactionEnd::Committed => self.meter.add(Metric::TransactionsCommitted, 1),
            TransactionEnd::Aborted(_) => self.meter.add(Metric::TransactionsAborted, 1),
            TransactionEnd::Failed(error) => open
                .offsets
                .iter()
                .for_each(|offsets| _ = offsets.outcome.set(Err(error.clone()))),
        }
        _ = open.end.set(end);
    }

    pub(in crate::producer) fn shut_down(&mut self, cause: Error) {
        if let Some(open) = self
            .open
            .as_mut()
            .filter(|open| open.goal == Some(TransactionGoal::Commit))
        {
            open.commit_in_doubt |= self.busy_since.is_some() && open.has_work;
            let unfinished = cause.clone().context("a commit had not ended");
            self.unreported = Some(unfinished.maybe_written(open.commit_in_doubt));
        }
        self.fail_fatally(cause);
    }

    /// A producer that has lost its id never takes it back: that would fence the rightful owner in turn.
    fn fail_fatally(&mut self, error: Error) {
        if self.fatal.is_none() {
            let error = self.explain_fatal(error).without_doubt();
            let in_doubt = self.open.as_ref().is_some_and(|open| open.commit_in_doubt);
            self.finish(TransactionEnd::Failed(
                error.clone().maybe_written(in_doubt),
            ));
            self.fatal = Some(error);
        }
    }

    fn explain_fatal(&self, error: Error) -> Error {
        let (id, fenced) = (&self.id, |error: Error| error.with_kind(ErrorKind::Fenced));
        let error = match error.code() {
            Some(ErrorCode::PRODUCER_FENCED | ErrorCode::INVALID_PRODUCER_EPOCH) => fenced(error).advice(format_args!(
                "This producer is fenced: a newer one has taken over transactional.id {id:?}, or a transaction outlived \
                 transaction.timeout.ms."
            )),
            Some(ErrorCode::INVALID_PRODUCER_ID_MAPPING) => fenced(error)
                .advice(format_args!("This producer is fenced: transactional.id {id:?} has expired.")),
            Some(ErrorCode::INVALID_TRANSACTION_TIMEOUT) => error
                .with_kind(ErrorKind::Config)
                .advice("Lower transaction.timeout.ms to the broker's transaction.max.timeout.ms."),
            _ => error,
        };
        error.with_recovery(Recovery::Fatal)
    }
}

fn is_worth_retrying(error: &Error) -> bool {
    error.is_retriable() || error.code() == Some(ErrorCode::UNKNOWN_SERVER_ERROR)
}

pub(super) fn aborted(failure: Option<&Error>) -> Error {
    let cause = failure
        .map(|failure| format!(", because of this: {failure}"))
        .unwrap_or_default();
    Error::new(
        ErrorKind::Aborted,
        format_args!("the transaction was aborted{cause}"),
    )
    .with_recovery(Recovery::AbortTransaction)
}
