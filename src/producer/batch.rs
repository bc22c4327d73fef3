//! A batch from its sealing to its outcome.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{
    delivery::{BatchAck, BatchPromise},
    timeout::WaitTimes,
};
use crate::{
    error::{Error, ErrorKind, Result},
    record::{
        self, BatchBuilder, BufferPool, Compressor, Decompressor, RecordParts, SealedBatch, Stamp,
        sequence_after, split_record,
    },
};

/// What a batch is charged beside its buffer: its outcome, and its entries in queues and requests.
pub(super) const BATCH_OVERHEAD: usize = 512;

/// A partition's index in the accumulator, and in the sender.
pub(super) type PartitionSlot = usize;

/// Batches sort in the order of their opening. The second number tells apart the pieces of one that
/// was split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BatchId(pub(super) u64, pub(super) u32);

/// The start of a batch's oldest send, and what that send waited for before it was queued.
#[derive(Clone, Copy, Debug)]
pub(super) struct SendOrigin {
    pub(super) started: Instant,
    pub(super) metadata_wait: Duration,
    pub(super) room_wait: Duration,
}

impl SendOrigin {
    pub(super) fn at(started: Instant) -> Self {
        Self {
            started,
            metadata_wait: Duration::ZERO,
            room_wait: Duration::ZERO,
        }
    }

    /// For a call that has waited for nothing but metadata.
    pub(super) fn waiting_for_metadata(started: Instant, now: Instant) -> Self {
        Self {
            metadata_wait: now - started,
            ..Self::at(started)
        }
    }
}

pub(super) struct ProducerBatch {
    pub(super) id: BatchId,
    pub(super) slot: PartitionSlot,
    pub(super) count: u32,
    /// What the budget is charged for it.
    pub(super) memory: usize,
    /// Its size before compression.
    pub(super) plain_size: usize,
    pub(super) origin: SendOrigin,
    pub(super) promise: BatchPromise,
    /// `None` while it is away to be compressed.
    payload: Option<BatchPayload>,
    /// The producer id, epoch and base sequence. Given at the first attempt, and kept for every
    /// retry in that epoch.
    pub(super) stamp: Option<Stamp>,
    /// Its records are so old that the broker may forget their producer as soon as it has written
    /// them.
    pub(super) is_old: bool,
    pub(super) history: AttemptHistory,
}

enum BatchPayload {
    Sealed(SealedBatch),
    Stamped(record::RecordBatch),
}

#[derive(Clone, Default)]
pub(super) struct AttemptHistory {
    /// What its partition's stopwatch showed when it was opened.
    pub(super) mark: WaitTimes,
    pub(super) attempts: usize,
    pub(super) in_flight_since: Option<Instant>,
    /// The time that its earlier attempts spent in flight.
    pub(super) in_flight_before: Duration,
    /// An attempt that failed may have written it.
    pub(super) in_doubt: bool,
}

impl ProducerBatch {
    pub(super) fn new(
        id: BatchId,
        slot: PartitionSlot,
        builder: BatchBuilder,
        promise: BatchPromise,
        origin: SendOrigin,
    ) -> Self {
        Self {
            id,
            slot,
            count: builder.count(),
            memory: builder.capacity() + BATCH_OVERHEAD,
            plain_size: builder.size(),
            origin,
            promise,
            payload: Some(BatchPayload::Sealed(builder.seal())),
            stamp: None,
            is_old: false,
            history: AttemptHistory::default(),
        }
    }

    /// Its size on the wire, once that is known.
    pub(super) fn size(&self) -> Option<usize> {
        self.payload.as_ref().map(|payload| match payload {
            BatchPayload::Sealed(sealed) => sealed.size(),
            BatchPayload::Stamped(stamped) => stamped.bytes().len(),
        })
    }

    pub(super) fn is_being_compressed(&self) -> bool {
        self.payload.is_none()
    }

    pub(super) fn is_in_flight(&self) -> bool {
        self.history.in_flight_since.is_some()
    }

    pub(super) fn has_failed_before(&self) -> bool {
        self.history.attempts > usize::from(self.is_in_flight())
    }

