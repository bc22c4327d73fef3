//! Our verifiable tools beside Apache's, in one group on Apache's brokers.

mod full_racks;
mod share_group;
mod tools;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use support::{Bed, Process, Signal, full, wait_until};
use tools::{Side, events, named, now_ms};

const PARTITIONS: i64 = 6;

support::apache!(
    members_share_a_group_under_eager_assignors,
    members_share_a_group_under_cooperative_sticky,
    members_share_a_group_under_the_consumer_protocol,
);

async fn members_share_a_group_under_eager_assignors(bed: Bed) {
    share_a_group(&bed, Some("RangeAssignor"), Side::Java).await;
    if full() {
        share_a_group(&bed, Some("RoundRobinAssignor"), Side::Ottla).await;
        share_a_group(&bed, Some("StickyAssignor"), Side::Java).await;
    }
}

async fn members_share_a_group_under_cooperative_sticky(bed: Bed) {
    share_a_group(&bed, Some("CooperativeStickyAssignor"), Side::Ottla).await;
}

async fn members_share_a_group_under_the_consumer_protocol(bed: Bed) {
    share_a_group(&bed, None, Side::Ottla).await;
}

/// The full run lets the other side lead too.
async fn share_a_group(bed: &Bed, assignor: Option<&str>, leader: Side) {
    joins_exits_and_kills(bed, assignor, leader).await;
    if full() {
        joins_exits_and_kills(bed, assignor, leader.other()).await;
    }
}

/// The first member of a classic group leads it until it is killed at the end, and the other side
/// then takes over.
async fn joins_exits_and_kills(bed: &Bed, assignor: Option<&str>, leader: Side) {
    let mut group = Group::new(bed, assignor).await;
    let producer_flags = [
        "--topic",
        &group.topic,
        "--throughput",
        if full() { "200" } else { "50" },
        "--repeating-keys",
        "60",
    ];
    let mut producer = Process::spawn(Side::Ottla.producer(bed).args(producer_flags));

    let first = group.join(leader).await;
    let other = group.join(leader.other()).await;
    let third = group.join(Side::Ottla).await;
    group.stop(other, Signal::Term).await;
    let last = group.join(leader.other()).await;
    group.stop(third, Signal::Term).await;
    let victim = group.join(Side::Ottla).await;
    group.stop(victim, Signal::Kill).await;
    group.stop(first, Signal::Kill).await;

    producer.signal(Signal::Term);
    assert!(producer.wait().await.success());
    let written =
        BTreeSet::from_iter(named(&events(&producer), "producer_send_success").map(record));
    wait_until("every record to be read", async || {
        group
            .readings()
            .keys()
            .cloned()
            .collect::<BTreeSet<_>>()
            .is_superset(&written)
    })
    .await;
    group.stop(last, Signal::Term).await;
    group.assert_no_partition_had_two_owners();
    group.assert_only_uncommitted_records_repeat();
}

struct Group<'a> {
    bed: &'a Bed,
    topic: String,
    flags: Vec<String>,
    members: Vec<Member>,
}

struct Member {
    side: Side,
    process: Process,
    killed_at: Option<i64>,
    running: bool,
}

/// Partition, offset and value.
type Record = (i64, i64, String);

fn record(event: &Value) -> Record {
    (
        number(event, "partition"),
        number(event, "offset"),
        event["value"].to_string(),
    )
}

fn number(event: &Value, field: &str) -> i64 {
    event[field]
        .as_i64()
        .unwrap_or_else(|| panic!("{event} has no {field}"))
}

impl<'a> Group<'a> {
    async fn new(bed: &'a Bed, assignor: Option<&str>) -> Self {
        let topic = bed.topic("mixed", PARTITIONS as i32).await;
        let protocol = match assignor {
            Some(class) => format!(
                "--assignment-strategy org.apache.kafka.clients.consumer.{class} --session-timeout 8000 \
                 --command-config tests/mixed_group/classic.properties"
            ),
            None => "--group-protocol consumer".to_owned(),
        };
        let flags = format!("--topic {topic} --group-id {topic} --verbose {protocol}");
        Self {
            bed,
            topic,
            flags: flags.split(' ').map(String::from).collect(),
            members: Vec::new(),
        }
    }

    async fn join(&mut self, side: Side) -> usize {
        let process = Process::spawn(side.consumer(self.bed).args(&self.flags));
        self.members.push(Member {
            side,
            process,
            killed_at: None,
            running: true,
        });
        self.settle().await;
        self.members.len() - 1
    }

