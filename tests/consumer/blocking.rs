//! The clients from threads that have no runtime.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use ottla::{
    Config, Consumer, ErrorKind, Producer, Rebalance, Record, TopicPartition,
    admin::Admin,
    blocking::{Blocking, BlockingListener},
    testing::Cluster,
};
use support::{Bed, PATIENCE, Result, example, output};

use crate::{GLANCE, reader};

support::behaviour!(
    a_member_keeps_its_place_while_its_thread_works,
    the_example_reads_what_it_wrote,
);

/// Reports each call, and commits on a revoke.
struct Reporter(mpsc::Sender<&'static str>);

impl BlockingListener for Reporter {
    fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result {
        rebalance.position(&rebalance.partitions()[0]).wait()?;
        Ok(self.0.send("assigned")?)
    }

    fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result {
        rebalance.commit_sync().wait()?;
        Ok(self.0.send("revoked")?)
    }

    fn on_partitions_lost(&mut self, _: &[TopicPartition]) -> Result {
        Ok(self.0.send("lost")?)
    }
}

async fn a_member_keeps_its_place_while_its_thread_works(bed: Bed) -> Result {
    let topic = bed.topic("blocking", 1).await;
    let plain_thread = thread::spawn(move || work_for_longer_than_a_session(&bed, &topic));
    tokio::task::spawn_blocking(|| plain_thread.join().unwrap()).await?
}

fn work_for_longer_than_a_session(bed: &Bed, topic: &str) -> Result {
    let session = Duration::from_secs(4);
    let builder = Producer::builder(&bed.config()).transactional_id(topic);
    let producer = builder.connect().wait()?;
    let transaction = producer.begin_transaction().wait()?;
    let delivery = transaction.send(topic, Record::new("paid")).wait()?;
    assert_eq!(delivery.wait()?.offset(), Some(0));
    transaction.commit().wait()?;
    producer.close().wait()?;

    let (sender, calls) = mpsc::channel();
    let mut consumer = reader(bed)
        .group(topic)
        .auto_commit(false)
        .set("session.timeout.ms", session.as_millis())
        .set("heartbeat.interval.ms", 300)
        .blocking_listener(Reporter(sender))
        .connect()
        .wait()?;
    consumer.subscribe([topic])?;
    assert_eq!(consumer.poll(PATIENCE).wait()?.len(), 1);
    thread::sleep(session + Duration::from_secs(1));
    consumer.close().wait()?;
    assert_eq!(Vec::from_iter(calls.try_iter()), ["assigned", "revoked"]);

    let admin = Admin::builder(&bed.config()).connect().wait()?;
    let offsets = admin.list_group_offsets(topic).wait()?.all()?;
    assert!(offsets[&TopicPartition::new(topic, 0)].offset() >= 1);
    Ok(())
}

async fn the_example_reads_what_it_wrote(bed: Bed) {
    let name = bed.unique("blocking");
    let printed = output(example("blocking").args([bed.bootstrap_servers(), &name, &name])).await;
    assert_eq!(printed, "placed\npaid\nshipped\n");
    assert_eq!(bed.committed(&name).await, 3);
}

#[tokio::test]
async fn inside_a_runtime_it_is_an_error_and_the_call_is_not_made() -> Result {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic("orders", 1)?;
    let producer = Producer::builder(&cluster.config()).connect().await?;
    let error = producer
        .send("orders", Record::new("x"))
        .wait()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidUse);
    assert!(
        error.to_string().contains("inside a tokio runtime"),
        "{error}"
    );
    producer.close().await?;
    assert!(cluster.read_records("orders")?.is_empty());
    Ok(())
}

fn cluster_with_a_record() -> Result<(Cluster, Config)> {
    let cluster = Cluster::start(1).wait()?;
    cluster.create_topic("orders", 1)?;
    cluster.write_records("orders", [Record::new("paid")])?;
    let config = cluster.config().set("auto.offset.reset", "earliest");
    Ok((cluster, config.set("group.id", "billing")))
}

#[test]
fn a_listeners_panic_comes_out_of_poll_which_can_go_on() -> Result {
    struct Panicky;
    impl BlockingListener for Panicky {
        fn on_partitions_assigned(&mut self, _: &Rebalance) -> Result {
            panic!("boom")
        }
    }
    let (_cluster, config) = cluster_with_a_record()?;
    let builder = Consumer::builder(&config).blocking_listener(Panicky);
    let mut consumer = async { builder.build() }.wait()?;
    consumer.subscribe(["orders"])?;
    let error = consumer.poll(PATIENCE).wait().unwrap_err();
    assert!(error.to_string().contains("panicked: boom"), "{error}");
    assert_eq!(consumer.poll(PATIENCE).wait()?.len(), 1);
    assert!(consumer.poll(GLANCE).wait()?.is_empty());
    Ok(consumer.close().wait()?)
}

#[test]
fn other_threads_wake_a_poll_and_a_dropped_producer_still_delivers() -> Result {
    let (cluster, config) = cluster_with_a_record()?;
    let mut consumer = Consumer::builder(&config).connect().wait()?;
    consumer.subscribe(["orders"])?;
    consumer.recv().wait()?;

    let producer = Producer::builder(&cluster.config())
        .linger(PATIENCE / 2)
        .connect()
        .wait()?;
    thread::spawn(move || {
        producer
            .send("orders", Record::new("late"))
            .wait()
            .map(drop)
    });
    let started = Instant::now();
    assert_eq!(consumer.poll(PATIENCE).wait()?.len(), 1);
    assert!(started.elapsed() < PATIENCE / 2);

    let handle = consumer.handle();
    thread::spawn(move || handle.wakeup());
    let error = consumer.poll(PATIENCE).wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Wakeup);
    Ok(())
}
