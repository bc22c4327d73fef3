//! Fetch: sessions, size limits and the long poll.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    Checked, ClusterState, RequestContext, Responder, each, millis, topics::BrokerPartition,
};
use crate::{
    error::ErrorCode,
    protocol::{
        Uuid,
        messages::{fetch_request::FetchPartition, fetch_response::*, *},
    },
};

/// A partition as the request names it: one of name and id is empty.
type FetchKey = (String, Uuid, i32);

#[derive(Default)]
pub(crate) struct Fetches {
    pub sessions: BTreeMap<i32, CachedFetchSession>,
    waiting: Vec<DelayedFetch>,
}

pub(crate) struct CachedFetchSession {
    pub node: i32,
    next_epoch: i32,
    uses_ids: bool,
    partitions: BTreeMap<FetchKey, CachedPartition>,
}

struct CachedPartition {
    wanted: FetchPartition,
    /// Partitions are read in this order. One that gives records goes to the back.
    turn: i64,
    /// The high watermark and the log start that the client was last told.
    told: Option<(i64, i64)>,
}

struct DelayedFetch {
    call: RequestContext,
    request: FetchRequest,
    session_id: i32,
    partitions: Vec<(FetchKey, FetchPartition)>,
    deadline: Instant,
    reply: Responder<FetchResponse>,
}

impl ClusterState {
    pub fn fetch(
        &mut self,
        call: &RequestContext,
        request: FetchRequest,
        reply: Responder<FetchResponse>,
    ) {
        let (session_id, partitions) = match self.open_session(call, &request) {
            Ok(found) => found,
            Err(error_code) => {
                return reply.send(FetchResponse {
                    error_code,
                    ..Default::default()
                });
            }
        };
        let throttle_time_ms = self.settings.throttle_ms;
        if throttle_time_ms > 0 {
            // A throttled fetch is empty, and if it is a full one it starts no session.
            let session_id = if request.session_epoch > 0 {
                session_id
            } else {
                0
            };
            return reply.send(FetchResponse {
                throttle_time_ms,
                session_id,
                ..Default::default()
            });
        }
        let deadline = call.now + millis(request.max_wait_ms);
        self.try_fetch(
            DelayedFetch {
                call: call.clone(),
                request,
                session_id,
                partitions,
                deadline,
                reply,
            },
            call.now,
        );
    }

    /// Applies a request to its session. Gives the session's id, or 0, and all the partitions to
    /// read.
    fn open_session(
        &mut self,
        call: &RequestContext,
        request: &FetchRequest,
    ) -> Checked<(i32, Vec<(FetchKey, FetchPartition)>)> {
        if let Some(
            code @ (ErrorCode::FETCH_SESSION_ID_NOT_FOUND
            | ErrorCode::INVALID_FETCH_SESSION_EPOCH
            | ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR),
        ) = call.refusal
        {
            return Err(code);
        }
        let (mut id, uses_ids) = (request.session_id, call.version >= 13);
        let known = self
            .fetches
            .sessions
            .get(&id)
            .filter(|session| session.node == call.node);
        if request.session_epoch > 0 {
            let known = known.ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?;
            require!(
                known.next_epoch == request.session_epoch,
                INVALID_FETCH_SESSION_EPOCH
            );
            require!(known.uses_ids == uses_ids, FETCH_SESSION_TOPIC_ID_ERROR);
        }
        let old = known
            .is_some()
            .then(|| self.fetches.sessions.remove(&id))
            .flatten();
        let mut partitions = match old {
            Some(old) if request.session_epoch > 0 => old.partitions,
            _ => Default::default(),
        };
        for topic in &request.topics {
            for wanted in &topic.partitions {
                let new = CachedPartition {
                    wanted: wanted.clone(),
                    turn: self.next_id(),
                    told: None,
                };
                let key = (topic.topic.clone(), topic.topic_id, wanted.partition);
                partitions
                    .entry(key)
                    .and_modify(|cached| cached.wanted = wanted.clone())
                    .or_insert(new);
            }
        }
        for topic in &request.forgotten_topics_data {
            for &partition in &topic.partitions {
                partitions.remove(&(topic.topic.clone(), topic.topic_id, partition));
            }
        }

        let mut in_turn: Vec<_> = partitions.iter().collect();
        in_turn.sort_by_key(|(_, cached)| cached.turn);
        let in_turn = each(in_turn, |(key, cached)| {
            (key.clone(), cached.wanted.clone())
        });
        if request.session_epoch < 0 || partitions.is_empty() {
            return Ok((0, in_turn));
        }
        if request.session_epoch == 0 {
            id = self.next_id() as i32;
        }
        let next_epoch = request.session_epoch.wrapping_add(1).max(1);
        self.fetches.sessions.insert(
            id,
            CachedFetchSession {
                node: call.node,
                next_epoch,
                uses_ids,
                partitions,
            },
        );
        Ok((id, in_turn))
    }

    pub(super) fn advance_fetches(&mut self, now: Instant) {
        let touched = std::mem::take(&mut self.topics.touched);
        let due: Vec<_> = self
            .fetches
            .waiting
            .extract_if(.., |fetch| touched || fetch.deadline <= now)
            .collect();
        for fetch in due {
            self.try_fetch(fetch, now);
        }
    }

