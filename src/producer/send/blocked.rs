//! A send that must open a batch, ask a partitioner, wait, or fail.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use crate::producer::{
    Delivery, Record,
    accumulator::{AppendError, STALLED_AFTER},
    batch::{BATCH_OVERHEAD, SendOrigin},
    partitioner::PartitionTarget,
    shared::{ProducerShared, Sending},
    timeout::counted,
};
use crate::{
    error::{Error, ErrorKind, Result},
    metrics::Metric,
    record::RecordParts,
    runtime,
};

/// How long a partition that the metadata lacks is waited for, in case the topic has just grown.
const NEW_PARTITION_WAIT: Duration = Duration::from_secs(2);

/// A send to a stalled partition does not look again for each batch that another partition writes.
const STALLED_RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(in crate::producer) struct BlockedSend<'a> {
    shared: &'a ProducerShared,
    to: Sending<'a>,
    parts: RecordParts<'a>,
    target: Option<PartitionTarget>,
    origin: SendOrigin,
    /// The start of the send, or the end of its last wait.
    now: Instant,
}

impl<'a> BlockedSend<'a> {
    pub(in crate::producer) fn new(
        shared: &'a ProducerShared,
        to: Sending<'a>,
        record: &'a Record<'_>,
        now_ms: i64,
    ) -> Self {
        let (now, target) = (runtime::now(), shared.built_in_target(record));
        Self {
            shared,
            to,
            parts: record.parts(now_ms),
            target,
            origin: SendOrigin::at(now),
            now,
        }
    }

    pub(in crate::producer) fn append(&mut self, first_in_line: bool) -> Result<Result<Delivery, AppendError>> {
        let (shared, Sending { transaction, topic }) = (self.shared, self.to);
        if let (None, Some(partitioner)) = (self.target, &shared.partitioner) {
            let (key, layout) = (self.parts.key, shared.state().accumulator.layout(topic));
            self.target = layout.map(|layout| {
                match partitioner.partition(topic, key, self.parts.value, &layout) {
                    Some(partition) => PartitionTarget::Partition(partition),
                    None => shared.options.partitioning.target(key),
                }
            });
        }
        let mut state = shared.state();
        state.check_accepts_work(transaction)?;
        self.check_record()?;
        let Some(target) = self.target else {
            return Ok(Err(AppendError::NoMetadata));
        };
        state.count_record();
        let outcome = state.accumulator.append(
            topic,
            target,
            &self.parts,
            (self.now, self.origin),
            first_in_line,
        );
        if state.accumulator.take_sender_needed() {
            drop(state);
            shared.wake_sender.notify_one();
        }
        Ok(outcome)
    }

    fn check_record(&self) -> Result<()> {
        let (options, size) = (&self.shared.options, self.parts.size_alone());
        let too_large = |setting: &str, limit: usize| {
            let cause = format_args!(
                "the record takes {size} bytes, which is too much for {setting} ({limit})"
            );
            Err(Error::new(ErrorKind::TooLarge, cause))
        };
        let negative = |what: &str, value: i64| {
            Err(Error::new(
                ErrorKind::InvalidUse,
                format_args!("a record's {what} cannot be negative, as {value} is"),
            ))
        };
        match self.target {
            Some(PartitionTarget::Partition(partition @ ..0)) => {
                negative("partition", partition.into())
            }
            _ if self.parts.timestamp < 0 => negative("timestamp", self.parts.timestamp),
            _ if size > options.max_request_size => {
                too_large("max.request.size", options.max_request_size)
            }
            _ if size + BATCH_OVERHEAD > options.buffer_memory => {
                too_large("buffer.memory", options.buffer_memory)
            }
            _ => Ok(()),
        }
    }

