//! Racks beside Java's client (KIP-881, KIP-1123).

use std::{collections::BTreeSet, fs};

use ottla::{
    TopicPartition,
    assignor::{Assignor, GroupSubscription, MemberSubscription, RangeAssignor, StickyAssignor},
};
use proptest::{
    collection::{btree_set, vec},
    prelude::*,
    strategy::ValueTree,
    test_runner::TestRunner,
};
use support::{Bed, Kafka, Process, Result, Signal, example, java, output, tool, wait_for};

use crate::{
    Member, number,
    tools::{Side, events, named},
};

/// Of brokers 1, 2 and 3.
const RACKS: [&str; 3] = ["x", "y", "z"];

#[tokio::test]
#[ignore = "starts Java: cargo xtask test --full"]
async fn range_assigns_as_java_does_and_sticky_no_worse() {
    let members = vec((btree_set("[a-c]", 1..=3), "[xyz]|[w-z]?"), 1..8);
    let partitions = prop_oneof![
        vec("[x-z]{1,2}", 6),
        vec("xyz|xy", 6),
        vec("[x-z]{1,3}", 1..12)
    ];
    let cases = (members, any::<bool>(), vec(partitions, 3));
    let mut runner = TestRunner::deterministic();
    let (mut lines, mut groups) = (Vec::new(), Vec::new());
    for _ in 0..2000 {
        let (mut members, are_alike, topics) = cases.new_tree(&mut runner).unwrap().current();
        if are_alike {
            members = Vec::from_iter(
                members
                    .iter()
                    .map(|it| (members[0].0.clone(), it.1.clone())),
            );
        }
        let words = members
            .iter()
            .map(|(topics, rack)| format!("{}:{rack}", String::from_iter(topics.clone())));
        let layout = Vec::from_iter(topics.iter().map(|partitions| partitions.join(",")));
        lines.push(format!(
            "{} | {}",
            Vec::from_iter(words).join(" "),
            layout.join(" ")
        ));
        groups.push(group_of(&members, &topics));
    }
    let mut javas = Process::spawn(&mut java("tests/mixed_group/Assign.java"));
    javas.write_line(lines.join("\n"));

    let mut better = 0;
    for (line, group) in lines.iter().zip(&groups) {
        let answer = javas.wait_for_line("|").await;
        let (range, sticky) = answer.split_once('|').unwrap();
        assert_eq!(owners(RangeAssignor::default(), group), range, "{line}");
        let ours = score(group, &owners(StickyAssignor::cooperative(), group));
        let theirs = score(group, sticky);
        // Where racks do not matter, which member gets an odd partition is left to chance.
        let layouts = wanted(group).map(|it| Vec::from_iter(group.replica_racks(&it)));
        if BTreeSet::from_iter(layouts).len() > 1 && has_local_member(group) {
            assert!(ours <= theirs, "{ours:?} against {theirs:?}: {line}");
            better += usize::from(ours < theirs);
        }
    }
    println!(
        "sticky did better than Java's in {better} of {} groups",
        groups.len()
    );
}

fn group_of(members: &[(BTreeSet<String>, String)], topics: &[Vec<String>]) -> GroupSubscription {
    let members = members.iter().enumerate().map(|(index, (topics, rack))| {
        let member = MemberSubscription::new(index.to_string(), topics);
        if rack.is_empty() {
            member
        } else {
            member.with_rack(rack)
        }
    });
    let named = || ["a", "b", "c"].into_iter().zip(topics);
    let racks = named().flat_map(|(name, partitions)| {
        let numbered = (0..).zip(partitions);
        numbered.map(move |(number, racks)| (TopicPartition::new(name, number), racks.chars()))
    });
    GroupSubscription::new(members, named().map(|(name, it)| (name, it.len() as i32)))
        .with_replica_racks(racks)
}

fn wanted(group: &GroupSubscription) -> impl Iterator<Item = TopicPartition> {
    let topics = group.topics();
    let topics = topics.filter(|(name, _)| group.members().iter().any(|it| it.subscribes_to(name)));
    topics.flat_map(|(name, count)| (0..count).map(move |number| TopicPartition::new(name, number)))
}

fn has_local_member(group: &GroupSubscription) -> bool {
    let is_a_members = |rack| group.members().iter().any(|it| it.rack() == Some(rack));
    wanted(group).any(|partition| group.replica_racks(&partition).any(is_a_members))
}

/// One digit for each partition.
fn owners(mut assignor: impl Assignor, group: &GroupSubscription) -> String {
    let shares = assignor.assign(group).unwrap();
    let owner = |partition| {
        shares
            .iter()
            .find(|it| it.1.partitions().contains(&partition))
    };
    wanted(group)
        .map(|partition| owner(partition).unwrap().0.as_str())
        .collect()
}

