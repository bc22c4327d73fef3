//! The embedded cluster as an application's tests use it.

use std::{io, time::Duration};

use ottla::{
    Consumer, ErrorCode, ErrorKind, Metric, Producer, Record, TopicPartition,
    testing::{Cluster, RequestKind},
};
use support::{Result, java, output, wait_until};
use tokio::{net::TcpStream, time::Instant};

#[tokio::test]
async fn records_arrive_once_and_in_order_through_every_public_fault() -> Result {
    let cluster = Cluster::start(3).await?;
    cluster.create_topic("orders", 1)?;
    let partition = TopicPartition::new("orders", 0);
    let config = cluster.config().set("auto.offset.reset", "earliest");
    let producer = Producer::builder(&config).connect().await?;
    let mut consumer = Consumer::builder(&config)
        .group("billing")
        .connect()
        .await?;
    consumer.subscribe(["orders"])?;

    for step in 0..6u8 {
        match step {
            0 => cluster.fail_next(RequestKind::Produce, ErrorCode::NOT_ENOUGH_REPLICAS),
            1 => cluster.stop_broker(1)?,
            2 => cluster.start_broker(1)?,
            3 => cluster.move_leader(&partition, 1)?,
            4 => cluster.delay_replies(1, Duration::from_millis(20))?,
            _ => cluster.fail_next(RequestKind::Fetch, ErrorCode::NOT_LEADER_OR_FOLLOWER),
        }
        assert_eq!(
            cluster.leader(&partition),
            Some(if matches!(step, 1 | 2) { 2 } else { 1 })
        );
        assert_eq!(
            producer
                .send("orders", Record::new(&[step]))
                .await?
                .await?
                .offset(),
            Some(step.into())
        );
        let records = consumer.poll(support::PATIENCE).await?;
        assert_eq!(
            Vec::from_iter(records.iter().map(|record| record.value())),
            [Some(&[step][..])]
        );
    }
    assert!(producer.metrics().get(Metric::BatchRetries) > 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_refusal_hits_one_request_and_leaves_no_trace() -> Result {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic("orders", 1)?;
    let producer = Producer::builder(&cluster.config()).connect().await?;
    cluster.fail_next(RequestKind::Produce, ErrorCode::TOPIC_AUTHORIZATION_FAILED);
    let error = producer
        .send("orders", Record::new("a"))
        .await?
        .await
        .unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    assert_eq!(
        producer
            .send("orders", Record::new("b"))
            .await?
            .await?
            .offset(),
        Some(0)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn replies_are_delayed_until_the_delay_is_set_to_zero() -> Result {
    let cluster = Cluster::in_memory(1);
    let producer = Producer::builder(&cluster.config()).connect().await?;
    for seconds in [0, 20, 0] {
        producer
            .send("created-on-demand", Record::new("a"))
            .await?
            .await?;
        cluster.delay_replies(1, Duration::from_secs(seconds))?;
        let start = Instant::now();
        producer
            .send("created-on-demand", Record::new("b"))
            .await?
            .await?;
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
    Ok(())
}

#[tokio::test]
async fn a_stopped_broker_refuses_connections_and_a_dropped_cluster_closes_them() -> Result {
    let cluster = Cluster::start(1).await?;
    let address = cluster.bootstrap_servers().to_owned();
    cluster.stop_broker(1)?;
    assert_eq!(
        TcpStream::connect(&address).await.unwrap_err().kind(),
        io::ErrorKind::ConnectionRefused
    );
    cluster.start_broker(1)?;
    let socket = TcpStream::connect(&address).await?;
    drop(cluster);
    wait_until("the connection to end", async || {
        matches!(socket.peek(&mut [0]).await, Ok(0) | Err(_))
    })
    .await;
    Ok(())
}

#[tokio::test]
async fn what_does_not_exist_or_cannot_be_is_an_error() -> Result {
    for nodes in [0, usize::MAX] {
        assert_eq!(
            Cluster::start(nodes).await.unwrap_err().kind(),
            ErrorKind::InvalidUse
        );
    }
    let cluster = Cluster::in_memory(2);
    cluster.create_topic("orders", 2)?;
    cluster.stop_broker(2)?;
    for (outcome, code) in [
        (
            cluster.create_topic("orders", 1),
            ErrorCode::TOPIC_ALREADY_EXISTS,
        ),
        (
            cluster.create_topic("no spaces", 1),
            ErrorCode::INVALID_TOPIC_EXCEPTION,
        ),
        (
            cluster.create_topic("huge", i32::MAX),
            ErrorCode::INVALID_PARTITIONS,
        ),
        (
            cluster.add_partitions("orders", 2),
            ErrorCode::INVALID_PARTITIONS,
        ),
        (
            cluster.add_partitions("other", 2),
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        ),
        (
            cluster.move_leader(&TopicPartition::new("orders", -1), 1),
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        ),
        (
            cluster.move_leader(&TopicPartition::new("orders", 0), 2),
            ErrorCode::BROKER_NOT_AVAILABLE,
        ),
    ] {
        assert_eq!(outcome.unwrap_err().code(), Some(code));
    }
    for outcome in [
        cluster.stop_broker(0),
        cluster.start_broker(3),
        cluster.delay_replies(-1, Duration::ZERO),
    ] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidUse);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn apaches_java_client_works_on_it() -> Result {
    let cluster = Cluster::start(3).await?;
    for topic in ["in-classic", "out-classic", "in-consumer", "out-consumer"] {
        cluster.create_topic(topic, 3)?;
    }
    let printed =
        output(java("tests/cluster/JavaClient.java").arg(cluster.bootstrap_servers())).await;
    let expected = ["classic", "consumer"]
        .map(|name| format!("{name} committed 6\n{name} read [v0, v1, v2, v3, v4, v5]\n"));
    assert_eq!(printed, expected.concat());
    Ok(())
}
