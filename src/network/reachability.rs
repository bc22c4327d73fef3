//! Whether any broker answers, for a client's health.
//!
//! A client that has nothing to send would not notice an outage, so once somebody watches its
//! health it asks for the list of brokers whenever it has heard nothing for a while.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{NetworkClient, NetworkContext, pool::ConnectionPool};
use crate::{
    error::{Error, ErrorKind},
    protocol::messages::MetadataRequest,
    runtime::{self, lock},
};

/// The share of `request.timeout.ms` after which a silence is tested. The rest is time to get past
/// brokers that are frozen.
const CHECKS_PER_TIMEOUT: u32 = 3;

#[derive(Default)]
pub(super) struct Reachability(Mutex<ReachabilityState>);

#[derive(Default)]
struct ReachabilityState {
    last_reply: Option<Instant>,
    /// Why the last check reached no broker, if none has answered since.
    failure: Option<Error>,
    /// A silence before this time proves nothing.
    watched_since: Option<Instant>,
}

impl Reachability {
    pub(super) fn note_reply(&self, now: Instant) {
        let mut state = lock(&self.0);
        state.last_reply = Some(now);
        state.failure = None;
    }
}

impl NetworkClient {
    /// Starts the checks, unless they are running.
    pub(crate) fn watch_reachability(&self) {
        let mut state = lock(&self.context.reachability.0);
        if state.watched_since.is_none() {
            state.watched_since = Some(runtime::now());
            drop(state);
            self.spawn(check_when_silent(self.context.clone(), self.pool.clone()));
        }
    }

    /// Why the cluster counts as out of reach, if it does.
    pub(crate) fn unreachable(&self) -> Option<Error> {
        let state = lock(&self.context.reachability.0);
        let timeout = self.context.request_timeout;
        let what = match state.last_reply {
            None => "no broker has answered yet".to_owned(),
            Some(last_reply) => {
                let now = runtime::now();
                let silent_since = last_reply.max(state.watched_since?);
                if state.failure.is_none() && now < silent_since + timeout {
                    return None;
                }
                let seconds = (now - last_reply).as_secs();
                format!("no broker has answered for {seconds} s")
            }
        };
        drop(state);
        Some(self.explain(Error::new(ErrorKind::Network, what)))
    }
}

async fn check_when_silent(context: Arc<NetworkContext>, pool: Arc<ConnectionPool>) {
    let state = &context.reachability.0;
    let patience = context.request_timeout / CHECKS_PER_TIMEOUT;
    let no_topics = MetadataRequest {
        topics: Some(Vec::new()),
        ..Default::default()
    };
    loop {
        let heard_at = lock(state).last_reply;
        if let Some(due) = heard_at.map(|at| at + patience)
            && runtime::now() < due
        {
            runtime::sleep_until(due).await;
            continue;
        }
        if let Err(failure) = pool.call_any(&no_topics).await {
            {
                let mut state = lock(state);
                if state.last_reply == heard_at {
                    state.failure = Some(failure);
                }
            }
            runtime::sleep(patience.min(std::time::Duration::from_secs(1))).await;
        }
    }
}
