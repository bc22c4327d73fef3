//! A table of the compacted topic. It must be as fresh as it says, never go back in time, and agree
//! with its own changes and in the end with the log.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    compacted::{COMPACTED, CompactedTopic, KEYS, KeyContent, KeyVersion},
    process::{Process, supervise},
    world::RunStage,
};
use crate::{Result, Table, TableChanges, runtime};

struct TableWatch<'a> {
    topic: &'a CompactedTopic,
    table: Table<i64, i64>,
    changes: TableChanges<i64, i64>,
    /// What the changes add up to.
    copy: BTreeMap<i64, KeyContent>,
    /// By key, the number of the oldest record that the table may still show.
    oldest_allowed: BTreeMap<i64, i64>,
}

pub(super) async fn follow(topic: &CompactedTopic) {
    let (world, dice) = (&topic.world, &topic.world.dice);
    let life = async |process: &Process| {
        let table = loop {
            let builder = Table::builder(&process.config, COMPACTED)
                .check_interval(dice.millis(100..3000))
                .set("max.poll.records", dice.pick(&[2, 500]))
                .set("max.partition.fetch.bytes", dice.pick(&[100, 1 << 20]));
            match builder.connect().await {
                Err(error) if topic.may_seem_missing(&error) => {}
                connected => break connected?,
            }
        };
        let mut watch = TableWatch {
            topic,
            changes: table.changes(),
            copy: contents(&table),
            table,
            oldest_allowed: BTreeMap::new(),
        };
        while !process.must_stop(RunStage::Calm) {
            watch.wait().await?;
            watch.check();
        }
        if world.stage() >= RunStage::Calm {
            watch.table.catch_up().await?;
            watch.check();
            watch.compare_with_log();
        }
        Ok(())
    };
    supervise(world, "table", RunStage::Calm, life).await;
}

impl TableWatch<'_> {
    /// Waits in one of the ways that promise something, or gives up on it.
    async fn wait(&mut self) -> Result<()> {
        let (dice, now) = (&self.topic.world.dice, runtime::now());
        let deadline = now + dice.millis(1..1500);
        let last = self
            .topic
            .versions
            .borrow()
            .last_key_value()
            .map(|(n, it)| (*n, it.clone()));
        match (dice.roll(0..3), last) {
            (0, _) => {
                let caught_up = runtime::timeout_at(deadline, self.table.catch_up()).await;
                if caught_up.transpose()?.is_some() {
                    self.demand_versions(|version| version.written_at < now);
                }
            }
            (1, Some((number, version))) => {
                let shown = self
                    .table
                    .wait_for_offset(version.partition.partition, version.offset);
                if runtime::timeout_at(deadline, shown)
                    .await
                    .transpose()?
                    .is_some()
                {
                    self.demand(version.key, number);
                }
            }
            _ => {}
        }
        self.check();
        runtime::sleep(dice.millis(1..100)).await;
        Ok(())
    }

    fn demand(&mut self, key: i64, number: i64) {
        let oldest = self.oldest_allowed.entry(key).or_default();
        *oldest = number.max(*oldest);
    }

    fn demand_versions(&mut self, is_due: impl Fn(&KeyVersion) -> bool) {
        for (&number, version) in self.topic.versions.borrow().iter() {
            if is_due(version) {
                self.demand(version.key, number);
            }
        }
    }

    fn check(&mut self) {
        let (topic, shown) = (self.topic, contents(&self.table));
        while let Some(change) = self.changes.try_recv() {
            match content(change.value()) {
                KeyContent::Tombstone => self.copy.remove(change.key()),
                content => self.copy.insert(*change.key(), content),
            };
        }
        if self.copy != shown {
            let copy = &self.copy;
            topic.world.complain(format_args!(
                "missed change: they give {copy:?} for {shown:?}"
            ));
        }
        if topic.may_lose_records() {
            return;
        }

        if let Some(staleness) = self.table.staleness() {
            let complete_at = runtime::now() - staleness;
            self.demand_versions(|version| version.written_at < complete_at);
        }
        for key in 0..KEYS {
            let content = content(self.table.get(&key));
            let oldest = self.oldest_allowed.get(&key).copied().unwrap_or(0);
            if oldest == 0 && content == KeyContent::Tombstone {
                continue;
            }
            let versions = topic.versions.borrow();
            let mut allowed = versions.range(oldest..);
            match allowed.find(|(_, it)| it.key == key && it.content == content) {
                Some((&number, _)) => self.demand(key, number),
                None => topic.world.complain(format_args!(
                    "stale table: key {key} has {content:?}, and record {oldest} is due"
                )),
            }
        }
    }

    fn compare_with_log(&self) {
        let (topic, versions) = (self.topic, self.topic.versions.borrow());
        let partitions = topic.world.partitions(COMPACTED);
        let mut numbers =
            Vec::from_iter(partitions.iter().flat_map(|it| topic.log(it).into_values()));
        numbers.sort_unstable();
        let mut expected = BTreeMap::new();
        for number in numbers {
            expected.insert(versions[&number].key, versions[&number].content);
        }
        expected.retain(|_, content| *content != KeyContent::Tombstone);
        let shown = contents(&self.table);
        if shown != expected {
            topic.world.complain(format_args!(
                "wrong table: it has {shown:?} for {expected:?}"
            ));
        }
    }
}

fn content(value: Result<Option<Arc<i64>>>) -> KeyContent {
    match value {
        Ok(Some(value)) => KeyContent::Value(*value),
        Ok(None) => KeyContent::Tombstone,
        Err(_) => KeyContent::Undecodable,
    }
}

fn contents(table: &Table<i64, i64>) -> BTreeMap<i64, KeyContent> {
    let entries = table.entries().into_iter();
    entries
        .map(|(key, value)| (key, content(value.map(Some))))
        .collect()
}
