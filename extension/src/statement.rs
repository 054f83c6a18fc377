//! The course of one top-level statement: what it wrote, and what must be settled when it ends.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use pg_deputy_core::reason::Reason;
use pg_deputy_core::summary::Operation;

use crate::audit::{self, OrRefuse};
use crate::pg::plan::{Mark, Plan};
use crate::pg::row::SavedRow;
use crate::pg::tree::Access;
use crate::pg::{Oid, catalog, server};
use crate::table::Table;
use crate::{approvals, config, confine, frames, handover, limits, scopes, session};

/// What a run of the executor is to us.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Top,
    /// A foreign key's action, which the agent's own rights set off.
    Cascade,
    Nested,
}

/// All that the statement has written so far, through whatever function or trigger.
#[derive(Default)]
pub struct Journal {
    pub targets: Vec<Target>,
    pub rows: Vec<ChangedRow>,
    pub cascaded: bool,
    /// Whether a function or a rule has written with its owner's rights.
    pub owners_rights: bool,
}

/// How the statement writes one protected table.
pub struct Target {
    pub table: Rc<Table>,
    pub operations: Vec<Operation>,
    pub columns: Vec<(String, Writer)>,
}

/// Who gave a column its value.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Writer {
    OwnersRights,
    AgentsRights,
    Agent,
}

pub struct ChangedRow {
    pub subtransaction: u32,
    pub table: Rc<Table>,
    /// The scopes under which it needs approval.
    pub gates: Vec<String>,
    pub anothers: bool,
    /// The row before and after, while the statement may still come to need approval.
    pub images: Option<(Option<SavedRow>, Option<SavedRow>)>,
}

/// A plan that started with no token was checked for no scope.
#[derive(Clone, Copy, PartialEq)]
enum Unchecked {
    Nothing,
    InTransaction,
    InStatement,
}

thread_local! {
    /// The subtransaction in which the running statement began.
    static RUNNING: Cell<Option<u32>> = const { Cell::new(None) };
    static JOURNAL: RefCell<Journal> = RefCell::default();
    static UNCHECKED: Cell<Unchecked> = const { Cell::new(Unchecked::Nothing) };
    static ROWS_IN_TRANSACTION: Cell<u64> = const { Cell::new(0) };
}

/// ExecutorStart.
pub fn starting(plan: &Plan) {
    if is_between_statements() {
        limits::begin_work();
        check_identity();
    }
    authorize(plan, true);
    if plan.writes() {
        plan.accesses().for_each(note_target);
    }
}

/// Before ExecutorRun, which a cursor may reach long after it started.
pub fn running(plan: &Plan) -> Role {
    let role = if enter_checked() {
        Role::Top
    } else if server::in_foreign_key_action() && !frames::current().owners_rights && plan.writes() {
        Role::Cascade
    } else {
        Role::Nested
    };
    if UNCHECKED.get() != Unchecked::Nothing
        || session::identity().is_some_and(|identity| !identity.approvals().is_empty())
    {
        authorize(plan, false);
    }
    if plan.marks().any(|mark| matches!(mark, Mark::SetConfig(_))) {
        handover::note_agents_settings();
    }
    if frames::is_agents_sql() {
        audit::begin_read(plan);
    }
    role
}

/// After ExecutorRun.
pub fn ran(plan: &Plan, role: Role) {
    if frames::is_agents_sql() {
        audit::end_read(Some(plan.rows()));
    }
    match role {
        // Its AFTER triggers are still to come, and ExecutorFinish follows at once.
        Role::Top if plan.writes() => RUNNING.set(None),
        Role::Top => end(),
        Role::Cascade if plan.rows() > 0 => {
            JOURNAL.with_borrow_mut(|journal| journal.cascaded = true);
            let is_protected =
                |target: &Oid| config::table(*target).is_some_and(|table| !table.shared);
            if let Some(closed) = plan.targets().find(|target| !is_protected(target)) {
                audit::refuse(Reason::CascadeNotAllowed.because(format!(
                    "a foreign key would carry this change to rows of {}, which are no user's: an administrator can call deputy.protect for it, with parent =>",
                    catalog::relation(closed).name
                )));
            }
        }
        Role::Cascade | Role::Nested => {}
    }
}

/// Starts a top-level statement, unless one is running. If true, [`end`] must follow.
pub fn enter() -> bool {
    let top = is_between_statements();
    if top {
        RUNNING.set(Some(server::subtransaction()));
        leave_unchecked_statement();
    }
    top
}

/// [`enter`], and the token must still be good.
pub fn enter_checked() -> bool {
    let top = enter();
    if top {
        check_identity();
    }
    top
}

/// No function is running any more, so no EXCEPTION block can catch what this raises.
pub fn end() {
    RUNNING.set(None);
    settle();
    handover::report_settings();
}

