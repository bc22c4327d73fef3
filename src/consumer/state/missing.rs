//! Tells a topic that was deleted from one that a lagging broker has left out for a moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{context::Context, partitions::Partitions, subscription::Subscription};
use crate::error::ErrorCode;

/// A topic counts as deleted when every refresh has lacked it for this long. That takes several at the default backoff.
const DELETED_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct MissingTopics {
    /// Since when each has been missing.
    since: BTreeMap<String, Instant>,
    /// When the last refresh came in, and which request it answered.
    refreshed: Option<(Instant, u64)>,
}

impl MissingTopics {
    pub(super) fn is_missing(&self, topic: &str) -> bool {
        self.since.contains_key(topic)
    }

    pub(super) fn is_deleted(&self, topic: &str) -> bool {
        let since_and_now = self.since.get(topic).zip(self.refreshed);
        since_and_now
            .is_some_and(|(&since, (refreshed_at, _))| since + DELETED_AFTER <= refreshed_at)
    }
}

pub(super) fn see_metadata(cx: &mut Context, subscription: &Subscription, partitions: &Partitions) {
    let Context {
        metadata,
        missing_topics: missing,
        now,
        ..
    } = cx;
    // A failed refresh and a leader hint make a snapshot too, but confirm nothing.
    if missing
        .refreshed
        .is_none_or(|(_, ticket)| ticket != metadata.ticket)
    {
        missing.refreshed = Some((*now, metadata.ticket));
    }
    let lists_all_topics = subscription.pattern().is_some() && subscription.has_first_look;
    let is_missing = |name: &&str| match metadata.topic(name) {
        Some(topic) => topic.error == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        None => lists_all_topics,
    };
    let named = subscription
        .topics
        .iter()
        .chain(&subscription.group_topics)
        .map(String::as_str);
    let topics: BTreeSet<&str> = named
        .chain(partitions.names().map(|name| name.topic()))
        .collect();
    let since = |name: &str| {
        (
            name.to_owned(),
            missing.since.get(name).copied().unwrap_or(*now),
        )
    };
    missing.since = topics.into_iter().filter(is_missing).map(since).collect();
    cx.needs_metadata |= missing.since.keys().any(|topic| !missing.is_deleted(topic));
}
