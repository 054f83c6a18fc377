//! The client's messages, on their way to a backend.

use std::ops::Range;
use std::sync::Arc;

use super::client::Statement;
use super::prepared::Slot;
use super::server::{ABSENT_STATEMENT, Expected, PRESENT_STATEMENT, Request, Server, Undo};
use super::sql::{self, Kind, TokenUse};
use super::{Event, HIGH_WATER, Interruption, Relay, sql_of};
use crate::failure::{Cause, Failure};
use crate::wire::{Fields, Frame, build};

/// The most messages that a backend may owe replies to.
const MAX_IN_FLIGHT: usize = 4096;

enum Step {
    Sent,
    /// The message must be looked at again, once the backend has answered.
    Again,
    Stop(Event),
}

/// One message of the client's, and the backend that it is for.
struct Message<'a> {
    frame: Frame<'a>,
    origin: Range<usize>,
    server: &'a mut Server,
}

impl Relay {
    pub(super) fn send_requests(&mut self, server: &mut Server) -> Result<Option<Event>, Failure> {
        while !server.is_settling() && server.output.len() < HIGH_WATER {
            // Messages can be dropped only once it is known that the attach worked.
            let over_limit = self.cursor > self.limits.replay && !server.run.attached;
            if server.is_unwinding() {
                self.unwind(server)?;
            } else if self.output.lags_behind(self.cursor) {
                if !server.settle() {
                    self.interrupt(server, Interruption::Diverged);
                }
            } else if over_limit || server.expected.len() >= MAX_IN_FLIGHT {
                server.settle();
            } else {
                let input = std::mem::take(&mut self.input);
                let step = self.send_next(&input, server);
                self.input = input;
                match step? {
                    Some(Step::Sent) => self.trim_input(server),
                    Some(Step::Again) => {}
                    Some(Step::Stop(event)) => return Ok(Some(event)),
                    None if self.has_only_described(server) => server.own_sync(),
                    None => break,
                }
            }
        }
        Ok(None)
    }

    /// After Parse, Describe and Flush a driver may pause, even to use a second connection. The
    /// backend holds nothing that it needs, and waiting there could deadlock the pool.
    fn has_only_described(&self, server: &Server) -> bool {
        !(server.run.has_begun || server.is_busy() || self.skipping)
            && self.cursor == self.input.len()
    }

    fn send_next(&mut self, input: &[u8], server: &mut Server) -> Result<Option<Step>, Failure> {
        let Some(frame) = self.next_frame(&input[self.cursor..])? else { return Ok(None) };
        let origin = self.cursor..self.cursor + frame.raw.len();
        let mut message = Message { frame, origin, server };
        let step = self.send(&mut message).ok_or_else(|| {
            Cause::ProtocolViolation.because("a message lacks a field that its type must have")
        })?;
        if matches!(step, Step::Sent) {
            self.cursor = message.origin.end;
            self.renewal = None;
            server.run.reparsed = None;
            let group_ended = server.expected.back().is_some_and(|last| last.request.ends_group());
            if group_ended && server.remainder.len == 0 {
                self.output.hold();
            }
        }
        Ok(Some(step))
    }

    /// `None` for a malformed message.
    fn send(&mut self, message: &mut Message) -> Option<Step> {
        let mut fields = Fields(message.frame.body);
        Some(match message.frame.tag {
            b'X' if message.server.is_busy() => message.after_replies(),
            b'X' => Step::Stop(Event::Terminated),
            b'S' => {
                self.skipping = false;
                message.forward(Request::Sync)
            }
            tag if self.skipping => {
                message.server.run.note_cancelled(usize::from(matches!(tag, b'E' | b'Q')));
                Step::Sent
            }
            b'H' => {
                message.server.output.push(build::FLUSH);
                Step::Sent
            }
            b'Q' | b'P' => self.send_sql(message)?,
            b'B' => {
                let (portal, name) = (fields.text()?, fields.text()?);
                self.bind(message, portal, name, fields.0)
            }
            b'D' if fields.byte()? == build::STATEMENT => self.describe(message, fields.text()?),
            b'D' => message.forward(Request::Describe(None)),
            b'C' if fields.byte()? == build::STATEMENT => self.close(message, fields.text()?),
            b'C' => message.forward(Request::Close),
            b'E' => {
                let renewal = message.server.run.bound.last_is_renewal;
                let step = message.forward(Request::Execute { renewal });
                if message.server.run.bound.any_deallocate {
                    message.server.settle();
                }
                step
            }
            b'F' => message.refuse(
                Cause::Unsupported.because("fast-path function calls are not allowed: use SELECT"),
            ),
            // COPY FROM never starts, and outside it Postgres too ignores its messages.
            _ => Step::Sent,
        })
    }

