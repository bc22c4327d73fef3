//! Notices what makes no progress, and says so.
//!
//! Once a second this asks of each topic and partition, of the membership and of the commits what stands in their way.
//! It looks at state and not at failures, so a request that is never answered counts like one that keeps failing.
//! Whatever has had an obstacle at every look for long enough is a stall.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Common, Interest, Start,
    context::Context,
    fetcher::Fetcher,
    member::Member,
    partitions::{Partition, Stage},
};
use crate::{
    consumer::events::ConsumerEvent,
    error::{Error, ErrorCode, ErrorKind, Recovery},
    metrics::Metric,
    types::TopicPartition,
};

/// A request without a reply counts as an obstacle this long after the broker should have answered.
pub(super) const OVERDUE_AFTER: Duration = Duration::from_secs(2);

const LOOK_EVERY: Duration = Duration::from_secs(1);
const REPEAT_EVERY: Duration = Duration::from_secs(30);

/// Longer than a change of leaders or coordinators takes.
const STALL_AFTER: Duration = Duration::from_secs(10);
/// Longer than a broker takes to create a topic.
const MISSING_TOPIC_STALL_AFTER: Duration = Duration::from_secs(5);
/// Longer than a rebalance that waits for a drain of the default length.
const REBALANCE_STALL_AFTER: Duration = Duration::from_secs(45);

/// What stands in the way. It becomes an error only if it lasts.
#[derive(Clone, Copy)]
pub(super) enum Obstacle<'a> {
    Failure(&'a Error),
    /// This broker does not answer.
    Silence(i32),
    NoAnswer,
    /// This broker answers fetches with nothing that can be used.
    NothingNew(i32),
    NoCoordinator,
    TopicError(ErrorCode),
    /// The topic has only this many.
    NoSuchPartition(usize),
    NoLeader,
    /// The position has this leader epoch.
    MetadataBehind(i32),
    UnsavedStart,
    Rebalance,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Membership,
    Rebalance,
    Commits,
    Topic(Arc<str>),
    Partition(TopicPartition),
}

#[derive(Default)]
pub(in crate::consumer) struct Stalls {
    next_look: Option<Instant>,
    obstructed_since: BTreeMap<Subject, Instant>,
    /// The partitions of one topic make one stall.
    current: BTreeMap<Subject, Stall>,
}

struct Stall {
    error: Error,
    since: Instant,
    partitions: usize,
    warned_at: Option<Instant>,
}

impl Stalls {
    pub(in crate::consumer) fn errors(&self) -> Vec<Error> {
        self.current
            .values()
            .map(|stall| stall.error.clone())
            .collect()
    }

    pub(super) fn step(&mut self, common: &mut Common, member: &Member, fetcher: &Fetcher) {
        if self.next_look.is_some_and(|at| !common.cx.due(at)) {
            return;
        }
        let next_look = *self.next_look.insert(common.cx.now + LOOK_EVERY);
        common.cx.due(next_look);
        let stalls = self.find_stalls(&common.cx, obstacles(common, member, fetcher));
        // A leader that is cut off from its cluster may have been replaced long ago.
        for (subject, &since) in &self.obstructed_since {
            if let Subject::Partition(name) = subject
                && since < common.cx.now
                && common
                    .partitions
                    .get(name)
                    .is_some_and(|partition| partition.halted.is_none())
            {
                common.cx.needs_metadata = true;
            }
        }
        self.report(&mut common.cx, stalls);
    }

