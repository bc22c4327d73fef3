//! `ottla topics`.

use std::collections::BTreeMap;

use clap::{ArgGroup, Args, Subcommand, value_parser};
use ottla::{
    ErrorCode, PartitionInfo,
    admin::{Admin, ConfigChange, ConfigResource, NewTopic, TopicDescription},
};
use serde_json::{Map, Value, json};

use crate::{
    Result,
    arguments::{TopicNames, key_and_value},
    logs::{self, DeleteRecordsArgs, OffsetsArgs},
    output::{Printer, plain},
};

#[derive(Subcommand)]
pub enum TopicsCommand {
    /// List every topic
    List,
    /// Show the partitions and own settings of some topics, or of all
    Describe {
        #[command(flatten)]
        names: TopicNames,
        #[command(flatten)]
        trouble: TroubleArgs,
    },
    /// Show how many bytes some topics take, or all, with the largest first
    Sizes(TopicNames),
    /// Show where partitions start and end
    Offsets(OffsetsArgs),
    /// Create topics
    Create {
        #[command(flatten)]
        names: TopicNames,
        /// How many partitions each has [default: the broker's]
        #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
        partitions: Option<i32>,
        /// On how many brokers each partition lives [default: the broker's]
        #[arg(long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
        replication_factor: Option<i16>,
        /// A topic setting
        #[arg(long = "config", value_name = "KEY=VALUE", value_parser = key_and_value)]
        configs: Vec<(String, String)>,
        /// Pass over a topic that exists
        #[arg(long)]
        if_not_exists: bool,
    },
    /// Add partitions to topics, and change their settings
    Alter(AlterArgs),
    /// Delete topics with all their records
    Delete(TopicNames),
    /// Delete the oldest records of partitions. A dry run unless --execute
    DeleteRecords(DeleteRecordsArgs),
}

#[derive(Args)]
#[command(group(ArgGroup::new("changes").required(true).multiple(true)))]
pub struct AlterArgs {
    #[command(flatten)]
    names: TopicNames,
    /// The new total of partitions. Keys then go to other partitions than before
    #[arg(long, group = "changes", value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// A setting and its new value
    #[arg(long = "config", group = "changes", value_name = "KEY=VALUE", value_parser = key_and_value)]
    configs: Vec<(String, String)>,
    /// A setting whose default is to hold again
    #[arg(long = "delete-config", group = "changes", value_name = "KEY")]
    deletions: Vec<String>,
}

/// With none of these every partition is shown, and with several those that have any.
#[derive(Args)]
pub struct TroubleArgs {
    /// Only partitions with a replica that is not in sync
    #[arg(long, visible_alias = "under-replicated")]
    under_replicated_partitions: bool,
    /// Only partitions with fewer replicas in sync than min.insync.replicas
    #[arg(long, visible_alias = "under-min-isr")]
    under_min_isr_partitions: bool,
    /// Only partitions without a leader
    #[arg(long, visible_alias = "offline")]
    unavailable_partitions: bool,
}

impl TroubleArgs {
    fn is_filter(&self) -> bool {
        self.under_replicated_partitions
            || self.under_min_isr_partitions
            || self.unavailable_partitions
    }

    fn shows(&self, partition: &PartitionInfo, min_isr: usize) -> bool {
        let is_offline = partition.leader().is_none();
        // The last member of an offline partition's ISR stays listed.
        let in_sync = if is_offline {
            0
        } else {
            partition.in_sync_replicas().len()
        };
        !self.is_filter()
            || (self.under_replicated_partitions && in_sync < partition.replicas().len())
            || (self.under_min_isr_partitions && in_sync < min_isr)
            || (self.unavailable_partitions && is_offline)
    }
}

impl TopicsCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::List => {
                let topics = admin.list_topics().await?;
                out.rows(
                    &["TOPIC", "PARTITIONS", "REPLICATION-FACTOR"],
                    topics.iter().map(summary).collect(),
                );
            }
            Self::Describe { names, trouble } => describe(admin, &names, &trouble, out).await?,
            Self::Sizes(names) => logs::sizes(admin, &names, out).await?,
            Self::Offsets(offsets) => offsets.run(admin, out).await?,
            Self::Alter(alter) => alter.run(admin, out).await?,
            Self::DeleteRecords(delete) => delete.run(admin, out).await?,
            Self::Create {
                names,
                partitions,
                replication_factor,
                configs,
                if_not_exists,
            } => {
                let topics = names.required()?.into_iter().map(|name| {
                    let mut topic = NewTopic::new(name);
                    for (key, value) in &configs {
                        topic = topic.config(key, value);
                    }
                    if let Some(count) = partitions {
                        topic = topic.partitions(count);
                    }
                    if let Some(replicas) = replication_factor {
                        topic = topic.replication_factor(replicas);
                    }
                    topic
                });
                let mut outcomes = Vec::from_iter(admin.create_topics(topics).await);
                if if_not_exists {
                    let exists = |error: &ottla::Error| {
                        error.code() == Some(ErrorCode::TOPIC_ALREADY_EXISTS)
                    };
                    outcomes.retain(|(_, outcome)| !outcome.as_ref().is_err_and(exists));
                }
                confirm(outcomes, "created", "topic", out);
            }
            Self::Delete(names) => {
                let deleted = admin.delete_topics(names.required()?).await;
                confirm(deleted, "deleted", "topic", out);
            }
        }
        Ok(())
    }
}

