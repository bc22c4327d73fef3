//! Settings of the producer.

use std::time::Duration;

use crate::config::format::*;

const PARTITIONERS: &[&str] = &[
    "default DefaultPartitioner murmur2_random",
    "round_robin RoundRobinPartitioner",
    "uniform_sticky UniformStickyPartitioner random",
    "crc32 consistent_random",
    "consistent",
    "murmur2",
    "fnv1a_random",
    "fnv1a",
];

keys! {
    ACKS: &'static str = "acks" | "request.required.acks", Choice(&["all -1", "1", "0"]), "all",
        "Who must have a record before it counts as written: all in-sync replicas, the leader, or nobody.";
    ENABLE_IDEMPOTENCE: bool = "enable.idempotence", Flag, "true",
        "Whether brokers drop the copies that retries would otherwise write.";
    LINGER_MS: Duration = "linger.ms" | "queue.buffering.max.ms", TIME, "5",
        "How long a batch that is not full waits for more records.";
    LINGER_ONLY_WHILE_BUSY: bool = "linger.only.while.busy", Flag, "false",
        "Whether a batch lingers only while its broker has a request in flight, and otherwise goes at once.";
    BATCH_SIZE: usize = "batch.size", Number(0..=INT_MAX), "16384",
        "The size in bytes at which a partition's batch is full.";
    BUFFER_MEMORY: usize = "buffer.memory", Number(1..=isize::MAX as usize), "33554432",
        "The bytes that records may take while they wait to be written.";
    MAX_BLOCK_MS: Duration = "max.block.ms", TIME, "60000",
        "How long a send may wait for metadata or room, and a transaction's call for its answer.";
    MAX_REQUEST_SIZE: usize = "max.request.size" | "message.max.bytes", Number(1..=INT_MAX), "1048576",
        "The largest request in bytes, and so the largest record.";
    DELIVERY_TIMEOUT_MS: Duration = "delivery.timeout.ms" | "message.timeout.ms", MillisOrNever(TIME, "0"), "120000",
        "How long a record may take from the send to its outcome, with all retries.";
    RETRIES: usize = "retries" | "message.send.max.retries", Number(0..=INT_MAX), "2147483647",
        "How often a failed batch is sent again. Prefer `delivery.timeout.ms` as the limit.";
    MAX_IN_FLIGHT_REQUESTS_PER_CONNECTION: usize = "max.in.flight.requests.per.connection" | "max.in.flight",
        Number(1..=INT_MAX), "5", "How many requests may await one broker's answer.";
    COMPRESSION_TYPE: &'static str = "compression.type" | "compression.codec",
        Choice(&["none inherit", "gzip", "snappy", "lz4", "zstd"]), "none", "How batches are compressed.";
    COMPRESSION_GZIP_LEVEL: i32 = "compression.gzip.level", Number(-1..=9), "-1",
        "The level for gzip. -1 is the codec's default.";
    COMPRESSION_LZ4_LEVEL: i32 = "compression.lz4.level", Number(1..=17), "9", "The level for lz4.";
    COMPRESSION_ZSTD_LEVEL: i32 = "compression.zstd.level", Number(-131072..=22), "3", "The level for zstd.";
    PARTITIONER_CLASS: &'static str = "partitioner.class" | "partitioner", Choice(PARTITIONERS), "default",
        "How a record's partition is chosen. Java's class names and librdkafka's words are understood.";
    PARTITIONER_IGNORE_KEYS: bool = "partitioner.ignore.keys", Flag, "false",
        "Whether the default partitioner spreads records with keys as it does those without.";
    PARTITIONER_ADAPTIVE_PARTITIONING_ENABLE: bool = "partitioner.adaptive.partitioning.enable", Flag, "true",
        "Whether faster brokers get more of the records without a key.";
    PARTITIONER_AVAILABILITY_TIMEOUT_MS: Duration = "partitioner.availability.timeout.ms", TIME, "0",
        "A partition that could not be sent to for this long gets no more records without a key. 0 turns this off.";
    PARTITIONER_RACK_AWARE: bool = "partitioner.rack.aware", Flag, "false",
        "Whether records without a key go to partitions whose leader is in `client.rack`, while there are any.";
    METADATA_MAX_IDLE_MS: Duration = "metadata.max.idle.ms", TIME, "300000",
        "After this long without a send, a topic's metadata is refreshed only once in each metadata.max.age.ms.";
    TRANSACTIONAL_ID: Option<String> = "transactional.id", Text, "",
        "The name under which the producer runs transactions. A newer producer with the same name fences it.";
    TRANSACTION_TIMEOUT_MS: Duration = "transaction.timeout.ms", POSITIVE_WIRE_TIME, "60000",
        "The broker aborts a transaction that is open for longer.";
}
