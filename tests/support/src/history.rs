//! What clients did and saw in one run, and the invariants that this must keep.
//!
//! It knows nothing of where the run took place. Every record has a value of its own, readers use `read_committed`,
//! and a group starts at the earliest offset.

use std::collections::{BTreeMap, BTreeSet};

/// A topic and a partition number.
pub type Partition = (String, i32);

/// The value at each offset that a reader sees once the run is over.
pub type Logs = BTreeMap<Partition, BTreeMap<i64, u64>>;

/// A send with neither `Written` nor `NotWritten`, or a `Committing` with no end, has an unknown outcome.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Event {
    /// The producer took the record.
    Sent {
        producer: u64,
        value: u64,
        idempotent: bool,
        transaction: Option<u64>,
    },
    Written {
        value: u64,
        partition: Partition,
        offset: Option<i64>,
    },
    NotWritten {
        value: u64,
    },
    /// The application is about to ask for a commit.
    Committing {
        transaction: u64,
    },
    Committed {
        transaction: u64,
    },
    Aborted {
        transaction: u64,
    },
    Assigned {
        group: String,
        consumer: u64,
        partition: Partition,
    },
    /// Revoked, lost, or held by a consumer that has died.
    Released {
        group: String,
        consumer: u64,
        partition: Partition,
    },
    /// The position moved: to an offset, or to one that the application does not know.
    Sought {
        consumer: u64,
        partition: Partition,
        to: Option<i64>,
    },
    Polled {
        consumer: u64,
        partition: Partition,
        offset: i64,
        value: u64,
    },
    /// The application is done with the record.
    Finished {
        group: String,
        value: u64,
    },
    OffsetCommitted {
        group: String,
        partition: Partition,
        offset: i64,
    },
    /// The cluster itself lost records of this topic, so only what it has at the end can be held against clients.
    Damaged {
        topic: String,
    },
}

#[derive(Debug, Default)]
pub struct History {
    /// In the order that they happened.
    pub events: Vec<Event>,
    pub logs: Logs,
    /// Each group and topic that was read to its end after the faults stopped.
    pub drained: Vec<(String, String)>,
    /// Each input and output topic of an exactly-once copy.
    pub copies: Vec<(String, String)>,
    /// No member died or was evicted, and every commit could get through. Then no work may be repeated.
    pub orderly: bool,
}

impl History {
    /// One line for each broken invariant, starting with its name.
    pub fn violations(&self) -> Vec<String> {
        let mut check = Check { history: self, places: BTreeMap::new(), found: Vec::new() };
        let is_copy = |topic: &str| self.copies.iter().any(|(_, output)| output == topic);
        for (partition, log) in self.logs.iter().filter(|(partition, _)| !is_copy(&partition.0)) {
            log.iter().for_each(|(&offset, &value)| check.places.entry(value).or_default().push((partition, offset)));
        }
        check.sends();
        check.transactions();
        check.polls();
        check.groups();
        check.copies();
        check.found
    }

    fn is_damaged(&self) -> impl Fn(&Partition) -> bool + '_ {
        let damaged = self.events.iter().filter_map(|event| match event {
            Event::Damaged { topic } => Some(topic),
            _ => None,
        });
        let damaged: BTreeSet<_> = damaged.collect();
        move |partition| damaged.contains(&partition.0)
    }

    fn values<'a>(&'a self, topic: &'a str) -> impl Iterator<Item = u64> + 'a {
        self.logs.iter().filter(move |(partition, _)| partition.0 == topic).flat_map(|(_, log)| log.values().copied())
    }

    /// The first record at or after `offset`.
    fn next(&self, partition: &Partition, offset: i64) -> Option<(i64, u64)> {
        self.logs.get(partition)?.range(offset..).next().map(|(&offset, &value)| (offset, value))
    }
}

struct Check<'a> {
    history: &'a History,
    /// Where each value is in the logs.
    places: BTreeMap<u64, Vec<(&'a Partition, i64)>>,
    found: Vec<String>,
}

