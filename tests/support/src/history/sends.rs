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

    let unprotected = sent_to_a_forgetful_broker(history, logs);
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
            !idempotent || places.len() <= 1 || unprotected.contains(&value),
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
                before < at || unprotected.contains(&value),
                "send order: {earlier} at {before} was sent before {value} at {places:?}"
            );
        }
    }
    violations
}

/// A log that loses records can lose a producer's sequence with them, and the broker then takes
/// whichever batch comes first. These are the values that were written after such a loss, and sent
/// before their producer's first acknowledgement of any that was.
fn sent_to_a_forgetful_broker(history: &History, logs: &LogVersions<'_>) -> BTreeSet<u64> {
    let mut found = BTreeSet::new();
    for (lost_at, loss) in history.events().enumerate() {
        let Event::RecordsLost {
            partition,
            from,
            records,
        } = loss
        else {
            continue;
        };
        let is_after_loss = |value: u64| {
            let mut places = logs.places(value).iter();
            places.any(|&(other, offset)| other == partition && offset >= *from)
        };
        let mut producer_of = BTreeMap::new();
        let mut known_to_broker = BTreeSet::new();
        for (index, event) in history.events().enumerate() {
            match *event {
                Event::Sent {
                    producer, value, ..
                } if is_after_loss(value) => {
                    producer_of.insert(value, producer);
                    if !known_to_broker.contains(&producer) {
                        found.insert(value);
                    }
                }
                Event::Written { value, .. }
                    if index > lost_at && records.iter().all(|&(_, lost)| lost != value) =>
                {
                    known_to_broker.extend(producer_of.get(&value).copied());
                }
                _ => {}
            }
        }
    }
    found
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
