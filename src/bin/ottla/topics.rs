//! `ottla topics`.

use clap::{Args, Subcommand, value_parser};
use ottla::{
    Config,
    admin::{Admin, NewTopic, Outcomes, TopicDescription},
};
use serde_json::{Map, Value, json};

use crate::{
    Result, admin, key_and_value,
    output::{Printer, plain},
};

#[derive(Subcommand)]
pub enum TopicsCommand {
    /// List every topic
    List,
    /// Show the partitions and own settings of some topics, or of all
    Describe(TopicNames),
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
    },
    /// Delete topics with all their records
    Delete(TopicNames),
}

#[derive(Args)]
pub struct TopicNames {
    /// Topics, by their exact names
    #[arg(value_name = "TOPIC")]
    positional: Vec<String>,
    /// The same, as Apache's tools take it
    #[arg(short, long)]
    topic: Vec<String>,
}

impl TopicNames {
    fn all(self) -> Vec<String> {
        [self.positional, self.topic].concat()
    }

    fn required(self) -> Result<Vec<String>> {
        Some(self.all())
            .filter(|names| !names.is_empty())
            .ok_or_else(|| "no topic is named".into())
    }
}

impl TopicsCommand {
    pub async fn run(self, config: &Config, out: &mut Printer) -> Result {
        match self {
            Self::List => {
                let topics = admin(config).await?.list_topics().await?;
                out.rows(
                    &["TOPIC", "PARTITIONS", "REPLICATION-FACTOR"],
                    topics.iter().map(summary).collect(),
                );
            }
            Self::Describe(names) => describe(&admin(config).await?, names.all(), out).await?,
            Self::Create {
                names,
                partitions,
                replication_factor,
                configs,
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
                confirm(
                    admin(config).await?.create_topics(topics).await,
                    "created",
                    "topic",
                    out,
                );
            }
            Self::Delete(names) => {
                let names = names.required()?;
                confirm(
                    admin(config).await?.delete_topics(names).await,
                    "deleted",
                    "topic",
                    out,
                );
            }
        }
        out.finish().await
    }
}

/// Says which items a change was made to, and why not to the others.
pub fn confirm(outcomes: Outcomes<String, ()>, verb: &str, noun: &str, out: &mut Printer) {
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

async fn describe(admin: &Admin, names: Vec<String>, out: &mut Printer) -> Result {
    let topics = if names.is_empty() {
        admin.list_topics().await?
    } else {
        let described = admin.describe_topics(names).await.into_iter();
        described
            .filter_map(|(_, topic)| out.or_report(topic))
            .collect()
    };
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
        let partitions = topic.partitions().iter().map(|it| {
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
