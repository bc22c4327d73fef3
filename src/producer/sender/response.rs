//! Reading a Produce response: the result of each batch, and what it says about leaders.

use std::{collections::BTreeMap, time::Instant};

use rand::Rng;

use super::{
    Sender, SenderAction,
    node::{InFlightBatch, LAST_VERSION_WITH_NAMES},
    remedy::BatchError,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    metrics::Metric,
    network::Address,
    producer::delivery::BatchAck,
    protocol::{
        Uuid,
        messages::{ProduceResponse, produce_response::PartitionProduceResponse},
    },
};

/// Codes that a broker gives only before it appends. With any other, the batch may be in the log.
const REFUSED_BEFORE_APPEND: &[ErrorCode] = &[
    ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
    ErrorCode::CONCURRENT_TRANSACTIONS,
    ErrorCode::CORRUPT_MESSAGE,
    ErrorCode::INVALID_PRODUCER_EPOCH,
    ErrorCode::INVALID_PRODUCER_ID_MAPPING,
    ErrorCode::INVALID_RECORD,
    ErrorCode::INVALID_REQUIRED_ACKS,
    ErrorCode::INVALID_TIMESTAMP,
    ErrorCode::INVALID_TOPIC_EXCEPTION,
    ErrorCode::INVALID_TXN_STATE,
    ErrorCode::MESSAGE_TOO_LARGE,
    ErrorCode::NOT_ENOUGH_REPLICAS,
    ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
    ErrorCode::POLICY_VIOLATION,
    ErrorCode::PRODUCER_FENCED,
    ErrorCode::RECORD_LIST_TOO_LARGE,
    ErrorCode::TOPIC_AUTHORIZATION_FAILED,
    ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    ErrorCode::TRANSACTION_ABORTABLE,
    ErrorCode::UNKNOWN_PRODUCER_ID,
    ErrorCode::UNKNOWN_TOPIC_ID,
    ErrorCode::UNSUPPORTED_COMPRESSION_TYPE,
    ErrorCode::UNSUPPORTED_FOR_MESSAGE_FORMAT,
];

impl Sender {
    pub(super) fn handle_produce_result(
        &mut self,
        node: i32,
        version: i16,
        result: Result<ProduceResponse>,
        now: Instant,
    ) {
        let Some(batches) = self
            .nodes
            .get_mut(&node)
            .and_then(|node| node.end_request(now))
        else {
            return;
        };
        match result {
            // No response comes, and the request is in the socket.
            Ok(_) if self.options.acks == 0 => {
                for batch in &batches {
                    self.handle_batch_result(batch, Ok(ack_without_offset(batch)), now);
                }
            }
            Ok(response) => self.handle_produce_response(node, version, &response, &batches, now),
            Err(error) => {
                for batch in &batches {
                    let failure = BatchError {
                        error: error.clone(),
                        blamed_records: 0,
                    };
                    self.handle_batch_result(batch, Err(failure), now);
                }
            }
        }
    }

