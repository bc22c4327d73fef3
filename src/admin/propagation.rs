//! Waiting until every broker has heard of a change.
//!
//! Brokers hear of it a moment after the controller has confirmed it, and until then a next call
//! would not see it. The change stands either way, so a broker that is slow or refuses to tell is no
//! failure.

use std::time::Duration;

use futures_util::future::join_all;

use super::{Outcomes, call::AdminCall};
use crate::{
    error::{ErrorCode, Result},
    protocol::messages::{
        MetadataRequest, metadata_request::MetadataRequestTopic,
        metadata_response::MetadataResponseTopic,
    },
    runtime,
};

const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(10);

impl AdminCall<'_> {
    /// Asks each broker until `shows_change` holds for it, if any item was `changed`.
    pub(super) async fn await_brokers<K: Ord, V, F>(
        &self,
        changed: &Outcomes<K, V>,
        shows_change: impl Fn(i32) -> F,
    ) where
        F: Future<Output = Result<bool>>,
    {
        if changed.values().next().is_none() {
            return;
        }
        let shows_change = &shows_change;
        let watch = |broker| async move {
            let mut pause = Duration::from_millis(5);
            while let Ok(false) = shows_change(broker).await {
                runtime::sleep(pause).await;
                pause = pause.mul_f32(1.5);
            }
        };
        let watch_all = async {
            let brokers = self.look_up(Some(&[])).await.unwrap_or_default().brokers;
            join_all(Vec::from_iter(brokers.into_keys().map(watch))).await
        };
        let deadline = self.deadline.min(runtime::now() + PROPAGATION_TIMEOUT);
        runtime::timeout_at(deadline, watch_all).await;
    }

    /// Waits for the `changed` topics. `shows` is given a topic and how many of its partitions have
    /// a leader.
    pub(super) async fn await_partitions(
        &self,
        changed: &Outcomes<String, ()>,
        shows: impl Fn(&str, usize) -> bool,
    ) {
        let shown = &|topic: &MetadataResponseTopic| {
            let led = topic
                .partitions
                .iter()
                .filter(|partition| partition.leader_id >= 0)
                .count();
            let name = topic
                .name
                .as_deref()
                .filter(|name| changed.get(*name).is_some());
            topic.error_code == ErrorCode::TOPIC_AUTHORIZATION_FAILED
                || name.is_none_or(|name| shows(name, led))
        };
        let names = &Vec::from_iter(changed.values().map(|(name, ())| name.clone()));
        let shows_topics =
            |broker| async move { Ok(self.topics_at(broker, names).await?.iter().all(shown)) };
        self.await_brokers(changed, shows_topics).await;
    }

    /// One broker's own view of some topics.
    pub(super) async fn topics_at(
        &self,
        broker: i32,
        names: &[String],
    ) -> Result<Vec<MetadataResponseTopic>> {
        let topics = names.iter().map(|name| MetadataRequestTopic {
            name: Some(name.clone()),
            ..Default::default()
        });
        let request = MetadataRequest {
            topics: Some(topics.collect()),
            allow_auto_topic_creation: false,
            ..Default::default()
        };
        Ok(self.ask(broker, &request).await?.topics)
    }
}
