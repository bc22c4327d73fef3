//! The ways in: loopback ports, or pipes in memory.

use std::{
    future::poll_fn,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Weak},
    task::Poll,
    time::Duration,
};

use futures_util::future::{BoxFuture, FutureExt, ready};
use tokio::net::{TcpListener, TcpSocket};

use super::server::Server;
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    runtime::{self, AbortOnDrop, Runtime, Socket, SocketBuffers, Transport, lock},
};

const PIPE_BYTES: usize = 256 << 10;

/// One node's listener and connections.
#[derive(Default)]
pub(super) struct NodeListener {
    port: Port,
    pub(super) connections: Vec<AbortOnDrop<()>>,
}

#[derive(Default)]
enum Port {
    #[default]
    InMemory,
    Open {
        listener: TcpListener,
        _acceptor: AbortOnDrop<()>,
    },
    /// Bound but not listening, so that clients are refused and no other program takes the port.
    Closed(Option<TcpSocket>),
}

pub(super) fn on_loopback(nodes: usize) -> Result<(Arc<Server>, Config)> {
    let runtime = Runtime::system()?;
    let bind_any = |_| {
        bind((Ipv4Addr::LOCALHOST, 0).into()).and_then(|socket| Ok((socket.local_addr()?, socket)))
    };
    let (addresses, sockets): (Vec<_>, Vec<_>) = (0..nodes)
        .map(bind_any)
        .collect::<io::Result<_>>()
        .map_err(no_port)?;
    let server = Server::start(
        runtime,
        addresses
            .iter()
            .map(|address| (address.ip().to_string(), *address)),
    );
    for (id, socket) in (1..).zip(sockets) {
        lock(&server.listeners).insert(
            id,
            NodeListener {
                port: Port::Closed(Some(socket)),
                connections: Vec::new(),
            },
        );
        server
            .start_listening(id)
            .inspect_err(|_| server.shut_down())?;
    }
    Ok((
        server,
        Config::new(
            addresses
                .iter()
                .map(SocketAddr::to_string)
                .collect::<Vec<_>>()
                .join(","),
        ),
    ))
}

pub(super) fn in_memory(nodes: usize, seed: u64) -> Result<(Arc<Server>, Config)> {
    let ids = 1..=nodes as u8;
    let addresses = ids.clone().map(|id| {
        (
            format!("broker-{id}.invalid"),
            SocketAddr::from(([127, 0, 0, id], 9092)),
        )
    });
    // The brokers have random numbers of their own, and dial nobody.
    let server = Server::start(
        Runtime::replayable(Arc::new(Pipes(Weak::new())), !seed)?,
        addresses,
    );
    lock(&server.listeners).extend(ids.clone().map(|id| (id.into(), NodeListener::default())));
    let clients = Runtime::replayable(Arc::new(Pipes(Arc::downgrade(&server))), seed)?;
    let bootstrap: Vec<_> = ids
        .map(|id| format!("{}:9092", bootstrap_name(id.into())))
        .collect();
    Ok((server, Config::new(bootstrap.join(",")).attach(clients)))
}

impl Server {
    pub(super) fn start_listening(self: &Arc<Self>, id: i32) -> Result<()> {
        let address = self.with(|state| state.nodes[&id].address);
        let mut listeners = lock(&self.listeners);
        let Some(NodeListener { port, .. }) = listeners.get_mut(&id) else {
            return Ok(());
        };
        if let Port::Closed(socket) = port {
            let listener = socket
                .take()
                .map_or_else(|| bind(address), Ok)
                .and_then(|socket| socket.listen(1024));
            let listener = listener.map_err(no_port)?;
            *port = Port::Open {
                listener,
                _acceptor: AbortOnDrop(self.runtime.spawn(self.clone().accept(id))),
            };
        }
        Ok(())
    }

    pub(super) fn stop_listening(&self, id: i32) {
        let mut listeners = lock(&self.listeners);
        let Some(node_listener) = listeners.get_mut(&id) else {
            return;
        };
        node_listener.connections.clear();
        if let Port::Open { listener, .. } = &node_listener.port {
            let address = listener.local_addr();
            // A process that another thread is starting holds a copy of the socket for a moment.
            _ = socket2::SockRef::from(listener).shutdown(std::net::Shutdown::Both);
            // The listener must be gone before its port can be bound again.
            node_listener.port = Port::Closed(None);
            node_listener.port = Port::Closed(address.and_then(bind).ok());
        }
    }

    /// The listener stays in its `NodeListener`, so that `stop_listening` frees the port at once.
    async fn accept(self: Arc<Self>, id: i32) {
        loop {
            let accepted = poll_fn(|context| match lock(&self.listeners).get(&id) {
                Some(NodeListener {
                    port: Port::Open { listener, .. },
                    ..
                }) => listener.poll_accept(context),
                _ => Poll::Pending,
            });
            match accepted
                .await
                .and_then(|(socket, _)| socket.set_nodelay(true).map(|()| socket))
            {
                Ok(socket) => self.admit(id, Box::new(socket)),
                Err(_) => runtime::sleep(Duration::from_millis(10)).await,
            }
        }
    }
}

pub(super) fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

pub(super) fn no_port(cause: io::Error) -> Error {
    Error::new(
        ErrorKind::Network,
        format_args!("cannot listen on a loopback port: {cause}"),
    )
    .with_source(cause)
}

/// Leads to its node wherever that is, unlike the name that the node advertises.
fn bootstrap_name(id: i32) -> String {
    format!("bootstrap-{id}.invalid")
}

/// A network with nothing on it but the cluster. Its addresses never reach the operating system.
pub(super) struct Pipes(pub(super) Weak<Server>);

impl Transport for Pipes {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        let named = self.0.upgrade().and_then(|server| {
            server.with(|state| {
                let mut nodes = state.nodes.iter();
                nodes
                    .find(|&(&id, node)| node.host == host || bootstrap_name(id) == host)
                    .map(|(_, node)| node.address.ip())
            })
        });
        let found = named
            .or(host.parse().ok())
            .map(|ip| vec![SocketAddr::new(ip, port)]);
        ready(found.ok_or_else(|| {
            io::Error::new(
                io::ErrorKind::NotFound,
                "no such name in the embedded cluster",
            )
        }))
        .boxed()
    }

    fn connect(&self, address: SocketAddr, _: SocketBuffers) -> BoxFuture<'_, io::Result<Socket>> {
        let socket = self.0.upgrade().and_then(|server| {
            let id = server.with(|state| state.node_listening_at(address))?;
            let (near, far) = tokio::io::duplex(PIPE_BYTES);
            server.admit(id, Box::new(far));
            Some(Box::new(near) as Socket)
        });
        ready(socket.ok_or(io::ErrorKind::ConnectionRefused.into())).boxed()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stopped_broker_refuses_connections_though_its_socket_has_a_copy() {
        let (server, config) = on_loopback(1).unwrap();
        let _copy = match &lock(&server.listeners)[&1].port {
            Port::Open { listener, .. } => socket2::SockRef::from(listener).try_clone().unwrap(),
            _ => panic!("the broker does not listen"),
        };
        server.stop_listening(1);
        let address = config.get("bootstrap.servers").unwrap();
        let refusal = std::net::TcpStream::connect(address).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
        server.start_listening(1).unwrap();
        std::net::TcpStream::connect(address).unwrap();
        server.shut_down();
    }
}
