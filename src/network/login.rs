//! SASL on the wire: the first login of a connection, and each re-authentication (KIP-368).

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Address, NodeApiVersions, handshake::Handshake, symptoms};
use crate::{
    error::ErrorCode,
    protocol::{
        Request, frame,
        messages::{SaslAuthenticateRequest, SaslHandshakeRequest, SaslHandshakeResponse},
    },
    route::FirstHop,
    runtime::{self, Socket},
    security::{Failure, Problem, SaslBroker, SaslChannel, Stage},
};

/// Brokers refuse a re-authentication that comes sooner than this after the last.
const SHORTEST_SESSION: Duration = Duration::from_secs(1);

struct Login<'a> {
    handshake: &'a Handshake<'a>,
    socket: &'a mut Socket,
    versions: &'a NodeApiVersions,
    remedy: &'a str,
    /// When the last message was sent. The session's lifetime counts from then.
    session_start: Instant,
    /// From the last reply. 0 means that the session does not expire.
    session_lifetime_ms: i64,
}

/// Logs in if SASL is on, and returns when to do so again.
pub(super) async fn log_in(
    handshake: &Handshake<'_>,
    hop: FirstHop,
    socket: &mut Socket,
    versions: &NodeApiVersions,
) -> Result<Option<Instant>, Failure> {
    let context = handshake.context;
    let Some(sasl) = &context.sasl else {
        return Ok(None);
    };
    if !versions.offers::<SaslHandshakeRequest>() {
        return Err(symptoms::sasl_not_offered(context));
    }
    let reply = propose(handshake, socket, sasl.name()).await?;
    match reply.error_code {
        ErrorCode::NONE => {}
        ErrorCode::UNSUPPORTED_SASL_MECHANISM => {
            return Err(symptoms::wrong_mechanism(sasl.name(), &reply.mechanisms));
        }
        ErrorCode::ILLEGAL_SASL_STATE => return Err(symptoms::sasl_not_offered(context)),
        code => return Err(symptoms::refusal(Stage::Sasl, code)),
    }
    let mut login = Login {
        handshake,
        socket,
        versions,
        remedy: sasl.remedy(),
        session_start: runtime::now(),
        session_lifetime_ms: 0,
    };
    let Address { host, port } = &handshake.peer.address;
    let is_bootstrap = handshake.peer.node < 0;
    let broker = SaslBroker {
        host,
        port: *port,
        bootstrap_ip: is_bootstrap
            .then(|| context.route.own_ip(hop, host, *port))
            .flatten(),
    };
    sasl.log_in(broker, &mut login, &context.runtime, handshake.limit)
        .await?;

    // The jitter keeps connections that were opened together from pausing together.
    let share = 0.85 + (context.runtime.random() % 101) as f64 / 1000.0;
    if login.session_lifetime_ms <= 0 {
        return Ok(None);
    }
    let lifetime = Duration::from_millis(login.session_lifetime_ms.min(i32::MAX.into()) as u64);
    let renew_at = login.session_start + lifetime.mul_f64(share);
    Ok(Some(renew_at.max(runtime::now() + SHORTEST_SESSION)))
}

/// The mechanisms of a listener that demands SASL, or `None` for any other. A SaslHandshake with an
/// empty mechanism, on a new connection, is refused with that list.
pub(super) async fn demanded_mechanisms(handshake: &Handshake<'_>) -> Option<Vec<String>> {
    let probe =
        |hop| async move { propose(handshake, &mut handshake.connect(hop).await?, "").await };
    let reply = handshake.on_each_address(probe).await.ok()?;
    if reply.error_code != ErrorCode::UNSUPPORTED_SASL_MECHANISM || reply.mechanisms.is_empty() {
        return None;
    }
    Some(reply.mechanisms)
}

async fn propose(
    handshake: &Handshake<'_>,
    socket: &mut Socket,
    mechanism: &str,
) -> Result<SaslHandshakeResponse, Failure> {
    let request = SaslHandshakeRequest {
        mechanism: mechanism.into(),
    };
    // Version 1 says that the messages will come as SaslAuthenticate requests (KIP-152).
    call(handshake, socket, &request, 1).await
}

async fn call<R: Request>(
    handshake: &Handshake<'_>,
    socket: &mut Socket,
    request: &R,
    version: i16,
) -> Result<R::Response, Failure> {
    let body = handshake
        .exchange(Stage::Sasl, socket, request, version)
        .await?;
    frame::read_response::<R>(body, version)
        .map_err(|fault| symptoms::undecodable(Stage::Sasl, fault))
}

impl SaslChannel for Login<'_> {
    fn exchange(&mut self, message: Bytes) -> BoxFuture<'_, Result<Bytes, Failure>> {
        Box::pin(self.authenticate(message))
    }
}

impl Login<'_> {
    async fn authenticate(&mut self, message: Bytes) -> Result<Bytes, Failure> {
        let version = self.versions.best::<SaslAuthenticateRequest>().unwrap_or(0);
        let sent_at = runtime::now();
        let request = SaslAuthenticateRequest {
            auth_bytes: message,
        };
        let reply = call(self.handshake, self.socket, &request, version).await?;
        self.session_start = sent_at;
        self.session_lifetime_ms = reply.session_lifetime_ms;
        let message = reply.error_message.unwrap_or_default();
        match reply.error_code {
            ErrorCode::NONE => Ok(reply.auth_bytes),
            // Amazon MSK limits the rate of logins in this way.
            ErrorCode::SASL_AUTHENTICATION_FAILED if message.contains("Too many connects") => {
                Err(symptoms::other(Stage::Sasl, message))
            }
            code @ ErrorCode::SASL_AUTHENTICATION_FAILED => {
                let cause = format!("the broker rejected the credentials: {message}");
                Err(
                    Failure::new(Stage::Sasl, Problem::WrongCredentials, cause, self.remedy)
                        .with_code(code),
                )
            }
            code => Err(symptoms::refusal(Stage::Sasl, code)),
        }
    }
}
