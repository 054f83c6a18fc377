//! One connection to the proxy, for one tool call.
//!
//! The Rust drivers read the results of a statement with parameters only in binary form, and whole.
//! A tool that takes any SQL needs every type as text and must not hold a huge row, so this sits
//! one layer lower, on the codec that they share.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use pg_deputy_core::scope::Scopes;
use pg_deputy_core::secret::Secret;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::{self, Header, Message};
use postgres_protocol::message::frontend;
use postgres_types::Type;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::arguments::bind_text;
use crate::failure::Failure;
use crate::results::{Column, Results};

/// The login includes the proxy's token exchange.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// Holds any message but a row or a report, of which the start is enough.
const MAX_MESSAGE: usize = 256 * 1024;

/// Where the proxy is, and which agent we are to it.
pub struct Proxy {
    pub host: String,
    pub port: u16,
    pub database: String,
    pub agent: String,
    pub secret: Secret,
    pub tls: Option<TlsConnector>,
}

pub struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    cancel_key: (i32, i32),
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

enum Reply {
    Message(Message),
    Error(Failure),
    Notice(Failure),
    LongRow,
}

impl Proxy {
    /// Logs in for the holder of `token`, which the proxy exchanges for one with only `scopes`.
    pub async fn connect(&self, token: &Secret, scopes: &Scopes) -> Result<Connection, Failure> {
        let login = timeout(LOGIN_TIMEOUT, self.log_in(token, scopes)).await;
        login.unwrap_or_else(|elapsed| Err(elapsed.into())).unwrap_or_else(|error| {
            tracing::warn!(%error, self.host, self.port, "cannot log in to the proxy");
            Err(Failure::new(
                "proxy_unavailable",
                format!("cannot log in to the proxy ({error}), and nothing ran: try again later"),
            ))
        })
    }

    /// Stops what `connection` is running or waiting for.
    pub async fn cancel(&self, connection: Connection) {
        let (process, key) = connection.cancel_key;
        let request = async {
            let mut message = BytesMut::new();
            frontend::cancel_request(process, key, &mut message);
            let mut stream = self.open().await?;
            stream.write_all(&message).await?;
            stream.flush().await?;
            // The proxy closes this connection once it has acted.
            stream.read_u8().await
        };
        // If this fails, closing the first connection still ends the wait for an approval.
        let _ = timeout(CANCEL_TIMEOUT, request).await;
    }

    async fn log_in(
        &self,
        token: &Secret,
        scopes: &Scopes,
    ) -> io::Result<Result<Connection, Failure>> {
        let options = format!("-c deputy.scope={}", scopes.to_string().replace(' ', "\\ "));
        let startup = [
            ("user", self.agent.as_str()),
            ("database", &self.database),
            ("application_name", env!("CARGO_PKG_NAME")),
            ("client_encoding", "UTF8"),
            // Below 1, which a server may have as its default, floats are rounded.
            ("extra_float_digits", "1"),
            ("options", &options),
        ];
        let password = Secret::new(format!("{}:{}", self.secret.expose(), token.expose()));
        let mut connection =
            Connection { stream: BufReader::new(self.open().await?), cancel_key: (0, 0) };
        connection.send(|out| frontend::startup_message(startup, out)).await?;
        let mut asked = false;
        loop {
            match connection.receive(0).await? {
                Reply::Error(failure) => return Ok(Err(failure)),
                Reply::Message(Message::AuthenticationCleartextPassword) => {
                    asked = true;
                    let password = password.expose().as_bytes();
                    connection.send(|out| frontend::password_message(password, out)).await?;
                }
                // A server that lets us in without the user's token would not confine the SQL.
                Reply::Message(_) if !asked => {
                    return Err(io::Error::other("proxy.url names a server that is not pg-deputy"));
                }
                Reply::Message(Message::BackendKeyData(key)) => {
                    connection.cancel_key = (key.process_id(), key.secret_key());
                }
                Reply::Message(Message::ReadyForQuery(_)) => return Ok(Ok(connection)),
                _ => {}
            }
        }
    }

    async fn open(&self) -> io::Result<Box<dyn Stream>> {
        let mut socket = TcpStream::connect((self.host.as_str(), self.port)).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(Box::new(socket)) };
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        if socket.read_u8().await? != b'S' {
            return Err(io::Error::other("it offers no TLS; give it a [tls] table"));
        }
        let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, socket).await?))
    }
}

impl Connection {
    /// Runs `sql` to its end, also past the bounds of `results`: a cut must not change its effect.
    pub async fn run(
        &mut self,
        sql: &str,
        parameters: &[Value],
        results: &mut Results,
        on_approval: impl Fn(String),
    ) -> Result<(), Failure> {
        let outcome = async {
            self.start(sql, parameters).await?;
            self.finish(results, on_approval).await
        };
        outcome.await.unwrap_or_else(|error| {
            Err(Failure::new(
                "connection_lost",
                format!(
                    "the connection to the proxy failed ({error}), and a write may or may not \
                     have committed: read the rows before trying again"
                ),
            ))
        })
    }

