//! Brings the partitions held in line with those that the group assigns, the same way under every protocol.
//!
//! A partition that must go stops delivering, drains its acks, is shown to the listener, is committed, and only then
//! is released. The member reports it as owned until then, so no one else gets it earlier.

use std::{collections::BTreeSet, mem::take, time::Instant};

use super::{
    commits::Commits,
    context::Context,
    partitions::{Partitions, Stage},
    subscription::Subscription,
};
use crate::{
    consumer::events::ConsumerEvent, error::Error, metrics::Metric, types::TopicPartition,
};

type Names = BTreeSet<TopicPartition>;

/// A call of the listener.
#[derive(Clone, Copy)]
pub(in crate::consumer) enum Callback {
    Assigned,
    Revoked,
    Lost,
}

#[derive(Default)]
pub(super) struct Handover {
    target: Names,
    /// The subscription's revision when the target was last compared with what is held.
    compared: Option<u64>,
    /// Partitions that the listener has yet to hear of. It hears of an assignment that adds none, too.
    unannounced: Option<Names>,
    draining: Names,
    /// `None` once the drain is over.
    drain_deadline: Option<Instant>,
    /// Partitions to release when the numbered commit has ended.
    committing: Vec<(u64, Vec<TopicPartition>)>,
    lost: Vec<TopicPartition>,
    running: Option<(Callback, Vec<TopicPartition>, Instant)>,
    /// When a drain must end, so that `close` keeps its deadline.
    pub(super) drain_by: Option<Instant>,
    /// The application has dropped the consumer, so there is no listener and no drain to wait for.
    pub(super) detached: bool,
}

impl Handover {
    pub(super) fn target(&self) -> &Names {
        &self.target
    }

    /// Takes an assignment from the group.
    pub(super) fn assign(&mut self, cx: &mut Context, target: Names) {
        cx.meter.add(Metric::Rebalances, 1);
        self.unannounced.get_or_insert_default();
        self.aim_at(target);
    }

    pub(super) fn aim_at(&mut self, target: Names) {
        (self.target, self.compared) = (target, None);
    }

    pub(super) fn is_unannounced(&self, name: &TopicPartition) -> bool {
        self.unannounced
            .as_ref()
            .is_some_and(|names| names.contains(name))
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drain_deadline.is_some()
    }

    /// Whether any partition is on its way in or out.
    pub(super) fn is_moving(&self) -> bool {
        self.unannounced.is_some()
            || !self.draining.is_empty()
            || !self.committing.is_empty()
            || !self.is_quiet()
    }

    /// Whether no callback runs, and the listener knows of every loss.
    pub(super) fn is_quiet(&self) -> bool {
        self.lost.is_empty() && self.running.is_none()
    }

    pub(super) fn has_unreported_loss(&self) -> bool {
        !self.lost.is_empty() || matches!(self.running, Some((Callback::Lost, ..)))
    }

    pub(super) fn callback_started(&self) -> Option<Instant> {
        self.running.as_ref().map(|&(.., started)| started)
    }

    pub(super) fn step(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        commits: &mut Commits,
        topics: &Subscription,
    ) {
        for (_, names) in self
            .committing
            .extract_if(.., |(number, _)| commits.has_ended(*number))
        {
            names.iter().for_each(|name| partitions.remove(name));
            self.compared = None;
        }
        if self.compared.replace(topics.revision) != Some(topics.revision) {
            commits.refuse_stale(cx, partitions, None);
            self.compare(cx, partitions, topics);
        }
        self.check_drain(cx, partitions);

        // Partitions from `assign` are none of the listener's business.
        if self.detached || !topics.is_group() {
            while self.running.is_some() || self.start_callback(cx).is_some() {
                self.end_callback(cx, partitions, commits);
            }
        }
    }