    fn handle_produce_response(
        &mut self,
        node: i32,
        version: i16,
        response: &ProduceResponse,
        batches: &[InFlightBatch],
        now: Instant,
    ) {
        let mut rows = BTreeMap::new();
        for topic in &response.responses {
            for row in &topic.partition_responses {
                // Two answers about one batch are as good as none.
                let key = (row.index, topic.topic_id, topic.name.as_str());
                rows.entry(key)
                    .and_modify(|known| *known = None)
                    .or_insert(Some(row));
            }
        }
        let mut leaders = Vec::new();
        let mut is_timing_out = false;
        for batch in batches {
            let partition = &batch.partition;
            let key = if version <= LAST_VERSION_WITH_NAMES {
                (partition.partition, Uuid::default(), partition.topic())
            } else {
                (partition.partition, batch.topic_id, "")
            };
            let row = rows.get(&key).copied().flatten();
            if let Some(row) = row
                && row.error_code.is_retriable()
            {
                if row.error_code.means_stale_metadata() {
                    let hint = &row.current_leader;
                    leaders.push((partition.clone(), hint.leader_id, hint.leader_epoch));
                } else {
                    // A leader that is cut off from the cluster answers REQUEST_TIMED_OUT or
                    // NOT_ENOUGH_REPLICAS, and does not know that it was replaced.
                    self.actions.push_back(SenderAction::Distrust { node });
                }
                if row.error_code == ErrorCode::REQUEST_TIMED_OUT {
                    is_timing_out = true;
                }
                self.actions
                    .push_back(SenderAction::RefreshTopic(partition.topic.clone()));
            }
            self.handle_batch_result(batch, read_partition_response(node, batch, row), now);
        }
        if let Some(node) = self.nodes.get_mut(&node) {
            node.is_timing_out = is_timing_out;
        }
        let mut endpoints = Vec::new();
        for endpoint in &response.node_endpoints {
            endpoints.push((
                endpoint.node_id,
                Address::new(endpoint.host.clone(), endpoint.port),
            ));
        }
        if !endpoints.is_empty() || !leaders.is_empty() {
            self.actions
                .push_back(SenderAction::ApplyLeaderHints { endpoints, leaders });
        }
    }

    fn handle_batch_result(
        &mut self,
        batch: &InFlightBatch,
        result: Result<BatchAck, BatchError>,
        now: Instant,
    ) {
        if result.is_err() {
            let topic = &batch.partition.topic;
            self.meter.add_for_topic(topic, &[(Metric::BatchErrors, 1)]);
        }
        if let Some(queue) = &mut self.queues[batch.slot] {
            let random = || self.rng.next_u64();
            queue.handle_response(
                batch.id,
                result,
                &self.options,
                now,
                random,
                &mut self.completed,
            );
            self.ready_set.mark_dirty(batch.slot);
        }
    }
}

fn read_partition_response(
    node: i32,
    batch: &InFlightBatch,
    row: Option<&PartitionProduceResponse>,
) -> Result<BatchAck, BatchError> {
    let partition = &batch.partition;
    let Some(row) = row else {
        let cause = format_args!("broker {node} did not answer exactly once about {partition}");
        let error = Error::new(ErrorKind::Protocol, cause).with_broker(node);
        return Err(BatchError {
            error: error.maybe_written(true),
            blamed_records: 0,
        });
    };
    let known = |value: i64| (value >= 0).then_some(value);
    let code = match row.error_code {
        ErrorCode::NONE => {
            return Ok(BatchAck {
                partition: partition.partition,
                base_offset: known(row.base_offset),
                log_append_time: known(row.log_append_time_ms),
            });
        }
        // An earlier attempt wrote the batch, and the broker no longer knows where.
        ErrorCode::DUPLICATE_SEQUENCE_NUMBER => return Ok(ack_without_offset(batch)),
        code => code,
    };
    let action = format_args!("broker {node} refused records for {partition}");
    let mut error = Error::from_code(code, action).with_broker(node);
    if let Some(advice) = advice_for(row) {
        error = error.advice(advice);
    }
    Err(BatchError {
        error: error.maybe_written(!REFUSED_BEFORE_APPEND.contains(&code)),
        blamed_records: row.record_errors.len(),
    })
}

fn advice_for(row: &PartitionProduceResponse) -> Option<&str> {
    match row.error_code {
        ErrorCode::MESSAGE_TOO_LARGE => {
            Some("Send smaller records, or raise the topic's max.message.bytes.")
        }
        ErrorCode::TOPIC_AUTHORIZATION_FAILED => {
            Some("The client needs the Write permission on the topic.")
        }
        // The broker's own words, about a record if it names one (KIP-467).
        _ => {
            let mut records = row.record_errors.iter();
            let about_record =
                records.find_map(|record| record.batch_index_error_message.as_deref());
            about_record
                .or(row.error_message.as_deref())
                .filter(|text| !text.is_empty())
        }
    }
}

fn ack_without_offset(batch: &InFlightBatch) -> BatchAck {
    BatchAck {
        partition: batch.partition.partition,
        base_offset: None,
        log_append_time: None,
    }
}
