//! One partition's batches, leader epochs and producers.

use std::collections::{BTreeMap, VecDeque};

use bytes::{BufMut, Bytes};

use super::{Checked, transactions::TxnProducer};
use crate::{
    error::ErrorCode,
    fetch::{BatchOrigin, OwnedRecord, RecordBytes},
    record::{ControlType, Decompressor, RecordBatch, RecordView, sequence_after, split_record},
    types::TopicPartition,
};

/// A broker recognises a repeat of this many of a producer's last batches.
const REMEMBERED_BATCHES: usize = 5;
const MAX_DECOMPRESSED_BYTES: usize = 1 << 30;

#[derive(Clone, Default)]
pub(crate) struct PartitionLog {
    pub batches: Vec<RecordBatch>,
    pub start: i64,
    pub end: i64,
    /// Each leader epoch after the first, with the offset at which it began.
    epochs: Vec<(i32, i64)>,
    pub producers: BTreeMap<i64, ProducerStateEntry>,
    /// The first offset of each producer's open transaction.
    open: BTreeMap<i64, i64>,
    pub aborted: Vec<AbortedTxn>,
}

#[derive(Clone, Default)]
pub(crate) struct ProducerStateEntry {
    epoch: i16,
    recent: VecDeque<RecordBatch>,
}

#[derive(Clone)]
pub(crate) struct AbortedTxn {
    pub producer_id: i64,
    pub first_offset: i64,
    pub marker_offset: i64,
}

impl PartitionLog {
    /// Checks a batch against what its producer wrote before. Gives the first copy if this is a
    /// repeat.
    pub fn check_sequence(
        &self,
        batch: &RecordBatch,
        unknown_must_start_at_zero: Option<ErrorCode>,
    ) -> Checked<Option<&RecordBatch>> {
        let stamp = batch.stamp();
        if stamp.producer_id < 0 {
            return Ok(None);
        }
        let Some(producer) = self.producers.get(&stamp.producer_id) else {
            return match unknown_must_start_at_zero {
                Some(code) if stamp.base_sequence != 0 => Err(code),
                _ => Ok(None),
            };
        };
        require!(
            stamp.producer_epoch >= producer.epoch,
            INVALID_PRODUCER_EPOCH
        );
        let mut recent = producer
            .recent
            .iter()
            .filter(|_| stamp.producer_epoch == producer.epoch);
        let expected = recent.clone().next_back().map_or(0, |last| {
            sequence_after(last.stamp().base_sequence, last.count())
        });
        let first_copy = recent.find(|old| {
            old.stamp().base_sequence == stamp.base_sequence && old.count() == batch.count()
        });
        require!(
            first_copy.is_some() || stamp.base_sequence == expected,
            OUT_OF_ORDER_SEQUENCE_NUMBER
        );
        require!(
            stamp.transactional || !self.open.contains_key(&stamp.producer_id),
            INVALID_TXN_STATE
        );
        Ok(first_copy)
    }

    pub fn has_open_transaction(&self, producer: TxnProducer) -> bool {
        self.open.contains_key(&producer.id)
            && self
                .producers
                .get(&producer.id)
                .is_some_and(|p| p.epoch == producer.epoch)
    }

    pub fn append(&mut self, batch: &RecordBatch, log_append_time: Option<i64>) -> RecordBatch {
        let placed = batch.placed(self.end, self.epoch(), log_append_time);
        self.push(placed.clone());
        placed
    }

    pub fn append_marker(&mut self, producer: TxnProducer, commit: bool, timestamp: i64) {
        self.append(
            &RecordBatch::marker(producer.id, producer.epoch, commit, timestamp),
            None,
        );
    }

    /// Adds a batch that already has its offsets.
    pub fn push(&mut self, batch: RecordBatch) {
        let stamp = batch.stamp();
        if stamp.producer_id >= 0 {
            let producer = self.producers.entry(stamp.producer_id).or_default();
            if producer.epoch != stamp.producer_epoch {
                *producer = ProducerStateEntry {
                    epoch: stamp.producer_epoch,
                    recent: VecDeque::new(),
                };
            }
            if !batch.is_control() {
                producer.recent.push_back(batch.clone());
                producer
                    .recent
                    .drain(..producer.recent.len().saturating_sub(REMEMBERED_BATCHES));
                if stamp.transactional {
                    self.open
                        .entry(stamp.producer_id)
                        .or_insert(batch.base_offset());
                }
            } else if let Some(first_offset) = self.open.remove(&stamp.producer_id)
                && matches!(batch.control_type(), Ok(Some(ControlType::Abort)))
            {
                self.aborted.push(AbortedTxn {
                    producer_id: stamp.producer_id,
                    first_offset,
                    marker_offset: batch.base_offset(),
                });
            }
        }
        self.end = batch.last_offset() + 1;
        self.batches.push(batch);
    }

    /// How far a reader may go: to the end, or under `read_committed` to the oldest open
    /// transaction.
    pub fn readable_end(&self, isolation_level: i8) -> i64 {
        match self.open.values().min() {
            Some(&first) if isolation_level == 1 => first.max(self.start),
            _ => self.end,
        }
    }

