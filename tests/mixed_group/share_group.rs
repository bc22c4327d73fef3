//! Our verifiable share consumer beside Apache's.

use std::collections::{BTreeMap, BTreeSet};

use ottla::{
    Producer, Record, TopicPartition,
    admin::{ElectionType, ResetTo},
};
use serde_json::Value;
use support::{Bed, Kafka, Process, Result, Signal, kafka_at_least, wait_until};

use crate::{
    number,
    tools::{Side, events, named},
};

support::apache!(
    the_tool_settles_records_by_its_pattern,
    full_the_tool_prints_what_apaches_prints
);

const PATTERN: &str =
    "--acknowledgement-mode sync --ack-pattern accept,renew,reject --max-messages 4";

/// The events of a run over one batch of three records, without what must differ from run to run.
async fn transcript(bed: &Bed, side: Side, flags: &str) -> Result<Vec<Value>> {
    let topic = bed.topic("tools", 1).await;
    let producer = Producer::builder(&bed.config()).connect().await?;
    let records = [
        Record::new("a").key("k"),
        Record::new("b"),
        Record::tombstone("k"),
    ];
    producer.send_all(&topic, &records, &mut Vec::new()).await?;
    producer.close().await?;

    let mut command = side.share_consumer(bed);
    command.args(["--topic", &topic, "--group-id", &topic, "--verbose"]);
    command.args(["--offset-reset-strategy", "earliest"]);
    let mut member = Process::spawn(command.args(flags.split_whitespace()));
    if !flags.contains("--max-messages") {
        member.wait_for_line("offsets_acknowledged").await;
        member.signal(Signal::Term);
    }
    let status = member.wait().await;
    assert!(
        status.success() || side == Side::Java,
        "{}",
        member.stderr()
    );
    let mut events = Vec::new();
    for line in member.lines() {
        let mut event: Value = serde_json::from_str(&line.replace(&topic, "topic"))?;
        event["timestamp"] = event["timestamp"].is_number().into();
        // Apache's tool prints a hash set.
        if let Some(Value::Array(offsets)) = event.pointer_mut("/partitions/0/offsets") {
            offsets.sort_by_key(Value::as_i64);
        }
        events.push(event);
    }
    // When Apache's tool ends by itself, its shutdown hook still runs, after `shutdown_complete`.
    if side == Side::Java {
        events.pop_if(|last| last["name"] == "shutdown_requested");
    }
    Ok(events)
}

async fn the_tool_settles_records_by_its_pattern(bed: Bed) -> Result {
    if !kafka_at_least(4, 2) {
        return Ok(());
    }
    let events = transcript(&bed, Side::Ottla, PATTERN).await?;
    let offsets = named(&events, "record_data").map(|it| number(it, "offset"));
    assert_eq!(Vec::from_iter(offsets), [0, 1, 2, 1]);
    let counts = named(&events, "offsets_acknowledged").map(|it| it["ackTypeCounts"].to_string());
    assert_eq!(
        Vec::from_iter(counts),
        [r#"{"ACCEPT":1,"REJECT":1,"RENEW":1}"#, r#"{"REJECT":1}"#]
    );
    Ok(())
}

async fn full_the_tool_prints_what_apaches_prints(bed: Bed) -> Result {
    if !kafka_at_least(4, 2) {
        return Ok(());
    }
    for flags in ["", "--acknowledgement-mode async --max-messages 3", PATTERN] {
        let (ours, apaches) = tokio::try_join!(
            transcript(&bed, Side::Ottla, flags),
            transcript(&bed, Side::Java, flags)
        )?;
        assert!(named(&ours, "record_data").count() >= 3);
        assert_eq!(ours, apaches, "{flags}");
    }
    Ok(())
}

const PARTITIONS: i32 = 3;

/// A partition and an offset.
type Place = (i64, i64);

struct ShareGroup<'a> {
    bed: &'a Bed,
    name: String,
    /// Those that have ended too.
    members: Vec<Process>,
}

#[tokio::test]
#[ignore = "needs brokers of its own: cargo xtask test --full"]
async fn full_both_sides_share_a_group_through_joins_kills_and_leader_moves() -> Result {
    let bed = Bed::start(Kafka::builder().brokers(3)).await;
    let (admin, name) = (bed.admin().await, bed.topic("queue", PARTITIONS).await);
    let partitions = Vec::from_iter((0..PARTITIONS).map(|it| TopicPartition::new(&*name, it)));
    admin
        .reset_share_group_offsets(&name, &partitions, ResetTo::Earliest)
        .await
        .all()?;
    let flags = [
        "--topic",
        &name,
        "--throughput",
        "200",
        "--repeating-keys",
        "60",
    ];
    let mut producer = Process::spawn(Side::Ottla.producer(&bed).args(flags));
    let mut group = ShareGroup {
        bed: &bed,
        name: name.clone(),
        members: Vec::new(),
    };

    let first = group.join(Side::Java, "auto").await;
    let second = group.join(Side::Ottla, "async").await;
    let third = group.join(Side::Ottla, "sync").await;
    group.move_leaders(&partitions, 1).await?;
    group.stop(second, Signal::Kill).await;
    let fourth = group.join(Side::Java, "sync").await;
    group.stop(first, Signal::Kill).await;
    let fifth = group.join(Side::Ottla, "auto").await;
    group.move_leaders(&partitions, 2).await?;
    bed.kafka().kill(2);
    group.settle().await;
    bed.restart(2).await;
    bed.wait_for_replicas(&name, 3).await;
    group.stop(third, Signal::Term).await;
    group.move_leaders(&partitions, 0).await?;

    producer.signal(Signal::Term);
    assert!(producer.wait().await.success());
    wait_until("the lag to be gone", async || {
        let offsets = admin
            .list_share_group_offsets(&name)
            .await
            .and_then(|it| it.all());
        offsets.is_ok_and(|it| it.len() == 3 && it.values().all(|it| it.lag() == Some(0)))
    })
    .await;
    for index in [fourth, fifth] {
        group.members[index].signal(Signal::Term);
        group.members[index].wait().await;
    }
    let written = events(&producer);
    group.check(
        named(&written, "producer_send_success")
            .map(place)
            .collect(),
    );
    Ok(())
}

