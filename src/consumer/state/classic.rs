//! The classic group protocol, eager and cooperative: join, let the leader assign, sync, heartbeat.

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
    error::{Error, ErrorCode, Recovery, Result},
    group::assignor::Assignors,
    protocol::consumer_protocol::{decode_assignment, decode_subscription},
    protocol::messages::{
        join_group_response::JoinGroupResponseMember, leave_group_request::MemberIdentity, *,
    },
    types::TopicPartition,
};

const PROTOCOL_TYPE: &str = "consumer";

/// A cooperative round that moves partitions is followed by another, which members hear of only by a heartbeat.
/// Those partitions rest until then, so the pauses between heartbeats start this short and double.
const FIRST_COOPERATIVE_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Classic {
    assignors: Assignors,
    member_id: String,
    generation: i32,
    /// The generation of the last assignment.
    synced_generation: i32,
    assignor: String,
    round: Round,
    /// Why the member should join again.
    rejoin: Option<&'static str>,
    joined_topics: BTreeSet<String>,
    /// The subscription's revision and the metadata's version when they were last checked for news.
    checked: (u64, u64),
    /// What the last join reported as owned. The leader gives none of it to others until a later join leaves it out.
    claimed: BTreeSet<TopicPartition>,
    /// As leader: the partition counts that the assignment was made from.
    assigned_from: BTreeMap<String, i32>,
    /// A static member that is back as the leader, of an assignment that it has not seen.
    has_inherited_lead: bool,
    /// As leader: when to start the round that hands out what the last one held back. The former owner starts it
    /// as a rule, but a static one that restarts first is given its share again and knows nothing of the rest.
    next_round_by: Option<Instant>,
    next_heartbeat: Option<Instant>,
    heartbeat_pause: Duration,
}

enum Round {
    Join,
    /// Leading, and waiting for metadata on every member's topics.
    Lead {
        members: Vec<JoinGroupResponseMember>,
        topics: BTreeSet<String>,
    },
    Sync,
    Done,
}

impl Classic {
    pub(super) fn new(assignors: Assignors) -> Self {
        Self {
            assignors,
            member_id: String::new(),
            generation: -1,
            synced_generation: -1,
            assignor: String::new(),
            round: Round::Join,
            rejoin: None,
            joined_topics: BTreeSet::new(),
            checked: (0, 0),
            claimed: BTreeSet::new(),
            assigned_from: BTreeMap::new(),
            has_inherited_lead: false,
            next_round_by: None,
            next_heartbeat: None,
            heartbeat_pause: Duration::ZERO,
        }
    }

    fn join_request(&mut self, common: &mut Common) -> Result<GroupRequest> {
        let options = &common.cx.options;
        // The target counts as owned: the handover may take it up while this join is under way.
        self.claimed = common
            .partitions
            .names()
            .chain(common.handover.target())
            .cloned()
            .collect();
        self.joined_topics.clone_from(&common.subscription.topics);
        let owned = Vec::from_iter(self.claimed.iter().cloned());
        Ok(GroupRequest::Join(JoinGroupRequest {
            group_id: options.group_id.clone().unwrap_or_default(),
            session_timeout_ms: options.session_timeout.as_millis() as i32,
            rebalance_timeout_ms: options.rebalance_timeout_ms(),
            member_id: self.member_id.clone(),
            group_instance_id: options.instance_id.clone(),
            protocol_type: PROTOCOL_TYPE.into(),
            protocols: self.assignors.protocols(
                &self.joined_topics,
                &owned,
                self.generation,
                options.rack.as_deref(),
            )?,
            reason: self.rejoin.map(Into::into),
        }))
    }

