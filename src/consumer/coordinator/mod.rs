//! The consumer's side of a group: it connects membership, which knows no offsets, with the
//! partitions and their commits.
//!
//! [`Membership`] says what the group has assigned. The [`Reconciler`] brings the partitions held
//! in line with that, through the listener and a last commit. The [`CommitQueue`] stores offsets
//! under the member's present generation. A consumer that uses `assign` has all of these too, with
//! a member that never joins.

mod calls;
mod commits;
mod poll_timer;
mod rebalances;
mod reconciler;
mod start_commits;

use std::time::Instant;

pub(super) use self::{commits::stale_assignment, reconciler::ListenerCall};
use self::{
    commits::{CommitMark, CommitQueue},
    poll_timer::{PollTimer, away_too_long},
    rebalances::RebalanceWatch,
    reconciler::Reconciler,
    start_commits::StartCommits,
};
use super::{
    ConsumerEvent, MemberState, action::ConsumerAction, context::ConsumerContext, events::LogLine,
    partitions::AssignedPartitions, stalls::ConsumerObstacle,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    group::{
        GroupContext, GroupCoordinator, GroupOutput, GroupReply, Membership, MembershipMark,
        OwnerStatus, Subscription, SubscriptionType, assignor::AssignorResult,
    },
    network::{Lane, PerPartition},
    types::{GroupMetadata, TopicPartition},
};

pub(crate) struct ConsumerCoordinator {
    group_coordinator: GroupCoordinator,
    membership: Membership,
    subscription: Subscription,
    poll_timer: PollTimer,
    reconciler: Reconciler,
    rebalances: RebalanceWatch,
    commits: CommitQueue,
    start_commits: StartCommits,
    /// Why the partitions were last lost, until the member is stable again.
    loss: Option<LossCause>,
}

enum LossCause {
    /// The application has been away from `poll` since this time. The error says for how long, so
    /// it is made when the application is back.
    StillAway(Instant),
    Known(Error),
}

/// Changes whenever one part has moved in a way that another must act on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CoordinatorMark {
    membership: MembershipMark,
    commits: CommitMark,
    has_polled: bool,
    is_coordinator_known: bool,
}

impl ConsumerCoordinator {
    pub(super) fn new(cx: &ConsumerContext, membership: Membership) -> Self {
        Self {
            group_coordinator: GroupCoordinator::default(),
            membership,
            subscription: Subscription::new(cx.options.exclude_internal_topics),
            poll_timer: PollTimer::new(cx.now()),
            reconciler: Reconciler::default(),
            rebalances: RebalanceWatch::default(),
            commits: CommitQueue::new(cx),
            start_commits: StartCommits::default(),
            loss: None,
        }
    }

    pub(super) fn step(&mut self, cx: &mut ConsumerContext, partitions: &mut AssignedPartitions) {
        self.reconciler
            .step(cx, partitions, &mut self.commits, &self.subscription);
        self.call_membership(cx, partitions, Membership::step);
        self.check_timers(cx, partitions);
        if let Some(topics) = self.subscription.take_topics_to_track() {
            cx.act(ConsumerAction::TrackTopics(topics));
        }
        partitions.notice_dropped_acks(cx);
        self.step_commits(cx, partitions);
        // A member that hands everything over to leave is in no rebalance.
        if !self.subscription.is_ending() || !self.membership.is_active() {
            let is_reconciled = self.reconciler.is_reconciled();
            self.rebalances
                .step(cx, &self.membership, partitions, is_reconciled);
        }
    }

    fn step_commits(&mut self, cx: &mut ConsumerContext, partitions: &mut AssignedPartitions) {
        let lane = if self.membership.is_active() || self.subscription.is_group() {
            self.membership.commit_lane()
        } else {
            Some(Lane::Coordinator)
        };
        self.commits.step(cx, partitions, lane.is_none());
        if let Some(lane) = lane
            && self.commits.is_ready_to_send(cx)
            && let Some(node) = self.node(cx)
        {
            let member = self.membership.group_metadata();
            let offsets = self.commits.start_request();
            cx.act(ConsumerAction::OffsetCommit {
                node,
                lane,
                member,
                offsets,
            });
        }
    }

    /// Part of a full scan.
    pub(super) fn commit_starts(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
    ) {
        self.start_commits.step(cx, partitions, &mut self.commits);
    }

    /// Ends a membership for which `max.poll.interval.ms` or the session has run out.
    pub(super) fn check_timers(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
    ) {
        if !self.membership.is_active() {
            return;
        }
        let is_held_up = self.membership.is_joining() && self.commits.is_awaited();
        let callback_started = self.reconciler.callback_started();
        if let Some(away_since) = self
            .poll_timer
            .poll_expiry(cx, callback_started, is_held_up)
        {
            self.call_membership(cx, partitions, |membership, group| {
                membership.leave(group, "the application did not poll in time");
            });
            self.lose_partitions(cx, partitions, &away_too_long(cx, away_since));
            self.loss = Some(LossCause::StillAway(away_since));
        } else if let Some(cause) = self.membership.poll_session(&mut cx.clock) {
            self.call_membership(cx, partitions, |membership, group| {
                membership.lose_place(group, cause)
            });
        }
    }

