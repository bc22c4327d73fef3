//! The open batch of each partition, and the choice among partitions. No I/O and no clock.

mod budget;

use std::{
    collections::BTreeMap,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{Rng, SeedableRng, rngs::StdRng};

pub(super) use self::budget::BufferPressure;
use self::budget::{BufferBudget, RoomRequest};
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
    types::{PartitionInfo, TopicPartition},
};

const SMALLEST_BUFFER: usize = 512;
/// About what the replies to one broker's requests free at once.
const IDLE_BUFFERS: usize = 6 << 20;
/// The sticky partition is drawn from this many neighbours, so that a draw costs no more in a large topic.
const STICKY_SAMPLE: usize = 128;
/// A partition that has had batches for this long after their linger, and has written none, has stalled.
pub(super) const STALLED_AFTER: Duration = Duration::from_secs(1);

pub(super) struct RecordAccumulator {
    topics: BTreeMap<Arc<str>, AccumulatorTopic>,
    partitions: Vec<AccumulatorPartition>,
    /// Those of topics that were removed, to be used again.
    free_slots: Vec<PartitionSlot>,
    /// Idle topics that have been sent to again, for the sender to track.
    pub(super) woken_topics: Vec<Arc<str>>,
    pool: BufferPool,
    pub(super) budget: BufferBudget,
    /// No batch of several records is larger.
    batch_limit: usize,
    linger: Duration,
    adaptive: bool,
    availability_timeout: Option<Duration>,
    rng: StdRng,
    next_batch: u64,
    /// No batch below this one is open.
    sealed_below: BatchId,
    unsettled: BTreeMap<BatchId, PartitionSlot>,
    events: Vec<AccumulatorEvent>,
    /// When the sender will look at the news in any case.
    sender_wakes_at: Option<Instant>,
    sender_needed: bool,
    /// Bytes sealed since the sender last took the news.
    pub(super) fresh_bytes: usize,
}

