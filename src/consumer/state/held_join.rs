//! Watches over a join or a sync that the coordinator holds.
//!
//! A coordinator holds a join for the largest rebalance timeout in the group, which no member knows, so no wait proves
//! a fault. Meanwhile the member sends heartbeats on another connection. These probes show that its session lives,
//! and so that its partitions are still its own.

use std::time::{Duration, Instant};

use super::{
    context::{Action, Context},
    member::GroupRequest,
    stalls::OVERDUE_AFTER,
};
use crate::network::Lane;

/// The broker keeps the socket of each join that was given up until it is idle, so the waits double, this often.
const MAX_DOUBLINGS: u32 = 3;

pub(super) struct HeldJoin {
    /// When to send the join again. Had it been lost, the probes would keep the whole group waiting for this member.
    resend_at: Instant,
    /// The serial of the probe in flight.
    probe: Option<u64>,
    probed_at: Option<Instant>,
}

impl HeldJoin {
    /// The connection for probes and commits. A broker answers nothing behind a request that it holds.
    pub(super) const LANE: Lane = Lane::Control;

    /// How long to wait for the reply before the join is sent again.
    pub(super) fn patience(cx: &Context, resent_joins: u32) -> Duration {
        cx.options.session_timeout * (1 << resent_joins.min(MAX_DOUBLINGS))
    }

    pub(super) fn new(resend_at: Instant) -> Self {
        Self {
            resend_at,
            probe: None,
            probed_at: None,
        }
    }

    pub(super) fn is_presumed_lost(&self, cx: &mut Context) -> bool {
        cx.due(self.resend_at)
    }

    /// The coordinator has answered, so a reply that does not come soon is lost.
    pub(super) fn expect_reply(&mut self, cx: &Context) {
        self.resend_at = self.resend_at.min(cx.now + cx.options.heartbeat_interval);
    }

    /// The coordinator may be frozen or gone, and half a session is still enough to find the next one.
    pub(super) fn is_probe_stuck(&self, cx: &mut Context) -> bool {
        self.probe
            .and(self.probed_at)
            .is_some_and(|sent_at| cx.due(sent_at + cx.options.session_timeout / 2))
    }

    pub(super) fn is_probe_due(&self, cx: &mut Context, confirmed_at: Instant) -> bool {
        self.probe.is_none()
            && cx.due(self.probed_at.unwrap_or(confirmed_at) + cx.options.heartbeat_interval)
    }

    pub(super) fn send_probe(
        &mut self,
        cx: &mut Context,
        node: i32,
        serial: u64,
        request: GroupRequest,
    ) {
        self.probe = Some(serial);
        self.probed_at = Some(cx.now);
        cx.act(Action::Group {
            node,
            lane: Self::LANE,
            serial,
            hold: Duration::ZERO,
            request: Box::new(request),
        });
        cx.needs_step = true;
    }

    /// When the probe with this serial was sent, unless it is not the one in flight.
    pub(super) fn take_probe(&mut self, serial: u64) -> Option<Instant> {
        self.probe
            .take_if(|probe| *probe == serial)
            .and(self.probed_at)
    }

    pub(super) fn is_unanswered(&self, cx: &Context) -> bool {
        self.probe
            .and(self.probed_at)
            .is_some_and(|sent_at| sent_at + OVERDUE_AFTER <= cx.now)
    }
}
