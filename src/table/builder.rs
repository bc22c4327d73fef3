//! Sets a table up.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use super::{Table, loader, state::SharedTable};
use crate::{
    config::{Config, keys},
    error::{Error, ErrorKind, Result},
    reader::{ReadUntil, TopicReader},
    runtime::AbortOnDrop,
    typed::Decode,
    types::IsolationLevel,
};

/// Settings for one [`Table`], from [`Table::builder`].
#[must_use]
pub struct TableBuilder<K, V> {
    config: Config,
    topic: String,
    check_interval: Duration,
    types: PhantomData<fn() -> (K, V)>,
}

impl<K, V> Clone for TableBuilder<K, V> {
    fn clone(&self) -> Self {
        Self {
            config: self.config.clone(),
            topic: self.topic.clone(),
            ..*self
        }
    }
}

impl<K, V> TableBuilder<K, V> {
    pub(super) fn new(config: &Config, topic: String) -> Self {
        Self {
            config: config.clone(),
            topic,
            check_interval: Duration::from_secs(5),
            types: PhantomData,
        }
    }

    /// Sets any property of a consumer by its name.
    pub fn set(mut self, key: impl AsRef<str>, value: impl ToString) -> Self {
        self.config = self.config.set(key, value);
        self
    }

    /// How often the table asks for the topic's partitions and their ends, which renews its
    /// [staleness](Table::staleness). Records come without waiting for that. The default is 5 s.
    pub fn check_interval(mut self, interval: Duration) -> Self {
        self.check_interval = interval;
        self
    }

    /// Finds the topic, and starts to load it in the background. No topic is created.
    ///
    /// # Errors
    ///
    /// Those of [`TopicReaderBuilder::connect`](crate::TopicReaderBuilder::connect), and `Config` for
    /// a check interval of zero.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing behind.
    pub async fn connect(self) -> Result<Table<K, V>>
    where
        K: for<'a> Decode<'a> + Ord + Clone + Send + Sync + 'static,
        V: for<'a> Decode<'a> + Send + Sync + 'static,
    {
        if self.check_interval.is_zero() {
            let message = "a table's check interval must be longer than zero";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let mut builder = TopicReader::builder(&self.config)
            .topics([&self.topic])
            .until(ReadUntil::Forever);
        if self.config.get(keys::ISOLATION_LEVEL.name()).is_none() {
            builder = builder.isolation_level(IsolationLevel::ReadCommitted);
        }
        let reader = builder.connect().await?;
        let (consumer, network) = (
            reader.consumer().handle(),
            reader.consumer().network().clone(),
        );
        let shared = Arc::new(SharedTable::new(self.topic.into()));
        let loader = loader::run(reader, shared.clone(), self.check_interval);
        Ok(Table {
            _loader: Arc::new(AbortOnDrop(network.runtime().spawn(loader))),
            shared,
            consumer,
            network,
        })
    }
}

impl<K, V> fmt::Debug for TableBuilder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableBuilder")
            .field("config", &self.config)
            .field("topic", &self.topic)
            .finish_non_exhaustive()
    }
}
