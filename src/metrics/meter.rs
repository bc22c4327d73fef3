//! Where a client's tasks count.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    BrokerMetrics, Metric, Metrics, PartitionMetrics, Timing, TopicMetrics,
    catalog::{Breakdown, Keeper, METRICS, TIMINGS},
    export::{PartitionSeries, SeriesHandle, SeriesLabels, TimingSeries},
    histogram::HistogramCells,
    snapshot::MetricsDetails,
};
use crate::types::Role;

/// `metrics.detail`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum MetricsDetail {
    Client,
    /// Brokers too.
    Topic,
    Partition,
}

/// Update it per batch, request or call of a handler, never per record.
#[derive(Clone)]
pub(crate) struct Meter(Arc<MeterCells>);

/// Counts for one broker, and for the whole client.
pub(crate) struct BrokerMeter {
    client: Meter,
    /// `None` for a bootstrap address, or at the lowest detail.
    broker: Option<Arc<BrokerCells>>,
}

/// Brings gauges up to date.
type Sampler = Arc<dyn Fn(&Meter) + Send + Sync>;

struct MeterCells {
    role: Role,
    is_processor: AtomicBool,
    detail: MetricsDetail,
    labels: SeriesLabels,
    values: [MetricCell; METRICS.len()],
    /// Each is made at its first use.
    timings: [OnceLock<Box<TimingCell>>; TIMINGS.len()],
    lists: Mutex<MeterLists>,
    partition_series: Mutex<PartitionSeries>,
}

#[derive(Default)]
struct MeterLists {
    brokers: BTreeMap<i32, Arc<BrokerCells>>,
    topics: BTreeMap<Arc<str>, BreakdownCells>,
    group: String,
    partitions: Arc<[PartitionMetrics]>,
    samplers: Vec<Sampler>,
}

#[derive(Default)]
struct MetricCell {
    value: AtomicU64,
    series: OnceLock<SeriesHandle>,
}

struct TimingCell {
    histogram: HistogramCells,
    series: TimingSeries,
}

struct BrokerCells {
    labels: SeriesLabels,
    counters: BreakdownCells,
    requests: Mutex<BTreeMap<&'static str, TimingCell>>,
}

/// The counters of one broker or topic.
struct BreakdownCells(Vec<(Metric, MetricCell)>);

impl Meter {
    pub(crate) fn new(role: Role, client_id: &str, detail: MetricsDetail) -> Self {
        let meter = Self(Arc::new(MeterCells {
            role,
            is_processor: false.into(),
            detail,
            labels: SeriesLabels::of_client(role, client_id),
            values: std::array::from_fn(|_| MetricCell::default()),
            timings: std::array::from_fn(|_| OnceLock::new()),
            lists: Mutex::default(),
            partition_series: Mutex::default(),
        }));
        meter.register_series();
        meter
    }

    /// Has a consumer's meter keep a processor's figures too.
    pub(crate) fn extend_to_processor(&self) {
        self.0.is_processor.store(true, Relaxed);
        self.register_series();
    }

    /// A counter is exported from 0 on, or its first rise would not show in a rate.
    fn register_series(&self) {
        for row in self.keeper().metrics() {
            let series = &self.0.values[row.metric as usize].series;
            series.get_or_init(|| SeriesHandle::register(row, None, &self.0.labels));
        }
    }

    fn keeper(&self) -> Keeper {
        match (self.0.role, self.0.is_processor.load(Relaxed)) {
            (Role::ShareConsumer, true) => Keeper::ShareProcessor,
            (_, true) => Keeper::Processor,
            (role, false) => role.into(),
        }
    }

    pub(crate) fn add(&self, counter: Metric, amount: usize) {
        self.0.values[counter as usize].add(amount);
    }

    pub(crate) fn add_time(&self, counter: Metric, time: Duration) {
        self.add(counter, time.as_micros() as usize);
    }

    pub(crate) fn set(&self, gauge: Metric, value: u64) {
        let cell = &self.0.values[gauge as usize];
        let before = cell.value.swap(value, Relaxed);
        if let Some(series) = cell.series.get() {
            series.moved(before, value);
        }
    }

    pub(crate) fn record(&self, timing: Timing, time: Duration) {
        self.timing(timing).record(time);
    }

    fn timing(&self, timing: Timing) -> &TimingCell {
        self.0.timings[timing as usize]
            .get_or_init(|| Box::new(TimingCell::new(timing, &self.0.labels)))
    }

    pub(crate) fn add_all(&self, amounts: &[(Metric, usize)]) {
        for &(counter, amount) in amounts {
            self.add(counter, amount);
        }
    }

    /// Adds to each counter, for the topic and for the whole client.
    pub(crate) fn add_for_topic(&self, topic: &Arc<str>, amounts: &[(Metric, usize)]) {
        self.add_all(amounts);
        if self.0.detail < MetricsDetail::Topic {
            return;
        }
        let mut lists = self.lists();
        let cells = lists.topics.entry(topic.clone()).or_insert_with(|| {
            let labels = self.0.labels.with("topic", topic);
            BreakdownCells::new(self.keeper(), Breakdown::Topic, &labels)
        });
        for &(counter, amount) in amounts {
            cells.add(counter, amount);
        }
    }

    pub(crate) fn retain_topics(&self, is_kept: impl Fn(&str) -> bool) {
        self.lists().topics.retain(|topic, _| is_kept(topic));
    }

