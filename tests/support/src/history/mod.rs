//! What clients did and saw in one run, and the invariants that this must keep.
//!
//! It knows nothing of where the run took place. Every record has a value of its own, and readers
//! use `read_committed`.
//!
//! An invariant holds for every run. What a fault excuses is bound to the fault: a [`Hindrance`] to
//! one consumer and a span of time, and [`Event::RecordsLost`] to the records that it names.

/// Adds a violation unless the condition holds.
macro_rules! demand {
    ($violations:expr, $condition:expr, $($message:tt)*) => {
        match $condition {
            true => {}
            false => $violations.push(format!($($message)*)),
        }
    };
}

mod event;
mod groups;
mod logs;
mod polls;
mod sends;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, ops::Range, time::Duration};

pub use self::event::Event;
use self::logs::LogVersions;

/// A topic and a partition number.
pub type Partition = (String, i32);

/// The value at each offset of a partition.
pub type Log = BTreeMap<i64, u64>;

/// What a reader sees once the run is over.
pub type Logs = BTreeMap<Partition, Log>;

/// A time in which a fault may have kept a consumer from its coordinator or from `poll`.
#[derive(Clone, Debug)]
pub struct Hindrance {
    /// `None` stands for every consumer.
    pub consumer: Option<u64>,
    pub during: Range<Duration>,
}

#[derive(Debug, Default)]
pub struct History {
    /// In the order that they happened, each with its time.
    pub events: Vec<(Duration, Event)>,
    pub hindrances: Vec<Hindrance>,
    pub logs: Logs,
    /// The offset from which groups owe a partition's records, where that is not its first.
    pub starts: BTreeMap<Partition, i64>,
    /// The consumers have acks, and so until a seek, `poll` may pass records that are finished.
    pub skips_finished: bool,
    /// Each group and topic that was read to its end after the faults stopped.
    pub drained: Vec<(String, String)>,
    /// The input topics and the output topic of each exactly-once copy.
    pub copies: Vec<(Vec<String>, String)>,
}

impl History {
    /// One line for each broken invariant, starting with its name.
    pub fn violations(&self) -> Vec<String> {
        let logs = LogVersions::of(self);
        let mut violations = sends::check(self, &logs);
        violations.extend(polls::check(self, &logs));
        violations.extend(groups::check(self, &logs));
        violations.extend(self.check_copies(&logs));
        violations
    }

    fn events(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().map(|(_, event)| event)
    }

    fn is_hindered(&self, consumer: u64, at: Duration) -> bool {
        let applies = |hindrance: &Hindrance| {
            hindrance
                .consumer
                .is_none_or(|hindered| hindered == consumer)
        };
        self.hindrances
            .iter()
            .any(|hindrance| applies(hindrance) && hindrance.during.contains(&at))
    }

    fn start(&self, partition: &Partition) -> i64 {
        self.starts.get(partition).copied().unwrap_or(0)
    }

    /// The partition, offset and value of each record of the topic that a group must handle.
    fn owed<'a>(&'a self, topic: &'a str) -> impl Iterator<Item = (&'a Partition, i64, u64)> {
        self.logs
            .iter()
            .filter(move |(partition, _)| partition.0 == topic)
            .flat_map(|(partition, log)| {
                log.range(self.start(partition)..)
                    .map(move |(&offset, &value)| (partition, offset, value))
            })
    }

    fn check_copies(&self, logs: &LogVersions<'_>) -> Vec<String> {
        let mut violations = Vec::new();
        for (inputs, output) in &self.copies {
            let mut surplus = BTreeMap::<u64, isize>::new();
            for (_, _, value) in inputs.iter().flat_map(|input| self.owed(input)) {
                *surplus.entry(value).or_default() -= 1;
            }
            for (_, _, value) in self.owed(output) {
                *surplus.entry(value).or_default() += 1;
            }
            // An input that the cluster lost may or may not have been copied by then.
            surplus.retain(|&value, surplus| {
                !(0..=logs.lost_places(value).len() as isize).contains(surplus)
            });
            demand!(
                violations,
                surplus.is_empty(),
                "not exactly once: {output} has these values too often or too seldom: {surplus:?}"
            );
        }
        violations
    }
}
