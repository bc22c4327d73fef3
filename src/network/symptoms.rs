//! The `Failure`, with its cause and remedy, for each way in which a connection's set-up can go
//! wrong. docs/troubleshooting.md quotes these words.

use std::{fmt::Display, io, time::Duration};

use super::NetworkContext;
use crate::{
    error::ErrorCode,
    route::{ProxyError, RouteError},
    security::{Failure, Problem, Stage},
};

const CHECK_PORT: &str = "Check that the port is that of a broker's listener for clients";
const ROUTES: &str = "advertised.listeners, and that any proxy or port forwarding leads each address to its own broker";
const SEE_LOG: &str = "The broker's log may say more";

pub(super) fn no_route(error: RouteError) -> Failure {
    let (problem, remedy) = match &error {
        RouteError::Unresolved(cause) => return unresolved(cause),
        RouteError::NotConnected(cause) => return not_connected(cause),
        RouteError::Proxy(ProxyError::Beyond(_)) => (
            Problem::NoAnswer,
            "Check that the broker is running, and that the proxy can resolve and reach its address",
        ),
        RouteError::Proxy(ProxyError::Forbidden) => (
            Problem::Proxy,
            "Have the proxy allow every broker's host and port",
        ),
        RouteError::Proxy(_) => (
            Problem::Proxy,
            "Check proxy.url, and that the proxy is running",
        ),
    };
    Failure::new(Stage::Tcp, problem, error, remedy)
}

pub(super) fn unresolved(cause: impl Display) -> Failure {
    let remedy = "Check the host's name in bootstrap.servers, and this machine's DNS";
    Failure::new(
        Stage::Dns,
        Problem::UnresolvedName,
        format_args!("the name does not resolve: {cause}"),
        remedy,
    )
}

fn not_connected(cause: &io::Error) -> Failure {
    let (problem, remedy) = match cause.kind() {
        io::ErrorKind::ConnectionRefused => (
            Problem::Refused,
            "Check that the broker is running, and listens on this port",
        ),
        io::ErrorKind::TimedOut
        | io::ErrorKind::HostUnreachable
        | io::ErrorKind::NetworkUnreachable => (
            Problem::NoAnswer,
            "Check the address, the route to it, and firewalls on the way",
        ),
        _ => (
            Problem::Other,
            "Check this machine's network, and its limit on open files",
        ),
    };
    Failure::new(Stage::Tcp, problem, cause, remedy)
}

pub(super) fn silence(stage: Stage, limit: Duration) -> Failure {
    let check = match stage {
        Stage::Dns => "Check this machine's DNS",
        Stage::Tcp => "Check the address, the route to it, and firewalls on the way",
        _ => "The port is open, so check that it is Kafka's and that the broker is not stalled",
    };
    let remedy = format!("{check}. On a slow link, raise socket.connection.setup.timeout.ms");
    Failure::new(
        stage,
        Problem::NoAnswer,
        format_args!("no answer in {} ms", limit.as_millis()),
        remedy,
    )
}

pub(super) fn disconnected(stage: Stage, cause: &io::Error) -> Failure {
    let remedy = "If this lasts, check that security.protocol matches the listener, and any proxy in between";
    Failure::new(stage, Problem::Disconnected, hang_up(cause), remedy)
}

/// The libraries' own words for an early end of the stream mean little to a reader.
pub(super) fn hang_up(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => "the broker closed the connection".into(),
        _ => cause.to_string(),
    }
}

pub(super) fn foreign_reply(stage: Stage, first_bytes: [u8; 4]) -> Failure {
    let (problem, cause, remedy) = match &first_bytes {
        // A record of TLS: an alert or a handshake, in any version.
        [0x15 | 0x16, 3, ..] => (
            Problem::TlsRequired,
            "the listener speaks TLS, and the client does not".into(),
            "Set security.protocol to SSL, or to SASL_SSL",
        ),
        b"HTTP" => (
            Problem::NotKafka,
            "the port speaks HTTP, and not Kafka's protocol".into(),
            CHECK_PORT,
        ),
        other => (
            Problem::NotKafka,
            format!(
                "the reply is not Kafka's: it starts with \"{}\"",
                other.escape_ascii()
            ),
            CHECK_PORT,
        ),
    };
    Failure::new(stage, problem, cause, remedy)
}

