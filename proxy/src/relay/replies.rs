//! The backend's messages, on their way to the client.

use std::cmp::Ordering;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use pg_deputy_core::channel::report;
use pg_deputy_core::reason::Reason;
use pg_deputy_core::{crypto, settings};

use super::client::IDLE;
use super::prepared::Slot;
use super::server::{Expected, Flow, Remainder, Request, Server, Undo};
use super::{ENCODING, Event, Interruption, Relay, sql};
use crate::failure::{Cause, Failure};
use crate::wire::{self, Fields, HEADER_LEN, build};

/// The most of one message that is kept in memory. Rows stream, and a longer error is cut.
const MAX_WHOLE: usize = 1 << 20;

const SET_COMPLETE: &[u8] = b"C\0\0\0\x08SET\0";

impl Relay {
    pub(super) fn read_replies(&mut self, server: &mut Server) -> Result<Option<Event>, Failure> {
        let mut input = std::mem::take(&mut server.input);
        let result = loop {
            let mut rest: &[u8] = &input;
            let result = self.read_reply(&mut rest, server);
            let taken = input.len() - rest.len();
            input.consume(taken);
            if taken == 0 || !matches!(result, Ok(None)) {
                break result;
            }
            self.note_progress(server);
        };
        server.input = input;
        result
    }

    /// Takes one message, or a run of rows, off the front of `input`.
    fn read_reply(
        &mut self,
        input: &mut &[u8],
        server: &mut Server,
    ) -> Result<Option<Event>, Failure> {
        if server.remainder.len > 0 {
            self.pass_remainder(input, &mut server.remainder);
            return Ok(None);
        }
        let Some((tag, len)) = wire::header(input).map_err(|_| unexpected())? else {
            return Ok(None);
        };
        if matches!(tag, b'D' | b'd') {
            let (head, _) = answered_by(server, tag)?;
            let answers = head.forward.then_some(head.origin.end);
            server.remainder = Remainder { len: rows_len(input), answers };
            self.pass_remainder(input, &mut server.remainder);
            return Ok(None);
        }
        if len > MAX_WHOLE && !matches!(tag, b'E' | b'N') {
            return Err(unexpected());
        }
        let Some(raw) = input.split_off(..HEADER_LEN + len.min(MAX_WHOLE)) else { return Ok(None) };
        let body = &raw[HEADER_LEN..];
        server.remainder = Remainder { len: len - body.len(), answers: None };
        match tag {
            b'Z' => return self.ready_for_query(server, body),
            b'E' => return self.error(server, Failure::parse(body)),
            b'N' => self.notice(&Failure::parse(body)),
            b'S' => self.parameter_status(server, body).ok_or_else(unexpected)?,
            // No client can LISTEN.
            b'A' => {}
            _ => self.reply(server, tag, raw)?,
        }
        Ok(None)
    }

    fn pass_remainder(&mut self, input: &mut &[u8], remainder: &mut Remainder) {
        let bytes = input.split_off(..remainder.len.min(input.len())).unwrap_or_default();
        if let Some(origin) = remainder.answers {
            self.output.reply(bytes, origin);
        }
        remainder.len -= bytes.len();
        if remainder.len == 0 {
            remainder.answers = None;
        }
    }

    fn reply(&mut self, server: &mut Server, tag: u8, raw: &[u8]) -> Result<(), Failure> {
        let (head, is_last) = answered_by(server, tag)?;
        let renewal = matches!(
            head.request,
            Request::Query { renewal: true } | Request::Execute { renewal: true }
        );
        if head.forward {
            let raw = if renewal && tag == b'I' { SET_COMPLETE } else { raw };
            self.output.reply(raw, head.origin.end);
        }
        let body = &raw[HEADER_LEN..];
        match &head.request {
            Request::Describe(Some(statement)) if is_last => {
                statement.shape.get_or_init(|| {
                    let encoding = statement.depends_on_encoding().then(|| self.encoding());
                    hash((server.parameter_types, columns(body), encoding))
                });
            }
            Request::Describe(Some(_)) => server.parameter_types = hash(body),
            Request::Attach => {
                server.run.attached = true;
                self.trim_input(server);
            }
            _ => {}
        }
        if is_last {
            server.expected.pop_front();
        }
        Ok(())
    }

