//! The four codecs, each behind its feature.

#[cfg(feature = "gzip")]
mod gzip;
#[cfg(feature = "lz4")]
mod lz4;
#[cfg(feature = "snappy")]
mod snappy;
#[cfg(feature = "zstd")]
mod zstd;

use std::{fmt, io, str::FromStr};

use bytes::Bytes;

use super::{BATCH_HEADER_LEN, BufferPool, RecordBatch, buffer::Buffer};
use crate::error::{Error, ErrorKind, Result};

/// How the records of a batch are compressed. Each codec needs the crate feature of its name; all
/// are on by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "CompressionType")]
pub enum Compression {
    /// No compression.
    #[default]
    None = 0,
    /// Small and slow. Levels are 1 to 9.
    Gzip = 1,
    /// Fast. It has no levels.
    Snappy = 2,
    /// The fastest. As in Java, level 9 is the fast default, and the others from 1 to 17 are LZ4
    /// HC's.
    Lz4 = 3,
    /// About as small as gzip, and several times as fast. Levels are -131072 to 22.
    Zstd = 4,
}

impl Compression {
    pub(crate) const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_id(id: u8) -> Option<Self> {
        Self::ALL.get(usize::from(id)).copied()
    }

    fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// The ranges are Java's (KIP-390), where gzip's -1 means the default.
    fn check_level(self, level: i32) -> Result<()> {
        let levels = match self {
            Self::Gzip if level != -1 => 1..=9,
            Self::Lz4 => 1..=17,
            Self::Zstd => -131_072..=22,
            _ => return Ok(()),
        };
        if levels.contains(&level) {
            return Ok(());
        }
        let (least, most) = levels.into_inner();
        Err(Error::new(
            ErrorKind::Config,
            format_args!("the {self} level must be {least} to {most}, not {level}"),
        ))
    }

    fn not_built(self) -> Error {
        Error::new(
            ErrorKind::Unsupported,
            format_args!("this build of ottla lacks the `{self}` feature"),
        )
    }
}

impl fmt::Display for Compression {
    /// The value of `compression.type`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|codec| codec.name().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Config,
                    format_args!("{name:?} is not one of none, gzip, snappy, lz4 and zstd"),
                )
            })
    }
}

/// A codec's writing half, with whatever context it can reuse.
trait CodecEncoder: Send {
    fn encode(&mut self, plain: &[u8], out: &mut Buffer) -> io::Result<()>;
}

/// Compresses one batch after another.
pub(crate) struct Compressor {
    compression: Compression,
    encoder: Option<Box<dyn CodecEncoder>>,
    scratch: BufferPool,
}

impl Compressor {
    /// Without a `level`, the codec's default. Fails if the level is out of range or the codec's
    /// feature is off.
    pub(crate) fn new(compression: Compression, level: Option<i32>) -> Result<Self> {
        if let Some(level) = level {
            compression.check_level(level)?;
        }
        let encoder: Option<Box<dyn CodecEncoder>> = match compression {
            #[cfg(feature = "gzip")]
            Compression::Gzip => Some(Box::new(gzip::GzipEncoder::new(level))),
            #[cfg(feature = "snappy")]
            Compression::Snappy => Some(Box::new(snap::raw::Encoder::new())),
            #[cfg(feature = "lz4")]
            Compression::Lz4 => Some(Box::new(lz4::Lz4Encoder { level })),
            #[cfg(feature = "zstd")]
            Compression::Zstd => Some(Box::new(zstd::ZstdEncoder::new(level))),
            _ => None,
        };
        if encoder.is_none() && compression != Compression::None {
            return Err(compression.not_built());
        }
        Ok(Self {
            compression,
            encoder,
            scratch: BufferPool::new(2 << 20),
        })
    }

    pub(super) fn compression(&self) -> Compression {
        self.compression
    }

