//! What the relay knows of one backend: its buffers, its statements, and the replies that it owes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use pg_deputy_core::approval::Challenge;

use super::Interruption;
use super::client::{ClientSettings, ClientState, Statement};
use super::prepared::{Prepared, Slot};
use crate::failure::Failure;
use crate::wire::{Buffer, build};

/// Each backend has it. Parsing it again makes an error.
pub const PRESENT_STATEMENT: &[u8] = b"pg_deputy_present";
/// No backend has it. Describing it makes an error; closing it, a CloseComplete.
pub(super) const ABSENT_STATEMENT: &[u8] = b"pg_deputy_absent";

/// The values that Postgres reports with ParameterStatus.
pub type Parameters = BTreeMap<Vec<u8>, Vec<u8>>;

pub struct Server {
    /// From the backend.
    pub input: Buffer,
    /// For the backend.
    pub output: Buffer,
    pub(super) parameters: Arc<Parameters>,
    pub(super) prepared: Prepared,
    pub(super) expected: VecDeque<Expected>,
    pub(super) flow: Flow,
    pub(super) remainder: Remainder,
    /// The hash of a ParameterDescription whose RowDescription is yet to come.
    pub(super) parameter_types: u64,
    /// The extension has asked for its end, or a standby has been promoted under it.
    pub(super) retired: bool,
    pub(super) run: Run,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    /// Nothing has been sent since the last ReadyForQuery.
    Synced,
    Open,
    /// The next message depends on the replies, so it waits for all of them.
    Settling,
}

/// The part of a large message that has not arrived yet.
#[derive(Default)]
pub(super) struct Remainder {
    pub len: usize,
    /// The end of the client's message that it answers. Without one it is dropped.
    pub answers: Option<usize>,
}

/// One client's use of a backend, from the attach until the backend is idle.
#[derive(Default)]
pub(super) struct Run {
    /// The client as it was at the attach, for as long as all its messages since are kept.
    pub start: Option<ClientState>,
    pub attached: bool,
    /// Whether there has been more than parsing and describing.
    pub has_begun: bool,
    /// [`Prepared::clock`] at the attach.
    pub first_statement: u64,
    pub settings_changed: bool,
    /// The statement that has just been parsed again for the message at the cursor.
    pub reparsed: Option<Slot>,
    pub bound: Bound,
    /// The statements that an error has cancelled. Once it is more than the one that failed, a
    /// second run is unsafe: it might get past that error, and into a COMMIT.
    pub cancelled: usize,
    /// The database's report, until the error that it belongs to.
    pub challenge: Option<Challenge>,
    pub unwinding: Option<Box<Unwinding>>,
}

/// What the portals hold, as far as it matters here.
#[derive(Default)]
pub(super) struct Bound {
    pub any_deallocate: bool,
    pub last_is_renewal: bool,
}

/// The transaction is being rolled back, out of the client's sight.
pub(super) struct Unwinding {
    pub interruption: Interruption,
    pub stop: super::Stop,
    /// Whether `stop` has the status in which the error left the transaction.
    pub has_status: bool,
    pub rollback_sent: bool,
}

/// A message that the backend has not finished answering.
pub(super) struct Expected {
    pub request: Request,
    /// Whether the client gets the replies. It gets an error in any case.
    pub forward: bool,
    /// The client's message that led to it, as a place in the relay's input.
    pub origin: Range<usize>,
    pub undo: Undo,
}

pub(super) enum Request {
    Attach,
    Parse(Slot),
    Bind(Slot, Arc<Statement>),
    /// Of a statement, whose shape it reveals, or else of a portal.
    Describe(Option<Arc<Statement>>),
    Execute {
        renewal: bool,
    },
    Close,
    Query {
        renewal: bool,
    },
    Sync,
    /// Made to fail, in place of a client's message. An error with `sqlstate` becomes `failure`.
    Provoked {
        simple: bool,
        sqlstate: &'static str,
        failure: Box<Failure>,
    },
}

/// How to take back what we noted when we sent a message, should Postgres not carry it out.
#[derive(Default)]
pub(super) enum Undo {
    #[default]
    Nothing,
    /// A client's statement was made, or took the place of `previous`.
    Defined {
        name: Arc<[u8]>,
        previous: Option<Arc<Statement>>,
    },
    Forgot(Arc<Statement>),
    Closed(Slot),
}

