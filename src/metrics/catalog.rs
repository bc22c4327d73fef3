//! Every figure that a client keeps: its name, its kind, and which clients have it.

use crate::types::Role;

macro_rules! metrics {
    ($($variant:ident $kind:ident $name:literal [$($keeper:ident),+] $(by $breakdown:ident)? $meaning:literal;)*) => {
        /// One figure of a client. Counters only grow, so a rate or a mean is a ratio of two
        /// differences.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Metric {
            $(#[doc = $meaning] $variant,)*
        }

        pub(super) const METRICS: &[MetricDefinition] = &[$(MetricDefinition {
            metric: Metric::$variant,
            kind: MetricKind::$kind,
            name: $name,
            keepers: &[$(Keeper::$keeper),+],
            breakdowns: &[$(Breakdown::$breakdown)?],
            meaning: $meaning,
        },)*];
    };
}

macro_rules! timings {
    ($($variant:ident $name:literal [$($keeper:ident),+] $meaning:literal;)*) => {
        /// A time of which a client keeps a [`Histogram`](super::Histogram).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Timing {
            $(#[doc = $meaning] $variant,)*
        }

        pub(super) const TIMINGS: &[TimingDefinition] = &[$(TimingDefinition {
            timing: Timing::$variant,
            name: $name,
            keepers: &[$(Keeper::$keeper),+],
            meaning: $meaning,
        },)*];
    };
}

