//! The consumer's background task. It feeds the state with the time, metadata and replies, and
//! sends what the state asks for. It never waits for the application, so heartbeats and prefetching
//! go on whatever a handler does.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::{
    action::{ActionResult, ConsumerAction},
    lag,
    shared::SharedConsumer,
    state::{StepInput, StepOutput},
    tails,
};
use crate::{
    error::{Error, ErrorKind},
    group::assignor::Assignors,
    network::{Address, CoordinatorKind, Lane, Metadata, SendOptions},
    runtime,
};

/// The last version of Fetch that names topics, and not their ids (KIP-516).
pub(super) const LAST_FETCH_VERSION_WITH_NAMES: i16 = 12;

/// Stops the consumer with a cause however the task ends, even if it never ran.
struct StopGuard {
    shared: Arc<SharedConsumer>,
    cause: Error,
}

/// There are no `assignors` under KIP-848.
pub(super) fn run(
    shared: Arc<SharedConsumer>,
    assignors: Option<Assignors>,
) -> impl Future<Output = ()> {
    let cause = Error::new(
        ErrorKind::Closed,
        "the consumer's tokio runtime has shut down",
    );
    let stop = StopGuard { shared, cause };
    async move {
        let work = async {
            tokio::select! {
                biased;
                () = drive(&stop.shared, assignors) => {}
                never = lag::refresh_end_offsets(&stop.shared) => match never {},
                never = tails::watch(&stop.shared) => match never {},
            }
        };
        let ended = AssertUnwindSafe(work).catch_unwind().await;
        stop.with_cause(match ended {
            Ok(()) => Error::new(ErrorKind::Closed, "the consumer is closed"),
            Err(panic) => Error::new(
                ErrorKind::Closed,
                Error::from_panic("the consumer's background task", &*panic),
            ),
        });
    }
}

impl StopGuard {
    fn with_cause(mut self, cause: Error) {
        self.cause = cause;
    }
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        self.shared
            .with_same_time(|state| state.stop(self.cause.clone()));
        self.shared.network.close();
        // Its partitions' lag is no longer its own to report.
        self.shared.network.meter().publish();
        self.shared.signals.wake_application();
    }
}

async fn drive(shared: &SharedConsumer, mut assignors: Option<Assignors>) {
    let mut pending = FuturesUnordered::new();
    let mut result = None;
    loop {
        let metadata = shared.network.metadata();
        let StepOutput {
            work,
            next_step,
            has_only_buffered,
            is_finished,
        } = step(shared, &metadata, result.take());
        if has_only_buffered {
            for poll_loop in &work.loops_to_wake {
                poll_loop.wake();
            }
        } else {
            shared.signals.wake_application();
        }
        if is_finished {
            return;
        }

        if work.needs_metadata {
            shared.network.refresh_metadata();
        }
        for action in work.actions {
            pending.extend(perform(shared, &metadata, action));
        }
        // A task that has another behind it is from before a reset, so only the last result counts.
        if let Some(assignors) = &mut assignors {
            for task in work.assignor_tasks {
                result = Some(ActionResult::Assignor(task.run(assignors)));
            }
        }
        if result.is_some() {
            continue;
        }
        tokio::select! {
            biased;
            Some(next) = pending.next() => result = Some(next),
            () = shared.signals.driver.notified() => {}
            _ = shared.network.metadata_after(&metadata) => {}
            () = runtime::sleep_until(next_step) => {}
        }
    }
}

fn step(
    shared: &SharedConsumer,
    metadata: &Arc<Metadata>,
    result: Option<ActionResult>,
) -> StepOutput {
    let runtime = shared.network.runtime();
    let input = StepInput {
        metadata: metadata.clone(),
        result,
        wall_clock_ms: runtime.wall_clock_ms(),
        random: runtime.random(),
    };
    shared.with(|state| state.step(input))
}

