//! A logged-in connection to Postgres, for the proxy's own few queries.

use std::io;

use rustls::pki_types::CertificateDer;
use tokio::io::AsyncWriteExt;

use super::connector::Route;
use super::scram;
use crate::config::database_url::{ChannelBinding, DatabaseUrl, Target};
use crate::failure::Failure;
use crate::relay::Parameters;
use crate::wire::{self, Fields, Stream, build, startup};

const MAX_MESSAGE: usize = 16 << 20;

pub const AUTHENTICATION_OK: i32 = 0;

pub struct Connection {
    pub(super) stream: Stream,
    pub(super) route: Route,
    pub(super) parameters: Parameters,
    /// The body of BackendKeyData.
    pub(super) cancel_key: Vec<u8>,
}

impl Connection {
    pub(super) async fn start(
        stream: Stream,
        route: Route,
        certificate: Option<CertificateDer<'static>>,
        url: &DatabaseUrl,
    ) -> io::Result<Self> {
        let mut connection =
            Self { stream, route, parameters: Parameters::new(), cancel_key: vec![] };
        let mut packet = Vec::new();
        build::untagged(&mut packet, |out| {
            out.extend(startup::PROTOCOL_3_0.to_be_bytes());
            for text in ["user", &url.user, "database", &url.database, ""] {
                build::text(out, text.as_bytes());
            }
        });
        connection.send(&packet).await?;
        match connection.authentication().await? {
            (AUTHENTICATION_OK, _) if url.channel_binding == ChannelBinding::Require => {
                return Err(scram::no_binding());
            }
            (AUTHENTICATION_OK, _) => {}
            (scram::SASL, offer) => {
                scram::authenticate(&mut connection, &offer, certificate.as_deref(), url).await?;
            }
            _ => {
                return Err(io::Error::other(
                    "the server wants a login that the proxy does not use: in pg_hba.conf choose \
                     scram-sha-256, cert or peer",
                ));
            }
        }
        connection.until_ready().await?;
        Ok(connection)
    }

    /// The first column of each row. `parameter` is the text of `$1`.
    pub async fn query(&mut self, sql: &str, parameter: Option<&str>) -> io::Result<Vec<String>> {
        let mut messages = Vec::new();
        match parameter {
            Some(text) => {
                build::parse(&mut messages, b"", &build::definition(sql));
                build::call(&mut messages, text.as_bytes());
                messages.extend(build::SYNC);
            }
            None => build::query(&mut messages, sql),
        }
        self.send(&messages).await?;
        self.until_ready().await
    }

    pub async fn value(&mut self, sql: &str, parameter: Option<&str>) -> io::Result<String> {
        self.query(sql, parameter).await?.pop().ok_or_else(unexpected)
    }

    pub(super) async fn prepare(&mut self, name: &[u8], sql: &str) -> io::Result<()> {
        let mut messages = Vec::new();
        build::parse(&mut messages, name, &build::definition(sql));
        messages.extend(build::SYNC);
        self.send(&messages).await?;
        self.until_ready().await.map(drop)
    }

    pub(super) fn suits(&self, target: Target) -> bool {
        let is_on = |name: &[u8]| self.parameters.get(name).is_some_and(|value| value == b"on");
        let standby = is_on(b"in_hot_standby");
        let read_only = standby || is_on(b"default_transaction_read_only");
        match target {
            Target::Any => true,
            Target::ReadWrite => !read_only,
            Target::ReadOnly => read_only,
            Target::Primary => !standby,
            Target::Standby | Target::PreferStandby => standby,
        }
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// The code and the data of the next message, which must be about authentication.
    pub(super) async fn authentication(&mut self) -> io::Result<(i32, Vec<u8>)> {
        let (tag, body) = self.read().await?;
        let mut fields = Fields(&body);
        let code = fields.int32().filter(|_| tag == b'R').ok_or_else(unexpected)?;
        Ok((code, fields.0.to_vec()))
    }

    async fn until_ready(&mut self) -> io::Result<Vec<String>> {
        let mut rows = Vec::new();
        loop {
            let (tag, body) = self.read().await?;
            let mut fields = Fields(&body);
            match tag {
                b'Z' => return Ok(rows),
                b'K' => self.cancel_key = body,
                b'D' => rows.push(first_column(fields).ok_or_else(unexpected)?),
                b'S' => {
                    let (name, value) = fields.text().zip(fields.text()).ok_or_else(unexpected)?;
                    if !name.starts_with(b"deputy.") {
                        self.parameters.insert(name.into(), value.into());
                    }
                }
                _ => {}
            }
        }
    }

    /// After an error the connection is of no further use.
    async fn read(&mut self) -> io::Result<(u8, Vec<u8>)> {
        loop {
            match wire::read_message(&mut self.stream, MAX_MESSAGE).await? {
                (b'E', body) => return Err(io::Error::other(Failure::parse(&body).to_string())),
                (b'N', _) => {}
                message => return Ok(message),
            }
        }
    }
}

fn first_column(mut row: Fields) -> Option<String> {
    row.int16()?;
    let len = row.int32()?.try_into().ok()?;
    Some(String::from_utf8_lossy(row.bytes(len)?).into())
}

pub(super) fn unexpected() -> io::Error {
    io::Error::other("the server sent an unexpected message: is it Postgres?")
}
