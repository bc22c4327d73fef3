//! The project's commands: `cargo xtask --help`.

mod api;
mod background;

use std::{env, path::Path, process};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use xtask::{
    KAFKA_VERSION,
    kafka::Kafka,
    kafka_version,
    process::{cargo, run},
    variables,
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Command {
    /// Run every test, those on real brokers too
    Test {
        /// Add the long matrices, every old broker, and a check of each feature alone
        #[arg(long)]
        full: bool,
        /// The release that brokers run: 4.4.0, 3.9.1, 2.6.0 or 2.1.1
        #[arg(long, default_value_t = kafka_version())]
        kafka: String,
        /// Run only the tests with one of these in their names
        filters: Vec<String>,
    },
    /// Run the seeded simulation over many seeds
    Simulate {
        /// The seeds to run
        #[arg(value_name = "FROM..TO", default_value = "0..50000")]
        seeds: String,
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
    /// Write the listing of the public API
    Api {
        /// Write nothing, and fail if the committed listing is stale
        #[arg(long)]
        check: bool,
    },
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
        Command::Test { full, kafka, filters } => test(full, &kafka, &filters),
        Command::Simulate { seeds } => {
            run(optimised_test(&["--lib", "simulation", "--", "--nocapture"]).env(variables::SEEDS, seeds))
        }
        Command::Chaos { minutes } => {
            let mut test = optimised_test(&["--test", "chaos", "--", "--ignored", "--nocapture"]);
            run(test.env(variables::CHAOS_MINUTES, minutes.to_string()))
        }
        Command::Fuzz { seconds, targets } => fuzz(seconds, targets),
        Command::Bench { options } => {
            // The broker keeps its log there, and a disk would set the pace.
            let memory = Some("/dev/shm").filter(|path| Path::new(path).is_dir()).map(|path| ("TMPDIR", path));
            run(cargo().args(["bench", "--bench", "compare", "--"]).args(options).envs(memory))
        }
        Command::Api { check } => api::run(check),
        Command::Kafka(KafkaCommand::Up { owner: false, .. }) => background::up(),
        Command::Kafka(KafkaCommand::Up { brokers, kafka, settings, owner: true }) => {
            let mut builder = Kafka::builder().version(&kafka).brokers(brokers).steady();
            for setting in &settings {
                let (key, value) = setting.split_once('=').with_context(|| format!("{setting:?} is not KEY=VALUE"))?;
                builder = builder.set(key, value);
            }
            background::own(builder)
        }
        Command::Kafka(KafkaCommand::Down) => background::down(),
        Command::Codegen { check } => xtask::codegen::run(check),
    }
}

const EVERYTHING: [&str; 3] = ["test", "--workspace", "--all-features"];

fn test(full: bool, version: &str, filters: &[String]) -> Result<()> {
    // A missing JDK should show before the long build, and the brokers should not compete with it.
    xtask::jars::directory(version)?;
    run(cargo().args(EVERYTHING).arg("--no-run"))?;

    let tests = |targets: &[&str], filters: &[String]| {
        let mut tests = cargo();
        tests.args(EVERYTHING).args(targets).args(["--no-fail-fast", "--", "--include-ignored"]).args(filters);
        tests.envs(full.then_some((variables::FULL, "1")));
        tests
    };
    if env::var_os(variables::BOOTSTRAP).is_some() {
        return run(tests(&[], filters).env(variables::KAFKA, version));
    }
    if version != KAFKA_VERSION || !filters.is_empty() {
        let targets = if version == KAFKA_VERSION { &[][..] } else { &FOR_OLD_BROKERS };
        return on_brokers(version, tests(targets, filters));
    }
    if full {
        check_each_feature_alone()?;
    }
    on_brokers(version, tests(&[], &[]))?;
    let older: &[&str] = if full { &["3.9.1", "2.6.0", "2.1.1"] } else { &["2.6.0"] };
    older.iter().try_for_each(|version| on_brokers(version, tests(&FOR_OLD_BROKERS, &["::apache".into()])))
}

fn check_each_feature_alone() -> Result<()> {
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version", "1"]).output()?;
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout)?;
    let ottla = metadata["packages"].as_array().into_iter().flatten().find(|package| package["name"] == "ottla");
    let features = ottla.and_then(|ottla| ottla["features"].as_object()).context("cargo lists no features of ottla")?;
    features.keys().try_for_each(|feature| {
        run(cargo().args(["clippy", "--locked", "--no-default-features", "--features", feature, "--", "-Dwarnings"]))
    })
}

/// Producing, groups, transactions, admin and lag.
const FOR_OLD_BROKERS: [&str; 6] = ["--test", "producer", "--test", "consumer", "--test", "admin"];

fn on_brokers(version: &str, mut tests: process::Command) -> Result<()> {
    eprintln!("Starting three brokers of Apache Kafka {version}");
    let kafka = Kafka::builder().version(version).brokers(3).steady().start()?;
    run(tests.env(variables::KAFKA, version).env(variables::BOOTSTRAP, kafka.bootstrap_servers()))
}

fn optimised_test(arguments: &[&str]) -> process::Command {
    let mut test = cargo();
    test.args(["test", "--release", "--config", "profile.release.package.ottla.overflow-checks=true"]).args(arguments);
    test
}

fn fuzz(seconds: u64, mut targets: Vec<String>) -> Result<()> {
    if !cargo().args(["fuzz", "--version"]).output()?.status.success() {
        run(cargo().args(["install", "--locked", "--debug", "cargo-fuzz"]))?;
    }
    if targets.is_empty() {
        targets = String::from_utf8(cargo().args(["fuzz", "list"]).output()?.stdout)?.lines().map(Into::into).collect();
    }
    // The crate has no unsafe code for a sanitizer to watch, and without one the stable compiler will do.
    let (command, time) = (["fuzz", "run", "--sanitizer", "none"], format!("-max_total_time={seconds}"));
    let limits = ["--", &time, "-timeout=10", "-rss_limit_mb=1024", "-dict=fuzz/tokens.dict"];
    targets.iter().try_for_each(|target| run(cargo().args(command).arg(target).args(limits)))
}
