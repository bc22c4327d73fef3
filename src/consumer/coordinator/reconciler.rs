//! Brings the partitions held in line with those that the group assigns, in the same way under
//! every protocol.
//!
//! A partition that must go stops delivering, drains its acks, is shown to the listener, is
//! committed, and only then is released. The member reports it as owned until then, so no other
//! member gets it earlier.

use std::{collections::BTreeSet, mem, time::Instant};

use super::commits::CommitQueue;
use crate::{
    consumer::{
        ConsumerEvent,
        context::ConsumerContext,
        listener::Callback,
        partitions::{AssignedPartitions, PartitionStage},
    },
    error::Error,
    group::Subscription,
    metrics::Metric,
    types::TopicPartition,
};

#[derive(Default)]
pub(super) struct Reconciler {
    /// What the group has assigned, or the application with `assign`.
    target: BTreeSet<TopicPartition>,
    /// The subscription's revision when the target was last compared with what is held.
    compared_at: Option<u64>,
    /// Partitions for `on_partitions_assigned`, which is also called for an assignment that adds
    /// none.
    unannounced: Option<BTreeSet<TopicPartition>>,
    /// Partitions for `on_partitions_revoked`, once their acks are drained.
    revoking: BTreeSet<TopicPartition>,
    /// `None` once the drain is over.
    drain_deadline: Option<Instant>,
    /// When any drain must end, so that `close` keeps its deadline.
    latest_drain_deadline: Option<Instant>,
    /// Partitions to release when the numbered commit has ended.
    committing: Vec<(u64, Vec<TopicPartition>)>,
    /// Partitions for `on_partitions_lost`.
    lost: Vec<TopicPartition>,
    /// The callback that runs, and since when.
    running: Option<(ListenerCall, Instant)>,
    /// The application has dropped the consumer, so there is no listener and no drain to wait for.
    is_detached: bool,
}

#[derive(Clone)]
pub(crate) struct ListenerCall {
    pub(crate) callback: Callback,
    pub(crate) partitions: Vec<TopicPartition>,
}

impl Reconciler {
    pub(super) fn handle_assignment(
        &mut self,
        cx: &ConsumerContext,
        assignment: BTreeSet<TopicPartition>,
    ) {
        cx.meter.add(Metric::Rebalances, 1);
        self.unannounced.get_or_insert_default();
        self.set_target(assignment);
    }

    pub(super) fn set_target(&mut self, target: BTreeSet<TopicPartition>) {
        self.target = target;
        self.compared_at = None;
    }

    pub(super) fn step(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        commits: &mut CommitQueue,
        subscription: &Subscription,
    ) {
        for (_, released) in self
            .committing
            .extract_if(.., |(number, _)| commits.has_ended(*number))
        {
            for name in &released {
                partitions.remove(name);
            }
            self.compared_at = None;
        }
        if self.is_outdated(subscription) {
            self.compared_at = Some(subscription.revision());
            commits.refuse_stale(cx, partitions, None);
            self.revoke_unwanted(cx, partitions, subscription);
            self.add_missing(cx, partitions, subscription);
        }
        self.check_drain(cx, partitions);

        // The listener does not hear of partitions that come from `assign`.
        if self.is_detached || !subscription.is_group() {
            while self.running.is_some() || self.start_callback(cx.now()).is_some() {
                self.finish_callback(cx, partitions, commits);
            }
        }
    }

    fn revoke_unwanted(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        subscription: &Subscription,
    ) {
        let is_wanted =
            |name: &TopicPartition| self.target.contains(name) && subscription.covers(name);
        // A partition that the listener has not heard of goes without a callback.
        if let Some(unannounced) = &mut self.unannounced {
            for name in unannounced.iter().filter(|name| !is_wanted(name)) {
                partitions.remove(name);
            }
            unannounced.retain(is_wanted);
        }
        if subscription.is_ending() {
            self.unannounced = None;
        }

        let mut revoked = Vec::new();
        for (name, partition) in partitions.edit_all() {
            if partition.stage() == PartitionStage::Active && !is_wanted(name) {
                partition.set_stage(PartitionStage::Revoking);
                revoked.push(name.clone());
            }
        }
        if !revoked.is_empty() {
            self.revoking.extend(revoked.iter().cloned());
            // The rebalance timeout runs from the first revoke, so a second does not extend the
            // drain.
            self.drain_deadline
                .get_or_insert(cx.now() + cx.options.drain_timeout);
            cx.emit(ConsumerEvent::RevocationPending {
                partitions: revoked,
            });
        }
    }

    fn add_missing(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        subscription: &Subscription,
    ) {
        for name in &self.target {
            if subscription.covers(name) && partitions.get(name).is_none() {
                partitions.add(name.clone(), PartitionStage::New, &cx.metadata);
                self.unannounced
                    .get_or_insert_default()
                    .insert(name.clone());
                // A member that held none of a topic's partitions has had no error to tell it that
                // the topic was recreated.
                cx.refresh_metadata();
            }
        }
    }

