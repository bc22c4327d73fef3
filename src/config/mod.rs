//! Kafka properties: what the user gave ([`Config`]), and what one client makes of it
//! ([`Settings`]).

mod defaults;
mod foreign;
mod format;
pub(crate) mod jaas;
pub(crate) mod keys;
#[cfg(test)]
mod page;
mod redact;
mod settings;
mod sources;
#[cfg(test)]
mod tests;
mod unknown;
mod usage;
mod warnings;

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
pub(crate) use self::foreign::is_registry_key;
#[cfg(feature = "rustls-0-23")]
pub(crate) use self::usage::TlsInCode;
pub(crate) use self::{
    format::{HostAndPort, ProxyProtocol, ProxyUrl},
    redact::redacted,
    settings::{Settings, unsupported},
    sources::read_file,
    usage::SaslInCode,
};
use crate::{
    error::{Error, ErrorKind, Result},
    types::Role,
};

/// Kafka properties under the names that Java's client uses. One value can serve a producer, a
/// consumer and an admin.
///
/// docs/configuration.md lists every key. `Debug` hides secrets.
///
/// ```
/// let config = ottla::Config::new("localhost:9092").set("linger.ms", 20);
/// assert_eq!(config.get("linger.ms"), Some("20"));
/// ```
#[derive(Clone, Default)]
#[doc(alias(
    "ClientConfig",
    "Properties",
    "ProducerConfig",
    "ConsumerConfig",
    "AdminClientConfig"
))]
pub struct Config {
    values: BTreeMap<String, String>,
    /// For each key that was given by an alias, that alias. Errors name it.
    spellings: BTreeMap<String, String>,
    /// The keys among `values` that no client knows, and that a file or the environment held.
    of_other_programs: BTreeSet<String>,
    /// What was doubtful in the reading of a file or the environment.
    reader_warnings: Vec<String>,
    attachments: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Config {
    /// Default settings for the cluster at `bootstrap_servers`, a list such as
    /// `"kafka-1:9092,kafka-2:9092"`.
    pub fn new(bootstrap_servers: impl ToString) -> Self {
        Self::default().set(keys::BOOTSTRAP_SERVERS.name(), bootstrap_servers)
    }

    /// Sets one property, in place of any earlier value. It is checked when a client is built.
    #[must_use]
    pub fn set(mut self, key: impl AsRef<str>, value: impl ToString) -> Self {
        self.insert(key.as_ref(), value.to_string());
        self
    }

    fn insert(&mut self, key: &str, value: String) {
        let (name, spelling) = (keys::canonical(key), key.trim().to_ascii_lowercase());
        if spelling == name {
            self.spellings.remove(&name);
        } else {
            self.spellings.insert(name.clone(), spelling);
        }
        self.values.insert(name, value);
    }

    /// A key's name as the user wrote it.
    fn spelling<'a>(&'a self, name: &'a str) -> &'a str {
        self.spellings.get(name).map_or(name, String::as_str)
    }

    /// The value that was given for `key` or for another spelling of it. Defaults are not shown.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(&keys::canonical(key)).map(String::as_str)
    }

    /// The keys that start with `prefix`, without it, and their values.
    #[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
    pub(crate) fn with_prefix<'a>(
        &'a self,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.values
            .iter()
            .filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, &**value)))
    }

    /// Carries a value that no text can describe, such as a runtime. The last one of a type wins.
    #[must_use]
    pub(crate) fn attach(mut self, value: impl Any + Send + Sync) -> Self {
        self.attachments.push(Arc::new(value));
        self
    }

    pub(crate) fn attached<T: Any>(&self) -> Option<&T> {
        self.attachments
            .iter()
            .rev()
            .find_map(|value| value.downcast_ref())
    }

    /// In the order in which they were attached.
    pub(crate) fn all_attached<T: Any>(&self) -> impl Iterator<Item = &T> {
        self.attachments
            .iter()
            .filter_map(|value| value.downcast_ref())
    }

    /// Checks every property that a client of this role reads, names the client, and logs both.
    pub(crate) fn resolve(&self, role: Role) -> Result<Settings> {
        let settings = Settings::check(self, role)?.named(role);
        settings.client().during(|| settings.log(self, role));
        Ok(settings)
    }
}

pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Config, message)
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self
            .values
            .iter()
            .map(|(name, value)| (redact::redacted_name(name), keys::shown(name, value)));
        f.debug_map().entries(shown).finish()
    }
}
