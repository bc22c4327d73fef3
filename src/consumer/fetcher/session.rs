//! A fetch session (KIP-227). The broker remembers the partitions, so an incremental request names
//! only those that changed.

use std::{collections::BTreeMap, mem, sync::Arc};

use crate::{
    consumer::partitions::{PartitionTag, sorted_lookup},
    protocol::{
        Uuid,
        messages::fetch_request::{FetchPartition, FetchRequest, FetchTopic, ForgottenTopic},
    },
    types::{TopicPartition, by_topic},
};

/// The epoch of a full request, which also ends the former session.
const INITIAL_EPOCH: i32 = 0;
/// The epoch of the request that ends a session and starts none.
const FINAL_EPOCH: i32 = -1;
const NO_SESSION: i32 = 0;

/// What is asked of one partition.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct SessionPartition {
    pub(super) tag: PartitionTag,
    pub(super) topic_id: Uuid,
    pub(super) offset: i64,
    pub(super) leader_epoch: i32,
    pub(super) max_bytes: usize,
}

pub(super) type SessionPartitions = Vec<(TopicPartition, SessionPartition)>;

#[derive(Default)]
pub(super) struct FetchSession {
    id: i32,
    epoch: i32,
    /// Sorted.
    partitions: SessionPartitions,
    topic_names: BTreeMap<Uuid, Arc<str>>,
    /// The last partition that gave data. A request starts after it, so that the size limit starves
    /// no partition (KIP-74).
    served_last: Option<TopicPartition>,
}

impl FetchSession {
    /// Makes the sorted `partitions` those of the session, and fills them into `request`.
    pub(super) fn request(
        &mut self,
        partitions: SessionPartitions,
        request: FetchRequest,
    ) -> FetchRequest {
        let used_topic_ids = self.uses_topic_ids();
        let mut former = mem::replace(&mut self.partitions, partitions);
        let topics = self
            .partitions
            .chunk_by(|(_, a), (_, b)| a.topic_id == b.topic_id);
        self.topic_names = topics
            .map(|run| (run[0].1.topic_id, run[0].0.topic.clone()))
            .collect();
        // A session cannot change between topic ids and names (KIP-516). Nor does it repeat an
        // unchanged end offset, which a new assignment of the partition has not seen.
        if used_topic_ids != self.uses_topic_ids() || self.has_new_assignment_since(&former) {
            self.restart();
        }
        if self.is_full() {
            former.clear();
        }

        let mut former_of = sorted_lookup(&former);
        let changed = self
            .partitions
            .iter()
            .filter(|(name, present)| former_of(name) != Some(present));
        FetchRequest {
            forgotten_topics_data: self.forgotten_since(&former),
            ..self.fill(changed.collect(), request)
        }
    }

    /// Asks for the same partitions again. Only those at the indexes in `served` have a new offset.
    pub(super) fn repeat(
        &mut self,
        mut served: Vec<usize>,
        offset_of: impl Fn(&TopicPartition) -> Option<i64>,
        request: FetchRequest,
    ) -> FetchRequest {
        served.sort_unstable();
        for &index in &served {
            let (name, partition) = &mut self.partitions[index];
            partition.offset = offset_of(name).unwrap_or(partition.offset);
        }
        let changed = served.into_iter().map(|index| &self.partitions[index]);
        self.fill(changed.collect(), request)
    }

    fn has_new_assignment_since(&self, former: &SessionPartitions) -> bool {
        let mut former_of = sorted_lookup(former);
        self.partitions.iter().any(|(name, present)| {
            former_of(name).is_some_and(|former| {
                former.tag.assignment != present.tag.assignment
                    || former.topic_id != present.topic_id
            })
        })
    }

    fn forgotten_since(&self, former: &SessionPartitions) -> Vec<ForgottenTopic> {
        let mut present_of = sorted_lookup(&self.partitions);
        let gone = former.iter().filter(|(name, _)| present_of(name).is_none());
        let topics = by_topic(gone.map(|(name, former)| (name, (former.topic_id, name.partition))));
        topics
            .into_iter()
            .map(|(topic, rows)| ForgottenTopic {
                topic: topic.into(),
                topic_id: rows[0].0,
                partitions: rows.into_iter().map(|(_, number)| number).collect(),
            })
            .collect()
    }

    fn fill(
        &self,
        mut changed: Vec<&(TopicPartition, SessionPartition)>,
        request: FetchRequest,
    ) -> FetchRequest {
        let served = changed.partition_point(|(name, _)| Some(name) <= self.served_last.as_ref());
        changed.rotate_left(served);
        let mut topics = Vec::new();
        for run in changed.chunk_by(|(a, _), (b, _)| a.topic == b.topic) {
            let partitions = run.iter().map(|(name, partition)| FetchPartition {
                partition: name.partition,
                current_leader_epoch: partition.leader_epoch,
                fetch_offset: partition.offset,
                partition_max_bytes: partition.max_bytes as i32,
                ..Default::default()
            });
            let (name, first) = run[0];
            topics.push(FetchTopic {
                topic: name.topic().into(),
                topic_id: first.topic_id,
                partitions: partitions.collect(),
            });
        }
        FetchRequest {
            session_id: self.id,
            session_epoch: self.epoch,
            topics,
            ..request
        }
    }

    pub(super) fn partitions(&self) -> &[(TopicPartition, SessionPartition)] {
        &self.partitions
    }

    pub(super) fn topic_name(&self, topic_id: Uuid) -> Option<&Arc<str>> {
        self.topic_names.get(&topic_id)
    }

    pub(super) fn uses_topic_ids(&self) -> bool {
        !self.topic_names.contains_key(&Uuid::default())
    }

    /// Whether the request in flight, or else the next, names every partition.
    pub(super) fn is_full(&self) -> bool {
        self.epoch == INITIAL_EPOCH
    }

    pub(super) fn note_served_last(&mut self, index: usize) {
        self.served_last = Some(self.partitions[index].0.clone());
    }

    /// Only the first partition with data may pass its limit (KIP-74), so one whose next batch is
    /// larger must get to go first.
    pub(super) fn note_passed_over(&mut self, index: usize) {
        let before = index.checked_sub(1);
        self.served_last = before.map(|before| self.partitions[before].0.clone());
    }

    /// A broker whose cache is full grants no session, and every request is then a full one.
    pub(super) fn handle_reply(&mut self, session_id: i32) {
        self.id = session_id;
        self.epoch = match session_id {
            NO_SESSION => INITIAL_EPOCH,
            _ => self.epoch.checked_add(1).unwrap_or(1),
        };
    }

    pub(super) fn restart(&mut self) {
        self.epoch = INITIAL_EPOCH;
    }

    /// The request that frees the session's place in the broker's cache, if it has one.
    pub(super) fn close(&mut self) -> Option<FetchRequest> {
        self.restart();
        let session_id = mem::replace(&mut self.id, NO_SESSION);
        (session_id != NO_SESSION).then(|| FetchRequest {
            session_id,
            session_epoch: FINAL_EPOCH,
            ..Default::default()
        })
    }
}
