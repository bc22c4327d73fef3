//! Turns fetched bytes into the records of one poll. This is the only place where a position moves forward.
//!
//! Data stays compressed until its turn, and only one batch is open at a time, so what the consumer holds
//! after decompression is never more than that batch. It comes on top of `fetch.buffer.bytes`.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use bytes::{Buf, Bytes};

use super::{
    context::Context,
    fetcher::Lease,
    partitions::{Partition, Partitions, Position, Start, Tag},
};
use crate::{
    consumer::{
        acks::Room,
        record::Origin,
        records::{Records, Segment},
    },
    error::{Error, ErrorKind, Result},
    protocol::messages::fetch_response::AbortedTransaction,
    record::{
        BATCH_HEADER_LEN, ControlType, Decompressor, LogEntry, MessageSet, RecordBatch,
        Upconverter, split_record,
    },
    types::TopicPartition,
};

/// A partition's turn ends with the first batch that reaches this many records.
const RECORDS_PER_TURN: usize = 64;

/// One partition's part of one reply.
pub(super) struct Chunk {
    /// Whole batches only.
    log: Bytes,
    /// What is wrong with the bytes that followed them.
    fault: Option<Error>,
    /// Aborted transactions that start further on, the first of them last.
    aborted: Vec<AbortedTransaction>,
    /// Producers whose transaction at this point of the log was aborted.
    aborting: BTreeSet<i64>,
    lease: Lease,
}

#[derive(Default)]
pub(super) struct Reader {
    decompressor: Decompressor,
    open: Option<OpenBatch>,
}

/// The batch at the front of some partition's first chunk, partly handed out.
struct OpenBatch {
    tag: Tag,
    batch: RecordBatch,
    rest: Bytes,
    records_left: usize,
    /// The bytes to take off the chunk's log once it is finished.
    size_in_log: usize,
    /// If the batch was converted from format 0 or 1: the rest of its message set, if there is any.
    legacy_rest: Option<Upconverter>,
}

impl Chunk {
    /// Moves `fetch_offset` past the whole batches of `log`. `None` if there is nothing new in it.
    pub(super) fn new(
        log: Bytes,
        mut aborted: Vec<AbortedTransaction>,
        fetch_offset: &mut i64,
        lease: &Lease,
    ) -> Option<Self> {
        let (mut rest, before) = (log.clone(), *fetch_offset);
        let fault = loop {
            match LogEntry::split_from(&mut rest) {
                Ok(Some(entry)) => {
                    *fetch_offset = entry.last_offset().saturating_add(1).max(*fetch_offset)
                }
                Ok(None) if rest.len() == log.len() && !log.is_empty() => {
                    let fault = format!(
                        "the broker sent {} bytes that hold no whole batch",
                        log.len()
                    );
                    break Some(Error::new(ErrorKind::Corrupt, fault));
                }
                // The size limit has cut the last batch, which the next fetch starts with.
                Ok(None) => break None,
                Err(fault) => break Some(fault),
            }
        };
        aborted.sort_by_key(|transaction| Reverse(transaction.first_offset));
        let log = log.slice(..log.len() - rest.len());
        (*fetch_offset > before || fault.is_some()).then(|| Self {
            log,
            fault,
            aborted,
            aborting: BTreeSet::new(),
            lease: lease.clone(),
        })
    }

    pub(super) fn ends_in_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Whether the batch is a marker or part of an aborted transaction. Batches must come here in order.
    fn hides(&mut self, batch: &RecordBatch) -> Result<bool> {
        while let Some(started) = self
            .aborted
            .pop_if(|next| next.first_offset <= batch.last_offset())
        {
            self.aborting.insert(started.producer_id);
        }
        let stamp = batch.stamp();
        if batch.is_control() && batch.control_type()? == Some(ControlType::Abort) {
            self.aborting.remove(&stamp.producer_id);
        }
        Ok(batch.is_control()
            || (stamp.transactional && self.aborting.contains(&stamp.producer_id)))
    }
}

