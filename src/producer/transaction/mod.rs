//! Transactions (KIP-98).
//!
//! This file has the handle. Its methods set a goal in the [`TransactionManager`], a state machine
//! under the producer's lock, and wait for the result. The sender task asks the manager for its
//! next [`TxnRequest`], and has the [`TxnCoordinatorClient`] perform it. So a commit goes on when
//! its future is dropped.
//!
//! [`ownership`] and [`proof`] keep a replaced producer from hurting its successor, and
//! [`prepared`] has two-phase commit.

mod coordinator;
mod manager;
mod ownership;
mod prepared;
mod proof;
mod request;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

pub use self::prepared::{PreparedTransaction, TransactionOutcome};
pub(super) use self::{
    coordinator::TxnCoordinatorClient,
    manager::{ProducePermit, TransactionManager, TransactionSerial},
    request::{TxnRequest, TxnResponse},
};
use self::{
    manager::{TransactionEnd, TransactionGoal, aborted},
    request::PendingTxnOffsets,
};
use super::{
    Delivery, Producer, ProducerRecord, Record,
    send::{Destination, PendingSend},
    shared::{ProducerShared, ProducerState},
};
use crate::{
    error::{Error, ErrorKind, Recovery, Result},
    runtime,
    typed::{Encode, encode_part},
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition},
};

impl Producer {
    /// Takes over the `transactional.id` now: earlier producers with it are fenced, and a
    /// transaction that one left open **or prepared** is aborted. The first
    /// [`begin_transaction`](Self::begin_transaction) does this otherwise.
    ///
    /// # Errors
    /// `InvalidUse` without a `transactional.id`, `Timeout` after `max.block.ms`, `Authorization`,
    /// or `Config` if the broker refuses `transaction.timeout.ms`.
    ///
    /// # Cancel safety
    /// Once polled, the takeover goes on without the future.
    #[doc(alias = "initTransactions")]
    pub async fn init_transactions(&self) -> Result<()> {
        self.with_session("cannot initialize transactions", |manager| {
            Ok(manager.is_initialized()?.then_some(()))
        })
        .await
    }

    /// Opens a transaction. If the last one is still being committed or aborted, this waits for its
    /// end.
    ///
    /// # Errors
    /// Those of [`init_transactions`](Self::init_transactions); `Fenced`; or `InvalidUse` while
    /// another transaction is open or prepared.
    ///
    /// # Cancel safety
    /// If the future is dropped before it ends, no transaction is open.
    #[doc(alias = "beginTransaction")]
    pub async fn begin_transaction(&self) -> Result<Transaction> {
        let (serial, end) = self
            .with_session("cannot begin a transaction", TransactionManager::begin)
            .await?;
        Ok(Transaction {
            producer: self.clone(),
            serial,
            end,
            prepared: false,
        })
    }

    async fn with_session<T>(
        &self,
        action: &str,
        test: impl Fn(&mut TransactionManager) -> Result<Option<T>>,
    ) -> Result<T> {
        let shared = self.shared();
        shared.update(|state| manager_while_open(state).map(TransactionManager::want_session))?;
        let test =
            |state: &mut ProducerState| manager_while_open(state).and_then(&test).transpose();
        shared.wait_or_time_out(action, test).await?
    }
}

/// Records and consumer offsets that become visible to `read_committed` readers together, or not at
/// all.
///
/// Tasks may share it. Any send that fails, awaited or not, makes the commit fail. Dropping it
/// aborts it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # let config = cluster.config();
/// use ottla::{Producer, Record};
///
/// let producer = Producer::builder(&config).transactional_id("ledger-1").connect().await?;
/// let transaction = producer.begin_transaction().await?;
/// transaction.send("debits", Record::new("100").key("alice")).await?;
/// transaction.send("credits", Record::new("100").key("bob")).await?;
/// transaction.commit().await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "a transaction that is dropped is aborted"]
pub struct Transaction {
    producer: Producer,
    serial: TransactionSerial,
    end: Arc<OnceLock<TransactionEnd>>,
    prepared: bool,
}

