//! Gives ottla and other clients the same work against one Apache broker: `cargo xtask bench`.
//!
//! docs/performance.md has the method. Run nothing beside it.

mod drivers;
mod jobs;
mod report;

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command, time::Duration};

use clap::{Parser, builder::PossibleValuesParser};
use drivers::{BULK, CLIENTS, Driver, FLOOR, Figures, OTTLA, RELEASE, RELEASE_BULK};
use jobs::{JOBS, Job, Twist};
use ottla::{IsolationLevel, TopicPartition};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use support::{Kafka, Proxied, Result, output};
use tempfile::TempDir;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The clients to measure, if not all
    #[arg(long, num_args = 1.., value_parser = CLIENTS)]
    clients: Vec<String>,
    /// The jobs to run, if not all
    #[arg(long, num_args = 1.., value_parser = PossibleValuesParser::new(JOBS.map(|job| job.name)))]
    jobs: Vec<String>,
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Draw the CPU figures into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    bench: bool,
}

struct Stage {
    cluster: Proxied,
    folder: TempDir,
    drivers: Vec<(&'static str, Driver)>,
    filler: Driver,
    /// ottla measures latency and rebalances with a program of its own.
    waits: BTreeMap<&'static str, Driver>,
    rounds: usize,
}

#[tokio::main]
async fn main() -> Result {
    let options = Options::parse();
    let is_chosen =
        |chosen: &[String], name: &str| chosen.is_empty() || chosen.iter().any(|it| it == name);
    let (mut drivers, mut waits) = (Vec::new(), BTreeMap::new());
    for client in CLIENTS
        .into_iter()
        .filter(|client| is_chosen(&options.clients, client))
    {
        drivers.push((client, Driver::build(client)?));
        if [OTTLA, RELEASE].contains(&client) {
            waits.insert(client, Driver::example(client, "yardstick_waits")?);
        }
    }
    let filler = Driver::build(FLOOR)?;
    let folder = tempfile::tempdir()?;
    let stage = Stage {
        cluster: start_broker(&folder).await?,
        folder,
        drivers,
        filler,
        waits,
        rounds: options.rounds,
    };

    let mut rows = Vec::new();
    for job in JOBS.iter().filter(|job| is_chosen(&options.jobs, job.name)) {
        for mode in job.modes() {
            let row = report::Row {
                name: format!("{mode} {}", job.name),
                clients: stage.measure(job, mode).await?,
            };
            row.print();
            rows.push(row);
        }
    }
    options
        .chart
        .map_or(Ok(()), |file| Ok(fs::write(file, report::chart(&rows))?))
}

async fn start_broker(folder: &TempDir) -> Result<Proxied> {
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1 -out cert.pem";
    let key = output(
        Command::new("openssl")
            .args(request.split(' '))
            .args(["-keyout", "-"])
            .current_dir(folder),
    )
    .await;
    let store = folder.path().join("broker.pem");
    fs::write(
        &store,
        key + &fs::read_to_string(folder.path().join("cert.pem"))?,
    )?;
    let kafka = Kafka::builder()
        .steady()
        .jvm_flag("-XX:TieredStopAtLevel=4")
        .jvm_flag("-Xmx1g")
        .listener("SSL", "SSL")
        .set("ssl.keystore.type", "PEM")
        .set("ssl.keystore.location", store.display())
        .set("auto.create.topics.enable", false)
        .set("socket.send.buffer.bytes", -1)
        .set("socket.receive.buffer.bytes", -1);
    Ok(Proxied::start(kafka, 1, Duration::from_millis(20)).await)
}

impl Stage {
    /// Clients take turns within each round, so that a slow minute of the machine hits them all.
    /// Their order changes, since a run meets what the one before it has left the broker to do.
    async fn measure(&self, job: &Job, mode: &str) -> Result<Vec<(&'static str, Figures)>> {
        let bed = &self.cluster.bed;
        fs::write(self.folder.path().join("corpus"), job.corpus())?;
        let source = bed.topic("source", job.partitions).await;
        if mode == "consume" {
            self.filler.run(&self.arguments(
                &Job {
                    twist: Twist::None,
                    ..*job
                },
                "produce",
                &source,
                0,
                "multi",
            ))?;
        }
        let takes_part = |client| match client {
            OTTLA | RELEASE | "franz-go" => true,
            BULK | RELEASE_BULK => job.twist == Twist::None && mode == "produce",
            _ => job.twist == Twist::None,
        };
        let is_threaded = matches!(job.twist, Twist::EightTasks | Twist::Latency | Twist::Group);
        let mut runs = Vec::new();
        for (client, driver) in self
            .drivers
            .iter()
            .filter(|(client, _)| takes_part(*client))
        {
            let driver = match self.waits.get(client) {
                Some(waits) if ["latency", "group"].contains(&mode) => waits,
                _ => driver,
            };
            let runtimes = if is_threaded {
                &["multi"]
            } else {
                drivers::runtimes(client)
            };
            runs.extend(
                runtimes
                    .iter()
                    .map(|runtime| (*client, driver, *runtime, Some(Vec::new()))),
            );
        }
        let mut order = Vec::from_iter(0..runs.len());
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..self.rounds {
            order.shuffle(&mut rng);
            for &index in &order {
                let (client, driver, runtime, reports) = &mut runs[index];
                let Some(so_far) = reports else { continue };
                match self.run_once(job, mode, &source, driver, runtime).await {
                    Ok(figures) => so_far.push(figures),
                    Err(failure) => {
                        println!(
                            "{mode} {}: {client} failed on the {runtime} runtime: {failure}",
                            job.name
                        );
                        *reports = None;
                    }
                }
            }
        }
        bed.delete_topic(&source).await;
        let of_client = |runs: &[(&'static str, _, _, Option<Vec<Figures>>)]| {
            Some((
                runs[0].0,
                best_medians(runs.iter().filter_map(|run| run.3.as_deref()))?,
            ))
        };
        Ok(runs
            .chunk_by(|a, b| a.0 == b.0)
            .filter_map(of_client)
            .collect())
    }

    async fn run_once(
        &self,
        job: &Job,
        mode: &str,
        source: &str,
        driver: &Driver,
        runtime: &str,
    ) -> Result<Figures> {
        let (bed, warmup) = (&self.cluster.bed, job.records / 3);
        let topic = if mode == "consume" {
            source.into()
        } else {
            bed.topic("sink", job.partitions).await
        };
        let outcome = driver.run(&self.arguments(job, mode, &topic, warmup, runtime));
        let partitions =
            Vec::from_iter((0..job.partitions).map(|number| TopicPartition::new(&*topic, number)));
        let ends = bed
            .admin()
            .await
            .end_offsets(&partitions, IsolationLevel::ReadUncommitted)
            .await
            .all()?;
        if topic != source {
            bed.delete_topic(&topic).await;
        }
        let (mut figures, stored) = (outcome?, ends.values().sum::<i64>() as usize);
        match mode {
            "produce" if stored != warmup + job.records => {
                return Err(format!("the broker holds {stored} records").into());
            }
            "consume" if figures["sum"] != job.sum() => {
                return Err("it read other bytes than were written".into());
            }
            "produce" | "consume" => {}
            _ => return Ok(figures),
        }
        for (total, per_record) in [("cpu_s", "cpu_ns"), ("wall_s", "wall_ns")] {
            figures.insert(per_record.into(), figures[total] * 1e9 / job.records as f64);
        }
        Ok(figures)
    }

    fn arguments(
        &self,
        job: &Job,
        mode: &str,
        topic: &str,
        warmup: usize,
        runtime: &str,
    ) -> Vec<String> {
        let Job {
            size,
            codec,
            keys,
            partitions,
            records,
            ..
        } = job;
        let (bed, folder) = (&self.cluster.bed, self.folder.path().display());
        let (bootstrap, twist) = match job.twist {
            Twist::Delay => (self.cluster.bootstrap_servers.clone(), None),
            Twist::Tls => (
                bed.kafka().listener("SSL"),
                Some(format!("tls={folder}/cert.pem")),
            ),
            Twist::EightTasks => (bed.bootstrap_servers().into(), Some("tasks=8".into())),
            Twist::Defaults => (
                bed.bootstrap_servers().into(),
                Some("settings=default".into()),
            ),
            _ => (bed.bootstrap_servers().into(), None),
        };
        let words = format!(
            "mode={mode} bootstrap={bootstrap} topic={topic} partitions={partitions} codec={codec} size={size} \
             keys={keys} warmup={warmup} records={records} runtime={runtime}"
        );
        words
            .split(' ')
            .map(Into::into)
            .chain([format!("corpus={folder}/corpus")])
            .chain(twist)
            .collect()
    }
}

/// For each figure, the lower of the runtimes' medians. `None` if the client failed on both.
fn best_medians<'a>(runtimes: impl Iterator<Item = &'a [Figures]>) -> Option<Figures> {
    let mut best = BTreeMap::<String, f64>::new();
    for rounds in runtimes {
        for name in rounds.first()?.keys() {
            let mut values = Vec::from_iter(rounds.iter().map(|figures| figures[name]));
            let median = *values
                .select_nth_unstable_by(rounds.len() / 2, f64::total_cmp)
                .1;
            best.entry(name.clone())
                .and_modify(|best| *best = best.min(median))
                .or_insert(median);
        }
    }
    (!best.is_empty()).then_some(best)
}
