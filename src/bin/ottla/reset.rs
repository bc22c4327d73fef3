//! `ottla groups reset-offsets`.

use clap::{ArgGroup, Args, value_parser};
use jiff::Timestamp;
use ottla::admin::{Admin, ResetTo};
use serde_json::json;

use crate::{
    Result,
    arguments::{Selection, selected, selection},
    groups::GroupArg,
    output::{Printer, complain},
    time::{date_time, time_ago},
};

#[derive(Args)]
#[command(group(ArgGroup::new("scope").required(true)), group(ArgGroup::new("target").required(true)))]
pub struct ResetArgs {
    #[command(flatten)]
    group: GroupArg,
    /// A topic, or some of its partitions: `orders` or `orders:0,2`
    #[arg(short, long, group = "scope", value_parser = selection)]
    topic: Vec<Selection>,
    /// Every partition that the group has an offset for
    #[arg(long, group = "scope")]
    all_topics: bool,
    /// To the start of the log
    #[arg(long, group = "target")]
    to_earliest: bool,
    /// To the end of the log
    #[arg(long, group = "target")]
    to_latest: bool,
    /// To this offset
    #[arg(long, group = "target", value_name = "OFFSET", value_parser = value_parser!(i64).range(0..))]
    to_offset: Option<i64>,
    /// To the first record from this time on: 2026-03-01T12:00:00, in UTC unless it has an offset
    #[arg(long, group = "target", value_name = "TIME", value_parser = date_time)]
    to_datetime: Option<Timestamp>,
    /// To the first record of this last stretch of time: PT1H30M or 90m
    #[arg(long, group = "target", value_name = "DURATION", value_parser = time_ago)]
    by_duration: Option<Timestamp>,
    /// This far from the committed offset; back if negative
    #[arg(
        long,
        group = "target",
        value_name = "N",
        allow_negative_numbers = true
    )]
    shift_by: Option<i64>,
    /// Commit the new offsets
    #[arg(long)]
    execute: bool,
    /// Only show them, which is the default
    #[arg(long, conflicts_with = "execute")]
    dry_run: bool,
}

impl ResetArgs {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        let group = self.group.id();
        let current = admin.list_group_offsets(group).await?;
        let mut partitions = selected(admin, &self.topic).await?;
        if self.all_topics {
            partitions.extend(current.iter().map(|(partition, _)| partition.clone()));
        }
        if partitions.is_empty() {
            return Err(format!("group {group} has no offsets; name a --topic").into());
        }
        let moved = if self.execute {
            admin
                .reset_group_offsets(group, &partitions, self.target())
                .await
        } else {
            admin.plan_reset(group, &partitions, self.target()).await
        };
        let rows = moved.into_iter().filter_map(|(partition, offset)| {
            Some(json!({
                "group": group,
                "topic": partition.topic(),
                "partition": partition.partition(),
                "current_offset": current.get(&partition).and_then(|it| it.as_ref().ok()).map(|it| it.offset()),
                "new_offset": out.or_report(offset)?,
                "executed": self.execute,
            }))
        });
        let rows = rows.collect();
        out.rows(
            &[
                "GROUP",
                "TOPIC",
                "PARTITION",
                "CURRENT-OFFSET",
                "NEW-OFFSET",
            ],
            rows,
        );
        if !self.execute {
            let is_active = admin
                .describe_groups([group])
                .await
                .only()
                .is_ok_and(|group| !group.members().is_empty());
            let first = if is_active {
                "stop the group's members and "
            } else {
                ""
            };
            complain(&format_args!(
                "this is a dry run; to commit these offsets, {first}add --execute"
            ));
        }
        Ok(())
    }

    fn target(&self) -> ResetTo {
        let time = self
            .to_datetime
            .or(self.by_duration)
            .map(|time| ResetTo::Timestamp(time.as_millisecond()));
        let given = time
            .or(self.to_offset.map(ResetTo::Offset))
            .or(self.shift_by.map(ResetTo::ShiftBy));
        given.unwrap_or(if self.to_earliest {
            ResetTo::Earliest
        } else {
            ResetTo::Latest
        })
    }
}
