//! The task of one connection: it writes requests in order, matches replies to them, and keeps
//! their deadlines.
//!
//! Java divides this between `Selector` and `InFlightRequests`. A request is first queued, then
//! held, then in flight. A timeout or a break ends the task, and fails every request.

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
    connection::{ClientRequest, ConnectionShared, ConnectionState},
    frames::FrameReader,
    handshake::{Handshake, ReadySocket},
    login, symptoms,
    versions::NodeApiVersions,
};
use crate::{
    error::{Error, ErrorKind, Recovery, Result},
    log,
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
    /// Taken from the queue, and waiting for a throttle to end (KIP-219) or for re-authentication.
    held: Option<ClientRequest>,
    /// Requests whose writing has begun, oldest first, each with its start.
    in_flight: VecDeque<(ClientRequest, Instant)>,
    /// What is left to write of the newest request. Once this is empty, the socket is flushed.
    unwritten: Option<VecDeque<Bytes>>,
    last_progress: Instant,
    /// When the SASL session must be renewed (KIP-368). An idle connection waits for its next
    /// request.
    renew_at: Option<Instant>,
    has_had_reply: bool,
    /// A request with `acks=0` has gone out. Azure Event Hubs answers those all the same.
    may_get_unwanted_replies: bool,
}

/// Why serving stopped.
enum ServeEnd {
    /// Every handle is dropped, or `connections.max.idle.ms` has passed.
    Unused,
    ReauthenticationDue,
    Broken(io::Error),
}

