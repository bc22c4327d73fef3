//! Cuts a socket's bytes into replies. Large ones are read straight into recycled buffers.

use std::{collections::VecDeque, io};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

/// A reply up to this size takes one read, and is then copied out.
const SMALL_BYTES: usize = 4096;

/// One buffer for the reply that the application is reading, and one for the reply behind it.
const RECYCLED_BUFFERS: usize = 2;

pub(super) struct FrameReader {
    limit: usize,
    small: BytesMut,
    /// A large reply that is partly read, and its size.
    large: Option<(BytesMut, usize)>,
    /// Empty handles on the buffers of earlier replies. One can be used again once its reply is
    /// dropped.
    recycled_buffers: VecDeque<BytesMut>,
}

impl FrameReader {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            small: BytesMut::new(),
            large: None,
            recycled_buffers: VecDeque::new(),
        }
    }

    /// The next reply, without its size. Cancel-safe.
    pub(super) async fn next(&mut self, input: &mut (impl AsyncRead + Unpin)) -> io::Result<Bytes> {
        loop {
            if let Some(frame) = self.take_whole()? {
                return Ok(frame);
            }
            let read = match &mut self.large {
                Some((buffer, size)) => {
                    let missing = *size - buffer.len();
                    input.read_buf(&mut buffer.limit(missing)).await?
                }
                None => {
                    self.small.reserve(SMALL_BYTES);
                    input.read_buf(&mut self.small).await?
                }
            };
            if read == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the broker closed the connection",
                ));
            }
        }
    }

    fn take_whole(&mut self) -> io::Result<Option<Bytes>> {
        if self.large.is_some() {
            let whole = self.large.take_if(|(buffer, size)| buffer.len() == *size);
            return Ok(whole.map(|(buffer, _)| self.freeze_and_recycle(buffer)));
        }
        let Ok(size) = (&self.small[..]).try_get_u32().map(|size| size as usize) else {
            return Ok(None);
        };
        if size > self.limit {
            let cause = format!(
                "a reply of {size} bytes is past the limit of {} (receive.message.max.bytes)",
                self.limit
            );
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        if let Some(frame) = self.small.get(4..4 + size).map(Bytes::copy_from_slice) {
            self.small.advance(4 + size);
            // A small reply means that the consumer has caught up, so a recycled buffer is freed.
            self.recycled_buffers.pop_front();
            return Ok(Some(frame));
        }
        if size > SMALL_BYTES {
            let mut buffer = self.buffer_for(size);
            buffer.put_slice(&self.small[4..]);
            self.small.clear();
            self.large = Some((buffer, size));
        }
        Ok(None)
    }

    fn buffer_for(&mut self, size: usize) -> BytesMut {
        let free = self
            .recycled_buffers
            .iter_mut()
            .position(|buffer| buffer.try_reclaim(size));
        // A reply that someone keeps pins its whole buffer, so the buffer must not be far larger.
        let recycled = free
            .and_then(|index| self.recycled_buffers.remove(index))
            .filter(|buffer| buffer.capacity() / 4 <= size);
        recycled.unwrap_or_else(|| BytesMut::with_capacity(size + size / 8))
    }

    fn freeze_and_recycle(&mut self, mut buffer: BytesMut) -> Bytes {
        if self.recycled_buffers.len() == RECYCLED_BUFFERS {
            self.recycled_buffers.pop_front();
        }
        self.recycled_buffers
            .push_back(buffer.split_off(buffer.capacity()));
        buffer.freeze()
    }
}
