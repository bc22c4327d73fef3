//! Each partition's log as it was before each loss of records, and at the end.

use std::collections::BTreeMap;

use super::{Event, History, Log, Partition};

/// A partition and an offset.
pub(super) type Place<'a> = (&'a Partition, i64);

pub(super) struct LogVersions<'a> {
    /// Oldest first. The last is the log at the end of the run.
    versions: BTreeMap<&'a Partition, Vec<Version>>,
    places: BTreeMap<u64, Vec<Place<'a>>>,
    lost_places: BTreeMap<u64, Vec<Place<'a>>>,
}

pub(super) struct Version {
    pub log: Log,
    /// The first offset that the next version does not share. The last version has none.
    pub lost_from: Option<i64>,
}

impl<'a> LogVersions<'a> {
    pub fn of(history: &'a History) -> Self {
        let mut logs = Self {
            versions: BTreeMap::new(),
            places: BTreeMap::new(),
            lost_places: BTreeMap::new(),
        };
        for (partition, log) in &history.logs {
            logs.versions.insert(
                partition,
                vec![Version {
                    log: log.clone(),
                    lost_from: None,
                }],
            );
            if history
                .copies
                .iter()
                .all(|(_, output)| *output != partition.0)
            {
                for (&offset, &value) in log {
                    logs.places
                        .entry(value)
                        .or_default()
                        .push((partition, offset));
                }
            }
        }
        for (_, event) in history.events.iter().rev() {
            let Event::RecordsLost {
                partition,
                from,
                records,
            } = event
            else {
                continue;
            };
            let deleted = || {
                vec![Version {
                    log: Log::new(),
                    lost_from: None,
                }]
            };
            let versions = logs.versions.entry(partition).or_insert_with(deleted);
            let kept = versions[0]
                .log
                .range(..from)
                .map(|(&offset, &value)| (offset, value));
            let log = kept.chain(records.iter().copied()).collect();
            versions.insert(
                0,
                Version {
                    log,
                    lost_from: Some(*from),
                },
            );
            for &(offset, value) in records {
                logs.lost_places
                    .entry(value)
                    .or_default()
                    .push((partition, offset));
            }
        }
        logs
    }

    pub fn versions(&self, partition: &Partition) -> &[Version] {
        self.versions.get(partition).map_or(&[], Vec::as_slice)
    }

    /// Where the value is at the end of the run. Copies do not count.
    pub fn places(&self, value: u64) -> &[Place<'a>] {
        self.places.get(&value).map_or(&[], Vec::as_slice)
    }

    /// Where the value was until the cluster lost it.
    pub fn lost_places(&self, value: u64) -> &[Place<'a>] {
        self.lost_places.get(&value).map_or(&[], Vec::as_slice)
    }
}

impl Version {
    /// The offset and value of the first record at or after `offset`.
    pub fn next(&self, offset: i64) -> Option<(i64, u64)> {
        self.log
            .range(offset..)
            .next()
            .map(|(&offset, &value)| (offset, value))
    }

    pub fn has(&self, (offset, value): (i64, u64)) -> bool {
        self.log.get(&offset) == Some(&value)
    }
}
