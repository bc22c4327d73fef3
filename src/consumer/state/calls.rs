//! The application's calls other than `poll`, as changes of the state.

use std::{collections::BTreeSet, time::Instant};

use tokio::sync::oneshot;

use super::ConsumerState;
use crate::{
    consumer::{
        Events, MemberState,
        action::Offsets,
        partitions::{PartitionState, StartPoint, not_assigned},
    },
    error::{Error, Result},
    group::SubscriptionType,
    types::{GroupMetadata, TopicPartition},
};

impl ConsumerState {
    pub(crate) fn subscribe(&mut self, kind: SubscriptionType) -> Result<()> {
        self.cx.errors.check_not_fatal()?;
        self.coordinator.subscribe(&self.cx, kind)
    }

    pub(crate) fn assign(&mut self, names: BTreeSet<TopicPartition>) -> Result<()> {
        self.cx.errors.check_not_fatal()?;
        self.coordinator
            .assign(&mut self.cx, &mut self.partitions, names)
    }

    pub(crate) fn start_unsubscribing(&mut self) {
        self.cx.errors.start_closing(self.has_stopped);
        self.coordinator.start_unsubscribing();
    }

    /// Unsubscribes for good. It stops waiting for acks at `drain_by`, and for everything but the
    /// leave at `leave_by`.
    pub(crate) fn start_closing(&mut self, drain_by: Instant, leave_by: Instant) {
        self.start_unsubscribing();
        self.coordinator.end_drains_by(drain_by);
        self.leave_by = Some(leave_by.min(self.leave_by.unwrap_or(leave_by)));
    }

    /// The application has dropped the consumer.
    pub(crate) fn detach(&mut self, leave_by: Instant) {
        self.coordinator.detach();
        self.start_closing(self.cx.now(), leave_by);
    }

    /// Once an unsubscribe or a close is over: what went wrong on the way.
    pub(crate) fn finish_unsubscribing(&mut self) -> Option<Result<()>> {
        if self.is_at_rest() {
            self.coordinator.finish_unsubscribing();
            Some(self.cx.errors.finish_closing())
        } else if self.has_stopped {
            Some(self.cx.errors.check_not_fatal())
        } else {
            None
        }
    }

    pub(crate) fn commit_positions(&mut self, waiter: oneshot::Sender<Result<()>>) {
        self.coordinator
            .commit_positions(&mut self.cx, &mut self.partitions, waiter);
    }

    pub(crate) fn commit_offsets(&mut self, offsets: Offsets, waiter: oneshot::Sender<Result<()>>) {
        self.coordinator
            .commit_offsets(&mut self.cx, &mut self.partitions, offsets, waiter);
    }

    pub(crate) fn seek(&mut self, names: &[&TopicPartition], start: StartPoint) -> Result<()> {
        self.edit_partitions(names, |partition| partition.seek(start))?;
        self.cx.errors.forget_partitions(names);
        Ok(())
    }

    pub(crate) fn set_paused(&mut self, names: &[&TopicPartition], is_paused: bool) -> Result<()> {
        self.edit_partitions(names, |partition| partition.set_paused(is_paused))
    }

    /// Changes all of the partitions, or if one is not assigned, none.
    fn edit_partitions(
        &mut self,
        names: &[&TopicPartition],
        change: impl Fn(&mut PartitionState),
    ) -> Result<()> {
        self.cx.errors.check_not_fatal()?;
        if let Some(name) = names
            .iter()
            .find(|name| self.partitions.get(name).is_none())
        {
            return Err(not_assigned(name));
        }
        for &name in names {
            if let Some(partition) = self.partitions.edit(name) {
                change(partition);
            }
            self.partitions.mark_ready(name.clone());
        }
        Ok(())
    }

    /// `None` while the position is being looked up.
    pub(crate) fn position(&mut self, name: &TopicPartition) -> Result<Option<i64>> {
        self.cx.errors.check_not_fatal()?;
        let partition = self
            .partitions
            .get_mut(name)
            .ok_or_else(|| not_assigned(name))?;
        if let Some(position) = partition.position.get() {
            return Ok(Some(position.offset));
        }
        if let Some(error) = partition.halted_at() {
            return Err(error.clone());
        }
        // Each step wakes the caller, who must not cause another step by asking again.
        if !partition.position.is_awaited() {
            partition.position.set_awaited();
            self.partitions.mark_dirty();
        }
        Ok(None)
    }

    pub(crate) fn lag(&self, name: &TopicPartition) -> Option<i64> {
        self.partitions.get(name)?.lag()
    }

    /// The partitions that the application has been told of.
    pub(crate) fn assignment(&self) -> Vec<TopicPartition> {
        self.partitions
            .names()
            .filter(|name| self.coordinator.is_announced(name))
            .cloned()
            .collect()
    }

    pub(crate) fn paused(&self) -> Vec<TopicPartition> {
        let mut paused = Vec::new();
        for (name, partition) in self.partitions.iter() {
            if partition.is_paused() || partition.halted_at().is_some() {
                paused.push(name.clone());
            }
        }
        paused
    }

    pub(crate) fn subscription(&self) -> Vec<String> {
        let subscription = self.coordinator.subscription();
        if !subscription.is_group() {
            return Vec::new();
        }
        subscription.topics().iter().cloned().collect()
    }

    pub(crate) fn group_metadata(&self) -> GroupMetadata {
        self.coordinator.group_metadata()
    }

    pub(crate) fn member_state(&self) -> MemberState {
        self.coordinator.member_state(&self.cx)
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started
    }

    pub(crate) fn stalls(&self) -> Vec<Error> {
        self.stalls.errors()
    }

    pub(crate) fn subscribe_to_events(&mut self) -> Events {
        self.cx.subscribe_to_events()
    }

    /// To explain a call's timeout with.
    pub(crate) fn last_retried_failure(&self) -> Option<Error> {
        self.cx.errors.last_retried().cloned()
    }
}
