//! One partition's part of one ShareFetch reply, and the way from its bytes to records.
//!
//! The reply holds whole batches, of which only the acquired offsets are this member's. Some of
//! those have no record, after compaction or as a transaction's marker, and are acknowledged as
//! gaps.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::{
    ledger::{AckBatches, AcknowledgeType},
    locks::{Acquisition, length},
};
use crate::{
    error::{Error, Result},
    fetch::{BatchDecoder, CompletedFetch, FetchPosition, RecordRun, ReplyLease, Room},
    protocol::messages::share_fetch_response::AcquiredRecords,
    record::split_checked_record,
};

pub(super) struct AcquiredFetch {
    pub(super) acquisition: Arc<Acquisition>,
    /// In ascending order, each with its delivery count.
    unread: VecDeque<(Range<i64>, u32)>,
    log: Option<CompletedFetch>,
    /// The offset after the last whole batch.
    log_end: i64,
    log_bytes: usize,
    read_bytes: usize,
}

/// Records with consecutive offsets and one delivery count.
pub(super) struct AcquiredRun {
    pub(super) run: RecordRun,
    pub(super) first_offset: i64,
    pub(super) delivery_count: u32,
}

/// What one call of `read` found.
#[derive(Default)]
pub(super) struct ShareReading {
    pub(super) runs: Vec<AcquiredRun>,
    /// The offsets that the application will not see.
    pub(super) unseen: AckBatches,
    pub(super) fault: Option<Error>,
}

impl AcquiredFetch {
    pub(super) fn new(
        acquisition: Arc<Acquisition>,
        log: bytes::Bytes,
        mut acquired: Vec<AcquiredRecords>,
        lease: &ReplyLease,
    ) -> Self {
        acquired.sort_by_key(|range| range.first_offset);
        let (mut unread, mut end) = (VecDeque::new(), 0);
        for range in acquired {
            let offsets = range.first_offset.max(end)..range.last_offset.saturating_add(1);
            if !offsets.is_empty() {
                end = offsets.end;
                unread.push_back((offsets, range.delivery_count.max(1) as u32));
            }
        }
        let (log_bytes, mut log_end) = (log.len(), 0);
        acquisition.memory.set(log_bytes);
        Self {
            acquisition,
            unread,
            // The broker acquires no record of an aborted transaction.
            log: CompletedFetch::new(log, Vec::new(), &mut log_end, lease),
            log_end,
            log_bytes,
            read_bytes: 0,
        }
    }

    pub(super) fn unread(&self) -> impl Iterator<Item = &Range<i64>> {
        self.unread.iter().map(|(offsets, _)| offsets)
    }

    pub(super) fn unread_records(&self) -> usize {
        self.unread().map(length).fold(0, usize::saturating_add)
    }

    pub(super) fn is_drained(&self) -> bool {
        self.unread.is_empty()
    }

    /// Reads until `room` is used up, or up to a fault. With `copies`, the records keep no part of
    /// the reply alive.
    pub(super) fn read(
        &mut self,
        decoder: &mut BatchDecoder,
        room: &mut Room,
        copies: bool,
    ) -> ShareReading {
        let mut reading = ShareReading::default();
        while room.is_left() && !self.is_drained() {
            if let Err(fault) = self.read_batch(decoder, room, &mut reading) {
                // A member with other limits or codecs may be able to read the batch, and the
                // group's delivery limit ends it otherwise.
                let next = self.log.as_mut().and_then(CompletedFetch::skip_batch);
                let next = next.unwrap_or(i64::MAX);
                self.pass_over(next, AcknowledgeType::Release, &mut reading);
                let partition = &self.acquisition.partition;
                let context = format!("records of {partition} are released unread");
                reading.fault = Some(fault.context(context).with_partition(partition));
                break;
            }
        }
        for acquired in &mut reading.runs {
            let run = &mut acquired.run;
            self.read_bytes += run.bytes.len();
            // Records that come again are scattered, and each would keep a decompressed batch alive.
            if copies || acquired.delivery_count > 1 {
                run.bytes = run.bytes.copy(&run.bytes);
            }
        }
        self.acquisition.memory.set(if copies && self.is_drained() {
            self.read_bytes
        } else {
            self.read_bytes.max(self.log_bytes)
        });
        reading
    }

    fn read_batch(
        &mut self,
        decoder: &mut BatchDecoder,
        room: &mut Room,
        reading: &mut ShareReading,
    ) -> Result<()> {
        let Some(log) = self.log.as_mut().filter(|log| !log.is_drained()) else {
            self.pass_over(self.log_end, AcknowledgeType::Gap, reading);
            // The reply does not show that these have no records.
            self.pass_over(i64::MAX, AcknowledgeType::Release, reading);
            return Ok(());
        };
        let wanted = self.unread[0].0.clone();
        let mut position = FetchPosition {
            offset: wanted.start,
            epoch: None,
        };
        let mut allowed = Room {
            records: room.records.min(length(&wanted)),
            bytes: room.bytes,
        };
        let source = (&self.acquisition.partition, 0);
        if let Some(mut run) = log.read_batch(decoder, source, &mut position, &mut allowed)? {
            if position.offset - wanted.start == run.count as i64 {
                self.take(run, wanted.start, room, reading);
            } else {
                // With gaps between them, the records may reach into later ranges, or past them.
                while run.count > 1 {
                    self.take_single(run.split_to(1), room, reading);
                }
                self.take_single(run, room, reading);
            }
        }
        self.pass_over(position.offset, AcknowledgeType::Gap, reading);
        Ok(())
    }

    fn take_single(&mut self, run: RecordRun, room: &mut Room, reading: &mut ShareReading) {
        if let Some(record) = split_checked_record(&mut &run.bytes[..]) {
            let offset = run.origin().offset_of(&record);
            self.pass_over(offset, AcknowledgeType::Gap, reading);
            if self.unread().next().is_some_and(|it| it.start == offset) {
                self.take(run, offset, room, reading);
            }
        }
    }

    /// The run lies at the start of the first unread range.
    fn take(&mut self, run: RecordRun, offset: i64, room: &mut Room, reading: &mut ShareReading) {
        let (offsets, delivery_count) = &mut self.unread[0];
        offsets.start += run.count as i64;
        room.records -= run.count;
        room.bytes = room.bytes.saturating_sub(run.bytes.len());
        reading.runs.push(AcquiredRun {
            run,
            first_offset: offset,
            delivery_count: *delivery_count,
        });
        if offsets.is_empty() {
            self.unread.pop_front();
        }
    }

    /// Gives every unread offset before `end` this ack.
    fn pass_over(&mut self, end: i64, kind: AcknowledgeType, reading: &mut ShareReading) {
        while let Some((offsets, _)) = self.unread.front_mut()
            && offsets.start < end
        {
            let passed = offsets.start..offsets.end.min(end);
            offsets.start = passed.end;
            if offsets.is_empty() {
                self.unread.pop_front();
            }
            reading.unseen.push((passed, kind));
        }
    }
}
