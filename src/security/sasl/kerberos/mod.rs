//! SASL GSSAPI with Kerberos 5.
//!
//! No system library is used: none takes a keytab's path without `unsafe`, each would have to be
//! installed, and its calls block and cannot go through a proxy. `identity` gives the ticket-granting
//! ticket, `kdc` trades it for one for each broker, and `gss` presents that.

mod crypto;
mod files;
mod gss;
mod identity;
mod kdc;
mod krb5_conf;
mod messages;
mod ticket;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use self::{
    identity::KerberosIdentity,
    kdc::{Kdcs, unreachable_kdc},
    krb5_conf::Krb5Conf,
    ticket::{Principal, Ticket},
};
use super::{
    SaslError, SaslLogin, SaslMechanism,
    cache::{CredentialCache, SHARE_OF_LIFETIME_USED},
};
use crate::{
    config::{Settings, jaas::JaasOptions, keys},
    error::{BoxError, Result},
    route::Route,
    runtime::{self, AbortOnDrop, Runtime, lock},
    security::Problem,
};

/// The renewal task looks at least this often, since a laptop's sleep stops the timers' clock.
const LONGEST_RENEWAL_PAUSE: Duration = Duration::from_secs(600);
const SHORTEST_RENEWAL_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Gssapi {
    service_name: String,
    canonical_bootstrap: bool,
    office: Arc<TicketOffice>,
    /// By the broker's host.
    service_tickets: Mutex<BTreeMap<String, Arc<CredentialCache<Ticket>>>>,
    renewal: OnceLock<AbortOnDrop<()>>,
}

struct TicketOffice {
    identity: KerberosIdentity,
    kdcs: Kdcs,
    granting: CredentialCache<Ticket>,
}

impl Gssapi {
    pub(super) fn new(settings: &Settings, options: &JaasOptions) -> Result<Self> {
        let conf = Krb5Conf::load(settings.get(keys::KRB5_CONF).as_deref())?;
        let service_name = settings.get(keys::SASL_KERBEROS_SERVICE_NAME);
        let service_name = service_name.or(options.get("serviceName").cloned());
        Ok(Self {
            service_name: service_name.unwrap_or("kafka".into()),
            canonical_bootstrap: settings.get(keys::CLIENT_DNS_LOOKUP) != "use_all_dns_ips",
            office: Arc::new(TicketOffice {
                identity: KerberosIdentity::new(settings, options, &conf)?,
                kdcs: Kdcs::new(conf, Route::to_services(settings)),
                granting: CredentialCache::new(unreachable_kdc),
            }),
            service_tickets: Mutex::default(),
            renewal: OnceLock::new(),
        })
    }

    /// A bootstrap address may be an alias for several brokers, which has no principal (KIP-235).
    async fn host_in_principal(&self, login: &mut SaslLogin<'_>) -> String {
        if self.canonical_bootstrap
            && let Some(ip) = login.broker.bootstrap_ip
            && let Ok(name) = login.runtime.name_of(ip).await
        {
            return name.to_ascii_lowercase();
        }
        login.host().trim_end_matches('.').to_ascii_lowercase()
    }
}

impl SaslMechanism for Gssapi {
    fn name(&self) -> &str {
        "GSSAPI"
    }

    async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result<(), BoxError> {
        let (runtime, deadline) = (login.runtime, login.credentials_deadline);
        if matches!(self.office.identity, KerberosIdentity::Cache { .. }) {
            let renew = || runtime.spawn(self.office.clone().keep_renewing(runtime.clone()));
            self.renewal.get_or_init(|| AbortOnDrop(renew()));
        }
        let host = self.host_in_principal(login).await;
        let cache = lock(&self.service_tickets)
            .entry(host.clone())
            .or_insert_with(|| Arc::new(CredentialCache::new(unreachable_kdc)))
            .clone();
        let fetch = self
            .office
            .service_ticket(runtime, &self.service_name, &host, deadline);
        let ticket = cache.get(runtime, deadline, fetch).await?;
        let outcome = gss::authenticate(login, &ticket.value).await;
        Ok(cache.settle(ticket.was_cached, outcome).await?)
    }

    fn remedy(&self) -> &str {
        "Check that the broker's keytab is current, that its clock is right, and that its sasl.kerberos.principal.to.local.rules cover this principal"
    }
}

impl TicketOffice {
    async fn service_ticket(
        &self,
        runtime: &Runtime,
        service_name: &str,
        host: &str,
        deadline: Instant,
    ) -> Result<(Ticket, Duration), SaslError> {
        let fetch = async {
            Ok(with_lifetime(
                self.identity.granting_ticket(runtime, &self.kdcs).await?,
                runtime,
            ))
        };
        let granting = self.granting.get(runtime, deadline, fetch).await?.value;
        let ask = |realm: &str| {
            let service = Principal {
                name: vec![service_name.into(), host.into()],
                realm: realm.into(),
            };
            self.kdcs.service_ticket(runtime, granting.clone(), service)
        };
        // Java asks the default realm, and MIT the client's, whose KDC may refer it to another.
        let (conf, own_realm) = (&self.kdcs.conf, &*granting.client.realm);
        let realm = conf
            .realm_of(host)
            .or(conf.default_of("default_realm"))
            .unwrap_or(own_realm);
        let mut outcome = ask(realm).await;
        if outcome.is_err()
            && realm != own_realm
            && let Ok(ticket) = ask(own_realm).await
        {
            outcome = Ok(ticket);
        }
        if outcome
            .as_ref()
            .is_err_and(|error| error.0.problem == Problem::NoCredentials)
        {
            self.granting.forget().await;
        }
        Ok(with_lifetime(outcome?, runtime))
    }

    /// A ticket from a cache can be renewed only while it is valid, and a quiet client may not log
    /// in for longer than that.
    async fn keep_renewing(self: Arc<Self>, runtime: Runtime) {
        loop {
            let pause = match self.identity.granting_ticket(&runtime, &self.kdcs).await {
                Ok(ticket) => ticket
                    .time_left(runtime.wall_clock_ms())
                    .mul_f64(1.0 - SHARE_OF_LIFETIME_USED),
                Err(_) => LONGEST_RENEWAL_PAUSE,
            };
            runtime::sleep(pause.clamp(SHORTEST_RENEWAL_PAUSE, LONGEST_RENEWAL_PAUSE)).await;
        }
    }
}

fn with_lifetime(ticket: Ticket, runtime: &Runtime) -> (Ticket, Duration) {
    let lifetime = ticket.time_left(runtime.wall_clock_ms());
    (ticket, lifetime)
}

/// Gives `input` to every reader of a file or a message.
#[cfg(any(fuzzing, all(test, feature = "tls")))]
pub(crate) fn read_as_anything(input: &[u8]) -> bool {
    let key = crypto::KerberosKey::new(17, &[1; 16]).expect("the key fits its type");
    let has_include = input.windows(7).any(|word| word == b"include");
    [
        files::read_keytab(&[&[5, 2], input].concat()).is_some(),
        files::read_ticket_cache(&[&[5, 4], input].concat()).is_some(),
        messages::read_error(input).is_some(),
        gss::unwrapped(input, &key).is_some(),
        !has_include
            && Krb5Conf::default()
                .parse(&String::from_utf8_lossy(input))
                .is_ok(),
    ]
    .contains(&true)
}
