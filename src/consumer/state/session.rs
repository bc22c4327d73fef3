//! A fetch session (KIP-227): the broker remembers the partitions, so a request names only those that changed.

use std::collections::BTreeMap;

use super::partitions::Tag;
use crate::{
    protocol::{
        Uuid,
        messages::fetch_request::{FetchPartition, FetchRequest, FetchTopic, ForgottenTopic},
    },
    types::{TopicPartition, by_topic},
};

/// What is asked of one partition.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Wanted {
    pub(super) tag: Tag,
    pub(super) topic_id: Uuid,
    pub(super) offset: i64,
    pub(super) leader_epoch: i32,
}

#[derive(Default)]
pub(super) struct Session {
    /// Zero if the broker has granted none.
    id: i32,
    /// Zero makes the next request a full one, which also ends the former session.
    epoch: i32,
    pub(super) asked: BTreeMap<TopicPartition, Wanted>,
    /// The last partition that gave data. A full request starts after it, so that the size limit starves none.
    pub(super) served_last: Option<TopicPartition>,
}

impl Session {
    /// Fills in the session and the partitions of `request`.
    pub(super) fn request(
        &mut self,
        wanted: BTreeMap<TopicPartition, Wanted>,
        partition_max_bytes: i32,
        request: FetchRequest,
    ) -> FetchRequest {
        // A session cannot change between ids and names, and does not repeat an end offset for a partition's new owner.
        let by_name = |set: &BTreeMap<_, Wanted>| set.values().any(|it| it.topic_id.is_zero());
        let renewed = |(name, new): (_, &Wanted)| {
            self.asked
                .get(name)
                .is_some_and(|old| (old.tag.assignment, old.topic_id) != (new.tag.assignment, new.topic_id))
        };
        if by_name(&wanted) != by_name(&self.asked) || wanted.iter().any(renewed) {
            self.restart();
        }
        let known = std::mem::replace(&mut self.asked, wanted);
        let known = if self.is_full() { BTreeMap::new() } else { known };

        let mut changed: Vec<_> = self.asked.iter().filter(|&(name, new)| known.get(name) != Some(new)).collect();
        let served = changed.partition_point(|(name, _)| Some(*name) <= self.served_last.as_ref());
        changed.rotate_left(served);
        let topics = changed.chunk_by(|(a, _), (b, _)| a.topic == b.topic).map(|run| {
            let partitions = run.iter().map(|(name, wanted)| FetchPartition {
                partition: name.partition,
                current_leader_epoch: wanted.leader_epoch,
                fetch_offset: wanted.offset,
                partition_max_bytes,
                ..Default::default()
            });
            FetchTopic { topic: run[0].0.topic().into(), topic_id: run[0].1.topic_id, partitions: partitions.collect() }
        });
        let gone = known.iter().filter(|(name, _)| !self.asked.contains_key(name));
        let forgotten = by_topic(gone.map(|(name, old)| (name, (old.topic_id, name.partition)))).into_iter();
        let forgotten = forgotten.map(|(topic, rows)| ForgottenTopic {
            topic: topic.into(),
            topic_id: rows[0].0,
            partitions: rows.into_iter().map(|(_, number)| number).collect(),
        });
        FetchRequest {
            session_id: self.id,
            session_epoch: self.epoch,
            topics: topics.collect(),
            forgotten_topics_data: forgotten.collect(),
            ..request
        }
    }

    /// Whether the request in flight, or else the next, names every partition.
    pub(super) fn is_full(&self) -> bool {
        self.epoch == 0
    }

    pub(super) fn answered(&mut self, id: i32) {
        self.id = id;
        self.epoch = if id == 0 { 0 } else { self.epoch.checked_add(1).unwrap_or(1) };
    }

    pub(super) fn restart(&mut self) {
        self.epoch = 0;
    }
}
