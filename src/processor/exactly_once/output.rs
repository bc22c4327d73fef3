//! What a handler can put into the open transaction: records, dead letters, and a state for each
//! partition. docs/processing.md has the format of the state.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};

use super::transaction::InputOffsets;
use crate::{
    consumer::{Consumer, ConsumerRecord},
    error::{BoxError, Error, ErrorKind, Result},
    processor::dead_letter::{FailureRoute, LetterForm},
    producer::{ProducerRecord, Record, Relay, Transaction},
    runtime::lock,
    typed::Encode,
    types::TopicPartition,
};

const STATE_PREFIX: &str = "ottla-state:";
const STATE_VERSION: &str = "1:";

/// In base64 it fits the default of the broker's `offset.metadata.max.bytes`, which is 4,096.
const MAX_STATE_BYTES: usize = 3000;

/// Where the handler of [`ExactlyOnce`](super::ExactlyOnce) writes: the open transaction.
pub struct Output {
    transaction: Transaction,
    route: Arc<FailureRoute>,
    written: Mutex<Written>,
}

struct Written {
    states: PartitionStates,
    dead_letters: u64,
    send_failure: Option<Error>,
}

/// Of each partition that has an offset in the transaction. An empty one is not stored.
pub(super) struct PartitionStates(BTreeMap<TopicPartition, Vec<u8>>);

impl Output {
    /// Adds a record to the transaction, and waits only for room. If it fails later, the
    /// transaction aborts.
    ///
    /// The errors and the cancel safety are those of [`Producer::send`](crate::Producer::send).
    pub async fn send(&self, topic: &str, record: Record<'_>) -> Result<()> {
        let sent = self.transaction.send(topic, record).await;
        sent.map(drop)
            .inspect_err(|error| lock(&self.written).send_failure = Some(error.clone()))
    }

    /// Encodes a record that owns its parts, and [`send`](Self::send)s it.
    ///
    /// # Errors
    ///
    /// `Serialization`, or those of `send`.
    pub async fn send_record<K: Encode, V: Encode>(
        &self,
        topic: &str,
        record: &ProducerRecord<K, V>,
    ) -> Result<()> {
        self.send(topic, record.encode()?.as_record()).await
    }

    /// Adds a dead letter for `record` to the transaction, as
    /// [`OnFailure::DeadLetter`](crate::OnFailure::DeadLetter) writes it. The handler can then go
    /// on with the next record, which costs no abort.
    ///
    /// The errors and the cancel safety are those of [`send`](Self::send).
    pub async fn dead_letter(
        &self,
        topic: &str,
        record: &ConsumerRecord<'_>,
        cause: impl Into<BoxError>,
    ) -> Result<()> {
        let (name, offset) = (record.topic_partition(), record.offset());
        let handler = format!("the handler of offset {offset} in {name}");
        let error = Error::from_application(handler, cause.into());
        self.write_dead_letter(topic, record, &error, LetterForm::Whole)
            .await
    }

