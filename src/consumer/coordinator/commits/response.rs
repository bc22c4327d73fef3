//! What the reply to an OffsetCommit means for each commit in the queue.

use std::{mem, time::Duration};

use super::{
    CommitQueue,
    pending::{CommitSource, PendingCommit},
};
use crate::{
    consumer::{
        ConsumerEvent, acks::FinishedOffsets, action::Offsets, context::ConsumerContext,
        events::LogLine, partitions::AssignedPartitions,
    },
    error::{Error, ErrorCode, ErrorKind, Result},
    group::is_eviction,
    network::{PerPartition, RetryState},
    types::{GroupMetadata, TopicPartition},
};

/// How long a coordinator may take to hear of a new topic. Every later commit and every handover
/// waits meanwhile.
const UNKNOWN_TOPIC_PATIENCE: Duration = Duration::from_secs(10);

/// What one reply has shown, over all of its commits.
struct CommitReply<'a> {
    rows: &'a Result<PerPartition<()>>,
    sender: &'a GroupMetadata,
    stored: Offsets,
    unanswered: Vec<TopicPartition>,
    /// Whether the request noted finished offsets. One note can make all of it too large.
    has_notes: bool,
    /// The failure that says most about the coordinator and the membership.
    failure: Option<Error>,
    needs_retry: bool,
    /// Whether any failure is of something other than a missing topic, which is a stall of its own.
    is_unhealthy: bool,
}

impl CommitQueue {
    /// Returns a failure that may concern the coordinator or the membership.
    pub(crate) fn handle_reply(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        sender: &GroupMetadata,
        rows: Result<PerPartition<()>>,
    ) -> Option<Error> {
        let sent_up_to = self.sent_up_to.take()?;
        let sent = self
            .queue
            .iter()
            .filter(|commit| commit.number <= sent_up_to);
        let has_notes = sent
            .flat_map(|commit| commit.offsets.values())
            .any(|offset| FinishedOffsets::is_note(&offset.metadata));
        let mut reply = CommitReply {
            has_notes,
            rows: &rows,
            sender,
            stored: Offsets::new(),
            unanswered: Vec::new(),
            failure: None,
            needs_retry: false,
            is_unhealthy: false,
        };
        for commit in &mut self.queue {
            if commit.number <= sent_up_to {
                reply.apply_to_sent(cx, partitions, commit);
            } else {
                reply.apply_to_later(commit);
            }
        }

        for name in reply.unanswered {
            self.unanswered
                .insert(name, cx.now() + cx.options.api_timeout);
        }
        for (name, offset) in reply.stored {
            partitions.note_stored(&name, &offset, cx.now());
        }
        match &reply.failure {
            Some(error) if reply.needs_retry => {
                cx.clock.back_off(&mut self.retry);
                if error.code().is_some_and(ErrorCode::means_stale_metadata) {
                    cx.refresh_metadata();
                }
                cx.emit(ConsumerEvent::Retrying {
                    error: error.clone(),
                });
            }
            _ => self.retry = RetryState::default(),
        }
        match &reply.failure {
            Some(error) if reply.is_unhealthy => self.health.note_failure(cx.now(), error),
            _ => self.health.start_afresh(cx.now()),
        }
        self.finish_settled(cx);
        reply.failure
    }
}

