//! Tokens from an OAuth server, by the client credentials grant (RFC 6749, section 4.4).

use std::{io, time::Duration};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, StatusCode, Uri, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use super::{
    JaasOptions,
    bearer::{Token, TokenSource, no_token},
};
use crate::{
    config::{Config, Settings, invalid, keys},
    error::{BoxError, Result, deeper_causes},
    runtime::{AbortOnDrop, Runtime, Socket, SocketBuffers},
    security::{Failure, Problem, Stage, Tls},
    types::Role,
};

const LARGEST_REPLY: usize = 1 << 20;

pub(super) struct TokenEndpoint {
    host: String,
    port: u16,
    tls: Option<Tls>,
    request: Request<Full<Bytes>>,
}

impl TokenEndpoint {
    pub(super) fn new(url: &str, settings: &Settings, options: &JaasOptions) -> Result<Self> {
        let bad_url = || {
            invalid(
                "sasl.oauthbearer.token.endpoint.url must be an https, http or file URL, without a password",
            )
        };
        let url: Uri = url.trim().parse().map_err(|_| bad_url())?;
        let authority = url
            .authority()
            .filter(|it| !it.as_str().contains('@'))
            .ok_or_else(bad_url)?;
        let (tls, usual_port) = match url.scheme_str() {
            Some("https") => (Some(Tls::new(&tls_settings(settings, options)?)?), 443),
            Some("http") => (None, 80),
            _ => return Err(bad_url()),
        };
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials");
        if let Some(scope) = settings
            .get(keys::SASL_OAUTHBEARER_SCOPE)
            .or_else(|| options.get("scope").cloned())
        {
            form.append_pair("scope", &scope);
        }
        let request = Request::post(url.path_and_query().map_or("/", |path| path.as_str()))
            .header(header::HOST, authority.as_str())
            .header(header::AUTHORIZATION, authorization(settings, options)?)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(
                header::USER_AGENT,
                concat!("ottla/", env!("CARGO_PKG_VERSION")),
            )
            .body(form.finish().into())
            .map_err(|_| bad_url())?;
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        Ok(Self {
            host,
            port: authority.port_u16().unwrap_or(usual_port),
            tls,
            request,
        })
    }

    async fn post(&self, runtime: &Runtime) -> Result<(StatusCode, Bytes), BoxError> {
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(self.connect(runtime).await?)).await?;
        let _connection = AbortOnDrop(runtime.spawn(connection));
        let reply = sender.send_request(self.request.clone()).await?;
        Ok((
            reply.status(),
            Limited::new(reply.into_body(), LARGEST_REPLY)
                .collect()
                .await?
                .to_bytes(),
        ))
    }

    async fn connect(&self, runtime: &Runtime) -> io::Result<Socket> {
        let mut socket = Err(io::Error::other("the name has no address"));
        for address in runtime.resolve(&self.host, self.port).await? {
            socket = runtime.connect(address, SocketBuffers::default()).await;
            if socket.is_ok() {
                break;
            }
        }
        let Some(tls) = &self.tls else { return socket };
        tls.connect(runtime, &self.host, socket?)
            .await
            .map_err(|cause| {
                io::Error::other(format!(
                    "{cause} (its certificate authority goes in https.ca.location)"
                ))
            })
    }
}

impl TokenSource for TokenEndpoint {
    fn fetch<'a>(&'a self, runtime: &'a Runtime) -> BoxFuture<'a, Result<Token, Failure>> {
        Box::pin(async move {
            let endpoint = format!("the token endpoint at {}:{}", self.host, self.port);
            let unreachable = |cause: BoxError| {
                no_token(format!("{endpoint}: {cause}{}", deeper_causes(&*cause)))
            };
            let (status, body) = self.post(runtime).await.map_err(unreachable)?;
            token_from(status, &body, &endpoint)
        })
    }
}

/// Of the reply only the standard fields for errors are ever quoted, since the rest may hold a
/// token.
fn token_from(status: StatusCode, body: &[u8], endpoint: &str) -> Result<Token, Failure> {
    let reply: Value = serde_json::from_slice(body).unwrap_or_default();
    if status.is_success()
        && let Some(token) = reply["access_token"].as_str()
    {
        // Some servers put the number in quotes.
        let seconds = reply["expires_in"]
            .as_u64()
            .or_else(|| reply["expires_in"].as_str()?.parse().ok());
        return Ok(Token::new(token).expires_in(Duration::from_secs(seconds.unwrap_or(0))));
    }
    let mut cause = format!("{endpoint} answered {status} and no token");
    for field in ["error", "error_description"] {
        if let Some(reason) = reply[field].as_str() {
            cause = format!("{cause}: {reason}");
        }
    }
    Err(match status {
        StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED => {
            let remedy = "Check the client's id, secret and scope, in sasl.jaas.config or the sasl.oauthbearer settings";
            Failure::new(Stage::Sasl, Problem::WrongCredentials, cause, remedy)
        }
        _ => no_token(cause),
    })
}

fn authorization(settings: &Settings, options: &JaasOptions) -> Result<String> {
    let part = |key: keys::ConfigKey<Option<String>>, option: &str| -> Result<String> {
        let missing = invalid(format_args!(
            "set {}, or give {option} in sasl.jaas.config",
            key.name()
        ));
        let text = settings
            .get(key)
            .or_else(|| options.get(option).cloned())
            .ok_or(missing)?;
        if settings.get(keys::SASL_OAUTHBEARER_HEADER_URLENCODE) {
            return Ok(form_urlencoded::byte_serialize(text.as_bytes()).collect());
        }
        Ok(text)
    };
    let id = part(keys::SASL_OAUTHBEARER_CLIENT_ID, "clientId")?;
    let secret = part(keys::SASL_OAUTHBEARER_CLIENT_SECRET, "clientSecret")?;
    Ok(format!("Basic {}", BASE64.encode(format!("{id}:{secret}"))))
}

/// The endpoint has its own trust: Java takes `ssl.*` options from the JAAS line, and librdkafka
/// has `https.ca.*`.
fn tls_settings(settings: &Settings, options: &JaasOptions) -> Result<Settings> {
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
