//! The sender's dealings with one leader: the connection, produce requests, and the reading of their replies.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    ops::RangeInclusive,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    queue::{BatchError, PartitionQueue},
    ready_set::ReadySet,
};
use crate::producer::{
    accumulator::BufferPressure,
    batch::{BatchId, PartitionSlot},
    delivery::BatchAck,
    identity::ProducerIdentity,
    options::ProducerOptions,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{
        Address, Connection, ConnectionState, Lane, Metadata, NetworkClient, Reply, SendOptions,
    },
    protocol::{
        Uuid,
        messages::{
            ProduceRequest, ProduceResponse,
            produce_request::{PartitionProduceData, TopicProduceData},
            produce_response::PartitionProduceResponse,
        },
    },
    runtime,
    types::TopicPartition,
};

const LAST_VERSION_WITH_NAMES: i16 = 12;

/// Codes that a broker gives only before it appends. With any other, the batch may be in the log.
const REFUSED_BEFORE_APPEND: &[ErrorCode] = &[
    ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
    ErrorCode::CONCURRENT_TRANSACTIONS,
    ErrorCode::CORRUPT_MESSAGE,
    ErrorCode::INVALID_PRODUCER_EPOCH,
    ErrorCode::INVALID_PRODUCER_ID_MAPPING,
    ErrorCode::INVALID_RECORD,
    ErrorCode::INVALID_REQUIRED_ACKS,
    ErrorCode::INVALID_TIMESTAMP,
    ErrorCode::INVALID_TOPIC_EXCEPTION,
    ErrorCode::INVALID_TXN_STATE,
    ErrorCode::MESSAGE_TOO_LARGE,
    ErrorCode::NOT_ENOUGH_REPLICAS,
    ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
    ErrorCode::POLICY_VIOLATION,
    ErrorCode::PRODUCER_FENCED,
    ErrorCode::RECORD_LIST_TOO_LARGE,
    ErrorCode::TOPIC_AUTHORIZATION_FAILED,
    ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    ErrorCode::TRANSACTION_ABORTABLE,
    ErrorCode::UNKNOWN_PRODUCER_ID,
    ErrorCode::UNKNOWN_TOPIC_ID,
    ErrorCode::UNSUPPORTED_COMPRESSION_TYPE,
    ErrorCode::UNSUPPORTED_FOR_MESSAGE_FORMAT,
];

pub(super) struct LeaderNode {
    node: i32,
    connection: Option<Connection>,
    connecting: Option<BoxFuture<'static, Result<Connection>>>,
    /// Why the last dial failed.
    pub(super) failure: Option<Error>,
    /// Replies are read strictly in this order, which the queues rely on.
    requests: VecDeque<InFlightProduce>,
    throttled_until: Option<Instant>,
    pub(super) silent_since: Option<Instant>,
    has_dialled: bool,
    /// Its last reply said REQUEST_TIMED_OUT.
    is_timing_out: bool,
    /// What the queues have offered: batches that could go now, and open ones that could if sealed.
    ready: BTreeSet<(BatchId, PartitionSlot)>,
    lingering: BTreeSet<(Instant, BatchId, PartitionSlot)>,
}

/// The next batch of a queue that waits for nothing but its turn.
#[derive(Clone, Copy)]
pub(super) enum ReadyBatch {
    Sealed(BatchId),
    /// It lingers until then.
    Open(Instant, BatchId),
}

struct InFlightProduce {
    reply: Reply<ProduceRequest>,
    /// The oldest first.
    batches: Vec<InFlightBatch>,
}

struct InFlightBatch {
    slot: PartitionSlot,
    id: BatchId,
    partition: TopicPartition,
    topic_id: Uuid,
}

impl LeaderNode {
    pub(super) fn new(node: i32) -> Self {
        Self {
            node,
            connection: None,
            connecting: None,
            failure: None,
            requests: VecDeque::new(),
            throttled_until: None,
            silent_since: None,
            has_dialled: false,
            is_timing_out: false,
            ready: BTreeSet::new(),
            lingering: BTreeSet::new(),
        }
    }

