//! A group of the classic protocol: members join, the leader assigns, and all sync.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{Checked, RequestContext, Responder, millis};
use crate::{
    error::ErrorCode,
    protocol::messages::{join_group_request::JoinGroupRequestProtocol, join_group_response::*, *},
};

const MAX_SESSION_TIMEOUT_MS: i32 = 1_800_000;

#[derive(Default)]
pub(crate) struct ClassicGroup {
    pub phase: ClassicGroupState,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    leader: String,
    /// In the order that they joined.
    pub members: Vec<ClassicGroupMember>,
    /// Ids that were handed out and not yet used. A rebalance waits for them until they expire.
    promised: BTreeMap<String, Instant>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ClassicGroupState {
    #[default]
    Empty,
    /// Waits for every member to join, until the deadline.
    Joining(Instant),
    /// Waits for the leader's assignment.
    Syncing,
    Stable,
}

pub(crate) struct ClassicGroupMember {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub assignment: Bytes,
    protocols: Vec<JoinGroupRequestProtocol>,
    session_timeout: Duration,
    rebalance_timeout: Duration,
    last_heard: Instant,
    sync_due: Option<Instant>,
    join: Option<Responder<JoinGroupResponse>>,
    sync: Option<Responder<SyncGroupResponse>>,
}

impl ClassicGroup {
    /// `new_id` names the member if it has no id yet.
    pub fn join(
        &mut self,
        call: &RequestContext,
        request: JoinGroupRequest,
        new_id: String,
        reply: Responder<JoinGroupResponse>,
    ) {
        if let Err(code) = self.check_join(&request) {
            return reply.send(refused_join(code, request.member_id));
        }
        let is_new = request.member_id.is_empty();
        if is_new && request.group_instance_id.is_none() && call.version >= 4 {
            self.promised.insert(
                new_id.clone(),
                call.now + millis(request.session_timeout_ms),
            );
            return reply.send(refused_join(ErrorCode::MEMBER_ID_REQUIRED, new_id));
        }

        self.protocol_type = request.protocol_type;
        let mut member = ClassicGroupMember {
            id: if is_new { new_id } else { request.member_id },
            instance_id: request.group_instance_id,
            client_id: call.client_id.clone(),
            assignment: Bytes::new(),
            protocols: request.protocols,
            session_timeout: millis(request.session_timeout_ms),
            rebalance_timeout: millis(request.rebalance_timeout_ms),
            last_heard: call.now,
            sync_due: None,
            join: Some(reply),
            sync: None,
        };
        self.promised.remove(&member.id);
        let Some(index) = self
            .members
            .iter()
            .position(|old| old.is(&member.id, member.instance_id.as_deref()))
        else {
            self.members.push(member);
            return self.rebalance(call.now);
        };

        let old = &mut self.members[index];
        old.dismiss(if is_new {
            ErrorCode::FENCED_INSTANCE_ID
        } else {
            ErrorCode::REBALANCE_IN_PROGRESS
        });
        let (same_protocols, old_leader) = (old.protocols == member.protocols, self.leader.clone());
        let leads = old.id == self.leader;
        if leads {
            self.leader = member.id.clone();
        }
        member.assignment = old.assignment.clone();
        *old = member;

        let keeps_generation = match self.phase {
            // A static member that restarts takes its old place without a rebalance.
            ClassicGroupState::Stable if is_new => self.elect_protocol() == self.protocol,
            ClassicGroupState::Stable => same_protocols && !leads,
            ClassicGroupState::Syncing => same_protocols && !is_new,
            ClassicGroupState::Empty | ClassicGroupState::Joining(_) => false,
        };
        if !keeps_generation {
            return self.rebalance(call.now);
        }
        let mut response = self.joined(index);
        if is_new && call.version >= 9 {
            response.skip_assignment = leads;
        } else if is_new {
            // It cannot be told to skip the assignment, so it is not told that it leads.
            response = JoinGroupResponse {
                leader: old_leader,
                members: Vec::new(),
                ..response
            };
        }
        if let Some(reply) = self.members[index].join.take() {
            reply.send(response);
        }
    }

    fn check_join(&self, request: &JoinGroupRequest) -> Checked {
        require!(
            (1..=MAX_SESSION_TIMEOUT_MS).contains(&request.session_timeout_ms),
            INVALID_SESSION_TIMEOUT
        );
        let shared = |name: &str| {
            self.members
                .iter()
                .all(|member| member.metadata(name).is_some())
        };
        require!(
            request
                .protocols
                .iter()
                .any(|protocol| shared(&protocol.name)),
            INCONSISTENT_GROUP_PROTOCOL
        );
        require!(
            self.members.is_empty() || self.protocol_type == request.protocol_type,
            INCONSISTENT_GROUP_PROTOCOL
        );
        if !request.member_id.is_empty() && !self.promised.contains_key(&request.member_id) {
            self.find(&request.member_id, request.group_instance_id.as_deref())?;
        }
        Ok(())
    }

