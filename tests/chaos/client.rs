//! One client process under chaos. It plays every kind of client at once, and prints what each does
//! and sees.

use std::{
    env, fs,
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use ottla::{
    BoxError, Config, Consumer, ConsumerEvent, Delivery, Error, ErrorKind, ExactlyOnce, Order,
    Output, OwnedRecord, Processor, Producer, Rebalance, RebalanceListener, Record, Records,
    Recovery, Result, TopicPartition,
};
use serde::{Deserialize, Serialize};
use support::history::{Event, Partition};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::sleep,
};

pub const INPUT: &str = "in";
pub const OUTPUT: &str = "out";
/// Every group reads it too, and it is deleted for good. Its records are not in the history.
pub const DOOMED: &str = "doomed";
pub const POLLERS: &str = "pollers";
pub const WORKERS: &str = "workers";
pub const COPIERS: &str = "copiers";

/// Holds the bootstrap list, the slot, and a number that no other process of the run has.
pub const SCRIPT: &str = "OTTLA_TEST_CHAOS_CLIENT";

/// Input lines: the writers end at the first, and everything at the second.
pub const QUIET: &str = "quiet";
pub const STOP: &str = "stop";

const PACE: Duration = Duration::from_millis(50);

/// A line of output, which follows the time since 1970.
#[derive(Serialize, Deserialize)]
pub enum Line {
    Event(Event),
    Usage(Usage),
    /// One life of a client.
    Starts(u64),
    Ends(u64),
    /// The whole process has not run since this time.
    Paused(Duration),
    /// What a life ended with.
    Failure {
        error: String,
        may_follow_hindrance: bool,
    },
    WritersEnded,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub memory_kib: usize,
    pub tasks: usize,
    pub sockets: usize,
}

static LAST_ID: AtomicU64 = AtomicU64::new(0);
static IS_QUIET: AtomicBool = AtomicBool::new(false);
static STOPPED: LazyLock<tokio::sync::SetOnce<()>> = LazyLock::new(Default::default);

pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap()
}

fn say(line: Line) {
    println!("{}", serde_json::to_string(&(now(), line)).unwrap());
}

fn note(event: Event) {
    say(Line::Event(event));
}

fn note_event(consumer: u64, event: ConsumerEvent) {
    match event {
        ConsumerEvent::PartitionsLost { partitions, .. } => {
            partitions.iter().for_each(|partition| {
                note(Event::Forfeited {
                    consumer,
                    partition: plain(partition),
                })
            });
        }
        ConsumerEvent::CommitFailed { .. } => note(Event::CommitFailed { consumer }),
        _ => {}
    }
}

fn next_id() -> u64 {
    LAST_ID.fetch_add(1, Relaxed)
}

/// In a child, plays the clients and never returns.
pub async fn run_if_asked() {
    let Ok(script) = env::var(SCRIPT) else { return };
    let [servers, slot, life] = script.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{script}")
    };
    LAST_ID.store(life.parse::<u64>().unwrap() << 32, Relaxed);
    let config = Config::new(servers)
        .set("request.timeout.ms", 2000)
        .set("delivery.timeout.ms", 4000)
        .set("socket.connection.setup.timeout.ms", 2000)
        .set("transaction.timeout.ms", 20_000)
        .set("auto.offset.reset", "earliest")
        .set("auto.commit.interval.ms", 500)
        .set("isolation.level", "read_committed");
    // A broker that is cut off answers fetches without an error, so only a routine refresh leads
    // away from it.
    let reader = config.clone().set("metadata.max.age.ms", 3000);
    let classic = |assignor| {
        let config = reader
            .clone()
            .set("partition.assignment.strategy", assignor);
        config
            .set("session.timeout.ms", 6000)
            .set("heartbeat.interval.ms", 500)
    };
    let writers = async {
        let (plain, transactional) = (
            async |id| write(&config, id).await,
            async |id| transact(&config, id, slot).await,
        );
        tokio::join!(supervise(plain), supervise(transactional));
        say(Line::WritersEnded);
    };
    tokio::spawn(take_orders());
    tokio::spawn(report_usage());
    tokio::spawn(report_pauses());
    tokio::join!(
        writers,
        supervise(async |id| poll(&classic("cooperative-sticky"), id).await),
        supervise(async |id| work(&reader.clone().set("group.protocol", "consumer"), id).await),
        supervise(async |_| copy(&classic("range"), slot).await),
    );
    // The runtime would wait for the read of standard input.
    std::process::exit(0)
}

