//! Membership of a group under either protocol: when to join and to leave, which request is in
//! flight, and when the member's place is gone.
//!
//! | From | To | When |
//! |---|---|---|
//! | `Unjoined` | `Active` | The owner wants membership, and its listener knows of every loss. |
//! | `Active` | `Leaving` | The owner has let go of everything and wants no membership, or calls `leave`. |
//! | `Active` | `Unjoined` | The coordinator has evicted or fenced the member, or its session has run out. |
//! | `Leaving` | `Unjoined` | The coordinator has answered, need not be told, or has had 5 s. |

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    GroupCall, GroupConfig, GroupContext, GroupCoordinator, GroupOutput, GroupReply,
    assignor::AssignorResult,
    held_join::HeldJoin,
    protocol::{ClassicProtocol, ConsumerProtocol, MembershipProtocol, ShareProtocol},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    network::{Lane, RetryState},
    step_clock::StepClock,
    types::GroupMetadata,
};

/// Leaving only spares the other members a session timeout, so it is not worth a long wait.
const LEAVE_WITHIN: Duration = Duration::from_secs(5);

pub(crate) struct Membership {
    config: Arc<GroupConfig>,
    protocol: Box<dyn MembershipProtocol>,
    phase: MembershipPhase,
    in_flight: Option<PendingGroupRequest>,
    /// Counts the requests, probes included.
    last_serial: u64,
    retry: RetryState,
    /// How often a join was sent again in this rebalance, for want of a reply.
    resent_joins: u32,
    /// The last failure since the member was last stable.
    failure: Option<Error>,
    /// How long the last request took to fail, if it was not the first to.
    time_to_fail: Duration,
    /// The coordinator last restarted this member's session timer at this time or later.
    confirmed_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum MembershipPhase {
    Unjoined,
    /// Joining, rebalancing or stable: the protocol knows which.
    Active,
    Leaving {
        reason: &'static str,
        deadline: Instant,
    },
}

struct PendingGroupRequest {
    node: i32,
    serial: u64,
    sent_at: Instant,
    /// The coordinator keeps the session alive while it holds a request.
    is_held: bool,
    /// For a held request of a member that has a generation.
    watch: Option<HeldJoin>,
}

/// Changes whenever the member moves in a way that calls for another step.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MembershipMark {
    phase: MembershipPhase,
    last_serial: u64,
    has_request_in_flight: bool,
}

/// What keeps the member from joining, or its heartbeats from being answered.
pub(crate) enum MembershipObstacle<'a> {
    Failure(&'a Error),
    /// This broker does not answer.
    Silence(i32),
    NoCoordinator,
}

impl Membership {
    /// `is_cooperative` says whether all of the member's assignors are (KIP-429).
    pub(crate) fn classic(config: Arc<GroupConfig>, is_cooperative: bool, now: Instant) -> Self {
        let protocol = ClassicProtocol::new(config.clone(), is_cooperative);
        Self::new(config, Box::new(protocol), now)
    }

    /// A member under KIP-848, which chooses its own id (KIP-1082).
    pub(crate) fn consumer(config: Arc<GroupConfig>, member_id: String, now: Instant) -> Self {
        let protocol = ConsumerProtocol::new(config.clone(), member_id);
        Self::new(config, Box::new(protocol), now)
    }

    /// A member of a share group (KIP-932).
    pub(crate) fn share(config: Arc<GroupConfig>, member_id: String, now: Instant) -> Self {
        let protocol = ShareProtocol::new(config.clone(), member_id);
        Self::new(config, Box::new(protocol), now)
    }

    fn new(config: Arc<GroupConfig>, protocol: Box<dyn MembershipProtocol>, now: Instant) -> Self {
        Self {
            config,
            protocol,
            phase: MembershipPhase::Unjoined,
            in_flight: None,
            last_serial: 0,
            retry: RetryState::default(),
            resent_joins: 0,
            failure: None,
            time_to_fail: Duration::ZERO,
            confirmed_at: now,
        }
    }

    pub(crate) fn step(&mut self, cx: &mut GroupContext<'_>) {
        let owner = cx.owner;
        match self.phase {
            MembershipPhase::Unjoined if owner.wants_membership && !owner.is_listener_behind => {
                self.phase = MembershipPhase::Active;
            }
            MembershipPhase::Active if !owner.wants_membership && cx.owned.is_empty() => {
                self.leave(cx, "the consumer is closing or unsubscribing");
            }
            _ => {}
        }
        match self.phase {
            MembershipPhase::Unjoined => return,
            MembershipPhase::Active => self.protocol.observe(cx),
            MembershipPhase::Leaving { reason, deadline } => {
                if cx.clock.poll_deadline(deadline) || self.protocol.leave_request(reason).is_none()
                {
                    return self.finish_leaving(cx);
                }
            }
        }
        match &self.in_flight {
            None => self.send_next(cx),
            Some(request) if request.is_held => self.watch_held_request(cx),
            Some(request) => {
                if cx
                    .clock
                    .poll_deadline(request.sent_at + self.reply_patience())
                {
                    self.give_up_on_coordinator(cx);
                }
            }
        }
    }

