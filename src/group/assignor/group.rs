//! The [`Assignor`] trait, what it is given, and what it gives back.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;

use super::{RackSet, ReplicaRacks};
use crate::{error::BoxError, types::TopicPartition};

/// Decides which member of a classic group reads which partition.
///
/// Every member offers its assignors by name, the broker picks one that all offer, and the member
/// that leads the group runs it. The methods run on the task that also sends heartbeats, so they
/// must not block. An error or a panic comes out of `poll`.
///
/// ```
/// use std::collections::BTreeMap;
/// use ottla::assignor::{Assignor, GroupSubscription, MemberAssignment, MemberSubscription};
/// use ottla::{BoxError, TopicPartition};
///
/// /// One member reads all of a topic, and the others stand by.
/// struct Failover;
///
/// impl Assignor for Failover {
///     fn name(&self) -> &str {
///         "failover"
///     }
///
///     fn assign(&mut self, group: &GroupSubscription) -> Result<BTreeMap<String, MemberAssignment>, BoxError> {
///         let mut shares = BTreeMap::<String, MemberAssignment>::new();
///         for (topic, count) in group.topics() {
///             let Some(first) = group.members().iter().find(|member| member.subscribes_to(topic)) else { continue };
///             let partitions = (0..count).map(|number| TopicPartition::new(topic, number));
///             shares.entry(first.id().into()).or_default().extend(partitions);
///         }
///         Ok(shares)
///     }
/// }
///
/// let members = ["a", "b"].map(|id| MemberSubscription::new(id, ["orders"]));
/// let shares = Failover.assign(&GroupSubscription::new(members, [("orders", 3)]))?;
/// assert_eq!(shares["a"].partitions().len(), 3);
/// # Ok::<(), BoxError>(())
/// ```
#[doc(alias = "ConsumerPartitionAssignor")]
pub trait Assignor: Send + 'static {
    /// The name by which members, in any language, agree on this assignor.
    fn name(&self) -> &str;

    /// Whether members may keep their partitions while the group rebalances.
    ///
    /// If so, [`assign`](Self::assign) still returns the assignment that it wants in the end. The
    /// consumer holds a partition back until its owner has given it up, and then asks again. So the
    /// assignor must leave [owned](MemberSubscription::owned) partitions where they are once it is
    /// content, or the group never settles.
    fn supports_cooperative(&self) -> bool {
        false
    }

    /// Bytes that the leader will see as [`MemberSubscription::user_data`]. It is called before
    /// each join.
    fn user_data(&mut self, _topics: &BTreeSet<String>) -> Option<Bytes> {
        None
    }

    /// The share of each member, by its id. A member that is left out gets nothing.
    ///
    /// It is an error to name an unknown member or partition, to hand a partition out twice, or to
    /// hand it to a member that does not subscribe to its topic.
    fn assign(
        &mut self,
        group: &GroupSubscription,
    ) -> Result<BTreeMap<String, MemberAssignment>, BoxError>;

    /// Tells every member's assignor what that member was given.
    fn on_assignment(&mut self, _assignment: &MemberAssignment, _generation: i32) {}

    /// The member has dropped out of the group, so its last assignment no longer holds.
    fn on_partitions_lost(&mut self) {}
}

/// The members of a group and the topics that they want, as its leader sees them.
#[derive(Clone, Debug)]
pub struct GroupSubscription {
    members: Vec<MemberSubscription>,
    topics: BTreeMap<Arc<str>, i32>,
    pub(super) replica_racks: ReplicaRacks,
}

/// What one member said when it joined.
#[derive(Clone, Debug)]
pub struct MemberSubscription {
    pub(super) id: String,
    pub(super) instance_id: Option<String>,
    pub(super) topics: Vec<String>,
    pub(super) owned: Vec<TopicPartition>,
    pub(super) generation: i32,
    pub(super) user_data: Option<Bytes>,
    pub(super) rack: Option<String>,
}

/// What an [`Assignor`] gives to one member. Collect or extend it from partitions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberAssignment {
    pub(super) partitions: Vec<TopicPartition>,
    pub(super) user_data: Option<Bytes>,
}

/// A topic and the members that want it, as indices into [`GroupSubscription::members`].
pub(super) struct TopicDemand<'a> {
    pub(super) topic: &'a Arc<str>,
    pub(super) partitions: usize,
    pub(super) subscribers: Vec<usize>,
}

