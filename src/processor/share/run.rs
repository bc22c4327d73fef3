//! The poll loop on a share group: how many records it takes, its batches, and its drain.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};

use super::call::{ShareHandler, ShareJob};
use crate::{
    consumer::Events,
    error::{Error, ErrorKind, Result},
    log,
    processor::{EventCallback, handler::ClassifiedHandler, pool::WorkerPoolOptions},
    runtime::{self, AbortOnDrop},
    share::{AckedShareRecords, ShareConsumer},
    types::TopicPartition,
};

pub(crate) struct ShareLoop<H> {
    pub(super) consumer: ShareConsumer,
    pub(super) events: Events,
    pub(super) on_event: EventCallback,
    pub(super) workers: ShareWorkers<H>,
    pub(super) drain_timeout: Duration,
}

pub(super) struct ShareWorkers<H> {
    handler: Arc<ShareHandler<H>>,
    batch_records: usize,
    batch_wait: Duration,
    /// The batches that are not full, each with the end of its wait.
    filling: BTreeMap<TopicPartition, (Vec<ShareJob>, Instant)>,
    /// Batches that wait for a free call.
    ready: VecDeque<Vec<ShareJob>>,
    tasks: FuturesUnordered<ShareCallTask>,
    /// The first record that has failed for good.
    failure: Option<Error>,
}

/// Dropping it cancels the call, which releases its records.
struct ShareCallTask(AbortOnDrop<Result<()>>);

impl<H: ClassifiedHandler> ShareLoop<H> {
    pub(crate) async fn run(mut self, shutdown: impl Future) -> Result<()> {
        let polled = self.poll_until(shutdown).await;
        let health_state = &self.workers.handler.inner.health_state;
        health_state.stopping.store(true, Relaxed);
        // The other members get this one's partitions at once, and its calls keep their locks.
        let left = self.consumer.unsubscribe();
        self.drain().await;
        let closed = self.consumer.close().await;
        while let Some(event) = self.events.try_recv() {
            (self.on_event)(event);
        }
        match self.workers.failure {
            Some(failure) => Err(failure),
            None => polled.and(left).and(closed),
        }
    }

    async fn poll_until(&mut self, shutdown: impl Future) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        let calls = self.workers.handler.calls.clone();
        while self.workers.failure.is_none() {
            let throttle_changed = pin!(calls.throttle.changed());
            let batch_due = self.workers.start_calls();
            let deadline = batch_due.unwrap_or_else(|| runtime::deadline_after(Duration::MAX));
            let (room, is_paced) = self.workers.room();
            tokio::select! {
                biased;
                _ = &mut shutdown => break,
                Some(event) = self.events.recv() => (self.on_event)(event),
                Some(ended) = self.workers.tasks.next() => self.workers.note_ends(ended),
                () = throttle_changed => {}
                () = calls.admitted.notified(), if is_paced => {}
                records = self.consumer.poll_up_to(deadline, room) => {
                    self.workers.add(records?.with_acks()?);
                }
            }
        }
        Ok(())
    }

    /// Releases what has not started, and waits for the rest.
    async fn drain(&mut self) {
        let workers = &mut self.workers;
        workers.handler.calls.stop();
        workers.filling.clear();
        workers.ready.clear();
        let deadline = runtime::deadline_after(self.drain_timeout);
        while !workers.tasks.is_empty() {
            tokio::select! {
                biased;
                Some(event) = self.events.recv() => (self.on_event)(event),
                Some(ended) = workers.tasks.next() => workers.note_ends(ended),
                () = runtime::sleep_until(deadline) => {
                    let calls = workers.tasks.len();
                    let client = workers.handler.inner.runtime.client();
                    client.during(|| log::warn!(calls, "drain timed out; records may repeat"));
                    workers.tasks.clear();
                }
            }
        }
    }
}

impl<H: ClassifiedHandler> ShareWorkers<H> {
    pub(super) fn new(handler: ShareHandler<H>, options: &WorkerPoolOptions) -> Self {
        Self {
            handler: Arc::new(handler),
            batch_records: options.batch_records,
            batch_wait: options.batch_wait,
            filling: BTreeMap::new(),
            ready: VecDeque::new(),
            tasks: FuturesUnordered::new(),
            failure: None,
        }
    }

    /// How many more records could start now, and whether a rate limit has a say in that.
    fn room(&self) -> (usize, bool) {
        let calls = &self.handler.calls;
        let (most_calls, records_soon) = calls.throttle.capacity();
        let free_calls = most_calls.saturating_sub(self.tasks.len() + self.ready.len());
        let filling: usize = self.filling.values().map(|(jobs, _)| jobs.len()).sum();
        let mut room = free_calls.saturating_mul(self.batch_records);
        if let Some(records) = records_soon {
            let records = records.max(self.batch_records);
            room = room.min(records.saturating_sub(calls.waiting_records()));
        }
        (room.saturating_sub(filling), records_soon.is_some())
    }

    fn add(&mut self, jobs: AckedShareRecords) {
        for job in jobs {
            if self.batch_records == 1 {
                self.ready.push_back(vec![job]);
                continue;
            }
            let name = job.0.topic_partition().clone();
            let new = || (Vec::new(), runtime::deadline_after(self.batch_wait));
            let (batch, _) = self.filling.entry(name.clone()).or_insert_with(new);
            batch.push(job);
            if batch.len() == self.batch_records {
                self.ready.extend(self.filling.remove(&name).map(|it| it.0));
            }
        }
    }

    /// Returns when the next batch that is not full must go.
    fn start_calls(&mut self) -> Option<Instant> {
        let now = runtime::now();
        self.filling.retain(|_, (batch, due)| {
            if *due <= now {
                self.ready.push_back(std::mem::take(batch));
            }
            *due > now
        });
        while self.tasks.len() < self.handler.calls.throttle.concurrency()
            && let Some(mut jobs) = self.ready.pop_front()
        {
            jobs.sort_by_key(|(record, _)| record.offset());
            let (handler, entry) = (self.handler.clone(), self.handler.calls.enter(&jobs));
            let call = async move { handler.run(entry, jobs).await };
            let task = self.handler.inner.runtime.spawn(call);
            self.tasks.push(ShareCallTask(AbortOnDrop(task)));
        }
        self.filling.values().map(|&(_, due)| due).min()
    }

    /// Takes every call that has ended, so that one fetch serves all of them.
    fn note_ends(&mut self, first: Result<()>) {
        let others = std::iter::from_fn(|| self.tasks.next().now_or_never().flatten());
        for ended in [first].into_iter().chain(others) {
            if let Err(error) = ended {
                self.failure.get_or_insert(error);
            }
        }
    }
}

impl Future for ShareCallTask {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.0.poll_unpin(cx).map(|joined| {
            joined.unwrap_or_else(|cause| {
                let message = format!("the task of a call has ended early: {cause}");
                Err(Error::new(ErrorKind::Closed, message))
            })
        })
    }
}
