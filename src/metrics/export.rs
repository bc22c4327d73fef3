//! Mirrors each change to the recorder of the `metrics` crate, so that no task has to copy
//! snapshots.

use std::{collections::BTreeMap, time::Duration};

use metrics::{Counter, Gauge, Label, Unit};

use super::{
    PartitionMetrics, Timing,
    catalog::{Breakdown, MetricDefinition, MetricKind},
};
use crate::types::{Role, TopicPartition};

const PARTITION_LAG: &str = "ottla_partition_lag_records";
const PARTITION_TIME_LAG: &str = "ottla_partition_lag_seconds";

pub(super) struct SeriesLabels(Vec<Label>);

/// Clients with one role and client id share a series. Each adds its changes, so the series is
/// their sum.
pub(super) enum SeriesHandle {
    Counter(Counter),
    Sum(Gauge),
    /// Each client overwrites it.
    Reading(Gauge),
    Peak(Gauge),
}

pub(super) struct TimingSeries(metrics::Histogram);

/// The lag of each partition that a consumer holds.
#[derive(Default)]
pub(super) struct PartitionSeries {
    gauges: BTreeMap<TopicPartition, PartitionGauges>,
}

struct PartitionGauges {
    lag: Gauge,
    lag_time: Gauge,
}

impl SeriesLabels {
    pub(super) fn of_client(role: Role, client_id: &str) -> Self {
        Self(Vec::new())
            .with("role", role.name())
            .with("client_id", client_id)
    }

    pub(super) fn with(&self, name: &'static str, value: impl ToString) -> Self {
        let mut labels = self.0.clone();
        labels.push(Label::new(name, value.to_string()));
        Self(labels)
    }
}

impl SeriesHandle {
    /// A part has a name of its own, or a sum over the released name would count it twice.
    pub(super) fn register(
        row: &MetricDefinition,
        breakdown: Option<Breakdown>,
        labels: &SeriesLabels,
    ) -> Self {
        let name = match breakdown {
            None => row.name.to_owned(),
            Some(Breakdown::Broker) => row.name.replacen('_', "_broker_", 1),
            Some(Breakdown::Topic) => row.name.replacen('_', "_topic_", 1),
        };
        let labels = labels.0.clone();
        if row.kind == MetricKind::Counter {
            metrics::describe_counter!(name.clone(), row.meaning);
            return Self::Counter(metrics::counter!(name, labels));
        }
        metrics::describe_gauge!(name.clone(), row.meaning);
        let gauge = metrics::gauge!(name, labels);
        match row.kind {
            MetricKind::Reading => Self::Reading(gauge),
            MetricKind::Peak => Self::Peak(gauge),
            MetricKind::Counter | MetricKind::Gauge => Self::Sum(gauge),
        }
    }

    pub(super) fn moved(&self, from: u64, to: u64) {
        match self {
            _ if from == to => {}
            Self::Counter(counter) => counter.increment(to.saturating_sub(from)),
            Self::Sum(gauge) => gauge.increment(to as f64 - from as f64),
            Self::Reading(gauge) | Self::Peak(gauge) => gauge.set(to as f64),
        }
    }

    pub(super) fn keep_alive(&self, value: u64) {
        match self {
            Self::Counter(_) => {}
            Self::Sum(gauge) | Self::Peak(gauge) => gauge.increment(0.0),
            // A former client with these labels may have left its last value.
            Self::Reading(gauge) => gauge.set(value as f64),
        }
    }

    /// A client that is gone holds no memory and has no lag.
    pub(super) fn withdraw(&self, value: u64) {
        if let Self::Sum(_) | Self::Reading(_) = self {
            self.moved(value, 0);
        }
    }
}

impl TimingSeries {
    pub(super) fn register(timing: Timing, labels: &SeriesLabels) -> Self {
        metrics::describe_histogram!(timing.name(), Unit::Seconds, timing.description());
        Self(metrics::histogram!(timing.name(), labels.0.clone()))
    }

    pub(super) fn record(&self, time: Duration) {
        self.0.record(time);
    }
}

impl PartitionSeries {
    /// `partitions` are sorted. One whose lag is not known has no series.
    pub(super) fn update(&mut self, client: &SeriesLabels, partitions: &[PartitionMetrics]) {
        self.gauges.retain(|name, _| {
            let found = partitions.binary_search_by(|row| row.partition.cmp(name));
            found.is_ok_and(|index| partitions[index].lag.is_some())
        });
        for row in partitions {
            let Some(lag) = row.lag else {
                continue;
            };
            let gauges = self
                .gauges
                .entry(row.partition.clone())
                .or_insert_with(|| PartitionGauges::register(client, &row.partition));
            gauges.lag.set(lag as f64);
            gauges.lag_time.set(row.lag_time.unwrap_or_default());
        }
    }
}

impl PartitionGauges {
    fn register(client: &SeriesLabels, name: &TopicPartition) -> Self {
        let SeriesLabels(labels) = client
            .with("topic", name.topic())
            .with("partition", name.partition());
        metrics::describe_gauge!(
            PARTITION_LAG,
            "Offsets from the first unfinished record to the end of the log."
        );
        metrics::describe_gauge!(
            PARTITION_TIME_LAG,
            "The age of the first unfinished record."
        );
        Self {
            lag: metrics::gauge!(PARTITION_LAG, labels.clone()),
            lag_time: metrics::gauge!(PARTITION_TIME_LAG, labels),
        }
    }
}

impl Drop for PartitionGauges {
    /// The `metrics` crate cannot remove a series. Until the exporter ends it for being idle, it
    /// must not add to the lag that the partition's next owner reports.
    fn drop(&mut self) {
        self.lag.set(0.0);
        self.lag_time.set(0.0);
    }
}
