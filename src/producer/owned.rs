//! The record that owns its parts, and whose key and value are the application's own types.

use std::{borrow::Cow, fmt};

use bytes::Bytes;

use super::Record;
use crate::{
    error::Result,
    fetch::{ConsumerRecord, OwnedRecord},
    record::Header,
    typed::{Encode, RecordPart, encode_part},
};

/// A record to send that owns its parts, so a function can return it and a channel can carry it.
/// The key and the value are any types that are [`Encode`], and are encoded when it is sent.
///
/// ```
/// use ottla::ProducerRecord;
///
/// fn receipt(order: i64) -> ProducerRecord<i64, String> {
///     ProducerRecord::new(format!("order {order} is paid"))
///         .with_key(order)
///         .with_header("trace", format!("{order:08x}"))
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # let producer = ottla::Producer::builder(&cluster.config()).connect().await?;
/// let record = receipt(7);
/// assert_eq!(record.header("trace"), Some(&b"00000007"[..]));
/// producer.send_record("receipts", &record).await?;
/// # Ok(()) }
/// ```
///
/// `ProducerRecord::from(&consumed)` has the key, the value, the headers and the timestamp of a
/// record that was read, but not its partition, which belongs to the topic that it came from.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct ProducerRecord<K = Option<Bytes>, V = Option<Bytes>> {
    key: K,
    value: V,
    envelope: RecordEnvelope,
}

/// All of a record but its key and value.
#[derive(Clone, Default, PartialEq, Eq)]
struct RecordEnvelope {
    headers: Vec<(Bytes, Option<Bytes>)>,
    partition: Option<i32>,
    timestamp: Option<i64>,
}

/// A [`ProducerRecord`] whose key and value are encoded, for the calls that take a [`Record`].
pub struct EncodedRecord<'a> {
    key: Option<Cow<'a, [u8]>>,
    value: Option<Cow<'a, [u8]>>,
    envelope: &'a RecordEnvelope,
}

impl<V> ProducerRecord<Option<Bytes>, V> {
    /// A record with this value and a null key.
    pub fn new(value: V) -> Self {
        Self::from_parts(None, value)
    }
}

impl<K> ProducerRecord<K, Option<Bytes>> {
    /// A record with a null value, which deletes `key` from a compacted topic.
    pub fn tombstone(key: K) -> Self {
        Self::from_parts(key, None)
    }
}

impl<K, V> ProducerRecord<K, V> {
    /// A record with this key and value. `None` is null.
    pub fn from_parts(key: K, value: V) -> Self {
        Self {
            key,
            value,
            envelope: RecordEnvelope::default(),
        }
    }

    /// Replaces the key, which may change its type. A `__key_schema_id` header goes with the key
    /// that it described.
    pub fn with_key<N>(self, key: N) -> ProducerRecord<N, V> {
        let old = self.without_header(RecordPart::Key.schema_id_header());
        ProducerRecord {
            key,
            value: old.value,
            envelope: old.envelope,
        }
    }

    /// Replaces the value, which may change its type. A `__value_schema_id` header goes with the
    /// value that it described.
    pub fn with_value<N>(self, value: N) -> ProducerRecord<K, N> {
        let old = self.without_header(RecordPart::Value.schema_id_header());
        ProducerRecord {
            key: old.key,
            value,
            envelope: old.envelope,
        }
    }

    /// Adds a header after those that the record has.
    pub fn with_header(self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
        self.with_copies([Header::new(key.as_ref(), &value)])
    }

