//! How `recv` hands out records without the consumer's lock.
//!
//! Under the lock, `recv` makes a [`BatchCursor`](crate::fetch::BatchCursor) and opens the gate. Each
//! record must then pass the gate, which counts it. Whoever next takes the lock, for whatever reason,
//! first closes the gate and moves the position by that count. So the state never differs from what
//! a poll for each record would have left, and no record passes after a seek, a pause or a revoke.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const CLOSED: usize = 1 << (usize::BITS - 1);

/// It is opened and closed only under the lock. Updates of one atomic have one order, which decides
/// whether a record came before a closing.
pub(super) struct CursorGate(AtomicUsize);

impl CursorGate {
    pub(super) fn closed() -> Self {
        Self(CLOSED.into())
    }

    pub(super) fn open(&self) {
        self.0.store(0, Relaxed);
    }

    /// After a refusal, the cursor must be dropped.
    #[inline]
    pub(super) fn pass(&self) -> bool {
        self.0.fetch_add(1, Relaxed) < CLOSED
    }

    /// Returns how many records have passed since it was opened, or zero if it was closed.
    #[inline]
    pub(super) fn close(&self) -> usize {
        if self.0.load(Relaxed) >= CLOSED {
            return 0;
        }
        self.0.swap(CLOSED, Relaxed)
    }
}
