//! The report on each address of a cluster: where it came from, how far a connection got, and why.

mod identity;

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, OnceLock},
};

use futures_util::future::join_all;

use super::{
    Address, Connection, NetworkClient, NetworkContext, SendOptions,
    connection::{BrokerEndpoint, ReconnectState},
    fetch_metadata::METADATA_VERSIONS,
    pool, symptoms,
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    protocol::messages::{MetadataRequest, MetadataResponse},
    runtime::lock,
    security::{Failure, Problem, Stage},
    types::Role,
};

/// How many failed addresses an error's message names. Its [`Diagnosis`] has them all.
const FAILURES_IN_A_MESSAGE: usize = 5;

/// Tries each bootstrap address once, and then each address that the cluster advertises.
///
/// An advertised address must also lead to its own broker. Brokers before Kafka 4.4 tell that only
/// to a client that may describe the cluster's settings.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::start(3).await?;
/// # let config = cluster.config();
/// let diagnosis = ottla::diagnosis::diagnose(&config).await?;
/// println!("{diagnosis}");
/// assert!(diagnosis.is_healthy());
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Only for settings that are not valid. An address that fails is part of the report.
///
/// # Cancel safety
///
/// It changes nothing in the cluster, and can be dropped at any time.
pub async fn diagnose(config: &Config) -> Result<Diagnosis> {
    let settings = config.resolve(Role::Admin)?;
    let context = Arc::new(NetworkContext::new(config, &settings, Role::Admin)?);
    let bootstrap: Vec<_> = pool::bootstrap_peers(&settings).collect();
    let mut replies = join_all(bootstrap.iter().map(|peer| visit(&context, peer))).await;

    let first = bootstrap
        .iter()
        .zip(&replies)
        .find_map(|(peer, reply)| Some((peer, reply.as_ref().ok()?.clone())));
    let mut advertised = Vec::new();
    let mut cluster_id = None;
    if let Some((advertiser, reply)) = first {
        context
            .addresses
            .note_advertised(&reply, &advertiser.address);
        let brokers = reply.brokers.into_iter();
        advertised.extend(brokers.map(|it| BrokerEndpoint {
            node: it.node_id,
            address: Address::new(it.host, it.port),
        }));
        advertised.sort_by_key(|peer| peer.node);
        if context.check_cluster {
            cluster_id = reply.cluster_id;
        }
    }
    if let Some(id) = &cluster_id {
        context
            .addresses
            .diagnosed_cluster
            .get_or_init(|| id.clone());
    }
    replies.extend(join_all(advertised.iter().map(|peer| visit(&context, peer))).await);

    let attempts = bootstrap
        .iter()
        .chain(&advertised)
        .zip(replies)
        .map(|(peer, reply)| {
            let failure = match (reply.map(|reply| reply.cluster_id), &cluster_id) {
                (Ok(Some(theirs)), Some(ours)) if theirs != *ours => {
                    Some(symptoms::other_cluster(&theirs, ours))
                }
                (outcome, _) => outcome.err(),
            };
            context.attempt(peer, failure)
        });
    Ok(Diagnosis {
        attempts: attempts.collect(),
    })
}

async fn visit(
    context: &Arc<NetworkContext>,
    peer: &BrokerEndpoint,
) -> Result<MetadataResponse, Failure> {
    let request = MetadataRequest {
        topics: Some(Vec::new()),
        ..Default::default()
    };
    let connection = Connection::open(context.clone(), peer.clone(), ReconnectState::default());
    let failure_of = |error: Error| {
        let known = error
            .diagnosis()
            .and_then(|diagnosis| diagnosis.failures().next().cloned());
        known.unwrap_or_else(|| symptoms::other(Stage::Metadata, error))
    };
    let versions = connection.ready().await.map_err(failure_of)?;
    if versions
        .best_within::<MetadataRequest>(&METADATA_VERSIONS)
        .is_none()
    {
        return Err(symptoms::lacks_api(
            versions.explain_unsupported::<MetadataRequest>(&METADATA_VERSIONS),
        ));
    }
    let reply = connection
        .call(&request, SendOptions::versions(METADATA_VERSIONS))
        .await
        .map_err(failure_of)?;
    super::metadata_updater::check_reply(context, &reply)?;
    if peer.node >= 0 && context.check_cluster {
        identity::check(&connection, &versions, peer.node).await?;
    }
    Ok(reply)
}

