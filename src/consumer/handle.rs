//! What other tasks may do with a consumer, and the result of a commit.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
};

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::{Events, MemberState, shared::SharedConsumer};
use crate::{
    error::{Error, ErrorKind, Result},
    health::ClientProbe,
    metrics::{Meter, Metrics},
    network::NetworkClient,
    types::{OffsetAndMetadata, TopicPartition},
};

/// Reaches a [`Consumer`](crate::Consumer) from any task. It does not keep the consumer open.
///
/// It commits only offsets that it is given, because only the loop that polls knows which records
/// are finished.
#[derive(Clone)]
pub struct ConsumerHandle(pub(super) Arc<SharedConsumer>);

impl ConsumerHandle {
    /// Makes the poll under way, or else the next, fail with [`ErrorKind::Wakeup`].
    pub fn wakeup(&self) {
        self.0.is_wakeup_pending.store(true, Relaxed);
        self.0.signals.poll_loop.wake();
    }

    /// See [`Consumer::pause`](crate::Consumer::pause).
    pub fn pause<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.0.set_paused(partitions, true)
    }

    /// See [`Consumer::resume`](crate::Consumer::resume).
    pub fn resume<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.0.set_paused(partitions, false)
    }

    /// See [`Consumer::commit_offsets_sync`](crate::Consumer::commit_offsets_sync).
    pub async fn commit_offsets_sync(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Result<()> {
        self.commit_offsets_async(offsets).await
    }

    /// See [`Consumer::commit_offsets_async`](crate::Consumer::commit_offsets_async).
    pub fn commit_offsets_async(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Commit {
        self.0.commit_offsets(offsets)
    }

    /// The partitions that the consumer holds, in order.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.0.with(|state| state.assignment())
    }

    /// Where the consumer stands with its group.
    pub fn member_state(&self) -> MemberState {
        self.0.with(|state| state.member_state())
    }

    /// Why the consumer makes no progress, with one error for each
    /// [stall](crate::ConsumerEvent::Stalled) that lasts now. It is empty while the consumer is
    /// healthy or idle.
    pub fn stalls(&self) -> Vec<Error> {
        self.0.with(|state| state.stalls())
    }

    /// Whether the consumer has once had its assignment, all of its topics, and a safe position in
    /// each partition.
    pub(crate) fn has_started(&self) -> bool {
        self.0.with(|state| state.has_started())
    }

    /// What the consumer does and heals by itself, from now on.
    pub fn events(&self) -> Events {
        self.0.with(|state| state.subscribe_to_events())
    }

    /// The consumer's figures at this moment.
    pub fn metrics(&self) -> Metrics {
        self.meter().snapshot()
    }

    pub(crate) fn meter(&self) -> &Meter {
        self.0.network.meter()
    }

    /// See [`Consumer::health_probe`](crate::Consumer::health_probe).
    pub fn health_probe(&self) -> ClientProbe {
        self.0.network.watch_reachability();
        let shared = self.0.clone();
        ClientProbe::new(move || {
            let unreachable = shared.network.unreachable();
            shared.with(|state| state.health(unreachable))
        })
    }

    pub(crate) fn network(&self) -> &NetworkClient {
        &self.0.network
    }

    /// See [`Consumer::process_span`](crate::Consumer::process_span).
    #[cfg(feature = "traces")]
    pub fn process_span<'a>(&self, record: impl Into<super::ConsumerRecord<'a>>) -> tracing::Span {
        match &self.0.tracer {
            Some(tracer) => tracer.process_span(std::iter::once(record.into())),
            None => tracing::Span::none(),
        }
    }
}

impl fmt::Debug for ConsumerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsumerHandle")
            .field("group", &self.0.options.group_id)
            .finish_non_exhaustive()
    }
}

/// A commit under way. Await it for the result; dropping it cancels nothing.
#[doc(alias = "OffsetCommitCallback", alias = "commit_callback")]
pub struct Commit {
    pub(super) result: oneshot::Receiver<Result<()>>,
    pub(super) network: NetworkClient,
}

impl Future for Commit {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.result.poll_unpin(cx).map(|result| match result {
            Ok(Err(error)) if error.kind() == ErrorKind::Timeout => {
                Err(self.network.explain(error))
            }
            Ok(result) => result,
            Err(_) => Err(Error::new(
                ErrorKind::Closed,
                "the consumer ended before the commit did",
            )
            .maybe_written(true)),
        })
    }
}

impl fmt::Debug for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commit").finish_non_exhaustive()
    }
}
