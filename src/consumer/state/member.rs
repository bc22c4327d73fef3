//! Membership of a group, whatever its protocol: when to join and to leave, and when the member's place is gone.

use std::time::{Duration, Instant};

use super::{
    Common,
    context::{Action, Context, Retry},
    is_eviction,
};
use crate::{
    consumer::events::{ConsumerEvent, MemberState},
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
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
    serial: u64,
    retry: Retry,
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
    Leaving { reason: &'static str, until: Instant },
}

struct InFlight {
    node: i32,
    sent_at: Instant,
    /// The coordinator holds a join or a sync until the others are ready, and keeps the session alive meanwhile.
    is_held: bool,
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
            (None, Phase::In) if self.protocol.is_settled() && !common.handover.is_moving() => MemberState::Joined,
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

    /// Who a commit would be from, or `None` if none may be sent now.
    pub(super) fn commit_identity(&self, common: &Common) -> Option<GroupMetadata> {
        let allowed = match self.phase {
            Phase::In => self.protocol.is_settled(),
            _ => !common.subscription.is_group(),
        };
        (allowed && !common.commits.is_empty()).then(|| self.identity(&common.cx))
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
        let since = self.away_since.into_iter().chain(common.handover.callback_started()).min().unwrap_or(cx.now);
        let session = self.protocol.session_timeout(cx);
        let in_session = self.protocol.identity().1 >= 0 && !self.in_flight.as_ref().is_some_and(|it| it.is_held);
        let is_excused = !self.protocol.is_settled() && common.commits.is_awaited();
        self.excused_until = (!is_excused).then(|| self.excused_until.unwrap_or(cx.now));
        if self.excused_until.is_some_and(|until| cx.due(since.max(until) + cx.options.max_poll_interval)) {
            let cause = away_too_long(cx, since);
            self.start_leaving(cx, "the application did not poll in time");
            common.lose(&cause);
            (self.loss, self.has_polled) = (Some(Loss::StillAway(since)), self.away_since.is_none());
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
        let Common { cx, subscription, partitions, handover, .. } = common;
        let wanted = subscription.is_group() && !subscription.ending && self.has_polled && cx.fatal.is_none();
        match self.phase {
            Phase::Out if wanted && handover.is_quiet() => self.phase = Phase::In,
            Phase::In if !wanted && partitions.is_empty() => {
                self.start_leaving(cx, "the consumer is closing or unsubscribing")
            }
            _ => {}
        }
        match self.phase {
            Phase::Leaving { reason, until } if cx.due(until) || self.protocol.leave_request(cx, reason).is_none() => {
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
                if !stuck.is_held && common.cx.due(stuck.sent_at + self.protocol.session_timeout(&common.cx) / 2) =>
            {
                common.cx.act(Action::Abandon(stuck.node));
                self.handle(
                    common,
                    self.serial,
                    Err(Error::new(ErrorKind::Timeout, "the coordinator does not answer")),
                );
                common.cx.needs_step = true;
            }
            Some(_) => {}
        }
        self.expire(common);
    }

    fn send_next(&mut self, common: &mut Common) {
        let Some(node) = self.retry.is_due(&mut common.cx).then(|| common.coordinator.node(&mut common.cx)).flatten()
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
                self.in_flight = Some(InFlight { node, sent_at: cx.now, is_held });
                cx.act(Action::Group { node, serial: self.serial, request: Box::new(request) });
                cx.needs_step = true;
            }
            Ok(None) => {}
            Err(error) => self.fail(common, error),
        }
    }

    pub(super) fn handle(&mut self, common: &mut Common, serial: u64, reply: Result<GroupReply>) {
        let Some(request) = self.in_flight.take_if(|_| serial == self.serial) else { return };
        let renews_session = !matches!(reply, Ok(GroupReply::Describe(_)));
        let outcome = reply.and_then(|reply| match (&self.phase, reply) {
            (Phase::Leaving { .. }, GroupReply::Code(code)) => code.check("cannot leave the group"),
            (Phase::Leaving { .. }, GroupReply::ServerSide(reply)) => reply.error_code.check("cannot leave the group"),
            (_, reply) => self.protocol.handle(common, reply),
        });
        if let Err(error) = &outcome {
            common.coordinator.note_failure(&mut common.cx, request.node, error);
            // A coordinator that hands the group on kept the session alive until now, and the next starts it anew.
            if request.is_held && error.code() == Some(ErrorCode::NOT_COORDINATOR) {
                self.confirmed_at += common.cx.now - request.sent_at;
            }
        }
        match (outcome, &self.phase) {
            (Err(error), Phase::Leaving { .. }) if error.is_retriable() => self.retry.back_off(&common.cx),
            (_, Phase::Leaving { .. }) => self.finish_leaving(&mut common.cx),
            (Ok(()), _) if !renews_session => {}
            (Ok(()), _) => {
                self.retry = Retry::default();
                self.confirmed_at = if request.is_held { common.cx.now } else { request.sent_at };
                self.loss.take_if(|_| self.protocol.is_settled());
            }
            (Err(error), _) => self.fail(common, error),
        }
    }

    pub(super) fn commit_refused(&mut self, common: &mut Common, error: Error) {
        match error.code() {
            Some(code) if is_eviction(code) || code == ErrorCode::FENCED_INSTANCE_ID => self.fail(common, error),
            code => self.protocol.note_failure(code, true),
        }
    }

    fn fail(&mut self, common: &mut Common, error: Error) {
        self.retry.back_off(&common.cx);
        common.cx.needs_step = true;
        self.protocol.note_failure(error.code(), false);
        if error.kind() == ErrorKind::Fenced {
            let instance = common.cx.options.instance_id.clone().unwrap_or_default();
            let error = error.with_recovery(Recovery::Fatal).advice(format_args!(
                "Another consumer runs with group.instance.id {instance:?}, or did until less than a session timeout ago"
            ));
            self.lose(common, error.clone());
            common.cx.fatal = Some(error);
        } else if error.code().is_some_and(is_eviction) {
            self.lose(common, error.context("the group has removed this member"));
        } else {
            common.cx.failed(error);
        }
    }

    fn lose(&mut self, common: &mut Common, cause: Error) {
        if common.partitions.is_empty() {
            common.cx.emit(ConsumerEvent::Retrying { error: cause.clone() });
        }
        common.lose(&cause);
        self.forget_request(&mut common.cx, true);
        self.protocol.start_over(cause.code() == Some(ErrorCode::UNKNOWN_MEMBER_ID));
        (self.phase, self.loss) = (Phase::Out, Some(Loss::Known(cause)));
    }

    fn start_leaving(&mut self, cx: &mut Context, reason: &'static str) {
        self.forget_request(cx, false);
        (self.phase, self.retry) = (Phase::Leaving { reason, until: cx.now + LEAVE_WITHIN }, Retry::default());
    }

    fn finish_leaving(&mut self, cx: &mut Context) {
        self.forget_request(cx, true);
        self.protocol.start_over(true);
        self.phase = Phase::Out;
    }

    /// A held request would block its connection for as long as the rebalance lasts, and an overdue one for longer.
    fn forget_request(&mut self, cx: &mut Context, is_overdue: bool) {
        if let Some(request) = self.in_flight.take().filter(|request| request.is_held || is_overdue) {
            cx.act(Action::Abandon(request.node));
        }
        cx.needs_step = true;
    }
}

fn away_too_long(cx: &Context, since: Instant) -> Error {
    let (away, limit) = ((cx.now - since).as_millis(), cx.options.max_poll_interval.as_millis());
    let cause = format!(
        "the member left the group because the application was away from poll, or in its listener, for {away} ms, \
         and max.poll.interval.ms is {limit}. Raise that, lower max.poll.records (now {}), \
         or move the work off the loop with acks or a Processor",
        cx.options.max_poll_records
    );
    Error::new(ErrorKind::NotAssigned, cause)
}
