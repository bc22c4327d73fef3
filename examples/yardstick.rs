//! The benchmark driver: one pass of producing or consuming, timed. `cargo xtask bench` runs it.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant, UNIX_EPOCH},
};

use cpu_time::ProcessTime;
use futures_util::TryStreamExt;
use ottla::{
    BoxError, Config, Consumer, Header, Order, OwnedRecord, Processor, Producer, Record,
    ShareConsumer, TopicPartition,
};
use tokio::{runtime, sync::Notify, task::JoinSet};

const BUFFER_BYTES: usize = 64 << 20;
const BULK_RECORDS: usize = 1000;

struct Job {
    config: Config,
    topic: String,
    partitions: i32,
    bulk: bool,
    tasks: usize,
    /// Each task awaits a delivery before its next send.
    awaits_each: bool,
    records_per_transaction: Option<usize>,
    header_keys: Vec<String>,
    in_group: bool,
    /// `poll`, `recv`, `stream` or `processor`.
    read: String,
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
    if let Some((user, password)) = arg("login").unwrap_or_default().split_once(':') {
        config = config
            .set("security.protocol", "SASL_SSL")
            .set("sasl.mechanism", "PLAIN")
            .set("sasl.username", user)
            .set("sasl.password", password);
    }
    if let Some((key, value)) = arg("set").unwrap_or_default().split_once('=') {
        config = config.set(key, value);
    }
    let job = Arc::new(Job {
        config,
        topic: arg("topic")?.into(),
        partitions: arg("partitions")?.parse()?,
        bulk: arg("send") == Ok("bulk"),
        tasks: arg("awaiting").or(arg("tasks")).unwrap_or("1").parse()?,
        awaits_each: arg("awaiting").is_ok(),
        records_per_transaction: arg("transaction").ok().map(str::parse).transpose()?,
        header_keys: (0..arg("headers").unwrap_or("0").parse::<u32>()?)
            .map(|number| format!("header-{number}"))
            .collect(),
        in_group: arg("group").is_ok(),
        read: arg("read").unwrap_or("poll").into(),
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
    let pass = |count, share_group| match arg("mode")? {
        "produce" => runtime.block_on(produce(&job, count)),
        "share" => runtime.block_on(share(&job, count, arg(share_group)?)),
        _ if job.read == "processor" => runtime.block_on(process(&job, count)),
        _ => runtime.block_on(consume(&job, count)),
    };

    pass(arg("warmup")?.parse()?, "warmup_share_group")?;
    let (wall, cpu) = (Instant::now(), ProcessTime::now());
    let (records, sum) = pass(arg("records")?.parse()?, "share_group")?;
    let (wall_s, cpu_s) = (wall.elapsed().as_secs_f64(), cpu.elapsed().as_secs_f64());
    println!(r#"{{"records":{records},"sum":{sum},"wall_s":{wall_s},"cpu_s":{cpu_s}}}"#);
    Ok(())
}

async fn produce(job: &Arc<Job>, count: usize) -> Result<(usize, u64), BoxError> {
    if let Some(size) = job.records_per_transaction {
        return transact(job, count, size).await;
    }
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
    let window = match job.awaits_each {
        true => 0,
        false => (BUFFER_BYTES / 2 / job.values[0].len()).min(100_000) / job.tasks,
    };
    let headers = job.header_keys.iter().zip(&job.values);
    let headers = Vec::from_iter(headers.map(|(key, value)| Header::new(key, &value[..32])));
    let mut keys = job.keys.iter().cycle().skip(numbers.start);
    let values = job
        .values
        .iter()
        .cycle()
        .skip(numbers.start)
        .take(numbers.len());
    let mut records = values.map(|value| {
        Record::from_parts(keys.next().map(String::as_bytes), Some(value)).headers(&headers[..])
    });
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

async fn transact(job: &Job, count: usize, size: usize) -> Result<(usize, u64), BoxError> {
    let builder = Producer::builder(&job.config).transactional_id(new_name()?);
    let producer = builder.connect().await?;
    let mut values = job.values.iter().cycle().take(count).peekable();
    while values.peek().is_some() {
        let transaction = producer.begin_transaction().await?;
        for value in values.by_ref().take(size) {
            drop(transaction.send(&job.topic, Record::new(value)).await?);
        }
        transaction.commit().await?;
    }
    producer.close().await?;
    Ok((count, 0))
}

async fn consume(job: &Job, count: usize) -> Result<(usize, u64), BoxError> {
    let builder = Consumer::builder(&job.config);
    let mut consumer;
    if job.in_group {
        consumer = builder.group(new_name()?).connect().await?;
        consumer.subscribe([&job.topic])?;
    } else {
        consumer = builder.connect().await?;
        let numbers = 0..job.partitions;
        consumer.assign(numbers.map(|number| TopicPartition::new(&*job.topic, number)))?;
    }
    let (mut seen, mut sum) = (0, 0);
    match &*job.read {
        "recv" => {
            while seen < count {
                sum += touch(consumer.recv().await?.value());
                seen += 1;
            }
        }
        "stream" => {
            let mut stream = consumer.stream();
            while seen < count
                && let Some(record) = stream.try_next().await?
            {
                sum += touch(record.value());
                seen += 1;
            }
        }
        _ => {
            while seen < count {
                let records = consumer.poll(Duration::from_secs(1)).await?;
                for record in &records {
                    sum += touch(record.value());
                }
                seen += records.len();
            }
        }
    }
    consumer.close().await?;
    Ok((seen, sum))
}

/// Each poll accepts the records of the one before it.
async fn share(job: &Job, count: usize, group: &str) -> Result<(usize, u64), BoxError> {
    let builder = ShareConsumer::builder(&job.config).group(group);
    let mut consumer = builder.connect().await?;
    consumer.subscribe([&job.topic])?;
    let (mut seen, mut sum) = (0, 0);
    while seen < count {
        let records = consumer.poll(Duration::from_secs(1)).await?;
        for record in &records {
            sum += touch(record.value());
        }
        seen += records.len();
    }
    consumer.commit_sync().await?;
    consumer.close().await?;
    Ok((seen, sum))
}

/// By key, with a handler that yields once.
async fn process(job: &Job, count: usize) -> Result<(usize, u64), BoxError> {
    let tally: &(AtomicUsize, AtomicU64, Notify) = Box::leak(Box::default());
    let (seen, sum, finished) = tally;
    let handler = move |record: OwnedRecord| async move {
        tokio::task::yield_now().await;
        sum.fetch_add(touch(record.value()), Relaxed);
        if seen.fetch_add(1, Relaxed) + 1 == count {
            finished.notify_one();
        }
        Ok(())
    };
    if count > 0 {
        let processor = Processor::new(&job.config, new_name()?, [&job.topic]).order(Order::Key);
        processor.run(handler, finished.notified()).await?;
    }
    Ok((seen.load(Relaxed), sum.load(Relaxed)))
}

#[inline]
fn touch(value: Option<&[u8]>) -> u64 {
    let value = value.unwrap_or_default();
    value.len() as u64 + value.last().copied().map_or(0, u64::from)
}

/// For the group or the transactional id of one pass.
fn new_name() -> Result<String, BoxError> {
    Ok(format!("pass-{}", UNIX_EPOCH.elapsed()?.as_nanos()))
}
