//! A producer that prefers its own rack (KIP-1123).

use std::collections::BTreeSet;

use super::*;

/// Partitions 1 and 4 are led in the rack `west`.
fn cluster_with_racks() -> Cluster {
    let cluster = cluster(3, 6);
    cluster.set_racks(["east", "west", "north"]);
    cluster
}

fn in_rack(cluster: &Cluster, rack: &str) -> ProducerBuilder {
    Producer::builder(&cluster.config())
        .batch_size(0)
        .set("client.rack", rack)
        .set("partitioner.rack.aware", true)
}

async fn partitions_used(producer: &Producer, has_keys: bool) -> Vec<i32> {
    let mut used = BTreeSet::new();
    for key in numbers(0..100) {
        let record = Record::from_parts(has_keys.then_some(key.as_bytes()), Some(b"x"));
        let delivery = producer.send(TOPIC, record).await.unwrap();
        used.insert(delivery.await.unwrap().partition());
    }
    Vec::from_iter(used)
}

#[tokio::test(start_paused = true)]
async fn records_without_a_key_stay_in_the_rack_while_it_leads_a_partition() {
    let cluster = cluster_with_racks();
    let producer = in_rack(&cluster, "west").connect().await.unwrap();
    assert_eq!(partitions_used(&producer, false).await, [1, 4]);
    assert_eq!(partitions_used(&producer, true).await, [0, 1, 2, 3, 4, 5]);

    cluster.stop_broker(2).unwrap();
    assert_eq!(partitions_used(&producer, false).await, [0, 1, 2, 3, 4, 5]);

    cluster.start_broker(2).unwrap();
    cluster.move_leader(&partition(5), 2).unwrap();
    partitions_used(&producer, false).await;
    runtime::sleep(2 * SECOND).await;
    assert_eq!(partitions_used(&producer, false).await, [5]);
}

#[tokio::test(start_paused = true)]
async fn a_rack_whose_broker_hangs_is_left_after_the_availability_timeout() {
    let cluster = cluster_with_racks();
    let builder = in_rack(&cluster, "west").set("partitioner.availability.timeout.ms", 1000);
    let producer = builder.connect().await.unwrap();
    partitions_used(&producer, false).await;
    cluster.delay_replies(2, HOUR).unwrap();
    for _ in 0..50 {
        producer.send(TOPIC, Record::new("x")).await.unwrap();
    }
    runtime::sleep(2 * SECOND).await;
    assert_eq!(partitions_used(&producer, false).await, [0, 2, 3, 5]);
}

#[tokio::test(start_paused = true)]
async fn it_takes_both_settings() {
    let (cluster, log) = (cluster_with_racks(), CapturedLog::warnings());
    let unaware = in_rack(&cluster, "west").set("partitioner.rack.aware", false);
    for builder in [unaware, in_rack(&cluster, "")] {
        let producer = builder.connect().await.unwrap();
        assert_eq!(partitions_used(&producer, false).await, [0, 1, 2, 3, 4, 5]);
    }
    assert_eq!(log.count(&["no effect without client.rack"]), 1);
}
