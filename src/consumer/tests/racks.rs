//! A group whose members and brokers have racks (KIP-881).

use super::*;

/// Partition `p` has one replica, on broker `p % 2 + 1`. Broker 3 is the coordinator.
fn cluster_with_racks() -> Cluster {
    let cluster = cluster(3, 4, 0);
    cluster.set_racks(["east", "west", "north"]);
    cluster.move_coordinator(GROUP, 3);
    for number in 0..4 {
        cluster.set_replicas(&partition(number), &[number % 2 + 1]);
    }
    cluster
}

fn members_in(cluster: &Cluster, kind: Kind, racks: [&str; 2]) -> [Consumer; 2] {
    racks.map(|rack| {
        let builder = member(cluster, kind).set("metadata.max.age.ms", 5000);
        subscribed(builder.set("client.rack", rack))
    })
}

/// The members' partitions after a minute, and the group's generation.
async fn settled([first, second]: &mut [Consumer; 2]) -> ([Vec<i32>; 2], i32) {
    tokio::join!(read_for(first, MINUTE), read_for(second, MINUTE));
    let numbers = |member: &Consumer| {
        member
            .assignment()
            .iter()
            .map(|it| it.partition())
            .collect()
    };
    let generation = first.group_metadata().unwrap().generation();
    ([numbers(first), numbers(second)], generation)
}

#[tokio::test(start_paused = true)]
async fn partitions_follow_their_replicas_but_not_a_brokers_restart() {
    for kind in [Kind::Eager, Kind::Cooperative] {
        let cluster = cluster_with_racks();
        let mut members = members_in(&cluster, kind, ["west", "east"]);
        let before = settled(&mut members).await;
        assert_eq!(before.0, [[1, 3], [0, 2]], "{kind:?}");

        cluster.stop_broker(1).unwrap();
        assert_eq!(settled(&mut members).await, before, "{kind:?}");
        cluster.start_broker(1).unwrap();
        assert_eq!(settled(&mut members).await, before, "{kind:?}");

        cluster.set_replicas(&partition(0), &[2]);
        cluster.set_replicas(&partition(1), &[1]);
        assert_eq!(settled(&mut members).await.0, [[0, 3], [1, 2]], "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_without_racks_does_not_rebalance_when_replicas_move() {
    let cluster = cluster_with_racks();
    let mut members = members_in(&cluster, Kind::Eager, ["", ""]);
    let before = settled(&mut members).await;
    cluster.set_replicas(&partition(0), &[2]);
    assert_eq!(settled(&mut members).await, before);
}
