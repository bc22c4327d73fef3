//! Builds each client's driver, and runs one.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    io::read_to_string,
    path::PathBuf,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use support::Result;
use xtask::{
    KAFKA_VERSION, git,
    process::{cargo, run},
    releases::Release,
    root,
};

pub const OTTLA: &str = "ottla";
/// `OTTLA` with every figure going to the exporter for Prometheus.
pub const METERED: &str = "ottla-metered";
/// `OTTLA` as the last release has them, or the commit in `OTTLA_BENCH_BASELINE`.
pub const RELEASE: &str = "release";
pub const FLOOR: &str = "floor";
pub const CLIENTS: [&str; 10] = [
    OTTLA,
    METERED,
    RELEASE,
    FLOOR,
    "franz-go",
    "rdkafka",
    "krafka",
    "kacrab",
    "confluent",
    "java",
];

const RUN_LIMIT: Duration = Duration::from_secs(60);

/// What a driver printed, by name, and its peak resident `mib`.
pub type Figures = BTreeMap<String, f64>;

/// A program and its first arguments.
#[derive(Clone)]
pub struct Driver(Vec<OsString>);

impl Driver {
    pub fn build(client: &str) -> Result<Self> {
        let (peers, built) = (root().join("benches/peers"), root().join("target/peers"));
        fs::create_dir_all(&built)?;
        let words = match client {
            OTTLA | RELEASE => return Self::example(client, "yardstick"),
            METERED => return Self::example(client, "metered_yardstick"),
            "franz-go" => {
                run(Command::new("go")
                    .args(["build", "-o"])
                    .arg(built.join(client))
                    .current_dir(peers.join("go")))?;
                vec![built.join(client).into()]
            }
            "java" => {
                let jars = xtask::jars::directory(KAFKA_VERSION)?.join("*");
                let mut javac = Command::new("javac");
                run(javac
                    .args(["-proc:none", "-cp"])
                    .arg(&jars)
                    .arg("-d")
                    .arg(&built)
                    .arg(peers.join("java/Yardstick.java")))?;
                let start = [
                    "java",
                    "-Xmx512m",
                    "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
                    "-cp",
                ];
                start
                    .map(Into::into)
                    .into_iter()
                    .chain([std::env::join_paths([built, jars])?, "Yardstick".into()])
                    .collect()
            }
            _ => {
                let mut cargo = cargo();
                cargo
                    .args([
                        "build",
                        "--quiet",
                        "--release",
                        "--locked",
                        "--bin",
                        client,
                        "--target-dir",
                    ])
                    .arg(&built);
                run(cargo.current_dir(peers.join(if client == FLOOR { FLOOR } else { "rust" })))?;
                vec![built.join("release").join(client).into()]
            }
        };
        Ok(Self(words))
    }

    pub fn example(client: &str, name: &str) -> Result<Self> {
        let tree = match client {
            RELEASE => unpack_baseline()?,
            _ => root().into(),
        };
        let package = if client == METERED {
            "ottla-service"
        } else {
            "ottla"
        };
        let arguments = [
            "build",
            "--quiet",
            "--release",
            "--package",
            package,
            "--target-dir",
            "target",
            "--example",
            name,
        ];
        run(cargo().args(arguments).current_dir(&tree))?;
        Ok(Self(vec![
            tree.join("target/release/examples").join(name).into(),
        ]))
    }

    pub fn with(&self, argument: &str) -> Self {
        Self([&self.0[..], &[argument.into()]].concat())
    }

    pub fn run(&self, arguments: &[String]) -> Result<Figures> {
        let (mut command, errors) = (Command::new(&self.0[0]), tempfile::NamedTempFile::new()?);
        let mut child = command
            .args(&self.0[1..])
            .args(arguments)
            .stdout(Stdio::piped())
            .stderr(errors.reopen()?)
            .spawn()?;
        let (start, mut peak_kib) = (Instant::now(), 0.0);
        while child.try_wait()?.is_none() {
            if start.elapsed() > RUN_LIMIT {
                child.kill().and(child.wait())?;
                return Err(format!("it ran for over {RUN_LIMIT:?}").into());
            }
            let status = fs::read_to_string(format!("/proc/{}/status", child.id()))?;
            let peak = status
                .split_once("VmHWM:")
                .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
            peak_kib = peak.unwrap_or(peak_kib);
            sleep(Duration::from_millis(10));
        }
        if !child.wait()?.success() {
            return Err(format!("{:.300}", fs::read_to_string(errors)?.trim()).into());
        }
        let printed = read_to_string(child.stdout.take().ok_or("no output")?)?;
        let mut figures: Figures =
            serde_json::from_str(printed.lines().last().unwrap_or_default())?;
        figures.insert("mib".into(), peak_kib / 1024.0);
        Ok(figures)
    }
}

fn unpack_baseline() -> Result<PathBuf> {
    let commit = match std::env::var("OTTLA_BENCH_BASELINE") {
        Ok(commit) => commit,
        Err(_) => Release::last()?.commit,
    };
    Ok(git::unpack(&commit)?)
}

/// A client on tokio gets the better of its two runtimes.
pub fn runtimes(client: &str) -> &'static [&'static str] {
    match client {
        FLOOR | "franz-go" | "rdkafka" | "java" => &["multi"],
        _ => &["current", "multi"],
    }
}
