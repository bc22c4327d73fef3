//! A client's figures under the names that KIP-714 makes standard. Times are in milliseconds.

use prost::Message;

use super::otlp::*;
use crate::{
    metrics::{Histogram, Metric, Metrics, Timing},
    types::Role,
};

/// A snapshot, and the time of the wall clock at which it was taken.
#[derive(Clone)]
pub(super) struct MeterReading {
    pub(super) metrics: Metrics,
    pub(super) at_ms: i64,
}

/// What one push tells of.
pub(super) struct TelemetryReport<'a> {
    pub(super) role: Role,
    /// Such as the group's id.
    pub(super) labels: &'a [(&'static str, String)],
    /// The beginnings of the names that the broker wants.
    pub(super) prefixes: &'a [String],
    /// Whether a total is only what was added since `earlier`.
    pub(super) is_delta: bool,
    pub(super) started_at_ms: i64,
    pub(super) earlier: &'a MeterReading,
    pub(super) now: &'a MeterReading,
}

impl TelemetryReport<'_> {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut metrics = self.of_any_client();
        metrics.extend(match self.role {
            Role::Producer => self.of_producer(),
            Role::Consumer => self.of_consumer(),
            Role::ShareConsumer | Role::Admin => Vec::new(),
        });
        let role = format!("{:?}", self.role).to_lowercase();
        for metric in &mut metrics {
            metric.name = format!("org.apache.kafka.{role}.{}", metric.name);
        }
        let wants = |name: &str, prefix: &String| prefix == "*" || name.starts_with(prefix);
        metrics.retain(|metric| self.prefixes.iter().any(|it| wants(&metric.name, it)));

        let labels = self.labels.iter();
        let attributes = labels.map(|(key, value)| OtlpAttribute::new(key, value));
        let resource_metrics = vec![ResourceMetrics {
            resource: Some(OtlpResource {
                attributes: attributes.collect(),
            }),
            scope_metrics: vec![ScopeMetrics { metrics }],
        }];
        MetricsData { resource_metrics }.encode_to_vec()
    }

    fn of_any_client(&self) -> Vec<OtlpMetric> {
        let opened = |metrics: &Metrics| metrics.get(Metric::ConnectionsOpened) as f64;
        let mut metrics = vec![
            self.total("connection.creation.total", opened),
            self.gauge("connection.creation.rate", self.per_second(opened), None),
        ];
        for broker in self.now.metrics.brokers() {
            let times = self.request_times(|id, _| id == broker.id());
            metrics.extend(self.avg_and_max("node.request.latency", &times, Some(broker.id())));
        }
        metrics
    }

    fn of_producer(&self) -> Vec<OtlpMetric> {
        let mut metrics = self.avg_and_max("record.queue.time", &[self.times(Timing::Queue)], None);
        metrics.extend(self.throttle_times("produce.throttle.time"));
        metrics
    }

    fn of_consumer(&self) -> Vec<OtlpMetric> {
        let assigned = self.now.metrics.get(Metric::AssignedPartitions);
        let rebalancing = |metrics: &Metrics| millis(metrics.histogram(Timing::Rebalance).sum());
        let mut metrics = vec![
            self.gauge("coordinator.assigned.partitions", assigned as f64, None),
            self.total("coordinator.rebalance.latency.total", rebalancing),
        ];
        // Time away is counted at the next poll, so without one the ratio is not known.
        if self.growth(|metrics| metrics.get(Metric::Polls) as f64) > 0.0 {
            let away = self.per_second(|metrics| metrics.get(Metric::BetweenPollsMicros) as f64);
            let idle = (1.0 - away / 1e6).max(0.0);
            metrics.push(self.gauge("poll.idle.ratio.avg", idle, None));
        }
        let fetches = self.request_times(|_, kind| kind == "Fetch");
        for (name, times) in [
            (
                "coordinator.commit.latency",
                vec![self.times(Timing::Commit)],
            ),
            (
                "coordinator.rebalance.latency",
                vec![self.times(Timing::Rebalance)],
            ),
            ("fetch.manager.fetch.latency", fetches),
        ] {
            metrics.extend(self.avg_and_max(name, &times, None));
        }
        metrics.extend(self.throttle_times("fetch.manager.fetch.throttle.time"));
        metrics
    }

    /// Java's mean is over all replies, those that ask for no wait included.
    fn throttle_times(&self, name: &str) -> [OtlpMetric; 2] {
        let waits = self.times(Timing::Throttle);
        let replies = self.growth(|metrics| metrics.get(Metric::Requests) as f64);
        let longest = waits.quantile(1.0).unwrap_or_default();
        [
            self.gauge(
                &format!("{name}.avg"),
                millis(waits.sum()) / replies.max(1.0),
                None,
            ),
            self.gauge(&format!("{name}.max"), millis(longest), None),
        ]
    }

    fn times(&self, timing: Timing) -> Histogram {
        let earlier = self.earlier.metrics.histogram(timing);
        self.now.metrics.histogram(timing).since(earlier)
    }

    fn request_times(&self, is_wanted: impl Fn(i32, &str) -> bool) -> Vec<Histogram> {
        let mut times = Vec::new();
        for broker in self.now.metrics.brokers() {
            let mut brokers = self.earlier.metrics.brokers().iter();
            let earlier = brokers.find(|other| other.id() == broker.id());
            for (kind, all) in broker.requests() {
                if is_wanted(broker.id(), kind) {
                    times.push(match earlier {
                        Some(earlier) => all.since(earlier.request(kind)),
                        None => all.clone(),
                    });
                }
            }
        }
        times
    }

    /// Over all of `times` together. There is neither if nothing was measured.
    fn avg_and_max(&self, name: &str, times: &[Histogram], node: Option<i32>) -> Vec<OtlpMetric> {
        let Some(longest) = times.iter().filter_map(|it| it.quantile(1.0)).max() else {
            return Vec::new();
        };
        let count: u64 = times.iter().map(Histogram::count).sum();
        let mean = millis(times.iter().map(Histogram::sum).sum()) / count as f64;
        vec![
            self.gauge(&format!("{name}.avg"), mean, node),
            // The longest is the middle of its bucket, which the exact mean can pass.
            self.gauge(&format!("{name}.max"), millis(longest).max(mean), node),
        ]
    }

    fn growth(&self, read: impl Fn(&Metrics) -> f64) -> f64 {
        read(&self.now.metrics) - read(&self.earlier.metrics)
    }

    fn per_second(&self, read: impl Fn(&Metrics) -> f64) -> f64 {
        self.growth(read) * 1000.0 / (self.now.at_ms - self.earlier.at_ms).max(1) as f64
    }

    fn gauge(&self, name: &str, value: f64, node: Option<i32>) -> OtlpMetric {
        let mut point = self.point(value, self.earlier.at_ms);
        if let Some(node) = node {
            point.attributes = vec![OtlpAttribute::new("node_id", node)];
        }
        let data_points = vec![point];
        OtlpMetric {
            name: name.into(),
            data: Some(OtlpData::Gauge(OtlpGauge { data_points })),
        }
    }

    fn total(&self, name: &str, read: impl Fn(&Metrics) -> f64) -> OtlpMetric {
        let (point, aggregation_temporality) = if self.is_delta {
            (self.point(self.growth(read), self.earlier.at_ms), DELTA)
        } else {
            (
                self.point(read(&self.now.metrics), self.started_at_ms),
                CUMULATIVE,
            )
        };
        OtlpMetric {
            name: name.into(),
            data: Some(OtlpData::Sum(OtlpSum {
                data_points: vec![point],
                aggregation_temporality,
                is_monotonic: true,
            })),
        }
    }

    fn point(&self, value: f64, since_ms: i64) -> NumberDataPoint {
        NumberDataPoint {
            start_time_unix_nano: since_ms as u64 * 1_000_000,
            time_unix_nano: self.now.at_ms as u64 * 1_000_000,
            as_double: Some(value),
            attributes: Vec::new(),
        }
    }
}

fn millis(time: std::time::Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
