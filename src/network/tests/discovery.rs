//! Metadata from brokers that lag, and look-ups while brokers are dead.

use std::collections::BTreeSet;

use super::*;
use crate::network::CoordinatorKind;

fn reporting(leader: i32, epoch: i32) -> Action<MetadataRequest> {
    Action::edit(move |reply: &mut MetadataResponse| {
        let partition = &mut reply.topics[0].partitions[0];
        (partition.leader_id, partition.leader_epoch) = (leader, epoch);
    })
}

#[tokio::test(start_paused = true)]
async fn a_lagging_broker_cannot_bring_an_old_leader_back() {
    let cluster = Cluster::in_memory(3);
    let (client, partition) = tracking_orders(&cluster).await;
    cluster.move_leader(&partition, 2).unwrap();
    assert_eq!(refreshed(&client).await.leader(&partition), Ok(2));
    for _ in 0..10 {
        cluster.on_next(reporting(1, 0));
        assert_eq!(refreshed(&client).await.leader(&partition), Ok(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_moves_with_an_equal_or_absent_epoch_is_followed() {
    let cluster = Cluster::in_memory(3);
    let (client, partition) = tracking_orders(&cluster).await;
    for (leader, epoch) in [(2, 0), (3, -1)] {
        cluster.on_next(reporting(leader, epoch));
        assert_eq!(refreshed(&client).await.leader(&partition), Ok(leader));
    }
}

#[tokio::test(start_paused = true)]
async fn epochs_from_before_metadata_version_9_are_not_trusted() {
    let cluster = Cluster::in_memory(3);
    cluster.act_as(Release::V2_1);
    let (client, partition) = tracking_orders(&cluster).await;
    for (leader, epoch) in [(2, 9), (3, 4)] {
        cluster.on_next(reporting(leader, epoch));
        assert_eq!(refreshed(&client).await.leader(&partition), Ok(leader));
    }
}

#[tokio::test(start_paused = true)]
async fn metadata_is_refreshed_by_age() {
    let cluster = Cluster::in_memory(3);
    let (client, partition) = tracking_orders(&cluster).await;
    cluster.move_leader(&partition, 3).unwrap();
    runtime::sleep(290 * SECOND).await;
    assert_eq!(client.metadata().leader(&partition), Ok(1));
    runtime::sleep(20 * SECOND).await;
    assert_eq!(client.metadata().leader(&partition), Ok(3));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_does_not_wait_for_a_frozen_broker() {
    let cluster = Cluster::in_memory(3);
    let (client, _) = tracking_orders(&cluster).await;
    let start = runtime::now();
    cluster.on_next::<MetadataRequest>(Action::DropRequest);
    assert!(refreshed(&client).await.failure.is_none());
    assert!(runtime::now() < start + 10 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_coordinator_is_found_through_whichever_broker_lives() {
    for survivor in 1..=3 {
        let cluster = Cluster::in_memory(3);
        let client = connected(&cluster.config()).await;
        client
            .find_coordinator(CoordinatorKind::Group, "billing")
            .await
            .unwrap();
        (1..=3)
            .filter(|&id| id != survivor)
            .for_each(|id| cluster.stop_broker(id).unwrap());
        assert_eq!(
            client
                .find_coordinator(CoordinatorKind::Group, "billing")
                .await
                .unwrap(),
            survivor
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_look_up_is_retried_with_jitter_until_its_deadline_however_many_attempts_that_takes() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config()).await;
    cluster.intercept::<FindCoordinatorRequest>(|_| {
        Action::Fail(ErrorCode::COORDINATOR_NOT_AVAILABLE)
    });
    let deadline = runtime::now() + 100 * SECOND;
    let find = || client.find_coordinator(CoordinatorKind::Group, "billing");
    let error = client
        .retry(deadline, "cannot find it", find)
        .await
        .unwrap_err();

    assert_eq!(
        (error.kind(), error.code()),
        (
            ErrorKind::Timeout,
            Some(ErrorCode::COORDINATOR_NOT_AVAILABLE)
        )
    );
    assert!((deadline..deadline + SECOND).contains(&runtime::now()));
    let seen = cluster.seen::<FindCoordinatorRequest>();
    assert!((80..150).contains(&seen.len()), "{} attempts", seen.len());
    let late_pauses: BTreeSet<_> = seen[20..]
        .windows(2)
        .map(|pair| pair[1].at - pair[0].at)
        .collect();
    assert!(late_pauses.len() > 10, "{late_pauses:?}");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_starts_before_the_cluster_connects_once_it_is_up() {
    let cluster = Cluster::in_memory(1);
    cluster.stop_broker(1).unwrap();
    let start_later = async {
        runtime::sleep(40 * SECOND).await;
        cluster.start_broker(1).unwrap();
    };
    let config = cluster.config();
    let (client, ()) = tokio::join!(connected(&config), start_later);
    ping(&client, 1).await.unwrap();
}

/// From now on the broker that serves the next metadata request answers as it does then. Returns
/// its id.
async fn freeze_informant(cluster: &Cluster, client: &NetworkClient) -> i32 {
    let request = MetadataRequest {
        topics: None,
        ..Default::default()
    };
    let frozen = client.call_any(&request).await.unwrap();
    let stale = cluster.seen::<MetadataRequest>().last().unwrap().node;
    cluster.intercept::<MetadataRequest>(move |seen| match seen.node == stale {
        true => Action::Answer(frozen.clone()),
        false => Action::Pass,
    });
    stale
}

#[tokio::test(start_paused = true)]
async fn refreshes_that_bring_no_news_move_on_to_another_broker() {
    let cluster = Cluster::in_memory(3);
    let (client, partition) = tracking_orders(&cluster).await;
    let stale = freeze_informant(&cluster, &client).await;
    let (dead, alive) = (stale % 3 + 1, (stale + 1) % 3 + 1);
    cluster.stop_broker(dead).unwrap();
    cluster.move_leader(&partition, alive).unwrap();
    for _ in 0..2 {
        refreshed(&client).await;
    }
    assert_eq!(
        client
            .metadata()
            .partition(&partition)
            .unwrap()
            .leader_epoch,
        Some(if dead == 1 { 2 } else { 1 })
    );
    assert_eq!(client.metadata().leader(&partition), Ok(alive));
}

#[tokio::test(start_paused = true)]
async fn a_stale_broker_neither_hides_a_new_topic_nor_brings_a_deleted_one_back() {
    let cluster = Cluster::in_memory(3);
    cluster.auto_create_topics(false);
    let (client, deleted) = tracking_orders(&cluster).await;
    freeze_informant(&cluster, &client).await;
    cluster.delete_topic("orders");
    cluster.create_topic("new", 1).unwrap();
    let new = TopicPartition::new("new", 0);
    client.track(&new.topic);
    for _ in 0..3 {
        refreshed(&client).await;
    }
    for _ in 0..20 {
        let metadata = refreshed(&client).await;
        assert!(metadata.leader(&new).is_ok());
        assert_eq!(
            metadata.leader(&deleted),
            Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_broker_does_not_change_the_list_of_all_topics() {
    let cluster = Cluster::in_memory(3);
    cluster.create_topic("old", 1).unwrap();
    let client = connected(&cluster.config()).await;
    client.track_only(BTreeSet::new(), true, true);
    freeze_informant(&cluster, &client).await;
    cluster.delete_topic("old");
    cluster.create_topic("new", 1).unwrap();
    for _ in 0..3 {
        refreshed(&client).await;
    }
    for _ in 0..20 {
        assert!(
            refreshed(&client)
                .await
                .topics
                .keys()
                .map(|name| &**name)
                .eq(["new"])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_look_up_of_offsets_gets_past_a_stale_broker() {
    let cluster = Cluster::in_memory(3);
    cluster.create_topic("orders", 1).unwrap();
    let client = connected(&cluster.config()).await;
    freeze_informant(&cluster, &client).await;
    cluster
        .move_leader(&TopicPartition::new("orders", 0), 2)
        .unwrap();
    cluster.create_topic("new", 1).unwrap();
    for topic in ["orders", "new"] {
        let times = [(TopicPartition::new(topic, 0), crate::network::LATEST)].into();
        let found = client
            .list_offsets(
                &times,
                crate::IsolationLevel::ReadUncommitted,
                client.api_deadline(),
            )
            .await;
        assert!(found.values().all(Result::is_ok), "{found:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_coordinator_that_is_looked_for_again_is_asked_of_another_broker() {
    let cluster = Cluster::in_memory(3);
    cluster.move_coordinator("billing", 1);
    let client = connected(&cluster.config()).await;
    let mut stale = None;
    cluster.intercept::<FindCoordinatorRequest>(move |seen| {
        match *stale.get_or_insert(seen.node) == seen.node {
            true => Action::Fail(ErrorCode::COORDINATOR_NOT_AVAILABLE),
            false => Action::Pass,
        }
    });
    client
        .find_coordinator(CoordinatorKind::Group, "billing")
        .await
        .unwrap_err();
    assert_eq!(
        client
            .find_coordinator(CoordinatorKind::Group, "billing")
            .await
            .unwrap(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_no_broker_confirms_is_given_up() {
    for (is_hint, refreshes) in [(true, 5), (false, 30)] {
        let cluster = Cluster::in_memory(3);
        let (client, partition) = tracking_orders(&cluster).await;
        if is_hint {
            client.apply_leader_hints([], [(partition.clone(), 2, 40)]);
        } else {
            cluster.on_next(reporting(2, 40));
            refreshed(&client).await;
        }
        for _ in 0..refreshes {
            assert_eq!(client.metadata().leader(&partition), Ok(2));
            refreshed(&client).await;
        }
        assert_eq!(client.metadata().leader(&partition), Ok(1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_broker_delays_one_refresh_and_not_each_that_comes_round_to_it() {
    let cluster = Cluster::in_memory(2);
    let (client, _) = tracking_orders(&cluster).await;
    cluster.delay_replies(2, 3600 * SECOND).unwrap();
    let mut slow = 0;
    for _ in 0..10 {
        runtime::sleep(2 * SECOND).await;
        let start = runtime::now();
        refreshed(&client).await;
        slow += usize::from(runtime::now() > start + SECOND);
    }
    assert_eq!(slow, 1);
}
