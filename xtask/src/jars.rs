//! Apache's jars, fetched through Maven and kept in the user's cache.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{java, process::run, release};

pub(crate) const SLF4J_VERSION: &str = "1.7.36";

/// The directory with the jars of Kafka `version` and of all that they need. The first call fetches
/// them.
pub fn directory(version: &str) -> Result<PathBuf> {
    let home = home(version)?;
    once(&home, || fetch(version, &home))?;
    Ok(home.join("libs"))
}

/// Where everything that is cached for `version` lives.
pub(crate) fn home(version: &str) -> Result<PathBuf> {
    release(version)?;
    Ok(env::home_dir()
        .context("there is no home directory")?
        .join(".cache/kafka-jars")
        .join(version))
}

/// Fills `directory` unless that was done before. Of several processes one fills it and the others
/// wait.
pub(crate) fn once(directory: &Path, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    let lock = File::create(directory.join("lock"))?;
    lock.lock()?;
    let done = directory.join("done");
    if !done.exists() {
        fill()?;
        File::create(done)?;
    }
    Ok(())
}

fn fetch(version: &str, home: &Path) -> Result<()> {
    java::install(java::Need::JdkAndMaven)?;
    eprintln!("Fetching Apache Kafka {version} into {}", home.display());
    fs::write(home.join("pom.xml"), pom(version)?)?;
    let arguments = [
        "--quiet",
        "--batch-mode",
        "dependency:copy-dependencies",
        "-DoutputDirectory=libs",
    ];
    let mut maven = Command::new("mvn");
    // It runs beside a build, and for too short a time to gain from the optimising compiler.
    maven.env(
        "MAVEN_OPTS",
        format!(
            "-XX:TieredStopAtLevel=1 {}",
            env::var("MAVEN_OPTS").unwrap_or_default()
        ),
    );
    run(maven.args(arguments).current_dir(home).stdout(io::stderr()))
        .with_context(|| format!("cannot fetch Kafka {version}"))
}

fn pom(version: &str) -> Result<String> {
    let release = release(version)?;
    let broker = if release >= (2, 4) {
        "kafka_2.13"
    } else {
        "kafka_2.12"
    };
    let mut artifacts = vec![
        ("org.apache.kafka", broker, version),
        ("org.slf4j", "slf4j-api", SLF4J_VERSION),
        ("org.slf4j", "slf4j-simple", SLF4J_VERSION),
    ];
    if release >= (4, 0) {
        artifacts.push(("org.apache.kafka", "kafka-tools", version));
    }
    if release < (2, 6) {
        // The ZooKeeper 3.4 that these releases name cannot connect on Java 17.
        artifacts.push(("org.apache.zookeeper", "zookeeper", "3.5.8"));
    }
    let coordinates = |(group, artifact, version)| {
        format!(
            "<groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{version}</version>"
        )
    };
    let dependencies: String = artifacts
        .into_iter()
        .map(|artifact| format!("<dependency>{}</dependency>\n", coordinates(artifact)))
        .collect();
    let project = coordinates(("ottla", "kafka-jars", "0"));
    Ok(format!(
        "<project><modelVersion>4.0.0</modelVersion>{project}<dependencies>\n{dependencies}</dependencies></project>\n"
    ))
}
