//! A queue of bytes between a socket and the relay.

use std::io;
use std::ops::Deref;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncReadExt;

use super::Stream;

const SMALLEST_READ: usize = 512;
const LARGEST_READ: usize = 128 * 1024;
/// What an idle client may keep of each of its buffers.
const IDLE_CAPACITY: usize = 2048;

#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl Buffer {
    /// For appending.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        if self.start > 0 && self.start >= self.len() {
            self.bytes.drain(..self.start);
            self.start = 0;
        }
        &mut self.bytes
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.tail().extend_from_slice(bytes);
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
    }

    pub fn split_off(&mut self, at: usize) -> Vec<u8> {
        self.bytes.split_off(self.start + at)
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Gives back the memory that a burst needed.
    pub fn shrink(&mut self) {
        self.shrink_to(IDLE_CAPACITY);
    }

    /// The same for a backend's buffer, which may stay large enough to stream.
    pub fn shrink_for_streaming(&mut self) {
        self.shrink_to(2 * LARGEST_READ);
    }

    /// Appends what the stream has. Zero means that it has ended.
    pub fn poll_fill(&mut self, stream: &mut Stream, cx: &mut Context) -> Poll<io::Result<usize>> {
        let bytes = self.tail();
        bytes.reserve(SMALLEST_READ);
        let len = ready!(pin!(stream.read_buf(bytes)).poll(cx))?;
        if bytes.len() == bytes.capacity() && bytes.capacity() < LARGEST_READ {
            bytes.reserve(bytes.len());
        }
        Poll::Ready(Ok(len))
    }

    fn shrink_to(&mut self, capacity: usize) {
        if self.is_empty() && self.bytes.capacity() > capacity {
            *self = Self::default();
        }
    }
}
