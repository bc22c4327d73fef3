//! Every format of keys and certificates.

use std::fs;

use ottla::{
    Config, ErrorKind, Producer, Record,
    admin::Admin,
    diagnosis::{Problem, Stage},
};
use support::Result;

use crate::{
    certificates::{KEY_PASSWORD, STORE_PASSWORD},
    secured::{Secured, assert_fails},
};

crate::on_secured_kafka!(
    every_format_of_trust_store_is_told_by_its_content,
    every_format_of_key_store_sends_its_whole_chain,
    pem_text_works_in_a_properties_file,
    versions_and_cipher_suites_can_be_narrowed,
    a_brokers_own_certificate_can_be_the_trusted_one,
    the_name_check_can_be_turned_off_and_the_others_stay,
    a_store_that_cannot_be_used_is_refused_at_once_with_the_cause,
    changed_files_apply_to_new_connections,
    of_two_keys_the_one_that_the_broker_asks_for_is_sent,
    #[cfg(all(feature = "aws-lc-rs", feature = "rustls-0-23", feature = "oidc"))]
    an_authority_with_p521_works_or_is_named_with_the_feature,
);

/// `config` with each setting of `pairs`. A setting that is a location names one of the test's
/// files.
fn with(kafka: &Secured, config: Config, pairs: &[(&str, &str)]) -> Config {
    pairs.iter().fold(config, |config, &(key, value)| {
        match key.ends_with(".location") {
            true => config.set(key, kafka.files.path(value)),
            false => config.set(key, value),
        }
    })
}

async fn every_format_of_trust_store_is_told_by_its_content(kafka: &Secured) -> Result {
    let directory = tempfile::tempdir()?;
    for name in ["root.crt", "selfsigned.crt", "trust.jks"] {
        fs::copy(kafka.files.path(name), directory.path().join(name))?;
    }
    for (file, password) in [
        ("root.crt", ""),
        ("root.der", ""),
        ("trust.jks", STORE_PASSWORD),
        ("trust.jks", ""),
        ("trust.p12", STORE_PASSWORD),
        ("openssl-trust.p12", STORE_PASSWORD),
        (directory.path().to_str().unwrap(), ""),
    ] {
        let trust = [
            ("ssl.truststore.location", file),
            ("ssl.truststore.password", password),
        ];
        kafka
            .round_trip(&with(kafka, kafka.config("TLS"), &trust))
            .await
            .map_err(|error| format!("{file}: {error}"))?;
    }
    Ok(())
}

async fn every_format_of_key_store_sends_its_whole_chain(kafka: &Secured) -> Result {
    let (store_password, key_password) = (
        ("ssl.keystore.password", STORE_PASSWORD),
        ("ssl.key.password", KEY_PASSWORD),
    );
    let chain = ("ssl.certificate.location", "client.chain");
    for identity in [
        &[
            ("ssl.keystore.location", "client.pem"),
            ("ssl.keystore.type", "PEM"),
        ][..],
        &[("ssl.keystore.location", "client.p12"), store_password],
        &[
            ("ssl.keystore.location", "client.jks"),
            store_password,
            key_password,
        ],
        &[
            ("ssl.keystore.location", "really-p12.jks"),
            store_password,
            ("ssl.keystore.type", "JKS"),
        ],
        &[("ssl.key.location", "pkcs1.key"), chain],
        &[("ssl.key.location", "aes.key"), chain, key_password],
        &[("ssl.key.location", "des3.key"), chain, key_password],
        &[("ssl.key.location", "pbe.key"), chain, key_password],
        &[
            ("ssl.key.location", "sec1.key"),
            ("ssl.certificate.location", "versionone.chain"),
        ],
    ] {
        let config = with(kafka, kafka.config("MUTUAL"), identity);
        kafka
            .round_trip(&config)
            .await
            .map_err(|error| format!("{identity:?}: {error}"))?;
    }
    Ok(())
}

async fn pem_text_works_in_a_properties_file(kafka: &Secured) -> Result {
    let inline = |name| kafka.files.text(name).trim().replace('\n', " \\\r\n  ");
    let properties = format!(
        "bootstrap.servers={}\nsecurity.protocol=SSL\nssl.truststore.certificates={}\n\
         ssl.keystore.certificate.chain={}\nssl.keystore.key={}\nssl.key.password={KEY_PASSWORD}",
        kafka.bed.kafka().listener("MUTUAL"),
        inline("root.crt"),
        inline("client.chain"),
        inline("aes.key"),
    );
    kafka
        .round_trip(&Config::from_properties(&properties)?)
        .await
}

