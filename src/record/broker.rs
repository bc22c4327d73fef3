//! What only a broker does to batches.

use super::{
    BatchBuilder, BufferPool, RecordBatch, RecordParts, Stamp,
    batch::{CONTROL, LOG_APPEND_TIME, at, set},
};

impl RecordBatch {
    /// The control batch that ends a transaction.
    pub(crate) fn marker(
        producer_id: i64,
        producer_epoch: i16,
        commit: bool,
        timestamp: i64,
    ) -> Self {
        let (key, value) = ([0, 0, 0, u8::from(commit)], [0; 6]);
        let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
        builder.append(&RecordParts {
            timestamp,
            key: Some(&key),
            value: Some(&value),
            headers: &[],
        });
        let mut sealed = builder.seal();
        sealed.0.as_mut()[at::FLAGS] |= CONTROL;
        sealed.finish(Stamp {
            producer_id,
            producer_epoch,
            base_sequence: -1,
            transactional: true,
        })
    }

    /// A copy as it is in a log. The checksum covers neither the offset nor the epoch.
    pub(crate) fn placed(
        &self,
        base_offset: i64,
        leader_epoch: i32,
        log_append_time: Option<i64>,
    ) -> Self {
        let mut bytes = self.0.to_vec();
        set(&mut bytes, at::BASE_OFFSET, base_offset.to_be_bytes());
        set(&mut bytes, at::LEADER_EPOCH, leader_epoch.to_be_bytes());
        if let Some(time) = log_append_time {
            set(&mut bytes, at::MAX_TIMESTAMP, time.to_be_bytes());
            bytes[at::FLAGS] |= LOG_APPEND_TIME;
            self.stamp().apply(&mut bytes);
        }
        Self(bytes.into())
    }
}
