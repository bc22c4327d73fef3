//! The [`RecordAccumulator`]: each partition's open batch, the choice of partition, and the budget
//! of `buffer.memory`. It does no I/O and reads no clock.
//!
//! A sealed batch leaves for the sender at once, as an [`AccumulatorEvent`]. Only its id and its
//! charge to the budget stay here, until the sender reports its result.

mod budget;
mod topic;

use std::{
    collections::BTreeMap,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};

pub(super) use self::budget::BufferPressure;
use self::{
    budget::{BufferBudget, RoomRequest},
    topic::AccumulatorTopic,
};
use super::{
    Delivery,
    batch::{BATCH_OVERHEAD, BatchId, CompletedBatches, PartitionSlot, ProducerBatch, SendOrigin},
    delivery::BatchPromise,
    options::ProducerOptions,
    partitioner::PartitionTarget,
};
use crate::{
    error::ErrorKind,
    record::{BatchBuilder, BufferPool, RecordParts},
    types::TopicPartition,
};

const SMALLEST_BUFFER: usize = 512;
/// About what the replies to one broker's requests free at once.
const IDLE_BUFFERS: usize = 6 << 20;
/// A partition that has had batches for this long after their linger, and has written none, has
/// stalled.
pub(super) const STALLED_AFTER: Duration = Duration::from_secs(1);

pub(super) struct RecordAccumulator {
    topics: BTreeMap<Arc<str>, AccumulatorTopic>,
    partitions: Vec<AccumulatorPartition>,
    /// The slots of topics that were removed.
    free_slots: Vec<PartitionSlot>,
    /// Idle topics that have been sent to again, for the sender to track.
    pub(super) woken_topics: Vec<Arc<str>>,
    pool: BufferPool,
    pub(super) budget: BufferBudget,
    /// No batch of several records is larger.
    batch_limit: usize,
    linger: Duration,
    /// Only the sender knows whether a broker is busy, so it must then hear of each new batch.
    lingers_only_while_busy: bool,
    /// `partitioner.adaptive.partitioning.enable` and `partitioner.availability.timeout.ms`.
    adaptive: bool,
    availability_timeout: Option<Duration>,
    /// `client.rack`, under `partitioner.rack.aware`.
    preferred_rack: Option<String>,
    rng: StdRng,
    next_batch: u64,
    /// No batch below this one is open.
    sealed_below: BatchId,
    /// Every batch without a result, open or with the sender. `flush` waits on this.
    unsettled: BTreeMap<BatchId, PartitionSlot>,
    events: Vec<AccumulatorEvent>,
    /// When the sender will take the events without being woken.
    sender_wakes_at: Option<Instant>,
    sender_needed: bool,
    /// Bytes sealed since the sender last took the events.
    pub(super) newly_sealed_bytes: usize,
}

/// What the sender has yet to hear of, in order.
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost an allocation for each batch"
)]
pub(super) enum AccumulatorEvent {
    /// Repeated when a record that has waited moves the batch's delivery deadline forward.
    Opened(BatchOpening),
    Sealed(ProducerBatch),
}

#[derive(Clone)]
pub(super) struct BatchOpening {
    pub(super) slot: PartitionSlot,
    pub(super) partition: TopicPartition,
    pub(super) id: BatchId,
    pub(super) origin: SendOrigin,
    pub(super) linger_until: Instant,
}

/// Why a record cannot be appended yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AppendError {
    NoMetadata,
    /// The topic has only this many partitions.
    NoSuchPartition(usize),
    BufferFull,
    /// What room there is must stay free for partitions that have not stalled.
    PartitionStalled,
}

/// The circumstances of an append that may open a batch.
#[derive(Clone, Copy)]
pub(super) struct AppendContext {
    pub(super) now: Instant,
    pub(super) origin: SendOrigin,
    /// The send is the first of those that wait for room.
    pub(super) is_first_in_line: bool,
}

impl AppendContext {
    /// For a send that starts now.
    pub(super) fn at(now: Instant) -> Self {
        Self {
            now,
            origin: SendOrigin::at(now),
            is_first_in_line: false,
        }
    }
}

struct AccumulatorPartition {
    name: TopicPartition,
    open: Option<OpenProducerBatch>,
    /// What recent batches came to, and so the capacity to start with.
    usual_size: usize,
    has_leader: bool,
    /// Its batches without an outcome, and since when none has been written.
    backlog: usize,
    waiting_since: Option<Instant>,
    /// The memory of its sealed batches.
    held: usize,
    /// Its last batch ran out of time, so the next is not expected to do better.
    has_timed_out: bool,
}

struct OpenProducerBatch {
    builder: BatchBuilder,
    promise: BatchPromise,
    opening: BatchOpening,
}

