//! Which topics the consumer wants, and so which it needs metadata for.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use regex::Regex;

use super::context::{Action, Context};
use crate::{
    error::{Error, ErrorCode},
    protocol::Uuid,
    types::TopicPartition,
};

#[derive(Default)]
pub(in crate::consumer) enum Interest {
    #[default]
    Nothing,
    /// `assign`, with the topics of its partitions.
    Manual(BTreeSet<String>),
    Topics(BTreeSet<String>),
    Pattern {
        source: String,
        whole_name: Regex,
    },
}

#[derive(Default)]
pub(super) struct Subscription {
    pub(super) interest: Interest,
    /// The topics named or matched.
    pub(super) topics: BTreeSet<String>,
    /// The internal topics that `exclude.internal.topics` keeps from a pattern.
    excluded: BTreeSet<Arc<str>>,
    /// The application is unsubscribing or closing.
    pub(super) ending: bool,
    /// Grows whenever `topics` or `ending` changes.
    pub(super) revision: u64,
    /// The other members' topics, which the leader of a classic group must watch too.
    pub(super) group_topics: BTreeSet<String>,
    group_waits: bool,
    /// Counts the changes of what is tracked: those made, those sent to the driver, and those whose metadata is in.
    wanted: u64,
    asked: u64,
    tracked: u64,
    /// The id and the number of partitions that each topic had when it was subscribed to.
    first_seen: BTreeMap<String, (Uuid, usize)>,
    pub(super) has_first_look: bool,
}

impl Subscription {
    pub(super) fn replace(&mut self, interest: Interest) {
        match &interest {
            Interest::Nothing => {
                let excluded = std::mem::take(&mut self.excluded);
                *self = Self {
                    wanted: self.wanted,
                    revision: self.revision,
                    excluded,
                    ..Self::default()
                }
            }
            Interest::Manual(topics) | Interest::Topics(topics) => self.topics.clone_from(topics),
            Interest::Pattern { whole_name, .. } => {
                self.topics.retain(|topic| whole_name.is_match(topic))
            }
        }
        self.first_seen
            .retain(|topic, _| self.topics.contains(topic));
        (self.interest, self.ending, self.has_first_look) = (interest, false, false);
        self.revision += 1;
        self.wanted += 1;
    }

    pub(super) fn end(&mut self) {
        self.ending = true;
        self.revision += 1;
    }

    /// Asks for fresh metadata on the whole group's topics. `is_fresh` tells when it is in.
    pub(super) fn watch_group(&mut self, topics: BTreeSet<String>) {
        self.group_waits = !topics.is_empty();
        self.group_topics = topics;
        self.wanted += 1;
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.tracked == self.wanted
    }

    /// Whether `topics` can be announced to the group. A pattern must first be matched.
    pub(super) fn is_settled(&self) -> bool {
        self.has_first_look || self.pattern().is_none()
    }

    pub(super) fn is_group(&self) -> bool {
        matches!(
            self.interest,
            Interest::Topics(_) | Interest::Pattern { .. }
        )
    }

    pub(super) fn pattern(&self) -> Option<&str> {
        if let Interest::Pattern { source, .. } = &self.interest {
            Some(source)
        } else {
            None
        }
    }

    /// What a pattern covers is for the group to say: under KIP-848 the broker does the matching. It knows
    /// nothing of `exclude.internal.topics`, so the member leaves such partitions unread.
    pub(super) fn covers(&self, partition: &TopicPartition) -> bool {
        let topic = partition.topic();
        !self.ending
            && if self.pattern().is_some() {
                !self.excluded.contains(topic)
            } else {
                self.topics.contains(topic)
            }
    }

    /// Whether the partition came into being after the consumer had subscribed.
    pub(super) fn is_new(&self, partition: &TopicPartition, topic_id: Uuid) -> bool {
        let (first_id, count) = self
            .first_seen
            .get(partition.topic())
            .copied()
            .unwrap_or_default();
        let is_recreated = !first_id.is_zero() && !topic_id.is_zero() && topic_id != first_id;
        self.has_first_look && (is_recreated || partition.partition as usize >= count)
    }

    pub(super) fn step(&mut self, cx: &mut Context) {
        if self.asked != self.wanted {
            self.asked = self.wanted;
            // Naming a matched topic would keep it in the metadata after its deletion.
            let all_topics = self.pattern().is_some();
            let named = self
                .topics
                .iter()
                .chain(&self.group_topics)
                .filter(|_| !all_topics);
            let topics = named.map(|topic| Arc::from(topic.as_str())).collect();
            let urgent = std::mem::take(&mut self.group_waits);
            cx.act(Action::Track {
                topics,
                all_topics,
                urgent,
                version: self.wanted,
            });
        }
    }

    pub(super) fn tracked(&mut self, cx: &mut Context, version: u64) {
        self.tracked = self.tracked.max(version);
        if self.is_fresh() && !self.has_first_look {
            self.has_first_look = true;
            self.match_pattern(cx);
            for topic in &self.topics {
                let count = cx
                    .metadata
                    .topic(topic)
                    .map_or(0, |topic| topic.partitions.len());
                self.first_seen
                    .entry(topic.clone())
                    .or_insert((cx.metadata.topic_id(topic), count));
            }
        }
    }

    pub(super) fn see_metadata(&mut self, cx: &mut Context) {
        let internal = cx
            .metadata
            .topics
            .iter()
            .filter(|(_, topic)| topic.internal && cx.options.exclude_internal);
        self.excluded.extend(internal.map(|(name, _)| name.clone()));
        if self.has_first_look {
            self.match_pattern(cx);
        }
        let metadata = cx.metadata.clone();
        if let Some(failure) = &metadata.failure {
            return cx.failed(failure.clone());
        }
        for name in &self.topics {
            if let Some(topic) = metadata
                .topic(name)
                .filter(|topic| topic.error != ErrorCode::NONE)
            {
                cx.needs_metadata = true;
                cx.failed(Error::from_code(
                    topic.error,
                    format_args!("cannot read topic {name:?}"),
                ));
            }
        }
    }

    fn match_pattern(&mut self, cx: &Context) {
        let Interest::Pattern { whole_name, .. } = &self.interest else {
            return;
        };
        let visible = cx
            .metadata
            .topics
            .keys()
            .filter(|name| !self.excluded.contains(*name));
        let matched = visible
            .filter(|name| whole_name.is_match(name))
            .map(|name| name.to_string())
            .collect();
        if self.topics != matched {
            self.topics = matched;
            self.revision += 1;
        }
    }
}
