//! Old brokers, and odd sets of versions.

use std::collections::BTreeMap;

use super::*;
use crate::{
    network::NodeApiVersions,
    protocol::{Request, Uuid},
    types::{GroupMetadata, OffsetAndMetadata},
};

fn versions_offered(cluster: &Cluster) -> Vec<i16> {
    cluster
        .seen::<ApiVersionsRequest>()
        .iter()
        .map(|seen| seen.version)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_refused_api_versions_is_repeated_in_a_version_that_the_broker_has() {
    for (release, offered, metadata) in [
        (Release::V2_1, &[5, 0][..], 7),
        (Release::V2_6, &[5, 3], 9),
        (Release::V3_9, &[5, 4], 12),
        (Release::V4_4, &[5], 13),
    ] {
        let cluster = Cluster::in_memory(1);
        cluster.act_as(release);
        connected(&cluster.config()).await;
        assert_eq!(versions_offered(&cluster), offered);
        assert_eq!(cluster.seen::<MetadataRequest>()[0].version, metadata);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_on_a_new_api_versions_is_answered_with_an_older_one() {
    for newest in [3, 0] {
        let cluster = Cluster::in_memory(1);
        cluster.intercept::<ApiVersionsRequest>(move |seen| {
            if seen.version > newest {
                Action::Close
            } else {
                Action::Pass
            }
        });
        connected(&cluster.config()).await;
        assert_eq!(versions_offered(&cluster).last(), Some(&newest));
    }
}

#[tokio::test(start_paused = true)]
async fn each_connection_agrees_its_own_versions() {
    let cluster = Cluster::in_memory(2);
    let client = connected(&cluster.config()).await;
    ping(&client, 1).await.unwrap();
    cluster.limit_version::<ListGroupsRequest>(2);
    ping(&client, 2).await.unwrap();
    assert_eq!(
        cluster
            .seen::<ListGroupsRequest>()
            .iter()
            .map(|seen| seen.version)
            .collect::<Vec<_>>(),
        [5, 2]
    );
}

#[tokio::test(start_paused = true)]
async fn an_api_that_the_broker_lacks_names_the_release_that_has_it() {
    let cluster = Cluster::in_memory(1);
    cluster.act_as(Release::V3_9);
    let client = connected(&cluster.config()).await;
    let error = client
        .call(1, Lane::Data, &ConsumerGroupHeartbeatRequest::default())
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(
        error.to_string().contains("Kafka 4.0") && !error.is_retriable(),
        "{error}"
    );
    ping(&client, 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_call_of_an_old_api_that_the_broker_lacks_says_so() {
    let cluster = Cluster::in_memory(1);
    cluster.limit_version::<ListGroupsRequest>(-1);
    let message = ping(&connected(&cluster.config()).await, 1)
        .await
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("does not offer ListGroups") && !message.contains("needs Kafka"),
        "{message}"
    );
}

#[test]
fn the_lack_of_an_old_api_is_not_blamed_on_the_release() {
    let lack = |offered: Option<(i16, i16)>, wanted| {
        let api = |(min_version, max_version)| api_versions_response::ApiVersion {
            api_key: JoinGroupRequest::API_KEY,
            min_version,
            max_version,
        };
        let reply = ApiVersionsResponse {
            api_keys: Vec::from_iter(offered.map(api)),
            ..Default::default()
        };
        NodeApiVersions::new(reply).explain_unsupported::<JoinGroupRequest>(&wanted)
    };
    let absent = lack(None, 0..=i16::MAX);
    assert!(
        absent.contains("does not offer JoinGroup") && !absent.contains("needs Kafka"),
        "{absent}"
    );
    let too_new = lack(Some((90, 99)), 0..=i16::MAX);
    assert!(
        too_new.contains("90 to 99, and this client can") && !too_new.contains("needs Kafka"),
        "{too_new}"
    );
    let too_old = lack(Some((0, 3)), 5..=i16::MAX);
    assert!(
        too_old.ends_with("0 to 3, and not in version 5, which needs Kafka 2.3 or later"),
        "{too_old}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_field_that_the_broker_lacks_fails_its_request_unsent_and_spares_the_connection() {
    let cluster = Cluster::in_memory(1);
    cluster.act_as(Release::V2_1);
    let client = connected(&cluster.config()).await;
    let connection = client.connection(1, Lane::Data);
    let filtered = ListGroupsRequest {
        states_filter: vec!["Stable".into()],
        ..Default::default()
    };
    let error = connection
        .call(&filtered, Default::default())
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(!error.is_retriable() && !error.may_have_been_written());
    assert!(cluster.seen::<ListGroupsRequest>().is_empty());

    let unfiltered = ListGroupsRequest::default();
    connection
        .call(&unfiltered, Default::default())
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn stable_offsets_are_required_only_of_a_broker_that_has_them() {
    for (release, require_stable) in [(Release::V2_1, false), (Release::V2_6, true)] {
        let cluster = Cluster::in_memory(1);
        cluster.act_as(release);
        let client = connected(&cluster.config()).await;
        client
            .committed_offsets(1, "billing", None, true)
            .await
            .unwrap();
        let request = &cluster.seen::<OffsetFetchRequest>()[0].request;
        assert_eq!(request.require_stable, require_stable);
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_without_an_id_is_committed_by_name() {
    for (has_ids, version) in [(true, 10), (false, 9)] {
        let cluster = Cluster::in_memory(1);
        if !has_ids {
            let erase = |reply: &mut MetadataResponse| {
                reply
                    .topics
                    .iter_mut()
                    .for_each(|t| t.topic_id = Uuid::default())
            };
            cluster.intercept::<MetadataRequest>(move |_| Action::edit(erase));
        }
        let (client, partition) = tracking_orders(&cluster).await;
        let offsets = BTreeMap::from([(partition.clone(), OffsetAndMetadata::new(7))]);
        let connection = client.connection(1, Lane::Coordinator);
        client
            .commit_offsets(&connection, &GroupMetadata::new("billing"), &offsets)
            .await
            .unwrap();

        assert_eq!(cluster.seen::<OffsetCommitRequest>()[0].version, version);
        assert_eq!(
            cluster.committed("billing", &partition),
            Some(OffsetAndMetadata::new(7))
        );
    }
}
