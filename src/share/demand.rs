//! When to fetch, how many records each broker may acquire, and how long it may wait for them.
//!
//! An acquired record is kept from the other members, and each acquisition uses up one of its
//! deliveries. So nothing is fetched unless the application is about to take it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{context::ShareContext, session::ShareSession};

/// An application that is back at `poll` within this time is fetched for ahead. Demand also lasts
/// this long after a poll that got nothing, so that polls which do not wait get records.
const QUICK_RETURN: Duration = Duration::from_millis(100);

/// The wait of a fetch that carries acks, whose outcome comes only with its reply.
const SHORTEST_WAIT: Duration = Duration::from_millis(5);

/// The longest wait while an ack or another broker may be kept waiting by it.
const SHORT_WAIT: Duration = Duration::from_millis(100);

/// What the application's polls ask for.
#[derive(Default)]
pub(super) struct Demand {
    limit: usize,
    is_polling: bool,
    /// A poll has found nothing to read, and none has found anything since.
    is_starved: bool,
    is_quick: bool,
    last_poll_ended_at: Option<Instant>,
}

/// What is acquired and not yet handed out, and what may still be acquired.
pub(super) struct ShareSupply {
    pub(super) unread_by_node: BTreeMap<i32, usize>,
    /// Under `ack.max.unfinished.records`.
    pub(super) room: usize,
}

impl Demand {
    pub(super) fn start_poll(&mut self, now: Instant, limit: usize) {
        self.is_quick = self.away_since().is_some_and(|at| now < at + QUICK_RETURN);
        self.is_polling = true;
        self.limit = limit;
    }

    pub(super) fn end_poll(&mut self, now: Instant) {
        self.is_polling = false;
        self.last_poll_ended_at = Some(now);
    }

    /// Returns whether the poll has just begun to wait.
    pub(super) fn set_starved(&mut self, is_starved: bool) -> bool {
        !std::mem::replace(&mut self.is_starved, is_starved) && is_starved
    }

    /// `None` during a poll, and before the first.
    pub(super) fn away_since(&self) -> Option<Instant> {
        self.last_poll_ended_at.filter(|_| !self.is_polling)
    }

    /// The fetches to send now, each as a node, its records and its wait. Only the sessions that
    /// are `free` can take one.
    pub(super) fn plan(
        &self,
        cx: &mut ShareContext,
        sessions: &BTreeMap<i32, ShareSession>,
        free: Vec<i32>,
        supply: &ShareSupply,
    ) -> Vec<(i32, usize, Duration)> {
        let is_recent = self
            .away_since()
            .is_none_or(|at| cx.now() < at + QUICK_RETURN);
        let limit = self.limit.min(supply.room);
        if !is_recent || limit == 0 {
            return Vec::new();
        }
        let unread = supply.unread_by_node.values().copied();
        let unread = unread.fold(0, usize::saturating_add);
        if cx.options.has_record_limit {
            if !self.is_starved {
                return Vec::new();
            }
            let limit = self.limit.saturating_sub(unread).min(supply.room);
            return share_out(cx, sessions, free, limit);
        }
        let mut plan = Vec::new();
        for node in free {
            let is_wanted = if self.is_quick {
                !supply.unread_by_node.contains_key(&node)
            } else {
                self.is_starved && unread == 0
            };
            if is_wanted {
                plan.push((node, limit, patience(cx, &sessions[&node])));
            }
        }
        plan
    }
}

/// Divides `limit` between the brokers. A fetch that waits keeps its share from the others, so a
/// broker without a backlog is asked for one record, and does not wait if another has a backlog.
fn share_out(
    cx: &mut ShareContext,
    sessions: &BTreeMap<i32, ShareSession>,
    mut free: Vec<i32>,
    limit: usize,
) -> Vec<(i32, usize, Duration)> {
    let (mut left, mut brokers, mut has_backlog) = (limit, 0, false);
    for session in sessions.values() {
        brokers += usize::from(!session.wanted.is_empty());
        // A broker that has fallen silent must not keep all work from the others.
        if let Some(call) = session.in_flight {
            if cx.clock.is_overdue(call.expected_at) {
                continue;
            }
            left = left.saturating_sub(call.records.unwrap_or(0));
        }
        if session.has_backlog && !session.wanted.is_empty() {
            has_backlog = true;
        }
    }
    free.sort_by_key(|node| sessions[node].last_fetch_at);
    let mut with_backlog = free.iter().filter(|it| sessions[it].has_backlog).count();
    let mut plan = Vec::new();
    for node in free {
        let session = &sessions[&node];
        let wait = patience(cx, session);
        let (records, wait) = if left == 0 {
            break;
        } else if brokers == 1 {
            (left, wait)
        } else if session.has_backlog {
            with_backlog -= 1;
            (left.div_ceil(with_backlog + 1), wait.min(SHORTEST_WAIT))
        } else if has_backlog {
            if let Some(asked_at) = session.last_fetch_at
                && !cx
                    .clock
                    .poll_deadline(asked_at + quiet_time(session, asked_at))
            {
                continue;
            }
            (1, Duration::ZERO)
        } else if limit < brokers {
            (1, wait.min(SHORT_WAIT))
        } else {
            (1, wait)
        };
        left -= records;
        plan.push((node, records, wait));
    }
    plan
}

/// A broker answers in order, so acks and renewals wait behind a fetch. The fetch may even be
/// waiting for them, since a partition has only so many records in flight.
fn patience(cx: &ShareContext, session: &ShareSession) -> Duration {
    let most = cx.options.fetch_max_wait;
    let Some(lock_duration) = session.lock_duration else {
        return most.min(SHORT_WAIT);
    };
    // A lock is counted from the start of the fetch that acquires it.
    let most = most.min(lock_duration / 8);
    if session.has_queued_acks() {
        most.min(SHORTEST_WAIT)
    } else if session.ledgers.is_empty() {
        most
    } else {
        most.min(quiet_time(session, cx.now()))
    }
}

/// How long the broker had given no records at that time, within the bounds of a short wait.
fn quiet_time(session: &ShareSession, at: Instant) -> Duration {
    let quiet = session.last_records_at.map_or(SHORT_WAIT, |last| at - last);
    quiet.clamp(SHORTEST_WAIT, SHORT_WAIT)
}
