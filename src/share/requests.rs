//! ShareFetch and ShareAcknowledge: their fields, and their replies in one shape.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    ledger::{AckBatches, AcknowledgeType},
    locks::SharePartitionId,
    options::ShareOptions,
};
use crate::{
    error::{Error, ErrorCode, Result},
    network::{Address, Connection, SendOptions},
    protocol::{
        Uuid,
        messages::{
            ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareFetchRequest,
            ShareFetchResponse, share_acknowledge_request as acknowledge,
            share_fetch_request as fetch, share_fetch_response::AcquiredRecords,
        },
    },
    runtime,
};

/// The epoch of the fetch that opens a session, and of the request that closes one.
pub(super) const INITIAL_EPOCH: i32 = 0;
pub(super) const FINAL_EPOCH: i32 = -1;

/// The first version with renewals (KIP-1222) and a strict limit on records (KIP-1206).
const RENEWALS_FROM: i16 = 2;

/// One request of a session.
pub(super) struct ShareCall {
    pub(super) node: i32,
    pub(super) epoch: i32,
    /// Those with acks, and in a fetch those that join the session.
    pub(super) partitions: BTreeMap<SharePartitionId, AckBatches>,
    /// Without this, the request only acknowledges.
    pub(super) fetch: Option<ShareFetchLimits>,
    pub(super) forgotten: Vec<SharePartitionId>,
}

#[derive(Clone, Copy)]
pub(super) struct ShareFetchLimits {
    pub(super) records: usize,
    pub(super) bytes: usize,
    pub(super) wait: Duration,
}

pub(super) struct ShareReply {
    /// The broker got the request no earlier.
    pub(super) sent_at: Instant,
    pub(super) lock_duration: Option<Duration>,
    pub(super) can_renew: bool,
    pub(super) partitions: BTreeMap<SharePartitionId, SharePartitionReply>,
    pub(super) endpoints: Vec<(i32, Address)>,
}

#[derive(Default)]
pub(super) struct SharePartitionReply {
    pub(super) ack_error: Option<Error>,
    pub(super) fetch_error: Option<Error>,
    /// The leader's id and epoch, if this broker knows of another (KIP-951).
    pub(super) leader: Option<(i32, i32)>,
    pub(super) log: Bytes,
    pub(super) acquired: Vec<AcquiredRecords>,
}

impl ShareCall {
    /// One attempt.
    pub(super) async fn send(
        self,
        connection: Connection,
        options: &ShareOptions,
    ) -> Result<ShareReply> {
        connection.ready().await?;
        let sent_at = runtime::now();
        if let Some(limits) = self.fetch {
            let send = SendOptions {
                broker_wait: limits.wait,
                ..SendOptions::default()
            };
            let reply = connection.send(&self.into_fetch(options, limits), send);
            let version = reply.version();
            ShareReply::of_fetch(reply.await?, sent_at, version)
        } else {
            let reply = connection.send(&self.into_acknowledge(options), SendOptions::default());
            let version = reply.version();
            ShareReply::of_acknowledge(reply.await?, sent_at, version)
        }
    }

    fn into_fetch(self, options: &ShareOptions, limits: ShareFetchLimits) -> ShareFetchRequest {
        let topics = by_topic(self.partitions, |partition_index, batches| {
            let batches = batches.into_iter();
            fetch::FetchPartition {
                partition_index,
                acknowledgement_batches: Vec::from_iter(batches.map(|(offsets, kind)| {
                    fetch::AcknowledgementBatch {
                        first_offset: offsets.start,
                        last_offset: offsets.end - 1,
                        acknowledge_types: vec![kind as i8],
                    }
                })),
            }
        });
        let forgotten = by_topic(self.forgotten.into_iter().map(|id| (id, ())), |it, ()| it);
        ShareFetchRequest {
            group_id: Some(options.group.group_id.clone()),
            member_id: Some(options.member_id.clone()),
            share_session_epoch: self.epoch,
            max_wait_ms: clamped(limits.wait.as_millis()),
            min_bytes: clamped(options.fetch_min_bytes),
            max_bytes: clamped(limits.bytes.max(1)),
            max_records: clamped(limits.records),
            batch_size: clamped(limits.records),
            share_acquire_mode: options.has_record_limit.into(),
            is_renew_ack: false,
            topics: Vec::from_iter(topics.map(|(topic_id, partitions)| fetch::FetchTopic {
                topic_id,
                partitions,
            })),
            forgotten_topics_data: Vec::from_iter(forgotten.map(|(topic_id, partitions)| {
                fetch::ForgottenTopic {
                    topic_id,
                    partitions,
                }
            })),
        }
    }

