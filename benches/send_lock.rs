//! How long a send holds the producer's one lock, and so the rate at which that saturates:
//! `cargo bench --bench send_lock`.
//!
//! `send_all` appends 256 records for each hold of the lock, and does nothing between holds. So its
//! time for a record is the part of a send that runs under the lock. Batches linger for as long as
//! a round takes, which keeps the sender task and the broker out of the measure.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use ottla::{Producer, Record, testing::Cluster};
use support::Result;

const RECORDS: usize = 8000;
const ROUNDS: usize = 101;
const VALUE: &[u8] = &[b'v'; 100];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let cluster = Cluster::start(1).await?;
    cluster.create_topic("t", 1)?;
    let builder = Producer::builder(&cluster.config()).linger(Duration::from_secs(60));
    let producer = builder.batch_size(1 << 20).connect().await?;
    producer.partitions_for("t").await?;
    let records = vec![Record::new(VALUE); RECORDS];

    let mut deliveries = Vec::with_capacity(RECORDS);
    let held = median(&producer, async || {
        deliveries.clear();
        let start = Instant::now();
        producer.send_all("t", &records, &mut deliveries).await?;
        Ok(start.elapsed())
    });
    let held = held.await?;
    println!(
        "under the lock {held:5.1} ns, which saturates at {:.1} M records/s",
        1e3 / held
    );

    let cores = thread::available_parallelism()?.get();
    for threads in (0..)
        .map(|power| 1 << power)
        .take_while(|&count| count <= cores)
    {
        let time = median(&producer, async || send_from(threads, &producer)).await?;
        print!(
            "{threads:2} threads     {time:5.1} ns, {:.1} M records/s",
            1e3 / time
        );
        match threads {
            1 => println!(", and {:.0}% of it under the lock", 100.0 * held / time),
            _ => println!(),
        }
    }
    Ok(())
}

/// Nanoseconds for a record.
async fn median(
    producer: &Producer,
    mut round: impl AsyncFnMut() -> Result<Duration>,
) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        times.push(round().await?);
        producer.flush().await?;
    }
    times.sort();
    Ok(times[ROUNDS / 2].as_nanos() as f64 / RECORDS as f64)
}

/// The time from the first thread's first send to the last one's last.
fn send_from(threads: usize, producer: &Producer) -> Result<Duration> {
    let barrier = Barrier::new(threads);
    let send_share = || -> ottla::Result<(Instant, Instant)> {
        let mut deliveries = Vec::with_capacity(RECORDS / threads);
        barrier.wait();
        let start = Instant::now();
        for _ in 0..RECORDS / threads {
            deliveries.push(producer.try_send("t", Record::new(VALUE))?);
        }
        Ok((start, Instant::now()))
    };
    let spans: ottla::Result<Vec<_>> = thread::scope(|scope| {
        let senders = Vec::from_iter((0..threads).map(|_| scope.spawn(send_share)));
        let ended = senders.into_iter().map(|sender| sender.join());
        ended
            .map(|span| span.expect("a send does not panic"))
            .collect()
    });
    let (starts, ends): (Vec<_>, Vec<_>) = spans?.into_iter().unzip();
    let span = starts.into_iter().min().zip(ends.into_iter().max());
    Ok(span.map_or(Duration::ZERO, |(start, end)| end - start))
}