    /// Adds copies of `headers` after those that the record has. They may be those of a record that
    /// was read, so `__key_schema_id` and `__value_schema_id`, which describe that record's bytes, are
    /// left out.
    pub fn with_headers<'a>(self, headers: impl IntoIterator<Item = Header<'a>>) -> Self {
        let of_schemas =
            [RecordPart::Key, RecordPart::Value].map(|part| part.schema_id_header().as_bytes());
        self.with_copies(
            headers
                .into_iter()
                .filter(|header| !of_schemas.contains(&header.key_bytes())),
        )
    }

    fn with_copies<'a>(mut self, headers: impl IntoIterator<Item = Header<'a>>) -> Self {
        let copies = headers.into_iter().map(|header| {
            (
                Bytes::copy_from_slice(header.key_bytes()),
                header.value().map(Bytes::copy_from_slice),
            )
        });
        self.envelope.headers.extend(copies);
        self
    }

    /// Removes every header with this key.
    pub fn without_header(mut self, key: &str) -> Self {
        self.envelope.headers.retain(|(name, _)| name != key);
        self
    }

    /// Names the partition. With `None`, which is the default, the partitioner chooses.
    pub fn with_partition(mut self, partition: impl Into<Option<i32>>) -> Self {
        self.envelope.partition = partition.into();
        self
    }

    /// Sets the time, in milliseconds since the Unix epoch. `None`, which is the default, stands for
    /// the time of the send.
    pub fn with_timestamp(mut self, timestamp: impl Into<Option<i64>>) -> Self {
        self.envelope.timestamp = timestamp.into();
        self
    }

    /// The key.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// The value.
    pub fn value(&self) -> &V {
        &self.value
    }

    /// The headers, in order.
    pub fn headers(&self) -> impl ExactSizeIterator<Item = Header<'_>> + Clone {
        self.envelope.headers()
    }

    /// The value of the last header with this key; `None` if there is none, or its value is null.
    pub fn header(&self, key: &str) -> Option<&[u8]> {
        let headers = &self.envelope.headers;
        let (_, value) = headers.iter().rfind(|(name, _)| name == key)?;
        value.as_deref()
    }

    /// The partition, if one was named.
    pub fn partition(&self) -> Option<i32> {
        self.envelope.partition
    }

    /// The time, if one was set.
    pub fn timestamp(&self) -> Option<i64> {
        self.envelope.timestamp
    }

    /// The key and the value.
    pub fn into_parts(self) -> (K, V) {
        (self.key, self.value)
    }
}

impl<K: Encode, V: Encode> ProducerRecord<K, V> {
    /// Encodes the key and the value, for [`try_send`](crate::Producer::try_send) and
    /// [`send_all`](crate::Producer::send_all). Text and bytes are not copied.
    ///
    /// # Errors
    /// `Serialization`.
    pub fn encode(&self) -> Result<EncodedRecord<'_>> {
        Ok(EncodedRecord {
            key: encode_part("key", &self.key)?,
            value: encode_part("value", &self.value)?,
            envelope: &self.envelope,
        })
    }
}

impl EncodedRecord<'_> {
    /// The record, as every way of sending takes it.
    pub fn as_record(&self) -> Record<'_> {
        let mut record = Record::from_parts(self.key.as_deref(), self.value.as_deref())
            .headers(Vec::from_iter(self.envelope.headers()));
        record.partition = self.envelope.partition;
        record.timestamp = self.envelope.timestamp;
        record
    }
}

impl RecordEnvelope {
    fn headers(&self) -> impl ExactSizeIterator<Item = Header<'_>> + Clone {
        self.headers
            .iter()
            .map(|(key, value)| Header::from_parts(key, value.as_deref()))
    }
}

/// Copies the bytes, so the fetched buffer is not kept alive.
impl From<&ConsumerRecord<'_>> for ProducerRecord {
    fn from(consumed: &ConsumerRecord<'_>) -> Self {
        let record = Record::from(consumed);
        Self::from_parts(
            record.key.map(Bytes::copy_from_slice),
            record.value.map(Bytes::copy_from_slice),
        )
        .with_copies(consumed.headers())
        .with_timestamp(record.timestamp)
    }
}

/// Copies the bytes, so the fetched buffer is not kept alive.
impl From<&OwnedRecord> for ProducerRecord {
    fn from(consumed: &OwnedRecord) -> Self {
        Self::from(&consumed.as_record())
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for ProducerRecord<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProducerRecord")
            .field("key", &self.key)
            .field("value", &self.value)
            .field("headers", &Vec::from_iter(self.headers()))
            .field("partition", &self.partition())
            .field("timestamp", &self.timestamp())
            .finish()
    }
}

impl fmt::Debug for EncodedRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_record().fmt(f)
    }
}
