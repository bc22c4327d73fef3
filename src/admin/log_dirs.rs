//! The brokers' log directories, and the size of each replica in them (KIP-113).

use std::collections::BTreeMap;

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change},
    known,
    report::report,
};
use crate::{
    error::{Error, ErrorCode, Recovery, Result},
    network::fan_out,
    protocol::messages::{
        AlterReplicaLogDirsRequest, DescribeLogDirsRequest,
        alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic},
        describe_log_dirs_response::DescribeLogDirsResult,
    },
    types::{TopicPartition, by_topic},
};

report! {
    /// One of a broker's `log.dirs`.
    #[doc(alias = "LogDirDescription")]
    LogDir {
        /// Its absolute path on the broker.
        path: String => &str,
        /// Why it is offline, if it is.
        error: Option<Error> => Option<&Error>,
        /// The size of its volume. Brokers before Kafka 3.3 leave it out.
        total_bytes: Option<i64> => Option<i64>,
        /// The free space on its volume. Brokers before Kafka 3.3 leave it out.
        usable_bytes: Option<i64> => Option<i64>,
        /// The replicas in it, in order.
        replicas: Vec<ReplicaInfo> => &[ReplicaInfo],
    }

    /// One partition's log in a directory.
    ReplicaInfo {
        /// The partition.
        partition: TopicPartition => &TopicPartition,
        /// The size of its segments on this disk.
        size_bytes: i64 => i64,
        /// By how many offsets it is behind the high watermark, or a future log behind the present.
        offset_lag: i64 => i64,
        /// Whether it is a copy that will replace the log in another of the broker's directories.
        is_future: bool => bool,
    }
}

impl Admin {
    /// The log directories of each live broker, by broker id.
    ///
    /// # Errors
    /// Only if no broker tells which brokers there are.
    #[doc(alias("describeLogDirs", "describeReplicaLogDirs"))]
    pub async fn describe_log_dirs(&self) -> Result<Outcomes<i32, Vec<LogDir>>> {
        let call = &AdminCall::new(self);
        let describe = |broker| async move {
            let reply = call
                .ask(broker, &DescribeLogDirsRequest { topics: None })
                .await?;
            // Before Kafka 3.2 the reply has no error code, and a refusal has no directories.
            let code = match reply.error_code {
                ErrorCode::NONE if reply.results.is_empty() => {
                    ErrorCode::CLUSTER_AUTHORIZATION_FAILED
                }
                code => code,
            };
            let action = format_args!("cannot describe the log directories of broker {broker}");
            check(code, None, action)?;
            let rows = reply.results.into_iter();
            let mut dirs = Vec::from_iter(rows.map(|row| LogDir::new(broker, row)));
            dirs.sort_by(|a, b| a.path.cmp(&b.path));
            Ok(dirs)
        };
        call.at_every_broker(describe).await
    }

    /// Starts to move some of a broker's replicas into the log directory at `path`. The call does
    /// not wait for the copies.
    ///
    /// A path that is not in the broker's `log.dirs` has the code `LOG_DIR_NOT_FOUND`. For a replica
    /// that the broker lacks the code is `REPLICA_NOT_AVAILABLE`, and the broker uses the directory
    /// if it gets the replica later.
    #[doc(alias = "alterReplicaLogDirs")]
    pub async fn alter_replica_log_dirs<'a>(
        &self,
        broker: i32,
        path: &str,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Outcomes<TopicPartition, ()> {
        let call = &AdminCall::new(self);
        let alter = &|broker, partitions: Vec<TopicPartition>| async move {
            let topics = by_topic(partitions.iter().map(|key| (key, key.partition)));
            let topics = topics
                .into_iter()
                .map(|(name, partitions)| AlterReplicaLogDirTopic {
                    name: name.into(),
                    partitions,
                });
            let dir = AlterReplicaLogDir {
                path: path.into(),
                topics: topics.collect(),
            };
            let request = AlterReplicaLogDirsRequest { dirs: vec![dir] };
            let mut results = Vec::new();
            for topic in call.ask(broker, &request).await?.results {
                for row in topic.partitions {
                    let partition = TopicPartition::new(&*topic.topic_name, row.partition_index);
                    let action =
                        format_args!("cannot move {partition} to {path} on broker {broker}");
                    // No retry brings the replica or the disk back.
                    let result = check_change(row.error_code, None, action)
                        .map_err(|error| error.with_recovery(Recovery::GiveUp));
                    results.push((partition, result));
                }
            }
            Ok(results)
        };
        let attempt = |partitions| async move {
            let routes = call.route(partitions, |_| Some(broker)).await?;
            Ok(fan_out(routes, alter).await)
        };
        call.retry_each(partitions.into_iter().cloned().collect(), attempt)
            .await
    }
}

impl LogDir {
    fn new(broker: i32, row: DescribeLogDirsResult) -> Self {
        let action = format_args!(
            "the log directory {} of broker {broker} is offline",
            row.log_dir
        );
        let error = row.error_code.check(action).err();
        let mut replicas = BTreeMap::new();
        for topic in row.topics {
            for replica in topic.partitions {
                let partition = TopicPartition::new(&*topic.name, replica.partition_index);
                let info = ReplicaInfo {
                    partition: partition.clone(),
                    size_bytes: replica.partition_size,
                    offset_lag: replica.offset_lag,
                    is_future: replica.is_future_key,
                };
                replicas.insert(partition, info);
            }
        }
        Self {
            path: row.log_dir,
            error: error.map(|error| error.with_broker(broker)),
            total_bytes: known(row.total_bytes),
            usable_bytes: known(row.usable_bytes),
            replicas: replicas.into_values().collect(),
        }
    }
}
