//! A stream for each partition, on top of acks.
//!
//! The `dispatcher` task polls, and puts each partition's records into its `queue` with their claims.
//! A stream finishes a batch's claims when it comes back for the next. So the ack ledger decides what
//! is committed, a revoke drains as it does for any acks, and a queue that is not read fills only its
//! partition's share of the caps.

mod dispatcher;
mod queue;

use std::{fmt, pin::pin, sync::Arc};

use tokio::sync::oneshot;

use self::queue::{StreamInbox, StreamQueue};
use super::{Consumer, ConsumerHandle, OwnedRecord, Records, not_negative, shared::SharedConsumer};
use crate::{
    error::{Error, ErrorKind, Result},
    fetch::FetchPosition,
    runtime::AbortOnDrop,
    types::{OffsetAndMetadata, TopicPartition},
};

/// Gives a [`PartitionStream`] for each partition that a consumer gets. From
/// [`Consumer::into_partition_streams`].
///
/// Dropping it is like dropping a consumer: the streams end, and what they have finished is committed
/// in the background.
#[doc(alias = "split_partition_queue", alias = "partitionedSource")]
pub struct PartitionStreams {
    inbox: Arc<StreamInbox>,
    handle: ConsumerHandle,
    close: oneshot::Sender<()>,
    dispatcher: AbortOnDrop<Result<()>>,
}

/// The records of one partition, in order, until the partition is revoked or lost. Move it into a
/// task.
///
/// Asking for more records says that the last ones are finished, and only finished records are
/// committed. A revoke waits for that, up to `ack.drain.timeout.ms`, so read each stream to its end.
#[doc(alias = "StreamPartitionQueue")]
pub struct PartitionStream {
    queue: Arc<StreamQueue>,
    inbox: Arc<StreamInbox>,
    shared: Arc<SharedConsumer>,
}

impl Consumer {
    /// Hands the consumer to a background task, which polls it and gives each partition a stream of
    /// its own. A stream that is slow, or not read, holds up no other.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> ottla::Result<()> {
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # cluster.create_topic("orders", 1)?;
    /// let builder = ottla::Consumer::builder(&cluster.config()).group("billing").manual_acks();
    /// let mut consumer = builder.connect().await?;
    /// consumer.subscribe(["orders"])?;
    /// let mut streams = consumer.into_partition_streams()?;
    /// while let Some(mut stream) = streams.next_stream().await? {
    ///     tokio::spawn(async move {
    ///         while let Some(record) = stream.recv().await? {
    ///             println!("{} at {}", stream.partition(), record.offset());
    ///         }
    ///         Ok::<(), ottla::Error>(())
    ///     });
    /// #   break;
    /// }
    /// streams.close().await
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidUse` unless the consumer was built with
    /// [`manual_acks`](crate::ConsumerBuilder::manual_acks), and has subscribed or been assigned
    /// partitions.
    pub fn into_partition_streams(self) -> Result<PartitionStreams> {
        self.shared.with(|state| state.start_streams())?;
        let (inbox, handle) = (Arc::<StreamInbox>::default(), self.handle());
        let (close, closing) = oneshot::channel();
        let runtime = self.runtime().clone();
        let dispatcher = runtime.spawn(dispatcher::run(self, inbox.clone(), closing));
        Ok(PartitionStreams {
            inbox,
            handle,
            close,
            dispatcher: AbortOnDrop(dispatcher),
        })
    }
}

impl PartitionStreams {
    /// Waits until the consumer gets a partition. One that comes back after a revoke, or whose topic
    /// is recreated, has a new stream. `None` follows a fatal error.
    ///
    /// # Errors
    ///
    /// Those of [`Consumer::poll`] that stop no single partition. `Application`, with the partition,
    /// if its stream was dropped before its end, as by a task that failed. Calling again then gives a
    /// new stream for it, which starts with the records that were not finished.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn next_stream(&mut self) -> Result<Option<PartitionStream>> {
        let queue = self.inbox.next().await?;
        Ok(queue.map(|queue| PartitionStream {
            queue,
            inbox: self.inbox.clone(),
            shared: self.handle.0.clone(),
        }))
    }

    /// For the consumer's events, stalls, health and metrics.
    pub fn handle(&self) -> ConsumerHandle {
        self.handle.clone()
    }

    /// Ends every stream, waits until each has finished the records that it holds, commits, and leaves
    /// the group. The time limit, the errors and cancel safety are those of [`Consumer::close`].
    pub async fn close(mut self) -> Result<()> {
        _ = self.close.send(());
        let closed = (&mut self.dispatcher.0).await;
        closed.unwrap_or_else(|cause| {
            let message = format_args!("the task of the partition streams has ended: {cause}");
            Err(Error::new(ErrorKind::Closed, message))
        })
    }
}

impl PartitionStream {
    /// The partition that this stream reads.
    pub fn partition(&self) -> &TopicPartition {
        &self.queue.partition
    }

    /// Finishes the records that were last given, and waits for the next, at most `max.poll.records`.
    /// `None` once the partition is revoked or lost.
    ///
    /// There is at least one record, unless `enable.partition.eof` is on and there is only the
    /// [end](Records::partition_eofs) to report.
    ///
    /// # Errors
    ///
    /// One that has stopped the partition, such as `Corrupt` or `NoOffset`. It goes on after a
    /// [`seek`](Self::seek).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing. Once it has been polled, the last records are finished.
    pub async fn next_records(&mut self) -> Result<Option<Records>> {
        self.next(self.shared.options.max_poll_records).await
    }

    /// [`next_records`](Self::next_records) for one record, so that each is finished by itself and a
    /// revoke waits for no more than that.
    pub async fn recv(&mut self) -> Result<Option<OwnedRecord>> {
        while let Some(records) = self.next(1).await? {
            if let Some(record) = records.into_iter().next() {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    async fn next(&mut self, most: usize) -> Result<Option<Records>> {
        self.queue.finish_held();
        // A stream with a backlog never waits, and must not keep the heartbeat from its thread.
        tokio::task::coop::consume_budget().await;
        loop {
            let changed = pin!(self.queue.changed.notified());
            // This ends a session that ran out while the process was frozen.
            self.shared.with(|_| ());
            if self.is_revoked() {
                self.queue.release_waiting();
                return Ok(None);
            }
            if let Some(next) = self.queue.take(most) {
                return next.map(Some);
            }
            changed.await;
        }
    }

    /// Makes `offset` the stream's next record. The records before it count as finished.
    ///
    /// # Errors
    ///
    /// `InvalidUse` for a negative offset.
    pub fn seek(&mut self, offset: impl Into<OffsetAndMetadata>) -> Result<()> {
        let position = FetchPosition::from(&offset.into());
        not_negative("offset", position.offset)?;
        self.queue.request_seek(position);
        self.inbox.seek_requested.notify_one();
        Ok(())
    }

    /// Whether the partition is on its way to another owner or has gone, so that a long piece of work
    /// can wrap up. Dropping the stream then leaves the records that it holds to the next owner.
    pub fn is_revoked(&self) -> bool {
        self.queue.is_revoked()
    }
}

impl Drop for PartitionStream {
    fn drop(&mut self) {
        self.queue.put_held_back();
        if self.is_revoked() {
            self.queue.release_waiting();
        } else {
            self.inbox.note_dropped(self.queue.clone());
        }
    }
}

impl fmt::Debug for PartitionStreams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartitionStreams")
            .field("consumer", &self.handle)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for PartitionStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartitionStream")
            .field("partition", self.partition())
            .field("is_revoked", &self.is_revoked())
            .finish_non_exhaustive()
    }
}
