//! The KRaft quorum that keeps the cluster's metadata (KIP-595, KIP-836).

use super::{
    Admin,
    call::{AdminCall, check},
    known,
    report::report,
};
use crate::{
    error::{Error, ErrorKind, Result},
    protocol::messages::{
        DescribeQuorumRequest,
        describe_quorum_request::{PartitionData, TopicData},
        describe_quorum_response::ReplicaState,
    },
};

const METADATA_TOPIC: &str = "__cluster_metadata";

report! {
    /// The metadata log, as the active controller sees it.
    QuorumInfo {
        /// The node id of the active controller.
        leader: i32 => i32,
        /// Its epoch, which each election raises.
        leader_epoch: i32 => i32,
        /// The offset up to which a majority of the voters has the log.
        high_watermark: i64 => i64,
        /// The controllers that vote, the leader among them, by id.
        voters: Vec<QuorumReplica> => &[QuorumReplica],
        /// The brokers and controllers that only follow the log, by id.
        observers: Vec<QuorumReplica> => &[QuorumReplica],
    }

    /// A node's copy of the metadata log.
    QuorumReplica {
        /// The node's id.
        id: i32 => i32,
        /// Where its copy ends, if it has fetched from this leader.
        log_end_offset: Option<i64> => Option<i64>,
        /// When it last fetched, in milliseconds since the Unix epoch.
        last_fetch_timestamp: Option<i64> => Option<i64>,
        /// When it last had all that the leader had.
        last_caught_up_timestamp: Option<i64> => Option<i64>,
    }
}

impl Admin {
    /// The controllers' quorum. It needs Kafka 3.0 in KRaft mode, and is `Unsupported` otherwise.
    #[doc(alias = "describeMetadataQuorum")]
    pub async fn describe_quorum(&self) -> Result<QuorumInfo> {
        const ACTION: &str = "cannot describe the quorum";
        let call = &AdminCall::new(self);
        let topic = TopicData {
            topic_name: METADATA_TOPIC.into(),
            partitions: vec![PartitionData::default()],
        };
        let request = &DescribeQuorumRequest {
            topics: vec![topic],
        };
        let describe = || async {
            let reply = call.ask_any(request).await?;
            check(reply.error_code, reply.error_message, ACTION)?;
            let mut rows = reply.topics.into_iter().flat_map(|topic| topic.partitions);
            let Some(row) = rows.next() else {
                let message = format!("{ACTION}: the reply leaves it out");
                return Err(Error::new(ErrorKind::Protocol, message));
            };
            check(row.error_code, row.error_message, ACTION)?;
            Ok(QuorumInfo {
                leader: row.leader_id,
                leader_epoch: row.leader_epoch,
                high_watermark: row.high_watermark,
                voters: by_id(row.current_voters),
                observers: by_id(row.observers),
            })
        };
        call.retry(ACTION, describe)
            .await
            .map_err(|error| match error.kind() {
                ErrorKind::Unsupported => error.advice("A cluster on ZooKeeper has no quorum"),
                _ => error,
            })
    }
}

fn by_id(states: Vec<ReplicaState>) -> Vec<QuorumReplica> {
    let mut replicas = Vec::from_iter(states.into_iter().map(|state| QuorumReplica {
        id: state.replica_id,
        log_end_offset: known(state.log_end_offset),
        last_fetch_timestamp: known(state.last_fetch_timestamp),
        last_caught_up_timestamp: known(state.last_caught_up_timestamp),
    }));
    replicas.sort_by_key(|replica| replica.id);
    replicas
}
