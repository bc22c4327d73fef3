//! `examples/postgres_sink.rs` on a real PostgreSQL, on a bad day.

use std::{
    collections::BTreeSet,
    fs,
    net::TcpListener,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use deadpool_postgres::tokio_postgres::{self, Client, NoTls};
use ottla::{Producer, Record};
use support::{Bed, Process, Result, Signal, example, output, wait_for, wait_until};
use tempfile::TempDir;
use tokio::{sync::oneshot, time::sleep};

use crate::instance::wait_for_commits;

const OUTAGE: Duration = Duration::from_secs(30);

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka and PostgreSQL: cargo xtask test --full"]
async fn full_the_sink_keeps_every_good_row_and_its_dead_letters_are_the_poison() -> Result {
    let (bed, mut postgres) = (Bed::apache().await, Postgres::create().await?);
    let topic = bed.topic("payments", 6).await;
    let dead = format!("{topic}-dead");
    bed.create_topic(&dead, 1, &[]).await;
    let properties = postgres.folder.path().join("client.properties");
    let settings =
        "auto.offset.reset=earliest\nsession.timeout.ms=10000\nheartbeat.interval.ms=500";
    let servers = bed.bootstrap_servers();
    fs::write(
        &properties,
        format!("bootstrap.servers={servers}\n{settings}"),
    )?;
    let address = postgres.address();
    let spawn = || {
        Process::spawn(
            example("postgres_sink")
                .arg(&properties)
                .args([&address, &topic]),
        )
    };
    let (stop, stopped) = oneshot::channel();
    let producer = Producer::builder(&bed.config()).connect().await?;
    let load = tokio::spawn(pay(producer, topic.clone(), stopped));

    let mut sinks = vec![spawn(), spawn()];
    postgres.gets_more_rows().await;
    postgres.crash().await;
    sleep(OUTAGE / 2).await;
    replace(&mut sinks, spawn()).await;
    sleep(OUTAGE / 2).await;
    postgres.start().await;
    // The rest of the deploy meets the backlog, most of all that of the hot key.
    for _ in 0..2 {
        postgres.gets_more_rows().await;
        replace(&mut sinks, spawn()).await;
    }
    postgres.gets_more_rows().await;
    assert!(sinks.iter_mut().all(Process::is_running));
    sinks.remove(0).signal(Signal::Kill);
    sinks.push(spawn());
    postgres.gets_more_rows().await;

    drop(stop);
    let (good, poison) = load.await??;
    wait_for_commits(&bed, &format!("{topic}-sink"), good.len() + poison.len()).await;
    let rows = postgres
        .connect()
        .await
        .query("SELECT id FROM payments", &[])
        .await?;
    assert!(BTreeSet::from_iter(rows.iter().map(|row| row.get::<_, String>(0))) == good);
    let mut letters = BTreeSet::new();
    for letter in bed.read_all(&dead, "read_committed").await {
        letters.insert(letter.value_as::<String>()?);
    }
    assert_eq!(letters, poison);
    println!("{} rows and {} dead letters", good.len(), poison.len());
    Ok(())
}

/// One step of a rolling deploy.
async fn replace(sinks: &mut Vec<Process>, new: Process) {
    sinks.push(new);
    let mut old = sinks.remove(0);
    old.signal(Signal::Term);
    assert!(old.wait().await.success(), "{}", old.stderr());
    assert!(!old.stderr().contains("may repeat"), "{}", old.stderr());
}

/// Up to 500 payments a second, a tenth of them for one account. Gives the ids of the good ones,
/// and the values of the others.
async fn pay(
    producer: Producer,
    topic: String,
    mut stopped: oneshot::Receiver<()>,
) -> Result<(BTreeSet<String>, BTreeSet<String>)> {
    let (mut good, mut poison) = (BTreeSet::new(), BTreeSet::new());
    for number in 0.. {
        let id = format!("p-{number}");
        let value = match number % 700 {
            130 => format!("{id} -5"),
            361 => format!("{id} lots"),
            _ => format!("{id} 250"),
        };
        let account = if number % 10 == 0 { 0 } else { number % 997 }.to_string();
        drop(
            producer
                .send(&topic, Record::new(&value).key(&account))
                .await?,
        );
        if value.ends_with(" 250") {
            good.insert(id);
        } else {
            poison.insert(value);
        }
        if number % 50 == 0 {
            sleep(Duration::from_millis(100)).await;
            if stopped.try_recv() != Err(oneshot::error::TryRecvError::Empty) {
                break;
            }
        }
    }
    producer.close().await?;
    Ok((good, poison))
}

struct Postgres {
    server: Option<Process>,
    folder: TempDir,
    port: u16,
}

impl Postgres {
    async fn create() -> Result<Self> {
        let mut postgres = Self {
            server: None,
            folder: tempfile::tempdir()?,
            port: TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(),
        };
        if fs::metadata(postgres.folder.path())?.uid() == 0 {
            std::os::unix::fs::chown(postgres.folder.path(), Some(NOBODY), Some(NOBODY))?;
        }
        let arguments = ["--no-sync", "--auth=trust", "--username=shop", "data"];
        output(postgres.command("initdb").args(arguments)).await;
        postgres.start().await;
        let table = "CREATE TABLE payments \
                     (id text PRIMARY KEY, account text, cents bigint CHECK (cents > 0))";
        postgres.connect().await.execute(table, &[]).await?;
        Ok(postgres)
    }

    /// Debian keeps the server's programs off the PATH.
    fn command(&self, program: &str) -> Command {
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
        let debians = versions.map(|version| version.unwrap().path().join("bin").join(program));
        let mut command = Command::new(debians.max().unwrap_or(PathBuf::from(program)));
        let owner = fs::metadata(self.folder.path()).unwrap();
        command.current_dir(self.folder.path());
        command.uid(owner.uid()).gid(owner.gid());
        command
    }

    async fn start(&mut self) {
        let flags = format!(
            "-D data -h 127.0.0.1 -p {} -c unix_socket_directories=",
            self.port
        );
        self.server = Some(Process::spawn(
            self.command("postgres").args(flags.split(' ')),
        ));
        self.connect().await;
    }

    /// It ends all sessions at once, and must recover at its next start.
    async fn crash(&mut self) {
        let flags = ["stop", "-D", "data", "--mode=immediate"];
        output(self.command("pg_ctl").args(flags)).await;
        self.server.take().unwrap().wait().await;
    }

    fn address(&self) -> String {
        format!(
            "host=127.0.0.1 port={} user=shop dbname=postgres",
            self.port
        )
    }

    async fn connect(&self) -> Client {
        let address = self.address();
        let attempt = async || tokio_postgres::connect(&address, NoTls).await.ok();
        let (client, connection) = wait_for("PostgreSQL", attempt).await;
        tokio::spawn(connection);
        client
    }

    async fn gets_more_rows(&self) {
        let client = self.connect().await;
        let rows = async || {
            let row = client.query_one("SELECT count(*) FROM payments", &[]).await;
            row.unwrap().get::<_, i64>(0)
        };
        let before = rows().await;
        wait_until("more rows", async || rows().await > before + 1500).await;
    }
}
