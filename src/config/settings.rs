//! The checked properties of one client.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Config, defaults, foreign,
    format::items,
    invalid,
    keys::{self, AnyConfigKey, ConfigKey},
    redact::HIDDEN,
    unknown,
    usage::Usage,
    warnings,
};
use crate::{
    error::{Error, ErrorKind, Recovery, Result},
    log::{self, ClientName},
    types::Role,
};

/// Properties that are known to be valid. Cheap to clone. `get` parses, so keep its result off the
/// hot path.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// What the user gave, less what this client does not use.
    given: Arc<Config>,
    /// The defaults that have made way for a given value.
    moved_defaults: Arc<BTreeMap<&'static str, String>>,
    usage: Usage,
    client: ClientName,
}

impl Settings {
    pub(crate) fn check(config: &Config, role: Role) -> Result<Self> {
        unknown::check_keys(config)?;
        let usage = Usage::of(config);
        let mut given = Config {
            attachments: config.attachments.clone(),
            spellings: config.spellings.clone(),
            ..Config::default()
        };
        for key in keys_of(role) {
            let name = key.definition().name;
            if let Some(text) = config.values.get(name)
                && usage.includes(name)
            {
                check_value(config, key, text)?;
                given.values.insert(name.to_owned(), text.clone());
            } else if !key.accepts(key.definition().default) {
                return Err(invalid(format_args!("{name} is not set")));
            }
        }
        // Only librdkafka's producer has this key, so a file for Java's may hold anything there.
        let auto_create = keys::ALLOW_AUTO_CREATE_TOPICS;
        if let Some(text) = config.get(auto_create.name())
            && auto_create.accepts(text)
        {
            given.insert(auto_create.name(), text.to_owned());
        }
        usage.check_nothing_asks_for_more(config)?;
        for (name, text) in &config.values {
            if let Some(key) = foreign::unsupported(name)
                && usage.includes(name)
            {
                if !foreign::is_harmless(&key.harmless, text) {
                    return Err(unsupported(format_args!(
                        "the setting {name} is not supported: {}",
                        key.instead
                    )));
                }
                given.values.insert(name.clone(), text.clone());
            }
        }
        let mut settings = Self {
            given: Arc::new(given),
            moved_defaults: Arc::default(),
            usage,
            client: ClientName::default(),
        };
        settings.moved_defaults = Arc::new(defaults::moved(&settings, role));
        Ok(settings)
    }

    pub(super) fn named(self, role: Role) -> Self {
        let client_id = self.get(keys::CLIENT_ID).unwrap_or_default();
        Self {
            client: ClientName::new(&super::redacted(&client_id), role),
            ..self
        }
    }

    pub(crate) fn client(&self) -> &ClientName {
        &self.client
    }

    /// Logs the settings in effect, and the warnings about `config`.
    pub(super) fn log(&self, config: &Config, role: Role) {
        let effective = keys_of(role)
            .map(AnyConfigKey::definition)
            .filter(|key| self.usage.includes(key.name))
            .filter_map(|key| {
                let text = self.text(key);
                (!text.is_empty()).then(|| {
                    format!(
                        "{}={}",
                        key.name,
                        keys::shown(key.name, text).escape_debug()
                    )
                })
            });
        log::info!(?role, settings = %effective.collect::<Vec<_>>().join(" "), "starting a Kafka client");
        for warning in warnings::particular(config, Some(role)) {
            log::warn!(?role, "{warning}");
        }
        let ignored = warnings::ignored_keys(config);
        if !ignored.is_empty() {
            log::warn!(?role, keys = ?ignored, "{}", warnings::IGNORING);
        }
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.usage.tls
    }

    pub(crate) fn uses_sasl(&self) -> bool {
        self.usage.sasl
    }

    /// The user's value, or the default. Keys of another role always have their default.
    pub(crate) fn get<T>(&self, key: ConfigKey<T>) -> T {
        key.format
            .parse(self.text(&key.definition))
            .expect("values and defaults are checked when resolved")
    }

    fn text(&self, key: &keys::KeyDefinition) -> &str {
        let given = self.given.values.get(key.name);
        given
            .or_else(|| self.moved_defaults.get(key.name))
            .map_or(key.default, String::as_str)
    }

    /// Whether the user gave a value.
    pub(crate) fn is_set<T>(&self, key: ConfigKey<T>) -> bool {
        self.given.values.contains_key(key.name())
    }

    /// The key's name as the user wrote it.
    pub(crate) fn spelling<T>(&self, key: ConfigKey<T>) -> &str {
        self.given.spelling(key.name())
    }

    /// Whether one of Java's callback handlers is set to a class of this name, in any package.
    pub(crate) fn names_handler(&self, class: &str) -> bool {
        ["login", "client"].into_iter().any(|kind| {
            let handler = self
                .given
                .get(&format!("sasl.{kind}.callback.handler.class"));
            handler.is_some_and(|handler| handler.trim().ends_with(class))
        })
    }

    pub(crate) fn attached<T: Any>(&self) -> Option<&T> {
        self.given.attached()
    }
}

fn keys_of(role: Role) -> impl Iterator<Item = &'static dyn AnyConfigKey> {
    let own = match role {
        Role::Producer => keys::producer::ALL,
        Role::Consumer | Role::ShareConsumer => keys::consumer::ALL,
        Role::Admin => &[],
    };
    let share = match role {
        Role::ShareConsumer => keys::share::ALL,
        _ => &[],
    };
    [
        keys::common::ALL,
        keys::security::ALL,
        keys::oauth::ALL,
        own,
        share,
    ]
    .into_iter()
    .flatten()
    .copied()
}

fn check_value(config: &Config, key: &dyn AnyConfigKey, text: &str) -> Result<()> {
    let name = config.spelling(key.definition().name);
    if text.trim() == HIDDEN {
        return Err(invalid(format_args!(
            "{name} is {HIDDEN}, as Java's log shows it. Put the real value in its place"
        )));
    }
    if refers_to_provider(config, text) {
        return Err(unsupported(format_args!(
            "{name} refers to one of config.providers, and nothing is expanded. Give the value itself"
        )));
    }
    if key.accepts(text) {
        return Ok(());
    }
    Err(invalid(format_args!(
        "{name} cannot be \"{:.200}\": it must be {}",
        keys::shown(key.definition().name, text),
        key.allowed()
    )))
}

/// As in `${file:/etc/secrets.properties:password}` (KIP-421).
fn refers_to_provider(config: &Config, text: &str) -> bool {
    let providers = config.get("config.providers").unwrap_or_default();
    let providers = BTreeSet::from_iter(items(providers));
    let mut references = text
        .split("${")
        .skip(1)
        .filter_map(|rest| rest.split_once(':'));
    references.any(|(provider, _)| providers.contains(provider))
}

/// Settings that make sense, but that this build cannot honour.
pub(crate) fn unsupported(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, message).with_recovery(Recovery::Fatal)
}
