use futures_util::{FutureExt, StreamExt};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_poll_that_is_dropped_at_any_wait_loses_nothing() {
    let (cluster, diary) = (cluster(1, 1, 20), Diary::default());
    cluster.delay_replies(1, Duration::from_millis(3)).unwrap();
    let mut consumer = subscribed(
        member(&cluster, Kind::Eager)
            .listener(diary.clone())
            .max_poll_records(3),
    );
    let mut seen = Vec::new();
    while seen.len() < 20 {
        let records = runtime::timeout_at(
            runtime::now() + Duration::from_millis(1),
            consumer.poll(MINUTE),
        )
        .await;
        let hasty = consumer.poll(MINUTE).now_or_never();
        seen.extend(
            records
                .into_iter()
                .chain(hasty)
                .flat_map(Result::unwrap)
                .map(|record| record.offset()),
        );
    }
    assert_eq!(
        (seen, diary.take()),
        (Vec::from_iter(0..20), vec!["assigned [0]".to_owned()])
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_moves_the_position_record_by_record() {
    let cluster = cluster(1, 1, 10);
    let mut consumer = subscribed(member(&cluster, Kind::Kip848));
    let offsets: Vec<_> = consumer
        .stream()
        .take(3)
        .map(|record| record.unwrap().offset())
        .collect()
        .await;
    consumer.commit_sync().await.unwrap();
    assert_eq!((offsets, committed(&cluster, 0)), (vec![0, 1, 2], Some(3)));
}

#[tokio::test(start_paused = true)]
async fn a_wakeup_ends_one_poll() {
    let cluster = cluster(1, 1, 0);
    let mut consumer = assigned(builder(&cluster), 1);
    let handle = consumer.handle();
    let (woken, ()) = tokio::join!(
        consumer.poll(Duration::MAX),
        runtime::sleep(SECOND).map(|()| handle.wakeup())
    );
    assert_eq!(woken.unwrap_err().kind(), ErrorKind::Wakeup);
    assert!(consumer.poll(SECOND).await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_listeners_error_or_panic_comes_out_of_poll_and_the_rebalance_completes() {
    struct Faulty(bool);
    impl RebalanceListener for Faulty {
        async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
            rebalance.seek(&partition(0), 1)?;
            if self.0 {
                panic!("no database")
            } else {
                Err("no database".into())
            }
        }
    }
    for panics in [false, true] {
        let cluster = cluster(1, 1, 2);
        let mut consumer = subscribed(member(&cluster, Kind::Eager).listener(Faulty(panics)));
        assert_says(
            &consumer.poll(MINUTE).await.unwrap_err(),
            &["on_partitions_assigned", "no database"],
        );
        assert_eq!(offsets(&mut consumer).await, [1]);
    }
}

#[tokio::test(start_paused = true)]
async fn close_revokes_commits_and_leaves() {
    for kind in KINDS {
        let (cluster, diary) = (cluster(1, 1, 2), Diary::committing_after(SECOND));
        let mut consumer = subscribed(member(&cluster, kind).listener(diary.clone()));
        let handle = consumer.handle();
        offsets(&mut consumer).await;
        consumer.close().await.unwrap();
        assert_eq!(diary.take(), ["assigned [0]", "revoked [0]"]);
        assert_eq!(
            (committed(&cluster, 0), cluster.members(GROUP).len()),
            (Some(2), 0)
        );
        runtime::sleep(SECOND).await;
        assert_eq!(
            (handle.member_state(), cluster.open_connections(1)),
            (MemberState::Closed, 0)
        );
        assert_eq!(
            handle
                .commit_offsets_sync([(partition(0), 1)])
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::Closed
        );
    }
}

#[tokio::test(start_paused = true)]
async fn close_with_the_cluster_gone_keeps_its_deadline_and_fails_what_is_pending() {
    for kind in KINDS {
        let cluster = cluster(1, 1, 2);
        let mut consumer = subscribed(member(&cluster, kind).auto_commit(true));
        offsets(&mut consumer).await;
        cluster.stop_broker(1).unwrap();
        let (commit, start) = (consumer.commit_async(), runtime::now());
        assert_eq!(
            consumer.close_within(10 * SECOND).await.unwrap_err().kind(),
            ErrorKind::Timeout
        );
        assert!(runtime::now() - start <= 10 * SECOND);
        assert_eq!(
            commit.now_or_never().unwrap().unwrap_err().kind(),
            ErrorKind::Timeout
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_consumer_leaves_in_the_background() {
    let cluster = cluster(1, 1, 2);
    let mut consumer = subscribed(
        member(&cluster, Kind::Eager)
            .auto_commit(true)
            .max_poll_records(1),
    );
    offsets(&mut consumer).await;
    offsets(&mut consumer).await;
    drop(consumer);
    runtime::sleep(SECOND).await;
    assert_eq!(
        (
            committed(&cluster, 0),
            cluster.members(GROUP).len(),
            cluster.open_connections(1)
        ),
        (Some(1), 0, 0)
    );
}

#[test]
fn calls_fail_at_once_when_the_runtime_has_shut_down() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let (mut consumer, commit) = runtime.block_on(async {
        let cluster = cluster(1, 1, 1);
        let mut consumer = subscribed(member(&cluster, Kind::Eager));
        offsets(&mut consumer).await;
        let commit = consumer.commit_async();
        (consumer, commit)
    });
    drop(runtime);
    let later = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let errors = later.block_on(async {
        [
            commit.await.err(),
            consumer.poll(Duration::MAX).await.err(),
            consumer.commit_sync().await.err(),
            consumer.close().await.err(),
        ]
    });
    errors
        .into_iter()
        .for_each(|error| assert_says(&error.unwrap(), &["runtime has shut down"]));
}

#[tokio::test(start_paused = true)]
async fn subscribing_and_assigning_exclude_each_other_until_unsubscribe() {
    let cluster = cluster(1, 1, 1);
    assert_says(
        &builder(&cluster)
            .build()
            .unwrap()
            .subscribe([TOPIC])
            .unwrap_err(),
        &["group.id"],
    );
    let mut consumer = subscribed(member(&cluster, Kind::Kip848));
    assert_eq!(offsets(&mut consumer).await, [0]);
    assert_eq!(
        consumer.assign([partition(0)]).unwrap_err().kind(),
        ErrorKind::InvalidUse
    );
    consumer.unsubscribe().await.unwrap();
    assert_eq!(
        (
            consumer.poll(SECOND).await.unwrap_err().kind(),
            cluster.members(GROUP).len()
        ),
        (ErrorKind::InvalidUse, 0)
    );

    consumer.assign([partition(0)]).unwrap();
    assert_eq!(
        consumer.subscribe([TOPIC]).unwrap_err().kind(),
        ErrorKind::InvalidUse
    );
    assert_eq!(offsets(&mut consumer).await, [0]);
    consumer.unsubscribe().await.unwrap();
    consumer.subscribe([TOPIC]).unwrap();
    assert_eq!(offsets(&mut consumer).await, [0]);
}

#[tokio::test(start_paused = true)]
async fn a_missing_topic_is_created_only_if_that_is_allowed() {
    for allowed in [false, true] {
        let cluster = Cluster::in_memory(1);
        let mut consumer =
            subscribed(member(&cluster, Kind::Eager).set("allow.auto.create.topics", allowed));
        read_for(&mut consumer, MINUTE).await;
        assert_eq!(consumer.assignment().len(), usize::from(allowed));
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_member_sends_only_heartbeats_and_long_fetches() {
    for kind in KINDS {
        let cluster = cluster(1, 3, 1);
        cluster.configure(|settings| settings.heartbeat_interval = 3 * SECOND);
        let mut consumer = subscribed(member(&cluster, kind).auto_commit(true));
        read_for(&mut consumer, MINUTE).await;
        let before = consumer.metrics().get(Metric::Requests);
        read_for(&mut consumer, MINUTE).await;
        assert!(
            consumer.metrics().get(Metric::Requests) - before <= 120 + 20 + 5,
            "{kind:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn close_ends_its_fetch_sessions_and_does_not_wait_long_for_a_silent_broker() {
    let cluster = cluster(3, 3, 1);
    let mut consumer = assigned(builder(&cluster).set("fetch.max.wait.ms", 20_000), 3);
    assert_eq!(read_for(&mut consumer, SECOND).await.len(), 3);
    cluster.intercept::<FetchRequest>(|seen| {
        if seen.node == 3 {
            Action::DropRequest
        } else {
            Action::Pass
        }
    });
    let (open, start) = (cluster.seen::<FetchRequest>(), runtime::now());
    consumer.close().await.unwrap();
    assert!(runtime::now() - start <= SECOND);
    for node in 1..=3 {
        let id = open
            .iter()
            .rfind(|seen| seen.node == node)
            .unwrap()
            .request
            .session_id;
        let last = cluster
            .seen::<FetchRequest>()
            .into_iter()
            .rfind(|seen| seen.node == node)
            .unwrap()
            .request;
        assert_eq!(
            (id != 0, last.session_id, last.session_epoch),
            (true, id, -1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn close_warns_when_it_leaves_polled_records_uncommitted_under_auto_commit() {
    for (auto_commit, commits_first, expected) in
        [(true, false, 1), (true, true, 0), (false, false, 0)]
    {
        let (cluster, warnings) = (cluster(1, 2, 3), CapturedLog::warnings());
        let mut consumer = subscribed(member(&cluster, Kind::Eager).auto_commit(auto_commit));
        offsets(&mut consumer).await;
        if commits_first {
            consumer.commit_sync().await.unwrap();
        }
        consumer.close().await.unwrap();
        assert_eq!(
            (
                warnings.count(&[]),
                warnings.count(&[GROUP, TOPIC, "commit_sync"])
            ),
            (expected, expected)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn recv_gets_its_turns_beside_a_slow_branch_that_is_always_ready() {
    let cluster = cluster(1, 1, 100);
    let mut consumer = assigned(builder(&cluster), 1);
    consumer.recv().await.unwrap();
    let mut turns = 0;
    for _ in 0..50 {
        runtime::sleep(SECOND).await;
        turns += usize::from(consumer.recv().now_or_never().is_some());
    }
    assert!(turns >= 25, "{turns}");
}