    /// The state of a partition that has records in this transaction: what was last
    /// [set](Self::set_state) in it, or else in a committed one of any member. It is `None` at
    /// first, and after another program or a reset has replaced the group's offset.
    ///
    /// ```
    /// use ottla::{BoxError, Output, Record, Records};
    ///
    /// async fn count(records: &Records, output: &Output) -> Result<(), BoxError> {
    ///     for record in records {
    ///         let partition = record.topic_partition();
    ///         let so_far = match output.state(partition) {
    ///             Some(state) => u64::from_be_bytes(state[..].try_into()?),
    ///             None => 0,
    ///         };
    ///         output.set_state(partition, (so_far + 1).to_be_bytes())?;
    ///         output.send("counts", Record::new(&(so_far + 1).to_string())).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn state(&self, partition: &TopicPartition) -> Option<Vec<u8>> {
        let written = lock(&self.written);
        let state = written.states.0.get(partition)?;
        (!state.is_empty()).then(|| state.clone())
    }

    /// Stores up to 3,000 bytes with the partition's offset, if the transaction commits. An empty
    /// state removes it.
    ///
    /// # Errors
    ///
    /// `TooLarge`, or `InvalidUse` for a partition that is not in this transaction.
    pub fn set_state(&self, partition: &TopicPartition, state: impl AsRef<[u8]>) -> Result<()> {
        let state = state.as_ref();
        let refuse = |kind, reason: &str| {
            let message = format_args!("cannot set the state of {partition}: {reason}");
            Err(Error::new(kind, message).with_partition(partition))
        };
        if state.len() > MAX_STATE_BYTES {
            let reason = format!("{} bytes are more than {MAX_STATE_BYTES}", state.len());
            return refuse(ErrorKind::TooLarge, &reason);
        }
        match lock(&self.written).states.0.get_mut(partition) {
            Some(stored) => state.clone_into(stored),
            None => return refuse(ErrorKind::InvalidUse, "it is not in this transaction"),
        }
        Ok(())
    }

    pub(super) fn new(
        transaction: Transaction,
        route: Arc<FailureRoute>,
        states: PartitionStates,
    ) -> Self {
        Self {
            transaction,
            route,
            written: Mutex::new(Written {
                states,
                dead_letters: 0,
                send_failure: None,
            }),
        }
    }

    pub(super) async fn write_dead_letter(
        &self,
        topic: &str,
        record: &ConsumerRecord<'_>,
        error: &Error,
        form: LetterForm,
    ) -> Result<()> {
        let mut letter = self.route.letter(record.clone(), error, form);
        if !self.transaction.would_take(topic, &letter.record()) {
            letter = self
                .route
                .letter(record.clone(), error, LetterForm::Pointer);
        }
        self.send(topic, letter.record().relayed(Relay::Verbatim))
            .await?;
        lock(&self.written).dead_letters += 1;
        Ok(())
    }

    pub(super) fn transaction(&self) -> &Transaction {
        &self.transaction
    }

    pub(super) fn dead_letters(&self) -> u64 {
        lock(&self.written).dead_letters
    }

    pub(super) fn send_failure(&self) -> Option<Error> {
        lock(&self.written).send_failure.clone()
    }

    /// A commit replaces the metadata, so a state that has not changed is written again.
    pub(super) fn attach_states(&self, offsets: &mut InputOffsets) {
        for (name, state) in &lock(&self.written).states.0 {
            if let Some(offset) = offsets.get_mut(name) {
                offset.metadata = encode_state(state);
            }
        }
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Output").field(&self.transaction).finish()
    }
}

impl PartitionStates {
    /// A state that cannot be read is an error, since going on without it would give wrong results.
    pub(super) fn read<'a>(
        consumer: &Consumer,
        names: impl Iterator<Item = &'a TopicPartition>,
    ) -> Result<Self> {
        let mut states = BTreeMap::new();
        for name in names {
            let state = decode_state(&consumer.stored_metadata(name)).ok_or_else(|| {
                let message = format_args!("the state of {name} is damaged, or of a newer version");
                Error::new(ErrorKind::Corrupt, message)
                    .advice("Setting the group's offset anew removes it")
                    .with_partition(name)
            })?;
            states.insert(name.clone(), state);
        }
        Ok(Self(states))
    }
}

fn encode_state(state: &[u8]) -> String {
    if state.is_empty() {
        return String::new();
    }
    let text = BASE64_STANDARD_NO_PAD.encode(state);
    format!("{STATE_PREFIX}{STATE_VERSION}{text}")
}

/// Another program's metadata is an empty state.
fn decode_state(metadata: &str) -> Option<Vec<u8>> {
    let Some(versioned) = metadata.strip_prefix(STATE_PREFIX) else {
        return Some(Vec::new());
    };
    let text = versioned.strip_prefix(STATE_VERSION)?;
    BASE64_STANDARD_NO_PAD.decode(text).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_state_keeps_its_form() {
        assert_eq!(encode_state(b"\0\xffab"), "ottla-state:1:AP9hYg");
        assert_eq!(decode_state("ottla-state:1:AP9hYg").unwrap(), b"\0\xffab");
        assert!(encode_state(&[0; MAX_STATE_BYTES]).len() <= 4096);
    }

    #[test]
    fn foreign_metadata_is_no_state_and_an_unreadable_state_is_refused() {
        assert_eq!(decode_state("host-7"), Some(Vec::new()));
        assert_eq!(decode_state("ottla-state:2:AP9hYg"), None);
        assert_eq!(decode_state("ottla-state:1:?"), None);
    }
}
