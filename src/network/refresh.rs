//! The task that keeps the metadata fresh, and the calls that read and steer it.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::Notify;

use super::{Address, Connection, Context, Metadata, NetworkClient, SendOptions, closed, pool::Pool, symptoms};
use crate::{
    config::{Settings, keys},
    error::{Error, ErrorCode, Result},
    metrics::Metric,
    protocol::messages::{MetadataRequest, MetadataResponse, metadata_request::MetadataRequestTopic},
    runtime::{self, lock},
    security::{Failure, Stage},
    types::{Role, TopicPartition},
};

pub(super) struct Refresher {
    max_age: Duration,
    auto_create: bool,
    state: Mutex<State>,
    requested: Notify,
    published: Notify,
}

#[derive(Default)]
struct State {
    snapshot: Arc<Metadata>,
    topics: BTreeSet<Arc<str>>,
    all_topics: bool,
    /// Counts the requests for a refresh.
    ticket: u64,
    /// Someone waits for a topic that was never asked for, or a group for its leader, so the backoff does not apply.
    urgent: bool,
}

impl NetworkClient {
    pub(crate) fn metadata(&self) -> Arc<Metadata> {
        self.context.refresher.snapshot()
    }

    /// The first snapshot newer than `seen`. A failed refresh gives one too. Cancel-safe.
    pub(crate) async fn metadata_after(&self, seen: &Metadata) -> Arc<Metadata> {
        loop {
            let published = pin!(self.context.refresher.published.notified());
            let snapshot = self.metadata();
            if snapshot.version > seen.version {
                return snapshot;
            }
            published.await;
        }
    }

    /// Asks for a refresh, which comes after a backoff. A snapshot whose `ticket` has reached the returned
    /// number was fetched after this call.
    pub(crate) fn refresh_metadata(&self) -> u64 {
        self.context.refresher.request()
    }

    /// Keeps `topic` in the snapshots from now on. A broker may create it.
    pub(crate) fn track(&self, topic: &Arc<str>) {
        let mut state = lock(&self.context.refresher.state);
        if state.topics.insert(topic.clone()) {
            state.urgent = true;
            self.context.refresher.requested.notify_one();
        }
    }

    pub(crate) fn untrack(&self, topic: &str) {
        lock(&self.context.refresher.state).topics.remove(topic);
    }

    /// Replaces the tracked topics, and gives a ticket as `refresh_metadata` does. With `all_topics`, snapshots hold
    /// every topic that exists as well.
    pub(crate) fn track_only(&self, topics: BTreeSet<Arc<str>>, all_topics: bool, urgent: bool) -> u64 {
        let refresher = &self.context.refresher;
        let mut state = lock(&refresher.state);
        state.urgent |= urgent || !topics.is_subset(&state.topics) || (all_topics && !state.all_topics);
        (state.topics, state.all_topics) = (topics, all_topics);
        refresher.request_in(&mut state)
    }

    /// One attempt to fetch the named topics, or all of them, without tracking or creating any.
    pub(crate) async fn look_up_topics(&self, topics: Option<&[Arc<str>]>) -> Result<Metadata> {
        let (reply, version) = fetch(&self.context, &self.pool, topics, false).await?;
        Ok(self.metadata().updated(reply, version, topics.unwrap_or_default()))
    }

    /// Takes in what a produce or fetch reply says about new leaders (KIP-951), as `(partition, leader, epoch)`.
    pub(crate) fn apply_leader_hints(
        &self,
        endpoints: impl IntoIterator<Item = (i32, Address)>,
        hints: impl IntoIterator<Item = (TopicPartition, i32, i32)>,
    ) {
        endpoints.into_iter().for_each(|(node, address)| self.pool.set_address(node, &address));
        let mut hints = hints.into_iter().peekable();
        if hints.peek().is_some() {
            self.context.refresher.publish(|known| {
                let mut next = known.clone();
                let news = hints.filter(|(partition, leader, epoch)| next.apply_hint(partition, *leader, *epoch));
                (news.count() > 0).then_some(next)
            });
        }
    }
}

impl Refresher {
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

    fn request_in(&self, state: &mut State) -> u64 {
        state.ticket += 1;
        self.requested.notify_one();
        state.ticket
    }

