//! A group of the consumer protocol (KIP-848): the coordinator assigns, and members catch up by
//! heartbeat.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use regex::Regex;

use super::{BrokerSettings, Checked, RequestContext, millis, topics::BrokerTopics};
use crate::{
    error::ErrorCode,
    protocol::{
        Uuid,
        messages::{consumer_group_heartbeat_response::*, *},
    },
};

/// A partition, by its topic's id.
pub(crate) type PartitionById = (Uuid, i32);

const LEAVE: i32 = -1;
/// A static member leaves with this epoch when it means to come back.
const LEAVE_STATIC: i32 = -2;

#[derive(Default)]
pub(crate) struct ConsumerGroup {
    pub epoch: i32,
    pub members: Vec<ConsumerGroupMember>,
    /// The state of the topics that the targets were made for; `None` once members or subscriptions
    /// change.
    assigned_for: Option<u64>,
}

pub(crate) struct ConsumerGroupMember {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub epoch: i32,
    previous_epoch: i32,
    pub names: Vec<String>,
    pub pattern: String,
    assignor: Option<String>,
    /// The topics that the subscription names, with their partition counts.
    pub topics: BTreeMap<Uuid, i32>,
    pub target: BTreeSet<PartitionById>,
    /// What it holds, and since which epoch.
    pub assigned: BTreeMap<PartitionById, i32>,
    revoking: BTreeMap<PartitionById, i32>,
    rebalance_timeout: Duration,
    revoke_due: Option<Instant>,
    session_end: Instant,
}

impl ConsumerGroup {
    pub fn heartbeat(
        &mut self,
        call: &RequestContext,
        request: &ConsumerGroupHeartbeatRequest,
        topics: &BrokerTopics,
        settings: &BrokerSettings,
    ) -> Checked<ConsumerGroupHeartbeatResponse> {
        let owned = request.topic_partitions.as_ref().map(|topics| {
            topics
                .iter()
                .flat_map(|t| t.partitions.iter().map(|&index| (t.topic_id, index)))
                .collect::<BTreeSet<_>>()
        });
        let index = self.admit(call, request, owned.as_ref())?;
        let mut response = ConsumerGroupHeartbeatResponse {
            member_id: Some(request.member_id.clone()),
            member_epoch: request.member_epoch,
            ..Default::default()
        };
        let member = &mut self.members[index];
        match request.member_epoch {
            LEAVE => self.remove(|member| member.id == request.member_id),
            LEAVE_STATIC => {
                member.epoch = LEAVE_STATIC;
                member.revoking.clear();
                member.revoke_due = None;
            }
            _ => {
                member.session_end = call.now + settings.session_timeout;
                if member.update(request) {
                    self.assigned_for = None;
                }
                let before = self.members[index].assigned.clone();
                self.assign(topics);
                self.reconcile(index, owned.as_ref(), call.now);

                let member = &self.members[index];
                let subscribes = request.subscribed_topic_names.is_some()
                    || request.subscribed_topic_regex.is_some();
                let is_full = request.rebalance_timeout_ms != -1 && subscribes && owned.is_some();
                // An assignment is sent once. A member that may have missed it asks with a full
                // request.
                response.assignment = (is_full || before != member.assigned).then(|| Assignment {
                    topic_partitions: by_topic_id(member.assigned.keys())
                        .map(|(topic_id, partitions)| TopicPartitions {
                            topic_id,
                            partitions,
                        })
                        .collect(),
                });
                response.member_epoch = member.epoch;
                response.heartbeat_interval_ms = settings.heartbeat_interval.as_millis() as i32;
            }
        }
        Ok(response)
    }

    /// Finds the member that a heartbeat speaks for, or adds it.
    fn admit(
        &mut self,
        call: &RequestContext,
        request: &ConsumerGroupHeartbeatRequest,
        owned: Option<&BTreeSet<PartitionById>>,
    ) -> Checked<usize> {
        let found = self
            .members
            .iter()
            .position(|member| match request.instance_id {
                Some(_) => member.instance_id == request.instance_id,
                None => member.id == request.member_id,
            });
        let Some(index) = found else {
            require!(request.member_epoch == 0, UNKNOWN_MEMBER_ID);
            self.members.push(ConsumerGroupMember::new(call, request));
            self.assigned_for = None;
            return Ok(self.members.len() - 1);
        };
        let member = &mut self.members[index];
        if request.member_epoch == 0 {
            if request.instance_id.is_some() {
                // Even the member that holds the instance id must leave with epoch -2 before it
                // joins again.
                require!(member.epoch == LEAVE_STATIC, UNRELEASED_INSTANCE_ID);
                member.id = request.member_id.clone();
                member.client_id = call.client_id.clone();
                member.epoch = 0;
                member.previous_epoch = 0;
            }
            return Ok(index);
        }
        require!(member.id == request.member_id, FENCED_INSTANCE_ID);
        let missed_a_reply = request.member_epoch == member.previous_epoch
            && request.member_epoch < member.epoch
            && owned
                .is_some_and(|owned| owned.iter().all(|slot| member.assigned.contains_key(slot)));
        require!(
            request.member_epoch < 0 || request.member_epoch == member.epoch || missed_a_reply,
            FENCED_MEMBER_EPOCH
        );
        Ok(index)
    }

