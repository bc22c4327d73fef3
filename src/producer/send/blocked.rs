//! A send that waits for metadata or for room in `buffer.memory`, for up to `max.block.ms`.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use super::{AppendTry, Obstacle, PendingSend};
use crate::{
    error::{Error, ErrorKind, Result},
    metrics::Metric,
    producer::{
        Delivery,
        accumulator::{AppendContext, AppendError, STALLED_AFTER},
        batch::SendOrigin,
        partitioner::PartitionTarget,
        shared::ProducerShared,
        timeout::counted,
    },
    runtime,
};

/// How long a partition that the metadata lacks is waited for, in case the topic has just grown.
const NEW_PARTITION_WAIT: Duration = Duration::from_secs(2);

/// Keeps a send to a stalled partition from trying again for each batch that other partitions
/// write.
const STALLED_RETRY_PAUSE: Duration = Duration::from_millis(50);

impl PendingSend<'_> {
    pub(super) async fn wait_and_append(&mut self, mut cause: AppendError) -> Result<Delivery> {
        let mut context = AppendContext::at(runtime::now());
        let deadline = context.origin.started + self.shared.block_limit().0;
        loop {
            // `None` means that time ran out.
            let result = match cause {
                AppendError::BufferFull | AppendError::PartitionStalled => {
                    self.wait_for_room(cause, &mut context, deadline).await
                }
                AppendError::NoMetadata => self.wait_for_metadata(0, &mut context, deadline).await,
                AppendError::NoSuchPartition(known) => {
                    let deadline = deadline.min(context.now + NEW_PARTITION_WAIT);
                    self.wait_for_metadata(known, &mut context, deadline).await
                }
            };
            match result {
                Some(Ok(delivery)) => return Ok(delivery),
                Some(Err(Obstacle::Blocked(next))) => cause = next,
                Some(Err(Obstacle::Refused(error))) => return Err(error),
                Some(Err(Obstacle::MustYield)) => unreachable!("only a first try yields"),
                None => return Err(self.blocked_error(cause, context.origin)),
            }
        }
    }

    /// Tries again once the topic has more than `known` partitions.
    async fn wait_for_metadata(
        &mut self,
        known: usize,
        context: &mut AppendContext,
        deadline: Instant,
    ) -> Option<Result<Delivery, Obstacle>> {
        let found = self
            .shared
            .wait_for_partitions(self.to.topic, known, deadline)
            .await;
        let now = runtime::now();
        context.origin.metadata_wait += now - context.now;
        context.now = now;
        match found {
            Ok(Some(_)) => Some(self.append_after_wait(context)),
            Ok(None) => None,
            Err(error) => Some(Err(Obstacle::Refused(error))),
        }
    }

    async fn wait_for_room(
        &mut self,
        cause: AppendError,
        context: &mut AppendContext,
        deadline: Instant,
    ) -> Option<Result<Delivery, Obstacle>> {
        let started = context.now;
        let result = if cause == AppendError::BufferFull {
            runtime::timeout_at(deadline, self.append_in_line(context)).await
        } else {
            runtime::timeout_at(deadline, self.append_out_of_line(context)).await
        };
        let meter = self.shared.network.meter();
        meter.add_time(Metric::BufferWaitMicros, runtime::now() - started);
        result
    }

    /// Sends get room in the order of their arrival, so that a large record cannot starve.
    async fn append_in_line(&mut self, context: &mut AppendContext) -> Result<Delivery, Obstacle> {
        let shared = self.shared;
        let _place = PlaceInLine::take(shared);
        let _turn = shared.line_for_room.lock().await;
        loop {
            let changed = pin!(shared.changed.notified());
            count_room_wait(context);
            let first_in_line = AppendContext {
                is_first_in_line: true,
                ..*context
            };
            match self.append_after_wait(&first_in_line) {
                Err(Obstacle::Blocked(AppendError::BufferFull)) => {}
                result => return result,
            }
            // Time alone can show that the partition has stalled, and the line must then move on.
            runtime::timeout_at(context.now + STALLED_AFTER / 10, changed).await;
        }
    }

    /// A send to a stalled partition waits outside the line, where it holds up no other send.
    async fn append_out_of_line(
        &mut self,
        context: &mut AppendContext,
    ) -> Result<Delivery, Obstacle> {
        let shared = self.shared;
        loop {
            let changed = pin!(shared.changed.notified());
            count_room_wait(context);
            match self.append_after_wait(context) {
                Err(Obstacle::Blocked(AppendError::PartitionStalled)) => {}
                result => return result,
            }
            runtime::sleep(STALLED_RETRY_PAUSE).await;
            // This send may not pass the line, and nothing notifies it when the line has emptied.
            runtime::timeout_at(context.now + STALLED_AFTER, changed).await;
        }
    }

    fn append_after_wait(&mut self, context: &AppendContext) -> Result<Delivery, Obstacle> {
        self.try_again(AppendTry::AfterWait(context))
    }

    /// The error of a send that cannot wait any longer for `cause` to pass.
    pub(super) fn blocked_error(&self, cause: AppendError, origin: SendOrigin) -> Error {
        let topic = self.to.topic;
        match (cause, self.target) {
            (AppendError::NoSuchPartition(count), Some(PartitionTarget::Partition(partition))) => {
                let has = counted(count, "partition");
                let cause = format_args!("topic {topic:?} has {has}, so no number {partition}");
                Error::new(ErrorKind::InvalidUse, cause)
            }
            (AppendError::BufferFull | AppendError::PartitionStalled, _) => {
                self.buffer_full_error(cause, origin)
            }
            _ => self.shared.metadata_timeout(topic, origin, 1),
        }
    }

    fn buffer_full_error(&self, cause: AppendError, origin: SendOrigin) -> Error {
        let now = runtime::now();
        let topic = self.to.topic;
        let limit = self.shared.options.buffer_memory;
        let waited = (now - origin.started).as_millis();
        let mut full = format!(
            "a record for {topic:?} found no room in buffer.memory ({limit}) in {waited} ms"
        );
        if cause == AppendError::PartitionStalled {
            full += ", whose last quarter is kept for partitions that have not stalled";
        }
        let bottleneck = self.shared.state().bottleneck.clone();
        if let Some(context) = &bottleneck
            && let Some(partition) = &context.partition
        {
            let headline =
                format_args!("{full}; the oldest batch, for {partition}, is still there");
            let metadata = self.shared.network.metadata();
            return context.error(ErrorKind::BufferFull, headline, now, &metadata);
        }
        Error::new(ErrorKind::BufferFull, full).advice("Nothing in it has been sent yet.")
    }
}

/// Brings `context` up to the present, and counts the time since as a wait for room.
fn count_room_wait(context: &mut AppendContext) {
    let now = runtime::now();
    context.origin.room_wait += now - context.now;
    context.now = now;
}

/// Counts a send as waiting for room until it ends or is cancelled.
struct PlaceInLine<'a>(&'a ProducerShared);

impl<'a> PlaceInLine<'a> {
    fn take(shared: &'a ProducerShared) -> Self {
        shared.state().accumulator.budget.waiting += 1;
        // Batches that linger may be all that holds the room.
        shared.wake_sender.notify_one();
        Self(shared)
    }
}

impl Drop for PlaceInLine<'_> {
    fn drop(&mut self) {
        self.0.state().accumulator.budget.waiting -= 1;
    }
}
