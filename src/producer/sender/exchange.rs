//! The parts of the sender's step that run under the producer's lock. They cost per batch, and
//! neither encode nor compress.

use std::{mem, sync::Arc, time::Instant};

use rand::Rng;

use super::{
    Sender, SenderAction,
    review::{give_up_error, with_leader_silence},
};
use crate::{
    error::{ErrorKind, Recovery, Result},
    log,
    metrics::{Metric, Timing},
    network::Metadata,
    producer::{
        accumulator::AccumulatorEvent,
        identity::ProducerIdentity,
        shared::{ProducerState, closed},
    },
};

impl Sender {
    /// Returns whether a call that waits on the state may find it changed. Call
    /// [`wake_deliveries`](Self::wake_deliveries) once the lock is released.
    pub(super) fn exchange(
        &mut self,
        state: &mut ProducerState,
        metadata: Arc<Metadata>,
        now: Instant,
    ) -> bool {
        self.hand_over_txn_response(state, now);
        let has_new_metadata = metadata.version != self.metadata.version;
        if has_new_metadata {
            state.accumulator.update_partitions(&metadata);
            self.metadata = metadata;
            self.ready_set.mark_all_dirty();
        }
        for topic in state.accumulator.woken_topics.drain(..) {
            self.actions.push_back(SenderAction::TrackTopic(topic));
        }
        if now >= self.next_sweep {
            self.sweep_idle_topics(state, now);
        }
        let has_freed_memory = !self.completed.settled.is_empty()
            || self.completed.growth.iter().any(|&(_, growth)| growth < 0);
        self.record_outcomes(state, now);
        for (slot, id) in self.to_seal.drain(..) {
            state.accumulator.seal(slot, id);
        }
        state
            .accumulator
            .take_events(&mut self.accumulator_events, now);
        self.pressure = state.accumulator.budget.pressure();
        self.advance_transaction(state, now);
        self.remove_dead_topics(state);
        has_new_metadata || has_freed_memory || state.transactions.is_some()
    }

    /// Drops the batches whose results the last exchange recorded. That wakes their deliveries and
    /// recycles their buffers, neither of which belongs under the lock.
    pub(super) fn wake_deliveries(&mut self) {
        self.completed.settled.clear();
    }

    /// Returns when to step again if nothing happens, or `None` once the producer is closed.
    pub(super) fn finish_step(&self, state: &mut ProducerState, now: Instant) -> Option<Instant> {
        let oldest_slot = state.accumulator.oldest_slot();
        state.bottleneck = oldest_slot.and_then(|slot| self.oldest_batch_context(slot));

        let mut wake_at = self.wake_at;
        let mut is_at_rest = true;
        if !state.accumulator.is_empty() {
            is_at_rest = false;
            wake_at = wake_at.min(self.next_stall_check);
        }
        if let Some(manager) = &state.transactions {
            is_at_rest = is_at_rest && manager.is_at_rest();
            if let Some(deadline) = manager.deadline() {
                wake_at = wake_at.min(deadline);
            }
        }
        if let Some(stall_end) = state.stalls.next_end() {
            wake_at = wake_at.min(stall_end);
        }
        if let Some(close_by) = state.close_by {
            if is_at_rest || now >= close_by {
                return None;
            }
            wake_at = wake_at.min(close_by);
        }
        Some(state.accumulator.sender_sleeps(wake_at))
    }

