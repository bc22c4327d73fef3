//! Where a record's time went, and what that points to.

use std::{
    fmt,
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use super::batch::{AttemptHistory, SendOrigin};
use crate::{
    error::{Error, ErrorCode, ErrorKind},
    network::Metadata,
    types::TopicPartition,
};

/// Something that a record waits for on its way to the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Room in `buffer.memory`.
    Room,
    /// The topic's metadata, or a leader for the partition.
    Metadata,
    /// A producer id, or the partition's admission to the transaction.
    Coordinator,
    /// A connection to the leader.
    Connecting,
    /// Its turn: lingering, or behind other batches.
    #[default]
    Queued,
    /// The end of a pause that the broker imposed to enforce a quota.
    Throttled,
    /// The broker's answer.
    InFlight,
    /// The end of the backoff between two attempts.
    Backoff,
}

/// A healthy broker may take this long to be reached and to answer.
const FAIR_WAIT: Duration = Duration::from_secs(1);

const WAITS: [(Wait, &str); 8] = [
    (Wait::Room, "waiting for room in the buffer"),
    (Wait::Metadata, "waiting for metadata"),
    (Wait::Coordinator, "waiting for the coordinator"),
    (Wait::Connecting, "connecting"),
    (Wait::Queued, "queued"),
    (Wait::Throttled, "throttled"),
    (Wait::InFlight, "in flight"),
    (Wait::Backoff, "between attempts"),
];

/// The likeliest reason why records were not written in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimeoutCause {
    /// The topic does not exist.
    UnknownTopic,
    /// The partition has no leader.
    NoLeader,
    /// No connection to the broker could be made or kept.
    Unreachable,
    /// The broker takes requests or connections, and does not answer.
    Unresponsive,
    /// Fewer replicas are in sync than the topic demands, or they lag.
    TooFewReplicas,
    /// The application outruns its quota.
    Quota,
    /// The coordinator gave no producer id, or did not admit the partition to the transaction.
    Coordinator,
    /// The broker kept answering with an error that should pass.
    Refused,
    /// The broker works, and the application sends faster.
    Backlog,
    /// The broker's address leads to another broker, or to another cluster.
    WrongBroker,
    /// Nothing has failed, and the time allowed was too short for an answer.
    LimitTooShort,
}

impl TimeoutCause {
    /// What is probably wrong, and what to do about it.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::UnknownTopic => "The topic does not exist: check its name, or create it.",
            Self::NoLeader => {
                "The partition has no leader: bring back a broker that holds an in-sync replica \
                 of it."
            }
            Self::Unreachable => {
                "The broker cannot be reached: check that it runs, and that its address is right \
                 from this host."
            }
            Self::Unresponsive => {
                "The broker does not answer: look for a frozen or overloaded broker, or a \
                 network that drops packets."
            }
            Self::TooFewReplicas => {
                "Too few replicas are in sync: restore the followers, or review the topic's \
                 min.insync.replicas."
            }
            Self::Quota => {
                "The application outruns its quota: send less, compress, or raise \
                 producer_byte_rate."
            }
            Self::Coordinator => {
                "The coordinator is not serving: check the controller, and the replicas of \
                 __transaction_state."
            }
            Self::Refused => "The broker keeps refusing the records: its log will say why.",
            Self::Backlog => {
                "Records are sent faster than the broker takes them: slow down, compress, or \
                 raise batch.size."
            }
            Self::WrongBroker => {
                "The broker's address leads to another broker or cluster: check its \
                 advertised.listeners, and any proxy or forwarded port on the way."
            }
            Self::LimitTooShort => {
                "Nothing has failed, but the wait was too short for a broker to answer: try \
                 again, or raise max.block.ms."
            }
        }
    }
}

/// The facts behind a delivery that timed out, or behind the oldest batch in a buffer that is full.
#[derive(Clone, Debug)]
pub struct TimeoutReport {
    records: usize,
    times: WaitTimes,
    attempts: usize,
    last_error: Option<Error>,
    cause: TimeoutCause,
}

impl TimeoutReport {
    /// How many records were in the batch. [`Error::partition`] and [`Error::broker`] say where
    /// they were going.
    pub fn records(&self) -> usize {
        self.records
    }

    /// The time since the first of them was sent. It is the sum of all the waits.
    pub fn elapsed(&self) -> Duration {
        self.times.total()
    }

    /// The part of that time that went on one wait.
    pub fn time(&self, wait: Wait) -> Duration {
        self.times[wait]
    }

    /// How often the records were sent to a broker.
    pub fn attempts(&self) -> usize {
        self.attempts
    }

    /// The partition's last failure since it was last written to.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// The likeliest reason.
    pub fn cause(&self) -> TimeoutCause {
        self.cause
    }
}

