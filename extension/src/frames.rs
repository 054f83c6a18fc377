//! Whose code is running: the agent's, or a function that the owner wrote.

use std::cell::RefCell;

use crate::audit::OrRefuse;
use crate::pg::catalog::{self, Function, Language};
use crate::pg::plan::Call;
use crate::pg::{Oid, server};
use crate::{approvals, config, handover};

/// What holds inside a call, and inside all that it calls.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    /// The allow-lists judge what the agent wrote, and not this.
    pub owners_code: bool,
    /// SECURITY DEFINER, or called by a foreign key's action.
    pub owners_rights: bool,
    /// The user approved this call, and so what it writes.
    pub approved: bool,
}

thread_local! {
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

pub fn current() -> Frame {
    FRAMES.with_borrow(|frames| frames.last().copied().unwrap_or_default())
}

pub fn is_empty() -> bool {
    FRAMES.with_borrow(Vec::is_empty)
}

/// Whether SQL that is analysed or run now must be taken for the agent's own.
pub fn is_agents_sql() -> bool {
    !current().owners_code && !server::in_foreign_key_action()
}

/// Whether Postgres must tell us of each call. That also keeps the planner from inlining it.
pub fn is_tracked(oid: Oid) -> bool {
    !catalog::is_built_in(oid)
        && (config::function(oid).is_some_and(|function| is_interpreted(&function))
            || config::get().is_some_and(|config| {
                config.functions.get(&oid).is_some_and(|opened| opened.scope.is_some())
            }))
}

pub fn enter(call: &Call) {
    let mut frame = current();
    if let Some(function) =
        config::function(call.function()).filter(|_| !catalog::is_built_in(call.function()))
    {
        frame.approved = frame.approved || approvals::for_call(call, &function).or_refuse();
        frame.owners_code |= is_interpreted(&function);
        frame.owners_rights |= function.security_definer || server::in_foreign_key_action();
        handover::note_unknown_settings();
    }
    FRAMES.with_borrow_mut(|frames| frames.push(frame));
}

pub fn leave() {
    FRAMES.with_borrow_mut(Vec::pop);
}

/// A C function that runs SQL is likely to have got it from its caller, so that stays the agent's.
fn is_interpreted(function: &Function) -> bool {
    matches!(function.language, Language::Sql | Language::Procedural)
}
