//! What the handles and the sender share, and the way of a record into the accumulator.

use std::{
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    Delivery, Partitioner, Record,
    accumulator::{AppendError, RecordAccumulator},
    send::blocked::BlockedSend,
    batch::SendOrigin,
    flush::FlushFailures,
    options::ProducerOptions,
    partitioner::PartitionTarget,
    stalls::{self, StalledTopics},
    timeout::{PartitionConditions, TimeoutContext},
    transaction::{TransactionManager, TransactionSerial, TxnCoordinatorClient},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{Metadata, NetworkClient},
    record::RecordParts,
    runtime::{self, lock},
    types::PartitionInfo,
};

const LONGEST_TOPIC_NAME: usize = 249;

/// A bulk send lets go of the lock after this many records.
const BULK_RUN: usize = 256;

pub(super) struct ProducerShared {
    pub(super) options: ProducerOptions,
    pub(super) network: NetworkClient,
    pub(super) coordinators: TxnCoordinatorClient,
    pub(super) partitioner: Option<Arc<dyn Partitioner>>,
    state: Mutex<ProducerState>,
    pub(super) wake_sender: Notify,
    /// Tells those who wait that the sender has changed the state.
    pub(super) changed: Notify,
    /// The line of sends that wait for room. Tokio's mutex is fair.
    pub(super) line: tokio::sync::Mutex<()>,
}

pub(super) struct ProducerState {
    pub(super) accumulator: RecordAccumulator,
    pub(super) transactions: Option<TransactionManager>,
    pub(super) failures: FlushFailures,
    pub(super) stalls: StalledTopics,
    /// What holds up the oldest batch, as of the sender's last look.
    pub(super) bottleneck: Option<TimeoutContext>,
    pub(super) close_by: Option<Instant>,
    /// Set as the sender ends: `Ok` after a close.
    pub(super) ended: Option<Result<()>>,
    pace: YieldPace,
}

/// A loop of sends never has to wait, so on one thread it would starve the sender until the buffer was full.
#[derive(Default)]
struct YieldPace {
    yielded_at_ms: i64,
    records: usize,
}

/// A send in progress.
#[derive(Clone, Copy)]
pub(super) struct Sending<'a> {
    pub(super) transaction: Option<TransactionSerial>,
    pub(super) topic: &'a str,
}

impl ProducerState {
    #[inline]
    fn accepts_work(&self, transaction: Option<TransactionSerial>) -> bool {
        self.close_by.is_none()
            && self
                .transactions
                .as_ref()
                .is_none_or(|it| it.accepts_work(transaction))
    }

    pub(super) fn check_accepts_work(&self, transaction: Option<TransactionSerial>) -> Result<()> {
        self.check_open()?;
        self.transactions.as_ref().map_or(Ok(()), |transactions| {
            transactions.check_accepts_work(transaction)
        })
    }

    pub(super) fn check_open(&self) -> Result<()> {
        match (&self.ended, self.close_by) {
            (Some(Err(cause)), _) => Err(cause.clone()),
            (_, Some(_)) => Err(closed()),
            _ => Ok(()),
        }
    }

    /// Once a millisecond, or once a request's worth has piled up; but never for a trickle.
    #[inline]
    fn should_yield(&self, now_ms: i64) -> bool {
        (self.pace.records >= 16 && self.pace.yielded_at_ms != now_ms)
            || self.accumulator.fresh_bytes >= 1 << 20
    }

    #[inline]
    fn append_to_open(
        &mut self,
        to: Sending<'_>,
        target: PartitionTarget,
        record: &RecordParts<'_>,
    ) -> Option<Delivery> {
        self.count_record();
        if record.timestamp < 0 {
            None
        } else {
            self.accumulator.append_to_open(to.topic, target, record)
        }
    }

    #[inline]
    pub(super) fn count_record(&mut self) {
        self.pace.records = self.pace.records.saturating_add(1);
    }
}

impl ProducerShared {
    pub(super) fn new(
        options: ProducerOptions,
        network: NetworkClient,
        partitioner: Option<Arc<dyn Partitioner>>,
    ) -> Self {
        let state = ProducerState {
            accumulator: RecordAccumulator::new(&options, network.runtime().random()),
            transactions: options.transactional_id.clone().map(|id| {
                TransactionManager::new(id, options.transaction_timeout, network.meter().clone())
            }),
            failures: FlushFailures::default(),
            stalls: StalledTopics::default(),
            bottleneck: None,
            close_by: None,
            ended: None,
            pace: YieldPace::default(),
        };
        Self {
            coordinators: TxnCoordinatorClient::new(network.clone()),
            options,
            network,
            partitioner,
            state: Mutex::new(state),
            wake_sender: Notify::new(),
            changed: Notify::new(),
            line: tokio::sync::Mutex::new(()),
        }
    }

