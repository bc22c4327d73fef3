//! The [`Sender`]: the state machine that takes each sealed batch to its result.
//!
//! It owns no connection and reads no clock. [`SenderEvent`]s and the time go in, and
//! [`SenderAction`]s come out. The [`driver`] is the task that connects it to the network, and
//! `tests` connect it to nothing. One step is:
//!
//! 1. [`Sender::exchange`], under the producer's lock: report results, seal the batches that are
//!    due, take the accumulator's events, and advance the transaction.
//! 2. [`Sender::advance`], without the lock: review the partitions that something has happened to,
//!    and build Produce requests. If that leaves something to exchange, the step starts over.
//! 3. [`Sender::finish_step`], under the lock: say when to step again.
//!
//! A [`PartitionQueue`] holds the rules of order and sequences, [`review`] decides what a partition
//! waits for, a [`LeaderNode`] gathers batches into requests, [`response`] reads the responses, and
//! [`remedy`] says what each error code leads to.

mod compression;
mod driver;
mod exchange;
mod node;
mod queue;
mod ready_set;
mod remedy;
mod response;
mod review;
#[cfg(test)]
mod tests;
mod upkeep;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::Arc,
    time::Instant,
};

use rand::{Rng, SeedableRng, rngs::StdRng};

pub(super) use self::driver::run;
use self::{
    node::{LeaderNode, ProduceContext},
    queue::PartitionQueue,
    ready_set::ReadySet,
};
use super::{
    accumulator::{AccumulatorEvent, BufferPressure},
    batch::{BatchId, CompletedBatches, PartitionSlot, ProducerBatch},
    identity::{ProducerIdAndEpoch, ProducerIdentity},
    options::ProducerOptions,
    timeout::TimeoutContext,
    transaction::{ProducePermit, TxnRequest, TxnResponse},
};
use crate::{
    error::{Error, Result},
    metrics::Meter,
    network::{Address, Metadata, RetryState, SendOptions},
    protocol::messages::{ProduceRequest, ProduceResponse},
    record::{Compression, SealedBatch},
    types::TopicPartition,
};

struct Sender {
    options: ProducerOptions,
    meter: Meter,
    /// For the jitter of backoffs.
    rng: StdRng,
    metadata: Arc<Metadata>,
    /// By slot. A queue is made at its partition's first batch and stays while its topic exists,
    /// for the sake of its sequence.
    queues: Vec<Option<PartitionQueue>>,
    ready_set: ReadySet,
    nodes: BTreeMap<i32, LeaderNode>,
    identity: ProducerIdentity,
    is_fetching_producer_id: bool,
    producer_id_retry: RetryState,
    /// What the open transaction allows, as of the last exchange.
    permit: ProducePermit,
    /// `buffer.memory`, as of the last exchange.
    pressure: BufferPressure,
    /// Taken by the last exchange, and not yet applied to the queues.
    accumulator_events: Vec<AccumulatorEvent>,

    // For the next exchange.
    completed: CompletedBatches,
    to_seal: Vec<(PartitionSlot, BatchId)>,
    txn_response: Option<TxnResponse>,
    /// The transaction manager may have a request that the last exchange did not ask for.
    must_ask_manager: bool,

    next_sweep: Instant,
    /// Idle topics that do not exist, until their slots can be freed.
    dead_topics: Vec<Arc<str>>,
    next_stall_check: Instant,
    /// When time alone next changes something for a queue or a node.
    wake_at: Instant,
    actions: VecDeque<SenderAction>,
}

/// What has happened outside the [`Sender`].
enum SenderEvent {
    Connected {
        node: i32,
    },
    ConnectFailed {
        node: i32,
        error: Error,
    },
    /// Each request that was in flight still gets its own [`Produced`](Self::Produced).
    Disconnected {
        node: i32,
    },
    /// The broker enforces a quota, and wants no request before `until` (KIP-219).
    Throttled {
        node: i32,
        until: Instant,
    },
    /// The end of the node's oldest Produce request, which went out in `version`.
    Produced {
        node: i32,
        version: i16,
        result: Result<ProduceResponse>,
    },
    Compressed {
        slot: PartitionSlot,
        id: BatchId,
        result: Result<SealedBatch>,
    },
    ProducerId(Result<ProducerIdAndEpoch>),
    Transaction(TxnResponse),
}

