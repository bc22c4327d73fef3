//! Connections to the brokers, and the metadata that says which broker to ask.
//!
//! [`NetworkClient`] is the only way in. From the bottom up:
//!
//! - `handshake` and `login` turn an address into a socket that has agreed versions and logged in.
//! - `connection` is the handle to one socket, and `connection_task` the task that owns it.
//! - `pool` has a connection for each broker and [`Lane`], and picks a broker when any will do.
//! - `metadata_updater` is the task that publishes immutable [`Metadata`] snapshots.
//! - `retry`, `fan_out` and `coordinator` have the retry loop, the routing to leaders and the cache
//!   of coordinators. `offsets` and `group_offsets` have the requests that several clients share.
//! - `symptoms` and `diagnosis` explain why a connection could not be set up.
//! - `reachability` knows whether any broker answers, and `telemetry` pushes metrics to one.
//!
//! Locks nest in one order: the pool's state, a connection's status, the updater's state. None is
//! held across an await.

mod connection;
mod connection_task;
mod coordinator;
mod diagnosis;
mod doubt;
mod fan_out;
mod fetch_metadata;
mod frames;
mod group_offsets;
mod handshake;
mod login;
mod metadata;
mod metadata_updater;
mod offsets;
mod pool;
mod reachability;
mod retry;
mod symptoms;
#[cfg(feature = "telemetry")]
mod telemetry;
mod topic_metadata;
mod versions;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

pub use self::diagnosis::{Attempt, Diagnosis, Origin, diagnose};
pub(crate) use self::{
    connection::{Connection, ConnectionState, Reply, SendOptions},
    coordinator::{CachedCoordinator, CoordinatorCache, CoordinatorKind},
    fan_out::{LeaderRouting, fan_out, split_by_leader, topics_of},
    group_offsets::PerPartition,
    metadata::{Address, Metadata},
    offsets::{EARLIEST, EARLIEST_LOCAL, LATEST, no_log_end},
    pool::Lane,
    retry::{ItemResults, RetryState, within},
    topic_metadata::TopicMetadata,
    versions::NodeApiVersions,
};
use self::{
    diagnosis::AddressBook, metadata_updater::MetadataUpdater, pool::ConnectionPool,
    reachability::Reachability,
};
use crate::{
    config::{Config, Settings, keys},
    error::{Error, ErrorKind, Result},
    interceptor::PanicCatcher,
    metrics::{Meter, MetricsDetail},
    protocol::Request,
    route::Route,
    runtime::{self, AbortOnDrop, Runtime, lock},
    security::{Sasl, Tls},
    types::{Backoff, Role},
};

/// How often the figures that only a sampler knows go to the `metrics` crate.
const PUBLISH_EVERY: Duration = Duration::from_secs(5);

/// One client's connections and metadata, as in Java's class of this name. Its tasks and sockets
/// end with the last clone, or at `close`.
#[derive(Clone)]
pub(crate) struct NetworkClient {
    context: Arc<NetworkContext>,
    pool: Arc<ConnectionPool>,
    /// The tasks that no connection has. `None` once the client is closed.
    tasks: Arc<Mutex<Option<Vec<AbortOnDrop<()>>>>>,
    #[cfg(feature = "telemetry")]
    telemetry: Arc<telemetry::TelemetrySignals>,
}

/// What every task of one client shares.
struct NetworkContext {
    runtime: Runtime,
    meter: Meter,
    updater: MetadataUpdater,
    addresses: AddressBook,
    reachability: Reachability,
    /// For each kind of coordinator, the broker that was last asked where it is.
    coordinator_lookup_brokers: [Mutex<Option<i32>>; 2],
    tls: Option<Tls>,
    sasl: Option<Sasl>,
    client_id: String,
    request_timeout: Duration,
    api_timeout: Duration,
    max_idle: Duration,
    max_reply_bytes: usize,
    route: Route,
    check_cluster: bool,
    retry_backoff: Backoff,
    reconnect_backoff: Backoff,
    setup_timeout: Backoff,
}

