//! The task that reads a table's topic into its map.
//!
//! When the log turns out to have lost records, the map may hold what the log does not, or lack a
//! tombstone. The loader then reads the topic again into a second map, and swaps that in once it has
//! caught up. Readers keep the old one meanwhile, so no value goes back in time on the way.

use std::{mem, panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};

use super::{
    checks::{self, EndCheck, OpenChecks},
    entries::{RecordOrder, TableEntries, TableUpdate},
    state::{SharedTable, TablePosition, TablePositions, closed},
};
use crate::{
    consumer::{ConsumerEvent, ConsumerRecord, Events, Records},
    error::{Error, ErrorKind, Recovery, Result},
    log,
    reader::{IDLE_POLL, TopicReader},
    runtime,
    typed::Decode,
};

/// An empty partition has reached its end once its position is found, for which no poll returns. So
/// polls are this short while a check is new.
const SHORT_POLL: Duration = Duration::from_millis(20);

struct TableLoader<K, V> {
    reader: TopicReader,
    events: Events,
    table: Arc<SharedTable<K, V>>,
    open_checks: OpenChecks,
    /// The second map, while the topic is read again, and its positions.
    reload: Option<(TableEntries<K, V>, TablePositions)>,
    /// The checks up to this number began before the last loss was noticed.
    void_checks: u64,
    undecodable_records: u64,
}

/// Stops the table with a cause however the task ends, even if it never ran.
struct TableStop<K, V> {
    table: Arc<SharedTable<K, V>>,
    cause: Error,
}

pub(super) fn run<K, V>(
    reader: TopicReader,
    table: Arc<SharedTable<K, V>>,
    check_interval: Duration,
) -> impl Future<Output = ()>
where
    K: for<'a> Decode<'a> + Ord + Clone,
    V: for<'a> Decode<'a>,
{
    let stop = TableStop {
        table: table.clone(),
        cause: closed(),
    };
    let loader = TableLoader {
        events: reader.events(),
        reader,
        table,
        open_checks: OpenChecks::default(),
        reload: None,
        void_checks: 0,
        undecodable_records: 0,
    };
    async move {
        let ended = AssertUnwindSafe(loader.run(check_interval))
            .catch_unwind()
            .await;
        let cause = ended.unwrap_or_else(|panic| {
            let cause = Error::from_panic("decoding or comparing for a table", &*panic);
            cause
                .with_kind(ErrorKind::Closed)
                .with_recovery(Recovery::Fatal)
        });
        log::error!(topic = &*stop.table.topic, %cause, "the table has stopped");
        stop.with_cause(cause);
    }
}

impl<K, V> TableStop<K, V> {
    fn with_cause(mut self, cause: Error) {
        self.cause = cause;
    }
}

impl<K, V> Drop for TableStop<K, V> {
    fn drop(&mut self) {
        self.table.stop(self.cause.clone());
    }
}

