//! The application's own way to reach brokers.

use std::{io, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::io::{AsyncRead, AsyncWrite};

use super::StreamSource;
use crate::{config::Config, error::Error, runtime::Socket};

/// Turns a broker's address into a stream, in place of DNS and TCP: an SSH channel, a Unix socket,
/// a port forward that is opened on demand. TLS and SASL run on top, under the advertised name.
///
/// ```
/// use std::io;
/// use ottla::{Config, Connector};
/// use tokio::net::TcpStream;
///
/// /// Each broker's port is forwarded to the same port on this machine.
/// struct Forwarded;
///
/// impl Connector for Forwarded {
///     type Stream = TcpStream;
///
///     async fn connect(&self, _host: &str, port: u16) -> io::Result<TcpStream> {
///         let stream = TcpStream::connect(("127.0.0.1", port)).await?;
///         stream.set_nodelay(true)?;
///         Ok(stream)
///     }
/// }
///
/// let config = Config::new("kafka-1.internal:9092").connector(Forwarded);
/// ```
#[doc(alias("Dialer", "connect_cb", "resolve_cb", "rewrite_broker_addr"))]
pub trait Connector: Send + Sync + 'static {
    /// A stream of bytes in both directions.
    type Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static;

    /// Opens a stream to a bootstrap address or an advertised one, after `broker.address.map`. With
    /// `proxy.url` it is asked for the proxy's address.
    ///
    /// Several calls may run at once, and each is dropped at the connection's setup timeout. After
    /// an error or a panic the client tries again, and its timeouts quote the cause.
    fn connect(
        &self,
        host: &str,
        port: u16,
    ) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

impl Config {
    /// Has `connector` open every connection to a broker.
    #[must_use]
    pub fn connector(self, connector: impl Connector) -> Self {
        self.attach(Arc::new(connector) as Arc<dyn StreamSource>)
    }
}

impl<C: Connector> StreamSource for C {
    fn stream<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Socket>> {
        Box::pin(async move {
            let call = AssertUnwindSafe(async { self.connect(host, port).await });
            match call.catch_unwind().await {
                Ok(stream) => Ok(Box::new(stream?) as Socket),
                Err(panic) => Err(io::Error::other(Error::from_panic(
                    "the connector",
                    &*panic,
                ))),
            }
        })
    }
}
