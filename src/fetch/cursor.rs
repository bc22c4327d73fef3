//! A second view of an open batch, from which `recv` takes one record after another.

use super::{OwnedRecord, RecordBytes};
use crate::record::split_record;

/// It moves no position. It ends before the batch's last record and before any fault, since those
/// change more than the position.
pub(crate) struct BatchCursor {
    pub(super) rest: RecordBytes,
    pub(super) records_left: usize,
    pub(super) next_offset: i64,
    pub(super) last_offset: i64,
}

impl Iterator for BatchCursor {
    type Item = OwnedRecord;

    #[inline]
    fn next(&mut self) -> Option<OwnedRecord> {
        if self.records_left < 2 {
            return None;
        }
        let mut input = &self.rest[..];
        let offset = self.rest.origin().offset_of(&split_record(&mut input)?);
        if !(self.next_offset..self.last_offset).contains(&offset) {
            return None;
        }
        self.records_left -= 1;
        self.next_offset = offset + 1;
        let size = self.rest.len() - input.len();
        Some(OwnedRecord {
            encoded: self.rest.split_to(size),
        })
    }
}