impl RecordAccumulator {
    pub(super) fn new(options: &ProducerOptions, seed: u64) -> Self {
        let affordable = options.buffer_memory.saturating_sub(BATCH_OVERHEAD);
        Self {
            topics: BTreeMap::new(),
            partitions: Vec::new(),
            free_slots: Vec::new(),
            woken_topics: Vec::new(),
            pool: BufferPool::new(IDLE_BUFFERS.min(options.buffer_memory)),
            budget: BufferBudget::new(options.buffer_memory),
            batch_limit: options
                .batch_size
                .min(options.max_request_size)
                .min(affordable),
            linger: options.linger,
            lingers_only_while_busy: options.lingers_only_while_busy,
            adaptive: options.adaptive_partitioning,
            availability_timeout: options.availability_timeout,
            preferred_rack: options.preferred_rack.clone(),
            rng: StdRng::seed_from_u64(seed),
            next_batch: 0,
            sealed_below: BatchId(0, 0),
            unsettled: BTreeMap::new(),
            events: Vec::new(),
            sender_wakes_at: None,
            sender_needed: false,
            newly_sealed_bytes: 0,
        }
    }

    /// The path of nearly every record: its partition has an open batch with room.
    #[inline(always)]
    pub(super) fn append_to_open(
        &mut self,
        topic: &str,
        target: PartitionTarget,
        record: &RecordParts<'_>,
    ) -> Option<Delivery> {
        let topic = self.topics.get_mut(topic)?;
        let open = self.partitions[topic.slot(target)?].open.as_mut()?;
        let index = open.builder.try_append(record)?;
        if matches!(target, PartitionTarget::RoundRobin) {
            topic.round_robin_turn = topic.round_robin_turn.wrapping_add(1);
        }
        Some(open.promise.delivery(index, record.timestamp))
    }

    /// Grows, seals and opens batches as needed. The record alone must be within the limits.
    pub(super) fn append(
        &mut self,
        name: &str,
        target: PartitionTarget,
        record: &RecordParts<'_>,
        context: AppendContext,
    ) -> Result<Delivery, AppendError> {
        let AppendContext {
            now,
            origin,
            is_first_in_line,
        } = context;
        loop {
            let slot = self.choose_partition(name, target, now)?;
            if let Some(delivery) = self.append_to_open(name, target, record) {
                self.after_append(slot, origin, now);
                return Ok(delivery);
            }
            let partition = &mut self.partitions[slot];
            let is_stalled = partition.is_stalled(self.linger, now);
            let request = RoomRequest {
                held: partition.held,
                is_stalled,
                is_first_in_line,
            };
            let Some(open) = &mut partition.open else {
                self.open_batch(slot, record.size_alone(), context, request)?;
                continue;
            };
            let needed = open.builder.size_with(record);
            if needed > self.batch_limit {
                self.seal_slot(slot, true);
                continue;
            }
            let capacity = needed.next_power_of_two().min(self.batch_limit);
            let growth = capacity - open.builder.capacity();
            if !self.budget.try_reserve(growth, request) {
                return Err(lack_of_room(request));
            }
            open.builder.set_capacity(capacity);
        }
    }

    /// Opens a batch whose first record takes `size` bytes.
    fn open_batch(
        &mut self,
        slot: PartitionSlot,
        size: usize,
        context: AppendContext,
        request: RoomRequest,
    ) -> Result<(), AppendError> {
        let AppendContext { now, origin, .. } = context;
        let partition = &mut self.partitions[slot];
        // Few distinct capacities, so that buffers are recycled.
        let ceiling = if size <= self.batch_limit {
            self.batch_limit
        } else {
            self.budget.limit - BATCH_OVERHEAD
        };
        let rounded = |size: usize| size.max(SMALLEST_BUFFER).next_power_of_two().min(ceiling);
        let expected = if partition.has_timed_out {
            size
        } else {
            size.max(partition.usual_size)
        };
        let mut capacity = rounded(expected);
        if !self.budget.try_reserve(capacity + BATCH_OVERHEAD, request) {
            capacity = rounded(size);
            if !self.budget.try_reserve(capacity + BATCH_OVERHEAD, request) {
                return Err(lack_of_room(request));
            }
        }

        let id = BatchId(self.next_batch, 0);
        let linger_until = now + self.linger;
        self.next_batch += 1;
        self.unsettled.insert(id, slot);
        partition.backlog += 1;
        partition.waiting_since.get_or_insert(now);
        let opening = BatchOpening {
            slot,
            partition: partition.name.clone(),
            id,
            origin,
            linger_until,
        };
        self.events.push(AccumulatorEvent::Opened(opening.clone()));
        if self.lingers_only_while_busy || self.sender_wakes_at.is_none_or(|at| at > linger_until) {
            self.sender_needed = true;
        }
        let builder = BatchBuilder::new(&self.pool, capacity);
        partition.open = Some(OpenProducerBatch {
            builder,
            promise: BatchPromise::default(),
            opening,
        });
        Ok(())
    }

    fn after_append(&mut self, slot: PartitionSlot, origin: SendOrigin, now: Instant) {
        let Some(open) = &mut self.partitions[slot].open else {
            return;
        };
        // A send that had to wait brings its earlier deadline along.
        if origin.started < now {
            self.sender_needed = true;
        }
        if origin.started < open.opening.origin.started {
            open.opening.origin = origin;
            self.events
                .push(AccumulatorEvent::Opened(open.opening.clone()));
        }
        if open.builder.size() >= self.batch_limit {
            self.seal_slot(slot, true);
        }
    }

