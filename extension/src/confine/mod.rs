//! The allow-lists, which judge what the agent wrote. What nobody has listed is closed.

mod functions;
mod relations;
pub mod settings;
mod statements;

use pg_deputy_core::channel::report;
use pg_deputy_core::reason::{Reason, Refusal};

use crate::audit::{self, OrRefuse};
use crate::pg::plan::Mark;
use crate::pg::tree::{Argument, Params, Query, Use};
use crate::pg::utility::Utility;
use crate::pg::{Oid, catalog, client};
use crate::{attach, config, frames, handover, limits, statement};

/// What becomes of a utility statement.
#[derive(Clone, Copy, PartialEq)]
pub enum Handling {
    Run,
    /// Run it, then call [`statement::end`].
    RunAsStatement,
    /// We have done all that it should.
    Done,
}

/// What the planner must know of a query.
pub struct Outlook {
    pub marks: Vec<Mark>,
    pub parallel: bool,
}

/// Where something is used.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Statement,
    /// In a view that the statement leads to.
    View {
        view: Oid,
        security_invoker: bool,
    },
}

/// After parse analysis: before views and defaults expand, and before anything is folded or run.
/// A change of the rules has every cached plan come this way again.
pub fn analyzed(query: Query) {
    let by_agent = frames::is_agents_sql();
    handover::note_analysis(by_agent);
    if by_agent {
        limits::begin_work();
        judge(query).or_refuse();
    }
}

/// Before planning, when views have expanded.
pub fn planning(query: Query, params: Params) -> Outlook {
    let by_agent = frames::is_agents_sql();
    // A procedure's COMMIT lifts it too.
    limits::limit_memory();
    let mut outlook = Outlook { marks: Vec::new(), parallel: true };
    for used in query.uses() {
        match used {
            Use::Function(function) if !catalog::is_built_in(function) => {
                outlook.parallel &= functions::may_run_in_worker(function);
                if by_agent && let Some(mark) = functions::mark(function) {
                    // The planner itself calls some functions, and an error can print the result.
                    functions::check_scope(function).or_refuse();
                    outlook.marks.push(mark);
                }
            }
            Use::SetConfig { name, .. } if by_agent => {
                outlook.marks.push(Mark::SetConfig(if let Argument::Parameter(number) = name {
                    Some(number)
                } else {
                    None
                }));
            }
            Use::CurrentSetting(Argument::Parameter(name)) if by_agent => {
                // The planner calls it for its estimates.
                check_mark(Mark::CurrentSetting(name), params).or_refuse();
                outlook.marks.push(Mark::CurrentSetting(name));
            }
            Use::ConditionalUpsert { relation, key, constraint } if by_agent => {
                relations::check_upsert(relation, key, constraint).or_refuse();
            }
            _ => {}
        }
    }
    outlook
}

/// Common values and histograms are other users' data, and a plan, or the order of its rows,
/// would confirm a guess at one.
pub fn hides_statistics(relation: Oid) -> bool {
    // To read the facts of each partition would take long.
    let table =
        config::known_table(relation).or_else(|| config::table(catalog::partition_root(relation)));
    table.is_some_and(|table| !table.shared)
}

/// Each time that a plan is run, for whichever user.
pub fn check_mark(mark: Mark, params: Params) -> Result<(), Refusal> {
    match mark {
        Mark::Function(function) => functions::check_scope(function),
        Mark::SetConfig(None) => Ok(()),
        Mark::CurrentSetting(name) => {
            settings::check_read(&String::from_utf8_lossy(params.bytes(name).unwrap_or_default()))
        }
        Mark::SetConfig(Some(name)) => settings::check(
            &String::from_utf8_lossy(params.bytes(name).unwrap_or_default()),
            Some(settings::UNKNOWN),
        ),
    }
}

