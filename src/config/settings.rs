//! The checked properties of one client.

use std::{any::Any, sync::Arc};

use super::{
    Config,
    keys::{self, Key, Setting},
};
use crate::{
    error::{Error, ErrorKind, Result},
    types::Role,
};

impl Role {
    fn keys(self) -> impl Iterator<Item = &'static dyn Setting> {
        let own = match self {
            Self::Producer => keys::producer::ALL,
            Self::Consumer => keys::consumer::ALL,
            Self::Admin => &[],
        };
        [keys::common::ALL, keys::security::ALL, own].into_iter().flatten().copied()
    }
}

/// Properties that are known to be valid. Cheap to clone. `get` parses, so keep its result off the hot path.
#[derive(Clone, Debug)]
pub(crate) struct Settings(Arc<Config>);

impl Settings {
    pub(super) fn resolve(config: &Config, role: Role) -> Result<Self> {
        let mut checked = Config { attachments: config.attachments.clone(), ..Config::default() };
        for key in role.keys() {
            let name = key.about().name;
            let given = config.values.get(name);
            let text = given.map_or(key.about().default, String::as_str);
            if !key.accepts(text) {
                let message = format!("{name} cannot be {:?}: it must be {}", keys::shown(name, text), key.allowed());
                return Err(Error::new(ErrorKind::Config, message));
            }
            checked.values.extend(given.map(|text| (name.to_owned(), text.clone())));
        }
        Ok(Self(Arc::new(checked)))
    }

    /// The user's value, or the default. Keys of another role always have their default.
    pub(crate) fn get<T>(&self, key: Key<T>) -> T {
        let text = self.0.values.get(key.name()).map_or(key.about.default, String::as_str);
        key.format.parse(text).expect("values are checked when resolved, and defaults by a test")
    }

    /// Whether the user gave a value.
    pub(crate) fn is_set<T>(&self, key: Key<T>) -> bool {
        self.0.values.contains_key(key.name())
    }

    pub(crate) fn attached<T: Any>(&self) -> Option<&T> {
        self.0.attached()
    }
}
