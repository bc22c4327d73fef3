//! Calls to the registry's HTTP API: its URLs, its logins, and which replies are an outage.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use bytes::Bytes;
use hyper::{
    HeaderMap, Method, Request, StatusCode,
    header::{self, HeaderValue},
};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::options::{given, not_allowed};
use crate::{
    config::{Config, Settings, invalid, jaas, keys},
    error::{Error, ErrorKind, Result, deeper_causes},
    route::Route,
    runtime::{self, Runtime},
    security::{
        Tls,
        http::{HttpClient, HttpUrl},
        sasl::AccessTokens,
    },
    types::Role,
};

const LARGEST_REPLY: usize = 4 << 20;
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";

/// The pauses before further rounds over the URLs, while failures come quickly. A schema that was
/// just registered may take as long to reach every server.
const PAUSES: [Duration; 3] = [
    Duration::from_millis(100),
    Duration::from_millis(400),
    Duration::from_millis(1500),
];

/// The registry's code for "not permitted in this mode", as when it is read-only.
const NOT_PERMITTED: u64 = 42205;

/// In the error of a reply with the status 404.
pub(super) struct NotFoundReply;

/// Attached to a [`Config`] by the embedded registry, which may have no socket.
pub(crate) struct RegistryRoute(pub(crate) Route);

pub(super) struct RegistryClient {
    pub(super) runtime: Runtime,
    servers: Vec<RegistryServer>,
    tokens: Option<AccessTokens>,
    timeout: Duration,
    /// The server that answered last.
    preferred: AtomicUsize,
}

struct RegistryServer {
    http: HttpClient,
    headers: HeaderMap,
}

impl RegistryClient {
    pub(super) fn new(config: &Config, timeout: Duration) -> Result<Self> {
        let settings = connection_settings(config)?;
        let route = match config.attached() {
            Some(RegistryRoute(route)) => route.clone(),
            None => Route::to_services(&settings),
        };
        let (headers, tokens) = login(config)?;
        let urls = given(config, "url")
            .unwrap_or_default()
            .trim_matches(['[', ']'])
            .split(',');
        let mut servers = Vec::new();
        for text in urls.map(str::trim).filter(|text| !text.is_empty()) {
            let (url, user_info) = split_user_info(text)?;
            let mut headers = headers.clone();
            if let Some(user_info) = user_info {
                headers
                    .entry(header::AUTHORIZATION)
                    .or_insert(basic(&user_info)?);
            }
            let http = HttpClient::new(url, route.clone(), || Tls::new(&settings))?;
            servers.push(RegistryServer {
                http: http.with_authority_key("schema.registry.ssl.truststore.location"),
                headers,
            });
        }
        if servers.is_empty() {
            return Err(invalid("schema.registry.url is not set"));
        }
        Ok(Self {
            runtime: Runtime::from_config(config)?,
            servers,
            tokens,
            timeout,
            preferred: AtomicUsize::new(0),
        })
    }

    /// A `POST` if there is a body. Every call of the API may be repeated.
    pub(super) async fn call(&self, path: &str, body: Option<&Value>) -> Result<Value> {
        let give_up_at = runtime::deadline_after(self.timeout);
        let mut outcome = self.ask_each_server(path, body).await;
        for pause in PAUSES {
            let may_pass =
                |error: &Error| error.is_outage() || error.detail::<NotFoundReply>().is_some();
            if !outcome.as_ref().is_err_and(may_pass) || runtime::now() >= give_up_at {
                break;
            }
            runtime::sleep(pause).await;
            outcome = self.ask_each_server(path, body).await;
        }
        outcome
    }

