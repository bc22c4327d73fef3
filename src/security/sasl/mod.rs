//! Logging in with SASL. A [`SaslMechanism`] makes the messages, and a [`SaslChannel`] carries them.

#[cfg(feature = "msk-iam")]
mod aws;
mod cache;
#[cfg(feature = "kerberos")]
pub(crate) mod kerberos;
mod mechanism;
mod oauth;
mod password;
#[cfg(feature = "scram")]
mod scram;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

pub(crate) use self::mechanism::{SaslBroker, SaslChannel};
use self::{mechanism::AnyMechanism, oauth::Bearer, password::Plain};
pub use self::{
    mechanism::{SaslError, SaslLogin, SaslMechanism},
    oauth::{Token, TokenProvider},
};
#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
pub(crate) use self::{oauth::AccessTokens, password::user_and_password};
use super::{Failure, missing_feature};
use crate::{
    config::{Settings, invalid, jaas, keys},
    error::Result,
    runtime::{self, Runtime},
};

/// Getting the credentials, and Kerberos's three exchanges.
const STEPS_IN_A_LOGIN: u32 = 4;

/// A client's mechanism, with its credentials.
pub(crate) struct Sasl(Arc<dyn AnyMechanism>);

impl Sasl {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        if let Some(own) = settings.attached::<Arc<dyn AnyMechanism>>() {
            return Ok(Self(own.clone()));
        }
        let options = &jaas::client_options(settings)?;
        let has_user =
            settings.get(keys::SASL_USERNAME).is_some() || options.contains_key("username");
        if has_user && !settings.is_set(keys::SASL_MECHANISM) {
            return Err(invalid("a user name is given, but sasl.mechanism is not set, and its default is GSSAPI (Kerberos)")
                .advice("Set it to PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"));
        }
        Ok(Self(match settings.get(keys::SASL_MECHANISM) {
            "plain" => Arc::new(Plain::new(settings, options)?),
            "oauthbearer" => Arc::new(Bearer::new(settings, options)?),
            #[cfg(feature = "scram")]
            name @ ("scram-sha-256" | "scram-sha-512") => {
                let credentials = password::user_and_password(settings, options)?;
                Arc::new(scram::Scram::new(name, credentials, options))
            }
            #[cfg(feature = "kerberos")]
            "gssapi" => Arc::new(kerberos::Gssapi::new(settings, options)?),
            #[cfg(feature = "msk-iam")]
            "aws_msk_iam" => Arc::new(aws::MskIam::new(settings, options)?),
            other => {
                let (name, feature) = match other {
                    "gssapi" => (
                        "GSSAPI (Kerberos, and the default of sasl.mechanism)",
                        "kerberos",
                    ),
                    "aws_msk_iam" => ("AWS_MSK_IAM", "msk-iam"),
                    _ => (&*other.to_ascii_uppercase(), "scram"),
                };
                return Err(missing_feature(name, feature));
            }
        }))
    }

    /// The mechanism, as brokers spell it.
    pub(crate) fn name(&self) -> &str {
        self.0.wire_name()
    }

    /// What to do when the broker rejects the credentials.
    pub(crate) fn remedy(&self) -> &str {
        self.0.rejection_remedy()
    }

    /// `step_limit` bounds the wait for credentials. The channel bounds its own waits.
    pub(crate) async fn log_in(
        &self,
        broker: SaslBroker<'_>,
        channel: &mut dyn SaslChannel,
        runtime: &Runtime,
        step_limit: Duration,
    ) -> Result<(), Failure> {
        let mut login = SaslLogin {
            broker,
            runtime,
            credentials_deadline: runtime::deadline_after(step_limit),
            channel,
            broken: None,
        };
        let limit = step_limit * STEPS_IN_A_LOGIN;
        match runtime::timeout_at(runtime::deadline_after(limit), self.0.run(&mut login)).await {
            Some(outcome) => outcome,
            None => {
                let cause = format!("the mechanism did not finish in {} ms", limit.as_millis());
                Err(SaslError::unavailable(cause).0)
            }
        }
    }
}
