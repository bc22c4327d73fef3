//! The way from a host's name to a stream: `broker.address.map`, `proxy.url`, and the application's
//! `Connector`.
//!
//! All three act before DNS, since a name often resolves only beyond them. The layers above keep
//! the advertised name, for TLS and SASL.

#[cfg(feature = "connector")]
mod connector;
mod proxy;
#[cfg(test)]
mod tests;

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use futures_util::future::BoxFuture;

#[cfg(feature = "connector")]
pub use self::connector::Connector;
pub(crate) use self::proxy::ProxyError;
use crate::{
    config::{HostAndPort, ProxyUrl, Settings, keys},
    runtime::{Runtime, Socket, SocketBuffers},
};

/// A `Connector`, with its types erased.
pub(crate) trait StreamSource: Send + Sync {
    fn stream<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Socket>>;
}

#[derive(Clone, Default)]
pub(crate) struct Route {
    map: Vec<(HostAndPort, HostAndPort)>,
    proxy: Option<ProxyUrl>,
    connector: Option<Arc<dyn StreamSource>>,
    buffers: SocketBuffers,
}

/// Where a stream starts. A name may have several.
#[derive(Clone, Copy)]
pub(crate) enum FirstHop {
    Socket(SocketAddr),
    Connector,
}

pub(crate) enum RouteError {
    Unresolved(io::Error),
    NotConnected(io::Error),
    Proxy(ProxyError),
}

impl Route {
    pub(crate) fn to_brokers(settings: &Settings) -> Self {
        Self {
            map: settings.get(keys::BROKER_ADDRESS_MAP),
            proxy: settings.get(keys::PROXY_URL),
            connector: settings.attached::<Arc<dyn StreamSource>>().cloned(),
            buffers: SocketBuffers {
                send: settings.get(keys::SEND_BUFFER_BYTES),
                receive: settings.get(keys::RECEIVE_BUFFER_BYTES),
            },
        }
    }

    #[cfg(all(
        feature = "testing",
        any(feature = "avro", feature = "protobuf", feature = "json-schema")
    ))]
    pub(crate) fn through(source: Arc<dyn StreamSource>) -> Self {
        Self {
            connector: Some(source),
            ..Self::default()
        }
    }

    /// For token endpoints, KDCs and schema registries.
    #[cfg(any(feature = "oidc", feature = "msk-iam", feature = "kerberos"))]
    pub(crate) fn to_services(settings: &Settings) -> Self {
        Self {
            map: settings.get(keys::BROKER_ADDRESS_MAP),
            proxy: settings.get(keys::PROXY_URL),
            ..Self::default()
        }
    }

    /// Tries each first hop in turn. The caller bounds the time.
    #[cfg(any(feature = "oidc", feature = "msk-iam"))]
    pub(crate) async fn connect(
        &self,
        runtime: &Runtime,
        host: &str,
        port: u16,
    ) -> Result<Socket, RouteError> {
        let mut outcome = Err(self.unresolved(io::Error::other("it has no address")));
        for hop in self.first_hops(runtime, host, port).await? {
            outcome = self.open(runtime, hop, host, port).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub(crate) async fn first_hops(
        &self,
        runtime: &Runtime,
        host: &str,
        port: u16,
    ) -> Result<Vec<FirstHop>, RouteError> {
        if self.connector.is_some() {
            return Ok(vec![FirstHop::Connector]);
        }
        let (host, port) = self.nearest_address(host, port);
        match runtime.resolve(host, port).await {
            Ok(addresses) => Ok(addresses.into_iter().map(FirstHop::Socket).collect()),
            Err(cause) => Err(self.unresolved(cause)),
        }
    }

    pub(crate) async fn open(
        &self,
        runtime: &Runtime,
        hop: FirstHop,
        host: &str,
        port: u16,
    ) -> Result<Socket, RouteError> {
        let socket = match (hop, &self.connector) {
            (FirstHop::Socket(address), _) => runtime.connect(address, self.buffers).await,
            (FirstHop::Connector, Some(connector)) => {
                let (host, port) = self.nearest_address(host, port);
                connector.stream(host, port).await
            }
            (FirstHop::Connector, None) => unreachable!("only a connector gives this hop"),
        };
        let Some(proxy) = &self.proxy else {
            return socket.map_err(RouteError::NotConnected);
        };
        let (host, port) = self.mapped(host, port).unwrap_or((host, port));
        proxy::tunnel(proxy, socket, host, port)
            .await
            .map_err(RouteError::Proxy)
    }

    /// What `broker.address.map` has in place of this address.
    pub(crate) fn mapped(&self, host: &str, port: u16) -> Option<(&str, u16)> {
        let (_, (host, port)) = self
            .map
            .iter()
            .find(|((name, number), _)| name.eq_ignore_ascii_case(host) && *number == port)?;
        Some((host, *port))
    }

    /// The host's own IP address, if `hop` goes straight there.
    pub(crate) fn own_ip(&self, hop: FirstHop, host: &str, port: u16) -> Option<IpAddr> {
        match hop {
            FirstHop::Socket(address) if self.detour(host, port).is_none() => Some(address.ip()),
            _ => None,
        }
    }

    /// Words for the way to this address, unless that is the direct one.
    pub(crate) fn detour(&self, host: &str, port: u16) -> Option<String> {
        let mut parts = Vec::new();
        if let Some((host, port)) = self.mapped(host, port) {
            parts.push(format!("mapped to {}", authority(host, port)));
        }
        if let Some(ProxyUrl { address, .. }) = &self.proxy {
            parts.push(format!(
                "through the proxy at {}",
                authority(&address.0, address.1)
            ));
        }
        if self.connector.is_some() {
            parts.push("through a connector".into());
        }
        (!parts.is_empty()).then(|| parts.join(", "))
    }

    /// The address that this machine opens a socket to.
    fn nearest_address<'a>(&'a self, host: &'a str, port: u16) -> (&'a str, u16) {
        match &self.proxy {
            Some(proxy) => (&proxy.address.0, proxy.address.1),
            None => self.mapped(host, port).unwrap_or((host, port)),
        }
    }

    fn unresolved(&self, cause: io::Error) -> RouteError {
        match self.proxy {
            Some(_) => RouteError::Proxy(ProxyError::Unreachable(cause)),
            None => RouteError::Unresolved(cause),
        }
    }
}

fn authority(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

impl fmt::Display for RouteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unresolved(cause) => write!(f, "the name does not resolve: {cause}"),
            Self::NotConnected(cause) => cause.fmt(f),
            Self::Proxy(cause) => cause.fmt(f),
        }
    }
}