    fn find_stalls(
        &mut self,
        cx: &Context,
        obstacles: Vec<(Subject, Obstacle<'_>)>,
    ) -> BTreeMap<Subject, Stall> {
        let earlier = std::mem::take(&mut self.obstructed_since);
        let mut stalls = BTreeMap::new();
        for (subject, obstacle) in obstacles {
            let since = earlier.get(&subject).copied().unwrap_or(cx.now);
            if since + obstacle.patience() <= cx.now {
                let whole = match &subject {
                    Subject::Partition(name) => Subject::Topic(name.topic.clone()),
                    other => other.clone(),
                };
                let new = || Stall {
                    error: obstacle.explain(cx, &subject),
                    since,
                    partitions: 0,
                    warned_at: None,
                };
                stalls.entry(whole).or_insert_with(new).partitions += 1;
            }
            self.obstructed_since.insert(subject, since);
        }
        if stalls.contains_key(&Subject::Membership) {
            stalls.remove(&Subject::Rebalance);
        }
        for stall in stalls.values_mut().filter(|stall| stall.partitions > 1) {
            stall.error = stall
                .error
                .clone()
                .context(format_args!("{} partitions are stalled", stall.partitions));
        }
        stalls
    }

    fn report(&mut self, cx: &mut Context, mut stalls: BTreeMap<Subject, Stall>) {
        for (subject, stall) in &mut stalls {
            stall.warned_at = self
                .current
                .remove(subject)
                .and_then(|earlier| earlier.warned_at);
            if stall.warned_at.is_none_or(|at| at + REPEAT_EVERY <= cx.now) {
                stall.warned_at = Some(cx.now);
                let (topic, duration) = (subject.topic().map(String::from), cx.now - stall.since);
                cx.emit(ConsumerEvent::Stalled {
                    topic,
                    duration,
                    error: stall.error.clone(),
                });
            }
        }
        for subject in std::mem::replace(&mut self.current, stalls).keys() {
            tracing::info!(
                group = cx.options.group_id,
                topic = subject.topic(),
                "a stall has ended"
            );
        }
        cx.meter.set(Metric::Stalls, self.current.len() as u64);
    }
}

fn obstacles<'a>(
    common: &'a Common,
    member: &'a Member,
    fetcher: &'a Fetcher,
) -> Vec<(Subject, Obstacle<'a>)> {
    let Common {
        cx,
        subscription,
        partitions,
        commits,
        coordinator,
        ..
    } = common;
    let mut found = Vec::new();
    if cx.fatal.is_some() {
        return found;
    }
    found.extend(
        member
            .obstacle(common)
            .map(|obstacle| (Subject::Membership, obstacle)),
    );
    // A member that keeps its partitions through a rebalance loses nothing by a long one.
    if member.is_joining() && partitions.is_empty() {
        found.push((Subject::Rebalance, Obstacle::Rebalance));
    }
    found.extend(
        commits
            .progress
            .obstacle(cx, coordinator)
            .map(|obstacle| (Subject::Commits, obstacle)),
    );
    if subscription.ending || matches!(subscription.interest, Interest::Nothing) {
        return found;
    }
    for topic in &subscription.topics {
        found.extend(
            topic_obstacle(cx, topic)
                .map(|obstacle| (Subject::Topic(topic.as_str().into()), obstacle)),
        );
    }
    for (name, partition) in partitions.iter() {
        let is_waiting =
            partition.stage == Stage::Active && !partition.paused && partition.chunks.is_empty();
        if is_waiting
            && let Some(obstacle) = partition_obstacle(common, fetcher, name, partition)
            && topic_obstacle(cx, name.topic()).is_none()
        {
            found.push((Subject::Partition(name.clone()), obstacle));
        }
    }
    found
}

fn topic_obstacle<'a>(cx: &'a Context, name: &str) -> Option<Obstacle<'a>> {
    match cx.metadata.topic(name) {
        Some(topic) => {
            (topic.error != ErrorCode::NONE).then_some(Obstacle::TopicError(topic.error))
        }
        None => Some(
            cx.metadata
                .failure
                .as_ref()
                .map_or(Obstacle::NoAnswer, Obstacle::Failure),
        ),
    }
}

