//! A rebalance listener with plain methods.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex},
    thread,
};

use tokio::sync::oneshot;

use crate::{
    consumer::{ConsumerBuilder, Rebalance, RebalanceListener},
    error::BoxError,
    runtime::lock,
    types::TopicPartition,
};

/// A [`RebalanceListener`] whose methods may block, and may call [`wait`](super::Blocking::wait).
/// The rules of that trait apply.
///
/// Each call runs on a thread of its own, not on the one that polls. So do not hold a lock during
/// `poll` that the listener takes.
///
/// ```
/// use ottla::blocking::{Blocking, BlockingListener};
/// use ottla::{BoxError, Rebalance};
///
/// struct CommitOnRevoke;
///
/// impl BlockingListener for CommitOnRevoke {
///     fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
///         Ok(rebalance.commit_sync().wait()?)
///     }
/// }
/// ```
pub trait BlockingListener: Send + 'static {
    /// See [`RebalanceListener::on_partitions_assigned`].
    fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        _ = rebalance;
        Ok(())
    }

    /// See [`RebalanceListener::on_partitions_revoked`].
    fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        _ = rebalance;
        Ok(())
    }

    /// See [`RebalanceListener::on_partitions_lost`].
    fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        _ = partitions;
        Ok(())
    }
}

impl ConsumerBuilder {
    /// As [`listener`](Self::listener), for one whose methods block. It needs the feature
    /// `blocking`.
    pub fn blocking_listener(self, listener: impl BlockingListener) -> Self {
        self.listener(ThreadedListener(Arc::new(Mutex::new(listener))))
    }
}

struct ThreadedListener<L>(Arc<Mutex<L>>);

impl<L: BlockingListener> ThreadedListener<L> {
    /// A thread of tokio's blocking pool would be inside the runtime, where `wait` is refused.
    async fn on_thread(
        &self,
        call: impl FnOnce(&mut L) -> Result<(), BoxError> + Send + 'static,
    ) -> Result<(), BoxError> {
        let (listener, (sender, outcome)) = (self.0.clone(), oneshot::channel());
        thread::Builder::new()
            .name("ottla-listener".into())
            .spawn(move || {
                // Nobody waits for the outcome if the consumer was dropped meanwhile.
                _ = sender.send(catch_unwind(AssertUnwindSafe(|| {
                    call(&mut lock(&listener))
                })));
            })?;
        // The consumer reports the panic as it does that of any listener.
        outcome.await?.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<L: BlockingListener> RebalanceListener for ThreadedListener<L> {
    async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        let rebalance = rebalance.duplicate();
        self.on_thread(move |listener| listener.on_partitions_assigned(&rebalance))
            .await
    }

    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        let rebalance = rebalance.duplicate();
        self.on_thread(move |listener| listener.on_partitions_revoked(&rebalance))
            .await
    }

    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        let partitions = partitions.to_vec();
        self.on_thread(move |listener| listener.on_partitions_lost(&partitions))
            .await
    }
}
