//! A connection up to its startup packet: TLS, asked for or direct, and cancel requests.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::failure::{Cause, Failure};
use crate::tls::{self, Acceptors};
use crate::wire::startup::{self, Packet};
use crate::wire::{self, Stream};

/// The first byte of a TLS handshake. No Postgres packet is long enough to start with it.
const TLS_HANDSHAKE: u8 = 0x16;

pub struct Opening {
    pub stream: Stream,
    /// With TLS, the names in the client's certificate, if it showed one.
    pub tls: Option<Vec<String>>,
    /// A startup packet or a cancel request.
    pub packet: Result<Packet, Failure>,
}

/// No read goes past its packet, so no byte that was sent in the clear counts as encrypted.
pub async fn open(mut socket: TcpStream, acceptors: Option<&Acceptors>) -> io::Result<Opening> {
    wire::tune(&socket)?;
    let mut first = [0];
    socket.peek(&mut first).await?;
    if let (Some(acceptors), [TLS_HANDSHAKE]) = (acceptors, first) {
        return secure(socket, acceptors, true).await;
    }
    let mut packet = read_packet(&mut socket).await?;
    // A client may ask for each of the two kinds of encryption.
    for _ in 0..2 {
        match (&packet, acceptors) {
            (Ok(Packet::Ssl), Some(acceptors)) => {
                socket.write_all(b"S").await?;
                return secure(socket, acceptors, false).await;
            }
            (Ok(Packet::Ssl | Packet::Gss), _) => socket.write_all(b"N").await?,
            _ => break,
        }
        packet = read_packet(&mut socket).await?;
    }
    Ok(Opening { stream: Box::new(socket), tls: None, packet })
}

async fn secure(socket: TcpStream, acceptors: &Acceptors, direct: bool) -> io::Result<Opening> {
    let mut stream = acceptors.postgres.accept(socket).await?;
    let (_, connection) = stream.get_ref();
    // Without an SSLRequest, only ALPN tells a Postgres client from one that was led here.
    if direct && connection.alpn_protocol() != Some(tls::ALPN) {
        return Err(io::Error::other("direct TLS needs the ALPN protocol postgresql"));
    }
    let tls = Some(tls::certificate_names(connection));
    let packet = read_packet(&mut stream).await?;
    Ok(Opening { stream: Box::new(stream), tls, packet })
}

async fn read_packet(stream: &mut impl wire::Duplex) -> io::Result<Result<Packet, Failure>> {
    let len = stream.read_u32().await? as usize;
    if !(8..=startup::MAX_LEN).contains(&len) {
        let text = "the startup packet must be of 8 to 10,000 bytes: use a Postgres client";
        return Ok(Err(Cause::ProtocolViolation.because(text)));
    }
    Ok(Packet::parse(&wire::read_body(stream, len - 4).await?))
}
