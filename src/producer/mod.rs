//! The producer.
//!
//! A send encodes its record into an open batch of the [`accumulator`], under the one lock in [`shared`]. Sealed
//! batches pass to the [`sender`] task, which keeps a queue for each partition and a node for each leader.

mod accumulator;
mod batch;
mod builder;
mod client;
mod delivery;
mod flush;
mod identity;
mod options;
mod partitioner;
mod record;
mod send;
mod sender;
mod shared;
mod stalls;
#[cfg(test)]
mod tests;
mod timeout;
mod transaction;

pub use self::{
    builder::{Acks, ProducerBuilder},
    client::Producer,
    delivery::{Delivery, RecordMetadata},
    partitioner::{Partitioner, Partitioning},
    record::Record,
    timeout::{TimeoutCause, TimeoutReport, Wait},
    transaction::{PreparedTransaction, Transaction, TransactionOutcome},
};
