//! The accumulator's topics: their partitions, the choice among those, and which topics are idle.

use std::{mem, sync::Arc, time::Instant};

use rand::{Rng, rngs::StdRng};

use super::{AccumulatorPartition, AppendError, RecordAccumulator};
use crate::{
    network::Metadata,
    producer::{
        batch::{BATCH_OVERHEAD, PartitionSlot},
        partitioner::PartitionTarget,
        send::usable_partitions,
    },
    types::{PartitionInfo, TopicPartition},
};

/// The sticky partition is drawn from this many neighbours, which bounds the cost in a large topic.
const STICKY_SAMPLE: usize = 128;

#[derive(Default)]
pub(super) struct AccumulatorTopic {
    /// Empty until the metadata is known.
    partitions: Arc<[PartitionInfo]>,
    /// By partition number. Slots outlive the metadata, because the sender's sequences must.
    slots: Vec<PartitionSlot>,
    /// The slots of the partitions that have leaders, or all slots if none has.
    available: Vec<PartitionSlot>,
    /// Those whose leader is in the preferred rack (KIP-1123).
    local: Vec<PartitionSlot>,
    pub(super) round_robin_turn: usize,
    /// Where records without a key go, and how many bytes have been sealed there (KIP-794).
    pub(super) sticky: Option<PartitionSlot>,
    pub(super) sticky_bytes: usize,
    /// It was sent to since the last search for idle topics.
    used_lately: bool,
    /// It has gone unused for `metadata.max.idle.ms`.
    is_idle: bool,
}

impl RecordAccumulator {
    pub(super) fn choose_partition(
        &mut self,
        name: &str,
        target: PartitionTarget,
        now: Instant,
    ) -> Result<PartitionSlot, AppendError> {
        let topic = match self.topics.get_mut(name) {
            Some(topic) if !topic.partitions.is_empty() => topic,
            _ => return Err(AppendError::NoMetadata),
        };
        topic.used_lately = true;
        if topic.is_idle {
            topic.is_idle = false;
            self.woken_topics.push(name.into());
        }
        let is_budget_tight = self.budget.needs_reserve(self.batch_limit + BATCH_OVERHEAD);
        let may_get_no_room = |slot: PartitionSlot| {
            is_budget_tight && self.partitions[slot].is_stalled(self.linger, now)
        };
        if topic.sticky.is_some_and(may_get_no_room) {
            topic.sticky = None;
        }
        if matches!(target, PartitionTarget::Sticky) && topic.sticky.is_none() {
            let backlog = |slot: PartitionSlot| {
                if self.adaptive {
                    self.partitions[slot].backlog
                } else {
                    0
                }
            };
            let is_unavailable = |slot: PartitionSlot| match (
                self.partitions[slot].waiting_since,
                self.availability_timeout,
            ) {
                (Some(since), Some(timeout)) => now > since + timeout + self.linger,
                _ => false,
            };
            let is_avoided =
                |slot| (self.adaptive && is_unavailable(slot)) || may_get_no_room(slot);
            topic.draw_sticky(&mut self.rng, backlog, is_avoided);
        }
        topic
            .slot(target)
            .ok_or(AppendError::NoSuchPartition(topic.partitions.len()))
    }

    /// The topic's partitions, if they are known.
    pub(in crate::producer) fn partitions_of(&self, topic: &str) -> Option<Arc<[PartitionInfo]>> {
        match self.topics.get(topic) {
            Some(topic) if !topic.partitions.is_empty() => Some(topic.partitions.clone()),
            _ => None,
        }
    }

    /// Takes a topic into use, with its partitions as far as they are known.
    pub(in crate::producer) fn use_topic(&mut self, name: &Arc<str>, metadata: &Metadata) {
        let topic = self.topics.entry(name.clone()).or_default();
        topic.used_lately = true;
        topic.is_idle = false;
        let partitions = usable_partitions(metadata, name);
        topic.set_partitions(name, partitions, &mut self.partitions, &mut self.free_slots);
        topic.find_local(metadata, self.preferred_rack.as_deref());
    }

    /// Brings the topics in use up to date.
    pub(in crate::producer) fn update_partitions(&mut self, metadata: &Metadata) {
        for (name, topic) in &mut self.topics {
            if !topic.partitions.is_empty() {
                let partitions = usable_partitions(metadata, name);
                topic.set_partitions(name, partitions, &mut self.partitions, &mut self.free_slots);
                topic.find_local(metadata, self.preferred_rack.as_deref());
            }
        }
    }

    /// Marks the topics that were not used since the last call as idle, and names all that are
    /// idle.
    pub(in crate::producer) fn find_idle_topics(&mut self) -> Vec<Arc<str>> {
        let mut idle = Vec::new();
        for (name, topic) in &mut self.topics {
            let is_busy = topic
                .slots
                .iter()
                .any(|slot| self.partitions[*slot].backlog > 0);
            let was_used = mem::take(&mut topic.used_lately);
            if !was_used && !is_busy {
                topic.is_idle = true;
                idle.push(name.clone());
            }
        }
        idle
    }

