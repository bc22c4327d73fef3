//! The assignor that balances first, and then moves as little as it can (KIP-54, KIP-429).

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use bytes::Bytes;

use super::{
    Assignor, GroupSubscription, MemberAssignment, MemberSubscription, assigned_by_topic,
    exchange::exchange_for_racks,
    flatten,
    group::{TopicDemand, owners},
};
use crate::{
    error::BoxError,
    protocol::{Reader, Wire, Writer, messages::consumer_protocol_assignment},
    types::TopicPartition,
};

/// `sticky` and `cooperative-sticky`: as even as the subscriptions allow, with partitions left
/// where they were.
///
/// Where members have a `client.rack`, it gives as many partitions as possible to a member in the
/// rack of a replica (KIP-881). That comes after evenness and before leaving them where they were.
#[derive(Clone, Debug)]
#[doc(alias = "CooperativeStickyAssignor")]
pub struct StickyAssignor {
    cooperative: bool,
    /// This member's last assignment and its generation.
    last: Option<(Vec<TopicPartition>, i32)>,
}

impl StickyAssignor {
    /// `sticky`: members give all their partitions up for a rebalance, and get most of them back.
    pub fn eager() -> Self {
        Self {
            cooperative: false,
            last: None,
        }
    }

    /// `cooperative-sticky`: members give up only the partitions that move.
    pub fn cooperative() -> Self {
        Self {
            cooperative: true,
            last: None,
        }
    }

    /// What `member` had, and in which generation. User data that cannot be read costs only
    /// stickiness.
    fn claim<'a>(&self, member: &'a MemberSubscription) -> (Cow<'a, [TopicPartition]>, i32) {
        let user_data = member.user_data().cloned().unwrap_or_default();
        if !self.cooperative {
            let (partitions, generation) = read_last_assignment(user_data);
            return (partitions.into(), generation);
        }
        // Before KIP-792 a subscription has no generation. Java then sends that alone as user data;
        // other clients use the eager layout.
        let generation = member
            .generation()
            .unwrap_or_else(|| match user_data[..].try_into() {
                Ok(alone) => i32::from_be_bytes(alone),
                Err(_) => read_last_assignment(user_data).1,
            });
        (member.owned().into(), generation)
    }
}

impl Assignor for StickyAssignor {
    fn name(&self) -> &str {
        if self.cooperative {
            "cooperative-sticky"
        } else {
            "sticky"
        }
    }

    fn supports_cooperative(&self) -> bool {
        self.cooperative
    }

    fn user_data(&mut self, _topics: &BTreeSet<String>) -> Option<Bytes> {
        let mut writer = Writer::new(0, false);
        if !self.cooperative {
            assigned_by_topic(&self.last.as_ref()?.0).write(&mut writer);
        }
        let generation = self.last.as_ref().map_or(-1, |(_, generation)| *generation);
        generation.write(&mut writer);
        Some(writer.finish().ok()?.concat().into())
    }

    fn assign(
        &mut self,
        group: &GroupSubscription,
    ) -> Result<BTreeMap<String, MemberAssignment>, BoxError> {
        let claims = Vec::from_iter(group.members().iter().map(|member| self.claim(member)));
        let mut plan = StickyPlan::from_claims(group, &claims);
        // Moving what nobody had is free, so that comes first. It also means that the second round
        // of a cooperative rebalance, which places what the first took away, finds a best plan
        // without taking more.
        let kept = Vec::from_iter(plan.shares.iter().map(Vec::len));
        let owned = plan.shares.clone();
        plan.deal_unclaimed();
        plan.level(&kept);
        plan.level(&vec![0; kept.len()]);
        if group.do_racks_matter(&plan.demands) {
            plan.shares = exchange_for_racks(group, &plan.demands, &owned, &plan.shares);
        }
        Ok(group.by_member(plan.into_partitions()))
    }

    fn on_assignment(&mut self, assignment: &MemberAssignment, generation: i32) {
        self.last = Some((assignment.partitions.clone(), generation));
    }

    fn on_partitions_lost(&mut self) {
        self.last = None;
    }
}

/// The generation came later (KIP-341), so older user data ends before it.
fn read_last_assignment(user_data: Bytes) -> (Vec<TopicPartition>, i32) {
    let mut reader = Reader::new(user_data, 0, false);
    let Ok(topics) = Vec::<consumer_protocol_assignment::TopicPartition>::read(&mut reader) else {
        return (Vec::new(), -1);
    };
    let partitions = flatten(
        topics
            .into_iter()
            .map(|topic| (topic.topic, topic.partitions)),
    );
    (partitions, i32::read(&mut reader).unwrap_or(-1))
}

/// An assignment in the making. Members and topics are indices.
struct StickyPlan<'a> {
    demands: Vec<TopicDemand<'a>>,
    /// Each member's partitions; it gives them away from the end.
    shares: Vec<Vec<PlannedPartition>>,
    /// For each topic, the numbers of the partitions that are in no share yet.
    unclaimed: Vec<Vec<i32>>,
}

/// Sorts by number first, so that a member that sheds partitions sheds some of every topic.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PlannedPartition {
    pub(super) number: i32,
    pub(super) topic: usize,
}

/// A member that a search has reached, and the earlier step and place in that step's share that it
/// would take from.
struct ChainLink {
    member: usize,
    takes: Option<(usize, usize)>,
}

