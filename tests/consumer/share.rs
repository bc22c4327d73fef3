//! The share consumer, on the embedded cluster and on Apache Kafka.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use ottla::{
    Consumer, ConsumerEvent, ErrorCode, ErrorKind, MemberState, Metric, OwnedRecord, Producer,
    Record, ShareAck, ShareConsumer, ShareConsumerBuilder,
};
use support::{Bed, Kafka, PATIENCE, Result, wait_until};

use crate::{GLANCE, fill, has_release};

support::behaviour!(
    two_members_accept_each_record_once,
    records_are_settled_in_any_order_while_fetching_goes_on,
    a_lost_lock_is_not_taken_for_success,
    a_renewed_lock_outlasts_its_duration,
    closing_hands_back_what_is_held,
    markers_and_aborted_records_are_passed,
    a_consumer_group_cannot_be_joined,
);

const LOCK: &str = "share.record.lock.duration.ms";

/// A topic, and a share group of the same name. `None` on a release without share groups.
async fn queue(bed: &Bed, partitions: i32, configs: &[(&str, &str)]) -> Option<String> {
    if !has_release(bed, 4, 2) {
        return None;
    }
    Some(bed.queue("share", partitions, configs).await)
}

fn member(bed: &Bed, name: &str) -> ShareConsumerBuilder {
    ShareConsumer::builder(&bed.config()).group(name)
}

async fn join(builder: ShareConsumerBuilder, topic: &str) -> Result<ShareConsumer> {
    let mut consumer = builder.connect().await?;
    consumer.subscribe([topic])?;
    Ok(consumer)
}

/// Polls until it has `count` records or more, and sorts them.
async fn take(consumer: &mut ShareConsumer, count: usize) -> Result<Vec<(OwnedRecord, ShareAck)>> {
    let mut jobs = Vec::new();
    while jobs.len() < count {
        let records = consumer.poll(PATIENCE).await?;
        assert!(!records.is_empty(), "only {} of {count} came", jobs.len());
        jobs.extend(records.with_acks()?);
    }
    jobs.sort_by_key(|(record, _)| (record.partition(), record.offset()));
    Ok(jobs)
}

/// Each offset with its delivery count.
fn deliveries(jobs: &[(OwnedRecord, ShareAck)]) -> Vec<(i64, u32)> {
    let delivery =
        |(record, ack): &(OwnedRecord, ShareAck)| (record.offset(), ack.delivery_count());
    jobs.iter().map(delivery).collect()
}

async fn two_members_accept_each_record_once(bed: Bed) -> Result {
    let Some(name) = queue(&bed, 3, &[]).await else {
        return Ok(());
    };
    fill(&bed, &name, 3, 3000).await?;
    let mut members = [
        join(member(&bed, &name), &name).await?,
        join(member(&bed, &name).record_limit(), &name).await?,
    ];
    let (mut seen, deadline) = (BTreeSet::new(), Instant::now() + PATIENCE);
    while seen.len() < 9000 {
        assert!(Instant::now() < deadline, "only {} came", seen.len());
        for consumer in &mut members {
            let records = consumer.poll(GLANCE).await?;
            assert!(records.len() <= 500);
            for record in &records {
                assert_eq!((record.value_as()?, record.delivery_count()), ("x", 1));
                assert!(seen.insert((record.partition(), record.offset())));
            }
        }
    }
    let mut accepted = 0;
    for mut consumer in members {
        consumer.commit_sync().await?;
        accepted += consumer.metrics().get(Metric::RecordsAccepted);
        consumer.close().await?;
    }
    assert_eq!(accepted, 9000);

    fill(&bed, &name, 3, 1).await?;
    let mut next = join(member(&bed, &name).manual_acks(), &name).await?;
    assert_eq!(deliveries(&take(&mut next, 3).await?), [(3000, 1); 3]);
    Ok(next.close().await?)
}

