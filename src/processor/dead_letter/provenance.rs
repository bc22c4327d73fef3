//! Reads where a failed record came from, in our headers or in Spring's.

use std::str::FromStr;

use super::{ERROR, GROUP, OFFSET, PARTITION, REDRIVES, TIMESTAMP, TOPIC, VERSION};
use crate::{consumer::ConsumerRecord, record::Headers, types::TopicPartition};

/// Spring for Apache Kafka names its headers in one way for dead letters, and in another for retry
/// topics.
const SPRING_PREFIXES: [&str; 2] = ["kafka_dlt-", "kafka_"];

/// Where a dead letter, or a record of a retry topic, first was, and why it failed.
///
/// ```
/// use ottla::{OwnedRecord, Provenance};
///
/// /// The same for a record in its own topic and in every retry topic.
/// fn id_of(record: &OwnedRecord) -> (i32, i64) {
///     match Provenance::of(record) {
///         Some(first) => (first.topic_partition().partition(), first.offset()),
///         None => (record.partition(), record.offset()),
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provenance {
    partition: TopicPartition,
    offset: i64,
    timestamp: Option<i64>,
    group: Option<String>,
    error: Option<String>,
    redrives: u32,
    is_pointer: bool,
}

impl Provenance {
    /// Reads the headers that ottla writes, or those of Spring's `DeadLetterPublishingRecoverer`.
    /// It is `None` if they are missing, damaged, or of a newer version.
    pub fn of<'a>(record: impl Into<ConsumerRecord<'a>>) -> Option<Self> {
        let headers = record.into().headers();
        let mut provenance = match headers.get(VERSION) {
            Some(version) => Self::from_ours(&headers, version)?,
            None => SPRING_PREFIXES
                .iter()
                .find_map(|prefix| Self::from_springs(&headers, prefix))?,
        };
        if let Some(redrives) = headers.get(REDRIVES) {
            provenance.redrives = parse(redrives)?;
        }
        let name = provenance.partition.topic();
        let is_valid = (1..=249).contains(&name.len())
            && provenance.partition.partition() >= 0
            && provenance.offset >= 0;
        is_valid.then_some(provenance)
    }

    /// If there are several sets, the last is the one that put the record where it is.
    fn from_ours(headers: &Headers<'_>, version: &[u8]) -> Option<Self> {
        let topic = str::from_utf8(headers.get(TOPIC)?).ok()?;
        Some(Self {
            partition: TopicPartition::new(topic, parse(headers.get(PARTITION)?)?),
            offset: parse(headers.get(OFFSET)?)?,
            timestamp: headers.get(TIMESTAMP).and_then(parse),
            group: headers.get(GROUP).map(text),
            error: headers.get(ERROR).map(text),
            redrives: 0,
            is_pointer: match version {
                b"1" => false,
                b"2" => true,
                _ => return None,
            },
        })
    }

    /// Spring adds a set at each hop, so the first is the origin. Its numbers are big-endian.
    fn from_springs(headers: &Headers<'_>, prefix: &str) -> Option<Self> {
        let first = |name: &str| {
            let key = format!("{prefix}original-{name}");
            headers.clone().find(|header| header.key() == key)?.value()
        };
        let number = |name| Some(i64::from_be_bytes(first(name)?.try_into().ok()?));
        let topic = str::from_utf8(first("topic")?).ok()?;
        let partition = i32::from_be_bytes(first("partition")?.try_into().ok()?);
        Some(Self {
            partition: TopicPartition::new(topic, partition),
            offset: number("offset")?,
            timestamp: number("timestamp"),
            group: headers.get("kafka_dlt-original-consumer-group").map(text),
            error: headers.get(&format!("{prefix}exception-message")).map(text),
            redrives: 0,
            is_pointer: false,
        })
    }

    /// The partition in which the record first was.
    pub fn topic_partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// Its offset there.
    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// Its timestamp there, in milliseconds since the Unix epoch.
    pub fn timestamp(&self) -> Option<i64> {
        self.timestamp
    }

    /// The group in which it failed.
    pub fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    /// The text of its last error.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// How often a [`Redrive`](crate::Redrive) has sent it back.
    pub fn redrives(&self) -> u32 {
        self.redrives
    }

    /// Whether the record was too large for a dead letter, so that this one only says where it is.
    pub fn is_pointer(&self) -> bool {
        self.is_pointer
    }
}

fn parse<T: FromStr>(bytes: &[u8]) -> Option<T> {
    str::from_utf8(bytes).ok()?.parse().ok()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