macro_rules! demand {
    ($check:ident, $condition:expr, $($message:tt)*) => {
        match $condition {
            true => {}
            false => $check.found.push(format!($($message)*)),
        }
    };
}

impl Check<'_> {
    fn sends(&mut self) {
        let is_damaged = self.history.is_damaged();
        let (mut sends, mut acknowledged) = (Vec::new(), BTreeMap::new());
        for event in &self.history.events {
            match event {
                &Event::Sent { producer, value, idempotent, transaction } => {
                    sends.push((producer, value, idempotent, transaction));
                }
                Event::Written { value, partition, offset } => _ = acknowledged.insert(*value, (partition, *offset)),
                Event::NotWritten { value } => {
                    let places = self.places.get(value);
                    demand!(
                        self,
                        places.is_none(),
                        "failed write: {value} was reported not written, and is at {places:?}"
                    );
                }
                _ => {}
            }
        }

        let mut last = BTreeMap::new();
        for (producer, value, idempotent, transaction) in sends {
            let places = self.places.get(&value).map_or(&[][..], Vec::as_slice);
            let has_doubles = idempotent && places.len() > 1 && !is_damaged(places[0].0);
            demand!(self, !has_doubles, "duplicate: {value} is at {places:?}");
            let Some(&(partition, offset)) = acknowledged.get(&value).filter(|place| !is_damaged(place.0)) else {
                continue;
            };
            if places.is_empty() {
                demand!(
                    self,
                    transaction.is_some(),
                    "lost write: {value} was acknowledged at {partition:?} {offset:?}"
                );
                continue;
            }
            let agrees =
                places.iter().any(|place| place.0 == partition && offset.is_none_or(|offset| offset == place.1));
            demand!(
                self,
                agrees,
                "inconsistent offset: {value} was acknowledged at {partition:?} {offset:?}, and is at {places:?}"
            );
            if idempotent && let Some((earlier, at)) = last.insert((producer, places[0].0), (value, places[0].1)) {
                demand!(self, at < places[0].1, "send order: {earlier} at {at} was sent before {value} at {places:?}");
            }
        }
    }

    /// A transaction reads before it asks to commit. So if nothing is read before its writer asks to commit, no
    /// transaction reads its own records, and no transactions read each other's in a circle.
    fn transactions(&mut self) {
        let (mut writer, mut members) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        let (mut committing, mut outcomes) = (BTreeSet::new(), BTreeMap::new());
        for event in &self.history.events {
            match *event {
                Event::Sent { value, transaction: Some(transaction), .. } => {
                    writer.insert(value, transaction);
                    members.entry(transaction).or_default().push(value);
                }
                Event::Committing { transaction } => _ = committing.insert(transaction),
                Event::Committed { transaction } => _ = outcomes.insert(transaction, true),
                Event::Aborted { transaction } => _ = outcomes.insert(transaction, false),
                Event::Polled { value, .. } => {
                    let open = writer.get(&value).filter(|transaction| !committing.contains(*transaction));
                    demand!(
                        self,
                        open.is_none(),
                        "early read: {value} was read before transaction {open:?} asked to commit"
                    );
                }
                _ => {}
            }
        }
        for (transaction, values) in members {
            let (present, absent): (Vec<u64>, Vec<_>) =
                values.into_iter().partition(|value| self.places.contains_key(value));
            match outcomes.get(&transaction).copied().or((!committing.contains(&transaction)).then_some(false)) {
                Some(true) => demand!(
                    self,
                    absent.is_empty(),
                    "lost write: transaction {transaction} committed without {absent:?}"
                ),
                Some(false) => {
                    demand!(self, present.is_empty(), "aborted read: {present:?} of transaction {transaction}")
                }
                None => {
                    let is_whole = present.is_empty() || absent.is_empty();
                    demand!(self, is_whole, "torn transaction: {transaction} has {present:?} and lacks {absent:?}");
                }
            }
        }
    }

    fn polls(&mut self) {
        let is_damaged = self.history.is_damaged();
        let mut positions = BTreeMap::new();
        for event in &self.history.events {
            match event {
                Event::Assigned { consumer, partition, .. } => _ = positions.insert((consumer, partition), None),
                Event::Sought { consumer, partition, to } => _ = positions.insert((consumer, partition), *to),
                Event::Polled { consumer, partition, offset, value } if !is_damaged(partition) => {
                    let logged = self.history.next(partition, *offset);
                    let agrees = logged == Some((*offset, *value));
                    demand!(
                        self,
                        agrees,
                        "inconsistent read: {value} at {partition:?} {offset}, where the log has {logged:?}"
                    );
                    if let Some(Some(position)) = positions.insert((consumer, partition), Some(offset + 1)) {
                        let due = self.history.next(partition, position).map(|(offset, _)| offset);
                        let follows = !agrees || due == Some(*offset);
                        demand!(
                            self,
                            follows,
                            "poll order: consumer {consumer} got {partition:?} {offset} when {due:?} was due"
                        );
                    }
                }
                _ => {}
            }
        }
    }

    fn groups(&mut self) {
        let (is_damaged, orderly) = (self.history.is_damaged(), self.history.orderly);
        let (mut finished, mut checked_to) = (BTreeMap::<_, usize>::new(), BTreeMap::new());
        let (mut owners, mut held) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeMap::new());
        for event in &self.history.events {
            match event {
                Event::Assigned { group, consumer, partition } => {
                    let owners = owners.entry((group, partition)).or_default();
                    demand!(
                        self,
                        owners.is_empty() || !orderly,
                        "two owners: {partition:?} went to {consumer} beside {owners:?}"
                    );
                    owners.insert(consumer);
                    held.insert((consumer, partition), true);
                }
                Event::Released { group, consumer, partition } => {
                    owners.entry((group, partition)).or_default().remove(consumer);
                    held.insert((consumer, partition), false);
                }
                Event::Polled { consumer, partition, offset, .. } => {
                    let is_late = held.get(&(consumer, partition)) == Some(&false);
                    demand!(self, !is_late, "read after release: consumer {consumer} got {partition:?} {offset}");
                }
                Event::Finished { group, value } => {
                    // Without idempotence a value may be in the log twice.
                    let (times, copies) = (finished.entry((group, *value)).or_default(), self.places.get(value));
                    *times += 1;
                    demand!(
                        self,
                        *times <= copies.map_or(1, Vec::len) || !orderly,
                        "repeated work: {value} in group {group}"
                    );
                }
                Event::OffsetCommitted { group, partition, offset } if !is_damaged(partition) => {
                    let from = checked_to.entry((group, partition)).or_insert(0);
                    let passed = self
                        .history
                        .logs
                        .get(partition)
                        .into_iter()
                        .flat_map(|log| log.range(*from..*offset.max(from)));
                    let open = passed.into_iter().find(|&(_, value)| !finished.contains_key(&(group, *value)));
                    demand!(
                        self,
                        open.is_none(),
                        "early commit: {group} committed {partition:?} {offset}, past {open:?}"
                    );
                    *from = *offset.max(from);
                }
                _ => {}
            }
        }
        for (group, topic) in &self.history.drained {
            let unseen: Vec<_> =
                self.history.values(topic).filter(|&value| !finished.contains_key(&(group, value))).collect();
            demand!(self, unseen.is_empty(), "unseen: group {group} never finished {unseen:?} of {topic}");
        }
    }

    fn copies(&mut self) {
        for (input, output) in &self.history.copies {
            let mut surplus = BTreeMap::<u64, i32>::new();
            self.history.values(input).for_each(|value| *surplus.entry(value).or_default() -= 1);
            self.history.values(output).for_each(|value| *surplus.entry(value).or_default() += 1);
            surplus.retain(|_, surplus| *surplus != 0);
            demand!(
                self,
                surplus.is_empty(),
                "not exactly once: {output} has these values too often or too seldom: {surplus:?}"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Event::*, *};

    fn p() -> Partition {
        ("in".into(), 0)
    }

    fn sent(value: u64, transaction: Option<u64>) -> Event {
        Sent { producer: 1, value, idempotent: true, transaction }
    }

    fn written(value: u64, offset: i64) -> Event {
        Written { value, partition: p(), offset: Some(offset) }
    }

    fn polled(value: u64, offset: i64) -> Event {
        Polled { consumer: 1, partition: p(), offset, value }
    }

    fn assigned(consumer: u64) -> Event {
        Assigned { group: "g".into(), consumer, partition: p() }
    }

    fn finished(value: u64) -> Event {
        Finished { group: "g".into(), value }
    }

    fn commit(offset: i64) -> Event {
        OffsetCommitted { group: "g".into(), partition: p(), offset }
    }

    fn history(log: &[u64], events: Vec<Event>) -> History {
        History {
            events,
            logs: [(p(), (0..).zip(log.iter().copied()).collect())].into(),
            orderly: true,
            ..History::default()
        }
    }

    fn broken(history: &History) -> Vec<String> {
        history.violations().iter().map(|line| line.split(':').next().unwrap().to_owned()).collect()
    }

    #[test]
    fn a_sound_history_passes() {
        let events = vec![
            sent(7, None),
            written(7, 0),
            sent(8, Some(1)),
            Committing { transaction: 1 },
            sent(9, None),
            assigned(1),
            polled(7, 0),
            polled(8, 1),
            finished(7),
            commit(1),
            finished(8),
            Sought { consumer: 1, partition: p(), to: Some(0) },
            polled(7, 0),
        ];
        let history = History { drained: vec![("g".into(), "in".into())], ..history(&[7, 8], events) };
        assert_eq!(history.violations(), [""; 0]);
    }

    #[test]
    fn each_invariant_can_fail() {
        let (committing, released) =
            (Committing { transaction: 1 }, Released { group: "g".into(), consumer: 1, partition: p() });
        for (name, log, events) in [
            ("failed write", &[7][..], vec![sent(7, None), NotWritten { value: 7 }]),
            ("duplicate", &[7, 7], vec![sent(7, None)]),
            ("lost write", &[], vec![sent(7, None), written(7, 0)]),
            ("lost write", &[], vec![sent(7, Some(1)), Committed { transaction: 1 }]),
            ("inconsistent offset", &[7], vec![sent(7, None), written(7, 1)]),
            ("send order", &[8, 7], vec![sent(7, None), sent(8, None), written(7, 1), written(8, 0)]),
            ("early read", &[7], vec![sent(7, Some(1)), polled(7, 0), committing.clone()]),
            ("aborted read", &[7], vec![sent(7, Some(1)), committing.clone(), Aborted { transaction: 1 }]),
            ("aborted read", &[7], vec![sent(7, Some(1))]),
            ("torn transaction", &[7], vec![sent(7, Some(1)), sent(8, Some(1)), committing]),
            ("inconsistent read", &[7], vec![polled(8, 0)]),
            ("poll order", &[7, 8, 9], vec![polled(7, 0), polled(9, 2)]),
            ("poll order", &[7], vec![polled(7, 0), polled(7, 0)]),
            ("poll order", &[7, 8], vec![Sought { consumer: 1, partition: p(), to: Some(0) }, polled(8, 1)]),
            ("two owners", &[], vec![assigned(1), assigned(2)]),
            ("read after release", &[7], vec![assigned(1), released, polled(7, 0)]),
            ("repeated work", &[7], vec![finished(7), finished(7)]),
            ("early commit", &[7, 8], vec![finished(8), commit(2), finished(7)]),
        ] {
            assert_eq!(broken(&history(log, events)), [name]);
        }
        assert_eq!(broken(&History { drained: vec![("g".into(), "in".into())], ..history(&[7], vec![]) }), ["unseen"]);
        for output in [&[][..], &[7, 7]] {
            let mut copy = History { copies: vec![("in".into(), "out".into())], ..history(&[7], vec![]) };
            copy.logs.insert(("out".into(), 0), (0..).zip(output.iter().copied()).collect());
            assert_eq!(broken(&copy), ["not exactly once"]);
        }
    }
}
