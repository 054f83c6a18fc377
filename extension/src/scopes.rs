//! Whether the token allows what a plan does to each table.

use std::fmt::Display;
use std::rc::Rc;

use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::summary::Operation;

use crate::identity::Identity;
use crate::pg::plan::Plan;
use crate::pg::server;
use crate::pg::tree::{Access, Columns};
use crate::table::{Column, Table};
use crate::{approvals, config, frames, session};

/// The alias under which a table's policy reads its parent. Agents' SQL cannot use it.
pub const PARENT_ALIAS: &[u8] = b"deputy_parent";

#[derive(PartialEq)]
pub enum Grant {
    Standing,
    /// The agent may try, and the user must approve.
    Gated,
}

/// Returns a protected table that the plan reads with no token, and so finds empty.
pub fn authorize(plan: &Plan) -> Result<Option<Rc<Table>>, Refusal> {
    let frame = frames::current();
    let mut empty = None;
    // With the owner's rights no policy applies. What such code writes is judged row by row.
    for access in plan.accesses().filter(|_| !frame.owners_rights) {
        // The allow-list has judged what the agent named. This is in a policy or a trigger.
        let Some(table) = config::table(access.relation) else { continue };
        if access.checked_as.is_some_and(|role| role != server::login_role()) {
            continue;
        }
        config::required()?.check_role()?;
        table.check_intact()?;
        if session::identity().is_none() && access.only_reads() && !table.shared {
            empty.get_or_insert(table);
        } else if access.alias != PARENT_ALIAS && !frame.approved {
            authorize_access(&access, &table)?;
        }
    }
    Ok(empty)
}

/// `doing` starts the sentence that says why not.
pub fn require(scope: &str, doing: impl Display) -> Result<Grant, Refusal> {
    let identity = Identity::required(&doing)?;
    let missing = |remedy| {
        Err(Reason::InsufficientScope.because(format!("{doing} needs the scope {scope}{remedy}")))
    };
    match config::required()?.gates.contains_key(scope) {
        false if identity.entry().token.scopes().contains(scope) => Ok(Grant::Standing),
        false => missing(""),
        true if identity.may_request(scope) => Ok(Grant::Gated),
        true => missing(
            ", which only the user's approval gives, and this agent may not ask for it (may_request)",
        ),
    }
}

/// Whether the user's token gives `scope` now, with nobody asked.
pub fn holds(scope: &str) -> bool {
    session::identity().zip(config::get()).is_some_and(|(identity, config)| {
        match config.gates.contains_key(scope) {
            true => approvals::covers_reading(&identity, scope),
            false => identity.entry().token.scopes().contains(scope),
        }
    })
}

/// [`require`] for an operation on a table. `None` if the rule names no scope for it.
pub fn require_for(table: &Table, operation: Operation) -> Result<Option<Grant>, Refusal> {
    table.scope(operation).map(|scope| require(scope, Doing(operation, table))).transpose()
}

fn authorize_access(access: &Access, table: &Table) -> Result<(), Refusal> {
    use Operation::{Delete, Insert, Read, Update};
    let mut gated_read = None;
    for operation in
        [Insert, Update, Delete, Read].into_iter().filter(|operation| access.needs(*operation))
    {
        let grant = require_for(table, operation)?.ok_or_else(|| {
            let doing = Doing(operation, table);
            Reason::OperationForbidden
                .because(format!("no scope allows {doing}: only an administrator can change that"))
        })?;
        if operation == Read && grant == Grant::Gated {
            gated_read = table.scope(Read);
        }
    }
    // Another issuer's user finds a protected table empty. A shared one has no policy for that.
    let is_from_issuer = |identity: Rc<Identity>| identity.entry().token.issuer() == table.issuer;
    if table.shared && !session::identity().is_some_and(is_from_issuer) {
        let message = format!("reading {} needs a token from {}", table.name, table.issuer);
        return Err(Reason::InsufficientScope.because(message));
    }
    check_columns(table, access.selected, "read", |column| column.readable)?;
    check_columns(table, access.updated, "update", |column| column.updatable)?;
    gated_read.map_or(Ok(()), approvals::for_read)
}

fn check_columns(
    table: &Table,
    used: Columns,
    verb: &str,
    allowed: fn(&Column) -> bool,
) -> Result<(), Refusal> {
    let is_used = |column: &Column| used.contains(column.number) || used.contains(0);
    table.columns.iter().find(|column| !allowed(column) && is_used(column)).map_or(
        Ok(()),
        |closed| {
            let open: Vec<_> = table
                .columns
                .iter()
                .filter(|column| allowed(column))
                .map(|column| column.name.as_str())
                .collect();
            Err(Reason::ColumnNotAllowed.because(format!(
                "agents cannot {verb} {}.{}: name only the columns {}",
                table.name,
                closed.name,
                open.join(", ")
            )))
        },
    )
}

struct Doing<'a>(Operation, &'a Table);

impl Display for Doing<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verb = match self.0 {
            Operation::Insert => "inserting into",
            Operation::Update => "updating or locking",
            Operation::Delete => "deleting from",
            Operation::Read | Operation::Call => "reading",
        };
        write!(f, "{verb} {}", self.1.name)
    }
}
