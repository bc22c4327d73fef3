//! Which topics the consumer wants, and so which it needs metadata for.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use regex::Regex;

use crate::{network::Metadata, protocol::Uuid, types::TopicPartition};

#[derive(Default)]
pub(crate) enum SubscriptionType {
    #[default]
    None,
    /// `assign`, with the topics of its partitions.
    UserAssigned(BTreeSet<String>),
    Topics(BTreeSet<String>),
    Pattern {
        source: String,
        whole_name: Regex,
    },
}

#[derive(Default)]
pub(crate) struct Subscription {
    kind: SubscriptionType,
    /// The topics named or matched.
    topics: BTreeSet<String>,
    /// `exclude.internal.topics`, and the topics that it keeps from a pattern.
    excludes_internal_topics: bool,
    excluded: BTreeSet<Arc<str>>,
    /// The application is unsubscribing or closing.
    is_ending: bool,
    /// Grows whenever `topics` or `is_ending` changes.
    revision: u64,
    /// The other members' topics, which the leader of a classic group must watch too.
    group_topics: BTreeSet<String>,
    /// The group waits for this member to assign.
    is_urgent: bool,
    /// Versions of the set of topics to track: the latest, the last that was handed to the driver,
    /// and the last whose metadata is in.
    wanted_version: u64,
    requested_version: u64,
    tracked_version: u64,
    has_first_metadata: bool,
    /// The id and the number of partitions that each topic had when it was subscribed to.
    first_seen: BTreeMap<String, (Uuid, usize)>,
}

/// The driver tracks these topics, and reports `version` when metadata fetched after that is in.
pub(crate) struct TopicsToTrack {
    pub(crate) topics: BTreeSet<Arc<str>>,
    pub(crate) all_topics: bool,
    /// No backoff applies.
    pub(crate) is_urgent: bool,
    pub(crate) version: u64,
}

impl Subscription {
    pub(crate) fn new(excludes_internal_topics: bool) -> Self {
        Self {
            excludes_internal_topics,
            ..Self::default()
        }
    }

    pub(crate) fn replace(&mut self, kind: SubscriptionType) {
        match &kind {
            SubscriptionType::None => {
                self.topics.clear();
                self.group_topics.clear();
                self.is_urgent = false;
            }
            SubscriptionType::UserAssigned(topics) | SubscriptionType::Topics(topics) => {
                self.topics.clone_from(topics);
            }
            SubscriptionType::Pattern { whole_name, .. } => {
                self.topics.retain(|topic| whole_name.is_match(topic));
            }
        }
        self.first_seen
            .retain(|topic, _| self.topics.contains(topic));
        self.kind = kind;
        self.is_ending = false;
        self.has_first_metadata = false;
        self.revision += 1;
        self.wanted_version += 1;
    }

    /// From now on the subscription covers no partition.
    pub(crate) fn end(&mut self) {
        self.is_ending = true;
        self.revision += 1;
    }

    /// Asks for metadata on the whole group's topics. `has_fresh_metadata` tells when it is in.
    pub(crate) fn watch_group_topics(&mut self, topics: BTreeSet<String>) {
        self.is_urgent = !topics.is_empty();
        self.group_topics = topics;
        self.wanted_version += 1;
    }

    pub(crate) fn has_topics_to_track(&self) -> bool {
        self.requested_version != self.wanted_version
    }

    /// `None` unless the topics to track have changed since the last call.
    pub(crate) fn take_topics_to_track(&mut self) -> Option<TopicsToTrack> {
        if !self.has_topics_to_track() {
            return None;
        }
        self.requested_version = self.wanted_version;
        let all_topics = self.pattern().is_some();
        // Naming a matched topic would keep it in the metadata after its deletion.
        let topics = if all_topics {
            BTreeSet::new()
        } else {
            self.watched_topics().map(Arc::from).collect()
        };
        Some(TopicsToTrack {
            topics,
            all_topics,
            is_urgent: mem::take(&mut self.is_urgent),
            version: self.wanted_version,
        })
    }

    pub(crate) fn handle_tracked(&mut self, metadata: &Metadata, version: u64) {
        self.tracked_version = self.tracked_version.max(version);
        if !self.has_fresh_metadata() || self.has_first_metadata {
            return;
        }
        self.has_first_metadata = true;
        self.match_pattern(metadata);
        for name in &self.topics {
            let count = metadata
                .topic(name)
                .map_or(0, |topic| topic.partitions.len());
            self.first_seen
                .entry(name.clone())
                .or_insert((metadata.topic_id(name), count));
        }
    }

    pub(crate) fn handle_metadata(&mut self, metadata: &Metadata) {
        if self.excludes_internal_topics {
            let internal = metadata.topics.iter().filter(|(_, topic)| topic.internal);
            self.excluded.extend(internal.map(|(name, _)| name.clone()));
        }
        if self.has_first_metadata {
            self.match_pattern(metadata);
        }
    }

    fn match_pattern(&mut self, metadata: &Metadata) {
        let SubscriptionType::Pattern { whole_name, .. } = &self.kind else {
            return;
        };
        let mut matched = BTreeSet::new();
        for name in metadata.topics.keys() {
            if !self.excluded.contains(name) && whole_name.is_match(name) {
                matched.insert(name.to_string());
            }
        }
        if self.topics != matched {
            self.topics = matched;
            self.revision += 1;
        }
    }

    pub(crate) fn kind(&self) -> &SubscriptionType {
        &self.kind
    }

    /// Whether a group assigns the partitions.
    pub(crate) fn is_group(&self) -> bool {
        matches!(
            self.kind,
            SubscriptionType::Topics(_) | SubscriptionType::Pattern { .. }
        )
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.is_ending
    }

    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    pub(crate) fn topics(&self) -> &BTreeSet<String> {
        &self.topics
    }

    pub(super) fn pattern(&self) -> Option<&str> {
        match &self.kind {
            SubscriptionType::Pattern { source, .. } => Some(source),
            _ => None,
        }
    }

    pub(super) fn watched_topics(&self) -> impl Iterator<Item = &str> {
        self.topics
            .iter()
            .chain(&self.group_topics)
            .map(String::as_str)
    }

    pub(super) fn has_fresh_metadata(&self) -> bool {
        self.tracked_version == self.wanted_version
    }

    /// Whether a topic that the metadata lacks does not exist.
    pub(super) fn lists_all_topics(&self) -> bool {
        self.pattern().is_some() && self.has_first_metadata
    }

    /// Whether `topics` can be announced to the group. A pattern must first be matched.
    pub(super) fn knows_its_topics(&self) -> bool {
        self.pattern().is_none() || self.has_first_metadata
    }

    /// Whether the consumer should read the partition if it is assigned.
    ///
    /// What a pattern covers is for the group to say, since under KIP-848 the broker matches. The
    /// broker knows nothing of `exclude.internal.topics`, so the member leaves such partitions
    /// unread.
    pub(crate) fn covers(&self, partition: &TopicPartition) -> bool {
        if self.is_ending {
            false
        } else if self.pattern().is_some() {
            !self.excluded.contains(partition.topic())
        } else {
            self.topics.contains(partition.topic())
        }
    }

    /// Whether the partition came into being after the consumer had subscribed.
    pub(crate) fn is_new(&self, partition: &TopicPartition, topic_id: Uuid) -> bool {
        let (first_id, count) = self
            .first_seen
            .get(partition.topic())
            .copied()
            .unwrap_or_default();
        let is_recreated = !first_id.is_zero() && !topic_id.is_zero() && topic_id != first_id;
        self.has_first_metadata && (is_recreated || partition.partition as usize >= count)
    }
}
