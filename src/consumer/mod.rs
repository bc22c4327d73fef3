//! The consumer: the application's side of it, the driver task, and the state that they share.

mod acks;
mod builder;
mod client;
mod driver;
mod events;
mod handle;
mod listener;
mod offsets;
mod options;
mod record;
mod records;
mod shared;
mod state;
#[cfg(test)]
mod tests;
mod transactional;

pub use self::{
    acks::Ack,
    builder::{ConsumerBuilder, GroupProtocol},
    client::Consumer,
    events::{ConsumerEvent, Events, MemberState},
    handle::{Commit, ConsumerHandle},
    listener::{Rebalance, RebalanceListener},
    record::{ConsumerRecord, OwnedRecord},
    records::{AckedRecords, OwnedRecords, Records, RecordsIter},
};