// Programs may have cast a variant to a number, so new rows go last.
metrics! {
    Requests Counter "ottla_requests_total" [Producer, Consumer, Admin] by Broker "Requests answered.";
    RequestMicros Counter "ottla_request_microseconds_total" [Producer, Consumer, Admin]
        "Time from writing those requests to their replies. A fetch includes its wait for records.";
    RequestTimeouts Counter "ottla_request_timeouts_total" [Producer, Consumer, Admin] by Broker "Requests that got no reply in time.";
    BytesSent Counter "ottla_sent_bytes_total" [Producer, Consumer, Admin] by Broker "Bytes of requests written.";
    BytesReceived Counter "ottla_received_bytes_total" [Producer, Consumer, Admin] by Broker "Bytes of replies read.";
    ConnectionsOpened Counter "ottla_connections_opened_total" [Producer, Consumer, Admin] by Broker "Connections that became ready.";
    ConnectionFailures Counter "ottla_connection_failures_total" [Producer, Consumer, Admin] by Broker
        "Connections that could not be made, or broke.";
    ThrottleMicros Counter "ottla_throttle_microseconds_total" [Producer, Consumer, Admin] by Broker
        "Time for which brokers held the client back to enforce a quota.";
    MetadataRefreshes Counter "ottla_metadata_refreshes_total" [Producer, Consumer, Admin] "Metadata replies taken in.";
    BufferBytes Gauge "ottla_buffer_bytes" [Producer, Consumer, Share] "Bytes of the client's memory budget in use.";

    RecordsWritten Counter "ottla_records_written_total" [Producer] by Topic "Records that a broker acknowledged.";
    RecordsFailed Counter "ottla_records_failed_total" [Producer] by Topic "Records that were accepted and then failed.";
    BatchesWritten Counter "ottla_batches_written_total" [Producer] "Batches that a broker acknowledged.";
    BatchBytes Counter "ottla_batch_bytes_total" [Producer] by Topic "Size of those batches as sent.";
    BatchUncompressedBytes Counter "ottla_batch_uncompressed_bytes_total" [Producer] "Size of those batches before compression.";
    BatchRetries Counter "ottla_batch_retries_total" [Producer] "Times that a batch was sent again.";
    BufferWaitMicros Counter "ottla_buffer_wait_microseconds_total" [Producer] "Time that sends waited for room in the buffer.";
    TransactionsCommitted Counter "ottla_transactions_committed_total" [Producer] "Transactions committed.";
    TransactionsAborted Counter "ottla_transactions_aborted_total" [Producer] "Transactions aborted.";

    RecordsPolled Counter "ottla_records_polled_total" [Consumer, Share] "Records handed to the application.";
    Polls Counter "ottla_polls_total" [Consumer, Share] "Calls of poll.";
    BetweenPollsMicros Counter "ottla_between_polls_microseconds_total" [Consumer] "Time that the application spent between polls.";
    LongestBetweenPollsMicros Peak "ottla_between_polls_max_microseconds" [Consumer] "The longest time between two polls.";
    Lag Gauge "ottla_lag_records" [Consumer] "Offsets between the positions and the ends of the assigned partitions, summed. With acks on, and in the exactly-once loop, it counts from the first unfinished records.";
    AssignedPartitions Gauge "ottla_assigned_partitions" [Consumer, Share] "Partitions assigned now.";
    Rebalances Counter "ottla_rebalances_total" [Consumer, Share] "Assignments received from the group.";
    PartitionsLost Counter "ottla_partitions_lost_total" [Consumer] "Partitions lost without an orderly revoke.";
    Commits Counter "ottla_commits_total" [Consumer] "Offset commits that succeeded.";
    CommitFailures Counter "ottla_commit_failures_total" [Consumer] "Offset commits that failed for good.";
    OffsetResets Counter "ottla_offset_resets_total" [Consumer] "Times that a position was set by the reset policy.";
    Stalls Gauge "ottla_stalls" [Consumer, Share] "Topics, and parts of the work with the group, that are stalled now.";

    Brokers Reading "ottla_brokers" [Producer, Consumer, Admin] "Brokers that the cluster last listed.";
    InterceptorPanics Counter "ottla_interceptor_panics_total" [Producer, Consumer, Share] "Calls of an interceptor or a trace propagator that panicked.";
    BatchErrors Counter "ottla_batch_errors_total" [Producer] by Topic "Attempts to write a batch that failed, whether it was then sent again or not.";
    FetchedBytes Counter "ottla_fetched_bytes_total" [Consumer, Share] by Topic "Bytes of record batches fetched.";
    FetchErrors Counter "ottla_fetch_errors_total" [Consumer, Share] by Topic "Errors that fetch replies gave for single partitions.";
    LagSeconds Reading "ottla_lag_seconds" [Consumer] "The age of the oldest unfinished record in any assigned partition.";

    HandlerRetries Counter "ottla_processor_retries_total" [Processor] "Retries of a failed call, other than those that wait for an outage. For the exactly-once loop, aborted transactions.";
    RecordsDelayed Counter "ottla_processor_delayed_records_total" [Processor] "Times that a record went to a retry topic.";
    RecordsSkipped Counter "ottla_processor_skipped_records_total" [Processor] "Records that were skipped after their last retry.";
    DeadLetters Counter "ottla_processor_dead_letters_total" [Processor] "Records that went to the dead-letter topic.";
    Outages Counter "ottla_processor_outages_total" [Processor] "Outages of the handler's dependency that have begun.";
    InOutage Gauge "ottla_processor_in_outage" [Processor] "1 while records wait for the end of an outage.";
    Paused Gauge "ottla_processor_paused" [Processor] "1 while a handle has paused the processor.";
    RunningCalls Gauge "ottla_processor_running_calls" [Processor] "Calls of the handler that are under way, or wait for a retry.";
    LongestCallMicros Reading "ottla_processor_longest_call_microseconds" [Processor] "For how long the oldest of those has run.";

    RecordsAccepted Counter "ottla_share_accepted_records_total" [Share] "Records whose accept a broker has confirmed.";
    RecordsReleased Counter "ottla_share_released_records_total" [Share] "Records whose release a broker has confirmed.";
    RecordsRejected Counter "ottla_share_rejected_records_total" [Share] "Records whose reject a broker has confirmed.";
    RecordsRedelivered Counter "ottla_share_redelivered_records_total" [Share] "Records handed to the application with a delivery count above 1.";
    LocksRenewed Counter "ottla_share_locks_renewed_total" [Share] "Times that a record's lock was renewed.";
    LocksLost Counter "ottla_share_locks_lost_total" [Share] "Records whose lock was lost, or whose ack was not confirmed.";
    LockedRecords Gauge "ottla_share_locked_records" [Share] "Records that are acquired and not yet settled.";
}

timings! {
    Request "ottla_request_seconds" [Producer, Consumer, Admin] "From writing a request to its reply. A fetch includes its wait for records.";
    Throttle "ottla_throttle_seconds" [Producer, Consumer, Admin] "The wait that a reply asked for, to enforce a quota. Replies that ask for none are left out.";
    Delivery "ottla_delivery_seconds" [Producer] "From a send to its acknowledgement, for the oldest record of each batch.";
    Queue "ottla_queue_seconds" [Producer] "The part of that in which the batch was in no request.";
    Commit "ottla_commit_seconds" [Consumer] "From asking for an offset commit to its success, with its retries.";
    Rebalance "ottla_rebalance_seconds" [Consumer] "From the member's hearing of a rebalance until it holds its new assignment, with its drain and callbacks.";
    RecordAge "ottla_record_age_seconds" [Consumer] "From a record's timestamp until it is done, for the first record of each batch. With acks on, for the first of up to 64, once all of them are done.";
    Handler "ottla_processor_call_seconds" [Processor] "One call of the handler, whether it succeeds or not.";
}

