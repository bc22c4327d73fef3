//! The changes of a table, for a reader that may be slow.
//!
//! The loader never waits for a reader, and no change is dropped. Instead a key has one place in the
//! queue, and a later change of it replaces the one that waits there.

use std::{
    collections::BTreeMap,
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use futures_util::Stream;

use super::entries::TableValue;
use crate::{error::Result, runtime::lock};

/// A key that has a new value, or was removed.
pub struct TableChange<K, V> {
    key: K,
    value: Option<TableValue<V>>,
}

impl<K: Clone, V> Clone for TableChange<K, V> {
    fn clone(&self) -> Self {
        Self {
            key: self.key.clone(),
            value: self.value.clone(),
        }
    }
}

/// The changes of a [`Table`](crate::Table), from [`Table::changes`](crate::Table::changes). It does
/// not keep the table open.
///
/// Changes of one key that wait to be read are merged into the last, so a slow reader holds up
/// nothing and misses no key's newest value. A key that comes and goes meanwhile is not shown. To
/// see every record, use a [`TopicReader`](crate::TopicReader).
pub struct TableChanges<K, V>(pub(super) Arc<ChangeQueue<K, V>>);

pub(super) struct ChangeQueue<K, V>(Mutex<WaitingChanges<K, V>>);

struct WaitingChanges<K, V> {
    /// By the number of the key's first change since it was last read.
    in_order: BTreeMap<u64, TableChange<K, V>>,
    /// Each key's number, and whether the key had a value before that change.
    by_key: BTreeMap<K, (u64, bool)>,
    last_number: u64,
    waker: Option<Waker>,
    has_ended: bool,
}

impl<K, V> TableChange<K, V> {
    /// The key that has changed.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// What [`Table::get`](crate::Table::get) gave for the key after the change: `None` if it was
    /// removed, and an error if its value does not decode.
    pub fn value(&self) -> Result<Option<Arc<V>>> {
        self.value.clone().transpose()
    }
}

impl<K: Ord, V> TableChanges<K, V> {
    /// Waits for the next change; `None` once the table has stopped. Cancel-safe.
    pub async fn recv(&mut self) -> Option<TableChange<K, V>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// The next change, if one is waiting.
    pub fn try_recv(&mut self) -> Option<TableChange<K, V>> {
        lock(&self.0.0).pop()
    }
}

impl<K: Ord, V> Stream for TableChanges<K, V> {
    type Item = TableChange<K, V>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut waiting = lock(&self.0.0);
        let next = waiting.pop();
        if next.is_some() || waiting.has_ended {
            return Poll::Ready(next);
        }
        waiting.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl<K: Ord, V> WaitingChanges<K, V> {
    fn pop(&mut self) -> Option<TableChange<K, V>> {
        let (_, change) = self.in_order.pop_first()?;
        self.by_key.remove(&change.key);
        Some(change)
    }
}

impl<K, V> Default for ChangeQueue<K, V> {
    fn default() -> Self {
        Self(Mutex::new(WaitingChanges {
            in_order: BTreeMap::new(),
            by_key: BTreeMap::new(),
            last_number: 0,
            waker: None,
            has_ended: false,
        }))
    }
}

impl<K, V> ChangeQueue<K, V> {
    /// The reader hears of it at the next [`wake`](Self::wake).
    pub(super) fn push(&self, key: &K, had_value: bool, value: Option<&TableValue<V>>)
    where
        K: Ord + Clone,
    {
        let waiting = &mut *lock(&self.0);
        let number = match waiting.by_key.get(key) {
            // Otherwise keys that come and go would fill a queue that nobody reads.
            Some(&(number, false)) if value.is_none() => {
                waiting.by_key.remove(key);
                waiting.in_order.remove(&number);
                return;
            }
            Some(&(number, _)) => number,
            None => {
                waiting.last_number += 1;
                waiting
                    .by_key
                    .insert(key.clone(), (waiting.last_number, had_value));
                waiting.last_number
            }
        };
        let change = TableChange {
            key: key.clone(),
            value: value.cloned(),
        };
        waiting.in_order.insert(number, change);
    }

    pub(super) fn wake(&self) {
        let waker = lock(&self.0).waker.take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub(super) fn end(&self) {
        lock(&self.0).has_ended = true;
        self.wake();
    }
}

/// Shows neither the key nor the value, since they may be private.
impl<K, V> fmt::Debug for TableChange<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableChange")
            .field("is_removal", &self.value.is_none())
            .finish_non_exhaustive()
    }
}

impl<K, V> fmt::Debug for TableChanges<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableChanges")
            .field("waiting", &lock(&self.0.0).in_order.len())
            .finish_non_exhaustive()
    }
}
