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
fn token_for_alice(lifetime: Duration) -> String {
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

fn bearer(kafka: &Secured, listener: &str) -> Config {
    kafka.config(listener).set("sasl.mechanism", "OAUTHBEARER")
}

const HOUR: Duration = Duration::from_secs(3600);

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
    outlast_two_sessions(kafka, &bearer(kafka, "RENEWING").token_provider(provider)).await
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
    let (url, issued) = token_server::start(kafka).await?;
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

#[cfg(feature = "oidc")]
mod token_server {
    use tokio::{
        io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
        net::TcpListener,
    };
    use tokio_rustls::{
        TlsAcceptor,
        rustls::{
            ServerConfig,
            pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        },
    };

    use super::*;

    /// Serves HTTPS until the test ends. Gives its URL and the count of tokens issued.
    #[allow(deprecated, reason = "ring is the provider that the client has")]
    pub async fn start(kafka: &Secured) -> Result<(String, Arc<AtomicU32>)> {
        let pem = kafka.files.path("broker.pem");
        let chain = CertificateDer::pem_file_iter(&pem)?
            .map(|it| it.unwrap())
            .collect();
        let tls = ServerConfig::builder_with_provider(Arc::new(
            tokio_rustls::rustls::crypto::ring::default_provider(),
        ))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(&pem)?)?;
        let (tls, listener) = (
            TlsAcceptor::from(Arc::new(tls)),
            TcpListener::bind("127.0.0.1:0").await?,
        );
        let (url, issued) = (
            format!("https://{}/token", listener.local_addr()?),
            Arc::new(AtomicU32::new(0)),
        );
        let count = issued.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                if let Ok(socket) = tls.accept(socket).await {
                    let _ = answer(socket, &count).await;
                }
            }
        });
        Ok((url, issued))
    }

    async fn answer(socket: impl AsyncRead + AsyncWrite + Unpin, issued: &AtomicU32) -> Result {
        let (mut socket, mut head) = (BufReader::new(socket), String::new());
        while socket.read_line(&mut head).await? > "\r\n".len() {}
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))
            .ok_or("no length")?;
        let mut form = vec![0; length.parse()?];
        socket.read_exact(&mut form).await?;

        let (status, body) = if !head.starts_with("POST /token ") {
            (404, "<h1>hunter2</h1>".to_owned())
        } else if !head.contains("authorization: Basic c2hvcDpodW50ZXIy\r\n") {
            (401, r#"{"error":"invalid_client"}"#.to_owned())
        } else if form != b"grant_type=client_credentials&scope=kafka+write" {
            (400, r#"{"error":"invalid_request"}"#.to_owned())
        } else {
            issued.fetch_add(1, Ordering::Relaxed);
            (
                200,
                format!(
                    r#"{{"access_token":"{}","token_type":"Bearer","expires_in":3600}}"#,
                    token_for_alice(HOUR)
                ),
            )
        };
        let reply = format!(
            "HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        socket.write_all(reply.as_bytes()).await?;
        Ok(socket.shutdown().await?)
    }
}
