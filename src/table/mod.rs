//! A compacted topic as a map in memory.
//!
//! One task, the `loader`, reads the topic and writes the `state`, a batch at a time. Readers take
//! that lock only to clone an `Arc`. The `checks` ask now and then where the log ends, which tells
//! how stale the table is. Each stream of `changes` has a lock of its own, which is taken second.

mod builder;
mod changes;
mod checks;
mod entries;
mod loader;
mod state;
#[cfg(test)]
mod tests;

use std::{borrow::Borrow, fmt, pin::pin, sync::Arc, time::Duration};

use self::state::{SharedTable, TableProgress};
pub use self::{
    builder::TableBuilder,
    changes::{TableChange, TableChanges},
};
use crate::{
    config::Config,
    consumer::{ConsumerHandle, not_negative},
    error::{Error, ErrorKind, Result},
    health::{ClientHealth, ClientProbe},
    metrics::Metrics,
    network::NetworkClient,
    producer::RecordMetadata,
    runtime::{self, AbortOnDrop},
    types::TopicPartition,
};

/// The newest value of each key in a topic, kept up to date by a background task. A tombstone removes
/// its key.
///
/// Clones share the table, and the last one stops it as it is dropped. Reads wait for no I/O. Until
/// the table is [ready](Self::ready) they show what is loaded so far.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # cluster.create_topic("prices", 2)?;
/// # let config = cluster.config();
/// # let producer = ottla::Producer::builder(&config).connect().await?;
/// use ottla::Table;
///
/// let prices: Table<String, i64> = Table::builder(&config, "prices").connect().await?;
/// prices.ready().await?;
///
/// let written = producer.send_as("prices", "tea", &250_i64).await?.await?;
/// prices.wait_for(&written).await?;
/// assert_eq!(prices.get("tea")?.as_deref(), Some(&250));
/// # Ok(()) }
/// ```
#[doc(alias = "GlobalKTable", alias = "KafkaBasedLog", alias = "TableView")]
pub struct Table<K, V> {
    shared: Arc<SharedTable<K, V>>,
    consumer: ConsumerHandle,
    network: NetworkClient,
    _loader: Arc<AbortOnDrop<()>>,
}

impl<K, V> Table<K, V> {
    /// For the table of `topic`. It starts from the consumer's settings in `config`, but with
    /// `read_committed` as the default.
    pub fn builder(config: &Config, topic: impl Into<String>) -> TableBuilder<K, V> {
        TableBuilder::new(config, topic.into())
    }

    /// The key's newest value. `None` if it has none, or a tombstone.
    ///
    /// # Errors
    ///
    /// `Serialization`, with the partition and the offset, while the newest value does not decode.
    /// No older value stands in for it, since another instance would not have that after compaction.
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Result<Option<Arc<V>>>
    where
        K: Borrow<Q> + Ord,
    {
        self.shared.read().entries.get(key).transpose()
    }

    /// The number of keys, those whose value does not decode included.
    pub fn len(&self) -> usize {
        self.shared.read().entries.len()
    }

