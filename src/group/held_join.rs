//! Watches over a JoinGroup or a SyncGroup that the coordinator holds.
//!
//! A coordinator holds a join for the largest rebalance timeout in the group, which no member
//! knows, so no wait proves a fault. Meanwhile the member sends heartbeats on another connection.
//! These probes show that its session lives, and so that its partitions are still its own
//! (KIP-429).

use std::time::{Duration, Instant};

use super::GroupConfig;
use crate::{network::Lane, step_clock::StepClock};

/// The broker keeps the socket of each abandoned join until the socket is idle. So the wait doubles
/// with each join that is sent again, up to this many times.
const MAX_DOUBLINGS: u32 = 3;

pub(super) struct HeldJoin {
    /// When to send the join again. Had it been lost, the probes would keep the session alive, and
    /// so the whole group waiting for this member.
    resend_at: Instant,
    /// The serial of the probe in flight.
    probe: Option<u64>,
    probed_at: Option<Instant>,
}

impl HeldJoin {
    /// The connection for probes and commits. A broker answers nothing behind a request that it
    /// holds.
    pub(super) const LANE: Lane = Lane::Control;

    /// How long to wait for the reply before the join is sent again.
    pub(super) fn patience(config: &GroupConfig, resent_joins: u32) -> Duration {
        config.session_timeout * (1 << resent_joins.min(MAX_DOUBLINGS))
    }

    pub(super) fn new(resend_at: Instant) -> Self {
        Self {
            resend_at,
            probe: None,
            probed_at: None,
        }
    }

    pub(super) fn is_presumed_lost(&self, clock: &mut StepClock) -> bool {
        clock.poll_deadline(self.resend_at)
    }

    /// The coordinator has answered the join, so a reply that has not come by `deadline` is lost.
    pub(super) fn expect_reply_by(&mut self, deadline: Instant) {
        self.resend_at = self.resend_at.min(deadline);
    }

    pub(super) fn is_probe_due(
        &self,
        clock: &mut StepClock,
        config: &GroupConfig,
        confirmed_at: Instant,
    ) -> bool {
        let last_heartbeat = self.probed_at.unwrap_or(confirmed_at);
        self.probe.is_none() && clock.poll_deadline(last_heartbeat + config.heartbeat_interval)
    }

    pub(super) fn start_probe(&mut self, serial: u64, now: Instant) {
        self.probe = Some(serial);
        self.probed_at = Some(now);
    }

    /// When the probe in flight was sent.
    pub(super) fn probe_sent_at(&self) -> Option<Instant> {
        self.probe.and(self.probed_at)
    }

    /// When the probe with this serial was sent, unless it is not the one in flight.
    pub(super) fn finish_probe(&mut self, serial: u64) -> Option<Instant> {
        self.probe.take_if(|probe| *probe == serial)?;
        self.probed_at
    }
}
