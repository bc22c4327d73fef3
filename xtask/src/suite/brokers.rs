//! The cluster that test binaries share.

use std::{env, sync::OnceLock};

use anyhow::{Result, anyhow};
use xtask::{java, kafka::Kafka, process::run, variables};

/// The cluster that the environment names, or else three brokers that start when they are first
/// needed.
pub struct Brokers {
    pub version: String,
    started: OnceLock<Result<Kafka>>,
}

impl Brokers {
    pub fn new(version: &str) -> Self {
        Self {
            version: version.to_owned(),
            started: OnceLock::new(),
        }
    }

    pub fn bootstrap_servers(&self) -> Result<String> {
        if let Ok(servers) = env::var(variables::BOOTSTRAP) {
            return Ok(servers);
        }
        let started = self.started.get_or_init(|| {
            eprintln!("Starting three brokers of Apache Kafka {}", self.version);
            Kafka::builder()
                .version(&self.version)
                .brokers(3)
                .steady()
                .start()
        });
        started
            .as_ref()
            .map(Kafka::bootstrap_servers)
            .map_err(|error| anyhow!("the brokers did not start: {error:#}"))
    }

    /// Every partition costs idle brokers CPU, so each round would be slower than the last. A
    /// cluster that the environment names is left alone, since it may hold topics of others.
    pub fn delete_topics(&self) -> Result<()> {
        let Some(Ok(kafka)) = self.started.get() else {
            return Ok(());
        };
        let all_but_internal = ["--delete", "--if-exists", "--topic", "(?!__).*"];
        run(java::tool("TopicCommand")?
            .args(all_but_internal)
            .arg("--bootstrap-server")
            .arg(kafka.bootstrap_servers()))
    }
}
