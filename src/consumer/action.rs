//! What the consumer's state asks the driver to do, and what the driver reports back.

use std::collections::BTreeMap;

use super::partitions::PartitionTags;
use crate::{
    error::Result,
    group::{GroupCall, GroupReply, TopicsToTrack, assignor::AssignorResult},
    network::{Lane, PerPartition},
    protocol::messages::{FetchRequest, FetchResponse, fetch_response::NodeEndpoint},
    types::{GroupMetadata, OffsetAndMetadata, OffsetAndTimestamp, TopicPartition},
};

pub(crate) type Offsets = BTreeMap<TopicPartition, OffsetAndMetadata>;

/// Variants that send a request have that request's name.
pub(crate) enum ConsumerAction {
    TrackTopics(TopicsToTrack),
    /// New leaders that a fetch has named, as `(partition, leader, epoch)` (KIP-951).
    ApplyLeaderHints {
        endpoints: Vec<NodeEndpoint>,
        hints: Vec<(TopicPartition, i32, i32)>,
    },
    /// Open the connection for fetches, ahead of the first.
    Connect {
        node: i32,
    },
    /// Close this connection, on which a request is stuck.
    Disconnect {
        node: i32,
        lane: Lane,
    },
    FindCoordinator,
    Group(GroupCall),
    OffsetCommit {
        node: i32,
        lane: Lane,
        member: GroupMetadata,
        offsets: Offsets,
    },
    OffsetFetch {
        node: i32,
        tags: PartitionTags,
    },
    ListOffsets {
        node: i32,
        tags: PartitionTags,
        times: BTreeMap<TopicPartition, i64>,
    },
    OffsetForLeaderEpoch {
        node: i32,
        tags: PartitionTags,
        epochs: BTreeMap<TopicPartition, i32>,
    },
    Fetch {
        node: i32,
        request: FetchRequest,
        uses_topic_ids: bool,
    },
    CloseFetchSession {
        node: i32,
        request: FetchRequest,
    },
}

pub(crate) enum ActionResult {
    /// Metadata for this version of the topics to track is in.
    TopicsTracked(u64),
    FindCoordinator(Result<i32>),
    Group {
        serial: u64,
        reply: Result<GroupReply>,
    },
    Assignor(Result<AssignorResult>),
    OffsetCommit {
        node: i32,
        member: GroupMetadata,
        reply: Result<PerPartition<()>>,
    },
    OffsetFetch {
        node: i32,
        tags: PartitionTags,
        reply: Result<PerPartition<Option<OffsetAndMetadata>>>,
    },
    ListOffsets {
        tags: PartitionTags,
        reply: PerPartition<Option<OffsetAndTimestamp>>,
    },
    /// For each partition, the last epoch up to the one asked for, and the offset at which it ends.
    OffsetForLeaderEpoch {
        tags: PartitionTags,
        reply: PerPartition<Option<(i32, i64)>>,
    },
    Fetch {
        node: i32,
        reply: Result<FetchResponse>,
    },
    FetchSessionClosed(i32),
}
