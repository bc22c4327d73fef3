//! Finding a topic's partitions for a send, and explaining why none were found.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::Metadata,
    producer::{
        batch::{AttemptHistory, SendOrigin},
        shared::ProducerShared,
        stalls,
        timeout::{PartitionConditions, TimeoutContext},
    },
    runtime,
    types::PartitionInfo,
};

const LONGEST_TOPIC_NAME: usize = 249;

impl ProducerShared {
    /// The topic's partitions, once the metadata has more than `known`. `Ok(None)` at the deadline.
    pub(in crate::producer) async fn wait_for_partitions(
        &self,
        topic: &str,
        known: usize,
        deadline: Instant,
    ) -> Result<Option<Arc<[PartitionInfo]>>> {
        let started = runtime::now();
        let mut metadata = self.network.metadata();
        let first_version = metadata.version;
        let mut first_ticket = None;
        loop {
            if let Some(partitions) = self.use_topic(topic)?
                && partitions.len() > known
            {
                return Ok(Some(partitions));
            }
            let ticket = self.network.refresh_topic(topic);
            let first_ticket = *first_ticket.get_or_insert(ticket);
            // A refusal from before this call may have been mended since.
            let is_fresh = metadata.ticket >= first_ticket
                || (metadata.failure.is_some() && metadata.version > first_version);
            if is_fresh && let Some(failure) = permanent_failure(&metadata, topic) {
                return Err(failure);
            }
            if known == 0 {
                self.note_missing_topic(topic, started);
            }
            tokio::select! {
                biased;
                closed = self.wait_for(|state| state.check_open().err()) => return Err(closed),
                newer = self.network.metadata_after(&metadata) => metadata = newer,
                () = runtime::sleep_until(deadline) => return Ok(None),
                () = runtime::sleep(stalls::CHECK_EVERY) => {}
            }
        }
    }

    /// Keeps the topic's metadata fresh from now on, and returns its partitions if they are known.
    pub(super) fn use_topic(&self, topic: &str) -> Result<Option<Arc<[PartitionInfo]>>> {
        let length = topic.len();
        if !(1..=LONGEST_TOPIC_NAME).contains(&length) {
            let cause = format_args!(
                "a topic's name has 1 to {LONGEST_TOPIC_NAME} characters, not {length}"
            );
            return Err(Error::new(ErrorKind::InvalidUse, cause));
        }
        let name = Arc::from(topic);
        let mut state = self.state();
        state.check_open()?;
        // Under the lock, so that the sender can neither untrack the topic nor install newer
        // metadata in between.
        self.network.track(&name);
        let metadata = self.network.metadata();
        state.accumulator.use_topic(&name, &metadata);
        Ok(state.accumulator.partitions_of(topic))
    }

    /// How long a send may wait, and the setting that says so.
    pub(in crate::producer) fn block_limit(&self) -> (Duration, &'static str) {
        if self.options.max_block < self.options.delivery_timeout {
            (self.options.max_block, "max.block.ms")
        } else {
            (self.options.delivery_timeout, "delivery.timeout.ms")
        }
    }

    /// The error of a `try_send` to a topic without metadata.
    pub(super) fn partitions_not_known_yet(&self, topic: &str) -> Error {
        self.note_missing_topic(topic, runtime::now());
        if let Some(failure) = permanent_failure(&self.network.metadata(), topic) {
            return failure;
        }
        let cause = format_args!("the partitions of topic {topic:?} are not known yet");
        let advice = "They have been asked for. Await partitions_for before the first try_send.";
        self.network
            .explain(Error::new(ErrorKind::Timeout, cause).advice(advice))
    }

    pub(in crate::producer) fn metadata_timeout(
        &self,
        topic: &str,
        origin: SendOrigin,
        records: usize,
    ) -> Error {
        let (_, setting) = self.block_limit();
        let headline = format!("no partitions of topic {topic:?} were found: {setting} passed");
        self.explain_missing_topic(topic, &headline, origin, records)
    }

    /// Warns, now and then, while calls find no partitions of the topic.
    fn note_missing_topic(&self, topic: &str, waiting_since: Instant) {
        let now = runtime::now();
        self.note_stall(topic, now, || {
            let origin = SendOrigin::waiting_for_metadata(waiting_since, now);
            self.explain_missing_topic(topic, "no partitions of the topic are known", origin, 0)
        });
    }

    fn explain_missing_topic(
        &self,
        topic: &str,
        headline: &str,
        origin: SendOrigin,
        records: usize,
    ) -> Error {
        let metadata = self.network.metadata();
        let context = TimeoutContext {
            partition: None,
            records,
            origin,
            history: AttemptHistory::default(),
            conditions: PartitionConditions {
                leader_error: topic_error(&metadata, topic),
                last_error: metadata.failure.clone(),
                ..PartitionConditions::default()
            },
        };
        let error = context.error(ErrorKind::Timeout, headline, runtime::now(), &metadata);
        self.network.explain(error)
    }
}

/// The partitions to send to. A retriable error, such as LEADER_NOT_AVAILABLE, leaves those that
/// were known, so that keys keep their partitions.
pub(in crate::producer) fn usable_partitions<'a>(
    metadata: &'a Metadata,
    topic: &str,
) -> &'a [PartitionInfo] {
    match metadata.topic(topic) {
        Some(topic) if topic.error == ErrorCode::NONE || topic.error.is_retriable() => {
            &topic.partitions
        }
        _ => &[],
    }
}

/// Why waiting for the topic's metadata is of no use, as with TOPIC_AUTHORIZATION_FAILED.
pub(in crate::producer) fn permanent_failure(metadata: &Metadata, topic: &str) -> Option<Error> {
    if let Some(failure) = &metadata.failure
        && !failure.is_retriable()
    {
        return Some(failure.clone());
    }
    let code = topic_error(metadata, topic)?;
    let refusal = Error::from_code(code, format_args!("cannot write to topic {topic:?}"));
    if refusal.is_retriable() {
        None
    } else {
        Some(refusal)
    }
}

fn topic_error(metadata: &Metadata, topic: &str) -> Option<ErrorCode> {
    match metadata.topic(topic)?.error {
        ErrorCode::NONE => None,
        code => Some(code),
    }
}
