//! One Metadata request, confirmed with other brokers if the reply may be stale.
//!
//! A broker that is cut off from the controller goes on answering from its old view of the cluster.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use super::{
    Address, Connection, NetworkContext, SendOptions, metadata_updater::check_reply,
    pool::ConnectionPool,
};
use crate::{
    error::Result,
    log,
    protocol::messages::{
        MetadataRequest, MetadataResponse, metadata_request::MetadataRequestTopic,
    },
    runtime,
};

/// How many other brokers are asked about a suspect reply, so that two of three decide.
const MAX_CONFIRMATIONS: usize = 2;

/// How long each confirmation may take. It is enough to get past one frozen broker.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(3);

/// Version 4 is the first with `allow_auto_topic_creation`.
pub(super) const METADATA_VERSIONS: RangeInclusive<i16> = 4..=i16::MAX;

pub(super) struct MetadataReply {
    pub(super) reply: MetadataResponse,
    pub(super) version: i16,
    /// The broker that gave the reply.
    pub(super) answered_by: i32,
}

/// Asks about the named topics, or all of them. A reply that `is_suspect` counts only if another
/// broker's is too, or if no other answers.
pub(super) async fn fetch(
    context: &NetworkContext,
    pool: &ConnectionPool,
    topics: Option<&[Arc<str>]>,
    allow_auto_topic_creation: bool,
    is_suspect: impl Fn(&MetadataResponse, i16) -> bool,
) -> Result<MetadataReply> {
    let named = |name: &Arc<str>| MetadataRequestTopic {
        name: Some(name.to_string()),
        ..Default::default()
    };
    let topics = topics.map(|topics| topics.iter().map(named).collect());
    let request = &MetadataRequest {
        topics,
        allow_auto_topic_creation,
        ..Default::default()
    };
    let ask = |connection| ask(context, connection, request);
    let (_, mut fetched) = pool.ask_any(ask).await?;

    if is_suspect(&fetched.reply, fetched.version) {
        let mut asked = vec![fetched.answered_by];
        let mut contradiction = None;
        for _ in 0..MAX_CONFIRMATIONS {
            let deadline = runtime::now() + CONFIRMATION_TIMEOUT;
            let answer = runtime::timeout_at(deadline, pool.ask_another(&asked, ask)).await;
            let Some((node, other)) = answer.flatten() else {
                break;
            };
            if is_suspect(&other.reply, other.version) {
                contradiction = None;
                break;
            }
            asked.push(node);
            contradiction = Some(other);
        }
        if let Some(other) = contradiction {
            log::debug!(
                broker = fetched.answered_by,
                "a broker's metadata differs from the others', and is ignored"
            );
            pool.distrust(fetched.answered_by);
            fetched = other;
        }
    }
    for broker in &fetched.reply.brokers {
        pool.set_address(
            broker.node_id,
            &Address::new(broker.host.clone(), broker.port),
        );
    }
    Ok(fetched)
}

async fn ask(
    context: &NetworkContext,
    connection: Connection,
    request: &MetadataRequest,
) -> Result<MetadataReply> {
    connection.ready().await?;
    let pending = connection.send(request, SendOptions::versions(METADATA_VERSIONS));
    let version = pending.version();
    let reply = pending.await?;
    let shared = &connection.shared;
    check_reply(context, &reply)
        .map_err(|failure| shared.fail(context.report(&shared.peer, failure)))?;
    context
        .addresses
        .note_advertised(&reply, &shared.peer.address);
    Ok(MetadataReply {
        reply,
        version,
        answered_by: shared.peer.node,
    })
}
