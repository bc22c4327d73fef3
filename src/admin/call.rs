//! One admin call: its deadline, the leaders and coordinators that it has found, and its requests.
//!
//! Retries and routing are the network layer's. A call has no task: the caller's future drives it.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Instant};

use futures_util::future::join_all;

use super::{Admin, Outcomes};
use crate::{
    error::{Error, ErrorCode, Recovery, Result},
    network::{
        self, CoordinatorCache, CoordinatorKind, ItemResults, Lane, LeaderRouting, Metadata,
        NetworkClient, SendOptions, fan_out,
    },
    protocol::Request,
    runtime,
    types::TopicPartition,
};

const ACTION: &str = "cannot finish the call";

pub(super) struct AdminCall<'a> {
    pub(super) network: &'a NetworkClient,
    admin: &'a Admin,
    pub(super) deadline: Instant,
    pub(super) leaders: LeaderRouting,
    pub(super) coordinators: CoordinatorCache,
    coordinator_kind: CoordinatorKind,
}

impl<'a> AdminCall<'a> {
    pub(super) fn new(admin: &'a Admin) -> Self {
        let network = &admin.network;
        Self {
            network,
            admin,
            deadline: network.api_deadline(),
            leaders: LeaderRouting::default(),
            coordinators: CoordinatorCache::default(),
            coordinator_kind: CoordinatorKind::Group,
        }
    }

    /// A call whose coordinators are those of transactional ids.
    pub(super) fn for_transactions(admin: &'a Admin) -> Self {
        Self {
            coordinator_kind: CoordinatorKind::Transaction,
            ..Self::new(admin)
        }
    }

    /// A part of this call that runs beside others under the same deadline. It starts from
    /// `metadata`, and does not wait for missing leaders.
    pub(super) fn branch(&self, metadata: &Arc<Metadata>) -> Self {
        Self {
            leaders: LeaderRouting::fail_fast(metadata.clone()),
            coordinators: CoordinatorCache::default(),
            ..*self
        }
    }

    /// Runs `request` for each coordinator with its groups or transactional ids, and retries each
    /// of them.
    pub(super) async fn at_coordinators<V, F>(
        &self,
        groups: BTreeSet<String>,
        request: impl Fn(i32, Vec<String>) -> F,
    ) -> Outcomes<String, V>
    where
        F: Future<Output = Result<ItemResults<String, V>>>,
    {
        let route = &|group: String| async move {
            let coordinator = self.coordinator(&group).await;
            (group, coordinator)
        };
        let request = &request;
        let noted_request = &|node, groups: Vec<String>| async move {
            let reply = request(node, groups.clone()).await;
            match &reply {
                Ok(results) => {
                    for (group, result) in results {
                        self.note_result(group, node, result.as_ref().err());
                    }
                }
                Err(error) => {
                    for group in &groups {
                        self.note_result(group, node, Some(error));
                    }
                }
            }
            reply
        };
        let attempt = |groups: Vec<String>| async move {
            let routes: Vec<_> = groups.into_iter().map(route).collect();
            Ok(fan_out(join_all(routes).await, noted_request).await)
        };
        self.retry_each(groups, attempt).await
    }

    /// Runs `request` with the coordinator of `group`, and retries item by item.
    pub(super) async fn at_coordinator<K: Ord + Clone, V, F>(
        &self,
        group: &str,
        items: BTreeSet<K>,
        request: impl Fn(i32, Vec<K>) -> F,
    ) -> Outcomes<K, V>
    where
        F: Future<Output = Result<ItemResults<K, V>>>,
    {
        let request = &request;
        let attempt = |items| async move {
            let node = self.coordinator(group).await?;
            let reply = request(node, items).await;
            // OffsetCommit has no error code of its own, and gives NOT_COORDINATOR in each row.
            let failure = match &reply {
                Ok(results) => results
                    .iter()
                    .filter_map(|(_, result)| result.as_ref().err())
                    .find(|error| error.is_retriable()),
                Err(error) => Some(error),
            };
            self.note_result(group, node, failure);
            reply
        };
        self.retry_each(items, attempt).await
    }