impl GroupSubscription {
    /// A group to try an assignor on. `topics` gives each topic's number of partitions.
    pub fn new(
        members: impl IntoIterator<Item = MemberSubscription>,
        topics: impl IntoIterator<Item = (impl Into<Arc<str>>, i32)>,
    ) -> Self {
        let mut members = Vec::from_iter(members);
        members.sort_by(|a, b| a.rank().cmp(&b.rank()));
        Self {
            members,
            topics: topics
                .into_iter()
                .map(|(name, count)| (name.into(), count.max(0)))
                .collect(),
            replica_racks: ReplicaRacks::new(),
        }
    }

    /// Puts the replicas of these partitions in racks.
    #[must_use]
    pub fn with_replica_racks(
        mut self,
        racks: impl IntoIterator<Item = (TopicPartition, impl IntoIterator<Item = impl Into<String>>)>,
    ) -> Self {
        for (partition, racks) in racks {
            let racks = RackSet::from_iter(racks.into_iter().map(Into::into));
            self.replica_racks.insert(partition, racks);
        }
        self
    }

    /// The `broker.rack` of each broker that has a replica of `partition`, in sync or not. Each
    /// rack comes once, in the order of the names.
    pub fn replica_racks(
        &self,
        partition: &TopicPartition,
    ) -> impl Iterator<Item = &str> + use<'_> {
        let racks = self.replica_racks.get(partition);
        racks.into_iter().flatten().map(String::as_str)
    }

    /// Static members first, by instance id, so that they keep their places through restarts; then
    /// the rest, by id.
    pub fn members(&self) -> &[MemberSubscription] {
        &self.members
    }

    /// The subscribed topics that exist, by name, each with its number of partitions.
    pub fn topics(&self) -> impl Iterator<Item = (&str, i32)> {
        self.topics.iter().map(|(name, &count)| (&**name, count))
    }

    /// The topics that somebody wants, by name.
    pub(super) fn demands(&self) -> Vec<TopicDemand<'_>> {
        let demands = self.topics.iter();
        let demands = demands.map(|(topic, &count)| TopicDemand {
            topic,
            partitions: count as usize,
            subscribers: vec![],
        });
        let mut demands = Vec::from_iter(demands);
        for (index, member) in self.members.iter().enumerate() {
            // Both lists are sorted, and mostly the same, so one pass over both beats a search for
            // each name.
            let mut wanted = member.topics.iter().map(String::as_str).peekable();
            for demand in &mut demands {
                while wanted.next_if(|name| *name < &**demand.topic).is_some() {}
                if wanted.next_if_eq(&&**demand.topic).is_some() {
                    demand.subscribers.push(index);
                }
            }
        }
        demands.retain(|demand| !demand.subscribers.is_empty());
        demands
    }

    /// Names shares that are listed in the order of the members.
    pub(super) fn by_member(
        &self,
        shares: Vec<Vec<TopicPartition>>,
    ) -> BTreeMap<String, MemberAssignment> {
        self.members
            .iter()
            .zip(shares)
            .map(|(member, share)| (member.id.clone(), share.into_iter().collect()))
            .collect()
    }

    pub(super) fn check(&self, shares: &BTreeMap<String, MemberAssignment>) -> Result<(), String> {
        let members = BTreeMap::from_iter(self.members.iter().map(|member| (&member.id, member)));
        let mut given = BTreeSet::new();
        for (id, share) in shares {
            let member = members
                .get(id)
                .ok_or_else(|| format!("it names {id:?}, which is not a member"))?;
            for partition in &share.partitions {
                let exists = self
                    .topics
                    .get(&partition.topic)
                    .is_some_and(|&n| (0..n).contains(&partition.partition));
                if !exists {
                    return Err(format!("it hands out {partition}, which does not exist"));
                } else if !member.subscribes_to(partition.topic()) {
                    return Err(format!(
                        "it hands {partition} to {id:?}, which does not subscribe to that topic"
                    ));
                } else if !given.insert(partition) {
                    return Err(format!("it hands out {partition} twice"));
                }
            }
        }
        Ok(())
    }

    /// Takes out of `shares` what another member may still be reading. That member revokes it and
    /// joins again (KIP-429). Returns whether there was any.
    pub(super) fn hold_back_owned(&self, shares: &mut BTreeMap<String, MemberAssignment>) -> bool {
        let owners = owners(
            self.members
                .iter()
                .map(|member| (&member.owned[..], member.generation)),
        );
        let mut any = false;
        for (id, share) in shares {
            let before = share.partitions.len();
            share
                .partitions
                .retain(|partition| match owners.get(partition) {
                    Some(&(_, owner)) => owner.is_some_and(|owner| self.members[owner].id == *id),
                    None => true,
                });
            if share.partitions.len() < before {
                any = true;
            }
        }
        any
    }
}

