//! The queue of offset commits. One request is in flight at a time and carries all that wait, with the later
//! offset winning, so a retry can never overwrite a newer commit.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    context::{Action, Context, Retry},
    coordinator::Coordinator,
    is_eviction,
    partitions::{Partition, Partitions, Position, Stage},
};
use crate::{
    consumer::events::ConsumerEvent,
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    metrics::Metric,
    network::PerPartition,
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition},
};

/// An unchanged offset is committed again this often, since a broker expires the offsets of a group without members.
const RENEW_AFTER: Duration = Duration::from_secs(3600);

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
}

struct Commit {
    number: u64,
    /// Those that are not stored yet. Where one has an assignment, it is sent only while that lasts.
    offsets: Offsets,
    /// It has every partition's position, so a later one of its kind makes it needless.
    is_snapshot: bool,
    deadline: Instant,
    refusal: Option<Error>,
    last_failure: Option<Error>,
    was_sent: bool,
    waiter: Option<oneshot::Sender<Result<()>>>,
}

impl Commits {
    pub(super) fn new(cx: &Context) -> Self {
        let next_automatic = cx.now + cx.options.auto_commit_interval;
        let (queue, retry) = Default::default();
        Self { queue, sent_up_to: None, last_number: 0, retry, next_automatic, has_failed: false }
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
        self.queue.front().is_none_or(|oldest| oldest.number > number)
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
        self.enqueue(cx, partitions, offsets, waiter);
    }

