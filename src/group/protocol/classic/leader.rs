//! The duties of a classic group's leader. It alone knows what the assignment was made from, so it
//! alone can notice partitions that belong to nobody.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use crate::{
    error::Result,
    group::{
        GroupConfig, GroupContext, GroupOutput,
        assignor::{AssignorTask, Assignors, RackSet, ReplicaRacks},
    },
    protocol::{
        consumer_protocol::{decode_assignment, decode_subscription},
        messages::{
            JoinGroupResponse, describe_groups_response::DescribedGroup,
            join_group_response::JoinGroupResponseMember,
        },
    },
    step_clock::StepClock,
    types::TopicPartition,
};

#[derive(Default)]
pub(super) struct GroupLeader {
    /// What the assignment was made from. It is empty in a follower.
    partition_counts: BTreeMap<String, i32>,
    /// The same for racks, if a member has one.
    replica_racks: Option<ReplicaRacks>,
    /// By broker id. Metadata leaves out a broker that is down, but a restart moves no replica, and
    /// must cause no rebalance.
    broker_racks: BTreeMap<i32, String>,
    has_static_members: bool,
    /// A static member is back as the leader, of an assignment that it has not seen (KIP-814).
    has_inherited_assignment: bool,
    second_rebalance_by: Option<Instant>,
}

impl GroupLeader {
    pub(super) fn start_generation(
        &mut self,
        config: &GroupConfig,
        reply: &JoinGroupResponse,
        is_first_join: bool,
    ) {
        // Before KIP-814 the reply names a restarted leader by its former member id.
        let was_leader = is_first_join
            && reply.leader != reply.member_id
            && config
                .instance_id
                .as_ref()
                .is_some_and(|instance_id| is_member_id_of(&reply.leader, instance_id));
        self.has_inherited_assignment = reply.skip_assignment || was_leader;
        self.second_rebalance_by = None;
        self.replica_racks = None;
    }

    pub(super) fn step_down(&mut self, cx: &mut GroupContext<'_>) {
        if !self.partition_counts.is_empty() {
            self.partition_counts.clear();
            cx.output(GroupOutput::WatchGroupTopics(BTreeSet::new()));
        }
    }

    pub(super) fn start_assigning(
        &mut self,
        cx: &mut GroupContext<'_>,
        assignor: &str,
        members: Vec<JoinGroupResponseMember>,
        topics: &BTreeSet<String>,
    ) {
        let counts = topics
            .iter()
            .map(|topic| (topic.clone(), partition_count(cx, topic)));
        self.partition_counts = counts.collect();
        self.has_static_members = members
            .iter()
            .any(|member| member.group_instance_id.is_some());
        self.note_broker_racks(cx);
        let replica_racks = self.current_replica_racks(cx);
        self.replica_racks = Assignors::has_any_rack(&members).then(|| replica_racks.clone());
        cx.output(GroupOutput::RunAssignor(AssignorTask::Assign {
            assignor: assignor.into(),
            members,
            partition_counts: self.partition_counts.clone(),
            replica_racks,
        }));
    }

    /// The assignment holds partitions back until their owners have revoked them. Such an owner
    /// then starts the next rebalance. But a static one that restarts first is only given its share
    /// again, and knows nothing of the rest, so the leader starts it at `deadline`.
    pub(super) fn expect_second_rebalance(&mut self, deadline: Instant) {
        if self.has_static_members {
            self.second_rebalance_by = Some(deadline);
        }
    }

    pub(super) fn is_second_rebalance_overdue(&self, clock: &mut StepClock) -> bool {
        self.second_rebalance_by
            .is_some_and(|deadline| clock.poll_deadline(deadline))
    }

    pub(super) fn has_partition_count_changed(&self, cx: &GroupContext<'_>) -> bool {
        self.partition_counts
            .iter()
            .any(|(topic, &count)| partition_count(cx, topic) != count)
    }

    pub(super) fn note_broker_racks(&mut self, cx: &GroupContext<'_>) {
        for (&id, broker) in &cx.metadata.brokers {
            match &broker.rack {
                Some(rack) => self.broker_racks.insert(id, rack.clone()),
                None => self.broker_racks.remove(&id),
            };
        }
    }

    pub(super) fn have_replica_racks_changed(&self, cx: &GroupContext<'_>) -> bool {
        self.replica_racks
            .as_ref()
            .is_some_and(|racks| *racks != self.current_replica_racks(cx))
    }

    fn current_replica_racks(&self, cx: &GroupContext<'_>) -> ReplicaRacks {
        let mut all = ReplicaRacks::new();
        for (name, topic) in &cx.metadata.topics {
            let count = self.partition_counts.get(&**name).copied().unwrap_or(0);
            for (number, info) in (0..count).zip(&topic.partitions) {
                let racks = info
                    .replicas
                    .iter()
                    .filter_map(|id| self.broker_racks.get(id));
                let racks = RackSet::from_iter(racks.cloned());
                if !racks.is_empty() {
                    all.insert(TopicPartition::new(name.clone(), number), racks);
                }
            }
        }
        all
    }

    pub(super) fn has_inherited_assignment(&self) -> bool {
        self.has_inherited_assignment
    }

    /// Counts the partitions that have owners. Any that were held back, or added while the leader
    /// was away, then show as a changed count.
    pub(super) fn learn_inherited_assignment(
        &mut self,
        cx: &mut GroupContext<'_>,
        group: DescribedGroup,
    ) -> Result<()> {
        self.has_inherited_assignment = false;
        // A group that is rebalancing shows neither subscriptions nor assignments.
        if group.group_state == "Stable" {
            for member in group.members {
                for topic in decode_subscription(member.member_metadata)?.topics {
                    self.partition_counts.entry(topic).or_default();
                }
                for topic in decode_assignment(member.member_assignment)?.assigned_partitions {
                    let count = self.partition_counts.entry(topic.topic).or_default();
                    *count = count.saturating_add(topic.partitions.len() as i32);
                }
            }
        }
        let topics = self.partition_counts.keys().cloned().collect();
        cx.output(GroupOutput::WatchGroupTopics(topics));
        Ok(())
    }
}

/// A broker makes a static member's id from its instance id, a hyphen, and a UUID or a number.
fn is_member_id_of(member_id: &str, instance_id: &str) -> bool {
    const UUID_LENGTH: usize = 36;
    let suffix = member_id
        .strip_prefix(instance_id)
        .and_then(|rest| rest.strip_prefix('-'));
    suffix.is_some_and(|suffix| suffix.len() == UUID_LENGTH || !suffix.contains('-'))
}

/// The metadata keeps the partitions of a missing topic, in case a lagging broker left it out.
fn partition_count(cx: &GroupContext<'_>, topic: &str) -> i32 {
    match cx.metadata.topic(topic) {
        Some(known) if !cx.missing_topics.is_deleted(topic) => known.partitions.len() as i32,
        _ => 0,
    }
}
