//! Replies that make no sense.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::*;
use crate::{network::LATEST, types::IsolationLevel};

#[tokio::test(start_paused = true)]
async fn a_reply_that_cannot_be_read_fails_at_once_and_the_next_request_works() {
    let body = |bytes| Action::<ListGroupsRequest>::Raw(Bytes::from_static(bytes));
    let frame = |bytes| Action::<ListGroupsRequest>::RawFrame(Bytes::from_static(bytes));
    for (what, action) in [
        ("a negative size", frame(b"\xff\xff\xff\xf0")),
        ("a huge size", frame(b"\x7f\xff\xff\xff")),
        ("a size of zero", frame(b"\0\0\0\0")),
        (
            "another request's id",
            frame(b"\0\0\0\x0d\0\0\0\x63\0\0\0\0\0\0\0\x01\0"),
        ),
        ("no body", body(b"")),
        (
            "four billion groups",
            body(b"\0\0\0\0\0\0\0\xff\xff\xff\xff\x0f"),
        ),
        (
            "a length that never ends",
            body(b"\0\0\0\0\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"),
        ),
        (
            "a name longer than the reply",
            body(b"\0\0\0\0\0\0\0\x02\x7fab"),
        ),
    ] {
        let cluster = Cluster::in_memory(1);
        let client = connected(&cluster.config()).await;
        cluster.on_next(action);
        let start = runtime::now();
        let error = ping(&client, 1).await.expect_err(what);
        assert_eq!(
            (error.kind(), error.may_have_been_written()),
            (ErrorKind::Protocol, true),
            "{what}: {error}"
        );
        assert!(runtime::now() < start + SECOND, "{what}");
        ping(&client, 1).await.expect(what);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_stops_halfway_times_out() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config()).await;
    cluster.on_next::<ListGroupsRequest>(Action::RawFrame(Bytes::from_static(
        b"\0\x10\0\0\0\0\0\0\0",
    )));
    assert_eq!(
        ping(&client, 1).await.unwrap_err().kind(),
        ErrorKind::Timeout
    );
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_sends_only_nonsense_is_not_asked_in_a_tight_loop() {
    let cluster = Cluster::in_memory(1);
    cluster.intercept::<MetadataRequest>(|_| Action::Raw(Bytes::from_static(b"\xff\xff\xff\xff")));
    let error = client(&cluster.config()).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(
        cluster.seen::<MetadataRequest>().len() < 120,
        "in the 60 seconds of the call"
    );
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_a_reply_leaves_out_is_an_error_and_one_that_it_repeats_counts_once() {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic("orders", 2).unwrap();
    let client = connected(&cluster.config()).await;
    let partitions = [0, 1].map(|index| TopicPartition::new("orders", index));
    cluster.on_next::<OffsetFetchRequest>(Action::edit(|reply: &mut OffsetFetchResponse| {
        let rows = &mut reply.groups[0].topics[0].partitions;
        rows[1] = rows[0].clone();
    }));
    let outcomes = client
        .committed_offsets(1, "billing", Some(&partitions), true)
        .await
        .unwrap();
    assert_eq!(outcomes.len(), 2);
    assert!(matches!(outcomes[&partitions[0]], Ok(None)));
    assert_eq!(
        outcomes[&partitions[1]].as_ref().unwrap_err().kind(),
        ErrorKind::Protocol
    );
}

#[tokio::test(start_paused = true)]
async fn an_offset_that_a_reply_leaves_out_is_asked_for_again() {
    let cluster = Cluster::in_memory(1);
    let (client, partition) = tracking_orders(&cluster).await;
    cluster.append(&partition, ["a", "b"]);
    cluster.on_next::<ListOffsetsRequest>(Action::Answer(ListOffsetsResponse::default()));
    let times = BTreeMap::from([(partition.clone(), LATEST)]);
    let found = client
        .list_offsets(
            &times,
            IsolationLevel::ReadUncommitted,
            client.api_deadline(),
        )
        .await;
    assert_eq!(found[&partition].as_ref().unwrap().unwrap().offset(), 2);
}
