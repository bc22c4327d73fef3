//! How the leader of a classic group shares partitions out.

mod exchange;
mod group;
mod racks;
mod range;
mod round_robin;
mod sticky;
mod task;

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytes::Bytes;

pub use self::{
    group::{Assignor, GroupSubscription, MemberAssignment, MemberSubscription},
    range::RangeAssignor,
    round_robin::RoundRobinAssignor,
    sticky::StickyAssignor,
};
pub(crate) use self::{
    racks::{RackSet, ReplicaRacks},
    task::{AssignorResult, AssignorTask},
};
use crate::{
    error::{Error, ErrorKind, Result},
    log,
    protocol::{
        consumer_protocol::{
            decode_assignment, decode_subscription, encode_assignment, encode_subscription,
        },
        messages::{
            ConsumerProtocolAssignment, ConsumerProtocolSubscription, consumer_protocol_assignment,
            consumer_protocol_subscription, join_group_request::JoinGroupRequestProtocol,
            join_group_response::JoinGroupResponseMember,
            sync_group_request::SyncGroupRequestAssignment,
        },
    },
    types::{TopicPartition, by_topic},
};

/// The assignors that one member offers, best first.
pub(crate) struct Assignors(Vec<OfferedAssignor>);

/// The name and the protocol are asked for once, so that they cannot change in the middle of a
/// rebalance.
struct OfferedAssignor {
    name: String,
    cooperative: bool,
    assignor: Box<dyn Assignor>,
}

impl Assignors {
    pub(crate) fn new(names: &[String], custom: Vec<Box<dyn Assignor>>) -> Result<Self> {
        let mut offers = Vec::<OfferedAssignor>::new();
        let mut assignors = custom;
        for name in names {
            assignors.push(built_in(name)?);
        }
        for assignor in assignors {
            let name = assignor.name().to_owned();
            if name.is_empty() {
                return Err(Error::new(ErrorKind::Config, "an assignor's name is empty"));
            }
            if offers.iter().all(|earlier| earlier.name != name) {
                offers.push(OfferedAssignor {
                    name,
                    cooperative: assignor.supports_cooperative(),
                    assignor,
                });
            }
        }
        if offers.is_empty() {
            return Err(Error::new(
                ErrorKind::Config,
                "partition.assignment.strategy names no assignor",
            ));
        }
        Ok(Self(offers))
    }

    /// The group may pick any of them, so the member may keep its partitions through a join only if
    /// all allow that (KIP-429).
    pub(crate) fn is_cooperative(&self) -> bool {
        self.0.iter().all(|offer| offer.cooperative)
    }

    pub(crate) fn protocols(
        &mut self,
        topics: &BTreeSet<String>,
        owned: &[TopicPartition],
        generation: i32,
        rack: Option<&str>,
    ) -> Result<Vec<JoinGroupRequestProtocol>> {
        let mut subscription = ConsumerProtocolSubscription {
            topics: topics.iter().cloned().collect(),
            user_data: None,
            owned_partitions: nest(owned, |topic, partitions| {
                consumer_protocol_subscription::TopicPartition { topic, partitions }
            }),
            generation_id: generation,
            rack_id: rack.map(str::to_owned),
        };
        let protocols = self.0.iter_mut().map(|offer| {
            subscription.user_data = offer.call(|assignor| assignor.user_data(topics))?;
            Ok(JoinGroupRequestProtocol {
                name: offer.name.clone(),
                metadata: encode_subscription(&subscription)?,
            })
        });
        protocols.collect()
    }