    /// The slots of a topic, if it is idle.
    pub(in crate::producer) fn slots_if_idle(&self, name: &str) -> Option<&[PartitionSlot]> {
        match self.topics.get(name) {
            Some(topic) if topic.is_idle => Some(&topic.slots),
            _ => None,
        }
    }

    /// Frees an idle topic's slots for other topics.
    pub(in crate::producer) fn remove_topic(&mut self, name: &str) {
        if let Some(topic) = self.topics.remove(name) {
            self.free_slots.extend(topic.slots);
        }
    }
}

impl AccumulatorTopic {
    #[inline]
    pub(super) fn slot(&self, target: PartitionTarget) -> Option<PartitionSlot> {
        let slots = self.slots.get(..self.partitions.len())?;
        match target {
            PartitionTarget::Sticky => self.sticky,
            PartitionTarget::Hash(hash) => {
                let number = hash.checked_rem(slots.len() as u32)?;
                slots.get(number as usize).copied()
            }
            PartitionTarget::Partition(number) => slots.get(usize::try_from(number).ok()?).copied(),
            PartitionTarget::RoundRobin => {
                let index = self.round_robin_turn.checked_rem(self.available.len())?;
                self.available.get(index).copied()
            }
        }
    }

    /// The sticky partition changes after `batch.size` bytes. Counting bytes and not batches keeps
    /// a slow broker, whose batches fill up, from getting more records (KIP-794).
    pub(super) fn note_sealed(
        &mut self,
        slot: PartitionSlot,
        size: usize,
        is_full: bool,
        batch_limit: usize,
    ) {
        if self.sticky == Some(slot) {
            self.sticky_bytes += size;
            if is_full || self.sticky_bytes >= batch_limit {
                self.sticky = None;
            }
        }
    }

    /// Draws the next sticky partition. A partition's chance falls with its backlog, so that a slow
    /// broker gets fewer records (KIP-794). One to be avoided is drawn only if all are, and one in
    /// another rack only if all in the preferred rack are to be avoided.
    fn draw_sticky(
        &mut self,
        rng: &mut StdRng,
        backlog: impl Fn(PartitionSlot) -> usize,
        is_avoided: impl Fn(PartitionSlot) -> bool,
    ) {
        let slots = if self.local.iter().copied().all(&is_avoided) {
            &self.available
        } else {
            &self.local
        };
        let start = rng.next_u64() as usize % slots.len();
        let (before, after) = slots.split_at(start);
        let sample = after.iter().chain(before).copied().take(STICKY_SAMPLE);
        let are_all_avoided = sample.clone().all(&is_avoided);
        let candidates = sample.filter(|&slot| are_all_avoided || !is_avoided(slot));

        let longest_backlog = candidates.clone().map(&backlog).max().unwrap_or(0);
        let weight = |slot| (longest_backlog + 1 - backlog(slot)) as u64;
        let mut draw = rng.next_u64() % candidates.clone().map(weight).sum::<u64>();
        for slot in candidates {
            if draw < weight(slot) {
                self.sticky = Some(slot);
                break;
            }
            draw -= weight(slot);
        }
        self.sticky_bytes = 0;
    }

    fn find_local(&mut self, metadata: &Metadata, rack: Option<&str>) {
        self.local.clear();
        if rack.is_none() {
            return;
        }
        for (info, &slot) in self.partitions.iter().zip(&self.slots) {
            let leader = info.leader.and_then(|id| metadata.brokers.get(&id));
            if leader.is_some_and(|leader| leader.rack.as_deref() == rack) {
                self.local.push(slot);
            }
        }
    }

    /// Takes in the metadata's partitions, and gives each new one a slot in `table`.
    fn set_partitions(
        &mut self,
        name: &Arc<str>,
        partitions: &[PartitionInfo],
        table: &mut Vec<AccumulatorPartition>,
        free_slots: &mut Vec<PartitionSlot>,
    ) {
        if *self.partitions == *partitions {
            return;
        }
        self.partitions = partitions.into();
        for number in self.slots.len()..partitions.len() {
            let partition =
                AccumulatorPartition::new(TopicPartition::new(name.clone(), number as i32));
            if let Some(slot) = free_slots.pop() {
                table[slot] = partition;
                self.slots.push(slot);
            } else {
                self.slots.push(table.len());
                table.push(partition);
            }
        }
        let has_no_leaders = partitions.iter().all(|info| info.leader.is_none());
        self.available.clear();
        for (info, &slot) in partitions.iter().zip(&self.slots) {
            table[slot].has_leader = info.leader.is_some();
            if has_no_leaders || info.leader.is_some() {
                self.available.push(slot);
            }
        }
        if self
            .sticky
            .is_some_and(|slot| !self.available.contains(&slot))
        {
            self.sticky = None;
        }
    }
}
