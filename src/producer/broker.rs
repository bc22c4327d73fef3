//! The sender's dealings with one leader: the connection, produce requests, and the reading of their replies.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::RangeInclusive,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    batch::{BatchId, Slot},
    delivery::Written,
    identity::Identity,
    options::Options,
    queue::{Queue, Refusal},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{Address, Connection, ConnectionState, Lane, Metadata, NetworkClient, Reply, SendOptions},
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

pub(super) struct Broker {
    node: i32,
    connection: Option<Connection>,
    connecting: Option<BoxFuture<'static, Result<Connection>>>,
    /// Why the last dial failed.
    pub(super) failure: Option<Error>,
    /// Replies are read strictly in this order, which the queues rely on.
    requests: VecDeque<Request>,
    pub(super) throttled_until: Option<Instant>,
    pub(super) silent_since: Option<Instant>,
    /// From the sender's last survey: the batches that could go now, and the open ones that could if sealed.
    pub(super) ready: Vec<(BatchId, Slot)>,
    pub(super) lingering: Vec<(Slot, BatchId)>,
    pub(super) linger_is_over: bool,
}

struct Request {
    reply: Reply<ProduceRequest>,
    batches: Vec<Sent>,
}

struct Sent {
    slot: Slot,
    id: BatchId,
    partition: TopicPartition,
    topic_id: Uuid,
}

impl Broker {
    pub(super) fn new(node: i32) -> Self {
        Self {
            node,
            connection: None,
            connecting: None,
            failure: None,
            requests: VecDeque::new(),
            throttled_until: None,
            silent_since: None,
            ready: Vec::new(),
            lingering: Vec::new(),
            linger_is_over: false,
        }
    }

    /// Starts a survey with a fresh look at the connection.
    pub(super) fn reset(&mut self) {
        self.connection.take_if(|connection| !matches!(connection.state(), ConnectionState::Ready(_)));
        self.throttled_until = self.connection.as_ref().and_then(Connection::throttled_until);
        self.ready.clear();
        self.lingering.clear();
        self.linger_is_over = false;
    }