    /// Gives every member a new target, if the members or their topics have changed.
    fn assign(&mut self, topics: &BrokerTopics) {
        if self.assigned_for == Some(topics.changes) {
            return;
        }
        let mut changed = self.assigned_for.is_none();
        self.assigned_for = Some(topics.changes);
        for member in &mut self.members {
            let pattern = whole_name(&member.pattern);
            let wanted = |name: &String| {
                member.names.contains(name) || pattern.as_ref().is_ok_and(|p| p.is_match(name))
            };
            let matching = topics.by_name.iter().filter(|(name, _)| wanted(name));
            let matching = matching
                .map(|(_, topic)| (topic.id, topic.partitions.len() as i32))
                .collect();
            if member.topics != matching {
                member.topics = matching;
                changed = true;
            }
        }
        if changed {
            self.epoch += 1;
            let topics = self
                .members
                .iter()
                .flat_map(|member| member.topics.clone())
                .collect();
            if self.assignor() == "range" {
                self.assign_ranges(&topics)
            } else {
                self.assign_uniformly(&topics)
            }
        }
    }

    pub fn assignor(&self) -> &str {
        self.members
            .iter()
            .find_map(|member| member.assignor.as_deref())
            .unwrap_or("uniform")
    }

    fn assign_ranges(&mut self, topics: &BTreeMap<Uuid, i32>) {
        for member in &mut self.members {
            member.target.clear();
        }
        for (&topic, &count) in topics {
            let mut readers: Vec<_> = self
                .members
                .iter_mut()
                .filter(|m| m.topics.contains_key(&topic))
                .collect();
            for partition in 0..count {
                let reader = partition as usize * readers.len() / count as usize;
                readers[reader].target.insert((topic, partition));
            }
        }
    }

    /// Moves a partition only if it has no owner, or if that makes the group more even.
    fn assign_uniformly(&mut self, topics: &BTreeMap<Uuid, i32>) {
        for member in &mut self.members {
            member
                .target
                .retain(|(topic, _)| member.topics.contains_key(topic));
        }
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for slot in topics
                .iter()
                .flat_map(|(&topic, &count)| (0..count).map(move |index| (topic, index)))
            {
                let load = |index: usize| self.members[index].target.len();
                let readers = (0..self.members.len())
                    .filter(|&index| self.members[index].topics.contains_key(&slot.0));
                let Some(lightest) = readers.min_by_key(|&index| load(index)) else {
                    continue;
                };
                let owner = self
                    .members
                    .iter()
                    .position(|member| member.target.contains(&slot));
                if owner.is_none_or(|owner| load(owner) > load(lightest) + 1) {
                    if let Some(owner) = owner {
                        self.members[owner].target.remove(&slot);
                    }
                    if self.members[lightest].target.insert(slot) {
                        moved = true;
                    }
                }
            }
        }
    }

    /// Takes a member one step towards its target: it gives up first, and gains only what others
    /// have let go.
    fn reconcile(&mut self, index: usize, owned: Option<&BTreeSet<PartitionById>>, now: Instant) {
        let is_free = |slot: &PartitionById| {
            self.members
                .iter()
                .all(|member| member.held_since(slot).is_none())
        };
        let free: Vec<PartitionById> = self.members[index]
            .target
            .iter()
            .copied()
            .filter(is_free)
            .collect();
        let still_owns = |slots: &BTreeMap<PartitionById, i32>| {
            slots
                .keys()
                .any(|slot| owned.is_none_or(|o| o.contains(slot)))
        };
        let member = &mut self.members[index];
        if still_owns(&member.revoking) {
            return;
        }
        let has_revoked = !member.revoking.is_empty();
        let assigned = std::mem::take(&mut member.assigned).into_iter();
        (member.assigned, member.revoking) =
            assigned.partition(|(slot, _)| member.target.contains(slot));
        let epoch = if still_owns(&member.revoking) {
            member.revoke_due = Some(now + member.rebalance_timeout);
            member.epoch + i32::from(has_revoked)
        } else {
            member.revoking.clear();
            member.revoke_due = None;
            member
                .assigned
                .extend(free.into_iter().map(|slot| (slot, self.epoch)));
            self.epoch
        };
        if epoch != member.epoch {
            member.previous_epoch = std::mem::replace(&mut member.epoch, epoch);
        }
    }

    pub fn member(&self, id: &str) -> Checked<&ConsumerGroupMember> {
        self.members
            .iter()
            .find(|member| member.id == id)
            .ok_or(ErrorCode::UNKNOWN_MEMBER_ID)
    }

    pub fn remove(&mut self, goes: impl Fn(&ConsumerGroupMember) -> bool) {
        if self.members.extract_if(.., |member| goes(member)).count() > 0 {
            self.assigned_for = None;
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.members.iter().map(ConsumerGroupMember::deadline).min()
    }

    pub fn advance(&mut self, now: Instant) {
        self.remove(|member| member.deadline() <= now);
    }

    pub fn state_name(&self) -> &'static str {
        let settled = |member: &ConsumerGroupMember| {
            member.revoking.is_empty() && member.assigned.keys().eq(&member.target)
        };
        match self.assigned_for {
            _ if self.members.is_empty() => "Empty",
            None => "Assigning",
            Some(_)
                if self
                    .members
                    .iter()
                    .all(|member| member.epoch == self.epoch && settled(member)) =>
            {
                "Stable"
            }
            Some(_) => "Reconciling",
        }
    }
}

