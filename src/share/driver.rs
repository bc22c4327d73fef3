//! The share consumer's background task. It feeds the state with the time, metadata and replies, and
//! sends what the state asks for. It never waits for the application, so heartbeats, acks and
//! renewals go on whatever a handler does.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::{
    context::ShareAction, requests::INITIAL_EPOCH, shared::SharedShareConsumer, state::ShareResult,
};
use crate::{
    error::{Error, ErrorKind},
    network::{Connection, CoordinatorKind, Lane},
    runtime,
};

/// Stops the consumer with a cause however the task ends, even if it never ran.
struct ShareStopGuard {
    shared: Arc<SharedShareConsumer>,
    cause: Error,
}

pub(super) fn run(shared: Arc<SharedShareConsumer>) -> impl Future<Output = ()> {
    let cause = Error::new(
        ErrorKind::Closed,
        "the consumer's tokio runtime has shut down",
    );
    let stop = ShareStopGuard { shared, cause };
    async move {
        let ended = AssertUnwindSafe(drive(&stop.shared)).catch_unwind().await;
        stop.with_cause(match ended {
            Ok(()) => Error::new(ErrorKind::Closed, "the consumer is closed"),
            Err(panic) => Error::new(
                ErrorKind::Closed,
                Error::from_panic("the consumer's background task", &*panic),
            ),
        });
    }
}

impl ShareStopGuard {
    fn with_cause(mut self, cause: Error) {
        self.cause = cause;
    }
}

impl Drop for ShareStopGuard {
    fn drop(&mut self) {
        let shared = &self.shared;
        shared.with_same_time(|state| state.stop(self.cause.clone()));
        shared.network.close();
        shared.network.meter().publish();
        shared.wake_poll.notify_waiters();
        shared.stepped.notify_waiters();
    }
}

async fn drive(shared: &SharedShareConsumer) {
    let network = &shared.network;
    let mut session_connections = BTreeMap::new();
    let mut pending = FuturesUnordered::new();
    let mut result = None;
    loop {
        let metadata = network.metadata();
        let random = network.runtime().random();
        let step = shared.with(|state| {
            // Nothing here depends on the wall clock.
            state.cx.clock.set_wall_clock_and_jitter(0, random);
            state.step(&metadata, result.take())
        });
        if step.is_finished {
            return;
        }
        for action in step.actions {
            pending.extend(perform(shared, &mut session_connections, action));
        }
        if step.wakes_poll {
            shared.wake_poll.notify_waiters();
        }
        shared.stepped.notify_waiters();
        tokio::select! {
            biased;
            Some(next) = pending.next() => result = Some(next),
            () = shared.wake_driver.notified() => {}
            _ = network.metadata_after(&metadata) => {}
            () = runtime::sleep_until(step.next_step) => {}
        }
    }
}

/// Does at once what takes no time, and returns the rest.
fn perform<'a>(
    shared: &'a SharedShareConsumer,
    session_connections: &mut BTreeMap<i32, Connection>,
    action: ShareAction,
) -> Option<BoxFuture<'a, ShareResult>> {
    let network = &shared.network;
    Some(match action {
        ShareAction::Call(call) => {
            let node = call.node;
            // A broker that has not noticed a break yet would take a request on a new connection,
            // and then take the session's locks back.
            if call.epoch == INITIAL_EPOCH {
                session_connections.remove(&node);
            }
            let connection = session_connections
                .entry(node)
                .or_insert_with(|| network.connection(node, Lane::Data))
                .clone();
            Box::pin(async move {
                ShareResult::Call(node, call.send(connection, &shared.options).await)
            })
        }
        ShareAction::Group(call) => {
            let connection = network.connection(call.node, call.lane);
            Box::pin(async move { ShareResult::Group(call.serial, call.send(connection).await) })
        }
        ShareAction::FindCoordinator => Box::pin(async move {
            let group = &shared.options.group.group_id;
            let found = network.find_coordinator(CoordinatorKind::Group, group);
            ShareResult::FindCoordinator(found.await)
        }),
        ShareAction::TrackTopics(wanted) => {
            let ticket = network.track_only(wanted.topics, wanted.all_topics, wanted.is_urgent);
            let version = wanted.version;
            Box::pin(async move {
                let mut seen = network.metadata();
                while seen.ticket < ticket {
                    seen = network.metadata_after(&seen).await;
                }
                ShareResult::TopicsTracked(version)
            })
        }
        ShareAction::Disconnect { node, lane } => {
            network
                .connection(node, lane)
                .abandon("the consumer has given up on a request");
            return None;
        }
        ShareAction::RefreshMetadata => {
            network.refresh_metadata();
            return None;
        }
        ShareAction::ApplyLeaderHints { endpoints, hints } => {
            network.apply_leader_hints(endpoints, hints);
            return None;
        }
    })
}