    /// Gives every record and every waiting call its result. `end` is `Ok` after a close.
    pub(super) fn shut_down(&mut self, state: &mut ProducerState, end: Result<()>, now: Instant) {
        let end = end.map_err(|cause| cause.with_recovery(Recovery::Fatal));
        self.hand_over_txn_response(state, now);
        state.close_by.get_or_insert(now);
        state.accumulator.seal_all();
        self.accumulator_events.clear();
        state
            .accumulator
            .take_events(&mut self.accumulator_events, now);
        self.apply_accumulator_events(now);
        let explain = |context| match &end {
            Ok(()) => {
                let context = with_leader_silence(context, &self.nodes);
                give_up_error(
                    &context,
                    ErrorKind::Closed,
                    "the producer was closed",
                    now,
                    &self.metadata,
                )
            }
            Err(cause) => cause.clone(),
        };
        for queue in self.queues.iter_mut().flatten() {
            queue.expire(None, explain, &mut self.completed);
        }
        if let Some(manager) = &mut state.transactions {
            manager.shut_down(end.clone().err().unwrap_or_else(closed));
        }
        self.record_outcomes(state, now);
        state.ended = Some(end);
    }

    fn hand_over_txn_response(&mut self, state: &mut ProducerState, now: Instant) {
        if let Some(response) = self.txn_response.take()
            && let Some(manager) = &mut state.transactions
        {
            manager.handle_response(response, now, self.rng.next_u64());
        }
    }

    /// The transaction and `flush` hear of a failure under the same lock as its deliveries do, so
    /// no commit or `flush` can succeed after a delivery has failed.
    fn record_outcomes(&mut self, state: &mut ProducerState, now: Instant) {
        let meter = &self.meter;
        state.accumulator.record_outcomes(&self.completed, now);
        self.completed.growth.clear();
        self.completed.new_halves.clear();
        meter.set(Metric::BufferBytes, state.accumulator.budget.used as u64);
        meter.add(Metric::BatchRetries, mem::take(&mut self.completed.retries));
        for (batch, outcome) in &self.completed.settled {
            let records = batch.count as usize;
            let queue = self.queues.get(batch.slot).and_then(Option::as_ref);
            let topic = queue.map(|queue| &queue.partition.topic);
            let count = |amounts: &[(Metric, usize)]| match topic {
                Some(topic) => meter.add_for_topic(topic, amounts),
                None => meter.add_all(amounts),
            };
            match outcome {
                Ok(ack) => {
                    count(&[
                        (Metric::RecordsWritten, records),
                        (Metric::BatchBytes, batch.size().unwrap_or(0)),
                    ]);
                    let took = now.saturating_duration_since(batch.origin.started);
                    meter.record(Timing::Delivery, took);
                    meter.record(
                        Timing::Queue,
                        took.saturating_sub(batch.history.in_flight_before),
                    );
                    meter.add(Metric::BatchesWritten, 1);
                    meter.add(Metric::BatchUncompressedBytes, batch.plain_size);
                    if let Some(topic) = topic {
                        state.stalls.note_write(topic);
                    }
                    batch.promise.succeed(*ack);
                }
                Err(error) => {
                    log::debug!(records, %error, "records failed");
                    count(&[(Metric::RecordsFailed, records)]);
                    let mut error = error.clone();
                    match &mut state.transactions {
                        Some(manager) => {
                            error = manager.handle_failed_batch(error, batch.stamp.is_some())
                        }
                        None => state.failures.unseen.add(&batch.promise),
                    }
                    state.failures.note_failure(batch, &error);
                    batch.promise.fail(error, records);
                }
            }
        }
    }

    fn advance_transaction(&mut self, state: &mut ProducerState, now: Instant) {
        let Some(manager) = &mut state.transactions else {
            return;
        };
        for event in &self.accumulator_events {
            if let AccumulatorEvent::Opened(opening) = event {
                manager.add_partition(opening.slot, &opening.partition, now);
            }
        }
        if let Some(request) = manager.next_request(now, state.accumulator.is_empty()) {
            self.actions.push_back(SenderAction::Transaction(request));
        }
        let permit = manager.permit();
        if permit.producer != self.permit.producer
            || permit.refusal.is_some() != self.permit.refusal.is_some()
        {
            self.ready_set.mark_all_dirty();
        }
        self.identity = ProducerIdentity::Transactional(permit.producer);
        self.permit = permit;
    }
}
