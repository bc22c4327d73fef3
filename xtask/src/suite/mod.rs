//! `cargo xtask test`: which tests run, and on which brokers.
//!
//! Cargo runs one test binary at a time, with a thread for each core. Tests on real brokers mostly
//! wait, so the binaries are run here instead, side by side.

mod binaries;
mod brokers;
mod job;
mod report;
mod schedule;

use std::{collections::BTreeMap, env, num::NonZero, panic, sync::Arc, thread, time::Instant};

use anyhow::{Result, ensure};
use xtask::{KAFKA_VERSION, kafka_version, variables};

use self::{binaries::Binary, brokers::Brokers, job::Job, schedule::run_side_by_side};

/// Producing, groups, transactions, admin and lag.
const FOR_OLD_BROKERS: [&str; 3] = ["producer", "consumer", "admin"];

#[derive(clap::Args)]
pub struct Options {
    /// Add the tests named `full_`, the long matrices, more seeds, every old broker, and all that
    /// `cargo xtask builds` checks
    #[arg(long)]
    full: bool,
    /// The release that brokers run: 4.4.0, 3.9.1, 2.6.0 or 2.1.1
    #[arg(long, default_value_t = kafka_version())]
    kafka: String,
    /// Run only the tests on real brokers, this many times on one cluster, and count each test's
    /// failures
    #[arg(long, value_name = "N")]
    repeat: Option<NonZero<u32>>,
    /// How many test binaries run at a time, beside the simulation [default: one more than there
    /// are cores]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// Run only the tests with one of these in their names
    filters: Vec<String>,
}

impl Options {
    /// Whether nothing was singled out, so that old brokers get their turn too.
    fn is_whole_suite(&self) -> bool {
        self.kafka == KAFKA_VERSION
            && self.filters.is_empty()
            && self.repeat.is_none()
            && env::var_os(variables::BOOTSTRAP).is_none()
    }

    fn old_releases(&self) -> &'static [&'static str] {
        if self.full && self.is_whole_suite() {
            &["3.9.1", "2.6.0", "2.1.1"]
        } else {
            &[]
        }
    }

    fn lanes(&self) -> usize {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        self.jobs.map_or(cores + 1, usize::from)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let start = Instant::now();
    let mut binaries = build_and_fetch(options)?;
    eprintln!("Built and fetched in {} s", start.elapsed().as_secs());
    if options.kafka != KAFKA_VERSION {
        binaries.retain(|binary| FOR_OLD_BROKERS.contains(&&*binary.name));
    }
    if options.full && options.is_whole_suite() {
        crate::builds::check()?;
    }
    job::clear_logs()?;
    match options.repeat {
        Some(rounds) => run_repeatedly(options, &binaries, rounds.get()),
        None => run_once(options, &binaries),
    }
}

fn build_and_fetch(options: &Options) -> Result<Vec<Binary>> {
    // A missing JDK should show before the long build.
    xtask::java::install(xtask::java::Need::Jdk)?;
    thread::scope(|scope| {
        let fetching = scope.spawn(|| {
            // Apache's tools are those of the newest release, whatever the brokers run.
            for version in [KAFKA_VERSION, &options.kafka]
                .iter()
                .chain(options.old_releases())
            {
                xtask::jars::directory(version)?;
            }
            anyhow::Ok(())
        });
        let binaries = binaries::build();
        fetching
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        binaries
    })
}

fn run_once(options: &Options, binaries: &[Binary]) -> Result<()> {
    let mut jobs = Vec::new();
    // The jobs alone hold the brokers, which so stop with the last job that needs them.
    let brokers = Arc::new(Brokers::new(&options.kafka));
    for binary in binaries {
        jobs.extend(Job::new(
            binary,
            binary.tests(&options.filters)?,
            &brokers,
            options.full,
        ));
    }
    drop(brokers);
    if options.kafka == KAFKA_VERSION {
        jobs.push(Job::doctests(&options.filters));
    }
    for version in options.old_releases() {
        let brokers = Arc::new(Brokers::new(version));
        for binary in binaries
            .iter()
            .filter(|binary| FOR_OLD_BROKERS.contains(&&*binary.name))
        {
            jobs.extend(Job::new(
                binary,
                binary.tests(&["::apache".into()])?,
                &brokers,
                options.full,
            ));
        }
    }
    let outcomes = run_side_by_side(jobs, options.lanes(), 1, report::in_full);
    report::conclude(&outcomes)
}

fn run_repeatedly(options: &Options, binaries: &[Binary], rounds: u32) -> Result<()> {
    let brokers = Arc::new(Brokers::new(&options.kafka));
    let mut jobs = Vec::new();
    for binary in binaries {
        let mut tests = binary.tests(&options.filters)?;
        tests.retain(|test| test.is_ignored);
        jobs.extend(Job::new(binary, tests, &brokers, options.full));
    }
    ensure!(!jobs.is_empty(), "no test on real brokers has such a name");

    let mut failures = BTreeMap::<String, Vec<u32>>::new();
    for round in 1..=rounds {
        let start = Instant::now();
        for outcome in run_side_by_side(jobs.clone(), options.lanes(), round, report::in_short) {
            for failure in outcome.failures() {
                failures.entry(failure).or_default().push(round);
            }
        }
        let seconds = start.elapsed().as_secs();
        println!(
            "Round {round} of {rounds} took {seconds} s. Tests that have failed so far: {}",
            failures.len()
        );
        // The rounds so far must still be reported.
        if let Err(error) = brokers.delete_topics() {
            eprintln!("Cannot delete the topics of round {round}: {error:#}");
        }
    }
    report::conclude_rounds(&failures, rounds)
}
