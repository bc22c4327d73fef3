//! Which queues the sender must review, so that a step costs what has happened and not what is
//! waiting.

use std::{collections::BTreeSet, mem, time::Instant};

use crate::producer::batch::PartitionSlot;

#[derive(Default)]
pub(super) struct ReadySet {
    dirty: Vec<PartitionSlot>,
    /// When each queue is next reviewed in any case. Every queue with batches has an alarm, since
    /// every batch has a deadline.
    alarms: BTreeSet<(Instant, PartitionSlot)>,
    alarm_by_slot: Vec<Option<Instant>>,
}

impl ReadySet {
    /// Something has happened to this queue.
    pub(super) fn mark_dirty(&mut self, slot: PartitionSlot) {
        self.dirty.push(slot);
    }

    /// Something has happened that any queue may be waiting for.
    pub(super) fn mark_all_dirty(&mut self) {
        self.dirty.extend(self.alarms.iter().map(|&(_, slot)| slot));
    }

    /// The queues that have batches.
    pub(super) fn busy_slots(&self) -> impl Iterator<Item = PartitionSlot> {
        self.alarms.iter().map(|&(_, slot)| slot)
    }

    /// The queues to review now. Each must then have its alarm set.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<PartitionSlot> {
        let mut due = mem::take(&mut self.dirty);
        due.extend(
            self.alarms
                .range(..=(now, PartitionSlot::MAX))
                .map(|&(_, slot)| slot),
        );
        due.sort_unstable();
        due.dedup();
        due
    }

    pub(super) fn set_alarm(&mut self, slot: PartitionSlot, alarm: Option<Instant>) {
        if slot >= self.alarm_by_slot.len() {
            self.alarm_by_slot.resize(slot + 1, None);
        }
        let former = mem::replace(&mut self.alarm_by_slot[slot], alarm);
        if former == alarm {
            return;
        }
        if let Some(at) = former {
            self.alarms.remove(&(at, slot));
        }
        if let Some(at) = alarm {
            self.alarms.insert((at, slot));
        }
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|&(at, _)| at)
    }
}
