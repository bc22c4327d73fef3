//! Tokens for an assertion (KIP-1139 and KIP-1258), from a local server and from Keycloak.

use std::{
    fs,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64_URL, Engine};
use ottla::{
    Config,
    admin::Admin,
    diagnosis::{Problem, Stage},
};
use serde_json::{Value, json};
use support::{Bed, ClosedPort, Kafka, Process, Result};

use crate::{
    oauth::{HOUR, bearer, token_for_alice},
    sasl::outlast_two_sessions,
    secured::{ALONE, SECURED, SESSION, Secured, assert_fails, round_trip},
    web::{self, Call},
};

crate::on_secured_kafka!(
    an_assertion_is_the_grant_and_an_id_token_will_do,
    a_file_wins_over_a_key_and_is_read_for_each_token,
    the_azure_example_trades_a_workloads_token,
    full_keycloak_takes_our_assertions_through_renewals_under_load,
);

const KEY: &str = "sasl.oauthbearer.assertion.private.key.file";
const URL: &str = "sasl.oauthbearer.token.endpoint.url";

/// A server that gives a token in `field` to anybody, and the calls that it has had.
async fn generous_server(field: &'static str) -> Result<(String, Arc<Mutex<Vec<Call>>>)> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    let answer = move |call| {
        seen.lock().unwrap().push(call);
        (200, json!({ field: token_for_alice(HOUR) }).to_string())
    };
    Ok((web::serve(None, answer).await?, calls))
}

async fn an_assertion_is_the_grant_and_an_id_token_will_do(kafka: &Secured) -> Result {
    let (url, calls) = generous_server("id_token").await?;
    let template = kafka.files.path("template.json");
    fs::write(
        &template,
        r#"{"header": {"kid": "k1"}, "payload": {"sub": "robot", "exp": 1}}"#,
    )?;
    let config = bearer(kafka, "SASL")
        .set(URL, url)
        .set(
            "sasl.oauthbearer.jwt.retriever.class",
            "org.apache.kafka.common.security.oauthbearer.JwtBearerJwtRetriever",
        )
        .set("sasl.oauthbearer.assertion.claim.iss", "shop")
        .set("sasl.oauthbearer.assertion.claim.sub", "overridden")
        .set("sasl.oauthbearer.assertion.template.file", template)
        .set(KEY, kafka.files.path("aes.key"));
    let locked = Admin::builder(&config).build().unwrap_err().to_string();
    assert!(
        locked.ends_with("sasl.oauthbearer.assertion.private.key.passphrase is not set"),
        "{locked}"
    );
    let config = config.set(
        "sasl.oauthbearer.assertion.private.key.passphrase",
        crate::certificates::KEY_PASSWORD,
    );
    kafka.round_trip(&config).await?;

    let form = calls.lock().unwrap().remove(0).form;
    assert_eq!(
        form["grant_type"],
        "urn:ietf:params:oauth:grant-type:jwt-bearer"
    );
    let (content, signature) = form["assertion"].rsplit_once('.').unwrap();
    fs::write(kafka.files.path("jwt"), content)?;
    fs::write(
        kafka.files.path("jwt.signature"),
        BASE64_URL.decode(signature)?,
    )?;
    kafka
        .files
        .run("openssl dgst -sha256 -prverify client.key -signature jwt.signature jwt");
    let parse = |part| serde_json::from_slice::<Value>(&BASE64_URL.decode(part).unwrap()).unwrap();
    let parts = Vec::from_iter(content.split('.').map(parse));
    assert_eq!(parts[0], json!({"alg": "RS256", "typ": "JWT", "kid": "k1"}));
    let now = parts[1]["iat"].as_i64().unwrap();
    assert_eq!(
        parts[1],
        json!({"iss": "shop", "sub": "robot", "iat": now, "exp": now + 300, "nbf": now - 60})
    );

    let mismatch = config.set("sasl.oauthbearer.assertion.algorithm", "ES256");
    let error = Admin::builder(&mismatch).build().unwrap_err();
    assert!(error.to_string().ends_with("P-256, for ES256"), "{error}");
    Ok(())
}

async fn a_file_wins_over_a_key_and_is_read_for_each_token(kafka: &Secured) -> Result {
    let (url, calls) = generous_server("access_token").await?;
    let (file, topic) = (
        tempfile::NamedTempFile::new()?,
        kafka.bed.topic("rotated", 1).await,
    );
    let config = bearer(kafka, "SASL")
        .set(URL, url)
        .set("sasl.oauthbearer.assertion.file", file.path().display())
        .set(KEY, "unused")
        .set("sasl.oauthbearer.client.id", "shop")
        .set("sasl.oauthbearer.client.secret", "hunter2")
        .set("connections.max.idle.ms", 100);
    fs::write(&file, "first\r\n")?;
    let admin = Admin::builder(&config).connect().await?;
    fs::write(&file, "second")?;
    support::wait_until("a login with the new file", async || {
        admin.describe_topics([&topic]).await.only().unwrap();
        calls
            .lock()
            .unwrap()
            .iter()
            .any(|call| call.form["client_assertion"] == "second")
    })
    .await;
    let first = calls.lock().unwrap().remove(0);
    assert!(!first.head.contains("authorization"));
    assert_eq!(
        json!(first.form),
        json!({
            "grant_type": "client_credentials",
            "client_id": "shop",
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": "first",
        })
    );
    Ok(())
}