/// What the sender has yet to hear of, in order.
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost an allocation for each batch"
)]
pub(super) enum AccumulatorEvent {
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

#[derive(Default)]
struct AccumulatorTopic {
    /// Empty until the metadata is known.
    layout: Arc<[PartitionInfo]>,
    /// By partition number. They outlive the metadata, as the sequences that hang on them must.
    slots: Vec<PartitionSlot>,
    /// The slots of the partitions that have leaders, or all of them if none has.
    led: Vec<PartitionSlot>,
    turn: usize,
    sticky: Option<PartitionSlot>,
    sticky_bytes: usize,
    used_lately: bool,
    /// It has gone unused for `metadata.max.idle.ms`.
    is_idle: bool,
}

struct AccumulatorPartition {
    name: TopicPartition,
    open: Option<FillingBatch>,
    /// What recent batches came to, and so the capacity to start with.
    usual_size: usize,
    has_leader: bool,
    /// Its batches without an outcome, and since when none has been written.
    backlog: usize,
    stalled_since: Option<Instant>,
    /// The memory of those that are sealed.
    held: usize,
    /// Its last batch ran out of time, so the next is not expected to do better.
    has_timed_out: bool,
}

struct FillingBatch {
    builder: BatchBuilder,
    promise: BatchPromise,
    about: BatchOpening,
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
            adaptive: options.adaptive_partitioning,
            availability_timeout: options.availability_timeout,
            rng: StdRng::seed_from_u64(seed),
            next_batch: 0,
            sealed_below: BatchId(0, 0),
            unsettled: BTreeMap::new(),
            events: Vec::new(),
            sender_wakes_at: None,
            sender_needed: false,
            fresh_bytes: 0,
        }
    }

    /// The path of nearly every record: its partition has an open batch with room.
    #[inline]
    pub(super) fn append_to_open(
        &mut self,
        topic: &str,
        target: PartitionTarget,
        record: &RecordParts<'_>,
    ) -> Option<Delivery> {
        let topic = self.topics.get_mut(topic)?;
        let open = self.partitions[topic.slot(target)?].open.as_mut()?;
        let index = open.builder.try_append(record)?;
        topic.turn = topic
            .turn
            .wrapping_add(usize::from(matches!(target, PartitionTarget::RoundRobin)));
        Some(open.promise.delivery(index, record.timestamp))
    }

    /// Grows, seals and opens batches as needed. The record alone must be within the limits.
    pub(super) fn append(
        &mut self,
        name: &str,
        target: PartitionTarget,
        record: &RecordParts<'_>,
        (now, origin): (Instant, SendOrigin),
        first_in_line: bool,
    ) -> Result<Delivery, AppendError> {
        loop {
            let slot = self.choose(name, target, now)?;
            if let Some(delivery) = self.append_to_open(name, target, record) {
                self.after_append(slot, origin, now);
                return Ok(delivery);
            }
            let partition = &mut self.partitions[slot];
            let is_stalled = partition.is_stalled(self.linger, now);
            let applicant = RoomRequest {
                held: partition.held,
                is_stalled,
                is_first_in_line: first_in_line,
            };
            let Some(open) = &mut partition.open else {
                self.open(slot, record.size_alone(), (now, origin), applicant)?;
                continue;
            };
            let needed = open.builder.size_with(record);
            if needed > self.batch_limit {
                self.seal_slot(slot, true);
                continue;
            }
            let capacity = needed.next_power_of_two().min(self.batch_limit);
            if !self
                .budget
                .take(capacity - open.builder.capacity(), applicant)
            {
                return Err(lack_of_room(applicant));
            }
            open.builder.set_capacity(capacity);
        }
    }

    fn choose(
        &mut self,
        name: &str,
        target: PartitionTarget,
        now: Instant,
    ) -> Result<PartitionSlot, AppendError> {
        let topic = self
            .topics
            .get_mut(name)
            .filter(|topic| !topic.layout.is_empty())
            .ok_or(AppendError::NoMetadata)?;
        topic.used_lately = true;
        if mem::take(&mut topic.is_idle) {
            self.woken_topics.push(name.into());
        }
        let is_tight = self.budget.needs_reserve(self.batch_limit + BATCH_OVERHEAD);
        let may_get_no_room =
            |slot: &PartitionSlot| is_tight && self.partitions[*slot].is_stalled(self.linger, now);
        topic.sticky.take_if(|slot| may_get_no_room(slot));
        if matches!(target, PartitionTarget::Sticky) && topic.sticky.is_none() {
            // A partition's chance falls with its backlog, so that a slow broker gets less.
            let backlog = |slot: &PartitionSlot| {
                if self.adaptive {
                    self.partitions[*slot].backlog
                } else {
                    0
                }
            };
            let stalled = |slot: &PartitionSlot| {
                let since_and_limit = self.partitions[*slot]
                    .stalled_since
                    .zip(self.availability_timeout);
                let is_unavailable =
                    since_and_limit.is_some_and(|(since, limit)| now > since + limit + self.linger);
                (self.adaptive && is_unavailable) || may_get_no_room(slot)
            };
            let first = self.rng.next_u64() as usize % topic.led.len();
            let sample = || {
                topic.led[first..]
                    .iter()
                    .chain(&topic.led[..first])
                    .take(STICKY_SAMPLE)
            };
            let all_stalled = sample().all(stalled);
            let candidates = || sample().filter(|slot| all_stalled || !stalled(slot));
            let longest = candidates().map(backlog).max().unwrap_or(0);
            let weight = |slot| (longest + 1 - backlog(slot)) as u64;
            let mut draw = Some(self.rng.next_u64() % candidates().map(weight).sum::<u64>());
            let drawn = candidates().find(|slot| {
                draw = draw.and_then(|left| left.checked_sub(weight(slot)));
                draw.is_none()
            });
            (topic.sticky, topic.sticky_bytes) = (drawn.copied(), 0);
        }
        topic
            .slot(target)
            .ok_or(AppendError::NoSuchPartition(topic.layout.len()))
    }

    fn open(
        &mut self,
        slot: PartitionSlot,
        size: usize,
        when: (Instant, SendOrigin),
        applicant: RoomRequest,
    ) -> Result<(), AppendError> {
        let (partition, (now, origin)) = (&mut self.partitions[slot], when);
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
        let capacity = [rounded(expected), rounded(size)]
            .into_iter()
            .find(|capacity| self.budget.take(capacity + BATCH_OVERHEAD, applicant))
            .ok_or(lack_of_room(applicant))?;

        let (id, linger_until) = (BatchId(self.next_batch, 0), now + self.linger);
        self.next_batch += 1;
        self.unsettled.insert(id, slot);
        partition.backlog += 1;
        partition.stalled_since.get_or_insert(now);
        let about = BatchOpening {
            slot,
            partition: partition.name.clone(),
            id,
            origin,
            linger_until,
        };
        self.events.push(AccumulatorEvent::Opened(about.clone()));
        self.sender_needed |= self.sender_wakes_at.is_none_or(|at| at > linger_until);
        let builder = BatchBuilder::new(&self.pool, capacity);
        partition.open = Some(FillingBatch {
            builder,
            promise: BatchPromise::default(),
            about,
        });
        Ok(())
    }

    fn after_append(&mut self, slot: PartitionSlot, origin: SendOrigin, now: Instant) {
        let Some(open) = &mut self.partitions[slot].open else {
            return;
        };
        // A send that had to wait brings its earlier deadline along.
        self.sender_needed |= origin.started < now;
        if origin.started < open.about.origin.started {
            open.about.origin = origin;
            self.events
                .push(AccumulatorEvent::Opened(open.about.clone()));
        }
        if open.builder.size() >= self.batch_limit {
            self.seal_slot(slot, true);
        }
    }

    /// Seals the batch, if it is still open.
    pub(super) fn seal(&mut self, slot: PartitionSlot, id: BatchId) {
        if self.partitions[slot]
            .open
            .as_ref()
            .is_some_and(|open| open.about.id == id)
        {
            let needed = self.sender_needed;
            self.seal_slot(slot, false);
            self.sender_needed = needed;
        }
    }

    /// Seals every open batch, and returns an id that all batches so far are below.
    pub(super) fn seal_all(&mut self) -> BatchId {
        let end = BatchId(self.next_batch, 0);
        let newer = self
            .unsettled
            .range(mem::replace(&mut self.sealed_below, end)..);
        Vec::from_iter(newer.map(|(_, &slot)| slot))
            .into_iter()
            .for_each(|slot| self.seal_slot(slot, false));
        end
    }

    fn seal_slot(&mut self, slot: PartitionSlot, full: bool) {
        let partition = &mut self.partitions[slot];
        let Some(FillingBatch {
            builder,
            promise,
            about,
        }) = partition.open.take()
        else {
            return;
        };
        let size = builder.size();
        partition.usual_size = size.max(partition.usual_size / 4 * 3).min(self.batch_limit);
        if let Some(topic) = self
            .topics
            .get_mut(partition.name.topic())
            .filter(|topic| topic.sticky == Some(slot))
        {
            // Counting bytes rather than batches keeps a slow broker, whose batches fill up, from getting more.
            topic.sticky_bytes += size;
            topic
                .sticky
                .take_if(|_| full || topic.sticky_bytes >= self.batch_limit);
        }
        let batch = ProducerBatch::new(about.id, slot, builder, promise, about.origin);
        partition.held += batch.memory;
        self.events.push(AccumulatorEvent::Sealed(batch));
        self.fresh_bytes += size;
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

    /// Whether something has happened that the sender must be woken for.
    pub(super) fn take_sender_needed(&mut self) -> bool {
        mem::take(&mut self.sender_needed)
    }

    /// Swaps the news for the sender's empty list.
    pub(super) fn take_events(&mut self, empty: &mut Vec<AccumulatorEvent>, now: Instant) {
        mem::swap(&mut self.events, empty);
        (self.sender_wakes_at, self.fresh_bytes) = (Some(now), 0);
    }

    /// Notes that the sender sleeps until `planned`, or until the returned earlier time if there is news.
    pub(super) fn sender_sleeps(&mut self, planned: Instant) -> Instant {
        let lingers = self.events.iter().filter_map(|events| match events {
            AccumulatorEvent::Opened(opened) => Some(opened.linger_until),
            AccumulatorEvent::Sealed(_) => None,
        });
        *self
            .sender_wakes_at
            .insert(lingers.fold(planned, Instant::min))
    }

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
                partition.stalled_since = None;
            } else if outcome.is_ok() {
                partition.stalled_since = Some(now);
            }
        }
    }

    /// The topic's partitions, if they are known.
    pub(super) fn layout(&self, topic: &str) -> Option<Arc<[PartitionInfo]>> {
        self.topics
            .get(topic)
            .map(|topic| topic.layout.clone())
            .filter(|layout| !layout.is_empty())
    }

    /// Takes a topic into use, with its partitions as far as they are known.
    pub(super) fn use_topic(&mut self, name: &Arc<str>, layout: &[PartitionInfo]) {
        let topic = self.topics.entry(name.clone()).or_default();
        topic.used_lately = true;
        topic.is_idle = false;
        topic.set_partitions(name, layout, &mut self.partitions, &mut self.free_slots);
    }

    /// Brings the topics in use up to date.
    pub(super) fn update_partitions<'a>(
        &mut self,
        usable_partitions: impl Fn(&str) -> &'a [PartitionInfo],
    ) {
        for (name, topic) in self
            .topics
            .iter_mut()
            .filter(|(_, topic)| !topic.layout.is_empty())
        {
            topic.set_partitions(
                name,
                usable_partitions(name),
                &mut self.partitions,
                &mut self.free_slots,
            );
        }
    }

    /// Marks the topics that were not used since the last call as idle, and names all that are idle.
    pub(super) fn find_idle_topics(&mut self) -> Vec<Arc<str>> {
        let mut idle = Vec::new();
        for (name, topic) in &mut self.topics {
            let is_busy = topic
                .slots
                .iter()
                .any(|slot| self.partitions[*slot].backlog > 0);
            if !mem::take(&mut topic.used_lately) && !is_busy {
                topic.is_idle = true;
                idle.push(name.clone());
            }
        }
        idle
    }

    /// The slots of a topic, if it is idle.
    pub(super) fn slots_if_idle(&self, name: &str) -> Option<&[PartitionSlot]> {
        self.topics
            .get(name)
            .filter(|topic| topic.is_idle)
            .map(|topic| &topic.slots[..])
    }

    /// Frees an idle topic's slots for other topics.
    pub(super) fn remove_topic(&mut self, name: &str) {
        if let Some(topic) = self.topics.remove(name) {
            self.free_slots.extend(topic.slots);
        }
    }
}

