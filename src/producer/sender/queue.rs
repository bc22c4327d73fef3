//! One partition's sealed batches: their order, their sequences, and what each answer means. No I/O and no clock.
//!
//! Three rules keep every record once and in order:
//! - A batch that may have been written is only ever sent again unchanged, so that the broker can recognise it.
//! - Batches are pipelined only while all is well. A broker that holds no state for the producer accepts any sequence,
//!   and one that does remembers just five batches.
//! - No sequence is used twice in one epoch.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::node::ReadyBatch;
use crate::producer::{
    accumulator::BatchOpening,
    batch::{AttemptHistory, BatchId, CompletedBatches, ProducerBatch},
    delivery::BatchAck,
    identity::{ProducerIdAndEpoch, ProducerIdentity},
    options::ProducerOptions,
    timeout::{PartitionConditions, TimeoutContext, WaitTimes},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    record::{SealedBatch, Stamp, sequence_after},
    types::TopicPartition,
};

const BATCHES_REMEMBERED: usize = 5;

/// For how long after an ack the broker is trusted to hold the producer's state.
const STATE_TRUSTED_FOR: Duration = Duration::from_secs(60);

/// A broker counts `producer.id.expiration.ms`, a day by default, from the newest timestamp in the producer's last batch.
const OLD_RECORDS_MS: i64 = 23 * 60 * 60 * 1000;

pub(super) struct PartitionQueue {
    pub(super) partition: TopicPartition,
    /// The batch that is still filling, and the stopwatch's reading at its opening.
    pub(super) open: Option<(BatchOpening, WaitTimes)>,
    pub(super) conditions: PartitionConditions,
    /// What it has offered to which broker.
    pub(super) offer: Option<(i32, ReadyBatch)>,
    batches: VecDeque<ProducerBatch>,
    /// No sealed batch started earlier. It is not raised as batches are written.
    oldest_start: Option<Instant>,
    /// Requests that await an answer, including those whose batch has expired meanwhile; and their broker.
    in_flight: usize,
    in_flight_to: i32,
    pub(super) retry_at: Option<Instant>,
    sequence: Option<(ProducerIdAndEpoch, i32)>,
    /// A sequence was given out and will not be written, so later ones need a new epoch.
    broken: bool,
    /// The last ack that shows that the broker holds the producer's state.
    acked_at: Option<Instant>,
    pub(super) written_at: Option<Instant>,
}

/// A broker's refusal of a batch, or the failure of its request.
pub(super) struct BatchError {
    pub(super) error: Error,
    /// How many of the records the broker blames; 0 if it names none.
    pub(super) blamed: usize,
}

impl PartitionQueue {
    pub(super) fn new(partition: TopicPartition) -> Self {
        Self {
            partition,
            open: None,
            conditions: PartitionConditions::default(),
            offer: None,
            batches: VecDeque::new(),
            oldest_start: None,
            in_flight: 0,
            in_flight_to: -1,
            retry_at: None,
            sequence: None,
            broken: false,
            acked_at: None,
            written_at: None,
        }
    }

    pub(super) fn opened(&mut self, opened: BatchOpening, now: Instant) {
        let known = self.open.take().filter(|(known, _)| known.id == opened.id);
        self.open = Some((
            opened,
            known.map_or_else(|| self.conditions.stopwatch.read(now), |(_, mark)| mark),
        ));
    }

    pub(super) fn push(&mut self, mut batch: ProducerBatch) {
        batch.history.mark = self.open.take().map(|(_, mark)| mark).unwrap_or_default();
        let earlier = self.oldest_start.filter(|_| !self.batches.is_empty());
        self.oldest_start = earlier.into_iter().chain([batch.origin.started]).min();
        self.batches.push_back(batch);
    }

