//! The address of each broker, the connections to it, and the choice of a broker when any will do.
//!
//! A look-up is a request that any broker can answer, such as Metadata or FindCoordinator. It is
//! hedged: while one broker is silent the next is asked as well, and the first answer counts.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};

use super::{
    Address, Connection, ConnectionState, NetworkContext, SendOptions, closed,
    connection::{BrokerEndpoint, ReconnectState},
};
use crate::{
    config::{Settings, keys},
    error::{Error, ErrorCode, ErrorKind, Result},
    protocol::Request,
    runtime::{self, lock},
};

/// A frozen broker would hold a look-up for a whole request timeout, so after this long the next is
/// asked as well.
const ASK_NEXT_AFTER: Duration = Duration::from_secs(2);

/// The wait for a broker that has been failing. Such a broker is still asked, since the others may
/// be stale.
const ASK_NEXT_SOON: Duration = Duration::from_millis(100);

/// How many known brokers are asked before `bootstrap.servers` (KIP-899). To ask all of a large
/// cluster that has moved would take minutes.
const BROKERS_BEFORE_BOOTSTRAP: usize = 3;

/// Look-ups that keep failing rotate over one broker more than this, and so do not connect to all
/// of a large cluster.
const MAX_DISTRUSTED: usize = 4;

/// An address that is still needed is tried again within this time, so a timeout's message leaves
/// older failures out.
const FAILURES_MATTER_FOR: Duration = Duration::from_secs(120);

/// A broker answers each connection in order, so traffic that must not wait for other traffic has
/// its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// Metadata, look-ups and admin requests.
    Control,
    /// Produce or fetch.
    Data,
    /// Group membership and commits, or transactions.
    Coordinator,
}

pub(super) struct ConnectionPool {
    context: Arc<NetworkContext>,
    bootstrap_nodes: Vec<i32>,
    rebootstrap: bool,
    nodes: Mutex<ConnectionPoolState>,
}

#[derive(Default)]
struct ConnectionPoolState {
    addresses: BTreeMap<i32, Address>,
    connections: BTreeMap<(i32, Lane), Connection>,
    /// The broker that answered the last look-up.
    last_lookup_broker: Option<i32>,
    /// Brokers that are asked only after the others, the least trusted last. One that is cut off
    /// from the controller goes on answering from its old view of the cluster, and nothing in its
    /// answers says so.
    distrusted: VecDeque<i32>,
    closed: bool,
}

/// How soon a broker's control lane is likely to answer, best first. Java's `leastLoadedNode` makes
/// the same choice.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum LookupRank {
    Idle,
    NotConnected,
    /// Connecting, or waiting for a reply.
    Busy,
    /// With the number of failures in a row.
    Failing(u32),
}

impl ConnectionPool {
    pub(super) fn new(context: Arc<NetworkContext>, settings: &Settings) -> Self {
        let addresses: BTreeMap<_, _> = bootstrap_peers(settings)
            .map(|peer| (peer.node, peer.address))
            .collect();
        Self {
            context,
            bootstrap_nodes: addresses.keys().rev().copied().collect(),
            rebootstrap: settings.get(keys::METADATA_RECOVERY_STRATEGY) == "rebootstrap",
            nodes: Mutex::new(ConnectionPoolState {
                addresses,
                ..ConnectionPoolState::default()
            }),
        }
    }

    pub(super) fn connection(&self, node: i32, lane: Lane) -> Connection {
        let mut nodes = lock(&self.nodes);
        let mut reconnect = ReconnectState::default();
        if let Some(existing) = nodes.connections.get(&(node, lane)) {
            let status = lock(&existing.shared.status);
            if !matches!(status.state, ConnectionState::Closed(_)) {
                return existing.clone();
            }
            reconnect = status.reconnect.clone();
        }
        let address = nodes.addresses.get(&node).cloned();
        let peer = BrokerEndpoint {
            node,
            address: address.clone().unwrap_or_default(),
        };
        if nodes.closed {
            return Connection::failed(self.context.clone(), peer, closed());
        }
        if address.is_none() {
            self.context.updater.request();
            let cause = Error::new(
                ErrorKind::Network,
                format_args!("the cluster lists no broker {node}"),
            );
            return Connection::failed(self.context.clone(), peer, cause.with_broker(node));
        }
        let connection = Connection::open(self.context.clone(), peer, reconnect);
        nodes.connections.insert((node, lane), connection.clone());
        connection
    }

