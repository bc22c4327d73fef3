//! A handler that is nearly always quick. On a paused clock, one that does not wait takes no time at all.

use std::{collections::BTreeSet, sync::Barrier};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_quick_handler_comes_to_run_on_one_task_and_one_call_that_waits_holds_up_no_other() {
    let (cluster, tasks) = (cluster(1), Log::new());
    write(
        &cluster,
        0,
        &["ab".repeat(1000), "x".into(), "ab".repeat(100)].concat(),
    )
    .await;
    let log = tasks.clone();
    let handler = move |record: OwnedRecord| {
        log.add(tokio::task::id());
        async move {
            if record.key() == Some(b"x") {
                sleep(Duration::MAX).await;
            }
            Ok(())
        }
    };
    let _instance =
        Instance::start(|stop| processor(&cluster).order(Order::Key).run(handler, stop));
    until(|| tasks.len() == 2201).await;
    let tasks = tasks.all();
    assert_eq!(BTreeSet::from_iter(&tasks[1000..1400]).len(), 1);
    assert!(!tasks[2001..].contains(&tasks[2000]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_call_that_blocks_its_thread_in_a_sprint_holds_up_no_other() {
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

    let shape = pool::Shape {
        concurrency: 2,
        order: Order::Key,
        batch_records: 1,
        batch_wait: SECOND,
    };
    let met = Log::new();
    let pool = pool::Pool::new(
        shape,
        Runtime::system().unwrap(),
        Meeting(Barrier::new(2), met.clone()),
    );
    pool.assume_quick();
    Runtime::system()
        .unwrap()
        .spawn(pool.clone().watch_sprints());
    pool.add(records);
    until(|| met.len() == 2).await;
}

/// Blocks until the other call has begun too.
struct Meeting(Barrier, Log<()>);

impl pool::Work for Meeting {
    async fn run(&self, _: &[OwnedRecord]) -> Result<()> {
        tokio::task::block_in_place(|| self.0.wait());
        self.1.add(());
        Ok(())
    }
}
