//! Records for a handler's unit test, made without a cluster.

use crate::{
    consumer::Records,
    fetch::{BatchOrigin, FetchPosition, OwnedRecord, RecordBytes, RecordRun},
    producer::Record,
    record::{BATCH_HEADER_LEN, BatchBuilder, BufferPool, RecordBatch, Stamp},
    types::TopicPartition,
};

/// `record` as a consumer would get it from `topic` at `offset`. Its partition and its timestamp
/// are 0 unless it names them.
///
/// ```
/// use ottla::{Record, testing};
///
/// let record = testing::record("orders", 7, Record::new("paid").key("order-7").partition(2));
/// assert_eq!((record.partition(), record.offset()), (2, 7));
/// assert_eq!(record.value_as::<&str>()?, "paid");
/// # Ok::<(), ottla::Error>(())
/// ```
pub fn record(topic: &str, offset: i64, record: Record<'_>) -> OwnedRecord {
    let partition = TopicPartition::new(topic, record.named_partition().unwrap_or(0));
    let batch = batch_of(&record, 0).placed(offset, 0, None);
    let origin = BatchOrigin::new(&partition, 0, &batch);
    OwnedRecord {
        encoded: RecordBytes::new(origin, batch.bytes().slice(BATCH_HEADER_LEN..)),
    }
}

/// These records as the result of one poll, in the order given. They have no acks.
///
/// ```
/// use ottla::{Record, TopicPartition, testing};
///
/// let polled = testing::records([3, 4].map(|offset| testing::record("orders", offset, Record::new("paid"))));
/// assert_eq!(polled.next_offsets()[&TopicPartition::new("orders", 0)].offset(), 5);
/// ```
pub fn records(records: impl IntoIterator<Item = OwnedRecord>) -> Records {
    Records::from_runs(records.into_iter().map(|record| RecordRun {
        next: FetchPosition::from(&record.next_offset()),
        bytes: record.encoded,
        count: 1,
        opens_batch: false,
    }))
}

pub(super) fn batch_of(record: &Record<'_>, default_timestamp: i64) -> RecordBatch {
    let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
    builder.append(&record.parts(default_timestamp));
    builder.seal().finish(Stamp::NONE)
}