async fn the_azure_example_trades_a_workloads_token(kafka: &Secured) -> Result {
    let (url, calls) = generous_server("access_token").await?;
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "from.the.cluster")?;
    let topic = kafka.bed.topic("azure", 1).await;
    let mut example = support::example("azure_token");
    example
        .arg(kafka.bed.kafka().listener("SASLTLS"))
        .env("SSL_CERT_FILE", kafka.files.path("root.crt"))
        .env("AZURE_AUTHORITY_HOST", url + "/")
        .env("AZURE_TENANT_ID", "tenant")
        .env("AZURE_CLIENT_ID", "shop")
        .env("AZURE_FEDERATED_TOKEN_FILE", file.path());
    assert!(support::output(&mut example).await.contains(&topic));
    let call = calls.lock().unwrap().remove(0);
    assert!(
        call.head.starts_with("POST /tenant/oauth2/v2.0/token "),
        "{}",
        call.head
    );
    let fields = ["client_id", "client_assertion", "scope"].map(|name| &*call.form[name]);
    assert_eq!(
        fields,
        ["shop", "from.the.cluster", "https://127.0.0.1/.default"]
    );
    Ok(())
}

async fn full_keycloak_takes_our_assertions_through_renewals_under_load(_: &Secured) -> Result {
    let _alone = ALONE.lock().await;
    let (mut keycloak, realm) = start_keycloak().await?;
    keycloak.wait_for_line("Listening on").await;
    let (endpoint, keys) = (
        format!("{realm}/protocol/openid-connect/token"),
        format!("{realm}/protocol/openid-connect/certs"),
    );
    let oauth = "org.apache.kafka.common.security.oauthbearer";
    let listener = |key: &str| format!("listener.name.oauth.oauthbearer.{key}");
    let builder = Kafka::builder()
        .version(xtask::KAFKA_VERSION)
        .steady()
        .listener("OAUTH", "SASL_PLAINTEXT")
        .jvm_flag(format!(
            "-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys}"
        ))
        .set("sasl.enabled.mechanisms", "OAUTHBEARER")
        .set(
            "listener.name.oauth.connections.max.reauth.ms",
            SESSION.as_millis(),
        )
        .set(
            &listener("sasl.jaas.config"),
            format!("{oauth}.OAuthBearerLoginModule required;"),
        )
        .set(
            &listener("sasl.server.callback.handler.class"),
            format!("{oauth}.OAuthBearerValidatorCallbackHandler"),
        )
        .set("sasl.oauthbearer.jwks.endpoint.url", &keys)
        .set("sasl.oauthbearer.expected.issuer", &realm)
        .set("sasl.oauthbearer.expected.audience", "kafka");
    let bed = Bed::start(builder).await;
    let signing = |client: &str| {
        Config::new(bed.kafka().listener("OAUTH"))
            .set("security.protocol", "SASL_PLAINTEXT")
            .set("sasl.mechanism", "OAUTHBEARER")
            .set(URL, &endpoint)
            .set(KEY, SECURED.files.path(&format!("{client}.key")))
            .set("sasl.oauthbearer.assertion.claim.iss", client)
            .set("sasl.oauthbearer.assertion.claim.sub", client)
            .set("sasl.oauthbearer.assertion.claim.aud", &realm)
            .set("sasl.oauthbearer.assertion.claim.jti.include", true)
    };
    // The first has a key of P-256, and the second one of RSA.
    round_trip(&bed, &signing("broker")).await?;
    outlast_two_sessions(&bed, &signing("client")).await?;

    let wrong_key = signing("client").set(KEY, SECURED.files.path("broker.key"));
    assert_fails(
        &wrong_key,
        Stage::Sasl,
        Problem::WrongCredentials,
        &["invalid_client", "assertion's key"],
    )
    .await;
    // Its script passes this signal on to Java, which a kill would leave running.
    keycloak.signal(support::Signal::Term);
    keycloak.wait().await;
    Ok(())
}

/// Its tokens last for less than two sessions. Gives the realm's URL.
async fn start_keycloak() -> Result<(Process, String)> {
    let home = xtask::jars::unpacked(("org.keycloak", "keycloak-quarkus-dist", "26.7.3"))?;
    let client = |name: &str| {
        let pem = SECURED.files.text(&format!("{name}.crt"));
        json!({
            "clientId": name,
            "serviceAccountsEnabled": true,
            "clientAuthenticatorType": "client-jwt",
            "attributes": {
                "jwt.credential.certificate": String::from_iter(pem.lines().filter(|line| !line.starts_with('-'))),
            },
            "protocolMappers": [{
                "name": "audience",
                "protocol": "openid-connect",
                "protocolMapper": "oidc-audience-mapper",
                "config": {"included.custom.audience": "kafka", "access.token.claim": "true"},
            }],
        })
    };
    let realm = json!({
        "realm": "shop",
        "enabled": true,
        "accessTokenLifespan": (SESSION + Duration::from_secs(7)).as_secs(),
        "clients": [client("client"), client("broker")],
    });
    fs::create_dir_all(home.join("data/import"))?;
    fs::write(home.join("data/import/shop-realm.json"), realm.to_string())?;
    let address = ClosedPort::reserve().address();
    let mut command = Command::new(home.join("bin/kc.sh"));
    command
        .args([
            "start-dev",
            "--import-realm",
            "--db=dev-mem",
            "--http-host=127.0.0.1",
        ])
        .arg(format!(
            "--http-port={}",
            address.rsplit(':').next().unwrap()
        ))
        .env("JAVA_OPTS_APPEND", "-XX:TieredStopAtLevel=1");
    Ok((
        Process::spawn(&mut command),
        format!("http://{address}/realms/shop"),
    ))
}