fn partition_obstacle<'a>(
    common: &'a Common,
    fetcher: &'a Fetcher,
    name: &TopicPartition,
    partition: &'a Partition,
) -> Option<Obstacle<'a>> {
    let Common {
        cx, coordinator, ..
    } = common;
    if let Some(error) = &partition.halted {
        return Some(Obstacle::Failure(error));
    }
    let Some(leader) = partition.leader else {
        let count = cx
            .metadata
            .topic(name.topic())
            .map_or(0, |topic| topic.partitions.len());
        let exists = cx.metadata.partition(name).is_some();
        return Some(if exists {
            Obstacle::NoLeader
        } else {
            Obstacle::NoSuchPartition(count)
        });
    };
    if partition.is_ahead_of_metadata()
        && (!partition.is_located() || partition.retry.failures() > 0)
    {
        return partition.position()?.epoch.map(Obstacle::MetadataBehind);
    }
    if partition.start == Start::Committed {
        let failure = coordinator.search_failure().or(partition.retry.cause());
        return Some(failure.map_or(Obstacle::NoAnswer, Obstacle::Failure));
    }
    if !partition.is_located() {
        return Some(
            partition
                .retry
                .cause()
                .map_or(Obstacle::Silence(leader), Obstacle::Failure),
        );
    }
    if partition.has_unsaved_start {
        return Some(Obstacle::UnsavedStart);
    }
    fetcher.obstacle(cx, partition)
}

impl Subject {
    fn topic(&self) -> Option<&str> {
        match self {
            Self::Topic(topic) => Some(topic),
            Self::Partition(name) => Some(name.topic()),
            Self::Membership | Self::Rebalance | Self::Commits => None,
        }
    }
}

impl Obstacle<'_> {
    fn patience(self) -> Duration {
        match self {
            Self::TopicError(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => MISSING_TOPIC_STALL_AFTER,
            Self::Rebalance => REBALANCE_STALL_AFTER,
            _ => STALL_AFTER,
        }
    }

    fn explain(self, cx: &Context, subject: &Subject) -> Error {
        let group = cx.options.group_id.as_deref().unwrap_or_default();
        let action = match subject {
            Subject::Membership => format!("cannot join group {group:?}, or stay in it"),
            Subject::Rebalance => format!("group {group:?} has not finished its rebalance"),
            Subject::Commits => format!("commits for group {group:?} are not stored"),
            Subject::Topic(topic) => format!("cannot read topic {topic:?}"),
            Subject::Partition(name) => format!("cannot read {name}"),
        };
        let timeout =
            |cause: &str| Error::new(ErrorKind::Timeout, format_args!("{action}: {cause}"));
        let refusal = |code, cause: &str| Error::from_code(code, format_args!("{action}: {cause}"));
        let error = match self {
            Self::Failure(error) => error.clone().context(&action),
            Self::Silence(node) => timeout(&format!("broker {node} does not answer")).with_broker(node),
            Self::NoAnswer => timeout("the cluster has not answered"),
            Self::NothingNew(node) => timeout(&format!("broker {node} gives no new records")).with_broker(node),
            Self::NoCoordinator => timeout("its coordinator has not been found"),
            Self::TopicError(code @ ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => {
                Error::from_code(code, format_args!("topic {:?} does not exist", subject.topic().unwrap_or_default()))
            }
            Self::TopicError(code) => Error::from_code(code, &action),
            Self::NoSuchPartition(count) => {
                refusal(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, &format!("its topic has {count} partitions"))
            }
            Self::NoLeader => refusal(ErrorCode::LEADER_NOT_AVAILABLE, "it has no leader"),
            Self::MetadataBehind(epoch) => timeout(&format!(
                "its offset is from leader epoch {epoch}, which the metadata has not reached"
            ))
            .advice("If the offset is from another cluster or a deleted topic, seek or reset the group's offsets"),
            Self::UnsavedStart => timeout("the start that auto.offset.reset gave is not committed yet"),
            Self::Rebalance => Error::from_code(ErrorCode::REBALANCE_IN_PROGRESS, &action)
                .with_recovery(Recovery::Retry)
                .advice("A member may be away from poll, or the coordinator may not be answering"),
        };
        if let Subject::Partition(name) = subject {
            error.with_partition(name)
        } else {
            error
        }
    }
}
