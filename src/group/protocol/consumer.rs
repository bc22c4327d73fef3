//! The consumer protocol of KIP-848, in which the broker assigns and one heartbeat carries
//! everything.
//!
//! Every heartbeat has all fields. That costs a few bytes, and a lost request or reply then needs
//! no repair.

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
        messages::{
            ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse,
            consumer_group_heartbeat_request::TopicPartitions,
        },
    },
    types::TopicPartition,
};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// The coordinator keeps a static member's assignment for its return.
const STATIC_LEAVE_EPOCH: i32 = -2;

/// The broker does not tell its `group.consumer.session.timeout.ms`. This is the default.
const ASSUMED_SESSION_TIMEOUT: Duration = Duration::from_secs(45);

/// A topic's id and a partition's number.
type TopicIdPartition = (Uuid, i32);

pub(in crate::group) struct ConsumerProtocol {
    config: Arc<GroupConfig>,
    member_id: String,
    member_epoch: i32,
    heartbeat_interval: Duration,
    next_heartbeat: Option<Instant>,
    /// As the coordinator last sent it.
    assignment: Option<BTreeSet<TopicIdPartition>>,
    /// The names of the assigned partitions that the metadata has shown, and of those still held.
    names: BTreeMap<TopicIdPartition, TopicPartition>,
    /// The part of the assignment that the owner has been given, and the metadata's version then.
    resolved: Option<(BTreeSet<TopicPartition>, u64)>,
    announced_revision: u64,
    unreleased: UnreleasedInstanceId,
}

/// A static member that joins again gets UNRELEASED_INSTANCE_ID if its instance id is taken, by its
/// own former self or by a twin. Leaving releases the id only if it was this member's, so a second
/// refusal proves a twin. Kafka 4.0 and 4.1 also fence a dynamic member that joins while they still
/// have it under a later epoch (KAFKA-19233), and leaving mends that too.
#[derive(Clone, Copy, PartialEq)]
enum UnreleasedInstanceId {
    NotSeen,
    Releasing,
    Released,
}

impl ConsumerProtocol {
    pub(in crate::group) fn new(config: Arc<GroupConfig>, member_id: String) -> Self {
        Self {
            config,
            member_id,
            member_epoch: JOIN_EPOCH,
            heartbeat_interval: Duration::ZERO,
            next_heartbeat: None,
            assignment: None,
            names: BTreeMap::new(),
            resolved: None,
            announced_revision: 0,
            unreleased: UnreleasedInstanceId::NotSeen,
        }
    }

    fn handle_heartbeat_reply(
        &mut self,
        cx: &mut GroupContext<'_>,
        reply: ConsumerGroupHeartbeatResponse,
    ) -> Result<()> {
        let group = &self.config.group_id;
        let checked = reply
            .error_code
            .check(format_args!("cannot send a heartbeat to group {group:?}"));
        if let Err(error) = checked {
            return Err(match reply.error_message {
                Some(message) => error.advice(message),
                None => error,
            });
        }
        self.member_epoch = reply.member_epoch;
        self.unreleased = UnreleasedInstanceId::NotSeen;
        self.heartbeat_interval = Duration::from_millis(reply.heartbeat_interval_ms.max(10) as u64);
        // A heartbeat that fell due while this one was in flight still goes out at once.
        if self.next_heartbeat.is_some() {
            self.next_heartbeat = Some(cx.now() + self.heartbeat_interval);
        }

        let Some(sent) = reply.assignment else {
            return Ok(());
        };
        let mut assignment = BTreeSet::new();
        for topic in sent.topic_partitions {
            assignment.extend(
                topic
                    .partitions
                    .into_iter()
                    .map(|number| (topic.topic_id, number)),
            );
        }
        if self.assignment.as_ref() != Some(&assignment) {
            self.assignment = Some(assignment);
            self.resolved = None;
            self.resolve_topic_names(cx);
        }
        Ok(())
    }

    /// The broker sends an assignment once, so a topic id that the metadata does not know yet stays
    /// pending until it does.
    fn resolve_topic_names(&mut self, cx: &mut GroupContext<'_>) {
        let Some(assignment) = &self.assignment else {
            return;
        };
        let metadata = cx.metadata;
        if self
            .resolved
            .as_ref()
            .is_some_and(|(_, version)| *version == metadata.version)
        {
            return;
        }
        let topic_names: BTreeMap<_, _> = metadata
            .topics
            .iter()
            .map(|(name, topic)| (topic.id, name))
            .collect();
        let mut resolved = BTreeSet::new();
        let mut has_unknown_topic = false;
        for &(topic_id, number) in assignment {
            if let Some(&topic) = topic_names.get(&topic_id) {
                self.names.insert(
                    (topic_id, number),
                    TopicPartition::new(topic.clone(), number),
                );
            } else {
                has_unknown_topic = true;
            }
            let Some(name) = self.names.get(&(topic_id, number)) else {
                continue;
            };
            // A recreated topic has a new id, under which the partition may be another member's.
            let present_id = metadata.topic_id(name.topic());
            if present_id == topic_id || present_id.is_zero() {
                resolved.insert(name.clone());
            }
        }
        if has_unknown_topic {
            cx.output(GroupOutput::RefreshMetadata);
        }
        if self
            .resolved
            .as_ref()
            .is_none_or(|(earlier, _)| *earlier != resolved)
        {
            cx.output(GroupOutput::Assigned(resolved.clone()));
        }
        self.resolved = Some((resolved, metadata.version));
    }

