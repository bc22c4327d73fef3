//! The processor on a share group, on the embedded cluster and on Apache Kafka.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::try_join_all;
use ottla::{Metric, OwnedRecord, Processor, Producer, Record, Verdict};
use support::{Bed, Process, Result, Signal, example, kafka_at_least, wait_until};
use tokio::sync::Semaphore;

support::behaviour!(
    twenty_slow_workers_on_one_partition_handle_each_record_once,
    failed_records_are_delivered_again_and_then_rejected,
    the_example_finishes_its_records_and_ends_at_ctrl_c,
);

const LOCK: Duration = Duration::from_secs(2);

/// A share group and a topic of one name, with this many records in its one partition.
async fn queue(bed: &Bed, records: usize, lock: Duration) -> Result<String> {
    let lock = lock.as_millis().to_string();
    let configs = [("share.record.lock.duration.ms", &*lock)];
    let name = bed.queue("jobs", 1, &configs).await;
    let producer = Producer::builder(&bed.config()).connect().await?;
    for _ in 0..records {
        producer.send(&name, Record::new("job")).await?;
    }
    producer.close().await?;
    Ok(name)
}

async fn twenty_slow_workers_on_one_partition_handle_each_record_once(bed: Bed) -> Result {
    if bed.is_apache() && !kafka_at_least(4, 2) {
        return Ok(());
    }
    // In the full run each worker has several turns.
    let records = if support::full() { 100 } else { 20 };
    let name = queue(&bed, records, LOCK).await?;
    let started = Arc::new(Mutex::new(Vec::new()));
    // No call ends until twenty run at once.
    let twenty_run = Arc::new(Semaphore::new(0));
    let members = [1, 3, 6, 10].map(|workers| {
        let processor = Processor::new(&bed.config(), &name, [&name]);
        processor.share_group().concurrency(workers)
    });
    let probes = members.each_ref().map(Processor::health_probe);
    let each = |metric| {
        let healths = probes.iter().map(|probe| probe.health());
        healths.map(move |health| health.metrics().map_or(0, |it| it.get(metric)))
    };
    let runs = members.map(|processor| {
        let (started, twenty_run) = (started.clone(), twenty_run.clone());
        let handler = move |record: OwnedRecord| {
            let mut started = started.lock().unwrap();
            started.push(record.offset());
            if started.len() == 20 {
                twenty_run.add_permits(1);
            }
            let twenty_run = twenty_run.clone();
            async move {
                drop(twenty_run.acquire().await?);
                tokio::time::sleep(3 * LOCK).await;
                Ok(())
            }
        };
        let all_accepted = wait_until("every accept", async || {
            each(Metric::RecordsAccepted).sum::<u64>() >= records as u64
        });
        processor.run(handler, all_accepted)
    });
    try_join_all(runs).await?;

    let mut started = started.lock().unwrap().clone();
    started.sort();
    assert_eq!(started, Vec::from_iter(0..records as i64));
    assert_eq!(each(Metric::LocksLost).sum::<u64>(), 0);
    Ok(())
}

async fn failed_records_are_delivered_again_and_then_rejected(bed: Bed) -> Result {
    if bed.is_apache() && !kafka_at_least(4, 2) {
        return Ok(());
    }
    let name = queue(&bed, 3, LOCK).await?;
    let calls = Arc::new(Mutex::new([0; 3]));
    let counts = calls.clone();
    let handler = move |record: OwnedRecord| {
        counts.lock().unwrap()[record.offset() as usize] += 1;
        std::future::ready([Ok(()), Err("bad"), Err("failed")][record.offset() as usize])
    };
    let classify = |error: &&str| match *error {
        "bad" => Verdict::BadRecord,
        _ => Verdict::Retry,
    };
    let processor = Processor::new(&bed.config(), &name, [&name]).share_group();
    let probe = processor.health_probe();
    let acks = || {
        let health = probe.health();
        let kinds = [
            Metric::RecordsAccepted,
            Metric::RecordsReleased,
            Metric::RecordsRejected,
        ];
        kinds.map(|metric| health.metrics().map_or(0, |it| it.get(metric)))
    };
    let settled = wait_until("two rejects", async || acks()[2] == 2);
    processor.run_classified(handler, classify, settled).await?;
    assert_eq!((*calls.lock().unwrap(), acks()), ([1, 1, 4], [1, 3, 2]));
    Ok(())
}

async fn the_example_finishes_its_records_and_ends_at_ctrl_c(bed: Bed) -> Result {
    if bed.is_apache() && !kafka_at_least(4, 2) {
        return Ok(());
    }
    // The broker's default. The example fails if its last ack is answered after the lock's end.
    let name = queue(&bed, 5, Duration::from_secs(30)).await?;
    let arguments = [bed.bootstrap_servers(), &name, &name];
    let mut workers = Process::spawn(example("share_workers").args(arguments));
    workers.wait_for_line("done").await;
    workers.signal(Signal::Int);
    assert!(workers.wait().await.success(), "{}", workers.stderr());
    assert_eq!(workers.lines().len(), 5);
    Ok(())
}
