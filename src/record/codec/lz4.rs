//! The LZ4 frame, around the library's block calls. Its own frame calls allocate a context and
//! copy, for each batch.

use std::io;

use bytes::Buf;
use lz4::block::{self, CompressionMode};

use super::{Buffer, CodecEncoder, check_limit, take};

const MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
/// Version 1 with independent blocks, blocks of 64 KiB, and the checksum of those two bytes.
const DESCRIPTOR: [u8; 3] = [0x60, 0x40, 0x82];
const BLOCK: usize = 64 << 10;
const STORED: u32 = 1 << 31;
const MAX_EXPANSION: usize = 255;

const VERSION_AND_INDEPENDENCE: u8 = 0xe0;
const BLOCK_CHECKSUM: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const DICTIONARY_ID: u8 = 0x01;

pub(super) struct Lz4Encoder {
    pub(super) level: Option<i32>,
}

impl CodecEncoder for Lz4Encoder {
    fn encode(&mut self, plain: &[u8], out: &mut Buffer) -> io::Result<()> {
        out.extend(&MAGIC);
        out.extend(&DESCRIPTOR);
        for chunk in plain.chunks(BLOCK) {
            // As in Java, level 9 means the fast compressor.
            let mode = self
                .level
                .filter(|level| *level != 9)
                .map(CompressionMode::HIGHCOMPRESSION);
            let (prefix, room) = out
                .room(4 + block::compress_bound(chunk.len())?)
                .split_at_mut(4);
            let written = block::compress_to_buffer(chunk, mode, false, room)?;
            if written < chunk.len() {
                prefix.copy_from_slice(&(written as u32).to_le_bytes());
                out.advance(4 + written);
            } else {
                out.extend(&(chunk.len() as u32 | STORED).to_le_bytes());
                out.extend(chunk);
            }
        }
        out.extend(&[0; 4]);
        Ok(())
    }
}

/// The frame's own checksums are skipped: Kafka's cover the same data, and in message format 0 the
/// one of the frame's header is wrong (KIP-57).
pub(super) fn decode(mut packed: &[u8], out: &mut Buffer, limit: usize) -> io::Result<()> {
    while !packed.is_empty() {
        let start = take(&mut packed, 6)?;
        let (flags, size_code) = (start[4], start[5] >> 4 & 7);
        if start[..4] != MAGIC || flags & VERSION_AND_INDEPENDENCE != DESCRIPTOR[0] || size_code < 4
        {
            return Err(io::Error::other(
                "it does not start a frame of independent blocks",
            ));
        }
        let max_block = 1usize << (8 + 2 * size_code);
        let optional = |flag: u8, len: usize| if flags & flag == 0 { 0 } else { len };
        take(
            &mut packed,
            optional(CONTENT_SIZE, 8) + optional(DICTIONARY_ID, 4) + 1,
        )?;
        while let prefix @ 1.. = take(&mut packed, 4)?.get_u32_le() {
            let block = take(&mut packed, (prefix & !STORED) as usize)?;
            if prefix & STORED == 0 {
                let most = max_block.min(block.len().saturating_mul(MAX_EXPANSION));
                let written =
                    block::decompress_to_buffer(block, Some(most as i32), out.room(most))?;
                out.advance(written);
            } else {
                out.extend(block);
            }
            check_limit(out.len(), limit)?;
            take(&mut packed, optional(BLOCK_CHECKSUM, 4))?;
        }
        take(&mut packed, optional(CONTENT_CHECKSUM, 4))?;
    }
    Ok(())
}