impl Transaction {
    /// Queues a record within the transaction, as [`Producer::send`] does outside one. There is no
    /// need to await the [`Delivery`], and its success does not mean that the record is committed.
    ///
    /// # Errors
    /// Those of [`Producer::send`], which then abort the transaction; the cause, if it has failed;
    /// or `InvalidUse` once it is being committed or aborted.
    ///
    /// # Cancel safety
    /// If the future is dropped before it ends, the record is not queued and the transaction goes
    /// on.
    #[inline]
    pub async fn send(&self, topic: &str, record: Record<'_>) -> Result<Delivery> {
        let shared = self.producer.shared();
        if let Some(interceptors) = &shared.interceptors {
            let send = Box::pin(interceptors.send(shared, self.destination(topic), &record));
            return send.await.map_err(|error| self.root_cause(error));
        }
        let mut send = PendingSend::new(shared, self.destination(topic), &record);
        match send.start() {
            Some(delivery) => Ok(delivery),
            None => send.finish().await.map_err(|error| self.root_cause(error)),
        }
    }

    /// Whether the producer's own limits allow the record. A refused send fails the transaction.
    pub(crate) fn would_take(&self, topic: &str, record: &Record<'_>) -> bool {
        let send = PendingSend::new(self.producer.shared(), self.destination(topic), record);
        send.check_record().is_ok()
    }

    /// Encodes and queues a record within the transaction. See [`Producer::send_as`] and
    /// [`send`](Self::send).
    pub async fn send_as<K: Encode + ?Sized, V: Encode + ?Sized>(
        &self,
        topic: &str,
        key: &K,
        value: &V,
    ) -> Result<Delivery> {
        let abort = |error| {
            self.producer
                .shared()
                .fail_transaction(Some(self.serial), error)
        };
        let key = encode_part("key", key).map_err(abort)?;
        let value = encode_part("value", value).map_err(abort)?;
        self.send(topic, Record::from_parts(key.as_deref(), value.as_deref()))
            .await
    }

    /// Encodes and queues a record that owns its parts, within the transaction. See
    /// [`Producer::send_record`] and [`send`](Self::send).
    pub async fn send_record<K: Encode, V: Encode>(
        &self,
        topic: &str,
        record: &ProducerRecord<K, V>,
    ) -> Result<Delivery> {
        let encoded = record.encode().map_err(|error| {
            self.producer
                .shared()
                .fail_transaction(Some(self.serial), error)
        })?;
        self.send(topic, encoded.as_record()).await
    }