    /// Runs `request` for each leader with its partitions, and retries partition by partition.
    pub(super) async fn at_leaders<V, F>(
        &self,
        partitions: BTreeSet<TopicPartition>,
        request: impl Fn(i32, Vec<TopicPartition>) -> F,
    ) -> Outcomes<TopicPartition, V>
    where
        F: Future<Output = Result<ItemResults<TopicPartition, V>>>,
    {
        let request = |leader, partitions, _| request(leader, partitions);
        let results =
            self.network
                .at_leaders(&self.leaders, self.deadline, ACTION, partitions, request);
        Outcomes(results.await)
    }

    /// Runs `request` with each live broker, and retries broker by broker.
    pub(super) async fn at_every_broker<V, F>(
        &self,
        request: impl Fn(i32) -> F,
    ) -> Result<Outcomes<i32, V>>
    where
        F: Future<Output = Result<V>>,
    {
        let request = &request;
        // Each has a retry loop of its own, so that a silent broker holds up no other's retries.
        let at_broker = |broker| {
            let attempt = move |_| async move { Ok(vec![(broker, request(broker).await)]) };
            self.retry_each([broker].into(), attempt)
        };
        let brokers = self.metadata(Some(&[])).await?.brokers;
        let outcomes = join_all(Vec::from_iter(brokers.into_keys().map(at_broker))).await;
        Ok(Outcomes(outcomes.into_iter().flatten().collect()))
    }

