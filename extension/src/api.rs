//! The functions that SQL calls. `sql/install` declares them.

use std::rc::Rc;

use pg_deputy_core::reason::Reason;
use pgrx::{JsonB, Uuid, pg_extern};

use crate::audit::{self, OrRefuse};
use crate::identity::Identity;
use crate::keys::{Issuer, IssuerRule};
use crate::pg::{Oid, catalog, server, shared};
use crate::{config, owner, scopes, scrub, session, statement};

#[pg_extern(sql = false)]
fn is_preloaded() -> bool {
    shared::keys().is_some()
}

#[pg_extern(sql = false)]
fn nonce() -> String {
    crate::attach::nonce()
}

// These are not STRICT: a NULL must be refused, not ignored.

#[pg_extern(sql = false)]
fn attach(token: Option<&str>, proof: Option<&str>) -> String {
    scrub::activity();
    crate::attach::attach(token.unwrap_or_default(), proof.unwrap_or_default()).or_refuse();
    nonce()
}

#[pg_extern(sql = false)]
fn approve(token: Option<&str>, proof: Option<&str>) -> String {
    scrub::activity();
    crate::attach::approve(token.unwrap_or_default(), proof.unwrap_or_default()).or_refuse();
    nonce()
}

#[pg_extern(sql = false)]
fn open_channel(proof: Option<&str>) -> String {
    scrub::activity();
    crate::attach::open_channel(proof.unwrap_or_default()).or_refuse().expose().into()
}

#[pg_extern(sql = false)]
fn owner_sub() -> Option<String> {
    Some(identity()?.entry().token.subject().into())
}

#[pg_extern(sql = false)]
fn has_scope(scope: &str) -> bool {
    identity().is_some() && scopes::holds(scope)
}

#[pg_extern(sql = false)]
fn may_request(scope: &str) -> bool {
    identity().is_some_and(|identity| {
        identity.may_request(scope) && config::required().or_refuse().gates.contains_key(scope)
    })
}

#[pg_extern(sql = false)]
fn claims() -> Option<JsonB> {
    Some(JsonB(identity()?.claims().clone().into()))
}

#[pg_extern(sql = false)]
fn actors() -> Option<Vec<String>> {
    Some(identity()?.entry().token.actors().to_vec())
}

#[pg_extern(sql = false)]
fn owner_text(issuer: Option<&str>, claim: Option<&str>) -> Option<String> {
    identity().and(owner::text(issuer?, claim))
}

#[pg_extern(sql = false)]
fn owner_uuid(issuer: Option<&str>, claim: Option<&str>) -> Option<Uuid> {
    identity().and(owner::uuid(issuer?, claim))
}

#[pg_extern(sql = false)]
fn owner_bigint(issuer: Option<&str>, claim: Option<&str>) -> Option<i64> {
    identity().and(owner::bigint(issuer?, claim))
}

#[pg_extern(sql = false)]
fn refuse_row(relation: Oid) -> bool {
    let table = session::is_confined().then(|| config::table(relation)).flatten();
    let columns = table.map_or("its owner".into(), |table| table.owner_columns.join(", "));
    audit::refuse(Reason::RowNotOwned.because(format!(
        "this row of {} would not be the user's: leave {columns} as it is, or give a value that is this user's",
        catalog::relation(relation).name
    )))
}

#[pg_extern(sql = false)]
fn count_row() -> bool {
    session::is_confined().then(statement::count_row).is_some()
}

#[pg_extern(sql = false)]
fn is_confined() -> bool {
    refuse_in_worker();
    session::is_confined()
}

#[pg_extern(sql = false)]
fn is_agent() -> bool {
    catalog::is_agent(server::current_role())
}

#[pg_extern(sql = false)]
fn try_issuer(rule: JsonB) -> Option<String> {
    issuer(rule).try_out().unwrap_or_else(|problem| {
        pgrx::ereport!(ERROR, pgrx::PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, problem);
    })
}

#[pg_extern(sql = false)]
fn key_status(rule: JsonB) -> JsonB {
    JsonB(issuer(rule).status())
}

#[pg_extern(sql = false)]
fn attached_sessions() -> JsonB {
    JsonB(session::all())
}

fn identity() -> Option<Rc<Identity>> {
    refuse_in_worker();
    session::identity()
}

/// A worker has no identity. To answer that there is none would be a wrong result.
fn refuse_in_worker() {
    if server::is_parallel_worker() && catalog::is_agent(server::login_role()) {
        audit::refuse(Reason::FunctionNotAllowed.because(
            "a function that needs the identity ran in a parallel worker: an administrator must mark it PARALLEL RESTRICTED",
        ));
    }
}

fn issuer(rule: JsonB) -> Issuer {
    Issuer::new(
        serde_json::from_value::<IssuerRule>(rule.0)
            .unwrap_or_else(|error| pgrx::error!("not a row of deputy.issuers: {error}")),
    )
}
