//! A record as an interceptor sees it.

use std::{borrow::Cow, fmt};

use super::OutcomeCallback;
use crate::{
    error::Error,
    producer::{Record, RecordMetadata},
    record::Header,
};

/// A record that is about to be sent, before its partition is chosen. Only the parts that an
/// interceptor changes are copied.
pub struct OutgoingRecord<'a> {
    topic: &'a str,
    pub(super) contents: OutgoingContents<'a>,
    pub(super) callbacks: Vec<OutcomeCallback>,
}

#[derive(Clone)]
pub(super) struct OutgoingContents<'a> {
    key: NullableBytes<'a>,
    value: NullableBytes<'a>,
    headers: Vec<(Cow<'a, [u8]>, NullableBytes<'a>)>,
    partition: Option<i32>,
    timestamp: Option<i64>,
}

type NullableBytes<'a> = Option<Cow<'a, [u8]>>;

impl<'a> OutgoingRecord<'a> {
    pub(super) fn new(topic: &'a str, record: &'a Record<'_>) -> Self {
        let borrow =
            |header: &Header<'a>| (header.key_bytes().into(), header.value().map(Cow::from));
        Self {
            topic,
            contents: OutgoingContents {
                key: record.key.map(Cow::from),
                value: record.value.map(Cow::from),
                headers: record.headers.iter().map(borrow).collect(),
                partition: record.partition,
                timestamp: record.timestamp,
            },
            callbacks: Vec::new(),
        }
    }

    pub(super) fn as_record(&self) -> Record<'_> {
        let mut record =
            Record::from_parts(self.key(), self.value()).headers(Vec::from_iter(self.headers()));
        record.partition = self.partition();
        record.timestamp = self.timestamp();
        record
    }

    /// The topic.
    pub fn topic(&self) -> &'a str {
        self.topic
    }

    /// The key; `None` if it is null.
    pub fn key(&self) -> Option<&[u8]> {
        self.contents.key.as_deref()
    }

    /// Replaces the key, by which the partition is then chosen.
    pub fn set_key(&mut self, key: Option<Vec<u8>>) {
        self.contents.key = key.map(Cow::Owned);
    }

    /// The value; `None` if it is null.
    pub fn value(&self) -> Option<&[u8]> {
        self.contents.value.as_deref()
    }

    /// Replaces the value.
    pub fn set_value(&mut self, value: Option<Vec<u8>>) {
        self.contents.value = value.map(Cow::Owned);
    }

    /// The headers, in order.
    pub fn headers(&self) -> impl ExactSizeIterator<Item = Header<'_>> + Clone {
        let headers = self.contents.headers.iter();
        headers.map(|(key, value)| Header::from_parts(key, value.as_deref()))
    }

    /// Adds a header after those that the record has.
    pub fn add_header(&mut self, key: impl Into<String>, value: impl Into<Vec<u8>>) {
        let key = key.into().into_bytes();
        let headers = &mut self.contents.headers;
        headers.push((key.into(), Some(value.into().into())));
    }

    /// Removes every header with this key.
    pub fn remove_header(&mut self, key: &str) {
        let headers = &mut self.contents.headers;
        headers.retain(|(other, _)| **other != *key.as_bytes());
    }

    /// The partition, if one was named.
    pub fn partition(&self) -> Option<i32> {
        self.contents.partition
    }

    /// Names the partition. With `None` the partitioner chooses.
    pub fn set_partition(&mut self, partition: Option<i32>) {
        self.contents.partition = partition;
    }

    /// The time in milliseconds since the Unix epoch, if one was set.
    pub fn timestamp(&self) -> Option<i64> {
        self.contents.timestamp
    }

    /// Sets the time. `None` stands for the time of the send.
    pub fn set_timestamp(&mut self, timestamp: Option<i64>) {
        self.contents.timestamp = timestamp;
    }

    /// Has `callback` called with this record's outcome, just as
    /// [`on_acknowledgement`](super::ProducerInterceptor::on_acknowledgement) is. It can carry what
    /// only the send knew, such as its time.
    pub fn on_outcome(
        &mut self,
        callback: impl FnOnce(Result<&RecordMetadata, &Error>) + Send + 'static,
    ) {
        self.callbacks.push(Box::new(callback));
    }
}

impl fmt::Debug for OutgoingRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutgoingRecord")
            .field("topic", &self.topic)
            .field("record", &self.as_record())
            .finish()
    }
}
