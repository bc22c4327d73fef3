//! A fetch session (KIP-227): the broker remembers the partitions, so a request names only those that changed.

use std::{collections::BTreeMap, sync::Arc};

use super::partitions::{Tag, seeker};
use crate::{
    protocol::{
        Uuid,
        messages::fetch_request::{FetchPartition, FetchRequest, FetchTopic, ForgottenTopic},
    },
    types::{TopicPartition, by_topic},
};

/// The epoch of the request that ends a session.
const FINAL_EPOCH: i32 = -1;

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
    /// Sorted.
    pub(super) asked: Vec<(TopicPartition, Wanted)>,
    /// The topics in `asked`, by id.
    pub(super) topics: BTreeMap<Uuid, Arc<str>>,
    /// The last partition that gave data. A full request starts after it, so that the size limit starves none.
    pub(super) served_last: Option<TopicPartition>,
}

impl Session {
    /// Fills in the session and the partitions of `request`.
    pub(super) fn request(
        &mut self,
        wanted: Vec<(TopicPartition, Wanted)>,
        partition_max_bytes: usize,
        request: FetchRequest,
    ) -> FetchRequest {
        // A session cannot change between ids and names, and does not repeat an end offset for a partition's new owner.
        let (was_by_id, mut known) = (self.is_by_id(), std::mem::replace(&mut self.asked, wanted));
        let runs = self
            .asked
            .chunk_by(|(_, a), (_, b)| a.topic_id == b.topic_id);
        self.topics = runs
            .map(|run| (run[0].1.topic_id, run[0].0.topic.clone()))
            .collect();
        let owner = |wanted: &Wanted| (wanted.tag.assignment, wanted.topic_id);
        let renewed = {
            let mut old = seeker(&known);
            self.asked
                .iter()
                .any(|(name, new)| old(name).is_some_and(|old| owner(old) != owner(new)))
        };
        if renewed || was_by_id != self.is_by_id() {
            self.restart();
        }
        if self.is_full() {
            known.clear();
        }

        let (mut old, mut new) = (seeker(&known), seeker(&self.asked));
        let changed = self
            .asked
            .iter()
            .filter(|(name, new)| old(name) != Some(new))
            .collect();
        let gone = known.iter().filter(|(name, _)| new(name).is_none());
        let forgotten =
            by_topic(gone.map(|(name, old)| (name, (old.topic_id, name.partition)))).into_iter();
        let forgotten = forgotten.map(|(topic, rows)| ForgottenTopic {
            topic: topic.into(),
            topic_id: rows[0].0,
            partitions: rows.into_iter().map(|(_, number)| number).collect(),
        });
        FetchRequest {
            forgotten_topics_data: forgotten.collect(),
            ..self.naming(changed, partition_max_bytes, request)
        }
    }

    /// Asks for the same partitions again, of which only those at the indexes in `served` have a new offset.
    pub(super) fn repeat(
        &mut self,
        mut served: Vec<usize>,
        offset_of: impl Fn(&TopicPartition) -> Option<i64>,
        partition_max_bytes: usize,
        request: FetchRequest,
    ) -> FetchRequest {
        served.sort_unstable();
        for &index in &served {
            let (name, wanted) = &mut self.asked[index];
            wanted.offset = offset_of(name).unwrap_or(wanted.offset);
        }
        self.naming(
            served.into_iter().map(|index| &self.asked[index]).collect(),
            partition_max_bytes,
            request,
        )
    }

    fn naming(
        &self,
        mut changed: Vec<&(TopicPartition, Wanted)>,
        partition_max_bytes: usize,
        request: FetchRequest,
    ) -> FetchRequest {
        let served = changed.partition_point(|(name, _)| Some(name) <= self.served_last.as_ref());
        changed.rotate_left(served);
        let topics = changed
            .chunk_by(|(a, _), (b, _)| a.topic == b.topic)
            .map(|run| {
                let partitions = run.iter().map(|(name, wanted)| FetchPartition {
                    partition: name.partition,
                    current_leader_epoch: wanted.leader_epoch,
                    fetch_offset: wanted.offset,
                    partition_max_bytes: partition_max_bytes as i32,
                    ..Default::default()
                });
                FetchTopic {
                    topic: run[0].0.topic().into(),
                    topic_id: run[0].1.topic_id,
                    partitions: partitions.collect(),
                }
            });
        FetchRequest {
            session_id: self.id,
            session_epoch: self.epoch,
            topics: topics.collect(),
            ..request
        }
    }

    pub(super) fn is_by_id(&self) -> bool {
        !self.topics.contains_key(&Uuid::default())
    }

    /// Whether the request in flight, or else the next, names every partition.
    pub(super) fn is_full(&self) -> bool {
        self.epoch == 0
    }

    pub(super) fn answered(&mut self, id: i32) {
        self.id = id;
        self.epoch = if id == 0 {
            0
        } else {
            self.epoch.checked_add(1).unwrap_or(1)
        };
    }

    /// The request that frees the session's place in the broker's cache, if it has one.
    pub(super) fn close(&mut self) -> Option<FetchRequest> {
        self.restart();
        let session_id = std::mem::take(&mut self.id);
        (session_id != 0).then(|| FetchRequest {
            session_id,
            session_epoch: FINAL_EPOCH,
            ..Default::default()
        })
    }

    pub(super) fn restart(&mut self) {
        self.epoch = 0;
    }
}
