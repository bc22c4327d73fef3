//! What the nodes of a cluster know and how they answer, with no I/O. All nodes share one state.

/// Returns the error code unless the condition holds.
macro_rules! require {
    ($condition:expr, $code:ident) => {
        match $condition {
            true => {}
            false => return Err(ErrorCode::$code),
        }
    };
}

mod admin;
pub(super) mod apis;
pub(super) mod classic_group;
mod configs;
mod consumer_group;
mod fetch;
mod group_admin;
pub(super) mod groups;
pub(super) mod log;
mod metadata;
mod offsets;
mod produce;
mod share_fetch;
mod share_group;
mod share_partition;
#[cfg(test)]
pub(super) mod stale;
pub(super) mod topics;
pub(super) mod transactions;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use self::{
    fetch::Fetches,
    groups::{Members, StoredGroup},
    share_group::ShareGroups,
    topics::BrokerTopics,
    transactions::TransactionMetadata,
};
use crate::{error::ErrorCode, runtime::Runtime};

pub(super) type Checked<T = ()> = Result<T, ErrorCode>;

pub(crate) struct ClusterState {
    runtime: Runtime,
    pub cluster_id: String,
    /// By id, which starts at 1.
    pub nodes: BTreeMap<i32, BrokerNode>,
    pub settings: BrokerSettings,
    pub topics: BrokerTopics,
    pub groups: BTreeMap<String, StoredGroup>,
    pub transactions: BTreeMap<String, TransactionMetadata>,
    pub fetches: Fetches,
    pub share: ShareGroups,
    /// The groups and transactional ids whose coordinator was chosen by hand.
    pub coordinators: BTreeMap<String, i32>,
    /// The API keys and the code of each request that is to fail.
    pub refusals: Vec<(&'static [i16], ErrorCode)>,
    last_id: i64,
    #[cfg(test)]
    pub stale: Option<stale::StaleView>,
    /// Hears of each offset that is stored outside a transaction.
    #[cfg(test)]
    pub on_commit: Option<offsets::CommitObserver>,
}

#[derive(Clone)]
pub(crate) struct BrokerNode {
    /// The name that it advertises.
    pub host: String,
    pub address: SocketAddr,
    pub rack: Option<String>,
    pub is_up: bool,
    pub reply_delay: Duration,
}

#[derive(Clone)]
pub(crate) struct BrokerSettings {
    /// The newest version of each API that is served, by key.
    pub versions: BTreeMap<i16, i16>,
    pub transaction_version: i16,
    pub auto_create_topics: bool,
    /// Whether a member may commit, under an older epoch, the partitions that it has held since.
    pub accepts_older_member_epochs: bool,
    pub heartbeat_interval: Duration,
    pub session_timeout: Duration,
    /// From the end of a transaction to the writing of its markers.
    pub marker_delay: Duration,
    pub first_producer_epoch: i16,
    /// The throttle time of each reply to Produce and Fetch.
    pub throttle_ms: i32,
}

/// The circumstances of one request.
#[derive(Clone)]
pub(crate) struct RequestContext {
    pub node: i32,
    pub connection: u64,
    pub version: i16,
    pub client_id: String,
    pub now: Instant,
    /// A code that the request must fail with, in whatever place its reply has for that.
    pub refusal: Option<ErrorCode>,
}

/// The way back for a reply that may have to wait. Dropping it closes the connection.
pub(crate) struct Responder<T>(pub oneshot::Sender<T>);

impl ClusterState {
    pub fn new(runtime: Runtime, nodes: impl IntoIterator<Item = (String, SocketAddr)>) -> Self {
        let nodes = nodes.into_iter().map(|(host, address)| BrokerNode {
            host,
            address,
            rack: None,
            is_up: true,
            reply_delay: Duration::ZERO,
        });
        Self {
            cluster_id: format!("embedded-{:013x}", runtime.random() >> 12),
            runtime,
            nodes: (1..).zip(nodes).collect(),
            settings: BrokerSettings {
                versions: apis::newest_versions(),
                transaction_version: 2,
                auto_create_topics: true,
                accepts_older_member_epochs: true,
                heartbeat_interval: Duration::from_millis(200),
                session_timeout: Duration::from_secs(45),
                marker_delay: Duration::ZERO,
                first_producer_epoch: 0,
                throttle_ms: 0,
            },
            topics: BrokerTopics::default(),
            groups: BTreeMap::new(),
            transactions: BTreeMap::new(),
            fetches: Fetches::default(),
            share: ShareGroups::default(),
            coordinators: BTreeMap::new(),
            refusals: Vec::new(),
            last_id: 0,
            #[cfg(test)]
            stale: None,
            #[cfg(test)]
            on_commit: None,
        }
    }

