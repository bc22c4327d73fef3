//! The outcome that a batch's records share, and each record's view of it.

use std::{
    fmt, mem,
    pin::Pin,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use crate::{
    error::{Error, ErrorKind, Result},
    runtime::lock,
};

/// Where a record was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("DeliveryResult", "OwnedDeliveryResult"))]
pub struct RecordMetadata {
    partition: i32,
    offset: Option<i64>,
    timestamp: i64,
}

impl RecordMetadata {
    /// The partition's number.
    pub fn partition(&self) -> i32 {
        self.partition
    }

    /// The record's offset. A broker names none with `acks=0`, or when it only recognises a retry
    /// as a duplicate.
    pub fn offset(&self) -> Option<i64> {
        self.offset
    }

    /// The record's time in milliseconds since the Unix epoch: the broker's, if the topic uses log
    /// append time.
    pub fn timestamp(&self) -> i64 {
        self.timestamp
    }
}

/// The outcome of one record, as a future. It ends within `delivery.timeout.ms` of the send.
///
/// On an error, [`Error::may_have_been_written`] tells "not written" from "unknown".
///
/// Dropping it cancels nothing. If the record then fails, the next `flush` or `close` reports that.
#[doc(alias("DeliveryFuture", "FutureRecordMetadata", "Callback"))]
pub struct Delivery {
    outcome: Arc<ProduceRequestResult>,
    timestamp: i64,
    index: u32,
    /// This future's place among the outcome's wakers, so that polling again does not add another.
    waker: u32,
}

const NO_WAKER: u32 = u32::MAX;

/// One batch's result. All of its deliveries share it, so a record needs no channel of its own.
#[derive(Default)]
struct ProduceRequestResult {
    result: OnceLock<BatchResult>,
    wakers: Mutex<Vec<Waker>>,
}

enum BatchResult {
    Written(BatchAck),
    Failed {
        error: Error,
        /// How many of the deliveries have not returned the error.
        unseen: AtomicUsize,
    },
    /// The records from index `at` on went to the second half.
    Split {
        at: u32,
        halves: [Arc<ProduceRequestResult>; 2],
    },
}

/// Where a batch was written.
#[derive(Clone, Copy, Debug)]
pub(super) struct BatchAck {
    pub(super) partition: i32,
    pub(super) base_offset: Option<i64>,
    pub(super) log_append_time: Option<i64>,
}

impl Future for Delivery {
    type Output = Result<RecordMetadata>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.outcome.result.get() {
            Some(BatchResult::Written(ack)) => Poll::Ready(Ok(self.metadata(ack))),
            _ => self.get_mut().poll_slowly(cx),
        }
    }
}

impl Delivery {
    /// Whether awaiting it would return at once.
    #[inline]
    #[doc(alias = "isDone")]
    pub fn is_finished(&self) -> bool {
        let mut outcome = &self.outcome;
        let mut index = self.index;
        while let Some(BatchResult::Split { at, halves }) = outcome.result.get() {
            (outcome, index) = half(halves, *at, index);
        }
        outcome.result.get().is_some()
    }

    #[inline]
    fn metadata(&self, ack: &BatchAck) -> RecordMetadata {
        RecordMetadata {
            partition: ack.partition,
            offset: ack
                .base_offset
                .map(|base| base.saturating_add(self.index.into())),
            timestamp: ack.log_append_time.unwrap_or(self.timestamp),
        }
    }

    /// Has `callback` called with the outcome, outside the producer's lock. That does not count as
    /// the application's having seen a failure.
    pub(super) fn watch(&self, callback: impl FnOnce(Result<RecordMetadata>) + Send + 'static) {
        let twin = Self {
            outcome: self.outcome.clone(),
            waker: NO_WAKER,
            ..*self
        };
        Arc::new(DeliveryWatch(Mutex::new(Some((twin, callback))))).wake();
    }

    fn poll_slowly(&mut self, cx: &mut Context<'_>) -> Poll<Result<RecordMetadata>> {
        let outcome = self.poll_unseen(cx);
        if outcome.is_ready()
            && let Some(BatchResult::Failed { unseen, .. }) = self.outcome.result.get()
        {
            _ = unseen.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        }
        outcome
    }

