//! What many partitions cost, busy and idle, against one Apache broker:
//! `cargo bench --bench scale`.

use std::{alloc::System, time::Duration};

use cpu_time::ProcessTime;
use ottla::{Consumer, Metric, OffsetReset, Producer, Record};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use support::{Bed, Kafka, Result};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const RECORDS_PER_PARTITION: i32 = 100;
const IDLE_TIME: Duration = Duration::from_secs(20);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let bed = Bed::start(
        Kafka::builder()
            .steady()
            .jvm_flag("-Xmx2g")
            .set("log.index.size.max.bytes", 4096),
    )
    .await;
    for partitions in [10, 1000, 10_000] {
        // The controller refuses to make 10,000 partitions in one step.
        let topic = bed.topic("scale", partitions / 2).await;
        bed.grow_topic(&topic, partitions).await;
        // Whole runs make the same batches at any size. Single records in turn are the worst case
        // for batching.
        for run_length in [RECORDS_PER_PARTITION, 1] {
            measure(&bed, &topic, partitions, run_length).await?;
        }
    }
    Ok(())
}

async fn measure(bed: &Bed, topic: &str, partitions: i32, run_length: i32) -> Result {
    let records = partitions * RECORDS_PER_PARTITION;
    let (start, heap_before) = (ProcessTime::now(), heap_mib());
    let producer = Producer::builder(&bed.config()).connect().await?;
    for partition in (0..records).map(|record| record / run_length % partitions) {
        producer
            .send(topic, Record::new(&[b'v'; 100]).partition(partition))
            .await?;
    }
    producer.flush().await?;
    let batches = producer.metrics().get(Metric::BatchesWritten);
    let (producing, start) = (start.elapsed(), ProcessTime::now());

    let builder = Consumer::builder(&bed.config())
        .group(topic)
        .offset_reset(OffsetReset::Earliest);
    let (mut consumer, mut seen) = (builder.connect().await?, 0);
    consumer.subscribe([topic])?;
    while seen < records as usize {
        seen += consumer.poll(Duration::MAX).await?.len();
        consumer.commit_async();
    }
    consumer.commit_sync().await?;
    let (consuming, start) = (start.elapsed(), ProcessTime::now());

    consumer.poll(IDLE_TIME).await?;
    let (idle, heap) = (
        start.elapsed().div_duration_f64(IDLE_TIME) * 100.0,
        heap_mib() - heap_before,
    );
    println!(
        "{partitions} partitions, runs of {run_length}, {batches} batches: CPU to produce {producing:.2?}, \
         to consume {consuming:.2?}; then idle at {idle:.2}% of a core, with {heap:.1} MiB of heap"
    );
    Ok(producer.close().await.and(consumer.close().await)?)
}

fn heap_mib() -> f64 {
    let heap = HEAP.stats();
    (heap.bytes_allocated - heap.bytes_deallocated) as f64 / f64::from(1 << 20)
}
