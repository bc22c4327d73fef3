//! What can stand in a consumer's way, how long each obstacle may last, and the error that names
//! it.

use std::{sync::Arc, time::Duration};

use crate::{
    error::{Error, ErrorCode, ErrorKind, Recovery},
    group::MembershipObstacle,
    types::TopicPartition,
};

/// Longer than a change of leaders or coordinators takes.
const STALL_AFTER: Duration = Duration::from_secs(10);
/// Longer than a broker takes to create a topic.
const MISSING_TOPIC_STALL_AFTER: Duration = Duration::from_secs(5);
/// Longer than a rebalance that waits for a drain of the default length.
const REBALANCE_STALL_AFTER: Duration = Duration::from_secs(45);

/// What makes no progress.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StallSubject {
    Membership,
    Rebalance,
    Commits,
    Topic(Arc<str>),
    Partition(TopicPartition),
}

/// What stands in the way. It becomes an error only if it lasts.
#[derive(Clone, Copy)]
pub(crate) enum ConsumerObstacle<'a> {
    Failure(&'a Error),
    /// This broker does not answer.
    Silence(i32),
    NoAnswer,
    /// This broker answers fetches with nothing that can be used.
    NothingNew(i32),
    NoCoordinator,
    TopicError(ErrorCode),
    /// The topic has only this many partitions.
    NoSuchPartition(usize),
    NoLeader,
    /// The position has this leader epoch.
    MetadataBehind(i32),
    UncommittedStart,
    Rebalance,
}

impl StallSubject {
    pub(super) fn topic(&self) -> Option<&str> {
        match self {
            Self::Topic(topic) => Some(topic),
            Self::Partition(name) => Some(name.topic()),
            Self::Membership | Self::Rebalance | Self::Commits => None,
        }
    }

    fn failed_action(&self, group: &str) -> String {
        match self {
            Self::Membership => format!("cannot join group {group:?}, or stay in it"),
            Self::Rebalance => format!("group {group:?} has not finished its rebalance"),
            Self::Commits => format!("commits for group {group:?} are not stored"),
            Self::Topic(topic) => format!("cannot read topic {topic:?}"),
            Self::Partition(name) => format!("cannot read {name}"),
        }
    }
}

impl<'a> From<MembershipObstacle<'a>> for ConsumerObstacle<'a> {
    fn from(obstacle: MembershipObstacle<'a>) -> Self {
        match obstacle {
            MembershipObstacle::Failure(error) => Self::Failure(error),
            MembershipObstacle::Silence(node) => Self::Silence(node),
            MembershipObstacle::NoCoordinator => Self::NoCoordinator,
        }
    }
}

impl<'a> ConsumerObstacle<'a> {
    /// An error, where there is one, says more than the lack of an answer.
    pub(crate) fn unless_failure(self, failure: Option<&'a Error>) -> Self {
        failure.map_or(self, Self::Failure)
    }

    pub(super) fn patience(self) -> Duration {
        match self {
            Self::TopicError(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => MISSING_TOPIC_STALL_AFTER,
            Self::Rebalance => REBALANCE_STALL_AFTER,
            _ => STALL_AFTER,
        }
    }

    pub(super) fn explain(self, group: &str, subject: &StallSubject) -> Error {
        let action = subject.failed_action(group);
        let timeout =
            |cause: &str| Error::new(ErrorKind::Timeout, format_args!("{action}: {cause}"));
        let refusal = |code, cause: &str| Error::from_code(code, format_args!("{action}: {cause}"));
        let error = match self {
            Self::Failure(error) => error.clone().context(&action),
            Self::Silence(node) => {
                timeout(&format!("broker {node} does not answer")).with_broker(node)
            }
            Self::NoAnswer => timeout("the cluster has not answered"),
            Self::NothingNew(node) => {
                timeout(&format!("broker {node} gives no new records")).with_broker(node)
            }
            Self::NoCoordinator => timeout("its coordinator has not been found"),
            Self::TopicError(code @ ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => {
                let topic = subject.topic().unwrap_or_default();
                Error::from_code(code, format_args!("topic {topic:?} does not exist"))
            }
            Self::TopicError(code) => Error::from_code(code, &action),
            Self::NoSuchPartition(count) => {
                let cause = format!("its topic has {count} partitions");
                refusal(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, &cause)
            }
            Self::NoLeader => refusal(ErrorCode::LEADER_NOT_AVAILABLE, "it has no leader"),
            Self::MetadataBehind(epoch) => {
                let cause = format!(
                    "its offset is from leader epoch {epoch}, which the metadata has not reached"
                );
                timeout(&cause).advice(
                    "If the offset is from another cluster or a deleted topic, \
                     seek or reset the group's offsets",
                )
            }
            Self::UncommittedStart => {
                timeout("the start that auto.offset.reset gave is not committed yet")
            }
            Self::Rebalance => Error::from_code(ErrorCode::REBALANCE_IN_PROGRESS, &action)
                .with_recovery(Recovery::Retry)
                .advice("A member may be away from poll, or the coordinator may not be answering"),
        };
        match subject {
            StallSubject::Partition(name) => error.with_partition(name),
            _ => error,
        }
    }
}
