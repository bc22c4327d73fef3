//! What a consumer, its handles, its listener and its driver share.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, Mutex, atomic::AtomicBool},
};

use tokio::sync::{Notify, oneshot};

use super::{
    Commit,
    listener::AnyListener,
    options::Options,
    state::{Offsets, Position, Start, State},
};
use crate::{
    error::{Error, ErrorKind, Result},
    network::{CoordinatorKind, NetworkClient},
    runtime::{self, lock},
    types::{OffsetAndMetadata, TopicPartition},
};

pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    pub(super) network: NetworkClient,
    pub(super) options: Arc<Options>,
    pub(super) signals: Arc<Signals>,
    /// Empty while a callback runs, or if there is no listener.
    pub(super) listener: Mutex<Option<Box<dyn AnyListener>>>,
    pub(super) wakeup: AtomicBool,
}

#[derive(Default)]
pub(super) struct Signals {
    /// The driver has something to act on.
    pub(super) driver: Notify,
    /// What a call of the application waits for may have come.
    pub(super) application: Notify,
}

impl Shared {
    pub(super) fn new(
        state: State,
        network: NetworkClient,
        options: Arc<Options>,
        signals: Arc<Signals>,
        listener: Option<Box<dyn AnyListener>>,
    ) -> Self {
        Self {
            state: state.into(),
            network,
            options,
            signals,
            listener: listener.into(),
            wakeup: false.into(),
        }
    }

    /// Runs one call of the application on the state, and wakes the driver if that gave it work.
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let now = runtime::now();
        let mut state = lock(&self.state);
        state.advance(now);
        let outcome = call(&mut state);
        let needs_step = std::mem::take(&mut state.common.cx.needs_step);
        drop(state);
        if needs_step {
            self.signals.driver.notify_one();
        }
        outcome
    }

    pub(super) fn commit_positions(&self) -> Commit {
        self.commit(None)
    }

    pub(super) fn commit_offsets(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Commit {
        self.commit(Some(
            offsets
                .into_iter()
                .map(|(partition, offset)| (partition, offset.into()))
                .collect(),
        ))
    }

    fn commit(&self, offsets: Option<Offsets>) -> Commit {
        let (waiter, outcome) = oneshot::channel();
        self.with(|state| state.commit(offsets, waiter));
        Commit {
            outcome,
            network: self.network.clone(),
        }
    }

    pub(super) fn seek(&self, partition: &TopicPartition, to: OffsetAndMetadata) -> Result<()> {
        let position = Position {
            offset: not_negative("offset", to.offset)?,
            epoch: to.leader_epoch,
        };
        self.with(|state| state.seek(&[partition], Start::At(position)))
    }

    /// `time` may be `EARLIEST` or `LATEST`.
    pub(super) fn seek_by_time<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        time: i64,
    ) -> Result<()> {
        let partitions = Vec::from_iter(partitions);
        self.with(|state| {
            state.seek(
                &partitions,
                Start::Time {
                    time,
                    reset_from: None,
                    end: None,
                },
            )
        })
    }

    pub(super) fn set_paused<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        paused: bool,
    ) -> Result<()> {
        let partitions = Vec::from_iter(partitions);
        self.with(|state| state.set_paused(&partitions, paused))
    }

    pub(super) async fn position(&self, partition: &TopicPartition) -> Result<i64> {
        let deadline = self.network.api_deadline();
        loop {
            let changed = pin!(self.signals.application.notified());
            if let Some(offset) = self.with(|state| state.position(partition))? {
                return Ok(offset);
            }
            if runtime::timeout_at(deadline, changed).await.is_none() {
                let last = self.with(|state| state.common.cx.last_failure.clone());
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
        let (network, group) = (&self.network, self.options.group("committed")?);
        let attempt = || async {
            let coordinator = network
                .find_coordinator(CoordinatorKind::Group, group)
                .await?;
            let outcomes = network
                .committed_offsets(coordinator, group, Some(&partitions), true)
                .await?;
            present(outcomes)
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
    outcomes: BTreeMap<TopicPartition, Result<Option<T>>>,
) -> Result<BTreeMap<TopicPartition, T>> {
    outcomes
        .into_iter()
        .filter_map(|(partition, outcome)| Some(outcome.transpose()?.map(|it| (partition, it))))
        .collect()
}

/// Negative numbers have special meanings on the wire.
pub(super) fn not_negative(what: &str, number: i64) -> Result<i64> {
    let negative = || {
        Error::new(
            ErrorKind::InvalidUse,
            format_args!("the {what} {number} is negative"),
        )
    };
    (number >= 0).then_some(number).ok_or_else(negative)
}
