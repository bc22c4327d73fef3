//! A topic's partitions in the accumulator, and the choice among them.

use std::sync::Arc;

use rand::{Rng, rngs::StdRng};

use super::AccumulatorPartition;
use crate::{
    producer::{batch::PartitionSlot, partitioner::PartitionTarget},
    types::{PartitionInfo, TopicPartition},
};

/// The sticky partition is drawn from this many neighbours, which bounds the cost in a large topic.
const STICKY_SAMPLE: usize = 128;

#[derive(Default)]
pub(super) struct AccumulatorTopic {
    /// Empty until the metadata is known.
    pub(super) partitions: Arc<[PartitionInfo]>,
    /// By partition number. Slots outlive the metadata, because the sender's sequences must.
    pub(super) slots: Vec<PartitionSlot>,
    /// The slots of the partitions that have leaders, or all slots if none has.
    available: Vec<PartitionSlot>,
    pub(super) round_robin_turn: usize,
    /// Where records without a key go, and how many bytes have been sealed there (KIP-794).
    pub(super) sticky: Option<PartitionSlot>,
    pub(super) sticky_bytes: usize,
    /// It was sent to since the last search for idle topics.
    pub(super) used_lately: bool,
    /// It has gone unused for `metadata.max.idle.ms`.
    pub(super) is_idle: bool,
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

    /// Draws the next sticky partition. A partition's chance falls with its backlog, so that a slow
    /// broker gets fewer records (KIP-794). One to be avoided is drawn only if all are.
    pub(super) fn draw_sticky(
        &mut self,
        rng: &mut StdRng,
        backlog: impl Fn(PartitionSlot) -> usize,
        is_avoided: impl Fn(PartitionSlot) -> bool,
    ) {
        let start = rng.next_u64() as usize % self.available.len();
        let (before, after) = self.available.split_at(start);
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

    /// Takes in the metadata's partitions, and gives each new one a slot in `table`.
    pub(super) fn set_partitions(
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
