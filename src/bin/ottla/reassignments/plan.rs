//! Where partitions are to go: from arguments, or from a file in the format of Apache's tool.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use clap::Args;
use ottla::{PartitionInfo, TopicPartition, admin::Admin};
use serde_json::Value;

use crate::{Result, arguments::PartitionArgs, files::read_text};

const LARGEST_FILE_MIB: u64 = 32;

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    partitions: PartitionArgs,
    /// The brokers for each of those partitions, with the preferred leader first
    #[arg(
        long,
        value_name = "ID,...",
        value_delimiter = ',',
        required_unless_present = "file"
    )]
    replicas: Vec<i32>,
    /// A plan in the JSON of kafka-reassign-partitions
    #[arg(long, alias = "reassignment-json-file", value_name = "FILE", conflicts_with_all = ["replicas", "selections", "topic"])]
    file: Option<PathBuf>,
}

/// Each partition's replicas.
pub type Plan = BTreeMap<TopicPartition, Vec<i32>>;

impl PlanArgs {
    pub async fn read(&self, admin: &Admin) -> Result<Plan> {
        let plan = match &self.file {
            Some(path) => parse(&read_text(path, LARGEST_FILE_MIB)?)
                .map_err(|cause| format!("{}: {cause}", path.display()))?,
            None => {
                let partitions = self.partitions.required(admin).await?.into_iter();
                partitions.map(|it| (it, self.replicas.clone())).collect()
            }
        };
        for (partition, replicas) in &plan {
            if replicas.is_empty() || BTreeSet::from_iter(replicas).len() < replicas.len() {
                return Err(format!(
                    "{partition} needs one replica or more, each on another broker"
                )
                .into());
            }
        }
        Ok(plan)
    }
}

/// Where the plan's partitions are now. One that does not exist fails the command.
pub async fn present(
    admin: &Admin,
    plan: &Plan,
) -> Result<BTreeMap<TopicPartition, PartitionInfo>> {
    let topics = admin.describe_topics(plan.keys().map(TopicPartition::topic));
    let topics = topics.await.all()?;
    let mut present = BTreeMap::new();
    for partition in plan.keys() {
        let infos = topics[partition.topic()].partitions();
        let info = usize::try_from(partition.partition())
            .ok()
            .and_then(|at| infos.get(at));
        let info = info.ok_or_else(|| format!("there is no partition {partition}"))?;
        present.insert(partition.clone(), info.clone());
    }
    Ok(present)
}

fn parse(text: &str) -> Result<Plan> {
    let document: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    if !document["version"].is_null() && document["version"] != 1 {
        return Err("only version 1 of the format is known".into());
    }
    let entries = document["partitions"].as_array();
    let mut plan = Plan::new();
    for (index, entry) in entries
        .ok_or("it has no list `partitions`")?
        .iter()
        .enumerate()
    {
        let Some((partition, replicas)) = parse_entry(entry) else {
            let fields = "a `topic`, a `partition` and a list of `replicas`";
            return Err(format!("entry {} of `partitions` needs {fields}", index + 1).into());
        };
        if entry["log_dirs"]
            .as_array()
            .is_some_and(|dirs| dirs.iter().any(|dir| dir != "any"))
        {
            return Err(format!(
                "{partition} names log directories; `brokers move-replicas` does that"
            )
            .into());
        }
        if plan.insert(partition.clone(), replicas).is_some() {
            return Err(format!("it names {partition} twice").into());
        }
    }
    Ok(plan)
}

fn parse_entry(entry: &Value) -> Option<(TopicPartition, Vec<i32>)> {
    let number = |value: &Value| i32::try_from(value.as_i64()?).ok();
    let partition = TopicPartition::new(entry["topic"].as_str()?, number(&entry["partition"])?);
    let replicas = entry["replicas"].as_array()?.iter().map(number);
    Some((partition, replicas.collect::<Option<_>>()?))
}
