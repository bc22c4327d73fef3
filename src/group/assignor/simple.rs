//! The two assignors that remember nothing.

use std::collections::BTreeMap;

use super::{Assignor, GroupSubscription, MemberAssignment};
use crate::{error::BoxError, types::TopicPartition};

/// `range`: cuts each topic into one run of partitions for each subscriber.
///
/// Topics with as many partitions and the same subscribers are cut alike, so one member sees a key
/// in all of them.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RangeAssignor;

impl Assignor for RangeAssignor {
    fn name(&self) -> &str {
        "range"
    }

    fn assign(
        &mut self,
        group: &GroupSubscription,
    ) -> Result<BTreeMap<String, MemberAssignment>, BoxError> {
        let mut shares = vec![Vec::new(); group.members().len()];
        for demand in group.demands() {
            let mut partitions =
                (0..).map(|number| TopicPartition::new(demand.topic.clone(), number));
            let each = demand.partitions / demand.subscribers.len();
            let extra = demand.partitions % demand.subscribers.len();
            for (place, &member) in demand.subscribers.iter().enumerate() {
                shares[member].extend(partitions.by_ref().take(each + usize::from(place < extra)));
            }
        }
        Ok(group.by_member(shares))
    }
}

/// `roundrobin`: deals the partitions of all topics to the members in turn.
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
