//! The broker that these tests share, and the checks that they all make.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use ottla::{
    Config, Consumer, ErrorKind, Producer, Record, TopicPartition,
    admin::Admin,
    diagnosis::{Failure, Problem, Stage},
};
use support::{Bed, Builder, ClosedPort, Kafka, PATIENCE, Result};

use crate::certificates::Certificates;

pub static SECURED: LazyLock<Secured> = LazyLock::new(|| support::run(Secured::start()));

/// Held by a test that starts servers of its own. Side by side, they would starve each other.
pub static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[cfg(feature = "cli")]
pub fn ottla() -> std::process::Command {
    std::process::Command::new(env!("CARGO_BIN_EXE_ottla"))
}

/// How long a session lasts on the listener `RENEWING`.
pub const SESSION: Duration = Duration::from_secs(8);

pub struct Secured {
    pub bed: Bed,
    pub files: Certificates,
    /// The settings of Java's producer, consumer and admin, as they log them.
    pub java_dumps: String,
    /// What the listener `ASTRAY` advertises.
    pub closed_port: ClosedPort,
}

const LISTENERS: &[(&str, &str)] = &[
    ("TLS", "SSL"),
    ("MUTUAL", "SSL"),
    ("EXPIRED", "SSL"),
    ("MISNAMED", "SSL"),
    ("NAMELESS", "SSL"),
    ("VERSIONONE", "SSL"),
    ("SELFSIGNED", "SSL"),
    ("WIDE", "SSL"),
    ("SASL", "SASL_PLAINTEXT"),
    ("SASLTLS", "SASL_SSL"),
    ("RENEWING", "SASL_SSL"),
    ("ONLYSCRAM", "SASL_PLAINTEXT"),
];

