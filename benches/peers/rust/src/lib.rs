//! The part of the driver contract (see docs/performance.md) that every Rust client shares.

use std::{collections::HashMap, time::Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use cpu_time::ProcessTime;

pub const LINGER_MS: u64 = 5;
pub const BATCH_BYTES: usize = 256 << 10;
pub const BUFFER_BYTES: usize = 64 << 20;
pub const POLL_RECORDS: usize = 10_000;

pub struct Job {
    pub bootstrap: String,
    pub topic: String,
    pub partitions: i32,
    pub codec: String,
    values: Vec<Bytes>,
    keys: Vec<Bytes>,
}

impl Job {
    pub fn value(&self, i: usize) -> &Bytes {
        &self.values[i % self.values.len()]
    }

    pub fn key(&self, i: usize) -> Option<&Bytes> {
        (!self.keys.is_empty()).then(|| &self.keys[i % self.keys.len()])
    }

    /// How many deliveries may be outstanding in a client whose API has a future per record.
    pub fn window(&self) -> usize {
        (BUFFER_BYTES / 2 / self.values[0].len()).min(100_000)
    }

    pub fn producer_properties(&self) -> Vec<(String, String)> {
        properties(&[
            ("bootstrap.servers", &self.bootstrap),
            ("acks", &"all"),
            ("enable.idempotence", &true),
            ("linger.ms", &LINGER_MS),
            ("batch.size", &BATCH_BYTES),
            ("compression.type", &self.codec),
        ])
    }

    pub fn consumer_properties(&self) -> Vec<(String, String)> {
        properties(&[
            ("bootstrap.servers", &self.bootstrap),
            ("auto.offset.reset", &"earliest"),
            ("enable.auto.commit", &false),
            ("check.crcs", &true),
            ("isolation.level", &"read_uncommitted"),
        ])
    }
}

pub fn properties(pairs: &[(&str, &dyn ToString)]) -> Vec<(String, String)> {
    pairs
        .iter()
        .map(|(k, v)| (k.to_string(), v.to_string()))
        .collect()
}

/// What a pass did. The sum makes a consumer touch every value, and lets runs be compared.
#[derive(Default)]
pub struct Tally {
    pub records: usize,
    pub sum: u64,
}

impl Tally {
    pub fn add(&mut self, value: &[u8]) {
        self.records += 1;
        self.sum += value.len() as u64 + u64::from(value[value.len() - 1]);
    }
}

pub fn run(
    produce: impl AsyncFn(&Job, usize) -> Result<Tally>,
    consume: impl AsyncFn(&Job, usize) -> Result<Tally>,
) -> Result<()> {
    let args: HashMap<String, String> = std::env::args()
        .filter_map(|a| a.split_once('=').map(|(k, v)| (k.into(), v.into())))
        .collect();
    let arg = |name: &str| args.get(name).with_context(|| format!("missing {name}="));
    let corpus = std::fs::read(arg("corpus")?)?;
    let job = Job {
        bootstrap: arg("bootstrap")?.clone(),
        topic: arg("topic")?.clone(),
        partitions: arg("partitions")?.parse()?,
        codec: arg("codec")?.clone(),
        values: corpus
            .chunks_exact(arg("size")?.parse()?)
            .map(Bytes::copy_from_slice)
            .collect(),
        keys: (0..arg("keys")?.parse::<u32>()?)
            .map(|k| format!("key-{k:08}").into())
            .collect(),
    };
    drop(corpus);

    let runtime = match arg("runtime")?.as_str() {
        "current" => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?,
        _ => tokio::runtime::Runtime::new()?,
    };
    let producing = arg("mode")? == "produce";
    let pass = |n| match producing {
        true => runtime.block_on(produce(&job, n)),
        false => runtime.block_on(consume(&job, n)),
    };

    pass(arg("warmup")?.parse()?)?;
    let records = arg("records")?.parse()?;
    let (wall, cpu) = (Instant::now(), ProcessTime::now());
    let tally = pass(records)?;
    let (wall, cpu) = (wall.elapsed().as_secs_f64(), cpu.elapsed().as_secs_f64());
    ensure!(
        tally.records == records,
        "{} of {records} records",
        tally.records
    );
    println!(
        r#"{{"records":{records},"sum":{},"wall_s":{wall},"cpu_s":{cpu}}}"#,
        tally.sum
    );
    Ok(())
}
