//! Encoded records, together with the batch that they came in.

use std::{
    ops::{Deref, Range},
    sync::Arc,
};

use bytes::Bytes;

use super::OwnedRecord;
use crate::{
    record::{RecordBatch, RecordView, checked_record_size},
    types::{OffsetAndMetadata, TopicPartition},
};

/// Consecutive records of one batch. The buffer and the origin are behind one reference count, since
/// an `OwnedRecord` pays for each count that it takes and gives back.
#[derive(Clone)]
pub(crate) struct RecordBytes {
    source: Arc<RecordSource>,
    range: Range<usize>,
}

struct RecordSource {
    origin: BatchOrigin,
    buffer: Bytes,
}

impl RecordBytes {
    pub(crate) fn new(origin: BatchOrigin, buffer: Bytes) -> Self {
        Self {
            range: 0..buffer.len(),
            source: Arc::new(RecordSource { origin, buffer }),
        }
    }

    #[inline]
    pub(crate) fn origin(&self) -> &BatchOrigin {
        &self.source.origin
    }

    /// Takes the first `size` bytes off.
    #[inline]
    pub(crate) fn split_to(&mut self, size: usize) -> Self {
        let start = self.range.start;
        self.range.start += size;
        Self {
            source: self.source.clone(),
            range: start..self.range.start,
        }
    }

    #[inline]
    pub(crate) fn split_off_checked_record(&mut self) -> Option<OwnedRecord> {
        let size = checked_record_size(self)?;
        Some(OwnedRecord {
            encoded: self.split_to(size),
        })
    }

    /// `part` must lie within these bytes.
    #[inline]
    pub(super) fn share(&self, part: &[u8]) -> Self {
        let start = part.as_ptr().addr() - self.source.buffer.as_ptr().addr();
        Self {
            source: self.source.clone(),
            range: start..start + part.len(),
        }
    }

    /// `part` must lie within these bytes.
    pub(super) fn share_as_bytes(&self, part: &[u8]) -> Bytes {
        self.source.buffer.slice_ref(part)
    }

    /// `part` in a buffer of its own.
    pub(crate) fn copy(&self, part: &[u8]) -> Self {
        Self::new(self.origin().clone(), Bytes::copy_from_slice(part))
    }
}

impl Deref for RecordBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.source.buffer[self.range.clone()]
    }
}

/// What the records of one batch have in common.
#[derive(Clone)]
pub(crate) struct BatchOrigin {
    pub(crate) partition: TopicPartition,
    pub(crate) assignment: u64,
    pub(crate) base_offset: i64,
    pub(crate) leader_epoch: Option<i32>,
    base_timestamp: i64,
    pub(super) has_log_append_time: bool,
}

impl BatchOrigin {
    #[inline]
    pub(crate) fn new(partition: &TopicPartition, assignment: u64, batch: &RecordBatch) -> Self {
        let has_log_append_time = batch.has_log_append_time();
        Self {
            partition: partition.clone(),
            assignment,
            base_offset: batch.base_offset(),
            leader_epoch: batch.leader_epoch(),
            base_timestamp: if has_log_append_time {
                batch.max_timestamp()
            } else {
                batch.base_timestamp()
            },
            has_log_append_time,
        }
    }

    #[inline]
    pub(crate) fn offset_of(&self, record: &RecordView<'_>) -> i64 {
        self.base_offset.saturating_add(record.offset_delta.into())
    }

    #[inline]
    pub(super) fn timestamp_of(&self, record: &RecordView<'_>) -> i64 {
        if self.has_log_append_time {
            self.base_timestamp
        } else {
            self.base_timestamp.wrapping_add(record.timestamp_delta)
        }
    }

    /// An offset that can be committed only under the assignment in which this batch was read.
    pub(crate) fn to_commit(&self, offset: i64, leader_epoch: Option<i32>) -> OffsetAndMetadata {
        OffsetAndMetadata {
            leader_epoch,
            assignment: Some(self.assignment),
            ..offset.into()
        }
    }
}
