//! Client processes under load while three Apache brokers, the network and the clients themselves fail.
//!
//! Each fault strikes once in the test run. `cargo xtask chaos` goes on for longer.

mod client;
mod faults;

use std::{
    cell::Cell,
    env,
    time::{Duration, Instant},
};

use client::{COPIERS, INPUT, Line, OUTPUT, POLLERS, QUIET, STOP, Usage, WORKERS};
use faults::Clients;
use support::{
    Bed, Kafka, Proxied,
    history::{Event, History, Logs},
    wait_until,
};

const HOST: &str = "nothing_is_lost_or_leaked_under_chaos";
const PARTITIONS: i32 = 6;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn nothing_is_lost_or_leaked_under_chaos() {
    client::run_if_asked().await;
    let minutes: u64 = env::var(xtask::variables::CHAOS_MINUTES).map_or(0, |minutes| minutes.parse().unwrap());
    let cluster = Proxied::start(Kafka::builder().set("min.insync.replicas", 2), 3, Duration::from_millis(4)).await;
    let bed = &cluster.bed;
    bed.create_topic(INPUT, PARTITIONS, &[]).await;
    bed.create_topic(OUTPUT, 3, &[]).await;
    let mut clients = Clients::start(&cluster);
    wait_until("the first copies", async || bed.committed(COPIERS).await > 0).await;

    let (goes_on, mut lines) = (Cell::new(true), Vec::new());
    let strike_brokers = async {
        let count = faults::strike_brokers(&cluster, Instant::now() + Duration::from_secs(60 * minutes)).await;
        goes_on.set(false);
        count
    };
    let (broker_faults, client_faults, ()) =
        tokio::join!(strike_brokers, clients.strike(|| goes_on.get()), watch_commits(bed, &goes_on, &mut lines));
    let logs = drain(bed, &mut clients).await;

    let read = |client: &support::Process| -> Vec<(u128, Line)> {
        client.lines().iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
    };
    let veteran = read(&clients.running[0]);
    let usage = Vec::from_iter(veteran.iter().filter_map(|(_, line)| match line {
        Line::Usage(usage) => Some(*usage),
        _ => None,
    }));
    lines.extend(veteran.into_iter().chain(clients.running[1..].iter().chain(&clients.ended).flat_map(read)));
    println!("{broker_faults} broker faults, {client_faults} client faults");
    check_history(lines, logs);
    if cfg!(target_os = "linux") {
        check_usage(&usage, minutes);
    }
}

/// A commit is noted when it is seen, which is after the work that it covers was noted.
async fn watch_commits(bed: &Bed, goes_on: &Cell<bool>, lines: &mut Vec<(u128, Line)>) {
    let admin = bed.admin().await;
    for group in [POLLERS, WORKERS].into_iter().cycle().take_while(|_| goes_on.get()) {
        for (partition, next) in admin.list_group_offsets(group).await.and_then(|it| it.all()).unwrap_or_default() {
            let (partition, offset) = ((INPUT.into(), partition.partition()), next.offset());
            lines.push((client::now(), Line::Event(Event::OffsetCommitted { group: group.into(), partition, offset })));
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Ends the writers, lets every group catch up, and stops the clients.
async fn drain(bed: &Bed, clients: &mut Clients) -> Logs {
    clients.running.iter_mut().for_each(|client| client.write_line(QUIET));
    for client in &clients.running {
        let has_ended = || client.lines().iter().rev().any(|line| line.contains("WritersEnded"));
        wait_until("the writers to end", async || has_ended()).await;
    }
    let (mut logs, admin) = (read_logs(bed, INPUT).await, bed.admin().await);
    for group in [POLLERS, WORKERS, COPIERS] {
        wait_until(&format!("{group} to catch up"), async || {
            let offsets = admin.list_group_offsets(group).await.and_then(|it| it.all()).unwrap_or_default();
            logs.iter().all(|((topic, number), log)| {
                let committed = offsets.get(&ottla::TopicPartition::new(&**topic, *number));
                committed.map(|next| next.offset()) > log.keys().last().copied()
            })
        })
        .await;
    }
    clients.running.iter_mut().for_each(|client| client.write_line(STOP));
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
        logs.entry((topic.into(), record.partition())).or_default().insert(record.offset(), value);
    }
    logs
}

fn check_history(mut lines: Vec<(u128, Line)>, logs: Logs) {
    lines.sort_by_key(|(time, _)| *time);
    let (mut events, mut problems) = (Vec::new(), Vec::new());
    for (_, line) in lines {
        match line {
            Line::Event(event) => events.push(event),
            Line::Complaint(complaint) => problems.push(complaint),
            Line::Usage(_) | Line::WritersEnded => {}
        }
    }
    let count = |is: fn(&Event) -> bool| events.iter().filter(|event| is(event)).count();
    let [written, refused, committed, aborted] = [
        count(|event| matches!(event, Event::Written { .. })),
        count(|event| matches!(event, Event::NotWritten { .. })),
        count(|event| matches!(event, Event::Committed { .. })),
        count(|event| matches!(event, Event::Aborted { .. })),
    ];
    println!("{written} records acknowledged, {refused} not written; {committed} commits, {aborted} aborts");
    assert!(written > 0 && committed > 0 && aborted > 0);
    let (drained, copies) =
        ([POLLERS, WORKERS].map(|group| (group.into(), INPUT.into())), (INPUT.into(), OUTPUT.into()));
    problems
        .extend(History { events, logs, drained: drained.into(), copies: vec![copies], orderly: false }.violations());
    problems.iter().take(20).for_each(|problem| println!("{problem:.600}"));
    assert_eq!(problems.len(), 0, "broken invariants");
}

/// Compares the medians of the run's thirds. A short run ends before the process has warmed up, so it has only caps.
fn check_usage(usage: &[Usage], minutes: u64) {
    let medians = |figure: fn(&Usage) -> usize| -> [usize; 3] {
        std::array::from_fn(|third| {
            let mut figures = Vec::from_iter(usage.chunks(usage.len() / 3).nth(third).unwrap().iter().map(figure));
            *figures.select_nth_unstable(usage.len() / 6).1
        })
    };
    for (name, figures, cap) in [
        ("KiB of memory", medians(|usage| usage.memory_kib), 32 << 10),
        ("tasks", medians(|usage| usage.tasks), 100),
        ("sockets", medians(|usage| usage.sockets), 60),
    ] {
        println!("{name} in each third: {figures:?}");
        assert!(figures[2] <= cap && (minutes < 10 || figures[2] <= figures[0] * 5 / 4), "{name} grew");
    }
}
