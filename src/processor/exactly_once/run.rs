//! The exactly-once poll loop, and what follows an abort: a retry, a wait, or the search for the
//! record that fails.

use std::{
    collections::BTreeMap,
    pin::{Pin, pin},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, FusedFuture},
};
use tracing::{Instrument, Span};

use super::{
    DEFAULT_RETRIES,
    calls::{ApplicationCall, ApplicationHandle},
    transaction::{Abort, InputOffsets, Transactor, Treatment},
};
use crate::{
    consumer::{AnyListener, Callback, Consumer, Events, MemberState, Rebalance, Records},
    error::{BoxError, Error, Result},
    log,
    metrics::Metric,
    processor::{EventCallback, OnFailure, Verdict, dead_letter::LetterForm, health::HealthState},
    runtime::lock,
    trace,
};

/// A poll does not return for markers and aborted records, so it ends this often to let the offsets
/// pass them.
const POLL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct ExactlyOnceLoop {
    consumer: Consumer,
    transactor: Transactor,
    events: Events,
    on_event: EventCallback,
    aborts: AbortCounts,
}

/// Aborts in a row. Were they counted together, a commit of offsets alone would give a failing
/// handler its retries back.
#[derive(Default)]
struct AbortCounts {
    with_records: u32,
    without_records: u32,
    in_outage: u32,
    giving_up: u32,
}

/// A consumer with a listener gives partitions up only inside `poll`, where no transaction is open.
pub(super) struct LoopListener {
    pub(super) application: ApplicationHandle,
    /// Weak, because it holds the consumer's handle, which holds the listener.
    pub(super) health_state: Weak<HealthState>,
}

/// What follows an abort.
enum NextStep {
    Retry,
    /// The records have failed for good.
    Isolate,
}

impl ExactlyOnceLoop {
    pub(super) fn new(
        consumer: Consumer,
        transactor: Transactor,
        events: Events,
        on_event: EventCallback,
    ) -> Self {
        Self {
            consumer,
            transactor,
            events,
            on_event,
            aborts: AbortCounts::default(),
        }
    }

    pub(super) async fn run(mut self, shutdown: impl Future) -> Result<()> {
        let client = self.transactor.runtime.client().clone();
        let ran = client.throughout(self.poll_until(shutdown)).await;
        let health_state = &self.transactor.health_state;
        health_state.stopping.store(true, Relaxed);
        let left = self.consumer.close().await;
        while let Some(event) = self.events.try_recv() {
            (self.on_event)(event);
        }
        ran.and(left).and(self.transactor.producer.close().await)
    }

    async fn poll_until(&mut self, shutdown: impl Future) -> Result<()> {
        let mut shutdown = pin!(shutdown.fuse());
        while !shutdown.is_terminated() {
            let records = tokio::select! {
                biased;
                _ = &mut shutdown => break,
                Some(event) = self.events.recv() => {
                    (self.on_event)(event);
                    continue;
                }
                records = self.consumer.poll(POLL_TIMEOUT) => Arc::new(records?),
            };
            let positions = self.consumer.uncommitted_positions();
            if records.is_empty() && positions.is_empty() {
                continue;
            }
            let Err(abort) = self
                .transact(&records, positions, Treatment::Handle)
                .await?
            else {
                continue;
            };
            match self.after_abort(&records, &abort).await? {
                NextStep::Retry => self.rewind(&[records])?,
                NextStep::Isolate => self.isolate(records, shutdown.as_mut()).await?,
            }
        }
        Ok(())
    }

    async fn transact(
        &mut self,
        records: &Arc<Records>,
        positions: InputOffsets,
        treatment: Treatment<'_>,
    ) -> Result<Result<(), Abort>> {
        let span = match &self.transactor.tracer {
            Some(tracer) => tracer.process_span(records.iter()),
            None => Span::none(),
        };
        let outcome = self
            .transactor
            .transact(&self.consumer, records, positions, treatment)
            .instrument(span.clone())
            .await?;
        match &outcome {
            Ok(()) if records.is_empty() => self.aborts.without_records = 0,
            Ok(()) => (self.aborts.with_records, self.aborts.in_outage) = (0, 0),
            Err(abort) => {
                trace::note_failure(&span, &abort.cause);
                self.transactor.meter.add(Metric::HandlerRetries, 1);
            }
        }
        Ok(outcome)
    }

    /// Counts the abort, and waits out the backoff if a retry follows.
    async fn after_abort(&mut self, records: &Arc<Records>, abort: &Abort) -> Result<NextStep> {
        let Abort { cause, verdict } = abort;
        let transactor = &self.transactor;
        let is_outage = *verdict == Some(Verdict::Outage);
        if verdict.is_some() {
            transactor.set_outage(is_outage.then(|| cause.clone()));
        }
        let (aborts, retries) = match verdict {
            Some(Verdict::BadRecord) => return Ok(NextStep::Isolate),
            Some(Verdict::Outage) => (&mut self.aborts.in_outage, u32::MAX),
            _ if records.is_empty() => (
                &mut self.aborts.without_records,
                transactor.retries.max(DEFAULT_RETRIES),
            ),
            _ => (&mut self.aborts.with_records, transactor.retries),
        };
        if *aborts == retries {
            if verdict.is_some() && transactor.on_failure != OnFailure::Stop {
                *aborts = 0;
                return Ok(NextStep::Isolate);
            }
            let count = u64::from(*aborts) + 1;
            let context = format_args!("giving up after {count} aborted transactions");
            return Err(cause.clone().context(context));
        }
        if !is_outage || *aborts == 0 {
            warn_of_abort(cause);
        }
        transactor.back_off(*aborts).await;
        *aborts += 1;
        Ok(NextStep::Retry)
    }

