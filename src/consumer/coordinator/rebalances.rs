//! Times each rebalance as the member lives it, and logs its start and its end.
//!
//! The two rounds of a cooperative rebalance count as one for a member that gives partitions up,
//! since it is never at rest between them.

use std::time::Instant;

use crate::{
    consumer::{context::ConsumerContext, events::LogLine, partitions::AssignedPartitions},
    group::Membership,
    metrics::Timing,
};

/// Under KIP-848 a member learns no more than this.
const NEW_ASSIGNMENT: &str = "the group has changed the assignment";

#[derive(Default)]
pub(super) struct RebalanceWatch {
    /// The reason and the start of the one that is under way.
    ongoing: Option<(&'static str, Instant)>,
    has_settled_in_group: bool,
}

impl RebalanceWatch {
    pub(super) fn step(
        &mut self,
        cx: &mut ConsumerContext,
        membership: &Membership,
        partitions: &AssignedPartitions,
        is_reconciled: bool,
    ) {
        if !membership.is_active() {
            *self = Self::default();
            return;
        }
        let reason = membership.rebalance_reason();
        if reason.is_some() || !is_reconciled {
            if self.ongoing.is_none() {
                let reason = reason.unwrap_or(NEW_ASSIGNMENT);
                self.ongoing = Some((reason, cx.now()));
                cx.log(LogLine::RebalanceStarted { reason });
            }
        } else if let Some((reason, since)) = self.ongoing.take() {
            let took = cx.now() - since;
            self.has_settled_in_group = true;
            cx.meter.record(Timing::Rebalance, took);
            cx.log(LogLine::RebalanceEnded {
                reason,
                took,
                member: membership.group_metadata(),
                partitions: partitions.names().cloned().collect(),
            });
        }
    }

    /// Whether the member has held an assignment since it last joined.
    pub(super) fn has_settled_in_group(&self) -> bool {
        self.has_settled_in_group
    }
}
