//! Client processes under load while three Apache brokers, the network and the clients themselves
//! fail.
//!
//! Each fault strikes once in the full test run. `cargo xtask chaos` goes on for longer.

mod client;
mod controllers;
mod faults;
mod verdict;

use std::{
    cell::Cell,
    env,
    time::{Duration, Instant},
};

use client::{COPIERS, DOOMED, INPUT, OUTPUT, POLLERS, QUIET, STOP, WORKERS};
use controllers::Controllers;
use faults::{Brokers, Clients};
use support::{
    Bed, Kafka, Proxied,
    history::{Event, Logs},
    wait_until,
};

const HOST: &str = "full_nothing_is_lost_or_leaked_under_chaos";
const PARTITIONS: i32 = 6;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes on brokers of its own: cargo xtask test --full"]
async fn full_nothing_is_lost_or_leaked_under_chaos() {
    client::run_if_asked().await;
    let minutes: u64 =
        env::var(xtask::variables::CHAOS_MINUTES).map_or(0, |minutes| minutes.parse().unwrap());
    let builder = Kafka::builder()
        .set("min.insync.replicas", 2)
        .set("auto.create.topics.enable", false);
    let (controllers, builder) = Controllers::relay(builder, 3).await;
    let brokers = Brokers {
        cluster: Proxied::start(builder, 3, Duration::from_millis(4)).await,
        controllers,
    };
    let bed = &brokers.cluster.bed;
    for (topic, partitions) in [(INPUT, PARTITIONS), (OUTPUT, 3), (DOOMED, 3)] {
        bed.create_topic(topic, partitions, &[]).await;
    }
    let mut clients = Clients::start(&brokers.cluster);
    wait_until("the first copies", async || {
        bed.committed(COPIERS).await > 0
    })
    .await;

    let goes_on = Cell::new(true);
    let strike_brokers = async {
        let struck = brokers
            .strike(Instant::now() + Duration::from_secs(60 * minutes))
            .await;
        goes_on.set(false);
        struck
    };
    let ((broker_faults, outages), client_faults, commits) = tokio::join!(
        strike_brokers,
        clients.strike(|| goes_on.get()),
        watch_commits(bed, &goes_on)
    );
    let logs = drain(bed, &mut clients).await;

    println!("{broker_faults} broker faults, {client_faults} client faults");
    verdict::check_history(
        clients.running.iter().chain(&clients.ended),
        &outages,
        commits,
        logs,
    );
    if cfg!(target_os = "linux") {
        verdict::check_usage(&clients.running[0], minutes);
    }
}

/// A commit is noted when it is seen, which is after the work that it covers was noted.
async fn watch_commits(bed: &Bed, goes_on: &Cell<bool>) -> Vec<(Duration, Event)> {
    let (admin, mut events) = (bed.admin().await, Vec::new());
    for group in [POLLERS, WORKERS]
        .into_iter()
        .cycle()
        .take_while(|_| goes_on.get())
    {
        let offsets = admin
            .list_group_offsets(group)
            .await
            .and_then(|it| it.all())
            .unwrap_or_default();
        for (partition, next) in offsets
            .iter()
            .filter(|(partition, _)| partition.topic() == INPUT)
        {
            let (group, partition, offset) =
                (group.to_owned(), client::plain(partition), next.offset());
            events.push((
                client::now(),
                Event::CommitStored {
                    group,
                    partition,
                    offset,
                },
            ));
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    events
}

/// Ends the writers, lets every group catch up, and stops the clients.
async fn drain(bed: &Bed, clients: &mut Clients) -> Logs {
    clients
        .running
        .iter_mut()
        .for_each(|client| client.write_line(QUIET));
    for client in &clients.running {
        let has_ended = || {
            client
                .lines()
                .iter()
                .rev()
                .any(|line| line.contains("WritersEnded"))
        };
        wait_until("the writers to end", async || has_ended()).await;
    }
    let (mut logs, admin) = (read_logs(bed, INPUT).await, bed.admin().await);
    for group in [POLLERS, WORKERS, COPIERS] {
        wait_until(&format!("{group} to catch up"), async || {
            let offsets = admin
                .list_group_offsets(group)
                .await
                .and_then(|it| it.all())
                .unwrap_or_default();
            logs.iter().all(|((topic, number), log)| {
                let committed = offsets.get(&ottla::TopicPartition::new(&**topic, *number));
                committed.map(|next| next.offset()) > log.keys().last().copied()
            })
        })
        .await;
    }
    clients
        .running
        .iter_mut()
        .for_each(|client| client.write_line(STOP));
    for client in &mut clients.running {
        assert!(client.wait().await.success(), "{}", client.stderr());
    }
    logs.extend(read_logs(bed, OUTPUT).await);
    logs
}

async fn read_logs(bed: &Bed, topic: &str) -> Logs {
    let mut logs = Logs::new();
    for record in bed.read_all(topic, "read_committed").await {
        let value = u64::from_be_bytes(record.value().unwrap().try_into().unwrap());
        logs.entry((topic.into(), record.partition()))
            .or_default()
            .insert(record.offset(), value);
    }
    logs
}
