//! Kafka's wire format: primitives, framing and the generated messages. No I/O, no clock, no locks.
//!
//! One struct serves every version of a message. Encoding leaves out a field that the chosen
//! version lacks if the field has its default value or the schema calls it `ignorable`. Otherwise a
//! request fails with `Unsupported`, since the broker would do something else than was asked.
//! Responses and stored messages are exempt: only the embedded cluster writes responses, and it
//! builds one for all versions.

pub(crate) mod consumer_protocol;
pub(crate) mod frame;
mod macros;
pub(crate) mod messages;
mod wire;

use std::ops::RangeInclusive;

use bytes::Bytes;

pub(crate) use self::{
    macros::structs,
    wire::{Malformed, Reader, Uuid, Wire, Writer},
};
use crate::error::Result;

/// A struct that stands alone, with versions of its own.
pub(crate) trait Message: Wire + Default + Send + 'static {
    const NAME: &'static str;
    /// The versions that this crate speaks.
    const VERSIONS: RangeInclusive<i16>;
    /// The first version with compact lengths and tagged fields (KIP-482).
    const FLEXIBLE_FROM: i16;

    /// For how long the broker wants no more requests (KIP-219).
    fn throttle_ms(&self) -> i32 {
        0
    }
}

pub(crate) trait Request: Message + Sync {
    const API_KEY: i16;
    type Response: Message;
}

/// The message alone, without a frame or a header.
pub(crate) fn encode<M: Message>(message: &M, version: i16) -> Result<Bytes> {
    let mut writer = Writer::new(version, version >= M::FLEXIBLE_FROM);
    message.write(&mut writer);
    Ok(writer.finish()?.concat().into())
}

/// Bytes after the message are ignored, since that is where newer versions of stored messages grow.
pub(crate) fn decode<M: Message>(input: Bytes, version: i16) -> Result<M, Malformed> {
    M::read(&mut Reader::new(
        input,
        version,
        version >= M::FLEXIBLE_FROM,
    ))
}

#[cfg(test)]
mod tests;