    fn joined(&mut self, common: &mut Common, reply: JoinGroupResponse) -> Result<()> {
        match reply.error_code {
            ErrorCode::MEMBER_ID_REQUIRED
                if self.member_id.is_empty() && !reply.member_id.is_empty() =>
            {
                self.member_id = reply.member_id;
                return Ok(());
            }
            code => check(&common.cx, code, "join")?,
        }
        // Before Kafka 3.2 the reply names the leader by its former id, which is made from the instance id.
        let was_leader = |instance: &String| {
            reply.leader != reply.member_id && is_id_of(&reply.leader, instance)
        };
        self.has_inherited_lead = reply.skip_assignment
            || (self.member_id.is_empty()
                && common
                    .cx
                    .options
                    .instance_id
                    .as_ref()
                    .is_some_and(was_leader));
        (self.member_id, self.generation) = (reply.member_id, reply.generation_id);
        self.assignor = reply.protocol_name.unwrap_or_default();
        (self.round, self.next_round_by) = (Round::Sync, None);
        if reply.leader == self.member_id && !self.has_inherited_lead {
            let topics = Assignors::subscribed_topics(&reply.members)?;
            common.subscription.watch_group(topics.clone());
            self.round = Round::Lead {
                members: reply.members,
                topics,
            };
            self.plan_heartbeat(&common.cx, Duration::MAX);
        } else if !std::mem::take(&mut self.assigned_from).is_empty() {
            common.subscription.watch_group(BTreeSet::new());
        }
        Ok(())
    }

    fn sync_request(&mut self, cx: &Context) -> Result<GroupRequest> {
        let mut assignments = Vec::new();
        if let Round::Lead { members, topics } = std::mem::replace(&mut self.round, Round::Sync) {
            self.assigned_from = topics
                .iter()
                .map(|topic| (topic.clone(), partition_count(cx, topic)))
                .collect();
            let holds_back;
            (assignments, holds_back) =
                self.assignors
                    .assign(&self.assignor, &members, &self.assigned_from)?;
            let any_static = members
                .iter()
                .any(|member| member.group_instance_id.is_some());
            self.next_round_by =
                (holds_back && any_static).then(|| cx.now + cx.options.session_timeout);
        }
        Ok(GroupRequest::Sync(SyncGroupRequest {
            group_id: cx.options.group_id.clone().unwrap_or_default(),
            generation_id: self.generation,
            member_id: self.member_id.clone(),
            group_instance_id: cx.options.instance_id.clone(),
            protocol_type: Some(PROTOCOL_TYPE.into()),
            protocol_name: Some(self.assignor.clone()),
            assignments,
        }))
    }

    fn synced(&mut self, common: &mut Common, reply: SyncGroupResponse) -> Result<()> {
        if reply.error_code == ErrorCode::REBALANCE_IN_PROGRESS {
            self.round = Round::Join;
            return Ok(());
        }
        check(&common.cx, reply.error_code, "get an assignment from")?;
        let assignment =
            self.assignors
                .accept(&self.assignor, reply.assignment, self.generation)?;
        // A static member that restarts gets its former assignment back, whatever it now subscribes to.
        let outdated = common.cx.options.instance_id.is_some()
            && self.rejoin.is_none()
            && assignment
                .iter()
                .any(|partition| !self.joined_topics.contains(partition.topic()));
        self.rejoin = outdated.then_some("the subscription has changed since the last run");
        (self.round, self.checked) = (Round::Done, (0, 0));
        // A group that is moving to KIP-848 tells a member to join at every heartbeat until it has revoked, and gives
        // it the same generation again. Quick heartbeats would make that a spin.
        let is_repeat =
            std::mem::replace(&mut self.synced_generation, self.generation) == self.generation;
        let expects_round = self.assignors.is_cooperative() && !is_repeat;
        self.plan_heartbeat(
            &common.cx,
            if expects_round {
                FIRST_COOPERATIVE_PAUSE
            } else {
                Duration::MAX
            },
        );
        common.handover.assign(&mut common.cx, assignment);
        Ok(())
    }

    /// Partitions that were held back, or added while the leader was away, belong to nobody. Only it can mend that.
    fn take_over_lead(&mut self, common: &mut Common, reply: DescribeGroupsResponse) -> Result<()> {
        let group = reply.groups.into_iter().next().unwrap_or_default();
        check(&common.cx, group.error_code, "describe")?;
        (self.has_inherited_lead, self.checked) = (false, (0, 0));
        // A group that is rebalancing shows neither subscriptions nor assignments.
        for member in group
            .members
            .into_iter()
            .filter(|_| group.group_state == "Stable")
        {
            for topic in decode_subscription(member.member_metadata)?.topics {
                self.assigned_from.entry(topic).or_default();
            }
            for topic in decode_assignment(member.member_assignment)?.assigned_partitions {
                let count = self.assigned_from.entry(topic.topic).or_default();
                *count = count.saturating_add(topic.partitions.len() as i32);
            }
        }
        common
            .subscription
            .watch_group(self.assigned_from.keys().cloned().collect());
        Ok(())
    }