/// The sum of squared loads, and the number of partitions that are read from another rack.
fn score(group: &GroupSubscription, owners: &str) -> (usize, usize) {
    let (mut loads, mut remote) = ([0; 10], 0);
    for (partition, digit) in wanted(group).zip(owners.bytes()) {
        let owner = usize::from(digit - b'0');
        loads[owner] += 1;
        if let Some(rack) = group.members()[owner].rack() {
            remote += usize::from(group.replica_racks(&partition).all(|it| it != rack));
        }
    }
    (loads.iter().map(|load| load * load).sum(), remote)
}

#[tokio::test]
#[ignore = "needs brokers of its own: cargo xtask test --full"]
async fn both_sides_keep_to_their_racks_whoever_leads() -> Result {
    let mut brokers = Kafka::builder().brokers(3).steady();
    for (id, rack) in (1..).zip(RACKS) {
        brokers = brokers.set_on(id, "broker.rack", rack);
    }
    let bed = Bed::start(brokers).await;
    let topic = "racks";
    let mut create = tool("TopicCommand");
    create.args([
        "--bootstrap-server",
        bed.bootstrap_servers(),
        "--create",
        "--topic",
        topic,
    ]);
    output(create.args(["--replica-assignment", "3,1,2,2,3,1,2,1,3"])).await;
    bed.wait_for_replicas(topic, 1).await;
    let local = [[1, 5, 7], [2, 3, 6], [0, 4, 8]].map(BTreeSet::from);
    let folder = tempfile::tempdir()?;
    let file = |rack: &str| folder.path().join(rack);
    for rack in RACKS {
        let settings = "heartbeat.interval.ms=300\npartitioner.rack.aware=true\nbatch.size=1";
        fs::write(file(rack), format!("client.rack={rack}\n{settings}"))?;
    }

    for side in [Side::Java, Side::Ottla] {
        let mut command = side.producer(&bed);
        command.args([
            "--topic",
            topic,
            "--max-messages",
            "200",
            "--throughput",
            "200",
        ]);
        let mut producer = Process::spawn(command.arg("--command-config").arg(file("y")));
        assert!(producer.wait().await.success(), "{}", producer.stderr());
        let events = events(&producer);
        let used = named(&events, "producer_send_success").map(|it| number(it, "partition"));
        assert_eq!(BTreeSet::from_iter(used), local[1]);
    }
    let printed =
        output(example("racks").args([bed.bootstrap_servers(), topic, "example", "z"])).await;
    let is_shown = |number| printed.starts_with(&format!("wrote to partition {number}\n"));
    assert!(local[2].iter().any(is_shown), "{printed}");

    for assignor in [
        "RangeAssignor",
        "StickyAssignor",
        "CooperativeStickyAssignor",
    ] {
        for leader in [Side::Java, Side::Ottla] {
            let (group, mut members) = (bed.unique("racks"), Vec::new());
            for (rack, side) in RACKS.into_iter().zip([leader, leader.other(), Side::Ottla]) {
                let mut command = side.consumer(&bed);
                command.args([
                    "--topic",
                    topic,
                    "--group-id",
                    &group,
                    "--assignment-strategy",
                ]);
                command.arg(format!("org.apache.kafka.clients.consumer.{assignor}"));
                let mut process = Process::spawn(command.arg("--command-config").arg(file(rack)));
                process.wait_for_line("partitions_assigned").await;
                members.push(Member {
                    side,
                    process,
                    killed_at: None,
                    running: true,
                });
            }
            assert_eq!(settled_shares(&members).await, local, "{assignor}");

            // The next leader, which may be of the other side, must also keep the rest in their
            // racks.
            members[0].process.signal(Signal::Term);
            members.remove(0).process.wait().await;
            let shares = settled_shares(&members).await;
            assert!(
                shares[0].is_superset(&local[1]) && shares[1].is_superset(&local[2]),
                "{assignor}: {shares:?}"
            );
        }
    }
    Ok(())
}

/// Each member's partitions, once all nine have owners and the loads are even.
async fn settled_shares(members: &[Member]) -> Vec<BTreeSet<i64>> {
    wait_for("the group to settle", async || {
        let shares = Vec::from_iter(members.iter().map(|member| {
            let held = member
                .tenures()
                .into_iter()
                .filter(|it| it.until == i64::MAX);
            BTreeSet::from_iter(held.map(|it| it.partition))
        }));
        let all = BTreeSet::from_iter(shares.iter().flatten());
        let is_even = shares.iter().all(|share| share.len() >= 9 / members.len());
        let total: usize = shares.iter().map(BTreeSet::len).sum();
        (all.len() == 9 && total == 9 && is_even).then_some(shares)
    })
    .await
}
