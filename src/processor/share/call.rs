//! One call on a share group: its wait at the throttle, and the ack that its verdict leads to.

use std::{
    collections::BTreeMap,
    pin::pin,
    slice,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

use tokio::sync::Notify;
use tracing::Instrument;

use crate::{
    consumer::OwnedRecord,
    error::Result,
    log,
    metrics::Metric,
    processor::{
        StalledRecord, Verdict,
        handler::{CallSeat, ClassifiedHandler, HandlerFailure, RetryingHandler},
        pool::Interruption,
        throttle::{CallPermit, Throttle},
    },
    runtime::{self, lock},
    share::ShareAck,
    types::TopicPartition,
};

pub(super) type ShareJob = (OwnedRecord, ShareAck);

pub(super) struct ShareHandler<H> {
    pub(super) inner: RetryingHandler<H>,
    /// How often a record whose call has failed is released for another delivery.
    pub(super) redeliveries: u32,
    pub(super) calls: Arc<ShareCalls>,
}

/// The calls that have records, as the loop and the health see them.
pub(crate) struct ShareCalls {
    pub(super) throttle: Arc<Throttle>,
    by_id: Mutex<BTreeMap<u64, ShareCallStatus>>,
    is_stopping: AtomicBool,
    stopping: Notify,
    /// A call has got past its wait at the throttle.
    pub(super) admitted: Notify,
}

struct ShareCallStatus {
    partition: TopicPartition,
    offset: i64,
    records: usize,
    /// Moved on by the time spent at the throttle.
    since: Instant,
    has_started: bool,
    is_held: bool,
}

/// A call's entry in [`ShareCalls`], which ends with it however it ends.
pub(super) struct ShareCallEntry {
    calls: Arc<ShareCalls>,
    id: u64,
}

struct ShareSeat<'a> {
    entry: &'a ShareCallEntry,
    acks: &'a [ShareAck],
}

impl<H: ClassifiedHandler> ShareHandler<H> {
    /// An error stops the processor. Whatever is not settled by the end is released.
    pub(super) async fn run(&self, entry: ShareCallEntry, jobs: Vec<ShareJob>) -> Result<()> {
        let (records, acks): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
        let span = self.inner.span(&records);
        match self.handle(&entry, &records, acks).instrument(span).await {
            Ok(()) | Err(Interruption::Abandoned) => Ok(()),
            Err(Interruption::Failed(error)) => Err(error),
        }
    }

    async fn handle(
        &self,
        entry: &ShareCallEntry,
        records: &[OwnedRecord],
        mut acks: Vec<ShareAck>,
    ) -> Result<(), Interruption> {
        let seat = ShareSeat { entry, acks: &acks };
        let Err(failure) = self.inner.call_until_verdict(records, &seat).await? else {
            for ack in acks {
                ack.accept();
            }
            return Ok(());
        };
        if let [record] = records
            && let Some(ack) = acks.pop()
        {
            return self.settle_failure(record, ack, failure).await;
        }
        // One bad record must not take the rest of its batch with it.
        for (record, ack) in records.iter().zip(acks) {
            let span = self.inner.span(slice::from_ref(record));
            self.handle_alone(entry, record, ack)
                .instrument(span)
                .await?;
        }
        Ok(())
    }

    async fn handle_alone(
        &self,
        entry: &ShareCallEntry,
        record: &OwnedRecord,
        ack: ShareAck,
    ) -> Result<(), Interruption> {
        let (records, acks) = (slice::from_ref(record), slice::from_ref(&ack));
        let seat = ShareSeat { entry, acks };
        match self.inner.call_until_verdict(records, &seat).await? {
            Ok(()) => _ = ack.accept(),
            Err(failure) => self.settle_failure(record, ack, failure).await?,
        }
        Ok(())
    }

