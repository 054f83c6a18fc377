//! The utility statements that an agent may run. Queries, DML and MERGE are always allowed.

use pg_deputy_core::reason::{Reason, Refusal, require};

use super::settings;
use crate::pg::server;
use crate::pg::utility::Utility;

/// EXPLAIN's options that tell nothing about other users' rows. Any may be turned off.
const EXPLAIN_OPTIONS: [&str; 4] = ["verbose", "format", "settings", "generic_plan"];

pub fn check(utility: &Utility) -> Result<(), Refusal> {
    match utility {
        Utility::Transaction
        | Utility::SetTransaction
        | Utility::Fetch
        | Utility::Close
        | Utility::CopyOut(_)
        | Utility::Call(_)
        // What drivers send to reset a connection.
        | Utility::ResetAll
        | Utility::Deallocate(_)
        | Utility::DiscardAll
        | Utility::Discard => Ok(()),
        // Each level that has written holds an entry of the lock table, which the whole server shares.
        Utility::Savepoint => require(
            server::savepoint_depth() < 250,
            Reason::StatementNotAllowed,
            "savepoints can be nested 250 deep: RELEASE those that are no longer needed",
        ),
        Utility::Show(name) => settings::check_read(name),
        Utility::Set { name, value } => settings::check(name, value.as_deref()),
        Utility::Declare { with_hold, .. } => require(
            !with_hold,
            Reason::StatementNotAllowed,
            "a cursor WITH HOLD would outlive the transaction: declare it without HOLD, inside a transaction",
        ),
        Utility::Explain(explain) => require(
            explain.options().iter().all(|(name, on)| !on || EXPLAIN_OPTIONS.contains(&name.as_str())),
            Reason::StatementNotAllowed,
            "estimates, counts and timings would describe other users' rows: use plain EXPLAIN, with VERBOSE or FORMAT if you like",
        ),
        Utility::Other(name) => Err(refusal(name)),
    }
}

pub fn refusal(statement: &str) -> Refusal {
    Reason::StatementNotAllowed.because(format!(
        "{statement} is closed to agents: use SELECT, INSERT, UPDATE, DELETE or MERGE, with WITH for intermediate results and bind values for parameters"
    ))
}
