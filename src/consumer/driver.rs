//! The consumer's background task. It feeds the state with time, metadata and replies, and sends what the state asks
//! for. It never waits for the application, so heartbeats and prefetching go on whatever a handler does.

use std::{
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::{
    shared::Shared,
    state::{Action, GroupReply, GroupRequest, Outcome},
};
use crate::{
    error::{Error, ErrorKind, Result},
    network::{Address, Connection, CoordinatorKind, Lane, Metadata, SendOptions},
    runtime::{self, lock},
};

/// `request.timeout.ms` is the margin on top of the time for which a join may be held. This much more covers a short one.
const JOIN_MARGIN: Duration = Duration::from_secs(5);

/// Stops the consumer with a cause however the task ends, even if it never ran.
struct Driver {
    shared: Arc<Shared>,
    end: Error,
}

pub(super) fn run(shared: Arc<Shared>) -> impl Future<Output = ()> {
    let mut driver = Driver {
        shared,
        end: Error::new(
            ErrorKind::Closed,
            "the consumer's tokio runtime has shut down",
        ),
    };
    async move {
        let outcome = AssertUnwindSafe(drive(&driver.shared)).catch_unwind().await;
        driver.set_end(match outcome {
            Ok(()) => Error::new(ErrorKind::Closed, "the consumer is closed"),
            Err(panic) => Error::new(
                ErrorKind::Closed,
                Error::from_panic("the consumer's background task", &*panic),
            ),
        });
    }
}

impl Driver {
    fn set_end(&mut self, end: Error) {
        self.end = end;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        lock(&self.shared.state).stop(self.end.clone());
        self.shared.network.close();
        self.shared.signals.application.notify_waiters();
    }
}

async fn drive(shared: &Shared) {
    let mut pending = FuturesUnordered::new();
    let mut outcome = None;
    loop {
        let metadata = shared.network.metadata();
        let Some((actions, wake_at)) = step(shared, &metadata, outcome.take()) else {
            return;
        };
        pending.extend(
            actions
                .into_iter()
                .filter_map(|action| perform(shared, &metadata, action)),
        );
        tokio::select! {
            biased;
            Some(next) = pending.next() => outcome = Some(next),
            () = shared.signals.driver.notified() => {}
            _ = shared.network.metadata_after(&metadata) => {}
            () = runtime::sleep_until(wake_at) => {}
        }
    }
}

/// `None` once the consumer has closed.
fn step(
    shared: &Shared,
    metadata: &Arc<Metadata>,
    outcome: Option<Outcome>,
) -> Option<(Vec<Action>, Option<Instant>)> {
    let runtime = shared.network.runtime();
    let mut state = lock(&shared.state);
    (state.common.cx.random, state.common.cx.wall_clock_ms) =
        (runtime.random(), runtime.wall_clock_ms());
    state.advance(runtime::now());
    state.see_metadata(metadata.clone());
    outcome
        .into_iter()
        .for_each(|outcome| state.handle(outcome));
    state.settle();

    let is_finished = state.is_finished();
    let cx = &mut state.common.cx;
    if std::mem::take(&mut cx.needs_metadata) {
        shared.network.refresh_metadata();
    }
    let work = (std::mem::take(&mut cx.actions), cx.wake_at);
    drop(state);
    shared.signals.application.notify_waiters();
    (!is_finished).then_some(work)
}

/// Does at once what takes no time, and returns the rest.
fn perform<'a>(
    shared: &'a Shared,
    metadata: &Arc<Metadata>,
    action: Action,
) -> Option<BoxFuture<'a, Outcome>> {
    let (network, options, metadata) = (&shared.network, &shared.options, metadata.clone());
    let group = options.group_id.as_deref().unwrap_or_default();
    Some(match action {
        Action::Abandon(node, lane) => {
            network
                .connection(node, lane)
                .abandon("the consumer has given up on a request");
            return None;
        }
        Action::Hints { endpoints, hints } => {
            let endpoints = endpoints
                .into_iter()
                .map(|it| (it.node_id, Address::new(it.host, it.port)));
            network.apply_leader_hints(endpoints, hints);
            return None;
        }
        Action::Track {
            topics,
            all_topics,
            urgent,
            version,
        } => {
            let (ticket, mut seen) = (network.track_only(topics, all_topics, urgent), metadata);
            Box::pin(async move {
                while seen.ticket < ticket {
                    seen = network.metadata_after(&seen).await;
                }
                Outcome::Tracked(version)
            })
        }
        Action::FindCoordinator => network
            .find_coordinator(CoordinatorKind::Group, group)
            .map(Outcome::Coordinator)
            .boxed(),
        Action::Group {
            node,
            lane,
            serial,
            hold,
            request,
        } => {
            let reply = call_group(network.connection(node, lane), *request, hold + JOIN_MARGIN);
            reply
                .map(move |reply| Outcome::Group { serial, reply })
                .boxed()
        }
        Action::Commit {
            node,
            lane,
            member,
            offsets,
        } => {
            let connection = network.connection(node, lane);
            Box::pin(async move {
                let reply = network.commit_offsets(&connection, &member, &offsets).await;
                Outcome::Commit {
                    node,
                    member,
                    reply,
                }
            })
        }
        Action::ReadCommitted { node, tags } => Box::pin(async move {
            let partitions = Vec::from_iter(tags.keys().cloned());
            Outcome::Committed {
                node,
                tags,
                reply: network
                    .committed_offsets(node, group, Some(&partitions), true)
                    .await,
            }
        }),
        Action::ListOffsets { node, tags, times } => Box::pin(async move {
            Outcome::Offsets {
                tags,
                reply: network
                    .list_offsets_at(node, &metadata, &times, options.isolation)
                    .await,
            }
        }),
        Action::EpochEnds { node, tags, epochs } => Box::pin(async move {
            Outcome::EpochEnds {
                tags,
                reply: network.epoch_ends_at(node, &metadata, &epochs).await,
            }
        }),
        Action::Fetch {
            node,
            request,
            by_id,
        } => Box::pin(async move {
            let versions = 0..=if by_id { i16::MAX } else { 12 };
            let send = SendOptions {
                broker_wait: options.fetch_max_wait,
                ..SendOptions::versions(versions)
            };
            Outcome::Fetch {
                node,
                reply: network
                    .connection(node, Lane::Data)
                    .call(&request, send)
                    .await,
            }
        }),
        // The broker may be holding a fetch on the data connection, and a session belongs to no connection.
        Action::CloseSession { node, request } => Box::pin(async move {
            _ = network.call(node, Lane::Control, &request).await;
            Outcome::SessionClosed(node)
        }),
    })
}