/// For each claimed partition, the highest generation that claims it and the index of the claimant.
/// Two claims from that generation cannot both be right, so neither counts.
pub(super) fn owners<'a>(
    claims: impl Iterator<Item = (&'a [TopicPartition], i32)>,
) -> BTreeMap<&'a TopicPartition, (i32, Option<usize>)> {
    let mut owners = BTreeMap::new();
    for (member, (partitions, generation)) in claims.enumerate() {
        for partition in partitions {
            let best = owners
                .entry(partition)
                .or_insert((generation, Some(member)));
            if generation > best.0 {
                *best = (generation, Some(member));
            } else if generation == best.0 && best.1 != Some(member) {
                best.1 = None;
            }
        }
    }
    owners
}

impl MemberSubscription {
    /// A member to try an assignor on.
    pub fn new(id: impl Into<String>, topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut topics = Vec::from_iter(topics.into_iter().map(Into::into));
        topics.sort();
        topics.dedup();
        Self {
            id: id.into(),
            instance_id: None,
            topics,
            owned: vec![],
            generation: -1,
            user_data: None,
            rack: None,
        }
    }

    /// Makes it a static member.
    #[must_use]
    pub fn with_instance_id(self, instance_id: impl Into<String>) -> Self {
        Self {
            instance_id: Some(instance_id.into()),
            ..self
        }
    }

    /// Lets it hold `partitions`, which it was given in `generation`.
    #[must_use]
    pub fn with_owned(
        self,
        partitions: impl IntoIterator<Item = TopicPartition>,
        generation: i32,
    ) -> Self {
        Self {
            owned: partitions.into_iter().collect(),
            generation,
            ..self
        }
    }

    /// Adds what its assignor's [`user_data`](Assignor::user_data) returned.
    #[must_use]
    pub fn with_user_data(self, user_data: impl Into<Bytes>) -> Self {
        Self {
            user_data: Some(user_data.into()),
            ..self
        }
    }

    /// Puts it in a rack.
    #[must_use]
    pub fn with_rack(self, rack: impl Into<String>) -> Self {
        Self {
            rack: Some(rack.into()),
            ..self
        }
    }

    /// The id that the broker gave it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its `group.instance.id`.
    pub fn instance_id(&self) -> Option<&str> {
        self.instance_id.as_deref()
    }

    /// The topics that it wants, by name. Some may not exist.
    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().map(String::as_str)
    }

    /// Whether it wants `topic`.
    pub fn subscribes_to(&self, topic: &str) -> bool {
        self.topics
            .binary_search_by(|name| name.as_str().cmp(topic))
            .is_ok()
    }

    /// The partitions that it still holds. An eager member holds none while it joins.
    pub fn owned(&self) -> &[TopicPartition] {
        &self.owned
    }

    /// The generation in which it was given those, if it said.
    pub fn generation(&self) -> Option<i32> {
        (self.generation >= 0).then_some(self.generation)
    }

    /// What its assignor sent along.
    pub fn user_data(&self) -> Option<&Bytes> {
        self.user_data.as_ref()
    }

    /// Its `client.rack`.
    pub fn rack(&self) -> Option<&str> {
        self.rack.as_deref()
    }

    fn rank(&self) -> (bool, Option<&str>, &str) {
        (self.instance_id.is_none(), self.instance_id(), &self.id)
    }
}

impl MemberAssignment {
    /// Adds bytes for that member's [`Assignor::on_assignment`].
    #[must_use]
    pub fn with_user_data(self, user_data: impl Into<Bytes>) -> Self {
        Self {
            user_data: Some(user_data.into()),
            ..self
        }
    }

    /// The partitions to read.
    pub fn partitions(&self) -> &[TopicPartition] {
        &self.partitions
    }

    /// What the leader's assignor sent along.
    pub fn user_data(&self) -> Option<&Bytes> {
        self.user_data.as_ref()
    }
}

impl FromIterator<TopicPartition> for MemberAssignment {
    fn from_iter<I: IntoIterator<Item = TopicPartition>>(partitions: I) -> Self {
        Self {
            partitions: partitions.into_iter().collect(),
            user_data: None,
        }
    }
}

impl Extend<TopicPartition> for MemberAssignment {
    fn extend<I: IntoIterator<Item = TopicPartition>>(&mut self, partitions: I) {
        self.partitions.extend(partitions);
    }
}
