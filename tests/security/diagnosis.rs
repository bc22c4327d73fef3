//! Each way in which a connection to a real broker fails is told apart, with its remedy.

use std::time::Duration;

use ottla::{
    Config, Consumer, Error, ErrorCode, ErrorKind, Producer, Record,
    admin::Admin,
    diagnosis::{Origin, Problem, Stage},
};
use support::{ClosedPort, Result};

use crate::secured::{Secured, assert_fails};

crate::on_secured_kafka!(
    a_working_listener_passes_every_stage,
    a_controllers_port_is_not_for_clients,
    plaintext_to_a_tls_listener,
    tls_to_a_plaintext_listener,
    an_untrusted_expired_or_misnamed_certificate,
    a_certificate_that_only_java_would_accept,
    a_client_certificate_is_missing_or_rejected,
    sasl_is_demanded_but_not_set_or_the_reverse,
    the_wrong_mechanism_fails_at_once_with_those_on_offer,
    wrong_credentials_fail_at_once,
    an_advertised_address_cannot_be_reached,
    no_permission_on_a_topic_or_group,
);

#[tokio::test]
async fn a_closed_port_refuses() {
    let port = ClosedPort::reserve();
    assert_fails(
        &Config::new(port.address()),
        Stage::Tcp,
        Problem::Refused,
        &[&port.address(), "broker is running"],
    )
    .await;
}

async fn a_working_listener_passes_every_stage(kafka: &Secured) -> Result {
    let diagnosis =
        ottla::diagnosis::diagnose(&kafka.login("SASLTLS", "PLAIN", "alice", "alice-hunter2"))
            .await?;
    let [bootstrap, advertised] = diagnosis.attempts() else {
        panic!("{diagnosis}")
    };
    let stages = [
        Stage::Dns,
        Stage::Tcp,
        Stage::Tls,
        Stage::ApiVersions,
        Stage::Sasl,
        Stage::Metadata,
    ];
    assert_eq!([bootstrap.passed(), advertised.passed()], [stages; 2]);
    assert!(diagnosis.is_healthy());
    Ok(())
}

async fn a_controllers_port_is_not_for_clients(kafka: &Secured) -> Result {
    assert_fails(
        &kafka.config("CONTROLLER"),
        Stage::ApiVersions,
        Problem::NotKafka,
        &["controller", "listener for clients"],
    )
    .await;
    Ok(())
}

async fn plaintext_to_a_tls_listener(kafka: &Secured) -> Result {
    let sasl = kafka
        .login("SASLTLS", "PLAIN", "alice", "alice-hunter2")
        .set("security.protocol", "SASL_PLAINTEXT");
    for config in [
        kafka.config("TLS").set("security.protocol", "PLAINTEXT"),
        sasl,
    ] {
        assert_fails(
            &config,
            Stage::ApiVersions,
            Problem::TlsRequired,
            &["Set security.protocol to SSL"],
        )
        .await;
    }
    Ok(())
}

async fn tls_to_a_plaintext_listener(kafka: &Secured) -> Result {
    for listener in ["PLAINTEXT", "SASL"] {
        let config = kafka.config(listener).set("security.protocol", "SSL");
        assert_fails(
            &config,
            Stage::Tls,
            Problem::TlsNotOffered,
            &["security.protocol to PLAINTEXT"],
        )
        .await;
    }
    Ok(())
}

async fn an_untrusted_expired_or_misnamed_certificate(kafka: &Secured) -> Result {
    let system_roots = kafka.config("TLS").set("ssl.truststore.location", "");
    for (config, problem, words) in [
        (
            system_roots,
            Problem::UntrustedCertificate,
            ["trusted authority", "ssl.truststore.location"],
        ),
        (
            kafka.config("EXPIRED"),
            Problem::ExpiredCertificate,
            ["expired", "Renew"],
        ),
        (
            kafka.config("MISNAMED"),
            Problem::MisnamedCertificate,
            ["kafka.example", "ssl.endpoint.identification.algorithm"],
        ),
    ] {
        assert_fails(&config, Stage::Tls, problem, &words).await;
    }
    Ok(())
}

async fn a_certificate_that_only_java_would_accept(kafka: &Secured) -> Result {
    assert_fails(
        &kafka.config("NAMELESS"),
        Stage::Tls,
        Problem::MisnamedCertificate,
        &["(CN)", "subjectAltName"],
    )
    .await;
    // From 3.2 on, OpenSSL issues version 3 even without extensions.
    let is_version_one = kafka
        .files
        .run("openssl x509 -in versionone.crt -noout -text")
        .contains("Version: 1");
    let problem = if is_version_one {
        Problem::UnusableCertificate
    } else {
        Problem::MisnamedCertificate
    };
    assert_fails(
        &kafka.config("VERSIONONE"),
        Stage::Tls,
        problem,
        &["Issue it again", "subjectAltName"],
    )
    .await;
    Ok(())
}

async fn a_client_certificate_is_missing_or_rejected(kafka: &Secured) -> Result {
    for version in ["TLSv1.3", "TLSv1.2"] {
        let config = kafka.config("MUTUAL").set("ssl.protocol", version);
        assert_fails(
            &config,
            Stage::Tls,
            Problem::ClientCertificateRequired,
            &["Set ssl.keystore.location"],
        )
        .await;
        for stranger in ["selfsigned.pem", "expired.pem"] {
            let config = config
                .clone()
                .set("ssl.keystore.location", kafka.files.path(stranger));
            assert_fails(
                &config,
                Stage::Tls,
                Problem::ClientCertificateRejected,
                &["that the broker trusts"],
            )
            .await;
        }
    }
    Ok(())
}

