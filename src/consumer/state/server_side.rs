//! The group protocol of KIP-848, in which the broker assigns and one heartbeat carries everything.
//!
//! Every heartbeat is a full one. That costs a few bytes, and a lost request or reply then needs no repair.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{
    Common,
    context::Context,
    member::{GroupReply, GroupRequest, Protocol},
};
use crate::{
    error::{ErrorCode, Result},
    protocol::{
        Uuid,
        messages::{
            ConsumerGroupHeartbeatRequest, consumer_group_heartbeat_request::TopicPartitions,
        },
    },
    types::TopicPartition,
};

const JOIN: i32 = 0;
const LEAVE: i32 = -1;
const LEAVE_FOR_A_WHILE: i32 = -2;

/// The broker does not tell its session timeout. This is its default.
const ASSUMED_SESSION: Duration = Duration::from_secs(45);

pub(super) struct ServerSide {
    member_id: String,
    epoch: i32,
    interval: Duration,
    next_heartbeat: Option<Instant>,
    assigned: Option<BTreeSet<(Uuid, i32)>>,
    /// The names of the assigned partitions that the metadata has shown, and of those still held from before.
    named: BTreeMap<(Uuid, i32), TopicPartition>,
    /// The metadata's version when `assigned` was last turned into the handover's target.
    resolved_with: Option<u64>,
    announced_revision: u64,
    own_seat: OwnSeat,
}

/// A static member that joins again finds its instance id taken, by itself or by a twin. Leaving frees it only if
/// it was this member's, so a second refusal proves a twin. Kafka 4.0 and 4.1 also fence a dynamic member that joins
/// while they still have it under a later epoch (KAFKA-19233), and leaving mends that too.
#[derive(PartialEq)]
enum OwnSeat {
    NotInQuestion,
    Freeing,
    Freed,
}

impl ServerSide {
    pub(super) fn new(member_id: String) -> Self {
        Self {
            member_id,
            epoch: JOIN,
            interval: Duration::ZERO,
            next_heartbeat: None,
            assigned: None,
            named: BTreeMap::new(),
            resolved_with: None,
            announced_revision: 0,
            own_seat: OwnSeat::NotInQuestion,
        }
    }

    /// The broker will not repeat an id that the metadata does not know yet, so it stays pending until it does.
    fn resolve(&mut self, common: &mut Common) {
        let (cx, Some(assigned)) = (&mut common.cx, &self.assigned) else {
            return;
        };
        let is_news = self.resolved_with.replace(cx.metadata.version).is_none();
        let names: BTreeMap<_, _> = cx
            .metadata
            .topics
            .iter()
            .map(|(name, topic)| (topic.id, name))
            .collect();
        for &(id, number) in assigned {
            match names.get(&id) {
                Some(&name) => {
                    _ = self
                        .named
                        .insert((id, number), TopicPartition::new(name.clone(), number))
                }
                None => cx.needs_metadata = true,
            }
        }
        let mut target = BTreeSet::new();
        for key in assigned {
            // A recreated topic has a new id, under which the coordinator may have given the partition to another.
            let is_current = |name: &&TopicPartition| {
                [key.0, Uuid::default()].contains(&cx.metadata.topic_id(name.topic()))
            };
            target.extend(self.named.get(key).filter(is_current).cloned());
        }
        if is_news || target != *common.handover.target() {
            common.handover.assign(cx, target);
            cx.needs_step = true;
        }
    }

    /// What is assigned counts as owned even before it is held, or the broker could hand it on while it is taken up.
    fn owned(&self) -> Vec<TopicPartitions> {
        let keys: BTreeSet<_> = self
            .assigned
            .iter()
            .flatten()
            .chain(self.named.keys())
            .collect();
        let keys = Vec::from_iter(keys);
        let topics = keys.chunk_by(|a, b| a.0 == b.0);
        topics
            .map(|run| TopicPartitions {
                topic_id: run[0].0,
                partitions: run.iter().map(|key| key.1).collect(),
            })
            .collect()
    }

    fn request(&self, cx: &Context, member_epoch: i32) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest {
            group_id: cx.options.group_id.clone().unwrap_or_default(),
            member_id: self.member_id.clone(),
            member_epoch,
            instance_id: cx.options.instance_id.clone(),
            ..Default::default()
        }
    }
}

impl Protocol for ServerSide {
    fn identity(&self) -> (&str, i32) {
        (
            &self.member_id,
            if self.is_settled() { self.epoch } else { -1 },
        )
    }

    fn is_settled(&self) -> bool {
        self.epoch > JOIN
    }

    fn may_commit(&self) -> bool {
        self.is_settled()
    }

    fn probe_request(&self, _: &Context) -> Option<GroupRequest> {
        None
    }