    /// `None` if there is no codec.
    pub(super) fn compress(&mut self, plain: &[u8]) -> Result<Option<Buffer>> {
        let Some(encoder) = &mut self.encoder else {
            return Ok(None);
        };
        let mut out = self
            .scratch
            .take((plain.len() + plain.len() / 4 + 128).next_power_of_two());
        match encoder.encode(plain, &mut out) {
            Ok(()) => Ok(Some(out)),
            Err(cause) => Err(Error::new(
                ErrorKind::Serialization,
                format_args!("{}: {cause}", self.compression),
            )),
        }
    }
}

/// Gives the plain records of one batch after another, in buffers that come back to it when they
/// are dropped.
pub(crate) struct Decompressor {
    pool: BufferPool,
    /// The last output's size. Most codecs do not say theirs, and batches tend to be alike.
    last_size: usize,
    #[cfg(feature = "zstd")]
    zstd: zstd::ZstdDecoder,
}

impl Default for Decompressor {
    fn default() -> Self {
        Self {
            pool: BufferPool::new(8 << 20),
            last_size: 0,
            #[cfg(feature = "zstd")]
            zstd: zstd::ZstdDecoder::default(),
        }
    }
}

impl Decompressor {
    /// The batch's records, for [`split_record`](super::split_record). Those of a plain batch are
    /// not copied.
    ///
    /// Fails with `TooLarge` as soon as decompressing passes `limit` bytes.
    pub(crate) fn records(&mut self, batch: &RecordBatch, limit: usize) -> Result<Bytes> {
        let compression = batch.compression()?;
        let packed = batch.0.slice(BATCH_HEADER_LEN..);
        if compression == Compression::None || packed.is_empty() {
            return Ok(packed);
        }
        self.decompress(compression, &packed, limit)
            .map_err(|fault| fault.with_offset(batch.base_offset()))
    }

    pub(super) fn pool(&self) -> &BufferPool {
        &self.pool
    }

    pub(super) fn decompress(
        &mut self,
        compression: Compression,
        packed: &[u8],
        limit: usize,
    ) -> Result<Bytes> {
        let mut out = self
            .pool
            .take(self.last_size.max(packed.len()).next_power_of_two());
        let decoded: Option<io::Result<()>> = match compression {
            #[cfg(feature = "gzip")]
            Compression::Gzip => Some(gzip::decode(packed, &mut out, limit)),
            #[cfg(feature = "snappy")]
            Compression::Snappy => Some(snappy::decode(packed, &mut out, limit)),
            #[cfg(feature = "lz4")]
            Compression::Lz4 => Some(lz4::decode(packed, &mut out, limit)),
            #[cfg(feature = "zstd")]
            Compression::Zstd => Some(self.zstd.decode(packed, &mut out, limit)),
            _ => None,
        };
        let decoded = decoded.ok_or_else(|| compression.not_built())?;
        decoded
            .and_then(|()| check_limit(out.len(), limit))
            .map_err(|cause| match cause.kind() {
                io::ErrorKind::FileTooLarge => Error::new(
                    ErrorKind::TooLarge,
                    format_args!("the {compression} batch decompresses to more than {limit} bytes"),
                ),
                _ => Error::new(
                    ErrorKind::Corrupt,
                    format_args!("the batch is not valid {compression}: {cause}"),
                ),
            })?;
        self.last_size = out.len();
        // Whoever holds a small result must not pin a large buffer, unseen by any budget.
        if out.len() < out.capacity() / 4 {
            out.set_capacity(out.len().next_power_of_two());
        }
        Ok(out.freeze())
    }
}

fn check_limit(size: usize, limit: usize) -> io::Result<()> {
    if size <= limit {
        Ok(())
    } else {
        Err(io::ErrorKind::FileTooLarge.into())
    }
}

#[cfg(any(feature = "lz4", feature = "snappy"))]
fn take<'a>(input: &mut &'a [u8], len: usize) -> io::Result<&'a [u8]> {
    input
        .split_off(..len)
        .ok_or_else(|| io::Error::other("it is cut off"))
}
