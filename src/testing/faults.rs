//! The faults that an application's tests can ask for.

use std::time::Duration;

use super::Cluster;
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    protocol::{Request, messages::*},
    runtime,
    types::TopicPartition,
};

/// A kind of request, for [`Cluster::fail_next`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RequestKind {
    /// Asks for brokers, topics and leaders.
    Metadata,
    /// Writes records.
    Produce,
    /// Reads records.
    Fetch,
    /// Asks for a partition's first or last offset, or one by time.
    ListOffsets,
    /// Asks which broker serves a group or a transactional id.
    FindCoordinator,
    /// Joins a classic group.
    JoinGroup,
    /// Keeps a member in its group, under any protocol.
    Heartbeat,
    /// Commits offsets, in a transaction or not.
    OffsetCommit,
    /// Asks for committed offsets.
    OffsetFetch,
    /// Asks for a producer id.
    InitProducerId,
    /// Commits or aborts a transaction.
    EndTransaction,
    /// Acquires records for a member of a share group, and may carry acks.
    ShareFetch,
    /// Acknowledges a share group's records, or renews their locks, without fetching.
    ShareAcknowledge,
}

impl Cluster {
    /// Stops a broker as a crash would. Its connections close, and others take over its partitions
    /// and groups. No record is lost.
    ///
    /// # Errors
    /// If there is no such broker.
    #[doc(alias = "broker_down")]
    pub fn stop_broker(&self, id: i32) -> Result<()> {
        if self.is_up(id)? {
            self.with(|state| state.set_up(id, false, runtime::now()));
            self.0.server.stop_listening(id);
        }
        Ok(())
    }

    /// Starts a stopped broker again, at the same address. It leads only partitions that had no
    /// leader.
    ///
    /// # Errors
    /// If there is no such broker, or its port cannot be opened again.
    #[doc(alias = "broker_up")]
    pub fn start_broker(&self, id: i32) -> Result<()> {
        if !self.is_up(id)? {
            self.0.server.start_listening(id)?;
            self.with(|state| state.set_up(id, true, runtime::now()));
        }
        Ok(())
    }

    /// Makes a broker the leader of a partition, under a new leader epoch.
    ///
    /// # Errors
    /// If there is no such partition or broker, or the broker is stopped.
    #[doc(alias = "partition_leader")]
    pub fn move_leader(&self, partition: &TopicPartition, to: i32) -> Result<()> {
        let is_up = self.is_up(to)?;
        self.attempt(
            format_args!("cannot move {partition} to broker {to}"),
            |state| {
                let partition = state.topics.get_mut(partition)?;
                is_up
                    .then(|| partition.elect(Some(to)))
                    .ok_or(ErrorCode::BROKER_NOT_AVAILABLE)
            },
        )
    }

    /// Makes a broker wait before each reply from now on. Requests still take effect. Zero ends it.
    ///
    /// # Errors
    /// If there is no such broker.
    #[doc(alias = "broker_round_trip_time")]
    pub fn delay_replies(&self, id: i32, delay: Duration) -> Result<()> {
        self.with(|state| {
            state
                .nodes
                .get_mut(&id)
                .map(|node| node.reply_delay = delay)
        })
        .ok_or_else(|| no_broker(id))
    }

    /// Refuses the next request of a kind, at whichever broker, with `code` for each partition or
    /// group in it. The request has no effect. Each call refuses one more.
    #[doc(alias = "request_errors")]
    pub fn fail_next(&self, kind: RequestKind, code: ErrorCode) {
        if code != ErrorCode::NONE {
            self.with(|state| state.refusals.push((kind.api_keys(), code)));
        }
    }

    fn is_up(&self, id: i32) -> Result<bool> {
        self.with(|state| state.nodes.get(&id).map(|node| node.is_up))
            .ok_or_else(|| no_broker(id))
    }
}

impl RequestKind {
    fn api_keys(self) -> &'static [i16] {
        match self {
            Self::Metadata => &[MetadataRequest::API_KEY],
            Self::Produce => &[ProduceRequest::API_KEY],
            Self::Fetch => &[FetchRequest::API_KEY],
            Self::ListOffsets => &[ListOffsetsRequest::API_KEY],
            Self::FindCoordinator => &[FindCoordinatorRequest::API_KEY],
            Self::JoinGroup => &[JoinGroupRequest::API_KEY],
            Self::Heartbeat => &[
                HeartbeatRequest::API_KEY,
                ConsumerGroupHeartbeatRequest::API_KEY,
                ShareGroupHeartbeatRequest::API_KEY,
            ],
            Self::OffsetCommit => &[
                OffsetCommitRequest::API_KEY,
                TxnOffsetCommitRequest::API_KEY,
            ],
            Self::OffsetFetch => &[OffsetFetchRequest::API_KEY],
            Self::InitProducerId => &[InitProducerIdRequest::API_KEY],
            Self::EndTransaction => &[EndTxnRequest::API_KEY],
            Self::ShareFetch => &[ShareFetchRequest::API_KEY],
            Self::ShareAcknowledge => &[ShareAcknowledgeRequest::API_KEY],
        }
    }
}

fn no_broker(id: i32) -> Error {
    Error::new(
        ErrorKind::InvalidUse,
        format_args!("the cluster has no broker {id}; ids start at 1"),
    )
}
