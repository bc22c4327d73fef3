//! One transaction: its output, its offsets with their states, and its commit or abort.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use super::{
    Output,
    calls::{ApplicationCall, ApplicationHandle},
    output::PartitionStates,
};
use crate::{
    consumer::{Consumer, Records},
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    log,
    metrics::{Meter, Metric, Timing},
    processor::{
        OnFailure, Verdict,
        dead_letter::{FailureRoute, LetterForm},
        health::HealthState,
    },
    producer::{Producer, Transaction},
    runtime::{self, Runtime, lock},
    trace::Tracer,
    types::{Backoff, GroupMetadata, OffsetAndMetadata, TopicPartition},
};

const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(50),
    ceiling: Duration::from_secs(2),
};

pub(super) type InputOffsets = BTreeMap<TopicPartition, OffsetAndMetadata>;

pub(super) struct Transactor {
    pub(super) producer: Producer,
    pub(super) application: ApplicationHandle,
    pub(super) route: Arc<FailureRoute>,
    pub(super) retries: u32,
    pub(super) on_failure: OnFailure,
    pub(super) health_state: Arc<HealthState>,
    pub(super) meter: Meter,
    pub(super) tracer: Option<Tracer>,
    pub(super) runtime: Runtime,
}

/// What a transaction does with its records.
#[derive(Clone, Copy)]
pub(super) enum Treatment<'a> {
    Handle,
    /// [`OnFailure`], for one record that has failed with this error.
    GiveUp(&'a Error, LetterForm),
}

/// A transaction whose abort is complete.
pub(super) struct Abort {
    pub(super) cause: Error,
    /// `None` if Kafka or the group caused it, and not the handler or its output.
    pub(super) verdict: Option<Verdict>,
}

impl Transactor {
    /// Commits `records`, and the `offsets` of other partitions. The outer error ends the loop.
    pub(super) async fn transact(
        &self,
        consumer: &Consumer,
        records: &Arc<Records>,
        mut offsets: InputOffsets,
        treatment: Treatment<'_>,
    ) -> Result<Result<(), Abort>> {
        offsets.extend(records.next_offsets());
        let read_as = consumer.group_metadata();
        let states = PartitionStates::read(consumer, offsets.keys())?;
        let transaction = self
            .until_known(|| self.producer.begin_transaction())
            .await?;
        let output = Arc::new(Output::new(transaction, self.route.clone(), states));
        let first = records.iter().next();
        lock(&self.health_state.transaction).open = first.map(|first| {
            (
                first.topic_partition().clone(),
                first.offset(),
                runtime::now(),
            )
        });

        let calls_handler = !records.is_empty() && matches!(treatment, Treatment::Handle);
        let filled = match treatment {
            Treatment::Handle if calls_handler => self.call_handler(records, &output).await,
            Treatment::Handle => Ok(()),
            Treatment::GiveUp(error, form) => self.give_up(records, error, form, &output).await,
        };
        output.attach_states(&mut offsets);
        let ended = self.end(consumer, &output, &offsets, read_as, filled).await;
        lock(&self.health_state.transaction).open = None;

        match ended? {
            Ok(()) => {
                consumer.note_committed(&offsets);
                self.meter
                    .add(Metric::DeadLetters, output.dead_letters() as usize);
                if calls_handler {
                    self.set_outage(None);
                    self.call_hook(ApplicationCall::Committed).await?;
                }
                Ok(Ok(()))
            }
            Err(abort) => {
                if calls_handler {
                    self.call_hook(ApplicationCall::Aborted(abort.cause.clone()))
                        .await?;
                }
                if abort.cause.recovery() == Recovery::Fatal
                    || abort.cause.kind() == ErrorKind::Unsupported
                {
                    return Err(abort.cause);
                }
                Ok(Err(abort))
            }
        }
    }

    async fn call_handler(
        &self,
        records: &Arc<Records>,
        output: &Arc<Output>,
    ) -> Result<(), Abort> {
        let call = ApplicationCall::Handle(records.clone(), output.clone());
        let started = runtime::now();
        let result = self.application.call(call).await;
        self.meter.record(Timing::Handler, runtime::now() - started);
        result.map_err(|failure| Abort {
            cause: failure.cause,
            // A handler passes the errors of its sends on, and its own type may hide them.
            verdict: match output.send_failure() {
                Some(refusal) if !is_refused_record(&refusal) => None,
                _ => Some(failure.verdict),
            },
        })
    }

