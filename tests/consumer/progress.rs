//! Nothing is skipped, and nothing that is broken holds up the rest.

use std::time::{Duration, Instant};

use ottla::{
    Consumer, ConsumerEvent, MemberState, Metric, OffsetReset, Producer, Record, TopicPartition,
    admin::NewTopic,
};
use support::{Bed, PATIENCE, Result, wait_until};

use crate::{GLANCE, fill, has_release, next_offset, reader};

support::behaviour!(
    the_error_for_dropped_acks_names_the_lowest,
    the_default_cap_is_collected_from_one_partition_and_the_others_go_on,
    a_new_owner_starts_at_the_commit_though_it_last_saw_the_topic_before_it_was_recreated,
    a_deleted_topic_holds_up_neither_commits_nor_close,
    a_cooperative_member_commits_while_its_join_waits_for_another,
    recv_gets_a_fair_share_beside_a_branch_that_is_always_ready,
);

async fn poll_until(consumer: &mut Consumer, what: &str, condition: impl Fn(&Consumer) -> bool) {
    wait_until(what, async || {
        consumer.poll(GLANCE).await.unwrap();
        condition(consumer)
    })
    .await;
}

async fn the_default_cap_is_collected_from_one_partition_and_the_others_go_on(bed: Bed) -> Result {
    let topic = bed.topic("collected", 12).await;
    let producer = Producer::builder(&bed.config()).connect().await?;
    let mut consumer = reader(&bed).group(&topic).manual_acks().connect().await?;
    consumer.subscribe([&topic])?;
    let mut held = Vec::new();
    for (partition, count) in [(0, 10_000), (1, 100)] {
        for _ in 0..count {
            producer
                .send(&topic, Record::new("x").partition(partition))
                .await?;
        }
        producer.flush().await?;
        let wanted = held.len() + count;
        while held.len() < wanted {
            let records = consumer.poll(PATIENCE).await?;
            assert!(!records.is_empty(), "it stops at {}", held.len());
            held.extend(records.with_acks()?.map(|(_, ack)| ack));
        }
    }
    held.into_iter().for_each(|ack| ack.done());
    consumer.close().await?;
    assert_eq!(bed.committed(&topic).await, 10_100);
    Ok(())
}

async fn the_error_for_dropped_acks_names_the_lowest(bed: Bed) -> Result {
    let topic = bed.topic("dropped", 1).await;
    fill(&bed, &topic, 1, 10).await?;
    let mut consumer = reader(&bed).group(&topic).manual_acks().connect().await?;
    let (mut events, mut acks) = (consumer.events(), Vec::new());
    consumer.subscribe([&topic])?;
    while acks.len() < 10 {
        acks.extend(
            consumer
                .poll(PATIENCE)
                .await?
                .with_acks()?
                .map(|(_, ack)| ack),
        );
    }
    for offset in [7, 3] {
        drop(acks.remove(offset));
        while !matches!(
            events.recv().await.unwrap(),
            ConsumerEvent::AckDropped { .. }
        ) {}
    }
    acks.into_iter().for_each(|ack| ack.done());
    let error = consumer.poll(PATIENCE).await.unwrap_err();
    consumer.seek(error.partition().unwrap(), error.offset().unwrap())?;
    let (record, ack) = consumer.poll(PATIENCE).await?.with_acks()?.next().unwrap();
    ack.done();
    assert_eq!(record.offset(), 3);
    Ok(())
}

async fn a_new_owner_starts_at_the_commit_though_it_last_saw_the_topic_before_it_was_recreated(
    bed: Bed,
) -> Result {
    let (topic, other) = (bed.topic("anew", 1).await, bed.topic("other", 1).await);
    let member = || {
        reader(&bed)
            .group(&topic)
            .set("heartbeat.interval.ms", 200)
            .set("allow.auto.create.topics", false)
    };
    let mut owner = member().offset_reset(OffsetReset::Latest).connect().await?;
    owner.subscribe([&topic])?;
    wait_until("the topic's metadata", async || {
        owner.metrics().get(Metric::MetadataRefreshes) >= 2
    })
    .await;

    bed.delete_topic(&topic).await;
    let (admin, again) = (
        bed.admin().await,
        NewTopic::new(&topic).partitions(1).replication_factor(1),
    );
    wait_until("the name to be free", async || {
        admin.create_topics([again.clone()]).await.all().is_ok()
    })
    .await;
    fill(&bed, &topic, 1, 50).await?;
    member()
        .connect()
        .await?
        .commit_offsets_sync([(TopicPartition::new(&*topic, 0), 10)])
        .await?;

    // A leader looks its topics up afresh, so another member must lead.
    let mut leader = member().connect().await?;
    leader.subscribe([&other])?;
    poll_until(&mut leader, "the leader to join", |leader| {
        !leader.assignment().is_empty()
    })
    .await;
    tokio::select! {
        never = leader.recv() => panic!("{never:?}"),
        first = tokio::time::timeout(PATIENCE / 2, next_offset(&mut owner)) => assert_eq!(first??, 10),
    }
    Ok(())
}

