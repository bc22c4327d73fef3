//! The network as one process has it: sockets that split, stall and reset, and a cable that can be
//! pulled.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures_util::future::{BoxFuture, FutureExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    faults::{Fault, LONGEST_DELAY},
    hindrances::{ClientId, Reach},
    world::{RunStage, World},
};
use crate::runtime::{self, Socket, SocketBuffers, Transport, lock};

pub(super) struct Link {
    world: World,
    client: ClientId,
    cluster: Arc<dyn Transport>,
    /// Nothing passes before this time.
    cut_until: Arc<Mutex<Instant>>,
}

impl Link {
    pub fn new(world: World, client: ClientId) -> Self {
        Self {
            cluster: world.cluster.transport(),
            world,
            client,
            cut_until: Arc::new(Mutex::new(runtime::now())),
        }
    }

    /// Cuts the process off now and then. It ends if the process crashes, after which nothing more
    /// gets out.
    pub async fn misfortune(&self) {
        while self.world.stage() <= RunStage::Storm {
            runtime::sleep(self.world.dice.millis(1..1500)).await;
            if self.world.strikes(Fault::Crashes, 5) {
                return *lock(&self.cut_until) = runtime::deadline_after(Duration::MAX);
            }
            if self.world.strikes(Fault::Isolation, 6) {
                let length = self
                    .world
                    .dice
                    .millis(0..2 * LONGEST_DELAY.as_millis() as u64);
                *lock(&self.cut_until) = runtime::now() + length;
                self.world.hinder(Some(&self.client), Reach::Group, length);
                tracing::info!(?self.client, ?length, "is cut off");
            }
        }
        std::future::pending().await
    }
}

impl Transport for Link {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        self.cluster.resolve(host, port)
    }

    fn connect(
        &self,
        address: SocketAddr,
        buffers: SocketBuffers,
    ) -> BoxFuture<'_, io::Result<Socket>> {
        Box::pin(async move {
            let (socket, world) = (
                self.cluster.connect(address, buffers).await?,
                self.world.clone(),
            );
            Ok(Box::new(Flaky {
                socket,
                world,
                cut_until: self.cut_until.clone(),
                stalls: [None, None],
                is_reset: false,
            }) as Socket)
        })
    }
}

struct Flaky {
    socket: Socket,
    world: World,
    cut_until: Arc<Mutex<Instant>>,
    stalls: [Option<BoxFuture<'static, ()>>; 2],
    is_reset: bool,
}

const READING: usize = 0;
const WRITING: usize = 1;

impl Flaky {
    /// How many of the wanted bytes may pass now.
    fn admit(
        &mut self,
        direction: usize,
        wanted: usize,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        let cut_until = *lock(&self.cut_until);
        if cut_until > runtime::now() {
            self.stalls[direction] = Some(runtime::sleep_until(cut_until).boxed());
        }
        if let Some(stall) = &mut self.stalls[direction] {
            ready!(stall.poll_unpin(context));
            self.stalls[direction] = None;
        }
        self.is_reset |= self.world.strikes(Fault::Resets, 300);
        if self.is_reset {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        let splits = self.world.strikes(Fault::SplitSockets, 4);
        Poll::Ready(Ok(if splits {
            wanted.min(self.world.dice.roll(1..40) as usize)
        } else {
            wanted
        }))
    }

    fn passed(&mut self, direction: usize, bytes: &[u8]) {
        self.world.witness(bytes);
        if self.world.strikes(Fault::SplitSockets, 30) {
            self.stalls[direction] = Some(runtime::sleep(self.world.dice.millis(1..60)).boxed());
        }
    }
}

impl AsyncRead for Flaky {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let limit = ready!(self.admit(READING, buffer.remaining(), context))?;
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(limit));
        ready!(Pin::new(&mut self.socket).poll_read(context, &mut part))?;
        self.passed(READING, part.filled());
        let read = part.filled().len();
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Flaky {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let limit = ready!(self.admit(WRITING, bytes.len(), context))?;
        let written = ready!(Pin::new(&mut self.socket).poll_write(context, &bytes[..limit]))?;
        self.passed(WRITING, &bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
