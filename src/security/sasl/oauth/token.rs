//! Tokens, and their two simplest sources: the application and a file.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};

use crate::{
    config::{Config, read_file, redacted},
    error::{BoxError, Error, Result},
    runtime::Runtime,
    security::{Problem, SaslError},
};

/// A source of tokens for `sasl.mechanism=OAUTHBEARER`.
///
/// ```
/// use std::time::Duration;
/// use ottla::{BoxError, Config, Token, TokenProvider};
///
/// struct Vault;
///
/// impl TokenProvider for Vault {
///     async fn token(&self) -> Result<Token, BoxError> {
///         Ok(Token::new("eyJhbGciOi...").expires_in(Duration::from_secs(3600)))
///     }
/// }
///
/// let config = Config::new("kafka-1:9093")
///     .set("security.protocol", "SASL_SSL")
///     .set("sasl.mechanism", "OAUTHBEARER")
///     .token_provider(Vault);
/// ```
#[doc(alias(
    "AuthenticateCallbackHandler",
    "OAuthBearerLoginCallbackHandler",
    "generate_oauth_token"
))]
pub trait TokenProvider: Send + Sync + 'static {
    /// Gets a fresh token. One client makes one call at a time, and drops it at the connection's
    /// setup timeout.
    ///
    /// After an error or a panic the client tries again, and its timeouts quote the cause.
    fn token(&self) -> impl Future<Output = Result<Token, BoxError>> + Send;
}

/// A bearer token. `Debug` hides it.
#[derive(Clone)]
#[doc(alias("OAuthBearerToken", "OAuthToken"))]
pub struct Token {
    pub(super) value: String,
    pub(super) lifetime: Duration,
    pub(super) extensions: Vec<(String, String)>,
    /// Whether it was made from cached credentials, so that its rejection is not final.
    pub(in crate::security::sasl) has_cached_origin: bool,
}

impl Token {
    /// A token that serves one login, unless [`expires_in`](Self::expires_in) says more.
    pub fn new(value: impl Into<String>) -> Self {
        Self {
            value: value.into(),
            lifetime: Duration::ZERO,
            extensions: Vec::new(),
            has_cached_origin: false,
        }
    }

    /// For how long from now the token is valid. The client uses it for four fifths of that.
    #[must_use]
    pub fn expires_in(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    /// Adds a SASL extension, such as Confluent Cloud's `logicalCluster`.
    #[must_use]
    pub fn extension(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.extensions.push((name.into(), value.into()));
        self
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token")
            .field("lifetime", &self.lifetime)
            .finish_non_exhaustive()
    }
}

impl Config {
    /// Gives the tokens for `sasl.mechanism=OAUTHBEARER`, in place of
    /// `sasl.oauthbearer.token.endpoint.url`.
    #[must_use]
    pub fn token_provider(self, provider: impl TokenProvider) -> Self {
        self.attach(Arc::new(provider) as Arc<dyn TokenSource>)
    }
}

/// Any origin of tokens, with its type erased.
pub(in crate::security::sasl) trait TokenSource: Send + Sync {
    /// The caller drops it at `deadline`.
    fn fetch<'a>(
        &'a self,
        runtime: &'a Runtime,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Token, SaslError>>;

    /// Drops whatever the last token was made from, since a broker has rejected that.
    fn forget(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    fn remedy(&self) -> &str {
        "Check the token's issuer, audience, scope and expiry against what the broker expects"
    }
}

impl<P: TokenProvider> TokenSource for P {
    fn fetch<'a>(&'a self, _: &'a Runtime, _: Instant) -> BoxFuture<'a, Result<Token, SaslError>> {
        const NAME: &str = "the token provider";
        Box::pin(async {
            let error = match AssertUnwindSafe(async { self.token().await })
                .catch_unwind()
                .await
            {
                Ok(Ok(token)) => return Ok(token),
                Ok(Err(cause)) => Error::from_application(NAME, cause),
                Err(panic) => Error::from_panic(NAME, &*panic),
            };
            Err(no_token(format_args!("{error:#}")))
        })
    }
}

/// A file that another process keeps fresh, as Kubernetes does for service accounts.
pub(super) struct TokenFile(pub(super) String);

impl TokenSource for TokenFile {
    fn fetch<'a>(
        &'a self,
        runtime: &'a Runtime,
        _: Instant,
    ) -> BoxFuture<'a, Result<Token, SaslError>> {
        Box::pin(async move { Ok(Token::new(read_token(runtime, &self.0).await?)) })
    }
}

pub(super) async fn read_token(runtime: &Runtime, path: &str) -> Result<String, SaslError> {
    let owned = PathBuf::from(path);
    let bytes = runtime
        .spawn_blocking(move || read_file(&owned))
        .await
        .map_err(no_token)?
        .map_err(|cause| no_token(format_args!("cannot read {}: {cause}", redacted(path))))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned())
}

pub(super) fn no_token(cause: impl fmt::Display) -> SaslError {
    let remedy = "Check the token provider, or sasl.oauthbearer.token.endpoint.url";
    SaslError::new(Problem::NoToken, cause, remedy)
}
