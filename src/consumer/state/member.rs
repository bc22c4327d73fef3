//! Membership of a group, whatever its protocol: when to join and to leave, and when the member's place is gone.

use std::time::{Duration, Instant};

use super::{
    Common,
    context::{Action, Context, Retry},
    held_join::HeldJoin,
    is_eviction,
    stalls::{OVERDUE_AFTER, Obstacle},
};
use crate::{
    consumer::events::{ConsumerEvent, MemberState},
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    network::Lane,
    protocol::messages::*,
    types::GroupMetadata,
};

/// Leaving only spares the others a session timeout, so it is not worth a long wait.
const LEAVE_WITHIN: Duration = Duration::from_secs(5);

pub(in crate::consumer) enum GroupRequest {
    Join(JoinGroupRequest),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    Leave(LeaveGroupRequest),
    Describe(DescribeGroupsRequest),
    ServerSide(ConsumerGroupHeartbeatRequest),
}

pub(in crate::consumer) enum GroupReply {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
    Describe(DescribeGroupsResponse),
    /// To a heartbeat or a leave.
    Code(ErrorCode),
    ServerSide(ConsumerGroupHeartbeatResponse),
}

/// What differs between the classic protocol and KIP-848.
pub(in crate::consumer) trait Protocol: Send {
    /// The member id, and the generation or epoch, which is -1 outside the group.
    fn identity(&self) -> (&str, i32);

    /// Whether the member has a generation, and is not between two.
    fn is_settled(&self) -> bool;

    fn may_commit(&self) -> bool;

    /// A heartbeat to send while the coordinator holds a join or a sync. `None` without a generation.
    fn probe_request(&self, cx: &Context) -> Option<GroupRequest>;

    fn session_timeout(&self, cx: &Context) -> Duration;

    /// Notices what calls for a rebalance or a heartbeat. It runs at every step, whatever is in flight.
    fn observe(&mut self, common: &mut Common);

    fn next_request(&mut self, common: &mut Common) -> Result<Option<GroupRequest>>;

    /// `Ok` means that the coordinator counts the member as alive, or wants it to go on joining.
    fn handle(&mut self, common: &mut Common, reply: GroupReply) -> Result<()>;

    /// A request or a commit failed, and the member may no longer be in step with the group.
    fn note_failure(&mut self, code: Option<ErrorCode>, of_commit: bool);

    /// Forgets the generation, and if the coordinator has, the member id.
    fn start_over(&mut self, forget_id: bool);

    /// `None` if there is no need to tell the coordinator.
    fn leave_request(&self, cx: &Context, reason: &str) -> Option<GroupRequest>;
}

pub(super) struct Member {
    protocol: Box<dyn Protocol>,
    phase: Phase,
    in_flight: Option<InFlight>,
    /// Counts the requests, probes included.
    serial: u64,
    retry: Retry,
    /// How often a join was sent again in this rebalance, for want of a reply.
    resent_joins: u32,
    /// The last failure since the member was last in step with its group.
    failure: Option<Error>,
    /// How long the last request took to fail, if it was not the first to.
    time_to_fail: Duration,
    /// The coordinator's session timer for this member was last restarted at this time or later.
    confirmed_at: Instant,
    /// `None` while a poll is under way.
    pub(super) away_since: Option<Instant>,
    /// Until when a rebalance kept the application waiting for a commit; `None` while one does. That time is the
    /// group's doing, and evicting the member for it would start the next rebalance.
    excused_until: Option<Instant>,
    /// A member joins only for an application that polls.
    pub(super) has_polled: bool,
    /// Why the partitions were last lost.
    loss: Option<Loss>,
}

enum Phase {
    Out,
    In,
    Leaving {
        reason: &'static str,
        until: Instant,
    },
}

struct InFlight {
    node: i32,
    serial: u64,
    sent_at: Instant,
    /// The coordinator holds a join or a sync until the others are ready, and keeps the session alive meanwhile.
    is_held: bool,
    /// For a held request of a member that has a generation.
    watch: Option<HeldJoin>,
}

