//! The keys that users' files hold for the registry: its URLs, its logins and its TLS.

use std::{
    net::TcpListener,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use ottla::{Config, ErrorKind, registry::Registry};
use support::Result;

use crate::web;

const VERSION: &str = r#"{"id": 3, "version": 1, "schema": "\"string\""}"#;

fn registry(lines: &str) -> Result<Registry> {
    Ok(Registry::new(&Config::from_properties(lines)?)?)
}

#[tokio::test]
async fn each_way_to_log_in_sends_its_header() -> Result {
    let heads = Arc::new(Mutex::new(Vec::new()));
    let seen = heads.clone();
    let url = web::serve(None, move |call| match call.form.get("scope") {
        Some(scope) => (200, format!(r#"{{"access_token": "for-{scope}"}}"#)),
        None => {
            seen.lock().unwrap().push(call.head);
            (200, VERSION.into())
        }
    })
    .await?;
    let basic = "authorization: Basic a2V5Omh1bnRlckAy\r\n";
    for (lines, expected) in [
        ("basic.auth.credentials.source=USER_INFO\nbasic.auth.user.info=key:hunter@2".into(), basic),
        ("schema.registry.basic.auth.user.info=key:hunter@2".into(), basic),
        (format!("schema.registry.url={}", url.replace("//", "//key:hunter%402@")), basic),
        (
            "basic.auth.credentials.source=SASL_INHERIT\nsecurity.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n\
             sasl.jaas.config=M required username=key password='hunter@2';".into(),
            basic,
        ),
        ("bearer.auth.token=fixed".into(), "authorization: Bearer fixed\r\n"),
        ("bearer.auth.token=t\nbearer.auth.logical.cluster=lsrc-1".into(), "target-sr-cluster: lsrc-1\r\n"),
        (
            format!(
                "bearer.auth.credentials.source=OAUTHBEARER\nbearer.auth.issuer.endpoint.url={url}\n\
                 bearer.auth.client.id=a\nbearer.auth.client.secret=b\nbearer.auth.scope=schemas"
            ),
            "authorization: Bearer for-schemas\r\n",
        ),
        (
            format!(
                "bearer.auth.credentials.source=SASL_OAUTHBEARER_INHERIT\nsecurity.protocol=SASL_SSL\n\
                 sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url={url}\n\
                 sasl.jaas.config=M required clientId=a clientSecret=b scope=kafka;"
            ),
            "authorization: Bearer for-kafka\r\n",
        ),
        (format!("schema.registry.url={url}/base/"), "GET /base/subjects/a%2Fb/versions/latest "),
        (
            format!("schema.registry.url=http://far.invalid\nbroker.address.map=far.invalid:80={}", &url[7..]),
            "host: far.invalid\r\n",
        ),
    ] {
        let lines = format!("schema.registry.url={url}\n{lines}");
        assert_eq!(registry(&lines)?.latest("a/b").await?.id(), 3);
        let head = heads.lock().unwrap().pop().unwrap();
        assert!(head.contains(expected), "{lines}\n{head}");
        let config = Config::from_properties(&lines)?;
        assert!(!format!("{config:?}").contains("hunter") && !config.warnings().concat().contains("auth."));
    }
    Ok(())
}

#[tokio::test]
async fn only_the_registrys_own_refusal_is_no_outage() -> Result {
    for (status, body, is_outage, words) in [
        (
            404,
            r#"{"error_code": 40401, "message": "Subject not found"}"#,
            false,
            "Subject not found",
        ),
        (
            404,
            r#"{"error_code": 404, "message": "HTTP 404 Not Found"}"#,
            true,
            "404",
        ),
        (404, "<h1>hunter2</h1>", true, "Check the path"),
        (200, "<h1>Sign in</h1>", true, "not as a registry does"),
        (200, "{}", true, "has no id"),
        (
            401,
            r#"{"error_code": 401, "message": "Unauthorized"}"#,
            true,
            "basic.auth.user.info",
        ),
        (429, "{}", true, "429"),
        (503, "", true, "503"),
    ] {
        let url = web::serve(None, move |_| (status, body.into())).await?;
        let lines = format!(
            "schema.registry.url={}\nschema.registry.request.timeout.ms=2000",
            url.replace("//", "//a:hunter2@")
        );
        let error = registry(&lines)?.latest("a").await.unwrap_err();
        let message = format!("{error:?}");
        assert!(
            error.is_outage() == is_outage
                && message.contains(words)
                && !message.contains("hunter2"),
            "{message}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_server_that_is_silent_or_behind_is_passed_over_and_not_asked_first_again() -> Result {
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let asked = Arc::new(AtomicU32::new(0));
    let count = asked.clone();
    let behind = web::serve(None, move |_| {
        count.fetch_add(1, SeqCst);
        (404, r#"{"error_code": 40401}"#.into())
    })
    .await?;
    let good = web::serve(None, |_| (200, VERSION.into())).await?;
    let urls = format!("http://{}, {behind},{good}", silent.local_addr()?);
    let registry = registry(&format!(
        "schema.registry.url={urls}\nschema.registry.request.timeout.ms=2000"
    ))?;
    for _ in 0..2 {
        assert_eq!(registry.latest("a").await?.id(), 3);
    }
    assert_eq!(asked.load(SeqCst), 1);
    Ok(())
}

#[tokio::test]
#[ignore = "needs openssl: cargo xtask test"]
async fn the_registry_has_its_own_trust_store() -> Result {
    let folder = tempfile::tempdir()?;
    let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry \
        -addext subjectAltName=IP:127.0.0.1 -keyout both.pem -out both.pem";
    support::output(
        Command::new("openssl")
            .args(words.split_whitespace())
            .current_dir(&folder),
    )
    .await;
    let pem = folder.path().join("both.pem").display().to_string();
    let url = web::serve(Some(&pem), |_| (200, VERSION.into())).await?;
    let trusting = registry(&format!(
        "schema.registry.url={url}\nschema.registry.ssl.truststore.location={pem}"
    ))?;
    assert_eq!(trusting.latest("a").await?.id(), 3);

    let error = registry(&format!(
        "schema.registry.url={url}\nssl.truststore.location={pem}"
    ))?
    .latest("a")
    .await
    .unwrap_err();
    assert!(
        error.is_outage()
            && error
                .to_string()
                .contains("schema.registry.ssl.truststore.location"),
        "{error}"
    );
    Ok(())
}

#[tokio::test]
async fn a_bad_setting_is_refused_by_the_registry_alone() -> Result {
    for (line, words) in [
        ("schema.registry.url=", "is not set"),
        (
            "schema.registry.url=a:hunter2@registry:8081",
            "start with http://",
        ),
        ("auto.register.schemas=maybe", "true or false"),
        (
            "value.subject.name.strategy=com.shop.Own",
            "TopicNameStrategy",
        ),
        (
            "basic.auth.credentials.source=USER_INFO",
            "needs basic.auth.user.info",
        ),
        ("bearer.auth.credentials.source=CUSTOM", "STATIC_TOKEN"),
    ] {
        let config = Config::from_properties(&format!(
            "bootstrap.servers=127.0.0.1:1\nschema.registry.url=http://a\n{line}"
        ))?;
        let error = Registry::new(&config).unwrap_err();
        let message = error.to_string();
        assert!(
            error.kind() == ErrorKind::Config
                && message.contains(words)
                && !message.contains("hunter2"),
            "{message}"
        );
        ottla::Producer::builder(&config).build()?;
    }
    Ok(())
}
