//! Silent, idle and throttling brokers.

use super::*;
use crate::network::{ConnectionState, SendOptions};

#[tokio::test(start_paused = true)]
async fn a_request_without_a_reply_closes_the_connection_and_fails_all_that_are_pending() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config().set("request.timeout.ms", 5000)).await;
    let connection = client.connection(1, Lane::Data);
    connection.ready().await.unwrap();
    cluster.on_next::<ListGroupsRequest>(Action::DropRequest);

    let start = runtime::now();
    let replies =
        [(); 3].map(|()| connection.send(&ListGroupsRequest::default(), SendOptions::default()));
    for reply in replies {
        let error = reply.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.is_retriable() && error.may_have_been_written());
    }
    assert_eq!((runtime::now() - start).as_secs(), 5);
    assert!(matches!(connection.state(), ConnectionState::Closed(_)));

    ping(&client, 1).await.unwrap();
    let seen = cluster.seen::<ListGroupsRequest>();
    assert_ne!(seen[3].connection, seen[0].connection);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_the_broker_may_hold_gets_that_much_longer() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config().set("request.timeout.ms", 5000)).await;
    cluster.on_next::<ListGroupsRequest>(Action::DelayReply(12 * SECOND));
    let options = SendOptions {
        broker_wait: 10 * SECOND,
        ..SendOptions::default()
    };
    client
        .connection(1, Lane::Data)
        .call(&ListGroupsRequest::default(), options)
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_stuck_lane_does_not_hold_up_another() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config()).await;
    let gate = Gate::new();
    cluster.on_next::<ListGroupsRequest>(Action::Hold(gate.clone()));
    let other_lane = async {
        gate.reached().await;
        client
            .call(1, Lane::Coordinator, &ListGroupsRequest::default())
            .await
            .unwrap();
        gate.release();
    };
    tokio::join!(ping(&client, 1), other_lane).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_disconnect_fails_what_was_in_flight_and_asks_for_metadata() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config()).await;
    let (start, refreshes) = (runtime::now(), cluster.seen::<MetadataRequest>().len());
    cluster.on_next::<ListGroupsRequest>(Action::CloseAfter);

    let error = ping(&client, 1).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.broker()),
        (ErrorKind::Network, Some(1))
    );
    assert!(error.is_retriable() && error.may_have_been_written());
    assert!(
        cluster.wait_for::<MetadataRequest>(refreshes + 1).await[refreshes].at < start + 2 * SECOND
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_never_left_is_certainly_not_written() {
    let cluster = Cluster::in_memory(2);
    let client = connected(&cluster.config()).await;
    cluster.stop_broker(2).unwrap();
    let error = ping(&client, 2).await.unwrap_err();
    assert!(
        error.is_retriable() && !error.may_have_been_written(),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_is_retired_within_four_minutes_and_that_is_no_failure() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config()).await;
    ping(&client, 1).await.unwrap();
    runtime::sleep(239 * SECOND).await;
    assert_eq!(cluster.open_connections(1), 0);

    ping(&client, 1).await.unwrap();
    assert_eq!(client.meter().snapshot().get(Metric::ConnectionFailures), 0);
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_never_finishes_the_handshake_costs_one_setup_timeout() {
    let cluster = Cluster::in_memory(1);
    let client = connected(
        &cluster
            .config()
            .set("socket.connection.setup.timeout.ms", 2000),
    )
    .await;
    cluster.on_next::<ApiVersionsRequest>(Action::DropRequest);
    let start = runtime::now();
    assert!(ping(&client, 1).await.unwrap_err().is_retriable());
    assert!((SECOND..3 * SECOND).contains(&(runtime::now() - start)));
    ping(&client, 1).await.unwrap();
}

fn throttle_for(ms: i32) -> Action<ListGroupsRequest> {
    Action::edit(move |reply: &mut ListGroupsResponse| reply.throttle_time_ms = ms)
}

#[tokio::test(start_paused = true)]
async fn a_throttle_holds_further_requests_and_is_counted() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config().set("request.timeout.ms", 1000)).await;
    cluster.on_next(throttle_for(7000));
    ping(&client, 1).await.unwrap();
    ping(&client, 1).await.unwrap();

    let seen = cluster.seen::<ListGroupsRequest>();
    assert_eq!((seen[1].at - seen[0].at).as_secs(), 7);
    assert_eq!(
        client.meter().snapshot().get(Metric::ThrottleMicros),
        7_000_000
    );
}

#[tokio::test(start_paused = true)]
async fn a_throttle_extends_the_timeouts_of_requests_in_flight() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config().set("request.timeout.ms", 1000)).await;
    cluster.on_next(throttle_for(7000));
    cluster.on_next::<ListGroupsRequest>(Action::Delay(7 * SECOND));
    let connection = client.connection(1, Lane::Data);
    connection.ready().await.unwrap();
    for reply in
        [(); 2].map(|()| connection.send(&ListGroupsRequest::default(), SendOptions::default()))
    {
        reply.await.unwrap();
    }
}
