//! `poll`, `recv` and `stream`: the application's way from fetched data to records.

use std::{
    pin::pin,
    sync::atomic::Ordering::Relaxed,
    task::{Poll, ready},
    time::{Duration, Instant},
};

use futures_util::{Stream, future::BoxFuture, stream};

use super::{Consumer, Presence};
use crate::{
    consumer::{
        Records, listener,
        shared::SharedConsumer,
        state::{ConsumerState, PollWork},
    },
    error::{Error, ErrorKind, Recovery, Result},
    fetch::{OwnedRecord, age},
    metrics::{Metric, Timing},
    runtime,
};

/// A poll that always finds records never waits, so it makes way this often for the tasks that
/// heartbeat and fetch.
pub(super) const YIELD_EVERY: Duration = Duration::from_micros(500);

/// A poll that makes way loses to any other branch of a `select!` that is ready. After one was
/// dropped there, the following polls go straight to the records for this long.
const YIELD_PAUSE_AFTER_DROP: Duration = Duration::from_millis(50);

impl Consumer {
    /// Returns the next records, at most `max.poll.records`, waiting up to `timeout` for any. The
    /// listener's callbacks start here.
    ///
    /// Calling it tells the consumer that the records of the last poll are finished, so auto-commit
    /// may cover them. With `enable.partition.eof` it also returns, perhaps without records, when a
    /// partition [reaches its end](Records::partition_eofs).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> ottla::Result<()> {
    /// # use std::time::Duration;
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # let producer = ottla::Producer::builder(&cluster.config()).connect().await?;
    /// # for value in ["placed", "paid"] { producer.send("orders", ottla::Record::new(value)).await?.await?; }
    /// # let builder = ottla::Consumer::builder(&cluster.config()).offset_reset(ottla::OffsetReset::Earliest);
    /// # let (mut consumer, partition) = (builder.group("billing").build()?, ottla::TopicPartition::new("orders", 0));
    /// # consumer.assign([partition.clone()])?;
    /// let records = consumer.poll(Duration::from_secs(1)).await?;
    /// let values: Vec<_> = records.iter().filter_map(|record| record.value()).collect();
    /// assert_eq!(values, [&b"placed"[..], b"paid"]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// What the client heals by itself is an [event](Self::events), not an error. What comes out
    /// here needs the application: the listener's error, `Authorization`, `NoOffset`, `Corrupt`, a
    /// dropped ack, `Wakeup`. No error moves a position, and unless its
    /// [`recovery`](Error::recovery) is `Fatal`, polling can go on.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing. Positions move only as it returns, and a callback runs on
    /// to its end.
    pub async fn poll(&mut self, timeout: Duration) -> Result<Records> {
        self.next_records(
            Some(runtime::deadline_after(timeout)),
            self.shared.options.max_poll_records,
        )
        .await
    }

    /// Waits for one record. It is a [`poll`](Self::poll) for a single record, without a timeout,
    /// so the position moves record by record. It has the same errors, and is as cancel-safe.
    #[inline]
    pub async fn recv(&mut self) -> Result<OwnedRecord> {
        match self.poll_open_record() {
            Some(record) => Ok(record),
            None => self.wait_for_record().await,
        }
    }