async fn versions_and_cipher_suites_can_be_narrowed(kafka: &Secured) -> Result {
    let old = kafka
        .config("TLS")
        .set("ssl.enabled.protocols", "TLSv1.2,TLSv1.1,TLSv1");
    kafka.round_trip(&old).await?;
    kafka
        .round_trip(
            &kafka
                .config("TLS")
                .set("ssl.cipher.suites", "TLS_AES_128_GCM_SHA256"),
        )
        .await?;
    // The broker's key is not RSA, and that listener has only TLS 1.2.
    let wrong_suite = old.set("ssl.cipher.suites", "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256");
    for config in [
        wrong_suite,
        kafka
            .config("SELFSIGNED")
            .set("ssl.enabled.protocols", "TLSv1.3"),
    ] {
        assert_fails(
            &config,
            Stage::Tls,
            Problem::TlsMismatch,
            &["ssl.cipher.suites"],
        )
        .await;
    }
    Ok(())
}

async fn a_brokers_own_certificate_can_be_the_trusted_one(kafka: &Secured) -> Result {
    let trusting = |listener, file| {
        with(
            kafka,
            kafka.config(listener),
            &[("ssl.truststore.location", file)],
        )
    };
    kafka
        .round_trip(&trusting("SELFSIGNED", "selfsigned.crt"))
        .await?;
    kafka.round_trip(&trusting("TLS", "broker.crt")).await?;
    assert_fails(
        &trusting("EXPIRED", "expired.crt"),
        Stage::Tls,
        Problem::ExpiredCertificate,
        &[],
    )
    .await;
    assert_fails(
        &trusting("MISNAMED", "misnamed.crt"),
        Stage::Tls,
        Problem::MisnamedCertificate,
        &[],
    )
    .await;
    Ok(())
}

async fn the_name_check_can_be_turned_off_and_the_others_stay(kafka: &Secured) -> Result {
    let any_name = |listener| {
        kafka
            .config(listener)
            .set("ssl.endpoint.identification.algorithm", "")
    };
    kafka.round_trip(&any_name("MISNAMED")).await?;
    kafka.round_trip(&any_name("NAMELESS")).await?;
    assert_fails(
        &any_name("SELFSIGNED"),
        Stage::Tls,
        Problem::UntrustedCertificate,
        &[],
    )
    .await;
    assert_fails(
        &any_name("EXPIRED"),
        Stage::Tls,
        Problem::ExpiredCertificate,
        &[],
    )
    .await;
    Ok(())
}

async fn a_store_that_cannot_be_used_is_refused_at_once_with_the_cause(kafka: &Secured) -> Result {
    let (trust, store, key) = (
        "ssl.truststore.location",
        "ssl.keystore.location",
        "ssl.key.location",
    );
    let chain = ("ssl.certificate.location", "client.chain");
    for (settings, words) in [
        (
            &[(trust, "missing.pem")][..],
            "cannot read ssl.truststore.location",
        ),
        (&[(trust, "client.key")], "holds no certificate"),
        (&[(trust, "extension")], "not PEM, PKCS#12 or JKS"),
        (
            &[(trust, "trust.p12")],
            "ssl.truststore.password is wrong or missing",
        ),
        (
            &[(trust, "trust.jks"), ("ssl.truststore.password", "hunter2")],
            "ssl.truststore.password is wrong",
        ),
        (
            &[(store, "client.p12"), ("ssl.keystore.password", "hunter2")],
            "ssl.keystore.password is wrong",
        ),
        (
            &[
                (store, "client.jks"),
                ("ssl.keystore.password", STORE_PASSWORD),
            ],
            "ssl.key.password does not unlock",
        ),
        (&[(store, "trust.jks")], "there is no private key"),
        (&[(key, "client.key")], "there is no certificate"),
        (
            &[(key, "broker.key"), chain],
            "does not belong to the first certificate",
        ),
        (&[(key, "aes.key"), chain], "ssl.key.password is not set"),
        (
            &[(key, "aes.key"), chain, ("ssl.key.password", "hunter2")],
            "ssl.key.password does not unlock",
        ),
        (&[(key, "old-style.key"), chain], "openssl pkcs8 -topk8"),
        (
            &[("ssl.enabled.protocols", "TLSv1.1")],
            "leave nothing to offer",
        ),
        (
            &[("ssl.cipher.suites", "TLS_RSA_WITH_AES_128_CBC_SHA")],
            "leave nothing to offer",
        ),
    ] {
        let error = Admin::builder(&with(kafka, kafka.config("MUTUAL"), settings))
            .build()
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert!(
            error.to_string().contains(words) && !error.to_string().contains("hunter2"),
            "{error}"
        );
    }
    Ok(())
}

