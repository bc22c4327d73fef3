//! What a consumer, its handles, its listener and its driver share.
//!
//! The state has one lock. Nothing awaits, checks a CRC, decompresses or runs users' code while it
//! holds that.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, Mutex, atomic::AtomicBool},
};

use tokio::sync::oneshot;

use super::{
    Commit,
    cursor_gate::CursorGate,
    events::LogLine,
    interceptor::ConsumerInterceptors,
    listener::AnyListener,
    options::ConsumerOptions,
    partitions::{StartPoint, TimeLookupCause},
    signals::ConsumerSignals,
    state::ConsumerState,
};
use crate::{
    error::{Error, ErrorKind, Result},
    fetch::FetchPosition,
    network::{CoordinatorCache, CoordinatorKind, NetworkClient},
    runtime::{self, lock},
    trace::Tracer,
    types::{OffsetAndMetadata, TopicPartition},
};

pub(super) struct SharedConsumer {
    state: Mutex<ConsumerState>,
    pub(super) cursor_gate: CursorGate,
    pub(super) network: NetworkClient,
    pub(super) options: Arc<ConsumerOptions>,
    pub(super) signals: Arc<ConsumerSignals>,
    /// Empty while a callback runs, or if there is no listener.
    pub(super) listener: Mutex<Option<Box<dyn AnyListener>>>,
    pub(super) is_wakeup_pending: AtomicBool,
    pub(super) interceptors: ConsumerInterceptors,
    pub(super) tracer: Option<Tracer>,
}

impl SharedConsumer {
    pub(super) fn new(
        state: ConsumerState,
        network: NetworkClient,
        options: Arc<ConsumerOptions>,
        signals: Arc<ConsumerSignals>,
        listener: Option<Box<dyn AnyListener>>,
        interceptors: ConsumerInterceptors,
        tracer: Option<Tracer>,
    ) -> Arc<Self> {
        let shared = Arc::new(Self {
            state: state.into(),
            cursor_gate: CursorGate::closed(),
            network,
            options,
            signals,
            listener: listener.into(),
            is_wakeup_pending: false.into(),
            interceptors,
            tracer,
        });
        let weak = Arc::downgrade(&shared);
        shared.network.meter().add_sampler(move |_| {
            if let Some(shared) = weak.upgrade() {
                let wall_clock_ms = shared.network.runtime().wall_clock_ms();
                shared.with(|state| state.sample(wall_clock_ms));
            }
        });
        shared
    }

    /// Runs one call on the state at the present time, and wakes the driver if that leaves it work.
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut ConsumerState) -> T) -> T {
        let now = runtime::now();
        self.with_same_time(|state| {
            state.advance(now);
            call(state)
        })
    }

    /// [`with`](Self::with) for a call that follows another at once, and need not read the clock.
    pub(super) fn with_same_time<T>(&self, call: impl FnOnce(&mut ConsumerState) -> T) -> T {
        let mut state = lock(&self.state);
        if let count @ 1.. = self.cursor_gate.close() {
            state.follow_cursor(count);
        }
        let result = call(&mut state);
        let needs_step = state.needs_step();
        let log = state.take_log();
        drop(state);
        if needs_step {
            self.signals.driver.notify_one();
        }
        if !log.is_empty() {
            self.write_log(log);
        }
        result
    }

    #[cfg(test)]
    pub(super) fn is_locked(&self) -> bool {
        self.state.try_lock().is_err()
    }

    fn write_log(&self, log: Vec<LogLine>) {
        self.network.runtime().client().during(|| {
            for line in log {
                line.write(self.options.group_id.as_deref());
            }
        });
    }

    pub(super) fn commit_positions(&self) -> Commit {
        let (waiter, result) = oneshot::channel();
        self.with(|state| state.commit_positions(waiter));
        Commit {
            result,
            network: self.network.clone(),
        }
    }

    pub(super) fn commit_offsets(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Commit {
        let offsets = offsets
            .into_iter()
            .map(|(partition, offset)| (partition, offset.into()))
            .collect();
        let (waiter, result) = oneshot::channel();
        self.with(|state| state.commit_offsets(offsets, waiter));
        Commit {
            result,
            network: self.network.clone(),
        }
    }

    pub(super) fn seek(&self, partition: &TopicPartition, to: OffsetAndMetadata) -> Result<()> {
        not_negative("offset", to.offset)?;
        let start = StartPoint::At(FetchPosition::from(&to));
        self.with(|state| state.seek(&[partition], start))
    }

    /// `time` may be `EARLIEST` or `LATEST`.
    pub(super) fn seek_by_time<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        time: i64,
    ) -> Result<()> {
        let partitions = Vec::from_iter(partitions);
        let start = StartPoint::Time {
            time,
            cause: TimeLookupCause::Seek,
            log_end: None,
        };
        self.with(|state| state.seek(&partitions, start))
    }

    pub(super) fn set_paused<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        is_paused: bool,
    ) -> Result<()> {
        let partitions = Vec::from_iter(partitions);
        self.with(|state| state.set_paused(&partitions, is_paused))
    }

    pub(super) async fn position(&self, partition: &TopicPartition) -> Result<i64> {
        let deadline = self.network.api_deadline();
        loop {
            let changed = pin!(self.signals.state_changed.notified());
            if let Some(offset) = self.with(|state| state.position(partition))? {
                return Ok(offset);
            }
            if runtime::timeout_at(deadline, changed).await.is_none() {
                let last = self.with(|state| state.last_retried_failure());
                return Err(self.network.timed_out(
                    format_args!("cannot find the position of {partition}"),
                    last,
                ));
            }
        }
    }

    pub(super) async fn committed(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, OffsetAndMetadata>> {
        let network = &self.network;
        let group = self.options.require_group("committed")?;
        let coordinators = CoordinatorCache::default();
        let read = async |node| {
            present(
                network
                    .committed_offsets(node, group, Some(&partitions), true)
                    .await?,
            )
        };
        let attempt = || {
            network.at_coordinator(&coordinators, CoordinatorKind::Group, group, |node| {
                read(node)
            })
        };
        network
            .retry(
                network.api_deadline(),
                "cannot read the committed offsets",
                attempt,
            )
            .await
    }
}

/// The partitions that have a value, or the first error.
pub(super) fn present<T>(
    results: BTreeMap<TopicPartition, Result<Option<T>>>,
) -> Result<BTreeMap<TopicPartition, T>> {
    let mut values = BTreeMap::new();
    for (partition, result) in results {
        if let Some(value) = result? {
            values.insert(partition, value);
        }
    }
    Ok(values)
}

/// Negative numbers have special meanings on the wire.
pub(crate) fn not_negative(what: &str, number: i64) -> Result<i64> {
    if number < 0 {
        return Err(Error::new(
            ErrorKind::InvalidUse,
            format_args!("the {what} {number} is negative"),
        ));
    }
    Ok(number)
}