    fn compare(&mut self, cx: &mut Context, partitions: &mut Partitions, topics: &Subscription) {
        let wanted = |name: &TopicPartition| self.target.contains(name) && topics.covers(name);
        if let Some(unannounced) = &mut self.unannounced {
            unannounced
                .iter()
                .filter(|name| !wanted(name))
                .for_each(|name| partitions.remove(name));
            unannounced.retain(wanted);
        }
        self.unannounced.take_if(|_| topics.ending);

        let mut revoked = Vec::new();
        for (name, partition) in partitions
            .iter_mut()
            .filter(|(name, it)| it.stage == Stage::Active && !wanted(name))
        {
            partition.stage = Stage::Leaving;
            partition.discard_fetched();
            partition.ledger.as_ref().inspect(|ledger| ledger.revoke());
            revoked.push(name.clone());
        }
        if !revoked.is_empty() {
            self.draining.extend(revoked.iter().cloned());
            // The broker's clock runs from the first revoke, so a second one does not extend the drain.
            self.drain_deadline
                .get_or_insert(cx.now + cx.options.drain_timeout);
            cx.emit(ConsumerEvent::RevocationPending {
                partitions: revoked,
            });
        }
        for name in self.target.iter().filter(|name| topics.covers(name)) {
            if partitions.get(name).is_none() {
                partitions.add(name.clone(), Stage::New, &cx.metadata);
                // Nothing has made a member that held none of a topic's partitions notice that it was recreated.
                cx.needs_metadata = true;
                self.unannounced
                    .get_or_insert_default()
                    .insert(name.clone());
            }
        }
    }

    fn check_drain(&mut self, cx: &mut Context, partitions: &Partitions) {
        let Some(deadline) = self
            .drain_deadline
            .map(|at| self.drain_by.unwrap_or(at).min(at))
        else {
            return;
        };
        let ledgers = || {
            self.draining
                .iter()
                .filter_map(|name| Some((name, partitions.get(name)?.ledger.as_ref()?)))
        };
        if ledgers().any(|(_, ledger)| ledger.has_live_acks())
            && !self.detached
            && !cx.due(deadline)
        {
            return;
        }
        for (name, ledger) in ledgers().filter(|(_, ledger)| ledger.has_live_acks()) {
            if let Some(offsets) = ledger.may_repeat() {
                cx.emit(ConsumerEvent::DrainTimedOut {
                    partition: name.clone(),
                    offsets,
                });
            }
        }
        self.drain_deadline = None;
    }

    pub(super) fn start_callback(
        &mut self,
        cx: &Context,
    ) -> Option<(Callback, Vec<TopicPartition>)> {
        let (callback, names) = if self.running.is_some() {
            return None;
        } else if !self.lost.is_empty() {
            (Callback::Lost, take(&mut self.lost))
        } else if !self.draining.is_empty() && !self.is_draining() {
            (
                Callback::Revoked,
                take(&mut self.draining).into_iter().collect(),
            )
        } else {
            (
                Callback::Assigned,
                self.unannounced.take()?.into_iter().collect(),
            )
        };
        self.running = Some((callback, names.clone(), cx.now));
        Some((callback, names))
    }

    /// Whatever was lost while the callback ran is no longer held, and cannot be back before the listener knows.
    pub(super) fn end_callback(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        commits: &mut Commits,
    ) {
        match self.running.take() {
            Some((Callback::Assigned, names, _)) => partitions.set_stage(&names, Stage::Active),
            Some((Callback::Revoked, mut names, _)) => {
                names.retain(|name| partitions.get(name).is_some());
                commits.push_last(cx, partitions, &names);
                partitions.set_stage(&names, Stage::Released);
                self.committing.push((commits.last_number(), names));
            }
            _ => {}
        }
        self.compared = None;
        cx.needs_step = true;
    }

    pub(super) fn lose(&mut self, cx: &mut Context, partitions: &mut Partitions, cause: &Error) {
        let unannounced = self.unannounced.take().unwrap_or_default();
        let lost: Vec<_> = partitions
            .names()
            .filter(|name| !unannounced.contains(name))
            .cloned()
            .collect();
        partitions.clear();
        *self = Self {
            lost: take(&mut self.lost),
            running: self.running.take(),
            detached: self.detached,
            ..Self::default()
        };
        if !lost.is_empty() {
            cx.needs_step = true;
            cx.meter.add(Metric::PartitionsLost, lost.len());
            self.lost.extend(lost.iter().cloned());
            cx.emit(ConsumerEvent::PartitionsLost {
                partitions: lost,
                cause: cause.clone(),
            });
        }
    }
}
