//! The group coordinator: hands each request to a group of the right protocol.

use std::{collections::BTreeMap, time::Instant};

use super::{
    Checked, ClusterState, RequestContext, Responder,
    classic_group::{ClassicGroup, refused_join, refused_sync},
    code_of,
    consumer_group::{self, ConsumerGroup},
    offsets::StoredOffset,
};
use crate::{
    error::ErrorCode,
    protocol::messages::{leave_group_response::MemberResponse, *},
    types::TopicPartition,
};

#[derive(Default)]
pub(crate) struct StoredGroup {
    pub members: Members,
    pub offsets: BTreeMap<TopicPartition, StoredOffset>,
    /// Offsets in open transactions, by producer id.
    pub pending: BTreeMap<i64, BTreeMap<TopicPartition, StoredOffset>>,
}

/// A group changes protocol only while it is empty.
pub(crate) enum Members {
    Classic(ClassicGroup),
    Consumer(ConsumerGroup),
}

impl Default for Members {
    fn default() -> Self {
        Self::Classic(ClassicGroup::default())
    }
}

impl ClusterState {
    pub fn join_group(
        &mut self,
        call: &RequestContext,
        request: JoinGroupRequest,
        reply: Responder<JoinGroupResponse>,
    ) {
        let new_id = format!(
            "{}-{}",
            request
                .group_instance_id
                .as_ref()
                .unwrap_or(&call.client_id),
            self.next_id()
        );
        if request.member_id.is_empty() && self.check_group(call, &request.group_id).is_ok() {
            let members = &mut self
                .groups
                .entry(request.group_id.clone())
                .or_default()
                .members;
            if matches!(members, Members::Consumer(group) if group.members.is_empty()) {
                *members = Members::default();
            }
        }
        match self.classic_group(call, &request.group_id) {
            Ok(group) => group.join(call, request, new_id, reply),
            Err(code) => reply.send(refused_join(code, request.member_id)),
        }
    }

    pub fn sync_group(
        &mut self,
        call: &RequestContext,
        request: SyncGroupRequest,
        reply: Responder<SyncGroupResponse>,
    ) {
        match self.classic_group(call, &request.group_id) {
            Ok(group) => group.sync(call, request, reply),
            Err(code) => reply.send(refused_sync(code)),
        }
    }

    pub fn heartbeat(
        &mut self,
        call: &RequestContext,
        request: HeartbeatRequest,
    ) -> HeartbeatResponse {
        let outcome = self
            .classic_group(call, &request.group_id)
            .and_then(|group| group.heartbeat(call, &request));
        HeartbeatResponse {
            error_code: code_of(outcome),
            ..Default::default()
        }
    }

    pub fn leave_group(
        &mut self,
        call: &RequestContext,
        request: LeaveGroupRequest,
    ) -> LeaveGroupResponse {
        let mut response = LeaveGroupResponse::default();
        match self.classic_group(call, &request.group_id) {
            Err(code) => response.error_code = code,
            Ok(group) if call.version < 3 => {
                response.error_code = code_of(group.leave(call.now, &request.member_id, None))
            }
            Ok(group) => response
                .members
                .extend(request.members.into_iter().map(|member| MemberResponse {
                    error_code: code_of(group.leave(
                        call.now,
                        &member.member_id,
                        member.group_instance_id.as_deref(),
                    )),
                    member_id: member.member_id,
                    group_instance_id: member.group_instance_id,
                })),
        }
        response
    }

    fn classic_group(&mut self, call: &RequestContext, id: &str) -> Checked<&mut ClassicGroup> {
        self.check_group(call, id)?;
        match &mut self
            .groups
            .get_mut(id)
            .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?
            .members
        {
            Members::Classic(group) => Ok(group),
            Members::Consumer(_) => Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
        }
    }

    pub fn consumer_group_heartbeat(
        &mut self,
        call: &RequestContext,
        mut request: ConsumerGroupHeartbeatRequest,
    ) -> ConsumerGroupHeartbeatResponse {
        if call.version == 0 && request.member_epoch == 0 && request.member_id.is_empty() {
            request.member_id = format!("{}-{}", call.client_id, self.next_id());
        }
        let mut beat = || {
            self.check_group(call, &request.group_id)?;
            consumer_group::validate(&request)?;
            if request.member_epoch == 0 {
                let members = &mut self
                    .groups
                    .entry(request.group_id.clone())
                    .or_default()
                    .members;
                if matches!(members, Members::Classic(group) if group.members.is_empty()) {
                    *members = Members::Consumer(ConsumerGroup::default());
                }
            }
            match self
                .groups
                .get_mut(&request.group_id)
                .map(|group| &mut group.members)
            {
                Some(Members::Consumer(group)) => {
                    group.heartbeat(call, &request, &self.topics, &self.settings)
                }
                _ => Err(ErrorCode::GROUP_ID_NOT_FOUND),
            }
        };
        beat().unwrap_or_else(|error_code| ConsumerGroupHeartbeatResponse {
            error_code,
            ..Default::default()
        })
    }

    pub(super) fn check_group(&self, call: &RequestContext, id: &str) -> Checked {
        require!(!id.is_empty(), INVALID_GROUP_ID);
        self.check_coordinator(call, id)
    }
}

impl Members {
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Classic(group) => group.members.is_empty(),
            Self::Consumer(group) => group.members.is_empty(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Classic(group) => group.deadline(),
            Self::Consumer(group) => group.deadline(),
        }
    }

    pub fn advance(&mut self, now: Instant) {
        match self {
            Self::Classic(group) => group.advance(now),
            Self::Consumer(group) => group.advance(now),
        }
    }
}
