//! The only door to sockets, DNS, clocks, randomness and tasks, so that a whole client can be
//! replayed from a seed.
#![allow(clippy::disallowed_methods)]

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use futures_util::future::BoxFuture;
use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpSocket,
    runtime::Handle,
    task::JoinHandle,
};

use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    log::ClientName,
};

/// Shorter than the four minutes after which cloud load balancers silently forget a connection.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(crate) type Socket = Box<dyn Io>;

/// Sizes of the kernel's buffers. `None` lets it tune them.
#[derive(Clone, Copy, Default)]
pub(crate) struct SocketBuffers {
    pub(crate) send: Option<usize>,
    pub(crate) receive: Option<usize>,
}

pub(crate) trait Transport: Send + Sync {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>>;

    fn connect(
        &self,
        address: SocketAddr,
        buffers: SocketBuffers,
    ) -> BoxFuture<'_, io::Result<Socket>>;
}

#[derive(Clone)]
pub(crate) struct Runtime {
    tasks: Handle,
    transport: Arc<dyn Transport>,
    rng: Arc<Mutex<StdRng>>,
    /// In a replay, the instant at which the wall clock showed [`Self::REPLAY_EPOCH_MS`].
    replay_start: Option<Instant>,
    /// Whose tasks it spawns.
    client: ClientName,
}

impl Runtime {
    const REPLAY_EPOCH_MS: i64 = 1_800_000_000_000;

    /// The runtime attached to `config`, or else the system's.
    pub(crate) fn from_config(config: &Config) -> Result<Self> {
        config
            .attached::<Self>()
            .map_or_else(Self::system, |attached| Ok(attached.clone()))
    }

    pub(crate) fn system() -> Result<Self> {
        let rng = StdRng::try_from_rng(&mut rand::rngs::SysRng).map_err(|cause| {
            Error::new(
                ErrorKind::Unsupported,
                format_args!("the system gives no random numbers: {cause}"),
            )
        })?;
        Self::new(Arc::new(Tcp), rng, None)
    }

    /// A runtime whose randomness comes from `seed`, and whose wall clock follows tokio's, which
    /// tests can pause.
    #[cfg(feature = "testing")]
    pub(crate) fn replayable(transport: Arc<dyn Transport>, seed: u64) -> Result<Self> {
        Self::new(transport, StdRng::seed_from_u64(seed), Some(now()))
    }

    fn new(
        transport: Arc<dyn Transport>,
        rng: StdRng,
        replay_start: Option<Instant>,
    ) -> Result<Self> {
        let tasks = Handle::try_current().map_err(|_| {
            Error::new(
                ErrorKind::InvalidUse,
                "a client must be made inside a tokio runtime",
            )
        })?;
        Ok(Self {
            tasks,
            transport,
            rng: Arc::new(Mutex::new(rng)),
            replay_start,
            client: ClientName::default(),
        })
    }

    pub(crate) fn for_client(self, client: ClientName) -> Self {
        Self { client, ..self }
    }

    pub(crate) fn client(&self) -> &ClientName {
        &self.client
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.tasks.spawn(self.client.throughout(task))
    }

    /// Runs `work` off the async threads; in a replay, as a plain task, since threads finish in any
    /// order.
    pub(crate) fn spawn_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        match self.replay_start {
            Some(_) => self.spawn(async { work() }),
            None => {
                let client = self.client.clone();
                self.tasks.spawn_blocking(move || client.during(work))
            }
        }
    }

    /// Milliseconds since the Unix epoch.
    #[inline]
    pub(crate) fn wall_clock_ms(&self) -> i64 {
        match self.replay_start {
            Some(start) => Self::REPLAY_EPOCH_MS + (now() - start).as_millis() as i64,
            None => {
                let since = SystemTime::now()
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap_or_default();
                since.as_secs() as i64 * 1000 + i64::from(since.subsec_millis())
            }
        }
    }

    /// Fit for nonces, except in a replay.
    pub(crate) fn random(&self) -> u64 {
        lock(&self.rng).next_u64()
    }

    pub(crate) async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.transport.resolve(host, port).await
    }

    /// The name that an IP address resolves to.
    #[cfg(feature = "kerberos")]
    pub(crate) async fn name_of(&self, ip: std::net::IpAddr) -> io::Result<String> {
        if self.replay_start.is_some() {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(self
            .spawn_blocking(move || dns_lookup::lookup_addr(&ip))
            .await??)
    }

    pub(crate) async fn connect(
        &self,
        address: SocketAddr,
        buffers: SocketBuffers,
    ) -> io::Result<Socket> {
        self.transport.connect(address, buffers).await
    }
}

struct Tcp;

impl Transport for Tcp {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(tokio::net::lookup_host((host, port)).await?.collect()) })
    }

    fn connect(
        &self,
        address: SocketAddr,
        buffers: SocketBuffers,
    ) -> BoxFuture<'_, io::Result<Socket>> {
        Box::pin(async move {
            let socket = if address.is_ipv4() {
                TcpSocket::new_v4()
            } else {
                TcpSocket::new_v6()
            }?;
            let options = socket2::SockRef::from(&socket);
            options.set_tcp_nodelay(true)?;
            options.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE_AFTER))?;
            if let Some(size) = buffers.send {
                options.set_send_buffer_size(size)?;
            }
            if let Some(size) = buffers.receive {
                options.set_recv_buffer_size(size)?;
            }
            Ok(Box::new(socket.connect(address).await?) as Socket)
        })
    }
}

pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// `wait` from now. One too long for the clock, such as `Duration::MAX`, becomes thirty years.
pub(crate) fn deadline_after(wait: Duration) -> Instant {
    now() + wait.min(Duration::from_secs(30 * 365 * 86_400))
}

pub(crate) async fn sleep(duration: Duration) {
    tokio::time::sleep(duration).await;
}

/// Sleeps for ever if there is no deadline.
pub(crate) async fn sleep_until(deadline: impl Into<Option<Instant>>) {
    match deadline.into() {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// `None` if the deadline came first.
pub(crate) async fn timeout_at<T>(deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
    tokio::time::timeout_at(deadline.into(), work).await.ok()
}

/// Locks in spite of poison: a task that panics reports that itself, and others must be able to
/// read the report.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Aborts a task when dropped.
pub(crate) struct AbortOnDrop<T>(pub(crate) JoinHandle<T>);

impl<T> Drop for AbortOnDrop<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
