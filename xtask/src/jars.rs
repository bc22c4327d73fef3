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

/// A POM may name repositories of its own. The user's settings still come before these.
const ONLY_CENTRAL: &str = "<settings><mirrors><mirror><id>none</id><mirrorOf>*,!central</mirrorOf>\
                            <url>file:none</url></mirror></mirrors></settings>\n";

/// A group, an artifact and a version.
pub type Artifact<'a> = (&'a str, &'a str, &'a str);

/// The directory with the jars of Kafka `version` and of all that they need. The first call fetches
/// them.
pub fn directory(version: &str) -> Result<PathBuf> {
    let home = home(version)?;
    once(&home, || {
        let what = format!("Apache Kafka {version}");
        fetch(&what, &kafka_artifacts(version)?, "jar", &home)
    })?;
    Ok(home.join("libs"))
}

/// Like [`directory`], for any artifacts. Another list needs another `name`.
pub fn directory_of(name: &str, artifacts: &[Artifact<'_>]) -> Result<PathBuf> {
    let home = cache()?.join(name);
    once(&home, || fetch(name, artifacts, "jar", &home))?;
    Ok(home.join("libs"))
}

/// The top directory of a program that is published as a `tar.gz`.
pub fn unpacked(artifact: Artifact<'_>) -> Result<PathBuf> {
    let name = format!("{}-{}", artifact.1, artifact.2);
    let home = cache()?.join(&name);
    once(&home, || {
        fetch(&name, &[artifact], "tar.gz", &home)?;
        let archive = format!("libs/{name}.tar.gz");
        run(Command::new("tar")
            .args(["-xzf", &archive, "--strip-components=1"])
            .current_dir(&home))
    })?;
    Ok(home)
}

/// The `target` directory of the Maven project in `project`, a path from the repository's root. It is
/// built once for each text of its POM, in the cache.
pub fn built(project: &Path) -> Result<PathBuf> {
    let project = crate::root().join(project);
    let home = cache()?.join(format!(
        "built-{}",
        java::fingerprint(fs::read(project.join("pom.xml"))?)
    ));
    once(&home, || {
        eprintln!("Building {} in {}", project.display(), home.display());
        run(Command::new("cp")
            .arg("-R")
            .arg(project.join("."))
            .arg(&home))?;
        maven(&["package"], &home)
    })?;
    Ok(home.join("target"))
}

/// Where everything that is cached for `version` lives.
pub(crate) fn home(version: &str) -> Result<PathBuf> {
    release(version)?;
    Ok(cache()?.join(version))
}

pub(crate) fn cache() -> Result<PathBuf> {
    let home = env::home_dir().context("there is no home directory")?;
    Ok(home.join(".cache/kafka-jars"))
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

fn fetch(what: &str, artifacts: &[Artifact<'_>], kind: &str, home: &Path) -> Result<()> {
    eprintln!("Fetching {what} into {}", home.display());
    fs::write(home.join("pom.xml"), pom(artifacts, kind))?;
    maven(
        &["dependency:copy-dependencies", "-DoutputDirectory=libs"],
        home,
    )
    .with_context(|| format!("cannot fetch {what}"))
}

fn maven(goals: &[&str], home: &Path) -> Result<()> {
    java::install(java::Need::JdkAndMaven)?;
    fs::write(home.join("settings.xml"), ONLY_CENTRAL)?;
    let arguments = ["--quiet", "--batch-mode", "--global-settings=settings.xml"];
    let mut maven = Command::new("mvn");
    // It runs beside a build, and for too short a time to gain from the optimising compiler.
    maven.env(
        "MAVEN_OPTS",
        format!(
            "-XX:TieredStopAtLevel=1 {}",
            env::var("MAVEN_OPTS").unwrap_or_default()
        ),
    );
    run(maven
        .args(arguments)
        .args(goals)
        .current_dir(home)
        .stdout(io::stderr()))
}

fn kafka_artifacts(version: &str) -> Result<Vec<Artifact<'_>>> {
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
    Ok(artifacts)
}

/// An archive other than a jar is whole, so what it was built from is left out.
fn pom(artifacts: &[Artifact<'_>], kind: &str) -> String {
    let coordinates = |(group, artifact, version)| {
        format!(
            "<groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{version}</version>"
        )
    };
    let rest = match kind {
        "jar" => String::new(),
        _ => format!(
            "<type>{kind}</type><exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>"
        ),
    };
    let dependencies: String = artifacts
        .iter()
        .map(|&artifact| format!("<dependency>{}{rest}</dependency>\n", coordinates(artifact)))
        .collect();
    let project = coordinates(("ottla", "kafka-jars", "0"));
    format!(
        "<project><modelVersion>4.0.0</modelVersion>{project}<dependencies>\n{dependencies}</dependencies></project>\n"
    )
}