    pub(super) fn set_outage(&self, outage: Option<Error>) {
        let is_down = outage.is_some();
        let former = mem::replace(&mut lock(&self.health_state.transaction).outage, outage);
        if is_down && former.is_none() {
            self.meter.add(Metric::Outages, 1);
        } else if !is_down && former.is_some() {
            log::info!("the outage has ended");
        }
    }

    async fn call_hook(&self, call: ApplicationCall) -> Result<()> {
        let result = self.application.call(call).await;
        result.map_err(|failure| failure.cause)
    }

    async fn give_up(
        &self,
        records: &Records,
        error: &Error,
        form: LetterForm,
        output: &Output,
    ) -> Result<(), Abort> {
        if let Some(topic) = self.on_failure.dead_letter_topic() {
            for record in records {
                let written = output.write_dead_letter(topic, &record, error, form).await;
                written.map_err(Abort::from_kafka)?;
            }
        }
        Ok(())
    }

    async fn end(
        &self,
        consumer: &Consumer,
        output: &Output,
        offsets: &InputOffsets,
        read_as: Option<GroupMetadata>,
        filled: Result<(), Abort>,
    ) -> Result<Result<(), Abort>> {
        let transaction = output.transaction();
        let abort = match filled {
            Err(abort) => abort,
            Ok(()) => match Self::add_offsets(consumer, transaction, offsets, read_as).await {
                Err(cause) => Abort::from_kafka(cause),
                Ok(()) => match self.until_known(|| transaction.commit()).await {
                    Err(cause) if cause.recovery() == Recovery::AbortTransaction => {
                        Abort::from_kafka(cause)
                    }
                    outcome => return outcome.map(Ok),
                },
            },
        };
        self.until_known(|| transaction.abort()).await?;
        Ok(Err(abort))
    }

    /// The broker refuses offsets from a member that it has replaced, but checks nothing for one
    /// that claims no generation. So a member that has dropped out since it read the records must
    /// refuse by itself.
    async fn add_offsets(
        consumer: &Consumer,
        transaction: &Transaction,
        offsets: &InputOffsets,
        read_as: Option<GroupMetadata>,
    ) -> Result<()> {
        match (read_as, consumer.group_metadata()) {
            (Some(then), Some(now))
                if then.member_id() == now.member_id()
                    && (1..=now.generation()).contains(&then.generation()) =>
            {
                // The producer would retry an offset of a deleted topic for `max.block.ms`, while
                // the others wait.
                tokio::select! {
                    biased;
                    cause = consumer.until_uncommittable(offsets) => Err(cause),
                    sent = transaction.send_offsets(offsets.clone(), &now) => sent,
                }
            }
            _ => Err(Error::new(
                ErrorKind::NotAssigned,
                "the member dropped out of its group during the transaction",
            )),
        }
    }

    /// Repeats a step whose outcome is unknown. It must not be taken for a failure, since it may
    /// have succeeded.
    async fn until_known<T, F: Future<Output = Result<T>>>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<T> {
        for earlier in 0..self.retries {
            match step().await {
                Err(error) if error.recovery() == Recovery::Retry => {
                    log::warn!(%error, "trying again")
                }
                outcome => return outcome,
            }
            self.back_off(earlier).await;
        }
        step().await
    }

    pub(super) async fn back_off(&self, earlier_failures: u32) {
        runtime::sleep(BACKOFF.wait(earlier_failures, self.runtime.random())).await;
    }
}

impl Abort {
    fn from_kafka(cause: Error) -> Self {
        Self {
            verdict: is_refused_record(&cause).then_some(Verdict::Retry),
            cause,
        }
    }
}

/// Whether an output was refused for what it is, so that its input would fail again.
fn is_refused_record(error: &Error) -> bool {
    match error.code() {
        Some(code) => [
            ErrorCode::MESSAGE_TOO_LARGE,
            ErrorCode::RECORD_LIST_TOO_LARGE,
            ErrorCode::INVALID_RECORD,
            ErrorCode::INVALID_TIMESTAMP,
        ]
        .contains(&code),
        None => error.kind() == ErrorKind::TooLarge,
    }
}
