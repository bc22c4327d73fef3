//! Serves connections: one request at a time on each, so that replies keep their order.

use std::{
    any::Any,
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    sync::{Notify, mpsc, oneshot},
};

use super::{
    broker::{
        ClusterState, RequestContext, Responder,
        apis::{self, Api, Visitor},
    },
    listener::NodeListener,
};
use crate::{
    error::ErrorCode,
    protocol::{
        Reader, Request, Wire,
        frame::{self, RequestHeader},
        messages::{ApiVersionsRequest, ProduceRequest},
    },
    runtime::{self, AbortOnDrop, Runtime, Socket, lock},
};

/// Apache's `socket.request.max.bytes`.
const MAX_REQUEST_BYTES: u32 = 100 << 20;
/// How many requests are read ahead of the one being served.
const READ_AHEAD: usize = 32;

pub(super) struct Server {
    pub(super) runtime: Runtime,
    /// The state, and when the timer will next look at it.
    state: Mutex<(ClusterState, Option<Instant>)>,
    timer: Mutex<Option<AbortOnDrop<()>>>,
    deadline_moved: Notify,
    pub(super) listeners: Mutex<BTreeMap<i32, NodeListener>>,
    connections: AtomicU64,
    #[cfg(test)]
    pub(super) interceptors: super::intercept::Interceptors,
}

/// What a request leads to on its connection.
pub(super) enum RequestOutcome {
    Reply(Vec<u8>),
    NoReply,
    Close,
    /// No more replies get through; later requests are served only if `serves`.
    #[cfg(test)]
    Silence {
        serves: bool,
    },
}

/// A request that was read, and where from.
pub(super) struct ReceivedRequest {
    pub(super) server: Arc<Server>,
    pub(super) node: i32,
    pub(super) connection: u64,
    pub(super) header: RequestHeader,
    body: Bytes,
}

impl Server {
    pub(super) fn start(
        runtime: Runtime,
        nodes: impl Iterator<Item = (String, SocketAddr)>,
    ) -> Arc<Self> {
        let server = Arc::new(Self {
            state: Mutex::new((ClusterState::new(runtime.clone(), nodes), None)),
            runtime,
            timer: Mutex::default(),
            deadline_moved: Notify::new(),
            listeners: Mutex::default(),
            connections: AtomicU64::new(0),
            #[cfg(test)]
            interceptors: Default::default(),
        });
        *lock(&server.timer) = Some(AbortOnDrop(
            server.runtime.spawn(server.clone().keep_time()),
        ));
        server
    }

    /// Ends the tasks, which hold the other references to the server.
    pub(super) fn shut_down(&self) {
        lock(&self.timer).take();
        lock(&self.listeners).clear();
    }

    /// Every access to the state goes through here, so that whatever it makes due is done at once.
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut ClusterState) -> T) -> T {
        let (state, alarm) = &mut *lock(&self.state);
        let result = change(state);
        let now = runtime::now();
        state.advance(now);
        let deadline = state.deadline();
        if alarm
            .is_none_or(|alarm| alarm <= now || deadline.is_some_and(|deadline| deadline < alarm))
            && *alarm != deadline
        {
            *alarm = deadline;
            self.deadline_moved.notify_one();
        }
        result
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            let alarm = lock(&self.state).1;
            tokio::select! {
                biased;
                () = self.deadline_moved.notified() => {}
                () = runtime::sleep_until(alarm) => self.with(|_| {}),
            }
        }
    }

    pub(super) fn admit(self: &Arc<Self>, node: i32, socket: Socket) {
        if let Some(node_listener) = lock(&self.listeners).get_mut(&node) {
            let connection = self.connections.fetch_add(1, Ordering::Relaxed);
            node_listener
                .connections
                .retain(|task| !task.0.is_finished());
            node_listener.connections.push(AbortOnDrop(
                self.runtime
                    .spawn(self.clone().serve(node, connection, socket)),
            ));
        }
    }

    async fn serve(self: Arc<Self>, node: i32, connection: u64, socket: Socket) {
        let _open = OpenConnection(&self, connection);
        let (mut input, mut output) = tokio::io::split(socket);
        let (queue, mut jobs) = mpsc::channel(READ_AHEAD);
        let read = async {
            while let Some((header, body)) = read_frame(&mut input).await
                && let Some(job) = apis::visit(
                    header.api_key,
                    ReceivedRequest {
                        server: self.clone(),
                        node,
                        connection,
                        header,
                        body,
                    },
                )
                && queue.send(job).await.is_ok()
            {}
            // Requests that arrived before the client left are still served.
            drop(queue);
            std::future::pending().await
        };
        let answer = async {
            while let Some(job) = jobs.recv().await {
                match job.await {
                    RequestOutcome::Reply(frame) if output.write_all(&frame).await.is_ok() => {}
                    RequestOutcome::NoReply => {}
                    RequestOutcome::Reply(_) | RequestOutcome::Close => return,
                    #[cfg(test)]
                    RequestOutcome::Silence { serves } => {
                        while let Some(job) = jobs.recv().await {
                            if serves {
                                job.await;
                            }
                        }
                    }
                }
            }
        };
        tokio::select! {
            biased;
            () = read => {}
            () = answer => {}
        }
    }
}

