//! TLS on rustls, with keys and certificates that are read again for each new connection.

pub(crate) mod algorithms;
mod cipher_suites;
mod identity;
mod jks;
mod material;
#[cfg(feature = "rustls-0-23")]
mod own;
#[cfg(feature = "pkcs12")]
mod pkcs12;
pub(crate) mod store;
mod verify;

use std::{
    io,
    sync::{Arc, Mutex},
};

use tokio::io::BufReader;
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, ClientConfig, SupportedProtocolVersion, client::Resumption, crypto::CryptoProvider,
        pki_types::ServerName,
    },
};

use self::{identity::NoClientIdentity, material::TlsMaterial, verify::BrokerCertVerifier};
use super::Failure;
use crate::{
    config::{Settings, invalid, keys},
    error::Result,
    log,
    runtime::{Runtime, Socket, lock},
};

/// Left to itself, rustls reads a socket 4 KiB at a time.
const READ_BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Tls {
    settings: Settings,
    source: TlsSource,
}

#[derive(Clone)]
enum TlsSource {
    Files(Arc<Mutex<LoadedTlsConfig>>),
    Application(Arc<ClientConfig>),
}

struct LoadedTlsConfig {
    material: TlsMaterial,
    config: Arc<ClientConfig>,
    /// Whether the failure to read newer files has been logged.
    outdated: bool,
}

impl Tls {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let source = if let Some(own) = settings.attached::<Arc<ClientConfig>>() {
            TlsSource::Application(own.clone())
        } else {
            let material = TlsMaterial::read(settings)?;
            TlsSource::Files(Arc::new(Mutex::new(LoadedTlsConfig {
                config: client_config(settings, &material)?,
                material,
                outdated: false,
            })))
        };
        Ok(Self {
            settings: settings.clone(),
            source,
        })
    }

    pub(crate) async fn connect(
        &self,
        runtime: &Runtime,
        host: &str,
        socket: Socket,
    ) -> io::Result<Socket> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let no_identity = Arc::new(NoClientIdentity::default());
        let config = match self.source.clone() {
            TlsSource::Application(config) => config,
            TlsSource::Files(loaded) => {
                let settings = self.settings.clone();
                let reload = move || lock(&loaded).reload(&settings);
                let mut config = runtime.spawn_blocking(reload).await?;
                if !config.client_auth_cert_resolver.has_certs() {
                    Arc::make_mut(&mut config).client_auth_cert_resolver = no_identity.clone();
                }
                config
            }
        };
        let socket = BufReader::with_capacity(READ_BUFFER_BYTES, socket);
        match TlsConnector::from(config).connect(name, socket).await {
            Ok(secured) => Ok(Box::new(secured)),
            Err(error) => Err(no_identity.name_refusal(error)),
        }
    }

    /// What a socket's error means, if it is one of TLS. Under TLS 1.3 a broker's verdict comes
    /// with the first read.
    pub(crate) fn explain(&self, error: &io::Error) -> Option<Failure> {
        let has_identity = match &self.source {
            TlsSource::Files(_) => TlsMaterial::names_identity(&self.settings),
            TlsSource::Application(config) => config.client_auth_cert_resolver.has_certs(),
        };
        verify::explain(error.get_ref()?.downcast_ref()?, has_identity)
    }
}

impl LoadedTlsConfig {
    /// Files are replaced one by one, so while they do not make sense together the last good ones
    /// serve.
    fn reload(&mut self, settings: &Settings) -> Arc<ClientConfig> {
        let reloaded = TlsMaterial::read(settings).and_then(|material| {
            if material != self.material {
                self.config = client_config(settings, &material)?;
                self.material = material;
                log::info!("TLS files have changed, and apply to new connections");
            }
            Ok(())
        });
        if let (Err(cause), false) = (&reloaded, self.outdated) {
            log::warn!(%cause, "keeping the TLS keys and certificates that were read before");
        }
        self.outdated = reloaded.is_err();
        self.config.clone()
    }
}

fn client_config(settings: &Settings, material: &TlsMaterial) -> Result<Arc<ClientConfig>> {
    let provider = Arc::new(provider(settings));
    let check_name = settings.get(keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM) == "https";
    let verifier = BrokerCertVerifier::new(material.trusted(settings)?, check_name, &provider)?;
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(settings))
        .map_err(|_| {
            invalid(
                "ssl.enabled.protocols, ssl.protocol and ssl.cipher.suites leave nothing to offer",
            )
            .advice("TLSv1.2 and TLSv1.3 are supported, with ECDHE and AES-GCM or ChaCha20")
        })?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match material.identity(settings, &provider)? {
        Some(identities) => builder.with_client_cert_resolver(Arc::new(identities)),
        None => builder.with_no_client_auth(),
    };
    // Connections are few and long, and brokers that share a host name cannot resume each other's
    // sessions.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

fn provider(settings: &Settings) -> CryptoProvider {
    let mut provider = algorithms::provider();
    let wanted = settings.get(keys::SSL_CIPHER_SUITES);
    cipher_suites::retain(&mut provider.cipher_suites, &wanted.join(":"));
    provider
}

fn versions(settings: &Settings) -> Vec<&'static SupportedProtocolVersion> {
    let (enabled, newest) = (
        settings.get(keys::SSL_ENABLED_PROTOCOLS),
        settings.get(keys::SSL_PROTOCOL),
    );
    let is_enabled = |name| {
        enabled.is_empty()
            || enabled
                .iter()
                .any(|enabled| enabled.eq_ignore_ascii_case(name))
    };
    let all = [
        ("tlsv1.2", &rustls::version::TLS12),
        ("tlsv1.3", &rustls::version::TLS13),
    ];
    all.into_iter()
        .filter(|&(name, _)| name <= newest && is_enabled(name))
        .map(|(_, version)| version)
        .collect()
}
