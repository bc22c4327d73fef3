//! Finding the coordinator of a group or a transactional id, and remembering it until it fails.
//!
//! [`CachedCoordinator`] has the one rule for when a coordinator is forgotten. A state machine owns
//! one directly. Async callers keep theirs in a [`CoordinatorCache`], whose lock is never held
//! across an await, and go through [`NetworkClient::at_coordinator`].

use std::{collections::BTreeMap, sync::Mutex};

use super::{Address, NetworkClient};
use crate::{
    error::{Error, ErrorCode, Result},
    protocol::messages::FindCoordinatorRequest,
    runtime::lock,
};

/// A coordinator that stays busy, with CONCURRENT_TRANSACTIONS say, may have been replaced without
/// hearing of it.
const REFUSALS_BEFORE_LOOKUP: u32 = 8;

/// Bounds the cache of a producer that meets ever new groups or prepared transactions.
const MAX_CACHED_COORDINATORS: usize = 1024;

/// FindCoordinator's `key_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CoordinatorKind {
    Group = 0,
    Transaction = 1,
}

/// What is known of one coordinator. It has no clock and does no I/O.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CachedCoordinator {
    node: Option<i32>,
    /// Retriable refusals in a row.
    refusals: u32,
}

impl CachedCoordinator {
    /// `None` if the coordinator must be looked up.
    pub(crate) fn node(&self) -> Option<i32> {
        self.node
    }

    /// Takes the result of a look-up.
    pub(crate) fn set(&mut self, node: i32) {
        self.node = Some(node);
        self.refusals = 0;
    }

    pub(crate) fn note_success(&mut self, node: i32) {
        if self.node == Some(node) {
            self.refusals = 0;
        }
    }

    /// Takes the failure of a request to `node`. Returns whether the coordinator was forgotten.
    pub(crate) fn note_failure(&mut self, node: i32, failure: &Error) -> bool {
        // A late failure at a former coordinator says nothing about the present one.
        if self.node != Some(node) {
            return false;
        }
        let must_forget = match failure.code() {
            None | Some(ErrorCode::REQUEST_TIMED_OUT) => true,
            // The address leads to another broker, or the broker cannot say what is wrong.
            Some(
                ErrorCode::REBOOTSTRAP_REQUIRED
                | ErrorCode::INCONSISTENT_CLUSTER_ID
                | ErrorCode::UNKNOWN_SERVER_ERROR,
            ) => true,
            Some(code) if code.means_coordinator_moved() => true,
            Some(code) if code.is_retriable() => {
                self.refusals += 1;
                self.refusals >= REFUSALS_BEFORE_LOOKUP
            }
            Some(_) => {
                self.refusals = 0;
                false
            }
        };
        if must_forget {
            *self = Self::default();
        }
        must_forget
    }
}

/// The coordinators that one async caller has found.
///
/// A caller that only reads keeps its cache for one call. A replaced coordinator that is cut off
/// from the cluster answers reads from its old state, and no error would ever evict it.
#[derive(Default)]
pub(crate) struct CoordinatorCache(Mutex<BTreeMap<(CoordinatorKind, String), CachedCoordinator>>);

impl CoordinatorCache {
    /// Applies the rule of [`CachedCoordinator`] to a request to `node` that has ended.
    pub(crate) fn note_result(
        &self,
        kind: CoordinatorKind,
        key: &str,
        node: i32,
        failure: Option<&Error>,
    ) {
        self.update(kind, key, |coordinator| match failure {
            Some(failure) => {
                coordinator.note_failure(node, failure);
            }
            None => coordinator.note_success(node),
        });
    }

    /// `None` for a key that was never looked up.
    fn get(&self, kind: CoordinatorKind, key: &str) -> Option<CachedCoordinator> {
        lock(&self.0).get(&(kind, key.to_owned())).copied()
    }

    fn update(
        &self,
        kind: CoordinatorKind,
        key: &str,
        change: impl FnOnce(&mut CachedCoordinator),
    ) {
        let key = (kind, key.to_owned());
        let mut coordinators = lock(&self.0);
        if coordinators.len() >= MAX_CACHED_COORDINATORS && !coordinators.contains_key(&key) {
            coordinators.pop_first();
        }
        change(coordinators.entry(key).or_default());
    }
}

impl NetworkClient {
    /// One attempt: runs `request` with the id of the coordinator of `key`, and tells `cache` the
    /// result. So `request` must turn the reply's error code into an `Err`.
    pub(crate) async fn at_coordinator<T, F: Future<Output = Result<T>>>(
        &self,
        cache: &CoordinatorCache,
        kind: CoordinatorKind,
        key: &str,
        request: impl FnOnce(i32) -> F,
    ) -> Result<T> {
        let node = self.coordinator(cache, kind, key).await?;
        let result = request(node).await;
        cache.note_result(kind, key, node, result.as_ref().err());
        result
    }

