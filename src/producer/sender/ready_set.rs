//! Which queues the sender must look at, so that a step costs what has happened and not what is waiting.

use std::{collections::BTreeSet, mem, time::Instant};

use crate::producer::batch::PartitionSlot;

#[derive(Default)]
pub(super) struct ReadySet {
    stirred: Vec<PartitionSlot>,
    /// Every queue with batches has one, since every batch has a deadline.
    alarms: BTreeSet<(Instant, PartitionSlot)>,
    alarm_by_slot: Vec<Option<Instant>>,
}

impl ReadySet {
    /// Something has happened to this queue.
    pub(super) fn mark_dirty(&mut self, slot: PartitionSlot) {
        self.stirred.push(slot);
    }

    /// Something has happened that any queue may be waiting for.
    pub(super) fn mark_all_dirty(&mut self) {
        self.stirred
            .extend(self.alarms.iter().map(|&(_, slot)| slot));
    }

    /// The queues that have batches.
    pub(super) fn busy_slots(&self) -> impl Iterator<Item = PartitionSlot> {
        self.alarms.iter().map(|&(_, slot)| slot)
    }

    /// The queues to look at now. Each must then have its alarm set.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<PartitionSlot> {
        let mut due = mem::take(&mut self.stirred);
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
        self.alarm_by_slot
            .resize(self.alarm_by_slot.len().max(slot + 1), None);
        let former = mem::replace(&mut self.alarm_by_slot[slot], alarm);
        if former != alarm {
            former.inspect(|&at| _ = self.alarms.remove(&(at, slot)));
            self.alarms.extend(alarm.map(|at| (at, slot)));
        }
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|&(at, _)| at)
    }
}
