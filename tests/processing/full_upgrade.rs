//! Programs of each release beside those of the checkout: one group, and what they have stored.

use std::{
    collections::BTreeSet,
    future::pending,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use ottla::{Producer, Provenance, Record, Redrive, RedriveOutcome};
use support::{Bed, Process, Result, Signal, example, output, wait_until};
use xtask::released_programs;

use crate::{Load, Protocol, under_protocols, values};

/// The program as each release builds it.
fn released(program: &str) -> Vec<PathBuf> {
    static RELEASES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| released_programs::build().unwrap());
    RELEASES.iter().map(|it| it.join(program)).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "builds each release: cargo xtask test --full"]
async fn a_group_is_upgraded_and_rolled_back_with_each_record_done_once() -> Result {
    for sink in released("db_sink") {
        upgrade_and_roll_back(&sink).await?;
    }
    Ok(())
}

async fn upgrade_and_roll_back(released_sink: &Path) -> Result {
    under_protocols(Protocol::Cooperative, async |bed, protocol| {
        let folder = tempfile::tempdir()?;
        let mut group = Sinks::new(bed, protocol, folder.path()).await;
        let load = Load::start(bed, &group.topic).await?;
        for _ in 0..2 {
            group.join(Command::new(released_sink)).await?;
        }
        for is_upgrade in [true, true, false, false] {
            let program = match is_upgrade {
                true => example("db_sink"),
                false => Command::new(released_sink),
            };
            group.join(program).await?;
            group.stop_oldest().await?;
        }
        let written = Vec::from_iter(load.stop().await?);
        wait_until("all rows", async || {
            bed.committed(&group.topic).await == written.len() as i64
        })
        .await;
        assert_eq!(group.rows(), written, "{released_sink:?} {protocol:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
#[ignore = "builds each release: cargo xtask test --full"]
async fn transactions_that_a_release_prepared_are_committed() -> Result {
    for sink in released("two_phase_sink") {
        recover_after(&sink).await?;
    }
    Ok(())
}

async fn recover_after(released_sink: &Path) -> Result {
    let (bed, folder) = (Bed::apache().await, tempfile::tempdir()?);
    let topic = bed.topic("upgraded", 1).await;
    let checkpoint = folder.path().join("checkpoint");
    let arguments = [
        bed.bootstrap_servers(),
        &topic,
        checkpoint.to_str().unwrap(),
    ];

    let mut old = Process::spawn(Command::new(released_sink).args(arguments).arg("600000"));
    old.wait_for_line("prepared up to 200").await;
    old.signal(Signal::Kill);
    old.wait().await;
    let printed = output(example("two_phase_sink").args(arguments).arg("0")).await;

    assert_eq!(printed.matches("recovered: committed").count(), 2);
    let committed = values(&bed, &topic, "read_committed").await?;
    assert_eq!(committed, Vec::from_iter(0..1000));
    Ok(())
}

#[tokio::test]
#[ignore = "builds each release: cargo xtask test --full"]
async fn a_dead_letter_of_a_release_is_read_and_sent_back() -> Result {
    for writer in released("dead_letters") {
        send_back_the_letter_of(&writer).await?;
    }
    Ok(())
}

async fn send_back_the_letter_of(released_writer: &Path) -> Result {
    let bed = Bed::apache().await;
    let (topic, dead) = (bed.topic("orders", 1).await, bed.topic("dead", 1).await);
    let producer = Producer::builder(&bed.config()).connect().await?;
    let order = Record::new("paid").key("order-7").header("source", "web");
    let written = producer.send(&topic, order).await?.await?;
    output(Command::new(released_writer).args([bed.bootstrap_servers(), &topic, &dead])).await;

    let letters = bed.read_all(&dead, "read_committed").await;
    let origin = Provenance::of(&letters[0]).ok_or("no origin")?;
    assert_eq!(origin.topic_partition().topic(), topic);
    assert_eq!(origin.offset(), 0);
    assert_eq!(origin.timestamp(), Some(written.timestamp()));
    assert_eq!(origin.group(), Some(&*topic));
    assert!(origin.error().unwrap().contains("the row is bad"));

    let report = Redrive::new(&bed.config(), &dead).run(pending::<()>());
    assert_eq!(report.await?.count(RedriveOutcome::Sent), 1);
    let again = &bed.read_all(&topic, "read_committed").await[1];
    assert_eq!(again.key(), Some(&b"order-7"[..]));
    assert_eq!(again.value(), Some(&b"paid"[..]));
    assert_eq!(again.headers().next().unwrap().value(), Some(&b"web"[..]));
    Ok(())
}

/// Instances of `db_sink` on one database, the oldest first.
struct Sinks<'a> {
    bed: &'a Bed,
    protocol: Protocol,
    topic: String,
    database: PathBuf,
    members: Vec<(String, Process)>,
}

impl<'a> Sinks<'a> {
    async fn new(bed: &'a Bed, protocol: Protocol, folder: &Path) -> Self {
        Self {
            bed,
            protocol,
            topic: bed.topic("upgraded", 6).await,
            database: folder.join("sink.db"),
            members: Vec::new(),
        }
    }

    async fn join(&mut self, mut program: Command) -> Result {
        let client_id = self.bed.unique("sink");
        program.args(["--bootstrap-server", self.bed.bootstrap_servers()]);
        program.args(["--topic", &self.topic, "--group", &self.topic]);
        program
            .args(["--delay-ms", "20", "--db"])
            .arg(&self.database);
        program.args(["-X", &format!("client.id={client_id}")]);
        for setting in self.protocol.properties(self.bed).lines() {
            program.args(["-X", setting]);
        }
        self.members.push((client_id, Process::spawn(&mut program)));
        self.settle().await
    }

    async fn stop_oldest(&mut self) -> Result {
        let (_, mut process) = self.members.remove(0);
        process.signal(Signal::Term);
        assert!(process.wait().await.success(), "{}", process.stderr());
        self.settle().await
    }

    /// Waits until every member has its share of the partitions, and each partition has moved since.
    async fn settle(&self) -> Result {
        let admin = self.bed.admin().await;
        let expected = BTreeSet::from_iter(self.members.iter().map(|(id, _)| id.as_str()));
        wait_until("the group to settle", async || {
            let Ok(groups) = admin.describe_groups([&self.topic]).await.all() else {
                return false;
            };
            let members = groups[&self.topic].members().iter();
            let owners = members.filter(|member| member.assignment().len() * expected.len() == 6);
            BTreeSet::from_iter(owners.map(|member| member.client_id())) == expected
        })
        .await;
        let before = BTreeSet::from_iter(self.rows());
        wait_until("rows of each partition", async || {
            let new = self.rows().into_iter().filter(|row| !before.contains(row));
            BTreeSet::from_iter(new.map(|(partition, _)| partition)).len() == 6
        })
        .await;
        Ok(())
    }

    fn rows(&self) -> Vec<(i64, i64)> {
        crate::sink_rows(&self.database).unwrap_or_default()
    }
}
