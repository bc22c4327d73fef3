//! What differs between the values of `group.protocol`.

mod classic;
mod consumer;
mod share;

use std::time::Duration;

pub(super) use self::{classic::ClassicProtocol, consumer::ConsumerProtocol, share::ShareProtocol};
use super::{GroupContext, GroupReply, assignor::AssignorResult, request::GroupRequest};
use crate::error::{ErrorCode, Result};

const JOINING: &str = "the member is joining the group";

/// Builds a member's requests and reads their replies. Sending, retries, the session's timer and
/// evictions are [`Membership`](super::Membership)'s.
pub(super) trait MembershipProtocol: Send {
    fn member_id(&self) -> &str;

    /// The generation or the member epoch, which is -1 outside the group.
    fn generation(&self) -> i32;

    /// Whether the member has a generation, and is not between two.
    fn is_stable(&self) -> bool;

    /// Why the member is joining, or is about to.
    fn rebalance_reason(&self) -> Option<&'static str> {
        (!self.is_stable()).then_some(JOINING)
    }

    fn session_timeout(&self) -> Duration;

    /// Notices what calls for a rebalance or a heartbeat. It runs at every step, whatever is in
    /// flight.
    fn observe(&mut self, cx: &mut GroupContext<'_>);

    fn next_request(&mut self, cx: &mut GroupContext<'_>) -> Option<GroupRequest>;

    /// `Ok` means that the coordinator counts the member as alive, or wants it to go on joining.
    fn handle_reply(&mut self, cx: &mut GroupContext<'_>, reply: GroupReply) -> Result<()>;

    /// The member may no longer be in step with the group. Without a `code`, no reply came.
    fn handle_request_failure(&mut self, code: Option<ErrorCode>);

    fn handle_commit_failure(&mut self, code: Option<ErrorCode>);

    /// Forgets the generation and the assignment.
    fn reset(&mut self, cx: &mut GroupContext<'_>, forget_member_id: bool);

    /// `None` if there is no need to tell the coordinator.
    fn leave_request(&self, reason: &str) -> Option<GroupRequest>;

    /// A heartbeat to send while the coordinator holds a request.
    fn probe_request(&self) -> Option<GroupRequest> {
        None
    }

    fn may_commit_while_joining(&self) -> bool {
        false
    }

    /// For a protocol that asks for assignors to be run.
    fn handle_assignor_result(&mut self, _: &mut GroupContext<'_>, _: AssignorResult) {}
}
