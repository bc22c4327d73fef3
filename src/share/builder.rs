//! Sets a share consumer up.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    ShareConsumer, context::ShareContext, driver, options::ShareOptions,
    shared::SharedShareConsumer, state::ShareState,
};
use crate::{
    config::{Config, keys},
    consumer::random_member_id,
    error::Result,
    fetch::BatchDecoder,
    network::NetworkClient,
    runtime,
    trace::Tracer,
    types::Role,
};

/// Settings for one [`ShareConsumer`], from [`ShareConsumer::builder`]. Each setter overrides the
/// [`Config`].
///
/// Where a group starts, how long a lock lasts and how often a record is delivered are settings of
/// the group, which the brokers keep.
#[must_use]
#[derive(Clone)]
#[doc(alias = "ShareConsumerConfig")]
pub struct ShareConsumerBuilder {
    config: Config,
}

impl ShareConsumerBuilder {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
        }
    }

    /// Builds the consumer and waits for the cluster's first answer, so that a wrong address fails
    /// here.
    ///
    /// # Errors
    ///
    /// Those of [`build`](Self::build); `Authentication`; and after `default.api.timeout.ms`, a
    /// `Timeout` that says what went wrong at each address.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the consumer, which has joined no group yet.
    pub async fn connect(self) -> Result<ShareConsumer> {
        let consumer = self.build()?;
        consumer.shared.network.connect().await?;
        Ok(consumer)
    }

    /// Builds the consumer at once. It connects in the background.
    ///
    /// # Errors
    ///
    /// `Config` for a bad setting or without a group, and `InvalidUse` outside a tokio runtime.
    pub fn build(self) -> Result<ShareConsumer> {
        let settings = self.config.resolve(Role::ShareConsumer)?;
        let network = NetworkClient::new(&self.config, &settings, Role::ShareConsumer)?;
        let options = Arc::new(ShareOptions::new(&settings, random_member_id(&network))?);
        let context = ShareContext::new(options.clone(), network.meter().clone(), runtime::now());
        let tracer = Tracer::new(&self.config, &settings, &network);
        let shared = SharedShareConsumer::new(ShareState::new(context), network, options, tracer);
        shared.network.runtime().spawn(driver::run(shared.clone()));
        let decoder = BatchDecoder::new(
            settings.get(keys::CHECK_CRCS),
            settings.get(keys::MAX_DECOMPRESSED_BATCH_BYTES),
        );
        Ok(ShareConsumer::new(shared, decoder))
    }

    /// Sets any property by its name.
    pub fn set(mut self, key: impl AsRef<str>, value: impl ToString) -> Self {
        self.config = self.config.set(key, value);
        self
    }

    /// `group.id`: the share group to join. No consumer group may have the same id.
    pub fn group(self, id: impl ToString) -> Self {
        self.set(keys::GROUP_ID.name(), id)
    }

    /// `share.acknowledgement.mode=explicit`: each record is settled through its
    /// [`ShareAck`](crate::ShareAck), from whatever task, and a poll accepts nothing.
    pub fn manual_acks(self) -> Self {
        self.set(keys::SHARE_ACKNOWLEDGEMENT_MODE.name(), "explicit")
    }

    /// `share.acquire.mode=record_limit`: acquires at most `max.poll.records` records, and only for
    /// a poll that is waiting. It spreads slow work evenly over the members, and costs throughput.
    /// Kafka 4.1 still rounds up to whole batches.
    pub fn record_limit(self) -> Self {
        self.set(keys::SHARE_ACQUIRE_MODE.name(), "record_limit")
    }

    /// `max.poll.records`: the most records in one poll, and how many each broker is asked for.
    pub fn max_poll_records(self, records: usize) -> Self {
        self.set(keys::MAX_POLL_RECORDS.name(), records)
    }

    /// `share.renew.max.ms`: for how long after acquiring a record the consumer renews its lock.
    /// The default is five minutes. With zero only [`renew`](crate::ShareAck::renew) does.
    pub fn renew_for(self, time: Duration) -> Self {
        let time = time.min(crate::types::FOR_EVER);
        self.set(keys::SHARE_RENEW_MAX_MS.name(), time.as_millis())
    }

    /// `ack.max.unfinished.records`: with this many records acquired and not settled, nothing more
    /// is fetched. Without [`record_limit`](Self::record_limit), each broker's reply may pass it.
    pub fn max_unfinished_records(self, records: usize) -> Self {
        self.set(keys::ACK_MAX_UNFINISHED_RECORDS.name(), records)
    }

    /// `ack.max.unfinished.bytes`: the same cap on the memory that those records keep alive.
    pub fn max_unfinished_bytes(self, bytes: usize) -> Self {
        self.set(keys::ACK_MAX_UNFINISHED_BYTES.name(), bytes)
    }
}

impl fmt::Debug for ShareConsumerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareConsumerBuilder")
            .field("config", &self.config)
            .finish()
    }
}
