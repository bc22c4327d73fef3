//! The settings of Confluent's serializers.
//!
//! They are not in the table of Kafka's settings, since a producer or a consumer must take a file
//! whatever these hold.

use std::{fmt::Display, str::FromStr, time::Duration};

use super::SubjectStrategy;
use crate::{
    config::{Config, invalid, is_registry_key, redacted},
    error::Result,
    types::FOR_EVER,
};

#[derive(Clone, Copy)]
pub(super) struct RegistryOptions {
    pub(super) auto_register: bool,
    pub(super) use_latest: bool,
    pub(super) fixed_id: Option<i32>,
    pub(super) normalize: bool,
    pub(super) key_strategy: SubjectStrategy,
    pub(super) value_strategy: SubjectStrategy,
    /// For how long the latest version of a subject is taken to be that.
    pub(super) latest_lifetime: Duration,
    pub(super) cache_capacity: usize,
    pub(super) validates_on_read: bool,
    pub(super) timeout: Duration,
}

impl RegistryOptions {
    pub(super) fn new(config: &Config) -> Result<Self> {
        let flag = |key, default| parsed(config, key, default, "true or false");
        let latest_seconds: i64 = parsed(
            config,
            "latest.cache.ttl.sec",
            -1,
            "seconds, or -1 for no limit",
        )?;
        let timeout_ms: u32 = parsed(config, "request.timeout.ms", 5000, "milliseconds")?;
        let id: i32 = parsed(config, "use.schema.id", -1, "a schema's id, or -1")?;
        Ok(Self {
            auto_register: flag("auto.register.schemas", true)?,
            use_latest: flag("use.latest.version", false)?,
            fixed_id: (id >= 0).then_some(id),
            normalize: flag("normalize.schemas", false)?,
            key_strategy: strategy(config, "key.subject.name.strategy")?,
            value_strategy: strategy(config, "value.subject.name.strategy")?,
            latest_lifetime: latest_seconds
                .try_into()
                .map_or(FOR_EVER, Duration::from_secs),
            cache_capacity: parsed(config, "max.schemas.per.subject", 1000, "a whole number")?
                .max(1),
            validates_on_read: flag("json.fail.invalid.schema", false)?,
            timeout: Duration::from_millis(timeout_ms.into()),
        })
    }
}

/// A key's value, with the prefix `schema.registry.` or else without it. Kafka's own keys count only
/// with the prefix.
pub(super) fn given<'a>(config: &'a Config, key: &str) -> Option<&'a str> {
    let bare = is_registry_key(key).then(|| config.get(key)).flatten();
    let value = config.get(&format!("schema.registry.{key}")).or(bare)?;
    Some(value.trim()).filter(|value| !value.is_empty())
}

pub(super) fn not_allowed(key: &str, value: &str, allowed: impl Display) -> crate::error::Error {
    invalid(format_args!(
        "the schema registry's {key} cannot be \"{:.200}\": it must be {allowed}",
        redacted(value)
    ))
}

fn parsed<T: FromStr>(config: &Config, key: &str, default: T, allowed: &str) -> Result<T> {
    match given(config, key) {
        Some(text) => text
            .to_ascii_lowercase()
            .parse()
            .map_err(|_| not_allowed(key, text, allowed)),
        None => Ok(default),
    }
}

fn strategy(config: &Config, key: &str) -> Result<SubjectStrategy> {
    let text = given(config, key).unwrap_or("TopicNameStrategy");
    match &*text
        .rsplit('.')
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase()
    {
        "topicnamestrategy" => Ok(SubjectStrategy::TopicName),
        "recordnamestrategy" => Ok(SubjectStrategy::RecordName),
        "topicrecordnamestrategy" => Ok(SubjectStrategy::TopicRecordName),
        _ => Err(not_allowed(
            key,
            text,
            "TopicNameStrategy, RecordNameStrategy or TopicRecordNameStrategy",
        )),
    }
}
