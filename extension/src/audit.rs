//! One line of JSON in the server log for each write, refusal and approval. The log is not part of
//! any transaction, and JSON keeps whatever an agent wrote inside its string.

use std::cell::RefCell;
use std::collections::BTreeSet;

use pg_deputy_core::approval::Challenge;
use pg_deputy_core::reason::Refusal;
use pg_deputy_core::summary::Operation;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use serde::Serialize;
use serde_json::{Value, json};

use crate::pg::plan::{Mark, Plan};
use crate::pg::{client, log, server};
use crate::statement::Journal;
use crate::{config, scrub, session};

static AUDIT_READS: GucSetting<bool> = GucSetting::<bool>::new(false);

thread_local! {
    static READING: RefCell<Option<BTreeSet<String>>> = const { RefCell::new(None) };
}

pub const MARKER: &str = "pg_deputy audit: ";

/// The most of a statement that a record holds, in bytes.
const MAX_STATEMENT: usize = 8 * 1024;

pub fn define_settings() {
    GucRegistry::define_bool_guc(
        c"deputy.audit_reads",
        c"Writes an audit record for each read of an agent too.",
        c"",
        &AUDIT_READS,
        GucContext::Suset,
        GucFlags::default(),
    );
}

pub trait OrRefuse<T> {
    /// Records a refusal and fails the statement with it.
    fn or_refuse(self) -> T;
}

impl<T> OrRefuse<T> for Result<T, Refusal> {
    fn or_refuse(self) -> T {
        self.unwrap_or_else(|refusal| refuse(refusal))
    }
}

pub fn refuse(refusal: Refusal) -> ! {
    refuse_with(refusal, json!({}))
}

/// `detail` is an object, and gains the reason.
pub fn refuse_with(refusal: Refusal, mut detail: Value) -> ! {
    self::refusal(&refusal);
    detail["reason"] = json!(refusal.reason.code());
    log::raise(&refusal, detail.to_string())
}

pub fn refusal(refusal: &Refusal) {
    record(Event::Refusal { reason: refusal.reason.code(), message: &refusal.message });
}

pub fn write(journal: &Journal) {
    let tables = journal.targets.iter().map(|target| target.table.name.as_str()).collect();
    record(Event::Write { tables, rows: journal.rows.len(), xid: server::transaction_id() });
}

/// A plan is about to run. Rows may reach the client even if it then fails.
pub fn begin_read(plan: &Plan) {
    if AUDIT_READS.get() {
        let reads = plan.accesses().filter(|access| access.needs(Operation::Read));
        let tables: Vec<_> =
            reads.filter_map(|access| Some(config::table(access.relation)?.name.clone())).collect();
        if !tables.is_empty() || plan.marks().any(|mark| matches!(mark, Mark::Function(_))) {
            READING.with_borrow_mut(|reading| reading.get_or_insert_default().extend(tables));
        }
    }
}

/// `rows` is `None` if the statement failed.
pub fn end_read(rows: Option<u64>) {
    if let Some(tables) = READING.take() {
        record(Event::Read { tables, rows });
    }
}

pub fn approval(id: &str, challenge: &Challenge) {
    record(Event::Approval {
        approval_id: id,
        approved_scopes: &challenge.scopes,
        digest: &challenge.digest,
        summary: &challenge.summary,
        xid: server::transaction_id(),
    });
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event<'a> {
    Read {
        tables: BTreeSet<String>,
        rows: Option<u64>,
    },
    Write {
        tables: Vec<&'a str>,
        rows: usize,
        xid: Option<u32>,
    },
    Refusal {
        reason: &'a str,
        message: &'a str,
    },
    Approval {
        approval_id: &'a str,
        approved_scopes: &'a [String],
        digest: &'a str,
        summary: &'a str,
        xid: Option<u32>,
    },
}

#[derive(Serialize)]
struct Record<'a> {
    #[serde(flatten)]
    event: Event<'a>,
    issuer: Option<&'a str>,
    subject: Option<&'a str>,
    actors: Option<&'a [String]>,
    key: Option<&'a str>,
    scopes: Option<Vec<&'a str>>,
    token_id: Option<&'a str>,
    statement: &'a str,
    /// The statement's whole length, if it was cut.
    #[serde(skip_serializing_if = "Option::is_none")]
    statement_bytes: Option<usize>,
}

fn record(event: Event) {
    let entry = session::identity().map(|identity| identity.entry());
    let token = entry.as_ref().map(|entry| &entry.token);
    let (statement, length) = client::with_statement_text(|text| {
        let start = &text[..text.len().min(MAX_STATEMENT)];
        (String::from_utf8_lossy(&scrub::text(start)).into_owned(), text.len())
    });
    let record = Record {
        event,
        issuer: token.map(|token| token.issuer()),
        subject: token.map(|token| token.subject()),
        actors: token.map(|token| token.actors()),
        key: token.and_then(|token| token.key_thumbprint()),
        scopes: token.map(|token| token.scopes().iter().collect()),
        token_id: token.map(|token| token.id()),
        statement: &statement,
        statement_bytes: Some(length).filter(|length| *length > MAX_STATEMENT),
    };
    let mut line = Vec::with_capacity(1024);
    line.extend(MARKER.as_bytes());
    _ = serde_json::to_writer(&mut line, &record);
    log::write(&line);
}
