//! The task of one connection: it writes requests in order, matches replies to them, and keeps their deadlines.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    sync::mpsc::UnboundedReceiver,
};

use super::{
    closed,
    connection::{ClientRequest, ConnectionShared, ConnectionState, ReconnectState},
    frames::FrameReader,
    handshake::{Handshake, ReadySocket},
    login, symptoms,
    versions::NodeApiVersions,
};
use crate::{
    error::{Error, ErrorKind, Recovery, Result},
    metrics::Metric,
    protocol::{
        Message,
        messages::{MetadataRequest, SaslHandshakeRequest},
    },
    runtime::{self, Socket, lock},
    security::Stage,
};

struct ConnectionTask {
    shared: Arc<ConnectionShared>,
    queue: UnboundedReceiver<ClientRequest>,
    /// Taken from the queue, and waiting for a throttle to end or the session to be renewed.
    held: Option<ClientRequest>,
    /// Requests whose writing has begun, oldest first, each with its start.
    in_flight: VecDeque<(ClientRequest, Instant)>,
    /// What is left to write of the newest request. Once this is empty, the socket is flushed.
    unwritten: Option<VecDeque<Bytes>>,
    last_progress: Instant,
    /// When the SASL session must be renewed. Only a request after that time makes it happen.
    renew_at: Option<Instant>,
    answered: bool,
    /// A request has gone out that wants no reply. Azure Event Hubs answers those all the same.
    may_get_unwanted_replies: bool,
}

/// Why serving stopped.
enum ServeEnd {
    /// The connection is of no more use to anyone.
    Unused,
    ReauthenticationDue,
    Broken(io::Error),
}

pub(super) fn run(
    shared: Arc<ConnectionShared>,
    queue: UnboundedReceiver<ClientRequest>,
) -> impl Future<Output = ()> {
    // Made out here, so that its drop reports a task that never got to run, too.
    let mut task = ConnectionTask {
        shared: shared.clone(),
        queue,
        held: None,
        in_flight: VecDeque::new(),
        unwritten: None,
        last_progress: runtime::now(),
        renew_at: None,
        answered: false,
        may_get_unwanted_replies: false,
    };
    async move {
        tokio::select! {
            biased;
            () = shared.wait_for(|state| matches!(state, ConnectionState::Closed(_)).then_some(())) => {}
            result = task.connect_and_serve() => match result {
                Ok(()) => _ = shared.close(shared.peer.error(ErrorKind::Network, "the connection was closed while idle")),
                Err(cause) => _ = shared.fail(cause),
            },
        }
    }
}

impl ConnectionTask {
    async fn connect_and_serve(&mut self) -> Result<()> {
        let retry = lock(&self.shared.status).reconnect.retry.clone();
        if let Some(next_attempt) = retry.next_attempt() {
            runtime::sleep_until(next_attempt).await;
        }
        let shared = self.shared.clone();
        let handshake = Handshake::new(&shared.context, &shared.peer, retry.failures());
        let ReadySocket {
            mut socket,
            versions,
            renew_at,
        } = handshake.open().await?;
        let versions = Arc::new(versions);
        shared.set_ready(versions.clone());
        self.renew_at = renew_at;
        loop {
            self.last_progress = runtime::now();
            match self.serve(&mut socket).await? {
                ServeEnd::Unused => return Ok(()),
                ServeEnd::ReauthenticationDue => {
                    // Only a new connection's verdict on the credentials is final.
                    self.renew_at = login::log_in(&handshake, &mut socket, &versions)
                        .await
                        .map_err(|failure| {
                            let error = shared
                                .context
                                .report(&shared.peer, failure)
                                .context("cannot renew the session");
                            error
                                .with_kind(ErrorKind::Network)
                                .with_recovery(Recovery::Retry)
                        })?;
                    tracing::debug!(broker = shared.peer.node, "renewed the SASL session");
                }
                ServeEnd::Broken(cause) => {
                    return Err(self.explain_break(&handshake, &versions, &cause).await);
                }
            }
        }
    }

