//! `ottla configs`.

use clap::{Args, Subcommand};
use ottla::admin::{Admin, ConfigChange, ConfigEntry, ConfigResource};
use serde_json::{Value, json};

use crate::{Result, arguments::ExecuteArgs, connection::split_setting, output::Printer};

#[derive(Subcommand)]
pub enum ConfigsCommand {
    /// Show the settings that are made on a topic, a broker or a group
    Describe {
        #[command(flatten)]
        resource: ResourceArgs,
        /// Only these settings, wherever their values come from
        #[arg(value_name = "KEY")]
        names: Vec<String>,
        /// Every setting, defaults too
        #[arg(long, conflicts_with = "names")]
        all: bool,
    },
    /// Change some settings, and leave the others as they are
    Set {
        #[command(flatten)]
        resource: ResourceArgs,
        /// A setting and its new value
        #[arg(value_name = "KEY=VALUE", required_unless_present_any = ["append", "subtract"])]
        assignments: Vec<String>,
        /// Add an item to a list
        #[arg(long, value_name = "KEY=ITEM")]
        append: Vec<String>,
        /// Take an item out of a list
        #[arg(long, value_name = "KEY=ITEM")]
        subtract: Vec<String>,
    },
    /// Take settings away, so that their defaults hold again. A dry run unless --execute
    Delete {
        #[command(flatten)]
        resource: ResourceArgs,
        /// The settings
        #[arg(value_name = "KEY", required = true)]
        names: Vec<String>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

#[derive(Args)]
#[group(id = "resource", required = true, multiple = false)]
pub struct ResourceArgs {
    /// This topic
    #[arg(short, long)]
    topic: Option<String>,
    /// This broker
    #[arg(long, value_name = "ID")]
    broker: Option<i32>,
    /// Every broker that has no such setting of its own
    #[arg(long)]
    broker_defaults: bool,
    /// The log levels of this broker
    #[arg(long, value_name = "ID")]
    broker_logger: Option<i32>,
    /// This group
    #[arg(short, long)]
    group: Option<String>,
}

type MakeChange = fn(String, String) -> ConfigChange;

const COLUMNS: [&str; 4] = ["NAME", "VALUE", "SOURCE", "SENSITIVE"];

impl ConfigsCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::Describe {
                resource,
                names,
                all,
            } => {
                let resource = resource.resource();
                let mut entries = describe(admin, &resource).await?;
                if !names.is_empty() {
                    entries = named(entries, &names, &resource)?;
                } else if !all {
                    entries.retain(ConfigEntry::is_override);
                }
                out.rows(&COLUMNS, entries.iter().map(row).collect());
            }
            Self::Set {
                resource,
                assignments,
                append,
                subtract,
            } => {
                let resource = resource.resource();
                let (mut changes, mut names) = (Vec::new(), Vec::new());
                let kinds: [(_, _, MakeChange); 3] = [
                    (assignments, "configs set", ConfigChange::set),
                    (append, "--append", ConfigChange::append),
                    (subtract, "--subtract", ConfigChange::subtract),
                ];
                for (texts, argument, change) in kinds {
                    for text in texts {
                        let (name, value) = split_setting(&text, argument);
                        names.push(name.trim().to_owned());
                        changes.push(change(name.trim().to_owned(), value.to_owned()));
                    }
                }
                let changed = admin.alter_configs([(resource.clone(), changes)]);
                changed.await.only()?;
                if out.json {
                    out.json_line(&json!({ "changed": names }));
                } else {
                    out.line(format_args!("changed {} of {resource}", names.join(", ")));
                }
            }
            Self::Delete {
                resource,
                names,
                mode,
            } => {
                let resource = resource.resource();
                let mut entries = describe(admin, &resource).await?;
                entries.retain(ConfigEntry::is_override);
                let entries = named(entries, &names, &resource)?;
                if mode.execute {
                    let changes = entries.iter().map(|it| ConfigChange::delete(it.name()));
                    admin.alter_configs([(resource, changes)]).await.only()?;
                }
                let rows = entries.iter().map(row).collect();
                out.changes(&COLUMNS, rows, &mode, "delete these settings");
            }
        }
        Ok(())
    }
}

impl ResourceArgs {
    fn resource(self) -> ConfigResource {
        let named = (self.topic.map(ConfigResource::Topic))
            .or(self.broker.map(ConfigResource::Broker))
            .or(self.broker_logger.map(ConfigResource::BrokerLoggers))
            .or(self.group.map(ConfigResource::Group));
        named.unwrap_or(ConfigResource::BrokerDefaults)
    }
}

async fn describe(admin: &Admin, resource: &ConfigResource) -> Result<Vec<ConfigEntry>> {
    Ok(admin.describe_configs([resource.clone()]).await.only()?)
}

fn named(
    mut entries: Vec<ConfigEntry>,
    names: &[String],
    resource: &ConfigResource,
) -> Result<Vec<ConfigEntry>> {
    for name in names {
        if !entries.iter().any(|entry| entry.name() == name) {
            // A value that was given by mistake may be a secret.
            let name = name.split('=').next().unwrap_or_default();
            return Err(format!("there is no setting {name} on {resource}").into());
        }
    }
    entries.retain(|entry| names.iter().any(|name| name == entry.name()));
    Ok(entries)
}

fn row(entry: &ConfigEntry) -> Value {
    json!({
        "name": entry.name(),
        "value": entry.value(),
        "source": entry.source().to_string(),
        "sensitive": entry.is_sensitive(),
        "read_only": entry.is_read_only(),
    })
}
