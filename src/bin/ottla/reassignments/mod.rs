//! `ottla reassignments`.

mod plan;
mod throttle;

use std::{collections::BTreeSet, time::Duration};

use clap::{Subcommand, value_parser};
use ottla::{
    TopicPartition,
    admin::{Admin, PartitionReassignment},
};
use serde_json::{Value, json};

use self::plan::{Plan, PlanArgs};
use crate::{
    Result,
    arguments::{ExecuteArgs, PartitionArgs},
    output::{self, Printer, complain},
};

const CHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub enum ReassignmentsCommand {
    /// List the partitions that are moving
    List,
    /// Start to move partitions. A dry run unless --execute
    Start {
        #[command(flatten)]
        plan: PlanArgs,
        /// Limit each broker's copying to this rate, until `verify` finds the moves ended
        #[arg(long, value_name = "BYTES_PER_SECOND", value_parser = value_parser!(u64).range(1..=i64::MAX as u64))]
        throttle: Option<u64>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
    /// Compare partitions with a plan, and lift the throttles once nothing moves
    Verify {
        #[command(flatten)]
        plan: PlanArgs,
        /// Wait until the plan's moves have ended
        #[arg(long)]
        wait: bool,
        /// Leave the throttles as they are
        #[arg(long)]
        preserve_throttles: bool,
    },
    /// Give some moving partitions, or all, their former replicas back. A dry run unless --execute
    Cancel {
        #[command(flatten)]
        partitions: PartitionArgs,
        /// Leave the throttles as they are
        #[arg(long)]
        preserve_throttles: bool,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

const MOVE_COLUMNS: [&str; 5] = ["TOPIC", "PARTITION", "REPLICAS", "ADDING", "REMOVING"];

impl ReassignmentsCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::List => {
                let moving = admin.list_reassignments().await?;
                out.rows(&MOVE_COLUMNS, moving.iter().map(move_row).collect());
            }
            Self::Start {
                plan,
                throttle,
                mode,
            } => start(admin, plan.read(admin).await?, throttle, &mode, out).await?,
            Self::Verify {
                plan,
                wait,
                preserve_throttles,
            } => {
                let plan = plan.read(admin).await?;
                let has_ended = verify(admin, &plan, wait, out).await?;
                if has_ended && !preserve_throttles {
                    lift_throttles(admin, plan.keys()).await?;
                }
            }
            Self::Cancel {
                partitions,
                preserve_throttles,
                mode,
            } => {
                let mut moving = admin.list_reassignments().await?;
                if !partitions.is_empty() {
                    let named = partitions.required(admin).await?;
                    moving.retain(|it| named.contains(it.partition()));
                }
                if mode.execute {
                    let partitions = moving.iter().map(PartitionReassignment::partition);
                    let cancelled = out.succeeded(admin.cancel_reassignments(partitions).await);
                    moving.retain(|it| cancelled.binary_search(it.partition()).is_ok());
                }
                let rows = moving.iter().map(move_row).collect();
                out.changes(&MOVE_COLUMNS, rows, &mode, "cancel these moves");
                if mode.execute && !moving.is_empty() && !preserve_throttles {
                    lift_throttles(admin, moving.iter().map(|it| it.partition())).await?;
                }
            }
        }
        Ok(())
    }
}

async fn start(
    admin: &Admin,
    mut plan: Plan,
    throttle: Option<u64>,
    mode: &ExecuteArgs,
    out: &mut Printer,
) -> Result {
    // On a broker that is too old this fails before any throttle is set.
    admin.list_reassignments().await?;
    let present = plan::present(admin, &plan).await?;
    let cluster = admin.describe_cluster().await?;
    let live = BTreeSet::from_iter(cluster.brokers().iter().map(|broker| broker.id()));
    for (partition, wanted) in &plan {
        let is_known = |id: &&i32| live.contains(id) || present[partition].replicas().contains(id);
        if let Some(id) = wanted.iter().find(|id| !is_known(id)) {
            return Err(
                format!("{partition} cannot move to broker {id}, which is not live").into(),
            );
        }
    }
    if mode.execute {
        if let Some(rate) = throttle {
            throttle::set(admin, &plan, &present, &live, rate).await?;
        }
        let started = out.succeeded(admin.reassign_partitions(plan.clone()).await);
        plan.retain(|partition, _| started.binary_search(partition).is_ok());
    }
    let rows = plan.iter().map(|(partition, wanted)| {
        json!({
            "topic": partition.topic(),
            "partition": partition.partition(),
            "replicas": present[partition].replicas(),
            "new_replicas": wanted,
        })
    });
    let header = ["TOPIC", "PARTITION", "REPLICAS", "NEW-REPLICAS"];
    out.changes(&header, rows.collect(), mode, "start these moves");
    if mode.execute && throttle.is_some() {
        complain(&"the throttle stays until `reassignments verify` finds these moves ended");
    }
    Ok(())
}

/// Says whether none of the plan's partitions is moving.
async fn verify(admin: &Admin, plan: &Plan, wait: bool, out: &mut Printer) -> Result<bool> {
    let spinner = output::spinner(String::new());
    // A broker hears of a move's end a moment after the controller, so a partition that differs
    // from the plan gets a second look.
    let mut has_differed = false;
    let (moving, present) = loop {
        let listed = admin.list_reassignments().await?;
        let mut moving = BTreeSet::from_iter(listed.iter().map(|it| it.partition().clone()));
        moving.retain(|partition| plan.contains_key(partition));
        if moving.is_empty() || !wait {
            let present = plan::present(admin, plan).await?;
            let mut resting = plan.iter().filter(|(it, _)| !moving.contains(it));
            if has_differed || resting.all(|(it, wanted)| present[it].replicas() == wanted) {
                break (moving, present);
            }
            has_differed = true;
        }
        spinner.set_message(format!(
            "{} of {} partitions are moving",
            moving.len(),
            plan.len()
        ));
        tokio::time::sleep(CHECK_EVERY).await;
    };
    spinner.finish_and_clear();
    let mut rows = Vec::new();
    for (partition, wanted) in plan {
        let replicas = present[partition].replicas();
        let status = if moving.contains(partition) {
            "moving"
        } else if replicas == wanted {
            "complete"
        } else {
            out.fail(&format_args!(
                "{partition} is not moving, and not where the plan has it"
            ));
            "different"
        };
        rows.push(json!({
            "topic": partition.topic(),
            "partition": partition.partition(),
            "replicas": replicas,
            "new_replicas": wanted,
            "status": status,
        }));
    }
    out.rows(
        &["TOPIC", "PARTITION", "REPLICAS", "NEW-REPLICAS", "STATUS"],
        rows,
    );
    Ok(moving.is_empty())
}

/// A broker's rate holds for all its moves, so it stays while any partition moves.
async fn lift_throttles(
    admin: &Admin,
    partitions: impl Iterator<Item = &TopicPartition>,
) -> Result {
    if !admin.list_reassignments().await?.is_empty() {
        complain(&"other partitions are moving, so any throttles stay");
    } else if throttle::clear(admin, partitions.map(TopicPartition::topic).collect()).await? {
        complain(&"the throttles are lifted");
    }
    Ok(())
}

fn move_row(moving: &PartitionReassignment) -> Value {
    json!({
        "topic": moving.partition().topic(),
        "partition": moving.partition().partition(),
        "replicas": moving.replicas(),
        "adding": moving.adding(),
        "removing": moving.removing(),
    })
}
