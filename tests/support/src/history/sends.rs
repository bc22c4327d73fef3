//! What producers said of records and transactions, held against the logs.

use std::collections::{BTreeMap, BTreeSet};

use super::{Event, History, LogVersions, logs::Place};

pub(super) fn check(history: &History, logs: &LogVersions<'_>) -> Vec<String> {
    [records(history, logs), transactions(history, logs)].concat()
}

fn records(history: &History, logs: &LogVersions<'_>) -> Vec<String> {
    let mut violations = Vec::new();
    let mut acknowledged = BTreeMap::new();
    for event in history.events() {
        match event {
            Event::Written {
                value,
                partition,
                offset,
            } => _ = acknowledged.insert(*value, (partition, *offset)),
            &Event::NotWritten { value } => {
                let places = [logs.places(value), logs.lost_places(value)].concat();
                demand!(
                    violations,
                    places.is_empty(),
                    "failed write: {value} was reported not written, and is at {places:?}"
                );
            }
            _ => {}
        }
    }

    let mut last_in_partition = BTreeMap::new();
    for event in history.events() {
        let &Event::Sent {
            producer,
            value,
            idempotent,
            transaction,
        } = event
        else {
            continue;
        };
        let places = logs.places(value);
        demand!(
            violations,
            !idempotent || places.len() <= 1,
            "duplicate: {value} is at {places:?}"
        );
        let Some(&(partition, offset)) = acknowledged.get(&value) else {
            continue;
        };
        let is_as_told = |place: &Place<'_>| {
            place.0 == partition && offset.is_none_or(|offset| offset == place.1)
        };
        if logs.lost_places(value).iter().any(is_as_told) {
            continue;
        }
        let Some(&(_, at)) = places.first() else {
            let is_excused = transaction.is_some();
            demand!(
                violations,
                is_excused,
                "lost write: {value} was acknowledged at {partition:?} {offset:?}"
            );
            continue;
        };
        demand!(
            violations,
            places.iter().any(is_as_told),
            "inconsistent offset: {value} was acknowledged at {partition:?} {offset:?}, and is at {places:?}"
        );
        if idempotent
            && let Some((earlier, before)) =
                last_in_partition.insert((producer, partition), (value, at))
        {
            demand!(
                violations,
                before < at,
                "send order: {earlier} at {before} was sent before {value} at {places:?}"
            );
        }
    }
    violations
}

/// A transaction reads before it asks to commit. So if nothing is read before its writer asks to
/// commit, no transaction reads its own records, and no transactions read each other's in a circle.
fn transactions(history: &History, logs: &LogVersions<'_>) -> Vec<String> {
    let mut violations = Vec::new();
    let (mut writer, mut members) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    let (mut committing, mut outcomes) = (BTreeSet::new(), BTreeMap::new());
    for event in history.events() {
        match *event {
            Event::Sent {
                value,
                transaction: Some(transaction),
                ..
            } => {
                writer.insert(value, transaction);
                members.entry(transaction).or_default().push(value);
            }
            Event::Committing { transaction } => _ = committing.insert(transaction),
            Event::Committed { transaction } => _ = outcomes.insert(transaction, true),
            Event::Aborted { transaction } => _ = outcomes.insert(transaction, false),
            Event::Polled { value, .. } => {
                let open = writer
                    .get(&value)
                    .filter(|transaction| !committing.contains(*transaction));
                demand!(
                    violations,
                    open.is_none(),
                    "early read: {value} was read before transaction {open:?} asked to commit"
                );
            }
            _ => {}
        }
    }
    for (transaction, values) in members {
        let (absent, present): (Vec<u64>, Vec<u64>) = values
            .iter()
            .partition(|&&value| logs.places(value).is_empty());
        let (is_kept, rule) = match outcomes.get(&transaction) {
            Some(true) => (absent.is_empty(), "lost write"),
            None if committing.contains(&transaction) => {
                (present.is_empty() || absent.is_empty(), "torn transaction")
            }
            Some(false) | None => (present.is_empty(), "aborted read"),
        };
        demand!(
            violations,
            is_kept,
            "{rule}: transaction {transaction} has {present:?} and lacks {absent:?}"
        );
    }
    violations
}
