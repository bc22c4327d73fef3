//! Compresses sealed batches in tasks of their own, so that neither the lock nor the sender waits
//! for a codec.

use std::{
    collections::VecDeque,
    panic,
    task::{Context, Poll},
};

use futures_util::FutureExt;
use tokio::task::JoinHandle;

use crate::producer::{
    batch::{BatchId, PartitionSlot},
    options::ProducerOptions,
};
use crate::{
    error::Result,
    record::{Compression, Compressor, SealedBatch},
    runtime::Runtime,
};

const MAX_JOBS: usize = 4;

/// Enough to pay for a task, and little enough that a fast codec is done in about a millisecond.
const JOB_BYTES: usize = 256 << 10;

/// A job gives its compressor back, for the next job to use.
type CompressionOutput = (
    Compressor,
    Vec<(PartitionSlot, BatchId, Result<SealedBatch>)>,
);

#[derive(Default)]
pub(super) struct CompressionJobs {
    waiting: VecDeque<(PartitionSlot, BatchId, SealedBatch)>,
    running: Vec<JoinHandle<CompressionOutput>>,
    idle: Vec<Compressor>,
}

impl CompressionJobs {
    pub(super) fn add(&mut self, slot: PartitionSlot, id: BatchId, batch: SealedBatch) {
        self.waiting.push_back((slot, id, batch));
    }

    /// Starts jobs for the batches that wait, as far as `MAX_JOBS` allows.
    pub(super) fn start(&mut self, options: &ProducerOptions, runtime: &Runtime) -> Result<()> {
        while !self.waiting.is_empty() && self.running.len() < MAX_JOBS {
            let mut compressor = match self.idle.pop() {
                Some(compressor) => compressor,
                None => options.compressor()?,
            };
            let mut batches = Vec::new();
            let mut bytes = 0;
            while let Some((_, _, next)) = self.waiting.front()
                && (batches.is_empty() || bytes + next.size() <= JOB_BYTES)
            {
                bytes += next.size();
                batches.extend(self.waiting.pop_front());
            }
            let job = move || {
                let mut results = Vec::with_capacity(batches.len());
                for (slot, id, mut batch) in batches {
                    let result = batch.compress(&mut compressor).map(|()| batch);
                    results.push((slot, id, result));
                }
                (compressor, results)
            };
            // For a fast codec, moving to a blocking thread would take longer than the job.
            let handle = if is_fast(options) && bytes <= 4 * JOB_BYTES {
                runtime.spawn(async { job() })
            } else {
                runtime.spawn_blocking(job)
            };
            self.running.push(handle);
        }
        Ok(())
    }

    /// Hands over the batches of the jobs that have ended, and returns whether there were any.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut done: impl FnMut(PartitionSlot, BatchId, Result<SealedBatch>),
    ) -> bool {
        let before = self.running.len();
        self.running.retain_mut(|job| {
            let Poll::Ready(outcome) = job.poll_unpin(cx) else {
                return true;
            };
            match outcome.map_err(|failure| failure.try_into_panic()) {
                Ok((compressor, batches)) => {
                    self.idle.push(compressor);
                    for (slot, id, result) in batches {
                        done(slot, id, result);
                    }
                }
                Err(Ok(payload)) => panic::resume_unwind(payload),
                // The runtime is shutting down, and takes the sender with it.
                Err(Err(_cancelled)) => {}
            }
            false
        });
        self.running.len() < before
    }
}

fn is_fast(options: &ProducerOptions) -> bool {
    match options.compression {
        Compression::Gzip => false,
        // Level 9 is the default, and stands for the fast compressor, as it does in Java.
        Compression::Lz4 => options.compression_level == Some(9),
        Compression::Zstd => options.compression_level <= Some(3),
        _ => true,
    }
}
