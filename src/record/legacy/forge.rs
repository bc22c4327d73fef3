//! Writes formats 0 and 1, for tests and the fuzzer. The producer never does.

use bytes::BufMut;

use crate::record::{Compression, Compressor};

/// One message, with any values in its fields.
#[derive(Clone, Debug, Default)]
pub(crate) struct ForgedMessage {
    pub(crate) offset: i64,
    pub(crate) magic: u8,
    pub(crate) attributes: u8,
    /// Left out in format 0.
    pub(crate) timestamp: i64,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) value: Option<Vec<u8>>,
}

impl ForgedMessage {
    /// A compressed wrapper around `inner`. `None` if this build lacks the codec.
    pub(crate) fn wrapper(
        magic: u8,
        offset: i64,
        compression: Compression,
        inner: &[u8],
    ) -> Option<Self> {
        let packed = Compressor::new(compression, None)
            .ok()?
            .compress(inner)
            .ok()??;
        let mut value = packed.as_ref().to_vec();
        if magic == 0 && compression == Compression::Lz4 {
            // The header checksum as Kafka computed it before KIP-57, over the frame's magic number
            // too.
            value[6] = 0x1a;
        }
        Some(Self {
            offset,
            magic,
            attributes: compression as u8,
            timestamp: -1,
            key: None,
            value: Some(value),
        })
    }

    /// The message as it is in a log, with a right length and checksum.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut body = vec![self.magic, self.attributes];
        if self.magic > 0 {
            body.put_i64(self.timestamp);
        }
        for field in [&self.key, &self.value] {
            body.put_i32(field.as_ref().map_or(-1, |bytes| bytes.len() as i32));
            body.put_slice(field.as_deref().unwrap_or_default());
        }
        Self::frame(self.offset, &body)
    }

    /// Puts an offset, a length and a checksum in front of `body`, which starts with the magic
    /// byte.
    pub(crate) fn frame(offset: i64, body: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.put_i64(offset);
        bytes.put_i32(4 + body.len() as i32);
        bytes.put_u32(crc_fast::crc32_iso_hdlc(body));
        bytes.put_slice(body);
        bytes
    }
}
