//! A partition's fetched data, and the loan under which `poll` reads it without the lock.

use std::{collections::VecDeque, mem};

use bytes::Bytes;

use super::PartitionTag;
use crate::{
    error::Result,
    fetch::{BatchDecoder, CompletedFetch, FetchPosition, RecordRun, ReplyLease, Room},
    protocol::messages::fetch_response::AbortedTransaction,
    types::TopicPartition,
};

#[derive(Default)]
pub(crate) struct FetchBuffer {
    fetches: VecDeque<CompletedFetch>,
    /// Past the position by what is buffered or lent.
    fetch_offset: i64,
    /// The last fetch ends in bytes that cannot be read, so there is no offset to fetch next.
    ends_in_fault: bool,
    is_in_ready_queue: bool,
    is_lent: bool,
}

/// All that a partition had buffered. It counts only if its tag still holds when it is given back.
pub(crate) struct BufferLoan {
    pub(crate) name: TopicPartition,
    pub(crate) tag: PartitionTag,
    /// Where reading stood when the loan was made.
    pub(crate) start: FetchPosition,
    pub(crate) position: FetchPosition,
    /// Reading has freed a reply's place in the budget, so the next fetch may go out.
    pub(crate) has_freed_reply: bool,
    /// No record from this offset on is handed out.
    stop: i64,
    fetches: VecDeque<CompletedFetch>,
}

impl FetchBuffer {
    /// Takes the partition's part of a reply. Returns whether there was anything new in it.
    pub(crate) fn push(
        &mut self,
        log: Bytes,
        aborted: Vec<AbortedTransaction>,
        lease: &ReplyLease,
    ) -> bool {
        let Some(fetch) = CompletedFetch::new(log, aborted, &mut self.fetch_offset, lease) else {
            return false;
        };
        self.ends_in_fault = fetch.ends_in_fault();
        self.fetches.push_back(fetch);
        true
    }

    pub(super) fn restart_at(&mut self, fetch_offset: i64) {
        self.fetches.clear();
        self.fetch_offset = fetch_offset;
        self.ends_in_fault = false;
        self.is_lent = false;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.fetches.is_empty() && !self.is_lent
    }

    /// `None` while it is lent.
    pub(super) fn unread_bytes(&self) -> Option<usize> {
        (!self.is_lent).then(|| self.fetches.iter().map(CompletedFetch::unread_bytes).sum())
    }

    pub(super) fn first_timestamp(&self) -> Option<i64> {
        self.fetches.front()?.first_timestamp()
    }

    /// Of the newest fetch.
    pub(crate) fn largest_batch(&self) -> Option<usize> {
        self.fetches.back().map(CompletedFetch::largest_batch)
    }

    /// Of the newest fetch.
    pub(crate) fn has_gaps(&self) -> bool {
        self.fetches.back().is_some_and(CompletedFetch::has_gaps)
    }

    pub(crate) fn fetch_offset(&self) -> i64 {
        self.fetch_offset
    }

    pub(crate) fn ends_in_fault(&self) -> bool {
        self.ends_in_fault
    }

    /// Returns whether the caller must put the partition into the queue.
    pub(super) fn join_ready_queue(&mut self) -> bool {
        if self.is_in_ready_queue || self.is_lent || self.fetches.is_empty() {
            return false;
        }
        self.is_in_ready_queue = true;
        true
    }

    /// Returns false for an entry in the queue that an earlier assignment left there.
    pub(super) fn leave_ready_queue(&mut self) -> bool {
        mem::take(&mut self.is_in_ready_queue)
    }

    /// `None` while it is lent.
    #[inline]
    pub(super) fn first_fetch(&mut self) -> Option<&mut CompletedFetch> {
        if self.is_lent {
            return None;
        }
        self.fetches.front_mut()
    }

    pub(super) fn close_batch(&mut self) {
        if let Some(fetch) = self.fetches.front_mut() {
            fetch.close_batch();
        }
    }

    pub(super) fn lend(
        &mut self,
        name: TopicPartition,
        tag: PartitionTag,
        position: FetchPosition,
        stop: i64,
    ) -> Option<BufferLoan> {
        if self.fetches.is_empty() {
            return None;
        }
        self.is_lent = true;
        Some(BufferLoan {
            name,
            tag,
            start: position,
            position,
            has_freed_reply: false,
            stop,
            fetches: mem::take(&mut self.fetches),
        })
    }

    pub(super) fn take_back(&mut self, loan: BufferLoan) -> TopicPartition {
        let arrived_meanwhile = mem::replace(&mut self.fetches, loan.fetches);
        self.fetches.extend(arrived_meanwhile);
        self.is_lent = false;
        loan.name
    }
}

impl BufferLoan {
    /// Hands out what fits of the first batch. See [`CompletedFetch::read_batch`].
    #[inline]
    pub(crate) fn read_batch(
        &mut self,
        decoder: &mut BatchDecoder,
        room: &mut Room,
    ) -> Result<Option<RecordRun>> {
        let Some(fetch) = self.fetches.front_mut() else {
            return Ok(None);
        };
        let origin = (&self.name, self.tag.assignment);
        let run = fetch.read_batch(decoder, origin, &mut self.position, room)?;
        if fetch.is_drained()
            && self
                .fetches
                .pop_front()
                .is_some_and(CompletedFetch::release)
        {
            self.has_freed_reply = true;
        }
        if self.position.offset >= self.stop {
            return Ok(self.end_at_stop(run));
        }
        Ok(run)
    }

    /// Drops all that lies past the stop, and returns the rest of the last run.
    #[cold]
    fn end_at_stop(&mut self, run: Option<RecordRun>) -> Option<RecordRun> {
        self.fetches.clear();
        self.has_freed_reply = true;
        self.position.offset = self.stop;
        run?.before(self.stop)
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.fetches.is_empty()
    }

    pub(super) fn unread_bytes(&self) -> usize {
        self.fetches.iter().map(CompletedFetch::unread_bytes).sum()
    }

    pub(super) fn largest_batch(&self) -> usize {
        let sizes = self.fetches.iter().map(CompletedFetch::largest_batch);
        sizes.max().unwrap_or(0)
    }

    pub(super) fn has_open_batch(&self) -> bool {
        self.fetches
            .front()
            .is_some_and(CompletedFetch::has_open_batch)
    }
}