    fn send_next(&mut self, cx: &mut GroupContext<'_>) {
        if !cx.clock.poll_retry(&self.retry) {
            return;
        }
        let Some(node) = cx.coordinator_node() else {
            return;
        };
        let request = match self.phase {
            MembershipPhase::Leaving { reason, .. } => self.protocol.leave_request(reason),
            _ => self.protocol.next_request(cx),
        };
        let Some(request) = request else { return };

        let is_held = request.is_held();
        let mut hold = Duration::from_millis(self.config.rebalance_timeout_ms() as u64);
        let mut watch = None;
        if is_held && self.has_generation() {
            hold = HeldJoin::patience(&self.config, self.resent_joins);
            watch = Some(HeldJoin::new(cx.now() + hold));
        }
        self.last_serial += 1;
        let serial = self.last_serial;
        self.in_flight = Some(PendingGroupRequest {
            node,
            serial,
            sent_at: cx.now(),
            is_held,
            watch,
        });
        cx.output(GroupOutput::Send(GroupCall {
            node,
            lane: Lane::Coordinator,
            serial,
            hold,
            request: Box::new(request),
        }));
    }

    /// A silent coordinator may be frozen or gone. Half a session is left to find the next one.
    fn reply_patience(&self) -> Duration {
        self.protocol.session_timeout() / 2
    }

    fn watch_held_request(&mut self, cx: &mut GroupContext<'_>) {
        let patience = self.reply_patience();
        let Some(PendingGroupRequest {
            node,
            watch: Some(watch),
            ..
        }) = &mut self.in_flight
        else {
            return;
        };
        let node = *node;
        if watch
            .probe_sent_at()
            .is_some_and(|sent_at| cx.clock.poll_deadline(sent_at + patience))
        {
            cx.output(GroupOutput::Disconnect {
                node,
                lane: HeldJoin::LANE,
            });
            self.give_up_on_coordinator(cx);
        } else if watch.is_presumed_lost(cx.clock) {
            self.resent_joins += 1;
            self.abandon_request(cx);
            self.protocol.handle_request_failure(None);
        } else if watch.is_probe_due(cx.clock, &self.config, self.confirmed_at)
            && let Some(request) = self.protocol.probe_request()
        {
            self.last_serial += 1;
            watch.start_probe(self.last_serial, cx.now());
            cx.output(GroupOutput::Send(GroupCall {
                node,
                lane: HeldJoin::LANE,
                serial: self.last_serial,
                hold: Duration::ZERO,
                request: Box::new(request),
            }));
        }
    }

    fn give_up_on_coordinator(&mut self, cx: &mut GroupContext<'_>) {
        let Some(PendingGroupRequest { node, serial, .. }) = self.in_flight else {
            return;
        };
        cx.output(GroupOutput::Disconnect {
            node,
            lane: Lane::Coordinator,
        });
        let silence = Error::new(ErrorKind::Timeout, "the coordinator does not answer");
        self.handle_reply(cx, serial, Err(silence));
    }

    pub(crate) fn handle_reply(
        &mut self,
        cx: &mut GroupContext<'_>,
        serial: u64,
        reply: Result<GroupReply>,
    ) {
        let Some(request) = self.in_flight.take_if(|request| request.serial == serial) else {
            return self.handle_probe_reply(cx, serial, reply);
        };
        let is_leaving = matches!(self.phase, MembershipPhase::Leaving { .. });
        let renews_session = !matches!(reply, Ok(GroupReply::DescribeGroups(_)));
        let result = match reply {
            Ok(reply) if is_leaving => check_leave_reply(reply),
            Ok(reply) => self.protocol.handle_reply(cx, reply),
            Err(error) => Err(error),
        };
        cx.coordinator
            .handle_result(request.node, result.as_ref().err());
        if result.is_err() {
            self.time_to_fail = match self.failure {
                Some(_) => cx.now() - request.sent_at,
                None => Duration::ZERO,
            };
        }
        match result {
            Err(error) if is_leaving && error.is_retriable() => cx.clock.back_off(&mut self.retry),
            _ if is_leaving => self.finish_leaving(cx),
            Err(error) => self.handle_failure(cx, error),
            Ok(()) if renews_session => {
                self.confirmed_at = if request.is_held {
                    cx.now()
                } else {
                    request.sent_at
                };
                self.note_success();
            }
            Ok(()) => {}
        }
    }