    /// Learns where a broker is. Connections to an address that it has left are closed.
    pub(super) fn set_address(&self, node: i32, address: &Address) {
        let mut nodes = lock(&self.nodes);
        if node < 0 || nodes.addresses.get(&node) == Some(address) {
            return;
        }
        nodes.addresses.insert(node, address.clone());
        nodes.connections.retain(|&(other, _), connection| {
            if other == node {
                connection.abandon("the broker has moved to another address");
            }
            other != node
        });
    }

    pub(super) fn distrust(&self, node: i32) {
        lock(&self.nodes).distrust(node);
    }

    pub(super) fn distrust_last_lookup_broker(&self) {
        let mut nodes = lock(&self.nodes);
        if let Some(node) = nodes.last_lookup_broker.take() {
            nodes.distrust(node);
        }
    }

    /// The reply of whichever broker answers first, with that broker's id.
    pub(super) async fn call_any<R: Request>(&self, request: &R) -> Result<(i32, R::Response)> {
        self.ask_any(
            |connection| async move { connection.call(request, SendOptions::default()).await },
        )
        .await
    }

    /// Runs `ask` on one broker after another until one succeeds, or gives an error that is not
    /// retriable. Also gives that broker's id.
    pub(super) async fn ask_any<T, F: Future<Output = Result<T>>>(
        &self,
        ask: impl Fn(Connection) -> F,
    ) -> Result<(i32, T)> {
        let (node, answer) = self.ask_among(self.candidates(), ask).await?;
        lock(&self.nodes).last_lookup_broker = Some(node);
        Ok((node, answer))
    }

    /// As [`ask_any`](Self::ask_any), among the known brokers that were not `asked` already.
    pub(super) async fn ask_another<T, F: Future<Output = Result<T>>>(
        &self,
        asked: &[i32],
        ask: impl Fn(Connection) -> F,
    ) -> Option<(i32, T)> {
        let mut candidates = self.candidates();
        candidates.retain(|node| *node >= 0 && !asked.contains(node));
        if candidates.is_empty() {
            None
        } else {
            self.ask_among(candidates, ask).await.ok()
        }
    }

    async fn ask_among<T, F: Future<Output = Result<T>>>(
        &self,
        mut candidates: VecDeque<i32>,
        ask: impl Fn(Connection) -> F,
    ) -> Result<(i32, T)> {
        let mut pending = FuturesUnordered::new();
        let mut tried = Vec::new();
        loop {
            let mut hedge_delay = ASK_NEXT_AFTER;
            if let Some(node) = candidates.pop_front() {
                let is_failing = |node: i32| lock(&self.nodes).is_failing(node);
                if is_failing(node) && !candidates.iter().copied().all(is_failing) {
                    hedge_delay = ASK_NEXT_SOON;
                }
                tried.push(node);
                let answer = ask(self.connection(node, Lane::Control));
                pending.push(answer.map(move |result| (node, result)));
            }
            let (node, result) = tokio::select! {
                biased;
                Some(answered) = pending.next() => answered,
                () = runtime::sleep(hedge_delay), if !candidates.is_empty() => continue,
            };
            let error = match result {
                Ok(answer) => {
                    // A dead broker must not stay in front of a distrusted one that answers.
                    for &failed in tried.iter().take_while(|&&other| other != node) {
                        self.distrust(failed);
                    }
                    return Ok((node, answer));
                }
                Err(error) => error,
            };
            if !error.is_retriable() || (pending.is_empty() && candidates.is_empty()) {
                return Err(error);
            }
            // KIP-1102: the bootstrap addresses, whose ids are negative, go first.
            if self.rebootstrap && error.code() == Some(ErrorCode::REBOOTSTRAP_REQUIRED) {
                candidates.make_contiguous().sort_by_key(|&node| node >= 0);
            }
        }
    }

    /// The brokers for a look-up, in the order in which to ask them. Never empty.
    fn candidates(&self) -> VecDeque<i32> {
        let metadata = self.context.updater.snapshot();
        let mut known: Vec<i32> = metadata.brokers.keys().copied().collect();
        let mut bootstrap = Vec::new();
        if known.is_empty() || self.rebootstrap {
            bootstrap.clone_from(&self.bootstrap_nodes);
        }
        self.sort_by_preference(&mut known);
        self.sort_by_preference(&mut bootstrap);
        let rest = known.split_off(known.len().min(BROKERS_BEFORE_BOOTSTRAP));
        [known, bootstrap, rest].concat().into()
    }

