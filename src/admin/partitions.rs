//! The offsets of partitions, and deleting their oldest records (KIP-107).

use std::collections::BTreeMap;

use super::{Admin, Outcomes, call::AdminCall};
use crate::{
    error::{Error, ErrorKind, Result},
    network::{EARLIEST, LATEST},
    protocol::messages::{
        DeleteRecordsRequest,
        delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic},
    },
    types::{IsolationLevel, OffsetAndTimestamp, TopicPartition, by_topic},
};

impl Admin {
    /// The offset at which each partition's log starts.
    #[doc(alias("listOffsets", "fetch_watermarks"))]
    pub async fn beginning_offsets<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Outcomes<TopicPartition, i64> {
        let times = partitions
            .into_iter()
            .map(|partition| (partition.clone(), EARLIEST))
            .collect();
        AdminCall::new(self)
            .offsets(times, IsolationLevel::ReadUncommitted)
            .await
            .try_map(boundary)
    }

    /// The offset after the last record that a reader with this isolation can see.
    #[doc(alias("listOffsets", "fetch_watermarks"))]
    pub async fn end_offsets<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        isolation: IsolationLevel,
    ) -> Outcomes<TopicPartition, i64> {
        let times = partitions
            .into_iter()
            .map(|partition| (partition.clone(), LATEST))
            .collect();
        AdminCall::new(self)
            .offsets(times, isolation)
            .await
            .try_map(boundary)
    }

    /// Each partition's first record at or after a time, in milliseconds since the Unix epoch;
    /// `None` if no record is that late. A time before the epoch finds the first record.
    #[doc(alias = "listOffsets")]
    pub async fn offsets_for_times(
        &self,
        times: impl IntoIterator<Item = (TopicPartition, i64)>,
    ) -> Outcomes<TopicPartition, Option<OffsetAndTimestamp>> {
        let times = times
            .into_iter()
            .map(|(partition, time)| (partition, time.max(0)))
            .collect();
        AdminCall::new(self)
            .offsets(times, IsolationLevel::ReadUncommitted)
            .await
    }

    /// Deletes each partition's records below an offset, for good, and gives the offset at which
    /// its log now starts.
    ///
    /// An offset past the end has the code `OFFSET_OUT_OF_RANGE`. A negative one is `InvalidUse`.
    #[doc(alias = "deleteRecords")]
    pub async fn delete_records(
        &self,
        before: impl IntoIterator<Item = (TopicPartition, i64)>,
    ) -> Outcomes<TopicPartition, i64> {
        let call = &AdminCall::new(self);
        // On the wire -1 means every record, which nobody should get from a slip in arithmetic.
        let (before, negative): (BTreeMap<_, _>, BTreeMap<_, _>) =
            before.into_iter().partition(|(_, offset)| *offset >= 0);
        let before = &before;
        let delete = |leader, partitions: Vec<TopicPartition>| async move {
            let row = |key: &TopicPartition| DeleteRecordsPartition {
                partition_index: key.partition,
                offset: before[key],
            };
            let topics = by_topic(partitions.iter().map(|key| (key, row(key)))).into_iter();
            let topics = topics
                .map(|(name, partitions)| DeleteRecordsTopic {
                    name: name.into(),
                    partitions,
                })
                .collect();
            let request = DeleteRecordsRequest {
                topics,
                timeout_ms: call.broker_wait_ms(),
            };
            let mut results = Vec::new();
            for topic in call.ask(leader, &request).await?.topics {
                for row in topic.partitions {
                    let partition = TopicPartition::new(&*topic.name, row.partition_index);
                    let checked = row
                        .error_code
                        .check_change(format_args!("cannot delete records of {partition}"));
                    results.push((partition, checked.map(|()| row.low_watermark)));
                }
            }
            Ok(results)
        };
        let mut outcomes = call
            .at_leaders(before.keys().cloned().collect(), delete)
            .await;
        for (partition, offset) in negative {
            let error = negative_offset(&partition, offset);
            outcomes.0.insert(partition, Err(error));
        }
        outcomes
    }
}

impl AdminCall<'_> {
    pub(super) async fn offsets(
        &self,
        times: BTreeMap<TopicPartition, i64>,
        isolation: IsolationLevel,
    ) -> Outcomes<TopicPartition, Option<OffsetAndTimestamp>> {
        let offsets =
            self.network
                .list_offsets_via(&self.leaders, &times, isolation, self.deadline);
        Outcomes(offsets.await)
    }
}

/// The offset in a reply for `EARLIEST` or `LATEST`, which must have one.
pub(super) fn boundary(
    partition: &TopicPartition,
    found: Option<OffsetAndTimestamp>,
) -> Result<i64> {
    let none = || {
        Error::new(
            ErrorKind::Protocol,
            format_args!("the leader gives no offset for {partition}"),
        )
    };
    found.map(|found| found.offset).ok_or_else(none)
}

pub(super) fn negative_offset(partition: &TopicPartition, offset: i64) -> Error {
    Error::new(
        ErrorKind::InvalidUse,
        format_args!("the offset {offset} for {partition} is negative"),
    )
    .with_partition(partition)
}