impl Error {
    /// Where the time went, if a record timed out or found the buffer full.
    pub fn timeout_report(&self) -> Option<&TimeoutReport> {
        self.detail()
    }

    /// The same cause, as the error of another call that surely took no effect.
    pub(super) fn without_doubt(self) -> Self {
        if !self.may_have_been_written() {
            return self;
        }
        let mut error = Self::new(self.kind(), &self).with_recovery(self.recovery());
        if let Some(code) = self.code() {
            error = error.with_code(code);
        }
        if let Some(broker) = self.broker() {
            error = error.with_broker(broker);
        }
        if let Some(partition) = self.partition() {
            error = error.with_partition(partition);
        }
        if let Some(report) = self.timeout_report() {
            error = error.with_detail(report.clone());
        }
        error
    }
}

/// A time for each [`Wait`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WaitTimes([Duration; WAITS.len()]);

impl WaitTimes {
    fn total(&self) -> Duration {
        self.0.iter().sum()
    }
}

impl Index<Wait> for WaitTimes {
    type Output = Duration;

    fn index(&self, wait: Wait) -> &Duration {
        &self.0[wait as usize]
    }
}

impl IndexMut<Wait> for WaitTimes {
    fn index_mut(&mut self, wait: Wait) -> &mut Duration {
        &mut self.0[wait as usize]
    }
}

/// Totals for one partition. A batch's share is the difference between two readings, so nothing is
/// kept up per batch.
#[derive(Clone, Copy, Default)]
pub(super) struct WaitStopwatch {
    totals: WaitTimes,
    running: Option<(Wait, Instant)>,
}

impl WaitStopwatch {
    pub(super) fn switch(&mut self, wait: Wait, now: Instant) {
        if self.running.is_none_or(|(running, _)| running != wait) {
            *self = Self {
                totals: self.read(now),
                running: Some((wait, now)),
            };
        }
    }

    pub(super) fn read(&self, now: Instant) -> WaitTimes {
        let mut times = self.totals;
        if let Some((wait, since)) = self.running {
            times[wait] += now - since;
        }
        times
    }
}

/// What is known of a partition's way to its leader.
#[derive(Clone, Default)]
pub(super) struct PartitionConditions {
    pub(super) stopwatch: WaitStopwatch,
    /// The last known leader.
    pub(super) broker: Option<i32>,
    /// Why it has no leader now.
    pub(super) leader_error: Option<ErrorCode>,
    /// Since when the leader has owed an answer, without giving any.
    pub(super) silent_since: Option<Instant>,
    pub(super) last_error: Option<Error>,
}

impl PartitionConditions {
    /// The present leader.
    pub(super) fn leader(&self) -> Option<i32> {
        match self.leader_error {
            None => self.broker,
            Some(_) => None,
        }
    }
}

/// All that is needed to explain some records' wait, at any later moment.
#[derive(Clone)]
pub(super) struct TimeoutContext {
    pub(super) partition: Option<TopicPartition>,
    pub(super) records: usize,
    pub(super) origin: SendOrigin,
    pub(super) history: AttemptHistory,
    pub(super) conditions: PartitionConditions,
}

impl TimeoutContext {
    /// An error that reads "`headline` after N ms (...)", with the remedy and the report.
    pub(super) fn error(
        &self,
        kind: ErrorKind,
        headline: impl fmt::Display,
        now: Instant,
        metadata: &Metadata,
    ) -> Error {
        let report = self.report(now);
        let mut spent = Vec::new();
        for (wait, words) in WAITS {
            let millis = report.time(wait).as_millis();
            if millis > 0 {
                spent.push(format!("{millis} ms {words}"));
            }
        }
        let mut message = format!("{headline} after {} ms", report.elapsed().as_millis());
        if !spent.is_empty() {
            message += &format!(" ({})", spent.join(", "));
        }
        if let Some(broker) = self.conditions.broker {
            let address = metadata
                .brokers
                .get(&broker)
                .map(|known| format!(" at {}", known.address))
                .unwrap_or_default();
            message += &format!(
                "; {} to broker {broker}{address}",
                counted(report.attempts, "attempt")
            );
        }
        if let Some(last) = &report.last_error {
            message += &format!("; last error: {last}");
        }

        let mut error = Error::new(kind, message).advice(report.cause.remedy());
        if let Some(code) = self
            .conditions
            .leader_error
            .or(report.last_error.as_ref().and_then(Error::code))
        {
            error = error.with_code(code);
        }
        if let Some(broker) = self.conditions.broker {
            error = error.with_broker(broker);
        }
        if let Some(partition) = &self.partition {
            error = error.with_partition(partition);
        }
        if let Some(diagnosis) = report.last_error.as_ref().and_then(Error::diagnosis) {
            error = error.with_detail(diagnosis.clone());
        }
        error.with_detail(report)
    }