async fn take_orders() {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        IS_QUIET.store(true, Relaxed);
        if line == STOP {
            _ = STOPPED.set(());
        }
    }
}

async fn report_usage() -> Option<()> {
    loop {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        let memory_kib = status
            .split_once("RssAnon:")?
            .1
            .split_whitespace()
            .next()?
            .parse()
            .ok()?;
        let files = fs::read_dir("/proc/self/fd")
            .ok()?
            .filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        let sockets = files
            .filter(|target| target.to_string_lossy().starts_with("socket:"))
            .count();
        let tasks = tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks();
        say(Line::Usage(Usage {
            memory_kib,
            tasks,
            sockets,
        }));
        sleep(Duration::from_secs(1)).await;
    }
}

/// The process is frozen on purpose, or a busy machine starves it.
async fn report_pauses() {
    loop {
        let before = now();
        sleep(PACE).await;
        if now() > before + Duration::from_secs(1) {
            say(Line::Paused(before));
        }
    }
}

/// Starts a client again after an error that ends it, as a supervisor would. Each life has a
/// number.
async fn supervise(life: impl AsyncFn(u64) -> Result<()>) {
    loop {
        let id = next_id();
        say(Line::Starts(id));
        let outcome = life(id).await;
        say(Line::Ends(id));
        let Err(error) = outcome else { return };
        note(Event::Died { consumer: id });
        // A frozen process outlives its session and its transaction's timeout.
        let may_follow_hindrance = matches!(
            error.kind(),
            ErrorKind::Timeout | ErrorKind::Fenced | ErrorKind::NotAssigned
        );
        say(Line::Failure {
            error: format!("{error:?}"),
            may_follow_hindrance,
        });
        sleep(PACE * 10).await;
    }
}

fn value_of(bytes: Option<&[u8]>) -> u64 {
    u64::from_be_bytes(bytes.unwrap().try_into().unwrap())
}

pub fn plain(partition: &TopicPartition) -> Partition {
    (partition.topic().to_owned(), partition.partition())
}

/// Notes what became of a send, and gives the future that notes its outcome.
fn follow(
    sent: Result<Delivery>,
    producer: u64,
    value: u64,
    transaction: Option<u64>,
) -> impl Future {
    if sent.is_ok() {
        note(Event::Sent {
            producer,
            value,
            idempotent: true,
            transaction,
        });
    }
    async move {
        match async { sent?.await }.await {
            Ok(at) => note(Event::Written {
                value,
                partition: (INPUT.into(), at.partition()),
                offset: at.offset(),
            }),
            Err(error) if error.may_have_been_written() => {}
            Err(_) => note(Event::NotWritten { value }),
        }
    }
}

async fn write(config: &Config, id: u64) -> Result<()> {
    let producer = Producer::builder(config).build()?;
    let (mut outcomes, mut pace) = (FuturesUnordered::new(), tokio::time::interval(PACE));
    while !IS_QUIET.load(Relaxed) {
        tokio::select! {
            Some(_) = outcomes.next() => {}
            _ = pace.tick() => {
                let value = next_id();
                let bytes = value.to_be_bytes();
                outcomes.push(follow(producer.send(INPUT, Record::new(&bytes).key(&bytes)).await, id, value, None));
                _ = producer.try_send(DOOMED, Record::new(&bytes));
            }
        }
    }
    outcomes.count().await;
    match producer.close().await {
        Err(error)
            if error
                .partition()
                .is_some_and(|partition| partition.topic() == DOOMED) =>
        {
            Ok(())
        }
        closed => closed,
    }
}

