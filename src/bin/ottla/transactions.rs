//! `ottla transactions`.

use std::time::Duration;

use clap::{Subcommand, value_parser};
use ottla::{
    TopicPartition,
    admin::{ActiveProducer, Admin, TransactionDescription},
};
use serde_json::{Value, json};

use crate::{
    Result,
    arguments::{ExecuteArgs, PartitionArgs, TopicArg},
    output::{self, Printer},
    time::{duration, shown_time},
};

#[derive(Subcommand)]
pub enum TransactionsCommand {
    /// List every transactional id, with the state of its last transaction
    List,
    /// Show the last transaction of some ids
    Describe {
        /// The transactional ids
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Show the producers that partitions remember, and their open transactions
    Producers(PartitionArgs),
    /// Find the open transactions that no coordinator will end, in some partitions or in all
    FindHanging {
        #[command(flatten)]
        partitions: PartitionArgs,
        /// Pass over producers that have written within this time. Give at least the brokers'
        /// transaction.max.timeout.ms, unless you may describe every transactional id
        #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration)]
        silent_for: Duration,
    },
    /// Abort a hanging transaction in one partition. A dry run unless --execute
    Abort {
        #[command(flatten)]
        topic: TopicArg,
        /// The partition
        #[arg(short, long, value_name = "N", value_parser = value_parser!(i32).range(0..))]
        partition: i32,
        /// The transaction's first offset, as find-hanging shows it
        #[arg(long, value_name = "OFFSET")]
        start_offset: i64,
        /// Abort it even if its coordinator knows it, and may commit its other partitions
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
    /// Abort the open transaction of some ids, and fence their producers. A dry run unless --execute
    Fence {
        /// The transactional ids
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

const TRANSACTION_COLUMNS: [&str; 8] = [
    "TRANSACTIONAL-ID",
    "COORDINATOR",
    "PRODUCER-ID",
    "PRODUCER-EPOCH",
    "STATE",
    "TIMEOUT-MS",
    "STARTED",
    "PARTITIONS",
];

const PRODUCER_COLUMNS: [&str; 8] = [
    "TOPIC",
    "PARTITION",
    "PRODUCER-ID",
    "PRODUCER-EPOCH",
    "COORDINATOR-EPOCH",
    "LAST-SEQUENCE",
    "LAST-WRITTEN",
    "START-OFFSET",
];

impl TransactionsCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::List => list(admin, out).await?,
            Self::Describe { ids } => {
                let described = out.successes(admin.describe_transactions(ids).await);
                let rows = described.iter().map(|(id, it)| transaction_row(id, it));
                out.rows(&TRANSACTION_COLUMNS, rows.collect());
            }
            Self::Producers(partitions) => {
                let partitions = partitions.required(admin).await?;
                let described = out.successes(admin.describe_producers(&partitions).await);
                out.rows(&PRODUCER_COLUMNS, producer_rows(&described));
            }
            Self::FindHanging {
                partitions,
                silent_for,
            } => {
                let partitions = partitions.or_all(admin).await?;
                let spinner = output::spinner(format!("Searching {} partitions", partitions.len()));
                let found = admin
                    .find_hanging_transactions(&partitions, silent_for)
                    .await;
                spinner.finish_and_clear();
                let found = out.successes(found);
                out.rows(&PRODUCER_COLUMNS, producer_rows(&found));
            }
            Self::Abort {
                topic,
                partition,
                start_offset,
                force,
                mode,
            } => {
                let partition = TopicPartition::new(topic.name(), partition);
                let producer = to_abort(admin, &partition, start_offset, force).await?;
                if mode.execute {
                    admin.abort_transaction(&partition, start_offset).await?;
                }
                let rows = producer_rows(&[(partition, vec![producer])]);
                out.changes(&PRODUCER_COLUMNS, rows, &mode, "abort this transaction");
            }
            Self::Fence { ids, mode } => fence(admin, ids, &mode, out).await?,
        }
        Ok(())
    }
}

async fn list(admin: &Admin, out: &mut Printer) -> Result {
    let mut rows = Vec::new();
    for (coordinator, listings) in out.successes(admin.list_transactions().await?) {
        rows.extend(listings.iter().map(|it| {
            json!({
                "transactional_id": it.transactional_id(),
                "coordinator": coordinator,
                "producer_id": it.producer_id(),
                "state": it.state(),
            })
        }));
    }
    rows.sort_by(|a, b| {
        a["transactional_id"]
            .as_str()
            .cmp(&b["transactional_id"].as_str())
    });
    out.rows(
        &["TRANSACTIONAL-ID", "COORDINATOR", "PRODUCER-ID", "STATE"],
        rows,
    );
    Ok(())
}

/// The producer whose transaction starts there, if that hangs or `force` is given.
async fn to_abort(
    admin: &Admin,
    partition: &TopicPartition,
    start_offset: i64,
    force: bool,
) -> Result<ActiveProducer> {
    let starts_there = |it: &ActiveProducer| it.transaction_start_offset() == Some(start_offset);
    let producers = admin.describe_producers([partition]).await.only()?;
    let Some(producer) = producers.into_iter().find(starts_there) else {
        return Err(
            format!("no open transaction starts at offset {start_offset} of {partition}").into(),
        );
    };
    if force {
        return Ok(producer);
    }
    let hanging = admin.find_hanging_transactions([partition], Duration::ZERO);
    if hanging.await.only()?.iter().any(starts_there) {
        return Ok(producer);
    }
    Err(format!(
        "the transaction of producer {} does not hang: its coordinator knows it, and an abort here \
         alone would break it in two. `transactions list` shows its id, and `transactions fence` \
         aborts it as a whole",
        producer.producer_id()
    )
    .into())
}

async fn fence(admin: &Admin, ids: Vec<String>, mode: &ExecuteArgs, out: &mut Printer) -> Result {
    // Fencing would create an id that is misspelt. Brokers before Kafka 3.0 cannot tell.
    let mut rows = Vec::new();
    for (id, described) in admin.describe_transactions(ids).await {
        let row = match described {
            Ok(description) => transaction_row(&id, &description),
            Err(error) if error.kind() == ottla::ErrorKind::Unsupported => {
                json!({ "transactional_id": id })
            }
            Err(error) => return Err(error.into()),
        };
        rows.push((id, row));
    }
    if mode.execute {
        let fenced = admin.fence_producers(rows.iter().map(|(id, _)| id)).await;
        let fenced = out.succeeded(fenced);
        rows.retain(|(id, _)| fenced.contains(id));
    }
    let rows = rows.into_iter().map(|(_, row)| row).collect();
    out.changes(&TRANSACTION_COLUMNS, rows, mode, "fence these producers");
    Ok(())
}

fn transaction_row(id: &str, transaction: &TransactionDescription) -> Value {
    json!({
        "transactional_id": id,
        "coordinator": transaction.coordinator(),
        "producer_id": transaction.producer_id(),
        "producer_epoch": transaction.producer_epoch(),
        "state": transaction.state(),
        "timeout_ms": transaction.timeout().as_millis() as u64,
        "started": transaction.start_timestamp().and_then(shown_time),
        "partitions": Vec::from_iter(transaction.partitions().iter().map(ToString::to_string)),
    })
}

fn producer_rows(by_partition: &[(TopicPartition, Vec<ActiveProducer>)]) -> Vec<Value> {
    let mut rows = Vec::new();
    for (partition, producers) in by_partition {
        rows.extend(producers.iter().map(|producer| {
            json!({
                "topic": partition.topic(),
                "partition": partition.partition(),
                "producer_id": producer.producer_id(),
                "producer_epoch": producer.producer_epoch(),
                "coordinator_epoch": producer.coordinator_epoch(),
                "last_sequence": producer.last_sequence(),
                "last_written": producer.last_timestamp().and_then(shown_time),
                "start_offset": producer.transaction_start_offset(),
            })
        }));
    }
    rows
}
