//! Copies a partition's records out of its replies, without the consumer's lock.

use std::{ops::Range, sync::Arc};

use crate::{
    consumer::{
        acks::{FinishedOffsets, RunLabel},
        partitions::BufferLoan,
    },
    error::Error,
    fetch::{BatchDecoder, FetchPosition, RecordRun, Room},
    record::split_checked_record,
};

pub(crate) struct CopyOrder {
    pub(super) loan: BufferLoan,
    /// The bytes that the partition's share has left, and that the whole cap has.
    pub(super) own_room: usize,
    pub(super) cap_left: usize,
    pub(super) largest_run: usize,
    pub(super) run_overhead: usize,
    /// What an earlier owner has finished.
    pub(super) finished: Option<Arc<FinishedOffsets>>,
}

pub(crate) struct CopiedTurn {
    pub(super) loan: BufferLoan,
    pub(super) runs: Vec<CopiedRun>,
    /// The first offset of each leader epoch that had records.
    pub(super) epochs: Vec<FetchPosition>,
    /// The size, as fetched, of what was read.
    pub(super) fetched_bytes: usize,
    pub(super) largest_batch: usize,
    /// The partition has no room for the rest of the loan, or cannot read it.
    pub(super) drops_rest: bool,
    pub(super) fault: Option<Error>,
}

/// Records in a buffer of their own.
pub(super) struct CopiedRun {
    pub(super) run: RecordRun,
    pub(super) label: RunLabel,
    /// A bit for the offset of each record in `run`.
    pub(super) records: u64,
}

/// Consecutive records of a fetched run, which will be copied together.
struct RunPiece {
    bytes: Range<usize>,
    first: i64,
    last: i64,
    records: u64,
}

impl CopyOrder {
    pub(crate) fn run(mut self, decoder: &mut BatchDecoder) -> CopiedTurn {
        let unread_before = self.loan.unread_bytes();
        let largest_batch = self.loan.largest_batch();
        let limit = self.own_room.min(self.cap_left);
        let mut copied_bytes = 0;
        let mut runs = Vec::new();
        let mut epochs = Vec::<FetchPosition>::new();
        let mut fault = None;
        while fault.is_none() && copied_bytes < limit && !self.loan.is_drained() {
            let mut room = Room {
                records: RunLabel::OFFSETS as usize,
                bytes: (limit - copied_bytes).min(self.largest_run).max(1),
            };
            let offset = self.loan.position.offset;
            match self.loan.read_batch(decoder, &mut room) {
                Ok(Some(run)) => {
                    let epoch = run.origin().leader_epoch;
                    if epochs.last().is_none_or(|last| last.epoch != epoch) {
                        epochs.push(FetchPosition { offset, epoch });
                    }
                    copied_bytes += self.copy(&run, &mut runs);
                }
                Ok(None) => {}
                Err(error) => fault = Some(error),
            }
        }
        let is_share_full = copied_bytes >= self.own_room && !self.loan.is_drained();
        CopiedTurn {
            runs,
            epochs,
            fetched_bytes: unread_before - self.loan.unread_bytes(),
            largest_batch,
            drops_rest: is_share_full || fault.is_some(),
            fault,
            loan: self.loan,
        }
    }

    /// Leaves out the records that are finished. Returns the memory that the copies take.
    fn copy(&self, run: &RecordRun, copies: &mut Vec<CopiedRun>) -> usize {
        let epoch = run.origin().leader_epoch;
        let mut copied_bytes = 0;
        let mut copy_piece = |piece: RunPiece| {
            let size = piece.bytes.len();
            let copy = RecordRun {
                bytes: run.bytes.copy(&run.bytes[piece.bytes]),
                count: piece.records.count_ones() as usize,
                next: FetchPosition {
                    offset: piece.last.saturating_add(1),
                    epoch,
                },
                opens_batch: false,
            };
            let label = RunLabel {
                // The read-ahead numbers it.
                number: 0,
                first: FetchPosition {
                    offset: piece.first,
                    epoch,
                },
                bytes: size + self.run_overhead,
                timestamp: copy.first_timestamp(),
            };
            copied_bytes += label.bytes;
            copies.push(CopiedRun {
                run: copy,
                label,
                records: piece.records,
            });
        };

        let mut open = None::<RunPiece>;
        let mut rest = &run.bytes[..];
        let mut start = 0;
        while let Some(record) = split_checked_record(&mut rest) {
            let offset = run.origin().offset_of(&record);
            let end = run.bytes.len() - rest.len();
            let is_finished = self
                .finished
                .as_ref()
                .is_some_and(|finished| finished.contains(offset, epoch));
            if let Some(piece) = open.take_if(|piece| is_finished || !piece.can_take(offset)) {
                copy_piece(piece);
            }
            if !is_finished {
                let piece = open.get_or_insert(RunPiece {
                    bytes: start..end,
                    first: offset,
                    last: offset,
                    records: 0,
                });
                piece.bytes.end = end;
                piece.last = offset;
                piece.records |= 1 << (offset - piece.first);
            }
            start = end;
        }
        if let Some(piece) = open {
            copy_piece(piece);
        }
        copied_bytes
    }
}

impl RunPiece {
    /// Compaction leaves gaps, so few records can span many offsets.
    fn can_take(&self, offset: i64) -> bool {
        offset > self.last && offset - self.first < RunLabel::OFFSETS
    }
}

impl CopiedRun {
    /// Splits off the first `count` records, which are fewer than all, and gives their bits.
    pub(super) fn split_off_first(&mut self, count: usize) -> (RecordRun, u64) {
        let all = self.records;
        let mut rest = &self.run.bytes[..];
        for _ in 0..count {
            split_checked_record(&mut rest);
            self.records &= self.records - 1;
        }
        let size = self.run.bytes.len() - rest.len();
        let records = all & !self.records;
        let last = self.label.highest(records);
        self.run.count -= count;
        let first = RecordRun {
            bytes: self.run.bytes.split_to(size),
            count,
            next: FetchPosition {
                offset: last.map_or(self.label.first.offset, |last| last + 1),
                epoch: self.label.first.epoch,
            },
            opens_batch: false,
        };
        (first, records)
    }
}
