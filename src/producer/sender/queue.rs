//! One partition's sealed batches: their order, their sequences, and how many may be in flight. No
//! I/O and no clock.
//!
//! Three rules keep every record once and in order (KIP-98):
//! - A batch that may have been written is only ever sent again unchanged, so that the broker can
//!   recognise it.
//! - Batches are pipelined only while all is well. A broker that holds no state for the producer
//!   accepts any sequence, and one that does remembers just five batches.
//! - No sequence is used twice in one epoch.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    node::ReadyBatch,
    remedy::{BatchError, BatchRemedy, choose_remedy},
};
use crate::producer::{
    accumulator::BatchOpening,
    batch::{AttemptHistory, BatchId, CompletedBatches, ProducerBatch},
    delivery::BatchAck,
    identity::{ProducerIdAndEpoch, ProducerIdentity},
    options::ProducerOptions,
    timeout::{PartitionConditions, TimeoutContext, WaitTimes},
};
use crate::{
    error::{Error, Result},
    log,
    record::{SealedBatch, Stamp, sequence_after},
    types::TopicPartition,
};

/// A broker recognises a retry of any of the last five batches of a producer in a partition.
const BATCHES_REMEMBERED: usize = 5;

/// For how long after an ack the broker is trusted to hold the producer's state.
const STATE_TRUSTED_FOR: Duration = Duration::from_secs(60);

