//! Rolling a transaction back out of the client's sight, and running it again.

use super::client::{ClientState, IDLE};
use super::output::Transcript;
use super::replies::unexpected;
use super::server::{ABSENT_STATEMENT, Flow, Request, Run, Server, Unwinding};
use super::{Event, Interruption, Relay};
use crate::failure::Failure;
use crate::wire::build;

/// Where the client stands while it waits for an interrupted statement.
pub(super) struct Stop {
    /// The client as the statement's error would leave it.
    client: ClientState,
    cursor: usize,
    /// Whether the client has sent the message that ReadyForQuery answers.
    group_ended: bool,
    /// Replies that come before that error, and that the client has not seen.
    held: Vec<u8>,
    /// The client at the attach and the replies that it has had since, if a second run is safe.
    replay: Option<(ClientState, Transcript)>,
}

impl Stop {
    pub fn delivered(&self) -> Option<&Transcript> {
        self.replay.as_ref().map(|(_, delivered)| delivered)
    }
}

impl Relay {
    /// Goes back to the interrupted transaction's first message, unless that is unsafe.
    pub fn rerun(&mut self) -> bool {
        if let Some(stop) = &self.stop {
            let Some((start, _)) = &stop.replay else { return false };
            self.client = start.clone();
        }
        self.cursor = 0;
        true
    }

    /// Starts to roll back the transaction of a client that has gone. Returns false if the
    /// backend is in the middle of something, and had better be closed.
    pub fn abandon(&mut self, server: &mut Server) -> bool {
        let can = server.is_unwinding() || (server.run.attached && !server.is_busy());
        if can {
            self.interrupt(server, Interruption::Abandoned);
        }
        can
    }

    pub(super) fn interrupt(&mut self, server: &mut Server, interruption: Interruption) {
        if server.is_unwinding() {
            return;
        }
        let (held, delivered) = self.output.mute();
        // A Query commits by itself, before the replies that the client has could be compared.
        let is_partly_answered = |delivered: &Transcript| {
            let head = server.expected.front();
            head.is_some_and(|head| {
                head.request.is_simple() && head.origin.end == delivered.reached
            })
        };
        let delivered = delivered.filter(|d| !is_partly_answered(d) && server.run.is_repeatable());
        let stop = Stop {
            client: self.client.clone(),
            cursor: self.cursor,
            group_ended: false,
            held,
            replay: server.run.start.clone().zip(delivered),
        };
        let unwinding = Unwinding { interruption, stop, has_status: false, rollback_sent: false };
        server.run.unwinding = Some(Box::new(unwinding));
    }

    /// Sends the next step towards an idle backend.
    pub(super) fn unwind(&mut self, server: &mut Server) -> Result<(), Failure> {
        if server.flow == Flow::Synced {
            let unwinding = server.run.unwinding.as_mut().ok_or_else(unexpected)?;
            if std::mem::replace(&mut unwinding.rollback_sent, true) {
                return Err(unexpected());
            }
            server.own_query("ROLLBACK");
            return Ok(());
        }
        // A Sync with no error before it would commit.
        if !std::mem::take(&mut self.skipping) {
            build::describe(server.output.tail(), ABSENT_STATEMENT);
            server.expect_own(Request::Describe(None), &(0..0));
        }
        server.own_sync();
        Ok(())
    }

    /// Follows a second run as its replies come in.
    pub(super) fn note_progress(&mut self, server: &mut Server) {
        if self.output.has_diverged() {
            self.interrupt(server, Interruption::Diverged);
        } else if self.stop.is_some() && self.output.is_live() && server.run.attached {
            self.stop = None;
        }
    }

    /// Drops the messages that have been sent, once no second run can need them.
    pub(super) fn trim_input(&mut self, server: &mut Server) {
        let run = &mut server.run;
        if run.attached && (!self.output.is_recording() || self.cursor > self.limits.replay) {
            run.start = None;
            self.output.reset();
            self.input.consume(std::mem::take(&mut self.cursor));
        }
    }

    /// The backend is idle, or has died before anything ran.
    pub(super) fn finish(&mut self, server: &mut Server) -> Event {
        let run = std::mem::take(&mut server.run);
        // A statement is filed under the settings that were known when its Parse was sent.
        if run.settings_changed {
            server.prepared.retire_since(run.first_statement);
        }
        self.output.reset();
        self.skipping = false;
        let Some(unwinding) = run.unwinding else {
            self.stop = None;
            self.input.consume(std::mem::take(&mut self.cursor));
            return Event::Idle;
        };
        let Unwinding { interruption, mut stop, .. } = *unwinding;
        if let (Interruption::AttachFailed(_), Some(start)) = (&interruption, run.start) {
            (self.client, self.cursor) = (start, 0);
        } else if self.stop.is_none() {
            // Otherwise the client is further on than this run got, and stays there.
            let status = stop.client.status;
            stop.client = self.client.clone();
            stop.client.status = status;
            self.stop = Some(Box::new(stop));
        }
        Event::Interrupted(interruption)
    }

    /// Gives up on a second run. Returns whether ReadyForQuery is due.
    pub(super) fn resume_at(&mut self, stop: Stop) -> bool {
        self.client = stop.client;
        self.input.consume(stop.cursor);
        self.cursor = 0;
        self.output.aside(&stop.held);
        stop.group_ended
    }
}

impl Unwinding {
    /// The first ReadyForQuery tells whether the client was in a transaction block.
    pub fn note_ready(&mut self, status: u8, answers_client: bool) {
        if !std::mem::replace(&mut self.has_status, true) {
            self.stop.client.status = if status == IDLE { IDLE } else { super::ABORTED };
            self.stop.group_ended = answers_client;
        }
    }
}

impl Run {
    /// The client is being given an error, in a Query that may hold several statements.
    pub fn note_error(&mut self, several_statements: bool) {
        if self.is_repeatable() {
            self.cancelled = if several_statements { 2 } else { 0 };
        }
    }

    pub fn note_cancelled(&mut self, statements: usize) {
        self.cancelled += statements;
    }

    fn is_repeatable(&self) -> bool {
        self.cancelled <= 1
    }
}
