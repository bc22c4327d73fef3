//! `max.poll.interval.ms` (KIP-62): how long the application has been away from `poll`.

use std::time::{Duration, Instant};

use crate::{
    consumer::context::ConsumerContext,
    error::{Error, ErrorKind},
    metrics::Metric,
};

pub(super) struct PollTimer {
    /// `None` while a poll is under way.
    away_since: Option<Instant>,
    /// Until when a rebalance kept the application waiting for a commit; `None` while one does.
    /// That time is the group's doing, and evicting the member for it would start the next
    /// rebalance.
    excused_until: Option<Instant>,
    /// A member joins only for an application that polls.
    has_polled: bool,
    longest_away: Duration,
}

impl PollTimer {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            away_since: None,
            excused_until: Some(now),
            has_polled: false,
            longest_away: Duration::ZERO,
        }
    }

    pub(super) fn start(&mut self, now: Instant) {
        self.away_since = Some(now);
    }

    pub(super) fn stop(&mut self) {
        self.away_since = None;
        self.has_polled = true;
    }

    pub(super) fn wait_for_first_poll(&mut self) {
        self.has_polled = false;
    }

    pub(super) fn has_polled(&self) -> bool {
        self.has_polled
    }

    /// It is before the first poll too.
    pub(super) fn is_within_interval(&self, cx: &ConsumerContext) -> bool {
        self.away_since
            .is_none_or(|since| !self.has_polled || cx.now() - since < cx.options.max_poll_interval)
    }

    pub(super) fn record_poll(&mut self, cx: &ConsumerContext) {
        let away = self
            .away_since
            .map_or(Duration::ZERO, |since| cx.now() - since);
        cx.meter.add(Metric::Polls, 1);
        if away >= Duration::from_micros(1) {
            cx.meter.add_time(Metric::BetweenPollsMicros, away);
        }
        if away > self.longest_away {
            self.longest_away = away;
            cx.meter
                .set(Metric::LongestBetweenPollsMicros, away.as_micros() as u64);
        }
    }

    /// Since when the application has been away, if that is too long. Time in a callback counts as
    /// away. The application `is_held_up` while it awaits a commit that a rebalance delays.
    pub(super) fn poll_expiry(
        &mut self,
        cx: &mut ConsumerContext,
        callback_started: Option<Instant>,
        is_held_up: bool,
    ) -> Option<Instant> {
        if is_held_up {
            self.excused_until = None;
            return None;
        }
        let now = cx.now();
        let excused_until = *self.excused_until.get_or_insert(now);
        let since = self
            .away_since
            .unwrap_or(now)
            .min(callback_started.unwrap_or(now));
        if !cx
            .clock
            .poll_deadline(since.max(excused_until) + cx.options.max_poll_interval)
        {
            return None;
        }
        if self.away_since.is_some() {
            self.wait_for_first_poll();
        }
        Some(since)
    }
}

pub(super) fn away_too_long(cx: &ConsumerContext, since: Instant) -> Error {
    let cause = format!(
        "the member left the group because the application was away from poll, or in its \
         listener, for {} ms, and max.poll.interval.ms is {}. Raise that, lower max.poll.records \
         (now {}), or move the work off the loop with acks or a Processor",
        (cx.now() - since).as_millis(),
        cx.options.max_poll_interval.as_millis(),
        cx.options.max_poll_records
    );
    Error::new(ErrorKind::NotAssigned, cause)
}
