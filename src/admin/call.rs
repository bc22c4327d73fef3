//! One admin call: it routes each item to its broker, and retries item by item under one deadline.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, Mutex},
    time::Instant,
};

use futures_util::future::join_all;

use super::{Admin, Outcomes};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    network::{CoordinatorKind, Lane, Metadata, NetworkClient, SendOptions},
    protocol::Request,
    runtime::{self, lock},
    types::TopicPartition,
};

/// What one attempt learned. Of two answers for one item the later counts.
pub(super) type Answers<K, V> = Vec<(K, Result<V>)>;

pub(super) struct Call<'a> {
    pub(super) network: &'a NetworkClient,
    admin: &'a Admin,
    pub(super) deadline: Instant,
    /// Where `at_leaders` sends its first attempt, which spares a call of many steps a look-up for each.
    leaders: Mutex<Option<Arc<Metadata>>>,
    waits_for_leaders: bool,
}

impl<'a> Call<'a> {
    pub(super) fn new(admin: &'a Admin) -> Self {
        let network = &admin.network;
        Self {
            network,
            admin,
            deadline: network.api_deadline(),
            leaders: Mutex::default(),
            waits_for_leaders: true,
        }
    }

    /// A branch of this call that starts from `metadata`, and for which a partition without a leader fails at once.
    pub(super) fn branch(&self, metadata: &Arc<Metadata>) -> Self {
        Self {
            leaders: Mutex::new(Some(metadata.clone())),
            waits_for_leaders: false,
            ..*self
        }
    }

    pub(super) async fn at_coordinators<V, F: Future<Output = Result<Answers<String, V>>>>(
        &self,
        groups: BTreeSet<String>,
        ask: impl Fn(i32, Vec<String>) -> F,
    ) -> Outcomes<String, V> {
        let route = |group: String| async move {
            let coordinator = self.coordinator(&group).await;
            (group, coordinator)
        };
        let (route, ask) = (&route, &ask);
        let attempt = |groups: Vec<String>| async move {
            let routes: Vec<_> = groups.into_iter().map(route).collect();
            self.fan_out(join_all(routes).await, ask).await
        };
        self.each(groups, attempt).await
    }

    pub(super) async fn at_leaders<V, F: Future<Output = Result<Answers<TopicPartition, V>>>>(
        &self,
        partitions: BTreeSet<TopicPartition>,
        ask: impl Fn(i32, Vec<TopicPartition>, Arc<Metadata>) -> F,
    ) -> Outcomes<TopicPartition, V> {
        let (topics, ask) = (&topics_of(&partitions), &ask);
        let attempt = |partitions: Vec<TopicPartition>| async move {
            let known = lock(&self.leaders)
                .take()
                .filter(|known| topics.iter().all(|it| known.topic(it).is_some()));
            let metadata = match known {
                Some(known) => known,
                None => Arc::new(self.look_up(Some(topics)).await?),
            };
            let routes = partitions
                .into_iter()
                .map(|key| (key.clone(), self.leader(&metadata, &key)))
                .collect();
            let answers = self
                .fan_out(routes, |leader, partitions| {
                    ask(leader, partitions, metadata.clone())
                })
                .await?;
            if !answers
                .iter()
                .any(|(_, answer)| answer.as_ref().is_err_and(Error::is_retriable))
            {
                *lock(&self.leaders) = Some(metadata);
            }
            Ok(answers)
        };
        self.each(partitions, attempt).await
    }

    fn leader(&self, metadata: &Metadata, partition: &TopicPartition) -> Result<i32> {
        metadata.leader(partition).map_err(|code| {
            let error =
                Error::from_code(code, format_args!("cannot find the leader of {partition}"));
            let error = if self.waits_for_leaders {
                error
            } else {
                error.with_recovery(Recovery::GiveUp)
            };
            final_if_unknown(error).with_partition(partition)
        })
    }

    /// Repeats `attempt` on the items that have failed retriably, until none is left or time is up.
    pub(super) async fn each<K: Ord + Clone, V, F: Future<Output = Result<Answers<K, V>>>>(
        &self,
        items: BTreeSet<K>,
        attempt: impl Fn(Vec<K>) -> F,
    ) -> Outcomes<K, V> {
        let mut settled = BTreeMap::new();
        let mut open: BTreeMap<K, Option<Error>> =
            items.into_iter().map(|item| (item, None)).collect();
        let mut failures = 0;
        while !open.is_empty() {
            let (mut answers, otherwise) = match attempt(open.keys().cloned().collect()).await {
                Ok(answers) => (BTreeMap::from_iter(answers), left_out()),
                Err(error) => (BTreeMap::new(), error),
            };
            let resume = runtime::now() + self.network.retry_wait(failures);
            for (item, earlier) in std::mem::take(&mut open) {
                let doubt = earlier.as_ref().is_some_and(Error::may_have_been_written);
                let answer = answers
                    .remove(&item)
                    .unwrap_or_else(|| Err(otherwise.clone()));
                match answer.map_err(|error| error.maybe_written(doubt)) {
                    Err(error) if error.is_retriable() && resume < self.deadline => {
                        _ = open.insert(item, Some(error))
                    }
                    Err(error) if error.is_retriable() => {
                        _ = settled.insert(item, Err(self.give_up(error, earlier)))
                    }
                    answer => _ = settled.insert(item, answer),
                }
            }
            if !open.is_empty() {
                self.network.distrust_last_lookup_broker();
                runtime::sleep_until(resume).await;
                failures += 1;
            }
        }
        Outcomes(settled)
    }