    /// One server may lag behind the others, so that something is missing is believed only when all
    /// that answer say so.
    async fn ask_each_server(&self, path: &str, body: Option<&Value>) -> Result<Value> {
        let first = self.preferred.load(Ordering::Relaxed);
        let mut failure: Option<Error> = None;
        for turn in first..first + self.servers.len() {
            let index = turn % self.servers.len();
            let error = match self.ask(&self.servers[index], path, body).await {
                Ok(reply) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(reply);
                }
                Err(error) => error,
            };
            failure = Some(match failure {
                Some(earlier) if !earlier.is_outage() => earlier,
                Some(earlier) if error.is_outage() => earlier.advice(error),
                _ => error,
            });
        }
        Err(failure.expect("there is at least one server"))
    }

    async fn ask(
        &self,
        server: &RegistryServer,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value> {
        let url = server.http.url();
        let outage = |kind, cause: String| {
            Error::new(
                kind,
                format_args!("the schema registry at {url} {cause:.600}"),
            )
            .into_outage()
        };
        let deadline = runtime::deadline_after(self.timeout);
        let mut request =
            Request::new(body.map_or_else(Bytes::new, |body| body.to_string().into()));
        *request.method_mut() = if body.is_some() {
            Method::POST
        } else {
            Method::GET
        };
        *request.uri_mut() = format!("{}{path}", url.path().trim_end_matches('/'))
            .parse()
            .map_err(invalid)?;
        *request.headers_mut() = server.headers.clone();
        if let Some(tokens) = &self.tokens {
            let token = tokens.get(&self.runtime, deadline).await;
            let token = token.map_err(|cause| {
                outage(ErrorKind::Authentication, format!("needs a token: {cause}"))
            })?;
            request.headers_mut().insert(
                header::AUTHORIZATION,
                secret_header(&format!("Bearer {token}"))?,
            );
        }
        let reply = server
            .http
            .send(&self.runtime, request, LARGEST_REPLY, deadline)
            .await;
        let reply = reply.map_err(|cause| {
            outage(
                ErrorKind::Network,
                format!("cannot be reached: {cause}{}", deeper_causes(&*cause)),
            )
        })?;

        let status = reply.status();
        let json: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let reason = json["message"]
            .as_str()
            .map_or(String::new(), |message| format!(": {message}"));
        // A proxy or a wrong path gives 404 too, but without the registry's own code.
        let is_about_request = match (status.as_u16(), json["error_code"].as_u64()) {
            (404, Some(code)) => (40401..=40499).contains(&code),
            (400 | 409 | 422, Some(code)) => body.is_some() && code != NOT_PERMITTED,
            _ => false,
        };
        let outcome = match status {
            StatusCode::OK if json.is_object() => Ok(json),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                if let Some(tokens) = &self.tokens {
                    tokens.forget().await;
                }
                Err(outage(
                    ErrorKind::Authentication,
                    format!("answered {status}{reason}"),
                )
                .advice(
                    "Check basic.auth.user.info or the bearer.auth settings, and their permissions",
                ))
            }
            _ if is_about_request => Err(Error::new(
                ErrorKind::Serialization,
                format_args!("the schema registry answered {status}{reason:.600}"),
            )),
            _ if status.is_server_error() || json.is_object() => Err(outage(
                ErrorKind::Network,
                format!("answered {status}{reason}"),
            )),
            _ => Err(outage(
                ErrorKind::Protocol,
                format!("answered {status}, and not as a registry does"),
            )
            .advice("Check the path in schema.registry.url")),
        };
        match outcome {
            Err(error) if status == StatusCode::NOT_FOUND => Err(error.with_detail(NotFoundReply)),
            other => other,
        }
    }
}

/// The keys `schema.registry.ssl.*` without their prefix, and the way to other hosts.
fn connection_settings(config: &Config) -> Result<Settings> {
    let mut own = service_config(config).set(keys::SECURITY_PROTOCOL.name(), "ssl");
    for (name, value) in config.with_prefix("schema.registry.ssl.") {
        own = own.set(format!("ssl.{name}"), value);
    }
    if let (Some(host), Some(port)) = (given(config, "proxy.host"), given(config, "proxy.port")) {
        own = own.set(keys::PROXY_URL.name(), format!("http://{host}:{port}"));
    }
    Settings::check(&own, Role::Admin).map_err(|error| error.context("the schema registry"))
}

fn service_config(config: &Config) -> Config {
    let mut own = Config::new("unused");
    for key in [
        keys::PROXY_URL.name(),
        keys::BROKER_ADDRESS_MAP.name(),
        keys::HTTPS_CA_LOCATION.name(),
        keys::HTTPS_CA_PEM.name(),
    ] {
        own = own.set(key, config.get(key).unwrap_or_default());
    }
    own
}