impl Secured {
    async fn start() -> Self {
        let (files, closed_port) = (Certificates::make(), ClosedPort::reserve());
        let names = LISTENERS.iter().map(|(name, _)| *name).chain(["PLAINTEXT"]);
        let advertised: String = names
            .map(|name| format!("{name}://127.0.0.1:{{{name}}},"))
            .collect();
        let mut builder = Kafka::builder()
            .version(xtask::KAFKA_VERSION)
            .steady()
            .listener("ASTRAY", "PLAINTEXT")
            .set(
                "advertised.listeners",
                format!("{advertised}ASTRAY://{}", closed_port.address()),
            )
            .set("num.network.threads", 1)
            .set("ssl.keystore.type", "PEM")
            .set("ssl.keystore.location", files.path("broker.pem"))
            .set("ssl.truststore.type", "PEM")
            .set("ssl.truststore.location", files.path("root.crt"))
            .set("listener.name.mutual.ssl.client.auth", "required")
            .set("listener.name.selfsigned.ssl.enabled.protocols", "TLSv1.2")
            .set(
                "listener.name.onlyscram.sasl.enabled.mechanisms",
                "SCRAM-SHA-512",
            )
            .set(
                "listener.name.renewing.connections.max.reauth.ms",
                SESSION.as_millis(),
            )
            .set(
                "authorizer.class.name",
                "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            )
            .set(
                "super.users",
                "User:ANONYMOUS;User:alice;User:ou=a,b;User:CN=client;User:CN=versionone",
            );
        for &(name, protocol) in LISTENERS {
            builder = builder.listener(name, protocol);
            let name = name.to_lowercase();
            if protocol.starts_with("SASL") {
                builder = with_logins(builder, &name);
            } else if !["tls", "mutual"].contains(&&*name) {
                builder = builder.set(
                    &format!("listener.name.{name}.ssl.keystore.location"),
                    files.path(&format!("{name}.pem")),
                );
            }
        }
        let bed = Bed::start(builder).await;
        let java_dumps = support::output(
            support::java("tests/security/Setup.java").arg(bed.bootstrap_servers()),
        )
        .await;
        let secured = Self {
            bed,
            files,
            java_dumps,
            closed_port,
        };
        // The last users to be made reach the broker a moment later.
        let scram = secured.login("SASL", "SCRAM-SHA-512", "alice", "alice-hunter2");
        support::wait_until("the SCRAM users", async || {
            ottla::diagnosis::diagnose(&scram)
                .await
                .unwrap()
                .is_healthy()
        })
        .await;
        secured
    }

    /// The right protocol for a listener and trust in the root authority, but no credentials.
    pub fn config(&self, listener: &str) -> Config {
        let protocol = LISTENERS
            .iter()
            .find(|(name, _)| *name == listener)
            .map_or("PLAINTEXT", |(_, protocol)| protocol);
        Config::new(self.bed.kafka().listener(listener))
            .set("security.protocol", protocol)
            .set("ssl.truststore.location", self.files.path("root.crt"))
    }

    pub fn login(&self, listener: &str, mechanism: &str, user: &str, password: &str) -> Config {
        self.config(listener)
            .set("sasl.mechanism", mechanism)
            .set("sasl.username", user)
            .set("sasl.password", password)
    }

    pub async fn round_trip(&self, config: &Config) -> Result {
        round_trip(&self.bed, config).await
    }
}

/// The user `guest` has no permissions.
pub fn with_logins(builder: Builder, listener: &str) -> Builder {
    let scram = "scram.ScramLoginModule required";
    let modules = [
        (
            "plain",
            r#"plain.PlainLoginModule required user_alice="alice-hunter2" user_guest="guest-hunter2""#,
        ),
        ("scram-sha-256", scram),
        ("scram-sha-512", scram),
        (
            "oauthbearer",
            r#"oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker""#,
        ),
    ];
    let builder = builder.set(
        "sasl.enabled.mechanisms",
        "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
    );
    modules
        .into_iter()
        .fold(builder, |builder, (mechanism, module)| {
            let key = format!("listener.name.{listener}.{mechanism}.sasl.jaas.config");
            builder.set(&key, format!("org.apache.kafka.common.security.{module};"))
        })
}

/// Produces and consumes a small record, and one that spans many records of TLS.
pub async fn round_trip(bed: &Bed, config: &Config) -> Result {
    let topic = bed.topic("secured", 1).await;
    let values = [
        b"small".to_vec(),
        (0..300_000u32).map(|number| (number % 251) as u8).collect(),
    ];
    let producer = Producer::builder(config).connect().await?;
    for value in &values {
        producer.send(&topic, Record::new(value)).await?.await?;
    }
    producer.close().await?;
    assert!(consume(config, &topic, values.len()).await? == values);
    Ok(())
}

pub async fn consume(config: &Config, topic: &str, count: usize) -> Result<Vec<Vec<u8>>> {
    let mut consumer = Consumer::builder(&config.clone().set("auto.offset.reset", "earliest"))
        .connect()
        .await?;
    consumer.assign([TopicPartition::new(topic, 0)])?;
    let (mut values, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    while values.len() < count {
        assert!(
            Instant::now() < deadline,
            "only {} of {count} records came",
            values.len()
        );
        let records = consumer.poll(Duration::from_millis(200)).await?;
        values.extend(
            records
                .into_iter()
                .map(|record| record.value().unwrap().to_vec()),
        );
    }
    Ok(values)
}

/// Checks that the report and `connect` both find `problem`, and that the error says all of
/// `words`.
pub async fn assert_fails(config: &Config, stage: Stage, problem: Problem, words: &[&str]) {
    let is_expected = |failure: &Failure| (failure.stage(), failure.problem()) == (stage, problem);
    let report = ottla::diagnosis::diagnose(config).await.unwrap();
    assert!(
        report.failures().next().is_some_and(is_expected),
        "not {problem:?}: {report}"
    );

    // What cannot heal fails long before its deadline. Otherwise the deadline grows until a slow
    // machine meets it.
    let is_final = matches!(problem, Problem::WrongMechanism | Problem::WrongCredentials);
    let mut timeout = if is_final {
        PATIENCE
    } else {
        Duration::from_millis(250)
    };
    let error = support::wait_for("a diagnosis", async || {
        timeout *= 2;
        Admin::builder(config)
            .timeout(timeout)
            .connect()
            .await
            .err()
            .filter(|error| error.diagnosis().is_some())
    })
    .await;
    assert_eq!(
        error.kind(),
        if is_final {
            ErrorKind::Authentication
        } else {
            ErrorKind::Timeout
        },
        "{error}"
    );
    assert!(
        error.diagnosis().unwrap().failures().all(is_expected),
        "not {problem:?}: {error}"
    );
    let message = error.to_string();
    assert!(
        words.iter().all(|word| message.contains(word)) && !message.contains("hunter2"),
        "{message}"
    );
    println!("{message}");
}
