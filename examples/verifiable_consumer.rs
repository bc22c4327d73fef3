//! Stands in for Apache's VerifiableConsumer: reads a topic in a group, and prints what happens as
//! JSON.

mod verifiable;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use clap::Parser;
use ottla::{
    BoxError, Config, Consumer, ErrorKind, OffsetAndMetadata, Rebalance, RebalanceListener,
    Records, Recovery, TopicPartition,
};
use serde_json::json;
use verifiable::{print, read_config, stop_signal};

/// Reads a topic, and prints assignments, records and commits.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    #[arg(long)]
    bootstrap_server: String,
    #[arg(long)]
    topic: String,
    #[arg(long)]
    group_id: String,
    /// classic or consumer.
    #[arg(long, default_value = "classic")]
    group_protocol: String,
    /// Used under the consumer protocol only.
    #[arg(long)]
    group_remote_assignor: Option<String>,
    #[arg(long)]
    group_instance_id: Option<String>,
    /// Used under the classic protocol only.
    #[arg(
        long,
        default_value = "org.apache.kafka.clients.consumer.RangeAssignor"
    )]
    assignment_strategy: String,
    /// Stop after this many; -1 for never.
    #[arg(long, default_value_t = -1)]
    max_messages: i64,
    /// In milliseconds.
    #[arg(long)]
    session_timeout: Option<String>,
    #[arg(long)]
    enable_autocommit: bool,
    /// earliest, latest or none.
    #[arg(long, default_value = "earliest")]
    reset_policy: String,
    /// Print every record.
    #[arg(long)]
    verbose: bool,
    /// A properties file. The flags override it.
    #[arg(long, alias = "consumer.config")]
    command_config: Option<PathBuf>,
}

type Offsets = BTreeMap<TopicPartition, OffsetAndMetadata>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    let stop = stop_signal()?;
    let mut consumer = Consumer::builder(&config(&args)?)
        .listener(Printer)
        .build()?;
    let handle = consumer.handle();
    tokio::spawn(async move {
        stop.await;
        print("shutdown_requested", json!({}));
        handle.wakeup();
    });

    print("startup_complete", json!({}));
    let consumed = consume(&mut consumer, &args).await;
    let closed = consumer.close().await;
    print("shutdown_complete", json!({}));
    Ok(consumed.and(closed)?)
}

fn config(args: &Args) -> ottla::Result<Config> {
    let classic = args.group_protocol.eq_ignore_ascii_case("classic");
    let flags = [
        ("bootstrap.servers", Some(&args.bootstrap_server)),
        ("group.id", Some(&args.group_id)),
        ("group.protocol", Some(&args.group_protocol)),
        ("group.instance.id", args.group_instance_id.as_ref()),
        (
            "group.remote.assignor",
            args.group_remote_assignor.as_ref().filter(|_| !classic),
        ),
        (
            "partition.assignment.strategy",
            classic.then_some(&args.assignment_strategy),
        ),
        ("session.timeout.ms", args.session_timeout.as_ref()),
        ("auto.offset.reset", Some(&args.reset_policy)),
    ];
    let file = read_config(args.command_config.as_deref())?
        .set("enable.auto.commit", args.enable_autocommit);
    let given = flags
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    Ok(given.fold(file, |config, (key, value)| config.set(key, value)))
}

async fn consume(consumer: &mut Consumer, args: &Args) -> ottla::Result<()> {
    consumer.subscribe([&args.topic])?;
    let mut wanted = usize::try_from(args.max_messages).unwrap_or(usize::MAX);
    while wanted > 0 {
        let records = match consumer.poll(Duration::MAX).await {
            Err(error) if error.kind() == ErrorKind::Wakeup => break,
            records => records?,
        };
        if records.is_empty() {
            continue;
        }
        let offsets = print_records(&records, wanted, args.verbose);
        wanted = wanted.saturating_sub(records.len());
        if !args.enable_autocommit {
            commit(consumer, offsets).await?;
        } else if wanted == 0 {
            // Auto-commit covers records only once the next poll begins, and there will be none.
            consumer.commit_offsets_sync(offsets).await?;
        }
    }
    Ok(())
}

/// Takes the first `wanted` records, and gives the offsets after them.
fn print_records(records: &Records, wanted: usize, verbose: bool) -> Offsets {
    let mut spans = BTreeMap::new();
    for record in records.iter().take(wanted) {
        let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
        let (count, _, last) = spans
            .entry((topic, partition))
            .or_insert((0, offset, offset));
        (*count, *last) = (*count + 1, offset);
        if verbose {
            let [key, value] =
                [record.key(), record.value()].map(|bytes| bytes.map(String::from_utf8_lossy));
            let fields = json!({ "key": key, "value": value, "topic": topic, "partition": partition, "offset": offset });
            print("record_data", fields);
        }
    }
    let summaries = spans.iter().map(|((topic, partition), (count, first, last))| {
        json!({ "topic": topic, "partition": partition, "count": count, "minOffset": first, "maxOffset": last })
    });
    print(
        "records_consumed",
        json!({ "count": records.len(), "partitions": Vec::from_iter(summaries) }),
    );
    spans
        .into_iter()
        .map(|((topic, number), span)| (TopicPartition::new(topic, number), (span.2 + 1).into()))
        .collect()
}

async fn commit(consumer: &mut Consumer, offsets: Offsets) -> ottla::Result<()> {
    let listed = Vec::from_iter(offsets.iter().map(|(partition, next)| {
        json!({ "topic": partition.topic(), "partition": partition.partition(), "offset": next.offset() })
    }));
    let fields = match consumer.commit_offsets_sync(offsets).await {
        Ok(()) => json!({ "offsets": listed, "success": true }),
        Err(error) if error.recovery() == Recovery::Fatal => return Err(error),
        Err(error) => json!({ "offsets": listed, "success": false, "error": error.to_string() }),
    };
    print("offsets_committed", fields);
    Ok(())
}

struct Printer;

impl RebalanceListener for Printer {
    async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        print_partitions("partitions_assigned", rebalance.partitions());
        Ok(())
    }

    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        self.on_partitions_lost(rebalance.partitions()).await
    }

    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        print_partitions("partitions_revoked", partitions);
        Ok(())
    }
}

fn print_partitions(event: &str, partitions: &[TopicPartition]) {
    let listed = partitions
        .iter()
        .map(|named| json!({ "topic": named.topic(), "partition": named.partition() }));
    print(event, json!({ "partitions": Vec::from_iter(listed) }));
}
