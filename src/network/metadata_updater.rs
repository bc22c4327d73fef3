//! The task that keeps the metadata fresh, and the calls that read and steer it.
//!
//! Every request for a refresh draws a ticket, from a counter. A snapshot carries the last ticket
//! that was drawn before its Metadata request went out, so a caller can tell whether a snapshot is
//! newer than its own failure. One lock guards the snapshot, the tracked topics and the counter.

use std::{
    collections::BTreeSet,
    mem,
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    Address, Metadata, NetworkClient, NetworkContext, closed,
    fetch_metadata::{MetadataReply, fetch},
    metadata::{cluster_id, missing_topics},
    pool::ConnectionPool,
    symptoms,
};
use crate::{
    config::{Settings, keys},
    error::{Error, ErrorCode, Result},
    metrics::Metric,
    protocol::messages::MetadataResponse,
    runtime::{self, lock},
    security::{Failure, Stage},
    types::{Role, TopicPartition},
};

/// Java's `Metadata` and `DefaultMetadataUpdater`.
pub(super) struct MetadataUpdater {
    max_age: Duration,
    auto_create: bool,
    state: Mutex<MetadataUpdaterState>,
    requested: Notify,
    published: Notify,
}

#[derive(Default)]
struct MetadataUpdaterState {
    snapshot: Arc<Metadata>,
    topics: BTreeSet<Arc<str>>,
    /// Topics that stay in the snapshots, but are asked about only once in `metadata.max.age.ms`
    /// and never created.
    idle_topics: BTreeSet<Arc<str>>,
    all_topics: bool,
    /// Counts the requests for a refresh.
    ticket: u64,
    /// The last ticket that asked for every tracked topic. Once the snapshot has reached it, a
    /// refresh asks only about the `wanted` topics.
    ticket_for_all: u64,
    /// The topics that a refresh has been requested for since the last one began.
    wanted: BTreeSet<Arc<str>>,
    /// The next refresh skips the backoff, because a topic is new or a group waits for its leader's
    /// assignment.
    urgent: bool,
}

impl NetworkClient {
    pub(crate) fn metadata(&self) -> Arc<Metadata> {
        self.context.updater.snapshot()
    }

    /// The first snapshot newer than `seen`. A failed refresh gives one too. Cancel-safe.
    pub(crate) async fn metadata_after(&self, seen: &Metadata) -> Arc<Metadata> {
        loop {
            let published = pin!(self.context.updater.published.notified());
            let snapshot = self.metadata();
            if snapshot.version > seen.version {
                return snapshot;
            }
            published.await;
        }
    }

    /// Asks for a refresh, which comes after a backoff. A snapshot whose `ticket` has reached the
    /// returned number was fetched after this call.
    pub(crate) fn refresh_metadata(&self) -> u64 {
        self.context.updater.request()
    }

    /// As [`refresh_metadata`](Self::refresh_metadata), for one tracked topic.
    pub(crate) fn refresh_topic(&self, topic: &str) -> u64 {
        let updater = &self.context.updater;
        updater.request_topic(&mut lock(&updater.state), topic)
    }

    /// Keeps `topic` in the snapshots from now on. A broker may create it.
    pub(crate) fn track(&self, topic: &Arc<str>) {
        let updater = &self.context.updater;
        let mut state = lock(&updater.state);
        if state.topics.insert(topic.clone()) {
            state.idle_topics.remove(topic);
            state.urgent = true;
            updater.request_topic(&mut state, topic);
        }
    }

    /// Leaves a tracked topic out of all refreshes but one in each `metadata.max.age.ms`, until it
    /// is tracked again.
    pub(crate) fn track_as_idle(&self, topic: &str) {
        let mut state = lock(&self.context.updater.state);
        let tracked = state.topics.take(topic);
        state.idle_topics.extend(tracked);
    }

    pub(crate) fn untrack(&self, topic: &str) {
        let mut state = lock(&self.context.updater.state);
        state.topics.remove(topic);
        state.idle_topics.remove(topic);
    }

    /// Replaces the tracked topics, and gives a ticket as `refresh_metadata` does. With
    /// `all_topics`, snapshots hold every topic that exists as well.
    pub(crate) fn track_only(
        &self,
        topics: BTreeSet<Arc<str>>,
        all_topics: bool,
        urgent: bool,
    ) -> u64 {
        let updater = &self.context.updater;
        let mut state = lock(&updater.state);
        let has_new_topics = !topics.is_subset(&state.topics) || (all_topics && !state.all_topics);
        if urgent || has_new_topics {
            state.urgent = true;
        }
        state.topics = topics;
        state.all_topics = all_topics;
        updater.request_in(&mut state)
    }

