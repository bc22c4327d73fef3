//! What a fetched log is made of.

use bytes::Bytes;

use super::{MessageSet, RecordBatch, batch::at};
use crate::error::Result;

/// A topic's format can change, so one log may hold entries of both kinds.
pub(crate) enum LogEntry {
    Batch(RecordBatch),
    Legacy(MessageSet),
}

impl LogEntry {
    /// Splits the first entry off `log`. `None` if `log` ends before that entry does, which leaves
    /// `log` as it was.
    pub(crate) fn split_from(log: &mut Bytes) -> Result<Option<Self>> {
        // The magic byte has the same place in every format.
        match log.get(at::MAGIC) {
            Some(0 | 1) => Ok(MessageSet::split_from(log)?.map(Self::Legacy)),
            _ => Ok(RecordBatch::split_from(log)?.map(Self::Batch)),
        }
    }

    pub(crate) fn last_offset(&self) -> i64 {
        match self {
            Self::Batch(batch) => batch.last_offset(),
            Self::Legacy(set) => set.last_offset(),
        }
    }
}
