//! From a host name to a socket that is ready for requests: DNS, TCP, TLS, ApiVersions (KIP-35),
//! SASL.

use std::{
    io,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    Address, NetworkContext, connection::BrokerEndpoint, login, symptoms, versions::NodeApiVersions,
};
use crate::{
    error::{ErrorCode, Result},
    protocol::{
        Message, Request, frame,
        messages::{ApiVersionsRequest, MetadataRequest},
    },
    route::FirstHop,
    runtime::{self, Socket},
    security::{Failure, Problem, Stage},
};

/// No reply of a handshake comes near this size. The first four bytes of most other protocols, read
/// as a size, exceed it.
const MAX_REPLY_BYTES: u32 = 1 << 20;

/// Some proxies reset the connection on an ApiVersions that they do not know. Version 3 still has
/// the features.
const API_VERSIONS_FALLBACKS: [i16; 3] = [*ApiVersionsRequest::VERSIONS.end(), 3, 0];

const CORRELATION_ID: i32 = -1;

pub(super) struct ReadySocket {
    pub(super) socket: Socket,
    pub(super) hop: FirstHop,
    pub(super) versions: NodeApiVersions,
    /// When the SASL session must be renewed.
    pub(super) renew_at: Option<Instant>,
}

/// One try at reaching a peer.
pub(super) struct Handshake<'a> {
    pub(super) context: &'a NetworkContext,
    pub(super) peer: &'a BrokerEndpoint,
    /// How long each step may take: `socket.connection.setup.timeout.ms`, which grows with each
    /// failure (KIP-601).
    pub(super) limit: Duration,
    /// How many tries in a row have failed.
    failures: u32,
}

impl<'a> Handshake<'a> {
    pub(super) fn new(
        context: &'a NetworkContext,
        peer: &'a BrokerEndpoint,
        failures: u32,
    ) -> Self {
        Self {
            context,
            peer,
            failures,
            limit: context
                .setup_timeout
                .wait(failures, context.runtime.random()),
        }
    }

    /// Resolves the name afresh, and tries each of its addresses.
    pub(super) async fn open(&self) -> Result<ReadySocket> {
        self.on_each_address(|hop| self.dial(hop))
            .await
            .map_err(|failure| self.context.report(self.peer, failure))
    }