    /// Commits `records` in parts, halving each that fails, until a record fails alone. It goes
    /// back to the poll, with the rest unread, for a rebalance, a shutdown or an outage.
    async fn isolate(
        &mut self,
        records: Arc<Records>,
        mut shutdown: Pin<&mut impl FusedFuture>,
    ) -> Result<()> {
        let mut parts = Vec::new();
        push_halves(&mut parts, &records);
        while let Some(part) = parts.last() {
            if shutdown.as_mut().now_or_never().is_some()
                || self.consumer.handle().member_state() != MemberState::Joined
            {
                break;
            }
            self.consumer.renew_poll_interval();
            let outcome = self
                .transact(part, InputOffsets::new(), Treatment::Handle)
                .await?;
            if let Err(abort) = outcome {
                let is_records_fault =
                    matches!(abort.verdict, Some(Verdict::Retry | Verdict::BadRecord));
                if is_records_fault && let Some(several) = parts.pop_if(|part| part.len() > 1) {
                    push_halves(&mut parts, &several);
                    continue;
                }
                let part = &parts[parts.len() - 1];
                let is_given_up = match self.after_abort(part, &abort).await? {
                    NextStep::Retry if is_records_fault => continue,
                    NextStep::Retry => false,
                    NextStep::Isolate => self.give_up(part, abort.cause).await?,
                };
                if !is_given_up {
                    break;
                }
            }
            parts.pop();
        }
        self.rewind(&parts)
    }

    /// Returns whether the record's offset is committed.
    async fn give_up(&mut self, alone: &Arc<Records>, cause: Error) -> Result<bool> {
        let Some(record) = alone.iter().next() else {
            return Ok(true);
        };
        let (name, offset) = (record.topic_partition(), record.offset());
        let error = cause
            .context(format_args!("offset {offset} in {name}"))
            .with_partition(name)
            .with_offset(offset);
        let on_failure = &self.transactor.on_failure;
        // A dead letter that fails in turn would go round for ever.
        if *on_failure == OnFailure::Stop || on_failure.dead_letter_topic() == Some(name.topic()) {
            return Err(error);
        }
        let mut outcome = Ok(());
        for form in [LetterForm::Whole, LetterForm::Pointer] {
            let treatment = Treatment::GiveUp(&error, form);
            outcome = self.transact(alone, InputOffsets::new(), treatment).await?;
            // With a verdict, the broker has refused the letter for what it is.
            if !outcome.as_ref().is_err_and(|abort| abort.verdict.is_some()) {
                break;
            }
        }
        if let Err(Abort { cause, .. }) = outcome {
            let cause = cause.context(format_args!("{error:#}, and it cannot be given up"));
            if self.aborts.giving_up == self.transactor.retries {
                return Err(cause);
            }
            warn_of_abort(&cause);
            self.transactor.back_off(self.aborts.giving_up).await;
            self.aborts.giving_up += 1;
            return Ok(false);
        }
        self.aborts.giving_up = 0;
        let error = format_args!("{error:#}");
        match self.transactor.on_failure.dead_letter_topic() {
            Some(topic) => {
                log::warn!(%error, topic, "the record went to the dead-letter topic")
            }
            None => {
                log::error!(%error, "the record is skipped");
                self.transactor.meter.add(Metric::RecordsSkipped, 1);
            }
        }
        Ok(true)
    }

    /// Seeks back to the first record of `parts` in each partition. Everything before it is
    /// committed, or is hidden from `read_committed`. The last part is the oldest.
    fn rewind(&mut self, parts: &[Arc<Records>]) -> Result<()> {
        let mut firsts = BTreeMap::new();
        for record in parts.iter().rev().flat_map(|part| part.iter()) {
            firsts.entry(record.topic_partition()).or_insert(record);
        }
        for (partition, first) in firsts {
            self.consumer
                .seek_back(partition, first.offset(), &first.next_offset())?;
        }
        Ok(())
    }
}

fn warn_of_abort(cause: &Error) {
    let cause = format_args!("{cause:#}");
    log::warn!(%cause, "the transaction was aborted, and its input will be read again");
}

/// The first half goes on top.
fn push_halves(parts: &mut Vec<Arc<Records>>, records: &Records) {
    let halves = records.halves().into_iter().rev();
    parts.extend(halves.filter(|half| !half.is_empty()).map(Arc::new));
}

impl AnyListener for LoopListener {
    fn call<'a>(
        &'a mut self,
        callback: Callback,
        rebalance: &'a Rebalance,
    ) -> BoxFuture<'a, Result<(), BoxError>> {
        Box::pin(async move {
            if let Some(health_state) = self.health_state.upgrade() {
                health_state.note_callback(callback);
                // The records that wait may be going, and only a call can end an outage.
                if callback != Callback::Assigned {
                    lock(&health_state.transaction).outage = None;
                }
            }
            let call = ApplicationCall::Rebalance(callback, rebalance.partitions().to_vec());
            let result = self.application.call(call).await;
            result.map_err(|failure| failure.cause.into())
        })
    }
}