    pub(super) fn take_for_compression(&mut self) -> Option<SealedBatch> {
        match self.payload.take()? {
            BatchPayload::Sealed(sealed) => Some(sealed),
            BatchPayload::Stamped(_) => None,
        }
    }

    pub(super) fn put_compressed(&mut self, sealed: SealedBatch) {
        self.memory = sealed.capacity() + BATCH_OVERHEAD;
        self.payload = Some(BatchPayload::Sealed(sealed));
    }

    /// The bytes to send. A retry under the same stamp reuses them.
    pub(super) fn bytes(&mut self) -> Option<Bytes> {
        let stamp = self.stamp.unwrap_or(Stamp::NONE);
        let stamped = match self.payload.take()? {
            BatchPayload::Sealed(sealed) => sealed.finish(stamp),
            BatchPayload::Stamped(stamped) if stamped.stamp() == stamp => stamped,
            BatchPayload::Stamped(stamped) => stamped.restamped(stamp),
        };
        let bytes = stamped.bytes().clone();
        self.payload = Some(BatchPayload::Stamped(stamped));
        Some(bytes)
    }

    /// The time of its newest record, once it has been sent.
    pub(super) fn max_timestamp(&self) -> Option<i64> {
        match self.payload.as_ref()? {
            BatchPayload::Sealed(_) => None,
            BatchPayload::Stamped(stamped) => Some(stamped.max_timestamp()),
        }
    }

    /// Two batches that take over this one's records, sequences and deliveries. It must have been
    /// sent.
    pub(super) fn split(&self, compressor: &mut Compressor) -> Result<[Self; 2]> {
        let Some(BatchPayload::Stamped(whole)) = &self.payload else {
            return Err(Error::new(
                ErrorKind::Protocol,
                "a broker refused a batch that was never sent",
            ));
        };
        let at = self.count / 2;
        let pool = BufferPool::new(0);
        let mut first = BatchBuilder::new(&pool, 0);
        let mut second = BatchBuilder::new(&pool, 0);
        let plain = Decompressor::default().records(whole, usize::MAX)?;
        let mut rest = &plain[..];
        while let Some(record) = split_record(&mut rest) {
            let builder = if (record.offset_delta as u32) < at {
                &mut first
            } else {
                &mut second
            };
            builder.append(&RecordParts {
                timestamp: whole.base_timestamp() + record.timestamp_delta,
                key: record.key,
                value: record.value,
                headers: &record.headers.collect::<Vec<_>>(),
            });
        }
        let mut half = |mut builder: BatchBuilder, skipped: u32| -> Result<Self> {
            // A split cannot wait for room in the budget, so it takes no more than it must.
            builder.set_capacity(builder.size());
            let id = BatchId(self.id.0, self.id.1 + skipped);
            let mut half = Self::new(id, self.slot, builder, BatchPromise::default(), self.origin);
            half.history = self.history.clone();
            half.stamp = self.stamp.map(|stamp| Stamp {
                base_sequence: sequence_after(stamp.base_sequence, skipped as i32),
                ..stamp
            });
            if let Some(mut sealed) = half.take_for_compression() {
                sealed.compress(compressor)?;
                half.put_compressed(sealed);
            }
            Ok(half)
        };
        let mut first = half(first, 0)?;
        let mut second = half(second, at)?;
        [first.promise, second.promise] = self.promise.split(at);
        Ok([first, second])
    }
}

/// What the sender's queues have done that the state under the lock has yet to hear of.
#[derive(Default)]
pub(super) struct CompletedBatches {
    pub(super) settled: Vec<(ProducerBatch, Result<BatchAck>)>,
    /// The second half of each batch that was split.
    pub(super) new_halves: Vec<(PartitionSlot, BatchId)>,
    /// How much more memory a partition's batches take, through splitting and compression.
    pub(super) growth: Vec<(PartitionSlot, isize)>,
    pub(super) retries: usize,
}

impl CompletedBatches {
    pub(super) fn fail(&mut self, batch: ProducerBatch, error: Error) {
        let error = error.maybe_written(batch.history.in_doubt || batch.is_in_flight());
        self.settled.push((batch, Err(error)));
    }
}