    /// Each item with the broker that `broker_of` names for it, or else with the controller.
    pub(super) async fn route<K>(
        &self,
        items: Vec<K>,
        broker_of: impl Fn(&K) -> Option<i32>,
    ) -> Result<Vec<(K, Result<i32>)>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let metadata = self.look_up(Some(&[])).await?;
        let route = |item: K| {
            let broker = match broker_of(&item) {
                None => controller_in(&metadata),
                Some(id) if metadata.brokers.contains_key(&id) => Ok(id),
                Some(id) => {
                    let action = format_args!("the cluster has no live broker {id}");
                    Err(Error::from_code(ErrorCode::BROKER_NOT_AVAILABLE, action).with_broker(id))
                }
            };
            (item, broker)
        };
        Ok(items.into_iter().map(route).collect())
    }

    /// Repeats a request that changes nothing. `action` says what failed.
    pub(super) async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        action: &str,
        attempt: impl FnMut() -> F,
    ) -> Result<T> {
        self.network.retry(self.deadline, action, attempt).await
    }

    /// [`retry_each`](Self::retry_each) for the items that `validate` passes. The others get its
    /// error.
    pub(super) async fn retry_valid<K: Ord + Clone, V, F>(
        &self,
        mut items: BTreeSet<K>,
        validate: impl Fn(&K) -> Result<()>,
        attempt: impl Fn(Vec<K>) -> F,
    ) -> Outcomes<K, V>
    where
        F: Future<Output = Result<ItemResults<K, V>>>,
    {
        let mut refused = Vec::new();
        items.retain(|item| match validate(item) {
            Ok(()) => true,
            Err(error) => {
                refused.push((item.clone(), Err(error)));
                false
            }
        });
        let mut outcomes = self.retry_each(items, attempt).await;
        outcomes.0.extend(refused);
        outcomes
    }

    /// [`NetworkClient::retry_each`] under this call's deadline.
    pub(super) async fn retry_each<K: Ord + Clone, V, F>(
        &self,
        items: BTreeSet<K>,
        attempt: impl Fn(Vec<K>) -> F,
    ) -> Outcomes<K, V>
    where
        F: Future<Output = Result<ItemResults<K, V>>>,
    {
        let results = self
            .network
            .retry_each(self.deadline, ACTION, items, attempt);
        Outcomes(results.await)
    }

    /// The named topics, or all of them, with retries.
    pub(super) async fn metadata(&self, topics: Option<&[Arc<str>]>) -> Result<Metadata> {
        let look_up = || self.network.look_up_topics(topics);
        self.retry("cannot read the metadata", look_up).await
    }

    pub(super) async fn look_up(&self, topics: Option<&[Arc<str>]>) -> Result<Metadata> {
        self.within(
            "a request for metadata",
            self.network.look_up_topics(topics),
        )
        .await
        .map_err(Error::never_sent)
    }

    async fn coordinator(&self, group: &str) -> Result<i32> {
        let look_up = self
            .network
            .coordinator(&self.coordinators, self.coordinator_kind, group);
        self.within("the search for the coordinator", look_up)
            .await
            .map_err(Error::never_sent)
    }

    fn note_result(&self, group: &str, node: i32, failure: Option<&Error>) {
        self.coordinators
            .note_result(self.coordinator_kind, group, node, failure);
    }

    pub(super) async fn ask_controller<R: Request>(&self, request: &R) -> Result<R::Response> {
        self.ask(self.controller().await?, request).await
    }

    pub(super) async fn controller(&self) -> Result<i32> {
        controller_in(&self.look_up(Some(&[])).await?)
    }

    /// Asks whichever broker answers first, so the request must change nothing.
    pub(super) async fn ask_any<R: Request>(&self, request: &R) -> Result<R::Response> {
        self.within(R::NAME, self.network.call_any(request)).await
    }

    pub(super) async fn ask<R: Request>(&self, broker: i32, request: &R) -> Result<R::Response> {
        self.ask_with(broker, request, SendOptions::default()).await
    }

    pub(super) async fn ask_with<R: Request>(
        &self,
        broker: i32,
        request: &R,
        options: SendOptions,
    ) -> Result<R::Response> {
        let connection = self.network.connection(broker, Lane::Control);
        let connected = self.within("the connection", connection.ready()).await;
        connected.map_err(|error| error.never_sent().with_broker(broker))?;
        self.within(R::NAME, connection.send(request, options))
            .await
            .map_err(|error| error.with_broker(broker))
    }

    /// Cuts one request short at the deadline. A bound on a whole attempt would let one silent
    /// broker discard the others' answers.
    pub(super) async fn within<T>(
        &self,
        what: &str,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        network::within(self.deadline, what, request).await
    }

    /// A request's `timeout_ms`. It is a little short of the client's own, so that the broker can
    /// answer with the cause.
    pub(super) fn broker_wait_ms(&self) -> i32 {
        let wait = self
            .deadline
            .saturating_duration_since(runtime::now())
            .min(self.admin.request_timeout);
        wait.mul_f64(0.9).as_millis().clamp(1, i32::MAX as u128) as i32
    }
}

fn controller_in(metadata: &Metadata) -> Result<i32> {
    let none = || Error::from_code(ErrorCode::NOT_CONTROLLER, "the cluster names no controller");
    metadata.controller.ok_or_else(none)
}

/// The result of one item from its error code, with the broker's `error_message` if there is one.
pub(super) fn check(
    code: ErrorCode,
    message: Option<String>,
    action: impl fmt::Display,
) -> Result<()> {
    let Err(error) = code.check(action) else {
        return Ok(());
    };
    let error = final_if_unknown(error);
    match message {
        Some(message) if !message.is_empty() => Err(error.advice(message)),
        _ => Err(error),
    }
}

/// As [`check`], for an item that was to be changed.
pub(super) fn check_change(
    code: ErrorCode,
    message: Option<String>,
    action: impl fmt::Display,
) -> Result<()> {
    check(code, message, action).map_err(Error::of_change)
}

/// Makes UNKNOWN_TOPIC_OR_PARTITION final. A producer waits for a missing topic to appear, but an
/// operator wants to be told.
pub(super) fn final_if_unknown(error: Error) -> Error {
    match error.code() {
        Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => error.with_recovery(Recovery::GiveUp),
        _ => error,
    }
}

pub(super) fn names(items: impl IntoIterator<Item = impl AsRef<str>>) -> BTreeSet<String> {
    items
        .into_iter()
        .map(|item| item.as_ref().to_owned())
        .collect()
}
