//! The part of the driver contract (see docs/performance.md) that every Rust client shares.

use std::{
    collections::HashMap,
    time::{Instant, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use cpu_time::ProcessTime;
use futures_util::future::try_join_all;

pub const LINGER_MS: u64 = 5;
pub const BATCH_BYTES: usize = 256 << 10;
pub const BUFFER_BYTES: usize = 64 << 20;
pub const POLL_RECORDS: usize = 10_000;

pub struct Job {
    pub bootstrap: String,
    pub topic: String,
    pub partitions: i32,
    pub codec: String,
    /// `false` under `settings=default`.
    pub is_tuned: bool,
    pub in_group: bool,
    /// How many senders each await a delivery before their next send, if any do.
    pub awaiting: Option<usize>,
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

    /// A new group for each pass, if the job has one.
    pub fn group(&self) -> Option<String> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        self.in_group.then(|| format!("pass-{}", now.as_nanos()))
    }

    /// Sends records 0 to `n` from `senders` loops at once.
    pub async fn await_each(
        &self,
        senders: usize,
        n: usize,
        send: impl AsyncFn(usize) -> Result<()>,
    ) -> Result<Tally> {
        let send = &send;
        let sender = |first| async move {
            for i in (first..n).step_by(senders) {
                send(i).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..senders).map(sender)).await?;
        Ok(Tally { records: n, sum: 0 })
    }

    /// `tuning` is the client's own, and is left out with the common one.
    pub fn producer_properties(&self, tuning: &[(&str, &dyn ToString)]) -> Vec<(String, String)> {
        let mut all = properties(&[
            ("bootstrap.servers", &self.bootstrap),
            ("compression.type", &self.codec),
        ]);
        if self.is_tuned {
            all.extend(properties(&[
                ("acks", &"all"),
                ("enable.idempotence", &true),
                ("linger.ms", &LINGER_MS),
                ("batch.size", &BATCH_BYTES),
            ]));
            all.extend(properties(tuning));
        }
        all
    }

    pub fn consumer_properties(&self, tuning: &[(&str, &dyn ToString)]) -> Vec<(String, String)> {
        let mut all = properties(&[
            ("bootstrap.servers", &self.bootstrap),
            ("auto.offset.reset", &"earliest"),
        ]);
        all.extend(self.group().map(|group| ("group.id".to_owned(), group)));
        if self.is_tuned {
            all.extend(properties(&[
                ("enable.auto.commit", &false),
                ("check.crcs", &true),
                ("isolation.level", &"read_uncommitted"),
            ]));
            all.extend(properties(tuning));
        }
        all
    }
}

fn properties(pairs: &[(&str, &dyn ToString)]) -> Vec<(String, String)> {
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
        is_tuned: !args.contains_key("settings"),
        in_group: args.contains_key("group"),
        awaiting: args.get("awaiting").map(|it| it.parse()).transpose()?,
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
