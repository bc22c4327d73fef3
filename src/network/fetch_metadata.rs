//! One request for metadata, with other brokers' opinions where the answer may be stale.

use std::{sync::Arc, time::Duration};

use super::{Address, Connection, Context, SendOptions, pool::Pool, refresh::check};
use crate::{
    error::Result,
    protocol::messages::{
        MetadataRequest, MetadataResponse, metadata_request::MetadataRequestTopic,
    },
    runtime,
};

/// Two of three opinions decide.
const OTHER_OPINIONS: usize = 2;

/// How long each of them may take. It is enough to get past one frozen broker.
const OPINION_WAIT: Duration = Duration::from_secs(3);

pub(super) struct Fetched {
    pub(super) reply: MetadataResponse,
    pub(super) version: i16,
    /// The broker that gave the reply.
    pub(super) informant: i32,
}

/// Asks about the named topics, or all of them. A reply that `is_suspect` counts only if another broker's is too, or if
/// no other answers.
pub(super) async fn fetch(
    context: &Context,
    pool: &Pool,
    topics: Option<&[Arc<str>]>,
    allow_auto_topic_creation: bool,
    is_suspect: impl Fn(&MetadataResponse, i16) -> bool,
) -> Result<Fetched> {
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
        let (mut asked, mut dissent) = (vec![fetched.informant], None);
        for _ in 0..OTHER_OPINIONS {
            let opinion =
                runtime::timeout_at(runtime::now() + OPINION_WAIT, pool.ask_another(&asked, ask))
                    .await;
            let Some((node, other)) = opinion.flatten() else {
                break;
            };
            if is_suspect(&other.reply, other.version) {
                dissent = None;
                break;
            }
            asked.push(node);
            dissent = Some(other);
        }
        if let Some(other) = dissent {
            tracing::debug!(
                broker = fetched.informant,
                "a broker's metadata differs from the others', and is ignored"
            );
            pool.distrust(fetched.informant);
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
    context: &Context,
    connection: Connection,
    request: &MetadataRequest,
) -> Result<Fetched> {
    connection.ready().await?;
    let pending = connection.send(request, SendOptions::versions(4..=i16::MAX));
    let version = pending.version();
    let reply = pending.await?;
    let link = &connection.link;
    check(context, &reply).map_err(|failure| link.fail(context.report(&link.peer, failure)))?;
    context
        .addresses
        .note_advertised(&reply, &link.peer.address);
    Ok(Fetched {
        reply,
        version,
        informant: link.peer.node,
    })
}
