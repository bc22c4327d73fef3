//! The task that owns the sealed batches, and takes each to its outcome.

mod compression;
mod node;
mod queue;
mod ready_set;
mod upkeep;

use std::{
    collections::BTreeMap,
    future::poll_fn,
    mem,
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, future::BoxFuture};

use self::{
    compression::CompressionJobs,
    node::{LeaderNode, ReadyBatch},
    queue::PartitionQueue,
    ready_set::ReadySet,
};
use super::{
    Wait,
    accumulator::AccumulatorEvent,
    accumulator::BufferPressure,
    batch::{BatchId, CompletedBatches, PartitionSlot},
    identity::{ProducerIdAndEpoch, ProducerIdentity},
    send::{permanent_failure, usable_partitions},
    shared::{ProducerShared, ProducerState, closed},
    timeout::{TimeoutContext, counted},
    transaction::{ProducePermit, TxnResponse},
};
use crate::{
    error::{Error, ErrorKind, Recovery, Result},
    metrics::Metric,
    network::Metadata,
    record::Compression,
    runtime,
};

pub(super) fn run(shared: Arc<ProducerShared>) -> impl Future<Output = ()> {
    // Made out here, so that its drop also reports a task that never got to run.
    let mut sender = Sender::new(shared);
    async move { sender.serve_to_the_end().await }
}

struct Sender {
    shared: Arc<ProducerShared>,
    metadata: Arc<Metadata>,
    /// By slot. A queue is made at its partition's first batch and stays while its topic exists, for the sake of its
    /// sequence.
    queues: Vec<Option<PartitionQueue>>,
    ready_set: ReadySet,
    brokers: BTreeMap<i32, LeaderNode>,
    compression: CompressionJobs,
    identity: ProducerIdentity,
    /// What the open transaction allows.
    permit: ProducePermit,
    /// The one request to a coordinator that is under way.
    control: Option<BoxFuture<'static, CoordinatorResponse>>,
    /// How often fetching a producer id has failed in a row, and why.
    id_failure: Option<(u32, Error)>,
    events: Vec<AccumulatorEvent>,
    completed: CompletedBatches,
    to_seal: Vec<(PartitionSlot, BatchId)>,
    pressure: BufferPressure,
    next_sweep: Instant,
    /// Idle topics that do not exist, until their slots can be freed.
    dead_topics: Vec<Arc<str>>,
    next_stall_check: Instant,
    wake_at: Instant,
    /// How the task ended, for its drop to report.
    end: Result<()>,
}

enum CoordinatorResponse {
    ProducerId(Result<ProducerIdAndEpoch>),
    Transaction(TxnResponse),
}

impl Sender {
    fn new(shared: Arc<ProducerShared>) -> Self {
        let (options, now) = (&shared.options, runtime::now());
        Self {
            metadata: Arc::default(),
            queues: Vec::new(),
            ready_set: ReadySet::default(),
            brokers: BTreeMap::new(),
            compression: CompressionJobs::default(),
            identity: match options.transactional_id {
                Some(_) => ProducerIdentity::Transactional(None),
                None if options.idempotent => ProducerIdentity::Idempotent(None),
                None => ProducerIdentity::Anonymous,
            },
            permit: ProducePermit::default(),
            control: None,
            id_failure: None,
            events: Vec::new(),
            completed: CompletedBatches::default(),
            to_seal: Vec::new(),
            pressure: BufferPressure::Low,
            next_sweep: now + options.metadata_max_idle,
            dead_topics: Vec::new(),
            next_stall_check: now,
            wake_at: now,
            end: Err(Error::new(
                ErrorKind::Closed,
                "the producer's tokio runtime has shut down",
            )),
            shared,
        }
    }

    async fn serve_to_the_end(&mut self) {
        self.end = AssertUnwindSafe(self.serve())
            .catch_unwind()
            .await
            .unwrap_or_else(|payload| {
                Err(Error::from_panic("the producer's task", &*payload)
                    .with_kind(ErrorKind::Closed))
            });
    }

