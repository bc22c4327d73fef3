//! Record batches: building, reading, checksums and codecs. No I/O and no clock.
//!
//! Format 2 (KIP-98) is written and read. Formats 0 and 1 are only read, in [`legacy`].

mod batch;
#[cfg(any(test, feature = "testing"))]
mod broker;
mod buffer;
mod builder;
mod codec;
mod entry;
mod header;
mod legacy;
#[cfg(test)]
mod tests;
pub(crate) mod varint;
mod view;

#[cfg(any(test, fuzzing))]
pub(crate) use self::legacy::forge::ForgedMessage;
pub(crate) use self::{
    batch::{BATCH_HEADER_LEN, ControlType, RecordBatch, Stamp, sequence_after},
    buffer::BufferPool,
    builder::{BatchBuilder, RecordParts, SealedBatch},
    codec::{Compressor, Decompressor},
    entry::LogEntry,
    legacy::{MessageSet, Upconverter},
    view::{RecordView, checked_record_size, split_checked_record, split_record},
};
pub use self::{
    codec::Compression,
    header::{Header, Headers},
};
