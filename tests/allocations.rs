//! Allocations and memory, counted for the whole process. The embedded cluster's own are included.

use std::{alloc::System, time::Duration};

use ottla::{
    Compression, Consumer, Header, Metric, OffsetReset, Producer, Record, TopicPartition,
    testing::Cluster,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, Stats, StatsAlloc};
use support::Result;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// One test, since a second would be counted too.
#[tokio::test(start_paused = true)]
async fn work_grows_with_batches_and_partitions_and_not_with_records() -> Result {
    for codec in [Compression::None, Compression::Lz4] {
        let (few, many) = (
            allocations(codec, 40, 10).await?,
            allocations(codec, 40, 1000).await?,
        );
        let (few_times_four, records) = (allocations(codec, 160, 10).await?, 40 * 990);
        for path in 0..2 {
            assert!(
                many[path] < few[path] + records / 50,
                "{codec}: {few:?} for small batches, {many:?} for large"
            );
            assert!(
                few_times_four[path] > few[path] + 100,
                "{codec}: the counter does not count"
            );
        }
    }
    for protocol in ["classic", "consumer"] {
        let (small, large) = (
            wide_job(1000, protocol).await?,
            wide_job(10_000, protocol).await?,
        );
        assert!(
            large.allocations < 12 * small.allocations,
            "{protocol}: {small:?} {large:?}"
        );
        assert!(
            large.bytes_allocated < 15 * small.bytes_allocated,
            "{protocol}: {small:?} {large:?}"
        );
    }
    for codec in [Compression::Lz4, Compression::Zstd] {
        let held = most_held_between_polls(codec).await?;
        // The bound that docs/consumer.md states. That it passes the budget shows that the counter
        // counts.
        assert!(
            (UNPACKED..BUDGET + 2 * UNPACKED + SPARE_BUFFERS).contains(&held),
            "{codec}: {held} bytes"
        );
    }
    Ok(())
}

const BUDGET: usize = 2 << 20;
/// Just past a power of two, where a buffer wastes the most.
const UNPACKED: usize = (8 << 20) + (64 << 10);
const SPARE_BUFFERS: usize = 8 << 20;

/// Reads a backlog on four partitions, of batches that each decompress to four times the budget.
async fn most_held_between_polls(codec: Compression) -> Result<usize> {
    let (cluster, value) = (Cluster::in_memory(1), [0; 64 << 10]);
    cluster.create_topic("t", 4)?;
    let builder = Producer::builder(&cluster.config())
        .compression(codec)
        .batch_size(2 * UNPACKED);
    let producer = builder
        .set("max.request.size", 2 * UNPACKED)
        .linger(Duration::MAX)
        .connect()
        .await?;
    for partition in (0..4).cycle().take(8) {
        for _ in 0..UNPACKED / value.len() {
            producer
                .send("t", Record::new(&value).partition(partition))
                .await?;
        }
        producer.flush().await?;
    }
    assert_eq!(producer.metrics().get(Metric::BatchesWritten), 8);

    let builder = Consumer::builder(&cluster.config()).offset_reset(OffsetReset::Earliest);
    let mut consumer = builder.set("fetch.buffer.bytes", BUDGET).connect().await?;
    let region = Region::new(ALLOCATOR);
    consumer.assign((0..4).map(|partition| TopicPartition::new("t", partition)))?;
    let (mut seen, mut most) = (0, 0);
    while seen < 8 * UNPACKED / value.len() {
        seen += consumer.poll(Duration::MAX).await?.len();
        let Stats {
            bytes_allocated,
            bytes_deallocated,
            ..
        } = region.change();
        most = most.max(bytes_allocated.saturating_sub(bytes_deallocated));
    }
    Ok(most)
}

/// How often the producer and the consumer allocate for `batches` batches of `size` records.
async fn allocations(codec: Compression, batches: usize, size: usize) -> Result<[usize; 2]> {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic("t", 1)?;
    let builder = Producer::builder(&cluster.config())
        .compression(codec)
        .batch_size(1 << 20);
    let producer = builder.linger(Duration::from_secs(1)).connect().await?;
    let builder = Consumer::builder(&cluster.config())
        .offset_reset(OffsetReset::Earliest)
        .max_poll_records(size);
    let (mut consumer, headers) = (builder.connect().await?, [Header::new("h", "v")]);

    let mut region = Region::new(ALLOCATOR);
    let mut count = || {
        let Stats {
            allocations,
            reallocations,
            ..
        } = region.change_and_reset();
        allocations + reallocations
    };
    for _ in 0..batches {
        for _ in 0..size {
            producer
                .send("t", Record::new("some value").key("key").headers(&headers))
                .await?;
        }
        producer.flush().await?;
    }
    let producing = count();
    assert_eq!(
        producer.metrics().get(Metric::BatchesWritten),
        batches as u64
    );

    consumer.assign([TopicPartition::new("t", 0)])?;
    let mut seen = 0;
    while seen < batches * size {
        seen += consumer
            .poll(Duration::MAX)
            .await?
            .iter()
            .filter(|it| it.value().is_some() && it.headers().count() == 1)
            .count();
    }
    Ok([producing, count()])
}

/// Ten records to each partition, read and committed by a member of a group.
async fn wide_job(partitions: i32, protocol: &str) -> Result<Stats> {
    let cluster = Cluster::in_memory(3);
    cluster.create_topic("t", partitions)?;
    let region = Region::new(ALLOCATOR);
    let producer = Producer::builder(&cluster.config()).connect().await?;
    for partition in (0..partitions).cycle().take(partitions as usize * 10) {
        producer
            .send("t", Record::new("some value").partition(partition))
            .await?;
    }
    producer.close().await?;

    let builder = Consumer::builder(&cluster.config())
        .group("g")
        .set("group.protocol", protocol);
    let mut consumer = builder
        .offset_reset(OffsetReset::Earliest)
        .connect()
        .await?;
    consumer.subscribe(["t"])?;
    let mut seen = 0;
    while seen < partitions as usize * 10 {
        seen += consumer.poll(Duration::MAX).await?.len();
    }
    consumer.commit_sync().await?;
    consumer.close().await?;
    Ok(region.change())
}
