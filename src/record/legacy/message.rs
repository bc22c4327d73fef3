//! Reads one message of format 0 or 1 in place.
//!
//! ```text
//! offset: i64, length: i32, crc: u32, magic: u8, attributes: u8, timestamp: i64 (format 1 only), key, value
//! ```

use bytes::Buf;

use crate::{
    error::{Error, ErrorKind, Result},
    record::{
        Compression, RecordParts,
        batch::{CODEC_MASK, LOG_APPEND_TIME},
    },
};

/// What follows the length in a message of format 0 with no key and no value.
const SMALLEST_LENGTH: usize = 14;

const NO_TIMESTAMP: i64 = -1;

/// One whole message. Its length has been checked, and nothing else.
pub(super) struct LegacyMessage<'a> {
    /// In a wrapper of format 1 it is relative. A wrapper's own is that of the last message in it.
    pub(super) offset: i64,
    crc: u32,
    /// What the checksum covers: everything from the magic byte on.
    body: &'a [u8],
}

impl<'a> LegacyMessage<'a> {
    /// Splits the first message off `input`. `None` if `input` ends before it does, which leaves
    /// `input` as it was.
    pub(super) fn split_from(input: &mut &'a [u8]) -> Result<Option<Self>> {
        let mut rest = *input;
        let (Ok(offset), Ok(length)) = (rest.try_get_i64(), rest.try_get_i32()) else {
            return Ok(None);
        };
        if length < SMALLEST_LENGTH as i32 {
            return Err(
                corrupt(format_args!("a message claims a length of {length} bytes"))
                    .with_offset(offset),
            );
        }
        let Some(mut body) = rest.split_off(..length as usize) else {
            return Ok(None);
        };
        *input = rest;
        Ok(Some(Self {
            offset,
            crc: body.get_u32(),
            body,
        }))
    }

    pub(super) fn magic(&self) -> u8 {
        self.body[0]
    }

    fn attributes(&self) -> u8 {
        self.body[1]
    }

    pub(super) fn is_wrapper(&self) -> bool {
        self.attributes() & CODEC_MASK != 0
    }

    /// zstd came with format 2 (KIP-110).
    pub(super) fn compression(&self) -> Result<Compression> {
        let (id, magic) = (self.attributes() & CODEC_MASK, self.magic());
        match Compression::from_id(id) {
            Some(Compression::Zstd) | None => Err(corrupt(format_args!(
                "message format {magic} has no codec {id}"
            ))),
            Some(compression) => Ok(compression),
        }
    }

    pub(super) fn has_log_append_time(&self) -> bool {
        self.magic() == 1 && self.attributes() & LOG_APPEND_TIME != 0
    }

    pub(super) fn check_crc(&self) -> Result<()> {
        let (stored, computed) = (self.crc, crc_fast::crc32_iso_hdlc(self.body));
        if stored == computed {
            return Ok(());
        }
        Err(corrupt(format_args!(
            "the message has the checksum {stored:08x}, but its bytes give {computed:08x}"
        )))
    }

    /// As in Java, bytes after the value are passed over.
    pub(super) fn parts(&self) -> Result<RecordParts<'a>> {
        let malformed = || corrupt("the message is malformed");
        let mut rest = &self.body[2..];
        let timestamp = match self.magic() {
            0 => NO_TIMESTAMP,
            1 => rest.try_get_i64().map_err(|_| malformed())?,
            _ => return Err(malformed()),
        };
        let key = take_field(&mut rest).ok_or_else(malformed)?;
        let value = take_field(&mut rest).ok_or_else(malformed)?;
        Ok(RecordParts {
            timestamp,
            key,
            value,
            headers: &[],
        })
    }
}

/// The outer `None` is malformed input; the inner one is a null field, which has any negative
/// length.
fn take_field<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(input.try_get_i32().ok()?) {
        Ok(length) => input.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

pub(super) fn corrupt(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Corrupt, why)
}
