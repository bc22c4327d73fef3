//! The producer.
//!
//! A send encodes its record into an open batch of the [`accumulator`], under the one lock in [`shared`]. Sealed
//! batches pass to the [`sender`] task, which keeps a [`queue`] for each partition and a [`broker`] for each leader.

mod accumulator;
mod attempt;
mod batch;
mod broker;
mod budget;
mod builder;
mod client;
mod compress;
mod delivery;
mod explain;
mod flush;
mod identity;
mod options;
mod partitioner;
mod queue;
mod ready_set;
mod record;
mod sender;
mod shared;
mod stalls;
#[cfg(test)]
mod tests;
mod transaction;

pub use self::{
    builder::{Acks, ProducerBuilder},
    client::Producer,
    delivery::{Delivery, RecordMetadata},
    explain::{TimeoutCause, TimeoutReport, Wait},
    partitioner::{Partitioner, Partitioning},
    record::Record,
    transaction::{PreparedTransaction, Transaction, TransactionOutcome},
};