    /// Queues many records within the transaction. See [`Producer::send_all`] and
    /// [`send`](Self::send).
    pub async fn send_all(
        &self,
        topic: &str,
        records: &[Record<'_>],
        deliveries: &mut Vec<Delivery>,
    ) -> Result<()> {
        let to = self.destination(topic);
        self.producer
            .shared()
            .send_all(to, records, deliveries)
            .await
            .map_err(|error| self.root_cause(error))
    }

    /// Makes a group's offsets part of the transaction. Each is that of the **next** record to
    /// read.
    ///
    /// Pass the consumer's current `group_metadata`, so that the broker refuses a member that has
    /// lost its partitions.
    ///
    /// # Errors
    /// A refusal, or `Timeout` after `max.block.ms`; either aborts the transaction. A group
    /// member's offsets need Kafka 2.5, and give `Unsupported` before that.
    ///
    /// # Cancel safety
    /// Once polled, the offsets are part of the transaction, and a commit waits for them.
    #[doc(alias("sendOffsetsToTransaction", "send_offsets_to_transaction"))]
    pub async fn send_offsets(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
        group: &GroupMetadata,
    ) -> Result<()> {
        let offsets = offsets
            .into_iter()
            .map(|(partition, offset)| (partition, offset.into()))
            .collect();
        let pending = Arc::new(PendingTxnOffsets {
            group: group.clone(),
            offsets,
            outcome: OnceLock::new(),
        });
        let shared = self.producer.shared();
        let admitted = shared.update(|state| {
            manager(state)?.add_offsets(self.serial, pending.clone(), runtime::now())
        });
        admitted.map_err(|error| self.root_cause(error))?;
        let outcome = shared
            .wait_or_time_out("cannot send offsets", |_| pending.outcome.get().cloned())
            .await;
        outcome.map_err(|timeout| shared.fail_transaction(Some(self.serial), timeout))?
    }

    /// Takes no more work, waits for all that it has, and commits.
    ///
    /// # Errors
    /// [`Error::recovery`] tells three cases apart:
    /// - `AbortTransaction`: it is not committed, and the error is the first failure. Abort or drop
    ///   it.
    /// - `Retry`: the outcome is not known after `max.block.ms`. Call `commit` again, or close the
    ///   producer.
    /// - `Fatal`: the producer cannot go on, as when it is fenced or closed.
    ///   [`Error::may_have_been_written`] says whether it may have committed.
    ///
    /// # Cancel safety
    /// Once polled, the commit goes on, even if the transaction is dropped. Call it again for the
    /// outcome.
    #[doc(alias("commitTransaction", "commit_transaction"))]
    pub async fn commit(&self) -> Result<()> {
        let shared = self.producer.shared();
        self.set_goal(TransactionGoal::Commit);
        match shared
            .wait_or_time_out("cannot commit the transaction", |_| self.end.get())
            .await
        {
            Ok(TransactionEnd::Committed) => Ok(()),
            Ok(end) => Err(not_committed(end)),
            Err(timeout) => Err(self.commit_timeout(timeout)),
        }
    }

    fn commit_timeout(&self, timeout: Error) -> Error {
        let is_committing = self.set_goal(TransactionGoal::Commit);
        let end = self.end.get();
        if is_committing || matches!(end, Some(TransactionEnd::Committed)) {
            let advice = "The commit goes on. Call commit again for its outcome.";
            return timeout.maybe_written(true).advice(advice);
        }
        match end {
            Some(end) => not_committed(end),
            None => self.root_cause(aborted(None)),
        }
    }

    /// Fails the records that are not yet sent, and aborts. It does no harm to call it again, or
    /// after a failure.
    ///
    /// # Errors
    /// `InvalidUse` after a commit that has succeeded or still may; `Fenced`; or `Timeout` after
    /// `max.block.ms`, while the abort goes on.
    ///
    /// # Cancel safety
    /// Once polled, the abort goes on without the future.
    #[doc(alias("abortTransaction", "abort_transaction"))]
    pub async fn abort(&self) -> Result<()> {
        let too_late = |why| {
            Err(Error::new(
                ErrorKind::InvalidUse,
                format_args!("the transaction cannot abort: {why}"),
            ))
        };
        if self.set_goal(TransactionGoal::Abort) {
            return too_late(
                "its commit has begun. Call commit again for the outcome, or close the producer",
            );
        }
        match self
            .producer
            .shared()
            .wait_or_time_out("cannot abort the transaction", |_| self.end.get())
            .await?
        {
            TransactionEnd::Aborted(_) => Ok(()),
            TransactionEnd::Committed => too_late("it is committed"),
            TransactionEnd::Failed(error) => Err(error.clone()),
        }
    }

    /// The first phase of a two-phase commit: waits until all work is with the brokers, and leaves
    /// the transaction open. Store the token, then pass it to [`Producer::commit_prepared`], in
    /// this process or a later one.
    ///
    /// The broker still aborts the transaction at `transaction.timeout.ms`, so set that above the
    /// longest outage to be survived. Until it ends, this producer can begin no other.
    ///
    /// # Errors
    /// The transaction's first failure, or `Timeout` after `max.block.ms`. It is then aborted.
    ///
    /// # Cancel safety
    /// If the future is dropped before it ends, the transaction is aborted.
    #[doc(alias = "prepareTransaction")]
    pub async fn prepare(mut self) -> Result<PreparedTransaction> {
        let too_late = || {
            Error::new(
                ErrorKind::InvalidUse,
                "the transaction cannot be prepared: its commit has begun",
            )
        };
        if self.set_goal(TransactionGoal::Prepare) {
            return Err(too_late());
        }
        let test = |state: &mut ProducerState| match self.end.get() {
            Some(TransactionEnd::Committed) => Some(Err(too_late())),
            Some(end) => Some(Err(not_committed(end))),
            None => state
                .transactions
                .as_mut()?
                .token_if_prepared(self.serial, state.accumulator.is_empty())
                .map(Ok),
        };
        let token = self
            .producer
            .shared()
            .wait_or_time_out("cannot prepare the transaction", test)
            .await;
        let token =
            token.map_err(|timeout| timeout.with_recovery(Recovery::AbortTransaction))??;
        self.prepared = true;
        Ok(token)
    }

    #[inline]
    fn destination<'a>(&self, topic: &'a str) -> Destination<'a> {
        Destination {
            transaction: Some(self.serial),
            topic,
        }
    }

    /// Returns whether the transaction is bound to commit.
    fn set_goal(&self, goal: TransactionGoal) -> bool {
        self.producer.shared().update(|state| {
            let Some(manager) = &mut state.transactions else {
                return false;
            };
            if manager.accepts_work(Some(self.serial)) {
                state.accumulator.seal_all();
            }
            manager.set_goal(self.serial, goal)
        })
    }

    /// The failure that closed the transaction to more work, or else `error`.
    fn root_cause(&self, error: Error) -> Error {
        let mut state = self.producer.shared().state();
        let failure = match self.end.get() {
            Some(TransactionEnd::Aborted(failure)) => failure.clone(),
            _ => state
                .transactions
                .as_mut()
                .and_then(|transactions| transactions.failure(self.serial)),
        };
        match failure {
            // That failure may be about records in doubt. This call has queued nothing.
            Some(failure) if error.recovery() != Recovery::Fatal => failure.without_doubt(),
            _ => error,
        }
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.prepared && self.end.get().is_none() {
            self.set_goal(TransactionGoal::Abort);
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.producer.transactional_id();
        f.debug_struct("Transaction")
            .field("transactional_id", &id)
            .field("end", &self.end.get())
            .finish()
    }
}

