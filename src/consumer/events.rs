//! What a consumer tells the application besides records.

use std::{
    ops::Range,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::Stream;
use tokio::sync::mpsc;

use crate::{
    error::Error,
    log::{self, PartitionList},
    types::{GroupMetadata, TopicPartition},
};

const MAX_WAITING_EVENTS: usize = 65_536;

/// Something that the consumer did or healed by itself. Each is logged through `tracing` as well.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum ConsumerEvent {
    /// These `partitions` have stopped delivering, and will be revoked in a coming poll. It is sent
    /// at once, so a long handler can wrap up.
    #[non_exhaustive]
    RevocationPending { partitions: Vec<TopicPartition> },
    /// These `partitions` are gone without a last commit, for this `cause`. The member joins again.
    #[non_exhaustive]
    PartitionsLost {
        partitions: Vec<TopicPartition>,
        cause: Error,
    },
    /// Acks of the `partition` were still open at the drain's deadline. Its next owner may repeat
    /// these `offsets`.
    #[non_exhaustive]
    DrainTimedOut {
        partition: TopicPartition,
        offsets: Range<i64>,
    },
    /// The ack of this `offset` of the `partition`, and perhaps later ones, was dropped. No commit
    /// passes it.
    #[non_exhaustive]
    AckDropped {
        partition: TopicPartition,
        offset: i64,
    },
    /// The reset policy moved the `partition` `to` an offset. `from` was out of range; without it,
    /// none was committed.
    #[non_exhaustive]
    OffsetReset {
        partition: TopicPartition,
        from: Option<i64>,
        to: i64,
    },
    /// A new leader lacks records of the `partition` that were already read, so the position went
    /// back `from` one offset `to` where the logs part.
    #[non_exhaustive]
    LogTruncated {
        partition: TopicPartition,
        from: i64,
        to: i64,
    },
    /// The `topic` was deleted and created again. Its positions are reset.
    #[non_exhaustive]
    TopicRecreated { topic: String },
    /// A commit failed with this `error`, and nobody may be awaiting it.
    #[non_exhaustive]
    CommitFailed { error: Error },
    /// A request failed with this `error`, and will be repeated.
    #[non_exhaustive]
    Retrying { error: Error },
    /// The consumer has made no progress for this `duration`, because of this `error`: in a
    /// `topic`, or else in joining its group or committing. It keeps trying, and this event repeats
    /// every 30 seconds while the stall lasts.
    #[non_exhaustive]
    Stalled {
        topic: Option<String>,
        duration: Duration,
        error: Error,
    },
    /// With `enable.partition.eof`: `poll` has handed out every record of the `partition`, whose log
    /// ends at this `offset`.
    #[non_exhaustive]
    PartitionEof {
        partition: TopicPartition,
        offset: i64,
    },
    /// A share consumer has lost its locks on records of the `partition` within these `offsets`,
    /// or their acks were not confirmed, for this `cause`. They may be delivered again.
    #[non_exhaustive]
    LocksLost {
        partition: TopicPartition,
        offsets: Range<i64>,
        cause: Error,
    },
}

/// What the state wants logged.
pub(crate) enum LogLine {
    Event(ConsumerEvent),
    /// These partitions are released with an automatic commit that leaves their last poll out.
    LastPollUncommitted(Vec<TopicPartition>),
    /// The broker has refused a commit's note of finished offsets.
    NotesRefused(Error),
    StallEnded {
        topic: Option<String>,
    },
    RebalanceStarted {
        reason: &'static str,
    },
    RebalanceEnded {
        reason: &'static str,
        took: Duration,
        member: GroupMetadata,
        /// All that the member holds now.
        partitions: Vec<TopicPartition>,
    },
    Leaving {
        reason: &'static str,
    },
    ShareAssignment {
        member: GroupMetadata,
        partitions: Vec<TopicPartition>,
    },
}

