//! A node that no longer hears from the controller, and answers clients from what it knew last.

use std::time::Instant;

use super::ClusterState;
use crate::{
    error::ErrorCode,
    protocol::{Request, messages::*},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Staleness {
    /// It names the leaders and coordinators of the past, and otherwise works.
    Metadata,
    /// The cluster has fenced it and elected other leaders. It believes that it still leads, and
    /// its logs stand still.
    CutOff,
}

pub(crate) struct StaleView {
    node: i32,
    staleness: Staleness,
    pub state: Box<ClusterState>,
}

impl ClusterState {
    pub fn make_stale(&mut self, node: i32, staleness: Staleness, now: Instant) {
        let state = Box::new(Self {
            cluster_id: self.cluster_id.clone(),
            nodes: self.nodes.clone(),
            settings: self.settings.clone(),
            topics: self.topics.clone(),
            coordinators: self.coordinators.clone(),
            last_id: self.last_id,
            ..Self::new(self.runtime.clone(), [])
        });
        self.stale = Some(StaleView {
            node,
            staleness,
            state,
        });
        if staleness == Staleness::CutOff {
            self.set_up(node, false, now);
        }
    }

    pub fn end_staleness(&mut self, now: Instant) {
        if let Some(StaleView {
            node,
            staleness: Staleness::CutOff,
            ..
        }) = self.stale.take()
        {
            self.set_up(node, true, now);
        }
    }

    pub fn is_cut_off(&self, node: i32) -> bool {
        self.stale
            .as_ref()
            .is_some_and(|stale| stale.node == node && stale.staleness == Staleness::CutOff)
    }

    /// The state from which a node answers a request, and the code that it refuses the request
    /// with.
    pub fn as_seen_by(
        &mut self,
        node: i32,
        api_key: i16,
        refusal: Option<ErrorCode>,
    ) -> (&mut Self, Option<ErrorCode>) {
        let staleness = self
            .stale
            .as_ref()
            .filter(|stale| stale.node == node)
            .map(|stale| stale.staleness);
        let stale_refusal = match (staleness, api_key) {
            (Some(_), MetadataRequest::API_KEY | FindCoordinatorRequest::API_KEY) => None,
            (None | Some(Staleness::Metadata), _) => return (self, refusal),
            (_, ApiVersionsRequest::API_KEY | FetchRequest::API_KEY) => None,
            (_, ListOffsetsRequest::API_KEY | OffsetForLeaderEpochRequest::API_KEY) => None,
            // No follower acknowledges the write.
            (_, ProduceRequest::API_KEY) => Some(ErrorCode::REQUEST_TIMED_OUT),
            // The same befalls a coordinator's write, which it reports with this code.
            _ => Some(ErrorCode::COORDINATOR_NOT_AVAILABLE),
        };
        (
            &mut self.stale.as_mut().expect("the node is stale").state,
            refusal.or(stale_refusal),
        )
    }
}
