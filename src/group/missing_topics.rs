//! Tells a topic that was deleted from one that a lagging broker has left out for a moment.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::Subscription;
use crate::{error::ErrorCode, network::Metadata};

/// A topic counts as deleted when every refresh has lacked it for this long. That takes several
/// refreshes at the default backoff.
const DELETED_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct MissingTopics {
    missing_since: BTreeMap<String, Instant>,
    /// When the last refresh came in, and its ticket.
    last_refresh: Option<(Instant, u64)>,
}

impl MissingTopics {
    /// Looks at the subscription's topics, and at `held_topics`, which a pattern may no longer
    /// match.
    pub(crate) fn handle_metadata<'a>(
        &mut self,
        now: Instant,
        metadata: &Metadata,
        subscription: &'a Subscription,
        held_topics: impl Iterator<Item = &'a str>,
    ) {
        // A failed refresh and a leader hint make a snapshot too, but confirm nothing.
        if self
            .last_refresh
            .is_none_or(|(_, ticket)| ticket != metadata.ticket)
        {
            self.last_refresh = Some((now, metadata.ticket));
        }
        let mut missing_since = BTreeMap::new();
        for name in subscription.watched_topics().chain(held_topics) {
            let is_missing = match metadata.topic(name) {
                Some(topic) => topic.error == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                None => subscription.lists_all_topics(),
            };
            if is_missing {
                let since = self.missing_since.get(name).copied().unwrap_or(now);
                missing_since.insert(name.to_owned(), since);
            }
        }
        self.missing_since = missing_since;
    }

    /// Whether a topic is missing, and more refreshes must tell if it is deleted.
    pub(crate) fn needs_metadata(&self) -> bool {
        self.missing_since
            .keys()
            .any(|topic| !self.is_deleted(topic))
    }

    pub(crate) fn is_missing(&self, topic: &str) -> bool {
        self.missing_since.contains_key(topic)
    }

    pub(crate) fn is_deleted(&self, topic: &str) -> bool {
        match (self.missing_since.get(topic), self.last_refresh) {
            (Some(&since), Some((refreshed_at, _))) => since + DELETED_AFTER <= refreshed_at,
            _ => false,
        }
    }
}
