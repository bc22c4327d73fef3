use std::io::{self, Read};

use flate2::{Compress, Compression, FlushCompress, Status, bufread::MultiGzDecoder};

use super::{Buffer, CodecEncoder, check_limit};

pub(super) struct GzipEncoder(Compress);

impl GzipEncoder {
    pub(super) fn new(level: Option<i32>) -> Self {
        let level = level.and_then(|level| u32::try_from(level).ok());
        Self(Compress::new_gzip(
            level.map_or_else(Compression::default, Compression::new),
            15,
        ))
    }
}

impl CodecEncoder for GzipEncoder {
    fn encode(&mut self, plain: &[u8], out: &mut Buffer) -> io::Result<()> {
        self.0.reset();
        loop {
            let (read, written) = (self.0.total_in() as usize, self.0.total_out());
            let status = self
                .0
                .compress(&plain[read..], out.room(64), FlushCompress::Finish)?;
            out.advance((self.0.total_out() - written) as usize);
            if status == Status::StreamEnd {
                return Ok(());
            }
        }
    }
}

pub(super) fn decode(packed: &[u8], out: &mut Buffer, limit: usize) -> io::Result<()> {
    let mut decoder = MultiGzDecoder::new(packed);
    loop {
        // One byte past the limit shows that it is passed.
        let allowed = (limit - out.len()).saturating_add(1);
        let room = out.room(1);
        let size = room.len().min(allowed);
        match decoder.read(&mut room[..size])? {
            0 => return Ok(()),
            written => out.advance(written),
        }
        check_limit(out.len(), limit)?;
    }
}
