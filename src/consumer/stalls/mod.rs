//! Notices what makes no progress, and says so.
//!
//! Once a second a survey finds the obstacles. It looks at state and not at failures, so a request
//! that is never answered counts like one that keeps failing. Whatever has had an obstacle in every
//! survey for long enough is a stall.

mod obstacle;
mod survey;

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

pub(super) use self::obstacle::ConsumerObstacle;
use self::obstacle::StallSubject;
use super::{
    ConsumerEvent, context::ConsumerContext, coordinator::ConsumerCoordinator, events::LogLine,
    fetcher::Fetcher, partitions::AssignedPartitions,
};
use crate::{
    error::{Error, ErrorCode},
    metrics::Metric,
};

const SURVEY_EVERY: Duration = Duration::from_secs(1);
const REPEAT_WARNING_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct StallDetector {
    next_survey: Option<Instant>,
    obstructed_since: BTreeMap<StallSubject, Instant>,
    /// The partitions of one topic make one stall.
    stalls: BTreeMap<StallSubject, ConsumerStall>,
}

struct ConsumerStall {
    error: Error,
    since: Instant,
    partitions: usize,
    warned_at: Option<Instant>,
}

impl StallDetector {
    pub(super) fn step(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &AssignedPartitions,
        coordinator: &ConsumerCoordinator,
        fetcher: &Fetcher,
    ) {
        if self
            .next_survey
            .is_some_and(|at| !cx.clock.poll_deadline(at))
        {
            return;
        }
        let next_survey = cx.now() + SURVEY_EVERY;
        self.next_survey = Some(next_survey);
        cx.clock.wake_at(next_survey);

        let obstacles = survey::find_obstacles(cx, partitions, coordinator, fetcher);
        let stalls = self.find_stalls(cx, obstacles);
        // A leader that is cut off from its cluster may have been replaced long ago.
        for (subject, &since) in &self.obstructed_since {
            if let StallSubject::Partition(name) = subject
                && since < cx.now()
                && partitions
                    .get(name)
                    .is_some_and(|partition| partition.halted_at().is_none())
            {
                cx.refresh_metadata();
            }
        }
        self.report(cx, stalls);
    }

    fn find_stalls(
        &mut self,
        cx: &ConsumerContext,
        obstacles: Vec<(StallSubject, ConsumerObstacle<'_>)>,
    ) -> BTreeMap<StallSubject, ConsumerStall> {
        let earlier = mem::take(&mut self.obstructed_since);
        let mut stalls = BTreeMap::new();
        for (subject, obstacle) in obstacles {
            let since = earlier.get(&subject).copied().unwrap_or(cx.now());
            if since + obstacle.patience() <= cx.now() {
                let whole = match &subject {
                    StallSubject::Partition(name) => StallSubject::Topic(name.topic.clone()),
                    other => other.clone(),
                };
                let stall = stalls.entry(whole).or_insert_with(|| ConsumerStall {
                    error: obstacle.explain(&cx.options.group.group_id, &subject),
                    since,
                    partitions: 0,
                    warned_at: None,
                });
                stall.partitions += 1;
            }
            self.obstructed_since.insert(subject, since);
        }
        if stalls.contains_key(&StallSubject::Membership) {
            stalls.remove(&StallSubject::Rebalance);
        }
        for stall in stalls.values_mut() {
            if stall.partitions > 1 {
                let count = stall.partitions;
                stall.error = stall
                    .error
                    .clone()
                    .context(format_args!("{count} partitions are stalled"));
            }
        }
        stalls
    }

    fn report(
        &mut self,
        cx: &mut ConsumerContext,
        mut stalls: BTreeMap<StallSubject, ConsumerStall>,
    ) {
        for (subject, stall) in &mut stalls {
            stall.warned_at = self
                .stalls
                .remove(subject)
                .and_then(|earlier| earlier.warned_at);
            if stall
                .warned_at
                .is_none_or(|at| at + REPEAT_WARNING_EVERY <= cx.now())
            {
                stall.warned_at = Some(cx.now());
                cx.emit(ConsumerEvent::Stalled {
                    topic: subject.topic().map(String::from),
                    duration: cx.now() - stall.since,
                    error: stall.error.clone(),
                });
            }
        }
        let ended = mem::replace(&mut self.stalls, stalls);
        for subject in ended.keys() {
            cx.log(LogLine::StallEnded {
                topic: subject.topic().map(String::from),
            });
        }
        cx.meter.set(Metric::Stalls, self.stalls.len() as u64);
    }

    pub(super) fn errors(&self) -> Vec<Error> {
        self.stalls
            .values()
            .map(|stall| stall.error.clone())
            .collect()
    }
}

/// A rebalance that takes long is reported as a stall, but is no fault of this member's.
pub(crate) fn is_rebalance_wait(stall: &Error) -> bool {
    stall.code() == Some(ErrorCode::REBALANCE_IN_PROGRESS)
}
