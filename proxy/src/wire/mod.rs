//! The Postgres wire protocol, as raw frames.

mod buffer;
pub mod build;
pub mod startup;

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

pub use buffer::Buffer;

/// A tag and a length.
pub const HEADER_LEN: usize = 5;

/// A socket, with or without TLS.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Duplex for T {}

/// One whole message.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub tag: u8,
    pub body: &'a [u8],
    /// The header and the body.
    pub raw: &'a [u8],
}

#[derive(Debug, PartialEq, Eq)]
pub enum FrameError {
    BadLength,
    TooLarge,
}

impl<'a> Frame<'a> {
    /// The frame that `bytes` start with, once all of it is there.
    pub fn parse(bytes: &'a [u8], max_body: usize) -> Result<Option<Self>, FrameError> {
        let Some((tag, len)) = header(bytes)? else { return Ok(None) };
        if len > max_body {
            return Err(FrameError::TooLarge);
        }
        Ok(bytes.get(..HEADER_LEN + len).map(|raw| Self { tag, body: &raw[HEADER_LEN..], raw }))
    }
}

/// The tag and the length of the body.
pub fn header(bytes: &[u8]) -> Result<Option<(u8, usize)>, FrameError> {
    let Some(&[tag, ref len @ ..]) = bytes.first_chunk::<HEADER_LEN>() else { return Ok(None) };
    let len = usize::try_from(i32::from_be_bytes(*len)).ok().and_then(|len| len.checked_sub(4));
    Ok(Some((tag, len.ok_or(FrameError::BadLength)?)))
}

/// Takes the fields of a body in order.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// A string, without the NUL that ends it.
    pub fn text(&mut self) -> Option<&'a [u8]> {
        let text = self.bytes(memchr::memchr(0, self.0)?)?;
        self.0 = &self.0[1..];
        Some(text)
    }

    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn int16(&mut self) -> Option<u16> {
        self.bytes(2)?.try_into().ok().map(u16::from_be_bytes)
    }

    pub fn int32(&mut self) -> Option<i32> {
        self.bytes(4)?.try_into().ok().map(i32::from_be_bytes)
    }
}

/// Reads one message and not a byte more, so that the stream can change hands afterwards.
pub async fn read_message(stream: &mut Stream, max_body: usize) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; HEADER_LEN];
    stream.read_exact(&mut head).await?;
    match header(&head) {
        Ok(Some((tag, len))) if len <= max_body => Ok((tag, read_body(stream, len).await?)),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a message has an invalid length")),
    }
}

/// Memory grows with the bytes that arrive, not with the length that the peer claims.
pub async fn read_body(stream: &mut (impl AsyncRead + Unpin), len: usize) -> io::Result<Vec<u8>> {
    let mut body = Vec::with_capacity(len.min(2048));
    stream.take(len as u64).read_to_end(&mut body).await?;
    if body.len() == len { Ok(body) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Sends small messages at once, and notices a peer that has vanished.
pub fn tune(socket: &tokio::net::TcpStream) -> io::Result<()> {
    use std::time::Duration;
    let keepalive = socket2::TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(10))
        .with_retries(3);
    socket.set_nodelay(true)?;
    socket2::SockRef::from(socket).set_tcp_keepalive(&keepalive)
}
