//! What the user should know about settings that load all the same.

use std::borrow::Cow;

use super::{Config, foreign, keys, redact::redacted_name, unknown, usage::Usage};
use crate::types::Role;

pub(super) const IGNORING: &str = "ignoring settings that have no effect here";

/// A key of another client that decides what happens to data, or who the client is.
pub(super) struct NotHonoured {
    pub name: &'static str,
    /// The one kind of client that it concerns, if not all.
    role: Option<Role>,
    /// Values that ask for what this client does anyway, separated by spaces.
    pub harmless: &'static str,
    pub instead: &'static str,
}

const PRODUCER: Option<Role> = Some(Role::Producer);
const CONSUMER: Option<Role> = Some(Role::Consumer);
const OFF: &str = "false f 0";
const USE_BUFFER_MEMORY: &str =
    "only buffer.memory limits the records that wait, and a send waits for room";

macro_rules! not_honoured {
    ($($name:literal, $role:expr, $harmless:expr, $instead:expr;)*) => {
        pub(super) const NOT_HONOURED: &[NotHonoured] =
            &[$(NotHonoured { name: $name, role: $role, harmless: $harmless, instead: $instead }),*];
    };
}

not_honoured! {
    "enable.auto.offset.store", CONSUMER, "true t 1",
        "with auto-commit, a record is committed once the application polls again, finished or not. To commit only finished records, use acks or set enable.auto.commit=false";
    "offset.store.method", CONSUMER, "broker", "offsets are committed to the group, and never to a file";
    "group.protocol.type", CONSUMER, "consumer", "the group is joined as a group of consumers";
    "enable.gapless.guarantee", PRODUCER, OFF, "after a record fails, later records of its partition are still written";
    "transaction.two.phase.commit.enable", PRODUCER, OFF,
        "the broker aborts even a prepared transaction at transaction.timeout.ms";
    "queuing.strategy", PRODUCER, "fifo", "a partition's records are sent oldest first";
    "queue.buffering.max.messages", PRODUCER, "0", USE_BUFFER_MEMORY;
    "queue.buffering.max.kbytes", PRODUCER, "", USE_BUFFER_MEMORY;
    "compression.level", PRODUCER, "-1", "the level is that of compression.gzip.level, compression.lz4.level or compression.zstd.level";
    "topic.blacklist", None, "", "those topics are listed, matched by patterns and written to like any other";
    "interceptor.classes", None, "", "those classes do not run, so records are written and read as they are. Add interceptors with Config::producer_interceptor and Config::consumer_interceptor";
    "plugin.library.paths", None, "", "no plugin runs, so records are written and read as they are";
    "sasl.kerberos.kinit.cmd", None, "/usr/bin/kinit", "no command is run. The client gets and renews its own tickets, from the keytab or the ticket cache";
}

impl Config {
    /// What is doubtful about these settings, though they load: keys that have no effect, with what
    /// happens instead where that concerns data, and escapes that may have changed a value.
    ///
    /// Each client logs those that concern it through `tracing` when it starts. They hold no
    /// secrets.
    ///
    /// ```
    /// let config = ottla::Config::from_properties("bootstrap.servers=kafka-1:9092\nplugin.path=/opt/connectors")?;
    /// assert_eq!(config.warnings(), ["ignoring settings that have no effect here: plugin.path"]);
    /// # Ok::<(), ottla::Error>(())
    /// ```
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = particular(self, None);
        let ignored = ignored_keys(self);
        if !ignored.is_empty() {
            warnings.push(format!("{IGNORING}: {}", ignored.join(", ")));
        }
        warnings
    }
}

/// The warnings that have words of their own, for a client of `role` or for any.
pub(super) fn particular(config: &Config, role: Option<Role>) -> Vec<String> {
    let usage = Usage::of(config);
    let mut warnings = config.reader_warnings.clone();
    for key in NOT_HONOURED {
        if let Some(text) = config.values.get(key.name)
            && (key.role.is_none() || role.is_none() || key.role == role)
            && usage.includes(key.name)
            && !foreign::is_harmless(&key.harmless, text)
        {
            warnings.push(format!("{} has no effect: {}", key.name, key.instead));
        }
    }
    for name in config.values.keys() {
        if foreign::is_known_only_by_prefix(name)
            && let Some(meant) = unknown::misspelling_of(name)
        {
            warnings.push(format!(
                "there is no setting {}. Did you mean {meant}?",
                redacted_name(name)
            ));
        }
    }
    let is_given = |name: &str| config.get(name).is_some_and(|text| !text.is_empty());
    let credentials = [
        keys::SASL_JAAS_CONFIG,
        keys::SASL_USERNAME,
        keys::SASL_KERBEROS_KEYTAB,
        keys::SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL,
        keys::SSL_TRUSTSTORE_LOCATION,
        keys::SSL_KEYSTORE_LOCATION,
        keys::SSL_KEY_LOCATION,
    ];
    if !is_given(keys::SECURITY_PROTOCOL.name())
        && credentials.iter().any(|key| is_given(key.name()))
    {
        warnings.push(
            "security.protocol is not set, so connections are in the clear and without a login, whatever the ssl and sasl keys say"
                .into(),
        );
    }
    warnings
}

/// The names of the other keys that have no effect.
pub(super) fn ignored_keys(config: &Config) -> Vec<Cow<'_, str>> {
    let usage = Usage::of(config);
    let is_accounted_for = |name: &str| {
        keys::find(name).is_some()
            || foreign::unsupported(name).is_some()
            || foreign::is_registry_key(name)
            || NOT_HONOURED.iter().any(|key| key.name == name)
    };
    let ignored = config
        .values
        .keys()
        .filter(|name| !is_accounted_for(name) || !usage.includes(name));
    ignored.map(|name| redacted_name(name)).collect()
}