    async fn serve(&mut self, socket: &mut Socket) -> Result<ServeEnd> {
        let (mut input, mut output) = tokio::io::split(socket);
        let mut frames = FrameReader::new(self.shared.context.max_reply_bytes);
        loop {
            let Some(deadline) = self.start_held_request() else {
                return Ok(ServeEnd::ReauthenticationDue);
            };
            tokio::select! {
                biased;
                written = write_some(&mut output, &mut self.unwritten) => match written {
                    Ok(Some(bytes)) => self.shared.context.meter.add(Metric::BytesSent, bytes),
                    Ok(None) => self.finish_writing(),
                    Err(cause) => return Ok(ServeEnd::Broken(cause)),
                },
                frame = frames.next(&mut input) => match frame {
                    Ok(frame) => self.deliver(frame)?,
                    Err(cause) => return Ok(ServeEnd::Broken(cause)),
                },
                request = self.queue.recv(), if self.held.is_none() && self.unwritten.is_none() => match request {
                    Some(request) => self.held = Some(request),
                    None => return Ok(ServeEnd::Unused),
                },
                () = runtime::sleep_until(deadline) => {
                    self.check_oldest_request()?;
                    if self.in_flight.is_empty() && self.held.is_none() {
                        return Ok(ServeEnd::Unused);
                    }
                }
            }
        }
    }

    /// Returns when to look again: at the end of a throttle, at the oldest request's deadline, or when idle too long.
    /// `None` if the session must be renewed first, and nothing is in flight any more.
    fn start_held_request(&mut self) -> Option<Instant> {
        let now = runtime::now();
        let session_due = self.held.is_some()
            && self
                .renew_at
                .is_some_and(|at| now + self.broker_waits() >= at);
        let mut status = lock(&self.shared.status);
        let throttle = status
            .throttled_until
            .filter(|&until| until > now && self.held.is_some());
        if session_due
            && throttle.is_none()
            && self.in_flight.is_empty()
            && self.unwritten.is_none()
        {
            return None;
        }
        let may_start = throttle.is_none() && !session_due;
        if let Some(mut request) = self
            .held
            .take_if(|_| may_start)
            .filter(|it| !it.result.is_closed())
        {
            self.may_get_unwanted_replies |= request.correlation_id.is_none();
            self.unwritten = Some(std::mem::take(&mut request.segments).into());
            self.in_flight.push_back((request, now));
        }
        status.awaiting_reply = !self.in_flight.is_empty();
        drop(status);
        let idle_at = self.last_progress + self.shared.context.max_idle;
        Some(
            throttle
                .into_iter()
                .chain(self.oldest_deadline())
                .min()
                .unwrap_or(idle_at),
        )
    }

    /// How long the broker may sit on the requests in flight. It hangs up on one that it reads after the session's end.
    fn broker_waits(&self) -> Duration {
        self.in_flight
            .iter()
            .map(|(request, _)| request.timeout - self.shared.context.request_timeout)
            .sum()
    }

    /// A broker takes one request at a time, so a request's clock starts only when those before it are answered,
    /// and when the broker has stopped throttling.
    fn oldest_deadline(&self) -> Option<Instant> {
        let (request, started) = self.in_flight.front()?;
        let throttle = lock(&self.shared.status)
            .throttled_until
            .unwrap_or(*started);
        Some(self.last_progress.max(*started).max(throttle) + request.timeout)
    }

    fn check_oldest_request(&self) -> Result<()> {
        match self.in_flight.front() {
            Some((request, _)) if self.oldest_deadline() <= Some(runtime::now()) => {
                self.shared.context.meter.add(Metric::RequestTimeouts, 1);
                let cause = format!(
                    "no reply to {} within {} ms",
                    request.name,
                    request.timeout.as_millis()
                );
                Err(self.shared.peer.error(ErrorKind::Timeout, cause))
            }
            _ => Ok(()),
        }
    }

    fn finish_writing(&mut self) {
        self.unwritten = None;
        if self
            .in_flight
            .back()
            .is_some_and(|(request, _)| request.correlation_id.is_none())
        {
            self.last_progress = runtime::now();
            self.in_flight
                .pop_back()
                .map(|(request, _)| request.result.send(Ok(None)));
        }
    }