    /// One attempt to fetch the named topics, or all of them, without tracking or creating any.
    pub(crate) async fn look_up_topics(&self, topics: Option<&[Arc<str>]>) -> Result<Metadata> {
        let asked = topics.unwrap_or_default();
        // Callers take a missing topic for final, so one broker's word is not enough.
        let is_suspect = |reply: &MetadataResponse, version| {
            missing_topics(reply, asked).next().is_some()
                || self.metadata().is_contradicted_by(reply, version, asked)
        };
        let MetadataReply { reply, version, .. } =
            fetch(&self.context, &self.pool, topics, false, is_suspect).await?;
        Ok(self.metadata().updated(reply, version, asked))
    }

    /// Takes in what a produce or fetch reply says about new leaders (KIP-951), as
    /// `(partition, leader, epoch)`.
    pub(crate) fn apply_leader_hints(
        &self,
        endpoints: impl IntoIterator<Item = (i32, Address)>,
        hints: impl IntoIterator<Item = (TopicPartition, i32, i32)>,
    ) {
        for (node, address) in endpoints {
            self.pool.set_address(node, &address);
        }
        let mut hints = hints.into_iter().peekable();
        if hints.peek().is_none() {
            return;
        }
        self.context.updater.publish(|state| {
            let mut next = Metadata::clone(&state.snapshot);
            let mut has_changed = false;
            for (partition, leader, epoch) in hints {
                if next.apply_hint(&partition, leader, epoch) {
                    has_changed = true;
                }
            }
            has_changed.then_some(next)
        });
    }
}

impl MetadataUpdater {
    pub(super) fn new(settings: &Settings, role: Role) -> Self {
        Self {
            max_age: settings.get(keys::METADATA_MAX_AGE_MS),
            auto_create: role != Role::Admin && settings.get(keys::ALLOW_AUTO_CREATE_TOPICS),
            state: Mutex::default(),
            requested: Notify::new(),
            published: Notify::new(),
        }
    }

    pub(super) fn snapshot(&self) -> Arc<Metadata> {
        lock(&self.state).snapshot.clone()
    }

    pub(super) fn request(&self) -> u64 {
        self.request_in(&mut lock(&self.state))
    }

    fn request_in(&self, state: &mut MetadataUpdaterState) -> u64 {
        state.ticket += 1;
        state.ticket_for_all = state.ticket;
        self.requested.notify_one();
        state.ticket
    }

    fn request_topic(&self, state: &mut MetadataUpdaterState, topic: &str) -> u64 {
        state.wanted.extend(state.topics.get(topic).cloned());
        state.ticket += 1;
        self.requested.notify_one();
        state.ticket
    }

    fn plan(&self, all_are_due: bool) -> RefreshPlan {
        let mut state = lock(&self.state);
        state.urgent = false;
        let wanted = mem::take(&mut state.wanted);
        let is_complete =
            all_are_due || state.all_topics || state.ticket_for_all > state.snapshot.ticket;
        let topics = if is_complete {
            state.topics.iter().cloned().collect()
        } else {
            wanted
                .into_iter()
                .filter(|topic| state.topics.contains(topic))
                .collect()
        };
        RefreshPlan {
            topics,
            all_topics: state.all_topics,
            is_complete,
            ticket: state.ticket,
        }
    }

    /// Replaces the snapshot with what `change` gives, if anything, and wakes those who wait for
    /// one.
    fn publish(&self, change: impl FnOnce(&MetadataUpdaterState) -> Option<Metadata>) {
        let mut state = lock(&self.state);
        if let Some(next) = change(&state) {
            state.snapshot = Arc::new(Metadata {
                version: state.snapshot.version + 1,
                ..next
            });
            self.published.notify_waiters();
        }
    }

    fn publish_failure(&self, failure: Error) {
        self.publish(|state| {
            Some(Metadata {
                failure: Some(failure),
                ..Metadata::clone(&state.snapshot)
            })
        });
    }
}

pub(super) fn run(
    context: Arc<NetworkContext>,
    pool: Arc<ConnectionPool>,
) -> impl Future<Output = ()> {
    // Built outside the future, so that waiters hear of the end even if the task never runs.
    let guard = PublishClosedOnDrop(context);
    async move {
        let guard = guard;
        keep_fresh(&guard.0, &pool).await;
    }
}

struct PublishClosedOnDrop(Arc<NetworkContext>);

impl Drop for PublishClosedOnDrop {
    fn drop(&mut self) {
        self.0.updater.publish_failure(closed());
    }
}

