//! Message formats 0 and 1, which brokers before Kafka 4.0 may write and any broker may still have
//! in its log.
//!
//! Such a log is a row of messages, each either one record or a compressed wrapper around more
//! messages. They are rewritten as batches of format 2, so that nothing above this module has a
//! second way to read a record.
//!
//! What is accepted is what Java's consumer accepts. It verifies the checksum of each record that
//! it hands out and never a wrapper's, and it passes over a record whose offset is behind its
//! position.

#[cfg(any(test, fuzzing))]
pub(super) mod forge;
mod message;

use bytes::{Buf, Bytes};

use self::message::{LegacyMessage, corrupt};
use super::{
    BatchBuilder, BufferPool, Decompressor, RecordBatch, RecordParts, Stamp,
    batch::{LOG_APPEND_TIME, at, set},
};
use crate::error::Result;

/// Messages are taken together up to this size, the default of `batch.size`, so that work stays per
/// batch.
const BATCH_BYTES: usize = 16 << 10;

/// Holds the header and one small record. Buffers grow from here by doubling.
const FIRST_CAPACITY: usize = 256;

/// One wrapper, or a run of uncompressed messages, as it is in a log.
pub(crate) struct MessageSet {
    bytes: Bytes,
    last_offset: i64,
}

impl MessageSet {
    pub(super) fn split_from(log: &mut Bytes) -> Result<Option<Self>> {
        let mut rest = &log[..];
        let Some(first) = LegacyMessage::split_from(&mut rest)? else {
            return Ok(None);
        };
        let mut size = log.len() - rest.len();
        let mut last_offset = first.offset;
        // Whatever ends the run, a fault too, is left for the next call.
        while !first.is_wrapper()
            && size < BATCH_BYTES
            && let Ok(Some(next)) = LegacyMessage::split_from(&mut rest)
            && next.magic() == first.magic()
            && !next.is_wrapper()
        {
            size = log.len() - rest.len();
            last_offset = last_offset.max(next.offset);
        }
        Ok(Some(Self {
            bytes: log.split_to(size),
            last_offset,
        }))
    }

    pub(super) fn last_offset(&self) -> i64 {
        self.last_offset
    }

    /// The bytes that it takes in the log.
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Decompresses a wrapper to at most `limit` bytes, unless it lies before `from`. An error has
    /// the wrapper's offset.
    pub(crate) fn open(
        &self,
        from: i64,
        decompressor: &mut Decompressor,
        limit: usize,
    ) -> Result<Upconverter> {
        let mut opened = Upconverter {
            messages: Bytes::new(),
            wrapper: None,
            last_offset: self.last_offset,
            reached_last_offset: false,
            pool: decompressor.pool().clone(),
        };
        match LegacyMessage::split_from(&mut &self.bytes[..])? {
            Some(first) if !first.is_wrapper() => opened.messages = self.bytes.clone(),
            Some(wrapper) if wrapper.offset >= from => {
                let unwrapped = WrapperMessage::open(&wrapper, decompressor, limit);
                let (wrapper, messages) =
                    unwrapped.map_err(|fault| fault.with_offset(self.last_offset))?;
                opened.wrapper = Some(wrapper);
                opened.messages = messages;
            }
            _ => {}
        }
        Ok(opened)
    }
}

/// What a wrapper says of the messages in it.
struct WrapperMessage {
    /// What their offsets are added to.
    base_offset: i64,
    log_append_time: Option<i64>,
}

impl WrapperMessage {
    /// Gives the whole messages in it too. Java ignores a last one that is cut off.
    fn open(
        wrapper: &LegacyMessage<'_>,
        decompressor: &mut Decompressor,
        limit: usize,
    ) -> Result<(Self, Bytes)> {
        let empty = || corrupt("the compressed message holds no message");
        let (compression, parts) = (wrapper.compression()?, wrapper.parts()?);
        let plain = decompressor.decompress(compression, parts.value.ok_or_else(empty)?, limit)?;

        let mut rest = &plain[..];
        let mut last_inner = None;
        while let Some(inner) = LegacyMessage::split_from(&mut rest)? {
            last_inner = Some(inner.offset);
        }
        let last_inner = last_inner.ok_or_else(empty)?;

        // Format 1 counts back from the wrapper (KIP-31), since compaction may have removed the
        // first messages. Some releases of librdkafka leave the wrapper's offset at 0.
        let base_offset = if wrapper.magic() == 0 || wrapper.offset == 0 {
            0
        } else if wrapper.offset >= last_inner {
            wrapper.offset.saturating_sub(last_inner)
        } else {
            return Err(corrupt(
                "the offset of the compressed message is below that of its last message",
            ));
        };
        let log_append_time = wrapper.has_log_append_time().then_some(parts.timestamp);
        Ok((
            Self {
                base_offset,
                log_append_time,
            },
            plain.slice(..plain.len() - rest.len()),
        ))
    }
}

