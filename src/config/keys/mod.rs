//! The table of settings. Parsing, the start-up log and docs/configuration.md all come from it.

/// Declares keys, each as `CONSTANT: Type = "name" | "alias", format, "default", "meaning";`.
/// Where the default is not Java's, `differs "the reason"` follows the meaning.
macro_rules! keys {
    ($($constant:ident: $type:ty = $name:literal $(| $alias:literal)*, $format:expr, $default:literal,
        $meaning:literal $(differs $reason:literal)?;)*) => {
        $(pub(crate) const $constant: super::ConfigKey<$type> = super::ConfigKey {
            definition: super::KeyDefinition {
                name: $name,
                aliases: &[$($alias),*],
                default: $default,
                #[cfg(test)]
                meaning: $meaning,
                #[cfg(test)]
                difference: concat!($($reason)?),
            },
            format: &$format,
        };)*

        pub(in crate::config) const ALL: &[&dyn super::AnyConfigKey] = &[$(&$constant),*];
    };
}

pub(super) mod common;
pub(super) mod consumer;
pub(super) mod oauth;
pub(super) mod producer;
pub(super) mod security;
pub(super) mod share;

use std::borrow::Cow;

pub(crate) use self::{common::*, consumer::*, oauth::*, producer::*, security::*, share::*};
use super::{
    format::ValueFormat,
    redact::{HIDDEN, redacted},
};

/// A setting whose value is a `T`.
pub(crate) struct ConfigKey<T: 'static> {
    pub(super) definition: KeyDefinition,
    pub(super) format: &'static dyn ValueFormat<T>,
}

impl<T> ConfigKey<T> {
    pub(crate) const fn name(&self) -> &'static str {
        self.definition.name
    }
}

pub(super) struct KeyDefinition {
    pub name: &'static str,
    pub aliases: &'static [&'static str],
    pub default: &'static str,
    /// Only the page of settings, which a test writes, shows this and the difference.
    #[cfg(test)]
    pub meaning: &'static str,
    /// Why the default is not Java's. Empty if it is.
    #[cfg(test)]
    pub difference: &'static str,
}

/// A key of any type.
pub(super) trait AnyConfigKey {
    fn definition(&self) -> &KeyDefinition;
    fn accepts(&self, text: &str) -> bool;
    /// Whether two texts mean one value.
    fn same(&self, a: &str, b: &str) -> bool;
    fn allowed(&self) -> String;
    fn is_secret(&self) -> bool;
}

impl<T: PartialEq> AnyConfigKey for ConfigKey<T> {
    fn definition(&self) -> &KeyDefinition {
        &self.definition
    }

    fn accepts(&self, text: &str) -> bool {
        self.format.parse(text).is_some()
    }

    fn same(&self, a: &str, b: &str) -> bool {
        a == b
            || self
                .format
                .parse(a)
                .is_some_and(|a| Some(a) == self.format.parse(b))
    }

    fn allowed(&self) -> String {
        self.format.allowed()
    }

    fn is_secret(&self) -> bool {
        self.format.is_secret()
    }
}

pub(super) fn all() -> impl Iterator<Item = &'static dyn AnyConfigKey> {
    [
        common::ALL,
        security::ALL,
        oauth::ALL,
        producer::ALL,
        consumer::ALL,
        share::ALL,
    ]
    .into_iter()
    .flatten()
    .copied()
}

pub(super) fn find(name: &str) -> Option<&'static dyn AnyConfigKey> {
    all().find(|key| key.definition().name == name || key.definition().aliases.contains(&name))
}

/// Java's name for a key, however it was spelled.
pub(super) fn canonical(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase();
    find(&name).map_or(name, |key| key.definition().name.to_owned())
}

/// The value as a log may show it. A key that we do not know may hold anything.
pub(super) fn shown<'a>(name: &str, value: &'a str) -> Cow<'a, str> {
    // In a proxy's URL of the wrong form, the password could be anywhere.
    let is_odd_proxy = name == PROXY_URL.name() && !PROXY_URL.accepts(value);
    if is_odd_proxy || find(name).is_none_or(|key| key.is_secret()) {
        HIDDEN.into()
    } else {
        redacted(value)
    }
}
