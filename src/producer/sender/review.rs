//! The review of one partition: what has expired, what it waits for, and whether its next batch can
//! go.

use std::{collections::BTreeMap, mem, time::Instant};

use super::{Sender, SenderAction, node::LeaderNode, queue::PartitionQueue};
use crate::{
    error::{Error, ErrorKind, Result},
    network::Metadata,
    producer::{
        Wait,
        batch::PartitionSlot,
        send::permanent_failure,
        timeout::{TimeoutContext, counted},
    },
};

impl Sender {
    pub(super) fn review_due_queues(&mut self, now: Instant) {
        for node in self.nodes.values_mut() {
            if node.throttled_until.is_some_and(|until| until <= now) {
                node.throttled_until = None;
                self.ready_set.mark_all_dirty();
            }
        }
        let mut queues = mem::take(&mut self.queues);
        for slot in self.ready_set.take_due(now) {
            let alarm = match &mut queues[slot] {
                Some(queue) => self.review(slot, queue, now),
                None => None,
            };
            self.ready_set.set_alarm(slot, alarm);
        }
        self.queues = queues;
    }

    /// Returns when time alone calls for the next review: never, for a queue without batches.
    fn review(
        &mut self,
        slot: PartitionSlot,
        queue: &mut PartitionQueue,
        now: Instant,
    ) -> Option<Instant> {
        if let Some((leader, offer)) = queue.offer.take()
            && let Some(node) = self.nodes.get_mut(&leader)
        {
            node.withdraw(slot, offer);
        }
        self.follow_leader(queue);
        self.expire_batches(queue, now);
        if queue.retry_at.is_some_and(|at| at <= now) {
            queue.retry_at = None;
        }
        let wait = match self.offer_next_batch(slot, queue, now) {
            Ok(wait) => wait,
            Err(refusal) => {
                // The open batch fails at the next review, once it is sealed.
                if let Some((opening, _)) = &queue.open {
                    self.to_seal.push((slot, opening.id));
                }
                queue.fail_waiting(&refusal, &mut self.completed);
                Wait::Queued
            }
        };
        queue.conditions.stopwatch.switch(wait, now);
        let deadline = queue.deadline(self.options.delivery_timeout)?;
        match queue.retry_at {
            Some(retry_at) => Some(retry_at.min(deadline)),
            None => Some(deadline),
        }
    }

    fn follow_leader(&mut self, queue: &mut PartitionQueue) {
        let leader = self.metadata.leader(&queue.partition);
        queue.conditions.leader_error = leader.err();
        if let Ok(leader) = leader
            && queue.conditions.broker != Some(leader)
        {
            queue.conditions.broker = Some(leader);
            // The backoff was for the former leader (KIP-951).
            queue.retry_at = None;
        }
        // A former leader that is cut off from its followers holds each request for a whole
        // timeout, one after the other, and the partition cannot move before the last.
        if let Some(former) = queue.awaited_former_leader()
            && let Some(node) = self.nodes.get_mut(&former)
            && node.is_timing_out
        {
            node.is_timing_out = false;
            let reason = "the broker times out on a partition that it no longer leads";
            self.actions.push_back(SenderAction::Disconnect {
                node: former,
                reason,
            });
        }
    }

    /// Fails the batches that have used up `delivery.timeout.ms`, in flight or not (KIP-91).
    fn expire_batches(&mut self, queue: &mut PartitionQueue, now: Instant) {
        let timeout = self.options.delivery_timeout;
        if queue
            .deadline(timeout)
            .is_none_or(|deadline| now < deadline)
        {
            return;
        }
        if let Some((opening, _)) = &queue.open
            && opening.origin.started + timeout <= now
        {
            self.to_seal.push((opening.slot, opening.id));
        }
        let explain = |context| {
            let context = with_leader_silence(context, &self.nodes);
            give_up_error(
                &context,
                ErrorKind::Timeout,
                "delivery.timeout.ms passed",
                now,
                &self.metadata,
            )
        };
        queue.expire(Some(now - timeout), explain, &mut self.completed);
    }

