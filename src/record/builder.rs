//! Encodes records straight into a batch.

use super::{
    BATCH_HEADER_LEN, BufferPool, Compressor, Header, RecordBatch, Stamp,
    batch::{MAGIC, at, set},
    buffer::Buffer,
    varint,
};
use crate::error::Result;

/// A record to append.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecordParts<'a> {
    pub(crate) timestamp: i64,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: &'a [Header<'a>],
}

impl RecordParts<'_> {
    /// The size of a batch that holds only this record, uncompressed.
    pub(crate) fn size_alone(&self) -> usize {
        BATCH_HEADER_LEN + with_prefix(self.body_len(0, 0))
    }

    #[inline(always)]
    fn body_len(&self, timestamp_delta: i64, offset_delta: i32) -> usize {
        let header_len =
            |header: &Header| varint::field_len(Some(header.key)) + varint::field_len(header.value);
        1 + varint::len(timestamp_delta)
            + varint::len(offset_delta.into())
            + varint::field_len(self.key)
            + varint::field_len(self.value)
            + varint::len(self.headers.len() as i64)
            + self.headers.iter().map(header_len).sum::<usize>()
    }
}

#[inline]
fn with_prefix(body_len: usize) -> usize {
    varint::len(body_len as i64) + body_len
}

/// A batch that is being filled, Java's `MemoryRecordsBuilder`. Its owner decides how far it may
/// grow.
pub(crate) struct BatchBuilder {
    buffer: Buffer,
    count: i32,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl BatchBuilder {
    /// `capacity` includes the batch's header.
    pub(crate) fn new(pool: &BufferPool, capacity: usize) -> Self {
        let mut buffer = pool.take(capacity);
        buffer.extend(&[0; BATCH_HEADER_LEN]);
        Self {
            buffer,
            count: 0,
            base_timestamp: -1,
            max_timestamp: -1,
        }
    }

    /// Appends, and grows as needed.
    pub(crate) fn append(&mut self, record: &RecordParts<'_>) {
        while self.try_append(record).is_none() {
            self.set_capacity(self.size_with(record).next_power_of_two());
        }
    }

    /// Appends a record that already has its offset, and grows as needed. The caller sets the
    /// header's last offset.
    pub(super) fn append_at(&mut self, offset_delta: i32, record: &RecordParts<'_>) {
        while self.try_append_at(offset_delta, record).is_none() {
            self.set_capacity(
                self.size_with(record)
                    .max(self.capacity() + 1)
                    .next_power_of_two(),
            );
        }
    }

    /// Appends and returns the record's index, if the capacity allows.
    #[inline(always)]
    pub(crate) fn try_append(&mut self, record: &RecordParts<'_>) -> Option<u32> {
        self.try_append_at(self.count, record)
    }

    #[inline(always)]
    fn try_append_at(&mut self, offset_delta: i32, record: &RecordParts<'_>) -> Option<u32> {
        let index = self.count;
        if index == 0 {
            self.base_timestamp = record.timestamp;
            self.max_timestamp = record.timestamp;
        }
        let timestamp_delta = record.timestamp.wrapping_sub(self.base_timestamp);
        let body_len = record.body_len(timestamp_delta, offset_delta);
        let size = with_prefix(body_len);
        let out = self.buffer.room(0).get_mut(..size)?;

        let mut at = varint::put(out, 0, body_len as i64);
        out[at] = 0;
        at = varint::put(out, at + 1, timestamp_delta);
        at = varint::put(out, at, offset_delta.into());
        at = varint::put_field(out, at, record.key);
        at = varint::put_field(out, at, record.value);
        at = varint::put(out, at, record.headers.len() as i64);
        for header in record.headers {
            at = varint::put_field(out, at, Some(header.key));
            at = varint::put_field(out, at, header.value);
        }

        self.buffer.advance(size);
        self.buffer.warm_ahead(size);
        self.count += 1;
        self.max_timestamp = self.max_timestamp.max(record.timestamp);
        Some(index as u32)
    }

    /// The size that appending `record` would bring the batch to.
    pub(crate) fn size_with(&self, record: &RecordParts<'_>) -> usize {
        let timestamp_delta = if self.count == 0 {
            0
        } else {
            record.timestamp.wrapping_sub(self.base_timestamp)
        };
        self.size() + with_prefix(record.body_len(timestamp_delta, self.count))
    }

    /// The size so far, with the header.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.buffer.len()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    pub(crate) fn set_capacity(&mut self, capacity: usize) {
        self.buffer.set_capacity(capacity);
    }

    pub(crate) fn count(&self) -> u32 {
        self.count as u32
    }

    pub(crate) fn seal(mut self) -> SealedBatch {
        let header = self.buffer.as_mut();
        set(header, at::LEADER_EPOCH, (-1i32).to_be_bytes());
        set(header, at::MAGIC, [MAGIC]);
        set(
            header,
            at::LAST_OFFSET_DELTA,
            (self.count - 1).to_be_bytes(),
        );
        set(
            header,
            at::BASE_TIMESTAMP,
            self.base_timestamp.to_be_bytes(),
        );
        set(header, at::MAX_TIMESTAMP, self.max_timestamp.to_be_bytes());
        set(header, at::COUNT, self.count.to_be_bytes());
        SealedBatch(self.buffer)
    }
}

/// A batch that has all its records, and lacks only its stamp and checksum.
pub(crate) struct SealedBatch(pub(super) Buffer);

impl SealedBatch {
    /// Compresses the records, once. If that would not make them smaller they stay plain, so a
    /// batch never grows.
    pub(crate) fn compress(&mut self, compressor: &mut Compressor) -> Result<()> {
        let (header, records) = self.0.as_ref().split_at(BATCH_HEADER_LEN);
        let Some(packed) = compressor.compress(records)? else {
            return Ok(());
        };
        if packed.len() < records.len() {
            let capacity = (BATCH_HEADER_LEN + packed.len())
                .next_power_of_two()
                .min(self.0.capacity());
            let mut smaller = self.0.pool().take(capacity);
            smaller.extend(header);
            smaller.extend(packed.as_ref());
            smaller.as_mut()[at::FLAGS] |= compressor.compression() as u8;
            self.0 = smaller;
        }
        Ok(())
    }

    pub(crate) fn size(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.0.capacity()
    }

    pub(crate) fn finish(mut self, stamp: Stamp) -> RecordBatch {
        let length = (self.0.len() - at::LEADER_EPOCH) as i32;
        set(self.0.as_mut(), at::LENGTH, length.to_be_bytes());
        stamp.apply(self.0.as_mut());
        RecordBatch(self.0.freeze())
    }
}
