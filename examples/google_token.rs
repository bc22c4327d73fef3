//! Lists the topics of Google Cloud's Managed Service for Apache Kafka, with the application's
//! default credentials.
//!
//! `cargo run --example google_token -- BOOTSTRAP_ADDRESS PRINCIPAL_EMAIL`

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ottla::{BoxError, Config, Token, TokenProvider, admin::Admin};
use serde_json::json;
use tokio::process::Command;

/// `gcloud` does not say when its token expires, so little is assumed.
const LIFETIME: Duration = Duration::from_secs(180);

struct GoogleTokens {
    principal: String,
}

impl TokenProvider for GoogleTokens {
    /// Google's brokers want the access token inside something that looks like a JWT.
    async fn token(&self) -> Result<Token, BoxError> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        let header = json!({"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"});
        let claims = json!({"iat": now, "exp": now + LIFETIME.as_secs(), "scope": "kafka", "sub": self.principal});
        let parts = [
            header.to_string(),
            claims.to_string(),
            access_token().await?,
        ];
        let token = parts
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part))
            .join(".");
        Ok(Token::new(token).expires_in(LIFETIME))
    }
}

/// A service would ask one of Google's libraries, for the scope `cloud-platform`.
async fn access_token() -> Result<String, BoxError> {
    let mut gcloud = Command::new("gcloud");
    gcloud.args(["auth", "application-default", "print-access-token"]);
    let output = gcloud.kill_on_drop(true).output().await?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut arguments = std::env::args().skip(1);
    let (Some(servers), Some(principal)) = (arguments.next(), arguments.next()) else {
        return Err("usage: google_token BOOTSTRAP_ADDRESS PRINCIPAL_EMAIL".into());
    };
    let config = Config::new(servers)
        .set("security.protocol", "SASL_SSL")
        .set("sasl.mechanism", "OAUTHBEARER")
        .token_provider(GoogleTokens { principal });
    println!(
        "{:#?}",
        Admin::builder(&config)
            .connect()
            .await?
            .list_topics()
            .await?
    );
    Ok(())
}
