//! The queue of offset commits. One request is in flight at a time and carries all that wait, with the later
//! offset winning, so a retry can never overwrite a newer commit.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    commit_progress::CommitProgress,
    context::{Action, Context, Retry},
    coordinator::Coordinator,
    is_eviction,
    partitions::{Partition, Partitions, Position, Stage},
};
use crate::{
    consumer::events::ConsumerEvent,
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    metrics::Metric,
    network::{Lane, PerPartition},
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition},
};

/// An unchanged offset is committed again this often, since a broker expires the offsets of a group without members.
const RENEW_AFTER: Duration = Duration::from_secs(3600);

/// How long a coordinator may take to hear of a new topic. Every later commit and every handover waits meanwhile.
const UNKNOWN_TOPIC_PATIENCE: Duration = Duration::from_secs(10);

pub(in crate::consumer) type Offsets = BTreeMap<TopicPartition, OffsetAndMetadata>;

pub(super) struct Commits {
    queue: VecDeque<Commit>,
    /// While a request is in flight: the newest commit in it.
    sent_up_to: Option<u64>,
    last_number: u64,
    retry: Retry,
    next_automatic: Instant,
    /// Whether a commit has failed since the last snapshot, which the next must make up for.
    has_failed: bool,
    /// The partitions of requests that got no answer, and until when these may still land on top of later commits.
    unanswered: BTreeMap<TopicPartition, Instant>,
    pub(super) progress: CommitProgress,
}

struct Commit {
    number: u64,
    /// Those that are not stored yet. Where one has an assignment, it is sent only while that lasts.
    offsets: Offsets,
    /// It has every partition's position, so a later one of its kind makes it needless.
    is_snapshot: bool,
    /// The application has named the offsets, so it must hear of each that is not stored.
    is_chosen: bool,
    deadline: Instant,
    refusal: Option<Error>,
    last_failure: Option<Error>,
    was_sent: bool,
    /// Whether any of its offsets is stored, or may be by a request that has ended.
    may_be_stored: bool,
    /// When the coordinator first said that it does not know one of the topics.
    unknown_topic_since: Option<Instant>,
    waiter: Option<oneshot::Sender<Result<()>>>,
}

