//! Which topics are stuck, and when that is worth a warning. No I/O and no clock.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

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
}

impl StalledTopics {
    /// Notes that records for the topic are stuck now. Returns whether to warn of it.
    pub(super) fn note(&mut self, topic: &str, now: Instant) -> bool {
        let stall = match self.0.get_mut(topic) {
            Some(stall) if now < stall.seen_at + OVER_AFTER => stall,
            _ => {
                let stall = TopicStall {
                    seen_at: now,
                    warn_at: now + WARN_AFTER,
                };
                self.0.insert(topic.into(), stall);
                return false;
            }
        };
        stall.seen_at = now;
        if now < stall.warn_at {
            return false;
        }
        stall.warn_at = now + REPEAT_WARNING_AFTER;
        true
    }

    pub(super) fn forget_past(&mut self, now: Instant) {
        self.0.retain(|_, stall| now < stall.seen_at + OVER_AFTER);
    }
}
