//! What the sender does now and then: it sets idle topics aside, forgets dead ones, and reports
//! stuck ones.

use std::{mem, time::Instant};

use super::{Sender, SenderAction};
use crate::{
    error::ErrorCode,
    producer::{TimeoutCause, batch::PartitionSlot, shared::ProducerState, stalls},
};

impl Sender {
    /// Takes topics that were unused for `metadata.max.idle.ms` out of the refreshes (KIP-526).
    /// Their partitions stay known, so that the next send need not wait.
    pub(super) fn sweep_idle_topics(&mut self, state: &mut ProducerState, now: Instant) {
        self.next_sweep = now + self.options.metadata_max_idle;
        self.dead_topics.clear();
        for topic in state.accumulator.find_idle_topics() {
            let is_dead = match self.metadata.topic(&topic).map(|known| known.error) {
                None | Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => true,
                Some(ErrorCode::NONE) => false,
                Some(code) => !code.is_retriable(),
            };
            if is_dead {
                self.dead_topics.push(topic.clone());
            }
            self.actions
                .push_back(SenderAction::TrackTopicAsIdle(topic));
        }
    }

    /// A dead topic may yet turn out to exist. Its sequences would then start at 0 again, so
    /// forgetting them takes a new epoch.
    pub(super) fn remove_dead_topics(&mut self, state: &mut ProducerState) {
        if self.dead_topics.is_empty() {
            return;
        }
        if let Some(manager) = &mut state.transactions {
            if !manager.release_sequences() {
                return;
            }
            self.must_ask_manager = true;
        }
        for topic in mem::take(&mut self.dead_topics) {
            let Some(slots) = state.accumulator.slots_if_idle(&topic) else {
                continue;
            };
            if slots.iter().any(|&slot| self.is_held_by_a_node(slot)) {
                continue;
            }
            for &slot in slots {
                if let Some(queue) = self.queues.get_mut(slot).and_then(Option::take)
                    && let Some(producer) = queue.producer()
                {
                    self.identity.retire(producer);
                }
            }
            state.accumulator.remove_topic(&topic);
            self.meter.retain_topics(|other| other != &*topic);
            self.actions.push_back(SenderAction::UntrackTopic(topic));
        }
    }

    /// Whether a request in flight or an offer names the slot, which then cannot be used again yet.
    fn is_held_by_a_node(&self, slot: PartitionSlot) -> bool {
        match self.queues.get(slot) {
            Some(Some(queue)) => queue.awaits_response() || queue.offer.is_some(),
            _ => false,
        }
    }

    pub(super) fn report_stalls(&mut self, now: Instant) {
        if now < self.next_stall_check {
            return;
        }
        self.next_stall_check = now + stalls::CHECK_EVERY;
        for slot in self.ready_set.busy_slots() {
            let written_at = self.queues[slot]
                .as_ref()
                .and_then(|queue| queue.written_at);
            if written_at.is_some_and(|at| now < at + stalls::CHECK_EVERY) {
                continue;
            }
            let Some(context) = self.oldest_batch_context(slot) else {
                continue;
            };
            let cause = context.likeliest_cause(now);
            if !matches!(cause, TimeoutCause::Backlog | TimeoutCause::LimitTooShort) {
                self.actions
                    .push_back(SenderAction::ReportStall(Box::new(context)));
            }
        }
    }
}
