//! The command beside kcat, each printing a whole topic into a pipe: `cargo bench --bench dump`.

use std::{
    io,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use ottla::{Producer, Record};
use support::{Bed, Kafka, Result};
use xtask::process::{cargo, run};

const RECORDS: usize = 2_000_000;
const VALUE: &[u8] = &[b'v'; 100];
const ROUNDS: usize = 5;

/// At its defaults librdkafka pauses for a second whenever its queue is full.
const KCAT_TUNING: &str =
    "-X queued.min.messages=10000000 -X queued.max.messages.kbytes=2097151 -X fetch.wait.max.ms=10";

/// A way to print, with the flags of ottla and of kcat for it.
const FORMATS: [(&str, &str, &str); 3] = [
    ("values", "", ""),
    ("a format", r"-f %p/%o/%T/%k/%s\n", r"-f %p/%o/%T/%k/%s\n"),
    ("JSON", "--json", "-J"),
];

#[tokio::main]
async fn main() -> Result {
    xtask::packages::install(&[("kcat", "kcat")])?;
    let build =
        "build --quiet --release --package ottla --features cli --bin ottla --target-dir target";
    run(cargo().args(build.split(' ')).current_dir(xtask::root()))?;
    let ottla = xtask::root().join("target/release/ottla");

    let bed = Bed::start(
        Kafka::builder()
            .steady()
            .jvm_flag("-XX:TieredStopAtLevel=4"),
    )
    .await;
    let (servers, topic) = (bed.bootstrap_servers(), bed.topic("dump", 6).await);
    let producer = Producer::builder(&bed.config()).connect().await?;
    for number in 0..RECORDS {
        let key = format!("key-{:08}", number % 10_000);
        drop(producer.send(&topic, Record::new(VALUE).key(&key)).await?);
    }
    producer.close().await?;

    for (name, ours, theirs) in FORMATS {
        let kcat = format!("-C -q -b {servers} -t {topic} -e {theirs}");
        let entrants = [
            (
                "ottla",
                ottla.as_os_str(),
                format!("consume {topic} -b {servers} -o beginning -e {ours}"),
            ),
            (
                "kcat, tuned",
                "kcat".as_ref(),
                format!("{kcat} {KCAT_TUNING}"),
            ),
            ("kcat", "kcat".as_ref(), kcat),
        ];
        let mut times = entrants.each_ref().map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for ((_, program, arguments), times) in entrants.iter().zip(&mut times) {
                times.push(dump(
                    Command::new(program).args(arguments.split_whitespace()),
                )?);
            }
        }
        for ((client, ..), mut times) in entrants.into_iter().zip(times) {
            times.sort();
            println!("{name:9} {client:12} {:.2?}", times[ROUNDS / 2]);
        }
    }
    Ok(())
}

/// From the start of the process to its end, if it has printed a line for each record.
fn dump(command: &mut Command) -> Result<Duration> {
    let start = Instant::now();
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let printed = child.stdout.take().ok_or("no output")?;
    let counted = Command::new("wc").arg("-l").stdin(printed).output()?;
    let (status, time) = (child.wait()?, start.elapsed());
    let lines = io::read_to_string(&counted.stdout[..])?;
    if !status.success() || lines.trim() != RECORDS.to_string() {
        return Err(format!("{command:?} printed {lines} lines, and ended with {status}").into());
    }
    Ok(time)
}