async fn keep_fresh(context: &NetworkContext, pool: &ConnectionPool) {
    let updater = &context.updater;
    // Refreshes in a row that changed nothing. The backoff grows with them (KIP-580).
    let mut unchanged_refreshes = 0;
    let mut all_due = runtime::now();
    let mut idle_due = all_due + updater.max_age;
    loop {
        let before = updater.snapshot();
        let plan = updater.plan(runtime::now() >= all_due);
        let answered_by = refresh(context, pool, &plan).await;
        let after = updater.snapshot();
        let refreshed_at = runtime::now();
        if after.has_changes_since(&before) {
            unchanged_refreshes = 0;
        } else {
            unchanged_refreshes += 1;
            // This broker's view may be stale, so the next refresh asks another.
            if let Some(node) = answered_by {
                pool.distrust(node);
            }
        }
        if answered_by.is_some() && refreshed_at >= idle_due {
            idle_due = refreshed_at + updater.max_age;
            refresh_idle_topics(context, pool).await;
        }

        let backoff = context
            .retry_backoff
            .wait(unchanged_refreshes, context.runtime.random());
        let backoff_end = refreshed_at + backoff.max(Duration::from_millis(1));
        if after.failure.is_some() {
            all_due = refreshed_at;
        } else if plan.is_complete {
            all_due = refreshed_at + updater.max_age;
        }
        wait_until_due(updater, after.ticket, backoff_end, all_due).await;
        if runtime::now() > refreshed_at + 2 * context.retry_backoff.ceiling {
            unchanged_refreshes = 0;
        }
    }
}

/// An urgent refresh is due at once, a requested one after the backoff, and otherwise one at
/// `all_due`.
async fn wait_until_due(
    updater: &MetadataUpdater,
    answered_ticket: u64,
    backoff_end: Instant,
    all_due: Instant,
) {
    loop {
        let due = {
            let state = lock(&updater.state);
            if state.urgent {
                return;
            }
            if state.ticket > answered_ticket {
                backoff_end
            } else {
                all_due.max(backoff_end)
            }
        };
        let request = runtime::timeout_at(due, updater.requested.notified()).await;
        if request.is_none() {
            return;
        }
    }
}

/// What one refresh asks about.
struct RefreshPlan {
    topics: Vec<Arc<str>>,
    all_topics: bool,
    /// Whether `topics` has every topic that is tracked and not idle.
    is_complete: bool,
    ticket: u64,
}

/// Returns the broker that answered.
async fn refresh(
    context: &NetworkContext,
    pool: &ConnectionPool,
    plan: &RefreshPlan,
) -> Option<i32> {
    let updater = &context.updater;
    let named = (!plan.all_topics).then_some(&plan.topics[..]);
    let is_suspect = |reply: &MetadataResponse, version| {
        let known = updater.snapshot();
        known.is_contradicted_by(reply, version, &plan.topics)
            || (plan.all_topics && !known.topics.is_empty() && known.has_other_topics_than(reply))
    };
    match fetch(context, pool, named, updater.auto_create, is_suspect).await {
        Ok(MetadataReply {
            reply,
            version,
            answered_by,
        }) => {
            context.meter.add(Metric::MetadataRefreshes, 1);
            context
                .meter
                .set(Metric::Brokers, reply.brokers.len() as u64);
            updater.publish(|state| {
                Some(Metadata {
                    ticket: plan.ticket,
                    ..state.merge(reply, version, &plan.topics)
                })
            });
            Some(answered_by)
        }
        Err(failure) => {
            updater.publish_failure(failure);
            None
        }
    }
}

/// A failure is not published: the idle topics keep the metadata that they had.
async fn refresh_idle_topics(context: &NetworkContext, pool: &ConnectionPool) {
    let updater = &context.updater;
    let topics = Vec::from_iter(lock(&updater.state).idle_topics.iter().cloned());
    if topics.is_empty() {
        return;
    }
    let is_suspect = |reply: &MetadataResponse, version| {
        updater
            .snapshot()
            .is_contradicted_by(reply, version, &topics)
    };
    if let Ok(MetadataReply { reply, version, .. }) =
        fetch(context, pool, Some(&topics), false, is_suspect).await
    {
        updater.publish(|state| Some(state.merge(reply, version, &topics)));
    }
}

impl MetadataUpdaterState {
    /// The snapshot after `reply`. The tracked topics that it is not about stay as they are.
    fn merge(&self, reply: MetadataResponse, version: i16, asked: &[Arc<str>]) -> Metadata {
        let mut next = self.snapshot.updated(reply, version, asked);
        for (name, topic) in &self.snapshot.topics {
            if self.topics.contains(name) || self.idle_topics.contains(name) {
                next.topics
                    .entry(name.clone())
                    .or_insert_with(|| topic.clone());
            }
        }
        next
    }
}

/// Refuses a reply that has an error, is from another cluster, or lists no brokers.
pub(super) fn check_reply(
    context: &NetworkContext,
    reply: &MetadataResponse,
) -> Result<(), Failure> {
    if reply.error_code != ErrorCode::NONE {
        return Err(symptoms::refusal(Stage::Metadata, reply.error_code));
    }
    if context.check_cluster
        && let Some(ours) = context.updater.snapshot().cluster_id.as_deref()
        && let Some(theirs) = cluster_id(reply)
        && ours != theirs
    {
        return Err(symptoms::other_cluster(theirs, ours));
    }
    if reply.brokers.is_empty() {
        let cause = "it lists no brokers, as while it starts";
        return Err(symptoms::other(Stage::Metadata, cause));
    }
    Ok(())
}
