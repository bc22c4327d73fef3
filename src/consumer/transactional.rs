//! What the exactly-once loop needs from its consumer, since it commits through a producer.

use std::pin::pin;

use super::{Consumer, action::Offsets};
use crate::{
    error::{Error, Result},
    types::{OffsetAndMetadata, TopicPartition},
};

impl Consumer {
    /// The positions before the last poll's records that the group does not have: starts from the
    /// reset policy, and offsets past markers and aborted records (KIP-1094).
    pub(crate) fn uncommitted_positions(&self) -> Offsets {
        self.shared.with(|state| state.uncommitted_positions())
    }

    pub(crate) fn note_committed(&self, offsets: &Offsets) {
        self.shared.with(|state| state.note_committed(offsets));
        let group = &self.shared.options.group.group_id;
        self.shared.interceptors.on_commit(group, offsets.iter());
    }

    /// The metadata of the group's offset, as of the assignment or of the last commit since.
    pub(crate) fn stored_metadata(&self, name: &TopicPartition) -> String {
        self.shared.with(|state| state.stored_metadata(name))
    }

    /// Ends when a partition of `offsets` is lost, or its topic is deleted or recreated. A broker
    /// would take the offset of a topic's former life for one of the new.
    pub(crate) async fn until_uncommittable(&self, offsets: &Offsets) -> Error {
        loop {
            let changed = pin!(self.shared.signals.state_changed.notified());
            if let Err(cause) = self.shared.with(|state| state.check_committable(offsets)) {
                return cause;
            }
            changed.await;
        }
    }

    /// Seeks, unless the assignment that `read_under` comes from is over.
    pub(crate) fn seek_back(
        &mut self,
        partition: &TopicPartition,
        offset: i64,
        read_under: &OffsetAndMetadata,
    ) -> Result<()> {
        self.shared
            .with(|state| state.seek_back(partition, offset, read_under))
    }
}
