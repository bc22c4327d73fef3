//! The handle to one socket: it chooses a request's version, encodes it, and decodes the reply.
//!
//! Both happen on the caller's task. `connection_task` owns the socket, and moves only bytes.

use std::{
    fmt,
    marker::PhantomData,
    ops::RangeInclusive,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    task::{self, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::sync::{Notify, mpsc, oneshot};

use super::{
    Address, NetworkContext, RetryState, closed, connection_task, versions::NodeApiVersions,
};
use crate::{
    error::{Error, ErrorKind, Result},
    log,
    metrics::{BrokerMeter, Metric, Timing},
    protocol::{Message, Request, frame},
    runtime::{self, lock},
};

/// A failure that goes on is logged this often.
const SUMMARY_EVERY: Duration = Duration::from_secs(60);

/// A connection never reconnects. So requests sent through one handle reach the broker in order,
/// and none arrives after an earlier one was lost.
#[derive(Clone)]
pub(crate) struct Connection {
    pub(super) shared: Arc<ConnectionShared>,
    queue: mpsc::UnboundedSender<ClientRequest>,
}

#[derive(Clone, Debug)]
pub(crate) enum ConnectionState {
    /// Waiting out the reconnect backoff, dialling, or in the handshake.
    Connecting,
    Ready(Arc<NodeApiVersions>),
    Closed(Error),
}

/// The far end of a connection, Java's `Node`. Bootstrap addresses have negative ids.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BrokerEndpoint {
    pub(super) node: i32,
    pub(super) address: Address,
}

/// What the handles, the replies and the task of one connection share.
pub(super) struct ConnectionShared {
    pub(super) context: Arc<NetworkContext>,
    pub(super) peer: BrokerEndpoint,
    pub(super) meter: BrokerMeter,
    pub(super) status: Mutex<ConnectionStatus>,
    changed: Notify,
}

pub(super) struct ConnectionStatus {
    pub(super) state: ConnectionState,
    pub(super) throttled_until: Option<Instant>,
    pub(super) reconnect: ReconnectState,
    pub(super) awaiting_reply: bool,
    next_correlation_id: i32,
}

/// The run of failures on one lane of a broker, under `reconnect.backoff.ms` (KIP-144). Each
/// connection inherits it from the one before, and the first reply ends it.
#[derive(Clone, Default)]
pub(super) struct ReconnectState {
    pub(super) retry: RetryState,
    /// When a failure was last logged as a warning.
    warned_at: Option<Instant>,
}

/// An encoded request, queued or in flight.
pub(super) struct ClientRequest {
    pub(super) name: &'static str,
    pub(super) segments: Vec<Bytes>,
    /// `None` if no reply will come.
    pub(super) correlation_id: Option<i32>,
    pub(super) timeout: Duration,
    pub(super) result: oneshot::Sender<Result<Option<Bytes>>>,
}

#[derive(Clone)]
pub(crate) struct SendOptions {
    /// The versions that may be chosen: from the first with a field that is needed, up to the last
    /// that does without a topic id that is not known.
    pub(crate) versions: RangeInclusive<i16>,
    /// How long the broker may hold the request on purpose. It adds to `request.timeout.ms`.
    pub(crate) broker_wait: Duration,
    /// `false` for `acks=0`. The reply is then the default value, and comes once the request is
    /// written.
    pub(crate) expects_reply: bool,
}

impl Default for SendOptions {
    fn default() -> Self {
        Self {
            versions: 0..=i16::MAX,
            broker_wait: Duration::ZERO,
            expects_reply: true,
        }
    }
}

impl SendOptions {
    pub(crate) fn versions(versions: RangeInclusive<i16>) -> Self {
        Self {
            versions,
            ..Self::default()
        }
    }
}

impl Connection {
    pub(super) fn open(
        context: Arc<NetworkContext>,
        peer: BrokerEndpoint,
        reconnect: ReconnectState,
    ) -> Self {
        let (connection, requests) =
            Self::new(context, peer, ConnectionState::Connecting, reconnect);
        let task = connection_task::run(connection.shared.clone(), requests);
        connection.shared.context.runtime.spawn(task);
        connection
    }

    pub(super) fn failed(context: Arc<NetworkContext>, peer: BrokerEndpoint, cause: Error) -> Self {
        let state = ConnectionState::Closed(cause);
        let (connection, _) = Self::new(context, peer, state, ReconnectState::default());
        connection
    }

    fn new(
        context: Arc<NetworkContext>,
        peer: BrokerEndpoint,
        state: ConnectionState,
        reconnect: ReconnectState,
    ) -> (Self, mpsc::UnboundedReceiver<ClientRequest>) {
        let status = ConnectionStatus {
            state,
            throttled_until: None,
            reconnect,
            awaiting_reply: false,
            next_correlation_id: 0,
        };
        let (queue, requests) = mpsc::unbounded_channel();
        let shared = Arc::new(ConnectionShared {
            meter: context.meter.for_broker(peer.node),
            context,
            peer,
            status: Mutex::new(status),
            changed: Notify::new(),
        });
        (Self { shared, queue }, requests)
    }

    /// Waits until the connection is ready, sends, and waits for the reply.
    pub(crate) async fn call<R: Request>(
        &self,
        request: &R,
        options: SendOptions,
    ) -> Result<R::Response> {
        self.ready().await?;
        self.send(request, options).await
    }

    /// Waits for the handshake, which the reconnect backoff and
    /// `socket.connection.setup.timeout.ms` bound.
    pub(crate) async fn ready(&self) -> Result<Arc<NodeApiVersions>> {
        self.shared
            .wait_for(|state| match state {
                ConnectionState::Connecting => None,
                ConnectionState::Ready(versions) => Some(Ok(versions.clone())),
                ConnectionState::Closed(cause) => Some(Err(cause.clone())),
            })
            .await
    }

    /// Queues the request at once, behind earlier ones. It fails unless the connection is ready.
    ///
    /// Dropping the reply withdraws the request if its writing has not begun.
    pub(crate) fn send<R: Request>(&self, request: &R, options: SendOptions) -> Reply<R> {
        let (result, receiver) = oneshot::channel();
        let mut reply = Reply {
            receiver,
            shared: self.shared.clone(),
            version: 0,
            request: PhantomData,
        };
        let (version, correlation_id) = match self.next_header::<R>(&options.versions) {
            Ok(header) => header,
            Err(error) => {
                _ = result.send(Err(error));
                return reply;
            }
        };
        reply.version = version;
        let context = &self.shared.context;
        let segments = match frame::request(request, version, correlation_id, &context.client_id) {
            Ok(segments) => segments,
            Err(error) => {
                _ = result.send(Err(error));
                return reply;
            }
        };
        let request = ClientRequest {
            name: R::NAME,
            segments,
            correlation_id: options.expects_reply.then_some(correlation_id),
            timeout: context.request_timeout + options.broker_wait,
            result,
        };
        if let Err(mpsc::error::SendError(request)) = self.queue.send(request) {
            let cause = self.shared.close(closed());
            _ = request.result.send(Err(cause));
        }
        reply
    }

    /// The version and the correlation id for the next request, if the connection is ready.
    fn next_header<R: Request>(&self, wanted: &RangeInclusive<i16>) -> Result<(i16, i32)> {
        let peer = &self.shared.peer;
        let mut status = lock(&self.shared.status);
        let offered = match &status.state {
            ConnectionState::Ready(versions) => versions,
            ConnectionState::Connecting => {
                return Err(peer.error(ErrorKind::Network, "not connected yet"));
            }
            ConnectionState::Closed(cause) => return Err(cause.clone()),
        };
        let Some(version) = offered.best_within::<R>(wanted) else {
            let cause = offered.explain_unsupported::<R>(wanted);
            return Err(peer.error(ErrorKind::Unsupported, cause));
        };
        let correlation_id = status.next_correlation_id;
        // Negative ids belong to the handshake.
        status.next_correlation_id = correlation_id.checked_add(1).unwrap_or(0);
        Ok((version, correlation_id))
    }

    pub(crate) fn state(&self) -> ConnectionState {
        lock(&self.shared.status).state.clone()
    }

    /// The end of the broker's `throttle_time_ms` (KIP-219). Requests that are sent before it are
    /// held.
    pub(crate) fn throttled_until(&self) -> Option<Instant> {
        lock(&self.shared.status)
            .throttled_until
            .filter(|&until| until > runtime::now())
    }

    /// Closes the socket without a reconnect backoff, as when a request on it is stuck and no
    /// longer needed. Pending requests fail retriably.
    pub(crate) fn abandon(&self, reason: &str) {
        self.shared
            .close(self.shared.peer.error(ErrorKind::Network, reason));
    }
}

impl ConnectionShared {
    pub(super) async fn wait_for<T>(&self, test: impl Fn(&ConnectionState) -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(result) = test(&lock(&self.status).state) {
                return result;
            }
            changed.await;
        }
    }

    pub(super) fn set_ready(&self, versions: Arc<NodeApiVersions>) {
        let mut status = lock(&self.status);
        if matches!(status.state, ConnectionState::Connecting) {
            status.state = ConnectionState::Ready(versions);
            self.meter.add(Metric::ConnectionsOpened, 1);
            self.changed.notify_waiters();
        }
    }

    /// Closes the connection for a fault. That starts the reconnect backoff, and asks for fresh
    /// metadata.
    pub(super) fn fail(&self, cause: Error) -> Error {
        let mut status = lock(&self.status);
        if !matches!(status.state, ConnectionState::Closed(_)) {
            let now = runtime::now();
            // A reply is decoded, and so may fail, on a task of the application's.
            let client = self.context.runtime.client();
            client.during(|| self.log_failure(&mut status.reconnect, &cause, now));
            let backoff = self.context.reconnect_backoff;
            let random = self.context.runtime.random();
            status
                .reconnect
                .retry
                .fail(cause.clone(), backoff, now, random);
            self.meter.add(Metric::ConnectionFailures, 1);
            self.context.updater.request();
        }
        drop(status);
        self.close(cause)
    }

    /// Warns of the first failure of a run and of a new `Problem`, and otherwise once in
    /// `SUMMARY_EVERY`.
    fn log_failure(&self, reconnect: &mut ReconnectState, cause: &Error, now: Instant) {
        let broker = self.peer.node;
        let failures = reconnect.retry.failures().saturating_add(1);
        let problem = |error: &Error| Some(error.diagnosis()?.failures().next()?.problem());
        let is_repeat = reconnect
            .retry
            .cause()
            .is_some_and(|last| problem(last) == problem(cause));
        if !is_repeat {
            log::warn!(broker, %cause, "connection failed");
        } else if reconnect
            .warned_at
            .is_none_or(|time| now >= time + SUMMARY_EVERY)
        {
            log::warn!(broker, %cause, failures, "connection is still failing");
        } else {
            log::debug!(broker, %cause, failures, "connection failed again");
            return;
        }
        reconnect.warned_at = Some(now);
    }

    /// Ends any run of failures.
    pub(super) fn note_reply(&self, now: Instant) {
        self.context.reachability.note_reply(now);
        let failures = std::mem::take(&mut lock(&self.status).reconnect)
            .retry
            .failures();
        if failures > 0 {
            log::info!(broker = self.peer.node, failures, "connection is restored");
        }
    }

    /// Closes the connection, and returns the cause that it was first closed with.
    pub(super) fn close(&self, cause: Error) -> Error {
        let mut status = lock(&self.status);
        if let ConnectionState::Closed(first) = &status.state {
            return first.clone();
        }
        status.state = ConnectionState::Closed(cause.clone());
        self.changed.notify_waiters();
        cause
    }

    fn throttle(&self, wait: Duration) {
        let mut status = lock(&self.status);
        let now = runtime::now();
        // Pipelined replies each name the whole wait, so only what extends it is counted.
        let covered = status.throttled_until.unwrap_or(now).max(now);
        let extension = (now + wait).saturating_duration_since(covered);
        self.meter
            .add(Metric::ThrottleMicros, extension.as_micros() as usize);
        self.context.meter.record(Timing::Throttle, wait);
        status.throttled_until = Some(covered.max(now + wait));
    }
}

