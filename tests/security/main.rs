//! TLS, SASL and the diagnosis of failed connections, against one Apache broker with a listener for
//! each case.

#[cfg(all(feature = "oidc", feature = "pkcs12"))]
mod assertions;
mod causes;
mod certificates;
#[cfg(feature = "cli")]
mod clouds;
mod diagnosis;
mod files;
#[cfg(feature = "cli")]
mod kdc;
#[cfg(feature = "cli")]
mod kerberos;
mod logs;
mod oauth;
mod reach;
mod sasl;
mod secrets;
mod secured;
mod tls;
#[cfg(feature = "oidc")]
mod web;

/// Makes an ignored test of each `async fn NAME(kafka: &Secured)`.
macro_rules! on_secured_kafka {
    ($($(#[$attribute:meta])* $test:ident),+ $(,)?) => {
        mod apache {$(
            #[test]
            #[ignore = "needs Apache Kafka, keytool and openssl: cargo xtask test"]
            $(#[$attribute])*
            fn $test() -> support::Result {
                support::run(super::$test(&crate::secured::SECURED))
            }
        )+}
    };
}
pub(crate) use on_secured_kafka;
