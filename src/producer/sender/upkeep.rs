//! What the sender does now and then: it sets idle topics aside, forgets dead ones, and warns of stuck ones.

use std::{mem, time::Instant};

use super::{Sender, with_silence};
use crate::{
    error::{ErrorCode, ErrorKind},
    producer::{TimeoutCause, shared::ProducerState, stalls},
};

impl Sender {
    /// Takes idle topics out of the refreshes. Their partitions stay known, so that the next send need not wait.
    pub(super) fn sweep(&mut self, state: &mut ProducerState, now: Instant) {
        self.next_sweep = now + self.shared.options.metadata_max_idle;
        state.stalls.forget_past(now);
        self.dead_topics.clear();
        for topic in state.accumulator.find_idle_topics() {
            self.shared.network.track_as_idle(&topic);
            let is_dead = |code: ErrorCode| {
                code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                    || (code != ErrorCode::NONE && !code.is_retriable())
            };
            if self
                .metadata
                .topic(&topic)
                .is_none_or(|known| is_dead(known.error))
            {
                self.dead_topics.push(topic);
            }
        }
    }

    /// The topic may yet turn out to exist. Its sequences would then start at 0 again, which takes a new epoch.
    pub(super) fn remove_dead_topics(&mut self, state: &mut ProducerState) {
        if self.dead_topics.is_empty()
            || state
                .transactions
                .as_mut()
                .is_some_and(|it| !it.release_sequences())
        {
            return;
        }
        for topic in mem::take(&mut self.dead_topics) {
            let Some(slots) = state.accumulator.slots_if_idle(&topic) else {
                continue;
            };
            let mut queues = slots
                .iter()
                .filter_map(|&slot| self.queues.get(slot)?.as_ref());
            if queues.any(|queue| queue.awaits_answer() || queue.offer.is_some()) {
                continue;
            }
            for &slot in slots {
                let queue = self.queues.get_mut(slot).and_then(Option::take);
                if let Some(producer) = queue.and_then(|queue| queue.producer()) {
                    self.identity.retire(producer);
                }
            }
            state.accumulator.remove_topic(&topic);
            self.shared.network.untrack(&topic);
        }
        // A transactional producer may now have a new epoch to fetch.
        self.shared.wake_sender.notify_one();
    }

    pub(super) fn warn_of_stalls(&mut self, now: Instant) {
        if now < self.next_stall_check {
            return;
        }
        self.next_stall_check = now + stalls::CHECK_EVERY;
        for queue in self
            .ready_set
            .busy_slots()
            .filter_map(|slot| self.queues[slot].as_ref())
        {
            if queue
                .written_at
                .is_some_and(|at| now < at + stalls::CHECK_EVERY)
            {
                continue;
            }
            let Some(context) = queue
                .oldest_batch_context()
                .map(|context| with_silence(context, &self.brokers))
            else {
                continue;
            };
            if matches!(
                context.likeliest_cause(now),
                TimeoutCause::Backlog | TimeoutCause::LimitTooShort
            ) {
                continue;
            }
            let topic = queue.partition.topic();
            self.shared.note_stall(topic, now, || {
                let headline =
                    format_args!("the oldest batch for {} has no outcome", queue.partition);
                context.error(ErrorKind::Timeout, headline, now, &self.metadata)
            });
        }
    }
}
