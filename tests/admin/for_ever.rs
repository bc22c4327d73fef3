//! `Duration::MAX` wherever a builder or a call takes a time.

use std::{
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use ottla::{Consumer, OffsetReset, Processor, Producer, Record, admin::Admin};
use support::{Bed, Result, wait_until};

support::behaviour!(every_time_may_be_the_longest, a_backoff_may_be_the_longest);

const FOR_EVER: Duration = Duration::MAX;

async fn every_time_may_be_the_longest(bed: Bed) -> Result {
    let (topic, group) = (bed.topic("patient", 1).await, bed.unique("g"));
    let builder = Producer::builder(&bed.config())
        .linger(FOR_EVER)
        .max_block(FOR_EVER)
        .request_timeout(FOR_EVER);
    builder.clone().transaction_timeout(FOR_EVER).build()?;
    let producer = builder.delivery_timeout(FOR_EVER).connect().await?;
    let delivery = producer.send(&topic, Record::new("v")).await?;
    producer.close_within(FOR_EVER).await?;
    delivery.await?;

    let builder = Consumer::builder(&bed.config())
        .group(&group)
        .offset_reset(OffsetReset::ByDuration(FOR_EVER));
    let builder = builder
        .max_poll_interval(FOR_EVER)
        .rebalance_timeout(FOR_EVER)
        .drain_timeout(FOR_EVER);
    let mut consumer = builder.manual_acks().connect().await?;
    consumer.subscribe([&topic])?;
    consumer.poll(FOR_EVER).await?.take_ack()?.done();
    consumer.close_within(FOR_EVER).await?;

    let admin = Admin::builder(&bed.config())
        .timeout(FOR_EVER)
        .connect()
        .await?;
    assert_eq!(
        admin.lag(&group).await?.partitions()[0]
            .committed()
            .map(|next| next.offset()),
        Some(1)
    );
    Ok(())
}

async fn a_backoff_may_be_the_longest(bed: Bed) -> Result {
    let (topic, calls) = (bed.topic("patient", 1).await, Arc::new(AtomicUsize::new(0)));
    let producer = Producer::builder(&bed.config()).connect().await?;
    producer.send(&topic, Record::new("v")).await?.await?;

    let config = bed.config().set("auto.offset.reset", "earliest");
    let processor = || {
        Processor::new(&config, bed.unique("g"), [&topic])
            .time_limit(FOR_EVER)
            .stall_after(FOR_EVER)
    };
    let failing = processor()
        .retry_backoff(FOR_EVER, FOR_EVER)
        .drain_timeout(Duration::ZERO);
    let probe = failing.health_probe();
    let retried = wait_until("a retry", async || probe.health().retries() == 1);
    failing.run(|_| ready(Err("busy".into())), retried).await?;

    let counter = calls.clone();
    let count = move |_| {
        counter.fetch_add(1, Ordering::SeqCst);
        ready(Ok(()))
    };
    let called = wait_until("a call", async || calls.load(Ordering::SeqCst) == 1);
    processor()
        .drain_timeout(FOR_EVER)
        .run(count, called)
        .await?;
    Ok(())
}