/// Gives the records of one [`MessageSet`] as uncompressed batches of format 2, with no leader
/// epoch and no producer.
pub(crate) struct Upconverter {
    /// Those not yet converted, all of them whole.
    messages: Bytes,
    wrapper: Option<WrapperMessage>,
    last_offset: i64,
    reached_last_offset: bool,
    pool: BufferPool,
}

impl Upconverter {
    /// Whether the batches so far have covered every offset of the set.
    pub(crate) fn is_done(&self) -> bool {
        self.messages.is_empty() && self.reached_last_offset
    }

    /// The next records from `from` on. If there are none, an empty batch at the set's last offset.
    ///
    /// A batch ends before a faulty message. The next call fails, with that message's offset.
    pub(crate) fn next_batch(&mut self, mut from: i64, check_crcs: bool) -> Result<RecordBatch> {
        let base_offset = self
            .wrapper
            .as_ref()
            .map_or(0, |wrapper| wrapper.base_offset);
        let mut draft = UpconvertedBatch::new(&self.pool, self.last_offset);
        let mut rest = &self.messages[..];
        let mut left = rest.len();
        while let Some(message) = LegacyMessage::split_from(&mut rest)? {
            let offset = base_offset.saturating_add(message.offset);
            if offset >= from {
                let (record, log_append_time) = match self.read(&message, check_crcs) {
                    Ok(read) => read,
                    Err(fault) if draft.is_empty() => return Err(fault.with_offset(offset)),
                    Err(_) => break,
                };
                if !draft.try_append(offset, &record, log_append_time) {
                    break;
                }
                from = offset.saturating_add(1);
            }
            left = rest.len();
        }
        self.messages.advance(self.messages.len() - left);
        let batch = draft.finish();
        if batch.last_offset() >= self.last_offset {
            self.reached_last_offset = true;
        }
        Ok(batch)
    }

    /// The record, and the broker's time if that stands in for the record's own.
    fn read<'a>(
        &self,
        message: &LegacyMessage<'a>,
        check_crcs: bool,
    ) -> Result<(RecordParts<'a>, Option<i64>)> {
        if check_crcs {
            message.check_crc()?;
        }
        if message.is_wrapper() {
            return Err(corrupt(
                "there is a compressed message inside a compressed message",
            ));
        }
        let record = message.parts()?;
        let log_append_time = match &self.wrapper {
            _ if message.magic() == 0 => None,
            Some(wrapper) => wrapper.log_append_time,
            None => message.has_log_append_time().then_some(record.timestamp),
        };
        Ok((record, log_append_time))
    }
}

/// A batch of format 2 that is being filled with records that already have their offsets.
struct UpconvertedBatch {
    builder: BatchBuilder,
    base_offset: i64,
    last_offset_delta: i32,
    log_append_time: Option<i64>,
}

impl UpconvertedBatch {
    /// The batch is at `offset_if_empty` until it has a record.
    fn new(pool: &BufferPool, offset_if_empty: i64) -> Self {
        let builder = BatchBuilder::new(pool, FIRST_CAPACITY);
        Self {
            builder,
            base_offset: offset_if_empty,
            last_offset_delta: 0,
            log_append_time: None,
        }
    }

    fn is_empty(&self) -> bool {
        self.builder.count() == 0
    }

    /// Takes any first record. In format 2 the broker's time is that of the whole batch, and a
    /// delta has 32 bits.
    fn try_append(
        &mut self,
        offset: i64,
        record: &RecordParts<'_>,
        log_append_time: Option<i64>,
    ) -> bool {
        if self.is_empty() {
            self.base_offset = offset;
            self.log_append_time = log_append_time;
        }
        let Ok(offset_delta) = i32::try_from(offset.saturating_sub(self.base_offset)) else {
            return false;
        };
        if self.builder.size() >= BATCH_BYTES || log_append_time != self.log_append_time {
            return false;
        }
        self.builder.append_at(offset_delta, record);
        self.last_offset_delta = offset_delta;
        true
    }

    fn finish(self) -> RecordBatch {
        let mut sealed = self.builder.seal();
        let header = sealed.0.as_mut();
        set(header, at::BASE_OFFSET, self.base_offset.to_be_bytes());
        set(
            header,
            at::LAST_OFFSET_DELTA,
            self.last_offset_delta.to_be_bytes(),
        );
        if let Some(time) = self.log_append_time {
            set(header, at::MAX_TIMESTAMP, time.to_be_bytes());
            header[at::FLAGS] |= LOG_APPEND_TIME;
        }
        sealed.finish(Stamp::NONE)
    }
}