    fn ready_for_query(
        &mut self,
        server: &mut Server,
        body: &[u8],
    ) -> Result<Option<Event>, Failure> {
        let head = server.expected.pop_front().filter(|head| head.request.ends_group());
        let (Some(head), &[status]) = (head, body) else { return Err(unexpected()) };
        server.flow = Flow::Synced;
        server.run.challenge = None;
        if let Some(unwinding) = &mut server.run.unwinding {
            unwinding.note_ready(status, head.forward);
        } else if head.forward {
            self.client.status = status;
            self.report_parameters(server);
            self.output.reply(&build::ready(status), head.origin.end);
            self.output.release();
            if status == IDLE && !self.output.is_live() {
                self.interrupt(server, Interruption::Diverged);
            }
        } else if status == IDLE && head.request.is_simple() {
            return Err(unexpected());
        }
        Ok((status == IDLE).then(|| self.finish(server)))
    }

    fn error(&mut self, server: &mut Server, error: Failure) -> Result<Option<Event>, Failure> {
        if !server.run.attached && !server.is_unwinding() {
            let is_fatal = error.is_fatal();
            self.interrupt(server, Interruption::AttachFailed(error.clone()));
            if is_fatal {
                return Ok(Some(self.finish(server)));
            }
        }
        let Some(head) = server.expected.front().filter(|_| !error.is_fatal()) else {
            return Err(error);
        };
        let (origin, ends_group) = (head.origin.clone(), head.request.ends_group());
        let concerns_client = head.forward || !ends_group;
        // An owner's function has deallocated a statement that we count on.
        server.retired |= error.sqlstate() == b"26000"
            && matches!(head.request, Request::Bind(..) | Request::Describe(Some(_)));
        let error = in_the_clients_terms(error, &head.request);
        let challenge = server.run.challenge.take().filter(|_| is_about_approval(&error));
        if let Some(challenge) = challenge {
            self.interrupt(server, Interruption::Challenged(Box::new(challenge), error));
        } else if concerns_client && !server.is_unwinding() {
            let message = self.input.get(origin.clone()).filter(|_| server.run.start.is_some());
            let several = matches!(message, Some([b'Q', _, _, _, _, sql @ .., 0]) if sql::has_several_statements(sql));
            server.run.note_error(several);
            self.output.reply(&self.encode(b'E', &error), origin.end);
        }
        if !ends_group {
            self.skip_to_sync(server);
        }
        Ok(None)
    }

    /// Postgres has failed the first message in the queue, and ignores the rest up to a Sync.
    fn skip_to_sync(&mut self, server: &mut Server) {
        let sync = server.expected.iter().position(|next| matches!(next.request, Request::Sync));
        let skipped: Vec<_> =
            server.expected.drain(..sync.unwrap_or(server.expected.len())).collect();
        let parsed = skipped.iter().find_map(|Expected { request, .. }| match request {
            Request::Parse(slot @ Slot::Numbered(_)) => Some(*slot),
            _ => None,
        });
        let lost_unnamed = matches!(
            skipped.first(),
            Some(Expected { request: Request::Parse(Slot::Unnamed), forward: true, .. })
        );
        for Expected { request, undo, .. } in skipped.into_iter().rev() {
            let runs = matches!(request, Request::Execute { .. } | Request::Query { .. });
            server.run.note_cancelled(usize::from(runs && !server.is_unwinding()));
            match undo {
                Undo::Nothing => {}
                Undo::Defined { name, previous: None } => _ = self.client.forget(&name),
                Undo::Defined { previous: Some(statement), .. } | Undo::Forgot(statement) => {
                    self.client.define(statement);
                }
                Undo::Closed(slot) => server.prepared.close_later(slot),
            }
        }
        if lost_unnamed {
            self.client.forget(b"");
        }
        if let Some(slot) = parsed {
            server.prepared.parse_failed(slot);
        }
        server.prepared.forget_unnamed();
        self.skipping = sync.is_none();
        if self.skipping {
            self.output.release();
        }
    }