/// How connecting to each address went. It comes from [`diagnose`], and from [`Error::diagnosis`].
#[derive(Clone, Debug)]
pub struct Diagnosis {
    attempts: Vec<Attempt>,
}

/// How connecting to one address went.
#[derive(Clone, Debug)]
pub struct Attempt {
    address: String,
    origin: Origin,
    passed: Vec<Stage>,
    failure: Option<Failure>,
}

/// Where the client got an address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// From `bootstrap.servers`.
    Bootstrap,
    /// From the cluster, which has it from that broker's `advertised.listeners`.
    #[non_exhaustive]
    Advertised {
        /// The broker whose address it is.
        broker: i32,
        /// The address whose metadata first named it.
        by: Option<String>,
    },
}

impl Diagnosis {
    /// Whether every address worked.
    pub fn is_healthy(&self) -> bool {
        self.failures().next().is_none()
    }

    /// One for each address. In an error, only the addresses that failed are listed.
    pub fn attempts(&self) -> &[Attempt] {
        &self.attempts
    }

    /// The failures among the attempts.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.attempts.iter().filter_map(Attempt::failure)
    }
}

impl Attempt {
    /// The address, as `host:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Where the address came from.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The steps that succeeded, in order.
    pub fn passed(&self) -> &[Stage] {
        &self.passed
    }

    /// Why it went no further, unless every step succeeded.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// All but the remedy, which several attempts may share.
    fn headline(&self) -> String {
        let outcome = self.failure().map_or("ok".into(), |it| {
            format!("{} failed: {}", it.stage(), it.cause())
        });
        format!("{} ({}): {outcome}", self.address, self.origin)
    }
}

impl Error {
    /// The addresses that could not be connected to, if that is a part of this error.
    pub fn diagnosis(&self) -> Option<&Diagnosis> {
        self.detail()
    }
}

impl NetworkClient {
    /// Adds what is wrong with the connections now, if anything is.
    pub(crate) fn explain(&self, mut error: Error) -> Error {
        let metadata = self.metadata();
        // Once the brokers are known, a bootstrap address matters only if none of them answers.
        let mut failures = self
            .pool
            .recent_failures(metadata.brokers.is_empty() || metadata.failure.is_some());
        failures.extend(metadata.failure.clone());
        let mut attempts = error
            .diagnosis()
            .map(|known| known.attempts.clone())
            .unwrap_or_default();
        let mut sentences = Vec::new();
        for failure in &failures {
            let Some(new) = failure
                .diagnosis()
                .and_then(|diagnosis| diagnosis.attempts.first())
            else {
                sentences.push((failure.to_string(), None));
                continue;
            };
            let is_listed = attempts
                .iter()
                .any(|old| old.address == new.address && old.origin == new.origin);
            if !is_listed {
                attempts.push(new.clone());
                sentences.push((new.headline(), new.failure().map(Failure::remedy)));
            }
        }
        let left_out = sentences.len().saturating_sub(FAILURES_IN_A_MESSAGE);
        sentences.truncate(FAILURES_IN_A_MESSAGE);
        let (mut advice, remedies): (Vec<_>, Vec<_>) = sentences.into_iter().unzip();
        if left_out > 0 {
            advice.push(format!("{left_out} more failed"));
        }
        advice.extend(remedies.into_iter().flatten().map(String::from));
        for sentence in advice {
            if !error.to_string().contains(&sentence) {
                error = error.advice(sentence);
            }
        }
        if attempts.is_empty() {
            error
        } else {
            error.with_detail(Diagnosis { attempts })
        }
    }
}