impl LogLine {
    pub(crate) fn write(&self, group: Option<&str>) {
        match self {
            Self::Event(event) => event.log(group),
            Self::LastPollUncommitted(partitions) => log::warn!(
                group,
                partitions = %PartitionList(partitions),
                "auto-commit does not cover the last poll, so its records will be read again; \
                 if they are done, call commit_sync before giving the partitions up"
            ),
            Self::NotesRefused(error) => log::warn!(
                group,
                %error,
                "commits will hold plain offsets from now on, so records that finish out of order \
                 repeat after a crash; raise the broker's offset.metadata.max.bytes to 4096"
            ),
            Self::StallEnded { topic } => log::info!(group, topic, "a stall has ended"),
            Self::RebalanceStarted { reason } => log::info!(group, reason, "rebalancing"),
            Self::RebalanceEnded {
                reason,
                took,
                member,
                partitions,
            } => log::info!(
                group,
                partitions = %PartitionList(partitions),
                reason,
                took_ms = took.as_millis() as u64,
                generation = member.generation(),
                member = member.member_id(),
                "partitions assigned"
            ),
            Self::Leaving { reason } => log::info!(group, reason, "leaving the group"),
            Self::ShareAssignment { member, partitions } => log::info!(
                group,
                partitions = %PartitionList(partitions),
                generation = member.generation(),
                member = member.member_id(),
                "partitions assigned"
            ),
        }
    }
}

impl ConsumerEvent {
    fn log(&self, group: Option<&str>) {
        match self {
            Self::RevocationPending { partitions } => {
                log::info!(group, partitions = %PartitionList(partitions), "giving partitions up")
            }
            Self::PartitionsLost { partitions, cause } => {
                log::warn!(group, partitions = %PartitionList(partitions), %cause, "partitions lost")
            }
            Self::DrainTimedOut { partition, offsets } => {
                log::warn!(group, %partition, ?offsets, "drain timed out; records may repeat")
            }
            Self::AckDropped { partition, offset } => {
                log::warn!(group, %partition, offset, "an ack was dropped")
            }
            Self::OffsetReset {
                partition,
                from: None,
                to,
            } => {
                log::info!(group, %partition, to, "no committed offset; reset")
            }
            Self::OffsetReset {
                partition,
                from,
                to,
            } => {
                log::warn!(group, %partition, from, to, "offset out of range; reset")
            }
            Self::LogTruncated {
                partition,
                from,
                to,
            } => log::warn!(group, %partition, from, to, "the log was truncated"),
            Self::TopicRecreated { topic } => log::warn!(group, topic, "the topic was recreated"),
            Self::CommitFailed { error } => log::warn!(group, %error, "commit failed"),
            Self::LocksLost {
                partition,
                offsets,
                cause,
            } => log::warn!(group, %partition, ?offsets, %cause, "locks lost; records may repeat"),
            Self::Retrying { error } => log::debug!(group, %error, "retrying"),
            Self::Stalled {
                topic,
                duration,
                error,
            } => {
                log::warn!(group, topic, seconds = duration.as_secs(), %error, "the consumer is stalled")
            }
            Self::PartitionEof { partition, offset } => {
                log::debug!(group, %partition, offset, "reached the end of a partition")
            }
        }
    }
}

/// A consumer's events, in order, until it closes. While 65,536 of them wait unread, newer ones are
/// dropped.
#[derive(Debug)]
pub struct Events(mpsc::Receiver<ConsumerEvent>);

impl Events {
    /// Waits for the next event; `None` once the consumer has closed. Cancel-safe.
    pub async fn recv(&mut self) -> Option<ConsumerEvent> {
        self.0.recv().await
    }

    /// The next event, if one is waiting.
    pub fn try_recv(&mut self) -> Option<ConsumerEvent> {
        self.0.try_recv().ok()
    }
}

impl Stream for Events {
    type Item = ConsumerEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<ConsumerEvent>> {
        self.0.poll_recv(cx)
    }
}

#[derive(Default)]
pub(crate) struct EventSubscribers {
    senders: Vec<mpsc::Sender<ConsumerEvent>>,
    has_ended: bool,
}

impl EventSubscribers {
    pub(crate) fn ended() -> Self {
        Self {
            senders: Vec::new(),
            has_ended: true,
        }
    }

    pub(crate) fn add(&mut self) -> Events {
        let (sender, receiver) = mpsc::channel(MAX_WAITING_EVENTS);
        self.senders.retain(|sender| !sender.is_closed());
        if !self.has_ended {
            self.senders.push(sender);
        }
        Events(receiver)
    }

    pub(crate) fn send(&self, event: &ConsumerEvent) {
        for sender in &self.senders {
            _ = sender.try_send(event.clone());
        }
    }
}

/// Where a consumer stands with its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberState {
    /// It has not subscribed or polled yet, uses `assign`, or has lost its place and joins again at
    /// the next poll.
    NotJoined,
    /// It is joining, or partitions are on their way in or out.
    Rebalancing,
    /// It holds what the group has assigned to it.
    Joined,
    /// Another consumer has taken its `group.instance.id`. This is final.
    Fenced,
    /// It is closed, or its background task has ended.
    Closed,
}
