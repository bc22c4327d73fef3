//! TLS on rustls, with keys and certificates that are read again for each new connection.

mod jks;
mod material;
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
        self, ClientConfig, SupportedProtocolVersion,
        client::Resumption,
        crypto::{CryptoProvider, ring},
        pki_types::ServerName,
        sign::SingleCertAndKey,
    },
};

use self::{material::TlsMaterial, verify::BrokerCertVerifier};
use super::Failure;
use crate::{
    config::{Settings, invalid, keys},
    error::Result,
    runtime::{Runtime, Socket, lock},
};

/// Left to itself, rustls reads a socket 4 KiB at a time.
const READ_BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Tls {
    settings: Settings,
    current: Arc<Mutex<LoadedTlsConfig>>,
}

struct LoadedTlsConfig {
    material: TlsMaterial,
    config: Arc<ClientConfig>,
    /// Whether the failure to read newer files has been logged.
    outdated: bool,
}

impl Tls {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let material = TlsMaterial::read(settings)?;
        let loaded = LoadedTlsConfig {
            config: client_config(settings, &material)?,
            material,
            outdated: false,
        };
        Ok(Self {
            settings: settings.clone(),
            current: Arc::new(Mutex::new(loaded)),
        })
    }

    pub(crate) async fn connect(
        &self,
        runtime: &Runtime,
        host: &str,
        socket: Socket,
    ) -> io::Result<Socket> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let tls = self.clone();
        let config = runtime.spawn_blocking(move || tls.reload()).await?;
        let socket = BufReader::with_capacity(READ_BUFFER_BYTES, socket);
        Ok(Box::new(
            TlsConnector::from(config).connect(name, socket).await?,
        ))
    }

    /// Files are replaced one by one, so while they do not make sense together the last good ones
    /// serve.
    fn reload(&self) -> Arc<ClientConfig> {
        let mut current = lock(&self.current);
        let reloaded = TlsMaterial::read(&self.settings).and_then(|material| {
            if material != current.material {
                current.config = client_config(&self.settings, &material)?;
                current.material = material;
                tracing::info!("TLS files have changed, and apply to new connections");
            }
            Ok(())
        });
        if let (Err(cause), false) = (&reloaded, current.outdated) {
            tracing::warn!(%cause, "keeping the TLS keys and certificates that were read before");
        }
        current.outdated = reloaded.is_err();
        current.config.clone()
    }

    /// What a socket's error means, if it is one of TLS. Under TLS 1.3 a broker's verdict comes
    /// with the first read.
    pub(crate) fn explain(&self, error: &io::Error) -> Option<Failure> {
        verify::explain(
            error.get_ref()?.downcast_ref()?,
            TlsMaterial::names_identity(&self.settings),
        )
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
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        None => builder.with_no_client_auth(),
    };
    // Connections are few and long, and brokers that share a host name cannot resume each other's
    // sessions.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

/// Named, since rustls cannot choose a default when a program enables two providers.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it builds with a C compiler alone"
)]
fn provider(settings: &Settings) -> CryptoProvider {
    let mut provider = ring::default_provider();
    let wanted = settings.get(keys::SSL_CIPHER_SUITES);
    provider.cipher_suites.retain(|suite| {
        let name = suite
            .suite()
            .as_str()
            .unwrap_or_default()
            .replace("TLS13_", "TLS_");
        wanted.is_empty()
            || wanted
                .iter()
                .any(|wanted| wanted.eq_ignore_ascii_case(&name))
    });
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
