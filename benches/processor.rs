//! The processor's rate, memory and CPU against Apache's brokers: `cargo bench --bench processor`.
//!
//! The brokers are other processes, so the CPU time is that of the whole client and nothing else.

use std::{
    alloc::System,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use cpu_time::ProcessTime;
use ottla::{Compression, Order, OwnedRecord, Processor, Producer, Record};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use support::{Bed, Result};
use tokio::sync::Notify;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const RECORDS: usize = 2_000_000;
const KEYS: u64 = 10_000;
const CONCURRENCY: usize = 1_000;
const HANDLER_TIME: Duration = Duration::from_millis(10);
const SAMPLES: usize = 10;

#[tokio::main]
async fn main() -> Result {
    let bed = Bed::apache().await;
    let topic = bed.topic("bench", 4).await;
    fill(&bed, &topic).await?;

    let samples = run(&bed, &topic, Order::Key, HANDLER_TIME).await?;
    let share = rate(&samples) / (CONCURRENCY as f64 / HANDLER_TIME.as_secs_f64());
    println!(
        "10 ms handler, order by key: {:.0} records/s, {:.1}% of the ideal",
        rate(&samples),
        share * 100.0
    );
    println!(
        "  heap in MiB at each tenth: {:.1?}",
        Vec::from_iter(samples.iter().map(|sample| sample.heap_mib))
    );

    for order in [Order::Key, Order::Partition, Order::Unordered] {
        let samples = run(&bed, &topic, order, Duration::ZERO).await?;
        let cpu =
            samples[SAMPLES - 1].cpu.duration_since(samples[0].cpu) / measured_records() as u32;
        println!(
            "empty handler, {order:?}: {cpu:?} of CPU per record, {:.0} records/s",
            rate(&samples)
        );
    }
    bed.delete_topic(&topic).await;
    if share >= 0.8 {
        Ok(())
    } else {
        Err("the target is 80% of the ideal rate".into())
    }
}

/// Values of 100 bytes, with keys drawn at random, so that some do wait for each other.
async fn fill(bed: &Bed, topic: &str) -> Result {
    let producer = Producer::builder(&bed.config())
        .compression(Compression::None)
        .connect()
        .await?;
    let mut random = 1_u64;
    for _ in 0..RECORDS {
        random = random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        let key = format!("key-{}", (random >> 33) % KEYS);
        drop(
            producer
                .send(topic, Record::new(&[b'v'; 100]).key(&key))
                .await?,
        );
    }
    Ok(producer.close().await?)
}

struct Sample {
    at: Instant,
    cpu: ProcessTime,
    heap_mib: f64,
}

#[derive(Default)]
struct Progress {
    done: AtomicUsize,
    samples: Mutex<Vec<Sample>>,
    finished: Notify,
}

/// Takes a sample after each tenth of the topic. The first tenth, which includes the join, is not
/// measured.
async fn run(bed: &Bed, topic: &str, order: Order, handler_time: Duration) -> Result<Vec<Sample>> {
    let progress: &'static Progress = Box::leak(Box::default());
    let handler = move |_: OwnedRecord| async move {
        if !handler_time.is_zero() {
            tokio::time::sleep(handler_time).await;
        }
        let done = progress.done.fetch_add(1, Relaxed) + 1;
        if done.is_multiple_of(RECORDS / SAMPLES) {
            let heap = HEAP.stats();
            let heap_mib =
                (heap.bytes_allocated - heap.bytes_deallocated) as f64 / f64::from(1 << 20);
            progress.samples.lock().unwrap().push(Sample {
                at: Instant::now(),
                cpu: ProcessTime::now(),
                heap_mib,
            });
        }
        if done == RECORDS {
            progress.finished.notify_one();
        }
        Ok(())
    };
    let config = bed.config().set("auto.offset.reset", "earliest");
    let processor = Processor::new(&config, bed.unique("bench"), [topic])
        .concurrency(CONCURRENCY)
        .order(order);
    processor.run(handler, progress.finished.notified()).await?;
    Ok(std::mem::take(&mut progress.samples.lock().unwrap()))
}

fn measured_records() -> usize {
    RECORDS - RECORDS / SAMPLES
}

fn rate(samples: &[Sample]) -> f64 {
    measured_records() as f64 / (samples[SAMPLES - 1].at - samples[0].at).as_secs_f64()
}