async fn records_are_settled_in_any_order_while_fetching_goes_on(bed: Bed) -> Result {
    let Some(name) = queue(&bed, 1, &[("share.delivery.count.limit", "2")]).await else {
        return Ok(());
    };
    fill(&bed, &name, 1, 7).await?;
    let builder = member(&bed, &name).manual_acks().record_limit();
    let mut consumer = join(builder.max_poll_records(2), &name).await?;
    // The limit cuts into the one batch, and the earlier records are still open.
    let mut jobs = take(&mut consumer, 6).await?;
    assert_eq!(deliveries(&jobs), Vec::from_iter((0..6).zip([1; 6])));
    jobs.extend(take(&mut consumer, 1).await?);

    let tasks = jobs.into_iter().rev().map(|(record, ack)| {
        tokio::spawn(async move {
            match record.offset() {
                1 => ack.release().await,
                3 => ack.reject().await,
                4 => {
                    drop(ack);
                    Ok(())
                }
                _ => ack.accept().await,
            }
        })
    });
    for task in Vec::from_iter(tasks) {
        task.await??;
    }
    let again = take(&mut consumer, 2).await?;
    assert_eq!(deliveries(&again), [(1, 2), (4, 2)]);
    // They have reached the delivery limit.
    for (_, ack) in again {
        ack.release().await?;
    }
    fill(&bed, &name, 1, 1).await?;
    assert_eq!(deliveries(&take(&mut consumer, 1).await?), [(7, 1)]);
    let metrics = consumer.metrics();
    let counts = [Metric::RecordsAccepted, Metric::RecordsRejected].map(|it| metrics.get(it));
    assert_eq!(counts, [4, 1]);
    Ok(consumer.close().await?)
}

async fn a_lost_lock_is_not_taken_for_success(bed: Bed) -> Result {
    let Some(name) = queue(&bed, 1, &[(LOCK, "2000")]).await else {
        return Ok(());
    };
    fill(&bed, &name, 1, 1).await?;
    let builder = member(&bed, &name).manual_acks().record_limit();
    let mut slow = join(builder.clone().renew_for(Duration::ZERO), &name).await?;
    let mut events = slow.events();
    let (_, late) = take(&mut slow, 1).await?.remove(0);
    assert!(!late.is_lost());

    // Once the record is finished, the broker would confirm anybody's ack of it.
    let mut other = join(builder, &name).await?;
    let (_, ack) = take(&mut other, 1).await?.remove(0);
    assert_eq!(ack.delivery_count(), 2);
    ack.accept().await?;

    assert!(late.is_lost());
    assert_eq!(
        late.renew().await.unwrap_err().kind(),
        ErrorKind::NotAssigned
    );
    let error = late.accept().await.unwrap_err();
    assert_eq!(
        (error.kind(), error.offset()),
        (ErrorKind::NotAssigned, Some(0))
    );
    assert!(slow.commit_sync().await.is_err());
    let mut events = std::iter::from_fn(|| events.try_recv());
    assert!(events.any(|event| matches!(event, ConsumerEvent::LocksLost { .. })));
    slow.close().await?;
    Ok(other.close().await?)
}

async fn a_renewed_lock_outlasts_its_duration(bed: Bed) -> Result {
    let Some(name) = queue(&bed, 1, &[(LOCK, "3000")]).await else {
        return Ok(());
    };
    fill(&bed, &name, 1, 2).await?;
    let builder = member(&bed, &name).manual_acks().record_limit();
    let builder = builder.max_poll_records(1);
    let mut automatic = join(builder.clone(), &name).await?;
    let (_, kept) = take(&mut automatic, 1).await?.remove(0);
    let mut by_hand = join(builder.clone().renew_for(Duration::ZERO), &name).await?;
    let (_, renewed) = take(&mut by_hand, 1).await?.remove(0);

    let end = Instant::now() + Duration::from_secs(4);
    let mut rival = join(builder, &name).await?;
    while Instant::now() < end {
        renewed.renew().await?;
        assert!(rival.poll(4 * GLANCE).await?.is_empty());
    }
    kept.accept().await?;
    renewed.accept().await?;
    assert!(automatic.metrics().get(Metric::LocksRenewed) >= 2);
    Ok(())
}

