//! The processor and the exactly-once loop in separate processes on Apache's brokers, through
//! stalls and kills.

mod failures;
mod full_upgrade;
mod instance;
mod load;
mod member;
mod monitoring;
mod postgres;
mod share;
mod starts;
mod state;

use std::{collections::BTreeSet, path::Path, time::Duration};

use futures_util::future::try_join_all;
use member::{CAP, CONCURRENCY, Member};
use ottla::{Producer, Record};
use support::{Bed, Kafka, Process, Result, Signal, example, full, kafka_at_least, wait_until};
use tokio::{sync::oneshot, task::JoinHandle};

const COMMIT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Eager,
    Cooperative,
    Consumer,
}

impl Protocol {
    /// All three in the full run, and otherwise `usual`.
    fn to_test(usual: Self) -> Vec<Self> {
        let usable = |protocol: &Self| *protocol != Self::Consumer || kafka_at_least(4, 0);
        let all = [usual, Self::Eager, Self::Cooperative, Self::Consumer]
            .into_iter()
            .enumerate();
        let all = all
            .filter(|&(place, protocol)| place == 0 || protocol != usual)
            .map(|(_, protocol)| protocol);
        all.filter(usable)
            .take(if full() { 3 } else { 1 })
            .collect()
    }

    /// Under the consumer protocol this is the test brokers' setting.
    fn session_ms(self) -> u64 {
        if self == Self::Consumer { 10_000 } else { 6000 }
    }

