//! Who owned each partition of a group, and how often each record was handled.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::{Event, History, LogVersions, Partition, logs::Version};

/// One partition in one group.
#[derive(Default)]
struct Work {
    owners: BTreeSet<u64>,
    /// The offsets that each consumer has started, and that no commit has passed while that
    /// consumer was well.
    uncommitted: BTreeMap<u64, BTreeSet<i64>>,
    /// Each offset that was started, and how often it may be repeated.
    repeats_allowed: BTreeMap<i64, usize>,
    /// The times at which each offset and value was finished.
    finished: BTreeMap<(i64, u64), Vec<Duration>>,
    stored: Option<i64>,
    lowest_rewind: Option<i64>,
    /// For each version of the log, the offset below which all is known to be finished.
    finished_below: BTreeMap<usize, i64>,
}

struct Check<'a> {
    history: &'a History,
    logs: &'a LogVersions<'a>,
    work: BTreeMap<(&'a str, &'a Partition), Work>,
    dead: BTreeSet<u64>,
    violations: Vec<String>,
}

pub(super) fn check<'a>(history: &'a History, logs: &'a LogVersions<'a>) -> Vec<String> {
    let mut check = Check {
        history,
        logs,
        work: BTreeMap::new(),
        dead: BTreeSet::new(),
        violations: Vec::new(),
    };
    for (at, event) in &history.events {
        check.take(*at, event);
    }
    // A member may learn of its loss only after its successor has repeated the work, so repeats are
    // judged last.
    for ((group, partition), work) in &check.work {
        for ((offset, value), times) in &work.finished {
            // A record that the cluster lost may have been sent again, and have got the same
            // offset.
            let places = [logs.places(*value), logs.lost_places(*value)].concat();
            let copies = places
                .into_iter()
                .filter(|&place| place == (*partition, *offset))
                .count()
                .max(1);
            let is_allowed = times.len() <= copies + work.repeats_allowed.get(offset).unwrap_or(&0);
            demand!(
                check.violations,
                is_allowed,
                "repeated work: {group} finished {value} at {partition:?} {offset} at {times:.3?}"
            );
        }
    }
    for (group, topic) in &history.drained {
        let mut unseen = Vec::from_iter(history.owed(topic));
        unseen.retain(|&(partition, offset, value)| {
            !check
                .work(group, partition)
                .finished
                .contains_key(&(offset, value))
        });
        demand!(
            check.violations,
            unseen.is_empty(),
            "unseen: group {group} never finished {unseen:?}"
        );
    }
    check.violations
}

impl<'a> Check<'a> {
    fn work(&mut self, group: &'a str, partition: &'a Partition) -> &mut Work {
        self.work.entry((group, partition)).or_default()
    }

    fn check_commit(
        &mut self,
        at: Duration,
        group: &'a str,
        partition: &'a Partition,
        offset: i64,
    ) {
        let (versions, start) = (self.logs.versions(partition), self.history.start(partition));
        let is_safe = self
            .work(group, partition)
            .has_finished(start..offset, versions);
        demand!(
            self.violations,
            is_safe,
            "early commit: {group} committed {partition:?} {offset} at {at:.3?}"
        );
    }

