//! Share groups (KIP-932): their members, their settings, and the heartbeat that assigns.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{
    Checked, ClusterState, RequestContext, each,
    share_fetch::{DelayedShareFetch, ServedShareSession},
    share_partition::SharePartitionState,
    topics::BrokerTopics,
};
use crate::{
    error::ErrorCode,
    protocol::{
        Uuid,
        messages::{share_group_heartbeat_response::*, *},
    },
};

/// A topic's id and a partition's number.
pub(crate) type SharePartitionKey = (Uuid, i32);

#[derive(Default)]
pub(crate) struct ShareGroups {
    pub groups: BTreeMap<String, StoredShareGroup>,
    /// A group's settings may come before the group.
    pub configs: BTreeMap<String, ShareGroupConfig>,
    /// By node, group and member.
    pub sessions: BTreeMap<(i32, String, String), ServedShareSession>,
    pub waiting: Vec<DelayedShareFetch>,
}

#[derive(Default)]
pub(crate) struct StoredShareGroup {
    pub epoch: i32,
    pub members: BTreeMap<String, StoredShareMember>,
    /// Each from its first fetch on.
    pub partitions: BTreeMap<SharePartitionKey, SharePartitionState>,
}

pub(crate) struct StoredShareMember {
    epoch: i32,
    previous_epoch: i32,
    topics: BTreeSet<String>,
    assignment: BTreeMap<Uuid, Vec<i32>>,
    session_end: Instant,
}

#[derive(Clone, Copy)]
pub(crate) struct ShareGroupConfig {
    pub starts_at_earliest: bool,
    pub isolation_level: i8,
    pub lock_duration: Duration,
    pub delivery_limit: i16,
    /// How far past a partition's first unfinished record others are acquired.
    pub max_record_locks: i64,
}

impl Default for ShareGroupConfig {
    fn default() -> Self {
        Self {
            starts_at_earliest: false,
            isolation_level: 0,
            lock_duration: Duration::from_secs(30),
            delivery_limit: 5,
            max_record_locks: 2000,
        }
    }
}

impl ShareGroups {
    pub fn config(&self, group: &str) -> ShareGroupConfig {
        self.configs.get(group).copied().unwrap_or_default()
    }

    pub fn set_config(&mut self, group: &str, key: &str, value: &str) -> Checked {
        let mut config = self.config(group);
        let number = || {
            let number = value.parse::<i32>().ok().filter(|&number| number > 0);
            number.ok_or(ErrorCode::INVALID_CONFIG)
        };
        match (key, value) {
            ("share.auto.offset.reset", "earliest") => config.starts_at_earliest = true,
            ("share.auto.offset.reset", "latest") => config.starts_at_earliest = false,
            ("share.isolation.level", "read_uncommitted") => config.isolation_level = 0,
            ("share.isolation.level", "read_committed") => config.isolation_level = 1,
            ("share.record.lock.duration.ms", _) => config.lock_duration = super::millis(number()?),
            ("share.delivery.count.limit", _) => {
                config.delivery_limit = number()?.try_into().unwrap_or(i16::MAX);
            }
            ("share.partition.max.record.locks", _) => config.max_record_locks = number()?.into(),
            _ => return Err(ErrorCode::INVALID_CONFIG),
        }
        self.configs.insert(group.into(), config);
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        let groups = self.groups.values();
        let members = groups.clone().flat_map(|group| group.members.values());
        let partitions = groups.flat_map(|group| group.partitions.values());
        members
            .map(|member| member.session_end)
            .chain(partitions.filter_map(SharePartitionState::deadline))
            .chain(self.waiting.iter().map(|fetch| fetch.deadline))
            .min()
    }
}

