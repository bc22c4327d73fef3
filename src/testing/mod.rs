//! A Kafka cluster inside the process, for tests and examples. It needs the feature `testing`.
//!
//! [`Cluster`] speaks the protocol of Kafka 4.4: idempotent and transactional producers, groups of
//! both protocols, share groups, and the admin requests for topics, consumer groups and offsets. It
//! starts in milliseconds, and breaks when a test tells it to:
//!
//! ```
//! use ottla::{ErrorCode, TopicPartition, testing::{Cluster, RequestKind}};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> ottla::Result<()> {
//! let cluster = Cluster::start(3).await?;
//! cluster.create_topic("orders", 1)?;
//! cluster.fail_next(RequestKind::Produce, ErrorCode::NOT_ENOUGH_REPLICAS);
//! cluster.stop_broker(1)?;
//! assert_eq!(cluster.leader(&TopicPartition::new("orders", 0)), Some(2));
//! # Ok(())
//! # }
//! ```
//!
//! To test a handler without a cluster, make its input with [`record`] or [`records`].
//!
//! The cluster is not a broker to keep data in. Records stay in memory until it is dropped: nothing
//! is compacted or expired. Replicas are never behind. There is no TLS, SASL, ACL, quota or
//! `__consumer_offsets` topic, and the members of one group must all use the same group protocol.

mod broker;
#[cfg(test)]
mod captured_log;
#[cfg(test)]
mod cleaner;
mod contents;
#[cfg(test)]
mod controls;
mod faults;
#[cfg(test)]
mod intercept;
mod listener;
mod records;
#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
mod registry;
mod server;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
pub use self::registry::EmbeddedRegistry;
use self::{
    broker::{Checked, ClusterState},
    server::Server,
};
#[cfg(test)]
pub(crate) use self::{
    captured_log::CapturedLog,
    controls::Release,
    intercept::{Action, Gate},
};
pub use self::{
    faults::RequestKind,
    records::{record, records},
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    types::TopicPartition,
};

const MAX_NODES: usize = 100;

/// Several brokers in this process. Their ids start at 1.
///
/// Clones control the same brokers, which stop when the last clone is dropped. A topic that a
/// client asks for is created with one partition, if the client allows that, and unless
/// [`auto_create_topics`](Self::auto_create_topics) is off.
#[derive(Clone)]
#[doc(alias("MockCluster", "MockProducer", "MockConsumer"))]
pub struct Cluster(Arc<RunningCluster>);

struct RunningCluster {
    server: Arc<Server>,
    config: Config,
}

impl Cluster {
    /// Starts `nodes` brokers on free loopback ports, where any Kafka client or other process can
    /// reach them.
    ///
    /// # Errors
    /// If `nodes` is not between 1 and 100, or a port cannot be opened.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing running.
    pub async fn start(nodes: usize) -> Result<Self> {
        check_size(nodes)?;
        listener::on_loopback(nodes).map(Self::new)
    }

    /// Starts `nodes` brokers that use no sockets, and that only clients made from
    /// [`config`](Self::config) can reach.
    ///
    /// Under `#[tokio::test(start_paused = true)]` timeouts then take no real time, and every run
    /// is the same.
    ///
    /// # Panics
    /// Outside a tokio runtime, or if `nodes` is not between 1 and 100.
    pub fn in_memory(nodes: usize) -> Self {
        Self::seeded(nodes, 0)
    }

    /// As [`in_memory`](Self::in_memory), with a choice of the clients' random numbers.
    pub(crate) fn seeded(nodes: usize, seed: u64) -> Self {
        let started = check_size(nodes).and_then(|()| listener::in_memory(nodes, seed));
        Self::new(started.unwrap_or_else(|error| panic!("cannot start a cluster: {error}")))
    }

    fn new((server, config): (Arc<Server>, Config)) -> Self {
        Self(Arc::new(RunningCluster { server, config }))
    }

    /// The settings that lead a client to this cluster.
    pub fn config(&self) -> Config {
        self.0.config.clone()
    }

    /// The brokers' addresses, as `bootstrap.servers` takes them.
    pub fn bootstrap_servers(&self) -> &str {
        self.0.config.get("bootstrap.servers").unwrap_or_default()
    }

    /// Creates a topic that every broker holds a copy of. Brokers lead its partitions in turn, from
    /// broker 1.
    ///
    /// # Errors
    /// If the topic exists, the name is not legal, or `partitions` is not between 1 and 100,000.
    pub fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        self.attempt(format_args!("cannot create topic {name}"), |state| {
            state
                .create_topic(name, partitions, state.nodes.len())
                .map(drop)
        })
    }

    /// Grows a topic to `total` partitions.
    ///
    /// # Errors
    /// If there is no such topic, it has that many already, or `total` is above 100,000.
    pub fn add_partitions(&self, name: &str, total: i32) -> Result<()> {
        self.attempt(
            format_args!("cannot grow topic {name} to {total} partitions"),
            |state| state.grow_topic(name, total),
        )
    }

    /// The broker that leads a partition, if the partition exists and one does.
    pub fn leader(&self, partition: &TopicPartition) -> Option<i32> {
        self.with(|state| state.topics.get(partition).ok()?.leader)
    }

    /// Changes a setting of a share group, which need not exist yet.
    ///
    /// | Key | Default | Values |
    /// |---|---|---|
    /// | `share.auto.offset.reset` | `latest` | `earliest` or `latest` |
    /// | `share.isolation.level` | `read_uncommitted` | `read_uncommitted` or `read_committed` |
    /// | `share.record.lock.duration.ms` | 30000 | From 1 |
    /// | `share.delivery.count.limit` | 5 | From 1 |
    /// | `share.partition.max.record.locks` | 2000 | From 1 |
    ///
    /// # Errors
    /// For any other key or value.
    pub fn set_group_config(&self, group: &str, key: &str, value: impl ToString) -> Result<()> {
        let value = value.to_string();
        self.attempt(
            format_args!("cannot set {key} of group {group:?} to {value:?}"),
            |state| state.share.set_config(group, key, &value),
        )
    }

    fn attempt<T>(
        &self,
        action: impl fmt::Display,
        change: impl FnOnce(&mut ClusterState) -> Checked<T>,
    ) -> Result<T> {
        self.with(change)
            .map_err(|code| Error::from_code(code, action))
    }

    fn with<T>(&self, change: impl FnOnce(&mut ClusterState) -> T) -> T {
        self.0.server.with(change)
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster")
            .field(&self.bootstrap_servers())
            .finish()
    }
}

impl Drop for RunningCluster {
    fn drop(&mut self) {
        self.server.shut_down();
    }
}

fn check_size(nodes: usize) -> Result<()> {
    match nodes {
        1..=MAX_NODES => Ok(()),
        _ => Err(Error::new(
            ErrorKind::InvalidUse,
            format_args!("a cluster has 1 to {MAX_NODES} brokers, not {nodes}"),
        )),
    }
}
