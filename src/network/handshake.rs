//! From a host name to a socket that is ready for requests.

use std::{io, net::SocketAddr};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWriteExt;

use super::{Context, connection::Peer, frames::FrameReader, versions::Versions};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    protocol::{Message, Request, frame, messages::ApiVersionsRequest},
    runtime::{self, Socket},
};

/// No reply of a handshake comes near this, while the first bytes of most other protocols, read as a size, pass it.
const MAX_REPLY_BYTES: usize = 1 << 20;

/// Some proxies reset the connection on an ApiVersions that they do not know. Version 3 still has the features.
const FIRST_OFFERS: [i16; 3] = [*ApiVersionsRequest::VERSIONS.end(), 3, 0];

const CORRELATION_ID: i32 = -1;

/// Resolves the name afresh, and tries each of its addresses. `failures` is how many dials in a row have failed.
pub(super) async fn open(context: &Context, peer: &Peer, failures: u32) -> Result<(Socket, Versions)> {
    let limit = context.setup_timeout.wait(failures, context.runtime.random());
    let no_answer = |from: &str| peer.error(ErrorKind::Network, format!("no answer{from} in {} ms", limit.as_millis()));

    let lookup = context.runtime.resolve(&peer.address.host, peer.address.port);
    let mut addresses = runtime::timeout_at(runtime::now() + limit, lookup)
        .await
        .ok_or_else(|| no_answer(" from DNS"))?
        .map_err(|cause| peer.error(ErrorKind::Network, format_args!("the name does not resolve: {cause}")))?;
    let first = failures as usize % addresses.len().max(1);
    addresses.rotate_left(first);

    let mut last = peer.error(ErrorKind::Network, "the name has no address");
    for address in addresses {
        match runtime::timeout_at(runtime::now() + limit, dial(context, peer, address)).await {
            Some(Err(failure)) if failure.is_retriable() => last = failure,
            Some(outcome) => return outcome,
            None => last = no_answer(""),
        }
    }
    Err(last)
}

async fn dial(context: &Context, peer: &Peer, address: SocketAddr) -> Result<(Socket, Versions)> {
    let failed = |cause: io::Error| peer.error(ErrorKind::Network, cause);
    let mut offers = FIRST_OFFERS.into_iter().peekable();
    loop {
        let mut socket = context.runtime.connect(address, context.socket_buffers).await.map_err(failed)?;
        match negotiate(context, peer, &mut socket, offers.next().unwrap_or(0)).await {
            Ok(versions) => return Ok((socket, versions?)),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData || offers.peek().is_none() => {
                return Err(failed(cause));
            }
            Err(_) => {}
        }
    }
}

/// The outer error is the socket's, the inner one the broker's.
async fn negotiate(context: &Context, peer: &Peer, socket: &mut Socket, offer: i16) -> io::Result<Result<Versions>> {
    let cluster_id =
        context.refresher.snapshot().cluster_id.clone().filter(|_| context.check_cluster && peer.node >= 0);
    let request = ApiVersionsRequest {
        client_software_name: env!("CARGO_PKG_NAME").into(),
        client_software_version: env!("CARGO_PKG_VERSION").into(),
        node_id: if cluster_id.is_some() { peer.node } else { -1 },
        cluster_id,
    };
    let mut version = offer;
    loop {
        let body = exchange(context, socket, &request, version).await?;
        let code = ErrorCode::from_number((&body[..]).try_get_i16().unwrap_or(0));
        if code == ErrorCode::UNSUPPORTED_VERSION && version > 0 {
            // The refusal comes in version 0, and from Kafka 2.4 on it says what to offer.
            let hint = frame::read_response::<ApiVersionsRequest>(body, 0).map(Versions::new).unwrap_or_default();
            version = hint.best_within::<ApiVersionsRequest>(&(0..=version - 1)).unwrap_or(0);
        } else if code == ErrorCode::NONE {
            let reply = frame::read_response::<ApiVersionsRequest>(body, version).map_err(invalid)?;
            return Ok(Ok(Versions::new(reply)));
        } else {
            return Ok(Err(refusal(peer, code)));
        }
    }
}

pub(super) fn refusal(peer: &Peer, code: ErrorCode) -> Error {
    let cause = match code {
        ErrorCode::REBOOTSTRAP_REQUIRED => "the address now belongs to another broker or cluster",
        _ => "refused",
    };
    peer.error(ErrorKind::Network, format_args!("{cause} ({code})")).with_code(code)
}

/// One request on a socket that has none in flight. Returns the reply after its correlation id.
async fn exchange<R: Request>(context: &Context, socket: &mut Socket, request: &R, version: i16) -> io::Result<Bytes> {
    let segments = frame::request(request, version, CORRELATION_ID, &context.client_id).map_err(invalid)?;
    socket.write_all(&segments.concat()).await?;
    socket.flush().await?;
    let mut reply = FrameReader::new(MAX_REPLY_BYTES).next(socket).await?;
    match reply.try_get_i32() {
        Ok(CORRELATION_ID) => Ok(reply),
        _ => Err(invalid("the reply is not Kafka's")),
    }
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