impl NetworkContext {
    /// The error of a connection that could not be set up.
    pub(super) fn report(&self, peer: &BrokerEndpoint, failure: Failure) -> Error {
        let kind = if failure.is_final() {
            ErrorKind::Authentication
        } else {
            ErrorKind::Network
        };
        let code = failure.code;
        let attempt = self.attempt(peer, Some(failure));
        let mut error = Error::new(kind, &attempt).with_detail(Diagnosis {
            attempts: vec![attempt],
        });
        if let Some(code) = code {
            error = error.with_code(code);
        }
        if peer.node >= 0 {
            error.with_broker(peer.node)
        } else {
            error
        }
    }

    fn attempt(&self, peer: &BrokerEndpoint, failure: Option<Failure>) -> Attempt {
        let address = peer.address.to_string();
        let known = lock(&self.addresses.histories)
            .get(&address)
            .cloned()
            .unwrap_or_default();
        let Address { host, port } = &peer.address;
        let failure = failure.map(|mut failure| {
            if let Some(detour) = self.route.detour(host, *port) {
                failure = failure.by_way_of(&detour);
            }
            match failure.problem {
                Problem::UnresolvedName | Problem::Refused | Problem::NoAnswer
                    if peer.node >= 0 && !known.reached =>
                {
                    let is_mapped = self.route.mapped(host, *port).is_some();
                    symptoms::badly_advertised(failure, &address, is_mapped)
                }
                _ => failure,
            }
        });
        let origin = match peer.node {
            broker @ 0.. => Origin::Advertised {
                broker,
                by: known.advertised_by,
            },
            _ => Origin::Bootstrap,
        };
        let mut passed = vec![Stage::Dns, Stage::Tcp];
        if self.tls.is_some() {
            passed.push(Stage::Tls);
        }
        passed.push(Stage::ApiVersions);
        if self.sasl.is_some() {
            passed.push(Stage::Sasl);
        }
        passed.push(Stage::Metadata);
        if let Some(failure) = &failure {
            passed.retain(|&stage| stage < failure.stage);
        }
        Attempt {
            address,
            origin,
            passed,
            failure,
        }
    }
}

/// Which addresses have ever been reached, and who advertised them. That tells a broker that is
/// down from a wrong `advertised.listeners`.
#[derive(Default)]
pub(super) struct AddressBook {
    histories: Mutex<BTreeMap<String, AddressHistory>>,
    /// The cluster id that [`diagnose`] has found. The handshake takes it from here, since
    /// `diagnose` keeps no metadata.
    diagnosed_cluster: OnceLock<String>,
}

#[derive(Clone, Default)]
struct AddressHistory {
    reached: bool,
    advertised_by: Option<String>,
}

impl AddressBook {
    pub(super) fn diagnosed_cluster(&self) -> Option<String> {
        self.diagnosed_cluster.get().cloned()
    }

    pub(super) fn note_reached(&self, address: &Address) {
        lock(&self.histories)
            .entry(address.to_string())
            .or_default()
            .reached = true;
    }

    pub(super) fn note_advertised(&self, reply: &MetadataResponse, advertiser: &Address) {
        let mut book = lock(&self.histories);
        for broker in &reply.brokers {
            let history = book
                .entry(Address::new(broker.host.clone(), broker.port).to_string())
                .or_default();
            history
                .advertised_by
                .get_or_insert_with(|| advertiser.to_string());
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self
                .attempts
                .iter()
                .map(Attempt::to_string)
                .collect::<Vec<_>>()
                .join("\n"),
        )
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        if let Some(failure) = self.failure() {
            write!(f, ". {}", failure.remedy())?;
        }
        Ok(())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bootstrap => f.write_str("from bootstrap.servers"),
            Self::Advertised {
                broker,
                by: Some(by),
            } => write!(f, "broker {broker}, as advertised by {by}"),
            Self::Advertised { broker, by: None } => write!(f, "broker {broker}, as advertised"),
        }
    }
}

#[cfg(test)]
mod tests;
