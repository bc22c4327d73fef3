//! The membership of a share group (KIP-932). The broker assigns, as under KIP-848, but a partition
//! may have many members, so nothing is revoked and the member reports nothing that it owns.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use super::MembershipProtocol;
use crate::{
    error::{ErrorCode, Result},
    group::{GroupConfig, GroupContext, GroupOutput, GroupReply, request::GroupRequest},
    protocol::{
        Uuid,
        messages::{ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse},
    },
    types::TopicPartition,
};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;

/// The broker does not tell its `group.share.session.timeout.ms`. This is the default.
const ASSUMED_SESSION_TIMEOUT: Duration = Duration::from_secs(45);

/// The coordinator assigns a topic only once its share state is set up, which the first heartbeat
/// that names it starts. So the next ones come sooner than the interval: after this, doubling.
const FIRST_EARLY_HEARTBEAT: Duration = Duration::from_millis(50);

pub(in crate::group) struct ShareProtocol {
    config: Arc<GroupConfig>,
    member_id: String,
    member_epoch: i32,
    heartbeat_interval: Duration,
    early_interval: Duration,
    next_heartbeat: Option<Instant>,
    /// As the coordinator last sent it, by topic id.
    assignment: Option<BTreeMap<Uuid, Vec<i32>>>,
    /// The part of the assignment that the owner has been given.
    resolved: Option<BTreeSet<TopicPartition>>,
    /// The version of the metadata that gave the names.
    resolved_version: Option<u64>,
    announced_revision: Option<u64>,
}

impl ShareProtocol {
    pub(in crate::group) fn new(config: Arc<GroupConfig>, member_id: String) -> Self {
        Self {
            config,
            member_id,
            member_epoch: JOIN_EPOCH,
            heartbeat_interval: Duration::ZERO,
            early_interval: FIRST_EARLY_HEARTBEAT,
            next_heartbeat: None,
            assignment: None,
            resolved: None,
            resolved_version: None,
            announced_revision: None,
        }
    }

    fn handle_heartbeat_reply(
        &mut self,
        cx: &mut GroupContext<'_>,
        reply: ShareGroupHeartbeatResponse,
    ) -> Result<()> {
        let group = &self.config.group_id;
        let action = format!("cannot send a heartbeat to share group {group:?}");
        if let Err(error) = reply.error_code.check(action) {
            return Err(match reply.error_message {
                Some(message) => error.advice(message),
                None => error,
            });
        }
        self.member_epoch = reply.member_epoch;
        self.heartbeat_interval = Duration::from_millis(reply.heartbeat_interval_ms.max(10) as u64);
        if let Some(sent) = reply.assignment {
            let topics = sent.topic_partitions.into_iter();
            self.assignment = Some(topics.map(|it| (it.topic_id, it.partitions)).collect());
            self.resolved_version = None;
            self.resolve_topic_names(cx);
        }
        let mut interval = self.heartbeat_interval;
        let assigned_topics = self.assignment.as_ref().map_or(0, BTreeMap::len);
        if assigned_topics < cx.subscription.topics().len() && self.early_interval < interval {
            interval = self.early_interval;
            self.early_interval *= 2;
        }
        self.next_heartbeat = Some(cx.now() + interval);
        Ok(())
    }

    /// An assignment can name topics and partitions that the metadata does not have yet.
    fn resolve_topic_names(&mut self, cx: &mut GroupContext<'_>) {
        let metadata = cx.metadata;
        let Some(assignment) = &self.assignment else {
            return;
        };
        if self.resolved_version.replace(metadata.version) == Some(metadata.version) {
            return;
        }
        let mut resolved = BTreeSet::new();
        for (name, topic) in &metadata.topics {
            for &number in assignment.get(&topic.id).into_iter().flatten() {
                let partition = TopicPartition::new(name.clone(), number);
                if metadata.partition(&partition).is_some() {
                    resolved.insert(partition);
                }
            }
        }
        if resolved.len() < assignment.values().map(Vec::len).sum() {
            cx.output(GroupOutput::RefreshMetadata);
        }
        if self.resolved.as_ref() != Some(&resolved) {
            cx.output(GroupOutput::Assigned(resolved.clone()));
            self.resolved = Some(resolved);
        }
    }

    fn bare_request(&self, member_epoch: i32) -> ShareGroupHeartbeatRequest {
        ShareGroupHeartbeatRequest {
            group_id: self.config.group_id.clone(),
            member_id: self.member_id.clone(),
            member_epoch,
            ..Default::default()
        }
    }
}

impl MembershipProtocol for ShareProtocol {
    fn member_id(&self) -> &str {
        &self.member_id
    }

    fn generation(&self) -> i32 {
        if self.is_stable() {
            self.member_epoch
        } else {
            -1
        }
    }

    fn is_stable(&self) -> bool {
        self.member_epoch > JOIN_EPOCH
    }

    fn session_timeout(&self) -> Duration {
        ASSUMED_SESSION_TIMEOUT.max(3 * self.heartbeat_interval)
    }

    fn observe(&mut self, cx: &mut GroupContext<'_>) {
        self.resolve_topic_names(cx);
        if self.announced_revision != Some(cx.subscription.revision()) {
            self.next_heartbeat = None;
            self.early_interval = FIRST_EARLY_HEARTBEAT;
        }
    }

    fn next_request(&mut self, cx: &mut GroupContext<'_>) -> Option<GroupRequest> {
        let topics = cx.subscription.topics();
        // The client matches a pattern, and the coordinator refuses a join without a topic.
        if topics.is_empty() && !self.is_stable() {
            return None;
        }
        if self
            .next_heartbeat
            .is_some_and(|at| !cx.clock.poll_deadline(at))
        {
            return None;
        }
        self.announced_revision = Some(cx.subscription.revision());
        Some(GroupRequest::ShareGroupHeartbeat(
            ShareGroupHeartbeatRequest {
                rack_id: self.config.rack.clone(),
                subscribed_topic_names: Some(topics.iter().cloned().collect()),
                ..self.bare_request(self.member_epoch)
            },
        ))
    }

    fn handle_reply(&mut self, cx: &mut GroupContext<'_>, reply: GroupReply) -> Result<()> {
        match reply {
            GroupReply::ShareGroupHeartbeat(reply) => self.handle_heartbeat_reply(cx, reply),
            _ => Ok(()),
        }
    }

    fn handle_request_failure(&mut self, _: Option<ErrorCode>) {
        self.next_heartbeat = None;
    }

    fn handle_commit_failure(&mut self, _: Option<ErrorCode>) {}

    /// The member id lasts as long as the client, since its locks are held under that id.
    fn reset(&mut self, _: &mut GroupContext<'_>, _: bool) {
        *self = Self::new(self.config.clone(), mem::take(&mut self.member_id));
    }

    fn leave_request(&self, _: &str) -> Option<GroupRequest> {
        self.announced_revision?;
        let request = self.bare_request(LEAVE_EPOCH);
        Some(GroupRequest::ShareGroupHeartbeat(request))
    }
}
