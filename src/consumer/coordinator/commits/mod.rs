//! The queue of offset commits.
//!
//! One OffsetCommit is in flight at a time. It carries all commits that wait, and the later offset
//! wins, so a retry can never overwrite a newer commit. Commits end in the order of their calls.

mod health;
mod pending;
mod response;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::{Duration, Instant},
};

pub(super) use self::pending::CommitWaiter;
use self::{
    health::CommitHealth,
    pending::{CommitAttempts, CommitSource, PendingCommit},
};
use crate::{
    consumer::{
        action::Offsets, context::ConsumerContext, events::LogLine, partitions::AssignedPartitions,
        stalls::ConsumerObstacle,
    },
    error::{Error, ErrorKind, Recovery},
    network::RetryState,
    types::TopicPartition,
};

/// With `auto.commit.interval.ms=0` the driver would never sleep.
const MIN_AUTO_COMMIT_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct CommitQueue {
    queue: VecDeque<PendingCommit>,
    last_number: u64,
    /// While a request is in flight: the number of the newest commit in it.
    sent_up_to: Option<u64>,
    retry: RetryState,
    next_auto_commit: Instant,
    /// Whether a commit has failed since positions were last committed.
    has_failed: bool,
    /// The partitions of requests that got no reply, and until when such a request may still land
    /// on top of later commits.
    unanswered: BTreeMap<TopicPartition, Instant>,
    health: CommitHealth,
}

/// Changes whenever a commit is queued or ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CommitMark {
    last_number: u64,
    queued: usize,
}

impl CommitQueue {
    pub(super) fn new(cx: &ConsumerContext) -> Self {
        Self {
            queue: VecDeque::new(),
            last_number: 0,
            sent_up_to: None,
            retry: RetryState::default(),
            next_auto_commit: cx.now() + cx.options.auto_commit_interval,
            has_failed: false,
            unanswered: BTreeMap::new(),
            health: CommitHealth::default(),
        }
    }

    /// With a `waiter`, the offsets are the application's own choice.
    pub(super) fn push_offsets(
        &mut self,
        cx: &ConsumerContext,
        partitions: &mut AssignedPartitions,
        offsets: Offsets,
        waiter: Option<CommitWaiter>,
    ) {
        for name in offsets.keys() {
            partitions.note_move(name);
        }
        let source = match waiter {
            Some(_) => CommitSource::Application,
            None => CommitSource::SomePositions,
        };
        let commit = self.new_commit(cx, partitions, source, offsets, waiter);
        self.queue.push_back(commit);
    }

    /// Commits how far the application has finished in every partition.
    pub(super) fn push_positions(
        &mut self,
        cx: &ConsumerContext,
        partitions: &mut AssignedPartitions,
        waiter: Option<CommitWaiter>,
    ) {
        if mem::take(&mut self.has_failed)
            || self.queue.iter().any(|commit| commit.refusal.is_some())
        {
            self.forget_failed_requests(partitions);
        }
        self.doubt_stored_offsets(cx, partitions);

        // A loop of `commit_async` must neither pile commits up nor gather the same offsets over
        // and over, so this commit takes the place of the last where it can.
        let replaceable = self.replaceable_commit();
        let only_adds = replaceable.is_some() && partitions.knows_moves();
        if !only_adds {
            for name in self.queue.iter().flat_map(|commit| commit.offsets.keys()) {
                partitions.note_move(name);
            }
        }
        let mut offsets = Offsets::new();
        partitions.take_moved(|name, partition| {
            if let Some(offset) = partition.offset_to_commit(cx, name) {
                offsets.insert(name.clone(), offset);
            }
        });
        if offsets.is_empty() && self.is_empty() {
            if let Some(waiter) = waiter {
                _ = waiter.send(Ok(()));
            }
            return;
        }

        let replaces = replaceable.is_some_and(|last| {
            only_adds || last.offsets.keys().all(|name| offsets.contains_key(name))
        });
        let mut commit =
            self.new_commit(cx, partitions, CommitSource::AllPositions, offsets, waiter);
        if replaces && let Some(replaced) = self.queue.pop_back() {
            commit.attempts = replaced.attempts;
            let newer = mem::replace(&mut commit.offsets, replaced.offsets);
            commit.offsets.extend(newer);
        }
        self.queue.push_back(commit);
    }

