//! The classic protocol, eager and cooperative (KIP-429): JoinGroup, the leader assigns, SyncGroup,
//! and then heartbeats until the next rebalance.

mod leader;

use std::{
    collections::BTreeSet,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use self::leader::GroupLeader;
use super::MembershipProtocol;
use crate::{
    error::{Error, ErrorCode, Recovery, Result},
    group::{
        GroupConfig, GroupContext, GroupOutput, GroupReply,
        assignor::{AssignorResult, AssignorTask, Assignors},
        request::GroupRequest,
    },
    protocol::messages::{
        DescribeGroupsRequest, DescribeGroupsResponse, HeartbeatRequest, JoinGroupRequest,
        JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest, SyncGroupResponse,
        join_group_request::JoinGroupRequestProtocol, join_group_response::JoinGroupResponseMember,
        leave_group_request::MemberIdentity, sync_group_request::SyncGroupRequestAssignment,
    },
    types::TopicPartition,
};

const PROTOCOL_TYPE: &str = "consumer";

/// A cooperative rebalance that moves partitions is followed by another, which members hear of only
/// by a heartbeat. Those partitions rest until then, so the pauses between heartbeats start this
/// short and double.
const FIRST_COOPERATIVE_PAUSE: Duration = Duration::from_millis(50);

pub(in crate::group) struct ClassicProtocol {
    config: Arc<GroupConfig>,
    is_cooperative: bool,
    member_id: String,
    generation: i32,
    step: RebalanceStep,
    /// The assignor that the coordinator chose for this generation.
    assignor: String,
    assignment: BTreeSet<TopicPartition>,
    assignment_generation: i32,
    /// Why the member should join again (KIP-800).
    rejoin_reason: Option<&'static str>,
    joined_topics: BTreeSet<String>,
    /// What the last join reported as owned. The leader gives none of it to another member until a
    /// later join leaves it out.
    claimed: BTreeSet<TopicPartition>,
    /// The subscription's revision and the metadata's version when they were last checked.
    checked: (u64, u64),
    leader: GroupLeader,
    next_heartbeat: Option<Instant>,
    heartbeat_pause: Duration,
}

/// In the order of a rebalance. Any failure before `Stable` leads back to `Start`.
enum RebalanceStep {
    Start,
    /// The assignors are writing the subscription.
    Subscribing,
    ReadyToJoin(Vec<JoinGroupRequestProtocol>),
    Joining,
    /// The member leads, and waits for metadata on every member's topics.
    AwaitingMetadata {
        members: Vec<JoinGroupResponseMember>,
        topics: BTreeSet<String>,
    },
    /// The leader's assignor is running.
    Assigning,
    ReadyToSync(Vec<SyncGroupRequestAssignment>),
    Syncing,
    /// The assignor is being told of the member's assignment.
    Accepting,
    Stable,
}

impl ClassicProtocol {
    pub(in crate::group) fn new(config: Arc<GroupConfig>, is_cooperative: bool) -> Self {
        Self {
            config,
            is_cooperative,
            member_id: String::new(),
            generation: -1,
            step: RebalanceStep::Start,
            assignor: String::new(),
            assignment: BTreeSet::new(),
            assignment_generation: -1,
            rejoin_reason: None,
            joined_topics: BTreeSet::new(),
            claimed: BTreeSet::new(),
            checked: (0, 0),
            leader: GroupLeader::default(),
            next_heartbeat: None,
            heartbeat_pause: Duration::ZERO,
        }
    }

    /// An eager member gives everything up first. A cooperative one joins at once, so that a slow
    /// handler or a long drain holds up nobody; but one that is about to leave would only cause a
    /// second rebalance.
    fn may_rejoin(&self, cx: &GroupContext<'_>) -> bool {
        let is_ready = if !self.is_cooperative {
            cx.owned.is_empty() && self.assignment.is_empty()
        } else if cx.subscription.is_ending() {
            cx.owner.is_draining
        } else {
            true
        };
        is_ready && self.rejoin_reason.is_some() && !cx.owner.has_commit_in_flight
    }

    fn start_join(&mut self, cx: &mut GroupContext<'_>) {
        // The assignment counts as owned: the owner may take it up while this join is under way.
        self.claimed = cx.owned.to_set();
        self.claimed.extend(self.assignment.iter().cloned());
        self.joined_topics.clone_from(cx.subscription.topics());
        self.step = RebalanceStep::Subscribing;
        cx.output(GroupOutput::RunAssignor(AssignorTask::Subscribe {
            topics: self.joined_topics.clone(),
            owned: self.claimed.iter().cloned().collect(),
            generation: self.generation,
            rack: self.config.rack.clone(),
        }));
    }

    fn join_request(&self, protocols: Vec<JoinGroupRequestProtocol>) -> GroupRequest {
        GroupRequest::JoinGroup(JoinGroupRequest {
            group_id: self.config.group_id.clone(),
            session_timeout_ms: self.config.session_timeout.as_millis() as i32,
            rebalance_timeout_ms: self.config.rebalance_timeout_ms(),
            member_id: self.member_id.clone(),
            group_instance_id: self.config.instance_id.clone(),
            protocol_type: PROTOCOL_TYPE.into(),
            protocols,
            reason: self.rejoin_reason.map(Into::into),
        })
    }

    fn handle_join_reply(
        &mut self,
        cx: &mut GroupContext<'_>,
        reply: JoinGroupResponse,
    ) -> Result<()> {
        // The first join only fetches a member id (KIP-394).
        if reply.error_code == ErrorCode::MEMBER_ID_REQUIRED
            && self.member_id.is_empty()
            && !reply.member_id.is_empty()
        {
            self.member_id = reply.member_id;
            self.step = RebalanceStep::Start;
            return Ok(());
        }
        self.check(reply.error_code, "join")?;
        self.leader
            .start_generation(&self.config, &reply, self.member_id.is_empty());
        self.member_id = reply.member_id;
        self.generation = reply.generation_id;
        self.assignor = reply.protocol_name.unwrap_or_default();
        self.step = RebalanceStep::ReadyToSync(Vec::new());
        if reply.leader == self.member_id && !self.leader.has_inherited_assignment() {
            let topics = Assignors::subscribed_topics(&reply.members)?;
            cx.output(GroupOutput::WatchGroupTopics(topics.clone()));
            self.step = RebalanceStep::AwaitingMetadata {
                members: reply.members,
                topics,
            };
            self.schedule_heartbeat(cx.now(), Duration::MAX);
        } else {
            self.leader.step_down(cx);
        }
        Ok(())
    }

    fn sync_request(&self, assignments: Vec<SyncGroupRequestAssignment>) -> GroupRequest {
        GroupRequest::SyncGroup(SyncGroupRequest {
            group_id: self.config.group_id.clone(),
            generation_id: self.generation,
            member_id: self.member_id.clone(),
            group_instance_id: self.config.instance_id.clone(),
            protocol_type: Some(PROTOCOL_TYPE.into()),
            protocol_name: Some(self.assignor.clone()),
            assignments,
        })
    }

    fn handle_sync_reply(
        &mut self,
        cx: &mut GroupContext<'_>,
        reply: SyncGroupResponse,
    ) -> Result<()> {
        if reply.error_code == ErrorCode::REBALANCE_IN_PROGRESS {
            self.step = RebalanceStep::Start;
            return Ok(());
        }
        self.check(reply.error_code, "get an assignment from")?;
        self.step = RebalanceStep::Accepting;
        cx.output(GroupOutput::RunAssignor(AssignorTask::Accept {
            assignor: self.assignor.clone(),
            assignment: reply.assignment,
            generation: self.generation,
        }));
        Ok(())
    }

    fn finish_rebalance(
        &mut self,
        cx: &mut GroupContext<'_>,
        assignment: BTreeSet<TopicPartition>,
    ) {
        // A static member that restarts gets its former assignment back, whatever it now subscribes
        // to (KIP-345).
        let is_outdated = self.config.instance_id.is_some()
            && self.rejoin_reason.is_none()
            && assignment
                .iter()
                .any(|partition| !self.joined_topics.contains(partition.topic()));
        self.rejoin_reason =
            is_outdated.then_some("the subscription has changed since the last run");
        self.step = RebalanceStep::Stable;
        self.checked = (0, 0);

        // A group that is moving to KIP-848 answers each heartbeat with REBALANCE_IN_PROGRESS until
        // the member has revoked, and each join with the same generation. Quick heartbeats would
        // spin.
        let is_repeat = self.assignment_generation == self.generation;
        let pause = if self.is_cooperative && !is_repeat {
            FIRST_COOPERATIVE_PAUSE
        } else {
            Duration::MAX
        };
        self.schedule_heartbeat(cx.now(), pause);

        self.assignment_generation = self.generation;
        self.assignment.clone_from(&assignment);
        cx.output(GroupOutput::Assigned(assignment));
    }

    fn describe_request(&self) -> Option<GroupRequest> {
        if !self.leader.has_inherited_assignment() {
            return None;
        }
        let groups = vec![self.config.group_id.clone()];
        Some(GroupRequest::DescribeGroups(DescribeGroupsRequest {
            groups,
            ..Default::default()
        }))
    }

    fn handle_describe_reply(
        &mut self,
        cx: &mut GroupContext<'_>,
        reply: DescribeGroupsResponse,
    ) -> Result<()> {
        let group = reply.groups.into_iter().next().unwrap_or_default();
        self.check(group.error_code, "describe")?;
        self.checked = (0, 0);
        self.leader.learn_inherited_assignment(cx, group)
    }

    fn due_heartbeat(&mut self, cx: &mut GroupContext<'_>) -> Option<GroupRequest> {
        if self
            .next_heartbeat
            .is_some_and(|at| !cx.clock.poll_deadline(at))
        {
            return None;
        }
        self.schedule_heartbeat(cx.now(), 2 * self.heartbeat_pause);
        Some(self.heartbeat_request())
    }

    /// After `pause`, or `heartbeat.interval.ms` if that is shorter.
    fn schedule_heartbeat(&mut self, now: Instant, pause: Duration) {
        self.heartbeat_pause = pause.min(self.config.heartbeat_interval);
        self.next_heartbeat = Some(now + self.heartbeat_pause);
    }

    fn heartbeat_request(&self) -> GroupRequest {
        GroupRequest::Heartbeat(HeartbeatRequest {
            group_id: self.config.group_id.clone(),
            generation_id: self.generation,
            member_id: self.member_id.clone(),
            group_instance_id: self.config.instance_id.clone(),
        })
    }

    fn note_rebalance(&mut self, code: Option<ErrorCode>) {
        if code == Some(ErrorCode::REBALANCE_IN_PROGRESS) {
            self.rejoin_reason.get_or_insert("the group is rebalancing");
        }
    }

    fn check(&self, code: ErrorCode, action: &str) -> Result<()> {
        let group = &self.config.group_id;
        let checked = code.check(format_args!("cannot {action} group {group:?}"));
        checked.map_err(|error: Error| match code {
            ErrorCode::REBALANCE_IN_PROGRESS => error.with_recovery(Recovery::Retry),
            ErrorCode::INCONSISTENT_GROUP_PROTOCOL => error.advice(
                "No assignor in partition.assignment.strategy is one that all other members have",
            ),
            ErrorCode::INVALID_SESSION_TIMEOUT => error.advice(
                "session.timeout.ms must lie between the broker's group.min.session.timeout.ms \
                 and group.max.session.timeout.ms",
            ),
            _ => error,
        })
    }
}

impl MembershipProtocol for ClassicProtocol {
    fn member_id(&self) -> &str {
        &self.member_id
    }

    fn generation(&self) -> i32 {
        self.generation
    }

    fn is_stable(&self) -> bool {
        matches!(self.step, RebalanceStep::Stable)
    }

    fn rebalance_reason(&self) -> Option<&'static str> {
        let joining = (!self.is_stable()).then_some(super::JOINING);
        self.rejoin_reason.or(joining)
    }

    fn session_timeout(&self) -> Duration {
        self.config.session_timeout
    }

    fn observe(&mut self, cx: &mut GroupContext<'_>) {
        if !self.is_stable() {
            return;
        }
        let versions = (cx.subscription.revision(), cx.metadata.version);
        if cx.subscription.has_fresh_metadata() && self.checked != versions {
            self.checked = versions;
            self.leader.note_broker_racks(cx);
            if *cx.subscription.topics() != self.joined_topics {
                self.rejoin_reason = Some("the subscription has changed");
            } else if self.leader.has_partition_count_changed(cx) {
                self.rejoin_reason = Some("the number of partitions has changed");
            } else if self.leader.have_replica_racks_changed(cx) {
                self.rejoin_reason = Some("replicas have moved to other racks");
            }
        }
        if self.leader.is_second_rebalance_overdue(cx.clock) {
            self.rejoin_reason
                .get_or_insert("some partitions still have no owner");
        }
        // The second rebalance of KIP-429 hands out what this member has revoked after the first.
        self.claimed
            .retain(|partition| !self.assignment.contains(partition));
        let is_released = |partition: &TopicPartition| cx.owned.topic_id(partition).is_none();
        if !self.claimed.is_empty() && self.claimed.iter().all(is_released) {
            self.rejoin_reason
                .get_or_insert("the member has released partitions");
        }
        if self.rejoin_reason.is_some() && !self.is_cooperative && !self.assignment.is_empty() {
            self.assignment.clear();
            cx.output(GroupOutput::RevokeAll);
        }
    }

    fn next_request(&mut self, cx: &mut GroupContext<'_>) -> Option<GroupRequest> {
        let knows_topics = cx.subscription.knows_its_topics();
        match &mut self.step {
            RebalanceStep::Start if knows_topics => self.start_join(cx),
            RebalanceStep::ReadyToJoin(protocols) => {
                let protocols = mem::take(protocols);
                self.step = RebalanceStep::Joining;
                return Some(self.join_request(protocols));
            }
            RebalanceStep::AwaitingMetadata { members, topics } => {
                // The coordinator holds no request of the leader's now, so its session is running.
                if !cx.subscription.has_fresh_metadata() {
                    return self.due_heartbeat(cx);
                }
                self.leader
                    .start_assigning(cx, &self.assignor, mem::take(members), topics);
                self.step = RebalanceStep::Assigning;
            }
            RebalanceStep::ReadyToSync(assignments) => {
                let assignments = mem::take(assignments);
                self.step = RebalanceStep::Syncing;
                return Some(self.sync_request(assignments));
            }
            RebalanceStep::Stable => {
                if !knows_topics || !self.may_rejoin(cx) {
                    return self.due_heartbeat(cx).or_else(|| self.describe_request());
                }
                self.start_join(cx);
            }
            _ => {}
        }
        None
    }

    fn handle_reply(&mut self, cx: &mut GroupContext<'_>, reply: GroupReply) -> Result<()> {
        match reply {
            GroupReply::JoinGroup(reply) => self.handle_join_reply(cx, reply),
            GroupReply::SyncGroup(reply) => self.handle_sync_reply(cx, reply),
            GroupReply::DescribeGroups(reply) => self.handle_describe_reply(cx, reply),
            GroupReply::Heartbeat(code @ ErrorCode::REBALANCE_IN_PROGRESS) => {
                self.note_rebalance(Some(code));
                Ok(())
            }
            GroupReply::Heartbeat(code) => self.check(code, "send a heartbeat to"),
            _ => Ok(()),
        }
    }

    fn handle_assignor_result(&mut self, cx: &mut GroupContext<'_>, result: AssignorResult) {
        match (&self.step, result) {
            (RebalanceStep::Subscribing, AssignorResult::Subscribed(protocols)) => {
                self.step = RebalanceStep::ReadyToJoin(protocols);
            }
            (
                RebalanceStep::Assigning,
                AssignorResult::Assigned {
                    assignments,
                    holds_back,
                },
            ) => {
                if holds_back {
                    self.leader
                        .expect_second_rebalance(cx.now() + self.config.session_timeout);
                }
                self.step = RebalanceStep::ReadyToSync(assignments);
            }
            (RebalanceStep::Accepting, AssignorResult::Accepted(assignment)) => {
                self.finish_rebalance(cx, assignment);
            }
            // The member was reset while the assignor ran.
            _ => {}
        }
    }

    fn handle_request_failure(&mut self, code: Option<ErrorCode>) {
        self.note_rebalance(code);
        if self.is_stable() {
            self.next_heartbeat = None;
        } else {
            self.step = RebalanceStep::Start;
        }
    }

    fn handle_commit_failure(&mut self, code: Option<ErrorCode>) {
        self.note_rebalance(code);
    }

    fn reset(&mut self, cx: &mut GroupContext<'_>, forget_member_id: bool) {
        if forget_member_id {
            self.member_id.clear();
        }
        self.generation = -1;
        self.step = RebalanceStep::Start;
        self.rejoin_reason = None;
        self.assignment.clear();
        self.assignment_generation = -1;
        cx.output(GroupOutput::RunAssignor(AssignorTask::Forget));
    }

    /// A static member keeps its place, in the hope of being back within its session (KIP-345).
    fn leave_request(&self, reason: &str) -> Option<GroupRequest> {
        if self.member_id.is_empty() || self.config.instance_id.is_some() {
            return None;
        }
        Some(GroupRequest::LeaveGroup(LeaveGroupRequest {
            group_id: self.config.group_id.clone(),
            member_id: self.member_id.clone(),
            members: vec![MemberIdentity {
                member_id: self.member_id.clone(),
                group_instance_id: None,
                reason: Some(reason.into()),
            }],
        }))
    }

    fn probe_request(&self) -> Option<GroupRequest> {
        (self.generation >= 0).then(|| self.heartbeat_request())
    }

    /// The coordinator takes commits of the former generation while it waits for members to join.
    fn may_commit_while_joining(&self) -> bool {
        let is_before_join_reply = matches!(
            self.step,
            RebalanceStep::Start
                | RebalanceStep::Subscribing
                | RebalanceStep::ReadyToJoin(_)
                | RebalanceStep::Joining
        );
        is_before_join_reply && self.generation >= 0
    }
}