    /// The only way into the membership.
    fn call_membership(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        call: impl FnOnce(&mut Membership, &mut GroupContext<'_>),
    ) {
        let owner = OwnerStatus {
            wants_membership: self.subscription.is_group()
                && !self.subscription.is_ending()
                && self.poll_timer.has_polled()
                && cx.errors.fatal().is_none(),
            is_listener_behind: self.reconciler.is_listener_behind(),
            is_draining: self.reconciler.is_draining(),
            has_commit_in_flight: self.commits.is_in_flight(),
        };
        let mut group = GroupContext {
            clock: &mut cx.clock,
            coordinator: &mut self.group_coordinator,
            metadata: &cx.metadata,
            missing_topics: &cx.missing_topics,
            subscription: &self.subscription,
            owned: partitions,
            owner,
            outputs: Vec::new(),
        };
        call(&mut self.membership, &mut group);
        for output in group.outputs {
            self.apply_group_output(cx, partitions, output);
        }
        if self.membership.is_stable() {
            self.loss = None;
        }
    }

    fn apply_group_output(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        output: GroupOutput,
    ) {
        match output {
            GroupOutput::Send(call) => cx.act(ConsumerAction::Group(call)),
            GroupOutput::Disconnect { node, lane } => {
                cx.act(ConsumerAction::Disconnect { node, lane })
            }
            GroupOutput::FindCoordinator => cx.act(ConsumerAction::FindCoordinator),
            GroupOutput::RunAssignor(task) => cx.run_assignor(task),
            GroupOutput::WatchGroupTopics(topics) => self.subscription.watch_group_topics(topics),
            GroupOutput::RefreshMetadata => cx.refresh_metadata(),
            GroupOutput::Assigned(assignment) => self.reconciler.handle_assignment(cx, assignment),
            GroupOutput::RevokeAll => self.reconciler.set_target(Default::default()),
            GroupOutput::Leaving(reason) => cx.log(LogLine::Leaving { reason }),
            GroupOutput::Lost(cause) => {
                // No `PartitionsLost` will tell the cause.
                if partitions.is_empty() {
                    cx.emit(ConsumerEvent::Retrying {
                        error: cause.clone(),
                    });
                }
                self.lose_partitions(cx, partitions, &cause);
                self.loss = Some(LossCause::Known(cause));
            }
            GroupOutput::Fenced(error) => {
                cx.errors.set_fatal(error);
            }
            GroupOutput::Failed(error) => cx.handle_failure(error),
        }
    }

    /// Gives up every partition at once, with no commit.
    fn lose_partitions(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        cause: &Error,
    ) {
        self.reconciler.lose(cx, partitions, cause);
        self.commits.refuse_stale(cx, partitions, Some(cause));
    }

    /// `close` has run out of time for an orderly handover.
    pub(super) fn abandon_handover(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
    ) {
        let cause = Error::new(
            ErrorKind::Timeout,
            "the consumer could not finish closing in time",
        );
        self.fail_commits(cx, &cause);
        if !partitions.is_empty() {
            self.lose_partitions(cx, partitions, &cause);
            cx.errors.keep_for_close(cause);
        }
    }

    pub(super) fn fail_commits(&mut self, cx: &mut ConsumerContext, cause: &Error) {
        self.commits.fail_all(cx, cause);
    }

    pub(super) fn handle_metadata(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
    ) {
        self.subscription.handle_metadata(&cx.metadata);
        self.report_metadata_errors(cx);
        let held_topics = partitions.names().map(TopicPartition::topic);
        cx.missing_topics.handle_metadata(
            cx.clock.now(),
            &cx.metadata,
            &self.subscription,
            held_topics,
        );
        if cx.missing_topics.needs_metadata() {
            cx.refresh_metadata();
        }
        let recreated = partitions.handle_metadata(cx);
        self.commits.drop_positions(&recreated);
        self.commits.refuse_stale(cx, partitions, None);
    }

    fn report_metadata_errors(&self, cx: &mut ConsumerContext) {
        let metadata = cx.metadata.clone();
        if let Some(failure) = &metadata.failure {
            return cx.handle_failure(failure.clone());
        }
        for name in self.subscription.topics() {
            if let Some(topic) = metadata.topic(name)
                && topic.error != ErrorCode::NONE
            {
                cx.refresh_metadata();
                cx.handle_failure(Error::from_code(
                    topic.error,
                    format_args!("cannot read topic {name:?}"),
                ));
            }
        }
    }

    pub(super) fn handle_topics_tracked(&mut self, cx: &ConsumerContext, version: u64) {
        self.subscription.handle_tracked(&cx.metadata, version);
    }

    pub(super) fn handle_coordinator_search(
        &mut self,
        cx: &mut ConsumerContext,
        found: Result<i32>,
    ) {
        self.group_coordinator.handle_search(&cx.clock, &found);
        if let Err(error) = found {
            cx.handle_failure(error);
        }
    }

    /// A request to the coordinator that is neither the member's nor a commit has ended.
    pub(super) fn handle_coordinator_result(&mut self, node: i32, failure: Option<&Error>) {
        self.group_coordinator.handle_result(node, failure);
    }

    pub(super) fn handle_group_reply(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        serial: u64,
        reply: Result<GroupReply>,
    ) {
        self.call_membership(cx, partitions, |membership, group| {
            membership.handle_reply(group, serial, reply)
        });
    }

    pub(super) fn handle_assignor_result(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        result: Result<AssignorResult>,
    ) {
        self.call_membership(cx, partitions, |membership, group| {
            membership.handle_assignor_result(group, result)
        });
    }

    pub(super) fn handle_commit_reply(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        node: i32,
        sender: &GroupMetadata,
        reply: Result<PerPartition<()>>,
    ) {
        let failure = self.commits.handle_reply(cx, partitions, sender, reply);
        self.group_coordinator.handle_result(node, failure.as_ref());
        // A refusal of an earlier generation says nothing about the present one.
        if let Some(failure) = failure
            && sender.generation >= 0
            && *sender == self.membership.group_metadata()
        {
            self.call_membership(cx, partitions, |membership, group| {
                membership.handle_commit_failure(group, failure)
            });
        }
    }

    /// The broker that coordinates the group. If it is not known, this starts the search.
    pub(super) fn node(&mut self, cx: &mut ConsumerContext) -> Option<i32> {
        cx.coordinator_node(&mut self.group_coordinator)
    }

    pub(super) fn subscription(&self) -> &Subscription {
        &self.subscription
    }

    pub(super) fn group_metadata(&self) -> GroupMetadata {
        self.membership.group_metadata()
    }

    pub(super) fn member_state(&self, cx: &ConsumerContext) -> MemberState {
        match cx.errors.fatal() {
            Some(fatal) if fatal.kind() == ErrorKind::Fenced => MemberState::Fenced,
            Some(_) => MemberState::Closed,
            None if !self.membership.is_active() => MemberState::NotJoined,
            None if self.membership.is_stable() && self.reconciler.is_reconciled() => {
                MemberState::Joined
            }
            None => MemberState::Rebalancing,
        }
    }

    /// Whether the consumer owes no commit and no callback, and is in no group.
    pub(super) fn is_at_rest(&self) -> bool {
        self.commits.is_empty()
            && !self.reconciler.is_listener_behind()
            && self.membership.is_unjoined()
    }

    pub(super) fn mark(&self) -> CoordinatorMark {
        CoordinatorMark {
            membership: self.membership.mark(),
            commits: self.commits.mark(),
            has_polled: self.poll_timer.has_polled(),
            is_coordinator_known: self.group_coordinator.is_known(),
        }
    }

    /// Whether there is work that only a step does, whatever the mark says.
    pub(super) fn has_work(&self) -> bool {
        self.reconciler.is_outdated(&self.subscription) || self.subscription.has_topics_to_track()
    }

    pub(super) fn lacks_place_in_group(&self) -> bool {
        self.subscription.is_group() && !self.rebalances.has_settled_in_group()
    }

    /// The error for an application that has been away from `poll` for too long, and still is.
    pub(super) fn overdue_poll(&self, cx: &ConsumerContext) -> Option<Error> {
        if matches!(self.subscription.kind(), SubscriptionType::None) {
            return None;
        }
        if let Some(LossCause::StillAway(since)) = self.loss {
            return Some(away_too_long(cx, since));
        }
        // In a group the member's timer decides, which excuses the wait for a rebalance.
        if self.membership.is_active() || self.poll_timer.is_within_interval(cx) {
            return None;
        }
        let limit = cx.options.max_poll_interval.as_millis();
        let cause = format_args!("poll has not been called for {limit} ms (max.poll.interval.ms)");
        Some(Error::new(ErrorKind::Timeout, cause))
    }

    pub(super) fn is_joining(&self) -> bool {
        self.membership.is_joining()
    }

    pub(super) fn search_failure(&self) -> Option<&Error> {
        self.group_coordinator.search_failure()
    }

    pub(super) fn membership_obstacle(&self, cx: &ConsumerContext) -> Option<ConsumerObstacle<'_>> {
        self.membership
            .obstacle(&cx.clock, &self.group_coordinator)
            .map(ConsumerObstacle::from)
    }

    pub(super) fn commit_obstacle(&self, cx: &ConsumerContext) -> Option<ConsumerObstacle<'_>> {
        Some(
            self.commits
                .obstacle(cx)?
                .unless_failure(self.search_failure()),
        )
    }

    fn loss_cause(&self, cx: &ConsumerContext) -> Option<Error> {
        Some(match self.loss.as_ref()? {
            LossCause::StillAway(since) => away_too_long(cx, *since),
            LossCause::Known(cause) => cause.clone(),
        })
    }
}
