//! The project's commands: `cargo xtask --help`.

mod background;

use std::{env, process};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use xtask::{kafka::Kafka, kafka_version, process::run, root, variables};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Command {
    /// Run every test, those on real brokers too
    Test {
        /// Add the long matrices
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
            let arguments = ["test", "--profile", "simulation", "--lib", "simulation", "--", "--nocapture"];
            run(cargo().args(arguments).env(variables::SEEDS, seeds))
        }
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

fn test(full: bool, version: &str, filters: &[String]) -> Result<()> {
    const EVERYTHING: [&str; 3] = ["test", "--workspace", "--all-features"];
    // A missing JDK should show before the long build, and the brokers should not compete with it.
    xtask::jars::directory(version)?;
    run(cargo().args(EVERYTHING).arg("--no-run"))?;

    let mut tests = cargo();
    tests
        .args(EVERYTHING)
        .args(["--no-fail-fast", "--", "--include-ignored"])
        .args(filters)
        .env(variables::KAFKA, version);
    if full {
        tests.env(variables::FULL, "1");
    }
    if env::var_os(variables::BOOTSTRAP).is_some() {
        return run(&mut tests);
    }
    eprintln!("Starting three brokers of Apache Kafka {version}");
    let kafka = Kafka::builder().version(version).brokers(3).steady().start()?;
    run(tests.env(variables::BOOTSTRAP, kafka.bootstrap_servers()))
}

fn cargo() -> process::Command {
    let mut cargo = process::Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}