impl Server {
    pub fn new(parameters: Parameters, statement_capacity: usize) -> Self {
        Self {
            input: Buffer::default(),
            output: Buffer::default(),
            parameters: Arc::new(parameters),
            prepared: Prepared::new(statement_capacity),
            expected: VecDeque::new(),
            flow: Flow::Synced,
            remainder: Remainder::default(),
            parameter_types: 0,
            retired: false,
            run: Run::default(),
        }
    }

    /// Whether the backend may be running a statement.
    pub fn is_busy(&self) -> bool {
        !self.expected.is_empty()
    }

    pub fn is_unwinding(&self) -> bool {
        self.run.unwinding.is_some()
    }

    /// Whether an idle backend is fit for the next client.
    pub fn is_reusable(&self) -> bool {
        self.flow == Flow::Synced
            && self.input.is_empty()
            && self.output.is_empty()
            && !self.retired
    }

    pub(super) fn is_settling(&self) -> bool {
        self.flow == Flow::Settling && self.is_busy()
    }

    /// Has the backend send all the replies that it owes, if there are any.
    pub(super) fn settle(&mut self) -> bool {
        if self.is_busy() {
            self.output.push(build::FLUSH);
            self.flow = Flow::Settling;
        }
        self.is_busy()
    }

    /// Notes a message that was just put in `output`.
    pub(super) fn expect(&mut self, expected: Expected) {
        // What follows ReadyForQuery may need an attach, and only the status tells.
        self.flow = if expected.request.ends_group() { Flow::Settling } else { Flow::Open };
        self.run.has_begun |=
            expected.request.ends_group() || matches!(expected.request, Request::Bind(..));
        if expected.request.is_simple() {
            self.prepared.forget_unnamed();
        }
        self.expected.push_back(expected);
    }

    /// Notes a message of our own, whose replies the client does not get.
    pub(super) fn expect_own(&mut self, request: Request, origin: &Range<usize>) {
        self.expect(Expected::new(request, origin).swallowed());
    }

    pub(super) fn own_query(&mut self, sql: &str) {
        build::query(self.output.tail(), sql);
        self.expect_own(Request::Query { renewal: false }, &(0..0));
    }

    pub(super) fn own_sync(&mut self) {
        self.output.push(build::SYNC);
        self.expect_own(Request::Sync, &(0..0));
    }

    /// Writes a Parse of `statement`, for the caller to [`Self::expect`].
    pub(super) fn parse(
        &mut self,
        statement: &Arc<Statement>,
        settings: &ClientSettings,
        origin: &Range<usize>,
    ) -> Slot {
        let slot = self.prepared.insert(statement.clone(), settings);
        while let Some(retired) = self.prepared.next_to_close() {
            build::close(self.output.tail(), &retired.name());
            let close = Expected::new(Request::Close, origin).swallowed();
            self.expect(close.undone_by(Undo::Closed(retired)));
        }
        build::parse(self.output.tail(), &slot.name(), &statement.definition);
        slot
    }

    pub(super) fn learn_shape(&mut self, slot: Slot, of: &Arc<Statement>, origin: &Range<usize>) {
        build::describe(self.output.tail(), &slot.name());
        self.expect_own(Request::Describe(Some(of.clone())), origin);
    }
}

impl Expected {
    pub fn new(request: Request, origin: &Range<usize>) -> Self {
        Self { request, forward: true, origin: origin.clone(), undo: Undo::Nothing }
    }

    pub fn swallowed(self) -> Self {
        Self { forward: false, ..self }
    }

    pub fn undone_by(self, undo: Undo) -> Self {
        Self { undo, ..self }
    }
}

impl Request {
    pub fn is_simple(&self) -> bool {
        matches!(self, Self::Query { .. } | Self::Provoked { simple: true, .. })
    }

    /// Whether ReadyForQuery answers it.
    pub fn ends_group(&self) -> bool {
        self.is_simple() || matches!(self, Self::Sync)
    }

    /// `Some(true)` for the last reply, `Some(false)` for an earlier one, and `None` for a
    /// message that cannot answer this request.
    pub fn is_finished_by(&self, tag: u8) -> Option<bool> {
        match (self, tag) {
            (Self::Bind(..), b'2')
            | (Self::Parse(_), b'1')
            | (Self::Attach | Self::Close, b'3')
            | (Self::Describe(_), b'T' | b'n')
            | (Self::Execute { .. }, b'C' | b'I' | b's') => Some(true),
            (Self::Describe(_), b't')
            | (Self::Execute { .. } | Self::Query { .. }, b'D' | b'H' | b'd' | b'c')
            | (Self::Query { .. }, b'T' | b'C' | b'I') => Some(false),
            _ => None,
        }
    }
}