    fn into_acknowledge(self, options: &ShareOptions) -> ShareAcknowledgeRequest {
        let mut batches = self.partitions.values().flatten();
        let is_renew_ack = batches.any(|(_, kind)| *kind == AcknowledgeType::Renew);
        let topics = by_topic(self.partitions, |partition_index, batches| {
            let batches = batches.into_iter();
            acknowledge::AcknowledgePartition {
                partition_index,
                acknowledgement_batches: Vec::from_iter(batches.map(|(offsets, kind)| {
                    acknowledge::AcknowledgementBatch {
                        first_offset: offsets.start,
                        last_offset: offsets.end - 1,
                        acknowledge_types: vec![kind as i8],
                    }
                })),
            }
        });
        ShareAcknowledgeRequest {
            group_id: Some(options.group.group_id.clone()),
            member_id: Some(options.member_id.clone()),
            share_session_epoch: self.epoch,
            is_renew_ack,
            topics: Vec::from_iter(topics.map(|(topic_id, partitions)| {
                acknowledge::AcknowledgeTopic {
                    topic_id,
                    partitions,
                }
            })),
        }
    }
}

impl ShareReply {
    fn of_fetch(reply: ShareFetchResponse, sent_at: Instant, version: i16) -> Result<Self> {
        if let Some(error) = refusal(reply.error_code, reply.error_message, "a fetch") {
            return Err(error);
        }
        let mut result = Self::new(sent_at, reply.acquisition_lock_timeout_ms, version);
        for topic in reply.responses {
            for row in topic.partitions {
                let (ack_code, leader) = (row.acknowledge_error_code, row.current_leader);
                let has_moved = has_moved(row.error_code) || has_moved(ack_code);
                let partition = SharePartitionReply {
                    ack_error: refusal(ack_code, row.acknowledge_error_message, "an ack"),
                    fetch_error: refusal(row.error_code, row.error_message, "a fetch"),
                    leader: has_moved.then_some((leader.leader_id, leader.leader_epoch)),
                    log: row.records,
                    acquired: row.acquired_records,
                };
                let id = (topic.topic_id, row.partition_index);
                result.partitions.insert(id, partition);
            }
        }
        for node in reply.node_endpoints {
            let address = Address::new(node.host, node.port);
            result.endpoints.push((node.node_id, address));
        }
        Ok(result)
    }

    fn of_acknowledge(
        reply: ShareAcknowledgeResponse,
        sent_at: Instant,
        version: i16,
    ) -> Result<Self> {
        if let Some(error) = refusal(reply.error_code, reply.error_message, "an ack") {
            return Err(error);
        }
        let mut result = Self::new(sent_at, reply.acquisition_lock_timeout_ms, version);
        for topic in reply.responses {
            for row in topic.partitions {
                let leader = (
                    row.current_leader.leader_id,
                    row.current_leader.leader_epoch,
                );
                let partition = SharePartitionReply {
                    ack_error: refusal(row.error_code, row.error_message, "an ack"),
                    leader: has_moved(row.error_code).then_some(leader),
                    ..Default::default()
                };
                let id = (topic.topic_id, row.partition_index);
                result.partitions.insert(id, partition);
            }
        }
        for node in reply.node_endpoints {
            let address = Address::new(node.host, node.port);
            result.endpoints.push((node.node_id, address));
        }
        Ok(result)
    }

    fn new(sent_at: Instant, lock_ms: i32, version: i16) -> Self {
        Self {
            sent_at,
            lock_duration: (lock_ms > 0).then(|| Duration::from_millis(lock_ms as u64)),
            can_renew: version >= RENEWALS_FROM,
            partitions: BTreeMap::new(),
            endpoints: Vec::new(),
        }
    }
}

fn refusal(code: ErrorCode, message: Option<String>, what: &str) -> Option<Error> {
    let error = code
        .check(format_args!("the broker has refused {what}"))
        .err()?;
    Some(match message {
        Some(message) if !message.is_empty() => error.advice(message),
        _ => error,
    })
}

fn has_moved(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::NOT_LEADER_OR_FOLLOWER | ErrorCode::FENCED_LEADER_EPOCH
    )
}

fn by_topic<T, Row>(
    partitions: impl IntoIterator<Item = (SharePartitionId, T)>,
    row: impl Fn(i32, T) -> Row,
) -> impl Iterator<Item = (Uuid, Vec<Row>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for ((topic_id, number), item) in partitions {
        topics.entry(topic_id).or_default().push(row(number, item));
    }
    topics.into_iter()
}

fn clamped(number: impl TryInto<i32>) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}
