//! The JDK: installing it, and running Apache's tools and our own Java sources on it.

use std::{
    env, fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    path::{Path, PathBuf},
    process::Command,
    sync::Once,
};

use anyhow::{Context, Result, bail};

use crate::{KAFKA_VERSION, jars, packages, process::run, root};

/// Kafka 4 needs it.
const OLDEST_JAVA: u32 = 17;

/// These JVMs live for seconds and share a few cores, so a cheap start counts for more than peak
/// speed.
const FLAGS: [&str; 10] = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    "-XX:-PrintWarnings",
    "-Xmn64m",
    "-Xmx768m",
    "-Dfile.encoding=UTF-8",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
];

/// One of Apache's tools, named as in `TopicCommand`, `consumer.ConsoleConsumer` or
/// `kafka.admin.ConfigCommand`.
pub fn tool(class: &str) -> Result<Command> {
    let qualified = class.starts_with("kafka.") || class.starts_with("org.");
    let mut command = jvm(KAFKA_VERSION, &[])?;
    command.arg(if qualified {
        class.to_owned()
    } else {
        format!("org.apache.kafka.tools.{class}")
    });
    Ok(command)
}

/// The class in a Java source file, with Apache's client on its class path.
pub fn program(source: &Path) -> Result<Command> {
    let mut command = jvm(KAFKA_VERSION, &[classes(source, None)?])?;
    command.arg(source.file_stem().context("the source has no file name")?);
    Ok(command)
}

/// The directory with the classes of a Java source file, which may use Apache's jars and
/// `more_jars`. Each text is compiled once.
pub fn classes(source: &Path, more_jars: Option<&Path>) -> Result<PathBuf> {
    let source = root().join(source);
    let text = fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
    let classes = root()
        .join("target/java")
        .join(fingerprint((KAFKA_VERSION, text)));
    jars::once(&classes, || {
        install(Need::Jdk)?;
        let class_path =
            env::join_paths([&*all_jars(KAFKA_VERSION)?].into_iter().chain(more_jars))?;
        let mut javac = Command::new("javac");
        javac.args([
            "-J-XX:TieredStopAtLevel=1",
            "-proc:none",
            "-encoding",
            "UTF-8",
            "-cp",
        ]);
        run(javac.arg(class_path).arg("-d").arg(&classes).arg(&source))
    })?;
    Ok(classes)
}

/// A `java` command that lacks only further flags and the main class.
pub(crate) fn jvm(version: &str, class_path: &[PathBuf]) -> Result<Command> {
    static CHECKED: Once = Once::new();
    let mut installed = Ok(());
    CHECKED.call_once(|| installed = install(Need::Jdk));
    installed?;
    // Old releases bring a log4j binding that would swallow the log, and the first binding on the
    // path wins.
    let logger =
        jars::directory(version)?.join(format!("slf4j-simple-{}.jar", jars::SLF4J_VERSION));
    let class_path = env::join_paths([logger, all_jars(version)?].iter().chain(class_path))?;
    let mut command = Command::new("java");
    command.args(FLAGS).arg("-cp").arg(class_path);
    Ok(command)
}

fn all_jars(version: &str) -> Result<PathBuf> {
    Ok(jars::directory(version)?.join("*"))
}

/// A directory name for a cache entry that depends on `key`.
pub(crate) fn fingerprint(key: impl Hash) -> String {
    format!(
        "{:016x}",
        BuildHasherDefault::<DefaultHasher>::new().hash_one(key)
    )
}

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Jdk,
    JdkAndMaven,
}

/// Package managers, the command that installs a JDK and Maven with each, and whether it needs
/// root.
const INSTALLERS: [(&str, &str, bool); 5] = [
    (
        "apt-get",
        "apt-get update && apt-get install -y default-jdk-headless maven",
        true,
    ),
    ("dnf", "dnf install -y java-21-openjdk-devel maven", true),
    ("apk", "apk add openjdk21-jdk maven", true),
    (
        "pacman",
        "pacman -S --needed --noconfirm jdk-openjdk maven",
        true,
    ),
    (
        "brew",
        "brew install maven && brew install --cask temurin",
        false,
    ),
];

/// Installs what is missing if that needs no password, and otherwise names the command to run.
pub fn install(need: Need) -> Result<()> {
    let present = || {
        java_version().is_some_and(|version| version >= OLDEST_JAVA)
            && (need == Need::Jdk || on_path("mvn"))
    };
    if present() {
        return Ok(());
    }
    let wanted = format!("Apache Kafka needs a JDK ({OLDEST_JAVA} or later) and Maven on the PATH");
    let Some((_, script, needs_root)) = INSTALLERS
        .into_iter()
        .find(|(manager, ..)| on_path(manager))
    else {
        bail!("{wanted}. Install them and try again");
    };
    packages::run_installer(script, needs_root, &wanted)?;
    anyhow::ensure!(
        present(),
        "{wanted}, and the JDK that comes first there is older"
    );
    Ok(())
}

fn java_version() -> Option<u32> {
    let output = Command::new("java")
        .arg("--version")
        .output()
        .ok()
        .filter(|_| on_path("javac"))?;
    // The first line reads like "openjdk 17.0.15 2025-04-15".
    String::from_utf8_lossy(&output.stdout)
        .split([' ', '.', '-'])
        .nth(1)?
        .parse()
        .ok()
}

fn on_path(program: &str) -> bool {
    packages::find(program).is_some()
}