fn lack_of_room(applicant: RoomRequest) -> AppendError {
    if applicant.is_stalled {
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
            stalled_since: None,
            held: 0,
            has_timed_out: false,
        }
    }

    fn is_stalled(&self, linger: Duration, now: Instant) -> bool {
        let is_overdue = |since| self.has_timed_out || now >= since + linger + STALLED_AFTER;
        !self.has_leader || self.stalled_since.is_some_and(is_overdue)
    }
}

impl AccumulatorTopic {
    #[inline]
    fn slot(&self, target: PartitionTarget) -> Option<PartitionSlot> {
        let slots = self.slots.get(..self.layout.len())?;
        match target {
            PartitionTarget::Sticky => self.sticky,
            PartitionTarget::Hash(hash) => slots
                .get(hash.checked_rem(slots.len() as u32)? as usize)
                .copied(),
            PartitionTarget::Partition(number) => slots.get(usize::try_from(number).ok()?).copied(),
            PartitionTarget::RoundRobin => self
                .led
                .get(self.turn.checked_rem(self.led.len())?)
                .copied(),
        }
    }

    fn set_partitions(
        &mut self,
        name: &Arc<str>,
        layout: &[PartitionInfo],
        partitions: &mut Vec<AccumulatorPartition>,
        free_slots: &mut Vec<PartitionSlot>,
    ) {
        if *self.layout == *layout {
            return;
        }
        self.layout = layout.into();
        for number in self.slots.len()..layout.len() {
            let partition =
                AccumulatorPartition::new(TopicPartition::new(name.clone(), number as i32));
            if let Some(slot) = free_slots.pop() {
                partitions[slot] = partition;
                self.slots.push(slot);
            } else {
                self.slots.push(partitions.len());
                partitions.push(partition);
            }
        }
        for (info, &slot) in layout.iter().zip(&self.slots) {
            partitions[slot].has_leader = info.leader.is_some();
        }
        let leaderless = layout.iter().all(|info| info.leader.is_none());
        let led = layout
            .iter()
            .zip(&self.slots)
            .filter(|(info, _)| leaderless || info.leader.is_some());
        self.led = led.map(|(_, slot)| *slot).collect();
        self.sticky.take_if(|slot| !self.led.contains(slot));
    }
}
