//! The calls of a loop that commits in transactions, as changes of the state.

use super::ConsumerState;
use crate::{
    consumer::{
        action::Offsets,
        coordinator::stale_assignment,
        partitions::{PartitionStage, StartPoint},
    },
    error::{Error, ErrorCode, Result},
    fetch::FetchPosition,
    types::{OffsetAndMetadata, TopicPartition},
};

impl ConsumerState {
    pub(crate) fn uncommitted_positions(&self) -> Offsets {
        let mut offsets = Offsets::new();
        for (name, partition) in self.partitions.iter() {
            if partition.stage() == PartitionStage::Active
                && let Some(offset) = partition.offset_to_commit(&self.cx, name)
                && partition.commits.stored_offset() != Some(offset.offset)
                && !self.cx.missing_topics.is_missing(name.topic())
            {
                offsets.insert(name.clone(), offset);
            }
        }
        offsets
    }

    pub(crate) fn note_committed(&mut self, offsets: &Offsets) {
        for (name, offset) in offsets {
            if self.partitions.still_holds(name, offset) {
                self.partitions.note_stored(name, offset, self.cx.now());
            }
        }
    }

    pub(crate) fn stored_metadata(&self, name: &TopicPartition) -> String {
        let partition = self.partitions.get(name);
        partition.map_or_else(String::new, |it| it.commits.stored_metadata().to_owned())
    }

    pub(crate) fn check_committable(&self, offsets: &Offsets) -> Result<()> {
        for (name, offset) in offsets {
            if !self.partitions.still_holds(name, offset) {
                return Err(stale_assignment(name, None));
            }
            if self.cx.missing_topics.is_deleted(name.topic()) {
                let action = format_args!("cannot commit {name}, whose topic was deleted");
                return Err(
                    Error::from_code(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, action)
                        .with_partition(name),
                );
            }
        }
        Ok(())
    }

    pub(crate) fn seek_back(
        &mut self,
        name: &TopicPartition,
        offset: i64,
        read_under: &OffsetAndMetadata,
    ) -> Result<()> {
        if !self.partitions.still_holds(name, read_under) {
            return Ok(());
        }
        self.seek(
            &[name],
            StartPoint::At(FetchPosition {
                offset,
                epoch: None,
            }),
        )
    }
}
