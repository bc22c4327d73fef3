//! The calls of a loop that commits in transactions, as changes of the state.

use super::{
    Common, Offsets, Position, Start, State,
    commits::{finished, stale},
    partitions::Stage,
};
use crate::{
    error::{Error, ErrorCode, Result},
    types::{OffsetAndMetadata, TopicPartition},
};

impl State {
    pub(in crate::consumer) fn uncommitted_positions(&self) -> Offsets {
        let Common { cx, partitions, .. } = &self.common;
        let mut offsets = Offsets::new();
        for (name, partition) in partitions.iter() {
            if partition.stage == Stage::Active
                && let Some(offset) = finished(cx, partition, partitions.polls)
                && partition
                    .stored_commit
                    .is_none_or(|(stored, _)| stored.offset != offset.offset)
                && !cx.missing_topics.is_missing(name.topic())
            {
                offsets.insert(name.clone(), offset);
            }
        }
        offsets
    }

    pub(in crate::consumer) fn note_committed(&mut self, offsets: &Offsets) {
        let Common { cx, partitions, .. } = &mut self.common;
        for (name, offset) in offsets {
            let partition = partitions.progress_mut(name);
            let Some(partition) =
                partition.filter(|it| Some(it.tag.assignment) == offset.assignment)
            else {
                continue;
            };
            partition.stored_commit = Some((offset.into(), cx.now));
            if partition.has_unsaved_start {
                partitions.disturb();
                cx.needs_step = true;
            }
        }
    }

    pub(in crate::consumer) fn check_committable(&self, offsets: &Offsets) -> Result<()> {
        for (name, offset) in offsets {
            if !self.is_current(name, offset) {
                return Err(stale(name, None));
            }
            if self.common.cx.missing_topics.is_deleted(name.topic()) {
                let action = format_args!("cannot commit {name}, whose topic was deleted");
                return Err(
                    Error::from_code(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, action)
                        .with_partition(name),
                );
            }
        }
        Ok(())
    }

    pub(in crate::consumer) fn seek_back(
        &mut self,
        name: &TopicPartition,
        offset: i64,
        read_under: &OffsetAndMetadata,
    ) -> Result<()> {
        if !self.is_current(name, read_under) {
            return Ok(());
        }
        self.seek(
            &[name],
            Start::At(Position {
                offset,
                epoch: None,
            }),
        )
    }

    /// Whether the partition has been neither away nor recreated since `offset` was read.
    fn is_current(&self, name: &TopicPartition, offset: &OffsetAndMetadata) -> bool {
        self.common
            .partitions
            .get(name)
            .is_some_and(|partition| Some(partition.tag.assignment) == offset.assignment)
    }
}
