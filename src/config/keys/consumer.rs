//! Settings of the consumer.

use std::time::Duration;

use crate::{config::format::*, types::OffsetReset};

const ASSIGNORS: &[&str] = &[
    "range RangeAssignor",
    "roundrobin RoundRobinAssignor",
    "sticky StickyAssignor",
    "cooperative-sticky CooperativeStickyAssignor",
];

keys! {
    GROUP_ID: Option<String> = "group.id", Text, "", "The group whose members share the partitions and the offsets.";
    GROUP_INSTANCE_ID: Option<String> = "group.instance.id", Text, "",
        "Makes the member static: it keeps its partitions through a restart within the session timeout.";
    GROUP_PROTOCOL: &'static str = "group.protocol", Choice(&["classic", "consumer"]), "classic",
        "Whether the members assign partitions, or the broker does (KIP-848, Kafka 4.0 and later).";
    GROUP_REMOTE_ASSIGNOR: Option<String> = "group.remote.assignor", Text, "",
        "The broker's assignor to ask for under the `consumer` protocol.";
    PARTITION_ASSIGNMENT_STRATEGY: Vec<&'static str> = "partition.assignment.strategy", Choices(ASSIGNORS),
        "range,cooperative-sticky", "The classic protocol's assignors, best first. Java's class names are understood.";
    SESSION_TIMEOUT_MS: Duration = "session.timeout.ms", POSITIVE_WIRE_TIME, "45000",
        "A classic member that sends no heartbeat for this long is removed.";
    HEARTBEAT_INTERVAL_MS: Duration = "heartbeat.interval.ms", POSITIVE_TIME, "3000",
        "How often a classic member sends a heartbeat.";
    MAX_POLL_INTERVAL_MS: Duration = "max.poll.interval.ms", POSITIVE_TIME, "300000",
        "A member leaves the group when the application stays away from `poll` for this long.";
    REBALANCE_TIMEOUT_MS: Duration = "rebalance.timeout.ms", WIRE_TIME, "0",
        "How long the group waits for this member to give partitions up. With 0 it is `max.poll.interval.ms`, plus the drain if acks are on.";
    MAX_POLL_RECORDS: usize = "max.poll.records", Number(1..=INT_MAX), "500", "The most records that one poll returns.";
    ENABLE_AUTO_COMMIT: bool = "enable.auto.commit" | "auto.commit.enable", Flag, "true",
        "Whether records are committed once the application has polled again after them.";
    AUTO_COMMIT_INTERVAL_MS: Duration = "auto.commit.interval.ms", TIME, "5000", "How often that happens.";
    AUTO_OFFSET_RESET: OffsetReset = "auto.offset.reset", OffsetResetFormat, "latest",
        "Where to start in a partition that has no valid offset.";
    NEW_PARTITIONS_FROM_BEGINNING: bool = "new.partitions.from.beginning", Flag, "false",
        "Whether a partition or topic that appears after subscribing is read from its beginning, whatever `auto.offset.reset` says.";
    ISOLATION_LEVEL: &'static str = "isolation.level", Choice(&["read_uncommitted", "read_committed"]), "read_uncommitted",
        "Whether records of open and aborted transactions are read.";
    ENABLE_PARTITION_EOF: bool = "enable.partition.eof", Flag, "false",
        "Whether a poll also returns when a partition reaches its end, and says so in `Records::partition_eofs`.";
    FETCH_MIN_BYTES: usize = "fetch.min.bytes", Number(0..=INT_MAX), "1",
        "The bytes that a broker waits for before it answers a fetch.";
    FETCH_MAX_WAIT_MS: Duration = "fetch.max.wait.ms" | "fetch.wait.max.ms", WIRE_TIME, "500", "How long it waits for them.";
    FETCH_MAX_BYTES: usize = "fetch.max.bytes", Number(0..=INT_MAX), "52428800",
        "The most bytes in one fetch. A larger first batch is still returned.";
    MAX_PARTITION_FETCH_BYTES: usize = "max.partition.fetch.bytes" | "fetch.message.max.bytes", Number(0..=INT_MAX),
        "1048576", "The most bytes of one partition in one fetch. A larger first batch is still returned.";
    FETCH_BUFFER_BYTES: usize = "fetch.buffer.bytes", Number(1024..=INT_MAX), "16777216",
        "The memory for fetches in flight and replies not yet handed out, over all partitions, by their size as fetched. One larger batch still gets through. The one batch that is decompressed at a time comes on top.";
    MAX_DECOMPRESSED_BATCH_BYTES: usize = "max.decompressed.batch.bytes", Number(1..=INT_MAX), "134217728",
        "A batch that decompresses to more than this is an error. A batch's buffer may take twice its size, and three times while it grows.";
    ACK_MAX_UNFINISHED_RECORDS: usize = "ack.max.unfinished.records", Number(1..=INT_MAX), "10000",
        "With acks on: the most unfinished records, which the partitions share. If you set it, finished records behind an unfinished one count too.";
    ACK_MAX_UNFINISHED_BYTES: usize = "ack.max.unfinished.bytes", Number(1..=usize::MAX), "67108864",
        "With acks on: the memory for unfinished records and those that are ready to be handed out. The record that passes it is still handed out.";
    ACK_COMMIT_FINISHED_OFFSETS: bool = "ack.commit.finished.offsets", Flag, "true",
        "With acks on: whether a commit's metadata notes the finished records past its offset, and those are skipped at the start.";
    ACK_DRAIN_TIMEOUT_MS: Duration = "ack.drain.timeout.ms", TIME, "30000",
        "With acks on: how long a revoke or `close` waits for the open ones.";
    CHECK_CRCS: bool = "check.crcs", Flag, "true", "Whether each batch's checksum is verified. In message formats 0 and 1 it is each record's.";
    ALLOW_AUTO_CREATE_TOPICS: bool = "allow.auto.create.topics", Flag, "true",
        "Whether subscribing to a missing topic may create it, if the broker allows that. A producer honours it too. A processor's producer ignores it, so a broker may create its dead-letter topic.";
    EXCLUDE_INTERNAL_TOPICS: bool = "exclude.internal.topics", Flag, "true",
        "Whether a pattern passes over Kafka's own topics.";
}