    /// Whether it is connected. If not, it starts to connect.
    pub(super) fn connect(&mut self, network: &NetworkClient, now: Instant) -> bool {
        if self.connection.is_none() && self.connecting.is_none() {
            let (connection, pause) = (network.connection(self.node, Lane::Data), network.retry_wait(0));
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

    pub(super) fn requests_in_flight(&self) -> usize {
        self.requests.len()
    }

    /// Sends one request with the oldest of the ready batches. Returns whether there were any.
    pub(super) fn send(
        &mut self,
        queues: &mut [Option<Queue>],
        (identity, versions): (Identity, RangeInclusive<i16>),
        (options, metadata): (&Options, &Metadata),
        now: Instant,
    ) -> bool {
        let Some(connection) = self.connection.as_ref().filter(|_| !self.ready.is_empty()) else { return false };
        self.ready.sort_unstable();
        let (mut topics, mut batches, mut bytes) = (BTreeMap::new(), Vec::with_capacity(self.ready.len()), 0);
        for &(_, slot) in &self.ready {
            let Some(queue) = &mut queues[slot] else { continue };
            let size = queue.next().and_then(|batch| batch.size()).unwrap_or(0);
            if bytes > 0 && bytes + size > options.max_request_size {
                continue;
            }
            let Some((id, records)) = queue.send(self.node, identity, now) else { continue };
            bytes += size;
            let partition = queue.partition.clone();
            let topic = topics.entry(partition.topic.clone()).or_insert_with(|| TopicProduceData {
                name: partition.topic().into(),
                topic_id: metadata.topic_id(partition.topic()),
                partition_data: Vec::new(),
            });
            topic.partition_data.push(PartitionProduceData { index: partition.partition, records: Some(records) });
            batches.push(Sent { slot, id, partition, topic_id: topic.topic_id });
        }

        let lacks_id = batches.iter().any(|sent| sent.topic_id.is_zero());
        let newest = if lacks_id { LAST_VERSION_WITH_NAMES.min(*versions.end()) } else { *versions.end() };
        let request = ProduceRequest {
            transactional_id: options.transactional_id.clone(),
            acks: options.acks,
            // The broker gives up on its followers a little before we give up on it, and so can say why.
            timeout_ms: (options.request_timeout.as_millis() * 9 / 10).try_into().unwrap_or(i32::MAX),
            topic_data: topics.into_values().collect(),
        };
        let how = SendOptions { expects_reply: options.acks != 0, ..SendOptions::versions(*versions.start()..=newest) };
        self.requests.push_back(Request { reply: connection.send(&request, how), batches });
        self.silent_since.get_or_insert(now);
        true
    }

    /// Hands over the answer for each batch whose request has ended. Returns whether anything happened.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        (options, network): (&Options, &NetworkClient),
        mut answered: impl FnMut(Slot, (BatchId, Result<Written, Refusal>)),
    ) -> bool {
        let mut progress = false;
        while let Some(Poll::Ready(reply)) = self.requests.front_mut().map(|request| request.reply.poll_unpin(cx)) {
            let Some(request) = self.requests.pop_front() else { break };
            self.silent_since = (!self.requests.is_empty()).then(runtime::now);
            progress = true;
            match reply {
                Ok(reply) if options.acks != 0 => self.read(&reply, &request, network, &mut answered),
                _ => request.batches.iter().for_each(|sent| {
                    let answer = reply.as_ref().map(|_| sent.written(None, None));
                    answered(sent.slot, (sent.id, answer.map_err(|error| Refusal { error: error.clone(), blamed: 0 })));
                }),
            }
        }
        if let Some(Poll::Ready(outcome)) = self.connecting.as_mut().map(|dial| dial.poll_unpin(cx)) {
            (self.connecting, self.silent_since, progress) = (None, None, true);
            (self.connection, self.failure) = (outcome.as_ref().ok().cloned(), outcome.err());
        }
        progress
    }

    fn read(
        &self,
        reply: &ProduceResponse,
        request: &Request,
        network: &NetworkClient,
        answered: &mut impl FnMut(Slot, (BatchId, Result<Written, Refusal>)),
    ) {
        let mut rows = BTreeMap::new();
        for topic in &reply.responses {
            for row in &topic.partition_responses {
                // Two answers about one batch are as good as none.
                let key = (row.index, topic.topic_id, topic.name.as_str());
                rows.entry(key).and_modify(|known| *known = None).or_insert(Some(row));
            }
        }
        let mut hints = Vec::new();
        for sent in &request.batches {
            let key = match request.reply.version() {
                ..=LAST_VERSION_WITH_NAMES => (sent.partition.partition, Uuid::default(), sent.partition.topic()),
                _ => (sent.partition.partition, sent.topic_id, ""),
            };
            let row = rows.get(&key).copied().flatten();
            if let Some(row) = row.filter(|row| row.error_code.means_stale_metadata()) {
                network.refresh_metadata();
                hints.push((sent.partition.clone(), row.current_leader.leader_id, row.current_leader.leader_epoch));
            }
            answered(sent.slot, (sent.id, self.judge(sent, row)));
        }
        let endpoints = reply.node_endpoints.iter().map(|it| (it.node_id, Address::new(it.host.clone(), it.port)));
        network.apply_leader_hints(endpoints, hints);
    }

    fn judge(&self, sent: &Sent, row: Option<&PartitionProduceResponse>) -> Result<Written, Refusal> {
        let (node, partition) = (self.node, &sent.partition);
        let Some(row) = row else {
            let cause = format_args!("broker {node} did not answer exactly once about {partition}");
            let error = Error::new(ErrorKind::Protocol, cause).with_broker(node).maybe_written(true);
            return Err(Refusal { error, blamed: 0 });
        };
        let known = |value: i64| (value >= 0).then_some(value);
        let code = match row.error_code {
            ErrorCode::NONE => return Ok(sent.written(known(row.base_offset), known(row.log_append_time_ms))),
            ErrorCode::DUPLICATE_SEQUENCE_NUMBER => return Ok(sent.written(None, None)),
            code => code,
        };
        let error = Error::from_code(code, format_args!("broker {node} refused records for {partition}"));
        let detail = row.record_errors.iter().find_map(|record| record.batch_index_error_message.as_deref());
        let advice = match code {
            ErrorCode::MESSAGE_TOO_LARGE => Some("Send smaller records, or raise the topic's max.message.bytes."),
            ErrorCode::TOPIC_AUTHORIZATION_FAILED => Some("The client needs the Write permission on the topic."),
            _ => detail.or(row.error_message.as_deref()).filter(|text| !text.is_empty()),
        };
        let error = advice.into_iter().fold(error, Error::advice).with_broker(node);
        Err(Refusal {
            error: error.maybe_written(!REFUSED_BEFORE_APPEND.contains(&code)),
            blamed: row.record_errors.len(),
        })
    }
}

impl Sent {
    fn written(&self, base_offset: Option<i64>, log_append_time: Option<i64>) -> Written {
        Written { partition: self.partition.partition, base_offset, log_append_time }
    }
}
