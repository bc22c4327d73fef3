//! Brokers that move, and addresses that pass to another cluster.

use std::{io, net::SocketAddr};

use futures_util::future::BoxFuture;

use super::*;
use crate::runtime::{Runtime, Socket, SocketBuffers, Transport};

#[tokio::test(start_paused = true)]
async fn a_name_is_resolved_again_on_every_dial() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config().set("metadata.recovery.strategy", "none")).await;
    ping(&client, 1).await.unwrap();
    cluster.change_ip(1);
    ping_until_answered(&client, 1).await.unwrap();
}

/// Puts an address where nothing listens in front of each name's real one.
struct DeadAddressFirst(Arc<dyn Transport>);

impl Transport for DeadAddressFirst {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move {
            Ok([
                vec![([127, 0, 0, 200], port).into()],
                self.0.resolve(host, port).await?,
            ]
            .concat())
        })
    }

    fn connect(
        &self,
        address: SocketAddr,
        buffers: SocketBuffers,
    ) -> BoxFuture<'_, io::Result<Socket>> {
        self.0.connect(address, buffers)
    }
}

#[tokio::test(start_paused = true)]
async fn one_dial_tries_every_address_of_a_name() {
    let cluster = Cluster::in_memory(1);
    let network = Runtime::replayable(Arc::new(DeadAddressFirst(cluster.transport())), 0).unwrap();
    let client = connected(&cluster.config().attach(network)).await;
    ping(&client, 1).await.unwrap();
    assert_eq!(client.meter().snapshot().get(Metric::ConnectionFailures), 0);
}

#[tokio::test(start_paused = true)]
async fn when_every_broker_has_moved_the_bootstrap_names_lead_back() {
    let cluster = Cluster::in_memory(5);
    let client = connected(&cluster.config()).await;
    (1..=5).for_each(|id| cluster.change_address(id));
    for id in 1..=5 {
        ping_until_answered(&client, id).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn without_rebootstrap_the_bootstrap_names_are_not_used_again() {
    let cluster = Cluster::in_memory(1);
    let client = connected(&cluster.config().set("metadata.recovery.strategy", "none")).await;
    cluster.change_address(1);
    assert_eq!(
        ping_until_answered(&client, 1).await.unwrap_err().kind(),
        ErrorKind::Timeout
    );
}

#[tokio::test(start_paused = true)]
async fn metadata_of_another_cluster_is_refused() {
    for release in [Release::V2_1, Release::V4_4] {
        let cluster = Cluster::in_memory(3);
        cluster.act_as(release);
        let (client, partition) = tracking_orders(&cluster).await;
        let ours = client.metadata().cluster_id.clone();
        cluster.set_cluster_id("theirs");
        cluster.move_leader(&partition, 2).unwrap();

        let metadata = refreshed(&client).await;
        assert!(metadata.failure.is_some());
        assert_eq!(
            (&metadata.cluster_id, metadata.leader(&partition)),
            (&ours, Ok(1))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_handshake_names_the_expected_cluster_and_broker() {
    let cluster = Cluster::in_memory(2);
    let client = connected(&cluster.config()).await;
    ping(&client, 2).await.unwrap();
    let seen = cluster.seen::<ApiVersionsRequest>();
    let (bootstrap, known) = (&seen[0].request, &seen.last().unwrap().request);
    assert_eq!((&bootstrap.cluster_id, bootstrap.node_id), (&None, -1));
    assert_eq!(
        (&known.cluster_id, known.node_id),
        (&client.metadata().cluster_id, 2)
    );

    cluster.set_cluster_id("theirs");
    assert_eq!(
        ping(&client, 1).await.unwrap_err().code(),
        Some(ErrorCode::REBOOTSTRAP_REQUIRED)
    );
    assert!(
        cluster
            .seen::<ListGroupsRequest>()
            .iter()
            .all(|seen| seen.node == 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_demands_it_sends_the_client_back_to_the_bootstrap_list() {
    let cluster = Cluster::in_memory(3);
    let client = connected(&cluster.config()).await;
    let bootstrap = cluster.seen::<MetadataRequest>()[0].connection;
    cluster.intercept::<MetadataRequest>(move |seen| match seen.connection == bootstrap {
        true => Action::Pass,
        false => Action::Fail(ErrorCode::REBOOTSTRAP_REQUIRED),
    });
    assert!(refreshed(&client).await.failure.is_none());
    let seen = cluster.seen::<MetadataRequest>();
    assert_eq!(
        seen.iter()
            .map(|seen| seen.connection == bootstrap)
            .collect::<Vec<_>>(),
        [true, false, true]
    );
}

#[tokio::test(start_paused = true)]
async fn the_placeholder_id_of_a_new_redpanda_names_no_cluster() {
    let cluster = Cluster::in_memory(1);
    cluster.set_cluster_id("redpanda.initializing");
    let (client, _) = tracking_orders(&cluster).await;
    for id in ["redpanda.7f3a", "redpanda.initializing"] {
        cluster.set_cluster_id(id);
        let metadata = refreshed(&client).await;
        assert!(metadata.failure.is_none());
        assert_eq!(metadata.cluster_id.as_deref(), Some("redpanda.7f3a"));
    }
}
