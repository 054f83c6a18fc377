//! Each row that a confined session changes in a protected table, however it came about.

use pg_deputy_core::reason::{Reason, Refusal};
use pg_deputy_core::summary::Operation;

use crate::audit::OrRefuse;
use crate::pg::row::{Row, RowChange, Value};
use crate::pg::server;
use crate::pg::sql::{self, View};
use crate::scopes::{self, Grant};
use crate::statement::{self, ChangedRow, Writer};
use crate::table::{ForeignKey, Table};
use crate::{config, frames, session};

/// Past this many rows, no summary is short enough, so nothing more is kept for one.
const MAX_SAVED_ROWS: usize = 1000;

pub fn changed(change: &RowChange) {
    if session::is_confined() {
        check(change).or_refuse();
    }
}

fn check(change: &RowChange) -> Result<(), Refusal> {
    let table = config::table(change.relation).ok_or_else(|| {
        Reason::RuleBroken.because("a table has pg_deputy's trigger but no rule: an administrator can call deputy.protect for it")
    })?;
    let frame = frames::current();
    if !frame.owners_rights {
        if let Some(old) = change.old {
            check_owner(&table, old, change.at_commit)?;
        }
        check_references(&table, change)?;
    }
    if change.at_commit {
        return Ok(());
    }

    let mut gates = Vec::new();
    for operation in operations(&table, change).into_iter().filter(|_| !frame.approved) {
        if scopes::require_for(&table, operation)? == Some(Grant::Gated) {
            gates.extend(table.scope(operation).map(String::from));
        }
    }
    let may_be_shown = session::identity().is_some_and(|identity| identity.may_request_anything())
        && statement::journal(|journal| journal.rows.len() < MAX_SAVED_ROWS);
    let save = |row: Option<Row>| row.map(|row| row.save(change.relation));
    let images = may_be_shown.then(|| (save(change.old), save(change.new)));
    let anothers = may_be_shown
        && statement::journal(|journal| journal.owners_rights)
        && [change.old, change.new]
            .into_iter()
            .flatten()
            .any(|row| is_users_row(&table, row) != Some(true));
    statement::note_row(ChangedRow {
        anothers,
        subtransaction: server::subtransaction(),
        table,
        gates,
        images,
    });
    Ok(())
}

/// An UPDATE that moves a row to another partition reaches triggers as a DELETE and an INSERT.
fn operations(table: &Table, change: &RowChange) -> Vec<Operation> {
    let seen = match (change.old, change.new) {
        (None, _) => Operation::Insert,
        (_, None) => Operation::Delete,
        _ => return vec![Operation::Update],
    };
    let asked = |operation| {
        statement::journal(|journal| {
            journal.target(table).is_some_and(|target| target.operations.contains(&operation))
        })
    };
    match change.relation != table.root && asked(Operation::Update) {
        true if asked(seen) => vec![seen, Operation::Update],
        true => vec![Operation::Update],
        false => vec![seen],
    }
}

/// `None` if its parent is gone.
fn is_users_row(table: &Table, row: Row) -> Option<bool> {
    match table.key_to_parent() {
        Some(key) => {
            values(table, &key.columns, row).map_or(Some(false), |values| is_users(key, &values))
        }
        None => {
            let owner =
                values(table, &table.owner_columns, row).and_then(|values| values.first()?.text());
            Some(is_user(owner, &table.issuer, table.claim.as_deref()))
        }
    }
}

/// No policy holds a foreign key's action. One has held the agent's own write, which is checked
/// again where that needs no query. By the commit, it is no longer known with whose rights it ran.
fn check_owner(table: &Table, old: Row, at_commit: bool) -> Result<(), Refusal> {
    let (cascaded, owners_rights) =
        statement::journal(|journal| (journal.cascaded, journal.owners_rights));
    let has_parent = table.key_to_parent().is_some();
    let is_due = cascaded || !(owners_rights || has_parent || at_commit);
    // A parent that is gone went in this transaction, and had this same check.
    if !is_due || is_users_row(table, old).unwrap_or(true) {
        return Ok(());
    }
    let name = &table.name;
    Err(match cascaded {
        true => Reason::CascadeNotAllowed.because(format!(
            "a foreign key would carry this change to a row of {name} that is not this user's: leave the referenced row as it is"
        )),
        false => Reason::RuleBroken.because(format!(
            "the policy of {name} let through a row that is not this user's: an administrator can call deputy.protect for it again"
        )),
    })
}

/// Postgres checks foreign keys without row-level security. This runs first, and gives one error
/// for a row that is absent and for one that is someone else's.
fn check_references(table: &Table, change: &RowChange) -> Result<(), Refusal> {
    let Some(new) = change.new else { return Ok(()) };
    for key in table.foreign_keys.iter().filter(|key| !key.shared) {
        let Some(now) = values(table, &key.columns, new) else { continue };
        let before = change.old.and_then(|old| values(table, &key.columns, old));
        if before.is_some_and(|before| before.iter().zip(&now).all(|(a, b)| a.is_identical(*b))) {
            continue;
        }
        let chosen = |column: &String| {
            !table.owner_columns.contains(column)
                && statement::journal(|journal| journal.wrote(table, column, Writer::AgentsRights))
        };
        if key.owner.is_none() && key.columns.iter().any(chosen) {
            return Err(Reason::ReferenceNotAllowed.because(format!(
                "{} refers to {}, which is closed to agents: leave {} out, or have an administrator protect or share that table",
                key.name, key.target_name, key.columns.join(", ")
            )));
        }
        // The policy has checked the parent.
        if key.owner.is_some()
            && !key.to_parent
            && key.deferred == change.at_commit
            && is_users(key, &now) != Some(true)
        {
            return Err(Reason::ReferenceNotFound.because(format!(
                "{} ({}) must refer to one of this user's rows in {}: read that table for a valid key",
                table.name, key.columns.join(", "), key.target_name
            )));
        }
    }
    Ok(())
}

/// `None` if one of them is null, and so refers to nothing.
fn values<'a>(table: &Table, columns: &[String], row: Row<'a>) -> Option<Vec<Value<'a>>> {
    columns
        .iter()
        .map(|name| Some(row.value(table.column(name)?.number)).filter(|value| !value.is_null()))
        .collect()
}

/// Whether the row that `key` refers to is the user's. `None` if there is no such row.
fn is_users(key: &ForeignKey, values: &[Value]) -> Option<bool> {
    let Some(lookup) = &key.owner else { return Some(false) };
    let owner = sql::first_value(key.target, View::Transaction, &lookup.sql, values)?;
    Some(is_user(owner, &lookup.issuer, lookup.claim.as_deref()))
}

fn is_user(owner: Option<String>, issuer: &str, claim: Option<&str>) -> bool {
    owner.is_some()
        && owner == session::identity().and_then(|identity| identity.owner(issuer, claim))
}
