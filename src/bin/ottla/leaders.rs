//! `ottla leaders`.

use clap::Subcommand;
use ottla::{
    TopicPartition,
    admin::{Admin, ElectionType},
};
use serde_json::json;

use crate::{
    Result,
    arguments::{ExecuteArgs, PartitionArgs},
    output::Printer,
};

#[derive(Subcommand)]
pub enum LeadersCommand {
    /// Give the lead of some partitions, or of all, back to their first replica
    ElectPreferred(PartitionArgs),
    /// Make any live replica the leader of partitions that have none, which loses the records that it
    /// lacks. A dry run unless --execute
    ElectUnclean {
        #[command(flatten)]
        partitions: PartitionArgs,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

const COLUMNS: [&str; 5] = ["TOPIC", "PARTITION", "FORMER-LEADER", "REPLICAS", "ISR"];

impl LeadersCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        let (election, partitions, mode) = match self {
            Self::ElectPreferred(partitions) => (ElectionType::Preferred, partitions, None),
            Self::ElectUnclean { partitions, mode } => {
                (ElectionType::Unclean, partitions, Some(mode))
            }
        };
        let named = partitions.or_all(admin).await?;
        let mut due = Vec::new();
        let topics = admin.describe_topics(named.iter().map(TopicPartition::topic));
        for (topic, description) in out.successes(topics.await) {
            for info in description.partitions() {
                let partition = TopicPartition::new(&*topic, info.partition());
                let needs_election = match election {
                    ElectionType::Preferred => info.leader() != info.replicas().first().copied(),
                    _ => info.leader().is_none(),
                };
                if needs_election && named.contains(&partition) {
                    due.push((partition, info.clone()));
                }
            }
        }
        if mode.as_ref().is_none_or(|mode| mode.execute) {
            let elected = admin.elect_leaders(election, due.iter().map(|(it, _)| it));
            let elected = out.succeeded(elected.await);
            due.retain(|(partition, _)| elected.binary_search(partition).is_ok());
        }
        let rows = Vec::from_iter(due.iter().map(|(partition, info)| {
            json!({
                "topic": partition.topic(),
                "partition": partition.partition(),
                "former_leader": info.leader(),
                "replicas": info.replicas(),
                "isr": info.in_sync_replicas(),
            })
        }));
        match mode {
            Some(mode) => out.changes(&COLUMNS, rows, &mode, "elect leaders and lose records"),
            None => out.rows(&COLUMNS, rows),
        }
        Ok(())
    }
}
