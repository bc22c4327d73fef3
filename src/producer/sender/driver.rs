//! The sender task. It gives the [`Sender`] the time and its events, and performs its actions. It
//! holds every connection and future, and no rule of the protocol.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{Sender, SenderAction, SenderEvent, compression::CompressionJobs};
use crate::{
    error::{Error, ErrorKind, Result},
    log,
    network::{Connection, ConnectionState, Lane, NetworkClient, Reply},
    producer::shared::ProducerShared,
    protocol::messages::ProduceRequest,
    runtime,
};

pub(in crate::producer) fn run(shared: Arc<ProducerShared>) -> impl Future<Output = ()> {
    // Made outside the future, so that its drop also reports a task that never got to run.
    let mut driver = SenderDriver::new(shared);
    async move { driver.serve_to_the_end().await }
}

struct SenderDriver {
    shared: Arc<ProducerShared>,
    sender: Sender,
    connections: BTreeMap<i32, LeaderConnection>,
    compression: CompressionJobs,
    /// The one InitProducerId or transaction request that is under way.
    coordinator_request: Option<BoxFuture<'static, SenderEvent>>,
    /// How the task ended, for its drop to report.
    end: Result<()>,
}

#[derive(Default)]
struct LeaderConnection {
    ready: Option<Connection>,
    connecting: Option<BoxFuture<'static, Result<Connection>>>,
    /// Read strictly in this order, which the sender relies on, even across a reconnect.
    replies: VecDeque<Reply<ProduceRequest>>,
}

impl SenderDriver {
    fn new(shared: Arc<ProducerShared>) -> Self {
        let meter = shared.network.meter().clone();
        let seed = shared.network.runtime().random();
        let shut_down = "the producer's tokio runtime has shut down";
        Self {
            sender: Sender::new(shared.options.clone(), meter, seed, runtime::now()),
            shared,
            connections: BTreeMap::new(),
            compression: CompressionJobs::default(),
            coordinator_request: None,
            end: Err(Error::new(ErrorKind::Closed, shut_down)),
        }
    }

    async fn serve_to_the_end(&mut self) {
        self.end =
            match AssertUnwindSafe(self.serve()).catch_unwind().await {
                Ok(end) => end,
                Err(payload) => Err(Error::from_panic("the producer's task", &*payload)
                    .with_kind(ErrorKind::Closed)),
            };
    }

    async fn serve(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        self.perform_actions(runtime::now());
        while let Some(wake_at) = self.step(&shared)? {
            let seen = self.sender.metadata.clone();
            tokio::select! {
                biased;
                () = poll_fn(|cx| self.poll_events(cx)) => {}
                () = shared.wake_sender.notified() => {}
                _ = shared.network.metadata_after(&seen) => {}
                () = runtime::sleep_until(wake_at) => {}
            }
            tokio::task::coop::consume_budget().await;
        }
        let close_by = shared.state().close_by;
        if let Some(deadline) = close_by {
            shared.network.finish_telemetry(deadline).await;
        }
        Ok(())
    }

    /// Does all that can be done now. Returns when to step again, or `None` once the producer is
    /// closed.
    fn step(&mut self, shared: &ProducerShared) -> Result<Option<Instant>> {
        let now = runtime::now();
        let wall_clock_ms = shared.network.runtime().wall_clock_ms();
        loop {
            let reporting = shared.lock_reporting();
            let mut state = shared.state();
            let has_changed = self
                .sender
                .exchange(&mut state, shared.network.metadata(), now);
            // Only an exchange's own actions are pending here, and none of them takes the lock.
            self.perform_actions(now);
            drop(state);
            self.sender.wake_deliveries();
            drop(reporting);
            if has_changed {
                shared.changed.notify_waiters();
            }

            self.observe_connections(now);
            let must_repeat = self.sender.advance(now, wall_clock_ms);
            self.perform_actions(now);
            if !must_repeat {
                break;
            }
        }
        self.compression
            .start(&shared.options, shared.network.runtime())?;
        let mut state = shared.state();
        let unstuck = state.stalls.forget_past(now);
        let wake_at = self.sender.finish_step(&mut state, now);
        drop(state);
        for topic in unstuck {
            log::info!(topic, "a stall has ended");
        }
        Ok(wake_at)
    }

    /// A connection that closes or is throttled wakes nobody. That matters only to a step.
    fn observe_connections(&mut self, now: Instant) {
        for (&node, leader) in &mut self.connections {
            let Some(connection) = &leader.ready else {
                continue;
            };
            if !matches!(connection.state(), ConnectionState::Ready(_)) {
                leader.ready = None;
                self.sender.handle(SenderEvent::Disconnected { node }, now);
            } else if let Some(until) = connection.throttled_until() {
                self.sender
                    .handle(SenderEvent::Throttled { node, until }, now);
            }
        }
    }

