//! Real clients against a cluster that breaks at random, on a paused clock. One seed decides everything.
//!
//! A run has a storm, in which faults strike, and then a calm, in which every client must make progress. What they did
//! is then held against the invariants of `support::history`.
//!
//! `cargo xtask simulate 17..18` runs one seed again; with `OTTLA_TEST_LOG=debug` or `trace` it tells its story.

mod consumers;
mod dice;
mod faults;
mod network;
mod producers;
mod world;

use std::{
    collections::BTreeSet,
    env,
    ops::Range,
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use futures_util::future::join_all;
use support::history::{History, Logs};
use tokio::task::{LocalSet, spawn_local};

use self::{
    faults::Fault,
    world::{SESSION_TIMEOUT, Stage, World},
};
use crate::runtime::{self, lock};

const FIXED_SEEDS: Range<u64> = 0..500;
const STORM: Duration = Duration::from_secs(8);
/// How long clients get for each step towards the end, once the faults have stopped.
const RECOVERY: Duration = Duration::from_secs(90);

const GROUP: &str = "readers";
const INPUT: &str = "in";
const OUTPUT: &str = "out";

#[test]
fn every_seed_keeps_the_invariants() {
    let seeds = env::var("OTTLA_TEST_SEEDS").map_or(FIXED_SEEDS, |range| {
        let bounds = range.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
        bounds.filter(|seeds| !seeds.is_empty()).expect("OTTLA_TEST_SEEDS is FROM..TO, with FROM below TO")
    });
    let mut failed = Vec::new();
    for (seed, report) in run_all(seeds.clone()) {
        if !report.violations.is_empty() {
            println!("seed {seed}: {}", report.plan);
            report.violations.iter().take(3).for_each(|violation| println!("    {violation:.400}"));
            failed.push(seed);
        }
    }
    println!("{} of the seeds {seeds:?} failed", failed.len());
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let traces = || BTreeSet::from_iter(run_all(0..20).map(|(seed, report)| (report.trace, seed)));
    let first = traces();
    assert_eq!(first, traces());
    assert_eq!(BTreeSet::from_iter(first.iter().map(|(trace, _)| trace)).len(), 20, "each seed has its own trace");
}

#[derive(Default)]
struct Report {
    plan: String,
    /// A checksum of every byte that a client sent or got, every event, and their times.
    trace: u32,
    violations: Vec<String>,
}

/// Uses every core. A client that spins stops the paused clock, so only the real one can notice it.
#[allow(clippy::disallowed_methods)]
fn run_all(seeds: Range<u64>) -> impl Iterator<Item = (u64, Report)> {
    let (waiting, running) = (Arc::new(Mutex::new(seeds)), Arc::new(Mutex::new(BTreeSet::new())));
    let (reports, received) = mpsc::channel();
    for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
        let (waiting, running, reports) = (waiting.clone(), running.clone(), reports.clone());
        std::thread::spawn(move || {
            for seed in std::iter::from_fn(|| lock(&waiting).next()) {
                lock(&running).insert(seed);
                let panicked = |_| Report { violations: vec!["panicked".into()], ..Report::default() };
                _ = reports.send((seed, std::panic::catch_unwind(|| run(seed)).unwrap_or_else(panicked)));
                lock(&running).remove(&seed);
            }
        });
    }
    std::iter::from_fn(move || match received.recv_timeout(support::PATIENCE) {
        Err(mpsc::RecvTimeoutError::Timeout) => panic!("these seeds spin without end: {:?}", lock(&running)),
        report => report.ok(),
    })
}

fn run(seed: u64) -> Report {
    let tasks = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let mut report = LocalSet::new().block_on(&tasks, async {
        let _story = tell_story();
        let world = World::new(seed);
        let history = storm_then_calm(&world).await;
        let mut violations = world.take_complaints();
        violations.extend(history.violations());
        world.cluster.0.server.shut_down();
        world.cluster.0.server.script.clear();
        Report { plan: format!("{:?}", world.plan), trace: world.trace(), violations }
    });
    tasks.block_on(async { runtime::sleep(RECOVERY).await });
    match tasks.metrics().num_alive_tasks() {
        0 => {}
        alive => report.violations.push(format!("{alive} tasks outlive their clients")),
    }
    report
}

async fn storm_then_calm(world: &World) -> History {
    faults::spoil_requests(world);
    let producers = Vec::from_iter(producers::all(world).map(spawn_local));
    let consumers = Vec::from_iter(consumers::all(world).map(spawn_local));
    faults::rage(world, STORM).await;

    world.enter(Stage::Calm);
    // Requests that were held up are still on their way.
    runtime::sleep(faults::LONGEST_DELAY).await;
    world.enter(Stage::LastWrites);
    let written = world.within(RECOVERY, "the last writes", join_all(producers)).await;
    // A commit from before the damage can pass for having caught up, until a member gets to look at it.
    if world.plan.faults.iter().any(|fault| matches!(fault, Fault::Truncation | Fault::Recreation)) {
        runtime::sleep(5 * SESSION_TIMEOUT).await;
    }
    let caught_up = async {
        while !consumers::have_caught_up(world) {
            runtime::sleep(Duration::from_millis(250)).await;
        }
    };
    // The slowest readers make a transaction of each record.
    world.within(4 * RECOVERY, "reading and committing to the end", caught_up).await;
    world.enter(Stage::Over);
    let closed = world.within(RECOVERY, "closing the consumers", join_all(consumers)).await;
    [written, closed].into_iter().flatten().flatten().for_each(Result::unwrap);

    let copies = world.plan.readers == consumers::Readers::ExactlyOnce;
    History {
        events: world.take_events(),
        logs: Logs::from_iter([INPUT, OUTPUT].into_iter().flat_map(|topic| world.logs(topic))),
        drained: Vec::from_iter((!copies).then(|| (GROUP.into(), INPUT.into()))),
        copies: Vec::from_iter(copies.then(|| (INPUT.into(), OUTPUT.into()))),
        orderly: world.is_orderly(),
    }
}

/// Prints this thread's events with the simulated time, if `OTTLA_TEST_LOG` names a level.
fn tell_story() -> Option<tracing::subscriber::DefaultGuard> {
    use tracing_subscriber::{filter::LevelFilter, fmt};

    struct Since(std::time::Instant);
    impl fmt::time::FormatTime for Since {
        fn format_time(&self, out: &mut fmt::format::Writer<'_>) -> std::fmt::Result {
            write!(out, "{:7.3}", (runtime::now() - self.0).as_secs_f64())
        }
    }

    let level: LevelFilter = env::var("OTTLA_TEST_LOG").ok()?.parse().expect("OTTLA_TEST_LOG is not a level");
    let story = fmt().with_max_level(level).with_timer(Since(runtime::now())).with_target(false).with_test_writer();
    Some(tracing::subscriber::set_default(story.finish()))
}