impl<K, V> TableLoader<K, V>
where
    K: for<'a> Decode<'a> + Ord + Clone,
    V: for<'a> Decode<'a>,
{
    /// Returns why it cannot go on.
    async fn run(mut self, check_interval: Duration) -> Error {
        let network = self.reader.consumer().network().clone();
        let mut answers = pin!(checks::answers(network, self.table.clone(), check_interval));
        loop {
            let newest = self.open_checks.newest_began();
            let has_new_check = newest.is_some_and(|began| runtime::now() < began + IDLE_POLL);
            let timeout = if has_new_check { SHORT_POLL } else { IDLE_POLL };
            let polled = tokio::select! {
                biased;
                Some(answer) = answers.next() => {
                    self.table.report(|progress| progress.check_failure = answer.as_ref().err().cloned());
                    if let Ok(check) = answer && check.number > self.void_checks {
                        self.open_checks.push(check);
                    }
                    Ok(Records::default())
                }
                polled = self.reader.poll(timeout) => polled,
            };
            let step = polled.and_then(|records| self.take(&records));
            match step {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Closed => return error,
                Err(error) => self.table.report(|progress| {
                    progress.errors += 1;
                    progress.last_error = Some(error);
                }),
            }
        }
    }

    fn take(&mut self, records: &Records) -> Result<()> {
        // The events come last, so they tell of every loss that the records or the positions reflect.
        let (passed, is_nearer) = self.open_checks.advance(self.reader.consumer());
        if self.has_lost_records() {
            return self.start_reload();
        }
        if !records.is_empty() || !records.partition_eofs().is_empty() {
            self.apply(records);
        }
        if let Some(check) = passed {
            self.pass(&check);
        } else if is_nearer {
            self.table.report(|progress| progress.steps += 1);
        }
        Ok(())
    }

    fn has_lost_records(&mut self) -> bool {
        let mut has_lost = false;
        while let Some(event) = self.events.try_recv() {
            if matches!(
                event,
                ConsumerEvent::LogTruncated { .. }
                    | ConsumerEvent::TopicRecreated { .. }
                    | ConsumerEvent::OffsetReset { from: Some(_), .. }
            ) {
                has_lost = true;
            }
        }
        has_lost
    }

    fn start_reload(&mut self) -> Result<()> {
        log::warn!(
            topic = &*self.table.topic,
            "the log has lost records; loading the table again"
        );
        self.reload = Some(Default::default());
        self.open_checks = OpenChecks::default();
        self.void_checks = self.table.request_check() - 1;
        self.table.report(|progress| progress.positions.clear());
        self.reader.restart()
    }

    fn apply(&mut self, records: &Records) {
        let mut updates = Vec::with_capacity(records.len());
        updates.extend(records.iter().filter_map(|record| self.decode(&record)));
        let skipped = (records.len() - updates.len()) as u64;
        let positions = self.positions_after(records);
        let last_check = self.table.checks_begun();

        if let Some((entries, reloaded)) = &mut self.reload {
            for update in updates {
                entries.apply(update, last_check, |_, _, _| {});
            }
            move_positions(reloaded, positions);
            return;
        }
        // These are dropped after the lock is released.
        let mut former_values = Vec::with_capacity(updates.len());
        let mut state = self.table.write();
        let subscribers = state.subscribers();
        for update in updates {
            state
                .entries
                .apply(update, last_check, |key, former, value| {
                    for subscriber in &subscribers {
                        subscriber.push(key, former.is_some(), value);
                    }
                    former_values.extend(former);
                });
        }
        state.skipped_records += skipped;
        move_positions(&mut state.progress.positions, positions);
        drop(state);
        self.table.progressed.notify_waiters();
        for subscriber in subscribers {
            subscriber.wake();
        }
    }

    fn positions_after(&self, records: &Records) -> TablePositions {
        let offsets = records
            .next_offsets()
            .into_iter()
            .map(|(name, next)| (name, next.offset));
        let eofs = records.partition_eofs().iter();
        let mut positions = TablePositions::new();
        for (name, read) in offsets.chain(eofs.map(|eof| (eof.partition.clone(), eof.offset))) {
            let has_gaps = read < self.reader.consumer().gaps_filled_at(&name);
            let shown = if has_gaps { 0 } else { read };
            positions.insert(name.partition, TablePosition { read, shown });
        }
        positions
    }

    fn decode(&mut self, record: &ConsumerRecord<'_>) -> Option<TableUpdate<K, V>> {
        let key = record
            .key_as()
            .inspect_err(|error| self.warn_of(error))
            .ok()?;
        let value = record.value().map(|_| record.value_as().map(Arc::new));
        if let Some(Err(error)) = &value {
            self.warn_of(error);
        }
        let order = RecordOrder {
            timestamp: record.timestamp(),
            partition: record.partition(),
        };
        Some(TableUpdate { key, value, order })
    }

    /// With the wrong type every record fails, so the warnings grow rarer.
    fn warn_of(&mut self, error: &Error) {
        self.undecodable_records += 1;
        let so_far = self.undecodable_records;
        if so_far.is_power_of_two() {
            log::warn!(so_far, %error, "a record of a table does not decode");
        }
    }

    fn pass(&mut self, check: &EndCheck) {
        let mut state = self.table.write();
        let subscribers = state.subscribers();
        let mut former_entries = None;
        if let Some((entries, positions)) = self.reload.take() {
            let former = former_entries.insert(mem::replace(&mut state.entries, entries));
            state.progress.positions = positions;
            for subscriber in &subscribers {
                for (key, _) in former.iter() {
                    subscriber.push(key, true, None);
                }
                for (key, value) in state.entries.iter() {
                    subscriber.push(key, former.get(key).is_some(), Some(value));
                }
            }
        }
        state.entries.forget_tombstones(check.number);
        state.progress.checks_passed = check.number;
        state.progress.complete_at = Some(check.began);
        state.progress.steps += 1;
        drop(state);
        self.table.progressed.notify_waiters();
        for subscriber in subscribers {
            subscriber.wake();
        }
    }
}

fn move_positions(positions: &mut TablePositions, moved: TablePositions) {
    for (partition, TablePosition { read, shown }) in moved {
        let position = positions.entry(partition).or_default();
        position.read = read;
        position.shown = shown.max(position.shown);
    }
}
