//! Acks: which records of each partition are unfinished, how partitions share the caps on them, and
//! how a commit notes those that are finished out of order.

mod finished;
mod ledger;
mod shares;
mod window;

use std::fmt;

use self::ledger::AckStatus;
pub(super) use self::{
    finished::{FinishedOffsets, NoteOwner},
    ledger::{AckClaim, AckLedger, RunLabel},
    shares::SharedCap,
    window::AckWindow,
};

/// Stands for unfinished work on a record, or on a batch of them. Any task may complete it, in any
/// order.
///
/// A partition is committed up to its first record that is not [`done`](Self::done), with a note of
/// the later ones that are, which its next owner skips.
///
/// Dropping an ack is not success: the next `poll` fails with the offset to go back to, and its
/// partition pauses until you seek. A seek passes only the drops that `poll` has reported. An ack
/// from an earlier assignment of the partition changes no offset.
///
/// ```
/// use std::time::Duration;
/// use ottla::{Ack, Consumer, OffsetReset, OwnedRecord};
///
/// # #[tokio::main] async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::start(1).await?;
/// # let config = cluster.config().set("auto.offset.reset", "earliest");
/// # ottla::Producer::builder(&config).connect().await?.send("orders", ottla::Record::new("paid")).await?.await?;
/// let mut consumer = Consumer::builder(&config).group("billing").manual_acks().max_unfinished_records(1000).connect().await?;
/// consumer.subscribe(["orders"])?;
///
/// // As large as the cap, so the loop never waits for it.
/// let (queue, mut work) = tokio::sync::mpsc::channel::<(OwnedRecord, Ack)>(1000);
/// tokio::spawn(async move {
///     while let Some((record, ack)) = work.recv().await {
///         println!("storing {record:?}");
///         ack.done();
///     }
/// });
///
/// for job in consumer.poll(Duration::from_secs(30)).await?.with_acks()? {
///     queue.send(job).await.expect("the worker runs");
/// }
/// consumer.close().await // Waits for the open acks, and commits.
/// # }
/// ```
#[must_use = "no commit passes a record until its ack is done"]
pub struct Ack {
    /// The first stands apart, so that the ack of one record allocates nothing.
    first: Option<AckClaim>,
    others: Vec<AckClaim>,
}

impl Ack {
    /// The work is finished, and need never be repeated.
    pub fn done(self) {
        self.settle(AckStatus::Done);
    }

    /// Hands the work back undone, without the error that a drop causes. A drain then does not wait
    /// for it.
    ///
    /// It is for work not yet started when [`is_revoked`](Self::is_revoked). No commit passes the
    /// record, so on a partition that stays, seek back to it. After a seek past it, it counts as
    /// dropped.
    pub fn release(self) {
        self.settle(AckStatus::Released);
    }

    /// Whether the partition, or one of a batch's partitions, is on its way to another owner or has
    /// gone.
    pub fn is_revoked(&self) -> bool {
        self.first
            .iter()
            .chain(&self.others)
            .any(AckClaim::is_revoked)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.first.as_ref().is_some_and(AckClaim::is_draining)
    }

    pub(super) fn of(claims: impl IntoIterator<Item = AckClaim>) -> Self {
        let mut claims = claims.into_iter();
        Self {
            first: claims.next(),
            others: claims.collect(),
        }
    }

    fn settle(self, status: AckStatus) {
        for mut claim in self.first.into_iter().chain(self.others) {
            claim.settle(status);
        }
    }
}

impl fmt::Debug for Ack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ack")
            .field("is_revoked", &self.is_revoked())
            .finish_non_exhaustive()
    }
}