impl ClusterState {
    pub fn share_group_heartbeat(
        &mut self,
        call: &RequestContext,
        request: ShareGroupHeartbeatRequest,
    ) -> ShareGroupHeartbeatResponse {
        let mut beat = || {
            let id = &request.group_id;
            self.check_group(call, id)?;
            require!(!request.member_id.is_empty(), INVALID_REQUEST);
            require!(request.member_epoch >= -1, INVALID_REQUEST);
            require!(!self.groups.contains_key(id), GROUP_ID_NOT_FOUND);
            if request.member_epoch == 0 {
                let topics = request.subscribed_topic_names.as_ref();
                require!(topics.is_some_and(|it| !it.is_empty()), INVALID_REQUEST);
                self.share.groups.entry(id.clone()).or_default();
            }
            let group = self.share.groups.get_mut(id);
            let group = group.ok_or(ErrorCode::GROUP_ID_NOT_FOUND)?;
            let session_end = call.now + self.settings.session_timeout;
            let response = group.heartbeat(&request, &self.topics, session_end)?;
            Ok(ShareGroupHeartbeatResponse {
                member_id: Some(request.member_id.clone()),
                heartbeat_interval_ms: self.settings.heartbeat_interval.as_millis() as i32,
                ..response
            })
        };
        beat().unwrap_or_else(|error_code| ShareGroupHeartbeatResponse {
            error_code,
            ..Default::default()
        })
    }

    pub(super) fn advance_share_groups(&mut self, now: Instant) {
        for (id, group) in &mut self.share.groups {
            let config = self.share.configs.get(id).copied().unwrap_or_default();
            group.members.retain(|_, member| member.session_end > now);
            group.partitions.retain(|&(topic_id, index), state| {
                let found = self.topics.find("", topic_id, index);
                let Ok(partition) = found.and_then(|name| self.topics.get(&name)) else {
                    return false;
                };
                state.advance(&partition.log, config, now);
                true
            });
        }
        self.advance_share_fetches(now);
    }
}

impl StoredShareGroup {
    fn heartbeat(
        &mut self,
        request: &ShareGroupHeartbeatRequest,
        topics: &BrokerTopics,
        session_end: Instant,
    ) -> Checked<ShareGroupHeartbeatResponse> {
        let (id, epoch) = (&request.member_id, request.member_epoch);
        if epoch == 0 {
            let member = StoredShareMember {
                epoch: 0,
                previous_epoch: 0,
                topics: BTreeSet::new(),
                assignment: BTreeMap::new(),
                session_end,
            };
            self.members.insert(id.clone(), member);
        }
        let mut member = self
            .members
            .remove(id)
            .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
        let mut response = ShareGroupHeartbeatResponse {
            member_epoch: epoch,
            ..Default::default()
        };
        if epoch == -1 {
            return Ok(response);
        }
        if epoch != member.epoch && epoch != member.previous_epoch {
            self.members.insert(id.clone(), member);
            return Err(ErrorCode::FENCED_MEMBER_EPOCH);
        }
        member.session_end = session_end;
        if let Some(names) = &request.subscribed_topic_names {
            member.topics = names.iter().cloned().collect();
        }
        let assignment = self.assignment_of(id, &member, topics);
        let has_changed = epoch == 0 || assignment != member.assignment;
        if has_changed {
            self.epoch += 1;
            member.previous_epoch = epoch;
            member.epoch = self.epoch;
            member.assignment = assignment;
        }
        if has_changed || epoch != member.epoch {
            let topic_partitions = each(member.assignment.clone(), |(topic_id, partitions)| {
                TopicPartitions {
                    topic_id,
                    partitions,
                }
            });
            response.assignment = Some(Assignment { topic_partitions });
        }
        response.member_epoch = member.epoch;
        self.members.insert(id.clone(), member);
        Ok(response)
    }

    /// Each partition gets a member and each member a partition, with no more sharing than that
    /// takes. `member` is not among `members` meanwhile.
    fn assignment_of(
        &self,
        id: &str,
        member: &StoredShareMember,
        topics: &BrokerTopics,
    ) -> BTreeMap<Uuid, Vec<i32>> {
        let mut assignment = BTreeMap::new();
        for name in &member.topics {
            let Ok(topic) = topics.named(name) else {
                continue;
            };
            let others = self.members.iter().filter(|it| it.1.topics.contains(name));
            let rank = others.clone().filter(|it| it.0.as_str() < id).count();
            let round = (others.count() + 1).min(topic.partitions.len());
            let own = (rank % round..topic.partitions.len()).step_by(round);
            assignment.insert(topic.id, each(own, |index| index as i32));
        }
        assignment
    }
}
