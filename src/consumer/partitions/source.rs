//! Which broker a partition is read from, and what that broker last said of its log.

use std::time::{Duration, Instant};

use crate::{
    network::Metadata,
    protocol::Uuid,
    types::{FOR_EVER, TopicPartition},
};

/// Under a backlog a partition that is new to a broker waits behind all others for its turn. Were
/// its lease to end first, it would go back and forth and never be read. So until that turn the
/// lease lasts this many times as long.
const LEASES_BEFORE_FIRST_TURN: u32 = 10;

pub(crate) struct FetchSource {
    /// Zero until it is known, and on brokers without topic ids (KIP-516).
    topic_id: Uuid,
    leader: Option<i32>,
    leader_epoch: Option<i32>,
    /// The follower that the leader recommends, and until when (KIP-392).
    preferred_replica: Option<(i32, Instant)>,
    /// The high watermark, or under `read_committed` the last stable offset.
    end_offset: Option<i64>,
    /// The same from a look-up since the last fetch. It serves only the lag.
    listed_end: Option<i64>,
    was_answered: bool,
}

impl FetchSource {
    pub(super) fn new(name: &TopicPartition, metadata: &Metadata) -> Self {
        let info = metadata.partition(name);
        Self {
            topic_id: metadata.topic_id(name.topic()),
            leader: info.and_then(|info| info.leader),
            leader_epoch: info.and_then(|info| info.leader_epoch),
            preferred_replica: None,
            end_offset: None,
            listed_end: None,
            was_answered: false,
        }
    }

    pub(super) fn is_recreated(&self, topic_id: Uuid) -> bool {
        !topic_id.is_zero() && !self.topic_id.is_zero() && topic_id != self.topic_id
    }

    /// Returns whether the partition has a new leader or a new leader epoch.
    pub(super) fn handle_metadata(
        &mut self,
        name: &TopicPartition,
        metadata: &Metadata,
        is_deleted: bool,
    ) -> bool {
        let present = Self::new(name, metadata);
        self.set_topic_id(present.topic_id);
        if is_deleted {
            self.end_offset = None;
            self.listed_end = None;
        }
        let is_changed = present.leader != self.leader || present.leader_epoch != self.leader_epoch;
        self.leader = present.leader;
        if present.leader.is_none() || !is_changed {
            return false;
        }
        self.leader_epoch = present.leader_epoch;
        self.preferred_replica = None;
        true
    }

    pub(crate) fn topic_id(&self) -> Uuid {
        self.topic_id
    }

    pub(super) fn set_topic_id(&mut self, topic_id: Uuid) {
        if !topic_id.is_zero() {
            self.topic_id = topic_id;
        }
    }

    pub(crate) fn leader(&self) -> Option<i32> {
        self.leader
    }

    pub(crate) fn leader_epoch(&self) -> Option<i32> {
        self.leader_epoch
    }

    /// The broker to fetch from.
    pub(crate) fn node(&self) -> Option<i32> {
        self.preferred_replica.map(|(node, _)| node).or(self.leader)
    }

    pub(crate) fn prefer_replica(&mut self, node: i32, now: Instant, lease: Duration) {
        let wait = lease.saturating_mul(LEASES_BEFORE_FIRST_TURN).min(FOR_EVER);
        self.preferred_replica = Some((node, now + wait));
    }

    /// The broker has given records, or has none to give. The first such reply starts the lease.
    pub(crate) fn note_turn(&mut self, now: Instant, lease: Duration) {
        if let Some((_, until)) = &mut self.preferred_replica {
            *until = (*until).min(now + lease);
        }
    }

    pub(crate) fn return_to_leader(&mut self) {
        self.preferred_replica = None;
    }

    /// Returns to the leader if the replica's lease is over, or its broker is gone.
    pub(crate) fn expire_preferred_replica(&mut self, now: Instant, metadata: &Metadata) {
        if let Some((node, until)) = self.preferred_replica
            && (until <= now || !metadata.brokers.contains_key(&node))
        {
            self.return_to_leader();
        }
    }

    pub(super) fn end_offset(&self) -> Option<i64> {
        self.end_offset
    }

    /// A negative offset means that the broker did not say.
    pub(crate) fn update_end_offset(&mut self, end_offset: i64) {
        if end_offset >= 0 {
            self.end_offset = Some(end_offset);
            self.listed_end = None;
            self.was_answered = true;
        }
    }

    pub(super) fn newest_end(&self) -> Option<i64> {
        self.listed_end.or(self.end_offset)
    }

    /// Whether a fetch has told the end since the last call.
    pub(crate) fn take_was_answered(&mut self) -> bool {
        std::mem::take(&mut self.was_answered)
    }

    pub(crate) fn note_listed_end(&mut self, end_offset: i64) {
        // A fetch that was answered meanwhile may know better.
        if !self.was_answered {
            self.listed_end = Some(end_offset);
        }
    }
}
