//! The exchanges with a KDC (RFC 4120, 3.1 and 3.3), over TCP, and words for its refusals.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    crypto::{KerberosKey, encryption_types},
    krb5_conf::Krb5Conf,
    messages::{self, AS_REQ, Freshness, KrbError, TGS_REQ, usage},
    ticket::{Principal, Ticket},
};
use crate::{
    error::BoxError,
    route::{FirstHop, Route},
    runtime::{self, Runtime},
    security::{Problem, SaslError},
};

/// A realm usually has several KDCs, and a login has time to try a few.
const TIMEOUT: Duration = Duration::from_secs(3);
const LARGEST_REPLY: u32 = 1 << 20;
const MOST_REALMS_ON_THE_WAY: usize = 8;

const PA_TGS_REQ: i64 = 1;
const PA_ENC_TIMESTAMP: i64 = 2;

/// Lets the KDC refer the client to another realm (RFC 6806).
const CANONICALIZE: u32 = 1 << 16;
const RENEW: u32 = 1 << 1;

const PREAUTH_REQUIRED: i64 = 25;
const SERVICE_UNAVAILABLE: i64 = 29;

pub(super) struct Kdcs {
    pub(super) conf: Krb5Conf,
    route: Route,
    /// Grows with each failure, so that a KDC that is down is not asked first again.
    first_choice: AtomicUsize,
}

impl Kdcs {
    pub(super) fn new(conf: Krb5Conf, route: Route) -> Self {
        Self {
            conf,
            route,
            first_choice: AtomicUsize::new(0),
        }
    }

    /// A ticket-granting ticket. `keys` has the newest first, and is not empty.
    pub(super) async fn first_ticket(
        &self,
        runtime: &Runtime,
        client: &Principal,
        keys: &[KerberosKey],
    ) -> Result<Ticket, SaslError> {
        let server = Principal::ticket_granting(&client.realm, &client.realm);
        let mut types = encryption_types().to_vec();
        types.retain(|kind| keys.iter().any(|key| key.kind == *kind));
        let mut proof_key = None;
        loop {
            let fresh = Freshness::new(runtime);
            let proof =
                proof_key.map(|key| (PA_ENC_TIMESTAMP, messages::encrypted_timestamp(key, fresh)));
            let body = messages::kdc_request_body(0, Some(client), &server, &types, fresh);
            let request = messages::kdc_request(AS_REQ, proof, body);
            let reply = self.ask(runtime, &client.realm, &request).await?;
            match messages::read_error(&reply) {
                Some(error) if error.code == PREAUTH_REQUIRED && proof_key.is_none() => {
                    let of_type = |number: &i64| keys.iter().find(|key| key.kind.number == *number);
                    proof_key = error
                        .client_key_types
                        .iter()
                        .find_map(of_type)
                        .or(keys.first());
                }
                Some(error) => return Err(refusal(&error, client, &server, fresh)),
                None => {
                    let ticket = messages::read_kdc_reply(&reply, AS_REQ, keys, fresh);
                    return unless_expired(ticket.ok_or_else(|| stale_keytab(client))?, fresh);
                }
            }
        }
    }

    /// Follows the trust between realms, from that of `granting` to the service's.
    pub(super) async fn service_ticket(
        &self,
        runtime: &Runtime,
        mut granting: Ticket,
        mut service: Principal,
    ) -> Result<Ticket, SaslError> {
        for _ in 0..MOST_REALMS_ON_THE_WAY {
            let realm = granting.server.granted_realm().unwrap_or_default();
            let has_arrived = realm == service.realm;
            let wanted = if has_arrived {
                service.clone()
            } else {
                Principal::ticket_granting(&service.realm, realm)
            };
            let ticket = self
                .exchange(runtime, &granting, &wanted, CANONICALIZE)
                .await?;
            match ticket.server.granted_realm() {
                None => return Ok(ticket),
                Some(referral) if has_arrived => service.realm = referral.into(),
                Some(_) => {}
            }
            granting = ticket;
        }
        let cause = format_args!("the KDCs refer {service} from realm to realm without end");
        Err(SaslError::new(
            Problem::UnknownService,
            cause,
            "Check [domain_realm] in krb5.conf",
        ))
    }