    fn session_timeout(&self, _: &Context) -> Duration {
        ASSUMED_SESSION.max(3 * self.interval)
    }

    fn observe(&mut self, common: &mut Common) {
        if self.resolved_with != Some(common.cx.metadata.version) {
            self.resolve(common);
        }
        let before = self.named.len();
        // A recreated topic's partition is held under its new id, so its old one is free.
        self.named.retain(|key, name| {
            let held = common
                .partitions
                .get(name)
                .is_some_and(|it| it.topic_id == key.0 || it.topic_id.is_zero());
            held || self
                .assigned
                .as_ref()
                .is_some_and(|assigned| assigned.contains(key))
        });
        if self.named.len() < before || self.announced_revision != common.subscription.revision {
            self.next_heartbeat = None;
        }
    }

    fn next_request(&mut self, common: &mut Common) -> Result<Option<GroupRequest>> {
        let Common {
            cx, subscription, ..
        } = common;
        if self.own_seat == OwnSeat::Freeing {
            return Ok(self.leave_request(cx, ""));
        }
        if !self.next_heartbeat.is_none_or(|at| cx.due(at)) {
            return Ok(None);
        }
        (self.next_heartbeat, self.announced_revision) =
            (Some(cx.now + self.interval), subscription.revision);
        let named_topics = subscription
            .topics
            .iter()
            .filter(|_| subscription.pattern().is_none());
        Ok(Some(GroupRequest::ServerSide(
            ConsumerGroupHeartbeatRequest {
                rack_id: cx.options.rack.clone(),
                rebalance_timeout_ms: cx.options.rebalance_timeout_ms(),
                subscribed_topic_names: Some(named_topics.cloned().collect()),
                subscribed_topic_regex: Some(subscription.pattern().unwrap_or_default().into()),
                server_assignor: cx.options.remote_assignor.clone(),
                topic_partitions: Some(self.owned()),
                ..self.request(cx, self.epoch)
            },
        )))
    }

    fn handle(&mut self, common: &mut Common, reply: GroupReply) -> Result<()> {
        let GroupReply::ServerSide(reply) = reply else {
            return Ok(());
        };
        match (&self.own_seat, reply.error_code) {
            (OwnSeat::NotInQuestion, ErrorCode::UNRELEASED_INSTANCE_ID) => {
                self.own_seat = OwnSeat::Freeing
            }
            (OwnSeat::NotInQuestion, ErrorCode::FENCED_MEMBER_EPOCH) if self.epoch == JOIN => {
                self.own_seat = OwnSeat::Freeing;
            }
            (OwnSeat::Freeing, code) if !code.is_retriable() => self.own_seat = OwnSeat::Freed,
            (_, code) => {
                let group = common.cx.options.group_id.as_deref().unwrap_or_default();
                let checked =
                    code.check(format_args!("cannot send a heartbeat to group {group:?}"));
                checked.map_err(|error| {
                    reply
                        .error_message
                        .iter()
                        .fold(error, |error, text| error.advice(text))
                })?;

                (self.epoch, self.own_seat) = (reply.member_epoch, OwnSeat::NotInQuestion);
                self.interval = Duration::from_millis(reply.heartbeat_interval_ms.max(10) as u64);
                self.next_heartbeat = self.next_heartbeat.map(|_| common.cx.now + self.interval);
                let topics = reply
                    .assignment
                    .map(|assignment| assignment.topic_partitions.into_iter());
                let assigned = topics.map(|topics| {
                    topics
                        .flat_map(|topic| {
                            topic
                                .partitions
                                .into_iter()
                                .map(move |number| (topic.topic_id, number))
                        })
                        .collect()
                });
                if assigned.is_some() && assigned != self.assigned {
                    (self.assigned, self.resolved_with) = (assigned, None);
                    self.resolve(common);
                }
                return Ok(());
            }
        }
        self.next_heartbeat = None;
        Ok(())
    }

    fn note_failure(&mut self, code: Option<ErrorCode>, of_commit: bool) {
        if !of_commit || code == Some(ErrorCode::STALE_MEMBER_EPOCH) {
            self.next_heartbeat = None;
        }
        // The join may have taken the seat all the same, so the next refusal proves nothing.
        if !of_commit && self.own_seat == OwnSeat::Freed {
            self.own_seat = OwnSeat::NotInQuestion;
        }
    }

    /// The member id is the client's own, and lasts as long as the client.
    fn start_over(&mut self, _: bool) {
        *self = Self::new(std::mem::take(&mut self.member_id));
    }

    fn leave_request(&self, cx: &Context, _: &str) -> Option<GroupRequest> {
        let epoch = if cx.options.instance_id.is_some() {
            LEAVE_FOR_A_WHILE
        } else {
            LEAVE
        };
        Some(GroupRequest::ServerSide(self.request(cx, epoch)))
    }
}