    fn publish(&self, change: impl FnOnce(&Metadata) -> Option<Metadata>) {
        let mut state = lock(&self.state);
        if let Some(next) = change(&state.snapshot) {
            state.snapshot = Arc::new(Metadata { version: state.snapshot.version + 1, ..next });
            self.published.notify_waiters();
        }
    }

    fn publish_failure(&self, failure: Error) {
        self.publish(|known| Some(Metadata { failure: Some(failure), ..known.clone() }));
    }
}

pub(super) fn run(context: Arc<Context>, pool: Arc<Pool>) -> impl Future<Output = ()> {
    struct ReportEnd(Arc<Context>);
    impl Drop for ReportEnd {
        fn drop(&mut self) {
            self.0.refresher.publish_failure(closed());
        }
    }

    let report_end = ReportEnd(context);
    async move {
        let report_end = report_end;
        let context = &*report_end.0;
        let refresher = &context.refresher;
        let mut fruitless = 0;
        loop {
            let before = refresher.snapshot();
            refresh(context, &pool).await;
            let (after, refreshed_at) = (refresher.snapshot(), runtime::now());
            let changed = after.topics != before.topics || after.brokers != before.brokers;
            fruitless = if changed { 0 } else { fruitless + 1 };

            let pause = context.retry_backoff.wait(fruitless, context.runtime.random()).max(Duration::from_millis(1));
            loop {
                let due = {
                    let state = lock(&refresher.state);
                    match (state.urgent, state.ticket > after.ticket || after.failure.is_some()) {
                        (true, _) => break,
                        (false, true) => refreshed_at + pause,
                        (false, false) => refreshed_at + refresher.max_age.max(pause),
                    }
                };
                if runtime::timeout_at(due, refresher.requested.notified()).await.is_none() {
                    break;
                }
            }
            if runtime::now() > refreshed_at + 2 * context.retry_backoff.ceiling {
                fruitless = 0;
            }
        }
    }
}

async fn refresh(context: &Context, pool: &Pool) {
    let refresher = &context.refresher;
    let (topics, all_topics, ticket) = {
        let mut state = lock(&refresher.state);
        state.urgent = false;
        (state.topics.iter().cloned().collect::<Vec<_>>(), state.all_topics, state.ticket)
    };
    match fetch(context, pool, (!all_topics).then_some(&topics), refresher.auto_create).await {
        Ok((reply, version)) => {
            context.meter.add(Metric::MetadataRefreshes, 1);
            refresher.publish(|known| Some(Metadata { ticket, ..known.updated(reply, version, &topics) }));
        }
        Err(failure) => refresher.publish_failure(failure),
    }
}

async fn fetch(
    context: &Context,
    pool: &Pool,
    topics: Option<&[Arc<str>]>,
    allow_auto_topic_creation: bool,
) -> Result<(MetadataResponse, i16)> {
    let named = |name: &Arc<str>| MetadataRequestTopic { name: Some(name.to_string()), ..Default::default() };
    let topics = topics.map(|topics| topics.iter().map(named).collect());
    let request = &MetadataRequest { topics, allow_auto_topic_creation, ..Default::default() };
    let ask = |connection: Connection| async move {
        connection.ready().await?;
        let pending = connection.send(request, SendOptions::versions(4..=i16::MAX));
        let version = pending.version();
        let reply = pending.await?;
        let link = &connection.link;
        check(context, &reply).map_err(|failure| link.fail(context.report(&link.peer, failure)))?;
        context.addresses.note_advertised(&reply, &link.peer.address);
        Ok((reply, version))
    };
    let (reply, version) = pool.ask_any(ask).await?;
    for broker in &reply.brokers {
        pool.set_address(broker.node_id, &Address::new(broker.host.clone(), broker.port));
    }
    Ok((reply, version))
}

pub(super) fn check(context: &Context, reply: &MetadataResponse) -> Result<(), Failure> {
    match (&context.refresher.snapshot().cluster_id, &reply.cluster_id) {
        _ if reply.error_code != ErrorCode::NONE => Err(symptoms::refusal(Stage::Metadata, reply.error_code)),
        (Some(ours), Some(theirs)) if ours != theirs && context.check_cluster => {
            Err(symptoms::other_cluster(theirs, ours))
        }
        _ if reply.brokers.is_empty() => {
            Err(symptoms::other(Stage::Metadata, "it lists no brokers, as while it starts"))
        }
        _ => Ok(()),
    }
}
