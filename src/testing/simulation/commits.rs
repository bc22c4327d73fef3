//! What the coordinator really stored, held against what consumers said of their commits.

use std::collections::BTreeMap;

use support::history::Event;

use super::{
    GROUP,
    hindrances::ClientId,
    plan::Start,
    world::{API_TIMEOUT, World, plain},
};
use crate::{
    error::Result,
    protocol::messages::OffsetCommitRequest,
    runtime::lock,
    testing::Action,
    types::{OffsetAndMetadata, TopicPartition},
};

#[derive(Default)]
pub(super) struct Commits {
    /// Oldest first.
    stored: BTreeMap<TopicPartition, Vec<OffsetAndMetadata>>,
    /// The metadata of each commit that said that it had no effect, and its error.
    denied: Vec<(String, String)>,
}

/// For each partition, the offset to commit and the value of the last record that this covers.
pub(super) type Progress = BTreeMap<TopicPartition, (OffsetAndMetadata, u64)>;

/// What one commit must have stored if it says Ok.
pub(super) struct Promise {
    world: World,
    client: ClientId,
    progress: Progress,
    /// Metadata that no other commit has.
    tag: Option<String>,
    /// For each partition, the place in `stored` of the offset that it had when the commit was
    /// asked for.
    current: BTreeMap<TopicPartition, usize>,
}

pub(super) fn watch(world: &World) {
    let observer = world.clone();
    let observe = move |group: &str, partition: &TopicPartition, next: &OffsetAndMetadata| {
        if group == GROUP && observer.plan.inputs().contains(&partition.topic()) {
            observer.note(Event::CommitStored {
                group: group.into(),
                partition: plain(partition),
                offset: next.offset(),
            });
            lock(&observer.commits)
                .stored
                .entry(partition.clone())
                .or_default()
                .push(next.clone());
        }
    };
    world
        .cluster
        .with(|state| state.on_commit = Some(Box::new(observe)));

    let world = world.clone();
    world
        .cluster
        .clone()
        .intercept::<OffsetCommitRequest>(move |seen| {
            // A member that does not know of its eviction may find a later start than the group's,
            // and is refused.
            if world.plan.start != Start::Earliest
                && world.is_hindered(&ClientId::parse(&seen.client_id))
            {
                return Action::Pass;
            }
            for topic in seen
                .request
                .topics
                .iter()
                .filter(|_| seen.request.group_id == GROUP)
            {
                for row in &topic.partitions {
                    let found = world.cluster.with(|state| {
                        state
                            .topics
                            .find(&topic.name, topic.topic_id, row.partition_index)
                    });
                    if let Ok(partition) = found
                        && world.plan.inputs().contains(&partition.topic())
                    {
                        let (partition, offset) = (plain(&partition), row.committed_offset);
                        world.note(Event::CommitSent {
                            group: GROUP.into(),
                            partition,
                            offset,
                        });
                    }
                }
            }
            Action::Pass
        });
}

impl Commits {
    pub fn first_stored(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.stored.get(partition)?.first()?.offset())
    }

    /// For the end of the run, when no request is on its way any more.
    pub fn false_denials(&self) -> Vec<String> {
        let is_stored = |tag: &str| {
            self.stored
                .values()
                .flatten()
                .any(|next| next.metadata() == tag)
        };
        let false_denials = self.denied.iter().filter(|(tag, _)| is_stored(tag));
        false_denials
            .map(|(tag, error)| format!("false denial: commit {tag} is stored, and said {error}"))
            .collect()
    }
}

impl Promise {
    pub fn new(world: &World, client: &ClientId, progress: Progress, tag: Option<String>) -> Self {
        let commits = lock(&world.commits);
        let current = commits
            .stored
            .iter()
            .map(|(partition, stored)| (partition.clone(), stored.len() - 1))
            .collect();
        Self {
            world: world.clone(),
            client: client.clone(),
            progress,
            tag,
            current,
        }
    }

    pub fn check(self, outcome: &Result<()>) {
        let world = &self.world;
        // The offsets of a log that the cluster has lost may be dropped or refused.
        let is_void = |value: &u64| world.is_lost(*value);
        let Err(error) = outcome else {
            for (partition, (next, _)) in self
                .progress
                .iter()
                .filter(|(_, (_, value))| !is_void(value))
            {
                if !self.is_stored(partition, next.offset()) {
                    world.complain(format_args!(
                        "lost commit: {:?} of {partition} {next:?} said Ok",
                        self.client
                    ));
                }
            }
            return;
        };
        tracing::info!(
            ?error,
            doubt = error.may_have_been_written(),
            "a commit failed"
        );
        world.note(Event::CommitFailed {
            consumer: self.client.process,
        });
        let has_void_offset = self.progress.values().any(|(_, value)| is_void(value));
        let names_lost_log = error.partition().is_some_and(|partition| {
            let is_recent = world
                .time_since_loss(partition)
                .is_some_and(|time| time < API_TIMEOUT);
            is_recent || world.partitions(partition.topic()).is_empty()
        });
        if !has_void_offset && !names_lost_log && !world.is_hindered(&self.client) {
            world.complain(format_args!(
                "needless failure: a commit of {:?} gave {error:?}",
                self.client
            ));
        }
        if let Some(tag) = self.tag.filter(|_| !error.may_have_been_written()) {
            lock(&world.commits).denied.push((tag, error.to_string()));
        }
    }

    /// A position may be past the last record, and a later commit may stand in for this one.
    fn is_stored(&self, partition: &TopicPartition, offset: i64) -> bool {
        let commits = lock(&self.world.commits);
        let stored = commits.stored.get(partition).map_or(&[][..], Vec::as_slice);
        // An offset that is stored is not sent again, and a member that does not know of its
        // eviction cannot know that its successor has gone back since.
        let first = match self.current.get(partition) {
            Some(&current) if !self.world.is_hindered(&self.client) => current,
            _ => 0,
        };
        stored[first..].iter().any(|next| next.offset() >= offset)
    }
}
