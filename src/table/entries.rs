//! The map itself, and which of two records of a key is the newer.
//!
//! Within a partition that is the later offset. But adding partitions moves keys, and partitions are
//! read in any order, so between two of them the timestamp decides. A tombstone must therefore be
//! remembered until every partition has been read up to its time.

use std::{borrow::Borrow, collections::BTreeMap, mem, sync::Arc};

use crate::error::Result;

/// A value, or why it does not decode.
pub(super) type TableValue<V> = Result<Arc<V>>;

pub(super) struct TableEntries<K, V> {
    values: BTreeMap<K, (TableValue<V>, RecordOrder)>,
    /// With the number of the last check that had begun when each was read.
    tombstones: BTreeMap<K, (u64, RecordOrder)>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct RecordOrder {
    pub(super) timestamp: i64,
    pub(super) partition: i32,
}

/// One decoded record. A tombstone has no value.
pub(super) struct TableUpdate<K, V> {
    pub(super) key: K,
    pub(super) value: Option<TableValue<V>>,
    pub(super) order: RecordOrder,
}

impl<K, V> Default for TableEntries<K, V> {
    fn default() -> Self {
        Self {
            values: BTreeMap::new(),
            tombstones: BTreeMap::new(),
        }
    }
}

impl<K, V> TableEntries<K, V> {
    pub(super) fn len(&self) -> usize {
        self.values.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &TableValue<V>)> {
        self.values.iter().map(|(key, (value, _))| (key, value))
    }

    #[cfg(test)]
    pub(super) fn tombstones(&self) -> usize {
        self.tombstones.len()
    }
}

impl<K: Ord, V> TableEntries<K, V> {
    pub(super) fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<TableValue<V>>
    where
        K: Borrow<Q>,
    {
        self.values.get(key).map(|(value, _)| value.clone())
    }

    /// Unless the key has a newer record, calls `on_change` with the key, its former value and its
    /// new one. A tombstone is remembered until a later check than `last_check` is passed.
    pub(super) fn apply(
        &mut self,
        TableUpdate { key, value, order }: TableUpdate<K, V>,
        last_check: u64,
        mut on_change: impl FnMut(&K, Option<TableValue<V>>, Option<&TableValue<V>>),
    ) {
        let is_newer = |held: RecordOrder| held.partition == order.partition || order > held;
        match (self.values.get_mut(&key), value) {
            (Some((_, held)), _) if !is_newer(*held) => {}
            (Some(entry), Some(value)) => {
                let (former, _) = mem::replace(entry, (value, order));
                on_change(&key, Some(former), Some(&entry.0));
            }
            (Some(_), None) => {
                let former = self.values.remove(&key).map(|(value, _)| value);
                on_change(&key, former, None);
                self.tombstones.insert(key, (last_check, order));
            }
            (None, _)
                if self
                    .tombstones
                    .get(&key)
                    .is_some_and(|&(_, held)| !is_newer(held)) => {}
            (None, Some(value)) => {
                self.tombstones.remove(&key);
                on_change(&key, None, Some(&value));
                self.values.insert(key, (value, order));
            }
            (None, None) => _ = self.tombstones.insert(key, (last_check, order)),
        }
    }

    /// Every record that is older than a tombstone from before this check has been read.
    pub(super) fn forget_tombstones(&mut self, passed_check: u64) {
        self.tombstones
            .retain(|_, (last_check, _)| *last_check >= passed_check);
    }
}