    /// Runs `attempt` on each IP address of the host until one succeeds (KIP-302). If all fail, the
    /// failure at the latest stage is returned, since it says the most.
    pub(super) async fn on_each_address<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        attempt: impl Fn(FirstHop) -> F,
    ) -> Result<T, Failure> {
        let Address { host, port } = &self.peer.address;
        let lookup = self
            .context
            .route
            .first_hops(&self.context.runtime, host, *port);
        let mut hops = self
            .step(Stage::Dns, lookup)
            .await?
            .map_err(symptoms::no_route)?;
        let first = self.failures as usize % hops.len().max(1);
        hops.rotate_left(first);

        let mut furthest = symptoms::unresolved("it has no address");
        for hop in hops {
            match attempt(hop).await {
                Err(failure) if failure.is_final() => return Err(failure),
                Err(failure) if failure.stage >= furthest.stage => furthest = failure,
                Err(_) => {}
                done => return done,
            }
        }
        Err(furthest)
    }

    async fn dial(&self, hop: FirstHop) -> Result<ReadySocket, Failure> {
        let (mut socket, versions) = self.connect_and_negotiate(hop).await?;
        if !versions.offers::<MetadataRequest>() {
            return Err(symptoms::controller());
        }
        let renew_at = login::log_in(self, hop, &mut socket, &versions).await?;
        Ok(ReadySocket {
            socket,
            hop,
            versions,
            renew_at,
        })
    }

    async fn connect_and_negotiate(
        &self,
        hop: FirstHop,
    ) -> Result<(Socket, NodeApiVersions), Failure> {
        let [newer @ .., oldest] = API_VERSIONS_FALLBACKS;
        for version in newer {
            let mut socket = self.connect(hop).await?;
            match self.negotiate(&mut socket, version).await {
                Ok(versions) => return Ok((socket, versions)),
                Err(failure) if failure.problem == Problem::Disconnected => {}
                Err(failure) => return Err(failure),
            }
        }
        let mut socket = self.connect(hop).await?;
        let versions = self.negotiate(&mut socket, oldest).await?;
        Ok((socket, versions))
    }

    /// TCP, and TLS if it is on.
    pub(super) async fn connect(&self, hop: FirstHop) -> Result<Socket, Failure> {
        let socket = self.connect_plain(hop).await?;
        let Some(tls) = &self.context.tls else {
            return Ok(socket);
        };
        let tls_handshake = tls.connect(&self.context.runtime, &self.peer.address.host, socket);
        match self.step(Stage::Tls, tls_handshake).await? {
            Ok(socket) => Ok(socket),
            Err(cause) => Err(match tls.explain(&cause) {
                Some(failure) => failure,
                None => self.why_no_tls(hop, &cause).await,
            }),
        }
    }

    async fn connect_plain(&self, hop: FirstHop) -> Result<Socket, Failure> {
        let Address { host, port } = &self.peer.address;
        let dial = self
            .context
            .route
            .open(&self.context.runtime, hop, host, *port);
        let socket = self
            .step(Stage::Tcp, dial)
            .await?
            .map_err(symptoms::no_route)?;
        self.context.addresses.note_reached(&self.peer.address);
        Ok(socket)
    }

    /// A plaintext listener just hangs up on TLS. A plaintext ApiVersions request, which holds no
    /// secret, shows whether this is one.
    async fn why_no_tls(&self, hop: FirstHop, cause: &io::Error) -> Failure {
        let probe = async {
            let mut socket = self.connect_plain(hop).await?;
            self.exchange(Stage::Tls, &mut socket, &ApiVersionsRequest::default(), 0)
                .await
        };
        match probe.await {
            Ok(_) => symptoms::tls_not_offered(),
            Err(failure) if failure.problem == Problem::NotKafka => failure,
            Err(_) => symptoms::disconnected(Stage::Tls, cause),
        }
    }

    async fn negotiate(&self, socket: &mut Socket, offer: i16) -> Result<NodeApiVersions, Failure> {
        let (context, peer) = (self.context, self.peer);
        // KIP-1242: a broker that is told the cluster and node that the client expects refuses a
        // misrouted connection.
        let mut cluster_id = None;
        if context.check_cluster && peer.node >= 0 {
            let known = context.updater.snapshot().cluster_id.clone();
            cluster_id = known.or_else(|| context.addresses.diagnosed_cluster());
        }
        let request = ApiVersionsRequest {
            client_software_name: env!("CARGO_PKG_NAME").into(),
            client_software_version: env!("CARGO_PKG_VERSION").into(),
            node_id: if cluster_id.is_some() { peer.node } else { -1 },
            cluster_id,
        };
        let mut version = offer;
        loop {
            let body = self
                .exchange(Stage::ApiVersions, socket, &request, version)
                .await?;
            let code = ErrorCode::from_number((&body[..]).try_get_i16().unwrap_or(0));
            if code == ErrorCode::UNSUPPORTED_VERSION && version > 0 {
                // The refusal comes in version 0. From Kafka 2.4 on it lists the broker's versions
                // of ApiVersions (KIP-511).
                let hint = frame::read_response::<ApiVersionsRequest>(body, 0)
                    .map(NodeApiVersions::new)
                    .unwrap_or_default();
                version = hint
                    .best_within::<ApiVersionsRequest>(&(0..=version - 1))
                    .unwrap_or(0);
            } else if code == ErrorCode::NONE {
                let reply = frame::read_response::<ApiVersionsRequest>(body, version);
                return reply
                    .map(NodeApiVersions::new)
                    .map_err(|fault| symptoms::undecodable(Stage::ApiVersions, fault));
            } else {
                return Err(symptoms::refusal(Stage::ApiVersions, code));
            }
        }
    }

    /// One request on a socket that has none in flight. Returns the reply after its correlation id.
    pub(super) async fn exchange<R: Request>(
        &self,
        stage: Stage,
        socket: &mut Socket,
        request: &R,
        version: i16,
    ) -> Result<Bytes, Failure> {
        let segments = frame::request(request, version, CORRELATION_ID, &self.context.client_id);
        let request = segments
            .map_err(|cause| symptoms::other(stage, cause))?
            .concat();
        // The inner error has the first bytes of a reply that is not Kafka's.
        let round_trip = async {
            let written =
                async { socket.write_all(&request).await.and(socket.flush().await) }.await;
            // A peer that hung up may have said why, so the read's error comes before the write's.
            let size = socket.read_u32().await?;
            written?;
            if size > MAX_REPLY_BYTES {
                return Ok(Err(size.to_be_bytes()));
            }
            let mut reply = vec![0; size as usize];
            socket.read_exact(&mut reply).await?;
            let mut reply = Bytes::from(reply);
            if reply.try_get_i32() != Ok(CORRELATION_ID) {
                return Ok(Err(size.to_be_bytes()));
            }
            io::Result::Ok(Ok(reply))
        };
        match self.step(stage, round_trip).await? {
            Ok(reply) => reply.map_err(|first_bytes| symptoms::foreign_reply(stage, first_bytes)),
            Err(cause) => {
                let of_tls = self
                    .context
                    .tls
                    .as_ref()
                    .and_then(|tls| tls.explain(&cause));
                Err(of_tls.unwrap_or_else(|| symptoms::disconnected(stage, &cause)))
            }
        }
    }

    async fn step<T>(&self, stage: Stage, work: impl Future<Output = T>) -> Result<T, Failure> {
        runtime::timeout_at(runtime::now() + self.limit, work)
            .await
            .ok_or_else(|| symptoms::silence(stage, self.limit))
    }
}
