//! Logins to Amazon MSK with IAM: the mechanism AWS_MSK_IAM, and tokens for OAUTHBEARER. Both send
//! a presigned request, which the broker has AWS check.

mod credentials;
mod host;
mod presign;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64_URL, Engine};
use futures_util::future::BoxFuture;
use reqsign_aws_v4::Credential;
use serde_json::{Map, Value};

use self::{
    credentials::{AwsCredentialSources, no_credentials},
    host::AwsHost,
    presign::{ACTION, PresignedConnect},
};
use super::{
    SaslError, SaslLogin, SaslMechanism, Token,
    cache::{CredentialCache, Lent},
    oauth::TokenSource,
};
use crate::{
    config::{Settings, jaas::JaasOptions, keys},
    error::{BoxError, Result},
    runtime::{self, Runtime},
    security::http::USER_AGENT,
};

const CHECK_POLICY: &str = "Check that the IAM policy allows kafka-cluster:Connect on this cluster, and the credentials, the region and this machine's clock";

/// Keys without an expiry are looked up again this often, since files are rotated.
const STATIC_KEYS_LIFETIME: Duration = Duration::from_secs(300);

/// What both kinds of login share.
struct IamSigner {
    host: AwsHost,
    sources: AwsCredentialSources,
    cache: CredentialCache<Credential>,
    /// From `sasl.aws.region`.
    region: Option<String>,
    bootstrap_region: Option<String>,
}

impl IamSigner {
    fn new(settings: &Settings, options: &JaasOptions) -> Result<Self> {
        let bootstrap = settings.get(keys::BOOTSTRAP_SERVERS);
        Ok(Self {
            host: AwsHost::new(settings, options)?,
            sources: AwsCredentialSources::new(options)?,
            cache: CredentialCache::new(|cause| no_credentials(cause)),
            region: settings.get(keys::SASL_AWS_REGION),
            bootstrap_region: bootstrap.iter().find_map(|(host, _)| region_in(host)),
        })
    }

    /// `broker` is `None` for a token, which serves all brokers.
    async fn sign(
        &self,
        runtime: &Runtime,
        broker: Option<&str>,
        deadline: Instant,
    ) -> Result<Lent<PresignedConnect>, SaslError> {
        let context = self.host.context(runtime);
        let in_names = broker.and_then(region_in).or(self.bootstrap_region.clone());
        let region = match self.region.clone().or(in_names) {
            Some(region) => region,
            None => self.sources.region(&context).await?,
        };
        let fetch = async {
            let credential = self.sources.fetch(&context, &region).await?;
            let lifetime = time_left(&credential, runtime).unwrap_or(STATIC_KEYS_LIFETIME);
            if lifetime.is_zero() {
                return Err(no_credentials("the credentials have expired"));
            }
            Ok((credential, lifetime))
        };
        let Lent {
            value: credential,
            was_cached,
        } = self.cache.get(runtime, deadline, fetch).await?;
        let host = broker.map_or_else(|| format!("kafka.{region}.amazonaws.com"), String::from);
        let longest = time_left(&credential, runtime);
        let value =
            PresignedConnect::new(host, &region, &credential, runtime.wall_clock_ms(), longest)
                .map_err(no_credentials)?;
        Ok(Lent { value, was_cached })
    }
}

fn time_left(credential: &Credential, runtime: &Runtime) -> Option<Duration> {
    let seconds = credential.expires_in?.as_second() - runtime.wall_clock_ms() / 1000;
    Some(Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

/// As in `b-1.shop.x7.c2.kafka.eu-west-1.amazonaws.com`. A cluster's own name comes earlier, and
/// may look like a region too.
fn region_in(host: &str) -> Option<String> {
    let is_region = |label: &&str| match Vec::from_iter(label.split('-'))[..] {
        [country, ref place @ .., number] => {
            const DIRECTIONS: [&str; 5] = ["north", "south", "east", "west", "central"];
            const AREAS: &str = "af ap ca cn eu eusc il me mx sa us";
            AREAS.split(' ').any(|area| area == country)
                && place
                    .iter()
                    .any(|word| DIRECTIONS.iter().any(|it| word.starts_with(it)))
                && number.parse::<u8>().is_ok()
        }
        _ => false,
    };
    host.to_ascii_lowercase()
        .rsplit('.')
        .find(is_region)
        .map(String::from)
}

pub(super) struct MskIam(IamSigner);

impl MskIam {
    pub(super) fn new(settings: &Settings, options: &JaasOptions) -> Result<Self> {
        IamSigner::new(settings, options).map(Self)
    }
}

impl SaslMechanism for MskIam {
    fn name(&self) -> &str {
        "AWS_MSK_IAM"
    }

    async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result<(), BoxError> {
        let Lent {
            value: request,
            was_cached,
        } = self
            .0
            .sign(
                login.runtime,
                Some(login.broker.host),
                login.credentials_deadline,
            )
            .await?;
        let mut fields = Map::new();
        for (name, value) in [
            ("version", "2020_10_22"),
            ("host", &request.host),
            ("user-agent", USER_AGENT),
            ("action", ACTION),
        ] {
            fields.insert(name.into(), value.into());
        }
        for (name, value) in request.parameters {
            fields.insert(name.to_ascii_lowercase(), value.into());
        }
        let outcome = login.exchange(Value::Object(fields).to_string()).await;
        self.0.cache.settle(was_cached, outcome).await?;
        Ok(())
    }

    fn remedy(&self) -> &str {
        CHECK_POLICY
    }
}

pub(super) struct IamTokens(IamSigner);

impl IamTokens {
    pub(super) fn new(settings: &Settings, options: &JaasOptions) -> Result<Self> {
        IamSigner::new(settings, options).map(Self)
    }
}

impl TokenSource for IamTokens {
    fn fetch<'a>(
        &'a self,
        runtime: &'a Runtime,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Token, SaslError>> {
        Box::pin(async move {
            // Ahead of the caller's deadline, so that older credentials can still serve.
            let deadline = deadline - deadline.saturating_duration_since(runtime::now()) / 10;
            let request = self.0.sign(runtime, None, deadline).await?;
            let url = request.value.url_with(("User-Agent", USER_AGENT));
            let mut token = Token::new(BASE64_URL.encode(url)).expires_in(request.value.lifetime);
            token.has_cached_origin = request.was_cached;
            Ok(token)
        })
    }

    fn forget(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.0.cache.forget())
    }

    fn remedy(&self) -> &str {
        CHECK_POLICY
    }
}
