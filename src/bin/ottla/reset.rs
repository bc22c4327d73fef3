//! `reset-offsets`, for `ottla groups` and `ottla share-groups`.

use std::collections::BTreeMap;

use clap::{ArgGroup, Args, value_parser};
use jiff::Timestamp;
use ottla::{
    TopicPartition,
    admin::{Admin, ResetTo},
};
use serde_json::json;

use crate::{
    Result,
    arguments::{ExecuteArgs, Selection, selected, selection},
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
    #[command(flatten)]
    mode: ExecuteArgs,
}

#[derive(Clone, Copy)]
pub enum GroupKind {
    Consumer,
    Share,
}

impl GroupKind {
    /// Every partition that the group has an offset for, with that offset if it can be read.
    async fn offsets(
        self,
        admin: &Admin,
        group: &str,
    ) -> Result<BTreeMap<TopicPartition, Option<i64>>> {
        Ok(match self {
            Self::Consumer => {
                let offsets = admin.list_group_offsets(group).await?.into_iter();
                offsets
                    .map(|(key, it)| (key, it.ok().map(|it| it.offset())))
                    .collect()
            }
            Self::Share => {
                let offsets = admin.list_share_group_offsets(group).await?.into_iter();
                offsets
                    .map(|(key, it)| (key, it.ok().and_then(|it| it.start_offset())))
                    .collect()
            }
        })
    }

    async fn has_members(self, admin: &Admin, group: &str) -> bool {
        match self {
            Self::Consumer => {
                let described = admin.describe_groups([group]).await.only();
                described.is_ok_and(|group| !group.members().is_empty())
            }
            Self::Share => {
                let described = admin.describe_share_groups([group]).await.only();
                described.is_ok_and(|group| !group.members().is_empty())
            }
        }
    }
}

impl ResetArgs {
    pub async fn run(self, admin: &Admin, kind: GroupKind, out: &mut Printer) -> Result {
        let group = self.group.id();
        let current = kind.offsets(admin, group).await?;
        let mut partitions = selected(admin, &self.topic).await?;
        if self.all_topics {
            partitions.extend(current.keys().cloned());
        }
        if partitions.is_empty() {
            return Err(format!("group {group} has no offsets; name a --topic").into());
        }
        let to = self.target();
        let moved = match (kind, self.mode.execute) {
            (GroupKind::Consumer, true) => admin.reset_group_offsets(group, &partitions, to).await,
            (GroupKind::Consumer, false) => admin.plan_reset(group, &partitions, to).await,
            (GroupKind::Share, true) => {
                admin
                    .reset_share_group_offsets(group, &partitions, to)
                    .await
            }
            (GroupKind::Share, false) => admin.plan_share_group_reset(group, &partitions, to).await,
        };
        let rows = moved.into_iter().filter_map(|(partition, offset)| {
            Some(json!({
                "group": group,
                "topic": partition.topic(),
                "partition": partition.partition(),
                "current_offset": current.get(&partition).copied().flatten(),
                "new_offset": out.or_report(offset)?,
                "executed": self.mode.execute,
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
        if !self.mode.execute {
            let first = if kind.has_members(admin, group).await {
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