    /// Answers a fetch if it has enough to say or its time is up, and otherwise lets it wait.
    fn try_fetch(&mut self, fetch: DelayedFetch, now: Instant) {
        let mut size = 0;
        let found = each(&fetch.partitions, |(key, wanted)| {
            let partition = self
                .topics
                .find(&key.0, key.1, key.2)
                .and_then(|partition| self.topics.get(&partition));
            let data = fetch
                .call
                .admit()
                .and(partition)
                .and_then(|partition| fetch.read(partition, wanted, size));
            let data = data.unwrap_or_else(|error_code| {
                let hint = partition
                    .ok()
                    .and_then(|partition| partition.hint(error_code));
                // Version 16 brought the leader hint (KIP-951).
                let (leader_id, leader_epoch) = match hint {
                    Some(hint) if fetch.call.version >= 16 => hint,
                    _ => (-1, -1),
                };
                let current_leader = LeaderIdAndEpoch {
                    leader_id,
                    leader_epoch,
                };
                PartitionData {
                    error_code,
                    high_watermark: -1,
                    current_leader,
                    ..Default::default()
                }
            });
            size += record_bytes(&data);
            PartitionData {
                partition_index: key.2,
                ..data
            }
        });
        let is_enough = found.is_empty()
            || size as i64 >= fetch.request.min_bytes.into()
            || found.iter().any(is_urgent);
        if !is_enough && now < fetch.deadline {
            return self.fetches.waiting.push(fetch);
        }

        let mut response = FetchResponse {
            session_id: fetch.session_id,
            ..Default::default()
        };
        let mut hinted = BTreeSet::new();
        for ((key, _), data) in fetch.partitions.into_iter().zip(found) {
            if !self.is_news(fetch.session_id, &key, &data) {
                continue;
            }
            hinted.insert(data.current_leader.leader_id);
            match response.responses.last_mut() {
                Some(last) if last.topic == key.0 && last.topic_id == key.1 => {
                    last.partitions.push(data)
                }
                _ => response.responses.push(FetchableTopicResponse {
                    topic: key.0,
                    topic_id: key.1,
                    partitions: vec![data],
                }),
            }
        }
        response.node_endpoints = each(
            self.live_nodes().filter(|(id, _)| hinted.contains(id)),
            |(node_id, node)| NodeEndpoint {
                node_id,
                host: node.host.clone(),
                port: node.port(),
                rack: node.rack.clone(),
            },
        );
        fetch.reply.send(response);
    }

    /// Within a session, a reply leaves out the partitions of which the client knows all there is.
    fn is_news(&mut self, session_id: i32, key: &FetchKey, data: &PartitionData) -> bool {
        let turn = self.next_id();
        let cached = self
            .fetches
            .sessions
            .get_mut(&session_id)
            .and_then(|session| session.partitions.get_mut(key));
        let Some(cached) = cached else { return true };
        if record_bytes(data) > 0 {
            cached.turn = turn;
        }
        let told = Some((data.high_watermark, data.log_start_offset));
        std::mem::replace(&mut cached.told, told) != told
            || record_bytes(data) > 0
            || is_urgent(data)
    }
}

impl Fetches {
    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.iter().map(|fetch| fetch.deadline).min()
    }
}

impl DelayedFetch {
    /// `used` is how many bytes the partitions before this one put in the reply.
    fn read(
        &self,
        partition: &BrokerPartition,
        wanted: &FetchPartition,
        used: usize,
    ) -> Checked<PartitionData> {
        let (log, offset, node) = (&partition.log, wanted.fetch_offset, self.call.node);
        let knows_followers = self.call.version >= 11;
        partition.check_access(node, wanted.current_leader_epoch, knows_followers)?;
        let mut data = PartitionData {
            high_watermark: log.end,
            last_stable_offset: log.readable_end(1),
            log_start_offset: log.start,
            aborted_transactions: None,
            ..Default::default()
        };
        if let Some(replica) = partition
            .preferred_replica
            .filter(|&replica| replica != node)
            && knows_followers
            && partition.leader == Some(node)
            && (log.start..=log.end).contains(&offset)
        {
            return Ok(PartitionData {
                preferred_read_replica: replica,
                ..data
            });
        }
        require!(offset >= log.start, OFFSET_OUT_OF_RANGE);
        if wanted.last_fetched_epoch >= 0 {
            let (epoch, end_offset) = log
                .end_of_epoch(wanted.last_fetched_epoch)
                .ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
            if epoch < wanted.last_fetched_epoch || end_offset < offset {
                return Ok(PartitionData {
                    diverging_epoch: EpochEndOffset { epoch, end_offset },
                    ..data
                });
            }
        }
        require!(offset <= log.end, OFFSET_OUT_OF_RANGE);

        let limit = (self.request.max_bytes.max(0) as usize)
            .saturating_sub(used)
            .min(wanted.partition_max_bytes.max(0) as usize);
        let (records, reached) = log.read(
            offset,
            log.readable_end(self.request.isolation_level),
            limit,
            used == 0,
        );
        if self.request.isolation_level == 1 {
            let overlapping = log
                .aborted
                .iter()
                .filter(|txn| txn.marker_offset >= offset && txn.first_offset < reached);
            data.aborted_transactions = Some(each(overlapping, |txn| AbortedTransaction {
                producer_id: txn.producer_id,
                first_offset: txn.first_offset,
            }));
        }
        Ok(PartitionData {
            records: Some(records),
            ..data
        })
    }
}

fn record_bytes(data: &PartitionData) -> usize {
    data.records.as_ref().map_or(0, |records| records.len())
}

/// Whether the client must hear of this at once.
fn is_urgent(data: &PartitionData) -> bool {
    data.error_code != ErrorCode::NONE
        || data.preferred_read_replica >= 0
        || data.diverging_epoch.epoch >= 0
}