impl BrokerEndpoint {
    pub(super) fn error(&self, kind: ErrorKind, cause: impl fmt::Display) -> Error {
        let error = Error::new(kind, format_args!("{self}: {cause}"));
        if self.node >= 0 {
            error.with_broker(self.node)
        } else {
            error
        }
    }
}

impl fmt::Display for BrokerEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node {
            0.. => write!(f, "broker {} at {}", self.node, self.address),
            _ => write!(f, "bootstrap address {}", self.address),
        }
    }
}

/// The reply to one request. Its error is `may_have_been_written` if the request may have reached
/// the broker.
pub(crate) struct Reply<R> {
    receiver: oneshot::Receiver<Result<Option<Bytes>>>,
    shared: Arc<ConnectionShared>,
    version: i16,
    request: PhantomData<fn() -> R>,
}

impl<R> Reply<R> {
    /// The version in which the request went out.
    pub(crate) fn version(&self) -> i16 {
        self.version
    }
}

impl<R: Request> Future for Reply<R> {
    type Output = Result<R::Response>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let body = match ready!(Pin::new(&mut self.receiver).poll(cx)) {
            Ok(Ok(Some(body))) => body,
            Ok(Ok(None)) => return Poll::Ready(Ok(Default::default())),
            Ok(Err(error)) => return Poll::Ready(Err(error)),
            Err(_) => return Poll::Ready(Err(closed().maybe_written(true))),
        };
        let version = self.version;
        let reply = frame::read_response::<R>(body, version).map_err(|fault| {
            let cause = format_args!("cannot decode the reply to {} v{version}: {fault}", R::NAME);
            let error = self.shared.peer.error(ErrorKind::Protocol, cause);
            self.shared.fail(error).maybe_written(true)
        })?;
        if reply.throttle_ms() > 0 {
            self.shared
                .throttle(Duration::from_millis(reply.throttle_ms() as u64));
        }
        Poll::Ready(Ok(reply))
    }
}
