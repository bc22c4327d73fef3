//! What each client counts, and the snapshot of it that users read.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::types::Role;

macro_rules! metrics {
    ($($variant:ident $kind:ident $name:literal [$($role:ident),+] $meaning:literal;)*) => {
        /// One figure of a client. Counters only grow, so a rate or a mean is a ratio of two
        /// differences.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Metric {
            $(#[doc = $meaning] $variant,)*
        }

        const TABLE: &[MetricDefinition] = &[$(
            MetricDefinition { metric: Metric::$variant, kind: MetricKind::$kind, name: $name, roles: &[$(Role::$role),+], meaning: $meaning },
        )*];
    };
}

metrics! {
    Requests Counter "ottla_requests_total" [Producer, Consumer, Admin] "Requests answered.";
    RequestMicros Counter "ottla_request_microseconds_total" [Producer, Consumer, Admin]
        "Time from writing those requests to their replies. A fetch includes its wait for records.";
    RequestTimeouts Counter "ottla_request_timeouts_total" [Producer, Consumer, Admin] "Requests that got no reply in time.";
    BytesSent Counter "ottla_sent_bytes_total" [Producer, Consumer, Admin] "Bytes of requests written.";
    BytesReceived Counter "ottla_received_bytes_total" [Producer, Consumer, Admin] "Bytes of replies read.";
    ConnectionsOpened Counter "ottla_connections_opened_total" [Producer, Consumer, Admin] "Connections that became ready.";
    ConnectionFailures Counter "ottla_connection_failures_total" [Producer, Consumer, Admin]
        "Connections that could not be made, or broke.";
    ThrottleMicros Counter "ottla_throttle_microseconds_total" [Producer, Consumer, Admin]
        "Time for which brokers held the client back to enforce a quota.";
    MetadataRefreshes Counter "ottla_metadata_refreshes_total" [Producer, Consumer, Admin] "Metadata replies taken in.";
    BufferBytes Gauge "ottla_buffer_bytes" [Producer, Consumer] "Bytes of the client's memory budget in use.";

    RecordsWritten Counter "ottla_records_written_total" [Producer] "Records that a broker acknowledged.";
    RecordsFailed Counter "ottla_records_failed_total" [Producer] "Records that were accepted and then failed.";
    BatchesWritten Counter "ottla_batches_written_total" [Producer] "Batches that a broker acknowledged.";
    BatchBytes Counter "ottla_batch_bytes_total" [Producer] "Size of those batches as sent.";
    BatchUncompressedBytes Counter "ottla_batch_uncompressed_bytes_total" [Producer] "Size of those batches before compression.";
    BatchRetries Counter "ottla_batch_retries_total" [Producer] "Times that a batch was sent again.";
    BufferWaitMicros Counter "ottla_buffer_wait_microseconds_total" [Producer] "Time that sends waited for room in the buffer.";
    TransactionsCommitted Counter "ottla_transactions_committed_total" [Producer] "Transactions committed.";
    TransactionsAborted Counter "ottla_transactions_aborted_total" [Producer] "Transactions aborted.";

    RecordsPolled Counter "ottla_records_polled_total" [Consumer] "Records handed to the application.";
    Polls Counter "ottla_polls_total" [Consumer] "Calls of poll.";
    BetweenPollsMicros Counter "ottla_between_polls_microseconds_total" [Consumer] "Time that the application spent between polls.";
    LongestBetweenPollsMicros Gauge "ottla_between_polls_max_microseconds" [Consumer] "The longest time between two polls.";
    Lag Gauge "ottla_lag_records" [Consumer] "Offsets between the positions and the ends of the assigned partitions, summed. With acks on it counts from the first unfinished records.";
    AssignedPartitions Gauge "ottla_assigned_partitions" [Consumer] "Partitions assigned now.";
    Rebalances Counter "ottla_rebalances_total" [Consumer] "Assignments received from the group.";
    PartitionsLost Counter "ottla_partitions_lost_total" [Consumer] "Partitions lost without an orderly revoke.";
    Commits Counter "ottla_commits_total" [Consumer] "Offset commits that succeeded.";
    CommitFailures Counter "ottla_commit_failures_total" [Consumer] "Offset commits that failed for good.";
    OffsetResets Counter "ottla_offset_resets_total" [Consumer] "Times that a position was set by the reset policy.";
    Stalls Gauge "ottla_stalls" [Consumer] "Topics, and parts of the work with the group, that are stalled now.";
}

struct MetricDefinition {
    metric: Metric,
    kind: MetricKind,
    name: &'static str,
    roles: &'static [Role],
    meaning: &'static str,
}

#[derive(PartialEq)]
enum MetricKind {
    Counter,
    Gauge,
}

impl Metric {
    /// The name under which the `metrics` feature exports it.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].name
    }

    /// What it measures.
    pub fn description(self) -> &'static str {
        TABLE[self as usize].meaning
    }

    /// Whether it only grows. If not, it is a gauge.
    pub fn is_counter(self) -> bool {
        TABLE[self as usize].kind == MetricKind::Counter
    }
}

