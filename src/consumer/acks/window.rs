//! How the tasks that finish acks tell the consumer, without taking its lock.

use std::{
    mem,
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use crate::{
    consumer::signals::ConsumerSignals,
    fetch::{Room, age},
    metrics::{Meter, Timing},
    runtime::{Runtime, lock},
    types::TopicPartition,
};

pub(crate) struct AckWindow {
    changes: Mutex<AckChanges>,
    /// A ledger may have a dropped ack that `poll` has not reported.
    may_have_drops: AtomicBool,
    signals: Arc<ConsumerSignals>,
    /// Wrapped so that `Ack` and `Records` stay unwind-safe.
    meter: AssertUnwindSafe<Meter>,
    runtime: AssertUnwindSafe<Runtime>,
}

#[derive(Default)]
struct AckChanges {
    /// The partitions whose ledgers have changed since the last poll.
    partitions: Vec<TopicPartition>,
    /// What the live acks of former assignments hold.
    retired: Room,
    has_changed: bool,
    /// A poll waits for room.
    is_awaited: bool,
}

impl AckWindow {
    pub(crate) fn new(signals: Arc<ConsumerSignals>, meter: Meter, runtime: Runtime) -> Self {
        Self {
            changes: Mutex::default(),
            may_have_drops: false.into(),
            signals,
            meter: AssertUnwindSafe(meter),
            runtime: AssertUnwindSafe(runtime),
        }
    }

    /// A record with this timestamp is done.
    pub(super) fn record_age(&self, timestamp: i64) {
        let age = age(timestamp, self.runtime.wall_clock_ms());
        self.meter.record(Timing::RecordAge, age);
    }

    pub(super) fn list_as_changed(&self, name: &TopicPartition) {
        let mut changes = lock(&self.changes);
        changes.partitions.push(name.clone());
        self.announce(changes);
    }

    pub(super) fn change_retired(&self, before: Room, after: Room) {
        let mut changes = lock(&self.changes);
        changes.retired.records = changes.retired.records + after.records - before.records;
        changes.retired.bytes = changes.retired.bytes + after.bytes - before.bytes;
        self.announce(changes);
    }

    fn announce(&self, mut changes: MutexGuard<'_, AckChanges>) {
        changes.has_changed = true;
        let is_awaited = mem::take(&mut changes.is_awaited);
        drop(changes);
        if is_awaited {
            self.signals.poll_loop.wake();
        }
    }

    /// Swaps the changed partitions into the empty `names`. Returns what former assignments hold.
    pub(crate) fn take_changes(&self, names: &mut Vec<TopicPartition>) -> Room {
        let mut changes = lock(&self.changes);
        mem::swap(&mut changes.partitions, names);
        changes.has_changed = false;
        changes.retired
    }

    /// Has the next change wake the poll, or one that came since `take_changes`.
    pub(crate) fn wake_on_change(&self) {
        let mut changes = lock(&self.changes);
        changes.is_awaited = true;
        if changes.has_changed {
            self.announce(changes);
        }
    }

    pub(super) fn signal_drop(&self) {
        self.may_have_drops.store(true, SeqCst);
    }

    pub(crate) fn take_drop_signal(&self) -> bool {
        self.may_have_drops.swap(false, SeqCst)
    }

    pub(super) fn wake_driver(&self) {
        self.signals.driver.notify_one();
    }
}