    fn send_sql(&mut self, message: &mut Message) -> Option<Step> {
        let sql = sql_of(message.frame)?;
        let renewal = match (sql::token_use(sql), self.renewal.take()) {
            (TokenUse::None, _) => false,
            (TokenUse::Renewal(token), None) => return Some(Step::Stop(Event::Renew(token))),
            (TokenUse::Renewal(_), Some(Ok(()))) => true,
            (TokenUse::Renewal(_), Some(Err(failure))) => return Some(message.refuse(*failure)),
            (TokenUse::Misplaced, _) => {
                return Some(message.refuse(Cause::TokenMisplaced.because(
                    "send SET deputy.token = '...' alone in its message, with the token as a literal",
                )));
            }
        };
        if message.frame.tag == b'Q' {
            match renewal {
                true => build::query(message.server.output.tail(), ""),
                false => message.server.output.push(message.frame.raw),
            }
            let undo = self.client.forget(b"").map_or(Undo::Nothing, Undo::Forgot);
            return Some(message.expect(Request::Query { renewal }, undo));
        }
        let mut fields = Fields(message.frame.body);
        let name = fields.text()?;
        let statement = match renewal {
            true => Statement::new(name, &build::definition(""), Kind::Renewal),
            false => Statement::new(name, fields.0, sql::kind(sql)),
        };
        Some(self.parse(message, statement))
    }

    /// Postgres sees each Parse, so its errors and the statement's shape are those of today.
    fn parse(&mut self, message: &mut Message, statement: Arc<Statement>) -> Step {
        let name = statement.name.clone();
        let (count, bytes) = self.client.usage();
        if !name.is_empty() && self.client.statement(&name).is_some() {
            // A name that is taken on the backend too, so that any other error comes first.
            build::parse(message.server.output.tail(), PRESENT_STATEMENT, &statement.definition);
            let failure =
                about_statement("42P05", &name, "already exists", "StorePreparedStatement");
            return message.provoked("42P05", failure);
        }
        if !name.is_empty()
            && (count >= self.limits.statements
                || bytes + statement.definition.len() > self.limits.statement_bytes)
        {
            return message.refuse(Cause::TooManyStatements.because(format_args!(
                "a client may keep {} prepared statements, of {} bytes in all: close some",
                self.limits.statements, self.limits.statement_bytes
            )));
        }
        let slot = message.server.parse(&statement, &self.client.settings, &message.origin);
        let previous = self.client.define(statement.clone());
        let step = message.expect(Request::Parse(slot), Undo::Defined { name, previous });
        if slot != Slot::Unnamed || statement.depends_on_encoding() {
            message.server.learn_shape(slot, &statement, &message.origin);
        }
        step
    }

    fn bind(&mut self, message: &mut Message, portal: &[u8], name: &[u8], rest: &[u8]) -> Step {
        let (slot, statement) = match self.locate(message, name) {
            Ok(found) => found,
            Err(step) => return step,
        };
        let bound = &mut message.server.run.bound;
        bound.any_deallocate |= statement.kind == Kind::Deallocate;
        bound.last_is_renewal = statement.kind == Kind::Renewal;
        build::frame(message.server.output.tail(), b'B', |out| {
            build::text(out, portal);
            build::text(out, &slot.name());
            out.extend_from_slice(rest);
        });
        message.expect(Request::Bind(slot, statement), Undo::Nothing)
    }