/// What the [`Sender`] wants done, in order.
enum SenderAction {
    /// Ends in `Connected` or `ConnectFailed`.
    Connect {
        node: i32,
    },
    /// Closes the connection, which fails the requests in flight on it.
    Disconnect {
        node: i32,
        reason: &'static str,
    },
    /// Ends in `Produced`. It is asked for only between `Connected` and `Disconnected`.
    Produce {
        node: i32,
        request: ProduceRequest,
        options: SendOptions,
    },
    /// Ends in `Compressed`.
    Compress {
        slot: PartitionSlot,
        id: BatchId,
        batch: SealedBatch,
    },
    /// For idempotence without transactions. Ends in `ProducerId`. A retry has a `not_before`.
    InitProducerId {
        not_before: Option<Instant>,
    },
    /// Ends in `Transaction`.
    Transaction(TxnRequest),
    RefreshTopic(Arc<str>),
    /// Metadata is to be asked of other brokers than this one.
    Distrust {
        node: i32,
    },
    /// New leaders that a response named (KIP-951), each as partition, leader and leader epoch.
    ApplyLeaderHints {
        endpoints: Vec<(i32, Address)>,
        leaders: Vec<(TopicPartition, i32, i32)>,
    },
    // Only an exchange asks for these three. They must be done before the lock is released, or they
    // could undo the tracking of a topic that a send has just taken into use.
    TrackTopic(Arc<str>),
    TrackTopicAsIdle(Arc<str>),
    UntrackTopic(Arc<str>),
    /// A partition has written nothing lately, which is worth a warning if it lasts.
    ReportStall(Box<TimeoutContext>),
}

impl Sender {
    fn new(options: ProducerOptions, meter: Meter, seed: u64, now: Instant) -> Self {
        let identity = match options.transactional_id {
            Some(_) => ProducerIdentity::Transactional(None),
            None if options.idempotent => ProducerIdentity::Idempotent(None),
            None => ProducerIdentity::Anonymous,
        };
        let mut sender = Self {
            meter,
            rng: StdRng::seed_from_u64(seed),
            metadata: Arc::default(),
            queues: Vec::new(),
            ready_set: ReadySet::default(),
            nodes: BTreeMap::new(),
            identity,
            is_fetching_producer_id: false,
            producer_id_retry: RetryState::default(),
            permit: ProducePermit::default(),
            pressure: BufferPressure::Low,
            accumulator_events: Vec::new(),
            completed: CompletedBatches::default(),
            to_seal: Vec::new(),
            txn_response: None,
            must_ask_manager: false,
            next_sweep: now + options.metadata_max_idle,
            dead_topics: Vec::new(),
            next_stall_check: now,
            wake_at: now,
            actions: VecDeque::new(),
            options,
        };
        sender.fetch_producer_id_if_needed();
        sender
    }

    fn next_action(&mut self) -> Option<SenderAction> {
        self.actions.pop_front()
    }

    /// Takes in an event. What follows from it is done by the next step.
    fn handle(&mut self, event: SenderEvent, now: Instant) {
        match event {
            SenderEvent::Connected { node } => self.update_node(node, LeaderNode::connected),
            SenderEvent::ConnectFailed { node, error } => {
                self.update_node(node, |node| node.connect_failed(error));
            }
            SenderEvent::Disconnected { node } => self.update_node(node, LeaderNode::disconnected),
            SenderEvent::Throttled { node, until } => {
                if let Some(node) = self.nodes.get_mut(&node)
                    && node.throttled_until.replace(until).is_none()
                {
                    self.ready_set.mark_all_dirty();
                }
            }
            SenderEvent::Produced {
                node,
                version,
                result,
            } => {
                self.handle_produce_result(node, version, result, now);
            }
            SenderEvent::Compressed { slot, id, result } => {
                if let Some(queue) = &mut self.queues[slot] {
                    queue.handle_compressed(id, result, &mut self.completed);
                    self.ready_set.mark_dirty(slot);
                }
            }
            SenderEvent::ProducerId(result) => self.handle_producer_id(result, now),
            SenderEvent::Transaction(response) => {
                self.txn_response = Some(response);
                self.ready_set.mark_all_dirty();
            }
        }
    }

