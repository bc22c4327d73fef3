//! One partition's part of one fetch reply, and how far it has been read.

use std::{cmp::Reverse, collections::BTreeSet};

use bytes::{Buf, Bytes};

use super::{
    BatchCursor, BatchDecoder, FetchPosition, RecordRun, ReplyLease, Room,
    open_batch::{OpenBatch, with_next_batch_advice},
};
use crate::{
    error::{Error, ErrorKind, Result},
    protocol::messages::fetch_response::AbortedTransaction,
    record::{ControlType, LogEntry, RecordBatch},
    types::TopicPartition,
};

pub(crate) struct CompletedFetch {
    /// Whole batches only. The open batch stays at the front until all of it is handed out.
    log: Bytes,
    largest_batch: usize,
    has_gaps: bool,
    /// What is wrong with the bytes that followed them.
    fault: Option<Error>,
    aborted: AbortedTransactions,
    open_batch: Option<OpenBatch>,
    lease: ReplyLease,
}

/// Under `read_committed` the broker sends aborted records too, and a list of where each aborted
/// transaction starts. It ends at its producer's abort marker (KIP-98).
struct AbortedTransactions {
    /// Those that start further on, the first of them last.
    upcoming: Vec<AbortedTransaction>,
    /// The producers whose transaction at this point of the log was aborted.
    producers: BTreeSet<i64>,
}

