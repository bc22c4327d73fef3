//! Faults and request counts, on the embedded cluster with a paused clock.

use std::time::Duration;

use super::{Admin, ConfigChange, ConfigResource, NewTopic, PartitionLag};
use crate::{
    error::{ErrorCode, ErrorKind},
    metrics::Metric,
    protocol::messages::*,
    runtime,
    testing::{Action, Cluster, Release},
    types::TopicPartition,
};

async fn start() -> (Cluster, Admin) {
    let cluster = Cluster::in_memory(3);
    let admin = Admin::builder(&cluster.config()).connect().await.unwrap();
    (cluster, admin)
}

/// Gives each partition two records of `size` bytes in one batch, of which the group "g" has read
/// one.
async fn one_behind(cluster: &Cluster, admin: &Admin, topic: &str, partitions: i32, size: usize) {
    cluster.create_topic(topic, partitions).unwrap();
    let partitions: Vec<_> = (0..partitions)
        .map(|number| TopicPartition::new(topic, number))
        .collect();
    partitions
        .iter()
        .for_each(|partition| _ = cluster.append(partition, [vec![0; size], vec![0; size]]));
    admin
        .alter_group_offsets("g", partitions.into_iter().map(|partition| (partition, 1)))
        .await
        .all()
        .unwrap();
}

