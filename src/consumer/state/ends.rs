//! The state's part in reporting the ends of partitions, and in reads that stop.

use std::collections::BTreeMap;

use super::ConsumerState;
use crate::{
    consumer::{ConsumerEvent, PartitionEof, partitions::PartitionTag},
    fetch::FetchPosition,
    protocol::Uuid,
    types::{OffsetAndTimestamp, TopicPartition},
};

/// A partition that has handed out all that was fetched, and has not reached its end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ShortOfEnd {
    pub(crate) leader: i32,
    pub(crate) offset: i64,
    /// Whether fetches say that the log goes on. If not, it ends before the partition's stop.
    pub(crate) has_more_in_log: bool,
    tag: PartitionTag,
}

/// An offset, and the log that it is known to lie in.
#[derive(Clone, Copy)]
pub(crate) struct LogPosition {
    /// Zero on brokers without topic ids.
    pub(crate) topic_id: Uuid,
    /// Of the leader that has that log.
    pub(crate) leader_epoch: Option<i32>,
    pub(crate) offset: i64,
}

impl LogPosition {
    /// An offset under an earlier leader may lie in a part that the log has lost since (KIP-320).
    pub(crate) fn has_reached(self, end: Self) -> bool {
        let is_same_topic = self.topic_id == end.topic_id || end.topic_id.is_zero();
        let is_current = self.leader_epoch.is_none() || self.leader_epoch >= end.leader_epoch;
        is_same_topic && is_current && self.offset >= end.offset
    }
}

impl ConsumerState {
    pub(crate) fn log_position(&self, name: &TopicPartition) -> Option<LogPosition> {
        let partition = self.partitions.get(name)?;
        let position = partition.position.get()?;
        partition.has_valid_position().then(|| LogPosition {
            topic_id: partition.source.topic_id(),
            leader_epoch: partition.source.leader_epoch(),
            offset: position.offset,
        })
    }

    pub(crate) fn bind_to_topic(&mut self, name: &TopicPartition, topic_id: Uuid) {
        if let Some(partition) = self.partitions.get_mut(name) {
            partition.bind_to_topic(topic_id);
        }
    }

    pub(crate) fn gaps_filled_at(&self, name: &TopicPartition) -> i64 {
        self.partitions
            .get(name)
            .map_or(0, |it| it.end.gaps_filled_at())
    }

    pub(crate) fn take_eofs(&mut self) -> Vec<PartitionEof> {
        let eofs = self.partitions.take_eofs();
        if self.cx.options.partition_eof {
            for eof in &eofs {
                self.cx.emit(ConsumerEvent::PartitionEof {
                    partition: eof.partition.clone(),
                    offset: eof.offset,
                });
            }
        }
        eofs
    }

    pub(crate) fn set_stop(&mut self, name: &TopicPartition, stop: FetchPosition) {
        if let Some(partition) = self.partitions.edit(name) {
            partition.end.set_stop(stop);
        }
    }

    /// The sum over the partitions that have not stopped. One without a position counts from offset 0.
    pub(crate) fn offsets_before_stops(&self) -> u64 {
        let mut sum = 0u64;
        for (_, partition) in self.partitions.iter() {
            if let Some(stop) = partition.end.stop()
                && !partition.is_paused()
            {
                let left = partition.offsets_before_stop();
                sum = sum.saturating_add(left.unwrap_or(stop.offset as u64));
            }
        }
        sum
    }

    pub(crate) fn short_of_end(&self) -> BTreeMap<TopicPartition, ShortOfEnd> {
        let mut short = BTreeMap::new();
        for (name, partition) in self.partitions.iter() {
            let has_more_in_log = partition.has_more_in_log();
            if (has_more_in_log || partition.offsets_before_stop() > Some(0))
                && partition.is_flowing()
                && partition.has_valid_position()
                && !partition.has_unread_data()
                && let Some(leader) = partition.source.leader()
            {
                let place = ShortOfEnd {
                    leader,
                    offset: partition.buffer.fetch_offset(),
                    has_more_in_log,
                    tag: partition.tag(),
                };
                short.insert(name.clone(), place);
            }
        }
        short
    }

    /// The leader has no batch between `place` and `log_end`.
    pub(crate) fn skip_empty_tail(
        &mut self,
        name: &TopicPartition,
        place: ShortOfEnd,
        log_end: i64,
    ) {
        if let Some(partition) = self.partitions.edit(name)
            && partition.tag() == place.tag
            && partition.buffer.fetch_offset() == place.offset
            && !partition.has_unread_data()
        {
            partition.skip_empty_tail(log_end);
        }
    }

    /// A log that ends before the stop has lost records, in an unclean election. A leader of an
    /// earlier epoch than the stop's has only not heard of them.
    pub(crate) fn lower_stop(&mut self, name: &TopicPartition, log_end: OffsetAndTimestamp) {
        let stop = self.partitions.get(name).and_then(|it| it.end.stop());
        if let Some(stop) = stop
            && log_end.offset < stop.offset
            && log_end.leader_epoch >= stop.epoch
        {
            let lower = FetchPosition {
                offset: log_end.offset,
                epoch: log_end.leader_epoch,
            };
            self.set_stop(name, lower);
        }
    }
}
