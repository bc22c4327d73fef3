use super::*;

#[tokio::test(start_paused = true)]
async fn a_seek_discards_what_was_fetched_or_asked_for_before() {
    let cluster = cluster(1, 1, 10);
    let (lookup, fetch) = (Gate::new(), Gate::new());
    cluster.on_next::<ListOffsetsRequest>(Action::HoldReply(lookup.clone()));
    cluster.on_next::<FetchRequest>(Action::HoldReply(fetch.clone()));
    let mut consumer = assigned(builder(&cluster).max_poll_records(2), 1);
    lookup.reached().await;
    consumer.seek(&partition(0), 3).unwrap();
    lookup.release();
    fetch.reached().await;
    consumer.seek(&partition(0), 6).unwrap();
    fetch.release();
    assert_eq!(offsets(&mut consumer).await, [6, 7]);
    consumer.seek(&partition(0), 1).unwrap();
    assert_eq!(offsets(&mut consumer).await, [1, 2]);

    consumer.pause([&partition(0)]).unwrap();
    assert_eq!(read_for(&mut consumer, MINUTE).await, []);
    assert_eq!(consumer.position(&partition(0)).await.unwrap(), 3);
    consumer.resume([&partition(0)]).unwrap();
    assert_eq!(offsets(&mut consumer).await, [3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_truncated_log_is_noticed_even_after_it_has_grown_again() {
    let cluster = cluster(1, 1, 3);
    append(&cluster, 0, 3);
    let mut consumer = assigned(builder(&cluster), 1);
    let mut events = consumer.events();
    assert_eq!(offsets(&mut consumer).await.len(), 6);
    cluster.on_next::<OffsetForLeaderEpochRequest>(Action::Close);
    cluster.truncate(&partition(0), 3);
    append(&cluster, 0, 5);
    assert_eq!(offsets(&mut consumer).await, [3, 4, 5, 6, 7]);
    assert!(matches!(
        news(&mut events)[..],
        [ConsumerEvent::LogTruncated { from: 6, to: 3, .. }]
    ));
}

#[tokio::test(start_paused = true)]
async fn neither_an_unknown_epoch_nor_old_epochs_are_taken_for_truncation() {
    let cluster = cluster(2, 1, 1);
    for leader in [2, 1, 2] {
        cluster.move_leader(&partition(0), leader).unwrap();
        append(&cluster, 0, 1);
    }
    cluster.intercept::<OffsetForLeaderEpochRequest>(|_| Action::DelayReply(SECOND));
    let mut consumer = assigned(builder(&cluster).max_poll_records(1), 1);
    let mut events = consumer.events();
    consumer.seek(&partition(0), 0).unwrap();
    for offset in 0..4 {
        assert_eq!(offsets(&mut consumer).await, [offset]);
        consumer.resume([&partition(0)]).unwrap();
        runtime::sleep(SECOND / 3).await;
    }
    cluster.on_next::<OffsetForLeaderEpochRequest>(Action::edit(
        |reply: &mut OffsetForLeaderEpochResponse| {
            let row = &mut reply.topics[0].partitions[0];
            (row.leader_epoch, row.end_offset) = (-1, -1);
        },
    ));
    cluster.move_leader(&partition(0), 1).unwrap();
    append(&cluster, 0, 1);
    assert_eq!(read_for(&mut consumer, MINUTE).await, [(0, 4)]);
    assert!(news(&mut events).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_briefly_missing_keeps_its_positions() {
    let cluster = cluster(1, 1, 2);
    let mut consumer = assigned(builder(&cluster).set("metadata.max.age.ms", 1000), 1);
    let mut events = consumer.events();
    offsets(&mut consumer).await;
    let missing = cluster.intercept::<MetadataRequest>(|_| {
        Action::edit(|reply: &mut MetadataResponse| reply.topics.clear())
    });
    read_for(&mut consumer, 10 * SECOND).await;
    missing.remove();
    append(&cluster, 0, 1);
    assert_eq!(
        (offsets(&mut consumer).await, news(&mut events).len()),
        (vec![2], 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_recreated_topic_starts_over_and_takes_no_commit_of_the_old_one() {
    for kind in KINDS {
        let cluster = cluster(1, 1, 5);
        let mut consumer = subscribed(member(&cluster, kind));
        let mut events = consumer.events();
        let old = consumer.poll(MINUTE).await.unwrap().next_offsets();
        cluster.delete_topic(TOPIC);
        cluster.create_topic(TOPIC, 1).unwrap();
        append(&cluster, 0, 7);
        assert_eq!(
            offsets(&mut consumer).await,
            [0, 1, 2, 3, 4, 5, 6],
            "{kind:?}"
        );
        assert_eq!(
            consumer.commit_offsets_sync(old).await.unwrap_err().kind(),
            ErrorKind::NotAssigned
        );
        let news = news(&mut events);
        assert!(
            !news
                .iter()
                .any(|event| matches!(event, ConsumerEvent::LogTruncated { .. })),
            "{news:?}"
        );
        assert!(
            news.iter()
                .any(|event| matches!(event, ConsumerEvent::TopicRecreated { .. })),
            "{kind:?} {news:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_to_read_the_committed_offset_is_never_taken_for_none() {
    let cluster = cluster(1, 1, 10);
    assigned(builder(&cluster).group(GROUP), 1)
        .commit_offsets_sync([(partition(0), 8)])
        .await
        .unwrap();
    cluster.on_next::<OffsetFetchRequest>(Action::Fail(ErrorCode::UNSTABLE_OFFSET_COMMIT));
    cluster.on_next::<OffsetFetchRequest>(Action::Fail(ErrorCode::STALE_MEMBER_EPOCH));
    cluster.on_next(Action::<OffsetFetchRequest>::edit(|reply| {
        reply.groups[0].topics.clear()
    }));
    cluster.on_next::<OffsetFetchRequest>(Action::Close);
    assert_eq!(
        offsets(&mut subscribed(member(&cluster, Kind::Kip848))).await,
        [8, 9]
    );
    assert!(
        cluster
            .seen::<OffsetFetchRequest>()
            .iter()
            .all(|seen| seen.request.require_stable)
    );
}

#[tokio::test(start_paused = true)]
async fn each_reset_policy_applies_and_is_reported() {
    let cluster = cluster(1, 1, 4);
    runtime::sleep(10 * MINUTE).await;
    append(&cluster, 0, 2);
    cluster.delete_records(&partition(0), 2);
    for (policy, start) in [
        (OffsetReset::Earliest, 2),
        (OffsetReset::Latest, 6),
        (OffsetReset::ByDuration(MINUTE), 4),
    ] {
        let mut consumer = assigned(builder(&cluster).offset_reset(policy), 1);
        let mut events = consumer.events();
        assert_eq!(consumer.position(&partition(0)).await.unwrap(), start);
        assert!(
            matches!(events.try_recv(), Some(ConsumerEvent::OffsetReset { from: None, to, .. }) if to == start)
        );
        consumer.seek(&partition(0), 99).unwrap();
        read_for(&mut consumer, SECOND).await;
        assert!(
            matches!(news(&mut events)[..], [ConsumerEvent::OffsetReset { from: Some(99), to, .. }] if to == start)
        );
    }
    let mut consumer = assigned(builder(&cluster).offset_reset(OffsetReset::None), 1);
    assert_eq!(
        consumer.poll(MINUTE).await.unwrap_err().kind(),
        ErrorKind::NoOffset
    );
    consumer.seek(&partition(0), 0).unwrap();
    assert_says(
        &consumer.poll(MINUTE).await.unwrap_err(),
        &["offset 0 is out of range in orders-0"],
    );
}

#[tokio::test(start_paused = true)]
async fn new_partitions_and_topics_are_noticed_and_can_be_read_from_their_start() {
    for kind in KINDS {
        let cluster = cluster(1, 1, 3);
        let builder = member(&cluster, kind)
            .offset_reset(OffsetReset::Latest)
            .auto_commit(true);
        let mut consumer = builder
            .set("new.partitions.from.beginning", true)
            .set("metadata.max.age.ms", 5000)
            .build()
            .unwrap();
        consumer.subscribe_pattern("ord.*").unwrap();
        assert_eq!(read_for(&mut consumer, MINUTE).await, []);
        cluster.add_partitions(TOPIC, 2).unwrap();
        append(&cluster, 1, 1);
        assert_eq!(read_for(&mut consumer, MINUTE).await, [(1, 0)], "{kind:?}");
        for topic in ["ordinals", "reorders"] {
            cluster.create_topic(topic, 1).unwrap();
            cluster.append(&TopicPartition::new(topic, 0), ["x"]);
        }
        assert_eq!(read_for(&mut consumer, MINUTE).await, [(0, 0)], "{kind:?}");
        assert_eq!(consumer.subscription(), ["orders", "ordinals"]);
    }
}

#[tokio::test(start_paused = true)]
async fn without_leader_epochs_reading_and_committing_still_work() {
    let cluster = cluster(2, 1, 0);
    cluster.act_as(Release::V2_1);
    append(&cluster, 0, 2);
    cluster.intercept::<FetchRequest>(|_| {
        Action::edit(|reply: &mut FetchResponse| {
            for data in reply
                .responses
                .iter_mut()
                .flat_map(|topic| &mut topic.partitions)
            {
                let batch = data
                    .records
                    .as_mut()
                    .and_then(|log| crate::record::RecordBatch::split_from(log).unwrap());
                data.records =
                    batch.map(|batch| batch.placed(batch.base_offset(), -1, None).bytes().clone());
            }
        })
    });
    let mut consumer = subscribed(member(&cluster, Kind::Eager));
    assert_eq!(offsets(&mut consumer).await, [0, 1]);
    cluster.move_leader(&partition(0), 2).unwrap();
    append(&cluster, 0, 1);
    assert_eq!(offsets(&mut consumer).await, [2]);
    consumer.commit_sync().await.unwrap();
    assert_eq!(cluster.committed(GROUP, &partition(0)), Some(3.into()));
}

/// Makes the metadata show the partition as it was under its first leader, broker 1.
fn show_first_leader(reply: &mut MetadataResponse) {
    for info in reply
        .topics
        .iter_mut()
        .flat_map(|topic| &mut topic.partitions)
    {
        (info.leader_id, info.leader_epoch) = (1, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_from_a_newer_epoch_than_the_metadata_is_not_reset_by_the_former_leader() {
    let (cluster, warnings) = (cluster(2, 1, 5), CapturedLog::warnings());
    cluster.move_leader(&partition(0), 2).unwrap();
    append(&cluster, 0, 5);
    let commit = crate::OffsetAndMetadata::new(8).with_leader_epoch(1);
    builder(&cluster)
        .group(GROUP)
        .build()
        .unwrap()
        .commit_offsets_sync([(partition(0), commit)])
        .await
        .unwrap();

    let stale = cluster.intercept::<MetadataRequest>(|_| Action::edit(show_first_leader));
    cluster.intercept::<OffsetForLeaderEpochRequest>(|_| {
        Action::edit(|reply: &mut OffsetForLeaderEpochResponse| {
            let row = &mut reply.topics[0].partitions[0];
            (row.error_code, row.leader_epoch, row.end_offset) = (ErrorCode::NONE, -1, -1);
        })
    });
    cluster.intercept::<FetchRequest>(|seen| match seen.node {
        1 => Action::Fail(ErrorCode::OFFSET_OUT_OF_RANGE),
        _ => Action::Pass,
    });
    let mut consumer = assigned(builder(&cluster).group(GROUP), 1);
    assert_eq!(read_for(&mut consumer, 10 * MINUTE).await, []);
    stale.remove();
    assert_eq!(offsets(&mut consumer).await, [8, 9]);
    assert!(warnings.count(&["orders-0", "leader epoch 1"]) > 0);
}

#[tokio::test(start_paused = true)]
async fn a_commit_whose_epoch_never_shows_is_read_from_if_the_log_has_its_offset() {
    let cluster = cluster(1, 1, 5);
    let commit = crate::OffsetAndMetadata::new(3).with_leader_epoch(40);
    builder(&cluster)
        .group(GROUP)
        .build()
        .unwrap()
        .commit_offsets_sync([(partition(0), commit)])
        .await
        .unwrap();
    assert_eq!(
        offsets(&mut assigned(builder(&cluster).group(GROUP), 1)).await,
        [3, 4]
    );
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_recreated_without_ids_starts_over_though_its_epoch_falls() {
    let cluster = cluster(1, 1, 0);
    cluster.act_as(Release::V2_6);
    cluster.set_leader(&partition(0), Some(1));
    append(&cluster, 0, 5);
    let mut consumer = assigned(builder(&cluster), 1);
    offsets(&mut consumer).await;
    cluster.delete_topic(TOPIC);
    cluster.create_topic(TOPIC, 1).unwrap();
    append(&cluster, 0, 2);
    assert_eq!(read_for(&mut consumer, 20 * SECOND).await, [(0, 0), (0, 1)]);
}

#[tokio::test(start_paused = true)]
async fn records_that_arrive_while_a_seek_by_time_finds_nothing_are_read() {
    for held_look_up in 0..2 {
        let (cluster, gate) = (cluster(1, 1, 3), Gate::new());
        runtime::sleep(MINUTE).await;
        (0..held_look_up).for_each(|_| cluster.on_next::<ListOffsetsRequest>(Action::Pass));
        cluster.on_next::<ListOffsetsRequest>(Action::HoldReply(gate.clone()));
        let mut consumer = assigned(
            builder(&cluster).offset_reset(OffsetReset::ByDuration(SECOND)),
            1,
        );
        gate.reached().await;
        append(&cluster, 0, 2);
        gate.release();
        assert_eq!(offsets(&mut consumer).await, [3, 4]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_seek_on_assignment_outlives_the_news_that_the_topic_was_recreated_before() {
    struct SeekToTwo;
    impl RebalanceListener for SeekToTwo {
        async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
            Ok(rebalance
                .partitions()
                .iter()
                .try_for_each(|name| rebalance.seek(name, 2))?)
        }
    }
    let cluster = cluster(1, 1, 1);
    cluster.create_topic("other", 1).unwrap();
    let mut leader = member(&cluster, Kind::Eager).build().unwrap();
    leader.subscribe(["other"]).unwrap();
    let _leader = in_background(leader, 5 * MINUTE);
    let mut consumer = subscribed(member(&cluster, Kind::Eager).listener(SeekToTwo));
    runtime::sleep(10 * SECOND).await;
    cluster.delete_topic(TOPIC);
    cluster.create_topic(TOPIC, 1).unwrap();
    append(&cluster, 0, 4);
    cluster.intercept::<MetadataRequest>(|_| Action::DelayReply(SECOND));
    assert_eq!(offsets(&mut consumer).await, [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_seek_in_a_topic_that_is_then_recreated_does_not_wait_for_the_old_leader_epoch() {
    let cluster = cluster(1, 1, 5);
    cluster.set_leader(&partition(0), Some(1));
    let mut consumer = assigned(builder(&cluster), 1);
    consumer.pause([&partition(0)]).unwrap();
    consumer.seek_to_end([&partition(0)]).unwrap();
    assert_eq!(consumer.position(&partition(0)).await.unwrap(), 5);
    cluster.delete_topic(TOPIC);
    cluster.create_topic(TOPIC, 1).unwrap();
    append(&cluster, 0, 2);
    consumer.resume([&partition(0)]).unwrap();
    assert_eq!(read_for(&mut consumer, 20 * SECOND).await, [(0, 0), (0, 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_comes_back_long_after_its_deletion_counts_as_new() {
    for kind in KINDS {
        let cluster = cluster(1, 1, 3);
        cluster.auto_create_topics(false);
        let builder = member(&cluster, kind).offset_reset(OffsetReset::Latest);
        let mut consumer = subscribed(builder.set("new.partitions.from.beginning", true));
        read_for(&mut consumer, 10 * SECOND).await;
        cluster.delete_topic(TOPIC);
        read_for(&mut consumer, MINUTE).await;
        cluster.create_topic(TOPIC, 1).unwrap();
        append(&cluster, 0, 2);
        assert_eq!(offsets(&mut consumer).await, [0, 1], "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_leader_does_not_hold_up_the_retry_of_a_look_up_at_another() {
    let cluster = cluster(2, 2, 3);
    let mut has_failed = false;
    cluster.intercept::<ListOffsetsRequest>(move |seen| match seen.node {
        1 => Action::DropRequest,
        _ if std::mem::replace(&mut has_failed, true) => Action::Pass,
        _ => Action::Fail(ErrorCode::OFFSET_NOT_AVAILABLE),
    });
    let consumer = builder(&cluster).connect().await.unwrap();
    let times = [0, 1]
        .map(|number| (partition(number), crate::network::LATEST))
        .into();
    let (isolation, deadline) = (
        consumer.shared.options.isolation,
        runtime::now() + 15 * SECOND,
    );
    let mut ends = consumer
        .shared
        .network
        .list_offsets(&times, isolation, deadline)
        .await;
    assert_eq!(
        ends.remove(&partition(0)).unwrap().unwrap_err().kind(),
        ErrorKind::Timeout
    );
    assert_eq!(
        ends.remove(&partition(1))
            .unwrap()
            .unwrap()
            .map(|end| end.offset()),
        Some(3)
    );
}