    pub(crate) fn for_broker(&self, node: i32) -> BrokerMeter {
        let mut broker = None;
        if node >= 0 && self.0.detail >= MetricsDetail::Topic {
            let new = || {
                let labels = self.0.labels.with("broker", node);
                Arc::new(BrokerCells {
                    counters: BreakdownCells::new(self.keeper(), Breakdown::Broker, &labels),
                    labels,
                    requests: Mutex::default(),
                })
            };
            broker = Some(self.lists().brokers.entry(node).or_insert_with(new).clone());
        }
        BrokerMeter {
            client: self.clone(),
            broker,
        }
    }

    /// `partitions` are sorted.
    pub(crate) fn set_partitions(&self, group: &str, partitions: Vec<PartitionMetrics>) {
        if self.0.detail >= MetricsDetail::Partition {
            let mut lists = self.lists();
            group.clone_into(&mut lists.group);
            lists.partitions = partitions.into();
        }
    }

    /// The sampler must not keep the client alive, since the client holds its meter.
    pub(crate) fn add_sampler(&self, sampler: impl Fn(&Self) + Send + Sync + 'static) {
        self.lists().samplers.push(Arc::new(sampler));
    }

    fn sample(&self) {
        let samplers = self.lists().samplers.clone();
        for sampler in samplers {
            sampler(self);
        }
    }

    /// Exports what only samplers know. It also writes every gauge, so that an exporter that ends
    /// idle series ends only those of partitions and clients that are gone.
    pub(crate) fn publish(&self) {
        self.sample();
        for cell in &self.0.values {
            if let Some(series) = cell.series.get() {
                series.keep_alive(cell.get());
            }
        }
        let mut series = lock(&self.0.partition_series);
        let lists = self.lists();
        let labels = self.0.labels.with("group", &lists.group);
        let partitions = lists.partitions.clone();
        drop(lists);
        series.update(&labels, &partitions);
    }

    /// Takes the client's locks, so the caller must hold none.
    pub(crate) fn snapshot(&self) -> Metrics {
        self.sample();
        let histograms = self.0.timings.each_ref().map(|cell| match cell.get() {
            Some(cell) => cell.histogram.snapshot(),
            None => Default::default(),
        });
        let lists = self.lists();
        let topics = lists.topics.iter().map(|(topic, cells)| TopicMetrics {
            topic: topic.clone(),
            values: cells.snapshot(),
        });
        let brokers = lists.brokers.iter();
        Metrics {
            keeper: self.keeper(),
            values: self.0.values.each_ref().map(MetricCell::get),
            details: Arc::new(MetricsDetails {
                histograms,
                brokers: brokers.map(|(&id, cells)| cells.snapshot(id)).collect(),
                topics: topics.collect(),
                partitions: lists.partitions.clone(),
            }),
        }
    }

    fn lists(&self) -> MutexGuard<'_, MeterLists> {
        lock(&self.0.lists)
    }
}

impl BrokerMeter {
    pub(crate) fn add(&self, counter: Metric, amount: usize) {
        self.client.add(counter, amount);
        if let Some(broker) = &self.broker {
            broker.counters.add(counter, amount);
        }
    }

    pub(crate) fn record_request(&self, kind: &'static str, time: Duration) {
        self.add(Metric::Requests, 1);
        self.client.add_time(Metric::RequestMicros, time);
        let Some(broker) = &self.broker else {
            return self.client.record(Timing::Request, time);
        };
        // The broker's series exports it, and a sum over all series must count it once.
        self.client.timing(Timing::Request).histogram.record(time);
        lock(&broker.requests)
            .entry(kind)
            .or_insert_with(|| {
                TimingCell::new(Timing::Request, &broker.labels.with("request", kind))
            })
            .record(time);
    }
}

impl MetricCell {
    fn get(&self) -> u64 {
        self.value.load(Relaxed)
    }

    fn add(&self, amount: usize) {
        self.value.fetch_add(amount as u64, Relaxed);
        if let Some(series) = self.series.get() {
            series.moved(0, amount as u64);
        }
    }
}

impl Drop for MetricCell {
    fn drop(&mut self) {
        if let Some(series) = self.series.get() {
            series.withdraw(self.get());
        }
    }
}

impl TimingCell {
    fn new(timing: Timing, labels: &SeriesLabels) -> Self {
        Self {
            histogram: HistogramCells::new(),
            series: TimingSeries::register(timing, labels),
        }
    }

    fn record(&self, time: Duration) {
        self.histogram.record(time);
        self.series.record(time);
    }
}

impl BrokerCells {
    fn snapshot(&self, id: i32) -> BrokerMetrics {
        let requests = lock(&self.requests);
        let histograms = requests
            .iter()
            .map(|(&kind, cell)| (kind, cell.histogram.snapshot()));
        BrokerMetrics {
            id,
            values: self.counters.snapshot(),
            requests: histograms.collect(),
        }
    }
}

impl BreakdownCells {
    fn new(keeper: Keeper, breakdown: Breakdown, labels: &SeriesLabels) -> Self {
        let cells = keeper.metrics_by(breakdown).map(|row| {
            let cell = MetricCell {
                value: AtomicU64::new(0),
                series: SeriesHandle::register(row, Some(breakdown), labels).into(),
            };
            (row.metric, cell)
        });
        Self(cells.collect())
    }

    fn add(&self, counter: Metric, amount: usize) {
        if let Some((_, cell)) = self.0.iter().find(|(metric, _)| *metric == counter) {
            cell.add(amount);
        }
    }

    fn snapshot(&self) -> Vec<(Metric, u64)> {
        Vec::from_iter(self.0.iter().map(|(metric, cell)| (*metric, cell.get())))
    }
}

/// A recorder that panics must not make the figures unreadable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
