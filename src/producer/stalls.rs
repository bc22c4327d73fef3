//! Which topics are stuck, and when that is worth a warning. No I/O and no clock.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::error::Error;

/// Longer than an election takes.
pub(super) const WARN_AFTER: Duration = Duration::from_secs(10);

pub(super) const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(30);

/// Whoever waits for a topic looks this often.
pub(super) const CHECK_EVERY: Duration = Duration::from_secs(5);

/// A stall that one check has not found is over.
const OVER_AFTER: Duration = Duration::from_secs(8);

#[derive(Default)]
pub(super) struct StalledTopics(BTreeMap<Box<str>, TopicStall>);

struct TopicStall {
    seen_at: Instant,
    warn_at: Instant,
    /// As of the last warning about queued records. A wait for a missing topic gives none.
    cause: Option<Error>,
    /// Since it was last seen. A stall also ends when its records fail, which is no recovery.
    has_written: bool,
}

impl StalledTopics {
    /// Notes that records for the topic are stuck now. Returns whether to warn of it.
    pub(super) fn note(&mut self, topic: &str, now: Instant) -> bool {
        let stall = match self.0.get_mut(topic) {
            Some(stall) if now < stall.end() => stall,
            _ => {
                let stall = TopicStall {
                    seen_at: now,
                    warn_at: now + WARN_AFTER,
                    cause: None,
                    has_written: false,
                };
                self.0.insert(topic.into(), stall);
                return false;
            }
        };
        stall.seen_at = now;
        stall.has_written = false;
        if now < stall.warn_at {
            return false;
        }
        stall.warn_at = now + REPEAT_WARNING_AFTER;
        true
    }

    pub(super) fn set_cause(&mut self, topic: &str, cause: Error) {
        if let Some(stall) = self.0.get_mut(topic) {
            stall.cause = Some(cause);
        }
    }

    pub(super) fn note_write(&mut self, topic: &str) {
        if let Some(stall) = self.0.get_mut(topic) {
            stall.has_written = true;
        }
    }

    /// Of the stalls that were warned of, and last now.
    pub(super) fn causes(&self, now: Instant) -> impl Iterator<Item = Error> {
        let lasting = self.0.values().filter(move |stall| now < stall.end());
        lasting.filter_map(|stall| stall.cause.clone())
    }

    /// When the first of those will be over, unless it is noted again.
    pub(super) fn next_end(&self) -> Option<Instant> {
        let warned = self.0.values().filter(|stall| stall.cause.is_some());
        warned.map(TopicStall::end).min()
    }

    /// Returns the topics among them that were warned of, and have recovered.
    pub(super) fn forget_past(&mut self, now: Instant) -> Vec<Box<str>> {
        let mut warned = Vec::new();
        self.0.retain(|topic, stall| {
            if stall.end() <= now && stall.cause.is_some() && stall.has_written {
                warned.push(topic.clone());
            }
            now < stall.end()
        });
        warned
    }
}

impl TopicStall {
    fn end(&self) -> Instant {
        self.seen_at + OVER_AFTER
    }
}
