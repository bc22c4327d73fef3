//! Compresses sealed batches in tasks of their own, so that neither the lock nor the sender waits for a codec.

use std::{
    collections::VecDeque,
    panic,
    task::{Context, Poll},
};

use futures_util::FutureExt;
use tokio::task::JoinHandle;

use crate::producer::{
    batch::{BatchId, PartitionSlot, ProducerBatch},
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
    pub(super) fn add(&mut self, batch: &mut ProducerBatch) {
        self.waiting.extend(
            batch
                .take_for_compression()
                .map(|sealed| (batch.slot, batch.id, sealed)),
        );
    }

    pub(super) fn start(&mut self, options: &ProducerOptions, runtime: &Runtime) -> Result<()> {
        while !self.waiting.is_empty() && self.running.len() < MAX_JOBS {
            let mut compressor = self.idle.pop().map_or_else(|| options.compressor(), Ok)?;
            let mut bytes = 0;
            let fitting = self.waiting.iter().take_while(|(.., sealed)| {
                bytes += sealed.size();
                bytes <= JOB_BYTES
            });
            let batches: Vec<_> = self.waiting.drain(..fitting.count().max(1)).collect();
            let quick = is_fast(options) && batches[0].2.size() <= 4 * JOB_BYTES;
            let job = move || {
                let compress = |(slot, id, mut sealed): (_, _, SealedBatch)| {
                    (slot, id, sealed.compress(&mut compressor).map(|()| sealed))
                };
                let done = batches.into_iter().map(compress).collect();
                (compressor, done)
            };
            // A change of thread costs more than a fast codec holds an async one.
            self.running.push(if quick {
                runtime.spawn(async { job() })
            } else {
                runtime.spawn_blocking(job)
            });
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
                    batches
                        .into_iter()
                        .for_each(|(slot, id, outcome)| done(slot, id, outcome));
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
        Compression::Lz4 => options.compression_level == Some(9),
        Compression::Zstd => options.compression_level <= Some(3),
        _ => true,
    }
}