async fn changed_files_apply_to_new_connections(kafka: &Secured) -> Result {
    let directory = tempfile::tempdir()?;
    let (trust, identity) = (
        directory.path().join("trust"),
        directory.path().join("identity"),
    );
    fs::copy(kafka.files.path("selfsigned.crt"), &trust)?;
    fs::copy(kafka.files.path("selfsigned.pem"), &identity)?;
    let config = kafka
        .config("MUTUAL")
        .set("ssl.truststore.location", trust.display())
        .set("ssl.keystore.location", identity.display());
    let topic = kafka.bed.topic("rotation", 1).await;
    let producer = Producer::builder(&config.set("max.block.ms", 1000)).build()?;
    let problem = async || {
        producer
            .partitions_for(&topic)
            .await
            .err()
            .map(|error| Some(error.diagnosis()?.failures().next()?.problem()))
    };

    support::wait_until("distrust", async || {
        problem().await == Some(Some(Problem::UntrustedCertificate))
    })
    .await;
    fs::copy(kafka.files.path("root.crt"), &trust)?;
    support::wait_until("rejection", async || {
        problem().await == Some(Some(Problem::ClientCertificateRejected))
    })
    .await;
    fs::copy(kafka.files.path("client.pem"), &identity)?;
    support::wait_until("success", async || problem().await.is_none()).await;

    // A file that is half written must not take away what worked. Records go over a connection of
    // their own.
    fs::write(&identity, &kafka.files.text("client.pem")[..100])?;
    let opened = || producer.metrics().get(ottla::Metric::ConnectionsOpened);
    let before = opened();
    producer.send(&topic, Record::new("rotated")).await?.await?;
    assert!(opened() > before);
    Ok(())
}

async fn of_two_keys_the_one_that_the_broker_asks_for_is_sent(kafka: &Secured) -> Result {
    kafka.files.make_stores_of_two_keys();
    for file in ["two.jks", "two.p12"] {
        let store = [
            ("ssl.keystore.location", file),
            ("ssl.keystore.password", STORE_PASSWORD),
        ];
        kafka
            .round_trip(&with(kafka, kafka.config("MUTUAL"), &store))
            .await?;
    }
    Ok(())
}

/// The application's own configuration has *ring*, like a build without the feature.
#[cfg(all(feature = "aws-lc-rs", feature = "rustls-0-23", feature = "oidc"))]
async fn an_authority_with_p521_works_or_is_named_with_the_feature(kafka: &Secured) -> Result {
    use tokio_rustls::rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, pem::PemObject},
    };

    let trust = [("ssl.truststore.location", "p521.crt")];
    kafka
        .round_trip(&with(kafka, kafka.config("WIDE"), &trust))
        .await?;

    let mut roots = RootCertStore::empty();
    for file in ["root.crt", "p521.crt"] {
        roots.add(CertificateDer::from_pem_file(kafka.files.path(file))?)?;
    }
    let own = ClientConfig::builder_with_provider(crate::web::ring())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let unused = [("ssl.truststore.location", "missing.crt")];
    kafka
        .round_trip(&with(kafka, kafka.config("TLS"), &unused).rustls_0_23(own.clone()))
        .await?;
    let (narrow, words) = (
        kafka.config("WIDE").rustls_0_23(own),
        ["P-521", "the feature `aws-lc-rs`"],
    );
    assert_fails(&narrow, Stage::Tls, Problem::UnsupportedAlgorithm, &words).await;
    Ok(())
}
