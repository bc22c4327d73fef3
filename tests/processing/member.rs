//! Group members in processes of their own. Each is this test binary again, steered through its
//! input.
//!
//! | Input | Effect |
//! |---|---|
//! | `stall MS` | Every handler waits until that much time has passed, as if the database were down. |
//! | `stick` | The next call for each partition never returns. |
//! | `stick-two` | The same, once calls of two partitions run together. Alone, one could fill the cap and keep the other out. |
//! | `free` | Those calls return after all. |

use std::{
    alloc::System,
    collections::BTreeSet,
    env,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use ottla::{
    Config, ConsumerEvent, ExactlyOnce, Metric, Order, Output, OwnedRecord, Processor, Record,
    Records,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use support::{Process, Result, Signal, this_test};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, sleep_until},
};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

pub const CAP: usize = 200;
pub const CONCURRENCY: usize = 8;
const HANDLER_TIME: Duration = Duration::from_millis(10);

const ROLE: &str = "OTTLA_TEST_MEMBER";

/// The test that calls [`run_if_asked`] first of all.
const HOST: &str = "the_incident_causes_no_eviction_and_no_duplicate";

pub struct Member(pub Process);

impl Member {
    /// `role` is `processor TOPIC DRAIN_MS`, `exactly-once TOPIC OUTPUT` or `heap TOPIC RECORDS`.
    /// The topic also names the group.
    pub fn spawn(role: &str, properties: &str) -> Self {
        Self(Process::spawn(
            this_test(HOST).env(ROLE, format!("{role}\n{properties}")),
        ))
    }

    /// The numbers on each line that starts with `word`.
    pub fn said(&self, word: &str) -> Vec<Vec<i64>> {
        let lines = self.0.lines();
        let numbers = lines.iter().filter_map(|line| line.strip_prefix(word));
        numbers
            .map(|numbers| {
                numbers
                    .split_whitespace()
                    .map(|number| number.parse().unwrap())
                    .collect()
            })
            .collect()
    }

    /// Waits until it has finished `count` more records.
    pub async fn works(&mut self, count: usize) {
        let goal = self.said("done").len() + count;
        let deadline = Instant::now() + support::PATIENCE;
        while self.said("done").len() < goal {
            assert!(
                self.0.is_running() && Instant::now() < deadline,
                "a member does no work: {}",
                self.0.stderr()
            );
            sleep(HANDLER_TIME * 5).await;
        }
    }

    /// Gives the order, and waits until a handler is held up by it.
    pub async fn hold_up(&mut self, order: &str) {
        let before = self.said("held").len();
        self.0.write_line(order);
        support::wait_until("a handler to be held up", async || {
            self.said("held").len() > before
        })
        .await;
    }

    pub async fn terminate(&mut self) {
        self.0.signal(Signal::Term);
        assert!(self.0.wait().await.success(), "{}", self.0.stderr());
    }

    pub async fn kill(&mut self) {
        self.0.signal(Signal::Kill);
        self.0.wait().await;
    }
}

#[derive(Default)]
struct Orders {
    stall_until: Option<Instant>,
    /// While calls are to stick: the partitions in which one has.
    stuck: Option<BTreeSet<i32>>,
    needs_two: bool,
}

static ORDERS: LazyLock<Mutex<Orders>> = LazyLock::new(Mutex::default);

/// In a child, plays the member and never returns.
pub async fn run_if_asked() -> Result {
    let Ok(script) = env::var(ROLE) else {
        return Ok(());
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let level =
        env::var("OTTLA_TEST_LOG").map_or(Ok(tracing::Level::WARN), |level| level.parse())?;
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .init();
    tokio::spawn(take_orders());
    let (role, properties) = script.split_once('\n').unwrap();
    let config = Config::from_properties(properties)?;
    let outcome = match role.split(' ').collect::<Vec<_>>()[..] {
        ["processor", topic, drain_ms] => {
            process(&config, topic, drain_ms.parse()?, terminate.recv()).await
        }
        ["exactly-once", topic, output] => copy(&config, topic, output, terminate.recv()).await,
        ["heap", topic, count] => hoard(&config, topic, count.parse()?, terminate.recv()).await,
        _ => panic!("no such role: {role}"),
    };
    // The runtime would wait for the read of standard input.
    std::process::exit(
        outcome
            .inspect_err(|error| eprintln!("{error}"))
            .is_err()
            .into(),
    )
}

async fn take_orders() {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let mut orders = ORDERS.lock().unwrap();
        match line.split_once(' ') {
            Some((_, ms)) => {
                orders.stall_until =
                    Some(Instant::now() + Duration::from_millis(ms.parse().unwrap()))
            }
            None => {
                orders.stuck = line.starts_with("stick").then(BTreeSet::new);
                orders.needs_two = line == "stick-two";
            }
        }
    }
}

