//! One record's way through the handler: the time limit, the retries, and what happens when they
//! are used up.

use std::{fmt, panic::AssertUnwindSafe, slice, sync::Arc, time::Duration};

use futures_util::FutureExt;

use super::{OnFailure, health::HealthState, pool::RecordHandler};
use crate::{
    consumer::OwnedRecord,
    error::{BoxError, Error, ErrorKind, Recovery, Result},
    producer::{Producer, Record},
    runtime::{self, Runtime, lock},
    types::Backoff,
};

/// An error's text can be any length, and must not make the dead letter too large to write.
const MAX_ERROR_HEADER_CHARS: usize = 1024;

pub(super) type RetryIf = Box<dyn Fn(&BoxError) -> bool + Send + Sync>;

pub(super) struct FailurePolicy {
    pub(super) retries: u32,
    pub(super) retry_if: RetryIf,
    pub(super) backoff: Backoff,
    pub(super) time_limit: Option<Duration>,
    pub(super) on_failure: OnFailure,
}

pub(super) struct RetryingHandler<H> {
    pub(super) handler: H,
    pub(super) policy: FailurePolicy,
    pub(super) group: String,
    /// There is one exactly when the policy asks for dead letters.
    pub(super) producer: Option<Producer>,
    pub(super) health_state: Arc<HealthState>,
    pub(super) runtime: Runtime,
}

impl<H, F> RecordHandler for RetryingHandler<H>
where
    H: Fn(&[OwnedRecord]) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), BoxError>> + Send,
{
    async fn run(&self, records: &[OwnedRecord]) -> Result<()> {
        match self.attempt(records).await {
            Ok(()) => Ok(()),
            // Boxed, so that the rare path does not add to the size of every worker.
            Err(failure) => Box::pin(self.recover(records, failure)).await,
        }
    }
}

struct HandlerFailure {
    error: Error,
    retriable: bool,
}

impl<H, F> RetryingHandler<H>
where
    H: Fn(&[OwnedRecord]) -> F,
    F: Future<Output = Result<(), BoxError>>,
{
    async fn recover(&self, records: &[OwnedRecord], failure: HandlerFailure) -> Result<()> {
        let Err(error) = self.retry(records, failure).await else {
            return Ok(());
        };
        if records.len() == 1 || self.policy.on_failure == OnFailure::Stop {
            return self.give_up(&records[0], error).await;
        }
        // One bad record must not take the rest of its batch with it.
        for record in records {
            let alone = slice::from_ref(record);
            if let Err(failure) = self.attempt(alone).await
                && let Err(error) = self.retry(alone, failure).await
            {
                self.give_up(record, error).await?;
            }
        }
        Ok(())
    }

    async fn retry(&self, records: &[OwnedRecord], mut failure: HandlerFailure) -> Result<()> {
        for earlier in 0..self.policy.retries {
            if !failure.retriable {
                break;
            }
            tracing::warn!(error = %format_args!("{:#}", failure.error), "the handler will be tried again");
            lock(&self.health_state.counts).retries += 1;
            runtime::sleep(self.policy.backoff.wait(earlier, self.runtime.random())).await;
            match self.attempt(records).await {
                Ok(()) => return Ok(()),
                Err(again) => failure = again,
            }
        }
        Err(failure.error)
    }

    async fn attempt(&self, records: &[OwnedRecord]) -> Result<(), HandlerFailure> {
        let call = AssertUnwindSafe(async {
            (self.handler)(records)
                .await
                .map_err(|cause| ((self.policy.retry_if)(&cause), cause))
        });
        let outcome = match self.policy.time_limit {
            Some(limit) => runtime::timeout_at(runtime::deadline_after(limit), call.catch_unwind())
                .await
                .ok_or(limit),
            None => Ok(call.catch_unwind().await),
        };
        let handler = HandlerLabel(records);
        let (retriable, error) = match outcome {
            Ok(Ok(Ok(()))) => return Ok(()),
            Ok(Ok(Err((retriable, cause)))) => (retriable, Error::from_application(handler, cause)),
            Ok(Err(panic)) => (true, Error::from_panic(handler, &*panic)),
            Err(limit) => (
                true,
                Error::new(
                    ErrorKind::Timeout,
                    format_args!("{handler} ran past its limit of {limit:?}"),
                ),
            ),
        };
        let error = error
            .with_partition(records[0].topic_partition())
            .with_offset(records[0].offset());
        Err(HandlerFailure {
            error: error.with_recovery(Recovery::GiveUp),
            retriable,
        })
    }

    async fn give_up(&self, record: &OwnedRecord, error: Error) -> Result<()> {
        match (&self.policy.on_failure, &self.producer) {
            (OnFailure::Skip, _) => {
                tracing::error!(error = %format_args!("{error:#}"), "the record is skipped");
                lock(&self.health_state.counts).skipped += 1;
            }
            // A dead letter that fails in turn would go round for ever.
            (OnFailure::DeadLetter(topic), Some(producer)) if topic != record.topic() => {
                self.write_dead_letter(producer, topic, record, &error)
                    .await
                    .map_err(|refusal| {
                        let context =
                            format!("{error:#}, and its dead letter cannot be written to {topic}");
                        refusal
                            .context(context)
                            .with_partition(record.topic_partition())
                            .with_offset(record.offset())
                    })?;
                tracing::warn!(error = %format_args!("{error:#}"), topic, "the record went to the dead-letter topic");
                lock(&self.health_state.counts).dead_letters += 1;
            }
            _ => return Err(error),
        }
        Ok(())
    }

    async fn write_dead_letter(
        &self,
        producer: &Producer,
        topic: &str,
        record: &OwnedRecord,
        error: &Error,
    ) -> Result<()> {
        let origin = [
            ("ottla.dead-letter.version", "1".to_owned()),
            ("ottla.dead-letter.topic", record.topic().to_owned()),
            (
                "ottla.dead-letter.partition",
                record.partition().to_string(),
            ),
            ("ottla.dead-letter.offset", record.offset().to_string()),
            (
                "ottla.dead-letter.timestamp",
                record.timestamp().to_string(),
            ),
            ("ottla.dead-letter.group", self.group.clone()),
            ("ottla.dead-letter.error", error_header(error)),
        ];
        let mut letter = Record::from_parts(record.key(), record.value())
            .headers(Vec::from_iter(record.headers()));
        for (name, text) in &origin {
            letter = letter.header(name, text);
        }
        producer.send(topic, letter).await?.await.map(drop)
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

struct HandlerLabel<'a>(&'a [OwnedRecord]);

impl fmt::Display for HandlerLabel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (partition, first) = (self.0[0].topic_partition(), self.0[0].offset());
        match self.0.len() {
            1 => write!(f, "the handler of offset {first} in {partition}"),
            count => write!(
                f,
                "the handler of {count} records from offset {first} in {partition}"
            ),
        }
    }
}
