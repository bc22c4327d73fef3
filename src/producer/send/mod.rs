//! The way of a record into the accumulator.
//!
//! `send`, `try_send` and `send_all`, in a transaction or not, each make a [`PendingSend`], and
//! [`PendingSend::append`] is its one way into the accumulator. Most records need only that way's
//! first step, [`PendingSend::append_to_open`], so it is tried alone first. The calls differ only in
//! what they do about an [`Obstacle`]: `send` and `send_all` wait (see [`blocked`]), and `try_send`
//! reports it.
//!
//! A record that fits into an open batch costs one lock, one read of the wall clock and one copy.
//! The monotonic clock and the checks of size are paid for only when a batch is opened or grown.

mod blocked;
mod partitions;

pub(super) use self::partitions::{permanent_failure, usable_partitions};
use super::{
    Delivery, Record,
    accumulator::{AppendContext, AppendError},
    batch::{BATCH_OVERHEAD, SendOrigin},
    partitioner::PartitionTarget,
    shared::{ProducerShared, ProducerState},
    transaction::TransactionSerial,
};
use crate::{
    error::{Error, ErrorKind, Result},
    record::RecordParts,
    runtime,
};

/// `send_all` releases the lock after this many records.
const MAX_RECORDS_PER_LOCK: usize = 256;

/// Fewer records than this are a trickle, which leaves the sender time enough.
const MIN_RECORDS_PER_YIELD: usize = 16;

/// About one full Produce request.
const MAX_SEALED_BYTES_PER_YIELD: usize = 1 << 20;

/// Where a record is sent.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub(super) transaction: Option<TransactionSerial>,
    pub(super) topic: &'a str,
}

/// A record that is not in the accumulator yet.
pub(super) struct PendingSend<'a> {
    shared: &'a ProducerShared,
    to: Destination<'a>,
    parts: RecordParts<'a>,
    /// `None` until the application's partitioner has been asked, which takes the topic's metadata.
    target: Option<PartitionTarget>,
    wall_clock_ms: i64,
}

/// Why a record was not appended.
pub(super) enum Obstacle {
    /// The sender task is due a turn: see [`YieldPace`].
    MustYield,
    /// Waiting for metadata or room may help.
    Blocked(AppendError),
    Refused(Error),
}

/// Which try at appending a record this is.
#[derive(Clone, Copy)]
enum AppendTry<'a> {
    /// The first of a caller that can yield.
    MayYield,
    Immediate,
    /// The record has waited, and its batch must take on its earlier delivery deadline.
    AfterWait(&'a AppendContext),
}

/// A loop of sends never has to wait, so on one thread it would starve the sender task until the
/// buffer was full. It is made to yield once a millisecond, or once a request's worth is sealed.
#[derive(Default)]
pub(super) struct YieldPace {
    yielded_at_ms: i64,
    records_since: usize,
}

impl YieldPace {
    #[inline]
    fn count_record(&mut self) {
        self.records_since = self.records_since.saturating_add(1);
    }
}

