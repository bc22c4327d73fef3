//! The record that an application sends.

use std::borrow::Cow;

use crate::{
    fetch::{ConsumerRecord, OwnedRecord},
    record::{Header, RecordParts},
};

/// A record to send. It borrows its bytes, which a send copies once, straight into a batch.
///
/// ```
/// use ottla::{Header, Record};
///
/// let headers = [Header::new("source", "checkout")];
/// let paid = Record::new(b"paid").key("order-7").headers(&headers);
/// let forgotten = Record::tombstone("order-6");
/// ```
///
/// `Record::from(&consumed)` forwards a record that was read. For one that owns its parts, see
/// [`ProducerRecord`](crate::ProducerRecord).
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias("FutureRecord", "BaseRecord"))]
pub struct Record<'a> {
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) headers: Cow<'a, [Header<'a>]>,
    pub(super) partition: Option<i32>,
    pub(super) timestamp: Option<i64>,
    pub(super) relay: Option<Relay>,
}

/// A record that the library passes on: a retry, a dead letter, or one that is sent back. Its bytes
/// have been through the interceptors once already, so their changes do not count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Relay {
    /// It is sent in the span of its own handling, whose context replaces the one that it has.
    InItsSpan,
    /// It keeps its context too, and so its size.
    Verbatim,
}

impl<'a> Record<'a> {
    /// A record with this value and a null key.
    #[inline]
    #[doc(alias = "payload")]
    pub fn new(value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::from_parts(None, Some(value.as_ref()))
    }

    /// A record with a null value, which deletes `key` from a compacted topic.
    #[inline]
    pub fn tombstone(key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::from_parts(Some(key.as_ref()), None)
    }

    /// A record whose key and value may each be null, as those of a record that was read may be.
    #[inline]
    pub fn from_parts(key: Option<&'a [u8]>, value: Option<&'a [u8]>) -> Self {
        Self {
            key,
            value,
            headers: Cow::Borrowed(&[]),
            partition: None,
            timestamp: None,
            relay: None,
        }
    }

    /// Sets the key. Records with equal keys go to the same partition, and so keep their order.
    #[inline]
    pub fn key(mut self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.key = Some(key.as_ref());
        self
    }

    /// Adds a header after those that the record has. This allocates; [`headers`](Self::headers)
    /// need not.
    pub fn header(mut self, key: &'a str, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.headers.to_mut().push(Header::new(key, value));
        self
    }

    /// Replaces the headers with a borrowed slice or array, a `Vec`, or those of a record that was
    /// read.
    #[inline]
    pub fn headers(mut self, headers: impl Into<Cow<'a, [Header<'a>]>>) -> Self {
        self.headers = headers.into();
        self
    }

    /// Names the partition, so that no partitioner is asked.
    #[inline]
    pub fn partition(mut self, partition: i32) -> Self {
        self.partition = Some(partition);
        self
    }

    /// Sets the time, in milliseconds since the Unix epoch. The default is the time of the send.
    #[inline]
    pub fn timestamp(mut self, timestamp: i64) -> Self {
        self.timestamp = Some(timestamp);
        self
    }

    #[cfg(feature = "testing")]
    pub(crate) fn named_partition(&self) -> Option<i32> {
        self.partition
    }

    pub(crate) fn relayed(mut self, relay: Relay) -> Self {
        self.relay = Some(relay);
        self
    }

    #[inline]
    pub(crate) fn parts(&self, now_ms: i64) -> RecordParts<'_> {
        let timestamp = self.timestamp.unwrap_or(now_ms);
        RecordParts {
            timestamp,
            key: self.key,
            value: self.value,
            headers: &self.headers,
        }
    }
}

/// The key, the value, the headers and the timestamp. The partition is left to the partitioner.
impl<'a> From<&ConsumerRecord<'a>> for Record<'a> {
    fn from(consumed: &ConsumerRecord<'a>) -> Self {
        let mut record =
            Self::from_parts(consumed.key(), consumed.value()).headers(consumed.headers());
        // A record without a time reads as -1, which a send would refuse.
        if consumed.timestamp() >= 0 {
            record.timestamp = Some(consumed.timestamp());
        }
        record
    }
}

/// The key, the value, the headers and the timestamp. The partition is left to the partitioner.
impl<'a> From<&'a OwnedRecord> for Record<'a> {
    fn from(consumed: &'a OwnedRecord) -> Self {
        Self::from(&consumed.as_record())
    }
}
