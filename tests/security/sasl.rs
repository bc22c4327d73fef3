//! PLAIN and SCRAM, the renewal of sessions, and the settings that Java users bring.

use std::time::Instant;

use ottla::{
    Config, Metric, Producer, Record, SaslLogin, SaslMechanism,
    diagnosis::{Problem, Stage},
};
use support::{Bed, Kafka, Result};

use crate::secured::{SESSION, Secured, assert_fails, consume, round_trip, with_logins};

crate::on_secured_kafka!(
    each_mechanism_works_with_and_without_tls,
    a_scram_name_may_hold_separators_and_a_password_any_script,
    renewing_sessions_under_load_fails_no_request,
    every_setting_that_java_logs_is_understood,
    a_login_can_come_from_a_jaas_file,
    an_applications_mechanism_is_given_the_broker_and_renews_sessions,
);

async fn each_mechanism_works_with_and_without_tls(kafka: &Secured) -> Result {
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        kafka
            .round_trip(&kafka.login("SASL", mechanism, "alice", "alice-hunter2"))
            .await?;
        let jaas =
            "org.apache.kafka.LoginModule required username='alice' password=\"alice-hunter2\";";
        kafka
            .round_trip(
                &kafka
                    .config("SASLTLS")
                    .set("sasl.mechanism", mechanism)
                    .set("sasl.jaas.config", jaas),
            )
            .await?;
    }
    Ok(())
}

async fn a_scram_name_may_hold_separators_and_a_password_any_script(kafka: &Secured) -> Result {
    // SASLprep would change the last two characters, and Kafka does not apply it.
    kafka
        .round_trip(&kafka.login("SASL", "SCRAM-SHA-256", "ou=a,b", "päss\u{a0}\u{2168}"))
        .await
}

async fn a_login_can_come_from_a_jaas_file(kafka: &Secured) -> Result {
    let file = tempfile::NamedTempFile::new()?;
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule required";
    std::fs::write(
        &file,
        format!(
            "KafkaClient {{\n {module}\n username=\"alice\"\n password=\"alice-hunter2\";\n}};\n"
        ),
    )?;
    let config = kafka
        .config("SASLTLS")
        .set("sasl.mechanism", "SCRAM-SHA-512");
    kafka
        .round_trip(&config.set("java.security.auth.login.config", file.path().display()))
        .await
}

async fn an_applications_mechanism_is_given_the_broker_and_renews_sessions(
    kafka: &Secured,
) -> Result {
    struct Own(&'static str);

    impl SaslMechanism for Own {
        fn name(&self) -> &str {
            "PLAIN"
        }

        async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result {
            assert_eq!(login.host(), "127.0.0.1");
            login.exchange(format!("\0alice\0{}", self.0)).await?;
            Ok(())
        }

        fn remedy(&self) -> &str {
            "Ask the vault"
        }
    }

    let own = |password| kafka.config("RENEWING").sasl_mechanism(Own(password));
    assert_fails(
        &own("hunter2"),
        Stage::Sasl,
        Problem::WrongCredentials,
        &["Ask the vault"],
    )
    .await;
    outlast_two_sessions(&kafka.bed, &own("alice-hunter2")).await
}

async fn renewing_sessions_under_load_fails_no_request(kafka: &Secured) -> Result {
    outlast_two_sessions(
        &kafka.bed,
        &kafka.login("RENEWING", "SCRAM-SHA-256", "alice", "alice-hunter2"),
    )
    .await
}

/// The broker hangs up on a request after a session's end, and the producer may not retry.
pub async fn outlast_two_sessions(bed: &Bed, config: &Config) -> Result {
    let topic = bed.topic("renewing", 1).await;
    let strict = config
        .clone()
        .set("retries", 0)
        .set("enable.idempotence", false)
        .set("batch.size", 100)
        .set("linger.ms", 0);
    let producer = Producer::builder(&strict).connect().await?;
    let (start, mut sent) = (Instant::now(), Vec::new());
    while start.elapsed() < SESSION.mul_f64(2.1) {
        let mut deliveries = Vec::new();
        for _ in 0..10 {
            let value = format!("{:0100}", sent.len()).into_bytes();
            deliveries.push(producer.send(&topic, Record::new(&value)).await?);
            sent.push(value);
        }
        futures_util::future::try_join_all(deliveries).await?;
        tokio::time::sleep(SESSION / 200).await;
    }
    assert_eq!(producer.metrics().get(Metric::ConnectionFailures), 0);
    assert!(consume(config, &topic, sent.len()).await? == sent);
    Ok(())
}

async fn every_setting_that_java_logs_is_understood(kafka: &Secured) -> Result {
    assert!(kafka.java_dumps.contains("\tsasl.mechanism = GSSAPI\n"));
    let dumped = Config::from_properties(&kafka.java_dumps)?;
    kafka.round_trip(&dumped).await?;
    let secured = format!(
        "{}bootstrap.servers={}\nsecurity.protocol=SASL_SSL\nssl.truststore.location={}\n\
         sasl.mechanism=PLAIN\nsasl.username=alice\nsasl.password=alice-hunter2",
        kafka.java_dumps,
        kafka.bed.kafka().listener("SASLTLS"),
        kafka.files.path("root.crt"),
    );
    kafka.round_trip(&Config::from_properties(&secured)?).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test --full"]
async fn full_the_oldest_release_accepts_a_login() -> Result {
    let bed = Bed::start(with_logins(
        Kafka::builder()
            .version("2.1.1")
            .listener("SASL", "SASL_PLAINTEXT"),
        "sasl",
    ))
    .await;
    let config =
        Config::new(bed.kafka().listener("SASL")).set("security.protocol", "SASL_PLAINTEXT");
    let login = config
        .set("sasl.mechanism", "PLAIN")
        .set("sasl.username", "alice")
        .set("sasl.password", "alice-hunter2");
    round_trip(&bed, &login).await
}
