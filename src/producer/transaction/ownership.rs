//! Whether a producer still owns its transactional id. No I/O and no clock.
//!
//! The coordinator forgets an id that is unused for `transactional.id.expiration.ms`, and then
//! gives it to whoever asks. Its owner may take it again, and a producer that was replaced may not.
//! To tell which it is, an idle producer looks at the id now and then: a successor shows there for
//! a whole expiration time.

use std::time::{Duration, Instant};

use crate::error::Error;

/// An id that was used this recently is taken to be there still.
const IDLE_AFTER: Duration = Duration::from_secs(1);

const LONGEST_BETWEEN_CHECKS: Duration = Duration::from_secs(60);

/// No id is taken over and then expires within this time.
const SHORTEST_EXPIRATION: Duration = Duration::from_secs(5);

/// An id that is idle for this long could expire between its check and the first write. A new epoch
/// restarts its time.
const RENEW_AFTER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct IdOwnership {
    history: Option<OwnershipHistory>,
    /// What must succeed before the open transaction sends anything.
    pub(super) due: Option<OwnershipAction>,
    /// The coordinator may have raised the epoch by one on this producer's behalf, without telling
    /// it.
    pub(super) epoch_in_doubt: bool,
    /// Why the id is lost, if that came to light while the producer was idle. Its next use fails
    /// with this.
    pub(super) lost: Option<Error>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OwnershipAction {
    Check,
    Renewal,
}

/// The starts of requests, since a process may be frozen before it reads a reply.
struct OwnershipHistory {
    used_at: Instant,
    proven_at: Instant,
    checked_at: Instant,
}

/// What a request needs to know to interpret the coordinator's view of the id.
#[derive(Clone, Copy)]
pub(super) struct OwnershipClaim {
    pub(super) epoch_in_doubt: bool,
    /// An id that is found expired after this time may have had another owner in between.
    pub(super) renewable_until: Option<Instant>,
}

impl IdOwnership {
    /// The coordinator has taken a request under the current epoch.
    pub(super) fn note_use(&mut self, at: Instant) {
        self.history = Some(OwnershipHistory {
            used_at: at,
            proven_at: at,
            checked_at: at,
        });
    }

    pub(super) fn note_check(&mut self, at: Instant, is_proven: bool) {
        let Some(history) = &mut self.history else {
            return;
        };
        history.checked_at = at;
        if is_proven {
            history.proven_at = at;
        }
    }

    /// A transaction has been given its first record or offsets.
    pub(super) fn note_first_work(&mut self, now: Instant) {
        let Some(history) = &self.history else { return };
        let idle = now.saturating_duration_since(history.used_at);
        if idle >= RENEW_AFTER {
            self.due = Some(OwnershipAction::Renewal);
        } else if idle >= IDLE_AFTER {
            self.due.get_or_insert(OwnershipAction::Check);
        }
    }

    /// When an idle producer next looks at its id.
    pub(super) fn next_check(&self) -> Option<Instant> {
        if self.lost.is_some() || self.epoch_in_doubt {
            return None;
        }
        let history = self.history.as_ref()?;
        let idle = history.checked_at - history.used_at;
        Some(history.checked_at + (idle / 2).clamp(IDLE_AFTER, LONGEST_BETWEEN_CHECKS))
    }

    /// The check that was due is over. A renewal that has become due meanwhile stays so.
    pub(super) fn clear_due_check(&mut self) {
        if self.due == Some(OwnershipAction::Check) {
            self.due = None;
        }
    }

    pub(super) fn claim(&self) -> OwnershipClaim {
        // A client cannot read `transactional.id.expiration.ms`, but it is about as long as the id
        // has been seen to last unused.
        let until = |history: &OwnershipHistory| {
            history.proven_at + (history.proven_at - history.used_at).max(SHORTEST_EXPIRATION)
        };
        OwnershipClaim {
            epoch_in_doubt: self.epoch_in_doubt,
            renewable_until: self.history.as_ref().map(until),
        }
    }
}