impl CommitReply<'_> {
    fn apply_to_sent(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        commit: &mut PendingCommit,
    ) {
        let mut offsets = mem::take(&mut commit.offsets);
        offsets.retain(|name, offset| {
            let error = match self.rows.as_ref().map(|rows| rows.get(name)) {
                Ok(None) => return true,
                Ok(Some(Ok(()))) => {
                    self.stored.insert(name.clone(), offset.clone());
                    commit.attempts.may_be_stored = true;
                    return false;
                }
                Ok(Some(Err(error))) | Err(error) => error,
            };
            if is_too_large(error) && FinishedOffsets::is_note(&offset.metadata) {
                offset.metadata.clear();
                if mem::take(&mut cx.writes_notes) {
                    partitions.stop_noting_finished();
                    cx.log(LogLine::NotesRefused(error.clone()));
                }
                return true;
            }
            if is_too_large(error) && self.has_notes {
                return true;
            }
            self.apply_failure(cx, partitions, commit, name, error)
        });
        commit.offsets = offsets;
    }

    /// Returns whether the offset must be sent again.
    fn apply_failure(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        commit: &mut PendingCommit,
        name: &TopicPartition,
        error: &Error,
    ) -> bool {
        if may_follow_a_write(error) {
            commit.attempts.may_be_stored = true;
        }
        if error.code().is_none() && error.may_have_been_written() {
            self.unanswered.push(name.clone());
        }
        let mut is_retried = may_pass(error, self.sender);
        if is_unknown_topic(error) {
            cx.refresh_metadata();
            let is_deleted = cx.missing_topics.is_deleted(name.topic());
            // A topic's offsets are deleted with it, so there is nothing to store. The next commit
            // of positions asks again.
            if is_deleted && commit.source != CommitSource::Application {
                partitions.note_move(name);
                return false;
            }
            let since = *commit.attempts.unknown_topic_since.get_or_insert(cx.now());
            is_retried = !is_deleted && cx.now() < since + UNKNOWN_TOPIC_PATIENCE;
        }

        if !is_unknown_topic(error) || !cx.missing_topics.is_missing(name.topic()) {
            self.is_unhealthy = true;
        }
        if self.failure.as_ref().is_none_or(is_unknown_topic)
            || (is_retried && !is_unknown_topic(error))
        {
            self.failure = Some(error.clone());
        }
        if is_retried {
            commit.attempts.last_failure = Some(error.clone());
            self.needs_retry = true;
        } else {
            commit.refusal.get_or_insert_with(|| error.clone());
        }
        is_retried
    }

    /// For a commit that was queued while the request was in flight. A position that the request
    /// has just stored need not be sent again. Any other offset is about to replace what was
    /// stored.
    fn apply_to_later(&mut self, commit: &mut PendingCommit) {
        commit.offsets.retain(|name, offset| {
            let is_stored = commit.source == CommitSource::AllPositions
                && self.stored.get(name) == Some(offset);
            if is_stored {
                commit.attempts.may_be_stored = true;
            } else {
                self.stored.remove(name);
            }
            !is_stored
        });
    }
}

/// A refusal of the member is not final here. Either it ends the membership, which then refuses the
/// offsets with the whole story, or it was about an earlier generation.
fn may_pass(error: &Error, sender: &GroupMetadata) -> bool {
    let is_about_member = |code| {
        is_eviction(code)
            || matches!(
                code,
                ErrorCode::STALE_MEMBER_EPOCH | ErrorCode::REBALANCE_IN_PROGRESS
            )
    };
    error.is_retriable() || (sender.generation >= 0 && error.code().is_some_and(is_about_member))
}

/// Past the broker's `offset.metadata.max.bytes`, or the largest batch of `__consumer_offsets`.
fn is_too_large(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(ErrorCode::OFFSET_METADATA_TOO_LARGE | ErrorCode::INVALID_COMMIT_OFFSET_SIZE)
    )
}

fn is_unknown_topic(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION | ErrorCode::UNKNOWN_TOPIC_ID)
    )
}

/// A coordinator whose append to `__consumer_offsets` is not confirmed answers with one of several
/// retriable codes, and the append may survive.
fn may_follow_a_write(error: &Error) -> bool {
    match error.code() {
        Some(ErrorCode::UNKNOWN_SERVER_ERROR) => true,
        Some(code) => code.is_retriable() && !is_unknown_topic(error),
        None => error.may_have_been_written() || error.kind() == ErrorKind::Protocol,
    }
}