    /// The coordinator of `key`, from `cache` or else from a look-up. The caller reports how its
    /// request ended with [`CoordinatorCache::note_result`].
    pub(crate) async fn coordinator(
        &self,
        cache: &CoordinatorCache,
        kind: CoordinatorKind,
        key: &str,
    ) -> Result<i32> {
        let found = match cache.get(kind, key).map(|cached| cached.node()) {
            Some(Some(node)) => return Ok(node),
            Some(None) => self.find_coordinator(kind, key).await,
            None => self.look_up_coordinator(kind, key).await,
        };
        cache.update(kind, key, |coordinator| {
            if let Ok(node) = found {
                coordinator.set(node);
            }
        });
        // The request that needed the coordinator has not been sent.
        found.map_err(Error::never_sent)
    }

    /// Looks up the coordinator of `key` for a caller whose last coordinator, if any, has failed.
    /// The broker that named that one may have stale metadata, so another broker is asked.
    pub(crate) async fn find_coordinator(&self, kind: CoordinatorKind, key: &str) -> Result<i32> {
        let last_broker = &self.context.coordinator_lookup_brokers[kind as usize];
        let previous = *lock(last_broker);
        if let Some(node) = previous {
            self.pool.distrust(node);
        }
        let (broker, coordinator) = self.send_find_coordinator(kind, key).await?;
        // No other broker was known, perhaps because the others were down at the last refresh.
        if lock(last_broker).replace(broker) == Some(broker) && broker >= 0 {
            self.refresh_metadata();
        }
        coordinator
    }

    /// The first look-up of `key`, which has no reason to avoid any broker.
    async fn look_up_coordinator(&self, kind: CoordinatorKind, key: &str) -> Result<i32> {
        let (broker, coordinator) = self.send_find_coordinator(kind, key).await?;
        *lock(&self.context.coordinator_lookup_brokers[kind as usize]) = Some(broker);
        coordinator
    }

    /// The broker that answered, and its answer.
    async fn send_find_coordinator(
        &self,
        kind: CoordinatorKind,
        key: &str,
    ) -> Result<(i32, Result<i32>)> {
        // Version 4 (KIP-699) moved the key and the answer into lists.
        let request = FindCoordinatorRequest {
            key: key.into(),
            key_type: kind as i8,
            coordinator_keys: vec![key.into()],
        };
        let (broker, mut reply) = self.pool.call_any(&request).await?;
        let (mut code, node, address) = match reply.coordinators.pop() {
            Some(found) => (
                found.error_code,
                found.node_id,
                Address::new(found.host, found.port),
            ),
            None => (
                reply.error_code,
                reply.node_id,
                Address::new(reply.host, reply.port),
            ),
        };
        if code == ErrorCode::NONE && (node < 0 || address.host.is_empty()) {
            code = ErrorCode::COORDINATOR_NOT_AVAILABLE;
        }
        if code == ErrorCode::NONE {
            self.pool.set_address(node, &address);
        }
        let checked = code.check(format_args!("cannot find the coordinator of {key:?}"));
        Ok((broker, checked.map(|()| node)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn at(node: i32) -> CachedCoordinator {
        let mut coordinator = CachedCoordinator::default();
        coordinator.set(node);
        coordinator
    }

    fn refusal(code: ErrorCode) -> Error {
        Error::from_code(code, "refused")
    }

    #[test]
    fn a_coordinator_that_is_silent_or_has_moved_is_forgotten_at_once() {
        for failure in [
            Error::new(ErrorKind::Network, "reset"),
            refusal(ErrorCode::NOT_COORDINATOR),
            refusal(ErrorCode::COORDINATOR_NOT_AVAILABLE),
            refusal(ErrorCode::REQUEST_TIMED_OUT),
            refusal(ErrorCode::REBOOTSTRAP_REQUIRED),
            refusal(ErrorCode::INCONSISTENT_CLUSTER_ID),
            refusal(ErrorCode::UNKNOWN_SERVER_ERROR),
        ] {
            let mut coordinator = at(1);
            assert!(!coordinator.note_failure(2, &failure), "another broker");
            assert!(coordinator.note_failure(1, &failure), "{failure}");
            assert_eq!(coordinator.node(), None);
        }
    }

    #[test]
    fn a_busy_coordinator_is_forgotten_after_eight_refusals_in_a_row() {
        let busy = refusal(ErrorCode::CONCURRENT_TRANSACTIONS);
        let mut coordinator = at(1);
        for _ in 0..2 {
            coordinator.note_success(1);
            for _ in 0..7 {
                assert!(!coordinator.note_failure(1, &busy));
            }
        }
        assert!(coordinator.note_failure(1, &busy));
    }

    #[test]
    fn a_refusal_that_only_the_coordinator_gives_keeps_it() {
        let mut coordinator = at(1);
        for _ in 0..20 {
            assert!(!coordinator.note_failure(1, &refusal(ErrorCode::ILLEGAL_GENERATION)));
        }
    }
}
