//! Notices what makes no progress: the membership, or the fetching of a topic.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use super::{
    context::{ShareAction, ShareContext},
    fetcher::ShareFetcher,
    member::ShareMember,
};
use crate::{
    consumer::{ConsumerEvent, LogLine},
    error::{Error, ErrorCode, ErrorKind},
    metrics::Metric,
};

const SURVEY_EVERY: Duration = Duration::from_secs(1);
const STALL_AFTER: Duration = Duration::from_secs(10);
const REPEAT_WARNING_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct ShareStalls {
    next_survey: Option<Instant>,
    /// By topic. The membership has none.
    obstacles: BTreeMap<Option<String>, ShareObstacle>,
}

struct ShareObstacle {
    error: Error,
    since: Instant,
    /// Set once it is a stall.
    warned_at: Option<Instant>,
}

impl ShareStalls {
    pub(super) fn step(
        &mut self,
        cx: &mut ShareContext,
        member: &ShareMember,
        fetcher: &ShareFetcher,
    ) {
        if self
            .next_survey
            .is_some_and(|at| !cx.clock.poll_deadline(at))
        {
            return;
        }
        let now = cx.now();
        self.next_survey = Some(now + SURVEY_EVERY);
        cx.clock.wake_at(now + SURVEY_EVERY);

        let mut earlier = mem::take(&mut self.obstacles);
        for (topic, error) in survey(cx, member, fetcher) {
            let (since, mut warned_at) = match earlier.remove(&topic) {
                Some(obstacle) => (obstacle.since, obstacle.warned_at),
                None => (now, None),
            };
            // A leader that is cut off from its cluster may have been replaced long ago.
            if topic.is_some() {
                cx.act(ShareAction::RefreshMetadata);
            }
            if warned_at.map_or(since + STALL_AFTER, |at| at + REPEAT_WARNING_EVERY) <= now {
                warned_at = Some(now);
                cx.emit(ConsumerEvent::Stalled {
                    topic: topic.clone(),
                    duration: now - since,
                    error: error.clone(),
                });
            }
            let obstacle = ShareObstacle {
                error,
                since,
                warned_at,
            };
            self.obstacles.insert(topic, obstacle);
        }
        for (topic, obstacle) in earlier {
            if obstacle.warned_at.is_some() {
                cx.log(LogLine::StallEnded { topic });
            }
        }
        cx.meter.set(Metric::Stalls, self.errors().len() as u64);
    }

    pub(super) fn errors(&self) -> Vec<Error> {
        let stalls = self.obstacles.values().filter(|it| it.warned_at.is_some());
        stalls.map(|stall| stall.error.clone()).collect()
    }
}

fn survey(
    cx: &ShareContext,
    member: &ShareMember,
    fetcher: &ShareFetcher,
) -> BTreeMap<Option<String>, Error> {
    let mut found = BTreeMap::from_iter(member.obstacle(cx).map(|error| (None, error)));
    let mut note = |topic: &str, error: Error| {
        let context = || error.context(format_args!("cannot read topic {topic:?}"));
        found.entry(Some(topic.into())).or_insert_with(context);
    };
    for topic in member.subscription.topics() {
        if let Some(code) = cx.metadata.topic(topic).map(|topic| topic.error)
            && code != ErrorCode::NONE
        {
            note(
                topic,
                Error::from_code(code, "the cluster does not list it"),
            );
        }
    }
    for name in &member.assignment {
        let error = match cx.metadata.leader(name) {
            Err(code) => Some(Error::from_code(code, format_args!("{name} has no leader"))),
            Ok(node) => match fetcher.sessions.get(&node) {
                Some(session) => match session.in_flight {
                    Some(call) if cx.clock.is_overdue(call.expected_at) => {
                        let cause = format!("broker {node} does not answer");
                        Some(Error::new(ErrorKind::Timeout, cause).with_broker(node))
                    }
                    _ => session.retry.cause().cloned(),
                },
                None => None,
            },
        };
        let own_error = || fetcher.failing.get(name)?.cause().cloned();
        if let Some(error) = error.or_else(own_error) {
            note(name.topic(), error.with_partition(name));
        }
    }
    found
}
