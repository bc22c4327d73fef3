//! Records that failed: the way through the retry topics, the headers that they get, and the way
//! back. docs/processing.md has the format of the headers.

mod provenance;
mod redrive;

pub use self::{
    provenance::Provenance,
    redrive::{Redrive, RedriveOutcome, RedriveReport},
};
use crate::{
    consumer::{ConsumerRecord, OwnedRecord},
    error::Error,
    producer::Record,
    record::Header,
};

const VERSION: &str = "ottla.dead-letter.version";
const TOPIC: &str = "ottla.dead-letter.topic";
const PARTITION: &str = "ottla.dead-letter.partition";
const OFFSET: &str = "ottla.dead-letter.offset";
const TIMESTAMP: &str = "ottla.dead-letter.timestamp";
const GROUP: &str = "ottla.dead-letter.group";
const ERROR: &str = "ottla.dead-letter.error";
const OMITTED: &str = "ottla.dead-letter.omitted";
const REDRIVES: &str = "ottla.dead-letter.redrives";

/// What each failure writes.
const HEADERS_OF_A_FAILURE: [&str; 7] =
    [VERSION, TOPIC, PARTITION, OFFSET, TIMESTAMP, GROUP, ERROR];

/// An error's text can be any length, and must not make the dead letter too large to write.
const MAX_ERROR_HEADER_CHARS: usize = 1024;

/// A longer key may be what made the record too large.
const MAX_POINTER_KEY_BYTES: usize = 1024;

/// Where one group's failed records go.
#[derive(Clone, Debug)]
pub(super) struct FailureRoute {
    pub(super) group: String,
    /// In the order in which a record goes through them.
    pub(super) retry_topics: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LetterForm {
    Whole,
    /// Only says where the record is. It has a version of its own, so that a reader of version 1
    /// does not take it for the record.
    Pointer,
}

/// A failed record with its new headers, for a retry topic or the dead-letter topic.
pub(super) struct DeadLetter<'a> {
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    kept: Vec<Header<'a>>,
    added: Vec<(&'static str, String)>,
}

impl FailureRoute {
    /// Where a record of `topic` is tried next.
    pub(super) fn next_retry_topic(&self, topic: &str) -> Option<&str> {
        let next = self.hop_of(topic).map_or(0, |hop| hop + 1);
        self.retry_topics.get(next).map(String::as_str)
    }

    fn hop_of(&self, topic: &str) -> Option<usize> {
        self.retry_topics.iter().position(|other| other == topic)
    }

    /// Groups may share a retry topic. A record that one has put there has not failed in another.
    pub(super) fn is_another_groups(&self, record: &OwnedRecord) -> bool {
        self.hop_of(record.topic()).is_some()
            && record
                .headers()
                .get(GROUP)
                .is_some_and(|group| group != self.group.as_bytes())
    }

    pub(super) fn letter<'a>(
        &self,
        record: ConsumerRecord<'a>,
        error: &Error,
        form: LetterForm,
    ) -> DeadLetter<'a> {
        let mut kept = Vec::from_iter(record.headers());
        // A service may copy its input's headers to its output, so they count only where this
        // group's retry or a redrive has put the record.
        let earlier = Provenance::of(&record).filter(|earlier| {
            self.hop_of(record.topic()).is_some()
                || (earlier.redrives() > 0 && earlier.topic_partition().topic() == record.topic())
        });
        let (partition, offset, timestamp) = match &earlier {
            Some(earlier) => {
                kept.retain(|header| !HEADERS_OF_A_FAILURE.contains(&&*header.key()));
                let timestamp = earlier.timestamp().unwrap_or(-1);
                (earlier.topic_partition(), earlier.offset(), timestamp)
            }
            None => (
                record.topic_partition(),
                record.offset(),
                record.timestamp(),
            ),
        };
        let version = if form == LetterForm::Whole { "1" } else { "2" };
        let mut letter = DeadLetter {
            key: record.key(),
            value: record.value(),
            kept,
            added: vec![
                (VERSION, version.to_owned()),
                (TOPIC, partition.topic().to_owned()),
                (PARTITION, partition.partition().to_string()),
                (OFFSET, offset.to_string()),
                (TIMESTAMP, timestamp.to_string()),
                (GROUP, self.group.clone()),
                (ERROR, error_header(error)),
            ],
        };
        if form == LetterForm::Pointer {
            letter.omit_contents();
        }
        letter
    }
}

impl DeadLetter<'_> {
    /// Empty and not null, since a compacted topic refuses a null key and deletes at a null value.
    fn omit_contents(&mut self) {
        let mut omitted = "value,headers";
        if self
            .key
            .is_some_and(|key| key.len() > MAX_POINTER_KEY_BYTES)
        {
            self.key = Some(&[]);
            omitted = "key,value,headers";
        }
        self.value = Some(&[]);
        self.kept.clear();
        self.added.push((OMITTED, omitted.to_owned()));
    }

    pub(super) fn record(&self) -> Record<'_> {
        let added = self.added.iter().map(|(key, text)| Header::new(key, text));
        let headers = Vec::from_iter(self.kept.iter().copied().chain(added));
        Record::from_parts(self.key, self.value).headers(headers)
    }
}

/// The whole chain of causes. A long one loses its middle, since its start names the record and its
/// end the root cause.
fn error_header(error: &Error) -> String {
    const GAP: &str = " ... ";
    let text = format!("{error:#}");
    let length = text.chars().count();
    if length <= MAX_ERROR_HEADER_CHARS {
        return text;
    }
    let head = MAX_ERROR_HEADER_CHARS / 2;
    let tail = MAX_ERROR_HEADER_CHARS - head - GAP.len();
    text.chars()
        .take(head)
        .chain(GAP.chars())
        .chain(text.chars().skip(length - tail))
        .collect()
}