impl Commits {
    pub(super) fn new(cx: &Context) -> Self {
        let next_automatic = cx.now + cx.options.auto_commit_interval;
        let (queue, retry, progress) = Default::default();
        Self {
            queue,
            sent_up_to: None,
            last_number: 0,
            retry,
            next_automatic,
            has_failed: false,
            unanswered: BTreeMap::new(),
            progress,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.queue.iter().any(Commit::is_awaited)
    }

    pub(super) fn is_in_flight(&self) -> bool {
        self.sent_up_to.is_some()
    }

    pub(super) fn last_number(&self) -> u64 {
        self.last_number
    }

    pub(super) fn has_ended(&self, number: u64) -> bool {
        self.queue
            .front()
            .is_none_or(|oldest| oldest.number > number)
    }

    pub(super) fn includes(&self, name: &TopicPartition) -> bool {
        self.queue
            .iter()
            .any(|commit| commit.offsets.contains_key(name))
    }

    /// Commits the chosen offsets.
    pub(super) fn push(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        offsets: Offsets,
        waiter: Option<oneshot::Sender<Result<()>>>,
    ) {
        offsets.keys().for_each(|name| partitions.note_move(name));
        let is_chosen = waiter.is_some();
        self.enqueue(cx, partitions, offsets, waiter).is_chosen = is_chosen;
    }

    fn enqueue(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        offsets: Offsets,
        waiter: Option<oneshot::Sender<Result<()>>>,
    ) -> &mut Commit {
        for (name, offset) in &offsets {
            if let Some(partition) = partitions.progress_mut(name) {
                (partition.requested_commit, partition.stored_commit) = (Some(offset.offset), None);
            }
        }
        self.last_number += 1;
        self.queue.push_back(Commit {
            number: self.last_number,
            offsets,
            is_snapshot: false,
            is_chosen: false,
            deadline: cx.now + cx.options.api_timeout,
            refusal: None,
            last_failure: None,
            was_sent: false,
            may_be_stored: false,
            unknown_topic_since: None,
            waiter,
        });
        self.progress.queued(cx);
        cx.needs_step = true;
        self.queue.back_mut().expect("it was just pushed")
    }

    /// Commits how far the application has finished in every partition.
    pub(super) fn push_snapshot(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        waiter: Option<oneshot::Sender<Result<()>>>,
    ) {
        if std::mem::take(&mut self.has_failed)
            || self.queue.iter().any(|commit| commit.refusal.is_some())
        {
            self.forget_failed_requests(partitions);
        }
        self.doubt_stored_offsets(cx, partitions);
        // A loop of `commit_async` must neither pile commits up nor gather the same offsets over and over, so a
        // snapshot takes the place of one that nobody waits for. One in flight stays, to hear of a refusal.
        let is_spare = |last: &&Commit| {
            last.is_snapshot && !last.is_awaited() && self.sent_up_to < Some(last.number)
        };
        let spare = self.queue.back().filter(is_spare);
        let adds_to_spare = spare.is_some() && partitions.knows_moves();
        if !adds_to_spare {
            self.queue
                .iter()
                .flat_map(|commit| commit.offsets.keys())
                .for_each(|name| partitions.note_move(name));
        }
        let polls = partitions.polls;
        let offsets = partitions.take_news(|partition| finished(cx, partition, polls));
        if offsets.is_empty() && self.is_empty() {
            waiter.map(|waiter| waiter.send(Ok(())));
            return;
        }
        let covers = |spare: &Commit| {
            adds_to_spare || spare.offsets.keys().all(|name| offsets.contains_key(name))
        };
        let replaced = spare
            .is_some_and(covers)
            .then(|| self.queue.pop_back())
            .flatten();
        let commit = self.enqueue(cx, partitions, offsets, waiter);
        commit.is_snapshot = true;
        if let Some(replaced) = replaced {
            (commit.last_failure, commit.was_sent) = (replaced.last_failure, replaced.was_sent);
            commit.may_be_stored = replaced.may_be_stored;
            commit.unknown_topic_since = replaced.unknown_topic_since;
            let newer = std::mem::replace(&mut commit.offsets, replaced.offsets);
            commit.offsets.extend(newer);
        }
    }

    /// An offset that was not stored must not keep a lower position from being committed.
    fn forget_failed_requests(&self, partitions: &mut Partitions) {
        for (name, partition) in partitions.iter_mut() {
            if partition.stored_commit.is_none() && !self.includes(name) {
                partition.requested_commit = None;
            }
        }
    }

    /// Has positions that did not move committed again, for as long as a late request may have put older ones back.
    fn doubt_stored_offsets(&mut self, cx: &Context, partitions: &mut Partitions) {
        self.unanswered.retain(|name, until| {
            let Some(partition) = partitions.progress_mut(name) else {
                return false;
            };
            partition.stored_commit = None;
            partitions.note_move(name);
            cx.now < *until
        });
    }

    /// With automatic commits on, commits what is finished in partitions that the consumer is about to let go.
    pub(super) fn push_last(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        names: &[TopicPartition],
    ) {
        if !cx.options.auto_commit {
            return;
        }
        if self.has_failed {
            self.forget_failed_requests(partitions);
        }
        self.doubt_stored_offsets(cx, partitions);
        let (mut offsets, mut left_behind) = (Offsets::new(), Vec::new());
        for name in names {
            let Some(partition) = partitions.get(name) else {
                continue;
            };
            offsets.extend(
                finished(cx, partition, partitions.polls).map(|offset| (name.clone(), offset)),
            );
            let position = partition.position();
            let is_covered = partition.requested_commit >= position.map(|position| position.offset);
            if !cx.options.acks && partition.finished(partitions.polls) != position && !is_covered {
                left_behind.push(name);
            }
        }
        if !left_behind.is_empty() {
            tracing::warn!(
                group = cx.options.group_id,
                partitions = ?left_behind,
                "auto-commit does not cover the last poll, so its records will be read again; \
                 if they are done, call commit_sync before giving the partitions up"
            );
        }
        if !offsets.is_empty() {
            self.push(cx, partitions, offsets, None);
        }
    }

    /// Leaves the positions in a recreated topic's former life out, as it does those in a deleted topic. `names` are sorted.
    pub(super) fn drop_positions(&mut self, names: &[TopicPartition]) {
        for commit in self
            .queue
            .iter_mut()
            .filter(|commit| !commit.is_chosen && !names.is_empty())
        {
            commit
                .offsets
                .retain(|name, _| names.binary_search(name).is_err());
        }
    }

    /// Lets the queued commits of these partitions outlive their assignment. Outside a group nobody else takes them over.
    pub(super) fn untie(&mut self, names: &[TopicPartition]) {
        for (name, offset) in self.queue.iter_mut().flat_map(|commit| &mut commit.offsets) {
            offset
                .assignment
                .take_if(|_| names.binary_search(name).is_ok());
        }
    }

    /// `member` is `None` while the member waits for its assignment, when no commit may go out.
    pub(super) fn step(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        coordinator: &mut Coordinator,
        member: Option<(GroupMetadata, Lane)>,
    ) {
        if cx.options.auto_commit && cx.due(self.next_automatic) {
            self.next_automatic = cx.now
                + cx.options
                    .auto_commit_interval
                    .max(Duration::from_millis(10));
            cx.due(self.next_automatic);
            if self.is_empty() {
                self.push_snapshot(cx, partitions, None);
            }
        }
        let cause = if member.is_none() {
            ", because the group is rebalancing"
        } else {
            ""
        };
        while let Some(late) = self
            .queue
            .front_mut()
            .filter(|oldest| cx.due(oldest.deadline))
        {
            let limit = cx.options.api_timeout.as_millis();
            late.fail(format_args!(
                "the commit was not confirmed within {limit} ms (default.api.timeout.ms){cause}"
            ));
            self.finish_settled(cx);
        }
        self.finish_settled(cx);

        let Some((member, lane)) = member.filter(|_| !self.is_empty() && !self.is_in_flight())
        else {
            return;
        };
        if let Some(node) = self
            .retry
            .is_due(cx)
            .then(|| coordinator.node(cx))
            .flatten()
        {
            self.queue
                .iter_mut()
                .for_each(|commit| commit.was_sent = true);
            self.sent_up_to = Some(self.last_number);
            cx.act(Action::Commit {
                node,
                lane,
                member,
                offsets: self
                    .queue
                    .iter()
                    .flat_map(|it| it.offsets.clone())
                    .collect(),
            });
        }
    }

    /// Returns a failure that may concern the coordinator or the membership.
    pub(super) fn handle(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        member: &GroupMetadata,
        reply: Result<PerPartition<()>>,
    ) -> Option<Error> {
        let sent_up_to = self.sent_up_to.take()?;
        let (mut failure, mut stored) = (None, BTreeMap::new());
        let (mut is_retried, mut only_missing_topics) = (false, true);
        for commit in &mut self.queue {
            if commit.number > sent_up_to {
                commit.offsets.retain(|name, offset| {
                    let is_repeat =
                        commit.is_snapshot && stored.get(name) == Some(&Position::from(&*offset));
                    if is_repeat {
                        commit.may_be_stored = true;
                    } else {
                        stored.remove(name);
                    }
                    !is_repeat
                });
                continue;
            }
            commit.offsets.retain(|name, offset| {
                let outcome = reply.as_ref().map_or_else(
                    |error| Some(Err(error.clone())),
                    |rows| rows.get(name).cloned(),
                );
                let error = match outcome {
                    Some(Ok(())) => {
                        stored.insert(name.clone(), Position::from(&*offset));
                        commit.may_be_stored = true;
                        return false;
                    }
                    Some(Err(error)) => error,
                    None => return true,
                };
                commit.may_be_stored |= may_follow_a_write(&error);
                if error.code().is_none() && error.may_have_been_written() {
                    self.unanswered
                        .insert(name.clone(), cx.now + cx.options.api_timeout);
                }
                let mut is_final = !may_pass(&error, member);
                if is_unknown_topic(&error) {
                    cx.needs_metadata = true;
                    let is_deleted = cx.missing_topics.is_deleted(name.topic());
                    // A topic's offsets go with it, so there is nothing to store. The next snapshot asks again.
                    if is_deleted && !commit.is_chosen {
                        partitions.note_move(name);
                        return false;
                    }
                    let since = *commit.unknown_topic_since.get_or_insert(cx.now);
                    is_final = is_deleted || since + UNKNOWN_TOPIC_PATIENCE <= cx.now;
                }
                only_missing_topics &=
                    is_unknown_topic(&error) && cx.missing_topics.is_missing(name.topic());
                // The membership or the coordinator may have to act on it, and has no use for an unknown topic.
                if failure.as_ref().is_none_or(is_unknown_topic)
                    || !(is_final || is_unknown_topic(&error))
                {
                    failure = Some(error.clone());
                }
                if is_final {
                    commit.refusal.get_or_insert(error);
                } else {
                    commit.last_failure = Some(error);
                    is_retried = true;
                }
                !is_final
            });
        }
        for (name, offset) in stored {
            let Some(partition) = partitions.progress_mut(&name) else {
                continue;
            };
            partition.stored_commit = Some((offset, cx.now));
            if partition.has_unsaved_start {
                partitions.disturb();
            }
        }
        match &failure {
            Some(error) if is_retried => {
                self.retry.back_off(cx);
                cx.needs_metadata |= error.code().is_some_and(ErrorCode::means_stale_metadata);
                cx.emit(ConsumerEvent::Retrying {
                    error: error.clone(),
                });
            }
            _ => self.retry = Retry::default(),
        }
        // A missing topic is a stall of its own.
        match &failure {
            Some(error) if !only_missing_topics => self.progress.failed(cx, error),
            _ => self.progress.start_afresh(cx),
        }
        self.finish_settled(cx);
        failure
    }

    /// Refuses the offsets whose assignment has ended. The broker would take them: it checks membership, not ownership.
    pub(super) fn refuse_stale(
        &mut self,
        cx: &mut Context,
        partitions: &Partitions,
        cause: Option<&Error>,
    ) {
        for commit in &mut self.queue {
            commit.offsets.retain(|name, offset| {
                let held = offset.assignment.is_none()
                    || offset.assignment == partitions.get(name).map(|it| it.tag.assignment);
                if !held {
                    commit.refusal.get_or_insert_with(|| stale(name, cause));
                    commit.may_be_stored |= commit.was_sent;
                    self.progress.start_afresh(cx);
                }
                held
            });
        }
        self.finish_settled(cx);
    }

    pub(super) fn give_up(&mut self, cx: &mut Context, cause: &Error) {
        for commit in self
            .queue
            .iter_mut()
            .filter(|commit| !commit.offsets.is_empty())
        {
            commit.fail(format_args!("the commit was not confirmed: {cause}"));
            commit.refusal = commit
                .refusal
                .take()
                .map(|it| it.with_kind(cause.kind()).with_recovery(cause.recovery()));
        }
        self.finish_settled(cx);
    }

    /// In order, so that a commit's end implies the end of all before it.
    fn finish_settled(&mut self, cx: &mut Context) {
        while self
            .queue
            .front()
            .is_some_and(|oldest| oldest.offsets.is_empty())
        {
            let Some(Commit {
                refusal,
                waiter,
                may_be_stored,
                ..
            }) = self.queue.pop_front()
            else {
                return;
            };
            let refusal = refusal.map(|error| error.maybe_written(may_be_stored));
            cx.needs_step = true;
            self.has_failed |= refusal.is_some();
            cx.meter.add(
                if refusal.is_some() {
                    Metric::CommitFailures
                } else {
                    Metric::Commits
                },
                1,
            );
            let watched = waiter
                .is_some_and(|waiter| waiter.send(refusal.clone().map_or(Ok(()), Err)).is_ok());
            if let Some(error) = refusal.filter(|_| !watched) {
                cx.unseen_failure.get_or_insert_with(|| error.clone());
                cx.emit(ConsumerEvent::CommitFailed { error });
            }
        }
        if self.queue.is_empty() {
            self.progress.queue_emptied();
        }
    }
}

impl Commit {
    fn is_awaited(&self) -> bool {
        self.waiter
            .as_ref()
            .is_some_and(|waiter| !waiter.is_closed())
    }

