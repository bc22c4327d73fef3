//! `ottla groups`.

use std::{collections::BTreeMap, time::Duration};

use clap::{Args, Subcommand};
use ottla::admin::{Admin, GroupListing};
use serde_json::json;

use crate::{
    Result,
    arguments::{ExecuteArgs, Selection, selection},
    lag,
    output::Printer,
    records,
    reset::{GroupKind, ResetArgs},
    topics::confirm,
};

#[derive(Subcommand)]
pub enum GroupsCommand {
    /// List every group
    List,
    /// Show a group's offsets, lag and members
    Describe {
        #[command(flatten)]
        group: GroupArg,
        /// Show it again and again, with the trend of the lag
        #[arg(long)]
        watch: bool,
        /// The pause between two looks
        #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = interval, requires = "watch")]
        interval: Duration,
    },
    /// Move the offsets of a group that has no members. A dry run unless --execute
    ResetOffsets(ResetArgs),
    /// Delete groups that have no members, with their offsets
    Delete {
        /// The groups' ids
        #[arg(value_name = "GROUP", required_unless_present = "group")]
        positional: Vec<String>,
        /// The same, as Apache's tools take it
        #[arg(short, long)]
        group: Vec<String>,
    },
    /// Make a group forget its offsets in topics that it no longer reads. A dry run unless --execute
    DeleteOffsets {
        #[command(flatten)]
        group: GroupArg,
        /// A topic, or some of its partitions: `orders` or `orders:0,2`
        #[arg(short, long, required = true, value_parser = selection)]
        topic: Vec<Selection>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
    /// Remove static members that are gone, so that others get their partitions now. A dry run unless
    /// --execute
    RemoveMembers {
        #[command(flatten)]
        group: GroupArg,
        /// A member's group.instance.id
        #[arg(long, value_name = "ID", required = true)]
        instance_id: Vec<String>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

#[derive(Args)]
#[group(id = "which_group", required = true, multiple = false)]
pub struct GroupArg {
    /// The group's id
    #[arg(value_name = "GROUP")]
    positional: Option<String>,
    /// The same, as Apache's tools take it
    #[arg(short, long)]
    group: Option<String>,
}

impl GroupArg {
    pub fn id(&self) -> &str {
        self.positional
            .as_deref()
            .or(self.group.as_deref())
            .unwrap_or_default()
    }
}

impl GroupsCommand {
    pub fn runs_until_interrupted(&self) -> bool {
        matches!(self, Self::Describe { watch: true, .. })
    }

    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::List => {
                let groups = all_groups(admin, out).await?;
                let row = |it: &GroupListing| json!({ "group": it.id(), "type": it.group_type(), "protocol": it.protocol_type(), "state": it.state() });
                out.rows(
                    &["GROUP", "TYPE", "PROTOCOL", "STATE"],
                    groups.iter().map(row).collect(),
                );
            }
            Self::Describe {
                group,
                watch: false,
                ..
            } => lag::describe(admin, group.id(), out).await?,
            Self::Describe {
                group, interval, ..
            } => lag::watch(admin, group.id(), interval, out).await?,
            Self::ResetOffsets(reset) => reset.run(admin, GroupKind::Consumer, out).await?,
            Self::Delete { positional, group } => {
                confirm(
                    admin.delete_groups([positional, group].concat()).await,
                    "deleted",
                    "group",
                    out,
                );
            }
            Self::DeleteOffsets { group, topic, mode } => {
                delete_offsets(admin, group.id(), &topic, &mode, out).await?;
            }
            Self::RemoveMembers {
                group,
                instance_id,
                mode,
            } => {
                remove_members(admin, group.id(), &instance_id, &mode, out).await?;
            }
        }
        Ok(())
    }
}

/// By id. A broker that fails is reported.
pub async fn all_groups(admin: &Admin, out: &mut Printer) -> Result<Vec<GroupListing>> {
    let by_broker = out.successes(admin.list_groups().await?).into_iter();
    let mut groups = Vec::from_iter(by_broker.flat_map(|(_, groups)| groups));
    groups.sort_by(|a, b| a.id().cmp(b.id()));
    // Two brokers list a group while it moves from one to the other.
    groups.dedup_by(|a, b| a.id() == b.id());
    Ok(groups)
}

async fn delete_offsets(
    admin: &Admin,
    group: &str,
    selections: &[Selection],
    mode: &ExecuteArgs,
    out: &mut Printer,
) -> Result {
    let committed = admin.list_group_offsets(group).await?.all()?;
    let mut offsets = BTreeMap::new();
    for (topic, numbers) in selections {
        let mut selected = committed.clone();
        selected.retain(|it, _| {
            it.topic() == topic && (numbers.is_empty() || numbers.contains(&it.partition()))
        });
        if selected.is_empty() {
            return Err(format!("group {group} has no such offsets in topic {topic}").into());
        }
        offsets.extend(selected);
    }
    if mode.execute {
        let deleted = out.succeeded(admin.delete_group_offsets(group, offsets.keys()).await);
        offsets.retain(|partition, _| deleted.binary_search(partition).is_ok());
    }
    let rows = offsets.iter().map(|(it, offset)| {
        json!({ "group": group, "topic": it.topic(), "partition": it.partition(), "current_offset": offset.offset() })
    });
    let header = ["GROUP", "TOPIC", "PARTITION", "CURRENT-OFFSET"];
    out.changes(&header, rows.collect(), mode, "delete these offsets");
    Ok(())
}

async fn remove_members(
    admin: &Admin,
    group: &str,
    instance_ids: &[String],
    mode: &ExecuteArgs,
    out: &mut Printer,
) -> Result {
    let description = admin.describe_groups([group]).await.only()?;
    let mut members = BTreeMap::new();
    for id in instance_ids {
        let found = description
            .members()
            .iter()
            .find(|it| it.instance_id() == Some(id));
        let member = found.ok_or_else(|| format!("group {group} has no instance {id}"))?;
        members.insert(id, member);
    }
    if mode.execute {
        let removed = out.succeeded(admin.remove_static_members(group, members.keys()).await);
        members.retain(|id, _| removed.contains(id));
    }
    let rows = members.into_values().map(records::member).collect();
    let header = ["INSTANCE-ID", "CONSUMER-ID", "HOST", "CLIENT-ID"];
    out.changes(&header, rows, mode, "remove these members");
    Ok(())
}

fn interval(seconds: &str) -> Result<Duration> {
    let seconds = Some(seconds.parse()?).filter(|seconds| (0.1..=86_400.0).contains(seconds));
    Ok(Duration::from_secs_f64(
        seconds.ok_or("expected 0.1 to 86400")?,
    ))
}