    async fn stop(&mut self, index: usize, signal: Signal) {
        let member = &mut self.members[index];
        let killed = matches!(signal, Signal::Kill);
        member.process.signal(signal);
        member.killed_at = killed.then(now_ms);
        member.running = false;
        let status = member.process.wait().await;
        if !killed {
            assert_eq!(
                events(&member.process).last().unwrap()["name"],
                "shutdown_complete"
            );
            assert!(
                status.success() || member.side == Side::Java,
                "{}",
                member.process.stderr()
            );
        }
        self.settle().await;
    }

    /// Waits until the running members share the partitions evenly, and each has read since it got
    /// its share.
    async fn settle(&mut self) {
        let running = self.members.iter().filter(|member| member.running).count();
        wait_until("the group to settle", async || {
            self.members
                .iter_mut()
                .filter(|member| member.running)
                .all(|member| {
                    assert!(
                        member.process.is_running(),
                        "a member ended: {}",
                        member.process.stderr()
                    );
                    let owned = member
                        .tenures()
                        .iter()
                        .filter(|tenure| tenure.until == i64::MAX)
                        .count();
                    let events = events(&member.process);
                    let mut since = events
                        .iter()
                        .rev()
                        .take_while(|event| event["name"] != "partitions_assigned");
                    owned * running == PARTITIONS as usize
                        && since.any(|event| event["name"] == "record_data")
                })
        })
        .await;
    }

    /// For each record, when it was read and by whom.
    fn readings(&self) -> BTreeMap<Record, BTreeSet<(i64, usize)>> {
        let mut readings = BTreeMap::<_, BTreeSet<_>>::new();
        for (index, member) in self.members.iter().enumerate() {
            for event in named(&events(&member.process), "record_data") {
                let first_time = readings
                    .entry(record(event))
                    .or_default()
                    .insert((number(event, "timestamp"), index));
                assert!(first_time, "{event} was printed twice");
            }
        }
        readings
    }

    fn assert_no_partition_had_two_owners(&self) {
        let mut tenures = Vec::from_iter(self.members.iter().flat_map(Member::tenures));
        tenures.sort();
        for pair in tenures
            .windows(2)
            .filter(|pair| pair[0].partition == pair[1].partition)
        {
            assert!(
                pair[0].until <= pair[1].from,
                "two owners at once: {pair:?}"
            );
        }
    }

    /// Apache's tool does not retry a commit that meets a rebalance, so its clean exits are held
    /// only to its commits.
    fn assert_only_uncommitted_records_repeat(&self) {
        for ((partition, offset, _), readers) in self.readings() {
            for &(read_at, index) in readers.iter().take(readers.len() - 1) {
                let member = &self.members[index];
                let events = events(&member.process);
                let commit = named(&events, "offsets_committed").find(|commit| {
                    let covers = |next: &Value| {
                        next["partition"] == partition && number(next, "offset") > offset
                    };
                    number(commit, "timestamp") >= read_at
                        && commit["offsets"].as_array().unwrap().iter().any(covers)
                });
                let excused = match commit {
                    Some(commit) => commit["success"] == false && member.side == Side::Java,
                    None => member.killed_at.is_some(),
                };
                assert!(
                    excused,
                    "offset {offset} of partition {partition} was read by {readers:?}; commit: {commit:?}"
                );
            }
        }
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Tenure {
    partition: i64,
    from: i64,
    until: i64,
}

impl Member {
    /// When it owned what. It must read nothing outside these.
    fn tenures(&self) -> Vec<Tenure> {
        let (mut tenures, mut owned) = (Vec::new(), BTreeMap::new());
        for event in events(&self.process) {
            let at = number(&event, "timestamp");
            let partitions = event["partitions"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|p| number(p, "partition"));
            match event["name"].as_str().unwrap() {
                "partitions_assigned" => owned.extend(partitions.map(|partition| (partition, at))),
                "partitions_revoked" => tenures.extend(partitions.filter_map(|partition| {
                    Some(Tenure {
                        partition,
                        from: owned.remove(&partition)?,
                        until: at,
                    })
                })),
                "record_data" => assert!(
                    owned.contains_key(&number(&event, "partition")),
                    "not owned: {event}"
                ),
                _ => {}
            }
        }
        let until = self.killed_at.unwrap_or(i64::MAX);
        tenures.extend(owned.into_iter().map(|(partition, from)| Tenure {
            partition,
            from,
            until,
        }));
        tenures
    }
}