    fn fail(&mut self, what: std::fmt::Arguments<'_>) {
        let error = match self.last_failure.take() {
            Some(last) => last.context(format_args!("{what}; last failure")),
            None => Error::new(ErrorKind::Timeout, what),
        };
        let error = error
            .with_kind(ErrorKind::Timeout)
            .with_recovery(Recovery::Retry);
        self.refusal.get_or_insert(error);
        self.may_be_stored |= self.was_sent;
        self.offsets.clear();
    }
}

/// A refusal of the member is not final here. It either changes the membership, which then refuses the offsets with
/// the whole story, or it was about an earlier generation.
fn may_pass(error: &Error, member: &GroupMetadata) -> bool {
    let about_member = |code| {
        is_eviction(code)
            || matches!(
                code,
                ErrorCode::STALE_MEMBER_EPOCH | ErrorCode::REBALANCE_IN_PROGRESS
            )
    };
    error.is_retriable() || (member.generation >= 0 && error.code().is_some_and(about_member))
}

fn is_unknown_topic(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION | ErrorCode::UNKNOWN_TOPIC_ID)
    )
}

/// A coordinator whose append is not confirmed answers with one of several passing codes, and the append may survive.
fn may_follow_a_write(error: &Error) -> bool {
    match error.code() {
        Some(ErrorCode::UNKNOWN_SERVER_ERROR) => true,
        Some(code) => code.is_retriable() && !is_unknown_topic(error),
        None => error.may_have_been_written() || error.kind() == ErrorKind::Protocol,
    }
}

/// What is finished in the partition, unless it is known to be stored. It never goes back behind a commit of the
/// application's own choice.
pub(super) fn finished(
    cx: &Context,
    partition: &Partition,
    polls: u64,
) -> Option<OffsetAndMetadata> {
    let position = partition
        .finished(polls)
        .filter(|_| partition.stage != Stage::Released)?;
    let Position { offset, epoch } = position;
    let stored = partition
        .stored_commit
        .is_some_and(|(stored, at)| stored == position && cx.now < at + RENEW_AFTER);
    let offset = OffsetAndMetadata {
        assignment: Some(partition.tag.assignment),
        ..offset.into()
    };
    (!stored && partition.requested_commit <= Some(offset.offset))
        .then(|| offset.with_leader_epoch(epoch))
}

pub(super) fn stale(name: &TopicPartition, cause: Option<&Error>) -> Error {
    let what = format!(
        "cannot commit {name}: this consumer no longer holds it under the assignment that it was read in"
    );
    match cause {
        Some(cause) => cause
            .clone()
            .context(what)
            .with_kind(ErrorKind::NotAssigned)
            .with_recovery(Recovery::GiveUp),
        None => Error::new(ErrorKind::NotAssigned, what),
    }
    .with_partition(name)
}
