//! The way into [`Membership`](super::Membership), and the way out.

use std::collections::BTreeSet;

use super::{
    CoordinatorLookup, GroupCall, GroupCoordinator, MissingTopics, Subscription,
    assignor::AssignorTask,
};
use crate::{
    error::Error,
    network::{Lane, Metadata},
    protocol::Uuid,
    step_clock::StepClock,
    types::TopicPartition,
};

pub(crate) struct GroupContext<'a> {
    pub(crate) clock: &'a mut StepClock,
    pub(crate) coordinator: &'a mut GroupCoordinator,
    pub(crate) metadata: &'a Metadata,
    pub(crate) missing_topics: &'a MissingTopics,
    pub(crate) subscription: &'a Subscription,
    pub(crate) owned: &'a dyn OwnedPartitions,
    pub(crate) owner: OwnerStatus,
    /// The owner applies these, in order, before its next call.
    pub(crate) outputs: Vec<GroupOutput>,
}

/// The partitions that the owner holds, those on their way in or out included. The member reports
/// each to the group until the owner lets go of it, so nobody else gets it earlier.
pub(crate) trait OwnedPartitions {
    fn is_empty(&self) -> bool;

    fn to_set(&self) -> BTreeSet<TopicPartition>;

    /// The id of the topic that the partition is held under, or `None` if it is not held.
    fn topic_id(&self, partition: &TopicPartition) -> Option<Uuid>;
}

#[derive(Clone, Copy, Default)]
pub(crate) struct OwnerStatus {
    /// The application has subscribed and polled, and is not closing.
    pub(crate) wants_membership: bool,
    /// A callback runs, or the listener has not heard of a loss. A member does not join meanwhile.
    pub(crate) is_listener_behind: bool,
    /// Partitions that must go are waiting for unfinished work.
    pub(crate) is_draining: bool,
    /// A join would end the generation that the commit was sent in.
    pub(crate) has_commit_in_flight: bool,
}

pub(crate) enum GroupOutput {
    Send(GroupCall),
    /// Close this connection to the coordinator, on which a request is stuck.
    Disconnect {
        node: i32,
        lane: Lane,
    },
    FindCoordinator,
    RunAssignor(AssignorTask),
    /// The leader of a classic group needs metadata on all members' topics.
    WatchGroupTopics(BTreeSet<String>),
    RefreshMetadata,

    /// The whole assignment, which replaces the last.
    Assigned(BTreeSet<TopicPartition>),
    /// An eager member must hand everything over before it joins again.
    RevokeAll,
    /// The member leaves of its own accord, for this reason.
    Leaving(&'static str),
    /// The member's place is gone, and its partitions may already have other owners.
    Lost(Error),
    /// Another consumer has the `group.instance.id`. This is final.
    Fenced(Error),
    /// A request failed, and will be repeated.
    Failed(Error),
}

impl GroupContext<'_> {
    pub(super) fn now(&self) -> std::time::Instant {
        self.clock.now()
    }

    pub(super) fn output(&mut self, output: GroupOutput) {
        self.outputs.push(output);
    }

    /// If the coordinator is not known, this starts the search.
    pub(super) fn coordinator_node(&mut self) -> Option<i32> {
        match self.coordinator.look_up(self.clock) {
            CoordinatorLookup::Known(node) => return Some(node),
            CoordinatorLookup::StartSearch => self.output(GroupOutput::FindCoordinator),
            CoordinatorLookup::Pending => {}
        }
        None
    }
}