fn place(event: &Value) -> Place {
    (number(event, "partition"), number(event, "offset"))
}

/// The records whose accepts the member has seen confirmed, each with the time of that.
fn confirmations(member: &Process) -> Vec<(Place, i64)> {
    let mut confirmed = Vec::new();
    for event in named(&events(member), "offsets_acknowledged").filter(|it| it["success"] == true) {
        for partition in event["partitions"].as_array().unwrap() {
            for offset in partition["offsets"].as_array().unwrap() {
                let place = (number(partition, "partition"), offset.as_i64().unwrap());
                confirmed.push((place, number(event, "timestamp")));
            }
        }
    }
    confirmed
}

impl ShareGroup<'_> {
    async fn join(&mut self, side: Side, mode: &str) -> usize {
        let mut command = side.share_consumer(self.bed);
        command.args(["--topic", &self.name, "--group-id", &self.name, "--verbose"]);
        self.members.push(Process::spawn(
            command.args(["--acknowledgement-mode", mode]),
        ));
        self.settle().await;
        self.members.len() - 1
    }

    async fn stop(&mut self, index: usize, signal: Signal) {
        let (member, is_clean) = (&mut self.members[index], matches!(signal, Signal::Term));
        assert!(member.is_running(), "{}", member.stderr());
        member.signal(signal);
        assert_eq!(
            member.wait().await.success(),
            is_clean,
            "{}",
            member.stderr()
        );
        self.settle().await;
    }

    /// Partition `p` gets the broker `(p + shift) % 3 + 1` as its leader.
    async fn move_leaders(&mut self, partitions: &[TopicPartition], shift: i32) -> Result {
        let admin = self.bed.admin().await;
        let replicas = |number: i32| Vec::from_iter((0..3).map(|at| (number + shift + at) % 3 + 1));
        let targets = partitions
            .iter()
            .map(|it| (it.clone(), replicas(it.partition())));
        admin.reassign_partitions(targets).await.all()?;
        wait_until("the leaders to move", async || {
            _ = admin
                .elect_leaders(ElectionType::Preferred, partitions)
                .await;
            let topic = admin.describe_topics([&self.name]).await.only();
            topic.is_ok_and(|topic| {
                let mut infos = topic.partitions().iter();
                infos.all(|it| it.leader() == Some(replicas(it.partition())[0]))
            })
        })
        .await;
        self.settle().await;
        Ok(())
    }

    /// Waits until each running member has had more accepts confirmed, and each partition too.
    async fn settle(&mut self) {
        let running = self
            .members
            .iter_mut()
            .filter_map(|it| it.is_running().then_some(&*it));
        let running = Vec::from_iter(running.map(|it| (it, confirmations(it).len())));
        wait_until("every member and partition to make progress", async || {
            let mut partitions = BTreeSet::new();
            for (member, before) in &running {
                let confirmed = confirmations(member);
                if confirmed.len() < before + 20 {
                    return false;
                }
                partitions.extend(confirmed[*before..].iter().map(|(place, _)| place.0));
            }
            partitions.len() == PARTITIONS as usize
        })
        .await;
    }

    fn check(&self, written: BTreeSet<Place>) {
        let mut confirmed = BTreeMap::new();
        for (index, member) in self.members.iter().enumerate() {
            for (place, at) in confirmations(member) {
                let earlier = confirmed.insert(place, (at, index));
                assert_eq!(
                    earlier, None,
                    "member {index} also accepted {place:?}, at {at}"
                );
            }
        }
        let (mut handled, mut repeats) = (BTreeSet::new(), 0);
        for (index, member) in self.members.iter().enumerate() {
            for event in named(&events(member), "record_data") {
                repeats += usize::from(!handled.insert(place(event)));
                let accept = confirmed.get(&place(event));
                assert!(
                    accept.is_none_or(|(at, _)| number(event, "timestamp") <= *at),
                    "member {index} got {event} after the accept {accept:?}"
                );
            }
        }
        assert_eq!(
            Vec::from_iter(written.difference(&handled)),
            [&(0, 0); 0],
            "never handled"
        );
        println!(
            "{} records were written, {} accepts confirmed, and {repeats} deliveries repeated",
            written.len(),
            confirmed.len()
        );
    }
}
