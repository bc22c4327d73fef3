//! `ottla groups`.

use std::time::Duration;

use clap::{Args, Subcommand};
use ottla::{Config, admin::GroupListing};
use serde_json::json;

use crate::{Result, admin, lag, output::Printer, reset::ResetArgs, topics::confirm};

#[derive(Subcommand)]
pub enum GroupsCommand {
    /// List every group
    List,
    /// Show a group's offsets, lag and owners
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

    pub async fn run(self, config: &Config, out: &mut Printer) -> Result {
        let admin = admin(config).await?;
        match self {
            Self::List => {
                let by_broker = admin.list_groups().await?.into_iter();
                let mut groups: Vec<_> = by_broker
                    .filter_map(|(_, groups)| out.or_report(groups))
                    .flatten()
                    .collect();
                groups.sort_by(|a, b| a.id().cmp(b.id()));
                // Two brokers list a group while it moves from one to the other.
                groups.dedup_by(|a, b| a.id() == b.id());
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
            } => lag::describe(&admin, group.id(), out).await?,
            Self::Describe {
                group, interval, ..
            } => lag::watch(&admin, group.id(), interval, out).await?,
            Self::ResetOffsets(reset) => reset.run(&admin, out).await?,
            Self::Delete { positional, group } => {
                confirm(
                    admin.delete_groups([positional, group].concat()).await,
                    "deleted",
                    "group",
                    out,
                );
            }
        }
        out.finish().await
    }
}

fn interval(seconds: &str) -> Result<Duration> {
    let seconds = Some(seconds.parse()?).filter(|seconds| (0.1..=86_400.0).contains(seconds));
    Ok(Duration::from_secs_f64(
        seconds.ok_or("expected 0.1 to 86400")?,
    ))
}
