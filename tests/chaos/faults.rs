//! What is done to the brokers and to the client processes.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    ops::Range,
    time::{Duration, Instant},
};

use ottla::{IsolationLevel::ReadUncommitted, TopicPartition, admin::Admin};
use serde_json::json;
use support::{PATIENCE, Process, Proxied, Signal, output, this_test, tool, wait_for, wait_until};
use tokio::time::sleep;

use crate::{
    PARTITIONS,
    client::{COPIERS, DOOMED, INPUT, OUTPUT, POLLERS, SCRIPT, STOP, WORKERS, now},
    controllers::Controllers,
};

fn roll(range: Range<u64>) -> u64 {
    range.start + RandomState::new().hash_one(()) % (range.end - range.start)
}

async fn pause(millis: Range<u64>) {
    sleep(Duration::from_millis(roll(millis))).await;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Freeze,
    /// Clients' connections are closed, again and again.
    Disconnect,
    /// Clients reach a broker that the controller does not.
    CutOff,
    Reassign,
    RollingRestart,
}

pub struct Brokers {
    pub cluster: Proxied,
    pub controllers: Controllers,
}

impl Brokers {
    /// Deletes a topic that all groups read. Then it strikes one broker at a time until `end`, and
    /// with each fault at least once. Gives the number of faults, and the times in which a broker
    /// was away.
    pub async fn strike(&self, end: Instant) -> (usize, Vec<Range<Duration>>) {
        use Fault::*;

        self.cluster.bed.delete_topic(DOOMED).await;
        self.wait_for_progress(None).await;
        let all = [Disconnect, Reassign, Kill, CutOff, Freeze, RollingRestart];
        let (mut count, mut outages) = (0, Vec::new());
        while count < all.len() || Instant::now() < end {
            let (fault, id, start) = (all[count % all.len()], roll(1..4) as i32, now());
            println!("{start:.3?}: {fault:?}, broker {id}");
            self.strike_with(fault, id, end).await;
            heal(&self.cluster).await;
            if fault != Disconnect && fault != Reassign {
                outages.push(start..now());
            }
            pause(0..2000).await;
            count += 1;
        }
        (count, outages)
    }

    async fn strike_with(&self, fault: Fault, id: i32, end: Instant) {
        let (cluster, bed) = (&self.cluster, &self.cluster.bed);
        match fault {
            Fault::Kill => {
                bed.kafka().kill(id);
                pause(0..8000).await;
                bed.restart(id).await;
            }
            Fault::Freeze => {
                bed.kafka().freeze(id);
                pause(3000..10_000).await;
                bed.kafka().thaw(id);
            }
            Fault::Disconnect => {
                for _ in 0..30 {
                    cluster.cut(roll(1..4) as i32);
                    pause(0..300).await;
                }
            }
            Fault::CutOff => {
                self.controllers.cut_off(Some(id));
                self.wait_for_progress(Some(id)).await;
                self.controllers.cut_off(None);
            }
            Fault::Reassign => {
                reassign(cluster, id, 2).await;
                reassign(cluster, id % 3 + 1, 3).await;
            }
            // Past the end, one broker stands for all.
            Fault::RollingRestart => {
                for id in (1..=3).take_while(|&id| id == 1 || Instant::now() < end) {
                    bed.terminate(id).await;
                    bed.restart(id).await;
                    heal(cluster).await;
                }
            }
        }
    }