    #[inline]
    pub(super) fn state(&self) -> MutexGuard<'_, ProducerState> {
        lock(&self.state)
    }

    /// Changes the state, and has the sender and every waiter look at it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut ProducerState) -> T) -> T {
        let outcome = change(&mut self.state());
        self.wake_sender.notify_one();
        self.changed.notify_waiters();
        outcome
    }

    /// Waits until `test` has an answer.
    pub(super) async fn wait_for<T>(
        &self,
        mut test: impl FnMut(&mut ProducerState) -> Option<T>,
    ) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(answer) = test(&mut self.state()) {
                return answer;
            }
            changed.await;
        }
    }

    /// Queues the record if that takes no more than a copy.
    #[inline]
    pub(super) fn send_at_once(&self, to: Sending<'_>, record: &Record<'_>) -> Option<Delivery> {
        let target = self.built_in_target(record)?;
        let now_ms = self.network.runtime().wall_clock_ms();
        let mut state = self.state();
        if !state.accepts_work(to.transaction) || state.should_yield(now_ms) {
            return None;
        }
        state.append_to_open(to, target, &record.parts(now_ms))
    }

    /// `None` if the application's partitioner must be asked.
    #[inline]
    pub(super) fn built_in_target(&self, record: &Record<'_>) -> Option<PartitionTarget> {
        match record.partition {
            Some(partition) => Some(PartitionTarget::Partition(partition)),
            None => self
                .partitioner
                .is_none()
                .then(|| self.options.partitioning.target(record.key)),
        }
    }

    pub(super) async fn send_all(
        &self,
        to: Sending<'_>,
        mut rest: &[Record<'_>],
        out: &mut Vec<Delivery>,
    ) -> Result<()> {
        out.reserve(rest.len());
        while let Some(first) = rest.split_off_first() {
            out.push(self.send(to, first).await?);
            let (now_ms, before) = (self.network.runtime().wall_clock_ms(), out.len());
            let mut state = self.state();
            if state.accepts_work(to.transaction) {
                let append = |it: &Record<'_>| {
                    state.append_to_open(to, self.built_in_target(it)?, &it.parts(now_ms))
                };
                out.extend(rest.iter().take(BULK_RUN).map_while(append));
            }
            rest = &rest[out.len() - before..];
        }
        Ok(())
    }

    /// The whole of a send. Nothing is awaited once the record is queued.
    pub(super) async fn send(&self, to: Sending<'_>, record: &Record<'_>) -> Result<Delivery> {
        let now_ms = self.network.runtime().wall_clock_ms();
        if self.take_turn_to_yield(now_ms) {
            tokio::task::yield_now().await;
        }
        let mut attempt = BlockedSend::new(self, to, record, now_ms);
        let outcome = match attempt.append(false) {
            Ok(Ok(delivery)) => return Ok(delivery),
            Ok(Err(cause)) => Box::pin(attempt.wait_and_append(cause)).await,
            Err(error) => Err(error),
        };
        outcome.map_err(|error| self.fail_transaction(to.transaction, error))
    }

    pub(super) fn try_send(&self, to: Sending<'_>, record: &Record<'_>) -> Result<Delivery> {
        let mut attempt =
            BlockedSend::new(self, to, record, self.network.runtime().wall_clock_ms());
        let mut outcome = attempt.append(false)?;
        if matches!(
            outcome,
            Err(AppendError::NoMetadata | AppendError::NoSuchPartition(_))
        ) {
            self.use_topic(to.topic)?;
            self.network.refresh_topic(to.topic);
            outcome = attempt.append(false)?;
        }
        if matches!(outcome, Err(AppendError::NoMetadata)) {
            self.note_missing_topic(to.topic, runtime::now());
        }
        outcome.map_err(|cause| match cause {
            AppendError::NoMetadata => self
                .permanent_failure(to.topic, &self.network.metadata())
                .unwrap_or_else(|| {
                    let cause =
                        format_args!("the partitions of topic {:?} are not known yet", to.topic);
                    let advice =
                        "They have been asked for. Await partitions_for before the first try_send.";
                    self.network
                        .explain(Error::new(ErrorKind::Timeout, cause).advice(advice))
                }),
            cause => attempt.gave_up(cause),
        })
    }

    fn take_turn_to_yield(&self, now_ms: i64) -> bool {
        let mut state = self.state();
        let yields = state.should_yield(now_ms);
        if yields {
            (state.pace, state.accumulator.fresh_bytes) = (
                YieldPace {
                    yielded_at_ms: now_ms,
                    records: 0,
                },
                0,
            );
        }
        yields
    }

    pub(super) fn fail_transaction(
        &self,
        transaction: Option<TransactionSerial>,
        error: Error,
    ) -> Error {
        let Some(serial) = transaction else {
            return error;
        };
        self.update(|state| match &mut state.transactions {
            Some(transactions) if transactions.accepts_work(Some(serial)) => {
                transactions.fail(error)
            }
            _ => error,
        })
    }

    /// The topic's partitions, once the metadata has more than `known` of them. `Ok(None)` at the deadline.
    pub(super) async fn wait_for_partitions(
        &self,
        topic: &str,
        known: usize,
        deadline: Instant,
    ) -> Result<Option<Arc<[PartitionInfo]>>> {
        let (mut first, mut last, started) = (None, self.network.metadata(), runtime::now());
        loop {
            if let Some(layout) = self.use_topic(topic)?.filter(|layout| layout.len() > known) {
                return Ok(Some(layout));
            }
            // A refusal from before this call may have been mended since.
            let (ticket, version) = (self.network.refresh_topic(topic), last.version);
            let (ticket, version) = *first.get_or_insert((ticket, version));
            let fresh = last.ticket >= ticket || (last.failure.is_some() && last.version > version);
            if let Some(failure) = self.permanent_failure(topic, &last).filter(|_| fresh) {
                return Err(failure);
            }
            if known == 0 {
                self.note_missing_topic(topic, started);
            }
            tokio::select! {
                biased;
                closed = self.wait_for(|state| state.check_open().err()) => return Err(closed),
                newer = self.network.metadata_after(&last) => last = newer,
                () = runtime::sleep_until(deadline) => return Ok(None),
                () = runtime::sleep(stalls::CHECK_EVERY) => {}
            }
        }
    }

    /// Warns, now and then, while calls find no partitions of the topic. This one has waited since `started`.
    fn note_missing_topic(&self, topic: &str, started: Instant) {
        let now = runtime::now();
        if self.state().stalls.note(topic, now) {
            let origin = SendOrigin {
                metadata_wait: now - started,
                ..SendOrigin::at(started)
            };
            stalls::warn(
                topic,
                &self.explain_missing_topic(
                    topic,
                    "no partitions of the topic are known",
                    origin,
                    0,
                ),
            );
        }
    }

    /// Keeps the topic's metadata fresh from now on, and returns what is known of it.
    fn use_topic(&self, topic: &str) -> Result<Option<Arc<[PartitionInfo]>>> {
        if !(1..=LONGEST_TOPIC_NAME).contains(&topic.len()) {
            let cause = format_args!(
                "a topic's name has 1 to {LONGEST_TOPIC_NAME} characters, not {}",
                topic.len()
            );
            return Err(Error::new(ErrorKind::InvalidUse, cause));
        }
        let (name, mut state) = (topic.into(), self.state());
        state.check_open()?;
        // Under the lock, so that the sender can neither drop the topic nor install newer metadata in between.
        self.network.track(&name);
        state
            .accumulator
            .use_topic(&name, usable_partitions(&self.network.metadata(), topic));
        Ok(state.accumulator.layout(topic))
    }

    /// Why waiting for the topic's metadata is of no use, if so.
    pub(super) fn permanent_failure(&self, topic: &str, metadata: &Metadata) -> Option<Error> {
        let code = metadata
            .topic(topic)
            .map(|known| known.error)
            .filter(|code| *code != ErrorCode::NONE);
        let refusal = code
            .map(|code| Error::from_code(code, format_args!("cannot write to topic {topic:?}")));
        metadata
            .failure
            .clone()
            .into_iter()
            .chain(refusal)
            .find(|error| !error.is_retriable())
    }

    pub(super) fn metadata_timeout(
        &self,
        topic: &str,
        origin: SendOrigin,
        records: usize,
    ) -> Error {
        let headline = format!(
            "no partitions of topic {topic:?} were found: {} passed",
            self.block_limit().1
        );
        self.explain_missing_topic(topic, &headline, origin, records)
    }

    fn explain_missing_topic(
        &self,
        topic: &str,
        headline: &str,
        origin: SendOrigin,
        records: usize,
    ) -> Error {
        let metadata = self.network.metadata();
        let conditions = PartitionConditions {
            leader_error: metadata
                .topic(topic)
                .map(|known| known.error)
                .filter(|code| *code != ErrorCode::NONE),
            last_error: metadata.failure.clone(),
            ..PartitionConditions::default()
        };
        let context = TimeoutContext {
            partition: None,
            records,
            origin,
            history: Default::default(),
            conditions,
        };
        self.network
            .explain(context.error(ErrorKind::Timeout, headline, runtime::now(), &metadata))
    }

    /// How long a send may wait, and the setting that says so.
    pub(super) fn block_limit(&self) -> (Duration, &'static str) {
        (self.options.max_block, "max.block.ms")
            .min((self.options.delivery_timeout, "delivery.timeout.ms"))
    }
}

/// The partitions to send to. A passing error leaves those that were known, so that records keep their places.
pub(super) fn usable_partitions<'a>(metadata: &'a Metadata, topic: &str) -> &'a [PartitionInfo] {
    let usable = metadata
        .topic(topic)
        .filter(|topic| topic.error == ErrorCode::NONE || topic.error.is_retriable());
    usable.map_or(&[], |topic| &topic.partitions)
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the producer is closed")
}
