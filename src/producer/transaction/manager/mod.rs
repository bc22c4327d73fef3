//! The [`TransactionManager`]: a transactional id's session, its one open transaction, and its next
//! request. It does no I/O and reads no clock.
//!
//! This file has the state and the application's side. The sender task uses the rest: [`permit`]
//! says which batches may go, [`requests`] which request is next, and [`responses`] what its result
//! means. [`session`] gets, checks and bumps the epoch. One request is in flight at a time.
//!
//! A failure aborts the transaction at once, so that `read_committed` readers are not held up until
//! the application notices.

mod permit;
mod requests;
mod responses;
mod session;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

pub(in crate::producer) use self::permit::ProducePermit;
use super::{
    PreparedTransaction,
    ownership::IdOwnership,
    request::{PendingTxnOffsets, TransactionSession, TransactionVersion},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    metrics::{Meter, Metric},
    network::RetryState,
    producer::{batch::PartitionSlot, identity::ProducerIdAndEpoch, shared::closed},
    types::{Backoff, TopicPartition},
};

/// The commonest failure is CONCURRENT_TRANSACTIONS while the last transaction's markers are
/// written, which takes far less than `retry.backoff.ms`.
const FIRST_BACKOFF: Duration = Duration::from_millis(5);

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

/// How the open transaction is to end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TransactionGoal {
    Commit,
    Abort,
    Prepare,
}

pub(in crate::producer) struct TransactionManager {
    id: Arc<str>,
    timeout: Duration,
    backoff: Backoff,
    meter: Meter,
    session: Option<TransactionSession>,
    /// How many epoch bumps must come before the next transaction.
    bumps_due: u8,
    /// InitProducerId would abort a prepared transaction of an earlier process, so it waits until
    /// it is asked for.
    session_wanted: bool,
    ownership: IdOwnership,
    open: Option<OpenTransaction>,
    next_serial: u64,
    /// The start of the one request that is under way.
    in_flight_since: Option<Instant>,
    /// That request only looks at an idle id, so nobody waits for it.
    is_idle_check: bool,
    /// When to warn that the coordinator has not done what is waited for.
    stall_warning_at: Option<Instant>,
    /// What the last warning said, until the coordinator has answered.
    stall: Option<Error>,
    /// The failures in a row of that request.
    retry: RetryState,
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
    /// When to warn that `transaction.timeout.ms` is nearly used up.
    warn_at: Option<Instant>,
    /// Under version 1: the partitions that the coordinator has added, and those that it has yet
    /// to.
    added: Arc<BTreeSet<PartitionSlot>>,
    to_add: BTreeMap<PartitionSlot, TopicPartition>,
    offsets: VecDeque<Arc<PendingTxnOffsets>>,
    /// An EndTxn that commits may have taken effect.
    commit_in_doubt: bool,
}

