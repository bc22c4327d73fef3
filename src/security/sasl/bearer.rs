//! OAUTHBEARER (RFC 7628, KIP-255): where tokens come from, how long they are kept, and how they
//! are sent.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::Mutex;

use super::{JaasOptions, SaslChannel};
use crate::{
    config::{Config, Settings, invalid, keys, read_file, redacted},
    error::{BoxError, Error, Result},
    runtime::{self, Runtime},
    security::{Failure, Problem, Stage},
};

/// Sessions are renewed from 85% of their lifetime on, so a token that ends its session is by then
/// replaced.
const SHARE_OF_LIFETIME_USED: f64 = 0.8;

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
    value: String,
    lifetime: Duration,
    extensions: Vec<(String, String)>,
}

impl Token {
    /// A token that serves one login, unless [`expires_in`](Self::expires_in) says more.
    pub fn new(value: impl Into<String>) -> Self {
        Self {
            value: value.into(),
            lifetime: Duration::ZERO,
            extensions: Vec::new(),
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
pub(super) trait TokenSource: Send + Sync {
    fn fetch<'a>(&'a self, runtime: &'a Runtime) -> BoxFuture<'a, Result<Token, Failure>>;
}

impl<P: TokenProvider> TokenSource for P {
    fn fetch<'a>(&'a self, _: &'a Runtime) -> BoxFuture<'a, Result<Token, Failure>> {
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
struct TokenFile(PathBuf);

impl TokenSource for TokenFile {
    fn fetch<'a>(&'a self, runtime: &'a Runtime) -> BoxFuture<'a, Result<Token, Failure>> {
        let path = self.0.clone();
        Box::pin(async move {
            let bytes = runtime
                .spawn_blocking(move || read_file(&path))
                .await
                .map_err(no_token)?;
            let path = self.0.to_string_lossy();
            let bytes = bytes.map_err(|cause| {
                no_token(format_args!("cannot read {}: {cause}", redacted(&path)))
            })?;
            Ok(Token::new(encoding_rs::UTF_8.decode(&bytes).0.trim()))
        })
    }
}

pub(super) struct Bearer {
    source: Arc<dyn TokenSource>,
    extensions: Vec<(String, String)>,
    cached: Mutex<Option<CachedToken>>,
}

struct CachedToken {
    message: Vec<u8>,
    stale_at: Instant,
    expires_at: Instant,
}

impl Bearer {
    pub(super) fn new(settings: &Settings, options: &JaasOptions) -> Result<Self> {
        let from_jaas = options
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix("extension_")?, &**value)));
        let listed = settings.get(keys::SASL_OAUTHBEARER_EXTENSIONS);
        let pairs = from_jaas.chain(
            listed
                .iter()
                .map(|pair| pair.split_once('=').unwrap_or((pair, ""))),
        );
        let extensions: Vec<_> = pairs
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        extensions
            .iter()
            .try_for_each(check_extension)
            .map_err(invalid)?;
        Ok(Self {
            source: source(settings, options)?,
            extensions,
            cached: Mutex::new(None),
        })
    }

    pub(super) async fn log_in(
        &self,
        channel: &mut impl SaslChannel,
        runtime: &Runtime,
        token_timeout: Duration,
    ) -> Result<(), Failure> {
        let (message, was_cached) = self
            .message(runtime, runtime::now() + token_timeout)
            .await?;
        let outcome = match channel.exchange(message).await {
            // A challenge is a rejection (RFC 7628, 3.2.2). The broker sends its error code once
            // the client has acknowledged it.
            Ok(challenge) if !challenge.is_empty() => {
                channel.exchange(vec![1]).await.and_then(|_| {
                    let cause = format!(
                        "the broker rejected the token: {}",
                        String::from_utf8_lossy(&challenge)
                    );
                    Err(no_token(cause))
                })
            }
            other => other.map(drop),
        };
        match outcome {
            Err(rejection) if rejection.problem == Problem::WrongCredentials => {
                *self.cached.lock().await = None;
                // A cached token may have been revoked, so only the rejection of a fresh one is
                // final.
                Err(if was_cached {
                    no_token(rejection.cause())
                } else {
                    rejection
                })
            }
            other => other,
        }
    }

    /// The first message, and whether its token came from the cache. A stale token serves while its
    /// source is down.
    async fn message(
        &self,
        runtime: &Runtime,
        deadline: Instant,
    ) -> Result<(Vec<u8>, bool), Failure> {
        let late = || no_token("no token came in time");
        let mut cached = self.cached.lock().await;
        let usable = |cached: &Option<CachedToken>, until: fn(&CachedToken) -> Instant| {
            cached
                .as_ref()
                .filter(|cached| runtime::now() < until(cached))
                .map(|cached| (cached.message.clone(), true))
        };
        if let Some(message) = usable(&cached, |cached| cached.stale_at) {
            return Ok(message);
        }
        let fetched = runtime::timeout_at(deadline, self.source.fetch(runtime))
            .await
            .unwrap_or_else(|| Err(late()));
        match fetched.and_then(|token| self.keep(&token).map_err(no_token)) {
            Ok(fresh) => Ok((cached.insert(fresh).message.clone(), false)),
            Err(failure) => usable(&cached, |cached| cached.expires_at).ok_or(failure),
        }
    }

    fn keep(&self, token: &Token) -> Result<CachedToken, String> {
        if token.value.is_empty() || !token.value.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(
                "the token is empty, or holds spaces or other characters that no token has".into(),
            );
        }
        token.extensions.iter().try_for_each(check_extension)?;
        let extensions = self.extensions.iter().chain(&token.extensions);
        let extensions: String = extensions
            .map(|(name, value)| format!("{name}={value}\x01"))
            .collect();
        let expires_at = runtime::deadline_after(token.lifetime);
        let now = runtime::now();
        Ok(CachedToken {
            message: format!("n,,\x01auth=Bearer {}\x01{extensions}\x01", token.value).into(),
            stale_at: now
                + expires_at
                    .saturating_duration_since(now)
                    .mul_f64(SHARE_OF_LIFETIME_USED),
            expires_at,
        })
    }
}

#[cfg_attr(not(feature = "oidc"), expect(unused_variables))]
fn source(settings: &Settings, options: &JaasOptions) -> Result<Arc<dyn TokenSource>> {
    if let Some(provider) = settings.attached::<Arc<dyn TokenSource>>() {
        return Ok(provider.clone());
    }
    let url = settings.get(keys::SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL).ok_or_else(|| {
        invalid("OAUTHBEARER needs tokens: set sasl.oauthbearer.token.endpoint.url, or call `Config::token_provider`")
    })?;
    match url.strip_prefix("file:") {
        Some(path) => Ok(Arc::new(TokenFile(
            path.strip_prefix("//").unwrap_or(path).into(),
        ))),
        #[cfg(feature = "oidc")]
        None => Ok(Arc::new(super::oidc::TokenEndpoint::new(
            &url, settings, options,
        )?)),
        #[cfg(not(feature = "oidc"))]
        None => Err(crate::security::missing_feature(
            "sasl.oauthbearer.token.endpoint.url",
            "oidc",
        )),
    }
}

fn check_extension((name, value): &(String, String)) -> Result<(), String> {
    let name_is_valid =
        !name.is_empty() && name != "auth" && name.bytes().all(|byte| byte.is_ascii_alphabetic());
    let value_is_valid = !value.is_empty()
        && value
            .bytes()
            .all(|byte| byte.is_ascii_graphic() || byte == b' ');
    if name_is_valid && value_is_valid {
        return Ok(());
    }
    // Without a value, what stands as the name may be a secret that has lost its own name.
    let which = if value.is_empty() {
        "each SASL extension".into()
    } else {
        format!("the SASL extension {:?}", redacted(name))
    };
    Err(format!(
        "{which} must have a name of letters and a value of printable ASCII"
    ))
}

pub(super) fn no_token(cause: impl fmt::Display) -> Failure {
    let remedy = "Check the token provider, or sasl.oauthbearer.token.endpoint.url";
    Failure::new(Stage::Sasl, Problem::NoToken, cause, remedy)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use bytes::Bytes;

    use super::*;
    use crate::types::Role;

    /// Gives the tokens `t1` and `t2`, which last 100 s, and then fails.
    #[derive(Default)]
    struct TwoTokens(AtomicU32);

    impl TokenProvider for TwoTokens {
        async fn token(&self) -> Result<Token, BoxError> {
            match self.0.fetch_add(1, Ordering::Relaxed) + 1 {
                count @ ..=2 => {
                    Ok(Token::new(format!("t{count}")).expires_in(Duration::from_secs(100)))
                }
                3 | 4 => Err("the vault is sealed".into()),
                _ => panic!("out of order"),
            }
        }
    }

    struct FakeBroker {
        accepts: bool,
        heard: String,
    }

    impl SaslChannel for FakeBroker {
        async fn exchange(&mut self, message: Vec<u8>) -> Result<Bytes, Failure> {
            self.heard = String::from_utf8(message).unwrap();
            self.accepts.then(Bytes::new).ok_or(Failure::new(
                Stage::Sasl,
                Problem::WrongCredentials,
                "no",
                "",
            ))
        }
    }

    fn bearer() -> Bearer {
        let config = Config::new("a:1").token_provider(TwoTokens::default());
        let options = JaasOptions::from([("extension_logicalCluster".into(), "lkc-1".into())]);
        Bearer::new(&config.resolve(Role::Admin).unwrap(), &options).unwrap()
    }

    async fn log_in(bearer: &Bearer, after_seconds: u64, accepts: bool) -> Result<String, Failure> {
        runtime::sleep(Duration::from_secs(after_seconds)).await;
        let mut broker = FakeBroker {
            accepts,
            heard: String::new(),
        };
        bearer
            .log_in(
                &mut broker,
                &Runtime::system().unwrap(),
                Duration::from_secs(1),
            )
            .await
            .map(|()| broker.heard)
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_is_replaced_before_it_expires_but_serves_while_its_source_is_down() {
        let bearer = bearer();
        for (after, token) in [(0, "t1"), (79, "t1"), (2, "t2"), (90, "t2")] {
            let expected = format!("n,,\x01auth=Bearer {token}\x01logicalCluster=lkc-1\x01\x01");
            assert_eq!(log_in(&bearer, after, true).await.unwrap(), expected);
        }
        for cause in [
            "the token provider failed: the vault is sealed",
            "the token provider panicked: out of order",
        ] {
            let failure = log_in(&bearer, 11, true).await.unwrap_err();
            assert_eq!(
                (failure.problem(), failure.cause()),
                (Problem::NoToken, cause)
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_rejection_of_a_fresh_token_is_final() {
        let bearer = bearer();
        log_in(&bearer, 0, true).await.unwrap();
        assert_eq!(
            log_in(&bearer, 1, false).await.unwrap_err().problem(),
            Problem::NoToken
        );
        assert_eq!(
            log_in(&bearer, 1, false).await.unwrap_err().problem(),
            Problem::WrongCredentials
        );
    }

    #[tokio::test]
    async fn a_token_in_place_of_its_files_path_is_not_quoted() {
        let file = TokenFile("eyJhbGciOiJub25lIn0.eyJzdWIiOiJhIn0.hunter2".into());
        let failure = file.fetch(&Runtime::system().unwrap()).await.unwrap_err();
        assert!(
            failure.cause().starts_with("cannot read [hidden]"),
            "{failure}"
        );
    }

    #[tokio::test]
    async fn nothing_in_a_token_can_add_fields_to_the_message() {
        for token in [
            Token::new("a\x01b=c"),
            Token::new("a").extension("b", "c\x01"),
            Token::new("a").extension("auth", "c"),
        ] {
            assert!(bearer().keep(&token).is_err());
        }
    }
}
