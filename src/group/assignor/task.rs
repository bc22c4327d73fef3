//! Work for the assignors. Membership asks for it as it does for a request, because assignors are
//! users' code, and must not run under the lock that guards the membership.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::{Assignors, ReplicaRacks};
use crate::{
    error::Result,
    protocol::messages::{
        join_group_request::JoinGroupRequestProtocol, join_group_response::JoinGroupResponseMember,
        sync_group_request::SyncGroupRequestAssignment,
    },
    types::TopicPartition,
};

pub(crate) enum AssignorTask {
    /// Before each JoinGroup.
    Subscribe {
        topics: BTreeSet<String>,
        owned: Vec<TopicPartition>,
        generation: i32,
        rack: Option<String>,
    },
    /// Before the leader's SyncGroup.
    Assign {
        assignor: String,
        members: Vec<JoinGroupResponseMember>,
        partition_counts: BTreeMap<String, i32>,
        replica_racks: ReplicaRacks,
    },
    /// After each SyncGroup.
    Accept {
        assignor: String,
        assignment: Bytes,
        generation: i32,
    },
    /// The member has dropped out of the group.
    Forget,
}

pub(crate) enum AssignorResult {
    Subscribed(Vec<JoinGroupRequestProtocol>),
    Assigned {
        assignments: Vec<SyncGroupRequestAssignment>,
        /// Some partitions wait for their owners to revoke them (KIP-429).
        holds_back: bool,
    },
    Accepted(BTreeSet<TopicPartition>),
    Forgotten,
}

impl AssignorTask {
    pub(crate) fn run(self, assignors: &mut Assignors) -> Result<AssignorResult> {
        Ok(match self {
            Self::Subscribe {
                topics,
                owned,
                generation,
                rack,
            } => AssignorResult::Subscribed(assignors.protocols(
                &topics,
                &owned,
                generation,
                rack.as_deref(),
            )?),
            Self::Assign {
                assignor,
                members,
                partition_counts,
                replica_racks,
            } => {
                let (assignments, holds_back) =
                    assignors.assign(&assignor, &members, &partition_counts, replica_racks)?;
                AssignorResult::Assigned {
                    assignments,
                    holds_back,
                }
            }
            Self::Accept {
                assignor,
                assignment,
                generation,
            } => AssignorResult::Accepted(assignors.accept(&assignor, assignment, generation)?),
            Self::Forget => {
                assignors.forget();
                AssignorResult::Forgotten
            }
        })
    }
}
