//! OAUTHBEARER, with tokens from the application, a file, and a local token server.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, SystemTime},
};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ottla::{
    BoxError, Config, Metric, Producer, Record, Token, TokenProvider,
    diagnosis::{Problem, Stage},
};
use support::Result;

use crate::{
    sasl::outlast_two_sessions,
    secured::{SESSION, Secured, assert_fails},
};

crate::on_secured_kafka!(
    a_token_can_come_from_the_application_or_a_file,
    a_session_is_renewed_with_a_fresh_token_before_the_old_one_expires,
    a_failed_renewal_is_healed_by_a_new_connection,
    an_expired_token_is_rejected_at_once,
    #[cfg(feature = "oidc")]
    client_credentials_get_a_token_from_the_endpoint,
);

/// An unsigned token, which is what a broker checks by default.
pub fn token_for_alice(lifetime: Duration) -> String {
    let expiry = (SystemTime::now() + lifetime)
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap()
        .as_secs_f64();
    let parts = [
        r#"{"alg":"none"}"#.to_owned(),
        format!(r#"{{"sub":"alice","exp":{expiry:.3}}}"#),
        String::new(),
    ];
    parts
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part))
        .join(".")
}

struct Provider<F>(F);

impl<F: Fn() -> Token + Send + Sync + 'static> TokenProvider for Provider<F> {
    async fn token(&self) -> std::result::Result<Token, BoxError> {
        Ok(self.0())
    }
}

pub fn bearer(kafka: &Secured, listener: &str) -> Config {
    kafka.config(listener).set("sasl.mechanism", "OAUTHBEARER")
}

pub const HOUR: Duration = Duration::from_secs(3600);

async fn a_token_can_come_from_the_application_or_a_file(kafka: &Secured) -> Result {
    let provider =
        Provider(|| Token::new(token_for_alice(HOUR)).extension("logicalCluster", "lkc-1"));
    kafka
        .round_trip(&bearer(kafka, "SASLTLS").token_provider(provider))
        .await?;

    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, token_for_alice(HOUR) + "\n")?;
    let url = format!("file://{}", file.path().display());
    kafka
        .round_trip(&bearer(kafka, "SASL").set("sasl.oauthbearer.token.endpoint.url", url))
        .await
}

async fn a_session_is_renewed_with_a_fresh_token_before_the_old_one_expires(
    kafka: &Secured,
) -> Result {
    let provider = Provider(|| Token::new(token_for_alice(SESSION)).expires_in(SESSION));
    outlast_two_sessions(
        &kafka.bed,
        &bearer(kafka, "RENEWING").token_provider(provider),
    )
    .await
}

async fn a_failed_renewal_is_healed_by_a_new_connection(kafka: &Secured) -> Result {
    let bad_tokens = Arc::new(AtomicU32::new(0));
    let left = bad_tokens.clone();
    let provider = Provider(move || match left.swap(0, Ordering::Relaxed) {
        0 => Token::new(token_for_alice(HOUR)),
        _ => Token::new(token_for_alice(Duration::ZERO)),
    });
    let topic = kafka.bed.topic("renewing", 1).await;
    let producer = Producer::builder(&bearer(kafka, "RENEWING").token_provider(provider))
        .connect()
        .await?;
    producer.send(&topic, Record::new(b"before")).await?.await?;
    tokio::time::sleep(SESSION).await;
    bad_tokens.store(1, Ordering::Relaxed);
    assert_eq!(
        producer
            .send(&topic, Record::new(b"after"))
            .await?
            .await?
            .offset(),
        Some(1)
    );
    assert_eq!(producer.metrics().get(Metric::ConnectionFailures), 1);
    Ok(())
}

async fn an_expired_token_is_rejected_at_once(kafka: &Secured) -> Result {
    let config = bearer(kafka, "SASL")
        .token_provider(Provider(|| Token::new(token_for_alice(Duration::ZERO))));
    assert_fails(
        &config,
        Stage::Sasl,
        Problem::WrongCredentials,
        &["invalid_token", "expiry"],
    )
    .await;
    Ok(())
}

#[cfg(feature = "oidc")]
async fn client_credentials_get_a_token_from_the_endpoint(kafka: &Secured) -> Result {
    let (url, issued) = start_token_server(kafka).await?;
    let root = kafka.files.path("root.crt");
    let endpoint = bearer(kafka, "SASLTLS").set("sasl.oauthbearer.token.endpoint.url", &url);

    let jaas = format!(
        "OAuthBearerLoginModule required clientId='shop' clientSecret='hunter2' scope='kafka write' \
         extension_logicalCluster='lkc-1' ssl.truststore.location='{root}' ssl.truststore.type='PEM';"
    );
    let handler =
        "org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler";
    kafka
        .round_trip(
            &endpoint
                .clone()
                .set("sasl.jaas.config", jaas)
                .set("sasl.login.callback.handler.class", handler),
        )
        .await?;
    assert_eq!(
        issued.load(Ordering::Relaxed),
        2,
        "one token for each client, however many connections it has"
    );

    let untrusting = endpoint
        .set("sasl.oauthbearer.method", "oidc")
        .set("sasl.oauthbearer.client.id", "shop")
        .set("sasl.oauthbearer.client.secret", "hunter2")
        .set("sasl.oauthbearer.scope", "kafka write");
    let librdkafka = untrusting.clone().set("https.ca.location", root);
    kafka.round_trip(&librdkafka).await?;

    let untrusting = untrusting.set("https.ca.location", kafka.files.path("selfsigned.crt"));
    assert_fails(
        &untrusting,
        Stage::Sasl,
        Problem::NoToken,
        &["UnknownIssuer", "https.ca.location"],
    )
    .await;
    let wrong_path = librdkafka
        .clone()
        .set("sasl.oauthbearer.token.endpoint.url", url + "s");
    assert_fails(
        &wrong_path,
        Stage::Sasl,
        Problem::NoToken,
        &["404 Not Found"],
    )
    .await;
    let wrong_secret = librdkafka.set("sasl.oauthbearer.client.secret", "hunter22");
    assert_fails(
        &wrong_secret,
        Stage::Sasl,
        Problem::WrongCredentials,
        &["401", "invalid_client", "secret"],
    )
    .await;
    Ok(())
}

/// Gives its URL and the count of tokens issued.
#[cfg(feature = "oidc")]
async fn start_token_server(kafka: &Secured) -> Result<(String, Arc<AtomicU32>)> {
    let issued = Arc::new(AtomicU32::new(0));
    let count = issued.clone();
    let answer = move |call: crate::web::Call| {
        let expected =
            serde_json::json!({"grant_type": "client_credentials", "scope": "kafka write"});
        if !call.head.starts_with("POST /token ") {
            (404, "<h1>hunter2</h1>".to_owned())
        } else if !call
            .head
            .contains("authorization: Basic c2hvcDpodW50ZXIy\r\n")
        {
            (401, r#"{"error":"invalid_client"}"#.to_owned())
        } else if serde_json::json!(call.form) != expected {
            (400, r#"{"error":"invalid_request"}"#.to_owned())
        } else {
            count.fetch_add(1, Ordering::Relaxed);
            let token = token_for_alice(HOUR);
            (
                200,
                format!(r#"{{"access_token":"{token}","token_type":"Bearer","expires_in":3600}}"#),
            )
        }
    };
    let url = crate::web::serve(Some(&kafka.files.path("broker.pem")), answer).await?;
    Ok((url + "/token", issued))
}
