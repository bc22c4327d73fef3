//! The work done for each record, with no network in the measure: `cargo bench --bench hot_path`.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ottla::{Consumer, Header, Producer, Record, TopicPartition, testing::Cluster};
use tokio::runtime;

const RECORDS: usize = 5000;
const VALUE: &[u8] = &[b'v'; 100];

#[derive(Clone, Copy)]
enum Step {
    /// A bulk send to one partition, which is little but the encoding.
    Build,
    /// One send for each record, by key over many partitions.
    Accumulate,
    /// The checksum, the checks and the views of a fetched batch.
    Read,
}

fn hot_path(criterion: &mut Criterion) {
    let (keys, headers) = (
        Vec::from_iter((0..RECORDS).map(|key| format!("key-{key:08}"))),
        [Header::new("trace", "1"); 3],
    );
    let bare = vec![Record::new(VALUE); RECORDS];
    let full = Vec::from_iter(
        keys.iter()
            .map(|key| Record::new(VALUE).key(key).headers(&headers)),
    );
    let tasks = runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let mut group = criterion.benchmark_group("5000 records");
    group
        .throughput(Throughput::Elements(RECORDS as u64))
        .sample_size(20);
    for (name, step) in [
        ("builder", Step::Build),
        ("accumulator", Step::Accumulate),
        ("reader", Step::Read),
    ] {
        for (shape, records) in [("values", &bare), ("keys and headers", &full)] {
            group.bench_function(format!("{name}, {shape}"), |bencher| {
                bencher.iter_custom(|times| tasks.block_on(time(step, records, times)).unwrap());
            });
        }
    }
}

async fn time(step: Step, records: &[Record<'_>], times: u64) -> ottla::Result<Duration> {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic(
        "t",
        if matches!(step, Step::Accumulate) {
            120
        } else {
            1
        },
    )?;
    let config = cluster
        .config()
        .set("batch.size", 1 << 20)
        .set("linger.ms", 10_000)
        .set("max.poll.records", RECORDS);
    let (producer, mut consumer) = (
        Producer::builder(&config).build()?,
        Consumer::builder(&config).build()?,
    );
    let (partition, admin) = (
        TopicPartition::new("t", 0),
        ottla::admin::Admin::builder(&config).build()?,
    );
    producer.partitions_for("t").await?;
    let (mut deliveries, mut total) = (Vec::with_capacity(RECORDS), Duration::ZERO);
    for _ in 0..times {
        let start = Instant::now();
        match step {
            Step::Accumulate => records
                .iter()
                .try_for_each(|it| producer.try_send("t", it.clone()).map(drop))?,
            _ => producer.send_all("t", records, &mut deliveries).await?,
        }
        let mut time = start.elapsed();
        producer.flush().await?;
        if let (Step::Read, Some(first)) = (step, deliveries.drain(..).next()) {
            consumer.assign([partition.clone()])?;
            consumer.seek(&partition, first.await?.offset().unwrap_or_default())?;
            while consumer.current_lag(&partition) != Some(RECORDS as i64) {
                tokio::task::yield_now().await;
            }
            let start = Instant::now();
            consumer
                .poll(Duration::MAX)
                .await?
                .iter()
                .for_each(|record| _ = black_box(record.value()));
            time = start.elapsed();
        }
        total += time;
        // The embedded cluster keeps everything in memory.
        let count = producer.partitions_for("t").await?.len() as i32;
        let all = Vec::from_iter((0..count).map(|number| TopicPartition::new("t", number)));
        admin
            .delete_records(
                admin
                    .end_offsets(&all, ottla::IsolationLevel::ReadUncommitted)
                    .await
                    .all()?,
            )
            .await
            .all()?;
    }
    Ok(total)
}

criterion_group!(benches, hot_path);
criterion_main!(benches);