    pub(super) fn compressed(
        &mut self,
        id: BatchId,
        outcome: Result<SealedBatch>,
        completed: &mut CompletedBatches,
    ) {
        let Some(index) = self.position(id) else {
            return;
        };
        match outcome {
            Ok(sealed) => {
                let batch = &mut self.batches[index];
                let before = batch.memory;
                batch.put_compressed(sealed);
                completed
                    .growth
                    .push((batch.slot, batch.memory as isize - before as isize));
            }
            Err(error) => self.fail(index, error, completed),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.open.is_none() && self.batches.is_empty()
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.in_flight > 0
    }

    /// The broker that owes it answers, if that is not its leader any more.
    pub(super) fn awaited_former_leader(&self) -> Option<i32> {
        let has_moved = self.conditions.leader_error.is_none()
            && self.conditions.broker != Some(self.in_flight_to);
        (self.awaits_answer() && has_moved).then_some(self.in_flight_to)
    }

    /// The identity that its sequences count under.
    pub(super) fn producer(&self) -> Option<ProducerIdAndEpoch> {
        self.sequence.map(|(producer, _)| producer)
    }

    /// The batch to send next.
    pub(super) fn next(&self) -> Option<&ProducerBatch> {
        self.batches.iter().find(|batch| !batch.is_in_flight())
    }

    /// Whether one more batch may go to `leader` without risk to order.
    pub(super) fn has_window(&self, leader: i32, now: Instant) -> bool {
        self.in_flight == 0
            || (self.sequence.is_some()
                && !self.broken
                && self.in_flight < BATCHES_REMEMBERED
                && self.in_flight_to == leader
                && self.acked_at.is_some_and(|at| now < at + STATE_TRUSTED_FOR)
                && !self
                    .batches
                    .iter()
                    .take(BATCHES_REMEMBERED)
                    .any(|batch| batch.has_failed_before() || batch.is_old))
    }

    /// Moves to a new epoch if one is due. Returns whether the next batch can be given a sequence.
    pub(super) fn align(&mut self, identity: &mut ProducerIdentity) -> bool {
        match (*identity, self.sequence) {
            (ProducerIdentity::Anonymous, _) => return true,
            (ProducerIdentity::Transactional(current), Some((own, _))) if current == Some(own) => {
                return !self.broken;
            }
            (ProducerIdentity::Idempotent(_), Some((own, _))) => {
                // If the first batch is surely not in the log, those behind it cannot be.
                let in_doubt = self
                    .batches
                    .front()
                    .is_some_and(|it| it.stamp.is_some() && it.history.in_doubt);
                if !self.broken || self.in_flight > 0 || in_doubt {
                    return true;
                }
                identity.retire(own);
            }
            _ => {}
        }
        self.sequence = identity.current().map(|producer| (producer, 0));
        (self.broken, self.acked_at) = (false, None);
        self.batches
            .iter_mut()
            .take_while(|batch| batch.stamp.is_some())
            .for_each(|batch| batch.stamp = None);
        self.sequence.is_some()
    }

    /// Puts the next batch in flight.
    pub(super) fn send(
        &mut self,
        leader: i32,
        identity: ProducerIdentity,
        (now, now_ms): (Instant, i64),
    ) -> Option<(BatchId, Bytes)> {
        let batch = self
            .batches
            .iter_mut()
            .find(|batch| !batch.is_in_flight())
            .filter(|it| it.size().is_some())?;
        if let (None, Some((producer, next))) = (batch.stamp, &mut self.sequence) {
            batch.stamp = Some(Stamp {
                producer_id: producer.id,
                producer_epoch: producer.epoch,
                base_sequence: *next,
                transactional: matches!(identity, ProducerIdentity::Transactional(_)),
            });
            *next = sequence_after(*next, batch.count as i32);
        }
        batch.history.attempts += 1;
        batch.history.in_flight_since = Some(now);
        (self.in_flight, self.in_flight_to) = (self.in_flight + 1, leader);
        let bytes = batch.bytes()?;
        // A broker keeps a producer for as long as its transaction is open.
        batch.is_old = matches!(identity, ProducerIdentity::Idempotent(_))
            && batch
                .max_timestamp()
                .is_some_and(|newest| newest < now_ms - OLD_RECORDS_MS);
        Some((batch.id, bytes))
    }

    /// Takes in the answer about one batch. `backoff` gives the pause after a number of earlier failures.
    pub(super) fn answered(
        &mut self,
        (id, answer): (BatchId, Result<BatchAck, BatchError>),
        now: Instant,
        (options, backoff): (&ProducerOptions, impl FnOnce(u32) -> Duration),
        completed: &mut CompletedBatches,
    ) {
        self.in_flight -= 1;
        let Some(index) = self.position(id) else {
            return;
        };
        let ProducerBatch {
            history, is_old, ..
        } = &mut self.batches[index];
        history.in_flight_before += now - history.in_flight_since.take().unwrap_or(now);
        let BatchError { error, blamed } = match answer {
            Ok(written) => {
                self.acked_at = if *is_old && written.log_append_time.is_none() {
                    None
                } else {
                    Some(now)
                };
                self.written_at = Some(now);
                self.conditions.last_error = None;
                return completed
                    .settled
                    .extend(self.batches.remove(index).map(|batch| (batch, Ok(written))));
            }
            Err(refusal) => refusal,
        };
        history.in_doubt |= error.may_have_been_written();
        let (attempts, in_doubt) = (history.attempts, history.in_doubt);
        let (count, stamp) = (
            self.batches[index].count as usize,
            self.batches[index].stamp,
        );
        let transactional = stamp.is_some_and(|stamp| stamp.transactional);
        let out_of_sequence = match error.code() {
            Some(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER | ErrorCode::UNKNOWN_PRODUCER_ID) => {
                stamp.is_some()
            }
            Some(ErrorCode::INVALID_PRODUCER_EPOCH) => stamp.is_some() && !transactional,
            _ => false,
        };
        // Halving finds the records that are at fault, so that the others are not lost with them.
        let divisible = (error.kind() == ErrorKind::TooLarge && count > 1)
            || (!transactional && !error.is_retriable() && (1..count).contains(&blamed));

        if out_of_sequence && index > 0 {
            // It only came too early: the batch before it is unresolved.
            completed.retries += 1;
        } else if divisible {
            self.split(index, error, options, completed);
        } else if out_of_sequence && (in_doubt || transactional) {
            self.fail(index, error, completed);
        } else if attempts <= options.retries && (out_of_sequence || error.is_retriable()) {
            tracing::debug!(partition = %self.partition, attempts, %error, "a batch will be sent again");
            // A first gap is mended at once. One that a new epoch does not mend must not make a busy loop.
            if !out_of_sequence || attempts > 1 {
                self.retry_at = Some(now + backoff(attempts as u32 - 1));
            }
            self.broken |= out_of_sequence;
            self.conditions.last_error = Some(error);
            completed.retries += 1;
        } else {
            self.fail(index, error, completed);
        }
    }

    fn split(
        &mut self,
        index: usize,
        refusal: Error,
        options: &ProducerOptions,
        completed: &mut CompletedBatches,
    ) {
        tracing::warn!(partition = %self.partition, %refusal, "a batch is split in two and sent again");
        let whole = &self.batches[index];
        let Ok([first, second]) = options
            .compressor()
            .and_then(|mut compressor| whole.split(&mut compressor))
        else {
            return self.fail(index, refusal, completed);
        };
        completed.growth.push((
            whole.slot,
            (first.memory + second.memory) as isize - whole.memory as isize,
        ));
        completed.new_halves.push((second.slot, second.id));
        completed.retries += 1;
        self.batches[index] = first;
        self.batches.insert(index + 1, second);
    }

    /// When a batch may next expire, if there is any.
    pub(super) fn deadline(&self, timeout: Duration) -> Option<Instant> {
        let open = self.open.as_ref().map(|(open, _)| open.origin.started);
        self.oldest_start
            .filter(|_| !self.batches.is_empty())
            .into_iter()
            .chain(open)
            .min()
            .map(|at| at + timeout)
    }

    /// Fails the batches that started by `cutoff`, in flight or not; without one, all of them.
    pub(super) fn expire(
        &mut self,
        cutoff: Option<Instant>,
        explain: impl Fn(TimeoutContext) -> Error,
        completed: &mut CompletedBatches,
    ) {
        while let Some(index) = self
            .batches
            .iter()
            .position(|it| cutoff.is_none_or(|at| it.origin.started <= at))
        {
            let error = explain(self.context(&self.batches[index]));
            self.fail(index, error, completed);
        }
        self.oldest_start = self.batches.iter().map(|batch| batch.origin.started).min();
    }

    /// Fails the batches that are not in flight.
    pub(super) fn fail_waiting(&mut self, error: &Error, completed: &mut CompletedBatches) {
        while let Some(index) = self.batches.iter().position(|batch| !batch.is_in_flight()) {
            self.fail(index, error.clone(), completed);
        }
    }

    fn fail(&mut self, index: usize, error: Error, completed: &mut CompletedBatches) {
        let Some(batch) = self.batches.remove(index) else {
            return;
        };
        self.broken |= batch.stamp.is_some();
        completed.fail(batch, error.with_partition(&self.partition));
    }

    /// What holds up the first batch.
    pub(super) fn oldest_batch_context(&self) -> Option<TimeoutContext> {
        let open = || {
            let (opened, mark) = self.open.as_ref()?;
            let (partition, history) = (
                Some(self.partition.clone()),
                AttemptHistory {
                    mark: *mark,
                    ..AttemptHistory::default()
                },
            );
            Some(TimeoutContext {
                partition,
                records: 0,
                origin: opened.origin,
                history,
                conditions: self.conditions.clone(),
            })
        };
        self.batches
            .front()
            .map(|batch| self.context(batch))
            .or_else(open)
    }

    fn context(&self, batch: &ProducerBatch) -> TimeoutContext {
        TimeoutContext {
            partition: Some(self.partition.clone()),
            records: batch.count as usize,
            origin: batch.origin,
            history: batch.history.clone(),
            conditions: self.conditions.clone(),
        }
    }

    fn position(&self, id: BatchId) -> Option<usize> {
        self.batches
            .binary_search_by_key(&id, |batch| batch.id)
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        producer::{batch::SendOrigin, delivery::BatchPromise},
        record::{self, BatchBuilder, BufferPool, Compression, Compressor, RecordParts},
        runtime,
    };

    #[test]
    fn sequences_wrap_after_the_largest_even_inside_a_batch_that_is_split() {
        let (now, producer) = (runtime::now(), ProducerIdAndEpoch { id: 1, epoch: 0 });
        let mut queue = PartitionQueue::new(TopicPartition::new("t", 0));
        queue.sequence = Some((producer, i32::MAX - 2));
        let sequences = [2, 4, 1].into_iter().zip(0..).map(|(count, id)| {
            let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
            (0..count).for_each(|_| builder.append(&RecordParts::default()));
            queue.push(ProducerBatch::new(
                BatchId(id, 0),
                0,
                builder,
                BatchPromise::default(),
                SendOrigin::at(now),
            ));
            let (_, mut bytes) = queue
                .send(1, ProducerIdentity::Idempotent(Some(producer)), (now, 0))
                .unwrap();
            record::RecordBatch::split_from(&mut bytes)
                .unwrap()
                .unwrap()
                .stamp()
                .base_sequence
        });
        assert_eq!(sequences.collect::<Vec<_>>(), [i32::MAX - 2, i32::MAX, 3]);
        let halves = queue.batches[1]
            .split(&mut Compressor::new(Compression::None, None).unwrap())
            .unwrap();
        assert_eq!(
            halves.map(|half| half.stamp.unwrap().base_sequence),
            [i32::MAX, 1]
        );
    }
}
