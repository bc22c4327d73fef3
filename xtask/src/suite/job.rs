//! One run of one test binary, with its output in a file.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Result, ensure};
use xtask::{
    KAFKA_VERSION,
    process::{Guarded, cargo},
    root, variables,
};

use super::{
    binaries::{Binary, CARGO_TEST, Test},
    brokers::Brokers,
};

const LOGS: &str = "target/test-logs";

/// For each binary, unless `RUST_TEST_THREADS` says otherwise. Most of these threads wait for a
/// broker.
const THREADS: &str = "8";

/// Unoptimised, a seed takes most of a second. The full run leaves the choice to the simulation.
const SEEDS: &str = "0..50";

#[derive(Clone)]
pub enum Job {
    Doctests { filters: Vec<String> },
    Tests(Tests),
}

#[derive(Clone)]
pub struct Tests {
    binary: Binary,
    selected: Vec<String>,
    /// Those that wait for the full run.
    skipped: Vec<String>,
    version: String,
    brokers: Option<Arc<Brokers>>,
    /// Whether these are the library's unit tests, whose simulation takes every core.
    simulates: bool,
    full: bool,
}

pub struct Outcome {
    pub name: String,
    pub output: String,
    pub log: PathBuf,
    pub result: Result<()>,
}

impl Job {
    pub fn doctests(filters: &[String]) -> Self {
        Self::Doctests {
            filters: filters.to_vec(),
        }
    }

    /// `None` if there is no test.
    pub fn new(
        binary: &Binary,
        tests: Vec<Test>,
        brokers: &Arc<Brokers>,
        full: bool,
    ) -> Option<Self> {
        if tests.is_empty() {
            return None;
        }
        let (selected, skipped): (Vec<_>, Vec<_>) = tests
            .into_iter()
            .partition(|test| full || !test.is_for_the_full_run());
        let names = |tests: &[Test]| tests.iter().map(|test| test.name.clone()).collect();
        Some(Self::Tests(Tests {
            binary: binary.clone(),
            selected: names(&selected),
            skipped: names(&skipped),
            version: brokers.version.clone(),
            brokers: selected
                .iter()
                .any(|test| test.is_ignored)
                .then(|| brokers.clone()),
            simulates: binary.name == "ottla-lib" && selected.iter().any(|test| !test.is_ignored),
            full,
        }))
    }

    pub fn mostly_computes(&self) -> bool {
        match self {
            Self::Doctests { .. } => true,
            Self::Tests(tests) => tests.simulates,
        }
    }

    pub fn binary_name(&self) -> Option<&str> {
        match self {
            Self::Doctests { .. } => None,
            Self::Tests(tests) => Some(&tests.binary.name),
        }
    }

    pub fn run(self, round: u32) -> Outcome {
        let name = match &self {
            Self::Doctests { .. } => "doctests".to_owned(),
            Self::Tests(tests) if tests.version == KAFKA_VERSION => tests.binary.name.clone(),
            Self::Tests(tests) => format!("{}-on-{}", tests.binary.name, tests.version),
        };
        let log = root().join(LOGS).join(format!("{name}.{round}.log"));
        let result = self.run_into(&log);
        let output = String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).into_owned();
        Outcome {
            name,
            output,
            log,
            result,
        }
    }

    fn run_into(&self, log: &Path) -> Result<()> {
        let log = File::create(log)?;
        match self {
            Self::Doctests { filters } => run_logged(
                cargo()
                    .args(CARGO_TEST)
                    .args(["--doc", "--no-fail-fast", "--"])
                    .args(filters),
                &log,
            ),
            Self::Tests(tests) => tests.run(&log),
        }
    }
}

impl Tests {
    /// An empty list of names would mean all tests.
    fn run(&self, log: &File) -> Result<()> {
        if !self.skipped.is_empty() {
            // Without `--include-ignored` the harness lists them as ignored, each with its reason.
            run_logged(self.command().args(&self.skipped), log)?;
        }
        if self.selected.is_empty() {
            return Ok(());
        }
        let mut command = self.command();
        if let Some(brokers) = &self.brokers {
            command.env(variables::BOOTSTRAP, brokers.bootstrap_servers()?);
        }
        run_logged(command.arg("--include-ignored").args(&self.selected), log)
    }

    fn command(&self) -> Command {
        // The simulation's clock is paused, so it can give way to tests and brokers whose timeouts
        // are real.
        let mut command = Command::new("nice");
        command
            .args(["-n", if self.simulates { "5" } else { "0" }])
            .arg(&self.binary.executable)
            .arg("--exact");
        command
            .current_dir(&self.binary.directory)
            .env(variables::KAFKA, &self.version);
        command.env(
            "RUST_TEST_THREADS",
            env::var_os("RUST_TEST_THREADS").unwrap_or_else(|| THREADS.into()),
        );
        if self.full {
            command.env(variables::FULL, "1");
        } else {
            command.env(
                variables::SEEDS,
                env::var_os(variables::SEEDS).unwrap_or_else(|| SEEDS.into()),
            );
        }
        command
    }
}

/// The log is a file, since a pipe would stay open for as long as any child of a test lives.
fn run_logged(command: &mut Command, log: &File) -> Result<()> {
    command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?);
    let status = Guarded::spawn(command)?.wait()?;
    ensure!(status.success(), "ended with {status}");
    Ok(())
}

pub fn clear_logs() -> Result<()> {
    let logs = root().join(LOGS);
    match fs::remove_dir_all(&logs) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        outcome => outcome?,
    }
    eprintln!("Each binary's output is shown when it ends. Until then it is in {LOGS}");
    Ok(fs::create_dir_all(logs)?)
}
