//! How a processor is doing, as other tasks see it.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::pool::WorkerPool;
use crate::{
    consumer::{ConsumerHandle, MemberState},
    error::{Error, ErrorCode},
    metrics::Metrics,
    runtime::lock,
    types::TopicPartition,
};

/// Takes snapshots of a [`Processor`](super::Processor) from any task, before, during and after its
/// run.
#[derive(Clone)]
pub struct HealthProbe(pub(super) Arc<HealthState>);

#[derive(Default)]
pub(super) struct HealthState {
    /// The consumer, the pool, and the running time from which a call counts as stalled.
    pub(super) started: OnceLock<(ConsumerHandle, Weak<WorkerPool>, Duration)>,
    /// Whether the group has given the member an assignment, and has not dropped it since.
    pub(super) in_group: AtomicBool,
    pub(super) stopping: AtomicBool,
    pub(super) counts: Mutex<FailureCounts>,
}

impl HealthState {
    pub(super) fn pool(&self) -> Option<Arc<WorkerPool>> {
        self.started.get()?.1.upgrade()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FailureCounts {
    pub(super) retries: u64,
    pub(super) skipped: u64,
    pub(super) dead_letters: u64,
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
    counts: FailureCounts,
    metrics: Option<Metrics>,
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
            in_service: health_state.in_group.load(Relaxed) && !stopping,
            running: 0,
            stalled: Vec::new(),
            consumer_stalls: Arc::default(),
            counts: *lock(&health_state.counts),
            metrics: None,
        };
        if let Some((consumer, _, stall_after)) = health_state.started.get() {
            health.state = consumer.member_state();
            health.metrics = Some(consumer.metrics());
            if !consumer.has_started() {
                health.in_service = false;
            }
            health.consumer_stalls = Arc::new(AssertUnwindSafe(consumer.stalls()));
            health.stalled = health_state
                .pool()
                .map(|pool| pool.running())
                .unwrap_or_default();
            health.running = health.stalled.len();
            health.stalled.retain(|record| record.time >= *stall_after);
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
    /// Whether the member has its place in the group, has found its topics and where to start in
    /// them, is not shutting down, and has neither a stalled record nor a [stall of the
    /// consumer](Self::consumer_stalls). One dead topic among living ones is such a stall.
    ///
    /// A rebalance does not end readiness, or each step of a deploy would take every instance out
    /// of service.
    pub fn is_ready(&self) -> bool {
        self.in_service
            && matches!(self.state, MemberState::Joined | MemberState::Rebalancing)
            && self.stalled.is_empty()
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

    /// How many calls are under way, or wait for a retry.
    pub fn running(&self) -> usize {
        self.running
    }

    /// How many calls have been retries.
    pub fn retries(&self) -> u64 {
        self.counts.retries
    }

    /// How many records were skipped after their last retry.
    pub fn skipped(&self) -> u64 {
        self.counts.skipped
    }

    /// How many records went to the dead-letter topic.
    pub fn dead_letters(&self) -> u64 {
        self.counts.dead_letters
    }

    /// The consumer's figures, once it has connected.
    pub fn metrics(&self) -> Option<&Metrics> {
        self.metrics.as_ref()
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
        if let Some(stall) = self.consumer_stalls.first() {
            // A diagnosis of the network follows on further lines.
            write!(
                f,
                ", {}",
                stall.to_string().lines().next().unwrap_or_default()
            )?;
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

fn is_rebalance_wait(stall: &Error) -> bool {
    stall.code() == Some(ErrorCode::REBALANCE_IN_PROGRESS)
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
