//! A batch that is checked, decompressed, and partly handed out.

use bytes::{Buf, Bytes};

use super::{BatchCursor, BatchOrigin, FetchPosition, RecordBytes, RecordRun, Room};
use crate::{
    error::{Error, ErrorKind, Result},
    record::{BATCH_HEADER_LEN, Decompressor, MessageSet, RecordBatch, Upconverter, split_record},
    types::TopicPartition,
};

/// Opens batches. Each loop that reads has its own, with buffers that it recycles.
pub(crate) struct BatchDecoder {
    decompressor: Decompressor,
    check_crcs: bool,
    max_decompressed_bytes: usize,
}

pub(super) struct OpenBatch {
    batch: RecordBatch,
    /// The plain records that are not handed out yet.
    rest: Bytes,
    records_left: usize,
    size_in_log: usize,
    /// If the batch was converted from message format 0 or 1: the rest of its message set, if any.
    legacy_rest: Option<Upconverter>,
}

impl BatchDecoder {
    pub(crate) fn new(check_crcs: bool, max_decompressed_bytes: usize) -> Self {
        Self {
            decompressor: Decompressor::default(),
            check_crcs,
            max_decompressed_bytes,
        }
    }

    pub(super) fn check_crc(&self, batch: &RecordBatch) -> Result<()> {
        if self.check_crcs {
            batch.check_crc()
        } else {
            Ok(())
        }
    }

    pub(super) fn open(&mut self, batch: &RecordBatch) -> Result<OpenBatch> {
        let Ok(records_left) = batch.count().try_into() else {
            return Err(batch.corrupt("the record count is negative"));
        };
        let records = self
            .decompressor
            .records(batch, self.max_decompressed_bytes);
        Ok(OpenBatch {
            rest: records.map_err(with_limit_advice)?,
            records_left,
            ..OpenBatch::skipped(batch)
        })
    }

    pub(super) fn open_message_set(&mut self, set: &MessageSet, from: i64) -> Result<OpenBatch> {
        match set.open(from, &mut self.decompressor, self.max_decompressed_bytes) {
            Ok(messages) => self.convert_next(messages, set.size(), from),
            Err(fault) => Err(with_next_message_advice(with_limit_advice(fault))),
        }
    }

    /// A message set is converted a piece at a time, so going on may mean converting the next
    /// piece.
    #[inline]
    pub(super) fn resume(&self, open: OpenBatch, from: i64) -> Result<OpenBatch> {
        match open {
            OpenBatch {
                records_left: 0,
                legacy_rest: Some(messages),
                size_in_log,
                ..
            } => self.convert_next(messages, size_in_log, from),
            open => Ok(open),
        }
    }

    fn convert_next(
        &self,
        mut messages: Upconverter,
        size_in_log: usize,
        from: i64,
    ) -> Result<OpenBatch> {
        let batch = messages
            .next_batch(from, self.check_crcs)
            .map_err(with_next_message_advice)?;
        Ok(OpenBatch {
            rest: batch.bytes().slice(BATCH_HEADER_LEN..),
            records_left: batch.count() as usize,
            batch,
            size_in_log,
            legacy_rest: if messages.is_done() {
                None
            } else {
                Some(messages)
            },
        })
    }
}

impl OpenBatch {
    /// It shows no record, and only moves the position past itself.
    pub(super) fn skipped(batch: &RecordBatch) -> Self {
        Self {
            batch: batch.clone(),
            rest: Bytes::new(),
            records_left: 0,
            size_in_log: batch.bytes().len(),
            legacy_rest: None,
        }
    }

    pub(super) fn size_in_log(&self) -> usize {
        self.size_in_log
    }

    pub(super) fn is_finished(&self) -> bool {
        self.records_left == 0 && self.legacy_rest.is_none()
    }

