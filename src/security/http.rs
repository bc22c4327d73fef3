//! A small HTTP/1.1 client for the services beside Kafka, such as a token endpoint.
//!
//! Calls are rare, so each has a connection of its own, and none can find a stale one. Redirects
//! are not followed, since they would carry credentials to another host.

use std::{fmt, time::Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Response, Uri,
    client::conn::http1,
    header::{self, HeaderValue},
};
use hyper_util::rt::TokioIo;

use super::Tls;
use crate::{
    config::{Config, Settings, invalid, jaas::JaasOptions, keys},
    error::{BoxError, Result},
    route::Route,
    runtime::{self, AbortOnDrop, Runtime, Socket},
    types::Role,
};

pub(super) const USER_AGENT: &str = concat!("ottla/", env!("CARGO_PKG_VERSION"));

/// An `http` or `https` URL without credentials.
#[derive(Clone)]
pub(crate) struct HttpUrl {
    uri: Uri,
    host: String,
    port: u16,
    uses_tls: bool,
}

impl HttpUrl {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.trim().parse().ok()?;
        let authority = uri.authority().filter(|it| !it.as_str().contains('@'))?;
        let (uses_tls, usual_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        Some(Self {
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: authority.port_u16().unwrap_or(usual_port),
            uses_tls,
            uri,
        })
    }

    #[cfg(feature = "msk-iam")]
    pub(crate) fn uses_tls(&self) -> bool {
        self.uses_tls
    }

    /// The path and the query.
    pub(crate) fn path(&self) -> &str {
        self.uri.path_and_query().map_or("/", |path| path.as_str())
    }
}

/// The host and the port alone, since the rest may hold a secret.
impl fmt::Display for HttpUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Makes calls to the server of one URL.
pub(crate) struct HttpClient {
    url: HttpUrl,
    host_header: HeaderValue,
    route: Route,
    tls: Option<Tls>,
    /// The key that takes the server's certificate authority, for the error of a handshake.
    authority_key: &'static str,
}

/// The settings of TLS for a login's server. It has its own trust: Java takes `ssl.*` options from
/// the JAAS line, and librdkafka has `https.ca.*`.
pub(super) fn login_tls_settings(settings: &Settings, options: &JaasOptions) -> Result<Settings> {
    let from_jaas = options
        .iter()
        .filter(|(name, _)| name.starts_with("ssl."))
        .map(|(name, value)| (&**name, value.clone()));
    let from_keys = [
        (keys::SSL_TRUSTSTORE_LOCATION, keys::HTTPS_CA_LOCATION),
        (keys::SSL_TRUSTSTORE_CERTIFICATES, keys::HTTPS_CA_PEM),
    ];
    let from_keys = from_keys
        .into_iter()
        .filter_map(|(to, from)| Some((to.name(), settings.get(from)?)));
    let mut config = Config::new("unused").set(keys::SECURITY_PROTOCOL.name(), "ssl");
    for (name, value) in from_jaas.chain(from_keys) {
        config = config.set(name, value);
    }
    Settings::check(&config, Role::Admin)
}

impl HttpClient {
    /// `load_tls` is called only if the URL needs it.
    pub(crate) fn new(
        url: HttpUrl,
        route: Route,
        load_tls: impl FnOnce() -> Result<Tls>,
    ) -> Result<Self> {
        let authority = url.uri.authority().map_or("", |it| it.as_str());
        Ok(Self {
            host_header: HeaderValue::from_str(authority).map_err(invalid)?,
            tls: url.uses_tls.then(load_tls).transpose()?,
            authority_key: keys::HTTPS_CA_LOCATION.name(),
            route,
            url,
        })
    }

    #[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
    pub(crate) fn with_authority_key(self, authority_key: &'static str) -> Self {
        Self {
            authority_key,
            ..self
        }
    }

    #[cfg(feature = "oidc")]
    pub(crate) fn url(&self) -> &HttpUrl {
        &self.url
    }

    /// Sends `request`, whose URI is a path, and reads the whole reply. Any status is a reply.
    ///
    /// `Host` and `User-Agent` are added. A body over `largest_reply` bytes is an error.
    pub(crate) async fn send(
        &self,
        runtime: &Runtime,
        request: Request<Bytes>,
        largest_reply: usize,
        deadline: Instant,
    ) -> Result<Response<Bytes>, BoxError> {
        runtime::timeout_at(deadline, self.exchange(runtime, request, largest_reply))
            .await
            .unwrap_or_else(|| Err("no answer came in time".into()))
    }

    async fn exchange(
        &self,
        runtime: &Runtime,
        mut request: Request<Bytes>,
        largest_reply: usize,
    ) -> Result<Response<Bytes>, BoxError> {
        let headers = request.headers_mut();
        headers.insert(header::HOST, self.host_header.clone());
        headers
            .entry(header::USER_AGENT)
            .or_insert(HeaderValue::from_static(USER_AGENT));
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(self.connect(runtime).await?)).await?;
        let _connection = AbortOnDrop(runtime.spawn(connection));
        let (head, body) = sender
            .send_request(request.map(Full::new))
            .await?
            .into_parts();
        let body = Limited::new(body, largest_reply).collect().await?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    async fn connect(&self, runtime: &Runtime) -> Result<Socket, BoxError> {
        let HttpUrl { host, port, .. } = &self.url;
        let socket = self
            .route
            .connect(runtime, host, *port)
            .await
            .map_err(|cause| match self.route.detour(host, *port) {
                Some(detour) => format!("{cause} ({detour})"),
                None => cause.to_string(),
            })?;
        let Some(tls) = &self.tls else {
            return Ok(socket);
        };
        tls.connect(runtime, host, socket).await.map_err(|cause| {
            let key = self.authority_key;
            format!("{cause} (its certificate authority goes in {key})").into()
        })
    }
}
