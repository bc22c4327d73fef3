//! What is known of one topic, and the rules that keep a lagging broker from turning that back.
//!
//! A partition's leader is replaced only by one of an equal or higher leader epoch (KIP-320),
//! unless the topic id shows that the topic was recreated (KIP-516). Replies that look stale are
//! counted, and are believed once they persist. No I/O.

use std::collections::BTreeSet;

use crate::{
    error::ErrorCode,
    protocol::{Uuid, messages::metadata_response::MetadataResponseTopic},
    types::{PartitionInfo, known_epoch},
};

/// This many stale replies in a row are believed where the client has reason to doubt itself: a
/// topic without an id may have been recreated, and a leader hint names no topic id, so it may be
/// about a deleted topic of the same name.
const STALE_REPLY_LIMIT: u32 = 5;

/// Refreshes rotate over the brokers, so after this many lower epochs in a row it is the known
/// epoch that is wrong.
const STALE_EPOCH_LIMIT: u32 = 30;

const FORMER_IDS_KEPT: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TopicMetadata {
    /// Zero if the cluster has no ids. A change between two others means that the topic was
    /// recreated.
    pub(crate) id: Uuid,
    /// With an error the topic keeps its id and the partitions that it had, but they have no
    /// leaders.
    pub(crate) error: ErrorCode,
    pub(crate) internal: bool,
    /// Indexed by partition number.
    pub(crate) partitions: Vec<PartitionInfo>,
    /// The ids from before the topic was recreated, oldest first. A lagging broker still reports
    /// one.
    former_ids: Vec<Uuid>,
    /// Replies in a row that looked stale, and were ignored in whole or in part.
    stale_replies: u32,
    /// The partitions whose leader comes from a hint (KIP-951) that no metadata has confirmed.
    hinted: BTreeSet<i32>,
}

impl TopicMetadata {
    /// Whether `report` has a former id of the topic, revives a deleted topic, or lowers a leader
    /// epoch.
    pub(super) fn is_contradicted_by(
        &self,
        report: &MetadataResponseTopic,
        trust_epochs: bool,
    ) -> bool {
        if report.topic_id != self.id {
            return self.is_former_id(report.topic_id);
        }
        if self.error == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION {
            return !self.partitions.is_empty();
        }
        if !trust_epochs {
            return false;
        }
        for partition in &report.partitions {
            if let Ok(index) = usize::try_from(partition.partition_index)
                && let Some(known) = self.partitions.get(index)
                && is_behind(known_epoch(partition.leader_epoch), known)
            {
                return true;
            }
        }
        false
    }

    /// The topic after `report`.
    pub(super) fn updated(&self, report: MetadataResponseTopic, trust_epochs: bool) -> Self {
        let mut next = self.clone();
        if report.error_code != ErrorCode::NONE {
            next.error = report.error_code;
            for partition in &mut next.partitions {
                partition.leader = None;
            }
            return next;
        }
        let id = report.topic_id;
        // The length of the run of stale replies, should this be one too.
        let stale_replies = self.stale_replies + 1;
        let is_at_limit = stale_replies >= STALE_REPLY_LIMIT;
        if self.is_former_id(id) && !is_at_limit {
            next.stale_replies = stale_replies;
            return next;
        }
        let is_recreated = if id.is_zero() {
            is_at_limit
        } else {
            id != self.id
        };
        if is_recreated {
            next.partitions.clear();
            next.hinted.clear();
        }
        if id != self.id {
            if !self.id.is_zero() {
                next.former_ids.push(self.id);
            }
            next.former_ids.retain(|&former| former != id);
            if next.former_ids.len() > FORMER_IDS_KEPT {
                next.former_ids.remove(0);
            }
            next.id = id;
        }
        next.error = ErrorCode::NONE;
        next.internal = report.is_internal;

        let mut is_stale = id.is_zero() && report.partitions.len() < next.partitions.len();
        // A reply may leave partitions out, but a wild index must not size the table.
        let plausible = 0..(2 * report.partitions.len() + 16).max(next.partitions.len()) as i32;
        for report in report.partitions {
            let index = report.partition_index;
            if !plausible.contains(&index) {
                continue;
            }
            for partition in next.partitions.len() as i32..=index {
                next.partitions.push(PartitionInfo {
                    partition,
                    ..PartitionInfo::default()
                });
            }
            let known = &mut next.partitions[index as usize];
            let leader_epoch = if trust_epochs {
                known_epoch(report.leader_epoch)
            } else {
                None
            };
            let limit = if next.hinted.contains(&index) {
                STALE_REPLY_LIMIT
            } else {
                STALE_EPOCH_LIMIT
            };
            if is_behind(leader_epoch, known) && stale_replies < limit {
                is_stale = true;
                continue;
            }
            next.hinted.remove(&index);
            *known = PartitionInfo {
                partition: index,
                leader: (report.leader_id >= 0).then_some(report.leader_id),
                leader_epoch,
                replicas: report.replica_nodes,
                in_sync_replicas: report.isr_nodes,
            };
        }
        next.stale_replies = if is_stale { stale_replies } else { 0 };
        next
    }

    /// `partition` must be one of the topic's.
    pub(super) fn set_hinted_leader(&mut self, partition: i32, leader: i32, epoch: i32) {
        self.hinted.insert(partition);
        self.stale_replies = 0;
        let info = &mut self.partitions[partition as usize];
        info.leader = Some(leader);
        info.leader_epoch = Some(epoch);
    }

    fn is_former_id(&self, id: Uuid) -> bool {
        self.former_ids.contains(&id)
    }
}

fn is_behind(leader_epoch: Option<i32>, known: &PartitionInfo) -> bool {
    leader_epoch.is_some() && leader_epoch < known.leader_epoch
}