    fn poll_unseen(&mut self, cx: &mut Context<'_>) -> Poll<Result<RecordMetadata>> {
        loop {
            match self.outcome.result.get() {
                Some(BatchResult::Written(ack)) => {
                    return Poll::Ready(Ok(self.metadata(ack)));
                }
                Some(BatchResult::Failed { error, .. }) => return Poll::Ready(Err(error.clone())),
                Some(BatchResult::Split { at, halves }) => {
                    let (outcome, index) = half(halves, *at, self.index);
                    self.outcome = outcome.clone();
                    self.index = index;
                    self.waker = NO_WAKER;
                }
                None => {
                    let mut wakers = lock(&self.outcome.wakers);
                    if self.outcome.result.get().is_some() {
                        continue;
                    }
                    match wakers.get_mut(self.waker as usize) {
                        Some(waker) => waker.clone_from(cx.waker()),
                        None => {
                            self.waker = wakers.len() as u32;
                            wakers.push(cx.waker().clone());
                        }
                    }
                    return Poll::Pending;
                }
            }
        }
    }
}

/// It waits as a task would, and so follows its record through splits.
struct DeliveryWatch<F>(Mutex<Option<(Delivery, F)>>);

impl<F: FnOnce(Result<RecordMetadata>) + Send + 'static> Wake for DeliveryWatch<F> {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(self.clone());
        let mut watched = lock(&self.0);
        if let Some((delivery, _)) = &mut *watched
            && let Poll::Ready(outcome) = delivery.poll_unseen(&mut Context::from_waker(&waker))
            && let Some((_, callback)) = watched.take()
        {
            drop(watched);
            callback(outcome);
        }
    }
}

fn half(
    halves: &[Arc<ProduceRequestResult>; 2],
    at: u32,
    index: u32,
) -> (&Arc<ProduceRequestResult>, u32) {
    if index < at {
        (&halves[0], index)
    } else {
        (&halves[1], index - at)
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("finished", &self.is_finished())
            .finish()
    }
}

/// A batch's side of its deliveries. They are woken when it is dropped, so drop it outside the
/// producer's lock.
#[derive(Default)]
pub(super) struct BatchPromise(Arc<ProduceRequestResult>);

impl BatchPromise {
    #[inline]
    pub(super) fn delivery(&self, index: u32, timestamp: i64) -> Delivery {
        Delivery {
            outcome: self.0.clone(),
            timestamp,
            index,
            waker: NO_WAKER,
        }
    }

    pub(super) fn succeed(&self, ack: BatchAck) {
        _ = self.0.result.set(BatchResult::Written(ack));
    }

    pub(super) fn fail(&self, error: Error, records: usize) {
        _ = self.0.result.set(BatchResult::Failed {
            error,
            unseen: records.into(),
        });
    }

    /// Hands the first `at` records to one new promise, and the rest to another.
    pub(super) fn split(&self, at: u32) -> [Self; 2] {
        let halves = [Arc::default(), Arc::default()];
        _ = self.0.result.set(BatchResult::Split {
            at,
            halves: halves.clone(),
        });
        halves.map(Self)
    }
}

impl Drop for BatchPromise {
    fn drop(&mut self) {
        // Only a panic can lose a batch, and even then nobody may be left waiting.
        if self.0.result.get().is_none() {
            self.fail(
                Error::new(ErrorKind::Closed, "the producer's task failed").maybe_written(true),
                0,
            );
        }
        let wakers = mem::take(&mut *lock(&self.0.wakers));
        for waker in wakers {
            waker.wake();
        }
    }
}

/// Failed records whose deliveries nobody has awaited.
#[derive(Default)]
pub(super) struct UnseenFailures {
    /// Those whose deliveries may still be awaited.
    watched: Vec<Arc<ProduceRequestResult>>,
    records: usize,
    first: Option<Error>,
}

impl UnseenFailures {
    pub(super) fn add(&mut self, failed: &BatchPromise) {
        // An application that never flushes must not grow this for ever.
        if self.watched.len() == self.watched.capacity() {
            self.tally(|outcome| Arc::strong_count(outcome) == 1);
            self.watched.reserve(self.watched.len());
        }
        self.watched.push(failed.0.clone());
    }

    /// Reports them, once.
    pub(super) fn take(&mut self) -> Result<()> {
        self.tally(|_| true);
        let records = mem::take(&mut self.records);
        let context = format_args!(
            "{records} of the records whose delivery was not awaited failed; the first"
        );
        match self.first.take() {
            Some(first) => Err(first.context(context)),
            None => Ok(()),
        }
    }

    /// Counts the failed records of the batches for which `is_final` holds, and stops watching
    /// those.
    fn tally(&mut self, is_final: impl Fn(&Arc<ProduceRequestResult>) -> bool) {
        for outcome in self.watched.extract_if(.., |outcome| is_final(outcome)) {
            if let Some(BatchResult::Failed { error, unseen }) = outcome.result.get()
                && let count @ 1.. = unseen.load(Relaxed)
            {
                self.records += count;
                let first = self.first.take().unwrap_or_else(|| error.clone());
                self.first = Some(first.maybe_written(error.may_have_been_written()));
            }
        }
    }
}