pub(super) fn controller() -> Failure {
    Failure::new(
        Stage::ApiVersions,
        Problem::NotKafka,
        "the port is a controller's, which serves no clients",
        CHECK_PORT,
    )
}

pub(super) fn tls_not_offered() -> Failure {
    let remedy =
        "Use the port of a TLS listener, or set security.protocol to PLAINTEXT or SASL_PLAINTEXT";
    Failure::new(
        Stage::Tls,
        Problem::TlsNotOffered,
        "the listener speaks Kafka without TLS",
        remedy,
    )
}

pub(super) fn sasl_required(context: &NetworkContext, offered: &[String]) -> Failure {
    let protocol = if context.tls.is_some() {
        "SASL_SSL"
    } else {
        "SASL_PLAINTEXT"
    };
    let cause = format!(
        "the listener demands SASL, and offers {}",
        offered.join(", ")
    );
    let remedy =
        format!("Set security.protocol to {protocol}, with sasl.mechanism and the credentials");
    Failure::new(Stage::Sasl, Problem::SaslRequired, cause, remedy)
}

pub(super) fn sasl_not_offered(context: &NetworkContext) -> Failure {
    let protocol = if context.tls.is_some() {
        "SSL"
    } else {
        "PLAINTEXT"
    };
    let remedy = format!("Use the port of a SASL listener, or set security.protocol to {protocol}");
    Failure::new(
        Stage::Sasl,
        Problem::SaslNotOffered,
        "the listener does not use SASL",
        remedy,
    )
}

pub(super) fn wrong_mechanism(ours: &str, offered: &[String]) -> Failure {
    let cause = format_args!(
        "the listener does not offer {ours}, but {}",
        offered.join(", ")
    );
    Failure::new(
        Stage::Sasl,
        Problem::WrongMechanism,
        cause,
        "Set sasl.mechanism to one of those",
    )
    .with_code(ErrorCode::UNSUPPORTED_SASL_MECHANISM)
}

pub(super) fn other_cluster(theirs: &str, ours: &str) -> Failure {
    let cause = format_args!("it belongs to the cluster {theirs:?}, and this client to {ours:?}");
    let remedy = "Check bootstrap.servers and advertised.listeners. If the cluster was made anew, so must the client be";
    Failure::new(Stage::Metadata, Problem::WrongCluster, cause, remedy)
        .with_code(ErrorCode::INCONSISTENT_CLUSTER_ID)
}

pub(super) fn other_broker(theirs: i32, expected: i32) -> Failure {
    let cause = format_args!("the address leads to broker {theirs}, and not to broker {expected}");
    Failure::new(
        Stage::Metadata,
        Problem::WrongCluster,
        cause,
        format!("Check {ROUTES}"),
    )
}

pub(super) fn lacks_api(cause: String) -> Failure {
    let remedy = "Check the broker's release, and any proxy in between";
    Failure::new(Stage::Metadata, Problem::Other, cause, remedy)
}

pub(super) fn refusal(stage: Stage, code: ErrorCode) -> Failure {
    let failure = match code {
        ErrorCode::REBOOTSTRAP_REQUIRED => {
            let cause =
                format_args!("the address now belongs to another broker or cluster ({code})");
            Failure::new(
                stage,
                Problem::WrongCluster,
                cause,
                format!("If this lasts, check {ROUTES}"),
            )
        }
        _ => other(stage, format_args!("refused ({code})")),
    };
    failure.with_code(code)
}

pub(super) fn undecodable(stage: Stage, fault: impl Display) -> Failure {
    Failure::new(
        stage,
        Problem::NotKafka,
        format_args!("cannot decode the reply: {fault}"),
        CHECK_PORT,
    )
}

pub(super) fn other(stage: Stage, cause: impl Display) -> Failure {
    Failure::new(stage, Problem::Other, cause, SEE_LOG)
}

/// For a failure of DNS or TCP on an advertised address that has never been reached.
pub(super) fn badly_advertised(mut failure: Failure, address: &str, is_mapped: bool) -> Failure {
    failure.problem = Problem::AdvertisedUnreachable;
    failure.remedy = if is_mapped {
        "The client has never reached this address. Check its entry in broker.address.map, and that the tunnel is up"
            .into()
    } else {
        format!(
            "The client has never reached this address. If the broker is running, set its advertised.listeners \
             to one that clients can reach, or say where it is from here: broker.address.map={}=HOST:PORT",
            address.escape_debug()
        )
    };
    failure
}
