//! The place in the share group, and the partitions that it may fetch.

use std::collections::BTreeSet;

use super::context::{ShareAction, ShareContext};
use crate::{
    consumer::{ConsumerEvent, LogLine, MemberState},
    error::{Error, ErrorKind, Result},
    group::{
        GroupContext, GroupCoordinator, GroupOutput, GroupReply, Membership, MembershipObstacle,
        MissingTopics, OwnedPartitions, OwnerStatus, Subscription,
    },
    metrics::Metric,
    protocol::Uuid,
    types::TopicPartition,
};

pub(super) struct ShareMember {
    membership: Membership,
    coordinator: GroupCoordinator,
    pub(super) subscription: Subscription,
    /// `None` until the group has given one, even if that is empty.
    assigned: Option<BTreeSet<TopicPartition>>,
    /// The assigned partitions that the subscription still covers.
    pub(super) assignment: BTreeSet<TopicPartition>,
    /// `assignment` must be worked out again.
    pub(super) has_changed: bool,
}

/// A member of a share group hands nothing over, so it has nothing to report or to wait for.
struct NothingOwned;

impl ShareMember {
    pub(super) fn new(cx: &ShareContext) -> Self {
        let options = &cx.options;
        let member_id = options.member_id.clone();
        Self {
            membership: Membership::share(options.group.clone(), member_id, cx.now()),
            coordinator: GroupCoordinator::default(),
            subscription: Subscription::new(options.exclude_internal_topics),
            assigned: None,
            assignment: BTreeSet::new(),
            has_changed: false,
        }
    }

    /// Returns whether the assignment may have changed.
    pub(super) fn step(&mut self, cx: &mut ShareContext, wants_membership: bool) -> bool {
        if let Some(topics) = self.subscription.take_topics_to_track() {
            cx.act(ShareAction::TrackTopics(topics));
        }
        if let Some(cause) = self.membership.poll_session(&mut cx.clock) {
            self.call(cx, false, |membership, cx| membership.lose_place(cx, cause));
        }
        loop {
            let before = self.membership.mark();
            self.call(cx, wants_membership, Membership::step);
            if self.membership.mark() == before {
                break;
            }
        }
        if !std::mem::take(&mut self.has_changed) {
            return false;
        }
        self.assignment = self.assigned.clone().unwrap_or_default();
        self.assignment
            .retain(|name| self.subscription.covers(name));
        true
    }

    pub(super) fn handle_search(&mut self, cx: &mut ShareContext, found: Result<i32>) {
        self.coordinator.handle_search(&cx.clock, &found);
        if let Err(error) = found {
            cx.handle_failure(error);
        }
    }

    pub(super) fn handle_reply(
        &mut self,
        cx: &mut ShareContext,
        serial: u64,
        reply: Result<GroupReply>,
    ) {
        self.call(cx, true, |membership, cx| {
            membership.handle_reply(cx, serial, reply);
        });
    }

    fn call(
        &mut self,
        cx: &mut ShareContext,
        wants_membership: bool,
        call: impl FnOnce(&mut Membership, &mut GroupContext<'_>),
    ) {
        let mut group = GroupContext {
            clock: &mut cx.clock,
            coordinator: &mut self.coordinator,
            metadata: &cx.metadata,
            missing_topics: &MissingTopics::default(),
            subscription: &self.subscription,
            owned: &NothingOwned,
            owner: OwnerStatus {
                wants_membership,
                ..OwnerStatus::default()
            },
            outputs: Vec::new(),
        };
        call(&mut self.membership, &mut group);
        for output in group.outputs {
            self.apply(cx, output);
        }
    }

    fn apply(&mut self, cx: &mut ShareContext, output: GroupOutput) {
        match output {
            GroupOutput::Send(call) => cx.act(ShareAction::Group(call)),
            GroupOutput::Disconnect { node, lane } => {
                cx.act(ShareAction::Disconnect { node, lane });
            }
            GroupOutput::FindCoordinator => cx.act(ShareAction::FindCoordinator),
            GroupOutput::RefreshMetadata => cx.act(ShareAction::RefreshMetadata),
            GroupOutput::Assigned(partitions) => {
                cx.meter.add(Metric::Rebalances, 1);
                cx.log(LogLine::ShareAssignment {
                    member: self.membership.group_metadata(),
                    partitions: partitions.iter().cloned().collect(),
                });
                self.assigned = Some(partitions);
                self.has_changed = true;
            }
            GroupOutput::Leaving(reason) => {
                cx.log(LogLine::Leaving { reason });
                self.forget_assignment();
            }
            // The locks stay, since they belong to the sessions.
            GroupOutput::Lost(error) | GroupOutput::Fenced(error) => {
                cx.emit(ConsumerEvent::Retrying { error });
                self.forget_assignment();
            }
            GroupOutput::Failed(error) => cx.handle_failure(error),
            // The rest are the classic protocol's.
            _ => {}
        }
    }

    fn forget_assignment(&mut self) {
        self.assigned = None;
        self.has_changed = true;
    }

    pub(super) fn is_unjoined(&self) -> bool {
        self.membership.is_unjoined()
    }

    pub(super) fn state(&self) -> MemberState {
        if self.membership.is_stable() {
            MemberState::Joined
        } else if self.membership.is_joining() {
            MemberState::Rebalancing
        } else {
            MemberState::NotJoined
        }
    }

    /// Why the member cannot join, or its heartbeats are not answered.
    pub(super) fn obstacle(&self, cx: &ShareContext) -> Option<Error> {
        let silence = |cause: &str| Error::new(ErrorKind::Timeout, cause);
        let error = match self.membership.obstacle(&cx.clock, &self.coordinator)? {
            MembershipObstacle::Failure(error) => error.clone(),
            MembershipObstacle::Silence(node) => {
                silence(&format!("broker {node} does not answer")).with_broker(node)
            }
            MembershipObstacle::NoCoordinator => silence("its coordinator has not been found"),
        };
        let group = &cx.options.group.group_id;
        Some(error.context(format_args!("cannot be a member of share group {group:?}")))
    }
}

impl OwnedPartitions for NothingOwned {
    fn is_empty(&self) -> bool {
        true
    }

    fn to_set(&self) -> BTreeSet<TopicPartition> {
        BTreeSet::new()
    }

    fn topic_id(&self, _: &TopicPartition) -> Option<Uuid> {
        None
    }
}
