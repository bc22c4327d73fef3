use super::*;

#[tokio::test(start_paused = true)]
async fn auto_commit_covers_only_records_after_which_poll_was_called_again() {
    let cluster = cluster(1, 1, 10);
    let mut consumer = subscribed(
        member(&cluster, Kind::Eager)
            .auto_commit(true)
            .max_poll_records(3),
    );
    for finished in [0, 3] {
        offsets(&mut consumer).await;
        runtime::sleep(MINUTE).await;
        assert_eq!(committed(&cluster, 0), Some(finished));
    }
    offsets(&mut consumer).await;
    consumer.close().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(6));
}

#[tokio::test(start_paused = true)]
async fn a_retried_commit_never_overwrites_a_newer_one() {
    let cluster = cluster(1, 1, 10);
    let consumer = assigned(builder(&cluster).group(GROUP), 1);
    cluster.on_next::<OffsetCommitRequest>(Action::Fail(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS));
    let first = consumer.commit_offsets_async([(partition(0), 3)]);
    cluster.wait_for::<OffsetCommitRequest>(1).await;
    let second = consumer.commit_offsets_async([(
        partition(0),
        crate::OffsetAndMetadata::new(7).with_metadata("note"),
    )]);
    second.await.and(first.await).unwrap();
    let stored = consumer
        .committed([&partition(0)])
        .await
        .unwrap()
        .remove(&partition(0))
        .unwrap();
    assert_eq!((stored.offset(), stored.metadata()), (7, "note"));
}

#[tokio::test(start_paused = true)]
async fn commits_do_not_pile_up_while_the_coordinator_is_away_and_their_failure_is_reported() {
    let cluster = cluster(1, 1, 1000);
    let mut consumer = assigned(builder(&cluster).group(GROUP).max_poll_records(1), 1);
    let mut events = consumer.events();
    cluster.intercept::<OffsetCommitRequest>(|_| Action::Fail(ErrorCode::NOT_COORDINATOR));
    for _ in 0..1000 {
        offsets(&mut consumer).await;
        drop(consumer.commit_async());
    }
    runtime::sleep(2 * MINUTE).await;
    let [ConsumerEvent::CommitFailed { error }] = &news(&mut events)[..] else {
        panic!("not one failure")
    };
    assert_says(error, &["default.api.timeout.ms", "NOT_COORDINATOR"]);
}