async fn transact(config: &Config, id: u64, slot: &str) -> Result<()> {
    let producer = Producer::builder(config)
        .transactional_id(format!("writer-{slot}"))
        .build()?;
    producer.init_transactions().await?;
    for round in (0_u64..).take_while(|_| !IS_QUIET.load(Relaxed)) {
        let (transaction, number) = (producer.begin_transaction().await?, next_id());
        let outcomes = FuturesUnordered::new();
        for value in [(); 8].map(|()| next_id()) {
            let bytes = value.to_be_bytes();
            outcomes.push(follow(
                transaction
                    .send(INPUT, Record::new(&bytes).key(&bytes))
                    .await,
                id,
                value,
                Some(number),
            ));
            sleep(PACE).await;
        }
        if round % 5 != 4 {
            note(Event::Committing {
                transaction: number,
            });
        }
        let is_committed = round % 5 != 4
            && loop {
                match transaction
                    .commit()
                    .await
                    .map_err(|error: Error| (error.recovery(), error))
                {
                    Ok(()) => break true,
                    Err((Recovery::Retry, _)) => {}
                    Err((Recovery::AbortTransaction, _)) => break false,
                    Err((_, error)) => return Err(error),
                }
            };
        note(if is_committed {
            Event::Committed {
                transaction: number,
            }
        } else {
            Event::Aborted {
                transaction: number,
            }
        });
        drop(transaction);
        outcomes.count().await;
    }
    producer.close().await
}

async fn poll(config: &Config, id: u64) -> Result<()> {
    let mut consumer = Consumer::builder(config)
        .group(POLLERS)
        .listener(Witness(id))
        .connect()
        .await?;
    tokio::spawn(
        consumer
            .events()
            .for_each(move |event| async move { note_event(id, event) }),
    );
    consumer.subscribe([INPUT, DOOMED])?;
    while !STOPPED.initialized() {
        for record in consumer
            .poll(PACE * 4)
            .await?
            .iter()
            .filter(|record| record.topic() == INPUT)
        {
            let (partition, offset, value) = (
                plain(record.topic_partition()),
                record.offset(),
                value_of(record.value()),
            );
            note(Event::Polled {
                consumer: id,
                partition: partition.clone(),
                offset,
                value,
            });
            note(Event::Started {
                group: POLLERS.into(),
                consumer: id,
                partition: partition.clone(),
                offset,
            });
            note(Event::Finished {
                group: POLLERS.into(),
                partition,
                offset,
                value,
            });
        }
    }
    // Auto-commit leaves the last poll's records out.
    drop(consumer.commit_async());
    consumer.close().await
}

struct Witness(u64);

impl RebalanceListener for Witness {
    async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        for partition in rebalance.partitions().iter().map(plain) {
            note(Event::Assigned {
                group: POLLERS.into(),
                consumer: self.0,
                partition,
            });
        }
        Ok(())
    }

    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        self.on_partitions_lost(rebalance.partitions()).await
    }

    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        for partition in partitions.iter().map(plain) {
            note(Event::Released {
                group: POLLERS.into(),
                consumer: self.0,
                partition,
            });
        }
        Ok(())
    }
}

async fn work(config: &Config, id: u64) -> Result<()> {
    let handler = move |record: OwnedRecord| async move {
        if record.topic() == INPUT {
            let (partition, offset, value) = (
                plain(record.topic_partition()),
                record.offset(),
                value_of(record.value()),
            );
            note(Event::Started {
                group: WORKERS.into(),
                consumer: id,
                partition: partition.clone(),
                offset,
            });
            sleep(Duration::from_millis(value % 10)).await;
            note(Event::Finished {
                group: WORKERS.into(),
                partition,
                offset,
                value,
            });
        }
        Ok(())
    };
    let processor = Processor::new(config, WORKERS, [INPUT, DOOMED])
        .concurrency(8)
        .order(Order::Key);
    processor
        .on_event(move |event| note_event(id, event))
        .run(handler, STOPPED.wait())
        .await
}

async fn copy(config: &Config, slot: &str) -> Result<()> {
    let handler = async |records: &Records, output: &Output| {
        for record in records.iter().filter(|record| record.topic() == INPUT) {
            output
                .send(OUTPUT, Record::from_parts(record.key(), record.value()))
                .await?;
        }
        sleep(PACE * 4).await;
        Ok(())
    };
    let copier = ExactlyOnce::new(config, COPIERS, [INPUT, DOOMED])
        .transactional_id(format!("copier-{slot}"));
    copier.retries(100).run(handler, STOPPED.wait()).await
}