/// A broker counts `producer.id.expiration.ms`, a day by default, from the newest timestamp in the
/// producer's last batch.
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
    /// Requests that await a response, including those whose batch has expired meanwhile; and their
    /// broker.
    in_flight: usize,
    in_flight_to: i32,
    pub(super) retry_at: Option<Instant>,
    /// The epoch that the partition writes under, and the sequence of its next new batch.
    sequence: Option<(ProducerIdAndEpoch, i32)>,
    /// A sequence was given out and will not be written, so later ones need a new epoch.
    has_sequence_gap: bool,
    /// The last ack that shows that the broker holds the producer's state.
    acked_at: Option<Instant>,
    pub(super) written_at: Option<Instant>,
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
            has_sequence_gap: false,
            acked_at: None,
            written_at: None,
        }
    }

    pub(super) fn note_open_batch(&mut self, opening: BatchOpening, now: Instant) {
        let mark = match &self.open {
            Some((known, mark)) if known.id == opening.id => *mark,
            _ => self.conditions.stopwatch.read(now),
        };
        self.open = Some((opening, mark));
    }

    /// Takes the batch that was open, now sealed.
    pub(super) fn push(&mut self, mut batch: ProducerBatch) {
        if let Some((_, mark)) = self.open.take() {
            batch.history.mark = mark;
        }
        let started = batch.origin.started;
        if self.batches.is_empty() || self.oldest_start.is_none_or(|oldest| started < oldest) {
            self.oldest_start = Some(started);
        }
        self.batches.push_back(batch);
    }

    pub(super) fn handle_compressed(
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

    pub(super) fn awaits_response(&self) -> bool {
        self.in_flight > 0
    }

    /// The broker that owes it responses, if that is not its leader any more.
    pub(super) fn awaited_former_leader(&self) -> Option<i32> {
        let has_moved = self.conditions.leader_error.is_none()
            && self.conditions.broker != Some(self.in_flight_to);
        (self.awaits_response() && has_moved).then_some(self.in_flight_to)
    }

    /// The identity that its sequences count under.
    pub(super) fn producer(&self) -> Option<ProducerIdAndEpoch> {
        self.sequence.map(|(producer, _)| producer)
    }

    /// The batch to send next.
    pub(super) fn next_batch(&self) -> Option<&ProducerBatch> {
        self.batches.iter().find(|batch| !batch.is_in_flight())
    }

    /// The batch to offer to the leader. There is none while the next one is being compressed.
    pub(super) fn next_offer(&self) -> Option<ReadyBatch> {
        match (self.next_batch(), &self.open) {
            (Some(batch), _) if !batch.is_being_compressed() => Some(ReadyBatch::Sealed(batch.id)),
            (None, Some((opening, _))) => Some(ReadyBatch::Open(opening.linger_until, opening.id)),
            _ => None,
        }
    }

    /// Whether one more batch may go to `leader` without risk to order.
    pub(super) fn has_window(&self, leader: i32, now: Instant) -> bool {
        if self.in_flight == 0 {
            return true;
        }
        // Only unbroken sequences make a broker refuse a batch that has overtaken another.
        if self.sequence.is_none() || self.has_sequence_gap {
            return false;
        }
        if self.in_flight >= BATCHES_REMEMBERED || self.in_flight_to != leader {
            return false;
        }
        // A broker without state for the producer accepts any sequence (KIP-360).
        let broker_has_state = self.acked_at.is_some_and(|at| now < at + STATE_TRUSTED_FOR);
        let mut window = self.batches.iter().take(BATCHES_REMEMBERED);
        broker_has_state && !window.any(|batch| batch.has_failed_before() || batch.is_old)
    }

    /// Moves to a new epoch if one is due, where sequences start at 0 (KIP-360). Returns whether
    /// the next batch can be given a sequence.
    pub(super) fn align_epoch(&mut self, identity: &mut ProducerIdentity) -> bool {
        match (*identity, self.sequence) {
            (ProducerIdentity::Anonymous, _) => return true,
            (ProducerIdentity::Transactional(current), Some((own, _))) if current == Some(own) => {
                return !self.has_sequence_gap;
            }
            (ProducerIdentity::Idempotent(_), Some((own, _))) => {
                // In a new epoch the broker could not recognise a batch that it has written. If the
                // first batch is surely not in the log, those behind it cannot be.
                let first = self.batches.front();
                let in_doubt =
                    first.is_some_and(|batch| batch.stamp.is_some() && batch.history.in_doubt);
                if !self.has_sequence_gap || self.in_flight > 0 || in_doubt {
                    return true;
                }
                identity.retire(own);
            }
            _ => {}
        }
        self.sequence = identity.current().map(|producer| (producer, 0));
        self.has_sequence_gap = false;
        self.acked_at = None;
        for batch in &mut self.batches {
            // Batches are stamped in order, so the rest have no stamp either.
            if batch.stamp.is_none() {
                break;
            }
            batch.stamp = None;
        }
        self.sequence.is_some()
    }

    /// Puts the next batch in flight. It gets its sequence at its first attempt in an epoch.
    pub(super) fn send_next(
        &mut self,
        leader: i32,
        identity: ProducerIdentity,
        now: Instant,
        wall_clock_ms: i64,
    ) -> Option<(BatchId, Bytes)> {
        let batch = self
            .batches
            .iter_mut()
            .find(|batch| !batch.is_in_flight())?;
        if batch.is_being_compressed() {
            return None;
        }
        if batch.stamp.is_none()
            && let Some((producer, next)) = &mut self.sequence
        {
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
        self.in_flight += 1;
        self.in_flight_to = leader;
        let bytes = batch.bytes()?;
        // A broker keeps a producer for as long as its transaction is open.
        batch.is_old = matches!(identity, ProducerIdentity::Idempotent(_))
            && batch
                .max_timestamp()
                .is_some_and(|newest| newest < wall_clock_ms - OLD_RECORDS_MS);
        Some((batch.id, bytes))
    }

    /// Takes in the result of one attempt at a batch. `random` gives a backoff its jitter.
    pub(super) fn handle_response(
        &mut self,
        id: BatchId,
        result: Result<BatchAck, BatchError>,
        options: &ProducerOptions,
        now: Instant,
        random: impl FnOnce() -> u64,
        completed: &mut CompletedBatches,
    ) {
        self.in_flight -= 1;
        // The batch may have expired in flight.
        let Some(index) = self.position(id) else {
            return;
        };
        let history = &mut self.batches[index].history;
        if let Some(since) = history.in_flight_since.take() {
            history.in_flight_before += now - since;
        }
        let failure = match result {
            Ok(ack) => return self.succeed(index, ack, now, completed),
            Err(failure) => failure,
        };
        // Doubt lasts: a later refusal says nothing about what an earlier attempt did.
        if failure.error.may_have_been_written() {
            history.in_doubt = true;
        }
        let attempts = history.attempts;
        let remedy = choose_remedy(&self.batches[index], index == 0, &failure, options);
        let error = failure.error;
        match remedy {
            BatchRemedy::AwaitPredecessor => completed.retries += 1,
            BatchRemedy::Split => self.split(index, error, options, completed),
            BatchRemedy::Fail => self.fail(index, error, completed),
            BatchRemedy::Retry { in_new_epoch } => {
                let partition = &self.partition;
                log::debug!(%partition, attempts, %error, "a batch will be sent again");
                // A first gap is mended at once. One that a new epoch does not mend must not make a
                // busy loop.
                if !in_new_epoch || attempts > 1 {
                    let wait = options.retry_backoff.wait(attempts as u32 - 1, random());
                    self.retry_at = Some(now + wait);
                }
                if in_new_epoch {
                    self.has_sequence_gap = true;
                }
                self.conditions.last_error = Some(error);
                completed.retries += 1;
            }
        }
    }

    fn succeed(
        &mut self,
        index: usize,
        ack: BatchAck,
        now: Instant,
        completed: &mut CompletedBatches,
    ) {
        let Some(batch) = self.batches.remove(index) else {
            return;
        };
        let may_be_forgotten = batch.is_old && ack.log_append_time.is_none();
        self.acked_at = if may_be_forgotten { None } else { Some(now) };
        self.written_at = Some(now);
        self.conditions.last_error = None;
        completed.settled.push((batch, Ok(ack)));
    }

    /// The halves take over the sequences of the whole, so the batches behind keep theirs
    /// (KIP-126).
    fn split(
        &mut self,
        index: usize,
        refusal: Error,
        options: &ProducerOptions,
        completed: &mut CompletedBatches,
    ) {
        let partition = &self.partition;
        log::warn!(%partition, %refusal, "a batch is split in two and sent again");
        let whole = &self.batches[index];
        let Ok([first, second]) = options
            .compressor()
            .and_then(|mut compressor| whole.split(&mut compressor))
        else {
            return self.fail(index, refusal, completed);
        };
        let growth = (first.memory + second.memory) as isize - whole.memory as isize;
        completed.growth.push((whole.slot, growth));
        completed.new_halves.push((second.slot, second.id));
        completed.retries += 1;
        self.batches[index] = first;
        self.batches.insert(index + 1, second);
    }

    /// When a batch may next expire, if there is any.
    pub(super) fn deadline(&self, timeout: Duration) -> Option<Instant> {
        let open = self
            .open
            .as_ref()
            .map(|(opening, _)| opening.origin.started);
        let sealed = if self.batches.is_empty() {
            None
        } else {
            self.oldest_start
        };
        let oldest = [open, sealed].into_iter().flatten().min()?;
        Some(oldest + timeout)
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
            .position(|batch| cutoff.is_none_or(|at| batch.origin.started <= at))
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
        // The batch may be in the log, where a later one with its sequence would count as its
        // retry.
        if batch.stamp.is_some() {
            self.has_sequence_gap = true;
        }
        completed.fail(batch, error.with_partition(&self.partition));
    }

    /// What holds up the first batch.
    pub(super) fn oldest_batch_context(&self) -> Option<TimeoutContext> {
        if let Some(batch) = self.batches.front() {
            return Some(self.context(batch));
        }
        let (opening, mark) = self.open.as_ref()?;
        Some(TimeoutContext {
            partition: Some(self.partition.clone()),
            records: 0,
            origin: opening.origin,
            history: AttemptHistory {
                mark: *mark,
                ..AttemptHistory::default()
            },
            conditions: self.conditions.clone(),
        })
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

    /// A reply is nearly always for the first batch, and a search of a backlog misses the cache.
    fn position(&self, id: BatchId) -> Option<usize> {
        if self.batches.front()?.id == id {
            return Some(0);
        }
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
        let now = runtime::now();
        let producer = ProducerIdAndEpoch { id: 1, epoch: 0 };
        let identity = ProducerIdentity::Idempotent(Some(producer));
        let mut queue = PartitionQueue::new(TopicPartition::new("t", 0));
        queue.sequence = Some((producer, i32::MAX - 2));
        let mut sequences = Vec::new();
        for (id, count) in [(0, 2), (1, 4), (2, 1)] {
            let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
            for _ in 0..count {
                builder.append(&RecordParts::default());
            }
            let origin = SendOrigin::at(now);
            queue.push(ProducerBatch::new(
                BatchId(id, 0),
                0,
                builder,
                BatchPromise::default(),
                origin,
            ));
            let (_, mut bytes) = queue.send_next(1, identity, now, 0).unwrap();
            let batch = record::RecordBatch::split_from(&mut bytes)
                .unwrap()
                .unwrap();
            sequences.push(batch.stamp().base_sequence);
        }
        assert_eq!(sequences, [i32::MAX - 2, i32::MAX, 3]);
        let halves = queue.batches[1]
            .split(&mut Compressor::new(Compression::None, None).unwrap())
            .unwrap();
        assert_eq!(
            halves.map(|half| half.stamp.unwrap().base_sequence),
            [i32::MAX, 1]
        );
    }
}