    fn handle_probe_reply(
        &mut self,
        cx: &mut GroupContext<'_>,
        serial: u64,
        reply: Result<GroupReply>,
    ) {
        let Some(PendingGroupRequest {
            watch: Some(watch), ..
        }) = &mut self.in_flight
        else {
            return;
        };
        let Some(sent_at) = watch.finish_probe(serial) else {
            return;
        };
        let Ok(GroupReply::Heartbeat(code)) = reply else {
            return;
        };
        match code {
            ErrorCode::NONE | ErrorCode::REBALANCE_IN_PROGRESS => self.confirmed_at = sent_at,
            ErrorCode::UNKNOWN_MEMBER_ID => {
                let error = Error::from_code(code, "cannot send a heartbeat during a rebalance");
                self.handle_failure(cx, error);
            }
            // The generation is over or the coordinator has moved, so the join has been answered.
            _ => watch.expect_reply_by(cx.now() + self.config.heartbeat_interval),
        }
    }

    pub(crate) fn handle_assignor_result(
        &mut self,
        cx: &mut GroupContext<'_>,
        result: Result<AssignorResult>,
    ) {
        if !self.is_active() {
            return;
        }
        match result {
            Ok(result) => {
                self.protocol.handle_assignor_result(cx, result);
                if self.protocol.is_stable() {
                    self.note_success();
                }
            }
            Err(error) => self.handle_failure(cx, error),
        }
    }

    /// A commit in the member's present generation has failed.
    pub(crate) fn handle_commit_failure(&mut self, cx: &mut GroupContext<'_>, error: Error) {
        match error.code() {
            // The rebalance has ended first, and the reply to the join is on its way.
            Some(ErrorCode::ILLEGAL_GENERATION) if !self.protocol.is_stable() => {}
            Some(code) if is_eviction(code) || code == ErrorCode::FENCED_INSTANCE_ID => {
                self.handle_failure(cx, error);
            }
            code => self.protocol.handle_commit_failure(code),
        }
    }

    fn note_success(&mut self) {
        self.retry = RetryState::default();
        if self.protocol.is_stable() {
            self.failure = None;
            self.time_to_fail = Duration::ZERO;
            self.resent_joins = 0;
        }
    }

    fn handle_failure(&mut self, cx: &mut GroupContext<'_>, error: Error) {
        cx.clock.back_off(&mut self.retry);
        self.protocol.handle_request_failure(error.code());
        self.failure = Some(error.clone());
        // To a newcomer this code means that the group cannot take it, being of another type.
        let is_refused =
            error.code() == Some(ErrorCode::GROUP_ID_NOT_FOUND) && !self.has_generation();
        if error.kind() == ErrorKind::Fenced {
            let instance = self.config.instance_id.as_deref().unwrap_or_default();
            let error = error.with_recovery(Recovery::Fatal).advice(format_args!(
                "Another consumer runs with group.instance.id {instance:?}, \
                 or did until less than a session timeout ago"
            ));
            self.lose_place(cx, error.clone());
            cx.output(GroupOutput::Fenced(error));
        } else if error.code().is_some_and(is_eviction) && !is_refused {
            self.lose_place(cx, error.context("the group has removed this member"));
        } else {
            cx.output(GroupOutput::Failed(error));
        }
    }

    /// The cause to [lose the place](Self::lose_place) with, if the coordinator may have evicted
    /// the member by now. No reply is needed to know that, so a member that is cut off notices too.
    pub(crate) fn poll_session(&self, clock: &mut StepClock) -> Option<Error> {
        let session = self.protocol.session_timeout();
        if !self.is_active()
            || !self.has_generation()
            || !clock.poll_deadline(self.confirmed_at + session)
        {
            return None;
        }
        let cause = format!(
            "no heartbeat has reached the coordinator for {} ms, and the session lasts {} ms",
            (clock.now() - self.confirmed_at).as_millis(),
            session.as_millis()
        );
        Some(Error::new(ErrorKind::NotAssigned, cause))
    }

    pub(crate) fn lose_place(&mut self, cx: &mut GroupContext<'_>, cause: Error) {
        let forget_member_id = cause.code() == Some(ErrorCode::UNKNOWN_MEMBER_ID);
        cx.output(GroupOutput::Lost(cause));
        self.abandon_request(cx);
        self.protocol.reset(cx, forget_member_id);
        self.phase = MembershipPhase::Unjoined;
    }

