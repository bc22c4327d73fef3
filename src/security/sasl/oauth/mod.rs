//! OAUTHBEARER (RFC 7628, KIP-255): which source gives the tokens, and how they are sent.

#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
mod access_tokens;
#[cfg(feature = "oidc")]
mod assertion;
#[cfg(feature = "oidc")]
mod endpoint;
mod token;

use std::sync::Arc;

use bytes::Bytes;

#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
pub(crate) use self::access_tokens::AccessTokens;
pub(super) use self::token::TokenSource;
pub use self::token::{Token, TokenProvider};
use self::token::{TokenFile, no_token};
use super::{SaslError, SaslLogin, SaslMechanism, cache::CredentialCache};
use crate::{
    config::{Settings, invalid, jaas::JaasOptions, keys, redacted},
    error::{BoxError, Result},
    security::Problem,
};

/// The class by which AWS's files ask for tokens that are signed with IAM's credentials.
const IAM_HANDLER: &str = "IAMOAuthBearerLoginCallbackHandler";

pub(super) struct Bearer {
    source: Arc<dyn TokenSource>,
    extensions: Vec<(String, String)>,
    /// The first message of a login, which holds the token.
    message: CredentialCache<Bytes>,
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
            message: CredentialCache::new(|_| no_token("no token came in time")),
        })
    }

    fn first_message(&self, token: &Token) -> Result<Bytes, String> {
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
        Ok(format!("n,,\x01auth=Bearer {}\x01{extensions}\x01", token.value).into())
    }
}

impl SaslMechanism for Bearer {
    fn name(&self) -> &str {
        "OAUTHBEARER"
    }

    async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result<(), BoxError> {
        let (runtime, deadline) = (login.runtime, login.credentials_deadline);
        let mut has_cached_origin = false;
        let fetch = async {
            let token = self.source.fetch(runtime, deadline).await?;
            has_cached_origin = token.has_cached_origin;
            Ok((
                self.first_message(&token).map_err(no_token)?,
                token.lifetime,
            ))
        };
        let message = self.message.get(runtime, deadline, fetch).await?;
        let outcome = present(login, message.value).await;
        if outcome.as_ref().is_err_and(SaslError::is_rejection) {
            self.source.forget().await;
        }
        match self
            .message
            .settle(message.was_cached || has_cached_origin, outcome)
            .await
        {
            Err(error) if error.0.problem == Problem::NoCredentials => Err(no_token(error).into()),
            other => Ok(other?),
        }
    }

    fn remedy(&self) -> &str {
        self.source.remedy()
    }
}

async fn present(login: &mut SaslLogin<'_>, message: Bytes) -> Result<(), SaslError> {
    let challenge = login.exchange(message).await?;
    if challenge.is_empty() {
        return Ok(());
    }
    // A challenge is a rejection (RFC 7628, 3.2.2). The broker sends its error code once the client
    // has acknowledged it.
    login.exchange(vec![1]).await?;
    Err(no_token(format_args!(
        "the broker rejected the token: {}",
        String::from_utf8_lossy(&challenge)
    )))
}

#[cfg_attr(
    not(any(feature = "oidc", feature = "msk-iam")),
    expect(unused_variables)
)]
fn source(settings: &Settings, options: &JaasOptions) -> Result<Arc<dyn TokenSource>> {
    if let Some(provider) = settings.attached::<Arc<dyn TokenSource>>() {
        return Ok(provider.clone());
    }
    if settings.names_handler(IAM_HANDLER) {
        #[cfg(feature = "msk-iam")]
        return Ok(Arc::new(super::aws::IamTokens::new(settings, options)?));
        #[cfg(not(feature = "msk-iam"))]
        return Err(crate::security::missing_feature(IAM_HANDLER, "msk-iam"));
    }
    let url = settings.get(keys::SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL).ok_or_else(|| {
        invalid("OAUTHBEARER needs tokens: set sasl.oauthbearer.token.endpoint.url, or call `Config::token_provider`")
    })?;
    match url.strip_prefix("file:") {
        Some(path) => Ok(Arc::new(TokenFile(
            path.strip_prefix("//").unwrap_or(path).into(),
        ))),
        #[cfg(feature = "oidc")]
        None => Ok(Arc::new(endpoint::TokenEndpoint::new(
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

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicU32, Ordering},
        time::Duration,
    };

    use super::*;
    use crate::{
        config::Config,
        runtime::{self, Runtime},
        security::{Failure, Sasl, sasl::tests},
        types::Role,
    };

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

    fn bearer() -> Sasl {
        let config = Config::new("a:1").set("sasl.mechanism", "OAUTHBEARER").set(
            "sasl.jaas.config",
            "M required extension_logicalCluster=lkc-1;",
        );
        tests::sasl(config.token_provider(TwoTokens::default())).unwrap()
    }

    async fn log_in(bearer: &Sasl, after_seconds: u64, accepts: bool) -> Result<String, Failure> {
        runtime::sleep(Duration::from_secs(after_seconds)).await;
        tests::log_in(bearer, accepts).await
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
        let failure = file
            .fetch(&Runtime::system().unwrap(), runtime::now())
            .await
            .unwrap_err()
            .0;
        assert!(
            failure.cause().starts_with("cannot read [hidden]"),
            "{failure}"
        );
    }

    #[tokio::test]
    async fn nothing_in_a_token_can_add_fields_to_the_message() {
        let config = Config::new("a:1").token_provider(TwoTokens::default());
        let bearer =
            Bearer::new(&config.resolve(Role::Admin).unwrap(), &JaasOptions::new()).unwrap();
        for token in [
            Token::new("a\x01b=c"),
            Token::new("a").extension("b", "c\x01"),
            Token::new("a").extension("auth", "c"),
        ] {
            assert!(bearer.first_message(&token).is_err());
        }
    }
}
