//! ShareFetch and ShareAcknowledge: the share sessions, and the long poll.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use super::{
    Checked, ClusterState, RequestContext, Responder, code_of, each, millis,
    share_group::SharePartitionKey,
    share_partition::{AcquireLimit, ReceivedAckBatch, SharePartitionState},
};
use crate::{
    error::ErrorCode,
    protocol::messages::{
        share_acknowledge_response as acknowledged, share_fetch_response as fetched, *,
    },
};

/// A node, a group and a member.
type ShareSessionKey = (i32, String, String);

pub(crate) struct ServedShareSession {
    connection: u64,
    next_epoch: i32,
    partitions: BTreeSet<SharePartitionKey>,
}

pub(crate) struct DelayedShareFetch {
    call: RequestContext,
    session: ShareSessionKey,
    request: ShareFetchRequest,
    ack_codes: BTreeMap<SharePartitionKey, ErrorCode>,
    pub deadline: Instant,
    reply: Responder<ShareFetchResponse>,
}

impl ClusterState {
    pub fn share_fetch(
        &mut self,
        call: &RequestContext,
        request: ShareFetchRequest,
        reply: Responder<ShareFetchResponse>,
    ) {
        let key = session_key(call, &request.group_id, &request.member_id);
        let mut named = BTreeMap::new();
        for topic in &request.topics {
            for partition in &topic.partitions {
                let batches = each(&partition.acknowledgement_batches, |it| {
                    (
                        it.first_offset,
                        it.last_offset,
                        it.acknowledge_types.clone(),
                    )
                });
                named.insert((topic.topic_id, partition.partition_index), batches);
            }
        }
        if let Err(error_code) = self.update_share_session(call, &key, &request, &named) {
            return reply.send(ShareFetchResponse {
                error_code,
                ..Default::default()
            });
        }
        named.retain(|_, batches| !batches.is_empty());
        let ack_codes = self.apply_share_acks(call, &key, named, request.is_renew_ack);
        if request.share_session_epoch == -1 {
            self.close_share_session(&key);
        }
        let fetch = DelayedShareFetch {
            call: call.clone(),
            session: key,
            deadline: call.now + millis(request.max_wait_ms),
            request,
            ack_codes,
            reply,
        };
        // Behind those that have waited longer. The state advances after each request.
        self.share.waiting.push(fetch);
    }

    fn update_share_session(
        &mut self,
        call: &RequestContext,
        key: &ShareSessionKey,
        request: &ShareFetchRequest,
        named: &BTreeMap<SharePartitionKey, Vec<ReceivedAckBatch>>,
    ) -> Checked {
        let asks_for_data = request.max_records > 0 || request.max_wait_ms > 0;
        require!(!request.is_renew_ack || !asks_for_data, INVALID_REQUEST);
        if request.share_session_epoch == 0 {
            require!(named.values().all(Vec::is_empty), INVALID_REQUEST);
            let session = ServedShareSession {
                connection: call.connection,
                next_epoch: 0,
                partitions: BTreeSet::new(),
            };
            self.share.sessions.insert(key.clone(), session);
        }
        let session = self.continue_share_session(call, key, request.share_session_epoch)?;
        session.partitions.extend(named.keys());
        for topic in &request.forgotten_topics_data {
            for &index in &topic.partitions {
                session.partitions.remove(&(topic.topic_id, index));
            }
        }
        Ok(())
    }

    fn continue_share_session(
        &mut self,
        call: &RequestContext,
        key: &ShareSessionKey,
        epoch: i32,
    ) -> Checked<&mut ServedShareSession> {
        if let Some(
            code @ (ErrorCode::SHARE_SESSION_NOT_FOUND
            | ErrorCode::INVALID_SHARE_SESSION_EPOCH
            | ErrorCode::SHARE_SESSION_LIMIT_REACHED
            | ErrorCode::GROUP_AUTHORIZATION_FAILED),
        ) = call.refusal
        {
            return Err(code);
        }
        require!(!key.1.is_empty() && !key.2.is_empty(), INVALID_REQUEST);
        let session = self.share.sessions.get_mut(key);
        let session = session.ok_or(ErrorCode::SHARE_SESSION_NOT_FOUND)?;
        require!(
            epoch == -1 || epoch == session.next_epoch,
            INVALID_SHARE_SESSION_EPOCH
        );
        session.next_epoch = epoch.wrapping_add(1).max(1);
        Ok(session)
    }