/// Does at once what takes no time, and returns the rest.
fn perform<'a>(
    shared: &'a SharedConsumer,
    metadata: &Arc<Metadata>,
    action: ConsumerAction,
) -> Option<BoxFuture<'a, ActionResult>> {
    let network = &shared.network;
    let options = &shared.options;
    let group = options.group.group_id.as_str();
    let metadata = metadata.clone();
    Some(match action {
        ConsumerAction::Connect { node } => {
            network.connection(node, Lane::Data);
            return None;
        }
        ConsumerAction::Disconnect { node, lane } => {
            network
                .connection(node, lane)
                .abandon("the consumer has given up on a request");
            return None;
        }
        ConsumerAction::ApplyLeaderHints { endpoints, hints } => {
            let endpoints = endpoints
                .into_iter()
                .map(|endpoint| (endpoint.node_id, Address::new(endpoint.host, endpoint.port)));
            network.apply_leader_hints(endpoints, hints);
            return None;
        }
        ConsumerAction::TrackTopics(wanted) => {
            let ticket = network.track_only(wanted.topics, wanted.all_topics, wanted.is_urgent);
            let version = wanted.version;
            Box::pin(async move {
                let mut seen = metadata;
                while seen.ticket < ticket {
                    seen = network.metadata_after(&seen).await;
                }
                ActionResult::TopicsTracked(version)
            })
        }
        ConsumerAction::FindCoordinator => Box::pin(async move {
            ActionResult::FindCoordinator(
                network
                    .find_coordinator(CoordinatorKind::Group, group)
                    .await,
            )
        }),
        ConsumerAction::Group(call) => {
            let connection = network.connection(call.node, call.lane);
            Box::pin(async move {
                let serial = call.serial;
                let reply = call.send(connection).await;
                ActionResult::Group { serial, reply }
            })
        }
        ConsumerAction::OffsetCommit {
            node,
            lane,
            member,
            offsets,
        } => {
            let connection = network.connection(node, lane);
            Box::pin(async move {
                let reply = network.commit_offsets(&connection, &member, &offsets).await;
                if let Ok(rows) = &reply {
                    let is_stored = |name| rows.get(name).is_some_and(Result::is_ok);
                    let stored = offsets.iter().filter(|&(name, _)| is_stored(name));
                    shared.interceptors.on_commit(group, stored);
                }
                ActionResult::OffsetCommit {
                    node,
                    member,
                    reply,
                }
            })
        }
        ConsumerAction::OffsetFetch { node, tags } => Box::pin(async move {
            let partitions = Vec::from_iter(tags.keys().cloned());
            let reply = network
                .committed_offsets(node, group, Some(&partitions), true)
                .await;
            ActionResult::OffsetFetch { node, tags, reply }
        }),
        ConsumerAction::ListOffsets { node, tags, times } => Box::pin(async move {
            let reply = network
                .list_offsets_at(node, &metadata, &times, options.isolation)
                .await;
            ActionResult::ListOffsets { tags, reply }
        }),
        ConsumerAction::OffsetForLeaderEpoch { node, tags, epochs } => Box::pin(async move {
            let reply = network.epoch_ends_at(node, &metadata, &epochs).await;
            ActionResult::OffsetForLeaderEpoch { tags, reply }
        }),
        ConsumerAction::Fetch {
            node,
            request,
            uses_topic_ids,
        } => Box::pin(async move {
            let newest = if uses_topic_ids {
                i16::MAX
            } else {
                LAST_FETCH_VERSION_WITH_NAMES
            };
            let send = SendOptions {
                broker_wait: options.fetch_max_wait,
                ..SendOptions::versions(0..=newest)
            };
            let reply = network
                .connection(node, Lane::Data)
                .call(&request, send)
                .await;
            ActionResult::Fetch { node, reply }
        }),
        // The broker may be holding a fetch on the data connection, and a session belongs to no
        // connection.
        ConsumerAction::CloseFetchSession { node, request } => Box::pin(async move {
            _ = network.call(node, Lane::Control, &request).await;
            ActionResult::FetchSessionClosed(node)
        }),
    })
}
