//! The application's callbacks for partitions that come and go, and the task that runs one.

use std::{collections::BTreeMap, fmt, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    coordinator::ListenerCall,
    shared::{SharedConsumer, not_negative},
};
use crate::{
    error::{BoxError, Error, Result},
    network::{EARLIEST, LATEST},
    runtime::{AbortOnDrop, lock},
    types::{GroupMetadata, OffsetAndMetadata, TopicPartition},
};

/// Hears of the partitions that a group gives to a consumer and takes from it. Write the methods as
/// `async fn`.
///
/// A callback starts only inside `poll`, `unsubscribe` or `close`, and one at a time. No records
/// are handed out until it ends, while heartbeats go on. It may take up to `max.poll.interval.ms`.
/// Its error or panic comes out of that call, and the rebalance completes all the same.
///
/// ```
/// use ottla::{BoxError, Rebalance, RebalanceListener};
///
/// struct CommitOnRevoke;
///
/// impl RebalanceListener for CommitOnRevoke {
///     async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
///         Ok(rebalance.commit_sync().await?)
///     }
/// }
/// ```
#[doc(alias = "ConsumerRebalanceListener", alias = "ConsumerContext")]
pub trait RebalanceListener: Send + 'static {
    /// These partitions are new, and nothing of them has been fetched: this is the place to seek.
    /// It is called after every rebalance, with an empty list if that added none.
    #[doc(alias = "onPartitionsAssigned", alias = "post_rebalance")]
    fn on_partitions_assigned(
        &mut self,
        rebalance: &Rebalance,
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        _ = rebalance;
        async { Ok(()) }
    }

    /// These partitions are about to go. They deliver no more records, and nobody else gets them
    /// before this ends: this is the place to finish their work and commit.
    #[doc(alias = "onPartitionsRevoked", alias = "pre_rebalance")]
    fn on_partitions_revoked(
        &mut self,
        rebalance: &Rebalance,
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        _ = rebalance;
        async { Ok(()) }
    }

    /// These partitions may already have another owner, so they can no longer be committed.
    #[doc(alias = "onPartitionsLost")]
    fn on_partitions_lost(
        &mut self,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        _ = partitions;
        async { Ok(()) }
    }
}

/// What a callback of the [`RebalanceListener`] can do. Each method works as
/// [`Consumer`](crate::Consumer)'s of the same name.
pub struct Rebalance {
    partitions: Vec<TopicPartition>,
    shared: Arc<SharedConsumer>,
}

impl Rebalance {
    /// For a callback on another thread. It is not `Clone`, so that applications cannot keep one.
    #[cfg(feature = "blocking")]
    pub(crate) fn duplicate(&self) -> Self {
        Self {
            partitions: self.partitions.clone(),
            shared: self.shared.clone(),
        }
    }

    /// The partitions that this call is about, in order.
    pub fn partitions(&self) -> &[TopicPartition] {
        &self.partitions
    }

    /// Commits every record that `poll` has returned, of all partitions. Cancel-safe.
    pub async fn commit_sync(&self) -> Result<()> {
        self.shared.commit_positions().await
    }

    /// Commits these offsets. Cancel-safe.
    pub async fn commit_offsets_sync(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, impl Into<OffsetAndMetadata>)>,
    ) -> Result<()> {
        self.shared.commit_offsets(offsets).await
    }

    /// Makes `offset` the partition's next record.
    pub fn seek(
        &self,
        partition: &TopicPartition,
        offset: impl Into<OffsetAndMetadata>,
    ) -> Result<()> {
        self.shared.seek(partition, offset.into())
    }

    /// Seeks to the oldest record.
    pub fn seek_to_beginning<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.seek_by_time(partitions, EARLIEST)
    }

    /// Seeks past the newest record.
    pub fn seek_to_end<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.seek_by_time(partitions, LATEST)
    }

    /// Seeks to the first record at or after `timestamp`, or else to the end.
    pub fn seek_to_timestamp<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        timestamp: i64,
    ) -> Result<()> {
        self.shared
            .seek_by_time(partitions, not_negative("timestamp", timestamp)?)
    }

    /// Hands out no records of these partitions until they are resumed.
    pub fn pause<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.set_paused(partitions, true)
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<()> {
        self.shared.set_paused(partitions, false)
    }

    /// The offset from which `poll` goes on. Cancel-safe.
    pub async fn position(&self, partition: &TopicPartition) -> Result<i64> {
        self.shared.position(partition).await
    }

    /// Asks for the group's offsets. Cancel-safe.
    pub async fn committed<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, OffsetAndMetadata>> {
        self.shared
            .committed(partitions.into_iter().cloned().collect())
            .await
    }

    /// The member's place in its group, for sending offsets in a transaction.
    pub fn group_metadata(&self) -> GroupMetadata {
        self.shared.with(|state| state.group_metadata())
    }
}

impl fmt::Debug for Rebalance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rebalance")
            .field("partitions", &self.partitions)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Callback {
    Assigned,
    Revoked,
    Lost,
}

/// A [`RebalanceListener`] of any type.
pub(crate) trait AnyListener: Send {
    fn call<'a>(
        &'a mut self,
        callback: Callback,
        rebalance: &'a Rebalance,
    ) -> BoxFuture<'a, Result<(), BoxError>>;
}

impl<L: RebalanceListener> AnyListener for L {
    fn call<'a>(
        &'a mut self,
        callback: Callback,
        rebalance: &'a Rebalance,
    ) -> BoxFuture<'a, Result<(), BoxError>> {
        Box::pin(async move {
            match callback {
                Callback::Assigned => self.on_partitions_assigned(rebalance).await,
                Callback::Revoked => self.on_partitions_revoked(rebalance).await,
                Callback::Lost => self.on_partitions_lost(&rebalance.partitions).await,
            }
        })
    }
}

/// Runs the callback in a task of its own. Were it part of the poll's future, a `select!` that put
/// the poll aside would leave it stopped, perhaps with a lock that another arm wants.
pub(super) fn start(
    shared: &Arc<SharedConsumer>,
    ListenerCall {
        callback,
        partitions,
    }: ListenerCall,
) -> Option<AbortOnDrop<()>> {
    let Some(mut listener) = lock(&shared.listener).take() else {
        shared.with(|state| state.finish_callback(Ok(())));
        return None;
    };
    let rebalance = Rebalance {
        partitions,
        shared: shared.clone(),
    };
    let name = match callback {
        Callback::Assigned => "the listener's on_partitions_assigned",
        Callback::Revoked => "the listener's on_partitions_revoked",
        Callback::Lost => "the listener's on_partitions_lost",
    };
    Some(AbortOnDrop(shared.network.runtime().spawn(async move {
        let result = match AssertUnwindSafe(listener.call(callback, &rebalance))
            .catch_unwind()
            .await
        {
            Ok(result) => result.map_err(|cause| Error::from_application(name, cause)),
            Err(panic) => Err(Error::from_panic(name, &*panic)),
        };
        *lock(&rebalance.shared.listener) = Some(listener);
        rebalance.shared.with(|state| state.finish_callback(result));
    })))
}