    /// Takes a fresh look at the connection. Returns whether that has changed what the queues wait for.
    pub(super) fn check_connection(&mut self) -> bool {
        let lost = self
            .connection
            .take_if(|connection| !matches!(connection.state(), ConnectionState::Ready(_)));
        let was_throttled = self.is_throttled();
        self.throttled_until = self
            .connection
            .as_ref()
            .and_then(Connection::throttled_until);
        mem::take(&mut self.has_dialled) || lost.is_some() || was_throttled != self.is_throttled()
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.throttled_until.is_some()
    }

    /// Whether it is connected. If not, it starts to connect.
    pub(super) fn connect(&mut self, network: &NetworkClient, now: Instant) -> bool {
        if self.connection.is_none() && self.connecting.is_none() {
            let (connection, pause) = (
                network.connection(self.node, Lane::Data),
                network.retry_wait(0),
            );
            self.silent_since = Some(now);
            self.connecting = Some(Box::pin(async move {
                let outcome = connection.ready().await;
                // A dial to a broker that the cluster no longer lists fails at once, with no backoff of its own.
                if outcome.is_err() {
                    runtime::sleep_until(now + pause).await;
                }
                outcome.map(|_| connection)
            }));
        }
        self.connection.is_some()
    }

    /// A partition with requests here has a new leader. A broker that is cut off from its followers holds each of them
    /// for a whole timeout, one after the other, and the partition cannot move before the last.
    pub(super) fn stop_waiting_if_timing_out(&mut self) {
        if let (true, Some(connection)) = (mem::take(&mut self.is_timing_out), &self.connection) {
            connection.abandon("the broker times out on a partition that it no longer leads");
        }
    }

    pub(super) fn offer(&mut self, slot: PartitionSlot, offer: ReadyBatch) {
        match offer {
            ReadyBatch::Sealed(id) => self.ready.insert((id, slot)),
            ReadyBatch::Open(until, id) => self.lingering.insert((until, id, slot)),
        };
    }

    pub(super) fn withdraw(&mut self, slot: PartitionSlot, offer: ReadyBatch) {
        match offer {
            ReadyBatch::Sealed(id) => self.ready.remove(&(id, slot)),
            ReadyBatch::Open(until, id) => self.lingering.remove(&(until, id, slot)),
        };
    }

    /// Adds the open batches to `to_seal` if it is time for one, since its request can take the others along.
    /// Otherwise returns when that time comes, unless it takes a reply.
    pub(super) fn end_lingering(
        &mut self,
        to_seal: &mut Vec<(PartitionSlot, BatchId)>,
        (options, pressure): (&ProducerOptions, BufferPressure),
        now: Instant,
    ) -> Option<Instant> {
        let Some(&(until, oldest, _)) = self.lingering.first() else {
            return self.throttled_until;
        };
        // A batch stays open until it can go, so that a busy broker gets fuller ones. Over many partitions, small
        // batches in flight would take the very room that the next ones need to grow, so these then wait their turn.
        let in_flight = self
            .requests
            .iter()
            .filter_map(|request| Some(request.batches.first()?.id));
        let mut ahead = in_flight.chain(self.ready.first().map(|&(id, _)| id));
        if self.requests.len() >= options.max_in_flight
            || (pressure >= BufferPressure::High && ahead.any(|id| id < oldest))
        {
            return None;
        }
        if until > now && pressure < BufferPressure::Full {
            return Some(until);
        }
        to_seal.extend(
            mem::take(&mut self.lingering)
                .into_iter()
                .map(|(_, id, slot)| (slot, id)),
        );
        None
    }

