//! The producer.
//!
//! # The way of a record
//!
//! 1. [`send`] encodes it into its partition's open batch in the [`accumulator`], on the caller's
//!    task. The caller gets a [`Delivery`], which shares one result with the rest of the batch.
//! 2. The batch is sealed when it is full, when `linger.ms` is over and its leader can take a
//!    request, or by a `flush`. It then belongs to the [`sender`].
//! 3. The sender has it compressed, gives it a sequence, sends it, and retries it until it is
//!    written, is refused, or has used up `delivery.timeout.ms`.
//! 4. The sender records the result under the lock, which frees the batch's share of
//!    `buffer.memory`, and wakes the deliveries. [`flush`] reports failures that no delivery has,
//!    and [`timeout`] explains where the time went.
//!
//! With a `transactional.id`, the [`transaction`] manager says which batches may go, and the sender
//! task performs its requests.
//!
//! # Tasks
//!
//! Each producer has one sender task, and up to four short-lived compression jobs. The accumulator,
//! the sender and the transaction manager are state machines without I/O or a clock.
//!
//! # Locks
//!
//! - The producer's lock, a `std` mutex, guards [`shared::ProducerState`]: the accumulator, the
//!   transaction manager and the failures to report. A send takes it once for a record, and the
//!   sender a few times for a step. It is never held across an await, nor during compression, a
//!   checksum or the application's partitioner. The network client's metadata lock and the buffer
//!   pool's may be taken under it, never the other way round.
//! - `line_for_room`, a fair async mutex, orders the sends that wait for `buffer.memory`. It is
//!   taken before the producer's lock.
//! - Each batch's list of wakers and the coordinator cache have a lock under which no other is
//!   taken.
//!
//! Sealed batches, sequences and connections belong to the sender task, and need no lock.

mod accumulator;
mod batch;
mod builder;
mod client;
mod delivery;
mod flush;
mod health;
mod identity;
mod interceptor;
mod options;
mod owned;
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

pub(crate) use self::record::Relay;
pub use self::{
    builder::{Acks, ProducerBuilder},
    client::Producer,
    delivery::{Delivery, RecordMetadata},
    interceptor::{OutgoingRecord, ProducerInterceptor},
    owned::{EncodedRecord, ProducerRecord},
    partitioner::{Partitioner, Partitioning},
    record::Record,
    timeout::{TimeoutCause, TimeoutReport, Wait},
    transaction::{PreparedTransaction, Transaction, TransactionOutcome},
};