async fn sasl_is_demanded_but_not_set_or_the_reverse(kafka: &Secured) -> Result {
    for (listener, protocol, remedy) in [
        ("ONLYSCRAM", "PLAINTEXT", "to SASL_PLAINTEXT"),
        ("SASLTLS", "SSL", "to SASL_SSL"),
    ] {
        let config = kafka.config(listener).set("security.protocol", protocol);
        assert_fails(
            &config,
            Stage::Sasl,
            Problem::SaslRequired,
            &["SCRAM-SHA-512", remedy],
        )
        .await;
    }
    let config = kafka
        .login("TLS", "PLAIN", "alice", "alice-hunter2")
        .set("security.protocol", "SASL_SSL");
    assert_fails(
        &config,
        Stage::Sasl,
        Problem::SaslNotOffered,
        &["security.protocol to SSL"],
    )
    .await;
    Ok(())
}

async fn the_wrong_mechanism_fails_at_once_with_those_on_offer(kafka: &Secured) -> Result {
    let config = kafka.login("ONLYSCRAM", "PLAIN", "alice", "alice-hunter2");
    assert_fails(
        &config,
        Stage::Sasl,
        Problem::WrongMechanism,
        &["but SCRAM-SHA-512", "Set sasl.mechanism"],
    )
    .await;
    Ok(())
}

async fn wrong_credentials_fail_at_once(kafka: &Secured) -> Result {
    for (mechanism, user) in [
        ("PLAIN", "alice"),
        ("SCRAM-SHA-256", "alice"),
        ("SCRAM-SHA-512", "nobody"),
    ] {
        let config = kafka.login("SASL", mechanism, user, "not-hunter2");
        assert_fails(
            &config,
            Stage::Sasl,
            Problem::WrongCredentials,
            &["sasl.jaas.config"],
        )
        .await;
    }
    // Clients that did not wait to connect learn it from their first call.
    let config = kafka.login("SASL", "PLAIN", "alice", "not-hunter2");
    assert_eq!(
        send(&config, "orders").await.unwrap_err().kind(),
        ErrorKind::Authentication
    );
    assert_eq!(
        poll(&config, "orders").await.kind(),
        ErrorKind::Authentication
    );
    Ok(())
}

async fn an_advertised_address_cannot_be_reached(kafka: &Secured) -> Result {
    let config = kafka
        .config("ASTRAY")
        .set("request.timeout.ms", 5000)
        .set("delivery.timeout.ms", 6000);
    let topic = kafka.bed.topic("astray", 1).await;
    let error = send(&config, &topic).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(
        error.to_string().contains("advertised.listeners"),
        "{error}"
    );

    for diagnosis in [
        error.diagnosis().unwrap(),
        &ottla::diagnosis::diagnose(&config).await?,
    ] {
        let attempt = diagnosis
            .attempts()
            .iter()
            .find(|attempt| attempt.failure().is_some())
            .unwrap();
        assert_eq!(attempt.address(), kafka.closed_port.address());
        assert_eq!(
            attempt.failure().unwrap().problem(),
            Problem::AdvertisedUnreachable
        );
        let Origin::Advertised { broker: 1, by, .. } = attempt.origin() else {
            panic!("{attempt}")
        };
        assert_eq!(by.as_deref(), config.get("bootstrap.servers"));
    }
    Ok(())
}

async fn no_permission_on_a_topic_or_group(kafka: &Secured) -> Result {
    let guest = kafka.login("SASL", "PLAIN", "guest", "guest-hunter2");
    let topic = kafka.bed.topic("private", 1).await;
    let admin = Admin::builder(&guest).connect().await?;
    let topic_errors = [
        send(&guest.clone().set("enable.idempotence", false), &topic)
            .await
            .unwrap_err(),
        admin.describe_topics([&topic]).await.only().unwrap_err(),
    ];
    let group_error = admin.list_group_offsets("billing").await.unwrap_err();
    let denials = topic_errors.map(|error| (error, ErrorCode::TOPIC_AUTHORIZATION_FAILED, &*topic));
    for (error, code, name) in denials.into_iter().chain([(
        group_error,
        ErrorCode::GROUP_AUTHORIZATION_FAILED,
        "billing",
    )]) {
        assert_eq!(error.code(), Some(code), "{error}");
        assert!(error.to_string().contains(name), "{error}");
        assert_names_the_acl(&error);
    }
    // Which of its several missing permissions each of these meets first is left open.
    assert_names_the_acl(&send(&guest, &topic).await.unwrap_err());
    assert_names_the_acl(&poll(&guest, &topic).await);
    Ok(())
}

fn assert_names_the_acl(error: &Error) {
    println!("{error}");
    assert_eq!(error.kind(), ErrorKind::Authorization, "{error}");
    assert!(error.to_string().contains("kafka-acls"), "{error}");
}

async fn send(config: &Config, topic: &str) -> ottla::Result<()> {
    let producer = Producer::builder(config).build()?;
    producer
        .send(topic, Record::new(b"paid"))
        .await?
        .await
        .map(drop)
}

async fn poll(config: &Config, topic: &str) -> Error {
    let mut consumer = Consumer::builder(config).group("billing").build().unwrap();
    consumer.subscribe([topic]).unwrap();
    support::wait_for("an error", async || {
        consumer.poll(Duration::from_secs(1)).await.err()
    })
    .await
}