async fn lags(admin: &Admin) -> Vec<Option<i64>> {
    admin
        .lag("g")
        .await
        .unwrap()
        .partitions()
        .iter()
        .map(PartitionLag::lag)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn the_lag_of_ten_thousand_partitions_takes_a_few_requests_per_broker() {
    let (cluster, admin) = start().await;
    one_behind(&cluster, &admin, "small", 9970, 10).await;
    one_behind(&cluster, &admin, "large", 30, 100_000).await;
    runtime::sleep(Duration::from_secs(90)).await;

    let before = admin.metrics().get(Metric::Requests);
    let lag = admin.lag("g").await.unwrap();
    let requests = admin.metrics().get(Metric::Requests) - before;
    assert_eq!((lag.partitions().len(), lag.total()), (10_000, 10_000));
    assert!(
        lag.partitions()
            .iter()
            .all(|row| row.lag_time().unwrap().as_secs() == 90)
    );
    assert!(requests <= 30, "{requests} requests");
}

#[tokio::test(start_paused = true)]
async fn a_silent_broker_hides_only_its_own_partitions_and_groups() {
    let (cluster, admin) = start().await;
    cluster.move_coordinator("g", 1);
    one_behind(&cluster, &admin, "t", 3, 1).await;
    cluster.delay_replies(3, Duration::from_secs(3600)).unwrap();

    let lag = admin.lag("g").await.unwrap();
    let figures = Vec::from_iter(
        lag.partitions()
            .iter()
            .map(|row| (row.lag(), row.lag_time().is_some())),
    );
    assert_eq!(figures, [(Some(1), true), (Some(1), true), (None, false)]);
    assert_eq!(
        lag.partitions()[2].error().unwrap().kind(),
        ErrorKind::Timeout
    );

    let listed = admin.list_groups().await.unwrap();
    assert_eq!(listed.get(&1).unwrap().as_ref().unwrap()[0].id(), "g");
    assert_eq!(
        listed.get(&3).unwrap().as_ref().unwrap_err().broker(),
        Some(3)
    );
}

#[tokio::test(start_paused = true)]
async fn lag_does_not_wait_for_a_partition_without_a_leader() {
    let (cluster, admin) = start().await;
    one_behind(&cluster, &admin, "t", 2, 1).await;
    cluster.set_leader(&TopicPartition::new("t", 0), None);
    let start = runtime::now();
    assert_eq!(lags(&admin).await, [None, Some(1)]);
    assert!(runtime::now() - start < Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn lag_follows_a_leader_and_a_coordinator_that_move_during_the_call() {
    let (cluster, admin) = start().await;
    one_behind(&cluster, &admin, "t", 3, 1).await;
    cluster.on_next::<OffsetFetchRequest>(Action::Fail(ErrorCode::NOT_COORDINATOR));
    cluster.on_next::<DescribeGroupsRequest>(Action::Close);
    cluster.on_next::<FetchRequest>(Action::Fail(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    let gate = crate::testing::Gate::new();
    cluster.on_next::<ListOffsetsRequest>(Action::Hold(gate.clone()));
    let (lag, ()) = tokio::join!(admin.lag("g"), async {
        gate.reached().await;
        (0..3).for_each(|n| {
            cluster
                .move_leader(&TopicPartition::new("t", n), (n + 1) % 3 + 1)
                .unwrap()
        });
        gate.release();
    });
    for row in lag.unwrap().partitions() {
        assert_eq!(
            (row.lag(), row.lag_time().is_some()),
            (Some(1), true),
            "{row:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn without_permission_to_read_the_lag_in_records_is_still_given() {
    let (cluster, admin) = start().await;
    one_behind(&cluster, &admin, "t", 1, 1).await;
    cluster.intercept::<FetchRequest>(|_| Action::Fail(ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    let lag = admin.lag("g").await.unwrap();
    let row = &lag.partitions()[0];
    assert_eq!(
        (row.lag(), row.lag_time(), row.error().unwrap().kind()),
        (Some(1), None, ErrorKind::Authorization)
    );
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_gives_no_whole_batch_ends_the_search_with_an_error() {
    let (cluster, admin) = start().await;
    one_behind(&cluster, &admin, "t", 1, 1).await;
    cluster.intercept::<FetchRequest>(|_| {
        Action::edit(|reply: &mut FetchResponse| {
            reply.responses[0].partitions[0]
                .records
                .as_mut()
                .unwrap()
                .truncate(30)
        })
    });
    let lag = admin.lag("g").await.unwrap();
    assert_eq!((lag.total(), lag.longest()), (1, None));
    assert_eq!(
        lag.partitions()[0].error().unwrap().kind(),
        ErrorKind::Corrupt
    );
}

#[tokio::test(start_paused = true)]
async fn only_the_items_that_failed_are_sent_again() {
    let (cluster, admin) = start().await;
    cluster.create_topic("a", 1).unwrap();
    cluster.create_topic("b", 1).unwrap();
    cluster.on_next::<DescribeConfigsRequest>(Action::edit(
        |reply: &mut DescribeConfigsResponse| {
            reply.results.retain(|topic| topic.resource_name == "a");
        },
    ));
    assert_eq!(
        admin
            .describe_topic_configs(["a", "b"])
            .await
            .all()
            .unwrap()
            .len(),
        2
    );
    let asked = Vec::from_iter(
        cluster
            .seen::<DescribeConfigsRequest>()
            .iter()
            .map(|it| it.request.resources.len()),
    );
    assert_eq!(asked, [2, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_creation_whose_reply_was_lost_says_that_it_may_have_happened() {
    let (cluster, admin) = start().await;
    cluster.on_next::<CreateTopicsRequest>(Action::CloseAfter);
    let error = admin
        .create_topics([NewTopic::new("t")])
        .await
        .only()
        .unwrap_err();
    assert_eq!(
        (error.code(), error.may_have_been_written()),
        (Some(ErrorCode::TOPIC_ALREADY_EXISTS), true)
    );
    let error = admin
        .create_topics([NewTopic::new("t")])
        .await
        .only()
        .unwrap_err();
    assert!(!error.may_have_been_written());
}

#[tokio::test(start_paused = true)]
async fn a_change_is_in_doubt_only_once_it_has_been_sent() {
    let (cluster, admin) = start().await;
    cluster.create_topic("t", 1).unwrap();
    let alter = async || {
        let change = [ConfigChange::set("retention.ms", 1)];
        let outcomes = admin.alter_configs([(ConfigResource::Topic("t".into()), change)]);
        outcomes.await.only().unwrap_err()
    };
    cluster.on_next::<IncrementalAlterConfigsRequest>(Action::CloseAfter);
    cluster.on_next::<IncrementalAlterConfigsRequest>(Action::Fail(ErrorCode::POLICY_VIOLATION));
    assert!(alter().await.may_have_been_written());

    for broker in 1..=3 {
        cluster
            .delay_replies(broker, Duration::from_secs(3600))
            .unwrap();
    }
    let unsent = [
        alter().await,
        admin.delete_topics(["t"]).await.only().unwrap_err(),
        admin.fence_producers(["tx"]).await.only().unwrap_err(),
        admin
            .delete_records([(TopicPartition::new("t", 0), 0)])
            .await
            .only()
            .unwrap_err(),
    ];
    for error in unsent {
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(!error.may_have_been_written(), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_is_in_doubt_after_any_code_that_can_follow_its_effect() {
    let codes = [
        ErrorCode::REQUEST_TIMED_OUT,
        ErrorCode::NOT_CONTROLLER,
        ErrorCode::NOT_COORDINATOR,
        ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        ErrorCode::NOT_LEADER_OR_FOLLOWER,
        ErrorCode::UNKNOWN_SERVER_ERROR,
    ];
    for code in codes {
        let (cluster, admin) = start().await;
        let first = TopicPartition::new("t", 0);
        macro_rules! fail_after_the_effect_and_refuse_the_retry {
            ($($request:ty),*) => {$(
                cluster.on_next::<$request>(Action::FailAfter(code));
                cluster.on_next::<$request>(Action::Fail(ErrorCode::CLUSTER_AUTHORIZATION_FAILED));
            )*};
        }
        fail_after_the_effect_and_refuse_the_retry!(
            CreateTopicsRequest,
            CreatePartitionsRequest,
            OffsetCommitRequest,
            OffsetDeleteRequest,
            DeleteGroupsRequest,
            DeleteRecordsRequest,
            DeleteTopicsRequest
        );
        let errors = [
            admin
                .create_topics([NewTopic::new("t")])
                .await
                .only()
                .unwrap_err(),
            admin.add_partitions([("t", 2)]).await.only().unwrap_err(),
            admin
                .alter_group_offsets("g", [(first.clone(), 0)])
                .await
                .only()
                .unwrap_err(),
            admin
                .delete_group_offsets("g", [&first])
                .await
                .only()
                .unwrap_err(),
            admin.delete_groups(["g"]).await.only().unwrap_err(),
            admin
                .delete_records([(first.clone(), 0)])
                .await
                .only()
                .unwrap_err(),
            admin.delete_topics(["t"]).await.only().unwrap_err(),
        ];
        for error in errors {
            assert!(error.may_have_been_written(), "after {code}: {error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn calls_get_past_a_broker_with_stale_metadata() {
    for topic in ["moved", "new"] {
        let (cluster, admin) = start().await;
        cluster.create_topic("moved", 1).unwrap();
        let frozen = admin
            .network
            .call_any(&MetadataRequest {
                topics: None,
                ..Default::default()
            })
            .await
            .unwrap();
        let stale = cluster.seen::<MetadataRequest>().last().unwrap().node;
        cluster.intercept::<MetadataRequest>(move |seen| match seen.node == stale {
            true => Action::Answer(frozen.clone()),
            false => Action::Pass,
        });
        cluster
            .move_leader(&TopicPartition::new("moved", 0), 2)
            .unwrap();
        cluster.create_topic("new", 1).unwrap();
        assert_eq!(
            admin
                .beginning_offsets([&TopicPartition::new(topic, 0)])
                .await
                .only()
                .unwrap(),
            0
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_never_passes_is_a_timeout_with_its_code() {
    let (cluster, admin) = start().await;
    cluster.intercept::<DeleteGroupsRequest>(|_| {
        Action::Fail(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
    });
    let start = runtime::now();
    let error = admin.delete_groups(["g"]).await.only().unwrap_err();
    assert_eq!(
        (error.kind(), error.code()),
        (
            ErrorKind::Timeout,
            Some(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
        )
    );
    assert!((58..=60).contains(&(runtime::now() - start).as_secs()));
}

#[tokio::test(start_paused = true)]
async fn the_oldest_brokers_give_lag_and_call_a_missing_group_not_found() {
    let cluster = Cluster::in_memory(3);
    cluster.act_as(Release::V2_1);
    let admin = Admin::builder(&cluster.config()).connect().await.unwrap();
    one_behind(&cluster, &admin, "t", 2, 1).await;
    assert_eq!(lags(&admin).await, [Some(1), Some(1)]);
    assert_eq!(
        admin.lag("missing").await.unwrap_err().code(),
        Some(ErrorCode::GROUP_ID_NOT_FOUND)
    );
}

#[test]
fn every_call_can_be_spawned() {
    fn spawnable(_: impl Future + Send) {}
    let _ = |admin: Admin, partition: TopicPartition| {
        let (one, at) = (|| [&partition], || [(partition.clone(), 0)]);
        spawnable(admin.describe_cluster());
        spawnable(admin.create_topics([NewTopic::new("t")]));
        spawnable(admin.delete_topics(["t"]));
        spawnable(admin.add_partitions([("t", 2)]));
        spawnable(admin.list_topics());
        spawnable(admin.describe_topics(["t"]));
        spawnable(admin.describe_topic_configs(["t"]));
        spawnable(admin.beginning_offsets(one()));
        spawnable(admin.offsets_for_times(at()));
        spawnable(admin.delete_records(at()));
        spawnable(admin.list_groups());
        spawnable(admin.describe_groups(["g"]));
        spawnable(admin.delete_groups(["g"]));
        spawnable(admin.list_group_offsets("g"));
        spawnable(admin.alter_group_offsets("g", at()));
        spawnable(admin.reset_group_offsets("g", one(), super::ResetTo::Latest));
        spawnable(admin.delete_group_offsets("g", one()));
        spawnable(admin.lag("g"));
    };
}

#[tokio::test(start_paused = true)]
async fn records_that_arrive_while_a_reset_by_time_finds_nothing_are_not_skipped() {
    let (cluster, admin) = start().await;
    cluster.create_topic("t", 1).unwrap();
    let partition = TopicPartition::new("t", 0);
    let (writer, written) = (cluster.clone(), partition.clone());
    cluster.intercept::<ListOffsetsRequest>(move |seen| {
        let (writer, written) = (writer.clone(), written.clone());
        match seen.request.topics[0].partitions[0].timestamp {
            0.. => Action::edit(move |_| _ = writer.append(&written, ["late"])),
            _ => Action::Pass,
        }
    });
    let reset = admin
        .reset_group_offsets("g", [&partition], super::ResetTo::Timestamp(1))
        .await;
    assert_eq!(
        (reset.only().unwrap(), cluster.records(&partition).len()),
        (0, 1)
    );
}
