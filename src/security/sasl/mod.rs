//! Logging in with SASL. The mechanisms make the messages, and a [`SaslChannel`] carries them.

mod bearer;
#[cfg(feature = "oidc")]
mod oidc;
#[cfg(feature = "scram")]
mod scram;

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;

use self::bearer::Bearer;
pub use self::bearer::{Token, TokenProvider};
use super::Failure;
use crate::{
    config::{Settings, invalid, jaas, keys},
    error::Result,
    runtime::Runtime,
};

/// The options of `sasl.jaas.config` (KIP-85).
type JaasOptions = BTreeMap<String, String>;

/// A broker that is ready for SASL messages.
pub(crate) trait SaslChannel: Send {
    fn exchange(&mut self, message: Vec<u8>)
    -> impl Future<Output = Result<Bytes, Failure>> + Send;
}

/// A client's mechanism and credentials.
pub(crate) struct Sasl {
    /// As brokers spell it.
    pub(crate) mechanism: String,
    implementation: Mechanism,
}

enum Mechanism {
    Plain {
        message: Vec<u8>,
    },
    #[cfg(feature = "scram")]
    Scram(scram::Scram),
    Bearer(Bearer),
}

impl Sasl {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let options = match settings.get(keys::SASL_JAAS_CONFIG) {
            Some(text) => jaas::options(&text)?,
            None => JaasOptions::new(),
        };
        let mechanism = settings.get(keys::SASL_MECHANISM).to_ascii_uppercase();
        let implementation = match mechanism.as_str() {
            "OAUTHBEARER" => Mechanism::Bearer(Bearer::new(settings, &options)?),
            "PLAIN" => {
                let (user, password) = user_and_password(settings, &options)?;
                Mechanism::Plain {
                    message: format!("\0{user}\0{password}").into(),
                }
            }
            #[cfg(feature = "scram")]
            _ => Mechanism::Scram(scram::Scram::new(
                &mechanism,
                user_and_password(settings, &options)?,
                &options,
            )),
            #[cfg(not(feature = "scram"))]
            _ => return Err(super::missing_feature(&mechanism, "scram")),
        };
        Ok(Self {
            mechanism,
            implementation,
        })
    }

    /// `token_timeout` bounds the wait for a token. The channel bounds its own waits.
    pub(crate) async fn log_in(
        &self,
        channel: &mut impl SaslChannel,
        runtime: &Runtime,
        token_timeout: Duration,
    ) -> Result<(), Failure> {
        match &self.implementation {
            Mechanism::Plain { message } => channel.exchange(message.clone()).await.map(drop),
            #[cfg(feature = "scram")]
            Mechanism::Scram(scram) => scram.log_in(channel, runtime).await,
            Mechanism::Bearer(bearer) => bearer.log_in(channel, runtime, token_timeout).await,
        }
    }

    /// What to do when the broker rejects the credentials.
    pub(crate) fn remedy(&self) -> &'static str {
        match self.implementation {
            Mechanism::Bearer(_) => {
                "Check the token's issuer, audience, scope and expiry against what the broker expects"
            }
            _ => {
                "Check the user name and password in sasl.jaas.config, or in sasl.username and sasl.password"
            }
        }
    }
}

fn user_and_password(settings: &Settings, options: &JaasOptions) -> Result<(String, String)> {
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
