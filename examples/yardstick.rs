//! The benchmark driver: one pass of producing or consuming, timed. `cargo xtask bench` runs it.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use cpu_time::ProcessTime;
use ottla::{BoxError, Config, Consumer, Producer, Record, TopicPartition};
use tokio::{runtime, task::JoinSet};

const BUFFER_BYTES: usize = 64 << 20;
const BULK_RECORDS: usize = 1000;

struct Job {
    config: Config,
    topic: String,
    partitions: i32,
    bulk: bool,
    tasks: usize,
    values: Vec<Vec<u8>>,
    keys: Vec<String>,
}

pub fn main() -> Result<(), BoxError> {
    let words = Vec::from_iter(std::env::args());
    let args: HashMap<&str, &str> = words
        .iter()
        .filter_map(|word| word.split_once('='))
        .collect();
    let arg = |name: &str| {
        args.get(name)
            .copied()
            .ok_or_else(|| format!("{name}= is missing"))
    };
    let mut config = Config::new(arg("bootstrap")?)
        .set("compression.type", arg("codec")?)
        .set("auto.offset.reset", "earliest");
    if arg("settings") != Ok("default") {
        config = config
            .set("batch.size", 256 << 10)
            .set("buffer.memory", BUFFER_BYTES)
            .set("max.poll.records", 10_000);
    }
    if let Ok(certificate) = arg("tls") {
        config = config
            .set("security.protocol", "SSL")
            .set("ssl.truststore.location", certificate);
    }
    let job = Arc::new(Job {
        config,
        topic: arg("topic")?.into(),
        partitions: arg("partitions")?.parse()?,
        bulk: arg("send") == Ok("bulk"),
        tasks: arg("tasks").unwrap_or("1").parse()?,
        values: std::fs::read(arg("corpus")?)?
            .chunks_exact(arg("size")?.parse()?)
            .map(Vec::from)
            .collect(),
        keys: (0..arg("keys")?.parse::<u32>()?)
            .map(|number| format!("key-{number:08}"))
            .collect(),
    });
    let runtime = match arg("runtime")? {
        "current" => runtime::Builder::new_current_thread()
            .enable_all()
            .build()?,
        _ => runtime::Runtime::new()?,
    };
    let producing = arg("mode")? == "produce";
    let pass = |count| {
        if producing {
            runtime.block_on(produce(&job, count))
        } else {
            runtime.block_on(consume(&job, count))
        }
    };

    pass(arg("warmup")?.parse()?)?;
    let (wall, cpu) = (Instant::now(), ProcessTime::now());
    let (records, sum) = pass(arg("records")?.parse()?)?;
    let (wall_s, cpu_s) = (wall.elapsed().as_secs_f64(), cpu.elapsed().as_secs_f64());
    println!(r#"{{"records":{records},"sum":{sum},"wall_s":{wall_s},"cpu_s":{cpu_s}}}"#);
    Ok(())
}

async fn produce(job: &Arc<Job>, count: usize) -> Result<(usize, u64), BoxError> {
    let (producer, mut tasks) = (
        Producer::builder(&job.config).connect().await?,
        JoinSet::new(),
    );
    for task in 0..job.tasks {
        tasks.spawn(send(
            job.clone(),
            producer.clone(),
            count * task / job.tasks..count * (task + 1) / job.tasks,
        ));
    }
    tasks
        .join_all()
        .await
        .into_iter()
        .collect::<ottla::Result<()>>()?;
    producer.close().await?;
    Ok((count, 0))
}

/// Awaits every delivery, with as many outstanding as the other drivers allow.
async fn send(job: Arc<Job>, producer: Producer, numbers: Range<usize>) -> ottla::Result<()> {
    let window = (BUFFER_BYTES / 2 / job.values[0].len()).min(100_000) / job.tasks;
    let mut keys = job.keys.iter().cycle().skip(numbers.start);
    let values = job
        .values
        .iter()
        .cycle()
        .skip(numbers.start)
        .take(numbers.len());
    let mut records =
        values.map(|value| Record::from_parts(keys.next().map(String::as_bytes), Some(value)));
    let (mut pending, mut run, mut deliveries) = (VecDeque::new(), Vec::new(), Vec::new());
    while let Some(record) = records.next() {
        if job.bulk {
            run.splice(
                ..,
                [record]
                    .into_iter()
                    .chain(records.by_ref().take(BULK_RECORDS - 1)),
            );
            producer.send_all(&job.topic, &run, &mut deliveries).await?;
            pending.extend(deliveries.drain(..));
        } else {
            pending.push_back(producer.send(&job.topic, record).await?);
        }
        while pending.len() > window
            && let Some(oldest) = pending.pop_front()
        {
            oldest.await?;
        }
    }
    for delivery in pending {
        delivery.await?;
    }
    Ok(())
}

async fn consume(job: &Job, count: usize) -> Result<(usize, u64), BoxError> {
    let mut consumer = Consumer::builder(&job.config).connect().await?;
    consumer.assign((0..job.partitions).map(|number| TopicPartition::new(&*job.topic, number)))?;
    let (mut seen, mut sum) = (0, 0);
    while seen < count {
        let records = consumer.poll(Duration::from_secs(1)).await?;
        for record in &records {
            let value = record.value().unwrap_or_default();
            sum += value.len() as u64 + value.last().copied().map_or(0, u64::from);
        }
        seen += records.len();
    }
    consumer.close().await?;
    Ok((seen, sum))
}
