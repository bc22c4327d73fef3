//! Which jobs run at the same time.
//!
//! Too many at once are slower, not faster: brokers that lack CPU miss heartbeats, and spend the
//! rest on elections.

use std::{collections::VecDeque, sync::Mutex, thread};

use super::job::{Job, Outcome};

/// Each keeps three brokers of its own under load, with short timeouts. They take turns.
const HEAVY: [&str; 2] = ["chaos", "outages"];

/// They mostly wait, and for long, so they start first.
const LONG: [&str; 2] = ["processing", "security"];

type Queue = Mutex<VecDeque<Job>>;

/// Runs `lanes` jobs at a time. Those that compute get a further lane, where they take the CPU that
/// the rest leave.
pub fn run_side_by_side(
    jobs: Vec<Job>,
    lanes: usize,
    round: u32,
    show: fn(&Outcome),
) -> Vec<Outcome> {
    let (mut computing, mut heavy, mut others) =
        (VecDeque::new(), VecDeque::new(), VecDeque::new());
    for job in jobs {
        let name = job.binary_name().unwrap_or_default();
        if job.mostly_computes() {
            computing.push_back(job);
        } else if HEAVY.contains(&name) {
            heavy.push_back(job);
        } else if LONG.contains(&name) {
            others.push_front(job);
        } else {
            others.push_back(job);
        }
    }
    let [computing, heavy, others] = [computing, heavy, others].map(Mutex::new);

    let outcomes = Mutex::new(Vec::new());
    let work_off = |queue: &Queue| {
        while let Some(job) = next(queue) {
            let outcome = job.run(round);
            show(&outcome);
            outcomes.lock().unwrap().push(outcome);
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| work_off(&computing));
        for _ in 1..lanes {
            scope.spawn(|| work_off(&others));
        }
        work_off(&heavy);
        work_off(&others);
    });
    outcomes.into_inner().unwrap()
}

/// The lock must not be held while the job runs.
fn next(queue: &Queue) -> Option<Job> {
    queue.lock().unwrap().pop_front()
}
