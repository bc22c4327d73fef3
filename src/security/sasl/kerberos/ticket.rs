//! Principals and tickets.

use std::{fmt, time::Duration};

use super::crypto::KerberosKey;

const TICKET_GRANTING_SERVICE: &str = "krbtgt";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Principal {
    pub(super) name: Vec<String>,
    pub(super) realm: String,
}

impl Principal {
    /// The service of `issuer` that gives tickets for `realm`.
    pub(super) fn ticket_granting(realm: &str, issuer: &str) -> Self {
        Self {
            name: vec![TICKET_GRANTING_SERVICE.into(), realm.into()],
            realm: issuer.into(),
        }
    }

    /// The realm that this gives tickets for, if it is a ticket-granting service.
    pub(super) fn granted_realm(&self) -> Option<&str> {
        match &self.name[..] {
            [service, realm] if service == TICKET_GRANTING_SERVICE => Some(realm),
            _ => None,
        }
    }

    /// Active Directory pays no heed to letter case.
    pub(super) fn has_name(&self, name: &[String]) -> bool {
        self.name.join("/").eq_ignore_ascii_case(&name.join("/"))
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name.join("/"), self.realm)
    }
}

/// A ticket, with what its holder knows of it. Times are seconds since the Unix epoch.
#[derive(Clone)]
pub(super) struct Ticket {
    pub(super) client: Principal,
    pub(super) server: Principal,
    /// For the server alone.
    pub(super) der: Vec<u8>,
    pub(super) session_key: KerberosKey,
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) renew_until: i64,
}

impl Ticket {
    pub(super) fn time_left(&self, now_ms: i64) -> Duration {
        Duration::from_millis((self.end * 1000 - now_ms).try_into().unwrap_or(0))
    }

    pub(super) fn is_due_for_renewal(&self, now_ms: i64) -> bool {
        self.renew_until > self.end && now_ms / 1000 >= self.start.midpoint(self.end)
    }
}
