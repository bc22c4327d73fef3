//! The checked properties of one client.

use std::{any::Any, sync::Arc};

use super::{
    Config, foreign,
    format::{Choice, ValueFormat, items},
    invalid,
    keys::{self, AnyConfigKey, ConfigKey},
    redact::{HIDDEN, redacted_name},
};
use crate::{
    error::{Error, ErrorKind, Recovery, Result},
    types::Role,
};

/// Properties that are known to be valid. Cheap to clone. `get` parses, so keep its result off the
/// hot path.
#[derive(Clone, Debug)]
pub(crate) struct Settings(Arc<Config>);

impl Settings {
    pub(crate) fn check(config: &Config, role: Role) -> Result<Self> {
        if let Some(name) = config.values.keys().find(|name| !foreign::is_known(name)) {
            return Err(invalid(foreign::describe_unknown(name)));
        }
        let mut settings = Self(Arc::new(Config {
            attachments: config.attachments.clone(),
            ..Config::default()
        }));
        // The table lists the protocol and the mechanism ahead of the keys whose use they decide.
        for key in keys_of(role) {
            let name = key.definition().name;
            if let Some(text) = config.values.get(name)
                && settings.uses(name)
            {
                check_value(key, text)?;
                Arc::make_mut(&mut settings.0)
                    .values
                    .insert(name.to_owned(), text.clone());
            } else if !key.accepts(key.definition().default) {
                return Err(invalid(format_args!("{name} is not set")));
            }
        }
        settings.check_mechanism()?;
        for (name, text) in &config.values {
            if settings.uses(name) {
                check_supported(name, text)?;
            }
        }
        Ok(settings)
    }

    fn check_mechanism(&self) -> Result<()> {
        let mechanism = self.get(keys::SASL_MECHANISM);
        if !self.uses_sasl() || !matches!(mechanism, "gssapi" | "aws_msk_iam") {
            return Ok(());
        }
        let default = if mechanism == "gssapi" {
            " (Kerberos, and the default of sasl.mechanism)"
        } else {
            ""
        };
        let message = format!(
            "the SASL mechanism {}{default} is not supported yet",
            mechanism.to_ascii_uppercase()
        );
        Err(unsupported(message)
            .advice("Set sasl.mechanism to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER"))
    }

    /// Logs the settings in effect, and those of `config` that have none.
    pub(super) fn log(&self, config: &Config, role: Role) {
        let effective = keys_of(role)
            .map(AnyConfigKey::definition)
            .filter(|key| self.uses(key.name))
            .filter_map(|key| {
                let text = self
                    .0
                    .values
                    .get(key.name)
                    .map_or(key.default, String::as_str);
                (!text.is_empty()).then(|| {
                    format!(
                        "{}={}",
                        key.name,
                        keys::shown(key.name, text).escape_debug()
                    )
                })
            });
        tracing::info!(?role, settings = %effective.collect::<Vec<_>>().join(" "), "starting a Kafka client");
        let ignored = config
            .values
            .keys()
            .filter(|name| keys::find(name).is_none() || !self.uses(name));
        let ignored: Vec<_> = ignored.map(|name| redacted_name(name)).collect();
        if !ignored.is_empty() {
            tracing::warn!(?role, keys = ?ignored, "ignoring settings that have no effect here");
        }
    }

    /// Whether a key belongs to the chosen protocol and mechanism.
    fn uses(&self, name: &str) -> bool {
        match name.trim_start_matches("enable.") {
            name if name.starts_with("sasl.oauthbearer.") || name.starts_with("https.") => {
                self.uses_sasl() && self.get(keys::SASL_MECHANISM) == "oauthbearer"
            }
            name if name.starts_with("sasl.") => self.uses_sasl(),
            name if name.starts_with("ssl.") => self.uses_tls(),
            "security.providers" => self.uses_sasl() || self.uses_tls(),
            _ => true,
        }
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.get(keys::SECURITY_PROTOCOL).ends_with("ssl")
    }

    pub(crate) fn uses_sasl(&self) -> bool {
        self.get(keys::SECURITY_PROTOCOL).starts_with("sasl")
    }

    /// The user's value, or the default. Keys of another role always have their default.
    pub(crate) fn get<T>(&self, key: ConfigKey<T>) -> T {
        let text = self
            .0
            .values
            .get(key.name())
            .map_or(key.definition.default, String::as_str);
        key.format
            .parse(text)
            .expect("values and defaults are checked when resolved")
    }

    /// Whether the user gave a value.
    pub(crate) fn is_set<T>(&self, key: ConfigKey<T>) -> bool {
        self.0.values.contains_key(key.name())
    }

    pub(crate) fn attached<T: Any>(&self) -> Option<&T> {
        self.0.attached()
    }
}

fn keys_of(role: Role) -> impl Iterator<Item = &'static dyn AnyConfigKey> {
    let own = match role {
        Role::Producer => keys::producer::ALL,
        Role::Consumer => keys::consumer::ALL,
        Role::Admin => &[],
    };
    [keys::common::ALL, keys::security::ALL, own]
        .into_iter()
        .flatten()
        .copied()
}

fn check_value(key: &dyn AnyConfigKey, text: &str) -> Result<()> {
    let name = key.definition().name;
    if text.trim() == HIDDEN {
        return Err(invalid(format_args!(
            "{name} is {HIDDEN}, as Java's log shows it. Put the real value in its place"
        )));
    }
    if key.accepts(text) {
        return Ok(());
    }
    Err(invalid(format_args!(
        "{name} cannot be \"{:.200}\": it must be {}",
        keys::shown(name, text),
        key.allowed()
    )))
}

fn check_supported(name: &str, text: &str) -> Result<()> {
    let Some(key) = foreign::unsupported(name) else {
        return Ok(());
    };
    if items(text).all(|item| {
        Choice(std::slice::from_ref(&key.harmless))
            .parse(item)
            .is_some()
    }) {
        return Ok(());
    }
    Err(unsupported(format_args!(
        "the setting {name} is not supported: {}",
        key.instead
    )))
}

/// Settings that make sense, but that this build cannot honour.
pub(crate) fn unsupported(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, message).with_recovery(Recovery::Fatal)
}