enum Loss {
    StillAway(Instant),
    Known(Error),
}

impl Member {
    pub(super) fn new(protocol: Box<dyn Protocol>, now: Instant) -> Self {
        let (phase, retry) = (Phase::Out, Retry::default());
        Self {
            protocol,
            phase,
            in_flight: None,
            serial: 0,
            retry,
            resent_joins: 0,
            failure: None,
            time_to_fail: Duration::ZERO,
            confirmed_at: now,
            away_since: None,
            excused_until: Some(now),
            has_polled: false,
            loss: None,
        }
    }

    pub(super) fn is_out(&self) -> bool {
        matches!(self.phase, Phase::Out)
    }

    pub(super) fn state(&self, common: &Common) -> MemberState {
        match (&common.cx.fatal, &self.phase) {
            (Some(fatal), _) if fatal.kind() == ErrorKind::Fenced => MemberState::Fenced,
            (Some(_), _) => MemberState::Closed,
            (None, Phase::In) if self.protocol.is_settled() && !common.handover.is_moving() => {
                MemberState::Joined
            }
            (None, Phase::In) => MemberState::Rebalancing,
            (None, _) => MemberState::NotJoined,
        }
    }

    pub(super) fn identity(&self, cx: &Context) -> GroupMetadata {
        let group = GroupMetadata::new(cx.options.group_id.clone().unwrap_or_default());
        let (member_id, generation) = self.protocol.identity();
        match self.phase {
            Phase::In => GroupMetadata {
                generation,
                member_id: member_id.into(),
                instance_id: cx.options.instance_id.clone(),
                ..group
            },
            _ => group,
        }
    }

    /// Who a commit would be from and on which connection, or `None` if none may be sent now.
    pub(super) fn committer(&self, common: &Common) -> Option<(GroupMetadata, Lane)> {
        let (allowed, lane) = match self.phase {
            Phase::In if self.protocol.is_settled() => (true, Lane::Coordinator),
            Phase::In => (self.protocol.may_commit(), HeldJoin::LANE),
            _ => (!common.subscription.is_group(), Lane::Coordinator),
        };
        (allowed && !common.commits.is_empty()).then(|| (self.identity(&common.cx), lane))
    }