    /// Whether there is no key.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every key in order, with what [`get`](Self::get) gives for it, at one moment. Updates wait
    /// while the keys are cloned.
    pub fn entries(&self) -> Vec<(K, Result<Arc<V>>)>
    where
        K: Clone,
    {
        let state = self.shared.read();
        let entries = state.entries.iter();
        entries
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// The changes from now on. To keep a copy, call this before [`entries`](Self::entries).
    pub fn changes(&self) -> TableChanges<K, V> {
        self.shared.write().subscribe()
    }

    /// How many records were passed over because their key is null or does not decode.
    pub fn skipped_records(&self) -> u64 {
        self.shared.read().skipped_records
    }

    /// The table holds all that was written longer ago than this. `None` until it is ready.
    ///
    /// It is a bound that the brokers have confirmed, and a healthy table is mostly far fresher. It
    /// rises to the [check interval](TableBuilder::check_interval), and further in an outage, under
    /// a backlog, or behind an open transaction.
    pub fn staleness(&self) -> Option<Duration> {
        let complete_at = self.shared.read().progress.complete_at?;
        Some(runtime::now().saturating_duration_since(complete_at))
    }

    /// Waits until the table holds all that was written before it connected. Once it does, this
    /// returns at once. Cancel-safe.
    ///
    /// # Errors
    ///
    /// `Timeout`, with the cause, when loading has got no further for `default.api.timeout.ms`. An
    /// error that reading meets meanwhile, such as `Authorization`. The table keeps trying, unless
    /// the error is `Closed`.
    pub async fn ready(&self) -> Result<()> {
        self.wait_for_check(1).await
    }

    /// Waits until the table holds all that was written before this call, by anyone. That includes
    /// the wait for transactions that are open now. Errors and cancel safety are those of
    /// [`ready`](Self::ready).
    #[doc(alias = "readToEnd", alias = "refresh")]
    pub async fn catch_up(&self) -> Result<()> {
        self.wait_for_check(self.shared.request_check()).await
    }

    /// Waits until the table shows a record that was `written` to its topic, or something newer. For
    /// a record of a transaction, call it after the commit. Errors and cancel safety are those of
    /// [`ready`](Self::ready).
    pub async fn wait_for(&self, written: &RecordMetadata) -> Result<()> {
        match written.offset() {
            Some(offset) => self.wait_for_offset(written.partition(), offset).await,
            None => self.catch_up().await,
        }
    }

    /// [`wait_for`](Self::wait_for) the record at this offset, as when another process wrote it.
    pub async fn wait_for_offset(&self, partition: i32, offset: i64) -> Result<()> {
        not_negative("partition", partition.into())?;
        not_negative("offset", offset)?;
        let name = TopicPartition::new(self.shared.topic.clone(), partition);
        if self.network.metadata().partition(&name).is_none() {
            self.shared.request_check();
        }
        self.wait(|progress| {
            let position = progress
                .positions
                .get(&partition)
                .copied()
                .unwrap_or_default();
            (position.shown <= offset).then_some(position.read as u64)
        })
        .await
    }

    async fn wait_for_check(&self, number: u64) -> Result<()> {
        self.wait(|progress| (progress.checks_passed < number).then_some(progress.steps))
            .await
    }

    /// While the wait must go on, `unmet` gives a number that changes as its end comes nearer.
    async fn wait(&self, unmet: impl Fn(&TableProgress) -> Option<u64>) -> Result<()> {
        let errors_before = self.shared.read().progress.errors;
        let mut last_mark = None;
        let mut deadline = self.network.api_deadline();
        loop {
            let progressed = pin!(self.shared.progressed.notified());
            let (mark, failure) = {
                let progress = &self.shared.read().progress;
                let has_failed = progress.has_stopped || progress.errors != errors_before;
                let failure = if has_failed {
                    progress.last_error.clone()
                } else {
                    None
                };
                (unmet(progress), failure)
            };
            if mark.is_none() {
                return Ok(());
            }
            if let Some(error) = failure {
                return Err(error);
            }
            if mark != last_mark {
                last_mark = mark;
                deadline = self.network.api_deadline();
            }
            if runtime::now() >= deadline {
                return Err(self.timed_out());
            }
            runtime::timeout_at(deadline, progressed).await;
        }
    }

    fn timed_out(&self) -> Error {
        let action = format!("the table of {:?} has not caught up", self.shared.topic);
        let check_failure = self.shared.read().progress.check_failure.clone();
        match self.consumer.stalls().pop().or(check_failure) {
            Some(cause) => self.network.timed_out(action, Some(cause)),
            None => Error::new(ErrorKind::Timeout, format_args!("{action} in time"))
                .advice("A transaction may be open, or the offset may not have been written"),
        }
    }

    /// Tells any task whether the table is live, and whether it is loaded and nothing stalls it. See
    /// [`Consumer::health_probe`](crate::Consumer::health_probe).
    pub fn health_probe(&self) -> ClientProbe
    where
        K: Send + Sync + 'static,
        V: Send + Sync + 'static,
    {
        let (consumer, table) = (self.consumer.health_probe(), Arc::downgrade(&self.shared));
        ClientProbe::new(move || {
            let health = consumer.health();
            let Some(table) = table.upgrade() else {
                return ClientHealth::dead(state::closed());
            };
            let progress = &table.read().progress;
            match &progress.last_error {
                Some(cause) if progress.has_stopped => ClientHealth::dead(cause.clone()),
                _ if progress.complete_at.is_none() && health.is_ready() => {
                    let cause = format_args!("the table of {:?} is loading", table.topic);
                    ClientHealth::live(vec![Error::new(ErrorKind::Timeout, cause)])
                }
                _ => health,
            }
        })
    }

    /// The figures of the table's consumer at this moment, its lag among them.
    pub fn metrics(&self) -> Metrics {
        self.consumer.metrics()
    }
}

impl<K, V> Clone for Table<K, V> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            consumer: self.consumer.clone(),
            network: self.network.clone(),
            _loader: self._loader.clone(),
        }
    }
}

/// Shows no keys or values, since they may be private.
impl<K, V> fmt::Debug for Table<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("topic", &self.shared.topic)
            .field("len", &self.len())
            .field("staleness", &self.staleness())
            .finish_non_exhaustive()
    }
}
