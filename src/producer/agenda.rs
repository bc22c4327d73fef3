//! Which queues the sender must look at, so that a step costs what has happened and not what is waiting.

use std::{collections::BTreeSet, mem, time::Instant};

use super::batch::Slot;

#[derive(Default)]
pub(super) struct Agenda {
    stirred: Vec<Slot>,
    /// Every queue with batches has one, since every batch has a deadline.
    alarms: BTreeSet<(Instant, Slot)>,
    alarm_by_slot: Vec<Option<Instant>>,
}

impl Agenda {
    /// Something has happened to this queue.
    pub(super) fn stir(&mut self, slot: Slot) {
        self.stirred.push(slot);
    }

    /// Something has happened that any queue may be waiting for.
    pub(super) fn stir_all(&mut self) {
        self.stirred
            .extend(self.alarms.iter().map(|&(_, slot)| slot));
    }

    /// The queues that have batches.
    pub(super) fn busy_slots(&self) -> impl Iterator<Item = Slot> {
        self.alarms.iter().map(|&(_, slot)| slot)
    }

    /// The queues to look at now. Each must then have its alarm set.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<Slot> {
        let mut due = mem::take(&mut self.stirred);
        due.extend(
            self.alarms
                .range(..=(now, Slot::MAX))
                .map(|&(_, slot)| slot),
        );
        due.sort_unstable();
        due.dedup();
        due
    }

    pub(super) fn set_alarm(&mut self, slot: Slot, alarm: Option<Instant>) {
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
