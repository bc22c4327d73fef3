//! When the next call may start: a pause, a rate limit, and the health of the handler's dependency.
//! It has no clock and no I/O.
//!
//! | The dependency is | Calls | Until |
//! |---|---|---|
//! | Up | Up to the concurrency | One reports an outage, or the breaker opens |
//! | Down | One at a time, with growing waits | One ends in any other way |
//! | Recovering | Double in number while they succeed | The concurrency is reached |

use std::time::{Duration, Instant};

use crate::{error::Error, types::Backoff};

const PROBE_BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(100),
    ceiling: Duration::from_secs(5),
};

/// A dependency that is just back gets at least this long at each level of load.
const RAMP_STEP: Duration = Duration::from_millis(250);

/// Timers fire late, so a rate limit makes up for this much lost time.
const RATE_SLACK: Duration = Duration::from_millis(10);

/// Under a rate limit, records are acquired from a share group this long before they can start.
const RATE_LOOKAHEAD: Duration = Duration::from_millis(100);

pub(super) struct ThrottleState {
    pub(super) concurrency: usize,
    pub(super) is_paused: bool,
    /// How many different records in a row must fail to open the breaker.
    pub(super) breaker: Option<u32>,
    rate: Option<RateLimit>,
    dependency: Dependency,
    /// Grows with each change of the dependency's state. What a call from before that found out is
    /// no news.
    era: u64,
    /// The calls of this era that were admitted here, and run. More than the concurrency can be
    /// waiting, if that was lowered.
    running: usize,
    failed_in_a_row: u32,
    failed_probes: u32,
    outages: u64,
}

struct RateLimit {
    records: u32,
    per: Duration,
    next_call: Option<Instant>,
}

enum Dependency {
    Up,
    Down { cause: Error, next_probe: Instant },
    Recovering { calls: usize, since: Instant },
}

#[derive(Debug, PartialEq)]
pub(super) enum Admission {
    Start { era: u64 },
    WaitUntil(Instant),
    WaitForChange,
}

/// What a call has found out about the dependency.
pub(crate) enum CallFinding<'a> {
    Success,
    Outage(&'a Error),
    /// A failure that may be either's fault. A record counts towards the breaker only once, so that
    /// a bad one cannot open it with its retries.
    Suspect {
        cause: &'a Error,
        is_first: bool,
    },
    /// The record's own failure.
    Nothing,
}

impl ThrottleState {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            concurrency,
            is_paused: false,
            breaker: None,
            rate: None,
            dependency: Dependency::Up,
            era: 0,
            running: 0,
            failed_in_a_row: 0,
            failed_probes: 0,
            outages: 0,
        }
    }

    /// The era, if a call can start and succeed without this state's hearing of it.
    pub(super) fn free_era(&self) -> Option<u64> {
        let is_free = matches!(self.dependency, Dependency::Up)
            && !self.is_paused
            && self.rate.is_none()
            && self.failed_in_a_row == 0;
        is_free.then_some(self.era)
    }

    /// There is at least one record.
    pub(super) fn set_rate(&mut self, rate: Option<(u32, Duration)>) {
        self.rate = rate.map(|(records, per)| RateLimit {
            records,
            per,
            next_call: None,
        });
    }

    /// How many calls may run at once now, and under a rate limit, how many records may start soon.
    pub(super) fn capacity(&self) -> (usize, Option<usize>) {
        let calls = match self.dependency {
            _ if self.is_paused => 0,
            Dependency::Up => self.concurrency,
            Dependency::Down { .. } => 1,
            Dependency::Recovering { calls, .. } => calls.min(self.concurrency),
        };
        let records_soon = |rate: &RateLimit| {
            let interval = rate.time_for(1).as_nanos().max(1);
            (RATE_LOOKAHEAD.as_nanos() / interval) as usize
        };
        (calls, self.rate.as_ref().map(records_soon))
    }

    pub(super) fn admit(&mut self, records: usize, now: Instant) -> Admission {
        if self.running >= self.capacity().0 {
            return Admission::WaitForChange;
        }
        let next_probe = match self.dependency {
            Dependency::Down { next_probe, .. } => Some(next_probe),
            _ => None,
        };
        let next_call = self.rate.as_ref().and_then(|rate| rate.next_call);
        if let Some(due) = next_probe.max(next_call)
            && now < due
        {
            return Admission::WaitUntil(due);
        }
        if let Some(rate) = &mut self.rate {
            let start = match next_call {
                Some(due) if now < due + RATE_SLACK => due,
                _ => now,
            };
            rate.next_call = Some(start + rate.time_for(records));
        }
        self.running += 1;
        Admission::Start { era: self.era }
    }

    /// A call of `era` was cancelled, or has ended.
    pub(super) fn leave(&mut self, era: u64) {
        if era == self.era {
            self.running = self.running.saturating_sub(1);
        }
    }

    /// Returns whether a failure is put down to an outage, and so is not the record's.
    pub(super) fn report(
        &mut self,
        era: u64,
        finding: CallFinding<'_>,
        now: Instant,
        random: u64,
    ) -> bool {
        let is_down = self.outage().is_some();
        let cause = match finding {
            _ if era != self.era => {
                return matches!(finding, CallFinding::Outage(_))
                    || (is_down && matches!(finding, CallFinding::Suspect { .. }));
            }
            CallFinding::Outage(cause) => cause,
            CallFinding::Suspect { cause, .. } if is_down => cause,
            CallFinding::Suspect { cause, is_first } => {
                if is_first && self.breaker.is_some() {
                    self.failed_in_a_row += 1;
                }
                if self.breaker.is_none_or(|most| self.failed_in_a_row < most) {
                    return false;
                }
                cause
            }
            CallFinding::Success => {
                self.note_success(now);
                return false;
            }
            CallFinding::Nothing => {
                // If it is still down, the next call will say so. The breaker could not tell.
                if self.breaker.is_none() {
                    self.end_outage(now);
                }
                return false;
            }
        };
        if !is_down {
            self.outages += 1;
        }
        self.enter(Dependency::Down {
            cause: cause.clone(),
            next_probe: now + PROBE_BACKOFF.wait(self.failed_probes, random),
        });
        self.failed_probes = self.failed_probes.saturating_add(1);
        true
    }

    fn note_success(&mut self, now: Instant) {
        self.failed_in_a_row = 0;
        self.failed_probes = 0;
        self.end_outage(now);
        if let Dependency::Recovering { calls, since } = &mut self.dependency {
            if *calls == 1 || now >= *since + RAMP_STEP {
                *calls = calls.saturating_mul(2);
                *since = now;
            }
            if *calls >= self.concurrency {
                self.enter(Dependency::Up);
            }
        }
    }

    pub(super) fn end_outage(&mut self, now: Instant) {
        if self.outage().is_some() {
            self.enter(Dependency::Recovering {
                calls: 1,
                since: now,
            });
        }
    }

    fn enter(&mut self, dependency: Dependency) {
        self.dependency = dependency;
        self.era += 1;
        self.running = 0;
        self.failed_in_a_row = 0;
    }

    /// The last failure, while the dependency is down.
    pub(super) fn outage(&self) -> Option<&Error> {
        match &self.dependency {
            Dependency::Down { cause, .. } => Some(cause),
            _ => None,
        }
    }

    pub(super) fn outages(&self) -> u64 {
        self.outages
    }
}

