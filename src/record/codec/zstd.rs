use std::io;

use zstd::zstd_safe::{self, CCtx, DCtx, zstd_sys::ZSTD_ErrorCode};

use super::{Buffer, CodecEncoder, check_limit};

pub(super) struct ZstdEncoder {
    context: CCtx<'static>,
    level: i32,
}

impl ZstdEncoder {
    pub(super) fn new(level: Option<i32>) -> Self {
        Self {
            context: CCtx::create(),
            level: level.unwrap_or(zstd::DEFAULT_COMPRESSION_LEVEL),
        }
    }
}

impl CodecEncoder for ZstdEncoder {
    fn encode(&mut self, plain: &[u8], out: &mut Buffer) -> io::Result<()> {
        let room = out.room(zstd_safe::compress_bound(plain.len()));
        let written = self
            .context
            .compress(room, plain, self.level)
            .map_err(failure)?;
        out.advance(written);
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct ZstdDecoder(Option<DCtx<'static>>);

impl ZstdDecoder {
    /// Decodes in one call, which needs no window and no copy. Java's frames do not say their size,
    /// so a guess that was too small is doubled.
    pub(super) fn decode(
        &mut self,
        packed: &[u8],
        out: &mut Buffer,
        limit: usize,
    ) -> io::Result<()> {
        let context = self.0.get_or_insert_with(DCtx::create);
        let claimed = zstd_safe::get_frame_content_size(packed).ok().flatten();
        let mut wanted = claimed.map_or(0, |size| usize::try_from(size).unwrap_or(usize::MAX));
        loop {
            check_limit(wanted, limit)?;
            match context.decompress(out.room(wanted), packed) {
                Ok(written) => {
                    out.advance(written);
                    return Ok(());
                }
                Err(code)
                    if zstd_safe::is_error_kind(
                        code,
                        ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall,
                    ) =>
                {
                    wanted = out.capacity() + 1;
                }
                Err(code) => return Err(failure(code)),
            }
        }
    }
}

fn failure(code: usize) -> io::Error {
    io::Error::other(zstd_safe::get_error_name(code))
}
