//! A native async client for Apache Kafka, on tokio.
//!
//! | To | Start at |
//! |---|---|
//! | Say where the cluster is, and how to log in | [`Config`] |
//! | Write records | [`Producer`], and [`Transaction`] |
//! | Read records in a loop of your own | [`Consumer`], and [`RebalanceListener`] |
//! | Read a topic as a queue | [`ShareConsumer`] |
//! | Read a part of a topic, and stop | [`TopicReader`] |
//! | Keep a compacted topic in memory | [`Table`] |
//! | Run a slow async handler on each record | [`Processor`] |
//! | Read, transform and write exactly once | [`ExactlyOnce`] |
//! | Manage topics and groups, or measure lag | [`admin`] |
//! | Decide what to do about a failure | [`Error`], and [`diagnosis`] |
//!
//! ```
//! use std::time::Duration;
//! use ottla::{Consumer, OffsetReset, Producer, Record};
//!
//! # #[tokio::main] async fn main() -> ottla::Result<()> {
//! # let cluster = ottla::testing::Cluster::start(1).await?;
//! # let servers = cluster.bootstrap_servers();
//! let config = ottla::Config::new(servers);
//!
//! let producer = Producer::builder(&config).connect().await?;
//! producer.send("orders", Record::new("paid").key("order-7")).await?;
//! producer.close().await?;
//!
//! let mut consumer = Consumer::builder(&config).group("billing").offset_reset(OffsetReset::Earliest).connect().await?;
//! consumer.subscribe(["orders"])?;
//! for record in &consumer.poll(Duration::from_secs(30)).await? {
//!     assert_eq!(record.value_as::<&str>()?, "paid");
//! }
//! consumer.commit_sync().await?;
//! consumer.close().await
//! # }
//! ```
//!
//! # Features
//!
//! | Feature | Default | Gives |
//! |---|---|---|
//! | `gzip`, `snappy`, `lz4`, `zstd` | yes | The codecs, for writing and reading. |
//! | `tls` | yes | TLS on rustls, with PEM and JKS stores. |
//! | `scram` | yes | SASL SCRAM. PLAIN and OAUTHBEARER need no feature. |
//! | `pkcs12` | | PKCS#12 stores and encrypted PEM keys. |
//! | `oidc` | | OAUTHBEARER tokens from an OAuth server, for a secret or an assertion. |
//! | `msk-iam` | | Logins to Amazon MSK with IAM. |
//! | `kerberos` | | SASL GSSAPI, with a keytab or a ticket cache. |
//! | `aws-lc-rs` | | More algorithms for TLS: P-521, and post-quantum key exchange. |
//! | `rustls-0-23` | | `Config::rustls_0_23`, which takes your own configuration of rustls. |
//! | `connector` | | `Connector`, your own way to open a stream to a broker. |
//! | `serde` | | `Json` keys and values. |
//! | `avro`, `protobuf`, `json-schema` | | The module `registry`: a schema registry, with that format. `registry` turns on all three. |
//! | `metrics` | | Export through the `metrics` crate. |
//! | `telemetry` | | Metrics pushed to brokers that ask for them (KIP-714). |
//! | `traces` | | `TracePropagator`, which carries a trace in records' headers, and `Consumer::process_span`. |
//! | `blocking` | | The module `blocking`: every client, for programs without async. |
//! | `testing` | | `testing::Cluster`, a cluster inside the process. |
//! | `cli` | | The `ottla` command. |
#![warn(
    missing_docs,
    missing_debug_implementations,
    clippy::disallowed_methods,
    clippy::disallowed_types
)]

pub mod admin;
#[cfg(feature = "blocking")]
pub mod blocking;
mod config;
mod consumer;
mod error;
mod fetch;
#[cfg(any(fuzzing, all(test, feature = "tls")))]
pub mod fuzzing;
mod group;
mod health;
mod interceptor;
mod log;
mod metrics;
mod network;
mod processor;
mod producer;
mod protocol;
mod reader;
mod record;
#[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
pub mod registry;
mod route;
mod runtime;
mod security;
mod share;
mod step_clock;
mod table;
#[cfg(feature = "testing")]
pub mod testing;
mod trace;
mod typed;
mod types;

pub mod assignor {
    //! How the leader of a classic group shares partitions out. Implement [`Assignor`] for a way of
    //! your own.

    pub use crate::group::assignor::*;
}

pub mod diagnosis {
    //! Why a cluster cannot be reached. Call [`diagnose`], or ask a timeout with
    //! [`Error::diagnosis`](crate::Error::diagnosis).

    pub use crate::{
        network::{Attempt, Diagnosis, Origin, diagnose},
        security::{Failure, Problem, Stage},
    };
}

#[cfg(feature = "connector")]
pub use crate::route::Connector;
#[cfg(feature = "traces")]
pub use crate::trace::{TraceHeaders, TracePropagator};
// Each module's root lists what it makes public.
pub use crate::{
    config::*,
    consumer::*,
    error::*,
    health::{ClientHealth, ClientProbe},
    metrics::*,
    processor::*,
    producer::*,
    reader::*,
    record::*,
    security::{SaslError, SaslLogin, SaslMechanism, Token, TokenProvider},
    share::*,
    table::*,
    typed::*,
    types::*,
};

/// The manual's code blocks are compiled with the other examples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/admin.md")]
    mod admin {}
    #[cfg(feature = "blocking")]
    #[doc = include_str!("../docs/blocking.md")]
    mod blocking {}
    #[doc = include_str!("../docs/configuration.md")]
    mod configuration {}
    #[doc = include_str!("../docs/consumer.md")]
    mod consumer {}
    #[doc = include_str!("../docs/guide.md")]
    mod guide {}
    #[doc = include_str!("../docs/metrics.md")]
    mod metrics {}
    #[doc = include_str!("../docs/observability.md")]
    mod observability {}
    #[doc = include_str!("../docs/processing.md")]
    mod processing {}
    #[doc = include_str!("../docs/producer.md")]
    mod producer {}
    #[doc = include_str!("../docs/reading.md")]
    mod reading {}
    #[cfg(feature = "avro")]
    #[doc = include_str!("../docs/registry.md")]
    mod registry {}
    #[doc = include_str!("../docs/share-groups.md")]
    mod share_groups {}
    #[doc = include_str!("../docs/testing.md")]
    mod testing {}
}