pub(super) fn run(
    shared: Arc<ConnectionShared>,
    queue: UnboundedReceiver<ClientRequest>,
) -> impl Future<Output = ()> {
    // Built outside the future, so that its `Drop` fails the queued requests even if the task never
    // runs.
    let mut task = ConnectionTask {
        shared: shared.clone(),
        queue,
        held: None,
        in_flight: VecDeque::new(),
        unwritten: None,
        last_progress: runtime::now(),
        renew_at: None,
        has_had_reply: false,
        may_get_unwanted_replies: false,
    };
    async move {
        let is_closed = |state: &_| matches!(state, ConnectionState::Closed(_)).then_some(());
        let result = tokio::select! {
            biased;
            () = shared.wait_for(is_closed) => return,
            result = task.connect_and_serve() => result,
        };
        match result {
            Ok(()) => {
                let cause = "the connection was closed while idle";
                shared.close(shared.peer.error(ErrorKind::Network, cause));
            }
            Err(cause) => {
                shared.fail(cause);
            }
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
            hop,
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
                    // A rejection here is retriable: the next connection's login decides whether
                    // the credentials are wrong.
                    self.renew_at = login::log_in(&handshake, hop, &mut socket, &versions)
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
                    log::debug!(broker = shared.peer.node, "renewed the SASL session");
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
            let wants_request = self.held.is_none() && self.unwritten.is_none();
            tokio::select! {
                biased;
                written = write_some(&mut output, &mut self.unwritten) => match written {
                    Ok(Some(bytes)) => self.shared.meter.add(Metric::BytesSent, bytes),
                    Ok(None) => self.finish_writing(),
                    Err(cause) => return Ok(ServeEnd::Broken(cause)),
                },
                frame = frames.next(&mut input) => match frame {
                    Ok(frame) => self.deliver(frame)?,
                    Err(cause) => return Ok(ServeEnd::Broken(cause)),
                },
                request = self.queue.recv(), if wants_request => match request {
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

    /// Starts to write the held request, unless a throttle or re-authentication holds it back.
    ///
    /// Returns when to wake: at the end of the throttle, at the oldest request's deadline, or after
    /// `connections.max.idle.ms`. `None` means that the connection has drained, and must
    /// re-authenticate now.
    fn start_held_request(&mut self) -> Option<Instant> {
        let now = runtime::now();
        let mut status = lock(&self.shared.status);
        let mut throttle_end = None;
        if self.held.is_some() {
            throttle_end = status.throttled_until.filter(|&until| until > now);
        }
        if self.held.is_some() && throttle_end.is_none() {
            let must_renew = self
                .renew_at
                .is_some_and(|at| now + self.broker_waits() >= at);
            if must_renew {
                if self.in_flight.is_empty() && self.unwritten.is_none() {
                    return None;
                }
            } else if let Some(mut request) = self.held.take()
                // A caller withdraws its request by dropping the `Reply`.
                && !request.result.is_closed()
            {
                if request.correlation_id.is_none() {
                    self.may_get_unwanted_replies = true;
                }
                self.unwritten = Some(std::mem::take(&mut request.segments).into());
                self.in_flight.push_back((request, now));
            }
        }
        status.awaiting_reply = !self.in_flight.is_empty();
        drop(status);
        Some(match (throttle_end, self.oldest_deadline()) {
            (Some(throttle_end), Some(deadline)) => throttle_end.min(deadline),
            (Some(time), None) | (None, Some(time)) => time,
            (None, None) => self.last_progress + self.shared.context.max_idle,
        })
    }

    /// How long the broker may hold the requests in flight. It hangs up on one that it reads after
    /// the session's end.
    fn broker_waits(&self) -> Duration {
        self.in_flight
            .iter()
            .map(|(request, _)| request.timeout - self.shared.context.request_timeout)
            .sum()
    }

    /// A broker takes one request at a time, so a request's clock starts only when those before it
    /// are answered, and when the broker has stopped throttling.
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
                self.shared.meter.add(Metric::RequestTimeouts, 1);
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
        // With `acks=0` a request is complete once it is written.
        if let Some((newest, _)) = self.in_flight.back()
            && newest.correlation_id.is_none()
            && let Some((request, _)) = self.in_flight.pop_back()
        {
            self.last_progress = runtime::now();
            _ = request.result.send(Ok(None));
        }
    }

    /// Completes the oldest request with `frame`, since a broker answers in order.
    fn deliver(&mut self, mut frame: Bytes) -> Result<()> {
        let meter = &self.shared.meter;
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
        let oldest = if id.is_some() && id == expected {
            self.in_flight.pop_front()
        } else {
            None
        };
        let Some((request, started)) = oldest else {
            let cause = "a reply belongs to no request";
            return Err(self.shared.peer.error(ErrorKind::Protocol, cause));
        };
        self.last_progress = runtime::now();
        meter.record_request(
            request.name.trim_end_matches("Request"),
            self.last_progress - started,
        );
        self.shared.note_reply(self.last_progress);
        self.has_had_reply = true;
        _ = request.result.send(Ok(Some(frame)));
        Ok(())
    }

    /// The error for a broken socket. A hang-up on a connection's first Metadata request counts as
    /// a failed set-up, since that is how a listener that demands SASL treats a client without it.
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
        let awaits_metadata = self
            .in_flight
            .front()
            .is_some_and(|(request, _)| request.name == MetadataRequest::NAME);
        if self.has_had_reply || !awaits_metadata {
            return peer.error(ErrorKind::Network, symptoms::hang_up(cause));
        }
        let may_need_sasl = context.sasl.is_none() && versions.offers::<SaslHandshakeRequest>();
        if may_need_sasl && let Some(offered) = login::demanded_mechanisms(handshake).await {
            return context.report(peer, symptoms::sasl_required(context, &offered));
        }
        context.report(peer, symptoms::disconnected(Stage::Metadata, cause))
    }
}

impl Drop for ConnectionTask {
    /// However the task ends, every request learns why, and whether it may have arrived.
    fn drop(&mut self) {
        let cause = self.shared.close(closed());
        // A broker cannot act on a request of which it has only a part.
        let is_partly_written = self.unwritten.as_ref().is_some_and(|rest| !rest.is_empty());
        if is_partly_written && let Some((request, _)) = self.in_flight.pop_back() {
            _ = request.result.send(Err(cause.clone()));
        }
        for (request, _) in self.in_flight.drain(..) {
            _ = request.result.send(Err(cause.clone().maybe_written(true)));
        }
        self.queue.close();
        if let Some(request) = self.held.take() {
            _ = request.result.send(Err(cause.clone()));
        }
        while let Ok(request) = self.queue.try_recv() {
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