/// The headers of every request, and the source of its token.
fn login(config: &Config) -> Result<(HeaderMap, Option<AccessTokens>)> {
    let mut headers = HeaderMap::new();
    for name in [header::ACCEPT, header::CONTENT_TYPE] {
        headers.insert(name, HeaderValue::from_static(MEDIA_TYPE));
    }
    for (name, key) in [
        ("target-sr-cluster", "bearer.auth.logical.cluster"),
        ("confluent-identity-pool-id", "bearer.auth.identity.pool.id"),
    ] {
        if let Some(value) = given(config, key) {
            headers.insert(name, secret_header(value)?);
        }
    }
    let required = |key: &str| {
        given(config, key)
            .ok_or_else(|| invalid(format_args!("the schema registry's login needs {key}")))
    };
    let kafkas = || {
        Settings::check(
            &config.clone().set(keys::BOOTSTRAP_SERVERS.name(), "unused"),
            Role::Admin,
        )
    };
    let has = |key| given(config, key).is_some();

    let mut tokens = None;
    let source = given(config, "bearer.auth.credentials.source").unwrap_or_default();
    match &*source.to_ascii_uppercase() {
        "" if !has("bearer.auth.token") => {}
        "" | "STATIC_TOKEN" => {
            let value = secret_header(&format!("Bearer {}", required("bearer.auth.token")?))?;
            headers.insert(header::AUTHORIZATION, value);
        }
        "OAUTHBEARER" => {
            let own = service_config(config)
                .set(keys::SECURITY_PROTOCOL.name(), "sasl_ssl")
                .set(keys::SASL_MECHANISM.name(), "oauthbearer")
                .set(
                    keys::SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL.name(),
                    required("bearer.auth.issuer.endpoint.url")?,
                )
                .set(
                    keys::SASL_OAUTHBEARER_CLIENT_ID.name(),
                    required("bearer.auth.client.id")?,
                )
                .set(
                    keys::SASL_OAUTHBEARER_CLIENT_SECRET.name(),
                    required("bearer.auth.client.secret")?,
                )
                .set(
                    keys::SASL_OAUTHBEARER_SCOPE.name(),
                    given(config, "bearer.auth.scope").unwrap_or_default(),
                );
            tokens = Some(AccessTokens::new(&Settings::check(&own, Role::Admin)?)?);
        }
        "SASL_OAUTHBEARER_INHERIT" => tokens = Some(AccessTokens::new(&kafkas()?)?),
        _ => {
            let allowed = "STATIC_TOKEN, OAUTHBEARER or SASL_OAUTHBEARER_INHERIT";
            return Err(not_allowed(
                "bearer.auth.credentials.source",
                source,
                allowed,
            ));
        }
    }
    let source = given(config, "basic.auth.credentials.source").unwrap_or_default();
    let user_info = match &*source.to_ascii_uppercase() {
        "" | "URL" => given(config, "basic.auth.user.info").map(String::from),
        "USER_INFO" => Some(required("basic.auth.user.info")?.into()),
        "SASL_INHERIT" => {
            let settings = kafkas()?;
            let (user, password) = crate::security::sasl::user_and_password(
                &settings,
                &jaas::client_options(&settings)?,
            )?;
            Some(format!("{user}:{password}"))
        }
        _ => {
            return Err(not_allowed(
                "basic.auth.credentials.source",
                source,
                "URL, USER_INFO or SASL_INHERIT",
            ));
        }
    };
    if let Some(user_info) = user_info {
        headers
            .entry(header::AUTHORIZATION)
            .or_insert(basic(&user_info)?);
    }
    Ok((headers, tokens))
}

fn split_user_info(text: &str) -> Result<(HttpUrl, Option<String>)> {
    let (scheme, rest) = text.split_once("://").unwrap_or_default();
    let (user_info, place) = match rest.rsplit_once('@') {
        Some((user_info, place)) => (
            Some(percent_decode_str(user_info).decode_utf8_lossy().into()),
            place,
        ),
        None => (None, rest),
    };
    let url = HttpUrl::parse(&format!("{}://{place}", scheme.to_ascii_lowercase()));
    // Nothing is quoted: a comma in a password splits it into what looks like two URLs.
    let refusal = || {
        invalid("schema.registry.url must be a list of URLs that start with http:// or https://")
    };
    Ok((url.ok_or_else(refusal)?, user_info))
}

fn basic(user_info: &str) -> Result<HeaderValue> {
    secret_header(&format!("Basic {}", BASE64.encode(user_info)))
}

fn secret_header(text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text).map_err(|_| {
        invalid("a bearer.auth setting or a token has characters that no HTTP header may have")
    })?;
    value.set_sensitive(true);
    Ok(value)
}
