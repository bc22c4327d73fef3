//! What consumers gave, held against the logs.

use std::collections::BTreeMap;

use super::{Event, History, LogVersions, logs::Version};

/// Where one consumer stands in one partition.
#[derive(Default)]
struct Cursor {
    position: Option<i64>,
    last_record: Option<(i64, u64)>,
    is_released: bool,
}

pub(super) fn check(history: &History, logs: &LogVersions<'_>) -> Vec<String> {
    let mut violations = Vec::new();
    let mut cursors = BTreeMap::<_, Cursor>::new();
    for event in history.events() {
        match event {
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
                cursors.entry((consumer, partition)).or_default().position = Some(*to);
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
                    let follows = cursor.leads_to((offset, value), versions);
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
    fn leads_to(&self, record: (i64, u64), versions: &[Version]) -> bool {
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
            if due.iter().any(|&from| version.next(from) == Some(record)) {
                return true;
            }
            for from in &mut due {
                *from = version.lost_from.unwrap_or(*from).min(*from);
            }
        }
        false
    }
}