    pub(super) fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::In) && !self.protocol.is_settled()
    }

    /// What keeps the member from joining, or its heartbeats from being answered.
    pub(super) fn obstacle<'a>(&'a self, common: &'a Common) -> Option<Obstacle<'a>> {
        if !matches!(self.phase, Phase::In) {
            return None;
        }
        let now = common.cx.now;
        let overdue = self
            .in_flight
            .as_ref()
            .filter(|request| request.sent_at + OVERDUE_AFTER <= now);
        match (
            overdue,
            common
                .coordinator
                .search_failure()
                .or(self.failure.as_ref()),
        ) {
            // Earlier failures are over. It is the other members that the coordinator waits for.
            (Some(request), _)
                if request.is_held
                    && request.sent_at + self.time_to_fail + OVERDUE_AFTER <= now =>
            {
                let is_silent = request
                    .watch
                    .as_ref()
                    .is_some_and(|watch| watch.is_unanswered(&common.cx));
                is_silent.then_some(Obstacle::Silence(request.node))
            }
            (_, Some(failure)) => Some(Obstacle::Failure(failure)),
            (Some(request), None) if !request.is_held => Some(Obstacle::Silence(request.node)),
            (_, None) => (!common.coordinator.is_known()).then_some(Obstacle::NoCoordinator),
        }
    }

    /// Why the partitions were last lost, unless the member has had an assignment since.
    pub(super) fn loss(&self, cx: &Context) -> Option<Error> {
        Some(match self.loss.as_ref()? {
            Loss::StillAway(since) => away_too_long(cx, *since),
            Loss::Known(cause) => cause.clone(),
        })
    }

    pub(super) fn enter_poll(&mut self, cx: &mut Context) {
        self.loss = self.loss(cx).map(Loss::Known);
        self.away_since = None;
        cx.needs_step |= !std::mem::replace(&mut self.has_polled, true);
    }

    pub(super) fn expire(&mut self, common: &mut Common) {
        if !matches!(self.phase, Phase::In) {
            return;
        }
        let cx = &mut common.cx;
        let since = self
            .away_since
            .into_iter()
            .chain(common.handover.callback_started())
            .min()
            .unwrap_or(cx.now);
        let session = self.protocol.session_timeout(cx);
        let in_session = self.protocol.identity().1 >= 0;
        let is_excused = !self.protocol.is_settled() && common.commits.is_awaited();
        self.excused_until = (!is_excused).then(|| self.excused_until.unwrap_or(cx.now));
        if self
            .excused_until
            .is_some_and(|until| cx.due(since.max(until) + cx.options.max_poll_interval))
        {
            let cause = away_too_long(cx, since);
            self.start_leaving(cx, "the application did not poll in time");
            common.lose(&cause);
            (self.loss, self.has_polled) =
                (Some(Loss::StillAway(since)), self.away_since.is_none());
        } else if in_session && cx.due(self.confirmed_at + session) {
            let silence = (cx.now - self.confirmed_at).as_millis();
            let cause = format!(
                "no heartbeat has reached the coordinator for {silence} ms, and the session lasts {} ms",
                session.as_millis()
            );
            self.lose(common, Error::new(ErrorKind::NotAssigned, cause));
        }
    }

    pub(super) fn step(&mut self, common: &mut Common) {
        let Common {
            cx,
            subscription,
            partitions,
            handover,
            ..
        } = common;
        let wanted = subscription.is_group()
            && !subscription.ending
            && self.has_polled
            && cx.fatal.is_none();
        match self.phase {
            Phase::Out if wanted && handover.is_quiet() => self.phase = Phase::In,
            Phase::In if !wanted && partitions.is_empty() => {
                self.start_leaving(cx, "the consumer is closing or unsubscribing")
            }
            _ => {}
        }
        match self.phase {
            Phase::Leaving { reason, until }
                if cx.due(until) || self.protocol.leave_request(cx, reason).is_none() =>
            {
                return self.finish_leaving(cx);
            }
            Phase::Leaving { .. } => {}
            Phase::In => self.protocol.observe(common),
            Phase::Out => return,
        }
        match &self.in_flight {
            None => self.send_next(common),
            // The coordinator may be frozen or gone, and half a session is still enough to find the next one.
            Some(stuck)
                if !stuck.is_held
                    && common
                        .cx
                        .due(stuck.sent_at + self.protocol.session_timeout(&common.cx) / 2) =>
            {
                self.give_up_on_coordinator(common);
            }
            Some(_) => self.watch_held_request(common),
        }
        self.expire(common);
    }

    fn give_up_on_coordinator(&mut self, common: &mut Common) {
        let Some(InFlight { node, serial, .. }) = self.in_flight else {
            return;
        };
        common.cx.act(Action::Abandon(node, Lane::Coordinator));
        self.handle(
            common,
            serial,
            Err(Error::new(
                ErrorKind::Timeout,
                "the coordinator does not answer",
            )),
        );
        common.cx.needs_step = true;
    }

    fn watch_held_request(&mut self, common: &mut Common) {
        let Some(InFlight {
            node,
            watch: Some(watch),
            ..
        }) = &mut self.in_flight
        else {
            return;
        };
        let cx = &mut common.cx;
        if watch.is_probe_stuck(cx) {
            cx.act(Action::Abandon(*node, HeldJoin::LANE));
            self.give_up_on_coordinator(common);
        } else if watch.is_presumed_lost(cx) {
            self.resent_joins += 1;
            self.forget_request(cx, true);
            self.protocol.note_failure(None, false);
        } else if watch.is_probe_due(cx, self.confirmed_at)
            && let Some(request) = self.protocol.probe_request(cx)
        {
            self.serial += 1;
            watch.send_probe(cx, *node, self.serial, request);
        }
    }

    fn handle_probe(&mut self, common: &mut Common, serial: u64, reply: Result<GroupReply>) {
        let Some(InFlight {
            watch: Some(watch), ..
        }) = &mut self.in_flight
        else {
            return;
        };
        let Some(sent_at) = watch.take_probe(serial) else {
            return;
        };
        match reply {
            Ok(GroupReply::Code(ErrorCode::NONE | ErrorCode::REBALANCE_IN_PROGRESS)) => {
                self.confirmed_at = sent_at
            }
            Ok(GroupReply::Code(code @ ErrorCode::UNKNOWN_MEMBER_ID)) => {
                self.fail(
                    common,
                    Error::from_code(code, "cannot send a heartbeat during a rebalance"),
                );
            }
            // The generation is over or the coordinator has moved, so the held request has been answered.
            Ok(_) => watch.expect_reply(&common.cx),
            Err(_) => {}
        }
    }

    fn send_next(&mut self, common: &mut Common) {
        let Some(node) = self
            .retry
            .is_due(&mut common.cx)
            .then(|| common.coordinator.node(&mut common.cx))
            .flatten()
        else {
            return;
        };
        let request = match self.phase {
            Phase::Leaving { reason, .. } => Ok(self.protocol.leave_request(&common.cx, reason)),
            _ => self.protocol.next_request(common),
        };
        let cx = &mut common.cx;
        match request {
            Ok(Some(request)) => {
                let is_held = matches!(request, GroupRequest::Join(_) | GroupRequest::Sync(_));
                self.serial += 1;
                let (serial, request) = (self.serial, Box::new(request));
                let mut hold = Duration::from_millis(cx.options.rebalance_timeout_ms() as u64);
                let mut watch = None;
                if is_held && self.protocol.identity().1 >= 0 {
                    hold = HeldJoin::patience(cx, self.resent_joins);
                    watch = Some(HeldJoin::new(cx.now + hold));
                }
                self.in_flight = Some(InFlight {
                    node,
                    serial,
                    sent_at: cx.now,
                    is_held,
                    watch,
                });
                cx.act(Action::Group {
                    node,
                    lane: Lane::Coordinator,
                    serial,
                    hold,
                    request,
                });
                cx.needs_step = true;
            }
            Ok(None) => {}
            Err(error) => self.fail(common, error),
        }
    }

    pub(super) fn handle(&mut self, common: &mut Common, serial: u64, reply: Result<GroupReply>) {
        let Some(request) = self.in_flight.take_if(|request| request.serial == serial) else {
            return self.handle_probe(common, serial, reply);
        };
        let renews_session = !matches!(reply, Ok(GroupReply::Describe(_)));
        let outcome = reply.and_then(|reply| match (&self.phase, reply) {
            (Phase::Leaving { .. }, GroupReply::Code(code)) => code.check("cannot leave the group"),
            (Phase::Leaving { .. }, GroupReply::ServerSide(reply)) => {
                reply.error_code.check("cannot leave the group")
            }
            (_, reply) => self.protocol.handle(common, reply),
        });
        if let Err(error) = &outcome {
            common
                .coordinator
                .note_failure(&mut common.cx, request.node, error);
            self.time_to_fail = if self.failure.is_some() {
                common.cx.now - request.sent_at
            } else {
                Duration::ZERO
            };
        }
        match (outcome, &self.phase) {
            (Err(error), Phase::Leaving { .. }) if error.is_retriable() => {
                self.retry.back_off(&common.cx)
            }
            (_, Phase::Leaving { .. }) => self.finish_leaving(&mut common.cx),
            (Ok(()), _) if !renews_session => {}
            (Ok(()), _) => {
                self.retry = Retry::default();
                self.confirmed_at = if request.is_held {
                    common.cx.now
                } else {
                    request.sent_at
                };
                if self.protocol.is_settled() {
                    self.loss = None;
                    self.failure = None;
                    self.time_to_fail = Duration::ZERO;
                    self.resent_joins = 0;
                }
            }
            (Err(error), _) => self.fail(common, error),
        }
    }

    pub(super) fn commit_refused(&mut self, common: &mut Common, error: Error) {
        match error.code() {
            // The rebalance has ended first, and the reply to the join is on its way.
            Some(ErrorCode::ILLEGAL_GENERATION) if !self.protocol.is_settled() => {}
            Some(code) if is_eviction(code) || code == ErrorCode::FENCED_INSTANCE_ID => {
                self.fail(common, error)
            }
            code => self.protocol.note_failure(code, true),
        }
    }

    fn fail(&mut self, common: &mut Common, error: Error) {
        self.retry.back_off(&common.cx);
        common.cx.needs_step = true;
        self.protocol.note_failure(error.code(), false);
        self.failure = Some(error.clone());
        // A newcomer is told so of a group that cannot take it, such as one of another type.
        let is_refused =
            error.code() == Some(ErrorCode::GROUP_ID_NOT_FOUND) && self.protocol.identity().1 < 0;
        if error.kind() == ErrorKind::Fenced {
            let instance = common.cx.options.instance_id.clone().unwrap_or_default();
            let error = error.with_recovery(Recovery::Fatal).advice(format_args!(
                "Another consumer runs with group.instance.id {instance:?}, or did until less than a session timeout ago"
            ));
            self.lose(common, error.clone());
            common.cx.fatal = Some(error);
        } else if error.code().is_some_and(is_eviction) && !is_refused {
            self.lose(common, error.context("the group has removed this member"));
        } else {
            common.cx.failed(error);
        }
    }

    fn lose(&mut self, common: &mut Common, cause: Error) {
        if common.partitions.is_empty() {
            common.cx.emit(ConsumerEvent::Retrying {
                error: cause.clone(),
            });
        }
        common.lose(&cause);
        self.forget_request(&mut common.cx, true);
        self.protocol
            .start_over(cause.code() == Some(ErrorCode::UNKNOWN_MEMBER_ID));
        (self.phase, self.loss) = (Phase::Out, Some(Loss::Known(cause)));
    }

    fn start_leaving(&mut self, cx: &mut Context, reason: &'static str) {
        self.forget_request(cx, false);
        (self.phase, self.retry) = (
            Phase::Leaving {
                reason,
                until: cx.now + LEAVE_WITHIN,
            },
            Retry::default(),
        );
    }

    fn finish_leaving(&mut self, cx: &mut Context) {
        self.forget_request(cx, true);
        self.protocol.start_over(true);
        self.failure = None;
        self.phase = Phase::Out;
    }

    /// A held request would block its connection for as long as the rebalance lasts, and an overdue one for longer.
    fn forget_request(&mut self, cx: &mut Context, is_overdue: bool) {
        if let Some(request) = self
            .in_flight
            .take()
            .filter(|request| request.is_held || is_overdue)
        {
            cx.act(Action::Abandon(request.node, Lane::Coordinator));
        }
        cx.needs_step = true;
    }
}

fn away_too_long(cx: &Context, since: Instant) -> Error {
    let (away, limit) = (
        (cx.now - since).as_millis(),
        cx.options.max_poll_interval.as_millis(),
    );
    let cause = format!(
        "the member left the group because the application was away from poll, or in its listener, for {away} ms, \
         and max.poll.interval.ms is {limit}. Raise that, lower max.poll.records (now {}), \
         or move the work off the loop with acks or a Processor",
        cx.options.max_poll_records
    );
    Error::new(ErrorKind::NotAssigned, cause)
}
