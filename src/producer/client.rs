//! The handle that applications hold.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    Delivery, ProducerBuilder, ProducerRecord, Record,
    batch::SendOrigin,
    flush::{FirstSend, PendingFlush},
    send::{Destination, PendingSend},
    shared::{ProducerShared, ProducerState},
};
use crate::{
    config::Config,
    error::Result,
    health::ClientProbe,
    metrics::{Meter, Metrics},
    runtime,
    typed::{Encode, encode_part},
    types::PartitionInfo,
};

/// Writes records to Kafka, in batches, once each and in order.
///
/// Clones share one buffer and one set of connections, so give each task its own clone. Dropping
/// the last one does not block: what is queued is still delivered while the runtime lives, but only
/// [`close`](Self::close) tells how that went.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # let config = cluster.config();
/// use ottla::{Compression, Producer, Record};
///
/// let producer = Producer::builder(&config).compression(Compression::Lz4).connect().await?;
/// let delivery = producer.send("orders", Record::new(b"paid").key("order-7")).await?;
/// assert_eq!(delivery.await?.offset(), Some(0));
/// producer.close().await?;
/// # Ok(())
/// # }
/// ```
#[doc(alias("KafkaProducer", "FutureProducer", "BaseProducer", "ThreadedProducer"))]
pub struct Producer {
    handle: Arc<CloseOnDrop>,
    first_send: FirstSend,
}

/// Begins to close the producer when the last clone is dropped.
struct CloseOnDrop(Arc<ProducerShared>);

impl Producer {
    /// Starts from the settings in `config`.
    pub fn builder(config: &Config) -> ProducerBuilder {
        ProducerBuilder::new(config)
    }

    pub(super) fn new(shared: Arc<ProducerShared>) -> Self {
        Self {
            handle: Arc::new(CloseOnDrop(shared)),
            first_send: FirstSend::default(),
        }
    }

    #[inline]
    pub(super) fn shared(&self) -> &ProducerShared {
        &self.handle.0
    }