    async fn serve(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        self.fetch_producer_id();
        while let Some(wake_at) = self.step(runtime::now())? {
            let seen = self.metadata.clone();
            tokio::select! {
                biased;
                () = poll_fn(|cx| self.poll_answers(cx)) => {}
                () = shared.wake_sender.notified() => {}
                _ = shared.network.metadata_after(&seen) => {}
                () = runtime::sleep_until(wake_at) => {}
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    fn poll_answers(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Self {
            shared,
            queues,
            ready_set,
            completed,
            ..
        } = self;
        let (options, network, now) = (&shared.options, &shared.network, runtime::now());
        let mut progress = self.compression.poll(cx, |slot, id, outcome| {
            if let Some(queue) = &mut queues[slot] {
                queue.compressed(id, outcome, completed);
                ready_set.mark_dirty(slot);
            }
        });
        for broker in self.brokers.values_mut() {
            progress |= broker.poll(cx, (options, network), |slot, answer| {
                if let Some(queue) = &mut queues[slot] {
                    queue.answered(
                        answer,
                        now,
                        (options, |failures| network.retry_wait(failures)),
                        completed,
                    );
                    ready_set.mark_dirty(slot);
                }
            });
        }
        if let Some(Poll::Ready(answer)) =
            self.control.as_mut().map(|request| request.poll_unpin(cx))
        {
            (self.control, progress) = (None, true);
            ready_set.mark_all_dirty();
            match answer {
                CoordinatorResponse::ProducerId(Ok(id)) => {
                    (self.identity, self.id_failure) =
                        (ProducerIdentity::Idempotent(Some(id)), None)
                }
                CoordinatorResponse::ProducerId(Err(error)) => {
                    self.id_failure = Some((
                        self.id_failure.take().map_or(0, |(earlier, _)| earlier + 1),
                        error,
                    ));
                }
                CoordinatorResponse::Transaction(answer) => {
                    if let Some(transactions) = &mut self.shared.state().transactions {
                        transactions.handle(answer);
                    }
                }
            }
        }
        if progress {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Does all that can be done now. Returns when to look again, or `None` once the producer is closed.
    fn step(&mut self, now: Instant) -> Result<Option<Instant>> {
        loop {
            self.exchange(now);
            self.survey(now);
            if self.to_seal.is_empty()
                && self.completed.settled.is_empty()
                && !self.send_requests(now)
            {
                break;
            }
        }
        self.compression
            .start(&self.shared.options, self.shared.network.runtime())?;
        self.warn_of_stalls(now);
        // Every batch that was there has heard of these refusals. Later ones get a new try.
        self.id_failure.take_if(|(_, error)| !error.is_retriable());
        self.brokers
            .values_mut()
            .for_each(|broker| _ = broker.failure.take_if(|error| !error.is_retriable()));

        let mut state = self.shared.state();
        let oldest = state
            .accumulator
            .oldest_slot()
            .and_then(|slot| self.queues.get(slot)?.as_ref());
        state.bottleneck = oldest
            .and_then(PartitionQueue::oldest_batch_context)
            .map(|context| with_silence(context, &self.brokers));
        let transactions = state.transactions.as_ref();
        let finished =
            state.accumulator.is_empty() && transactions.is_none_or(|it| it.is_at_rest());
        if state
            .close_by
            .is_some_and(|deadline| finished || now >= deadline)
        {
            return Ok(None);
        }
        let stall_check = (!state.accumulator.is_empty()).then_some(self.next_stall_check);
        let others = [
            state.close_by,
            transactions.and_then(|it| it.deadline()),
            stall_check,
        ]
        .into_iter()
        .flatten();
        Ok(Some(
            state
                .accumulator
                .sender_sleeps(others.fold(self.wake_at, Instant::min)),
        ))
    }

    /// Under the lock: reports outcomes, seals what is due, and takes the news.
    fn exchange(&mut self, now: Instant) {
        let shared = self.shared.clone();
        let (network, mut state) = (&shared.network, shared.state());
        let metadata = network.metadata();
        let mut changed = metadata.version != self.metadata.version;
        if changed {
            state
                .accumulator
                .update_partitions(|topic| usable_partitions(&metadata, topic));
            self.metadata = metadata;
            self.ready_set.mark_all_dirty();
        }
        for topic in state.accumulator.woken_topics.drain(..) {
            network.track(&topic);
        }
        if now >= self.next_sweep {
            self.sweep(&mut state, now);
        }
        changed |= !self.completed.settled.is_empty()
            || self.completed.growth.iter().any(|&(_, growth)| growth < 0);
        self.record_outcomes(&mut state, now);
        self.to_seal
            .drain(..)
            .for_each(|(slot, id)| state.accumulator.seal(slot, id));
        state.accumulator.take_events(&mut self.events, now);
        self.pressure = state.accumulator.budget.pressure();
        changed |= self.advance_transaction(&mut state, now);
        self.remove_dead_topics(&mut state);
        drop(state);

        // This wakes the deliveries and recycles the buffers.
        self.completed.settled.clear();
        if changed {
            shared.changed.notify_waiters();
        }
        self.handle_events(now);
    }

    fn record_outcomes(&mut self, state: &mut ProducerState, now: Instant) {
        let meter = self.shared.network.meter();
        state.accumulator.record_outcomes(&self.completed, now);
        self.completed.growth.clear();
        self.completed.new_halves.clear();
        meter.set(Metric::BufferBytes, state.accumulator.budget.used as u64);
        meter.add(Metric::BatchRetries, mem::take(&mut self.completed.retries));
        for (batch, outcome) in &self.completed.settled {
            let records = batch.count as usize;
            match outcome {
                Ok(written) => {
                    meter.add(Metric::RecordsWritten, records);
                    meter.add(Metric::BatchesWritten, 1);
                    meter.add(Metric::BatchBytes, batch.size().unwrap_or(0));
                    meter.add(Metric::BatchUncompressedBytes, batch.plain_size);
                    batch.promise.keep(*written);
                }
                Err(error) => {
                    tracing::debug!(records, %error, "records failed");
                    meter.add(Metric::RecordsFailed, records);
                    let error = match &mut state.transactions {
                        Some(transactions) => {
                            transactions.batch_failed(error.clone(), batch.stamp.is_some())
                        }
                        None => {
                            state.failures.unseen.add(&batch.promise);
                            error.clone()
                        }
                    };
                    state.failures.note_failure(batch, &error);
                    batch.promise.fail(error, records);
                }
            }
        }
    }

    /// Returns whether the transaction may have changed.
    fn advance_transaction(&mut self, state: &mut ProducerState, now: Instant) -> bool {
        let Some(transactions) = &mut state.transactions else {
            return false;
        };
        for events in &self.events {
            if let AccumulatorEvent::Opened(opened) = events {
                transactions.include(opened.slot, &opened.partition, now);
            }
        }
        if let Some(request) = transactions.next_request(now, state.accumulator.is_empty()) {
            let coordinators = self.shared.coordinators.clone();
            self.control = Some(Box::pin(async move {
                CoordinatorResponse::Transaction(coordinators.perform(request).await)
            }));
        }
        let former = mem::replace(&mut self.permit, transactions.permit());
        if (former.producer, former.refusal.is_some())
            != (self.permit.producer, self.permit.refusal.is_some())
        {
            self.ready_set.mark_all_dirty();
        }
        self.identity = ProducerIdentity::Transactional(self.permit.producer);
        true
    }

    fn handle_events(&mut self, now: Instant) {
        for events in self.events.drain(..) {
            match events {
                AccumulatorEvent::Opened(opened) => {
                    self.queues
                        .resize_with(self.queues.len().max(opened.slot + 1), || None);
                    self.ready_set.mark_dirty(opened.slot);
                    let queue = self.queues[opened.slot]
                        .get_or_insert_with(|| PartitionQueue::new(opened.partition.clone()));
                    queue.opened(opened, now);
                }
                AccumulatorEvent::Sealed(mut batch) => {
                    if self.shared.options.compression != Compression::None {
                        self.compression.add(&mut batch);
                    }
                    if let Some(queue) = &mut self.queues[batch.slot] {
                        self.ready_set.mark_dirty(batch.slot);
                        queue.push(batch);
                    }
                }
            }
        }
    }

    /// Looks at the queues on the agenda, and at which open batches the brokers could take.
    fn survey(&mut self, now: Instant) {
        if self
            .brokers
            .values_mut()
            .fold(false, |changed, broker| broker.check_connection() | changed)
        {
            self.ready_set.mark_all_dirty();
        }
        let mut queues = mem::take(&mut self.queues);
        for slot in self.ready_set.take_due(now) {
            let alarm = queues[slot]
                .as_mut()
                .and_then(|queue| self.review(slot, queue, now));
            self.ready_set.set_alarm(slot, alarm);
        }
        self.queues = queues;
        let setting = (&self.shared.options, self.pressure);
        let pauses = self
            .brokers
            .values_mut()
            .filter_map(|it| it.end_lingering(&mut self.to_seal, setting, now));
        self.wake_at = pauses
            .chain(self.ready_set.next_alarm())
            .fold(self.next_sweep, Instant::min);
    }

    /// Finds what has expired, what the queue waits for, and what it could send. Returns when time alone changes that.
    fn review(
        &mut self,
        slot: PartitionSlot,
        queue: &mut PartitionQueue,
        now: Instant,
    ) -> Option<Instant> {
        if let Some((leader, offer)) = queue.offer.take()
            && let Some(broker) = self.brokers.get_mut(&leader)
        {
            broker.withdraw(slot, offer);
        }
        self.route(queue);
        if let Some(broker) = queue
            .awaited_former_leader()
            .and_then(|node| self.brokers.get_mut(&node))
        {
            broker.stop_waiting_if_timing_out();
        }
        self.expire(queue, now);
        queue.retry_at.take_if(|at| *at <= now);
        let wait = if queue.is_idle() {
            Ok(Wait::Queued)
        } else {
            self.examine(slot, queue, now)
        };
        queue
            .conditions
            .stopwatch
            .switch(*wait.as_ref().unwrap_or(&Wait::Queued), now);
        if let Err(refusal) = wait {
            self.to_seal
                .extend(queue.open.as_ref().map(|(open, _)| (slot, open.id)));
            queue.fail_waiting(&refusal, &mut self.completed);
        }
        let deadline = queue.deadline(self.shared.options.delivery_timeout)?;
        Some(queue.retry_at.map_or(deadline, |at| at.min(deadline)))
    }

    fn route(&self, queue: &mut PartitionQueue) {
        let leader = self.metadata.leader(&queue.partition);
        queue.conditions.leader_error = leader.err();
        if let Ok(leader) = leader
            && queue.conditions.broker.replace(leader) != Some(leader)
        {
            queue.retry_at = None;
        }
    }

    fn expire(&mut self, queue: &mut PartitionQueue, now: Instant) {
        let timeout = self.shared.options.delivery_timeout;
        if queue
            .deadline(timeout)
            .is_some_and(|deadline| deadline <= now)
        {
            let late = queue
                .open
                .as_ref()
                .filter(|(open, _)| open.origin.started + timeout <= now);
            self.to_seal
                .extend(late.map(|(open, _)| (open.slot, open.id)));
            let explain = |context| {
                let context = with_silence(context, &self.brokers);
                failure(
                    &context,
                    ErrorKind::Timeout,
                    "delivery.timeout.ms passed",
                    now,
                    &self.metadata,
                )
            };
            queue.expire(Some(now - timeout), explain, &mut self.completed);
        }
    }

    /// Offers the queue's next batch to its broker if it can go, and says what the partition waits for. An error
    /// means that waiting is of no use.
    fn examine(
        &mut self,
        slot: PartitionSlot,
        queue: &mut PartitionQueue,
        now: Instant,
    ) -> Result<Wait> {
        if let Some(refusal) = &self.permit.refusal {
            return Err(refusal.clone());
        }
        let Some(leader) = queue
            .conditions
            .broker
            .filter(|_| queue.conditions.leader_error.is_none())
        else {
            self.shared.network.refresh_topic(queue.partition.topic());
            queue.conditions.last_error = queue
                .conditions
                .last_error
                .take()
                .or(self.metadata.failure.clone());
            return permanent_failure(&self.metadata, queue.partition.topic())
                .map_or(Ok(Wait::Metadata), Err);
        };
        let admitted = self.admit(slot, queue)?;

        let broker = self
            .brokers
            .entry(leader)
            .or_insert_with(|| LeaderNode::new(leader));
        if let Some(failure) = broker
            .failure
            .as_ref()
            .filter(|failure| !failure.is_retriable())
        {
            return Err(failure.clone());
        }
        if !broker.connect(&self.shared.network, now) {
            queue.conditions.last_error = broker
                .failure
                .clone()
                .or(queue.conditions.last_error.take());
            return Ok(Wait::Connecting);
        }
        if broker.is_throttled() || queue.retry_at.is_some() {
            return Ok(if broker.is_throttled() {
                Wait::Throttled
            } else {
                Wait::Backoff
            });
        }
        if !admitted {
            return Ok(Wait::Coordinator);
        }

        let offer = match (queue.next(), &queue.open) {
            (Some(batch), _) => batch.size().map(|_| ReadyBatch::Sealed(batch.id)),
            (None, open) => open
                .as_ref()
                .map(|(open, _)| ReadyBatch::Open(open.linger_until, open.id)),
        };
        if let Some(offer) = offer.filter(|_| queue.has_window(leader, now)) {
            broker.offer(slot, offer);
            queue.offer = Some((leader, offer));
        }
        Ok(if queue.awaits_answer() {
            Wait::InFlight
        } else {
            Wait::Queued
        })
    }

    /// Whether the queue has what it needs from a coordinator.
    fn admit(&mut self, slot: PartitionSlot, queue: &mut PartitionQueue) -> Result<bool> {
        if self.permit.covers(slot) && queue.align(&mut self.identity) {
            return Ok(true);
        }
        let failure = self
            .id_failure
            .as_ref()
            .map(|(_, error)| error)
            .or(self.permit.last_failure.as_ref());
        if let Some(failure) = failure.cloned() {
            if self.id_failure.is_some() && !failure.is_retriable() {
                return Err(failure);
            }
            queue.conditions.last_error = Some(failure);
        }
        self.fetch_producer_id();
        Ok(false)
    }

    fn fetch_producer_id(&mut self) {
        if self.identity == ProducerIdentity::Idempotent(None) && self.control.is_none() {
            let (coordinators, failures) = (
                self.shared.coordinators.clone(),
                self.id_failure.as_ref().map(|it| it.0),
            );
            self.control = Some(Box::pin(async move {
                CoordinatorResponse::ProducerId(coordinators.new_id(failures).await)
            }));
        }
    }

    /// Returns whether there was anything to send.
    fn send_requests(&mut self, now: Instant) -> bool {
        let setting = (&self.shared.options, &*self.metadata, &self.shared.network);
        self.brokers.values_mut().fold(false, |sent, broker| {
            let sender = (self.identity, self.permit.produce_versions());
            broker.send(
                (&mut self.queues, &mut self.ready_set),
                sender,
                setting,
                now,
            ) | sent
        })
    }
}

impl Drop for Sender {
    /// However the task ends, every record and every waiting call gets its outcome.
    fn drop(&mut self) {
        let (shared, now) = (self.shared.clone(), runtime::now());
        let end = self
            .end
            .clone()
            .map_err(|cause| cause.with_recovery(Recovery::Fatal));
        let mut state = shared.state();
        state.close_by.get_or_insert(now);
        state.accumulator.seal_all();
        self.events.clear();
        state.accumulator.take_events(&mut self.events, now);
        self.handle_events(now);
        let explain = |context| match &end {
            Ok(()) => {
                let context = with_silence(context, &self.brokers);
                failure(
                    &context,
                    ErrorKind::Closed,
                    "the producer was closed",
                    now,
                    &self.metadata,
                )
            }
            Err(cause) => cause.clone(),
        };
        self.queues
            .iter_mut()
            .flatten()
            .for_each(|queue| queue.expire(None, explain, &mut self.completed));
        if let Some(transactions) = &mut state.transactions {
            transactions.shut_down(end.clone().err().unwrap_or_else(closed));
        }
        self.record_outcomes(&mut state, now);
        state.ended = Some(end);
        drop(state);
        shared.changed.notify_waiters();
        shared.network.close();
    }
}

/// Adds how long the partition's leader has been silent.
fn with_silence(
    mut context: TimeoutContext,
    brokers: &BTreeMap<i32, LeaderNode>,
) -> TimeoutContext {
    let leader = context
        .conditions
        .broker
        .filter(|_| context.conditions.leader_error.is_none());
    context.conditions.silent_since = leader.and_then(|leader| brokers.get(&leader)?.silent_since);
    context
}

fn failure(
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
    let headline = format_args!(
        "{} for {partition} {result}: {reason}",
        counted(context.records, "record")
    );
    context.error(kind, headline, now, metadata)
}
