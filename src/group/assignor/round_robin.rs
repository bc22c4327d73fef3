//! The assignor that deals partitions out in turn.

use std::collections::BTreeMap;

use super::{Assignor, GroupSubscription, MemberAssignment};
use crate::{error::BoxError, types::TopicPartition};

/// `roundrobin`: deals the partitions of all topics to the members in turn. As in Java, it takes
/// no account of racks.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RoundRobinAssignor;

impl Assignor for RoundRobinAssignor {
    fn name(&self) -> &str {
        "roundrobin"
    }

    fn assign(
        &mut self,
        group: &GroupSubscription,
    ) -> Result<BTreeMap<String, MemberAssignment>, BoxError> {
        let mut shares = vec![Vec::new(); group.members().len()];
        let mut turn = 0;
        for demand in group.demands() {
            let passed = demand.subscribers.partition_point(|&member| member < turn);
            let in_turn = demand.subscribers.iter().cycle().skip(passed);
            for (number, &member) in (0..demand.partitions as i32).zip(in_turn) {
                shares[member].push(TopicPartition::new(demand.topic.clone(), number));
                turn = member + 1;
            }
        }
        Ok(group.by_member(shares))
    }
}
