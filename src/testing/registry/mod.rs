//! A schema registry beside the embedded cluster.

mod subjects;

use std::{
    convert::Infallible,
    fmt, io,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;

use self::subjects::SubjectStore;
use super::{Cluster, listener};
use crate::{
    config::Config,
    error::Result,
    registry::RegistryRoute,
    route::{Route, StreamSource},
    runtime::{self, AbortOnDrop, Runtime, Socket, lock},
};

const LARGEST_REQUEST: usize = 4 << 20;

/// A schema registry in this process, from [`Cluster::start_registry`]. It serves the calls of
/// Confluent's API that serializers make, until its last clone is dropped.
///
/// It checks no compatibility, and two schemas are the same only if their texts are.
#[derive(Clone)]
#[doc(alias = "MockSchemaRegistryClient")]
pub struct EmbeddedRegistry {
    config: Config,
    server: Arc<EmbeddedRegistryServer>,
    _acceptor: Option<Arc<AbortOnDrop<()>>>,
}

struct EmbeddedRegistryServer {
    runtime: Runtime,
    state: Arc<Mutex<EmbeddedRegistryState>>,
}

#[derive(Default)]
struct EmbeddedRegistryState {
    store: SubjectStore,
    is_stopped: bool,
    requests: u64,
}

impl Cluster {
    /// Starts an empty schema registry: on a loopback port, or in memory if the cluster is. It needs
    /// the feature of a format, such as `avro`.
    ///
    /// # Errors
    /// If a port cannot be opened.
    pub fn start_registry(&self) -> Result<EmbeddedRegistry> {
        let config = self.config();
        let server = Arc::new(EmbeddedRegistryServer {
            runtime: Runtime::from_config(&config)?,
            state: Arc::default(),
        });
        if config.attached::<Runtime>().is_some() {
            let route = RegistryRoute(Route::through(server.clone()));
            return Ok(EmbeddedRegistry {
                config: config
                    .set("schema.registry.url", "http://registry.invalid")
                    .attach(route),
                server,
                _acceptor: None,
            });
        }
        let socket = listener::bind((Ipv4Addr::LOCALHOST, 0).into());
        let port = socket
            .and_then(|socket| socket.listen(1024))
            .map_err(listener::no_port)?;
        let url = format!("http://{}", port.local_addr().map_err(listener::no_port)?);
        let acceptor = server.clone();
        let acceptor = server.runtime.spawn(async move {
            loop {
                match port.accept().await {
                    Ok((socket, _)) => _ = acceptor.serve(Box::new(socket)),
                    Err(_) => runtime::sleep(std::time::Duration::from_millis(10)).await,
                }
            }
        });
        Ok(EmbeddedRegistry {
            config: config.set("schema.registry.url", url),
            server,
            _acceptor: Some(Arc::new(AbortOnDrop(acceptor))),
        })
    }
}

impl EmbeddedRegistry {
    /// The cluster's settings, with `schema.registry.url`.
    pub fn config(&self) -> Config {
        self.config.clone()
    }

    /// The value for `schema.registry.url`.
    pub fn url(&self) -> &str {
        self.config.get("schema.registry.url").unwrap_or_default()
    }

    /// Hangs up on every new connection, until [`restart`](Self::restart). The schemas are kept.
    pub fn stop(&self) {
        lock(&self.server.state).is_stopped = true;
    }

    /// Serves again.
    pub fn restart(&self) {
        lock(&self.server.state).is_stopped = false;
    }

    /// How many requests it has answered.
    pub fn requests(&self) -> u64 {
        lock(&self.server.state).requests
    }
}

impl EmbeddedRegistryServer {
    fn serve(&self, socket: Socket) -> io::Result<()> {
        if lock(&self.state).is_stopped {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let state = self.state.clone();
        let service = service_fn(move |request| answer(state.clone(), request));
        let mut http = http1::Builder::new();
        self.runtime.spawn(
            http.auto_date_header(false)
                .serve_connection(TokioIo::new(socket), service),
        );
        Ok(())
    }
}

impl StreamSource for EmbeddedRegistryServer {
    fn stream<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, io::Result<Socket>> {
        Box::pin(async {
            let (near, far) = tokio::io::duplex(64 << 10);
            self.serve(Box::new(far)).map(|()| Box::new(near) as Socket)
        })
    }
}

async fn answer(
    state: Arc<Mutex<EmbeddedRegistryState>>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, LARGEST_REQUEST)
        .collect()
        .await
        .map(|body| body.to_bytes());
    let body = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
    let mut state = lock(&state);
    state.requests += 1;
    let (status, json) = state
        .store
        .answer(head.method.as_str(), head.uri.path(), &body);
    let mut response = Response::new(json.to_string().into());
    *response.status_mut() = status;
    Ok(response)
}

impl fmt::Debug for EmbeddedRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EmbeddedRegistry")
            .field(&self.url())
            .finish()
    }
}
