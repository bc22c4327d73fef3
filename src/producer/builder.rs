//! Typed setters over a [`Config`].

use std::{fmt, sync::Arc, time::Duration};

use super::{
    Partitioner, Partitioning, Producer, interceptor::ProducerInterceptors,
    options::ProducerOptions, sender, shared::ProducerShared,
};
use crate::{
    config::{Config, keys},
    error::Result,
    network::NetworkClient,
    record::Compression,
    types::Role,
};

/// Who must have a record before it counts as written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acks {
    /// Every in-sync replica. Only this allows idempotence and transactions.
    #[default]
    All = -1,
    /// Nobody: a record counts once it is in the socket.
    None = 0,
    /// The leader. Records are lost if it fails before its followers have them.
    Leader = 1,
}

/// Makes a [`Producer`]. Each setter overrides the [`Config`]; values are checked by `build` or
/// `connect`.
///
/// Any time may be `Duration::MAX`, for no limit.
#[derive(Clone)]
#[must_use]
#[doc(alias = "ProducerConfig")]
pub struct ProducerBuilder {
    config: Config,
    compression_level: Option<i32>,
    partitioner: Option<Arc<dyn Partitioner>>,
}

impl ProducerBuilder {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            compression_level: None,
            partitioner: None,
        }
    }

    /// Makes the producer and waits for the cluster's first metadata, so that a wrong address fails
    /// early.
    ///
    /// # Errors
    /// Those of [`build`](Self::build); `Authentication`; or `Timeout` after
    /// `default.api.timeout.ms`.
    ///
    /// # Cancel safety
    /// Dropping the future drops the producer.
    pub async fn connect(self) -> Result<Producer> {
        let producer = self.build()?;
        producer.shared().network.connect().await?;
        Ok(producer)
    }

    /// Makes the producer at once. It connects in the background.
    ///
    /// # Errors
    /// `Config` for a bad setting, `Unsupported` for a codec whose feature is off, and `InvalidUse`
    /// outside a tokio runtime.
    pub fn build(self) -> Result<Producer> {
        let settings = self.config.resolve(Role::Producer)?;
        let read_options = || ProducerOptions::new(&settings, self.compression_level);
        let options = settings.client().during(read_options)?;
        let network = NetworkClient::new(&self.config, &settings, Role::Producer)?;
        let interceptors = ProducerInterceptors::new(&self.config, &settings, &network);
        let shared = ProducerShared::new(options, network, self.partitioner, interceptors);
        let shared = Arc::new(shared);
        shared.network.runtime().spawn(sender::run(shared.clone()));
        Ok(Producer::new(shared))
    }

    /// Sets any setting by its name, as [`Config::set`] does.
    pub fn set(mut self, key: impl AsRef<str>, value: impl ToString) -> Self {
        self.config = self.config.set(key, value);
        self
    }

    /// `acks`: who must have a record before it counts as written.
    pub fn acks(self, acks: Acks) -> Self {
        self.set(keys::ACKS.name(), acks as i16)
    }

    /// `linger.ms`: how long a batch that is not full waits for more records.
    #[doc(alias = "queue.buffering.max.ms")]
    pub fn linger(self, linger: Duration) -> Self {
        self.set(keys::LINGER_MS.name(), linger.as_millis())
    }

    /// `linger.only.while.busy`: whether a batch lingers only while its broker has a request in
    /// flight. Turn it on if tasks await their deliveries, since each would wait out the linger.
    pub fn linger_only_while_busy(self, enabled: bool) -> Self {
        self.set(keys::LINGER_ONLY_WHILE_BUSY.name(), enabled)
    }

    /// `batch.size`: the bytes, before compression, at which a partition's batch is full.
    pub fn batch_size(self, bytes: usize) -> Self {
        self.set(keys::BATCH_SIZE.name(), bytes)
    }

    /// `buffer.memory`: the bytes that records may take until they have their outcome.
    pub fn buffer_memory(self, bytes: usize) -> Self {
        self.set(keys::BUFFER_MEMORY.name(), bytes)
    }

    /// `max.block.ms`: how long a send waits for metadata or room, and a transaction's call for its
    /// answer.
    pub fn max_block(self, timeout: Duration) -> Self {
        self.set(keys::MAX_BLOCK_MS.name(), timeout.as_millis())
    }

    /// `delivery.timeout.ms`: the time from the start of a send to its outcome. It must be at least
    /// `linger.ms` + `request.timeout.ms`.
    #[doc(alias = "message.timeout.ms")]
    pub fn delivery_timeout(self, timeout: Duration) -> Self {
        // As a setting, 0 is librdkafka's word for no limit.
        self.set(keys::DELIVERY_TIMEOUT_MS.name(), timeout.as_millis().max(1))
    }

    /// `request.timeout.ms`: how long a broker has to answer one request.
    pub fn request_timeout(self, timeout: Duration) -> Self {
        self.set(keys::REQUEST_TIMEOUT_MS.name(), timeout.as_millis())
    }

    /// `compression.type`: the codec for batches.
    #[doc(alias = "compression.codec")]
    pub fn compression(self, compression: Compression) -> Self {
        self.set(keys::COMPRESSION_TYPE.name(), compression)
    }

    /// The level for the codec in use. [`Compression`] gives the range of each.
    pub fn compression_level(self, level: i32) -> Self {
        Self {
            compression_level: Some(level),
            ..self
        }
    }

    /// `partitioner.class`: one of the built-in ways to choose a partition.
    pub fn partitioning(self, partitioning: Partitioning) -> Self {
        let class = match partitioning {
            Partitioning::Murmur2 => "default",
            Partitioning::Crc32 => "crc32",
            Partitioning::RoundRobin => "round_robin",
            Partitioning::Sticky => "uniform_sticky",
            Partitioning::Crc32Consistent => "consistent",
            Partitioning::Murmur2Consistent => "murmur2",
            Partitioning::Fnv1a => "fnv1a_random",
            Partitioning::Fnv1aConsistent => "fnv1a",
        };
        self.set(keys::PARTITIONER_CLASS.name(), class)
            .set(keys::PARTITIONER_IGNORE_KEYS.name(), false)
    }

    /// The application's own partitioner, which is asked before the built-in one.
    pub fn partitioner(self, partitioner: impl Partitioner) -> Self {
        Self {
            partitioner: Some(Arc::new(partitioner)),
            ..self
        }
    }

    /// `transactional.id`: the name under which the producer runs transactions. It then sends only
    /// through them.
    pub fn transactional_id(self, id: impl ToString) -> Self {
        self.set(keys::TRANSACTIONAL_ID.name(), id)
    }

    /// `transaction.timeout.ms`: the broker aborts a transaction that is open for longer, prepared
    /// or not. It refuses a time over its `transaction.max.timeout.ms`.
    pub fn transaction_timeout(self, timeout: Duration) -> Self {
        self.set(keys::TRANSACTION_TIMEOUT_MS.name(), timeout.as_millis())
    }
}

impl fmt::Debug for ProducerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProducerBuilder")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
