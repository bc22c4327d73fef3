//! The assignor that gives each subscriber an equal part of each topic.

use std::{collections::BTreeMap, slice};

use super::{Assignor, GroupSubscription, MemberAssignment, RackSet, group::TopicDemand};
use crate::{error::BoxError, types::TopicPartition};

/// `range`: cuts each topic into one run of partitions for each subscriber.
///
/// Topics with as many partitions and the same subscribers are cut alike, so one member sees a key
/// in all of them. Within those two rules, a member with a `client.rack` first gets partitions that
/// have a replica there (KIP-881). The result is the same as Java's.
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
        let demands = group.demands();
        let do_racks_matter = |demand| group.do_racks_matter(slice::from_ref(demand));
        let uses_racks = demands.iter().any(do_racks_matter);
        let mut co_partitioned = BTreeMap::<_, Vec<_>>::new();
        for demand in &demands {
            let shape = (demand.partitions, &demand.subscribers[..]);
            co_partitioned.entry(shape).or_default().push(demand);
        }

        let mut shares = vec![Vec::new(); group.members().len()];
        for ((partitions, subscribers), topics) in co_partitioned {
            let mut cut = RangeCut::new(partitions, subscribers);
            if topics.len() > 1 && uses_racks {
                cut.place_near_all(group, &topics);
            } else if uses_racks && do_racks_matter(topics[0]) {
                cut.place_near(group, &group.racks_of(topics[0]));
            }
            cut.place_the_rest();
            for demand in topics {
                for (number, &member) in (0..).zip(cut.owners.iter().flatten()) {
                    shares[member].push(TopicPartition::new(demand.topic.clone(), number));
                }
            }
        }
        for share in &mut shares {
            share.sort_unstable();
        }
        Ok(group.by_member(shares))
    }
}

/// The owner of each partition number, for topics that are cut alike. A place is an index into
/// `subscribers`.
struct RangeCut<'a> {
    subscribers: &'a [usize],
    owners: Vec<Option<usize>>,
    /// By place.
    loads: Vec<usize>,
    /// Every subscriber gets `each` partitions, and `extras` more of them get one on top.
    each: usize,
    extras: usize,
}

impl<'a> RangeCut<'a> {
    fn new(partitions: usize, subscribers: &'a [usize]) -> Self {
        Self {
            subscribers,
            owners: vec![None; partitions],
            loads: vec![0; subscribers.len()],
            each: partitions / subscribers.len(),
            extras: partitions % subscribers.len(),
        }
    }

    /// Each subscriber in turn takes the lowest numbers that are in its rack.
    fn place_near(&mut self, group: &GroupSubscription, racks: &[&RackSet]) {
        for (place, &member) in self.subscribers.iter().enumerate() {
            for (number, replicas) in racks.iter().enumerate() {
                if !self.has_room(place) {
                    break;
                }
                if self.owners[number].is_none() && !group.is_remote(member, replicas) {
                    self.give(number, place);
                }
            }
        }
    }

    /// Each number in turn goes to the first subscriber whose rack has it in every topic.
    fn place_near_all(&mut self, group: &GroupSubscription, topics: &[&TopicDemand<'_>]) {
        let racks = Vec::from_iter(topics.iter().map(|demand| group.racks_of(demand)));
        for number in 0..self.owners.len() {
            let is_near = |member| !racks.iter().any(|it| group.is_remote(member, it[number]));
            let taker = (0..self.subscribers.len())
                .find(|&place| self.has_room(place) && is_near(self.subscribers[place]));
            if let Some(place) = taker {
                self.give(number, place);
            }
        }
    }

    fn place_the_rest(&mut self) {
        let mut place = 0;
        for number in 0..self.owners.len() {
            if self.owners[number].is_none() {
                while !self.has_room(place) {
                    place += 1;
                }
                self.give(number, place);
            }
        }
    }

    fn has_room(&self, place: usize) -> bool {
        self.loads[place] < self.each + usize::from(self.extras > 0)
    }

    fn give(&mut self, number: usize, place: usize) {
        self.owners[number] = Some(self.subscribers[place]);
        self.loads[place] += 1;
        if self.loads[place] > self.each {
            self.extras -= 1;
        }
    }
}
