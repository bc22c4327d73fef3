//! A bounded cache in which all who ask for one key share one look-up.

use std::{
    borrow::Borrow,
    collections::BTreeMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use crate::{
    error::{Error, ErrorKind, Result},
    runtime::{self, Runtime, lock},
};

/// A failure is repeated to callers for this long, so that a backlog does not become a flood of
/// requests.
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

/// The outcome, and until when it holds.
type SharedLookup<V> = Shared<BoxFuture<'static, (Result<V>, Instant)>>;

pub(super) struct LookupCache<K, V> {
    capacity: usize,
    lifetime: Duration,
    entries: Mutex<BTreeMap<K, LookupEntry<V>>>,
}

struct LookupEntry<V> {
    lookup: SharedLookup<V>,
    last_used: Instant,
}

impl<K: Ord + Clone, V: Clone + Send + Sync + 'static> LookupCache<K, V> {
    pub(super) fn new(capacity: usize, lifetime: Duration) -> Self {
        Self {
            capacity,
            lifetime,
            entries: Mutex::default(),
        }
    }

    /// `look_up` runs as a task, so a caller that gives up costs the others nothing. A value whose
    /// lifetime has ended still serves during an outage.
    pub(super) async fn get<Q, F>(
        &self,
        runtime: &Runtime,
        key: &Q,
        look_up: impl FnOnce() -> F,
    ) -> Result<V>
    where
        K: Borrow<Q>,
        Q: Ord + ToOwned<Owned = K> + ?Sized,
        F: Future<Output = Result<V>> + Send + 'static,
    {
        let lookup = {
            let now = runtime::now();
            let mut entries = lock(&self.entries);
            let mut entry = entries.get_mut(key);
            if let Some(entry) = &mut entry {
                entry.last_used = now;
            }
            match entry.map(|entry| (entry.lookup.peek(), &entry.lookup)) {
                Some((Some((outcome, until)), _)) if now < *until => return outcome.clone(),
                Some((None, running)) => running.clone(),
                ended => {
                    let old = ended.and_then(|(outcome, _)| outcome?.0.clone().ok());
                    let lookup = self.start(runtime, look_up(), old);
                    entries.insert(
                        key.to_owned(),
                        LookupEntry {
                            lookup: lookup.clone(),
                            last_used: now,
                        },
                    );
                    self.evict(&mut entries, key);
                    lookup
                }
            }
        };
        lookup.await.0
    }

    fn start(
        &self,
        runtime: &Runtime,
        look_up: impl Future<Output = Result<V>> + Send + 'static,
        old: Option<V>,
    ) -> SharedLookup<V> {
        let lifetime = self.lifetime;
        let lookup = async move {
            let panicked = |panic: Box<_>| {
                Err(Error::from_panic("the parser of a schema", &*panic)
                    .with_kind(ErrorKind::Serialization))
            };
            match (
                std::panic::AssertUnwindSafe(look_up)
                    .catch_unwind()
                    .await
                    .unwrap_or_else(panicked),
                old,
            ) {
                (Ok(value), _) => (Ok(value), runtime::deadline_after(lifetime)),
                (Err(cause), Some(old)) if cause.is_outage() => {
                    tracing::warn!(client = "schema-registry", %cause, "going on with the schema that was the latest before");
                    (Ok(old), runtime::deadline_after(lifetime))
                }
                (failure, _) => (failure, runtime::deadline_after(FAILURE_LIFETIME)),
            }
        };
        let lookup = lookup.boxed().shared();
        runtime.spawn(lookup.clone());
        lookup
    }

    /// Failures go first, so that records with random ids push no schema out.
    fn evict<Q: Ord + ?Sized>(&self, entries: &mut BTreeMap<K, LookupEntry<V>>, newest: &Q)
    where
        K: Borrow<Q>,
    {
        if entries.len() <= self.capacity {
            return;
        }
        let worth = |entry: &LookupEntry<V>| {
            (
                !matches!(entry.lookup.peek(), Some((Err(_), _))),
                entry.last_used,
            )
        };
        let others = entries.iter().filter(|(key, _)| (*key).borrow() != newest);
        if let Some(key) = others
            .min_by_key(|(_, entry)| worth(entry))
            .map(|(key, _)| key.clone())
        {
            entries.remove::<K>(&key);
        }
    }
}
