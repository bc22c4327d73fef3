//! A handler of the exactly-once loop that has hooks.

use super::Output;
use crate::{
    consumer::Records,
    error::{BoxError, Error},
    processor::Verdict,
    types::TopicPartition,
};

/// A handler for [`ExactlyOnce::run_transform`](super::ExactlyOnce::run_transform) that keeps
/// something between transactions, or says what its errors mean. Its methods run one at a time.
///
/// Each call of [`transform`](Self::transform) is followed by `on_committed` or `on_aborted`,
/// unless the loop ends with an error first. Partitions come and go only between transactions.
///
/// ```
/// use ottla::{Error, Output, Record, Records, Transform};
///
/// /// Numbers its output from 1 in each run, without gaps.
/// struct Numbering {
///     committed: u64,
///     next: u64,
/// }
///
/// impl Transform for Numbering {
///     type Error = Error;
///
///     async fn transform(&mut self, records: &Records, output: &Output) -> Result<(), Error> {
///         for _ in records {
///             self.next += 1;
///             output.send("numbers", Record::new(&self.next.to_string())).await?;
///         }
///         Ok(())
///     }
///
///     fn on_committed(&mut self) {
///         self.committed = self.next;
///     }
///
///     fn on_aborted(&mut self, _: &Error) {
///         self.next = self.committed;
///     }
/// }
/// ```
pub trait Transform: Send {
    /// What its methods fail with. `anyhow::Error` will do.
    type Error: Into<BoxError>;

    /// Writes the output of one transaction. An error or a panic aborts it.
    fn transform(
        &mut self,
        records: &Records,
        output: &Output,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// What an error of [`transform`](Self::transform) means. The default is [`Verdict::Retry`].
    fn classify(&self, error: &Self::Error) -> Verdict {
        _ = error;
        Verdict::Retry
    }

    /// The last call's output, offsets and states are committed.
    fn on_committed(&mut self) {}

    /// Nothing of the last call counts, and its records will come again, here or at their next
    /// owner.
    fn on_aborted(&mut self, cause: &Error) {
        _ = cause;
    }

    /// These partitions are new, and none of their records has come yet. The list may be empty. An
    /// error ends the loop.
    fn on_partitions_assigned(
        &mut self,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        _ = partitions;
        async { Ok(()) }
    }

    /// These partitions were revoked or lost. An error ends the loop.
    fn on_partitions_revoked(
        &mut self,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        _ = partitions;
        async { Ok(()) }
    }
}