    /// Trusted brokers first, and among those the likeliest to answer at once.
    fn sort_by_preference(&self, brokers: &mut [i32]) {
        // A random start spreads a fleet of clients over the brokers.
        let start = self.context.runtime.random() as usize % brokers.len().max(1);
        brokers.rotate_left(start);
        let nodes = lock(&self.nodes);
        brokers.sort_by_cached_key(|&node| {
            let distrust = nodes.distrusted.iter().position(|&other| other == node);
            (distrust, nodes.rank(node))
        });
    }

    /// The last failure of each broker that has not answered since: first the brokers, then the
    /// bootstrap addresses.
    pub(super) fn recent_failures(&self, with_bootstrap: bool) -> Vec<Error> {
        let nodes = lock(&self.nodes);
        let mut latest: BTreeMap<_, (Instant, Error)> = BTreeMap::new();
        for (&(node, _), connection) in &nodes.connections {
            let is_bootstrap = node < 0;
            if is_bootstrap && !with_bootstrap {
                continue;
            }
            let retry = lock(&connection.shared.status).reconnect.retry.clone();
            let (Some(retry_at), Some(cause)) = (retry.next_attempt(), retry.cause()) else {
                continue;
            };
            let order = (is_bootstrap, node.unsigned_abs());
            let is_recent = retry_at + FAILURES_MATTER_FOR > runtime::now();
            let is_latest = latest
                .get(&order)
                .is_none_or(|(other, _)| *other < retry_at);
            if is_recent && is_latest {
                latest.insert(order, (retry_at, cause.clone()));
            }
        }
        latest.into_values().map(|(_, cause)| cause).collect()
    }

    /// A broker, or else a bootstrap address, whose open connection offers `R`.
    #[cfg(feature = "telemetry")]
    pub(super) fn connected_broker_with<R: Request>(&self) -> Option<i32> {
        let mut offering = Vec::new();
        for (&(node, _), connection) in &lock(&self.nodes).connections {
            if let ConnectionState::Ready(versions) = connection.state()
                && versions.best::<R>().is_some()
            {
                offering.push(node);
            }
        }
        // A bootstrap address may lead to another broker each time.
        if offering.iter().any(|&node| node >= 0) {
            offering.retain(|&node| node >= 0);
        }
        let index = (self.context.runtime.random() as usize).checked_rem(offering.len())?;
        Some(offering[index])
    }

    pub(super) fn close(&self) {
        let mut nodes = lock(&self.nodes);
        nodes.closed = true;
        for connection in std::mem::take(&mut nodes.connections).into_values() {
            connection.shared.close(closed());
        }
    }
}

pub(super) fn bootstrap_peers(settings: &Settings) -> impl Iterator<Item = BrokerEndpoint> + use<> {
    let addresses = settings
        .get(keys::BOOTSTRAP_SERVERS)
        .into_iter()
        .map(|(host, port)| Address { host, port });
    addresses
        .zip(1..)
        .map(|(address, number): (_, i32)| BrokerEndpoint {
            node: -number,
            address,
        })
}

impl Drop for ConnectionPool {
    fn drop(&mut self) {
        self.close();
    }
}

impl ConnectionPoolState {
    fn distrust(&mut self, node: i32) {
        if node < 0 {
            return;
        }
        self.distrusted.retain(|&other| other != node);
        self.distrusted.push_back(node);
        if self.distrusted.len() > MAX_DISTRUSTED {
            self.distrusted.pop_front();
        }
    }

    /// Whether a connection to the broker has failed and not answered since, or the broker is
    /// distrusted and still owes a reply.
    fn is_failing(&self, node: i32) -> bool {
        for (&(other, _), connection) in &self.connections {
            if other == node && lock(&connection.shared.status).reconnect.retry.failures() > 0 {
                return true;
            }
        }
        self.distrusted.contains(&node) && self.rank(node) >= LookupRank::Busy
    }

    fn rank(&self, node: i32) -> LookupRank {
        let Some(connection) = self.connections.get(&(node, Lane::Control)) else {
            return LookupRank::NotConnected;
        };
        let status = lock(&connection.shared.status);
        let failures = status.reconnect.retry.failures();
        if failures > 0 {
            return LookupRank::Failing(failures);
        }
        match status.state {
            ConnectionState::Ready(_) if !status.awaiting_reply => LookupRank::Idle,
            ConnectionState::Closed(_) => LookupRank::NotConnected,
            _ => LookupRank::Busy,
        }
    }
}
