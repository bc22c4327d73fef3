//! Why one connection could not be set up.

use std::fmt;

use crate::error::ErrorCode;

/// A cause may quote a stranger's text, which can be of any length.
const LONGEST_CAUSE: usize = 600;

/// A step in setting up a connection, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// Looking up the host's name.
    Dns,
    /// Opening a socket.
    Tcp,
    /// The TLS handshake.
    Tls,
    /// The first Kafka request, which asks what the broker speaks.
    ApiVersions,
    /// Logging in.
    Sasl,
    /// Asking for the cluster's brokers.
    Metadata,
}

/// The kinds of failure that call for different remedies. docs/troubleshooting.md has a section on
/// each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Problem {
    /// The host's name does not resolve.
    UnresolvedName,
    /// Nothing listens on the port.
    Refused,
    /// No answer came in time, or there is no route.
    NoAnswer,
    /// The port belongs to another service, or to a controller.
    NotKafka,
    /// The listener uses TLS, and the client does not.
    TlsRequired,
    /// The client uses TLS, and the listener does not.
    TlsNotOffered,
    /// The two sides have no version or cipher suite of TLS in common.
    TlsMismatch,
    /// No trusted authority has signed the broker's certificate.
    UntrustedCertificate,
    /// The broker's certificate has expired, or is not valid yet.
    ExpiredCertificate,
    /// The broker's certificate does not name the host.
    MisnamedCertificate,
    /// The broker's certificate is of a form that is not accepted, such as X.509 version 1.
    UnusableCertificate,
    /// The listener demands a certificate, and the client has none.
    ClientCertificateRequired,
    /// The broker does not accept the client's certificate.
    ClientCertificateRejected,
    /// The listener demands SASL, and the client does not use it.
    SaslRequired,
    /// The client uses SASL, and the listener does not.
    SaslNotOffered,
    /// The listener does not offer the client's SASL mechanism.
    WrongMechanism,
    /// The broker or the token endpoint rejects the credentials, or the broker cannot prove that it
    /// knows them.
    WrongCredentials,
    /// The token provider or endpoint gave no token.
    NoToken,
    /// The cluster advertises an address that this client has never been able to reach.
    AdvertisedUnreachable,
    /// The address belongs to another cluster or broker than expected.
    WrongCluster,
    /// The other side hung up and gave no reason.
    Disconnected,
    /// None of the others.
    Other,
    /// The proxy of `proxy.url` cannot be reached, or refuses the client.
    Proxy,
    /// A certificate uses an algorithm that this build lacks.
    UnsupportedAlgorithm,
    /// The SASL mechanism has no credentials to log in with, such as AWS's keys or a ticket.
    NoCredentials,
    /// No KDC of the realm answers.
    KdcUnreachable,
    /// The KDC does not know the broker's principal.
    UnknownService,
    /// This machine's clock is too far from the KDC's.
    ClockSkew,
}

/// Where the set-up of a connection stopped, why, and what to do about it.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(crate) stage: Stage,
    pub(crate) problem: Problem,
    cause: String,
    pub(crate) remedy: String,
    pub(crate) code: Option<ErrorCode>,
}

impl Failure {
    pub(crate) fn new(
        stage: Stage,
        problem: Problem,
        cause: impl fmt::Display,
        remedy: impl Into<String>,
    ) -> Self {
        let printable = |c: char| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        };
        let cause = cause
            .to_string()
            .trim_end_matches('.')
            .chars()
            .take(LONGEST_CAUSE)
            .map(printable)
            .collect();
        Self {
            stage,
            problem,
            cause,
            remedy: remedy.into(),
            code: None,
        }
    }

    pub(crate) fn with_code(self, code: ErrorCode) -> Self {
        Self {
            code: Some(code),
            ..self
        }
    }

    /// Adds the way that the connection took to the cause.
    pub(crate) fn by_way_of(self, detour: &str) -> Self {
        Self {
            cause: format!("{} ({detour})", self.cause),
            ..self
        }
    }

    /// Whether waiting cannot help.
    pub(crate) fn is_final(&self) -> bool {
        matches!(
            self.problem,
            Problem::WrongMechanism | Problem::WrongCredentials
        )
    }

    /// The step that failed.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// The kind of failure, for programs to decide by.
    pub fn problem(&self) -> Problem {
        self.problem
    }

    /// What happened, for people. It has no control characters.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do, with the settings to look at.
    pub fn remedy(&self) -> &str {
        &self.remedy
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed: {}. {}", self.stage, self.cause, self.remedy)
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dns => "DNS",
            Self::Tcp => "TCP",
            Self::Tls => "TLS",
            Self::ApiVersions => "ApiVersions",
            Self::Sasl => "SASL",
            Self::Metadata => "metadata",
        })
    }
}