    fn parameter_status(&mut self, server: &mut Server, body: &[u8]) -> Option<()> {
        let mut fields = Fields(body);
        let (name, value) = (fields.text()?, fields.text()?);
        match str::from_utf8(name).ok()? {
            report::SETTINGS => {
                self.client.set_session_settings(crypto::decode(value)?);
                server.run.settings_changed = true;
            }
            report::CHALLENGE => {
                server.run.challenge = Some(serde_json::from_slice(&crypto::decode(value)?).ok()?);
            }
            report::DEALLOCATE if value.is_empty() => self.client.forget_all_named(),
            report::DEALLOCATE => _ = self.client.forget(&crypto::decode(value)?),
            report::RETIRE => server.retired = true,
            other if other.starts_with("deputy.") => {}
            other => {
                server.retired |= other == "in_hot_standby";
                Arc::make_mut(&mut server.parameters).insert(name.to_vec(), value.to_vec());
            }
        }
        Some(())
    }

    /// Tells the client where this backend's parameters differ from those that it knows.
    fn report_parameters(&mut self, server: &mut Server) {
        if let Some(known) = self.parameters.as_mut().filter(|known| **known == server.parameters) {
            // All that are equal come to be one copy, which compares at once.
            match Arc::as_ptr(known).cmp(&Arc::as_ptr(&server.parameters)) {
                Ordering::Less => server.parameters = known.clone(),
                Ordering::Greater => *known = server.parameters.clone(),
                Ordering::Equal => {}
            }
            return;
        }
        if !self.output.is_live() {
            return;
        }
        let known = self.parameters.as_ref();
        let mut changes = Vec::new();
        for (name, value) in server.parameters.iter() {
            if known.and_then(|known| known.get(name)) != Some(value) {
                build::parameter_status(&mut changes, name, value);
            }
        }
        self.output.aside(&changes);
        if self.parameters.replace(server.parameters.clone()).is_none() {
            self.login_encoding = self.parameter(ENCODING).unwrap_or_default().into();
        }
    }

    /// As of the reply at hand. Postgres itself reports a change only before ReadyForQuery.
    fn encoding(&self) -> Vec<u8> {
        let set =
            settings::decode(&self.client.settings.session).and_then(|mut s| s.remove(ENCODING));
        set.unwrap_or_else(|| self.login_encoding.to_vec())
    }
}

/// The request that a message answers, and whether it is the last reply to it.
fn answered_by(server: &Server, tag: u8) -> Result<(&Expected, bool), Failure> {
    let head = server.expected.front().ok_or_else(unexpected)?;
    Ok((head, head.request.is_finished_by(tag).ok_or_else(unexpected)?))
}

/// The length of the rows that `input` starts with. The last may not have arrived whole.
fn rows_len(input: &[u8]) -> usize {
    let (mut total, tag) = (0, input[0]);
    while let Some(Ok(Some((next, len)))) = input.get(total..).map(wire::header)
        && next == tag
    {
        total += HEADER_LEN + len;
    }
    total
}

fn in_the_clients_terms(error: Failure, request: &Request) -> Failure {
    match request {
        Request::Provoked { sqlstate, failure, .. } if error.sqlstate() == sqlstate.as_bytes() => {
            Failure::clone(failure)
        }
        Request::Bind(slot @ Slot::Numbered(_), statement) => {
            error.reworded(&slot.name(), &statement.name)
        }
        _ => error,
    }
}

/// An owner's EXCEPTION block can catch the error that a report announced, so the next may be another.
fn is_about_approval(error: &Failure) -> bool {
    use Reason::{ApprovalExpired, ApprovalRequired, ApprovalSpent, ChangedSinceApproval};
    matches!(
        error.reason(),
        Some(ApprovalRequired | ChangedSinceApproval | ApprovalExpired | ApprovalSpent)
    )
}

/// Covers what Postgres compares: the columns' names and types, not where they come from.
fn columns(row_description: &[u8]) -> Vec<(&[u8], &[u8])> {
    let mut fields = Fields(row_description);
    fields.int16();
    std::iter::from_fn(|| Some((fields.text()?, fields.bytes(18)?.get(6..16)?))).collect()
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn unexpected() -> Failure {
    Cause::DatabaseConnectionLost
        .because("the database sent a message that the proxy did not expect: connect again")
}