    pub fn share_acknowledge(
        &mut self,
        call: &RequestContext,
        request: ShareAcknowledgeRequest,
    ) -> ShareAcknowledgeResponse {
        let key = session_key(call, &request.group_id, &request.member_id);
        let checked = match request.share_session_epoch {
            0 => Err(ErrorCode::INVALID_SHARE_SESSION_EPOCH),
            epoch => self.continue_share_session(call, &key, epoch).map(drop),
        };
        let mut response = ShareAcknowledgeResponse {
            error_code: code_of(checked),
            acquisition_lock_timeout_ms: self.share_lock_ms(&key.1),
            ..Default::default()
        };
        if checked.is_err() {
            return response;
        }
        let mut named = BTreeMap::new();
        for topic in request.topics {
            for partition in topic.partitions {
                let batches = each(partition.acknowledgement_batches, |it| {
                    (it.first_offset, it.last_offset, it.acknowledge_types)
                });
                named.insert((topic.topic_id, partition.partition_index), batches);
            }
        }
        let codes = self.apply_share_acks(call, &key, named, request.is_renew_ack);
        if request.share_session_epoch == -1 {
            self.close_share_session(&key);
        }
        for (id, error_code) in codes {
            let (leader_id, leader_epoch) = self.share_leader_hint(id, error_code);
            let row = acknowledged::PartitionData {
                partition_index: id.1,
                error_code,
                error_message: None,
                current_leader: acknowledged::LeaderIdAndEpoch {
                    leader_id,
                    leader_epoch,
                },
            };
            match response.responses.last_mut() {
                Some(topic) if topic.topic_id == id.0 => topic.partitions.push(row),
                _ => response
                    .responses
                    .push(acknowledged::ShareAcknowledgeTopicResponse {
                        topic_id: id.0,
                        partitions: vec![row],
                    }),
            }
        }
        response
    }

    fn apply_share_acks(
        &mut self,
        call: &RequestContext,
        (_, group, member): &ShareSessionKey,
        named: BTreeMap<SharePartitionKey, Vec<ReceivedAckBatch>>,
        may_renew: bool,
    ) -> BTreeMap<SharePartitionKey, ErrorCode> {
        let config = self.share.config(group);
        let mut apply = |id: SharePartitionKey, batches: Vec<_>| {
            let name = self.topics.find("", id.0, id.1)?;
            let log = self.topics.led_by(call, name.topic(), id.1, -1)?;
            let group = self.share.groups.get_mut(group);
            let state = group.and_then(|group| group.partitions.get_mut(&id));
            let state = state.ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
            state.advance(log, config, call.now);
            state.acknowledge(config, call, member, &batches, may_renew)
        };
        let codes = named.into_iter();
        codes
            .map(|(id, batches)| (id, code_of(apply(id, batches))))
            .collect()
    }

    /// A broker takes a session's locks back when its connection closes.
    pub fn end_share_sessions(&mut self, connection: u64) {
        let sessions = self.share.sessions.iter();
        let ended = sessions.filter(|(_, session)| session.connection == connection);
        for key in each(ended, |(key, _)| key.clone()) {
            self.close_share_session(&key);
        }
    }

    /// As on Apache's broker, the locks in a partition that the session has forgotten stay.
    fn close_share_session(&mut self, key: &ShareSessionKey) {
        let (node, group, member) = key;
        let config = self.share.config(group);
        if let Some(session) = self.share.sessions.remove(key)
            && let Some(group) = self.share.groups.get_mut(group)
        {
            for id in session.partitions {
                let name = self.topics.find("", id.0, id.1);
                if let Ok(partition) = name.and_then(|name| self.topics.get(&name))
                    && partition.leader == Some(*node)
                    && let Some(state) = group.partitions.get_mut(&id)
                {
                    state.release_where(config, |holder, _| holder == member);
                }
            }
        }
    }

    pub(super) fn advance_share_fetches(&mut self, now: Instant) {
        for fetch in std::mem::take(&mut self.share.waiting) {
            self.try_share_fetch(fetch, now);
        }
    }

