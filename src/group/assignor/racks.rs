//! Where partitions have their replicas, and which members are near them (KIP-881).

use std::collections::{BTreeMap, BTreeSet};

use super::{GroupSubscription, group::TopicDemand};
use crate::types::TopicPartition;

/// The racks in which one partition has replicas, in sync or not.
pub(crate) type RackSet = BTreeSet<String>;

/// A partition whose brokers have no racks is left out.
pub(crate) type ReplicaRacks = BTreeMap<TopicPartition, RackSet>;

impl GroupSubscription {
    /// By partition number.
    pub(super) fn racks_of(&self, demand: &TopicDemand<'_>) -> Vec<&RackSet> {
        static NONE: RackSet = RackSet::new();
        (0..demand.partitions as i32)
            .map(|number| TopicPartition::new(demand.topic.clone(), number))
            .map(|partition| self.replica_racks.get(&partition).unwrap_or(&NONE))
            .collect()
    }

    /// Whether `member` would have to fetch from another rack. One without a rack never has to.
    pub(super) fn is_remote(&self, member: usize, replicas: &RackSet) -> bool {
        self.members()[member]
            .rack()
            .is_some_and(|rack| !replicas.contains(rack))
    }

    /// Whether a subscriber's rack has some replicas of these topics, and their partitions are not
    /// all in the same racks. Java has the same rule, so a change of leader does not turn racks on
    /// or off.
    pub(super) fn do_racks_matter(&self, demands: &[TopicDemand<'_>]) -> bool {
        if self.replica_racks.is_empty() {
            return false;
        }
        let subscribers = demands.iter().flat_map(|demand| &demand.subscribers);
        let member_racks =
            BTreeSet::from_iter(subscribers.filter_map(|&member| self.members()[member].rack()));
        let layouts = BTreeSet::from_iter(demands.iter().flat_map(|demand| self.racks_of(demand)));
        let mut replica_racks = layouts.iter().copied().flatten();
        layouts.len() > 1 && replica_racks.any(|rack| member_racks.contains(rack.as_str()))
    }
}
