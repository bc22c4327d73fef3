//! Gives ottla and other clients the same work against Apache's brokers: `cargo xtask bench`.
//!
//! docs/performance.md has the method. Run nothing beside it.

mod drivers;
mod jobs;
mod report;
mod share;

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command, time::Duration};

use clap::{Parser, builder::PossibleValuesParser};
use drivers::{CLIENTS, Driver, FLOOR, Figures, METERED, OTTLA, RELEASE};
use jobs::{JOBS, Job, Peers, Route};
use ottla::{IsolationLevel, TopicPartition};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use support::{Kafka, Proxied, Result, output};
use tempfile::TempDir;

const LOGIN: (&str, &str) = ("bench", "bench-secret");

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
    /// These two fill the topics that consumers read.
    floor: Driver,
    ottla: Driver,
    /// ottla measures latency and rebalances with a program of its own.
    waits: Driver,
    rounds: usize,
}

#[tokio::main]
async fn main() -> Result {
    let options = Options::parse();
    let is_chosen =
        |chosen: &[String], name: &str| chosen.is_empty() || chosen.iter().any(|it| it == name);
    let mut drivers = Vec::new();
    for client in CLIENTS
        .into_iter()
        .filter(|client| is_chosen(&options.clients, client))
    {
        drivers.push((client, Driver::build(client)?));
    }
    let (floor, ottla) = (Driver::build(FLOOR)?, Driver::build(OTTLA)?);
    let waits = Driver::example(OTTLA, "yardstick_waits")?;
    let folder = tempfile::tempdir()?;
    let mut stage = Stage {
        cluster: start_brokers(&folder, 1).await?,
        folder,
        drivers,
        floor,
        ottla,
        waits,
        rounds: options.rounds,
    };

    let mut rows = Vec::new();
    for job in JOBS.iter().filter(|job| is_chosen(&options.jobs, job.name)) {
        // Idle brokers take CPU too, so only one cluster runs at a time.
        let brokers = if job.route == Route::ThreeBrokers {
            3
        } else {
            1
        };
        if stage.cluster.bed.kafka().ids().count() != brokers as usize {
            stage.cluster = start_brokers(&stage.folder, brokers).await?;
        }
        for mode in job.modes {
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

async fn start_brokers(folder: &TempDir, count: i32) -> Result<Proxied> {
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
    let module = "org.apache.kafka.common.security.plain.PlainLoginModule";
    let users = format!(r#"{module} required user_{}="{}";"#, LOGIN.0, LOGIN.1);
    let kafka = Kafka::builder()
        .steady()
        .jvm_flag("-XX:TieredStopAtLevel=4")
        .jvm_flag("-Xmx1g")
        .listener("SSL", "SSL")
        .listener("SASL", "SASL_SSL")
        .set("sasl.enabled.mechanisms", "PLAIN")
        .set("listener.name.sasl.plain.sasl.jaas.config", users)
        .set("ssl.keystore.type", "PEM")
        .set("ssl.keystore.location", store.display())
        .set("auto.create.topics.enable", false)
        .set("socket.send.buffer.bytes", -1)
        .set("socket.receive.buffer.bytes", -1);
    Ok(Proxied::start(kafka, count, Duration::from_millis(20)).await)
}

impl Stage {
    /// Clients take turns within each round, so that a slow minute of the machine hits them all.
    /// Their order changes, since a run meets what the one before it has left the broker to do.
    async fn measure(&self, job: &Job, mode: &str) -> Result<Vec<(&'static str, Figures)>> {
        let bed = &self.cluster.bed;
        fs::write(self.folder.path().join("corpus"), job.corpus())?;
        let source = bed.topic("source", job.partitions).await;
        if reads_source(mode) {
            self.fill(job, &source)?;
        }
        let mut runs = Vec::new();
        for (client, driver) in self.entrants(job, mode) {
            let runtimes = match job.needs_threads() {
                true => &["multi"],
                false => drivers::runtimes(client),
            };
            for runtime in runtimes {
                runs.push((client, driver.clone(), *runtime, Some(Vec::new())));
            }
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

    /// The floor's batches are full, and the same in every run. It has no headers and no replicas.
    fn fill(&self, job: &Job, topic: &str) -> Result {
        let is_plain = !job.arguments.contains("headers=") && job.route != Route::ThreeBrokers;
        let (driver, arguments) = match is_plain {
            true => (&self.floor, ""),
            false => (&self.ottla, job.arguments),
        };
        let direct = Job {
            route: Route::Direct,
            arguments,
            ..*job
        };
        driver.run(&self.arguments(&direct, "produce", topic, 0, "multi"))?;
        Ok(())
    }

    fn entrants(&self, job: &Job, mode: &str) -> Vec<(&'static str, Driver)> {
        let mut entrants = Vec::new();
        for &(client, ref driver) in &self.drivers {
            let takes_part = match client {
                OTTLA | METERED | "franz-go" => true,
                // The last release's driver would pass over the arguments that it does not know.
                FLOOR | RELEASE => job.peers == Peers::AllAndTheFloor,
                "java" => job.peers != Peers::FranzGo,
                _ => matches!(job.peers, Peers::All | Peers::AllAndTheFloor),
            };
            let driver = match mode {
                "latency" | "group" if client == METERED => continue,
                "latency" | "group" if client == OTTLA => &self.waits,
                _ => driver,
            };
            if takes_part {
                entrants.push((client, driver.clone()));
            }
            for &(name, own_mode, argument) in job.variants {
                if client == OTTLA && own_mode == mode {
                    entrants.push((name, driver.with(argument)));
                }
            }
        }
        entrants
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
        let topic = if reads_source(mode) {
            source.into()
        } else {
            bed.topic("sink", job.partitions).await
        };
        let partitions =
            Vec::from_iter((0..job.partitions).map(|number| TopicPartition::new(&*topic, number)));
        let arguments = self.arguments(job, mode, &topic, warmup, runtime);
        let outcome = match mode {
            "share" => share::run(bed, driver, arguments, &partitions).await,
            _ => driver.run(&arguments),
        };
        let ends = bed
            .admin()
            .await
            .end_offsets(&partitions, IsolationLevel::ReadUncommitted)
            .await
            .all()?;
        // Markers take offsets too.
        let stored = match job.arguments.contains("transaction=") {
            true => bed.read_all(&topic, "read_committed").await.len(),
            false => ends.values().sum::<i64>() as usize,
        };
        if topic != source {
            bed.delete_topic(&topic).await;
        }
        let mut figures = outcome?;
        match mode {
            "produce" if stored != warmup + job.records => {
                return Err(format!("the broker holds {stored} records").into());
            }
            "consume" | "share" if figures["sum"] != job.sum() => {
                return Err("it read other bytes than were written".into());
            }
            "produce" | "consume" | "share" => {}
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
        let tls = format!("tls={folder}/cert.pem");
        let (bootstrap, security) = match job.route {
            Route::Direct | Route::ThreeBrokers => (bed.bootstrap_servers().into(), vec![]),
            Route::Delayed => (self.cluster.bootstrap_servers.clone(), vec![]),
            Route::Tls => (bed.kafka().listener("SSL"), vec![tls]),
            Route::TlsAndSasl => {
                let login = format!("login={}:{}", LOGIN.0, LOGIN.1);
                (bed.kafka().listener("SASL"), vec![tls, login])
            }
        };
        let words = format!(
            "mode={mode} bootstrap={bootstrap} topic={topic} partitions={partitions} codec={codec} size={size} \
             keys={keys} warmup={warmup} records={records} runtime={runtime}"
        );
        words
            .split(' ')
            .chain(job.arguments.split_whitespace())
            .map(Into::into)
            .chain([format!("corpus={folder}/corpus")])
            .chain(security)
            .collect()
    }
}

fn reads_source(mode: &str) -> bool {
    ["consume", "share"].contains(&mode)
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
