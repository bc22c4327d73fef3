//! What waits for one partition's stream, and the streams that wait for the application.
//!
//! Where two locks are held, the inbox's or a queue's comes before the partition's ack ledger.

use std::{
    collections::VecDeque,
    mem,
    pin::pin,
    sync::{Arc, Mutex},
};

use tokio::sync::Notify;

use crate::{
    consumer::{Ack, Records, acks::AckLedger},
    error::{Error, ErrorKind, Result},
    fetch::FetchPosition,
    runtime::lock,
    types::TopicPartition,
};

/// A lasting fault repeats, and the application needs only a few of its errors.
const MOST_WAITING_ERRORS: usize = 16;

/// One assignment of one partition. It outlives a stream that is dropped early.
pub(super) struct StreamQueue {
    pub(super) partition: TopicPartition,
    pub(super) assignment: u64,
    pub(super) changed: Notify,
    ledger: Arc<AckLedger>,
    batches: Mutex<StreamBatches>,
}

/// All of these records still have their claims.
#[derive(Default)]
struct StreamBatches {
    /// What the stream was last given.
    held: Records,
    waiting: VecDeque<Records>,
    /// Why the partition has stopped after the waiting records.
    error: Option<Error>,
    /// Only the dispatcher seeks, since it may have polled records that are not queued yet.
    seek_to: Option<FetchPosition>,
}

#[derive(Default)]
pub(super) struct StreamInbox {
    pub(super) seek_requested: Notify,
    changed: Notify,
    contents: Mutex<InboxContents>,
}

#[derive(Default)]
struct InboxContents {
    /// The queues without a stream, and whether each had one that was dropped.
    queues: VecDeque<(Arc<StreamQueue>, bool)>,
    errors: VecDeque<Error>,
    has_ended: bool,
}

impl StreamQueue {
    pub(super) fn new(partition: TopicPartition, assignment: u64, ledger: Arc<AckLedger>) -> Self {
        Self {
            partition,
            assignment,
            changed: Notify::new(),
            ledger,
            batches: Mutex::default(),
        }
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.ledger.is_revoked()
    }

    pub(super) fn push(&self, records: Records) {
        let mut batches = lock(&self.batches);
        // No cap counts an end without records, and a later one says more.
        if batches.waiting.back().is_some_and(Records::is_empty) {
            batches.waiting.pop_back();
        }
        batches.waiting.push_back(records);
        drop(batches);
        self.changed.notify_waiters();
    }

    pub(super) fn fail(&self, error: Error) {
        lock(&self.batches).error = Some(error);
        self.changed.notify_waiters();
    }

    /// Takes the next records into the stream's hands, and returns them without their claims.
    pub(super) fn take(&self, most: usize) -> Option<Result<Records>> {
        let batches = &mut *lock(&self.batches);
        if batches.seek_to.is_some() {
            return None;
        }
        let Some(first) = batches.waiting.front_mut() else {
            return batches.error.take().map(Err);
        };
        let mut records = if most == 1 && first.len() > 1 {
            first.split_first()
        } else {
            batches.waiting.pop_front()?
        };
        while let Some(next) = batches.waiting.front()
            && records.partition_eofs().is_empty()
            && records.len() + next.len() <= most
        {
            records.append(batches.waiting.pop_front()?);
        }
        let shown = records.without_claims();
        batches.held = records;
        Some(Ok(shown))
    }

    pub(super) fn finish_held(&self) {
        let held = mem::take(&mut lock(&self.batches).held);
        settle(held, Ack::done);
    }

    pub(super) fn put_held_back(&self) {
        let mut batches = lock(&self.batches);
        let held = mem::take(&mut batches.held);
        if !held.is_empty() {
            batches.waiting.push_front(held);
        }
    }

    /// The drain of a revoked partition waits only for what the stream holds.
    pub(super) fn release_waiting(&self) {
        let waiting = mem::take(&mut lock(&self.batches).waiting);
        for records in waiting {
            settle(records, Ack::release);
        }
    }

    /// Ends the stream, whatever the consumer has done by now.
    pub(super) fn end(&self) {
        self.ledger.revoke();
        self.release_waiting();
        self.changed.notify_waiters();
    }

    /// The held records stay unfinished until the seek is made, so no commit passes `to` first.
    pub(super) fn request_seek(&self, to: FetchPosition) {
        self.put_held_back();
        lock(&self.batches).seek_to = Some(to);
    }

    pub(super) fn requested_seek(&self) -> Option<FetchPosition> {
        lock(&self.batches).seek_to
    }

    /// Each waiting record now either comes again, or lies before `to`.
    pub(super) fn finish_seek(&self, to: FetchPosition) {
        let mut batches = lock(&self.batches);
        // The stream has asked for another seek meanwhile, perhaps to a lower offset.
        if batches.seek_to != Some(to) {
            return;
        }
        let StreamBatches { waiting, .. } = mem::take(&mut *batches);
        drop(batches);
        for records in waiting {
            settle(records, Ack::done);
        }
        self.changed.notify_waiters();
    }
}

pub(super) fn settle(mut records: Records, outcome: fn(Ack)) {
    if let Ok(ack) = records.take_ack() {
        outcome(ack);
    }
}

impl StreamInbox {
    pub(super) async fn next(&self) -> Result<Option<Arc<StreamQueue>>> {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(next) = lock(&self.contents).take() {
                return next;
            }
            changed.await;
        }
    }

    pub(super) fn add(&self, queue: Arc<StreamQueue>) {
        self.change(|contents| contents.queues.push_back((queue, false)));
    }

    pub(super) fn note_dropped(&self, queue: Arc<StreamQueue>) {
        self.change(|contents| contents.queues.push_back((queue, true)));
    }

    pub(super) fn forget_revoked(&self) {
        let queues = &mut lock(&self.contents).queues;
        queues.retain(|(queue, _)| !queue.is_revoked());
    }

    pub(super) fn fail(&self, error: Error) {
        self.change(|contents| {
            contents.errors.truncate(MOST_WAITING_ERRORS - 1);
            contents.errors.push_back(error);
        });
    }

    pub(super) fn end(&self) {
        self.change(|contents| contents.has_ended = true);
    }

    fn change(&self, change: impl FnOnce(&mut InboxContents)) {
        change(&mut lock(&self.contents));
        self.changed.notify_waiters();
    }
}

impl InboxContents {
    /// `None` if the caller must wait.
    fn take(&mut self) -> Option<Result<Option<Arc<StreamQueue>>>> {
        if let Some(error) = self.errors.pop_front() {
            return Some(Err(error));
        }
        while let Some((queue, was_dropped)) = self.queues.pop_front() {
            if queue.is_revoked() {
                continue;
            }
            if !was_dropped {
                return Some(Ok(Some(queue)));
            }
            let error = dropped_early(&queue.partition);
            self.queues.push_front((queue, false));
            return Some(Err(error));
        }
        self.has_ended.then_some(Ok(None))
    }
}

fn dropped_early(partition: &TopicPartition) -> Error {
    let message = format_args!("the stream of {partition} was dropped before its end");
    Error::new(ErrorKind::Application, message)
        .with_partition(partition)
        .advice("The next call of next_stream gives a new one, from the first unfinished record")
}
