use super::*;

#[tokio::test(start_paused = true)]
async fn a_slow_handler_keeps_its_place_and_hears_of_the_revocation_at_once() {
    for kind in KINDS {
        let (cluster, diary) = (cluster(1, 2, 5), Diary::committing_after(5 * SECOND));
        let mut slow = subscribed(
            member(&cluster, kind)
                .listener(diary.clone())
                .max_poll_records(2),
        );
        let mut events = slow.events();
        let mut seen = Vec::from_iter(
            slow.poll(MINUTE)
                .await
                .unwrap()
                .iter()
                .map(|it| (it.partition(), it.offset())),
        );
        // Longer than the session, and than the timeout of the newcomer's request to join.
        let newcomer = in_background(subscribed(member(&cluster, kind)), 4 * MINUTE);
        runtime::sleep(10 * SECOND).await;
        assert!(
            matches!(
                news(&mut events)[..],
                [ConsumerEvent::RevocationPending { .. }]
            ),
            "{kind:?}"
        );
        runtime::sleep(2 * MINUTE).await;
        assert_eq!(diary.take(), ["assigned [0, 1]"]);

        seen.extend(read_for(&mut slow, 2 * MINUTE).await);
        let (newcomer, theirs) = newcomer.await.unwrap();
        seen.extend(theirs);
        seen.sort_unstable();
        assert_eq!(
            seen,
            Vec::from_iter((0..10).map(|n| (n / 5, i64::from(n % 5)))),
            "{kind:?}"
        );
        assert_eq!(
            (slow.assignment().len(), newcomer.assignment().len()),
            (1, 1)
        );
        assert_eq!(diary.take().len(), if kind == Kind::Eager { 2 } else { 1 });
        let failures = [&slow, &newcomer].map(|it| {
            it.metrics().get(Metric::RequestTimeouts) + it.metrics().get(Metric::PartitionsLost)
        });
        assert_eq!(failures, [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_poll_interval_the_member_leaves_and_its_commit_says_why() {
    for kind in KINDS {
        let (cluster, diary) = (cluster(1, 1, 2), Diary::default());
        let mut consumer = subscribed(
            member(&cluster, kind)
                .listener(diary.clone())
                .max_poll_interval(MINUTE),
        );
        offsets(&mut consumer).await;
        runtime::sleep(90 * SECOND).await;
        assert!(cluster.members(GROUP).is_empty());
        let error = consumer.commit_sync().await.unwrap_err();
        assert_says(
            &error,
            &[
                "for 90000 ms",
                "max.poll.interval.ms is 60000",
                "max.poll.records",
            ],
        );
        assert_eq!(offsets(&mut consumer).await, [0, 1]);
        assert_eq!(diary.take(), ["assigned [0]", "lost [0]", "assigned [0]"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_never_ends_costs_the_group_one_poll_interval() {
    let cluster = cluster(1, 2, 1);
    let stuck = member(&cluster, Kind::Cooperative).listener(Diary::committing_after(60 * MINUTE));
    let _stuck = in_background(subscribed(stuck.max_poll_interval(MINUTE)), 10 * MINUTE);
    runtime::sleep(10 * SECOND).await;
    assert_eq!(
        read_for(
            &mut subscribed(member(&cluster, Kind::Cooperative)),
            2 * MINUTE
        )
        .await
        .len(),
        2
    );
}

#[tokio::test(start_paused = true)]
async fn an_evicted_member_stops_delivering_and_joins_again() {
    for kind in KINDS {
        let (cluster, diary) = (cluster(1, 1, 3), Diary::default());
        let mut consumer = subscribed(
            member(&cluster, kind)
                .listener(diary.clone())
                .max_poll_records(1),
        );
        assert_eq!(offsets(&mut consumer).await, [0]);
        cluster.evict_member(GROUP, &cluster.members(GROUP)[0]);
        assert_eq!(
            consumer.commit_sync().await.unwrap_err().kind(),
            ErrorKind::NotAssigned
        );
        assert_eq!(offsets(&mut consumer).await, [0]);
        assert_eq!(diary.take(), ["assigned [0]", "lost [0]", "assigned [0]"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_cannot_reach_its_coordinator_gives_its_partitions_up() {
    for kind in KINDS {
        let (cluster, diary) = (cluster(1, 1, 1), Diary::default());
        let mut consumer = subscribed(member(&cluster, kind).listener(diary.clone()));
        offsets(&mut consumer).await;
        cluster.intercept::<HeartbeatRequest>(|_| Action::DropRequest);
        cluster.intercept::<JoinGroupRequest>(|_| Action::DropRequest);
        cluster.intercept::<ConsumerGroupHeartbeatRequest>(|_| Action::DropRequest);
        read_for(&mut consumer, 46 * SECOND).await;
        append(&cluster, 0, 1);
        assert_eq!(read_for(&mut consumer, MINUTE).await, []);
        assert_eq!(diary.take(), ["assigned [0]", "lost [0]"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_refusal_comes_out_of_poll_and_is_not_repeated_in_a_tight_loop() {
    let cluster = cluster(1, 1, 1);
    cluster.intercept::<JoinGroupRequest>(|_| Action::Fail(ErrorCode::GROUP_AUTHORIZATION_FAILED));
    let mut consumer = subscribed(member(&cluster, Kind::Eager));
    assert_eq!(
        consumer.poll(MINUTE).await.unwrap_err().kind(),
        ErrorKind::Authorization
    );
    runtime::sleep(MINUTE).await;
    assert!(cluster.seen::<JoinGroupRequest>().len() < 100);

    let cluster = super::cluster(1, 1, 1);
    cluster.act_as(Release::V3_9);
    let error = subscribed(member(&cluster, Kind::Kip848))
        .poll(MINUTE)
        .await
        .unwrap_err();
    assert_says(&error, &["Kafka 4.0"]);
}

#[tokio::test(start_paused = true)]
async fn a_second_rebalance_before_the_offsets_are_in_leaves_no_partition_without_a_position() {
    let (cluster, gate) = (cluster(1, 4, 1), Gate::new());
    cluster.on_next::<OffsetFetchRequest>(Action::HoldReply(gate.clone()));
    let first = in_background(subscribed(member(&cluster, Kind::Cooperative)), MINUTE);
    gate.reached().await;
    let second = in_background(subscribed(member(&cluster, Kind::Cooperative)), MINUTE);
    runtime::sleep(10 * SECOND).await;
    gate.release();
    let mut seen = [first.await.unwrap().1, second.await.unwrap().1].concat();
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen, [(0, 0), (1, 0), (2, 0), (3, 0)]);
}

#[tokio::test(start_paused = true)]
async fn the_leader_watches_the_topics_of_every_member() {
    let cluster = cluster(1, 1, 0);
    cluster.create_topic("other", 1).unwrap();
    let mut leader = member(&cluster, Kind::Eager)
        .set("metadata.max.age.ms", 5000)
        .build()
        .unwrap();
    leader.subscribe(["other"]).unwrap();
    let _leader = in_background(leader, 5 * MINUTE);
    runtime::sleep(10 * SECOND).await;
    let mut follower = subscribed(member(&cluster, Kind::Eager));
    read_for(&mut follower, 30 * SECOND).await;
    cluster.add_partitions(TOPIC, 2).unwrap();
    append(&cluster, 1, 1);
    assert_eq!(read_for(&mut follower, 30 * SECOND).await, [(1, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_topic_id_that_the_metadata_lacks_stays_pending() {
    let cluster = cluster(1, 1, 1);
    let lagging = cluster
        .intercept::<MetadataRequest>(|_| Action::Fail(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    let mut consumer = subscribed(member(&cluster, Kind::Kip848));
    assert_eq!(
        (
            read_for(&mut consumer, 30 * SECOND).await,
            consumer.assignment()
        ),
        (vec![], vec![])
    );
    lagging.remove();
    assert_eq!(offsets(&mut consumer).await, [0]);
    let first = cluster
        .seen::<ConsumerGroupHeartbeatRequest>()
        .remove(0)
        .request;
    assert_eq!((first.member_epoch, first.member_id.len()), (0, 22));
}

#[tokio::test(start_paused = true)]
async fn a_static_member_restarts_without_a_rebalance() {
    for kind in KINDS {
        let (cluster, diary) = (cluster(1, 2, 0), Diary::default());
        let start = || subscribed(member(&cluster, kind).group_instance_id("a"));
        let first = in_background(start(), 30 * SECOND);
        let _other = in_background(
            subscribed(member(&cluster, kind).listener(diary.clone())),
            5 * MINUTE,
        );
        let first = first.await.unwrap().0;
        let held = first.assignment();
        diary.take();
        first.close().await.unwrap();
        runtime::sleep(10 * SECOND).await;
        let mut again = start();
        read_for(&mut again, 2 * MINUTE).await;
        assert_eq!(
            (held.len(), again.assignment(), diary.take()),
            (1, held.clone(), vec![]),
            "{kind:?}"
        );
        assert!(cluster.seen::<LeaveGroupRequest>().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_static_leader_notices_partitions_that_were_added_while_it_was_away() {
    for release in [Release::V2_6, Release::V4_4] {
        let cluster = cluster(1, 1, 1);
        cluster.act_as(release);
        let start = || subscribed(member(&cluster, Kind::Cooperative).group_instance_id("a"));
        let mut first = start();
        offsets(&mut first).await;
        first.close().await.unwrap();
        cluster.add_partitions(TOPIC, 2).unwrap();
        append(&cluster, 1, 1);
        assert!(
            read_for(&mut start(), 30 * SECOND).await.contains(&(1, 0)),
            "{release:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_partition_finds_an_owner_though_its_static_one_restarts_while_giving_it_up() {
    for restarter_leads in [false, true] {
        let cluster = cluster(1, 6, 1);
        let start = |id| subscribed(member(&cluster, Kind::Cooperative).group_instance_id(id));
        let mut others =
            Vec::from_iter((!restarter_leads).then(|| in_background(start("leader"), 5 * MINUTE)));
        runtime::sleep(10 * SECOND).await;
        let mut restarter = start("restarter");
        read_for(&mut restarter, 20 * SECOND).await;

        // Away from poll, it cannot let go of what the newcomer is to get. Then it dies, and so
        // never joins again.
        others.push(in_background(start("newcomer"), 5 * MINUTE - 30 * SECOND));
        runtime::sleep(10 * SECOND).await;
        let cut_off = cluster.intercept::<JoinGroupRequest>(|_| Action::Close);
        drop(restarter);
        runtime::sleep(10 * SECOND).await;
        cut_off.remove();
        others.push(in_background(start("restarter"), 4 * MINUTE));

        let mut held = Vec::new();
        for member in futures_util::future::join_all(others).await {
            held.extend(member.unwrap().0.assignment());
        }
        assert_eq!(held.len(), 6, "{restarter_leads}: {held:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_waits_for_a_slow_rebalance_does_not_count_as_time_away_from_poll() {
    let cluster = cluster(1, 1, 1);
    let builder = member(&cluster, Kind::Cooperative)
        .max_poll_interval(10 * SECOND)
        .rebalance_timeout(MINUTE);
    let mut consumer = subscribed(builder);
    offsets(&mut consumer).await;
    cluster.on_next::<JoinGroupRequest>(Action::DelayReply(25 * SECOND));
    let joins = cluster.seen::<JoinGroupRequest>().len();
    cluster.create_topic("more", 1).unwrap();
    consumer.subscribe([TOPIC, "more"]).unwrap();
    cluster.wait_for::<JoinGroupRequest>(joins + 1).await;

    consumer.commit_sync().await.unwrap();
    assert_eq!(
        (
            committed(&cluster, 0),
            consumer.metrics().get(Metric::PartitionsLost)
        ),
        (Some(1), 0)
    );
    runtime::sleep(11 * SECOND).await;
    assert_eq!(
        consumer.metrics().get(Metric::PartitionsLost),
        1,
        "the limit holds again"
    );
}

#[tokio::test(start_paused = true)]
async fn a_coordinator_that_moves_late_in_a_long_rebalance_costs_no_partitions() {
    let cluster = cluster(2, 2, 0);
    let waiting = in_background(subscribed(member(&cluster, Kind::Cooperative)), 3 * MINUTE);
    // An eager member holds the rebalance up for as long as it stays away from poll.
    let mut slow = subscribed(
        builder(&cluster)
            .group(GROUP)
            .set("partition.assignment.strategy", "cooperative-sticky,range"),
    );
    read_for(&mut slow, 20 * SECOND).await;
    let _newcomer = in_background(subscribed(member(&cluster, Kind::Cooperative)), 3 * MINUTE);
    runtime::sleep(MINUTE).await;
    cluster.move_coordinator(GROUP, 3 - cluster.coordinator(GROUP));
    read_for(&mut slow, MINUTE).await;
    assert_eq!(
        waiting
            .await
            .unwrap()
            .0
            .metrics()
            .get(Metric::PartitionsLost),
        0
    );
}

#[tokio::test(start_paused = true)]
async fn of_two_members_with_one_instance_id_one_is_fenced_for_good() {
    for kind in KINDS {
        let cluster = cluster(1, 1, 0);
        let start = || subscribed(member(&cluster, kind).group_instance_id("a"));
        let (mut older, mut newer) = (start(), start());
        read_for(&mut older, 10 * SECOND).await;
        let outcomes = tokio::join!(older.poll(MINUTE), newer.poll(MINUTE));
        let (mut fenced, error) = match outcomes {
            (Ok(_), Err(error)) if kind == Kind::Kip848 => (newer, error),
            (Err(error), Ok(_)) if kind != Kind::Kip848 => (older, error),
            outcomes => panic!("{kind:?}: {outcomes:?}"),
        };
        assert_eq!(
            (error.kind(), error.recovery()),
            (ErrorKind::Fenced, Recovery::Fatal)
        );
        assert_says(
            &fenced.poll(MINUTE).await.unwrap_err(),
            &["group.instance.id \"a\""],
        );
        assert_eq!(fenced.handle().member_state(), MemberState::Fenced);
    }
}

#[tokio::test(start_paused = true)]
async fn a_static_member_whose_joins_get_no_reply_is_not_taken_for_its_twin() {
    let cluster = cluster(1, 1, 1);
    for _ in 0..3 {
        // The join, the one that finds the seat taken, and the leave that frees it.
        for action in [Action::CloseAfter, Action::Pass, Action::Pass] {
            cluster.on_next::<ConsumerGroupHeartbeatRequest>(action);
        }
    }
    assert_eq!(
        offsets(&mut subscribed(
            member(&cluster, Kind::Kip848).group_instance_id("a")
        ))
        .await,
        [0]
    );
}

#[tokio::test(start_paused = true)]
async fn a_live_group_rolls_from_eager_to_cooperative() {
    let cluster = cluster(1, 4, 0);
    let start = |strategy: &str| {
        let builder = builder(&cluster)
            .group(GROUP)
            .set("partition.assignment.strategy", strategy);
        in_background(subscribed(builder), 30 * SECOND)
    };
    let mut running = start("range").await.unwrap().0;
    for strategy in [
        "cooperative-sticky,range",
        "cooperative-sticky",
        "cooperative-sticky",
    ] {
        let (next, old) = (start(strategy), in_background(running, 30 * SECOND));
        running = next.await.unwrap().0;
        assert_eq!(running.assignment().len(), 2, "{strategy}");
        old.await.unwrap().0.close().await.unwrap();
    }
}

#[tokio::test]
async fn settings_of_the_other_protocol_are_refused_by_name() {
    let cluster = cluster(1, 1, 0);
    for (key, value) in [
        ("session.timeout.ms", "9000"),
        ("heartbeat.interval.ms", "100"),
        ("partition.assignment.strategy", "range"),
    ] {
        assert_says(
            &member(&cluster, Kind::Kip848)
                .set(key, value)
                .build()
                .unwrap_err(),
            &[key],
        );
    }
    assert_says(
        &builder(&cluster)
            .set("group.remote.assignor", "range")
            .build()
            .unwrap_err(),
        &["group.remote.assignor"],
    );
}

#[tokio::test(start_paused = true)]
async fn no_backoff_lies_between_subscribing_and_the_first_record() {
    for kind in [Kind::Eager, Kind::Cooperative] {
        let cluster = cluster(1, 1, 1);
        let builder = member(&cluster, kind)
            .set("retry.backoff.ms", 20_000)
            .set("retry.backoff.max.ms", 20_000);
        let mut consumer = builder.connect().await.unwrap();
        consumer.subscribe([TOPIC]).unwrap();
        assert_eq!(
            consumer.poll(10 * SECOND).await.unwrap().len(),
            1,
            "{kind:?}"
        );
    }
}

/// A cooperative member with a short rebalance timeout, whose join waits for a member that stays
/// away from `poll`.
async fn joining_beside_an_absentee(cluster: &Cluster) -> (Consumer, Consumer) {
    let mut waiting = subscribed(member(cluster, Kind::Cooperative).rebalance_timeout(10 * SECOND));
    let mut absentee = subscribed(
        builder(cluster)
            .group(GROUP)
            .set("partition.assignment.strategy", "cooperative-sticky,range"),
    );
    tokio::join!(
        read_for(&mut waiting, 20 * SECOND),
        read_for(&mut absentee, 20 * SECOND)
    );
    cluster.create_topic("more", 1).unwrap();
    waiting.subscribe([TOPIC, "more"]).unwrap();
    read_for(&mut waiting, 5 * SECOND).await;
    (waiting, absentee)
}

#[tokio::test(start_paused = true)]
async fn a_cooperative_member_reads_and_commits_through_a_join_that_outlasts_its_own_timeout() {
    let (cluster, warnings) = (cluster(1, 2, 0), CapturedLog::warnings());
    let (mut waiting, mut absentee) = joining_beside_an_absentee(&cluster).await;
    let number = waiting.assignment()[0].partition();
    for offset in 0..28 {
        append(&cluster, number, 1);
        assert_eq!(
            read_for(&mut waiting, 10 * SECOND).await,
            [(number, offset)]
        );
        waiting.commit_sync().await.unwrap();
        assert_eq!(committed(&cluster, number), Some(offset + 1));
        assert_eq!(waiting.handle().member_state(), MemberState::Rebalancing);
    }
    tokio::join!(
        read_for(&mut waiting, 20 * SECOND),
        read_for(&mut absentee, 20 * SECOND)
    );
    assert_eq!(
        (waiting.handle().member_state(), warnings.count(&[])),
        (MemberState::Joined, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_member_whose_coordinator_falls_silent_during_a_join_gives_its_partitions_up_within_a_session()
 {
    let cluster = cluster(1, 1, 0);
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative));
    read_for(&mut consumer, 10 * SECOND).await;
    cluster.intercept::<HeartbeatRequest>(|_| Action::DropRequest);
    cluster.intercept::<JoinGroupRequest>(|_| Action::DropRequest);
    consumer.subscribe([TOPIC, "more"]).unwrap();
    read_for(&mut consumer, 46 * SECOND).await;
    assert_eq!(consumer.assignment(), []);
}

#[tokio::test(start_paused = true)]
async fn a_join_or_its_reply_that_is_lost_costs_no_partitions() {
    for loss in [Action::DropRequest, Action::DropReply] {
        let cluster = cluster(1, 1, 0);
        let mut consumer = subscribed(member(&cluster, Kind::Cooperative));
        read_for(&mut consumer, 10 * SECOND).await;
        cluster.on_next::<JoinGroupRequest>(loss);
        consumer.subscribe([TOPIC, "more"]).unwrap();
        read_for(&mut consumer, MINUTE).await;
        assert_eq!(
            (
                consumer.assignment().len(),
                consumer.metrics().get(Metric::PartitionsLost)
            ),
            (2, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_the_next_generation_overtakes_is_repeated_and_costs_no_partitions() {
    let cluster = cluster(1, 1, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative));
    offsets(&mut consumer).await;
    let gate = Gate::new();
    cluster.on_next::<JoinGroupRequest>(Action::HoldReply(gate.clone()));
    consumer.subscribe([TOPIC, "more"]).unwrap();
    gate.reached().await;
    let commit = consumer.commit_async();
    runtime::sleep(SECOND).await;
    gate.release();
    commit.await.unwrap();
    assert_eq!(
        (
            committed(&cluster, 0),
            consumer.metrics().get(Metric::PartitionsLost)
        ),
        (Some(1), 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_gone_evicts_its_member_but_refuses_a_newcomer() {
    let gone = ErrorCode::GROUP_ID_NOT_FOUND;
    for kind in KINDS {
        let (cluster, diary) = (cluster(1, 1, 1), Diary::default());
        let mut consumer = subscribed(member(&cluster, kind).listener(diary.clone()));
        offsets(&mut consumer).await;
        cluster.on_next::<OffsetCommitRequest>(Action::Fail(gone));
        assert_eq!(
            consumer.commit_sync().await.unwrap_err().kind(),
            ErrorKind::NotAssigned
        );
        assert_eq!(offsets(&mut consumer).await, [0]);
        assert_eq!(diary.take(), ["assigned [0]", "lost [0]", "assigned [0]"]);
    }
    let cluster = cluster(1, 1, 1);
    cluster.intercept::<ConsumerGroupHeartbeatRequest>(move |_| Action::Fail(gone));
    assert_eq!(
        subscribed(member(&cluster, Kind::Kip848))
            .poll(MINUTE)
            .await
            .unwrap_err()
            .code(),
        Some(gone)
    );
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_fenced_by_its_own_former_epoch_leaves_and_joins_at_once() {
    let cluster = cluster(1, 1, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Kip848));
    offsets(&mut consumer).await;
    let away = cluster
        .intercept::<ConsumerGroupHeartbeatRequest>(|_| Action::Fail(ErrorCode::NOT_COORDINATOR));
    read_for(&mut consumer, MINUTE).await;
    away.remove();
    // Kafka 4.0 and 4.1 check epoch 0 like any other, for as long as they have the member
    // (KAFKA-19233).
    let mut is_member = true;
    cluster.intercept::<ConsumerGroupHeartbeatRequest>(move |seen| {
        is_member &= seen.request.member_epoch != -1;
        if is_member {
            Action::Fail(ErrorCode::FENCED_MEMBER_EPOCH)
        } else {
            Action::Pass
        }
    });
    assert_eq!(read_for(&mut consumer, 5 * SECOND).await, [(0, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_draining_member_does_not_spin_when_each_heartbeat_tells_it_to_join() {
    let cluster = cluster(1, 1, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative).manual_acks());
    let _ack = consumer.poll(MINUTE).await.unwrap().take_ack().unwrap();
    // A group that is moving to KIP-848 answers so until the member has revoked, and keeps its
    // generation.
    let (member_id, generation_id) = consumer
        .group_metadata()
        .map(|it| (it.member_id, it.generation))
        .unwrap();
    let protocol_name = Some("cooperative-sticky".to_owned());
    let joined = JoinGroupResponse {
        member_id,
        generation_id,
        protocol_name,
        ..Default::default()
    };
    cluster.intercept::<HeartbeatRequest>(|_| Action::Fail(ErrorCode::REBALANCE_IN_PROGRESS));
    cluster.intercept::<JoinGroupRequest>(move |_| Action::Answer(joined.clone()));
    cluster.intercept::<SyncGroupRequest>(|_| Action::Answer(SyncGroupResponse::default()));
    let before = cluster.seen::<JoinGroupRequest>().len();
    read_for(&mut consumer, 24 * SECOND).await;
    let joins = cluster.seen::<JoinGroupRequest>().len() - before;
    assert!((1..=10).contains(&joins), "{joins} joins");
}

#[tokio::test(start_paused = true)]
async fn a_static_member_does_not_take_a_leader_with_a_longer_id_for_itself() {
    for (leader, follower) in [("app-10", "app-1"), ("app-1", "app")] {
        let cluster = cluster(1, 2, 0);
        let start = |id| subscribed(member(&cluster, Kind::Eager).group_instance_id(id));
        let _leader = in_background(start(leader), MINUTE);
        runtime::sleep(10 * SECOND).await;
        let mut follower = start(follower);
        read_for(&mut follower, 20 * SECOND).await;
        assert_eq!(
            (
                follower.assignment().len(),
                cluster.seen::<DescribeGroupsRequest>().len()
            ),
            (1, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_recreated_topic_is_not_read_before_the_coordinator_assigns_its_new_id() {
    let cluster = cluster(1, 1, 1);
    let mut consumer = subscribed(member(&cluster, Kind::Kip848));
    offsets(&mut consumer).await;
    let gate = Gate::new();
    cluster.on_next::<ConsumerGroupHeartbeatRequest>(Action::Hold(gate.clone()));
    gate.reached().await;
    cluster.delete_topic(TOPIC);
    cluster.create_topic(TOPIC, 1).unwrap();
    append(&cluster, 0, 2);
    assert_eq!(read_for(&mut consumer, 5 * SECOND).await, []);
    gate.release();
    assert_eq!(offsets(&mut consumer).await, [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_leader_keeps_its_session_while_it_waits_for_metadata() {
    let cluster = cluster(1, 1, 1);
    let slow = cluster.clone();
    cluster.intercept::<JoinGroupRequest>(move |seen| {
        if !seen.request.member_id.is_empty() {
            slow.on_next::<MetadataRequest>(Action::Delay(15 * SECOND));
        }
        Action::Pass
    });
    let mut consumer = subscribed(member(&cluster, Kind::Eager).set("session.timeout.ms", 10_000));
    assert_eq!(offsets(&mut consumer).await, [0]);
    assert_eq!(
        cluster.seen::<JoinGroupRequest>().len(),
        2,
        "one for the member id, and one to join"
    );
}