    fn check_drain(&mut self, cx: &mut ConsumerContext, partitions: &AssignedPartitions) {
        let Some(deadline) = self.drain_deadline else {
            return;
        };
        let deadline = deadline.min(self.latest_drain_deadline.unwrap_or(deadline));
        let mut undrained = Vec::new();
        for name in &self.revoking {
            let ledger = partitions
                .get(name)
                .and_then(|partition| partition.progress.ledger());
            if let Some(ledger) = ledger
                && ledger.has_live_acks()
            {
                undrained.push((name, ledger));
            }
        }
        if !undrained.is_empty() && !self.is_detached && !cx.clock.poll_deadline(deadline) {
            return;
        }
        for (name, ledger) in undrained {
            if let Some(offsets) = ledger.may_repeat() {
                cx.emit(ConsumerEvent::DrainTimedOut {
                    partition: name.clone(),
                    offsets,
                });
            }
        }
        self.drain_deadline = None;
    }

    /// One callback runs at a time: a loss first, then a revoke, then an assignment.
    pub(super) fn start_callback(&mut self, now: Instant) -> Option<ListenerCall> {
        if self.running.is_some() {
            return None;
        }
        let call = if !self.lost.is_empty() {
            ListenerCall {
                callback: Callback::Lost,
                partitions: mem::take(&mut self.lost),
            }
        } else if !self.revoking.is_empty() && !self.is_draining() {
            ListenerCall {
                callback: Callback::Revoked,
                partitions: Vec::from_iter(mem::take(&mut self.revoking)),
            }
        } else {
            ListenerCall {
                callback: Callback::Assigned,
                partitions: Vec::from_iter(self.unannounced.take()?),
            }
        };
        self.running = Some((call.clone(), now));
        Some(call)
    }

    /// A partition that was lost while the callback ran is not held, and cannot be assigned again
    /// before the listener has heard of the loss.
    pub(super) fn finish_callback(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        commits: &mut CommitQueue,
    ) {
        self.compared_at = None;
        let Some((
            ListenerCall {
                callback,
                partitions: mut names,
            },
            _,
        )) = self.running.take()
        else {
            return;
        };
        match callback {
            Callback::Assigned => set_stage(partitions, &names, PartitionStage::Active),
            Callback::Revoked => {
                names.retain(|name| partitions.get(name).is_some());
                commits.push_before_release(cx, partitions, &names);
                set_stage(partitions, &names, PartitionStage::Released);
                self.committing.push((commits.last_number(), names));
            }
            Callback::Lost => {}
        }
    }

    /// Drops every partition at once, with no drain and no commit.
    pub(super) fn lose(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        cause: &Error,
    ) {
        let lost: Vec<_> = partitions
            .names()
            .filter(|name| self.is_announced(name))
            .cloned()
            .collect();
        partitions.clear();
        *self = Self {
            lost: mem::take(&mut self.lost),
            running: self.running.take(),
            is_detached: self.is_detached,
            ..Self::default()
        };
        if !lost.is_empty() {
            cx.meter.add(Metric::PartitionsLost, lost.len());
            self.lost.extend(lost.iter().cloned());
            cx.emit(ConsumerEvent::PartitionsLost {
                partitions: lost,
                cause: cause.clone(),
            });
        }
    }

    pub(super) fn end_drains_by(&mut self, deadline: Instant) {
        self.latest_drain_deadline = Some(deadline);
    }

    pub(super) fn detach(&mut self) {
        self.is_detached = true;
    }

    /// Whether the target must be compared with what is held.
    pub(super) fn is_outdated(&self, subscription: &Subscription) -> bool {
        self.compared_at != Some(subscription.revision())
    }

    /// Whether no partition is on its way in or out.
    pub(super) fn is_reconciled(&self) -> bool {
        self.unannounced.is_none()
            && self.revoking.is_empty()
            && self.committing.is_empty()
            && !self.is_listener_behind()
    }

    pub(super) fn is_announced(&self, name: &TopicPartition) -> bool {
        self.unannounced
            .as_ref()
            .is_none_or(|names| !names.contains(name))
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drain_deadline.is_some()
    }

    /// Whether a callback runs, or the listener has not heard of a loss.
    pub(super) fn is_listener_behind(&self) -> bool {
        !self.lost.is_empty() || self.running.is_some()
    }

    /// Whether a callback runs, or is yet to.
    pub(super) fn has_news_for_listener(&self) -> bool {
        self.is_listener_behind() || !self.revoking.is_empty() || self.unannounced.is_some()
    }

    pub(super) fn has_unreported_loss(&self) -> bool {
        !self.lost.is_empty()
            || self
                .running
                .as_ref()
                .is_some_and(|(call, _)| call.callback == Callback::Lost)
    }

    pub(super) fn callback_started(&self) -> Option<Instant> {
        self.running.as_ref().map(|&(_, started)| started)
    }
}

fn set_stage(partitions: &mut AssignedPartitions, names: &[TopicPartition], stage: PartitionStage) {
    for name in names {
        if let Some(partition) = partitions.edit(name) {
            partition.set_stage(stage);
        }
    }
}
