//! Record batches in Kafka's format 2: building, reading, checksums and codecs. No I/O and no clock.

mod batch;
#[cfg(any(test, feature = "testing"))]
mod broker;
mod buffer;
mod builder;
mod codec;
mod header;
#[cfg(test)]
mod tests;
mod varint;
mod view;

pub(crate) use self::{
    batch::{BATCH_HEADER_LEN, Batch, ControlType, Stamp, sequence_after},
    buffer::BufferPool,
    builder::{BatchBuilder, RecordParts, SealedBatch},
    codec::{Compressor, Decompressor},
    view::{RecordView, split_record},
};
pub use self::{
    codec::Compression,
    header::{Header, Headers},
};
