//! One record's way through the handler: the time limit, the verdict, the retries, and what happens
//! when they are used up.

use std::{fmt, panic::AssertUnwindSafe, slice, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tracing::{Instrument, Span};

use super::{
    OnFailure, Verdict,
    dead_letter::{FailureRoute, LetterForm},
    health::HealthState,
    pool::{Interruption, RecordHandler, WorkerSeat},
    throttle::{CallFinding, CallPermit},
};
use crate::{
    consumer::OwnedRecord,
    error::{BoxError, Error, ErrorKind, Recovery, Result, is_caused_by_outage},
    log,
    metrics::{Meter, Metric, Timing},
    producer::{Producer, Relay},
    runtime::{self, Runtime},
    trace::{self, Tracer},
    types::Backoff,
};

/// The application's handler, with its error made into one type.
pub(super) trait ClassifiedHandler: Send + Sync + 'static {
    fn call(
        &self,
        records: &[OwnedRecord],
    ) -> impl Future<Output = Result<(), (Verdict, BoxError)>> + Send;
}

/// A function of the records, and the function that says what its errors mean.
pub(super) struct Classified<H, C>(pub(super) H, pub(super) C);

impl<H, C, F, E> ClassifiedHandler for Classified<H, C>
where
    H: Fn(&[OwnedRecord]) -> F + Send + Sync + 'static,
    C: Fn(&E) -> Verdict + Send + Sync + 'static,
    F: Future<Output = Result<(), E>> + Send,
    E: Into<BoxError>,
{
    async fn call(&self, records: &[OwnedRecord]) -> Result<(), (Verdict, BoxError)> {
        let Self(handler, classify) = self;
        let result = handler(records).await;
        result.map_err(|error| (classify(&error), error.into()))
    }
}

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
    pub(super) route: FailureRoute,
    /// There is one exactly when there is a dead-letter topic or a retry topic.
    pub(super) producer: Option<Producer>,
    pub(super) health_state: Arc<HealthState>,
    pub(super) meter: Meter,
    pub(super) tracer: Option<Tracer>,
    pub(super) runtime: Runtime,
}

/// A call's way to the throttle.
pub(super) trait CallSeat: Sync {
    /// Waits until an attempt with this many records may start.
    fn admit(
        &self,
        records: usize,
    ) -> impl Future<Output = Result<CallPermit<'_>, Interruption>> + Send;
}

impl CallSeat for WorkerSeat<'_> {
    fn admit(
        &self,
        records: usize,
    ) -> impl Future<Output = Result<CallPermit<'_>, Interruption>> + Send {
        WorkerSeat::admit(self, records)
    }
}

pub(super) struct HandlerFailure {
    pub(super) error: Error,
    pub(super) verdict: Verdict,
    /// Whether the breaker or the probe has taken it for a sign of an outage.
    is_suspect: bool,
    /// How many outages had begun before the call.
    outages_before: u64,
}

/// How often the failures of one call have counted towards the breaker. They count once between two
/// outages, so that a dependency that comes back only for a moment opens it again.
#[derive(Clone, Copy, Default)]
struct BreakerCounts {
    times: u32,
    /// How many outages had begun before the last time.
    last_after: Option<u64>,
}

impl BreakerCounts {
    /// Without a limit, as many bad records as open the breaker would never get through.
    const MOST: u32 = 5;

    fn may_count(self, outages: u64) -> bool {
        self.times < Self::MOST && self.last_after != Some(outages)
    }

    fn add(&mut self, outages: u64) {
        if self.may_count(outages) {
            self.times += 1;
            self.last_after = Some(outages);
        }
    }
}

impl<H: ClassifiedHandler> RecordHandler for RetryingHandler<H> {
    async fn run(
        &self,
        records: &[OwnedRecord],
        seat: &mut WorkerSeat<'_>,
    ) -> Result<(), Interruption> {
        if self.route.is_another_groups(&records[0]) {
            return Ok(());
        }
        if self.tracer.is_some() {
            // Boxed, so that a span does not add to the size of every worker.
            return Box::pin(self.handle(records, seat).instrument(self.span(records))).await;
        }
        self.handle(records, seat).await
    }
}

impl<H: ClassifiedHandler> RetryingHandler<H> {
    /// It covers the retries, and the write to a retry topic or the dead-letter topic.
    pub(super) fn span(&self, records: &[OwnedRecord]) -> Span {
        match &self.tracer {
            Some(tracer) => tracer.process_span(records.iter().map(OwnedRecord::as_record)),
            None => Span::none(),
        }
    }