    /// Hands out what fits from `position` on, and moves `position` and `room`. An error moves
    /// nothing.
    #[inline]
    pub(super) fn read_run(
        &mut self,
        (partition, assignment): (&TopicPartition, u64),
        position: &mut FetchPosition,
        room: &mut Room,
    ) -> Result<Option<RecordRun>> {
        let (bytes, count, next_offset) = self.split_off_records(position.offset, room)?;
        if next_offset > position.offset {
            *position = FetchPosition {
                offset: next_offset,
                epoch: self.batch.leader_epoch(),
            };
        }
        Ok((count > 0).then(|| RecordRun {
            bytes: RecordBytes::new(BatchOrigin::new(partition, assignment, &self.batch), bytes),
            count,
            next: *position,
            opens_batch: false,
        }))
    }

    /// Checks and splits off the next records from offset `from` on. Returns their bytes, their
    /// number, and the offset after them. Compaction leaves gaps, so that offset comes from the
    /// records, and at the batch's end from its header.
    fn split_off_records(&mut self, from: i64, room: &mut Room) -> Result<(Bytes, usize, i64)> {
        let base_offset = self.batch.base_offset();
        let last_delta = i64::from(self.batch.last_offset_delta());
        let mut next_delta = from.saturating_sub(base_offset).max(0);

        // A fetch brings whole batches, so the first may start before the position.
        let mut start = &self.rest[..];
        let mut left = self.records_left;
        let mut input = start;
        while left > 0 && self.next_offset_delta(&mut input)? < next_delta {
            start = input;
            left -= 1;
        }

        input = start;
        let most = left.min(room.records);
        let stop_at = start.len().saturating_sub(room.bytes);
        let mut count = 0;
        // Empty input with records left is a fault, which the next record's check reports.
        while count < most && (input.len() > stop_at || input.is_empty()) {
            let delta = self.next_offset_delta(&mut input)?;
            if delta < next_delta || delta > last_delta {
                return Err(self.corrupt("the offsets of the batch's records are out of order"));
            }
            next_delta = delta + 1;
            count += 1;
        }
        if left == count && !input.is_empty() {
            return Err(self.corrupt("the batch has more records than its header says"));
        }

        let skipped = self.rest.len() - start.len();
        let size = start.len() - input.len();
        self.rest.advance(skipped);
        self.records_left = left - count;
        room.records -= count;
        room.bytes = room.bytes.saturating_sub(size);
        let end_delta = if self.records_left == 0 {
            last_delta + 1
        } else {
            next_delta
        };
        Ok((
            self.rest.split_to(size),
            count,
            base_offset.saturating_add(end_delta),
        ))
    }

    /// `None` if it would give no record.
    pub(super) fn cursor(
        &self,
        (partition, assignment): (&TopicPartition, u64),
        from: i64,
    ) -> Option<BatchCursor> {
        if self.records_left < 2 {
            return None;
        }
        let origin = BatchOrigin::new(partition, assignment, &self.batch);
        Some(BatchCursor {
            rest: RecordBytes::new(origin, self.rest.clone()),
            records_left: self.records_left,
            next_offset: from,
            last_offset: self.batch.last_offset(),
        })
    }

    #[inline(always)]
    fn next_offset_delta(&self, input: &mut &[u8]) -> Result<i64> {
        match split_record(input) {
            Some(record) => Ok(record.offset_delta.into()),
            None => Err(self.corrupt("the batch has a malformed record")),
        }
    }

    #[cold]
    fn corrupt(&self, fault: &str) -> Error {
        with_next_batch_advice(self.batch.corrupt(fault), &self.batch)
    }
}

pub(super) fn with_next_batch_advice(fault: Error, batch: &RecordBatch) -> Error {
    let next = batch.last_offset().saturating_add(1);
    fault.advice(format_args!("The next batch starts at offset {next}"))
}

/// The fault has the offset of its message, which for a wrapper is that of the last one inside.
fn with_next_message_advice(fault: Error) -> Error {
    let Some(offset) = fault.offset() else {
        return fault;
    };
    let next = offset.saturating_add(1);
    fault.advice(format_args!("The next message starts at offset {next}"))
}

fn with_limit_advice(fault: Error) -> Error {
    match fault.kind() {
        ErrorKind::TooLarge => fault.advice("Raise max.decompressed.batch.bytes"),
        _ => fault,
    }
}