    fn properties(self, bed: &Bed) -> String {
        let classic = format!(
            "session.timeout.ms={}\nheartbeat.interval.ms=300",
            self.session_ms()
        );
        let membership = match self {
            Self::Eager => format!("{classic}\npartition.assignment.strategy=range"),
            Self::Cooperative => {
                format!("{classic}\npartition.assignment.strategy=cooperative-sticky")
            }
            Self::Consumer => "group.protocol=consumer".to_owned(),
        };
        let (servers, commit_ms) = (bed.bootstrap_servers(), COMMIT_INTERVAL.as_millis());
        format!(
            "bootstrap.servers={servers}\nauto.offset.reset=earliest\nmax.poll.interval.ms=4000\n\
             auto.commit.interval.ms={commit_ms}\n{membership}"
        )
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn the_incident_causes_no_eviction_and_no_duplicate() -> Result {
    member::run_if_asked().await?;
    under_protocols(Protocol::Cooperative, async |bed, protocol| {
        let mut run = Run::start(bed, protocol, 6, Duration::from_secs(60)).await?;
        run.add_members(3).await;
        let stall = format!("stall {}", protocol.session_ms() + 1500);
        // First in a stable group, then while each member in turn is replaced.
        for leaver in [None, Some(0), Some(1), Some(2)] {
            for member in run.running() {
                member.hold_up(&stall).await;
            }
            if let Some(leaver) = leaver {
                run.spawn();
                run.members[leaver].terminate().await;
            }
            run.all_work().await;
        }
        let outcome = run.finish().await?;
        assert_eq!(outcome.repeats, [], "{protocol:?}");
        assert_eq!(outcome.reported, [] as [Vec<i64>; 0], "{protocol:?}");
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn past_the_drain_deadline_only_the_reported_records_repeat() -> Result {
    under_protocols(Protocol::Consumer, async |bed, protocol| {
        let mut run = Run::start(bed, protocol, 2, Duration::from_secs(5)).await?;
        // With the note, nothing that overtook would repeat at all.
        run.settings = "ack.commit.finished.offsets=false";
        run.add_members(1).await;
        run.members[0].hold_up("stick-two").await;
        wait_until("both partitions to stick", async || {
            run.members[0].said("held").len() == 2
        })
        .await;
        run.spawn();
        run.members[1].works(1).await;
        assert!(
            !run.members[0].said("may repeat").is_empty(),
            "{protocol:?}: the handover did not wait"
        );
        run.members[0].0.write_line("free");
        run.all_work().await;

        // The same on the way out.
        run.members[1].hold_up("stick").await;
        run.members[1].terminate().await;
        assert_eq!(run.members[1].said("may repeat").len(), 1, "{protocol:?}");

        let outcome = run.finish().await?;
        assert!(
            !outcome.repeats.is_empty(),
            "{protocol:?}: nothing overtook the stuck records"
        );
        for (partition, offset) in outcome.repeats {
            let reported = outcome
                .reported
                .iter()
                .any(|span| span[0] == partition && (span[1]..=span[2]).contains(&offset));
            assert!(
                reported,
                "{protocol:?}: {partition}@{offset} repeated outside {:?}",
                outcome.reported
            );
        }
        // Alone, the handover in two rounds, and alone again.
        assert!(
            outcome.most_rebalances <= 4,
            "{protocol:?}: {} rebalances",
            outcome.most_rebalances
        );
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn after_a_kill_nothing_repeats_that_overtook_a_stuck_record_long_before() -> Result {
    under_protocols(Protocol::Eager, async |bed, protocol| {
        let mut run = Run::start(bed, protocol, 2, Duration::from_secs(60)).await?;
        run.add_members(2).await;
        run.members[0].hold_up("stick").await;
        let stuck = run.members[0].said("held")[0][1];
        // That is many commit intervals after this member has reached the cap.
        run.members[1].works(CAP * 4).await;
        run.members[0].kill().await;
        let done = run.members[0].said("done");
        let overtook = done.iter().filter(|line| line[1] > stuck).count();
        assert!(
            (CAP / 2..CAP).contains(&overtook),
            "{protocol:?}: {overtook}"
        );
        assert_eq!(run.finish().await?.repeats, [], "{protocol:?}");
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka: cargo xtask test"]
async fn exactly_once_holds_through_kills_and_a_broker_restart() -> Result {
    let bed = Bed::start(Kafka::builder().brokers(1)).await;
    for protocol in Protocol::to_test(Protocol::Cooperative) {
        let (input, output) = (bed.topic("input", 4).await, bed.topic("output", 2).await);
        let counts = format!("{output}-counts");
        bed.create_topic(&counts, 1, &[]).await;
        let load = Load::start(&bed, &input).await?;
        let spawn = |slot: usize| {
            let properties = format!(
                "{}\ntransactional.id={input}-{slot}",
                protocol.properties(&bed)
            );
            Member::spawn(&format!("exactly-once {input} {output}"), &properties)
        };
        let mut members = [spawn(0), spawn(1)];
        for round in 0..3 {
            let slot = round % 2;
            members[slot].works(20).await;
            match round {
                0 => members[slot].hold_up("stick").await,
                1 => {
                    restart_broker_in_open_transactions(&bed, &mut members).await;
                    members[slot].works(20).await;
                }
                // A zombie: it wakes in its transaction after its partitions have gone to the other
                // member.
                _ => {
                    members[slot].hold_up("stall 6000").await;
                    members[slot].works(100).await;
                }
            }
            members[slot].kill().await;
            members[slot] = spawn(slot);
        }
        let written = load.stop().await?;
        let inputs = written.len();
        wait_until("all input to be committed", async || {
            bed.committed(&input).await == inputs as i64
        })
        .await;
        for member in &mut members {
            member.kill().await;
        }
        // A count in each partition's state gives each record's offset plus one.
        let mut expected_counts = Vec::from_iter(written.iter().map(|(_, offset)| offset + 1));
        expected_counts.sort_unstable();
        let expected_copies = Vec::from_iter(0..inputs as i64);
        for (topic, expected) in [(&output, expected_copies), (&counts, expected_counts)] {
            let found = values(&bed, topic, "read_committed").await?;
            if found != expected {
                bed.kafka().keep_files(topic)?;
            }
            assert_eq!(
                found, expected,
                "{protocol:?}: see target/kept-brokers/{topic}"
            );
        }
        assert!(
            values(&bed, &output, "read_uncommitted").await?.len() > inputs,
            "{protocol:?}: nothing was aborted"
        );
    }
    Ok(())
}

/// A lone broker that is killed while it writes a transaction's markers can lose some of them:
/// docs/reliability.md has that limit. So no transaction may be ending.
async fn restart_broker_in_open_transactions(bed: &Bed, members: &mut [Member]) {
    for member in &mut *members {
        member.works(20).await;
    }
    for member in &mut *members {
        member.hold_up("stick").await;
    }
    wait_until("the last markers", async || {
        let mut list = support::tool("TransactionsCommand");
        list.args(["--bootstrap-server", bed.bootstrap_servers(), "list"]);
        let states = support::output(&mut list).await;
        states.contains("Ongoing") && !states.contains("Prepare")
    })
    .await;
    bed.kafka().kill(1);
    for member in members {
        member.0.write_line("free");
    }
    bed.restart(1).await;
}

async fn db_sink_inserts_each_record_once_through_a_restart(bed: Bed) -> Result {
    let (topic, folder) = (bed.topic("rows", 4).await, tempfile::tempdir()?);
    let file = folder.path().join("sink.db");
    let flags = format!(
        "--topic {topic} --group {topic} --concurrency 8 --delay-ms 20 -X heartbeat.interval.ms=300"
    );
    let spawn = || {
        let mut command = example("db_sink");
        command
            .args(["--bootstrap-server", bed.bootstrap_servers()])
            .args(flags.split(' '))
            .arg("--db")
            .arg(&file);
        Process::spawn(&mut command)
    };
    let rows = || sink_rows(&file);
    let load = Load::start(&bed, &topic).await?;
    let mut first = spawn();
    wait_until("some rows", async || {
        rows().is_ok_and(|rows| rows.len() > 100)
    })
    .await;
    let mut second = spawn();
    first.signal(Signal::Term);
    assert!(first.wait().await.success(), "{}", first.stderr());
    let so_far = rows()?.len();
    wait_until("more rows", async || {
        rows().is_ok_and(|rows| rows.len() > so_far)
    })
    .await;
    let written = Vec::from_iter(load.stop().await?);
    wait_until("all rows", async || {
        bed.committed(&topic).await == written.len() as i64
    })
    .await;
    second.signal(Signal::Term);
    assert!(second.wait().await.success(), "{}", second.stderr());
    assert_eq!(rows()?, written);
    Ok(())
}

support::behaviour!(db_sink_inserts_each_record_once_through_a_restart);

/// The partition and offset of each row that `db_sink` has inserted, sorted.
fn sink_rows(file: &Path) -> rusqlite::Result<Vec<(i64, i64)>> {
    let db = rusqlite::Connection::open(file)?;
    let mut query = db.prepare(r#"SELECT "partition", "offset" FROM records ORDER BY 1, 2"#)?;
    query.query_map([], |row| row.try_into())?.collect()
}

/// The protocols run side by side, since the scenarios mostly wait.
async fn under_protocols(
    usual: Protocol,
    scenario: impl AsyncFn(&Bed, Protocol) -> Result,
) -> Result {
    let bed = Bed::apache().await;
    try_join_all(
        Protocol::to_test(usual)
            .into_iter()
            .map(|protocol| scenario(&bed, protocol)),
    )
    .await
    .map(drop)
}

/// A group of processors under load.
struct Run {
    bed: Bed,
    topic: String,
    role: String,
    protocol: Protocol,
    settings: &'static str,
    load: Option<Load>,
    members: Vec<Member>,
}

struct Outcome {
    /// Partition and offset, once for each time that a record was finished again.
    repeats: Vec<(i64, i64)>,
    /// Partition, first and last offset.
    reported: Vec<Vec<i64>>,
    most_rebalances: i64,
}

impl Run {
    async fn start(
        bed: &Bed,
        protocol: Protocol,
        partitions: i32,
        drain: Duration,
    ) -> Result<Self> {
        let topic = bed.topic("work", partitions).await;
        let (role, load) = (
            format!("processor {topic} {}", drain.as_millis()),
            Load::start(bed, &topic).await?,
        );
        Ok(Self {
            bed: bed.clone(),
            topic,
            role,
            protocol,
            settings: "",
            load: Some(load),
            members: Vec::new(),
        })
    }

    fn spawn(&mut self) {
        let properties = format!("{}\n{}", self.protocol.properties(&self.bed), self.settings);
        self.members.push(Member::spawn(&self.role, &properties));
    }

    async fn add_members(&mut self, count: usize) {
        (0..count).for_each(|_| self.spawn());
        self.all_work().await;
    }

    fn running(&mut self) -> Vec<&mut Member> {
        self.members
            .iter_mut()
            .filter_map(|member| member.0.is_running().then_some(member))
            .collect()
    }

    /// More than the calls that a stall can have held up, so that the member has also polled again.
    async fn all_work(&mut self) {
        for member in self.running() {
            member.works(CONCURRENCY * 4).await;
        }
    }

    /// Lets the group catch up and stops it. Nothing may be lost, nobody evicted, and no commit may
    /// have failed.
    async fn finish(mut self) -> Result<Outcome> {
        let written = self.load.take().unwrap().stop().await?;
        wait_until("the group to catch up", async || {
            self.bed.committed(&self.topic).await == written.len() as i64
        })
        .await;
        let mut most_rebalances = 0;
        for member in &mut self.members {
            if member.0.is_running() {
                member.terminate().await;
            }
            for figures in member.said("figures") {
                let [lost, failed, commits, rebalances] = figures[..] else {
                    panic!("{figures:?}")
                };
                assert!(
                    lost == 0 && failed == 0 && commits > 0,
                    "{:?}: {figures:?}\n{}",
                    self.protocol,
                    member.0.stderr()
                );
                most_rebalances = most_rebalances.max(rebalances);
            }
        }
        let mut finished = BTreeSet::new();
        let done = self
            .members
            .iter()
            .flat_map(|member| member.said("done"))
            .map(|line| (line[0], line[1]));
        let repeats = done.filter(|&record| !finished.insert(record)).collect();
        assert!(
            finished == written,
            "{:?}: lost {:?}",
            self.protocol,
            written.difference(&finished)
        );
        let reported = self
            .members
            .iter()
            .flat_map(|member| member.said("may repeat"))
            .collect();
        Ok(Outcome {
            repeats,
            reported,
            most_rebalances,
        })
    }
}

/// Writes 0, 1, 2 and so on over many keys, 250 a second at most.
struct Load {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<BTreeSet<(i64, i64)>>>,
}

impl Load {
    async fn start(bed: &Bed, topic: &str) -> Result<Self> {
        let (producer, topic) = (
            Producer::builder(&bed.config()).connect().await?,
            topic.to_owned(),
        );
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let mut deliveries = Vec::new();
            while stopped.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                for _ in 0..25 {
                    let (value, key) = (
                        deliveries.len().to_string(),
                        (deliveries.len() % 500).to_string(),
                    );
                    deliveries.push(producer.send(&topic, Record::new(&value).key(&key)).await?);
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let written = try_join_all(deliveries).await?;
            Ok(written
                .iter()
                .map(|at| (at.partition().into(), at.offset().unwrap()))
                .collect())
        });
        Ok(Self { stop, task })
    }

    /// The partition and offset of every record.
    async fn stop(self) -> Result<BTreeSet<(i64, i64)>> {
        let _ = self.stop.send(());
        self.task.await?
    }
}

/// Every value in `topic`, sorted.
async fn values(bed: &Bed, topic: &str, isolation: &str) -> Result<Vec<i64>> {
    let mut values = Vec::new();
    for record in bed.read_all(topic, isolation).await {
        values.push(record.value_as::<&str>()?.parse()?);
    }
    values.sort_unstable();
    Ok(values)
}