    /// Begins a send outside a transaction.
    #[inline]
    fn destination<'a>(&self, topic: &'a str) -> Destination<'a> {
        self.first_send.note(self.shared());
        Destination {
            transaction: None,
            topic,
        }
    }

    /// Queues a record, and returns the future of its outcome. Its place in its partition's order
    /// is fixed here.
    ///
    /// This waits only for room in the buffer and, at a topic's first use, for the topic's
    /// partitions. To keep batches full, do not await each [`Delivery`] before the next send: keep
    /// them for later, or drop them and let [`flush`](Self::flush) report any failure.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> ottla::Result<()> {
    /// # use ottla::Record;
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # let producer = ottla::Producer::builder(&cluster.config()).connect().await?;
    /// let first = producer.send("orders", Record::new("placed").key("order-7")).await?;
    /// producer.send("orders", Record::new("paid").key("order-7").header("source", "web")).await?;
    /// producer.flush().await?;
    /// assert_eq!(first.await?.offset(), Some(0));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// After an error from this call the record is not queued, and so not written.
    /// - `TooLarge`: it is past `max.request.size` or `buffer.memory`.
    /// - `BufferFull` or `Timeout`: no room or no metadata within `max.block.ms`. See
    ///   [`Error::timeout_report`].
    /// - `InvalidUse`: no such partition, a negative timestamp, or a producer with a
    ///   `transactional.id`.
    /// - `Authentication`, `Authorization`, or `Closed`.
    ///
    /// # Cancel safety
    /// If the future is dropped before it ends, the record is not queued.
    ///
    /// [`Error::timeout_report`]: crate::Error::timeout_report
    #[inline]
    #[doc(alias = "produce")]
    pub async fn send(&self, topic: &str, record: Record<'_>) -> Result<Delivery> {
        if let Some(interceptors) = &self.shared().interceptors {
            // Boxed, to keep the future of every other send small.
            return Box::pin(interceptors.send(self.shared(), self.destination(topic), &record))
                .await;
        }
        let mut send = PendingSend::new(self.shared(), self.destination(topic), &record);
        match send.start() {
            Some(delivery) => Ok(delivery),
            None => send.finish().await,
        }
    }

    /// Encodes a key and a value of the application's types, and [`send`](Self::send)s them. `None`
    /// is null.
    ///
    /// # Errors
    /// `Serialization`, or those of `send`.
    pub async fn send_as<K: Encode + ?Sized, V: Encode + ?Sized>(
        &self,
        topic: &str,
        key: &K,
        value: &V,
    ) -> Result<Delivery> {
        let key = encode_part("key", key)?;
        let value = encode_part("value", value)?;
        self.send(topic, Record::from_parts(key.as_deref(), value.as_deref()))
            .await
    }

    /// Encodes a record that owns its parts, and [`send`](Self::send)s it.
    ///
    /// # Errors
    /// `Serialization`, or those of `send`.
    pub async fn send_record<K: Encode, V: Encode>(
        &self,
        topic: &str,
        record: &ProducerRecord<K, V>,
    ) -> Result<Delivery> {
        self.send(topic, record.encode()?.as_record()).await
    }

    /// Queues a record without waiting. It can be called from any thread, async or not.
    ///
    /// # Errors
    /// Those of [`send`](Self::send), at once. That includes a `Timeout` until the topic's
    /// partitions are known, so await [`partitions_for`](Self::partitions_for) first.
    #[inline]
    #[doc(alias = "send_result")]
    pub fn try_send(&self, topic: &str, record: Record<'_>) -> Result<Delivery> {
        if let Some(interceptors) = &self.shared().interceptors {
            return interceptors.try_send(self.shared(), self.destination(topic), &record);
        }
        PendingSend::new(self.shared(), self.destination(topic), &record).without_waiting()
    }

    /// Queues `records` in order, and appends a delivery for each to `deliveries`. It takes the
    /// lock and reads the clock once for a whole run of records.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> ottla::Result<()> {
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # let producer = ottla::Producer::builder(&cluster.config()).connect().await?;
    /// let records = ["one", "two", "three"].map(ottla::Record::new);
    /// let mut deliveries = Vec::new();
    /// producer.send_all("words", &records, &mut deliveries).await?;
    /// for delivery in deliveries {
    ///     delivery.await?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// It stops at the first record that [`send`](Self::send) would refuse.
    ///
    /// # Cancel safety
    /// However it ends, exactly the records whose deliveries it appended are queued.
    #[doc(alias = "produce_batch")]
    pub async fn send_all(
        &self,
        topic: &str,
        records: &[Record<'_>],
        deliveries: &mut Vec<Delivery>,
    ) -> Result<()> {
        self.shared()
            .send_all(self.destination(topic), records, deliveries)
            .await
    }

    /// The topic's partitions in order of number, as the producer knows them. A broker may create
    /// the topic for this.
    ///
    /// # Errors
    /// `Timeout` after `max.block.ms`, `Authorization`, or `Closed`.
    ///
    /// # Cancel safety
    /// Dropping the future loses nothing.
    #[doc(alias = "partitionsFor")]
    pub async fn partitions_for(&self, topic: &str) -> Result<Vec<PartitionInfo>> {
        let shared = self.shared();
        let started = runtime::now();
        let deadline = started + shared.block_limit().0;
        match shared.wait_for_partitions(topic, 0, deadline).await? {
            Some(partitions) => Ok(partitions.to_vec()),
            None => {
                let origin = SendOrigin::waiting_for_metadata(started, runtime::now());
                Err(shared.metadata_timeout(topic, origin, 0))
            }
        }
    }

    /// Sends at once what has been queued so far, and waits for its outcome: at most
    /// `delivery.timeout.ms`.
    ///
    /// # Errors
    /// The number of failed records and the first cause, if any of these has failed:
    /// - a record that had no outcome when this call began;
    /// - an earlier record that neither its [`Delivery`] nor a `flush` has reported;
    /// - a record that another clone's `flush` has reported since this clone's first send after its
    ///   own last `flush`.
    ///
    /// So a task that has a clone of its own gets `Ok` only if every record whose delivery it
    /// dropped is written. Tasks that share one clone can take each other's report of an earlier
    /// failure.
    ///
    /// # Cancel safety
    /// Dropping the future loses nothing. The next `flush` or `close` reports the failures.
    pub async fn flush(&self) -> Result<()> {
        let mut flush = PendingFlush::begin(self.shared(), &self.first_send);
        let outcome = |state: &mut ProducerState| {
            let is_over = state.ended.is_some() || state.accumulator.is_settled_below(flush.below);
            is_over.then(|| flush.outcome(state))
        };
        self.shared().wait_for_outcomes(outcome).await
    }

    /// Refuses further sends from every clone, delivers what is queued, and closes the connections.
    /// It aborts an open transaction, and leaves a prepared one. It takes at most
    /// `delivery.timeout.ms`.
    ///
    /// # Errors
    /// As [`flush`](Self::flush).
    ///
    /// # Cancel safety
    /// Once polled, the closing goes on without the future. Call it again for the outcome.
    pub async fn close(&self) -> Result<()> {
        self.close_within(self.shared().options.delivery_timeout)
            .await
    }

    /// As [`close`](Self::close), but records that have no outcome after `timeout` fail with
    /// `Closed`. Each says whether it may have been written.
    pub async fn close_within(&self, timeout: Duration) -> Result<()> {
        if self.transactional_id().is_some() {
            // The records of a transaction that is aborted are meant to fail.
            self.handle.begin_close(timeout);
            return self.shared().wait_for_outcomes(transactional_end).await;
        }
        let mut flush = PendingFlush::begin(self.shared(), &self.first_send);
        self.handle.begin_close(timeout);
        self.shared()
            .wait_for_outcomes(|state| state.ended.is_some().then(|| flush.outcome(state)))
            .await
    }

    /// The producer's figures at this moment.
    pub fn metrics(&self) -> Metrics {
        self.meter().snapshot()
    }

    /// Tells any task whether the producer is live and ready.
    ///
    /// From this call on, a producer that has heard nothing for a third of `request.timeout.ms`
    /// sends a small request, so that an outage shows while it is idle too.
    pub fn health_probe(&self) -> ClientProbe {
        let shared = self.handle.0.clone();
        shared.network.watch_reachability();
        ClientProbe::new(move || shared.health())
    }

    pub(crate) fn meter(&self) -> &Meter {
        self.shared().network.meter()
    }

    /// The value of `transactional.id`.
    pub fn transactional_id(&self) -> Option<&str> {
        self.shared().options.transactional_id.as_deref()
    }
}

/// The result of closing a transactional producer, once its sender task has ended.
fn transactional_end(state: &mut ProducerState) -> Option<Result<()>> {
    if let Err(cause) = state.ended.as_ref()? {
        return Some(Err(cause.clone()));
    }
    match &mut state.transactions {
        Some(manager) => Some(manager.take_failure()),
        None => Some(Ok(())),
    }
}

impl Clone for Producer {
    fn clone(&self) -> Self {
        Self {
            handle: self.handle.clone(),
            first_send: FirstSend::default(),
        }
    }
}

impl CloseOnDrop {
    fn begin_close(&self, timeout: Duration) {
        let deadline = runtime::deadline_after(timeout);
        self.0.update(|state| {
            if state.close_by.is_none_or(|earlier| deadline < earlier) {
                state.close_by = Some(deadline);
            }
            state.accumulator.seal_all();
            if let Some(transactions) = &mut state.transactions {
                transactions.close();
            }
        });
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.begin_close(self.0.options.delivery_timeout);
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer")
            .field("transactional_id", &self.transactional_id())
            .finish_non_exhaustive()
    }
}