#[tokio::test(start_paused = true)]
async fn an_offset_from_an_earlier_assignment_is_refused_without_asking_the_broker() {
    for kind in KINDS {
        let cluster = cluster(1, 2, 5);
        let mut first = subscribed(member(&cluster, kind));
        let mut old = first.poll(MINUTE).await.unwrap().next_offsets();
        let second = in_background(subscribed(member(&cluster, kind)), MINUTE);
        read_for(&mut first, MINUTE).await;
        let second = second.await.unwrap().0;
        let moved = second.assignment().remove(0);
        old.retain(|name, _| *name == moved);
        assert_eq!(
            first
                .commit_offsets_sync([(moved, 1)])
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::NotAssigned
        );

        second.close().await.unwrap();
        read_for(&mut first, MINUTE).await;
        assert_eq!((first.assignment().len(), old.len()), (2, 1));
        assert_eq!(
            first.commit_offsets_sync(old).await.unwrap_err().kind(),
            ErrorKind::NotAssigned
        );
        assert!(cluster.seen::<OffsetCommitRequest>().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_during_a_rebalance_lands_for_partitions_held_throughout() {
    for kind in KINDS {
        let cluster = cluster(1, 2, 5);
        cluster.configure(|settings| settings.accepts_older_member_epochs = false);
        let mut first = subscribed(member(&cluster, kind));
        assert_eq!(read_for(&mut first, 10 * SECOND).await.len(), 10);
        let _second = in_background(subscribed(member(&cluster, kind)), MINUTE);
        let delay = cluster.intercept::<OffsetCommitRequest>(|_| Action::Delay(SECOND / 4));
        // It stays away from poll, so it keeps both while the group rebalances around it.
        for offset in 0..60 {
            first
                .commit_offsets_sync([(partition(0), offset), (partition(1), offset)])
                .await
                .unwrap();
            assert_eq!(
                (committed(&cluster, 0), committed(&cluster, 1)),
                (Some(offset), Some(offset)),
                "{kind:?}"
            );
        }
        delay.remove();
        assert_eq!(first.handle().member_state(), MemberState::Rebalancing);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_member_epoch_is_retried() {
    let cluster = cluster(1, 1, 5);
    let mut consumer = subscribed(member(&cluster, Kind::Kip848));
    offsets(&mut consumer).await;
    cluster.on_next::<OffsetCommitRequest>(Action::Fail(ErrorCode::STALE_MEMBER_EPOCH));
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(5));
}

#[tokio::test(start_paused = true)]
async fn a_commit_does_not_queue_behind_a_long_fetch() {
    let cluster = cluster(1, 1, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Eager).set("fetch.max.wait.ms", 20_000));
    offsets(&mut consumer).await;
    runtime::sleep(SECOND).await;
    let start = runtime::now();
    consumer.commit_sync().await.unwrap();
    assert!(runtime::now() - start < SECOND);
}

/// Polls one record at a time, and commits after each without waiting, while a commit takes ten
/// polls.
async fn commit_busily(cluster: &Cluster, consumer: &mut Consumer, polls: usize) {
    cluster.delay_replies(1, SECOND / 10).unwrap();
    for _ in 0..polls {
        offsets(consumer).await;
        drop(consumer.commit_async());
        runtime::sleep(SECOND / 100).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_loop_of_commits_sends_only_what_has_moved() {
    let cluster = cluster(1, 200, 1);
    let mut consumer = assigned(builder(&cluster).group(GROUP).max_poll_records(1), 200);
    commit_busily(&cluster, &mut consumer, 200).await;
    consumer.commit_sync().await.unwrap();
    assert!((0..200).all(|number| committed(&cluster, number) == Some(1)));
    let sent = cluster
        .seen::<OffsetCommitRequest>()
        .into_iter()
        .map(|it| it.request.topics[0].partitions.len());
    // The first commit has every position, and then each of the other partitions moves once.
    assert_eq!(sent.sum::<usize>(), 200 + 199);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_reported_while_the_loop_is_busy_and_the_next_commit_makes_up_for_it() {
    let cluster = cluster(1, 50, 1);
    let mut consumer = assigned(builder(&cluster).group(GROUP).max_poll_records(1), 50);
    let mut events = consumer.events();
    cluster.on_next::<OffsetCommitRequest>(Action::Fail(ErrorCode::GROUP_AUTHORIZATION_FAILED));
    commit_busily(&cluster, &mut consumer, 50).await;
    assert!(matches!(
        news(&mut events)[..],
        [ConsumerEvent::CommitFailed { .. }]
    ));
    consumer.commit_sync().await.unwrap();
    assert!((0..50).all(|number| committed(&cluster, number) == Some(1)));
}

#[tokio::test(start_paused = true)]
async fn a_commit_of_the_positions_follows_a_refused_one_and_a_lower_one() {
    let cluster = cluster(1, 1, 5);
    let mut consumer = assigned(
        builder(&cluster)
            .group(GROUP)
            .set("fetch.max.wait.ms", 20_000),
        1,
    );
    offsets(&mut consumer).await;
    runtime::sleep(SECOND).await;
    cluster.on_next::<OffsetCommitRequest>(Action::Fail(ErrorCode::GROUP_AUTHORIZATION_FAILED));
    consumer.commit_sync().await.unwrap_err();
    for _ in 0..2 {
        consumer.commit_sync().await.unwrap();
        assert_eq!(committed(&cluster, 0), Some(5));
        consumer
            .commit_offsets_sync([(partition(0), 2)])
            .await
            .unwrap();
    }
}

/// A consumer that has read two records of `TOPIC` and two of the topic "doomed", which is then
/// deleted.
async fn beside_a_deleted_topic(
    cluster: &Cluster,
    builder: ConsumerBuilder,
    by_pattern: bool,
) -> Consumer {
    cluster.auto_create_topics(false);
    cluster.create_topic("doomed", 1).unwrap();
    cluster.append(&TopicPartition::new("doomed", 0), ["x"; 2]);
    let mut consumer = builder.build().unwrap();
    match by_pattern {
        true => consumer.subscribe_pattern("orders|doomed").unwrap(),
        false => consumer.subscribe([TOPIC, "doomed"]).unwrap(),
    }
    assert_eq!(read_for(&mut consumer, 10 * SECOND).await.len(), 4);
    cluster.delete_topic("doomed");
    consumer
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_holds_up_no_commit_and_is_taken_from_its_owner() {
    for (kind, by_pattern) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, false), (kind, true)])
    {
        let cluster = cluster(1, 1, 2);
        let builder = member(&cluster, kind).listener(Diary::committing_after(Duration::ZERO));
        let mut consumer = beside_a_deleted_topic(&cluster, builder, by_pattern).await;
        let start = runtime::now();
        consumer.commit_sync().await.unwrap();
        assert!(runtime::now() - start < 3 * SECOND, "{kind:?} {by_pattern}");
        assert_eq!(committed(&cluster, 0), Some(2));
        read_for(&mut consumer, 10 * SECOND).await;
        assert_eq!(
            consumer.assignment(),
            [partition(0)],
            "{kind:?} {by_pattern}"
        );
        consumer.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_chosen_offset_of_a_deleted_topic_fails_soon_and_the_error_admits_that_others_are_stored()
{
    let cluster = cluster(1, 1, 2);
    let consumer = beside_a_deleted_topic(&cluster, member(&cluster, Kind::Eager), false).await;
    let (start, doomed) = (runtime::now(), TopicPartition::new("doomed", 0));
    let error = consumer
        .commit_offsets_sync([(doomed.clone(), 1), (partition(0), 1)])
        .await
        .unwrap_err();
    assert!(runtime::now() - start < 3 * SECOND);
    assert_eq!(
        (error.partition(), error.may_have_been_written()),
        (Some(&doomed), true)
    );
    assert_eq!(committed(&cluster, 0), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_commit_is_never_ok_while_only_the_coordinator_lacks_the_topic() {
    let cluster = cluster(1, 1, 2);
    let mut consumer = assigned(builder(&cluster).group(GROUP), 1);
    offsets(&mut consumer).await;
    cluster
        .intercept::<OffsetCommitRequest>(|_| Action::Fail(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    let start = runtime::now();
    assert_eq!(
        consumer.commit_sync().await.unwrap_err().code(),
        Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    );
    assert!(runtime::now() - start < 15 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_refused_commit_says_whether_any_of_it_may_be_stored() {
    let cluster = cluster(1, 2, 0);
    let consumer = assigned(builder(&cluster).group(GROUP), 2);
    let refusal = || Action::<OffsetCommitRequest>::Fail(ErrorCode::GROUP_AUTHORIZATION_FAILED);
    let cases = [
        (vec![refusal()], false),
        (vec![Action::CloseAfter, refusal()], true),
        (
            vec![Action::FailAfter(ErrorCode::NOT_COORDINATOR), refusal()],
            true,
        ),
        (
            vec![Action::FailAfter(ErrorCode::UNKNOWN_SERVER_ERROR)],
            true,
        ),
    ];
    for (offset, (actions, is_stored)) in (1..).zip(cases) {
        actions
            .into_iter()
            .for_each(|action| cluster.on_next(action));
        let error = consumer
            .commit_offsets_sync([(partition(0), offset)])
            .await
            .unwrap_err();
        assert_eq!(
            (
                error.may_have_been_written(),
                committed(&cluster, 0) == Some(offset)
            ),
            (is_stored, is_stored)
        );
    }
    let too_large = crate::OffsetAndMetadata::new(9).with_metadata("x".repeat(5000));
    let error = consumer
        .commit_offsets_sync([(partition(0), too_large), (partition(1), 9.into())])
        .await
        .unwrap_err();
    assert_eq!(
        (error.may_have_been_written(), committed(&cluster, 1)),
        (true, Some(9))
    );
}

#[tokio::test(start_paused = true)]
async fn a_commit_of_the_positions_is_stored_after_a_higher_one_was_refused() {
    let cluster = cluster(1, 1, 5);
    let mut consumer = assigned(builder(&cluster).group(GROUP), 1);
    offsets(&mut consumer).await;
    cluster.on_next::<OffsetCommitRequest>(Action::Fail(ErrorCode::OFFSET_METADATA_TOO_LARGE));
    consumer
        .commit_offsets_sync([(partition(0), 9)])
        .await
        .unwrap_err();
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(5));
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_lands_after_a_later_one_is_mended_though_the_position_stands_still() {
    let cluster = cluster(1, 1, 1);
    let mut consumer =
        subscribed(member(&cluster, Kind::Cooperative).set("request.timeout.ms", 1000));
    offsets(&mut consumer).await;
    let gate = Gate::new();
    cluster.on_next::<OffsetCommitRequest>(Action::Hold(gate.clone()));
    consumer.commit_sync().await.unwrap();
    append(&cluster, 0, 1);
    offsets(&mut consumer).await;
    consumer.commit_sync().await.unwrap();

    gate.release();
    runtime::sleep(SECOND).await;
    assert_eq!(committed(&cluster, 0), Some(1));
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(2));
}

#[tokio::test(start_paused = true)]
async fn an_offset_that_comes_again_after_a_truncation_is_committed_in_its_new_epoch() {
    let cluster = cluster(1, 1, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative));
    offsets(&mut consumer).await;
    consumer.commit_sync().await.unwrap();
    cluster.truncate(&partition(0), 0);
    append(&cluster, 0, 1);
    assert_eq!(offsets(&mut consumer).await, [0]);
    consumer.commit_sync().await.unwrap();
    assert_eq!(
        cluster
            .committed(GROUP, &partition(0))
            .unwrap()
            .leader_epoch(),
        Some(1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_commit_of_positions_leaves_out_a_topic_that_was_recreated() {
    let cluster = cluster(1, 1, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative));
    offsets(&mut consumer).await;
    cluster.delete_topic(TOPIC);
    cluster.create_topic(TOPIC, 1).unwrap();
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), None);
}