impl<'a> StickyPlan<'a> {
    fn from_claims(
        group: &'a GroupSubscription,
        claims: &[(Cow<'_, [TopicPartition]>, i32)],
    ) -> Self {
        let owners = owners(
            claims
                .iter()
                .map(|(partitions, generation)| (&partitions[..], *generation)),
        );
        let demands = group.demands();
        let mut shares = vec![Vec::new(); claims.len()];
        let mut unclaimed = vec![Vec::new(); demands.len()];
        for (topic, demand) in demands.iter().enumerate() {
            for number in 0..demand.partitions as i32 {
                let owner = owners
                    .get(&TopicPartition::new(demand.topic.clone(), number))
                    .and_then(|owner| owner.1);
                match owner.filter(|owner| demand.subscribers.binary_search(owner).is_ok()) {
                    Some(owner) => shares[owner].push(PlannedPartition { number, topic }),
                    None => unclaimed[topic].push(number),
                }
            }
        }
        for share in &mut shares {
            share.sort_unstable();
        }
        Self {
            demands,
            shares,
            unclaimed,
        }
    }

    /// Each goes to the subscriber that has least. Topics with little choice go first, which leaves
    /// less to level.
    fn deal_unclaimed(&mut self) {
        let mut topics = Vec::from_iter(
            (0..self.demands.len()).filter(|&topic| !self.unclaimed[topic].is_empty()),
        );
        topics.sort_by_key(|&topic| self.demands[topic].subscribers.len());
        for topic in topics {
            let subscribers = self.demands[topic].subscribers.iter();
            let mut loads =
                BinaryHeap::from_iter(subscribers.map(|&at| Reverse((self.shares[at].len(), at))));
            for number in std::mem::take(&mut self.unclaimed[topic]) {
                let Some(mut lightest) = loads.peek_mut() else {
                    break;
                };
                let Reverse((load, member)) = &mut *lightest;
                self.shares[*member].push(PlannedPartition { number, topic });
                *load += 1;
            }
        }
    }

    /// Moves partitions from the member that has most to one that has at least two fewer, if need
    /// be through a chain of members that each take one and give one. When no such chain is left,
    /// no assignment is more even. The first `fixed[member]` partitions of a share stay.
    fn level(&mut self, fixed: &[usize]) {
        let mut unsettled = BTreeSet::from_iter(self.shares.iter().map(Vec::len).zip(0..));
        let mut search = ChainSearch::new(self.shares.len(), self.demands.len());
        while let Some((load, giver)) = unsettled.pop_last() {
            if !search.find_chain(self, giver, fixed) {
                // Nothing leads out of what the search reached, now or later, so its marks stay and
                // spare later ones.
                for step in &search.steps {
                    unsettled.remove(&(self.shares[step.member].len(), step.member));
                }
                continue;
            }
            let mut step = &search.steps[search.steps.len() - 1];
            let taker = (self.shares[step.member].len(), step.member);
            while let Some((from, place)) = step.takes {
                let slot = self.shares[search.steps[from].member].remove(place);
                self.shares[step.member].push(slot);
                step = &search.steps[from];
            }
            unsettled.remove(&taker);
            unsettled.extend([(taker.0 + 1, taker.1), (load - 1, giver)]);
            search.unmark();
        }
    }

    fn into_partitions(self) -> Vec<Vec<TopicPartition>> {
        let partition = |slot: &PlannedPartition| {
            TopicPartition::new(self.demands[slot.topic].topic.clone(), slot.number)
        };
        self.shares
            .iter()
            .map(|share| share.iter().map(partition).collect())
            .collect()
    }
}

/// A breadth-first search over who could take from whom.
struct ChainSearch {
    steps: Vec<ChainLink>,
    topics: Vec<usize>,
    member_marks: Vec<bool>,
    topic_marks: Vec<bool>,
}

impl ChainSearch {
    fn new(members: usize, topics: usize) -> Self {
        Self {
            steps: vec![],
            topics: vec![],
            member_marks: vec![false; members],
            topic_marks: vec![false; topics],
        }
    }

    /// Whether there is a chain from `giver`. If so, the last step is its end.
    fn find_chain(&mut self, plan: &StickyPlan<'_>, giver: usize, fixed: &[usize]) -> bool {
        let load = |member: usize| plan.shares[member].len();
        self.steps.clear();
        self.topics.clear();
        self.reach(giver, None);
        let mut from = 0;
        while let Some(&ChainLink { member, .. }) = self.steps.get(from) {
            for (place, slot) in plan.shares[member]
                .iter()
                .enumerate()
                .skip(fixed[member])
                .rev()
            {
                if std::mem::replace(&mut self.topic_marks[slot.topic], true) {
                    continue;
                }
                self.topics.push(slot.topic);
                let subscribers = plan.demands[slot.topic].subscribers.iter().copied();
                let lightest = subscribers.clone().min_by_key(|&taker| load(taker));
                if let Some(taker) = lightest.filter(|&taker| load(taker) + 2 <= load(giver)) {
                    self.reach(taker, Some((from, place)));
                    return true;
                }
                for taker in subscribers {
                    self.reach(taker, Some((from, place)));
                }
            }
            from += 1;
        }
        false
    }

    fn reach(&mut self, member: usize, takes: Option<(usize, usize)>) {
        if !std::mem::replace(&mut self.member_marks[member], true) {
            self.steps.push(ChainLink { member, takes });
        }
    }

    fn unmark(&mut self) {
        for step in &self.steps {
            self.member_marks[step.member] = false;
        }
        for &topic in &self.topics {
            self.topic_marks[topic] = false;
        }
    }
}
