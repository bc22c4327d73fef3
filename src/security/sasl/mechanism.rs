//! The trait that every SASL mechanism implements, and what it is given.

use std::{fmt, net::IpAddr, panic::AssertUnwindSafe, sync::Arc, time::Instant};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};

use crate::{
    config::{Config, SaslInCode},
    error::{BoxError, Error, deeper_causes},
    runtime::Runtime,
    security::{Failure, Problem, Stage},
};

/// A way to log in with SASL. The built-in mechanisms are implementations too.
///
/// ```
/// use ottla::{BoxError, Config, SaslLogin, SaslMechanism};
///
/// /// PLAIN, with a password that another process rotates.
/// struct RotatedPassword;
///
/// impl SaslMechanism for RotatedPassword {
///     fn name(&self) -> &str {
///         "PLAIN"
///     }
///
///     async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result<(), BoxError> {
///         let password = tokio::fs::read_to_string("/run/secrets/kafka").await?;
///         login.exchange(format!("\0billing\0{}", password.trim())).await?;
///         Ok(())
///     }
/// }
///
/// let config = Config::new("kafka-1:9093")
///     .set("security.protocol", "SASL_SSL")
///     .sasl_mechanism(RotatedPassword);
/// ```
#[doc(alias("SaslClient", "LoginModule", "SaslClientFactory"))]
pub trait SaslMechanism: Send + Sync + 'static {
    /// The name by which brokers know it, such as `SCRAM-SHA-512`.
    fn name(&self) -> &str;

    /// Logs in on one connection: when it opens, and again before its session ends (KIP-368).
    ///
    /// Several calls may run at once. Each is dropped after four times the connection's setup
    /// timeout.
    ///
    /// After an error or a panic the client tries again, unless that is [`SaslError::rejected`] or
    /// the broker has rejected the login. To try again even then, as after a cached credential,
    /// return [`SaslError::unavailable`]. An error's words reach logs, so they must hold no secret.
    fn log_in(
        &self,
        login: &mut SaslLogin<'_>,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// What an operator should check when the broker rejects the login.
    fn remedy(&self) -> &str {
        "Check the credentials"
    }
}

impl Config {
    /// Logs in with `mechanism`, in place of every `sasl.*` setting. `security.protocol` must be
    /// `SASL_SSL` or `SASL_PLAINTEXT`.
    #[must_use]
    pub fn sasl_mechanism(self, mechanism: impl SaslMechanism) -> Self {
        self.attach(Arc::new(mechanism) as Arc<dyn AnyMechanism>)
            .attach(SaslInCode)
    }
}

/// One login in progress: the broker, and the way to talk to it.
pub struct SaslLogin<'a> {
    pub(super) broker: SaslBroker<'a>,
    pub(super) runtime: &'a Runtime,
    /// When a built-in mechanism gives up waiting for its credentials.
    pub(super) credentials_deadline: Instant,
    pub(super) channel: &'a mut dyn SaslChannel,
    /// Why the connection is of no further use, whatever the mechanism returns.
    pub(super) broken: Option<Failure>,
}

#[derive(Clone, Copy)]
pub(crate) struct SaslBroker<'a> {
    pub(crate) host: &'a str,
    pub(crate) port: u16,
    /// For a bootstrap address that is reached directly, the IP address that was connected to.
    #[cfg_attr(not(feature = "kerberos"), expect(dead_code))]
    pub(crate) bootstrap_ip: Option<IpAddr>,
}

/// A broker that is ready for SASL messages.
pub(crate) trait SaslChannel: Send {
    fn exchange(&mut self, message: Bytes) -> BoxFuture<'_, Result<Bytes, Failure>>;
}

impl SaslLogin<'_> {
    /// The broker's host, as the cluster advertises it or `bootstrap.servers` names it. A map or a
    /// proxy does not change it.
    pub fn host(&self) -> &str {
        self.broker.host
    }

    /// The port that goes with [`host`](Self::host).
    pub fn port(&self) -> u16 {
        self.broker.port
    }

    /// Sends one message, and gives the broker's answer, which may be empty.
    ///
    /// # Errors
    ///
    /// If the broker rejects the login or the connection breaks. The login has then failed.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future fails the login.
    pub async fn exchange(&mut self, message: impl Into<Bytes>) -> Result<Bytes, SaslError> {
        if let Some(failure) = &self.broken {
            return Err(SaslError(failure.clone()));
        }
        self.broken = Some(SaslError::unavailable("the mechanism did not wait for a reply").0);
        let reply = self.channel.exchange(message.into()).await;
        self.broken = reply.as_ref().err().cloned();
        reply.map_err(SaslError)
    }
}

impl fmt::Debug for SaslLogin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SaslLogin")
            .field("host", &self.host())
            .field("port", &self.port())
            .finish_non_exhaustive()
    }
}

/// Why a login failed, and whether to try again.
#[derive(Clone, Debug)]
pub struct SaslError(pub(super) Failure);

impl SaslError {
    /// Waiting cannot help: the credentials are wrong, or the broker is not who it should be. Calls
    /// fail with [`Authentication`](crate::ErrorKind::Authentication).
    pub fn rejected(cause: impl fmt::Display) -> Self {
        Self::new(Problem::WrongCredentials, cause, "Check the credentials")
    }

    /// The login may succeed later, as when the source of the credentials is down. The client tries
    /// again, and its timeouts quote the cause.
    pub fn unavailable(cause: impl fmt::Display) -> Self {
        let remedy = "Check the SASL mechanism's source of credentials";
        Self::new(Problem::NoCredentials, cause, remedy)
    }

    /// Whether the broker or the mechanism has [`rejected`](Self::rejected) the login.
    pub fn is_rejection(&self) -> bool {
        self.0.problem == Problem::WrongCredentials
    }

    pub(super) fn new(
        problem: Problem,
        cause: impl fmt::Display,
        remedy: impl Into<String>,
    ) -> Self {
        Self(Failure::new(Stage::Sasl, problem, cause, remedy))
    }
}

impl std::error::Error for SaslError {}

impl fmt::Display for SaslError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.cause())
    }
}

/// A [`SaslMechanism`], with its type erased.
pub(super) trait AnyMechanism: Send + Sync {
    fn wire_name(&self) -> &str;

    fn rejection_remedy(&self) -> &str;

    fn run<'a>(&'a self, login: &'a mut SaslLogin<'_>) -> BoxFuture<'a, Result<(), Failure>>;
}

impl<M: SaslMechanism> AnyMechanism for M {
    fn wire_name(&self) -> &str {
        self.name()
    }

    fn rejection_remedy(&self) -> &str {
        self.remedy()
    }

    fn run<'a>(&'a self, login: &'a mut SaslLogin<'_>) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async move {
            let outcome = AssertUnwindSafe(async { self.log_in(login).await })
                .catch_unwind()
                .await
                .unwrap_or_else(|panic| {
                    Err(Error::from_panic("the SASL mechanism", &*panic).into())
                });
            let outcome = outcome.map_err(|error| error.downcast::<SaslError>());
            match (outcome, login.broken.take()) {
                (Ok(()), None) => Ok(()),
                (Err(Ok(own)), None) => Err(own.0),
                (Err(Ok(own)), Some(rejection)) if rejection.is_final() => Err(own.0),
                (_, Some(failure)) => Err(failure),
                (Err(Err(other)), None) => {
                    Err(SaslError::unavailable(format_args!("{other}{}", deeper_causes(&*other))).0)
                }
            }
        })
    }
}
