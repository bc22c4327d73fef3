//! The failures that involve no real broker, on a paused clock and a network of pipes.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::{
    error::ErrorCode,
    network::Lane,
    protocol::messages::{DescribeConfigsRequest, ListGroupsRequest},
    runtime::{self, Runtime, Socket, SocketBuffers, Transport},
    testing::{Action, Cluster, Release},
};

#[derive(Clone, Copy)]
enum World {
    NoSuchName,
    DropsPackets,
    Mute,
    HangsUp,
    Says(&'static [u8]),
}

impl Transport for World {
    fn resolve<'a>(&'a self, _: &'a str, port: u16) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move {
            match self {
                Self::NoSuchName => Err(io::Error::other("no such host")),
                _ => Ok(vec![([127, 0, 0, 1], port).into()]),
            }
        })
    }

    fn connect(&self, _: SocketAddr, _: SocketBuffers) -> BoxFuture<'_, io::Result<Socket>> {
        let (world, (near, mut far)) = (*self, tokio::io::duplex(4096));
        Box::pin(async move {
            let reply = match world {
                Self::NoSuchName | Self::DropsPackets => std::future::pending().await,
                Self::HangsUp => return Ok(Box::new(near) as Socket),
                Self::Mute => &[][..],
                Self::Says(reply) => reply,
            };
            Runtime::system().unwrap().spawn(async move {
                far.write_all(reply).await?;
                far.read_to_end(&mut Vec::new()).await
            });
            Ok(Box::new(near) as Socket)
        })
    }
}

fn client(config: &Config) -> NetworkClient {
    NetworkClient::new(config, &config.resolve(Role::Admin).unwrap(), Role::Admin).unwrap()
}

fn config_in(world: World, servers: &str) -> Config {
    Config::new(servers).attach(Runtime::replayable(Arc::new(world), 0).unwrap())
}

#[tokio::test(start_paused = true)]
async fn connect_names_the_address_the_stage_the_cause_and_the_remedy() {
    for (world, stage, problem, words) in [
        (
            World::NoSuchName,
            Stage::Dns,
            Problem::UnresolvedName,
            "no such host. Check the host's name in bootstrap.servers",
        ),
        (
            World::DropsPackets,
            Stage::Tcp,
            Problem::NoAnswer,
            "firewalls on the way. On a slow link, raise socket.conn",
        ),
        (
            World::Mute,
            Stage::ApiVersions,
            Problem::NoAnswer,
            "The port is open",
        ),
        (
            World::HangsUp,
            Stage::ApiVersions,
            Problem::Disconnected,
            "check that security.protocol matches",
        ),
        (
            World::Says(b"HTTP/1.1 400 Bad\r\n"),
            Stage::ApiVersions,
            Problem::NotKafka,
            "speaks HTTP",
        ),
        (
            World::Says(b"\x1b[2Jhello"),
            Stage::ApiVersions,
            Problem::NotKafka,
            r#"starts with "\x1b[2J""#,
        ),
    ] {
        let error = client(&config_in(world, "kafka:9092"))
            .connect()
            .await
            .unwrap_err();
        let [attempt] = error.diagnosis().unwrap().attempts() else {
            panic!("{error}")
        };
        let failure = attempt.failure().unwrap();
        assert_eq!(
            (error.kind(), failure.stage(), failure.problem()),
            (ErrorKind::Timeout, stage, problem)
        );
        let message = error.to_string();
        assert!(
            message.contains(&format!(
                "kafka:9092 (from bootstrap.servers): {stage} failed"
            )),
            "{message}"
        );
        assert_eq!(message.matches(words).count(), 1, "{message}");
    }
}