    pub(crate) fn subscribed_topics(
        members: &[JoinGroupResponseMember],
    ) -> Result<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in members {
            topics.extend(read_member(member)?.topics);
        }
        Ok(topics)
    }

    pub(crate) fn has_any_rack(members: &[JoinGroupResponseMember]) -> bool {
        let mut members = members.iter().flat_map(read_member);
        members.any(|member| member.rack.is_some())
    }

    /// The leader's part: one assignment for each member, and whether some partitions wait for
    /// their owners to let go.
    pub(crate) fn assign(
        &mut self,
        protocol: &str,
        members: &[JoinGroupResponseMember],
        partition_counts: &BTreeMap<String, i32>,
        replica_racks: ReplicaRacks,
    ) -> Result<(Vec<SyncGroupRequestAssignment>, bool)> {
        let offer = self.chosen(protocol)?;
        let members = members
            .iter()
            .map(read_member)
            .collect::<Result<Vec<_>>>()?;
        let group = GroupSubscription::new(members, partition_counts.clone())
            .with_replica_racks(replica_racks);
        let blame = |cause| Error::from_application(format_args!("assignor {protocol}"), cause);
        let mut shares = offer
            .call(|assignor| assignor.assign(&group))?
            .map_err(blame)?;
        group.check(&shares).map_err(|fault| blame(fault.into()))?;
        let holds_back = offer.cooperative && group.hold_back_owned(&mut shares);
        let assignments = group.members().iter().map(|member| {
            let share = shares.remove(member.id()).unwrap_or_default();
            let assigned_partitions = assigned_by_topic(&share.partitions);
            let assignment = ConsumerProtocolAssignment {
                assigned_partitions,
                user_data: share.user_data,
            };
            Ok(SyncGroupRequestAssignment {
                member_id: member.id().into(),
                assignment: encode_assignment(&assignment)?,
            })
        });
        Ok((assignments.collect::<Result<_>>()?, holds_back))
    }

    /// Every member's part: reads what the leader gave it.
    pub(crate) fn accept(
        &mut self,
        protocol: &str,
        assignment: Bytes,
        generation: i32,
    ) -> Result<BTreeSet<TopicPartition>> {
        let ConsumerProtocolAssignment {
            assigned_partitions,
            user_data,
        } = decode_assignment(assignment)?;
        let partitions = flatten(
            assigned_partitions
                .into_iter()
                .map(|topic| (topic.topic, topic.partitions)),
        );
        let share = MemberAssignment {
            partitions,
            user_data,
        };
        self.chosen(protocol)?
            .call(|assignor| assignor.on_assignment(&share, generation))?;
        Ok(share.partitions.into_iter().collect())
    }

    pub(crate) fn forget(&mut self) {
        for offer in &mut self.0 {
            if let Err(error) = offer.call(|assignor| assignor.on_partitions_lost()) {
                log::error!(error = %format_args!("{error:#}"), "an assignor could not be told that the partitions are lost");
            }
        }
    }

    fn chosen(&mut self, protocol: &str) -> Result<&mut OfferedAssignor> {
        self.0
            .iter_mut()
            .find(|offer| offer.name == protocol)
            .ok_or_else(|| {
                let message = format!(
                    "the group chose the assignor {protocol:?}, which this member did not offer"
                );
                Error::new(ErrorKind::Protocol, message)
            })
    }
}

impl OfferedAssignor {
    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Assignor) -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| call(&mut *self.assignor)))
            .map_err(|panic| Error::from_panic(format_args!("assignor {}", self.name), &*panic))
    }
}

fn built_in(name: &str) -> Result<Box<dyn Assignor>> {
    Ok(
        match name.trim_start_matches("org.apache.kafka.clients.consumer.") {
            "range" | "RangeAssignor" => Box::new(RangeAssignor),
            "roundrobin" | "RoundRobinAssignor" => Box::new(RoundRobinAssignor),
            "sticky" | "StickyAssignor" => Box::new(StickyAssignor::eager()),
            "cooperative-sticky" | "CooperativeStickyAssignor" => {
                Box::new(StickyAssignor::cooperative())
            }
            _ => {
                let message =
                    format!("partition.assignment.strategy names the unknown assignor {name:?}");
                return Err(Error::new(ErrorKind::Config, message).advice(
                    "The built-in ones are range, roundrobin, sticky and cooperative-sticky",
                ));
            }
        },
    )
}

fn read_member(member: &JoinGroupResponseMember) -> Result<MemberSubscription> {
    let subscription = decode_subscription(member.metadata.clone())
        .map_err(|error| error.context(format_args!("member {}", member.member_id)))?;
    let owned = flatten(
        subscription
            .owned_partitions
            .into_iter()
            .map(|topic| (topic.topic, topic.partitions)),
    );
    Ok(MemberSubscription {
        instance_id: member.group_instance_id.clone(),
        user_data: subscription.user_data,
        rack: subscription.rack_id.filter(|rack| !rack.is_empty()),
        ..MemberSubscription::new(&member.member_id, subscription.topics)
            .with_owned(owned, subscription.generation_id)
    })
}

fn assigned_by_topic(
    partitions: &[TopicPartition],
) -> Vec<consumer_protocol_assignment::TopicPartition> {
    nest(partitions, |topic, partitions| {
        consumer_protocol_assignment::TopicPartition { topic, partitions }
    })
}

fn nest<T>(partitions: &[TopicPartition], topic: impl Fn(String, Vec<i32>) -> T) -> Vec<T> {
    let topics = by_topic(
        partitions
            .iter()
            .map(|partition| (partition, partition.partition)),
    );
    topics
        .into_iter()
        .map(|(name, numbers)| topic(name.to_owned(), numbers))
        .collect()
}

fn flatten(topics: impl Iterator<Item = (String, Vec<i32>)>) -> Vec<TopicPartition> {
    let partitions = topics.flat_map(|(name, numbers)| {
        let name = std::sync::Arc::<str>::from(name);
        numbers
            .into_iter()
            .map(move |number| TopicPartition::new(name.clone(), number))
    });
    partitions.collect()
}

#[cfg(test)]
mod tests;