impl Reader {
    /// Up to `max_records`, from the partitions in turn. A fault waits for a call that has no records before it.
    pub(super) fn read(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        max_records: usize,
    ) -> Result<Records> {
        let mut room = Room {
            records: max_records,
            bytes: (cx.options.fetch_buffer_bytes / 4).max(1),
        };
        if let Some(window) = &partitions.window {
            room = window.narrow(room);
        }
        let (mut records, poll) = (Records::default(), partitions.polls);
        while room.is_left() {
            let Some((name, partition)) = partitions.next_in_line() else {
                break;
            };
            let (before, turn_end) = (records.len(), records.len() + RECORDS_PER_TURN);
            let start = partition.position();
            let mut outcome = Ok(());
            while outcome.is_ok()
                && room.is_left()
                && records.len() < turn_end
                && !partition.chunks.is_empty()
            {
                outcome = self.read_batch(cx, &name, partition, &mut room, &mut records);
            }
            if records.len() > before
                && partition.in_hand.is_none_or(|(earlier, _)| earlier != poll)
            {
                partition.in_hand = start.map(|start| (poll, start));
            }
            match outcome {
                Ok(()) => partitions.line_up(name, self.open.is_some()),
                Err(fault) if records.is_empty() => {
                    cx.needs_step = true;
                    let offset = partition.position().map_or(0, |position| position.offset);
                    let fault = fault
                        .context(format_args!("cannot read offset {offset} of {name}"))
                        .with_offset(offset);
                    return Err(partition.halt(
                        &name,
                        fault.advice("The partition is paused until you seek or resume"),
                    ));
                }
                Err(_) => {
                    partitions.line_up(name, true);
                    break;
                }
            }
        }
        Ok(records)
    }

    /// Hands out what fits of the partition's first batch. An error leaves the partition as it was.
    fn read_batch(
        &mut self,
        cx: &mut Context,
        name: &TopicPartition,
        partition: &mut Partition,
        room: &mut Room,
        records: &mut Records,
    ) -> Result<()> {
        let open = self.open.take().filter(|open| open.tag == partition.tag);
        let (Some(position), Some(chunk)) = (partition.position(), partition.chunks.front_mut())
        else {
            partition.chunks.clear();
            return Ok(());
        };
        let mut open = match open {
            Some(OpenBatch {
                records_left: 0,
                legacy_rest: Some(rest),
                tag,
                size_in_log,
                ..
            }) => OpenBatch::converted(cx, tag, rest, size_in_log, position)
                .map_err(legacy_skip_advice)?,
            Some(open) => open,
            None => match LogEntry::split_from(&mut chunk.log.clone())? {
                Some(LogEntry::Batch(batch)) => self
                    .open_batch(cx, chunk, partition.tag, &batch, position)
                    .map_err(|fault| skip_advice(fault, &batch))?,
                Some(LogEntry::Legacy(set)) => self
                    .open_legacy(cx, partition.tag, &set, position)
                    .map_err(legacy_skip_advice)?,
                None => {
                    return Err(chunk
                        .fault
                        .clone()
                        .unwrap_or_else(|| Error::new(ErrorKind::Corrupt, "no batch")));
                }
            },
        };
        let (bytes, count, offset) = open
            .cut(position.offset, room)
            .map_err(|fault| skip_advice(fault, &open.batch))?;
        let next = if offset > position.offset {
            Position {
                offset,
                epoch: open.batch.leader_epoch(),
            }
        } else {
            position
        };
        partition.start = Start::At(next);

        if count > 0 {
            let origin = Origin::new(name, partition.tag.assignment, &open.batch);
            let mut segment = Segment {
                origin,
                bytes,
                count,
                next,
                claim: None,
            };
            segment.claim = partition
                .ledger
                .as_ref()
                .map(|ledger| ledger.enter(&segment));
            records.push(segment);
        } else {
            records.pass_over(name, next);
        }
        if open.records_left > 0 || open.legacy_rest.is_some() {
            self.open = Some(open);
            return Ok(());
        }
        chunk.log.advance(open.size_in_log);
        if chunk.log.is_empty() && chunk.fault.is_none() {
            // The last chunk of a reply frees its place for the next fetch.
            cx.needs_step |= Arc::strong_count(&chunk.lease) == 1;
            partition.chunks.pop_front();
        }
        Ok(())
    }