    fn enqueue(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        offsets: Offsets,
        waiter: Option<oneshot::Sender<Result<()>>>,
    ) {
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
            deadline: cx.now + cx.options.api_timeout,
            refusal: None,
            last_failure: None,
            was_sent: false,
            waiter,
        });
        cx.needs_step = true;
    }

    /// Commits how far the application has finished in every partition.
    pub(super) fn push_snapshot(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        waiter: Option<oneshot::Sender<Result<()>>>,
    ) {
        if std::mem::take(&mut self.has_failed) || self.queue.iter().any(|commit| commit.refusal.is_some()) {
            partitions.disturb();
        }
        // A loop of `commit_async` must neither pile commits up nor gather the same offsets over and over, so a
        // snapshot takes the place of one that nobody waits for. One in flight stays, to hear of a refusal.
        let is_spare = |last: &&Commit| last.is_snapshot && !last.is_awaited() && self.sent_up_to < Some(last.number);
        let spare = self.queue.back().filter(is_spare);
        let adds_to_spare = spare.is_some() && partitions.knows_moves();
        if !adds_to_spare {
            self.queue.iter().flat_map(|commit| commit.offsets.keys()).for_each(|name| partitions.note_move(name));
        }
        let polls = partitions.polls;
        let offsets = partitions.take_news(|partition| finished(cx, partition, polls));
        if offsets.is_empty() && self.is_empty() {
            waiter.map(|waiter| waiter.send(Ok(())));
            return;
        }
        let covers = |spare: &Commit| adds_to_spare || spare.offsets.keys().all(|name| offsets.contains_key(name));
        let replaced = spare.is_some_and(covers).then(|| self.queue.pop_back()).flatten();
        self.enqueue(cx, partitions, offsets, waiter);
        let Some(commit) = self.queue.back_mut() else { return };
        commit.is_snapshot = true;
        if let Some(replaced) = replaced {
            (commit.last_failure, commit.was_sent) = (replaced.last_failure, replaced.was_sent);
            let newer = std::mem::replace(&mut commit.offsets, replaced.offsets);
            commit.offsets.extend(newer);
        }
    }

    /// With automatic commits on, commits what is finished in partitions that the consumer is about to let go.
    pub(super) fn push_last<'a>(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        names: impl Iterator<Item = &'a TopicPartition>,
    ) {
        let news = |name: &TopicPartition| Some((name.clone(), finished(cx, partitions.get(name)?, partitions.polls)?));
        let offsets: Offsets = names.filter_map(news).collect();
        if cx.options.auto_commit && !offsets.is_empty() {
            self.push(cx, partitions, offsets, None);
        }
    }

    /// Lets the queued commits of these partitions outlive their assignment. Outside a group nobody else takes them over.
    pub(super) fn untie(&mut self, names: &[TopicPartition]) {
        for (name, offset) in self.queue.iter_mut().flat_map(|commit| &mut commit.offsets) {
            offset.assignment.take_if(|_| names.binary_search(name).is_ok());
        }
    }

    /// `member` is `None` while the member is between generations, when no commit may go out.
    pub(super) fn step(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        coordinator: &mut Coordinator,
        member: Option<GroupMetadata>,
    ) {
        if cx.options.auto_commit && cx.due(self.next_automatic) {
            self.next_automatic = cx.now + cx.options.auto_commit_interval.max(Duration::from_millis(10));
            cx.due(self.next_automatic);
            if self.is_empty() {
                self.push_snapshot(cx, partitions, None);
            }
        }
        let cause = if member.is_none() { ", because the group is rebalancing" } else { "" };
        while let Some(late) = self.queue.front_mut().filter(|oldest| cx.due(oldest.deadline)) {
            let limit = cx.options.api_timeout.as_millis();
            late.fail(format_args!("the commit was not confirmed within {limit} ms (default.api.timeout.ms){cause}"));
            self.finish_settled(cx);
        }
        self.finish_settled(cx);

        let Some(member) = member.filter(|_| !self.is_empty() && !self.is_in_flight()) else { return };
        if let Some(node) = self.retry.is_due(cx).then(|| coordinator.node(cx)).flatten() {
            self.queue.iter_mut().for_each(|commit| commit.was_sent = true);
            self.sent_up_to = Some(self.last_number);
            cx.act(Action::Commit {
                node,
                member,
                offsets: self.queue.iter().flat_map(|it| it.offsets.clone()).collect(),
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
        for commit in &mut self.queue {
            if commit.number > sent_up_to {
                commit.offsets.retain(|name, offset| {
                    let is_repeat = commit.is_snapshot && stored.get(name) == Some(&offset.offset);
                    if !is_repeat {
                        stored.remove(name);
                    }
                    !is_repeat
                });
                continue;
            }
            commit.offsets.retain(|name, offset| {
                let outcome =
                    reply.as_ref().map_or_else(|error| Some(Err(error.clone())), |rows| rows.get(name).cloned());
                match outcome {
                    Some(Ok(())) => _ = stored.insert(name.clone(), offset.offset),
                    Some(Err(error)) if may_pass(&error, member) => {
                        commit.last_failure = Some(failure.insert(error).clone());
                        return true;
                    }
                    Some(Err(error)) => _ = commit.refusal.get_or_insert(failure.get_or_insert(error).clone()),
                    None => return true,
                }
                false
            });
        }
        for (name, offset) in stored {
            partitions.progress_mut(&name).into_iter().for_each(|it| it.stored_commit = Some((offset, cx.now)));
        }
        match &failure {
            Some(error) if may_pass(error, member) => {
                self.retry.back_off(cx);
                cx.needs_metadata |= error.code().is_some_and(ErrorCode::means_stale_metadata);
                cx.emit(ConsumerEvent::Retrying { error: error.clone() });
            }
            _ => self.retry = Retry::default(),
        }
        self.finish_settled(cx);
        failure
    }

    /// Refuses the offsets whose assignment has ended. The broker would take them: it checks membership, not ownership.
    pub(super) fn refuse_stale(&mut self, cx: &mut Context, partitions: &Partitions, cause: Option<&Error>) {
        for commit in &mut self.queue {
            commit.offsets.retain(|name, offset| {
                let held = offset.assignment.is_none()
                    || offset.assignment == partitions.get(name).map(|it| it.tag.assignment);
                if !held {
                    commit.refusal.get_or_insert_with(|| stale(name, cause).maybe_written(commit.was_sent));
                }
                held
            });
        }
        self.finish_settled(cx);
    }

    pub(super) fn give_up(&mut self, cx: &mut Context, cause: &Error) {
        for commit in self.queue.iter_mut().filter(|commit| !commit.offsets.is_empty()) {
            commit.fail(format_args!("the commit was not confirmed: {cause}"));
            commit.refusal = commit.refusal.take().map(|it| it.with_kind(cause.kind()).with_recovery(cause.recovery()));
        }
        self.finish_settled(cx);
    }

    /// In order, so that a commit's end implies the end of all before it.
    fn finish_settled(&mut self, cx: &mut Context) {
        while self.queue.front().is_some_and(|oldest| oldest.offsets.is_empty()) {
            let Some(Commit { refusal, waiter, .. }) = self.queue.pop_front() else { return };
            cx.needs_step = true;
            self.has_failed |= refusal.is_some();
            cx.meter.add(if refusal.is_some() { Metric::CommitFailures } else { Metric::Commits }, 1);
            let watched = waiter.is_some_and(|waiter| waiter.send(refusal.clone().map_or(Ok(()), Err)).is_ok());
            if let Some(error) = refusal.filter(|_| !watched) {
                cx.unseen_failure.get_or_insert_with(|| error.clone());
                cx.emit(ConsumerEvent::CommitFailed { error });
            }
        }
    }
}

impl Commit {
    fn is_awaited(&self) -> bool {
        self.waiter.as_ref().is_some_and(|waiter| !waiter.is_closed())
    }

    fn fail(&mut self, what: std::fmt::Arguments<'_>) {
        let error = match self.last_failure.take() {
            Some(last) => last.context(format_args!("{what}; last failure")),
            None => Error::new(ErrorKind::Timeout, what),
        };
        let error = error.with_kind(ErrorKind::Timeout).with_recovery(Recovery::Retry);
        self.refusal.get_or_insert(error.maybe_written(self.was_sent));
        self.offsets.clear();
    }
}

/// A refusal of the member is not final here. It either changes the membership, which then refuses the offsets with
/// the whole story, or it was about an earlier generation.
fn may_pass(error: &Error, member: &GroupMetadata) -> bool {
    let about_member =
        |code| is_eviction(code) || matches!(code, ErrorCode::STALE_MEMBER_EPOCH | ErrorCode::REBALANCE_IN_PROGRESS);
    error.is_retriable() || (member.generation >= 0 && error.code().is_some_and(about_member))
}

/// What is finished in the partition, unless it is known to be stored. It never goes back behind a commit of the
/// application's own choice.
fn finished(cx: &Context, partition: &Partition, polls: u64) -> Option<OffsetAndMetadata> {
    let Position { offset, epoch } = partition.finished(polls).filter(|_| partition.stage != Stage::Released)?;
    let stored = partition.stored_commit.is_some_and(|(stored, at)| stored == offset && cx.now < at + RENEW_AFTER);
    let offset = OffsetAndMetadata { assignment: Some(partition.tag.assignment), ..offset.into() };
    (!stored && partition.requested_commit <= Some(offset.offset)).then(|| offset.with_leader_epoch(epoch))
}

pub(super) fn stale(name: &TopicPartition, cause: Option<&Error>) -> Error {
    let what =
        format!("cannot commit {name}: this consumer no longer holds it under the assignment that it was read in");
    match cause {
        Some(cause) => cause.clone().context(what).with_kind(ErrorKind::NotAssigned).with_recovery(Recovery::GiveUp),
        None => Error::new(ErrorKind::NotAssigned, what),
    }
    .with_partition(name)
}
