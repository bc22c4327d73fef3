//! The benchmark driver for latency, start-up and rebalances. `cargo xtask bench` runs it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use ottla::{BoxError, Config, Consumer, Producer, Record, TopicPartition};
use tokio::{sync::mpsc, time::sleep};

const NEWCOMER_AFTER: Duration = Duration::from_secs(4);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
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
    let (linger, value) = match arg("linger") {
        Ok("while-busy") => ("linger.only.while.busy", "true"),
        _ => ("linger.ms", "0"),
    };
    let config = Config::new(arg("bootstrap")?)
        .set(linger, value)
        .set("auto.offset.reset", "earliest")
        .set("partition.assignment.strategy", "cooperative-sticky");
    let (topic, partitions, start) = (arg("topic")?, arg("partitions")?.parse()?, Instant::now());
    tokio::spawn(write(config.clone(), topic.into(), partitions, start));
    if arg("mode")? == "group" {
        return group(config, topic).await;
    }

    let (warmup, records): (usize, usize) = (arg("warmup")?.parse()?, arg("records")?.parse()?);
    let (mut consumer, mut waits) = (Consumer::builder(&config).connect().await?, Vec::new());
    consumer.assign((0..partitions).map(|number| TopicPartition::new(topic, number)))?;
    while waits.len() < warmup + records {
        for record in &consumer.poll(Duration::MAX).await? {
            waits.push(start.elapsed().as_nanos() as i64 - record.value_as::<i64>()?);
        }
    }
    waits[warmup..].sort_unstable();
    let [p50, p99] =
        [50, 99].map(|percent| waits[warmup + (waits.len() - warmup) * percent / 100] as f64 / 1e6);
    println!(r#"{{"p50_ms":{p50},"p99_ms":{p99}}}"#);
    Ok(())
}

/// Writes the time once a millisecond, to each partition in turn.
async fn write(
    config: Config,
    topic: String,
    partitions: i32,
    start: Instant,
) -> ottla::Result<()> {
    let (producer, mut ticks) = (
        Producer::builder(&config).build()?,
        tokio::time::interval(Duration::from_millis(1)),
    );
    for partition in (0..partitions).cycle() {
        ticks.tick().await;
        let time = (start.elapsed().as_nanos() as i64).to_be_bytes();
        producer
            .send(&topic, Record::new(&time).partition(partition))
            .await?;
    }
    Ok(())
}

/// The pause is the longest time for which some partition delivered nothing to either member.
async fn group(config: Config, topic: &str) -> Result<(), BoxError> {
    sleep(Duration::from_secs(1)).await;
    let (start, (sightings, mut seen)) = (Instant::now(), mpsc::unbounded_channel());
    let member = |id: usize, wait: Duration| {
        let (builder, topic, sightings) = (
            Consumer::builder(&config).group(topic),
            topic.to_owned(),
            sightings.clone(),
        );
        tokio::spawn(async move {
            sleep(wait).await;
            let mut consumer = builder.connect().await?;
            consumer.subscribe([topic])?;
            while sightings
                .send((id, consumer.recv().await?.partition()))
                .is_ok()
            {}
            consumer.close().await
        })
    };
    member(0, Duration::ZERO);
    seen.recv().await;
    let first_ms = start.elapsed().as_secs_f64() * 1e3;
    member(1, NEWCOMER_AFTER);

    let (mut last, mut pause, mut newcomers) = (HashMap::new(), Duration::ZERO, 0);
    while newcomers < 3000
        && let Some((id, partition)) = seen.recv().await
    {
        let before = last
            .insert(partition, Instant::now())
            .filter(|_| start.elapsed() > NEWCOMER_AFTER);
        pause = pause.max(before.map_or(Duration::ZERO, |before| before.elapsed()));
        newcomers += id;
    }
    println!(
        r#"{{"first_record_ms":{first_ms},"pause_ms":{}}}"#,
        pause.as_secs_f64() * 1e3
    );
    Ok(())
}
