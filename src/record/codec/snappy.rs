//! Java writes snappy in the xerial library's chunks; librdkafka writes one raw block. Both are
//! read.

use std::io;

use bytes::Buf;
use snap::raw;

use super::{Buffer, CodecEncoder, check_limit, take};

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
/// The version, and the oldest version that can read it.
const XERIAL_VERSIONS: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 1];
const CHUNK: usize = 32 << 10;

impl CodecEncoder for raw::Encoder {
    fn encode(&mut self, plain: &[u8], out: &mut Buffer) -> io::Result<()> {
        out.extend(XERIAL_MAGIC);
        out.extend(&XERIAL_VERSIONS);
        for chunk in plain.chunks(CHUNK) {
            let (prefix, room) = out
                .room(4 + raw::max_compress_len(chunk.len()))
                .split_at_mut(4);
            let written = self.compress(chunk, room)?;
            prefix.copy_from_slice(&(written as u32).to_be_bytes());
            out.advance(4 + written);
        }
        Ok(())
    }
}

pub(super) fn decode(mut packed: &[u8], out: &mut Buffer, limit: usize) -> io::Result<()> {
    if !packed.starts_with(XERIAL_MAGIC) {
        return decode_block(packed, out, limit);
    }
    while !packed.is_empty() {
        // Streams may be concatenated. Some writers get the versions' byte order wrong, so those
        // are not looked at.
        if packed.starts_with(XERIAL_MAGIC) {
            take(&mut packed, XERIAL_MAGIC.len() + XERIAL_VERSIONS.len())?;
        } else {
            let len = take(&mut packed, 4)?.get_u32() as usize;
            decode_block(take(&mut packed, len)?, out, limit)?;
        }
    }
    Ok(())
}

fn decode_block(block: &[u8], out: &mut Buffer, limit: usize) -> io::Result<()> {
    let len = raw::decompress_len(block)?;
    check_limit(out.len().saturating_add(len), limit)?;
    let written = raw::Decoder::new().decompress(block, out.room(len))?;
    out.advance(written);
    Ok(())
}
