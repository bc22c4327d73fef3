//! Finding and aborting a transaction that is open in a partition, and that no coordinator will
//! ever end (KIP-664).

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::ActiveProducer;
use crate::{
    admin::{Admin, Outcomes, call::AdminCall},
    error::{Error, ErrorCode, ErrorKind, Result},
    protocol::messages::{
        WriteTxnMarkersRequest,
        write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic},
    },
    types::TopicPartition,
};

const TRANSACTION_STATE_TOPIC: &str = "__transaction_state";

impl Admin {
    /// The producers whose open transaction in a partition is not part of any transaction that a
    /// coordinator knows. It needs Kafka 3.0.
    ///
    /// Brokers hide the transactional ids that this client may not describe, and their transactions
    /// then look the same. So only producers that have been silent for `silent_for` count. No sound
    /// transaction is open for longer than `transaction.max.timeout.ms`, 15 minutes by default.
    ///
    /// While any coordinator cannot be asked, a partition with such a producer has an error.
    pub async fn find_hanging_transactions<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        silent_for: Duration,
    ) -> Outcomes<TopicPartition, Vec<ActiveProducer>> {
        let call = &AdminCall::for_transactions(self);
        let silence = i64::try_from(silent_for.as_millis()).unwrap_or(i64::MAX);
        let latest = self
            .network
            .runtime()
            .wall_clock_ms()
            .saturating_sub(silence);
        let is_suspect = |producer: &ActiveProducer| {
            let is_silent = silence == 0 || producer.last_timestamp.is_none_or(|it| it <= latest);
            producer.transaction_start_offset.is_some() && is_silent
        };
        let producers = call
            .describe_producers(partitions.into_iter().cloned().collect())
            .await;
        let suspects = producers.try_map(|_, mut producers| {
            producers.retain(is_suspect);
            Ok(producers)
        });
        let (mut producer_ids, mut affected) = (BTreeSet::new(), BTreeSet::new());
        for (partition, producers) in suspects.values() {
            for producer in producers {
                producer_ids.insert(producer.producer_id);
                affected.insert(partition.clone());
            }
        }
        if affected.is_empty() {
            return suspects;
        }
        let coordinated = call.coordinated_partitions(producer_ids).await;
        // A coordinator forgets a partition once it has the marker, so a transaction that has ended
        // meanwhile is told from a hanging one only by asking the leader again.
        let afterwards = call.describe_producers(affected).await;
        suspects.try_map(|partition, mut producers| {
            let Some(afterwards) = afterwards.get(partition) else {
                return Ok(producers);
            };
            let (coordinated, afterwards) = (coordinated.as_ref(), afterwards.as_ref());
            let coordinated = coordinated.map_err(|it| it.clone().with_partition(partition))?;
            let afterwards = afterwards.map_err(Error::clone)?;
            producers.retain(|suspect| {
                let start = suspect.transaction_start_offset;
                let is_open = afterwards
                    .iter()
                    .any(|it| it.transaction_start_offset == start);
                let known = coordinated.get(&suspect.producer_id);
                is_open && !known.is_some_and(|partitions| partitions.contains(partition))
            });
            Ok(producers)
        })
    }

    /// Aborts the transaction that starts at this offset of a partition, by writing its marker
    /// there. It needs Kafka 2.8, and `Alter` or `ClusterAction` on the cluster.
    ///
    /// Use it only on what [`find_hanging_transactions`](Self::find_hanging_transactions) gives. A
    /// sound transaction would lose its records in this partition and commit the others; to end
    /// one, use [`fence_producers`](Self::fence_producers).
    ///
    /// # Errors
    /// `InvalidUse` if no open transaction starts there.
    #[doc(alias = "abortTransaction")]
    pub async fn abort_transaction(
        &self,
        partition: &TopicPartition,
        start_offset: i64,
    ) -> Result<()> {
        let call = &AdminCall::new(self);
        // Each try looks for the transaction anew, so that a retry cannot abort the producer's next.
        let abort = |leader, partitions| async move {
            let described = call.describe_producers_at(leader, partitions).await;
            let described = Outcomes(BTreeMap::from_iter(described.map_err(Error::never_sent)?));
            let producers = described.only()?;
            let starts_there =
                |it: &&ActiveProducer| it.transaction_start_offset == Some(start_offset);
            let Some(producer) = producers.iter().find(starts_there) else {
                let message =
                    format!("no open transaction starts at offset {start_offset} of {partition}");
                return Err(Error::new(ErrorKind::InvalidUse, message));
            };
            call.write_abort_marker(leader, partition, producer).await
        };
        call.at_leaders([partition.clone()].into(), abort)
            .await
            .only()
    }
}

impl AdminCall<'_> {
    /// For each of these producer ids that a coordinator knows, the partitions of its transaction.
    async fn coordinated_partitions(
        &self,
        producer_ids: BTreeSet<i64>,
    ) -> Result<BTreeMap<i64, Vec<TopicPartition>>> {
        self.check_coordinators_are_up().await?;
        let listed = self.list_transactions(Vec::from_iter(producer_ids)).await?;
        let listings = listed.all()?.into_values().flatten();
        let producer_of: BTreeMap<_, _> = listings
            .map(|listing| (listing.transactional_id, listing.producer_id))
            .collect();
        let described = self
            .describe_transactions(producer_of.keys().cloned().collect())
            .await;
        let mut coordinated = BTreeMap::new();
        for (id, description) in described {
            match description {
                Ok(it) => _ = coordinated.insert(producer_of[&id], it.partitions),
                Err(error) if error.code() == Some(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(coordinated)
    }

    /// No broker lists the transactions of a partition of the state topic that has no leader.
    async fn check_coordinators_are_up(&self) -> Result<()> {
        let metadata = self
            .metadata(Some(&[Arc::from(TRANSACTION_STATE_TOPIC)]))
            .await?;
        let Some(topic) = metadata.topic(TRANSACTION_STATE_TOPIC) else {
            return Ok(());
        };
        match topic.partitions.iter().find(|it| it.leader.is_none()) {
            None => Ok(()),
            Some(offline) => {
                let action = format!(
                    "cannot tell whether a transaction hangs while {TRANSACTION_STATE_TOPIC}-{} \
                     has no leader",
                    offline.partition
                );
                Err(Error::from_code(
                    ErrorCode::COORDINATOR_NOT_AVAILABLE,
                    action,
                ))
            }
        }
    }

    async fn write_abort_marker(
        &self,
        leader: i32,
        partition: &TopicPartition,
        producer: &ActiveProducer,
    ) -> Result<Vec<(TopicPartition, Result<()>)>> {
        let marker = WritableTxnMarker {
            producer_id: producer.producer_id,
            producer_epoch: producer.producer_epoch,
            transaction_result: false,
            topics: vec![WritableTxnMarkerTopic {
                name: partition.topic().into(),
                partition_indexes: vec![partition.partition],
            }],
            // A producer that has never had a marker is fenced by no epoch.
            coordinator_epoch: producer.coordinator_epoch.unwrap_or(0),
            ..Default::default()
        };
        let request = WriteTxnMarkersRequest {
            markers: vec![marker],
        };
        let markers = self.ask(leader, &request).await?.markers.into_iter();
        let rows = markers
            .flat_map(|marker| marker.topics)
            .flat_map(|topic| topic.partitions);
        let action = format!("cannot abort the transaction in {partition}");
        Ok(rows
            .map(|row| (partition.clone(), row.error_code.check_change(&action)))
            .collect())
    }
}