    pub(in crate::producer) async fn wait_and_append(&mut self, mut cause: AppendError) -> Result<Delivery> {
        let (shared, topic) = (self.shared, self.to.topic);
        let deadline = self.origin.started + shared.block_limit().0;
        loop {
            let outcome = match cause {
                AppendError::BufferFull | AppendError::PartitionStalled => {
                    let since = (self.now, self.origin.room_wait);
                    let outcome = match cause {
                        AppendError::BufferFull => {
                            runtime::timeout_at(deadline, self.append_in_turn(since)).await
                        }
                        _ => runtime::timeout_at(deadline, self.append_out_of_line(since)).await,
                    };
                    shared
                        .network
                        .meter()
                        .add_time(Metric::BufferWaitMicros, runtime::now() - since.0);
                    outcome.transpose()?
                }
                AppendError::NoMetadata | AppendError::NoSuchPartition(_) => {
                    let (known, deadline) = match cause {
                        AppendError::NoSuchPartition(known) => {
                            (known, deadline.min(self.now + NEW_PARTITION_WAIT))
                        }
                        _ => (0, deadline),
                    };
                    let found = shared.wait_for_partitions(topic, known, deadline).await?;
                    let since = std::mem::replace(&mut self.now, runtime::now());
                    self.origin.metadata_wait += self.now - since;
                    found.map(|_| self.append(false)).transpose()?
                }
            };
            match outcome {
                Some(Ok(delivery)) => return Ok(delivery),
                Some(Err(other)) => cause = other,
                None => return Err(self.gave_up(cause)),
            }
        }
    }

    async fn append_in_turn(
        &mut self,
        (since, waited_before): (Instant, Duration),
    ) -> Result<Result<Delivery, AppendError>> {
        struct InLine<'a>(&'a ProducerShared);
        impl Drop for InLine<'_> {
            fn drop(&mut self) {
                self.0.state().accumulator.budget.waiting -= 1;
            }
        }

        let shared = self.shared;
        shared.state().accumulator.budget.waiting += 1;
        let _in_line = InLine(shared);
        // Batches that linger may be all that holds the room.
        shared.wake_sender.notify_one();
        let _turn = shared.line.lock().await;
        loop {
            let changed = pin!(shared.changed.notified());
            self.now = runtime::now();
            self.origin.room_wait = waited_before + (self.now - since);
            match self.append(true)? {
                // Time alone can show that the partition has stalled, and the line must then move on.
                Err(AppendError::BufferFull) => {
                    _ = runtime::timeout_at(self.now + STALLED_AFTER / 10, changed).await
                }
                outcome => return Ok(outcome),
            }
        }
    }

    /// The wait of a send to a stalled partition, which holds up no other send.
    async fn append_out_of_line(
        &mut self,
        (since, waited_before): (Instant, Duration),
    ) -> Result<Result<Delivery, AppendError>> {
        let shared = self.shared;
        loop {
            let changed = pin!(shared.changed.notified());
            self.now = runtime::now();
            self.origin.room_wait = waited_before + (self.now - since);
            match self.append(false)? {
                Err(AppendError::PartitionStalled) => {
                    runtime::sleep(STALLED_RETRY_PAUSE).await;
                    // The line, which this send may not pass, ends without a word.
                    runtime::timeout_at(self.now + STALLED_AFTER, changed).await;
                }
                outcome => return Ok(outcome),
            }
        }
    }

    pub(in crate::producer) fn gave_up(&self, cause: AppendError) -> Error {
        let (shared, topic) = (self.shared, self.to.topic);
        match (cause, self.target) {
            (AppendError::NoSuchPartition(count), Some(PartitionTarget::Partition(partition))) => {
                let has = counted(count, "partition");
                Error::new(
                    ErrorKind::InvalidUse,
                    format_args!("topic {topic:?} has {has}, so no number {partition}"),
                )
            }
            (AppendError::BufferFull | AppendError::PartitionStalled, _) => {
                let (now, limit) = (runtime::now(), shared.options.buffer_memory);
                let waited = (now - self.origin.started).as_millis();
                let mut full = format!(
                    "a record for {topic:?} found no room in buffer.memory ({limit}) in {waited} ms"
                );
                if cause == AppendError::PartitionStalled {
                    full += ", whose last quarter is kept for partitions that have not stalled";
                }
                let bottleneck = shared.state().bottleneck.clone();
                match bottleneck
                    .as_ref()
                    .and_then(|context| Some((context, context.partition.as_ref()?)))
                {
                    Some((context, partition)) => {
                        let headline = format_args!(
                            "{full}; the oldest batch, for {partition}, is still there"
                        );
                        context.error(
                            ErrorKind::BufferFull,
                            headline,
                            now,
                            &shared.network.metadata(),
                        )
                    }
                    None => Error::new(ErrorKind::BufferFull, full)
                        .advice("Nothing in it has been sent yet."),
                }
            }
            _ => shared.metadata_timeout(topic, self.origin, 1),
        }
    }
}
