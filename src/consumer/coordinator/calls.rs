//! The application's calls that concern the subscription, the listener and commits.

use std::{collections::BTreeSet, time::Instant};

use super::{
    ConsumerCoordinator, ListenerCall, LossCause, commits::CommitWaiter, stale_assignment,
};
use crate::{
    consumer::{
        ConsumerEvent,
        action::Offsets,
        context::ConsumerContext,
        partitions::{AssignedPartitions, PartitionStage},
    },
    error::{Error, ErrorKind, Recovery, Result},
    group::SubscriptionType,
    metrics::Metric,
    types::TopicPartition,
};

impl ConsumerCoordinator {
    pub(crate) fn subscribe(&mut self, cx: &ConsumerContext, kind: SubscriptionType) -> Result<()> {
        cx.options.require_group("subscribe")?;
        if matches!(self.subscription.kind(), SubscriptionType::UserAssigned(_)) {
            let message =
                "this consumer uses assign, so it cannot subscribe before it unsubscribes";
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        if !self.subscription.is_group() {
            self.poll_timer.wait_for_first_poll();
        }
        self.subscription.replace(kind);
        Ok(())
    }

    pub(crate) fn assign(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        names: BTreeSet<TopicPartition>,
    ) -> Result<()> {
        if self.subscription.is_group() {
            let message =
                "this consumer has subscribed, so it cannot use assign before it unsubscribes";
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        let dropped: Vec<_> = partitions
            .names()
            .filter(|name| !names.contains(name))
            .cloned()
            .collect();
        self.commits.push_before_release(cx, partitions, &dropped);
        self.commits.outlive_assignment(&dropped);
        for name in &dropped {
            partitions.remove(name);
        }
        for name in &names {
            if partitions.get(name).is_none() {
                partitions.add(name.clone(), PartitionStage::Active, &cx.metadata);
            }
        }
        let topics = names.iter().map(|name| name.topic().into()).collect();
        self.subscription
            .replace(SubscriptionType::UserAssigned(topics));
        self.reconciler.set_target(names);
        Ok(())
    }

    /// Starts to hand every partition over, after which the member leaves.
    pub(crate) fn start_unsubscribing(&mut self) {
        self.subscription.end();
    }

    pub(crate) fn finish_unsubscribing(&mut self) {
        self.subscription.replace(SubscriptionType::None);
        self.reconciler.set_target(BTreeSet::new());
    }

    pub(crate) fn end_drains_by(&mut self, deadline: Instant) {
        self.reconciler.end_drains_by(deadline);
    }

    /// The application has dropped the consumer, so no callback will start any more.
    pub(crate) fn detach(&mut self) {
        self.reconciler.detach();
    }

    /// The application is in `poll`, `unsubscribe` or `close`.
    pub(crate) fn note_presence(&mut self, cx: &ConsumerContext, is_poll: bool) {
        if matches!(self.loss, Some(LossCause::StillAway(_))) {
            self.loss = self.loss_cause(cx).map(LossCause::Known);
        }
        if is_poll {
            self.poll_timer.record_poll(cx);
        }
        self.poll_timer.stop();
    }

    pub(crate) fn note_absence(&mut self, cx: &ConsumerContext) {
        self.poll_timer.start(cx.now());
    }

    pub(crate) fn start_callback(&mut self, cx: &ConsumerContext) -> Option<ListenerCall> {
        if !self.subscription.is_group() {
            return None;
        }
        self.reconciler.start_callback(cx.now())
    }

    pub(crate) fn finish_callback(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
    ) {
        self.reconciler
            .finish_callback(cx, partitions, &mut self.commits);
    }

    pub(crate) fn is_listener_behind(&self) -> bool {
        self.reconciler.is_listener_behind()
    }

    pub(crate) fn has_news_for_listener(&self) -> bool {
        self.reconciler.has_news_for_listener()
    }

    pub(crate) fn is_announced(&self, name: &TopicPartition) -> bool {
        self.reconciler.is_announced(name)
    }

    /// Whether no partition may deliver yet, because the start of one is not committed.
    pub(crate) fn waits_for_start_commits(&self, cx: &ConsumerContext) -> bool {
        self.start_commits.holds_all_back(cx.now())
    }

    /// Whether `poll` must return even without records, so that its caller can commit a start.
    pub(crate) fn take_start_to_commit(&mut self) -> bool {
        self.start_commits.take_start_to_commit()
    }

    /// Commits how far the application has finished, which includes the records of its last poll.
    pub(crate) fn commit_positions(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        waiter: CommitWaiter,
    ) {
        match self.check_positions(cx) {
            Ok(()) => {
                partitions.finish_last_poll();
                self.commits.push_positions(cx, partitions, Some(waiter));
            }
            Err(error) => refuse(cx, waiter, error),
        }
    }

    pub(crate) fn commit_offsets(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        mut offsets: Offsets,
        waiter: CommitWaiter,
    ) {
        match self.tie_to_assignments(cx, partitions, &mut offsets) {
            Ok(()) => self
                .commits
                .push_offsets(cx, partitions, offsets, Some(waiter)),
            Err(error) => refuse(cx, waiter, error),
        }
    }

    /// With the partitions gone there is nothing to commit, and `Ok` would say that the last
    /// records are safe.
    fn check_positions(&self, cx: &ConsumerContext) -> Result<()> {
        check_may_commit(cx)?;
        if self.reconciler.has_unreported_loss()
            && let Some(loss) = self.loss_cause(cx)
        {
            return Err(loss
                .context("cannot commit, as the partitions are lost and their last records will be read again")
                .with_kind(ErrorKind::NotAssigned)
                .with_recovery(Recovery::GiveUp));
        }
        Ok(())
    }

    /// Ties each offset to its partition's present assignment, or refuses them all.
    fn tie_to_assignments(
        &self,
        cx: &ConsumerContext,
        partitions: &AssignedPartitions,
        offsets: &mut Offsets,
    ) -> Result<()> {
        check_may_commit(cx)?;
        for (name, offset) in offsets {
            if offset.offset < 0 {
                let message = format_args!(
                    "cannot commit the negative offset {} for {name}",
                    offset.offset
                );
                return Err(Error::new(ErrorKind::InvalidUse, message));
            }
            let held = partitions
                .get(name)
                .filter(|partition| partition.stage() != PartitionStage::Released);
            let is_current = held.is_some_and(|partition| {
                offset.assignment.is_none() || partition.is_origin_of(offset)
            });
            if self.subscription.is_group() && !is_current {
                return Err(stale_assignment(name, self.loss_cause(cx).as_ref()));
            }
            offset.assignment = held.map(|partition| partition.tag().assignment);
        }
        Ok(())
    }
}

fn check_may_commit(cx: &ConsumerContext) -> Result<()> {
    cx.errors.check_not_fatal()?;
    cx.options.require_group("commit")?;
    Ok(())
}

fn refuse(cx: &mut ConsumerContext, waiter: CommitWaiter, error: Error) {
    cx.meter.add(Metric::CommitFailures, 1);
    cx.emit(ConsumerEvent::CommitFailed {
        error: error.clone(),
    });
    _ = waiter.send(Err(error));
}