    fn describe(&mut self, message: &mut Message, name: &[u8]) -> Step {
        self.locate(message, name).map_or_else(
            |step| step,
            |(slot, statement)| {
                build::describe(message.server.output.tail(), &slot.name());
                message.expect(Request::Describe(Some(statement)), Undo::Nothing)
            },
        )
    }

    fn close(&mut self, message: &mut Message, name: &[u8]) -> Step {
        build::close(message.server.output.tail(), ABSENT_STATEMENT);
        message.expect(Request::Close, self.client.forget(name).map_or(Undo::Nothing, Undo::Forgot))
    }

    /// Finds the client's statement on the backend, in the shape that the client knows.
    fn locate(
        &mut self,
        message: &mut Message,
        name: &[u8],
    ) -> Result<(Slot, Arc<Statement>), Step> {
        let Some(statement) = self.client.statement(name).cloned() else {
            return Err(message.refuse(match name {
                b"" => {
                    Failure::like_postgres("26000", b"unnamed prepared statement does not exist")
                }
                _ => about_statement("26000", name, "does not exist", "FetchPreparedStatement"),
            }));
        };
        let Message { server, origin, .. } = message;
        match server.prepared.find(&statement, &self.client.settings) {
            Some((slot, held)) if held.has_shape_of(&statement) => return Ok((slot, statement)),
            Some((slot, _)) if server.run.reparsed == Some(slot) => {
                // Drivers know this error by its routine, and prepare the statement again.
                let stale =
                    Failure::like_postgres("0A000", b"cached plan must not change result type");
                return Err(message.refuse(stale.with_field(b'R', b"RevalidateCachedQuery")));
            }
            _ => {}
        }
        let has_shape = statement.shape.get().is_some();
        let parsed = if has_shape { statement.again() } else { statement.clone() };
        let slot = server.parse(&parsed, &self.client.settings, origin);
        server.expect_own(Request::Parse(slot), origin);
        if has_shape || slot != Slot::Unnamed {
            server.learn_shape(slot, &parsed, origin);
        }
        if !has_shape {
            return Ok((slot, statement));
        }
        server.run.reparsed = Some(slot);
        Err(message.after_replies())
    }
}

impl Message<'_> {
    fn forward(&mut self, request: Request) -> Step {
        self.server.output.push(self.frame.raw);
        self.expect(request, Undo::Nothing)
    }

    fn expect(&mut self, request: Request, undo: Undo) -> Step {
        self.server.expect(Expected::new(request, &self.origin).undone_by(undo));
        Step::Sent
    }

    fn after_replies(&mut self) -> Step {
        self.server.settle();
        Step::Again
    }

    /// Has Postgres fail in this message's place. The error then comes in order, aborts the
    /// transaction and skips to Sync, just as a real one does.
    fn refuse(&mut self, failure: Failure) -> Step {
        if self.is_simple() {
            build::query(self.server.output.tail(), "pg_deputy refuses a message");
            self.provoked("42601", failure)
        } else {
            build::describe(self.server.output.tail(), ABSENT_STATEMENT);
            self.provoked("26000", failure)
        }
    }

    fn provoked(&mut self, sqlstate: &'static str, failure: Failure) -> Step {
        let (simple, failure) = (self.is_simple(), Box::new(failure));
        let step = self.expect(Request::Provoked { simple, sqlstate, failure }, Undo::Nothing);
        // What follows may hold a token that was meant for the refused statement.
        self.server.settle();
        step
    }

    fn is_simple(&self) -> bool {
        matches!(self.frame.tag, b'Q' | b'F')
    }
}

fn about_statement(sqlstate: &str, name: &[u8], problem: &str, routine: &str) -> Failure {
    let message = [b"prepared statement \"", name, b"\" ", problem.as_bytes()].concat();
    Failure::like_postgres(sqlstate, &message).with_field(b'R', routine.as_bytes())
}
