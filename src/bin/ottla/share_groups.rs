//! `ottla share-groups`.

use std::time::Duration;

use clap::{Args, Subcommand};
use ottla::{
    Config, ShareConsumer, TopicPartition,
    admin::{Admin, SharePartitionOffset},
};
use serde_json::{Value, json};

use crate::{
    Result,
    arguments::ExecuteArgs,
    connection::{self, with_default},
    consume::{RecordPrinter, ShowArgs, print_stalls},
    groups::{GroupArg, all_groups},
    interrupt::{self, Interrupt},
    lag::show_members,
    output::{self, Printer},
    records,
    reset::{GroupKind, ResetArgs},
};

/// The default of `max.poll.records`.
const MOST_PER_POLL: u64 = 500;

#[derive(Subcommand)]
pub enum ShareGroupsCommand {
    #[command(flatten)]
    Admin(ShareAdminCommand),
    /// Join a share group, print its records, and accept each that is printed
    Consume(ShareConsumeArgs),
}

#[derive(Subcommand)]
pub enum ShareAdminCommand {
    /// List every share group
    List,
    /// Show a share group's start offsets, lag and members
    Describe(GroupArg),
    /// Move the start offsets of a share group that has no members. A dry run unless --execute
    ResetOffsets(ResetArgs),
    /// Make a share group that has no members forget topics. A dry run unless --execute
    DeleteOffsets {
        #[command(flatten)]
        group: GroupArg,
        /// A topic, with all of its partitions
        #[arg(short, long, required = true)]
        topic: Vec<String>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

#[derive(Args)]
pub struct ShareConsumeArgs {
    #[command(flatten)]
    group: GroupArg,
    /// A topic to read
    #[arg(short, long, required = true)]
    topic: Vec<String>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    max_messages: Option<u64>,
    #[command(flatten)]
    show: ShowArgs,
}

impl ShareGroupsCommand {
    pub async fn run(self, config: &Config, out: &mut Printer, interrupt: &Interrupt) -> Result {
        match self {
            Self::Admin(command) => interrupt.cancels(command.run(config, out)).await?,
            Self::Consume(consume) => {
                interrupt::as_success(consume.run(config, out, interrupt).await)
            }
        }
    }
}

impl ShareAdminCommand {
    async fn run(self, config: &Config, out: &mut Printer) -> Result {
        let admin = &connection::admin(config).await?;
        let ran = match self {
            Self::List => list(admin, out).await,
            Self::Describe(group) => describe(admin, group.id(), out).await,
            Self::ResetOffsets(reset) => reset.run(admin, GroupKind::Share, out).await,
            Self::DeleteOffsets { group, topic, mode } => {
                delete_offsets(admin, group.id(), &topic, &mode, out).await
            }
        };
        ran.and(out.finish().await)
    }
}

async fn list(admin: &Admin, out: &mut Printer) -> Result {
    let mut groups = all_groups(admin, out).await?;
    groups.retain(|group| group.group_type() == "share");
    let rows = groups
        .iter()
        .map(|it| json!({ "group": it.id(), "state": it.state() }));
    out.rows(&["GROUP", "STATE"], rows.collect());
    Ok(())
}

async fn describe(admin: &Admin, group: &str, out: &mut Printer) -> Result {
    let description = admin.describe_share_groups([group]).await.only()?;
    let outcomes = admin.list_share_group_offsets(group).await?;
    // A sum that leaves a partition out would pass for the whole.
    let lags = outcomes
        .iter()
        .map(|(_, offset)| offset.as_ref().ok()?.lag());
    let total: Option<i64> = lags.sum();
    let offsets = out.successes(outcomes);
    let rows = Vec::from_iter(
        offsets
            .iter()
            .map(|(partition, it)| row(group, partition, it)),
    );
    let state = description.state();
    if out.json {
        let members = Vec::from_iter(description.members().iter().map(records::member));
        out.json_line(&json!({ "group": group, "state": state, "lag": total, "partitions": rows, "members": members }));
        return Ok(());
    }
    out.rows(&OFFSET_COLUMNS, rows);
    out.line("");
    show_members(description.members(), out);
    match total {
        Some(total) => out.line(format_args!(
            "Share group {group} ({state}) has a lag of {total}."
        )),
        None => out.line(format_args!(
            "Share group {group} ({state}) has partitions whose lag is not known."
        )),
    }
    Ok(())
}

const OFFSET_COLUMNS: [&str; 5] = ["GROUP", "TOPIC", "PARTITION", "START-OFFSET", "LAG"];

fn row(group: &str, partition: &TopicPartition, offset: &SharePartitionOffset) -> Value {
    json!({
        "group": group,
        "topic": partition.topic(),
        "partition": partition.partition(),
        "start_offset": offset.start_offset(),
        "lag": offset.lag(),
    })
}

async fn delete_offsets(
    admin: &Admin,
    group: &str,
    topics: &[String],
    mode: &ExecuteArgs,
    out: &mut Printer,
) -> Result {
    let mut offsets = Vec::new();
    for (partition, offset) in admin.list_share_group_offsets(group).await? {
        if topics.iter().any(|topic| topic == partition.topic()) {
            offsets.push((partition, offset?));
        }
    }
    let is_unread = |topic: &&String| offsets.iter().all(|(it, _)| it.topic() != *topic);
    if let Some(topic) = topics.iter().find(is_unread) {
        return Err(format!("share group {group} has no offsets in topic {topic}").into());
    }
    if mode.execute {
        let deleted = out.succeeded(admin.delete_share_group_offsets(group, topics).await);
        offsets.retain(|(it, _)| deleted.iter().any(|topic| topic == it.topic()));
    }
    let rows = offsets
        .iter()
        .map(|(partition, it)| row(group, partition, it));
    out.changes(
        &OFFSET_COLUMNS,
        rows.collect(),
        mode,
        "delete these offsets",
    );
    Ok(())
}

impl ShareConsumeArgs {
    async fn run(self, config: &Config, out: &mut Printer, interrupt: &Interrupt) -> Result {
        let mut printer = self.show.printer(config, self.max_messages, out)?;
        let mut consumer = interrupt.cancels(self.join(config)).await??;
        let progress = output::progress("Printed", !out.is_terminal);
        let mut printed = Ok(());
        while printed.is_ok() && !printer.has_had_enough() {
            printed = print_poll(&mut consumer, &mut printer, out, interrupt).await;
            progress.set_position(printer.count());
        }
        progress.finish_and_clear();
        let accepted = consumer.commit_sync().await;
        accepted.and(consumer.close().await)?;
        printed
    }

    async fn join(&self, config: &Config) -> Result<ShareConsumer> {
        // A misspelt topic is an error here, where a subscription would wait for it.
        let admin = connection::admin(config).await?;
        admin.describe_topics(&self.topic).await.all()?;
        let mut config = config.clone().set("allow.auto.create.topics", false);
        // Each record that is acquired and not printed loses a delivery attempt.
        if let Some(limit) = self.max_messages {
            config = with_default(config, "share.acquire.mode", "record_limit");
            config = with_default(config, "max.poll.records", limit.clamp(1, MOST_PER_POLL));
        }
        let builder = ShareConsumer::builder(&config).group(self.group.id());
        let mut consumer = builder.manual_acks().connect().await?;
        tokio::spawn(print_stalls(consumer.events()));
        consumer.subscribe(&self.topic)?;
        Ok(consumer)
    }
}

/// Accepts records only once they are written out. Dropping their acks releases the others.
async fn print_poll(
    consumer: &mut ShareConsumer,
    printer: &mut RecordPrinter,
    out: &mut Printer,
    interrupt: &Interrupt,
) -> Result {
    let records = interrupt.cancels(consumer.poll(Duration::MAX)).await??;
    let (mut acks, mut printed) = (Vec::new(), Ok(()));
    for (record, ack) in records.with_acks()? {
        if printer.has_had_enough() {
            break;
        }
        printed = printer.print(&record.as_record(), out, interrupt).await;
        if printed.is_err() {
            break;
        }
        acks.push(ack);
    }
    interrupt.spares(out.flush()).await??;
    for ack in acks {
        // The last `commit_sync` reports a failure.
        drop(ack.accept());
    }
    printed
}