    /// Offers the queue's next batch to its leader if it can go, and says what the partition waits
    /// for. An error means that waiting is of no use.
    fn offer_next_batch(
        &mut self,
        slot: PartitionSlot,
        queue: &mut PartitionQueue,
        now: Instant,
    ) -> Result<Wait> {
        if queue.is_idle() {
            return Ok(Wait::Queued);
        }
        if let Some(refusal) = &self.permit.refusal {
            return Err(refusal.clone());
        }
        let Some(leader) = queue.conditions.leader() else {
            return self.wait_for_leader(queue);
        };
        let is_admitted = self.admit(slot, queue)?;

        let node = self
            .nodes
            .entry(leader)
            .or_insert_with(|| LeaderNode::new(leader));
        if let Some(failure) = node.permanent_failure() {
            return Err(failure.clone());
        }
        if !node.is_connected() {
            if node.start_connecting(now) {
                self.actions
                    .push_back(SenderAction::Connect { node: leader });
            }
            if let Some(failure) = &node.connect_failure {
                queue.conditions.last_error = Some(failure.clone());
            }
            return Ok(Wait::Connecting);
        }
        if node.throttled_until.is_some() {
            return Ok(Wait::Throttled);
        }
        if queue.retry_at.is_some() {
            return Ok(Wait::Backoff);
        }
        if !is_admitted {
            return Ok(Wait::Coordinator);
        }

        if let Some(offer) = queue.next_offer()
            && queue.has_window(leader, now)
        {
            node.offer(slot, offer);
            queue.offer = Some((leader, offer));
        }
        if queue.awaits_response() {
            Ok(Wait::InFlight)
        } else {
            Ok(Wait::Queued)
        }
    }

    fn wait_for_leader(&mut self, queue: &mut PartitionQueue) -> Result<Wait> {
        let topic = &queue.partition.topic;
        self.actions
            .push_back(SenderAction::RefreshTopic(topic.clone()));
        if queue.conditions.last_error.is_none() {
            queue.conditions.last_error = self.metadata.failure.clone();
        }
        match permanent_failure(&self.metadata, topic) {
            Some(failure) => Err(failure),
            None => Ok(Wait::Metadata),
        }
    }

    /// Whether the queue has what it needs from a coordinator: an epoch, and its place in the
    /// transaction.
    fn admit(&mut self, slot: PartitionSlot, queue: &mut PartitionQueue) -> Result<bool> {
        if self.permit.covers(slot) && queue.align_epoch(&mut self.identity) {
            return Ok(true);
        }
        if let Some(failure) = self.producer_id_retry.cause() {
            if !failure.is_retriable() {
                return Err(failure.clone());
            }
            queue.conditions.last_error = Some(failure.clone());
        } else if let Some(failure) = &self.permit.last_failure {
            queue.conditions.last_error = Some(failure.clone());
        }
        self.fetch_producer_id_if_needed();
        Ok(false)
    }

    /// What holds up the partition's first batch, if it has one.
    pub(super) fn oldest_batch_context(&self, slot: PartitionSlot) -> Option<TimeoutContext> {
        let context = self.queues.get(slot)?.as_ref()?.oldest_batch_context()?;
        Some(with_leader_silence(context, &self.nodes))
    }
}

/// Adds how long the partition's leader has been silent.
pub(super) fn with_leader_silence(
    mut context: TimeoutContext,
    nodes: &BTreeMap<i32, LeaderNode>,
) -> TimeoutContext {
    if let Some(leader) = context.conditions.leader()
        && let Some(node) = nodes.get(&leader)
    {
        context.conditions.silent_since = node.silent_since;
    }
    context
}

/// The error of a batch that the sender gives up for `reason`.
pub(super) fn give_up_error(
    context: &TimeoutContext,
    kind: ErrorKind,
    reason: &str,
    now: Instant,
    metadata: &Metadata,
) -> Error {
    let in_doubt = context.history.in_doubt || context.history.in_flight_since.is_some();
    let result = if in_doubt {
        "may or may not have been written"
    } else {
        "not written"
    };
    let partition = context
        .partition
        .as_ref()
        .map(ToString::to_string)
        .unwrap_or_default();
    let records = counted(context.records, "record");
    let headline = format_args!("{records} for {partition} {result}: {reason}");
    context.error(kind, headline, now, metadata)
}