impl ConsumerGroupMember {
    fn new(call: &RequestContext, request: &ConsumerGroupHeartbeatRequest) -> Self {
        Self {
            id: request.member_id.clone(),
            instance_id: request.instance_id.clone(),
            client_id: call.client_id.clone(),
            epoch: 0,
            previous_epoch: -1,
            names: Vec::new(),
            pattern: String::new(),
            assignor: None,
            topics: BTreeMap::new(),
            target: BTreeSet::new(),
            assigned: BTreeMap::new(),
            revoking: BTreeMap::new(),
            rebalance_timeout: Duration::ZERO,
            revoke_due: None,
            session_end: call.now,
        }
    }

    /// Takes over the fields that a heartbeat carries, and says whether the subscription changed.
    fn update(&mut self, request: &ConsumerGroupHeartbeatRequest) -> bool {
        if request.rebalance_timeout_ms != -1 {
            self.rebalance_timeout = millis(request.rebalance_timeout_ms);
        }
        self.assignor = request.server_assignor.clone().or(self.assignor.take());
        let names = request
            .subscribed_topic_names
            .clone()
            .unwrap_or_else(|| self.names.clone());
        let pattern = request
            .subscribed_topic_regex
            .clone()
            .unwrap_or_else(|| self.pattern.clone());
        let changed = names != self.names || pattern != self.pattern;
        self.names = names;
        self.pattern = pattern;
        changed
    }

    pub fn held_since(&self, slot: &PartitionById) -> Option<i32> {
        self.assigned.get(slot).or(self.revoking.get(slot)).copied()
    }

    fn deadline(&self) -> Instant {
        self.revoke_due
            .map_or(self.session_end, |due| due.min(self.session_end))
    }
}

/// The rules that a heartbeat must keep whatever the state of its group.
pub(super) fn validate(request: &ConsumerGroupHeartbeatRequest) -> Checked {
    require!(
        !request.member_id.is_empty() && request.member_epoch >= LEAVE_STATIC,
        INVALID_REQUEST
    );
    require!(
        request.instance_id.as_deref() != Some("") && request.rack_id.as_deref() != Some(""),
        INVALID_REQUEST
    );
    require!(
        request.member_epoch != LEAVE_STATIC || request.instance_id.is_some(),
        INVALID_REQUEST
    );
    if request.member_epoch == 0 {
        require!(request.rebalance_timeout_ms != -1, INVALID_REQUEST);
        require!(
            request.topic_partitions.as_ref().is_some_and(Vec::is_empty),
            INVALID_REQUEST
        );
        require!(
            request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some(),
            INVALID_REQUEST
        );
    }
    require!(
        matches!(
            request.server_assignor.as_deref(),
            None | Some("uniform" | "range")
        ),
        UNSUPPORTED_ASSIGNOR
    );
    require!(
        request
            .subscribed_topic_regex
            .as_deref()
            .is_none_or(|p| whole_name(p).is_ok()),
        INVALID_REGULAR_EXPRESSION
    );
    Ok(())
}

fn whole_name(pattern: &str) -> Result<Regex, regex::Error> {
    Regex::new(&format!("^(?:{pattern})$"))
}

pub(super) fn by_topic_id<'a>(
    slots: impl IntoIterator<Item = &'a PartitionById>,
) -> impl Iterator<Item = (Uuid, Vec<i32>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for &(topic, partition) in slots {
        topics.entry(topic).or_default().push(partition);
    }
    topics.into_iter()
}