    /// The bytes from the batch that holds `offset`, cut at `limit` wherever that falls, and the
    /// offset that they reach.
    pub fn read(&self, offset: i64, end: i64, limit: usize, at_least_one: bool) -> (Bytes, i64) {
        let batches = &self.batches[self
            .batches
            .partition_point(|batch| batch.last_offset() < offset)..];
        let first = batches.first().map_or(0, |batch| batch.bytes().len());
        let limit = if first <= limit {
            limit
        } else {
            first * usize::from(at_least_one)
        };
        let (mut bytes, mut reached) = (Vec::new(), offset);
        for batch in batches.iter().take_while(|batch| batch.base_offset() < end) {
            if bytes.len() == limit {
                break;
            }
            bytes.put_slice(&batch.bytes()[..batch.bytes().len().min(limit - bytes.len())]);
            reached = batch.last_offset() + 1;
        }
        (bytes.into(), reached)
    }

    /// The batches whose records a reader at this level gets.
    pub fn visible_batches(
        &self,
        isolation_level: i8,
    ) -> impl DoubleEndedIterator<Item = &RecordBatch> {
        let end = self.readable_end(isolation_level);
        let is_aborted = |batch: &RecordBatch| {
            self.aborted.iter().any(|txn| {
                txn.producer_id == batch.stamp().producer_id
                    && (txn.first_offset..txn.marker_offset).contains(&batch.base_offset())
            })
        };
        self.batches.iter().filter(move |batch| {
            let is_hidden = batch.is_control() || (isolation_level == 1 && is_aborted(batch));
            !is_hidden && batch.last_offset() >= self.start && batch.base_offset() < end
        })
    }

    /// What a reader at this level gets from the whole log.
    pub fn records(&self, name: &TopicPartition, isolation_level: i8) -> Checked<Vec<OwnedRecord>> {
        let mut records = Vec::new();
        for batch in self.visible_batches(isolation_level) {
            let plain = decompressed(batch)?;
            let mut plain = RecordBytes::new(BatchOrigin::new(name, 0, batch), plain);
            for _ in 0..batch.count() {
                let mut rest = &plain[..];
                split_record(&mut rest).ok_or(ErrorCode::INVALID_RECORD)?;
                records.push(OwnedRecord {
                    encoded: plain.split_to(plain.len() - rest.len()),
                });
            }
        }
        records.retain(|record| record.offset() >= self.start);
        Ok(records)
    }

    /// The offset and time of the first record whose time is at least `time`.
    pub fn search(&self, time: i64) -> Option<(i64, i64)> {
        let mut found = None;
        for batch in self
            .batches
            .iter()
            .filter(|batch| batch.max_timestamp() >= time)
        {
            let _ = visit_records(batch, |offset, timestamp, _| {
                found = found
                    .or((timestamp >= time && offset >= self.start).then_some((offset, timestamp)));
            });
            if found.is_some() {
                break;
            }
        }
        found
    }

    pub fn epoch(&self) -> i32 {
        self.epoch_at(i64::MAX)
    }

    pub fn epoch_at(&self, offset: i64) -> i32 {
        self.epochs
            .iter()
            .rfind(|&&(_, start)| start <= offset)
            .map_or(0, |&(epoch, _)| epoch)
    }

    pub fn start_epoch(&mut self, epoch: i32) {
        // After a truncation the log has no trace of the epochs that began in the part that it
        // lost.
        self.epochs.retain(|&(_, start)| start < self.end);
        self.epochs.push((epoch, self.end));
    }

    /// The last epoch up to `epoch` that this log knows, and where it ends. `None` for an epoch yet
    /// to come.
    pub fn end_of_epoch(&self, epoch: i32) -> Option<(i32, i64)> {
        let (earlier, later) = self
            .epochs
            .split_at(self.epochs.partition_point(|&(known, _)| known <= epoch));
        let found = (
            earlier.last().map_or(0, |&(known, _)| known),
            later.first().map_or(self.end, |&(_, start)| start),
        );
        (0..=self.epoch()).contains(&epoch).then_some(found)
    }

    pub fn delete_before(&mut self, offset: i64) {
        self.start = self.start.max(offset);
        self.batches.retain(|batch| batch.last_offset() >= offset);
    }

    /// Drops every batch that reaches `offset`, with all that the log had learnt from it.
    #[cfg(test)]
    pub fn truncate(&mut self, offset: i64) {
        let old = std::mem::take(self);
        *self = Self {
            start: old.start,
            end: old.start,
            epochs: old.epochs,
            ..Self::default()
        };
        for batch in old.batches {
            if batch.last_offset() < offset {
                self.push(batch);
            }
        }
    }
}

/// Shows each record with its offset and time.
pub(crate) fn visit_records(
    batch: &RecordBatch,
    mut visit: impl FnMut(i64, i64, RecordView<'_>),
) -> Checked {
    let plain = decompressed(batch)?;
    let mut rest = &plain[..];
    for _ in 0..batch.count() {
        let record = split_record(&mut rest).ok_or(ErrorCode::INVALID_RECORD)?;
        let timestamp = if batch.has_log_append_time() {
            batch.max_timestamp()
        } else {
            batch.base_timestamp().wrapping_add(record.timestamp_delta)
        };
        visit(
            batch.base_offset().wrapping_add(record.offset_delta.into()),
            timestamp,
            record,
        );
    }
    require!(rest.is_empty(), INVALID_RECORD);
    Ok(())
}

fn decompressed(batch: &RecordBatch) -> Checked<Bytes> {
    Decompressor::default()
        .records(batch, MAX_DECOMPRESSED_BYTES)
        .map_err(|_| ErrorCode::CORRUPT_MESSAGE)
}