    /// The last commit, if it is of all positions and nobody awaits it. One in flight stays, to
    /// hear of a refusal.
    fn replaceable_commit(&self) -> Option<&PendingCommit> {
        let last = self.queue.back()?;
        let is_in_flight = self.sent_up_to >= Some(last.number);
        (last.source == CommitSource::AllPositions && !last.is_awaited() && !is_in_flight)
            .then_some(last)
    }

    /// With automatic commits on, commits what is finished in partitions that are about to go.
    pub(super) fn push_before_release(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        names: &[TopicPartition],
    ) {
        if !cx.options.auto_commit {
            return;
        }
        if self.has_failed {
            self.forget_failed_requests(partitions);
        }
        self.doubt_stored_offsets(cx, partitions);
        let mut offsets = Offsets::new();
        let mut left_behind = Vec::new();
        for name in names {
            let Some(partition) = partitions.get(name) else {
                continue;
            };
            if let Some(offset) = partition.offset_to_commit(cx, name) {
                offsets.insert(name.clone(), offset);
            }
            let position = partition.position.get().map(|position| position.offset);
            if !cx.options.acks
                && partition.has_unfinished_records()
                && partition.commits.requested() < position
            {
                left_behind.push(name.clone());
            }
        }
        if !left_behind.is_empty() {
            cx.log(LogLine::LastPollUncommitted(left_behind));
        }
        if !offsets.is_empty() {
            self.push_offsets(cx, partitions, offsets, None);
        }
    }

    fn new_commit(
        &mut self,
        cx: &ConsumerContext,
        partitions: &mut AssignedPartitions,
        source: CommitSource,
        offsets: Offsets,
        waiter: Option<CommitWaiter>,
    ) -> PendingCommit {
        for (name, offset) in &offsets {
            if let Some(partition) = partitions.get_mut(name) {
                partition.commits.note_requested(offset.offset);
            }
        }
        self.last_number += 1;
        self.health.note_queued(cx.now());
        PendingCommit {
            number: self.last_number,
            source,
            offsets,
            queued_at: cx.now(),
            deadline: cx.now() + cx.options.api_timeout,
            waiter,
            refusal: None,
            attempts: CommitAttempts::default(),
        }
    }

    /// An offset that was not stored must not keep a lower position from being committed.
    fn forget_failed_requests(&self, partitions: &mut AssignedPartitions) {
        for (name, partition) in partitions.edit_all() {
            if partition.commits.stored_offset().is_none() && !self.includes(name) {
                partition.commits.allow_lower();
            }
        }
    }

    /// Has positions that did not move committed again, for as long as an unanswered request may
    /// put older offsets back.
    fn doubt_stored_offsets(&mut self, cx: &ConsumerContext, partitions: &mut AssignedPartitions) {
        self.unanswered.retain(|name, until| {
            let Some(partition) = partitions.get_mut(name) else {
                return false;
            };
            partition.commits.forget_stored();
            partitions.note_move(name);
            cx.now() < *until
        });
    }

    /// Leaves out the positions in a recreated topic's former life. `names` are sorted.
    pub(super) fn drop_positions(&mut self, names: &[TopicPartition]) {
        if names.is_empty() {
            return;
        }
        for commit in &mut self.queue {
            if commit.source != CommitSource::Application {
                commit
                    .offsets
                    .retain(|name, _| names.binary_search(name).is_err());
            }
        }
    }

    /// Keeps the queued offsets of partitions that `assign` drops: outside a group no other member
    /// takes them over. `names` are sorted.
    pub(super) fn outlive_assignment(&mut self, names: &[TopicPartition]) {
        for (name, offset) in self.queue.iter_mut().flat_map(|commit| &mut commit.offsets) {
            if names.binary_search(name).is_ok() {
                offset.assignment = None;
            }
        }
    }

