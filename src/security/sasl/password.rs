//! A user and a password, and PLAIN (RFC 4616), which sends them as they are.

use bytes::Bytes;

use super::{SaslLogin, SaslMechanism};
use crate::{
    config::{Settings, invalid, jaas::JaasOptions, keys},
    error::{BoxError, Result},
};

pub(super) const CHECK_PASSWORD: &str =
    "Check the user name and password in sasl.jaas.config, or in sasl.username and sasl.password";

pub(super) struct Plain {
    message: Bytes,
}

impl Plain {
    pub(super) fn new(settings: &Settings, options: &JaasOptions) -> Result<Self> {
        let (user, password) = user_and_password(settings, options)?;
        Ok(Self {
            message: format!("\0{user}\0{password}").into(),
        })
    }
}

impl SaslMechanism for Plain {
    fn name(&self) -> &str {
        "PLAIN"
    }

    async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result<(), BoxError> {
        login.exchange(self.message.clone()).await?;
        Ok(())
    }

    fn remedy(&self) -> &str {
        CHECK_PASSWORD
    }
}

pub(crate) fn user_and_password(
    settings: &Settings,
    options: &JaasOptions,
) -> Result<(String, String)> {
    let part = |key: keys::ConfigKey<Option<String>>, name: &str| match settings
        .get(key)
        .or_else(|| options.get(name).cloned())
    {
        Some(text) if text.contains('\0') => Err(invalid(format_args!(
            "the SASL {name} holds a NUL character"
        ))),
        Some(text) if !text.is_empty() => Ok(text),
        _ => Err(invalid(format_args!(
            "SASL needs a {name}: set sasl.{name}, or give it in sasl.jaas.config"
        ))),
    };
    Ok((
        part(keys::SASL_USERNAME, "username")?,
        part(keys::SASL_PASSWORD, "password")?,
    ))
}