pub(super) struct MetricDefinition {
    pub(super) metric: Metric,
    pub(super) kind: MetricKind,
    pub(super) name: &'static str,
    pub(super) keepers: &'static [Keeper],
    pub(super) breakdowns: &'static [Breakdown],
    pub(super) meaning: &'static str,
}

pub(super) struct TimingDefinition {
    pub(super) timing: Timing,
    pub(super) name: &'static str,
    pub(super) keepers: &'static [Keeper],
    pub(super) meaning: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MetricKind {
    Counter,
    Gauge,
    /// A gauge whose sum over several clients would mean nothing.
    Reading,
    /// The same, for one that only rises.
    Peak,
}

/// A kind of client. A processor is a consumer that keeps more figures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Keeper {
    Producer,
    Consumer,
    Admin,
    Processor,
    Share,
    ShareProcessor,
}

/// What a counter is also kept for, beside the whole client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Breakdown {
    Broker,
    Topic,
}

impl Keeper {
    pub(super) fn is_among(self, keepers: &[Self]) -> bool {
        let kinds: &[Self] = match self {
            Self::Processor => &[Self::Processor, Self::Consumer],
            // What `Admin` keeps, every client keeps.
            Self::Share => &[Self::Share, Self::Admin],
            Self::ShareProcessor => &[Self::Processor, Self::Share, Self::Admin],
            _ => &[self],
        };
        kinds.iter().any(|kind| keepers.contains(kind))
    }

    pub(super) fn metrics(self) -> impl Iterator<Item = &'static MetricDefinition> {
        METRICS.iter().filter(move |row| self.is_among(row.keepers))
    }

    pub(super) fn metrics_by(
        self,
        breakdown: Breakdown,
    ) -> impl Iterator<Item = &'static MetricDefinition> {
        self.metrics()
            .filter(move |row| row.breakdowns.contains(&breakdown))
    }
}

impl From<Role> for Keeper {
    fn from(role: Role) -> Self {
        match role {
            Role::Producer => Self::Producer,
            Role::Consumer => Self::Consumer,
            Role::ShareConsumer => Self::Share,
            Role::Admin => Self::Admin,
        }
    }
}

impl Metric {
    /// The name under which the `metrics` feature exports it.
    pub fn name(self) -> &'static str {
        METRICS[self as usize].name
    }

    /// What it measures.
    pub fn description(self) -> &'static str {
        METRICS[self as usize].meaning
    }

    /// Whether it only grows. If not, it is a gauge.
    pub fn is_counter(self) -> bool {
        METRICS[self as usize].kind == MetricKind::Counter
    }
}

impl Timing {
    /// The name under which the `metrics` feature exports it.
    pub fn name(self) -> &'static str {
        TIMINGS[self as usize].name
    }

    /// What it measures.
    pub fn description(self) -> &'static str {
        TIMINGS[self as usize].meaning
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = include_str!("../../docs/metrics.md");

    fn listed(names: &[impl std::fmt::Debug]) -> String {
        let text = format!("{names:?}").to_lowercase();
        text.trim_matches(['[', ']'])
            .replace("producer, consumer, admin", "all")
    }

    fn assert_has_table(rows: impl Iterator<Item = String>) {
        let table = String::from_iter(rows);
        assert!(
            PAGE.contains(&format!("|---|\n{table}\n")),
            "docs/metrics.md should have these rows:\n{table}"
        );
    }

    #[test]
    fn the_manual_lists_every_metric() {
        assert_has_table(METRICS.iter().map(|row| {
            let (clients, by) = (listed(row.keepers), listed(row.breakdowns));
            let (metric, name, meaning) = (row.metric, row.name, row.meaning);
            format!("| `{metric:?}` | `{name}` | {clients} | {by} | {meaning} |\n")
        }));
    }

    #[test]
    fn the_manual_lists_every_timing() {
        assert_has_table(TIMINGS.iter().map(|row| {
            let (timing, name, meaning) = (row.timing, row.name, row.meaning);
            let clients = listed(row.keepers);
            format!("| `{timing:?}` | `{name}` | {clients} | {meaning} |\n")
        }));
    }
}
