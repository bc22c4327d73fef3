//! Limits on the bandwidth of a reassignment (KIP-73), in the settings that Apache's tool uses, so
//! that either can lift the other's.

use std::collections::{BTreeMap, BTreeSet};

use ottla::{
    PartitionInfo, TopicPartition,
    admin::{Admin, ConfigChange, ConfigEntry, ConfigResource},
};

use super::plan::Plan;
use crate::Result;

const RATES: [&str; 2] = [
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
];
const SOURCES: &str = "leader.replication.throttled.replicas";
const TARGETS: &str = "follower.replication.throttled.replicas";
const EVERY_REPLICA: &str = "*";

/// Adds the plan's replicas to those that are throttled, so that other moves keep their limits.
pub async fn set(
    admin: &Admin,
    plan: &Plan,
    present: &BTreeMap<TopicPartition, PartitionInfo>,
    live_brokers: &BTreeSet<i32>,
    bytes_per_second: u64,
) -> Result {
    let mut lists = BTreeMap::<&str, (Vec<String>, Vec<String>)>::new();
    let mut brokers = BTreeSet::<i32>::new();
    for (partition, wanted) in plan {
        let sources = present[partition].replicas();
        let targets = Vec::from_iter(wanted.iter().filter(|broker| !sources.contains(broker)));
        if targets.is_empty() {
            continue;
        }
        let replica = |broker: &i32| format!("{}:{broker}", partition.partition());
        let (source_list, target_list) = lists.entry(partition.topic()).or_default();
        source_list.extend(sources.iter().map(replica));
        target_list.extend(targets.iter().copied().map(replica));
        brokers.extend(sources.iter().chain(targets));
    }
    let mut changes = Vec::new();
    for &broker in brokers.intersection(live_brokers) {
        let rates = RATES.map(|rate| ConfigChange::set(rate, bytes_per_second));
        changes.push((ConfigResource::Broker(broker), rates));
    }
    let configs = admin.describe_topic_configs(lists.keys()).await.all()?;
    for (topic, (sources, targets)) in lists {
        let entries = &configs[topic];
        let replicas = [
            extended(entries, SOURCES, sources),
            extended(entries, TARGETS, targets),
        ];
        changes.push((ConfigResource::Topic(topic.to_owned()), replicas));
    }
    admin.alter_configs(changes).await.all()?;
    Ok(())
}

/// Appending will not do: Kafka 2.6 keeps an empty list's empty item, and then throttles nothing.
fn extended(entries: &[ConfigEntry], name: &str, replicas: Vec<String>) -> ConfigChange {
    let entry = entries.iter().find(|entry| entry.name() == name);
    let listed = entry.and_then(ConfigEntry::value).unwrap_or_default();
    if listed == EVERY_REPLICA {
        return ConfigChange::set(name, EVERY_REPLICA);
    }
    let mut items = BTreeSet::from_iter(listed.split(',').map(str::trim));
    items.remove("");
    items.extend(replicas.iter().map(String::as_str));
    ConfigChange::set(name, Vec::from_iter(items).join(","))
}

/// Lifts the limits of these topics and of every live broker. It says whether there were any.
pub async fn clear(admin: &Admin, topics: BTreeSet<&str>) -> Result<bool> {
    let cluster = admin.describe_cluster().await?;
    let brokers = cluster
        .brokers()
        .iter()
        .map(|it| ConfigResource::Broker(it.id()));
    let topics = topics
        .into_iter()
        .map(|it| ConfigResource::Topic(it.to_owned()));
    let mut deletions = Vec::new();
    for (resource, mut entries) in admin.describe_configs(brokers.chain(topics)).await.all()? {
        let is_throttle = |name| RATES.contains(&name) || name == SOURCES || name == TARGETS;
        entries.retain(|entry| entry.is_override());
        let names = entries
            .iter()
            .map(|entry| entry.name())
            .filter(|name| is_throttle(name));
        let changes = Vec::from_iter(names.map(ConfigChange::delete));
        if !changes.is_empty() {
            deletions.push((resource, changes));
        }
    }
    Ok(!admin.alter_configs(deletions).await.all()?.is_empty())
}