    pub fn sync(
        &mut self,
        call: &RequestContext,
        request: SyncGroupRequest,
        reply: Responder<SyncGroupResponse>,
    ) {
        let index = match self.check_sync(call, &request) {
            Ok(index) => index,
            Err(code) => return reply.send(refused_sync(code)),
        };
        self.members[index].sync = Some(reply);
        self.members[index].sync_due = None;
        if self.phase == ClassicGroupState::Syncing && request.member_id == self.leader {
            for member in &mut self.members {
                let given = request
                    .assignments
                    .iter()
                    .find(|given| given.member_id == member.id);
                member.assignment = given
                    .map(|given| given.assignment.clone())
                    .unwrap_or_default();
            }
            self.phase = ClassicGroupState::Stable;
        }
        if self.phase != ClassicGroupState::Stable {
            return;
        }
        for member in &mut self.members {
            let Some(reply) = member.sync.take() else {
                continue;
            };
            member.last_heard = call.now;
            reply.send(SyncGroupResponse {
                protocol_type: Some(self.protocol_type.clone()),
                protocol_name: Some(self.protocol.clone()),
                assignment: member.assignment.clone(),
                ..Default::default()
            });
        }
    }

    fn check_sync(&mut self, call: &RequestContext, request: &SyncGroupRequest) -> Checked<usize> {
        let index = self.hear(
            call,
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        for (named, actual) in [
            (&request.protocol_type, &self.protocol_type),
            (&request.protocol_name, &self.protocol),
        ] {
            require!(
                named
                    .as_ref()
                    .map_or(call.version < 5, |named| named == actual),
                INCONSISTENT_GROUP_PROTOCOL
            );
        }
        require!(
            !matches!(self.phase, ClassicGroupState::Joining(_)),
            REBALANCE_IN_PROGRESS
        );
        Ok(index)
    }

    pub fn heartbeat(&mut self, call: &RequestContext, request: &HeartbeatRequest) -> Checked {
        self.hear(
            call,
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        require!(
            !matches!(self.phase, ClassicGroupState::Joining(_)),
            REBALANCE_IN_PROGRESS
        );
        Ok(())
    }

    pub fn leave(&mut self, now: Instant, id: &str, instance_id: Option<&str>) -> Checked {
        if self.promised.remove(id).is_none() {
            let index = match id {
                "" => self
                    .members
                    .iter()
                    .position(|m| m.is(id, instance_id))
                    .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?,
                _ => self.find(id, instance_id)?,
            };
            self.members
                .remove(index)
                .dismiss(ErrorCode::UNKNOWN_MEMBER_ID);
            self.rebalance(now);
        }
        Ok(())
    }

    /// Checks that a member belongs to this generation, and renews its session.
    pub fn hear(
        &mut self,
        call: &RequestContext,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Checked<usize> {
        let index = self.find(id, instance_id)?;
        require!(generation == self.generation, ILLEGAL_GENERATION);
        self.members[index].last_heard = call.now;
        Ok(index)
    }

    fn find(&self, id: &str, instance_id: Option<&str>) -> Checked<usize> {
        let index = self
            .members
            .iter()
            .position(|m| m.is(id, instance_id))
            .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        require!(self.members[index].id == id, FENCED_INSTANCE_ID);
        Ok(index)
    }

    /// A new coordinator has none of the waiting requests, and starts every clock afresh.
    pub fn change_coordinator(&mut self, now: Instant) {
        if matches!(self.phase, ClassicGroupState::Joining(_)) {
            self.phase = ClassicGroupState::Joining(now + self.rebalance_timeout());
        }
        self.promised.clear();
        for member in &mut self.members {
            member.dismiss(ErrorCode::NOT_COORDINATOR);
            member.last_heard = now;
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let join = if let ClassicGroupState::Joining(deadline) = self.phase {
            Some(deadline)
        } else {
            None
        };
        self.members
            .iter()
            .filter_map(ClassicGroupMember::deadline)
            .chain(self.promised.values().copied())
            .chain(join)
            .min()
    }

    /// Drops whoever is overdue, and starts the next generation if it is ready.
    pub fn advance(&mut self, now: Instant) {
        self.promised.retain(|_, expires| *expires > now);
        let before = self.members.len();
        self.members
            .retain(|member| member.deadline().is_none_or(|deadline| deadline > now));
        if self.members.len() < before {
            self.rebalance(now);
        }
        let ClassicGroupState::Joining(deadline) = self.phase else {
            return;
        };
        if deadline <= now
            || self.promised.is_empty() && self.members.iter().all(|member| member.join.is_some())
        {
            self.next_generation(now);
        }
    }

    fn rebalance(&mut self, now: Instant) {
        if matches!(self.phase, ClassicGroupState::Joining(_)) {
            return;
        }
        self.phase = ClassicGroupState::Joining(now + self.rebalance_timeout());
        for member in &mut self.members {
            member.sync_due = None;
            if let Some(reply) = member.sync.take() {
                member.last_heard = now;
                reply.send(refused_sync(ErrorCode::REBALANCE_IN_PROGRESS));
            }
        }
    }

    fn next_generation(&mut self, now: Instant) {
        // A static member that is late keeps its place until its session ends.
        self.members
            .retain(|member| member.join.is_some() || member.instance_id.is_some());
        let joined = || self.members.iter().filter(|member| member.join.is_some());
        let leader = joined()
            .find(|member| member.id == self.leader)
            .or(joined().next());
        match leader.map(|leader| leader.id.clone()) {
            Some(leader) => (self.leader, self.phase) = (leader, ClassicGroupState::Syncing),
            None if self.members.is_empty() => self.phase = ClassicGroupState::Empty,
            None => return self.phase = ClassicGroupState::Joining(now + self.rebalance_timeout()),
        }
        self.generation += 1;
        self.protocol = self.elect_protocol();
        let sync_due = now + self.rebalance_timeout();
        for index in 0..self.members.len() {
            let response = self.joined(index);
            let member = &mut self.members[index];
            member.last_heard = now;
            member.sync_due = Some(sync_due);
            member.assignment = Bytes::new();
            if let Some(reply) = member.join.take() {
                reply.send(response);
            }
        }
    }

    /// Each member votes for its first choice among the protocols that all support.
    fn elect_protocol(&self) -> String {
        let mut votes = BTreeMap::<&str, usize>::new();
        for member in &self.members {
            let mut names = member
                .protocols
                .iter()
                .map(|protocol| protocol.name.as_str());
            if let Some(name) = names.find(|name| {
                self.members
                    .iter()
                    .all(|other| other.metadata(name).is_some())
            }) {
                *votes.entry(name).or_default() += 1;
            }
        }
        votes
            .into_iter()
            .max_by_key(|&(_, count)| count)
            .map(|(name, _)| name.to_owned())
            .unwrap_or_default()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members
            .iter()
            .map(|member| member.rebalance_timeout)
            .max()
            .unwrap_or_default()
            .max(millis(1))
    }

    fn joined(&self, index: usize) -> JoinGroupResponse {
        let member_id = self.members[index].id.clone();
        let shown = if member_id == self.leader {
            &self.members[..]
        } else {
            &[]
        };
        let show = |member: &ClassicGroupMember| JoinGroupResponseMember {
            member_id: member.id.clone(),
            group_instance_id: member.instance_id.clone(),
            metadata: member.metadata(&self.protocol).cloned().unwrap_or_default(),
        };
        JoinGroupResponse {
            generation_id: self.generation,
            protocol_type: Some(self.protocol_type.clone()),
            protocol_name: Some(self.protocol.clone()),
            leader: self.leader.clone(),
            members: shown.iter().map(show).collect(),
            member_id,
            ..Default::default()
        }
    }

    pub fn state_name(&self) -> &'static str {
        match self.phase {
            ClassicGroupState::Empty => "Empty",
            ClassicGroupState::Joining(_) => "PreparingRebalance",
            ClassicGroupState::Syncing => "CompletingRebalance",
            ClassicGroupState::Stable => "Stable",
        }
    }
}

impl ClassicGroupMember {
    /// An instance id, where there is one, decides who is meant.
    fn is(&self, id: &str, instance_id: Option<&str>) -> bool {
        if instance_id.is_some() {
            self.instance_id.as_deref() == instance_id
        } else {
            self.id == id
        }
    }

    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols
            .iter()
            .find(|offered| offered.name == protocol)
            .map(|offered| &offered.metadata)
    }

    /// A member cannot time out while the coordinator owes it an answer.
    fn deadline(&self) -> Option<Instant> {
        let session_end = self.last_heard + self.session_timeout;
        (self.join.is_none() && self.sync.is_none()).then(|| {
            self.sync_due
                .map_or(session_end, |due| due.min(session_end))
        })
    }

    fn dismiss(&mut self, code: ErrorCode) {
        if let Some(reply) = self.join.take() {
            reply.send(refused_join(code, self.id.clone()));
        }
        if let Some(reply) = self.sync.take() {
            reply.send(refused_sync(code));
        }
    }
}

pub(super) fn refused_join(error_code: ErrorCode, member_id: String) -> JoinGroupResponse {
    JoinGroupResponse {
        error_code,
        member_id,
        protocol_name: Some(String::new()),
        ..Default::default()
    }
}

pub(super) fn refused_sync(error_code: ErrorCode) -> SyncGroupResponse {
    SyncGroupResponse {
        error_code,
        ..Default::default()
    }
}
