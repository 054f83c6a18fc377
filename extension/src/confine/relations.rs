//! The tables and views that an agent may name.

use std::sync::LazyLock;

use foldhash::HashSet;
use pg_deputy_core::reason::{Reason, Refusal, require};

use super::{Place, judge_uses, read_list};
use crate::config;
use crate::pg::tree::{self, Access};
use crate::pg::{Oid, catalog};
use crate::scopes::PARENT_ALIAS;

static CATALOGS: LazyLock<HashSet<&str>> =
    LazyLock::new(|| read_list(include_str!("catalogs.txt")));

pub(super) fn check(access: &Access, place: Place, views: &mut Vec<Oid>) -> Result<(), Refusal> {
    let oid = access.relation;
    require(
        access.alias != PARENT_ALIAS,
        Reason::RelationNotAllowed,
        "the alias deputy_parent is reserved: choose another",
    )?;
    if catalog::is_built_in(oid) {
        check_catalog(oid, access.only_reads())?;
        // Applications keep secrets in a role's settings.
        let mut settings = ["rolconfig", "useconfig"]
            .into_iter()
            .filter_map(|name| catalog::column_number(oid, name));
        return match settings
            .any(|column| access.selected.contains(column) || access.selected.contains(0))
        {
            true => Err(closed(
                oid,
                "holds roles' settings, which are closed to agents: name the columns that you need",
            )),
            false => Ok(()),
        };
    }
    if let Some(table) = config::table(oid) {
        let name = &table.name;
        return match place {
            _ if table.root != oid => {
                Err(closed(oid, format!("is a part of {name}: use {name} instead")))
            }
            Place::View { view, security_invoker: false } => Err(closed(
                view,
                format!(
                    "reads {name} with its owner's rights: use {name} instead, or have an administrator make the view security_invoker"
                ),
            )),
            _ => Ok(()),
        };
    }
    if !catalog::relation(oid).is_view {
        return Err(closed(
            oid,
            "is closed to agents: SELECT * FROM deputy.permissions() lists what is open",
        ));
    }
    if place == Place::Statement && !catalog::is_granted(oid) {
        return Err(closed(
            oid,
            "is a view that is not granted to agents: SELECT * FROM deputy.permissions() lists the open tables",
        ));
    }
    if views.contains(&oid) {
        return Ok(());
    }
    views.push(oid);
    tree::with_view(oid, |query, security_invoker| {
        judge_uses(query.uses(), Place::View { view: oid, security_invoker }, views)
    })
}

/// `COPY table TO STDOUT` becomes a query, and is judged as one, only if row-level security applies.
pub fn check_copy(oid: Oid) -> Result<(), Refusal> {
    match config::table(oid).filter(|table| table.root == oid) {
        Some(table) => config::required()?.check_role().and(table.check_intact()),
        None if catalog::is_built_in(oid) => check_catalog(oid, true),
        None => {
            Err(closed(oid, "is not a protected or shared table: use COPY (SELECT …) TO STDOUT"))
        }
    }
}

/// Postgres evaluates the WHERE of `ON CONFLICT DO UPDATE` on the conflicting row before any
/// policy, and an error there can print that row. With the owner in the key, it is the user's own.
pub fn check_upsert(relation: Oid, key: Vec<i16>, constraint: Oid) -> Result<(), Refusal> {
    let Some(table) = config::table(relation) else { return Ok(()) };
    let key =
        if constraint == Oid::INVALID { key } else { catalog::constraint_columns(constraint) };
    let is_in_key =
        |name: &String| table.column(name).is_some_and(|column| key.contains(&column.number));
    table.owner_columns.iter().all(is_in_key).then_some(()).ok_or_else(|| {
        Reason::StatementNotAllowed.because(format!(
            "ON CONFLICT DO UPDATE … WHERE could read another user's row of {}: drop the WHERE, use MERGE, or conflict on a key that holds {}",
            table.name, table.owner_columns.join(", ")
        ))
    })
}

fn check_catalog(oid: Oid, only_reads: bool) -> Result<(), Refusal> {
    let relation = catalog::relation(oid);
    match relation.schema == "information_schema" || CATALOGS.contains(relation.name.as_str()) {
        true if only_reads => Ok(()),
        true => Err(closed(oid, "can only be read: to change a setting, use SET")),
        false => Err(closed(
            oid,
            "is closed to agents, since it tells of other users or of the server: use the catalogs that describe schemas",
        )),
    }
}

fn closed(relation: Oid, why: impl std::fmt::Display) -> Refusal {
    Reason::RelationNotAllowed.because(format!("{} {why}", catalog::relation(relation).name))
}
