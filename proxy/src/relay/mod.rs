//! The relay's state machine: bytes in, bytes and [`Event`]s out. It has no socket and no clock.
//!
//! A client without a backend is idle. Its first message asks for one; [`Relay::begin`] puts the
//! attach ahead of that message; the backend is free again when it reports idle. The messages of
//! a transaction stay in `input` for as long as it might have to run again.

mod client;
mod output;
mod prepared;
mod replies;
mod requests;
mod rerun;
mod server;
pub mod sql;

use std::sync::Arc;

use pg_deputy_core::approval::Challenge;
use pg_deputy_core::secret::Secret;

pub use self::client::ClientSettings;
use self::client::{ABORTED, ClientState};
use self::output::Output;
use self::rerun::Stop;
use self::server::{ABSENT_STATEMENT, Request, Run};
pub use self::server::{PRESENT_STATEMENT, Parameters, Server};
use self::sql::{Kind, TokenUse};
use crate::failure::{Cause, Failure};
use crate::wire::{Buffer, Fields, Frame, FrameError, build};

/// A side is not read while this much waits to be written to the other.
pub const HIGH_WATER: usize = 64 * 1024;

const ENCODING: &str = "client_encoding";

/// Leaves a backend in an aborted transaction that has no savepoints.
const ABORT_SQL: &str = "BEGIN; ROLLBACK TO SAVEPOINT pg_deputy_shows_an_aborted_transaction";

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_message: usize,
    pub statements: usize,
    pub statement_bytes: usize,
    /// How much of a transaction's messages is kept for a second run.
    pub replay: usize,
}

/// What the relay needs from its owner.
#[derive(Debug)]
pub enum Event {
    /// Answer with [`Relay::begin`] or [`Relay::fail`].
    NeedBackend,
    /// `SET deputy.token`. Answer with [`Relay::renewed`].
    Renew(Secret),
    /// The backend is free.
    Idle,
    /// The backend is free, and the transaction rolled back. Answer with [`Relay::rerun`] or
    /// [`Relay::fail`].
    Interrupted(Interruption),
    /// The client has said goodbye.
    Terminated,
}

#[derive(Debug)]
pub enum Interruption {
    /// Nothing of the client's has run.
    AttachFailed(Failure),
    /// The database wants an approval, and would say so with this error.
    Challenged(Box<Challenge>, Failure),
    /// A second run gave other replies than those that the client has.
    Diverged,
    /// The client has gone.
    Abandoned,
}

pub struct Relay {
    /// From the client.
    pub input: Buffer,
    /// For the client.
    pub output: Output,
    /// The next message in `input`. Those before it are kept for a second run.
    cursor: usize,
    limits: Limits,
    client: ClientState,
    /// What the client has been told. Nothing, until the database has accepted the login.
    parameters: Option<Arc<Parameters>>,
    login_encoding: Box<[u8]>,
    /// After an error in the extended protocol, messages are dropped until Sync.
    skipping: bool,
    /// How the renewal that the message at the cursor asks for went.
    renewal: Option<Result<(), Box<Failure>>>,
    stop: Option<Box<Stop>>,
}

impl Relay {
    /// The relay starts with an attach and a Sync, which complete the login that `greeting` began.
    pub fn new(limits: Limits, startup_settings: Vec<u8>, greeting: &[u8]) -> Self {
        let mut relay = Self {
            input: Buffer::default(),
            output: Output::default(),
            cursor: 0,
            limits,
            client: ClientState::new(startup_settings),
            parameters: None,
            login_encoding: Box::default(),
            skipping: false,
            renewal: None,
            stop: None,
        };
        relay.input.push(build::SYNC);
        relay.output.aside(greeting);
        relay
    }

    /// Handles all that has arrived, up to the first event. An error ends the connection.
    pub fn advance(&mut self, server: Option<&mut Server>) -> Result<Option<Event>, Failure> {
        let Some(server) = server else { return self.advance_idle() };
        match self.read_replies(server)? {
            None => self.send_requests(server),
            event => Ok(event),
        }
    }

    /// Starts on an idle backend. `seal` writes the channel's message for the client's settings.
    pub fn begin(
        &mut self,
        server: &mut Server,
        may_be_challenged: bool,
        seal: impl FnOnce(&ClientSettings, &mut Vec<u8>),
    ) {
        server.run = Run {
            start: Some(self.client.clone()),
            first_statement: server.prepared.clock(),
            ..Run::default()
        };
        let delivered = self.stop.as_ref().and_then(|stop| stop.delivered());
        if may_be_challenged || delivered.is_some() {
            self.output.record(delivered);
        }
        build::close(server.output.tail(), ABSENT_STATEMENT);
        build::frame(server.output.tail(), b'd', |out| seal(&self.client.settings, out));
        server.expect_own(Request::Attach, &(0..0));
        if self.is_aborted() {
            server.own_query(ABORT_SQL);
        }
    }

    /// Fails the statement that the client is waiting for. There is no backend.
    pub fn fail(&mut self, failure: &Failure) {
        let group_ended = match self.stop.take() {
            Some(stop) => self.resume_at(*stop),
            None => self.drop_first_message(),
        };
        self.renewal = None;
        self.tell(b'E', failure);
        self.skipping = !group_ended;
        if group_ended {
            self.output.aside(&build::ready(self.client.status));
        }
    }