impl NetworkContext {
    fn new(config: &Config, settings: &Settings, role: Role) -> Result<Self> {
        let backoff = |first, ceiling| Backoff {
            first: settings.get(first),
            ceiling: settings.get(ceiling),
        };
        let client_id = settings.get(keys::CLIENT_ID).unwrap_or_default();
        let runtime = Runtime::from_config(config)?.for_client(settings.client().clone());
        let detail = match settings.get(keys::METRICS_DETAIL) {
            "client" => MetricsDetail::Client,
            "topic" => MetricsDetail::Topic,
            _ => MetricsDetail::Partition,
        };
        let meter = Meter::new(role, &client_id, detail);
        let tls = if settings.uses_tls() {
            Some(Tls::new(settings)?)
        } else {
            None
        };
        let sasl = if settings.uses_sasl() {
            Some(Sasl::new(settings)?)
        } else {
            None
        };
        Ok(Self {
            runtime,
            meter,
            updater: MetadataUpdater::new(settings, role),
            addresses: AddressBook::default(),
            reachability: Reachability::default(),
            coordinator_lookup_brokers: Default::default(),
            tls,
            sasl,
            client_id,
            request_timeout: settings.get(keys::REQUEST_TIMEOUT_MS),
            api_timeout: settings.get(keys::DEFAULT_API_TIMEOUT_MS),
            max_idle: settings.get(keys::CONNECTIONS_MAX_IDLE_MS),
            max_reply_bytes: settings.get(keys::RECEIVE_MESSAGE_MAX_BYTES),
            route: Route::to_brokers(settings),
            check_cluster: settings.get(keys::METADATA_CLUSTER_CHECK_ENABLE),
            retry_backoff: backoff(keys::RETRY_BACKOFF_MS, keys::RETRY_BACKOFF_MAX_MS),
            reconnect_backoff: backoff(keys::RECONNECT_BACKOFF_MS, keys::RECONNECT_BACKOFF_MAX_MS),
            setup_timeout: backoff(
                keys::SOCKET_CONNECTION_SETUP_TIMEOUT_MS,
                keys::SOCKET_CONNECTION_SETUP_TIMEOUT_MAX_MS,
            ),
        })
    }
}

impl NetworkClient {
    /// Starts fetching metadata in the background.
    pub(crate) fn new(config: &Config, settings: &Settings, role: Role) -> Result<Self> {
        let context = Arc::new(NetworkContext::new(config, settings, role)?);
        let pool = Arc::new(ConnectionPool::new(context.clone(), settings));
        let client = Self {
            context: context.clone(),
            pool: pool.clone(),
            tasks: Arc::new(Mutex::new(Some(Vec::new()))),
            #[cfg(feature = "telemetry")]
            telemetry: Arc::default(),
        };
        let meter = context.meter.clone();
        client.spawn(metadata_updater::run(context, pool));
        if cfg!(feature = "metrics") {
            client.spawn(async move {
                loop {
                    runtime::sleep(PUBLISH_EVERY).await;
                    meter.publish();
                }
            });
        }
        #[cfg(feature = "telemetry")]
        client.start_telemetry(settings, role);
        Ok(client)
    }

    /// The task ends with the client, so it must not hold a clone of it.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *lock(&self.tasks) {
            tasks.push(AbortOnDrop(self.context.runtime.spawn(task)));
        }
    }

    /// Waits for the first metadata, so that a wrong address fails early.
    pub(crate) async fn connect(&self) -> Result<()> {
        let deadline = self.api_deadline();
        let mut seen = self.metadata();
        while seen.brokers.is_empty() {
            if let Some(failure) = &seen.failure
                && !failure.is_retriable()
            {
                return Err(failure.clone());
            }
            seen = match runtime::timeout_at(deadline, self.metadata_after(&seen)).await {
                Some(newer) => newer,
                None => return Err(self.timed_out("cannot connect to the cluster", None)),
            };
        }
        Ok(())
    }

    /// Ends every task and socket at once. Pending and later requests fail.
    pub(crate) fn close(&self) {
        let tasks = lock(&self.tasks).take();
        drop(tasks);
        self.pool.close();
    }

    /// Without the feature there is no last push to wait for.
    #[cfg(not(feature = "telemetry"))]
    pub(crate) async fn finish_telemetry(&self, _deadline: Instant) {}

    /// The connection that serves `lane` of a broker. If there is none, this starts one, after any
    /// reconnect backoff.
    pub(crate) fn connection(&self, node: i32, lane: Lane) -> Connection {
        self.pool.connection(node, lane)
    }

    /// One attempt: connects if need be, sends, and waits for the reply.
    pub(crate) async fn call<R: Request>(
        &self,
        node: i32,
        lane: Lane,
        request: &R,
    ) -> Result<R::Response> {
        self.connection(node, lane)
            .call(request, SendOptions::default())
            .await
    }

    /// Asks whichever broker answers first. Several may get the request, so it must change nothing.
    pub(crate) async fn call_any<R: Request>(&self, request: &R) -> Result<R::Response> {
        self.pool.call_any(request).await.map(|(_, reply)| reply)
    }

    /// Has look-ups prefer other brokers to this one, whose view of the cluster may be stale.
    pub(crate) fn distrust(&self, node: i32) {
        self.pool.distrust(node);
    }

    /// [`distrust`](Self::distrust)s the broker that answered the last look-up, since acting on
    /// that has failed.
    pub(crate) fn distrust_last_lookup_broker(&self) {
        self.pool.distrust_last_lookup_broker();
    }

    /// `default.api.timeout.ms` from now.
    pub(crate) fn api_deadline(&self) -> Instant {
        runtime::now() + self.context.api_timeout
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.context.runtime
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.context.meter
    }

    pub(crate) fn panic_catcher(&self) -> PanicCatcher {
        PanicCatcher {
            meter: self.meter().clone(),
            client: self.runtime().client().clone(),
        }
    }
}

fn closed() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the client is closed, or its tokio runtime has shut down",
    )
}

#[cfg(test)]
mod tests;
