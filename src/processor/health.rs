//! How a processor is doing, as other tasks see it.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{pool::WorkerPool, share::ShareCalls, throttle::Throttle};
use crate::{
    consumer::{Callback, Consumer, ConsumerHandle, MemberState, is_rebalance_wait},
    error::Error,
    health::first_line,
    metrics::{Meter, Metric, Metrics},
    network::NetworkClient,
    producer::Producer,
    runtime::{self, lock},
    share::ShareConsumerHandle,
    types::TopicPartition,
};

pub(super) const DEFAULT_STALL_AFTER: Duration = Duration::from_secs(60);

/// Takes snapshots of a [`Processor`](super::Processor) or of [`ExactlyOnce`](super::ExactlyOnce)
/// from any task, before, during and after its run.
#[derive(Clone)]
pub struct HealthProbe(pub(super) Arc<HealthState>);

pub(super) struct HealthState {
    pub(super) throttle: Arc<Throttle>,
    clients: OnceLock<WatchedClients>,
    /// A processor has a pool, and the exactly-once loop has transactions.
    pub(super) pool: OnceLock<Weak<WorkerPool>>,
    pub(super) transaction: Mutex<TransactionStatus>,
    /// Why the start is still waiting for Kafka.
    pub(super) start_failure: Mutex<Option<Error>>,
    /// Whether the group has given the member an assignment, and has not dropped it since.
    in_group: AtomicBool,
    pub(super) stopping: AtomicBool,
}

pub(super) enum WatchedConsumer {
    Group(ConsumerHandle),
    Share(ShareConsumerHandle, Arc<ShareCalls>),
}

struct WatchedClients {
    consumer: WatchedConsumer,
    producer: Option<Meter>,
    /// The running time from which a call counts as stalled.
    stall_after: Duration,
}

#[derive(Default)]
pub(super) struct TransactionStatus {
    /// The first record of the open transaction, and when that began.
    pub(super) open: Option<(TopicPartition, i64, Instant)>,
    pub(super) outage: Option<Error>,
}

impl HealthState {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            throttle: Arc::new(Throttle::new(concurrency)),
            clients: OnceLock::new(),
            pool: OnceLock::new(),
            transaction: Mutex::default(),
            start_failure: Mutex::default(),
            in_group: false.into(),
            stopping: false.into(),
        }
    }

    /// The run has built its clients.
    pub(super) fn watch(
        self: &Arc<Self>,
        consumer: &Consumer,
        producer: Option<&Producer>,
        stall_after: Duration,
    ) {
        let watched = WatchedConsumer::Group(consumer.handle());
        self.watch_consumer(watched, producer, stall_after);
    }

    pub(super) fn watch_consumer(
        self: &Arc<Self>,
        consumer: WatchedConsumer,
        producer: Option<&Producer>,
        stall_after: Duration,
    ) {
        let network = consumer.network();
        network.watch_reachability();
        let meter = network.meter();
        meter.extend_to_processor();
        self.throttle
            .report_to(meter.clone(), network.runtime().client().clone());
        let weak = Arc::downgrade(self);
        meter.add_sampler(move |meter| {
            if let Some(health_state) = weak.upgrade() {
                health_state.sample(meter);
            }
        });
        self.clients.get_or_init(|| WatchedClients {
            consumer,
            producer: producer.map(|producer| producer.meter().clone()),
            stall_after,
        });
    }

    fn sample(&self, meter: &Meter) {
        let (calls, outage) = self.calls_and_outage();
        let longest = calls.iter().map(|call| call.time).max().unwrap_or_default();
        meter.set(Metric::RunningCalls, calls.len() as u64);
        meter.set(Metric::LongestCallMicros, longest.as_micros() as u64);
        meter.set(Metric::InOutage, outage.is_some().into());
        meter.set(Metric::Paused, self.throttle.is_paused().into());
    }

    pub(super) fn pool(&self) -> Option<Arc<WorkerPool>> {
        self.pool.get()?.upgrade()
    }

    pub(super) fn note_callback(&self, callback: Callback) {
        match callback {
            Callback::Assigned => self.in_group.store(true, Relaxed),
            Callback::Lost => self.in_group.store(false, Relaxed),
            Callback::Revoked => {}
        }
    }

    fn calls_and_outage(&self) -> (Vec<StalledRecord>, Option<Error>) {
        if let Some(pool) = self.pool() {
            // With no record to probe with, nothing would ever end it.
            let outage = self.throttle.outage().filter(|_| pool.has_calls());
            return (pool.running(), outage);
        }
        if let Some(clients) = self.clients.get()
            && let WatchedConsumer::Share(_, calls) = &clients.consumer
        {
            let outage = self.throttle.outage().filter(|_| !calls.is_empty());
            return (calls.running(), outage);
        }
        let status = lock(&self.transaction);
        let call = |(partition, offset, since): &(TopicPartition, i64, Instant)| StalledRecord {
            partition: partition.clone(),
            offset: *offset,
            time: runtime::now() - *since,
        };
        (
            status.open.iter().map(call).collect(),
            status.outage.clone(),
        )
    }
}