async fn obey(partition: i32, offset: i64) {
    let stall_until = ORDERS
        .lock()
        .unwrap()
        .stall_until
        .filter(|&until| until > Instant::now());
    let sticks = ORDERS
        .lock()
        .unwrap()
        .stuck
        .as_mut()
        .is_some_and(|stuck| stuck.insert(partition));
    if sticks && ORDERS.lock().unwrap().needs_two {
        sleep(10 * HANDLER_TIME).await;
        if let Some(stuck) = ORDERS
            .lock()
            .unwrap()
            .stuck
            .as_mut()
            .filter(|stuck| stuck.len() < 2)
        {
            stuck.remove(&partition);
            return;
        }
    }
    if stall_until.is_some() || sticks {
        println!("held {partition} {offset}");
    }
    if let Some(until) = stall_until {
        sleep_until(until).await;
    }
    while sticks && ORDERS.lock().unwrap().stuck.is_some() {
        sleep(HANDLER_TIME).await;
    }
}

async fn process(config: &Config, topic: &str, drain_ms: u64, shutdown: impl Future) -> Result {
    let processor = Processor::new(config, topic, [topic])
        .concurrency(CONCURRENCY)
        .order(Order::Key)
        .max_unfinished_records(CAP)
        .drain_timeout(Duration::from_millis(drain_ms))
        .on_event(|event| {
            if let ConsumerEvent::DrainTimedOut {
                partition, offsets, ..
            } = event
            {
                println!(
                    "may repeat {} {} {}",
                    partition.partition(),
                    offsets.start,
                    offsets.end - 1
                );
            }
        });
    let probe = processor.health_probe();
    let handler = async |record: OwnedRecord| {
        obey(record.partition(), record.offset()).await;
        sleep(HANDLER_TIME).await;
        println!("done {} {}", record.partition(), record.offset());
        Ok(())
    };
    processor.run(handler, shutdown).await?;
    let figure = |metric| {
        probe
            .health()
            .metrics()
            .map_or(0, |metrics| metrics.get(metric))
    };
    let [lost, failed, commits, rebalances] = [
        Metric::PartitionsLost,
        Metric::CommitFailures,
        Metric::Commits,
        Metric::Rebalances,
    ]
    .map(figure);
    println!("figures {lost} {failed} {commits} {rebalances}");
    Ok(())
}

/// Never finishes the key `stuck`. Says what its heap holds after `count` other records.
async fn hoard(config: &Config, topic: &str, count: usize, shutdown: impl Future) -> Result {
    static DONE: AtomicUsize = AtomicUsize::new(0);
    let handler = move |record: OwnedRecord| async move {
        if record.key() == Some(b"stuck") {
            std::future::pending::<()>().await;
        }
        if DONE.fetch_add(1, SeqCst) + 1 == count {
            let heap = HEAP.stats();
            println!("heap {}", heap.bytes_allocated - heap.bytes_deallocated);
        }
        Ok(())
    };
    let processor = Processor::new(config, topic, [topic]).order(Order::Key);
    Ok(processor.run(handler, shutdown).await?)
}

async fn copy(config: &Config, topic: &str, to: &str, shutdown: impl Future) -> Result {
    let counts = format!("{to}-counts");
    let handler = async |records: &Records, output: &Output| {
        for record in records {
            output
                .send(to, Record::from_parts(record.key(), record.value()))
                .await?;
        }
        crate::state::count(records, output, &counts).await?;
        // Long enough for the output to reach the log, so that a kill leaves some to abort.
        sleep(HANDLER_TIME * 5).await;
        for record in records {
            obey(record.partition(), record.offset()).await;
            println!("done {} {}", record.partition(), record.offset());
        }
        Ok(())
    };
    Ok(ExactlyOnce::new(config, topic, [topic])
        .retries(30)
        .run(handler, shutdown)
        .await?)
}
