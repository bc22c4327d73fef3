//! Membership of a group: its coordinator, the subscription, both protocols, and the assignors.
//! This module knows no offsets and no records.
//!
//! [`Membership`] is a state machine with no I/O, clock or lock. Each call gets a [`GroupContext`]
//! that says what the member's owner holds and wants, and leaves [`GroupOutput`]s in it: requests
//! to send, and the group's verdicts, which are *assigned*, *lost* and *fenced*. Assignors are
//! users' code, so the machine only asks for them to be run ([`assignor::AssignorTask`]).

pub(crate) mod assignor;
mod config;
mod context;
mod coordinator;
mod held_join;
mod membership;
mod missing_topics;
mod protocol;
mod request;
mod subscription;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    config::GroupConfig,
    context::{GroupContext, GroupOutput, OwnedPartitions, OwnerStatus},
    coordinator::{CoordinatorLookup, GroupCoordinator},
    membership::{Membership, MembershipMark, MembershipObstacle, is_eviction},
    missing_topics::MissingTopics,
    request::{GroupCall, GroupReply},
    subscription::{Subscription, SubscriptionType, TopicsToTrack},
};
