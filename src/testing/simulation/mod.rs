//! Real clients against a cluster that breaks at random, on a paused clock. One seed decides
//! everything.
//!
//! A run has a storm, in which faults strike, and then a calm, in which every client must make
//! progress. Some runs go on to an ordeal, in which one thing stays broken. What clients did is
//! then held against `support::history`.
//!
//! `cargo xtask simulate 17..18` runs one seed again; with `OTTLA_TEST_LOG=debug` or `trace` it
//! tells its story. A change that leaves the checksum of the traces as it was has changed no byte
//! on the wire, and no time.

mod bystanders;
mod commits;
mod compacted;
mod consumers;
mod dice;
mod faults;
mod hindrances;
mod network;
mod ordeals;
mod partition_streams;
mod plan;
mod poll_loops;
mod process;
mod processors;
mod producers;
mod ranges;
mod share;
mod stages;
mod story;
mod tables;
mod transactions;
mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ops::Range,
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use tokio::task::LocalSet;

use self::{dice::Dice, plan::Plan, story::Warnings, world::World};
use crate::runtime::{self, lock};

const FIXED_SEEDS: Range<u64> = 0..300;
const PRELUDE: Duration = Duration::from_secs(6);
/// How long clients get for each step towards the end, once the faults have stopped.
const RECOVERY: Duration = Duration::from_secs(90);

const GROUP: &str = "readers";
const INPUT: &str = "in";
/// A second input, in the runs where an ordeal strikes one topic.
const SICK: &str = "infirm";
const OUTPUT: &str = "out";
const RETRIES: &str = "retries";
const DEAD_LETTERS: &str = "dead";

#[test]
fn every_seed_keeps_the_invariants() {
    check_seeds(FIXED_SEEDS, run);
}

/// With `OTTLA_TEST_UNTIL` it stops at the first seed that has a violation with that text, and
/// ignores others.
fn check_seeds(fixed_seeds: Range<u64>, run: fn(u64) -> Report) {
    let seeds = env::var("OTTLA_TEST_SEEDS").map_or(fixed_seeds, |range| {
        let bounds = range
            .split_once("..")
            .and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
        bounds
            .filter(|seeds| !seeds.is_empty())
            .expect("OTTLA_TEST_SEEDS is FROM..TO, with FROM below TO")
    });
    let wanted = env::var("OTTLA_TEST_UNTIL").ok();
    let mut failed = Vec::new();
    let mut traces = 0;
    for (seed, mut report) in run_all(seeds.clone(), run) {
        traces = crc32c::crc32c_append(traces, &report.trace.to_be_bytes());
        report.violations.retain(|violation| {
            wanted
                .as_ref()
                .is_none_or(|wanted| violation.contains(wanted))
        });
        if report.violations.is_empty() {
            continue;
        }
        println!("seed {seed}: {}", report.plan);
        report
            .violations
            .dedup_by(|later, first| later.split(':').next() == first.split(':').next());
        report
            .violations
            .iter()
            .take(4)
            .for_each(|violation| println!("    {violation:.500}"));
        failed.push(seed);
        if wanted.is_some() {
            break;
        }
    }
    println!(
        "{} of the seeds {seeds:?} failed; the checksum of their traces is {traces:08x}",
        failed.len()
    );
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let traces =
        || BTreeSet::from_iter(run_all(0..10, run).map(|(seed, report)| (report.trace, seed)));
    let first = traces();
    assert_eq!(first, traces());
    assert_eq!(
        BTreeSet::from_iter(first.iter().map(|(trace, _)| trace)).len(),
        10,
        "each seed has its own trace"
    );
}

#[derive(Default)]
struct Report {
    plan: String,
    /// A checksum of every byte that a client sent or got, every event, and their times.
    trace: u32,
    violations: Vec<String>,
}

/// Uses every core, and gives the reports in the order of their seeds. A client that spins stops
/// the paused clock, so only the real one can notice it.
#[allow(clippy::disallowed_methods)]
fn run_all(seeds: Range<u64>, run: fn(u64) -> Report) -> impl Iterator<Item = (u64, Report)> {
    let waiting = Arc::new(Mutex::new(seeds.clone()));
    let (reports, received) = mpsc::channel();
    for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
        let (waiting, reports) = (waiting.clone(), reports.clone());
        std::thread::spawn(move || {
            for seed in std::iter::from_fn(|| lock(&waiting).next()) {
                let panicked = |_| Report {
                    violations: vec!["panicked".into()],
                    ..Report::default()
                };
                if reports
                    .send((
                        seed,
                        std::panic::catch_unwind(|| run(seed)).unwrap_or_else(panicked),
                    ))
                    .is_err()
                {
                    return;
                }
            }
        });
    }
    let mut early = BTreeMap::new();
    seeds.map(move |seed| {
        loop {
            if let Some(report) = early.remove(&seed) {
                return (seed, report);
            }
            let report = received.recv_timeout(support::PATIENCE);
            early.extend([report.unwrap_or_else(|_| panic!("seed {seed} spins without end"))]);
        }
    })
}

fn run(seed: u64) -> Report {
    run_in_world(seed, Plan::new, async |world| {
        let history = stages::run(world).await;
        [lock(&world.commits).false_denials(), history.violations()].concat()
    })
}

/// `scenario` returns the violations that it has not told the world of.
fn run_in_world(
    seed: u64,
    choose_plan: fn(&Dice) -> Plan,
    scenario: impl AsyncFnOnce(&World) -> Vec<String>,
) -> Report {
    let tasks = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let mut report = LocalSet::new().block_on(&tasks, async {
        let warnings = Warnings::default();
        let _listening = warnings.listen();
        let world = World::new(seed, choose_plan, warnings);
        let found = scenario(&world).await;
        let violations = [world.take_complaints(), found].concat();
        // These hold the world, which holds the cluster.
        world.cluster.with(|state| state.on_commit = None);
        world.cluster.0.server.shut_down();
        world.cluster.0.server.interceptors.clear();
        Report {
            plan: format!("{:?}", world.plan),
            trace: world.trace(),
            violations,
        }
    });
    tasks.block_on(async { runtime::sleep(RECOVERY).await });
    match tasks.metrics().num_alive_tasks() {
        0 => {}
        alive => report
            .violations
            .push(format!("leak: {alive} tasks outlive their clients")),
    }
    report
}