    pub(super) async fn renew(
        &self,
        runtime: &Runtime,
        ticket: &Ticket,
    ) -> Result<Ticket, SaslError> {
        self.exchange(runtime, ticket, &ticket.server, RENEW).await
    }

    async fn exchange(
        &self,
        runtime: &Runtime,
        granting: &Ticket,
        server: &Principal,
        options: u32,
    ) -> Result<Ticket, SaslError> {
        let (fresh, key) = (Freshness::new(runtime), &granting.session_key);
        let body = messages::kdc_request_body(options, None, server, &encryption_types(), fresh);
        let checksum = (
            key.kind.checksum_number,
            &*key.checksum(usage::TGS_CHECKSUM, &body),
        );
        let proof = messages::ap_request(granting, 0, usage::TGS_AUTHENTICATOR, checksum, fresh);
        let request = messages::kdc_request(TGS_REQ, Some((PA_TGS_REQ, proof)), body);
        let reply = self.ask(runtime, &server.realm, &request).await?;
        if let Some(error) = messages::read_error(&reply) {
            return Err(refusal(&error, &granting.client, server, fresh));
        }
        let ticket = messages::read_kdc_reply(&reply, TGS_REQ, std::slice::from_ref(key), fresh);
        let cause = format_args!(
            "the reply of the KDC of {} is damaged, or is not to this request",
            server.realm
        );
        ticket.ok_or_else(|| SaslError::new(Problem::KdcUnreachable, cause, CHECK_KDC))
    }

    async fn ask(
        &self,
        runtime: &Runtime,
        realm: &str,
        request: &[u8],
    ) -> Result<Vec<u8>, SaslError> {
        let mut failures = Vec::new();
        let names = self.conf.kdcs(realm);
        let mut addresses = Vec::new();
        // The name of a domain has an address for each controller.
        for (host, port) in &names {
            match in_time_limit(self.route.first_hops(runtime, host, *port)).await {
                Ok(hops) => addresses.extend(hops.into_iter().map(|hop| (hop, host, *port))),
                Err(cause) => failures.push(format!("{host}:{port}: {cause}")),
            }
        }
        let first = self.first_choice.load(Ordering::Relaxed);
        for choice in first..first + addresses.len() {
            let (hop, host, port) = addresses[choice % addresses.len()];
            // Noted first, since the login's deadline may come before the reply.
            self.first_choice.store(choice + 1, Ordering::Relaxed);
            match in_time_limit(self.round_trip(runtime, hop, host, port, request)).await {
                Ok(reply) => {
                    self.first_choice.store(choice, Ordering::Relaxed);
                    return Ok(reply);
                }
                Err(cause) => failures.push(format!("{host}:{port}: {cause}")),
            }
        }
        Err(unreachable_kdc(&format!(
            "{} (realm {realm})",
            failures.join("; ")
        )))
    }

    async fn round_trip(
        &self,
        runtime: &Runtime,
        hop: FirstHop,
        host: &str,
        port: u16,
        request: &[u8],
    ) -> Result<Vec<u8>, BoxError> {
        let socket = self.route.open(runtime, hop, host, port).await;
        let mut socket = socket.map_err(|cause| cause.to_string())?;
        socket
            .write_all(&[&(request.len() as u32).to_be_bytes(), request].concat())
            .await?;
        socket.flush().await?;
        let size = socket.read_u32().await?;
        let mut reply = vec![0; size.min(LARGEST_REPLY) as usize];
        if size <= LARGEST_REPLY {
            socket.read_exact(&mut reply).await?;
        }
        if messages::read_error(&reply).is_some_and(|error| error.code == SERVICE_UNAVAILABLE) {
            return Err("it says that it is unavailable".into());
        }
        // Every message of Kerberos has a tag of the class "application".
        match reply.first() {
            Some(0x60..=0x7e) => Ok(reply),
            _ => Err("the reply is not Kerberos's".into()),
        }
    }
}

