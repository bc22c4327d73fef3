use super::*;

/// Starts a fault, and gives what ends it.
type Fault = fn(&Cluster) -> Box<dyn FnOnce()>;

macro_rules! always {
    ($request:ty, $code:ident) => {
        always!($request, Action::Fail(ErrorCode::$code))
    };
    ($request:ty, $action:expr) => {
        |cluster: &Cluster| -> Box<dyn FnOnce()> {
            let rule = cluster.intercept::<$request>(|_| $action);
            Box::new(move || rule.remove())
        }
    };
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_lasts_is_a_warning_that_repeats_until_it_ends() {
    let faults: [(Fault, &[&str]); 11] = [
        (
            always!(FetchRequest, KAFKA_STORAGE_ERROR),
            &[TOPIC, "STORAGE"],
        ),
        (
            always!(FetchRequest, UNKNOWN_SERVER_ERROR),
            &[TOPIC, "SERVER_ERROR"],
        ),
        (always!(FetchRequest, Action::Close), &[TOPIC, "broker 1"]),
        (
            always!(FetchRequest, Action::DropRequest),
            &[TOPIC, "broker 1"],
        ),
        (always!(ListOffsetsRequest, Action::DropRequest), &[TOPIC]),
        (
            always!(OffsetFetchRequest, UNSTABLE_OFFSET_COMMIT),
            &["UNSTABLE"],
        ),
        (
            always!(MetadataRequest, LEADER_NOT_AVAILABLE),
            &[TOPIC, "LEADER"],
        ),
        (
            always!(JoinGroupRequest, NOT_COORDINATOR),
            &[GROUP, "NOT_COORD"],
        ),
        (
            always!(SyncGroupRequest, COORDINATOR_NOT_AVAILABLE),
            &[GROUP, "NOT_AVAILABLE"],
        ),
        (
            always!(FindCoordinatorRequest, COORDINATOR_NOT_AVAILABLE),
            &[GROUP],
        ),
        (
            always!(OffsetCommitRequest, REQUEST_TIMED_OUT),
            &[GROUP, "TIMED_OUT"],
        ),
    ];
    for (fault, words) in faults {
        let (cluster, warnings) = (cluster(1, 3, 1), CapturedLog::warnings());
        let (heal, words) = (fault(&cluster), [words, &["stalled"]].concat());
        let mut consumer = subscribed(member(&cluster, Kind::Eager).auto_commit(true));
        read_for(&mut consumer, 25 * SECOND).await;
        assert_eq!(warnings.count(&words), 1, "{words:?}");
        read_for(&mut consumer, MINUTE).await;
        assert_eq!(warnings.count(&words), 3, "{words:?}");
        assert_eq!(
            (
                consumer.handle().stalls().len(),
                consumer.metrics().get(Metric::Stalls)
            ),
            (1, 1)
        );

        heal();
        read_for(&mut consumer, MINUTE).await;
        let so_far = warnings.count(&[]);
        read_for(&mut consumer, 40 * SECOND).await;
        assert_eq!(
            (warnings.count(&[]), committed(&cluster, 2)),
            (so_far, Some(1)),
            "{words:?}"
        );
        assert!(consumer.handle().stalls().is_empty());
        consumer.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_topic_partition_or_leader_is_named() {
    for kind in KINDS {
        let (cluster, warnings) = (cluster(1, 2, 0), CapturedLog::warnings());
        cluster.auto_create_topics(false);
        cluster.set_leader(&partition(1), None);
        let mut consumer = member(&cluster, kind).build().unwrap();
        consumer.subscribe([TOPIC, "odrers"]).unwrap();
        read_for(&mut consumer, 7 * SECOND).await;
        assert_eq!(warnings.count(&["odrers", "does not exist"]), 1);
        read_for(&mut consumer, 10 * SECOND).await;
        assert_eq!(
            (
                warnings.count(&["orders-1", "no leader"]),
                warnings.count(&[])
            ),
            (1, 2)
        );
        consumer.close().await.unwrap();
    }
    let (cluster, warnings) = (cluster(1, 2, 0), CapturedLog::warnings());
    read_for(&mut assigned(builder(&cluster), 3), 15 * SECOND).await;
    assert_eq!(warnings.count(&["orders-2", "has 2 partitions"]), 1);
}

#[tokio::test(start_paused = true)]
async fn a_join_that_is_never_answered_is_a_warning_within_a_minute() {
    let (cluster, warnings) = (cluster(1, 1, 0), CapturedLog::warnings());
    cluster.intercept::<JoinGroupRequest>(|_| Action::DropRequest);
    read_for(&mut subscribed(member(&cluster, Kind::Eager)), 50 * SECOND).await;
    assert_eq!(warnings.count(&[GROUP, "stalled"]), 1);
}

#[tokio::test(start_paused = true)]
async fn joins_that_keep_failing_slowly_are_a_warning() {
    let (cluster, warnings) = (cluster(1, 1, 0), CapturedLog::warnings());
    cluster
        .intercept::<JoinGroupRequest>(|_| Action::Fail(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS));
    let mut consumer = subscribed(member(&cluster, Kind::Eager));
    read_for(&mut consumer, SECOND).await;
    cluster.delay_replies(1, 5 * SECOND).unwrap();
    read_for(&mut consumer, 30 * SECOND).await;
    assert_eq!(warnings.count(&[GROUP, "COORDINATOR_LOAD_IN_PROGRESS"]), 1);
}

#[tokio::test(start_paused = true)]
async fn commits_that_are_refused_one_after_another_are_a_warning_though_each_is_awaited() {
    let (cluster, warnings) = (cluster(1, 1, 1), CapturedLog::warnings());
    let mut consumer = assigned(builder(&cluster).group(GROUP), 1);
    cluster
        .intercept::<OffsetCommitRequest>(|_| Action::Fail(ErrorCode::GROUP_AUTHORIZATION_FAILED));
    for _ in 0..25 {
        read_for(&mut consumer, SECOND).await;
        consumer.commit_sync().await.unwrap_err();
    }
    assert_eq!(warnings.count(&[GROUP, "GROUP_AUTHORIZATION_FAILED"]), 1);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_is_idle_paused_or_slow_or_heals_quickly_warns_of_nothing() {
    for kind in KINDS {
        let (cluster, warnings) = (cluster(3, 6, 0), CapturedLog::warnings());
        let builder = member(&cluster, kind)
            .auto_commit(true)
            .set("fetch.max.wait.ms", 20_000);
        let mut consumer = subscribed(builder.set("fetch.buffer.bytes", 2000).max_poll_records(50));
        read_for(&mut consumer, 10 * MINUTE).await;
        consumer.pause([&partition(0)]).unwrap();
        cluster.on_next::<FetchRequest>(Action::Fail(ErrorCode::NOT_LEADER_OR_FOLLOWER));
        cluster.on_next::<OffsetCommitRequest>(Action::Fail(ErrorCode::NOT_COORDINATOR));
        (0..60).for_each(|index| append(&cluster, index % 6, 200));
        for _ in 0..10 {
            offsets(&mut consumer).await;
            runtime::sleep(2 * MINUTE).await;
        }
        assert_eq!(warnings.count(&[]), 0, "{kind:?}");
        consumer.close().await.unwrap();
    }
}
