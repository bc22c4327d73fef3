//! Recycled buffers.
//!
//! A buffer is zeroed once, when it is allocated, and its whole capacity stays initialised. That
//! lets safe code and codecs write into it again and again at no cost.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;

/// Bounds the search for a buffer of the right size.
const MAX_IDLE_BUFFERS: usize = 1024;

const CACHE_LINE: usize = 64;
/// How far ahead of its writes a buffer is brought into the cache.
const STRETCH: usize = 16 * CACHE_LINE;

/// Keeps the buffers that were dropped last, up to a number of bytes.
#[derive(Clone)]
pub(crate) struct BufferPool(Arc<Mutex<IdleBuffers>>);

struct IdleBuffers {
    buffers: VecDeque<Box<[u8]>>,
    bytes: usize,
    max_bytes: usize,
}

impl BufferPool {
    pub(crate) fn new(max_idle_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(IdleBuffers {
            buffers: VecDeque::new(),
            bytes: 0,
            max_bytes: max_idle_bytes,
        })))
    }

    /// An empty buffer of exactly this capacity. Callers keep to a few sizes, so that buffers are
    /// found again.
    pub(super) fn take(&self, capacity: usize) -> Buffer {
        let mut idle = self.idle();
        let found = idle
            .buffers
            .iter()
            .rposition(|bytes| bytes.len() == capacity);
        let recycled = found.and_then(|index| idle.buffers.remove(index));
        if recycled.is_some() {
            idle.bytes -= capacity;
        }
        drop(idle);
        Buffer {
            bytes: recycled.unwrap_or_else(|| vec![0; capacity].into()),
            len: 0,
            pool: self.clone(),
        }
    }

    fn put(&self, bytes: Box<[u8]>) {
        let mut idle = self.idle();
        if bytes.len() > idle.max_bytes {
            return;
        }
        idle.bytes += bytes.len();
        idle.buffers.push_back(bytes);
        while idle.bytes > idle.max_bytes || idle.buffers.len() > MAX_IDLE_BUFFERS {
            idle.bytes -= idle.buffers.pop_front().map_or(0, |oldest| oldest.len());
        }
    }

    fn idle(&self) -> MutexGuard<'_, IdleBuffers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Bytes being written. They return to their pool when dropped.
pub(super) struct Buffer {
    bytes: Box<[u8]>,
    len: usize,
    pool: BufferPool,
}

impl Buffer {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn pool(&self) -> &BufferPool {
        &self.pool
    }

    pub(super) fn extend(&mut self, bytes: &[u8]) {
        self.room(bytes.len())[..bytes.len()].copy_from_slice(bytes);
        self.advance(bytes.len());
    }

    /// All the space after the written part, grown to at least `wanted` bytes.
    #[inline(always)]
    pub(super) fn room(&mut self, wanted: usize) -> &mut [u8] {
        if self.capacity() - self.len < wanted {
            self.set_capacity((self.len + wanted).next_power_of_two());
        }
        &mut self.bytes[self.len..]
    }

    /// Counts `written` bytes of the room as written.
    #[inline]
    pub(super) fn advance(&mut self, written: usize) {
        self.len += written;
    }

    /// Brings the next stretch of room into the cache, if the last `written` bytes have begun a new
    /// stretch.
    ///
    /// A recycled buffer is cold, and the producer's lock waits for each record's writes to land.
    /// Written together like this, the lines miss the cache side by side instead of one after the
    /// other.
    #[inline(always)]
    pub(super) fn warm_ahead(&mut self, written: usize) {
        if self.len % STRETCH < written && written < STRETCH {
            let next = self
                .bytes
                .chunks_mut(STRETCH)
                .nth(self.len / STRETCH + 1)
                .unwrap_or_default();
            for byte in next.iter_mut().step_by(CACHE_LINE) {
                *byte = 0;
            }
        }
    }

    pub(super) fn set_capacity(&mut self, capacity: usize) {
        let mut other = self.pool.take(capacity);
        other.bytes[..self.len].copy_from_slice(self.as_ref());
        mem::swap(&mut self.bytes, &mut other.bytes);
    }

    pub(super) fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.put(mem::take(&mut self.bytes));
    }
}
