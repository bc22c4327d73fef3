//! The calls of the task that gives each partition a stream.

use std::sync::Arc;

use super::ConsumerState;
use crate::{
    consumer::{
        acks::AckLedger,
        partitions::{PartitionStage, StartPoint},
    },
    error::{Error, ErrorKind, Result},
    fetch::FetchPosition,
    group::SubscriptionType,
    types::TopicPartition,
};

impl ConsumerState {
    pub(crate) fn start_streams(&mut self) -> Result<()> {
        self.cx.errors.check_not_fatal()?;
        let lack = if !self.cx.options.acks {
            "a consumer that was built with manual_acks()"
        } else if matches!(
            self.coordinator.subscription().kind(),
            SubscriptionType::None
        ) {
            "a subscription or an assignment"
        } else {
            self.partitions.keep_to_shares();
            return Ok(());
        };
        let message = format_args!("partition streams need {lack}");
        Err(Error::new(ErrorKind::InvalidUse, message))
    }

    /// The assignment and the ledger of each partition that `is_wanted` and may deliver.
    pub(crate) fn active_ledgers(
        &self,
        is_wanted: impl Fn(&TopicPartition) -> bool,
    ) -> Vec<(TopicPartition, u64, Arc<AckLedger>)> {
        let mut ledgers = Vec::new();
        for (name, partition) in self.partitions.iter() {
            if partition.stage() == PartitionStage::Active
                && is_wanted(name)
                && let Some(ledger) = partition.progress.ledger()
            {
                ledgers.push((name.clone(), partition.tag().assignment, ledger.clone()));
            }
        }
        ledgers
    }

    pub(crate) fn is_halted(&self, name: &TopicPartition) -> bool {
        let partition = self.partitions.get(name);
        partition.is_some_and(|partition| partition.halted_at().is_some())
    }

    /// Returns false, and changes nothing, if that assignment no longer delivers.
    pub(crate) fn seek_in_assignment(
        &mut self,
        name: &TopicPartition,
        assignment: u64,
        to: FetchPosition,
    ) -> bool {
        let is_current = self.partitions.get(name).is_some_and(|partition| {
            partition.stage() == PartitionStage::Active && partition.tag().assignment == assignment
        });
        is_current && self.seek(&[name], StartPoint::At(to)).is_ok()
    }
}