pub fn utility(utility: Utility, params: Params) -> Handling {
    if !frames::is_agents_sql() {
        handover::note_unknown_settings();
        return Handling::Run;
    }
    limits::begin_work();
    statements::check(&utility).or_refuse();
    match &utility {
        // These must work in an aborted transaction, and with a token that has expired.
        Utility::Transaction | Utility::Savepoint => return Handling::Run,
        Utility::Deallocate(name) if attach::has_channel() => {
            client::report(report::DEALLOCATE, name.unwrap_or_default());
            return Handling::Done;
        }
        Utility::DiscardAll if attach::has_channel() => {
            handover::discard_all();
            return Handling::Done;
        }
        Utility::Set { .. } | Utility::SetTransaction | Utility::ResetAll | Utility::DiscardAll => {
            handover::note_agents_settings()
        }
        Utility::CopyOut(Some(relation)) => relations::check_copy(*relation).or_refuse(),
        _ => {}
    }
    let top = statement::enter_checked();
    if let Utility::Call(call) = &utility {
        for used in call.uses() {
            if let Use::Function(function) = used {
                functions::mark(function)
                    .map_or(Ok(()), |mark| check_mark(mark, params))
                    .or_refuse();
            }
        }
    }
    if top { Handling::RunAsStatement } else { Handling::Run }
}

/// The protocol's FunctionCall message, which passes no other hook.
pub fn called_outside_statement() {
    if frames::is_agents_sql() {
        audit::refuse(
            Reason::FunctionNotAllowed
                .because("agents cannot make fast-path calls: call the function in a SELECT"),
        );
    }
}

/// The statement is refused before this. Should it ever get here, nothing would have been settled.
pub fn preparing_transaction() {
    audit::refuse(statements::refusal("PREPARE TRANSACTION"));
}

fn judge(query: Query) -> Result<(), Refusal> {
    let Some(utility) = query.utility() else {
        query.leave_out_defaults();
        return judge_uses(query.uses(), Place::Statement, &mut Vec::new());
    };
    statements::check(&utility)?;
    match utility {
        Utility::Declare { query, .. } => judge(query),
        Utility::Explain(explain) => {
            if !explain.options().iter().any(|(name, _)| name == "costs") {
                explain.hide_costs();
            }
            judge(explain.1)
        }
        Utility::Call(call) => {
            let uses = call.uses();
            if uses.iter().any(|used| {
                matches!(used, Use::SetConfig { .. } | Use::CurrentSetting(Argument::Parameter(_)))
            }) {
                return Err(Reason::FunctionNotAllowed
                    .because("set_config, or current_setting of a bind value, cannot be an argument of CALL: run it first, by itself"));
            }
            judge_uses(uses, Place::Statement, &mut Vec::new())
        }
        _ => Ok(()),
    }
}

/// `views` holds those already entered.
fn judge_uses(uses: Vec<Use>, place: Place, views: &mut Vec<Oid>) -> Result<(), Refusal> {
    uses.into_iter().try_for_each(|used| match used {
        Use::Relation(access) => relations::check(&access, place, views),
        Use::Function(function) => functions::check(function, place),
        Use::SetConfig { name: Argument::Text(name), value } => settings::check(
            &name,
            Some(if let Argument::Text(value) = &value { value } else { settings::UNKNOWN }),
        ),
        Use::CurrentSetting(_) if place != Place::Statement => Ok(()),
        Use::CurrentSetting(Argument::Text(name)) => settings::check_read(&name),
        // These are checked when the statement is planned or run.
        Use::SetConfig { name: Argument::Parameter(_), .. }
        | Use::CurrentSetting(Argument::Parameter(_))
        | Use::ConditionalUpsert { .. } => Ok(()),
        Use::SetConfig { name: Argument::Computed, .. }
        | Use::CurrentSetting(Argument::Computed) => Err(Reason::SettingNotAllowed.because(
            "set_config and current_setting need the setting's name as a constant or a bind value",
        )),
    })
}

/// The names in one of the lists, which has comments from `#` to the end of a line.
fn read_list(list: &'static str) -> foldhash::HashSet<&'static str> {
    list.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace).collect()
}