/// Deferred triggers, and procedures that commit, write after or before a statement's end.
pub fn before_commit() {
    settle();
    if ROWS_IN_TRANSACTION.get() > 0 {
        check_identity();
    }
    if server::transaction_id().is_some() {
        // Past the commit record, running out of memory would stop the server.
        limits::lift_memory();
    }
}

pub fn transaction_ended() {
    JOURNAL.take();
    UNCHECKED.set(Unchecked::Nothing);
    ROWS_IN_TRANSACTION.set(0);
    // A procedure goes on after its COMMIT or ROLLBACK.
    RUNNING.set(RUNNING.get().filter(|_| !frames::is_empty()));
}

pub fn subtransaction_aborted(id: u32) {
    limits::after_error();
    if RUNNING.get().is_none_or(|began_in| began_in >= id) && frames::is_empty() {
        RUNNING.set(None);
        JOURNAL.take();
    }
    // A subtransaction's descendants have higher ids, and rows are noted in order.
    JOURNAL.with_borrow_mut(
        |journal| {
            while journal.rows.pop_if(|row| row.subtransaction >= id).is_some() {}
        },
    );
}

/// Whether the running statement holds a plan that a token attached now would slip into.
pub fn read_without_token() -> bool {
    UNCHECKED.get() == Unchecked::InStatement
}

/// `read` must not call Postgres.
pub fn journal<T>(read: impl FnOnce(&Journal) -> T) -> T {
    JOURNAL.with_borrow(read)
}

pub fn note_row(row: ChangedRow) {
    JOURNAL.with_borrow_mut(|journal| journal.rows.push(row));
}

pub fn count_row() {
    ROWS_IN_TRANSACTION.set(ROWS_IN_TRANSACTION.get() + 1);
    limits::check_rows(ROWS_IN_TRANSACTION.get()).or_refuse();
}

impl Journal {
    pub fn target(&self, table: &Table) -> Option<&Target> {
        self.targets.iter().find(|target| target.table.root == table.root)
    }

    /// Whether `column` got a value from `writer`, or from someone closer to the agent.
    pub fn wrote(&self, table: &Table, column: &str, writer: Writer) -> bool {
        self.target(table).is_some_and(|target| {
            target.columns.iter().any(|(name, by)| name == column && *by >= writer)
        })
    }
}

fn is_between_statements() -> bool {
    RUNNING.get().is_none() && frames::is_empty() && !server::in_foreign_key_action()
}

fn check_identity() {
    if let Some(identity) = session::identity() {
        identity.check().or_refuse();
    }
}

fn leave_unchecked_statement() {
    if UNCHECKED.get() == Unchecked::InStatement {
        UNCHECKED.set(Unchecked::InTransaction);
    }
}

fn authorize(plan: &Plan, warn: bool) {
    if server::in_foreign_key_action() {
        return;
    }
    for mark in plan.marks() {
        confine::check_mark(mark, plan.params()).or_refuse();
    }
    if let Some(table) = scopes::authorize(plan).or_refuse() {
        UNCHECKED.set(Unchecked::InStatement);
        if warn {
            pgrx::warning!("{}", Reason::TokenRequired.because(format!(
                "no token is attached, so {} has no rows: connect through the proxy, or call deputy.attach in this transaction",
                table.name
            )));
        }
    }
}

fn note_target(access: Access) {
    let Some(table) = config::table(access.relation).filter(|_| !access.only_reads()) else {
        return;
    };
    // Whoever writes, each row must reach our trigger.
    table.check_intact().or_refuse();
    let frame = frames::current();
    let writer = match () {
        () if frame.owners_rights || server::in_foreign_key_action() => Writer::OwnersRights,
        () if frame.owners_code => Writer::AgentsRights,
        () => Writer::Agent,
    };
    let updates = table.columns.iter().any(|column| access.updated.contains(column.number));
    let operations =
        [Operation::Insert, Operation::Update, Operation::Delete].into_iter().filter(|operation| {
            access.needs(*operation) && (updates || *operation != Operation::Update)
        });
    let columns = table.columns.iter().filter(|column| {
        access.inserted.contains(column.number) || access.updated.contains(column.number)
    });
    let columns: Vec<_> = columns.map(|column| (column.name.clone(), writer)).collect();
    JOURNAL.with_borrow_mut(|journal| {
        journal.owners_rights |= frame.owners_rights || access.checked_as.is_some();
        let known = journal.targets.iter().position(|target| target.table.root == table.root);
        let index = known.unwrap_or_else(|| {
            journal.targets.push(Target {
                table: table.clone(),
                operations: Vec::new(),
                columns: Vec::new(),
            });
            journal.targets.len() - 1
        });
        let target = &mut journal.targets[index];
        add_new(&mut target.operations, operations);
        add_new(&mut target.columns, columns);
    });
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

fn settle() {
    if JOURNAL.with_borrow(|journal| !journal.targets.is_empty() || !journal.rows.is_empty()) {
        let journal = JOURNAL.take();
        approvals::for_changes(&journal).or_refuse();
        audit::write(&journal);
    }
}
