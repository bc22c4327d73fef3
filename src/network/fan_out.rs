//! Sending the items of one call to several brokers at once, and routing partitions to leaders.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Instant,
};

use futures_util::future::join_all;

use super::{ItemResults, Metadata, NetworkClient, PerPartition, within};
use crate::{
    error::{Error, ErrorCode, Recovery, Result},
    runtime::lock,
    types::TopicPartition,
};

/// How one call finds its leaders. A call of several steps keeps it, and so needs one look-up.
#[derive(Default)]
pub(crate) struct LeaderRouting {
    /// The last look-up, while no request that was routed by it has had to be retried.
    metadata: Mutex<Option<Arc<Metadata>>>,
    /// A partition without a leader fails at once, and does not wait for an election.
    fail_fast: bool,
}

impl LeaderRouting {
    /// Starts from `metadata`, and does not wait for a partition that has no leader.
    pub(crate) fn fail_fast(metadata: Arc<Metadata>) -> Self {
        Self {
            metadata: Mutex::new(Some(metadata)),
            fail_fast: true,
        }
    }

    fn metadata_covering(&self, topics: &[Arc<str>]) -> Option<Arc<Metadata>> {
        let metadata = lock(&self.metadata).clone()?;
        let is_complete = topics.iter().all(|name| metadata.topic(name).is_some());
        is_complete.then_some(metadata)
    }

    fn leader(&self, metadata: &Metadata, partition: &TopicPartition) -> Result<i32> {
        metadata.leader(partition).map_err(|code| {
            let action = format_args!("cannot find the leader of {partition}");
            let error = Error::from_code(code, action);
            // `look_up_topics` has had other brokers confirm that a topic is missing.
            if self.fail_fast || code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION {
                error.with_recovery(Recovery::GiveUp)
            } else {
                error
            }
        })
    }
}

impl NetworkClient {
    /// Runs `request` once for each leader, with its partitions and the metadata that names it, and
    /// retries each partition until the deadline. A partition that does not exist fails at once.
    ///
    /// `request` must bound itself with [`within`].
    pub(crate) async fn at_leaders<V, F>(
        &self,
        routing: &LeaderRouting,
        deadline: Instant,
        action: &str,
        partitions: BTreeSet<TopicPartition>,
        request: impl Fn(i32, Vec<TopicPartition>, Arc<Metadata>) -> F,
    ) -> PerPartition<V>
    where
        F: Future<Output = Result<ItemResults<TopicPartition, V>>>,
    {
        if partitions.is_empty() {
            return PerPartition::new();
        }
        let topics = topics_of(&partitions);
        let first_metadata = match routing.metadata_covering(&topics) {
            Some(metadata) => Ok(metadata),
            None => {
                let look_up = || self.look_up_topics(Some(&topics));
                let metadata = self.retry_one(deadline, action, look_up).await;
                metadata.map(Arc::new).map_err(Error::never_sent)
            }
        };
        let first_metadata = match first_metadata {
            Ok(metadata) => metadata,
            Err(error) => {
                let mut results = PerPartition::new();
                for partition in partitions {
                    let error = error.clone().with_partition(&partition);
                    results.insert(partition, Err(error));
                }
                return results;
            }
        };
        *lock(&routing.metadata) = Some(first_metadata.clone());

        // Each leader's partitions have a retry loop of their own, so that a silent broker holds up
        // no other's retries.
        let request = &request;
        let mut retry_loops = Vec::new();
        for partitions in split_by_leader(&first_metadata, partitions, |partition| partition) {
            let mut unused_metadata = Some(first_metadata.clone());
            let attempt = move |partitions| {
                let metadata = unused_metadata.take();
                self.attempt_at_leaders(routing, deadline, metadata, partitions, request)
            };
            retry_loops.push(self.retry_each(deadline, action, partitions, attempt));
        }
        let mut results = PerPartition::new();
        for (partition, result) in join_all(retry_loops).await.into_iter().flatten() {
            let result = result.map_err(|error| error.with_partition(&partition));
            results.insert(partition, result);
        }
        results
    }

    /// Without `metadata` this is a retry, and the leaders are looked up again.
    async fn attempt_at_leaders<V, F>(
        &self,
        routing: &LeaderRouting,
        deadline: Instant,
        metadata: Option<Arc<Metadata>>,
        partitions: Vec<TopicPartition>,
        request: &impl Fn(i32, Vec<TopicPartition>, Arc<Metadata>) -> F,
    ) -> Result<ItemResults<TopicPartition, V>>
    where
        F: Future<Output = Result<ItemResults<TopicPartition, V>>>,
    {
        let metadata = match metadata {
            Some(metadata) => metadata,
            None => {
                *lock(&routing.metadata) = None;
                let topics = topics_of(&partitions);
                let look_up = self.look_up_topics(Some(&topics));
                let metadata = within(deadline, "a request for metadata", look_up).await;
                Arc::new(metadata.map_err(Error::never_sent)?)
            }
        };
        let mut routes = Vec::new();
        for partition in partitions {
            let leader = routing.leader(&metadata, &partition);
            routes.push((partition, leader));
        }
        let request = |leader, partitions| request(leader, partitions, metadata.clone());
        Ok(fan_out(routes, request).await)
    }
}

/// Runs `request` for every broker at once, with the items that `routes` sends to that broker. A
/// request that fails is the result of each of its items.
pub(crate) async fn fan_out<K: Clone, V, F>(
    routes: Vec<(K, Result<i32>)>,
    request: impl Fn(i32, Vec<K>) -> F,
) -> ItemResults<K, V>
where
    F: Future<Output = Result<ItemResults<K, V>>>,
{
    let mut results = Vec::new();
    let mut by_broker = BTreeMap::<i32, Vec<K>>::new();
    for (item, route) in routes {
        match route {
            Ok(broker) => by_broker.entry(broker).or_default().push(item),
            Err(error) => results.push((item, Err(error))),
        }
    }
    let mut requests = Vec::new();
    for (&broker, items) in &by_broker {
        requests.push(request(broker, items.clone()));
    }
    let replies = join_all(requests).await;
    for (reply, items) in replies.into_iter().zip(by_broker.into_values()) {
        match reply {
            Ok(reply) => results.extend(reply),
            Err(error) => results.extend(items.into_iter().map(|item| (item, Err(error.clone())))),
        }
    }
    results
}

/// One list of `items` for each leader in `metadata`, after one for the partitions that have none.
pub(crate) fn split_by_leader<T>(
    metadata: &Metadata,
    items: impl IntoIterator<Item = T>,
    partition_of: impl Fn(&T) -> &TopicPartition,
) -> Vec<Vec<T>> {
    let mut by_leader = BTreeMap::<Option<i32>, Vec<T>>::new();
    for item in items {
        let leader = metadata.leader(partition_of(&item)).ok();
        by_leader.entry(leader).or_default().push(item);
    }
    by_leader.into_values().collect()
}

/// The topics of `partitions`, in order and each once.
pub(crate) fn topics_of<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> Vec<Arc<str>> {
    let topics: BTreeSet<_> = partitions
        .into_iter()
        .map(|partition| partition.topic.clone())
        .collect();
    topics.into_iter().collect()
}