impl ProducerShared {
    /// Waits up to `max.block.ms`. The timeout names what the coordinator or the oldest batch last
    /// ran into.
    async fn wait_or_time_out<T>(
        &self,
        action: &str,
        test: impl FnMut(&mut ProducerState) -> Option<T>,
    ) -> Result<T> {
        let deadline = runtime::now() + self.options.max_block;
        if let Some(answer) = runtime::timeout_at(deadline, self.wait_for(test)).await {
            return Ok(answer);
        }
        let now = runtime::now();
        let state = self.state();
        let last_failure = state
            .transactions
            .as_ref()
            .and_then(TransactionManager::last_failure);
        let bottleneck = state.bottleneck.clone();
        drop(state);
        let timeout = if last_failure.is_none()
            && let Some(context) = &bottleneck
            && let Some(partition) = &context.partition
            && context.is_conclusive(now)
        {
            let headline = format_args!("{action} in time: a batch for {partition} has no outcome");
            context.error(ErrorKind::Timeout, headline, now, &self.network.metadata())
        } else {
            self.network.timed_out(action, last_failure)
        };
        Err(timeout
            .with_recovery(Recovery::Retry)
            .advice("The limit is max.block.ms."))
    }
}

fn manager_while_open(state: &mut ProducerState) -> Result<&mut TransactionManager> {
    state.check_open()?;
    manager(state)
}

fn manager(state: &mut ProducerState) -> Result<&mut TransactionManager> {
    let lacking = || {
        Error::new(
            ErrorKind::InvalidUse,
            "transactions need a producer with a transactional.id",
        )
    };
    state.transactions.as_mut().ok_or_else(lacking)
}

fn not_committed(end: &TransactionEnd) -> Error {
    match end {
        TransactionEnd::Failed(error) => error.clone(),
        // Whatever is in the log, no reader of committed records will see it.
        TransactionEnd::Aborted(Some(failure)) => failure
            .clone()
            .without_doubt()
            .context("the transaction was aborted"),
        _ => aborted(None),
    }
}