    fn deliver(&mut self, mut frame: Bytes) -> Result<()> {
        let meter = &self.shared.context.meter;
        meter.add(Metric::BytesReceived, frame.len() + 4);
        let id = frame.try_get_i32().ok();
        let expected = self
            .in_flight
            .front()
            .and_then(|(request, _)| request.correlation_id);
        let is_awaited = |id| {
            self.in_flight
                .iter()
                .any(|(request, _)| request.correlation_id == Some(id))
        };
        if self.may_get_unwanted_replies && id.is_some_and(|id| id >= 0 && !is_awaited(id)) {
            return Ok(());
        }
        let Some((request, started)) = (id.is_some() && id == expected)
            .then(|| self.in_flight.pop_front())
            .flatten()
        else {
            return Err(self
                .shared
                .peer
                .error(ErrorKind::Protocol, "a reply belongs to no request"));
        };
        self.last_progress = runtime::now();
        meter.add(Metric::Requests, 1);
        meter.add_time(Metric::RequestMicros, self.last_progress - started);
        lock(&self.shared.status).reconnect = ReconnectState::default();
        self.answered = true;
        _ = request.result.send(Ok(Some(frame)));
        Ok(())
    }

    /// A hang-up on a connection's first look-up is a part of its set-up, and is how a listener asks for SASL.
    async fn explain_break(
        &self,
        handshake: &Handshake<'_>,
        versions: &NodeApiVersions,
        cause: &io::Error,
    ) -> Error {
        let (context, peer) = (&self.shared.context, &self.shared.peer);
        if cause.kind() == io::ErrorKind::InvalidData {
            return peer.error(ErrorKind::Protocol, cause);
        }
        if self.answered
            || self
                .in_flight
                .front()
                .is_none_or(|(request, _)| request.name != MetadataRequest::NAME)
        {
            return peer.error(ErrorKind::Network, symptoms::hang_up(cause));
        }
        let may_need_sasl = context.sasl.is_none() && versions.offers::<SaslHandshakeRequest>();
        let failure = match if may_need_sasl {
            login::demanded_mechanisms(handshake).await
        } else {
            None
        } {
            Some(offered) => symptoms::sasl_required(context, &offered),
            None => symptoms::disconnected(Stage::Metadata, cause),
        };
        context.report(peer, failure)
    }
}

impl Drop for ConnectionTask {
    /// However the task ends, every request learns why, and whether it may have arrived.
    fn drop(&mut self) {
        let cause = self.shared.close(closed());
        if self.unwritten.as_ref().is_some_and(|rest| !rest.is_empty()) {
            self.in_flight
                .pop_back()
                .map(|(request, _)| request.result.send(Err(cause.clone())));
        }
        for (request, _) in self.in_flight.drain(..) {
            _ = request.result.send(Err(cause.clone().maybe_written(true)));
        }
        self.queue.close();
        for request in self
            .held
            .take()
            .into_iter()
            .chain(std::iter::from_fn(|| self.queue.try_recv().ok()))
        {
            _ = request.result.send(Err(cause.clone()));
        }
    }
}

/// One vectored write, giving its size; or the final flush, giving `None`. Cancel-safe.
async fn write_some(
    output: &mut (impl AsyncWrite + Unpin),
    unwritten: &mut Option<VecDeque<Bytes>>,
) -> io::Result<Option<usize>> {
    let Some(segments) = unwritten else {
        return std::future::pending().await;
    };
    if segments.is_empty() {
        return output.flush().await.map(|()| None);
    }
    let slices: Vec<_> = segments
        .iter()
        .map(|segment| IoSlice::new(segment))
        .collect();
    let written = output.write_vectored(&slices).await?;
    let mut left = written;
    while let Some(first) = segments.front_mut() {
        if first.len() > left {
            first.advance(left);
            break;
        }
        left -= first.len();
        segments.pop_front();
    }
    if written == 0 {
        Err(io::ErrorKind::WriteZero.into())
    } else {
        Ok(Some(written))
    }
}
