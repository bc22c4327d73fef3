//! One record that was read: borrowed from its poll, or owned.

use std::fmt;

use bytes::Bytes;

use super::{BatchOrigin, RecordBytes};
use crate::{
    error::Result,
    record::{Headers, RecordView, split_checked_record},
    typed::{Decode, decode_part},
    types::{OffsetAndMetadata, TopicPartition},
};

/// A view of one record in the [`Records`](crate::Records) of a poll. Nothing is copied to make it.
#[doc(alias = "BorrowedMessage", alias = "Message")]
#[derive(Clone)]
pub struct ConsumerRecord<'a> {
    /// The run that the record lies in, and the record's own bytes.
    pub(crate) run: &'a RecordBytes,
    pub(crate) encoded: &'a [u8],
    pub(crate) view: RecordView<'a>,
}

/// A record that can be kept, cloned cheaply, and sent to another task.
#[doc(alias = "OwnedMessage")]
#[derive(Clone)]
pub struct OwnedRecord {
    pub(crate) encoded: RecordBytes,
}

impl<'a> ConsumerRecord<'a> {
    /// Keeps the record without copying it. It then keeps the whole fetched buffer, which may be
    /// megabytes, alive.
    #[inline]
    pub fn share(&self) -> OwnedRecord {
        OwnedRecord {
            encoded: self.run.share(self.encoded),
        }
    }

    /// Keeps a copy of the record, free of the fetched buffer. Use it for records that are kept
    /// long.
    pub fn copy(&self) -> OwnedRecord {
        OwnedRecord {
            encoded: self.run.copy(self.encoded),
        }
    }

    #[inline]
    fn view(&self) -> &RecordView<'a> {
        &self.view
    }

    #[inline]
    pub(crate) fn origin(&self) -> &'a BatchOrigin {
        self.run.origin()
    }
}

impl<'a> From<&'a OwnedRecord> for ConsumerRecord<'a> {
    #[inline]
    fn from(record: &'a OwnedRecord) -> Self {
        record.as_record()
    }
}

impl<'a> From<&ConsumerRecord<'a>> for ConsumerRecord<'a> {
    #[inline]
    fn from(record: &ConsumerRecord<'a>) -> Self {
        record.clone()
    }
}

impl OwnedRecord {
    /// The same record as a view, for code that takes those.
    #[inline]
    pub fn as_record(&self) -> ConsumerRecord<'_> {
        ConsumerRecord {
            run: &self.encoded,
            encoded: &self.encoded,
            view: self.view(),
        }
    }

    /// The key, sharing the record's buffer.
    pub fn key_bytes(&self) -> Option<Bytes> {
        self.key().map(|key| self.encoded.share_as_bytes(key))
    }

    /// The value, sharing the record's buffer.
    pub fn value_bytes(&self) -> Option<Bytes> {
        self.value().map(|value| self.encoded.share_as_bytes(value))
    }

    #[inline(always)]
    fn view(&self) -> RecordView<'_> {
        split_checked_record(&mut &self.encoded[..])
            .expect("a record is checked before it is handed out")
    }

    #[inline]
    fn origin(&self) -> &BatchOrigin {
        self.encoded.origin()
    }
}

/// The methods that both kinds of record have. What they return lives as long as the record's
/// bytes.
macro_rules! accessors {
    ([$($outer:lifetime)?] $type:ty, [$($inner:lifetime)?] $bytes:lifetime) => {
        impl<$($outer)?> $type {
            /// The key; `None` if it is null, which is not the same as empty.
            #[inline]
            pub fn key<$($inner)?>(&$($inner)? self) -> Option<&$bytes [u8]> {
                self.view().key
            }

            /// The value; `None` for a tombstone.
            #[inline]
            pub fn value<$($inner)?>(&$($inner)? self) -> Option<&$bytes [u8]> {
                self.view().value
            }

            /// The key as a `T`. If it is none, the error has the kind `Serialization`, the
            /// partition and the offset.
            pub fn key_as<$($inner,)? T: Decode<$bytes>>(&$($inner)? self) -> Result<T> {
                decode_part("key", self.key(), self.topic_partition(), self.offset())
            }

            /// The value as a `T`. If it is none, the error has the kind `Serialization`, the
            /// partition and the offset.
            pub fn value_as<$($inner,)? T: Decode<$bytes>>(&$($inner)? self) -> Result<T> {
                decode_part("value", self.value(), self.topic_partition(), self.offset())
            }

            /// The headers, in order.
            pub fn headers<$($inner)?>(&$($inner)? self) -> Headers<$bytes> {
                self.view().headers.clone()
            }

            /// The partition that the record is from.
            #[inline]
            pub fn topic_partition<$($inner)?>(&$($inner)? self) -> &$bytes TopicPartition {
                &self.origin().partition
            }

            /// The topic's name.
            pub fn topic<$($inner)?>(&$($inner)? self) -> &$bytes str {
                self.topic_partition().topic()
            }

            /// The partition's number.
            #[inline]
            pub fn partition(&self) -> i32 {
                self.origin().partition.partition
            }

            /// The record's place in its partition. Offsets grow, but may have gaps.
            #[inline]
            pub fn offset(&self) -> i64 {
                self.origin().offset_of(&self.view())
            }

            /// The offset to commit once this record and all before it are finished.
            pub fn next_offset(&self) -> OffsetAndMetadata {
                self.origin().to_commit(self.offset().saturating_add(1), self.leader_epoch())
            }

            /// Milliseconds since the Unix epoch; -1 if the producer gave no time, and in message
            /// format 0.
            #[inline]
            pub fn timestamp(&self) -> i64 {
                self.origin().timestamp_of(&self.view())
            }

            /// Whether the timestamp is the broker's, from when it stored the record, and not the
            /// producer's.
            #[inline]
            pub fn has_log_append_time(&self) -> bool {
                self.origin().has_log_append_time
            }

            /// The epoch of the leader that stored the record. Message formats 0 and 1 have none.
            pub fn leader_epoch(&self) -> Option<i32> {
                self.origin().leader_epoch
            }
        }

        /// Shows sizes only, since keys and values may be private.
        impl<$($outer)?> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("Record")
                    .field("partition", self.topic_partition())
                    .field("offset", &self.offset())
                    .field("key_len", &self.key().map(<[u8]>::len))
                    .field("value_len", &self.value().map(<[u8]>::len))
                    .finish_non_exhaustive()
            }
        }
    };
}

accessors!(['a] ConsumerRecord<'a>, [] 'a);
accessors!([] OwnedRecord, ['a] 'a);
