//! TLS, SASL and the diagnosis of failed connections, against one Apache broker with a listener for
//! each case.

mod causes;
mod certificates;
mod diagnosis;
mod logs;
mod oauth;
mod sasl;
mod secrets;
mod secured;
mod tls;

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