    fn describe_request(&self, cx: &Context) -> Option<GroupRequest> {
        let groups = cx
            .options
            .group_id
            .clone()
            .filter(|_| self.has_inherited_lead)
            .map(|group| vec![group])?;
        Some(GroupRequest::Describe(DescribeGroupsRequest {
            groups,
            ..Default::default()
        }))
    }

    fn plan_heartbeat(&mut self, cx: &Context, pause: Duration) {
        self.heartbeat_pause = pause.min(cx.options.heartbeat_interval);
        self.next_heartbeat = Some(cx.now + self.heartbeat_pause);
    }

    fn heartbeat_request(&mut self, cx: &mut Context) -> Option<GroupRequest> {
        if !self.next_heartbeat.is_none_or(|at| cx.due(at)) {
            return None;
        }
        self.plan_heartbeat(cx, 2 * self.heartbeat_pause);
        Some(self.heartbeat(cx))
    }

    fn heartbeat(&self, cx: &Context) -> GroupRequest {
        GroupRequest::Heartbeat(HeartbeatRequest {
            group_id: cx.options.group_id.clone().unwrap_or_default(),
            generation_id: self.generation,
            member_id: self.member_id.clone(),
            group_instance_id: cx.options.instance_id.clone(),
        })
    }

    /// An eager member gives everything up first. A cooperative one joins at once, so that a slow handler or a long
    /// drain holds up nobody; but one that is about to leave would only cause a second rebalance.
    fn may_rejoin(&self, common: &Common) -> bool {
        let ready = match (self.assignors.is_cooperative(), common.subscription.ending) {
            (true, true) => common.handover.is_draining(),
            (true, false) => true,
            (false, _) => common.partitions.is_empty() && common.handover.target().is_empty(),
        };
        ready && self.rejoin.is_some() && !common.commits.is_in_flight()
    }
}

impl Protocol for Classic {
    fn identity(&self) -> (&str, i32) {
        (&self.member_id, self.generation)
    }

    fn is_settled(&self) -> bool {
        matches!(self.round, Round::Done)
    }

    /// The coordinator takes commits of the former generation for as long as it waits for members to join.
    fn may_commit(&self) -> bool {
        self.is_settled() || (matches!(self.round, Round::Join) && self.generation >= 0)
    }

    fn probe_request(&self, cx: &Context) -> Option<GroupRequest> {
        (self.generation >= 0).then(|| self.heartbeat(cx))
    }

    fn session_timeout(&self, cx: &Context) -> Duration {
        cx.options.session_timeout
    }

    fn observe(&mut self, common: &mut Common) {
        if !self.is_settled() {
            return;
        }
        let Common {
            cx,
            subscription,
            partitions,
            handover,
            ..
        } = common;
        let versions = (subscription.revision, cx.metadata.version);
        if subscription.is_fresh() && std::mem::replace(&mut self.checked, versions) != versions {
            if subscription.topics != self.joined_topics {
                self.rejoin = Some("the subscription has changed");
            } else if self
                .assigned_from
                .iter()
                .any(|(topic, &count)| partition_count(cx, topic) != count)
            {
                self.rejoin = Some("the number of partitions has changed");
            }
        }
        if self.next_round_by.is_some_and(|at| cx.due(at)) {
            self.rejoin
                .get_or_insert("some partitions still have no owner");
        }
        self.claimed
            .retain(|partition| !handover.target().contains(partition));
        if !self.claimed.is_empty()
            && self
                .claimed
                .iter()
                .all(|partition| partitions.get(partition).is_none())
        {
            self.rejoin
                .get_or_insert("the member has released partitions");
        }
        if self.rejoin.is_some()
            && !self.assignors.is_cooperative()
            && !handover.target().is_empty()
        {
            handover.aim_at(BTreeSet::new());
            cx.needs_step = true;
        }
    }

