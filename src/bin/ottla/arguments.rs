//! Arguments that several commands take: topics, partitions, headers, and `--execute`.

use std::collections::BTreeSet;

use clap::Args;
use ottla::{
    TopicPartition,
    admin::{Admin, TopicDescription},
};

use crate::{Result, output::Printer};

#[derive(Args)]
#[group(id = "which_topic", required = true, multiple = false)]
pub struct TopicArg {
    /// The topic
    #[arg(id = "topic_name", value_name = "TOPIC")]
    positional: Option<String>,
    /// The same, as Apache's tools take it
    #[arg(short, long)]
    topic: Option<String>,
}

impl TopicArg {
    pub fn name(&self) -> &str {
        let name = self.positional.as_deref().or(self.topic.as_deref());
        name.unwrap_or_default()
    }
}

#[derive(Args)]
pub struct TopicNames {
    /// Topics, by their exact names
    #[arg(id = "topic_names", value_name = "TOPIC")]
    positional: Vec<String>,
    /// The same, as Apache's tools take it
    #[arg(short, long)]
    topic: Vec<String>,
}

impl TopicNames {
    pub fn all(&self) -> Vec<String> {
        [&self.positional[..], &self.topic].concat()
    }

    pub fn required(&self) -> Result<Vec<String>> {
        Some(self.all())
            .filter(|names| !names.is_empty())
            .ok_or_else(|| "no topic is named".into())
    }

    /// The named topics, or every topic if none is named.
    pub async fn describe(
        &self,
        admin: &Admin,
        out: &mut Printer,
    ) -> Result<Vec<TopicDescription>> {
        let names = self.all();
        if names.is_empty() {
            return Ok(admin.list_topics().await?);
        }
        let described = out.successes(admin.describe_topics(names).await);
        Ok(described.into_iter().map(|(_, topic)| topic).collect())
    }
}

/// A topic, and the numbers of some of its partitions. No number means all.
pub type Selection = (String, Vec<i32>);

#[derive(Args)]
pub struct PartitionArgs {
    /// A topic, or some of its partitions: `orders` or `orders:0,2`
    #[arg(id = "selections", value_name = "TOPIC", value_parser = selection)]
    positional: Vec<Selection>,
    /// The same, as a flag
    #[arg(short, long, value_parser = selection)]
    topic: Vec<Selection>,
}

impl PartitionArgs {
    pub fn is_empty(&self) -> bool {
        self.positional.is_empty() && self.topic.is_empty()
    }

    pub async fn required(&self, admin: &Admin) -> Result<BTreeSet<TopicPartition>> {
        if self.is_empty() {
            return Err("no topic is named".into());
        }
        selected(admin, &[&self.positional[..], &self.topic].concat()).await
    }

    /// The named partitions, or every partition of the cluster if none is named.
    pub async fn or_all(&self, admin: &Admin) -> Result<BTreeSet<TopicPartition>> {
        if !self.is_empty() {
            return self.required(admin).await;
        }
        Ok(admin
            .list_topics()
            .await?
            .iter()
            .flat_map(partitions_of)
            .collect())
    }
}

pub fn selection(text: &str) -> Result<Selection> {
    let Some((topic, numbers)) = text.split_once(':') else {
        return Ok((text.to_owned(), Vec::new()));
    };
    let numbers = numbers
        .split(',')
        .map(|number| number.trim().parse())
        .collect::<std::result::Result<_, _>>()?;
    Ok((topic.to_owned(), numbers))
}

/// A misspelt topic fails the whole command before anything changes.
pub async fn selected(admin: &Admin, selections: &[Selection]) -> Result<BTreeSet<TopicPartition>> {
    let names = selections.iter().map(|(name, _)| name);
    let topics = admin.describe_topics(names).await.all()?;
    let mut partitions = BTreeSet::new();
    for (name, numbers) in selections {
        let existing = 0..topics[name].partitions().len() as i32;
        if let Some(missing) = numbers.iter().find(|number| !existing.contains(number)) {
            return Err(format!("topic {name} has no partition {missing}").into());
        }
        let chosen = existing.filter(|number| numbers.is_empty() || numbers.contains(number));
        partitions.extend(chosen.map(|number| TopicPartition::new(name.as_str(), number)));
    }
    Ok(partitions)
}

pub fn partitions_of(topic: &TopicDescription) -> impl Iterator<Item = TopicPartition> {
    let numbers = topic.partitions().iter().map(|info| info.partition());
    numbers.map(|number| TopicPartition::new(topic.name(), number))
}

#[derive(Args)]
pub struct ExecuteArgs {
    /// Make the change
    #[arg(long)]
    pub execute: bool,
    /// Only show it, which is the default
    #[arg(long, conflicts_with = "execute")]
    pub dry_run: bool,
}

pub fn key_and_value(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

/// A header's key, and its value if there is an `=`.
pub type HeaderArg = (String, Option<String>);

pub fn header(text: &str) -> Result<HeaderArg> {
    Ok(match text.split_once('=') {
        Some((key, value)) => (key.to_owned(), Some(value.to_owned())),
        None => (text.to_owned(), None),
    })
}