impl RateLimit {
    fn time_for(&self, records: usize) -> Duration {
        let records = u32::try_from(records).unwrap_or(u32::MAX);
        (self.per.saturating_mul(records) / self.records).min(crate::types::FOR_EVER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{error::ErrorKind, runtime};

    const SECOND: Duration = Duration::from_secs(1);
    /// With this, a backoff has no jitter.
    const MIDDLE: u64 = 200;

    fn refused() -> Error {
        Error::new(ErrorKind::Application, "refused")
    }

    /// The eras of all the calls that may start now.
    fn start_all(state: &mut ThrottleState, now: Instant) -> Vec<u64> {
        let started = (0..100).map_while(|_| match state.admit(1, now) {
            Admission::Start { era } => Some(era),
            _ => None,
        });
        started.collect()
    }

    fn end(state: &mut ThrottleState, era: u64, finding: CallFinding<'_>, now: Instant) -> bool {
        let is_excused = state.report(era, finding, now, MIDDLE);
        state.leave(era);
        is_excused
    }

    #[test]
    fn an_outage_is_probed_by_one_call_with_growing_waits_and_ends_in_a_ramp() {
        let (mut state, mut now) = (ThrottleState::new(16), runtime::now());
        let mut era = start_all(&mut state, now)[0];
        for wait in [100, 200, 400, 800, 1600, 3200, 5000, 5000] {
            assert!(end(&mut state, era, CallFinding::Outage(&refused()), now));
            let due = now + Duration::from_millis(wait);
            assert_eq!(state.admit(1, now), Admission::WaitUntil(due));
            now = due;
            [era] = start_all(&mut state, now)[..].try_into().unwrap();
        }
        let mut running = vec![era];
        for expected in [2, 4, 8, 16] {
            for era in running {
                end(&mut state, era, CallFinding::Success, now);
            }
            running = start_all(&mut state, now);
            assert_eq!(running.len(), expected);
            now += SECOND;
        }
        assert_eq!((state.outages(), state.free_era().is_some()), (1, true));
    }

    #[test]
    fn a_call_from_before_the_outage_neither_ends_it_nor_starts_another() {
        let (mut state, now) = (ThrottleState::new(1), runtime::now());
        let old = start_all(&mut state, now)[0];
        end(&mut state, old, CallFinding::Outage(&refused()), now);
        end(&mut state, old, CallFinding::Success, now);
        assert!(state.outage().is_some());

        let probe = start_all(&mut state, now + SECOND)[0];
        end(&mut state, probe, CallFinding::Success, now + SECOND);
        assert!(end(&mut state, old, CallFinding::Outage(&refused()), now));
        assert!(state.outage().is_none());
    }

    #[test]
    fn the_breaker_counts_different_records_that_fail_in_a_row() {
        let (mut state, now, cause) = (ThrottleState::new(8), runtime::now(), &refused());
        state.breaker = Some(2);
        let failure = |is_first| CallFinding::Suspect { cause, is_first };
        for finding in [
            failure(true),
            failure(false),
            failure(false),
            CallFinding::Success,
            failure(true),
        ] {
            assert!(!end(&mut state, 0, finding, now));
        }
        assert!(end(&mut state, 0, failure(true), now) && state.outage().is_some());
    }

    #[test]
    fn a_rate_limit_counts_records_and_saves_nothing_up_in_a_quiet_spell() {
        let (mut state, now) = (ThrottleState::new(8), runtime::now());
        state.set_rate(Some((10, SECOND)));
        assert_eq!(state.admit(5, now), Admission::Start { era: 0 });
        assert_eq!(state.admit(1, now), Admission::WaitUntil(now + SECOND / 2));
        assert_eq!(start_all(&mut state, now + 100 * SECOND).len(), 1);
    }
}
