//! The commands of `ottla topics` that are about the logs: their sizes, offsets and oldest records.

use std::collections::{BTreeMap, BTreeSet};

use clap::{ArgGroup, Args, value_parser};
use jiff::Timestamp;
use ottla::{
    IsolationLevel::{ReadCommitted, ReadUncommitted},
    TopicPartition,
    admin::Admin,
};
use serde_json::json;

use crate::{
    Result,
    arguments::{ExecuteArgs, PartitionArgs, TopicNames, partitions_of},
    output::Printer,
    time::moment,
};

/// The largest topic comes first.
pub async fn sizes(admin: &Admin, names: &TopicNames, out: &mut Printer) -> Result {
    let topics = names.describe(admin, out).await?;
    let mut replicas = BTreeMap::<TopicPartition, Vec<i64>>::new();
    for (_, dirs) in out.successes(admin.describe_log_dirs().await?) {
        for replica in dirs.iter().flat_map(|dir| dir.replicas()) {
            let sizes = replicas.entry(replica.partition().clone()).or_default();
            sizes.push(replica.size_bytes());
        }
    }
    let mut rows = Vec::new();
    for topic in &topics {
        let (mut bytes, mut largest, mut on_disk) = (0, 0, 0);
        for partition in partitions_of(topic) {
            let Some(sizes) = replicas.get(&partition) else {
                out.fail(&format_args!(
                    "no live broker has {partition}, so it is not counted"
                ));
                continue;
            };
            let fullest = sizes.iter().copied().max().unwrap_or(0);
            bytes += fullest;
            largest = fullest.max(largest);
            on_disk += sizes.iter().sum::<i64>();
        }
        rows.push(json!({
            "topic": topic.name(),
            "partitions": topic.partitions().len(),
            "bytes": bytes,
            "largest_partition_bytes": largest,
            "bytes_on_disk": on_disk,
        }));
    }
    rows.sort_by_key(|row| std::cmp::Reverse(row["bytes_on_disk"].as_i64()));
    let header = [
        "TOPIC",
        "PARTITIONS",
        "BYTES",
        "LARGEST-PARTITION-BYTES",
        "BYTES-ON-DISK",
    ];
    out.rows(&header, rows);
    Ok(())
}

#[derive(Args)]
pub struct OffsetsArgs {
    #[command(flatten)]
    partitions: PartitionArgs,
    /// Also show the offset of the first record from this time on: 2026-03-01T12:00:00, or 90m ago
    #[arg(long, value_name = "TIME", value_parser = moment)]
    time: Option<Timestamp>,
}

impl OffsetsArgs {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        let logs = bounds(admin, self.partitions.required(admin).await?, out).await;
        let stable = admin.end_offsets(logs.keys(), ReadCommitted).await;
        let stable = BTreeMap::from_iter(out.successes(stable));
        let mut header = vec![
            "TOPIC",
            "PARTITION",
            "START-OFFSET",
            "STABLE-OFFSET",
            "END-OFFSET",
        ];
        let mut at_time = BTreeMap::new();
        if let Some(time) = self.time {
            header.push("OFFSET-AT-TIME");
            at_time = offsets_at(admin, logs.keys(), time, out).await;
        }
        let rows = logs.iter().map(|(partition, &(start, end))| {
            json!({
                "topic": partition.topic(),
                "partition": partition.partition(),
                "start_offset": start,
                "stable_offset": stable.get(partition).map(|&offset| offset.min(end)),
                "end_offset": end,
                "offset_at_time": at_time.get(partition),
            })
        });
        out.rows(&header, rows.collect());
        Ok(())
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("extent").required(true)))]
pub struct DeleteRecordsArgs {
    #[command(flatten)]
    partitions: PartitionArgs,
    /// Those before this offset
    #[arg(long, group = "extent", value_name = "OFFSET", value_parser = value_parser!(i64).range(0..))]
    before_offset: Option<i64>,
    /// Those before the first record from this time on: 2026-03-01T12:00:00, or 90m ago
    #[arg(long, group = "extent", value_name = "TIME", value_parser = moment)]
    before_time: Option<Timestamp>,
    /// Every record
    #[arg(long, group = "extent")]
    all: bool,
    #[command(flatten)]
    mode: ExecuteArgs,
}

impl DeleteRecordsArgs {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        // The ends come first, so that no record is deleted that arrives after the time was sought.
        let logs = bounds(admin, self.partitions.required(admin).await?, out).await;
        let wanted = match self.before_time {
            Some(time) => offsets_at(admin, logs.keys(), time, out).await,
            None => BTreeMap::from_iter(logs.keys().map(|it| (it.clone(), self.before_offset))),
        };
        let mut starts = Vec::new();
        for (partition, offset) in wanted {
            let (start, end) = logs[&partition];
            if self.before_offset.is_some_and(|offset| offset > end) {
                return Err(format!(
                    "{partition} ends at offset {end}; --all deletes every record"
                )
                .into());
            }
            starts.push((partition, offset.unwrap_or(end).min(end).max(start)));
        }
        if self.mode.execute {
            starts = out.successes(admin.delete_records(starts).await);
        }
        let rows = starts.iter().map(|(partition, new_start)| {
            let (start, end) = logs[partition];
            json!({
                "topic": partition.topic(),
                "partition": partition.partition(),
                "start_offset": start,
                "new_start_offset": new_start,
                "end_offset": end,
            })
        });
        let header = [
            "TOPIC",
            "PARTITION",
            "START-OFFSET",
            "NEW-START-OFFSET",
            "END-OFFSET",
        ];
        out.changes(
            &header,
            rows.collect(),
            &self.mode,
            "delete these records for good",
        );
        Ok(())
    }
}

/// The start and the end of each log whose leader answers.
async fn bounds(
    admin: &Admin,
    partitions: BTreeSet<TopicPartition>,
    out: &mut Printer,
) -> BTreeMap<TopicPartition, (i64, i64)> {
    let starts = BTreeMap::from_iter(out.successes(admin.beginning_offsets(&partitions).await));
    let ends = out.successes(admin.end_offsets(starts.keys(), ReadUncommitted).await);
    ends.into_iter()
        .map(|(partition, end)| (partition.clone(), (starts[&partition], end)))
        .collect()
}

/// `None` where no record is that late.
async fn offsets_at(
    admin: &Admin,
    partitions: impl Iterator<Item = &TopicPartition>,
    time: Timestamp,
    out: &mut Printer,
) -> BTreeMap<TopicPartition, Option<i64>> {
    let times = partitions.map(|partition| (partition.clone(), time.as_millisecond()));
    let found = out.successes(admin.offsets_for_times(times).await);
    found
        .into_iter()
        .map(|(partition, record)| (partition, record.map(|it| it.offset())))
        .collect()
}