impl ProducerShared {
    pub(super) async fn send_all(
        &self,
        to: Destination<'_>,
        mut rest: &[Record<'_>],
        deliveries: &mut Vec<Delivery>,
    ) -> Result<()> {
        deliveries.reserve(rest.len());
        if let Some(interceptors) = &self.interceptors {
            for record in rest {
                deliveries.push(Box::pin(interceptors.send(self, to, record)).await?);
            }
            return Ok(());
        }
        while let Some(first) = rest.split_off_first() {
            let mut send = PendingSend::new(self, to, first);
            let delivery = match send.start() {
                Some(delivery) => delivery,
                None => send.finish().await?,
            };
            deliveries.push(delivery);
            let appended = self.append_run(to, rest, deliveries);
            rest = &rest[appended..];
        }
        Ok(())
    }

    /// Appends records under one hold of the lock, and returns how many. The run ends before a
    /// record that needs more than an open batch.
    fn append_run(
        &self,
        to: Destination<'_>,
        records: &[Record<'_>],
        deliveries: &mut Vec<Delivery>,
    ) -> usize {
        let wall_clock_ms = self.network.runtime().wall_clock_ms();
        let before = deliveries.len();
        let mut state = self.state();
        for record in records.iter().take(MAX_RECORDS_PER_LOCK) {
            let send = PendingSend::at(self, to, record, wall_clock_ms);
            let Some(delivery) = send.append_to_open(&mut state) else {
                break;
            };
            deliveries.push(delivery);
        }
        deliveries.len() - before
    }
}

impl<'a> PendingSend<'a> {
    #[inline(always)]
    pub(super) fn new(
        shared: &'a ProducerShared,
        to: Destination<'a>,
        record: &'a Record<'_>,
    ) -> Self {
        Self::at(shared, to, record, shared.network.runtime().wall_clock_ms())
    }

    #[inline(always)]
    fn at(
        shared: &'a ProducerShared,
        to: Destination<'a>,
        record: &'a Record<'_>,
        wall_clock_ms: i64,
    ) -> Self {
        let target = match record.partition {
            Some(partition) => Some(PartitionTarget::Partition(partition)),
            None if shared.partitioner.is_some() => None,
            None => Some(shared.options.partitioning.target(record.key)),
        };
        Self {
            shared,
            to,
            parts: record.parts(wall_clock_ms),
            target,
            wall_clock_ms,
        }
    }

    /// The part of `send` that nearly every record ends in. It is not async, so that it inlines.
    /// It has no error to return, so that the delivery stays in registers.
    #[inline(always)]
    pub(super) fn start(&self) -> Option<Delivery> {
        let mut state = self.shared.state();
        if self.must_yield(&state) {
            return None;
        }
        self.append_to_open(&mut state)
    }

    /// The rest of `send`. Nothing is awaited once the record is appended, which makes it
    /// cancel-safe.
    pub(super) async fn finish(&mut self) -> Result<Delivery> {
        let mut obstacle = match self.try_again(AppendTry::MayYield) {
            Ok(delivery) => return Ok(delivery),
            Err(obstacle) => obstacle,
        };
        let result = loop {
            match obstacle {
                Obstacle::MustYield => tokio::task::yield_now().await,
                // Boxed, to keep the future of every other send small.
                Obstacle::Blocked(cause) => break Box::pin(self.wait_and_append(cause)).await,
                Obstacle::Refused(error) => break Err(error),
            }
            match self.try_again(AppendTry::Immediate) {
                Ok(delivery) => return Ok(delivery),
                Err(next) => obstacle = next,
            }
        };
        result.map_err(|error| self.shared.fail_transaction(self.to.transaction, error))
    }

    /// The whole of `try_send`.
    #[inline]
    pub(super) fn without_waiting(&mut self) -> Result<Delivery> {
        match self.lock_and_append(AppendTry::Immediate) {
            Ok(delivery) => Ok(delivery),
            Err(obstacle) => self.finish_without_waiting(obstacle),
        }
    }

    fn finish_without_waiting(&mut self, obstacle: Obstacle) -> Result<Delivery> {
        let mut result = Err(obstacle);
        if let Err(Obstacle::Blocked(AppendError::NoMetadata | AppendError::NoSuchPartition(_))) =
            result
        {
            // The network client may know the topic already. If not, a later call profits.
            self.shared.use_topic(self.to.topic)?;
            self.shared.network.refresh_topic(self.to.topic);
            result = self.try_again(AppendTry::Immediate);
        }
        match result {
            Ok(delivery) => Ok(delivery),
            Err(Obstacle::Refused(error)) => Err(error),
            Err(Obstacle::Blocked(AppendError::NoMetadata)) => {
                Err(self.shared.partitions_not_known_yet(self.to.topic))
            }
            Err(Obstacle::Blocked(cause)) => {
                Err(self.blocked_error(cause, SendOrigin::at(runtime::now())))
            }
            Err(Obstacle::MustYield) => unreachable!("only the first try of `send` yields"),
        }
    }

    /// It runs about once for a batch, so it is not worth inlining.
    #[inline(never)]
    fn try_again(&mut self, attempt: AppendTry<'_>) -> Result<Delivery, Obstacle> {
        self.lock_and_append(attempt)
    }

    #[inline(always)]
    fn lock_and_append(&mut self, attempt: AppendTry<'_>) -> Result<Delivery, Obstacle> {
        if self.target.is_none() {
            self.ask_partitioner();
        }
        let mut state = self.shared.state();
        let result = self.append(&mut state, attempt);
        self.shared.unlock_after_append(state);
        result
    }

    /// Runs the application's code, and so holds no lock meanwhile.
    fn ask_partitioner(&mut self) {
        let partitions = self.shared.state().accumulator.partitions_of(self.to.topic);
        let (Some(partitioner), Some(partitions)) = (&self.shared.partitioner, partitions) else {
            return;
        };
        let RecordParts { key, value, .. } = self.parts;
        let target = match partitioner.partition(self.to.topic, key, value, &partitions) {
            Some(partition) => PartitionTarget::Partition(partition),
            None => self.shared.options.partitioning.target(key),
        };
        self.target = Some(target);
    }

    /// The one way into the accumulator. Each caller's `attempt` is a constant, which inlining
    /// folds.
    #[inline(always)]
    fn append(
        &self,
        state: &mut ProducerState,
        attempt: AppendTry<'_>,
    ) -> Result<Delivery, Obstacle> {
        if matches!(attempt, AppendTry::MayYield) && self.must_yield(state) {
            state.pace.yielded_at_ms = self.wall_clock_ms;
            state.pace.records_since = 0;
            state.accumulator.newly_sealed_bytes = 0;
            return Err(Obstacle::MustYield);
        }
        if let AppendTry::AfterWait(context) = attempt {
            return self.check_and_append(state, Some(context));
        }
        match self.append_to_open(state) {
            Some(delivery) => Ok(delivery),
            None => self.check_and_append(state, None),
        }
    }

    /// A record that fits into an open batch is within every limit of size, and makes no work for
    /// the sender task.
    #[inline(always)]
    fn append_to_open(&self, state: &mut ProducerState) -> Option<Delivery> {
        if !state.accepts_work(self.to.transaction) || self.parts.timestamp < 0 {
            return None;
        }
        let accumulator = &mut state.accumulator;
        let delivery = accumulator.append_to_open(self.to.topic, self.target?, &self.parts)?;
        state.pace.count_record();
        Some(delivery)
    }

    /// The part of [`append`](Self::append) that runs once for a batch, not once for a record.
    #[inline(never)]
    fn check_and_append(
        &self,
        state: &mut ProducerState,
        after_wait: Option<&AppendContext>,
    ) -> Result<Delivery, Obstacle> {
        state.pace.count_record();
        state
            .check_accepts_work(self.to.transaction)
            .map_err(Obstacle::Refused)?;
        self.check_record().map_err(Obstacle::Refused)?;
        let Some(target) = self.target else {
            return Err(Obstacle::Blocked(AppendError::NoMetadata));
        };
        let context = match after_wait {
            Some(context) => *context,
            None => AppendContext::at(runtime::now()),
        };
        state
            .accumulator
            .append(self.to.topic, target, &self.parts, context)
            .map_err(Obstacle::Blocked)
    }

    #[inline]
    fn must_yield(&self, state: &ProducerState) -> bool {
        let has_run_long = state.pace.records_since >= MIN_RECORDS_PER_YIELD
            && state.pace.yielded_at_ms != self.wall_clock_ms;
        has_run_long || state.accumulator.newly_sealed_bytes >= MAX_SEALED_BYTES_PER_YIELD
    }

    pub(super) fn check_record(&self) -> Result<()> {
        if let Some(PartitionTarget::Partition(partition)) = self.target
            && partition < 0
        {
            return Err(negative("partition", partition.into()));
        }
        if self.parts.timestamp < 0 {
            return Err(negative("timestamp", self.parts.timestamp));
        }
        let options = &self.shared.options;
        let size = self.parts.size_alone();
        if size > options.max_request_size {
            return Err(too_large(
                size,
                "max.request.size",
                options.max_request_size,
            ));
        }
        if size + BATCH_OVERHEAD > options.buffer_memory {
            return Err(too_large(size, "buffer.memory", options.buffer_memory));
        }
        Ok(())
    }
}

fn negative(field: &str, value: i64) -> Error {
    let cause = format_args!("a record's {field} cannot be negative, as {value} is");
    Error::new(ErrorKind::InvalidUse, cause)
}

fn too_large(size: usize, setting: &str, limit: usize) -> Error {
    let cause =
        format_args!("the record takes {size} bytes, which is too much for {setting} ({limit})");
    Error::new(ErrorKind::TooLarge, cause)
}
