//! The consumer: the application's side of it, the driver task, and the state that they share.
//!
//! The application's calls (`client`, `offsets`, `handle`, `listener`) and the `driver` take one
//! lock in `shared`, and change the machines under `state`. Those do no I/O: they leave actions in
//! the `context`, which the driver performs. `poll` decodes in `collector`, outside that lock.

mod acks;
mod action;
mod builder;
mod client;
mod collector;
mod context;
mod coordinator;
mod cursor_gate;
mod driver;
mod errors;
mod events;
mod fetcher;
mod handle;
mod interceptor;
mod lag;
mod listener;
mod offset_fetcher;
mod offsets;
mod options;
mod partitions;
mod records;
mod shared;
mod signals;
mod stalls;
mod state;
mod streams;
mod tails;
#[cfg(test)]
mod tests;
mod transactional;

pub use self::{
    acks::Ack,
    builder::{ConsumerBuilder, GroupProtocol},
    client::Consumer,
    events::{ConsumerEvent, Events, MemberState},
    handle::{Commit, ConsumerHandle},
    interceptor::ConsumerInterceptor,
    listener::{Rebalance, RebalanceListener},
    records::{AckedRecords, OwnedRecords, PartitionEof, Records, RecordsIter},
    streams::{PartitionStream, PartitionStreams},
};
pub(crate) use self::{
    builder::random_member_id,
    client::{check_topic_name, whole_name_regex},
    events::{EventSubscribers, LogLine},
    listener::{AnyListener, Callback},
    shared::not_negative,
    stalls::is_rebalance_wait,
    state::LogPosition,
};
pub use crate::fetch::{ConsumerRecord, OwnedRecord};
