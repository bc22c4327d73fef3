//! A client's figures as users read them.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    Histogram, Metric, Timing,
    catalog::{Keeper, METRICS, TIMINGS},
};
use crate::types::TopicPartition;

/// A client's figures at one moment. The setting `metrics.detail` says whether it has those of
/// each broker, topic and partition.
#[derive(Clone)]
#[doc(alias = "Statistics")]
pub struct Metrics {
    pub(super) keeper: Keeper,
    pub(super) values: [u64; METRICS.len()],
    pub(super) details: Arc<MetricsDetails>,
}

pub(super) struct MetricsDetails {
    pub(super) histograms: [Histogram; TIMINGS.len()],
    pub(super) brokers: Vec<BrokerMetrics>,
    pub(super) topics: Vec<TopicMetrics>,
    pub(super) partitions: Arc<[PartitionMetrics]>,
}

/// One broker's part in a client's figures.
#[derive(Clone, Debug)]
pub struct BrokerMetrics {
    pub(super) id: i32,
    pub(super) values: Vec<(Metric, u64)>,
    pub(super) requests: Vec<(&'static str, Histogram)>,
}

/// One topic's part in a client's figures.
#[derive(Clone, Debug)]
pub struct TopicMetrics {
    pub(super) topic: Arc<str>,
    pub(super) values: Vec<(Metric, u64)>,
}

/// How far a consumer is behind in one of its partitions.
#[derive(Clone, Debug)]
pub struct PartitionMetrics {
    pub(crate) partition: TopicPartition,
    pub(crate) lag: Option<i64>,
    pub(crate) lag_time: Option<Duration>,
}

impl Metrics {
    /// One figure; 0 if this kind of client does not keep it.
    pub fn get(&self, metric: Metric) -> u64 {
        self.values[metric as usize]
    }

    /// Every figure that this kind of client keeps.
    pub fn iter(&self) -> impl Iterator<Item = (Metric, u64)> + '_ {
        self.keeper
            .metrics()
            .map(|row| (row.metric, self.get(row.metric)))
    }

    /// One histogram; empty if this kind of client does not keep it.
    pub fn histogram(&self, timing: Timing) -> &Histogram {
        &self.details.histograms[timing as usize]
    }

    /// Every histogram that this kind of client keeps.
    pub fn histograms(&self) -> impl Iterator<Item = (Timing, &Histogram)> {
        TIMINGS
            .iter()
            .filter(|row| self.keeper.is_among(row.keepers))
            .map(|row| (row.timing, self.histogram(row.timing)))
    }

    /// The brokers that the client has dialled, in order of id. What it did through a bootstrap
    /// address counts only for the whole client.
    pub fn brokers(&self) -> &[BrokerMetrics] {
        &self.details.brokers
    }

    /// The topics that a producer has written to, or that a consumer is assigned and has fetched,
    /// in order of name.
    pub fn topics(&self) -> &[TopicMetrics] {
        &self.details.topics
    }

    /// A consumer's assigned partitions, in order.
    pub fn partitions(&self) -> &[PartitionMetrics] {
        &self.details.partitions
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl BrokerMetrics {
    /// The broker's `node.id`.
    pub fn id(&self) -> i32 {
        self.id
    }

    /// One figure; 0 if it is not kept by broker.
    pub fn get(&self, metric: Metric) -> u64 {
        value_of(&self.values, metric)
    }

    /// Every figure that is kept by broker.
    pub fn iter(&self) -> impl Iterator<Item = (Metric, u64)> + '_ {
        self.values.iter().copied()
    }

    /// [`Timing::Request`] for one kind of request, such as `Produce` or `OffsetCommit`.
    pub fn request(&self, kind: &str) -> &Histogram {
        let found = self.requests().find(|&(other, _)| other == kind);
        found.map_or(Histogram::EMPTY, |(_, histogram)| histogram)
    }

    /// The same for each kind that the broker has answered.
    pub fn requests(&self) -> impl Iterator<Item = (&str, &Histogram)> {
        self.requests
            .iter()
            .map(|(kind, histogram)| (*kind, histogram))
    }
}

impl TopicMetrics {
    /// The topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// One figure; 0 if it is not kept by topic.
    pub fn get(&self, metric: Metric) -> u64 {
        value_of(&self.values, metric)
    }

    /// Every figure that this kind of client keeps by topic.
    pub fn iter(&self) -> impl Iterator<Item = (Metric, u64)> + '_ {
        self.values.iter().copied()
    }
}

impl PartitionMetrics {
    /// The partition.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// The offsets from the first unfinished record to the end of the log. `None` until both are
    /// known.
    pub fn lag(&self) -> Option<i64> {
        self.lag
    }

    /// The age of the first unfinished record, by its timestamp, or zero if there is none.
    ///
    /// While that record is not fetched, this is the time since the timestamp of the record before
    /// it, or since the consumer had caught up, whichever is shorter. Failing both, it is the time
    /// since the lag was first seen, and `None` for a few seconds before that. In a processor's retry
    /// topic, the topic's delay does not count.
    pub fn lag_time(&self) -> Option<Duration> {
        self.lag_time
    }
}

fn value_of(values: &[(Metric, u64)], metric: Metric) -> u64 {
    let found = values.iter().find(|&&(other, _)| other == metric);
    found.map_or(0, |&(_, value)| value)
}
