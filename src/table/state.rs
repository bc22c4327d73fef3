//! What a table's clones and its loader share.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Instant,
};

use tokio::sync::Notify;

use super::{
    changes::{ChangeQueue, TableChanges},
    entries::TableEntries,
};
use crate::error::{Error, ErrorKind};

pub(super) struct SharedTable<K, V> {
    pub(super) topic: Arc<str>,
    state: RwLock<TableState<K, V>>,
    pub(super) progressed: Notify,
    /// The number of the last check that has begun, and of the last that a caller waits for.
    checks_begun: AtomicU64,
    check_wanted: AtomicU64,
    check_requested: Notify,
}

pub(super) struct TableState<K, V> {
    pub(super) entries: TableEntries<K, V>,
    pub(super) progress: TableProgress,
    pub(super) skipped_records: u64,
    subscribers: Vec<Weak<ChangeQueue<K, V>>>,
}

#[derive(Default)]
pub(super) struct TableProgress {
    pub(super) positions: TablePositions,
    /// The number of the last check whose ends the entries have reached, and when it began.
    pub(super) checks_passed: u64,
    pub(super) complete_at: Option<Instant>,
    /// Counts the times that the loader has come nearer to passing a check.
    pub(super) steps: u64,
    /// Why the last check got no answer.
    pub(super) check_failure: Option<Error>,
    /// Counts the errors of reading, of which this is the last.
    pub(super) errors: u64,
    pub(super) last_error: Option<Error>,
    pub(super) has_stopped: bool,
}

/// By partition.
pub(super) type TablePositions = BTreeMap<i32, TablePosition>;

#[derive(Clone, Copy, Default)]
pub(super) struct TablePosition {
    pub(super) read: i64,
    /// The entries show each record before this offset, or a newer one of its key. It is behind
    /// `read` while a record that the cleaner removed may not be made up for.
    pub(super) shown: i64,
}

impl<K, V> SharedTable<K, V> {
    pub(super) fn new(topic: Arc<str>) -> Self {
        Self {
            topic,
            state: RwLock::new(TableState {
                entries: TableEntries::default(),
                progress: TableProgress::default(),
                skipped_records: 0,
                subscribers: Vec::new(),
            }),
            progressed: Notify::new(),
            checks_begun: AtomicU64::new(0),
            check_wanted: AtomicU64::new(1),
            check_requested: Notify::new(),
        }
    }

    /// In spite of poison, as [`lock`](crate::runtime::lock).
    pub(super) fn read(&self) -> RwLockReadGuard<'_, TableState<K, V>> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn write(&self) -> RwLockWriteGuard<'_, TableState<K, V>> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn report(&self, change: impl FnOnce(&mut TableProgress)) {
        change(&mut self.write().progress);
        self.progressed.notify_waiters();
    }

    /// Returns the number of a check that begins after this call. Callers share it.
    pub(super) fn request_check(&self) -> u64 {
        let number = self.checks_begun() + 1;
        self.check_wanted.fetch_max(number, SeqCst);
        self.check_requested.notify_one();
        number
    }

    /// Ends once a caller waits for a later check than the one with this number.
    pub(super) async fn check_wanted_after(&self, number: u64) {
        while self.check_wanted.load(SeqCst) <= number {
            self.check_requested.notified().await;
        }
    }

    pub(super) fn checks_begun(&self) -> u64 {
        self.checks_begun.load(SeqCst)
    }

    pub(super) fn begin_check(&self) -> u64 {
        self.checks_begun.fetch_add(1, SeqCst) + 1
    }

    pub(super) fn stop(&self, cause: Error) {
        self.report(|progress| {
            progress.has_stopped = true;
            progress.last_error = Some(cause);
        });
        let subscribers = self.write().subscribers();
        for subscriber in subscribers {
            subscriber.end();
        }
    }
}

impl<K, V> TableState<K, V> {
    pub(super) fn subscribe(&mut self) -> TableChanges<K, V> {
        let queue = Arc::new(ChangeQueue::default());
        if self.progress.has_stopped {
            queue.end();
        }
        self.subscribers.retain(|queue| queue.strong_count() > 0);
        self.subscribers.push(Arc::downgrade(&queue));
        TableChanges(queue)
    }

    pub(super) fn subscribers(&mut self) -> Vec<Arc<ChangeQueue<K, V>>> {
        self.subscribers.retain(|queue| queue.strong_count() > 0);
        self.subscribers.iter().filter_map(Weak::upgrade).collect()
    }
}

pub(super) fn closed() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the table was dropped, or its tokio runtime has shut down",
    )
}