    async fn handle(
        &self,
        records: &[OwnedRecord],
        seat: &mut WorkerSeat<'_>,
    ) -> Result<(), Interruption> {
        match self
            .attempt(records, seat, BreakerCounts::default())
            .await?
        {
            Ok(()) => Ok(()),
            // Boxed, so that the rare path does not add to the size of every worker.
            Err(failure) => Box::pin(self.recover(records, seat, failure)).await,
        }
    }

    async fn recover(
        &self,
        records: &[OwnedRecord],
        seat: &mut WorkerSeat<'_>,
        failure: HandlerFailure,
    ) -> Result<(), Interruption> {
        let Err(failure) = self.retry(records, seat, failure).await? else {
            return Ok(());
        };
        self.mark_span(&failure);
        let only_stops = self.policy.on_failure == OnFailure::Stop && self.producer.is_none();
        if records.len() == 1 || only_stops {
            return self.give_up(&records[0], failure).await;
        }
        // One bad record must not take the rest of its batch with it.
        for record in records {
            let span = self.span(slice::from_ref(record));
            self.handle_alone(record, seat).instrument(span).await?;
            seat.done += 1;
        }
        Ok(())
    }

    async fn handle_alone(
        &self,
        record: &OwnedRecord,
        seat: &WorkerSeat<'_>,
    ) -> Result<(), Interruption> {
        let alone = slice::from_ref(record);
        if let Err(failure) = self.call_until_verdict(alone, seat).await? {
            self.give_up(record, failure).await?;
        }
        Ok(())
    }

    /// Calls the handler until it succeeds or its retries are used up. Outages are waited out.
    pub(super) async fn call_until_verdict(
        &self,
        records: &[OwnedRecord],
        seat: &impl CallSeat,
    ) -> Result<Result<(), HandlerFailure>, Interruption> {
        let first = self.attempt(records, seat, BreakerCounts::default());
        if let Err(failure) = first.await?
            && let Err(failure) = self.retry(records, seat, failure).await?
        {
            self.mark_span(&failure);
            return Ok(Err(failure));
        }
        Ok(Ok(()))
    }

    fn mark_span(&self, last_failure: &HandlerFailure) {
        if self.tracer.is_some() {
            trace::note_failure(&Span::current(), &last_failure.error);
        }
    }

    async fn retry(
        &self,
        records: &[OwnedRecord],
        seat: &impl CallSeat,
        mut failure: HandlerFailure,
    ) -> Result<Result<(), HandlerFailure>, Interruption> {
        let throttle = &self.health_state.throttle;
        let mut counted = BreakerCounts::default();
        let mut retries = 0;
        loop {
            let was_probe =
                failure.verdict == Verdict::Outage && throttle.outages() == failure.outages_before;
            if failure.is_suspect && !was_probe {
                counted.add(failure.outages_before);
            }
            match failure.verdict {
                Verdict::BadRecord => return Ok(Err(failure)),
                // The throttle does the waiting.
                Verdict::Outage => retries = 0,
                Verdict::Retry if retries < self.policy.retries => {
                    log::warn!(error = %format_args!("{:#}", failure.error), "the handler will be tried again");
                    self.meter.add(Metric::HandlerRetries, 1);
                    self.back_off(retries).await;
                    retries += 1;
                }
                // The first failures of an outage come before the breaker opens.
                Verdict::Retry if throttle.has_breaker() => {
                    self.back_off(0).await;
                    if throttle.outages() == failure.outages_before {
                        return Ok(Err(failure));
                    }
                }
                Verdict::Retry => return Ok(Err(failure)),
            }
            if throttle.outages() != failure.outages_before {
                retries = 0;
            }
            match self.attempt(records, seat, counted).await? {
                Ok(()) => return Ok(Ok(())),
                Err(again) => failure = again,
            }
        }
    }

    pub(super) async fn back_off(&self, earlier_retries: u32) {
        let random = self.runtime.random();
        runtime::sleep(self.policy.backoff.wait(earlier_retries, random)).await;
    }

