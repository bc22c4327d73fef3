//! Tokens from an OAuth server: for a secret (RFC 6749, 4.4), for an assertion that stands in for
//! the secret (RFC 7523, KIP-1258), or for an assertion that is itself the grant (KIP-1139).

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::{Request, StatusCode, header};
use serde_json::Value;

use super::{
    assertion::AssertionSource,
    token::{Token, TokenSource, no_token},
};
use crate::{
    config::{Settings, invalid, jaas::JaasOptions, keys},
    error::{BoxError, Result, deeper_causes},
    route::Route,
    runtime::Runtime,
    security::{
        Problem, SaslError, Tls,
        http::{HttpClient, HttpUrl, login_tls_settings},
    },
};

const LARGEST_REPLY: usize = 1 << 20;
const JWT_BEARER_GRANT: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
const JWT_BEARER_CLIENT: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

pub(super) struct TokenEndpoint {
    client: HttpClient,
    /// The fields that every request has.
    form: Vec<(&'static str, String)>,
    proof: ClientProof,
}

enum ClientProof {
    /// The value of the header `Authorization`.
    Secret(String),
    Assertion {
        field: &'static str,
        source: AssertionSource,
    },
}

impl TokenEndpoint {
    pub(super) fn new(url: &str, settings: &Settings, options: &JaasOptions) -> Result<Self> {
        let url = HttpUrl::parse(url).ok_or_else(|| {
            invalid("sasl.oauthbearer.token.endpoint.url must be an https, http or file URL, without a password")
        })?;
        let load_tls = || Tls::new(&login_tls_settings(settings, options)?);
        let client = HttpClient::new(url, Route::to_services(settings), load_tls)?;

        let given = |key: keys::ConfigKey<Option<String>>, option: &str| {
            settings.get(key).or_else(|| options.get(option).cloned())
        };
        let is_jwt_bearer = settings.get(keys::SASL_OAUTHBEARER_GRANT_TYPE) == JWT_BEARER_GRANT
            || settings.get(keys::SASL_OAUTHBEARER_JWT_RETRIEVER_CLASS) == "JwtBearerJwtRetriever";
        let grant = if is_jwt_bearer {
            JWT_BEARER_GRANT
        } else {
            "client_credentials"
        };
        let mut form = vec![("grant_type", grant.to_owned())];
        if let Some(scope) = given(keys::SASL_OAUTHBEARER_SCOPE, "scope") {
            form.push(("scope", scope));
        }
        let proof = match AssertionSource::new(settings)? {
            Some(source) if is_jwt_bearer => ClientProof::Assertion {
                field: "assertion",
                source,
            },
            Some(source) => {
                form.push(("client_assertion_type", JWT_BEARER_CLIENT.into()));
                if let Some(id) = given(keys::SASL_OAUTHBEARER_CLIENT_ID, "clientId") {
                    form.push(("client_id", id));
                }
                ClientProof::Assertion {
                    field: "client_assertion",
                    source,
                }
            }
            None if is_jwt_bearer => {
                return Err(invalid(format_args!(
                    "the jwt-bearer grant needs an assertion: set {} or {}",
                    keys::ASSERTION_PRIVATE_KEY_FILE.name(),
                    keys::ASSERTION_FILE.name()
                )));
            }
            None => ClientProof::Secret(authorization(settings, options)?),
        };
        Ok(Self {
            client,
            form,
            proof,
        })
    }

    async fn request(&self, runtime: &Runtime) -> Result<Request<Bytes>, SaslError> {
        let mut form = self.form.clone();
        let mut request = Request::post(self.client.url().path())
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        match &self.proof {
            ClientProof::Secret(value) => request = request.header(header::AUTHORIZATION, value),
            ClientProof::Assertion { field, source } => {
                form.push((field, source.get(runtime).await?))
            }
        }
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();
        request.body(body.into()).map_err(no_token)
    }

    /// Of the reply only the standard fields for errors are ever quoted, since the rest may hold a
    /// token.
    fn token_from(&self, status: StatusCode, body: &[u8]) -> Result<Token, SaslError> {
        let reply: Value = serde_json::from_slice(body).unwrap_or_default();
        let text = |field: &str| reply[field].as_str().filter(|text| !text.trim().is_empty());
        // Google answers an assertion that has a `target_audience` with an `id_token` alone.
        if status.is_success()
            && let Some(token) = text("access_token").or(text("id_token"))
        {
            // Some servers put the number in quotes.
            let seconds = reply["expires_in"]
                .as_u64()
                .or_else(|| text("expires_in")?.parse().ok());
            return Ok(Token::new(token).expires_in(Duration::from_secs(seconds.unwrap_or(0))));
        }
        let url = self.client.url();
        let mut cause = format!("the token endpoint at {url} answered {status} and no token");
        for reason in [text("error"), text("error_description")]
            .into_iter()
            .flatten()
        {
            cause = format!("{cause}: {reason}");
        }
        if ![StatusCode::BAD_REQUEST, StatusCode::UNAUTHORIZED].contains(&status) {
            return Err(no_token(cause));
        }
        Err(match &self.proof {
            ClientProof::Secret(_) => SaslError::new(
                Problem::WrongCredentials,
                cause,
                "Check the client's id, secret and scope, in sasl.jaas.config or the sasl.oauthbearer settings",
            ),
            ClientProof::Assertion { source, .. } => source.refused(&cause),
        })
    }
}

impl TokenSource for TokenEndpoint {
    fn fetch<'a>(
        &'a self,
        runtime: &'a Runtime,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Token, SaslError>> {
        Box::pin(async move {
            let unreachable = |cause: BoxError| {
                let (url, deeper) = (self.client.url(), deeper_causes(&*cause));
                no_token(format!("the token endpoint at {url}: {cause}{deeper}"))
            };
            let request = self.request(runtime).await?;
            let reply = self
                .client
                .send(runtime, request, LARGEST_REPLY, deadline)
                .await
                .map_err(unreachable)?;
            self.token_from(reply.status(), reply.body())
        })
    }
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