async fn call_group(
    connection: Connection,
    request: GroupRequest,
    rebalance: Duration,
) -> Result<GroupReply> {
    let (prompt, held) = (
        SendOptions::default(),
        SendOptions {
            broker_wait: rebalance,
            ..SendOptions::default()
        },
    );
    Ok(match request {
        GroupRequest::Join(request) => {
            // An older version would drop the instance id, and the member would quietly not be static.
            let oldest = if request.group_instance_id.is_some() {
                5
            } else {
                0
            };
            GroupReply::Join(
                connection
                    .call(
                        &request,
                        SendOptions {
                            versions: oldest..=i16::MAX,
                            ..held
                        },
                    )
                    .await?,
            )
        }
        GroupRequest::Sync(request) => GroupReply::Sync(connection.call(&request, held).await?),
        GroupRequest::Heartbeat(request) => {
            GroupReply::Code(connection.call(&request, prompt).await?.error_code)
        }
        GroupRequest::Leave(request) => {
            GroupReply::Code(connection.call(&request, prompt).await?.error_code)
        }
        GroupRequest::Describe(request) => {
            GroupReply::Describe(connection.call(&request, prompt).await?)
        }
        // Version 0 was a preview, without patterns and with member ids made by the broker.
        GroupRequest::ServerSide(request) => GroupReply::ServerSide(
            connection
                .call(&request, SendOptions::versions(1..=i16::MAX))
                .await?,
        ),
    })
}