/// The application's side.
impl TransactionManager {
    pub(in crate::producer) fn new(
        id: &str,
        timeout: Duration,
        backoff: Backoff,
        meter: Meter,
    ) -> Self {
        Self {
            id: id.into(),
            timeout,
            backoff: Backoff {
                first: backoff.first.min(FIRST_BACKOFF),
                ceiling: backoff.ceiling.max(backoff.first),
            },
            meter,
            session: None,
            bumps_due: 0,
            session_wanted: false,
            ownership: IdOwnership::default(),
            open: None,
            next_serial: 0,
            in_flight_since: None,
            is_idle_check: false,
            stall_warning_at: None,
            stall: None,
            retry: RetryState::default(),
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
        if !self.is_initialized()? {
            return Ok(None);
        }
        match self.open.as_ref().map(|open| open.goal) {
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
        let serial = TransactionSerial(self.next_serial);
        let end = Arc::new(OnceLock::new());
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
        if self.accepts_work(serial) {
            return Ok(());
        }
        match serial {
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
        // A broker would answer an empty request without starting the transaction, and then refuse
        // its commit.
        if offsets.offsets.is_empty() {
            _ = offsets.outcome.set(Ok(()));
            return Ok(());
        }
        self.note_work(now);
        if let Some(open) = &mut self.open {
            open.offsets.push_back(offsets);
        }
        Ok(())
    }

    /// Sets the goal, unless the transaction is over or has one that binds it. Returns whether it
    /// is to commit.
    pub(super) fn set_goal(&mut self, serial: TransactionSerial, goal: TransactionGoal) -> bool {
        // The call that ends the latest transaction reports its failure.
        if serial.0 + 1 == self.next_serial {
            self.unreported = None;
        }
        let Some(open) = self.open.as_mut().filter(|open| open.serial == serial) else {
            return false;
        };
        let aborts_prepared =
            open.goal == Some(TransactionGoal::Prepare) && goal == TransactionGoal::Abort;
        if open.goal.is_none() || aborts_prepared {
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
        self.retry.cause().cloned()
    }

    /// The token, once all the transaction's work is with the brokers.
    pub(super) fn token_if_prepared(
        &mut self,
        serial: TransactionSerial,
        flushed: bool,
    ) -> Option<PreparedTransaction> {
        let open = self
            .open
            .as_ref()
            .filter(|open| open.serial == serial && open.goal == Some(TransactionGoal::Prepare))?;
        if !flushed || !open.offsets.is_empty() || (open.has_work && self.in_flight_since.is_some())
        {
            return None;
        }
        let session = self.session?;
        let token = PreparedTransaction::new(self.id.clone(), session, !open.started);
        if token.is_empty() {
            self.open = None;
        }
        Some(token)
    }

    /// Takes note that a token was used. `next` is the epoch that EndTxn handed out, or why this
    /// producer is fenced.
    pub(super) fn handle_prepared_end(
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
            // The bumps wait for the next transaction, so that the token can be used again till
            // then.
            Ok(None) => {
                self.bumps_due = 1 + session.spare_epochs();
                self.session_wanted = false;
                // Version 2 ended the transaction in the next epoch.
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

    /// Aborts the open transaction for `error`, and returns the error as the application should see
    /// it.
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
        if let Some(open) = &mut self.open
            && open.goal != Some(TransactionGoal::Abort)
        {
            // With a goal, the call that set it is there to report the failure.
            self.unreported = match open.goal {
                None => Some(error.clone()),
                Some(_) => None,
            };
            open.goal = Some(TransactionGoal::Abort);
            open.failure = Some(error.clone());
        }
        error
    }

    /// What a `flush` or a `close` reports.
    pub(in crate::producer) fn take_failure(&mut self) -> Result<()> {
        let unreported = self.unreported.take();
        match (&self.fatal, unreported) {
            (Some(fatal), _) if fatal.kind() != ErrorKind::Closed => Err(fatal.clone()),
            (_, Some(failure)) => Err(failure),
            _ => Ok(()),
        }
    }

    /// Aborts a transaction that has no goal yet. A commit goes on, and a prepared one stays.
    pub(in crate::producer) fn close(&mut self) {
        self.session_wanted = false;
        if let Some(open) = &mut self.open
            && open.goal.is_none()
        {
            open.goal = Some(TransactionGoal::Abort);
            open.failure = Some(closed());
        }
    }

    /// The transaction has been given records or offsets.
    fn note_work(&mut self, now: Instant) {
        let Some(open) = &mut self.open else { return };
        if open.has_work {
            return;
        }
        open.has_work = true;
        open.warn_at = Some(now + self.timeout.mul_f64(0.8));
        if self.session.is_some_and(|session| session.can_bump) {
            self.ownership.note_first_work(now);
        }
    }

    fn has_work(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.has_work)
    }

    pub(in crate::producer) fn check_alive(&self) -> Result<()> {
        match &self.fatal {
            Some(fatal) => Err(fatal.clone()),
            None => Ok(()),
        }
    }

    fn misuse(&self, what: &str) -> Error {
        Error::new(
            ErrorKind::InvalidUse,
            format_args!("the producer with transactional.id {:?} {what}", self.id),
        )
    }
}

/// The ends of a transaction and of the producer.
impl TransactionManager {
    /// The sender task is ending, and will perform no more requests.
    pub(in crate::producer) fn shut_down(&mut self, cause: Error) {
        if let Some(open) = &mut self.open
            && open.goal == Some(TransactionGoal::Commit)
        {
            if self.in_flight_since.is_some() && open.has_work {
                open.commit_in_doubt = true;
            }
            let unfinished = cause.clone().context("a commit had not ended");
            self.unreported = Some(unfinished.maybe_written(open.commit_in_doubt));
        }
        self.fail_fatally(cause);
    }

    /// A producer that has lost its id never takes it back: that would fence the rightful owner in
    /// turn.
    fn fail_fatally(&mut self, error: Error) {
        if self.fatal.is_some() {
            return;
        }
        let error = self.explain_fatal(error).without_doubt();
        let in_doubt = self.open.as_ref().is_some_and(|open| open.commit_in_doubt);
        self.finish(TransactionEnd::Failed(
            error.clone().maybe_written(in_doubt),
        ));
        self.fatal = Some(error);
    }

    fn explain_fatal(&self, error: Error) -> Error {
        let id = &self.id;
        let error = match error.code() {
            Some(ErrorCode::PRODUCER_FENCED | ErrorCode::INVALID_PRODUCER_EPOCH) => {
                let advice = format_args!(
                    "This producer is fenced: a newer one has taken over transactional.id {id:?}, \
                     or a transaction outlived transaction.timeout.ms."
                );
                error.with_kind(ErrorKind::Fenced).advice(advice)
            }
            Some(ErrorCode::INVALID_PRODUCER_ID_MAPPING) => {
                let advice =
                    format_args!("This producer is fenced: transactional.id {id:?} has expired.");
                error.with_kind(ErrorKind::Fenced).advice(advice)
            }
            Some(ErrorCode::INVALID_TRANSACTION_TIMEOUT) => error
                .with_kind(ErrorKind::Config)
                .advice("Lower transaction.timeout.ms to the broker's transaction.max.timeout.ms."),
            _ => error,
        };
        error.with_recovery(Recovery::Fatal)
    }

    /// Ends the open transaction as committed, or as aborted for the failure that it holds.
    fn complete(&mut self, committed: bool) {
        if committed {
            self.finish(TransactionEnd::Committed);
        } else {
            let failure = self.open.as_mut().and_then(|open| open.failure.take());
            self.finish(TransactionEnd::Aborted(failure));
        }
    }

    fn finish(&mut self, end: TransactionEnd) {
        let Some(open) = self.open.take() else { return };
        self.retry = RetryState::default();
        match &end {
            TransactionEnd::Committed => self.meter.add(Metric::TransactionsCommitted, 1),
            TransactionEnd::Aborted(_) => self.meter.add(Metric::TransactionsAborted, 1),
            TransactionEnd::Failed(error) => {
                for offsets in &open.offsets {
                    _ = offsets.outcome.set(Err(error.clone()));
                }
            }
        }
        _ = open.end.set(end);
    }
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