    async fn attempt(
        &self,
        records: &[OwnedRecord],
        seat: &impl CallSeat,
        counted: BreakerCounts,
    ) -> Result<Result<(), HandlerFailure>, Interruption> {
        let throttle = &self.health_state.throttle;
        let permit = seat.admit(records.len()).await?;
        let outages_before = throttle.outages();
        let call = AssertUnwindSafe(async {
            match self.handler.call(records).await {
                Err((_, cause)) if is_caused_by_outage(&*cause) => Err((Verdict::Outage, cause)),
                Err((Verdict::Retry, cause)) if !(self.policy.retry_if)(&cause) => {
                    Err((Verdict::BadRecord, cause))
                }
                result => result,
            }
        });
        let started = runtime::now();
        let outcome = match self.policy.time_limit {
            Some(limit) => runtime::timeout_at(runtime::deadline_after(limit), call.catch_unwind())
                .await
                .ok_or(limit),
            None => Ok(call.catch_unwind().await),
        };
        self.meter.record(Timing::Handler, runtime::now() - started);
        let handler = HandlerLabel(records);
        let (verdict, is_suspect, error) = match outcome {
            Ok(Ok(Ok(()))) => {
                permit.report(CallFinding::Success, &self.runtime);
                return Ok(Ok(()));
            }
            Ok(Ok(Err((verdict, cause)))) => (
                verdict,
                verdict == Verdict::Retry && throttle.has_breaker(),
                Error::from_application(handler, cause),
            ),
            Ok(Err(panic)) => (Verdict::Retry, false, Error::from_panic(handler, &*panic)),
            Err(limit) => {
                let message = format_args!("{handler} ran past its limit of {limit:?}");
                (
                    Verdict::Retry,
                    true,
                    Error::new(ErrorKind::Timeout, message),
                )
            }
        };
        let cause = &error
            .with_partition(records[0].topic_partition())
            .with_offset(records[0].offset())
            .with_recovery(Recovery::GiveUp);
        let finding = match verdict {
            Verdict::Outage => CallFinding::Outage(cause),
            _ if is_suspect => CallFinding::Suspect {
                cause,
                is_first: counted.may_count(outages_before),
            },
            _ => CallFinding::Nothing,
        };
        let is_outage = permit.report(finding, &self.runtime);
        Ok(Err(HandlerFailure {
            error: cause.clone(),
            verdict: if is_outage { Verdict::Outage } else { verdict },
            is_suspect,
            outages_before,
        }))
    }

    pub(super) async fn give_up(
        &self,
        record: &OwnedRecord,
        HandlerFailure { error, verdict, .. }: HandlerFailure,
    ) -> Result<(), Interruption> {
        if verdict == Verdict::Retry
            && let Some(topic) = self.route.next_retry_topic(record.topic())
        {
            match self.write(topic, record, &error, LetterForm::Whole).await {
                Ok(()) => {
                    log::warn!(error = %format_args!("{error:#}"), topic, "the record went to a retry topic");
                    self.meter.add(Metric::RecordsDelayed, 1);
                    return Ok(());
                }
                Err(refusal) if refusal.kind() == ErrorKind::TooLarge => {}
                Err(refusal) => return Err(unwritten("retry", topic, record, &error, refusal)),
            }
        }
        match &self.policy.on_failure {
            OnFailure::Skip => {
                log::error!(error = %format_args!("{error:#}"), "the record is skipped");
                self.meter.add(Metric::RecordsSkipped, 1);
            }
            // A dead letter that fails in turn would go round for ever.
            OnFailure::DeadLetter(topic) if topic != record.topic() => {
                let written = match self.write(topic, record, &error, LetterForm::Whole).await {
                    Err(refusal) if refusal.kind() == ErrorKind::TooLarge => {
                        self.write(topic, record, &error, LetterForm::Pointer).await
                    }
                    written => written,
                };
                written
                    .map_err(|refusal| unwritten("dead letter", topic, record, &error, refusal))?;
                log::warn!(error = %format_args!("{error:#}"), topic, "the record went to the dead-letter topic");
                self.meter.add(Metric::DeadLetters, 1);
            }
            _ => return Err(Interruption::Failed(error)),
        }
        Ok(())
    }

    async fn write(
        &self,
        topic: &str,
        record: &OwnedRecord,
        error: &Error,
        form: LetterForm,
    ) -> Result<()> {
        let producer = self.producer.as_ref().ok_or_else(|| error.clone())?;
        let letter = self.route.letter(record.as_record(), error, form);
        let letter = letter.record().relayed(Relay::InItsSpan);
        producer.send(topic, letter).await?.await.map(drop)
    }
}

fn unwritten(
    what: &str,
    topic: &str,
    record: &OwnedRecord,
    error: &Error,
    refusal: Error,
) -> Interruption {
    let error = refusal
        .context(format_args!(
            "{error:#}, and its {what} cannot be written to {topic}"
        ))
        .with_partition(record.topic_partition())
        .with_offset(record.offset());
    Interruption::Failed(error)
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
