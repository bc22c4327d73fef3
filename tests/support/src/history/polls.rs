//! What consumers gave, held against the logs.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
};

use super::{Event, History, LogVersions, logs::Version};

/// Where one consumer stands in one partition.
#[derive(Default)]
struct Cursor {
    position: Option<i64>,
    last_record: Option<(i64, u64)>,
    is_released: bool,
    has_sought: bool,
}

pub(super) fn check(history: &History, logs: &LogVersions<'_>) -> Vec<String> {
    let mut violations = Vec::new();
    let mut cursors = BTreeMap::<_, Cursor>::new();
    let mut finished = BTreeSet::new();
    for event in history.events() {
        match event {
            Event::Finished {
                partition,
                offset,
                value,
                ..
            } if history.skips_finished => _ = finished.insert((partition, (*offset, *value))),
            Event::Assigned {
                consumer,
                partition,
                ..
            } => _ = cursors.insert((consumer, partition), Cursor::default()),
            Event::Released {
                consumer,
                partition,
                ..
            } => {
                cursors
                    .entry((consumer, partition))
                    .or_default()
                    .is_released = true;
            }
            Event::Sought {
                consumer,
                partition,
                to,
            } => {
                let cursor = cursors.entry((consumer, partition)).or_default();
                cursor.position = Some(*to);
                cursor.has_sought = true;
            }
            &Event::Polled {
                ref consumer,
                ref partition,
                offset,
                value,
            } => {
                let (cursor, versions) = (
                    cursors.entry((consumer, partition)).or_default(),
                    logs.versions(partition),
                );
                let read = || format!("consumer {consumer} got {value} at {partition:?} {offset}");
                demand!(
                    violations,
                    !cursor.is_released,
                    "read after release: {}",
                    read()
                );
                if versions.iter().any(|version| version.has((offset, value))) {
                    let may_skip =
                        |record| !cursor.has_sought && finished.contains(&(partition, record));
                    let follows = cursor.leads_to((offset, value), versions, may_skip);
                    demand!(
                        violations,
                        follows,
                        "poll order: {} from position {:?}",
                        read(),
                        cursor.position
                    );
                } else {
                    violations.push(format!(
                        "inconsistent read: {}, which the log never had",
                        read()
                    ));
                }
                cursor.position = Some(offset + 1);
                cursor.last_record = Some((offset, value));
            }
            _ => {}
        }
    }
    violations
}

impl Cursor {
    /// Whether `record` is the next one. If the log has lost the last one, it is next to where the
    /// logs part.
    fn leads_to(
        &self,
        record: (i64, u64),
        versions: &[Version],
        may_skip: impl Fn((i64, u64)) -> bool,
    ) -> bool {
        let Some(position) = self.position else {
            return true;
        };
        // A producer may have sent the last record again after the loss, so several versions can
        // have it.
        let mut due = Vec::new();
        for version in versions {
            if self.last_record.is_none_or(|last| version.has(last)) {
                due.push(position);
            }
            let reaches = |&from: &i64| {
                let mut records = successors(version.next(from), |last| version.next(last.0 + 1));
                records.find(|&next| next == record || !may_skip(next)) == Some(record)
            };
            if due.iter().any(reaches) {
                return true;
            }
            for from in &mut due {
                *from = version.lost_from.unwrap_or(*from).min(*from);
            }
        }
        false
    }
}
