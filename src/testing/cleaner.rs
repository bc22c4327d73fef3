//! What the log cleaner does to a partition, for this crate's own tests.

use super::Cluster;
use crate::{record::RecordBatch, types::TopicPartition};

impl Cluster {
    /// Changes the log's batches, and leaves its start and its end where they are.
    pub(crate) fn clean(
        &self,
        partition: &TopicPartition,
        change: impl FnOnce(&mut Vec<RecordBatch>),
    ) {
        self.with(|state| {
            let topic = state.topics.named_mut(partition.topic()).unwrap();
            change(&mut topic.partitions[partition.partition() as usize].log.batches);
        });
    }
}