impl WatchedConsumer {
    fn network(&self) -> &NetworkClient {
        match self {
            Self::Group(consumer) => consumer.network(),
            Self::Share(consumer, _) => consumer.network(),
        }
    }
}

/// A processor at one moment. Its `Display` is one line, fit for the body of a probe's reply.
#[derive(Clone, Debug)]
pub struct Health {
    state: MemberState,
    in_service: bool,
    running: usize,
    stalled: Vec<StalledRecord>,
    /// Wrapped so that `Health` is unwind-safe, which `Error` is not.
    consumer_stalls: Arc<AssertUnwindSafe<Vec<Error>>>,
    outage: Arc<AssertUnwindSafe<Option<Error>>>,
    is_paused: bool,
    unreachable: Arc<AssertUnwindSafe<Option<Error>>>,
    metrics: Option<Metrics>,
    producer_metrics: Option<Metrics>,
}

/// A record, or the first of a batch, whose handler is taking long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StalledRecord {
    pub(super) partition: TopicPartition,
    pub(super) offset: i64,
    pub(super) time: Duration,
}

impl HealthProbe {
    /// The processor as it is now.
    pub fn health(&self) -> Health {
        let health_state = &self.0;
        let stopping = health_state.stopping.load(Relaxed);
        let mut health = Health {
            state: if stopping {
                MemberState::Closed
            } else {
                MemberState::NotJoined
            },
            in_service: false,
            running: 0,
            stalled: Vec::new(),
            consumer_stalls: Arc::default(),
            outage: Arc::default(),
            is_paused: health_state.throttle.is_paused(),
            unreachable: Arc::default(),
            metrics: None,
            producer_metrics: None,
        };
        if let Some(clients) = health_state.clients.get() {
            let (state, in_service, mut stalls) = match &clients.consumer {
                WatchedConsumer::Group(consumer) => (
                    consumer.member_state(),
                    health_state.in_group.load(Relaxed) && consumer.has_started(),
                    consumer.stalls(),
                ),
                WatchedConsumer::Share(consumer, _) => (
                    consumer.member_state(),
                    consumer.is_in_service(),
                    consumer.stalls(),
                ),
            };
            let network = clients.consumer.network();
            health.state = state;
            health.in_service = in_service && !stopping;
            health.metrics = Some(network.meter().snapshot());
            health.producer_metrics = clients.producer.as_ref().map(Meter::snapshot);
            health.unreachable = Arc::new(AssertUnwindSafe(network.unreachable()));
            stalls.extend(lock(&health_state.start_failure).clone());
            health.consumer_stalls = Arc::new(AssertUnwindSafe(stalls));
            let (calls, outage) = health_state.calls_and_outage();
            health.outage = Arc::new(AssertUnwindSafe(outage));
            health.running = calls.len();
            health.stalled = calls;
            health
                .stalled
                .retain(|record| record.time >= clients.stall_after);
            health
                .stalled
                .sort_by_key(|record| std::cmp::Reverse(record.time));
        }
        health
    }
}

