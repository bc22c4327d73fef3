//! Transactions as their coordinators and the partitions' leaders see them (KIP-664).

mod hanging;

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change, names},
    groups::partitions_of,
    report::report,
};
use crate::{
    error::Result,
    network::ItemResults,
    protocol::messages::{
        DescribeProducersRequest, DescribeTransactionsRequest, InitProducerIdRequest,
        ListTransactionsRequest, describe_producers_request::TopicRequest,
        describe_producers_response::ProducerState,
        describe_transactions_response::TransactionState,
    },
    types::{TopicPartition, by_topic},
};

/// A fence begins no transaction, so any timeout will do that every broker allows.
const FENCE_TRANSACTION_TIMEOUT_MS: i32 = 1000;

report! {
    /// A transactional id in a listing.
    TransactionListing {
        /// The id.
        transactional_id: String => &str,
        /// The producer id that it has now.
        producer_id: i64 => i64,
        /// The state of its last transaction, such as `Ongoing`, `CompleteCommit` or `Empty`.
        state: String => &str,
    }

    /// A transactional id and its last transaction.
    TransactionDescription {
        /// The id of the broker that coordinates it.
        coordinator: i32 => i32,
        /// The state of the transaction, such as `Ongoing`, `CompleteCommit` or `Empty`.
        state: String => &str,
        /// The producer id that it has now.
        producer_id: i64 => i64,
        /// That producer's epoch.
        producer_epoch: i16 => i16,
        /// Its `transaction.timeout.ms`.
        timeout: Duration => Duration,
        /// When the transaction began, in milliseconds since the Unix epoch.
        start_timestamp: Option<i64> => Option<i64>,
        /// The partitions that have yet to get the transaction's marker, in order.
        partitions: Vec<TopicPartition> => &[TopicPartition],
    }

    /// An idempotent or transactional producer that a partition's leader remembers.
    #[doc(alias = "ProducerState")]
    ActiveProducer {
        /// Its producer id.
        producer_id: i64 => i64,
        /// Its epoch.
        producer_epoch: i16 => i16,
        /// The sequence number of its last record.
        last_sequence: Option<i32> => Option<i32>,
        /// The timestamp of its last record or marker, in milliseconds since the Unix epoch.
        last_timestamp: Option<i64> => Option<i64>,
        /// The epoch of the coordinator that wrote its last marker.
        coordinator_epoch: Option<i32> => Option<i32>,
        /// The first offset of its open transaction, which `read_committed` consumers cannot pass.
        transaction_start_offset: Option<i64> => Option<i64>,
    }
}

impl Admin {
    /// The transactional ids that each broker coordinates, by broker id. A broker that fails hides
    /// only its own. It needs Kafka 3.0.
    ///
    /// # Errors
    /// Only if no broker tells which brokers there are.
    #[doc(alias = "listTransactions")]
    pub async fn list_transactions(&self) -> Result<Outcomes<i32, Vec<TransactionListing>>> {
        AdminCall::new(self).list_transactions(Vec::new()).await
    }

    /// Describes transactional ids. One that does not exist has the code
    /// `TRANSACTIONAL_ID_NOT_FOUND`. It needs Kafka 3.0.
    #[doc(alias = "describeTransactions")]
    pub async fn describe_transactions(
        &self,
        transactional_ids: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, TransactionDescription> {
        AdminCall::for_transactions(self)
            .describe_transactions(names(transactional_ids))
            .await
    }

    /// The producers that each partition's leader remembers, by producer id. It needs Kafka 2.8.
    #[doc(alias = "describeProducers")]
    pub async fn describe_producers<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Outcomes<TopicPartition, Vec<ActiveProducer>> {
        AdminCall::new(self)
            .describe_producers(partitions.into_iter().cloned().collect())
            .await
    }

    /// Aborts the open transaction of each id, and fences its producer, as a new producer with that
    /// id would. An id that does not exist is created.
    #[doc(alias("fenceProducers", "forceTerminateTransaction"))]
    pub async fn fence_producers(
        &self,
        transactional_ids: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::for_transactions(self);
        let fence = &|coordinator, id: String| async move {
            let request = InitProducerIdRequest {
                transactional_id: Some(id.clone()),
                transaction_timeout_ms: FENCE_TRANSACTION_TIMEOUT_MS,
                ..Default::default()
            };
            let result = call.ask(coordinator, &request).await.and_then(|reply| {
                let action = format_args!("cannot fence the producer of {id}");
                // CONCURRENT_TRANSACTIONS is the answer once the fence has begun an abort.
                let has_begun = reply.error_code.is_retriable();
                check_change(reply.error_code, None, action)
                    .map_err(|it| it.maybe_written(has_begun))
            });
            (id, result)
        };
        let fence_each = |coordinator, ids: Vec<String>| async move {
            let fences = Vec::from_iter(ids.into_iter().map(|id| fence(coordinator, id)));
            Ok(join_all(fences).await)
        };
        call.at_coordinators(names(transactional_ids), fence_each)
            .await
    }
}

impl AdminCall<'_> {
    /// With no `producer_ids` it lists all.
    async fn list_transactions(
        &self,
        producer_ids: Vec<i64>,
    ) -> Result<Outcomes<i32, Vec<TransactionListing>>> {
        let request = &ListTransactionsRequest {
            producer_id_filters: producer_ids,
            ..Default::default()
        };
        let list = |broker| async move {
            let reply = self.ask(broker, request).await?;
            let action = format_args!("cannot list the transactions of broker {broker}");
            check(reply.error_code, None, action)?;
            let rows = reply.transaction_states.into_iter();
            let mut listed = Vec::from_iter(rows.map(|row| TransactionListing {
                transactional_id: row.transactional_id,
                producer_id: row.producer_id,
                state: row.transaction_state,
            }));
            listed.sort_by(|a, b| a.transactional_id.cmp(&b.transactional_id));
            Ok(listed)
        };
        self.at_every_broker(list).await
    }

