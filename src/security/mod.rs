//! TLS and SASL, and the words for why a connection could not be set up.

#[cfg(any(feature = "tls", feature = "kerberos"))]
mod der;
mod failure;
#[cfg(any(feature = "oidc", feature = "msk-iam"))]
pub(crate) mod http;
pub(crate) mod sasl;
#[cfg(feature = "tls")]
pub(crate) mod tls;

pub use self::{
    failure::{Failure, Problem, Stage},
    sasl::{SaslError, SaslLogin, SaslMechanism, Token, TokenProvider},
};
pub(crate) use self::{
    sasl::{Sasl, SaslBroker, SaslChannel},
    tls::Tls,
};
use crate::{config::unsupported, error::Error};

/// `what` was asked for, and this build was made without it.
pub(crate) fn missing_feature(what: &str, feature: &str) -> Error {
    unsupported(format_args!(
        "{what} needs the feature `{feature}` of the crate ottla, which this build lacks"
    ))
}

/// Without the feature there is no value of this type, so the callers need no conditions of their
/// own.
#[cfg(not(feature = "tls"))]
mod tls {
    use std::io;

    use super::{Failure, missing_feature};
    use crate::{
        config::Settings,
        error::Result,
        runtime::{Runtime, Socket},
    };

    pub(crate) enum Tls {}

    impl Tls {
        pub(crate) fn new(_: &Settings) -> Result<Self> {
            Err(missing_feature("TLS", "tls"))
        }

        pub(crate) async fn connect(&self, _: &Runtime, _: &str, _: Socket) -> io::Result<Socket> {
            match *self {}
        }

        pub(crate) fn explain(&self, _: &io::Error) -> Option<Failure> {
            match *self {}
        }
    }
}