impl fmt::Debug for HealthProbe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HealthProbe").finish_non_exhaustive()
    }
}

impl Health {
    /// Whether the run has not ended, and the member is not fenced. No outage makes this false, of
    /// Kafka or of the handler's dependency, since a restart would mend neither.
    pub fn is_live(&self) -> bool {
        !matches!(self.state, MemberState::Closed | MemberState::Fenced)
    }

    /// Whether the member has its place in the group, has found its topics and where to start in
    /// them, reaches a broker, is not shutting down, and has no [outage](Self::outage), stalled
    /// record or [stall of the consumer](Self::consumer_stalls). One dead topic among living ones
    /// is such a stall.
    ///
    /// A rebalance does not end readiness, or each step of a deploy would take every instance out
    /// of service. Nor does a pause.
    pub fn is_ready(&self) -> bool {
        self.in_service
            && matches!(self.state, MemberState::Joined | MemberState::Rebalancing)
            && self.stalled.is_empty()
            && self.outage.is_none()
            && self.unreachable.is_none()
            && self.consumer_stalls.iter().all(is_rebalance_wait)
    }

    /// Where the member stands with its group.
    pub fn state(&self) -> MemberState {
        self.state
    }

    /// The calls of the handler that have run for [`stall_after`](super::Processor::stall_after),
    /// longest first.
    pub fn stalled(&self) -> &[StalledRecord] {
        &self.stalled
    }

    /// Why the consumer gets no records from a topic, or cannot join or commit: one error for each
    /// [stall](crate::ConsumerEvent::Stalled) that lasts now.
    pub fn consumer_stalls(&self) -> &[Error] {
        &self.consumer_stalls
    }

    /// The handler's latest error, while records wait for the end of an
    /// [outage](super::Verdict::Outage).
    pub fn outage(&self) -> Option<&Error> {
        self.outage.0.as_ref()
    }

    /// Whether a [handle](super::ProcessorHandle::pause) has paused it.
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// How many calls are under way, or wait for a retry.
    pub fn running(&self) -> usize {
        self.running
    }

    /// How many calls have been retries.
    pub fn retries(&self) -> u64 {
        self.count(Metric::HandlerRetries)
    }

    /// How many times a record went to a [retry topic](super::Processor::retry_topics).
    pub fn delayed(&self) -> u64 {
        self.count(Metric::RecordsDelayed)
    }

    /// How many records were skipped after their last retry.
    pub fn skipped(&self) -> u64 {
        self.count(Metric::RecordsSkipped)
    }

    /// How many records went to the dead-letter topic.
    pub fn dead_letters(&self) -> u64 {
        self.count(Metric::DeadLetters)
    }

    fn count(&self, counter: Metric) -> u64 {
        self.metrics().map_or(0, |metrics| metrics.get(counter))
    }

    /// The figures of the processor and its consumer, once that is built.
    pub fn metrics(&self) -> Option<&Metrics> {
        self.metrics.as_ref()
    }

    /// The figures of the producer that writes output, retries or dead letters, if there is one.
    pub fn producer_metrics(&self) -> Option<&Metrics> {
        self.producer_metrics.as_ref()
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {:?}, {} running",
            if self.is_ready() {
                "ready"
            } else {
                "not ready"
            },
            self.state,
            self.running
        )?;
        if self.is_paused {
            f.write_str(", paused")?;
        }
        if let Some(cause) = self.outage() {
            write!(f, ", outage: {}", first_line(cause))?;
        }
        if let Some(stall) = self.consumer_stalls.first().or(self.unreachable.0.as_ref()) {
            write!(f, ", {}", first_line(stall))?;
        }
        if let Some(StalledRecord {
            partition,
            offset,
            time,
        }) = self.stalled.first()
        {
            write!(
                f,
                ", stalled on offset {offset} of {partition} for {time:.0?}"
            )?;
        }
        Ok(())
    }
}

impl StalledRecord {
    /// The record's partition.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// The record's offset.
    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// The time since its first attempt began.
    pub fn running_for(&self) -> Duration {
        self.time
    }
}