    pub fn renewed(&mut self, outcome: Result<(), Failure>) {
        self.renewal = Some(outcome.map_err(Box::new));
    }

    pub fn notice(&mut self, notice: &Failure) {
        self.tell(b'N', notice);
    }

    /// The last thing that the client is sent. One that is in the middle of a row gets no more.
    pub fn end_with(&mut self, failure: Failure, server: Option<&Server>) {
        self.output.reset();
        if server.is_none_or(|server| server.remainder.answers.is_none()) {
            self.tell(b'E', &failure.severity("FATAL"));
        }
    }

    pub fn is_logged_in(&self) -> bool {
        self.parameters.is_some()
    }

    pub fn is_aborted(&self) -> bool {
        self.client.status == ABORTED
    }

    /// Whether the client is between transactions and has asked for nothing. Without a backend.
    pub fn is_at_rest(&self) -> bool {
        self.input.is_empty() && !self.is_aborted() && !self.skipping
    }

    /// Whether to read from the client: up to `ahead` bytes, and always the next message whole.
    pub fn wants_input(&self, ahead: usize) -> bool {
        let waiting = &self.input[self.cursor..];
        waiting.len() < ahead || matches!(Frame::parse(waiting, self.limits.max_message), Ok(None))
    }

    /// Whether the client's last message was Terminate, so that it wants the rest carried out.
    pub fn said_goodbye(&self) -> bool {
        let mut rest = &self.input[self.cursor..];
        let frames = std::iter::from_fn(|| {
            let frame = self.next_frame(rest).ok()??;
            rest = &rest[frame.raw.len()..];
            Some(frame.tag)
        });
        frames.last() == Some(b'X')
    }

    /// The bytes that it keeps for the client.
    pub fn memory(&self) -> usize {
        self.input.capacity() + self.output.capacity() + self.client.memory()
    }

    pub fn parameter(&self, name: &str) -> Option<&[u8]> {
        self.parameters.as_ref()?.get(name.as_bytes()).map(Vec::as_slice)
    }

    fn advance_idle(&mut self) -> Result<Option<Event>, Failure> {
        while !self.output.is_full() {
            let Some(frame) = self.next_frame(&self.input)? else { break };
            let len = frame.raw.len();
            match frame.tag {
                b'X' => return Ok(Some(Event::Terminated)),
                b'S' if self.is_logged_in() => {
                    self.skipping = false;
                    self.output.aside(&build::ready(self.client.status));
                }
                b'H' | b'd' | b'c' | b'f' => {}
                _ if self.skipping => {}
                // Renewal comes first, since the old token may have expired.
                _ => match sql_of(frame).map(sql::token_use) {
                    Some(TokenUse::Renewal(token)) if self.renewal.is_none() => {
                        return Ok(Some(Event::Renew(token)));
                    }
                    _ => return Ok(Some(Event::NeedBackend)),
                },
            }
            self.input.consume(len);
        }
        Ok(None)
    }

    fn next_frame<'a>(&self, bytes: &'a [u8]) -> Result<Option<Frame<'a>>, Failure> {
        let invalid =
            || Cause::ProtocolViolation.because("a message has an invalid type or length");
        if bytes.first().is_some_and(|tag| !b"QPBDECSHXFdcf".contains(tag)) {
            return Err(invalid());
        }
        match Frame::parse(bytes, self.limits.max_message) {
            Ok(Some(Frame { tag: b'S' | b'H', body: [_, ..], .. })) => Err(invalid()),
            Ok(frame) => Ok(frame),
            Err(FrameError::BadLength) => Err(invalid()),
            Err(FrameError::TooLarge) => Err(Cause::MessageTooLarge.because(format_args!(
                "a message is over {} bytes: send less at a time, or raise limits.max_message",
                self.limits.max_message
            ))),
        }
    }

    /// Treats the first message as failed. Returns whether ReadyForQuery is due.
    fn drop_first_message(&mut self) -> bool {
        let Ok(Some(frame)) = self.next_frame(&self.input) else { return false };
        let (tag, len, mut fields) = (frame.tag, frame.raw.len(), Fields(frame.body));
        let name = fields.text();
        let kind = match tag {
            b'B' => fields.text().and_then(|name| self.client.statement(name)).map(|s| s.kind),
            _ => sql_of(frame).map(sql::kind),
        };
        // Statements that were meant for a transaction must not commit one by one.
        if kind == Some(Kind::Begin) {
            self.client.status = ABORTED;
        }
        if tag == b'Q' || (tag == b'P' && name == Some(b"")) {
            self.client.forget(b"");
        }
        self.input.consume(len);
        matches!(tag, b'Q' | b'F' | b'S')
    }

    fn tell(&mut self, tag: u8, failure: &Failure) {
        self.output.aside(&self.encode(tag, failure));
    }

    fn encode(&self, tag: u8, failure: &Failure) -> Vec<u8> {
        failure.to_frame(tag, self.parameter(ENCODING) == Some(b"UTF8"))
    }
}

/// The SQL of a Query or a Parse.
fn sql_of<'a>(frame: Frame<'a>) -> Option<&'a [u8]> {
    let mut fields = Fields(frame.body);
    match frame.tag {
        b'Q' => fields.text(),
        b'P' => fields.text().and(fields.text()),
        _ => None,
    }
}
