//! The share consumer (KIP-932): Kafka as a queue, in which a broker locks each record for one
//! member until that member acknowledges it.
//!
//! The application's calls (`client`, `ack`) and the `driver` take one lock in `shared`, and change
//! the machines under `state`, which do no I/O:
//!
//! - `member` is the place in the group, and says which partitions may be fetched.
//! - `fetcher` has a `session` with each leader, and `demand` says how much each may acquire.
//! - A session has a `ledger` for each partition, with the locks held and the acks on their way.
//!
//! A lock belongs to its session and not to the assignment, so a rebalance takes no record away.
//! `poll` decodes in `acquired`, outside the lock. A `ShareClaim` takes the lock when it is dropped,
//! so the state never holds one.

mod ack;
mod acquired;
mod builder;
mod client;
mod context;
mod demand;
mod driver;
mod fetcher;
mod handle;
mod ledger;
mod locks;
mod member;
mod options;
mod records;
mod requests;
mod session;
mod shared;
mod stalls;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use self::handle::ShareConsumerHandle;
pub use self::{
    ack::{AckOutcome, ShareAck},
    builder::ShareConsumerBuilder,
    client::ShareConsumer,
    records::{AckedShareRecords, ShareRecord, ShareRecords, ShareRecordsIter},
};
