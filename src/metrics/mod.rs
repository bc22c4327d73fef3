//! What each client counts and times, and the snapshot of it that users read.
//!
//! A client's tasks write to its [`Meter`], once for a batch or a request. Gauges that would be
//! costly to keep current, such as the lag of each partition, come from samplers, which run for a
//! snapshot and every few seconds for the export.
//!
//! A meter's lock guards only its lists, and comes last: no sampler runs under it.

mod catalog;
#[cfg(feature = "metrics")]
mod export;
mod histogram;
mod meter;
#[cfg(not(feature = "metrics"))]
mod no_export;
mod snapshot;

pub(crate) use self::meter::{BrokerMeter, Meter, MetricsDetail};
#[cfg(not(feature = "metrics"))]
use self::no_export as export;
pub use self::{
    catalog::{Metric, Timing},
    histogram::Histogram,
    snapshot::{BrokerMetrics, Metrics, PartitionMetrics, TopicMetrics},
};
