//! What a processor needs of its share consumer beyond the public calls.

use std::sync::Arc;

use super::{ShareConsumer, shared::SharedShareConsumer};
use crate::{
    consumer::{MemberState, whole_name_regex},
    error::{Error, Result},
    group::SubscriptionType,
    network::NetworkClient,
    trace::Tracer,
};

/// Watches a share consumer from any task. It does not keep the consumer open.
#[derive(Clone)]
pub(crate) struct ShareConsumerHandle(Arc<SharedShareConsumer>);

impl ShareConsumer {
    pub(crate) fn handle(&self) -> ShareConsumerHandle {
        ShareConsumerHandle(self.shared.clone())
    }

    /// A share group's heartbeat has no pattern, so the client matches it.
    pub(crate) fn subscribe_pattern(&mut self, pattern: &str) -> Result<()> {
        let kind = SubscriptionType::Pattern {
            whole_name: whole_name_regex(pattern)?,
            source: pattern.into(),
        };
        self.shared.with(|state| state.subscribe(kind))
    }
}

impl ShareConsumerHandle {
    pub(crate) fn network(&self) -> &NetworkClient {
        &self.0.network
    }

    pub(crate) fn tracer(&self) -> Option<Tracer> {
        self.0.tracer.clone()
    }

    pub(crate) fn member_state(&self) -> MemberState {
        self.0.with(|state| state.member_state())
    }

    pub(crate) fn stalls(&self) -> Vec<Error> {
        self.0.with(|state| state.stalls())
    }

    /// Whether the member has its place in the group, and has once found all of its topics.
    pub(crate) fn is_in_service(&self) -> bool {
        self.0.with(|state| state.is_in_service())
    }
}
