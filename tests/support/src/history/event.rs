//! The things that a history is made of.

use super::Partition;

/// A send with neither `Written` nor `NotWritten`, or a `Committing` with no end, has an unknown
/// outcome.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Event {
    /// The producer took the record.
    Sent {
        producer: u64,
        value: u64,
        idempotent: bool,
        transaction: Option<u64>,
    },
    /// The producer said that the record is there.
    Written {
        value: u64,
        partition: Partition,
        offset: Option<i64>,
    },
    /// The send failed, and `may_have_been_written()` was false.
    NotWritten { value: u64 },
    /// The application is about to ask for a commit.
    Committing { transaction: u64 },
    /// The producer said that the transaction is committed.
    Committed { transaction: u64 },
    /// The producer said that it is not, or the application gave it up.
    Aborted { transaction: u64 },
    /// The listener was given the partition.
    Assigned {
        group: String,
        consumer: u64,
        partition: Partition,
    },
    /// The listener heard that the partition is revoked or lost.
    Released {
        group: String,
        consumer: u64,
        partition: Partition,
    },
    /// The consumer said that the partition went without a last commit: it was lost, or its drain
    /// timed out.
    Forfeited { consumer: u64, partition: Partition },
    /// The consumer said that a commit failed.
    CommitFailed { consumer: u64 },
    /// The consumer's process crashed, or ended with an error.
    Died { consumer: u64 },
    /// The application moved the position.
    Sought {
        consumer: u64,
        partition: Partition,
        to: i64,
    },
    /// The application asked to get the records from this offset on again, by a seek or by dropping
    /// an ack.
    Rewound {
        group: String,
        partition: Partition,
        to: i64,
    },
    /// The consumer gave the record, where the application can see the order.
    Polled {
        consumer: u64,
        partition: Partition,
        offset: i64,
        value: u64,
    },
    /// The application began to work on the record.
    Started {
        group: String,
        consumer: u64,
        partition: Partition,
        offset: i64,
    },
    /// The application is done with the record.
    Finished {
        group: String,
        partition: Partition,
        offset: i64,
        value: u64,
    },
    /// A commit reached a broker, whatever became of it.
    CommitSent {
        group: String,
        partition: Partition,
        offset: i64,
    },
    /// The coordinator holds this offset now.
    CommitStored {
        group: String,
        partition: Partition,
        offset: i64,
    },
    /// The cluster itself lost the log from an offset on, and with it these offsets and values.
    RecordsLost {
        partition: Partition,
        from: i64,
        records: Vec<(i64, u64)>,
    },
}