    /// Does whatever the last change, or the passing of time, has made due.
    pub fn advance(&mut self, now: Instant) {
        for group in self.groups.values_mut() {
            group.members.advance(now);
        }
        self.advance_transactions(now);
        self.advance_fetches(now);
        self.advance_share_groups(now);
        #[cfg(test)]
        if let Some(stale) = &mut self.stale {
            stale.state.advance(now);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let groups = self
            .groups
            .values()
            .filter_map(|group| group.members.deadline());
        #[cfg(test)]
        let groups = groups.chain(self.stale.as_ref().and_then(|stale| stale.state.deadline()));
        groups
            .chain(
                self.transactions
                    .values()
                    .filter_map(TransactionMetadata::deadline),
            )
            .chain(self.fetches.deadline())
            .chain(self.share.deadline())
            .min()
    }

    /// Stops or starts a node. Partitions without a live leader elect one, and coordinators move.
    pub fn set_up(&mut self, id: i32, is_up: bool, now: Instant) {
        self.move_coordinators(now, |state| {
            state.nodes.entry(id).and_modify(|node| node.is_up = is_up);
        });
        self.fetches
            .sessions
            .retain(|_, session| session.node != id);
        self.share.sessions.retain(|key, _| key.0 != id);
        let is_live = |id: &i32| self.nodes[id].is_up;
        for partition in self
            .topics
            .partitions_mut()
            .filter(|partition| !partition.leader.as_ref().is_some_and(is_live))
        {
            partition.elect(partition.replicas.iter().copied().find(is_live));
        }
    }

    /// Makes a change, and tells the groups that it gave another coordinator.
    pub fn move_coordinators(&mut self, now: Instant, change: impl FnOnce(&mut Self)) {
        let before = each(self.groups.keys(), |id| (id.clone(), self.coordinator(id)));
        change(self);
        for (id, coordinator) in before {
            if self.coordinator(&id) != coordinator
                && let Some(StoredGroup {
                    members: Members::Classic(group),
                    ..
                }) = self.groups.get_mut(&id)
            {
                group.change_coordinator(now);
            }
        }
    }

    /// The node for a group or a transactional id: its own, or while that is down the next one that
    /// is up.
    pub fn coordinator(&self, key: &str) -> Option<i32> {
        let by_name =
            || (key.bytes().map(usize::from).sum::<usize>() % self.nodes.len()) as i32 + 1;
        let own = self.coordinators.get(key).copied().unwrap_or_else(by_name);
        self.live_nodes()
            .map(|(id, _)| id)
            .min_by_key(|&id| id < own)
    }

    fn check_coordinator(&self, call: &RequestContext, key: &str) -> Checked {
        call.admit()?;
        require!(self.coordinator(key) == Some(call.node), NOT_COORDINATOR);
        Ok(())
    }

    pub fn live_nodes(&self) -> impl Iterator<Item = (i32, &BrokerNode)> {
        self.nodes
            .iter()
            .filter(|(_, node)| node.is_up)
            .map(|(&id, node)| (id, node))
    }

    pub fn node_listening_at(&self, address: SocketAddr) -> Option<i32> {
        let (&id, node) = self
            .nodes
            .iter()
            .find(|(_, node)| node.address == address)?;
        #[cfg(test)]
        if self.is_cut_off(id) {
            return Some(id);
        }
        node.is_up.then_some(id)
    }

    fn next_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }
}

impl BrokerNode {
    fn port(&self) -> i32 {
        self.address.port().into()
    }
}

impl RequestContext {
    fn admit(&self) -> Checked {
        self.refusal.map_or(Ok(()), Err)
    }
}

impl<T> Responder<T> {
    fn send(self, response: T) {
        // The client may have gone.
        let _ = self.0.send(response);
    }
}

fn code_of<T>(outcome: Checked<T>) -> ErrorCode {
    outcome.err().unwrap_or(ErrorCode::NONE)
}

fn millis(ms: i32) -> Duration {
    Duration::from_millis(ms.max(0) as u64)
}

/// Most replies are lists that mirror the lists of the request.
fn each<T, U>(items: impl IntoIterator<Item = T>, answer: impl FnMut(T) -> U) -> Vec<U> {
    items.into_iter().map(answer).collect()
}
