//! The application's view of what is polled and committed (KIP-42).

use std::{collections::BTreeMap, sync::Arc};

use super::Records;
use crate::{
    config::Config,
    interceptor::PanicCatcher,
    network::NetworkClient,
    types::{OffsetAndMetadata, TopicPartition},
};

/// Sees the records that a consumer hands out, and the offsets that it commits.
///
/// Interceptors run in the order in which they were added. If one panics, the panic is logged and
/// counted, and nothing else changes.
pub trait ConsumerInterceptor: Send + Sync + 'static {
    /// Runs in `poll` or `recv`, just before it returns these records. There is at least one.
    #[doc(alias = "onConsume")]
    fn on_consume(&self, records: &Records) {
        _ = records;
    }

    /// Runs when the coordinator of `group` has stored these offsets, whoever asked for it, and when
    /// [`ExactlyOnce`](crate::ExactlyOnce) has committed them in a transaction.
    ///
    /// It runs on the task that sends the heartbeats, so it must be quick.
    #[doc(alias = "onCommit")]
    fn on_commit(&self, group: &str, offsets: &BTreeMap<TopicPartition, OffsetAndMetadata>) {
        _ = (group, offsets);
    }
}

pub(super) struct ConsumerInterceptors {
    chain: Vec<Arc<dyn ConsumerInterceptor>>,
    catcher: PanicCatcher,
}

impl Config {
    /// Adds an interceptor for every consumer that is built from these settings. That includes
    /// those of a [`Processor`](crate::Processor) and of [`ExactlyOnce`](crate::ExactlyOnce).
    /// Members of a share group call no interceptors.
    #[must_use]
    #[doc(alias = "interceptor.classes")]
    pub fn consumer_interceptor(self, interceptor: impl ConsumerInterceptor) -> Self {
        self.attach(Arc::new(interceptor) as Arc<dyn ConsumerInterceptor>)
    }
}

impl ConsumerInterceptors {
    pub(super) fn new(config: &Config, network: &NetworkClient) -> Self {
        Self {
            chain: config.all_attached().cloned().collect(),
            catcher: network.panic_catcher(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chain.is_empty()
    }

    pub(super) fn on_consume(&self, records: &Records) {
        if records.is_empty() {
            return;
        }
        for interceptor in &self.chain {
            self.catcher.call("an interceptor's on_consume", || {
                interceptor.on_consume(records)
            });
        }
    }

    pub(super) fn on_commit<'a>(
        &self,
        group: &str,
        stored: impl Iterator<Item = (&'a TopicPartition, &'a OffsetAndMetadata)>,
    ) {
        if self.chain.is_empty() {
            return;
        }
        let stored = stored.map(|(name, offset)| (name.clone(), offset.clone()));
        let offsets = BTreeMap::from_iter(stored);
        if offsets.is_empty() {
            return;
        }
        for interceptor in &self.chain {
            self.catcher.call("an interceptor's on_commit", || {
                interceptor.on_commit(group, &offsets)
            });
        }
    }
}