async fn a_deleted_topic_holds_up_neither_commits_nor_close(bed: Bed) -> Result {
    let (living, doomed) = (bed.topic("living", 1).await, bed.topic("doomed", 1).await);
    fill(&bed, &living, 1, 3).await?;
    fill(&bed, &doomed, 1, 3).await?;
    let builder = reader(&bed)
        .group(&living)
        .set("auto.commit.interval.ms", 3_600_000);
    let mut consumer = builder
        .set("allow.auto.create.topics", false)
        .connect()
        .await?;
    consumer.subscribe([&living, &doomed])?;
    poll_until(&mut consumer, "all records", |it| {
        it.metrics().get(Metric::RecordsPolled) == 6
    })
    .await;

    bed.delete_topic(&doomed).await;
    wait_until("the topic to go", async || {
        consumer.partitions_for(&doomed).await.is_err()
    })
    .await;
    consumer.commit_sync().await?;
    assert_eq!(
        consumer
            .committed([&TopicPartition::new(&*living, 0)])
            .await?
            .values()
            .next()
            .unwrap()
            .offset(),
        3
    );
    let only_living = [TopicPartition::new(&*living, 0)];
    poll_until(&mut consumer, "a rebalance", |it| {
        it.assignment() == only_living
    })
    .await;
    Ok(consumer.close().await?)
}

async fn a_cooperative_member_commits_while_its_join_waits_for_another(bed: Bed) -> Result {
    let (topic, more) = (bed.topic("waiting", 2).await, bed.topic("more", 1).await);
    let member = |strategy| {
        let builder = reader(&bed)
            .group(&topic)
            .auto_commit(false)
            .set("heartbeat.interval.ms", 200);
        builder.set("partition.assignment.strategy", strategy)
    };
    let waiting = member("cooperative-sticky")
        .set("session.timeout.ms", 6000)
        .set("request.timeout.ms", 4000);
    let mut waiting = waiting
        .rebalance_timeout(Duration::from_secs(1))
        .connect()
        .await?;
    // An eager member holds the rebalance up for as long as it stays away from poll.
    let mut absentee = member("cooperative-sticky,range").connect().await?;
    absentee.subscribe([&topic])?;
    poll_until(&mut absentee, "the first member to join", |it| {
        it.assignment().len() == 2
    })
    .await;
    waiting.subscribe([&topic])?;
    wait_until("the group to settle", async || {
        waiting
            .poll(GLANCE)
            .await
            .and(absentee.poll(GLANCE).await)
            .unwrap();
        [&waiting, &absentee]
            .iter()
            .all(|it| it.assignment().len() == 1)
    })
    .await;

    let held = waiting.assignment().remove(0);
    waiting.subscribe([&topic, &more])?;
    poll_until(&mut waiting, "the join", |it| {
        it.handle().member_state() == MemberState::Rebalancing
    })
    .await;
    // Past the member's session, and past its own rebalance timeout with the margins of a request.
    let (end, mut offset) = (Instant::now() + Duration::from_secs(12), 0);
    while Instant::now() < end {
        offset += 1;
        waiting
            .commit_offsets_sync([(held.clone(), offset)])
            .await?;
        waiting.poll(10 * GLANCE).await?;
    }
    assert_eq!(
        (waiting.handle().member_state(), waiting.assignment()),
        (MemberState::Rebalancing, vec![held])
    );
    assert_eq!(
        (
            bed.committed(&topic).await,
            waiting.metrics().get(Metric::PartitionsLost)
        ),
        (offset, 0)
    );
    Ok(())
}

async fn recv_gets_a_fair_share_beside_a_branch_that_is_always_ready(bed: Bed) -> Result {
    let topic = bed.topic("fair", 1).await;
    let it = TopicPartition::new(&*topic, 0);
    fill(&bed, &topic, 1, 2001).await?;
    let mut consumer = reader(&bed).connect().await?;
    consumer.assign([it])?;
    consumer.recv().await?;
    let mut turns = 0;
    for _ in 0..2000 {
        tokio::select! {
            record = consumer.recv() => turns += record.map(|_| 1)?,
            () = async {} => std::thread::sleep(Duration::from_micros(600)),
        }
    }
    assert!(turns > 500, "{turns} turns");
    Ok(())
}

support::apache!(a_member_whose_group_is_downgraded_is_evicted_and_joins_again);

async fn a_member_whose_group_is_downgraded_is_evicted_and_joins_again(bed: Bed) -> Result {
    if !has_release(&bed, 4, 0) {
        return Ok(());
    }
    let topic = bed.topic("downgraded", 1).await;
    let member = |protocol| {
        reader(&bed)
            .group(&topic)
            .group_instance_id("a")
            .set("group.protocol", protocol)
    };
    let mut modern = member("consumer").auto_commit(false).connect().await?;
    let mut events = modern.events();
    modern.subscribe([&topic])?;
    poll_until(&mut modern, "the member to join", |it| {
        !it.assignment().is_empty()
    })
    .await;

    // A classic member that takes the place of the last other one makes the group classic.
    let mut classic = member("classic").auto_commit(false).connect().await?;
    classic.subscribe([&topic])?;
    poll_until(&mut classic, "its successor to join", |it| {
        !it.assignment().is_empty()
    })
    .await;
    classic.close().await?;
    poll_until(&mut modern, "the eviction", |it| {
        it.metrics().get(Metric::PartitionsLost) == 1
    })
    .await;
    let cause = std::iter::from_fn(|| events.try_recv()).find_map(|event| match event {
        ConsumerEvent::PartitionsLost { cause, .. } => cause.code(),
        _ => None,
    });
    assert_eq!(cause, Some(ottla::ErrorCode::GROUP_ID_NOT_FOUND));
    poll_until(&mut modern, "the member to be back", |it| {
        !it.assignment().is_empty()
    })
    .await;
    Ok(())
}