    /// Starts to leave at once. The owner must drop what it still holds.
    pub(crate) fn leave(&mut self, cx: &mut GroupContext<'_>, reason: &'static str) {
        // Any other request is answered soon, and the leave can follow it on its connection.
        if self
            .in_flight
            .as_ref()
            .is_some_and(|request| request.is_held)
        {
            self.abandon_request(cx);
        }
        self.in_flight = None;
        self.retry = RetryState::default();
        cx.output(GroupOutput::Leaving(reason));
        self.phase = MembershipPhase::Leaving {
            reason,
            deadline: cx.now() + LEAVE_WITHIN,
        };
    }

    fn finish_leaving(&mut self, cx: &mut GroupContext<'_>) {
        self.abandon_request(cx);
        self.protocol.reset(cx, true);
        self.failure = None;
        self.phase = MembershipPhase::Unjoined;
    }

    /// A broker answers in order, so the request would hold up every later one on its connection.
    fn abandon_request(&mut self, cx: &mut GroupContext<'_>) {
        if let Some(request) = self.in_flight.take() {
            cx.output(GroupOutput::Disconnect {
                node: request.node,
                lane: Lane::Coordinator,
            });
        }
    }

    pub(crate) fn is_unjoined(&self) -> bool {
        self.phase == MembershipPhase::Unjoined
    }

    pub(crate) fn is_active(&self) -> bool {
        self.phase == MembershipPhase::Active
    }

    pub(crate) fn is_stable(&self) -> bool {
        self.is_active() && self.protocol.is_stable()
    }

    pub(crate) fn is_joining(&self) -> bool {
        self.is_active() && !self.protocol.is_stable()
    }

    pub(crate) fn rebalance_reason(&self) -> Option<&'static str> {
        self.protocol.rebalance_reason()
    }

    fn has_generation(&self) -> bool {
        self.protocol.generation() >= 0
    }

    /// Outside the group this has the group's id alone.
    pub(crate) fn group_metadata(&self) -> GroupMetadata {
        let group = GroupMetadata::new(self.config.group_id.clone());
        if !self.is_active() {
            return group;
        }
        GroupMetadata {
            generation: self.protocol.generation(),
            member_id: self.protocol.member_id().into(),
            instance_id: self.config.instance_id.clone(),
            ..group
        }
    }

    /// The connection for the member's commits, or `None` while the coordinator would refuse them.
    pub(crate) fn commit_lane(&self) -> Option<Lane> {
        if self.is_stable() {
            Some(Lane::Coordinator)
        } else if self.is_active() && self.protocol.may_commit_while_joining() {
            Some(HeldJoin::LANE)
        } else {
            None
        }
    }

    pub(crate) fn mark(&self) -> MembershipMark {
        MembershipMark {
            phase: self.phase,
            last_serial: self.last_serial,
            has_request_in_flight: self.in_flight.is_some(),
        }
    }

    pub(crate) fn obstacle<'a>(
        &'a self,
        clock: &StepClock,
        coordinator: &'a GroupCoordinator,
    ) -> Option<MembershipObstacle<'a>> {
        if !self.is_active() {
            return None;
        }
        // A join that has outlasted the earlier failures waits for the other members alone.
        if let Some(request) = &self.in_flight
            && request.is_held
            && clock.is_overdue(request.sent_at + self.time_to_fail)
        {
            let probe_sent_at = request.watch.as_ref()?.probe_sent_at()?;
            return clock
                .is_overdue(probe_sent_at)
                .then_some(MembershipObstacle::Silence(request.node));
        }
        if let Some(failure) = coordinator.search_failure().or(self.failure.as_ref()) {
            return Some(MembershipObstacle::Failure(failure));
        }
        if let Some(request) = &self.in_flight
            && !request.is_held
            && clock.is_overdue(request.sent_at)
        {
            return Some(MembershipObstacle::Silence(request.node));
        }
        (!coordinator.is_known()).then_some(MembershipObstacle::NoCoordinator)
    }
}

fn check_leave_reply(reply: GroupReply) -> Result<()> {
    let code = match reply {
        GroupReply::LeaveGroup(code) => code,
        GroupReply::ConsumerGroupHeartbeat(reply) => reply.error_code,
        GroupReply::ShareGroupHeartbeat(reply) => reply.error_code,
        _ => ErrorCode::NONE,
    };
    code.check("cannot leave the group")
}

/// Whether the coordinator says that the member's place in the group is gone. GROUP_ID_NOT_FOUND
/// means that the group was deleted, or has gone back from KIP-848 to the classic protocol.
pub(crate) fn is_eviction(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::UNKNOWN_MEMBER_ID
            | ErrorCode::ILLEGAL_GENERATION
            | ErrorCode::FENCED_MEMBER_EPOCH
            | ErrorCode::GROUP_ID_NOT_FOUND
    )
}