    /// Makes the automatic commit, and ends the commits whose time is up.
    pub(super) fn step(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        is_rebalancing: bool,
    ) {
        if cx.options.auto_commit && cx.clock.poll_deadline(self.next_auto_commit) {
            self.next_auto_commit = cx.now()
                + cx.options
                    .auto_commit_interval
                    .max(MIN_AUTO_COMMIT_INTERVAL);
            cx.clock.wake_at(self.next_auto_commit);
            if self.is_empty() {
                self.push_positions(cx, partitions, None);
            }
        }
        self.finish_settled(cx);
        while let Some(oldest) = self.queue.front_mut()
            && cx.clock.poll_deadline(oldest.deadline)
        {
            let limit = cx.options.api_timeout.as_millis();
            let cause = if is_rebalancing {
                ", because the group is rebalancing"
            } else {
                ""
            };
            oldest.time_out(format_args!(
                "the commit was not confirmed within {limit} ms (default.api.timeout.ms){cause}"
            ));
            self.finish_settled(cx);
        }
    }

    pub(super) fn is_ready_to_send(&self, cx: &mut ConsumerContext) -> bool {
        !self.is_empty() && !self.is_in_flight() && cx.clock.poll_retry(&self.retry)
    }

    /// The offsets for one OffsetCommit, whose reply goes to `handle_reply`.
    pub(super) fn start_request(&mut self) -> Offsets {
        self.sent_up_to = Some(self.last_number);
        let mut offsets = Offsets::new();
        for commit in &mut self.queue {
            commit.attempts.was_sent = true;
            offsets.extend(commit.offsets.clone());
        }
        offsets
    }

    /// Refuses the offsets whose assignment has ended. The broker would take them: it checks
    /// membership, not ownership.
    pub(super) fn refuse_stale(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &AssignedPartitions,
        cause: Option<&Error>,
    ) {
        for commit in &mut self.queue {
            commit.offsets.retain(|name, offset| {
                if offset.assignment.is_none() || partitions.still_holds(name, offset) {
                    return true;
                }
                commit
                    .refusal
                    .get_or_insert_with(|| stale_assignment(name, cause));
                commit.attempts.note_abandoned();
                self.health.start_afresh(cx.now());
                false
            });
        }
        self.finish_settled(cx);
    }

    pub(super) fn fail_all(&mut self, cx: &mut ConsumerContext, cause: &Error) {
        for commit in &mut self.queue {
            if commit.offsets.is_empty() {
                continue;
            }
            commit.time_out(format_args!("the commit was not confirmed: {cause}"));
            if let Some(refusal) = commit.refusal.take() {
                commit.refusal = Some(
                    refusal
                        .with_kind(cause.kind())
                        .with_recovery(cause.recovery()),
                );
            }
        }
        self.finish_settled(cx);
    }

    /// In order, so that a commit's end implies the end of all before it.
    fn finish_settled(&mut self, cx: &mut ConsumerContext) {
        while self
            .queue
            .front()
            .is_some_and(|oldest| oldest.offsets.is_empty())
            && let Some(commit) = self.queue.pop_front()
        {
            if commit.refusal.is_some() {
                self.has_failed = true;
            }
            commit.report(cx);
        }
        if self.queue.is_empty() {
            self.health.note_queue_empty();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.queue.iter().any(PendingCommit::is_awaited)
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

    pub(super) fn mark(&self) -> CommitMark {
        CommitMark {
            last_number: self.last_number,
            queued: self.queue.len(),
        }
    }

    pub(super) fn obstacle(&self, cx: &ConsumerContext) -> Option<ConsumerObstacle<'_>> {
        self.health.obstacle(&cx.clock)
    }
}

/// The error for an offset whose assignment has ended, perhaps by a loss with this `cause`.
pub(crate) fn stale_assignment(name: &TopicPartition, cause: Option<&Error>) -> Error {
    let what = format!(
        "cannot commit {name}: this consumer no longer holds it under the assignment that it was read in"
    );
    let error = match cause {
        Some(cause) => cause
            .clone()
            .context(what)
            .with_kind(ErrorKind::NotAssigned)
            .with_recovery(Recovery::GiveUp),
        None => Error::new(ErrorKind::NotAssigned, what),
    };
    error.with_partition(name)
}
