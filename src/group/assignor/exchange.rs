//! Makes a sticky assignment as local to racks as it can be without becoming less even, and then
//! moves as little as it can (KIP-881).
//!
//! This is a minimum-cost flow, solved by cancelling cycles. Partitions with the same subscribers
//! and racks form a pool. In a cycle, each member returns a partition to a pool and takes one from
//! another. A cycle may also pass through a load level, where a member with `n + 1` partitions and
//! one with `n` trade loads, so no cycle changes how even the loads are.
//!
//! When no cycle lowers the cost, no assignment is better. So the second round of a cooperative
//! rebalance, which can reach the first round's result without a move, revokes nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{GroupSubscription, group::TopicDemand, sticky::PlannedPartition};

/// Returns each member's new share. `shares` is as even as can be, and `owned` is what the members
/// had before.
pub(super) fn exchange_for_racks(
    group: &GroupSubscription,
    demands: &[TopicDemand<'_>],
    owned: &[Vec<PlannedPartition>],
    shares: &[Vec<PlannedPartition>],
) -> Vec<Vec<PlannedPartition>> {
    let mut exchange = RackExchange::new(group, demands, owned, shares);
    exchange.cancel_cycles();
    exchange.into_shares(owned)
}

/// The nodes of the graph are numbered: first the members, then the pools, then the load levels.
struct RackExchange {
    pools: Vec<PartitionPool>,
    /// By topic and partition number.
    pool_of: Vec<Vec<usize>>,
    loads: Vec<usize>,
    /// By member, the pools from which it has partitions.
    held_pools: Vec<BTreeSet<usize>>,
    /// By load, the members that have it.
    levels: Vec<BTreeSet<usize>>,
    /// What a partition in another rack costs, where a move costs 1. It outweighs all moves.
    remote_cost: i64,
}

struct PartitionPool {
    partitions: Vec<PlannedPartition>,
    /// One for each subscriber, in the order of the members.
    stakes: Vec<PoolStake>,
}

/// One member's part of one pool.
struct PoolStake {
    member: usize,
    is_remote: bool,
    held: usize,
    owned: usize,
}

impl RackExchange {
    fn new(
        group: &GroupSubscription,
        demands: &[TopicDemand<'_>],
        owned: &[Vec<PlannedPartition>],
        shares: &[Vec<PlannedPartition>],
    ) -> Self {
        let (mut pools, pool_of) = gather_pools(group, demands);
        let loads = Vec::from_iter(shares.iter().map(Vec::len));
        let mut held_pools = vec![BTreeSet::new(); shares.len()];
        let mut levels = vec![BTreeSet::new(); loads.iter().max().map_or(0, |most| most + 1)];
        let pool_index = |slot: &PlannedPartition| pool_of[slot.topic][slot.number as usize];
        for member in 0..shares.len() {
            for pool in owned[member].iter().map(pool_index) {
                pools[pool].stake_mut(member).owned += 1;
            }
            for pool in shares[member].iter().map(pool_index) {
                pools[pool].stake_mut(member).held += 1;
                held_pools[member].insert(pool);
            }
            levels[loads[member]].insert(member);
        }
        Self {
            remote_cost: loads.iter().sum::<usize>() as i64 + 1,
            pools,
            pool_of,
            loads,
            held_pools,
            levels,
        }
    }

    /// Bellman-Ford from all nodes at once. An arc that would make a node its own ancestor closes
    /// a negative cycle. The distances outlive each cancellation, which spares most of the work of
    /// finding the next.
    fn cancel_cycles(&mut self) {
        let nodes = self.level_node(self.levels.len());
        let mut distances = vec![0; nodes];
        let mut parents = vec![None; nodes];
        let mut queue = VecDeque::from_iter(0..nodes);
        let mut is_queued = vec![true; nodes];
        let (mut arcs, mut changed) = (Vec::new(), Vec::new());
        while let Some(from) = queue.pop_front() {
            is_queued[from] = false;
            self.list_arcs(from, &mut arcs);
            for &(to, cost) in &arcs {
                if distances[from] + cost >= distances[to] {
                    continue;
                }
                let ancestors = std::iter::successors(Some(from), |&node| parents[node]);
                let Some(length) = ancestors.clone().position(|node| node == to) else {
                    distances[to] = distances[from] + cost;
                    parents[to] = Some(from);
                    changed.push(to);
                    continue;
                };
                let mut cycle = Vec::from_iter(ancestors.take(length + 1));
                cycle.reverse();
                // Every arc that changes starts or ends at the cycle's nodes, or at the levels
                // next to its members.
                let mut touched = cycle.clone();
                for &member in cycle.iter().filter(|&&node| node < self.loads.len()) {
                    let load = self.loads[member];
                    let near = load.saturating_sub(2)..self.levels.len().min(load + 1);
                    touched.extend(near.map(|load| self.level_node(load)));
                }
                self.cancel(&cycle);
                for &node in &touched {
                    parents[node] = None;
                }
                changed.extend(touched);
                break;
            }
            for node in changed.drain(..) {
                if !std::mem::replace(&mut is_queued[node], true) {
                    queue.push_back(node);
                }
            }
        }
    }

    /// Where one more partition could flow from `node`, and at what cost.
    fn list_arcs(&self, node: usize, arcs: &mut Vec<(usize, i64)>) {
        arcs.clear();
        let members = self.loads.len();
        if node < members {
            for &pool in &self.held_pools[node] {
                let stake = self.pools[pool].stake(node);
                arcs.push((members + pool, -self.cost(stake, stake.held)));
            }
            arcs.push((self.level_node(self.loads[node]), 0));
        } else if let Some(pool) = self.pools.get(node - members) {
            let takers = pool.stakes.iter();
            arcs.extend(takers.map(|stake| (stake.member, self.cost(stake, stake.held + 1))));
        } else if let Some(givers) = self.levels.get(node - self.level_node(0) + 1) {
            arcs.extend(givers.iter().map(|&member| (member, 0)));
        }
    }

    /// What the `nth` partition of a stake costs, counted from 1.
    fn cost(&self, stake: &PoolStake, nth: usize) -> i64 {
        self.remote_cost * i64::from(stake.is_remote) + i64::from(nth > stake.owned)
    }

    fn level_node(&self, load: usize) -> usize {
        self.loads.len() + self.pools.len() + load
    }

    /// Sends one partition round the cycle.
    fn cancel(&mut self, cycle: &[usize]) {
        let members = self.loads.len();
        for (index, &member) in cycle.iter().enumerate() {
            if member >= members {
                continue;
            }
            let source = cycle[(index + cycle.len() - 1) % cycle.len()] - members;
            let target = cycle[(index + 1) % cycle.len()] - members;
            self.levels[self.loads[member]].remove(&member);
            if let Some(pool) = self.pools.get_mut(source) {
                pool.stake_mut(member).held += 1;
                self.held_pools[member].insert(source);
                self.loads[member] += 1;
            }
            if let Some(pool) = self.pools.get_mut(target) {
                let stake = pool.stake_mut(member);
                stake.held -= 1;
                if stake.held == 0 {
                    self.held_pools[member].remove(&target);
                }
                self.loads[member] -= 1;
            }
            self.levels[self.loads[member]].insert(member);
        }
    }

    /// Turns the counts into partitions. A member first keeps those that it had.
    fn into_shares(mut self, owned: &[Vec<PlannedPartition>]) -> Vec<Vec<PlannedPartition>> {
        let mut shares = vec![Vec::new(); owned.len()];
        let mut kept = BTreeSet::new();
        for (member, slots) in owned.iter().enumerate() {
            for &slot in slots {
                let pool = self.pool_of[slot.topic][slot.number as usize];
                let stake = self.pools[pool].stake_mut(member);
                if stake.held > 0 {
                    stake.held -= 1;
                    shares[member].push(slot);
                    kept.insert(slot);
                }
            }
        }
        for mut pool in self.pools {
            pool.partitions.sort_unstable();
            let mut free = pool.partitions.iter().filter(|slot| !kept.contains(slot));
            for stake in pool.stakes {
                shares[stake.member].extend(free.by_ref().take(stake.held));
            }
        }
        shares
    }
}

/// The pools, and the index of each partition's pool by topic and number.
fn gather_pools(
    group: &GroupSubscription,
    demands: &[TopicDemand<'_>],
) -> (Vec<PartitionPool>, Vec<Vec<usize>>) {
    let (mut pools, mut pool_of) = (Vec::new(), Vec::new());
    let mut indices = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (topic, demand) in demands.iter().enumerate() {
        let by_racks = indices.entry(&demand.subscribers).or_default();
        let mut topic_pools = Vec::new();
        for (number, replicas) in (0..).zip(group.racks_of(demand)) {
            let index = *by_racks.entry(replicas).or_insert(pools.len());
            if index == pools.len() {
                let stakes = demand.subscribers.iter().map(|&member| PoolStake {
                    member,
                    is_remote: group.is_remote(member, replicas),
                    held: 0,
                    owned: 0,
                });
                pools.push(PartitionPool {
                    partitions: Vec::new(),
                    stakes: stakes.collect(),
                });
            }
            pools[index]
                .partitions
                .push(PlannedPartition { number, topic });
            topic_pools.push(index);
        }
        pool_of.push(topic_pools);
    }
    (pools, pool_of)
}

impl PartitionPool {
    fn stake(&self, subscriber: usize) -> &PoolStake {
        &self.stakes[self.place_of(subscriber)]
    }

    fn stake_mut(&mut self, subscriber: usize) -> &mut PoolStake {
        let place = self.place_of(subscriber);
        &mut self.stakes[place]
    }

    fn place_of(&self, subscriber: usize) -> usize {
        self.stakes
            .partition_point(|stake| stake.member < subscriber)
    }
}