    /// Answers a fetch if it has something to say or its time is up, and otherwise lets it wait.
    fn try_share_fetch(&mut self, fetch: DelayedShareFetch, now: Instant) {
        let (request, (_, group, member)) = (&fetch.request, &fetch.session);
        let session = self.share.sessions.get(&fetch.session);
        let session = session.filter(|session| session.connection == fetch.call.connection);
        let mut ids = each(session.iter().flat_map(|it| &it.partitions), |&id| id);
        // Each fetch starts with another partition, or the first might take every record.
        let turn = request.share_session_epoch.max(0) as usize % ids.len().max(1);
        ids.rotate_left(turn);
        let mut limit = AcquireLimit {
            records: request.max_records.max(0) as usize,
            bytes: request.max_bytes.max(0) as usize,
            is_strict: request.share_acquire_mode == 1,
            has_batch: false,
        };
        let member = Arc::from(member.as_str());
        let mut rows = BTreeMap::new();
        for &id in &ids {
            let mut row = fetched::PartitionData::default();
            match self.acquire_records(&fetch.call, (group, &member), id, now, &mut limit) {
                Ok((_, acquired)) if acquired.is_empty() => continue,
                Ok(found) => (row.records, row.acquired_records) = found,
                Err(code) => row.error_code = code,
            }
            rows.insert(id, row);
        }
        if rows.is_empty() && !ids.is_empty() && now < fetch.deadline {
            return self.share.waiting.push(fetch);
        }

        for (&id, &code) in &fetch.ack_codes {
            rows.entry(id).or_default().acknowledge_error_code = code;
        }
        let mut response = ShareFetchResponse {
            acquisition_lock_timeout_ms: self.share_lock_ms(group),
            ..Default::default()
        };
        let mut hinted = BTreeSet::new();
        for (id, mut row) in rows {
            let (leader_id, leader_epoch) = self.share_leader_hint(id, row.error_code);
            hinted.insert(leader_id);
            row.partition_index = id.1;
            row.current_leader = fetched::LeaderIdAndEpoch {
                leader_id,
                leader_epoch,
            };
            match response.responses.last_mut() {
                Some(topic) if topic.topic_id == id.0 => topic.partitions.push(row),
                _ => response
                    .responses
                    .push(fetched::ShareFetchableTopicResponse {
                        topic_id: id.0,
                        partitions: vec![row],
                    }),
            }
        }
        let leaders = self.live_nodes().filter(|(id, _)| hinted.contains(id));
        response.node_endpoints = each(leaders, |(node_id, node)| fetched::NodeEndpoint {
            node_id,
            host: node.host.clone(),
            port: node.port(),
            rack: None,
        });
        fetch.reply.send(response);
    }

    fn acquire_records(
        &mut self,
        call: &RequestContext,
        (group, member): (&str, &Arc<str>),
        id: SharePartitionKey,
        now: Instant,
        limit: &mut AcquireLimit,
    ) -> Checked<(bytes::Bytes, Vec<fetched::AcquiredRecords>)> {
        let name = self.topics.find("", id.0, id.1)?;
        let log = self.topics.led_by(call, name.topic(), id.1, -1)?;
        let config = self.share.config(group);
        let group = self.share.groups.get_mut(group);
        let partitions = &mut group.ok_or(ErrorCode::GROUP_ID_NOT_FOUND)?.partitions;
        let state = partitions.entry(id);
        let state = state.or_insert_with(|| SharePartitionState::new(log, config));
        Ok(state.acquire(log, config, (member, now), limit))
    }

    fn share_lock_ms(&self, group: &str) -> i32 {
        self.share.config(group).lock_duration.as_millis() as i32
    }

    fn share_leader_hint(&self, id: SharePartitionKey, code: ErrorCode) -> (i32, i32) {
        let name = self.topics.find("", id.0, id.1);
        let partition = name.and_then(|name| self.topics.get(&name)).ok();
        partition.and_then(|it| it.hint(code)).unwrap_or((-1, -1))
    }
}

fn session_key(
    call: &RequestContext,
    group: &Option<String>,
    member: &Option<String>,
) -> ShareSessionKey {
    let name = |name: &Option<String>| name.clone().unwrap_or_default();
    (call.node, name(group), name(member))
}
