//! The network client against the embedded cluster, on a paused clock.

mod addresses;
mod discovery;
mod malformed;
mod timeouts;
mod versions;

use std::{sync::Arc, time::Duration};

use super::{Lane, Metadata, NetworkClient};
use crate::{
    config::Config,
    error::{ErrorCode, ErrorKind, Result},
    metrics::Metric,
    protocol::messages::*,
    runtime,
    testing::{Action, Cluster, Gate, Release},
    types::{Role, TopicPartition},
};

const SECOND: Duration = Duration::from_secs(1);

fn client(config: &Config) -> NetworkClient {
    NetworkClient::new(
        config,
        &config.resolve(Role::Consumer).unwrap(),
        Role::Consumer,
    )
    .unwrap()
}

async fn connected(config: &Config) -> NetworkClient {
    let client = client(config);
    client.connect().await.unwrap();
    client
}

/// A client that knows the topic "orders", which has one partition on broker 1.
async fn tracking_orders(cluster: &Cluster) -> (NetworkClient, TopicPartition) {
    cluster.create_topic("orders", 1).unwrap();
    let (client, partition) = (client(&cluster.config()), TopicPartition::new("orders", 0));
    client.track(&partition.topic);
    assert_eq!(refreshed(&client).await.leader(&partition), Ok(1));
    (client, partition)
}

/// The outcome of a refresh that starts after this call.
async fn refreshed(client: &NetworkClient) -> Arc<Metadata> {
    let mut seen = client.metadata();
    let ticket = client.refresh_metadata();
    loop {
        seen = client.metadata_after(&seen).await;
        if seen.ticket >= ticket || seen.failure.is_some() {
            return seen;
        }
    }
}

/// A request that the client never sends by itself.
async fn ping(client: &NetworkClient, node: i32) -> Result<ListGroupsResponse> {
    client
        .call(node, Lane::Data, &ListGroupsRequest::default())
        .await
}

async fn ping_until_answered(client: &NetworkClient, node: i32) -> Result<ListGroupsResponse> {
    client
        .retry(client.api_deadline(), "cannot ping", || ping(client, node))
        .await
}
