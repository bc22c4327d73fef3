//! The results of a call on many items.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, btree_map},
};

use crate::error::{Error, ErrorKind, Result};

/// One result for each item of a call, in the order of the keys, so that one failure hides nothing
/// else.
///
/// A failure of the whole call, such as a cluster out of reach, is the result of every item.
#[derive(Clone, Debug)]
#[must_use = "any of the items may have failed"]
pub struct Outcomes<K, V>(pub(super) BTreeMap<K, Result<V>>);

impl<K: Ord, V> Outcomes<K, V> {
    /// Every value, or else the first error.
    pub fn all(self) -> Result<BTreeMap<K, V>> {
        self.0
            .into_iter()
            .map(|(key, outcome)| Ok((key, outcome?)))
            .collect()
    }

    /// The result of a call on one item. On any other number of items it is an error of kind
    /// `InvalidUse`.
    pub fn only(mut self) -> Result<V> {
        match (self.0.len(), self.0.pop_first()) {
            (1, Some((_, outcome))) => outcome,
            (count, _) => Err(Error::new(
                ErrorKind::InvalidUse,
                format_args!("the call had {count} items, not one"),
            )),
        }
    }

    /// One item's result; `None` if it was not part of the call.
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&Result<V>>
    where
        K: Borrow<Q>,
    {
        self.0.get(key)
    }

    /// Each item with its result.
    pub fn iter(&self) -> btree_map::Iter<'_, K, Result<V>> {
        self.0.iter()
    }

    pub(super) fn try_map<W>(self, convert: impl Fn(&K, V) -> Result<W>) -> Outcomes<K, W> {
        let converted = self.0.into_iter().map(|(key, outcome)| {
            let outcome = outcome.and_then(|value| convert(&key, value));
            (key, outcome)
        });
        Outcomes(converted.collect())
    }

    /// The items that succeeded.
    pub(super) fn values(&self) -> impl Iterator<Item = (&K, &V)> {
        self.0
            .iter()
            .filter_map(|(key, outcome)| Some((key, outcome.as_ref().ok()?)))
    }
}

impl<K, V> IntoIterator for Outcomes<K, V> {
    type Item = (K, Result<V>);
    type IntoIter = btree_map::IntoIter<K, Result<V>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, K, V> IntoIterator for &'a Outcomes<K, V> {
    type Item = (&'a K, &'a Result<V>);
    type IntoIter = btree_map::Iter<'a, K, Result<V>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