impl CompletedFetch {
    /// Moves `fetch_offset` past the whole batches of `log`. `None` if there is nothing new in it.
    pub(crate) fn new(
        log: Bytes,
        mut aborted: Vec<AbortedTransaction>,
        fetch_offset: &mut i64,
        lease: &ReplyLease,
    ) -> Option<Self> {
        let requested_offset = *fetch_offset;
        let mut rest = log.clone();
        let mut largest_batch = 0;
        let mut has_gaps = false;
        let fault = loop {
            let size_before = rest.len();
            match LogEntry::split_from(&mut rest) {
                Ok(Some(entry)) => {
                    if !follows_whole(&entry, *fetch_offset) {
                        has_gaps = true;
                    }
                    *fetch_offset = entry.last_offset().saturating_add(1).max(*fetch_offset);
                    largest_batch = largest_batch.max(size_before - rest.len());
                }
                // A broker sends its first batch whole, whatever the size limits say (KIP-74).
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
        if *fetch_offset == requested_offset && fault.is_none() {
            return None;
        }
        aborted.sort_by_key(|transaction| Reverse(transaction.first_offset));
        Some(Self {
            log: log.slice(..log.len() - rest.len()),
            largest_batch,
            has_gaps,
            fault,
            aborted: AbortedTransactions {
                upcoming: aborted,
                producers: BTreeSet::new(),
            },
            open_batch: None,
            lease: lease.clone(),
        })
    }

    /// Hands out what fits of the first batch, from `position` on, and moves `position` and `room`.
    /// There is no run if the batch shows no record. An error moves nothing.
    #[inline]
    pub(crate) fn read_batch(
        &mut self,
        decoder: &mut BatchDecoder,
        origin: (&TopicPartition, u64),
        position: &mut FetchPosition,
        room: &mut Room,
    ) -> Result<Option<RecordRun>> {
        let opens_batch = self.open_batch.is_none();
        let mut open = match self.open_batch.take() {
            Some(open) => decoder.resume(open, position.offset)?,
            None => self.open_first_batch(decoder, position.offset)?,
        };
        let mut run = open.read_run(origin, position, room)?;
        if let Some(run) = &mut run {
            run.opens_batch = opens_batch;
        }
        if open.is_finished() {
            self.log.advance(open.size_in_log());
        } else {
            self.open_batch = Some(open);
        }
        Ok(run)
    }

    pub(crate) fn cursor(&self, origin: (&TopicPartition, u64), from: i64) -> Option<BatchCursor> {
        self.open_batch.as_ref()?.cursor(origin, from)
    }

    /// Moves `position` past `count` records that a [`cursor`](Self::cursor) has checked and handed
    /// out, and returns them.
    pub(crate) fn follow_cursor(
        &mut self,
        origin: (&TopicPartition, u64),
        position: &mut FetchPosition,
        count: usize,
    ) -> Option<RecordRun> {
        let mut room = Room {
            records: count,
            bytes: usize::MAX,
        };
        let open = self.open_batch.as_mut()?;
        open.read_run(origin, position, &mut room).ok()?
    }

    fn open_first_batch(&mut self, decoder: &mut BatchDecoder, from: i64) -> Result<OpenBatch> {
        match LogEntry::split_from(&mut self.log.clone())? {
            Some(LogEntry::Batch(batch)) => {
                let opened = self.open_record_batch(decoder, &batch, from);
                opened.map_err(|fault| with_next_batch_advice(fault, &batch))
            }
            // The old formats have no transactions, so nothing in them is hidden.
            Some(LogEntry::Legacy(set)) => decoder.open_message_set(&set, from),
            None => Err(match &self.fault {
                Some(fault) => fault.clone(),
                None => Error::new(ErrorKind::Corrupt, "no batch"),
            }),
        }
    }

    fn open_record_batch(
        &mut self,
        decoder: &mut BatchDecoder,
        batch: &RecordBatch,
        from: i64,
    ) -> Result<OpenBatch> {
        // A batch that the application has sought past is of no concern, even if it is corrupt.
        let is_wanted = batch.last_offset() >= from;
        if is_wanted {
            decoder.check_crc(batch)?;
        }
        if self.aborted.hides(batch)? || !is_wanted {
            return Ok(OpenBatch::skipped(batch));
        }
        decoder.open(batch)
    }

    /// The timestamp of the first unread batch's first record. It takes no decompression, so the
    /// old formats give none.
    pub(crate) fn first_timestamp(&self) -> Option<i64> {
        let Ok(Some(LogEntry::Batch(batch))) = LogEntry::split_from(&mut self.log.clone()) else {
            return None;
        };
        // The cleaner may have put a tombstone's delete horizon in place of the base (KIP-534).
        let timestamp = if batch.has_log_append_time() {
            batch.max_timestamp()
        } else {
            batch.base_timestamp().min(batch.max_timestamp())
        };
        (timestamp >= 0).then_some(timestamp)
    }

    /// Drops the first batch, which could not be read, and returns the offset after it.
    pub(crate) fn skip_batch(&mut self) -> Option<i64> {
        self.open_batch = None;
        let entry = LogEntry::split_from(&mut self.log).ok()??;
        Some(entry.last_offset().saturating_add(1))
    }

    /// Frees the decompressed batch. The next read opens it again.
    pub(crate) fn close_batch(&mut self) {
        self.open_batch = None;
    }

    pub(crate) fn has_open_batch(&self) -> bool {
        self.open_batch.is_some()
    }

    /// The open batch counts in full.
    pub(crate) fn unread_bytes(&self) -> usize {
        self.log.len()
    }

    pub(crate) fn largest_batch(&self) -> usize {
        self.largest_batch
    }

    /// Whether the cleaner may have removed records from the offsets that it covers.
    pub(crate) fn has_gaps(&self) -> bool {
        self.has_gaps
    }

    pub(crate) fn ends_in_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.log.is_empty() && self.fault.is_none()
    }

    /// Drops it, and returns whether that has freed its reply's place in the budget.
    pub(crate) fn release(self) -> bool {
        self.lease.release()
    }
}

/// Whether `entry` has a record at each of its offsets from `offset` on. A message set of the old
/// formats does not say.
fn follows_whole(entry: &LogEntry, offset: i64) -> bool {
    match entry {
        LogEntry::Batch(batch) => {
            batch.base_offset() <= offset && batch.count() > batch.last_offset_delta()
        }
        LogEntry::Legacy(_) => false,
    }
}

impl AbortedTransactions {
    /// Whether the batch is a marker or part of an aborted transaction. Batches must come in order.
    fn hides(&mut self, batch: &RecordBatch) -> Result<bool> {
        while let Some(started) = self
            .upcoming
            .pop_if(|next| next.first_offset <= batch.last_offset())
        {
            self.producers.insert(started.producer_id);
        }
        let stamp = batch.stamp();
        if batch.is_control() {
            if batch.control_type()? == Some(ControlType::Abort) {
                self.producers.remove(&stamp.producer_id);
            }
            return Ok(true);
        }
        Ok(stamp.transactional && self.producers.contains(&stamp.producer_id))
    }
}