    /// Sends one request with the oldest of the ready batches, if it may. Returns whether it took up any offer.
    pub(super) fn send(
        &mut self,
        (queues, ready_set): (&mut [Option<PartitionQueue>], &mut ReadySet),
        (identity, versions): (ProducerIdentity, RangeInclusive<i16>),
        (options, metadata, network): (&ProducerOptions, &Metadata, &NetworkClient),
        now: Instant,
    ) -> bool {
        let can_send = !self.ready.is_empty() && self.requests.len() < options.max_in_flight;
        let Some(connection) = self.connection.as_ref().filter(|_| can_send) else {
            return false;
        };
        let (mut topics, mut batches, mut bytes) = (BTreeMap::new(), Vec::new(), 0);
        let time = (now, network.runtime().wall_clock_ms());
        for &(_, slot) in &self.ready {
            let Some(queue) = &mut queues[slot] else {
                continue;
            };
            let size = queue.next().and_then(|batch| batch.size()).unwrap_or(0);
            if bytes > 0 && bytes + size > options.max_request_size {
                break;
            }
            ready_set.mark_dirty(slot);
            // Time may have closed the window since the offer.
            let sent = queue
                .has_window(self.node, now)
                .then(|| queue.send(self.node, identity, time));
            let Some((id, records)) = sent.flatten() else {
                continue;
            };
            bytes += size;
            let partition = queue.partition.clone();
            let topic = topics
                .entry(partition.topic.clone())
                .or_insert_with(|| TopicProduceData {
                    name: partition.topic().into(),
                    topic_id: metadata.topic_id(partition.topic()),
                    partition_data: Vec::new(),
                });
            topic.partition_data.push(PartitionProduceData {
                index: partition.partition,
                records: Some(records),
            });
            batches.push(InFlightBatch {
                slot,
                id,
                partition,
                topic_id: topic.topic_id,
            });
        }
        if batches.is_empty() {
            return true;
        }

        let lacks_id = batches.iter().any(|sent| sent.topic_id.is_zero());
        let newest = if lacks_id {
            LAST_VERSION_WITH_NAMES.min(*versions.end())
        } else {
            *versions.end()
        };
        let request = ProduceRequest {
            transactional_id: options.transactional_id.clone(),
            acks: options.acks,
            // The broker gives up on its followers a little before we give up on it, and so can say why.
            timeout_ms: (options.request_timeout.as_millis() * 9 / 10)
                .try_into()
                .unwrap_or(i32::MAX),
            topic_data: topics.into_values().collect(),
        };
        let how = SendOptions {
            expects_reply: options.acks != 0,
            ..SendOptions::versions(*versions.start()..=newest)
        };
        self.requests.push_back(InFlightProduce {
            reply: connection.send(&request, how),
            batches,
        });
        self.silent_since.get_or_insert(now);
        true
    }