    /// The part of a step that needs no lock. Returns whether the step must start over with an
    /// [`exchange`](Self::exchange).
    fn advance(&mut self, now: Instant, wall_clock_ms: i64) -> bool {
        self.apply_accumulator_events(now);
        self.review_due_queues(now);
        self.end_lingering(now);
        // Batches are sealed before anything is sent, so that they go in the same request. A
        // failure is reported first, since it may abort the transaction of the batches that are
        // ready.
        if !self.to_seal.is_empty() || !self.completed.settled.is_empty() {
            return true;
        }
        if self.send_produce_requests(now, wall_clock_ms) || mem::take(&mut self.must_ask_manager) {
            return true;
        }
        self.report_stalls(now);
        self.forget_permanent_failures();
        false
    }

    fn apply_accumulator_events(&mut self, now: Instant) {
        for event in self.accumulator_events.drain(..) {
            match event {
                AccumulatorEvent::Opened(opening) => {
                    let slot = opening.slot;
                    if slot >= self.queues.len() {
                        self.queues.resize_with(slot + 1, || None);
                    }
                    let queue = self.queues[slot]
                        .get_or_insert_with(|| PartitionQueue::new(opening.partition.clone()));
                    queue.note_open_batch(opening, now);
                    self.ready_set.mark_dirty(slot);
                }
                AccumulatorEvent::Sealed(mut batch) => {
                    let ProducerBatch { slot, id, .. } = batch;
                    if self.options.compression != Compression::None
                        && let Some(batch) = batch.take_for_compression()
                    {
                        self.actions
                            .push_back(SenderAction::Compress { slot, id, batch });
                    }
                    if let Some(queue) = &mut self.queues[slot] {
                        queue.push(batch);
                        self.ready_set.mark_dirty(slot);
                    }
                }
            }
        }
    }

    /// Picks the open batches to seal, and finds the next time at which anything is due.
    fn end_lingering(&mut self, now: Instant) {
        self.wake_at = self.next_sweep;
        if let Some(alarm) = self.ready_set.next_alarm() {
            self.wake_at = self.wake_at.min(alarm);
        }
        for node in self.nodes.values_mut() {
            if let Some(due) =
                node.end_lingering(&mut self.to_seal, &self.options, self.pressure, now)
            {
                self.wake_at = self.wake_at.min(due);
            }
        }
    }

    /// Builds at most one request for each node. Returns whether any queue must be reviewed again.
    fn send_produce_requests(&mut self, now: Instant, wall_clock_ms: i64) -> bool {
        let context = ProduceContext {
            options: &self.options,
            metadata: &self.metadata,
            identity: self.identity,
            versions: self.permit.produce_versions(),
            now,
            wall_clock_ms,
        };
        let mut has_drained = false;
        for node in self.nodes.values_mut() {
            if node.can_send(&self.options) {
                has_drained = true;
                if let Some(action) = node.drain(&mut self.queues, &mut self.ready_set, &context) {
                    self.actions.push_back(action);
                }
            }
        }
        has_drained
    }

    /// Changes a node in a way that any queue may be waiting for.
    fn update_node(&mut self, node: i32, change: impl FnOnce(&mut LeaderNode)) {
        if let Some(node) = self.nodes.get_mut(&node) {
            change(node);
            self.ready_set.mark_all_dirty();
        }
    }

    fn fetch_producer_id_if_needed(&mut self) {
        if self.identity == ProducerIdentity::Idempotent(None) && !self.is_fetching_producer_id {
            self.is_fetching_producer_id = true;
            let not_before = self.producer_id_retry.next_attempt();
            self.actions
                .push_back(SenderAction::InitProducerId { not_before });
        }
    }

    fn handle_producer_id(&mut self, result: Result<ProducerIdAndEpoch>, now: Instant) {
        self.is_fetching_producer_id = false;
        self.ready_set.mark_all_dirty();
        match result {
            Ok(producer) => {
                self.identity = ProducerIdentity::Idempotent(Some(producer));
                self.producer_id_retry = RetryState::default();
            }
            Err(error) => {
                let backoff = self.options.retry_backoff;
                self.producer_id_retry
                    .fail(error, backoff, now, self.rng.next_u64());
            }
        }
    }

    /// Every batch that was waiting has failed with these refusals by now. Later batches get a new
    /// try, as the permission or the credentials may have been mended.
    fn forget_permanent_failures(&mut self) {
        if self
            .producer_id_retry
            .cause()
            .is_some_and(|cause| !cause.is_retriable())
        {
            self.producer_id_retry = RetryState::default();
        }
        for node in self.nodes.values_mut() {
            if node.permanent_failure().is_some() {
                node.connect_failure = None;
            }
        }
    }
}
