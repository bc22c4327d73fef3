//! Counts the instructions that each path takes for a record, and fails if one takes too many:
//! `cargo bench --bench instructions`, which `cargo xtask test --full` runs.
//!
//! A count is the same in every run, where a time is not. So each path runs under Valgrind's
//! Cachegrind on a paused clock, in one process with the embedded cluster. It runs with two numbers
//! of records, and the difference leaves out what happens only once.

use std::{env, hint::black_box, process::Command, time::Duration};

use futures_util::TryStreamExt;
use ottla::{Consumer, OffsetReset, Producer, Record, testing::Cluster};
use support::Result;

const RECORDS: usize = 50_000;
const VALUE: &[u8] = &[b'v'; 100];

/// Each path, the path that it includes, and its instructions on x86-64 when it was last tuned.
const PATHS: [(&str, Option<&str>, u64); 6] = [
    ("send_all", None, 1255),
    ("send", None, 1602),
    ("send with keys", None, 1774),
    ("poll", Some("send_all"), 967),
    ("recv", Some("send_all"), 1329),
    ("stream", Some("send_all"), 1353),
];

/// Room for another compiler, and for a CPU with other instructions for CRCs and copies.
const SLACK_PERCENT: u64 = 15;

fn main() -> Result {
    if let [_, flag, path, records] = &Vec::from_iter(env::args())[..]
        && flag == "--path"
    {
        return run(path, records.parse()?);
    }
    xtask::packages::install(&[("valgrind", "valgrind")])?;
    let mut slower = Vec::new();
    for (path, included, expected) in PATHS {
        let count = per_record(path)? - included.map_or(Ok(0), per_record)?;
        println!("{path:15} {count:5} instructions per record, expected {expected}");
        if count > expected + expected * SLACK_PERCENT / 100 {
            slower.push(path);
        }
    }
    match &slower[..] {
        [] => Ok(()),
        _ if !cfg!(target_arch = "x86_64") => Err("the expected counts are those of x86-64".into()),
        _ => Err(format!("over {SLACK_PERCENT}% more than expected: {slower:?}").into()),
    }
}

fn per_record(path: &str) -> Result<u64> {
    Ok((count(path, 2 * RECORDS)? - count(path, RECORDS)?) / RECORDS as u64)
}

fn count(path: &str, records: usize) -> Result<u64> {
    let report = tempfile::NamedTempFile::new()?;
    let ran = Command::new("valgrind")
        .args(["--tool=cachegrind", "--cache-sim=no"])
        .arg(format!("--cachegrind-out-file={}", report.path().display()))
        .arg(env::current_exe()?)
        .args(["--path", path, &records.to_string()])
        .output()?;
    if !ran.status.success() {
        return Err(String::from_utf8_lossy(&ran.stderr).into());
    }
    let report = std::fs::read_to_string(report)?;
    let summary = report
        .lines()
        .find_map(|line| line.strip_prefix("summary:"));
    Ok(summary.ok_or("the report has no summary")?.trim().parse()?)
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn run(path: &str, count: usize) -> Result {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic("t", 6)?;
    let producer = Producer::builder(&cluster.config()).connect().await?;
    let keys = Vec::from_iter((0..1000).map(|number| format!("key-{number:08}")));
    let (run, mut deliveries) = (vec![Record::new(VALUE); keys.len()], Vec::new());
    for _ in 0..count / keys.len() {
        match path {
            "send" | "send with keys" => {
                for key in &keys {
                    let key = (path != "send").then_some(key.as_bytes());
                    let record = Record::from_parts(key, Some(VALUE));
                    deliveries.push(producer.send("t", record).await?);
                }
            }
            _ => producer.send_all("t", &run, &mut deliveries).await?,
        }
    }
    for delivery in deliveries {
        delivery.await?;
    }
    if path.starts_with("send") {
        return Ok(());
    }

    let builder = Consumer::builder(&cluster.config()).offset_reset(OffsetReset::Earliest);
    let mut consumer = builder.group("g").connect().await?;
    consumer.subscribe(["t"])?;
    match path {
        "poll" => {
            let mut seen = 0;
            while seen < count {
                for record in &consumer.poll(Duration::MAX).await? {
                    black_box(record.value());
                    seen += 1;
                }
            }
        }
        "recv" => {
            for _ in 0..count {
                black_box(consumer.recv().await?.value());
            }
        }
        _ => {
            let mut stream = consumer.stream();
            for _ in 0..count {
                black_box(stream.try_next().await?.ok_or("it has ended")?.value());
            }
        }
    }
    Ok(())
}
