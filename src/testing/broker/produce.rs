//! Produce: what a batch must satisfy to enter a log.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{
    Checked, ClusterState, RequestContext, Responder, each,
    log::visit_records,
    transactions::{Participant, TxnProducer},
};
use crate::{
    error::ErrorCode,
    protocol::{
        Request,
        messages::{produce_response::*, *},
    },
    record::{Compression, RecordBatch},
    types::TopicPartition,
};

/// The last version that does not add its partitions to the transaction by itself.
const LAST_OF_PROTOCOL_1: i16 = 11;

impl ClusterState {
    pub fn produce(
        &mut self,
        call: &RequestContext,
        request: ProduceRequest,
        reply: Responder<ProduceResponse>,
    ) {
        let (mut hinted, mut failed) = (BTreeSet::new(), false);
        let responses = each(&request.topic_data, |topic| TopicProduceResponse {
            name: topic.name.clone(),
            topic_id: topic.topic_id,
            partition_responses: each(&topic.partition_data, |data| {
                let mut response = PartitionProduceResponse {
                    index: data.index,
                    base_offset: -1,
                    ..Default::default()
                };
                let partition = self.topics.find(&topic.name, topic.topic_id, data.index);
                let records = data.records.clone().unwrap_or_default();
                let outcome = call
                    .admit()
                    .and(partition.clone())
                    .and_then(|p| self.write(call, &request, &p, records));
                let partition = partition
                    .and_then(|partition| self.topics.get(&partition))
                    .ok();
                response.log_start_offset = partition.map_or(-1, |partition| partition.log.start);
                match outcome {
                    Ok(batch) if batch.has_log_append_time() => {
                        response.base_offset = batch.base_offset();
                        response.log_append_time_ms = batch.max_timestamp();
                    }
                    Ok(batch) => response.base_offset = batch.base_offset(),
                    Err(code) => {
                        response.error_code = code;
                        failed = true;
                    }
                }
                if let Some((leader_id, leader_epoch)) =
                    partition.and_then(|partition| partition.hint(response.error_code))
                {
                    response.current_leader = LeaderIdAndEpoch {
                        leader_id,
                        leader_epoch,
                    };
                    hinted.insert(leader_id);
                }
                response
            }),
        });
        let node_endpoints = each(hinted, |node_id| {
            let node = &self.nodes[&node_id];
            NodeEndpoint {
                node_id,
                host: node.host.clone(),
                port: node.port(),
                rack: node.rack.clone(),
            }
        });
        // Without acks, closing the connection is the only way to report a failure.
        if request.acks != 0 || !failed {
            reply.send(ProduceResponse {
                responses,
                node_endpoints,
                throttle_time_ms: self.settings.throttle_ms,
            });
        }
    }

    /// Gives the batch as the log holds it.
    fn write(
        &mut self,
        call: &RequestContext,
        request: &ProduceRequest,
        to: &TopicPartition,
        records: Bytes,
    ) -> Checked<RecordBatch> {
        require!((-1..=1).contains(&request.acks), INVALID_REQUIRED_ACKS);
        self.topics.get(to)?.check_access(call.node, -1, false)?;
        let topic = self.topics.named(to.topic())?;
        require!(
            records.len()
                <= topic
                    .config("max.message.bytes")
                    .parse()
                    .unwrap_or(usize::MAX),
            MESSAGE_TOO_LARGE
        );
        let append_time = (topic.config("message.timestamp.type") == "LogAppendTime")
            .then(|| self.runtime.wall_clock_ms());
        let batch = validate(records, call.version)?;

        let stamp = batch.stamp();
        let producer = TxnProducer {
            id: stamp.producer_id,
            epoch: stamp.producer_epoch,
        };
        let relative_version = call.version - LAST_OF_PROTOCOL_1;
        if stamp.transactional && !self.topics.get(to)?.log.has_open_transaction(producer) {
            let name = request
                .transactional_id
                .as_ref()
                .ok_or(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED)?;
            self.check_write(
                call,
                name,
                producer,
                Participant::Partition(to.clone()),
                relative_version,
            )
            .map_err(|code| match code {
                ErrorCode::CONCURRENT_TRANSACTIONS if relative_version <= 0 => {
                    ErrorCode::NOT_ENOUGH_REPLICAS
                }
                code => code,
            })?;
        }
        // Until Kafka 2.5, which let producers bump their epoch (KIP-360), a broker refused a
        // producer that it had forgotten.
        let unknown_must_start_at_zero = if self.serves(InitProducerIdRequest::API_KEY, 3) {
            (stamp.transactional && relative_version > 0)
                .then_some(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
        } else {
            Some(ErrorCode::UNKNOWN_PRODUCER_ID)
        };
        let log = &mut self.topics.get_mut(to)?.log;
        let first_copy = log
            .check_sequence(&batch, unknown_must_start_at_zero)?
            .cloned();
        Ok(first_copy.unwrap_or_else(|| log.append(&batch, append_time)))
    }
}

/// A partition's share of a request is exactly one batch, whose records are numbered from zero
/// without a gap.
fn validate(mut records: Bytes, version: i16) -> Checked<RecordBatch> {
    let batch = RecordBatch::split_from(&mut records)
        .ok()
        .flatten()
        .ok_or(ErrorCode::CORRUPT_MESSAGE)?;
    batch.check_crc().map_err(|_| ErrorCode::CORRUPT_MESSAGE)?;
    require!(records.is_empty() && !batch.is_control(), INVALID_RECORD);
    require!(
        batch.count() > 0 && batch.last_offset_delta() == batch.count() - 1,
        INVALID_RECORD
    );
    require!(
        batch.stamp().producer_id < 0 || batch.stamp().base_sequence >= 0,
        INVALID_RECORD
    );
    require!(
        version >= 7 || !matches!(batch.compression(), Ok(Compression::Zstd)),
        UNSUPPORTED_COMPRESSION_TYPE
    );
    let mut in_order = 0;
    visit_records(&batch, |offset, _, _| {
        in_order += i64::from(offset == in_order)
    })?;
    require!(in_order == i64::from(batch.count()), INVALID_RECORD);
    Ok(batch)
}