    fn take(&mut self, at: Duration, event: &'a Event) {
        let history = self.history;
        match *event {
            Event::Assigned {
                ref group,
                consumer,
                ref partition,
            } => {
                let owners = &mut self.work(group, partition).owners;
                let rivals = Vec::from_iter(
                    owners
                        .iter()
                        .copied()
                        .filter(|&owner| !history.is_hindered(owner, at)),
                );
                owners.insert(consumer);
                // A hindered member hears late of what it was given, too.
                let is_alone = rivals.is_empty() || history.is_hindered(consumer, at);
                demand!(
                    self.violations,
                    is_alone,
                    "two owners: {partition:?} went to {consumer} beside {rivals:?}"
                );
            }
            Event::Released {
                ref group,
                consumer,
                ref partition,
            } => {
                self.work(group, partition).owners.remove(&consumer);
            }
            Event::Forfeited {
                consumer,
                ref partition,
            } if !self.dead.contains(&consumer) => {
                demand!(
                    self.violations,
                    history.is_hindered(consumer, at),
                    "needless loss: nothing hindered consumer {consumer}, which forfeited {partition:?} at {at:.3?}"
                );
                for (_, work) in self.work.iter_mut().filter(|(key, _)| key.1 == partition) {
                    work.forgive(consumer);
                }
            }
            Event::CommitFailed { consumer } if history.is_hindered(consumer, at) => {
                for work in self.work.values_mut() {
                    work.forgive(consumer);
                }
            }
            Event::Died { consumer } => {
                self.dead.insert(consumer);
                for work in self.work.values_mut() {
                    work.owners.remove(&consumer);
                    work.forgive(consumer);
                }
            }
            Event::RecordsLost {
                ref partition,
                from,
                ..
            } => {
                for (_, work) in self.work.iter_mut().filter(|(key, _)| key.1 == partition) {
                    // Under KIP-848 a recreated topic's partitions are others, and are given out at
                    // once.
                    if from == 0 {
                        work.owners.clear();
                    }
                    // A member that was evicted may give the partition up for this, and never hear
                    // that it had lost it.
                    let mut consumers = Vec::from_iter(work.uncommitted.keys().copied());
                    consumers.retain(|&consumer| history.is_hindered(consumer, at));
                    consumers
                        .into_iter()
                        .for_each(|consumer| work.forgive(consumer));
                }
            }
            Event::Rewound {
                ref group,
                ref partition,
                to,
            } => {
                let work = self.work(group, partition);
                work.lowest_rewind = Some(to.min(work.lowest_rewind.unwrap_or(to)));
                work.allow_repeats(to..i64::MAX);
            }
            Event::Started {
                ref group,
                consumer,
                ref partition,
                offset,
            } => {
                let work = self.work(group, partition);
                work.uncommitted.entry(consumer).or_default().insert(offset);
                work.repeats_allowed.entry(offset).or_default();
            }
            Event::Finished {
                ref group,
                ref partition,
                offset,
                value,
            } => {
                self.work(group, partition)
                    .finished
                    .entry((offset, value))
                    .or_default()
                    .push(at);
            }
            Event::CommitSent {
                ref group,
                ref partition,
                offset,
            } => self.check_commit(at, group, partition, offset),
            Event::CommitStored {
                ref group,
                ref partition,
                offset,
            } => {
                self.check_commit(at, group, partition, offset);
                self.work(group, partition)
                    .store(offset, |consumer| history.is_hindered(consumer, at));
            }
            _ => {}
        }
    }
}

impl Work {
    fn allow_repeats(&mut self, offsets: Range<i64>) {
        for (_, allowed) in self.repeats_allowed.range_mut(offsets) {
            *allowed += 1;
        }
    }

    /// Lets the next owner repeat what this consumer could not commit.
    fn forgive(&mut self, consumer: u64) {
        for offset in self.uncommitted.remove(&consumer).unwrap_or_default() {
            *self.repeats_allowed.entry(offset).or_default() += 1;
        }
    }

    fn store(&mut self, offset: i64, is_hindered: impl Fn(u64) -> bool) {
        // A commit that the network held up lands after its successors, and the broker takes it.
        let is_late = self
            .uncommitted
            .keys()
            .any(|&consumer| is_hindered(consumer));
        let is_asked_for = self.lowest_rewind.is_some_and(|lowest| lowest <= offset);
        if let Some(before) = self.stored.replace(offset)
            && before > offset
            && (is_late || is_asked_for)
        {
            self.allow_repeats(offset..before);
        }
        // While a consumer is hindered the commit may be its successor's, who has repeated the
        // work.
        for (&consumer, offsets) in &mut self.uncommitted {
            if !is_hindered(consumer) {
                *offsets = offsets.split_off(&offset);
            }
        }
    }

    /// Whether every record at these offsets is finished, in some version of the log that reaches
    /// so far.
    fn has_finished(&mut self, offsets: Range<i64>, versions: &[Version]) -> bool {
        versions.iter().enumerate().any(|(index, version)| {
            let finished_below = self.finished_below.entry(index).or_insert(offsets.start);
            while let Some(record) = version.next(*finished_below)
                && self.finished.contains_key(&record)
            {
                *finished_below = record.0 + 1;
            }
            match version.next(*finished_below) {
                Some((unfinished, _)) => offsets.end <= unfinished,
                None => version.lost_from.is_none() || offsets.end <= *finished_below,
            }
        })
    }
}
