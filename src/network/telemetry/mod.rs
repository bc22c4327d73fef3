//! Client telemetry (KIP-714): a broker says which metrics it wants and how often, and the client
//! pushes them.
//!
//! Brokers offer the two requests only if they have a plug-in that takes the pushes. The task uses a
//! connection that is open already, so a client of any other cluster sends nothing and dials
//! nothing for it. No failure here reaches the application.

mod otlp;
mod report;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use self::report::{MeterReading, TelemetryReport};
use super::{Lane, NetworkClient, NetworkContext, SendOptions, pool::ConnectionPool};
use crate::{
    config::{Settings, keys},
    error::{Error, ErrorCode, Result},
    log,
    protocol::{
        Request, Uuid,
        messages::{
            GetTelemetrySubscriptionsRequest, GetTelemetrySubscriptionsResponse,
            PushTelemetryRequest,
        },
    },
    runtime,
    types::Role,
};

/// The wait before looking for a broker again. It doubles, up to the default interval.
const FIRST_PAUSE: Duration = Duration::from_secs(1);

/// The broker's default, and the least that it allows.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(300);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// The most that the last push adds to a `close`.
const LAST_PUSH_WITHIN: Duration = Duration::from_secs(1);

/// Between the task and the client's `close`.
#[derive(Default)]
pub(super) struct TelemetrySignals {
    is_pushing: AtomicBool,
    closing: Notify,
    finished: Notify,
}

struct TelemetrySender {
    context: Arc<NetworkContext>,
    pool: Arc<ConnectionPool>,
    signals: Arc<TelemetrySignals>,
    role: Role,
    labels: Vec<(&'static str, String)>,
    /// The first broker chooses it, and it holds for all.
    instance_id: Uuid,
    started_at_ms: i64,
    /// As of the last push that a broker took.
    pushed: MeterReading,
}

/// Why pushing under a subscription has stopped.
enum SubscriptionEnd {
    Closed,
    /// After this pause, the subscription is to be asked for again.
    Renew(Duration),
}

impl NetworkClient {
    pub(super) fn start_telemetry(&self, settings: &Settings, role: Role) {
        let has_report = matches!(role, Role::Producer | Role::Consumer);
        if !has_report || !settings.get(keys::ENABLE_METRICS_PUSH) {
            return;
        }
        let mut labels = Vec::new();
        for (label, key) in [
            ("client_rack", keys::CLIENT_RACK),
            ("group_id", keys::GROUP_ID),
            ("group_instance_id", keys::GROUP_INSTANCE_ID),
            ("transactional_id", keys::TRANSACTIONAL_ID),
        ] {
            labels.extend(settings.get(key).map(|value| (label, value)));
        }
        let pushed = read_meter(&self.context);
        let sender = TelemetrySender {
            context: self.context.clone(),
            pool: self.pool.clone(),
            signals: self.telemetry.clone(),
            role,
            labels,
            instance_id: Uuid::default(),
            started_at_ms: pushed.at_ms,
            pushed,
        };
        self.spawn(sender.run());
    }

    /// Makes the terminating push, if a broker wants metrics.
    pub(crate) async fn finish_telemetry(&self, deadline: Instant) {
        let signals = &self.telemetry;
        if signals.is_pushing.swap(false, SeqCst) {
            signals.closing.notify_one();
            let deadline = deadline.min(runtime::now() + LAST_PUSH_WITHIN);
            runtime::timeout_at(deadline, signals.finished.notified()).await;
        }
    }
}

impl TelemetrySender {
    async fn run(mut self) {
        let mut pause = FIRST_PAUSE;
        loop {
            runtime::sleep(pause).await;
            pause = (2 * pause).clamp(FIRST_PAUSE, DEFAULT_INTERVAL);
            let Some(node) = self.pool.connected_broker_with::<PushTelemetryRequest>() else {
                continue;
            };
            let end = self.serve(node).await;
            self.signals.is_pushing.store(false, SeqCst);
            match end {
                Ok(SubscriptionEnd::Closed) => return self.signals.finished.notify_one(),
                Ok(SubscriptionEnd::Renew(after)) => pause = after,
                Err(error) if is_final(&error) => {
                    return log::warn!(%error, "no more metrics are pushed to the brokers");
                }
                Err(error) => log::debug!(%error, "cannot push metrics"),
            }
        }
    }

    /// Keeps to one broker, which alone knows when the client last pushed.
    async fn serve(&mut self, node: i32) -> Result<SubscriptionEnd> {
        let request = GetTelemetrySubscriptionsRequest {
            client_instance_id: self.instance_id,
        };
        let subscription = self.call(node, &request).await?;
        subscription
            .error_code
            .check("cannot get the telemetry subscription")?;
        if self.instance_id.is_zero() {
            self.instance_id = subscription.client_instance_id;
        }
        let interval = match subscription.push_interval_ms {
            ..=0 => DEFAULT_INTERVAL,
            millis => Duration::from_millis(millis as u64).max(SHORTEST_INTERVAL),
        };
        if subscription.requested_metrics.is_empty() {
            return Ok(SubscriptionEnd::Renew(interval));
        }

        self.signals.is_pushing.store(true, SeqCst);
        // From a half to one and a half intervals, so that a fleet's pushes do not come together.
        let mut wait =
            interval / 2 + interval * (self.context.runtime.random() % 1000) as u32 / 1000;
        loop {
            let closing = self.signals.closing.notified();
            let is_last = runtime::timeout_at(runtime::now() + wait, closing)
                .await
                .is_some();
            let pushed = self.push(node, &subscription, is_last).await;
            match pushed {
                _ if is_last => return Ok(SubscriptionEnd::Closed),
                Ok(()) => wait = interval,
                Err(error) if is_final(&error) => return Err(error),
                Err(error) => {
                    log::debug!(%error, "cannot push metrics");
                    return Ok(SubscriptionEnd::Renew(match error.code() {
                        Some(ErrorCode::UNKNOWN_SUBSCRIPTION_ID) => Duration::ZERO,
                        Some(_) => interval,
                        None => FIRST_PAUSE,
                    }));
                }
            }
        }
    }

    async fn push(
        &mut self,
        node: i32,
        subscription: &GetTelemetrySubscriptionsResponse,
        terminating: bool,
    ) -> Result<()> {
        let now = read_meter(&self.context);
        let report = TelemetryReport {
            role: self.role,
            labels: &self.labels,
            prefixes: &subscription.requested_metrics,
            is_delta: subscription.delta_temporality,
            started_at_ms: self.started_at_ms,
            earlier: &self.pushed,
            now: &now,
        };
        let request = PushTelemetryRequest {
            client_instance_id: self.instance_id,
            subscription_id: subscription.subscription_id,
            terminating,
            // Every broker takes a push that is not compressed, and one has a few kilobytes.
            compression_type: 0,
            metrics: report.encode().into(),
        };
        let reply = self.call(node, &request).await?;
        reply.error_code.check("cannot push metrics")?;
        self.pushed = now;
        Ok(())
    }

    async fn call<R: Request>(&self, node: i32, request: &R) -> Result<R::Response> {
        let connection = self.pool.connection(node, Lane::Control);
        connection.call(request, SendOptions::default()).await
    }
}

fn read_meter(context: &NetworkContext) -> MeterReading {
    MeterReading {
        metrics: context.meter.snapshot(),
        at_ms: context.runtime.wall_clock_ms(),
    }
}

/// The codes after which KIP-714 has a client stop.
fn is_final(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(ErrorCode::INVALID_REQUEST | ErrorCode::INVALID_RECORD)
    )
}
