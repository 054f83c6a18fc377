//! SCRAM-SHA-256 towards Postgres, bound to the TLS connection where that is possible.

use std::io;

use aws_lc_rs::digest;
use postgres_protocol::authentication::sasl::{self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS};

use super::connection::{AUTHENTICATION_OK, Connection, unexpected};
use crate::config::database_url::{ChannelBinding, DatabaseUrl};
use crate::wire::{Fields, build};

pub const SASL: i32 = 10;
const SASL_CONTINUE: i32 = 11;
const SASL_FINAL: i32 = 12;

pub async fn authenticate(
    connection: &mut Connection,
    offer: &[u8],
    certificate: Option<&[u8]>,
    url: &DatabaseUrl,
) -> io::Result<()> {
    let password = url.password.clone().ok_or_else(|| {
        io::Error::other("the server wants a password: set password under [database]")
    })?;
    let offers_binding = offer.split(|b| *b == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
    let end_point = certificate.filter(|_| url.channel_binding != ChannelBinding::Disable);
    let (mechanism, binding) = match end_point.and_then(end_point_hash) {
        Some(hash) if offers_binding => {
            (SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
        }
        _ if url.channel_binding == ChannelBinding::Require => return Err(no_binding()),
        // Saying that we could bind lets the server notice an offer that was tampered with.
        Some(_) => (SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
        None => (SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
    };
    let mut scram = sasl::ScramSha256::new(password.expose().as_bytes(), binding);

    let mut first = Vec::new();
    build::text(&mut first, mechanism.as_bytes());
    first.extend((scram.message().len() as u32).to_be_bytes());
    first.extend(scram.message());
    let challenge = round_trip(connection, &first, SASL_CONTINUE).await?;
    // Stretching the password takes milliseconds, in which other clients must not wait.
    let stretch = move || scram.update(&challenge).map(|()| scram);
    let mut scram = tokio::task::spawn_blocking(stretch).await??;
    let verifier = round_trip(connection, scram.message(), SASL_FINAL).await?;
    scram.finish(&verifier)?;
    expect(connection, AUTHENTICATION_OK).await.map(drop)
}

pub fn no_binding() -> io::Error {
    io::Error::other(
        "channel_binding=require needs TLS with an RSA or ECDSA signature on the server's \
         certificate, and scram-sha-256 in pg_hba.conf",
    )
}

async fn round_trip(connection: &mut Connection, body: &[u8], code: i32) -> io::Result<Vec<u8>> {
    let mut message = Vec::new();
    build::frame(&mut message, b'p', |out| out.extend(body));
    connection.send(&message).await?;
    expect(connection, code).await
}

async fn expect(connection: &mut Connection, expected: i32) -> io::Result<Vec<u8>> {
    let (code, data) = connection.authentication().await?;
    if code == expected { Ok(data) } else { Err(unexpected()) }
}

/// `tls-server-end-point` of RFC 5929: the certificate under the hash of its own signature.
fn end_point_hash(certificate: &[u8]) -> Option<Vec<u8>> {
    const RSA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01";
    const ECDSA: &[u8] = b"\x06\x08\x2a\x86\x48\xce\x3d\x04\x03";
    /// RSA-PSS names its hash in a parameter.
    const SHA2: &[u8] = b"\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02";
    let hashes = [
        (&digest::SHA256, [11, 2, 1]),
        (&digest::SHA384, [12, 3, 2]),
        (&digest::SHA512, [13, 4, 3]),
    ];

    let mut parts = Fields(der_contents(&mut Fields(certificate))?);
    der_contents(&mut parts)?;
    let algorithm = der_contents(&mut parts)?;
    let names = |(prefix, last): (&[u8], u8)| {
        memchr::memmem::find(algorithm, &[prefix, &[last]].concat()).is_some()
    };
    let (hash, _) = hashes
        .into_iter()
        .find(|(_, arcs)| [RSA, ECDSA, SHA2].into_iter().zip(*arcs).any(names))?;
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}

/// Takes one DER value.
fn der_contents<'a>(der: &mut Fields<'a>) -> Option<&'a [u8]> {
    der.byte()?;
    let len = match der.byte()? {
        short @ ..0x80 => short.into(),
        long => der.bytes((long & 0x7f).into())?.iter().fold(0, |n, b| n << 8 | usize::from(*b)),
    };
    der.bytes(len)
}