impl AlterArgs {
    /// Settings come first, since they can be changed back and partitions cannot.
    async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        let described = admin.describe_topics(self.names.required()?).await;
        let mut topics = Vec::from_iter(described.all()?.into_values());
        if let Some(total) = self.partitions
            && let Some(topic) = topics
                .iter()
                .find(|it| it.partitions().len() > total as usize)
        {
            let (name, count) = (topic.name(), topic.partitions().len());
            return Err(
                format!("topic {name} has {count} partitions, and Kafka removes none").into(),
            );
        }
        let sets = self
            .configs
            .iter()
            .map(|(key, value)| ConfigChange::set(key, value));
        let changes = Vec::from_iter(sets.chain(self.deletions.iter().map(ConfigChange::delete)));
        let resource = |topic: &TopicDescription| ConfigResource::Topic(topic.name().to_owned());
        if !changes.is_empty() {
            let altered =
                admin.alter_configs(topics.iter().map(|it| (resource(it), changes.clone())));
            let altered = out.succeeded(altered.await);
            topics.retain(|topic| altered.contains(&resource(topic)));
        }
        let mut outcomes =
            BTreeMap::from_iter(topics.iter().map(|it| (it.name().to_owned(), Ok(()))));
        if let Some(total) = self.partitions {
            topics.retain(|topic| topic.partitions().len() < total as usize);
            let totals = topics.iter().map(|topic| (topic.name(), total));
            outcomes.extend(admin.add_partitions(totals).await);
        }
        confirm(outcomes, "altered", "topic", out);
        Ok(())
    }
}

/// Says which items a change was made to, and why not to the others.
pub fn confirm(
    outcomes: impl IntoIterator<Item = (String, ottla::Result<()>)>,
    verb: &str,
    noun: &str,
    out: &mut Printer,
) {
    let done: Vec<_> = outcomes
        .into_iter()
        .filter_map(|(name, outcome)| out.or_report(outcome).map(|()| name))
        .collect();
    if out.json {
        out.json_line(&json!({ verb: done }));
    } else {
        for name in done {
            out.line(format_args!("{verb} {noun} {name}"));
        }
    }
}

fn summary(topic: &TopicDescription) -> Value {
    json!({
        "topic": topic.name(),
        "partitions": topic.partitions().len(),
        "replication_factor": topic.partitions().first().map(|partition| partition.replicas().len()),
        "internal": topic.is_internal(),
    })
}

async fn describe(
    admin: &Admin,
    names: &TopicNames,
    trouble: &TroubleArgs,
    out: &mut Printer,
) -> Result {
    let mut topics = names.describe(admin, out).await?;
    topics.retain(|topic| {
        topic
            .partitions()
            .iter()
            .any(|it| trouble.shows(it, usize::MAX))
    });
    let configs = admin
        .describe_topic_configs(topics.iter().map(TopicDescription::name))
        .await;
    let mut described = Vec::new();
    for topic in &topics {
        let entries = configs
            .get(topic.name())
            .cloned()
            .and_then(|entries| out.or_report(entries))
            .unwrap_or_default();
        let own = entries.iter().filter(|entry| entry.is_override());
        let own: Map<_, _> = own
            .map(|entry| (entry.name().to_owned(), entry.value().into()))
            .collect();
        let min_isr = entries
            .iter()
            .find(|entry| entry.name() == "min.insync.replicas");
        let min_isr = min_isr
            .and_then(|entry| entry.value()?.parse().ok())
            .unwrap_or(1);
        let shown = Vec::from_iter(
            topic
                .partitions()
                .iter()
                .filter(|it| trouble.shows(it, min_isr)),
        );
        if shown.is_empty() {
            continue;
        }
        let partitions = shown.iter().map(|it| {
            json!({ "partition": it.partition(), "leader": it.leader(), "replicas": it.replicas(), "isr": it.in_sync_replicas() })
        });
        if out.json {
            let (name, partitions) = (topic.name(), Vec::from_iter(partitions));
            described.push(
                json!({ "topic": name, "internal": topic.is_internal(), "configs": own, "partitions": partitions }),
            );
        } else {
            let settings: String = own
                .iter()
                .map(|(name, value)| format!("  {name}={}", plain(value)))
                .collect();
            out.line(format_args!("Topic {}{settings}", topic.name()));
            out.rows(
                &["PARTITION", "LEADER", "REPLICAS", "ISR"],
                partitions.collect(),
            );
            out.line("");
        }
    }
    if out.json {
        out.json_line(&described.into());
    }
    Ok(())
}