#[cfg(feature = "tls")]
#[tokio::test(start_paused = true)]
async fn tls_to_another_service_is_not_blamed_on_a_plaintext_broker() {
    // Any certificate will do, as none is ever checked against it.
    let authority = include_str!("authority.pem");
    for (world, problem) in [
        (World::Says(b"HTTP/1.1 400 Bad\r\n"), Problem::NotKafka),
        (World::HangsUp, Problem::Disconnected),
    ] {
        let config = config_in(world, "kafka:9092")
            .set("security.protocol", "SSL")
            .set("ssl.ca.pem", authority);
        let diagnosis = diagnose(&config).await.unwrap();
        let failure = diagnosis.failures().next().unwrap();
        assert_eq!((failure.stage(), failure.problem()), (Stage::Tls, problem));
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_stays_short_however_many_addresses_fail() {
    let servers: Vec<_> = (1..=8)
        .map(|number| format!("kafka-{number}:9092"))
        .collect();
    let error = client(&config_in(World::NoSuchName, &servers.join(",")))
        .connect()
        .await
        .unwrap_err();
    assert_eq!(error.diagnosis().unwrap().attempts().len(), 8);
    let message = error.to_string();
    assert_eq!(
        (
            message.matches("DNS failed").count(),
            message.matches("Check the").count()
        ),
        (5, 1),
        "{message}"
    );
    assert!(message.contains("3 more failed"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn the_report_covers_every_bootstrap_and_advertised_address() {
    let cluster = Cluster::in_memory(2);
    assert!(diagnose(&cluster.config()).await.unwrap().is_healthy());
    let first = cluster
        .bootstrap_servers()
        .split(',')
        .next()
        .unwrap()
        .to_owned();
    cluster.intercept::<MetadataRequest>(|_| {
        Action::edit(|reply: &mut MetadataResponse| reply.brokers[1].host = "inside\n".into())
    });

    let diagnosis = diagnose(&cluster.config().set("bootstrap.servers", &first))
        .await
        .unwrap();
    let [bootstrap, one, two] = diagnosis.attempts() else {
        panic!("{diagnosis}")
    };
    assert_eq!(
        bootstrap.passed(),
        [Stage::Dns, Stage::Tcp, Stage::ApiVersions, Stage::Metadata]
    );
    assert_eq!(
        (one.origin(), one.failure().is_none()),
        (
            &Origin::Advertised {
                broker: 1,
                by: Some(first)
            },
            true
        )
    );
    assert_eq!(
        (two.passed(), two.failure().unwrap().problem()),
        (&[][..], Problem::AdvertisedUnreachable)
    );
    assert_eq!(diagnosis.to_string().lines().count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_broker_without_a_usable_version_of_metadata_is_told_so() {
    let cluster = Cluster::in_memory(1);
    cluster.limit_version::<MetadataRequest>(2);
    let diagnosis = diagnose(&cluster.config()).await.unwrap();
    assert!(
        diagnosis.to_string().contains("to 2, and not in version 4"),
        "{diagnosis}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_old_broker_that_will_not_tell_its_id_is_given_the_benefit_of_the_doubt() {
    for action in [
        Action::Fail(ErrorCode::CLUSTER_AUTHORIZATION_FAILED),
        Action::Close,
    ] {
        let cluster = Cluster::in_memory(1);
        cluster.act_as(Release::V3_9);
        cluster.on_next::<DescribeConfigsRequest>(action);
        assert!(diagnose(&cluster.config()).await.unwrap().is_healthy());
        assert_eq!(cluster.seen::<DescribeConfigsRequest>().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_timeout_blames_the_broker_that_went_down_and_only_while_that_is_news() {
    let cluster = Cluster::in_memory(2);
    let client = client(&cluster.config().set(
        "bootstrap.servers",
        format!("gone:1,{}", cluster.bootstrap_servers()),
    ));
    client.connect().await.unwrap();
    let request = ListGroupsRequest::default();
    client.call(2, Lane::Data, &request).await.unwrap();
    cluster.stop_broker(2).unwrap();
    // Fresh metadata would no longer list the broker, but the address stays known.
    let error = client
        .retry(client.api_deadline(), "cannot list", || {
            client.call(2, Lane::Data, &request)
        })
        .await
        .unwrap_err();
    let [attempt] = error.diagnosis().unwrap().attempts() else {
        panic!("{error}")
    };
    assert!(
        matches!(attempt.origin(), Origin::Advertised { broker: 2, .. }),
        "{error}"
    );
    assert_eq!(attempt.failure().unwrap().problem(), Problem::Refused);

    runtime::sleep(Duration::from_secs(180)).await;
    assert!(client.timed_out("cannot wait", None).diagnosis().is_none());
}