    /// Whether the records have failed or waited enough for their cause to mean anything.
    pub(super) fn is_conclusive(&self, now: Instant) -> bool {
        let PartitionConditions {
            leader_error,
            last_error,
            ..
        } = &self.conditions;
        leader_error.is_some() || last_error.is_some() || now - self.origin.started >= FAIR_WAIT
    }

    pub(super) fn likeliest_cause(&self, now: Instant) -> TimeoutCause {
        self.cause(&self.partition_times(now), now)
    }

    /// What the partition has waited for since the first of the records was sent.
    fn partition_times(&self, now: Instant) -> WaitTimes {
        let reading = self.conditions.stopwatch.read(now);
        let mut times = WaitTimes(std::array::from_fn(|wait| {
            reading.0[wait].saturating_sub(self.history.mark.0[wait])
        }));
        times[Wait::Metadata] += self.origin.metadata_wait;
        times
    }

    fn report(&self, now: Instant) -> TimeoutReport {
        let history = &self.history;
        let mut times = self.partition_times(now);
        let cause = self.cause(&times, now);

        // The partition's time in flight and in backoff is this batch's only as far as it was the
        // one being sent.
        let own_flight = history.in_flight_before
            + history
                .in_flight_since
                .map_or(Duration::ZERO, |since| now - since);
        times[Wait::InFlight] = times[Wait::InFlight].min(own_flight);
        if history.attempts == 0 {
            times[Wait::Backoff] = Duration::ZERO;
        }
        times[Wait::Room] = self.origin.room_wait;
        // Whatever no other wait accounts for was spent in the queue.
        times[Wait::Queued] = Duration::ZERO;
        times[Wait::Queued] = (now - self.origin.started).saturating_sub(times.total());

        let leader_error = || {
            self.conditions
                .leader_error
                .map(|code| Error::from_code(code, "the metadata names no leader"))
        };
        let last_error = self.conditions.last_error.clone().or_else(leader_error);
        TimeoutReport {
            records: self.records,
            times,
            attempts: history.attempts,
            last_error,
            cause,
        }
    }

    /// `times` are the partition's.
    fn cause(&self, times: &WaitTimes, now: Instant) -> TimeoutCause {
        let PartitionConditions {
            leader_error,
            silent_since,
            last_error,
            ..
        } = &self.conditions;
        let total: Duration = times.total();
        let waits = WAITS.iter().map(|&(wait, _)| wait);
        let longest = if total.is_zero() {
            None
        } else {
            waits.max_by_key(|&wait| times[wait])
        };
        let code = last_error.as_ref().and_then(Error::code);
        let silent = match last_error {
            Some(last) => last.kind() == ErrorKind::Timeout,
            None => silent_since.is_some_and(|since| now - since >= (total / 2).max(FAIR_WAIT)),
        };
        let replicas = [
            ErrorCode::NOT_ENOUGH_REPLICAS,
            ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND,
            ErrorCode::REQUEST_TIMED_OUT,
        ];
        let is_misdirected = matches!(
            code,
            Some(ErrorCode::REBOOTSTRAP_REQUIRED | ErrorCode::INCONSISTENT_CLUSTER_ID)
        );
        // A code can also come from setting up a connection, or from a coordinator. Only a leader's
        // names its broker.
        let refusal = last_error
            .as_ref()
            .filter(|last| code.is_some() && last.diagnosis().is_none());
        let is_early = !self.is_conclusive(now);
        match (longest, *leader_error) {
            _ if times[Wait::Throttled] > total / 4 => TimeoutCause::Quota,
            (_, Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)) => TimeoutCause::UnknownTopic,
            _ if is_early && self.partition.is_none() => TimeoutCause::LimitTooShort,
            (Some(Wait::Metadata | Wait::Connecting | Wait::Coordinator), _) if is_early => {
                TimeoutCause::LimitTooShort
            }
            _ if is_misdirected => TimeoutCause::WrongBroker,
            (Some(Wait::Coordinator), _) => TimeoutCause::Coordinator,
            _ if code.is_some_and(|code| replicas.contains(&code)) => TimeoutCause::TooFewReplicas,
            _ if silent => TimeoutCause::Unresponsive,
            (_, Some(_)) => TimeoutCause::NoLeader,
            _ if refusal.is_some_and(|refusal| refusal.broker().is_some()) => TimeoutCause::Refused,
            _ if refusal.is_some() => TimeoutCause::Coordinator,
            _ if last_error.is_some() => TimeoutCause::Unreachable,
            (Some(Wait::Metadata), _) if self.conditions.broker.is_some() => TimeoutCause::NoLeader,
            (Some(Wait::Metadata | Wait::Connecting), _) => TimeoutCause::Unreachable,
            _ => TimeoutCause::Backlog,
        }
    }
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
