//! The requests that a member sends to its coordinator, and how each is sent.

use std::time::Duration;

use crate::{
    error::{ErrorCode, Result},
    network::{Connection, Lane, SendOptions},
    protocol::messages::{
        ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, DescribeGroupsRequest,
        DescribeGroupsResponse, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse,
        LeaveGroupRequest, ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse,
        SyncGroupRequest, SyncGroupResponse,
    },
};

/// `request.timeout.ms` is the margin on top of the time for which a join may be held. This much
/// more covers a short one.
const JOIN_MARGIN: Duration = Duration::from_secs(5);

pub(crate) struct GroupCall {
    pub(crate) node: i32,
    pub(crate) lane: Lane,
    /// Comes back with the reply. A reply to a request that was given up changes nothing.
    pub(crate) serial: u64,
    /// How long the coordinator may hold a JoinGroup or a SyncGroup.
    pub(super) hold: Duration,
    pub(super) request: Box<GroupRequest>,
}

#[derive(Debug)]
pub(super) enum GroupRequest {
    JoinGroup(JoinGroupRequest),
    SyncGroup(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    LeaveGroup(LeaveGroupRequest),
    DescribeGroups(DescribeGroupsRequest),
    ConsumerGroupHeartbeat(ConsumerGroupHeartbeatRequest),
    ShareGroupHeartbeat(ShareGroupHeartbeatRequest),
}

pub(crate) enum GroupReply {
    JoinGroup(JoinGroupResponse),
    SyncGroup(SyncGroupResponse),
    Heartbeat(ErrorCode),
    LeaveGroup(ErrorCode),
    DescribeGroups(DescribeGroupsResponse),
    ConsumerGroupHeartbeat(ConsumerGroupHeartbeatResponse),
    ShareGroupHeartbeat(ShareGroupHeartbeatResponse),
}

impl GroupRequest {
    /// Whether the coordinator keeps its reply back until the other members are ready.
    pub(super) fn is_held(&self) -> bool {
        matches!(self, Self::JoinGroup(_) | Self::SyncGroup(_))
    }
}

impl GroupCall {
    /// One attempt.
    pub(crate) async fn send(self, connection: Connection) -> Result<GroupReply> {
        let prompt = SendOptions::default();
        let held = SendOptions {
            broker_wait: self.hold + JOIN_MARGIN,
            ..SendOptions::default()
        };
        Ok(match *self.request {
            GroupRequest::JoinGroup(request) => {
                // An older version has no instance id (KIP-345), and the member would not be
                // static.
                let oldest = if request.group_instance_id.is_some() {
                    5
                } else {
                    0
                };
                let options = SendOptions {
                    versions: oldest..=i16::MAX,
                    ..held
                };
                GroupReply::JoinGroup(connection.call(&request, options).await?)
            }
            GroupRequest::SyncGroup(request) => {
                GroupReply::SyncGroup(connection.call(&request, held).await?)
            }
            GroupRequest::Heartbeat(request) => {
                GroupReply::Heartbeat(connection.call(&request, prompt).await?.error_code)
            }
            GroupRequest::LeaveGroup(request) => {
                GroupReply::LeaveGroup(connection.call(&request, prompt).await?.error_code)
            }
            GroupRequest::DescribeGroups(request) => {
                GroupReply::DescribeGroups(connection.call(&request, prompt).await?)
            }
            GroupRequest::ConsumerGroupHeartbeat(request) => {
                // Version 0 has no patterns, and member ids made by the broker (KIP-1082).
                let options = SendOptions::versions(1..=i16::MAX);
                GroupReply::ConsumerGroupHeartbeat(connection.call(&request, options).await?)
            }
            GroupRequest::ShareGroupHeartbeat(request) => {
                GroupReply::ShareGroupHeartbeat(connection.call(&request, prompt).await?)
            }
        })
    }
}
