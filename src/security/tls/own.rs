//! The application's own configuration of rustls.

use std::sync::Arc;

use tokio_rustls::rustls::ClientConfig;

use crate::config::{Config, TlsInCode};

impl Config {
    /// Connects to brokers with this configuration of rustls 0.23, in place of every `ssl.*`
    /// setting: for a key in hardware, a FIPS provider, revocation lists, or a verifier of your own.
    /// `security.protocol` must be `SSL` or `SASL_SSL`.
    ///
    /// ```
    /// # use tokio_rustls::rustls;
    /// fn with_own_tls(tls: rustls::ClientConfig) -> ottla::Config {
    ///     ottla::Config::new("kafka-1:9093").set("security.protocol", "SSL").rustls_0_23(tls)
    /// }
    /// ```
    #[must_use]
    #[doc(alias("SslEngineFactory", "tls_config", "rustls_config"))]
    pub fn rustls_0_23(self, config: impl Into<Arc<ClientConfig>>) -> Self {
        self.attach(config.into()).attach(TlsInCode)
    }
}