    async fn start(&mut self, sql: &str, parameters: &[Value]) -> io::Result<()> {
        if parameters.is_empty() {
            return self.send(|out| frontend::query(sql, out)).await;
        }
        let types = match parameters.iter().any(Value::is_array) {
            true => self.parameter_types(sql).await?,
            false => vec![],
        };
        let values = parameters.iter().enumerate();
        let values =
            values.map(|(i, value)| bind_text(value, types.get(i).and_then(Option::as_ref)));
        let write = |value: Option<String>, out: &mut BytesMut| {
            Ok(value.map_or(IsNull::Yes, |text| {
                out.extend_from_slice(text.as_bytes());
                IsNull::No
            }))
        };
        self.send(|out| {
            frontend::parse("", sql, [], out)?;
            frontend::bind("", "", [], values, write, [], out)
                .map_err(|_| io::Error::other("the parameters cannot be encoded"))?;
            frontend::describe(b'P', "", out)?;
            frontend::execute("", 0, out)?;
            frontend::sync(out);
            Ok(())
        })
        .await
    }

    /// Empty if `sql` has an error, which running it will then report.
    async fn parameter_types(&mut self, sql: &str) -> io::Result<Vec<Option<Type>>> {
        self.send(|out| {
            frontend::parse("", sql, [], out)?;
            frontend::describe(b'S', "", out)?;
            frontend::sync(out);
            Ok(())
        })
        .await?;
        let mut types = vec![];
        loop {
            match self.receive(0).await? {
                Reply::Message(Message::ParameterDescription(body)) => {
                    types = body.parameters().map(|oid| Ok(Type::from_oid(oid))).collect()?;
                }
                Reply::Message(Message::ReadyForQuery(_)) => return Ok(types),
                _ => {}
            }
        }
    }

    async fn finish(
        &mut self,
        results: &mut Results,
        on_approval: impl Fn(String),
    ) -> io::Result<Result<(), Failure>> {
        let mut line_end: &[u8] = b"";
        loop {
            let message = match self.receive(results.max_bytes()).await? {
                Reply::Message(message) => message,
                Reply::Error(failure) => return Ok(Err(failure)),
                Reply::Notice(notice) if notice.reason == "approval_pending" => {
                    on_approval(notice.message);
                    continue;
                }
                Reply::Notice(notice) => {
                    results.notice(notice.message);
                    continue;
                }
                Reply::LongRow => {
                    results.skip_row();
                    continue;
                }
            };
            match message {
                Message::RowDescription(body) => {
                    let columns = body.fields().map(|field| {
                        Ok(Column {
                            name: field.name().into(),
                            kind: Type::from_oid(field.type_oid()),
                            binary: field.format() != 0,
                        })
                    });
                    results.columns(columns.collect()?);
                }
                Message::DataRow(row) => {
                    let ranges: Vec<_> = row.ranges().collect()?;
                    results.row(ranges.into_iter().map(|range| row.buffer().get(range?)));
                }
                Message::CopyOutResponse(body) => {
                    let binary = body.format() != 0;
                    line_end = if binary { b"" } else { b"\n" };
                    results.columns(vec![Column {
                        name: "line".into(),
                        kind: Some(Type::TEXT),
                        binary,
                    }]);
                }
                Message::CopyData(line) => {
                    let line = line.data();
                    results.row([Some(line.strip_suffix(line_end).unwrap_or(line))].into_iter());
                }
                Message::CommandComplete(body) => results.complete(body.tag()?),
                Message::ReadyForQuery(ready) if ready.status() == b'I' => return Ok(Ok(())),
                Message::ReadyForQuery(_) => {
                    return Ok(Err(Failure::new(
                        "transaction_open",
                        "a transaction cannot outlast a call, so this one was rolled back: \
                         send it whole, from BEGIN to COMMIT",
                    )));
                }
                _ => {}
            }
        }
    }

    async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut messages = BytesMut::new();
        write(&mut messages)?;
        self.stream.write_all(&messages).await?;
        self.stream.flush().await
    }

    async fn receive(&mut self, max_row: usize) -> io::Result<Reply> {
        let malformed = || io::Error::other("it sent a malformed message");
        let mut frame = BytesMut::zeroed(5);
        self.stream.read_exact(&mut frame).await?;
        let header = Header::parse(&frame)?.ok_or_else(malformed)?;
        let length = header.len() as usize - 4;
        let kept = length.min(max_row + MAX_MESSAGE);
        frame.resize(5 + kept, 0);
        self.stream.read_exact(&mut frame[5..]).await?;
        if kept < length {
            let mut rest = (&mut self.stream).take((length - kept) as u64);
            tokio::io::copy(&mut rest, &mut tokio::io::sink()).await?;
        }
        Ok(match header.tag() {
            backend::ERROR_RESPONSE_TAG => Reply::Error(Failure::from_report(&frame[5..])),
            backend::NOTICE_RESPONSE_TAG => Reply::Notice(Failure::from_report(&frame[5..])),
            backend::DATA_ROW_TAG | backend::COPY_DATA_TAG if kept < length => Reply::LongRow,
            _ if kept < length => return Err(malformed()),
            _ => Reply::Message(Message::parse(&mut frame)?.ok_or_else(malformed)?),
        })
    }
}
