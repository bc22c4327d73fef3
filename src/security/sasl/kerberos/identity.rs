//! How the client gets its ticket-granting ticket: with a keytab, or from a ticket cache. Both files
//! are read each time, since other programs replace them.

use std::{cmp::Reverse, env, fmt, io, path::PathBuf, sync::Mutex};

use super::{
    crypto::KerberosKey,
    files,
    kdc::Kdcs,
    krb5_conf::Krb5Conf,
    ticket::{Principal, Ticket},
};
use crate::{
    config::{Settings, invalid, jaas::JaasOptions, keys, read_file, redacted, unsupported},
    error::{Error, Result},
    log,
    runtime::{Runtime, lock},
    security::{Problem, SaslError},
};

const USUAL_KEYTAB: &str = "/etc/krb5.keytab";

pub(super) enum KerberosIdentity {
    Keytab(Keytab),
    Cache {
        path: PathBuf,
        wanted: WantedPrincipal,
        /// The file is never written, so a renewed ticket is kept here.
        renewed: Mutex<Option<Box<Ticket>>>,
    },
}

#[derive(Clone)]
pub(super) struct Keytab {
    path: PathBuf,
    wanted: WantedPrincipal,
    default_realm: Option<String>,
}

/// As the user wrote it, perhaps without a realm. `None` takes any.
#[derive(Clone)]
pub(super) struct WantedPrincipal(Option<String>);

impl WantedPrincipal {
    fn matches(&self, principal: &Principal) -> bool {
        let Some(wanted) = &self.0 else { return true };
        let (name, realm) = wanted
            .rsplit_once('@')
            .unwrap_or((wanted, &principal.realm));
        principal.has_name(&[name.into()]) && realm.eq_ignore_ascii_case(&principal.realm)
    }
}

impl KerberosIdentity {
    pub(super) fn new(settings: &Settings, options: &JaasOptions, conf: &Krb5Conf) -> Result<Self> {
        let option = |name: &str| options.get(name).filter(|it| !it.is_empty()).cloned();
        let is =
            |name: &str, flag: &str| option(name).is_some_and(|it| it.eq_ignore_ascii_case(flag));
        let wanted = WantedPrincipal(
            settings
                .get(keys::SASL_KERBEROS_PRINCIPAL)
                .or(option("principal")),
        );
        let keytab = match option("keyTab") {
            _ if is("useKeyTab", "false") => None,
            None if is("useKeyTab", "true") && !is("useTicketCache", "true") => {
                Some(USUAL_KEYTAB.into())
            }
            named => named,
        };
        if let Some(name) = settings.get(keys::SASL_KERBEROS_KEYTAB).or(keytab) {
            let keytab = Keytab {
                path: file_path(&name),
                wanted,
                default_realm: conf.default_of("default_realm").map(String::from),
            };
            keytab.read()?;
            return Ok(Self::Keytab(keytab));
        }
        let name = option("ticketCache")
            .or(env::var("KRB5CCNAME").ok())
            .or(conf.default_of("default_ccache_name").map(String::from))
            .unwrap_or("/tmp/krb5cc_%{uid}".into());
        if let Some((kind @ ("KEYRING" | "KCM" | "API" | "MSLSA" | "MEMORY" | "DIR"), _)) =
            name.split_once(':')
        {
            return Err(unsupported(format_args!(
                "the Kerberos ticket cache is of the type {kind}, and only a file can be read"
            ))
            .advice("Use a keytab, or set KRB5CCNAME=FILE:/path for both kinit and this program"));
        }
        Ok(Self::Cache {
            path: file_path(&name.replace("%{uid}", &user_id())),
            wanted,
            renewed: Mutex::new(None),
        })
    }