    async fn describe_transactions(
        &self,
        ids: BTreeSet<String>,
    ) -> Outcomes<String, TransactionDescription> {
        let describe = |coordinator, transactional_ids| async move {
            let request = DescribeTransactionsRequest { transactional_ids };
            let rows = self.ask(coordinator, &request).await?.transaction_states;
            let answers = rows.into_iter().map(|row| {
                let id = row.transactional_id.clone();
                (id, TransactionDescription::new(coordinator, row))
            });
            Ok(answers.collect())
        };
        self.at_coordinators(ids, describe).await
    }

    async fn describe_producers(
        &self,
        partitions: BTreeSet<TopicPartition>,
    ) -> Outcomes<TopicPartition, Vec<ActiveProducer>> {
        self.at_leaders(partitions, |leader, partitions| {
            self.describe_producers_at(leader, partitions)
        })
        .await
    }

    async fn describe_producers_at(
        &self,
        leader: i32,
        partitions: Vec<TopicPartition>,
    ) -> Result<ItemResults<TopicPartition, Vec<ActiveProducer>>> {
        let topics = by_topic(partitions.iter().map(|key| (key, key.partition)));
        let topics = topics.into_iter().map(|(name, numbers)| TopicRequest {
            name: name.into(),
            partition_indexes: numbers,
        });
        let request = DescribeProducersRequest {
            topics: topics.collect(),
        };
        let mut results = Vec::new();
        for topic in self.ask(leader, &request).await?.topics {
            for row in topic.partitions {
                let partition = TopicPartition::new(&*topic.name, row.partition_index);
                let action = format_args!("cannot describe the producers of {partition}");
                let checked = row.error_code.check(action);
                let states = row.active_producers.into_iter();
                let mut producers = Vec::from_iter(states.map(ActiveProducer::new));
                producers.sort_by_key(|producer| producer.producer_id);
                results.push((partition, checked.map(|()| producers)));
            }
        }
        Ok(results)
    }
}

impl TransactionDescription {
    fn new(coordinator: i32, row: TransactionState) -> Result<Self> {
        let action = format_args!(
            "cannot describe the transaction of {}",
            row.transactional_id
        );
        check(row.error_code, None, action)?;
        let topics = row.topics.iter();
        let mut partitions =
            Vec::from_iter(topics.flat_map(|topic| partitions_of(&topic.topic, &topic.partitions)));
        partitions.sort();
        Ok(Self {
            coordinator,
            state: row.transaction_state,
            producer_id: row.producer_id,
            producer_epoch: row.producer_epoch,
            timeout: Duration::from_millis(row.transaction_timeout_ms.max(0) as u64),
            start_timestamp: super::known(row.transaction_start_time_ms),
            partitions,
        })
    }
}

impl ActiveProducer {
    fn new(state: ProducerState) -> Self {
        Self {
            producer_id: state.producer_id,
            producer_epoch: state.producer_epoch as i16,
            last_sequence: super::known(state.last_sequence),
            last_timestamp: super::known(state.last_timestamp),
            coordinator_epoch: super::known(state.coordinator_epoch),
            transaction_start_offset: super::known(state.current_txn_start_offset),
        }
    }
}
