//! The project's commands: `cargo xtask --help`.

mod api;
mod background;
mod builds;
mod cross;
mod planted;
mod suite;

use std::{path::Path, process};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use xtask::{
    kafka::Kafka,
    kafka_version,
    process::{cargo, run},
    variables,
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Command {
    /// Run every test, those on real brokers too
    Test(suite::Options),
    /// Run the seeded simulation over many seeds
    Simulate {
        /// The seeds to run
        #[arg(value_name = "FROM..TO", default_value = "0..50000")]
        seeds: String,
    },
    /// Plant each bug of tests/planted in a copy of the library, and require the simulation to find
    /// it
    Planted {
        /// Only check that each patch applies
        #[arg(long)]
        check: bool,
        /// The bugs to plant, if not all
        names: Vec<String>,
    },
    /// Run client processes under load while real brokers fail, and check the history
    Chaos {
        /// For how long faults go on
        #[arg(long, default_value_t = 30)]
        minutes: u64,
    },
    /// Run each fuzz target; this installs cargo-fuzz if it is missing
    Fuzz {
        /// For how long each target runs
        #[arg(long, default_value_t = 300)]
        seconds: u64,
        /// The targets to run, if not all
        targets: Vec<String>,
    },
    /// Measure ottla beside other clients; `cargo xtask bench --help` lists the options
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Write the listing of the public API, and fail if it lacks anything that was released
    Api {
        /// Write nothing, and fail if the committed listing is stale
        #[arg(long)]
        check: bool,
    },
    /// Check each feature alone, the oldest Rust, other systems, the released examples, and the
    /// counts of crates and of instructions
    Builds,
    /// Type-check for Windows and macOS; this adds their standard libraries with rustup
    Cross,
    /// Before a release: compare with the last one by cargo-semver-checks, which is installed if it
    /// is missing
    Semver,
    /// After a release: name its commit in .ci/releases, and keep its API as a baseline
    RecordRelease { version: String, commit: String },
    /// Run Apache Kafka on loopback, in the background
    #[command(subcommand)]
    Kafka(KafkaCommand),
    /// Generate the wire messages from the schemas in Apache's jars
    Codegen {
        /// Write nothing, and fail if the committed output is stale
        #[arg(long)]
        check: bool,
    },
}

#[derive(Subcommand)]
enum KafkaCommand {
    /// Start a cluster and print its bootstrap list
    Up {
        /// How many brokers to run
        #[arg(long, default_value_t = 1)]
        brokers: i32,
        /// The release to run: 4.4.0, 3.9.1, 2.6.0 or 2.1.1
        #[arg(long, default_value_t = kafka_version())]
        kafka: String,
        /// Broker settings
        #[arg(value_name = "KEY=VALUE")]
        settings: Vec<String>,
        #[arg(long, hide = true)]
        owner: bool,
    },
    /// Stop the cluster and delete its data
    Down,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Test(options) => suite::run(&options),
        Command::Simulate { seeds } => {
            run(
                optimised_test(&["--lib", "simulation", "--", "--nocapture"])
                    .arg("--include-ignored")
                    .env(variables::SEEDS, seeds),
            )
        }
        Command::Planted { check, names } => planted::run(&names, check),
        Command::Chaos { minutes } => {
            let mut test = optimised_test(&["--test", "chaos", "--", "--ignored", "--nocapture"]);
            run(test.env(variables::CHAOS_MINUTES, minutes.to_string()))
        }
        Command::Fuzz { seconds, targets } => fuzz(seconds, targets),
        Command::Bench { options } => {
            // The broker keeps its log there, and a disk would set the pace.
            let memory = Some("/dev/shm")
                .filter(|path| Path::new(path).is_dir())
                .map(|path| ("TMPDIR", path));
            run(cargo()
                .args(["bench", "--bench", "compare", "--"])
                .args(options)
                .envs(memory))
        }
        Command::Api { check } => api::run(check),
        Command::Builds => builds::check(),
        Command::Cross => cross::run(),
        Command::Semver => api::check_semver(),
        Command::RecordRelease { version, commit } => api::record_release(&version, &commit),
        Command::Kafka(KafkaCommand::Up { owner: false, .. }) => background::up(),
        Command::Kafka(KafkaCommand::Up {
            brokers,
            kafka,
            settings,
            owner: true,
        }) => {
            let mut builder = Kafka::builder().version(&kafka).brokers(brokers).steady();
            for setting in &settings {
                let (key, value) = setting
                    .split_once('=')
                    .with_context(|| format!("{setting:?} is not KEY=VALUE"))?;
                builder = builder.set(key, value);
            }
            background::own(builder)
        }
        Command::Kafka(KafkaCommand::Down) => background::down(),
        Command::Codegen { check } => xtask::codegen::run(check),
    }
}

fn optimised_test(arguments: &[&str]) -> process::Command {
    let mut test = cargo();
    test.args(["test", "--profile", "simulation", "--package", "ottla"])
        .args(arguments);
    test
}

fn fuzz(seconds: u64, mut targets: Vec<String>) -> Result<()> {
    if !cargo()
        .args(["fuzz", "--version"])
        .output()?
        .status
        .success()
    {
        run(cargo().args(["install", "--locked", "--debug", "cargo-fuzz"]))?;
    }
    if targets.is_empty() {
        targets = String::from_utf8(cargo().args(["fuzz", "list"]).output()?.stdout)?
            .lines()
            .map(Into::into)
            .collect();
    }
    // The crate has no unsafe code for a sanitizer to watch, and without one the stable compiler
    // will do.
    let (command, time) = (
        ["fuzz", "run", "--sanitizer", "none"],
        format!("-max_total_time={seconds}"),
    );
    let limits = [
        "--",
        &time,
        "-timeout=10",
        "-rss_limit_mb=1024",
        "-dict=fuzz/tokens.dict",
    ];
    targets
        .iter()
        .try_for_each(|target| run(cargo().args(command).arg(target).args(limits)))
}