    async fn settle_failure(
        &self,
        record: &OwnedRecord,
        ack: ShareAck,
        failure: HandlerFailure,
    ) -> Result<(), Interruption> {
        let delivery = ack.delivery_count();
        if failure.verdict != Verdict::Retry || delivery > self.redeliveries {
            self.inner.give_up(record, failure).await?;
            ack.reject();
            return Ok(());
        }
        let error = failure.error;
        log::warn!(error = %format_args!("{error:#}"), delivery, "the record is released for another try");
        self.inner.meter.add(Metric::HandlerRetries, 1);
        // A broker delivers a released record again at once.
        let backoff = self.inner.back_off(delivery - 1);
        self.calls.unless_stopping(backoff).await;
        ack.release();
        Ok(())
    }
}

impl CallSeat for ShareSeat<'_> {
    async fn admit(&self, records: usize) -> Result<CallPermit<'_>, Interruption> {
        let calls = &self.entry.calls;
        if let Some(permit) = calls.throttle.try_acquire(records) {
            if self.entry.edit(|call| !call.start()) {
                calls.admitted.notify_one();
            }
            return Ok(permit);
        }
        let held_at = runtime::now();
        self.entry.edit(|call| call.is_held = true);
        let permit = calls.unless_stopping(calls.throttle.acquire(records)).await;
        self.entry.edit(|call| {
            call.since += runtime::now() - held_at;
            call.is_held = false;
            call.start();
        });
        calls.admitted.notify_one();
        // After a long wait another member may have the records.
        match permit {
            Some(permit) if !self.acks.iter().all(ShareAck::is_lost) => Ok(permit),
            _ => Err(Interruption::Abandoned),
        }
    }
}

impl ShareCallStatus {
    /// Returns whether it had started before.
    fn start(&mut self) -> bool {
        std::mem::replace(&mut self.has_started, true)
    }
}

impl ShareCalls {
    pub(super) fn new(throttle: Arc<Throttle>) -> Self {
        Self {
            throttle,
            by_id: Mutex::default(),
            is_stopping: false.into(),
            stopping: Notify::new(),
            admitted: Notify::new(),
        }
    }

    /// There is at least one job.
    pub(super) fn enter(self: &Arc<Self>, jobs: &[ShareJob]) -> ShareCallEntry {
        let status = ShareCallStatus {
            partition: jobs[0].0.topic_partition().clone(),
            offset: jobs[0].0.offset(),
            records: jobs.len(),
            since: runtime::now(),
            has_started: false,
            is_held: false,
        };
        let mut by_id = lock(&self.by_id);
        let id = by_id.last_key_value().map_or(0, |(last, _)| last + 1);
        by_id.insert(id, status);
        let calls = self.clone();
        ShareCallEntry { calls, id }
    }

    /// Ends every wait for the throttle or for a backoff, now and later.
    pub(super) fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.stopping.notify_waiters();
    }

    async fn unless_stopping<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let stopping = pin!(self.stopping.notified());
        if self.is_stopping.load(SeqCst) {
            return None;
        }
        tokio::select! {
            biased;
            () = stopping => None,
            result = wait => Some(result),
        }
    }

    /// The records that have yet to get past the throttle.
    pub(super) fn waiting_records(&self) -> usize {
        let by_id = lock(&self.by_id);
        let waiting = by_id.values().filter(|it| it.is_held || !it.has_started);
        waiting.map(|call| call.records).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.by_id).is_empty()
    }

    /// The calls that do not wait at the throttle.
    pub(crate) fn running(&self) -> Vec<StalledRecord> {
        let now = runtime::now();
        let by_id = lock(&self.by_id);
        let running = by_id.values().filter(|call| !call.is_held);
        Vec::from_iter(running.map(|call| StalledRecord {
            partition: call.partition.clone(),
            offset: call.offset,
            time: now - call.since,
        }))
    }
}

impl ShareCallEntry {
    fn edit<T: Default>(&self, change: impl FnOnce(&mut ShareCallStatus) -> T) -> T {
        let mut by_id = lock(&self.calls.by_id);
        by_id.get_mut(&self.id).map(change).unwrap_or_default()
    }
}

impl Drop for ShareCallEntry {
    fn drop(&mut self) {
        lock(&self.calls.by_id).remove(&self.id);
    }
}
