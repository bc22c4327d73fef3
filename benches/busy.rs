//! The share of the ideal rate that the processor reaches on bad days, beside Confluent's Parallel
//! Consumer: `cargo bench --bench busy`. docs/performance.md has the method.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use ottla::{Order, OwnedRecord, Processor, Producer, Record};
use support::{Bed, Kafka, Result, output, wait_until};
use tokio::{task::JoinSet, time::sleep};
use xtask::jars::{self, Artifact};

const CALLS: u32 = 64;
const HANDLER_TIME: Duration = Duration::from_millis(10);
const SLOW_HANDLER_TIME: Duration = Duration::from_millis(100);
const WARM_UP: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(15);

const PEER: [Artifact<'_>; 5] = [
    (
        "io.confluent.parallelconsumer",
        "parallel-consumer-core",
        "0.5.3.3",
    ),
    ("org.apache.kafka", "kafka-clients", "3.9.1"),
    ("io.micrometer", "micrometer-core", "1.13.15"),
    (
        "pl.tlinkowski.unij",
        "pl.tlinkowski.unij.bundle.jdk8",
        "0.1.3",
    ),
    ("org.slf4j", "slf4j-simple", "2.0.17"),
];

/// The peer's `messageBufferSize`, and its `max.partition.fetch.bytes`. The first pair holds as many
/// records as the processor does, and the last holds more than a run can handle.
const PEER_TUNINGS: [(u32, u32); 3] = [(10_000, 1 << 20), (10_000, 16_384), (400_000, 1 << 20)];

struct Scenario {
    name: &'static str,
    partitions: i32,
    records_each: u32,
    order: Order,
    /// A tenth of the records have one key.
    has_hot_key: bool,
    /// Partition 0 takes `SLOW_HANDLER_TIME`.
    has_slow_partition: bool,
}

const BACKLOG: Scenario = Scenario {
    name: "backlog",
    partitions: 64,
    records_each: 5000,
    order: Order::Partition,
    has_hot_key: false,
    has_slow_partition: false,
};

const BY_KEY: Scenario = Scenario {
    partitions: 8,
    records_each: 40_000,
    order: Order::Key,
    ..BACKLOG
};

const SCENARIOS: [Scenario; 4] = [
    BACKLOG,
    Scenario {
        name: "hot key",
        has_hot_key: true,
        ..BY_KEY
    },
    Scenario {
        name: "slow partition",
        has_slow_partition: true,
        ..BY_KEY
    },
    Scenario {
        name: "1,000 partitions",
        partitions: 1000,
        records_each: 320,
        ..BACKLOG
    },
];

#[tokio::main]
async fn main() -> Result {
    let peer_jars = jars::directory_of("parallel-consumer-0.5.3.3", &PEER)?.join("*");
    let bed = Bed::start(Kafka::builder().brokers(1).steady()).await;
    let own_ideal = bare_rate().await;
    println!("| Scenario | ottla | Parallel Consumer, tuned as in {PEER_TUNINGS:?} |");
    for scenario in &SCENARIOS {
        let topic = bed.topic("busy", scenario.partitions).await;
        fill(&bed, &topic, scenario).await?;
        let own = scenario.share(rate(&bed, &topic, scenario).await?, own_ideal);
        let mut peers = Vec::new();
        for (buffer, fetch_bytes) in PEER_TUNINGS {
            let mut java = Command::new("java");
            java.args([
                "-Xmx2g",
                "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
                "-cp",
            ])
            .arg(&peer_jars)
            .arg(xtask::root().join("benches/peers/java/Busy.java"))
            .args([bed.bootstrap_servers(), &topic, &bed.unique("peer")])
            .arg(format!("{:?}", scenario.order).to_uppercase())
            .arg(scenario.time_in(0).as_millis().to_string())
            .args([buffer, fetch_bytes].map(|number| number.to_string()));
            let printed = output(&mut java).await;
            let (rate, ideal) = printed
                .trim()
                .split_once(' ')
                .ok_or("the peer gave no rates")?;
            peers.push(scenario.share(rate.parse()?, ideal.parse()?));
        }
        println!("| {} | {own:.1}% | {peers:.1?} |", scenario.name);
    }
    Ok(())
}

impl Scenario {
    fn time_in(&self, partition: i32) -> Duration {
        if self.has_slow_partition && partition == 0 {
            SLOW_HANDLER_TIME
        } else {
            HANDLER_TIME
        }
    }

    /// In percent. Ideally every call is busy, and each partition has an equal part of them.
    fn share(&self, rate: f64, bare_rate: f64) -> f64 {
        let speeds = (0..self.partitions).map(|it| HANDLER_TIME.div_duration_f64(self.time_in(it)));
        let ideal = bare_rate * speeds.sum::<f64>() / f64::from(self.partitions);
        100.0 * rate / ideal
    }
}

/// The rate of the same calls without Kafka, since a timer takes longer than it is asked to.
async fn bare_rate() -> f64 {
    const ROUNDS: u32 = 300;
    let start = Instant::now();
    let call = || async {
        for _ in 0..ROUNDS {
            sleep(HANDLER_TIME).await;
        }
    };
    JoinSet::from_iter((0..CALLS).map(|_| call()))
        .join_all()
        .await;
    f64::from(CALLS * ROUNDS) / start.elapsed().as_secs_f64()
}

async fn fill(bed: &Bed, topic: &str, scenario: &Scenario) -> Result {
    let producer = Producer::builder(&bed.config()).connect().await?;
    for number in 0..scenario.records_each {
        for partition in 0..scenario.partitions {
            let is_hot = scenario.has_hot_key && partition == 0 && number % 5 != 0;
            let key = if is_hot { 0 } else { number }.to_string();
            let record = Record::new(&[b'v'; 200]).key(&key).partition(partition);
            drop(producer.send(topic, record).await?);
        }
    }
    Ok(producer.close().await?)
}

/// With the processor's defaults, but for the order.
async fn rate(bed: &Bed, topic: &str, scenario: &'static Scenario) -> Result<f64> {
    let done = Arc::new(AtomicU64::new(0));
    let counter = done.clone();
    let handler = move |record: OwnedRecord| {
        let counter = counter.clone();
        async move {
            sleep(scenario.time_in(record.partition())).await;
            counter.fetch_add(1, Relaxed);
            Ok(())
        }
    };
    let mut rate = 0.0;
    let measure = async {
        wait_until("the first record", async || done.load(Relaxed) > 0).await;
        sleep(WARM_UP).await;
        let (before, start) = (done.load(Relaxed), Instant::now());
        sleep(WINDOW).await;
        rate = (done.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64();
    };
    let config = bed.config().set("auto.offset.reset", "earliest");
    let processor = Processor::new(&config, bed.unique("own"), [topic]).order(scenario.order);
    processor.run(handler, measure).await?;
    Ok(rate)
}