async fn in_time_limit<T>(
    step: impl Future<Output = Result<T, impl ToString>>,
) -> Result<T, String> {
    match runtime::timeout_at(runtime::deadline_after(TIMEOUT), step).await {
        Some(outcome) => outcome.map_err(|cause| cause.to_string()),
        None => Err(format!("no answer in {} s", TIMEOUT.as_secs())),
    }
}

const CHECK_KDC: &str =
    "Check that the KDC is running and takes TCP, and its address under [realms] in krb5.conf";

pub(super) fn unreachable_kdc(cause: &str) -> SaslError {
    SaslError::new(
        Problem::KdcUnreachable,
        format_args!("no KDC answers: {cause}"),
        CHECK_KDC,
    )
}

/// A KDC checks the client's clock only if it demands pre-authentication.
fn unless_expired(ticket: Ticket, fresh: Freshness) -> Result<Ticket, SaslError> {
    if ticket.end <= fresh.seconds {
        return Err(clock_skew("the KDC", ticket.start, fresh));
    }
    Ok(ticket)
}

pub(super) fn clock_skew(whose: &str, their_time: i64, fresh: Freshness) -> SaslError {
    let lead = fresh.seconds - their_time;
    let side = if lead > 0 { "ahead of" } else { "behind" };
    SaslError::new(
        Problem::ClockSkew,
        format_args!(
            "clock skew: this machine's clock is {} s {side} that of {whose}",
            lead.abs()
        ),
        "Synchronise the clocks of this machine, the KDC and the brokers",
    )
}

fn stale_keytab(client: &Principal) -> SaslError {
    SaslError::new(
        Problem::WrongCredentials,
        format_args!("the keytab's key for {client} is not the one that the KDC has"),
        "Export the keytab again: each ktadd or change of the password makes earlier ones stale",
    )
}

/// The codes are those of RFC 4120, 7.5.9.
fn refusal(
    error: &KrbError,
    client: &Principal,
    server: &Principal,
    fresh: Freshness,
) -> SaslError {
    let (problem, cause, remedy) = match error.code {
        33 | 37 => return clock_skew("the KDC", error.server_time, fresh),
        24 | 31 if server.granted_realm() == Some(&client.realm) => return stale_keytab(client),
        6 | 68 => (
            Problem::WrongCredentials,
            format!("the KDC does not know the client {client}"),
            "Check the principal and its realm, whose letter case counts",
        ),
        1 | 18 | 23 => (
            Problem::WrongCredentials,
            format!("the account or the key of {client} has expired, or is locked"),
            "Have it enabled again at the KDC",
        ),
        7 => (
            Problem::UnknownService,
            format!("the KDC does not know the service {server}"),
            "Check sasl.kerberos.service.name, that the broker's host is named as in its principal, and [domain_realm] in krb5.conf",
        ),
        14 => (
            Problem::NoCredentials,
            format!("the KDC has no AES key for {client} or for {server}"),
            "Give both principals keys of an AES type. RC4 and DES are not supported",
        ),
        32 => (
            Problem::NoCredentials,
            format!("the ticket of {client} has expired"),
            "If it comes from a ticket cache, run kinit",
        ),
        code => {
            let text = error.text.as_deref().unwrap_or("no reason given");
            let cause = format!(
                "the KDC refused {client} a ticket for {server}, with error {code}: {text}"
            );
            (Problem::NoCredentials, cause, "The KDC's log may say more")
        }
    };
    SaslError::new(problem, cause, remedy)
}
