//! A native async client for Apache Kafka.
#![warn(missing_docs, missing_debug_implementations, clippy::disallowed_methods, clippy::disallowed_types)]

pub mod admin;
mod config;
mod consumer;
mod error;
#[cfg(any(fuzzing, all(test, feature = "tls")))]
pub mod fuzzing;
mod metrics;
mod network;
mod processor;
mod producer;
mod protocol;
mod record;
mod runtime;
mod security;
#[cfg(feature = "testing")]
pub mod testing;
mod typed;
mod types;

// Each module's root lists what it makes public.
pub use crate::{
    admin::{Admin, AdminBuilder},
    config::*,
    consumer::*,
    error::*,
    metrics::*,
    network::*,
    processor::*,
    producer::*,
    record::*,
    security::*,
    typed::*,
    types::*,
};
