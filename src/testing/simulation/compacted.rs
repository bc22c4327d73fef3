//! A compacted topic beside the group's, for a reader and a table: who writes and cleans it, and
//! what it has held.

use std::{cell::RefCell, collections::BTreeMap, time::Instant};

use super::{
    faults::Fault,
    ranges, tables,
    world::{RunStage, World, value_of},
};
use crate::{
    Error, ErrorCode, TopicPartition,
    record::{BatchBuilder, BufferPool, RecordBatch, RecordParts, Stamp},
    runtime,
};

pub(super) const COMPACTED: &str = "compacted";
pub(super) const KEYS: i64 = 12;

pub(super) struct CompactedTopic {
    pub world: World,
    /// Every committed record, lost and cleaned ones too, by its timestamp. That is a number of its
    /// own, and a value starts with it.
    pub versions: RefCell<BTreeMap<i64, KeyVersion>>,
}

#[derive(Clone, Debug)]
pub(super) struct KeyVersion {
    pub key: i64,
    pub content: KeyContent,
    pub partition: TopicPartition,
    pub offset: i64,
    pub written_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum KeyContent {
    Value(i64),
    Undecodable,
    Tombstone,
}

/// Ends in the calm, when both clients have read everything.
pub(super) async fn run(world: World) {
    let partitions = world.dice.roll(1..4) as i32;
    world.cluster.create_topic(COMPACTED, partitions).unwrap();
    let topic = CompactedTopic {
        world,
        versions: RefCell::default(),
    };
    tokio::join!(biased; topic.keep_changing(), ranges::read(&topic), tables::follow(&topic));
}

impl CompactedTopic {
    pub fn has_fault(&self, fault: Fault) -> bool {
        self.world.plan.faults.contains(&fault)
    }

    pub fn may_lose_records(&self) -> bool {
        self.has_fault(Fault::Truncation) || self.has_fault(Fault::Recreation)
    }

    /// A look-up of a topic is not retried once brokers say that there is none.
    pub fn may_seem_missing(&self, error: &Error) -> bool {
        error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
            && (self.has_fault(Fault::ErrorCodes) || self.has_fault(Fault::StaleMetadata))
    }

    /// The numbers of the committed records that the partition has now, by offset.
    pub fn log(&self, partition: &TopicPartition) -> BTreeMap<i64, i64> {
        let records = self.world.cluster.committed_records(partition).into_iter();
        records
            .map(|record| (record.offset, record.timestamp))
            .collect()
    }

    pub fn log_end(&self, partition: &TopicPartition) -> i64 {
        let cluster = &self.world.cluster;
        cluster.with(|state| state.topics.get(partition).unwrap().log.end)
    }

    async fn keep_changing(&self) {
        let (world, dice) = (&self.world, &self.world.dice);
        while world.stage() == RunStage::Storm {
            let partitions = world.partitions(COMPACTED);
            let partition = dice.pick(&partitions);
            self.write(&partitions);
            // A record that stands for cleaned ones must not be lost.
            if dice.one_in(8) && !self.has_fault(Fault::Truncation) {
                self.clean(&partition);
            }
            if world.strikes(Fault::LeaderMoves, 15) {
                _ = world
                    .cluster
                    .move_leader(&partition, dice.roll(1..world.plan.nodes + 1) as i32);
            }
            if world.strikes(Fault::Truncation, 40) {
                let end = self.log_end(&partition);
                world
                    .cluster
                    .truncate(&partition, end - dice.roll(1..9) as i64);
            }
            // A client learns of these two from the metadata alone.
            if !self.has_fault(Fault::StaleMetadata) {
                let count = partitions.len() as i32;
                if world.strikes(Fault::Growth, 40) && count < 6 {
                    world.cluster.add_partitions(COMPACTED, count + 1).unwrap();
                } else if world.strikes(Fault::Recreation, 80) {
                    world.cluster.delete_topic(COMPACTED);
                    world.cluster.create_topic(COMPACTED, count).unwrap();
                }
            }
            runtime::sleep(dice.millis(1..120)).await;
        }
        for partition in world.partitions(COMPACTED) {
            if world.cluster.leader(&partition).is_none() {
                world.cluster.set_leader(&partition, Some(1));
            }
        }
    }

    /// One batch: plain, or a whole transaction.
    fn write(&self, partitions: &[TopicPartition]) {
        let (world, dice) = (&self.world, &self.world.dice);
        let count = partitions.len() as i64;
        let partition = dice.pick(partitions);
        let keys =
            Vec::from_iter((0..KEYS).filter(|key| key % count == i64::from(partition.partition)));
        let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
        let mut versions = Vec::new();
        for index in 0..dice.roll(1..4) as i64 {
            let (number, key) = (world.next_id() as i64, dice.pick(&keys));
            let bytes = number.to_be_bytes();
            let (content, value) = match dice.roll(0..12) {
                0..3 => (KeyContent::Tombstone, None),
                3 => (KeyContent::Undecodable, Some(&bytes[..3])),
                _ => (KeyContent::Value(number), Some(&bytes[..])),
            };
            builder.append(&RecordParts {
                timestamp: number,
                key: Some(&key.to_be_bytes()),
                value,
                headers: &[],
            });
            let version = KeyVersion {
                key,
                content,
                partition: partition.clone(),
                offset: self.log_end(&partition) + index,
                written_at: runtime::now(),
            };
            versions.push((number, version));
        }

        // A truncation could take a marker, and leave its transaction open for ever.
        let mut is_committed = true;
        if dice.one_in(3) && !self.has_fault(Fault::Truncation) {
            is_committed = dice.one_in(2);
            let stamp = Stamp {
                producer_id: world.next_id() as i64,
                producer_epoch: 0,
                base_sequence: 0,
                transactional: true,
            };
            let marker = RecordBatch::marker(stamp.producer_id, 0, is_committed, 0);
            world
                .cluster
                .append_batch(&partition, &builder.seal().finish(stamp));
            world.cluster.append_batch(&partition, &marker);
        } else {
            world
                .cluster
                .append_batch(&partition, &builder.seal().finish(Stamp::NONE));
        }
        if is_committed {
            self.versions.borrow_mut().extend(versions);
        }
    }

    /// Removes each batch without a key's newest record, even from the tail. Retention may then take
    /// what is empty at the front.
    fn clean(&self, partition: &TopicPartition) {
        let cluster = &self.world.cluster;
        let records = cluster.committed_records(partition).into_iter();
        let newest =
            BTreeMap::from_iter(records.map(|it| (value_of(it.key.as_deref()), it.offset)));
        let mut start = self.log_end(partition);
        cluster.clean(partition, |log| {
            log.retain(|batch| {
                let offsets = batch.base_offset()..=batch.last_offset();
                newest.values().any(|offset| offsets.contains(offset))
            });
            start = log.first().map_or(start, RecordBatch::base_offset);
        });
        if self.world.dice.one_in(3) {
            cluster.delete_records(partition, start);
        }
    }
}