    /// Waits until every group has committed, on every partition, a record that was written after
    /// the `fenced` broker had left the cluster.
    async fn wait_for_progress(&self, fenced: Option<i32>) {
        let bed = &self.cluster.bed;
        let healthy = format!(
            "127.0.0.1:{}",
            bed.kafka().port(fenced.unwrap_or(1) % 3 + 1, "PLAINTEXT")
        );
        let connect = async || {
            Admin::builder(&ottla::Config::new(&healthy))
                .timeout(PATIENCE)
                .connect()
                .await
                .unwrap()
        };
        wait_until("the broker to be fenced", async || {
            let cluster = connect().await.describe_cluster().await;
            cluster.is_ok_and(|cluster| {
                cluster
                    .brokers()
                    .iter()
                    .all(|broker| Some(broker.id()) != fenced)
            })
        })
        .await;
        let admin = connect().await;
        let partitions =
            Vec::from_iter((0..PARTITIONS).map(|number| TopicPartition::new(INPUT, number)));
        let ends = wait_for("the end offsets", async || {
            admin
                .end_offsets(&partitions, ReadUncommitted)
                .await
                .all()
                .ok()
        })
        .await;
        for group in [POLLERS, WORKERS, COPIERS] {
            wait_until(
                &format!("{group} to go on beside what is broken"),
                async || {
                    let offsets = admin
                        .list_group_offsets(group)
                        .await
                        .and_then(|it| it.all())
                        .unwrap_or_default();
                    ends.iter().all(|(partition, &end)| {
                        offsets
                            .get(partition)
                            .is_some_and(|next| next.offset() > end)
                    })
                },
            )
            .await;
        }
    }
}

async fn heal(cluster: &Proxied) {
    for topic in [INPUT, OUTPUT, "__consumer_offsets", "__transaction_state"] {
        cluster.bed.wait_for_replicas(topic, 3).await;
    }
}

async fn reassign(cluster: &Proxied, first: i32, replicas: i32) {
    let brokers = |partition| {
        Vec::from_iter((0..replicas).map(|replica| (first + partition + replica) % 3 + 1))
    };
    let moves = (0..PARTITIONS)
        .map(|number| json!({"topic": INPUT, "partition": number, "replicas": brokers(number)}));
    let plan = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &plan,
        json!({"version": 1, "partitions": Vec::from_iter(moves)}).to_string(),
    )
    .unwrap();
    let mut command = tool("reassign.ReassignPartitionsCommand");
    command.args([
        "--execute",
        "--additional",
        "--bootstrap-server",
        cluster.bed.bootstrap_servers(),
    ]);
    output(command.arg("--reassignment-json-file").arg(plan.path())).await;
    cluster
        .bed
        .wait_for_replicas(INPUT, replicas as usize)
        .await;
}

/// The client processes. The first is never replaced, so that a leak would show in it.
pub struct Clients {
    servers: String,
    pub running: Vec<Process>,
    pub ended: Vec<Process>,
}

impl Clients {
    pub fn start(cluster: &Proxied) -> Self {
        let mut clients = Self {
            servers: cluster.bootstrap_servers.clone(),
            running: Vec::new(),
            ended: Vec::new(),
        };
        for slot in 0..3 {
            clients.running.push(clients.spawn(slot));
        }
        clients
    }

    fn spawn(&self, slot: usize) -> Process {
        let life = self.running.len() + self.ended.len();
        Process::spawn(
            this_test(crate::HOST).env(SCRIPT, format!("{} {slot} {life}", self.servers)),
        )
    }

    /// Kills, freezes and stops them in turn, for as long as `goes_on`. Gives the number of faults.
    pub async fn strike(&mut self, goes_on: impl Fn() -> bool) -> usize {
        let mut count = 0;
        while goes_on() {
            pause(4000..12_000).await;
            let slot = roll(if count % 3 == 1 { 0..3 } else { 1..3 }) as usize;
            let client = &mut self.running[slot];
            count += 1;
            match count % 3 {
                1 => client.signal(Signal::Kill),
                2 => {
                    client.signal(Signal::Stop);
                    pause(1000..12_000).await;
                    client.signal(Signal::Cont);
                    continue;
                }
                _ => client.write_line(STOP),
            }
            assert_eq!(
                client.wait().await.success(),
                count % 3 == 0,
                "{}",
                client.stderr()
            );
            let successor = self.spawn(slot);
            self.ended
                .push(std::mem::replace(&mut self.running[slot], successor));
        }
        count
    }
}
