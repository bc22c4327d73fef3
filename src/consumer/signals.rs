//! How the driver and the application's tasks wake each other.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::{Notify, futures::Notified};

#[derive(Default)]
pub(crate) struct ConsumerSignals {
    /// The driver has something to act on.
    pub(super) driver: Notify,
    /// The state has changed. Calls such as `position` and `close` wait for this.
    pub(super) state_changed: Notify,
    /// The loop of `Consumer::poll`.
    pub(super) poll_loop: Arc<PollLoop>,
}

/// A loop that reads partitions. Each partition knows its own, to wake it when data arrives, and to
/// learn when it has come back for more.
#[derive(Default)]
pub(crate) struct PollLoop {
    /// The consumer's lock orders all access to it.
    poll_number: AtomicU64,
    waker: Notify,
}

impl ConsumerSignals {
    pub(super) fn wake_application(&self) {
        self.state_changed.notify_waiters();
        self.poll_loop.wake();
    }
}

impl PollLoop {
    /// The loop polls again, or commits its positions. Either says that the records of its last
    /// poll are finished.
    pub(super) fn finish_last_poll(&self) {
        self.poll_number.store(self.poll_number() + 1, Relaxed);
    }

    pub(super) fn poll_number(&self) -> u64 {
        self.poll_number.load(Relaxed)
    }

    pub(super) fn wake(&self) {
        self.waker.notify_waiters();
    }

    /// Ends at the first `wake` after this call, even if it is awaited later.
    pub(super) fn woken(&self) -> Notified<'_> {
        self.waker.notified()
    }
}