    /// The results of [`recv`](Self::recv) as a stream, which ends after a fatal error. Dropping it
    /// loses nothing.
    pub fn stream(&mut self) -> impl Stream<Item = Result<OwnedRecord>> + Send + Unpin + '_ {
        let mut idle = Some(self);
        let mut waiting: Option<BoxFuture<'_, _>> = None;
        stream::poll_fn(move |cx| {
            if let Some(consumer) = idle.take() {
                if let Some(record) = consumer.poll_open_record() {
                    idle = Some(consumer);
                    return Poll::Ready(Some(Ok(record)));
                }
                waiting = Some(Box::pin(async move {
                    (consumer.wait_for_record().await, consumer)
                }));
            }
            let Some(wait) = &mut waiting else {
                return Poll::Ready(None);
            };
            let (next, consumer) = ready!(wait.as_mut().poll(cx));
            waiting = None;
            let is_last = next.as_ref().is_err_and(|error| {
                error.recovery() == Recovery::Fatal || error.kind() == ErrorKind::InvalidUse
            });
            if !is_last {
                idle = Some(consumer);
            }
            Poll::Ready(Some(next))
        })
    }

    /// The part of `recv` that nearly every record ends in: one read of the clock, and no lock.
    #[inline]
    fn poll_open_record(&mut self) -> Option<OwnedRecord> {
        let now = runtime::now();
        if self.cursor.is_none() {
            self.open_cursor(now);
        }
        let (cursor, until) = self.cursor.as_mut()?;
        if now <= *until
            && !self.shared.is_wakeup_pending.load(Relaxed)
            && let Some(record) = cursor.next()
            && self.shared.cursor_gate.pass()
        {
            return Some(record);
        }
        self.cursor = None;
        None
    }

    /// The cursor lasts so briefly that its polls may count as made now, and that no timer of the
    /// membership needs a look meanwhile.
    #[inline(never)]
    fn open_cursor(&mut self, now: Instant) {
        let shared = &self.shared;
        let Some(next_yield) = self.next_yield.filter(|&due| now <= due) else {
            return;
        };
        if shared.options.acks || !shared.interceptors.is_empty() {
            return;
        }
        self.cursor = shared.with(|state| {
            let cursor = state.cursor()?;
            shared.cursor_gate.open();
            Some((cursor, next_yield.min(now + YIELD_EVERY)))
        });
        if !self.polled_timestamps.is_empty() {
            self.record_ages();
        }
    }

    async fn wait_for_record(&mut self) -> Result<OwnedRecord> {
        if self.shared.options.acks {
            return Err(Error::new(
                ErrorKind::InvalidUse,
                "with acks on, records come only from poll",
            ));
        }
        loop {
            if let Some(record) = self.next_records(None, 1).await?.into_iter().next() {
                return Ok(record);
            }
        }
    }

    async fn next_records(
        &mut self,
        deadline: Option<Instant>,
        max_records: usize,
    ) -> Result<Records> {
        self.cursor = None;
        if !self.polled_timestamps.is_empty() {
            self.record_ages();
        }
        let shared = &self.shared;
        let _presence = Presence::enter(shared, true);
        let now = runtime::now();
        if now > *self.next_yield.get_or_insert(now + YIELD_PAUSE_AFTER_DROP) {
            self.next_yield = None;
            tokio::task::yield_now().await;
            self.next_yield = Some(runtime::now() + YIELD_EVERY);
        }
        loop {
            let woken = pin!(shared.signals.poll_loop.woken());
            if shared.is_wakeup_pending.swap(false, Relaxed) {
                return Err(Error::new(ErrorKind::Wakeup, "the poll was woken up"));
            }
            match shared.with(|state| state.poll(max_records))? {
                PollWork::Read { loan, room } => {
                    let records = self.collector.collect(shared, loan, room)?;
                    if !records.is_empty() {
                        self.polled_timestamps.extend(records.batch_timestamps());
                        return Ok(hand_out(shared, records));
                    }
                }
                PollWork::Copy(order) => self.collector.copy(shared, order),
                PollWork::CallListener(call) => self.callback = listener::start(shared, call),
                PollWork::Return(records) => return Ok(hand_out(shared, records)),
                PollWork::Wait(_)
                    if deadline.is_some_and(|deadline| deadline <= runtime::now()) =>
                {
                    tokio::task::yield_now().await;
                    return Ok(Records::default());
                }
                PollWork::Wait(until) => tokio::select! {
                    biased;
                    () = woken => {}
                    () = runtime::sleep_until(deadline.into_iter().chain(until).min()) => {}
                },
            }
        }
    }

    fn record_ages(&mut self) {
        let network = &self.shared.network;
        let wall_clock_ms = network.runtime().wall_clock_ms();
        for timestamp in self.polled_timestamps.drain(..) {
            network
                .meter()
                .record(Timing::RecordAge, age(timestamp, wall_clock_ms));
        }
    }
}

fn hand_out(shared: &SharedConsumer, mut records: Records) -> Records {
    if shared.options.watches_ends && !records.is_empty() {
        records.set_eofs(shared.with_same_time(ConsumerState::take_eofs));
    }
    let meter = shared.network.meter();
    meter.add(Metric::RecordsPolled, records.len());
    shared.interceptors.on_consume(&records);
    records
}