    /// Seals the batch, if it is still open. The sender calls this, and so need not be woken.
    pub(super) fn seal(&mut self, slot: PartitionSlot, id: BatchId) {
        if self.partitions[slot]
            .open
            .as_ref()
            .is_some_and(|open| open.opening.id == id)
        {
            let needed = self.sender_needed;
            self.seal_slot(slot, false);
            self.sender_needed = needed;
        }
    }

    /// Seals every open batch, and returns an id that all batches so far are below.
    pub(super) fn seal_all(&mut self) -> BatchId {
        let end = BatchId(self.next_batch, 0);
        let mut slots = Vec::new();
        for (_, &slot) in self.unsettled.range(self.sealed_below..) {
            slots.push(slot);
        }
        for slot in slots {
            self.seal_slot(slot, false);
        }
        self.sealed_below = end;
        end
    }

    fn seal_slot(&mut self, slot: PartitionSlot, is_full: bool) {
        let partition = &mut self.partitions[slot];
        let Some(OpenProducerBatch {
            builder,
            promise,
            opening,
        }) = partition.open.take()
        else {
            return;
        };
        let size = builder.size();
        partition.usual_size = size.max(partition.usual_size / 4 * 3).min(self.batch_limit);
        if let Some(topic) = self.topics.get_mut(partition.name.topic()) {
            topic.note_sealed(slot, size, is_full, self.batch_limit);
        }
        let batch = ProducerBatch::new(opening.id, slot, builder, promise, opening.origin);
        partition.held += batch.memory;
        self.events.push(AccumulatorEvent::Sealed(batch));
        self.newly_sealed_bytes += size;
        self.sender_needed = true;
    }

    pub(super) fn is_settled_below(&self, id: BatchId) -> bool {
        self.unsettled
            .keys()
            .next()
            .is_none_or(|oldest| *oldest >= id)
    }

    /// The partition of the oldest batch that has no outcome.
    pub(super) fn oldest_slot(&self) -> Option<PartitionSlot> {
        self.unsettled.values().next().copied()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsettled.is_empty()
    }

    #[cfg(test)]
    pub(super) fn slot_count(&self) -> usize {
        self.partitions.len()
    }

    /// Whether something has happened that the sender task must be woken for.
    #[inline]
    pub(super) fn is_sender_needed(&self) -> bool {
        self.sender_needed
    }

    pub(super) fn note_sender_woken(&mut self) {
        self.sender_needed = false;
    }

    /// Swaps the events for the sender's empty list, so that neither is allocated again.
    pub(super) fn take_events(&mut self, empty: &mut Vec<AccumulatorEvent>, now: Instant) {
        mem::swap(&mut self.events, empty);
        self.sender_wakes_at = Some(now);
        self.newly_sealed_bytes = 0;
    }

    /// Notes when the sender will wake, and returns that time: `planned`, or the end of the linger
    /// of a batch that was opened since the sender took the events.
    pub(super) fn sender_sleeps(&mut self, planned: Instant) -> Instant {
        let mut wake_at = planned;
        for event in &self.events {
            if let AccumulatorEvent::Opened(opening) = event {
                wake_at = wake_at.min(opening.linger_until);
            }
        }
        self.sender_wakes_at = Some(wake_at);
        wake_at
    }

    /// Gives back the memory of batches that have their result, and notes which partitions move.
    pub(super) fn record_outcomes(&mut self, completed: &CompletedBatches, now: Instant) {
        for &(slot, id) in &completed.new_halves {
            self.unsettled.insert(id, slot);
            self.partitions[slot].backlog += 1;
        }
        for &(slot, growth) in &completed.growth {
            self.budget.used = self.budget.used.saturating_add_signed(growth);
            self.partitions[slot].held = self.partitions[slot].held.saturating_add_signed(growth);
        }
        for (batch, outcome) in &completed.settled {
            self.unsettled.remove(&batch.id);
            self.budget.used = self.budget.used.saturating_sub(batch.memory);
            let partition = &mut self.partitions[batch.slot];
            partition.held = partition.held.saturating_sub(batch.memory);
            partition.backlog = partition.backlog.saturating_sub(1);
            partition.has_timed_out = outcome
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::Timeout);
            if partition.backlog == 0 {
                partition.waiting_since = None;
            } else if outcome.is_ok() {
                partition.waiting_since = Some(now);
            }
        }
    }
}

fn lack_of_room(request: RoomRequest) -> AppendError {
    if request.is_stalled {
        AppendError::PartitionStalled
    } else {
        AppendError::BufferFull
    }
}

impl AccumulatorPartition {
    fn new(name: TopicPartition) -> Self {
        Self {
            name,
            open: None,
            usual_size: 0,
            has_leader: false,
            backlog: 0,
            waiting_since: None,
            held: 0,
            has_timed_out: false,
        }
    }

    fn is_stalled(&self, linger: Duration, now: Instant) -> bool {
        let is_overdue = |since| self.has_timed_out || now >= since + linger + STALLED_AFTER;
        !self.has_leader || self.waiting_since.is_some_and(is_overdue)
    }
}