    fn next_request(&mut self, common: &mut Common) -> Result<Option<GroupRequest>> {
        if self.is_settled() && self.may_rejoin(common) && common.subscription.is_settled() {
            self.round = Round::Join;
        }
        match self.round {
            Round::Join if common.subscription.is_settled() => self.join_request(common).map(Some),
            Round::Lead { .. } if common.subscription.is_fresh() => {
                self.sync_request(&common.cx).map(Some)
            }
            Round::Sync => self.sync_request(&common.cx).map(Some),
            Round::Done => Ok(self
                .heartbeat_request(&mut common.cx)
                .or_else(|| self.describe_request(&common.cx))),
            // The coordinator holds no request of the leader's now, so its session runs while it waits for metadata.
            Round::Lead { .. } => Ok(self.heartbeat_request(&mut common.cx)),
            Round::Join => Ok(None),
        }
    }

    fn handle(&mut self, common: &mut Common, reply: GroupReply) -> Result<()> {
        match reply {
            GroupReply::Join(reply) => self.joined(common, reply),
            GroupReply::Sync(reply) => self.synced(common, reply),
            GroupReply::Describe(reply) => self.take_over_lead(common, reply),
            GroupReply::Code(ErrorCode::REBALANCE_IN_PROGRESS) => {
                self.rejoin.get_or_insert("the group is rebalancing");
                Ok(())
            }
            GroupReply::Code(code) => check(&common.cx, code, "send a heartbeat to"),
            GroupReply::ServerSide(_) => Ok(()),
        }
    }

    fn note_failure(&mut self, code: Option<ErrorCode>, of_commit: bool) {
        if code == Some(ErrorCode::REBALANCE_IN_PROGRESS) {
            self.rejoin.get_or_insert("the group is rebalancing");
        }
        match self.round {
            _ if of_commit => {}
            Round::Done => self.next_heartbeat = None,
            _ => self.round = Round::Join,
        }
    }

    fn start_over(&mut self, forget_id: bool) {
        if forget_id {
            self.member_id.clear();
        }
        (self.generation, self.round, self.rejoin) = (-1, Round::Join, None);
        self.synced_generation = -1;
        self.assignors.forget();
    }

    /// A static member keeps its place, in the hope of being back within the session timeout.
    fn leave_request(&self, cx: &Context, reason: &str) -> Option<GroupRequest> {
        let member = MemberIdentity {
            member_id: self.member_id.clone(),
            group_instance_id: None,
            reason: Some(reason.into()),
        };
        (!self.member_id.is_empty() && cx.options.instance_id.is_none()).then(|| {
            let group_id = cx.options.group_id.clone().unwrap_or_default();
            GroupRequest::Leave(LeaveGroupRequest {
                group_id,
                member_id: self.member_id.clone(),
                members: vec![member],
            })
        })
    }
}

/// A broker makes a static member's id from its instance id, a hyphen, and a UUID or a number.
fn is_id_of(member_id: &str, instance_id: &str) -> bool {
    const UUID_LENGTH: usize = 36;
    let suffix = member_id
        .strip_prefix(instance_id)
        .and_then(|rest| rest.strip_prefix('-'));
    suffix.is_some_and(|suffix| suffix.len() == UUID_LENGTH || !suffix.contains('-'))
}

/// The metadata keeps the partitions of a topic that is missing, in case it is only missed.
fn partition_count(cx: &Context, topic: &str) -> i32 {
    match cx.metadata.topic(topic) {
        Some(known) if !cx.missing_topics.is_deleted(topic) => known.partitions.len() as i32,
        _ => 0,
    }
}

fn check(cx: &Context, code: ErrorCode, action: &str) -> Result<()> {
    let group = cx.options.group_id.as_deref().unwrap_or_default();
    code.check(format_args!("cannot {action} group {group:?}")).map_err(|error: Error| match code {
        ErrorCode::REBALANCE_IN_PROGRESS => error.with_recovery(Recovery::Retry),
        ErrorCode::INCONSISTENT_GROUP_PROTOCOL => {
            error.advice("No assignor in partition.assignment.strategy is one that all other members have")
        }
        ErrorCode::INVALID_SESSION_TIMEOUT => error.advice(
            "session.timeout.ms must lie between the broker's group.min.session.timeout.ms and group.max.session.timeout.ms",
        ),
        _ => error,
    })
}