    /// What is assigned counts as owned even before it is held. Otherwise the broker could hand a
    /// partition on while the owner takes it up.
    fn owned_partitions(&self) -> Vec<TopicPartitions> {
        let mut owned: BTreeSet<&TopicIdPartition> = self.names.keys().collect();
        owned.extend(self.assignment.iter().flatten());
        let mut topics = Vec::<TopicPartitions>::new();
        for &(topic_id, number) in owned {
            match topics.last_mut() {
                Some(topic) if topic.topic_id == topic_id => topic.partitions.push(number),
                _ => topics.push(TopicPartitions {
                    topic_id,
                    partitions: vec![number],
                }),
            }
        }
        topics
    }

    fn bare_request(&self, member_epoch: i32) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest {
            group_id: self.config.group_id.clone(),
            member_id: self.member_id.clone(),
            member_epoch,
            instance_id: self.config.instance_id.clone(),
            ..Default::default()
        }
    }
}

impl MembershipProtocol for ConsumerProtocol {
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
        let named_before = self.names.len();
        self.names.retain(|key, name| {
            // A recreated topic's partition is held under its new id, so the old one is released.
            let is_held = cx
                .owned
                .topic_id(name)
                .is_some_and(|id| id == key.0 || id.is_zero());
            is_held
                || self
                    .assignment
                    .as_ref()
                    .is_some_and(|assignment| assignment.contains(key))
        });
        // The next owner waits for the heartbeat that acknowledges a release, so it goes at once.
        if self.names.len() < named_before || self.announced_revision != cx.subscription.revision()
        {
            self.next_heartbeat = None;
        }
    }

    fn next_request(&mut self, cx: &mut GroupContext<'_>) -> Option<GroupRequest> {
        if self.unreleased == UnreleasedInstanceId::Releasing {
            return self.leave_request("");
        }
        if self
            .next_heartbeat
            .is_some_and(|at| !cx.clock.poll_deadline(at))
        {
            return None;
        }
        self.next_heartbeat = Some(cx.now() + self.heartbeat_interval);
        self.announced_revision = cx.subscription.revision();
        let pattern = cx.subscription.pattern();
        let topic_names = match pattern {
            Some(_) => Vec::new(),
            None => cx.subscription.topics().iter().cloned().collect(),
        };
        Some(GroupRequest::ConsumerGroupHeartbeat(
            ConsumerGroupHeartbeatRequest {
                rack_id: self.config.rack.clone(),
                rebalance_timeout_ms: self.config.rebalance_timeout_ms(),
                subscribed_topic_names: Some(topic_names),
                subscribed_topic_regex: Some(pattern.unwrap_or_default().into()),
                server_assignor: self.config.remote_assignor.clone(),
                topic_partitions: Some(self.owned_partitions()),
                ..self.bare_request(self.member_epoch)
            },
        ))
    }

    fn handle_reply(&mut self, cx: &mut GroupContext<'_>, reply: GroupReply) -> Result<()> {
        let GroupReply::ConsumerGroupHeartbeat(reply) = reply else {
            return Ok(());
        };
        let code = reply.error_code;
        let is_place_taken = code == ErrorCode::UNRELEASED_INSTANCE_ID
            || (code == ErrorCode::FENCED_MEMBER_EPOCH && self.member_epoch == JOIN_EPOCH);
        self.unreleased = match self.unreleased {
            UnreleasedInstanceId::NotSeen if is_place_taken => UnreleasedInstanceId::Releasing,
            UnreleasedInstanceId::Releasing if !code.is_retriable() => {
                UnreleasedInstanceId::Released
            }
            _ => return self.handle_heartbeat_reply(cx, reply),
        };
        self.next_heartbeat = None;
        Ok(())
    }

    fn handle_request_failure(&mut self, _: Option<ErrorCode>) {
        self.next_heartbeat = None;
        // The join may have taken the instance id all the same, so the next refusal proves no twin.
        if self.unreleased == UnreleasedInstanceId::Released {
            self.unreleased = UnreleasedInstanceId::NotSeen;
        }
    }

    /// A heartbeat brings the new epoch, with which the commit is sent again.
    fn handle_commit_failure(&mut self, code: Option<ErrorCode>) {
        if code == Some(ErrorCode::STALE_MEMBER_EPOCH) {
            self.next_heartbeat = None;
        }
    }

    /// The member id is the client's own, and lasts as long as the client (KIP-1082).
    fn reset(&mut self, _: &mut GroupContext<'_>, _: bool) {
        *self = Self::new(self.config.clone(), mem::take(&mut self.member_id));
    }

    fn leave_request(&self, _: &str) -> Option<GroupRequest> {
        let epoch = match self.config.instance_id {
            Some(_) => STATIC_LEAVE_EPOCH,
            None => LEAVE_EPOCH,
        };
        Some(GroupRequest::ConsumerGroupHeartbeat(
            self.bare_request(epoch),
        ))
    }
}