    pub(super) async fn granting_ticket(
        &self,
        runtime: &Runtime,
        kdcs: &Kdcs,
    ) -> Result<Ticket, SaslError> {
        let (path, wanted, renewed) = match self {
            Self::Keytab(keytab) => {
                let keytab = keytab.clone();
                let read = runtime
                    .spawn_blocking(move || keytab.read())
                    .await
                    .map_err(SaslError::unavailable)?;
                let (client, keys) = read.map_err(|error| {
                    SaslError::new(Problem::NoCredentials, error, "Check the keytab")
                })?;
                return kdcs.first_ticket(runtime, &client, &keys).await;
            }
            Self::Cache {
                path,
                wanted,
                renewed,
            } => (path, wanted, renewed),
        };
        let no_ticket = |cause: &dyn fmt::Display| {
            SaslError::new(
                Problem::NoCredentials,
                format_args!(
                    "no Kerberos ticket in {}: {cause}",
                    redacted(&path.to_string_lossy())
                ),
                "Run kinit, or name a keytab in sasl.kerberos.keytab or as keyTab in sasl.jaas.config",
            )
        };
        let owned = path.clone();
        let bytes = runtime
            .spawn_blocking(move || read_file(&owned))
            .await
            .map_err(SaslError::unavailable)?;
        let mut ticket = cached_ticket(bytes, wanted).map_err(|cause| no_ticket(&cause))?;
        if let Some(newer) = &*lock(renewed)
            && newer.client == ticket.client
            && newer.end > ticket.end
        {
            ticket = Ticket::clone(newer);
        }
        let now_ms = runtime.wall_clock_ms();
        if ticket.time_left(now_ms).is_zero() {
            let ago = now_ms / 1000 - ticket.end;
            return Err(no_ticket(&format_args!(
                "that of {} expired {ago} s ago",
                ticket.client
            )));
        }
        if ticket.is_due_for_renewal(now_ms) {
            match kdcs.renew(runtime, &ticket).await {
                Ok(newer) => {
                    *lock(renewed) = Some(Box::new(newer.clone()));
                    ticket = newer;
                }
                Err(cause) => log::warn!(%cause, "cannot renew the Kerberos ticket"),
            }
        }
        Ok(ticket)
    }
}

impl Keytab {
    /// The principal, and its keys with the newest first.
    fn read(&self) -> Result<(Principal, Vec<KerberosKey>)> {
        let fault = |cause: &dyn fmt::Display| -> Error {
            invalid(format_args!(
                "the keytab {} {cause}",
                redacted(&self.path.to_string_lossy())
            ))
        };
        let bytes = read_file(&self.path)
            .map_err(|cause| fault(&format_args!("cannot be read: {cause}")))?;
        let mut entries =
            files::read_keytab(&bytes).ok_or_else(|| fault(&"is damaged, or is no keytab"))?;
        entries.sort_by_key(|entry| Some(&entry.principal.realm) != self.default_realm.as_ref());
        let Some(entry) = entries
            .iter()
            .find(|entry| self.wanted.matches(&entry.principal))
        else {
            let wanted = redacted(self.wanted.0.as_deref().unwrap_or("anybody"));
            let held = entries
                .first()
                .map_or("nobody".into(), |entry| entry.principal.to_string());
            return Err(fault(&format_args!(
                "has no key for {wanted}. Its first is for {held}"
            )));
        };
        let client = entry.principal.clone();
        entries.retain(|entry| entry.principal == client);
        entries.sort_by_key(|entry| Reverse(entry.version));
        let keys = Vec::from_iter(entries.into_iter().filter_map(|entry| entry.key));
        if keys.is_empty() {
            return Err(fault(&format_args!(
                "has no AES key for {client}, and RC4 and DES are not supported"
            )));
        }
        Ok((client, keys))
    }
}

fn cached_ticket(bytes: io::Result<Vec<u8>>, wanted: &WantedPrincipal) -> Result<Ticket, String> {
    let bytes = bytes.map_err(|cause| cause.to_string())?;
    let cache = files::read_ticket_cache(&bytes).ok_or("it is damaged, or is no ticket cache")?;
    if !wanted.matches(&cache.owner) {
        return Err(format!(
            "it belongs to {}, and not to the principal of the settings",
            cache.owner
        ));
    }
    let service = Principal::ticket_granting(&cache.owner.realm, &cache.owner.realm);
    let granting = cache
        .tickets
        .into_iter()
        .filter(|ticket| ticket.server == service);
    Ok(granting
        .max_by_key(|ticket| ticket.end)
        .ok_or("it has no ticket-granting ticket with an AES key")?)
}

/// MIT writes `FILE:` before a path, and Java a URL's `file:`.
fn file_path(name: &str) -> PathBuf {
    let prefixes = ["FILE:", "WRFILE:", "file://", "file:"];
    prefixes
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name)
        .into()
}

#[cfg(unix)]
fn user_id() -> String {
    rustix::process::getuid().as_raw().to_string()
}

#[cfg(not(unix))]
fn user_id() -> String {
    env::var("USERNAME").unwrap_or_default()
}