    fn open_batch(
        &mut self,
        cx: &Context,
        chunk: &mut Chunk,
        tag: Tag,
        batch: &RecordBatch,
        position: Position,
    ) -> Result<OpenBatch> {
        // A batch that the application has sought past is of no concern, even if it is corrupt.
        let wanted = batch.last_offset() >= position.offset;
        if wanted && cx.options.check_crcs {
            batch.check_crc()?;
        }
        let size_in_log = batch.bytes().len();
        let mut open = OpenBatch {
            tag,
            batch: batch.clone(),
            rest: Bytes::new(),
            records_left: 0,
            size_in_log,
            legacy_rest: None,
        };
        if !chunk.hides(batch)? && wanted {
            open.records_left = batch
                .count()
                .try_into()
                .map_err(|_| batch.corrupt("the record count is negative"))?;
            open.rest = self
                .decompressor
                .records(batch, cx.options.max_decompressed_bytes)
                .map_err(limit_advice)?;
        }
        Ok(open)
    }

    /// The old formats have no transactions, so nothing in them is hidden.
    fn open_legacy(
        &mut self,
        cx: &Context,
        tag: Tag,
        set: &MessageSet,
        position: Position,
    ) -> Result<OpenBatch> {
        let messages = set.open(
            position.offset,
            &mut self.decompressor,
            cx.options.max_decompressed_bytes,
        );
        OpenBatch::converted(
            cx,
            tag,
            messages.map_err(limit_advice)?,
            set.size(),
            position,
        )
    }
}

impl OpenBatch {
    fn converted(
        cx: &Context,
        tag: Tag,
        mut messages: Upconverter,
        size_in_log: usize,
        from: Position,
    ) -> Result<Self> {
        let batch = messages.next_batch(from.offset, cx.options.check_crcs)?;
        let (rest, records_left) = (
            batch.bytes().slice(BATCH_HEADER_LEN..),
            batch.count() as usize,
        );
        let legacy_rest = if messages.is_done() {
            None
        } else {
            Some(messages)
        };
        Ok(Self {
            tag,
            batch,
            rest,
            records_left,
            size_in_log,
            legacy_rest,
        })
    }

    /// Checks and splits off the next records from `from` on. Returns them, their number, and the offset after them.
    /// Compaction leaves gaps, so that offset comes from the records, and at the end from the batch's header.
    fn cut(&mut self, from: i64, room: &mut Room) -> Result<(Bytes, usize, i64)> {
        let (base, last_delta) = (
            self.batch.base_offset(),
            i64::from(self.batch.last_offset_delta()),
        );
        let malformed = || self.batch.corrupt("the batch has a malformed record");
        let mut next_delta = from.saturating_sub(base).max(0);
        let (mut input, mut left) = (&self.rest[..], self.records_left);

        let mut start = input;
        while left > 0
            && i64::from(split_record(&mut input).ok_or_else(malformed)?.offset_delta) < next_delta
        {
            (start, left) = (input, left - 1);
        }
        input = start;
        let (most, stop_at) = (
            left.min(room.records),
            start.len().saturating_sub(room.bytes),
        );
        let mut count = 0;
        while count < most && (input.len() > stop_at || input.is_empty()) {
            let delta = i64::from(split_record(&mut input).ok_or_else(malformed)?.offset_delta);
            if delta < next_delta || delta > last_delta {
                return Err(self
                    .batch
                    .corrupt("the offsets of the batch's records are out of order"));
            }
            (next_delta, count) = (delta + 1, count + 1);
        }
        if left == count && !input.is_empty() {
            return Err(self
                .batch
                .corrupt("the batch has more records than its header says"));
        }

        let (skipped, size) = (self.rest.len() - start.len(), start.len() - input.len());
        self.rest.advance(skipped);
        self.records_left = left - count;
        *room = Room {
            records: room.records - count,
            bytes: room.bytes.saturating_sub(size),
        };
        let end_delta = if self.records_left == 0 {
            last_delta + 1
        } else {
            next_delta
        };
        Ok((
            self.rest.split_to(size),
            count,
            base.saturating_add(end_delta),
        ))
    }
}

fn limit_advice(fault: Error) -> Error {
    if fault.kind() == ErrorKind::TooLarge {
        fault.advice("Raise max.decompressed.batch.bytes")
    } else {
        fault
    }
}

/// The fault has the offset of its message, which for a wrapper is the last one in it.
fn legacy_skip_advice(fault: Error) -> Error {
    let Some(offset) = fault.offset() else {
        return fault;
    };
    fault.advice(format_args!(
        "The next message starts at offset {}",
        offset.saturating_add(1)
    ))
}

fn skip_advice(fault: Error, batch: &RecordBatch) -> Error {
    fault.advice(format_args!(
        "The next batch starts at offset {}",
        batch.last_offset().saturating_add(1)
    ))
}

#[cfg(test)]
mod tests;
