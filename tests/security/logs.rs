//! What a client logs about its settings and its failures.

use std::time::Duration;

use ottla::{Config, Metric, admin::Admin, testing::Cluster};
use support::Result;
use tracing::{Dispatch, subscriber::NoSubscriber};

/// What is logged on this thread during `work`.
pub async fn logged(work: impl Future<Output = Result>) -> Result<String> {
    // With one dispatcher alone, tracing lets a thread that has none turn an event off for all.
    let _second = Dispatch::new(NoSubscriber::new());
    let file = tempfile::NamedTempFile::new()?;
    let _guard = tracing::subscriber::set_default(
        tracing_subscriber::fmt()
            .with_writer(file.reopen()?)
            .finish(),
    );
    work.await?;
    Ok(std::fs::read_to_string(file)?)
}

fn fail_to_connect(config: Config) -> Result<Admin> {
    Ok(Admin::builder(&config.set("bootstrap.servers", "nowhere:1")).build()?)
}

#[tokio::test(start_paused = true)]
async fn the_settings_are_logged_without_secrets_and_the_ignored_ones_are_listed_once() -> Result {
    let config = Cluster::in_memory(1)
        .config()
        .set("security.protocol", "SASL_PLAINTEXT")
        .set("sasl.mechanism", "PLAIN")
        .set(
            "sasl.jaas.config",
            "M required username='a' password='hunter2';",
        )
        .set("ssl.key.password", "hunter2")
        .set("confluent.license", "a:hunter2");
    let log = logged(async { fail_to_connect(config).map(drop) }).await?;
    for words in [
        "request.timeout.ms=30000",
        "sasl.jaas.config=[hidden]",
        r#"["confluent.license", "ssl.key.password"]"#,
    ] {
        assert_eq!(log.matches(words).count(), 1, "{log}");
    }
    assert!(!log.contains("hunter2"), "{log}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_repeated_failure_is_logged_once_and_then_summarised() -> Result {
    let log = logged(async {
        let admin = fail_to_connect(Cluster::in_memory(1).config())?;
        tokio::time::sleep(Duration::from_secs(150)).await;
        assert!(admin.metrics().get(Metric::ConnectionFailures) > 50);
        Ok(())
    })
    .await?;
    assert_eq!(
        (
            log.matches("connection failed").count(),
            log.matches("still failing").count()
        ),
        (1, 2),
        "{log}"
    );
    Ok(())
}
