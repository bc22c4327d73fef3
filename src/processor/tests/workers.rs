//! One call of the handler holds up no call for another key.

use std::sync::Barrier;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_among_quick_ones_holds_up_no_other() {
    let cluster = cluster(1);
    let keys = ["ab".repeat(1000), "x".into(), "ab".repeat(100)].concat();
    write(&cluster, 0, &keys).await;
    let done = Log::new();
    let log = done.clone();
    let handler = move |record: OwnedRecord| {
        let log = log.clone();
        async move {
            if record.key() == Some(b"x") {
                sleep(Duration::MAX).await;
            }
            log.add(record.offset());
            Ok(())
        }
    };
    let _instance =
        Instance::start(|stop| processor(&cluster).order(Order::Key).run(handler, stop));
    until(|| done.len() == 2200).await;
    assert!(!done.all().contains(&2000));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_call_that_blocks_its_thread_holds_up_no_other() {
    let cluster = cluster(1);
    write(&cluster, 0, "ab").await;
    let mut consumer = crate::Consumer::builder(&config(&cluster))
        .group(GROUP)
        .manual_acks()
        .connect()
        .await
        .unwrap();
    consumer.assign([TopicPartition::new(TOPIC, 0)]).unwrap();
    let records = consumer
        .poll(60 * SECOND)
        .await
        .unwrap()
        .with_acks()
        .unwrap();

    let options = pool::WorkerPoolOptions {
        drain: Drain::UpToNewestStarted,
        delays: Default::default(),
        order: Order::Key,
        batch_records: 1,
        batch_wait: SECOND,
    };
    let met = Log::new();
    let pool = pool::WorkerPool::new(
        options,
        Arc::new(throttle::Throttle::new(2)),
        Runtime::system().unwrap(),
        Meeting(Barrier::new(2), met.clone()),
    );
    pool.add(records);
    until(|| met.len() == 2).await;
}

/// Blocks until the other call has begun too.
struct Meeting(Barrier, Log<()>);

impl pool::RecordHandler for Meeting {
    async fn run(
        &self,
        _: &[OwnedRecord],
        _: &mut pool::WorkerSeat<'_>,
    ) -> Result<(), pool::Interruption> {
        tokio::task::block_in_place(|| self.0.wait());
        self.1.add(());
        Ok(())
    }
}