    /// An attempt that the deadline cut short says less about the cause than the one before it.
    fn give_up(&self, last: Error, earlier: Option<Error>) -> Error {
        let doubt = last.may_have_been_written();
        let cause = earlier
            .filter(|_| runtime::now() >= self.deadline)
            .unwrap_or(last);
        self.network
            .timed_out("cannot finish the call", Some(cause))
            .maybe_written(doubt)
    }

    /// Asks every broker at once about its items. A request that fails is the answer for all of them.
    pub(super) async fn fan_out<K: Clone, V, F: Future<Output = Result<Answers<K, V>>>>(
        &self,
        routes: Vec<(K, Result<i32>)>,
        ask: impl Fn(i32, Vec<K>) -> F,
    ) -> Result<Answers<K, V>> {
        let (mut answers, mut by_broker) = (Vec::new(), BTreeMap::<i32, Vec<K>>::new());
        for (item, route) in routes {
            match route {
                Ok(broker) => by_broker.entry(broker).or_default().push(item),
                Err(error) => answers.push((item, Err(error))),
            }
        }
        let asked: Vec<_> = by_broker
            .iter()
            .map(|(&broker, items)| ask(broker, items.clone()))
            .collect();
        for (reply, items) in join_all(asked)
            .await
            .into_iter()
            .zip(by_broker.into_values())
        {
            match reply {
                Ok(some) => answers.extend(some),
                Err(error) => {
                    answers.extend(items.into_iter().map(|item| (item, Err(error.clone()))))
                }
            }
        }
        Ok(answers)
    }

    /// The named topics, or all of them, with retries.
    pub(super) async fn metadata(&self, topics: Option<&[Arc<str>]>) -> Result<Metadata> {
        self.network
            .retry(self.deadline, "cannot read the metadata", || {
                self.network.look_up_topics(topics)
            })
            .await
    }

    pub(super) async fn look_up(&self, topics: Option<&[Arc<str>]>) -> Result<Metadata> {
        self.within(
            "a request for metadata",
            self.network.look_up_topics(topics),
        )
        .await
    }

    pub(super) async fn coordinator(&self, group: &str) -> Result<i32> {
        self.within(
            "the search for the coordinator",
            self.network
                .look_up_coordinator(CoordinatorKind::Group, group),
        )
        .await
    }

    pub(super) async fn ask_controller<R: Request>(&self, request: &R) -> Result<R::Response> {
        let controller = self.look_up(Some(&[])).await?.controller;
        let none =
            || Error::from_code(ErrorCode::NOT_CONTROLLER, "the cluster names no controller");
        self.ask(controller.ok_or_else(none)?, request).await
    }

    pub(super) async fn ask<R: Request>(&self, broker: i32, request: &R) -> Result<R::Response> {
        self.ask_with(broker, request, SendOptions::default()).await
    }

    pub(super) async fn ask_with<R: Request>(
        &self,
        broker: i32,
        request: &R,
        how: SendOptions,
    ) -> Result<R::Response> {
        let connection = self.network.connection(broker, Lane::Control);
        self.within(R::NAME, connection.call(request, how))
            .await
            .map_err(|error| error.with_broker(broker))
    }

    /// The deadline binds each request and not a whole attempt, so a silent broker takes nobody's answers with it.
    pub(super) async fn within<T>(
        &self,
        what: &str,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let cut_short = || {
            Error::new(ErrorKind::Timeout, format_args!("{what} got no answer")).maybe_written(true)
        };
        runtime::timeout_at(self.deadline, request)
            .await
            .unwrap_or_else(|| Err(cut_short()))
    }

    /// How long a broker may work on a change: so that its own timeout comes before ours.
    pub(super) fn broker_wait_ms(&self) -> i32 {
        let wait = self
            .deadline
            .saturating_duration_since(runtime::now())
            .min(self.admin.request_timeout);
        wait.mul_f64(0.9).as_millis().clamp(1, i32::MAX as u128) as i32
    }
}

/// A broker's verdict on one item, with its own words if it has any.
pub(super) fn check(
    code: ErrorCode,
    message: Option<String>,
    action: impl fmt::Display,
) -> Result<()> {
    code.check(action).map_err(
        |error| match message.filter(|message| !message.is_empty()) {
            Some(message) => final_if_unknown(error).advice(message),
            None => final_if_unknown(error),
        },
    )
}

/// As [`check`], for an item that was to be changed.
pub(super) fn check_change(
    code: ErrorCode,
    message: Option<String>,
    action: impl fmt::Display,
) -> Result<()> {
    check(code, message, action).map_err(Error::of_change)
}

/// A producer waits for a missing topic to appear, but an operator wants to be told.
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

pub(super) fn topics_of<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> Vec<Arc<str>> {
    BTreeSet::from_iter(
        partitions
            .into_iter()
            .map(|partition| partition.topic.clone()),
    )
    .into_iter()
    .collect()
}

fn left_out() -> Error {
    Error::new(
        ErrorKind::Protocol,
        "the broker's reply leaves this item out",
    )
    .maybe_written(true)
}