async fn closing_hands_back_what_is_held(bed: Bed) -> Result {
    let Some(name) = queue(&bed, 1, &[(LOCK, "60000")]).await else {
        return Ok(());
    };
    fill(&bed, &name, 1, 4).await?;
    let builder = member(&bed, &name).manual_acks().max_poll_records(2);
    let mut first = join(builder.clone(), &name).await?;
    let mut jobs = take(&mut first, 2).await?;
    let acquired_at = Instant::now();
    let (_, open) = jobs.remove(1);
    let accepted = jobs.remove(0).1.accept();
    first.close().await?;
    accepted.await?;
    assert_eq!(open.accept().await.unwrap_err().kind(), ErrorKind::Closed);

    let mut second = join(builder, &name).await?;
    let again = deliveries(&take(&mut second, 3).await?);
    assert_eq!((again[0], again[1].0, again[2].0), ((1, 2), 2, 3));
    assert!(acquired_at.elapsed() < Duration::from_secs(50));
    Ok(second.close().await?)
}

async fn markers_and_aborted_records_are_passed(bed: Bed) -> Result {
    // With so few locks, a marker that stayed locked would hold up the rest.
    let configs = [
        ("share.isolation.level", "read_committed"),
        ("share.partition.max.record.locks", "100"),
        (LOCK, "60000"),
    ];
    let Some(name) = queue(&bed, 1, &configs).await else {
        return Ok(());
    };
    let producer = Producer::builder(&bed.config()).transactional_id(&name);
    let producer = producer.connect().await?;
    for value in ["kept", "aborted", "kept", "kept"] {
        let transaction = producer.begin_transaction().await?;
        for _ in 0..120 {
            transaction.send(&name, Record::new(value)).await?;
        }
        producer.flush().await?;
        match value {
            "kept" => transaction.commit().await?,
            _ => transaction.abort().await?,
        }
    }
    let mut consumer = join(member(&bed, &name), &name).await?;
    let mut count = 0;
    while count < 360 {
        let records = consumer.poll(Duration::from_secs(50)).await?;
        assert!(!records.is_empty(), "only {count} came");
        assert!(records.iter().all(|it| it.value() == Some(b"kept")));
        count += records.len();
    }
    consumer.commit_sync().await?;
    assert_eq!(consumer.metrics().get(Metric::RecordsAccepted), 360);
    Ok(consumer.close().await?)
}

async fn a_consumer_group_cannot_be_joined(bed: Bed) -> Result {
    if !has_release(&bed, 4, 2) {
        return Ok(());
    }
    let name = bed.topic("taken", 1).await;
    let mut owner = Consumer::builder(&bed.config()).group(&name).build()?;
    owner.subscribe([&name])?;
    wait_until("the consumer group", async || {
        owner.poll(GLANCE).await.unwrap();
        owner.handle().member_state() == MemberState::Joined
    })
    .await;
    let mut consumer = join(member(&bed, &name), &name).await?;
    let error = consumer.poll(PATIENCE).await.unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::GROUP_ID_NOT_FOUND), "{error}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs brokers of its own: cargo xtask test --full"]
async fn full_kafka_4_1_needs_its_feature_and_cannot_renew() -> Result {
    let bed = Bed::start(Kafka::builder().version("4.1.1")).await;
    let name = bed.topic("off", 1).await;
    let mut consumer = join(member(&bed, &name), &name).await?;
    let error = consumer.poll(PATIENCE).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("share.version=1"), "{error}");
    drop((consumer, bed));

    // This release's share coordinator waits for a change of the metadata after it has loaded.
    let builder = Kafka::builder().version("4.1.1");
    let builder = builder.set("metadata.max.idle.interval.ms", 500);
    let bed = Bed::start(builder.format_args(["--feature", "share.version=1"])).await;
    let name = bed.queue("on", 1, &[]).await;
    fill(&bed, &name, 1, 2).await?;
    let mut consumer = join(member(&bed, &name).manual_acks().record_limit(), &name).await?;
    let mut jobs = take(&mut consumer, 2).await?;
    let (_, ack) = jobs.remove(0);
    assert_eq!(
        ack.renew().await.unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    ack.accept().await?;
    drop(jobs);
    assert_eq!(deliveries(&take(&mut consumer, 1).await?), [(1, 2)]);
    Ok(consumer.close().await?)
}