/// A client's figures at one moment.
#[derive(Clone)]
#[doc(alias = "Statistics")]
pub struct Metrics {
    role: Role,
    values: [u64; TABLE.len()],
}

impl Metrics {
    /// One figure; 0 if this kind of client does not keep it.
    pub fn get(&self, metric: Metric) -> u64 {
        self.values[metric as usize]
    }

    /// Every figure that this kind of client keeps.
    pub fn iter(&self) -> impl Iterator<Item = (Metric, u64)> + '_ {
        TABLE
            .iter()
            .filter(|row| row.roles.contains(&self.role))
            .map(|row| (row.metric, self.get(row.metric)))
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// Where a client's tasks count. Update it per batch or request, never per record.
#[derive(Clone)]
pub(crate) struct Meter(Arc<MeterCells>);

struct MeterCells {
    role: Role,
    values: [AtomicU64; TABLE.len()],
    #[cfg(feature = "metrics")]
    exported: [export::SeriesHandle; TABLE.len()],
}

impl Meter {
    pub(crate) fn new(role: Role, _client_id: &str) -> Self {
        Self(Arc::new(MeterCells {
            role,
            values: std::array::from_fn(|_| AtomicU64::new(0)),
            #[cfg(feature = "metrics")]
            exported: std::array::from_fn(|index| {
                export::SeriesHandle::register(&TABLE[index], role, _client_id)
            }),
        }))
    }

    pub(crate) fn add(&self, counter: Metric, amount: usize) {
        self.0.values[counter as usize].fetch_add(amount as u64, Relaxed);
        #[cfg(feature = "metrics")]
        self.0.exported[counter as usize].moved(0, amount as u64);
    }

    pub(crate) fn add_time(&self, counter: Metric, time: Duration) {
        self.add(counter, time.as_micros() as usize);
    }

    pub(crate) fn set(&self, gauge: Metric, value: u64) {
        let _before = self.0.values[gauge as usize].swap(value, Relaxed);
        #[cfg(feature = "metrics")]
        self.0.exported[gauge as usize].moved(_before, value);
    }

    pub(crate) fn snapshot(&self) -> Metrics {
        Metrics {
            role: self.0.role,
            values: std::array::from_fn(|index| self.0.values[index].load(Relaxed)),
        }
    }
}

/// Mirrors each change to the recorder of the `metrics` crate, so that no task has to copy
/// snapshots.
#[cfg(feature = "metrics")]
mod export {
    use super::{MeterCells, Metric, MetricDefinition, MetricKind, Relaxed, Role};

    /// Clients with one role and client id share a series. Each adds its changes, so the series is
    /// their sum.
    pub(super) enum SeriesHandle {
        Counter(metrics::Counter),
        Sum(metrics::Gauge),
        /// A sum of maximums would mean nothing.
        Latest(metrics::Gauge),
        Unused,
    }

    impl SeriesHandle {
        pub(super) fn register(row: &MetricDefinition, role: Role, client_id: &str) -> Self {
            if !row.roles.contains(&role) {
                return Self::Unused;
            }
            let labels = [
                ("role", format!("{role:?}").to_lowercase()),
                ("client_id", client_id.to_owned()),
            ];
            if row.kind == MetricKind::Counter {
                metrics::describe_counter!(row.name, row.meaning);
                return Self::Counter(metrics::counter!(row.name, &labels));
            }
            metrics::describe_gauge!(row.name, row.meaning);
            let gauge = metrics::gauge!(row.name, &labels);
            if row.metric == Metric::LongestBetweenPollsMicros {
                Self::Latest(gauge)
            } else {
                Self::Sum(gauge)
            }
        }

        pub(super) fn moved(&self, from: u64, to: u64) {
            match self {
                _ if from == to => {}
                Self::Counter(counter) => counter.increment(to.saturating_sub(from)),
                Self::Sum(gauge) => gauge.increment(to as f64 - from as f64),
                Self::Latest(gauge) => gauge.set(to as f64),
                Self::Unused => {}
            }
        }
    }

    impl Drop for MeterCells {
        /// A client that is gone holds no memory and has no lag.
        fn drop(&mut self) {
            for (handle, value) in self.exported.iter().zip(&self.values) {
                if let SeriesHandle::Sum(_) = handle {
                    handle.moved(value.load(Relaxed), 0);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_observability_page_lists_every_metric() {
        let page = include_str!("../docs/observability.md");
        let rows = TABLE.iter().map(
            |MetricDefinition {
                 metric,
                 name,
                 roles,
                 meaning,
                 ..
             }| {
                let clients = if roles.len() == 3 {
                    "all".to_owned()
                } else {
                    format!("{roles:?}").to_lowercase()
                };
                format!(
                    "| `{metric:?}` | `{name}` | {} | {meaning} |\n",
                    clients.trim_matches(['[', ']'])
                )
            },
        );
        let table: String = rows.collect();
        assert!(
            page.contains(&format!("|---|\n{table}\n")),
            "docs/observability.md should have these rows:\n{table}"
        );
    }
}
