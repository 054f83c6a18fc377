//! The functions and operators that an agent may call.

use std::sync::LazyLock;

use foldhash::HashSet;
use pg_deputy_core::reason::{Reason, Refusal};

use super::{Place, read_list};
use crate::identity::Identity;
use crate::pg::Oid;
use crate::pg::catalog::{self, Function, Language, Volatility};
use crate::pg::plan::Mark;
use crate::{config, frames, scopes};

static REVIEWED: LazyLock<HashSet<&str>> =
    LazyLock::new(|| read_list(include_str!("functions.txt")));

/// Our own.
const DEPUTY: [&str; 15] = [
    "nonce",
    "attach",
    "approve",
    "open_channel",
    "owner_sub",
    "has_scope",
    "may_request",
    "claims",
    "actors",
    "owner_text",
    "owner_uuid",
    "owner_bigint",
    "is_confined",
    "permissions",
    "describe",
];

pub(super) fn check(oid: Oid, place: Place) -> Result<(), Refusal> {
    if config::function(oid).is_some_and(|function| is_open(oid, &function, place)) {
        return Ok(());
    }
    let signature = catalog::signature(oid);
    Err(Reason::FunctionNotAllowed.because(match catalog::is_built_in(oid) {
        true => format!("{signature} is closed to agents, since it reaches beyond this user or this transaction: write the query without it"),
        false => format!("{signature} is closed to agents: write the query without it, or have an administrator call deputy.allow_function or deputy.allow_extension"),
    }))
}

fn is_open(oid: Oid, function: &Function, place: Place) -> bool {
    let immutable = function.volatility == Volatility::Immutable;
    if catalog::is_built_in(oid) {
        return immutable || REVIEWED.contains(function.name.as_str());
    }
    let Some(config) = config::get() else { return false };
    let harmless = match function.language {
        // Such as the constructor of a range type.
        Language::Internal => immutable && !function.aggregate,
        // The owner put it in the view, and it runs with the agent's rights.
        Language::Sql | Language::Procedural => place != Place::Statement,
        Language::C => place != Place::Statement && function.volatility != Volatility::Volatile,
    };
    (harmless && !function.security_definer)
        || (function.aggregate && place != Place::Statement)
        || config.functions.contains_key(&oid)
        || (function.schema == "deputy" && DEPUTY.contains(&function.name.as_str()))
}

/// The mark of a function that only some users may call.
pub fn mark(oid: Oid) -> Option<Mark> {
    config::get()?
        .functions
        .get(&oid)
        .filter(|opened| opened.needs_token)
        .map(|_| Mark::Function(oid))
}

pub fn check_scope(oid: Oid) -> Result<(), Refusal> {
    let config = config::required()?;
    let function = config::function(oid);
    let doing = format_args!(
        "calling {}",
        function.as_ref().map_or("this function", |function| &function.name)
    );
    match config.functions.get(&oid).map(|opened| &opened.scope) {
        Some(Some(scope)) => scopes::require(scope, doing).map(drop),
        Some(None) => Identity::required(doing).map(drop),
        None => check(oid, Place::Statement),
    }
}

/// Workers have no identity and no hooks, so nothing that could run SQL or need a scope goes there.
pub fn may_run_in_worker(oid: Oid) -> bool {
    !frames::is_tracked(oid)
        && config::function(oid).is_some_and(|function| {
            function.schema == "deputy"
                || (!function.aggregate && function.volatility == Volatility::Immutable)
        })
}