    /// Hands the sender everything that has ended. It is ready if there was anything.
    fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = runtime::now();
        let mut has_events = self.compression.poll(cx, |slot, id, result| {
            self.sender
                .handle(SenderEvent::Compressed { slot, id, result }, now);
        });
        for (&node, leader) in &mut self.connections {
            while let Some(event) = leader.poll_event(node, cx) {
                self.sender.handle(event, now);
                has_events = true;
            }
        }
        if let Some(request) = &mut self.coordinator_request
            && let Poll::Ready(event) = request.poll_unpin(cx)
        {
            self.coordinator_request = None;
            self.sender.handle(event, now);
            has_events = true;
        }
        if !has_events {
            return Poll::Pending;
        }
        // Leader hints are to be in the metadata that the next step reads.
        self.perform_actions(now);
        Poll::Ready(())
    }

    fn perform_actions(&mut self, now: Instant) {
        while let Some(action) = self.sender.next_action() {
            self.perform(action, now);
        }
    }

    fn perform(&mut self, action: SenderAction, now: Instant) {
        let network = &self.shared.network;
        match action {
            SenderAction::Connect { node } => {
                let leader = self.connections.entry(node).or_default();
                leader.connecting = Some(connect(network, node, now));
            }
            SenderAction::Disconnect { node, reason } => {
                if let Some(leader) = self.connections.get(&node)
                    && let Some(connection) = &leader.ready
                {
                    connection.abandon(reason);
                }
            }
            SenderAction::Produce {
                node,
                request,
                options,
            } => {
                let leader = self.connections.entry(node).or_default();
                let connection = leader
                    .ready
                    .as_ref()
                    .expect("the sender produces only to a connected node");
                leader.replies.push_back(connection.send(&request, options));
            }
            SenderAction::Compress { slot, id, batch } => self.compression.add(slot, id, batch),
            SenderAction::InitProducerId { not_before } => {
                let shared = self.shared.clone();
                self.coordinator_request = Some(Box::pin(async move {
                    if let Some(not_before) = not_before {
                        // A broker that is cut off from the controller gets no ids to hand out.
                        shared.network.distrust_last_lookup_broker();
                        runtime::sleep_until(not_before).await;
                    }
                    SenderEvent::ProducerId(shared.coordinators.init_idempotent_producer().await)
                }));
            }
            SenderAction::Transaction(request) => {
                let shared = self.shared.clone();
                self.coordinator_request = Some(Box::pin(async move {
                    SenderEvent::Transaction(shared.coordinators.perform(request).await)
                }));
            }
            SenderAction::RefreshTopic(topic) => {
                network.refresh_topic(&topic);
            }
            SenderAction::Distrust { node } => network.distrust(node),
            SenderAction::ApplyLeaderHints { endpoints, leaders } => {
                network.apply_leader_hints(endpoints, leaders)
            }
            SenderAction::TrackTopic(topic) => network.track(&topic),
            SenderAction::TrackTopicAsIdle(topic) => network.track_as_idle(&topic),
            SenderAction::UntrackTopic(topic) => network.untrack(&topic),
            SenderAction::ReportStall(context) => {
                let Some(partition) = &context.partition else {
                    return;
                };
                let warned = self.shared.note_stall(partition.topic(), now, || {
                    let headline = format_args!("the oldest batch for {partition} has no outcome");
                    context.error(ErrorKind::Timeout, headline, now, &self.sender.metadata)
                });
                if let Some(cause) = warned {
                    let mut state = self.shared.state();
                    state.stalls.set_cause(partition.topic(), cause);
                }
            }
        }
    }
}

impl Drop for SenderDriver {
    /// Runs however the task ends: by a close, by a panic, or with its runtime.
    fn drop(&mut self) {
        let now = runtime::now();
        let _reporting = self.shared.lock_reporting();
        self.sender
            .shut_down(&mut self.shared.state(), self.end.clone(), now);
        self.shared.changed.notify_waiters();
        self.shared.network.close();
        self.sender.wake_deliveries();
    }
}

impl LeaderConnection {
    fn poll_event(&mut self, node: i32, cx: &mut Context<'_>) -> Option<SenderEvent> {
        if let Some(reply) = self.replies.front_mut()
            && let Poll::Ready(result) = reply.poll_unpin(cx)
        {
            let version = reply.version();
            self.replies.pop_front();
            return Some(SenderEvent::Produced {
                node,
                version,
                result,
            });
        }
        let Poll::Ready(result) = self.connecting.as_mut()?.poll_unpin(cx) else {
            return None;
        };
        self.connecting = None;
        match result {
            Ok(connection) => {
                self.ready = Some(connection);
                Some(SenderEvent::Connected { node })
            }
            Err(error) => Some(SenderEvent::ConnectFailed { node, error }),
        }
    }
}

fn connect(
    network: &NetworkClient,
    node: i32,
    now: Instant,
) -> BoxFuture<'static, Result<Connection>> {
    let connection = network.connection(node, Lane::Data);
    let earliest_failure = now + network.retry_wait(0);
    Box::pin(async move {
        if let Err(error) = connection.ready().await {
            // A dial to a broker that the cluster no longer lists fails at once, with no backoff of
            // its own.
            runtime::sleep_until(earliest_failure).await;
            return Err(error);
        }
        Ok(connection)
    })
}