    /// Hands over the answer for each batch whose request has ended. Returns whether anything happened.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        (options, network): (&ProducerOptions, &NetworkClient),
        mut answered: impl FnMut(PartitionSlot, (BatchId, Result<BatchAck, BatchError>)),
    ) -> bool {
        let mut progress = false;
        while let Some(Poll::Ready(reply)) = self
            .requests
            .front_mut()
            .map(|request| request.reply.poll_unpin(cx))
        {
            let Some(request) = self.requests.pop_front() else {
                break;
            };
            self.silent_since = (!self.requests.is_empty()).then(runtime::now);
            progress = true;
            match reply {
                Ok(reply) if options.acks != 0 => {
                    self.read(&reply, &request, network, &mut answered)
                }
                _ => request.batches.iter().for_each(|sent| {
                    let answer = reply.as_ref().map(|_| sent.written(None, None));
                    answered(
                        sent.slot,
                        (
                            sent.id,
                            answer.map_err(|error| BatchError {
                                error: error.clone(),
                                blamed: 0,
                            }),
                        ),
                    );
                }),
            }
        }
        if let Some(Poll::Ready(outcome)) = self.connecting.as_mut().map(|dial| dial.poll_unpin(cx))
        {
            (
                self.connecting,
                self.silent_since,
                self.has_dialled,
                progress,
            ) = (None, None, true, true);
            (self.connection, self.failure) = (outcome.as_ref().ok().cloned(), outcome.err());
        }
        progress
    }

    fn read(
        &mut self,
        reply: &ProduceResponse,
        request: &InFlightProduce,
        network: &NetworkClient,
        answered: &mut impl FnMut(PartitionSlot, (BatchId, Result<BatchAck, BatchError>)),
    ) {
        let mut rows = BTreeMap::new();
        for topic in &reply.responses {
            for row in &topic.partition_responses {
                // Two answers about one batch are as good as none.
                let key = (row.index, topic.topic_id, topic.name.as_str());
                rows.entry(key)
                    .and_modify(|known| *known = None)
                    .or_insert(Some(row));
            }
        }
        let mut hints = Vec::new();
        self.is_timing_out = false;
        for sent in &request.batches {
            let key = match request.reply.version() {
                ..=LAST_VERSION_WITH_NAMES => (
                    sent.partition.partition,
                    Uuid::default(),
                    sent.partition.topic(),
                ),
                _ => (sent.partition.partition, sent.topic_id, ""),
            };
            let row = rows.get(&key).copied().flatten();
            if let Some(row) = row.filter(|row| row.error_code.is_retriable()) {
                if row.error_code.means_stale_metadata() {
                    hints.push((
                        sent.partition.clone(),
                        row.current_leader.leader_id,
                        row.current_leader.leader_epoch,
                    ));
                } else {
                    // A leader that is cut off from the cluster answers so, and does not know that it was replaced.
                    network.distrust(self.node);
                }
                self.is_timing_out |= row.error_code == ErrorCode::REQUEST_TIMED_OUT;
                network.refresh_topic(sent.partition.topic());
            }
            answered(
                sent.slot,
                (sent.id, self.handle_partition_response(sent, row)),
            );
        }
        let endpoints = reply
            .node_endpoints
            .iter()
            .map(|it| (it.node_id, Address::new(it.host.clone(), it.port)));
        network.apply_leader_hints(endpoints, hints);
    }

    fn handle_partition_response(
        &self,
        sent: &InFlightBatch,
        row: Option<&PartitionProduceResponse>,
    ) -> Result<BatchAck, BatchError> {
        let (node, partition) = (self.node, &sent.partition);
        let Some(row) = row else {
            let cause = format_args!("broker {node} did not answer exactly once about {partition}");
            let error = Error::new(ErrorKind::Protocol, cause)
                .with_broker(node)
                .maybe_written(true);
            return Err(BatchError { error, blamed: 0 });
        };
        let known = |value: i64| (value >= 0).then_some(value);
        let code = match row.error_code {
            ErrorCode::NONE => {
                return Ok(sent.written(known(row.base_offset), known(row.log_append_time_ms)));
            }
            ErrorCode::DUPLICATE_SEQUENCE_NUMBER => return Ok(sent.written(None, None)),
            code => code,
        };
        let error = Error::from_code(
            code,
            format_args!("broker {node} refused records for {partition}"),
        );
        let detail = row
            .record_errors
            .iter()
            .find_map(|record| record.batch_index_error_message.as_deref());
        let advice = match code {
            ErrorCode::MESSAGE_TOO_LARGE => {
                Some("Send smaller records, or raise the topic's max.message.bytes.")
            }
            ErrorCode::TOPIC_AUTHORIZATION_FAILED => {
                Some("The client needs the Write permission on the topic.")
            }
            _ => detail
                .or(row.error_message.as_deref())
                .filter(|text| !text.is_empty()),
        };
        let error = advice
            .into_iter()
            .fold(error, Error::advice)
            .with_broker(node);
        Err(BatchError {
            error: error.maybe_written(!REFUSED_BEFORE_APPEND.contains(&code)),
            blamed: row.record_errors.len(),
        })
    }
}

impl InFlightBatch {
    fn written(&self, base_offset: Option<i64>, log_append_time: Option<i64>) -> BatchAck {
        BatchAck {
            partition: self.partition.partition,
            base_offset,
            log_append_time,
        }
    }
}