/// Ends the share sessions of a connection, however that ends.
struct OpenConnection<'a>(&'a Server, u64);

impl Drop for OpenConnection<'_> {
    fn drop(&mut self) {
        self.0.with(|state| state.end_share_sessions(self.1));
    }
}

async fn read_frame(input: &mut (impl AsyncRead + Unpin)) -> Option<(RequestHeader, Bytes)> {
    let size = input
        .read_u32()
        .await
        .ok()
        .filter(|&size| size <= MAX_REQUEST_BYTES)?;
    let mut frame = vec![0; size as usize];
    input.read_exact(&mut frame).await.ok()?;
    let mut reader = Reader::new(frame.into(), 0, false);
    Some((RequestHeader::read(&mut reader).ok()?, reader.into_rest()))
}

impl Visitor for ReceivedRequest {
    type Output = BoxFuture<'static, RequestOutcome>;

    fn visit<R: Api>(self) -> Self::Output {
        let version = self.header.version;
        let request = match frame::read_request::<R>(self.body.clone(), version) {
            Ok(request) if R::VERSIONS.contains(&version) => request,
            _ if R::API_KEY == ApiVersionsRequest::API_KEY && version > *R::VERSIONS.end() => {
                R::default()
            }
            _ => return async { RequestOutcome::Close }.boxed(),
        };
        tracing::trace!(
            self.node,
            self.connection,
            version,
            request = R::NAME,
            "the embedded cluster got a request"
        );
        #[cfg(test)]
        return self.intercepted(request).boxed();
        #[cfg(not(test))]
        async move {
            self.answer(self.apply(&request, None).await, &request)
                .await
        }
        .boxed()
    }
}

impl ReceivedRequest {
    /// Lets a request take effect, and waits for its reply. `None` if the broker hangs up instead.
    pub(super) async fn apply<R: Api>(
        &self,
        request: &R,
        refusal: Option<ErrorCode>,
    ) -> Option<R::Response> {
        let (sender, receiver) = oneshot::channel();
        self.server.with(|state| {
            #[cfg(test)]
            let (state, refusal) = state.as_seen_by(self.node, R::API_KEY, refusal);
            let is_served = state.serves(R::API_KEY, self.header.version)
                || R::API_KEY == ApiVersionsRequest::API_KEY;
            if is_served && state.nodes[&self.node].is_up {
                let ordered = state
                    .refusals
                    .iter()
                    .position(|(keys, _)| keys.contains(&R::API_KEY));
                let call = RequestContext {
                    node: self.node,
                    connection: self.connection,
                    version: self.header.version,
                    client_id: self.header.client_id.clone().unwrap_or_default(),
                    now: runtime::now(),
                    refusal: refusal
                        .or_else(|| ordered.map(|index| state.refusals.remove(index).1)),
                };
                request.clone().serve(state, &call, Responder(sender));
            }
        });
        receiver.await.ok()
    }

    pub(super) async fn answer<R: Api>(
        &self,
        response: Option<R::Response>,
        request: &R,
    ) -> RequestOutcome {
        let Some(response) = response else {
            return RequestOutcome::Close;
        };
        if (request as &dyn Any)
            .downcast_ref::<ProduceRequest>()
            .is_some_and(|produce| produce.acks == 0)
        {
            return RequestOutcome::NoReply;
        }
        let (delay, is_served) = self.server.with(|state| {
            (
                state.nodes[&self.node].reply_delay,
                state.serves(R::API_KEY, self.header.version),
            )
        });
        if !delay.is_zero() {
            runtime::sleep(delay).await;
        }
        // An ApiVersions request that is too new is answered in the version that every client
        // reads.
        let version = if is_served || R::API_KEY != ApiVersionsRequest::API_KEY {
            self.header.version
        } else {
            0
        };
        let frame = frame::response::<R>(&response, version, self.header.correlation_id);
        frame.map_or(RequestOutcome::Close, |segments| {
            RequestOutcome::Reply(segments.concat())
        })
    }
}
